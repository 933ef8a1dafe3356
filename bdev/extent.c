/* Asks a bdev's module which ranges are holes, and which have changed since a snapshot. */
#include "bdev/layer.h"

static int ask_module(struct bdev *bdev, const char *since, uint64_t offset,
		      struct bdev_extent *extent)
{
	int rc = bdev_borrow_device(bdev);

	if (rc < 0)
		return rc;
	rc = bdev->module->get_extent(bdev->device, since, offset, extent);
	bdev_return_device(bdev);
	return rc;
}

int bdev_get_extent(struct bdev *bdev, const char *since, uint64_t offset, uint64_t length,
		    struct bdev_extent *extent)
{
	uint64_t size = bdev->size;
	int rc;

	if (length == 0 || offset >= size || length > size - offset ||
	    (offset | length) % BDEV_SECTOR_SIZE)
		return core_fail(-ERANGE, "bdev %s: %lu bytes at %lu are not whole sectors of it",
				 bdev->name, length, offset);
	if (since) {
		CORE_CLEANUP(bdev_put_at) struct bdev *keeper = NULL;

		if ((rc = bdev_snapshot_keeper(bdev, &keeper)) < 0)
			return rc;
	}
	*extent = (struct bdev_extent){ .length = length, .changed = since != NULL };
	if (bdev->module->get_extent && (rc = ask_module(bdev, since, offset, extent)) < 0)
		return rc;
	extent->length = CORE_MIN(extent->length, length) / BDEV_SECTOR_SIZE * BDEV_SECTOR_SIZE;
	if (extent->length == 0) /* a sector of two kinds */
		*extent = (struct bdev_extent){ BDEV_SECTOR_SIZE, .changed = since != NULL };
	return 0;
}
