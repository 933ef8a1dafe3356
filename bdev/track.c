#include "bdev/track.h"

#include "bdev/layer.h"

#define RETRY_NS (100 * CORE_USEC)

static bool may_have_changed(const struct bdev_io *io)
{
	/* One that found no room comes by again. */
	return bdev_op_is_change(io->op) && io->length && io->status != -ERANGE &&
	       io->status != BDEV_NO_ROOM && !((io->offset | io->length) % BDEV_SECTOR_SIZE);
}

static void let_complete(struct bdev_channel *channel, struct bdev_io *io)
{
	*channel->completed_end = io;
	channel->completed_end = &io->next;
}

static void offer_again(struct core_timer *timer)
{
	core_task_defer(&CORE_CONTAINER_OF(timer, struct bdev_channel, unnoted_timer)->settle);
}

void bdev_track_completed(struct bdev_channel *channel)
{
	struct bdev_tracker *tracker = channel->tracker;
	struct bdev_io_queue *unnoted = &channel->unnoted;
	bool had_users = unnoted->head, had_changes = false;

	*channel->completed_end = NULL;
	channel->completed_end = &channel->completed;
	for (struct bdev_io *io = channel->completed, *next; io; io = next) {
		bool is_part = io->flags & BDEV_IO_PART;

		next = io->next;
		had_users |= !is_part && !(io->flags & BDEV_IO_UNLIMITED);
		if (!is_part && may_have_changed(io))
			bdev_io_queue_push(unnoted, io);
		else
			let_complete(channel, io);
	}
	/* A RAM disk's new bytes must be visible before the tracker decides to skip them. */
	core_full_fence();
	while (unnoted->head && tracker->note(tracker, unnoted->head)) {
		let_complete(channel, bdev_io_queue_pop(unnoted));
		had_changes = true;
	}
	if (had_users)
		tracker->end_batch(tracker, had_changes);
	channel->unnoted_timer.expire = offer_again;
	if (!unnoted->head)
		core_timer_stop(&channel->unnoted_timer);
	else if (!channel->unnoted_timer.running)
		core_timer_start(&channel->unnoted_timer, core_now() + RETRY_NS);
}

static void adopt_tracker(void *arg)
{
	struct bdev_channel *channel = arg;

	channel->tracker = channel->bdev->tracker;
	core_timer_stop(&channel->unnoted_timer);
	if (channel->unnoted.head)
		core_task_defer(&channel->settle);
	while (channel->unnoted.head)
		let_complete(channel, bdev_io_queue_pop(&channel->unnoted));
}

static int set_tracker(struct bdev *bdev, struct bdev_tracker *tracker)
{
	CORE_LOCK_SCOPE(&bdev->channels_lock);
	struct bdev_channel *channel;

	if (tracker && bdev->tracker)
		return core_fail(-EBUSY, "bdev %s is being moved; wait for that, or cancel it",
				 bdev->name);
	bdev->tracker = tracker;
	LIST_FOREACH(channel, &bdev->channels, link)
		core_reactor_call(channel->reactor, adopt_tracker, channel);
	return 0;
}

int bdev_track(struct bdev *bdev, struct bdev_tracker *tracker)
{
	return set_tracker(bdev, tracker);
}

void bdev_untrack(struct bdev *bdev)
{
	set_tracker(bdev, NULL);
}

bool bdev_is_tracked(struct bdev *bdev)
{
	CORE_LOCK_SCOPE(&bdev->channels_lock);
	return bdev->tracker;
}

int bdev_exclude_others(struct bdev *bdev, bool on)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bottom = bdev_get_bottom(bdev);
	int rc = bottom->module->exclude ? bdev_borrow_device(bottom) : 1;

	if (rc != 0)
		return CORE_MIN(rc, 0);
	rc = bottom->module->exclude(bottom->device, on);
	bdev_return_device(bottom);
	return rc;
}

int bdev_check_unread(struct bdev *bdev)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bottom = bdev_get_bottom(bdev);
	int rc = bottom->module->check_unread ? bdev_borrow_device(bottom) : 1;

	if (rc != 0)
		return CORE_MIN(rc, 0);
	rc = bottom->module->check_unread(bottom->device);
	bdev_return_device(bottom);
	return rc;
}

void bdev_list_marks(struct bdev *bdev, void (*add)(void *arg, const char *mark), void *arg)
{
	if (!bdev->module->list_marks || bdev_borrow_device(bdev) < 0)
		return;
	bdev->module->list_marks(bdev->device, add, arg);
	bdev_return_device(bdev);
}
