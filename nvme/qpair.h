/* The queue pair, as qpair.c (the path of a request) and recovery.c (what goes wrong) see it. */
#pragma once

#include "nvme/internal.h"

#define NVME_NO_SLOT UINT16_MAX
#define NVME_ABSENT_RETRY_NS (100 * CORE_MSEC)

/* First in, first out. Zero it to start. */
struct nvme_request_list {
	struct nvme_request *head;
	struct nvme_request *tail;
};

static inline void nvme_request_push(struct nvme_request_list *list, struct nvme_request *request)
{
	request->next = NULL;
	if (list->head)
		list->tail->next = request;
	else
		list->head = request;
	list->tail = request;
}

static inline struct nvme_request *nvme_request_pop(struct nvme_request_list *list)
{
	struct nvme_request *request = list->head;

	if (request)
		list->head = request->next;
	return request;
}

static inline struct nvme_request_list nvme_request_take_all(struct nvme_request_list *list)
{
	struct nvme_request_list all = *list;

	list->head = NULL;
	return all;
}

static inline bool nvme_request_changes_data(const struct nvme_request *request)
{
	return request->op != NVME_OP_READ && request->op != NVME_OP_FLUSH;
}

/* What becomes of a request that is held, when its time is up. */
enum nvme_after_hold {
	NVME_HOLD_THEN_RETRY,
	NVME_HOLD_THEN_MOVE, /* to another path, if there is one */
	NVME_HOLD_THEN_FAIL, /* the outage had already outlasted its patience */
};

enum nvme_slot_fate { NVME_SLOT_ON_TIME, NVME_SLOT_LATE, NVME_SLOT_ABORTED };

struct nvme_slot {
	struct nvme_request *request; /* NULL: free */
	uint16_t cid;
	uint16_t next_free;
	uint8_t age; /* in ticks of the watchdog, so that sending reads no clock */
	uint8_t fate;
	bool never_sent;
};

struct nvme_qpair {
	/* Owned by `reactor`. */
	struct nvme_queue *queue; /* NULL while down, or if another pair sends for this one */
	int (*submit)(struct nvme_queue *queue, const struct nvme_command *command);
	struct nvme_slot *slots;
	uint16_t free_slot; /* NVME_NO_SLOT also while there is no queue */
	uint16_t depth;
	uint16_t index;
	bool live;
	bool uncommitted;
	bool needs_flush;
	bool answered; /* some command, since it took its queue */
	unsigned in_flight;
	struct nvme_request_list waiting; /* for a slot, or for the controller */
	struct core_task task;
	struct nvme_request_list ended; /* for `done`, which may not run inside a submit */
	const struct nvme_transport *transport;
	struct core_timer watchdog;
	uint64_t tick_ns; /* 0: no time-outs */
	struct core_poller poller;

	struct nvme_qpair *home;       /* the pair whose queue serves this one: itself, at best */
	struct nvme_request_list held; /* each until its `release_ms` */
	struct core_timer hold_timer;
	struct core_timer knock_timer;
	struct core_timer wake_timer; /* for its queue's `wake_ns` */
	uint64_t give_up_ns;	      /* while not live: when requests stop waiting */
	uint64_t stalled_until_ns;
	struct core_ratelimit log_limit;
	struct nvme_dsm_range *ranges; /* by slot */
	struct iovec *range_iovs;

	/* Fixed. */
	struct nvme_ctrlr *ctrlr;
	struct core_reactor *reactor;

	/* Atomic: requests from other reactors, newest first. Unused if all pairs have queues. */
	_Alignas(CORE_CACHE_LINE) struct nvme_request *inbox;
	bool knocked; /* a message to read the inbox is on its way */
};

static inline bool nvme_request_fails_fast(const struct nvme_request *request)
{
	return __atomic_load_n(&request->ns->fail_fast, __ATOMIC_RELAXED);
}

/* All on the pair's reactor. */

/* Sends the request, or has it wait, move to another reactor or fail, as the pair's state asks. */
void nvme_qpair_route(struct nvme_qpair *qpair, struct nvme_request *request);
void nvme_qpair_end(struct nvme_qpair *qpair, struct nvme_request *request, int status);
/* Routes the request once `until_ns` has passed. */
void nvme_qpair_hold(struct nvme_qpair *qpair, struct nvme_request *request, uint64_t until_ns);
/* Takes a request that has NVME_REQUEST_REPLAY. */
void nvme_qpair_replay(struct nvme_qpair *qpair, struct nvme_request *request);
/* The command was answered with an error: retries or ends its request. */
void nvme_qpair_answer_error(struct nvme_qpair *qpair, struct nvme_request *request,
			     const struct nvme_cqe *cqe, bool timed_out);
void nvme_qpair_watch(struct core_timer *watchdog);
void nvme_qpair_release(struct core_timer *hold_timer);
