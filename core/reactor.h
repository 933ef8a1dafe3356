/* A reactor's state, shared by the files that make it up. */
#pragma once

#include <stdatomic.h>

#include "core/core.h"

/* A reactor that is awake takes its load this often. */
#define CORE_LOAD_PERIOD_NS (250 * CORE_MSEC)

TAILQ_HEAD(core_poller_list, core_poller);
TAILQ_HEAD(core_timer_list, core_timer);

struct core_reactor {
	/* Owned by the reactor. */
	struct core_poller_list awake;
	struct core_poller *next_poller; /* where the loop goes on, if a poll changes the list */
	struct core_task *tasks;
	struct core_task **tasks_end;
	struct core_timer_list timers; /* soonest first */
	unsigned poller_count;
	unsigned parked_count;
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

	/* Fixed while it runs. */
	struct rte_ring *messages;
	int epoll_fd;
	int wake_fd;
	int alarm_fd;
	int cpu;
	int numa_node;
	unsigned index;
	pthread_t thread;

	/* Shared with other threads; a line apart, so that they cost the loop nothing. */
	_Alignas(CORE_CACHE_LINE) atomic_bool sleeping;
	pthread_mutex_t control_senders; /* never taken by a reactor */
	unsigned claims;		 /* under the set's lock */
	unsigned new_claims;		 /* likewise: those that its load may not show yet */
	atomic_uint load_percent;	 /* of the time before `load_taken_ns` that was busy */
	_Atomic uint64_t load_taken_ns;
};

/* The thread of a reactor. */
void *core_reactor_run(void *reactor);

/* For loans. Makes the calling thread this reactor, or with NULL a control thread again. */
void core_reactor_become(struct core_reactor *reactor);
/* One turn of the loop. */
void core_reactor_step(struct core_reactor *reactor, bool may_sleep);
/* A turn without the pollers. */
void core_reactor_settle(struct core_reactor *reactor);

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
