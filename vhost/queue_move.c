/* Moves a running queue to another reactor, once its requests have completed. */
#include <errno.h>
#include <limits.h>

#include "vhost/queue_internal.h"

/* A move gives up after this long with no completion, or if a request is passed by this much. */
#define MOVE_PATIENCE_NS (200 * CORE_MSEC)
/* It waits longer for a backlog that is served in order, as new requests would have done anyway. */
#define MOVE_BACKLOG_NS CORE_SEC
/* It looks this often whether the queue has drained, so that no completion has to look for it. */
#define MOVE_POLL_NS (20 * CORE_USEC)

/* One reactor hands the queue straight to the other, so that the guest waits for no third thread.
 */
struct move {
	struct vhost_queue *queue;
	struct core_reactor *to;
	struct core_timer timer;
	uint64_t review_ns;
	unsigned in_flight;  /* at the last review */
	const char *refusal; /* why the queue has not left its reactor */
	sem_t ended;
};

/* A request that has completed keeps its `start_ns` until its head is used again. */
static bool has_slow_request(struct vhost_queue *queue)
{
	uint64_t oldest_ns = core_now(), newest_done_ns = 0;

	for (unsigned head = 0; head < queue->ring.size; head++) {
		uint64_t start_ns = request_of(vhost_ring_chain(&queue->ring, head))->io.start_ns;

		if (queue->ring.taken[head])
			oldest_ns = CORE_MIN(oldest_ns, start_ns);
		else
			newest_done_ns = CORE_MAX(newest_done_ns, start_ns);
	}
	return oldest_ns + MOVE_PATIENCE_NS < newest_done_ns ||
	       oldest_ns + MOVE_BACKLOG_NS < core_now();
}

static bool is_worth_waiting(struct move *move)
{
	struct vhost_queue *queue = move->queue;

	if (core_now() < move->review_ns)
		return true;
	if (queue->in_flight == move->in_flight || has_slow_request(queue))
		return false;
	move->in_flight = queue->in_flight;
	move->review_ns = core_now() + MOVE_PATIENCE_NS;
	return true;
}

static void go_on(struct vhost_queue *queue)
{
	queue->halted &= ~MOVING;
	core_poller_wake(&queue->poller);
}

/* Returns false, with nothing changed, if this reactor cannot wait for its kicks. */
static bool settle_here(struct vhost_queue *queue)
{
	if (core_poller_add(core_reactor_self(), &queue->poller) < 0)
		return false;
	queue->reactor = core_reactor_self();
	bdev_handle_channel_arrive(&queue->storage);
	if (queue->halted & OWING)
		core_timer_start(&queue->repayment, core_now());
	go_on(queue);
	vhost_ring_want_kicks(&queue->ring, false);
	return true;
}

static void arrive(void *arg)
{
	struct move *move = arg;

	settle_here(move->queue);
	sem_post(&move->ended);
}

static void come_back(void *arg)
{
	struct vhost_queue *queue = arg;

	if (settle_here(queue))
		return;
	bdev_handle_channel_arrive(&queue->storage);
	queue->halted &= ~MOVING;
	queue->ring.broken = "its kick descriptor cannot be waited for";
	vhost_queue_report_break(queue);
}

static void refuse(struct move *move, const char *why)
{
	move->refusal = why;
	sem_post(&move->ended);
}

/* Unlike a pause it hurries nothing: limits hold, and a write that waits for room waits on. */
static void leave_when_drained(struct core_timer *timer)
{
	struct move *move = CORE_CONTAINER_OF(timer, struct move, timer);
	struct vhost_queue *queue = move->queue;

	if (queue->in_flight == 0 && !queue->publish.queued) {
		vhost_queue_stop_polling(queue);
		bdev_handle_channel_leave(&queue->storage);
		if (core_reactor_send(move->to, arrive, move) < 0)
			sem_post(&move->ended);
	} else if (is_worth_waiting(move)) {
		core_timer_start(timer, core_now() + MOVE_POLL_NS);
	} else {
		go_on(queue);
		refuse(move, "its storage or a rate limit is holding requests; try again when they "
			     "complete");
	}
}

static void begin_move(void *arg)
{
	struct move *move = arg;
	struct vhost_queue *queue = move->queue;

	if (!queue->poller.reactor || queue->ring.broken) {
		refuse(move, "it has stopped; reset the device in the guest");
		return;
	}
	queue->halted |= MOVING;
	leave_when_drained(&move->timer);
}

static int move_to(struct vhost_queue *queue, struct core_reactor *to)
{
	struct move move = {
		.queue = queue, .to = to, .timer.expire = leave_when_drained, .in_flight = UINT_MAX
	};
	int rc = bdev_handle_channel_begin_move(&queue->storage, to, MOVE_PATIENCE_NS);

	if (rc < 0)
		return rc;
	sem_init(&move.ended, 0, 0);
	core_reactor_call(queue->reactor, begin_move, &move);
	while (sem_wait(&move.ended) < 0) {
	}
	sem_destroy(&move.ended);
	if (!move.refusal && queue->reactor != to)
		core_reactor_call(queue->reactor, come_back, queue);
	bdev_handle_channel_end_move(&queue->storage);
	if (queue->reactor != to)
		return core_fail(-EBUSY, "%s",
				 move.refusal ?: "that reactor can take no more now; try again");
	return 0;
}

int vhost_queue_move(struct vhost_queue *queue, int cpu)
{
	struct core_reactor *from = queue->reactor;
	cpu_set_t only;

	CPU_ZERO(&only);
	CPU_SET(cpu, &only);

	struct core_reactor *to = core_reactor_claim(&only, -1);
	int rc = to == from ? 0 : move_to(queue, to);

	core_reactor_unclaim(rc < 0 ? to : from);
	queue->options.status->reactor = core_reactor_index(queue->reactor);
	return rc;
}
