/* Config files: lists of calls, grouped by subsystem as SPDK saves them. */
#include "app/control/config.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "app/control/await.h"
#include "app/control/control.h"
#include "app/control/record.h"

#define CONFIG_MAX (CONTROL_CONFIG_MAX_MIB * CORE_MIB)
#define UTF8_BOM "\xef\xbb\xbf"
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

static bool ignore_errors;

void control_config_ignore_errors(void)
{
	ignore_errors = true;
}

int control_config_read(const char *path, json_object **root)
{
	/* Pages that the file does not reach are never touched. */
	CORE_AUTO_FREE char *text = malloc(CONFIG_MAX + 2);
	FILE *file = text ? fopen(path, "re") : NULL;

	if (!file)
		return core_fail(-errno, "cannot open it: %m; check the path and its permissions");

	size_t length = fread(text, 1, CONFIG_MAX + 1, file);
	int error = ferror(file) ? errno : 0;

	fclose(file);
	if (error)
		return core_fail(-error, "cannot read it: %s; give a JSON file", strerror(error));
	if (length > CONFIG_MAX)
		return core_fail(-EFBIG,
				 "it is over %d MiB; give a JSON config, and disk images "
				 "with --disk",
				 CONTROL_CONFIG_MAX_MIB);
	if (memchr(text, 0, length))
		return core_fail(-EILSEQ, "it is UTF-16 or not text; save it as UTF-8");
	text[length++] = '\n';
	text[length] = '\0';
	if (strncmp(text, UTF8_BOM, strlen(UTF8_BOM)) == 0)
		memset(text, ' ', strlen(UTF8_BOM));
	if (strspn(text, " \t\r\n") == length)
		return core_fail(-EINVAL, "it is empty; write {\"subsystems\": [...]}");
	return control_json_parse(text, length, root);
}

static int run_entry(json_object *entry, const char *subsystem, int pass)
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
	if (pass != method->phase)
		return 0;
	return pass == CONTROL_PHASE_ADJUST ? control_call_or_defer(name, params)
					    : control_method_call(name, params);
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
	json_object *rest = json_object_new_array();

	for (size_t i = 0; i < item_count(batch); i++)
		if (i != index)
			json_object_array_add(rest, json_object_get(item_at(batch, i)));
	return rest;
}

static int run_subsystem(json_object *subsystem, size_t index, int pass)
{
	int rc = control_params_check(subsystem_params, subsystem);

	if (rc < 0)
		return core_fail(rc, "subsystem %zu: %s", index + 1, core_error());

	const char *name = control_get_string(subsystem, "subsystem");
	json_object *entries = json_object_object_get(subsystem, "config");

	for (size_t i = 0; entries && i < item_count(entries); i++) {
		json_object *batch = item_at(entries, i);

		for (size_t j = 0; j < item_count(batch); j++) {
			if ((rc = run_entry(item_at(batch, j), name, pass)) == 0)
				continue;
			core_error_set("%.64s entry %zu: %s", name, i + 1, core_error());
			if (!ignore_errors)
				return rc;
			core_log(CORE_LOG_WARNING, "config: passed over %s", core_error());
			/* Or each later pass would complain of it again. */
			json_object_array_put_idx(entries, i, without(batch, j));
			batch = item_at(entries, i);
			j--;
		}
	}
	return 0;
}

static int run_root(json_object *root, int first_pass, int last_pass)
{
	json_object *subsystems = root;
	int rc;

	/* One bare subsystem, as SPDK's gen_nvme.sh prints it, is a config too. */
	if (!json_object_object_get_ex(root, "config", NULL) ||
	    json_object_object_get_ex(root, "subsystems", NULL))
		if (!json_object_object_get_ex(root, "subsystems", &subsystems))
			return core_fail(
				-EINVAL,
				"it has no key \"subsystems\"; write "
				"{\"subsystems\": [{\"subsystem\": \"bdev\", \"config\": [...]}]}");
	for (int pass = first_pass; subsystems && pass <= last_pass; pass++)
		for (size_t i = 0; i < item_count(subsystems); i++)
			if ((rc = run_subsystem(item_at(subsystems, i), i, pass)) < 0)
				return rc;
	return 0;
}

int control_config_load(const char *path, int (*add_bdevs)(void))
{
	CONTROL_AUTO_PUT json_object *root = NULL;
	int rc;

	if ((rc = control_config_read(path, &root)) < 0 ||
	    (rc = run_root(root, PASS_CHECK, CONTROL_PHASE_OPTIONS)) < 0)
		return core_fail(rc, "config %s: %s", path, core_error());
	if (add_bdevs && (rc = add_bdevs()) < 0)
		return rc;
	if ((rc = run_root(root, CONTROL_PHASE_BDEVS, CONTROL_PHASE_LAST)) < 0)
		return core_fail(rc, "config %s: %s", path, core_error());
	control_records_warn_waiting();
	return 0;
}
