/* Letting go of every image, for a successor. */
#include "bdev/modules/rbd/internal.h"

static int get_client(struct bdev *bdev, void *context, void *client)
{
	const struct ceph_device *device = context;

	*(uint64_t *)client = ceph.rados_get_instance_id(device->connection->rados);
	return 0;
}

int bdev_rbd_get_client(const char *name, uint64_t *client)
{
	return bdev_control(name, &ceph_module, get_client, client);
}

static int visit_all(int (*visit)(struct bdev *bdev, void *device, void *arg), void *arg)
{
	struct bdev **list = bdev_list();
	int rc = list ? 0 : core_fail(-ENOMEM, "out of memory");

	for (size_t i = 0; rc == 0 && list[i]; i++) {
		struct bdev_info info;

		bdev_get_info(list[i], &info);
		if (info.module == ceph_module.name)
			rc = bdev_control(info.name, &ceph_module, visit, arg);
	}
	bdev_list_free(list);
	return rc;
}

static int check(struct bdev *bdev, void *device, void *unused)
{
	return ceph_check_usable(device);
}

int bdev_rbd_check_all(void)
{
	return visit_all(check, NULL);
}

static int begin_closing(struct bdev *bdev, void *context, void *deadline_ns)
{
	struct ceph_device *device = context;

	if (!bdev_retire_device(bdev, *(uint64_t *)deadline_ns))
		return 0;

	CORE_LOCK_SCOPE(&device->lock);

	device->must_close = true;
	pthread_cond_broadcast(&device->changed);
	return 0;
}

static int await_closing(struct bdev *bdev, void *context, void *deadline_ns)
{
	struct ceph_device *device = context;
	CORE_LOCK_SCOPE(&device->lock);

	while (device->connection && ceph_wait(device, &device->changed, *(uint64_t *)deadline_ns))
		continue;
	return 0;
}

/* A watch that was left behind would hold up the successor's messages to watchers for 30 s. */
void bdev_rbd_close_all(uint64_t deadline_ns)
{
	visit_all(begin_closing, &deadline_ns);
	visit_all(await_closing, &deadline_ns);
}
