/*
 * Does away with deleted layers. One with no child is dropped. One with a single child hands it
 * every block that it still shows, cluster by cluster, and is then taken out from under it.
 *
 * The maps say how far a merge has come, so a crash loses none of the work. A layer's deletion is
 * committed before any of it, since a child may write to the clusters that it has been handed.
 */
#include <stdlib.h>

#include "bdev/modules/pool/internal.h"

pthread_mutex_t *pool_fill_lock(struct pool *pool)
{
	CORE_LOCK_SCOPE(&pool->fill_turnstile);
	return core_lock(&pool->fill_lock);
}

bool pool_fills_add(struct pool_fills *fills, const struct pool_change *model, uint32_t index)
{
	struct pool_change *change = &fills->changes[fills->count];

	*change = *model;
	change->offset = index * POOL_CLUSTER_SIZE;
	change->length = POOL_CLUSTER_SIZE;
	change->buffer = fills->buffers + fills->count * POOL_CLUSTER_SIZE;
	return ++fills->count < POOL_FILL_WIDTH;
}

int pool_fills_run(struct pool_fills *fills)
{
	int rc = fills->count ? pool_changes_run(fills->changes, fills->count) : 0;

	fills->count = 0;
	return rc < 0 ? pool_fail_io(fills->changes->pool, rc) : 0;
}

/* Drops come first, as they free most. Of merges it takes the lowest, and so keeps to one. */
static struct pool_layer *choose(const struct pool *pool)
{
	struct pool_layer *chosen = NULL;

	POOL_EACH_LAYER(layer, &pool->image.table) {
		if (layer->spec.is.kind != POOL_DELETED)
			continue;
		if (layer->children == 0)
			return layer;
		if (layer->children == 1 && !chosen)
			chosen = layer;
	}
	return chosen;
}

bool pool_has_merges(const struct pool *pool)
{
	return choose(pool) != NULL;
}

static struct pool_layer *child_of(const struct pool *pool, const struct pool_layer *parent)
{
	POOL_EACH_LAYER(layer, &pool->image.table)
		if (layer->parent == parent)
			return layer;
	return NULL;
}

static void release_layer(struct pool *pool, struct pool_layer *layer)
{
	struct pool_entry entry;

	pool_await_lookups();
	for (uint32_t index = 0; pool_map_next(layer, &index, &entry); index++)
		if (entry.cluster)
			pool_space_release(pool, entry.cluster);
	pool_layer_free(layer);
}

/* The child, if there is one, has all the layer's blocks, and takes over its parent or base. */
static int drop(struct pool *pool, struct pool_layer *layer)
{
	CORE_LOCK_SCOPE(&pool->lock);
	POOL_AUTO_END struct pool_transaction transaction = pool_transaction_begin(pool);
	const struct pool_layer *child = child_of(pool, layer);

	if (child) {
		struct pool_spec spec = child->spec;

		spec.is.parent = layer->spec.is.parent;
		spec.is.base_size = layer->spec.is.base_size;
		spec.base = layer->spec.base;
		pool_transaction_put(&transaction, &spec);
	}
	pool_transaction_drop(&transaction, layer);

	int rc = pool_transaction_commit(&transaction);

	if (transaction.dropped)
		release_layer(pool, transaction.dropped);
	return rc;
}

struct merger {
	struct pool *pool;
	uint32_t id; /* of the layer that `index` is in */
	uint32_t index;
	struct pool_fills fills;
};

/* Returns 1 if it did something. */
static int step(struct merger *merger)
{
	struct pool *pool = merger->pool;
	POOL_FILL_SCOPE(pool);
	struct pool_change merge = { .pool = pool, .kind = POOL_MERGE };
	struct pool_entry entry;

	/* Under this lock, all that the table shows is committed. */
	pthread_mutex_lock(&pool->lock);
	if ((merge.last = choose(pool)))
		merge.layer = child_of(pool, merge.last);
	if (merge.last && merge.last->spec.id != merger->id) {
		merger->id = merge.last->spec.id;
		merger->index = 0;
	}
	pthread_mutex_unlock(&pool->lock);
	if (!merge.last)
		return 0;
	if (!merge.layer || merge.last->entries == 0)
		return drop(pool, merge.last) ?: 1;
	do {
		/* A flatten may have put more into the layer, behind us. */
		if (!pool_map_next(merge.last, &merger->index, &entry)) {
			merger->index = 0;
			break;
		}
	} while (pool_fills_add(&merger->fills, &merge, merger->index++));
	return pool_fills_run(&merger->fills) ?: 1;
}

int pool_merge_all(struct pool *pool)
{
	pthread_mutex_lock(&pool->table_lock);
	pool->is_merging = pool_has_merges(pool);
	pthread_mutex_unlock(&pool->table_lock);
	if (!pool->is_merging)
		return 0;

	CORE_AUTO_FREE char *buffers = pool_buffer_alloc(POOL_FILL_WIDTH * POOL_CLUSTER_SIZE);
	struct merger merger = { .pool = pool, .fills.buffers = buffers };
	int rc = 0;

	if (!buffers)
		return pool_fail_memory(POOL_NAME(pool));
	while (!pool->is_closing && (rc = step(&merger)) > 0) {
	}
	pool_thread_wake(&pool->keeper);
	return CORE_MIN(rc, 0);
}
