/*
 * A polled NVMe driver. A *controller* is one path to a drive or a remote subsystem. It has a
 * thread of its own, which brings it up, watches it, and resets or reconnects it, and a *queue
 * pair* on each reactor. Offsets and lengths are bytes, and times are nanoseconds.
 *
 * Only the nvme_qpair_ calls run on a reactor. Everything else is for
 * control threads, may block, and explains a failure in core_error().
 */
#pragma once

#include <nvme/types.h>
#include <sys/uio.h>
#include <uuid/uuid.h>

#include "core/core.h"

#define NVME_FOREVER UINT64_MAX
#define NVME_TEXT_MAX 256 /* of an address, name or key path, with its terminator */
#define NVME_MESSAGE_MAX 512

struct nvme_ctrlr;
struct nvme_ns;
struct nvme_qpair;

/* ---- Options ---- */

/* Where a controller is, and who we are to it. An empty string is a field left out. */
struct nvme_transport_id {
	char trtype[16]; /* "PCIe", "TCP" or "RDMA", in any case */
	char adrfam[8];	 /* "IPv4" or "IPv6" */
	char traddr[NVME_TEXT_MAX];
	char trsvcid[32];
	char subnqn[NVME_NQN_LENGTH];
	char hostnqn[NVME_NQN_LENGTH];
	char hostaddr[NVME_TEXT_MAX];
	char hostsvcid[32];
	uuid_t hostid;
};

enum nvme_timeout_action {
	NVME_TIMEOUT_NONE,  /* log it, and go on waiting */
	NVME_TIMEOUT_RESET, /* reset the controller, and retry */
	NVME_TIMEOUT_ABORT, /* on PCIe, abort first, and reset after a second time-out */
};

/* How patient to be. */
struct nvme_policy {
	enum nvme_timeout_action timeout_action;
	uint64_t io_timeout_ns;	   /* 0: none */
	uint64_t admin_timeout_ns; /* 0: the default */
	int retry_count; /* for each request; -1: endless. A lost connection is not counted */

	/* Fabrics only. */
	uint64_t keep_alive_ns; /* never 0: it bounds how late a lost write can land */
	uint64_t quiesce_ns;	/* how long a command can be stuck under the target; 0: unknown */
	uint64_t connect_timeout_ns; /* for each step of connecting; 0: the default */
	uint64_t reconnect_delay_ns;
	uint64_t ctrlr_loss_ns;	  /* fail for good after this long down; or NVME_FOREVER */
	uint64_t fast_io_fail_ns; /* fail requests after this long down, but try on; 0: off */
	uint8_t tos;		  /* the IP type of service; 0: the system's */
	uint8_t dhchap_digests;	  /* masks of 1 << the specification's identifier */
	uint8_t dhchap_dhgroups;
};

extern const struct nvme_policy nvme_default_policy;

int nvme_policy_check(const struct nvme_policy *policy);

/* Whether a local drive that is removed is waited for, and opened again when it is back. */
void nvme_set_hotplug(bool enabled);
bool nvme_get_hotplug(void);

/* A secret stays in its file, and is read when it is needed. */
struct nvme_key {
	char name[NVME_TEXT_MAX]; /* in the keyring, for messages and saved configs */
	char path[NVME_TEXT_MAX]; /* empty: no key */
};

/* Ways in which a drive breaks the specification. */
enum nvme_quirk {
	NVME_QUIRK_NO_WRITE_ZEROES = 1 << 0,
	NVME_QUIRK_NO_SGL = 1 << 1,
	NVME_QUIRK_NO_ID_LIST = 1 << 2, /* it hangs at Identify's namespace descriptors */
	NVME_QUIRK_DELAY_AFTER_DISABLE = 1 << 3,
	NVME_QUIRK_STRIPE = 1 << 4,	  /* a vendor's byte gives a boundary to split at */
	NVME_QUIRK_ALWAYS_FLUSH = 1 << 5, /* it has a cache that it does not report */
};

/* Reads "none", or names joined by "+", such as "no-sgl+stripe". */
int nvme_quirks_parse(const char *text, unsigned *quirks);

struct nvme_options {
	struct nvme_transport_id trid;
	struct nvme_policy policy;
	unsigned max_io_queues; /* 0: one for each reactor */
	unsigned queue_depth;	/* commands in flight on each; 0: the default */
	bool admin_only;	/* no I/O queues or namespaces: a discovery controller */
	bool keep_trying;	/* fabrics: treat a failed first connection as a lost one */
	bool has_quirks;	/* `quirks` takes the place of those known for the drive's PCI id */
	unsigned quirks;
	bool header_digest;
	bool data_digest;
	struct nvme_key psk; /* for TLS */
	struct nvme_key dhchap_key;
	struct nvme_key dhchap_ctrlr_key;
};

/* Checks the options, fills in defaults and respells the id, so that equal paths compare equal. */
int nvme_options_normalize(struct nvme_options *options);

/* ---- Controllers ---- */

enum nvme_ctrlr_state {
	NVME_CTRLR_CONNECTING, /* the first attempt */
	NVME_CTRLR_LIVE,
	NVME_CTRLR_RESETTING, /* closing its queues, or making new ones; requests wait */
	NVME_CTRLR_WAITING,   /* between attempts; requests wait */
	NVME_CTRLR_FAILED,    /* requests fail; it tries again only when asked */
	NVME_CTRLR_DELETING,
};

/* An event only says where to look: read the present state with the calls below. */
enum nvme_event {
	NVME_EVENT_STATE,
	NVME_EVENT_NAMESPACES, /* one has come, gone or been resized */
	NVME_EVENT_DISCOVERY,  /* read the discovery log, or no such event comes again */
};

/* Runs on the controller's thread, and may only pass the news to another. */
typedef void nvme_notify_fn(void *arg, enum nvme_event event);

/*
 * Claims the device, if it is local, and starts to bring the controller up in the background.
 * `notify` may be NULL, and may run before this returns.
 */
int nvme_ctrlr_attach(const struct nvme_options *options, nvme_notify_fn *notify, void *arg,
		      struct nvme_ctrlr **ctrlr);
/* Waits for the first attempt and returns its result, or -EINPROGRESS once the time is up. */
int nvme_ctrlr_wait(struct nvme_ctrlr *ctrlr, uint64_t timeout_ns);
/* Resets or reconnects now, and returns that attempt's result. Requests in flight are retried. */
int nvme_ctrlr_reset(struct nvme_ctrlr *ctrlr);
/* Has a controller that has failed try again, and does not wait. Any other is left alone. */
void nvme_ctrlr_revive(struct nvme_ctrlr *ctrlr);
/*
 * Shuts the controller down in order and ends its thread. Requests, present and future, end with
 * -ENOLINK; a write whose fate is unknown first waits out its fence.
 */
void nvme_ctrlr_stop(struct nvme_ctrlr *ctrlr);
/* Begins that and does not wait, so that several can stop at once. */
void nvme_ctrlr_begin_stop(struct nvme_ctrlr *ctrlr);
/* After a stop: waits until no request is held back. */
void nvme_ctrlr_drain(struct nvme_ctrlr *ctrlr);
/* Stops and frees the controller. Every request has ended and every region is unmapped. */
void nvme_ctrlr_detach(struct nvme_ctrlr *ctrlr);

struct nvme_ctrlr_info {
	struct nvme_options options; /* normalized */
	enum nvme_ctrlr_state state;
	char error[NVME_MESSAGE_MAX]; /* why it last went down or failed to come up */
	uint64_t resets;
	uint64_t timeouts;
	unsigned absent_namespaces; /* whose requests wait for them to be back */
	int numa_node;		    /* -1: none */

	/* As of the last time that it came up; zero before. */
	uint64_t connections; /* how many times that was */
	uint32_t version;
	unsigned io_queues;
	unsigned queue_depth;
	uint64_t fence_ns; /* how long a write whose fate is unknown is held */
	char model[41];
	char serial[21];
	char firmware[9];
	struct nvme_id_ctrl id;
};

void nvme_ctrlr_get_info(struct nvme_ctrlr *ctrlr, struct nvme_ctrlr_info *info);
/* "enabled", "resetting", "reconnect_is_delayed", "failed" or "deleting". */
const char *nvme_ctrlr_state_name(enum nvme_ctrlr_state state);

/* Reads a log page, whose size is a multiple of 4, and clears its event. -ENOLINK unless live. */
int nvme_ctrlr_get_log(struct nvme_ctrlr *ctrlr, uint8_t log, uint8_t specific, uint32_t nsid,
		       void *data, size_t size);
int nvme_ctrlr_get_health(struct nvme_ctrlr *ctrlr, struct nvme_smart_log *health);

/*
 * Lets requests use buffers in a region, whatever state the controller is in, now or later. A
 * region may be mapped twice, and is unmapped as often, once no request uses it.
 */
int nvme_ctrlr_map(struct nvme_ctrlr *ctrlr, struct core_dma_region *region);
void nvme_ctrlr_unmap(struct nvme_ctrlr *ctrlr, struct core_dma_region *region);

/* ---- Namespaces ---- */

/* The buffers that one read or write may have. Zero means no limit. */
struct nvme_limits {
	uint32_t max_transfer;
	uint32_t max_segments;
	uint32_t alignment; /* of each buffer's address and length */
	uint32_t gap_size;  /* buffers meet only at multiples of this */
};

/* What every fabric's transport takes, if its target does. */
#define NVME_FABRICS_MAX_TRANSFER (256 * CORE_KIB)
#define NVME_FABRICS_MAX_SEGMENTS 1024

/* Zero where the namespace reports none. */
struct nvme_ns_ids {
	uuid_t uuid;
	uint8_t nguid[16];
	uint8_t eui64[8];
};

struct nvme_ns_info {
	uint32_t nsid;
	struct nvme_ns_ids ids;
	uint64_t size;
	uint32_t block_size;
	uint32_t physical_block_size;
	uint32_t optimal_io_size;     /* 0: no preference */
	uint32_t discard_granularity; /* 0: the block size */
	uint32_t boundary;	      /* reads and writes are slower across its multiples; or 0 */
	uint32_t max_discard;	      /* 0: it cannot */
	uint32_t max_zeroes;	      /* 0: it cannot */
	struct nvme_limits limits;    /* max_transfer is never 0 */
	uint32_t ana_group;
	uint8_t ana_state; /* as last read; optimized where the controller reports none */
	bool read_only;
	bool shared;  /* other controllers may reach it too */
	bool absent;  /* see nvme_ctrlr_next_ns() */
	bool removed; /* for good; requests end with -ENODEV */
	/* Empty, or why its format cannot be served; then only `nsid` is valid. */
	char refusal[128];
};

/*
 * Walks the namespaces that are not removed, in order of id, starting from NULL. A pointer stays
 * valid until the controller is detached. If other identifiers or another format turn up under an
 * id, as after a reconnection, the old namespace is removed before any request reaches the new.
 * One that a target lacks after a reconnection, or that cannot be identified, is only *absent*: its
 * requests wait as for a lost link, and it is removed at the controller loss time-out.
 */
struct nvme_ns *nvme_ctrlr_next_ns(struct nvme_ctrlr *ctrlr, const struct nvme_ns *previous);
void nvme_ns_get_info(const struct nvme_ns *ns, struct nvme_ns_info *info);
/* NULL if `found` is the namespace `known` and takes all its requests; else what differs. */
const char *nvme_ns_info_mismatch(const struct nvme_ns_info *known,
				  const struct nvme_ns_info *found);

/*
 * Says that there is another path to the namespace. Its requests, present and future, then end
 * with -EAGAIN rather than wait for this one. A write whose fate is unknown is still held first.
 */
void nvme_ns_set_fail_fast(const struct nvme_ns *ns, bool fail_fast);

/* "optimized", "non_optimized", "inaccessible", "persistent_loss", "change", or else NULL. */
const char *nvme_ana_state_name(unsigned state);
/*
 * Checks a whole ANA log (-EBADMSG), and returns the state of the group that lists `nsid`, or else
 * that of `group`, or else 0.
 */
int nvme_ana_log_find(const void *log, size_t size, uint32_t nsid, uint32_t group);

/* ---- Requests ---- */

enum nvme_op {
	NVME_OP_READ,
	NVME_OP_WRITE,
	NVME_OP_FLUSH,
	NVME_OP_DISCARD,
	NVME_OP_WRITE_ZEROES,
};

enum nvme_request_flag {
	NVME_REQUEST_FUA = 1 << 0,   /* for writes and zeroing */
	NVME_REQUEST_UNMAP = 1 << 1, /* zeroing may deallocate */
	/* A dead process may have sent this write: hold it for one fence from `replayed_ms`. */
	NVME_REQUEST_REPLAY = 1 << 3,
};

/*
 * The caller owns a request and its buffers, and leaves both alone from submit to `done`. It is
 * in whole blocks, not empty (but for a flush), and within the namespace's limits.
 */
struct nvme_request {
	/* Set by the caller, and unchanged on completion. */
	void (*done)(struct nvme_request *request);
	const struct nvme_ns *ns;
	const struct iovec *iov; /* reads and writes: each buffer within one mapped region */
	uint64_t offset;
	uint32_t length;
	uint16_t iov_count;
	uint8_t op;
	uint8_t flags;

	union {
		/*
		 * The result: 0, -EAGAIN (see nvme_ns_set_fail_fast), -ENOLINK if the path is at
		 * fault, -ENODEV, -ETIMEDOUT, -EOPNOTSUPP, -EROFS, -ENOSPC, -ERANGE, -EFAULT or
		 * -EIO. Whichever it is, no copy of the command can still touch the buffers or the
		 * disk.
		 */
		int32_t status;
		uint32_t replayed_ms; /* with NVME_REQUEST_REPLAY: when it came, by core_now() */
		uint32_t release_ms;  /* the driver's, while it holds the request back */
	};

	/* Owned by the driver. */
	uint16_t origin;
	uint8_t retries;
	uint8_t after_hold;
	struct nvme_request *next;
};

/* It lasts as long as the controller, through every reset. */
struct nvme_qpair *nvme_ctrlr_qpair(struct nvme_ctrlr *ctrlr, const struct core_reactor *reactor);

/*
 * On the queue pair's reactor. `done` runs there later, never inside this call, and may submit
 * again. Requests wait while the queue is full or down, and are sent when the current batch ends.
 */
void nvme_qpair_submit(struct nvme_qpair *qpair, struct nvme_request *request);

/* Likewise, but the request goes on with the `retries` that it has spent on other paths. */
void nvme_qpair_resubmit(struct nvme_qpair *qpair, struct nvme_request *request);

/* What a request would meet, from best to worst. */
enum nvme_reach {
	NVME_REACH_OPTIMIZED,
	NVME_REACH_NON_OPTIMIZED,
	NVME_REACH_STALLED, /* the path is up, but has lately timed out, or flapped for too long */
	NVME_REACH_LATER,   /* the path is down, or ANA bars it */
	NVME_REACH_NEVER, /* so it has been for longer than requests wait, or the namespace is gone
			   */
};

/* On the queue pair's reactor. */
enum nvme_reach nvme_qpair_reach(const struct nvme_qpair *qpair, const struct nvme_ns *ns);
/* Likewise: the requests that wait to be sent again, as a write does whose fate is unknown. */
unsigned nvme_qpair_count_held(const struct nvme_qpair *qpair, const struct nvme_ns *ns);
