/*
 * Decides what the copier carries next. The copy is right because the last job on any byte starts
 * after the last change to it has landed, and after every earlier job on it has ended.
 */
#include "bdev/modules/mirror/mirror.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

#include "bdev/modules/mirror/copier.h"
#include "bdev/track.h"
#include "core/ring.h"

/* The backlog is weighed in bytes. It takes a change of any size while it is below its limit. */
#define BACKLOG_LIMIT (16 * CORE_MIB)
#define TIGHT_BACKLOG_LIMIT (128 * CORE_KIB)
#define WEIGHT_MIN (4 * CORE_KIB)

/* The sweep's jobs, on an idle source and on one whose users have been busy lately. */
#define IDLE_DEPTH 16
#define BUSY_DEPTH 1
#define LATELY_NS (50 * CORE_MSEC)
/* After a job that met a user's request, it gives way for so many times as long, within a limit. */
#define YIELD_FACTOR 3
#define YIELD_MAX_NS (2 * CORE_MSEC)

/* A destination may have to write the zeroes, and must do so within the time-out. */
#define ZERO_MAX (8 * CORE_MIB)
/* How far the sweep asks for extents. */
#define LOOK_AHEAD (256 * CORE_MIB)
/* The first flush may have the whole copy to write out. */
#define FIRST_FLUSH_TIMEOUTS 6
#define TICK_NS (20 * CORE_MSEC)

/* What is left to do of a change, or of the sweep. */
struct range {
	uint64_t offset;
	uint64_t end;
	uint64_t weight;   /* 0 for the sweep */
	uint64_t data_end; /* up to here it is not worth asking for holes */
	enum copier_task task;
};

struct mirror {
	struct mirror_options options;
	uint64_t size;
	struct bdev_tracker tracker;
	struct rte_ring *changes;
	struct copier *copier;
	pthread_t thread;
	sem_t wakeup;

	/* Shared with the reactors. */
	_Atomic uint64_t frontier; /* the sweep has yet to look at anything from here on */
	_Atomic uint64_t backlog;
	_Atomic uint64_t backlog_limit;
	_Atomic uint64_t busy_ns;
	atomic_bool is_held;

	/* The thread's. */
	struct range sweep, change;
	unsigned sweep_jobs, flush_jobs;
	uint64_t sweep_due_ns; /* under the bandwidth */
	uint64_t last_job_ns, yield_end_ns;

	/* Between the thread and callers. */
	_Atomic uint64_t bandwidth;
	_Atomic uint64_t progress;    /* where the sweep goes on */
	_Atomic uint64_t flush_below; /* a flush is wanted once the backlog is below this; or 0 */
	pthread_mutex_t lock;
	pthread_cond_t changed;
	bool is_swept, is_flushed, is_at_rest;
	atomic_int error;
	char cause[256];
};

/* ---- On the reactors ---- */

static bool note_change(struct bdev_tracker *tracker, const struct bdev_io *io)
{
	struct mirror *mirror = CORE_CONTAINER_OF(tracker, struct mirror, tracker);
	uint64_t frontier = mirror->frontier;

	if (io->offset >= frontier || mirror->error)
		return true;
	if (mirror->backlog >= (mirror->is_held ? TIGHT_BACKLOG_LIMIT : mirror->backlog_limit))
		return false;

	struct range change = {
		.offset = io->offset,
		.end = CORE_MIN(io->offset + io->length, frontier),
		.task = io->op == BDEV_OP_DISCARD && io->status == 0 ? COPIER_DISCARD
								     : COPIER_COPY_OR_ZERO,
	};

	if (io->op == BDEV_OP_WRITE) {
		change.task = COPIER_COPY;
		change.data_end = change.end;
	}
	change.weight = CORE_MAX(change.end - change.offset, WEIGHT_MIN);
	mirror->backlog += change.weight;
	if (core_ring_push(mirror->changes, &change, sizeof change))
		return true;
	mirror->backlog -= change.weight;
	return false;
}

static void end_batch(struct bdev_tracker *tracker, bool had_changes)
{
	struct mirror *mirror = CORE_CONTAINER_OF(tracker, struct mirror, tracker);

	atomic_store_explicit(&mirror->busy_ns, core_now(), memory_order_relaxed);
	if (had_changes && mirror->backlog)
		sem_post(&mirror->wakeup);
}

/* ---- The thread ---- */

static void announce(struct mirror *mirror, bool *news)
{
	CORE_LOCK_SCOPE(&mirror->lock);

	*news = true;
	pthread_cond_broadcast(&mirror->changed);
}

/*
 * Fills in the job for the start of a range. Word of a hole goes stale with the next change that is
 * copied, so it is used at once or not at all.
 */
static int choose_job(struct mirror *mirror, struct range *range, struct copier_job *job)
{
	uint64_t left = range->end - range->offset;
	struct bdev_extent extent = { 0 };

	*job = (struct copier_job){ range->task, range->offset, CORE_MIN(left, ZERO_MAX), 0 };
	if (range->task == COPIER_DISCARD)
		return 0;
	if (range->offset >= range->data_end) {
		int rc =
			bdev_get_extent(mirror->options.source, NULL, range->offset, left, &extent);

		if (rc < 0)
			return rc;
		range->data_end = extent.zero ? 0 : range->offset + extent.length;
	}
	if (extent.zero) {
		job->task = COPIER_ZERO;
		job->length = extent.length;
	} else {
		job->length = CORE_MIN(range->data_end - range->offset,
				       COPIER_CHUNK - range->offset % COPIER_CHUNK);
	}
	return 0;
}

/* Returns 1 if it has got further, or 0 if the range must wait for a job to end. */
static int advance(struct mirror *mirror, struct range *range, struct copier_job *job)
{
	int rc = choose_job(mirror, range, job);

	if (rc < 0)
		return rc;
	if (job->task == COPIER_ZERO && range->task == COPIER_COPY_OR_SKIP) {
		range->offset += job->length;
		job->length = 0;
		return 1;
	}
	job->length = CORE_MIN(job->length, ZERO_MAX);
	job->weight = job->offset + job->length == range->end
			      ? range->weight
			      : CORE_MIN(job->length, range->weight);
	if (!copier_start(mirror->copier, job))
		return 0;
	range->offset += job->length;
	range->weight -= job->weight;
	return 1;
}

/* In the order noted: a discard must not overtake a later write, nor fall behind one. */
static int advance_backlog(struct mirror *mirror)
{
	struct range *change = &mirror->change;
	struct copier_job job;
	int rc = 1;

	while (rc > 0 && (change->offset < change->end ||
			  core_ring_pop(mirror->changes, change, sizeof *change)))
		rc = advance(mirror, change, &job);
	return rc;
}

static bool may_sweep(struct mirror *mirror, uint64_t now_ns)
{
	unsigned depth = mirror->busy_ns + LATELY_NS > now_ns ? BUSY_DEPTH : IDLE_DEPTH;

	return mirror->sweep.offset < mirror->size && mirror->sweep_jobs < depth &&
	       mirror->yield_end_ns <= now_ns &&
	       (!mirror->bandwidth || mirror->sweep_due_ns <= now_ns);
}

/* Returns 0 if it must wait for a job of the backlog. */
static int advance_sweep(struct mirror *mirror)
{
	struct range *sweep = &mirror->sweep;
	uint64_t now_ns = core_clock();
	struct copier_job job;
	int rc = 1;

	sweep->offset = mirror->progress;
	for (int turn = 0; turn < IDLE_DEPTH && may_sweep(mirror, now_ns); turn++) {
		uint64_t bandwidth = mirror->bandwidth;
		bool in_data = sweep->offset < sweep->data_end;

		/* First, so that a change which this look at the source misses is noted. */
		if (!in_data)
			mirror->frontier = sweep->end =
				CORE_MIN(sweep->offset + LOOK_AHEAD, mirror->size);
		if ((rc = advance(mirror, sweep, &job)) <= 0)
			break;
		mirror->sweep_jobs += job.length > 0;
		mirror->last_job_ns = now_ns;
		if (bandwidth && job.task != COPIER_ZERO)
			mirror->sweep_due_ns = CORE_MAX(mirror->sweep_due_ns, now_ns - TICK_NS) +
					       job.length * CORE_SEC / bandwidth;
	}
	mirror->progress = sweep->offset;
	if (sweep->offset == mirror->size && !mirror->sweep_jobs && !mirror->is_swept)
		announce(mirror, &mirror->is_swept);
	/* Holes that were skipped start no job, whose end would wake us. */
	if (rc > 0 && may_sweep(mirror, now_ns))
		sem_post(&mirror->wakeup);
	return rc;
}

static void end_sweep_job(struct mirror *mirror)
{
	uint64_t now_ns = core_clock(), took_ns = now_ns - mirror->last_job_ns;

	mirror->sweep_jobs--;
	if (mirror->busy_ns > mirror->last_job_ns)
		mirror->yield_end_ns = now_ns + CORE_MIN(YIELD_FACTOR * took_ns, YIELD_MAX_NS);
}

static int reap(struct mirror *mirror)
{
	struct copier_job job;
	int rc;

	while ((rc = copier_reap(mirror->copier, &job)) > 0) {
		if (job.task == COPIER_FLUSH) {
			mirror->flush_jobs--;
			announce(mirror, &mirror->is_flushed);
		} else if (job.weight) {
			mirror->backlog -= job.weight;
		} else {
			end_sweep_job(mirror);
		}
	}
	return rc;
}

static void start_flush(struct mirror *mirror)
{
	uint64_t below = mirror->flush_below;

	if (mirror->backlog < below &&
	    copier_start(mirror->copier, &(struct copier_job){ .task = COPIER_FLUSH })) {
		mirror->flush_jobs++;
		atomic_compare_exchange_strong(&mirror->flush_below, &below, 0);
	}
}

static void note_rest(struct mirror *mirror)
{
	CORE_LOCK_SCOPE(&mirror->lock);

	mirror->is_at_rest |= mirror->is_held && !mirror->sweep_jobs && !mirror->flush_jobs &&
			      mirror->backlog < TIGHT_BACKLOG_LIMIT;
}

static void await_news(struct mirror *mirror)
{
	uint64_t now_ns = core_clock();
	uint64_t due_ns =
		CORE_MAX(mirror->bandwidth ? mirror->sweep_due_ns : 0, mirror->yield_end_ns);
	struct timespec until =
		core_time_in(due_ns > now_ns ? CORE_MIN(due_ns - now_ns, TICK_NS) : TICK_NS);

	sem_clockwait(&mirror->wakeup, CLOCK_MONOTONIC, &until);
	while (sem_trywait(&mirror->wakeup) == 0)
		continue;
}

static int check_size(const struct mirror *mirror, const char *side, struct bdev *bdev)
{
	struct bdev_info info;

	bdev_get_info(bdev, &info);
	if (info.deleted)
		return core_fail(-ESTALE, "the %s has gone", side);
	return info.size == mirror->size ? 0 : core_fail(-ESTALE, "the %s was resized", side);
}

static int take_turn(struct mirror *mirror)
{
	uint64_t timeout_ns = mirror->options.timeout_ns;
	int rc = check_size(mirror, "source", mirror->options.source)
			 ?: check_size(mirror, "destination", mirror->options.destination)
			 ?: reap(mirror);

	if (rc < 0)
		return rc;
	if (mirror->is_held) {
		note_rest(mirror);
		rc = advance_backlog(mirror);
	} else {
		start_flush(mirror);
		/* The backlog waits with the sweep, or changes could block that for ever. */
		if ((rc = advance_sweep(mirror)) > 0)
			rc = advance_backlog(mirror);
	}
	if (rc < 0)
		return rc;
	return copier_check_stall(mirror->copier, timeout_ns, FIRST_FLUSH_TIMEOUTS * timeout_ns);
}

/* The first failure stays. Returns it. */
static int fail(struct mirror *mirror, int rc)
{
	CORE_LOCK_SCOPE(&mirror->lock);

	if (!mirror->error) {
		snprintf(mirror->cause, sizeof mirror->cause, "%s", core_error());
		mirror->error = rc;
	}
	pthread_cond_broadcast(&mirror->changed);
	sem_post(&mirror->wakeup);
	return core_fail(mirror->error, "%s", mirror->cause);
}

static void *run(void *arg)
{
	struct mirror *mirror = arg;

	while (!mirror->error) {
		int rc = take_turn(mirror);

		if (rc < 0)
			fail(mirror, rc);
		await_news(mirror);
	}
	bdev_untrack(mirror->options.source);
	return NULL;
}

/* ---- For callers ---- */

static void destroy(struct mirror *mirror)
{
	copier_close(mirror->copier);
	free(mirror->changes);
	free(mirror);
}

int mirror_start(const struct mirror_options *options, struct mirror **started)
{
	struct mirror *mirror = core_alloc_lines(sizeof *mirror);
	struct bdev_info source;
	int rc;

	if (!mirror)
		return core_fail(-ENOMEM, "out of memory");
	bdev_get_info(options->source, &source);
	*mirror = (struct mirror){
		.options = *options,
		.size = source.size,
		.tracker = { note_change, end_batch },
		.changes = core_ring_create(BACKLOG_LIMIT / WEIGHT_MIN, sizeof(struct range)),
		.backlog_limit = BACKLOG_LIMIT,
		.is_held = options->is_held,
		.sweep.task = options->is_zeroed ? COPIER_COPY_OR_SKIP : COPIER_COPY_OR_ZERO,
		.bandwidth = options->bandwidth,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.changed = PTHREAD_COND_INITIALIZER,
	};
	sem_init(&mirror->wakeup, 0, 0);
	rc = mirror->changes ? copier_open(options->source, options->destination, &mirror->wakeup,
					   &mirror->copier)
			     : core_fail(-ENOMEM, "out of memory");
	rc = rc ?: bdev_track(options->source, &mirror->tracker);
	if (rc == 0 && (rc = core_thread_start(&mirror->thread, "mirror", run, mirror)) < 0)
		bdev_untrack(options->source);
	if (rc < 0)
		destroy(mirror);
	else
		*started = mirror;
	return rc;
}

void mirror_set_bandwidth(struct mirror *mirror, uint64_t bandwidth)
{
	mirror->bandwidth = bandwidth;
}

uint64_t mirror_get_progress(struct mirror *mirror)
{
	return mirror->progress;
}

/* Returns whether the news has come. */
static int await(struct mirror *mirror, const bool *news, uint64_t timeout_ns)
{
	CORE_LOCK_SCOPE(&mirror->lock);
	struct timespec until = core_time_in(timeout_ns);

	while (!*news && !mirror->error &&
	       pthread_cond_clockwait(&mirror->changed, &mirror->lock, CLOCK_MONOTONIC, &until) ==
		       0)
		continue;
	return mirror->error ? core_fail(mirror->error, "%s", mirror->cause) : *news;
}

int mirror_await_sweep(struct mirror *mirror, uint64_t timeout_ns)
{
	return await(mirror, &mirror->is_swept, timeout_ns);
}

static void ask_for_flush(struct mirror *mirror, uint64_t below)
{
	CORE_LOCK_SCOPE(&mirror->lock);

	mirror->is_flushed = false;
	mirror->flush_below = below;
	sem_post(&mirror->wakeup);
}

static int flush_within(struct mirror *mirror, uint64_t backlog_limit)
{
	int rc;

	mirror->backlog_limit = backlog_limit;
	ask_for_flush(mirror, backlog_limit);
	while ((rc = await(mirror, &mirror->is_flushed, CORE_SEC)) == 0)
		continue;
	return CORE_MIN(rc, 0);
}

/* The first flush may take long, so the source's users keep their whole backlog until it ends. */
int mirror_tighten(struct mirror *mirror)
{
	return flush_within(mirror, BACKLOG_LIMIT) ?: flush_within(mirror, TIGHT_BACKLOG_LIMIT);
}

int mirror_sync(struct mirror *mirror)
{
	uint64_t timeout_ns = mirror->options.timeout_ns;

	ask_for_flush(mirror, 1);

	int rc = await(mirror, &mirror->is_flushed, timeout_ns);

	if (rc != 0)
		return CORE_MIN(rc, 0);
	return fail(mirror, core_fail(-ETIMEDOUT,
				      "the destination has stalled: it did not catch up in %g s",
				      (double)timeout_ns / CORE_SEC));
}

void mirror_hold(struct mirror *mirror)
{
	if (!atomic_exchange(&mirror->is_held, true))
		sem_post(&mirror->wakeup);
}

void mirror_release(struct mirror *mirror)
{
	CORE_LOCK_SCOPE(&mirror->lock);

	mirror->is_held = mirror->is_at_rest = false;
	sem_post(&mirror->wakeup);
}

int mirror_is_at_rest(struct mirror *mirror, bool drained)
{
	CORE_LOCK_SCOPE(&mirror->lock);
	bool is_at_rest = mirror->is_at_rest && !(drained && mirror->backlog);

	return mirror->error ?: is_at_rest;
}

void mirror_skip(struct mirror *mirror, uint64_t copied)
{
	mirror->frontier = mirror->progress = CORE_MIN(copied, mirror->size);
}

void mirror_cancel(struct mirror *mirror)
{
	fail(mirror, core_fail(-ECANCELED, "it was cancelled"));
}

void mirror_free(struct mirror *mirror)
{
	if (!mirror)
		return;
	mirror_cancel(mirror);
	pthread_join(mirror->thread, NULL);
	destroy(mirror);
}
