/* What the jobs of one fio process share: the reactors, the bdevs, and the news of Ctrl-C. */
#include "app/fio/engine.h"
#include "app/modules.h"
#include "control/control.h"

#include <stdatomic.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char *config;	   /* once a job has named one */
static int config_rc;	   /* what came of loading it... */
static char *config_error; /* ...and why */
static char *last_shown;
static unsigned claims;
static bool claimed[REAL_MAX_JOBS]; /* by the index of the reactor */

static atomic_bool interrupted;
static void (*fio_handler)(int signal);

/* An NVMe controller gets a queue for each reactor, so jobs that never overlap share one. */
static unsigned most_jobs_at_once(void)
{
	unsigned total = 0, group = 0, most = 0;
	bool reordered = false; /* fio starts later jobs past one that waits, stonewall or not */

	for (unsigned i = 0; i < thread_number; i++) {
		const struct thread_data *td = tnumber_to_td(i);

		reordered |= td->o.start_delay || td->o.wait_for;
		if (td->o.stonewall)
			group = 0;
		group += td->io_ops == &ioengine;
		total += td->io_ops == &ioengine;
		most = CORE_MAX(most, group);
	}
	return reordered ? total : most;
}

static void on_signal(int signal)
{
	interrupted = true;
	fio_handler(signal);
}

/* fio tells a job only that it is to end, which its runtime also does. */
static void overhear(int signal)
{
	struct sigaction action;

	sigaction(signal, NULL, &action);
	fio_handler = action.sa_handler; /* one for both signals, set before any job's setup */
	action.sa_handler = on_signal;
	sigaction(signal, &action, NULL);
}

static void stop(void)
{
	CORE_LOCK_SCOPE(&lock);

	/* An orderly end would wait for requests that may never complete. */
	if (claims)
		return;
	control_stop();
	core_stop();
}

static int start(void)
{
	int rc = core_start_unpinned(most_jobs_at_once());

	if (rc < 0)
		return rc;
	overhear(SIGINT);
	overhear(SIGTERM);
	app_modules_add();
	rc = control_start() ?: control_config_load(config, NULL) ?: control_load_start();
	atexit(stop); /* last, so that it runs before the libraries' own handlers */
	return rc;
}

int engine_run_prepare(struct thread_data *td)
{
	CORE_LOCK_SCOPE(&lock);
	const char *wanted = ((const struct engine_options *)td->eo)->config;

	if (!config && !wanted)
		return core_fail(-EINVAL, "no config makes the bdevs; add ferrule_conf=FILE after "
					  "the ioengine option");
	if (!config) {
		if (!(config = strdup(wanted)))
			return core_fail(-ENOMEM, "out of memory");
		if ((config_rc = start()) < 0)
			config_error = strdup(core_error());
	}
	if (wanted && strcmp(wanted, config) != 0)
		return core_fail(-EINVAL,
				 "jobs name both %s and %s; put all their bdevs in one config",
				 config, wanted);
	return config_rc < 0 ? core_fail(config_rc, "%s", config_error ?: "out of memory") : 0;
}

int engine_run_claim(struct core_reactor **reactor)
{
	CORE_LOCK_SCOPE(&lock);
	unsigned index = 0;

	if (claims == core_reactor_count())
		return core_fail(-EBUSY,
				 "an earlier job still holds its reactor; run this job alone");
	while (claimed[index])
		index++;
	claimed[index] = true;
	claims++;
	*reactor = core_reactor_at(index);
	return 0;
}

void engine_run_unclaim(struct core_reactor *reactor)
{
	CORE_LOCK_SCOPE(&lock);
	claimed[core_reactor_index(reactor)] = false;
	claims--;
}

bool engine_run_interrupted(void)
{
	return interrupted;
}

int engine_run_fail(struct thread_data *td, int rc)
{
	CORE_LOCK_SCOPE(&lock);

	td_verror(td, -rc, "ferrule");
	if (last_shown && strcmp(last_shown, core_error()) == 0)
		return 1;
	free(last_shown);
	last_shown = strdup(core_error());
	/* A job that fio has forked has lost the log's thread. */
	if (td->o.use_thread)
		core_log(CORE_LOG_ERROR, "%s", core_error());
	else
		log_err("fio: error: %s\n", core_error());
	core_log_flush();
	return 1;
}
