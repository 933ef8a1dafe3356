/* What the fabrics' transports share: addresses, the host's identity, Connect and properties. */
#pragma once

#include "nvme/transport.h"
#include "nvmf_common/address.h"

struct nvmf_route {
	union nvmf_address target;
	union nvmf_address source; /* AF_UNSPEC unless hostaddr or hostsvcid is given */
};

/* A fabric's link starts with this. */
struct nvmf_link {
	struct nvme_link base;
	struct nvmf_route route; /* the admin queue's, so that the others reach the same target */
};

extern const struct nvme_transport nvmf_tcp_transport;

/* ---- address.c ---- */

#define NVMF_ROUTES_MAX 8

struct nvmf_routes {
	unsigned count;
	struct nvmf_route at[NVMF_ROUTES_MAX];
};

/* A transport's `normalize`. It asks no name server. */
int nvmf_normalize(struct nvme_options *options);
/* On the controller's thread: finds at least one route. A stop does not wait for the resolver. */
int nvmf_resolve(struct nvme_link *link, struct nvmf_routes *routes);

/* ---- host.c ---- */

/* Fills in the host's NQN and id where they are left out, from the files in `etc`. */
int nvmf_host_identify(struct nvme_transport_id *trid, const char *etc);

/* ---- fabrics.c: on the controller's thread ---- */

/*
 * Makes a connection that can carry commands, by `deadline_ns`. It fails with a message, and then
 * leaves the queue as it found it, for another route may be tried.
 */
typedef int nvmf_dial_fn(struct nvme_queue *queue, const struct nvmf_route *route,
			 uint64_t deadline_ns);

/* The body of `open_queue`: resolves, dials each route in turn, sends Connect, authenticates. */
int nvmf_queue_open(struct nvme_queue *queue, nvmf_dial_fn *dial);

/* A transport's `read_register` and `write_register`. */
int nvmf_property_get(struct nvme_link *link, uint32_t offset, unsigned size, uint64_t *value);
int nvmf_property_set(struct nvme_link *link, uint32_t offset, uint32_t value);

/* Once identified: the bytes of data that a capsule on an I/O queue may carry at offset 0. */
uint32_t nvmf_capsule_data_size(const struct nvme_link *link);
