/*
 * Which clusters are free, and who may have one.
 *
 * Room for two checkpoints is always kept back, so that the journal can be emptied in a full pool.
 * A released cluster is free only once its release is committed and no request still uses it.
 */
#include <stdlib.h>

#include "bdev/modules/pool/internal.h"

#define CHECKPOINT_PAYLOAD (POOL_CLUSTER_SIZE - 2UL * POOL_BLOCK_SIZE)
/* What may be admitted at once, or come and go while a checkpoint is written. */
#define MARGIN POOL_TRANSACTION_MAX
#define DISCARD_CLUSTERS_MAX 1024
#define FULL_FOR_NS CORE_SEC

int pool_space_init(struct pool *pool)
{
	struct pool_space *space = &pool->space;
	const struct pool_image *image = &pool->image;

	for (size_t i = 0; i < CORE_ARRAY_SIZE(space->regions); i++)
		if (core_dma_reserve(POOL_CLUSTERS_MAX / 8, &space->regions[i]) < 0)
			return -ENOMEM;
	space->used = image->used->addr;
	space->released = space->regions[0]->addr;
	space->freeing = space->regions[1]->addr;
	space->cluster_count = image->root.cluster_count;
	space->free = (int64_t)(image->root.cluster_count - image->used_count);
	space->checkpoints = image->checkpoint.count;
	return 0;
}

void pool_space_destroy(struct pool_space *space)
{
	for (size_t i = 0; i < CORE_ARRAY_SIZE(space->regions); i++)
		core_dma_put(space->regions[i]);
}

/* ---- Sums, in clusters ---- */

/* It allows for an entry a cluster from the start, so it seldom grows. */
static int64_t kept_back(const struct pool *pool, uint64_t margin)
{
	const struct pool_table *table = &pool->image.table;
	uint64_t entries = table->entries, clusters = pool->space.cluster_count;
	uint64_t bytes = CORE_MAX(entries, clusters) * sizeof(struct pool_entry_record) +
			 table->layer_bytes + margin;

	return 2 * (int64_t)(bytes / CHECKPOINT_PAYLOAD + 1);
}

static int64_t room(const struct pool *pool, uint64_t margin)
{
	return pool->space.free + pool->space.checkpoints - kept_back(pool, margin);
}

static int64_t promised(const struct pool *pool)
{
	return (int64_t)pool->image.table.owed + pool->space.claimed;
}

bool pool_space_admits(const struct pool *pool, int64_t claim)
{
	/* What is being released will be there in time for a promise. */
	return room(pool, 2 * MARGIN) + pool->space.releasing - promised(pool) >= claim &&
	       room(pool, 2 * MARGIN) >= 0;
}

static bool has_just_refused(const struct pool_space *space)
{
	uint64_t refused_ns = space->refused_ns;

	return refused_ns && core_clock() < refused_ns + FULL_FOR_NS;
}

void pool_space_describe(const struct pool *pool, struct pool_info *info)
{
	const struct pool_space *space = &pool->space;
	int64_t metadata = 2 + pool->journal_blocks / POOL_CLUSTER_BLOCKS + kept_back(pool, MARGIN);
	int64_t total = space->cluster_count - metadata, unused = room(pool, MARGIN);
	int64_t reserved = promised(pool);

	unused = CORE_MAX(CORE_MIN(unused, total), 0);
	reserved = CORE_MIN(reserved, unused);
	info->total = total * POOL_CLUSTER_SIZE;
	info->used = (total - unused) * POOL_CLUSTER_SIZE;
	info->reserved = reserved * POOL_CLUSTER_SIZE;
	info->free = (unused - reserved) * POOL_CLUSTER_SIZE;
	info->is_full = info->free == 0 && has_just_refused(space);
}

/* ---- Taking ---- */

/* At home. The search goes round from the cursor. */
static uint32_t take(struct pool_space *space, uint32_t *cursor)
{
	uint32_t count = space->cluster_count, words = (count + 63) / 64;

	for (uint32_t i = 0, word = *cursor / 64; i < words && space->free > 0; i++) {
		uint64_t unused = ~space->used[word];
		uint32_t cluster = unused ? word * 64 + __builtin_ctzll(unused) : count;

		if (cluster < count) {
			space->used[word] |= 1ULL << cluster % 64;
			space->free--;
			return *cursor = cluster;
		}
		word = (word + 1) % words;
	}
	return 0;
}

uint32_t pool_space_take(struct pool *pool, const struct pool_layer *layer)
{
	if (room(pool, MARGIN) > (layer->spec.is.flags & POOL_RESERVED ? 0 : promised(pool)))
		return take(&pool->space, &pool->space.cursor);
	pool->space.refused_ns = core_now();
	if (pool->space.releasing)
		pool_thread_wake(&pool->keeper);
	return 0;
}

struct taking {
	struct pool_space *space;
	uint32_t cursor;
	uint32_t cluster;
};

static void take_for_checkpoint(void *arg)
{
	struct taking *taking = arg;

	if ((taking->cluster = take(taking->space, &taking->cursor)))
		taking->space->checkpoints++;
}

uint32_t pool_space_take_for_checkpoint(struct pool *pool, uint32_t after)
{
	struct taking taking = { &pool->space, .cursor = after };

	core_reactor_call(pool->home, take_for_checkpoint, &taking);
	return taking.cluster;
}

/* ---- Giving back ---- */

static void set_free(struct pool_space *space, uint32_t cluster)
{
	space->used[cluster / 64] &= ~(1ULL << cluster % 64);
	space->free++;
}

struct returning {
	struct pool_space *space;
	const struct pool_cluster_list *list;
};

/* At home, so that no change sees one of the two counts moved without the other. */
static void free_checkpoint(void *arg)
{
	const struct returning *returning = arg;

	for (uint32_t i = 0; i < returning->list->count; i++)
		set_free(returning->space, returning->list->clusters[i]);
	returning->space->checkpoints -= returning->list->count;
}

void pool_space_free_checkpoint(struct pool *pool, struct pool_cluster_list *list)
{
	core_reactor_call(pool->home, free_checkpoint, &(struct returning){ &pool->space, list });
	free(list->clusters);
	*list = (struct pool_cluster_list){ 0 };
}

void pool_space_release(struct pool *pool, uint32_t cluster)
{
	pool->space.releasing++;
	pool->space.released[cluster / 64] |= 1ULL << cluster % 64;
}

/* The predecessor may not have committed a release, so none makes a cluster free here. */
void pool_space_toggle(struct pool *pool, uint32_t cluster)
{
	struct pool_space *space = &pool->space;
	uint64_t bit = 1ULL << cluster % 64;

	if (!(atomic_fetch_or(&space->used[cluster / 64], bit) & bit))
		space->free--;
	else
		space->releasing +=
			atomic_fetch_xor(&space->released[cluster / 64], bit) & bit ? -1 : 1;
}

static bool take_freeing(struct pool_space *space, uint32_t cluster)
{
	uint64_t *word = &space->freeing[cluster / 64], bit = 1ULL << cluster % 64;

	if (!(*word & bit))
		return false;
	*word &= ~bit;
	return true;
}

/* A flush or a discard in flight would lengthen a takeover's pause. */
static bool can_wait(const struct pool *pool)
{
	return pool->is_offered && !has_just_refused(&pool->space);
}

void pool_space_reclaim(struct pool *pool, void (*meanwhile)(struct pool *pool))
{
	struct pool_space *space = &pool->space;
	uint32_t count = space->cluster_count;

	if (!space->releasing || can_wait(pool))
		return;
	for (uint32_t word = 0; word < (count + 63) / 64; word++)
		if (space->released[word])
			space->freeing[word] |= atomic_exchange(&space->released[word], 0);
	if (pool_commit(pool, NULL) < 0)
		return;
	pool_await_requests(pool);
	for (uint32_t first = 0, end; first < count; first = CORE_MAX(end, first + 1)) {
		if (!space->freeing[first / 64])
			first |= 63;
		for (end = first;
		     end < count && end - first < DISCARD_CLUSTERS_MAX && take_freeing(space, end);)
			end++;
		if (end == first)
			continue;
		/* It is only a hint, but must have ended before the clusters are written again. */
		if (!pool->is_closing)
			pool_device_do(pool, BDEV_OP_DISCARD, first * POOL_CLUSTER_SIZE,
				       (end - first) * POOL_CLUSTER_SIZE, NULL);
		space->releasing -= end - first;
		for (uint32_t cluster = first; cluster < end; cluster++)
			set_free(space, cluster);
		meanwhile(pool);
		if (can_wait(pool))
			return;
	}
}
