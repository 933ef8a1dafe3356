/*
 * A reactor's threads. One runs the loop, and another, the stand-in, watches its risky calls. When
 * one of those blocks, the stand-in becomes the reactor for good, and the thread that was stuck
 * later becomes a stand-in. No thread ends before the reactor does, because io_uring would cancel
 * the requests that it had submitted.
 */
#include <errno.h>
#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "core/reactor.h"

/*
 * The stand-in looks this often, and takes over when it has found the reactor blocked so many times
 * in a row. It need not be in one call: a run of short waits holds the other disks up as much.
 */
#define LOOK_PERIOD_NS (8 * CORE_MSEC)
#define LOOKS_TO_TAKE_OVER 3
/* With no call for this many looks it sleeps, and the next call wakes it. */
#define LOOKS_TO_SLEEP 32

/* Values of `call_state`. Any other is odd inside a call, and is never used twice. */
#define STAND_IN_ASLEEP 0
#define REACTOR_STOPPED 2
#define FIRST_CALL 3

struct core_reactor_thread {
	struct core_reactor *reactor;
	pthread_t id;
	bool is_first; /* it starts as the reactor */
	jmp_buf top;
	SLIST_ENTRY(core_reactor_thread) link;
};

static __thread struct core_reactor_thread *own_thread;

static void *run_thread(void *arg);

static void set_name(const struct core_reactor *reactor, pthread_t thread, const char *role)
{
	char name[16];

	snprintf(name, sizeof name, "%s_%d", role, reactor->cpu);
	pthread_setname_np(thread, name);
}

/* The new thread may run where the caller may. */
static int add_thread(struct core_reactor *reactor, bool is_first)
{
	struct core_reactor_thread *thread = calloc(1, sizeof *thread);
	char name[32];

	if (!thread)
		return core_fail(-ENOMEM, "out of memory for a reactor's thread");
	thread->reactor = reactor;
	thread->is_first = is_first;
	snprintf(name, sizeof name, "%s_%d", is_first ? "reactor" : "standin", reactor->cpu);

	CORE_LOCK_SCOPE(&reactor->threads_lock);
	int rc = core_thread_start(&thread->id, name, run_thread, thread);

	if (rc < 0) {
		free(thread);
		return rc;
	}
	reactor->stand_in_count += !is_first;
	SLIST_INSERT_HEAD(&reactor->threads, thread, link);
	return 0;
}

/* ---- On the reactor ---- */

static void end_late(void *arg)
{
	struct core_risky_call *call = arg;

	call->returned(call);
}

void core_risky_call_make(struct core_risky_call *call)
{
	struct core_reactor *reactor = core_reactor_self();

	if (reactor->lent) {
		call->run(call);
		return;
	}

	uint64_t inside = reactor->next_call;

	reactor->next_call += 2;
	reactor->risky_call = call;
	/* Release: a stand-in that takes over sees all that this thread did as the reactor. */
	if (atomic_exchange(&reactor->call_state, inside) == STAND_IN_ASLEEP)
		sem_post(&reactor->stand_in_wanted);
	call->run(call);
	if (CORE_LIKELY(atomic_compare_exchange_strong(&reactor->call_state, &inside, inside + 1)))
		return;
	core_reactor_become(NULL);
	reactor->stand_in_count++;
	core_messages_post(reactor, end_late, call);
	longjmp(own_thread->top, 1);
}

static void take_reactor(struct core_reactor *reactor)
{
	sigset_t signals;

	sigemptyset(&signals);
	sigaddset(&signals, CORE_INTERRUPT);
	pthread_sigmask(SIG_UNBLOCK, &signals, NULL);
	reactor->thread = pthread_self();
	reactor->tid = gettid();
	reactor->era++;
	reactor->tie_count = 0;
	core_reactor_become(reactor);
}

static void run_reactor(struct core_reactor *reactor)
{
	core_reactor_run(reactor);
	reactor->call_state = REACTOR_STOPPED;
	sem_post(&reactor->stand_in_wanted);
}

/* ---- On stand-ins ---- */

/*
 * A thread that works in the kernel, or waits for its core, would gain nothing from a stand-in.
 * Returns `guess` if it cannot tell, as when descriptors have run out.
 */
static bool is_blocked(int tid, bool guess)
{
	char path[64], text[64] = "";

	snprintf(path, sizeof path, "/proc/self/task/%d/stat", tid);
	CORE_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);

	return fd >= 0 && read(fd, text, sizeof text - 1) > 0 ? !strstr(text, ") R ") : guess;
}

static void wait_for_next_look(struct core_reactor *reactor)
{
	struct timespec until = core_time_in(LOOK_PERIOD_NS);

	sem_clockwait(&reactor->stand_in_wanted, CLOCK_MONOTONIC, &until);
}

/* Returns true once the reactor is the caller's, and false when it has stopped. */
static bool watch(struct core_reactor *reactor)
{
	CORE_LOCK_SCOPE(&reactor->watch_lock);
	uint64_t state, last_state = STAND_IN_ASLEEP;
	unsigned idle_looks = 0, blocked_looks = 0;

	while ((state = reactor->call_state) != REACTOR_STOPPED) {
		bool in_call = state % 2, same = state == last_state;

		idle_looks = !in_call && same ? idle_looks + 1 : 0;
		blocked_looks = in_call && is_blocked(reactor->tid, same) ? blocked_looks + 1 : 0;
		last_state = state;
		if (state == STAND_IN_ASLEEP) {
			sem_wait(&reactor->stand_in_wanted);
		} else if (blocked_looks >= LOOKS_TO_TAKE_OVER) {
			if (atomic_compare_exchange_strong(&reactor->call_state, &state, state + 1))
				return true;
		} else if (idle_looks >= LOOKS_TO_SLEEP) {
			atomic_compare_exchange_strong(&reactor->call_state, &state,
						       STAND_IN_ASLEEP);
		} else {
			wait_for_next_look(reactor);
		}
	}
	return false;
}

static void stand_in(struct core_reactor *reactor)
{
	if (!watch(reactor))
		return;
	set_name(reactor, reactor->thread, "standin");
	set_name(reactor, pthread_self(), "reactor");
	if (--reactor->stand_in_count == 0 && add_thread(reactor, false) < 0)
		core_log(CORE_LOG_WARNING, "%s; other storage that stalls now will stop core %d",
			 core_error(), reactor->cpu);
	take_reactor(reactor);
	reactor->risky_call->stuck(reactor->risky_call);
	run_reactor(reactor);
}

static void begin(struct core_reactor *reactor)
{
	take_reactor(reactor);
	reactor->load_taken_ns = reactor->started_ns = core_now();
	run_reactor(reactor);
}

static void *run_thread(void *arg)
{
	own_thread = arg;
	if (setjmp(own_thread->top)) {
		stand_in(own_thread->reactor);
		return NULL;
	}
	(own_thread->is_first ? begin : stand_in)(own_thread->reactor);
	return NULL;
}

/* ---- On control threads ---- */

int core_reactor_threads_start(struct core_reactor *reactor)
{
	pthread_mutex_init(&reactor->threads_lock, NULL);
	pthread_mutex_init(&reactor->watch_lock, NULL);
	sem_init(&reactor->stand_in_wanted, 0, 0);
	reactor->next_call = FIRST_CALL;

	int rc = add_thread(reactor, false) ?: add_thread(reactor, true);

	if (rc < 0) {
		reactor->call_state = REACTOR_STOPPED;
		sem_post(&reactor->stand_in_wanted);
		core_reactor_threads_join(reactor);
	}
	return rc;
}

bool core_reactor_threads_pin(struct core_reactor *reactor)
{
	CORE_LOCK_SCOPE(&reactor->threads_lock);
	struct core_reactor_thread *thread;
	cpu_set_t only;

	CPU_ZERO(&only);
	CPU_SET(reactor->cpu, &only);
	SLIST_FOREACH(thread, &reactor->threads, link)
		if (pthread_setaffinity_np(thread->id, sizeof only, &only))
			return false;
	return true;
}

static struct core_reactor_thread *pop_thread(struct core_reactor *reactor)
{
	CORE_LOCK_SCOPE(&reactor->threads_lock);
	struct core_reactor_thread *thread = SLIST_FIRST(&reactor->threads);

	if (thread)
		SLIST_REMOVE_HEAD(&reactor->threads, link);
	return thread;
}

void core_reactor_threads_join(struct core_reactor *reactor)
{
	struct core_reactor_thread *thread;

	while ((thread = pop_thread(reactor))) {
		pthread_join(thread->id, NULL);
		free(thread);
	}
}

pthread_t core_reactor_thread(const struct core_reactor *reactor)
{
	return reactor->thread;
}
