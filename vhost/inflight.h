/*
 * The inflight area: which requests a ring has taken and not completed, kept in memory that the
 * front end hands to the next server after a crash. The layout and the order of the stores are the
 * vhost-user specification's.
 *
 * Only a later process reads the area, and a killed process's stores all reach memory. So it is
 * enough that the compiler keeps them in order, which `volatile` sees to.
 */
#pragma once

#include <linux/virtio_ring.h>

#include "core/core.h"

#define VHOST_INFLIGHT_VERSION 1
/* Ferrule's own bit of `features`: see struct bdev_witness. Release 0.1 leaves it clear. */
#define VHOST_INFLIGHT_LATE_BLOCKS (1ULL << 63)

struct vhost_inflight_entry {
	uint8_t inflight;
	uint8_t padding[5];
	uint16_t next;	  /* in the last batch of completions */
	uint64_t counter; /* the order in which requests were taken */
};

struct vhost_inflight_region {
	uint64_t features;
	uint16_t version; /* 0: new */
	uint16_t entry_count;
	uint16_t last_batch_head;
	uint16_t used_index;
	struct vhost_inflight_entry entries[];
};

/* One ring's writer. It never reads the region back, because the front end can change it. */
struct vhost_inflight {
	volatile struct vhost_inflight_region *region;
	uint64_t counter;
};

/* The distance between two queues' regions in an area. */
static inline size_t vhost_inflight_region_size(unsigned entry_count)
{
	return core_align_up(sizeof(struct vhost_inflight_region) +
				     entry_count * sizeof(struct vhost_inflight_entry),
			     CORE_CACHE_LINE);
}

/* Returns the descriptor of a new area. */
int vhost_inflight_create(size_t size);

/*
 * Takes over a region, new or left by another server, for a ring of `size` whose used index is
 * `used_index`. Fills `heads` with the requests to replay, oldest first, and returns their number.
 */
int vhost_inflight_recover(struct vhost_inflight *inflight, struct vhost_inflight_region *region,
			   unsigned entry_count, unsigned size, uint16_t used_index,
			   uint16_t *heads);

/* Notes whether a block that was written back might land late, if the server died now. */
void vhost_inflight_note_late_blocks(struct vhost_inflight *inflight, bool danger);
/* Whether any of an area's regions says so. */
bool vhost_inflight_has_late_blocks(const void *area, unsigned queue_count, unsigned entry_count);

void vhost_inflight_take(struct vhost_inflight *inflight, const uint16_t *heads, size_t count);
/* Before the used index moves past a batch of completions, and after. */
void vhost_inflight_begin_batch(struct vhost_inflight *inflight,
				const struct vring_used_elem *batch, size_t count);
void vhost_inflight_end_batch(struct vhost_inflight *inflight, const struct vring_used_elem *batch,
			      size_t count, uint16_t used_index);
