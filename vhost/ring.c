#include "vhost/ring.h"

#include <errno.h>
#include <stdlib.h>

#include "vhost/dirty_log.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "virtio's fields are used as they stand");

/* What each buffer of a long chain counts for in `batch_bytes`. */
#define SEGMENT_COST 1024

/* A guest reuses one queue's buffers on another, in an order that ThreadSanitizer cannot see. */
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
static char guests;
#define THROUGH_GUEST(order) __tsan_##order(&guests)
#else
#define THROUGH_GUEST(order) (void)0
#endif

static uint16_t load16(const uint16_t *field)
{
	return __atomic_load_n(field, __ATOMIC_RELAXED);
}

static bool fail(struct vhost_ring *ring, const char *why)
{
	ring->broken = ring->broken ?: why;
	return false;
}

/* Reads the next heads without taking them, and starts to fetch their descriptors. */
static unsigned peek(struct vhost_ring *ring, uint16_t heads[VHOST_RING_BATCH])
{
	const struct vring_avail *avail = ring->setup.avail;
	const struct vring_desc *table = ring->setup.desc;
	unsigned next = ring->avail_next, mask = ring->size - 1;
	unsigned ready = (uint16_t)(ring->avail_seen - next);
	/*
	 * A guest that waits for a whole batch and answers with another takes turns with us. Given
	 * half of one early, it works on that while we serve the rest.
	 */
	unsigned count = CORE_MIN(ready, (unsigned)VHOST_RING_BATCH >> ring->was_empty);

	if (CORE_UNLIKELY(ready > ring->size))
		return fail(ring, "the avail index jumped");
	for (size_t i = 0; i < count; i++) {
		size_t head = heads[i] = load16(&avail->ring[(next + i) & mask]);

		if (CORE_UNLIKELY(head > mask)) {
			fail(ring, "a head is outside the ring");
			return i;
		}
		__builtin_prefetch(&table[head]);
	}
	return count;
}

/*
 * The guest has just written every line that a request is made of, and each must cross from its
 * core. So a batch goes through in stages, each of which prefetches for the next.
 */
static unsigned read_chains(struct vhost_ring *ring, const uint16_t *heads, size_t count,
			    struct vhost_chain **chains)
{
	struct vhost_chain_reader *reader = &ring->reader;
	const char *tables[VHOST_RING_BATCH];
	int64_t budget = ring->batch_bytes;
	size_t i;

	for (i = 0; i < count; i++) {
		tables[i] =
			vhost_chain_find_table(reader, vhost_desc_load(&reader->table[heads[i]]));
		__builtin_prefetch(tables[i]);
		__builtin_prefetch(
			(const char *)((uintptr_t)tables[i] + 3 * sizeof *reader->table - 1));
	}
	for (i = 0; i < count && budget > 0; i++) {
		size_t head = heads[i];
		struct vhost_chain *chain = chains[i] = vhost_ring_chain(ring, head);

		if (CORE_UNLIKELY(ring->taken[head])) {
			fail(ring, "a head was offered while its request was in flight");
			break;
		}
		ring->taken[head] = true;
		if (CORE_UNLIKELY(!tables[i] ||
				  !vhost_chain_read_table(reader, chain, tables[i]))) {
			/* Nothing is kept of the reading above, so the guest gains nothing by a
			 * change. */
			const char *fault = vhost_chain_read(reader, chain,
							     vhost_desc_load(&reader->table[head]));

			if (fault) {
				fail(ring, fault);
				break;
			}
			budget -= chain->count * SEGMENT_COST;
		}
		__builtin_prefetch(chain->header);
		__builtin_prefetch(chain->status, 1);
		budget -= chain->length;
	}
	return i;
}

__attribute__((noinline)) static unsigned take_batch(struct vhost_ring *ring,
						     struct vhost_chain **chains)
{
	bool replaying = vhost_ring_is_replaying(ring);
	uint16_t fresh[VHOST_RING_BATCH];
	const uint16_t *heads = replaying ? &ring->replay[ring->replay_next] : fresh;
	unsigned count = replaying ? CORE_MIN((unsigned)(ring->replay_count - ring->replay_next),
					      VHOST_RING_BATCH)
				   : peek(ring, fresh);

	count = read_chains(ring, heads, count, chains);
	if (CORE_UNLIKELY(replaying)) {
		ring->replay_next += count;
	} else {
		vhost_inflight_take(&ring->inflight, heads, count);
		ring->avail_next += count;
		ring->was_empty = false;
	}
	return count;
}

unsigned vhost_ring_take(struct vhost_ring *ring, struct vhost_chain *chains[VHOST_RING_BATCH])
{
	/* Acquire: the heads and descriptors read later must be no older than this index. */
	if (ring->avail_seen == ring->avail_next)
		ring->avail_seen = __atomic_load_n(&ring->setup.avail->idx, __ATOMIC_ACQUIRE);
	if (ring->broken ||
	    (ring->avail_seen == ring->avail_next && !vhost_ring_is_replaying(ring))) {
		ring->was_empty = true;
		return 0;
	}
	THROUGH_GUEST(acquire);
	return take_batch(ring, chains);
}

static void mark(struct vhost_ring *ring, uint64_t guest_address, uint64_t size)
{
	if (!vhost_dirty_log_mark(ring->setup.log, guest_address, size))
		fail(ring, "the dirty log is too small for guest memory");
}

void vhost_ring_mark_written(struct vhost_ring *ring, const struct iovec *iov, unsigned count)
{
	for (unsigned i = 0; CORE_UNLIKELY(ring->setup.log) && i < count; i++)
		mark(ring, vhost_memory_to_guest(ring->setup.memory, iov[i].iov_base),
		     iov[i].iov_len);
}

static void mark_used(struct vhost_ring *ring, const void *field, size_t size)
{
	const struct vhost_ring_setup *setup = &ring->setup;

	if (setup->log && setup->log_used)
		mark(ring,
		     setup->used_guest_address + ((const char *)field - (const char *)setup->used),
		     size);
}

bool vhost_ring_publish(struct vhost_ring *ring)
{
	const struct vring_avail *avail = ring->setup.avail;
	const struct vring_used_elem *batch = ring->batch;
	struct vring_used *used = ring->setup.used;
	size_t count = ring->batch_end - batch, mask = ring->size - 1;
	uint16_t from = ring->used_shown, to = from + count;
	bool *taken = ring->taken;

	if (count == 0)
		return false;
	ring->batch_end = ring->batch;
	ring->used_shown = to;
	vhost_inflight_begin_batch(&ring->inflight, batch, count);
	/* All at once: the guest polls a line that the first entries share with the index. */
	for (size_t i = 0; i < count; i++) {
		used->ring[(from + i) & mask] = batch[i];
		taken[batch[i].id] = false;
	}
	THROUGH_GUEST(release);
	/* Release: a guest that sees this index must also see the data, statuses and entries. */
	__atomic_store_n(&used->idx, to, __ATOMIC_RELEASE);
	/* A mark cleared before the index has moved would lose its request in a crash. */
	__atomic_signal_fence(__ATOMIC_SEQ_CST);
	vhost_inflight_end_batch(&ring->inflight, batch, count, to);
	if (CORE_UNLIKELY(ring->setup.log)) {
		for (uint16_t i = from; i != to; i++)
			mark_used(ring, &used->ring[i & mask], sizeof used->ring[0]);
		mark_used(ring, &used->idx, sizeof used->idx);
	}

	/*
	 * The guest asks for an interrupt and then rereads the index; we do the mirror image. If
	 * our load overtook our store, each could miss the other, and the guest sleep on finished
	 * I/O.
	 */
	core_full_fence();
	if (ring->setup.event_idx)
		return vring_need_event(load16(&avail->ring[ring->size]), to, from);
	return !(load16(&avail->flags) & VRING_AVAIL_F_NO_INTERRUPT);
}

void vhost_ring_want_kicks(struct vhost_ring *ring, bool wanted)
{
	struct vring_used *used = ring->setup.used;
	uint16_t *field = &used->flags, value = wanted ? 0 : VRING_USED_F_NO_NOTIFY;

	/* An event index that is left behind draws a kick only when the avail index wraps to it. */
	if (ring->setup.event_idx) {
		field = (uint16_t *)&used->ring[ring->size];
		value = ring->avail_next - !wanted;
	}
	__atomic_store_n(field, value, __ATOMIC_RELAXED);
	mark_used(ring, field, sizeof *field);
	/* As in vhost_ring_publish(): the next look at the avail index must not overtake this
	 * store. */
	if (wanted)
		core_full_fence();
}

void vhost_ring_update(struct vhost_ring *ring, const struct vhost_ring_setup *setup)
{
	ring->setup = *setup;
	ring->reader.view = (struct vhost_memory_view){ .memory = setup->memory };
	ring->reader.table = setup->desc;
}

int vhost_ring_init(struct vhost_ring *ring, unsigned size, size_t chain_stride)
{
	*ring = (struct vhost_ring){
		.size = size,
		.batch_bytes = CORE_MIB,
		.chains = core_alloc_lines(size * chain_stride),
		.chain_stride = chain_stride,
		.taken = core_alloc_lines(size),
		.batch = core_alloc_lines(size * sizeof *ring->batch),
		.replay = calloc(size, sizeof *ring->replay),
	};
	if (!ring->chains || !ring->taken || !ring->batch || !ring->replay)
		return core_fail(-ENOMEM, "out of memory");
	ring->batch_end = ring->batch;
	for (unsigned head = 0; head < size; head++)
		vhost_ring_chain(ring, head)->head = head;
	return vhost_chain_reader_init(&ring->reader, size);
}

int vhost_ring_start(struct vhost_ring *ring, const struct vhost_ring_setup *setup,
		     struct vhost_inflight_region *region, unsigned entry_count)
{
	ring->used_shown = load16(&setup->used->idx);
	vhost_ring_update(ring, setup);
	if (!region) {
		region = ring->own_region =
			core_alloc_lines(vhost_inflight_region_size(ring->size));
		entry_count = ring->size;
	}
	if (!region)
		return core_fail(-ENOMEM, "out of memory");

	int count = vhost_inflight_recover(&ring->inflight, region, entry_count, ring->size,
					   ring->used_shown, ring->replay);

	if (count < 0)
		return count;
	ring->replay_count = count;
	ring->avail_seen = ring->avail_next = ring->used_shown + ring->replay_count;
	return 0;
}

void vhost_ring_release(struct vhost_ring *ring)
{
	/* A replay that broke must not come back after a reset, when its heads mean something else.
	 */
	for (unsigned i = ring->replay_next; ring->broken && i < ring->replay_count; i++)
		ring->inflight.region->entries[ring->replay[i]].inflight = 0;
	vhost_chain_reader_release(&ring->reader);
	free(ring->own_region);
	free(ring->replay);
	free(ring->batch);
	free(ring->taken);
	free(ring->chains);
}
