/* Statistics. Each channel counts for itself, and is asked on its own reactor. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/layer.h"

static const struct bdev_op_stats nothing = { .min_latency_ns = UINT64_MAX };

const char *bdev_op_name(enum bdev_op op)
{
	static const char *const names[BDEV_OP_COUNT] = {
		[BDEV_OP_READ] = "read",
		[BDEV_OP_WRITE] = "write",
		[BDEV_OP_FLUSH] = "flush",
		[BDEV_OP_DISCARD] = "discard",
		[BDEV_OP_WRITE_ZEROES] = "write_zeroes",
	};

	return names[op];
}

static void clear(struct bdev_counters *counters)
{
	for (int op = 0; op < BDEV_OP_COUNT; op++)
		counters->ops[op] = counters->cleared[op] = nothing;
}

int bdev_counters_init(struct bdev_counters *counters)
{
	clear(counters);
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
	into->min_latency_ns = CORE_MIN(into->min_latency_ns, from->min_latency_ns);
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

static void keep_failure(struct bdev_counters *counters, struct bdev_failure failure)
{
	struct bdev_failure *kept = counters->failures;

	for (size_t i = 0; i < BDEV_FAILURES_KEPT; i++) {
		if (kept[i].time_ns > failure.time_ns)
			continue;
		memmove(&kept[i + 1], &kept[i], (BDEV_FAILURES_KEPT - 1 - i) * sizeof *kept);
		kept[i] = failure;
		return;
	}
}

__attribute__((noinline)) void bdev_counters_add_failure(struct bdev_counters *counters,
							 const struct bdev_io *io)
{
	counters->ops[io->op].errors++;
	keep_failure(counters, (struct bdev_failure){ core_now(), io->offset, io->length,
						      io->status, io->op });
}

void bdev_counters_merge(struct bdev_counters *into, const struct bdev_counters *from)
{
	for (size_t i = BDEV_FAILURES_KEPT; i-- > 0;)
		if (from->failures[i].status)
			keep_failure(into, from->failures[i]);
	for (int op = 0; op < BDEV_OP_COUNT; op++) {
		add_op_stats(&into->ops[op], &from->ops[op]);
		add_op_stats(&into->cleared[op], &from->cleared[op]);
		if (into->latencies[op])
			core_histogram_merge(into->latencies[op], from->latencies[op]);
	}
}

static void reset_op(struct bdev_op_stats *stats, struct bdev_op_stats *cleared,
		     enum bdev_reset reset)
{
	if (reset == BDEV_RESET_ALL) {
		add_op_stats(cleared, stats);
		*stats = nothing;
	} else if (reset == BDEV_RESET_EXTREMES) {
		stats->min_latency_ns = UINT64_MAX;
		stats->max_latency_ns = 0;
	} else if (reset == BDEV_RESET_ERRORS) {
		cleared->errors += stats->errors;
		stats->errors = 0;
	}
}

struct census {
	struct core_reactor *only; /* NULL: every channel, closed ones included */
	enum bdev_reset reset;
	struct bdev_counters counters; /* with the histograms that are wanted */
	uint64_t in_flight;
	struct bdev_channel *channel;
	bool found;
};

static void count_and_reset(struct census *census, struct bdev_counters *counters)
{
	bdev_counters_merge(&census->counters, counters);
	for (int op = 0; op < BDEV_OP_COUNT; op++)
		reset_op(&counters->ops[op], &counters->cleared[op], census->reset);
	census->found = true;
}

static void count_channel(void *arg)
{
	struct census *census = arg;

	count_and_reset(census, &census->channel->counters);
	census->in_flight += census->channel->in_flight;
}

/* The caller holds the channels' lock. */
static void take_census(struct bdev *bdev, struct census *census)
{
	clear(&census->counters);
	if (!census->only)
		count_and_reset(census, &bdev->closed);
	LIST_FOREACH(census->channel, &bdev->channels, link)
		if (!census->only || census->only == census->channel->reactor)
			core_reactor_call(census->channel->reactor, count_channel, census);
}

static void report(const struct census *census, struct bdev_stats *stats)
{
	for (int op = 0; op < BDEV_OP_COUNT; op++) {
		stats->ops[op] = census->counters.ops[op];
		if (stats->ops[op].min_latency_ns == UINT64_MAX)
			stats->ops[op].min_latency_ns = 0;
	}
	stats->in_flight = census->in_flight;
}

bool bdev_take_stats(struct bdev *bdev, struct core_reactor *reactor, enum bdev_reset reset,
		     struct bdev_stats *stats)
{
	CORE_LOCK_SCOPE(&bdev->channels_lock);
	struct census census = { .only = reactor, .reset = reset };

	take_census(bdev, &census);
	report(&census, stats);
	return census.found;
}

void bdev_get_stats(struct bdev *bdev, struct bdev_stats *stats)
{
	bdev_take_stats(bdev, NULL, BDEV_RESET_NONE, stats);
}

void bdev_get_totals(struct bdev *bdev, struct bdev_stats *stats,
		     struct core_histogram *const latencies[BDEV_OP_COUNT])
{
	CORE_LOCK_SCOPE(&bdev->channels_lock);
	struct census census = { 0 };

	for (int op = 0; op < BDEV_OP_COUNT; op++)
		census.counters.latencies[op] = latencies[op];
	take_census(bdev, &census);
	for (int op = 0; op < BDEV_OP_COUNT; op++)
		add_op_stats(&census.counters.ops[op], &census.counters.cleared[op]);
	report(&census, stats);
}

void bdev_get_failures(struct bdev *bdev, struct bdev_failure failures[BDEV_FAILURES_KEPT])
{
	CORE_LOCK_SCOPE(&bdev->channels_lock);
	struct census census = { 0 };

	take_census(bdev, &census);
	memcpy(failures, census.counters.failures, sizeof census.counters.failures);
}

void bdev_add_history(struct bdev *bdev, const struct bdev_stats *recent,
		      const struct bdev_stats *totals,
		      struct core_histogram *const latencies[BDEV_OP_COUNT])
{
	CORE_LOCK_SCOPE(&bdev->channels_lock);
	struct bdev_counters history = { 0 };

	for (int op = 0; op < BDEV_OP_COUNT; op++) {
		struct bdev_op_stats *since = &history.ops[op], *before = &history.cleared[op];

		*since = recent->ops[op];
		*before = totals->ops[op];
		since->min_latency_ns = since->max_latency_ns ? since->min_latency_ns : UINT64_MAX;
		before->min_latency_ns = before->count ? before->min_latency_ns : UINT64_MAX;
		before->count -= since->count;
		before->bytes -= since->bytes;
		before->errors -= since->errors;
		before->latency_ns -= since->latency_ns;
		history.latencies[op] = latencies[op];
	}
	bdev_counters_merge(&bdev->closed, &history);
}

/* The caller holds the channels' lock. */
static void add_latencies(struct bdev *bdev, unsigned ops, struct core_histogram *into)
{
	struct census census = { 0 };

	for (int op = 0; op < BDEV_OP_COUNT; op++)
		census.counters.latencies[op] = ops & 1U << op ? into : NULL;
	take_census(bdev, &census);
}

void bdev_get_latencies(struct bdev *bdev, enum bdev_op op, struct core_histogram *into)
{
	bdev_histogram_get(bdev, 1U << op, into);
}

/* The channels count on regardless, and what they had counted by now is subtracted later. */
int bdev_histogram_restart(struct bdev *bdev, unsigned ops)
{
	CORE_LOCK_SCOPE(&bdev->channels_lock);
	struct core_histogram *start = ops ? core_histogram_create(BDEV_HISTOGRAM_PRECISION) : NULL;

	if (ops && !start)
		return core_fail(-ENOMEM, "bdev %s: out of memory for a histogram", bdev->name);
	add_latencies(bdev, ops, start);
	free(bdev->histogram_start);
	bdev->histogram_start = start;
	bdev->histogram_ops = ops;
	return 0;
}

void bdev_histogram_get(struct bdev *bdev, unsigned ops, struct core_histogram *into)
{
	CORE_LOCK_SCOPE(&bdev->channels_lock);
	const struct core_histogram *start = ops ? NULL : bdev->histogram_start;

	add_latencies(bdev, start ? bdev->histogram_ops : ops ?: ~0U, into);
	for (unsigned i = 0; start && i < start->bucket_count; i++)
		into->buckets[i] -= start->buckets[i];
}
