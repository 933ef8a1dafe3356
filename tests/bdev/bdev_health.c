/* Checks of storage, and the end of a write that waits for room. */
#include <errno.h>
#include <stdlib.h>

#include "bdev/module.h"
#include "bdev/modules/file/file.h"
#include "tests/bdev/bdev_support.h"
#include "tests/bdev/image.h"

struct storage {
	struct bdev_monitor monitor;
	_Atomic bool hangs;
	_Atomic uint64_t free;
};

static void check(void *device)
{
	struct storage *storage = device;

	while (storage->hangs)
		usleep(1000);
	bdev_space_set(&storage->monitor, &(struct bdev_space){ .free = storage->free });
}

static void destroy(void *device)
{
}

static void add(const char *name, struct storage *storage)
{
	static const struct bdev_module module = { "test", .check = check, .destroy = destroy };

	CU_ASSERT_FATAL(bdev_register(&(struct bdev_definition){
				.module = &module,
				.device = storage,
				.monitor = &storage->monitor,
				.info = { .name = name, .size = 512, .block_size = 512 },
			}) == 0);
}

static struct bdev_health health_of(const char *name)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(name);
	struct bdev_health health;

	bdev_get_health(bdev, &health);
	return health;
}

UNIT_TEST(test_a_check_that_hangs_is_reported_and_delays_no_other)
{
	static struct storage before, hung = { .hangs = true }, after;

	add("before", &before);
	add("hung", &hung);
	add("after", &after);
	UNIT_AWAIT((bdev_check_health(), health_of("hung").troubles == 1 << BDEV_TROUBLE_SILENT));
	before.free = after.free = 7;
	bdev_check_health();
	CU_ASSERT(health_of("before").space.free == 7 && health_of("after").space.free == 7);
	CU_ASSERT(!health_of("before").troubles && !health_of("after").troubles);
	hung.hangs = false;
	UNIT_AWAIT(!health_of("hung").troubles);
	bdev_delete_all();
}

UNIT_TEST(test_the_gravest_trouble_is_told)
{
	static struct storage storage;

	add("disk", &storage);
	bdev_trouble_set(&storage.monitor, BDEV_TROUBLE_DELETED, "copy it", "%s is gone", "a");
	bdev_trouble_set(&storage.monitor, BDEV_TROUBLE_FULL, "make room", "no room");
	CU_ASSERT_STRING_EQUAL(health_of("disk").cause, "a is gone");
	bdev_trouble_clear(&storage.monitor, BDEV_TROUBLE_DELETED);
	CU_ASSERT_STRING_EQUAL(health_of("disk").remedy, "make room");
	bdev_delete_all();
}

static void stop_long_ago(void *user)
{
	((struct bdev_user *)user)->stop_ns = core_clock() - 10 * CORE_SEC;
}

UNIT_TEST(test_only_a_stopping_users_writes_stop_waiting_for_room)
{
	CORE_AUTO_CLOSE int root = mount_nowhere("tmpfs", "size", "1m");

	if (root < 0)
		return;

	struct image image = image_create(image_of(root).path);
	struct image filler = image_create(image_of(root).path);
	CORE_AUTO_FREE void *data = aligned_alloc(4096, CORE_MIB);
	struct iovec iov = { data, 4096 };
	struct bdev_user users[2] = { 0 };
	struct unit_request requests[2];
	struct unit_disk disk;

	unit_random_fill(data, CORE_MIB);
	CU_ASSERT_FATAL(
		bdev_aio_create(&(struct bdev_file_options){ "disk", .path = image.path }) == 0);
	CU_ASSERT_FATAL(write(filler.fd, data, CORE_MIB) > 0);
	unit_disk_open(&disk, "disk", 0);
	for (int i = 0; i < 2; i++) {
		requests[i] = (struct unit_request){ .io = { .op = BDEV_OP_WRITE,
							     .iov = &iov,
							     .iov_count = 1,
							     .offset = i * CORE_MIB,
							     .length = iov.iov_len,
							     .user = &users[i] } };
		unit_disk_start(&disk, &requests[i]);
	}
	core_reactor_call(disk.reactor, stop_long_ago, &users[0]);
	CU_ASSERT_EQUAL(unit_disk_finish(&requests[0]), -ENOSPC);
	CU_ASSERT(!requests[1].done);
	close(filler.fd);
	CU_ASSERT_EQUAL(unit_disk_finish(&requests[1]), 0);
	unit_disk_close(&disk);
	bdev_delete_all();
	close(image.fd);
}
