/* Methods that list bdevs and their statistics, in the shapes that SPDK's scripts read. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "app/control/nvme.h"
#include "app/control/record.h"

#define AWAIT_STEP_US 10000

typedef void report_fn(json_object *item, struct bdev *bdev, const struct bdev_info *info);

static void report_one(json_object *array, struct bdev *bdev, report_fn *report)
{
	json_object *item = control_append_object(array);
	struct bdev_info info;

	bdev_get_info(bdev, &info);
	control_set_string(item, "name", info.name);
	report(item, bdev, &info);
}

/* Reports the bdev of this name, or all of them for NULL. */
static int report_bdevs(json_object *array, const char *name, report_fn *report)
{
	if (name) {
		CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(name);

		if (!bdev)
			return core_fail(-ENODEV,
					 "there is no bdev named %s; bdev_get_bdevs lists them",
					 name);
		report_one(array, bdev, report);
		return 0;
	}

	struct bdev **list = bdev_list();

	if (!list)
		return core_fail(-ENOMEM, "out of memory while listing bdevs");
	for (size_t i = 0; list[i]; i++)
		report_one(array, list[i], report);
	bdev_list_free(list);
	return 0;
}

static void describe_driver(json_object *drivers, const struct bdev_info *info)
{
	if (strcmp(info->module, "nvme") == 0) {
		control_nvme_describe_bdev(drivers, info->name);
		return;
	}

	json_object *params = control_record_params(info->name);

	if (!params)
		return;
	if (strcmp(info->module, "split") == 0)
		control_set_int(params, "offset_blocks",
				(int64_t)(info->base_offset / info->block_size));
	if (control_get_string(params, "filename")) {
		control_set_bool(params, "block_size_override",
				 control_get_int(params, "block_size", 0) != 0);
		control_set_bool(params, "readonly", info->read_only);
	}
	json_object_object_add(drivers, strcmp(info->module, "error") ? info->module : "error_disk",
			       params);
}

static void describe(json_object *item, struct bdev *bdev, const struct bdev_info *info)
{
	static const char *const writes[] = { "write", "unmap", "write_zeroes" };
	static const char *const lacking[] = {
		"reset", "nvme_admin", "nvme_io", "compare", "compare_and_write",
		"abort", "zcopy",      "copy"
	};
	static const char *const limits[] = { "rw_ios_per_sec", "rw_mbytes_per_sec",
					      "r_mbytes_per_sec", "w_mbytes_per_sec" };
	char uuid[UUID_STR_LEN];
	json_object *member;

	uuid_unparse_lower(info->uuid, uuid);
	control_append_string(control_set_array(item, "aliases"), uuid);
	control_set_string(item, "product_name", info->product);
	control_set_int(item, "block_size", info->block_size);
	control_set_int(item, "num_blocks", (int64_t)(info->size / info->block_size));
	control_set_string(item, "uuid", uuid);
	control_set_int(item, "numa_id", info->numa_node);
	member = control_set_object(item, "assigned_rate_limits");
	for (size_t i = 0; i < CORE_ARRAY_SIZE(limits); i++)
		control_set_int(member, limits[i], 0);
	control_set_bool(item, "claimed", control_record_is_base(info->name));
	control_set_bool(item, "zoned", false);
	member = control_set_object(item, "supported_io_types");
	control_set_bool(member, "read", true);
	control_set_bool(member, "flush", true);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(writes); i++)
		control_set_bool(member, writes[i], !info->read_only);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(lacking); i++)
		control_set_bool(member, lacking[i], false);
	describe_driver(control_set_object(item, "driver_specific"), info);
}

static int get_bdevs(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	uint64_t deadline = core_clock() + control_get_int(call->params, "timeout", 0) * CORE_MSEC;
	int rc;

	call->result = json_object_new_array();
	while ((rc = report_bdevs(call->result, name, describe)) == -ENODEV &&
	       core_clock() < deadline && !control_waits_ended())
		usleep(AWAIT_STEP_US);
	return rc;
}

static void set_counter(json_object *item, const char *prefix, const char *op, const char *suffix,
			uint64_t value)
{
	char key[64];

	snprintf(key, sizeof(key), "%s%s%s", prefix, op, suffix);
	json_object_object_add(item, key, json_object_new_uint64(value));
}

static void count_op(json_object *item, const char *op, const char *past,
		     const struct bdev_op_stats *stats)
{
	if (past)
		set_counter(item, "bytes_", past, "", stats->bytes);
	set_counter(item, "num_", op, "_ops", stats->count);
	set_counter(item, "", op, "_latency_ticks", stats->latency_ns);
	set_counter(item, "max_", op, "_latency_ticks", stats->max_latency_ns);
	set_counter(item, "min_", op, "_latency_ticks", stats->count ? stats->min_latency_ns : 0);
}

static void count(json_object *item, struct bdev *bdev, const struct bdev_info *info)
{
	static const char *const words[BDEV_OP_COUNT][2] = {
		[BDEV_OP_READ] = { "read", "read" },
		[BDEV_OP_WRITE] = { "write", "written" },
		[BDEV_OP_FLUSH] = { "flush", NULL },
		[BDEV_OP_DISCARD] = { "unmap", "unmapped" },
		[BDEV_OP_WRITE_ZEROES] = { "write_zeroes", "zeroed" },
	};
	struct bdev_stats stats;
	uint64_t errors = 0;

	bdev_get_stats(bdev, &stats);
	for (size_t op = 0; op < BDEV_OP_COUNT; op++) {
		count_op(item, words[op][0], words[op][1], &stats.ops[op]);
		errors += stats.ops[op].errors;
	}
	count_op(item, "copy", "copied", &(struct bdev_op_stats){ 0 });
	control_set_int(item, "queue_depth", (int64_t)stats.in_flight);

	json_object *io_error = control_set_object(item, "io_error");

	if (errors)
		control_set_int(io_error, "failed", (int64_t)errors);
}

static int get_iostat(struct control_call *call)
{
	json_object *names = json_object_object_get(call->params, "names");
	size_t named = names ? json_object_array_length(names) : 0;
	const char *name = control_get_string(call->params, "name");
	int rc = 0;

	call->result = json_object_new_object();
	control_set_int(call->result, "tick_rate", CORE_SEC);
	control_set_int(call->result, "ticks", (int64_t)core_clock());

	json_object *array = control_set_array(call->result, "bdevs");

	if (name || !named)
		rc = report_bdevs(array, name, count);
	for (size_t i = 0; i < named && rc == 0; i++)
		rc = report_bdevs(
			array, json_object_get_string(json_object_array_get_idx(names, i)), count);
	return rc;
}

/* clang-format off */
const struct control_method control_report_methods[] = {
	{
		.name = "bdev_get_bdevs",
		.help = "Lists bdevs.",
		.run = get_bdevs,
		.phase = CONTROL_PHASE_ADJUST,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, OPTIONAL, "only the bdev of this name or UUID"),
			CONTROL_PARAM("timeout", U32, OPTIONAL, "the milliseconds to wait for it")),
	}, {
		.name = "bdev_get_iostat",
		.help = "Counts each bdev's requests, bytes, errors and latency.",
		.run = get_iostat,
		.phase = CONTROL_PHASE_ADJUST,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("names", STRINGS, OPTIONAL, "only these bdevs"),
			CONTROL_PARAM("name", STRING, OPTIONAL, "only this bdev"),
			CONTROL_PARAM("per_channel", BOOL, REFUSED, "counters for each channel"),
			CONTROL_PARAM("reset_mode", CHOICE, OPTIONAL, "counters only grow", CONTROL_CHOICES("none"))),
	},
	{ 0 },
};
/* clang-format on */
