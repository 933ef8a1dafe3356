#include "tests/bdev/image.h"

#include <fcntl.h>
#include <linux/loop.h>
#include <linux/mount.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

struct image image_of(int fd)
{
	struct image image = { .fd = fd };

	CU_ASSERT_FATAL(fd >= 0);
	snprintf(image.path, sizeof(image.path), "/proc/self/fd/%d", fd);
	return image;
}

struct image image_create(const char *directory)
{
	struct image image = image_of(open(directory, O_TMPFILE | O_RDWR, 0600));

	CU_ASSERT_FATAL(ftruncate(image.fd, IMAGE_SIZE) == 0);
	return image;
}

bool loop_create(const struct image *backing, unsigned sector, struct image *loop)
{
	CORE_AUTO_CLOSE int control = open("/dev/loop-control", O_RDWR);
	struct loop_config config = { .fd = backing->fd,
				      .block_size = sector,
				      .info.lo_flags = LO_FLAGS_AUTOCLEAR };

	for (int tries = 0; control >= 0 && tries < 10; tries++) {
		char path[32];

		snprintf(path, sizeof(path), "/dev/loop%d", ioctl(control, LOOP_CTL_GET_FREE));
		CORE_AUTO_CLOSE int fd = open(path, O_RDWR);

		if (fd >= 0 && ioctl(fd, LOOP_CONFIGURE, &config) == 0) {
			*loop = image_of(core_take_fd(&fd));
			return true;
		}
	}
	printf("skipped: no loop device ");
	return false;
}

/* glibc has these calls only from 2.36. */
int mount_nowhere(const char *type, const char *option, const char *value)
{
	CORE_AUTO_CLOSE int context = (int)syscall(SYS_fsopen, type, 0);

	if (context < 0) {
		printf("skipped: may not mount %s ", type);
		return -1;
	}
	CU_ASSERT_FATAL(syscall(SYS_fsconfig, context, FSCONFIG_SET_STRING, option, value, 0) == 0);
	CU_ASSERT_FATAL(syscall(SYS_fsconfig, context, FSCONFIG_CMD_CREATE, NULL, NULL, 0) == 0);

	int root = (int)syscall(SYS_fsmount, context, 0, 0);

	CU_ASSERT_FATAL(root >= 0);
	return root;
}
