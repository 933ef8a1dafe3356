/* The path of a request: from the caller to a transport's queue, and back. */
#include <assert.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "nvme/qpair.h"

/* ---- Between reactors, when a controller has fewer queues than there are reactors ---- */

static void qpair_read_inbox(void *arg)
{
	struct nvme_qpair *qpair = arg;
	struct nvme_request *oldest = NULL, *request, *next;

	/* Cleared first, so that whoever posts after the exchange knocks again. */
	__atomic_store_n(&qpair->knocked, false, __ATOMIC_SEQ_CST);
	request = __atomic_exchange_n(&qpair->inbox, NULL, __ATOMIC_SEQ_CST);
	for (; request; request = next) {
		next = request->next;
		request->next = oldest;
		oldest = request;
	}
	for (request = oldest; request; request = next) {
		next = request->next;
		if (request->status == -EINPROGRESS)
			nvme_qpair_route(qpair, request);
		else
			request->done(request);
	}
}

static void qpair_knock(struct nvme_qpair *from, struct nvme_qpair *to)
{
	if (__atomic_exchange_n(&to->knocked, true, __ATOMIC_SEQ_CST) ||
	    core_reactor_send(to->reactor, qpair_read_inbox, to) == 0)
		return;
	__atomic_store_n(&to->knocked, false, __ATOMIC_SEQ_CST);
	core_timer_start(&from->knock_timer, core_now() + 100 * CORE_USEC);
}

/* A reactor's ring of messages was full. */
static void qpair_knock_again(struct core_timer *timer)
{
	struct nvme_qpair *qpair = CORE_CONTAINER_OF(timer, struct nvme_qpair, knock_timer);

	for (unsigned i = 0; i < core_reactor_count(); i++) {
		struct nvme_qpair *to = qpair->ctrlr->qpairs[i];

		if (__atomic_load_n(&to->inbox, __ATOMIC_SEQ_CST))
			qpair_knock(qpair, to);
	}
}

/* Passes on a request to send (-EINPROGRESS), or one that has ended. */
static void qpair_post(struct nvme_qpair *from, struct nvme_qpair *to, struct nvme_request *request)
{
	request->next = __atomic_load_n(&to->inbox, __ATOMIC_RELAXED);
	/* Publishes the request, and its data, before `knocked` is read. */
	while (!__atomic_compare_exchange_n(&to->inbox, &request->next, request, true,
					    __ATOMIC_SEQ_CST, __ATOMIC_RELAXED)) {
	}
	qpair_knock(from, to);
}

static inline void qpair_finish(struct nvme_qpair *qpair, struct nvme_request *request)
{
	if (CORE_LIKELY(request->origin == qpair->index))
		request->done(request);
	else
		qpair_post(qpair, qpair->ctrlr->qpairs[request->origin], request);
}

void nvme_qpair_end(struct nvme_qpair *qpair, struct nvme_request *request, int status)
{
	request->status = status;
	nvme_request_push(&qpair->ended, request);
	core_task_defer(&qpair->task);
}

/* ---- Sending ---- */

/* The transport copies a command 16 bytes at a time, and would stall on narrower stores. */
typedef uint64_t __attribute__((vector_size(16), may_alias, aligned(8))) sqe_quarter;

static inline void encode(struct nvme_command *command, const struct nvme_request *request,
			  uint8_t opcode, uint16_t cid, bool fua)
{
	const struct nvme_ns *ns = request->ns;
	sqe_quarter *quarters = (sqe_quarter *)&command->sqe;
	uint64_t lba = request->offset >> ns->block_shift;
	uint32_t cdw12 = ((request->length >> ns->block_shift) - 1) | (fua ? NVME_IO_FUA << 16 : 0);

	quarters[0] = (sqe_quarter){ opcode | (uint32_t)cid << 16 | (uint64_t)ns->nsid << 32, 0 };
	quarters[1] = (sqe_quarter){ 0, 0 };
	quarters[2] = (sqe_quarter){ 0, lba };
	quarters[3] = (sqe_quarter){ cdw12, 0 };
}

static inline uint16_t qpair_take_slot(struct nvme_qpair *qpair, struct nvme_request *request)
{
	struct nvme_slot *slot = &qpair->slots[qpair->free_slot];

	qpair->free_slot = slot->next_free;
	qpair->in_flight++;
	slot->request = request;
	slot->age = slot->fate = 0;
	return slot->cid += 1U << NVME_SLOT_BITS;
}

static inline struct nvme_request *qpair_free_slot(struct nvme_qpair *qpair, unsigned index)
{
	struct nvme_request *request = qpair->slots[index].request;

	qpair->slots[index].request = NULL;
	qpair->slots[index].next_free = qpair->free_slot;
	qpair->free_slot = index;
	qpair->in_flight--;
	return request;
}

static inline void qpair_send_command(struct nvme_qpair *qpair, const struct nvme_command *command)
{
	int rc = qpair->submit(qpair->queue, command);

	if (CORE_UNLIKELY(rc < 0))
		nvme_qpair_end(qpair, qpair_free_slot(qpair, nvme_cid_slot(command->sqe.cid)), rc);
	/* Set only while the task is queued, or has yet to reach its commit. */
	if (CORE_UNLIKELY(!qpair->uncommitted)) {
		qpair->uncommitted = true;
		core_task_defer(&qpair->task);
	}
}

__attribute__((noinline)) static void qpair_send_other(struct nvme_qpair *qpair,
						       struct nvme_request *request)
{
	unsigned index = qpair->free_slot;
	struct nvme_command command = { 0 };
	struct nvme_sqe *sqe = &command.sqe;

	if (request->op == NVME_OP_FLUSH && !qpair->needs_flush) {
		nvme_qpair_end(qpair, request, 0);
		return;
	}
	encode(&command, request, nvme_cmd_write_zeroes, qpair_take_slot(qpair, request),
	       request->flags & NVME_REQUEST_FUA);
	if (request->op == NVME_OP_FLUSH) {
		sqe->opcode = nvme_cmd_flush;
		sqe->lba = sqe->cdw12 = 0;
	} else if (request->op == NVME_OP_DISCARD) {
		qpair->ranges[index] =
			(struct nvme_dsm_range){ .nlb = request->length >> request->ns->block_shift,
						 .slba = sqe->lba };
		command.iov = &qpair->range_iovs[index];
		command.iov_count = 1;
		command.length = sizeof(struct nvme_dsm_range);
		sqe->opcode = nvme_cmd_dsm;
		sqe->cdw10 = sqe->cdw12 = 0;
		sqe->cdw11 = NVME_DSMGMT_AD;
	} else if (request->flags & NVME_REQUEST_UNMAP && request->ns->zeroes_deallocate) {
		sqe->cdw12 |= NVME_IO_DEAC << 16;
	}
	qpair_send_command(qpair, &command);
}

static inline __attribute__((always_inline)) void
qpair_send_data(struct nvme_qpair *qpair, struct nvme_request *request, bool fua)
{
	struct nvme_command command;

	_Static_assert(nvme_cmd_read - NVME_OP_WRITE == nvme_cmd_write && NVME_OP_READ == 0, "");
	command.iov = request->iov;
	command.iov_count = request->iov_count;
	command.length = request->length;
	encode(&command, request, nvme_cmd_read - request->op, qpair_take_slot(qpair, request),
	       fua);
	qpair_send_command(qpair, &command);
}

static void qpair_send(struct nvme_qpair *qpair, struct nvme_request *request)
{
	if (request->op <= NVME_OP_WRITE)
		qpair_send_data(qpair, request, request->flags & NVME_REQUEST_FUA);
	else
		qpair_send_other(qpair, request);
}

static inline bool qpair_ns_barred(const struct nvme_request *request)
{
	return __atomic_load_n(&request->ns->barred, __ATOMIC_RELAXED);
}

static inline bool qpair_has_room(const struct nvme_qpair *qpair)
{
	return qpair->live && qpair->free_slot != NVME_NO_SLOT;
}

void nvme_qpair_route(struct nvme_qpair *qpair, struct nvme_request *request)
{
	bool absent = qpair_ns_barred(request);

	if (__atomic_load_n(&request->ns->removed, __ATOMIC_RELAXED)) {
		nvme_qpair_end(qpair, request, -ENODEV);
	} else if ((!qpair->live || absent) && nvme_request_fails_fast(request)) {
		nvme_qpair_end(qpair, request, -EAGAIN);
	} else if ((!qpair->live || absent) &&
		   nvme_qpair_reach(qpair, request->ns) == NVME_REACH_NEVER) {
		nvme_qpair_end(qpair, request, -ENOLINK);
	} else if (absent) {
		nvme_qpair_hold(qpair, request, core_now() + NVME_ABSENT_RETRY_NS);
	} else if (qpair->live && qpair->home != qpair) {
		request->status = -EINPROGRESS;
		qpair_post(qpair, qpair->home, request);
	} else {
		nvme_request_push(&qpair->waiting, request);
		core_task_defer(&qpair->task);
	}
}

static inline bool qpair_can_send(const struct nvme_qpair *qpair,
				  const struct nvme_request *request)
{
	return qpair_has_room(qpair) && !qpair->waiting.head && !qpair_ns_barred(request);
}

__attribute__((noinline)) static void qpair_submit_any(struct nvme_qpair *qpair,
						       struct nvme_request *request)
{
	if (request->flags & NVME_REQUEST_REPLAY)
		nvme_qpair_replay(qpair, request);
	else if (qpair_can_send(qpair, request))
		qpair_send(qpair, request);
	else
		nvme_qpair_route(qpair, request);
}

void nvme_qpair_submit(struct nvme_qpair *qpair, struct nvme_request *request)
{
	bool plain = (request->op | request->flags << 8) <= NVME_OP_WRITE; /* with no flags */

	assert(qpair->reactor == core_reactor_self());
	request->origin = qpair->index;
	request->retries = 0;
	if (CORE_LIKELY(plain && qpair_can_send(qpair, request)))
		qpair_send_data(qpair, request, false);
	else
		qpair_submit_any(qpair, request);
}

void nvme_qpair_resubmit(struct nvme_qpair *qpair, struct nvme_request *request)
{
	assert(qpair->reactor == core_reactor_self());
	request->origin = qpair->index;
	if (request->flags & NVME_REQUEST_REPLAY)
		nvme_qpair_replay(qpair, request);
	else
		nvme_qpair_route(qpair, request);
}

enum nvme_reach nvme_qpair_reach(const struct nvme_qpair *qpair, const struct nvme_ns *ns)
{
	unsigned state = __atomic_load_n(&ns->ana_state, __ATOMIC_RELAXED);
	uint64_t give_up_ns = qpair->give_up_ns;

	if (CORE_UNLIKELY(__atomic_load_n(&ns->barred, __ATOMIC_RELAXED))) {
		if (__atomic_load_n(&ns->removed, __ATOMIC_RELAXED))
			return NVME_REACH_NEVER;
		give_up_ns =
			CORE_MIN(give_up_ns, __atomic_load_n(&ns->give_up_ns, __ATOMIC_RELAXED));
	} else if (qpair->live) {
		if (state <= NVME_ANA_STATE_NONOPTIMIZED &&
		    !__atomic_load_n(&ns->doubted, __ATOMIC_RELAXED)) {
			if (CORE_UNLIKELY(qpair->stalled_until_ns) &&
			    core_now() < qpair->stalled_until_ns)
				return NVME_REACH_STALLED;
			return state == NVME_ANA_STATE_OPTIMIZED ? NVME_REACH_OPTIMIZED
								 : NVME_REACH_NON_OPTIMIZED;
		}
		give_up_ns = __atomic_load_n(&ns->give_up_ns, __ATOMIC_RELAXED);
	}
	return core_now() < give_up_ns ? NVME_REACH_LATER : NVME_REACH_NEVER;
}

/* Ends a batch. */
static void qpair_run_task(struct core_task *task)
{
	struct nvme_qpair *qpair = CORE_CONTAINER_OF(task, struct nvme_qpair, task);
	struct nvme_request_list ended = nvme_request_take_all(&qpair->ended);
	struct nvme_request *request;

	while ((request = nvme_request_pop(&ended)))
		qpair_finish(qpair, request);
	while (qpair_has_room(qpair) && (request = nvme_request_pop(&qpair->waiting))) {
		if (qpair_ns_barred(request))
			nvme_qpair_route(qpair, request);
		else
			qpair_send(qpair, request);
	}
	if (!qpair->uncommitted)
		return;
	qpair->uncommitted = false;
	if (!qpair->queue || qpair->queue->failed)
		return;
	qpair->transport->commit(qpair->queue);
	core_poller_wake(&qpair->poller);
	if (!qpair->watchdog.running && qpair->tick_ns)
		core_timer_start(&qpair->watchdog, core_now() + qpair->tick_ns);
}

/* ---- Completing ---- */

void nvme_queue_fail(struct nvme_queue *queue, const char *format, ...)
{
	char cause[NVME_MESSAGE_MAX];
	va_list args;

	va_start(args, format);
	vsnprintf(cause, sizeof(cause), format, args);
	va_end(args);
	queue->failed = true;
	if (queue->qpair && queue->qpair->live) {
		/* The controller's thread will say how long requests may wait. */
		queue->qpair->live = false;
		queue->qpair->give_up_ns = NVME_FOREVER;
	}
	nvme_ctrlr_fault(nvme_link_ctrlr(queue->link), "queue %u: %s", queue->id, cause);
}

void nvme_queue_complete(struct nvme_queue *queue, const struct nvme_cqe *cqe)
{
	struct nvme_qpair *qpair = queue->qpair;
	unsigned index = nvme_cid_slot(cqe->cid);
	struct nvme_request *request;

	if (CORE_UNLIKELY(!qpair)) {
		nvme_admin_complete(queue, cqe);
		return;
	}
	if (CORE_UNLIKELY(index >= qpair->depth || qpair->slots[index].cid != cqe->cid ||
			  !qpair->slots[index].request)) {
		nvme_queue_fail(queue, "an answer to command %#x, which is not in flight",
				cqe->cid);
		return;
	}
	request = qpair_free_slot(qpair, index);
	qpair->answered = true;
	if (CORE_UNLIKELY(nvme_cqe_code(cqe) != NVME_SC_SUCCESS)) {
		nvme_qpair_answer_error(qpair, request, cqe,
					qpair->slots[index].fate != NVME_SLOT_ON_TIME);
		return;
	}
	request->status = 0;
	qpair_finish(qpair, request);
}

static bool qpair_poll(struct core_poller *poller)
{
	struct nvme_qpair *qpair = CORE_CONTAINER_OF(poller, struct nvme_qpair, poller);

	if (CORE_UNLIKELY(qpair->queue->failed))
		return false;
	if (!qpair->transport->poll(qpair->queue))
		return poller->fd < 0 && qpair->in_flight > 0;
	if (qpair->waiting.head)
		core_task_defer(&qpair->task);
	return true;
}

static void qpair_arm(struct core_poller *poller)
{
	struct nvme_qpair *qpair = CORE_CONTAINER_OF(poller, struct nvme_qpair, poller);

	if (!qpair->transport->arm || qpair->queue->failed)
		return;
	qpair->transport->arm(qpair->queue);
	if (qpair->queue->wake_ns)
		core_timer_start(&qpair->wake_timer, qpair->queue->wake_ns);
}

static void qpair_wake(struct core_timer *timer)
{
	core_poller_wake(&CORE_CONTAINER_OF(timer, struct nvme_qpair, wake_timer)->poller);
}

static void qpair_disarm(struct core_poller *poller)
{
	struct nvme_qpair *qpair = CORE_CONTAINER_OF(poller, struct nvme_qpair, poller);

	core_timer_stop(&qpair->wake_timer);
	if (qpair->transport->disarm && !qpair->queue->failed)
		qpair->transport->disarm(qpair->queue);
}

/* ---- Creating and destroying ---- */

struct nvme_qpair *nvme_ctrlr_qpair(struct nvme_ctrlr *ctrlr, const struct core_reactor *reactor)
{
	return ctrlr->qpairs[core_reactor_index(reactor)];
}

static struct nvme_qpair *qpair_create(struct nvme_ctrlr *ctrlr, unsigned index)
{
	size_t depth = ctrlr->options.queue_depth;
	struct nvme_qpair *qpair = core_alloc_lines(
		sizeof(*qpair) + depth * (sizeof(struct nvme_slot) + sizeof(struct iovec)));

	if (!qpair)
		return NULL;
	*qpair = (struct nvme_qpair){
		.submit = ctrlr->link->transport->submit,
		.slots = (struct nvme_slot *)(qpair + 1),
		.free_slot = NVME_NO_SLOT,
		.index = index,
		.task.run = qpair_run_task,
		.transport = ctrlr->link->transport,
		.watchdog.expire = nvme_qpair_watch,
		.poller = { .poll = qpair_poll, .arm = qpair_arm, .disarm = qpair_disarm },
		.hold_timer.expire = nvme_qpair_release,
		.knock_timer.expire = qpair_knock_again,
		.wake_timer.expire = qpair_wake,
		.give_up_ns = NVME_FOREVER,
		.ranges = (struct nvme_dsm_range *)ctrlr->ranges->addr + index * depth,
		.ctrlr = ctrlr,
		.reactor = core_reactor_at(index),
	};
	qpair->range_iovs = (struct iovec *)(qpair->slots + depth);
	for (size_t i = 0; i < depth; i++)
		qpair->range_iovs[i] = (struct iovec){ &qpair->ranges[i], sizeof(*qpair->ranges) };
	return qpair;
}

int nvme_qpairs_create(struct nvme_ctrlr *ctrlr)
{
	ctrlr->qpairs = calloc(core_reactor_count(), sizeof(struct nvme_qpair *));
	for (unsigned i = 0; i < core_reactor_count(); i++) {
		if (!ctrlr->qpairs || !(ctrlr->qpairs[i] = qpair_create(ctrlr, i)))
			return core_fail(-ENOMEM, "%s: out of memory", ctrlr->name);
	}
	return 0;
}

static void qpair_quiesce(void *arg)
{
	struct nvme_qpair *qpair = arg;

	assert(!qpair->in_flight && !qpair->waiting.head && !qpair->held.head);
	core_task_cancel(&qpair->task);
	core_timer_stop(&qpair->hold_timer);
	core_timer_stop(&qpair->knock_timer);
}

void nvme_qpairs_destroy(struct nvme_ctrlr *ctrlr)
{
	unsigned count = 0;

	while (ctrlr->qpairs && count < core_reactor_count() && ctrlr->qpairs[count])
		count++;
	/* After the first round nobody knocks; the second comes behind any knock on its way. */
	for (unsigned i = 0; i < 2 * count; i++)
		core_reactor_call(core_reactor_at(i % count), qpair_quiesce,
				  ctrlr->qpairs[i % count]);
	for (unsigned i = 0; i < count; i++)
		free(ctrlr->qpairs[i]);
	free(ctrlr->qpairs);
}
