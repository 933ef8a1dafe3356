/* Creating, changing and deleting volumes. */
#include <stdio.h>
#include <string.h>

#include "bdev/modules/pool/internal.h"

int pool_layer_find(struct pool *pool, const char *name, struct pool_layer **layer)
{
	if (!(*layer = pool_table_find(&pool->image.table, name)))
		return core_fail(-ENOENT,
				 "pool %s has no volume or snapshot %s; ferrulectl volumes lists "
				 "those that it has",
				 pool->image.root.name, name);
	return 0;
}

int pool_layer_find_kind(struct pool *pool, const char *name, enum pool_layer_kind kind,
			 struct pool_layer **layer)
{
	int rc = pool_layer_find(pool, name, layer);

	if (rc == 0 && (*layer)->spec.is.kind != kind)
		return core_fail(-EINVAL, "pool %s: %s is a %s", pool->image.root.name, name,
				 kind == POOL_VOLUME
					 ? "snapshot, which cannot change; clone it"
					 : "volume; take a snapshot of it, and name that");
	return rc;
}

static int set_name(struct pool *pool, struct pool_spec *spec, const char *name)
{
	if (!name[0] || strlen(name) > POOL_VOLUME_NAME_MAX)
		return core_fail(-EINVAL, "pool %s: '%.80s': give a name of 1 to %d bytes",
				 pool->image.root.name, name, POOL_VOLUME_NAME_MAX);
	if (pool_table_find(&pool->image.table, name))
		return core_fail(-EEXIST, "pool %s already has %s; choose another name",
				 pool->image.root.name, name);
	snprintf(spec->name, sizeof spec->name, "%s", name);
	return 0;
}

int pool_spec_identify(struct pool *pool, struct pool_spec *spec, const char *name,
		       const uuid_t uuid)
{
	const struct pool_layer *other;
	struct timespec now;
	int rc = set_name(pool, spec, name);

	if (rc < 0)
		return rc;
	if (uuid && !uuid_is_null(uuid))
		uuid_copy(spec->is.uuid, uuid);
	else
		uuid_generate_random(spec->is.uuid);
	if ((other = pool_table_find_uuid(&pool->image.table, spec->is.uuid)))
		return core_fail(-EEXIST, "pool %s: %s has that UUID; choose another",
				 pool->image.root.name, other->spec.name);
	clock_gettime(CLOCK_REALTIME, &now);
	spec->is.created_ns = now.tv_sec * CORE_SEC + now.tv_nsec;
	return 0;
}

static int put(struct pool *pool, const struct pool_spec *spec, int64_t claim)
{
	POOL_AUTO_END struct pool_transaction transaction = pool_transaction_begin(pool);

	pool_transaction_put(&transaction, spec);
	if (claim != POOL_NO_CLAIM)
		pool_transaction_claim(&transaction, claim);
	return pool_transaction_commit(&transaction);
}

static int check_size(struct pool *pool, const struct pool_spec *spec, uint64_t least)
{
	const struct pool_layer_fields *is = &spec->is;

	if (!core_is_power_of_two(is->block_size) || is->block_size < BDEV_SECTOR_SIZE ||
	    is->block_size > POOL_BLOCK_SIZE)
		return core_fail(-EINVAL,
				 "pool %s: %s: give a block size of 512, 1024, 2048 or 4096",
				 pool->image.root.name, spec->name);
	if (is->size == 0 || is->size % is->block_size || is->size > POOL_VOLUME_SIZE_MAX)
		return core_fail(
			-EINVAL,
			"pool %s: %s cannot have %lu bytes; give whole blocks of %u, up to "
			"%llu TiB",
			pool->image.root.name, spec->name, is->size, is->block_size,
			POOL_VOLUME_SIZE_MAX / CORE_GIB / 1024);
	if (is->size < least)
		return core_fail(-EINVAL,
				 "pool %s: %s would lose data at %lu bytes; give at least %lu",
				 pool->image.root.name, spec->name, is->size, least);
	return 0;
}

static int check_base_text(struct pool *pool, const char *name, const char *base)
{
	if (!base[0] || strlen(base) > POOL_BASE_MAX)
		return core_fail(-EINVAL, "pool %s: %s: name its base in 1 to %d bytes",
				 pool->image.root.name, name, POOL_BASE_MAX);
	return 0;
}

static int create(struct pool *pool, const struct pool_volume_options *options)
{
	CORE_LOCK_SCOPE(&pool->lock);
	struct pool_spec spec = { .is = { .kind = POOL_VOLUME, .block_size = BDEV_SECTOR_SIZE } };
	struct pool_layer *parent;
	uint64_t least = 0;
	int rc;

	if ((rc = pool_spec_identify(pool, &spec, options->name, options->uuid)) < 0)
		return rc;
	if (options->parent) {
		if ((rc = pool_layer_find_kind(pool, options->parent, POOL_SNAPSHOT, &parent)) < 0)
			return rc;
		spec.is.parent = parent->spec.id;
		spec.is.block_size = parent->spec.is.block_size;
		least = parent->spec.is.size;
	} else if (options->base) {
		if ((rc = check_base_text(pool, spec.name, options->base)) < 0)
			return rc;
		if (options->base_size == 0 || options->base_size % BDEV_SECTOR_SIZE)
			return core_fail(-EINVAL,
					 "pool %s: %s: its base has %lu bytes; give one of whole "
					 "sectors",
					 pool->image.root.name, spec.name, options->base_size);
		spec.base = (char *)options->base;
		least = spec.is.base_size = options->base_size;
	}
	if (options->block_size)
		spec.is.block_size = CORE_MIN(options->block_size, UINT16_MAX);
	spec.is.size = options->size ?: core_align_up(least, spec.is.block_size);
	spec.is.flags = options->reserve ? POOL_RESERVED : 0;
	uuid_copy(spec.is.volume, spec.is.uuid);
	return check_size(pool, &spec, least)
		       ?: put(pool, &spec,
			      options->reserve ? (int64_t)pool_clusters_in(spec.is.size) : 0);
}

int pool_volume_create(struct pool *pool, const struct pool_volume_options *options)
{
	int rc = create(pool, options);

	/* A script that has just deleted a volume counts on its space. */
	return rc == -ENOSPC ? pool_settle(pool) ?: create(pool, options) : rc;
}

struct pool_spec pool_spec_deleted(const struct pool_layer *layer)
{
	struct pool_spec spec = layer->spec;

	spec.is.kind = POOL_DELETED;
	spec.is.flags = 0;
	spec.name[0] = '\0';
	uuid_clear(spec.is.uuid);
	return spec;
}

int pool_layer_check_detached(struct pool *pool, const struct pool_layer *layer)
{
	CORE_LOCK_SCOPE(&pool->table_lock);
	const struct pool_volume *volume = pool_volume_of(pool, layer);

	if (volume)
		return core_fail(-EBUSY, "pool %s: %s is in use, as bdev %s; remove that first",
				 pool->image.root.name, layer->spec.name, volume->bdev_name);
	return 0;
}

int pool_layer_delete(struct pool *pool, struct pool_layer *layer)
{
	struct pool_spec spec = pool_spec_deleted(layer);
	int rc = pool_layer_check_detached(pool, layer) ?: put(pool, &spec, POOL_NO_CLAIM);

	pool_thread_wake(&pool->merger);
	return rc;
}

int pool_volume_delete(struct pool *pool, const char *name)
{
	CORE_LOCK_SCOPE(&pool->lock);
	struct pool_layer *layer;

	return pool_layer_find(pool, name, &layer) ?: pool_layer_delete(pool, layer);
}

/* With `only_check`, it sees whether the new name would do. */
static int rename_snapshots(struct pool *pool, const struct pool_spec *volume, const char *new_name,
			    bool only_check)
{
	size_t length = strlen(volume->name);
	char name[2 * POOL_VOLUME_NAME_MAX + 1];
	int rc;

	POOL_EACH_LAYER(layer, &pool->image.table) {
		struct pool_spec spec = layer->spec;

		if (spec.is.kind != POOL_SNAPSHOT ||
		    uuid_compare(spec.is.volume, volume->is.uuid) ||
		    strncmp(spec.name, volume->name, length) != 0 || spec.name[length] != '@')
			continue;
		snprintf(name, sizeof name, "%s%s", new_name, spec.name + length);
		if ((rc = set_name(pool, &spec, name)) < 0 ||
		    (!only_check && (rc = put(pool, &spec, 0)) < 0))
			return rc;
	}
	return 0;
}

/* A snapshot belongs to its volume by UUID, so a crash between the steps harms nothing. */
int pool_volume_rename(struct pool *pool, const char *name, const char *new_name)
{
	CORE_LOCK_SCOPE(&pool->lock);
	struct pool_layer *layer;
	int rc = pool_layer_find(pool, name, &layer);

	if (rc < 0 || strcmp(layer->spec.name, new_name) == 0)
		return rc;

	struct pool_spec last = layer->spec, spec = last;

	if ((rc = set_name(pool, &spec, new_name)) < 0 ||
	    (rc = rename_snapshots(pool, &last, new_name, true)) < 0 ||
	    (rc = put(pool, &spec, 0)) < 0)
		return rc;
	return rename_snapshots(pool, &last, new_name, false);
}

static int grow(struct pool *pool, const char *name, uint64_t size)
{
	CORE_LOCK_SCOPE(&pool->lock);
	struct pool_layer *layer;
	int rc = pool_layer_find_kind(pool, name, POOL_VOLUME, &layer);

	if (rc < 0 || size == layer->spec.is.size)
		return rc;

	struct pool_spec spec = layer->spec;
	int64_t more = (int64_t)(pool_clusters_in(size) - pool_clusters_in(spec.is.size));

	spec.is.size = size;
	return check_size(pool, &spec, layer->spec.is.size)
		       ?: put(pool, &spec, spec.is.flags & POOL_RESERVED ? more : POOL_NO_CLAIM);
}

int pool_volume_follow_size(struct bdev *bdev, void *device, void *unused)
{
	struct pool_volume *volume = device;
	struct bdev_info info;

	pthread_mutex_lock(&volume->pool->table_lock);

	uint64_t size = volume->layer->spec.is.size;

	pthread_mutex_unlock(&volume->pool->table_lock);
	bdev_get_info(bdev, &info);
	if (size != info.size)
		bdev_resize(bdev, size);
	return 0;
}

int pool_volume_resize(struct pool *pool, const char *name, uint64_t size)
{
	char bdev_name[BDEV_NAME_MAX + 1];
	struct pool_volume *volume;
	int rc = grow(pool, name, size);

	if (rc < 0 || !(volume = pool_volume_borrow(pool, name)))
		return rc;
	/* A deletion has the bdev's lock while it waits for borrowers. */
	memcpy(bdev_name, volume->bdev_name, sizeof bdev_name);
	pool_volume_return_at(&volume);
	rc = bdev_control(bdev_name, &pool_module, pool_volume_follow_size, NULL);
	return rc == -ENODEV ? 0 : rc;
}

static int set_flag(struct pool *pool, const char *name, enum pool_layer_flag flag, bool is_set)
{
	CORE_LOCK_SCOPE(&pool->lock);
	struct pool_layer *layer;
	int rc = pool_layer_find_kind(pool, name, POOL_VOLUME, &layer);

	if (rc < 0 || !!(layer->spec.is.flags & flag) == is_set)
		return rc;

	struct pool_spec spec = layer->spec;
	int64_t lacking = (int64_t)(pool_clusters_in(spec.is.size) - layer->clusters);

	spec.is.flags ^= flag;
	return put(pool, &spec, flag == POOL_RESERVED && is_set ? lacking : POOL_NO_CLAIM);
}

int pool_volume_set_reserved(struct pool *pool, const char *name, bool reserved)
{
	return set_flag(pool, name, POOL_RESERVED, reserved);
}

int pool_volume_set_read_only(struct pool *pool, const char *name, bool read_only)
{
	return set_flag(pool, name, POOL_READ_ONLY, read_only);
}

int pool_set_base(struct pool *pool, const char *name, const char *base)
{
	CORE_LOCK_SCOPE(&pool->lock);
	struct pool_layer *layer;
	int rc;

	if ((rc = pool_layer_find(pool, name, &layer)) < 0 ||
	    (rc = check_base_text(pool, name, base)) < 0)
		return rc;

	struct pool_spec spec = pool_layer_bottom(layer)->spec;

	if (!spec.base)
		return core_fail(-EINVAL, "pool %s: %s has no external base", pool->image.root.name,
				 name);
	spec.base = (char *)base;
	return put(pool, &spec, 0);
}
