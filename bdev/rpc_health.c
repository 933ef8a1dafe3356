/* The method that tells of storage's troubles and free space. */
#include <errno.h>

#include "bdev/rpc.h"

static void report(json_object *item, struct bdev *bdev)
{
	struct bdev_health health;
	struct bdev_info info;

	bdev_get_info(bdev, &info);
	bdev_get_health(bdev, &health);
	control_set_string(item, "name", info.name);
	control_set_string(item, "storage", health.storage);
	control_set_string(item, "state", health.state);
	control_set_string(item, "cause", health.troubles ? health.cause : NULL);
	control_set_string(item, "remedy", health.troubles ? health.remedy : NULL);
	if (!health.space.total)
		return;

	json_object *space = control_set_object(item, "space");

	control_set_int(space, "file_system", (int64_t)health.space.file_system);
	control_set_int(space, "total", (int64_t)health.space.total);
	control_set_int(space, "free", (int64_t)health.space.free);
	control_set_int(space, "unallocated", (int64_t)health.space.unallocated);
}

static int get_health(struct control_call *call)
{
	if (control_get_bool(call->params, "check"))
		bdev_check_health();

	struct bdev **list = bdev_list();

	if (!list)
		return core_fail(-ENOMEM, "out of memory while listing bdevs");
	call->result = control_new_array();
	for (size_t i = 0; list[i]; i++)
		report(control_append_object(call->result), list[i]);
	bdev_list_free(list);
	return 0;
}

/* clang-format off */
const struct control_method bdev_health_methods[] = {
	{
		.name = "ferrule_get_health",
		.help = "Lists each bdev with the `storage` under its layers, and that one's `state`, `cause` and `remedy`. An image has `space`: the `total` and `free` bytes of its `file_system`, and its own `unallocated` ones.",
		.run = get_health,
		.phase = CONTROL_PHASE_ADJUST,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("check", BOOL, OPTIONAL, "look now, which may take 4 s; by default the answer is a second old")),
	},
	{ 0 },
};
/* clang-format on */
