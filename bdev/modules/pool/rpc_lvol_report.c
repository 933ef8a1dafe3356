/* Pools and volumes, in the shape that SPDK's scripts read. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/handle.h"
#include "bdev/modules/pool/format.h"
#include "bdev/modules/pool/rpc.h"

int pool_lvol_find_store(struct control_call *call, const char *uuid_key,
			 char name[POOL_NAME_MAX + 1])
{
	const char *given = control_get_string(call->params, "lvs_name");
	const char *uuid = control_get_string(call->params, uuid_key);
	struct control_object *pool;

	if (!given == !uuid)
		return core_fail(-EINVAL, "give either lvs_name or %s", uuid_key);
	snprintf(name, POOL_NAME_MAX + 1, "%s", given ?: uuid);

	int rc = pool_seek_pool(name, call->place);

	if (rc < 0 || call->place)
		return rc;

	CONTROL_LOCK_SCOPE();
	if ((rc = pool_rpc_find_object(NULL, given ?: uuid, &pool)) == 0)
		snprintf(name, POOL_NAME_MAX + 1, "%s", pool->name);
	return rc;
}

/* Returns the block size. */
static uint32_t describe_device(json_object *item, struct pool *pool)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *device = bdev_handle_get_bdev(pool_get_handle(pool));
	struct bdev_info info;

	bdev_get_info(device, &info);
	control_set_string(item, "base_bdev", info.name);
	return CORE_MIN(info.block_size, POOL_BLOCK_SIZE);
}

static int64_t clusters(uint64_t bytes)
{
	return (int64_t)(bytes / POOL_CLUSTER_SIZE);
}

static int64_t allocated_clusters(const struct pool_volume_info *info)
{
	return clusters(
		core_align_up(info->is_reserved ? info->size : info->used, POOL_CLUSTER_SIZE));
}

static bool is_clone(const struct pool_volume_info *info)
{
	return !uuid_is_null(info->parent);
}

static void describe_family(json_object *own, struct pool *pool,
			    const struct pool_volume_info *info)
{
	CORE_AUTO_FREE struct pool_volume_info *list = NULL;
	int count = info->is_snapshot || is_clone(info) ? pool_list(pool, &list) : 0;

	for (int i = 0; i < count; i++) {
		if (uuid_compare(list[i].uuid, info->parent) == 0)
			control_set_string(own, "base_snapshot", list[i].name);
		if (uuid_compare(list[i].parent, info->uuid) == 0)
			control_append_string(json_object_object_get(own, "clones")
						      ?: control_set_array(own, "clones"),
					      list[i].name);
	}
}

void pool_lvol_describe(json_object *drivers, json_object *own, const struct bdev_info *bdev)
{
	POOL_AUTO_PUT struct open_pool *open = NULL;
	char text[POOL_BASE_MAX + 1];
	struct pool_volume_info info;
	struct pool_info store;

	uuid_unparse_lower(bdev->uuid, text);
	if (pool_rpc_get(control_get_string(own, "pool") ?: "", &open) < 0 ||
	    pool_find(open->pool, text, &info) < 0)
		return;
	pool_get_info(open->pool, &store);
	pool_rpc_set_uuid(own, "lvol_store_uuid", store.label.uuid);
	describe_device(own, open->pool);
	control_set_bool(own, "thin_provision", !info.is_reserved);
	control_set_int(own, "num_allocated_clusters", allocated_clusters(&info));
	control_set_bool(own, "snapshot", info.is_snapshot);
	control_set_bool(own, "clone", is_clone(&info));
	describe_family(own, open->pool, &info);
	control_set_bool(own, "esnap_clone", info.has_base && !is_clone(&info));
	if (control_get_bool(own, "esnap_clone") && pool_get_base(open->pool, info.name, text) == 0)
		pool_base_report(own, "external_snapshot_name", text);
}

static int report_store(json_object *array, const char *name, struct pool *pool)
{
	json_object *item = control_append_object(array);
	struct pool_info info;

	pool_get_info(pool, &info);
	pool_rpc_set_uuid(item, "uuid", info.label.uuid);
	control_set_string(item, "name", name);

	uint32_t block_size = describe_device(item, pool);

	control_set_int(item, "total_data_clusters", clusters(info.total));
	control_set_int(item, "free_clusters", clusters(info.free));
	control_set_int(item, "block_size", block_size);
	control_set_int(item, "cluster_size", POOL_CLUSTER_SIZE);
	control_set_int(item, "max_growable_size",
			(int64_t)(POOL_CLUSTERS_MAX * POOL_CLUSTER_SIZE));
	return 0;
}

static int report_volumes(json_object *array, const char *name, struct pool *pool)
{
	CORE_AUTO_FREE struct pool_volume_info *list = NULL;
	int count = pool_list(pool, &list);
	struct pool_info store;

	pool_get_info(pool, &store);
	for (const struct pool_volume_info *info = list; count > 0 && info < list + count; info++) {
		json_object *item = control_append_object(array);

		control_set(item, "alias", control_new_text("%s/%s", name, info->name));
		pool_rpc_set_uuid(item, "uuid", info->uuid);
		control_set_string(item, "name", info->name);
		control_set_bool(item, "is_thin_provisioned", !info->is_reserved);
		control_set_bool(item, "is_snapshot", info->is_snapshot);
		control_set_bool(item, "is_clone", is_clone(info));
		control_set_bool(item, "is_esnap_clone", info->has_base && !is_clone(info));
		control_set_bool(item, "is_degraded", info->has_base && !info->is_attached);
		control_set_int(item, "num_allocated_clusters", allocated_clusters(info));

		json_object *lvs = control_set_object(item, "lvs");

		control_set_string(lvs, "name", name);
		pool_rpc_set_uuid(lvs, "uuid", store.label.uuid);
	}
	return CORE_MIN(count, 0);
}

static int report_each(struct control_call *call, const char *uuid_key,
		       int (*report)(json_object *array, const char *name, struct pool *pool))
{
	char chosen[POOL_NAME_MAX + 1] = "";
	int rc = json_object_object_get(call->params, "lvs_name") ||
				 json_object_object_get(call->params, uuid_key)
			 ? pool_lvol_find_store(call, uuid_key, chosen)
			 : 0;
	CONTROL_AUTO_PUT json_object *names = pool_rpc_list_names();

	call->result = control_new_array();
	CONTROL_FOREACH_ITEM(item, names) {
		const char *name = json_object_get_string(item);
		POOL_AUTO_PUT struct open_pool *open = NULL;

		if (rc == 0 && (!chosen[0] || strcmp(chosen, name) == 0) &&
		    pool_rpc_get(name, &open) == 0)
			rc = report(call->result, name, open->pool);
	}
	return rc;
}

static int get_stores(struct control_call *call)
{
	return report_each(call, "uuid", report_store);
}

static int get_volumes(struct control_call *call)
{
	return report_each(call, "lvs_uuid", report_volumes);
}

/* clang-format off */
const struct control_method pool_lvol_report_methods[] = {
	{
		.name = "bdev_lvol_get_lvstores",
		.help = "Lists the pools that are open.",
		.run = get_stores,
		.phase = CONTROL_PHASE_ADJUST,
		.params = CONTROL_PARAMS(POOL_STORE_PARAMS("uuid")),
	}, {
		.name = "bdev_lvol_get_lvols",
		.help = "Lists their volumes and snapshots.",
		.run = get_volumes,
		.phase = CONTROL_PHASE_ADJUST,
		.params = CONTROL_PARAMS(POOL_STORE_PARAMS("lvs_uuid")),
	},
	{ 0 },
};
/* clang-format on */
