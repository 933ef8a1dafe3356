/* Statistics. Each channel counts for itself, and is asked on its own reactor. */
#include <errno.h>
#include <stdlib.h>

#include "bdev/layer.h"

int bdev_counters_init(struct bdev_counters *counters)
{
	for (int op = 0; op < BDEV_OP_COUNT; op++)
		if (!(counters->latencies[op] = core_histogram_create(BDEV_HISTOGRAM_PRECISION)))
			return core_fail(-ENOMEM, "out of memory for a bdev's statistics");
	return 0;
}

void bdev_counters_release(struct bdev_counters *counters)
{
	for (int op = 0; op < BDEV_OP_COUNT; op++)
		free(counters->latencies[op]);
}

static void add_op_stats(struct bdev_op_stats *into, const struct bdev_op_stats *from)
{
	if (from->count > 0 && (into->count == 0 || from->min_latency_ns < into->min_latency_ns))
		into->min_latency_ns = from->min_latency_ns;
	into->max_latency_ns = CORE_MAX(into->max_latency_ns, from->max_latency_ns);
	into->count += from->count;
	into->bytes += from->bytes;
	into->errors += from->errors;
	into->latency_ns += from->latency_ns;
}

void bdev_counters_add(struct bdev_counters *counters, enum bdev_op op, uint64_t count,
		       uint64_t bytes, uint64_t latency_ns)
{
	struct bdev_op_stats run = {
		.count = count,
		.bytes = bytes,
		.latency_ns = count * latency_ns,
		.min_latency_ns = latency_ns,
		.max_latency_ns = latency_ns,
	};

	add_op_stats(&counters->ops[op], &run);
	core_histogram_add(counters->latencies[op], latency_ns, count);
}

void bdev_counters_merge(struct bdev_counters *into, const struct bdev_counters *from)
{
	for (int op = 0; op < BDEV_OP_COUNT; op++) {
		add_op_stats(&into->ops[op], &from->ops[op]);
		if (into->latencies[op])
			core_histogram_merge(into->latencies[op], from->latencies[op]);
	}
}

struct census {
	struct bdev_counters counters;
	uint64_t in_flight;
	const struct bdev_channel *channel;
};

static void count_channel(void *arg)
{
	struct census *census = arg;

	bdev_counters_merge(&census->counters, &census->channel->counters);
	census->in_flight += census->channel->in_flight;
}

static void take_census(struct bdev *bdev, struct census *census)
{
	CORE_LOCK_SCOPE(&bdev->channels_lock);

	bdev_counters_merge(&census->counters, &bdev->closed);
	LIST_FOREACH(census->channel, &bdev->channels, link)
		core_reactor_call(census->channel->reactor, count_channel, census);
}

void bdev_get_stats(struct bdev *bdev, struct bdev_stats *stats)
{
	struct census census = { 0 };

	take_census(bdev, &census);
	for (int op = 0; op < BDEV_OP_COUNT; op++)
		stats->ops[op] = census.counters.ops[op];
	stats->in_flight = census.in_flight;
}

void bdev_get_latencies(struct bdev *bdev, enum bdev_op op, struct core_histogram *into)
{
	struct census census = { 0 };

	census.counters.latencies[op] = into;
	take_census(bdev, &census);
}
