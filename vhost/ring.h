/*
 * A split virtqueue, on plain memory: no socket, descriptor or reactor. Everything that it reads
 * from the guest is read once, and checked as a copy.
 */
#pragma once

#include "vhost/chain.h"
#include "vhost/inflight.h"

/* Enough to share the cost of a cache miss, and few enough that the guest works on meanwhile. */
#define VHOST_RING_BATCH 32

/* What may change while a ring runs. */
struct vhost_ring_setup {
	const struct vring_desc *desc;
	const struct vring_avail *avail;
	struct vring_used *used;
	const struct vhost_memory *memory;
	const struct core_dma_region *log; /* NULL unless the guest is migrating */
	bool log_used;
	uint64_t used_guest_address; /* for the log */
	bool event_idx;
};

struct vhost_ring {
	struct vhost_ring_setup setup;
	struct vhost_chain_reader reader;
	struct vhost_inflight inflight;
	uint16_t size;
	/* Free-running, so that they wrap as the guest's do. */
	uint16_t avail_next;
	uint16_t avail_seen;
	uint16_t used_shown;
	uint16_t replay_next;
	uint16_t replay_count;
	bool was_empty;	      /* at the last look */
	uint32_t batch_bytes; /* a batch ends after so many, so that other disks get their turn */
	const char *broken;   /* why the ring takes no more requests, or NULL */

	char *chains; /* one for each head, `chain_stride` apart */
	size_t chain_stride;
	bool *taken; /* for each head: from the avail ring until its completion is shown */
	struct vring_used_elem *batch; /* completed, and not yet shown */
	struct vring_used_elem *batch_end;
	uint16_t *replay;
	struct vhost_inflight_region *own_region; /* stands in when the front end gives none */
};

/* The bytes that each part of a ring takes, its event index included. */
#define VHOST_DESC_BYTES(size) (16ULL * (size))
#define VHOST_AVAIL_BYTES(size) (6 + 2ULL * (size))
#define VHOST_USED_BYTES(size) (6 + 8ULL * (size))

/* Each chain begins an object of `chain_stride` bytes, which is the caller's beyond the chain. */
int vhost_ring_init(struct vhost_ring *ring, unsigned size, size_t chain_stride);
/*
 * Starts at the used index, with whatever `region` (of `entry_count`; or NULL) says was in flight.
 * That is right after a clean stop and after a crash, which the front end's own base is not.
 */
int vhost_ring_start(struct vhost_ring *ring, const struct vhost_ring_setup *setup,
		     struct vhost_inflight_region *region, unsigned entry_count);
/* Also after a failed init. */
void vhost_ring_release(struct vhost_ring *ring);
void vhost_ring_update(struct vhost_ring *ring, const struct vhost_ring_setup *setup);

static inline struct vhost_chain *vhost_ring_chain(const struct vhost_ring *ring, unsigned head)
{
	return (struct vhost_chain *)(ring->chains + head * ring->chain_stride);
}

/* Whether the next requests taken are ones that an earlier server left in flight. */
static inline bool vhost_ring_is_replaying(const struct vhost_ring *ring)
{
	return ring->replay_next != ring->replay_count && !ring->broken;
}

/* Takes a batch of requests, and returns how many. Check `broken` afterwards. */
unsigned vhost_ring_take(struct vhost_ring *ring, struct vhost_chain *chains[VHOST_RING_BATCH]);
/* Notes that guest memory was written, if a migration needs to know. */
void vhost_ring_mark_written(struct vhost_ring *ring, const struct iovec *iov, unsigned count);

static inline void vhost_ring_complete(struct vhost_ring *ring, const struct vhost_chain *chain,
				       uint32_t written)
{
	*ring->batch_end++ = (struct vring_used_elem){ chain->head, written };
}

/* Shows the guest what was completed. Returns true if it wants an interrupt. */
bool vhost_ring_publish(struct vhost_ring *ring);
/* Asks for kicks, or for none. Take once more after asking for them. */
void vhost_ring_want_kicks(struct vhost_ring *ring, bool wanted);
