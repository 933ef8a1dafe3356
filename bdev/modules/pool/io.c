/*
 * A volume's requests, on any reactor. Each is cut into *parts* that lie in one cluster. Reads and
 * overwrites go straight to the device; every other part goes to the home reactor, as a change.
 */
#include <string.h>

#include "bdev/modules/pool/internal.h"

#define PART_COUNT 256
#define PATCH_BUFFER_SIZE (2UL * POOL_BLOCK_SIZE)
#define PAUSE_POLL_US 50

struct pool_part {
	struct bdev_io io;
	struct bdev_io *parent;
	struct pool_channel *channel;
	struct pool_part *next_free;
	unsigned phase;

	/* A plain request touches none of these. */
	_Alignas(CORE_CACHE_LINE) struct pool_change change;
	struct iovec iov[POOL_SEGMENTS_MAX];
};

/* How far a request has come. It lives in the request's scratch space. */
struct __attribute__((may_alias)) progress {
	const struct iovec *iov;
	size_t skip;
	uint64_t issued; /* bytes */
	unsigned holds;	 /* one for each part, and one while there is more to issue */
	int status;
};

static struct progress *progress_of(struct bdev_io *io)
{
	return (struct progress *)io->scratch;
}

static bool is_change(const struct bdev_io *io)
{
	return io->op != BDEV_OP_READ && io->op != BDEV_OP_FLUSH;
}

/* ---- Buffers ---- */

/* Moves over the next piece of the request's buffers, of `length` at most. */
static struct iovec next_piece(struct progress *progress, uint64_t length)
{
	const struct iovec *iov = progress->iov;
	struct iovec piece = { (char *)iov->iov_base + progress->skip,
			       CORE_MIN(length, iov->iov_len - progress->skip) };

	progress->skip += piece.iov_len;
	if (progress->skip == iov->iov_len) {
		progress->iov++;
		progress->skip = 0;
	}
	return piece;
}

static const struct iovec *take_buffers(struct pool_part *part, uint64_t length, uint16_t *count)
{
	struct bdev_io *io = part->parent;

	if (CORE_LIKELY(length == io->length)) {
		*count = io->iov_count;
		return io->iov;
	}
	for (*count = 0; length > 0; length -= part->iov[(*count)++].iov_len)
		part->iov[*count] = next_piece(progress_of(io), length);
	return part->iov;
}

static void read_zeroes(struct bdev_io *io, uint64_t length)
{
	for (struct iovec piece; length > 0; length -= piece.iov_len) {
		piece = next_piece(progress_of(io), length);
		memset(piece.iov_base, 0, piece.iov_len);
	}
}

static void copy_out(struct bdev_io *io, char *to, uint64_t length)
{
	for (struct iovec piece; length > 0; length -= piece.iov_len) {
		piece = next_piece(progress_of(io), length);
		to = mempcpy(to, piece.iov_base, piece.iov_len);
	}
}

/* ---- The end of a part ---- */

static void let_go(struct pool_channel *channel, struct bdev_io *io)
{
	struct progress *progress = progress_of(io);
	int status = progress->status;

	if (--progress->holds > 0)
		return;
	channel->changes -= is_change(io);
	if (CORE_UNLIKELY(status == -ENOSPC || status == -EDQUOT) && is_change(io)) {
		if (io->op == BDEV_OP_DISCARD) /* it is only a hint */
			status = 0;
		else if (io->user)
			status = BDEV_NO_ROOM;
	}
	bdev_io_complete(io, status);
}

static bool advance(struct pool_channel *channel, struct bdev_io *io);

static void end_part(struct pool_part *part, int status)
{
	struct pool_channel *channel = part->channel;
	struct progress *progress = progress_of(part->parent);
	struct bdev_io *io;

	if (CORE_UNLIKELY(status < 0) && progress->status == 0)
		progress->status = status == -EOPNOTSUPP ? -EIO : status;
	let_go(channel, part->parent);
	part->next_free = channel->free_parts;
	channel->free_parts = part;
	while (CORE_UNLIKELY(io = channel->waiting.head) && advance(channel, io))
		let_go(channel, bdev_io_queue_pop(&channel->waiting));
}

static void device_done(struct bdev_io *io)
{
	struct pool_part *part = CORE_CONTAINER_OF(io, struct pool_part, io);
	struct pool_port *port = part->channel->port;

	pool_link_done(&port->device);
	port->users[part->phase]--;
	end_part(part, io->status);
}

static void base_done(struct bdev_io *io)
{
	struct pool_part *part = CORE_CONTAINER_OF(io, struct pool_part, io);

	pool_link_done(part->channel->base);
	end_part(part, io->status);
}

static void change_done(struct pool_change *change)
{
	end_part(CORE_CONTAINER_OF(change, struct pool_part, change), change->status);
}

/* ---- Making parts ---- */

static bool has_part(struct pool_channel *channel)
{
	if (CORE_UNLIKELY(!channel->free_parts) && channel->fresh_parts < PART_COUNT) {
		channel->free_parts =
			(struct pool_part *)channel->parts->addr + channel->fresh_parts++;
		channel->free_parts->channel = channel;
	}
	return channel->free_parts;
}

static struct pool_part *take_part(struct pool_channel *channel, struct bdev_io *io)
{
	struct pool_part *part = channel->free_parts;

	channel->free_parts = part->next_free;
	part->parent = io;
	progress_of(io)->holds++;
	return part;
}

static inline struct pool_part *make_transfer(struct pool_channel *channel, struct bdev_io *io,
					      uint64_t offset, uint64_t length)
{
	struct pool_part *part = take_part(channel, io);

	part->io.iov = take_buffers(part, length, &part->io.iov_count);
	part->io.offset = offset;
	part->io.length = length;
	part->io.op = io->op;
	part->io.flags = 0;
	/* A write that finds no room under the pool is held above it, where it blocks nothing. */
	part->io.user = io->op == BDEV_OP_READ ? io->user : NULL;
	return part;
}

static inline void to_device(struct pool_channel *channel, struct bdev_io *io, uint32_t cluster,
			     uint64_t offset, uint64_t length)
{
	uint64_t place = cluster * POOL_CLUSTER_SIZE + offset % POOL_CLUSTER_SIZE;
	struct pool_part *part = make_transfer(channel, io, place, length);
	struct pool_port *port = channel->port;

	part->io.done = device_done;
	part->phase = port->phase;
	port->users[port->phase]++;
	pool_link_submit(&port->device, &part->io);
}

static uint64_t to_base(struct pool_channel *channel, struct bdev_io *io, uint64_t base_size,
			uint64_t offset, uint64_t length)
{
	if (offset >= base_size) {
		read_zeroes(io, length);
		return length;
	}

	struct pool_part *part =
		make_transfer(channel, io, offset, length = CORE_MIN(length, base_size - offset));

	part->io.done = base_done;
	pool_link_submit(channel->base, &part->io);
	return length;
}

static void to_home(struct pool_channel *channel, struct bdev_io *io, enum pool_change_kind kind,
		    uint64_t offset, uint64_t length)
{
	struct pool_part *part = take_part(channel, io);
	struct pool_change *change = &part->change;

	change->pool = channel->pool;
	change->kind = kind;
	change->done = change_done;
	change->layer = channel->volume->layer;
	change->base = channel->home_base;
	change->offset = offset;
	change->length = length;
	if (kind == POOL_WRITE) {
		change->iov = take_buffers(part, length, &change->iov_count);
	} else if (kind == POOL_PATCH) {
		size_t number = part - (struct pool_part *)channel->parts->addr;
		char *buffer = (char *)channel->buffers->addr + number * PATCH_BUFFER_SIZE;
		char *patch = buffer + POOL_BLOCK_SIZE + offset % POOL_BLOCK_SIZE;

		change->buffer = buffer;
		if (io->op == BDEV_OP_WRITE)
			copy_out(io, patch, length);
		else
			memset(patch, 0, length);
	}
	pool_change_submit(change);
}

/* ---- What each kind of request does with the start of a range. They return the bytes done ---- */

/* A write needs to know only what the layer itself holds. It shortens `length` to the run. */
static inline struct pool_run look_up(const struct pool_channel *channel, bool only_own,
				      uint64_t offset, uint64_t *length)
{
	const struct pool_layer *layer = channel->volume->layer;
	uint64_t start = offset % POOL_CLUSTER_SIZE;
	unsigned first = start / POOL_BLOCK_SIZE;
	struct pool_run run =
		pool_map_resolve(&channel->pool->image.table, layer, only_own ? layer : NULL,
				 offset / POOL_CLUSTER_SIZE,
				 pool_mask(first, pool_blocks_in(start + *length) - first));
	uint64_t end =
		(uint64_t)(POOL_CLUSTER_BLOCKS - __builtin_clzll(run.mask)) * POOL_BLOCK_SIZE;

	*length = CORE_MIN(*length, end - start);
	return run;
}

/* The range's first block, if it has only part of that; otherwise all its whole blocks. */
static uint64_t cut_at_blocks(uint64_t offset, uint64_t length, bool *is_whole)
{
	uint64_t skip = offset % POOL_BLOCK_SIZE;

	*is_whole = skip == 0 && length >= POOL_BLOCK_SIZE;
	return *is_whole ? length - length % POOL_BLOCK_SIZE
			 : CORE_MIN(length, POOL_BLOCK_SIZE - skip);
}

static inline uint64_t read_some(struct pool_channel *channel, struct bdev_io *io, uint64_t offset,
				 uint64_t length)
{
	struct pool_run run = look_up(channel, false, offset, &length);

	if (run.source == POOL_FROM_BASE)
		return to_base(channel, io, run.base_size, offset, length);
	if (run.source == POOL_FROM_ZERO)
		read_zeroes(io, length);
	else
		to_device(channel, io, run.cluster, offset, length);
	return length;
}

static inline uint64_t write_some(struct pool_channel *channel, struct bdev_io *io, uint64_t offset,
				  uint64_t length)
{
	uint64_t alike = length;
	struct pool_run run = look_up(channel, true, offset, &alike);
	bool is_whole;

	if (run.source == POOL_FROM_OWN) {
		to_device(channel, io, run.cluster, offset, alike);
		return alike;
	}
	length = cut_at_blocks(offset, length, &is_whole);
	to_home(channel, io, is_whole ? POOL_WRITE : POOL_PATCH, offset, length);
	return length;
}

static uint64_t zero_some(struct pool_channel *channel, struct bdev_io *io, uint64_t offset,
			  uint64_t length)
{
	uint64_t alike = length;
	bool is_whole;

	if (look_up(channel, false, offset, &alike).source == POOL_FROM_ZERO)
		return alike;
	length = cut_at_blocks(offset, length, &is_whole);
	if (is_whole || io->op == BDEV_OP_WRITE_ZEROES)
		to_home(channel, io, is_whole ? POOL_ZERO : POOL_PATCH, offset, length);
	return length;
}

/* Issues what it has parts for. Returns false if it needs more. */
static bool advance(struct pool_channel *channel, struct bdev_io *io)
{
	struct progress *progress = progress_of(io);

	if (CORE_UNLIKELY(io->op == BDEV_OP_FLUSH)) {
		if (!has_part(channel))
			return false;
		to_home(channel, io, POOL_COMMIT, 0, 0);
		return true;
	}
	while (progress->issued < io->length && progress->status == 0) {
		uint64_t offset = io->offset + progress->issued;
		uint64_t length = CORE_MIN(io->length - progress->issued,
					   POOL_CLUSTER_SIZE - offset % POOL_CLUSTER_SIZE);

		if (!has_part(channel))
			return false;
		if (io->op == BDEV_OP_READ)
			progress->issued += read_some(channel, io, offset, length);
		else if (io->op == BDEV_OP_WRITE)
			progress->issued += write_some(channel, io, offset, length);
		else
			progress->issued += zero_some(channel, io, offset, length);
	}
	return true;
}

void pool_submit(void *opened, struct bdev_io *io)
{
	struct pool_channel *channel = opened;

	if (is_change(io)) {
		if (CORE_UNLIKELY(channel->is_paused)) {
			bdev_io_queue_push(&channel->paused, io);
			return;
		}
		if (CORE_UNLIKELY(channel->volume->is_read_only)) {
			bdev_io_complete(io, -EROFS);
			return;
		}
		channel->changes++;
	}
	*progress_of(io) = (struct progress){ .iov = io->iov, .holds = 1 };
	if (CORE_LIKELY(!channel->waiting.head) && advance(channel, io))
		let_go(channel, io);
	else
		bdev_io_queue_push(&channel->waiting, io);
}

/* ---- On control threads ---- */

int pool_channel_init(struct pool_channel *channel)
{
	return core_dma_reserve(PART_COUNT * sizeof(struct pool_part), &channel->parts)
		       ?: core_dma_reserve(PART_COUNT * PATCH_BUFFER_SIZE, &channel->buffers);
}

void pool_channel_release(struct pool_channel *channel)
{
	core_dma_put(channel->parts);
	core_dma_put(channel->buffers);
}

static void pause_channel(void *arg)
{
	struct pool_channel *channel = arg;

	channel->is_paused = true;
	channel->is_still = channel->changes == 0;
}

static void resume_channel(void *arg)
{
	struct pool_channel *channel = arg;
	struct bdev_io *io;

	channel->is_paused = false;
	while ((io = bdev_io_queue_pop(&channel->paused)))
		pool_submit(channel, io);
}

int pool_volume_pause(struct pool_volume *volume)
{
	uint64_t deadline_ns = core_clock() + POOL_PAUSE_TIMEOUT_NS;
	struct pool_channel *channel;

	pthread_mutex_lock(&volume->lock);
	LIST_FOREACH(channel, &volume->channels, link)
		core_reactor_call(channel->reactor, pause_channel, channel);
	LIST_FOREACH(channel, &volume->channels, link) {
		while (!channel->is_still) {
			bool is_late = core_clock() >= deadline_ns;

			usleep(PAUSE_POLL_US);
			/* The keeper cannot help them, since this thread has the lock. */
			if (pool_journal_is_full(volume->pool))
				pool_checkpoint_if_due(volume->pool);
			core_reactor_call(channel->reactor, pause_channel, channel);
			if (is_late && !channel->is_still) {
				pool_volume_resume(volume);
				return core_fail(
					-ETIMEDOUT,
					"bdev %s: its storage has held a write for %llu s; "
					"try again when that completes",
					volume->bdev_name, POOL_PAUSE_TIMEOUT_NS / CORE_SEC);
			}
		}
	}
	return 0;
}

void pool_volume_resume(struct pool_volume *volume)
{
	struct pool_channel *channel;

	LIST_FOREACH(channel, &volume->channels, link)
		core_reactor_call(channel->reactor, resume_channel, channel);
	pthread_mutex_unlock(&volume->lock);
}
