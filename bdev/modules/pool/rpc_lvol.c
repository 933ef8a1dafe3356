/* SPDK's methods for logical volumes. Its *store* is a pool, and each bdev is named by its UUID. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/pool/rpc.h"
#include "control/control.h"

/* Makes another method's call in place of this one, also while a file is loaded. */
static int forward(struct control_call *call, const char *method, json_object *params)
{
	return call->place ? control_load_call(method, params, call->origin, call->place)
			   : control_call(method, params);
}

/* ---- Stores ---- */

static int create_store(struct control_call *call)
{
	const char *name = control_get_string(call->params, "lvs_name");
	CONTROL_AUTO_PUT json_object *params = control_new_object();
	POOL_AUTO_PUT struct open_pool *open = NULL;
	char uuid[UUID_STR_LEN];
	struct pool_info info;

	control_set_string(params, "name", name);
	control_set_string(params, "bdev", control_get_string(call->params, "bdev_name"));

	int rc = forward(call, "ferrule_pool_create", params);

	if (rc < 0 || call->place || (rc = pool_rpc_get(name, &open)) < 0)
		return rc;
	pool_get_info(open->pool, &info);
	uuid_unparse_lower(info.label.uuid, uuid);
	call->result = control_new_text("%s", uuid);
	return 0;
}

static int call_on_store(struct control_call *call, const char *method, json_object *params)
{
	char name[POOL_NAME_MAX + 1];
	int rc = pool_lvol_find_store(call, "uuid", name);

	if (rc == 0)
		control_set_string(params, "name", name);
	return rc ?: control_call(method, params);
}

static int delete_store(struct control_call *call)
{
	CONTROL_AUTO_PUT json_object *params = control_new_object();

	control_set_bool(params, "force", true);
	control_set_bool(params, "cut_off", true);
	return call_on_store(call, "ferrule_pool_destroy", params);
}

static int grow_store(struct control_call *call)
{
	CONTROL_AUTO_PUT json_object *params = control_new_object();

	return call_on_store(call, "ferrule_pool_grow", params);
}

/* ---- Making volumes ---- */

static int resolve(struct control_call *call, const char *key, struct volume_name *name)
{
	const char *text = control_get_string(call->params, key);
	int rc = control_seek(text, call->place);

	if (rc < 0)
		return rc;

	CONTROL_LOCK_SCOPE();
	return pool_rpc_resolve(call, text, name);
}

/* In a config the volume may exist, with a UUID that is not known yet, so its alias names it. */
static int make_volume(struct control_call *call, const char *pool, const char *key,
		       json_object *params)
{
	const char *volume = control_get_string(call->params, key);
	uuid_t uuid;

	uuid_generate_random(uuid);
	pool_rpc_set_uuid(params, "volume_uuid", uuid);
	call->result = call->place ? control_new_text("%s/%s", pool, volume)
				   : control_copy(json_object_object_get(params, "volume_uuid"));
	control_set(params, "name", control_copy(call->result));
	control_set_string(params, "pool", pool);
	control_set_string(params, "volume", volume);
	return forward(call, "ferrule_volume_create", params);
}

/* Older SPDKs take `size`, in bytes. */
static int read_size(struct control_call *call, int64_t *size)
{
	int64_t mib = control_get_int(call->params, "size_in_mib", 0);
	int64_t bytes = control_get_int(call->params, "size", 0);

	if (!mib == !bytes || (uint64_t)mib > POOL_VOLUME_SIZE_MAX / CORE_MIB ||
	    (uint64_t)bytes > POOL_VOLUME_SIZE_MAX)
		return core_fail(-EINVAL, "give a size_in_mib from 1 to %llu",
				 POOL_VOLUME_SIZE_MAX / CORE_MIB);
	*size = (int64_t)(mib * CORE_MIB + core_align_up(bytes, POOL_CLUSTER_SIZE));
	return 0;
}

static int create_volume(struct control_call *call)
{
	CONTROL_AUTO_PUT json_object *params = control_new_object();
	char pool[POOL_NAME_MAX + 1];
	int64_t size = 0;
	int rc = read_size(call, &size) ?: pool_lvol_find_store(call, "uuid", pool);

	control_set_int(params, "size", size);
	control_set_int(params, "block_size", 0);
	control_set_bool(params, "reserve", !control_get_bool(call->params, "thin_provision"));
	return rc ?: make_volume(call, pool, "lvol_name", params);
}

static int snapshot(struct control_call *call)
{
	CONTROL_AUTO_PUT json_object *params = control_new_object();
	struct volume_name name;
	int rc = resolve(call, "lvol_name", &name);

	if (rc == 0)
		control_set_string(params, "snapshot_of", name.volume);
	return rc ?: make_volume(call, name.pool, "snapshot_name", params);
}

static int clone_snapshot(struct control_call *call)
{
	CONTROL_AUTO_PUT json_object *params = control_new_object();
	struct volume_name name;
	int rc = resolve(call, "snapshot_name", &name);

	if (rc == 0)
		control_set(params, "base",
			    control_new_text(POOL_SCHEME "%s/%s", name.pool, name.volume));
	return rc ?: make_volume(call, name.pool, "clone_name", params);
}

static int clone_bdev(struct control_call *call)
{
	CONTROL_AUTO_PUT json_object *params = control_new_object();
	char pool[POOL_NAME_MAX + 1];

	control_set(params, "base",
		    control_new_text("bdev:%s", control_get_string(call->params, "bdev")));
	return pool_lvol_find_store(call, "uuid", pool)
		       ?: make_volume(call, pool, "clone_name", params);
}

/* ---- Changing volumes ---- */

static int find_volume(struct control_call *call, struct volume_name *name, struct open_pool **open)
{
	return resolve(call, "name", name) ?: pool_rpc_get(name->pool, open);
}

static int resize(struct control_call *call)
{
	POOL_AUTO_PUT struct open_pool *open = NULL;
	struct volume_name name;
	int64_t size = 0;

	return read_size(call, &size) ?: find_volume(call, &name, &open)
		       ?: pool_volume_resize(open->pool, name.volume, size);
}

static int set_read_only(struct control_call *call)
{
	POOL_AUTO_PUT struct open_pool *open = NULL;
	struct volume_name name;

	return find_volume(call, &name, &open)
		       ?: pool_volume_set_read_only(open->pool, name.volume, true);
}

static bool goes_on(void *open, uint64_t done, uint64_t total)
{
	return !control_waits_ended() && !pool_rpc_is_closing(open);
}

static int inflate(struct control_call *call)
{
	POOL_AUTO_PUT struct open_pool *open = NULL;
	struct volume_name name;

	return find_volume(call, &name, &open)
		       ?: pool_flatten(open->pool, name.volume, POOL_FLATTEN_ALL, goes_on, open)
		       ?: pool_volume_set_reserved(open->pool, name.volume, true);
}

static int decouple(struct control_call *call)
{
	POOL_AUTO_PUT struct open_pool *open = NULL;
	struct volume_name name;

	return find_volume(call, &name, &open)
		       ?: pool_flatten(open->pool, name.volume, POOL_FLATTEN_PARENT, goes_on, open);
}

static int plan_close(struct control_call *call)
{
	struct volume_name name;
	int rc = pool_rpc_resolve(call, control_get_string(call->params, "name"), &name);
	struct control_object *opener = rc == 0 ? pool_rpc_find_opener(call, &name) : NULL;

	return opener ? opener->kind->remove(call, opener) : rc;
}

static int delete_volume(struct control_call *call)
{
	POOL_AUTO_PUT struct open_pool *open = NULL;
	struct volume_name name;

	return find_volume(call, &name, &open) ?: control_transact(call, plan_close, NULL)
		       ?: pool_volume_delete(open->pool, name.volume);
}

#define LVOL_PARAM(name_) CONTROL_PARAM(name_, STRING, REQUIRED, "its UUID, or POOL/VOLUME")
#define NEW_PARAM(name_) CONTROL_PARAM(name_, STRING, REQUIRED, "the new one's name")
#define SIZE_PARAMS                                                     \
	CONTROL_PARAM("size_in_mib", U63, OPTIONAL, "the size in MiB"), \
		CONTROL_PARAM("size", U63, OPTIONAL, "or in bytes, as older SPDKs have it")
#define CLEAR_PARAM \
	CONTROL_PARAM("clear_method", STRING, IGNORED, "a new volume always reads as zeroes")
#define METHOD(name_, run_, phase_, help_, ...) \
	{ .name = (name_),                      \
	  .help = (help_),                      \
	  .run = (run_),                        \
	  .phase = CONTROL_PHASE_##phase_,      \
	  .params = CONTROL_PARAMS(__VA_ARGS__) }

/* clang-format off */
const struct control_method pool_lvol_methods[] = {
	METHOD("bdev_lvol_create_lvstore", create_store, BDEVS,
		"Makes a pool on a blank bdev. Returns its UUID.",
		CONTROL_PARAM("bdev_name", STRING, REQUIRED, "the bdev"),
		CONTROL_PARAM("lvs_name", STRING, REQUIRED, "the pool's name"),
		CONTROL_PARAM("cluster_sz", U32, IGNORED, "a cluster is 256 KiB, and is never copied whole"),
		CLEAR_PARAM,
		CONTROL_PARAM("num_md_pages_per_cluster_ratio", U32, IGNORED, "metadata grows with the pool"),
		CONTROL_PARAM("md_page_size", U32, IGNORED, "likewise")),
	METHOD("bdev_lvol_delete_lvstore", delete_store, ADJUST,
		"Destroys a pool and all its volumes.", POOL_STORE_PARAMS("uuid")),
	METHOD("bdev_lvol_grow_lvstore", grow_store, ADJUST,
		"Has a pool take up what its bdev has gained.", POOL_STORE_PARAMS("uuid")),
	METHOD("bdev_lvol_create", create_volume, BDEVS,
		"Creates a volume. Returns its UUID, which names its bdev.",
		NEW_PARAM("lvol_name"), SIZE_PARAMS,
		CONTROL_PARAM("thin_provision", BOOL, OPTIONAL, "reserve no room for it"),
		POOL_STORE_PARAMS("uuid"), CLEAR_PARAM),
	METHOD("bdev_lvol_snapshot", snapshot, BDEVS,
		"Snapshots a volume, which becomes thin. Returns the snapshot's UUID.",
		LVOL_PARAM("lvol_name"), NEW_PARAM("snapshot_name")),
	METHOD("bdev_lvol_clone", clone_snapshot, BDEVS,
		"Clones a snapshot. Returns the clone's UUID.",
		LVOL_PARAM("snapshot_name"), NEW_PARAM("clone_name")),
	METHOD("bdev_lvol_clone_bdev", clone_bdev, BDEVS,
		"Clones a read-only bdev. Returns the clone's UUID.",
		CONTROL_PARAM("bdev", STRING, REQUIRED, "the base"),
		CONTROL_PARAM("lvs_name", STRING, REQUIRED, "the pool's name"), NEW_PARAM("clone_name")),
	METHOD("bdev_lvol_resize", resize, ADJUST, "Grows a volume.", LVOL_PARAM("name"), SIZE_PARAMS),
	METHOD("bdev_lvol_set_read_only", set_read_only, ADJUST,
		"Makes a volume refuse writes.", LVOL_PARAM("name")),
	METHOD("bdev_lvol_inflate", inflate, ADJUST,
		"Copies in all that a volume inherits, and reserves room for the rest.", LVOL_PARAM("name")),
	METHOD("bdev_lvol_decouple_parent", decouple, ADJUST,
		"Copies in what a volume inherits from its nearest snapshot.", LVOL_PARAM("name")),
	METHOD("bdev_lvol_delete", delete_volume, ADJUST,
		"Deletes a volume or a snapshot, and its data. Its clones stay.", LVOL_PARAM("name")),
	{ 0 },
};
/* clang-format on */
