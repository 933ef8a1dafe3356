/* ferrule-perf: opens the targets, runs a job on each of their queues, and reports. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include "app/modules.h"
#include "app/perf/perf.h"
#include "bdev/bdev.h"
#include "control/control.h"

enum { EXIT_USAGE = 2, EXIT_INTERRUPTED = 130 };
enum target_kind { TARGET_BDEV, TARGET_NVME, TARGET_SOCKET };

/* Takes [NAME=]SOURCE. An equals sign after a slash, colon or comma belongs to the source. */
static int create_disk(const char *text, unsigned number)
{
	size_t length = strcspn(text, "=/:,");
	bool named = text[length] == '=';
	CORE_AUTO_FREE char *name = NULL;

	if ((named ? asprintf(&name, "%.*s", (int)length, text)
		   : asprintf(&name, "disk%u", number)) < 0) {
		name = NULL;
		return core_fail(-ENOMEM, "out of memory");
	}
	return control_source_create(name, named ? text + length + 1 : text);
}

static int create_bdevs(const struct perf_options *options)
{
	app_modules_add();

	int rc = control_start()
			 ?: options->config
			    ? control_config_load(options->config, NULL) ?: control_load_start()
			    : 0;

	for (unsigned i = 0; i < options->disks.count && rc == 0; i++)
		rc = create_disk(options->disks.items[i], i);
	return rc;
}

static int add_target(struct perf_run *run, const char *name, enum target_kind kind)
{
	const struct perf_options *options = run->options;
	struct perf_target **targets =
		reallocarray(run->targets, run->target_count + 1, sizeof(struct perf_target *));

	if (!targets)
		return core_fail(-ENOMEM, "out of memory");
	run->targets = targets;
	for (unsigned i = 0; i < run->target_count; i++)
		if (strcmp(targets[i]->name, name) == 0)
			return core_fail(-EINVAL, "%s is given twice; use --queues for more load",
					 name);
	struct perf_target **target = &targets[run->target_count];
	int rc = kind == TARGET_SOCKET
			 ? perf_vhost_create(name, &options->shape, &options->vhost, target)
		 : kind == TARGET_NVME ? perf_nvme_create(name, &options->shape, target)
				       : perf_bdev_create(name, &options->shape, target);

	run->target_count += rc == 0;
	return rc;
}

static int add_all_bdevs(struct perf_run *run)
{
	struct bdev **bdevs = bdev_list();
	int rc = 0;

	if (!bdevs)
		return core_fail(-ENOMEM, "out of memory");
	/* One may be stacked on another, and each job would then find the other's data. */
	if (run->options->config && run->options->pattern->verify && bdevs[0] && bdevs[1])
		rc = core_fail(-EINVAL, "%s: its bdevs may overlap; name those to verify with -T",
			       run->options->config);
	for (struct bdev **bdev = bdevs; *bdev && rc == 0; bdev++) {
		struct bdev_info info;

		bdev_get_info(*bdev, &info);
		rc = add_target(run, info.name, TARGET_BDEV);
	}
	bdev_list_free(bdevs);
	return rc;
}

static int open_targets(struct perf_run *run)
{
	const struct perf_options *options = run->options;
	int rc = create_bdevs(options);

	if (rc == 0 && !options->bdevs.count)
		rc = add_all_bdevs(run);
	for (unsigned i = 0; i < options->bdevs.count && rc == 0; i++)
		rc = add_target(run, options->bdevs.items[i], TARGET_BDEV);
	for (unsigned i = 0; i < options->namespaces.count && rc == 0; i++)
		rc = add_target(run, options->namespaces.items[i], TARGET_NVME);
	for (unsigned i = 0; i < options->sockets.count && rc == 0; i++)
		rc = add_target(run, options->sockets.items[i], TARGET_SOCKET);
	return rc;
}

static int create_jobs(struct perf_run *run)
{
	unsigned queues = run->options->shape.queues, total = run->target_count * queues;
	int rc = 0;

	if (total == 0)
		return core_fail(-ENODEV, "%s creates no bdev; add one, or give --disk",
				 run->options->config);
	run->finished_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
	run->jobs = calloc(total, sizeof(struct perf_job *));
	if (run->finished_fd < 0 || !run->jobs)
		return core_fail(-errno, "cannot start: %m");
	run->job_count = total;
	for (unsigned i = 0; i < total && rc == 0; i++)
		rc = perf_job_create(run->options, run->targets[i / queues], i, total,
				     run->finished_fd, &run->jobs[i]);
	return rc;
}

static void tear_down(struct perf_run *run)
{
	for (unsigned i = 0; i < run->job_count; i++)
		perf_job_destroy(run->jobs[i]);
	for (unsigned i = 0; i < run->target_count; i++)
		run->targets[i]->ops->destroy(run->targets[i]);
	free(run->jobs);
	free(run->targets);
	core_close(&run->finished_fd);
	control_stop();
	core_stop();
}

static int complain(int status)
{
	core_log(CORE_LOG_ERROR, "%s", core_error());
	core_log_flush();
	return status;
}

/* Each queue of a socket takes two descriptors. */
static void raise_file_limit(void)
{
	struct rlimit limit;

	getrlimit(RLIMIT_NOFILE, &limit);
	limit.rlim_cur = limit.rlim_max;
	setrlimit(RLIMIT_NOFILE, &limit);
}

int main(int argc, char **argv)
{
	CORE_CLEANUP(perf_options_free) struct perf_options options = { 0 };
	struct perf_run run = { .options = &options, .finished_fd = -1 };
	int status = EXIT_SUCCESS;

	if (perf_options_parse(argc, argv, &options) < 0)
		return complain(EXIT_USAGE);
	raise_file_limit();
	if (core_start(&options.cores) < 0)
		return complain(EXIT_FAILURE);
	if (open_targets(&run) < 0 || create_jobs(&run) < 0 || perf_run_execute(&run) < 0 ||
	    perf_report_print(&run) < 0)
		status = complain(EXIT_FAILURE);
	else if (run.interrupted)
		status = EXIT_INTERRUPTED;
	/* An orderly end would wait for requests that may never complete. */
	if (run.in_flight)
		_exit(status);
	tear_down(&run);
	return status;
}
