/* What either end asks of an RDMA device. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "nvmf_common/rdma.h"

int nvmf_rdma_explain(const char *name, const char *what)
{
	int cause = errno ?: EIO;
	char remedy[160] = "see the kernel's log";
	struct rlimit limit;

	if ((cause == ENOMEM || cause == EPERM) && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
	    limit.rlim_cur != RLIM_INFINITY)
		snprintf(remedy, sizeof remedy,
			 "raise the memlock limit of %lu KiB, with `ulimit -l unlimited` or "
			 "systemd's LimitMEMLOCK=infinity",
			 (unsigned long)(limit.rlim_cur / CORE_KIB));
	errno = cause;
	return core_fail(-cause, "%s: the RDMA device cannot %s: %m; %s", name, what, remedy);
}

int nvmf_rdma_numa_node(const struct ibv_device *device)
{
	char path[IBV_SYSFS_PATH_MAX + 32], text[16];

	snprintf(path, sizeof path, "%s/device/numa_node", device->ibdev_path);

	FILE *file = fopen(path, "re");
	int node = file && fgets(text, sizeof text, file) ? (int)strtol(text, NULL, 10) : -1;

	if (file)
		fclose(file);
	return node;
}
