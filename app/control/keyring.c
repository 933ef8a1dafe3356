/* The keyring gives names to key files. It never holds a key itself. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "app/control/nvme.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static json_object *paths; /* by name */

/* The path is not repeated before it is known to be one: it may be a key, pasted by mistake. */
static int check_file(const char *name, const char *path)
{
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

static int add_key(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	const char *path = control_get_string(call->params, "path");
	int rc;

	if (!name[0] || strlen(name) >= NVME_TEXT_MAX || strlen(path) >= NVME_TEXT_MAX)
		return core_fail(-EINVAL, "key \"%.64s\": give a name and a path of 1 to %d bytes",
				 name, NVME_TEXT_MAX - 1);
	if ((rc = check_file(name, path)) < 0)
		return rc;

	CORE_LOCK_SCOPE(&lock);
	if (control_get_string(paths, name))
		return core_fail(-EEXIST, "key %s: the name is taken; choose another", name);
	if (!paths && !(paths = json_object_new_object()))
		return core_fail(-ENOMEM, "key %s: out of memory", name);
	control_set_string(paths, name, path);
	return 0;
}

static int no_such_key(const char *name)
{
	if (strncasecmp(name, "DHHC-", strlen("DHHC-")) == 0)
		return core_fail(-ENOKEY, "a key was given in place of its name; put it in a file, "
					  "and name that with keyring_file_add_key");
	return core_fail(-ENOKEY, "there is no key named %.64s; add it with keyring_file_add_key",
			 name);
}

static int remove_key(struct control_call *call)
{
	CORE_LOCK_SCOPE(&lock);
	const char *name = control_get_string(call->params, "name");

	if (!control_get_string(paths, name))
		return no_such_key(name);
	json_object_object_del(paths, name);
	return 0;
}

static int get_keys(struct control_call *call)
{
	CORE_LOCK_SCOPE(&lock);

	call->result = json_object_new_array();
	if (!paths)
		return 0;
	json_object_object_foreach(paths, name, path) {
		json_object *item = control_append_object(call->result);

		control_set_string(item, "name", name);
		control_set_string(item, "path", json_object_get_string(path));
	}
	return 0;
}

int control_key_find(const char *name, struct nvme_key *key)
{
	CORE_LOCK_SCOPE(&lock);
	const char *path = control_get_string(paths, name);

	if (!path)
		return no_such_key(name);
	snprintf(key->name, sizeof(key->name), "%s", name);
	snprintf(key->path, sizeof(key->path), "%s", path);
	return 0;
}

void control_keys_forget(void)
{
	json_object_put(paths);
	paths = NULL;
}

/* clang-format off */
const struct control_method control_keyring_methods[] = {
	{
		.name = "keyring_file_add_key",
		.help = "Names a file that holds a DH-HMAC-CHAP key.",
		.run = add_key,
		.phase = CONTROL_PHASE_OPTIONS,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, REQUIRED, "the key's name"),
			CONTROL_PARAM("path", STRING, REQUIRED, "the absolute path of a file of mode 600")),
	}, {
		.name = "keyring_file_remove_key",
		.help = "Forgets a key's name. Controllers that have the key go on using its file.",
		.run = remove_key,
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
