#include "vhost/eal.h"

#include <errno.h>
#include <rte_eal.h>
#include <stdbool.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "vhost/interpose.h"

#define SLEEP_NS 10000
#define NUMA_NODES "/sys/devices/system/node/"

static __thread bool in_init;

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's are reserved */

/* It would spend 100 ms on timing the CPU's counter, whose rate librte_vhost never asks for. */
INTERPOSED int nanosleep(const struct timespec *time, struct timespec *left)
{
	return NEXT(nanosleep)(in_init ? &(struct timespec){ .tv_nsec = SLEEP_NS } : time, left);
}

/* It would look for every possible core on every possible node. Its heap is on no node anyway. */
INTERPOSED int access(const char *path, int mode)
{
	if (!in_init || strncmp(path, NUMA_NODES, strlen(NUMA_NODES)) != 0)
		return NEXT(access)(path, mode);
	errno = ENOENT;
	return -1;
}

/* It would make a directory `dpdk` that it never uses, under systemd among the disks' sockets. */
INTERPOSED int mkdir(const char *path, mode_t mode)
{
	return in_init ? 0 : NEXT(mkdir)(path, mode);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

int vhost_eal_init(int argc, char **argv)
{
	in_init = true;

	int rc = rte_eal_init(argc, argv);

	in_init = false;
	return rc;
}
