/* Prints the objects as the calls that would make them again. Everything here is under the lock. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "control/internal.h"

const char *control_subsystem_at(size_t index)
{
	const struct control_module *module;

	if (index-- == 0)
		return "keyring";
	for (size_t i = 0; (module = control_module_at(i)); i++)
		if (module->subsystem && index-- == 0)
			return module->subsystem;
	return NULL;
}

/* Returns NULL if the object is not saved. Another call's changes may yet be taken back. */
static const struct control_spec *saved_spec(const struct control_object *object,
					     const struct control_call *call)
{
	const struct control_spec *spec =
		object->holder && object->holder != call ? &object->before : &object->spec;

	return spec->params && !spec->removed && !control_get_bool(spec->facts, "lost") ? spec
											: NULL;
}

/* Links are kept: /dev/disk/by-id names a device better than where it leads today. */
static void make_paths_absolute(const struct control_method *method, json_object *params)
{
	for (const struct control_param *param = method->params; param->name; param++) {
		const char *path = control_get_string(params, param->name);

		if (param->type != CONTROL_PATH || !path || path[0] == '/')
			continue;

		CORE_AUTO_FREE char *directory = getcwd(NULL, 0);

		control_set(params, param->name,
			    directory ? control_new_text("%s/%s", directory, path) : NULL);
	}
}

json_object *control_print_call(json_object *calls, const char *method, json_object *params)
{
	json_object *item = control_append_object(calls);

	control_set_string(item, "method", method);
	control_set(item, "params", params);
	return item;
}

static void append_creation(json_object *calls, const struct control_object *object,
			    const struct control_spec *spec, const char *error)
{
	CONTROL_AUTO_PUT json_object *own = control_new_array();
	json_object *params = control_copy(spec->params);

	make_paths_absolute(object->creator, params);
	if (control_print_call(own, object->creator->name, params) && object->kind->print)
		object->kind->print(object, own);
	CONTROL_FOREACH_ITEM(call, own) {
		if (error)
			control_set_string(call, "error", error);
		control_append(calls, json_object_get(call));
	}
}

/* Returns NULL for a call that only waits to run once. */
static const struct control_method *setting_method(json_object *setting)
{
	const struct control_method *method;

	return control_method_find(control_get_string(setting, "method"), &method) == 0 &&
			       method->apply
		       ? method
		       : NULL;
}

static json_object *append_setting(json_object *calls, json_object *setting)
{
	return control_print_call(calls, control_get_string(setting, "method"),
				  control_copy(json_object_object_get(setting, "params")));
}

json_object *control_print_calls(const char *subsystem, const struct control_call *call,
				 bool with_flags)
{
	json_object *calls = control_new_array();
	const struct control_object *object;

	for (int phase = CONTROL_PHASE_OPTIONS; phase <= CONTROL_PHASE_LAST; phase++) {
		TAILQ_FOREACH(object, &control_objects, link) {
			const struct control_spec *spec = saved_spec(object, call);

			if (!spec || strcmp(object->kind->subsystem, subsystem) != 0)
				continue;
			if (object->creator->phase == phase &&
			    (with_flags || object->origin != CONTROL_FROM_FLAG))
				append_creation(calls, object, spec, NULL);
			CONTROL_FOREACH_ITEM(setting, spec->settings)
				if (setting_method(setting) &&
				    setting_method(setting)->phase == phase)
					append_setting(calls, setting);
		}
	}
	return calls;
}

void control_print_state(json_object *root, const struct control_call *call)
{
	json_object *subsystems = control_set_array(root, "subsystems");
	json_object *identities = control_set_object(root, "namespaces");
	json_object *nouns = control_set_object(root, "objects");
	const struct control_object *object;
	const char *subsystem;

	for (size_t i = 0; (subsystem = control_subsystem_at(i)); i++) {
		json_object *item = control_append_object(subsystems);

		control_set_string(item, "subsystem", subsystem);
		control_set(item, "config", control_print_calls(subsystem, call, false));
	}
	TAILQ_FOREACH(object, &control_objects, link) {
		const struct control_spec *spec = saved_spec(object, call);
		const char *noun = object->kind->noun;

		if (!spec)
			continue;
		control_set(json_object_object_get(nouns, noun) ?: control_set_object(nouns, noun),
			    object->name, control_copy(spec->facts));
		/* A disk of --disk goes by the whole argument, so a change to it starts afresh. */
		CONTROL_FOREACH_KEY(entry, object->identities)
			control_set(identities,
				    control_get_string(spec->facts, "flag") ?: lh_entry_k(entry),
				    control_copy(lh_entry_v(entry)));
	}
}

json_object *control_print_unrestored(void)
{
	json_object *calls = control_new_array();
	char bdev[CONTROL_NAME_MAX + 1];

	CONTROL_FOREACH_OBJECT(object) {
		const char *error = NULL;

		if (object->holder || !saved_spec(object, NULL))
			continue;
		if (object->state != CONTROL_UP && object->error)
			error = object->cause;
		else if (object->state == CONTROL_STARTING)
			error = "it is still starting";
		else if (object->kind->role == CONTROL_EXPORTS && !object->need_serial &&
			 !control_need_find(object, bdev) && control_need_check(NULL, object) < 0)
			error = core_error();
		if (error)
			append_creation(calls, object, &object->spec, error);
		CONTROL_FOREACH_ITEM(setting, object->spec.settings)
			if (setting_method(setting) && !control_get_int(setting, "applied", 0))
				control_set_string(append_setting(calls, setting), "error", NULL);
	}
	return calls;
}
