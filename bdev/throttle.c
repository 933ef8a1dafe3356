/* Rate limits on a reactor: a channel's reads and writes wait in lanes until they are paid for. */
#include "bdev/layer.h"

#define COMMON_KINDS BDEV_QOS_IOS, BDEV_QOS_BYTES, BDEV_QOS_BURST_IOS, BDEV_QOS_BURST_BYTES

static const enum bdev_qos_kind lane_kinds[2][BDEV_LANE_LIMITS] = {
	[BDEV_OP_READ] = { COMMON_KINDS, BDEV_QOS_READ_BYTES },
	[BDEV_OP_WRITE] = { COMMON_KINDS, BDEV_QOS_WRITE_BYTES },
};

/* In the units of a lane's account. */
static uint64_t cost(const struct bdev_io *io, int account)
{
	return bdev_qos_counts_requests(lane_kinds[io->op][account]) ? 1 : io->length;
}

static void charge(struct bdev_lane *lane, const struct bdev_io *io)
{
	for (int scope = 0; scope < BDEV_SCOPE_COUNT; scope++)
		for (int i = 0; i < BDEV_LANE_LIMITS; i++)
			bdev_rate_charge(&lane->accounts[scope][i], cost(io, i));
}

static void take_terms(struct bdev_rate_account *account, const struct bdev_terms *terms,
		       enum bdev_qos_kind kind)
{
	uint64_t rate = terms->rates[kind];

	bdev_rate_set(account, rate, terms->windows_ns[kind], rate ? &terms->clocks[kind] : NULL);
}

static void end_wait(struct bdev_lane *lane, const struct bdev_io *io)
{
	lane->waiting_count--;
	io->channel->limited_ns += core_now();
}

/* Of two times, where 0 is none. */
static uint64_t earliest(uint64_t a_ns, uint64_t b_ns)
{
	return a_ns && b_ns ? CORE_MIN(a_ns, b_ns) : a_ns | b_ns;
}

/* Returns 0 if every account is paid, and otherwise the earliest time at which one can go on. */
static uint64_t pay(struct bdev_lane *lane)
{
	uint64_t now_ns = core_now(), next_ns = 0;

	for (int scope = 0; scope < BDEV_SCOPE_COUNT; scope++)
		for (int i = 0; i < BDEV_LANE_LIMITS; i++)
			next_ns =
				earliest(next_ns, bdev_rate_pay(&lane->accounts[scope][i], now_ns));
	return next_ns;
}

/* The first request that waits, and no other, has been charged. */
static void advance(struct bdev_lane *lane)
{
	while (lane->waiting.head) {
		uint64_t next_ns = pay(lane);

		if (next_ns) {
			core_timer_start(&lane->timer, next_ns);
			return;
		}

		struct bdev_io *io = bdev_io_queue_pop(&lane->waiting);

		end_wait(lane, io);
		if (lane->waiting.head)
			charge(lane, lane->waiting.head);
		bdev_io_start(io->channel, io);
	}
	core_timer_stop(&lane->timer);
}

static void lane_expire(struct core_timer *timer)
{
	advance(CORE_CONTAINER_OF(timer, struct bdev_lane, timer));
}

/*
 * Starts a stopping user's request, and adds what it costs to the bdev's debt, which outlasts the
 * channel. If it was `charged`, that is what the lane has still to pay.
 */
static void let_through(struct bdev_lane *lane, struct bdev_io *io, bool charged)
{
	struct bdev_debt *debt = &io->channel->bdev->debt;

	debt->latest_ns = core_now();
	for (int scope = 0; scope < BDEV_SCOPE_COUNT; scope++) {
		for (int i = 0; i < BDEV_LANE_LIMITS; i++) {
			struct bdev_rate_account *account = &lane->accounts[scope][i];
			uint64_t units = cost(io, i);

			if (charged)
				units = bdev_rate_take_debt(account);
			if (account->rate)
				debt->uncharged[scope][lane_kinds[io->op][i]] += units;
		}
	}
	debt->incurred++;
	bdev_io_start(io->channel, io);
}

static void hurry_lane(struct bdev_lane *lane)
{
	const struct bdev_io *charged = lane->waiting.head;
	struct bdev_io_queue all = lane->waiting;
	struct bdev_io *io;

	lane->waiting.head = NULL;
	while ((io = bdev_io_queue_pop(&all))) {
		if (bdev_io_stop_ns(io)) {
			end_wait(lane, io);
			let_through(lane, io, io == charged);
		} else {
			bdev_io_queue_push(&lane->waiting, io);
		}
	}
	if (lane->waiting.head && lane->waiting.head != charged)
		charge(lane, lane->waiting.head);
	advance(lane);
}

void bdev_hurry(struct bdev_channel *channel)
{
	const struct bdev_module *module = channel->bdev->module;

	channel->bdev->debt.hurried++;
	hurry_lane(&channel->lanes[BDEV_OP_READ]);
	hurry_lane(&channel->lanes[BDEV_OP_WRITE]);
	if (module->hurry && !channel->deleted)
		module->hurry(channel->context);
}

/*
 * The debt takes turns with the limits' other users, as its requests would have, so it holds none
 * of them up. Returns 0 once it is paid, and otherwise when to call again.
 */
static uint64_t repay(struct bdev *bdev)
{
	struct bdev_debt *debt = &bdev->debt;
	uint64_t now_ns = core_now(), next_ns = 0, incurred = debt->incurred;
	uint64_t latest_ns = debt->latest_ns, away_ns = now_ns - CORE_MIN(latest_ns, now_ns);

	if (incurred == debt->repaid)
		return 0;
	if (pthread_mutex_trylock(&bdev->channels_lock))
		return now_ns + BDEV_RATE_SLICE_NS;
	for (int scope = 0; scope < BDEV_SCOPE_COUNT; scope++) {
		const struct bdev_terms *terms = &bdev->terms[scope];

		for (int kind = 0; kind < BDEV_QOS_COUNT; kind++) {
			struct bdev_rate_account *account = &debt->accounts[scope][kind];

			take_terms(account, terms, kind);

			uint64_t units = atomic_exchange(&debt->uncharged[scope][kind], 0);

			if (units)
				bdev_rate_charge(account, units + bdev_rate_take_debt(account));
			bdev_rate_catch_up(account, away_ns, now_ns);
			next_ns = earliest(next_ns, bdev_rate_pay(account, now_ns));
		}
	}
	if (!next_ns)
		debt->repaid = incurred;
	pthread_mutex_unlock(&bdev->channels_lock);
	return next_ns;
}

uint64_t bdev_repay(struct bdev_channel *channel)
{
	struct bdev_debt *debt = &channel->bdev->debt;
	uint64_t hurried = debt->hurried, next_ns = 0;

	if (hurried == debt->cleared)
		return 0;
	/* A layer lets go of a base only after a call to this reactor, or once it is deleted. */
	for (struct bdev *bdev = channel->bdev; bdev && !bdev->deleted; bdev = bdev->base)
		next_ns = earliest(next_ns, repay(bdev));
	if (!next_ns)
		debt->cleared = hurried;
	return next_ns;
}

void bdev_throttle_submit(struct bdev_lane *lane, struct bdev_io *io)
{
	if (CORE_UNLIKELY(bdev_io_stop_ns(io))) {
		let_through(lane, io, false);
		return;
	}
	bdev_io_queue_push(&lane->waiting, io);
	lane->waiting_count++;
	io->channel->limited_ns -= core_now();
	if (lane->waiting.head == io) {
		charge(lane, io);
		advance(lane);
	}
}

static void adopt_lane(struct bdev_channel *channel, enum bdev_op op)
{
	const struct bdev *bdev = channel->bdev;
	struct bdev_lane *lane = &channel->lanes[op];

	lane->limited = false;
	lane->timer.expire = lane_expire;
	for (int scope = 0; scope < BDEV_SCOPE_COUNT; scope++) {
		const struct bdev_terms *terms = &bdev->terms[scope];

		for (int i = 0; i < BDEV_LANE_LIMITS; i++) {
			enum bdev_qos_kind kind = lane_kinds[op][i];

			take_terms(&lane->accounts[scope][i], terms, kind);
			lane->limited |= terms->rates[kind] != 0;
		}
	}
	bdev_io_update_fast_path(channel);
	advance(lane);
}

void bdev_throttle_adopt(void *channel)
{
	adopt_lane(channel, BDEV_OP_READ);
	adopt_lane(channel, BDEV_OP_WRITE);
}
