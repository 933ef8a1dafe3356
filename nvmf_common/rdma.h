/* NVMe over RDMA as it is on the wire, and what either end asks of a device. */
#pragma once

#include <rdma/rdma_cma.h>

#include "nvme/transport.h"

#define NVMF_RDMA_SGL_IN_CAPSULE 0x01
#define NVMF_RDMA_SGL_KEYED 0x40
#define NVMF_RDMA_SGL_KEYED_INVALIDATE 0x4f /* the answer is to invalidate the key */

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
/* -1 if it has none. */
int nvmf_rdma_numa_node(const struct ibv_device *device);
