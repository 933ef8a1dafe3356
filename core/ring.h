/* DPDK's lockless ring, for many senders and one receiver, in ordinary memory. */
#pragma once

#ifndef RTE_USE_C11_MEM_MODEL /* DPDK sets it for most arm64 builds */
#define RTE_USE_C11_MEM_MODEL
#endif
#include <rte_ring.h>
#include <rte_ring_elem.h>
#include <stdlib.h>

#include "core/core.h"

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#else
#define __tsan_release(address) (void)(address) /* NOLINT */
#define __tsan_acquire(address) (void)(address) /* NOLINT */
#endif

/* `count` is a power of two, and `element_size` a multiple of 4. Release it with free(). */
static inline struct rte_ring *core_ring_create(unsigned count, unsigned element_size)
{
	/* DPDK's lines, which on arm64 are longer than ours. */
	struct rte_ring *ring =
		aligned_alloc(RTE_CACHE_LINE_SIZE, rte_ring_get_memsize_elem(element_size, count));

	if (ring)
		rte_ring_init(ring, "core", count, RING_F_SC_DEQ);
	return ring;
}

/*
 * ThreadSanitizer does not follow the ring's fences, so it is told what they order and the ring's
 * own copies are hidden from it.
 */
#define CORE_RING_FUNCTION __attribute__((no_sanitize_thread)) static inline

CORE_RING_FUNCTION bool core_ring_push(struct rte_ring *ring, void *element, unsigned size)
{
	__tsan_release(ring);
	return rte_ring_mp_enqueue_elem(ring, element, size) == 0;
}

CORE_RING_FUNCTION bool core_ring_pop(struct rte_ring *ring, void *element, unsigned size)
{
	if (rte_ring_sc_dequeue_elem(ring, element, size) != 0)
		return false;
	__tsan_acquire(ring);
	return true;
}

static inline bool core_ring_empty(const struct rte_ring *ring)
{
	return __atomic_load_n(&ring->prod.tail, __ATOMIC_RELAXED) ==
	       __atomic_load_n(&ring->cons.tail, __ATOMIC_RELAXED);
}
