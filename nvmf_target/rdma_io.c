/* The path of a command over RDMA, on its queue pair's reactor. */
#include <errno.h>
#include <string.h>

#include "nvmf_target/rdma.h"

#define POLL_BATCH 64

static inline bool is_closed(const struct rdma_qpair *qpair)
{
	return CORE_UNLIKELY(qpair->base.state == NVMF_QPAIR_CLOSED);
}

/* ---- To the host ---- */

static void start_timer(struct rdma_qpair *qpair)
{
	qpair->overdue = qpair->queued;
	core_timer_start(&qpair->timer, core_now() + qpair->base.limits.host_timeout_ns);
}

/* The device would go on for ever offering a response to a host that posts no receive. */
static void check_progress(struct core_timer *timer)
{
	struct rdma_qpair *qpair = CORE_CONTAINER_OF(timer, struct rdma_qpair, timer);

	if (qpair->done < qpair->overdue)
		nvmf_qpair_fail(&qpair->base, "it takes no responses, or gives no data");
	else if (qpair->done < qpair->queued)
		start_timer(qpair);
}

/* The last work request of a batch is signalled, and its completion stands for all before it. */
static void commit(struct core_task *task)
{
	struct rdma_qpair *qpair = CORE_CONTAINER_OF(task, struct rdma_qpair, commit);
	struct ibv_send_wr *refused;

	qpair->batch_last->send_flags |= IBV_SEND_SIGNALED;
	qpair->batch_last->wr_id = qpair->queued;
	qpair->batch_last->next = NULL;
	qpair->batch_last = NULL;

	int cause = ibv_post_send(qpair->qp, qpair->batch, &refused);

	if (CORE_UNLIKELY(cause))
		return nvmf_qpair_fail(&qpair->base, "the RDMA device refuses to send: %s",
				       strerrordesc_np(cause));
	if (CORE_UNLIKELY(!qpair->timer.running))
		start_timer(qpair);
	core_poller_wake(&qpair->base.poller);
}

static inline void add_work(struct rdma_qpair *qpair, struct ibv_send_wr *work)
{
	if (qpair->batch_last) {
		qpair->batch_last->next = work;
	} else {
		qpair->batch = work;
		core_task_defer(&qpair->commit);
	}
	qpair->batch_last = work;
}

static inline void add_transfer(struct rdma_qpair *qpair, struct rdma_request *request,
				enum ibv_wr_opcode opcode, unsigned flags)
{
	request->buffer.addr = (uintptr_t)request->base.data;
	request->buffer.length = request->base.length;
	request->transfer.opcode = opcode;
	request->transfer.send_flags = flags;
	add_work(qpair, &request->transfer);
}

static inline void await_device(struct rdma_qpair *qpair, struct rdma_request *request,
				bool fetching)
{
	request->fetching = fetching;
	qpair->queued++;
	STAILQ_INSERT_TAIL(&qpair->posted, &request->base, link);
}

/* Each read is signalled, so that its write need not wait for the rest of the batch. */
void nvmf_target_rdma_fetch(struct nvmf_request *base)
{
	struct rdma_qpair *qpair = rdma_qpair_of(base->qpair);
	struct rdma_request *request = rdma_request_of(base);

	add_transfer(qpair, request, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED);
	await_device(qpair, request, true);
	request->transfer.wr_id = qpair->queued;
}

void nvmf_target_rdma_respond(struct nvmf_request *base)
{
	struct rdma_qpair *qpair = rdma_qpair_of(base->qpair);
	struct rdma_request *request = rdma_request_of(base);

	if (base->replies_with_data && base->length)
		add_transfer(qpair, request, IBV_WR_RDMA_WRITE, 0);
	request->send.send_flags = qpair->send_flags;
	add_work(qpair, &request->send);
	await_device(qpair, request, false);
}

/* The thread tells the host, since that call may sleep. */
void nvmf_target_rdma_disconnect(struct nvmf_qpair *base)
{
	core_task_cancel(&rdma_qpair_of(base)->commit);
	core_timer_stop(&rdma_qpair_of(base)->timer);
}

/* ---- From the host ---- */

/* Returns a status. Bytes past those that came with this command are an earlier command's. */
static inline uint16_t read_sgl(const struct rdma_qpair *qpair, struct rdma_request *request,
				uint32_t received)
{
	struct nvmf_request *base = &request->base;
	const struct nvme_sgl *sgl = &base->sqe.sgl;

	base->in_capsule = false;
	base->length = 0;
	request->send.opcode = IBV_WR_SEND;
	if (sgl->type == NVMF_RDMA_SGL_KEYED_INVALIDATE || sgl->type == NVMF_RDMA_SGL_KEYED) {
		uint32_t key = base->sqe.prp[1] >> 24;

		base->length = sgl->length & 0xffffff;
		request->transfer.wr.rdma.remote_addr = sgl->address;
		request->transfer.wr.rdma.rkey = request->send.invalidate_rkey = key;
		if (sgl->type == NVMF_RDMA_SGL_KEYED_INVALIDATE && qpair->can_invalidate)
			request->send.opcode = IBV_WR_SEND_WITH_INV;
		return 0;
	}
	if (sgl->length == 0)
		return 0;
	if (sgl->type != NVMF_RDMA_SGL_IN_CAPSULE || !nvme_sqe_sends_data(&base->sqe))
		return NVMF_INVALID(NVME_SC_SGL_INVALID_TYPE);
	if (sgl->address > received)
		return NVMF_INVALID(NVME_SC_SGL_INVALID_OFFSET);
	if (sgl->length > received - sgl->address)
		return NVMF_INVALID(NVME_SC_SGL_INVALID_DATA);
	if (CORE_UNLIKELY(sgl->address))
		memmove(base->capsule, base->capsule + sgl->address, sgl->length);
	base->length = sgl->length;
	base->in_capsule = true;
	return 0;
}

static inline void take_command(struct rdma_qpair *qpair, const struct ibv_wc *completion)
{
	struct rdma_request *request = (struct rdma_request *)completion->wr_id;
	size_t size = completion->byte_len;

	/* A write with immediate data uses up a receive, and fills none of it. */
	if (CORE_UNLIKELY(completion->opcode != IBV_WC_RECV || size < sizeof(struct nvme_sqe)))
		return nvmf_qpair_fail(&qpair->base, "it sent %zu bytes that are no command", size);
	nvmf_request_start(&request->base,
			   read_sgl(qpair, request, size - sizeof(struct nvme_sqe)));
}

/* Hands back the requests up to the one numbered `last`, and lets them receive again. */
static void take_done(struct rdma_qpair *qpair, uint64_t last)
{
	struct ibv_recv_wr *receives = NULL, *refused;

	while (qpair->done < last) {
		struct rdma_request *request = rdma_request_of(STAILQ_FIRST(&qpair->posted));

		STAILQ_REMOVE_HEAD(&qpair->posted, link);
		qpair->done++;
		if (request->fetching) {
			nvmf_request_fetched(&request->base, 0);
		} else {
			nvmf_request_release(&request->base);
			request->receive.next = receives;
			receives = &request->receive;
		}
		if (is_closed(qpair))
			return;
	}
	if (receives && CORE_UNLIKELY(ibv_post_recv(qpair->qp, receives, &refused)))
		nvmf_qpair_fail(&qpair->base, "the RDMA device refuses to receive");
}

static const char *explain(enum ibv_wc_status status)
{
	switch (status) {
	case IBV_WC_RETRY_EXC_ERR:
		return "it acknowledges nothing; check the network and the host";
	case IBV_WC_LOC_LEN_ERR:
		return "it sent a capsule that is too long";
	case IBV_WC_REM_ACCESS_ERR:
		return "it named memory that it does not let the target reach";
	default:
		return ibv_wc_status_str(status);
	}
}

static bool poll_completions(struct core_poller *poller)
{
	struct rdma_qpair *qpair = CORE_CONTAINER_OF(poller, struct rdma_qpair, base.poller);
	struct ibv_wc completions[POLL_BATCH];
	int count = ibv_poll_cq(qpair->completions.cq, POLL_BATCH, completions);

	if (count == 0)
		return false;
	core_now_refresh(); /* after a stall, these may be the commands of a host that has gone */
	if (CORE_UNLIKELY(count < 0))
		nvmf_qpair_fail(&qpair->base, "the RDMA device's completion queue has failed");
	for (int i = 0; i < count && !is_closed(qpair); i++) {
		const struct ibv_wc *completion = &completions[i];

		if (CORE_UNLIKELY(completion->status == IBV_WC_WR_FLUSH_ERR))
			nvmf_qpair_hang_up(&qpair->base);
		else if (CORE_UNLIKELY(completion->status != IBV_WC_SUCCESS))
			nvmf_qpair_fail(&qpair->base, "%s", explain(completion->status));
		else if (CORE_LIKELY(completion->opcode & IBV_WC_RECV))
			take_command(qpair, completion);
		else
			take_done(qpair, completion->wr_id);
	}
	core_patience_renew(&qpair->base.patience, qpair->base.in_flight);
	return true;
}

static void arm(struct core_poller *poller)
{
	struct rdma_qpair *qpair = CORE_CONTAINER_OF(poller, struct rdma_qpair, base.poller);

	/* It fails only for a device that is gone, of which the thread hears. */
	nvmf_rdma_cq_arm(&qpair->completions);
}

/* ---- Before the first command ---- */

static void prepare_request(const struct rdma_qpair *qpair, struct rdma_request *request,
			    uint32_t data_key)
{
	struct nvmf_request *base = &request->base;
	uint32_t own_key = qpair->request_mr->lkey;

	request->capsule[0] = (struct ibv_sge){ (uintptr_t)&base->sqe, sizeof base->sqe, own_key };
	request->capsule[1] = (struct ibv_sge){ (uintptr_t)base->capsule,
						qpair->base.limits.capsule_data, data_key };
	request->receive = (struct ibv_recv_wr){ .wr_id = (uintptr_t)request,
						 .sg_list = request->capsule,
						 .num_sge = 2 };
	request->buffer.lkey = data_key;
	request->transfer = (struct ibv_send_wr){ .sg_list = &request->buffer, .num_sge = 1 };
	request->completion = (struct ibv_sge){ (uintptr_t)&base->cqe, sizeof base->cqe, own_key };
	request->send = (struct ibv_send_wr){ .sg_list = &request->completion, .num_sge = 1 };
}

/* Puts the requests from `first` to before `end` into service. Returns 0 or an errno. */
static int start_requests(struct rdma_qpair *qpair, unsigned first, unsigned end, uint32_t data_key)
{
	struct ibv_recv_wr *receives = NULL, *refused;

	for (unsigned i = first; i < end; i++) {
		struct rdma_request *request = rdma_request_of(nvmf_qpair_request(&qpair->base, i));

		prepare_request(qpair, request, data_key);
		request->receive.next = receives;
		receives = &request->receive;
	}
	return receives ? ibv_post_recv(qpair->qp, receives, &refused) : 0;
}

int nvmf_target_rdma_prepare(struct rdma_qpair *qpair)
{
	struct nvmf_qpair *base = &qpair->base;

	base->poller = (struct core_poller){ .poll = poll_completions,
					     .arm = arm,
					     .fd = qpair->completions.channel->fd };
	qpair->commit.run = commit;
	qpair->timer.expire = check_progress;
	STAILQ_INIT(&qpair->posted);
	if ((errno = start_requests(qpair, 0, RDMA_STRANGER_REQUESTS, qpair->stranger_mr->lkey)))
		return nvmf_rdma_explain(base->port->name, "post a receive");
	return 0;
}

void nvmf_target_rdma_widen(void *arg)
{
	struct rdma_qpair *qpair = arg;
	uint32_t key = qpair->data_mr->lkey;

	for (unsigned i = 0; i < RDMA_STRANGER_REQUESTS; i++)
		rdma_request_of(nvmf_qpair_request(&qpair->base, i))->buffer.lkey = key;
	if (start_requests(qpair, RDMA_STRANGER_REQUESTS, qpair->base.request_count, key))
		nvmf_qpair_fail(&qpair->base, "the RDMA device refuses to receive");
}
