/* A bdev of this process as a target. */
#include <errno.h>
#include <stdlib.h>

#include "app/perf/local.h"
#include "bdev/bdev.h"

struct bdev_target {
	struct perf_target target;
	struct bdev *bdev;
};

struct slot {
	struct bdev_io io;
	struct iovec iov;
	struct perf_local *owner;
	uint16_t index;
};

struct bdev_queue {
	struct perf_local local;
	struct bdev_channel *channel;
	struct bdev *bdev;
	bool mapped;
	struct slot slots[];
};

static void slot_done(struct bdev_io *io)
{
	struct slot *slot = CORE_CONTAINER_OF(io, struct slot, io);

	perf_local_complete(slot->owner, slot->index, io->status);
}

static void queue_submit(struct perf_queue *queue, const uint16_t *slots, unsigned count)
{
	struct bdev_queue *state = queue->state;
	struct bdev_io *batch[PERF_DEPTH_MAX];

	for (unsigned i = 0; i < count; i++) {
		const struct perf_request *request = &queue->requests[slots[i]];
		struct bdev_io *io = batch[i] = &state->slots[slots[i]].io;

		io->offset = request->offset;
		io->op = request->write ? BDEV_OP_WRITE : BDEV_OP_READ;
	}
	bdev_submit_batch(state->channel, batch, count);
}

static void queue_close(struct perf_queue *queue)
{
	struct bdev_queue *state = queue->state;

	bdev_channel_close(state->channel);
	if (state->mapped)
		bdev_unmap(state->bdev, state->local.region);
	perf_local_close(queue);
}

static int queue_open(struct perf_target *target, unsigned index, struct perf_queue *queue)
{
	const struct perf_shape *shape = &target->shape;
	int rc = perf_local_open(queue, shape,
				 sizeof(struct bdev_queue) + shape->depth * sizeof(struct slot));
	struct bdev_queue *state = queue->state;

	if (rc < 0)
		return rc;
	state->bdev = CORE_CONTAINER_OF(target, struct bdev_target, target)->bdev;
	if ((rc = bdev_channel_open(state->bdev, queue->reactor, &state->channel)) < 0) {
		queue_close(queue);
		return rc;
	}
	state->mapped = bdev_map(state->bdev, state->local.region) == 0;
	if (!state->mapped)
		core_log(CORE_LOG_WARNING, "%s; the figures include a copy", core_error());
	for (unsigned i = 0; i < shape->depth; i++)
		state->slots[i] = (struct slot){
			.io = { .done = slot_done,
				.iov = &state->slots[i].iov,
				.iov_count = 1,
				.length = shape->io_size,
				.flags = state->mapped ? 0 : BDEV_IO_COPY },
			.iov = { queue->buffers + (size_t)i * shape->io_size, shape->io_size },
			.owner = &state->local,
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
	.reap = perf_local_reap,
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
