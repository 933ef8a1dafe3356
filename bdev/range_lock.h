/*
 * A lock on byte ranges, for reactors. Ranges that overlap are granted one at a time, in the order
 * that they were asked for. Each reactor uses the lock through a *port*, and never waits for it: it
 * tries the mutex once a batch, and if that is taken, again on its next turn.
 *
 * A lock that nobody needs costs nothing. Until the first range is asked for, every port *bypasses*
 * it: its owner works without ranges. That first request recalls all ports, and nothing is granted
 * until each has finished such work and has called bdev_range_port_end_bypass().
 */
#pragma once

#include "core/core.h"

struct bdev_range_port;

struct bdev_range {
	/* Set by the caller. */
	uint64_t start;
	uint64_t end; /* the first byte past it */

	/* Owned by the lock from acquire until the port's `released` has it. */
	unsigned blockers; /* earlier ranges that overlap it */
	struct bdev_range_port *port;
	TAILQ_ENTRY(bdev_range) link;
	STAILQ_ENTRY(bdev_range) port_link;
};

STAILQ_HEAD(bdev_range_queue, bdev_range);

struct bdev_range_lock {
	pthread_mutex_t mutex;
	TAILQ_HEAD(, bdev_range) ranges; /* held and waiting, oldest first */
	LIST_HEAD(, bdev_range_port) ports;
	unsigned bypassing; /* ports */
	bool in_use;
};

/* All run on the port's reactor, never inside a call of this file, and may call it again. */
struct bdev_range_port_ops {
	void (*granted)(struct bdev_range_port *port, struct bdev_range *range);
	void (*released)(struct bdev_range_port *port, struct bdev_range *range);
	void (*recalled)(struct bdev_range_port *port);
};

struct bdev_range_port {
	/* Fixed. */
	const struct bdev_range_port_ops *ops;
	struct bdev_range_lock *lock;
	struct core_reactor *reactor;

	/* Owned by `reactor`. */
	struct core_task task;
	struct bdev_range_queue to_acquire;
	struct bdev_range_queue to_release;
	bool bypass_ended;
	bool closed;

	/* Under the lock's mutex. */
	struct bdev_range_queue granted;
	bool bypassing;
	bool has_news;
	bool woken; /* a message is on its way to `reactor` */
	LIST_ENTRY(bdev_range_port) link;
};

/* ---- On control threads ---- */

void bdev_range_lock_init(struct bdev_range_lock *lock);
/* Takes a zeroed port. Returns whether it starts by bypassing the lock. */
bool bdev_range_port_open(struct bdev_range_port *port, struct bdev_range_lock *lock,
			  struct core_reactor *reactor, const struct bdev_range_port_ops *ops);
/* Its ranges have all been given to bdev_range_release(). */
void bdev_range_port_close(struct bdev_range_port *port);

/* ---- On the port's reactor ---- */

void bdev_range_acquire(struct bdev_range_port *port, struct bdev_range *range);
/* For a range that has been granted. */
void bdev_range_release(struct bdev_range *range);
/* The owner has no work left that holds no range, and will start none. It need not be recalled. */
void bdev_range_port_end_bypass(struct bdev_range_port *port);
