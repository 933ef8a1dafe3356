/* libblkid reads only descriptors, so it is shown a sparse file that has the bdev's two ends. */
#include "bdev/blank.h"

#include <blkid/blkid.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "bdev/blocking.h"

/* libblkid's last signature from the start is that of a second LUKS2 header, at 4 MiB. */
#define END_SIZE (5 * CORE_MIB)

/* What libblkid does not know, at the first byte. */
static const char *const signatures[][2] = {
	{ "SPDKBLOB", "an SPDK store" },
	{ "FERRPOOL", "a Ferrule pool" },
	{ "QFI\xfb", "a qcow2 image" },
};

static int probe(int fd, uint32_t block_size)
{
	blkid_probe prober = blkid_new_probe();
	const char *type;
	int rc = 0;

	if (!prober || blkid_probe_set_device(prober, fd, 0, 0) < 0) {
		blkid_free_probe(prober);
		return core_fail(-ENOMEM, "libblkid is out of memory");
	}
	blkid_probe_set_sectorsize(prober, block_size);
	blkid_probe_enable_partitions(prober, true);
	while (rc == 0 && blkid_do_probe(prober) == 0)
		if (blkid_probe_lookup_value(prober, "TYPE", &type, NULL) == 0)
			rc = core_fail(-EEXIST, "the signature of %s", type);
		else if (blkid_probe_lookup_value(prober, "PTTYPE", &type, NULL) == 0)
			rc = core_fail(-EEXIST, "a %s partition table", type);
	blkid_free_probe(prober);
	return rc;
}

static int copy(struct bdev_blocking *from, int to, uint64_t offset, uint8_t *bytes, size_t length)
{
	int rc = bdev_blocking_read(from, offset, length, bytes);

	if (rc == 0 && pwrite(to, bytes, length, (off_t)offset) != (ssize_t)length)
		return core_fail(-ENOMEM, "out of memory for a look at the storage");
	return rc;
}

/* Flash may read as ones where it has been erased. */
static bool is_erased(const uint8_t *bytes, size_t length)
{
	return (bytes[0] == 0 || bytes[0] == UINT8_MAX) &&
	       memcmp(bytes, bytes + 1, length - 1) == 0;
}

int bdev_check_blank(struct bdev *bdev)
{
	struct bdev_info info;

	bdev_get_info(bdev, &info);

	size_t length = CORE_MIN(info.size, END_SIZE);
	CORE_CLEANUP(bdev_blocking_close_at) struct bdev_blocking *blocking = NULL;
	CORE_AUTO_FREE uint8_t *bytes = calloc(1, length);
	CORE_AUTO_CLOSE int fd = memfd_create("blank", MFD_CLOEXEC);

	if (!bytes || fd < 0 || ftruncate(fd, (off_t)info.size) < 0)
		return core_fail(-errno, "bdev %s: cannot look at it: %m", info.name);

	int rc = bdev_blocking_open(bdev, &blocking)
			 ?: copy(blocking, fd, info.size - length, bytes, length)
			 ?: copy(blocking, fd, 0, bytes, length);

	for (size_t i = 0; rc == 0 && i < CORE_ARRAY_SIZE(signatures); i++)
		if (memcmp(bytes, signatures[i][0], strlen(signatures[i][0])) == 0)
			rc = core_fail(-EEXIST, "%s", signatures[i][1]);
	rc = rc ?: probe(fd, info.block_size);
	return rc || is_erased(bytes, length) ? rc : core_fail(-EEXIST, "data of an unknown kind");
}

int bdev_make_blank(struct bdev *bdev)
{
	CORE_CLEANUP(bdev_blocking_close_at) struct bdev_blocking *blocking = NULL;
	struct bdev_info info;
	int rc = bdev_blocking_open(bdev, &blocking);

	bdev_get_info(bdev, &info);

	uint64_t length = CORE_MIN(info.size, END_SIZE), ends[] = { 0, info.size - length };

	for (size_t i = 0; rc == 0 && i < CORE_ARRAY_SIZE(ends); i++)
		rc = bdev_blocking_do(blocking, BDEV_OP_WRITE_ZEROES, ends[i], length, NULL,
				      BDEV_IO_UNMAP);
	return rc ?: bdev_blocking_flush(blocking);
}
