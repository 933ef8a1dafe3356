/*
 * A call that changes objects: plan, start, save, and then stop. Whatever can fail comes before the
 * save and can be taken back; whatever cannot be taken back comes after it.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "control/internal.h"

#define LATE_START_GRACE_NS (30 * CORE_SEC)

/* ---- Holding objects ---- */

/* A step that is slow is not waited for: it may hang for good, and its object must stay usable. */
void control_call_meet(struct control_call *call, const struct control_object *object)
{
	if (call && object->holder != call &&
	    (object->holder || (object->busy && object->state != CONTROL_STOPPING &&
				core_clock() - object->since_ns < CONTROL_GRACE_NS)))
		call->must_wait = true;
}

int control_object_hold(struct control_call *call, struct control_object *object)
{
	if (object->holder == call)
		return 0;
	control_call_meet(call, object);
	if (object->holder)
		return -EBUSY;

	struct control_object **objects = reallocarray(call->objects, call->object_count + 1,
						       sizeof(struct control_object *));

	if (!objects)
		return control_fail_memory();
	call->objects = objects;
	if (object->spec.params) {
		const struct control_spec *spec = &object->spec;

		object->before = (struct control_spec){ control_copy(spec->params),
							control_copy(spec->settings),
							control_copy(spec->facts), spec->removed };
		if (!object->before.params || !object->before.settings || !object->before.facts) {
			control_spec_release(&object->before);
			return control_fail_memory();
		}
	}
	objects[call->object_count++] = object;
	object->holder = call;
	object->references++;
	return 0;
}

#define FOREACH_HELD(object, call)                                    \
	for (struct control_object * object, **at_ = (call)->objects; \
	     at_ && at_ < (call)->objects + (call)->object_count && ((object) = *at_); at_++)

static bool is_new(const struct control_object *object)
{
	return object->holder && !object->before.params;
}

static void release(struct control_call *call)
{
	FOREACH_HELD(object, call) {
		if (object->holder == call)
			object->holder = NULL;
		control_object_put(object);
	}
	free(call->objects);
	call->objects = NULL;
	call->object_count = 0;
	pthread_cond_broadcast(&control_changed);
}

void control_call_commit(struct control_call *call)
{
	FOREACH_HELD(object, call) {
		bool waits_its_turn = call->starts_late && is_new(object);

		object->is_taken_back |= call->undoes && object->spec.removed;
		control_need_end_move(object);
		control_spec_release(&object->before);
		object->holder = waits_its_turn ? call : NULL;
		/* Other saves must now print it. */
		if (waits_its_turn)
			object->before =
				(struct control_spec){ json_object_get(object->spec.params),
						       json_object_get(object->spec.settings),
						       json_object_get(object->spec.facts), false };
	}
	pthread_cond_broadcast(&control_changed);
}

static void take_back(struct control_call *call)
{
	FOREACH_HELD(object, call) {
		if (is_new(object)) {
			object->spec.removed = true;
			object->is_taken_back = !call->keeps_storage;
		} else {
			object->outdated =
				!object->is_moving &&
				!json_object_equal(object->spec.params, object->before.params);
			control_spec_release(&object->spec);
			object->spec = object->before;
			object->before = (struct control_spec){ 0 };
		}
		object->is_moving = false;
		object->holder = NULL;
	}
}

/* ---- Steps ---- */

/* Starting a new object may take any time, but only a removal's stop may outlast the server's. */
static int wait_for_step(struct control_object *object)
{
	while (!control_object_wait(object, CONTROL_POLL_NS))
		if (control_waits_ended() && object->state == CONTROL_STARTING &&
		    core_clock() - object->since_ns > 2 * CONTROL_GRACE_NS)
			return core_fail(-ECANCELED, "%s %s: given up, as the server is stopping",
					 object->kind->noun, object->name);
	return object->error < 0 ? core_fail(object->error, "%s", object->cause) : 0;
}

static bool comes_before_save(const struct control_call *call, const struct control_object *object,
			      enum control_action action)
{
	if (action == CONTROL_STOP)
		return object->spec.removed && object->kind->stop_may_fail;
	if (call->starts_late || object->state == CONTROL_FAILED)
		return false;
	if (action == CONTROL_START)
		return is_new(object) || object->kind->need;
	return action == CONTROL_UPDATE;
}

/* Takes the steps that can be taken back. If a waiting layer fails, the call does not. */
static int try_out(struct control_call *call)
{
	for (bool moved = true; moved;) {
		moved = false;
		FOREACH_HELD(object, call) {
			/* It must have its chance to refuse. */
			if (object->spec.removed && object->kind->stop_may_fail)
				control_object_wait(object, UINT64_MAX);

			enum control_action action = control_object_action(object);
			bool is_own = is_new(object) || object->outdated || object->spec.removed;

			if (!comes_before_save(call, object, action))
				continue;
			object->error = 0;
			control_object_act(object, action, is_own);
			moved = true;

			int rc = wait_for_step(object);

			if (rc < 0 && is_own)
				return rc;
		}
	}
	return 0;
}

/* For a call that has failed: a new layer that must stop first does, while its base is held. */
static void stop_new_layers(struct control_call *call)
{
	FOREACH_HELD(object, call) {
		if (!is_new(object) || !object->kind->stop_may_fail ||
		    object->kind->role != CONTROL_TAKES_OVER || object->state != CONTROL_UP ||
		    object->busy)
			continue;
		object->is_taken_back = !call->keeps_storage;
		control_object_act(object, CONTROL_STOP, false);
		control_object_wait(object, UINT64_MAX);
	}
}

/* Once a call has let go of an object, another may plan its removal, and then take that back. */
static bool is_removed_for_good(const struct control_object *object)
{
	return object->spec.removed && !object->holder;
}

/* Begins the stops together, so that no path of a drive takes over the requests of another. */
static void stop_removed(struct control_call *call)
{
	FOREACH_HELD(object, call)
		if (is_removed_for_good(object) && control_object_action(object) == CONTROL_STOP)
			control_object_act(object, CONTROL_STOP, false);
	FOREACH_HELD(object, call) {
		if (!is_removed_for_good(object))
			continue;
		/* A start that hangs is left to the supervisor, which stops what comes of it. */
		if (object->state != CONTROL_STOPPING &&
		    control_object_wait(object, CONTROL_GRACE_NS) &&
		    control_object_action(object) == CONTROL_STOP)
			control_object_act(object, CONTROL_STOP, false);
		while (object->state == CONTROL_STOPPING)
			control_wait(CORE_SEC);
	}
}

/* So that the caller finds everything in effect once it has its reply. */
static void carry_out(struct control_call *call)
{
	uint64_t limit_ns = call->starts_late ? LATE_START_GRACE_NS : CONTROL_GRACE_NS;

	stop_removed(call);
	FOREACH_HELD(object, call) {
		if (object->holder == call) {
			control_spec_release(&object->before);
			object->holder = NULL;
		}
	}
	for (bool moved = true; moved;) {
		moved = false;
		FOREACH_HELD(object, call) {
			enum control_action action = control_object_action(object);

			if (action != CONTROL_REST && !object->holder &&
			    object->state != CONTROL_FAILED)
				control_object_act(object, action, false);
			else if (!object->busy)
				continue;
			/* One that was already slow has had its time. */
			moved |= core_clock() - object->since_ns < limit_ns &&
				 control_object_wait(object, limit_ns);
		}
	}
}

/* ---- The transaction ---- */

static int make_plan(struct control_call *call, int (*plan)(struct control_call *call))
{
	CONTROL_AUTO_PUT json_object *given = control_copy(call->params);

	for (;; control_wait(CONTROL_POLL_NS)) {
		call->must_wait = false;

		int rc = plan(call);

		rc = control_json_check_memory() ?: rc;
		FOREACH_HELD(object, call)
			if (rc == 0 && is_new(object) && object->kind->need) {
				rc = call->place ? 0 : control_need_check(call, object);
				/* A file's other entries, and its facts, are still to be read. */
				if (!call->place)
					control_need_bind(object);
			}
		if (!call->must_wait)
			return rc;
		take_back(call);
		release(call);
		json_object_put(call->result);
		call->result = NULL;
		/* The defaults that it chose may no longer hold. */
		while (call->params && json_object_object_length(call->params))
			control_unset(call->params,
				      lh_entry_k(json_object_get_object(call->params)->head));
		control_merge(call->params, given);
	}
}

static int change(struct control_call *call, int (*finish)(struct control_call *call))
{
	int rc = try_out(call);

	if (rc == 0 && finish) {
		pthread_mutex_unlock(&control_lock);
		rc = finish(call);
		pthread_mutex_lock(&control_lock);
		rc = rc ?: try_out(call); /* it may have waited for bdevs */
	}
	if (rc < 0 || (rc = control_json_check_memory()) < 0)
		return rc;
	pthread_mutex_unlock(&control_lock);
	rc = control_state_commit(call);
	pthread_mutex_lock(&control_lock);
	return rc;
}

int control_transact(struct control_call *call, int (*plan)(struct control_call *call),
		     int (*finish)(struct control_call *call))
{
	CONTROL_LOCK_SCOPE();
	char cause[CONTROL_CAUSE_MAX];

	control_transaction_begin();

	int rc = make_plan(call, plan);

	if (rc == 0 && call->place)
		control_call_commit(call);
	else if (rc == 0)
		rc = change(call, finish);
	if (rc < 0) {
		snprintf(cause, sizeof(cause), "%s", core_error());
		stop_new_layers(call);
		take_back(call);
	}
	if (!call->place)
		carry_out(call);
	release(call);
	control_transaction_end();
	control_objects_wake();
	return rc < 0 ? core_fail(rc, "%s", cause) : 0;
}

int control_call_run(struct control_call *call)
{
	const struct control_method *method = call->method;
	const char *named =
		method->kind && method->kind->need ? method->kind->need : method->target;
	int rc = named && !call->place ? control_seek(control_get_string(call->params, named), NULL)
				       : 0;

	if (rc < 0)
		return rc;
	if (method->run)
		return method->run(call);
	return method->plan ? control_transact(call, method->plan, method->finish) : 0;
}

int control_call(const char *name, json_object *params)
{
	struct control_call call = { .params = params };
	int rc = control_method_find(name, &call.method)
			 ?: control_method_check(call.method, params) ?: control_call_run(&call);

	json_object_put(call.result);
	return rc;
}

int control_plan(struct control_call *call, const char *name, json_object *params)
{
	const struct control_method *method = call->method;
	json_object *own_params = call->params, *result = call->result;

	call->params = params;
	call->result = NULL;

	int rc = control_method_find(name, &call->method)
			 ?: control_method_check(call->method, params) ?: call->method->plan(call);

	json_object_put(call->result);
	call->method = method;
	call->params = own_params;
	call->result = result;
	return rc;
}
