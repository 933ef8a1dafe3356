/* What must hold whatever the host's page is. tools/test-arm64 runs it with 64 KiB too. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "bdev/modules/memory/memory.h"
#include "nvme/iommu.h"
#include "tests/bdev/bdev_support.h"

#define SIZE (256 * CORE_KIB)
#define STEP (4 * CORE_KIB)

UNIT_TEST(test_a_ram_disk_discards_no_more_than_it_is_asked_to)
{
	struct bdev_memory_options ram = { .name = "ram",
					   .block_size = 512,
					   .num_blocks = SIZE / 512 };
	CORE_AUTO_FREE char *model = malloc(SIZE);
	CORE_AUTO_FREE char *stored = malloc(SIZE);
	struct unit_disk disk;

	CU_ASSERT_FATAL(bdev_malloc_create(&ram) == 0);
	unit_disk_open(&disk, "ram", 0);
	for (int round = 0; round < 100; round++) {
		uint64_t offset = unit_random(8) * 4 * STEP, length = (1 + unit_random(32)) * STEP;

		memset(model, 0xff, SIZE);
		CU_ASSERT(unit_disk_do(&disk, BDEV_OP_WRITE, 0, SIZE, model, 0) == 0);
		CU_ASSERT(unit_disk_do(&disk, BDEV_OP_DISCARD, offset, length, NULL, 0) == 0);
		memset(model + offset, 0, length);
		CU_ASSERT(unit_disk_do(&disk, BDEV_OP_READ, 0, SIZE, stored, 0) == 0);
		CU_ASSERT(memcmp(stored, model, SIZE) == 0);
	}
	unit_disk_close(&disk);
	bdev_delete_all();
}

static void count_loss(void *losses)
{
	++*(int *)losses;
}

UNIT_TEST(test_shared_memory_may_start_inside_a_page)
{
	CORE_AUTO_CLOSE int fd = memfd_create("guest", 0);
	int losses = 0;

	CU_ASSERT_FATAL(ftruncate(fd, SIZE) == 0);
	for (uint64_t offset = 0; offset < SIZE; offset += STEP) {
		struct core_dma_region *region;
		uint64_t stored = 0;

		CU_ASSERT_FATAL(
			!core_dma_map_shared(fd, 0, offset, STEP, count_loss, &losses, &region));
		*(uint64_t *)region->addr = ~offset;
		CU_ASSERT(pread(fd, &stored, sizeof stored, (off_t)offset) > 0 &&
			  stored == ~offset);
		core_dma_put(region);
	}
	CU_ASSERT_EQUAL(losses, 0);
}

/* VFIO refuses any other. */
UNIT_TEST(test_io_addresses_start_a_page)
{
	struct nvme_iova_space space = { 0 };
	uint64_t page = core_page_size(), start = 0;

	CU_ASSERT(nvme_iova_give(&space, CORE_MIB + STEP, CORE_MIB) == 0);
	CU_ASSERT(nvme_iova_take(&space, page, CORE_GIB, &start) == 0);
	CU_ASSERT_EQUAL(start % page, 0);
	free(space.ranges);
}
