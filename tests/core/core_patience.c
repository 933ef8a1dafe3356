/* How long a reactor polls on, for queues with different habits. The times are made up. */
#include "core/reactor.h"
#include "tests/harness/unit.h"

struct habit {
	struct core_patience patience;
	uint64_t now_ns;
	uint64_t spun_ns; /* in the last call of repeat() */
	unsigned sleeps;
};

static void wait_through(struct habit *habit, unsigned under_way, uint64_t gap_ns)
{
	uint64_t spin_ns = core_patience_step(&habit->patience, under_way, habit->now_ns);

	habit->now_ns += gap_ns;
	habit->spun_ns += CORE_MIN(spin_ns, gap_ns);
	habit->sleeps += spin_ns < gap_ns;
}

/* A hundred requests, one at a time. */
static void repeat(struct habit *habit, uint64_t storage_us, uint64_t guest_us)
{
	habit->spun_ns = habit->sleeps = 0;
	for (int i = 0; i < 100; i++) {
		wait_through(habit, 1, storage_us * CORE_USEC);
		wait_through(habit, 0, guest_us * CORE_USEC);
	}
}

UNIT_TEST(test_a_quick_guest_on_flash_is_slept_on_only_at_first)
{
	for (int i = 0; i < 100; i++) {
		struct habit habit = { .now_ns = CORE_SEC };

		repeat(&habit, 1 + unit_random(127), 1 + unit_random(63));
		CU_ASSERT_EQUAL(habit.sleeps, 2);
	}
}

UNIT_TEST(test_rare_requests_are_polled_for_on_flash_and_not_between)
{
	struct habit habit = { .now_ns = CORE_SEC };

	repeat(&habit, 80, 20);
	repeat(&habit, 80, 900);
	repeat(&habit, 80, 900);
	CU_ASSERT_EQUAL(habit.sleeps, 100);
	CU_ASSERT_EQUAL(habit.spun_ns, 80 * CORE_USEC * 100);
}

UNIT_TEST(test_slow_storage_is_not_polled_for_and_its_quick_guest_is)
{
	struct habit habit = { .now_ns = CORE_SEC };

	repeat(&habit, 80, 20);
	repeat(&habit, 5000, 20);
	repeat(&habit, 5000, 20);
	CU_ASSERT_EQUAL(habit.sleeps, 100);
	CU_ASSERT_EQUAL(habit.spun_ns, 20 * CORE_USEC * 100);
}

UNIT_TEST(test_requests_that_seldom_follow_closely_are_not_polled_for)
{
	struct habit habit = { .now_ns = CORE_SEC };

	repeat(&habit, 5000, 900);
	for (int i = 0; i < 100; i++) {
		wait_through(&habit, 1, 5000 * CORE_USEC);
		wait_through(&habit, 0, (i % 2 ? 30 : 900) * CORE_USEC);
	}
	CU_ASSERT_EQUAL(habit.spun_ns, 0);
}

UNIT_TEST(test_bursts_are_polled_through_despite_the_silence_between_them)
{
	struct habit habit = { .now_ns = CORE_SEC };

	repeat(&habit, 80, 900);
	repeat(&habit, 80, 20);
	CU_ASSERT(habit.sleeps <= 6);
	habit.sleeps = 0;
	for (int i = 0; i < 100; i++) {
		wait_through(&habit, 1, 80 * CORE_USEC);
		wait_through(&habit, 0, (i % 5 ? 20 : 9000) * CORE_USEC);
	}
	CU_ASSERT_EQUAL(habit.sleeps, 20);
}

UNIT_TEST(test_a_deep_queue_sleeps_in_long_gaps_and_never_in_short_ones)
{
	struct habit habit = { .now_ns = CORE_SEC };

	for (int i = 0; i < 100; i++) {
		wait_through(&habit, 128, 50 * CORE_USEC);
		wait_through(&habit, 96, 5 * CORE_USEC);
	}
	CU_ASSERT_EQUAL(habit.sleeps, 100);
}

static void renew_in_turn(void *unused)
{
	const struct core_reactor *reactor = core_reactor_self();
	static struct core_patience waiting, finished;

	core_patience_renew(&waiting, 128);

	uint64_t until_ns = reactor->spin_until_ns;

	CU_ASSERT(until_ns > core_now());
	core_patience_renew(&waiting, 0);
	CU_ASSERT(reactor->spin_until_ns < until_ns);
	core_patience_renew(&waiting, 128);
	core_patience_renew(&finished, 0);
	CU_ASSERT_EQUAL(reactor->spin_until_ns, until_ns);
}

UNIT_TEST(test_a_queue_shortens_its_own_wait_and_no_other)
{
	core_reactor_call(core_reactor_at(0), renew_in_turn, NULL);
}

static void renew_without_polling(void *unused)
{
	static struct core_patience patience;

	core_patience_renew_as(&patience, 128, CORE_POLL_NEVER);
	CU_ASSERT(core_reactor_self()->spin_until_ns < core_now());
}

UNIT_TEST(test_a_queue_that_never_polls_asks_for_no_time)
{
	usleep(1000); /* past what the last test asked for */
	core_reactor_call(core_reactor_at(0), renew_without_polling, NULL);
}
