/*
 * The target's own state. One lock guards the configuration and the controllers. No reactor takes
 * it, and nobody holds it while waiting for storage or for a host.
 */
#pragma once

#include <errno.h>

#include "bdev/handle.h"
#include "nvmf_target/transport.h"

#define NVMF_VERSION 0x00020100 /* NVMe 2.1 */
#define NVMF_EVENT_REQUESTS 4
#define NVMF_KEEP_ALIVE_STEP_MS 100

extern pthread_mutex_t nvmf_lock;
#define NVMF_LOCK_SCOPE() CORE_LOCK_SCOPE(&nvmf_lock)

/* ---- subsystem.c ---- */

struct nvmf_host {
	char nqn[NVME_NQN_LENGTH];
	struct nvmf_host_keys keys;
	LIST_ENTRY(nvmf_host) link;
};

struct nvmf_listener {
	struct nvmf_port *port;
	bool is_open;
	bool awaits_namespaces;
	uint8_t ana_states[NVMF_NAMESPACES_MAX + 1];
	TAILQ_ENTRY(nvmf_listener) link;
};

struct nvmf_subsystem {
	struct nvmf_subsystem_options options; /* constant, but for `allow_any_host` */
	bool is_discovery;

	/* Under the lock. */
	bool deleted;
	unsigned references;
	uint16_t last_cntlid;
	LIST_HEAD(, nvmf_host) hosts;
	TAILQ_HEAD(, nvmf_listener) listeners;
	LIST_HEAD(, nvmf_ctrlr) ctrlrs;
	TAILQ_ENTRY(nvmf_subsystem) link;

	/* Held across calls to bdevs, which may block. It is taken before the target's lock. */
	pthread_mutex_t storage_lock;
	LIST_HEAD(, nvmf_qpair) mapped; /* I/O queues, whose memory each namespace has mapped */

	/* By NSID, of which 0 is not used. */
	struct nvmf_ns *namespaces[NVMF_NAMESPACES_MAX + 1];	 /* written under both locks */
	struct nvmf_ns *_Atomic active[NVMF_NAMESPACES_MAX + 1]; /* those that hosts see */
};

TAILQ_HEAD(nvmf_subsystems, nvmf_subsystem);
extern struct nvmf_subsystems nvmf_subsystems;
extern uint8_t nvmf_dhchap_digests, nvmf_dhchap_dhgroups;

/* Under the lock. Returns NULL, with a message, if there is none. */
struct nvmf_subsystem *nvmf_subsystem_find(const char *nqn);
/* Under the lock. */
const struct nvmf_host *nvmf_host_find(const struct nvmf_subsystem *subsystem, const char *hostnqn);
bool nvmf_subsystem_admits(const struct nvmf_subsystem *subsystem, const char *hostnqn);
void nvmf_subsystem_put(struct nvmf_subsystem *subsystem);
/* These take the lock. The first returns a reference or NULL; the second is for CORE_CLEANUP. */
struct nvmf_subsystem *nvmf_subsystem_get(const char *nqn);
void nvmf_subsystem_put_at(struct nvmf_subsystem **subsystem);

/* ---- target.c ---- */

/* Has the watcher look at bdevs, controllers and closed listeners. Any thread, any lock. */
void nvmf_target_wake(void);

/* ---- namespace.c ---- */

/* A namespace on one reactor, which owns it. */
struct nvmf_ns_channel {
	_Alignas(CORE_CACHE_LINE) struct bdev_handle_channel storage;
	struct nvmf_ns *ns;
	unsigned in_flight; /* with the bdev */
	bool removed;
	struct nvmf_requests held; /* for a quiesce, or behind orphans */
	struct core_timer timer;
};

struct nvmf_ns {
	/* Constant once it has been active. */
	struct nvmf_ns_channel *channels; /* by the reactor's index */
	uint8_t block_shift;
	struct nvmf_ns_options options;
	struct bdev_handle *handle;

	_Atomic uint32_t ana_group;
	/* Changes that the bdev still has from closed queue pairs. No newer one may pass them. */
	_Atomic unsigned orphans;

	/* Under the lock. */
	bool has_bdev, removing;
	struct bdev_info info; /* as hosts were last told, without its strings */
};

/* Under the lock: shows, hides or resizes the namespace as its bdev now is, and tells the hosts. */
void nvmf_ns_refresh(struct nvmf_subsystem *subsystem, struct nvmf_ns *ns);
/* These three take both locks. */
void nvmf_ns_delete(struct nvmf_subsystem *subsystem, uint32_t nsid);
void nvmf_ns_map_all(struct nvmf_subsystem *subsystem, struct nvmf_qpair *qpair);
void nvmf_ns_unmap_all(struct nvmf_subsystem *subsystem, struct nvmf_qpair *qpair);

/* Any thread. */
static inline struct nvmf_ns *nvmf_ns_active(const struct nvmf_subsystem *subsystem, uint32_t nsid)
{
	return nsid <= NVMF_NAMESPACES_MAX ? subsystem->active[nsid] : NULL;
}

/* ---- port.c ---- */

/* Under the lock. */
struct nvmf_listener *nvmf_listener_find(const struct nvmf_subsystem *subsystem,
					 const struct nvmf_port *port);
void nvmf_port_put(struct nvmf_port *port);
/* Opens the listeners whose namespaces have come. Returns whether one is to be tried again. */
bool nvmf_listeners_open(void);
/* It takes the lock. */
void nvmf_listeners_remove_all(struct nvmf_subsystem *subsystem);

/* ---- address.c ---- */

const struct nvmf_transport *nvmf_transport_find(const char *trtype);
void nvmf_endpoint_describe(struct nvmf_endpoint *endpoint, const struct nvmf_transport *transport,
			    const struct sockaddr *address);
int nvmf_endpoint_resolve(const struct nvmf_endpoint *endpoint, struct sockaddr_storage *address);

/* ---- qpair.c ---- */

TAILQ_HEAD(nvmf_qpairs, nvmf_qpair);
extern struct nvmf_qpairs nvmf_qpairs; /* oldest first */

int nvmf_qpairs_start(void);
/* Waits until every queue pair has ended. */
void nvmf_qpairs_stop(void);
/* Under the lock. Once it returns, no further command of the queue pair reaches a bdev. */
void nvmf_qpair_close(struct nvmf_qpair *qpair);
/* Any thread: has the queue pair's thread look for work. */
void nvmf_qpair_wake(struct nvmf_qpair *qpair);
/* On its thread: answers a command. */
void nvmf_qpair_complete(struct nvmf_request *request, uint16_t status);
/* On its thread, once Connect has given it a controller. */
void nvmf_qpair_begin_auth(struct nvmf_qpair *qpair);
void nvmf_qpair_set_keep_alive(struct nvmf_qpair *qpair, uint32_t milliseconds);
/* On an admin queue's reactor: starts the keep-alive time again, unless it has run out. */
void nvmf_qpair_renew_keep_alive(struct nvmf_qpair *qpair);
/* Says what a host did, at most once a second for all of them. */
void nvmf_qpair_log(const struct nvmf_qpair *qpair, const char *format, ...) CORE_PRINTF(2, 3);

/* ---- admission.c: under the lock ---- */

/* Whether one more connection may come from `peer`. It may close an idle one to make the room. */
bool nvmf_admission_make_room(const struct nvmf_endpoint *peer);
/* Whether the subsystem may have this connection too. */
bool nvmf_admission_has_share(const struct nvmf_subsystem *subsystem,
			      const struct nvmf_qpair *qpair);

/* ---- request.c and io.c: on the reactor ---- */

void nvmf_request_complete(struct nvmf_request *request, uint16_t status);
/* Likewise, for one that counts as `executing`. */
void nvmf_request_finish(struct nvmf_request *request, uint16_t status);

void nvmf_io_execute(struct nvmf_request *request);
/* The queue pair has closed: its held commands are dropped, and the bdev's changes are orphans. */
void nvmf_io_disown(struct nvmf_qpair *qpair);
/* Control threads, before the channel is opened. */
void nvmf_io_channel_init(struct nvmf_ns_channel *channel, struct nvmf_ns *ns);
/* The namespace is going: held commands fail. */
void nvmf_io_channel_remove(struct nvmf_ns_channel *channel);
/* Likewise: the queue pair's commands for it are hurried, or fail if they have yet to start. */
void nvmf_io_withdraw(struct nvmf_qpair *qpair, const struct nvmf_ns *ns);

/* ---- ctrlr.c: under the lock ---- */

enum nvmf_event { NVMF_EVENT_NAMESPACES, NVMF_EVENT_ANA, NVMF_EVENT_DISCOVERY, NVMF_EVENT_COUNT };

/* What Set Features only stores. */
#define NVMF_STORED_FEATURES (NVME_FEAT_FID_ASYNC_EVENT + 1)

/* It is freed with the last of its queue pairs. */
struct nvmf_ctrlr {
	struct nvmf_subsystem *subsystem; /* a reference */
	struct nvmf_port *port;
	struct nvmf_qpair *admin; /* NULL once the controller has ended */
	LIST_HEAD(, nvmf_qpair) qpairs;
	LIST_ENTRY(nvmf_ctrlr) link;
	uint16_t cntlid;
	char hostnqn[NVME_NQN_LENGTH];
	uuid_t hostid;

	uint32_t cc;
	uint32_t keep_alive_ms;
	uint32_t io_queues; /* that the host may have */
	uint32_t features[NVMF_STORED_FEATURES];

	struct nvmf_request *event_requests[NVMF_EVENT_REQUESTS];
	unsigned event_request_count;
	unsigned pending_events; /* masks of bits */
	unsigned masked_events;	 /* reported, until the host reads the log */
	bool changed_namespaces[NVMF_NAMESPACES_MAX + 1];
	uint64_t ana_changes;

	/* Reactors read these. */
	_Atomic uint64_t expiry_ns; /* of keep-alive; the admin queue's reactor writes it */
	_Atomic uint8_t ana_states[NVMF_NAMESPACES_MAX + 1]; /* its listener's */
	/* The namespace was removed, and the host has identified no other of that id since. */
	_Atomic bool withdrawn[NVMF_NAMESPACES_MAX + 1];
};

/* On a reactor. The timer that ends the controller may be late, as after SIGSTOP, or elsewhere. */
static inline bool nvmf_ctrlr_has_expired(const struct nvmf_ctrlr *ctrlr)
{
	return core_now() >= ctrlr->expiry_ns;
}

/* Returns NULL if the subsystem has no identifier to spare, or there is no memory. */
struct nvmf_ctrlr *nvmf_ctrlr_create(struct nvmf_subsystem *subsystem, struct nvmf_qpair *admin,
				     const uuid_t hostid);
struct nvmf_ctrlr *nvmf_ctrlr_find(const struct nvmf_subsystem *subsystem, uint16_t cntlid);
/* Closes its queue pairs. */
void nvmf_ctrlr_end(struct nvmf_ctrlr *ctrlr);
void nvmf_ctrlr_leave(struct nvmf_qpair *qpair);
bool nvmf_ctrlr_has_io_queues(const struct nvmf_ctrlr *ctrlr);
bool nvmf_ctrlr_is_ready(const struct nvmf_ctrlr *ctrlr);
uint16_t nvmf_ctrlr_get_property(struct nvmf_ctrlr *ctrlr, struct nvmf_request *request);
uint16_t nvmf_ctrlr_set_property(struct nvmf_ctrlr *ctrlr, struct nvmf_request *request);

/* ---- events.c: under the lock ---- */

void nvmf_event_raise(struct nvmf_ctrlr *ctrlr, enum nvmf_event event);
/* The host has read the event's log. */
void nvmf_event_clear(struct nvmf_ctrlr *ctrlr, enum nvmf_event event);
/* These two run on the admin queue's thread. */
void nvmf_events_deliver(struct nvmf_ctrlr *ctrlr);
void nvmf_events_abort(struct nvmf_ctrlr *ctrlr);

/* ---- Commands, on the queue pair's thread. Each returns a status ---- */

/* A "status" for a command that is answered later. */
#define NVMF_LATER 0xffff

/* These take the lock. */
uint16_t nvmf_connect(struct nvmf_request *request);
uint16_t nvmf_admin_execute(struct nvmf_request *request);
/* Under the lock. */
uint16_t nvmf_get_log_page(struct nvmf_ctrlr *ctrlr, struct nvmf_request *request);
uint16_t nvmf_identify(struct nvmf_ctrlr *ctrlr, struct nvmf_request *request);

/* Copies text into a field of an NVMe structure, which is padded with spaces. */
void nvmf_put_text(char *field, size_t size, const char *text);

/* ---- discovery.c: under the lock ---- */

/* What some host would discover has changed. */
void nvmf_discovery_changed(void);
/* The log for this queue pair's host, or NULL. Release it with free(). */
void *nvmf_discovery_log(const struct nvmf_qpair *qpair, size_t *size);
void nvmf_referrals_clear(void);
