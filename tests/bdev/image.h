/* Images, loop devices and mounts that have no name, so that a failed test leaves nothing behind.
 */
#pragma once

#include "tests/harness/unit.h"

#define IMAGE_SIZE (4 * CORE_MIB)
#define ON_DISK "/var/tmp"
#define IN_MEMORY "/dev/shm"

struct image {
	int fd;
	char path[32];
};

struct image image_of(int fd);
struct image image_create(const char *directory);
/* A loop device that ends with its last descriptor. Returns false if we may not make one. */
bool loop_create(const struct image *backing, unsigned sector, struct image *loop);
/* Returns the root of a mount that ends with its last descriptor, or -1 if we may not make one. */
int mount_nowhere(const char *type, const char *option, const char *value);
