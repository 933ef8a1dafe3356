/*
 * Turns direct I/O on, and finds what it must be aligned to. What statx() says of that is partly
 * advice, and changes with the kernel and with the file's history, so none of it reaches a guest.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bdev/modules/file/internal.h"

unsigned file_drive_sector(const struct statx *status)
{
	static const char *const queues[] = { "queue", "../queue" /* of a partition's drive */ };

	for (size_t i = 0; i < CORE_ARRAY_SIZE(queues); i++) {
		char path[80], text[16] = "";

		snprintf(path, sizeof path, "/sys/dev/block/%u:%u/%s/logical_block_size",
			 status->stx_dev_major, status->stx_dev_minor, queues[i]);
		CORE_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);

		if (fd >= 0 && read(fd, text, sizeof text - 1) > 0)
			return strtoul(text, NULL, 10);
	}
	return 0;
}

/*
 * Returns the first power of two from `least` that a read is not refused at, or one above a page.
 * ext4 and XFS take any read of a hole, so `least` must cover their drive's sector.
 */
static unsigned probe(int fd, unsigned least)
{
	size_t page = core_page_size();
	CORE_AUTO_FREE char *buffer = aligned_alloc(page, 2 * page);
	unsigned size = least;

	while (size <= page &&
	       (!buffer || (pread(fd, buffer + size, size, 0) < 0 && errno == EINVAL)))
		size *= 2;
	return size;
}

static unsigned find_alignment(const struct file_device *file, const struct statx *status,
			       unsigned sector, uint64_t size)
{
	unsigned least = CORE_MAX(sector, BDEV_SECTOR_SIZE), page = core_page_size();

	if (!(status->stx_mask & STATX_DIOALIGN)) /* before Linux 6.1; btrfs; OpenZFS 2.3.0 */
		return file->is_block ? least : probe(file->fd, least);
	least = CORE_MAX(least, status->stx_dio_mem_align);

	unsigned stated = CORE_MAX(least, status->stx_dio_offset_align);

	if (file->is_block || (stated <= page && size % stated == 0))
		return stated;
	/* Less may do: OpenZFS states its record, and XFS its block if the file has been reflinked.
	 */
	return probe(file->fd, sector ? least : CORE_MIN(stated, page));
}

/* Returns 0, having said why, if the page cache is to be used. */
static unsigned try_direct(const struct file_device *file, const struct statx *status,
			   unsigned sector)
{
	off_t end;

	/* overlayfs refuses O_DIRECT only at the next use. */
	if ((status->stx_mask & STATX_DIOALIGN && !status->stx_dio_offset_align) ||
	    fcntl(file->fd, F_SETFL, O_DIRECT) < 0 || (end = lseek(file->fd, 0, SEEK_END)) < 0) {
		core_log(CORE_LOG_INFO, "%s: using the page cache, because it has no direct I/O",
			 file->path);
		return 0;
	}

	uint64_t size = end - end % file->block_size;
	unsigned alignment = find_alignment(file, status, sector, size);

	if (alignment > core_page_size())
		core_log(CORE_LOG_NOTICE,
			 "%s: using the page cache, because direct I/O needs more than a page",
			 file->path);
	else if (size % alignment)
		core_log(CORE_LOG_NOTICE,
			 "%s: using the page cache, because direct I/O needs whole blocks of %u "
			 "bytes; round its size up with truncate -s %%%u",
			 file->path, alignment, alignment);
	else
		return alignment;
	return 0;
}

int file_choose_direct(struct file_device *file, const struct statx *status, unsigned sector)
{
	file->alignment = try_direct(file, status, sector);
	file->use_engine = file->alignment != 0;
	/* Either fcntl() also clears O_NONBLOCK. */
	if (!file->alignment && fcntl(file->fd, F_SETFL, 0) < 0)
		return core_fail(-errno, "%s: cannot set its flags: %m", file->path);
	return 0;
}
