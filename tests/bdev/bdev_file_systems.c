/* Direct I/O and geometry on real XFS, ext4 and btrfs, whatever statx() says of them. */
#include <fcntl.h>
#include <linux/fs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "bdev/modules/file/file.h"
#include "tests/bdev/bdev_support.h"
#include "tests/bdev/image.h"

#define DRIVE_SIZE (320 * CORE_MIB) /* mkfs.xfs takes no less than 300 */

static enum { AS_IT_IS, BEFORE_LINUX_6_1, ZFS_2_3_0, ZFS_2_3_2 } answers;

/*
 * Replaces the C library's. OpenZFS is played by a file on 4096-byte sectors, which likewise
 * refuses direct I/O off a page. Its answers are those of zpl_getattr_impl().
 */
int statx(int directory, const char *path, int flags, unsigned mask, struct statx *status)
{
	int rc = (int)syscall(SYS_statx, directory, path, flags, mask, status);

	if (answers != AS_IT_IS)
		status->stx_mask &= ~STATX_DIOALIGN;
	if (answers >= ZFS_2_3_0)
		status->stx_dev_major = 0;
	if (answers == ZFS_2_3_2) {
		status->stx_mask |= STATX_DIOALIGN;
		status->stx_dio_mem_align = 4096;
		status->stx_dio_offset_align = 128 * CORE_KIB;
	}
	return rc;
}

/* Returns the root of a new file system, or -1 if we may not make one. */
static int make_file_system(const char *type, unsigned sector)
{
	struct image backing = image_create(IN_MEMORY), loop = { .fd = -1 };
	char command[128];
	int root = -1;

	CU_ASSERT_FATAL(ftruncate(backing.fd, DRIVE_SIZE) == 0);
	if (loop_create(&backing, sector, &loop)) {
		CORE_AUTO_FREE char *drive = realpath(loop.path, NULL);

		snprintf(command, sizeof command, "PATH=$PATH:/sbin mkfs.%s -q %s >/dev/null", type,
			 drive);
		CU_ASSERT_FATAL(system(command) == 0); /* NOLINT(cert-env33-c) */
		root = mount_nowhere(type, "source", drive);
	}
	core_close(&loop.fd);
	close(backing.fd);
	return root;
}

static void drop_cache(const struct image *image)
{
	CU_ASSERT(fsync(image->fd) == 0 &&
		  posix_fadvise(image->fd, 0, 0, POSIX_FADV_DONTNEED) == 0);
}

static struct image filled_image(int root, size_t size)
{
	struct image image = image_create(image_of(root).path);
	CORE_AUTO_FREE void *data = malloc(size);

	unit_random_fill(data, size);
	CU_ASSERT_FATAL(write(image.fd, data, size) == (ssize_t)size);
	drop_cache(&image);
	return image;
}

/* As cp does. */
static struct image reflink(int root, const struct image *original)
{
	struct image copy = image_create(image_of(root).path);

	CU_ASSERT_FATAL(ioctl(copy.fd, FICLONE, original->fd) == 0);
	return copy;
}

static bool is_cached(const struct image *image)
{
	unsigned char pages[IMAGE_SIZE / 4096] = { 0 };
	void *bytes = mmap(NULL, IMAGE_SIZE, PROT_READ, MAP_SHARED, image->fd, 0);

	CU_ASSERT_FATAL(bytes != MAP_FAILED && mincore(bytes, IMAGE_SIZE, pages) == 0);
	munmap(bytes, IMAGE_SIZE);
	return memchr(pages, 1, sizeof pages) != NULL;
}

static void open_disk(struct unit_disk *disk, const struct image *image)
{
	static unsigned turn;
	struct bdev_file_options options = { .name = "disk", .path = image->path };

	CU_ASSERT_FATAL((turn++ % 2 ? bdev_aio_create : bdev_uring_create)(&options) == 0);
	unit_disk_open(disk, "disk", 0);
}

/* Runs random requests of 512-byte blocks, compares the file with the model, and closes both. */
static void check_data(struct unit_disk *disk, const struct image *image)
{
	size_t size = disk->info.size;
	CORE_AUTO_FREE uint8_t *model = unit_disk_compare(disk, 4);
	CORE_AUTO_FREE uint8_t *stored = malloc(size + 1);

	CU_ASSERT(pread(image->fd, stored, size + 1, 0) == (ssize_t)size);
	CU_ASSERT(memcmp(stored, model, size) == 0);
	unit_disk_close(disk);
	bdev_delete_all();
	close(image->fd);
}

static void check(struct image image, unsigned physical_block_size, bool direct)
{
	CORE_AUTO_FREE char *data = aligned_alloc(4096, 64 * CORE_KIB);
	struct unit_disk disk;

	open_disk(&disk, &image);
	drop_cache(&image); /* btrfs serves the 512-byte probe from the page cache */
	CU_ASSERT_EQUAL(disk.info.block_size, 512);
	CU_ASSERT_EQUAL(disk.info.physical_block_size, physical_block_size);
	CU_ASSERT(unit_disk_do(&disk, BDEV_OP_READ, 0, 64 * CORE_KIB, data, 0) == 0);
	CU_ASSERT(unit_disk_do(&disk, BDEV_OP_WRITE, CORE_MIB, 64 * CORE_KIB, data, 0) == 0);
	CU_ASSERT_EQUAL(is_cached(&image), !direct);
	CU_ASSERT(unit_disk_do(&disk, BDEV_OP_WRITE, 512, 512, data, 0) == 0);
	check_data(&disk, &image);
}

UNIT_TEST(test_a_reflink_changes_neither_direct_io_nor_the_geometry)
{
	static const char *const types[] = { "xfs", "btrfs" };

	for (size_t i = 0; i < CORE_ARRAY_SIZE(types); i++) {
		CORE_AUTO_CLOSE int root = make_file_system(types[i], 512);

		if (root < 0)
			continue;
		check(filled_image(root, IMAGE_SIZE), 512, true);
		for (size_t size = IMAGE_SIZE; size <= IMAGE_SIZE + 512; size += 512) {
			struct image original = filled_image(root, size);

			check(reflink(root, &original), 512, true);
			check(original, 512, true);
		}

		struct image served = filled_image(root, IMAGE_SIZE);
		struct unit_disk disk;

		open_disk(&disk, &served);
		CORE_AUTO_CLOSE int copy = reflink(root, &served).fd;

		CU_ASSERT(unit_disk_do(&disk, BDEV_OP_WRITE, 512, 512,
				       &(struct { _Alignas(512) char bytes[512]; }){ "new" },
				       0) == 0);
		check_data(&disk, &served);
	}
}

UNIT_TEST(test_a_file_on_4096_byte_sectors_is_the_same_on_every_kernel)
{
	static const char *const types[] = { "xfs", "ext4" };

	for (size_t i = 0; i < CORE_ARRAY_SIZE(types); i++) {
		CORE_AUTO_CLOSE int root = make_file_system(types[i], 4096);

		for (answers = AS_IT_IS; root >= 0 && answers <= BEFORE_LINUX_6_1; answers++) {
			check(filled_image(root, IMAGE_SIZE), 4096, true);
			check(image_create(image_of(root).path), 4096, true); /* all one hole */
			check(filled_image(root, IMAGE_SIZE + 512), 4096, false);
		}
		answers = AS_IT_IS;
	}
}

UNIT_TEST(test_zfs_keeps_direct_io_and_its_record_size_to_itself)
{
	CORE_AUTO_CLOSE int root = make_file_system("xfs", 4096);

	for (answers = ZFS_2_3_0; root >= 0 && answers <= ZFS_2_3_2; answers++) {
		check(filled_image(root, IMAGE_SIZE), 512, true);
		check(filled_image(root, IMAGE_SIZE + 4096), 512, true);
	}
	answers = AS_IT_IS;
}

UNIT_TEST(test_a_file_grows_by_whole_sectors_of_its_drive)
{
	CORE_AUTO_CLOSE int root = make_file_system("ext4", 4096);
	struct unit_disk disk;
	char data[512] = "last";

	if (root < 0)
		return;

	struct image image = image_create(image_of(root).path);

	open_disk(&disk, &image);
	CU_ASSERT(bdev_file_grow("disk", disk.info.module, IMAGE_SIZE + 4096 + 512) == 0);
	bdev_get_info(disk.bdev, &disk.info);
	CU_ASSERT_EQUAL(disk.info.size, IMAGE_SIZE + 4096);
	CU_ASSERT(unit_disk_do(&disk, BDEV_OP_WRITE, disk.info.size - 512, 512, data, 0) == 0);
	unit_disk_close(&disk);
	bdev_delete_all();
	close(image.fd);
}
