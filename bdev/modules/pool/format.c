/* Checksums, roots, and the making and erasing of a pool. */
#include "bdev/modules/pool/format.h"

#include <errno.h>
#include <isa-l/crc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAGIC "FERRPOOL"
#define DEVICE_SIZE_MIN (4 * CORE_MIB)
#define JOURNAL_SHARE 64 /* of the device */

void *pool_buffer_alloc(size_t size)
{
	return aligned_alloc(POOL_BLOCK_SIZE, size);
}

int pool_fail_memory(const char *name)
{
	return core_fail(-ENOMEM, "pool %s: out of memory", name);
}

/* CRC32C, which goes on from the `crc` of the bytes before. */
static uint32_t crc32c(uint32_t crc, const void *bytes, size_t size)
{
	return ~crc32_iscsi((unsigned char *)bytes, (int)size, ~crc);
}

static uint32_t batch_checksum(const struct pool_batch *batch, const uuid_t pool)
{
	return crc32c(crc32c(0, pool, sizeof(uuid_t)), (const char *)batch + sizeof batch->checksum,
		      batch->size - sizeof batch->checksum);
}

size_t pool_batch_seal(struct pool_batch *batch, const uuid_t pool)
{
	size_t padded = core_align_up(batch->size, POOL_BLOCK_SIZE);

	memset((char *)batch + batch->size, 0, padded - batch->size);
	batch->checksum = batch_checksum(batch, pool);
	return padded;
}

bool pool_batch_is_intact(const struct pool_batch *batch, size_t size_max, const uuid_t pool)
{
	return batch->size >= sizeof *batch && batch->size <= size_max &&
	       batch->checksum == batch_checksum(batch, pool);
}

static uint32_t root_checksum(const void *block)
{
	size_t skip = offsetof(struct pool_root, version);

	return crc32c(0, (const char *)block + skip, POOL_BLOCK_SIZE - skip);
}

void pool_root_seal(const struct pool_root *root, void *slot)
{
	struct pool_root *first = memset(slot, 0, POOL_BLOCK_SIZE);

	*first = *root;
	first->checksum = root_checksum(first);
	memcpy((char *)slot + POOL_BLOCK_SIZE, first, POOL_BLOCK_SIZE);
}

static bool has_magic(const void *block)
{
	return memcmp(block, MAGIC, strlen(MAGIC)) == 0;
}

bool pool_root_is_intact(const void *block)
{
	return has_magic(block) &&
	       ((const struct pool_root *)block)->checksum == root_checksum(block);
}

static bool root_makes_sense(const struct pool_root *root)
{
	return root->journal_blocks >= POOL_JOURNAL_BLOCKS_MIN &&
	       root->journal_blocks <= POOL_JOURNAL_BLOCKS_MAX &&
	       root->journal_blocks % POOL_CLUSTER_BLOCKS == 0 &&
	       root->cluster_count > pool_first_cluster(root) &&
	       root->cluster_count <= POOL_CLUSTERS_MAX && root->committed <= INT64_MAX &&
	       root->committed - root->journal_start <= root->journal_blocks &&
	       root->state <= POOL_FAILED && !root->name[POOL_NAME_MAX] &&
	       !root->owner.host[POOL_HOST_MAX];
}

int pool_root_read(struct bdev *device, struct bdev_blocking *io, struct pool_root *root)
{
	CORE_AUTO_FREE char *slot = pool_buffer_alloc(POOL_SLOT_SIZE);
	bool is_marked = false, is_found = false;
	struct bdev_info info;
	int rc;

	bdev_get_info(device, &info);
	if (!slot)
		return pool_fail_memory(info.name);
	for (int generation = 0; generation < 2 && info.size >= POOL_CLUSTER_SIZE; generation++) {
		rc = bdev_blocking_read(io, pool_slot_offset(generation), POOL_SLOT_SIZE, slot);
		if (rc < 0)
			return rc;
		for (char *block = slot; block < slot + POOL_SLOT_SIZE; block += POOL_BLOCK_SIZE) {
			const struct pool_root *copy = (const struct pool_root *)block;

			is_marked |= has_magic(block);
			if (!pool_root_is_intact(block))
				continue;
			if (copy->version != POOL_VERSION)
				return core_fail(
					-EPROTO,
					"bdev %s holds a pool of format %u, and this release "
					"reads format %d; use a later release",
					info.name, copy->version, POOL_VERSION);
			if (!is_found || copy->generation > root->generation)
				*root = *copy;
			is_found = true;
		}
	}
	if (!is_marked)
		return core_fail(-ENOENT, "bdev %s holds no pool; check the source, or create one",
				 info.name);
	if (!is_found || !root_makes_sense(root))
		return core_fail(
			-EUCLEAN,
			"the pool on bdev %s is damaged: it has no valid root; restore its "
			"volumes from backups",
			info.name);
	return 0;
}

void pool_root_get_label(const struct pool_root *root, struct pool_label *label)
{
	memcpy(label->name, root->name, sizeof label->name);
	memcpy(label->host, root->owner.host, sizeof label->host);
	uuid_copy(label->uuid, root->uuid);
}

int pool_probe(struct bdev *device, struct pool_label *label)
{
	CORE_CLEANUP(bdev_blocking_close_at) struct bdev_blocking *io = NULL;
	struct pool_root root;
	int rc;

	if ((rc = bdev_blocking_open(device, &io)) < 0 ||
	    (rc = pool_root_read(device, io, &root)) < 0)
		return rc;
	pool_root_get_label(&root, label);
	return 0;
}

/* These are real writes, so that a file has its space and the journal never waits for any. */
static int zero_clusters(struct bdev_blocking *io, uint32_t count)
{
	CORE_AUTO_FREE void *zeroes = pool_buffer_alloc(POOL_CLUSTER_SIZE);
	int rc = 0;

	if (!zeroes)
		return core_fail(-ENOMEM, "out of memory");
	memset(zeroes, 0, POOL_CLUSTER_SIZE);
	for (uint32_t cluster = 0; cluster < count && rc == 0; cluster++)
		if ((rc = bdev_blocking_write(io, cluster * POOL_CLUSTER_SIZE, POOL_CLUSTER_SIZE,
					      zeroes)) == 0 &&
		    (cluster == 0 || cluster == count - 1))
			rc = bdev_blocking_flush(io);
	return rc;
}

int pool_erase(struct bdev *device)
{
	CORE_CLEANUP(bdev_blocking_close_at) struct bdev_blocking *io = NULL;

	return bdev_blocking_open(device, &io) ?: zero_clusters(io, 1);
}

int pool_check_name(const char *name)
{
	if (!name[0] || strlen(name) > POOL_NAME_MAX)
		return core_fail(-EINVAL, "pool '%.80s': give a name of 1 to %d bytes", name,
				 POOL_NAME_MAX);
	return 0;
}

static int plan_root(struct bdev *device, const char *name, struct pool_root *root)
{
	struct bdev_info info;

	bdev_get_info(device, &info);
	if (info.size < DEVICE_SIZE_MIN || info.block_size > POOL_BLOCK_SIZE)
		return core_fail(
			-EINVAL,
			"pool %s: bdev %s has %lu bytes in blocks of %u; give storage of at "
			"least %llu MiB, with blocks of at most %d bytes",
			name, info.name, info.size, info.block_size, DEVICE_SIZE_MIN / CORE_MIB,
			POOL_BLOCK_SIZE);
	memcpy(root->magic, MAGIC, sizeof root->magic);
	snprintf(root->name, sizeof root->name, "%s", name);
	root->cluster_count = CORE_MIN(info.size / POOL_CLUSTER_SIZE, POOL_CLUSTERS_MAX);
	root->journal_blocks = root->cluster_count / JOURNAL_SHARE * POOL_CLUSTER_BLOCKS;
	root->journal_blocks = CORE_MAX(root->journal_blocks, POOL_JOURNAL_BLOCKS_MIN);
	root->journal_blocks = CORE_MIN(root->journal_blocks, POOL_JOURNAL_BLOCKS_MAX);
	return pool_owner_get(NULL, &root->owner);
}

int pool_format(struct bdev *device, const char *name, const uuid_t uuid)
{
	CORE_CLEANUP(bdev_blocking_close_at) struct bdev_blocking *io = NULL;
	CORE_AUTO_FREE void *slot = pool_buffer_alloc(POOL_SLOT_SIZE);
	struct pool_root root = { .version = POOL_VERSION, .state = POOL_CLOSED };
	int rc;

	if (!slot)
		return pool_fail_memory(name);
	if (uuid && !uuid_is_null(uuid))
		uuid_copy(root.uuid, uuid);
	else
		uuid_generate_random(root.uuid);
	if ((rc = pool_check_name(name)) < 0 || (rc = plan_root(device, name, &root)) < 0 ||
	    (rc = bdev_blocking_open(device, &io)) < 0 ||
	    (rc = zero_clusters(io, pool_first_cluster(&root))) < 0)
		return rc;
	pool_root_seal(&root, slot);
	return bdev_blocking_write(io, 0, POOL_SLOT_SIZE, slot) ?: bdev_blocking_flush(io);
}
