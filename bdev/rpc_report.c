/* The method that lists bdevs, in the shape that SPDK's scripts read. */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "bdev/rpc.h"

#define AWAIT_STEP_US 10000

static void describe_driver(json_object *drivers, const struct bdev_info *info)
{
	json_object *own = NULL;
	const struct bdev_kind *kind = bdev_rpc_get_kind(info->name, &own);

	if (kind && control_set(drivers, info->module, own) && kind->describe)
		kind->describe(drivers, own, info);
}

static void describe(json_object *item, struct bdev *bdev, const struct bdev_info *info)
{
	static const char *const writes[] = { "write", "unmap", "write_zeroes" };
	static const char *const lacking[] = {
		"reset",
		"nvme_admin",
		"nvme_io",
		"compare",
		"compare_and_write",
		"abort",
		"zcopy",
		"copy",
		"nvme_io_md",
		"nvme_iov_md",
		"nvme_nssr",
		"get_zone_info",
		"zone_management",
		"zone_append",
		"seek_hole",
		"seek_data",
		"write_uncorrectable",
	};
	static const char *const hints[] = { "preferred_write_alignment",
					     "preferred_write_granularity", "optimal_write_size",
					     "preferred_unmap_alignment",
					     "preferred_unmap_granularity" };
	char uuid[UUID_STR_LEN], alias[BDEV_NAME_MAX + 1];
	json_object *member;

	uuid_unparse_lower(info->uuid, uuid);
	bdev_get_alias(bdev, alias);
	member = control_set_array(item, "aliases");
	if (alias[0] && strcmp(alias, info->name) != 0)
		control_append_string(member, alias);
	if (!alias[0] || strcmp(uuid, info->name) != 0)
		control_append_string(member, uuid);
	control_set_string(item, "product_name", info->product);
	control_set_int(item, "block_size", info->block_size);
	control_set_int(item, "num_blocks", (int64_t)(info->size / info->block_size));
	for (size_t i = 0; i < CORE_ARRAY_SIZE(hints); i++)
		control_set_int(item, hints[i], 0);
	control_set_string(item, "uuid", uuid);
	control_set_int(item, "numa_id", info->numa_node);
	bdev_qos_describe(item, bdev);
	control_set_bool(item, "claimed", bdev_rpc_is_claimed(info->name));
	if (control_get_bool(item, "claimed"))
		control_set_string(item, "claim_type", "exclusive_write");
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

static void report_one(json_object *array, struct bdev *bdev)
{
	json_object *item = control_append_object(array);
	struct bdev_info info;

	bdev_get_info(bdev, &info);
	control_set_string(item, "name", info.name);
	describe(item, bdev, &info);
}

/* Reports the bdev of this name, or all of them for NULL. */
static int report_bdevs(json_object *array, const char *name)
{
	if (name) {
		CORE_CLEANUP(bdev_put_at) struct bdev *bdev = NULL;
		int rc = bdev_rpc_find(name, &bdev);

		if (rc == 0)
			report_one(array, bdev);
		return rc;
	}

	struct bdev **list = bdev_list();

	if (!list)
		return core_fail(-ENOMEM, "out of memory while listing bdevs");
	for (size_t i = 0; list[i]; i++)
		report_one(array, list[i]);
	bdev_list_free(list);
	return 0;
}

static int get_bdevs(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	uint64_t deadline = core_clock() + control_get_int(call->params, "timeout", 0) * CORE_MSEC;
	int rc = control_seek(name, NULL);

	if (rc < 0)
		return rc;
	call->result = control_new_array();
	while ((rc = report_bdevs(call->result, name)) == -ENODEV && core_clock() < deadline &&
	       !control_waits_ended())
		usleep(AWAIT_STEP_US);
	return rc;
}

/* clang-format off */
const struct control_method bdev_report_methods[] = {
	{
		.name = "bdev_get_bdevs",
		.help = "Lists bdevs. `driver_specific` has the parameters of each, or for NVMe its paths.",
		.run = get_bdevs,
		.phase = CONTROL_PHASE_ADJUST,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, OPTIONAL, "only the bdev of this name or UUID"),
			CONTROL_PARAM("timeout", U32, OPTIONAL, "the milliseconds to wait for it")),
	},
	{ 0 },
};
/* clang-format on */
