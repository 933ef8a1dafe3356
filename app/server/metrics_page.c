/* The page of metrics, in Prometheus's text format. */
#include <errno.h>
#include <event2/buffer.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "app/control/nvme.h"
#include "app/control/saved.h"
#include "app/server/server.h"

/* Latency buckets double from 2^12 ns (4 us) to 2^34 ns (17 s). */
#define FIRST_BOUND (1ULL << 12)
#define LAST_BOUND (1ULL << 34)
#define LABELS_MAX (5 * 8 * NVME_TEXT_MAX)
#define SECONDS_FORMAT "%llu.%09llu"
#define SECONDS(ns) (ns) / CORE_SEC, (ns) % CORE_SEC

enum family {
	INFO,
	OPERATIONS,
	BYTES,
	ERRORS,
	LATENCY,
	IN_FLIGHT,
	SIZE,
	CONNECTED,
	PATH_STATE,
	PATH_RESETS,
	PATH_TIMEOUTS,
	REACTOR_TICKS,
	REACTOR_QUEUES,
	UNRESTORED,
	FAMILY_COUNT
};

/* clang-format off */
static const struct {
	const char *name, *type, *help;
} families[] = {
	[INFO] = { "ferrule_build_info", "gauge", "Always 1, with the version as a label." },
	[OPERATIONS] = { "ferrule_bdev_operations_total", "counter", "Requests that succeeded." },
	[BYTES] = { "ferrule_bdev_bytes_total", "counter", "Bytes of the requests that succeeded." },
	[ERRORS] = { "ferrule_bdev_errors_total", "counter", "Requests that failed." },
	[LATENCY] = { "ferrule_bdev_latency_seconds", "histogram", "Time taken by the requests that succeeded." },
	[IN_FLIGHT] = { "ferrule_bdev_requests_in_flight", "gauge", "Requests that have begun and not ended." },
	[SIZE] = { "ferrule_bdev_size_bytes", "gauge", "The size of the bdev." },
	[CONNECTED] = { "ferrule_controller_connected", "gauge", "1 while a guest is connected." },
	[PATH_STATE] = { "ferrule_nvme_path_state", "gauge", "1 for the state that the path is in." },
	[PATH_RESETS] = { "ferrule_nvme_path_resets_total", "counter", "Resets and reconnections of the path." },
	[PATH_TIMEOUTS] = { "ferrule_nvme_path_timeouts_total", "counter", "Commands that timed out on the path." },
	[REACTOR_TICKS] = { "ferrule_reactor_ticks_total", "counter", "Nanoseconds spent busy, polling in vain or asleep." },
	[REACTOR_QUEUES] = { "ferrule_reactor_queues", "gauge", "Guests' queues that the reactor serves." },
	[UNRESTORED] = { "ferrule_state_unrestored_calls", "gauge", "Saved calls that are not in effect." },
};
/* clang-format on */

/* The lines of a family must stand together, so each has a buffer. */
struct page {
	struct evbuffer *lines[FAMILY_COUNT];
	struct core_histogram *latencies[BDEV_OP_COUNT];
	char labels[LABELS_MAX];
};

/* Puts a label at offset `at` of the labels, in place of what follows, and returns their length. */
static size_t set_label(struct page *page, size_t at, const char *name, const char *value)
{
	char *end = page->labels + at;

	end += sprintf(end, "%s%s=\"", at ? "," : "", name);
	for (size_t left = strlen(value), length; left > 0; value += length, left -= length) {
		wchar_t wide = 0;

		length = mbrtowc(&wide, value, left, &(mbstate_t){ 0 });
		/* One byte that is not UTF-8 would have the whole page refused. */
		if (length > left || wide > 0x10ffff) {
			end += sprintf(end, "\\\\x%02x", (unsigned char)*value);
			length = 1;
		} else if (wide == '\n' || wide == '"' || wide == '\\') {
			end += sprintf(end, "\\%c", wide == '\n' ? 'n' : *value);
		} else {
			end = mempcpy(end, value, length);
		}
	}
	return stpcpy(end, "\"") - page->labels;
}

static void put(struct page *page, enum family family, uint64_t value)
{
	evbuffer_add_printf(page->lines[family], page->labels[0] ? "%s{%s} %lu\n" : "%s%s %lu\n",
			    families[family].name, page->labels, value);
}

static void put_latencies(struct page *page, const struct core_histogram *histogram,
			  const struct bdev_op_stats *stats)
{
	const char *name = families[LATENCY].name, *labels = page->labels;
	struct evbuffer *lines = page->lines[LATENCY];
	uint64_t count = 0;

	for (unsigned i = 0; i < histogram->bucket_count; i++) {
		uint64_t end = core_histogram_bucket_end(histogram, i);

		count += histogram->buckets[i];
		if (end >= FIRST_BOUND && end <= LAST_BOUND && core_is_power_of_two(end))
			evbuffer_add_printf(lines, "%s_bucket{%s,le=\"" SECONDS_FORMAT "\"} %lu\n",
					    name, labels, SECONDS(end), count);
	}
	evbuffer_add_printf(lines, "%s_bucket{%s,le=\"+Inf\"} %lu\n", name, labels, count);
	evbuffer_add_printf(lines, "%s_sum{%s} " SECONDS_FORMAT "\n", name, labels,
			    SECONDS(stats->latency_ns));
	evbuffer_add_printf(lines, "%s_count{%s} %lu\n", name, labels, count);
}

static void put_bdev(struct page *page, struct bdev *bdev)
{
	static const char *const ops[] = { [BDEV_OP_READ] = "read",
					   [BDEV_OP_WRITE] = "write",
					   [BDEV_OP_FLUSH] = "flush",
					   [BDEV_OP_DISCARD] = "discard",
					   [BDEV_OP_WRITE_ZEROES] = "write_zeroes" };
	struct bdev_stats stats;
	struct bdev_info info;

	bdev_get_info(bdev, &info);
	bdev_get_totals(bdev, &stats, page->latencies);

	size_t at = set_label(page, 0, "bdev", info.name);

	put(page, IN_FLIGHT, stats.in_flight);
	put(page, SIZE, info.size);
	for (int op = 0; op < BDEV_OP_COUNT; op++) {
		set_label(page, at, "op", ops[op]);
		put(page, OPERATIONS, stats.ops[op].count);
		put(page, ERRORS, stats.ops[op].errors);
		if (op != BDEV_OP_FLUSH)
			put(page, BYTES, stats.ops[op].bytes);
		put_latencies(page, page->latencies[op], &stats.ops[op]);
		core_histogram_reset(page->latencies[op]);
	}
}

static void put_path(struct page *page, const char *controller, const struct nvme_ctrlr_info *path)
{
	const struct nvme_transport_id *trid = &path->options.trid;
	size_t at = set_label(page, 0, "controller", controller);

	at = set_label(page, at, "trtype", trid->trtype);
	at = set_label(page, at, "traddr", trid->traddr);
	at = set_label(page, at, "trsvcid", trid->trsvcid);
	at = set_label(page, at, "hostaddr", trid->hostaddr);
	at = set_label(page, at, "hostsvcid", trid->hostsvcid);
	put(page, PATH_RESETS, path->resets);
	put(page, PATH_TIMEOUTS, path->timeouts);
	/* The state before these has the name of one of them. */
	for (int state = NVME_CTRLR_LIVE; state <= NVME_CTRLR_DELETING; state++) {
		const char *name = nvme_ctrlr_state_name(state);

		set_label(page, at, "state", name);
		put(page, PATH_STATE, strcmp(name, nvme_ctrlr_state_name(path->state)) == 0);
	}
}

static void put_reactor(struct page *page, struct core_reactor *reactor)
{
	struct core_reactor_info info;
	char core[16];

	core_reactor_get_info(reactor, &info);
	snprintf(core, sizeof(core), "%d", info.cpu);

	size_t at = set_label(page, 0, "core", core);

	put(page, REACTOR_QUEUES, info.claims);
	set_label(page, at, "state", "busy");
	put(page, REACTOR_TICKS, info.busy_ns);
	set_label(page, at, "state", "polling");
	put(page, REACTOR_TICKS, info.spin_ns);
	set_label(page, at, "state", "asleep");
	put(page, REACTOR_TICKS, info.sleep_ns);
}

static void put_all(struct page *page)
{
	CONTROL_AUTO_PUT json_object *owed = control_saved_list(NULL, CONTROL_SAVED_OWED);
	CONTROL_AUTO_NVME_LIST struct bdev_nvme_ctrlr_info *drives = NULL;
	CORE_AUTO_FREE struct vhost_controller_info *controllers = NULL;
	int controller_count = vhost_controller_list(&controllers);
	struct bdev **bdevs = bdev_list();

	put(page, UNRESTORED, json_object_array_length(owed));
	set_label(page, 0, "version", FERRULE_VERSION);
	put(page, INFO, 1);
	for (size_t i = 0; bdevs && bdevs[i]; i++)
		put_bdev(page, bdevs[i]);
	bdev_list_free(bdevs);
	for (int i = 0; i < controller_count; i++) {
		set_label(page, set_label(page, 0, "controller", controllers[i].name), "bdev",
			  controllers[i].bdev_name);
		put(page, CONNECTED, controllers[i].connected);
	}
	bdev_nvme_list(NULL, &drives);
	for (const struct bdev_nvme_ctrlr_info *drive = drives; drive; drive = drive->next)
		for (unsigned i = 0; i < drive->path_count; i++)
			put_path(page, drive->name, &drive->paths[i]);
	for (unsigned i = 0; i < core_reactor_count(); i++)
		put_reactor(page, core_reactor_at(i));
}

static void page_release(struct page *page)
{
	for (int family = 0; family < FAMILY_COUNT && page->lines[family]; family++)
		evbuffer_free(page->lines[family]);
	for (int op = 0; op < BDEV_OP_COUNT; op++)
		free(page->latencies[op]);
}

int server_metrics_write(struct evbuffer *out)
{
	CORE_CLEANUP(page_release) struct page page = { 0 };

	for (int family = 0; family < FAMILY_COUNT; family++)
		if (!(page.lines[family] = evbuffer_new()))
			return -ENOMEM;
	for (int op = 0; op < BDEV_OP_COUNT; op++)
		if (!(page.latencies[op] = core_histogram_create(BDEV_HISTOGRAM_PRECISION)))
			return -ENOMEM;
	put_all(&page);
	for (int family = 0; family < FAMILY_COUNT; family++) {
		const char *name = families[family].name;

		evbuffer_add_printf(out, "# HELP %s %s\n# TYPE %s %s\n", name,
				    families[family].help, name, families[family].type);
		evbuffer_add_buffer(out, page.lines[family]);
	}
	return 0;
}
