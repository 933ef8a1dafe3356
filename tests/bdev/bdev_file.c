/* The aio and uring bdevs, on real files and loop devices. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bdev/modules/file/file.h"
#include "tests/bdev/bdev_support.h"
#include "tests/bdev/image.h"

#define SIZE IMAGE_SIZE

static int (*const engines[])(const struct bdev_file_options *) = { bdev_aio_create,
								    bdev_uring_create };

#define CREATE(engine, bdev_name, image, ...)        \
	engines[engine](&(struct bdev_file_options){ \
		.name = bdev_name, .path = (image).path, __VA_ARGS__ })

static void finish(struct unit_disk *disk, struct image *image)
{
	unit_disk_close(disk);
	bdev_delete_all();
	close(image->fd);
}

static void compare(int engine, struct image *image, uint32_t block_size)
{
	struct unit_disk disk;

	CU_ASSERT_FATAL(CREATE(engine, "disk", *image, .block_size = block_size) == 0);
	unit_disk_open(&disk, "disk", 0);

	CORE_AUTO_FREE uint8_t *model = unit_disk_compare(&disk, 10);
	CORE_AUTO_FREE uint8_t *stored = malloc(SIZE);

	CU_ASSERT(pread(image->fd, stored, SIZE, 0) == SIZE && memcmp(stored, model, SIZE) == 0);
	finish(&disk, image);
}

UNIT_TEST(test_files_match_a_model)
{
	for (int i = 0; i < 4; i++) {
		struct image image = image_create(i / 2 ? ON_DISK : IN_MEMORY);

		compare(i % 2, &image, 0);
	}
}

UNIT_TEST(test_block_devices_match_a_model_even_below_their_sector_size)
{
	for (int i = 0; i < 4; i++) {
		struct image backing = image_create(IN_MEMORY), loop;

		if (loop_create(&backing, 4096, &loop))
			compare(i % 2, &loop, i / 2 ? 512 : 0);
		close(backing.fd);
	}
}

static uint64_t space_used(const struct image *image)
{
	struct stat status;

	CU_ASSERT_FATAL(fstat(image->fd, &status) == 0);
	return status.st_blocks * 512ULL;
}

UNIT_TEST(test_discard_and_unmap_give_space_back)
{
	CORE_AUTO_FREE void *data = calloc(1, SIZE);

	for (int engine = 0; engine < 2; engine++) {
		struct image image = image_create(engine ? ON_DISK : IN_MEMORY);
		struct unit_disk disk;

		CU_ASSERT_FATAL(CREATE(engine, "disk", image) == 0);
		unit_disk_open(&disk, "disk", 0);
		CU_ASSERT(unit_disk_do(&disk, BDEV_OP_WRITE, 0, SIZE, data, 0) == 0);
		CU_ASSERT(unit_disk_do(&disk, BDEV_OP_WRITE_ZEROES, 0, SIZE, NULL, 0) == 0);
		CU_ASSERT(space_used(&image) >= SIZE);
		CU_ASSERT(unit_disk_do(&disk, BDEV_OP_DISCARD, 0, SIZE / 2, NULL, 0) == 0);
		CU_ASSERT(space_used(&image) < SIZE * 3 / 4);
		CU_ASSERT(!unit_disk_do(&disk, BDEV_OP_WRITE_ZEROES, 0, SIZE, NULL, BDEV_IO_UNMAP));
		CU_ASSERT(space_used(&image) < SIZE / 4);
		finish(&disk, &image);
	}
}

UNIT_TEST(test_a_short_read_fails_and_a_rescan_finds_the_size)
{
	for (int engine = 0; engine < 2; engine++) {
		struct image image = image_create(ON_DISK);
		struct unit_disk disk;
		char data[8192];

		CU_ASSERT_FATAL(CREATE(engine, "disk", image) == 0);
		unit_disk_open(&disk, "disk", 0);
		CU_ASSERT(ftruncate(image.fd, 4096) == 0);
		CU_ASSERT(unit_disk_do(&disk, BDEV_OP_READ, 0, sizeof(data), data, 0) == -EIO);
		CU_ASSERT(bdev_file_rescan("disk", disk.info.module) == 0);
		CU_ASSERT(ftruncate(image.fd, 2 * SIZE) == 0);
		CU_ASSERT(bdev_file_rescan("disk", disk.info.module) == 0);
		CU_ASSERT(unit_disk_do(&disk, BDEV_OP_READ, SIZE, sizeof(data), data, 0) == 0);
		finish(&disk, &image);
	}
}

UNIT_TEST(test_a_full_file_system_fails_only_the_write_that_needs_space)
{
	CORE_AUTO_CLOSE int root = mount_nowhere("tmpfs", "size", "1m");

	if (root < 0)
		return;

	CORE_AUTO_FREE void *data = calloc(1, SIZE);
	struct image image = image_create(image_of(root).path);
	struct unit_disk disk;

	CU_ASSERT_FATAL(CREATE(1, "disk", image) == 0);
	unit_disk_open(&disk, "disk", 0);
	CU_ASSERT(unit_disk_do(&disk, BDEV_OP_WRITE, 0, 4096, data, 0) == 0);
	CU_ASSERT(unit_disk_do(&disk, BDEV_OP_WRITE, 0, SIZE, data, 0) == -ENOSPC);
	CU_ASSERT(unit_disk_do(&disk, BDEV_OP_WRITE, 0, 4096, data, 0) == 0);
	CU_ASSERT(unit_disk_do(&disk, BDEV_OP_FLUSH, 0, 0, NULL, 0) == 0);
	finish(&disk, &image);
}

/* Replaces the C library's, to fail once as the kernel's does after a lost write. */
static _Atomic bool fail_next_sync;

int fdatasync(int fd)
{
	if (!fail_next_sync)
		return fsync(fd);
	fail_next_sync = false;
	usleep(20000); /* lets other flushes arrive meanwhile */
	errno = EIO;
	return -1;
}

UNIT_TEST(test_a_failed_flush_fails_concurrent_and_later_ones)
{
	struct image image = image_create(IN_MEMORY);
	struct unit_request flushes[8];
	struct unit_disk disk;

	CU_ASSERT_FATAL(CREATE(0, "disk", image) == 0);
	unit_disk_open(&disk, "disk", 0);
	CU_ASSERT(unit_disk_do(&disk, BDEV_OP_FLUSH, 0, 0, NULL, 0) == 0);
	fail_next_sync = true;
	for (int i = 0; i < 8; i++) {
		flushes[i] = (struct unit_request){ .io.op = BDEV_OP_FLUSH };
		unit_disk_start(&disk, &flushes[i]);
	}
	for (int i = 0; i < 8; i++)
		CU_ASSERT(unit_disk_finish(&flushes[i]) == -EIO);
	CU_ASSERT(unit_disk_do(&disk, BDEV_OP_FLUSH, 0, 0, NULL, 0) == -EIO);
	finish(&disk, &image);
}

UNIT_TEST(test_a_second_writer_needs_allow_shared)
{
	struct image image = image_create(IN_MEMORY);

	CU_ASSERT(CREATE(0, "source", image) == 0);
	CU_ASSERT(CREATE(1, "slip", image) == -EBUSY && strstr(core_error(), "allow_shared"));
	CU_ASSERT(CREATE(1, "reader", image, .read_only = true) == 0);
	CU_ASSERT(CREATE(1, "destination", image, .allow_shared = true) == 0);
	CU_ASSERT(bdev_delete("source", NULL) == 0);
	CU_ASSERT(CREATE(0, "slip", image) == -EBUSY);
	CU_ASSERT(bdev_delete("destination", NULL) == 0);
	CU_ASSERT(CREATE(0, "next", image) == 0);
	bdev_delete_all();
	close(image.fd);
}

static void set_lock(int fd, short type, off_t byte)
{
	struct flock lock = { .l_type = type, .l_start = byte, .l_len = 1 };

	CU_ASSERT(fcntl(fd, F_OFD_SETLK, &lock) == 0);
}

UNIT_TEST(test_an_image_that_qemu_writes_is_refused)
{
	struct image image = image_create(IN_MEMORY);

	set_lock(image.fd, F_RDLCK, 101);
	CU_ASSERT(CREATE(0, "disk", image) == -EBUSY && strstr(core_error(), "QEMU"));
	close(image.fd);
}

/* The documented layout, for process 2. */
#define DEAD_IO_BYTE ((1LL << 48) + (2 << 20) + 7)

static _Atomic bool dead_io_ended;

static void *end_dead_io(void *image)
{
	usleep(100000);
	dead_io_ended = true;
	set_lock(((struct image *)image)->fd, F_UNLCK, DEAD_IO_BYTE);
	return NULL;
}

UNIT_TEST(test_opening_waits_for_a_dead_server_but_not_a_live_one)
{
	struct image image = image_create(IN_MEMORY);
	pthread_t thread;

	CU_ASSERT(CREATE(0, "live", image) == 0);
	set_lock(image.fd, F_RDLCK, DEAD_IO_BYTE);
	CU_ASSERT_FATAL(core_thread_start(&thread, "dead", end_dead_io, &image) == 0);
	CU_ASSERT(CREATE(0, "restarted", image, .allow_shared = true) == 0);
	CU_ASSERT(dead_io_ended);
	pthread_join(thread, NULL);
	bdev_delete_all();
	close(image.fd);
}

UNIT_TEST(test_a_held_block_device_needs_allow_mounted)
{
	struct image backing = image_create(IN_MEMORY), loop;

	if (loop_create(&backing, 512, &loop)) {
		int holder = open(loop.path, O_RDONLY | O_EXCL); /* as a mount holds it */

		CU_ASSERT(CREATE(0, "a", loop) == -EBUSY && strstr(core_error(), "allow_mounted"));
		CU_ASSERT(CREATE(0, "a", loop, .allow_mounted = true) == 0);
		bdev_delete_all();
		close(holder);
		CU_ASSERT(CREATE(0, "source", loop) == 0);
		CU_ASSERT(open(loop.path, O_RDONLY | O_EXCL) < 0);
		CU_ASSERT(CREATE(0, "destination", loop, .allow_shared = true) == 0);
		bdev_delete_all();
		close(loop.fd);
	}
	close(backing.fd);
}
