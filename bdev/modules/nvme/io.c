/* Sending a bdev's request down one of its routes, and down another if that one fails. */
#include <errno.h>
#include <limits.h>

#include "bdev/modules/nvme/internal.h"

#define RETRY_NS (20 * CORE_MSEC)

struct __attribute__((may_alias)) scratch {
	struct nvme_request request;
	struct bdev_nvme_route *route;
};

_Static_assert(sizeof(struct scratch) <= sizeof(((struct bdev_io *)0)->scratch), "no pool needed");
_Static_assert((int)NVME_OP_READ == BDEV_OP_READ && (int)NVME_OP_WRITE == BDEV_OP_WRITE &&
		       (int)NVME_OP_FLUSH == BDEV_OP_FLUSH &&
		       (int)NVME_OP_DISCARD == BDEV_OP_DISCARD &&
		       (int)NVME_OP_WRITE_ZEROES == BDEV_OP_WRITE_ZEROES &&
		       (int)NVME_REQUEST_FUA == BDEV_IO_FUA &&
		       (int)NVME_REQUEST_UNMAP == BDEV_IO_UNMAP &&
		       (int)NVME_REQUEST_REPLAY == BDEV_IO_REPLAY,
	       "passed on as they are");

static void request_done(struct nvme_request *request);

static inline struct scratch *scratch_of(struct bdev_io *io)
{
	return (struct scratch *)io->scratch;
}

/* All of the request but the time of a replay. */
static inline struct nvme_request *describe(struct bdev_nvme_route *route, struct bdev_io *io,
					    uint8_t flags)
{
	struct nvme_request *request = &scratch_of(io)->request;

	scratch_of(io)->route = route;
	request->done = request_done;
	request->ns = route->ns;
	request->iov = io->iov;
	request->offset = io->offset;
	request->length = io->length;
	request->iov_count = io->iov_count;
	request->op = io->op;
	request->flags = flags;
	route->in_flight++;
	return request;
}

static struct nvme_request *prepare(struct bdev_nvme_route *route, struct bdev_io *io)
{
	if (io->flags & BDEV_IO_REPLAY)
		scratch_of(io)->request.replayed_ms = io->start_ns / CORE_MSEC;
	return describe(route, io, io->flags & (BDEV_IO_FUA | BDEV_IO_UNMAP | BDEV_IO_REPLAY));
}

static inline void send_by(struct bdev_nvme_route *route, struct bdev_io *io)
{
	nvme_qpair_submit(route->qpair, prepare(route, io));
}

enum nvme_reach bdev_nvme_survey(struct bdev_nvme_channel *channel)
{
	enum nvme_reach best = NVME_REACH_NEVER;

	for (unsigned i = 0; i < channel->route_count; i++) {
		struct bdev_nvme_route *route = channel->order[i];

		route->reach = nvme_qpair_reach(route->qpair, route->ns);
		best = CORE_MIN(best, route->reach);
	}
	return best;
}

unsigned bdev_nvme_count_pathless(void *arg)
{
	struct bdev_nvme_channel *channel = arg;
	unsigned count = 0;

	if (bdev_nvme_survey(channel) == NVME_REACH_LATER)
		return UINT_MAX;
	for (const struct bdev_io *io = channel->parked.head; io; io = io->next)
		count++;
	for (unsigned i = 0; i < channel->route_count; i++) {
		const struct bdev_nvme_route *route = channel->order[i];

		count += route->reach >= NVME_REACH_LATER
				 ? route->in_flight
				 : nvme_qpair_count_held(route->qpair, route->ns);
	}
	return count;
}

/* ---- Flushes ----
 *
 * NVMe's Flush covers what one controller has completed, so ours visits each path that has been
 * written through. One that is out of reach, or has stalled beside a sound one, stays dirty, and
 * another is flushed in its place.
 *
 * Each `dirt` word is ordered only against itself. A write is complete at the target before it
 * reads the word, and a flush is sent after it has stored to the word; so either the flush covers
 * the write, or the write finds the flush's mark, and dirties the word again.
 */

/* After a survey that gave `best`: looks at the routes from index `from` on. */
static struct bdev_nvme_route *take_dirty_route(struct bdev_nvme_channel *channel,
						struct bdev_io *flush, enum nvme_reach best,
						size_t from)
{
	enum nvme_reach worst = best == NVME_REACH_STALLED ? best : NVME_REACH_NON_OPTIMIZED;

	for (size_t i = from; i < BDEV_NVME_MAX_PATHS; i++) {
		struct bdev_nvme_route *route = &channel->routes[i];

		if (route->qpair && route->reach <= worst &&
		    __atomic_load_n(route->dirt, __ATOMIC_RELAXED) != BDEV_NVME_CLEAN) {
			__atomic_store_n(route->dirt, (uintptr_t)flush, __ATOMIC_SEQ_CST);
			return route;
		}
	}
	return NULL;
}

/* Notes a success, and returns the route that the request must also take, if there is one. */
static struct bdev_nvme_route *track(struct bdev_nvme_route *route, struct bdev_io *io)
{
	uintptr_t mark = (uintptr_t)io;

	if (io->op == BDEV_OP_FLUSH) {
		__atomic_compare_exchange_n(route->dirt, &mark, BDEV_NVME_CLEAN, false,
					    __ATOMIC_RELAXED, __ATOMIC_RELAXED);
		return take_dirty_route(route->channel, io, bdev_nvme_survey(route->channel),
					route - route->channel->routes + 1);
	}
	/* Looking first leaves the cache line shared between flushes. */
	if (io->op != BDEV_OP_READ &&
	    __atomic_load_n(route->dirt, __ATOMIC_RELAXED) != BDEV_NVME_DIRTY)
		__atomic_store_n(route->dirt, BDEV_NVME_DIRTY, __ATOMIC_SEQ_CST);
	return NULL;
}

/* ---- Choosing a route ---- */

static void park(struct bdev_nvme_channel *channel, struct bdev_io *io)
{
	bdev_io_queue_push(&channel->parked, io);
	if (!channel->retry.running)
		core_timer_start(&channel->retry, core_now() + RETRY_NS);
}

/* After a survey: rules a route out, and returns the best reach of the others. */
static enum nvme_reach pass_over(struct bdev_nvme_channel *channel, struct bdev_nvme_route *failed)
{
	enum nvme_reach best = NVME_REACH_NEVER;

	failed->reach = CORE_MAX(failed->reach, NVME_REACH_LATER);
	for (unsigned i = 0; i < channel->route_count; i++)
		best = CORE_MIN(best, channel->order[i]->reach);
	return best;
}

/*
 * `failed` has just given the request back, and gets it again only after a pause. A request has all
 * its retries on a sound route, and uses them up once every route has stalled.
 */
__attribute__((noinline)) static void dispatch(struct bdev_nvme_channel *channel,
					       struct bdev_io *io, struct bdev_nvme_route *failed)
{
	enum nvme_reach best = bdev_nvme_survey(channel);
	struct bdev_nvme_route *route =
		io->op == BDEV_OP_FLUSH ? take_dirty_route(channel, io, best, 0) : NULL;

	if (!route && failed)
		best = pass_over(channel, failed);
	if (!route && best < NVME_REACH_LATER)
		route = bdev_nvme_choose(channel, best);
	if (route && route != failed && route->reach == NVME_REACH_STALLED)
		nvme_qpair_resubmit(route->qpair, prepare(route, io));
	else if (route && route != failed)
		send_by(route, io);
	else if (best < NVME_REACH_NEVER && !channel->deleting)
		park(channel, io);
	else
		bdev_io_complete(io, channel->route_count ? -ENOLINK : -ENODEV);
}

__attribute__((noinline)) static void submit_any(struct bdev_nvme_channel *channel,
						 struct bdev_io *io)
{
	if ((io->op == BDEV_OP_DISCARD && !channel->can_discard) ||
	    (io->op == BDEV_OP_WRITE_ZEROES && !channel->can_zero)) {
		bdev_io_complete(io, -EOPNOTSUPP);
	} else if (channel->only) {
		send_by(channel->only, io); /* with no other route, the driver does the waiting */
	} else {
		scratch_of(io)->request.retries = 0;
		dispatch(channel, io, NULL);
	}
}

/* The driver's part is inlined, and so takes the request's fields from registers. */
__attribute__((flatten)) void bdev_nvme_submit(void *arg, struct bdev_io *io)
{
	struct bdev_nvme_channel *channel = arg;
	struct bdev_nvme_route *route = channel->only;
	bool plain = (io->op | io->flags << 8) <= BDEV_OP_WRITE; /* with no flags */

	if (CORE_LIKELY(route && plain))
		nvme_qpair_submit(route->qpair, describe(route, io, io->flags));
	else
		submit_any(channel, io);
}

void bdev_nvme_retry(struct core_timer *timer)
{
	struct bdev_nvme_channel *channel =
		CORE_CONTAINER_OF(timer, struct bdev_nvme_channel, retry);
	struct bdev_io_queue parked = channel->parked;
	struct bdev_io *io;

	channel->parked.head = NULL;
	while ((io = bdev_io_queue_pop(&parked)))
		dispatch(channel, io, NULL);
}

/* The driver has already held a write whose fate is unknown, so any route may now have it. */
__attribute__((noinline)) static void end_with_care(struct bdev_nvme_route *route,
						    struct bdev_io *io, int status)
{
	struct bdev_nvme_channel *channel = route->channel;
	bool others = channel->route_count > (route->qpair != NULL);

	if (status == -EAGAIN || (others && (status == -ENOLINK || status == -ENODEV)))
		dispatch(channel, io, route);
	else if (status == 0 && (route = track(route, io)))
		send_by(route, io);
	else
		bdev_io_complete(io, status);
}

static void request_done(struct nvme_request *request)
{
	struct bdev_io *io = CORE_CONTAINER_OF(request, struct bdev_io, scratch);
	struct bdev_nvme_route *route = scratch_of(io)->route;

	route->in_flight--;
	if (CORE_LIKELY((request->status | route->tracked) == 0))
		bdev_io_complete(io, 0);
	else
		end_with_care(route, io, request->status);
}
