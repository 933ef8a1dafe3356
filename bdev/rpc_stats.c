/* Methods for the statistics of bdevs, in the shapes that SPDK's scripts read. A tick is 1 ns. */
#include <errno.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>

#include "bdev/rpc.h"

static const char *const reset_modes[] = {
	[BDEV_RESET_NONE] = "none",
	[BDEV_RESET_ALL] = "all",
	[BDEV_RESET_EXTREMES] = "maxmin",
	[BDEV_RESET_ERRORS] = "error",
	NULL,
};
static const char *const op_names[] = {
	[BDEV_OP_READ] = "read",
	[BDEV_OP_WRITE] = "write",
	[BDEV_OP_FLUSH] = "flush",
	[BDEV_OP_DISCARD] = "unmap",
	[BDEV_OP_WRITE_ZEROES] = "write_zeroes",
	NULL,
};

/* References to the bdevs of "names" and "name", or else to all. Free the list even on failure. */
static int select_bdevs(json_object *params, struct bdev ***selected)
{
	json_object *names = json_object_object_get(params, "names");
	size_t count = names ? control_count(names) : 0;
	const char *name = control_get_string(params, "name");
	struct bdev **list = *selected =
		name || count ? calloc(count + 2, sizeof(struct bdev *)) : bdev_list();
	int rc = 0;

	if (!list)
		return core_fail(-ENOMEM, "out of memory while listing bdevs");
	if (name)
		rc = bdev_rpc_find(name, list++);
	for (size_t i = 0; i < count && rc == 0; i++)
		rc = bdev_rpc_find(json_object_get_string(control_item(names, i)), list++);
	return rc;
}

static void free_list_at(struct bdev ***list)
{
	bdev_list_free(*list);
}

static void set_counter(json_object *item, const char *prefix, const char *op, const char *suffix,
			uint64_t value)
{
	char key[64];

	snprintf(key, sizeof(key), "%s%s%s", prefix, op, suffix);
	control_set(item, key, json_object_new_uint64(value));
}

static void describe_op(json_object *item, const char *op, const char *past,
			const struct bdev_op_stats *stats)
{
	if (past)
		set_counter(item, "bytes_", past, "", stats->bytes);
	set_counter(item, "num_", op, "_ops", stats->count);
	set_counter(item, "", op, "_latency_ticks", stats->latency_ns);
	set_counter(item, "max_", op, "_latency_ticks", stats->max_latency_ns);
	set_counter(item, "min_", op, "_latency_ticks", stats->min_latency_ns);
}

static void describe_stats(json_object *item, const struct bdev_stats *stats)
{
	static const char *const pasts[BDEV_OP_COUNT] = {
		[BDEV_OP_READ] = "read",
		[BDEV_OP_WRITE] = "written",
		[BDEV_OP_DISCARD] = "unmapped",
		[BDEV_OP_WRITE_ZEROES] = "zeroed",
	};
	uint64_t errors = 0;

	for (size_t op = 0; op < BDEV_OP_COUNT; op++) {
		describe_op(item, op_names[op], pasts[op], &stats->ops[op]);
		errors += stats->ops[op].errors;
	}
	describe_op(item, "copy", "copied", &(struct bdev_op_stats){ 0 });
	control_set_int(item, "queue_depth", (int64_t)stats->in_flight);

	json_object *io_error = control_set_object(item, "io_error");

	if (errors)
		control_set_int(io_error, "failed", (int64_t)errors);
}

static json_object *set_name(json_object *item, struct bdev *bdev)
{
	struct bdev_info info;

	bdev_get_info(bdev, &info);
	control_set_string(item, "name", info.name);
	return item;
}

static void describe_channels(json_object *result, struct bdev *bdev, enum bdev_reset reset)
{
	json_object *channels = control_set_array(set_name(result, bdev), "channels");
	struct bdev_stats stats;

	for (unsigned i = 0; i < core_reactor_count(); i++) {
		if (bdev_take_stats(bdev, core_reactor_at(i), reset, &stats)) {
			json_object *item = control_append_object(channels);

			control_set_int(item, "thread_id", i + 1);
			describe_stats(item, &stats);
		}
	}
}

static int get_iostat(struct control_call *call)
{
	enum bdev_reset reset = control_choice_index(
		reset_modes, control_get_string(call->params, "reset_mode") ?: "none");
	CORE_CLEANUP(free_list_at) struct bdev **list = NULL;
	int rc = select_bdevs(call->params, &list);

	if (rc < 0)
		return rc;
	call->result = control_new_object();
	control_set_int(call->result, "tick_rate", CORE_SEC);
	control_set_int(call->result, "ticks", (int64_t)core_clock());
	if (control_get_bool(call->params, "per_channel")) {
		if (!list[0] || list[1])
			return core_fail(-EINVAL,
					 "per_channel is for one bdev; give exactly one name");
		describe_channels(call->result, list[0], reset);
		return 0;
	}

	json_object *array = control_set_array(call->result, "bdevs");
	struct bdev_stats stats;

	for (size_t i = 0; list[i]; i++) {
		bdev_take_stats(list[i], NULL, reset, &stats);
		describe_stats(set_name(control_append_object(array), list[i]), &stats);
	}
	return 0;
}

static int reset_iostat(struct control_call *call)
{
	enum bdev_reset reset = control_choice_index(
		reset_modes, control_get_string(call->params, "mode") ?: "all");
	CORE_CLEANUP(free_list_at) struct bdev **list = NULL;
	int rc = select_bdevs(call->params, &list);

	for (size_t i = 0; rc == 0 && list[i]; i++)
		bdev_take_stats(list[i], NULL, reset, &(struct bdev_stats){ 0 });
	return rc;
}

static unsigned read_ops(json_object *params, unsigned otherwise)
{
	const char *name = control_get_string(params, "opc");

	return name ? 1U << control_choice_index(op_names, name) : otherwise;
}

static int enable_histogram(struct control_call *call)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = NULL;
	int rc = bdev_rpc_find(control_get_string(call->params, "name"), &bdev);

	return rc
		       ?: bdev_histogram_restart(bdev, control_get_bool(call->params, "enable")
							       ? read_ops(call->params, ~0U)
							       : 0);
}

static int get_histogram(struct control_call *call)
{
	CORE_AUTO_FREE struct core_histogram *histogram =
		core_histogram_create(BDEV_HISTOGRAM_PRECISION);
	size_t size = histogram ? histogram->bucket_count * sizeof(histogram->buckets[0]) : 0;
	CORE_AUTO_FREE unsigned char *text = malloc(2 * size + 1);
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = NULL;
	int rc = bdev_rpc_find(control_get_string(call->params, "name"), &bdev);

	if (rc < 0)
		return rc;
	if (!histogram || !text)
		return core_fail(-ENOMEM, "out of memory for a histogram");
	bdev_histogram_get(bdev, read_ops(call->params, 0), histogram);
	/* SPDK's buckets are ours, and its counts little-endian, as they are on x86 and arm64. */
	EVP_EncodeBlock(text, (const unsigned char *)histogram->buckets, (int)size);
	call->result = control_new_object();
	control_set_string(call->result, "histogram", (const char *)text);
	control_set_int(call->result, "granularity", histogram->precision);
	control_set_int(call->result, "bucket_shift", histogram->precision);
	control_set_int(call->result, "min_range", 0);
	control_set_int(call->result, "max_range",
			(histogram->bucket_count >> histogram->precision) - 1);
	control_set_int(call->result, "tsc_rate", CORE_SEC);
	return 0;
}

/* clang-format off */
const struct control_method bdev_stats_methods[] = {
	{
		.name = "bdev_get_iostat",
		.help = "Counts each bdev's requests, bytes, errors and latency. A tick is a nanosecond.",
		.run = get_iostat,
		.phase = CONTROL_PHASE_ADJUST,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("names", STRINGS, OPTIONAL, "only these bdevs"),
			CONTROL_PARAM("name", STRING, OPTIONAL, "only this bdev"),
			CONTROL_PARAM("per_channel", BOOL, OPTIONAL, "count one bdev for each reactor that serves it"),
			CONTROL_PARAM("reset_mode", CHOICE, OPTIONAL, "what then starts from 0; none by default", reset_modes)),
	}, {
		.name = "bdev_reset_iostat",
		.help = "Starts the counts of bdev_get_iostat from 0. Metrics go on counting.",
		.run = reset_iostat,
		.phase = CONTROL_PHASE_ADJUST,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, OPTIONAL, "only this bdev"),
			CONTROL_PARAM("mode", CHOICE, OPTIONAL, "which counts; all by default", reset_modes)),
	}, {
		.name = "bdev_enable_histogram",
		.help = "Starts the histogram of bdev_get_histogram afresh.",
		.plan = bdev_rpc_set,
		.apply = enable_histogram,
		.target = "name",
		.phase = CONTROL_PHASE_ADJUST,
		.params = CONTROL_PARAMS(
			BDEV_NAME_PARAM,
			CONTROL_PARAM("enable", BOOL, REQUIRED, "true, or false to count since the bdev was made"),
			CONTROL_PARAM("opc", CHOICE, OPTIONAL, "only this operation", op_names),
			CONTROL_PARAM("granularity", U8, IGNORED, "it is 3: eight buckets to a doubling"),
			CONTROL_PARAM("min_nsec", U63, IGNORED, "the buckets start from 0"),
			CONTROL_PARAM("max_nsec", U63, IGNORED, "they reach 18 minutes")),
	}, {
		.name = "bdev_get_histogram",
		.help = "Gives a bdev's latencies in SPDK's format. They are always counted.",
		.run = get_histogram,
		.phase = CONTROL_PHASE_ADJUST,
		.params = CONTROL_PARAMS(
			BDEV_NAME_PARAM,
			CONTROL_PARAM("opc", CHOICE, OPTIONAL, "only this operation, since the bdev was made", op_names)),
	},
	{ 0 },
};
/* clang-format on */
