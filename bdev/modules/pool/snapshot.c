/*
 * Snapshots and rollbacks. Neither touches a map: a volume's layer becomes the snapshot, or is
 * deleted, and the volume goes on in a new, empty one.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/pool/internal.h"

static const char *short_name(const struct pool_layer *snapshot)
{
	const char *at = strrchr(snapshot->spec.name, '@');

	return at ? at + 1 : snapshot->spec.name;
}

static bool is_snapshot_of(const struct pool_layer *layer, const uuid_t volume)
{
	return layer->spec.is.kind == POOL_SNAPSHOT && !uuid_compare(layer->spec.is.volume, volume);
}

struct pool_layer *pool_snapshot_find(const struct pool *pool, const uuid_t volume,
				      const char *name)
{
	POOL_EACH_LAYER(layer, &pool->image.table)
		if (is_snapshot_of(layer, volume) && strcmp(short_name(layer), name) == 0)
			return layer;
	return NULL;
}

int pool_fail_no_snapshot(const struct pool_volume *volume, const char *name)
{
	return core_fail(-ENOENT,
			 "bdev %s has no snapshot %s; ferrulectl snapshots lists those that it has",
			 volume->bdev_name, name);
}

/* Adds the layer in which a volume goes on. */
static void put_successor(struct pool_transaction *transaction, const struct pool_layer *volume,
			  const struct pool_layer *parent)
{
	struct pool_spec spec = volume->spec;

	spec.id = 0;
	spec.is.parent = parent->spec.id;
	spec.is.size = parent->spec.is.size;
	spec.is.block_size = parent->spec.is.block_size;
	spec.is.base_size = 0;
	spec.base = NULL;
	pool_transaction_put(transaction, &spec);
}

/* ---- Taking them ---- */

/* One volume's part in a snapshot. Those of one pool are neighbours, and share a transaction. */
struct shot {
	struct pool *pool;
	struct pool_volume *volume; /* NULL if it is not attached */
	struct pool_layer *layer;
	struct pool_transaction transaction; /* the first of a pool's has it */
	bool is_first;
	bool is_written;
};

static int plan(struct pool_transaction *transaction, const struct pool_layer *layer,
		const char *name, const uuid_t uuid)
{
	struct pool_spec spec = layer->spec;
	int rc = pool_spec_identify(transaction->pool, &spec, name, uuid);

	if (rc < 0)
		return rc;
	spec.is.kind = POOL_SNAPSHOT;
	spec.is.flags = 0;
	pool_transaction_put(transaction, &spec);
	put_successor(transaction, layer, layer);
	return transaction->rc;
}

/* Guests wait only for the journal's write. The commit comes after they have gone on. */
static int take(struct shot *shots, size_t count)
{
	struct pool_transaction *transaction = NULL;
	size_t paused = 0;
	int rc = 0;

	while (paused < count && rc == 0)
		if (!shots[paused].volume || (rc = pool_volume_pause(shots[paused].volume)) == 0)
			paused++;
	for (struct shot *shot = shots; shot < shots + count; shot++) {
		bool is_reserved = shot->layer->spec.is.flags & POOL_RESERVED;

		transaction = shot->is_first ? &shot->transaction : transaction;
		pool_transaction_claim(transaction, is_reserved ? shot->layer->clusters : 0);
	}
	for (struct shot *shot = shots; shot < shots + count && rc == 0; shot++) {
		rc = shot->is_first ? pool_transaction_write(&shot->transaction) : 0;
		shot->is_written = rc == 0;
	}
	for (struct shot *shot = shots; shot < shots + paused; shot++)
		if (shot->volume)
			pool_volume_resume(shot->volume);
	for (struct shot *shot = shots; shot < shots + count && rc == 0; shot++)
		if (shot->is_first)
			rc = pool_commit(shot->pool, &shot->pool->image.root);
	if (rc == 0)
		return 0;

	CORE_AUTO_FREE char *cause = strdup(core_error());

	for (struct shot *shot = shots; shot < shots + count && shot->is_written; shot++)
		pool_layer_delete(shot->pool, shot->layer);
	return core_fail(rc, "%s", cause ?: "out of memory");
}

int pool_snapshot(struct pool *pool, const char *name, const char *snapshot, const uuid_t uuid)
{
	CORE_LOCK_SCOPE(&pool->lock);
	CORE_CLEANUP(pool_volume_return_at)
	struct pool_volume *volume = pool_volume_borrow(pool, name);
	struct shot shot = { pool, volume, NULL, pool_transaction_begin(pool), .is_first = true };
	int rc = pool_layer_find_kind(pool, name, POOL_VOLUME, &shot.layer)
			 ?: plan(&shot.transaction, shot.layer, snapshot, uuid)
			 ?: take(&shot, 1);

	pool_transaction_end(&shot.transaction);
	return rc;
}

static int plan_attached(struct pool_transaction *transaction, struct shot *shot, const char *name)
{
	const struct pool_spec *spec = &(shot->layer = shot->volume->layer)->spec;
	char full[2 * POOL_VOLUME_NAME_MAX + 2];
	int rc = pool_layer_find_kind(shot->pool, spec->name, POOL_VOLUME, &shot->layer);

	if (rc < 0)
		return rc;
	if (pool_snapshot_find(shot->pool, spec->is.volume, name))
		return core_fail(-EEXIST, "bdev %s already has a snapshot %s; choose another name",
				 shot->volume->bdev_name, name);
	snprintf(full, sizeof full, "%s@%s", spec->name, name);
	return plan(transaction, shot->layer, full, NULL);
}

static int compare_pools(const void *a, const void *b)
{
	return uuid_compare(((const struct shot *)a)->pool->uuid,
			    ((const struct shot *)b)->pool->uuid);
}

static int create(void *const *devices, size_t count, const char *name)
{
	CORE_AUTO_FREE struct shot *shots = calloc(count, sizeof *shots);
	struct pool_transaction *transaction = NULL;
	int rc = 0;

	if (!shots)
		return core_fail(-ENOMEM, "snapshot %s: out of memory", name);
	for (size_t i = 0; i < count; i++) {
		shots[i].volume = devices[i];
		shots[i].pool = shots[i].volume->pool;
	}
	qsort(shots, count, sizeof *shots, compare_pools); /* the order of their locks */
	for (struct shot *shot = shots; shot < shots + count; shot++) {
		if (!transaction || transaction->pool != shot->pool) {
			pthread_mutex_lock(&shot->pool->lock);
			shot->is_first = true;
			shot->transaction = pool_transaction_begin(shot->pool);
			transaction = &shot->transaction;
		}
		rc = rc ?: plan_attached(transaction, shot, name);
	}
	rc = rc ?: take(shots, count);
	for (struct shot *shot = shots; shot < shots + count; shot++) {
		if (shot->is_first) {
			pool_transaction_end(&shot->transaction);
			pthread_mutex_unlock(&shot->pool->lock);
		}
	}
	return rc;
}

/* ---- Rolling back ---- */

/* A reserved volume claims nothing, since the layer that it leaves gives back what it took. */
static int roll_back(struct pool *pool, struct pool_layer *volume, struct pool_layer *snapshot)
{
	POOL_AUTO_END struct pool_transaction transaction = pool_transaction_begin(pool);
	struct pool_spec deleted = pool_spec_deleted(volume);

	if (!is_snapshot_of(snapshot, volume->spec.is.uuid) || volume->spec.is.kind != POOL_VOLUME)
		return core_fail(-EINVAL, "pool %s: %s is no snapshot of %s; clone it instead",
				 pool->image.root.name, snapshot->spec.name, volume->spec.name);
	pool_transaction_put(&transaction, &deleted);
	put_successor(&transaction, volume, snapshot);

	int rc = pool_transaction_commit(&transaction);

	pool_thread_wake(&pool->merger);
	return rc;
}

int pool_rollback(struct pool *pool, const char *name, const char *snapshot_name)
{
	CORE_LOCK_SCOPE(&pool->lock);
	struct pool_layer *volume, *snapshot;
	int rc;

	if ((rc = pool_layer_find_kind(pool, name, POOL_VOLUME, &volume)) < 0 ||
	    (rc = pool_layer_find_kind(pool, snapshot_name, POOL_SNAPSHOT, &snapshot)) < 0)
		return rc;
	return pool_layer_check_detached(pool, volume) ?: roll_back(pool, volume, snapshot);
}

/* ---- The rest of the module's table, under the lock ---- */

static int find(struct pool_volume *volume, const char *name, struct pool_layer **snapshot)
{
	*snapshot = pool_snapshot_find(volume->pool, volume->layer->spec.is.volume, name);
	return *snapshot ? 0 : pool_fail_no_snapshot(volume, name);
}

static int remove_snapshot(void *device, const char *name)
{
	struct pool_volume *volume = device;
	CORE_LOCK_SCOPE(&volume->pool->lock);
	struct pool_layer *snapshot;

	return find(volume, name, &snapshot) ?: pool_layer_delete(volume->pool, snapshot);
}

static int roll_back_attached(struct pool_volume *volume, const char *name)
{
	CORE_LOCK_SCOPE(&volume->pool->lock);
	struct pool_layer *snapshot;
	int rc = find(volume, name, &snapshot);

	if (rc < 0)
		return rc;
	/* It was flattened without its snapshots, and so has let go of their base. */
	if (pool_layer_bottom(snapshot)->spec.base && !pool_layer_bottom(volume->layer)->spec.base)
		return core_fail(-EINVAL,
				 "bdev %s no longer has the base that snapshot %s needs; clone the "
				 "snapshot instead",
				 volume->bdev_name, name);
	return roll_back(volume->pool, volume->layer, snapshot);
}

static int rollback(struct bdev *bdev, void *device, const char *name)
{
	return roll_back_attached(device, name) ?: pool_volume_follow_size(bdev, device, NULL);
}

static int open_snapshot(void *device, const char *name, const char *bdev_name)
{
	struct pool_volume *volume = device;
	CORE_LOCK_SCOPE(&volume->pool->lock);
	CORE_CLEANUP(bdev_put_at) struct bdev *base = bdev_handle_get_bdev(volume->base);
	struct pool_layer *snapshot;

	return find(volume, name, &snapshot)
		       ?: pool_attach_layer(volume->pool, snapshot, bdev_name, NULL, base);
}

/* A volume's layers have ids in the order in which it wrote them. */
static int list(void *device, struct bdev_snapshot **snapshots)
{
	struct pool_volume *volume = device;
	const struct pool_table *table = &volume->pool->image.table;
	CORE_LOCK_SCOPE(&volume->pool->table_lock);
	int count = 0;

	if (!(*snapshots = calloc(table->count, sizeof **snapshots)))
		return pool_fail_memory(volume->pool->image.root.name);
	POOL_EACH_LAYER(layer, table) {
		if (!is_snapshot_of(layer, volume->layer->spec.is.volume))
			continue;

		struct bdev_snapshot *snapshot = &(*snapshots)[count++];

		snprintf(snapshot->name, sizeof snapshot->name, "%s", short_name(layer));
		uuid_unparse_lower(layer->spec.is.uuid, snapshot->id);
		snapshot->size = layer->spec.is.size;
		snapshot->used = (int64_t)pool_layer_used(layer);
		snapshot->created = (time_t)(layer->spec.is.created_ns / CORE_SEC);
	}
	return count;
}

const struct bdev_snapshot_ops pool_snapshot_ops = {
	.create = create,
	.remove = remove_snapshot,
	.rollback = rollback,
	.list = list,
	.open = open_snapshot,
};
