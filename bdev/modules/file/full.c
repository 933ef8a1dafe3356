/* A file's free space, and the want of it. */
#include <errno.h>
#include <linux/fs.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "bdev/modules/file/internal.h"

/* File systems begin to refuse writes a little before they count no free block. */
#define ROOM_MIN CORE_MIB

static const char *remedy(const struct file_device *file, int status)
{
	if (file->is_block)
		return "grow the pool under the device";
	return status == -EDQUOT ? "raise the quota, or free some of it"
				 : "free space on its file system, or grow that";
}

/* A flush is never tried again: the kernel may have dropped the data that found no room. */
int file_note_full(struct file_device *file, const struct bdev_io *io, int status)
{
	/* Only an export says when it must stop. A benchmark would wait for ever. */
	bool fails = file->fail_when_full || !io->user;
	uint64_t size;

	if (status == BDEV_NO_ROOM) /* FUSE passes on any errno */
		return -EIO;
	if ((status != -ENOSPC && status != -EDQUOT) || io->op == BDEV_OP_READ ||
	    io->op == BDEV_OP_FLUSH)
		return status;
	/* A block device that has shrunk says the same of a write past its end. */
	if (file->is_block &&
	    (ioctl(file->fd, BLKGETSIZE64, &size) < 0 || io->offset + io->length > size))
		return status;
	if (io->op == BDEV_OP_DISCARD) /* it may have to split an extent, and is only a hint */
		return fails ? status : 0;
	bdev_trouble_set(&file->monitor, BDEV_TROUBLE_FULL, remedy(file, status),
			 "%s: %s, so writes that need space %s", file->path,
			 strerrordesc_np(-status), fails ? "fail" : "wait");
	return fails ? status : BDEV_NO_ROOM;
}

static struct bdev_space measure_space(const struct file_device *file)
{
	struct statvfs system;
	struct stat image;

	if (file->is_block || fstatvfs(file->fd, &system) < 0 || fstat(file->fd, &image) < 0)
		return (struct bdev_space){ 0 };

	off_t holes = CORE_MAX(image.st_size - image.st_blocks * S_BLKSIZE, 0);

	return (struct bdev_space){
		.total = system.f_blocks * system.f_frsize,
		.free = system.f_bavail * system.f_frsize,
		.unallocated = file->read_only ? 0 : holes,
		.file_system = image.st_dev,
	};
}

void file_check_space(struct file_device *file)
{
	struct bdev_space space = measure_space(file);

	bdev_space_set(&file->monitor, &space);
	if (file->monitor.held_count)
		return;
	if (!space.total || space.free >= ROOM_MIN)
		bdev_trouble_clear(&file->monitor, BDEV_TROUBLE_FULL);
	else if (space.unallocated > space.free)
		bdev_trouble_set(&file->monitor, BDEV_TROUBLE_FULL, remedy(file, -ENOSPC),
				 "%s: its file system is full, so writes that need space will %s",
				 file->path, file->fail_when_full ? "fail" : "wait");
}
