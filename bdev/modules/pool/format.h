/* A pool as it lies on its device. docs/pool-format.md explains it, and is a promise. */
#pragma once

#include "bdev/blocking.h"
#include "bdev/modules/pool/pool.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the format is little-endian");

#define POOL_VERSION 1
#define POOL_CLUSTER_BLOCKS 64
#define POOL_CLUSTERS_MAX (1U << 30)

/* ---- Roots. Commits alternate between two slots, and each holds two copies ---- */

#define POOL_SLOT_DISTANCE (64 * CORE_KIB)
#define POOL_SLOT_SIZE (2UL * POOL_BLOCK_SIZE)

enum pool_state {
	POOL_CLOSED,
	POOL_OPEN,
	POOL_FAILED, /* a flush failed, so nothing past the commit can be trusted */
};

struct pool_owner {
	uint8_t boot[16];
	uint8_t machine[16];
	uint64_t pid;
	uint64_t started; /* that process, in clock ticks since the boot */
	char host[POOL_HOST_MAX + 8];
};

struct pool_root {
	char magic[8];
	uint32_t checksum;
	uint32_t version;
	uuid_t uuid;
	uint64_t generation;
	uint64_t epoch;
	uint64_t journal_start; /* the first position that the checkpoint may lack */
	uint64_t committed;	/* the first position past the commit */
	uint64_t checkpoint_id;
	uint32_t checkpoint; /* its first cluster, or 0 */
	uint32_t cluster_count;
	uint32_t journal_blocks;
	uint32_t state;
	char name[POOL_NAME_MAX + 1];
	struct pool_owner owner;
};

/* ---- Batches of records: the journal's entries, and the clusters of a checkpoint ---- */

#define POOL_JOURNAL_BATCH_MAX (128 * CORE_KIB)
#define POOL_JOURNAL_BLOCKS_MIN 128
#define POOL_JOURNAL_BLOCKS_MAX 16384

struct pool_batch {
	uint32_t checksum;
	uint32_t size;	   /* with this header */
	uint64_t epoch;	   /* in a checkpoint, its id */
	uint64_t position; /* in a checkpoint, how many clusters came before */
	uint32_t next;	   /* the checkpoint's next cluster, or 0 */
	uint32_t unused;
};

enum pool_record_type { POOL_RECORD_ENTRY = 1, POOL_RECORD_LAYER, POOL_RECORD_DROP };

/* The start of each record, and all of a POOL_RECORD_DROP. */
struct pool_record {
	uint16_t type;
	uint16_t size; /* a multiple of 8 */
	uint32_t layer;
};

struct pool_entry_record {
	struct pool_record header;
	uint32_t index;
	uint32_t cluster;
	uint64_t held;
	uint64_t zero;
};

enum pool_layer_kind { POOL_VOLUME = 1, POOL_SNAPSHOT, POOL_DELETED };

enum pool_layer_flag { POOL_RESERVED = 1 << 0, POOL_READ_ONLY = 1 << 1 };

struct pool_layer_fields {
	uint32_t parent; /* a lower id, or 0 */
	uint8_t kind;
	uint8_t flags;
	uint16_t block_size;
	uint64_t size;
	uint64_t base_size;
	uint64_t created_ns;
	uuid_t uuid;
	uuid_t volume; /* whose writes it took */
};

struct pool_layer_record {
	struct pool_record header;
	struct pool_layer_fields fields;
	char texts[]; /* the name and the base, each with a null byte after it */
};

_Static_assert(sizeof(struct pool_root) == 272 && sizeof(struct pool_batch) == 32 &&
		       sizeof(struct pool_entry_record) == 32 &&
		       sizeof(struct pool_layer_record) == 72,
	       "the format has no padding");

static inline uint64_t pool_clusters_in(uint64_t bytes)
{
	return (bytes + POOL_CLUSTER_SIZE - 1) / POOL_CLUSTER_SIZE;
}

static inline uint64_t pool_blocks_in(uint64_t bytes)
{
	return (bytes + POOL_BLOCK_SIZE - 1) / POOL_BLOCK_SIZE;
}

static inline uint64_t pool_slot_offset(uint64_t generation)
{
	return generation % 2 * POOL_SLOT_DISTANCE;
}

/* A batch never wraps: it runs on into a spare cluster after the journal. */
static inline uint64_t pool_journal_offset(const struct pool_root *root, uint64_t position)
{
	return POOL_CLUSTER_SIZE + position % root->journal_blocks * POOL_BLOCK_SIZE;
}

static inline uint32_t pool_first_cluster(const struct pool_root *root)
{
	return 2 + root->journal_blocks / POOL_CLUSTER_BLOCKS;
}

/* Memory that any device can take, to free(). `size` is whole blocks. */
void *pool_buffer_alloc(size_t size);
int pool_fail_memory(const char *name);

/* Fills POOL_SLOT_SIZE bytes. */
void pool_root_seal(const struct pool_root *root, void *slot);
/* Whether a block holds a root, of any version. */
bool pool_root_is_intact(const void *block);
/* Finds the newest. It fails as pool_probe() does. */
int pool_root_read(struct bdev *device, struct bdev_blocking *io, struct pool_root *root);
void pool_root_get_label(const struct pool_root *root, struct pool_label *label);
int pool_check_name(const char *name);

/* Sets the checksum and pads to whole blocks. Returns the bytes to write. */
size_t pool_batch_seal(struct pool_batch *batch, const uuid_t pool);
bool pool_batch_is_intact(const struct pool_batch *batch, size_t size_max, const uuid_t pool);

/* owner.c */

/* Describes this process. `options` may be NULL. */
int pool_owner_get(const struct pool_options *options, struct pool_owner *owner);
/* Whether `self` may open the pool without being told to take it over. */
int pool_owner_check(const struct pool_root *root, const struct pool_owner *self);
/* Whether the device still shows all that the last owner wrote, flushed or not. */
bool pool_owner_is_trusted(const struct pool_root *root, const struct pool_owner *self);
