/*
 * Which queues should move to which reactors. It works on plain numbers, a *tick* at a time: no
 * clock, lock or reactor.
 */
#pragma once

#include "core/core.h"

#define VHOST_BALANCE_TICK_NS (100 * CORE_MSEC)
/* Only what has held for so many ticks in a row moves a queue. */
#define VHOST_BALANCE_WINDOW 3
/* A queue that has moved rests for a time between these, in ticks. */
#define VHOST_BALANCE_REST_MIN 20
#define VHOST_BALANCE_REST_MAX 1280

#define VHOST_BALANCE_STAY (~0U)

struct vhost_balance_reactor {
	int cpu;
	int numa_node;
	unsigned load; /* the percentage of the last tick that was busy */

	/* The policy's. Zero them to start, and after a tick that it was not given. */
	struct {
		unsigned loads[VHOST_BALANCE_WINDOW];
		unsigned ticks; /* since a queue last came or left */
		unsigned least, most;
		unsigned queues;
		uint64_t requests;
	} seen;
};

/* What the policy remembers of a queue. Zero it to start. */
struct vhost_balance_memory {
	uint64_t tick;	       /* the last in which it had requests */
	unsigned active_ticks; /* in a row, up to that one */

	/* Of its last move. */
	uint64_t moved_tick;
	unsigned rest_ticks;
	unsigned sent_to;
	unsigned load_there;	 /* before it came */
	unsigned known_load;	 /* what it added */
	unsigned known_requests; /* in a tick of that load */
};

struct vhost_balance_queue {
	const cpu_set_t *allowed;
	int numa_node; /* of its drive, or -1 */
	unsigned reactor;
	unsigned requests; /* completed in the last tick: at least 1 */
	struct vhost_balance_memory *memory;
	void *owner; /* the caller's */

	unsigned destination; /* the result: a reactor, or VHOST_BALANCE_STAY */
};

/* Whether a tick with these queues could lead to a move. If not, no loads are needed. */
bool vhost_balance_is_needed(const struct vhost_balance_reactor *reactors, unsigned reactor_count,
			     const struct vhost_balance_queue *queues, size_t queue_count);
/* Takes in a tick, counted from 1, and sets each queue's `destination`. */
void vhost_balance(uint64_t tick, struct vhost_balance_reactor *reactors, unsigned reactor_count,
		   struct vhost_balance_queue *queues, size_t queue_count);
