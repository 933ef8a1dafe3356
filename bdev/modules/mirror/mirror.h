/*
 * A *mirror* makes one bdev a copy of another that is in use, and keeps it so. It writes only the
 * destination, and only from buffers of its own, so it can be abandoned at any moment.
 *
 * A *sweep* copies the source from start to end. A change behind the sweep joins the *backlog*, and
 * its range is read from the source and copied again. While the backlog is full, changes complete
 * only as fast as it drains, so the copy converges whatever the source's users do.
 *
 * All calls are for control threads, and explain a failure in core_error().
 */
#pragma once

#include "bdev/bdev.h"

struct mirror;

struct mirror_options {
	struct bdev *source;
	struct bdev *destination; /* of the same size: it fails once either has another */
	bool is_zeroed;		  /* the destination reads as zeroes throughout */
	bool is_held;		  /* it starts so: see mirror_hold() */
	uint64_t bandwidth;	  /* of the sweep, in bytes a second; 0: no limit */
	uint64_t timeout_ns;	  /* a destination that holds a request for longer has stalled */
};

int mirror_start(const struct mirror_options *options, struct mirror **mirror);
void mirror_set_bandwidth(struct mirror *mirror, uint64_t bandwidth);
/* How many bytes the sweep has passed. */
uint64_t mirror_get_progress(struct mirror *mirror);

/* These three fail once the mirror has: from then on it holds no change back. */

/* Returns 1 when the sweep has ended, or 0 after `timeout_ns`. */
int mirror_await_sweep(struct mirror *mirror, uint64_t timeout_ns);
/* From now on the backlog stays tiny. Returns when it is, and the destination has been flushed. */
int mirror_tighten(struct mirror *mirror);
/* While nothing changes the source: returns when the destination is a durable copy. */
int mirror_sync(struct mirror *mirror);

/* ---- For a takeover. None of these waits. ---- */

/* Until it is released, the sweep and flushes stop, and the backlog stays tiny. */
void mirror_hold(struct mirror *mirror);
void mirror_release(struct mirror *mirror);
/*
 * Returns 1 once that is so, 0 before, or its failure. With `drained`, and while nothing changes
 * the source: once the destination has all that the sweep has passed.
 */
int mirror_is_at_rest(struct mirror *mirror, bool drained);
/* Before any change, for one that has been held from its start: this much is copied already. */
void mirror_skip(struct mirror *mirror, uint64_t copied);

/* ---- Ending ---- */

/* Makes it fail with -ECANCELED. It never waits. */
void mirror_cancel(struct mirror *mirror);
/* Cancels it, and waits for its requests however long they take. Accepts NULL. */
void mirror_free(struct mirror *mirror);
