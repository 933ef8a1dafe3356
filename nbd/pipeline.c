#include "nbd/pipeline.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#define PIPELINE_OF(pointer, member) CORE_CONTAINER_OF(pointer, struct nbd_pipeline, member)

/* ---- On the reactor ---- */

static void wake_thread(struct core_task *task)
{
	eventfd_write(PIPELINE_OF(task, wake)->wake_fd, 1);
}

/* The slot is the thread's from the store on. */
static void hand_back(struct nbd_slot *slot)
{
	core_task_defer(&slot->pipeline->wake);
	slot->is_done = true;
}

static void complete(struct bdev_io *io)
{
	struct nbd_slot *slot = CORE_CONTAINER_OF(io, struct nbd_slot, io);

	slot->pipeline->in_flight--;
	hand_back(slot);
}

static void submit_published(void *arg)
{
	struct nbd_pipeline *pipeline = arg;
	struct bdev_io *batch[NBD_SLOTS];
	unsigned count = 0, end = pipeline->published;

	if (pipeline->channel.quiesced)
		return;
	while (pipeline->submitted != end) {
		struct nbd_slot *slot = nbd_pipeline_slot(pipeline, pipeline->submitted++);

		if (!slot->has_io) {
			hand_back(slot);
			continue;
		}
		slot->io.iov_count = slot->data.iov_len > 0;
		if (slot->io.iov_count && (pipeline->channel.copy || !pipeline->is_mapped))
			slot->io.flags |= BDEV_IO_COPY;
		batch[count++] = &slot->io;
	}
	pipeline->in_flight += count;
	if (count)
		bdev_submit_batch(pipeline->channel.channel, batch, count);
}

static void channel_changed(struct bdev_handle_channel *channel)
{
	submit_published(PIPELINE_OF(channel, channel));
}

static bool channel_is_idle(struct bdev_handle_channel *channel)
{
	return PIPELINE_OF(channel, channel)->in_flight == 0;
}

static void hurry(void *arg)
{
	struct nbd_pipeline *pipeline = arg;

	pipeline->user.stop_ns = pipeline->user.stop_ns ?: core_now();
	bdev_hurry(pipeline->channel.channel);
}

static void cancel_wake(void *arg)
{
	core_task_cancel(&((struct nbd_pipeline *)arg)->wake);
}

/* ---- On the connection's thread ---- */

static void release(struct nbd_pipeline *pipeline)
{
	bdev_handle_channel_close(&pipeline->channel);
	if (pipeline->is_mapped)
		bdev_handle_unmap(pipeline->handle, pipeline->buffers);
	core_dma_put(pipeline->buffers);
	core_reactor_unclaim(pipeline->reactor);
	free(pipeline);
}

int nbd_pipeline_open(struct bdev_handle *handle, int wake_fd, struct nbd_pipeline **opened)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_handle_get_bdev(handle);
	struct nbd_pipeline *pipeline = core_alloc_lines(sizeof(*pipeline));
	struct bdev_info info;
	int rc;

	if (!pipeline)
		return core_fail(-ENOMEM, "the server is out of memory");
	bdev_get_info(bdev, &info);
	pipeline->handle = handle;
	pipeline->wake_fd = wake_fd;
	pipeline->reactor = core_reactor_claim(NULL, info.numa_node);
	pipeline->wake.run = wake_thread;
	pipeline->channel.changed = channel_changed;
	pipeline->channel.is_idle = channel_is_idle;
	if ((rc = core_dma_alloc(NBD_SLOTS * NBD_SLOT_SIZE, info.numa_node, &pipeline->buffers)) <
		    0 ||
	    (rc = bdev_handle_channel_open(handle, pipeline->reactor, &pipeline->channel)) < 0) {
		release(pipeline);
		return rc;
	}
	pipeline->is_mapped = bdev_handle_map(handle, pipeline->buffers) == 0;
	for (unsigned i = 0; i < NBD_SLOTS; i++) {
		struct nbd_slot *slot = &pipeline->slots[i];

		slot->pipeline = pipeline;
		slot->data.iov_base = (char *)pipeline->buffers->addr + i * NBD_SLOT_SIZE;
		slot->io.iov = &slot->data;
		slot->io.done = complete;
		slot->io.user = &pipeline->user;
	}
	*opened = pipeline;
	return 0;
}

void nbd_pipeline_publish(struct nbd_pipeline *pipeline)
{
	if (pipeline->published == pipeline->filled)
		return;
	pipeline->published = pipeline->filled;
	if (core_reactor_send(pipeline->reactor, submit_published, pipeline) < 0)
		core_reactor_call(pipeline->reactor, submit_published, pipeline);
}

void nbd_pipeline_close(struct nbd_pipeline *pipeline, const _Atomic bool *must_hurry)
{
	eventfd_t count;

	for (; pipeline->retired != pipeline->published; pipeline->retired++) {
		while (!nbd_pipeline_slot(pipeline, pipeline->retired)->is_done) {
			if (*must_hurry)
				core_reactor_call(pipeline->reactor, hurry, pipeline);
			poll(&(struct pollfd){ pipeline->wake_fd, POLLIN, 0 }, 1, -1);
			eventfd_read(pipeline->wake_fd, &count);
		}
	}
	/* This also comes after every message that was sent. */
	core_reactor_call(pipeline->reactor, cancel_wake, pipeline);
	release(pipeline);
}
