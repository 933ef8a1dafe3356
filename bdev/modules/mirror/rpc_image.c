/* The images that are made for a disk to move into. */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "bdev/modules/mirror/rpc.h"

static int sync_directory(const char *path)
{
	CORE_AUTO_FREE char *copy = strdup(path);
	CORE_AUTO_CLOSE int fd = copy ? open(dirname(copy), O_RDONLY | O_CLOEXEC) : -1;

	return fd < 0 ? -1 : fsync(fd);
}

int move_create_image(const char *path, uint64_t size, json_object **image)
{
	/* A missing name under /dev is a device that is away, or a slip. */
	if (access(path, F_OK) == 0 ||
	    (strncmp(path, "/dev/", 5) == 0 && strncmp(path, "/dev/shm/", 9) != 0))
		return 0;

	CORE_AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	struct stat status;

	if (fd < 0 || ftruncate(fd, (off_t)size) < 0 || fsync(fd) < 0 || fstat(fd, &status) < 0 ||
	    sync_directory(path) < 0) {
		int rc = core_fail(-errno, "%s: cannot create it: %m; check its directory", path);

		if (fd >= 0)
			unlink(path);
		return rc;
	}

	CORE_AUTO_FREE char *absolute = realpath(path, NULL);

	*image = control_new_object();
	control_set_string(*image, "path", absolute ?: path);
	control_set_int(*image, "inode", (int64_t)status.st_ino);
	return 0;
}

void move_remove_image(json_object *image)
{
	const char *path = control_get_string(image, "path");
	struct stat status;

	if (path && lstat(path, &status) == 0 &&
	    (int64_t)status.st_ino == control_get_int(image, "inode", 0))
		unlink(path);
}
