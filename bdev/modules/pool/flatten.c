/*
 * Fills a layer with what it inherits, and then cuts it off from that. No read ever differs for it,
 * so guests, snapshots and merges go on between its steps.
 */
#include <stdlib.h>

#include "bdev/modules/pool/internal.h"

/* What one step may pass over. */
#define STEP_CLUSTERS 4096

struct plan {
	struct pool_layer *layer; /* to fill; NULL if there is nothing to do */
	struct pool_layer *last;  /* the last ancestor to copy from; NULL: all, and the base */
	uint32_t id, parent_id;	  /* the layer's, and what its parent will be */
	uint64_t size;
};

struct flattener {
	struct pool *pool;
	struct pool_volume *volume;
	enum pool_flatten_depth depth;
	struct plan plan;
	uint32_t index;
	uint64_t known_end; /* of the base's extent that was last asked for */
	bool is_zero;
	struct pool_fills fills;
};

static struct plan make_plan(const struct flattener *flattener)
{
	CORE_LOCK_SCOPE(&flattener->pool->table_lock);
	struct pool_layer *layer = flattener->volume->layer, *last = NULL, *stop = NULL;

	if (flattener->depth == POOL_FLATTEN_ORIGIN)
		while (layer->parent &&
		       uuid_compare(layer->parent->spec.is.volume, layer->spec.is.volume) == 0)
			layer = layer->parent;
	/* The new parent is no deleted layer, which may be half merged into its only child. */
	if (flattener->depth == POOL_FLATTEN_PARENT && (stop = pool_layer_snapshot_under(layer)) &&
	    (stop = pool_layer_snapshot_under(stop)))
		for (last = layer; last->parent != stop;)
			last = last->parent;
	if (!layer->parent && !layer->base_size)
		return (struct plan){ 0 };
	return (struct plan){ layer, last, layer->spec.id, stop ? stop->spec.id : 0,
			      layer->spec.is.size };
}

/* A sparse image's holes need not be read. */
static bool base_is_zero(struct flattener *flattener, uint64_t base_size)
{
	uint64_t offset = flattener->index * POOL_CLUSTER_SIZE;

	if (offset >= flattener->known_end) {
		CORE_CLEANUP(bdev_put_at)
		struct bdev *base = bdev_handle_get_bdev(flattener->volume->base);
		struct bdev_extent extent;

		if (!base || bdev_get_extent(base, NULL, offset, base_size - offset, &extent) < 0)
			return false;
		flattener->known_end = offset + extent.length;
		flattener->is_zero = extent.zero;
	}
	return flattener->is_zero &&
	       flattener->known_end >= CORE_MIN(offset + POOL_CLUSTER_SIZE, base_size);
}

static bool needs_fill(struct flattener *flattener)
{
	const struct plan *plan = &flattener->plan;

	for (uint64_t todo = POOL_ALL_BLOCKS; todo;) {
		struct pool_run run = pool_map_resolve(&flattener->pool->image.table, plan->layer,
						       plan->last, flattener->index, todo);

		if (run.source == POOL_FROM_ANCESTOR ||
		    (run.source == POOL_FROM_ZERO && plan->last) ||
		    (run.source == POOL_FROM_BASE && !base_is_zero(flattener, run.base_size)))
			return true;
		todo &= ~run.mask;
	}
	return false;
}

static int cut_off(struct pool *pool, const struct plan *plan)
{
	CORE_LOCK_SCOPE(&pool->lock);
	POOL_AUTO_END struct pool_transaction transaction = pool_transaction_begin(pool);
	struct pool_spec spec = plan->layer->spec;

	if (plan->last && plan->last->parent->spec.is.kind == POOL_DELETED)
		return 0; /* since the plan was made; the next one will differ */
	spec.is.parent = plan->parent_id;
	spec.is.base_size = 0;
	spec.base = NULL;
	pool_transaction_put(&transaction, &spec);

	int rc = pool_transaction_commit(&transaction);

	pool_thread_wake(&pool->merger);
	return rc ?: 1;
}

/* Returns 1 when all is done. */
static int step(struct flattener *flattener)
{
	struct pool *pool = flattener->pool;
	POOL_FILL_SCOPE(pool);
	struct plan plan = make_plan(flattener);

	if (!plan.layer)
		return 1;
	if (plan.id != flattener->plan.id || plan.parent_id != flattener->plan.parent_id)
		flattener->index = flattener->known_end = 0;
	flattener->plan = plan;

	uint32_t count = pool_clusters_in(plan.size);
	uint32_t end = CORE_MIN(count, flattener->index + STEP_CLUSTERS);
	struct pool_change fill = {
		.pool = pool,
		.kind = POOL_FILL,
		.layer = plan.layer,
		.last = plan.last,
		.base = &flattener->volume->base_links[core_reactor_index(pool->home)],
	};

	if (flattener->index >= count)
		return cut_off(pool, &plan);
	for (bool has_room = true; has_room && flattener->index < end; flattener->index++)
		if (needs_fill(flattener))
			has_room = pool_fills_add(&flattener->fills, &fill, flattener->index);
	return pool_fills_run(&flattener->fills);
}

int pool_flatten(struct pool *pool, const char *name, enum pool_flatten_depth depth,
		 bool (*progress)(void *arg, uint64_t done, uint64_t total), void *arg)
{
	CORE_CLEANUP(pool_volume_return_at)
	struct pool_volume *volume = pool_volume_borrow(pool, name);
	CORE_AUTO_FREE char *buffers = pool_buffer_alloc(POOL_FILL_WIDTH * POOL_CLUSTER_SIZE);
	struct flattener flattener = { pool, volume, depth, .fills.buffers = buffers };
	struct pool_volume_info info;
	int rc = pool_find(pool, name, &info);

	if (rc < 0)
		return rc;
	if (!buffers)
		return pool_fail_memory(POOL_NAME(pool));
	while (volume && !volume->is_deleting && (rc = step(&flattener)) == 0) {
		uint64_t done = flattener.index * POOL_CLUSTER_SIZE, total = flattener.plan.size;

		if (progress && !progress(arg, CORE_MIN(done, total), total))
			return core_fail(-ECANCELED, "pool %s: flattening %s was cancelled",
					 POOL_NAME(pool), name);
	}
	if (rc == 0)
		return core_fail(-ENODEV, "pool %s: %s is not open; add it as a disk to flatten it",
				 POOL_NAME(pool), name);
	if (rc > 0)
		pool_volume_drop_base(volume);
	return CORE_MIN(rc, 0);
}
