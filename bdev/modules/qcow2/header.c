/* Checks a qcow2 header, as docs/interop/qcow2 of QEMU lays it out. The limits are QEMU's. */
#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/qcow2/image.h"

#define CLUSTER_BITS_MIN 9
#define CLUSTER_BITS_MAX 21
#define SUBCLUSTERED_BITS_MIN 14
#define L1_COUNT_MAX (32 * CORE_MIB / sizeof(uint64_t))
#define EXTENSION_BACKING_FORMAT 0xe2792aca

enum incompatible_feature {
	FEATURE_DIRTY = 1 << 0, /* of the reference counts, which a reader never uses */
	FEATURE_CORRUPT = 1 << 1,
	FEATURE_DATA_FILE = 1 << 2,
	FEATURE_COMPRESSION = 1 << 3,
	FEATURE_EXTENDED_L2 = 1 << 4,
	FEATURES_KNOWN = (1 << 5) - 1,
};

/* Big-endian. */
struct stored_header {
	char magic[4];
	uint32_t version;
	uint64_t backing_file_offset;
	uint32_t backing_file_size;
	uint32_t cluster_bits;
	uint64_t size;
	uint32_t crypt_method;
	uint32_t l1_size;
	uint64_t l1_table_offset;
	uint8_t refcounts_and_snapshots[24];
	/* Version 3 */
	uint64_t incompatible_features;
	uint64_t compatible_features;
	uint64_t autoclear_features;
	uint32_t refcount_order;
	uint32_t header_length;
	/* If `header_length` reaches it */
	uint8_t compression_type;
};

#define V2_LENGTH offsetof(struct stored_header, incompatible_features)
#define V3_LENGTH offsetof(struct stored_header, compression_type)

#define refuse(image, format, ...)                                                                 \
	core_fail(-ENOTSUP,                                                                        \
		  "%s has " format ", which Ferrule does not read; use qemu-img convert -O qcow2", \
		  (image)->path, ##__VA_ARGS__)

static int read_features(struct qcow2_image *image, const struct stored_header *stored,
			 uint32_t length)
{
	uint64_t features = image->header.version == 2 ? 0 : be64toh(stored->incompatible_features);
	unsigned compression = length > V3_LENGTH ? stored->compression_type : QCOW2_DEFLATE;

	if (stored->crypt_method)
		return refuse(image, "encryption");
	if (features & FEATURE_CORRUPT)
		return qcow2_fail_damaged(image, "QEMU has marked it as corrupt");
	if (features & FEATURE_DATA_FILE)
		return refuse(image, "an external data file");
	if (features & ~(uint64_t)FEATURES_KNOWN)
		return refuse(image, "the incompatible feature %d",
			      __builtin_ctzll(features & ~(uint64_t)FEATURES_KNOWN));
	if (compression > QCOW2_ZSTD)
		return refuse(image, "the compression type %u", compression);
	if (!(features & FEATURE_COMPRESSION) != (compression == QCOW2_DEFLATE))
		return qcow2_fail_damaged(image, "its compression type and features disagree");
	image->header.compression = compression;
	image->header.has_subclusters = features & FEATURE_EXTENDED_L2;
	return 0;
}

static int read_geometry(struct qcow2_image *image, const struct stored_header *stored)
{
	struct qcow2_header *header = &image->header;
	unsigned bits = header->cluster_bits = be32toh(stored->cluster_bits);
	uint64_t file_size = image->opened.st_size;

	if (bits < (header->has_subclusters ? SUBCLUSTERED_BITS_MIN : CLUSTER_BITS_MIN) ||
	    bits > CLUSTER_BITS_MAX)
		return refuse(image, "clusters of 2^%u bytes", bits);
	header->l2_bits = bits - (header->has_subclusters ? 4 : 3);
	header->size = be64toh(stored->size);
	header->l1_offset = be64toh(stored->l1_table_offset);
	if (!header->size || (header->size - 1) >> (bits + header->l2_bits) >= L1_COUNT_MAX)
		return refuse(image, "a size of %" PRIu64 " bytes", header->size);
	header->l1_count = ((header->size - 1) >> (bits + header->l2_bits)) + 1;
	if (be32toh(stored->l1_size) < header->l1_count)
		return qcow2_fail_damaged(image, "its L1 table is too short for its size");
	if (!header->l1_offset || header->l1_offset % (1U << bits) ||
	    header->l1_offset > file_size ||
	    header->l1_count * sizeof(uint64_t) > file_size - header->l1_offset)
		return qcow2_fail_damaged(image, "its L1 table is misplaced or cut off");
	return 0;
}

static uint32_t load_be32(const char *bytes)
{
	uint32_t value;

	memcpy(&value, bytes, sizeof(value));
	return be32toh(value);
}

/* The extensions lie between the header and the name, which ends within the first cluster. */
static int read_backing(struct qcow2_image *image, const struct stored_header *stored, uint64_t at)
{
	struct qcow2_header *header = &image->header;
	uint64_t end = be64toh(stored->backing_file_offset), cluster = 1U << header->cluster_bits;
	uint32_t name_length = be32toh(stored->backing_file_size);

	if (!end || !name_length)
		return 0;
	if (name_length > QCOW2_BACKING_NAME_MAX || end > cluster || name_length > cluster - end)
		return qcow2_fail_damaged(image, "its backing file's name is misplaced");

	CORE_AUTO_FREE char *bytes = malloc(end + name_length);
	int rc = bytes ? qcow2_file_read(image, bytes, end + name_length, 0)
		       : core_fail(-ENOMEM, "%s: out of memory", image->path);

	if (rc < 0)
		return rc;
	if (memchr(bytes + end, 0, name_length))
		return qcow2_fail_damaged(image, "its backing file's name is not text");
	memcpy(header->backing_name, bytes + end, name_length);
	while (at + 8 <= end && load_be32(bytes + at)) {
		uint32_t type = load_be32(bytes + at), length = load_be32(bytes + at + 4);

		at += 8;
		if (length > end - at)
			return qcow2_fail_damaged(image, "an extension of its header is too long");
		if (type == EXTENSION_BACKING_FORMAT)
			memcpy(header->backing_format, bytes + at,
			       CORE_MIN(length, sizeof(header->backing_format) - 1));
		at += core_align_up(length, 8);
	}
	return 0;
}

int qcow2_header_read(struct qcow2_image *image)
{
	struct stored_header stored = { 0 };
	int rc = image->opened.st_size ? qcow2_file_read(image, &stored, sizeof(stored), 0) : 0;

	if (rc < 0)
		return rc;
	if (memcmp(stored.magic, "QFI\xfb", sizeof(stored.magic)) != 0)
		return core_fail(-EINVAL,
				 "%s is not a qcow2 image; if it is a raw one, give its path alone",
				 image->path);

	unsigned version = image->header.version = be32toh(stored.version);
	uint32_t length = version == 2 ? V2_LENGTH : be32toh(stored.header_length);

	if (version != 2 && version != 3)
		return refuse(image, "version %u of the format", version);
	if (version == 3 && length < V3_LENGTH)
		return qcow2_fail_damaged(image, "its header is too short");
	return read_features(image, &stored, length) ?: read_geometry(image, &stored)
		       ?: read_backing(image, &stored, length);
}
