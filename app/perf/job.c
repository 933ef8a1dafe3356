/* The load generator: a poller that reaps a batch, accounts for it and submits the next. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "app/perf/perf.h"

/* Turns that a job with a reactor to itself takes in one poll. */
#define SOLE_TURNS 256

enum phase { PHASE_WARMUP, PHASE_MEASURE, PHASE_DRAIN, PHASE_SWEEP, PHASE_FINISHED };

struct perf_job {
	/* Owned by the reactor once the job has started. */
	struct core_poller poller;
	struct core_patience patience;
	struct perf_queue queue;
	const struct perf_target_ops *ops;
	struct perf_request *requests;
	struct perf_verifier *verifier;
	uint16_t *idle; /* a stack of the slots that are not in flight */
	unsigned idle_count;
	unsigned turns;
	enum phase phase;
	uint64_t phase_end_ns;
	uint64_t random;
	uint64_t units, next_unit; /* the disk, and the place in it, counted in requests */
	uint64_t start_ns, measure_ns;
	double interval_ns; /* between requests; 0: no limit */
	double stagger;	    /* of an interval, so that the jobs do not submit in step */
	struct perf_result result;
	struct core_timer timer;
	bool interrupted;

	/* Written by the reactor, and read by the main thread as the job runs. */
	uint64_t submitted, completed;
	bool finished;
	char error[256]; /* valid once finished */

	const struct perf_options *options;
	struct perf_target *target;
	int finished_fd;
	bool open;
};

int perf_request_fail(const struct perf_request *request, const char *cause)
{
	return core_fail(-EIO, "the %s at byte %" PRIu64 " failed: %s",
			 request->write ? "write" : "read", request->offset, cause);
}

static void *slot_buffer(const struct perf_job *job, unsigned slot)
{
	return job->queue.buffers + (size_t)slot * job->options->shape.io_size;
}

static void end_measurement(struct perf_job *job, uint64_t now)
{
	struct perf_result *result = &job->result;

	if (job->phase > PHASE_MEASURE)
		return;
	if (job->phase == PHASE_MEASURE && now > job->measure_ns) {
		result->elapsed_ns = now - job->measure_ns;
		result->iops = (double)result->ios * CORE_SEC / (double)result->elapsed_ns;
	}
	job->phase = PHASE_DRAIN;
	job->phase_end_ns = UINT64_MAX;
}

static void finish(struct perf_job *job, int rc)
{
	if (rc < 0)
		snprintf(job->error, sizeof(job->error), "%s", core_error());
	job->phase = PHASE_FINISHED;
	core_timer_stop(&job->timer);
	/* Release: whoever sees the flag also sees the result and the error. */
	__atomic_store_n(&job->finished, true, __ATOMIC_RELEASE);
	eventfd_write(job->finished_fd, 1);
}

/* Requests submitted together mostly complete together, so each run of them is recorded once. */
static void record(struct perf_job *job, const uint16_t *slots, unsigned count, uint64_t now)
{
	const struct perf_request *requests = job->requests;
	struct perf_result *result = &job->result;
	uint64_t writes = 0;

	for (unsigned i = 0; i < count;) {
		uint64_t start_ns = requests[slots[i]].start_ns, latency = now - start_ns;
		unsigned first = i;

		do
			writes += requests[slots[i]].write;
		while (++i < count && requests[slots[i]].start_ns == start_ns);
		core_histogram_add(result->latencies, latency, i - first);
		result->latency_ns += latency * (i - first);
		result->min_latency_ns = CORE_MIN(result->min_latency_ns, latency);
		result->max_latency_ns = CORE_MAX(result->max_latency_ns, latency);
	}
	result->ios += count;
	result->writes += writes;
}

static int verify(struct perf_job *job, const uint16_t *slots, unsigned count)
{
	for (unsigned i = 0; i < count; i++) {
		const struct perf_request *request = &job->requests[slots[i]];
		int rc = perf_verifier_complete(job->verifier, slots[i], request,
						slot_buffer(job, slots[i]));

		if (rc < 0)
			return rc;
		/* The result of a job that was stopped is being read. */
		if (!job->interrupted && !request->write)
			job->result.verified++;
	}
	return 0;
}

static void choose(struct perf_job *job, const uint16_t *slots, unsigned count, uint64_t now)
{
	/* Copies, because the compiler must assume that a store to a request changes the job. */
	struct perf_request *requests = job->requests;
	const uint64_t units = job->units, size = job->options->shape.io_size;
	const unsigned reads = job->options->read_percent;
	uint64_t random = job->random;

	if (job->options->pattern->random) {
		for (unsigned i = 0; i < count; i++) {
			requests[slots[i]].offset = perf_random_below(&random, units) * size;
			requests[slots[i]].start_ns = now;
		}
	} else {
		for (unsigned i = 0; i < count; i++) {
			requests[slots[i]].offset = job->next_unit * size;
			requests[slots[i]].start_ns = now;
			if (++job->next_unit == units)
				job->next_unit = 0;
		}
	}
	/* A pure pattern keeps the direction that its slots were created with. */
	if (reads != 0 && reads != 100)
		for (unsigned i = 0; i < count; i++)
			requests[slots[i]].write = perf_random_below(&random, 100) >= reads;
	job->random = random;
}

/* Returns how many requests were chosen, which are the last of `slots`. */
static unsigned choose_verified(struct perf_job *job, const uint16_t *slots, unsigned count,
				uint64_t now)
{
	for (unsigned chosen = 0; chosen < count; chosen++) {
		unsigned slot = slots[count - 1 - chosen];
		struct perf_request *request = &job->requests[slot];

		if (job->phase != PHASE_SWEEP)
			perf_verifier_choose(job->verifier, slot, request, slot_buffer(job, slot));
		else if (!perf_verifier_sweep(job->verifier, slot, request, slot_buffer(job, slot)))
			return chosen;
		request->start_ns = now;
	}
	return count;
}

static void submit(struct perf_job *job, unsigned count, uint64_t now)
{
	const uint16_t *end = job->idle + job->idle_count;

	if (job->verifier)
		count = choose_verified(job, end - count, count, now);
	else
		choose(job, end - count, count, now);
	if (count == 0)
		return;
	job->ops->submit(&job->queue, end - count, count);
	job->idle_count -= count;
	__atomic_store_n(&job->submitted, job->submitted + count, __ATOMIC_RELAXED);
}

/* When the offered rate lets the next request go. A job that falls behind catches up. */
static uint64_t next_due_ns(const struct perf_job *job)
{
	return job->start_ns +
	       (uint64_t)(((double)job->submitted + job->stagger) * job->interval_ns);
}

static unsigned allowance(const struct perf_job *job, uint64_t now)
{
	uint64_t count = CORE_MIN(job->idle_count, job->options->ios - job->submitted);

	if (job->interval_ns > 0) {
		uint64_t due_ns = next_due_ns(job);

		if (now < due_ns)
			return 0;
		count = CORE_MIN(count, 1 + (uint64_t)((double)(now - due_ns) / job->interval_ns));
	}
	return count;
}

static void wind_down(struct perf_job *job, uint64_t now)
{
	unsigned depth = job->options->shape.depth;

	if (job->phase == PHASE_DRAIN && job->idle_count == depth && job->verifier)
		job->phase = PHASE_SWEEP;
	if (job->phase == PHASE_SWEEP && !job->interrupted)
		submit(job, job->idle_count, now);
	if (job->idle_count == depth)
		finish(job, 0);
}

/* Accounts for the `count` slots that were just reaped onto the idle stack, and submits. */
static void advance(struct perf_job *job, unsigned count, uint64_t now)
{
	const uint16_t *slots = job->idle + job->idle_count;

	job->idle_count += count;
	__atomic_store_n(&job->completed, job->completed + count, __ATOMIC_RELAXED);
	if (job->verifier && verify(job, slots, count) < 0) {
		finish(job, -EILSEQ);
		return;
	}
	if (job->phase == PHASE_MEASURE)
		record(job, slots, count, now);
	if (CORE_UNLIKELY(now >= job->phase_end_ns || job->completed == job->options->ios)) {
		if (job->phase == PHASE_WARMUP) {
			job->phase = PHASE_MEASURE;
			job->measure_ns = now;
			job->phase_end_ns = now + job->options->time_ns;
		} else {
			end_measurement(job, now);
		}
	}
	if (CORE_LIKELY(job->phase <= PHASE_MEASURE))
		submit(job, allowance(job, now), now);
	else
		wind_down(job, now);
}

static bool job_poll(struct core_poller *poller)
{
	struct perf_job *job = CORE_CONTAINER_OF(poller, struct perf_job, poller);
	uint64_t before = job->submitted + job->completed;

	for (unsigned turn = 0; turn < job->turns; turn++) {
		if (job->phase == PHASE_FINISHED)
			return false;
		int count = job->ops->reap(&job->queue, job->idle + job->idle_count,
					   job->options->batch);

		if (CORE_UNLIKELY(count < 0))
			finish(job, count);
		else if (count > 0 ||
			 (turn == 0 && (job->idle_count > 0 || core_now() >= job->phase_end_ns)))
			advance(job, count, core_clock());
	}
	if (job->submitted + job->completed == before)
		return job->queue.must_poll;

	unsigned under_way = job->submitted - job->completed;

	/* A guest's halt polling takes no account of depth, and so favours no server. */
	core_patience_renew(&job->patience, job->queue.is_guest ? !!under_way : under_way);
	return true;
}

/* Before the job is parked: the clock must wake it too. */
static void job_arm(struct core_poller *poller)
{
	struct perf_job *job = CORE_CONTAINER_OF(poller, struct perf_job, poller);
	uint64_t wake_ns = job->phase_end_ns;

	if (job->phase > PHASE_MEASURE)
		return;
	if (job->interval_ns > 0 && job->idle_count > 0 && job->submitted < job->options->ios)
		wake_ns = CORE_MIN(wake_ns, next_due_ns(job));
	core_timer_start(&job->timer, wake_ns);
}

static void job_expire(struct core_timer *timer)
{
	core_poller_wake(&CORE_CONTAINER_OF(timer, struct perf_job, timer)->poller);
}

static int check_target(const struct perf_options *options, const struct perf_target *target)
{
	const struct perf_shape *shape = &options->shape;
	uint64_t needed = shape->io_size;

	if (options->pattern->verify)
		needed *= (uint64_t)shape->depth * shape->queues;
	if (shape->io_size % target->block_size != 0)
		return core_fail(-EINVAL,
				 "%s: its blocks have %u bytes; give -o a multiple of that",
				 target->name, target->block_size);
	if (target->size < needed)
		return core_fail(-EINVAL,
				 "%s: it has %" PRIu64 " bytes and this load needs %" PRIu64
				 "; lower -o%s",
				 target->name, target->size, needed,
				 options->pattern->verify ? " or -q" : "");
	if (target->read_only && options->read_percent < 100)
		return core_fail(-EROFS, "%s: it is read-only; use -w read or -w randread",
				 target->name);
	return 0;
}

/* Data that storage cannot compress, on pages that are present before the clock starts. */
static void fill_buffers(struct perf_job *job)
{
	const struct perf_shape *shape = &job->options->shape;
	uint32_t *words = (uint32_t *)job->queue.buffers;
	uint64_t random = ~job->random;

	for (size_t i = 0; i < (size_t)shape->depth * shape->io_size / sizeof(*words); i++)
		words[i] = perf_random_below(&random, 1ULL << 32);
}

int perf_job_create(const struct perf_options *options, struct perf_target *target, unsigned number,
		    unsigned total, int finished_fd, struct perf_job **out)
{
	const struct perf_shape *shape = &options->shape;
	unsigned index = number % shape->queues;
	uint64_t units = target->size / shape->io_size, share = units / shape->queues;
	struct perf_job *job;
	int rc = check_target(options, target);

	if (rc < 0)
		return rc;
	*out = job = core_alloc_lines(sizeof(*job));
	if (!job)
		return core_fail(-ENOMEM, "out of memory");
	*job = (struct perf_job){
		.poller = { .poll = job_poll, .arm = job_arm },
		.timer.expire = job_expire,
		.ops = target->ops,
		.requests = core_alloc_lines(shape->depth * sizeof(*job->requests)),
		.idle = core_alloc_lines(shape->depth * sizeof(*job->idle)),
		.idle_count = shape->depth,
		.random = (options->seed << 20 | number) * 0x9e3779b97f4a7c15ULL,
		.units = units,
		.next_unit = index * share,
		.interval_ns = options->rate > 0 ? (double)CORE_SEC * total / options->rate : 0,
		.stagger = (double)number / total,
		.result.min_latency_ns = UINT64_MAX,
		.result.latencies = core_histogram_create(PERF_HISTOGRAM_PRECISION),
		.options = options,
		.target = target,
		.finished_fd = finished_fd,
	};
	if (options->pattern->verify)
		job->verifier = perf_verifier_create(options, index * share * shape->io_size, share,
						     job->random);
	if (!job->requests || !job->idle || !job->result.latencies ||
	    (options->pattern->verify && !job->verifier))
		return core_fail(-ENOMEM, "out of memory");
	for (unsigned slot = 0; slot < shape->depth; slot++) {
		job->idle[slot] = slot;
		job->requests[slot].write = options->read_percent == 0;
	}
	job->queue = (struct perf_queue){
		.reactor = core_reactor_at(number % core_reactor_count()),
		.poller = &job->poller,
		.requests = job->requests,
		.fd = -1,
	};
	rc = job->ops->open(target, index, &job->queue);
	if (rc < 0)
		return rc;
	job->open = true;
	job->poller.fd = job->queue.fd;
	job->turns = job->queue.must_poll && total <= core_reactor_count() ? SOLE_TURNS : 1;
	fill_buffers(job);
	return 0;
}

int perf_job_start(struct perf_job *job, uint64_t start_ns)
{
	const struct perf_options *options = job->options;

	job->start_ns = job->measure_ns = start_ns;
	job->phase = options->warmup_ns ? PHASE_WARMUP : PHASE_MEASURE;
	job->phase_end_ns = start_ns + (options->warmup_ns ? options->warmup_ns : options->time_ns);
	return core_poller_add(job->queue.reactor, &job->poller);
}

void perf_job_get_progress(struct perf_job *job, struct perf_progress *progress)
{
	progress->finished = __atomic_load_n(&job->finished, __ATOMIC_ACQUIRE);
	progress->completed = __atomic_load_n(&job->completed, __ATOMIC_RELAXED);
	progress->submitted = __atomic_load_n(&job->submitted, __ATOMIC_RELAXED);
	progress->error = progress->finished && job->error[0] ? job->error : NULL;
}

static void job_stop(void *arg)
{
	struct perf_job *job = arg;

	job->interrupted = true;
	end_measurement(job, core_clock());
	core_poller_wake(&job->poller);
}

void perf_job_stop(struct perf_job *job)
{
	core_reactor_call(job->queue.reactor, job_stop, job);
}

const struct perf_result *perf_job_result(const struct perf_job *job)
{
	return &job->result;
}

void perf_job_destroy(struct perf_job *job)
{
	if (!job)
		return;
	core_poller_remove(&job->poller);
	if (job->open)
		job->ops->close(&job->queue);
	perf_verifier_destroy(job->verifier);
	free(job->result.latencies);
	free(job->requests);
	free(job->idle);
	free(job);
}
