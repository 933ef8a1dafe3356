/* A bdev of this process as a target. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "app/perf/target.h"
#include "bdev/bdev.h"

struct bdev_target {
	struct perf_target target;
	struct bdev *bdev;
};

struct slot {
	struct bdev_io io;
	struct iovec iov;
	struct bdev_queue *owner;
	uint16_t index;
};

struct bdev_queue {
	struct bdev_channel *channel;
	struct core_poller *poller;
	/* The slots that have completed: a ring with free-running counters. */
	uint16_t *done;
	unsigned head, tail, mask;
	const struct slot *failed;

	struct bdev *bdev;
	struct core_dma_region *region;
	bool mapped;
	struct slot slots[];
};

static void slot_done(struct bdev_io *io)
{
	struct slot *slot = CORE_CONTAINER_OF(io, struct slot, io);
	struct bdev_queue *state = slot->owner;

	if (CORE_UNLIKELY(io->status < 0))
		state->failed = slot;
	if (state->head == state->tail)
		core_poller_wake(state->poller);
	state->done[state->tail++ & state->mask] = slot->index;
}

static void queue_submit(struct perf_queue *queue, const uint16_t *slots, unsigned count)
{
	struct bdev_queue *state = queue->state;

	for (unsigned i = 0; i < count; i++) {
		const struct perf_request *request = &queue->requests[slots[i]];
		struct bdev_io *io = &state->slots[slots[i]].io;

		io->offset = request->offset;
		io->op = request->write ? BDEV_OP_WRITE : BDEV_OP_READ;
		bdev_submit(state->channel, io);
	}
}

static int queue_reap(struct perf_queue *queue, uint16_t *slots, unsigned max)
{
	struct bdev_queue *state = queue->state;
	unsigned count = CORE_MIN(max, state->tail - state->head);

	if (CORE_UNLIKELY(state->failed))
		return perf_request_fail(&queue->requests[state->failed->index],
					 strerror(-state->failed->io.status));
	for (unsigned i = 0; i < count; i++)
		slots[i] = state->done[(state->head + i) & state->mask];
	state->head += count;
	return (int)count;
}

static void queue_close(struct perf_queue *queue)
{
	struct bdev_queue *state = queue->state;

	bdev_channel_close(state->channel);
	if (state->mapped)
		bdev_unmap(state->bdev, state->region);
	core_dma_put(state->region);
	free(state);
}

static int queue_open(struct perf_target *target, unsigned index, struct perf_queue *queue)
{
	const struct perf_shape *shape = &target->shape;
	unsigned ring_size = 1;
	struct core_reactor_info reactor;
	int rc;

	while (ring_size < shape->depth)
		ring_size *= 2;
	struct bdev_queue *state = core_alloc_lines(
		sizeof(*state) + shape->depth * sizeof(struct slot) + ring_size * sizeof(uint16_t));

	if (!state)
		return core_fail(-ENOMEM, "out of memory");
	queue->state = state;
	state->poller = queue->poller;
	state->done = (uint16_t *)&state->slots[shape->depth];
	state->mask = ring_size - 1;
	state->bdev = CORE_CONTAINER_OF(target, struct bdev_target, target)->bdev;
	core_reactor_get_info(queue->reactor, &reactor);
	rc = core_dma_alloc((size_t)shape->depth * shape->io_size, reactor.numa_node,
			    &state->region);
	if (rc == 0)
		rc = bdev_channel_open(state->bdev, queue->reactor, &state->channel);
	if (rc < 0) {
		queue_close(queue);
		return rc;
	}
	state->mapped = bdev_map(state->bdev, state->region) == 0;
	if (!state->mapped)
		core_log(CORE_LOG_WARNING, "%s; the figures include a copy", core_error());
	queue->buffers = state->region->addr;
	for (unsigned i = 0; i < shape->depth; i++)
		state->slots[i] = (struct slot){
			.io = { .done = slot_done,
				.iov = &state->slots[i].iov,
				.iov_count = 1,
				.length = shape->io_size,
				.flags = state->mapped ? 0 : BDEV_IO_COPY },
			.iov = { queue->buffers + (size_t)i * shape->io_size, shape->io_size },
			.owner = state,
			.index = i,
		};
	return 0;
}

static void target_destroy(struct perf_target *target)
{
	struct bdev_target *self = CORE_CONTAINER_OF(target, struct bdev_target, target);

	bdev_put(self->bdev);
	free(self);
}

static const struct perf_target_ops ops = {
	.open = queue_open,
	.close = queue_close,
	.destroy = target_destroy,
	.submit = queue_submit,
	.reap = queue_reap,
};

int perf_bdev_create(const char *name, const struct perf_shape *shape, struct perf_target **target)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(name);
	struct bdev_target *self;
	struct bdev_info info;

	if (!bdev)
		return core_fail(-ENODEV, "%s: no such bdev; give -T one that -c or --disk creates",
				 name);
	self = malloc(sizeof(*self));
	if (!self)
		return core_fail(-ENOMEM, "out of memory");
	bdev_get_info(bdev, &info);
	self->bdev = bdev_get(bdev);
	self->target = (struct perf_target){
		.ops = &ops,
		.name = info.name,
		.size = info.size,
		.block_size = info.block_size,
		.read_only = info.read_only,
		.shape = *shape,
	};
	*target = &self->target;
	return 0;
}
