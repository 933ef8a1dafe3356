/* Finds a file's holes. */
#include <unistd.h>

#include "bdev/modules/file/internal.h"

int file_get_extent(void *device, const char *since, uint64_t offset, struct bdev_extent *extent)
{
	struct file_device *file = device;

	if (file->is_block)
		return 0;

	off_t data = lseek(file->fd, (off_t)offset, SEEK_DATA);

	if (data == (off_t)offset) {
		off_t hole = lseek(file->fd, data, SEEK_HOLE);

		if (hole > data)
			extent->length = hole - data;
	} else if (data >= 0 || errno == ENXIO) {
		/* What was cut off is no hole: it counts as data, so that reading it fails. */
		uint64_t end = CORE_MIN((uint64_t)data, file_watch_intact_size(file));

		if (end > offset)
			*extent = (struct bdev_extent){ end - offset, .hole = true, .zero = true };
	}
	return 0;
}
