/* Reactors, and what runs on them. */
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "tests/harness/unit.h"

#define SENDERS 3
#define MESSAGES 20000

static atomic_uint received;
static unsigned next_of_sender[SENDERS], disorders;

static void receive(void *arg)
{
	uintptr_t number = (uintptr_t)arg;

	disorders += next_of_sender[number % SENDERS]++ != number / SENDERS;
	received++;
}

static void *send_all(void *sender)
{
	for (uintptr_t i = 0; i < MESSAGES; i++)
		while (core_reactor_send(core_reactor_at(0), receive,
					 (char *)sender + i * SENDERS) < 0)
			usleep(50);
	return NULL;
}

UNIT_TEST(test_messages_of_many_senders_all_arrive_in_order)
{
	pthread_t threads[SENDERS];

	for (uintptr_t i = 0; i < SENDERS; i++)
		CU_ASSERT_EQUAL_FATAL(core_thread_start(&threads[i], "sender", send_all, (void *)i),
				      0);
	for (int i = 0; i < SENDERS; i++)
		pthread_join(threads[i], NULL);
	UNIT_AWAIT(received == SENDERS * MESSAGES);
	CU_ASSERT_EQUAL(disorders, 0);
}

/* Like a virtqueue: its descriptor is signalled only while it is armed. */
struct source {
	struct core_poller poller;
	atomic_uint offered, taken, polls;
	atomic_bool armed, endless;
};

static struct source *source_of(struct core_poller *poller)
{
	return CORE_CONTAINER_OF(poller, struct source, poller);
}

static bool source_poll(struct core_poller *poller)
{
	struct source *source = source_of(poller);
	unsigned offered = source->offered;

	source->polls++;
	return atomic_exchange(&source->taken, offered) != offered || source->endless;
}

static void source_arm(struct core_poller *poller)
{
	source_of(poller)->armed = true;
}

static void source_disarm(struct core_poller *poller)
{
	source_of(poller)->armed = false;
}

static void source_add(struct source *source)
{
	source->poller = (struct core_poller){
		.poll = source_poll, .arm = source_arm, .disarm = source_disarm, .fd = eventfd(0, 0)
	};
	CU_ASSERT_EQUAL_FATAL(core_poller_add(core_reactor_at(0), &source->poller), 0);
}

static void source_offer_and_await(struct source *source)
{
	source->offered++;
	if (source->armed)
		eventfd_write(source->poller.fd, 1);
	UNIT_AWAIT(source->taken == source->offered);
}

static void source_remove(struct source *source)
{
	core_poller_remove(&source->poller);
	close(source->poller.fd);
}

static uint64_t time_asleep(void)
{
	struct core_reactor_info info;

	usleep(2000); /* to be asked is work, and frequent work keeps a reactor awake */
	core_reactor_get_info(core_reactor_at(0), &info);
	return info.sleep_ns;
}

UNIT_TEST(test_an_idle_reactor_sleeps_and_misses_no_work)
{
	static struct source source;

	source_add(&source);
	for (int i = 0; i < 1000; i++) {
		usleep(unit_random(200));
		source_offer_and_await(&source);
	}
	UNIT_AWAIT(source.armed);

	uint64_t before = time_asleep();

	UNIT_AWAIT(time_asleep() > before);
	source_remove(&source);
}

static void nothing(void *unused)
{
}

UNIT_TEST(test_a_busy_reactor_parks_an_idle_poller_and_still_hears_it)
{
	static struct source busy = { .endless = true }, idle;

	source_add(&busy);
	source_add(&idle);
	UNIT_AWAIT(idle.armed);
	core_reactor_call(core_reactor_at(0), nothing,
			  NULL); /* past the poll that follows arming */

	unsigned idle_polls = idle.polls, busy_polls = busy.polls;

	UNIT_AWAIT(busy.polls - busy_polls > 10000);
	CU_ASSERT_EQUAL(idle.polls, idle_polls);
	source_offer_and_await(&idle);
	source_remove(&idle);
	source_remove(&busy);
}

static struct alarm {
	struct core_timer timer;
	uint64_t wanted_ns, fired_ns;
} alarms[64];
static atomic_uint alarms_fired;
static uint64_t last_wanted_ns;

static void alarm_expire(struct core_timer *timer)
{
	struct alarm *alarm = CORE_CONTAINER_OF(timer, struct alarm, timer);

	disorders += alarm->wanted_ns < last_wanted_ns;
	last_wanted_ns = alarm->wanted_ns;
	alarm->fired_ns = core_clock();
	alarms_fired++;
}

static void start_alarms(void *unused)
{
	for (size_t i = 0; i < CORE_ARRAY_SIZE(alarms); i++) {
		alarms[i].timer.expire = alarm_expire;
		alarms[i].wanted_ns = core_now() + 1 + unit_random(30 * CORE_MSEC);
		core_timer_start(&alarms[i].timer, core_now() + 3600 * CORE_SEC);
		core_timer_start(&alarms[i].timer, alarms[i].wanted_ns);
	}
	core_timer_stop(&alarms[0].timer);
}

UNIT_TEST(test_timers_fire_in_order_never_early_and_not_once_stopped)
{
	core_reactor_call(core_reactor_at(0), start_alarms, NULL);
	UNIT_AWAIT(alarms_fired == CORE_ARRAY_SIZE(alarms) - 1);
	CU_ASSERT(disorders == 0 && alarms[0].fired_ns == 0);
	for (size_t i = 1; i < CORE_ARRAY_SIZE(alarms); i++)
		CU_ASSERT(alarms[i].fired_ns >= alarms[i].wanted_ns);
}

static atomic_uint task_runs[3];
static struct core_task tasks[3];

static void run_task(struct core_task *task)
{
	task_runs[task - tasks]++;
	if (task == &tasks[2])
		core_task_defer(task);
}

static void defer_tasks(void *unused)
{
	for (int i = 0; i < 6; i++) {
		tasks[i % 3].run = run_task;
		core_task_defer(&tasks[i % 3]);
	}
	core_task_cancel(&tasks[1]);
}

static void cancel_task(void *task)
{
	core_task_cancel(task);
}

UNIT_TEST(test_a_task_runs_once_and_an_endless_one_starves_nothing)
{
	core_reactor_call(core_reactor_at(0), defer_tasks, NULL);
	UNIT_AWAIT(task_runs[2] > 100);
	core_reactor_call(core_reactor_at(0), cancel_task, &tasks[2]);
	CU_ASSERT(task_runs[0] == 1 && task_runs[1] == 0);
}

static struct source bystander;
static struct worker {
	struct core_budget budget;
	unsigned pieces, polls_seen;
	atomic_bool finished;
} long_work[2];

static void do_pieces(struct core_task *renewal)
{
	struct worker *work = CORE_CONTAINER_OF(renewal, struct worker, budget.renewal);
	unsigned first = work->pieces;

	/* The first renewal may come at the end of the turn in which the work began. */
	disorders += first > 4 && bystander.polls == work->polls_seen;
	work->polls_seen = bystander.polls;
	work->budget.spent = 0;
	for (; work->pieces < 100 && core_budget_allows(&work->budget); work->pieces++)
		work->budget.spent += core_turn_bytes() / 4;
	disorders += work->pieces - first != 4;
	work->finished = work->pieces == 100;
}

static void begin_long_work(void *unused)
{
	static struct core_task cancelled; /* it has nothing to run */

	for (size_t i = 0; i < CORE_ARRAY_SIZE(long_work); i++) {
		long_work[i].budget.renewal.run = do_pieces;
		do_pieces(&long_work[i].budget.renewal);
		core_task_yield(&cancelled);
	}
	core_task_cancel(&cancelled);
}

UNIT_TEST(test_pollers_have_a_turn_between_the_slices_of_long_work)
{
	bystander.endless = true;
	source_add(&bystander);
	core_reactor_call(core_reactor_at(0), begin_long_work, NULL);
	UNIT_AWAIT(long_work[0].finished && long_work[1].finished);
	CU_ASSERT_EQUAL(disorders, 0);
	source_remove(&bystander);
}

static struct core_job jobs[100];
static atomic_uint jobs_done;
static sem_t gate;

static void run_job(struct core_job *job)
{
	if (job == &jobs[0])
		sem_wait(&gate);
}

static void end_job(struct core_job *job)
{
	jobs_done += core_reactor_self() == core_reactor_at(0);
}

static void submit_jobs(void *workers)
{
	for (size_t i = 0; i < CORE_ARRAY_SIZE(jobs); i++) {
		jobs[i] = (struct core_job){ .run = run_job, .done = end_job };
		core_workers_submit(workers, &jobs[i]);
	}
}

UNIT_TEST(test_a_blocked_job_holds_up_no_other)
{
	struct core_workers *workers;

	sem_init(&gate, 0, 0);
	CU_ASSERT_EQUAL_FATAL(core_workers_create("test", 4, &workers), 0);
	core_reactor_call(core_reactor_at(0), submit_jobs, workers);
	UNIT_AWAIT(jobs_done == CORE_ARRAY_SIZE(jobs) - 1);
	sem_post(&gate);
	UNIT_AWAIT(jobs_done == CORE_ARRAY_SIZE(jobs));
	core_workers_destroy(workers);
}

static unsigned load_at(unsigned index)
{
	struct core_reactor_info info;

	usleep(2000);
	core_reactor_get_info(core_reactor_at(index), &info);
	return info.load_percent;
}

UNIT_TEST(test_queues_spread_over_the_allowed_reactors)
{
	struct core_reactor *claimed[4];
	struct core_reactor_info info;
	cpu_set_t allowed;

	UNIT_AWAIT(load_at(0) + load_at(core_reactor_count() - 1) < 10);
	for (int i = 0; i < 4; i++)
		claimed[i] = core_reactor_claim(NULL, -1);
	core_reactor_get_info(core_reactor_at(0), &info);
	CU_ASSERT_EQUAL(info.claims, 4 / core_reactor_count());
	CPU_ZERO(&allowed);
	CU_ASSERT_PTR_NULL(core_reactor_claim(&allowed, -1));
	for (int i = 0; i < 4; i++)
		core_reactor_unclaim(claimed[i]);
}

static void note_thread(void *thread)
{
	*(pthread_t *)thread = pthread_self();
}

UNIT_TEST(test_borrower_is_the_reactor_only_while_inside)
{
	struct core_reactor *reactor = core_reactor_at(0);
	struct core_loan *loan;
	pthread_t runner = 0;

	CU_ASSERT_EQUAL_FATAL(core_loan_begin(reactor, &loan), 0);
	core_loan_enter(loan);
	CU_ASSERT_PTR_EQUAL(core_reactor_self(), reactor);
	CU_ASSERT_EQUAL(core_reactor_send(reactor, note_thread, &runner), 0);
	core_loan_poll(loan, true);
	CU_ASSERT_TRUE(pthread_equal(runner, pthread_self()));
	core_loan_leave(loan);
	CU_ASSERT_PTR_NULL(core_reactor_self());
	core_loan_end(loan);
	core_reactor_call(reactor, note_thread, &runner);
	CU_ASSERT_FALSE(pthread_equal(runner, pthread_self()));
}

UNIT_TEST(test_lent_reactor_answers_while_its_borrower_is_away)
{
	struct core_loan *loan;
	pthread_t runner = pthread_self();

	CU_ASSERT_EQUAL_FATAL(core_loan_begin(core_reactor_at(0), &loan), 0);
	core_reactor_call(core_reactor_at(0), note_thread, &runner);
	CU_ASSERT_FALSE(pthread_equal(runner, pthread_self()));
	core_loan_end(loan);
}

UNIT_TEST(test_queues_that_start_together_do_not_all_go_to_the_quieter_reactor)
{
	static struct source source = { .endless = true };
	struct core_reactor *claimed[64];
	unsigned on_busy = 0;

	source_add(&source);
	UNIT_AWAIT(load_at(0) >= 80);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(claimed); i++)
		on_busy += (claimed[i] = core_reactor_claim(NULL, -1)) == core_reactor_at(0);
	CU_ASSERT(on_busy >= 16);
	source_remove(&source);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(claimed); i++)
		core_reactor_unclaim(claimed[i]);
}

UNIT_TEST(test_a_queue_avoids_a_busy_reactor_until_it_is_idle_again)
{
	static struct source source = { .endless = true };
	struct core_reactor *last = core_reactor_at(core_reactor_count() - 1);

	source_add(&source);
	UNIT_AWAIT(load_at(0) >= 80 && (last == core_reactor_at(0) || load_at(1) < 20));
	for (int i = 0; i < 4; i++)
		CU_ASSERT_PTR_EQUAL_FATAL(core_reactor_claim(NULL, -1), last);
	source_remove(&source);
	UNIT_AWAIT(load_at(0) < 20);
	CU_ASSERT_PTR_EQUAL_FATAL(core_reactor_claim(NULL, -1), core_reactor_at(0));
	core_reactor_unclaim(core_reactor_at(0));
	for (int i = 0; i < 4; i++)
		core_reactor_unclaim(last);
}
