/* The main thread during a run: it shows progress, and watches for signals, errors and silence. */
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "app/perf/perf.h"

#define TICK_NS (100 * CORE_MSEC)
/* How long requests may take to complete after Ctrl-C, before they are abandoned. */
#define GRACE_NS CORE_SEC

/* When a job was last seen to make progress, or to have nothing in flight. */
struct pulse {
	uint64_t completed;
	uint64_t seen_ns;
};

struct meter {
	uint64_t start_ns, period_ns;
	uint64_t shown_ns, shown_ios;
	bool in_place; /* rewrite one line of a terminal */
};

static void meter_show(struct meter *meter, const struct perf_options *options, uint64_t ios,
		       uint64_t now)
{
	if (!meter->period_ns || now < meter->shown_ns + meter->period_ns)
		return;
	double iops = (double)(ios - meter->shown_ios) * CORE_SEC / (double)(now - meter->shown_ns);
	uint64_t elapsed_ns = now - meter->start_ns;

	fprintf(stderr, "%7.1f s %12.0f IOPS %10.1f MiB/s%s%s", (double)elapsed_ns / CORE_SEC, iops,
		iops * options->shape.io_size / CORE_MIB,
		elapsed_ns <= options->warmup_ns ? "  (warming up)" : "",
		meter->in_place ? "\033[K\r" : "\n");
	meter->shown_ns = now;
	meter->shown_ios = ios;
}

/* Returns how many jobs still run, and adds up the requests that all have completed. */
static int survey(const struct perf_run *run, struct pulse *pulses, uint64_t now, uint64_t *ios)
{
	const struct perf_options *options = run->options;
	int running = 0;

	for (unsigned i = 0; i < run->job_count; i++) {
		struct perf_target *target = run->targets[i / options->shape.queues];
		struct perf_progress progress;

		perf_job_get_progress(run->jobs[i], &progress);
		*ios += progress.completed;
		if (progress.error)
			return core_fail(-EIO, "%s: %s", target->name, progress.error);
		if (progress.finished)
			continue;
		running++;
		if (i % options->shape.queues == 0 && target->ops->check &&
		    target->ops->check(target) < 0)
			return -ECONNRESET;
		if (!pulses[i].seen_ns || progress.completed != pulses[i].completed ||
		    progress.completed >= progress.submitted)
			pulses[i] = (struct pulse){ progress.completed, now };
		else if (now - pulses[i].seen_ns > options->timeout_ns)
			return core_fail(-ETIMEDOUT,
					 "%s: none of %" PRIu64
					 " requests completed in %g s; check "
					 "the server and its storage, or raise -k",
					 target->name, progress.submitted - progress.completed,
					 (double)options->timeout_ns / CORE_SEC);
	}
	return running;
}

static int watch(struct perf_run *run, struct meter *meter, struct pulse *pulses, int signal_fd)
{
	struct pollfd events[] = { { .fd = run->finished_fd, .events = POLLIN },
				   { .fd = signal_fd, .events = POLLIN } };
	uint64_t tick_ns = meter->period_ns ? CORE_MIN(meter->period_ns, TICK_NS) : TICK_NS;
	uint64_t abandon_ns = UINT64_MAX;

	for (;;) {
		uint64_t ios = 0;
		eventfd_t finished;

		poll(events, CORE_ARRAY_SIZE(events), (int)(tick_ns / CORE_MSEC));
		eventfd_read(run->finished_fd, &finished);
		uint64_t now = core_clock();
		int running = survey(run, pulses, now, &ios);

		run->in_flight = running != 0;
		if (running <= 0)
			return running;
		if (now > abandon_ns)
			return 0;
		meter_show(meter, run->options, ios, now);
		if (events[1].revents) {
			events[1].fd = -1;
			run->interrupted = true;
			abandon_ns = now + GRACE_NS;
			for (unsigned i = 0; i < run->job_count; i++)
				perf_job_stop(run->jobs[i]);
		}
	}
}

int perf_run_execute(struct perf_run *run)
{
	CORE_AUTO_FREE struct pulse *pulses = calloc(run->job_count, sizeof(*pulses));
	struct meter meter = { .period_ns = run->options->progress_ns };
	sigset_t signals;
	int rc = 0;

	sigemptyset(&signals);
	sigaddset(&signals, SIGINT);
	sigaddset(&signals, SIGTERM);
	pthread_sigmask(SIG_BLOCK, &signals, NULL);
	CORE_AUTO_CLOSE int signal_fd = signalfd(-1, &signals, SFD_CLOEXEC);

	if (!pulses || signal_fd < 0)
		return core_fail(-errno, "cannot start: %m");
	meter.in_place = !meter.period_ns && isatty(STDERR_FILENO);
	if (meter.in_place)
		meter.period_ns = CORE_SEC / 2;
	meter.start_ns = meter.shown_ns = core_clock();
	run->in_flight = true;
	for (unsigned i = 0; i < run->job_count && rc == 0; i++)
		rc = perf_job_start(run->jobs[i], meter.start_ns);
	if (rc == 0)
		rc = watch(run, &meter, pulses, signal_fd);
	if (meter.in_place)
		fputs("\r\033[K", stderr);
	/* Tearing down may wait for a server, and Ctrl-C must still work then. */
	if (!run->interrupted)
		pthread_sigmask(SIG_UNBLOCK, &signals, NULL);
	return rc;
}
