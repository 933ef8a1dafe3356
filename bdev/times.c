/*
 * Splits the time of a bdev's requests by what they waited for.
 *
 * A channel sums the time of all its requests, and of those that it holds for a limit or for space.
 * Its module is asked now and then how many lack a path. The rest was spent *below*. For a layer or
 * a volume, that is divided as the time of the bdevs under it was, since it was last read.
 */
#include "bdev/layer.h"

#define PATH_SAMPLE_NS (50 * CORE_MSEC)
/* News of a path may come a little before its requests are held. */
#define PATH_NEWS_NS CORE_SEC

const char *bdev_time_name(enum bdev_time kind)
{
	static const char *const names[BDEV_TIME_COUNT] = {
		[BDEV_TIME_LIMIT] = "limit",
		[BDEV_TIME_SPACE] = "space",
		[BDEV_TIME_PATH] = "path",
		[BDEV_TIME_DEVICE] = "device",
	};

	return names[kind];
}

/* ---- On a channel's reactor ---- */

static unsigned count_limited(const struct bdev_channel *channel)
{
	return channel->lanes[BDEV_OP_READ].waiting_count +
	       channel->lanes[BDEV_OP_WRITE].waiting_count;
}

static unsigned count_held(const struct bdev_channel *channel)
{
	return channel->holder.count + (channel->holder.tried != NULL);
}

static void sample_paths(struct core_timer *timer)
{
	struct bdev_channel *channel = CORE_CONTAINER_OF(timer, struct bdev_channel, paths.timer);
	unsigned found =
		channel->deleted ? 0 : channel->bdev->module->count_pathless(channel->context);
	unsigned count =
		CORE_MIN(found, channel->in_flight - count_limited(channel) - count_held(channel));

	channel->paths.waited_ns += core_now() * channel->paths.count - core_now() * count;
	channel->paths.count = count;
	timer->expire = sample_paths;
	if (!channel->deleted && (found || core_now() < channel->paths.watched_until_ns))
		core_timer_start(timer, core_now() + PATH_SAMPLE_NS);
	else
		core_timer_stop(timer);
}

void bdev_times_watch_paths(void *arg)
{
	struct bdev_channel *channel = arg;

	if (!channel->bdev->module->count_pathless)
		return;
	channel->paths.watched_until_ns = core_now() + PATH_NEWS_NS;
	if (!channel->paths.timer.running)
		sample_paths(&channel->paths.timer);
}

static void add_channel(struct bdev_channel *channel, struct bdev_own_times *sum)
{
	uint64_t now_ns = core_now();

	if (channel->bdev->module->count_pathless)
		sample_paths(&channel->paths.timer);
	sum->all_ns += channel->in_flight_ns + now_ns * channel->in_flight;
	sum->limit_ns += channel->limited_ns + now_ns * count_limited(channel);
	sum->space_ns += channel->holder.held_ns + now_ns * count_held(channel);
	sum->path_ns += channel->paths.waited_ns + now_ns * channel->paths.count;
}

/* ---- On control threads ---- */

struct reading {
	struct bdev_channel *channel;
	struct bdev_own_times *sum;
};

static void read_channel(void *arg)
{
	const struct reading *reading = arg;

	add_channel(reading->channel, reading->sum);
}

/* As the channel is shut down, this also stops its timer for good. */
void bdev_times_retire(struct bdev_channel *channel)
{
	core_reactor_call(channel->reactor, read_channel,
			  &(struct reading){ channel, &channel->bdev->times.closed });
}

void bdev_paths_changed(struct bdev *bdev)
{
	CORE_LOCK_SCOPE(&bdev->channels_lock);
	struct bdev_channel *channel;

	LIST_FOREACH(channel, &bdev->channels, link)
		core_reactor_call(channel->reactor, bdev_times_watch_paths, channel);
}

/* The sums wrap. One that fell is of another base, or was read out of turn. */
static uint64_t gain(uint64_t old, uint64_t new)
{
	return CORE_MAX((int64_t)(new - old), 0);
}

/* Takes `ns`, or what is left, from the time that was spent below. */
static void assign(struct bdev_times *times, enum bdev_time kind, uint64_t ns, uint64_t *below_ns)
{
	ns = CORE_MIN(ns, *below_ns);
	times->ns[kind] += ns;
	*below_ns -= ns;
}

static void assign_as_under(struct bdev *bdev, const struct bdev_times *under, uint64_t *below_ns)
{
	uint64_t gains[BDEV_TIME_COUNT], whole_ns = 0, own_ns = *below_ns;

	for (int kind = 0; kind < BDEV_TIME_COUNT; kind++)
		whole_ns += gains[kind] = gain(bdev->times.under.ns[kind], under->ns[kind]);
	if (bdev->module->adds_delay)
		whole_ns = CORE_MAX(whole_ns, own_ns);
	for (int kind = 0; whole_ns && kind < BDEV_TIME_DEVICE; kind++)
		assign(&bdev->times.split, kind, (unsigned __int128)own_ns * gains[kind] / whole_ns,
		       below_ns);
}

static void update(struct bdev *bdev, const struct bdev_times *under, struct bdev_times *sum)
{
	CORE_LOCK_SCOPE(&bdev->channels_lock);
	struct bdev_own_times own = bdev->times.closed, *last = &bdev->times.own;
	struct bdev_times *split = &bdev->times.split;
	struct reading reading = { .sum = &own };

	LIST_FOREACH(reading.channel, &bdev->channels, link)
		core_reactor_call(reading.channel->reactor, read_channel, &reading);

	uint64_t below_ns = gain(last->all_ns, own.all_ns);

	assign(split, BDEV_TIME_LIMIT, gain(last->limit_ns, own.limit_ns), &below_ns);
	assign(split, BDEV_TIME_SPACE, gain(last->space_ns, own.space_ns), &below_ns);
	assign(split, BDEV_TIME_PATH, gain(last->path_ns, own.path_ns), &below_ns);
	assign_as_under(bdev, under, &below_ns);
	split->ns[BDEV_TIME_DEVICE] += below_ns;
	*last = own;
	bdev->times.under = *under;
	for (int kind = 0; kind < BDEV_TIME_COUNT; kind++)
		sum->ns[kind] += split->ns[kind];
}

void bdev_sum_times(struct bdev *bdev, struct bdev_times *sum)
{
	if (!bdev)
		return;

	CORE_CLEANUP(bdev_put_at) struct bdev *base = bdev_get_base(bdev);
	struct bdev_times under = { 0 };

	bdev_sum_times(base, &under);
	if (bdev->module->sum_times_under) {
		CORE_LOCK_SCOPE(&bdev->under_lock);

		if (!bdev->deleted)
			bdev->module->sum_times_under(bdev->device, &under);
	}
	update(bdev, &under, sum);
}

void bdev_inherit_times(struct bdev *bdev, const struct bdev_times *times)
{
	CORE_LOCK_SCOPE(&bdev->channels_lock);

	for (int kind = 0; kind < BDEV_TIME_COUNT; kind++)
		bdev->times.split.ns[kind] += times->ns[kind];
}
