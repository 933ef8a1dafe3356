/* The bdevs of the process, from registration to deletion. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/layer.h"

#define BLOCK_SIZE_MIN 512
#define BLOCK_SIZE_MAX (64 * CORE_KIB)
/* A longer discard or zeroing is split: the kernel holds locks for the whole of one. */
#define RANGE_MAX CORE_GIB

/* Guards both lists. It is never held across anything that waits. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(bdev_tailq, bdev) bdevs = TAILQ_HEAD_INITIALIZER(bdevs);
static LIST_HEAD(, bdev_listener) listeners;
static _Atomic uint64_t last_serial;

void bdev_listener_add(struct bdev_listener *listener)
{
	CORE_LOCK_SCOPE(&lock);
	LIST_INSERT_HEAD(&listeners, listener, link);
}

void bdev_listener_remove(struct bdev_listener *listener)
{
	CORE_LOCK_SCOPE(&lock);
	LIST_REMOVE(listener, link);
}

static void announce_locked(const struct bdev *bdev, enum bdev_event event)
{
	struct bdev_listener *listener;

	LIST_FOREACH(listener, &listeners, link)
		listener->notify(listener, bdev->name, event);
}

void bdev_announce(struct bdev *bdev, enum bdev_event event)
{
	CORE_LOCK_SCOPE(&lock);
	announce_locked(bdev, event);
}

void bdev_announce_cut(const char *name)
{
	CORE_LOCK_SCOPE(&lock);
	struct bdev_listener *listener;

	LIST_FOREACH(listener, &listeners, link)
		listener->notify(listener, name, BDEV_EVENT_CUT);
}

struct bdev *bdev_get(struct bdev *bdev)
{
	bdev->references++;
	return bdev;
}

void bdev_put(struct bdev *bdev)
{
	while (bdev && --bdev->references == 0) {
		struct bdev *base = bdev->base;

		bdev_counters_release(&bdev->closed);
		free(bdev->histogram_start);
		free(bdev);
		bdev = base;
	}
}

void bdev_put_at(struct bdev **bdev)
{
	bdev_put(*bdev);
}

static struct bdev *find_locked(const char *name, const uuid_t uuid)
{
	struct bdev *bdev;

	TAILQ_FOREACH(bdev, &bdevs, link)
		if (strcmp(bdev->name, name) == 0 ||
		    memcmp(bdev->info.uuid, uuid, sizeof(uuid_t)) == 0)
			break;
	return bdev;
}

struct bdev *bdev_find(const char *name)
{
	uuid_t uuid;

	if (uuid_parse(name, uuid) < 0)
		uuid_clear(uuid);

	CORE_LOCK_SCOPE(&lock);
	struct bdev *bdev = find_locked(name, uuid);

	if (!bdev && name[0])
		TAILQ_FOREACH(bdev, &bdevs, link)
			if (strcmp(bdev->alias, name) == 0)
				break;
	return bdev ? bdev_get(bdev) : NULL;
}

void bdev_set_alias(struct bdev *bdev, const char *alias)
{
	CORE_LOCK_SCOPE(&lock);
	snprintf(bdev->alias, sizeof(bdev->alias), "%s", alias);
}

void bdev_get_alias(struct bdev *bdev, char alias[BDEV_NAME_MAX + 1])
{
	CORE_LOCK_SCOPE(&lock);
	memcpy(alias, bdev->alias, sizeof(bdev->alias));
}

struct bdev **bdev_list(void)
{
	CORE_LOCK_SCOPE(&lock);
	struct bdev *bdev;
	size_t count = 0;

	TAILQ_FOREACH(bdev, &bdevs, link)
		count++;

	struct bdev **list = calloc(count + 1, sizeof(struct bdev *)), **next = list;

	if (list)
		TAILQ_FOREACH(bdev, &bdevs, link)
			*next++ = bdev_get(bdev);
	return list;
}

void bdev_list_free(struct bdev **list)
{
	for (struct bdev **bdev = list; bdev && *bdev; bdev++)
		bdev_put(*bdev);
	free(list);
}

void bdev_get_info(struct bdev *bdev, struct bdev_info *info)
{
	*info = bdev->info;
	info->size = bdev->size;
	info->read_only = bdev->read_only;
	info->deleted = bdev->deleted;
}

static int check_info(const struct bdev_info *info)
{
	if (!info->name[0] || strlen(info->name) > BDEV_NAME_MAX)
		return core_fail(-EINVAL, "bdev '%.40s': give a name of 1 to %d bytes", info->name,
				 BDEV_NAME_MAX);
	if (!core_is_power_of_two(info->block_size) || info->block_size < BLOCK_SIZE_MIN ||
	    info->block_size > BLOCK_SIZE_MAX)
		return core_fail(
			-EINVAL,
			"bdev %s: guests cannot use a block size of %u; give a power of two "
			"from %d to %llu, such as 512 or 4096",
			info->name, info->block_size, BLOCK_SIZE_MIN, BLOCK_SIZE_MAX);
	if (info->physical_block_size && (!core_is_power_of_two(info->physical_block_size) ||
					  info->physical_block_size < info->block_size))
		return core_fail(
			-EINVAL,
			"bdev %s: physical block size %u; give a power of two, at least %u",
			info->name, info->physical_block_size, info->block_size);
	if (info->size == 0 || info->size % info->block_size || info->size > INT64_MAX)
		return core_fail(
			-EINVAL,
			"bdev %s: its size is %lu bytes; give one or more whole blocks of %u, "
			"below 8 EiB",
			info->name, info->size, info->block_size);
	return 0;
}

static void fill_in(struct bdev *bdev, const struct bdev_definition *definition)
{
	struct bdev_limits *limits = &bdev->limits;
	struct bdev_info *info = &bdev->info;

	bdev->module = definition->module;
	bdev->device = definition->device;
	bdev->base = definition->base ? bdev_get(definition->base) : NULL;
	bdev->keeps_size = definition->keeps_size;
	bdev->image_id = definition->image_id;
	bdev->reopen = definition->reopen;
	bdev->was_fenced = definition->was_fenced;
	bdev->size = definition->info.size;
	bdev->read_only = definition->info.read_only;
	bdev->references = 1;
	pthread_mutex_init(&bdev->control_lock, NULL);
	pthread_mutex_init(&bdev->channels_lock, NULL);
	pthread_mutex_init(&bdev->under_lock, NULL);
	pthread_rwlock_init(&bdev->device_lock, NULL);
	bdev_range_lock_init(&bdev->range_lock);

	*info = definition->info;
	info->name = memcpy(bdev->name, info->name, strlen(info->name));
	info->serial = ++last_serial;
	info->module = bdev->module->name;
	info->product = bdev->module->product;
	info->physical_block_size = info->physical_block_size ?: info->block_size;
	if (uuid_is_null(info->uuid))
		uuid_generate_random(info->uuid);

	*limits = definition->limits;
	limits->max_transfer = limits->max_transfer ?: UINT64_MAX;
	limits->max_discard = CORE_MIN(limits->max_discard ?: UINT64_MAX, RANGE_MAX);
	limits->max_zeroes = CORE_MIN(limits->max_zeroes ?: UINT64_MAX, RANGE_MAX);
	limits->max_segments = limits->max_segments ?: UINT16_MAX;
	limits->alignment = limits->alignment ?: 1;
	limits->device_block_size = limits->takes_sectors
					    ? BDEV_SECTOR_SIZE
					    : CORE_MAX(limits->device_block_size, info->block_size);
}

static void raise_fence_locked(struct bdev *bdev, uint64_t fence_ns)
{
	struct bdev *layer;

	if (fence_ns <= bdev->fence_ns)
		return;
	bdev->fence_ns = fence_ns;
	TAILQ_FOREACH(layer, &bdevs, link)
		if (layer->base == bdev)
			raise_fence_locked(layer, fence_ns);
}

void bdev_raise_fence(struct bdev *bdev, uint64_t fence_ns)
{
	CORE_LOCK_SCOPE(&lock);
	raise_fence_locked(bdev, fence_ns);
}

uint64_t bdev_get_fence_ns(const struct bdev *bdev)
{
	return bdev->fence_ns;
}

static int publish(struct bdev *bdev, struct bdev_monitor *monitor)
{
	CORE_LOCK_SCOPE(&lock);
	const struct bdev *other = find_locked(bdev->name, bdev->info.uuid);

	if (other)
		return core_fail(-EEXIST, "bdev %s: bdev %s has that name or UUID; choose another",
				 bdev->name, other->name);
	if (bdev->base && bdev->base->deleted)
		return core_fail(-ENODEV,
				 "bdev %s: its base %s has been deleted; create that first",
				 bdev->name, bdev->base->name);
	bdev->fence_ns = bdev->base ? bdev->base->fence_ns : bdev->limits.fence_ns;
	bdev_monitor_attach(bdev, monitor);
	TAILQ_INSERT_TAIL(&bdevs, bdev, link);
	announce_locked(bdev, BDEV_EVENT_ADDED);
	return 0;
}

int bdev_register(const struct bdev_definition *definition)
{
	int rc = check_info(&definition->info);

	if (rc < 0)
		return rc;

	struct bdev *bdev = calloc(1, sizeof *bdev);

	if (!bdev)
		return core_fail(-ENOMEM, "bdev %s: out of memory", definition->info.name);
	fill_in(bdev, definition);
	if ((rc = bdev_counters_init(&bdev->closed)) < 0 ||
	    (rc = publish(bdev, definition->monitor)) < 0)
		bdev_put(bdev);
	return rc;
}

int bdev_set_base(struct bdev *layer, struct bdev *base)
{
	CORE_LOCK_SCOPE(&base->control_lock); /* so that a deletion finds the layer */
	struct bdev *last = layer->base;

	if (base->deleted)
		return core_fail(-ENODEV, "bdev %s has been deleted", base->name);
	bdev_qos_set_base(layer, bdev_get(base));
	bdev_raise_fence(layer, base->fence_ns);
	bdev_put(last);
	return 0;
}

/* The caller's bdev and those under it are locked from the top down. */
int bdev_map_locked(struct bdev *bdev, struct core_dma_region *region)
{
	if (bdev->deleted || !bdev->module->map)
		return 0;

	struct bdev_mapping *mapping = malloc(sizeof *mapping);

	if (!mapping)
		return core_fail(-ENOMEM, "bdev %s: out of memory", bdev->name);

	int rc = bdev->module->map(bdev->device, region);

	if (rc < 0) {
		free(mapping);
		return rc;
	}
	mapping->region = core_dma_get(region);
	LIST_INSERT_HEAD(&bdev->mappings, mapping, link);
	return 0;
}

void bdev_unmap_locked(struct bdev *bdev, struct core_dma_region *region)
{
	struct bdev_mapping *mapping;

	LIST_FOREACH(mapping, &bdev->mappings, link)
		if (mapping->region == region)
			break;
	if (!mapping)
		return;
	LIST_REMOVE(mapping, link);
	free(mapping);
	bdev->module->unmap(bdev->device, region);
	core_dma_put(region);
}

int bdev_map(struct bdev *bdev, struct core_dma_region *region)
{
	CORE_LOCK_SCOPE(&bdev->control_lock);
	return bdev_map_locked(bdev, region);
}

void bdev_unmap(struct bdev *bdev, struct core_dma_region *region)
{
	CORE_LOCK_SCOPE(&bdev->control_lock);
	bdev_unmap_locked(bdev, region);
}

static int find_of_module(const char *name, const char *module, struct bdev **found)
{
	struct bdev *bdev = *found = bdev_find(name);

	if (!bdev)
		return core_fail(-ENODEV,
				 "bdev %s does not exist; `ferrulectl bdevs` shows those that do",
				 name);
	if (module && strcmp(bdev->module->name, module) != 0)
		return core_fail(-ENODEV,
				 "bdev %s belongs to module %s, not %s; use that module's call",
				 name, bdev->module->name, module);
	return 0;
}

/* The size of a layer that reaches to the end of its base. */
static uint64_t size_on(const struct bdev *layer, uint64_t base_size)
{
	uint64_t size = base_size - CORE_MIN(layer->info.base_offset, base_size);

	return size - size % layer->info.block_size;
}

static bool must_follow(const struct bdev *layer, uint64_t old_size)
{
	return !layer->keeps_size && layer->size == size_on(layer, old_size) &&
	       layer->size != size_on(layer, layer->base->size);
}

/* Returns a reference to the newest layer on `base`; with `size`, one that follows from this size.
 */
static struct bdev *find_layer(const struct bdev *base, uint64_t size)
{
	CORE_LOCK_SCOPE(&lock);
	struct bdev *bdev;

	TAILQ_FOREACH_REVERSE(bdev, &bdevs, bdev_tailq, link)
		if (bdev->base == base && (!size || must_follow(bdev, size)))
			return bdev_get(bdev);
	return NULL;
}

void bdev_move_layers(struct bdev *from, struct bdev *to)
{
	for (int rc = 0; rc == 0;) {
		CORE_CLEANUP(bdev_put_at) struct bdev *layer = find_layer(from, 0);

		rc = layer ? bdev_set_base(layer, to) : -ENOENT;
	}
}

void bdev_resize(struct bdev *bdev, uint64_t size)
{
	bdev->size = size;
	bdev_channels_update(bdev);

	CORE_LOCK_SCOPE(&lock);
	announce_locked(bdev, BDEV_EVENT_RESIZED);
}

void bdev_set_read_only(struct bdev *bdev, bool read_only)
{
	bdev->read_only = read_only;
	bdev_channels_update(bdev);
}

/* Called with no lock held, because a layer is locked before its base. */
static void resize_layers(const struct bdev *base, uint64_t old_size)
{
	struct bdev *layer;

	while (base->size != old_size && (layer = find_layer(base, old_size))) {
		pthread_mutex_lock(&layer->control_lock);
		bdev_resize(layer, size_on(layer, base->size));
		pthread_mutex_unlock(&layer->control_lock);
		resize_layers(layer, size_on(layer, old_size));
		bdev_put(layer);
	}
}

int bdev_control(const char *name, const struct bdev_module *module,
		 int (*function)(struct bdev *bdev, void *device, void *arg), void *arg)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = NULL;
	int rc = find_of_module(name, module->name, &bdev);

	if (rc < 0)
		return rc;
	pthread_mutex_lock(&bdev->control_lock);

	uint64_t old_size = bdev->size;

	rc = bdev->deleted ? core_fail(-ENODEV, "bdev %s has been deleted", name)
			   : function(bdev, bdev->device, arg);
	pthread_mutex_unlock(&bdev->control_lock);
	resize_layers(bdev, old_size);
	return rc;
}

int bdev_borrow_device(struct bdev *bdev)
{
	pthread_rwlock_rdlock(&bdev->device_lock);
	if (!bdev->deleted)
		return 0;
	bdev_return_device(bdev);
	return core_fail(-ENODEV, "bdev %s has been deleted", bdev->name);
}

void bdev_return_device(struct bdev *bdev)
{
	pthread_rwlock_unlock(&bdev->device_lock);
}

bool bdev_retire_device(struct bdev *bdev, uint64_t deadline_ns)
{
	struct timespec end = core_time_at(deadline_ns);

	return pthread_rwlock_clockwrlock(&bdev->device_lock, CLOCK_MONOTONIC, &end) == 0;
}

/* Deleting a bdev waits for requests, which any layer above or below it might be holding. */
static void begin_delete(struct bdev *bdev)
{
	CORE_LOCK_SCOPE(&bdev->control_lock);

	if (!atomic_exchange(&bdev->deleted, true) && bdev->module->begin_delete)
		bdev->module->begin_delete(bdev->device);
}

/* bdev_set_base() takes the lock before it lets the last base go. */
static struct bdev *bottom_locked(struct bdev *bdev)
{
	struct bdev *base;

	while ((base = bdev->base))
		bdev = base;
	return bdev;
}

struct bdev *bdev_get_base(struct bdev *layer)
{
	CORE_LOCK_SCOPE(&lock);
	struct bdev *base = layer->base;

	return base ? bdev_get(base) : NULL;
}

struct bdev *bdev_get_stored(struct bdev *bdev)
{
	CORE_LOCK_SCOPE(&lock);

	while (bdev->module->is_envelope)
		bdev = bdev->base;
	return bdev_get(bdev);
}

struct bdev *bdev_get_bottom(struct bdev *bdev)
{
	CORE_LOCK_SCOPE(&lock);
	return bdev_get(bottom_locked(bdev));
}

/* The storage under the layers may hold requests too, and must know that they are awaited. */
static void count_deletion(struct bdev *bdev, int change)
{
	CORE_LOCK_SCOPE(&lock);

	bdev = bottom_locked(bdev);
	bdev->deletions += change;
	bdev->delete_ns = bdev->deletions ? bdev->delete_ns ?: core_clock() : 0;
}

/* The bdev keeps its name until its storage is released, so that no successor overlaps with it. */
static void delete_bdev(struct bdev *bdev)
{
	struct bdev *layer;

	begin_delete(bdev);
	while ((layer = find_layer(bdev, 0))) {
		delete_bdev(layer);
		bdev_put(layer);
	}

	CORE_LOCK_SCOPE(&bdev->control_lock);

	if (bdev->destroyed)
		return;
	bdev->destroyed = true;
	bdev_qos_suspend(bdev, true);
	count_deletion(bdev, 1);
	bdev_channels_shut_down(bdev);
	count_deletion(bdev, -1);
	bdev_qos_forget(bdev);
	bdev_qos_suspend(bdev, false);
	while (!LIST_EMPTY(&bdev->mappings))
		bdev_unmap_locked(bdev, LIST_FIRST(&bdev->mappings)->region);
	bdev_monitor_detach(bdev);
	pthread_rwlock_wrlock(&bdev->device_lock); /* waits for its borrowers */
	pthread_rwlock_unlock(&bdev->device_lock);
	pthread_mutex_lock(&bdev->under_lock); /* likewise */
	pthread_mutex_unlock(&bdev->under_lock);
	bdev->module->destroy(bdev->device);

	pthread_mutex_lock(&lock);
	TAILQ_REMOVE(&bdevs, bdev, link);
	announce_locked(bdev, BDEV_EVENT_DELETED);
	pthread_mutex_unlock(&lock);
	bdev->references--; /* the list's; the caller has another */
}

int bdev_delete(const char *name, const char *module)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = NULL;
	int rc = find_of_module(name, module, &bdev);

	if (rc == 0)
		delete_bdev(bdev);
	return rc;
}

void bdev_delete_all(void)
{
	struct bdev *bdev;

	while ((bdev = find_layer(NULL, 0))) {
		delete_bdev(bdev);
		bdev_put(bdev);
	}
	bdev_qos_forget_groups();
}
