/*
 * What tells an image from another at its path, once the server that had it open has gone. Device
 * numbers are no part of that, since they change with a mount. State files and inflight areas keep
 * the result, so every version must compute the same.
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/loop.h>
#include <linux/magic.h>
#include <linux/major.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "bdev/modules/file/internal.h"

static void mix(uuid_t digest, const void *bytes, size_t length)
{
	uuid_t before;

	uuid_copy(before, digest);
	uuid_generate_sha1(digest, before, bytes, length);
}

static void mix_number(uuid_t digest, uint64_t number)
{
	mix(digest, &number, sizeof(number));
}

/* It is odd, as struct bdev_image_id asks. */
static uint64_t shorten(const uuid_t digest)
{
	uint64_t number;

	memcpy(&number, digest, sizeof(number));
	return number | 1;
}

/* A handle has the inode's generation, which tells a reused number, and btrfs's subvolume. */
static void mix_handle(uuid_t digest, int fd)
{
	union {
		struct file_handle handle;
		char room[sizeof(struct file_handle) + MAX_HANDLE_SZ];
	} named = { .handle.handle_bytes = MAX_HANDLE_SZ };
	int mount_id;

	if (name_to_handle_at(fd, "", &named.handle, &mount_id, AT_EMPTY_PATH) == 0)
		mix(digest, named.handle.f_handle, named.handle.handle_bytes);
}

static int mix_file(uuid_t digest, int fd, const struct statx *status)
{
	struct statfs system;

	if (fstatfs(fd, &system) < 0)
		return -errno;

	unsigned type = (unsigned)system.f_type;
	bool is_fat = type == MSDOS_SUPER_MAGIC || type == EXFAT_SUPER_MAGIC;

	/* FAT's inode numbers and FUSE's handles last only as long as the mount. */
	if (!is_fat)
		mix_number(digest, status->stx_ino);
	if (!is_fat && type != FUSE_SUPER_MAGIC)
		mix_handle(digest, fd);
	/* Whether these two give a time of birth depends on the kernel. */
	if (status->stx_mask & STATX_BTIME && type != NFS_SUPER_MAGIC && type != FUSE_SUPER_MAGIC)
		mix_number(digest, status->stx_btime.tv_sec * CORE_SEC + status->stx_btime.tv_nsec);
	return 0;
}

static bool mix_attribute(uuid_t digest, const struct statx *status, const char *parent,
			  const char *name)
{
	char path[80], text[512];

	snprintf(path, sizeof(path), "/sys/dev/block/%u:%u/%s%s", status->stx_rdev_major,
		 status->stx_rdev_minor, parent, name);
	CORE_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
	ssize_t length = fd < 0 ? 0 : read(fd, text, sizeof(text));

	if (length > 1)
		mix(digest, text, length);
	return length > 1;
}

static void mix_device(uuid_t digest, int fd, const struct statx *status)
{
	static const char *const names[] = { "dm/uuid", "md/uuid", "wwid", "device/wwid",
					     "serial" };
	bool is_partition = mix_attribute(digest, status, "", "start");
	struct loop_info64 loop = { 0 };

	if (status->stx_rdev_major == LOOP_MAJOR && ioctl(fd, LOOP_GET_STATUS64, &loop) == 0) {
		mix_number(digest, loop.lo_inode);
		mix_number(digest, loop.lo_offset);
	}
	for (size_t i = 0; i < CORE_ARRAY_SIZE(names); i++)
		if (mix_attribute(digest, status, is_partition ? "../" : "", names[i]))
			break;
}

int file_identify(const struct file_device *file, const struct statx *status,
		  struct bdev_image_id *id)
{
	/* The path as the state file spells it. */
	CORE_AUTO_FREE char *directory = file->path[0] == '/' ? NULL : getcwd(NULL, 0);
	CORE_AUTO_FREE char *path = NULL;
	uuid_t place = { 0 }, digest = { 0 };
	int rc = 0;

	if (asprintf(&path, "%s%s%s", directory ?: "", directory ? "/" : "", file->path) < 0) {
		path = NULL;
		return core_fail(-ENOMEM, "%s: out of memory", file->path);
	}
	mix(place, path, strlen(path));
	if (file->is_block)
		mix_device(digest, file->fd, status);
	else if ((rc = mix_file(digest, file->fd, status)) < 0)
		return core_fail(rc, "%s: cannot examine its file system: %s", file->path,
				 strerror(-rc));
	*id = (struct bdev_image_id){ (uint32_t)shorten(place), shorten(digest) };
	return 0;
}
