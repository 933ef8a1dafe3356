/*
 * A RAM device with a volatile cache. It completes requests out of order, and logs them, so that
 * what a kill or a power cut could leave of any moment can be made afterwards. What was never
 * written, or was discarded, reads as rubbish.
 */
#pragma once

#include <stdatomic.h>

#include "bdev/module.h"

enum sim_event_kind { SIM_SENT, SIM_ENDED };

/* A write, a discard or a flush. */
struct sim_request {
	enum bdev_op op;
	uint64_t offset;
	uint64_t length;
	size_t sent, ended; /* the numbers of its events; SIZE_MAX: never */
	uint8_t *before;    /* what it overwrote */
	uint8_t data[];
};

struct sim_event {
	enum sim_event_kind kind;
	struct sim_request *request;
};

struct sim_device {
	struct bdev *bdev;
	uint8_t *bytes;
	uint64_t size; /* the most that it can grow to */

	_Atomic int errors[BDEV_OP_COUNT]; /* such requests end with this, and have no effect */
	_Atomic uint64_t error_length;	   /* only those of this length, if it is not 0 */
	atomic_uint error_count;
	atomic_uint cached_writes;	 /* those without FUA */
	atomic_uint stalled_ops;	 /* a mask: these do not end yet */
	_Atomic uint64_t stalled_length; /* only those of this length, if it is not 0 */
	atomic_uint stalled_count;	 /* of the times that it has found only those */

	pthread_mutex_t lock;
	bool is_logging;
	struct sim_event *events;
	atomic_size_t event_count;
	uint64_t random;
};

/* One that is named "nvme" passes for a drive. */
struct sim_device *sim_create(const char *name, uint64_t size, uint64_t fence_ns);
void sim_destroy(struct sim_device *sim);
void sim_resize(struct sim_device *sim, uint64_t size);
/* Every request fails, as if the server were gone; or with 0, no longer. */
void sim_fail_all(struct sim_device *sim, int status);
void sim_start_log(struct sim_device *sim);

/* Shows on `copy`, which starts as `source` did, what one moment after another could leave. */
struct sim_replay {
	const struct sim_device *source;
	struct sim_device *copy;
	size_t durable; /* the events that no later cut can undo */
	size_t landed;	/* those of the copy that made the last cut */
};

/* After the first `count` events, which must not fall. It first undoes all that the copy logged. */
void sim_replay_cut(struct sim_replay *replay, size_t count, bool loses_power);
/* Takes the copy back to that cut, undoing what was written to it since. */
void sim_replay_undo_use(struct sim_replay *replay);
