/* Free space, and the want of it. */
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "bdev/modules/file/internal.h"

void file_check_space(struct file_device *file)
{
	struct statvfs system;
	struct stat image;

	if (file->is_block || fstatvfs(file->fd, &system) < 0 || fstat(file->fd, &image) < 0)
		return;

	struct bdev_space space = {
		.total = system.f_blocks * system.f_frsize,
		.free = system.f_bavail * system.f_frsize,
		.file_system = image.st_dev,
	};

	if (!file->read_only)
		space.unallocated = CORE_MAX(image.st_size - image.st_blocks * S_BLKSIZE, 0);
	bdev_space_set(&file->monitor, &space);
}
