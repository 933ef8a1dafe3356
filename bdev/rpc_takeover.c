/* The block layer's part in a takeover: bringing I/O to rest, checking storage, and statistics. */
#include <stdlib.h>
#include <string.h>

#include "bdev/reopen.h"
#include "bdev/rpc.h"
#include "bdev/seal.h"

#define QUIESCE_NS (3 * CORE_SEC)
#define SEAL_NS (500 * CORE_MSEC)
#define APPEAR_NS (8 * CORE_SEC) /* for a target to be connected */
#define APPEAR_POLL_US 1000

static void list_free_at(struct bdev ***list)
{
	bdev_list_free(*list);
}

#define AUTO_LIST CORE_CLEANUP(list_free_at)

static int64_t identity_of(struct bdev *bdev)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *image = bdev_image_find(bdev);

	return image ? (int64_t)bdev_image_get_id(image).identity : 0;
}

/* The successor opens each path anew, and would forget or misjudge a trouble. */
static int check_health(void)
{
	AUTO_LIST struct bdev **list = bdev_list();
	struct bdev_health health;

	for (size_t i = 0; list && list[i]; i++) {
		bdev_get_health(list[i], &health);
		if (health.troubles & ~(1U << BDEV_TROUBLE_FULL))
			return core_fail(-EBUSY, "bdev %s is %s: %s; %s", health.storage,
					 health.state, health.cause, health.remedy);
	}
	return list ? 0 : control_fail_memory();
}

static int describe(json_object *own)
{
	AUTO_LIST struct bdev **list = bdev_list();
	int rc = list ? check_health() : control_fail_memory();

	for (size_t i = 0; rc == 0 && list[i]; i++) {
		struct bdev_info info;

		bdev_get_info(list[i], &info);

		json_object *item = control_set_object(own, info.name);

		control_set_int(item, "size", (int64_t)info.size);
		control_set_int(item, "block_size", info.block_size);
		control_set_int(item, "image", identity_of(list[i]));
	}
	return rc;
}

static int check_bdev(const char *name, json_object *described, uint64_t deadline_ns)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = NULL;
	struct bdev_info info;

	while (!(bdev = bdev_find(name)) && core_clock() < deadline_ns)
		usleep(APPEAR_POLL_US);
	if (!bdev)
		return core_fail(-ETIMEDOUT, "bdev %s: the new server cannot reach its storage",
				 name);
	bdev_get_info(bdev, &info);
	if (identity_of(bdev) != control_get_int(described, "image", 0) ||
	    info.block_size != control_get_int(described, "block_size", 0) ||
	    (int64_t)info.size < control_get_int(described, "size", 0))
		return core_fail(-ESTALE,
				 "bdev %s: its storage has been replaced, or has shrunk; see "
				 "ferrulectl doctor",
				 name);
	return 0;
}

static int prepare(json_object *described)
{
	uint64_t deadline_ns = core_clock() + APPEAR_NS;
	int rc = 0;

	CONTROL_FOREACH_KEY(entry, described)
		if (rc == 0 && control_bdev_can_stand_by(lh_entry_k(entry)))
			rc = check_bdev(lh_entry_k(entry), lh_entry_v(entry), deadline_ns);
	control_objects_await();
	return rc;
}

static int drain(json_object *own)
{
	return bdev_exports_quiesce(QUIESCE_NS);
}

/* A flush may have failed since the description, or an image been cut. */
static int seal(json_object *own)
{
	return bdev_seal(SEAL_NS) ?: check_health();
}

static void resume(void)
{
	bdev_unseal();
	bdev_exports_resume();
}

/* ---- Statistics ---- */

struct history {
	struct bdev_stats recent, totals;
	struct core_histogram *latencies[BDEV_OP_COUNT];
};

static bool history_init(struct history *history)
{
	bool whole = true;

	for (int op = 0; op < BDEV_OP_COUNT; op++)
		whole &= !!(history->latencies[op] =
				    core_histogram_create(BDEV_HISTOGRAM_PRECISION));
	return whole;
}

static void history_release(struct history *history)
{
	for (int op = 0; op < BDEV_OP_COUNT; op++)
		free(history->latencies[op]);
}

#define FIELDS(stats)                                                       \
	{ &(stats)->count,	&(stats)->bytes,	  &(stats)->errors, \
	  &(stats)->latency_ns, &(stats)->min_latency_ns, &(stats)->max_latency_ns }

static void put_number(json_object *array, uint64_t number)
{
	control_append(array, json_object_new_uint64(number));
}

static void put_stats(json_object *array, const struct bdev_op_stats *stats)
{
	const uint64_t *const fields[] = FIELDS(stats);

	for (size_t i = 0; i < CORE_ARRAY_SIZE(fields); i++)
		put_number(array, *fields[i]);
}

static void get_stats(json_object *array, struct bdev_op_stats *stats)
{
	uint64_t *const fields[] = FIELDS(stats);

	for (size_t i = 0; i < CORE_ARRAY_SIZE(fields) && i < control_count(array); i++)
		*fields[i] = json_object_get_uint64(control_item(array, i));
}

static void put_op(json_object *item, const struct history *history, int op)
{
	const struct core_histogram *histogram = history->latencies[op];
	json_object *latencies = control_set_array(item, "latencies");

	put_stats(control_set_array(item, "recent"), &history->recent.ops[op]);
	put_stats(control_set_array(item, "totals"), &history->totals.ops[op]);
	for (unsigned i = 0; i < histogram->bucket_count; i++) {
		if (!histogram->buckets[i])
			continue;
		put_number(latencies, core_histogram_bucket_end(histogram, i) - 1);
		put_number(latencies, histogram->buckets[i]);
	}
}

static void get_op(json_object *item, struct history *history, int op)
{
	json_object *latencies = json_object_object_get(item, "latencies");

	get_stats(json_object_object_get(item, "recent"), &history->recent.ops[op]);
	get_stats(json_object_object_get(item, "totals"), &history->totals.ops[op]);
	for (size_t i = 0; i + 1 < control_count(latencies); i += 2)
		core_histogram_add(history->latencies[op],
				   json_object_get_uint64(control_item(latencies, i)),
				   json_object_get_uint64(control_item(latencies, i + 1)));
}

static void get_times(json_object *item, struct bdev *bdev)
{
	struct bdev_times times;

	for (int kind = 0; kind < BDEV_TIME_COUNT; kind++)
		times.ns[kind] =
			json_object_get_uint64(json_object_object_get(item, bdev_time_name(kind)));
	bdev_inherit_times(bdev, &times);
}

static void conclude(json_object *own)
{
	AUTO_LIST struct bdev **list = bdev_list();

	for (size_t i = 0; list && list[i]; i++) {
		CORE_CLEANUP(history_release) struct history history = { 0 };
		struct bdev_info info;

		if (!history_init(&history))
			return;
		bdev_get_info(list[i], &info);
		bdev_get_stats(list[i], &history.recent);
		bdev_get_totals(list[i], &history.totals, history.latencies);

		json_object *item = control_set_object(own, info.name);

		bdev_describe_waits(control_set_object(item, "waits"), list[i]);
		for (int op = 0; op < BDEV_OP_COUNT; op++)
			if (history.totals.ops[op].count || history.totals.ops[op].errors)
				put_op(control_set_object(item, bdev_op_name(op)), &history, op);
	}
}

static void settle(json_object *concluded)
{
	CONTROL_FOREACH_KEY(entry, concluded) {
		CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(lh_entry_k(entry));
		CORE_CLEANUP(history_release) struct history history = { 0 };

		if (!bdev || !history_init(&history))
			continue;
		for (int op = 0; op < BDEV_OP_COUNT; op++)
			get_op(json_object_object_get(lh_entry_v(entry), bdev_op_name(op)),
			       &history, op);
		bdev_add_history(bdev, &history.recent, &history.totals, history.latencies);
		get_times(json_object_object_get(lh_entry_v(entry), "waits"), bdev);
	}
	/* So that a layer does not take what its base has inherited for new waits. */
	CONTROL_FOREACH_KEY(entry, concluded) {
		CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(lh_entry_k(entry));

		bdev_sum_times(bdev, &(struct bdev_times){ 0 });
	}
}

const struct control_takeover bdev_takeover = {
	.key = "bdevs",
	.describe = describe,
	.drain = drain,
	.seal = seal,
	.resume = resume,
	.conclude = conclude,
	.prepare = prepare,
	.settle = settle,
};
