/* Holes, as the modules report them. Requests go through bdev/blocking.h. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/blocking.h"
#include "bdev/modules/file/file.h"
#include "bdev/modules/memory/memory.h"
#include "bdev/modules/split/split.h"
#include "bdev/snapshot.h"
#include "tests/bdev/image.h"

static struct image serve_image(void)
{
	struct image image = image_create(ON_DISK);
	struct bdev_file_options options = { .name = "disk", .path = image.path };

	CU_ASSERT_FATAL(bdev_aio_create(&options) == 0);
	return image;
}

/* Checks that whatever is said to be zero is, and returns how much that is. */
static uint64_t count_zeroes(struct bdev *bdev, uint64_t size)
{
	CORE_CLEANUP(bdev_blocking_close_at) struct bdev_blocking *blocking = NULL;
	CORE_AUTO_FREE char *bytes = malloc(size), *zeroes = calloc(1, size);
	struct bdev_extent extent;
	uint64_t count = 0;

	CU_ASSERT_FATAL(bdev_blocking_open(bdev, &blocking) == 0);
	for (uint64_t at = 0; at < size; at += extent.length) {
		CU_ASSERT_FATAL(bdev_get_extent(bdev, NULL, at, size - at, &extent) == 0);
		CU_ASSERT_FATAL(extent.length > 0 && extent.length <= size - at);
		if (!extent.zero)
			continue;
		CU_ASSERT(bdev_blocking_read(blocking, at, extent.length, bytes) == 0);
		CU_ASSERT(memcmp(bytes, zeroes, extent.length) == 0);
		count += extent.length;
	}
	return count;
}

static void check_holes(const char *name, uint64_t size)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(name);
	CORE_CLEANUP(bdev_blocking_close_at) struct bdev_blocking *blocking = NULL;
	char sector[BDEV_SECTOR_SIZE];

	memset(sector, 'x', sizeof sector);
	CU_ASSERT_FATAL(bdev_blocking_open(bdev, &blocking) == 0);
	CU_ASSERT(count_zeroes(bdev, size) == size);
	for (int i = 0; i < 20; i++) {
		uint64_t at = unit_random(size / sizeof sector) * sizeof sector;

		CU_ASSERT(bdev_blocking_write(blocking, at, sizeof sector, sector) == 0);
		CU_ASSERT(count_zeroes(bdev, size) < size);
	}
	CU_ASSERT(bdev_blocking_do(blocking, BDEV_OP_DISCARD, 0, size, NULL, 0) == 0);
	CU_ASSERT(count_zeroes(bdev, size) == size);
}

UNIT_TEST(test_holes_of_files_ram_and_parts_read_as_zeroes)
{
	struct bdev_memory_options ram = {
		.name = "ram", .num_blocks = IMAGE_SIZE / 512, .block_size = 512, .numa_node = -1
	};
	struct image image = serve_image();
	uint64_t part_size = 0;

	check_holes("disk", IMAGE_SIZE);
	CU_ASSERT_FATAL(bdev_malloc_create(&ram) == 0);
	check_holes("ram", IMAGE_SIZE);
	CU_ASSERT_FATAL(bdev_split_create("disk", 2, &part_size) == 0);
	check_holes("diskp1", part_size);
	bdev_delete_all();
	close(image.fd);
}

UNIT_TEST(test_what_was_cut_off_an_image_is_no_hole)
{
	struct image image = serve_image();
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find("disk");

	CU_ASSERT_FATAL(ftruncate(image.fd, IMAGE_SIZE / 4) == 0);
	CU_ASSERT(count_zeroes(bdev, IMAGE_SIZE) == IMAGE_SIZE / 4);
	bdev_delete_all();
	close(image.fd);
}

UNIT_TEST(test_a_file_has_no_snapshots_to_compare_with)
{
	struct image image = serve_image();
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find("disk");
	struct bdev_extent extent;

	CU_ASSERT(bdev_get_extent(bdev, "monday", 0, IMAGE_SIZE, &extent) == -ENOTSUP);
	CU_ASSERT(bdev_snapshot_create(&bdev, 1, "monday") == -ENOTSUP);
	CU_ASSERT(bdev_get_extent(bdev, NULL, 512, IMAGE_SIZE, &extent) == -ERANGE);
	bdev_delete_all();
	CU_ASSERT(bdev_get_extent(bdev, NULL, 0, IMAGE_SIZE, &extent) == -ENODEV);
	close(image.fd);
}
