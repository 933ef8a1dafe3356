/* Reads a state file into objects. Version 1 lacks "objects", whose facts are then learnt anew. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "control/internal.h"

/* clang-format off */
static const struct control_param *const root_params = CONTROL_PARAMS(
	CONTROL_PARAM(CONTROL_STATE_KEY, U32, REQUIRED, "a file that --state-file wrote"),
	CONTROL_PARAM("subsystems", ARRAY, REQUIRED, "the saved calls"),
	CONTROL_PARAM("namespaces", OBJECT, REQUIRED, "the identities of NVMe namespaces"),
	CONTROL_PARAM("objects", OBJECT, OPTIONAL, "the facts about each object"));
static const struct control_param *const subsystem_params = CONTROL_PARAMS(
	CONTROL_PARAM("subsystem", STRING, REQUIRED, "its name"),
	CONTROL_PARAM("config", ARRAY, REQUIRED, "its calls"));
static const struct control_param *const call_params = CONTROL_PARAMS(
	CONTROL_PARAM("method", STRING, REQUIRED, "its name"),
	CONTROL_PARAM("params", OBJECT, REQUIRED, "its parameters"));
/* clang-format on */

int64_t control_state_loaded_version;

bool control_state_was_found(void)
{
	return control_state_loaded_version != 0;
}

static int load_call(json_object *call, enum control_phase phase)
{
	json_object *params = json_object_object_get(call, "params");
	const struct control_method *method;
	int rc = control_params_check(call_params, call)
			 ?: control_method_find(control_get_string(call, "method"), &method)
			 ?: control_method_check(method, params);

	if (rc != 0)
		return rc;
	if (!method->plan)
		return core_fail(-EINVAL, "%s is not a call that is saved", method->name);
	if (method->phase != phase)
		return 0;
	rc = control_load_call(method->name, params, CONTROL_FROM_STATE, "the state file");
	/* Version 1 could keep a call that had long lost its sense, and failed it at each start. */
	if (rc == -ENODEV || (rc < 0 && rc != -ENOMEM && control_state_loaded_version == 1)) {
		core_log(CORE_LOG_WARNING, "the saved %s %s is forgotten: %s", method->name,
			 control_json_text(params), core_error());
		return 0;
	}
	return rc;
}

static int load_calls(json_object *root, int first, int last)
{
	int rc;

	for (int phase = first; phase <= last; phase++) {
		CONTROL_FOREACH_ITEM(subsystem, json_object_object_get(root, "subsystems")) {
			if ((rc = control_params_check(subsystem_params, subsystem)) < 0)
				return rc;

			json_object *calls = json_object_object_get(subsystem, "config");

			for (size_t i = 0; i < control_count(calls); i++)
				if ((rc = load_call(control_item(calls, i), phase)) < 0)
					return rc;
		}
	}
	return 0;
}

/* A flag's disk is the one that the file knows only if the flag is the same. */
static void load_facts(struct control_object *object, json_object *nouns)
{
	json_object *facts = json_object_object_get(
		json_object_object_get(nouns, object->kind->noun), object->name);
	const char *flag = control_get_string(object->spec.facts, "flag");

	if (!json_object_is_type(facts, json_type_object) ||
	    strcmp(control_get_string(facts, "flag") ?: "", flag ?: "") != 0) {
		object->is_new_disk = flag && nouns;
		return;
	}
	control_merge(object->spec.facts, facts);
	/* Its line in "namespaces" alone guards a flag's disk, so that an operator can remove it.
	 */
	if (flag)
		control_unset(object->spec.facts, "need");
	free(object->place);
	object->place = NULL;
}

static int load_identity(const char *key, json_object *identity)
{
	char bdev[CONTROL_NAME_MAX + 1];
	struct control_object *provider = control_provider_find(NULL, key, bdev);

	if (!json_object_is_type(identity, json_type_string))
		return core_fail(-EINVAL, "the identity of %.64s is not a string", key);
	if (provider && provider->origin != CONTROL_FROM_FLAG)
		control_set(provider->identities, bdev, control_copy(identity));
	CONTROL_FOREACH_OBJECT(object)
		if (object->kind->expects &&
		    strcmp(control_get_string(object->spec.facts, "flag") ?: "", key) == 0)
			control_set(object->identities, object->name, control_copy(identity));
	return 0;
}

static int load_knowledge(json_object *root)
{
	CONTROL_LOCK_SCOPE();
	char bdev[CONTROL_NAME_MAX + 1];
	int rc = 0;

	CONTROL_FOREACH_OBJECT(object)
		load_facts(object, json_object_object_get(root, "objects"));
	CONTROL_FOREACH_KEY(entry, json_object_object_get(root, "namespaces"))
		rc = rc ?: load_identity(lh_entry_k(entry), lh_entry_v(entry));
	/* An export whose storage the file lacks was not meant for whatever next gets that name. */
	CONTROL_FOREACH_OBJECT(object)
		if (object->kind->role == CONTROL_EXPORTS && !control_need_find(object, bdev) &&
		    !control_get_string(object->spec.facts, "need") &&
		    !control_name_is_uuid(bdev) && control_need_check(NULL, object) < 0)
			control_set_string(object->spec.facts, "need", "unknown");
	return rc ?: control_json_check_memory();
}

static int check_version(json_object *root)
{
	int64_t version = control_get_int(root, CONTROL_STATE_KEY, CONTROL_STATE_VERSION);

	control_state_loaded_version = version;
	if (version < 1 || version > CONTROL_STATE_VERSION)
		return core_fail(-ENOTSUP,
				 "it has version %ld and this Ferrule reads 1 to %d, so use the "
				 "Ferrule that wrote it",
				 version, CONTROL_STATE_VERSION);

	int rc = control_params_check(root_params, root);

	return rc < 0 ? core_fail(rc, "read as version %ld: %s", version, core_error()) : 0;
}

static int load_before_flags(json_object *root)
{
	return check_version(root) ?: load_calls(root, CONTROL_PHASE_OPTIONS, CONTROL_PHASE_BDEVS);
}

static int load_after_flags(json_object *root)
{
	return load_calls(root, CONTROL_PHASE_GROW, CONTROL_PHASE_LAST) ?: load_knowledge(root);
}

int control_state_read(json_object *root, int (*add_flags)(void))
{
	return load_before_flags(root) ?: add_flags() ?: load_after_flags(root);
}

/* Nothing that is not understood is passed over, since the next write would then drop it. */
int control_state_load(const char *path, int (*add_flags)(void))
{
	CONTROL_AUTO_PUT json_object *root = NULL;
	int rc = control_file_read(path, &root) ?: load_before_flags(root);

	if (rc == 0 && (rc = add_flags()) < 0)
		return rc;
	rc = rc ?: load_after_flags(root);
	return rc < 0 ? core_fail(
				rc,
				"state file %s is refused and left as it is: %s. To start afresh, "
				"move it away",
				path, core_error())
		      : 0;
}
