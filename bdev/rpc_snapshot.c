/* The methods for snapshots, whichever storage keeps them. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/rpc.h"
#include "bdev/snapshot.h"

#define TOGETHER_MAX 256
#define UNLOCK_NS (60 * CORE_SEC)
#define UNLOCK_POLL_US 5000

static int find_named(struct control_call *call, struct bdev **bdev)
{
	return bdev_rpc_find(control_get_string(call->params, "name"), bdev);
}

static const char *snapshot_name(struct control_call *call)
{
	return control_get_string(call->params, "snapshot");
}

static int create_snapshot(struct control_call *call)
{
	json_object *names = json_object_object_get(call->params, "names");
	size_t count = json_object_array_length(names);
	struct bdev *bdevs[TOGETHER_MAX] = { 0 };
	int rc = 0;

	if (count == 0 || count > TOGETHER_MAX)
		return core_fail(-EINVAL, "names: give 1 to %d bdevs", TOGETHER_MAX);
	for (size_t i = 0; i < count && rc == 0; i++)
		rc = bdev_rpc_find(json_object_get_string(json_object_array_get_idx(names, i)),
				   &bdevs[i]);
	if (rc == 0)
		rc = bdev_snapshot_create(bdevs, count, snapshot_name(call));
	for (size_t i = 0; i < count; i++)
		bdev_put(bdevs[i]);
	return rc;
}

static int delete_snapshot(struct control_call *call)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = NULL;

	return find_named(call, &bdev) ?: bdev_snapshot_delete(bdev, snapshot_name(call));
}

static bool is_built_on(const struct control_object *user, const char *bdev)
{
	char under[BDEV_NAME_MAX + 1];

	while ((user = control_need_find(user, under)))
		if (strcmp(under, bdev) == 0)
			return true;
	return false;
}

/* A guest that is paused, or has yet to reconnect, has no channel, but remembers the disk. */
static int check_no_guest(const char *bdev, bool force)
{
	CONTROL_LOCK_SCOPE();

	CONTROL_FOREACH_OBJECT(user) {
		if (!control_get_bool(user->spec.facts, "guest") || !is_built_on(user, bdev))
			continue;
		if (user->is_connected)
			return core_fail(-EBUSY,
					 "disk %s has a guest connected; shut it down first",
					 user->name);
		if (!force)
			return core_fail(-EBUSY,
					 "disk %s had a guest when the server last stopped; shut "
					 "that down, or give --force if it will never return",
					 user->name);
	}
	return 0;
}

/* Returns the serial of the encrypted bdev on this one, and its name; or 0. */
static uint64_t find_envelope(const char *bdev, char name[BDEV_NAME_MAX + 1])
{
	CONTROL_LOCK_SCOPE();
	const struct control_object *layer = control_user_find(bdev, 1 << CONTROL_TAKES_OVER, NULL);

	return layer && layer->kind->is_envelope ? control_find_bdev(layer->name, name) : 0;
}

/* Whether it has failed, or its users have let go of the bdev that it had. */
static bool has_restarted(const char *name, uint64_t serial)
{
	CONTROL_LOCK_SCOPE();
	const struct control_object *layer = control_object_find(NULL, "bdev", name);

	if (!layer || layer->state == CONTROL_FAILED || control_waits_ended())
		return true;
	CONTROL_FOREACH_OBJECT(user)
		if (user->need_serial == serial || (user->busy && is_built_on(user, name)))
			return false;
	return layer->state == CONTROL_UP && !layer->must_restart;
}

/*
 * The header has gone back too. If the key no longer opens it, that must show now, and not at the
 * next start, under a guest.
 */
static void unlock_again(const char *bdev)
{
	uint64_t deadline_ns = core_clock() + UNLOCK_NS;
	char name[BDEV_NAME_MAX + 1];
	uint64_t serial = find_envelope(bdev, name);

	if (serial)
		control_provider_restart(name, serial);
	while (serial && !has_restarted(name, serial) && core_clock() < deadline_ns)
		usleep(UNLOCK_POLL_US);
}

static int roll_back(struct control_call *call)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = NULL;
	CORE_CLEANUP(bdev_put_at) struct bdev *keeper = NULL;
	struct bdev_info info;
	int rc = find_named(call, &bdev) ?: bdev_snapshot_keeper(bdev, &keeper);

	if (rc < 0)
		return rc;
	bdev_get_info(keeper, &info);
	rc = check_no_guest(info.name, control_get_bool(call->params, "force"))
		     ?: bdev_snapshot_rollback(keeper, snapshot_name(call));
	if (rc == 0)
		unlock_again(info.name);
	return rc;
}

static int list_snapshots(struct control_call *call)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = NULL;
	CORE_AUTO_FREE struct bdev_snapshot *snapshots = NULL;
	int rc = find_named(call, &bdev);
	int count = rc < 0 ? rc : bdev_snapshot_list(bdev, &snapshots);

	if (count < 0)
		return count;
	call->result = control_new_array();
	for (int i = 0; i < count; i++) {
		json_object *item = control_append_object(call->result);

		control_set_string(item, "name", snapshots[i].name);
		control_set_string(item, "id", snapshots[i].id);
		control_set_int(item, "size", (int64_t)snapshots[i].size);
		if (snapshots[i].used >= 0)
			control_set_int(item, "used", snapshots[i].used);
		control_set_int(item, "created", snapshots[i].created);
	}
	return 0;
}

#define SNAPSHOT_PARAM CONTROL_PARAM("snapshot", STRING, REQUIRED, "the snapshot's name")

/* clang-format off */
const struct control_method bdev_snapshot_methods[] = {
	{
		.name = "ferrule_snapshot_create",
		.help = "Snapshots pool volumes, or RBD images, all at one instant.",
		.run = create_snapshot,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("names", STRINGS, REQUIRED, "up to 256 bdevs"),
			CONTROL_PARAM("snapshot", STRING, REQUIRED, "up to 63 letters, digits and _.:+-")),
	}, {
		.name = "ferrule_snapshot_delete",
		.help = "Deletes a snapshot.",
		.run = delete_snapshot,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(BDEV_NAME_PARAM, SNAPSHOT_PARAM),
	}, {
		.name = "ferrule_snapshot_list",
		.help = "Lists a bdev's snapshots, oldest first: `name`, `id`, `size`, `created` in seconds since 1970 and, if known, the bytes `used`.",
		.run = list_snapshots,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(BDEV_NAME_PARAM),
	}, {
		.name = "ferrule_snapshot_rollback",
		.help = "Returns a bdev that nothing uses to a snapshot, which stays.",
		.run = roll_back,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(BDEV_NAME_PARAM, SNAPSHOT_PARAM,
			CONTROL_PARAM("force", BOOL, OPTIONAL, "the guest that was connected at the last stop will not return")),
	},
	{ 0 },
};
/* clang-format on */
