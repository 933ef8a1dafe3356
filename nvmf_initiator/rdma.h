/*
 * NVMe over RDMA. A command names its data with one descriptor, which every target takes:
 *
 *   a small write     travels in the capsule, gathered by the device from where it is;
 *   one run of memory gets a window that is open to this queue alone, until the command ends;
 *   anything else     is copied through the queue's *staging* memory.
 *
 * Callers' memory has no remote key of its own. A device without windows therefore stages it all.
 */
#pragma once

#include "nvmf_common/rdma.h"
#include "nvmf_initiator/fabrics.h"

#define NVMF_RDMA_STAGING_UNIT (16 * CORE_KIB)
#define NVMF_RDMA_STAGING_UNITS 128 /* so that one integer maps them */
#define NVMF_RDMA_MAX_TRANSFER (16 * NVMF_RDMA_STAGING_UNIT)
#define NVMF_RDMA_CAPSULE_SEGMENTS 4
/* Receives are posted this many at a time. */
#define NVMF_RDMA_RECEIVE_GROUP 16
/* A command ends only once the send queue has been reclaimed to within this many entries of it. */
#define NVMF_RDMA_SEND_LAG 64
/* Entries of the send queue for one command at most: bind, send and invalidate. */
#define NVMF_RDMA_COMMAND_WORK 3

/* ---- Memory ---- */

struct nvmf_rdma_link {
	struct nvmf_link fabric;
	struct core_dma_domain *registered; /* a region's key is its struct ibv_mr */

	/* Owned by the controller's thread. */
	struct rdma_event_channel *events;
	struct ibv_device_attr device;

	/* Under `lock`. The controller's thread, which alone writes these two, reads without. */
	pthread_mutex_t lock;
	struct ibv_pd *pd; /* outlasts connections, so that memory is not registered each time */
	bool windows;
	/* Under `lock`. */
	struct ibv_context **devices; /* a reference, or librdmacm might close the device of `pd` */
	LIST_HEAD(, nvmf_rdma_mapping) mappings;
};

static inline struct nvmf_rdma_link *nvmf_rdma_link(const struct nvme_link *link)
{
	return CORE_CONTAINER_OF(link, struct nvmf_rdma_link, fabric.base);
}

/* ---- Queues ---- */

enum nvmf_rdma_slot_state {
	NVMF_RDMA_FREE,
	NVMF_RDMA_STAGING, /* waits for staging memory */
	NVMF_RDMA_SENT,	   /* or is in the batch */
	NVMF_RDMA_SETTLING /* answered, but the device is not done with it */
};

struct nvmf_rdma_slot {
	_Alignas(CORE_CACHE_LINE) struct nvme_sqe sqe;

	uint64_t send;	 /* the number of its send, among the queue's work requests */
	uint64_t awaits; /* it may end once the work request of this number is done */
	struct ibv_mw *window;
	uint32_t key; /* the window's latest */
	uint8_t state;
	bool window_open;
	uint8_t first_unit, units; /* of staging memory */
	struct nvme_cqe answer;
	struct ibv_sge pieces[1 + NVMF_RDMA_CAPSULE_SEGMENTS]; /* of the capsule: `sqe` is first */

	/* Only while staged or settling. */
	STAILQ_ENTRY(nvmf_rdma_slot) link;
	const struct iovec *iov;
	uint32_t length;
};

STAILQ_HEAD(nvmf_rdma_slots, nvmf_rdma_slot);

struct nvmf_rdma_receive {
	struct nvme_cqe cqe;
	struct ibv_sge piece;
	struct ibv_recv_wr work;
};

struct nvmf_rdma_queue {
	struct nvme_queue base;
	struct ibv_qp *qp;
	struct nvmf_rdma_cq completions;
	struct nvmf_rdma_slot *slots;
	struct nvmf_rdma_receive *receives;
	struct ibv_send_wr *batch; /* chained in order; two for each slot */

	/* Work requests are numbered as they are queued. These are the last of each kind. */
	uint64_t queued, posted, signalled, done;
	bool must_signal; /* a command waits for this batch to be done */

	struct core_dma_cursor cursor;
	unsigned max_pieces;
	uint32_t max_inline;
	uint32_t capsule_data;
	struct nvmf_rdma_slots settling;
	struct nvmf_rdma_slots starved;
	unsigned __int128 free_units;
	struct ibv_mr *staging_mr;

	/* Cold. */
	unsigned receive_count;
	struct rdma_cm_id *id;
	struct ibv_mr *control_mr;
	struct core_dma_region *memory; /* staging, slots, receives, batch */
};

static inline struct nvmf_rdma_queue *nvmf_rdma_queue(const struct nvme_queue *queue)
{
	return CORE_CONTAINER_OF(queue, struct nvmf_rdma_queue, base);
}

extern const struct nvme_transport nvmf_rdma_transport;

/* ---- rdma_memory.c: for control threads ---- */

int nvmf_rdma_memory_create(struct nvme_link *link);
void nvmf_rdma_memory_destroy(struct nvmf_rdma_link *link);
/* With no queue open: makes `device` the link's, and registers with it whatever is not yet. */
int nvmf_rdma_use_device(struct nvmf_rdma_link *link, struct ibv_context *device);
/* Fails with a message that names the memlock limit, where that is the likely cause. */
int nvmf_rdma_register(struct nvmf_rdma_link *link, void *address, size_t size, int access,
		       struct ibv_mr **mr);
/* Explains the errno of a verb that failed to `what`. */
int nvmf_rdma_fail(const struct nvmf_rdma_link *link, const char *what);
int nvmf_rdma_map(struct nvme_link *link, struct core_dma_region *region);
void nvmf_rdma_unmap(struct nvme_link *link, struct core_dma_region *region);

/* ---- rdma_queue.c: on the controller's thread ---- */

/* Gives a queue whose `id` has a route all that it needs to connect. Release it even on failure. */
int nvmf_rdma_queue_equip(struct nvmf_rdma_queue *queue);
/* Leaves the queue as it was before it had an `id`. */
void nvmf_rdma_queue_release(struct nvme_queue *queue);

/* ---- rdma_io.c: the transport's calls of the same names ---- */

int nvmf_rdma_submit(struct nvme_queue *queue, const struct nvme_command *command);
void nvmf_rdma_commit(struct nvme_queue *queue);
bool nvmf_rdma_poll(struct nvme_queue *queue);
void nvmf_rdma_arm(struct nvme_queue *queue);
bool nvmf_rdma_was_sent(struct nvme_queue *queue, uint16_t cid);
