/*
 * Holds the requests that their storage has no room for, so that the guest sees a pause.
 *
 * A held request has given back its parts, bounce memory and range, so it keeps no other waiting,
 * and starts again from the beginning. Each channel tries one at a time, in turn, and all of them
 * once one has fitted. A flush does not wait for them, as it covers only what has completed.
 */
#include <errno.h>

#include "bdev/layer.h"

#define RETRY_NS (100 * CORE_MSEC)
/* How long a request is still held once somebody waits for it to end. */
#define GRACE_NS (10 * CORE_SEC)
/* A disk's rings are stopped one after another. One that follows so soon has had its grace. */
#define NEXT_RING_NS CORE_SEC

static void take(struct bdev_channel *channel)
{
	channel->bdev->monitor->held_count++;
	channel->holder.held_ns -= core_now();
}

static void let_go(struct bdev_channel *channel)
{
	channel->bdev->monitor->held_count--;
	channel->holder.held_ns += core_now();
}

static bool grace_is_over(struct bdev *bdev, const struct bdev_io *io)
{
	uint64_t now_ns = core_now(), stop_ns = bdev_io_stop_ns(io), delete_ns = bdev->delete_ns;
	uint64_t since_ns = CORE_MIN(stop_ns ?: UINT64_MAX, delete_ns ?: UINT64_MAX);

	if (since_ns == UINT64_MAX)
		return false;
	if (now_ns >= since_ns + GRACE_NS)
		bdev->holds.expired_ns = now_ns;
	else if (since_ns < bdev->holds.expired_ns ||
		 now_ns >= bdev->holds.gave_up_ns + NEXT_RING_NS)
		return false;
	bdev->holds.gave_up_ns = now_ns;
	return true;
}

/* Ends the request if it may be held no longer, and otherwise puts it at the back. */
static void keep(struct bdev_channel *channel, struct bdev_io *io)
{
	struct bdev *bdev = channel->bdev;

	if (io->user->resubmits) {
		let_go(channel);
		bdev_io_complete(io, -ENOLINK);
	} else if (grace_is_over(bdev, io)) {
		if (core_ratelimit_pass(&bdev->holds.log_limit))
			core_log(CORE_LOG_ERROR,
				 "bdev %s: there is still no room, and its disk must stop, so the "
				 "writes that were waiting fail; make room, and check the guest's "
				 "file systems",
				 bdev->name);
		let_go(channel);
		bdev_io_complete(io, -ENOSPC);
	} else {
		bdev_io_queue_push(&channel->holder.held, io);
		channel->holder.count++;
	}
}

static struct bdev_io_queue take_all(struct bdev_holder *holder)
{
	struct bdev_io_queue all = holder->held;

	holder->held.head = NULL;
	holder->count = 0;
	core_timer_stop(&holder->timer);
	return all;
}

static void end_trial(struct bdev_holder *holder)
{
	holder->tried->done = holder->done;
	holder->tried = NULL;
}

/* The request on trial has ended for good. */
static void trial_done(struct bdev_io *io)
{
	struct bdev_channel *channel = io->channel;
	struct bdev_io_queue all = take_all(&channel->holder);
	struct bdev_io *other;

	end_trial(&channel->holder);
	let_go(channel);
	while ((other = bdev_io_queue_pop(&all))) {
		let_go(channel);
		bdev_io_restart(channel, other);
	}
	io->done(io);
}

static void try_next(struct core_timer *timer)
{
	struct bdev_channel *channel = CORE_CONTAINER_OF(timer, struct bdev_channel, holder.timer);
	struct bdev_holder *holder = &channel->holder;
	struct bdev_io_queue all = take_all(holder);
	struct bdev_io *io;

	while ((io = bdev_io_queue_pop(&all)))
		keep(channel, io);
	if (!holder->tried && (io = holder->tried = bdev_io_queue_pop(&holder->held))) {
		holder->count--;
		holder->done = io->done;
		io->done = trial_done;
		bdev_io_restart(channel, io);
	}
	if (holder->held.head)
		core_timer_start(timer, core_now() + RETRY_NS);
}

void bdev_hold(struct bdev_channel *channel, struct bdev_io *io)
{
	struct bdev_holder *holder = &channel->holder;

	if (channel->gate)
		bdev_gate_release(channel->gate, io);
	if (io == holder->tried)
		end_trial(holder);
	else
		take(channel);
	keep(channel, io);
	holder->timer.expire = try_next;
	if (holder->held.head && !holder->timer.running)
		core_timer_start(&holder->timer, core_now() + RETRY_NS);
}
