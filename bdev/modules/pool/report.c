/* What a pool tells of itself: its lists, its space, and its volumes' health. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/pool/internal.h"

#define LOW_SHARE 10

void pool_get_info(struct pool *pool, struct pool_info *info)
{
	CORE_LOCK_SCOPE(&pool->table_lock);
	uint64_t unbacked = 0; /* what volumes with no reservation may yet take */

	*info = (struct pool_info){ .failure = pool->failure };
	pool_root_get_label(&pool->image.root, &info->label);
	pool_space_describe(pool, info);
	POOL_EACH_LAYER(layer, &pool->image.table) {
		const struct pool_layer_fields *is = &layer->spec.is;

		info->snapshots += is->kind == POOL_SNAPSHOT;
		if (is->kind != POOL_VOLUME)
			continue;
		info->volumes++;
		info->provisioned += is->size;
		if (!is->flags)
			unbacked += pool_clusters_in(is->size) - layer->clusters;
	}
	info->is_low =
		info->free < info->total / LOW_SHARE && info->free < unbacked * POOL_CLUSTER_SIZE;
	info->is_tidy = !pool_has_merges(pool) && !pool->is_merging && !pool->space.releasing;
}

uint64_t pool_layer_used(const struct pool_layer *layer)
{
	uint64_t clusters = 0;

	do {
		clusters += layer->clusters;
		layer = layer->parent;
	} while (layer && layer->spec.is.kind == POOL_DELETED && layer->children == 1);
	return clusters * POOL_CLUSTER_SIZE;
}

static void describe(const struct pool *pool, const struct pool_layer *layer,
		     struct pool_volume_info *info)
{
	const struct pool_layer *parent = pool_layer_snapshot_under(layer);
	const struct pool_layer_fields *is = &layer->spec.is;

	*info = (struct pool_volume_info){
		.size = is->size,
		.used = pool_layer_used(layer),
		.block_size = is->block_size,
		.created = (time_t)(is->created_ns / CORE_SEC),
		.is_snapshot = is->kind == POOL_SNAPSHOT,
		.is_reserved = is->flags & POOL_RESERVED,
		.is_read_only = is->kind == POOL_SNAPSHOT || is->flags & POOL_READ_ONLY,
		.has_base = pool_layer_bottom(layer)->spec.base,
		.is_attached = pool_volume_of(pool, layer),
	};
	memcpy(info->name, layer->spec.name, sizeof info->name);
	uuid_copy(info->uuid, is->uuid);
	if (info->is_snapshot)
		uuid_copy(info->volume, is->volume);
	if (parent)
		uuid_copy(info->parent, parent->spec.is.uuid);
}

static int compare_ages(const void *a, const void *b)
{
	uint64_t first = (*(struct pool_layer *const *)a)->spec.is.created_ns;
	uint64_t second = (*(struct pool_layer *const *)b)->spec.is.created_ns;

	return (first > second) - (first < second);
}

int pool_list(struct pool *pool, struct pool_volume_info **list)
{
	CORE_LOCK_SCOPE(&pool->table_lock);
	const struct pool_table *table = &pool->image.table;
	CORE_AUTO_FREE struct pool_layer **layers =
		calloc(table->count + 1, sizeof(struct pool_layer *));
	int count = 0;

	if (!layers || !(*list = calloc(table->count + 1, sizeof **list)))
		return pool_fail_memory(pool->image.root.name);
	POOL_EACH_LAYER(layer, table)
		if (layer->spec.is.kind != POOL_DELETED)
			layers[count++] = layer;
	qsort(layers, count, sizeof(struct pool_layer *), compare_ages);
	for (int i = 0; i < count; i++)
		describe(pool, layers[i], &(*list)[i]);
	return count;
}

int pool_find(struct pool *pool, const char *name, struct pool_volume_info *info)
{
	CORE_LOCK_SCOPE(&pool->table_lock);
	struct pool_layer *layer;
	int rc = pool_layer_find(pool, name, &layer);

	if (rc == 0)
		describe(pool, layer, info);
	return rc;
}

int pool_get_base(struct pool *pool, const char *name, char base[POOL_BASE_MAX + 1])
{
	CORE_LOCK_SCOPE(&pool->table_lock);
	struct pool_layer *layer;
	int rc = pool_layer_find(pool, name, &layer);

	if (rc == 0)
		snprintf(base, POOL_BASE_MAX + 1, "%s", pool_layer_bottom(layer)->spec.base ?: "");
	return rc;
}

void pool_volume_sum_times(void *device, struct bdev_times *sum)
{
	struct pool_volume *volume = device;
	CORE_CLEANUP(bdev_put_at) struct bdev *under = bdev_handle_get_bdev(volume->pool->device);
	CORE_CLEANUP(bdev_put_at) struct bdev *base = bdev_handle_get_bdev(volume->base);

	bdev_sum_times(under, sum);
	bdev_sum_times(base, sum);
	for (int kind = 0; kind < BDEV_TIME_COUNT; kind++)
		sum->ns[kind] += volume->pool->retries_ns[kind];
}

/* ---- Health ---- */

static void tell_space(struct pool_volume *volume)
{
	struct pool *pool = volume->pool;
	CORE_LOCK_SCOPE(&pool->table_lock);
	const struct pool_layer *layer = volume->layer;
	struct pool_info info;

	pool_space_describe(pool, &info);

	struct bdev_space space = { .total = info.total, .free = info.free };

	if (layer->spec.is.kind == POOL_VOLUME && !layer->spec.is.flags)
		space.unallocated = (pool_clusters_in(layer->spec.is.size) - layer->clusters) *
				    POOL_CLUSTER_SIZE;
	memcpy(&space.file_system, pool->uuid, sizeof space.file_system);
	bdev_space_set(&volume->monitor, &space);
}

/* A volume shows the gravest trouble of the pool's device, beside the pool's own. */
void pool_volume_check(void *device)
{
	struct pool_volume *volume = device;
	struct pool *pool = volume->pool;
	CORE_CLEANUP(bdev_put_at) struct bdev *under = bdev_handle_get_bdev(pool->device);
	struct bdev_monitor *monitor = &volume->monitor;
	const char *name = POOL_NAME(pool);
	int failure = pool->failure;
	struct bdev_health health;

	bdev_get_health(under, &health);
	tell_space(volume);
	for (enum bdev_trouble trouble = 0; trouble < BDEV_TROUBLE_COUNT; trouble++) {
		if (health.troubles && trouble == (unsigned)__builtin_ctz(health.troubles))
			bdev_trouble_set(monitor, trouble, health.remedy, "pool %s: %s", name,
					 health.cause);
		else if (trouble == BDEV_TROUBLE_FLUSH_FAILED && failure)
			bdev_trouble_set(
				monitor, trouble, "check its storage, and then open the pool again",
				"pool %s has failed (%s), and so do flushes and first writes", name,
				strerrordesc_np(-failure));
		else if (trouble == BDEV_TROUBLE_FULL && monitor->held_count > 0)
			bdev_trouble_set(monitor, trouble,
					 "grow the pool, or delete snapshots or volumes",
					 "pool %s is full, so writes that need space wait", name);
		else
			bdev_trouble_clear(monitor, trouble);
	}
}
