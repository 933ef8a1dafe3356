/* Keeps requests from every device. */
#include "bdev/seal.h"

#include "bdev/layer.h"

#define IDLE_POLL_US 50

atomic_bool bdev_devices_are_sealed;

static struct bdev **sealed; /* a list of all bdevs */

struct survey {
	struct bdev_channel *channel;
	bool is_busy;
};

static void seal_channel(void *arg)
{
	struct survey *survey = arg;
	struct bdev_channel *channel = survey->channel;
	unsigned waiting = 0;

	bdev_io_update_fast_path(channel);
	for (const struct bdev_io *io = channel->sealed.head; io; io = io->next)
		waiting++;
	survey->is_busy |= channel->in_flight != waiting;
}

static void unseal_channel(void *arg)
{
	struct bdev_channel *channel = ((struct survey *)arg)->channel;
	struct bdev_io *io;

	bdev_io_update_fast_path(channel);
	while ((io = bdev_io_queue_pop(&channel->sealed)))
		bdev_io_admit(channel, io);
}

/* Returns whether the device has a request. */
static bool call_channels(struct bdev *bdev, void (*function)(void *survey))
{
	CORE_LOCK_SCOPE(&bdev->channels_lock);
	struct survey survey = { 0 };

	if (bdev->module->is_device)
		LIST_FOREACH(survey.channel, &bdev->channels, link)
			core_reactor_call(survey.channel->reactor, function, &survey);
	return survey.is_busy;
}

int bdev_seal(uint64_t timeout_ns)
{
	uint64_t deadline_ns = core_clock() + timeout_ns;

	if (!(sealed = bdev_list()))
		return core_fail(-ENOMEM, "out of memory");
	bdev_devices_are_sealed = true;
	for (struct bdev **bdev = sealed; *bdev; bdev++) {
		while (call_channels(*bdev, seal_channel)) {
			if (core_clock() > deadline_ns)
				return core_fail(-ETIMEDOUT,
						 "bdev %s: its storage is holding a request; try "
						 "again when that completes",
						 (*bdev)->name);
			usleep(IDLE_POLL_US);
		}
	}
	return 0;
}

void bdev_unseal(void)
{
	bdev_devices_are_sealed = false;
	for (struct bdev **bdev = sealed; bdev && *bdev; bdev++)
		call_channels(*bdev, unseal_channel);
	bdev_list_free(sealed);
	sealed = NULL;
}
