/* The life of one object: which step it takes next, and the taking of it. */
#include <assert.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "control/internal.h"

#define RETRY_NS CORE_SEC

/* A step in progress. Its thread owns it. */
struct work {
	struct control_object *object;
	enum control_action action;
	bool quiet;
	struct control_step step;
	struct control_call setting;
	json_object *applied; /* that setting's mark, under the lock */
	char need[CONTROL_NAME_MAX + 1];
};

static __thread struct work *current;

const char *control_state_name(enum control_state state)
{
	return (const char *[]){ "waiting", "starting", "up", "failed", "stopping" }[state];
}

static void move(struct control_object *object, enum control_state state)
{
	__attribute__((unused)) static const unsigned legal[] = {
		[CONTROL_WAITING] = 1 << CONTROL_STARTING,
		[CONTROL_STARTING] = 1 << CONTROL_UP | 1 << CONTROL_FAILED,
		[CONTROL_UP] = 1 << CONTROL_STOPPING,
		[CONTROL_FAILED] = 1 << CONTROL_STARTING,
		[CONTROL_STOPPING] = 1 << CONTROL_WAITING | 1 << CONTROL_UP,
	};

	assert(legal[object->state] & 1U << state);
	object->state = state;
}

enum control_action control_object_action(const struct control_object *object)
{
	bool is_export = object->kind->role == CONTROL_EXPORTS;
	bool is_layer = object->kind->need && !is_export;
	char bdev[CONTROL_NAME_MAX + 1];

	if (object->busy || object->is_moving)
		return CONTROL_REST;
	if (object->spec.removed)
		return object->state == CONTROL_UP ? CONTROL_STOP : CONTROL_REST;

	uint64_t serial = control_need_ready(object, bdev);
	bool may_retry = !object->error || core_clock() >= object->since_ns + RETRY_NS;

	if (object->kind->can_run && !object->kind->can_run(object))
		return object->state == CONTROL_UP ? CONTROL_STOP : CONTROL_REST;
	if (object->state == CONTROL_FAILED && !may_retry)
		return CONTROL_REST;
	if (object->state != CONTROL_UP)
		return serial || !is_layer ? CONTROL_START : CONTROL_REST;
	if (object->must_restart || (is_layer && serial != object->need_serial))
		return CONTROL_STOP;
	/* An export keeps a bdev that has gone, which fails its requests, until one is back. */
	if (object->outdated || (serial && serial != object->need_serial && may_retry))
		return CONTROL_UPDATE;
	if (object->error == -ENOMEM && !may_retry)
		return CONTROL_REST;
	return control_setting_next_due(object) ? CONTROL_APPLY : CONTROL_REST;
}

/* ---- Before and after a step: under the lock ---- */

static void take_setting(struct work *work)
{
	struct control_object *object = work->object;
	json_object *setting = control_setting_next_due(object);

	if (!setting ||
	    control_method_find(control_get_string(setting, "method"), &work->setting.method) < 0)
		return;
	work->setting.params = control_copy(json_object_object_get(setting, "params"));
	work->applied = json_object_get(json_object_object_get(setting, "applied"));
	json_object_set_int64(work->applied, (int64_t)control_setting_due(object, setting));
	for (size_t i = 0; !work->setting.method->apply && i < control_count(object->spec.settings);
	     i++)
		if (control_item(object->spec.settings, i) == setting)
			json_object_array_del_idx(object->spec.settings, i, 1);
}

static void begin(struct work *work)
{
	struct control_object *object = work->object;
	struct control_step *step = &work->step;

	object->references++;
	object->busy = true;
	object->since_ns = core_clock();
	step->name = object->name;
	step->from_startup = object->from_startup;
	step->is_new_disk = object->is_new_disk;
	step->is_retry = object->state == CONTROL_FAILED;
	step->may_refuse = object->holder != NULL;
	step->is_taken_back = object->is_taken_back;
	step->params = control_copy(object->spec.params);
	step->facts = control_copy(object->spec.facts);
	if (work->action == CONTROL_APPLY) {
		take_setting(work);
	} else if (work->action == CONTROL_STOP) {
		/* A stop must not be given up for lack of memory. */
		step->params = step->params ?: json_object_get(object->spec.params);
		object->must_restart = false;
		move(object, CONTROL_STOPPING);
	} else {
		object->need_serial = step->serial = control_need_ready(object, work->need);
		object->outdated = false;
		step->need = step->serial ? work->need : NULL;
		control_need_bind(object);
		if (step->need && object->kind->role == CONTROL_EXPORTS)
			control_note_exported(object, 0);
		if (work->action == CONTROL_START)
			move(object, CONTROL_STARTING);
	}
}

static void record_failure(const struct work *work, int rc)
{
	struct control_object *object = work->object;
	bool is_news = !object->error || strcmp(object->cause, core_error()) != 0;

	object->error = rc;
	snprintf(object->cause, sizeof(object->cause), "%s", core_error());
	/* While it has a place, the start of the server tells of it. */
	if (work->quiet || object->place || !is_news || rc == -ECANCELED ||
	    control_load_fails_late(object))
		return;
	if (work->action == CONTROL_START)
		core_log(CORE_LOG_ERROR, "%s %s is not %s, and is tried again each second: %s",
			 object->kind->noun, object->name,
			 object->from_startup && !object->starts ? "restored" : "up",
			 object->cause);
	else
		core_log(CORE_LOG_ERROR, "%s %s: %s", object->kind->noun, object->name,
			 object->cause);
}

static void end(struct work *work, int rc)
{
	struct control_object *object = work->object;

	if (rc < 0)
		record_failure(work, rc);
	if (work->action == CONTROL_START && rc < 0) {
		move(object, CONTROL_FAILED);
		object->since_ns = core_clock();
	} else if (work->action == CONTROL_START) {
		if (object->error && !work->quiet)
			core_log(CORE_LOG_NOTICE, "%s %s is up", object->kind->noun, object->name);
		move(object, CONTROL_UP);
		object->starts++;
		object->is_overdue = false;
		object->error = 0;
	} else if (work->action == CONTROL_UPDATE) {
		object->error = rc;
		object->need_serial =
			rc < 0 && object->kind->role == CONTROL_EXPORTS ? 0 : object->need_serial;
	} else if (work->action == CONTROL_STOP) {
		move(object, rc < 0 && work->step.may_refuse ? CONTROL_UP : CONTROL_WAITING);
	} else if (rc == -ENOMEM) {
		json_object_set_int64(work->applied, 0); /* so that it is tried again */
	} else if (object->error == -ENOMEM) {
		object->error = 0;
	}
	if (object->state != CONTROL_UP)
		object->need_serial = 0;
	if (work->step.need && !work->quiet)
		control_state_touch(); /* for the identity that it is now bound to */
	json_object_put(work->step.params);
	json_object_put(work->step.facts);
	json_object_put(work->applied);
	json_object_put(work->setting.params);
	json_object_put(work->setting.result);
	object->busy = false;
	control_object_put(object);
	pthread_cond_broadcast(&control_changed);
	control_objects_wake();
}

/* ---- The step itself: unlocked ---- */

static int perform(struct work *work)
{
	const struct control_kind *kind = work->object->kind;
	const struct control_method *method = work->setting.method;

	if (work->action == CONTROL_START)
		return kind->start ? kind->start(&work->step) : 0;
	if (work->action == CONTROL_UPDATE)
		return kind->update ? kind->update(&work->step) : 0;
	if (work->action == CONTROL_STOP)
		return kind->stop ? kind->stop(&work->step) : 0;

	int rc =
		method && work->setting.params ? (method->apply ?: method->run)(&work->setting) : 0;

	return rc < 0 ? core_fail(rc, "%s: %s", method->name, core_error()) : 0;
}

static void *run(void *arg)
{
	CORE_AUTO_FREE struct work *work = current = arg;
	int rc = perform(work);

	CONTROL_LOCK_SCOPE();
	end(work, rc);
	return NULL;
}

void control_object_act(struct control_object *object, enum control_action action, bool quiet)
{
	struct work here = { .object = object, .action = action, .quiet = quiet };
	struct work *work = malloc(sizeof(*work)) ?: &here;
	pthread_t thread;

	*work = here;
	begin(work);

	int rc = action == CONTROL_STOP ? 0 : control_json_check_memory();

	if (rc == 0 && work != &here && core_thread_start(&thread, "object", run, work) == 0) {
		pthread_detach(thread);
		return;
	}
	/* With no memory or thread to spare, the step still runs. */
	if (rc == 0) {
		pthread_mutex_unlock(&control_lock);
		current = work;
		rc = perform(work);
		current = NULL;
		pthread_mutex_lock(&control_lock);
	}
	end(work, rc);
	if (work != &here)
		free(work);
}

bool control_object_wait(struct control_object *object, uint64_t limit_ns)
{
	uint64_t start_ns = core_clock(), waited_ns;

	while (object->busy && (waited_ns = core_clock() - start_ns) < limit_ns)
		control_wait(CORE_MIN(limit_ns - waited_ns, CORE_SEC));
	return !object->busy;
}

void control_provider_restart(const char *bdev, uint64_t serial)
{
	CONTROL_LOCK_SCOPE();
	struct control_object *object = control_object_find(NULL, "bdev", bdev);

	if (object && object->state == CONTROL_UP &&
	    control_provided_serial(object, bdev) == serial)
		object->must_restart = true;
	control_objects_wake();
}

bool control_step_is_cancelled(void)
{
	CONTROL_LOCK_SCOPE();

	return control_waits_ended() || (current && current->object->spec.removed);
}

void control_step_choose(const char *key, int64_t value, const char *dropped)
{
	CONTROL_LOCK_SCOPE();

	control_unset(current->object->spec.params, dropped);
	control_set_int(current->object->spec.params, key, value);
}
