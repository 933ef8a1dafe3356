/* Rate limits on a reactor: a channel's reads and writes wait in lanes until they are paid for. */
#include "bdev/layer.h"

/* A lane's first account counts requests, and the others bytes. */
static const enum bdev_qos_kind lane_kinds[2][BDEV_LANE_LIMITS] = {
	[BDEV_OP_READ] = { BDEV_QOS_IOS, BDEV_QOS_BYTES, BDEV_QOS_READ_BYTES },
	[BDEV_OP_WRITE] = { BDEV_QOS_IOS, BDEV_QOS_BYTES, BDEV_QOS_WRITE_BYTES },
};

static void charge(struct bdev_lane *lane, const struct bdev_io *io)
{
	for (int scope = 0; scope < BDEV_SCOPE_COUNT; scope++)
		for (int i = 0; i < BDEV_LANE_LIMITS; i++)
			bdev_rate_charge(&lane->accounts[scope][i], i == 0 ? 1 : io->length);
}

/* Returns 0 if every account is paid, and otherwise the earliest time at which one can go on. */
static uint64_t pay(struct bdev_lane *lane)
{
	uint64_t now_ns = core_now(), next_ns = 0;

	for (int scope = 0; scope < BDEV_SCOPE_COUNT; scope++) {
		for (int i = 0; i < BDEV_LANE_LIMITS; i++) {
			uint64_t due_ns = bdev_rate_pay(&lane->accounts[scope][i], now_ns);

			if (due_ns && (!next_ns || due_ns < next_ns))
				next_ns = due_ns;
		}
	}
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

		lane->waiting_count--;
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

void bdev_throttle_submit(struct bdev_lane *lane, struct bdev_io *io)
{
	bdev_io_queue_push(&lane->waiting, io);
	lane->waiting_count++;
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
			uint64_t rate = terms->rates[kind];

			bdev_rate_set(&lane->accounts[scope][i], rate,
				      rate ? &terms->clocks[kind] : NULL);
			lane->limited |= rate != 0;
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
