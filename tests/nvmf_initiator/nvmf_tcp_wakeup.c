/* When answers are left to gather, against a simulated target and in simulated time. */
#include "nvmf_initiator/tcp_wakeup.h"
#include "tests/harness/unit.h"

#define DEPTH_MAX 256
#define BLOCK 4096
#define WAKE_NS (10 * CORE_USEC)

/* It serves one command at a time, and each answer then takes `delay_ns`, give or take a fifth. */
struct target {
	uint64_t service_ns, delay_ns;
};

/* It keeps `depth` reads in flight, and sleeps between batches. */
struct host {
	unsigned depth;
	bool ignores_mark;
	struct tcp_wakeup wakeup;
	struct tcp_load load;
	uint64_t now_ns, target_free_ns;
	uint64_t arrivals[DEPTH_MAX]; /* a ring, by the number of the command */
};

struct result {
	uint64_t completions, wakeups, gathered;
};

static uint64_t *arrival(struct host *host, unsigned place)
{
	return &host->arrivals[(host->load.completions + place) % DEPTH_MAX];
}

static void submit(struct host *host, struct target target)
{
	struct tcp_load *load = &host->load;

	for (; load->in_flight < host->depth; load->in_flight++, load->awaited += BLOCK) {
		host->target_free_ns =
			CORE_MAX(host->target_free_ns, host->now_ns) + target.service_ns;
		*arrival(host, load->in_flight) = host->target_free_ns + target.delay_ns * 4 / 5 +
						  unit_random(target.delay_ns * 2 / 5);
	}
	tcp_wakeup_note(&host->wakeup, load, host->now_ns);
}

static struct result run(struct host *host, struct target target, uint64_t time_ns)
{
	struct tcp_load *load = &host->load;
	struct result result = { 0 };

	for (uint64_t end_ns = host->now_ns + time_ns; host->now_ns < end_ns; result.wakeups++) {
		submit(host, target);

		unsigned mark = host->ignores_mark ? 1 : tcp_wakeup_mark(&host->wakeup, load);
		uint64_t wake_ns = *arrival(host, (mark - 1) / BLOCK);

		CU_ASSERT_FATAL(mark <= load->awaited);
		if (mark > 1) {
			wake_ns = CORE_MIN(wake_ns, host->now_ns + TCP_WAKEUP_WAIT_NS);
			result.gathered++;
		}
		host->now_ns = CORE_MAX(host->now_ns, wake_ns) + WAKE_NS;
		for (; load->in_flight && *arrival(host, 0) <= host->now_ns; result.completions++) {
			load->in_flight--;
			load->awaited -= BLOCK;
			load->completions++;
			load->bytes += BLOCK;
		}
		tcp_wakeup_note(&host->wakeup, load, host->now_ns);
	}
	return result;
}

static struct result run_plainly(unsigned depth, struct target target, uint64_t time_ns)
{
	return run(&(struct host){ .depth = depth, .ignores_mark = true }, target, time_ns);
}

static const struct target busy = { 2 * CORE_USEC, 20 * CORE_USEC };

UNIT_TEST(test_target_with_a_backlog_wakes_the_host_seldom_and_loses_no_speed)
{
	struct result plain = run_plainly(128, busy, CORE_SEC / 2);
	struct result result = run(&(struct host){ .depth = 128 }, busy, CORE_SEC / 2);

	CU_ASSERT(result.wakeups < plain.wakeups / 4);
	CU_ASSERT(result.completions > plain.completions * 99 / 100);
}

UNIT_TEST(test_gathering_ends_when_the_backlog_does_and_returns_with_it)
{
	struct host host = { .depth = 128 };
	struct target slower = { 4 * CORE_USEC, 500 * CORE_USEC };
	struct result plain = run_plainly(128, slower, CORE_SEC), result;

	run(&host, busy, CORE_SEC / 10);
	result = run(&host, slower, CORE_SEC);
	CU_ASSERT(result.completions > plain.completions * 98 / 100);
	run(&host, busy, CORE_SEC);
	result = run(&host, busy, CORE_SEC / 2);
	CU_ASSERT(result.gathered > result.wakeups / 2);
}

UNIT_TEST(test_shallow_or_slow_load_never_gathers)
{
	struct target slow = { 50 * CORE_USEC, 20 * CORE_USEC };

	CU_ASSERT(run(&(struct host){ .depth = 1 }, busy, CORE_SEC / 10).gathered == 0);
	CU_ASSERT(run(&(struct host){ .depth = 15 }, busy, CORE_SEC / 10).gathered == 0);
	CU_ASSERT(run(&(struct host){ .depth = 128 }, slow, CORE_SEC / 10).gathered == 0);
}

UNIT_TEST(test_first_lone_request_after_a_flood_is_not_held)
{
	struct host host = { .depth = 128 };

	run(&host, busy, CORE_SEC / 10);
	CU_ASSERT_FATAL(tcp_wakeup_mark(&host.wakeup, &host.load) > 1);
	CU_ASSERT(tcp_wakeup_mark(&host.wakeup,
				  &(struct tcp_load){ .in_flight = 1, .awaited = BLOCK }) == 1);
}

UNIT_TEST(test_no_target_loses_more_speed_than_the_tolerance)
{
	for (unsigned i = 0; i < 20; i++) {
		struct target target = { 1000 + unit_random(5000),
					 10 * CORE_USEC + unit_random(500 * CORE_USEC) };
		unsigned depth = 16 + unit_random(DEPTH_MAX - 16);
		struct result plain = run_plainly(depth, target, CORE_SEC / 2);
		struct result result = run(&(struct host){ .depth = depth }, target, CORE_SEC / 2);

		CU_ASSERT(result.completions > plain.completions * 93 / 100);
	}
}
