/* The qcow2 reader, on small images that are made whole and then damaged by the input. */
#include <assert.h>
#include <endian.h>
#include <isa-l/igzip_lib.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <zstd.h>

#include "bdev/modules/qcow2/image.h"
#include "tests/fuzz/fuzz.h"

enum variant { ZSTD = 1 << 0, SUBCLUSTERS = 1 << 1, VERSION_2 = 1 << 2 };
/* The file's clusters. */
enum part { HEADER, L1, L2, PACKED, STORED, PART_COUNT };

#define CLUSTER_MAX (16 * CORE_KIB)
#define DISK_CLUSTERS 4 /* stored, compressed, zero and unallocated */

static uint8_t file[PART_COUNT * CLUSTER_MAX];

static void put(size_t offset, uint64_t value, size_t size)
{
	value = htobe64(value);
	memcpy(file + offset, (char *)&value + sizeof(value) - size, size);
}

static void pack(unsigned variant, size_t cluster)
{
	static struct isal_zstream stream;

	if (variant & ZSTD) {
		ZSTD_compress(file + PACKED * cluster, cluster, file + STORED * cluster, cluster,
			      1);
		return;
	}
	isal_deflate_stateless_init(&stream);
	stream.next_in = file + STORED * cluster;
	stream.next_out = file + PACKED * cluster;
	stream.avail_in = stream.avail_out = cluster;
	stream.end_of_stream = true;
	isal_deflate_stateless(&stream);
}

/* Returns the size of a cluster. */
static size_t make_image(unsigned variant)
{
	unsigned bits = variant & SUBCLUSTERS ? 14 : 9;
	size_t cluster = 1U << bits, entry = variant & SUBCLUSTERS ? 16 : 8;

	memset(file, 0, PART_COUNT * cluster);
	put(0, 0x514649fb, 4);
	put(4, variant & VERSION_2 ? 2 : 3, 4);
	put(20, bits, 4);
	put(24, DISK_CLUSTERS * cluster, 8);
	put(36, 1, 4);
	put(40, L1 * cluster, 8);
	put(72, (variant & ZSTD ? 8 : 0) | (variant & SUBCLUSTERS ? 16 : 0), 8);
	put(100, 112, 4);
	put(104, variant & ZSTD, 1);
	put(L1 * cluster, L2 * cluster, 8);
	put(L2 * cluster, STORED * cluster, 8);
	put(L2 * cluster + entry, 1ULL << 62 | 1ULL << (70 - bits) | PACKED * cluster, 8);
	if (variant & SUBCLUSTERS) {
		put(L2 * cluster + 8, UINT32_MAX, 8);
		put(L2 * cluster + 2 * entry + 8, UINT16_MAX, 4);
	} else {
		put(L2 * cluster + 2 * entry, !(variant & VERSION_2), 8);
	}
	for (size_t i = 0; i < cluster; i += 3)
		file[STORED * cluster + i] = i % 23;
	pack(variant, cluster);
	return cluster;
}

/* Returns whether it could be read. What is said to be zeroes must read so. */
static bool read_extent(const struct qcow2_image *image, uint64_t offset, uint64_t *length)
{
	uint64_t asked = *length;
	bool is_zero;

	if (qcow2_image_get_extent(image, offset, length, &is_zero) < 0)
		return false;
	assert(*length > 0 && *length <= asked);

	CORE_AUTO_FREE uint8_t *bytes = malloc(*length);
	int rc = qcow2_image_read(image, bytes, *length, offset);

	assert(!is_zero || (rc == 0 && !bytes[0] && !memcmp(bytes, bytes + 1, *length - 1)));
	return rc == 0;
}

/* A byte for the variant, and then changes of three bytes each: part, offset and value. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	unsigned variant = size ? data[0] % (VERSION_2 + 1) : 0;
	size_t cluster = make_image(variant), file_size = PART_COUNT * cluster;
	CORE_AUTO_CLOSE int fd = memfd_create("image", 0);
	struct qcow2_image *image = NULL;
	char path[32];

	for (size_t i = 1; i + 3 <= size; i += 3)
		if (data[i] == UINT8_MAX)
			file_size = (data[i + 1] << 8 | data[i + 2]) % (PART_COUNT * cluster);
		else
			file[data[i] % STORED * cluster + data[i + 1]] = data[i + 2];
	if (write(fd, file, file_size) < 0)
		abort();
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);

	/* Backing files are not followed, since the input would choose them. */
	bool is_good = qcow2_image_open(path, 0, &image) == 0;

	for (uint64_t offset = 0, length; image && offset < DISK_CLUSTERS * cluster;
	     offset += length) {
		length = cluster + cluster / 2;
		is_good &= read_extent(image, offset, &length);
	}
	if (image)
		read_extent(image, image->header.size - 1, &(uint64_t){ cluster });
	assert(is_good || size > 3);
	qcow2_image_close(image);
	return 0;
}
