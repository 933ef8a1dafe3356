/* Notices an image that is resized, renamed or stalled, and a server that is blocklisted. */
#include <stdio.h>
#include <string.h>

#include "bdev/modules/rbd/internal.h"

#define ANSWER_NS (500 * CORE_MSEC) /* that a check waits for the keeper */

/* The object holds a length of four bytes, and then the id. */
int ceph_look_up(struct ceph_device *device, char id[CEPH_ID_SIZE])
{
	char object[sizeof("rbd_id.") + BDEV_RBD_NAME_MAX], content[4 + CEPH_ID_SIZE] = "";

	snprintf(object, sizeof(object), "rbd_id.%s", device->address.image);

	int rc = ceph.rados_read(device->pool, object, content, sizeof(content) - 1, 0);

	if (rc <= 4)
		return rc < 0 ? rc : -ENOENT;
	memcpy(id, content + 4, CEPH_ID_SIZE);
	return 0;
}

void ceph_note_blocklisted(struct ceph_device *device)
{
	if (__atomic_load_n(&device->monitor.troubles, __ATOMIC_RELAXED) &
	    1U << BDEV_TROUBLE_FENCED)
		return;
	device->connection->is_blocklisted = true;
	bdev_trouble_set(
		&device->monitor, BDEV_TROUBLE_FENCED,
		"make sure that the guest runs nowhere else, then shut it down and start it",
		"Ceph has blocklisted this server, so another may have written %s; every "
		"request fails",
		device->uri);
	bdev_announce_cut(device->name); /* so that the next server does not let its guest go on */
}

/* ---- On the keeper ---- */

/* Returns 0 if the address still leads to what is open, -ESTALE if to something else, or why not.
 */
static int compare_address(struct ceph_device *device)
{
	char id[CEPH_ID_SIZE];
	uint64_t snapshot_id = 0;
	int rc = ceph_look_up(device, id);

	if (rc == 0 && strcmp(id, device->id) != 0)
		return -ESTALE;
	if (rc == 0 && device->address.snapshot[0])
		rc = ceph.rbd_snap_get_id(device->image, device->address.snapshot, &snapshot_id);
	return rc == 0 && snapshot_id != device->snapshot_id ? -ESTALE : rc;
}

static void report_address(struct ceph_device *device, int verdict)
{
	if (verdict == -ESTALE)
		bdev_trouble_set(&device->monitor, BDEV_TROUBLE_REPLACED,
				 "shut the guest down and start it to use the new one, or rename "
				 "the old one back",
				 "%s is now another image, and a running guest keeps the old one",
				 device->uri);
	else
		bdev_trouble_clear(&device->monitor, BDEV_TROUBLE_REPLACED);
	if (verdict == -ENOENT)
		bdev_trouble_set(&device->monitor, BDEV_TROUBLE_DELETED,
				 "rename it back, or restore it with rbd trash restore",
				 "%s has been renamed or removed", device->uri);
	else
		bdev_trouble_clear(&device->monitor, BDEV_TROUBLE_DELETED);
}

/* A later bdev may have the device's name. */
static int take_up_size(struct bdev *bdev, void *found, void *device)
{
	return found == device ? ceph_take_up_size(bdev, device) : 0;
}

static void look(struct ceph_device *device)
{
	uint64_t size;
	int rc = device->connection->is_blocklisted ? CEPH_BLOCKLISTED : compare_address(device);

	if (!device->is_view && (rc == 0 || rc == -ESTALE || rc == -ENOENT))
		report_address(device, rc);
	if (rc == CEPH_BLOCKLISTED || ceph_writers_review(device) == CEPH_BLOCKLISTED)
		ceph_note_blocklisted(device);
	else if (ceph.rbd_get_size(device->image, &size) == 0 &&
		 size - size % device->block_size != device->size)
		bdev_control(device->name, &ceph_module, take_up_size, device);
}

void ceph_watch(struct ceph_device *device)
{
	CORE_LOCK_SCOPE(&device->lock);

	while (!device->must_close) {
		if (!device->must_look) {
			pthread_cond_wait(&device->changed, &device->lock);
			continue;
		}
		device->must_look = false;
		device->look_start_ns = core_clock();
		pthread_mutex_unlock(&device->lock);
		look(device);
		pthread_mutex_lock(&device->lock);
		device->look_start_ns = 0;
		pthread_cond_broadcast(&device->changed);
	}
}

/* ---- On other threads ---- */

void ceph_wake_keeper(void *context)
{
	struct ceph_device *device = context;
	CORE_LOCK_SCOPE(&device->lock);

	device->must_look = true;
	pthread_cond_broadcast(&device->changed);
}

/* It does not wait for a keeper that is already slow. */
static void ask_keeper(struct ceph_device *device)
{
	CORE_LOCK_SCOPE(&device->lock);
	uint64_t deadline_ns = (device->look_start_ns ?: core_clock()) + ANSWER_NS;

	device->must_look = true;
	pthread_cond_broadcast(&device->changed);
	while ((device->must_look || device->look_start_ns) &&
	       ceph_wait(device, &device->changed, deadline_ns))
		continue;
}

static bool is_overdue(uint64_t since_ns)
{
	return since_ns && core_clock() > since_ns + CEPH_STALLED_NS;
}

bool ceph_is_stalled(struct ceph_device *device)
{
	CORE_LOCK_SCOPE(&device->lock);

	return is_overdue(device->look_start_ns) || is_overdue(ceph_oldest_request_ns(device));
}

void ceph_check(void *context)
{
	struct ceph_device *device = context;

	device->mark_is_heeded = !bdev_image_was_fenced(device->monitor.bdev);
	ask_keeper(device);
	if (ceph_is_stalled(device))
		bdev_trouble_set(&device->monitor, BDEV_TROUBLE_STALLED,
				 "see ceph status: the cluster may be down, out of reach or full; "
				 "the guest waits until it is back",
				 "%s has left a request unanswered for more than %llu s",
				 device->uri, CEPH_STALLED_NS / CORE_SEC);
	else
		bdev_trouble_clear(&device->monitor, BDEV_TROUBLE_STALLED);
}

int ceph_check_usable(struct ceph_device *device)
{
	if (ceph_is_fenced(device))
		return ceph_fail(device, CEPH_BLOCKLISTED, "use it");
	if (ceph_is_stalled(device))
		return core_fail(-ETIMEDOUT,
				 "%s: its cluster does not answer; see ceph status, and try again",
				 device->uri);
	return 0;
}
