/* A request's way through the layer: the checks going in, and completion in batches coming out. */
#include <assert.h>
#include <errno.h>
#include <semaphore.h>

#include "bdev/layer.h"

/* In a gate mask, it matches every request. No offset or length that is in range has this bit. */
#define GATED (1ULL << 63)

struct bdev_drain {
	struct bdev_channel *channel;
	sem_t drained;
};

void bdev_io_issue(struct bdev_channel *channel, struct bdev_io *io)
{
	if (channel->commit && !channel->uncommitted) {
		channel->uncommitted = true;
		core_task_defer(&channel->settle);
	}
	channel->submit(channel->context, io);
}

static void push_completed(struct bdev_channel *channel, struct bdev_io *io, int status)
{
	io->status = status;
	*channel->completed_end = io;
	channel->completed_end = &io->next;
	core_task_defer(&channel->settle);
}

void bdev_io_complete(struct bdev_io *io, int status)
{
	struct bdev_channel *channel = io->channel;

	assert(channel->reactor == core_reactor_self());
	if (CORE_UNLIKELY(status == -EOPNOTSUPP)) {
		if (io->op == BDEV_OP_DISCARD) {
			status = 0; /* a discard is only a hint */
		} else if (io->op == BDEV_OP_WRITE_ZEROES && !(io->flags & BDEV_IO_PART)) {
			bdev_reshape_as_writes(channel, io);
			return;
		}
	}
	push_completed(channel, io, status);
}

static int check(const struct bdev_channel *channel, const struct bdev_io *io)
{
	if (channel->deleted)
		return -ENODEV;
	if (io->op == BDEV_OP_FLUSH)
		return 0;
	if (io->op != BDEV_OP_READ && channel->bdev->read_only)
		return -EROFS;
	if (io->offset > channel->size || io->length > channel->size - io->offset)
		return -ERANGE;
	return 0;
}

static bool device_takes(const struct bdev *bdev, const struct bdev_io *io)
{
	bool fua = io->flags & BDEV_IO_FUA;

	switch (io->op) {
	case BDEV_OP_READ:
		return bdev_reshape_fits(bdev, io);
	case BDEV_OP_WRITE:
		return (!fua || bdev->limits.native_fua) && bdev_reshape_fits(bdev, io);
	case BDEV_OP_DISCARD:
		return !fua && io->length <= bdev->limits.max_discard;
	case BDEV_OP_WRITE_ZEROES:
		return !fua && io->length <= bdev->limits.max_zeroes;
	default:
		return true;
	}
}

void bdev_io_serve(struct bdev_channel *channel, struct bdev_io *io)
{
	if (!((io->offset | io->length) & channel->block_mask) && device_takes(channel->bdev, io))
		bdev_io_issue(channel, io);
	else
		bdev_reshape(channel, io);
}

/* On a channel that has no gate, only bad requests come here. */
__attribute__((noinline)) static void start_at_gate(struct bdev_channel *channel,
						    struct bdev_io *io)
{
	if ((io->offset | io->length) % BDEV_SECTOR_SIZE)
		push_completed(channel, io, -EINVAL);
	else
		bdev_gate_submit(channel->gate, io);
}

/* `rc` is the result of its check. */
static inline void start(struct bdev_channel *channel, struct bdev_io *io, int rc)
{
	if (rc < 0 || (io->length == 0 && io->op != BDEV_OP_FLUSH))
		push_completed(channel, io, rc);
	else if (CORE_UNLIKELY((io->offset | io->length | GATED) & channel->gate_masks[io->op]))
		start_at_gate(channel, io);
	else if (device_takes(channel->bdev, io))
		bdev_io_issue(channel, io);
	else
		bdev_reshape(channel, io);
}

void bdev_io_start(struct bdev_channel *channel, struct bdev_io *io)
{
	start(channel, io, check(channel, io));
}

void bdev_io_restart(struct bdev_channel *channel, struct bdev_io *io)
{
	start(channel, io, channel->deleted ? 0 : check(channel, io));
}

__attribute__((noinline)) void bdev_io_admit(struct bdev_channel *channel, struct bdev_io *io)
{
	if (CORE_UNLIKELY(io->flags & BDEV_IO_REPLAY))
		bdev_times_watch_paths(channel);
	if (CORE_UNLIKELY(bdev_is_sealed(channel->bdev)))
		bdev_io_queue_push(&channel->sealed, io);
	else if (io->op <= BDEV_OP_WRITE && channel->lanes[io->op].limited &&
		 !(io->flags & BDEV_IO_UNLIMITED) && check(channel, io) == 0)
		bdev_throttle_submit(&channel->lanes[io->op], io);
	else
		bdev_io_start(channel, io);
}

/* The compiler reads the two at once. */
static inline uint16_t op_and_flags(const struct bdev_io *io)
{
	return io->op | io->flags << 8;
}

/* A good read or write with no flags. An empty one wraps around, and fails the test of length. */
static inline bool is_plain(const struct bdev_channel *channel, const struct bdev_io *io)
{
	unsigned op = op_and_flags(io);
	uint64_t end;

	return op <= BDEV_OP_WRITE && io->length - 1 < channel->direct_length[op] &&
	       !__builtin_add_overflow(io->offset, io->length, &end) && end <= channel->size &&
	       !((io->offset | io->length) & channel->block_mask) &&
	       (channel->any_buffers ||
		(io->iov_count == 1 &&
		 !(((uintptr_t)io->iov->iov_base | io->length) & channel->alignment_mask)));
}

void bdev_io_update_fast_path(struct bdev_channel *channel)
{
	const struct bdev *bdev = channel->bdev;

	for (enum bdev_op op = BDEV_OP_READ; op <= BDEV_OP_WRITE; op++) {
		bool closed = channel->lanes[op].limited || channel->gate_masks[op] & GATED ||
			      bdev->limits.boundary || bdev_is_sealed(bdev) ||
			      (op == BDEV_OP_WRITE && bdev->read_only);

		channel->direct_length[op] = closed ? 0 : bdev->limits.max_transfer;
	}
}

void bdev_io_set_gated(struct bdev_channel *channel, bool changes, bool others)
{
	for (enum bdev_op op = 0; op < BDEV_OP_COUNT; op++) {
		bool gated = bdev_op_is_change(op) ? changes : others;

		channel->gate_masks[op] = channel->block_mask | (gated ? GATED : 0);
	}
	bdev_io_update_fast_path(channel);
}

void bdev_submit_batch(struct bdev_channel *channel, struct bdev_io *const *ios, size_t count)
{
	uint64_t now_ns = core_now();

	assert(channel->reactor == core_reactor_self());
	channel->in_flight += count;
	channel->in_flight_ns -= count * now_ns;
	/* With nothing to commit, `settle` has no work until a request ends or is reshaped. */
	if (channel->commit && !channel->deleted) {
		channel->uncommitted = true;
		core_task_defer(&channel->settle);
	}
	for (struct bdev_io *const *end = ios + count; ios < end; ios++) {
		struct bdev_io *io = *ios;

		assert(io->op < BDEV_OP_COUNT);
		io->channel = channel;
		io->start_ns = now_ns;
		if (CORE_LIKELY(is_plain(channel, io)))
			channel->submit(channel->context, io);
		else
			bdev_io_admit(channel, io);
	}
}

void bdev_submit(struct bdev_channel *channel, struct bdev_io *io)
{
	bdev_submit_batch(channel, &io, 1);
}

/*
 * Requests that came in one batch and leave in one took the same time, so each run of them is
 * counted at once. Returns the request after the run that `io` begins.
 */
__attribute__((noinline)) static struct bdev_io *finish_run(struct bdev_channel *channel,
							    struct bdev_io *io)
{
	uint64_t start_ns = io->start_ns, count = 0, bytes = 0;
	uint16_t kind = op_and_flags(io); /* so no part of a request joins the run */

	do {
		struct bdev_io *next = io->next;

		count++;
		bytes += io->length;
		io->done(io);
		io = next;
	} while (io && io->start_ns == start_ns && op_and_flags(io) == kind && io->status == 0);

	uint64_t now_ns = core_now();

	channel->in_flight -= count;
	channel->in_flight_ns += count * now_ns;
	bdev_counters_add(&channel->counters, kind & UINT8_MAX, count, bytes, now_ns - start_ns);
	return io;
}

static void finish_completed(struct bdev_channel *channel)
{
	*channel->completed_end = NULL;

	struct bdev_io *io = channel->completed;

	channel->completed_end = &channel->completed;
	while (io) {
		struct bdev_io *next = io->next;

		if (CORE_UNLIKELY(io->flags & BDEV_IO_PART)) {
			io->done(io);
		} else if (CORE_LIKELY(io->status >= 0)) {
			next = finish_run(channel, io);
		} else if (io->status == BDEV_NO_ROOM) {
			bdev_hold(channel, io);
		} else {
			bdev_counters_add_failure(&channel->counters, io);
			channel->in_flight--;
			channel->in_flight_ns += core_now();
			io->done(io);
		}
		io = next;
	}
}

void bdev_io_watch(struct bdev_channel *channel)
{
	channel->watched = true;
	core_task_defer(&channel->settle);
}

/* Tells the gate, and whoever shuts the channel down, when their requests have ended. */
__attribute__((noinline)) static void watch(struct bdev_channel *channel)
{
	struct bdev_drain *drain = channel->drain;

	/* Requests that fail at once may keep coming; they are not the device's to wait for. */
	*channel->completed_end = NULL;

	unsigned unfinished = channel->in_flight;

	for (const struct bdev_io *io = channel->completed; io; io = io->next)
		unfinished -= !(io->flags & BDEV_IO_PART) && io->status != BDEV_NO_ROOM;

	/* These have yet to pass the gate. */
	unsigned waiting = channel->lanes[BDEV_OP_READ].waiting_count +
			   channel->lanes[BDEV_OP_WRITE].waiting_count + channel->holder.count;

	/* These have landed, and their tracker may be waiting for a read that the gate holds. */
	for (const struct bdev_io *io = channel->unnoted.head; io; io = io->next)
		waiting++;
	channel->watched = channel->gate && bdev_gate_watch(channel->gate, unfinished - waiting);
	if (drain && unfinished == 0) {
		channel->drain = NULL;
		channel->uncommitted = false;
		sem_post(&drain->drained);
	} else if (drain) {
		channel->watched = true;
	}
}

/* Runs once a batch: commits what was submitted, and completes what has ended. */
static void settle(struct core_task *task)
{
	struct bdev_channel *channel = CORE_CONTAINER_OF(task, struct bdev_channel, settle);

	bdev_reshape_pump(channel);
	if (channel->uncommitted) {
		channel->uncommitted = false;
		channel->commit(channel->context);
	}
	if (CORE_UNLIKELY(channel->tracker))
		bdev_track_completed(channel);
	finish_completed(channel);
	if (CORE_UNLIKELY(channel->watched))
		watch(channel);
}

void bdev_io_init(struct bdev_channel *channel)
{
	const struct bdev *bdev = channel->bdev;
	const struct bdev_limits *limits = &bdev->limits;

	channel->submit = bdev->module->submit;
	channel->commit = bdev->module->commit;
	channel->deleted = bdev->deleted;
	channel->size = channel->deleted ? 0 : bdev->size;
	channel->block_mask = limits->device_block_size - 1;
	channel->alignment_mask = limits->alignment - 1;
	channel->any_buffers =
		!limits->gap_size && limits->alignment == 1 && limits->max_segments == UINT16_MAX;
	channel->completed_end = &channel->completed;
	channel->settle.run = settle;
	bdev_io_set_gated(channel, false, false);
}

static void begin_drain(void *arg)
{
	struct bdev_drain *drain = arg;
	struct bdev_channel *channel = drain->channel;

	channel->deleted = true;
	channel->size = 0;
	channel->drain = drain;
	bdev_io_watch(channel);
}

void bdev_io_shut_down(struct bdev_channel *channel)
{
	struct bdev_drain drain = { .channel = channel };

	sem_init(&drain.drained, 0, 0);
	core_reactor_call(channel->reactor, begin_drain, &drain);
	while (sem_wait(&drain.drained) < 0) {
	}
	sem_destroy(&drain.drained);
}
