#include "bdev/snapshot.h"

#include <stdlib.h>
#include <string.h>

#include "bdev/layer.h"

#define AUTO_RETURN CORE_CLEANUP(return_at)

int bdev_snapshot_keeper(struct bdev *bdev, struct bdev **keeper)
{
	struct bdev *under = bdev_get(bdev);

	while (under && !under->module->snapshots) {
		struct bdev *layer = under;

		under = layer->keeps_size ? NULL : bdev_get_base(layer);
		bdev_put(layer);
	}
	if (!under)
		return core_fail(-ENOTSUP,
				 "bdev %s: its storage keeps no snapshots; put the disk in a pool "
				 "first, with ferrulectl move DISK pool://POOL/VOLUME",
				 bdev->name);
	*keeper = under;
	return 0;
}

static int borrow_keeper(struct bdev *bdev, struct bdev **borrowed)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *keeper = NULL;
	int rc;

	if ((rc = bdev_snapshot_keeper(bdev, &keeper)) < 0 || (rc = bdev_borrow_device(keeper)) < 0)
		return rc;
	*borrowed = bdev_get(keeper);
	return 0;
}

static void return_at(struct bdev **keeper)
{
	if (*keeper)
		bdev_return_device(*keeper);
	bdev_put(*keeper);
}

/* It must fit in a source, an NBD export's name and a bdev's name, with no quoting. */
static int check_name(const char *name)
{
	size_t length = strspn(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
				     "0123456789_.:+-");

	if (length == 0 || length > BDEV_SNAPSHOT_NAME_MAX || name[length] || name[0] == '-')
		return core_fail(-EINVAL,
				 "snapshot '%.80s': give a name of 1 to %d letters, digits and "
				 "_.:+- that does not start with -",
				 name, BDEV_SNAPSHOT_NAME_MAX);
	return 0;
}

static int check_together(struct bdev *const *keepers, size_t last)
{
	for (size_t i = 0; i < last; i++) {
		if (keepers[i] == keepers[last])
			return core_fail(-EINVAL, "bdev %s is named twice; name it once",
					 keepers[i]->name);
		if (keepers[i]->module->snapshots != keepers[last]->module->snapshots)
			return core_fail(-EINVAL,
					 "bdevs %s and %s are on different kinds of storage, which "
					 "have no instant in common; snapshot them one by one",
					 keepers[i]->name, keepers[last]->name);
	}
	return 0;
}

int bdev_snapshot_create(struct bdev *const *bdevs, size_t count, const char *name)
{
	CORE_AUTO_FREE struct bdev **keepers = calloc(count, sizeof(struct bdev *));
	CORE_AUTO_FREE void **devices = calloc(count, sizeof(void *));
	int rc = check_name(name);

	if (!keepers || !devices)
		return core_fail(-ENOMEM, "snapshot %s: out of memory", name);
	for (size_t i = 0; i < count && rc == 0; i++)
		if ((rc = borrow_keeper(bdevs[i], &keepers[i])) == 0 &&
		    (rc = check_together(keepers, i)) == 0)
			devices[i] = keepers[i]->device;
	if (rc == 0 && count > 0)
		rc = keepers[0]->module->snapshots->create(devices, count, name);
	for (size_t i = 0; i < count; i++)
		return_at(&keepers[i]);
	return rc;
}

int bdev_snapshot_delete(struct bdev *bdev, const char *name)
{
	AUTO_RETURN struct bdev *keeper = NULL;

	return borrow_keeper(bdev, &keeper)
		       ?: keeper->module->snapshots->remove(keeper->device, name);
}

static int roll_back(struct bdev *keeper, void *device, void *name)
{
	if (!LIST_EMPTY(&keeper->channels))
		return core_fail(-EBUSY,
				 "bdev %s is in use; shut its guest down, and end its exports' "
				 "connections and any move",
				 keeper->name);
	return keeper->module->snapshots->rollback(keeper, device, name);
}

int bdev_snapshot_rollback(struct bdev *bdev, const char *name)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *keeper = NULL;

	return bdev_snapshot_keeper(bdev, &keeper)
		       ?: bdev_control(keeper->name, keeper->module, roll_back, (void *)name);
}

int bdev_snapshot_list(struct bdev *bdev, struct bdev_snapshot **snapshots)
{
	AUTO_RETURN struct bdev *keeper = NULL;

	return borrow_keeper(bdev, &keeper)
		       ?: keeper->module->snapshots->list(keeper->device, snapshots);
}

int bdev_snapshot_open(struct bdev *bdev, const char *name, const char *bdev_name)
{
	AUTO_RETURN struct bdev *keeper = NULL;

	return borrow_keeper(bdev, &keeper)
		       ?: keeper->module->snapshots->open(keeper->device, name, bdev_name);
}
