/*
 * NVMe over RDMA. The device moves data straight between the host and the buffers that the bdev
 * uses. Each connection has its own protection domain, so a host can reach no other's.
 */
#pragma once

#include "nvmf_common/rdma.h"
#include "nvmf_target/transport.h"

/* Until a host is admitted only this many requests receive, and only their capsules are pinned. The
 * smallest queue has as many. */
#define RDMA_STRANGER_REQUESTS 4

/* Its work requests are filled in once, and only what differs is set for each command. */
struct rdma_request {
	struct nvmf_request base;
	bool fetching;

	struct ibv_recv_wr receive;
	struct ibv_sge capsule[2]; /* the command, and its data */
	struct ibv_send_wr transfer;
	struct ibv_sge buffer;
	struct ibv_send_wr send;
	struct ibv_sge completion;
};

struct rdma_qpair {
	struct nvmf_qpair base;
	struct ibv_qp *qp;
	struct nvmf_rdma_cq completions;
	bool can_invalidate;
	unsigned send_flags; /* of a response */

	/* Owned by the reactor. */
	struct ibv_send_wr *batch, *batch_last; /* which `commit` posts */
	struct nvmf_requests posted;		/* or in the batch; the device ends them in order */
	uint64_t queued, done;			/* counts of such requests, which number them */
	struct core_task commit;
	struct core_timer timer;
	uint64_t overdue; /* the request that must be done when the timer expires */

	/* Owned by the thread. */
	struct rdma_cm_id *id;
	struct rdma_event_channel *events;
	struct ibv_pd *pd;
	struct ibv_mr *request_mr, *stranger_mr, *data_mr;
	unsigned entries;   /* of the host's submission queue */
	uint8_t most_reads; /* that the host serves at once */
	bool is_admin;
	bool accepted, told; /* of its end */
};

static inline struct rdma_qpair *rdma_qpair_of(struct nvmf_qpair *qpair)
{
	return CORE_CONTAINER_OF(qpair, struct rdma_qpair, base);
}

static inline struct rdma_request *rdma_request_of(struct nvmf_request *request)
{
	return CORE_CONTAINER_OF(request, struct rdma_request, base);
}

/* ---- rdma_qpair.c: the transport's calls on the queue pair's thread ---- */

int nvmf_target_rdma_open(struct nvmf_qpair *qpair);
int nvmf_target_rdma_admit(struct nvmf_qpair *qpair);
int nvmf_target_rdma_event(struct nvmf_qpair *qpair);
void nvmf_target_rdma_tell_host(struct nvmf_qpair *qpair);
void nvmf_target_rdma_close(struct nvmf_qpair *qpair);
void nvmf_target_rdma_reject(struct rdma_cm_id *id, enum nvmf_rdma_rejection rejection);

/* ---- rdma_io.c ---- */

/* On the thread, once there is a `stranger_mr`: gets ready for the first commands. */
int nvmf_target_rdma_prepare(struct rdma_qpair *qpair);
/* On the reactor, once there is a `data_mr`: lets all requests receive, and use every buffer. */
void nvmf_target_rdma_widen(void *qpair);

/* The transport's calls of the same names. */
void nvmf_target_rdma_fetch(struct nvmf_request *request);
void nvmf_target_rdma_respond(struct nvmf_request *request);
void nvmf_target_rdma_disconnect(struct nvmf_qpair *qpair);
