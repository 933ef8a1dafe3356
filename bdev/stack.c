#include "bdev/stack.h"

#include <errno.h>
#include <stdlib.h>

#include "bdev/layer.h"

static void child_done(struct bdev_io *io)
{
	struct stack_child *child = CORE_CONTAINER_OF(io, struct stack_child, io);
	struct stack_channel *channel = child->channel;
	struct bdev_io *parent = child->parent;
	int status = io->status;

	io->next = channel->idle;
	channel->idle = io;
	if (channel->waiting.head && !channel->base.quiesced)
		stack_forward(channel, bdev_io_queue_pop(&channel->waiting));
	channel->device->layer->forwarded(channel, parent, status);
}

static inline void submit_as(struct stack_channel *channel, struct stack_child *child,
			     void (*done)(struct bdev_io *io), struct bdev_io *io, uint8_t flags)
{
	child->parent = io;
	child->io = (struct bdev_io){
		.done = done,
		.iov = io->iov,
		.offset = io->op == BDEV_OP_FLUSH ? 0 : io->offset + channel->device->offset,
		.length = io->length,
		.iov_count = io->iov_count,
		.op = io->op,
		.flags = flags & (BDEV_IO_FUA | BDEV_IO_UNMAP | BDEV_IO_COPY | BDEV_IO_REPLAY |
				  BDEV_IO_UNLIMITED),
		.user = io->user,
	};
	bdev_submit(channel->base.channel, &child->io);
}

static inline void submit_child(struct stack_channel *channel, struct bdev_io *io, uint8_t flags)
{
	struct stack_child *child = CORE_CONTAINER_OF(channel->idle, struct stack_child, io);

	channel->idle = child->io.next;
	submit_as(channel, child, child_done, io, flags);
}

static uint8_t child_flags(const struct stack_channel *channel, const struct bdev_io *io)
{
	return io->flags | (channel->base.copy && io->op <= BDEV_OP_WRITE ? BDEV_IO_COPY : 0);
}

static void spare_done(struct bdev_io *io);

/* Other users' requests may be holding every other child, under a limit of the base. */
static void use_spare(struct stack_channel *channel)
{
	struct bdev_io *io = channel->waiting.head;

	if (io && bdev_io_stop_ns(io) && !channel->spare.parent && !channel->base.quiesced)
		submit_as(channel, &channel->spare, spare_done,
			  bdev_io_queue_pop(&channel->waiting), child_flags(channel, io));
}

static void spare_done(struct bdev_io *io)
{
	struct stack_channel *channel = CORE_CONTAINER_OF(io, struct stack_channel, spare.io);
	struct bdev_io *parent = channel->spare.parent;
	int status = io->status;

	channel->spare.parent = NULL;
	use_spare(channel);
	channel->device->layer->forwarded(channel, parent, status);
}

/* The requests of a user that is stopping go to the front. */
static void wait_for_child(struct stack_channel *channel, struct bdev_io *io)
{
	if (bdev_io_stop_ns(io) && channel->waiting.head) {
		io->next = channel->waiting.head;
		channel->waiting.head = io;
	} else {
		bdev_io_queue_push(&channel->waiting, io);
	}
	use_spare(channel);
}

void stack_hurry(void *opened)
{
	struct stack_channel *channel = opened;
	struct bdev_io_queue all = channel->waiting;
	struct bdev_io *io;

	channel->waiting.head = NULL;
	while ((io = bdev_io_queue_pop(&all)))
		wait_for_child(channel, io);
	bdev_hurry(channel->base.channel);
}

void stack_forward(struct stack_channel *channel, struct bdev_io *io)
{
	if (CORE_LIKELY(channel->direct && channel->idle))
		submit_child(channel, io, io->flags);
	else if (channel->base.quiesced || !channel->idle)
		wait_for_child(channel, io);
	else
		submit_child(channel, io, child_flags(channel, io));
}

static void base_changed(struct bdev_handle_channel *base)
{
	struct stack_channel *channel = CORE_CONTAINER_OF(base, struct stack_channel, base);

	channel->direct = !base->quiesced && !base->copy;
	while (!base->quiesced && channel->idle && channel->waiting.head)
		stack_forward(channel, bdev_io_queue_pop(&channel->waiting));
	use_spare(channel);
}

/* On the reactor, since the base may be quiesced as soon as its channel is open. */
static void adopt_base(void *base)
{
	base_changed(base);
}

static bool base_is_idle(struct bdev_handle_channel *base)
{
	struct stack_channel *channel = CORE_CONTAINER_OF(base, struct stack_channel, base);
	unsigned count = 0;

	for (const struct bdev_io *io = channel->idle; io; io = io->next)
		count++;
	return count == STACK_DEPTH && !channel->spare.parent;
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
	channel->base.changed = base_changed;
	channel->base.is_idle = base_is_idle;
	channel->device = stack;
	channel->reactor = reactor;
	channel->block = (uint8_t *)channel + stack->layer->channel_size;
	for (int i = 0; i < STACK_DEPTH; i++) {
		channel->children[i].channel = channel;
		channel->children[i].io.next = channel->idle;
		channel->idle = &channel->children[i].io;
	}
	if ((rc = bdev_handle_channel_open(stack->base, reactor, &channel->base)) < 0) {
		free(channel);
		return rc;
	}
	core_reactor_call(reactor, adopt_base, &channel->base);
	LIST_INSERT_HEAD(&stack->channels, channel, link);
	*opened = channel;
	return 0;
}

void stack_channel_close(void *device, void *opened)
{
	struct stack_channel *channel = opened;

	LIST_REMOVE(channel, link);
	bdev_handle_channel_close(&channel->base);
	free(channel);
}

static void relay(struct bdev_witness *witness, enum bdev_danger danger)
{
	struct stack_channel *channel =
		CORE_CONTAINER_OF(witness, struct stack_channel, base.witness);

	bdev_witnesses_tell(channel->witnesses, danger);
}

void stack_relay_danger(void *opened, struct bdev_witnesses *witnesses)
{
	struct stack_channel *channel = opened;

	channel->witnesses = witnesses;
	channel->base.witness.tell = relay;
	bdev_witness_move(&channel->base.witness, channel->base.channel);
}

int stack_map(void *device, struct core_dma_region *region)
{
	return bdev_handle_map(((struct stack_device *)device)->base, region);
}

void stack_unmap(void *device, struct core_dma_region *region)
{
	bdev_handle_unmap(((struct stack_device *)device)->base, region);
}

int stack_get_extent(void *device, const char *since, uint64_t offset, struct bdev_extent *extent)
{
	const struct stack_device *stack = device;
	CORE_CLEANUP(bdev_put_at) struct bdev *base = bdev_handle_get_bdev(stack->base);

	return bdev_get_extent(base, since, stack->offset + offset, extent->length, extent);
}

static int check_base(const struct bdev *layer, const struct bdev *base)
{
	if ((base->info.block_size != layer->info.block_size &&
	     base->info.block_size != layer->base->info.block_size) ||
	    base->size < layer->info.base_offset + layer->size ||
	    (base->read_only && !layer->read_only))
		return core_fail(-EINVAL,
				 "bdev %s does not fit on %s; give a base like its present one",
				 layer->name, base->name);
	for (const struct bdev *under = base; under; under = under->base)
		if (under == layer)
			return core_fail(-ELOOP,
					 "bdev %s cannot be built on itself; give another base",
					 layer->name);
	return 0;
}

int stack_set_base(struct bdev *layer, struct bdev *base, uint64_t timeout_ns)
{
	CORE_LOCK_SCOPE(&layer->control_lock);
	const struct stack_device *device = layer->device;
	int rc;

	if (layer->deleted)
		return core_fail(-ENODEV, "bdev %s has been deleted", layer->name);
	if ((rc = check_base(layer, base)) < 0 ||
	    (rc = bdev_handle_quiesce(device->base, base, timeout_ns)) < 0)
		return rc;
	if ((rc = bdev_set_base(layer, base)) == 0)
		bdev_handle_switch(device->base);
	bdev_handle_resume(device->base);
	return rc;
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
	bdev_handle_close(((struct stack_device *)device)->base);
	free(device);
}

int stack_create(const struct stack_layer *layer, struct stack_device *device, const char *name,
		 const char *base, const uuid_t uuid)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *found = bdev_find(base);
	struct bdev_definition definition = {
		.module = &layer->module,
		.device = device,
		.limits = { .native_fua = true },
		.base = found,
	};
	int rc;

	if (!device)
		return core_fail(-ENOMEM, "bdev %s: out of memory", name);
	device->layer = layer;
	if (!found) {
		rc = core_fail(-ENODEV, "bdev %s: its base %s does not exist; create that first",
			       name, base);
	} else if ((rc = bdev_handle_open(found, "bdev", name, &device->base)) == 0) {
		bdev_get_info(found, &definition.info);
		definition.info.name = name;
		uuid_copy(definition.info.uuid, uuid);
		definition.info.base_offset = device->offset;
		definition.info.size = device->size ?: definition.info.size - device->offset;
		definition.keeps_size = device->size != 0;
		/* A part has blocks of its own, and locks them at no cost to the other parts. */
		definition.limits.takes_sectors = device->size == 0;
		if (device->offset % definition.info.physical_block_size)
			definition.info.physical_block_size = 0;
		if (layer->define)
			layer->define(device, &definition);
		device->block_size = definition.info.block_size;
		rc = bdev_register(&definition);
	}
	if (rc < 0)
		stack_destroy(device);
	return rc;
}
