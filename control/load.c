/* Loading: the objects of flags and files are all added first, and then start together. */
#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "control/internal.h"

#define FILE_MAX (CONTROL_FILE_MAX_MIB * CORE_MIB)
#define UTF8_BOM "\xef\xbb\xbf"

static bool ignore_errors;
static void (*give_up)(void);
static json_object *late_calls; /* [{method, params, place}] that need their bdevs started */

/* Its first line that is no comment names a section. */
static bool is_ini(const char *text)
{
	char end = 0;

	while (*(text += strspn(text, " \t\r\n")) == '#' || *text == ';')
		text += strcspn(text, "\r\n");
	return sscanf(text, "[%*[A-Za-z0-9_ -]%c", &end) == 1 && end == ']' &&
	       isalpha((unsigned char)text[1]);
}

int control_file_read(const char *path, json_object **root)
{
	/* Pages that the file does not reach are never touched. */
	CORE_AUTO_FREE char *text = malloc(FILE_MAX + 2);
	FILE *file = text ? fopen(path, "re") : NULL;

	if (!file)
		return core_fail(-errno, "cannot open it: %m; check the path and its permissions");

	size_t length = fread(text, 1, FILE_MAX + 1, file);
	int error = ferror(file) ? errno : 0;

	fclose(file);
	if (error)
		return core_fail(-error, "cannot read it: %s; give a JSON file", strerror(error));
	if (length > FILE_MAX)
		return core_fail(-EFBIG,
				 "it is over %d MiB; give a JSON config, and disk images "
				 "with --disk",
				 CONTROL_FILE_MAX_MIB);
	if (memchr(text, 0, length))
		return core_fail(-EILSEQ, "it is UTF-16 or not text; save it as UTF-8");
	text[length++] = '\n';
	text[length] = '\0';
	if (strncmp(text, UTF8_BOM, strlen(UTF8_BOM)) == 0)
		memset(text, ' ', strlen(UTF8_BOM));
	if (strspn(text, " \t\r\n") == length)
		return core_fail(-EINVAL, "it is empty; write {\"subsystems\": [...]}");

	if (is_ini(text))
		return core_fail(
			-EINVAL,
			"it is an INI config, which SPDK read before 20.10, and Ferrule reads "
			"only JSON; have that SPDK convert it with `rpc.py save_config`, or "
			"give the disks with --disk");

	int rc = control_json_parse(text, length, root);

	explicit_bzero(text, length); /* it may have keys */
	return rc;
}

void control_config_ignore_errors(void)
{
	ignore_errors = true;
}

int control_load_pass_over(int rc)
{
	if (rc == 0 || !ignore_errors)
		return rc;
	core_log(CORE_LOG_WARNING, "passed over %s", core_error());
	return 0;
}

/* ---- Adding ---- */

static int plan_once(struct control_call *call)
{
	struct control_object *provider;
	char bdev[CONTROL_NAME_MAX + 1];

	return control_provider_expect(call, control_get_string(call->params, call->method->target),
				       bdev, &provider)
		       ?: control_setting_put(call, provider, bdev);
}

/* A call on a bdev waits for that with the bdev's object. */
static int load(struct control_call *call)
{
	const struct control_method *method = call->method;

	return method->target && !method->plan ? control_transact(call, plan_once, NULL)
					       : control_call_run(call);
}

int control_load_call(const char *name, json_object *params, enum control_origin origin,
		      const char *place)
{
	struct control_call call = { .params = params, .origin = origin, .place = place };
	int rc = control_method_find(name, &call.method)
			 ?: control_method_check(call.method, params);

	if (rc < 0)
		return rc;
	pthread_mutex_lock(&control_lock);
	control_last_phase = CONTROL_PHASE_OPTIONS - 1;
	pthread_mutex_unlock(&control_lock);

	const struct control_method *method = call.method;
	bool is_late = !method->plan && !method->target && method->phase > CONTROL_PHASE_BDEVS;

	rc = is_late ? 0 : load(&call);
	control_params_wipe(method->params, params);
	json_object_put(call.result);
	/* Whose bdev a UUID stands for may show only once that has started. */
	if (!is_late && !(rc == -ENODEV && method->target))
		return rc;

	json_object *late = control_append_object(late_calls = late_calls ?: control_new_array());

	control_set_string(late, "method", method->name);
	control_set(late, "params", control_copy(params));
	control_set_string(late, "place", origin == CONTROL_FROM_STATE ? NULL : place);
	return control_json_check_memory();
}

/* ---- Starting ---- */

/* Under the lock. Returns the first failure that has a place to blame. */
static int find_failure(enum control_phase last, struct control_object **failed)
{
	CONTROL_FOREACH_OBJECT(object) {
		if (!object->place || object->creator->phase > last)
			continue;

		int rc = object->error ? core_fail(object->error, "%s", object->cause)
				       : control_need_check(NULL, object);

		*failed = object;
		if (rc < 0)
			return core_fail(rc, "%s: %s", object->place, core_error());
	}
	return 0;
}

static int pass_over_failures(struct control_call *call)
{
	struct control_object *failed;
	int rc;

	while ((rc = find_failure(control_last_phase, &failed)) < 0) {
		if (failed->origin == CONTROL_FROM_FLAG || control_load_pass_over(rc) < 0)
			return rc;
		free(failed->place);
		failed->place = NULL;
		/* One that is up was let down only by a setting. */
		if ((failed->state != CONTROL_UP || !failed->error) &&
		    (rc = control_object_remove(call, failed)) < 0)
			return rc;
	}
	return 0;
}

static int start_up_to(enum control_phase last)
{
	pthread_mutex_lock(&control_lock);
	control_last_phase = last;
	pthread_mutex_unlock(&control_lock);
	control_objects_settle(control_is_starting() ? CONTROL_GRACE_NS : UINT64_MAX);
	return control_transact(&(struct control_call){ 0 }, pass_over_failures, NULL);
}

int control_load_start_options(void)
{
	return start_up_to(CONTROL_PHASE_OPTIONS);
}

static int run_late(json_object *late)
{
	const char *method = control_get_string(late, "method");
	const char *place = control_get_string(late, "place");
	int rc = control_call(method, json_object_object_get(late, "params"));

	if (rc < 0 && !place)
		core_log(CORE_LOG_NOTICE, "a saved %s is forgotten: %s", method, core_error());
	return rc < 0 && place
		       ? control_load_pass_over(core_fail(rc, "%s: %s", place, core_error()))
		       : 0;
}

/* Returns [{name, place}] of the bdevs that a config's objects need. */
static json_object *list_needs(void)
{
	CONTROL_LOCK_SCOPE();
	json_object *needs = control_new_array();

	CONTROL_FOREACH_OBJECT(user) {
		if (user->origin != CONTROL_FROM_CONFIG || !user->kind->need)
			continue;

		json_object *need = control_append_object(needs);

		control_set_string(need, "name",
				   control_get_string(user->spec.params, user->kind->need));
		control_set_string(need, "place", user->place ?: "the config");
	}
	return needs;
}

static int seek_needs(void)
{
	CONTROL_AUTO_PUT json_object *needs = list_needs();
	int rc = control_json_check_memory();

	CONTROL_FOREACH_ITEM(need, needs)
		rc = rc
			     ?: control_seek(control_get_string(need, "name"),
					     control_get_string(need, "place"));
	return rc;
}

int control_load_start(void)
{
	CONTROL_AUTO_PUT json_object *calls = late_calls;
	char bdev[CONTROL_NAME_MAX + 1];
	int rc = seek_needs() ?: control_load_start_options() ?: start_up_to(CONTROL_PHASE_LAST);

	late_calls = NULL;
	CONTROL_FOREACH_ITEM(late, calls)
		rc = rc ?: run_late(late);

	CONTROL_LOCK_SCOPE();
	CONTROL_FOREACH_OBJECT(object) {
		if (rc == 0 && object->kind->need && !control_need_find(object, bdev))
			core_log(CORE_LOG_WARNING, "%s %s waits for its base %s to be created",
				 object->kind->noun, object->name, bdev);
		else if (rc == 0 && object->state == CONTROL_STARTING)
			core_log(CORE_LOG_WARNING,
				 "%s %s is slow to start; the rest goes on without it",
				 object->kind->noun, object->name);
		object->is_overdue = object->place && object->state == CONTROL_STARTING &&
				     (object->origin == CONTROL_FROM_FLAG || !ignore_errors);
		free(object->place);
		object->place = NULL;
	}
	return rc;
}

/* ---- Checking ---- */

static int check_object(const struct control_object *object)
{
	json_object *params = object->spec.params;

	for (const struct control_param *param = object->creator->params; param && param->name;
	     param++) {
		const char *path = param->type == CONTROL_PATH
					   ? control_get_string(params, param->name)
					   : NULL;

		if (path && eaccess(path, R_OK) < 0)
			return core_fail(-errno,
					 "%s %s: %s: %m; check the path and its permissions",
					 object->kind->noun, object->name, path);
	}
	return control_need_check(&(struct control_call){ .place = "the check" }, object)
		       ?: object->kind->check ? object->kind->check(object->name, params)
					      : 0;
}

/* What the state file knows is tried again and again, and does not end a start. */
static int check_objects(void)
{
	CONTROL_LOCK_SCOPE();

	CONTROL_FOREACH_OBJECT(object) {
		int rc = check_object(object);

		if (rc < 0 && !object->place)
			core_log(CORE_LOG_WARNING, "a start would go on despite this: %s",
				 core_error());
		if (rc == 0 || !object->place)
			continue;
		core_error_set("%s: %s", object->place, core_error());
		if (object->origin == CONTROL_FROM_FLAG || control_load_pass_over(rc) < 0)
			return rc;
	}
	return 0;
}

static int check_late(json_object *late)
{
	CONTROL_LOCK_SCOPE();
	const char *place = control_get_string(late, "place");
	const struct control_method *method;
	struct control_object *provider;
	char bdev[CONTROL_NAME_MAX + 1];
	int rc = control_method_find(control_get_string(late, "method"), &method);

	if (rc < 0 || !place || !method->target)
		return rc;

	const char *target =
		control_get_string(json_object_object_get(late, "params"), method->target);

	if (!target || control_name_is_uuid(target) ||
	    control_provider_expect(&(struct control_call){ .place = place }, target, bdev,
				    &provider) == 0)
		return 0;
	return control_load_pass_over(core_fail(-ENODEV, "%s: %s", place, core_error()));
}

int control_load_check(void)
{
	CONTROL_AUTO_PUT json_object *calls = late_calls;
	int rc = seek_needs() ?: check_objects();

	late_calls = NULL;
	CONTROL_FOREACH_ITEM(late, calls)
		rc = rc ?: check_late(late);
	return rc;
}

/* ---- Late failures ---- */

void control_load_on_late_failure(void (*function)(void))
{
	give_up = function;
}

bool control_load_fails_late(struct control_object *failed)
{
	bool is_fatal = failed->is_overdue && give_up;

	failed->is_overdue = false;
	CONTROL_FOREACH_OBJECT(other)
		if (other != failed && other->creator->phase == CONTROL_PHASE_BDEVS &&
		    other->kind->start && (other->state == CONTROL_UP || other->busy))
			is_fatal = false;
	if (is_fatal) {
		core_log(CORE_LOG_ERROR, "%s", failed->cause);
		give_up();
	}
	return is_fatal;
}
