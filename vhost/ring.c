#include "vhost/ring.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "vhost/dirty_log.h"
#include "vhost/vhost.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "virtio's fields are used as they stand");

/* A batch ends early after this many buffers or bytes, so that other disks get their turn. */
#define BATCH_SEGMENTS 1024
#define BATCH_BYTES CORE_MIB

/* An indirect table may lie at any address. */
typedef uint64_t __attribute__((may_alias, aligned(1))) unaligned_word;

static uint16_t load16(const uint16_t *field)
{
	return __atomic_load_n(field, __ATOMIC_RELAXED);
}

static struct vring_desc load_desc(const void *at)
{
	const volatile unaligned_word *words = at;
	uint64_t address = words[0], rest = words[1];

	return (struct vring_desc){ address, (uint32_t)rest, (uint16_t)(rest >> 32), rest >> 48 };
}

static bool fail(struct vhost_ring *ring, const char *why)
{
	ring->broken = ring->broken ?: why;
	return false;
}

static bool append(struct vhost_ring *ring, struct vhost_chain *chain, void *base, size_t length)
{
	if (chain->count == VHOST_MAX_SEGMENTS)
		return fail(ring, "a request has too many buffers");
	if (chain->count == VHOST_CHAIN_INLINE) {
		chain->iov = (struct iovec *)ring->long_chains->addr +
			     (size_t)chain->head * VHOST_MAX_SEGMENTS;
		memcpy(chain->iov, chain->inline_iov, sizeof chain->inline_iov);
	}
	chain->iov[chain->count++] = (struct iovec){ base, length };
	return true;
}

/* Adds a buffer, in one piece for each region. *missing says whether it ends outside them. */
static bool add_buffer(struct vhost_ring *ring, struct vhost_chain *chain, struct vring_desc desc,
		       bool *missing)
{
	if (desc.flags & VRING_DESC_F_WRITE)
		chain->writable_bytes += desc.len;
	else if (chain->writable_bytes == 0)
		chain->readable_bytes += desc.len;
	else
		return fail(ring, "a request has a readable buffer after a writable one");

	for (uint64_t done = 0, step; done < desc.len; done += step) {
		step = desc.len - done;

		void *base = vhost_memory_seek(&ring->view, desc.addr + done, &step);

		*missing = !base;
		if (*missing) {
			chain->stray = true;
			break;
		}
		if (!append(ring, chain, base, step))
			return false;
	}
	return true;
}

/* Follows a chain of any shape from its first descriptor. */
__attribute__((noinline)) static bool walk(struct vhost_ring *ring, struct vhost_chain *chain,
					   struct vring_desc desc)
{
	uint32_t table_size = ring->size, index;
	bool indirect = false, missing = false;
	uint64_t table = 0;

	chain->count = 0;
	chain->readable_bytes = chain->writable_bytes = 0;
	/* Room for a table and empty buffers, beyond those that append() allows. */
	for (unsigned steps = 0; steps < VHOST_MAX_SEGMENTS + 8; steps++) {
		if (desc.flags & VRING_DESC_F_INDIRECT) {
			if (indirect || desc.flags & VRING_DESC_F_NEXT || desc.len % sizeof desc ||
			    desc.addr + desc.len < desc.addr)
				return fail(ring, "an indirect table is malformed");
			indirect = true;
			table = desc.addr;
			table_size = desc.len / sizeof desc;
			index = 0;
		} else if (!add_buffer(ring, chain, desc, &missing)) {
			return false;
		} else if (desc.flags & VRING_DESC_F_NEXT) {
			index = desc.next;
		} else {
			return (chain->writable_bytes > 0 && !missing) ||
			       fail(ring, "a request has no status byte in guest memory");
		}

		char *at;

		if (index >= table_size)
			return fail(ring, "a descriptor's index is outside its table");
		if (!indirect)
			desc = load_desc(&ring->setup.desc[index]);
		else if (vhost_memory_guess(&ring->view, table + index * sizeof desc, sizeof desc,
					    &at))
			desc = load_desc(at);
		else if (!vhost_memory_read(&ring->view, table + index * sizeof desc, &desc,
					    sizeof desc))
			return fail(ring, "an indirect table is outside guest memory");
	}
	return fail(ring, "a request's descriptors loop, or are too many");
}

/*
 * Most requests are a table of three in a row (a header, one buffer and a status) in the region
 * last used. This takes that shape with no loop, and leaves every other to walk().
 */
static bool walk_common(const struct vhost_ring *ring, struct vhost_chain *chain, const char *table)
{
	struct vring_desc first = load_desc(table), second = load_desc(table + sizeof first),
			  third = load_desc(table + 2 * sizeof first);
	char *bases[3];

	if (first.flags != VRING_DESC_F_NEXT || first.next != 1 ||
	    (second.flags & ~VRING_DESC_F_WRITE) != VRING_DESC_F_NEXT || second.next != 2 ||
	    third.flags != VRING_DESC_F_WRITE ||
	    !vhost_memory_guess(&ring->view, first.addr, first.len, &bases[0]) ||
	    !vhost_memory_guess(&ring->view, second.addr, second.len, &bases[1]) ||
	    !vhost_memory_guess(&ring->view, third.addr, third.len, &bases[2]))
		return false;

	uint64_t written = second.flags & VRING_DESC_F_WRITE ? second.len : 0;

	chain->inline_iov[0] = (struct iovec){ bases[0], first.len };
	chain->inline_iov[1] = (struct iovec){ bases[1], second.len };
	chain->inline_iov[2] = (struct iovec){ bases[2], third.len };
	chain->count = 3;
	chain->readable_bytes = first.len + (second.len - written);
	chain->writable_bytes = written + third.len;
	return true;
}

/* Reads the next heads without taking them, and starts to fetch their descriptors. */
static unsigned peek(struct vhost_ring *ring, uint16_t heads[VHOST_RING_BATCH])
{
	const struct vring_avail *avail = ring->setup.avail;

	if (CORE_UNLIKELY(vhost_ring_is_replaying(ring))) {
		unsigned count = CORE_MIN(ring->replay_count - ring->replay_next, VHOST_RING_BATCH);

		memcpy(heads, &ring->replay[ring->replay_next], count * sizeof *heads);
		return count;
	}
	/* Acquire: the heads and descriptors read below must be no older than this index. */
	if (ring->avail_seen == ring->avail_next)
		ring->avail_seen = __atomic_load_n(&avail->idx, __ATOMIC_ACQUIRE);

	uint16_t ready = ring->avail_seen - ring->avail_next, mask = ring->size - 1;
	unsigned count = CORE_MIN(ready, VHOST_RING_BATCH);

	if (CORE_UNLIKELY(ready > ring->size))
		return fail(ring, "the avail index jumped");
	for (unsigned i = 0; i < count; i++) {
		heads[i] = load16(&avail->ring[(ring->avail_next + i) & mask]);
		if (CORE_UNLIKELY(heads[i] > mask)) {
			fail(ring, "a head is outside the ring");
			return i;
		}
		__builtin_prefetch(&ring->setup.desc[heads[i]]);
	}
	return count;
}

/*
 * The guest has just written every line that a request is made of, and each must cross from its
 * core. So a batch goes through in stages, each of which prefetches for the next.
 */
unsigned vhost_ring_take(struct vhost_ring *ring, struct vhost_chain *chains[VHOST_RING_BATCH])
{
	uint16_t heads[VHOST_RING_BATCH];
	struct vring_desc firsts[VHOST_RING_BATCH];
	char *tables[VHOST_RING_BATCH];
	bool replaying = vhost_ring_is_replaying(ring);
	unsigned count = ring->broken ? 0 : peek(ring, heads), taken, segments = 0;
	uint64_t bytes = 0;

	if (count == 0)
		return 0;
	for (unsigned i = 0; i < count; i++) {
		struct vring_desc desc = firsts[i] = load_desc(&ring->setup.desc[heads[i]]);

		if (desc.flags == VRING_DESC_F_INDIRECT && desc.len == 3 * sizeof desc &&
		    vhost_memory_guess(&ring->view, desc.addr, desc.len, &tables[i])) {
			__builtin_prefetch(tables[i]);
			__builtin_prefetch(tables[i] + desc.len - 1);
		} else {
			tables[i] = NULL;
		}
	}
	for (taken = 0; taken < count && segments < BATCH_SEGMENTS && bytes < BATCH_BYTES;
	     taken++) {
		struct vhost_chain *chain = chains[taken] = vhost_ring_chain(ring, heads[taken]);

		if (CORE_UNLIKELY(chain->taken)) {
			fail(ring, "a head was offered while its request was in flight");
			break;
		}
		chain->iov = chain->inline_iov;
		chain->stray = false;
		if (!(tables[taken] && walk_common(ring, chain, tables[taken])) &&
		    !walk(ring, chain, firsts[taken]))
			break;
		__builtin_prefetch(chain->iov[0].iov_base);
		__builtin_prefetch(chain->iov[chain->count - 1].iov_base, 1);
		chain->taken = true;
		segments += chain->count;
		bytes += chain->readable_bytes + chain->writable_bytes;
		if (CORE_LIKELY(!replaying))
			vhost_inflight_take(&ring->inflight, chain->head);
	}
	if (replaying)
		ring->replay_next += taken;
	else
		ring->avail_next += taken;
	return taken;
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

void vhost_ring_complete(struct vhost_ring *ring, const struct vhost_chain *chain, uint32_t written)
{
	uint16_t slot = ring->used_next++ & (ring->size - 1);

	ring->setup.used->ring[slot] = (struct vring_used_elem){ chain->head, written };
	ring->batch[slot] = chain->head;
	vhost_inflight_add_to_batch(&ring->inflight, chain->head);
}

bool vhost_ring_publish(struct vhost_ring *ring)
{
	const struct vring_avail *avail = ring->setup.avail;
	struct vring_used *used = ring->setup.used;
	uint16_t from = ring->used_shown, to = ring->used_next, mask = ring->size - 1;

	if (from == to)
		return false;
	ring->used_shown = to;
	/* Release: a guest that sees this index must also see the data, statuses and entries. */
	__atomic_store_n(&used->idx, to, __ATOMIC_RELEASE);
	/* A mark cleared before the index has moved would lose its request in a crash. */
	__atomic_signal_fence(__ATOMIC_SEQ_CST);
	for (uint16_t i = from; i != to; i++) {
		uint16_t head = ring->batch[i & mask];

		vhost_inflight_clear(&ring->inflight, head);
		vhost_ring_chain(ring, head)->taken = false;
	}
	vhost_inflight_end_batch(&ring->inflight, to);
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
	ring->view = (struct vhost_memory_view){ .memory = setup->memory };
}

int vhost_ring_init(struct vhost_ring *ring, unsigned size, const struct vhost_ring_setup *setup,
		    struct vhost_inflight_region *region, unsigned entry_count, size_t chain_stride)
{
	*ring = (struct vhost_ring){
		.size = size,
		.used_next = load16(&setup->used->idx),
		.chains = core_alloc_lines(size * chain_stride),
		.chain_stride = chain_stride,
		.batch = core_alloc_lines(size * sizeof *ring->batch),
		.replay = calloc(size, sizeof *ring->replay),
	};
	vhost_ring_update(ring, setup);
	if (!region) {
		region = ring->own_region = core_alloc_lines(vhost_inflight_region_size(size));
		entry_count = size;
	}
	if (!ring->chains || !ring->batch || !ring->replay || !region)
		return core_fail(-ENOMEM, "out of memory");

	/* Only the pages that long chains reach become resident. */
	int rc = core_dma_reserve((size_t)size * VHOST_MAX_SEGMENTS * sizeof(struct iovec),
				  &ring->long_chains);

	if (rc < 0 || (rc = vhost_inflight_recover(&ring->inflight, region, entry_count, size,
						   ring->used_next, ring->replay)) < 0)
		return rc;
	ring->replay_count = rc;
	ring->used_shown = ring->used_next;
	ring->avail_seen = ring->avail_next = ring->used_next + ring->replay_count;
	for (unsigned head = 0; head < size; head++)
		vhost_ring_chain(ring, head)->head = head;
	return 0;
}

void vhost_ring_release(struct vhost_ring *ring)
{
	/* A replay that broke must not come back after a reset, when its heads mean something else.
	 */
	for (unsigned i = ring->replay_next; ring->broken && i < ring->replay_count; i++)
		vhost_inflight_clear(&ring->inflight, ring->replay[i]);
	core_dma_put(ring->long_chains);
	free(ring->own_region);
	free(ring->replay);
	free(ring->batch);
	free(ring->chains);
}
