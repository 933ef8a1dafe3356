/* Metadata contexts: where an export has holes, and what has changed since each snapshot. */
#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nbd/internal.h"

#define ALLOCATION "base:allocation"
#define BITMAP_PREFIX "qemu:dirty-bitmap:"
/* For one request. Storage may give many extents that merge into one descriptor. */
#define LOOKUPS_MAX 65536

static struct bdev *get_snapshot_owner(struct nbd_export *served)
{
	if (!served->snapshot)
		return bdev_handle_get_bdev(served->handle);

	CORE_LOCK_SCOPE(&nbd_lock);
	return served->snapshot_owner ? bdev_get(served->snapshot_owner) : NULL;
}

int nbd_contexts_list(struct nbd_export *served, struct nbd_context **listed)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *owner = get_snapshot_owner(served);
	CORE_AUTO_FREE struct bdev_snapshot *snapshots = NULL;
	int older = 0, count = owner ? bdev_snapshot_list(owner, &snapshots) : 0;

	if (count < 0 && count != -ENOTSUP)
		return count;
	while (older < count && strcmp(snapshots[older].name, served->snapshot ?: "") != 0)
		older++;

	struct nbd_context *contexts = *listed = calloc(1 + older, sizeof(*contexts));

	if (!contexts)
		return core_fail(-ENOMEM, "the server is out of memory");
	contexts[0] = (struct nbd_context){ ALLOCATION };
	for (int i = 0; i < older; i++)
		snprintf(contexts[1 + i].name, sizeof(contexts->name), BITMAP_PREFIX "%s",
			 snapshots[i].name);
	return 1 + older;
}

static uint32_t state_of(const struct bdev_extent *extent, bool is_bitmap)
{
	if (is_bitmap)
		return extent->changed ? NBD_STATE_DIRTY : 0;
	return (extent->hole ? NBD_STATE_HOLE : 0) | (extent->zero ? NBD_STATE_ZERO : 0);
}

int nbd_context_describe(struct nbd_export *served, const struct nbd_context *context,
			 uint64_t offset, uint64_t length, struct nbd_descriptor *descriptors,
			 size_t room)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_handle_get_bdev(served->handle);
	const char *since = strcmp(context->name, ALLOCATION) == 0
				    ? NULL
				    : context->name + strlen(BITMAP_PREFIX);
	struct nbd_descriptor *last = NULL;
	struct bdev_extent extent;
	size_t count = 0;

	for (unsigned lookups = 0; length > 0 && lookups < LOOKUPS_MAX; lookups++) {
		int rc = bdev_get_extent(bdev, since, offset, length, &extent);

		if (rc < 0)
			return rc;

		uint32_t state = htobe32(state_of(&extent, since));

		if (!last || last->state != state) {
			if (count == room)
				break;
			last = &descriptors[count++];
			*last = (struct nbd_descriptor){ .state = state };
		}
		last->length = htobe32(be32toh(last->length) + extent.length);
		offset += extent.length;
		length -= extent.length;
	}
	return (int)count;
}
