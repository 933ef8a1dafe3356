/* The parts of ferrule-perf. A *job* keeps one queue of one target busy, and measures it. */
#pragma once

#include "app/perf/target.h"

#define PERF_HISTOGRAM_PRECISION 6

/* ---- The command line ---- */

struct perf_pattern {
	const char *name;
	int read_percent; /* -1: as -M says */
	bool random;
	bool verify;
	bool discards; /* in place of reads */
};

struct perf_list {
	const char **items;
	unsigned count;
};

struct perf_options {
	struct perf_list sockets, disks, bdevs, namespaces;
	const char *config;
	cpu_set_t cores;
	struct perf_shape shape;
	struct perf_vhost_options vhost;
	const struct perf_pattern *pattern;
	unsigned read_percent;
	unsigned batch;
	uint64_t time_ns, warmup_ns, timeout_ns;
	uint64_t progress_ns; /* 0: only on a terminal */
	uint64_t ios;	      /* for each queue */
	uint64_t seed;
	double rate; /* over all queues; 0: no limit */
	bool json;
};

/* Exits after --help and --version. */
int perf_options_parse(int argc, char **argv, struct perf_options *options);
void perf_options_free(struct perf_options *options);

/* ---- Random numbers ---- */

/* A linear congruential step. Its low bits are poor, and taking the product's top avoids them. */
static inline uint64_t perf_random_below(uint64_t *state, uint64_t bound)
{
	*state = *state * 6364136223846793005ULL + 1442695040888963407ULL;
	return (uint64_t)(((unsigned __int128)*state * bound) >> 64);
}

/* ---- Verification ---- */

/* Chooses the requests of one queue, within a range that no other queue touches. */
struct perf_verifier;

/* The range holds `units` requests side by side, which is at least the depth. */
struct perf_verifier *perf_verifier_create(const struct perf_options *options, uint64_t base,
					   uint64_t units, uint64_t seed);
void perf_verifier_destroy(struct perf_verifier *verifier);
/* Fills in the slot's request and buffer. */
void perf_verifier_choose(struct perf_verifier *verifier, unsigned slot,
			  struct perf_request *request, void *buffer);
/* With nothing else in flight: the same for the next read of the final pass, or false at its end.
 */
bool perf_verifier_sweep(struct perf_verifier *verifier, unsigned slot,
			 struct perf_request *request, void *buffer);
/* Fails if a read did not return what was last written. */
int perf_verifier_complete(struct perf_verifier *verifier, unsigned slot,
			   const struct perf_request *request, const void *buffer);

/* ---- Jobs ---- */

struct perf_result {
	uint64_t ios;
	uint64_t writes;
	uint64_t verified; /* reads that were checked, those of warm-up and the final pass too */
	uint64_t elapsed_ns;
	uint64_t latency_ns; /* the sum */
	uint64_t min_latency_ns, max_latency_ns;
	double iops;
	struct core_histogram *latencies;
};

struct perf_progress {
	uint64_t submitted, completed;
	bool finished;
	const char *error; /* or NULL */
};

struct perf_job;

/*
 * `number` counts the jobs of all targets, which are `total`. `finished_fd` is an eventfd. The
 * caller destroys *out even after a failure.
 */
int perf_job_create(const struct perf_options *options, struct perf_target *target, unsigned number,
		    unsigned total, int finished_fd, struct perf_job **out);
int perf_job_start(struct perf_job *job, uint64_t start_ns);
/* Does not disturb the reactor. */
void perf_job_get_progress(struct perf_job *job, struct perf_progress *progress);
/* Ends the measurement now. The job finishes when its requests have completed. */
void perf_job_stop(struct perf_job *job);
/* Once the job has finished or been stopped. */
const struct perf_result *perf_job_result(const struct perf_job *job);
/* Nothing is in flight. Accepts NULL. */
void perf_job_destroy(struct perf_job *job);

/* ---- A run ---- */

struct perf_run {
	const struct perf_options *options;
	struct perf_target **targets;
	struct perf_job **jobs; /* target after target */
	unsigned target_count, job_count;
	int finished_fd;
	bool interrupted;
	bool in_flight; /* requests were abandoned, so their memory cannot be released */
};

/* Starts the jobs and watches them to the end. SIGINT and SIGTERM end it early, without failure. */
int perf_run_execute(struct perf_run *run);
int perf_report_print(const struct perf_run *run);
