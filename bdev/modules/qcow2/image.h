/*
 * Reads a qcow2 image, and the files that back it. Nothing in an image is trusted. All calls block,
 * may run on several threads at once, and explain a failure in core_error().
 */
#pragma once

#include <sys/stat.h>
#include <uuid/uuid.h>

#include "core/core.h"

#define QCOW2_BACKING_NAME_MAX 1023

enum qcow2_compression { QCOW2_DEFLATE, QCOW2_ZSTD };

/* What a header says, once it has been checked. */
struct qcow2_header {
	uint64_t size;
	uint64_t l1_offset;
	uint32_t l1_count; /* of the entries that cover `size` */
	unsigned version;
	unsigned cluster_bits;
	unsigned l2_bits; /* an L2 table has two to this power of entries */
	bool has_subclusters;
	enum qcow2_compression compression;
	char backing_name[QCOW2_BACKING_NAME_MAX + 1];
	char backing_format[16];
};

struct qcow2_image {
	char *path;
	int fd;
	struct stat opened; /* as the file was then */
	bool is_raw;	    /* it has no tables, and of the header only `size` */
	struct qcow2_header header;
	uint64_t *l1; /* big-endian */
	struct qcow2_cache *cache;
	struct qcow2_image *backing;
};

/* ---- image.c ---- */

enum qcow2_open_flag {
	QCOW2_RAW = 1 << 0,
	QCOW2_FOLLOW_BACKING = 1 << 1,
};

int qcow2_image_open(const char *path, unsigned flags, struct qcow2_image **image);
/* Accepts NULL. */
void qcow2_image_close(struct qcow2_image *image);
/* Fails with -ESTALE if any of its files has been written since it was opened. */
int qcow2_image_check(const struct qcow2_image *image);
/* A digest of the sizes, times and L1 tables of its files. Pools keep it, so it never changes. */
void qcow2_image_identify(const struct qcow2_image *image, uuid_t digest);
/* Reads from the file itself. The last cluster or sector may be cut short, and ends in zeroes. */
int qcow2_file_read(const struct qcow2_image *image, void *buffer, size_t length, uint64_t offset);

#define qcow2_fail_damaged(image, format, ...)                                                  \
	core_fail(-EBADMSG, "%s is damaged: " format "; fetch it again, or see qemu-img check", \
		  (image)->path, ##__VA_ARGS__)

/* ---- header.c ---- */

/* Fills in `header`. */
int qcow2_header_read(struct qcow2_image *image);

/* ---- map.c ---- */

/* What lies past the disk's end reads as zeroes. */
int qcow2_image_read(const struct qcow2_image *image, void *buffer, size_t length, uint64_t offset);
/* Shortens `length` to a run that is all known to be zeroes, or all data. */
int qcow2_image_get_extent(const struct qcow2_image *image, uint64_t offset, uint64_t *length,
			   bool *is_zero);

/* ---- cache.c: compressed clusters, which are kept for the reads of their other parts ---- */

/* NULL when out of memory. */
struct qcow2_cache *qcow2_cache_create(unsigned cluster_bits);
/* Accepts NULL. */
void qcow2_cache_destroy(struct qcow2_cache *cache);
/* Reads from the one cluster at `offset` of the disk, whose L2 entry is `entry`. */
int qcow2_cache_read(const struct qcow2_image *image, uint64_t entry, void *buffer, size_t length,
		     uint64_t offset);
