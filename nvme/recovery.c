/* What a queue pair does when things go wrong: errors, time-outs, and the loss of its queue. */
#include <assert.h>
#include <errno.h>
#include <inttypes.h>
#include <unistd.h>

#include "nvme/qpair.h"

#define TICKS_PER_TIMEOUT 4
#define PATH_RETRY_NS (100 * CORE_MSEC)
#define NOT_READY_RETRY_NS CORE_SEC
#define STALL_PENALTY 5 /* a path is avoided for so many times what its stall cost a write */

static const char *const op_names[] = { "read", "write", "flush", "discard", "zeroing" };

/* ---- Holding requests back ---- */

static void hold_timer_start_by(struct nvme_qpair *qpair, uint64_t deadline_ns)
{
	if (!qpair->hold_timer.running || deadline_ns < qpair->hold_timer.deadline_ns)
		core_timer_start(&qpair->hold_timer, deadline_ns);
}

static void hold(struct nvme_qpair *qpair, struct nvme_request *request, uint64_t until_ns,
		 enum nvme_after_hold after)
{
	uint64_t until_ms = until_ns / CORE_MSEC + 1;

	request->release_ms = until_ms; /* it wraps, and is compared by difference */
	request->after_hold = after;
	nvme_request_push(&qpair->held, request);
	hold_timer_start_by(qpair, until_ms * CORE_MSEC);
}

void nvme_qpair_hold(struct nvme_qpair *qpair, struct nvme_request *request, uint64_t until_ns)
{
	hold(qpair, request, until_ns, NVME_HOLD_THEN_RETRY);
}

unsigned nvme_qpair_count_held(const struct nvme_qpair *qpair, const struct nvme_ns *ns)
{
	unsigned count = 0;

	for (const struct nvme_request *held = qpair->held.head; held; held = held->next)
		count += held->ns == ns;
	return count;
}

/*
 * All that is known of the other server's death is that it came before this replay did: we may have
 * stood by, attached, for long, and each disk may come from a server of its own.
 */
void nvme_qpair_replay(struct nvme_qpair *qpair, struct nvme_request *request)
{
	uint64_t fence_ns = __atomic_load_n(&qpair->ctrlr->info.fence_ns, __ATOMIC_RELAXED);
	uint32_t age_ms = (uint32_t)(core_now() / CORE_MSEC) - request->replayed_ms;
	uint64_t waited_ns = age_ms ? (age_ms - 1) * CORE_MSEC : 0; /* at least */

	if (nvme_request_changes_data(request) && waited_ns < fence_ns)
		nvme_qpair_hold(qpair, request, core_now() + fence_ns - waited_ns);
	else
		nvme_qpair_route(qpair, request);
}

static void count_retry(struct nvme_request *request)
{
	if (request->retries < UINT8_MAX)
		request->retries++;
}

static bool out_of_retries(const struct nvme_qpair *qpair, const struct nvme_request *request)
{
	int limit = qpair->ctrlr->options.policy.retry_count;

	return limit >= 0 && request->retries > CORE_MIN(limit, UINT8_MAX - 1);
}

static void retry_unanswered(struct nvme_qpair *qpair, struct nvme_request *request)
{
	if (out_of_retries(qpair, request))
		nvme_qpair_end(qpair, request, -ETIMEDOUT);
	else
		nvme_qpair_route(qpair, request);
}

/* The pair's state has changed, and with it what becomes of the requests that wait. */
static void reroute_waiting(struct nvme_qpair *qpair)
{
	struct nvme_request_list waiting = nvme_request_take_all(&qpair->waiting);
	struct nvme_request *request;

	while ((request = nvme_request_pop(&waiting)))
		nvme_qpair_route(qpair, request);
	if (!qpair->live && qpair->give_up_ns != NVME_FOREVER && qpair->give_up_ns > core_now())
		hold_timer_start_by(qpair, qpair->give_up_ns);
}

void nvme_qpair_release(struct core_timer *hold_timer)
{
	struct nvme_qpair *qpair = CORE_CONTAINER_OF(hold_timer, struct nvme_qpair, hold_timer);
	struct nvme_request_list held = nvme_request_take_all(&qpair->held);
	uint64_t now_ms = core_now() / CORE_MSEC;
	struct nvme_request *request;

	while ((request = nvme_request_pop(&held))) {
		int32_t left_ms = (int32_t)(request->release_ms - (uint32_t)now_ms);

		if (left_ms > 0)
			hold(qpair, request, (now_ms + left_ms - 1) * CORE_MSEC,
			     request->after_hold);
		else if (request->after_hold == NVME_HOLD_THEN_FAIL)
			nvme_qpair_end(qpair, request,
				       out_of_retries(qpair, request) ? -ETIMEDOUT : -ENOLINK);
		else if (request->after_hold == NVME_HOLD_THEN_MOVE &&
			 nvme_request_fails_fast(request) && !out_of_retries(qpair, request))
			nvme_qpair_end(qpair, request, -EAGAIN);
		else
			retry_unanswered(qpair, request);
	}
	if (!qpair->live)
		reroute_waiting(qpair);
}

/* ---- Errors ---- */

static int status_errno(const struct nvme_request *request, uint16_t code)
{
	switch (code) {
	case NVME_SC_INVALID_OPCODE:
	case NVME_SC_INVALID_FIELD:
		return request->op >= NVME_OP_DISCARD ? -EOPNOTSUPP : -EIO;
	case NVME_SC_INVALID_NS:
		return -ENODEV;
	case NVME_SC_NS_WRITE_PROTECTED:
	case NVME_SCT_CMD_SPECIFIC << NVME_SCT_SHIFT | NVME_SC_READ_ONLY:
		return -EROFS;
	case NVME_SC_LBA_RANGE:
		return -ERANGE;
	case NVME_SC_CAP_EXCEEDED:
		return -ENOSPC;
	default:
		return code >> NVME_SCT_SHIFT == NVME_SCT_PATH ? -ENOLINK : -EIO;
	}
}

/* Asymmetric access: the namespace is out of this path's reach until the target says otherwise. */
static bool is_ana_status(uint16_t code)
{
	unsigned sc = code & NVME_SC_MASK;

	return code >> NVME_SCT_SHIFT == NVME_SCT_PATH && sc >= NVME_SC_ANA_PERSISTENT_LOSS &&
	       sc <= NVME_SC_ANA_TRANSITION;
}

void nvme_qpair_answer_error(struct nvme_qpair *qpair, struct nvme_request *request,
			     const struct nvme_cqe *cqe, bool timed_out)
{
	uint16_t code = nvme_cqe_code(cqe);
	bool aborted = timed_out && code == NVME_SC_ABORT_REQ;
	bool final = (cqe->status >> 1) & NVME_SC_DNR && !aborted;
	int status = aborted ? -ETIMEDOUT : status_errno(request, code);
	bool elsewhere =
		(status == -ENOLINK || status == -ENODEV) && nvme_request_fails_fast(request);

	/* The namespace may have left this controller alone. */
	if (status == -ENODEV && elsewhere)
		__atomic_store_n(&qpair->ctrlr->rescan_wanted, true, __ATOMIC_RELAXED);
	if (elsewhere || is_ana_status(code))
		nvme_ns_doubt(request->ns);
	if (elsewhere) {
		nvme_qpair_end(qpair, request, -EAGAIN);
		return;
	}
	if (is_ana_status(code))
		final = nvme_qpair_reach(qpair, request->ns) == NVME_REACH_NEVER;
	else
		count_retry(request);

	if (final || status == -EOPNOTSUPP || out_of_retries(qpair, request)) {
		if (core_ratelimit_pass(&qpair->log_limit))
			core_log(CORE_LOG_WARNING,
				 "%s: namespace %u: %s of %u bytes at %" PRIu64 " failed: %s (%#x)",
				 qpair->ctrlr->name, request->ns->nsid, op_names[request->op],
				 request->length, request->offset, nvme_status_text(cqe, false),
				 code);
		nvme_qpair_end(qpair, request, status);
	} else if (status == -ENOLINK) {
		nvme_qpair_hold(qpair, request, core_now() + PATH_RETRY_NS);
	} else if (code == NVME_SC_NS_NOT_READY || code == NVME_SC_FORMAT_IN_PROGRESS) {
		nvme_qpair_hold(qpair, request, core_now() + NOT_READY_RETRY_NS);
	} else {
		nvme_qpair_route(qpair, request);
	}
}

/* ---- Time-outs ---- */

static void avoid_path(struct nvme_ctrlr *ctrlr)
{
	uint64_t cost_ns = ctrlr->options.policy.io_timeout_ns +
			   __atomic_load_n(&ctrlr->info.fence_ns, __ATOMIC_RELAXED);

	__atomic_store_n(&ctrlr->stalled_until_ns, core_now() + STALL_PENALTY * cost_ns,
			 __ATOMIC_RELAXED);
}

static void slot_time_out(struct nvme_qpair *qpair, struct nvme_slot *slot)
{
	struct nvme_ctrlr *ctrlr = qpair->ctrlr;
	enum nvme_timeout_action action = ctrlr->options.policy.timeout_action;
	const char *op = op_names[slot->request->op];
	bool first = slot->fate == NVME_SLOT_ON_TIME;

	slot->age = 0;
	if (first) {
		slot->fate = NVME_SLOT_LATE;
		__atomic_fetch_add(&ctrlr->timeouts, 1, __ATOMIC_RELAXED);
	}
	/* An abort proves nothing on a fabric, where the command may still be on its way. */
	if (action == NVME_TIMEOUT_RESET ||
	    (action == NVME_TIMEOUT_ABORT && (!first || qpair->transport->fabrics))) {
		avoid_path(ctrlr);
		nvme_ctrlr_fault(ctrlr, "queue %u: a %s timed out", qpair->queue->id, op);
		return;
	}
	if (core_ratelimit_pass(&qpair->log_limit))
		core_log(CORE_LOG_WARNING, "%s: queue %u: a %s timed out; %s", ctrlr->name,
			 qpair->queue->id, op,
			 action == NVME_TIMEOUT_ABORT ? "aborting it" : "still waiting");
	if (action == NVME_TIMEOUT_ABORT &&
	    !__atomic_exchange_n(&ctrlr->abort_wanted, true, __ATOMIC_RELAXED))
		nvme_ctrlr_wake(ctrlr);
}

void nvme_qpair_watch(struct core_timer *watchdog)
{
	struct nvme_qpair *qpair = CORE_CONTAINER_OF(watchdog, struct nvme_qpair, watchdog);

	if (!qpair->in_flight)
		return;
	/* If only an interrupt was lost, this finds the answer some ticks before it is late. */
	core_poller_wake(&qpair->poller);
	for (unsigned i = 0; i < qpair->depth; i++) {
		if (qpair->slots[i].request && ++qpair->slots[i].age > TICKS_PER_TIMEOUT)
			slot_time_out(qpair, &qpair->slots[i]);
	}
	core_timer_start(watchdog, core_now() + qpair->tick_ns);
}

/* ---- Calls from control threads, mostly the controller's ---- */

/* The controller's thread waits meanwhile, so a reactor may read what that thread owns. */
struct qpair_call {
	void (*function)(struct nvme_qpair *qpair, struct qpair_call *call);
	struct nvme_qpair *qpair;
	uint64_t time_ns;
	int result;
	uint16_t queue_id;
	uint16_t cid;
};

static void call_one(void *arg)
{
	struct qpair_call *call = arg;

	call->function(call->qpair, call);
}

static int call_all(struct nvme_ctrlr *ctrlr, struct qpair_call *call)
{
	for (unsigned i = 0; i < core_reactor_count(); i++) {
		call->qpair = ctrlr->qpairs[i];
		core_reactor_call(call->qpair->reactor, call_one, call);
	}
	return call->result;
}

static void reroute(struct nvme_qpair *qpair, struct qpair_call *call)
{
	reroute_waiting(qpair);
}

void nvme_ns_set_fail_fast(const struct nvme_ns *ns, bool fail_fast)
{
	if (__atomic_exchange_n(&((struct nvme_ns *)ns)->fail_fast, fail_fast, __ATOMIC_RELAXED) !=
	    fail_fast)
		call_all(ns->ctrlr, &(struct qpair_call){ .function = reroute });
}

static void find_held(struct nvme_qpair *qpair, struct qpair_call *call)
{
	call->result |= qpair->held.head != NULL;
}

void nvme_ctrlr_drain(struct nvme_ctrlr *ctrlr)
{
	while (call_all(ctrlr, &(struct qpair_call){ .function = find_held }))
		usleep(10000);
}

static void find_abort(struct nvme_qpair *qpair, struct qpair_call *call)
{
	for (unsigned i = 0; i < qpair->depth && !call->result; i++) {
		struct nvme_slot *slot = &qpair->slots[i];

		if (slot->request && slot->fate == NVME_SLOT_LATE) {
			slot->fate = NVME_SLOT_ABORTED;
			call->queue_id = qpair->queue->id;
			call->cid = slot->cid;
			call->result = 1;
		}
	}
}

bool nvme_qpairs_next_abort(struct nvme_ctrlr *ctrlr, uint16_t *queue_id, uint16_t *cid)
{
	struct qpair_call call = { .function = find_abort };

	call_all(ctrlr, &call);
	*queue_id = call.queue_id;
	*cid = call.cid;
	return call.result;
}

static void take_queue(struct nvme_qpair *qpair, struct qpair_call *call)
{
	struct nvme_ctrlr *ctrlr = qpair->ctrlr;
	struct nvme_queue *queue = NULL;

	assert(ctrlr->queue_count > 0);
	qpair->answered = false;
	for (unsigned i = 0; i < ctrlr->queue_count; i++) {
		if (ctrlr->queues[i]->qpair == qpair)
			queue = ctrlr->queues[i];
	}
	qpair->home = queue ? qpair : ctrlr->queues[qpair->index % ctrlr->queue_count]->qpair;
	if (!queue)
		return;
	qpair->poller.fd = queue->fd;
	qpair->poller.watch_writable = queue->watch_writable;
	if (core_poller_add(qpair->reactor, &qpair->poller) < 0) {
		call->result = -ENOMEM;
		return;
	}
	qpair->queue = queue;
	qpair->depth = queue->depth;
	qpair->needs_flush = ctrlr->needs_flush;
	qpair->tick_ns = ctrlr->options.policy.io_timeout_ns / TICKS_PER_TIMEOUT;
	for (unsigned i = queue->depth; i-- > 0;) {
		qpair->slots[i] = (struct nvme_slot){ .cid = i, .next_free = qpair->free_slot };
		qpair->free_slot = i;
	}
}

static void go_live(struct nvme_qpair *qpair, struct qpair_call *call)
{
	qpair->give_up_ns = NVME_FOREVER;
	qpair->stalled_until_ns =
		__atomic_load_n(&qpair->ctrlr->stalled_until_ns, __ATOMIC_RELAXED);
	qpair->live = !qpair->queue || !qpair->queue->failed;
	reroute_waiting(qpair);
}

static void go_live_if_home(struct nvme_qpair *qpair, struct qpair_call *call)
{
	if (qpair->home == qpair)
		go_live(qpair, call);
}

int nvme_qpairs_start(struct nvme_ctrlr *ctrlr)
{
	unsigned given = 0;

	if (!ctrlr->queue_count)
		return 0;
	/* Reactors on the drive's node get queues first, as that is where the I/O is placed. */
	for (int near = 1; near >= 0; near--) {
		for (unsigned i = 0; i < core_reactor_count() && given < ctrlr->queue_count; i++) {
			struct core_reactor_info info;

			core_reactor_get_info(core_reactor_at(i), &info);
			if ((info.numa_node == ctrlr->link->numa_node) == near)
				ctrlr->queues[given++]->qpair = ctrlr->qpairs[i];
		}
	}
	if (call_all(ctrlr, &(struct qpair_call){ .function = take_queue }) < 0)
		return core_fail(-ENOMEM, "%s: a reactor cannot watch one more queue", ctrlr->name);
	/* No pair passes a request on to a home that would still refuse it. */
	call_all(ctrlr, &(struct qpair_call){ .function = go_live_if_home });
	call_all(ctrlr, &(struct qpair_call){ .function = go_live });
	return 0;
}

static void find_progress(struct nvme_qpair *qpair, struct qpair_call *call)
{
	if (qpair->in_flight || qpair->waiting.head || qpair->held.head)
		call->result = CORE_MAX(call->result, NVME_PROGRESS_NONE);
	if (qpair->answered)
		call->result = NVME_PROGRESS_ANSWERED;
}

enum nvme_progress nvme_qpairs_progress(struct nvme_ctrlr *ctrlr)
{
	return call_all(ctrlr, &(struct qpair_call){ .function = find_progress });
}

static void pause_qpair(struct nvme_qpair *qpair, struct qpair_call *call)
{
	qpair->live = false;
	qpair->give_up_ns = call->time_ns;
	reroute_waiting(qpair);
	call->result += (int)qpair->in_flight;
}

unsigned nvme_qpairs_pause(struct nvme_ctrlr *ctrlr, uint64_t give_up_ns)
{
	return call_all(ctrlr,
			&(struct qpair_call){ .function = pause_qpair, .time_ns = give_up_ns });
}

static void give_queue_back(struct nvme_qpair *qpair, struct qpair_call *call)
{
	if (!qpair->queue)
		return;
	/* Each answer that has already come spares a retry, and perhaps a fence. */
	qpair->poller.poll(&qpair->poller);
	core_poller_remove(&qpair->poller);
	core_timer_stop(&qpair->wake_timer);
	core_timer_stop(&qpair->watchdog);
	qpair->queue = NULL;
	qpair->free_slot = NVME_NO_SLOT;
}

void nvme_qpairs_stop(struct nvme_ctrlr *ctrlr)
{
	const struct nvme_transport *transport = ctrlr->link->transport;

	call_all(ctrlr, &(struct qpair_call){ .function = give_queue_back });
	for (unsigned i = 0; i < ctrlr->queue_count && transport->was_sent; i++) {
		struct nvme_queue *queue = ctrlr->queues[i];

		/* Without a queue, a reactor leaves its slots alone until it is called again. */
		for (unsigned j = 0; queue->qpair && j < queue->qpair->depth; j++) {
			struct nvme_slot *slot = &queue->qpair->slots[j];

			slot->never_sent = slot->request && !transport->was_sent(queue, slot->cid);
		}
	}
}

static void recover_commands(struct nvme_qpair *qpair, struct qpair_call *call)
{
	/* Several paths that all flap would else pass a request round for ever. 0 is a stop. */
	bool flaps = qpair->give_up_ns && core_now() >= qpair->give_up_ns;

	if (flaps && qpair->in_flight)
		avoid_path(qpair->ctrlr);
	for (unsigned i = 0; i < qpair->depth; i++) {
		const struct nvme_slot *slot = &qpair->slots[i];
		struct nvme_request *request = slot->request;

		if (!request)
			continue;
		/* On PCIe any command may be what broke the drive, and must not do so for ever. */
		if (slot->fate != NVME_SLOT_ON_TIME || !qpair->transport->fabrics ||
		    (flaps && nvme_request_fails_fast(request)))
			count_retry(request);
		if (qpair->ctrlr->info.fence_ns && !slot->never_sent &&
		    nvme_request_changes_data(request))
			hold(qpair, request, call->time_ns,
			     core_now() < qpair->give_up_ns ? NVME_HOLD_THEN_MOVE
							    : NVME_HOLD_THEN_FAIL);
		else
			retry_unanswered(qpair, request);
	}
	qpair->in_flight = qpair->depth = 0;
}

void nvme_qpairs_recover(struct nvme_ctrlr *ctrlr)
{
	call_all(ctrlr, &(struct qpair_call){ .function = recover_commands,
					      .time_ns = core_clock() + ctrlr->info.fence_ns });
}
