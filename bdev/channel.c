/* Opening and closing channels. */
#include <errno.h>
#include <stdlib.h>

#include "bdev/layer.h"

static void destroy(struct bdev_channel *channel)
{
	free(channel->gate);
	bdev_reshaper_destroy(channel);
	bdev_counters_release(&channel->counters);
	free(channel);
}

static void relay_danger(void *arg)
{
	struct bdev_channel *channel = arg;

	channel->bdev->module->relay_danger(channel->context, &channel->witnesses);
}

static int create(struct bdev *bdev, struct core_reactor *reactor, struct bdev_channel **created)
{
	struct bdev_channel *channel = core_alloc_lines(sizeof *channel);
	int rc;

	if (!channel)
		return core_fail(-ENOMEM, "bdev %s: out of memory for a channel", bdev->name);
	channel->bdev = bdev;
	channel->reactor = reactor;
	channel->context = bdev->device;
	bdev_io_init(channel);
	if ((rc = bdev_counters_init(&channel->counters)) < 0 ||
	    (rc = bdev_reshaper_create(channel)) < 0 || (rc = bdev_gate_create(channel)) < 0 ||
	    (!channel->deleted && bdev->module->open_channel &&
	     (rc = bdev->module->open_channel(bdev->device, reactor, &channel->context)) < 0)) {
		destroy(channel);
		return rc;
	}
	pthread_mutex_lock(&bdev->channels_lock);
	bdev_throttle_adopt(channel);
	channel->tracker = bdev->tracker;
	LIST_INSERT_HEAD(&bdev->channels, channel, link);
	pthread_mutex_unlock(&bdev->channels_lock);
	if (channel->gate)
		bdev_gate_start(channel->gate);
	else if (bdev->module->relay_danger && !channel->deleted)
		core_reactor_call(reactor, relay_danger, channel);
	if (bdev->module->count_pathless)
		core_reactor_call(reactor, bdev_times_watch_paths, channel);
	*created = channel;
	return 0;
}

int bdev_channel_open(struct bdev *bdev, struct core_reactor *reactor, struct bdev_channel **opened)
{
	CORE_LOCK_SCOPE(&bdev->control_lock);
	struct bdev_channel *channel;

	LIST_FOREACH(channel, &bdev->channels, link)
		if (channel->reactor == reactor)
			break;

	int rc = channel ? 0 : create(bdev, reactor, &channel);

	if (rc < 0)
		return rc;
	channel->users++;
	bdev_get(bdev);
	*opened = channel;
	return 0;
}

void *bdev_locate(struct bdev_channel *channel, uint64_t offset)
{
	const struct bdev_module *module = channel->bdev->module;

	return module->locate && offset < channel->size ? module->locate(channel->context, offset)
							: NULL;
}

static void shut_down(struct bdev_channel *channel)
{
	const struct bdev *bdev = channel->bdev;

	if (channel->deleted)
		return;
	bdev_io_shut_down(channel);
	if (bdev->module->close_channel)
		bdev->module->close_channel(bdev->device, channel->context);
}

void bdev_channels_shut_down(struct bdev *bdev)
{
	struct bdev_channel *channel;

	LIST_FOREACH(channel, &bdev->channels, link)
		shut_down(channel);
}

static void leave_reactor(void *arg)
{
	struct bdev_channel *channel = arg;

	core_task_cancel(&channel->settle);
}

void bdev_channel_close(struct bdev_channel *channel)
{
	if (!channel)
		return;

	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = channel->bdev;
	CORE_LOCK_SCOPE(&bdev->control_lock);

	if (--channel->users > 0)
		return;
	shut_down(channel);
	if (channel->gate)
		bdev_gate_stop(channel->gate);
	core_reactor_call(channel->reactor, leave_reactor, channel);
	pthread_mutex_lock(&bdev->channels_lock);
	LIST_REMOVE(channel, link);
	bdev_times_retire(channel);
	bdev_counters_merge(&bdev->closed, &channel->counters);
	pthread_mutex_unlock(&bdev->channels_lock);
	destroy(channel);
}

static void take_changes(void *arg)
{
	struct bdev_channel *channel = arg;

	if (channel->deleted)
		return;
	channel->size = channel->bdev->size;
	bdev_io_update_fast_path(channel);
}

void bdev_channels_update(struct bdev *bdev)
{
	struct bdev_channel *channel;

	LIST_FOREACH(channel, &bdev->channels, link)
		core_reactor_call(channel->reactor, take_changes, channel);
}

/* A layer lets go of a base only after a call to this reactor, or once it is deleted. */
bool bdev_fills_buffers(const struct bdev_channel *channel)
{
	/* A deleted bdev serves requests until this reactor hears of it. */
	for (const struct bdev *bdev = channel->bdev; bdev; bdev = bdev->base)
		if (bdev->deleted || bdev->module->keeps_nothing)
			return false;
	return true;
}
