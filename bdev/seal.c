/* Keeps requests from every device. */
#include "bdev/seal.h"

#include "bdev/layer.h"

#define IDLE_POLL_US 50

atomic_bool bdev_devices_are_sealed;

static struct bdev **sealed; /* a list of all bdevs */

struct survey {
	void (*visit)(struct survey *survey, struct bdev_channel *channel);
	const struct bdev *busy; /* a device that has a request */
};

static void seal_channel(struct survey *survey, struct bdev_channel *channel)
{
	unsigned waiting = 0;

	bdev_io_update_fast_path(channel);
	for (const struct bdev_io *io = channel->sealed.head; io; io = io->next)
		waiting++;
	if (channel->in_flight != waiting)
		survey->busy = channel->bdev;
}

static void unseal_channel(struct survey *survey, struct bdev_channel *channel)
{
	struct bdev_io *io;

	bdev_io_update_fast_path(channel);
	while ((io = bdev_io_queue_pop(&channel->sealed)))
		bdev_io_admit(channel, io);
}

#define FOREACH_DEVICE(bdev)                                              \
	for (struct bdev **at_ = sealed, *(bdev); ((bdev) = *at_); at_++) \
		if ((bdev)->module->is_device)

static void visit_own_channels(void *arg)
{
	struct survey *survey = arg;
	struct bdev_channel *channel;

	FOREACH_DEVICE(bdev)
		LIST_FOREACH(channel, &bdev->channels, link)
			if (channel->reactor == core_reactor_self())
				survey->visit(survey, channel);
}

static const struct bdev *visit_channels(void (*visit)(struct survey *, struct bdev_channel *))
{
	struct survey survey = { .visit = visit };

	FOREACH_DEVICE(bdev)
		pthread_mutex_lock(&bdev->channels_lock);
	core_reactors_call(visit_own_channels, &survey);
	FOREACH_DEVICE(bdev)
		pthread_mutex_unlock(&bdev->channels_lock);
	return survey.busy;
}

int bdev_seal(uint64_t timeout_ns)
{
	uint64_t deadline_ns = core_clock() + timeout_ns;

	if (!(sealed = bdev_list()))
		return core_fail(-ENOMEM, "out of memory");
	bdev_devices_are_sealed = true;
	for (const struct bdev *busy; (busy = visit_channels(seal_channel)); usleep(IDLE_POLL_US))
		if (core_clock() > deadline_ns)
			return core_fail(
				-ETIMEDOUT,
				"bdev %s: its storage is holding a request; try again when "
				"that completes",
				busy->name);
	return 0;
}

void bdev_unseal(void)
{
	bdev_devices_are_sealed = false;
	if (sealed)
		visit_channels(unseal_channel);
	bdev_list_free(sealed);
	sealed = NULL;
}
