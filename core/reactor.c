/* A reactor's loop: its pollers, tasks and timers, and the choice between polling and sleeping. */
#include "core/reactor.h"

#include <assert.h>
#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "core/clock.h"

/* After any work, unless the mode is `never`. Queues ask for more: see patience.c. */
#define SPIN_MIN_NS (2 * CORE_USEC)
/* A reactor that is kept awake parks a poller after this long with no work... */
#define PARK_AFTER_NS (2 * CORE_MSEC)
/* ...and looks this often for parked pollers whose descriptors have fired. */
#define REVIEW_PERIOD_NS (25 * CORE_USEC)
/* Tasks that defer each other get this many rounds before the pollers have a turn. */
#define TASK_ROUNDS 3
/* Copying or ciphering the second takes some tens of microseconds. */
#define SOLE_TURN_BYTES CORE_MIB
#define SHARED_TURN_BYTES (128 * CORE_KIB)

static __thread struct core_reactor *self;
static __thread uint64_t now_ns;

struct core_reactor *core_reactor_self(void)
{
	return self;
}

uint64_t core_now(void)
{
	assert(self);
	return now_ns;
}

void core_now_refresh(void)
{
	now_ns = core_clock_read();
}

/* Not inline: a function that may read thread-local data saves registers even when it does not. */
__attribute__((noinline)) static void append_task(struct core_task *task)
{
	struct core_reactor *reactor = self;

	task->queued = true;
	task->next = NULL;
	*reactor->tasks_end = task;
	reactor->tasks_end = &task->next;
}

void core_task_defer(struct core_task *task)
{
	if (!task->queued)
		append_task(task);
}

static void unlink_task(struct core_reactor *reactor, struct core_task **link)
{
	struct core_task *task = *link;

	*link = task->next;
	if (!task->next)
		reactor->tasks_end = link;
	task->queued = false;
}

void core_task_yield(struct core_task *task)
{
	if (task->queued)
		return;
	task->queued = true;
	task->next = self->yielded;
	self->yielded = task;
}

/* Appends them to the tasks, oldest first. */
static void admit_yielded(struct core_reactor *reactor)
{
	struct core_task **place = reactor->tasks_end, *task;

	if (reactor->yielded)
		reactor->tasks_end = &reactor->yielded->next;
	while ((task = reactor->yielded)) {
		reactor->yielded = task->next;
		task->next = *place;
		*place = task;
	}
}

void core_task_cancel(struct core_task *task)
{
	struct core_task **link = &self->tasks;

	if (!task->queued)
		return;
	admit_yielded(self);
	while (*link != task)
		link = &(*link)->next;
	unlink_task(self, link);
}

uint64_t core_turn_bytes(void)
{
	return atomic_load_explicit(&self->claims, memory_order_relaxed) > 1 ? SHARED_TURN_BYTES
									     : SOLE_TURN_BYTES;
}

/* A task may never return (see stand_in.c), so no caller keeps unfinished work on its stack. */
static void run_tasks(struct core_reactor *reactor)
{
	for (int round = 0; round < TASK_ROUNDS && reactor->tasks; round++) {
		unsigned count = 0;

		for (struct core_task *task = reactor->tasks; task; task = task->next)
			count++;
		while (count-- > 0 && reactor->tasks) {
			struct core_task *task = reactor->tasks;

			unlink_task(reactor, &reactor->tasks);
			task->run(task);
		}
	}
}

void core_timer_stop(struct core_timer *timer)
{
	if (timer->running)
		TAILQ_REMOVE(&self->timers, timer, link);
	timer->running = false;
}

void core_timer_start(struct core_timer *timer, uint64_t deadline_ns)
{
	struct core_timer *before;

	core_timer_stop(timer);
	/* Not in the past, or a timer that restarts itself would never let the loop go on. */
	timer->deadline_ns = CORE_MAX(deadline_ns, now_ns + 1);
	timer->running = true;
	TAILQ_FOREACH_REVERSE(before, &self->timers, core_timer_list, link)
		if (before->deadline_ns <= timer->deadline_ns)
			break;
	if (before)
		TAILQ_INSERT_AFTER(&self->timers, before, timer, link);
	else
		TAILQ_INSERT_HEAD(&self->timers, timer, link);
}

static void run_timers(struct core_reactor *reactor, uint64_t until_ns)
{
	struct core_timer *timer;

	while ((timer = TAILQ_FIRST(&reactor->timers)) && timer->deadline_ns <= until_ns) {
		core_timer_stop(timer);
		timer->expire(timer);
	}
}

static void leave_awake_list(struct core_reactor *reactor, struct core_poller *poller)
{
	if (reactor->next_poller == poller)
		reactor->next_poller = TAILQ_NEXT(poller, link);
	TAILQ_REMOVE(&reactor->awake, poller, link);
}

struct addition {
	struct core_poller *poller;
	int rc;
};

static void add_poller(void *arg)
{
	struct addition *addition = arg;
	struct core_poller *poller = addition->poller;
	struct epoll_event event = {
		.events = EPOLLET | EPOLLIN | (poller->watch_writable ? EPOLLOUT : 0),
		.data.ptr = poller,
	};

	if (poller->fd >= 0 && epoll_ctl(self->epoll_fd, EPOLL_CTL_ADD, poller->fd, &event) < 0) {
		addition->rc = -errno;
		return;
	}
	poller->reactor = self;
	poller->parked = false;
	poller->last_work_ns = now_ns;
	TAILQ_INSERT_TAIL(&self->awake, poller, link);
	self->poller_count++;
	if (poller->choice)
		core_reactor_choose_mode(self);
}

int core_poller_add(struct core_reactor *reactor, struct core_poller *poller)
{
	struct addition addition = { .poller = poller };

	core_reactor_call(reactor, add_poller, &addition);
	if (addition.rc < 0)
		return core_fail(addition.rc, "a reactor cannot wait for descriptor %d: %s",
				 poller->fd, strerror(-addition.rc));
	return 0;
}

static void remove_poller(void *arg)
{
	struct core_poller *poller = arg;

	if (poller->fd >= 0)
		epoll_ctl(self->epoll_fd, EPOLL_CTL_DEL, poller->fd, NULL);
	if (poller->parked)
		TAILQ_REMOVE(&self->parked, poller, link);
	else
		leave_awake_list(self, poller);
	self->poller_count--;
	poller->parked = false;
	poller->reactor = NULL;
	if (poller->choice)
		core_reactor_choose_mode(self);
}

void core_poller_remove(struct core_poller *poller)
{
	if (poller->reactor)
		core_reactor_call(poller->reactor, remove_poller, poller);
}

void core_poller_wake(struct core_poller *poller)
{
	poller->last_work_ns = now_ns;
	if (CORE_LIKELY(!poller->parked))
		return;
	assert(poller->reactor == self);
	poller->parked = false;
	TAILQ_REMOVE(&self->parked, poller, link);
	TAILQ_INSERT_TAIL(&self->awake, poller, link);
	if (poller->disarm)
		poller->disarm(poller);
}

/* Arms the pollers that have had no work since `idle_since_ns`. Returns whether one found some. */
static bool park_pollers(struct core_reactor *reactor, uint64_t idle_since_ns)
{
	bool worked = false;

	for (struct core_poller *poller = TAILQ_FIRST(&reactor->awake); poller && !worked;
	     poller = reactor->next_poller) {
		reactor->next_poller = TAILQ_NEXT(poller, link);
		if (poller->last_work_ns > idle_since_ns || poller->mode == CORE_POLL_ALWAYS)
			continue;
		leave_awake_list(reactor, poller);
		poller->parked = true;
		TAILQ_INSERT_TAIL(&reactor->parked, poller, link);
		if (poller->arm)
			poller->arm(poller);
		/* Work that came just before the arming fires no descriptor. */
		worked = poller->poll(poller);
		if (worked)
			core_poller_wake(poller);
	}
	return worked;
}

static void wake_fired_pollers(struct core_reactor *reactor, int timeout_ms)
{
	struct epoll_event events[64];
	int count = epoll_wait(reactor->epoll_fd, events, CORE_ARRAY_SIZE(events), timeout_ms);

	if (timeout_ms != 0)
		now_ns = core_clock_read();
	for (int i = 0; i < count; i++) {
		if (events[i].data.ptr == &reactor->alarm_fd)
			reactor->alarm_ns = 0;
		else if (events[i].data.ptr != &reactor->wake_fd)
			core_poller_wake(events[i].data.ptr);
	}
}

/* An alarm that is too early only costs a turn of the loop, so it is never cleared or put back. */
static void set_alarm(struct core_reactor *reactor)
{
	struct core_timer *timer = TAILQ_FIRST(&reactor->timers);

	if (!timer || (reactor->alarm_ns && reactor->alarm_ns <= timer->deadline_ns))
		return;

	uint64_t delay = timer->deadline_ns > now_ns ? timer->deadline_ns - now_ns : 1;
	struct itimerspec when = { .it_value = { (time_t)(delay / CORE_SEC),
						 (long)(delay % CORE_SEC) } };

	timerfd_settime(reactor->alarm_fd, 0, &when, NULL);
	reactor->alarm_ns = timer->deadline_ns;
}

static void take_load(struct core_reactor *reactor)
{
	uint64_t elapsed_ns = now_ns - reactor->load_taken_ns;

	if (elapsed_ns < CORE_LOAD_PERIOD_NS)
		return;
	reactor->load_percent =
		(reactor->busy_ns - reactor->busy_before_load_ns) * 100 / elapsed_ns;
	reactor->load_taken_ns = now_ns;
	reactor->busy_before_load_ns = reactor->busy_ns;
}

static void sleep_until_work(struct core_reactor *reactor)
{
	uint64_t asleep_ns = now_ns;

	take_load(reactor); /* one that wakes only briefly has no reviews */
	set_alarm(reactor);
	if (core_messages_arm(reactor))
		wake_fired_pollers(reactor, -1);
	core_messages_disarm(reactor);
	reactor->sleep_ns += now_ns - asleep_ns;
	reactor->next_review_ns = now_ns + REVIEW_PERIOD_NS;
}

static bool run_pollers(struct core_reactor *reactor)
{
	bool worked = false;

	for (struct core_poller *poller = TAILQ_FIRST(&reactor->awake); poller;
	     poller = reactor->next_poller) {
		reactor->next_poller = TAILQ_NEXT(poller, link);
		if (!poller->poll(poller))
			continue;
		worked = true;
		poller->last_work_ns = now_ns = core_clock_read();
		run_tasks(reactor);
	}
	return worked;
}

/* One turn of the loop. Returns whether it did any work. */
static bool turn(struct core_reactor *reactor)
{
	bool worked = run_pollers(reactor);

	worked |= core_messages_run(reactor);
	run_timers(reactor, now_ns);
	if (now_ns >= reactor->next_review_ns) {
		reactor->next_review_ns = now_ns + REVIEW_PERIOD_NS;
		take_load(reactor);
		worked |= park_pollers(reactor, now_ns - PARK_AFTER_NS);
		if (!TAILQ_EMPTY(&reactor->parked))
			wake_fired_pollers(reactor, 0);
	}
	admit_yielded(reactor);
	if (reactor->tasks) {
		worked = true;
		now_ns = core_clock_read();
		run_tasks(reactor);
	}
	return worked;
}

/* After a turn with no work: sleeps, unless it is to poll on. Returns whether it found work. */
static bool rest(struct core_reactor *reactor)
{
	enum core_poll_mode mode = core_reactor_mode(reactor);

	if (mode != CORE_POLL_NEVER && now_ns - reactor->last_work_ns <= SPIN_MIN_NS)
		return false;
	if (mode == CORE_POLL_ALWAYS || now_ns <= reactor->spin_until_ns) {
		/* Or parked pollers would wait longer for a review than for a wake-up. */
		if (!TAILQ_EMPTY(&reactor->parked))
			wake_fired_pollers(reactor, 0);
		return false;
	}

	bool worked = park_pollers(reactor, UINT64_MAX);

	if (!worked && !reactor->tasks && !reactor->yielded && TAILQ_EMPTY(&reactor->awake))
		sleep_until_work(reactor);
	return worked;
}

static inline void step(struct core_reactor *reactor, bool may_sleep)
{
	uint64_t start_ns = now_ns;
	bool worked = turn(reactor);

	if (!worked && may_sleep)
		worked = rest(reactor);
	now_ns = core_clock_read();
	if (worked) {
		reactor->busy_ns += now_ns - start_ns;
		reactor->last_work_ns = now_ns;
	}
}

/* Never inline: a function that calls setjmp() is hardly optimised. */
__attribute__((noinline)) void core_reactor_run(struct core_reactor *reactor)
{
	while (!reactor->stopping)
		step(reactor, true);
}

void core_reactor_become(struct core_reactor *reactor)
{
	self = reactor;
	if (reactor)
		now_ns = core_clock_read();
}

void core_reactor_step(struct core_reactor *reactor, bool may_sleep)
{
	step(reactor, may_sleep);
}

void core_reactor_settle(struct core_reactor *reactor)
{
	bool worked = core_messages_run(reactor);
	uint64_t start_ns = now_ns; /* once: in fio's engine, each thread-local read is a call */

	run_timers(reactor, start_ns);
	if (worked || reactor->tasks) {
		reactor->last_work_ns = start_ns;
		run_tasks(reactor);
	}
}
