/* One namespace as a bdev: its channels and mapped regions, kept in step with its routes. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bdev/modules/nvme/internal.h"

struct bdev_nvme_mapping {
	struct core_dma_region *region;
	LIST_ENTRY(bdev_nvme_mapping) link;
};

/* ---- Channels ---- */

struct channel_call {
	struct bdev_nvme_channel *channel;
	struct bdev_nvme_disk *disk;
	unsigned in_flight; /* on routes that are gone */
};

static void take_routes(void *arg)
{
	struct channel_call *call = arg;
	struct bdev_nvme_channel *channel = call->channel;
	struct bdev_nvme_disk *disk = call->disk;

	channel->route_count = 0;
	channel->multipath = disk->multipath;
	channel->no_failback = disk->no_failback;
	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++) {
		const struct bdev_nvme_disk_path *path = &disk->paths[i];
		struct bdev_nvme_route *route = &channel->routes[i];
		unsigned older = 0;

		route->qpair = path->ctrlr ? nvme_ctrlr_qpair(path->ctrlr, channel->reactor) : NULL;
		route->ns = path->ns;
		route->channel = channel;
		route->tracked = disk->tracked;
		route->dirt = &disk->dirt[i];
		if (!path->ctrlr) {
			call->in_flight += route->in_flight;
			continue;
		}
		for (unsigned j = 0; j < BDEV_NVME_MAX_PATHS; j++)
			older += disk->paths[j].ctrlr && disk->paths[j].rank < path->rank;
		channel->order[older] = route;
		channel->route_count++;
	}
	channel->only = channel->route_count == 1 ? channel->order[0] : NULL;
	if (!channel->current || !channel->current->qpair)
		channel->current = channel->order[0];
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
	channel->can_discard = disk->info.max_discard;
	channel->can_zero = disk->info.max_zeroes;
	channel->retry.expire = bdev_nvme_retry;
	channel->reactor = reactor;
	take_routes(&(struct channel_call){ .channel = channel, .disk = disk });
	LIST_INSERT_HEAD(&disk->channels, channel, link);
	__atomic_store_n(&disk->in_use, true, __ATOMIC_RELAXED);
	return 0;
}

/* With no request in flight none is parked, so the timer is not running. */
static void disk_close_channel(void *device, void *closed)
{
	struct bdev_nvme_channel *channel = closed;
	struct bdev_nvme_disk *disk = device;
	CORE_LOCK_SCOPE(&disk->lock);

	LIST_REMOVE(channel, link);
	__atomic_store_n(&disk->in_use, !LIST_EMPTY(&disk->channels), __ATOMIC_RELAXED);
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

static void set_route(struct bdev_nvme_disk *disk, const struct bdev_nvme_ctrlr *controller,
		      unsigned index, const struct nvme_ns *ns)
{
	struct nvme_ns_info info;

	nvme_ns_get_info(ns, &info);
	disk->paths[index] =
		(struct bdev_nvme_disk_path){ controller->paths[index]->ctrlr, ns, info.size,
					      info.read_only, controller->ranks[index] };
}

static void tell_driver_of_routes(struct bdev_nvme_disk *disk)
{
	unsigned count = 0;

	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++)
		count += disk->paths[i].ctrlr != NULL;
	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++) {
		if (disk->paths[i].ctrlr)
			nvme_ns_set_fail_fast(disk->paths[i].ns, count > 1);
	}
}

/* A server that died may have written through any path. */
static void raise_fence(const struct bdev_nvme_disk *disk, struct nvme_ctrlr *ctrlr)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(disk->name);
	struct nvme_ctrlr_info path;

	nvme_ctrlr_get_info(ctrlr, &path);
	if (bdev)
		bdev_raise_fence(bdev, path.fence_ns);
}

int bdev_nvme_disk_add_route(struct bdev_nvme_disk *disk, const struct bdev_nvme_ctrlr *controller,
			     unsigned index, const struct nvme_ns *ns)
{
	CORE_LOCK_SCOPE(&disk->lock);
	struct nvme_ctrlr *ctrlr = controller->paths[index]->ctrlr;
	struct bdev_nvme_mapping *mapping;

	LIST_FOREACH(mapping, &disk->mappings, link) {
		int rc = nvme_ctrlr_map(ctrlr, mapping->region);

		if (rc < 0) {
			unmap_until(disk, ctrlr, mapping);
			return rc;
		}
	}
	raise_fence(disk, ctrlr);
	/* Every channel tracks writes before any flush can skip a path for having had none.
	 * What came before that, perhaps from an earlier server, may have taken any path. */
	disk->tracked = true;
	call_channels(disk, take_routes);
	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++)
		__atomic_store_n(&disk->dirt[i], BDEV_NVME_DIRTY, __ATOMIC_RELAXED);
	set_route(disk, controller, index, ns);
	call_channels(disk, take_routes);
	tell_driver_of_routes(disk);
	return 0;
}

void bdev_nvme_disk_remove_route(struct bdev_nvme_disk *disk, unsigned index)
{
	CORE_LOCK_SCOPE(&disk->lock);
	struct nvme_ctrlr *ctrlr = disk->paths[index].ctrlr;

	disk->paths[index] = (struct bdev_nvme_disk_path){ 0 };
	while (call_channels(disk, take_routes) > 0)
		usleep(2000);
	tell_driver_of_routes(disk);
	unmap_until(disk, ctrlr, NULL);
}

/* ---- Multipath ---- */

static const struct bdev_module module;

static int take_multipath(struct bdev *bdev, void *device, void *multipath)
{
	struct bdev_nvme_disk *disk = device;
	CORE_LOCK_SCOPE(&disk->lock);

	disk->multipath = *(struct bdev_nvme_multipath *)multipath;
	call_channels(disk, take_routes);
	pthread_mutex_lock(&bdev_nvme_lock);
	disk->reported = disk->multipath;
	pthread_mutex_unlock(&bdev_nvme_lock);
	return 0;
}

int bdev_nvme_set_multipath(const char *bdev, const struct bdev_nvme_multipath *multipath)
{
	return bdev_control(bdev, &module, take_multipath, (void *)multipath);
}

struct inspection {
	void (*visit)(void *arg, const struct bdev_nvme_io_path *path);
	void *arg;
	struct bdev_nvme_disk *disk;
	struct bdev_nvme_channel copy;
	unsigned current; /* a mask of routes */
};

/* Chooses as the next request would, on a copy of the channel, if the reactor has one. */
static void try_choice(void *arg)
{
	struct inspection *call = arg;
	struct bdev_nvme_channel *copy = &call->copy, *channel;

	*copy = (struct bdev_nvme_channel){ .reactor = core_reactor_self() };
	LIST_FOREACH(channel, &call->disk->channels, link) {
		if (channel->reactor == copy->reactor)
			copy->current = &copy->routes[channel->current - channel->routes];
	}
	take_routes(&(struct channel_call){ .channel = copy, .disk = call->disk });

	enum nvme_reach best = bdev_nvme_survey(copy);

	call->current = copy->multipath.min_io = 0; /* so that each route has its turn */
	for (unsigned i = 0; i < copy->route_count && best < NVME_REACH_LATER; i++)
		call->current |= 1U << (bdev_nvme_choose(copy, best) - copy->routes);
}

static int inspect(struct bdev *bdev, void *device, void *arg)
{
	struct inspection *call = arg;
	struct bdev_nvme_disk *disk = call->disk = device;
	CORE_LOCK_SCOPE(&disk->lock);

	for (unsigned reactor = 0; reactor < core_reactor_count(); reactor++) {
		core_reactor_call(core_reactor_at(reactor), try_choice, call);
		for (unsigned i = 0; i < call->copy.route_count; i++) {
			size_t index = call->copy.order[i] - call->copy.routes;
			struct nvme_ctrlr_info path;
			struct nvme_ns_info ns;

			nvme_ctrlr_get_info(disk->paths[index].ctrlr, &path);
			nvme_ns_get_info(disk->paths[index].ns, &ns);
			call->visit(call->arg, &(struct bdev_nvme_io_path){
						       disk->name, reactor, &path, ns.ana_state,
						       call->current & 1U << index });
		}
	}
	return 0;
}

int bdev_nvme_visit_io_paths(const char *bdev,
			     void (*visit)(void *arg, const struct bdev_nvme_io_path *path),
			     void *arg)
{
	return bdev_control(bdev, &module, inspect,
			    &(struct inspection){ .visit = visit, .arg = arg });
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
	.is_device = true,
	.submit = bdev_nvme_submit,
	.count_pathless = bdev_nvme_count_pathless,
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

static int disk_register(struct bdev_nvme_disk *disk, const struct nvme_ctrlr_info *path)
{
	const struct nvme_ns_info *ns = &disk->info;
	struct bdev_definition definition = {
		.module = &module,
		.device = disk,
		.monitor = &disk->monitor,
		.info = {
			.name = disk->name,
			.size = ns->size,
			.block_size = ns->block_size,
			.physical_block_size = ns->physical_block_size,
			.optimal_io_size = ns->optimal_io_size,
			.discard_granularity = ns->discard_granularity,
			.numa_node = path->numa_node,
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
			.fence_ns = path->fence_ns,
		},
	};

	choose_uuid(&ns->ids, definition.info.uuid);
	return bdev_register(&definition);
}

/* A bdev's limits are fixed, so one that may get more paths takes those of the tightest fabric. */
static void leave_room_for_paths(struct nvme_limits *limits)
{
	limits->max_transfer = CORE_MIN(limits->max_transfer, NVME_FABRICS_MAX_TRANSFER);
	limits->max_segments =
		CORE_MIN(limits->max_segments ?: UINT32_MAX, NVME_FABRICS_MAX_SEGMENTS);
}

static bdev_nvme_guard_fn *guard;

void bdev_nvme_set_guard(bdev_nvme_guard_fn *function)
{
	guard = function;
}

int bdev_nvme_disk_create(const char *name, const struct bdev_nvme_ctrlr *controller,
			  unsigned index, const struct nvme_ns *ns, struct bdev_nvme_disk **created)
{
	struct bdev_nvme_disk *disk = core_alloc_lines(sizeof(*disk));
	struct nvme_ctrlr_info path;
	int rc;

	if (!disk)
		return core_fail(-ENOMEM, "bdev %s: out of memory", name);
	snprintf(disk->name, sizeof(disk->name), "%s", name);
	pthread_mutex_init(&disk->lock, NULL);
	nvme_ns_get_info(ns, &disk->info);
	disk->multipath = disk->reported = controller->multipath;
	disk->no_failback = controller->no_failback;
	set_route(disk, controller, index, ns);
	nvme_ctrlr_get_info(disk->paths[index].ctrlr, &path);
	if (path.fence_ns && controller->mode != BDEV_NVME_DISABLE)
		leave_room_for_paths(&disk->info.limits);
	if ((guard && (rc = guard(name, &disk->info, &path)) < 0) ||
	    (rc = disk_register(disk, &path)) < 0)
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

void bdev_nvme_disk_report(struct bdev_nvme_disk *disk)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(disk->name);
	struct nvme_ns_info info = { .absent = true };

	if (bdev)
		bdev_paths_changed(bdev);
	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS && info.absent; i++) {
		if (disk->paths[i].ctrlr)
			nvme_ns_get_info(disk->paths[i].ns, &info);
	}
	if (info.absent)
		bdev_trouble_set(&disk->monitor, BDEV_TROUBLE_STALLED,
				 "bring the namespace back, or remove the disk",
				 "its NVMe controller answers, but without namespace %u",
				 disk->info.nsid);
	else
		bdev_trouble_clear(&disk->monitor, BDEV_TROUBLE_STALLED);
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

static int take_protection(struct bdev *bdev, void *device, void *read_only)
{
	bdev_set_read_only(bdev, *(bool *)read_only);
	return 0;
}

void bdev_nvme_disk_protect(struct bdev_nvme_disk *disk, bool read_only)
{
	core_log(CORE_LOG_WARNING, "bdev %s: its namespace is %s write-protected", disk->name,
		 read_only ? "now" : "no longer");
	bdev_control(disk->name, &module, take_protection, &read_only);
}
