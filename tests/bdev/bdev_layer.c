/* The block layer, over the memory modules and over a device that is as fussy as a test asks. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/module.h"
#include "bdev/modules/memory/memory.h"
#include "tests/bdev/bdev_support.h"

#define DISK_SIZE (8 * CORE_MIB)

static struct fussy {
	struct bdev_limits limits;
	uint32_t block_size;
	bool cannot_zero;
	int mapped;
	unsigned violations, flushes, unflushed;
	const void *last_buffer;
	uint8_t bytes[DISK_SIZE];
} fussy;

static bool within(uint64_t value, uint64_t limit)
{
	return !limit || value <= limit;
}

static bool transfer_is_legal(const struct bdev_io *io)
{
	const struct bdev_limits *limits = &fussy.limits;
	uint64_t total = 0;

	for (unsigned i = 0; i < io->iov_count; i++) {
		uintptr_t start = (uintptr_t)io->iov[i].iov_base, end = start + io->iov[i].iov_len;
		uintptr_t seams = (i > 0 ? start : 0) | (i + 1 < io->iov_count ? end : 0);

		if (start == end || (start | end) % (limits->alignment ?: 1) ||
		    seams % (limits->gap_size ?: 1))
			return false;
		total += end - start;
	}
	return total == io->length && !(io->flags & BDEV_IO_COPY) &&
	       within(io->length, limits->max_transfer) &&
	       within(io->iov_count, limits->max_segments) &&
	       within(io->offset % (limits->boundary ?: 1) + io->length, limits->boundary);
}

static void fussy_submit(void *channel, struct bdev_io *io)
{
	uint8_t *bytes = fussy.bytes + io->offset;
	bool legal = (io->offset | io->length) % fussy.block_size == 0;

	if (io->op == BDEV_OP_FLUSH) {
		fussy.flushes++;
		fussy.unflushed = 0;
	} else if (io->op > BDEV_OP_WRITE) {
		if (fussy.cannot_zero) {
			bdev_io_complete(io, -EOPNOTSUPP);
			return;
		}
		legal &= within(io->length, io->op == BDEV_OP_DISCARD ? fussy.limits.max_discard
								      : fussy.limits.max_zeroes);
		memset(bytes, 0, io->length);
	} else {
		legal &= transfer_is_legal(io);
		fussy.last_buffer = io->iov[0].iov_base;
		for (unsigned i = 0; i < io->iov_count; bytes += io->iov[i++].iov_len)
			memcpy(io->op == BDEV_OP_READ ? io->iov[i].iov_base : bytes,
			       io->op == BDEV_OP_READ ? bytes : io->iov[i].iov_base,
			       io->iov[i].iov_len);
	}
	fussy.unflushed += io->op != BDEV_OP_READ && io->op != BDEV_OP_FLUSH;
	fussy.violations += !legal;
	bdev_io_complete(io, 0);
}

static int fussy_map(void *device, struct core_dma_region *region)
{
	fussy.mapped++;
	return 0;
}

static void fussy_unmap(void *device, struct core_dma_region *region)
{
	fussy.mapped--;
}

static void fussy_destroy(void *device)
{
	CU_ASSERT_EQUAL(fussy.mapped, 0);
	CU_ASSERT_EQUAL(fussy.violations, 0);
}

static void open_fussy(struct unit_disk *disk, uint32_t block_size, struct bdev_limits limits)
{
	static const struct bdev_module module = {
		.name = "fussy",
		.submit = fussy_submit,
		.map = fussy_map,
		.unmap = fussy_unmap,
		.destroy = fussy_destroy,
	};
	struct bdev_definition definition = {
		.module = &module,
		.info = { .name = "disk",
			  .size = DISK_SIZE,
			  .block_size = block_size,
			  .numa_node = -1 },
		.limits = limits,
	};

	memset(&fussy, 0, offsetof(struct fussy, bytes));
	memset(fussy.bytes, 0xee, DISK_SIZE);
	fussy.limits = limits;
	fussy.block_size = block_size;
	CU_ASSERT_EQUAL_FATAL(bdev_register(&definition), 0);
	unit_disk_open(disk, "disk", 0);
}

static const struct bdev_memory_options ram = {
	.name = "disk",
	.num_blocks = DISK_SIZE / 4096,
	.block_size = 4096,
	.numa_node = -1,
};

static void open_ram(struct unit_disk *disk)
{
	CU_ASSERT_EQUAL_FATAL(bdev_malloc_create(&ram), 0);
	unit_disk_open(disk, "disk", 0);
}

static void close_and_delete(struct unit_disk *disk)
{
	unit_disk_close(disk);
	CU_ASSERT_EQUAL(bdev_delete("disk", NULL), 0);
}

UNIT_TEST(test_ram_disk_matches_the_model)
{
	struct unit_disk disk;

	open_ram(&disk);
	free(unit_disk_compare(&disk, 100));
	close_and_delete(&disk);
}

UNIT_TEST(test_a_ram_disk_whose_long_writes_bypass_the_cache_matches_the_model)
{
	struct bdev_memory_options large = ram;
	struct unit_disk disk;

	large.num_blocks = 65 * CORE_MIB / large.block_size;
	CU_ASSERT_EQUAL_FATAL(bdev_malloc_create(&large), 0);
	unit_disk_open(&disk, "disk", 0);
	free(unit_disk_compare(&disk, 20));
	close_and_delete(&disk);
}

UNIT_TEST(test_any_request_is_reshaped_to_any_limits)
{
	for (int i = 0; i < 24; i++) {
		static const uint32_t alignments[] = { 0, 4, 512 };
		uint32_t block = unit_random(2) ? 512 : 4096;
		struct bdev_limits limits = {
			.max_transfer = unit_random(2) * block * (1 + unit_random(64)),
			.max_discard = unit_random(2) * block * (1 + unit_random(64)),
			.max_zeroes = unit_random(2) * block * (1 + unit_random(64)),
			.boundary = unit_random(2) * block * (1 + unit_random(64)),
			.max_segments = unit_random(2) * (1 + unit_random(16)),
			.alignment = alignments[unit_random(3)],
			.gap_size = unit_random(2) * 4096,
			.native_fua = unit_random(2),
		};
		struct unit_disk disk;

		open_fussy(&disk, block, limits);
		fussy.cannot_zero = i % 3 == 0;

		uint8_t *model = unit_disk_compare(&disk, 12);

		CU_ASSERT(memcmp(model, fussy.bytes, DISK_SIZE) == 0);
		free(model);
		close_and_delete(&disk);
	}
}

UNIT_TEST(test_buffers_that_the_device_takes_are_not_copied)
{
	static _Alignas(4096) uint8_t buffer[16384];
	struct iovec iov = { buffer, sizeof buffer };
	struct unit_request request = {
		.io = { .op = BDEV_OP_WRITE, .iov = &iov, .iov_count = 1, .length = sizeof buffer },
	};
	struct unit_disk disk;

	open_fussy(&disk, 512, (struct bdev_limits){ .alignment = 512, .max_transfer = 8192 });
	unit_disk_start(&disk, &request);
	CU_ASSERT_EQUAL(unit_disk_finish(&request), 0);
	CU_ASSERT_PTR_EQUAL(fussy.last_buffer, buffer + 8192);
	close_and_delete(&disk);
}

UNIT_TEST(test_fua_ends_with_one_flush_where_the_device_has_none)
{
	static uint8_t buffer[65536];
	struct unit_disk disk;

	open_fussy(&disk, 512, (struct bdev_limits){ .max_transfer = 4096 });
	fussy.cannot_zero = true;
	CU_ASSERT_EQUAL(unit_disk_do(&disk, BDEV_OP_WRITE, 0, sizeof buffer, buffer, BDEV_IO_FUA),
			0);
	CU_ASSERT(fussy.flushes == 1 && fussy.unflushed == 0);
	CU_ASSERT_EQUAL(unit_disk_do(&disk, BDEV_OP_WRITE_ZEROES, 0, 65536, NULL, BDEV_IO_FUA), 0);
	CU_ASSERT(fussy.flushes == 2 && fussy.unflushed == 0);
	close_and_delete(&disk);
}

UNIT_TEST(test_bad_ranges_fail_and_are_counted)
{
	static uint8_t buffer[8192];
	struct bdev_stats stats;
	struct unit_disk disk;

	open_ram(&disk);
	for (enum bdev_op op = 0; op < BDEV_OP_COUNT; op++) {
		void *data = op <= BDEV_OP_WRITE ? buffer : NULL;

		if (op == BDEV_OP_FLUSH)
			continue;
		CU_ASSERT_EQUAL(unit_disk_do(&disk, op, DISK_SIZE - 4096, 8192, data, 0), -ERANGE);
		CU_ASSERT_EQUAL(unit_disk_do(&disk, op, -4096ULL, 8192, data, 0), -ERANGE);
		CU_ASSERT_EQUAL(unit_disk_do(&disk, op, 256, 4096, data, 0), -EINVAL);
		CU_ASSERT_EQUAL(unit_disk_do(&disk, op, DISK_SIZE - 8192, 8192, data, 0), 0);
		bdev_get_stats(disk.bdev, &stats);
		CU_ASSERT(stats.ops[op].errors == 3 && stats.ops[op].count == 1);
		CU_ASSERT(stats.ops[op].bytes == 8192 && stats.in_flight == 0);
	}
	close_and_delete(&disk);
}

UNIT_TEST(test_statistics_outlive_channels_and_count_a_split_request_once)
{
	CORE_AUTO_FREE struct core_histogram *latencies =
		core_histogram_create(BDEV_HISTOGRAM_PRECISION);
	CORE_AUTO_FREE void *buffer = calloc(1, CORE_MIB);
	struct unit_disk disk, other;
	struct bdev_stats stats;

	open_ram(&disk);
	unit_disk_open(&other, "disk", 1);
	CU_ASSERT_EQUAL(unit_disk_do(&disk, BDEV_OP_WRITE, 0, CORE_MIB, buffer, 0), 0);
	CU_ASSERT_EQUAL(unit_disk_do(&other, BDEV_OP_WRITE, 0, 4096, buffer, 0), 0);
	unit_disk_close(&other);
	bdev_get_stats(disk.bdev, &stats);
	bdev_get_latencies(disk.bdev, BDEV_OP_WRITE, latencies);
	CU_ASSERT_EQUAL(stats.ops[BDEV_OP_WRITE].count, 2);
	CU_ASSERT_EQUAL(stats.ops[BDEV_OP_WRITE].bytes, CORE_MIB + 4096);
	CU_ASSERT(stats.ops[BDEV_OP_WRITE].max_latency_ns > 0);
	CU_ASSERT(core_histogram_percentile(latencies, 100) >=
		  stats.ops[BDEV_OP_WRITE].max_latency_ns);
	close_and_delete(&disk);
}

UNIT_TEST(test_a_deleted_bdev_fails_requests_and_frees_its_name)
{
	struct unit_disk disk;

	open_ram(&disk);
	CU_ASSERT_EQUAL(bdev_malloc_create(&ram), -EEXIST);
	CU_ASSERT_EQUAL(bdev_delete("disk", "null"), -ENODEV);
	CU_ASSERT_EQUAL(bdev_delete("disk", "malloc"), 0);
	CU_ASSERT_EQUAL(bdev_malloc_create(&ram), 0);
	CU_ASSERT_EQUAL(unit_disk_do(&disk, BDEV_OP_FLUSH, 0, 0, NULL, 0), -ENODEV);
	close_and_delete(&disk);
}

UNIT_TEST(test_an_open_channel_sees_a_resize)
{
	struct unit_disk disk;

	CU_ASSERT_EQUAL_FATAL(bdev_null_create(&ram), 0);
	unit_disk_open(&disk, "disk", 0);
	CU_ASSERT_EQUAL(unit_disk_do(&disk, BDEV_OP_DISCARD, DISK_SIZE, 4096, NULL, 0), -ERANGE);
	CU_ASSERT_EQUAL(bdev_null_resize("disk", DISK_SIZE / 2), -EINVAL);
	CU_ASSERT_EQUAL(bdev_null_resize("disk", DISK_SIZE * 2), 0);
	CU_ASSERT_EQUAL(unit_disk_do(&disk, BDEV_OP_DISCARD, DISK_SIZE, 4096, NULL, 0), 0);
	close_and_delete(&disk);
}
