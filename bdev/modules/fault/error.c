/* The error layer: fails, stalls or corrupts the requests that it is told to. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/fault/fault.h"
#include "bdev/stack.h"

/* Words of a request's scratch space. */
enum { CORRUPT_OFFSET, CORRUPT_VALUE };

/* Every field is atomic. A reactor that takes one from `count` then reads the rest. */
struct error_fault {
	uint32_t count;
	uint32_t kind;
	uint32_t min_depth;
	uint8_t corrupt_value;
	uint64_t corrupt_offset;
};

struct error_device {
	struct stack_device stack;
	struct error_fault faults[BDEV_OP_COUNT];
};

struct error_channel {
	struct stack_channel stack;
	unsigned in_flight;
	struct bdev_io_queue stalled;
	/*
	 * The caller's buffer must not change, so a write is corrupted afterwards: one block is
	 * written again from a spoilt copy. The head of the queue is the one being patched.
	 */
	struct bdev_io_queue to_patch;
	struct bdev_io patch;
	struct iovec patch_iov;
};

static void complete(struct error_channel *channel, struct bdev_io *io, int status)
{
	channel->in_flight--;
	bdev_io_complete(io, status);
}

static uint8_t *byte_at(const struct bdev_io *io, uint64_t offset)
{
	const struct iovec *iov = io->iov;

	while (offset >= iov->iov_len)
		offset -= iov++->iov_len;
	return (uint8_t *)iov->iov_base + offset;
}

static void patch_start(struct error_channel *channel);

static void patch_done(struct error_channel *channel, int status)
{
	struct bdev_io *io = bdev_io_queue_pop(&channel->to_patch);

	if (channel->to_patch.head)
		patch_start(channel);
	complete(channel, io, status);
}

static void patch_start(struct error_channel *channel)
{
	const struct bdev_io *io = channel->to_patch.head;
	uint32_t block_size = channel->stack.device->block_size;
	uint32_t size = (io->offset | io->length) % block_size ? BDEV_SECTOR_SIZE : block_size;
	uint64_t target = io->scratch[CORRUPT_OFFSET], start = target - target % size;
	uint8_t *block = channel->stack.block;

	for (uint32_t i = 0; i < size; i++)
		block[i] = *byte_at(io, start + i);
	block[target - start] ^= io->scratch[CORRUPT_VALUE];
	channel->patch_iov = (struct iovec){ block, size };
	channel->patch = (struct bdev_io){
		.iov = &channel->patch_iov,
		.offset = io->offset + start,
		.length = size,
		.iov_count = 1,
		.op = BDEV_OP_WRITE,
		.flags = (io->flags & BDEV_IO_FUA) | BDEV_IO_COPY,
		.user = io->user,
	};
	stack_forward(&channel->stack, &channel->patch);
}

static void error_forwarded(struct stack_channel *stack, struct bdev_io *io, int status)
{
	struct error_channel *channel = (struct error_channel *)stack;

	if (io == &channel->patch) {
		patch_done(channel, status);
		return;
	}
	if (status == 0 && io->scratch[CORRUPT_VALUE] && io->scratch[CORRUPT_OFFSET] < io->length) {
		if (io->op == BDEV_OP_WRITE) {
			bdev_io_queue_push(&channel->to_patch, io);
			if (channel->to_patch.head == io)
				patch_start(channel);
			return;
		}
		if (io->op == BDEV_OP_READ)
			*byte_at(io, io->scratch[CORRUPT_OFFSET]) ^= io->scratch[CORRUPT_VALUE];
	}
	complete(channel, io, status);
}

static bool fault_take(struct error_fault *fault, unsigned depth)
{
	/* Acquire: pairs with inject(), which writes the count last. */
	uint32_t count = __atomic_load_n(&fault->count, __ATOMIC_ACQUIRE);

	while (count && depth >= __atomic_load_n(&fault->min_depth, __ATOMIC_RELAXED))
		if (__atomic_compare_exchange_n(&fault->count, &count, count - 1, false,
						__ATOMIC_ACQUIRE, __ATOMIC_ACQUIRE))
			return true;
	return false;
}

static void error_submit(void *opened, struct bdev_io *io)
{
	struct error_channel *channel = opened;
	struct error_fault *fault = &((struct error_device *)channel->stack.device)->faults[io->op];

	io->scratch[CORRUPT_VALUE] = 0;
	if (fault_take(fault, ++channel->in_flight)) {
		uint32_t kind = __atomic_load_n(&fault->kind, __ATOMIC_RELAXED);

		if (kind == BDEV_FAULT_FAIL) {
			complete(channel, io, -EIO);
			return;
		}
		if (kind == BDEV_FAULT_STALL && !stack_is_deleting(&channel->stack)) {
			bdev_io_queue_push(&channel->stalled, io);
			return;
		}
		if (kind == BDEV_FAULT_CORRUPT) {
			io->scratch[CORRUPT_OFFSET] =
				__atomic_load_n(&fault->corrupt_offset, __ATOMIC_RELAXED);
			io->scratch[CORRUPT_VALUE] =
				__atomic_load_n(&fault->corrupt_value, __ATOMIC_RELAXED);
		}
	}
	stack_forward(&channel->stack, io);
}

static void error_release(void *opened)
{
	struct error_channel *channel = opened;

	while (channel->stalled.head)
		stack_forward(&channel->stack, bdev_io_queue_pop(&channel->stalled));
}

static const struct stack_layer error_layer = {
	.module = STACK_MODULE("error", "Error Injection Disk", error_submit, .adds_delay = true),
	.channel_size = sizeof(struct error_channel),
	.forwarded = error_forwarded,
	.release = error_release,
};

int bdev_error_create(const char *name, const char *base, const uuid_t uuid)
{
	return stack_create(&error_layer, calloc(1, sizeof(struct error_device)), name, base, uuid);
}

static int inject(struct bdev *bdev, void *device, void *arg)
{
	const struct bdev_fault *wanted = arg;

	for (unsigned op = 0; op < BDEV_OP_COUNT; op++) {
		struct error_fault *fault = &((struct error_device *)device)->faults[op];

		if (!(wanted->ops & 1U << op))
			continue;
		__atomic_store_n(&fault->count, 0, __ATOMIC_SEQ_CST);
		__atomic_store_n(&fault->kind, wanted->kind, __ATOMIC_RELAXED);
		__atomic_store_n(&fault->min_depth, wanted->min_depth, __ATOMIC_RELAXED);
		__atomic_store_n(&fault->corrupt_offset, wanted->corrupt_offset, __ATOMIC_RELAXED);
		__atomic_store_n(&fault->corrupt_value, wanted->corrupt_value, __ATOMIC_RELAXED);
		__atomic_store_n(&fault->count, wanted->count, __ATOMIC_RELEASE);
	}
	return 0;
}

int bdev_error_inject(const char *name, const struct bdev_fault *fault)
{
	if (fault->kind == BDEV_FAULT_CORRUPT && !fault->corrupt_value)
		return core_fail(-EINVAL,
				 "bdev %s: a corrupt_value of 0 changes nothing; use 1-255", name);
	return bdev_control(name, &error_layer.module, inject, (void *)fault);
}

static int clear(struct bdev *bdev, void *device, void *arg)
{
	inject(bdev, device, &(struct bdev_fault){ .ops = ~0U });
	stack_release(device);
	return 0;
}

int bdev_error_clear(const char *name)
{
	return bdev_control(name, &error_layer.module, clear, NULL);
}
