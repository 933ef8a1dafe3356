/*
 * The encrypting layer. A write is encrypted into one of the channel's own buffers, and a read is
 * decrypted out of one. So the guest's memory never holds ciphertext, and no device
 * needs to reach that memory.
 */
#include "bdev/modules/crypt/layer.h"

#include <stdlib.h>
#include <string.h>

#include "bdev/stack.h"

/* A lane's buffer is made of zones, and a zone of 64 units, so that one word maps it. */
#define UNIT_SIZE (4 * CORE_KIB)
#define ZONE_SIZE (64 * UNIT_SIZE)
#define ZONE_COUNT 16
#define LANE_SIZE (ZONE_COUNT * ZONE_SIZE)
#define JOB_COUNT (STACK_DEPTH / 2)
/* The cipher runs on the reactor, so a longer request is done in pieces, between other disks'. */
#define MAX_TRANSFER (128 * CORE_KIB)

struct device {
	struct stack_device stack;
	struct xts_key key;
	uint32_t sector_size;
	bool passes_discards;
};

/* A read or write of ciphertext. */
struct job {
	struct bdev_io io;
	struct bdev_io *parent;
	struct iovec buffer;
	uint64_t *zone;
	uint64_t units;
	const char
		*upcoming[2]; /* where the next requests lie on a RAM disk, or NULL: only hints */
};

/* Reads and writes have one each, since writes may wait long for room on the storage. */
struct lane {
	struct bdev_io *idle; /* jobs, linked through `next` */
	struct bdev_io_queue waiting;
	struct bdev_io_queue stopping;	/* likewise, of users that are stopping */
	struct bdev_io_queue encrypted; /* jobs that have been read, and wait for the budget */
	struct core_budget budget;	/* of the cipher */
	bool pays_at_start;		/* its last job was a write, or a read in place */
	struct channel *channel;
	char *buffer;
	uint64_t zones[ZONE_COUNT]; /* the units that are in use */
	struct job jobs[JOB_COUNT];
};

struct channel {
	struct stack_channel stack;
	struct xts xts;
	struct core_dma_region *memory;
	struct lane lanes[2]; /* by operation */
};

/* ---- The cipher over a request's buffers ---- */

/* A place in those buffers. */
struct cursor {
	const struct iovec *iov;
	size_t skip;
};

static void advance(struct cursor *cursor, size_t length)
{
	if ((cursor->skip += length) == cursor->iov->iov_len)
		*cursor = (struct cursor){ cursor->iov + 1, 0 };
}

static void copy(struct cursor *cursor, char *flat, size_t length, bool to_flat)
{
	for (size_t at = 0, step; at < length; at += step) {
		char *bytes = (char *)cursor->iov->iov_base + cursor->skip;

		step = CORE_MIN(length - at, cursor->iov->iov_len - cursor->skip);
		memcpy(to_flat ? flat + at : bytes, to_flat ? bytes : flat + at, step);
		advance(cursor, step);
	}
}

/* A sector that lies in several of them goes through the channel's spare block. */
static int convert_scattered(struct channel *channel, bool encrypt, uint64_t offset,
			     struct cursor *cursor, char *cipher)
{
	char *plain = (char *)channel->stack.block;
	size_t size = channel->xts.sector_size;

	if (encrypt) {
		copy(cursor, plain, size, true);
		return xts_run(&channel->xts, true, offset, cipher, plain, size);
	}

	int rc = xts_run(&channel->xts, false, offset, plain, cipher, size);

	if (rc == 0)
		copy(cursor, plain, size, false);
	return rc;
}

static int convert(struct channel *channel, const struct job *job)
{
	struct xts *xts = &channel->xts;
	const struct bdev_io *io = job->parent;
	bool encrypt = io->op == BDEV_OP_WRITE;
	struct cursor cursor = { io->iov, 0 };
	int rc = 0;

	xts->upcoming = job->upcoming[0];
	if (job->upcoming[1]) /* so that its page is in the TLB by the time that it is fetched */
		__builtin_prefetch(job->upcoming[1], 0, 2);
	for (size_t at = 0, step; at < io->length && rc == 0; at += step) {
		char *plain = (char *)cursor.iov->iov_base + cursor.skip;
		char *cipher = (char *)job->buffer.iov_base + at;

		step = (cursor.iov->iov_len - cursor.skip) & -(size_t)xts->sector_size;
		if (CORE_LIKELY(step)) {
			rc = xts_run(xts, encrypt, io->offset + at, encrypt ? cipher : plain,
				     encrypt ? plain : cipher, step);
			advance(&cursor, step);
		} else {
			rc = convert_scattered(channel, encrypt, io->offset + at, &cursor, cipher);
			step = xts->sector_size;
		}
	}
	return rc;
}

/* ---- Jobs ---- */

/* Takes the lowest units that are free in a row, so that few are ever resident or cached. */
static bool take_buffer(struct lane *lane, struct job *job, uint64_t length, unsigned zone_count)
{
	unsigned count = (length + UNIT_SIZE - 1) / UNIT_SIZE;

	for (unsigned zone = 0; zone < zone_count; zone++) {
		uint64_t starts = ~lane->zones[zone];

		for (unsigned i = 1; i < count && starts; i++)
			starts &= ~lane->zones[zone] >> i;
		if (!starts)
			continue;

		unsigned first = __builtin_ctzll(starts);

		job->zone = &lane->zones[zone];
		job->units = ((1ULL << count) - 1) << first;
		job->buffer = (struct iovec){ lane->buffer + zone * ZONE_SIZE + first * UNIT_SIZE,
					      length };
		*job->zone |= job->units;
		return true;
	}
	return false;
}

/*
 * A RAM disk's own bytes serve as the buffer, which saves a copy. Not if the job has to wait, since
 * the base may then be another, nor for part of a block, which is changed under the base's lock.
 * Nor for a block that is written back: the cipher uses its output as scratch space, and the
 * block's other sectors may be read meanwhile.
 */
static bool take_in_place(struct stack_channel *stack, struct job *job, const struct bdev_io *io)
{
	const struct device *device = (const struct device *)stack->device;
	bool is_safe = stack->direct && stack->idle &&
		       device->sector_size == device->stack.block_size &&
		       !(io->op == BDEV_OP_WRITE && io->flags & BDEV_IO_PART);
	void *bytes = is_safe ? bdev_locate(stack->base.channel, device->stack.offset + io->offset)
			      : NULL;
	const struct bdev_io *next = bytes ? io : NULL;

	job->units = 0;
	for (size_t i = 0; i < CORE_ARRAY_SIZE(job->upcoming); i++) {
		next = next ? next->next : NULL;
		job->upcoming[i] = next ? (char *)bytes - io->offset + next->offset : NULL;
	}
	job->buffer = (struct iovec){ bytes, io->length };
	return bytes;
}

/*
 * Returns a job for the request, or NULL. The last job and zone are kept for users that are
 * stopping, as a limit of the base may hold other users' jobs for long.
 */
static struct job *take_job(struct channel *channel, struct lane *lane, struct bdev_io *io,
			    bool is_stopping)
{
	struct job *job = (struct job *)lane->idle;

	if (!job || (!job->io.next && !is_stopping))
		return NULL;
	if (!take_in_place(&channel->stack, job, io) &&
	    !take_buffer(lane, job, io->length, ZONE_COUNT - !is_stopping))
		return NULL;
	lane->idle = job->io.next;
	job->parent = io;
	job->io.offset = io->offset;
	job->io.length = io->length;
	job->io.flags = io->flags & (BDEV_IO_FUA | BDEV_IO_REPLAY | BDEV_IO_UNLIMITED);
	job->io.user = io->user;
	return job;
}

static void end_job(struct lane *lane, struct job *job, int status)
{
	*job->zone &= ~job->units;
	job->io.next = lane->idle;
	lane->idle = &job->io;
	bdev_io_complete(job->parent, status);
}

static void start_jobs(struct channel *channel, struct lane *lane, struct bdev_io_queue *queue)
{
	struct job *job;

	while (queue->head && (!lane->pays_at_start || core_budget_allows(&lane->budget)) &&
	       (job = take_job(channel, lane, queue->head, queue == &lane->stopping))) {
		bool is_write = bdev_io_queue_pop(queue)->op == BDEV_OP_WRITE;
		int rc = is_write ? convert(channel, job) : 0;

		lane->pays_at_start = is_write || !job->units;
		lane->budget.spent += lane->pays_at_start ? job->io.length : 0;
		if (CORE_LIKELY(rc == 0))
			stack_forward(&channel->stack, &job->io);
		else
			end_job(lane, job, rc);
	}
}

/* A device may end megabytes of reads at once. */
static void decrypt_jobs(struct channel *channel, struct lane *lane)
{
	while (lane->encrypted.head && core_budget_allows(&lane->budget)) {
		struct job *job = (struct job *)bdev_io_queue_pop(&lane->encrypted);

		lane->budget.spent += job->io.length;
		end_job(lane, job, convert(channel, job));
	}
}

static void pump(struct channel *channel, struct lane *lane)
{
	decrypt_jobs(channel, lane);
	start_jobs(channel, lane, &lane->stopping);
	start_jobs(channel, lane, &lane->waiting);
}

static void renew_budget(struct core_task *task)
{
	struct lane *lane = CORE_CONTAINER_OF(task, struct lane, budget.renewal);

	lane->budget.spent = 0;
	pump(lane->channel, lane);
}

static void enqueue(struct lane *lane, struct bdev_io *io)
{
	bdev_io_queue_push(bdev_io_stop_ns(io) ? &lane->stopping : &lane->waiting, io);
}

/* ---- The module ---- */

static void submit(void *opened, struct bdev_io *io)
{
	struct channel *channel = opened;
	const struct device *device = (const struct device *)channel->stack.device;

	if (CORE_LIKELY(io->op <= BDEV_OP_WRITE))
		enqueue(&channel->lanes[io->op], io);
	else if (io->op == BDEV_OP_FLUSH || (io->op == BDEV_OP_DISCARD && device->passes_discards))
		stack_forward(&channel->stack, io);
	else /* zeroes on the base would decrypt to noise, so they come back as writes */
		bdev_io_complete(io, -EOPNOTSUPP);
}

static void commit(void *opened)
{
	struct channel *channel = opened;

	pump(channel, &channel->lanes[BDEV_OP_READ]);
	pump(channel, &channel->lanes[BDEV_OP_WRITE]);
}

static void forwarded(struct stack_channel *stack, struct bdev_io *io, int status)
{
	struct channel *channel = (struct channel *)stack;

	if (io->op > BDEV_OP_WRITE) {
		bdev_io_complete(io, status);
		return;
	}

	struct lane *lane = &channel->lanes[io->op];
	struct job *job = (struct job *)io;

	if (status != 0 || io->op == BDEV_OP_WRITE)
		end_job(lane, job, status);
	else if (job->units)
		bdev_io_queue_push(&lane->encrypted, io);
	else /* a RAM disk's own bytes, which are lent only until this returns */
		end_job(lane, job, convert(channel, job));
	pump(channel, lane);
}

static void hurry(void *opened)
{
	struct channel *channel = opened;

	for (struct lane *lane = channel->lanes; lane < channel->lanes + 2; lane++) {
		struct bdev_io_queue all = lane->waiting;
		struct bdev_io *io;

		lane->waiting.head = NULL;
		while ((io = bdev_io_queue_pop(&all)))
			enqueue(lane, io);
		pump(channel, lane);
	}
	stack_hurry(opened);
}

static void init_lane(struct channel *channel, enum bdev_op op)
{
	struct lane *lane = &channel->lanes[op];

	lane->channel = channel;
	lane->budget.renewal.run = renew_budget;
	lane->buffer = (char *)channel->memory->addr + op * LANE_SIZE;
	for (struct job *job = lane->jobs; job < lane->jobs + JOB_COUNT; job++) {
		job->io = (struct bdev_io){
			.iov = &job->buffer, .iov_count = 1, .op = op, .next = lane->idle
		};
		job->zone = lane->zones;
		lane->idle = &job->io;
	}
}

static void close_channel(void *device, void *opened)
{
	struct channel *channel = opened;

	xts_close(&channel->xts);
	stack_unmap(device, channel->memory);
	core_dma_put(channel->memory);
	stack_channel_close(device, channel);
}

static int open_channel(void *opened_device, struct core_reactor *reactor, void **opened)
{
	struct device *device = opened_device;
	int rc = stack_channel_open(device, reactor, opened);

	if (rc < 0)
		return rc;

	struct channel *channel = *opened;

	if ((rc = xts_open(&channel->xts, &device->key, device->sector_size)) < 0 ||
	    (rc = core_dma_reserve(2 * LANE_SIZE, &channel->memory)) < 0 ||
	    (rc = stack_map(device, channel->memory)) < 0) {
		close_channel(device, channel);
		return rc;
	}
	init_lane(channel, BDEV_OP_READ);
	init_lane(channel, BDEV_OP_WRITE);
	return 0;
}

/* Whatever the base has, the plaintext is no hole and no zeroes; but it changes with the base. */
static int get_extent(void *device, const char *since, uint64_t offset, struct bdev_extent *extent)
{
	return since ? stack_get_extent(device, since, offset, extent) : 0;
}

static void destroy(void *device)
{
	xts_key_wipe(&((struct device *)device)->key);
	stack_destroy(device);
}

static void define(const void *defined, struct bdev_definition *definition)
{
	const struct device *device = defined;
	struct bdev_info *info = &definition->info;

	info->block_size = CORE_MAX(info->block_size, device->sector_size);
	if (info->physical_block_size < info->block_size)
		info->physical_block_size = 0;
	info->discard_granularity = CORE_MAX(info->discard_granularity, info->block_size);
	info->size -= info->size % info->block_size;
	definition->limits.max_transfer = MAX_TRANSFER;
	definition->limits.takes_sectors = device->sector_size == BDEV_SECTOR_SIZE;
}

#define LAYER(name_, product_)                            \
	{ .module = { .name = (name_),                    \
		      .product = (product_),              \
		      .is_envelope = true,                \
		      .submit = submit,                   \
		      .commit = commit,                   \
		      .hurry = hurry,                     \
		      .relay_danger = stack_relay_danger, \
		      .get_extent = get_extent,           \
		      .open_channel = open_channel,       \
		      .close_channel = close_channel,     \
		      .destroy = destroy },               \
	  .channel_size = sizeof(struct channel),         \
	  .forwarded = forwarded,                         \
	  .define = define }

static const struct stack_layer luks_layer = LAYER("luks", "LUKS disk");
static const struct stack_layer crypto_layer = LAYER("crypto", "crypto");

void crypt_layer_options_wipe(struct crypt_layer_options *options)
{
	xts_key_wipe(&options->key);
}

int crypt_layer_create(const struct crypt_layer_options *options)
{
	/* A library that is missing, or refuses the key, must fail now and not under a guest. */
	CORE_CLEANUP(xts_close) struct xts trial = { 0 };
	int rc = xts_open(&trial, &options->key, options->sector_size);

	if (rc < 0)
		return rc;

	struct device *device = calloc(1, sizeof *device);

	if (!device)
		return core_fail(-ENOMEM, "bdev %s: out of memory", options->name);
	device->stack.offset = options->offset;
	device->key = options->key;
	device->sector_size = options->sector_size;
	device->passes_discards = options->passes_discards;
	return stack_create(options->offset ? &luks_layer : &crypto_layer, &device->stack,
			    options->name, options->base, options->uuid);
}

static int copy_layout(struct bdev *bdev, void *found, void *arg)
{
	const struct device *device = found;
	struct crypt_layer_options *options = arg;

	options->key = device->key;
	options->offset = device->stack.offset;
	options->sector_size = device->sector_size;
	return 0;
}

int crypt_layer_get_luks(const char *name, struct crypt_layer_options *options)
{
	return bdev_control(name, &luks_layer.module, copy_layout, options);
}
