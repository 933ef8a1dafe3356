/* What a queue holds on the device: its queue pair, completion queue, buffers and windows. */
#include <errno.h>
#include <string.h>

#include "nvmf_initiator/rdma.h"

#define SGLS_OFFSET (1U << 20) /* in Identify: a descriptor may point into the capsule */

static int create_queue_pair(struct nvmf_rdma_queue *queue)
{
	struct nvmf_rdma_link *link = nvmf_rdma_link(queue->base.link);
	unsigned sends = queue->base.depth * NVMF_RDMA_COMMAND_WORK + NVMF_RDMA_SEND_LAG;

	queue->max_pieces = CORE_MIN(link->device.max_sge, 1 + NVMF_RDMA_CAPSULE_SEGMENTS);
	if (nvmf_rdma_cq_create(&queue->completions, queue->id->verbs, sends + queue->receive_count,
				queue->base.id) < 0)
		return nvmf_rdma_fail(link, "make a completion queue");

	/* No device says how much it can send inline, but for refusing. */
	static const uint32_t inline_sizes[] = { sizeof(struct nvme_sqe) + 512,
						 sizeof(struct nvme_sqe), 0 };

	for (size_t i = 0; i < CORE_ARRAY_SIZE(inline_sizes); i++) {
		struct ibv_qp_init_attr attributes = {
			.send_cq = queue->completions.cq,
			.recv_cq = queue->completions.cq,
			.cap = { .max_send_wr = sends,
				 .max_recv_wr = queue->receive_count,
				 .max_send_sge = queue->max_pieces,
				 .max_recv_sge = 1,
				 .max_inline_data = inline_sizes[i] },
			.qp_type = IBV_QPT_RC,
		};

		if (rdma_create_qp(queue->id, link->pd, &attributes) == 0) {
			queue->qp = queue->id->qp;
			queue->max_inline = inline_sizes[i];
			return 0;
		}
	}
	return nvmf_rdma_fail(link, "make a queue pair");
}

static int create_memory(struct nvmf_rdma_queue *queue)
{
	struct nvmf_rdma_link *link = nvmf_rdma_link(queue->base.link);
	unsigned units = queue->base.id ? NVMF_RDMA_STAGING_UNITS
					: NVME_EXECUTE_MAX / NVMF_RDMA_STAGING_UNIT;
	size_t depth = queue->base.depth, staging = units * NVMF_RDMA_STAGING_UNIT;
	size_t control =
		depth * sizeof *queue->slots + queue->receive_count * sizeof *queue->receives;
	int exposure = link->windows ? IBV_ACCESS_MW_BIND
				     : IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
	int rc = core_dma_alloc(staging + control + 2 * depth * sizeof *queue->batch,
				link->fabric.base.numa_node, &queue->memory);

	if (rc < 0)
		return rc;
	queue->slots = (struct nvmf_rdma_slot *)((char *)queue->memory->addr + staging);
	queue->receives = (struct nvmf_rdma_receive *)(queue->slots + depth);
	queue->batch = (struct ibv_send_wr *)(queue->receives + queue->receive_count);
	queue->free_units = ~(unsigned __int128)0 >> (NVMF_RDMA_STAGING_UNITS - units);
	for (size_t i = 1; i < 2 * depth; i++)
		queue->batch[i - 1].next = &queue->batch[i];
	return nvmf_rdma_register(link, queue->memory->addr, staging, exposure, &queue->staging_mr)
		       ?: nvmf_rdma_register(link, queue->slots, control, 0, &queue->control_mr);
}

static int create_slots(struct nvmf_rdma_queue *queue)
{
	struct nvmf_rdma_link *link = nvmf_rdma_link(queue->base.link);

	for (unsigned i = 0; i < queue->base.depth; i++) {
		struct nvmf_rdma_slot *slot = &queue->slots[i];

		slot->pieces[0] = (struct ibv_sge){ (uintptr_t)&slot->sqe, sizeof slot->sqe,
						    queue->control_mr->lkey };
		if (!link->windows)
			continue;
		if (!(slot->window = ibv_alloc_mw(link->pd, IBV_MW_TYPE_2)))
			return nvmf_rdma_fail(link, "make a memory window");
		slot->key = slot->window->rkey;
	}
	return 0;
}

/* Each group is a chain, which is posted again when its last receive has been used. */
static int post_receives(struct nvmf_rdma_queue *queue)
{
	for (unsigned i = queue->receive_count; i-- > 0;) {
		struct nvmf_rdma_receive *receive = &queue->receives[i];
		struct ibv_recv_wr *refused;

		receive->piece = (struct ibv_sge){ (uintptr_t)&receive->cqe, sizeof receive->cqe,
						   queue->control_mr->lkey };
		receive->work = (struct ibv_recv_wr){
			.wr_id = i,
			.next = (i + 1) % NVMF_RDMA_RECEIVE_GROUP ? &receive[1].work : NULL,
			.sg_list = &receive->piece,
			.num_sge = 1,
		};
		if (i % NVMF_RDMA_RECEIVE_GROUP == 0 &&
		    (errno = ibv_post_recv(queue->qp, &receive->work, &refused)))
			return nvmf_rdma_fail(nvmf_rdma_link(queue->base.link), "post a receive");
	}
	return 0;
}

int nvmf_rdma_queue_equip(struct nvmf_rdma_queue *queue)
{
	struct nvme_link *link = queue->base.link;
	int rc;

	/* A group less one may be used and not yet posted again; a queue's entries must remain. */
	queue->receive_count =
		core_align_up(queue->base.depth + NVMF_RDMA_RECEIVE_GROUP, NVMF_RDMA_RECEIVE_GROUP);
	queue->queued = queue->posted = queue->signalled = queue->done = NVMF_RDMA_SEND_LAG;
	core_dma_cursor_init(&queue->cursor, nvmf_rdma_link(link)->registered);
	STAILQ_INIT(&queue->settling);
	STAILQ_INIT(&queue->starved);
	if ((rc = create_queue_pair(queue)) < 0 || (rc = create_memory(queue)) < 0 ||
	    (rc = create_slots(queue)) < 0 || (rc = post_receives(queue)) < 0)
		return rc;
	if (queue->base.id && queue->max_pieces > 1 && link->id.sgls & SGLS_OFFSET)
		queue->capsule_data = nvmf_capsule_data_size(link);
	queue->base.fd = queue->completions.channel->fd;
	return 0;
}

void nvmf_rdma_queue_release(struct nvme_queue *base)
{
	struct nvmf_rdma_queue *queue = nvmf_rdma_queue(base);

	/* First stop the device: from here on the target reaches nothing, and no window opens. */
	if (queue->qp) {
		ibv_modify_qp(queue->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR },
			      IBV_QP_STATE);
		rdma_disconnect(queue->id);
	}
	/* An open window would keep both the queue pair and its region from being destroyed. */
	for (unsigned i = 0; queue->slots && i < base->depth && queue->slots[i].window; i++)
		ibv_dealloc_mw(queue->slots[i].window);
	if (queue->qp)
		rdma_destroy_qp(queue->id);
	nvmf_rdma_cq_destroy(&queue->completions);
	if (queue->staging_mr)
		ibv_dereg_mr(queue->staging_mr);
	if (queue->control_mr)
		ibv_dereg_mr(queue->control_mr);
	if (queue->id)
		rdma_destroy_id(queue->id);
	core_dma_put(queue->memory);
	base->fd = -1;
	*queue = (struct nvmf_rdma_queue){ .base = *base };
}
