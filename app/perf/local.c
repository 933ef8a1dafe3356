#include "app/perf/local.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

int perf_local_open(struct perf_queue *queue, const struct perf_shape *shape, size_t state_size)
{
	unsigned ring_size = 1;
	struct core_reactor_info reactor;

	while (ring_size < shape->depth)
		ring_size *= 2;

	struct perf_local *local = core_alloc_lines(state_size + ring_size * sizeof(uint16_t));

	if (!local)
		return core_fail(-ENOMEM, "out of memory");
	core_reactor_get_info(queue->reactor, &reactor);

	int rc = core_dma_alloc((size_t)shape->depth * shape->io_size, reactor.numa_node,
				&local->region);

	if (rc < 0) {
		free(local);
		return rc;
	}
	local->poller = queue->poller;
	local->done = (uint16_t *)((char *)local + state_size);
	local->mask = ring_size - 1;
	queue->state = local;
	queue->buffers = local->region->addr;
	return 0;
}

void perf_local_close(struct perf_queue *queue)
{
	struct perf_local *local = queue->state;

	core_dma_put(local->region);
	free(local);
}

int perf_local_reap(struct perf_queue *queue, uint16_t *slots, unsigned max)
{
	struct perf_local *local = queue->state;
	unsigned count = CORE_MIN(max, local->tail - local->head);

	if (CORE_UNLIKELY(local->failure))
		return perf_request_fail(&queue->requests[local->failed_slot],
					 strerror(-local->failure));
	for (unsigned i = 0; i < count; i++)
		slots[i] = local->done[(local->head + i) & local->mask];
	local->head += count;
	return (int)count;
}
