/* NVMe over Fabrics: more transports for the driver in nvme/. */
#pragma once

#include "nvme/nvme.h"

/* Makes the fabrics' trtypes known to the driver, before any controller uses one. */
void nvmf_initiator_register(void);

/* ---- Discovery: for control threads. Messages leave it to the caller to name the service ---- */

#define NVMF_DISCOVERY_MAX_ENTRIES 1024

/* A checked discovery log. Release it with free(). */
struct nvmf_discovery {
	uint64_t generation;
	size_t count;
	struct nvmf_discovery_entry {
		struct nvme_transport_id trid; /* the host's fields are empty */
		enum nvme_subsys_type subtype;
		bool needs_tls;
		const char *refusal; /* NULL, or why it is of no use; `trid` may then lack fields */
	} entries[];
};

int nvmf_discovery_parse(const void *log, size_t size, struct nvmf_discovery **parsed);
/* Reads one generation of the log from a live controller with `admin_only`. */
int nvmf_discovery_read(struct nvme_ctrlr *ctrlr, struct nvmf_discovery **parsed);
