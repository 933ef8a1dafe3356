/* The PCIe transport's fast path: the two rings, and describing buffers as PRPs or SGLs. */
#include <errno.h>

#include "nvme/pcie.h"

#define PAGE_MASK (NVME_PCI_PAGE_SIZE - 1)
#define POLL_BATCH 128
#define SGL_DATA_BLOCK 0x00
#define SGL_LAST_SEGMENT 0x30
/* Drives walk PRPs faster than SGLs, until one descriptor can stand for many pages. */
#define SGL_THRESHOLD (32 * CORE_KIB)

static inline bool translate(struct nvme_pcie_queue *queue, const struct iovec *iov, uint64_t *iova)
{
	if (CORE_UNLIKELY(!core_dma_cursor_seek(&queue->cursor, iov->iov_base, iov->iov_len)))
		return false;
	*iova = nvme_pcie_iova(queue, iov->iov_base);
	return true;
}

/* Only the first PRP may start inside a page, and only the last may end inside one. */
static bool prps_can_describe(const struct nvme_command *command)
{
	uintptr_t joints = 0;

	for (const struct iovec *iov = command->iov + 1; iov < command->iov + command->iov_count;
	     iov++)
		joints |=
			((uintptr_t)iov[-1].iov_base + iov[-1].iov_len) | (uintptr_t)iov->iov_base;
	return !(joints & PAGE_MASK);
}

static int build_prps(struct nvme_pcie_queue *queue, const struct nvme_command *command,
		      struct nvme_sqe *sqe, uint64_t *list, uint64_t list_iova)
{
	unsigned count = 0;

	for (unsigned i = 0; i < command->iov_count; i++) {
		uint64_t iova, end;

		if (!translate(queue, &command->iov[i], &iova))
			return -EFAULT;
		end = iova + command->iov[i].iov_len;
		if (i == 0) {
			sqe->prp[0] = iova;
			iova = (iova | PAGE_MASK) + 1;
		}
		for (; iova < end; iova += NVME_PCI_PAGE_SIZE)
			list[count++] = iova;
	}
	sqe->prp[1] = count > 1 ? list_iova : count ? list[0] : 0;
	return 0;
}

static int build_sgl(struct nvme_pcie_queue *queue, const struct nvme_command *command,
		     struct nvme_sqe *sqe, struct nvme_sgl *list, uint64_t list_iova)
{
	struct nvme_sgl *next = command->iov_count == 1 ? &sqe->sgl : list;

	sqe->flags = NVME_SQE_SGL;
	sqe->sgl = (struct nvme_sgl){ .address = list_iova,
				      .length = command->iov_count * sizeof(*list),
				      .type = SGL_LAST_SEGMENT };
	for (unsigned i = 0; i < command->iov_count; i++) {
		uint64_t iova;

		if (!translate(queue, &command->iov[i], &iova))
			return -EFAULT;
		next[i] = (struct nvme_sgl){ .address = iova,
					     .length = command->iov[i].iov_len,
					     .type = SGL_DATA_BLOCK };
	}
	return 0;
}

static inline void advance_tail(struct nvme_pcie_queue *queue)
{
	queue->sq_tail = queue->sq_tail == queue->base.depth ? 0 : queue->sq_tail + 1;
}

__attribute__((noinline)) static int
submit_any(struct nvme_pcie_queue *queue, const struct nvme_command *command, struct nvme_sqe *sqe)
{
	size_t offset = nvme_cid_slot(sqe->cid) * NVME_PCI_LIST_SIZE;
	void *list = queue->lists + offset;
	bool prps = prps_can_describe(command);
	bool sgl = queue->sgl && command->iov_count <= NVME_PCI_LIST_SIZE / sizeof(struct nvme_sgl);
	int rc;

	/* Past the limits, the list would run into the next command's. */
	if (command->length > NVME_PCI_MAX_TRANSFER || (!prps && !sgl))
		return -EFAULT;
	if (sgl && (!prps || command->length >= command->iov_count * SGL_THRESHOLD))
		rc = build_sgl(queue, command, sqe, list, queue->lists_iova + offset);
	else
		rc = build_prps(queue, command, sqe, list, queue->lists_iova + offset);
	if (rc == 0)
		advance_tail(queue);
	return rc;
}

/* The ring is one longer than the depth and is fetched in order, so its tail is always free. */
int nvme_pcie_submit(struct nvme_queue *base, const struct nvme_command *command)
{
	struct nvme_pcie_queue *queue = nvme_pcie_queue(base);
	struct nvme_sqe *sqe = &queue->sq[queue->sq_tail];

	*sqe = command->sqe;
	if (CORE_LIKELY(command->iov_count == 1)) {
		const void *buffer = command->iov->iov_base;
		size_t end = ((uintptr_t)buffer & PAGE_MASK) + command->length;

		if (end > 2 * NVME_PCI_PAGE_SIZE ||
		    !core_dma_cursor_holds(&queue->cursor, buffer, command->length))
			return submit_any(queue, command, sqe);
		sqe->prp[0] = nvme_pcie_iova(queue, buffer);
		if (end > NVME_PCI_PAGE_SIZE)
			sqe->prp[1] = (sqe->prp[0] | PAGE_MASK) + 1;
	} else if (command->iov_count > 1) {
		return submit_any(queue, command, sqe);
	}
	advance_tail(queue);
	return 0;
}

void nvme_pcie_commit(struct nvme_queue *base)
{
	struct nvme_pcie_queue *queue = nvme_pcie_queue(base);

	/* Some drives report an error if a doorbell is given the value that it already has. */
	if (queue->sq_shown != queue->sq_tail)
		nvme_mmio_write(queue->sq_doorbell, queue->sq_shown = queue->sq_tail);
}

static inline bool is_posted(const struct nvme_cqe *cqe, unsigned phase)
{
	return !((__atomic_load_n(&cqe->status, __ATOMIC_ACQUIRE) ^ phase) & 1);
}

/* The entry at the head is posted. Not inline, so that a poll which finds none costs little. */
__attribute__((noinline)) static void complete_batch(struct nvme_pcie_queue *queue)
{
	const struct nvme_cqe *cqe = &queue->cq[queue->cq_head];
	const struct nvme_cqe *last = &queue->cq[queue->base.depth];
	unsigned phase = queue->phase, left = POLL_BATCH;

	do {
		/* The rest of the entry, and the data, must be read after the phase. */
		rte_io_rmb();
		nvme_queue_complete(&queue->base, cqe);
		if (CORE_UNLIKELY(cqe++ == last)) {
			cqe = queue->cq;
			phase ^= 1;
		}
	} while (--left > 0 && !queue->base.failed && is_posted(cqe, phase));
	queue->cq_head = cqe - queue->cq;
	queue->phase = phase;
	/* Before the commit of whatever was just submitted, so the ring never looks full. */
	nvme_mmio_write(queue->cq_doorbell, queue->cq_head);
}

bool nvme_pcie_poll(struct nvme_queue *base)
{
	struct nvme_pcie_queue *queue = nvme_pcie_queue(base);

	if (base->failed || !is_posted(&queue->cq[queue->cq_head], queue->phase))
		return false;
	complete_batch(queue);
	return true;
}

/*
 * The mask bit costs one posted write, where asking VFIO would cost a system call that blocks. An
 * interrupt that falls due while it is set stays pending, so none is lost.
 */
void nvme_pcie_arm(struct nvme_queue *base)
{
	struct nvme_pcie_queue *queue = nvme_pcie_queue(base);

	if (queue->vector_control)
		nvme_mmio_write(queue->vector_control, queue->vector_bits);
}

void nvme_pcie_disarm(struct nvme_queue *base)
{
	struct nvme_pcie_queue *queue = nvme_pcie_queue(base);

	if (queue->vector_control)
		nvme_mmio_write(queue->vector_control, queue->vector_bits | 1);
}
