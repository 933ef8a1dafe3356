/*
 * A pool's metadata in memory. A *layer* maps clusters, and reads the rest from its parent. A
 * volume is a layer that can be written; a snapshot is one that was. A deleted layer stays for as
 * long as others read through it.
 *
 * One thread changes a table. Any thread may look up blocks meanwhile, and takes no lock.
 */
#pragma once

#include <stdatomic.h>

#include "bdev/modules/pool/format.h"

#define POOL_LEAF_ENTRIES 256
#define POOL_ALL_BLOCKS UINT64_MAX

/* One cluster of a layer. A block that is in neither mask is *inherited*. */
struct pool_entry {
	uint64_t held;
	uint64_t zero;
	uint32_t cluster; /* on the device, or 0 */
};

struct pool_leaf {
	struct {
		_Atomic uint64_t held, zero;
	} blocks[POOL_LEAF_ENTRIES];
	_Atomic uint32_t clusters[POOL_LEAF_ENTRIES];
};

struct pool_directory {
	uint32_t leaf_count;
	struct pool_directory *outgrown; /* kept, since a reader may be in it */
	struct pool_leaf *_Atomic leaves[];
};

/* What a record says of a layer. */
struct pool_spec {
	uint32_t id;
	struct pool_layer_fields is;
	char name[POOL_VOLUME_NAME_MAX + 1];
	char *base; /* NULL unless it has no parent and an external base */
};

struct pool_layer {
	/* For lookups. */
	struct pool_layer *_Atomic parent;
	struct pool_directory *_Atomic directory;
	_Atomic uint64_t base_size;
	_Atomic uint64_t sequence; /* of a volume: odd while an entry is changing */

	_Atomic uint64_t entries; /* that are not empty */
	_Atomic uint64_t clusters;
	unsigned children;
	struct pool_spec spec;
};

struct pool_table {
	/* Odd while anything but a volume's own entry is changing. That is rare. */
	_Alignas(CORE_CACHE_LINE) _Atomic uint64_t sequence;

	_Alignas(CORE_CACHE_LINE) struct pool_layer **layers; /* by rising id */
	unsigned count;
	uint32_t last_id;
	_Atomic uint64_t entries;
	_Atomic uint64_t layer_bytes; /* of their records */
	_Atomic uint64_t owed;	      /* clusters that reserved volumes may yet take */
};

#define POOL_EACH_LAYER(layer, table)                           \
	for (struct pool_layer **at_ = (table)->layers, *layer; \
	     at_ && at_ < (table)->layers + (table)->count && (layer = *at_, true); at_++)

static inline bool pool_entry_is_empty(struct pool_entry entry)
{
	return !(entry.held | entry.zero | entry.cluster);
}

/* `count` blocks from `first`. It is not 0. */
static inline uint64_t pool_mask(unsigned first, unsigned count)
{
	return POOL_ALL_BLOCKS >> (POOL_CLUSTER_BLOCKS - count) << first;
}

/* The lowest blocks of a mask that lie in a row. */
static inline uint64_t pool_first_row(uint64_t mask)
{
	return mask & ~(mask + (mask & -mask));
}

/* Brackets a change. Readers that overlap with it try again. */
static inline void pool_sequence_step(_Atomic uint64_t *sequence)
{
	atomic_store_explicit(sequence, atomic_load_explicit(sequence, memory_order_relaxed) + 1,
			      memory_order_release);
}

/* map.c */

/* Another thread than the table's may see an entry half changed. */
struct pool_entry pool_map_get(const struct pool_layer *layer, uint32_t index);
/* Moves to the first entry from `index` on that is not empty; or returns false. */
bool pool_map_next(const struct pool_layer *layer, uint32_t *index, struct pool_entry *entry);
/* Gets the memory that pool_map_set() needs. */
int pool_map_prepare(struct pool_layer *layer, uint32_t index);
/* Inside a step of the table's sequence, or for a volume of its own. Returns the last cluster. */
uint32_t pool_map_set(struct pool_table *table, struct pool_layer *layer, uint32_t index,
		      struct pool_entry entry);
int pool_map_grow(struct pool_layer *layer, uint64_t size);
void pool_map_free(struct pool_layer *layer);

enum pool_source {
	POOL_FROM_OWN, /* the layer's cluster */
	POOL_FROM_ANCESTOR,
	POOL_FROM_BASE,
	POOL_FROM_ZERO,
	POOL_FROM_BEYOND, /* past the last layer that was asked */
};

/* Blocks in a row that come from one place. */
struct pool_run {
	uint64_t mask;
	uint64_t base_size; /* the base may end inside the last block */
	uint32_t cluster;
	enum pool_source source;
};

/* Where the first of `row` comes from. It looks no further than `last`, if that is given. */
struct pool_run pool_map_resolve(const struct pool_table *table, const struct pool_layer *layer,
				 const struct pool_layer *last, uint32_t index, uint64_t row);
/* The blocks for which an ancestor or the base has data, hidden or not. */
uint64_t pool_map_backed(const struct pool_layer *layer, uint32_t index);
/* The blocks in which two layers may differ. */
uint64_t pool_map_differ(const struct pool_table *table, const struct pool_layer *a,
			 const struct pool_layer *b, uint32_t index);

/* table.c */

struct pool_layer *pool_table_get(const struct pool_table *table, uint32_t id);
/* These find volumes and snapshots alone. `name` may be a UUID. */
struct pool_layer *pool_table_find(const struct pool_table *table, const char *name);
struct pool_layer *pool_table_find_uuid(const struct pool_table *table, const uuid_t uuid);
/* The layer at the end of its parents. */
const struct pool_layer *pool_layer_bottom(const struct pool_layer *layer);
/* Its nearest ancestor that is not deleted, or NULL. */
struct pool_layer *pool_layer_snapshot_under(const struct pool_layer *layer);
uint64_t pool_layer_owed(const struct pool_layer *layer);
void pool_layer_free(struct pool_layer *layer);

size_t pool_spec_record_size(const struct pool_spec *spec);
void pool_spec_encode(const struct pool_spec *spec, struct pool_layer_record *record);
struct pool_entry_record pool_entry_encode(const struct pool_layer *layer, uint32_t index,
					   struct pool_entry entry);
/* Gives `put` the records that would make this table. Entries may change meanwhile; layers not. */
int pool_table_encode(const struct pool_table *table,
		      int (*put)(void *arg, const void *record, size_t size), void *arg);

/*
 * Applies records, which are not trusted: -EUCLEAN or -ENOMEM. Given `dropped`, it leaves there the
 * layer that they drop, for the caller to free.
 */
int pool_table_apply(struct pool_table *table, const void *records, size_t size,
		     struct pool_layer **dropped);
void pool_table_free(struct pool_table *table);

/* load.c */

/* Clusters, in an array to free(). */
struct pool_cluster_list {
	uint32_t *clusters;
	uint32_t count;
};

int pool_cluster_list_add(struct pool_cluster_list *list, uint32_t cluster);

/* What a device holds. Zero it to start, and release it whether or not it could be loaded. */
struct pool_image {
	struct pool_table table;
	struct pool_root root;
	uint64_t journal_end;
	struct pool_cluster_list checkpoint;
	struct core_dma_region *used; /* a bit for each cluster that a pool can have */
	uint64_t used_count;
};

/* Reads and verifies all that follows from `root`, which is set. It writes nothing. */
int pool_image_load(struct pool_image *image, struct bdev *device, struct bdev_blocking *io,
		    bool trust_uncommitted);
/* The first and last steps of that, for a table that comes from elsewhere. */
int pool_image_begin(struct pool_image *image, struct bdev *device);
int pool_image_verify(struct pool_image *image);
void pool_image_release(struct pool_image *image);
