/* The metrics of bdevs. */
#include <stdlib.h>

#include "bdev/rpc.h"

enum { OPERATIONS, BYTES, ERRORS, LATENCY, IN_FLIGHT, SIZE, TROUBLE, FREE, UNALLOCATED };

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

static void put_bdev(struct control_page *page, struct bdev *bdev,
		     struct core_histogram *const latencies[BDEV_OP_COUNT])
{
	static const char *const ops[] = { [BDEV_OP_READ] = "read",
					   [BDEV_OP_WRITE] = "write",
					   [BDEV_OP_FLUSH] = "flush",
					   [BDEV_OP_DISCARD] = "discard",
					   [BDEV_OP_WRITE_ZEROES] = "write_zeroes" };
	struct bdev_stats stats;
	struct bdev_info info;

	bdev_get_info(bdev, &info);
	bdev_get_totals(bdev, &stats, latencies);

	size_t at = control_page_label(page, 0, "bdev", info.name);

	control_page_put(page, IN_FLIGHT, stats.in_flight);
	control_page_put(page, SIZE, info.size);
	put_health(page, at, bdev);
	for (int op = 0; op < BDEV_OP_COUNT; op++) {
		control_page_label(page, at, "op", ops[op]);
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
}
