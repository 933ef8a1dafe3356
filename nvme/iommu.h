/* IOMMU groups. Each has a VFIO container of its own, shared by the devices in it. */
#pragma once

#include "core/core.h"

struct nvme_iommu_group;

/* Opens the device at `address` in this group, and returns its descriptor. */
int nvme_iommu_open_device(unsigned number, const char *address, struct nvme_iommu_group **group);
/* Closes it; with the group's last device, the kernel gets the group back. */
void nvme_iommu_close_device(struct nvme_iommu_group *group, const char *address, int fd);
/* The domain lasts until each device that was opened has called nvme_iommu_put(). */
struct core_dma_domain *nvme_iommu_domain(struct nvme_iommu_group *group);
void nvme_iommu_put(struct nvme_iommu_group *group);

/* ---- I/O addresses ---- */

/* The free I/O addresses of a container. Zero it to start. */
struct nvme_iova_space {
	struct nvme_iova_range {
		uint64_t start;
		uint64_t end; /* exclusive */
	} *ranges;	      /* in order, and never touching */
	size_t count;
};

/* Makes addresses free: at first the ranges that VFIO reports, later what was taken. */
int nvme_iova_give(struct nvme_iova_space *space, uint64_t start, uint64_t size);
/* Takes `size` bytes that lie in huge pages as `like` does, if it can, so the IOMMU can use those.
 */
int nvme_iova_take(struct nvme_iova_space *space, uint64_t size, uint64_t like, uint64_t *start);
