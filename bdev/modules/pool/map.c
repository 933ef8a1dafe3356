/*
 * The maps of layers, and lookups through them.
 *
 * A lookup reads two sequence numbers before and after, and starts again if one has moved. Entries
 * are stored with release and loaded with acquire, which keeps them between those reads: without
 * that, a reader could pair one cluster with another's blocks, and show a former tenant's bytes.
 */
#include <errno.h>
#include <stdlib.h>

#include "bdev/modules/pool/table.h"

#define LOAD(field) atomic_load_explicit(&(field), memory_order_acquire)
#define STORE(field, value) atomic_store_explicit(&(field), value, memory_order_release)
/* For a count that one thread writes. */
#define ADD(field, change) STORE(field, LOAD(field) + (change))

static inline struct pool_leaf *leaf_of(const struct pool_layer *layer, uint32_t index)
{
	const struct pool_directory *directory = LOAD(layer->directory);
	uint32_t leaf = index / POOL_LEAF_ENTRIES;

	return leaf < directory->leaf_count ? LOAD(directory->leaves[leaf]) : NULL;
}

struct pool_entry pool_map_get(const struct pool_layer *layer, uint32_t index)
{
	const struct pool_leaf *leaf = leaf_of(layer, index);
	unsigned at = index % POOL_LEAF_ENTRIES;

	if (!leaf)
		return (struct pool_entry){ 0 };
	return (struct pool_entry){ LOAD(leaf->blocks[at].held), LOAD(leaf->blocks[at].zero),
				    LOAD(leaf->clusters[at]) };
}

bool pool_map_next(const struct pool_layer *layer, uint32_t *index, struct pool_entry *entry)
{
	uint32_t end = LOAD(layer->directory)->leaf_count * POOL_LEAF_ENTRIES;

	for (; *index < end; ++*index) {
		if (!leaf_of(layer, *index))
			*index |= POOL_LEAF_ENTRIES - 1;
		else if (!pool_entry_is_empty(*entry = pool_map_get(layer, *index)))
			return true;
	}
	return false;
}

int pool_map_prepare(struct pool_layer *layer, uint32_t index)
{
	if (leaf_of(layer, index))
		return 0;

	struct pool_leaf *leaf = calloc(1, sizeof *leaf);

	STORE(LOAD(layer->directory)->leaves[index / POOL_LEAF_ENTRIES], leaf);
	return leaf ? 0 : -ENOMEM;
}

uint32_t pool_map_set(struct pool_table *table, struct pool_layer *layer, uint32_t index,
		      struct pool_entry entry)
{
	struct pool_entry last = pool_map_get(layer, index);
	struct pool_leaf *leaf = leaf_of(layer, index);
	unsigned at = index % POOL_LEAF_ENTRIES;
	int entries = pool_entry_is_empty(last) - pool_entry_is_empty(entry);
	int clusters = !last.cluster - !entry.cluster;

	STORE(leaf->blocks[at].held, entry.held);
	STORE(leaf->blocks[at].zero, entry.zero);
	STORE(leaf->clusters[at], entry.cluster);
	ADD(layer->entries, entries);
	ADD(table->entries, entries);
	ADD(layer->clusters, clusters);
	if (layer->spec.is.flags & POOL_RESERVED)
		ADD(table->owed, -clusters);
	return last.cluster;
}

int pool_map_grow(struct pool_layer *layer, uint64_t size)
{
	uint32_t count = (pool_clusters_in(size) + POOL_LEAF_ENTRIES - 1) / POOL_LEAF_ENTRIES;
	struct pool_directory *last = layer->directory;

	if (last && last->leaf_count >= count)
		return 0;
	if (last) /* so that all the outgrown ones together are smaller than this */
		count = CORE_MAX(count, 2 * last->leaf_count);

	struct pool_directory *directory =
		calloc(1, sizeof *directory + count * sizeof(struct pool_leaf *));

	if (!directory)
		return -ENOMEM;
	directory->leaf_count = count;
	directory->outgrown = last;
	for (uint32_t i = 0; last && i < last->leaf_count; i++)
		STORE(directory->leaves[i], LOAD(last->leaves[i]));
	STORE(layer->directory, directory);
	return 0;
}

void pool_map_free(struct pool_layer *layer)
{
	struct pool_directory *directory = layer->directory;

	for (uint32_t i = 0; directory && i < directory->leaf_count; i++)
		free(directory->leaves[i]);
	while (directory) {
		struct pool_directory *outgrown = directory->outgrown;

		free(directory);
		directory = outgrown;
	}
}

/* ---- Lookups ---- */

/* The sequences only rise, so their sum stands for both. It matches nothing if one is odd. */
static inline uint64_t begin_lookup(const struct pool_table *table, const struct pool_layer *layer)
{
	return (LOAD(table->sequence) & ~1ULL) + (LOAD(layer->sequence) & ~1ULL);
}

static inline bool lookup_holds(const struct pool_table *table, const struct pool_layer *layer,
				uint64_t begun)
{
	return LOAD(table->sequence) + LOAD(layer->sequence) == begun;
}

static uint64_t blocks_of_base(uint64_t base_size, uint32_t index)
{
	uint64_t first = (uint64_t)index * POOL_CLUSTER_BLOCKS, end = pool_blocks_in(base_size);

	return end > first ? pool_mask(0, CORE_MIN(end - first, POOL_CLUSTER_BLOCKS)) : 0;
}

static inline struct pool_run walk(const struct pool_layer *top, const struct pool_layer *last,
				   uint32_t index, uint64_t row)
{
	const struct pool_layer *layer = top, *parent;
	unsigned at = index % POOL_LEAF_ENTRIES;
	uint64_t first = row & -row, taken = 0; /* by layers above, which ends the run there */

	for (;; layer = parent) {
		const struct pool_leaf *leaf = leaf_of(layer, index);

		if (leaf) {
			uint64_t held = LOAD(leaf->blocks[at].held);
			uint64_t zero = LOAD(leaf->blocks[at].zero);

			if (held & first)
				return (struct pool_run){
					.mask = pool_first_row(row & held & ~taken),
					.cluster = LOAD(leaf->clusters[at]),
					.source = layer == top ? POOL_FROM_OWN : POOL_FROM_ANCESTOR,
				};
			if (zero & first)
				return (struct pool_run){ pool_first_row(row & zero & ~taken),
							  .source = POOL_FROM_ZERO };
			taken |= held | zero;
		}
		if (layer == last)
			return (struct pool_run){ pool_first_row(row & ~taken),
						  .source = POOL_FROM_BEYOND };
		if (!(parent = LOAD(layer->parent)))
			break;
	}

	uint64_t base_size = LOAD(layer->base_size), based = blocks_of_base(base_size, index);

	if (based & first)
		return (struct pool_run){ pool_first_row(row & based & ~taken), base_size,
					  .source = POOL_FROM_BASE };
	return (struct pool_run){ pool_first_row(row & ~taken), .source = POOL_FROM_ZERO };
}

struct pool_run pool_map_resolve(const struct pool_table *table, const struct pool_layer *layer,
				 const struct pool_layer *last, uint32_t index, uint64_t row)
{
	for (;;) {
		uint64_t begun = begin_lookup(table, layer);
		struct pool_run run = walk(layer, last, index, row);

		if (CORE_LIKELY(lookup_holds(table, layer, begun)))
			return run;
	}
}

uint64_t pool_map_backed(const struct pool_layer *layer, uint32_t index)
{
	uint64_t backed = 0;

	while (layer->parent) {
		layer = layer->parent;
		backed |= pool_map_get(layer, index).held;
	}
	return backed | blocks_of_base(layer->base_size, index);
}

/* A parent's id is lower than its child's, so the two paths meet at their common ancestor. */
static uint64_t walk_both(const struct pool_layer *a, const struct pool_layer *b, uint32_t index)
{
	uint64_t blocks = 0;

	while (a != b) {
		const struct pool_layer **higher = !b || (a && a->spec.id > b->spec.id) ? &a : &b;
		struct pool_entry entry = pool_map_get(*higher, index);

		blocks |= entry.held | entry.zero | blocks_of_base((*higher)->base_size, index);
		*higher = (*higher)->parent;
	}
	return blocks;
}

uint64_t pool_map_differ(const struct pool_table *table, const struct pool_layer *a,
			 const struct pool_layer *b, uint32_t index)
{
	for (;;) {
		uint64_t begun = begin_lookup(table, a), blocks = walk_both(a, b, index);

		if (lookup_holds(table, a, begun))
			return blocks;
	}
}
