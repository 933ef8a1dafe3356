/* A reactor's state, shared by the files that make it up. */
#pragma once

#include <semaphore.h>
#include <stdatomic.h>

#include "core/core.h"

/* A reactor that is awake takes its load this often. */
#define CORE_LOAD_PERIOD_NS (250 * CORE_MSEC)

TAILQ_HEAD(core_poller_list, core_poller);
TAILQ_HEAD(core_timer_list, core_timer);

struct core_reactor {
	/* Owned by the reactor. */
	struct core_poller_list awake;
	struct core_poller_list parked;
	struct core_poller *next_poller; /* where the loop goes on, if a poll changes the list */
	struct core_task *tasks;
	struct core_task **tasks_end;
	struct core_task *yielded;     /* they join `tasks` at the end of the turn; newest first */
	struct core_timer_list timers; /* soonest first */
	unsigned poller_count;
	unsigned choice_count;		 /* of pollers that have a `choice` */
	enum core_poll_mode chosen_mode; /* the most eager of theirs */
	bool stopping;
	uint64_t last_work_ns;
	uint64_t spin_until_ns;	       /* no sleep before then */
	uint64_t others_spin_until_ns; /* the same, for all queues but the next line's */
	const struct core_patience *last_patience; /* compared, and never followed */
	uint64_t next_review_ns;
	uint64_t alarm_ns; /* what alarm_fd is set to, or 0 */
	uint64_t started_ns;
	uint64_t busy_ns;
	uint64_t sleep_ns;
	uint64_t busy_before_load_ns; /* busy_ns at `load_taken_ns` */
	bool lent;
	uint64_t next_call;		    /* the `call_state` of the next risky call */
	struct core_risky_call *risky_call; /* the latest */
	uint64_t era;			    /* counts the threads that have been this reactor */
	unsigned tie_count;		    /* of this era */
	const void *tied_to;		    /* NULL: to more than one storage */

	/* Fixed while it runs. */
	struct rte_ring *messages;
	int epoll_fd;
	int wake_fd;
	int alarm_fd;
	int cpu;
	int numa_node;
	unsigned index;

	/* Shared with other threads; a line apart, so that they cost the loop nothing. */
	_Alignas(CORE_CACHE_LINE) atomic_bool sleeping;
	pthread_mutex_t control_senders; /* never taken by a reactor */
	atomic_uint claims;		 /* changed under the set's lock */
	unsigned new_claims;		 /* likewise: those that its load may not show yet */
	atomic_uint load_percent;	 /* of the time before `load_taken_ns` that was busy */
	_Atomic uint64_t load_taken_ns;

	/* Shared among the reactor's threads: see stand_in.c. */
	_Alignas(CORE_CACHE_LINE) _Atomic uint64_t call_state;
	_Atomic pthread_t thread; /* the one that runs the loop */
	atomic_int tid;		  /* likewise */
	atomic_uint stand_in_count;
	sem_t stand_in_wanted;
	pthread_mutex_t watch_lock; /* held by the one stand-in that watches */
	pthread_mutex_t threads_lock;
	SLIST_HEAD(, core_reactor_thread) threads;
};

/* Starts the reactor's thread and its stand-in. */
int core_reactor_threads_start(struct core_reactor *reactor);
/* Binds them to `cpu`, and returns whether it could. */
bool core_reactor_threads_pin(struct core_reactor *reactor);
/* Returns once the reactor has stopped, and all its threads have ended. */
void core_reactor_threads_join(struct core_reactor *reactor);

/* The loop, until `stopping`. The caller has become the reactor. */
void core_reactor_run(struct core_reactor *reactor);

/* Makes the calling thread this reactor, or with NULL a control thread again. */
void core_reactor_become(struct core_reactor *reactor);
/* One turn of the loop. */
void core_reactor_step(struct core_reactor *reactor, bool may_sleep);
/* A turn without the pollers. */
void core_reactor_settle(struct core_reactor *reactor);

/* On the reactor: reads its pollers' `choice` again. */
void core_reactor_choose_mode(struct core_reactor *reactor);
/* Likewise: the mode in force. */
enum core_poll_mode core_reactor_mode(const struct core_reactor *reactor);

/* Learns from the wait that has ended, and returns how long to poll in the one that begins. */
uint64_t core_patience_step(struct core_patience *patience, unsigned under_way, uint64_t now_ns);

int core_messages_create(struct core_reactor *reactor);
/* Runs a batch of the messages that wait, and returns whether there were any. */
bool core_messages_run(struct core_reactor *reactor);
/* Has senders wake the reactor from now on. Returns false if a message already waits. */
bool core_messages_arm(struct core_reactor *reactor);
void core_messages_disarm(struct core_reactor *reactor);
/* core_reactor_send() for threads that may wait for room. */
void core_messages_post(struct core_reactor *reactor, void (*function)(void *), void *arg);
