/* Keeping a controller's bdevs and their routes in step with the namespaces on its paths. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "bdev/modules/nvme/internal.h"

static void drop_route(struct bdev_nvme_ctrlr *controller, struct bdev_nvme_disk *disk,
		       unsigned index)
{
	pthread_mutex_lock(&bdev_nvme_lock);
	disk->routes &= ~(1U << index);
	if (!disk->routes)
		TAILQ_REMOVE(&controller->disks, disk, link);
	pthread_mutex_unlock(&bdev_nvme_lock);
	if (disk->routes) {
		bdev_nvme_disk_remove_route(disk, index);
		bdev_nvme_disk_report(disk);
	} else {
		bdev_nvme_disk_destroy(disk);
	}
}

void bdev_nvme_drop_routes(struct bdev_nvme_ctrlr *controller, unsigned index, bool all)
{
	for (struct bdev_nvme_disk *disk = TAILQ_FIRST(&controller->disks), *next; disk;
	     disk = next) {
		struct nvme_ns_info info;

		next = TAILQ_NEXT(disk, link);
		if (!disk->paths[index].ctrlr)
			continue;
		nvme_ns_get_info(disk->paths[index].ns, &info);
		if (all || info.removed)
			drop_route(controller, disk, index);
	}
}

static int add_disk(struct bdev_nvme_ctrlr *controller, unsigned index, const struct nvme_ns *ns,
		    const struct nvme_ns_info *info)
{
	const char *change =
		controller->served.nsid ? nvme_ns_info_mismatch(&controller->served, info) : NULL;
	char name[2 * BDEV_NAME_MAX];
	struct bdev_nvme_disk *disk;
	int rc;

	snprintf(name, sizeof(name), controller->single ? "%s" : "%sn%u", controller->name,
		 info->nsid);
	if (change)
		return core_fail(-ESTALE,
				 "bdev %s: namespace %u is back, but %s has changed; "
				 "attach it again to serve it",
				 name, info->nsid, change);
	if ((rc = bdev_nvme_disk_create(name, controller, index, ns, &disk)) < 0)
		return rc;

	CORE_LOCK_SCOPE(&bdev_nvme_lock);
	if (controller->single)
		controller->served = disk->info;
	disk->routes = 1U << index;
	TAILQ_INSERT_TAIL(&controller->disks, disk, link);
	return 0;
}

static int add_route(struct bdev_nvme_ctrlr *controller, struct bdev_nvme_disk *disk,
		     unsigned index, const struct nvme_ns *ns, const struct nvme_ns_info *info)
{
	static const struct nvme_ns_ids none;
	const char *change = nvme_ns_info_mismatch(&disk->info, info);
	int rc;

	if (change)
		return core_fail(-EINVAL,
				 "bdev %s: the path to %s is not used, as %s differs there",
				 disk->name, controller->paths[index]->trid.traddr, change);
	if (memcmp(&info->ids, &none, sizeof(none)) == 0)
		return core_fail(-EINVAL,
				 "bdev %s: a second path is not used, as the namespace has "
				 "no identifier to compare; give it a UUID",
				 disk->name);
	if ((rc = bdev_nvme_disk_add_route(disk, controller, index, ns)) < 0)
		return rc;

	CORE_LOCK_SCOPE(&bdev_nvme_lock);
	disk->routes |= 1U << index;
	return 0;
}

static int follow_ns(struct bdev_nvme_ctrlr *controller, unsigned index, const struct nvme_ns *ns)
{
	struct bdev_nvme_disk *disk;
	struct nvme_ns_info info;

	nvme_ns_get_info(ns, &info);
	if (controller->single && info.nsid != controller->nsid)
		return 0;
	if (*info.refusal)
		return controller->single ? core_fail(-EOPNOTSUPP, "bdev %s: namespace %u: %s",
						      controller->name, info.nsid, info.refusal)
					  : 0;
	TAILQ_FOREACH(disk, &controller->disks, link)
		if (disk->info.nsid == info.nsid)
			break;
	if (!disk)
		return add_disk(controller, index, ns, &info);
	if (!disk->paths[index].ctrlr)
		return add_route(controller, disk, index, ns, &info);
	/* Each path reports a change once, so one that has yet to hear of it undoes nothing. */
	if (disk->paths[index].ns == ns && disk->paths[index].read_only != info.read_only)
		bdev_nvme_disk_protect(disk, disk->paths[index].read_only = info.read_only);
	if (disk->paths[index].ns == ns && disk->paths[index].size != info.size) {
		bdev_nvme_disk_resize(disk, disk->paths[index].size = info.size);

		CORE_LOCK_SCOPE(&bdev_nvme_lock);
		disk->info.size = info.size;
	}
	return 0;
}

static int pick_only_ns(struct bdev_nvme_ctrlr *controller, struct nvme_ctrlr *ctrlr)
{
	struct nvme_ns *ns = nvme_ctrlr_next_ns(ctrlr, NULL);
	struct nvme_ns_info info;

	if (!controller->single || controller->nsid || !ns)
		return 0;
	if (nvme_ctrlr_next_ns(ctrlr, ns))
		return core_fail(
			-EINVAL,
			"bdev %s: the controller has several namespaces; choose one with nsid=N",
			controller->name);
	nvme_ns_get_info(ns, &info);

	CORE_LOCK_SCOPE(&bdev_nvme_lock);
	controller->nsid = info.nsid;
	return 0;
}

static void settle(struct bdev_nvme_ctrlr *controller, unsigned index)
{
	CORE_LOCK_SCOPE(&bdev_nvme_lock);

	controller->settled |= 1U << index;
}

int bdev_nvme_follow_path(struct bdev_nvme_ctrlr *controller, unsigned index)
{
	struct nvme_ctrlr *ctrlr = controller->paths[index]->ctrlr;
	struct bdev_nvme_disk *disk;
	struct nvme_ctrlr_info info;
	int rc;

	bdev_nvme_drop_routes(controller, index, false);
	/* Until it is live, its list of namespaces may be only the start of one. */
	nvme_ctrlr_get_info(ctrlr, &info);
	if (!info.connections) {
		if (info.state != NVME_CTRLR_CONNECTING)
			settle(controller, index);
		return 0;
	}
	rc = pick_only_ns(controller, ctrlr);
	for (struct nvme_ns *ns = NULL; (ns = nvme_ctrlr_next_ns(ctrlr, ns));)
		rc = follow_ns(controller, index, ns) ?: rc;
	TAILQ_FOREACH(disk, &controller->disks, link)
		bdev_nvme_disk_report(disk);
	settle(controller, index);
	if (rc == 0 && controller->single && !controller->served.nsid)
		return core_fail(-ENOENT, "bdev %s: the controller has no namespace%s%.0u",
				 controller->name, controller->nsid ? " " : "s", controller->nsid);
	return rc;
}

static bool await_news(struct bdev_nvme_ctrlr *controller)
{
	CORE_LOCK_SCOPE(&bdev_nvme_lock);

	while (!controller->stale && !controller->gone)
		pthread_cond_wait(&controller->wake, &bdev_nvme_lock);
	controller->stale = false;
	return !controller->gone;
}

/* The driver's thread cannot do this: deleting a bdev waits for requests that need that thread. */
void *bdev_nvme_follow(void *arg)
{
	struct bdev_nvme_ctrlr *controller = arg;
	char *last = controller->refusal;

	while (await_news(controller)) {
		CORE_LOCK_SCOPE(&controller->change_lock);

		/* First, so that what replaces a namespace is not compared with it. */
		BDEV_NVME_FOREACH_PATH(i, controller)
			bdev_nvme_drop_routes(controller, i, false);
		BDEV_NVME_FOREACH_PATH(i, controller) {
			if (bdev_nvme_follow_path(controller, i) == 0 ||
			    strncmp(last, core_error(), sizeof(controller->refusal) - 1) == 0)
				continue;
			pthread_mutex_lock(&bdev_nvme_lock);
			snprintf(last, sizeof(controller->refusal), "%s", core_error());
			pthread_mutex_unlock(&bdev_nvme_lock);
			core_log(CORE_LOG_ERROR, "%s", last);
		}
	}
	return NULL;
}
