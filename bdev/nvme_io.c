/* Sending a bdev's request down one of its routes, and down another if that one fails. */
#include <errno.h>

#include "bdev/nvme.h"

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

static inline void send_by(struct bdev_nvme_route *route, struct bdev_io *io, unsigned flags)
{
	struct scratch *scratch = (struct scratch *)io->scratch;
	struct nvme_request *request = &scratch->request;

	scratch->route = route;
	request->done = request_done;
	request->ns = route->ns;
	request->iov = io->iov;
	request->offset = io->offset;
	request->length = io->length;
	request->iov_count = io->iov_count;
	request->op = io->op;
	request->flags = (io->flags & (BDEV_IO_FUA | BDEV_IO_UNMAP | BDEV_IO_REPLAY)) | flags;
	route->in_flight++;
	nvme_qpair_submit(route->qpair, request);
}

static struct bdev_nvme_route *route_after(struct bdev_nvme_channel *channel,
					   const struct bdev_nvme_route *route)
{
	return &channel->routes[(route - channel->routes + 1) % BDEV_NVME_MAX_PATHS];
}

static void park(struct bdev_nvme_channel *channel, struct bdev_io *io)
{
	bdev_io_queue_push(&channel->parked, io);
	if (!channel->retry.running)
		core_timer_start(&channel->retry, core_now() + RETRY_NS);
}

/* Stays with the current route while it is live. */
__attribute__((noinline)) static void choose_and_send(struct bdev_nvme_channel *channel,
						      struct bdev_io *io)
{
	struct bdev_nvme_route *route = channel->current;
	bool hope = false;

	for (int i = 0; i < BDEV_NVME_MAX_PATHS; i++, route = route_after(channel, route)) {
		if (!route->qpair)
			continue;
		/* With no other route, the driver does the waiting. */
		if (channel->route_count == 1 || nvme_qpair_is_live(route->qpair)) {
			channel->current = route;
			send_by(route, io, channel->route_count > 1 ? NVME_REQUEST_FAILFAST : 0);
			return;
		}
		hope |= !nvme_qpair_has_given_up(route->qpair);
	}
	if (hope && !channel->deleting)
		park(channel, io);
	else
		bdev_io_complete(io, channel->route_count ? -ENOLINK : -ENODEV);
}

void bdev_nvme_submit(void *arg, struct bdev_io *io)
{
	struct bdev_nvme_channel *channel = arg;

	if (CORE_LIKELY(channel->only && io->op <= BDEV_OP_FLUSH))
		send_by(channel->only, io, 0);
	else if ((io->op == BDEV_OP_DISCARD && !channel->can_discard) ||
		 (io->op == BDEV_OP_WRITE_ZEROES && !channel->can_zero))
		bdev_io_complete(io, -EOPNOTSUPP);
	else
		choose_and_send(channel, io);
}

void bdev_nvme_retry(struct core_timer *timer)
{
	struct bdev_nvme_channel *channel =
		CORE_CONTAINER_OF(timer, struct bdev_nvme_channel, retry);
	struct bdev_io_queue parked = channel->parked;
	struct bdev_io *io;

	channel->parked.head = NULL;
	while ((io = bdev_io_queue_pop(&parked)))
		choose_and_send(channel, io);
}

/* The driver has already held a write whose fate is unknown, so any route may now have it. */
__attribute__((noinline)) static void fail_over(struct bdev_nvme_route *route, struct bdev_io *io,
						int status)
{
	struct bdev_nvme_channel *channel = route->channel;
	unsigned others = channel->route_count - (route->qpair != NULL);

	if ((status != -ENOLINK && status != -ENODEV) || !others || channel->deleting) {
		bdev_io_complete(io, status);
		return;
	}
	if (channel->current == route)
		channel->current = route_after(channel, route);
	park(channel, io);
}

static void request_done(struct nvme_request *request)
{
	struct bdev_io *io = CORE_CONTAINER_OF(request, struct bdev_io, scratch);
	struct bdev_nvme_route *route = ((struct scratch *)request)->route;

	route->in_flight--;
	if (CORE_LIKELY(request->status == 0))
		bdev_io_complete(io, 0);
	else
		fail_over(route, io, request->status);
}
