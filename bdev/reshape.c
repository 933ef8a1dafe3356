/*
 * Serves the requests that a device cannot take as they are, through *parts* that it can: split at
 * its limits, bounced where its buffers will not do, zeroed by writing, or followed by a flush.
 * Where a request covers only some of a block, an *edge* part reads the block and, for a change,
 * writes it back; gate.c has locked it by then.
 *
 * Parts and bounce memory belong to one channel. When they run out, its requests wait their turn.
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/layer.h"

#define PART_COUNT 64
#define PART_SEGMENTS 128
/* Bounce memory is 64 units, so that one word maps it. */
#define BOUNCE_UNIT (16 * CORE_KIB)
#define BOUNCE_SIZE (64 * BOUNCE_UNIT)
#define BOUNCE_MAX (8 * BOUNCE_UNIT)
/* The parts that one discard or zeroing may have in flight, however long it is. */
#define RANGE_PARTS 8

/* A place in a request's buffers. */
struct cursor {
	const struct iovec *iov;
	size_t skip;
};

/* How far a request has come. It lives in the request's scratch space. */
struct __attribute__((may_alias)) progress {
	struct cursor cursor;
	uint64_t issued; /* bytes from its start */
	uint64_t end;	 /* likewise */
	unsigned parts;	 /* in flight */
	int status;
	bool waiting; /* in the queue, with parts still to issue */
	bool as_writes;
	bool flush_due;
};

_Static_assert(sizeof(struct progress) <= sizeof((struct bdev_io){ 0 }.scratch), "must fit");

struct part {
	struct bdev_io io;
	struct bdev_io *parent;
	struct part *next_free;
	uint64_t bounce_units; /* a mask; 0 if not bounced */
	struct cursor bounced; /* where the bounced bytes belong */
	uint32_t edge_start;   /* the bytes of an edge's block that are the parent's */
	uint32_t edge_length;  /* 0 if it is no edge */
	struct iovec iov[PART_SEGMENTS];
};

struct bdev_reshaper {
	struct bdev_io_queue waiting;
	struct part *free_parts;
	unsigned fresh_parts; /* those from here on were never used, and so are not resident */
	uint64_t used_units;
	struct core_budget
		budget; /* copying more at a time would hold up the reactor's other disks */
	struct bdev_channel *channel;
	struct core_dma_region *parts;
	struct core_dma_region *bounce;
};

static struct progress *progress_of(struct bdev_io *io)
{
	return (struct progress *)io->scratch;
}

/* Moves over `length` bytes, copying them to or from `flat` if it is given. */
static void cursor_move(struct cursor *cursor, size_t length, char *flat, bool to_flat)
{
	while (length > 0) {
		char *bytes = (char *)cursor->iov->iov_base + cursor->skip;
		size_t step = CORE_MIN(length, cursor->iov->iov_len - cursor->skip);

		if (flat) {
			memcpy(to_flat ? flat : bytes, to_flat ? bytes : flat, step);
			flat += step;
		}
		length -= step;
		cursor->skip += step;
		if (cursor->skip == cursor->iov->iov_len)
			*cursor = (struct cursor){ cursor->iov + 1, 0 };
	}
}

static bool must_copy(const struct bdev *bdev, const struct bdev_io *io)
{
	return io->flags & BDEV_IO_COPY && bdev->module->map && !bdev->base;
}

static uint64_t max_transfer_at(const struct bdev_limits *limits, uint64_t offset)
{
	if (!limits->boundary)
		return limits->max_transfer;
	return CORE_MIN(limits->max_transfer, limits->boundary - offset % limits->boundary);
}

static bool may_follow(const struct bdev_limits *limits, const struct iovec *before, void *address)
{
	uintptr_t end = (uintptr_t)before->iov_base + before->iov_len;

	return !limits->gap_size || !((end | (uintptr_t)address) & (limits->gap_size - 1));
}

bool bdev_reshape_fits(const struct bdev *bdev, const struct bdev_io *io)
{
	const struct bdev_limits *limits = &bdev->limits;
	uintptr_t bits = 0;

	if (io->length > max_transfer_at(limits, io->offset) ||
	    io->iov_count > limits->max_segments || must_copy(bdev, io))
		return false;
	for (unsigned i = 0; i < io->iov_count; i++) {
		bits |= (uintptr_t)io->iov[i].iov_base | io->iov[i].iov_len;
		if (i > 0 && !may_follow(limits, &io->iov[i - 1], io->iov[i].iov_base))
			return false;
	}
	return !(bits & (limits->alignment - 1));
}

/* Gives the part as many whole blocks, up to `wanted`, as the device can reach where they are. */
static uint64_t take_in_place(const struct bdev *bdev, struct part *part, struct cursor cursor,
			      uint64_t wanted)
{
	const struct bdev_limits *limits = &bdev->limits;
	unsigned count = 0, max_count = CORE_MIN(limits->max_segments, PART_SEGMENTS);
	uint64_t total = 0, mask = limits->alignment - 1;

	while (total < wanted && count < max_count) {
		char *address = (char *)cursor.iov->iov_base + cursor.skip;
		size_t length = CORE_MIN(cursor.iov->iov_len - cursor.skip, wanted - total);

		if ((uintptr_t)address & mask ||
		    (count > 0 && !may_follow(limits, &part->iov[count - 1], address)))
			break;
		part->iov[count++] = (struct iovec){ address, length };
		total += length;
		if (length & mask)
			break;
		cursor = (struct cursor){ cursor.iov + 1, 0 };
	}

	uint64_t excess = total & (CORE_MAX(limits->device_block_size, limits->alignment) - 1);

	total -= excess;
	while (count > 0 && part->iov[count - 1].iov_len <= excess)
		excess -= part->iov[--count].iov_len;
	if (count > 0)
		part->iov[count - 1].iov_len -= excess;
	part->io.iov_count = count;
	return total;
}

/* Gives the part `length` bytes of bounce memory, if so many are free in a row. */
static char *take_bounce(struct bdev_reshaper *reshaper, struct part *part, uint64_t length)
{
	unsigned units = (length + BOUNCE_UNIT - 1) / BOUNCE_UNIT;
	uint64_t starts = ~reshaper->used_units;

	for (unsigned i = 1; i < units; i++)
		starts &= ~reshaper->used_units >> i;
	if (!starts)
		return NULL;

	unsigned first = __builtin_ctzll(starts);

	part->bounce_units = ((1ULL << units) - 1) << first;
	reshaper->used_units |= part->bounce_units;
	part->iov[0] =
		(struct iovec){ (char *)reshaper->bounce->addr + first * BOUNCE_UNIT, length };
	part->io.iov_count = 1;
	return part->iov[0].iov_base;
}

/* Makes `part` the next read or write of its parent. Returns false if it must wait for memory. */
static bool carve_transfer(struct bdev_channel *channel, struct part *part)
{
	const struct bdev *bdev = channel->bdev;
	struct progress *progress = progress_of(part->parent);
	struct bdev_io *io = &part->io;
	uint64_t wanted = CORE_MIN(io->length & ~channel->block_mask,
				   max_transfer_at(&bdev->limits, io->offset));

	if (!progress->as_writes && !must_copy(bdev, io)) {
		io->length = take_in_place(bdev, part, progress->cursor, wanted);
		if (io->length > 0) {
			cursor_move(&progress->cursor, io->length, NULL, false);
			return true;
		}
	}
	io->length = CORE_MIN(wanted, BOUNCE_MAX);
	io->flags &= ~BDEV_IO_COPY;

	char *bounce = take_bounce(channel->reshaper, part, io->length);

	if (!bounce)
		return false;
	part->bounced = progress->cursor;
	if (progress->as_writes)
		memset(bounce, 0, io->length);
	else
		cursor_move(&progress->cursor, io->length, io->op == BDEV_OP_WRITE ? bounce : NULL,
			    true);
	return true;
}

/* Makes `part` the read of a block that its parent covers only some of; or returns false. */
static bool carve_edge(struct bdev_channel *channel, struct part *part)
{
	struct progress *progress = progress_of(part->parent);
	uint64_t block_size = channel->block_mask + 1;
	struct bdev_io *io = &part->io;

	if (!take_bounce(channel->reshaper, part, block_size))
		return false;
	part->edge_start = io->offset & channel->block_mask;
	part->edge_length = CORE_MIN(io->length, block_size - part->edge_start);
	part->bounced = progress->cursor;
	if (part->parent->op <= BDEV_OP_WRITE)
		cursor_move(&progress->cursor, part->edge_length, NULL, false);
	io->op = BDEV_OP_READ;
	io->flags = BDEV_IO_PART;
	io->offset -= part->edge_start;
	io->length = block_size;
	return true;
}

static uint8_t part_flags(struct bdev_io *parent)
{
	return (parent->flags | BDEV_IO_PART) & ~(progress_of(parent)->flush_due ? BDEV_IO_FUA : 0);
}

/* An edge's block has been read. Returns true if the part has gone on to write it back. */
static bool edge_read_done(struct part *part)
{
	char *bytes = (char *)part->iov[0].iov_base + part->edge_start;
	struct bdev_io *parent = part->parent, *io = &part->io;

	if (parent->op == BDEV_OP_WRITE_ZEROES)
		memset(bytes, 0, part->edge_length);
	else
		cursor_move(&part->bounced, part->edge_length, bytes, parent->op == BDEV_OP_WRITE);
	if (parent->op == BDEV_OP_READ)
		return false;
	io->op = BDEV_OP_WRITE;
	io->flags = part_flags(parent) & ~BDEV_IO_COPY;
	bdev_io_issue(io->channel, io);
	return true;
}

static void part_done(struct bdev_io *io);

/* Makes `part` the next piece of `parent`. Returns false if it must wait for memory. */
static bool carve(struct bdev_channel *channel, struct part *part, struct bdev_io *parent)
{
	const struct bdev_limits *limits = &channel->bdev->limits;
	struct progress *progress = progress_of(parent);
	struct bdev_io *io = &part->io;

	part->parent = parent;
	part->bounce_units = 0;
	part->edge_length = 0;
	*io = (struct bdev_io){
		.done = part_done,
		.iov = part->iov,
		.offset = parent->offset + progress->issued,
		.length = progress->end - progress->issued,
		.op = progress->as_writes ? BDEV_OP_WRITE : parent->op,
		.flags = part_flags(parent),
		.channel = channel,
		.start_ns = parent->start_ns,
		.user = parent->user,
	};
	if (io->length == 0) {
		io->op = BDEV_OP_FLUSH;
		io->offset = 0;
		progress->flush_due = false;
	} else if (io->offset & channel->block_mask || io->length <= channel->block_mask) {
		if (!carve_edge(channel, part))
			return false;
	} else if (io->op == BDEV_OP_DISCARD) {
		io->length = CORE_MIN(io->length, limits->max_discard);
	} else if (io->op == BDEV_OP_WRITE_ZEROES) {
		io->length = CORE_MIN(io->length & ~channel->block_mask, limits->max_zeroes);
	} else if (!carve_transfer(channel, part)) {
		return false;
	}
	progress->issued += part->edge_length ?: io->length;
	progress->parts++;
	return true;
}

static void wait_for_turn(struct bdev_channel *channel, struct bdev_io *io)
{
	progress_of(io)->waiting = true;
	bdev_io_queue_push(&channel->reshaper->waiting, io);
	core_task_defer(&channel->settle);
}

static void begin(struct bdev_channel *channel, struct bdev_io *io, bool as_writes)
{
	bool fua_passes = io->op == BDEV_OP_READ ||
			  (io->op == BDEV_OP_WRITE && channel->bdev->limits.native_fua);

	struct progress *progress = progress_of(io);

	*progress = (struct progress){
		.cursor.iov = io->iov,
		.end = io->length,
		.as_writes = as_writes,
		.flush_due = io->flags & BDEV_IO_FUA && !fua_passes,
	};
	if (io->op == BDEV_OP_DISCARD) { /* it is only a hint, so it leaves out its edges */
		progress->issued = -io->offset & channel->block_mask;
		if (io->length <= progress->issued + channel->block_mask) {
			bdev_io_complete(io, 0);
			return;
		}
		progress->end -= (io->offset + io->length) & channel->block_mask;
	}
	wait_for_turn(channel, io);
}

void bdev_reshape(struct bdev_channel *channel, struct bdev_io *io)
{
	begin(channel, io, false);
}

void bdev_reshape_as_writes(struct bdev_channel *channel, struct bdev_io *io)
{
	begin(channel, io, true);
}

/* Takes the request's next step: another part, or once all have ended its flush or its end. */
static void step(struct bdev_channel *channel, struct bdev_io *io)
{
	struct progress *progress = progress_of(io);

	if (progress->waiting)
		return;
	if (progress->status == 0 && progress->issued < progress->end) {
		if (progress->parts < RANGE_PARTS)
			wait_for_turn(channel, io);
	} else if (progress->parts > 0) {
		return;
	} else if (progress->status == 0 && progress->flush_due) {
		wait_for_turn(channel, io);
	} else {
		bdev_io_complete(io, progress->status);
	}
}

static void part_done(struct bdev_io *io)
{
	struct part *part = CORE_CONTAINER_OF(io, struct part, io);
	struct bdev_channel *channel = io->channel;
	struct bdev_reshaper *reshaper = channel->reshaper;
	struct progress *progress = progress_of(part->parent);

	if (part->bounce_units && io->op == BDEV_OP_READ && io->status == 0) {
		if (!part->edge_length)
			cursor_move(&part->bounced, io->length, part->iov[0].iov_base, false);
		else if (edge_read_done(part))
			return;
	}
	reshaper->used_units &= ~part->bounce_units;
	part->next_free = reshaper->free_parts;
	reshaper->free_parts = part;
	if (reshaper->waiting.head)
		core_task_defer(&channel->settle);

	/* Only a zeroing part's -EOPNOTSUPP may send the parent round again. */
	if (progress->status == 0)
		progress->status = io->status == -EOPNOTSUPP && io->op != BDEV_OP_WRITE_ZEROES
					   ? -EIO
					   : io->status;
	progress->parts--;
	step(channel, part->parent);
}

static struct part *peek_free_part(struct bdev_reshaper *reshaper)
{
	if (!reshaper->free_parts && reshaper->fresh_parts < PART_COUNT)
		reshaper->free_parts =
			(struct part *)reshaper->parts->addr + reshaper->fresh_parts++;
	return reshaper->free_parts;
}

void bdev_reshape_pump(struct bdev_channel *channel)
{
	struct bdev_reshaper *reshaper = channel->reshaper;
	struct bdev_io *io;

	while (CORE_UNLIKELY(io = reshaper->waiting.head) &&
	       core_budget_allows(&reshaper->budget)) {
		struct progress *progress = progress_of(io);

		if (progress->status == 0) {
			struct part *part = peek_free_part(reshaper);

			if (!part || !carve(channel, part, io))
				return; /* the next part to end brings us back */
			reshaper->free_parts = part->next_free;
			reshaper->budget.spent +=
				part->io.op <= BDEV_OP_WRITE ? part->io.length : 0;
			bdev_io_issue(channel, &part->io);
		}
		/* A discard or zeroing can be of any length, so after each part it goes to the
		 * back. */
		if (progress->status < 0 || progress->issued == progress->end ||
		    io->op > BDEV_OP_WRITE) {
			bdev_io_queue_pop(&reshaper->waiting);
			progress->waiting = false;
			step(channel, io);
		}
	}
}

static void renew_budget(struct core_task *task)
{
	struct bdev_reshaper *reshaper =
		CORE_CONTAINER_OF(task, struct bdev_reshaper, budget.renewal);

	reshaper->budget.spent = 0;
	core_task_defer(&reshaper->channel->settle);
}

int bdev_reshaper_create(struct bdev_channel *channel)
{
	struct bdev_reshaper *reshaper = channel->reshaper = core_alloc_lines(sizeof *reshaper);
	struct bdev *bdev = channel->bdev;
	int rc;

	if (!reshaper)
		return core_fail(-ENOMEM, "bdev %s: out of memory for a channel", bdev->name);
	reshaper->channel = channel;
	reshaper->budget.renewal.run = renew_budget;
	if ((rc = core_dma_alloc(PART_COUNT * sizeof(struct part), -1, &reshaper->parts)) < 0 ||
	    (rc = core_dma_alloc(BOUNCE_SIZE, bdev->info.numa_node, &reshaper->bounce)) < 0)
		return rc;
	return bdev_map_locked(bdev, reshaper->bounce);
}

void bdev_reshaper_destroy(struct bdev_channel *channel)
{
	struct bdev_reshaper *reshaper = channel->reshaper;

	if (!reshaper)
		return;
	bdev_unmap_locked(channel->bdev, reshaper->bounce);
	core_dma_put(reshaper->bounce);
	core_dma_put(reshaper->parts);
	free(reshaper);
}
