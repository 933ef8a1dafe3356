#include "bdev/stack.h"

#include <errno.h>
#include <stdlib.h>

static void child_done(struct bdev_io *io)
{
	struct stack_child *child = CORE_CONTAINER_OF(io, struct stack_child, io);
	struct stack_channel *channel = child->channel;
	struct bdev_io *parent = child->parent;
	int status = io->status;

	io->next = channel->idle;
	channel->idle = io;
	if (channel->waiting.head)
		stack_forward(channel, bdev_io_queue_pop(&channel->waiting));
	channel->device->layer->forwarded(channel, parent, status);
}

void stack_forward(struct stack_channel *channel, struct bdev_io *io)
{
	if (!channel->idle) {
		bdev_io_queue_push(&channel->waiting, io);
		return;
	}

	struct stack_child *child = CORE_CONTAINER_OF(channel->idle, struct stack_child, io);

	channel->idle = child->io.next;
	child->parent = io;
	child->channel = channel;
	child->io = (struct bdev_io){
		.done = child_done,
		.iov = io->iov,
		.offset = io->op == BDEV_OP_FLUSH ? 0 : io->offset + channel->device->offset,
		.length = io->length,
		.iov_count = io->iov_count,
		.op = io->op,
		.flags = io->flags & (BDEV_IO_FUA | BDEV_IO_UNMAP | BDEV_IO_COPY | BDEV_IO_REPLAY),
	};
	bdev_submit(channel->base, &child->io);
}

void stack_submit(void *channel, struct bdev_io *io)
{
	stack_forward(channel, io);
}

int stack_channel_open(void *device, struct core_reactor *reactor, void **opened)
{
	struct stack_device *stack = device;
	struct stack_channel *channel =
		core_alloc_lines(stack->layer->channel_size + stack->block_size);
	int rc;

	if (!channel)
		return core_fail(-ENOMEM, "%s layer: out of memory", stack->layer->module.name);
	if ((rc = bdev_channel_open(stack->base, reactor, &channel->base)) < 0) {
		free(channel);
		return rc;
	}
	channel->device = stack;
	channel->reactor = reactor;
	channel->block = (uint8_t *)channel + stack->layer->channel_size;
	for (int i = 0; i < STACK_DEPTH; i++) {
		channel->children[i].io.next = channel->idle;
		channel->idle = &channel->children[i].io;
	}
	LIST_INSERT_HEAD(&stack->channels, channel, link);
	*opened = channel;
	return 0;
}

void stack_channel_close(void *device, void *opened)
{
	struct stack_channel *channel = opened;

	LIST_REMOVE(channel, link);
	bdev_channel_close(channel->base);
	free(channel);
}

void stack_release(struct stack_device *device)
{
	struct stack_channel *channel;

	if (!device->layer->release)
		return;
	LIST_FOREACH(channel, &device->channels, link)
		core_reactor_call(channel->reactor, device->layer->release, channel);
}

void stack_begin_delete(void *device)
{
	__atomic_store_n(&((struct stack_device *)device)->deleting, true, __ATOMIC_RELAXED);
	stack_release(device);
}

void stack_destroy(void *device)
{
	bdev_put(((struct stack_device *)device)->base);
	free(device);
}

int stack_create(const struct stack_layer *layer, struct stack_device *device, const char *name,
		 const char *base, const uuid_t uuid)
{
	struct bdev_definition definition = {
		.module = &layer->module,
		.device = device,
		.limits = { .native_fua = true },
	};
	int rc;

	if (!device)
		return core_fail(-ENOMEM, "bdev %s: out of memory", name);
	device->layer = layer;
	device->base = definition.base = bdev_find(base);
	if (device->base) {
		bdev_get_info(device->base, &definition.info);
		definition.info.name = name;
		uuid_copy(definition.info.uuid, uuid);
		definition.info.base_offset = device->offset;
		definition.info.size = device->size ?: definition.info.size;
		definition.keeps_size = device->size != 0;
		if (device->offset % definition.info.physical_block_size)
			definition.info.physical_block_size = 0;
		device->block_size = definition.info.block_size;
		rc = bdev_register(&definition);
	} else {
		rc = core_fail(-ENODEV, "bdev %s: its base %s does not exist; create that first",
			       name, base);
	}
	if (rc < 0)
		stack_destroy(device);
	return rc;
}
