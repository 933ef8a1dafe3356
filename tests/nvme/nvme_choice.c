/* The multipath policies. A string has one letter for each route: 'a' is the oldest. */
#include <string.h>

#include "bdev/modules/nvme/internal.h"
#include "tests/harness/unit.h"

static struct bdev_nvme_channel channel;

/* Places are handed out backwards, since age and not place is what counts. */
static void start(enum bdev_nvme_selector selector, uint32_t min_io, unsigned count)
{
	channel = (struct bdev_nvme_channel){ .multipath = { selector, min_io },
					      .route_count = count };
	for (unsigned i = 0; i < count; i++)
		channel.order[i] = &channel.routes[count - 1 - i];
	channel.current = channel.order[0];
}

/* `states` has O for optimized, N for non-optimized and - for down. Requests stay in flight. */
static const char *choose(const char *states, size_t requests)
{
	static const char letters[] = "ON-";
	static char taken[64];

	for (unsigned i = 0; states[i]; i++)
		channel.order[i]->reach = strchr(letters, states[i]) - letters;
	memset(taken, 0, sizeof(taken));
	for (size_t i = 0; i < requests; i++) {
		struct bdev_nvme_route *route =
			bdev_nvme_choose(&channel, strchr(states, 'O') ? NVME_REACH_OPTIMIZED
								       : NVME_REACH_NON_OPTIMIZED);

		route->in_flight++;
		taken[i] = (char)('a' + (channel.order[0] - route));
	}
	return taken;
}

UNIT_TEST(active_passive_takes_the_oldest_best_path_and_fails_back)
{
	start(BDEV_NVME_ACTIVE_PASSIVE, 0, 3);
	CU_ASSERT_STRING_EQUAL(choose("OOO", 3), "aaa");
	CU_ASSERT_STRING_EQUAL(choose("-NO", 2), "cc");
	CU_ASSERT_STRING_EQUAL(choose("-NN", 2), "bb");
	CU_ASSERT_STRING_EQUAL(choose("NNN", 2), "aa");
}

UNIT_TEST(without_failback_only_a_better_path_takes_over)
{
	start(BDEV_NVME_ACTIVE_PASSIVE, 0, 2);
	channel.no_failback = true;
	CU_ASSERT_STRING_EQUAL(choose("-O", 1), "b");
	CU_ASSERT_STRING_EQUAL(choose("OO", 2), "bb");
	CU_ASSERT_STRING_EQUAL(choose("ON", 2), "aa");
}

UNIT_TEST(round_robin_gives_each_best_path_turns_of_min_io)
{
	start(BDEV_NVME_ROUND_ROBIN, 1, 3);
	CU_ASSERT_STRING_EQUAL(choose("OOO", 6), "bcabca");
	CU_ASSERT_STRING_EQUAL(choose("ONO", 4), "caca");
	start(BDEV_NVME_ROUND_ROBIN, 3, 3);
	CU_ASSERT_STRING_EQUAL(choose("-NN", 7), "bbbcccb");
	CU_ASSERT_STRING_EQUAL(choose("N-N", 4), "ccca");
}

UNIT_TEST(queue_depth_takes_the_least_busy_best_path_and_ties_take_turns)
{
	start(BDEV_NVME_QUEUE_DEPTH, 0, 3);
	channel.order[1]->in_flight = 3;
	CU_ASSERT_STRING_EQUAL(choose("OON", 7), "aaababa");
	CU_ASSERT_STRING_EQUAL(choose("OOO", 4), "cccc");
}

UNIT_TEST(no_policy_takes_a_worse_path_than_it_could)
{
	for (int round = 0; round < 2000; round++) {
		unsigned count = 1 + unit_random(BDEV_NVME_MAX_PATHS);

		start(unit_random(3), unit_random(4), count);
		channel.no_failback = unit_random(2);
		for (int change = 0; change < 4; change++) {
			char states[BDEV_NVME_MAX_PATHS + 1] = "";

			for (unsigned i = 0; i < count; i++)
				states[i] = "ON--"[unit_random(4)];
			states[unit_random(count)] = 'N';
			for (const char *taken = choose(states, 5); *taken; taken++)
				CU_ASSERT_EQUAL(states[*taken - 'a'],
						strchr(states, 'O') ? 'O' : 'N');
		}
	}
}
