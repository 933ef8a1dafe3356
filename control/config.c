/* Config files: lists of calls, grouped by subsystem as SPDK saves them. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "control/internal.h"

/* The pass before the first phase only checks, so that a slip anywhere changes nothing. */
#define PASS_CHECK (CONTROL_PHASE_OPTIONS - 1)

static const struct control_param *const subsystem_params = CONTROL_PARAMS(
	CONTROL_PARAM("subsystem", STRING, REQUIRED, "a name such as \"bdev\" or \"vhost_blk\""),
	CONTROL_PARAM("config", ARRAY, OPTIONAL, "its calls"));
static const struct control_param *const entry_params =
	CONTROL_PARAMS(CONTROL_PARAM("method", STRING, REQUIRED, "the name of the method to call"),
		       CONTROL_PARAM("params", OBJECT, OPTIONAL, "its parameters"));
/* A call that we lack under any other subsystem configures something other than our disks. */
static const char *const own_subsystems[] = { "bdev", "vhost_blk", "vhost", NULL };

static int run_entry(json_object *entry, const char *subsystem, int pass, const char *place)
{
	const struct control_method *method;
	int rc = control_params_check(entry_params, entry);

	if (rc < 0)
		return rc;

	const char *name = control_get_string(entry, "method");
	json_object *params = json_object_object_get(entry, "params");

	if (strncmp(name, "vhost_", strlen("vhost_")) == 0 &&
	    control_method_find("vhost_create_blk_controller", &method) < 0)
		return 0;
	if ((rc = control_method_find(name, &method)) < 0) {
		if (rc == -ENOTSUP || control_choice_index(own_subsystems, subsystem) >= 0)
			return rc;
		if (pass == CONTROL_PHASE_LAST)
			core_log(CORE_LOG_WARNING, "skipped a call of the subsystem %s: %s",
				 subsystem, core_error());
		return 0;
	}
	if (!params)
		params = control_set_object(entry, "params");
	if (pass == PASS_CHECK)
		return control_method_check(method, params);
	return pass == method->phase ? control_load_call(name, params, CONTROL_FROM_CONFIG, place)
				     : 0;
}

/* A list stands for its items, and anything else for itself. */
static size_t item_count(json_object *value)
{
	return json_object_is_type(value, json_type_array) ? json_object_array_length(value) : 1;
}

static json_object *item_at(json_object *value, size_t index)
{
	return json_object_is_type(value, json_type_array) ? json_object_array_get_idx(value, index)
							   : value;
}

/* Returns a new batch of all the calls but one. */
static json_object *without(json_object *batch, size_t index)
{
	json_object *rest = control_new_array();

	for (size_t i = 0; i < item_count(batch); i++)
		if (i != index)
			control_append(rest,
				       json_object_get(item_at(batch, i)) ?: control_new_array());
	return rest;
}

static int run_subsystem(const char *path, json_object *subsystem, size_t index, int pass)
{
	int rc = control_params_check(subsystem_params, subsystem);

	if (rc < 0)
		return core_fail(rc, "config %s: subsystem %zu: %s", path, index + 1, core_error());

	const char *name = control_get_string(subsystem, "subsystem");
	json_object *entries = json_object_object_get(subsystem, "config");
	char place[CONTROL_CAUSE_MAX];

	for (size_t i = 0; entries && i < item_count(entries); i++) {
		json_object *batch = item_at(entries, i);

		snprintf(place, sizeof(place), "config %s: %.64s entry %zu", path, name, i + 1);
		for (size_t j = 0; j < item_count(batch); j++) {
			if ((rc = run_entry(item_at(batch, j), name, pass, place)) == 0)
				continue;
			if (control_load_pass_over(core_fail(rc, "%s: %s", place, core_error())) <
			    0)
				return rc;
			/* Or each later pass would complain of it again. */
			json_object_array_put_idx(entries, i, without(batch, j));
			batch = item_at(entries, i);
			j--;
		}
	}
	return 0;
}

static int run_root(const char *path, json_object *root, int first_pass, int last_pass)
{
	json_object *subsystems = root;
	int rc;

	/* One bare subsystem, as SPDK's gen_nvme.sh prints it, is a config too. */
	if (!json_object_object_get_ex(root, "config", NULL) ||
	    json_object_object_get_ex(root, "subsystems", NULL))
		if (!json_object_object_get_ex(root, "subsystems", &subsystems))
			return core_fail(
				-EINVAL,
				"config %s: it has no key \"subsystems\"; write "
				"{\"subsystems\": [{\"subsystem\": \"bdev\", \"config\": [...]}]}",
				path);
	for (int pass = first_pass; subsystems && pass <= last_pass; pass++)
		for (size_t i = 0; i < item_count(subsystems); i++)
			if ((rc = run_subsystem(path, item_at(subsystems, i), i, pass)) < 0)
				return rc;
	return 0;
}

int control_config_load(const char *path, int (*add_flags)(void))
{
	CONTROL_AUTO_PUT json_object *root = NULL;
	int rc = control_file_read(path, &root);

	if (rc < 0)
		return core_fail(rc, "config %s: %s", path, core_error());
	return run_root(path, root, PASS_CHECK, CONTROL_PHASE_OPTIONS)
		       ?: (add_flags ? add_flags() : 0)
		       ?: run_root(path, root, CONTROL_PHASE_BDEVS, CONTROL_PHASE_LAST);
}
