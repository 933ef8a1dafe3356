/* What the files of the generic driver share. */
#pragma once

#include "nvme/transport.h"

#define NVME_ADMIN_DEPTH 31
#define NVME_DEFAULT_DEPTH 255
#define NVME_MAX_DEPTH 1023
#define NVME_VERSION(major, minor) ((uint32_t)(major) << 16 | (minor) << 8)

struct nvme_ns {
	/* Read by reactors. These never change. */
	uint32_t nsid;
	uint8_t block_shift;
	bool zeroes_deallocate;
	/* Atomic. */
	bool barred; /* removed or absent: no command may name its id */
	bool removed;
	bool fail_fast;
	bool doubted; /* a command has met a path error since `ana_state` was read */
	uint8_t ana_state;
	uint64_t give_up_ns; /* while out of reach: when requests stop waiting */

	/* Written by the controller's thread, under its lock. */
	_Alignas(CORE_CACHE_LINE) struct nvme_ns_info info;
	char serial[20]; /* of the controller: all that identifies a namespace without ids */
	uint64_t scan;	 /* the last one that saw it */
	uint64_t transition_end_ns; /* when its ANA state should have left "change"; or 0 */
	uint64_t absent_since_ns;   /* 0: it is present */
	struct nvme_ctrlr *ctrlr;
	struct nvme_ns *next;
};

/* Commands that the controller's thread has sent and not seen answered. */
struct nvme_admin {
	int epoll_fd;
	struct core_dma_region *buffer;
	struct iovec iov;
	bool polled; /* the admin queue is open far enough for that */
	uint16_t sequence;

	struct nvme_queue *command_queue; /* NULL: no blocking command is out */
	uint16_t command_cid;
	struct nvme_cqe answer;

	bool event_wanted;
	bool event_out;
	bool namespaces_changed;

	bool ana_unreadable;
	uint64_t ana_read_ns;
	uint64_t ana_due_ns;

	bool keep_alive_out;
	uint64_t keep_alive_ns; /* when to send the next, or give up on the last; 0: never */
};

/* A log page that another thread waits for. */
struct nvme_log_job {
	uint8_t log;
	uint8_t specific;
	uint32_t nsid;
	void *data;
	size_t size;
	bool done;
	int result;
	char error[NVME_MESSAGE_MAX];
};

/* One stretch of being down. A connection that is lost before it is of any use does not end it. */
struct nvme_outage {
	uint64_t since_ns;
	uint64_t last_attempt_ns;
	unsigned attempts;
};

enum nvme_fault_state { NVME_FAULT_NONE, NVME_FAULT_WRITING, NVME_FAULT_SET };

struct nvme_ctrlr {
	/* Fixed at attach. */
	struct nvme_options options;
	char name[2 * NVME_TEXT_MAX];
	struct nvme_link *link;
	struct nvme_qpair **qpairs;	/* by reactor */
	struct core_dma_region *ranges; /* one discard range for each slot of each queue pair */
	nvme_notify_fn *notify;
	void *notify_arg;
	int wake_fd;
	pthread_t thread;

	/* Atomic: set by any thread, reactors too, which then writes `wake_fd`. */
	enum nvme_fault_state fault_state;
	char fault[NVME_MESSAGE_MAX]; /* belongs to whoever moved the state to WRITING */
	bool abort_wanted;
	bool doubts; /* some namespace is doubted */
	bool rescan_wanted;
	bool stopping;
	uint64_t timeouts;
	uint64_t stalled_until_ns; /* see NVME_REACH_STALLED */

	/* Owned by the controller's thread. */
	struct nvme_admin admin;
	struct nvme_queue **queues; /* the I/O queues, by id - 1 */
	unsigned queue_count;
	uint32_t cc;	  /* as last written; 0 until this attempt has enabled the controller */
	bool closing;	  /* waits go on in spite of a fault or a stop */
	uint32_t version; /* this and the rest are found during bring-up */
	uint64_t keep_alive_ns; /* as the target has it */
	uint32_t max_transfer;
	uint64_t max_zeroes;	     /* bytes; 0: it cannot */
	uint64_t max_discard_blocks; /* in one range; 0: it cannot */
	bool needs_flush;	     /* on some connection it has had a volatile cache */
	bool was_shut_down;	     /* in order, since it was last live */
	bool awaits_drive;	     /* it was removed, and is served again once it is back */
	uint64_t scan;
	unsigned unidentified;	   /* namespaces whose Identify failed in the last scan */
	struct nvme_outage outage; /* the present one, or the last */

	/* Under `lock`. The controller's thread, which alone writes `info`, reads it without. */
	pthread_mutex_t lock;
	pthread_cond_t changed;
	struct nvme_ctrlr_info info;
	struct nvme_ns *namespaces; /* by id, removed ones included */
	struct nvme_log_job *job;
	uint64_t attempts_begun;
	uint64_t attempts_ended;
	int attempt_result;
	bool reset_wanted;
	bool stopped;
};

static inline struct nvme_ctrlr *nvme_link_ctrlr(const struct nvme_link *link)
{
	return CORE_CONTAINER_OF(link->options, struct nvme_ctrlr, options);
}

/* ---- options.c ---- */

const struct nvme_transport *nvme_transport_find(const char *name);

/* ---- ctrlr.c: on any thread ---- */

void nvme_ctrlr_wake(struct nvme_ctrlr *ctrlr);
/* Asks for a reset. The first cause is the one that is reported. */
void nvme_ctrlr_fault(struct nvme_ctrlr *ctrlr, const char *format, ...) CORE_PRINTF(2, 3);
void nvme_ctrlr_notify(struct nvme_ctrlr *ctrlr, enum nvme_event event);

/* ---- The rest are for the controller's thread, unless they say otherwise ---- */

/* lifecycle.c */
void *nvme_ctrlr_run(void *ctrlr);

/* bringup.c. Tear-down follows even a failed bring-up. */
int nvme_ctrlr_bring_up(struct nvme_ctrlr *ctrlr);
void nvme_ctrlr_tear_down(struct nvme_ctrlr *ctrlr, bool shut_down);

/* admin.c */
int nvme_admin_execute(struct nvme_ctrlr *ctrlr, const char *what, const struct nvme_sqe *sqe,
		       void *data, size_t size, struct nvme_cqe *cqe);
/* A status with Do Not Retry, which is how a controller declines, is -EOPNOTSUPP. */
int nvme_admin_identify_page(struct nvme_ctrlr *ctrlr, uint8_t cns, uint32_t nsid, void *page);
int nvme_admin_get_log(struct nvme_ctrlr *ctrlr, uint8_t log, uint8_t specific, uint32_t nsid,
		       void *data, size_t size);
/* At most nvme_admin_log_part() bytes, from an offset. */
int nvme_admin_get_log_at(struct nvme_ctrlr *ctrlr, uint8_t log, uint32_t offset, void *data,
			  size_t size);
static inline size_t nvme_admin_log_part(const struct nvme_ctrlr *ctrlr)
{
	return CORE_MIN(ctrlr->max_transfer, NVME_EXECUTE_MAX);
}
/* Serves the admin queue, and sleeps until anything happens or the deadline. Fails as a wait. */
int nvme_admin_idle(struct nvme_ctrlr *ctrlr, uint64_t deadline_ns);
void nvme_admin_complete(struct nvme_queue *queue, const struct nvme_cqe *cqe);
/* Stops watching the admin queue, which is about to be closed. */
void nvme_admin_forget(struct nvme_ctrlr *ctrlr);
/* On any thread. */
const char *nvme_status_text(const struct nvme_cqe *cqe, bool fabrics_command);

/* ana.c */
int nvme_ana_refresh(struct nvme_ctrlr *ctrlr);
/* When the next refresh is due. */
uint64_t nvme_ana_due(struct nvme_ctrlr *ctrlr);
/* On a reactor: takes the namespace out of reach until the next refresh, which it asks for. */
void nvme_ns_doubt(const struct nvme_ns *ns);

/* ns.c */
int nvme_ns_scan(struct nvme_ctrlr *ctrlr);
/* Whether the last scan left a namespace to look for again. */
static inline bool nvme_ns_awaited(const struct nvme_ctrlr *ctrlr)
{
	return ctrlr->unidentified || ctrlr->info.absent_namespaces;
}

/* qpair.c and recovery.c. Each acts on all the controller's queue pairs. */
int nvme_qpairs_create(struct nvme_ctrlr *ctrlr);
/* On any control thread, once the controller's has ended. */
void nvme_qpairs_destroy(struct nvme_ctrlr *ctrlr);
/* Hands the I/O queues to reactors, and sends what has waited. */
int nvme_qpairs_start(struct nvme_ctrlr *ctrlr);
/* What the queues have done since they started. */
enum nvme_progress { NVME_PROGRESS_IDLE, NVME_PROGRESS_NONE, NVME_PROGRESS_ANSWERED };
enum nvme_progress nvme_qpairs_progress(struct nvme_ctrlr *ctrlr);
/* Sends no more. Requests wait until `give_up_ns`, then fail. Returns the commands in flight. */
unsigned nvme_qpairs_pause(struct nvme_ctrlr *ctrlr, uint64_t give_up_ns);
/* Takes the paused queues back from the reactors, and notes which commands were sent. */
void nvme_qpairs_stop(struct nvme_ctrlr *ctrlr);
/* The queues are closed: retries or fences their commands. */
void nvme_qpairs_recover(struct nvme_ctrlr *ctrlr);
/* Finds a command that has timed out and has had no abort. */
bool nvme_qpairs_next_abort(struct nvme_ctrlr *ctrlr, uint16_t *queue_id, uint16_t *cid);
