/* One namespace as a bdev: its channels and mapped regions, kept in step with its routes. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bdev/nvme.h"

struct bdev_nvme_mapping {
	struct core_dma_region *region;
	LIST_ENTRY(bdev_nvme_mapping) link;
};

/* ---- Channels ---- */

struct channel_call {
	struct bdev_nvme_channel *channel;
	const struct bdev_nvme_disk *disk;
	unsigned in_flight; /* on routes that are gone */
};

static void take_routes(void *arg)
{
	struct channel_call *call = arg;
	struct bdev_nvme_channel *channel = call->channel;

	channel->route_count = 0;
	channel->only = NULL;
	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++) {
		const struct bdev_nvme_disk_path *path = &call->disk->paths[i];
		struct bdev_nvme_route *route = &channel->routes[i];

		route->qpair = path->ctrlr ? nvme_ctrlr_qpair(path->ctrlr, channel->reactor) : NULL;
		route->ns = path->ns;
		route->channel = channel;
		if (path->ctrlr)
			channel->only = channel->route_count++ ? NULL : route;
		else
			call->in_flight += route->in_flight;
	}
}

static void mark_deleting(void *arg)
{
	((struct channel_call *)arg)->channel->deleting = true;
}

/* Holding the disk's lock. */
static unsigned call_channels(struct bdev_nvme_disk *disk, void (*function)(void *))
{
	struct channel_call call = { .disk = disk };

	LIST_FOREACH(call.channel, &disk->channels, link)
		core_reactor_call(call.channel->reactor, function, &call);
	return call.in_flight;
}

static int disk_open_channel(void *device, struct core_reactor *reactor, void **opened)
{
	struct bdev_nvme_disk *disk = device;
	struct bdev_nvme_channel *channel = *opened = core_alloc_lines(sizeof(*channel));
	CORE_LOCK_SCOPE(&disk->lock);

	if (!channel)
		return core_fail(-ENOMEM, "bdev %s: out of memory for a channel", disk->name);
	channel->current = channel->routes;
	channel->can_discard = disk->info.max_discard;
	channel->can_zero = disk->info.max_zeroes;
	channel->retry.expire = bdev_nvme_retry;
	channel->reactor = reactor;
	take_routes(&(struct channel_call){ .channel = channel, .disk = disk });
	LIST_INSERT_HEAD(&disk->channels, channel, link);
	return 0;
}

/* With no request in flight none is parked, so the timer is not running. */
static void disk_close_channel(void *device, void *closed)
{
	struct bdev_nvme_channel *channel = closed;
	CORE_LOCK_SCOPE(&((struct bdev_nvme_disk *)device)->lock);

	LIST_REMOVE(channel, link);
	free(channel);
}

/* ---- Regions: each is mapped for every route ---- */

static void unmap_below(struct bdev_nvme_disk *disk, struct core_dma_region *region, unsigned end)
{
	for (unsigned i = 0; i < end; i++) {
		if (disk->paths[i].ctrlr)
			nvme_ctrlr_unmap(disk->paths[i].ctrlr, region);
	}
}

static int disk_map(void *device, struct core_dma_region *region)
{
	struct bdev_nvme_disk *disk = device;
	struct bdev_nvme_mapping *mapping = malloc(sizeof(*mapping));
	CORE_LOCK_SCOPE(&disk->lock);

	if (!mapping)
		return core_fail(-ENOMEM, "bdev %s: out of memory", disk->name);
	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++) {
		int rc = disk->paths[i].ctrlr ? nvme_ctrlr_map(disk->paths[i].ctrlr, region) : 0;

		if (rc < 0) {
			unmap_below(disk, region, i);
			free(mapping);
			return rc;
		}
	}
	mapping->region = region;
	LIST_INSERT_HEAD(&disk->mappings, mapping, link);
	return 0;
}

static void disk_unmap(void *device, struct core_dma_region *region)
{
	struct bdev_nvme_disk *disk = device;
	CORE_LOCK_SCOPE(&disk->lock);
	struct bdev_nvme_mapping *mapping = LIST_FIRST(&disk->mappings);

	while (mapping->region != region)
		mapping = LIST_NEXT(mapping, link);
	LIST_REMOVE(mapping, link);
	free(mapping);
	unmap_below(disk, region, BDEV_NVME_MAX_PATHS);
}

static void unmap_until(struct bdev_nvme_disk *disk, struct nvme_ctrlr *ctrlr,
			const struct bdev_nvme_mapping *end)
{
	for (struct bdev_nvme_mapping *mapping = LIST_FIRST(&disk->mappings); mapping != end;
	     mapping = LIST_NEXT(mapping, link))
		nvme_ctrlr_unmap(ctrlr, mapping->region);
}

/* ---- Routes ---- */

int bdev_nvme_disk_add_route(struct bdev_nvme_disk *disk, unsigned index, struct nvme_ctrlr *ctrlr,
			     const struct nvme_ns *ns)
{
	CORE_LOCK_SCOPE(&disk->lock);
	struct bdev_nvme_mapping *mapping;
	struct nvme_ns_info info;

	LIST_FOREACH(mapping, &disk->mappings, link) {
		int rc = nvme_ctrlr_map(ctrlr, mapping->region);

		if (rc < 0) {
			unmap_until(disk, ctrlr, mapping);
			return rc;
		}
	}
	nvme_ns_get_info(ns, &info);
	disk->paths[index] = (struct bdev_nvme_disk_path){ ctrlr, ns, info.size };
	call_channels(disk, take_routes);
	return 0;
}

void bdev_nvme_disk_remove_route(struct bdev_nvme_disk *disk, unsigned index)
{
	CORE_LOCK_SCOPE(&disk->lock);
	struct nvme_ctrlr *ctrlr = disk->paths[index].ctrlr;

	disk->paths[index] = (struct bdev_nvme_disk_path){ 0 };
	while (call_channels(disk, take_routes) > 0)
		usleep(2000);
	unmap_until(disk, ctrlr, NULL);
}

/* ---- The bdev ---- */

static void disk_begin_delete(void *device)
{
	CORE_LOCK_SCOPE(&((struct bdev_nvme_disk *)device)->lock);

	call_channels(device, mark_deleting);
}

/* The controller frees the disk, which is in its list. */
static void disk_destroyed(void *device)
{
	struct bdev_nvme_disk *disk = device;
	CORE_LOCK_SCOPE(&disk->lock);

	disk->destroyed = true;
}

static const struct bdev_module module = {
	.name = "nvme",
	.product = "NVMe disk",
	.submit = bdev_nvme_submit,
	.open_channel = disk_open_channel,
	.close_channel = disk_close_channel,
	.map = disk_map,
	.unmap = disk_unmap,
	.begin_delete = disk_begin_delete,
	.destroy = disk_destroyed,
};

/* The namespace's own, unless it has none or is served twice; then the layer makes one up. */
static void choose_uuid(const struct nvme_ns_ids *ids, uuid_t uuid)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *twin = NULL;
	char text[UUID_STR_LEN];

	uuid_copy(uuid, uuid_is_null(ids->uuid) ? ids->nguid : ids->uuid);
	uuid_unparse(uuid, text);
	if ((twin = bdev_find(text)))
		uuid_clear(uuid);
}

static int disk_register(struct bdev_nvme_disk *disk, int numa_node)
{
	const struct nvme_ns_info *ns = &disk->info;
	struct bdev_definition definition = {
		.module = &module,
		.device = disk,
		.info = {
			.name = disk->name,
			.size = ns->size,
			.block_size = ns->block_size,
			.physical_block_size = ns->physical_block_size,
			.optimal_io_size = ns->optimal_io_size,
			.discard_granularity = ns->discard_granularity,
			.numa_node = numa_node,
			.read_only = ns->read_only,
		},
		.limits = {
			.max_transfer = ns->limits.max_transfer,
			.max_discard = ns->max_discard,
			.max_zeroes = ns->max_zeroes,
			.boundary = ns->boundary,
			.max_segments = ns->limits.max_segments,
			.alignment = ns->limits.alignment,
			.gap_size = ns->limits.gap_size,
			.native_fua = true,
		},
	};

	choose_uuid(&ns->ids, definition.info.uuid);
	return bdev_register(&definition);
}

static bdev_nvme_guard_fn *guard;

void bdev_nvme_set_guard(bdev_nvme_guard_fn *function)
{
	guard = function;
}

int bdev_nvme_disk_create(const char *name, unsigned index, struct nvme_ctrlr *ctrlr,
			  const struct nvme_ns *ns, struct bdev_nvme_disk **created)
{
	struct bdev_nvme_disk *disk = calloc(1, sizeof(*disk));
	struct nvme_ctrlr_info path;
	int rc;

	if (!disk)
		return core_fail(-ENOMEM, "bdev %s: out of memory", name);
	snprintf(disk->name, sizeof(disk->name), "%s", name);
	pthread_mutex_init(&disk->lock, NULL);
	nvme_ns_get_info(ns, &disk->info);
	disk->paths[index] = (struct bdev_nvme_disk_path){ ctrlr, ns, disk->info.size };
	nvme_ctrlr_get_info(ctrlr, &path);
	if ((guard && (rc = guard(name, &disk->info, &path)) < 0) ||
	    (rc = disk_register(disk, path.numa_node)) < 0)
		free(disk);
	else
		*created = disk;
	return rc;
}

void bdev_nvme_disk_destroy(struct bdev_nvme_disk *disk)
{
	bool destroyed;

	pthread_mutex_lock(&disk->lock);
	destroyed = disk->destroyed;
	pthread_mutex_unlock(&disk->lock);
	if (!destroyed)
		bdev_delete(disk->name, module.name);
	free(disk);
}

static int take_size(struct bdev *bdev, void *device, void *size)
{
	bdev_resize(bdev, *(uint64_t *)size);
	return 0;
}

void bdev_nvme_disk_resize(struct bdev_nvme_disk *disk, uint64_t size)
{
	bdev_control(disk->name, &module, take_size, &size);
}
