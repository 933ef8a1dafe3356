/*
 * Orders the *changes* (writes, discards and zeroing) of a bdev whose device has blocks of more
 * than a sector. A change of part of a block reads the block and writes it back, and would undo
 * whatever landed in between. Each channel of such a bdev has a gate, in one of three states:
 *
 *   open      Nobody has changed part of a block yet, and aligned requests do not come here.
 *   draining  Somebody wants to. Changes that hold no range may be at the device, and nothing tells
 *             them from other requests, so every new request is held until the device has none.
 *   locking   Each change locks its blocks first. The state lasts as long as the bdev.
 *
 * If a dead server may have been writing a block back, all changes are held for the bdev's fence
 * time, whatever the state. Reads lock nothing: a block that is written back differs only in the
 * sectors that the change named. A device that has a fence time has gates for that alone, even if
 * its blocks are sectors.
 */
#include <errno.h>
#include <stdlib.h>

#include "bdev/layer.h"

/* Changes that hold or await a range, on one channel. The lock's cost grows with their number. */
#define SLOT_COUNT 128

struct slot {
	struct bdev_range range;
	struct bdev_io *io;
	void (*done)(struct bdev_io *io); /* the caller's, while ours stands in for it */
	TAILQ_ENTRY(slot) link;
};

struct bdev_gate {
	struct bdev_channel *channel;
	enum { OPEN, DRAINING, LOCKING } state;
	struct bdev_io_queue held; /* for the drain, or the fence */
	unsigned held_count;
	uint64_t fence_start_ns; /* 0: no fence */
	struct core_timer fence_timer;

	struct bdev_range_port port;
	struct bdev_io_queue waiting; /* for a slot */
	TAILQ_HEAD(, slot) free_slots;
	TAILQ_HEAD(, slot) issued_slots; /* oldest first */
	struct slot slots[SLOT_COUNT];
};

static struct bdev_gate *gate_of(struct bdev_range_port *port)
{
	return CORE_CONTAINER_OF(port, struct bdev_gate, port);
}

/* No range is granted until every gate is locking, so every witness has been told by then. */
static void update_channel(struct bdev_gate *gate)
{
	enum bdev_danger own = gate->state == LOCKING ? BDEV_DANGER_THIS_SERVER : BDEV_DANGER_NONE;

	bdev_io_set_gated(gate->channel, gate->state != OPEN || gate->fence_start_ns,
			  gate->state == DRAINING);
	bdev_witnesses_tell(&gate->channel->witnesses,
			    gate->fence_start_ns ? BDEV_DANGER_DEAD_SERVER : own);
}

/* ---- Locking ---- */

static void lock_blocks(struct bdev_gate *gate, struct bdev_io *io)
{
	uint64_t mask = gate->channel->block_mask;
	struct slot *slot = TAILQ_FIRST(&gate->free_slots);

	if (!slot) {
		bdev_io_queue_push(&gate->waiting, io);
		return;
	}
	TAILQ_REMOVE(&gate->free_slots, slot, link);
	slot->io = io;
	slot->range.start = io->offset & ~mask;
	slot->range.end = (io->offset + io->length + mask) & ~mask;
	bdev_range_acquire(&gate->port, &slot->range);
}

void bdev_gate_release(struct bdev_gate *gate, struct bdev_io *io)
{
	struct slot *slot = TAILQ_FIRST(&gate->issued_slots);

	while (slot && slot->io != io)
		slot = TAILQ_NEXT(slot, link);
	if (!slot)
		return;
	TAILQ_REMOVE(&gate->issued_slots, slot, link);
	io->done = slot->done;
	bdev_range_release(&slot->range);
}

static void change_done(struct bdev_io *io)
{
	bdev_gate_release(io->channel->gate, io);
	io->done(io);
}

static void range_granted(struct bdev_range_port *port, struct bdev_range *range)
{
	struct slot *slot = CORE_CONTAINER_OF(range, struct slot, range);
	struct bdev_gate *gate = gate_of(port);

	TAILQ_INSERT_TAIL(&gate->issued_slots, slot, link);
	slot->done = slot->io->done;
	slot->io->done = change_done;
	bdev_io_serve(gate->channel, slot->io);
}

static void range_released(struct bdev_range_port *port, struct bdev_range *range)
{
	struct slot *slot = CORE_CONTAINER_OF(range, struct slot, range);
	struct bdev_gate *gate = gate_of(port);

	TAILQ_INSERT_HEAD(&gate->free_slots, slot, link);
	if (gate->waiting.head)
		lock_blocks(gate, bdev_io_queue_pop(&gate->waiting));
}

/* ---- Holding ---- */

static void hold(struct bdev_gate *gate, struct bdev_io *io)
{
	bdev_io_queue_push(&gate->held, io);
	gate->held_count++;
}

static void submit_held(struct bdev_gate *gate)
{
	struct bdev_io_queue held = gate->held;
	struct bdev_io *io;

	gate->held.head = NULL;
	gate->held_count = 0;
	while ((io = bdev_io_queue_pop(&held)))
		bdev_gate_submit(gate, io);
}

static void begin_draining(struct bdev_range_port *port)
{
	struct bdev_gate *gate = gate_of(port);

	if (gate->state != OPEN)
		return;
	gate->state = DRAINING;
	update_channel(gate);
	bdev_io_watch(gate->channel);
}

bool bdev_gate_watch(struct bdev_gate *gate, unsigned started)
{
	if (gate->state == DRAINING && started == gate->held_count) {
		gate->state = LOCKING;
		update_channel(gate);
		bdev_range_port_end_bypass(&gate->port);
		submit_held(gate);
	}
	return gate->state == DRAINING;
}

/* Returns false if a fence that began at `start_ns` is over. */
static bool time_fence(struct bdev_gate *gate, uint64_t start_ns)
{
	uint64_t end_ns = start_ns + gate->channel->bdev->fence_ns;

	if (end_ns > core_now())
		core_timer_start(&gate->fence_timer, end_ns);
	return end_ns > core_now();
}

static void extend_fence(struct bdev_gate *gate, uint64_t start_ns)
{
	if (start_ns > gate->fence_start_ns && time_fence(gate, start_ns)) {
		gate->fence_start_ns = start_ns;
		update_channel(gate);
	}
}

static void end_fence(struct core_timer *timer)
{
	struct bdev_gate *gate = CORE_CONTAINER_OF(timer, struct bdev_gate, fence_timer);

	if (time_fence(gate, gate->fence_start_ns)) /* a slower path has been added */
		return;
	gate->fence_start_ns = 0;
	update_channel(gate);
	submit_held(gate);
}

void bdev_gate_submit(struct bdev_gate *gate, struct bdev_io *io)
{
	struct bdev_channel *channel = gate->channel;
	bool change = bdev_op_is_change(io->op);

	/* A replay waits here. At the device, those of one block would wait one after another. */
	if (change && io->flags & BDEV_IO_REPLAY && channel->bdev->fence_ns) {
		io->flags &= ~BDEV_IO_REPLAY;
		extend_fence(gate, io->start_ns);
	}
	/* A discard leaves out the blocks that it covers only in part. */
	if (change && io->op != BDEV_OP_DISCARD && (io->offset | io->length) & channel->block_mask)
		begin_draining(&gate->port);

	if (gate->state == DRAINING || (change && gate->fence_start_ns))
		hold(gate, io);
	else if (change && gate->state == LOCKING)
		lock_blocks(gate, io);
	else
		bdev_io_serve(channel, io);
}

/* ---- On control threads ---- */

static void adopt_fence(void *arg)
{
	struct bdev_gate *gate = arg;

	extend_fence(gate, gate->channel->bdev->fence_start_ns);
}

/* A layer without a gate leaves the fence to its base. */
static bool has_gates(const struct bdev *bdev)
{
	return bdev->limits.device_block_size > BDEV_SECTOR_SIZE ||
	       (!bdev->base && bdev->limits.fence_ns);
}

void bdev_expect_late_blocks(struct bdev *bdev, uint64_t since_ns)
{
	struct bdev_channel *channel;

	if (!bdev->fence_ns)
		return;

	CORE_LOCK_SCOPE(&bdev->control_lock);

	if (!has_gates(bdev)) {
		if (bdev->base)
			bdev_expect_late_blocks(bdev->base, since_ns);
		return;
	}
	bdev->fence_start_ns = CORE_MAX(bdev->fence_start_ns, since_ns);
	LIST_FOREACH(channel, &bdev->channels, link)
		core_reactor_call(channel->reactor, adopt_fence, channel->gate);
}

int bdev_gate_create(struct bdev_channel *channel)
{
	if (!has_gates(channel->bdev))
		return 0;

	struct bdev_gate *gate = channel->gate = core_alloc_lines(sizeof *gate);

	if (!gate)
		return core_fail(-ENOMEM, "bdev %s: out of memory for a channel",
				 channel->bdev->name);
	gate->channel = channel;
	gate->fence_timer.expire = end_fence;
	TAILQ_INIT(&gate->free_slots);
	TAILQ_INIT(&gate->issued_slots);
	for (struct slot *slot = gate->slots; slot < gate->slots + SLOT_COUNT; slot++)
		TAILQ_INSERT_TAIL(&gate->free_slots, slot, link);
	return 0;
}

static void start_locking(void *arg)
{
	struct bdev_gate *gate = arg;

	gate->state = LOCKING;
	update_channel(gate);
}

void bdev_gate_start(struct bdev_gate *gate)
{
	static const struct bdev_range_port_ops ops = {
		.granted = range_granted,
		.released = range_released,
		.recalled = begin_draining,
	};
	struct bdev_channel *channel = gate->channel;

	if (!bdev_range_port_open(&gate->port, &channel->bdev->range_lock, channel->reactor, &ops))
		core_reactor_call(channel->reactor, start_locking, gate);
	if (channel->bdev->fence_start_ns)
		core_reactor_call(channel->reactor, adopt_fence, gate);
}

static void stop_timer(void *timer)
{
	core_timer_stop(timer);
}

void bdev_gate_stop(struct bdev_gate *gate)
{
	bdev_range_port_close(&gate->port);
	core_reactor_call(gate->channel->reactor, stop_timer, &gate->fence_timer);
}
