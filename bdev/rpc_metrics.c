/* The metrics of bdevs. */
#include <stdlib.h>

#include "bdev/rpc.h"

enum {
	OPERATIONS,
	BYTES,
	ERRORS,
	LATENCY,
	IN_FLIGHT,
	SIZE,
	TROUBLE,
	FREE,
	UNALLOCATED,
	WAIT,
	LIMIT,
	BURST_LEFT,
	MEMBER,
	GROUP_LIMIT,
	GROUP_BURST_LEFT
};

/* clang-format off */
const struct control_metric bdev_metrics[] = {
	[OPERATIONS] = { "ferrule_bdev_operations_total", "counter", "Requests that succeeded." },
	[BYTES] = { "ferrule_bdev_bytes_total", "counter", "Bytes of the requests that succeeded." },
	[ERRORS] = { "ferrule_bdev_errors_total", "counter", "Requests that failed." },
	[LATENCY] = { "ferrule_bdev_latency_seconds", "histogram", "Time taken by the requests that succeeded." },
	[IN_FLIGHT] = { "ferrule_bdev_requests_in_flight", "gauge", "Requests that have begun and not ended." },
	[SIZE] = { "ferrule_bdev_size_bytes", "gauge", "The size of the bdev." },
	[TROUBLE] = { "ferrule_bdev_trouble", "gauge", "1 while the bdev's storage is in this state." },
	[FREE] = { "ferrule_bdev_free_bytes", "gauge", "Free space on the file system of the bdev's image." },
	[UNALLOCATED] = { "ferrule_bdev_unallocated_bytes", "gauge", "The space that the bdev's image may yet take." },
	[WAIT] = { "ferrule_bdev_wait_seconds_total", "counter", "Time that requests, ended or not, have spent on a limit, space, a path or the device." },
	[LIMIT] = { "ferrule_bdev_limit", "gauge", "A rate limit of the bdev, in requests or bytes a second." },
	[BURST_LEFT] = { "ferrule_bdev_burst_left_seconds", "gauge", "How long the bdev could burst now." },
	[MEMBER] = { "ferrule_bdev_group_info", "gauge", "Always 1, with the bdev's group as a label." },
	[GROUP_LIMIT] = { "ferrule_group_limit", "gauge", "A rate limit of the group, in requests or bytes a second." },
	[GROUP_BURST_LEFT] = { "ferrule_group_burst_left_seconds", "gauge", "How long the group could burst now." },
	{ 0 },
};
/* clang-format on */

static void put_health(struct control_page *page, size_t at, struct bdev *bdev)
{
	struct bdev_health health;

	bdev_get_health(bdev, &health);
	if (health.space.total) {
		control_page_put(page, FREE, health.space.free);
		control_page_put(page, UNALLOCATED, health.space.unallocated);
	}
	for (enum bdev_trouble trouble = 0; trouble < BDEV_TROUBLE_COUNT; trouble++) {
		control_page_label(page, at, "state", bdev_trouble_name(trouble));
		control_page_put(page, TROUBLE, health.troubles >> trouble & 1);
	}
}

static void put_waits(struct control_page *page, size_t at, struct bdev *bdev)
{
	struct bdev_times times = { 0 };

	bdev_sum_times(bdev, &times);
	for (int kind = 0; kind < BDEV_TIME_COUNT; kind++) {
		control_page_label(page, at, "cause", bdev_time_name(kind));
		control_page_put_duration(page, WAIT, times.ns[kind]);
	}
}

/* `label` is "bdev" or "group". */
static size_t put_limits(struct control_page *page, const char *label, const char *name,
			 const struct bdev_qos_status *status, unsigned limit_metric,
			 unsigned burst_metric)
{
	size_t at = control_page_label(page, 0, label, name);

	if (status->limits.burst_seconds)
		control_page_put(page, burst_metric, status->burst_seconds_left);
	for (int kind = 0; kind < BDEV_QOS_COUNT; kind++) {
		control_page_label(page, at, "limit", bdev_qos_name(kind));
		if (status->limits.rates[kind])
			control_page_put(page, limit_metric, status->limits.rates[kind]);
	}
	return at;
}

static void put_group(void *page, const char *name, const struct bdev_qos_status *status)
{
	put_limits(page, "group", name, status, GROUP_LIMIT, GROUP_BURST_LEFT);
}

static void put_qos(struct control_page *page, struct bdev *bdev, const char *name)
{
	struct bdev_qos_info qos;

	bdev_qos_get(bdev, &qos);

	size_t at = put_limits(page, "bdev", name, &qos.own, LIMIT, BURST_LEFT);

	control_page_label(page, at, "group", qos.group);
	if (qos.group[0])
		control_page_put(page, MEMBER, 1);
}

static void put_bdev(struct control_page *page, struct bdev *bdev,
		     struct core_histogram *const latencies[BDEV_OP_COUNT])
{
	struct bdev_stats stats;
	struct bdev_info info;

	bdev_get_info(bdev, &info);
	bdev_get_totals(bdev, &stats, latencies);

	size_t at = control_page_label(page, 0, "bdev", info.name);

	control_page_put(page, IN_FLIGHT, stats.in_flight);
	control_page_put(page, SIZE, info.size);
	put_health(page, at, bdev);
	put_waits(page, at, bdev);
	put_qos(page, bdev, info.name);
	for (int op = 0; op < BDEV_OP_COUNT; op++) {
		control_page_label(page, at, "op", bdev_op_name(op));
		control_page_put(page, OPERATIONS, stats.ops[op].count);
		control_page_put(page, ERRORS, stats.ops[op].errors);
		if (op != BDEV_OP_FLUSH)
			control_page_put(page, BYTES, stats.ops[op].bytes);
		control_page_put_seconds(page, LATENCY, latencies[op], stats.ops[op].latency_ns);
		core_histogram_reset(latencies[op]);
	}
}

void bdev_put_metrics(struct control_page *page)
{
	struct core_histogram *latencies[BDEV_OP_COUNT];
	struct bdev **bdevs = bdev_list();
	bool has_memory = bdevs;

	for (int op = 0; op < BDEV_OP_COUNT; op++)
		has_memory &=
			(latencies[op] = core_histogram_create(BDEV_HISTOGRAM_PRECISION)) != NULL;
	for (size_t i = 0; has_memory && bdevs[i]; i++)
		put_bdev(page, bdevs[i], latencies);
	for (int op = 0; op < BDEV_OP_COUNT; op++)
		free(latencies[op]);
	bdev_list_free(bdevs);
	bdev_qos_visit_groups(put_group, page);
}
