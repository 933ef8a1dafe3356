/* Methods for vhost-user-blk controllers, and where their sockets go. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vhost/rpc.h"

#define TRANSPORT "vhost_user_blk"

static const char *socket_dir = ".";
static struct core_access usual_access = { CORE_UNSET, CORE_UNSET, CORE_UNSET };

int vhost_access_set_default(const char *owner, const char *group, const char *mode)
{
	return core_access_parse(owner, group, mode, &usual_access);
}

int vhost_socket_dir_set(const char *directory)
{
	struct stat status;

	if (!directory)
		return 0;
	if (stat(directory, &status) < 0)
		return core_fail(-errno, "socket directory %s: %m; create it, or give -S another",
				 directory);
	if (!S_ISDIR(status.st_mode))
		return core_fail(-ENOTDIR, "socket directory %s: it is a file; give -S a directory",
				 directory);
	socket_dir = directory;
	return 0;
}

static char *join_path(const char *directory, const char *name, const char *suffix)
{
	const char *slash = directory[strlen(directory) - 1] == '/' ? "" : "/";
	char *path;

	return asprintf(&path, "%s%s%s%s", directory, slash, name, suffix) < 0 ? NULL : path;
}

char *vhost_socket_path(const char *name, const char *suffix)
{
	/* An absolute path works from wherever QEMU starts, but may not fit a socket's address. */
	CORE_AUTO_FREE char *absolute = socket_dir[0] == '/' ? NULL : realpath(socket_dir, NULL);
	bool fits =
		absolute && strlen(absolute) + 1 + strlen(name) + strlen(suffix) <= VHOST_PATH_MAX;

	return join_path(fits ? absolute : socket_dir, name, suffix);
}

/* ---- The object ---- */

/* After a restart, this tells of a guest that has yet to return. */
static void note_guest(const char *name, bool connected)
{
	control_fact_save(VHOST_NOUN, name, "guest", json_object_new_boolean(connected));

	CONTROL_LOCK_SCOPE();
	struct control_object *controller = control_object_find(NULL, VHOST_NOUN, name);

	if (controller)
		controller->is_connected = connected;
}

static void note_image(const char *name, struct bdev_image_id id)
{
	control_fact_save(VHOST_NOUN, name, "image",
			  control_new_text("%08" PRIx32 ":%016" PRIx64, id.path, id.identity));
}

static struct bdev_image_id recall_image(json_object *facts)
{
	char *rest;
	uint32_t path = strtoul(control_get_string(facts, "image") ?: "", &rest, 16);

	return (struct bdev_image_id){ path, *rest == ':' ? strtoull(rest + 1, NULL, 16) : 0 };
}

static int use_options(const struct control_step *step,
		       int (*use)(const struct vhost_controller_options *options))
{
	const char *name = step->name;
	json_object *params = step->params;
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_rpc_find_need(step);
	const char *cpumask = control_get_string(params, "cpumask");
	CORE_AUTO_FREE char *path = vhost_socket_path(name, "");
	struct core_access access = usual_access;
	char usual_serial[VHOST_SERIAL_MAX + 1];
	cpu_set_t cores;
	int rc;

	snprintf(usual_serial, sizeof(usual_serial), "%s",
		 step->need ?: control_get_string(params, "dev_name"));
	if (!path)
		return core_fail(-ENOMEM, "controller %s: out of memory", name);
	if (!name[0] || strchr(name, '/'))
		return core_fail(-EINVAL,
				 "controller \"%s\": the name is that of its socket; give "
				 "one with no slash, and the directory with -S",
				 name);
	if ((cpumask && (rc = core_cpuset_parse(cpumask, &cores)) < 0) ||
	    (rc = core_access_parse(control_get_string(params, "socket_owner"),
				    control_get_string(params, "socket_group"),
				    control_get_string(params, "socket_mode"), &access)) < 0)
		return core_fail(rc, "controller %s: %s", name, core_error());
	return use(&(struct vhost_controller_options){
		.name = name,
		.socket_path = path,
		.access = &access,
		.bdev = bdev,
		.serial = control_get_string(params, "serial") ?: usual_serial,
		.cpumask = cpumask ? &cores : NULL,
		.read_only = control_get_bool(params, "readonly"),
		.copy = control_get_bool(params, "copy"),
		.emulate_512 = control_get_bool(params, "emulate_512"),
		.poll_mode = vhost_poll_mode_read(params, "poll"),
		.guest_changed = note_guest,
		.last_image = recall_image(step->facts),
		.image_changed = note_image,
	});
}

static int start_controller(const struct control_step *step)
{
	return use_options(step, vhost_controller_create);
}

static int check_controller(const char *name, json_object *params)
{
	return use_options(&(struct control_step){ .name = name, .params = params },
			   vhost_controller_check);
}

static int bind_controller(const struct control_step *step)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_rpc_find_need(step);

	return bdev ? vhost_controller_set_bdev(step->name, bdev) : 0;
}

/* A guest may have connected to the socket of a call that then failed. */
static int stop_controller(const struct control_step *step)
{
	return step->may_refuse ? vhost_controller_delete(step->name)
				: vhost_controller_abort(step->name);
}

static void keep_serial(struct control_object *controller)
{
	json_object *params = controller->spec.params;

	if (!control_get_string(params, "serial"))
		control_set(params, "serial",
			    control_new_text("%.*s", VHOST_SERIAL_MAX,
					     control_get_string(params, "dev_name")));
	control_unset(controller->spec.facts, "image");
}

static const struct control_kind controller_kind = {
	.noun = VHOST_NOUN,
	.subsystem = "vhost_blk",
	.need = "dev_name",
	.role = CONTROL_EXPORTS,
	.stop_may_fail = true,
	.names_disk = true,
	.can_stand_by = control_always,
	.start = start_controller,
	.update = bind_controller,
	.stop = stop_controller,
	.check = check_controller,
	.leave_bdev = keep_serial,
};

/* ---- Methods ---- */

/* A bdev that is given by its UUID is renamed, so that the serial number is known without it. */
static int create_controller(struct control_call *call)
{
	char bdev[BDEV_NAME_MAX + 1];

	if (control_provider_find(call, control_get_string(call->params, "dev_name"), bdev))
		control_set_string(call->params, "dev_name", bdev);
	return control_object_add(call, &controller_kind, control_get_string(call->params, "ctrlr"),
				  NULL);
}

int vhost_rpc_find_controller(struct control_call *call, struct control_object **controller)
{
	const char *name = control_get_string(call->params, "ctrlr");

	*controller = control_object_find(call, VHOST_NOUN, name);
	return *controller
		       ? 0
		       : core_fail(-ENODEV,
				   "there is no controller named %s; `ferrulectl list` shows them",
				   name);
}

static int delete_controller(struct control_call *call)
{
	struct control_object *controller;

	return vhost_rpc_find_controller(call, &controller)
		       ?: control_object_remove(call, controller);
}

static struct vhost_coalescing read_coalescing(json_object *params)
{
	return (struct vhost_coalescing){
		.delay_base_us = control_get_int(params, "delay_base_us", 0),
		.iops_threshold = control_get_int(params, "iops_threshold", 0),
	};
}

static int plan_coalescing(struct control_call *call)
{
	struct control_object *controller;

	return vhost_rpc_find_controller(call, &controller)
		       ?: vhost_coalescing_check(controller->name, read_coalescing(call->params))
		       ?: control_setting_put(call, controller, NULL);
}

static int apply_coalescing(struct control_call *call)
{
	return vhost_controller_set_coalescing(control_get_string(call->params, "ctrlr"),
					       read_coalescing(call->params));
}

static void describe_session(json_object *item, const struct vhost_controller_info *info)
{
	char name[VHOST_NAME_MAX + 16];

	snprintf(name, sizeof(name), "%ss%d", info->name, info->session.vid);
	control_set_int(item, "vid", info->session.vid);
	control_set_int(item, "id", info->session.id);
	control_set_string(item, "name", name);
	control_set_int(item, "pid", info->session.pid);
	control_set_bool(item, "started", info->session.running > 0);
	control_set_int(item, "max_queues", info->session.queues);
	control_set_int(item, "inflight_task_cnt", info->session.in_flight);
	vhost_queues_describe(control_set_array(item, "queues"), info->name);
}

static void describe_controller(json_object *item, const struct vhost_controller_info *info)
{
	char cpumask[CORE_CPUSET_TEXT_MAX + 2] = "0x";

	core_cpuset_format(&info->cpumask, cpumask + 2);
	control_set_string(item, "ctrlr", info->name);
	control_set_string(item, "cpumask", cpumask);
	control_set_int(item, "delay_base_us", info->coalescing.delay_base_us);
	control_set_int(item, "iops_threshold", info->coalescing.iops_threshold);
	control_set_string(item, "poll", core_poll_mode_names[info->poll_mode]);
	control_set_string(item, "poll_mode",
			   core_poll_mode_names[core_poll_mode_resolve(info->poll_mode)]);
	control_set_string(item, "socket", info->socket_path);

	json_object *sessions = control_set_array(item, "sessions");
	json_object *block =
		control_set_object(control_set_object(item, "backend_specific"), "block");

	if (info->connected)
		describe_session(control_append_object(sessions), info);
	control_set_bool(block, "readonly", info->read_only);
	control_set_string(block, "bdev", info->bdev_present ? info->bdev_name : NULL);
	control_set_string(block, "transport", TRANSPORT);
	control_set_string(block, "serial", info->serial);
	control_set_bool(block, "copy", info->copy);
	control_set_bool(block, "emulate_512", info->emulate_512);
}

static int get_controllers(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	CORE_AUTO_FREE struct vhost_controller_info *list = NULL;
	int count = vhost_controller_list(&list);

	if (count < 0)
		return count;
	call->result = control_new_array();
	for (int i = 0; i < count; i++)
		if (!name || strcmp(name, list[i].name) == 0)
			describe_controller(control_append_object(call->result), &list[i]);
	if (name && control_count(call->result) == 0)
		return core_fail(-ENODEV,
				 "there is no controller named %s; leave out the name to "
				 "list them",
				 name);
	return 0;
}

/* ---- Metrics ---- */

static void put_metrics(struct control_page *page)
{
	CORE_AUTO_FREE struct vhost_controller_info *list = NULL;
	int count = vhost_controller_list(&list);

	CONTROL_LOCK_SCOPE();
	for (int i = 0; i < count; i++) {
		const struct control_object *controller =
			control_object_find(NULL, VHOST_NOUN, list[i].name);
		const char *awaited =
			controller ? control_get_string(controller->spec.params, "dev_name") : "";

		control_page_label(page, control_page_label(page, 0, "controller", list[i].name),
				   "bdev", list[i].bdev_name[0] ? list[i].bdev_name : awaited);
		control_page_put(page, 0, list[i].connected);
		control_page_put(page, 1, list[i].connected && list[i].session.wait_cause);
		control_page_put(page, 2, list[i].queue_moves);
	}
}

/* clang-format off */
static const struct control_method methods[] = {
	{
		.name = "vhost_create_blk_controller",
		.help = "Serves a bdev on a vhost-user-blk socket.",
		.plan = create_controller,
		.kind = &controller_kind,
		.phase = CONTROL_PHASE_CONTROLLERS,
		.params_code = CONTROL_INVALID_PARAMS,
		.failure_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("ctrlr", STRING, REQUIRED, "the name of the controller and its socket"),
			CONTROL_PARAM("dev_name", STRING, REQUIRED, "the bdev to serve"),
			CONTROL_PARAM("cpumask", STRING, OPTIONAL, "the reactors that its queues may use"),
			CONTROL_PARAM("readonly", BOOL, OPTIONAL, "refuse writes"),
			CONTROL_PARAM("serial", STRING, OPTIONAL, "the serial number; the bdev's name by default"),
			CONTROL_PARAM("socket_owner", STRING, OPTIONAL, "the socket's user, in place of --socket-owner"),
			CONTROL_PARAM("socket_group", STRING, OPTIONAL, "its group, in place of --socket-group"),
			CONTROL_PARAM("socket_mode", STRING, OPTIONAL, "its octal mode, in place of --socket-mode"),
			CONTROL_PARAM("copy", BOOL, OPTIONAL, "never pin the guest's pages, as a balloon needs"),
			CONTROL_PARAM("emulate_512", BOOL, OPTIONAL, "show larger blocks as 512 logical bytes, so that firmware boots"),
			CONTROL_PARAM("poll", CHOICE, OPTIONAL, "whether its queues are polled; as the server's by default", core_poll_mode_names),
			CONTROL_PARAM("transport", CHOICE, OPTIONAL, "there is one", CONTROL_CHOICES(TRANSPORT)),
			CONTROL_PARAM("go_client", BOOL, IGNORED, "rpc.py sends its own option"),
			CONTROL_PARAM("packed_ring", BOOL, IGNORED, "guests use split rings"),
			CONTROL_PARAM("packed_ring_recovery", BOOL, IGNORED, "guests use split rings")),
	}, {
		.name = "vhost_delete_controller",
		.help = "Removes a controller that no guest is connected to.",
		.plan = delete_controller,
		.phase = CONTROL_PHASE_CONTROLLERS,
		.params_code = CONTROL_INVALID_PARAMS,
		.failure_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("ctrlr", STRING, REQUIRED, "the controller's name")),
	}, {
		.name = "vhost_controller_set_coalescing",
		.help = "Spaces out the interrupts of a controller's busy queues.",
		.plan = plan_coalescing,
		.apply = apply_coalescing,
		.phase = CONTROL_PHASE_LAST,
		.params_code = CONTROL_INVALID_PARAMS,
		.failure_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("ctrlr", STRING, REQUIRED, "the controller's name"),
			CONTROL_PARAM("delay_base_us", U32, REQUIRED, "the microseconds between interrupts at twice the threshold; 0 for none"),
			CONTROL_PARAM("iops_threshold", U32, REQUIRED, "a queue's requests a second above which it starts")),
	}, {
		.name = "vhost_get_controllers",
		.help = "Lists controllers and their sessions. `poll` is the mode that was set for one, and `poll_mode` the one in force.",
		.run = get_controllers,
		.phase = CONTROL_PHASE_CONTROLLERS,
		.failure_code = CONTROL_INTERNAL_ERROR,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, OPTIONAL, "only this controller")),
	},
	{ 0 },
};

const struct control_module vhost_control_module = {
	.methods = CONTROL_TABLES(methods, vhost_disk_methods, vhost_poll_methods, vhost_queue_methods),
	.subsystem = "vhost_blk",
	.metrics = (const struct control_metric[]){
		{ "ferrule_controller_connected", "gauge", "1 while a guest is connected." },
		{ "ferrule_controller_guest_waits", "gauge", "1 while a guest is kept from an image that has changed." },
		{ "ferrule_controller_queue_moves_total", "counter", "Moves of its queues to another reactor." },
		{ 0 },
	},
	.put_metrics = put_metrics,
	.takeover = &vhost_takeover,
	.start = vhost_start,
	.stop = vhost_stop,
};
/* clang-format on */
