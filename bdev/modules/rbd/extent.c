/* Which ranges of an image are holes, and which have changed since a snapshot. */
#include "bdev/modules/rbd/internal.h"

/* Without an object map, the library asks about every object of a range. This bounds one call. */
#define RANGE_MAX CORE_GIB
#define STALLED_RANGE (4 * CORE_MIB)
#define ENOUGH (-ECANCELED)

/* Finds the first run of the ranges that the library lists, which come in order. */
struct search {
	uint64_t offset;
	bool wants_changes;  /* and not data */
	uint64_t start, end; /* `end` is 0 while there is none */
};

static int hear_range(uint64_t offset, size_t length, int exists, void *arg)
{
	struct search *search = arg;

	if ((!exists && !search->wants_changes) || offset + length <= search->offset)
		return 0;
	if (!search->end)
		search->start = CORE_MAX(offset, search->offset);
	else if (offset > search->end)
		return ENOUGH;
	search->start = CORE_MAX(CORE_MIN(search->start, offset), search->offset);
	search->end = CORE_MAX(search->end, offset + length);
	return search->start > search->offset ? ENOUGH : 0;
}

/* Holes go by whole objects, which the object map knows. Changes are exact, for small backups. */
int ceph_get_extent(void *context, const char *since, uint64_t offset, struct bdev_extent *extent)
{
	struct ceph_device *device = context;
	struct search search = { .offset = offset, .wants_changes = since != NULL };
	uint64_t length = CORE_MIN(extent->length, RANGE_MAX), stripe_count;

	if (ceph_is_fenced(device))
		return ceph_check_usable(device);
	/* A move or a backup then waits in a read, where it can be cancelled. */
	if (ceph_is_stalled(device)) {
		extent->length = CORE_MIN(length, STALLED_RANGE);
		return 0;
	}
	/* The ranges of a striped image do not come in order. */
	if (ceph.rbd_get_stripe_count(device->image, &stripe_count) < 0 || stripe_count > 1)
		return 0;

	int rc = ceph.rbd_diff_iterate2(device->image, since, offset, length, true, !since,
					hear_range, &search);

	if (rc == -ENOENT && since)
		return core_fail(rc, "%s has no snapshot %s", device->uri, since);
	if (rc < 0 && rc != ENOUGH)
		return ceph_fail(device, rc, "list its extents");

	bool is_listed = search.end && search.start == offset;

	extent->length = !search.end ? length : (is_listed ? search.end : search.start) - offset;
	if (since)
		extent->changed = is_listed;
	else
		extent->hole = extent->zero = !is_listed;
	return 0;
}
