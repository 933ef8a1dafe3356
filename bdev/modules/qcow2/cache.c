/* Decompresses clusters. Each has one slot that it may be kept in, chosen by its number. */
#include <errno.h>
#include <inttypes.h>
#include <isa-l/igzip_lib.h>
#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#include "bdev/modules/qcow2/image.h"

#define CACHE_BYTES (16 * CORE_MIB)
#define SLOTS_MAX 256
#define SECTOR_SIZE 512

struct slot {
	pthread_mutex_t lock; /* held while it is filled, so that a cluster is decompressed once */
	uint64_t entry;	      /* 0: empty */
	uint8_t *bytes;	      /* allocated at its first use */
};

struct qcow2_cache {
	size_t count;
	struct slot slots[];
};

struct qcow2_cache *qcow2_cache_create(unsigned cluster_bits)
{
	size_t count = CORE_MIN(CACHE_BYTES >> cluster_bits, SLOTS_MAX);
	struct qcow2_cache *cache = calloc(1, sizeof(*cache) + count * sizeof(struct slot));

	while (cache && cache->count < count)
		pthread_mutex_init(&cache->slots[cache->count++].lock, NULL);
	return cache;
}

void qcow2_cache_destroy(struct qcow2_cache *cache)
{
	for (size_t i = 0; cache && i < cache->count; i++)
		free(cache->slots[i].bytes);
	free(cache);
}

/* Both fill all of `to` or return -EBADMSG. What follows the compressed data is another's. */

static int unpack_deflate(uint8_t *to, size_t size, uint8_t *from, size_t length)
{
	CORE_AUTO_FREE struct inflate_state *state = malloc(sizeof(*state));

	if (!state)
		return -ENOMEM;
	isal_inflate_init(state);
	state->next_in = from;
	state->avail_in = length;
	state->next_out = to;
	state->avail_out = size;
	return isal_inflate_stateless(state) == ISAL_DECOMP_OK && !state->avail_out ? 0 : -EBADMSG;
}

/* In one pass, so that no frame can ask for a window of memory. */
static int unpack_zstd(uint8_t *to, size_t size, const uint8_t *from, size_t length)
{
	ZSTD_DCtx *context = ZSTD_createDCtx();

	if (!context)
		return -ENOMEM;
	while (size) {
		size_t frame = ZSTD_findFrameCompressedSize(from, length);
		size_t made = ZSTD_isError(frame)
				      ? frame
				      : ZSTD_decompressDCtx(context, to, size, from, frame);

		if (ZSTD_isError(made))
			break;
		from += frame;
		length -= frame;
		to += made;
		size -= made;
	}
	ZSTD_freeDCtx(context);
	return size ? -EBADMSG : 0;
}

static int fill(const struct qcow2_image *image, struct slot *slot, uint64_t entry)
{
	size_t size = 1U << image->header.cluster_bits;
	/* The entry has an offset, and above it a count of sectors that covers two clusters. */
	unsigned count_bits = image->header.cluster_bits - 8, offset_bits = 62 - count_bits;
	uint64_t start = entry % (1ULL << offset_bits);
	size_t sectors = (entry >> offset_bits) % (1U << count_bits) + 1;
	size_t length = sectors * SECTOR_SIZE - start % SECTOR_SIZE;
	CORE_AUTO_FREE uint8_t *packed = malloc(length);

	slot->entry = 0;
	slot->bytes = slot->bytes ?: malloc(size);

	int rc = packed && slot->bytes ? qcow2_file_read(image, packed, length, start) : -ENOMEM;

	/* Zeroes in place of what a download lacks could decompress to something. */
	if (rc == 0) {
		length = CORE_MIN(length, image->opened.st_size - start);
		rc = image->header.compression == QCOW2_ZSTD
			     ? unpack_zstd(slot->bytes, size, packed, length)
			     : unpack_deflate(slot->bytes, size, packed, length);
	}
	if (rc == -EBADMSG)
		return qcow2_fail_damaged(image, "the cluster at byte %" PRIu64 " does not unpack",
					  start);
	if (rc == -ENOMEM)
		return core_fail(rc, "%s: out of memory", image->path);
	slot->entry = rc == 0 ? entry : 0;
	return rc;
}

int qcow2_cache_read(const struct qcow2_image *image, uint64_t entry, void *buffer, size_t length,
		     uint64_t offset)
{
	unsigned bits = image->header.cluster_bits;
	struct slot *slot = &image->cache->slots[(offset >> bits) % image->cache->count];
	CORE_LOCK_SCOPE(&slot->lock);
	int rc = slot->entry == entry ? 0 : fill(image, slot, entry);

	if (rc == 0)
		memcpy(buffer, slot->bytes + (offset & ((1U << bits) - 1)), length);
	return rc;
}
