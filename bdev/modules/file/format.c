#include "bdev/modules/file/format.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "bdev/bdev.h"

#define MAGIC(offset, text) (offset), (text), sizeof(text) - 1

static const struct {
	const char *phrase;
	size_t offset;
	const char *magic;
	size_t length;
} formats[] = {
	{ "a qcow2 image", MAGIC(0, "QFI\xfb") },
	{ "a qed image", MAGIC(0, "QED\0") },
	{ "a vmdk image", MAGIC(0, "KDMV") },
	{ "a vmdk image", MAGIC(0, "# Disk DescriptorFile") },
	{ "a vhd image", MAGIC(0, "conectix") },
	{ "a vhd image",
	  MAGIC(BDEV_SECTOR_SIZE, "conectix") }, /* a fixed one has only the footer */
	{ "a vhdx image", MAGIC(0, "vhdxfile") },
	{ "a vdi image", MAGIC(64, "\x7f\x10\xda\xbe") },
	{ "a LUKS volume", MAGIC(0, "LUKS\xba\xbe") },
	{ "compressed with gzip", MAGIC(0, "\x1f\x8b\x08") },
	{ "compressed with bzip2", MAGIC(4, "1AY&SY") },
	{ "compressed with xz", MAGIC(0, "\xfd"
					 "7zXZ\0") },
	{ "compressed with zstd", MAGIC(0, "\x28\xb5\x2f\xfd") },
	{ "compressed with lz4", MAGIC(0, "\x04\x22\x4d\x18") },
	{ "compressed with zip", MAGIC(0, "PK\3\4") },
	{ "compressed with 7-Zip", MAGIC(0, "7z\xbc\xaf\x27\x1c") },
};

/* While a file has any page in the cache, the kernel ends each direct write on a worker thread. */
static ssize_t read_sector(int fd, char *sector, off_t offset)
{
	off_t page = (off_t)core_page_size();

	posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);

	ssize_t length = pread(fd, sector, BDEV_SECTOR_SIZE, offset);

	posix_fadvise(fd, offset / page * page, 2 * page, POSIX_FADV_DONTNEED);
	return length;
}

const char *file_format_guess(const char *path)
{
	CORE_AUTO_CLOSE int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
	char ends[2 * BDEV_SECTOR_SIZE] = ""; /* the first sector, and the last */

	if (fd < 0 || read_sector(fd, ends, 0) < 0)
		return NULL;

	off_t last = lseek(fd, 0, SEEK_END) - BDEV_SECTOR_SIZE;

	if (last > 0 && read_sector(fd, ends + BDEV_SECTOR_SIZE, last) < 0)
		return NULL;
	for (size_t i = 0; i < CORE_ARRAY_SIZE(formats); i++)
		if (memcmp(ends + formats[i].offset, formats[i].magic, formats[i].length) == 0)
			return formats[i].phrase;
	return NULL;
}
