/* Reads a pool: its checkpoint, then its journal. Damage is reported, and never guessed at. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/pool/table.h"

/* Of the journal, a read covers the batches that start in so many bytes. */
#define WINDOW_SIZE (2 * POOL_CLUSTER_SIZE)
#define BUFFER_SIZE (WINDOW_SIZE + POOL_JOURNAL_BATCH_MAX)

#define fail_damaged(image, format, ...)                                                        \
	core_fail(-EUCLEAN, "pool %s is damaged: " format "; restore its volumes from backups", \
		  (image)->root.name, __VA_ARGS__)

int pool_cluster_list_add(struct pool_cluster_list *list, uint32_t cluster)
{
	uint32_t *clusters = reallocarray(list->clusters, list->count + 1, sizeof *clusters);

	if (!clusters)
		return -ENOMEM;
	list->clusters = clusters;
	clusters[list->count++] = cluster;
	return 0;
}

static int mark_used(struct pool_image *image, uint32_t cluster)
{
	uint64_t *word = (uint64_t *)image->used->addr + cluster / 64, bit = 1ULL << cluster % 64;

	if (cluster >= image->root.cluster_count)
		return fail_damaged(image, "cluster %u lies past its end", cluster);
	if (*word & bit)
		return fail_damaged(image, "cluster %u is used twice", cluster);
	*word |= bit;
	image->used_count++;
	return 0;
}

static int apply(struct pool_image *image, const struct pool_batch *batch, uint64_t offset)
{
	int rc = pool_table_apply(&image->table, batch + 1, batch->size - sizeof *batch, NULL);

	if (rc == -EUCLEAN)
		return fail_damaged(image, "the records at byte %lu make no sense", offset);
	return rc < 0 ? pool_fail_memory(image->root.name) : 0;
}

static int load_checkpoint(struct pool_image *image, struct bdev_blocking *io,
			   struct pool_batch *batch)
{
	const struct pool_root *root = &image->root;
	int rc;

	for (uint32_t cluster = root->checkpoint; cluster; cluster = batch->next) {
		uint64_t offset = cluster * POOL_CLUSTER_SIZE;

		if ((rc = mark_used(image, cluster)) < 0 ||
		    (rc = bdev_blocking_read(io, offset, POOL_CLUSTER_SIZE, batch)) < 0)
			return rc;
		if (!pool_batch_is_intact(batch, POOL_CLUSTER_SIZE, root->uuid) ||
		    batch->epoch != root->checkpoint_id ||
		    batch->position != image->checkpoint.count)
			return fail_damaged(image, "its checkpoint fails its checksum at byte %lu",
					    offset);
		if (pool_cluster_list_add(&image->checkpoint, cluster) < 0)
			return pool_fail_memory(root->name);
		if ((rc = apply(image, batch, offset)) < 0)
			return rc;
	}
	return 0;
}

static int load_journal(struct pool_image *image, struct bdev_blocking *io, char *buffer,
			bool trust_uncommitted)
{
	const struct pool_root *root = &image->root;
	uint64_t limit = pool_first_cluster(root) * POOL_CLUSTER_SIZE, window = limit;
	uint64_t position = root->journal_start;
	int rc;

	while (position < root->committed || trust_uncommitted) {
		uint64_t offset = pool_journal_offset(root, position);
		bool is_committed = position < root->committed;

		if (offset < window || offset >= window + WINDOW_SIZE) {
			window = offset;
			rc = bdev_blocking_read(io, window, CORE_MIN(BUFFER_SIZE, limit - window),
						buffer);
			if (rc < 0)
				return rc;
		}

		const struct pool_batch *batch = (struct pool_batch *)(buffer + (offset - window));

		if (batch->position != position || (!is_committed && batch->epoch != root->epoch) ||
		    !pool_batch_is_intact(batch, POOL_JOURNAL_BATCH_MAX, root->uuid)) {
			if (!is_committed)
				break;
			return fail_damaged(image, "its journal fails its checksum at byte %lu",
					    offset);
		}
		if ((rc = apply(image, batch, offset)) < 0)
			return rc;
		position += pool_blocks_in(batch->size);
	}
	image->journal_end = position;
	return 0;
}

/* A checkpoint is taken while maps change, so this waits until the journal has been applied. */
static int verify_layer(struct pool_image *image, const struct pool_layer *layer)
{
	const struct pool_spec *spec = &layer->spec;
	struct pool_entry entry;
	int rc;

	if (spec->is.kind != POOL_DELETED &&
	    (pool_table_find(&image->table, spec->name) != layer ||
	     pool_table_find_uuid(&image->table, spec->is.uuid) != layer))
		return fail_damaged(image, "the name or UUID of %s is used twice", spec->name);
	for (uint32_t index = 0; pool_map_next(layer, &index, &entry); index++) {
		if (entry.held & entry.zero || (entry.held && !entry.cluster))
			return fail_damaged(image, "entry %u of layer %u makes no sense", index,
					    spec->id);
		if (entry.cluster && (rc = mark_used(image, entry.cluster)) < 0)
			return rc;
	}
	return 0;
}

int pool_image_verify(struct pool_image *image)
{
	int rc = 0;

	POOL_EACH_LAYER(layer, &image->table)
		rc = rc ?: verify_layer(image, layer);
	return rc;
}

int pool_image_begin(struct pool_image *image, struct bdev *device)
{
	const struct pool_root *root = &image->root;
	struct bdev_info info;

	bdev_get_info(device, &info);
	if (info.size < root->cluster_count * POOL_CLUSTER_SIZE)
		return core_fail(
			-EUCLEAN,
			"pool %s has %llu bytes, but bdev %s only %lu; restore the storage's "
			"size and contents",
			root->name, root->cluster_count * POOL_CLUSTER_SIZE, info.name, info.size);
	if (core_dma_reserve(POOL_CLUSTERS_MAX / 8, &image->used) < 0)
		return pool_fail_memory(root->name);
	for (uint32_t cluster = 0; cluster < pool_first_cluster(root); cluster++)
		mark_used(image, cluster);
	return 0;
}

int pool_image_load(struct pool_image *image, struct bdev *device, struct bdev_blocking *io,
		    bool trust_uncommitted)
{
	CORE_AUTO_FREE void *buffer = pool_buffer_alloc(BUFFER_SIZE);

	if (!buffer)
		return pool_fail_memory(image->root.name);
	return pool_image_begin(image, device) ?: load_checkpoint(image, io, buffer)
		       ?: load_journal(image, io, buffer, trust_uncommitted) ?: pool_image_verify(image);
}

void pool_image_release(struct pool_image *image)
{
	pool_table_free(&image->table);
	free(image->checkpoint.clusters);
	core_dma_put(image->used);
}
