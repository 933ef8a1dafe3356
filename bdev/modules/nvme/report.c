/* Snapshots of the named NVMe controllers, their paths and their disks. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/nvme/internal.h"

int bdev_nvme_get_path_status(const char *name, const struct nvme_transport_id *match,
			      struct bdev_nvme_path_status *status)
{
	CORE_LOCK_SCOPE(&bdev_nvme_lock);
	const struct bdev_nvme_ctrlr *controller = bdev_nvme_find(name);
	const struct bdev_nvme_disk *disk;
	struct nvme_ctrlr_info info;

	if (!controller)
		return -ENODEV;
	BDEV_NVME_FOREACH_PATH(i, controller) {
		if (!bdev_nvme_trid_matches(&controller->paths[i]->trid, match))
			continue;
		nvme_ctrlr_get_info(controller->paths[i]->ctrlr, &info);
		*status =
			(struct bdev_nvme_path_status){ .state = info.state,
							.settled = controller->settled & 1U << i };
		TAILQ_FOREACH(disk, &controller->disks, link)
			status->needed |= disk->routes == 1U << i &&
					  __atomic_load_n(&disk->in_use, __ATOMIC_RELAXED);
		return 0;
	}
	return core_fail(-ENXIO, "nvme controller %s has no such path", name);
}

/* How many paths were attached before this one. */
static unsigned position(const struct bdev_nvme_ctrlr *controller, unsigned index)
{
	unsigned older = 0;

	BDEV_NVME_FOREACH_PATH(i, controller)
		older += controller->ranks[i] < controller->ranks[index];
	return older;
}

/* One allocation holds the arrays too. */
static struct bdev_nvme_ctrlr_info *snapshot(const struct bdev_nvme_ctrlr *controller)
{
	const struct bdev_nvme_disk *disk;
	struct bdev_nvme_ctrlr_info *info;
	size_t paths = 0, disks = 0;

	BDEV_NVME_FOREACH_PATH(i, controller)
		paths++;
	TAILQ_FOREACH(disk, &controller->disks, link)
		disks++;
	info = calloc(1,
		      sizeof(*info) + paths * sizeof(*info->paths) + disks * sizeof(*info->disks));
	if (!info)
		return NULL;
	memcpy(info->name, controller->name, sizeof(info->name));
	memcpy(info->refusal, controller->refusal, sizeof(info->refusal));
	info->single = controller->single;
	info->nsid = controller->nsid;
	info->mode = controller->mode;
	info->multipath = controller->multipath;
	info->path_count = paths;
	info->paths = (struct nvme_ctrlr_info *)(info + 1);
	info->disks = (struct bdev_nvme_disk_info *)(info->paths + paths);
	BDEV_NVME_FOREACH_PATH(i, controller)
		nvme_ctrlr_get_info(controller->paths[i]->ctrlr,
				    &info->paths[position(controller, i)]);
	TAILQ_FOREACH(disk, &controller->disks, link) {
		struct bdev_nvme_disk_info *item = &info->disks[info->disk_count++];

		memcpy(item->name, disk->name, sizeof(disk->name));
		item->ns = disk->info;
		item->multipath = disk->reported;
		BDEV_NVME_FOREACH_PATH(i, controller)
			item->routes |= (disk->routes >> i & 1) << position(controller, i);
	}
	return info;
}

int bdev_nvme_list(const char *name, struct bdev_nvme_ctrlr_info **list)
{
	CORE_LOCK_SCOPE(&bdev_nvme_lock);
	struct bdev_nvme_ctrlr_info **end = list;
	struct bdev_nvme_ctrlr *controller;

	*list = NULL;
	if (name && !bdev_nvme_find(name))
		return -ENODEV;
	TAILQ_FOREACH(controller, &bdev_nvme_controllers, link) {
		if (name && strcmp(controller->name, name) != 0)
			continue;
		if (!(*end = snapshot(controller))) {
			bdev_nvme_list_free(*list);
			*list = NULL;
			return core_fail(-ENOMEM, "nvme: out of memory");
		}
		end = &(*end)->next;
	}
	return 0;
}

void bdev_nvme_list_free(struct bdev_nvme_ctrlr_info *list)
{
	for (struct bdev_nvme_ctrlr_info *next; list; list = next) {
		next = list->next;
		free(list);
	}
}
