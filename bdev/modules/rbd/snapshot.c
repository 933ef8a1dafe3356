/* Snapshots, which are Ceph's own. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/rbd/internal.h"

/* How long one image's trouble may hold up the others of a joint snapshot. */
#define PAUSE_NS (20 * CORE_SEC)

static int fail(struct ceph_device *device, int rc, const char *action, const char *name)
{
	if (rc == -ENOENT)
		return core_fail(rc, "%s has no snapshot %s; rbd snap ls lists them", device->uri,
				 name);
	if (rc == -EEXIST)
		return core_fail(rc, "%s already has a snapshot %s; choose another name",
				 device->uri, name);
	return rc < 0 ? ceph_fail(device, rc, action) : 0;
}

static int check_writable(struct ceph_device *device)
{
	if (device->read_only)
		return core_fail(-EROFS, "%s: it is served read-only; use rbd snap", device->uri);
	return ceph_check_usable(device);
}

/* Nothing is drained: whatever a write in flight depends on has completed, and so is in them all.
 */
static int create(void *const *devices, size_t count, const char *name)
{
	uint64_t end_ns = core_clock() + PAUSE_NS;
	size_t paused = count > 1 ? count : 0, made = 0;
	int rc = 0;

	for (size_t i = 0; i < count; i++)
		if ((rc = check_writable(devices[i])) < 0)
			return rc;
	for (size_t i = 0; i < paused; i++)
		ceph_submitter_pause(devices[i], end_ns);
	while (made < count && rc == 0) {
		struct ceph_device *device = devices[made];

		rc = fail(device, ceph.rbd_snap_create(device->image, name), "snapshot it", name);
		made += rc == 0;
	}
	if (rc == 0 && paused && core_clock() >= end_ns)
		rc = core_fail(-ETIMEDOUT,
			       "snapshot %s: Ceph took more than %llu s, so the disks went on; see "
			       "ceph status, or name fewer disks",
			       name, PAUSE_NS / CORE_SEC);
	for (size_t i = 0; i < paused; i++)
		ceph_submitter_resume(devices[i]);
	for (size_t i = 0; rc < 0 && i < made; i++)
		ceph.rbd_snap_remove(((struct ceph_device *)devices[i])->image, name);
	return rc;
}

static int remove_snapshot(void *context, const char *name)
{
	struct ceph_device *device = context;
	int rc = check_writable(device);

	if (rc < 0)
		return rc;
	if (name[0] && ceph_snapshot_is_open(device, name))
		return core_fail(-EBUSY,
				 "%s@%s is being served; remove that disk or export, or let the "
				 "backup end",
				 device->uri, name);
	if ((rc = ceph.rbd_snap_remove(device->image, name)) == -EBUSY)
		return core_fail(rc, "%s@%s is protected; run rbd snap unprotect", device->uri,
				 name);
	return fail(device, rc, "remove its snapshot", name);
}

static int restore(struct ceph_device *device, const char *name)
{
	return fail(device, ceph.rbd_snap_rollback(device->image, name), "roll it back", name);
}

static int roll_back(struct bdev *bdev, void *context, const char *name)
{
	struct ceph_device *device = context;

	return check_writable(device)
		       ?: ceph_writers_run_alone(device, restore, name)
		       ?: ceph_take_up_size(bdev, device);
}

/* A pool never gives a snapshot's number out again. */
static void describe(struct ceph_device *device, const rbd_snap_info_t *info,
		     struct bdev_snapshot *snapshot)
{
	struct timespec created = { 0 };
	char image[UUID_STR_LEN];

	ceph.rbd_snap_get_timestamp(device->image, info->id, &created);
	*snapshot =
		(struct bdev_snapshot){ .size = info->size, .used = -1, .created = created.tv_sec };
	uuid_unparse_lower(device->identity, image);
	snprintf(snapshot->id, sizeof(snapshot->id), "%s-%" PRIu64, image, info->id);
	snprintf(snapshot->name, sizeof(snapshot->name), "%s", info->name);
}

static int list(void *context, struct bdev_snapshot **snapshots)
{
	struct ceph_device *device = context;
	CORE_AUTO_FREE rbd_snap_info_t *infos = NULL;
	int room = 1, count = ceph_check_usable(device);

	if (count < 0)
		return count;
	do {
		free(infos);
		infos = calloc(room, sizeof *infos);
		count = infos ? ceph.rbd_snap_list(device->image, infos, &room) : -ENOMEM;
	} while (count == -ERANGE);
	if (count < 0)
		return ceph_fail(device, count, "list its snapshots");
	*snapshots = calloc(count + 1, sizeof **snapshots);
	for (int i = 0; *snapshots && i < count; i++)
		describe(device, &infos[i], &(*snapshots)[i]);
	ceph.rbd_snap_list_end(infos);
	return *snapshots ? count : ceph_fail(device, -ENOMEM, "list its snapshots");
}

static int open_view(void *context, const char *name, const char *bdev_name)
{
	struct ceph_device *device = context;
	struct bdev_rbd_options options = { .name = bdev_name,
					    .address = device->address,
					    .block_size = device->block_size };

	if (!name[0] || strlen(name) > BDEV_RBD_NAME_MAX)
		return fail(device, -ENOENT, "open its snapshot", name);
	memcpy(options.address.snapshot, name, strlen(name) + 1);
	return ceph_check_usable(device)
		       ?: ceph_device_create(ceph_connection_get(device->connection), &options,
					     device->id);
}

const struct bdev_snapshot_ops ceph_snapshot_ops = {
	.create = create,
	.remove = remove_snapshot,
	.rollback = roll_back,
	.list = list,
	.open = open_view,
};
