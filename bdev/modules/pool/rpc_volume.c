/*
 * Volumes and snapshots that are open as bdevs. The fact "volume" is the UUID of the one that was
 * found or made, after which the object takes no other, and makes none.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/handle.h"
#include "bdev/modules/pool/rpc.h"

/* The parameters that are never saved. The last is set by the plan. */
static const char *const for_creating[] = { "size",    "block_size",  "base",	     "backing",
					    "reserve", "snapshot_of", "volume_uuid", "create" };

void pool_rpc_name_volume(const struct control_object *object, struct volume_name *name)
{
	snprintf(name->pool, sizeof(name->pool), "%s",
		 control_get_string(object->spec.params, "pool") ?: "");
	snprintf(name->volume, sizeof(name->volume), "%s",
		 control_get_string(object->spec.params, "volume") ?: "");
}

static bool has(json_object *object, const char *key, const char *text)
{
	return strcmp(control_get_string(object, key) ?: "", text) == 0;
}

struct control_object *pool_rpc_find_opener(struct control_call *call,
					    const struct volume_name *name)
{
	CONTROL_FOREACH_OBJECT(object)
		if (pool_rpc_is_volume(object) &&
		    has(object->spec.params, "volume", name->volume) &&
		    has(object->spec.params, "pool", name->pool))
			return control_object_find(call, "bdev", object->name);
	return NULL;
}

static struct control_object *pool_of(const struct control_object *volume)
{
	return control_object_find(NULL, POOL_NOUN,
				   control_get_string(volume->spec.params, "pool") ?: "");
}

/* ---- Creating ---- */

static int choose_base(json_object *params, struct volume_name *parent, char **text,
		       struct pool_volume_options *options)
{
	const char *base = control_get_string(params, "base");

	if (!base)
		return 0;
	if (strncasecmp(base, POOL_SCHEME, strlen(POOL_SCHEME)) == 0 &&
	    pool_rpc_parse_name(base, parent) == 0 && has(params, "pool", parent->pool)) {
		options->parent = parent->volume;
		return 0;
	}

	int rc = pool_base_describe(base, control_get_bool(params, "backing"), text,
				    &options->base_size);

	options->base = *text;
	return rc;
}

static uint32_t choose_block_size(struct pool *pool, json_object *params)
{
	if (control_get_int(params, "block_size", -1) != 0)
		return control_get_int(params, "block_size", 0);

	CORE_CLEANUP(bdev_put_at) struct bdev *device = bdev_handle_get_bdev(pool_get_handle(pool));
	struct bdev_info info;

	bdev_get_info(device, &info);
	return CORE_MIN(info.block_size, POOL_BLOCK_SIZE);
}

/* As in SPDK, whose method alone asks for this, a snapshot leaves its volume thin. */
static int take_snapshot(struct pool *pool, const char *volume,
			 const struct pool_volume_options *options)
{
	struct pool_volume_info info;
	int rc = pool_find(pool, volume, &info);

	if (rc == 0 && info.is_reserved)
		rc = pool_volume_set_reserved(pool, volume, false);
	return rc ?: pool_snapshot(pool, volume, options->name, options->uuid);
}

/* Returns 1 if it made the volume. A flag or a config makes only one that is absent. */
static int create(const struct control_step *step, struct pool *pool)
{
	json_object *params = step->params;
	struct pool_volume_options options = {
		.name = control_get_string(params, "volume"),
		.size = control_get_int(params, "size", 0),
		.block_size = choose_block_size(pool, params),
		.reserve = control_get_bool(params, "reserve"),
	};
	const char *snapshot_of = control_get_string(params, "snapshot_of");
	CORE_AUTO_FREE char *text = NULL;
	struct pool_volume_info info;
	struct volume_name parent;

	if (pool_find(pool, options.name, &info) == 0)
		return step->from_startup
			       ? 0
			       : core_fail(-EEXIST, "it exists; to open it, give neither "
						    "size nor base");
	if (uuid_parse(control_get_string(params, "volume_uuid") ?: "", options.uuid) < 0)
		uuid_generate_random(options.uuid);
	if (snapshot_of)
		return take_snapshot(pool, snapshot_of, &options) ?: 1;
	return choose_base(params, &parent, &text, &options) ?: pool_volume_create(pool, &options) ?: 1;
}

/* ---- Starting and stopping ---- */

void pool_rpc_set_alias(const char *pool, const struct pool_volume_info *info)
{
	char alias[POOL_NAME_MAX + 1 + POOL_VOLUME_NAME_MAX + 1];

	uuid_unparse_lower(info->uuid, alias);

	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(alias);

	snprintf(alias, sizeof(alias), "%s/%s", pool, info->name);
	if (bdev)
		bdev_set_alias(bdev, strlen(alias) <= BDEV_NAME_MAX ? alias : "");
}

/* A guest may have written a pool that was found by a search, and so named any file as a base. */
static int check_trust(const char *name)
{
	CONTROL_LOCK_SCOPE();
	const struct control_object *pool = control_object_find(NULL, POOL_NOUN, name);

	return pool && !control_get_bool(pool->spec.params, "untrusted")
		       ? 0
		       : core_fail(-EPERM, "it has a base outside its pool, which was found and "
					   "not named; open the pool with `ferrulectl pool open`");
}

static int attach(const struct control_step *step, struct pool *pool, const char *volume,
		  bool is_new_base)
{
	const char *pool_name = control_get_string(step->params, "pool");
	char text[POOL_BASE_MAX + 1];
	struct pool_volume_info info;
	struct bdev *base = NULL;
	int rc = pool_find(pool, volume, &info) ?: pool_get_base(pool, volume, text);

	if (rc == 0 && text[0])
		rc = (is_new_base ? 0 : check_trust(pool_name))
			     ?: pool_base_open(text, step->name, &base);
	if ((rc = rc ?: pool_attach(pool, volume, step->name, base)) < 0) {
		pool_base_release(step->name);
		return rc;
	}
	pool_rpc_set_alias(pool_name, &info);
	uuid_unparse_lower(info.uuid, text);
	control_fact_save("bdev", step->name, "volume", control_new_text("%s", text));
	return 0;
}

static int open_volume(const struct control_step *step, const struct open_pool *open)
{
	const char *volume = control_get_string(step->params, "volume");
	const char *base = control_get_string(step->params, "base");
	bool creates = control_get_bool(step->params, "create");
	const char *known = control_get_string(step->facts, "volume");
	struct pool_volume_info info;

	if (known && pool_find(open->pool, known, &info) == 0)
		return attach(step, open->pool, known, false);
	if (known && !(creates && open->is_volatile && step->from_startup))
		return core_fail(-ESTALE, "the pool no longer has the volume that this disk had; "
					  "remove the disk, or use `ferrulectl replace`");
	if (!creates && pool_find(open->pool, volume, &info) == -ENOENT)
		return core_fail(-ENOENT,
				 "there is no such volume; `ferrulectl volumes` lists them, "
				 "and size or base creates one");

	int created = creates ? create(step, open->pool) : 0;
	int rc = CORE_MIN(created, 0)
			 ?: attach(step, open->pool, volume,
				   created && base && !strstr(base, "://"));

	if (rc < 0 && created > 0) {
		CONTROL_AUTO_PUT json_object *cause = control_new_text("%s", core_error());

		pool_volume_delete(open->pool, volume);
		return core_fail(rc, "%s", json_object_get_string(cause) ?: "out of memory");
	}
	return rc;
}

static int start_volume(const struct control_step *step)
{
	const char *pool = control_get_string(step->params, "pool");
	POOL_AUTO_PUT struct open_pool *open = NULL;
	int rc = pool_rpc_get(pool, &open) ?: open_volume(step, open);

	return rc < 0 ? core_fail(rc, POOL_SCHEME "%s/%s: %s", pool,
				  control_get_string(step->params, "volume"), core_error())
		      : 0;
}

/* A call that fails leaves no volume behind. */
static int stop_volume(const struct control_step *step)
{
	POOL_AUTO_PUT struct open_pool *open = NULL;

	bdev_rpc_stop(step);
	pool_base_release(step->name);
	if (step->is_taken_back && !step->from_startup &&
	    control_get_bool(step->params, "create") &&
	    pool_rpc_get(control_get_string(step->params, "pool"), &open) == 0)
		return pool_volume_delete(open->pool, control_get_string(step->params, "volume"));
	return 0;
}

/* ---- Under the lock ---- */

/* A config's snapshots and clones are made in its order. */
static bool waits_its_turn(const struct control_object *volume)
{
	json_object *params = volume->spec.params;

	if (!volume->from_startup || volume->starts || !control_get_bool(params, "create"))
		return false;
	CONTROL_FOREACH_OBJECT(earlier) {
		if (earlier == volume)
			break;
		if (pool_rpc_is_volume(earlier) && !earlier->starts && !earlier->error &&
		    has(earlier->spec.params, "pool", control_get_string(params, "pool") ?: ""))
			return control_get_string(params, "snapshot_of") ||
			       strstr(control_get_string(params, "base") ?: "", "://");
	}
	return false;
}

/* With no such pool it starts, in order to fail. A pool that closes deletes the bdev. */
static bool can_run(const struct control_object *volume)
{
	const struct control_object *pool = pool_of(volume);

	if (volume->state == CONTROL_UP)
		return control_bdev_has_type(volume->name, POOL_MODULE);
	return !pool || (pool->state == CONTROL_UP && !waits_its_turn(volume) &&
			 !pool_volume_awaits_base(volume));
}

static bool offers(const struct control_object *volume, const char *name)
{
	const char *slash = strchr(name, '/');

	if (strcmp(volume->name, name) == 0)
		return true;
	if (!slash)
		return strlen(name) == UUID_STR_LEN - 1 && has(volume->spec.facts, "volume", name);

	const char *pool = control_get_string(volume->spec.params, "pool") ?: "";

	return strlen(pool) == (size_t)(slash - name) && strncmp(pool, name, slash - name) == 0 &&
	       has(volume->spec.params, "volume", slash + 1);
}

static void print_volume(const struct control_object *volume, json_object *calls)
{
	json_object *call = control_item(calls, 0);

	control_set_string(call, "method", "ferrule_volume_open");
	for (size_t i = 0; i < CORE_ARRAY_SIZE(for_creating); i++)
		control_unset(json_object_object_get(call, "params"), for_creating[i]);
}

static void report_volume(const struct control_object *volume, json_object *report)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *base = pool_base_of(volume->name);
	const struct control_object *pool = pool_of(volume);
	struct bdev_health health = { 0 };
	struct volume_name name;

	pool_rpc_name_volume(volume, &name);
	control_set(report, "source",
		    control_new_text(POOL_SCHEME "%s/%s", name.pool, name.volume));
	if (base)
		bdev_get_health(base, &health);
	if (health.troubles) {
		control_set_string(report, "state", "failed");
		control_set(report, "cause",
			    control_new_text("%s; %s", health.cause, health.remedy));
	}
	if (pool && pool->state != CONTROL_UP) {
		control_set_string(report, "state", "waiting");
		control_set(report, "cause",
			    pool->error
				    ? control_new_text("%s", pool->cause)
				    : control_new_text("pool %s is not open yet; see `ferrulectl "
						       "pool list`",
						       pool->name));
	}
}

static int remove_volume(struct control_call *call, struct control_object *volume)
{
	if (pool_base_is_used(volume->name))
		return core_fail(
			-EBUSY,
			"%s is the base of a volume in another pool; flatten or remove that "
			"first",
			volume->name);
	return pool_flatten_remove(call, volume->name) ?: control_object_remove(call, volume);
}

static int plan_open(struct control_call *call)
{
	struct control_object *pool;
	struct volume_name name;
	CONTROL_AUTO_PUT json_object *text =
		control_new_text("%s/%s", control_get_string(call->params, "pool"),
				 control_get_string(call->params, "volume"));
	int rc = control_json_check_memory()
			 ?: pool_rpc_parse_name(json_object_get_string(text), &name);

	if (rc == 0 && !call->place && (rc = pool_rpc_find_object(call, name.pool, &pool)) == 0 &&
	    pool->state != CONTROL_UP)
		return core_fail(-ENODEV,
				 "pool %s is not open yet; `ferrulectl pool list` says why",
				 name.pool);
	if (rc < 0)
		return rc;
	/* A volume that is given by its UUID is saved by its name. */
	if (pool_rpc_resolve(call, json_object_get_string(text), &name) == 0)
		control_set_string(call->params, "volume", name.volume);

	const struct control_object *opener = pool_rpc_find_opener(call, &name);

	if (opener)
		return core_fail(-EEXIST, "%s/%s exists and is open, as %s; a volume has one bdev",
				 name.pool, name.volume, opener->name);
	return bdev_rpc_create(call);
}

int pool_rpc_check_volume_name(const char *name)
{
	return strpbrk(name, "/@")
		       ? core_fail(-EINVAL, "volume %s: give a name that has no / or @", name)
		       : 0;
}

static int plan_create(struct control_call *call)
{
	control_set_bool(call->params, "create", true);
	return pool_rpc_check_volume_name(control_get_string(call->params, "volume"))
		       ?: plan_open(call);
}

/* ---- As a bdev ---- */

static int resize(const struct bdev_info *info, uint64_t size)
{
	CONTROL_AUTO_PUT json_object *params = NULL;
	POOL_AUTO_PUT struct open_pool *open = NULL;
	char uuid[UUID_STR_LEN];

	bdev_rpc_get_kind(info->name, &params);
	uuid_unparse_lower(info->uuid, uuid);
	return !size ? 0
		     : pool_rpc_get(control_get_string(params, "pool") ?: "", &open)
			       ?: pool_volume_resize(open->pool, uuid, size);
}

static void describe(json_object *drivers, json_object *own, const struct bdev_info *info)
{
	for (size_t i = 0; i < CORE_ARRAY_SIZE(for_creating); i++)
		control_unset(own, for_creating[i]);
	pool_lvol_describe(drivers, own, info);
}

#define VOLUME_PARAMS                                                                \
	BDEV_NAME_PARAM, CONTROL_PARAM("pool", STRING, REQUIRED, "the pool's name"), \
		CONTROL_PARAM("volume", STRING, REQUIRED, "its name in the pool")

/* clang-format off */
const struct bdev_kind pool_volume_kind = {
	.kind = {
		.noun = "bdev", .type = POOL_MODULE, .subsystem = "bdev",
		.start = start_volume, .stop = stop_volume, .can_run = can_run, .offers = offers,
		.print = print_volume, .report = report_volume, .remove = remove_volume,
		.can_stand_by = pool_volume_can_stand_by,
	},
	.describe = describe,
	.resize = resize,
};

const struct control_method pool_volume_methods[] = {
	{
		.name = "ferrule_volume_create",
		.help = "Creates a volume, and opens it as a bdev. In a config it opens one that exists.",
		.plan = plan_create,
		.kind = &pool_volume_kind.kind,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			VOLUME_PARAMS,
			CONTROL_PARAM("size", U63, OPTIONAL, "in bytes; by default its base's"),
			CONTROL_PARAM("block_size", U32, OPTIONAL, "512 to 4096, or 0 for that of the pool's storage"),
			CONTROL_PARAM("base", STRING, OPTIONAL, "pool://POOL/SNAPSHOT, qcow2:PATH, a path or bdev:NAME"),
			CONTROL_PARAM("backing", BOOL, OPTIONAL, "also read the backing files that the base names"),
			CONTROL_PARAM("reserve", BOOL, OPTIONAL, "keep room for all of it"),
			CONTROL_PARAM("snapshot_of", STRING, OPTIONAL, "make it a snapshot of this volume, which becomes thin"),
			CONTROL_PARAM("volume_uuid", UUID, OPTIONAL, "random by default")),
	}, {
		.name = "ferrule_volume_open",
		.help = "Opens a volume, or a snapshot, as a bdev. ferrule_disk_remove closes it.",
		.plan = plan_open,
		.kind = &pool_volume_kind.kind,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(VOLUME_PARAMS),
	},
	{ 0 },
};
/* clang-format on */
