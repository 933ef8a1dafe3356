/* The arithmetic of rate limits, on a simulated clock. */
#include "bdev/rate.h"
#include "tests/harness/unit.h"

#define USERS_MAX 8
#define START_NS (100 * CORE_SEC)
#define RUN_NS (2 * CORE_SEC)

/* It always has a request of `size` units waiting. */
struct user {
	struct bdev_rate_account account;
	uint64_t size;
	uint64_t passed;
	uint64_t wake_ns;
};

static uint64_t allowed(uint64_t rate, uint64_t ns)
{
	return (unsigned __int128)rate * ns / CORE_SEC;
}

/* Each timer is up to `late_ns` late. Returns the units passed, which never exceed the limit. */
static uint64_t simulate(struct user *users, unsigned count, uint64_t rate, uint64_t late_ns)
{
	uint64_t clock = 0, total = 0;
	bool exceeded = false;

	for (struct user *user = users; user < users + count; user++) {
		bdev_rate_set(&user->account, rate, BDEV_RATE_WINDOW_NS, &clock);
		bdev_rate_charge(&user->account, user->size);
		user->wake_ns = START_NS;
	}
	for (;;) {
		struct user *next = users;

		for (struct user *user = users; user < users + count; user++)
			next = user->wake_ns < next->wake_ns ? user : next;

		uint64_t now_ns = next->wake_ns, due_ns;

		if (now_ns > START_NS + RUN_NS)
			break;
		while (!(due_ns = bdev_rate_pay(&next->account, now_ns))) {
			next->passed += next->size;
			total += next->size;
			bdev_rate_charge(&next->account, next->size);
		}
		exceeded |= total > allowed(rate, now_ns - START_NS + BDEV_RATE_WINDOW_NS +
							  BDEV_RATE_SLICE_NS);
		next->wake_ns = due_ns + unit_random(late_ns + 1);
	}
	CU_ASSERT_FALSE(exceeded);
	return total;
}

UNIT_TEST(test_users_together_get_the_rate_however_late_their_timers_are)
{
	for (int round = 0; round < 200; round++) {
		struct user users[USERS_MAX] = { 0 };
		unsigned count = 1 + unit_random(USERS_MAX);
		uint64_t rate = (1000 + unit_random(1000)) << unit_random(42);

		for (unsigned i = 0; i < count; i++)
			users[i].size = rate / (200 + unit_random(5000)) + 1;

		uint64_t total = simulate(users, count, rate, unit_random(BDEV_RATE_WINDOW_NS / 2));

		CU_ASSERT(total * 100 > allowed(rate, RUN_NS) * 98);
		CU_ASSERT(total * 100 < allowed(rate, RUN_NS) * 102);
	}
}

UNIT_TEST(test_small_requests_get_the_share_that_large_ones_do)
{
	struct user users[] = { { .size = 512 }, { .size = 64 * CORE_KIB }, { .size = CORE_MIB } };
	uint64_t share = simulate(users, 3, 60 * CORE_MIB, 200 * CORE_USEC) / 3;

	for (int i = 0; i < 3; i++)
		CU_ASSERT(users[i].passed > share / 100 * 95);
}

UNIT_TEST(test_a_request_larger_than_a_burst_passes_once_it_is_paid_for)
{
	struct user user = { .size = 3 * CORE_MIB / 2 };

	CU_ASSERT_EQUAL(simulate(&user, 1, CORE_MIB, 0), user.size);
}

UNIT_TEST(test_a_new_rate_keeps_the_debt_and_drops_the_credit)
{
	struct bdev_rate_account account = { 0 };
	uint64_t clock = 0;

	bdev_rate_set(&account, CORE_GIB, BDEV_RATE_WINDOW_NS, &clock);
	bdev_rate_charge(&account, 1);
	CU_ASSERT_EQUAL(bdev_rate_pay(&account, START_NS), 0);
	bdev_rate_set(&account, 1000, BDEV_RATE_WINDOW_NS, &clock);
	bdev_rate_charge(&account, 1000);
	CU_ASSERT_EQUAL(bdev_rate_pay(&account, START_NS), START_NS + BDEV_RATE_SLICE_NS);
	bdev_rate_set(&account, 2000, BDEV_RATE_WINDOW_NS, &clock);
	CU_ASSERT_NOT_EQUAL(bdev_rate_pay(&account, START_NS), 0);
	bdev_rate_set(&account, 0, BDEV_RATE_WINDOW_NS, NULL);
	CU_ASSERT_EQUAL(bdev_rate_pay(&account, START_NS), 0);
}

/* How many units pass by `end_ns`, for a user that always has one waiting. */
static uint64_t pass_until(struct bdev_rate_account accounts[2], uint64_t now_ns, uint64_t end_ns)
{
	uint64_t passed = 0;

	while (now_ns < end_ns) {
		uint64_t due_ns = bdev_rate_pay(&accounts[0], now_ns);
		uint64_t peak_due_ns = bdev_rate_pay(&accounts[1], now_ns);

		if (due_ns || peak_due_ns) {
			now_ns = CORE_MIN(due_ns ?: UINT64_MAX, peak_due_ns ?: UINT64_MAX);
			continue;
		}
		passed++;
		bdev_rate_charge(&accounts[0], 1);
		bdev_rate_charge(&accounts[1], 1);
	}
	return passed;
}

static bool is_near(uint64_t value, uint64_t goal)
{
	return value * 100 + 200 >= goal * 99 && value * 100 <= goal * 101 + 200;
}

UNIT_TEST(test_a_burst_lasts_its_time_then_the_limit_holds_and_a_lull_earns_it_back)
{
	for (int round = 0; round < 30; round++) {
		uint64_t rate = 1 + unit_random(700), peak = rate * (2 + unit_random(8));
		uint32_t seconds = 4 + unit_random(5);
		uint64_t window_ns = bdev_rate_burst_window(rate, peak, seconds), clocks[2] = { 0 };
		/* The host may have booted less than a window ago. */
		uint64_t now_ns = 1 + unit_random(START_NS), burst_ns = seconds * CORE_SEC;
		struct bdev_rate_account accounts[2] = { 0 };

		bdev_rate_set(&accounts[0], rate, window_ns, &clocks[0]);
		bdev_rate_set(&accounts[1], peak, BDEV_RATE_WINDOW_NS, &clocks[1]);
		for (int turn = 0; turn < 2; turn++) {
			CU_ASSERT_EQUAL(bdev_rate_unsold(&clocks[0], window_ns, now_ns), window_ns);
			CU_ASSERT(is_near(pass_until(accounts, now_ns, now_ns + burst_ns),
					  peak * seconds));
			now_ns += burst_ns;
			CU_ASSERT(is_near(pass_until(accounts, now_ns, now_ns + burst_ns),
					  rate * seconds));
			now_ns += burst_ns + window_ns + CORE_SEC;
		}
	}
}
