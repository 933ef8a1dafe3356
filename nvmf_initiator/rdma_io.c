/* The path of a command over RDMA, on the thread that owns its queue. */
#include <errno.h>
#include <string.h>

#include "nvmf_initiator/rdma.h"

#define POLL_BATCH 64
/*
 * Soft-RoCE passes on the kernel's flag for an invalidation, whose bit the library has given to
 * checksums of datagrams. To miss it is fatal: closing a closed window crashes that driver.
 */
#define WINDOW_CLOSED (IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK)

/* ---- Work requests ---- */

static inline struct ibv_send_wr *work_add(struct nvmf_rdma_queue *queue, enum ibv_wr_opcode opcode)
{
	struct ibv_send_wr *work = &queue->batch[queue->queued++ - queue->posted];

	work->opcode = opcode;
	work->num_sge = 0;
	work->send_flags = 0;
	work->invalidate_rkey = 0;
	return work;
}

/*
 * Only the last request of a batch is ever signalled, and only if a command needs that or the
 * send queue must be reclaimed. Its completion stands for all before it.
 */
void nvmf_rdma_commit(struct nvme_queue *base)
{
	struct nvmf_rdma_queue *queue = nvmf_rdma_queue(base);

	if (queue->queued == queue->posted)
		return;

	struct ibv_send_wr *last = &queue->batch[queue->queued - queue->posted - 1];
	struct ibv_send_wr *next = last->next, *refused;

	if (queue->must_signal || queue->queued - queue->signalled >= NVMF_RDMA_SEND_LAG / 2) {
		last->send_flags |= IBV_SEND_SIGNALED;
		last->wr_id = queue->signalled = queue->queued;
		queue->must_signal = false;
	}
	queue->posted = queue->queued;
	last->next = NULL;

	int cause = ibv_post_send(queue->qp, queue->batch, &refused);

	last->next = next;
	if (CORE_UNLIKELY(cause))
		nvme_queue_fail(base, "the RDMA device refuses to send: %s",
				strerrordesc_np(cause));
}

/* The slot may not end before the work request just added is done. */
static inline void slot_await_work(struct nvmf_rdma_queue *queue, struct nvmf_rdma_slot *slot)
{
	slot->awaits = queue->queued;
	queue->must_signal = true;
}

/* ---- Sending ---- */

/* Sends the command, and `data` bytes in the pieces after it. */
static inline void slot_send(struct nvmf_rdma_queue *queue, struct nvmf_rdma_slot *slot,
			     unsigned pieces, uint32_t data)
{
	struct ibv_send_wr *work = work_add(queue, IBV_WR_SEND);

	work->sg_list = slot->pieces;
	work->num_sge = (int)pieces;
	slot->state = NVMF_RDMA_SENT;
	slot->send = queue->queued;
	if (CORE_LIKELY(sizeof slot->sqe + data <= queue->max_inline)) {
		work->send_flags = IBV_SEND_INLINE;
		slot->awaits = slot->send - NVMF_RDMA_SEND_LAG;
	} else {
		/* Even after the answer, a lost acknowledgement has the device read it all again.
		 */
		slot_await_work(queue, slot);
	}
}

static inline void slot_send_in_capsule(struct nvmf_rdma_queue *queue, struct nvmf_rdma_slot *slot,
					unsigned pieces, uint32_t length)
{
	slot->sqe.sgl = (struct nvme_sgl){ .length = length, .type = NVMF_RDMA_SGL_IN_CAPSULE };
	slot_send(queue, slot, pieces, length);
}

/* The device opens the window before it starts on the send behind it. */
static inline void slot_send_keyed(struct nvmf_rdma_queue *queue, struct nvmf_rdma_slot *slot,
				   struct ibv_mr *mr, uintptr_t address, uint32_t length,
				   bool sends)
{
	uint64_t key, type;

	if (CORE_LIKELY(slot->window)) {
		struct ibv_send_wr *work = work_add(queue, IBV_WR_BIND_MW);

		/* The library reads the window's old key from it, when the batch is posted. */
		slot->window->rkey = slot->key;
		key = slot->key = ibv_inc_rkey(slot->key);
		type = NVMF_RDMA_SGL_KEYED_INVALIDATE;
		slot->window_open = true;
		work->bind_mw.mw = slot->window;
		work->bind_mw.rkey = slot->key;
		work->bind_mw.bind_info =
			(struct ibv_mw_bind_info){ mr, address, length,
						   sends ? IBV_ACCESS_REMOTE_READ
							 : IBV_ACCESS_REMOTE_WRITE };
	} else {
		key = mr->rkey;
		type = NVMF_RDMA_SGL_KEYED;
	}
	slot->sqe.prp[0] = address;
	slot->sqe.prp[1] = length | key << 24 | type << 56;
	slot_send(queue, slot, 1, 0);
}

/* ---- Staging ---- */

static unsigned __int128 slot_units(const struct nvmf_rdma_slot *slot)
{
	return (unsigned __int128)((1U << slot->units) - 1) << slot->first_unit;
}

/* Copies between the caller's buffers and the slot's staging memory, which it returns. */
static char *slot_copy(const struct nvmf_rdma_queue *queue, const struct nvmf_rdma_slot *slot,
		       uint32_t length, bool outward)
{
	char *staged = (char *)queue->staging_mr->addr + slot->first_unit * NVMF_RDMA_STAGING_UNIT;
	const struct iovec *iov = slot->iov;

	for (char *at = staged; at < staged + length; at += iov++->iov_len)
		memcpy(outward ? at : iov->iov_base, outward ? iov->iov_base : at, iov->iov_len);
	return staged;
}

/* Sends the commands that wait for staging memory, in order, while there is enough in a row. */
static void send_staged(struct nvmf_rdma_queue *queue)
{
	struct nvmf_rdma_slot *slot;

	while ((slot = STAILQ_FIRST(&queue->starved))) {
		unsigned __int128 starts = queue->free_units;

		for (unsigned i = 1; i < slot->units; i++)
			starts &= starts >> 1;
		if (!starts)
			return;
		STAILQ_REMOVE_HEAD(&queue->starved, link);
		slot->first_unit = (uint64_t)starts
					   ? __builtin_ctzll((uint64_t)starts)
					   : 64 + __builtin_ctzll((uint64_t)(starts >> 64));
		queue->free_units &= ~slot_units(slot);

		bool sends = nvme_sqe_sends_data(&slot->sqe);
		uintptr_t staged =
			(uintptr_t)slot_copy(queue, slot, sends ? slot->length : 0, true);

		if (sends && slot->length <= queue->capsule_data) {
			slot->pieces[1] =
				(struct ibv_sge){ staged, slot->length, queue->staging_mr->lkey };
			slot_send_in_capsule(queue, slot, 2, slot->length);
		} else {
			slot_send_keyed(queue, slot, queue->staging_mr, staged, slot->length,
					sends);
		}
	}
}

/* ---- Submitting ---- */

/* Returns the registration that holds all of a buffer, or NULL. */
static inline struct ibv_mr *find_mr(struct nvmf_rdma_queue *queue, const void *start,
				     size_t length)
{
	return core_dma_cursor_seek(&queue->cursor, start, length)
		       ? (struct ibv_mr *)queue->cursor.key
		       : NULL;
}

/* Sends the command with its data where it is, if one descriptor can name that. */
static inline bool send_in_place(struct nvmf_rdma_queue *queue, struct nvmf_rdma_slot *slot,
				 const struct nvme_command *command)
{
	const struct iovec *iov = command->iov;
	bool sends = nvme_sqe_sends_data(&command->sqe);
	struct ibv_mr *mr;

	if (sends && command->length <= queue->capsule_data &&
	    command->iov_count < queue->max_pieces) {
		for (unsigned i = 0; i < command->iov_count; i++) {
			if (!(mr = find_mr(queue, iov[i].iov_base, iov[i].iov_len)))
				return false;
			slot->pieces[1 + i] = (struct ibv_sge){ (uintptr_t)iov[i].iov_base,
								iov[i].iov_len, mr->lkey };
		}
		slot_send_in_capsule(queue, slot, 1 + command->iov_count, command->length);
		return true;
	}
	for (unsigned i = 1; i < command->iov_count; i++) {
		if (iov[i].iov_base != (char *)iov[i - 1].iov_base + iov[i - 1].iov_len)
			return false;
	}
	if (CORE_UNLIKELY(!(mr = find_mr(queue, iov->iov_base, command->length))))
		return false;
	slot_send_keyed(queue, slot, mr, (uintptr_t)iov->iov_base, command->length, sends);
	return true;
}

int nvmf_rdma_submit(struct nvme_queue *base, const struct nvme_command *command)
{
	struct nvmf_rdma_queue *queue = nvmf_rdma_queue(base);
	struct nvmf_rdma_slot *slot = &queue->slots[nvme_cid_slot(command->sqe.cid)];

	slot->sqe = command->sqe;
	slot->sqe.flags = NVME_SQE_SGL;
	if (CORE_UNLIKELY(command->iov_count == 0)) {
		slot->sqe.sgl = (struct nvme_sgl){ .type = NVMF_RDMA_SGL_KEYED };
		slot_send(queue, slot, 1, 0);
		return 0;
	}
	if (CORE_LIKELY(send_in_place(queue, slot, command)))
		return 0;
	slot->state = NVMF_RDMA_STAGING;
	slot->iov = command->iov;
	slot->length = command->length;
	slot->units = (command->length + NVMF_RDMA_STAGING_UNIT - 1) / NVMF_RDMA_STAGING_UNIT;
	STAILQ_INSERT_TAIL(&queue->starved, slot, link);
	send_staged(queue);
	return 0;
}

bool nvmf_rdma_was_sent(struct nvme_queue *base, uint16_t cid)
{
	const struct nvmf_rdma_queue *queue = nvmf_rdma_queue(base);
	const struct nvmf_rdma_slot *slot = &queue->slots[nvme_cid_slot(cid)];

	return slot->state != NVMF_RDMA_STAGING && slot->send <= queue->posted;
}

/* ---- Completing ---- */

static inline void slot_end(struct nvmf_rdma_queue *queue, struct nvmf_rdma_slot *slot)
{
	struct nvme_cqe answer = slot->answer; /* the slot may be used again at once */

	if (CORE_UNLIKELY(slot->units)) {
		if (!nvme_sqe_sends_data(&slot->sqe) && nvme_cqe_code(&answer) == NVME_SC_SUCCESS)
			slot_copy(queue, slot, slot->length, false);
		queue->free_units |= slot_units(slot);
		slot->units = 0;
		send_staged(queue);
	}
	slot->state = NVMF_RDMA_FREE;
	nvme_queue_complete(&queue->base, &answer);
}

static void settle(struct nvmf_rdma_queue *queue)
{
	struct nvmf_rdma_slot *slot = STAILQ_FIRST(&queue->settling), *next;

	STAILQ_INIT(&queue->settling);
	for (; slot && !queue->base.failed; slot = next) {
		next = STAILQ_NEXT(slot, link);
		if (slot->awaits <= queue->done)
			slot_end(queue, slot);
		else
			STAILQ_INSERT_TAIL(&queue->settling, slot, link);
	}
}

static inline void take_answer(struct nvmf_rdma_queue *queue, const struct ibv_wc *completion)
{
	struct nvmf_rdma_receive *receive = &queue->receives[completion->wr_id];
	struct nvme_cqe answer = receive->cqe;
	unsigned index = nvme_cid_slot(answer.cid);
	struct ibv_recv_wr *refused;

	if (CORE_UNLIKELY(completion->opcode != IBV_WC_RECV ||
			  completion->byte_len != sizeof answer)) {
		nvme_queue_fail(&queue->base, "the target sent %u bytes that are no answer",
				completion->byte_len);
		return;
	}
	if (!receive->work.next &&
	    ibv_post_recv(queue->qp, &receive[1 - NVMF_RDMA_RECEIVE_GROUP].work, &refused)) {
		nvme_queue_fail(&queue->base, "the RDMA device refuses to receive");
		return;
	}

	struct nvmf_rdma_slot *slot = &queue->slots[index < queue->base.depth ? index : 0];

	if (CORE_UNLIKELY(slot->sqe.cid != answer.cid || slot->state != NVMF_RDMA_SENT ||
			  slot->send > queue->posted)) {
		nvme_queue_fail(&queue->base, "an answer to command %#x, which is not in flight",
				answer.cid);
		return;
	}
	if (completion->wc_flags & WINDOW_CLOSED) {
		if (CORE_UNLIKELY(!slot->window_open ||
				  completion->invalidated_rkey != slot->key)) {
			nvme_queue_fail(&queue->base,
					"the answer to command %#x closes another command's window",
					answer.cid);
			return;
		}
	} else if (slot->window_open) {
		work_add(queue, IBV_WR_LOCAL_INV)->invalidate_rkey = slot->key;
		slot_await_work(queue, slot);
	}
	slot->window_open = false;
	slot->answer = answer;
	if (CORE_LIKELY(slot->awaits <= queue->done)) {
		slot_end(queue, slot);
	} else {
		slot->state = NVMF_RDMA_SETTLING;
		STAILQ_INSERT_TAIL(&queue->settling, slot, link);
	}
}

static const char *explain(enum ibv_wc_status status)
{
	switch (status) {
	case IBV_WC_RETRY_EXC_ERR:
		return "nothing is acknowledged; check the network and the target";
	case IBV_WC_WR_FLUSH_ERR:
		return "it was closed, or the target reached for memory that it was not given";
	case IBV_WC_LOC_LEN_ERR:
		return "the target sent an answer that is too long";
	default:
		return ibv_wc_status_str(status);
	}
}

bool nvmf_rdma_poll(struct nvme_queue *base)
{
	struct nvmf_rdma_queue *queue = nvmf_rdma_queue(base);
	struct ibv_wc completions[POLL_BATCH];
	int count = ibv_poll_cq(queue->completions.cq, POLL_BATCH, completions);

	if (count == 0)
		return false;
	if (CORE_UNLIKELY(count < 0))
		nvme_queue_fail(base, "the RDMA device's completion queue has failed");
	for (int i = 0; i < count && !base->failed; i++) {
		const struct ibv_wc *completion = &completions[i];

		if (CORE_UNLIKELY(completion->status != IBV_WC_SUCCESS)) {
			nvme_queue_fail(base, "the RDMA connection broke: %s",
					explain(completion->status));
		} else if (CORE_LIKELY(completion->opcode & IBV_WC_RECV)) {
			take_answer(queue, completion);
		} else {
			queue->done = completion->wr_id;
			settle(queue);
		}
	}
	/* The driver does not know of invalidations, or of commands that staging has let go. */
	if (!base->failed)
		nvmf_rdma_commit(base);
	return true;
}

void nvmf_rdma_arm(struct nvme_queue *base)
{
	if (!nvmf_rdma_cq_arm(&nvmf_rdma_queue(base)->completions))
		nvme_queue_fail(base, "the RDMA device refuses to report completions");
}
