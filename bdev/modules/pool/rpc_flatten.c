/* A flatten is an object, named as its volume's bdev, which removes itself when it is done. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/pool/rpc.h"

#define NOUN "flatten"
#define RETRY_NS CORE_SEC

/* Its thread owns it. */
struct job {
	char name[BDEV_NAME_MAX + 1];
	char volume[UUID_STR_LEN];
	struct open_pool *open;

	/* Under `lock`. */
	bool is_cancelled;
	bool is_copying; /* until it has let go of its pool */
	uint64_t done, total;
	int error; /* of the last try, which `cause` explains */
	char cause[CONTROL_CAUSE_MAX];
	LIST_ENTRY(job) link;
};

/* It may be taken under the objects' lock. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static LIST_HEAD(, job) jobs; /* newest first */

static struct job *find_locked(const char *name)
{
	struct job *job;

	LIST_FOREACH(job, &jobs, link)
		if (strcmp(job->name, name) == 0)
			break;
	return job;
}

/* ---- The thread ---- */

static bool must_end(struct job *job)
{
	CORE_LOCK_SCOPE(&lock);

	return job->is_cancelled || control_waits_ended() || pool_rpc_is_closing(job->open);
}

static bool note_progress(void *arg, uint64_t done, uint64_t total)
{
	struct job *job = arg;

	pthread_mutex_lock(&lock);
	job->error = done > job->done ? 0 : job->error;
	job->done = done;
	job->total = total;
	pthread_mutex_unlock(&lock);
	return !must_end(job);
}

/* A full pool or a silent base may pass, so it waits and tries again. */
static void pause_after(struct job *job, int rc)
{
	CORE_LOCK_SCOPE(&lock);
	struct timespec until = core_time_in(RETRY_NS);

	if (strcmp(job->cause, core_error()) != 0)
		core_log(CORE_LOG_WARNING, "the flatten of %s is tried again each second: %s",
			 job->name, core_error());
	job->error = rc;
	snprintf(job->cause, sizeof(job->cause), "%s", core_error());
	if (!job->is_cancelled)
		pthread_cond_clockwait(&changed, &lock, CLOCK_MONOTONIC, &until);
}

static bool copy(struct job *job)
{
	struct pool_volume_info info;
	int rc;

	while ((rc = pool_flatten(job->open->pool, job->volume, POOL_FLATTEN_ORIGIN, note_progress,
				  job)) < 0 &&
	       !must_end(job))
		pause_after(job, rc);
	if (rc == 0 && pool_find(job->open->pool, job->volume, &info) == 0 && !info.has_base)
		pool_base_release(job->name);
	pool_rpc_put_at(&job->open);

	CORE_LOCK_SCOPE(&lock);
	job->is_copying = false;
	pthread_cond_broadcast(&changed);
	return rc == 0 && !job->is_cancelled;
}

static void *run(void *arg)
{
	CORE_AUTO_FREE struct job *job = arg;

	if (copy(job)) {
		CONTROL_AUTO_PUT json_object *params = control_new_object();

		core_log(CORE_LOG_NOTICE, "%s is flattened", job->name);
		control_set_string(params, "name", job->name);
		/* If that cannot be saved, the object starts again and soon tries once more. */
		if (control_call("ferrule_flatten_stop", params) < 0)
			pause_after(job, -EIO);
	}

	CORE_LOCK_SCOPE(&lock);
	LIST_REMOVE(job, link);
	control_objects_wake();
	pthread_cond_broadcast(&changed);
	return NULL;
}

/* ---- The object ---- */

static int find_volume(struct job *job)
{
	CONTROL_LOCK_SCOPE();
	const struct control_object *volume = control_object_find(NULL, "bdev", job->name);

	if (!pool_rpc_is_volume(volume))
		return core_fail(-ENODEV, "%s is no longer a volume", job->name);
	snprintf(job->volume, sizeof(job->volume), "%s",
		 control_get_string(volume->spec.facts, "volume") ?: "");
	return pool_rpc_get(control_get_string(volume->spec.params, "pool"), &job->open);
}

static int launch(struct job *job)
{
	CORE_LOCK_SCOPE(&lock);
	pthread_t thread;
	int rc = core_thread_start(&thread, NOUN, run, job);

	if (rc == 0) {
		pthread_detach(thread);
		LIST_INSERT_HEAD(&jobs, job, link);
	}
	return rc;
}

static int start_flatten(const struct control_step *step)
{
	struct job *job = calloc(1, sizeof(*job));

	if (!job)
		return control_fail_memory();
	snprintf(job->name, sizeof(job->name), "%s", step->name);
	job->is_copying = true;

	int rc = find_volume(job) ?: launch(job);

	if (rc < 0) {
		pool_rpc_put_at(&job->open);
		free(job);
	}
	return rc;
}

static int stop_flatten(const struct control_step *step)
{
	CORE_LOCK_SCOPE(&lock);
	struct job *job = find_locked(step->name);

	if (job)
		job->is_cancelled = true;
	pthread_cond_broadcast(&changed);
	while ((job = find_locked(step->name)) && job->is_copying)
		pthread_cond_wait(&changed, &lock);
	return 0;
}

void pool_flatten_stop_all(void)
{
	CORE_LOCK_SCOPE(&lock);

	pthread_cond_broadcast(&changed);
	while (!LIST_EMPTY(&jobs))
		pthread_cond_wait(&changed, &lock);
}

/* A job whose pool closed has ended, and begins again with its volume. */
static bool can_run(const struct control_object *flatten)
{
	const struct control_object *volume = control_object_find(NULL, "bdev", flatten->name);
	CORE_LOCK_SCOPE(&lock);

	return pool_rpc_is_volume(volume) && volume->state == CONTROL_UP &&
	       (flatten->state != CONTROL_UP || find_locked(flatten->name));
}

/* ---- Methods ---- */

/* Names the volume under any encryption. */
static int name_volume(struct control_call *call, struct control_object **found)
{
	const char *name = control_get_string(call->params, "name");
	char bdev[BDEV_NAME_MAX + 1];
	struct control_object *volume = control_provider_find(call, name, bdev);

	volume = volume ? control_envelope_open(volume, bdev) : NULL;
	if (!pool_rpc_is_volume(*found = volume))
		return core_fail(-ENODEV,
				 "%s is no volume of a pool; `ferrulectl volumes` lists those",
				 name);
	control_set_string(call->params, "name", volume->name);
	call->result = control_new_text("%s", volume->name);
	return 0;
}

static int plan_start(struct control_call *call)
{
	struct control_object *volume;
	int rc = name_volume(call, &volume);

	return rc < 0 || control_object_find(call, NOUN, volume->name)
		       ? rc
		       : control_object_add(call, call->method->kind, volume->name, NULL);
}

int pool_flatten_remove(struct control_call *call, const char *bdev)
{
	struct control_object *flatten = control_object_find(call, NOUN, bdev);

	return flatten ? control_object_remove(call, flatten) : 0;
}

static int plan_stop(struct control_call *call)
{
	struct control_object *volume;

	return name_volume(call, &volume) ?: pool_flatten_remove(call, volume->name);
}

static void report(json_object *item, const struct control_object *flatten)
{
	CORE_LOCK_SCOPE(&lock);
	const struct job *job = find_locked(flatten->name);
	const char *state = !job || job->error == -ENOSPC ? "waiting"
			    : job->error		  ? "failed"
							  : "copying";

	control_set_string(item, "name", flatten->name);
	control_set_string(item, "state", state);
	control_set_string(item, "cause",
			   !job		? "its volume is not up"
			   : job->error ? job->cause
					: NULL);
	control_set_int(item, "done", job ? (int64_t)job->done : 0);
	control_set_int(item, "total", job ? (int64_t)job->total : 0);
}

static int list(struct control_call *call)
{
	CONTROL_LOCK_SCOPE();

	call->result = control_new_array();
	CONTROL_FOREACH_OBJECT(flatten)
		if (strcmp(flatten->kind->noun, NOUN) == 0)
			report(control_append_object(call->result), flatten);
	return 0;
}

/* clang-format off */
static const struct control_kind flatten_kind = {
	.noun = NOUN, .type = NOUN, .subsystem = "bdev",
	.stop_may_fail = true, /* it never does, but then ends before its volume's base goes */
	.start = start_flatten, .stop = stop_flatten, .can_run = can_run,
};

const struct control_method pool_flatten_methods[] = {
	{
		.name = "ferrule_flatten_start",
		.help = "Begins to copy in what a volume reads from its base. Returns the name of the volume's bdev.",
		.plan = plan_start,
		.kind = &flatten_kind,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(BDEV_NAME_PARAM),
	}, {
		.name = "ferrule_flatten_stop",
		.help = "Ends a flatten, and returns the same. What it has copied stays.",
		.plan = plan_stop,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(BDEV_NAME_PARAM),
	}, {
		.name = "ferrule_get_flattens",
		.help = "Lists the flattens that are not done: `name`, `state`, `cause`, and the bytes `done` of `total`.",
		.run = list,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	},
	{ 0 },
};
/* clang-format on */
