/*
 * A container for each IOMMU group, rather than one for all: a drive then reaches only the memory
 * of its own guests, and mapping a large guest for one drive holds up no other.
 */
#include "nvme/iommu.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/vfio.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <unistd.h>

#define CONTAINER_PATH "/dev/vfio/vfio"
#define LOWEST_IOVA CORE_MIB	  /* so that a null pointer in a command reaches nothing */
#define HIGHEST_IOVA (1ULL << 62) /* so that no sum wraps */
#define BUSY_PATIENCE_NS (3 * CORE_SEC)
/* A killed server keeps the group until the kernel has unpinned its guests. */
#define EXIT_PATIENCE_NS (120 * CORE_SEC)

struct open_device {
	LIST_ENTRY(open_device) link;
	char address[];
};

struct nvme_iommu_group {
	unsigned number;
	struct core_dma_domain *domain;
	struct nvme_iova_space space; /* the domain's, whose calls come one at a time */

	pthread_mutex_t container_lock;
	int container_fd; /* -1 once the group is given back */

	/* Under `groups_lock`. */
	int group_fd;
	unsigned references;
	LIST_HEAD(, open_device) devices;
	LIST_ENTRY(nvme_iommu_group) link; /* while it has any */
};

static pthread_mutex_t groups_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, nvme_iommu_group) groups;

/* ---- Mapping ---- */

static size_t page_offset(const struct core_dma_region *region)
{
	return (uintptr_t)region->addr % core_page_size();
}

static size_t page_span(const struct core_dma_region *region)
{
	return core_align_up(page_offset(region) + region->size, core_page_size());
}

static int explain_map_failure(int error, size_t size)
{
	struct rlimit limit;

	if (error == ENOMEM && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
	    limit.rlim_cur != RLIM_INFINITY)
		return core_fail(
			-ENOMEM,
			"cannot pin %zu KiB more for DMA under a memlock limit of %lu KiB; "
			"raise it with `ulimit -l unlimited` or LimitMEMLOCK=infinity",
			size / 1024, limit.rlim_cur / 1024);
	return core_fail(-error, "cannot map %zu KiB for DMA: %s", size / 1024, strerror(error));
}

static int group_map(void *arg, struct core_dma_region *region, uint64_t *key)
{
	struct nvme_iommu_group *group = arg;
	CORE_LOCK_SCOPE(&group->container_lock);
	uint64_t size = page_span(region), address = (uintptr_t)region->addr - page_offset(region);
	uint64_t iova;
	int rc = nvme_iova_take(&group->space, size, address, &iova);

	if (rc < 0)
		return core_fail(rc,
				 "the IOMMU has no room for %lu KiB more; serve fewer guests "
				 "from this drive",
				 size / 1024);

	struct vfio_iommu_type1_dma_map map = {
		.argsz = sizeof(map),
		.flags = VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE,
		.vaddr = address,
		.iova = iova,
		.size = size,
	};

	if (group->container_fd >= 0 && ioctl(group->container_fd, VFIO_IOMMU_MAP_DMA, &map) < 0) {
		rc = explain_map_failure(errno, size);
		nvme_iova_give(&group->space, iova, size);
	}
	*key = iova + page_offset(region);
	return rc;
}

static void group_unmap(void *arg, struct core_dma_region *region, uint64_t key)
{
	struct nvme_iommu_group *group = arg;
	CORE_LOCK_SCOPE(&group->container_lock);
	struct vfio_iommu_type1_dma_unmap unmap = {
		.argsz = sizeof(unmap),
		.iova = key - page_offset(region),
		.size = page_span(region),
	};

	/* Addresses that may still lead somewhere are never handed out again. */
	if (group->container_fd < 0 ||
	    ioctl(group->container_fd, VFIO_IOMMU_UNMAP_DMA, &unmap) == 0)
		nvme_iova_give(&group->space, unmap.iova, page_span(region));
}

/* ---- Groups ---- */

static int read_iova_ranges(struct nvme_iommu_group *group)
{
	union {
		struct vfio_iommu_type1_info info;
		char bytes[4096];
	} reply = { .info.argsz = sizeof(reply) };
	struct vfio_iommu_type1_info_cap_iova_range *list;

	if (ioctl(group->container_fd, VFIO_IOMMU_GET_INFO, &reply) < 0)
		return core_fail(-errno, "cannot ask VFIO about the IOMMU: %m");
	for (uint32_t at = reply.info.cap_offset; at; at = list->header.next) {
		/* A copy, as older kernels do not align their capabilities. */
		_Alignas(8) char capability[sizeof(reply)];

		list = memcpy(capability, reply.bytes + at, sizeof(reply) - at);
		if (list->header.id != VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE)
			continue;
		for (uint32_t i = 0; i < list->nr_iovas; i++) {
			uint64_t start = CORE_MAX(list->iova_ranges[i].start, LOWEST_IOVA);
			uint64_t last = CORE_MIN(list->iova_ranges[i].end, HIGHEST_IOVA - 1);

			if (start < last &&
			    nvme_iova_give(&group->space, start, last - start + 1) < 0)
				return core_fail(-ENOMEM, "out of memory");
		}
	}
	return group->space.count ? 0
				  : core_fail(-EOPNOTSUPP, "VFIO reports no usable I/O addresses; "
							   "it needs Linux 5.4 or later");
}

static int open_node(const char *path)
{
	int fd = open(path, O_RDWR | O_CLOEXEC);

	if (fd >= 0)
		return fd;
	if (errno == EBUSY)
		return core_fail(
			-EBUSY, "another process has %s open; stop it, or use another drive", path);
	if (errno == EACCES || errno == EPERM)
		return core_fail(
			-errno,
			"cannot open %s: %m; run `ferrule-nvme bind --user %u` on the drive", path,
			geteuid());
	return core_fail(-errno, "cannot open %s: %m; is /dev/vfio visible to this process?", path);
}

static int group_open(struct nvme_iommu_group *group)
{
	static const struct core_dma_domain_ops ops = { group_map, group_unmap };
	struct vfio_group_status status = { .argsz = sizeof(status) };
	char path[32];

	snprintf(path, sizeof(path), "/dev/vfio/%u", group->number);
	if ((group->group_fd = open_node(path)) < 0)
		return group->group_fd;
	if ((group->container_fd = open_node(CONTAINER_PATH)) < 0)
		return group->container_fd;
	if (ioctl(group->group_fd, VFIO_GROUP_GET_STATUS, &status) < 0 ||
	    !(status.flags & VFIO_GROUP_FLAGS_VIABLE) ||
	    ioctl(group->group_fd, VFIO_GROUP_SET_CONTAINER, &group->container_fd) < 0)
		return core_fail(
			-EPERM,
			"it shares IOMMU group %u with a device that a kernel driver holds; "
			"bind all of /sys/kernel/iommu_groups/%u/devices to vfio-pci",
			group->number, group->number);
	if (ioctl(group->container_fd, VFIO_SET_IOMMU, VFIO_TYPE1v2_IOMMU) < 0)
		return core_fail(-errno, "cannot set up the IOMMU: %m; %s",
				 errno == EPERM ? "turn on interrupt remapping"
						: "load the module vfio_iommu_type1");
	if (!(group->domain = core_dma_domain_create(&ops, group)))
		return core_fail(-ENOMEM, "out of memory");
	return read_iova_ranges(group);
}

/* The group is in no list. This unpins whatever is still mapped. */
static void group_leave(struct nvme_iommu_group *group)
{
	CORE_LOCK_SCOPE(&group->container_lock);

	core_close(&group->group_fd);
	core_close(&group->container_fd);
}

static void group_free(struct nvme_iommu_group *group)
{
	core_dma_domain_destroy(group->domain);
	free(group->space.ranges);
	free(group);
}

static int add_device(struct nvme_iommu_group *group, const char *address)
{
	size_t size = strlen(address) + 1;
	struct open_device *device;
	int fd;

	LIST_FOREACH(device, &group->devices, link)
		if (strcmp(device->address, address) == 0)
			return core_fail(-EALREADY, "it is already attached; detach it first");
	if (!(device = malloc(sizeof(*device) + size)))
		return core_fail(-ENOMEM, "out of memory");
	if ((fd = ioctl(group->group_fd, VFIO_GROUP_GET_DEVICE_FD, address)) < 0) {
		fd = core_fail(-errno, "VFIO cannot open it: %m; see the kernel's log");
		free(device);
		return fd;
	}
	memcpy(device->address, address, size);
	if (LIST_EMPTY(&group->devices))
		LIST_INSERT_HEAD(&groups, group, link);
	LIST_INSERT_HEAD(&group->devices, device, link);
	group->references++;
	return fd;
}

static int try_open_device(unsigned number, const char *address, struct nvme_iommu_group **found)
{
	CORE_LOCK_SCOPE(&groups_lock);
	struct nvme_iommu_group *group;
	int rc;

	LIST_FOREACH(group, &groups, link)
		if (group->number == number)
			return add_device(*found = group, address);
	if (!(group = calloc(1, sizeof(*group))))
		return core_fail(-ENOMEM, "out of memory");
	group->number = number;
	group->container_fd = -1;
	pthread_mutex_init(&group->container_lock, NULL);
	if ((rc = group_open(group)) < 0 || (rc = add_device(group, address)) < 0) {
		group_leave(group);
		group_free(group);
		return rc;
	}
	*found = group;
	return rc;
}

int nvme_iommu_open_device(unsigned number, const char *address, struct nvme_iommu_group **group)
{
	uint64_t start_ns = core_clock();
	struct nvme_iommu_group *found = NULL;
	int rc;

	for (bool patient = true; patient; usleep(20 * 1000)) {
		uint64_t waited_ns = core_clock() - start_ns;

		patient = waited_ns < BUSY_PATIENCE_NS ||
			  (waited_ns < EXIT_PATIENCE_NS && core_namesake_is_exiting());
		if ((rc = try_open_device(number, address, &found)) != -EBUSY)
			break;
	}
	if (rc >= 0)
		*group = found;
	return rc;
}

static bool remove_device(struct nvme_iommu_group *group, const char *address)
{
	CORE_LOCK_SCOPE(&groups_lock);
	struct open_device *device = LIST_FIRST(&group->devices);

	while (strcmp(device->address, address) != 0)
		device = LIST_NEXT(device, link);
	LIST_REMOVE(device, link);
	free(device);
	if (LIST_EMPTY(&group->devices))
		LIST_REMOVE(group, link);
	return LIST_EMPTY(&group->devices);
}

void nvme_iommu_close_device(struct nvme_iommu_group *group, const char *address, int fd)
{
	close(fd);
	if (remove_device(group, address))
		group_leave(group);
}

struct core_dma_domain *nvme_iommu_domain(struct nvme_iommu_group *group)
{
	return group->domain;
}

void nvme_iommu_put(struct nvme_iommu_group *group)
{
	CORE_LOCK_SCOPE(&groups_lock);

	if (--group->references == 0)
		group_free(group);
}
