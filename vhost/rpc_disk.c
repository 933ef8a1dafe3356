/* Disks: a bdev and a controller of one name, made, removed or given other storage in one step. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/track.h"
#include "vhost/rpc.h"

#define ANY_USER (1 << CONTROL_PASSES_ON | 1 << CONTROL_TAKES_OVER | 1 << CONTROL_EXPORTS)

/* The options of a source that are the controller's, and its parameters for them. */
static const char *const socket_options[][2] = {
	{ "serial", "serial" },
	{ "copy", "copy" },
	{ "512e", "emulate_512" },
	{ "poll", "poll" },
	{ "socket-owner", "socket_owner" },
	{ "socket-group", "socket_group" },
	{ "socket-mode", "socket_mode" },
};

int vhost_disk_parse(const char *text, char **name, const char **source)
{
	const char *equals = strchr(text, '=');

	if (!equals || equals == text)
		return core_fail(-EINVAL,
				 "disk %s: it has no name; write NAME=SOURCE, such as vm0=disk.img",
				 text);
	*source = equals + 1;
	return (*name = strndup(text, equals - text)) ? 0 : control_fail_memory();
}

/* Returns the object that is this bdev and nothing more, as the object of a source is; or NULL. */
static struct control_object *find_storage(struct control_call *call, const char *bdev)
{
	char found[BDEV_NAME_MAX + 1];
	struct control_object *provider = control_provider_find(call, bdev, found);

	return provider && strcmp(provider->name, bdev) == 0 ? provider : NULL;
}

static int no_such_disk(const char *name)
{
	return core_fail(-ENODEV, "there is no disk named %s; `ferrulectl list` shows them", name);
}

/* Refuses a second writer of one namespace. A file has its locks for this. */
static int check_sole_writer(const char *disk, const struct control_source *source)
{
	CONTROL_LOCK_SCOPE();
	const char *bdev = source->storage;
	const struct control_object *storage = find_storage(NULL, bdev);
	const char *identity = storage ? control_identity_get(storage, bdev) : NULL;
	const struct control_object *own = control_object_find(NULL, VHOST_NOUN, disk);
	char other_bdev[BDEV_NAME_MAX + 1];

	if (!identity || control_get_bool(source->options, "shared") ||
	    (own ? control_get_bool(own->spec.params, "readonly")
		 : control_get_bool(source->options, "ro")))
		return 0;
	CONTROL_FOREACH_OBJECT(user) {
		const struct control_object *other = control_need_find(user, other_bdev);

		if (other && other != storage && !control_get_bool(user->spec.params, "readonly") &&
		    user != own &&
		    strcmp(control_identity_get(other, other_bdev) ?: "", identity) == 0)
			return core_fail(-EBUSY,
					 "disk %s: %s %s already writes this namespace, as bdev "
					 "%s; add \",shared\" if both must",
					 disk, user->kind->noun, user->name, other_bdev);
	}
	return 0;
}

/* ---- Adding and removing ---- */

static int read_disk(json_object *params, char **name, struct control_source *source)
{
	const char *text;

	return vhost_disk_parse(control_get_string(params, "disk"), name, &text)
		       ?: control_source_parse(source, *name, text);
}

/* Only a fact tells such a disk from any other bdev. */
static int plan_without_socket(struct control_call *call, const char *name,
			       const struct control_source *source)
{
	for (size_t i = 0; i < CORE_ARRAY_SIZE(socket_options); i++)
		if (json_object_object_get(source->options, socket_options[i][0]))
			return core_fail(
				-EINVAL,
				"disk %s: the option %s is a socket's; leave out that or no-socket",
				name, socket_options[i][0]);

	int rc = control_name_check(call, VHOST_NOUN, name) ?: control_source_plan(call, source);
	struct control_object *storage = rc == 0 ? find_storage(call, name) : NULL;

	if (storage && (rc = control_object_hold(call, storage)) == 0)
		control_set_string(storage->spec.facts, CONTROL_FACT_DISK,
				   control_get_bool(source->options, "ro") ? "ro" : "rw");
	return rc;
}

static int plan_add(struct control_call *call)
{
	CONTROL_AUTO_PUT json_object *params = control_new_object();
	CONTROL_AUTO_SOURCE struct control_source source = { 0 };
	CORE_AUTO_FREE char *name = NULL;
	int rc = read_disk(call->params, &name, &source);

	if (rc < 0)
		return rc;
	if (call->origin == CONTROL_FROM_FLAG)
		call->flag = control_get_string(call->params, "disk");
	if ((rc = control_name_check(call, "bdev", name)) < 0)
		return rc;
	if (control_moved_disk_find(call, name))
		return core_fail(-EEXIST, "disk %s: the name is taken; choose another", name);
	if (control_get_bool(source.options, "no-socket"))
		return plan_without_socket(call, name, &source);
	control_set_string(params, "ctrlr", name);
	control_set_string(params, "dev_name", name);
	control_set_bool(params, "readonly", control_get_bool(source.options, "ro"));
	control_set_bool(params, "copy", false);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(socket_options); i++) {
		json_object *value = json_object_object_get(source.options, socket_options[i][0]);

		if (value)
			control_set(params, socket_options[i][1], json_object_get(value));
	}
	return control_source_plan(call, &source)
		       ?: control_plan(call, "vhost_create_blk_controller", params);
}

static int finish_add(struct control_call *call)
{
	CONTROL_AUTO_SOURCE struct control_source source = { 0 };
	CORE_AUTO_FREE char *name = NULL;
	int rc = read_disk(call->params, &name, &source) ?: check_sole_writer(name, &source);

	if (rc < 0)
		return rc;

	CORE_AUTO_FREE char *path = vhost_socket_path(name, "");

	call->result = control_new_object();
	control_set_string(call->result, "name", name);
	control_set_string(call->result, "bdev", name);
	control_set_string(call->result, "socket",
			   control_get_bool(source.options, "no-socket") ? NULL : path);
	return path ? 0 : control_fail_memory();
}

static int disk_add(struct control_call *call)
{
	return control_transact(call, plan_add, finish_add);
}

/* A bdev that only shares its name with the controller is none of its business. */
static int plan_remove(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	struct control_object *controller = control_object_find(call, VHOST_NOUN, name);
	struct control_object *storage =
		control_moved_disk_find(call, name) ?: find_storage(call, name);
	char bdev[BDEV_NAME_MAX + 1];

	if (controller && control_need_find(controller, bdev) != storage)
		storage = NULL;
	if (!controller && !storage)
		return no_such_disk(name);

	int rc = storage ? control_exports_remove(call, storage->name) : 0;

	if (rc < 0)
		return rc;

	const struct control_object *user =
		storage ? control_user_find(storage->name, ANY_USER, controller) : NULL;

	if (user && user->kind->role == CONTROL_EXPORTS)
		return core_fail(-EBUSY,
				 "disk %s: the controller %s serves it too; delete that first",
				 name, user->name);
	if (user)
		return core_fail(-EBUSY,
				 "disk %s: another bdev is stacked on it; delete that first", name);
	rc = controller ? control_object_remove(call, controller) : 0;
	return rc == 0 && storage ? control_source_remove(call, storage) : rc;
}

static int disk_remove(struct control_call *call)
{
	return control_transact(call, plan_remove, NULL);
}

/* ---- Replacing: the new storage is first tried under another name, beside the old ---- */

static int find_replaceable(struct control_call *call, struct control_object **found)
{
	const char *name = control_get_string(call->params, "name");
	struct control_object *controller = *found = control_object_find(call, VHOST_NOUN, name);

	if (!controller)
		return no_such_disk(name);
	if (controller->origin == CONTROL_FROM_FLAG ||
	    (controller->origin == CONTROL_FROM_CONFIG && !control_state_is_kept()))
		return core_fail(
			-EPERM,
			"disk %s: the next start would bring back its old source; change the %s "
			"instead",
			name, controller->origin == CONTROL_FROM_FLAG ? "--disk flag" : "config");
	if (control_get_bool(controller->spec.facts, "guest") &&
	    !control_get_bool(call->params, "force"))
		return core_fail(
			-EBUSY,
			"disk %s has a guest, or had one when the server last stopped; shut that "
			"down, or give --force if it will never return",
			name);
	return 0;
}

static int read_replacement(struct control_call *call, const struct control_object *controller,
			    const char *bdev, struct control_source *source)
{
	bool read_only = control_get_bool(controller->spec.params, "readonly");
	int rc = control_source_parse(source, bdev, control_get_string(call->params, "source"));
	const char *kept =
		rc == 0 && !read_only && control_get_bool(source->options, "ro") ? "ro" : NULL;

	for (size_t i = 0; rc == 0 && i < CORE_ARRAY_SIZE(socket_options); i++)
		if (json_object_object_get(source->options, socket_options[i][0]))
			kept = socket_options[i][0];
	if (rc == 0 && control_get_bool(source->options, "no-socket"))
		kept = "no-socket";
	control_set_bool(source->options, "ro", read_only);
	return kept ? core_fail(-EINVAL,
				"disk %s: the option %s is its socket's, which stays as it is; "
				"leave it out",
				controller->name, kept)
		    : rc;
}

static void name_trial(json_object *params, char bdev[BDEV_NAME_MAX + 1])
{
	snprintf(bdev, BDEV_NAME_MAX + 1, "%.200s~new", control_get_string(params, "name"));
}

static int plan_trial(struct control_call *call)
{
	CONTROL_AUTO_SOURCE struct control_source source = { 0 };
	struct control_object *controller;
	char bdev[BDEV_NAME_MAX + 1];
	int rc;

	name_trial(call->params, bdev);
	rc = find_replaceable(call, &controller)
		     ?: read_replacement(call, controller, bdev, &source);
	return rc ?: control_source_plan(call, &source);
}

/* A trial that has gone well is taken back too, with -ESHUTDOWN. */
static int finish_trial(struct control_call *call)
{
	CONTROL_AUTO_SOURCE struct control_source source = { 0 };
	char bdev[BDEV_NAME_MAX + 1];

	name_trial(call->params, bdev);
	return control_source_parse(&source, bdev, control_get_string(call->params, "source"))
		       ?: check_sole_writer(control_get_string(call->params, "name"), &source)
		       ?: core_fail(-ESHUTDOWN, "the trial has ended");
}

/* Storage that others use stays, and the new bdev then takes the disk's name. */
static int plan_replace(struct control_call *call)
{
	CONTROL_AUTO_SOURCE struct control_source source = { 0 };
	struct control_object *controller;
	char old_bdev[BDEV_NAME_MAX + 1], bdev[BDEV_NAME_MAX + 1];
	int rc = find_replaceable(call, &controller) ?: control_object_hold(call, controller);

	if (rc < 0)
		return rc;

	struct control_object *old = control_need_find(controller, old_bdev);
	CONTROL_AUTO_PUT json_object *limits =
		old ? control_copy(control_setting_get(old, "bdev_set_qos_limit", old_bdev)) : NULL;
	bool old_goes = old && old == find_storage(call, old_bdev) &&
			control_source_is_whole(old) && old->origin != CONTROL_FROM_FLAG &&
			!control_user_find(old_bdev, ANY_USER, controller);

	snprintf(bdev, sizeof(bdev), "%s", old_goes ? old_bdev : controller->name);
	controller->kind->leave_bdev(controller);
	control_unset(controller->spec.facts, "guest");
	if (limits)
		control_set_string(limits, "name", bdev);
	call->starts_late = true;
	return read_replacement(call, controller, bdev, &source)
		       ?: (old_goes ? control_source_remove(call, old) : 0)
		       ?: control_name_check(call, "bdev", bdev)
		       ?: control_source_plan(call, &source)
		       ?: control_need_replace(call, controller, bdev)
		       ?: limits ? control_plan(call, "bdev_set_qos_limit", limits) : 0;
}

/* From here on, a guest that connects waits for the new storage. A socket that failed has none. */
static int release_old_storage(struct control_call *call)
{
	int rc = vhost_controller_release_bdev(control_get_string(call->params, "name"));

	return rc == -ENODEV ? 0 : rc;
}

static int disk_replace(struct control_call *call)
{
	int rc = control_transact(call, plan_trial, finish_trial);

	return rc != -ESHUTDOWN ? rc : control_transact(call, plan_replace, release_old_storage);
}

static int disk_accept(struct control_call *call)
{
	return vhost_controller_accept_image(control_get_string(call->params, "name"));
}

/* ---- Resizing and listing ---- */

static int disk_resize(struct control_call *call)
{
	const char *text = control_get_string(call->params, "size");
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = NULL;
	int rc = bdev_rpc_find(control_get_string(call->params, "name"), &bdev);
	struct bdev_info info;
	uint64_t size;

	if (rc < 0)
		return rc;
	bdev_get_info(bdev, &info);

	CORE_CLEANUP(bdev_put_at) struct bdev *stored = bdev_get_stored(bdev);

	if (bdev_is_tracked(stored))
		return core_fail(-EBUSY, "disk %s is being moved; wait for that, or cancel it",
				 info.name);

	const struct bdev_kind *kind = bdev_rpc_get_kind(info.name, NULL);

	if (!kind || !kind->resize)
		return core_fail(-ENOTSUP,
				 "disk %s: a %s bdev cannot be resized; a namespace or a layer "
				 "follows what is under it, and any other must be made anew",
				 info.name, info.module);
	if (!text)
		return kind->resize(&info, 0);
	if ((rc = control_parse_size(text + (text[0] == '+'), &size)) < 0)
		return rc;
	size += text[0] == '+' ? info.size : 0;

	uint64_t unit = kind->size_unit ?: info.block_size;

	if ((size % unit || size < info.size) && (rc = control_check_unit(text)) < 0)
		return core_fail(rc, "disk %s: %s", info.name, core_error());
	if (!size || size % unit || size > INT64_MAX)
		return core_fail(
			-EINVAL,
			"disk %s: %.64s does not fit; give a multiple of %lu bytes, under 8E",
			info.name, text, unit);
	return kind->resize(&info, size);
}

static void report_waiting_guest(json_object *item, const char *name,
				 const struct vhost_controller_info *list, int count)
{
	for (int i = 0; i < count; i++) {
		if (!list[i].connected || !list[i].session.wait_cause ||
		    strcmp(list[i].name, name) != 0)
			continue;
		control_set_string(item, "state", "waiting");
		control_set_string(item, "cause", list[i].session.wait_cause);
	}
}

static void report_without_socket(json_object *item, const struct control_object *storage)
{
	control_set_string(item, "name", control_disk_name(storage));
	control_set_string(item, "socket", NULL);
	control_set_string(item, "bdev", storage->name);
	control_set_bool(item, "guest", false);
	control_set_bool(item, "readonly",
			 strcmp(control_get_string(storage->spec.facts, CONTROL_FACT_DISK), "ro") ==
				 0);
	control_storage_report(storage, item);
}

static int get_disks(struct control_call *call)
{
	CORE_AUTO_FREE struct vhost_controller_info *list = NULL;
	int count = vhost_controller_list(&list);

	if (count < 0)
		return count;

	CONTROL_LOCK_SCOPE();

	call->result = control_new_array();
	CONTROL_FOREACH_OBJECT(storage)
		if (control_get_string(storage->spec.facts, CONTROL_FACT_DISK) &&
		    !control_object_find(NULL, VHOST_NOUN, control_disk_name(storage)))
			report_without_socket(control_append_object(call->result), storage);
	CONTROL_FOREACH_OBJECT(controller) {
		if (strcmp(controller->kind->noun, VHOST_NOUN) != 0)
			continue;

		CORE_AUTO_FREE char *path = vhost_socket_path(controller->name, "");
		json_object *item = control_append_object(call->result);

		control_set_string(item, "name", controller->name);
		control_set_string(item, "socket", path);
		control_set_string(item, "bdev",
				   control_get_string(controller->spec.params, "dev_name"));
		control_set_bool(item, "guest", control_get_bool(controller->spec.facts, "guest"));
		control_need_report(controller, item);
		report_waiting_guest(item, controller->name, list, count);
		if (controller->error) {
			control_set_string(item, "state", "failed");
			control_set_string(item, "cause", controller->cause);
		}
	}
	return 0;
}

/* clang-format off */
const struct control_method vhost_disk_methods[] = {
	{
		.name = "ferrule_disk_add",
		.help = "Creates a bdev and its controller as --disk does, or neither. Returns name, bdev and socket.",
		.run = disk_add,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("disk", STRING, REQUIRED, "NAME=SOURCE[,OPTION...]")),
	}, {
		.name = "ferrule_disk_remove",
		.help = "Deletes the controller and the bdev of one name, and its exports, unless any is in use.",
		.run = disk_remove,
		.phase = CONTROL_PHASE_CONTROLLERS,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, REQUIRED, "the disk's name")),
	}, {
		.name = "ferrule_disk_resize",
		.help = "Grows an image or a null disk. With no size, takes up that of the file or device.",
		.run = disk_resize,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, REQUIRED, "the bdev's name"),
			CONTROL_PARAM("size", STRING, OPTIONAL, "such as 20G, or +1G for that much more")),
	}, {
		.name = "ferrule_disk_replace",
		.help = "Puts other storage behind a disk that has no guest. Its socket, serial and limits stay.",
		.plan = plan_replace,
		.run = disk_replace,
		.phase = CONTROL_PHASE_LAST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, REQUIRED, "the disk's name"),
			CONTROL_PARAM("source", STRING, REQUIRED, "SOURCE[,OPTION...]"),
			CONTROL_PARAM("force", BOOL, OPTIONAL, "the guest that was connected at the last stop will not return")),
	}, {
		.name = "ferrule_disk_accept",
		.help = "Gives a guest that waits for its own image the one that is now at the path.",
		.run = disk_accept,
		.phase = CONTROL_PHASE_CONTROLLERS,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, REQUIRED, "the disk's name")),
	}, {
		.name = "ferrule_get_disks",
		.help = "Lists each disk's `name`, `socket` (or null) and `bdev`, and the `state`, `cause` and `source` of its storage. `guest` stays true over a restart, until that guest has returned and left.",
		.run = get_disks,
		.phase = CONTROL_PHASE_CONTROLLERS,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	},
	{ 0 },
};
/* clang-format on */
