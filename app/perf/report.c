/* The results, as a table or as JSON. */
#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <json-c/json.h>
#include <stdio.h>
#include <stdlib.h>

#include "app/perf/perf.h"

static const struct {
	const char *name;
	double percent;
} percentiles[] = {
	{ "p50", 50 }, { "p90", 90 }, { "p99", 99 }, { "p99.9", 99.9 }, { "p99.99", 99.99 },
};

/* Sums the jobs of one target or, for the index after the last, of all. */
static void sum_jobs(const struct perf_run *run, unsigned target, struct perf_result *sum)
{
	*sum = (struct perf_result){ .min_latency_ns = UINT64_MAX, .latencies = sum->latencies };
	core_histogram_reset(sum->latencies);
	for (unsigned i = 0; i < run->job_count; i++) {
		const struct perf_result *job = perf_job_result(run->jobs[i]);

		if (target < run->target_count && i / run->options->shape.queues != target)
			continue;
		sum->ios += job->ios;
		sum->writes += job->writes;
		sum->verified += job->verified;
		sum->iops += job->iops;
		sum->latency_ns += job->latency_ns;
		sum->elapsed_ns = CORE_MAX(sum->elapsed_ns, job->elapsed_ns);
		sum->min_latency_ns = CORE_MIN(sum->min_latency_ns, job->min_latency_ns);
		sum->max_latency_ns = CORE_MAX(sum->max_latency_ns, job->max_latency_ns);
		core_histogram_merge(sum->latencies, job->latencies);
	}
	if (!sum->ios)
		sum->min_latency_ns = 0;
}

static uint64_t mean_ns(const struct perf_result *result)
{
	return result->ios ? result->latency_ns / result->ios : 0;
}

static uint64_t percentile_ns(const struct perf_result *result, size_t index)
{
	uint64_t bound = core_histogram_percentile(result->latencies, percentiles[index].percent);

	return CORE_MIN(bound, result->max_latency_ns);
}

static double mib_per_second(const struct perf_run *run, const struct perf_result *result)
{
	return result->iops * run->options->shape.io_size / CORE_MIB;
}

static void print_row(const struct perf_run *run, const char *name,
		      const struct perf_result *result)
{
	printf("%11.0f %10.1f %9.2f", result->iops, mib_per_second(run, result),
	       (double)mean_ns(result) / CORE_USEC);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(percentiles); i++)
		printf(" %9.2f", (double)percentile_ns(result, i) / CORE_USEC);
	printf(" %9.2f  ", (double)result->max_latency_ns / CORE_USEC);
	for (; *name; name++)
		putchar(iscntrl((unsigned char)*name) ? '?' : *name);
	putchar('\n');
}

static void print_table(const struct perf_run *run, struct perf_result *sum)
{
	const struct perf_options *options = run->options;

	sum_jobs(run, run->target_count, sum);
	printf("%s, %u bytes, depth %u on %u queue(s), %.2f s%s; latencies in microseconds\n",
	       options->pattern->name, options->shape.io_size, options->shape.depth, run->job_count,
	       (double)sum->elapsed_ns / CORE_SEC, run->interrupted ? " (interrupted)" : "");
	printf("%11s %10s %9s", "IOPS", "MiB/s", "mean");
	for (size_t i = 0; i < CORE_ARRAY_SIZE(percentiles); i++)
		printf(" %9s", percentiles[i].name);
	printf(" %9s  target\n", "max");
	for (unsigned i = 0; i < run->target_count + (run->target_count > 1); i++) {
		sum_jobs(run, i, sum);
		print_row(run, i < run->target_count ? run->targets[i]->name : "total", sum);
	}
	if (options->pattern->verify)
		printf("%" PRIu64 " reads verified, no mismatch\n", sum->verified);
}

static void add_count(json_object *object, const char *key, uint64_t value)
{
	json_object_object_add(object, key, json_object_new_uint64(value));
}

static void add_real(json_object *object, const char *key, double value)
{
	json_object_object_add(object, key, json_object_new_double(value));
}

/* Pairs of a bucket's largest value and its count, for the buckets that are not empty. */
static json_object *histogram_json(const struct core_histogram *histogram)
{
	json_object *buckets = json_object_new_array();

	for (unsigned i = 0; i < histogram->bucket_count; i++) {
		if (!histogram->buckets[i])
			continue;
		json_object *pair = json_object_new_array();

		json_object_array_add(
			pair, json_object_new_uint64(core_histogram_bucket_end(histogram, i) - 1));
		json_object_array_add(pair, json_object_new_uint64(histogram->buckets[i]));
		json_object_array_add(buckets, pair);
	}
	return buckets;
}

static json_object *result_json(const struct perf_run *run, const struct perf_result *result)
{
	json_object *object = json_object_new_object(), *latency = json_object_new_object();

	add_real(object, "seconds", (double)result->elapsed_ns / CORE_SEC);
	add_real(object, "iops", result->iops);
	add_real(object, "mib_per_second", mib_per_second(run, result));
	add_count(object, run->options->shape.discards ? "discards" : "reads",
		  result->ios - result->writes);
	add_count(object, "writes", result->writes);
	add_count(object, "verified_reads", result->verified);
	add_count(latency, "min", result->min_latency_ns);
	add_count(latency, "mean", mean_ns(result));
	for (size_t i = 0; i < CORE_ARRAY_SIZE(percentiles); i++)
		add_count(latency, percentiles[i].name, percentile_ns(result, i));
	add_count(latency, "max", result->max_latency_ns);
	json_object_object_add(object, "latency_ns", latency);
	return object;
}

static void print_json(const struct perf_run *run, struct perf_result *sum)
{
	const struct perf_options *options = run->options;
	json_object *root = json_object_new_object(), *targets = json_object_new_array();

	json_object_object_add(root, "pattern", json_object_new_string(options->pattern->name));
	add_count(root, "read_percent", options->read_percent);
	add_count(root, "io_size", options->shape.io_size);
	add_count(root, "depth", options->shape.depth);
	add_count(root, "queues", options->shape.queues);
	json_object_object_add(root, "interrupted", json_object_new_boolean(run->interrupted));
	for (unsigned i = 0; i < run->target_count; i++) {
		sum_jobs(run, i, sum);
		json_object *target = result_json(run, sum);

		json_object_object_add(target, "name",
				       json_object_new_string(run->targets[i]->name));
		json_object_array_add(targets, target);
	}
	json_object_object_add(root, "targets", targets);
	sum_jobs(run, run->target_count, sum);
	json_object_object_add(root, "total", result_json(run, sum));
	json_object_object_add(root, "histogram_ns", histogram_json(sum->latencies));
	puts(json_object_to_json_string_ext(root, JSON_C_TO_STRING_NOSLASHESCAPE));
	json_object_put(root);
}

int perf_report_print(const struct perf_run *run)
{
	CORE_AUTO_FREE struct core_histogram *latencies =
		core_histogram_create(PERF_HISTOGRAM_PRECISION);
	struct perf_result sum = { .latencies = latencies };

	if (!latencies)
		return core_fail(-ENOMEM, "out of memory");
	if (run->options->json)
		print_json(run, &sum);
	else
		print_table(run, &sum);
	if (fflush(stdout) != 0)
		return core_fail(-EIO, "cannot write the results: %m");
	return 0;
}
