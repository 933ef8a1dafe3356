/*
 * A link's protection domain, and the callers' regions in it. Which device serves a link is known
 * only once it connects, and may change, so regions are listed first and registered when they can
 * be. One that is not registered still works: its data is staged.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "nvmf_initiator/rdma.h"

struct nvmf_rdma_mapping {
	LIST_ENTRY(nvmf_rdma_mapping) link;
	struct core_dma_region *region;
	unsigned count;
	bool warned;
	bool registered;
};

int nvmf_rdma_fail(const struct nvmf_rdma_link *link, const char *what)
{
	return nvmf_rdma_explain(link->fabric.base.name, what);
}

int nvmf_rdma_register(struct nvmf_rdma_link *link, void *address, size_t size, int access,
		       struct ibv_mr **mr)
{
	char what[64];

	snprintf(what, sizeof what, "pin %zu KiB of memory", (size_t)(size / CORE_KIB));
	*mr = ibv_reg_mr(link->pd, address, size, access | IBV_ACCESS_LOCAL_WRITE);
	return *mr ? 0 : nvmf_rdma_fail(link, what);
}

static int region_register(void *link, struct core_dma_region *region, uint64_t *key)
{
	struct ibv_mr *mr;
	int rc = nvmf_rdma_register(link, region->addr, region->size, IBV_ACCESS_MW_BIND, &mr);

	*key = (uintptr_t)mr;
	return rc;
}

static void region_deregister(void *link, struct core_dma_region *region, uint64_t key)
{
	ibv_dereg_mr((struct ibv_mr *)key);
}

static void mapping_register(struct nvmf_rdma_link *link, struct nvmf_rdma_mapping *mapping)
{
	if (!link->windows || mapping->registered)
		return;
	mapping->registered = core_dma_domain_map(link->registered, mapping->region) == 0;
	if (mapping->registered || mapping->warned)
		return;
	mapping->warned = true;
	core_log(CORE_LOG_WARNING, "%s. Until then, data in that memory is copied", core_error());
}

static void mapping_deregister(struct nvmf_rdma_link *link, struct nvmf_rdma_mapping *mapping)
{
	if (mapping->registered)
		core_dma_domain_unmap(link->registered, mapping->region);
	mapping->registered = false;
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
	mapping_deregister(link, mapping);
	core_dma_put(region);
	free(mapping);
}

static void leave_device(struct nvmf_rdma_link *link)
{
	struct nvmf_rdma_mapping *mapping;

	LIST_FOREACH(mapping, &link->mappings, link)
		mapping_deregister(link, mapping);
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

int nvmf_rdma_use_device(struct nvmf_rdma_link *link, struct ibv_context *device)
{
	CORE_LOCK_SCOPE(&link->lock);
	struct nvmf_rdma_mapping *mapping;

	if (!link->pd || link->pd->context != device) {
		leave_device(link);
		if ((errno = ibv_query_device(device, &link->device)) ||
		    !(link->devices = rdma_get_devices(NULL)) || !(link->pd = ibv_alloc_pd(device)))
			return nvmf_rdma_fail(link, "make a protection domain");
		link->windows = has_windows(link);
		link->fabric.base.numa_node = nvmf_rdma_numa_node(device->device);
		core_log(CORE_LOG_NOTICE, "%s: using RDMA device %s%s", link->fabric.base.name,
			 ibv_get_device_name(device->device),
			 link->windows ? "" : ", which has no memory windows: all data is copied");
	}
	LIST_FOREACH(mapping, &link->mappings, link)
		mapping_register(link, mapping);
	return 0;
}

int nvmf_rdma_memory_create(struct nvme_link *base)
{
	static const struct core_dma_domain_ops ops = { region_register, region_deregister };
	struct nvmf_rdma_link *link = nvmf_rdma_link(base);

	pthread_mutex_init(&link->lock, NULL);
	link->registered = core_dma_domain_create(&ops, link);
	return link->registered ? 0 : core_fail(-ENOMEM, "%s: out of memory", base->name);
}

void nvmf_rdma_memory_destroy(struct nvmf_rdma_link *link)
{
	leave_device(link);
	core_dma_domain_destroy(link->registered);
	pthread_mutex_destroy(&link->lock);
}
