/* Methods that grow, check and destroy pools, and destroy and reserve volumes. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/pool/rpc.h"

static int find_device(const char *name, struct bdev **device)
{
	CONTROL_LOCK_SCOPE();
	struct control_object *pool;
	char bdev[BDEV_NAME_MAX + 1];
	int rc = pool_rpc_find_object(NULL, name, &pool);

	if (rc == 0 && !(control_need_find(pool, bdev) && (*device = bdev_find(bdev))))
		return core_fail(-ENODEV,
				 "pool %s: its storage is not up; see `ferrulectl pool list`",
				 name);
	return rc;
}

static int grow_pool(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	const char *size = control_get_string(call->params, "size");
	CONTROL_AUTO_PUT json_object *params = control_new_object();
	CORE_CLEANUP(bdev_put_at) struct bdev *device = NULL;
	POOL_AUTO_PUT struct open_pool *open = NULL;
	struct bdev_health health;
	int rc = pool_rpc_get(name, &open) ?: find_device(name, &device);

	if (rc < 0)
		return rc;
	bdev_get_health(device, &health);
	control_set_string(params, "name", health.storage);
	if (size)
		control_set_string(params, "size", size);
	rc = control_call("ferrule_disk_resize", params);
	/* A namespace follows its drive by itself. */
	return rc == 0 || (rc == -ENOTSUP && !size) ? pool_grow(open->pool) : rc;
}

/* ---- Checking: a source is opened for the time of one call, which is then taken back ---- */

static int check_device(struct control_call *call, struct bdev *device)
{
	struct pool_report report;
	int rc = pool_check(device, &report);

	if (rc < 0)
		return rc;
	call->result = control_new_object();
	control_set_string(call->result, "name", report.label.name);
	pool_rpc_set_uuid(call->result, "uuid", report.label.uuid);
	control_set_string(call->result, "host", report.label.host);
	control_set_int(call->result, "volumes", report.volumes);
	control_set_int(call->result, "snapshots", report.snapshots);
	control_set_int(call->result, "used", (int64_t)report.used);
	control_set_bool(call->result, "closed", report.is_clean);
	return 0;
}

static void name_trial(struct control_call *call, char bdev[BDEV_NAME_MAX + 1])
{
	snprintf(bdev, BDEV_NAME_MAX + 1, "%.64s~check", control_get_string(call->params, "name"));
}

static int plan_trial(struct control_call *call)
{
	CONTROL_AUTO_SOURCE struct control_source source = { 0 };
	char bdev[BDEV_NAME_MAX + 1];

	name_trial(call, bdev);
	return control_source_parse(&source, bdev, control_get_string(call->params, "source"))
		       ?: control_source_plan(call, &source);
}

static int finish_trial(struct control_call *call)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *device = NULL;
	char bdev[BDEV_NAME_MAX + 1];

	name_trial(call, bdev);
	return bdev_rpc_find(bdev, &device) ?: check_device(call, device)
		       ?: core_fail(-ESHUTDOWN, "the check has ended");
}

static int check_pool(struct control_call *call)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *device = NULL;

	if (!control_get_string(call->params, "source"))
		return find_device(control_get_string(call->params, "name"), &device)
			       ?: check_device(call, device);

	int rc = control_transact(call, plan_trial, finish_trial);

	return rc == -ESHUTDOWN && call->result ? 0 : rc;
}

/* ---- Destroying: what cannot be taken back comes after the save that forgets the pool ---- */

static int plan_forget_pool(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	POOL_AUTO_PUT struct open_pool *open = NULL;
	struct control_object *pool;
	struct pool_info info;
	int rc = pool_rpc_find_object(call, name, &pool) ?: pool_rpc_get(pool->name, &open);

	if (rc != 0)
		return rc;
	pool_get_info(open->pool, &info);
	if (info.volumes + info.snapshots && !control_get_bool(call->params, "force"))
		return core_fail(
			-ENOTEMPTY,
			"pool %s has %u volumes and %u snapshots; --force destroys them too", name,
			info.volumes, info.snapshots);
	control_set_string(call->params, "bdev", control_get_string(pool->spec.params, "bdev"));
	return pool_rpc_remove(call, pool, control_get_bool(call->params, "cut_off"));
}

static int plan_forget_storage(struct control_call *call)
{
	return pool_rpc_remove_storage(call, control_get_string(call->params, "bdev"), NULL);
}

static int destroy_pool(struct control_call *call)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *device = NULL;

	return find_device(control_get_string(call->params, "name"), &device)
		       ?: control_transact(call, plan_forget_pool, NULL) ?: pool_rpc_erase(device)
		       ?: control_transact(call, plan_forget_storage, NULL);
}

/* ---- Volumes ---- */

static int check_not_open(const struct volume_name *name)
{
	CONTROL_LOCK_SCOPE();
	const struct control_object *opener = pool_rpc_find_opener(NULL, name);

	return opener ? core_fail(-EBUSY, "%s/%s is open, as %s; `ferrulectl remove` that first",
				  name->pool, name->volume, opener->name)
		      : 0;
}

/* Newest first, so that none is merged into another that is about to go. */
static int destroy_snapshots(struct pool *pool, const char *pool_name, const uuid_t volume)
{
	CORE_AUTO_FREE struct pool_volume_info *list = NULL;
	int count = pool_list(pool, &list), rc = CORE_MIN(count, 0);
	struct volume_name name;

	snprintf(name.pool, sizeof(name.pool), "%s", pool_name);
	for (int is_real = false; is_real <= true; is_real++) {
		for (int i = count; i-- > 0 && rc == 0;) {
			if (!list[i].is_snapshot || uuid_compare(list[i].volume, volume) != 0)
				continue;
			memcpy(name.volume, list[i].name, sizeof(name.volume));
			rc = is_real ? pool_volume_delete(pool, name.volume)
				     : check_not_open(&name);
		}
	}
	return rc;
}

static int find_volume(struct control_call *call, struct volume_name *name, struct open_pool **open,
		       struct pool_volume_info *info)
{
	int rc = pool_rpc_parse_name(control_get_string(call->params, "volume"), name)
			 ?: pool_rpc_get(name->pool, open)
			 ?: pool_find((*open)->pool, name->volume, info);

	if (rc == 0)
		memcpy(name->volume, info->name, sizeof(name->volume));
	return rc;
}

static int destroy_volume(struct control_call *call)
{
	POOL_AUTO_PUT struct open_pool *open = NULL;
	struct pool_volume_info info;
	struct volume_name name;
	int rc = find_volume(call, &name, &open, &info) ?: check_not_open(&name);

	if (rc == 0 && control_get_bool(call->params, "snapshots"))
		rc = destroy_snapshots(open->pool, name.pool, info.uuid);
	return rc ?: pool_volume_delete(open->pool, name.volume);
}

static int reserve_volume(struct control_call *call)
{
	POOL_AUTO_PUT struct open_pool *open = NULL;
	struct pool_volume_info info;
	struct volume_name name;

	return find_volume(call, &name, &open, &info)
		       ?: pool_volume_set_reserved(open->pool, name.volume,
						   control_get_bool(call->params, "reserve"));
}

static int set_base(struct control_call *call)
{
	POOL_AUTO_PUT struct open_pool *open = NULL;
	CORE_AUTO_FREE char *text = NULL;
	char last[POOL_BASE_MAX + 1];
	struct pool_volume_info info;
	struct volume_name name;
	uint64_t size;

	return find_volume(call, &name, &open, &info) ?: pool_get_base(open->pool, name.volume, last)
		       ?: pool_base_describe(control_get_string(call->params, "base"),
					     control_get_bool(call->params, "backing"), &text, &size)
		       ?: pool_base_check_size(last, size) ?: pool_set_base(open->pool, name.volume, text);
}

#define VOLUME_PARAM \
	CONTROL_PARAM("volume", STRING, REQUIRED, "POOL/VOLUME, or POOL/VOLUME@SNAPSHOT")
#define METHOD(name_, run_, help_, ...)          \
	{ .name = (name_),                       \
	  .help = (help_),                       \
	  .run = (run_),                         \
	  .phase = CONTROL_PHASE_ADJUST,         \
	  .params_code = CONTROL_INVALID_PARAMS, \
	  .params = CONTROL_PARAMS(__VA_ARGS__) }

/* clang-format off */
const struct control_method pool_upkeep_methods[] = {
	METHOD("ferrule_pool_grow", grow_pool,
		"Has a pool take up what its storage has gained.",
		POOL_NAME_PARAM,
		CONTROL_PARAM("size", STRING, OPTIONAL, "first grow its file: to 2T, or by +100G")),
	METHOD("ferrule_pool_check", check_pool,
		"Verifies a pool's metadata, and fails if it is damaged. Returns its `name`, `uuid`, `host`, `volumes`, `snapshots`, `used` bytes, and whether it is `closed`.",
		POOL_NAME_PARAM,
		CONTROL_PARAM("source", STRING, OPTIONAL, "where it is, if this server does not have it")),
	METHOD("ferrule_pool_destroy", destroy_pool,
		"Closes a pool and erases its label.",
		POOL_NAME_PARAM,
		CONTROL_PARAM("force", BOOL, OPTIONAL, "although it has volumes or snapshots"),
		CONTROL_PARAM("cut_off", BOOL, OPTIONAL, "although they are in use")),
	METHOD("ferrule_volume_destroy", destroy_volume,
		"Deletes a volume or a snapshot that is not open, and its data. Its clones stay.",
		VOLUME_PARAM,
		CONTROL_PARAM("snapshots", BOOL, OPTIONAL, "also the volume's snapshots")),
	METHOD("ferrule_volume_reserve", reserve_volume,
		"Keeps room for all of a volume, or stops doing so.",
		VOLUME_PARAM,
		CONTROL_PARAM("reserve", BOOL, REQUIRED, "which")),
	METHOD("ferrule_volume_rebase", set_base,
		"Tells a volume where its base is now, from its next opening. The bytes must be the same.",
		VOLUME_PARAM,
		CONTROL_PARAM("base", STRING, REQUIRED, "qcow2:PATH, a path or bdev:NAME"),
		CONTROL_PARAM("backing", BOOL, OPTIONAL, "also read the backing files that the image names")),
	{ 0 },
};
/* clang-format on */
