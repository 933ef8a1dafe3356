/* Lists of pools and volumes, and their metrics. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/pool/rpc.h"

void pool_rpc_set_uuid(json_object *item, const char *key, const uuid_t uuid)
{
	char text[UUID_STR_LEN];

	uuid_unparse_lower(uuid, text);
	control_set_string(item, key, text);
}

static bool is_pool(const struct control_object *object)
{
	return strcmp(object->kind->noun, POOL_NOUN) == 0;
}

json_object *pool_rpc_list_names(void)
{
	CONTROL_LOCK_SCOPE();
	json_object *names = control_new_array();

	CONTROL_FOREACH_OBJECT(pool)
		if (is_pool(pool))
			control_append_string(names, pool->name);
	return names;
}

/* ---- Pools ---- */

static void report_space(json_object *item, const struct pool_info *info)
{
	pool_rpc_set_uuid(item, "uuid", info->label.uuid);
	control_set_int(item, "size", (int64_t)info->total);
	control_set_int(item, "used", (int64_t)info->used);
	control_set_int(item, "reserved", (int64_t)info->reserved);
	control_set_int(item, "free", (int64_t)info->free);
	control_set_int(item, "provisioned", (int64_t)info->provisioned);
	control_set_int(item, "volumes", info->volumes);
	control_set_int(item, "snapshots", info->snapshots);
	control_set_bool(item, "tidy", info->is_tidy);
	if (info->failure) {
		control_set_string(item, "state", "failed");
		control_set(item, "cause",
			    control_new_text("its storage failed: %s; put that right, and restart "
					     "the server",
					     strerror(abs(info->failure))));
	} else if (info->is_full || info->is_low) {
		control_set_string(item, "state", info->is_full ? "full" : "low");
		control_set(item, "cause",
			    control_new_text("%s; grow it, or delete volumes or snapshots",
					     info->is_full ? "writes are waiting for room"
							   : "under a tenth of it is free"));
	}
}

static void report_trouble(json_object *item, const char *bdev)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *device = bdev_find(bdev);
	struct bdev_health health = { 0 };

	if (device)
		bdev_get_health(device, &health);
	if (!health.troubles)
		return;
	control_set_string(item, "state", health.state);
	control_set(item, "cause", control_new_text("%s; %s", health.cause, health.remedy));
}

static void report_pool(json_object *item, const struct control_object *pool)
{
	POOL_AUTO_PUT struct open_pool *open = NULL;
	struct pool_info info;

	control_set_string(item, "name", pool->name);
	control_set_string(item, "bdev", control_get_string(pool->spec.params, "bdev"));
	control_need_report(pool, item);
	if (pool_rpc_get(pool->name, &open) == 0) {
		pool_get_info(open->pool, &info);
		report_trouble(item, control_get_string(pool->spec.params, "bdev") ?: "");
		report_space(item, &info);
	} else if (!control_get_string(item, "cause")) {
		control_set_string(item, "state", pool->error ? "failed" : "starting");
		control_set_string(item, "cause", pool->error ? pool->cause : NULL);
	}
}

static int get_pools(struct control_call *call)
{
	CONTROL_LOCK_SCOPE();

	call->result = control_new_array();
	CONTROL_FOREACH_OBJECT(pool)
		if (is_pool(pool))
			report_pool(control_append_object(call->result), pool);
	return 0;
}

/* ---- Volumes ---- */

static bool find_by_uuid(struct pool *pool, const uuid_t uuid, struct pool_volume_info *info)
{
	char text[UUID_STR_LEN];

	uuid_unparse_lower(uuid, text);
	return !uuid_is_null(uuid) && pool_find(pool, text, info) == 0;
}

/* What it was cloned from, which lies under its own snapshots. */
static void report_base(json_object *item, const char *pool_name, struct pool *pool,
			const struct pool_volume_info *info)
{
	const unsigned char *own = info->is_snapshot ? info->volume : info->uuid;
	struct pool_volume_info under = *info;
	char text[POOL_BASE_MAX + 1];

	control_set_string(item, "base", NULL);
	while (find_by_uuid(pool, under.parent, &under)) {
		if (uuid_compare(under.volume, own) != 0) {
			control_set(item, "base",
				    control_new_text(POOL_SCHEME "%s/%s", pool_name, under.name));
			return;
		}
	}
	if (info->has_base && pool_get_base(pool, info->name, text) == 0)
		pool_base_report(item, "base", text);
}

static void report_volume(json_object *item, const char *pool_name, struct pool *pool,
			  const struct pool_volume_info *info)
{
	control_set_string(item, "pool", pool_name);
	control_set_string(item, "name", info->name);
	pool_rpc_set_uuid(item, "uuid", info->uuid);

	CORE_CLEANUP(bdev_put_at)
	struct bdev *bdev =
		info->is_attached ? bdev_find(control_get_string(item, "uuid") ?: "") : NULL;
	struct bdev_info bdev_info = { 0 };

	if (bdev)
		bdev_get_info(bdev, &bdev_info);
	control_set_string(item, "bdev", bdev_info.name);
	control_set_int(item, "size", (int64_t)info->size);
	control_set_int(item, "used", (int64_t)info->used);
	control_set_int(item, "block_size", info->block_size);
	control_set_int(item, "created", info->created);
	control_set_bool(item, "snapshot", info->is_snapshot);
	control_set_bool(item, "reserved", info->is_reserved);
	control_set_bool(item, "readonly", info->is_read_only);
	report_base(item, pool_name, pool, info);
}

static int report_volumes(json_object *array, const char *name)
{
	CORE_AUTO_FREE struct pool_volume_info *list = NULL;
	POOL_AUTO_PUT struct open_pool *open = NULL;
	int rc = pool_rpc_get(name, &open);

	if (rc != 0)
		return rc;

	int count = pool_list(open->pool, &list);

	for (int i = 0; i < count; i++)
		report_volume(control_append_object(array), name, open->pool, &list[i]);
	return CORE_MIN(count, 0);
}

static int get_volumes(struct control_call *call)
{
	CONTROL_AUTO_PUT json_object *names = pool_rpc_list_names();
	const char *pool = control_get_string(call->params, "pool");

	call->result = control_new_array();
	if (pool)
		return report_volumes(call->result, pool);
	CONTROL_FOREACH_ITEM(name, names)
		if (report_volumes(call->result, json_object_get_string(name)) == -ENOMEM)
			return -ENOMEM;
	return 0;
}

/* ---- Metrics ---- */

enum { UP, SIZE, USED, RESERVED, FREE, PROVISIONED, FULL, VOLUME_SIZE, VOLUME_USED };

static void put_pool(struct control_page *page, const char *name)
{
	CORE_AUTO_FREE struct pool_volume_info *list = NULL;
	POOL_AUTO_PUT struct open_pool *open = NULL;
	size_t at = control_page_label(page, 0, "pool", name);
	struct pool_info info = { .failure = pool_rpc_get(name, &open) };

	if (open)
		pool_get_info(open->pool, &info);
	control_page_put(page, UP, !info.failure);
	if (!open)
		return;
	control_page_put(page, SIZE, info.total);
	control_page_put(page, USED, info.used);
	control_page_put(page, RESERVED, info.reserved);
	control_page_put(page, FREE, info.free);
	control_page_put(page, PROVISIONED, info.provisioned);
	control_page_put(page, FULL, info.is_full);
	for (int i = 0, count = pool_list(open->pool, &list); i < count; i++) {
		control_page_label(page, at, "volume", list[i].name);
		control_page_put(page, VOLUME_SIZE, list[i].size);
		control_page_put(page, VOLUME_USED, list[i].used);
	}
}

void pool_put_metrics(struct control_page *page)
{
	CONTROL_AUTO_PUT json_object *names = pool_rpc_list_names();

	CONTROL_FOREACH_ITEM(name, names)
		put_pool(page, json_object_get_string(name));
}

/* clang-format off */
const struct control_metric pool_metrics[] = {
	[UP] = { "ferrule_pool_up", "gauge", "1 while the pool is open and its storage has not failed." },
	[SIZE] = { "ferrule_pool_size_bytes", "gauge", "The pool's room for volumes and snapshots." },
	[USED] = { "ferrule_pool_used_bytes", "gauge", "What they hold." },
	[RESERVED] = { "ferrule_pool_reserved_bytes", "gauge", "What is kept for volumes, and not used yet." },
	[FREE] = { "ferrule_pool_free_bytes", "gauge", "What is neither used nor reserved." },
	[PROVISIONED] = { "ferrule_pool_provisioned_bytes", "gauge", "The sum of the volumes' sizes." },
	[FULL] = { "ferrule_pool_full", "gauge", "1 while writes wait for room in the pool." },
	[VOLUME_SIZE] = { "ferrule_volume_size_bytes", "gauge", "The size of the volume or snapshot." },
	[VOLUME_USED] = { "ferrule_volume_used_bytes", "gauge", "The space that the volume or snapshot holds." },
	{ 0 },
};

const struct control_method pool_report_methods[] = {
	{
		.name = "ferrule_get_pools",
		.help = "Lists each pool's `name`, `bdev`, `source`, `state` and `cause`. One that is open has its `uuid`; its `size` and the bytes `used`, `reserved`, `free` and `provisioned`; counts of `volumes` and `snapshots`; and `tidy`, once all deleted space is back.",
		.run = get_pools,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	}, {
		.name = "ferrule_get_volumes",
		.help = "Lists volumes and snapshots, oldest first: `pool`, `name`, `uuid`, `bdev` if it is open, `size`, `used`, `block_size`, `created`, `snapshot`, `reserved`, `readonly` and `base`.",
		.run = get_volumes,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(CONTROL_PARAM("pool", STRING, OPTIONAL, "only this pool's")),
	},
	{ 0 },
};
/* clang-format on */
