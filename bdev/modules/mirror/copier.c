#include "bdev/modules/mirror/copier.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

struct side {
	struct bdev *bdev;
	struct bdev_channel *channel;
	bool mapped;
};

struct slot {
	struct copier *copier;
	struct copier_job job;

	/* The reactor's from the job's start until its bit is set in `ended`. */
	struct bdev_io io;
	struct iovec buffer;
	_Atomic uint64_t sent_ns; /* when the destination was given it, or 0 */
};

struct copier {
	struct side source, destination;
	struct core_reactor *reactor;
	struct core_dma_region *buffers;
	sem_t *wakeup;
	struct core_task wake;
	/* Masks of slots. */
	uint64_t taken; /* the driving thread's */
	_Atomic uint64_t ended;
	struct slot slots[COPIER_JOBS];
};

#define FOREACH_SLOT(slot, copier, mask) \
	for (uint64_t left_ = (mask);    \
	     left_ && ((slot) = &(copier)->slots[__builtin_ctzll(left_)]); left_ &= left_ - 1)

static uint64_t bit_of(const struct slot *slot)
{
	return 1ULL << (slot - slot->copier->slots);
}

/* ---- On the reactor ---- */

static void wake_driver(struct core_task *task)
{
	sem_post(CORE_CONTAINER_OF(task, struct copier, wake)->wakeup);
}

static void end_job(struct bdev_io *io)
{
	struct slot *slot = CORE_CONTAINER_OF(io, struct slot, io);

	slot->sent_ns = 0;
	slot->copier->ended |= bit_of(slot);
	core_task_defer(&slot->copier->wake);
}

static void submit(struct slot *slot, enum bdev_op op, void (*done)(struct bdev_io *io))
{
	struct side *side = op == BDEV_OP_READ ? &slot->copier->source : &slot->copier->destination;
	bool has_data = op == BDEV_OP_READ || op == BDEV_OP_WRITE;

	slot->buffer.iov_len = slot->job.length;
	slot->io = (struct bdev_io){
		.done = done,
		.iov = &slot->buffer,
		.iov_count = has_data,
		.offset = slot->job.offset,
		.length = slot->job.length,
		.op = op,
		.flags = BDEV_IO_UNLIMITED | (op == BDEV_OP_WRITE_ZEROES ? BDEV_IO_UNMAP : 0) |
			 (has_data && !side->mapped ? BDEV_IO_COPY : 0),
	};
	if (op != BDEV_OP_READ)
		slot->sent_ns = core_now();
	bdev_submit(side->channel, &slot->io);
}

static bool is_all_zero(const struct iovec *buffer)
{
	const char *bytes = buffer->iov_base;

	return !bytes[0] && memcmp(bytes, bytes + 1, buffer->iov_len - 1) == 0;
}

static void read_done(struct bdev_io *io)
{
	struct slot *slot = CORE_CONTAINER_OF(io, struct slot, io);
	enum copier_task task = slot->job.task;

	if (io->status == 0 && (task == COPIER_COPY || !is_all_zero(&slot->buffer)))
		submit(slot, BDEV_OP_WRITE, end_job);
	else if (io->status == 0 && task == COPIER_COPY_OR_ZERO)
		submit(slot, BDEV_OP_WRITE_ZEROES, end_job);
	else
		end_job(io);
}

static void begin_job(void *arg)
{
	struct slot *slot = arg;

	if (slot->job.task == COPIER_ZERO)
		submit(slot, BDEV_OP_WRITE_ZEROES, end_job);
	else if (slot->job.task == COPIER_DISCARD)
		submit(slot, BDEV_OP_DISCARD, end_job);
	else if (slot->job.task == COPIER_FLUSH)
		submit(slot, BDEV_OP_FLUSH, end_job);
	else
		submit(slot, BDEV_OP_READ, read_done);
}

/* ---- On the driving thread ---- */

bool copier_start(struct copier *copier, const struct copier_job *job)
{
	struct slot *slot;

	if (copier->taken == UINT64_MAX)
		return false;
	FOREACH_SLOT(slot, copier, copier->taken)
	if (job->offset < slot->job.offset + slot->job.length &&
	    slot->job.offset < job->offset + job->length)
		return false;
	slot = &copier->slots[__builtin_ctzll(~copier->taken)];
	slot->job = *job;
	copier->taken |= bit_of(slot);
	if (core_reactor_send(copier->reactor, begin_job, slot) < 0)
		core_reactor_call(copier->reactor, begin_job, slot);
	return true;
}

static int explain(const struct bdev_io *io)
{
	static const char *const verbs[] = { "read", "write", "flush", "discard", "zero" };

	if (io->op == BDEV_OP_FLUSH)
		return core_fail(io->status, "the destination failed a flush: %s",
				 strerror(-io->status));
	return core_fail(io->status, "the %s failed to %s %lu bytes at %lu: %s",
			 io->op == BDEV_OP_READ ? "source" : "destination", verbs[io->op],
			 io->length, io->offset, strerror(-io->status));
}

int copier_reap(struct copier *copier, struct copier_job *job)
{
	uint64_t ended = copier->ended;

	if (!ended)
		return 0;

	const struct slot *slot = &copier->slots[__builtin_ctzll(ended)];

	copier->ended &= ~bit_of(slot);
	copier->taken &= ~bit_of(slot);
	*job = slot->job;
	return slot->io.status < 0 ? explain(&slot->io) : 1;
}

int copier_check_stall(struct copier *copier, uint64_t timeout_ns, uint64_t flush_timeout_ns)
{
	uint64_t now_ns = core_clock();
	const struct slot *slot;

	FOREACH_SLOT(slot, copier, copier->taken)
	{
		uint64_t limit_ns = slot->job.task == COPIER_FLUSH ? flush_timeout_ns : timeout_ns;
		uint64_t sent_ns = slot->sent_ns;

		if (sent_ns && sent_ns + limit_ns < now_ns)
			return core_fail(-ETIMEDOUT,
					 "the destination has stalled: it held a request for %g s",
					 (double)limit_ns / CORE_SEC);
	}
	return 0;
}

static int open_side(struct copier *copier, struct side *side, struct bdev *bdev)
{
	side->bdev = bdev;
	side->mapped = bdev_map(bdev, copier->buffers) == 0;
	return bdev_channel_open(bdev, copier->reactor, &side->channel);
}

static void close_side(struct copier *copier, struct side *side)
{
	if (side->mapped)
		bdev_unmap(side->bdev, copier->buffers);
	bdev_channel_close(side->channel);
}

int copier_open(struct bdev *source, struct bdev *destination, sem_t *wakeup,
		struct copier **opened)
{
	struct copier *copier = core_alloc_lines(sizeof *copier);
	struct bdev_info info;
	int rc;

	if (!copier)
		return core_fail(-ENOMEM, "out of memory");
	bdev_get_info(source, &info);
	copier->reactor = core_reactor_claim(NULL, info.numa_node);
	copier->wakeup = wakeup;
	copier->wake.run = wake_driver;
	if ((rc = core_dma_alloc(COPIER_JOBS * COPIER_CHUNK, info.numa_node, &copier->buffers)) <
		    0 ||
	    (rc = open_side(copier, &copier->source, source)) < 0 ||
	    (rc = open_side(copier, &copier->destination, destination)) < 0) {
		copier_close(copier);
		return rc;
	}
	for (size_t i = 0; i < COPIER_JOBS; i++) {
		copier->slots[i].copier = copier;
		copier->slots[i].buffer.iov_base = (char *)copier->buffers->addr + i * COPIER_CHUNK;
	}
	*opened = copier;
	return 0;
}

static void leave_reactor(void *arg)
{
	core_task_cancel(&((struct copier *)arg)->wake);
}

void copier_close(struct copier *copier)
{
	if (!copier)
		return;
	while (copier->ended != copier->taken)
		sem_wait(copier->wakeup);
	core_reactor_call(copier->reactor, leave_reactor, copier);
	close_side(copier, &copier->source);
	close_side(copier, &copier->destination);
	core_dma_put(copier->buffers);
	core_reactor_unclaim(copier->reactor);
	free(copier);
}
