/* The error and delay layers. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/fault/fault.h"
#include "bdev/modules/memory/memory.h"
#include "tests/bdev/bdev_support.h"

#define HOUR (3600 * CORE_SEC)

/* Opens `name` in the stack delay -> error -> ram. */
static void stack_open(struct unit_disk *disk, const char *name, uint64_t delay_ns)
{
	struct bdev_memory_options ram = {
		.name = "ram", .num_blocks = 4096, .block_size = 512, .numa_node = -1
	};
	struct bdev_delay_latencies latencies = { delay_ns, delay_ns, delay_ns, delay_ns };

	CU_ASSERT_FATAL(bdev_malloc_create(&ram) == 0);
	CU_ASSERT_FATAL(bdev_error_create("error", "ram", ram.uuid) == 0);
	CU_ASSERT_FATAL(bdev_delay_create("delay", "error", ram.uuid, &latencies) == 0);
	unit_disk_open(disk, name, 0);
}

static void stack_close(struct unit_disk *disk)
{
	unit_disk_close(disk);
	bdev_delete_all();
}

static void inject(enum bdev_fault_kind kind, enum bdev_op op, uint32_t count)
{
	struct bdev_fault fault = { .kind = kind,
				    .ops = 1U << op,
				    .count = count,
				    .corrupt_offset = 700,
				    .corrupt_value = 5 };

	CU_ASSERT_FATAL(bdev_error_inject("error", &fault) == 0);
}

UNIT_TEST(test_stacked_layers_match_a_model)
{
	struct unit_disk disk;

	stack_open(&disk, "delay", 50 * CORE_USEC);
	free(unit_disk_compare(&disk, 20));
	stack_close(&disk);
}

UNIT_TEST(test_faults_are_counted_and_spare_the_writers_buffer)
{
	uint8_t data[1024] = { 0 }, zeroes[1024] = { 0 };
	struct unit_disk disk;

	stack_open(&disk, "error", 0);
	inject(BDEV_FAULT_FAIL, BDEV_OP_READ, 1);
	inject(BDEV_FAULT_CORRUPT, BDEV_OP_WRITE, 1);
	CU_ASSERT(unit_disk_do(&disk, BDEV_OP_WRITE, 512, 1024, data, 0) == 0);
	CU_ASSERT(memcmp(data, zeroes, 1024) == 0);
	CU_ASSERT(unit_disk_do(&disk, BDEV_OP_READ, 512, 1024, data, 0) == -EIO);
	CU_ASSERT(unit_disk_do(&disk, BDEV_OP_READ, 512, 1024, data, 0) == 0 && data[700] == 5);
	inject(BDEV_FAULT_CORRUPT, BDEV_OP_READ, 1);
	CU_ASSERT(unit_disk_do(&disk, BDEV_OP_READ, 512, 1024, data, 0) == 0);
	CU_ASSERT(memcmp(data, zeroes, 1024) == 0);
	stack_close(&disk);
}

UNIT_TEST(test_clearing_releases_more_stalled_requests_than_the_pool_holds)
{
	static struct unit_request flushes[600];
	struct unit_disk disk;

	stack_open(&disk, "error", 0);
	inject(BDEV_FAULT_STALL, BDEV_OP_FLUSH, 600);
	for (int i = 0; i < 600; i++) {
		flushes[i] = (struct unit_request){ .io.op = BDEV_OP_FLUSH };
		unit_disk_start(&disk, &flushes[i]);
	}
	CU_ASSERT(unit_disk_do(&disk, BDEV_OP_DISCARD, 0, 512, NULL, 0) == 0);
	CU_ASSERT(!flushes[0].done);
	CU_ASSERT(bdev_error_clear("error") == 0);
	for (int i = 0; i < 600; i++)
		CU_ASSERT(unit_disk_finish(&flushes[i]) == 0);
	stack_close(&disk);
}

UNIT_TEST(test_a_delay_is_never_shorter_than_asked)
{
	struct unit_disk disk;
	char data[512];

	stack_open(&disk, "delay", 20 * CORE_MSEC);

	uint64_t start = core_clock();

	CU_ASSERT(unit_disk_do(&disk, BDEV_OP_READ, 0, 512, data, 0) == 0);
	CU_ASSERT(core_clock() - start >= 20 * CORE_MSEC);
	stack_close(&disk);
}

UNIT_TEST(test_shutdown_releases_what_any_layer_holds)
{
	char data[512];
	struct iovec iov = { data, sizeof(data) };
	struct unit_request delayed = { .io = { .iov = &iov, .iov_count = 1, .length = 512 } };
	struct unit_request stalled = { .io.op = BDEV_OP_FLUSH };
	struct unit_disk disk;

	stack_open(&disk, "delay", HOUR);
	inject(BDEV_FAULT_STALL, BDEV_OP_FLUSH, 1);
	unit_disk_start(&disk, &delayed);
	unit_disk_start(&disk, &stalled);
	CU_ASSERT(unit_disk_do(&disk, BDEV_OP_DISCARD, 512, 512, NULL, 0) == 0);
	CU_ASSERT(!delayed.done && !stalled.done);
	bdev_delete_all();
	CU_ASSERT(unit_disk_finish(&delayed) == 0 && unit_disk_finish(&stalled) == 0);
	stack_close(&disk);
}
