/*
 * A link's protection domain, and the callers' regions in it. Which device serves a link is known
 * only once it connects, and may change, so regions are listed first and registered when they can
 * be. One that is not registered still works: its data is staged.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "nvmf_initiator/rdma.h"

struct nvmf_rdma_mapping {
	LIST_ENTRY(nvmf_rdma_mapping) link;
	struct core_dma_region *region;
	unsigned count;
	bool warned;
	struct ibv_mr *mr; /* or NULL */
};

int nvmf_rdma_fail(const struct nvmf_rdma_link *link, const char *what)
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
	return core_fail(-cause, "%s: the RDMA device cannot %s: %m; %s", link->fabric.base.name,
			 what, remedy);
}

int nvmf_rdma_register(struct nvmf_rdma_link *link, void *address, size_t size, int access,
		       struct ibv_mr **mr)
{
	char what[64];

	snprintf(what, sizeof what, "pin %zu KiB of memory", (size_t)(size / CORE_KIB));
	*mr = ibv_reg_mr(link->pd, address, size, access | IBV_ACCESS_LOCAL_WRITE);
	return *mr ? 0 : nvmf_rdma_fail(link, what);
}

static void mapping_register(struct nvmf_rdma_link *link, struct nvmf_rdma_mapping *mapping)
{
	if (!link->windows || mapping->mr ||
	    nvmf_rdma_register(link, mapping->region->addr, mapping->region->size,
			       IBV_ACCESS_MW_BIND, &mapping->mr) == 0 ||
	    mapping->warned)
		return;
	mapping->warned = true;
	core_log(CORE_LOG_WARNING, "%s. Until then, data in that memory is copied", core_error());
}

static int compare_ranges(const void *a, const void *b)
{
	const struct nvmf_rdma_range *first = a, *second = b;

	return (first->start > second->start) - (first->start < second->start);
}

static void do_nothing(void *arg)
{
}

/* Shows the reactors the present registrations. Short of memory, it shows them none. */
static void publish(struct nvmf_rdma_link *link)
{
	struct nvmf_rdma_mapping *mapping;
	size_t count = 0;

	LIST_FOREACH(mapping, &link->mappings, link)
		count += mapping->mr != NULL;

	struct nvmf_rdma_table *table =
		count ? core_alloc_lines(sizeof *table + count * sizeof *table->ranges) : NULL;

	if (table) {
		LIST_FOREACH(mapping, &link->mappings, link) {
			uintptr_t start = (uintptr_t)mapping->region->addr;

			if (mapping->mr)
				table->ranges[table->count++] = (struct nvmf_rdma_range){
					start, start + mapping->region->size, mapping->mr
				};
		}
		qsort(table->ranges, count, sizeof *table->ranges, compare_ranges);
	}
	/* Release: a reactor that sees the table sees what is in it. */
	table = __atomic_exchange_n(&link->table, table, __ATOMIC_RELEASE);
	/* A reactor that has run a message has left the old table. */
	for (unsigned i = 0; table && i < core_reactor_count(); i++)
		core_reactor_call(core_reactor_at(i), do_nothing, NULL);
	free(table);
}

static struct nvmf_rdma_mapping *mapping_find(struct nvmf_rdma_link *link,
					      const struct core_dma_region *region)
{
	struct nvmf_rdma_mapping *mapping;

	LIST_FOREACH(mapping, &link->mappings, link) {
		if (mapping->region == region)
			break;
	}
	return mapping;
}

int nvmf_rdma_map(struct nvme_link *base, struct core_dma_region *region)
{
	struct nvmf_rdma_link *link = nvmf_rdma_link(base);
	CORE_LOCK_SCOPE(&link->lock);
	struct nvmf_rdma_mapping *mapping = mapping_find(link, region);

	if (!mapping) {
		if (!(mapping = calloc(1, sizeof *mapping)))
			return core_fail(-ENOMEM, "%s: out of memory", base->name);
		mapping->region = core_dma_get(region);
		LIST_INSERT_HEAD(&link->mappings, mapping, link);
		mapping_register(link, mapping);
		publish(link);
	}
	mapping->count++;
	return 0;
}

void nvmf_rdma_unmap(struct nvme_link *base, struct core_dma_region *region)
{
	struct nvmf_rdma_link *link = nvmf_rdma_link(base);
	CORE_LOCK_SCOPE(&link->lock);
	struct nvmf_rdma_mapping *mapping = mapping_find(link, region);

	if (!mapping || --mapping->count > 0)
		return;
	LIST_REMOVE(mapping, link);
	publish(link);
	if (mapping->mr)
		ibv_dereg_mr(mapping->mr);
	core_dma_put(region);
	free(mapping);
}

/* Under the lock, or once no other thread is left. */
void nvmf_rdma_leave_device(struct nvmf_rdma_link *link)
{
	struct nvmf_rdma_mapping *mapping;

	LIST_FOREACH(mapping, &link->mappings, link) {
		if (mapping->mr)
			ibv_dereg_mr(mapping->mr);
		mapping->mr = NULL;
	}
	publish(link);
	if (link->pd)
		ibv_dealloc_pd(link->pd);
	if (link->devices)
		rdma_free_devices(link->devices);
	link->pd = NULL;
	link->devices = NULL;
	link->windows = false;
}

/* The kernel may offer windows that the device's library does not, so one is tried. */
static bool has_windows(const struct nvmf_rdma_link *link)
{
	unsigned types = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
	struct ibv_mw *window = link->device.device_cap_flags & types
					? ibv_alloc_mw(link->pd, IBV_MW_TYPE_2)
					: NULL;

	return window && ibv_dealloc_mw(window) == 0;
}

static int numa_node_of(const struct ibv_device *device)
{
	char path[IBV_SYSFS_PATH_MAX + 32], text[16];

	snprintf(path, sizeof path, "%s/device/numa_node", device->ibdev_path);

	FILE *file = fopen(path, "re");
	int node = file && fgets(text, sizeof text, file) ? (int)strtol(text, NULL, 10) : -1;

	if (file)
		fclose(file);
	return node;
}

int nvmf_rdma_use_device(struct nvmf_rdma_link *link, struct ibv_context *device)
{
	CORE_LOCK_SCOPE(&link->lock);
	struct nvmf_rdma_mapping *mapping;

	if (!link->pd || link->pd->context != device) {
		nvmf_rdma_leave_device(link);
		if ((errno = ibv_query_device(device, &link->device)) ||
		    !(link->devices = rdma_get_devices(NULL)) || !(link->pd = ibv_alloc_pd(device)))
			return nvmf_rdma_fail(link, "make a protection domain");
		link->windows = has_windows(link);
		link->fabric.base.numa_node = numa_node_of(device->device);
		core_log(CORE_LOG_NOTICE, "%s: using RDMA device %s%s", link->fabric.base.name,
			 ibv_get_device_name(device->device),
			 link->windows ? "" : ", which has no memory windows: all data is copied");
	}
	LIST_FOREACH(mapping, &link->mappings, link)
		mapping_register(link, mapping);
	publish(link);
	return 0;
}
