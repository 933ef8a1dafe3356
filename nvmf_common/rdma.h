/* NVMe over RDMA as it is on the wire, and what either end asks of a device. */
#pragma once

#include <rdma/rdma_cma.h>

#include "nvme/transport.h"

#define NVMF_RDMA_SGL_IN_CAPSULE 0x01
#define NVMF_RDMA_SGL_KEYED 0x40
#define NVMF_RDMA_SGL_KEYED_INVALIDATE 0x4f /* the answer is to invalidate the key */

enum nvmf_rdma_rejection {
	NVMF_RDMA_INVALID_LENGTH = 1,
	NVMF_RDMA_INVALID_FORMAT,
	NVMF_RDMA_INVALID_QUEUE_ID,
	NVMF_RDMA_INVALID_SEND_SIZE,
	NVMF_RDMA_INVALID_RECEIVE_SIZE,
	NVMF_RDMA_NO_RESOURCES,
	NVMF_RDMA_INVALID_INCOMING_READS,
	NVMF_RDMA_INVALID_OUTGOING_READS,
	NVMF_RDMA_INVALID_CNTLID,
};

/* The private data of a connection request. An acceptance or a rejection starts like it. */
struct nvmf_rdma_greeting {
	uint16_t format;
	union {
		uint16_t queue_id;
		uint16_t accepted_entries; /* of the controller's receive queue */
		uint16_t rejection;
	};
	uint16_t receive_entries;
	uint16_t send_entries; /* less one */
	uint16_t cntlid;
	uint8_t reserved[22];
};

_Static_assert(sizeof(struct nvmf_rdma_greeting) == 32, "a wire format");

/* Fails with the errno of a verb that could not `what`, naming the memlock limit if it may be why.
 */
int nvmf_rdma_explain(const char *name, const char *what);
/* Opens a channel for the connection manager's events, from which reads do not block. */
int nvmf_rdma_open_events(const char *name, struct rdma_event_channel **events);
/* -1 if it has none. */
int nvmf_rdma_numa_node(const struct ibv_device *device);

/* A completion queue, and the channel whose descriptor fires for it once it is armed. */
struct nvmf_rdma_cq {
	struct ibv_cq *cq;
	struct ibv_comp_channel *channel;
	unsigned events_taken;
};

/* Fails with errno. `turn` spreads the interrupts of many. Destroy it even after a failure. */
int nvmf_rdma_cq_create(struct nvmf_rdma_cq *cq, struct ibv_context *device, unsigned entries,
			unsigned turn);
void nvmf_rdma_cq_destroy(struct nvmf_rdma_cq *cq);
/* Returns whether the device will report the next completion. */
bool nvmf_rdma_cq_arm(struct nvmf_rdma_cq *cq);
