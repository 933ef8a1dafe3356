/* The objects: finding, adding and removing them, and their settings. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <uuid/uuid.h>

#include "control/internal.h"

/* It is never held across anything that waits. json-c's values leave it only as copies. */
pthread_mutex_t control_lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t control_changed = PTHREAD_COND_INITIALIZER;
/* In the order in which they start and are printed. */
struct control_object_list control_objects = TAILQ_HEAD_INITIALIZER(control_objects);

void control_wait(uint64_t limit_ns)
{
	struct timespec until = core_time_in(limit_ns);

	pthread_cond_clockwait(&control_changed, &control_lock, CLOCK_MONOTONIC, &until);
}

struct control_object *control_object_next(const struct control_object *object)
{
	struct control_object *next =
		object ? TAILQ_NEXT(object, link) : TAILQ_FIRST(&control_objects);

	while (next && next->spec.removed)
		next = TAILQ_NEXT(next, link);
	return next;
}

static bool is_called(const struct control_object *object, const char *noun, const char *name)
{
	if (strcmp(object->name, name) != 0 &&
	    !(control_name_is_uuid(name) &&
	      strcasecmp(control_get_string(object->spec.params, "uuid") ?: "", name) == 0))
		return false;
	return strcmp(object->kind->noun, noun) == 0;
}

struct control_object *control_object_find(struct control_call *call, const char *noun,
					   const char *name)
{
	struct control_object *object;

	TAILQ_FOREACH(object, &control_objects, link) {
		if (!is_called(object, noun, name))
			continue;
		control_call_meet(call, object);
		if (!object->spec.removed)
			break;
	}
	return object;
}

/* ---- Adding and removing ---- */

void control_spec_release(struct control_spec *spec)
{
	json_object_put(spec->params);
	json_object_put(spec->settings);
	json_object_put(spec->facts);
	*spec = (struct control_spec){ 0 };
}

void control_object_free(struct control_object *object)
{
	TAILQ_REMOVE(&control_objects, object, link);
	control_spec_release(&object->spec);
	json_object_put(object->identities);
	free(object->name);
	free(object->place);
	free(object);
}

void control_object_put(struct control_object *object)
{
	if (--object->references == 0 && object->spec.removed && object->state != CONTROL_UP)
		control_object_free(object);
}

/* An object keeps its name until it has stopped, so that no successor overlaps with it. */
int control_name_check(struct control_call *call, const char *noun, const char *name)
{
	struct control_object *other = control_object_find(call, noun, name);
	char bdev[CONTROL_NAME_MAX + 1];

	if (!other && strcmp(noun, "bdev") == 0)
		other = control_provider_find(call, name, bdev);
	/* A namespace that does not exist holds no name. */
	if (other && other->kind->expects && strcmp(other->name, name) != 0 &&
	    !control_find_bdev(name, bdev))
		other = NULL;
	if (other)
		return core_fail(-EEXIST, "%s %s: the name is taken%s; choose another", noun, name,
				 other->origin == CONTROL_FROM_STATE ? " in the state file" : "");
	TAILQ_FOREACH(other, &control_objects, link)
		if (is_called(other, noun, name) && other->holder != call && !call->place &&
		    (other->busy || other->state == CONTROL_UP))
			return core_fail(-EBUSY, "%s %s: another call is deleting it; try later",
					 noun, name);
	return 0;
}

/*
 * A kind with the parameter "uuid" shows its identity there. A flag's objects have the same at each
 * start, so that what stands on them outlasts a start without the flag.
 */
static void choose_uuid(struct control_object *object, const char *flag)
{
	const char *given = control_get_string(object->spec.params, "uuid");
	char text[UUID_STR_LEN];
	uuid_t uuid;

	object->uuid_is_random =
		!flag && (!given || uuid_parse(given, uuid) < 0 || uuid_is_null(uuid));
	if (flag)
		uuid_generate_sha1(uuid, *uuid_get_template("url"), flag, strlen(flag));
	else if (object->uuid_is_random)
		uuid_generate_random(uuid);
	uuid_unparse_lower(uuid, text);
	control_set_string(object->spec.facts, "uuid", text);
	if (control_param_get(object->creator->params, "uuid"))
		control_set_string(object->spec.params, "uuid", text);
}

/* Flags come first in each phase, whenever they are loaded. */
static int rank(const struct control_object *object)
{
	return 2 * object->creator->phase + (object->origin != CONTROL_FROM_FLAG);
}

static void insert(struct control_object *object)
{
	struct control_object *later;

	TAILQ_FOREACH(later, &control_objects, link)
		if (rank(later) > rank(object))
			break;
	if (later)
		TAILQ_INSERT_BEFORE(later, object, link);
	else
		TAILQ_INSERT_TAIL(&control_objects, object, link);
}

/*
 * A socket that a call made in place of a flag's has a guest of its own. The Ferrule that wrote
 * version 1 served the flag's after a restart, so there that one has the guest.
 */
static int override_flag(struct control_call *call, const struct control_kind *kind,
			 const char *name)
{
	struct control_object *other = control_object_find(call, kind->noun, name);

	if (!other || other->origin != CONTROL_FROM_FLAG || call->origin != CONTROL_FROM_STATE ||
	    kind->role != CONTROL_EXPORTS || control_state_loaded_version == 1)
		return 0;
	core_log(CORE_LOG_WARNING, "%s %s is served as the state file has it, not as --disk does",
		 kind->noun, name);
	return control_object_remove(call, other);
}

int control_object_add(struct control_call *call, const struct control_kind *kind, const char *name,
		       struct control_object **added)
{
	int rc = override_flag(call, kind, name) ?: control_name_check(call, kind->noun, name);

	if (rc < 0)
		return rc;

	struct control_object *object = malloc(sizeof(*object));

	if (!object)
		return control_fail_memory();
	*object = (struct control_object){
		.kind = kind,
		.name = strdup(name),
		.origin = call->origin,
		.creator = call->method,
		.from_startup = control_is_starting(),
	};
	insert(object);

	bool blamed = call->place && call->origin != CONTROL_FROM_STATE;

	if (!object->name || (blamed && !(object->place = strdup(call->place))) ||
	    control_object_hold(call, object) < 0) {
		control_object_free(object);
		return control_fail_memory();
	}
	object->spec = (struct control_spec){ control_copy(call->params), control_new_array(),
					      control_new_object(), false };
	object->identities = control_new_object();
	choose_uuid(object, call->flag);
	if (call->flag)
		control_set_string(object->spec.facts, "flag", call->flag);
	if (added)
		*added = object;
	rc = control_json_check_memory() ?: control_claim_check(call, object);
	return rc ?: control_users_hold(call, object, false);
}

int control_object_edit(struct control_call *call, struct control_object *object,
			json_object *params)
{
	int rc = control_object_hold(call, object);

	if (rc == 0) {
		control_merge(object->spec.params, params);
		object->outdated = object->state == CONTROL_UP || object->busy;
	}
	return rc;
}

int control_object_remove(struct control_call *call, struct control_object *object)
{
	int rc = control_object_hold(call, object) ?: control_users_hold(call, object, true);

	if (rc == 0)
		object->spec.removed = true;
	return rc;
}

static void put_fact(json_object *facts, const char *key, json_object *value)
{
	if (value)
		control_set(facts, key, json_object_get(value));
	else
		control_unset(facts, key);
}

void control_fact_save(const char *noun, const char *name, const char *key, json_object *value)
{
	CONTROL_LOCK_SCOPE();
	struct control_object *object = control_object_find(NULL, noun, name);

	/* It is true whatever becomes of a transaction that holds the object. */
	if (object && object->before.facts)
		put_fact(object->before.facts, key, value);
	if (object)
		put_fact(object->spec.facts, key, value);
	json_object_put(value);
	control_state_touch();
}

/* ---- Settings ---- */

static bool has(json_object *setting, const char *key, const char *text)
{
	return strcmp(control_get_string(setting, key) ?: "", text ?: "") == 0;
}

static json_object *find_setting(const struct control_object *object, const char *method,
				 const char *bdev)
{
	CONTROL_FOREACH_ITEM(setting, object->spec.settings)
		if (has(setting, "method", method) && has(setting, "target", bdev))
			return setting;
	return NULL;
}

json_object *control_setting_get(const struct control_object *object, const char *method,
				 const char *bdev)
{
	return json_object_object_get(find_setting(object, method, bdev), "params");
}

/* A method with no `apply`, such as a config's fault, is no setting: it waits here to run once. */
int control_setting_put(struct control_call *call, struct control_object *object, const char *bdev)
{
	int rc = control_object_hold(call, object);

	if (rc < 0)
		return rc;

	json_object *setting =
		(call->method->apply ? find_setting(object, call->method->name, bdev) : NULL)
			?: control_append_object(object->spec.settings);

	control_set_string(setting, "method", call->method->name);
	control_set_string(setting, "target", bdev);
	control_set(setting, "params", control_copy(call->params));
	control_set_int(setting, "applied", 0);
	if (bdev)
		control_set_string(json_object_object_get(setting, "params"), call->method->target,
				   bdev);
	return 0;
}

void control_settings_drop(struct control_object *object, const char *bdev)
{
	json_object *settings = object->spec.settings;

	for (size_t i = control_count(settings); i-- > 0;)
		if (!bdev || has(control_item(settings, i), "target", bdev))
			json_object_array_del_idx(settings, i, 1);
}

uint64_t control_setting_due(const struct control_object *object, json_object *setting)
{
	const char *target = control_get_string(setting, "target");
	uint64_t serial = target ? control_provided_serial(object, target) : object->starts;

	return serial != (uint64_t)control_get_int(setting, "applied", 0) ? serial : 0;
}

json_object *control_setting_next_due(const struct control_object *object)
{
	CONTROL_FOREACH_ITEM(setting, object->spec.settings)
		if (control_setting_due(object, setting))
			return setting;
	return NULL;
}
