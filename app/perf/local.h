/* What the queues of targets in this process share: their buffers, and the slots that are done. */
#pragma once

#include "app/perf/target.h"

/* It comes first in a queue's state. */
struct perf_local {
	struct core_poller *poller;
	/* The slots that have completed: a ring with free-running counters. */
	uint16_t *done;
	unsigned head, tail, mask;
	int failure; /* the status of a request that failed, or 0 */
	uint16_t failed_slot;
	struct core_dma_region *region;
};

/* Sets the queue's `buffers`, and its `state` to `state_size` zeroed bytes. */
int perf_local_open(struct perf_queue *queue, const struct perf_shape *shape, size_t state_size);
void perf_local_close(struct perf_queue *queue);
int perf_local_reap(struct perf_queue *queue, uint16_t *slots, unsigned max);

static inline void perf_local_complete(struct perf_local *local, uint16_t slot, int status)
{
	if (CORE_UNLIKELY(status < 0)) {
		local->failure = status;
		local->failed_slot = slot;
	}
	if (local->head == local->tail)
		core_poller_wake(local->poller);
	local->done[local->tail++ & local->mask] = slot;
}
