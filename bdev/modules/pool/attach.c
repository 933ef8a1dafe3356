/* A volume or a snapshot as a bdev. */
#include <stdio.h>
#include <stdlib.h>

#include "bdev/modules/pool/internal.h"

/* What is zeroed or looked up for a request is done in one turn of the reactor. */
#define TRANSFER_MAX CORE_MIB
#define RANGE_MAX (64 * CORE_MIB)

struct pool_volume *pool_volume_of(const struct pool *pool, const struct pool_layer *layer)
{
	struct pool_volume *volume;

	LIST_FOREACH(volume, &pool->volumes, link)
		if (volume->layer == layer)
			break;
	return volume;
}

struct pool_volume *pool_volume_borrow(struct pool *pool, const char *name)
{
	CORE_LOCK_SCOPE(&pool->table_lock);
	struct pool_volume *volume =
		pool_volume_of(pool, pool_table_find(&pool->image.table, name));

	if (volume)
		volume->borrowers++;
	return volume;
}

void pool_volume_return_at(struct pool_volume **volume)
{
	if (!*volume)
		return;

	struct pool *pool = (*volume)->pool;
	CORE_LOCK_SCOPE(&pool->table_lock);

	(*volume)->borrowers--;
	pthread_cond_broadcast(&pool->volume_returned);
}

/* ---- The base ---- */

static int open_base_link(struct pool_volume *volume, unsigned reactor)
{
	CORE_LOCK_SCOPE(&volume->base_lock);
	CORE_CLEANUP(bdev_put_at) struct bdev *base = bdev_handle_get_bdev(volume->base);

	return base ? pool_link_open(&volume->base_links[reactor], volume->base, reactor) : 0;
}

static void close_base(struct pool_volume *volume)
{
	CORE_LOCK_SCOPE(&volume->base_lock);

	for (unsigned i = 0; i < core_reactor_count(); i++)
		pool_link_close(&volume->base_links[i]);
	while (bdev_handle_set_bdev(volume->base, NULL, CORE_SEC) < 0) {
	}
}

void pool_volume_drop_base(struct pool_volume *volume)
{
	pthread_mutex_lock(&volume->pool->table_lock);

	bool is_needed = pool_layer_bottom(volume->layer)->spec.base;

	pthread_mutex_unlock(&volume->pool->table_lock);
	if (!is_needed)
		close_base(volume);
}

/* ---- The module ---- */

static int open_channel(void *device, struct core_reactor *reactor, void **opened)
{
	struct pool_volume *volume = device;
	struct pool *pool = volume->pool;
	struct pool_channel *channel = core_alloc_lines(sizeof *channel);
	unsigned index = core_reactor_index(reactor);
	int rc;

	if (!channel)
		return pool_fail_memory(POOL_NAME(pool));
	*channel = (struct pool_channel){
		.volume = volume,
		.pool = pool,
		.port = &pool->ports[index],
		.base = &volume->base_links[index],
		.home_base = &volume->base_links[core_reactor_index(pool->home)],
		.reactor = reactor,
	};
	if ((rc = pool_channel_init(channel)) < 0 || (rc = pool_port_open(pool, index)) < 0 ||
	    (rc = open_base_link(volume, index)) < 0) {
		pool_channel_release(channel);
		free(channel);
		return rc;
	}

	CORE_LOCK_SCOPE(&volume->lock);
	LIST_INSERT_HEAD(&volume->channels, channel, link);
	*opened = channel;
	return 0;
}

static void close_channel(void *device, void *opened)
{
	struct pool_volume *volume = device;
	struct pool_channel *channel = opened;
	CORE_LOCK_SCOPE(&volume->lock);

	LIST_REMOVE(channel, link);
	pool_channel_release(channel);
	free(channel);
}

static void hurry(void *opened)
{
	const struct pool_channel *channel = opened;

	bdev_hurry(channel->port->device.channel.channel);
}

static int map(void *device, struct core_dma_region *region)
{
	struct pool_volume *volume = device;
	int rc = bdev_handle_map(volume->pool->device, region);

	if (rc == 0 && (rc = bdev_handle_map(volume->base, region)) < 0)
		bdev_handle_unmap(volume->pool->device, region);
	return rc;
}

static void unmap(void *device, struct core_dma_region *region)
{
	struct pool_volume *volume = device;

	bdev_handle_unmap(volume->base, region);
	bdev_handle_unmap(volume->pool->device, region);
}

static void begin_delete(void *device)
{
	((struct pool_volume *)device)->is_deleting = true;
}

static void release(struct pool_volume *volume)
{
	if (volume->base)
		close_base(volume);
	bdev_handle_close(volume->base);
	free(volume->base_links);
	free(volume);
}

static void unlist(struct pool_volume *volume)
{
	struct pool *pool = volume->pool;
	CORE_LOCK_SCOPE(&pool->table_lock);

	while (volume->borrowers)
		pthread_cond_wait(&pool->volume_returned, &pool->table_lock);
	LIST_REMOVE(volume, link);
}

static void destroy(void *device)
{
	unlist(device);
	release(device);
}

const struct bdev_module pool_module = {
	.name = POOL_MODULE,
	.product = "Logical Volume",
	.submit = pool_submit,
	.hurry = hurry,
	.check = pool_volume_check,
	.get_extent = pool_get_extent,
	.sum_times_under = pool_volume_sum_times,
	.snapshots = &pool_snapshot_ops,
	.open_channel = open_channel,
	.close_channel = close_channel,
	.map = map,
	.unmap = unmap,
	.begin_delete = begin_delete,
	.destroy = destroy,
};

/* ---- Attaching ---- */

static int check_base(struct pool *pool, const struct pool_layer *layer, struct bdev *base)
{
	uint64_t size = pool_layer_bottom(layer)->base_size;
	struct bdev_info info = { 0 };

	if (base)
		bdev_get_info(base, &info);
	if (info.size < size)
		return core_fail(
			-EINVAL,
			"pool %s: %s needs its base of %lu bytes, which is %s; put the base "
			"back as it was",
			pool->image.root.name, layer->spec.name, size,
			base ? "shorter now" : "not open");
	return 0;
}

static int publish(struct pool_volume *volume, const uuid_t uuid)
{
	struct pool *pool = volume->pool;
	CORE_CLEANUP(bdev_put_at) struct bdev *device = bdev_handle_get_bdev(pool->device);
	const struct pool_layer_fields *is = &volume->layer->spec.is;
	struct bdev_info device_info;

	bdev_get_info(device, &device_info);

	/* It names no base: it has troubles and snapshots of its own, and the open has waited. */
	struct bdev_definition definition = {
		.module = &pool_module,
		.device = volume,
		.monitor = &volume->monitor,
		.info = {
			.name = volume->bdev_name,
			.size = is->size,
			.block_size = is->block_size,
			.physical_block_size = POOL_BLOCK_SIZE,
			.discard_granularity = POOL_BLOCK_SIZE,
			.numa_node = device_info.numa_node,
			.read_only = volume->is_read_only,
		},
		.limits = {
			.max_transfer = TRANSFER_MAX,
			.max_discard = RANGE_MAX,
			.max_zeroes = RANGE_MAX,
			.max_segments = POOL_SEGMENTS_MAX,
			.takes_sectors = true,
		},
	};

	if (uuid)
		uuid_copy(definition.info.uuid, uuid);
	pthread_mutex_lock(&pool->table_lock);
	LIST_INSERT_HEAD(&pool->volumes, volume, link);
	pthread_mutex_unlock(&pool->table_lock);

	int rc = bdev_register(&definition);

	if (rc < 0)
		unlist(volume);
	return rc;
}

int pool_attach_layer(struct pool *pool, struct pool_layer *layer, const char *bdev_name,
		      const uuid_t uuid, struct bdev *base)
{
	const struct pool_layer_fields *is = &layer->spec.is;
	struct pool_volume *volume;
	int rc = check_base(pool, layer, base);

	if (rc < 0)
		return rc;
	if (!(volume = calloc(1, sizeof *volume)))
		return pool_fail_memory(pool->image.root.name);
	volume->pool = pool;
	volume->layer = layer;
	volume->is_read_only = is->kind != POOL_VOLUME || is->flags & POOL_READ_ONLY;
	uuid_copy(volume->uuid, is->uuid);
	pthread_mutex_init(&volume->lock, NULL);
	pthread_mutex_init(&volume->base_lock, NULL);
	if (snprintf(volume->bdev_name, sizeof volume->bdev_name, "%s", bdev_name) > BDEV_NAME_MAX)
		rc = core_fail(-EINVAL, "bdev '%.40s': give a name of 1 to %d bytes", bdev_name,
			       BDEV_NAME_MAX);
	else if (!(volume->base_links = calloc(core_reactor_count(), sizeof(struct pool_link))))
		rc = pool_fail_memory(pool->image.root.name);
	else
		rc = bdev_handle_open(pool_layer_bottom(layer)->spec.base ? base : NULL, "bdev",
				      bdev_name, &volume->base)
			     ?: open_base_link(volume, core_reactor_index(pool->home))
			     ?: publish(volume, uuid);
	if (rc < 0)
		release(volume);
	return rc;
}

int pool_attach(struct pool *pool, const char *name, const char *bdev_name, struct bdev *base)
{
	CORE_LOCK_SCOPE(&pool->lock);
	CORE_CLEANUP(pool_volume_return_at)
	struct pool_volume *other = pool_volume_borrow(pool, name);
	struct pool_layer *layer;
	int rc = pool_layer_find(pool, name, &layer);

	if (rc < 0)
		return rc;
	if (other && layer->spec.is.kind == POOL_VOLUME)
		return core_fail(-EBUSY, "pool %s: %s is open already, as bdev %s; use that",
				 pool->image.root.name, name, other->bdev_name);
	return pool_attach_layer(pool, layer, bdev_name, layer->spec.is.uuid, base);
}
