/*
 * An NVMe over Fabrics target. A *subsystem* shows bdevs as *namespaces* to the *hosts* that it
 * admits, through its *listeners*. Listeners with one address share a *port*.
 *
 * All calls are for control threads, may block, and explain a failure in core_error(). Subsystems
 * go by their NQN, and removing what is not there succeeds.
 */
#pragma once

#include "bdev/bdev.h"
#include "nvme/nvme.h"

#define NVMF_NAMESPACES_MAX 1024
#define NVMF_CNTLID_MAX 0xffef
#define NVMF_SERIAL_MAX 20
#define NVMF_MODEL_MAX 40

int nvmf_target_start(void);
/* For shutdown: closes every connection and takes no more, so that hosts wait for the next server.
 */
void nvmf_target_hang_up(void);
/* Closes every connection, waits for its commands, and deletes every subsystem. */
void nvmf_target_stop(void);

/* ---- Transports and addresses ---- */

struct nvmf_limits {
	uint32_t queue_depth;  /* commands in flight on one queue */
	uint32_t io_queues;    /* of one controller */
	uint32_t capsule_data; /* bytes that a command may bring along; whole pages */
	uint32_t max_transfer; /* a power of two */
	uint32_t buffer_bytes; /* of one queue, for the commands that are larger than a capsule */
	/* To connect and authenticate, to send data that was asked for, and to read a reply. */
	uint64_t host_timeout_ns;
};

extern const struct nvmf_limits nvmf_default_limits;

/* Brings each limit into the range that is served. */
void nvmf_limits_clamp(struct nvmf_limits *limits);

/* As nvmf_endpoint_normalize() spells it, so that equal addresses compare equal. */
struct nvmf_endpoint {
	char trtype[8]; /* "TCP" or "RDMA" */
	char adrfam[8]; /* "IPv4" or "IPv6" */
	char traddr[64];
	char trsvcid[8];
};

/* Any but `traddr` may be NULL. It takes numeric addresses only, and never blocks. */
int nvmf_endpoint_normalize(struct nvmf_endpoint *endpoint, const char *trtype, const char *adrfam,
			    const char *traddr, const char *trsvcid);

/* ---- Subsystems ---- */

struct nvmf_subsystem_options {
	char nqn[NVME_NQN_LENGTH];
	char serial[NVMF_SERIAL_MAX + 1];
	char model[NVMF_MODEL_MAX + 1];
	uint32_t max_namespaces;
	uint16_t min_cntlid, max_cntlid;
	bool allow_any_host;
	bool ana_reporting;
};

/* The discovery subsystem, NVME_DISC_SUBSYS_NAME, is always there, and answers on every port. */
int nvmf_subsystem_create(const struct nvmf_subsystem_options *options);
/* Also ends its controllers, and removes its namespaces, hosts and listeners. */
void nvmf_subsystem_delete(const char *nqn);
/* Controllers of hosts that are no longer admitted are ended. */
int nvmf_subsystem_allow_any_host(const char *nqn, bool allow);

/* ---- Hosts ---- */

/* A key whose path is empty is not set. */
struct nvmf_host_keys {
	struct nvme_key dhchap;	      /* the host proves that it has this */
	struct nvme_key dhchap_ctrlr; /* and the target this, if the host asks */
	struct nvme_key psk;	      /* for TLS */
};

/* Admits a host, or gives it other keys for its next connections. */
int nvmf_host_set(const char *nqn, const char *hostnqn, const struct nvmf_host_keys *keys);
/* Its controllers are ended, unless any host is admitted. */
void nvmf_host_remove(const char *nqn, const char *hostnqn);
/* What DH-HMAC-CHAP may use: masks of 1 << the specification's identifier. */
void nvmf_target_set_dhchap(uint8_t digests, uint8_t dhgroups);

/* ---- Namespaces ---- */

struct nvmf_ns_options {
	uint32_t nsid;
	uint32_t ana_group;
	struct nvme_ns_ids
		ids; /* a UUID of zero is the first bdev's, and an NGUID of zero the UUID */
	bool read_only;
};

/* Hosts see it once it has a bdev. Until then, listeners that have yet to open stay closed. */
int nvmf_ns_add(const char *nqn, const struct nvmf_ns_options *options);
/* Gives it a bdev, or another with the same block size. */
int nvmf_ns_set_bdev(const char *nqn, uint32_t nsid, struct bdev *bdev);
int nvmf_ns_set_ana_group(const char *nqn, uint32_t nsid, uint32_t group);
/* Returns false unless hosts can see the namespace now. */
bool nvmf_ns_get_ids(const char *nqn, uint32_t nsid, struct nvme_ns_ids *ids);
/* Waits for its commands. */
void nvmf_ns_remove(const char *nqn, uint32_t nsid);

/* ---- Listeners and referrals ---- */

struct nvmf_listener_options {
	struct nvmf_endpoint endpoint;
	struct nvmf_limits limits; /* those of a port's first listener hold */
	bool secure_channel;	   /* TLS, which all listeners of a port must agree on */
	bool awaits_namespaces;	   /* stay closed until every namespace has a bdev */
	uint8_t ana_states[NVMF_NAMESPACES_MAX + 1]; /* an NVME_ANA_STATE_ for each group from 1 */
};

int nvmf_listener_add(const char *nqn, const struct nvmf_listener_options *options);
/* Ends the controllers that came through it. */
void nvmf_listener_remove(const char *nqn, const struct nvmf_endpoint *endpoint);
int nvmf_listener_set_ana(const char *nqn, const struct nvmf_endpoint *endpoint,
			  const uint8_t states[NVMF_NAMESPACES_MAX + 1]);

struct nvmf_referral {
	struct nvmf_endpoint endpoint;
	char nqn[NVME_NQN_LENGTH];
	bool secure_channel;
};

int nvmf_referral_add(const struct nvmf_referral *referral);
void nvmf_referral_remove(const struct nvmf_referral *referral);

/* ---- Reports ---- */

struct nvmf_qpair_info {
	char nqn[NVME_NQN_LENGTH];
	char hostnqn[NVME_NQN_LENGTH];
	uuid_t hostid;
	struct nvmf_endpoint local, peer;
	uint16_t cntlid, qid;
	unsigned reactor; /* its index */
	const char *state;
	bool closed; /* and kept only for the commands that storage still has */
	bool secure_channel;
	bool authenticated;
	unsigned in_flight;
	uint64_t commands;
};

/* The queue pairs that belong to a controller. Returns how many; release them with free(). */
int nvmf_qpair_list(struct nvmf_qpair_info **list);

unsigned nvmf_subsystem_count_ctrlrs(const char *nqn);

/* Since the start, on one reactor. */
struct nvmf_stats {
	uint64_t admin_qpairs, io_qpairs;
	uint64_t completed_io;
	uint64_t buffer_waits; /* commands that had to wait for a buffer */
	uint64_t dropped;      /* connections that were ended for a fault or a time-out */
};

void nvmf_get_stats(unsigned reactor, struct nvmf_stats *stats);

/* Whether hosts can connect through it now. */
bool nvmf_listener_is_open(const char *nqn, const struct nvmf_endpoint *endpoint);
