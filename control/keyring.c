/*
 * The keyring gives names to key files. It never holds a key itself. A key that is removed while
 * something has it is only *withdrawn*: it stays saved, for that to start again with.
 */
#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "control/internal.h"
#include "control/takeover.h"

/* The path is not repeated before it is known to be one: it may be a key, pasted by mistake. */
static int check_file(const struct control_step *step)
{
	const char *name = step->name, *path = control_get_string(step->params, "path");
	struct stat status;

	if (path[0] != '/')
		return core_fail(-EPERM, "key %s: give the absolute path of the key's file", name);
	if (stat(path, &status) < 0)
		return core_fail(-errno, "key %s: %s: %m; check the path", name, path);
	if (!S_ISREG(status.st_mode))
		return core_fail(-EINVAL, "key %s: %s is not a plain file; check the path", name,
				 path);
	if (status.st_uid != geteuid() || (status.st_mode & (S_IRWXG | S_IRWXO)))
		return core_fail(-EPERM,
				 "key %s: other users can reach %s; chown it to uid %u and chmod "
				 "it to 600",
				 name, path, geteuid());
	return 0;
}

static bool is_in_use(const char *name)
{
	CONTROL_FOREACH_OBJECT(user)
		for (const struct control_param *param = user->creator->params; param->name;
		     param++)
			if (param->type == CONTROL_KEY &&
			    strcmp(control_get_string(user->spec.params, param->name) ?: "",
				   name) == 0)
				return true;
	return false;
}

static bool is_withdrawn(const struct control_object *key)
{
	return control_get_bool(key->spec.facts, "withdrawn");
}

static void print_key(const struct control_object *key, json_object *calls)
{
	if (is_withdrawn(key) && !is_in_use(key->name))
		json_object_array_del_idx(calls, 0, 1);
}

static const struct control_kind key_kind = {
	.noun = "key",
	.subsystem = "keyring",
	.can_stand_by = control_always,
	.start = check_file,
	.print = print_key,
};

static int add_key(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	struct control_object *old = control_object_find(call, "key", name);

	if (!name[0] || strlen(name) > CONTROL_NAME_MAX ||
	    strlen(control_get_string(call->params, "path")) > CONTROL_NAME_MAX)
		return core_fail(-EINVAL, "key \"%.64s\": give a name and a path of 1 to %d bytes",
				 name, CONTROL_NAME_MAX);
	return (old && (is_withdrawn(old) || old->state == CONTROL_FAILED)
			? control_object_remove(call, old)
			: 0)
		       ?: control_object_add(call, &key_kind, name, NULL);
}

static int no_such_key(const char *name)
{
	if (strncasecmp(name, "DHHC-", strlen("DHHC-")) == 0)
		return core_fail(-ENOKEY,
				 "a key was given in place of its name; put it in a file, and name "
				 "that with `ferrulectl rpc keyring_file_add_key`");
	return core_fail(
		-ENOKEY,
		"there is no key named %.64s; add it with `ferrulectl rpc keyring_file_add_key`",
		name);
}

static int remove_key(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	struct control_object *key = control_object_find(call, "key", name);

	if (!key || is_withdrawn(key))
		return no_such_key(name);
	if (!is_in_use(name))
		return control_object_remove(call, key);

	int rc = control_object_hold(call, key);

	if (rc == 0)
		control_set_bool(key->spec.facts, "withdrawn", true);
	return rc;
}

static int get_keys(struct control_call *call)
{
	CONTROL_LOCK_SCOPE();

	call->result = control_new_array();
	CONTROL_FOREACH_OBJECT(key)
		if (key->kind == &key_kind && key->state == CONTROL_UP && !is_withdrawn(key))
			control_append(call->result, control_copy(key->spec.params));
	return 0;
}

int control_key_find(const char *name, bool withdrawn_too, char path[CONTROL_NAME_MAX + 1])
{
	CONTROL_LOCK_SCOPE();
	const struct control_object *key = control_object_find(NULL, "key", name);

	if (!key || (is_withdrawn(key) && !withdrawn_too))
		return no_such_key(name);
	if (key->error)
		return core_fail(-ENOKEY, "%s", key->cause);
	snprintf(path, CONTROL_NAME_MAX + 1, "%s", control_get_string(key->spec.params, "path"));
	return 0;
}

/* clang-format off */
const struct control_method control_keyring_methods[] = {
	{
		.name = "keyring_file_add_key",
		.help = "Names a file that holds a DH-HMAC-CHAP key.",
		.plan = add_key,
		.phase = CONTROL_PHASE_OPTIONS,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, REQUIRED, "the key's name"),
			CONTROL_PARAM("path", STRING, REQUIRED, "the absolute path of a file of mode 600")),
	}, {
		.name = "keyring_file_remove_key",
		.help = "Forgets a key's name. Controllers that have the key go on using its file.",
		.plan = remove_key,
		.phase = CONTROL_PHASE_OPTIONS,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(CONTROL_PARAM("name", STRING, REQUIRED, "the key's name")),
	}, {
		.name = "keyring_get_keys",
		.help = "Lists the keys' names and files.",
		.run = get_keys,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	},
	{ 0 },
};
/* clang-format on */
