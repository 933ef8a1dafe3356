#include "vhost/inflight.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

int vhost_inflight_create(size_t size)
{
	CORE_AUTO_CLOSE int fd = memfd_create("ferrule-inflight", MFD_CLOEXEC);

	if (fd < 0 || ftruncate(fd, (off_t)size) < 0)
		return core_fail(-errno, "cannot make an inflight area: %m");
	return core_take_fd(&fd);
}

static void initialize(volatile struct vhost_inflight_region *region, unsigned entry_count,
		       uint16_t used_index)
{
	for (unsigned i = 0; i < entry_count; i++)
		region->entries[i].inflight = 0;
	region->features = 0;
	region->entry_count = entry_count;
	region->last_batch_head = 0;
	region->used_index = used_index;	  /* not 0 after a migration */
	region->version = VHOST_INFLIGHT_VERSION; /* last: a crash before this leaves it new */
}

/*
 * A crash after the used index moved leaves some of that batch marked, though the guest has them.
 * Returns false if the region does not fit the ring.
 */
static bool repair_last_batch(volatile struct vhost_inflight_region *region, unsigned size,
			      uint16_t used_index)
{
	uint16_t count = used_index - region->used_index, head = region->last_batch_head;

	if (count > size)
		return false;
	for (; count > 0; count--) {
		if (head >= size)
			return false;
		region->entries[head].inflight = 0;
		head = region->entries[head].next;
	}
	return true;
}

static int by_counter(const void *a, const void *b, void *arg)
{
	const uint64_t *counters = arg;
	uint64_t left = counters[*(const uint16_t *)a], right = counters[*(const uint16_t *)b];

	return (left > right) - (left < right);
}

int vhost_inflight_recover(struct vhost_inflight *inflight, struct vhost_inflight_region *shared,
			   unsigned entry_count, unsigned size, uint16_t used_index,
			   uint16_t *heads)
{
	volatile struct vhost_inflight_region *region = shared;
	CORE_AUTO_FREE uint64_t *counters = calloc(size, sizeof *counters);
	uint16_t version = region->version;
	int count = 0;

	if (!counters)
		return core_fail(-ENOMEM, "out of memory");
	if (size > entry_count)
		return core_fail(-EINVAL, "the inflight area is for rings of %u, not %u",
				 entry_count, size);
	if (version == 0)
		initialize(region, entry_count, used_index);
	else if (version != VHOST_INFLIGHT_VERSION || region->entry_count != entry_count)
		return core_fail(-EINVAL, "the inflight area is corrupt, or of an unknown version");

	bool fits = repair_last_batch(region, size, used_index);

	*inflight = (struct vhost_inflight){ .region = region };
	for (unsigned head = 0; head < size; head++) {
		if (!region->entries[head].inflight)
			continue;
		counters[head] = region->entries[head].counter;
		inflight->counter = CORE_MAX(inflight->counter, counters[head] + 1);
		heads[count++] = head;
	}
	/* An empty region that does not fit was only kept across a reset of the ring. */
	if (!fits && count > 0)
		return core_fail(-EINVAL,
				 "the inflight area is corrupt, or belongs to another ring");
	region->used_index = used_index;
	qsort_r(heads, count, sizeof *heads, by_counter, counters);
	return count;
}

void vhost_inflight_note_late_blocks(struct vhost_inflight *inflight, bool danger)
{
	inflight->region->features = danger ? VHOST_INFLIGHT_LATE_BLOCKS : 0;
}

bool vhost_inflight_has_late_blocks(const void *area, unsigned queue_count, unsigned entry_count)
{
	size_t stride = vhost_inflight_region_size(entry_count);

	for (unsigned queue = 0; queue < queue_count; queue++) {
		const volatile struct vhost_inflight_region *region =
			(const void *)((const char *)area + queue * stride);

		if (region->version != 0 && region->features & VHOST_INFLIGHT_LATE_BLOCKS)
			return true;
	}
	return false;
}

void vhost_inflight_take(struct vhost_inflight *inflight, const uint16_t *heads, size_t count)
{
	volatile struct vhost_inflight_entry *entries = inflight->region->entries;
	uint64_t counter = inflight->counter;

	inflight->counter += count;
	for (size_t i = 0; i < count; i++) {
		volatile struct vhost_inflight_entry *entry = &entries[heads[i]];

		entry->counter = counter + i;
		entry->inflight = 1;
	}
}

void vhost_inflight_begin_batch(struct vhost_inflight *inflight,
				const struct vring_used_elem *batch, size_t count)
{
	volatile struct vhost_inflight_region *region = inflight->region;
	uint16_t previous = 0; /* a repair stops short of the first entry's link */

	for (size_t i = 0; i < count; i++) {
		uint32_t head = batch[i].id;

		region->entries[head].next = previous;
		previous = head;
	}
	region->last_batch_head = previous;
}

void vhost_inflight_end_batch(struct vhost_inflight *inflight, const struct vring_used_elem *batch,
			      size_t count, uint16_t used_index)
{
	volatile struct vhost_inflight_region *region = inflight->region;

	for (size_t i = 0; i < count; i++)
		region->entries[batch[i].id].inflight = 0;
	region->used_index = used_index;
}
