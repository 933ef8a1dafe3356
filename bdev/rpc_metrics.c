/* The metrics of bdevs. */
#include <stdlib.h>

#include "bdev/rpc.h"

enum { OPERATIONS, BYTES, ERRORS, LATENCY, IN_FLIGHT, SIZE };

/* clang-format off */
const struct control_metric bdev_metrics[] = {
	[OPERATIONS] = { "ferrule_bdev_operations_total", "counter", "Requests that succeeded." },
	[BYTES] = { "ferrule_bdev_bytes_total", "counter", "Bytes of the requests that succeeded." },
	[ERRORS] = { "ferrule_bdev_errors_total", "counter", "Requests that failed." },
	[LATENCY] = { "ferrule_bdev_latency_seconds", "histogram", "Time taken by the requests that succeeded." },
	[IN_FLIGHT] = { "ferrule_bdev_requests_in_flight", "gauge", "Requests that have begun and not ended." },
	[SIZE] = { "ferrule_bdev_size_bytes", "gauge", "The size of the bdev." },
	{ 0 },
};
/* clang-format on */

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
