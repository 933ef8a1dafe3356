/* Finds a disk's bytes through the L1 and L2 tables. The kernel's page cache keeps the latter. */
#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <string.h>

#include "bdev/modules/qcow2/image.h"

#define ENTRY_OFFSET 0x00fffffffffffe00ULL
#define ENTRY_COPIED (1ULL << 63) /* only a writer cares */
#define ENTRY_COMPRESSED (1ULL << 62)
#define ENTRY_ZERO 1ULL
#define SUBCLUSTER_BITS 5
#define ENTRIES_AT_ONCE 128

enum run_kind { RUN_UNALLOCATED, RUN_ZERO, RUN_STORED, RUN_COMPRESSED };

/* Bytes of the disk that are read in one way. */
struct run {
	enum run_kind kind;
	uint64_t length;
	uint64_t place; /* the offset in the file, or of a compressed cluster the L2 entry */
};

static int fail_entry(const struct qcow2_image *image, int level, uint64_t offset)
{
	return qcow2_fail_damaged(image, "the L%d entry for byte %" PRIu64 " is not valid", level,
				  offset);
}

/* The run from `offset` to the end of its cluster or subcluster. */
static int decode(const struct qcow2_image *image, const uint64_t *stored, uint64_t offset,
		  struct run *run)
{
	const struct qcow2_header *header = &image->header;
	uint64_t entry = be64toh(stored[0]) & ~ENTRY_COPIED, start = entry & ENTRY_OFFSET;
	uint64_t cluster = 1ULL << header->cluster_bits, within = offset % cluster;
	uint64_t flags = header->version > 2 && !header->has_subclusters ? ENTRY_ZERO : 0;
	bool is_zero = entry & ENTRY_ZERO, is_stored = start;

	*run = (struct run){ RUN_COMPRESSED, cluster - within, entry };
	if (entry & ENTRY_COMPRESSED)
		return 0;
	if (entry & ~(ENTRY_OFFSET | flags) || start % cluster)
		return fail_entry(image, 2, offset);
	if (header->has_subclusters) {
		uint64_t bitmap = be64toh(stored[1]), part = cluster >> SUBCLUSTER_BITS;

		is_stored = bitmap >> (within / part) & 1;
		is_zero = bitmap >> (32 + within / part) & 1;
		run->length = part - within % part;
		if (is_stored && (is_zero || !start))
			return fail_entry(image, 2, offset);
	}
	run->kind = is_zero ? RUN_ZERO : is_stored ? RUN_STORED : RUN_UNALLOCATED;
	run->place = start + within;
	/* A download that broke off must not read as zeroes. */
	if (run->kind == RUN_STORED && run->place + CORE_MIN(run->length, header->size - offset) >
					       (uint64_t)image->opened.st_size)
		return qcow2_fail_damaged(image, "the data for byte %" PRIu64 " is cut off",
					  offset);
	return 0;
}

static bool continues(const struct run *run, const struct run *next)
{
	return next->kind == run->kind &&
	       (run->kind != RUN_STORED || next->place == run->place + run->length);
}

/* `length` ends within the part of the disk that the L2 table at `table` maps. */
static int search_table(const struct qcow2_image *image, uint64_t table, uint64_t offset,
			uint64_t length, struct run *run)
{
	unsigned bits = image->header.cluster_bits, words = 1 + image->header.has_subclusters;
	uint64_t entries[2 * ENTRIES_AT_ONCE], first = offset >> bits;
	uint64_t end = CORE_MIN(offset + length, (first + ENTRIES_AT_ONCE) << bits);
	size_t size = (((end - 1) >> bits) - first + 1) * words * sizeof(uint64_t);
	uint64_t at = table + first % (1ULL << image->header.l2_bits) * words * sizeof(uint64_t);
	struct run next;

	if (table % (1ULL << bits) || at + size > (uint64_t)image->opened.st_size)
		return fail_entry(image, 1, offset);

	int rc = qcow2_file_read(image, entries, size, at) ?: decode(image, entries, offset, run);

	if (rc < 0)
		return rc;
	while ((at = offset + run->length) < end &&
	       decode(image, &entries[((at >> bits) - first) * words], at, &next) == 0 &&
	       continues(run, &next))
		run->length += next.length;
	run->length = CORE_MIN(run->length, length);
	return 0;
}

/* The run at `offset`, of `length` at most. A compressed one may cover several clusters. */
static int find_run(const struct qcow2_image *image, uint64_t offset, uint64_t length,
		    struct run *run)
{
	const struct qcow2_header *header = &image->header;

	*run = (struct run){ RUN_ZERO, length, 0 };
	if (offset >= header->size)
		return 0;
	*run = (struct run){ RUN_STORED, CORE_MIN(length, header->size - offset), offset };
	if (image->is_raw)
		return 0;

	uint64_t span = 1ULL << (header->cluster_bits + header->l2_bits);
	uint64_t table = be64toh(image->l1[offset / span]) & ~ENTRY_COPIED;

	*run = (struct run){ RUN_UNALLOCATED, CORE_MIN(run->length, span - offset % span), 0 };
	if (table & ~ENTRY_OFFSET)
		return fail_entry(image, 1, offset);
	return table ? search_table(image, table, offset, run->length, run) : 0;
}

/* Likewise, in whichever file of the chain has it; `image` becomes that one. */
static int find_in_chain(const struct qcow2_image **image, uint64_t offset, uint64_t length,
			 struct run *run)
{
	int rc;

	while ((rc = find_run(*image, offset, length, run)) == 0 && run->kind == RUN_UNALLOCATED &&
	       (*image)->backing) {
		*image = (*image)->backing;
		length = run->length;
	}
	return rc;
}

int qcow2_image_read(const struct qcow2_image *top, void *buffer, size_t length, uint64_t offset)
{
	struct run run;

	for (size_t done = 0; done < length; done += run.length, offset += run.length) {
		const struct qcow2_image *image = top;
		char *to = (char *)buffer + done;
		int rc = find_in_chain(&image, offset, length - done, &run);

		if (rc < 0)
			return rc;
		if (run.kind == RUN_COMPRESSED) {
			uint64_t cluster = 1ULL << image->header.cluster_bits;

			run.length = CORE_MIN(run.length, cluster - offset % cluster);
			rc = qcow2_cache_read(image, run.place, to, run.length, offset);
		} else if (run.kind == RUN_STORED) {
			rc = qcow2_file_read(image, to, run.length, run.place);
		} else {
			memset(to, 0, run.length);
		}
		if (rc < 0)
			return rc;
	}
	return 0;
}

/* Narrows a run of a raw file to data or to a hole. */
static void find_hole(const struct qcow2_image *image, struct run *run)
{
	off_t at = (off_t)run->place, next = lseek(image->fd, at, SEEK_DATA);

	if (next > at || (next < 0 && errno == ENXIO))
		run->kind = RUN_ZERO;
	else
		next = lseek(image->fd, at, SEEK_HOLE);
	if (next > at)
		run->length = CORE_MIN(run->length, (uint64_t)(next - at));
}

int qcow2_image_get_extent(const struct qcow2_image *image, uint64_t offset, uint64_t *length,
			   bool *is_zero)
{
	struct run run;
	int rc = find_in_chain(&image, offset, *length, &run);

	if (rc < 0)
		return rc;
	if (image->is_raw && run.kind == RUN_STORED)
		find_hole(image, &run);
	*length = run.length;
	*is_zero = run.kind == RUN_ZERO || run.kind == RUN_UNALLOCATED;
	return 0;
}
