/* Risky calls, and the stand-ins that take over when they block. */
#include <semaphore.h>
#include <stdatomic.h>
#include <unistd.h>

#include "tests/harness/unit.h"

struct attempt {
	struct core_task task;
	struct core_risky_call call;
	sem_t *gate;	   /* the call waits for this, */
	unsigned sleep_us; /* or sleeps */
	atomic_uint runs, in_time, stuck, returned;
};

/* Plain, so that TSan sees two threads that are the reactor at once. */
static unsigned reactor_events;

static struct attempt *attempt_of(struct core_risky_call *call)
{
	return CORE_CONTAINER_OF(call, struct attempt, call);
}

static void block(struct core_risky_call *call)
{
	struct attempt *attempt = attempt_of(call);

	attempt->runs++;
	if (attempt->gate)
		sem_wait(attempt->gate);
	else
		usleep(attempt->sleep_us);
}

static void note_stuck(struct core_risky_call *call)
{
	reactor_events++;
	attempt_of(call)->stuck += core_reactor_self() == core_reactor_at(0);
}

static void note_returned(struct core_risky_call *call)
{
	reactor_events++;
	attempt_of(call)->returned += attempt_of(call)->stuck;
}

static void make_call(struct core_task *task)
{
	struct attempt *attempt = CORE_CONTAINER_OF(task, struct attempt, task);

	reactor_events++;
	core_risky_call_make(&attempt->call);
	reactor_events++;
	attempt->in_time++;
}

static void defer(void *arg)
{
	struct attempt *attempt = arg;

	attempt->task.run = make_call;
	attempt->call = (struct core_risky_call){ block, note_stuck, note_returned };
	core_task_defer(&attempt->task);
}

static void start(struct attempt *attempt)
{
	core_reactor_call(core_reactor_at(0), defer, attempt);
}

UNIT_TEST(test_a_reactor_goes_on_on_its_core_while_several_calls_are_stuck)
{
	static struct attempt attempts[3];
	static sem_t gate;
	struct core_reactor_info info;
	cpu_set_t cores;

	sem_init(&gate, 0, 0);
	for (int i = 0; i < 3; i++) {
		attempts[i].gate = &gate;
		start(&attempts[i]);
		UNIT_AWAIT(attempts[i].stuck == 1);
	}
	core_reactor_get_info(core_reactor_at(0), &info);
	CU_ASSERT_EQUAL(sched_getaffinity(info.tid, sizeof cores, &cores), 0);
	CU_ASSERT(CPU_COUNT(&cores) == 1 && CPU_ISSET(info.cpu, &cores));
	for (int i = 0; i < 3; i++)
		CU_ASSERT_EQUAL(attempts[i].returned, 0);
	for (int i = 0; i < 3; i++)
		sem_post(&gate);
	for (int i = 0; i < 3; i++) {
		UNIT_AWAIT(attempts[i].returned == 1);
		CU_ASSERT_EQUAL(attempts[i].in_time, 0);
	}
}

UNIT_TEST(test_a_call_that_ends_near_the_takeover_ends_once)
{
	static struct attempt attempts[24];
	const struct attempt *end = attempts + CORE_ARRAY_SIZE(attempts);

	for (struct attempt *attempt = attempts; attempt < end; attempt++) {
		attempt->sleep_us = unit_random(26000);
		start(attempt);
	}
	for (const struct attempt *attempt = attempts; attempt < end; attempt++)
		UNIT_AWAIT(attempt->in_time + attempt->returned > 0);
	for (const struct attempt *attempt = attempts; attempt < end; attempt++) {
		CU_ASSERT_EQUAL(attempt->runs, 1);
		CU_ASSERT_EQUAL(attempt->in_time + attempt->returned, 1);
		CU_ASSERT_EQUAL(attempt->stuck, attempt->returned);
	}
}

static void call_until_stuck(struct core_task *task)
{
	struct attempt *attempt = CORE_CONTAINER_OF(task, struct attempt, task);

	while (attempt->runs < 1000)
		core_risky_call_make(&attempt->call);
}

static void defer_run(void *arg)
{
	defer(arg);
	((struct attempt *)arg)->task.run = call_until_stuck;
}

UNIT_TEST(test_a_run_of_short_waits_is_taken_over_too)
{
	static struct attempt attempt = { .sleep_us = 3000 };

	core_reactor_call(core_reactor_at(0), defer_run, &attempt);
	UNIT_AWAIT(attempt.returned == 1);
}

UNIT_TEST(test_a_borrower_stays_the_reactor_through_a_slow_call)
{
	static struct attempt attempt = { .sleep_us = 60000 };
	struct core_loan *loan;

	CU_ASSERT_EQUAL_FATAL(core_loan_begin(core_reactor_at(0), &loan), 0);
	core_loan_enter(loan);
	defer(&attempt);
	core_loan_settle(loan);
	CU_ASSERT(attempt.in_time == 1 && attempt.stuck == 0);
	core_loan_leave(loan);
	core_loan_end(loan);
}

static void try_ties(void *unused)
{
	struct core_tie first = { 0 }, second = { 0 };
	const char storage[2] = "a";

	core_tie_set(&first, &storage[0]);
	core_tie_set(&first, &storage[0]);
	CU_ASSERT(!core_tie_is_elsewhere(&storage[0]) && core_tie_is_elsewhere(&storage[1]));
	core_tie_set(&second, &storage[1]);
	CU_ASSERT(core_tie_is_elsewhere(&storage[0]) && core_tie_is_elsewhere(&storage[1]));
	core_tie_clear(&first);
	core_tie_clear(&first);
	CU_ASSERT(core_tie_is_elsewhere(&storage[0]));
	core_tie_clear(&second);
	CU_ASSERT(!core_tie_is_elsewhere(&storage[0]) && !core_tie_is_elsewhere(&storage[1]));
}

UNIT_TEST(test_a_reactor_is_tied_until_its_last_tie_is_cleared)
{
	core_reactor_call(core_reactor_at(0), try_ties, NULL);
}
