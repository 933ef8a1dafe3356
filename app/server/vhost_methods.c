/* Methods for vhost-user-blk controllers, and where their sockets go. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "app/control/await.h"
#include "app/control/record.h"
#include "app/server/server.h"
#include "vhost/vhost.h"

#define TRANSPORT "vhost_user_blk"

static const char *socket_dir = ".";

int server_socket_dir_set(const char *directory)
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

char *server_socket_path(const char *name, const char *suffix)
{
	/* An absolute path works from wherever QEMU starts, but may not fit a socket's address. */
	CORE_AUTO_FREE char *absolute = socket_dir[0] == '/' ? NULL : realpath(socket_dir, NULL);
	bool fits =
		absolute && strlen(absolute) + 1 + strlen(name) + strlen(suffix) <= VHOST_PATH_MAX;

	return join_path(fits ? absolute : socket_dir, name, suffix);
}

static int make_controller(const char *name, json_object *params)
{
	const char *cpumask = control_get_string(params, "cpumask");
	CORE_AUTO_FREE char *path = server_socket_path(name, "");
	struct vhost_access access;
	cpu_set_t cores;
	int rc;

	if (!path)
		return core_fail(-ENOMEM, "controller %s: out of memory", name);
	if (!name[0] || strchr(name, '/'))
		return core_fail(-EINVAL,
				 "controller \"%s\": the name is that of its socket; give "
				 "one with no slash, and the directory with -S",
				 name);
	if ((cpumask && (rc = core_cpuset_parse(cpumask, &cores)) < 0) ||
	    (rc = server_access_parse(control_get_string(params, "socket_owner"),
				      control_get_string(params, "socket_group"),
				      control_get_string(params, "socket_mode"), &access)) < 0)
		return core_fail(rc, "controller %s: %s", name, core_error());
	return vhost_controller_create(&(struct vhost_controller_options){
		.name = name,
		.socket_path = path,
		.access = &access,
		.bdev_name = control_get_string(params, "dev_name"),
		.serial = control_get_string(params, "serial"),
		.cpumask = cpumask ? &cores : NULL,
		.read_only = control_get_bool(params, "readonly"),
		.copy = control_get_bool(params, "copy"),
		.emulate_512 = control_get_bool(params, "emulate_512"),
		.await_bdev = control_bdev_is_expected(control_get_string(params, "dev_name")),
	});
}

static int unmake_controller(const char *name, const char *module)
{
	return vhost_controller_delete(name);
}

static int create_controller(struct control_call *call)
{
	return control_record_create(CONTROL_CONTROLLER, control_get_string(call->params, "ctrlr"),
				     NULL, call, make_controller);
}

static int delete_controller(struct control_call *call)
{
	return control_record_delete(CONTROL_CONTROLLER, control_get_string(call->params, "ctrlr"),
				     NULL, unmake_controller);
}

static int set_coalescing(struct control_call *call)
{
	struct vhost_coalescing coalescing = {
		.delay_base_us = control_get_int(call->params, "delay_base_us", 0),
		.iops_threshold = control_get_int(call->params, "iops_threshold", 0),
	};

	return vhost_controller_set_coalescing(control_get_string(call->params, "ctrlr"),
					       coalescing);
}

static void describe_session(json_object *item, const struct vhost_controller_info *info)
{
	char name[VHOST_NAME_MAX + 16];

	snprintf(name, sizeof(name), "%ss%d", info->name, info->session.vid);
	control_set_int(item, "vid", info->session.vid);
	control_set_int(item, "id", info->session.id);
	control_set_string(item, "name", name);
	control_set_bool(item, "started", info->session.running > 0);
	control_set_int(item, "max_queues", info->session.queues);
	control_set_int(item, "inflight_task_cnt", info->session.in_flight);
}

static void describe_controller(json_object *item, const struct vhost_controller_info *info)
{
	char cpumask[CORE_CPUSET_TEXT_MAX + 2] = "0x";

	core_cpuset_format(&info->cpumask, cpumask + 2);
	control_set_string(item, "ctrlr", info->name);
	control_set_string(item, "cpumask", cpumask);
	control_set_int(item, "delay_base_us", info->coalescing.delay_base_us);
	control_set_int(item, "iops_threshold", info->coalescing.iops_threshold);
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
	call->result = json_object_new_array();
	for (int i = 0; i < count; i++)
		if (!name || strcmp(name, list[i].name) == 0)
			describe_controller(control_append_object(call->result), &list[i]);
	if (name && json_object_array_length(call->result) == 0)
		return core_fail(-ENODEV,
				 "there is no controller named %s; leave out the name to "
				 "list them",
				 name);
	return 0;
}

/* clang-format off */
const struct control_method server_vhost_methods[] = {
	{
		.name = "vhost_create_blk_controller",
		.help = "Serves a bdev on a vhost-user-blk socket.",
		.run = create_controller,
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
			CONTROL_PARAM("emulate_512", BOOL, OPTIONAL, "present larger blocks as 512 logical, as SeaBIOS needs"),
			CONTROL_PARAM("transport", CHOICE, OPTIONAL, "there is one", CONTROL_CHOICES(TRANSPORT)),
			CONTROL_PARAM("packed_ring", BOOL, IGNORED, "guests use split rings"),
			CONTROL_PARAM("packed_ring_recovery", BOOL, IGNORED, "guests use split rings")),
	}, {
		.name = "vhost_delete_controller",
		.help = "Removes a controller that no guest is connected to.",
		.run = delete_controller,
		.phase = CONTROL_PHASE_CONTROLLERS,
		.params_code = CONTROL_INVALID_PARAMS,
		.failure_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("ctrlr", STRING, REQUIRED, "the controller's name")),
	}, {
		.name = "vhost_controller_set_coalescing",
		.help = "Spaces out the interrupts of a controller's busy queues.",
		.run = set_coalescing,
		.phase = CONTROL_PHASE_LAST,
		.params_code = CONTROL_INVALID_PARAMS,
		.failure_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("ctrlr", STRING, REQUIRED, "the controller's name"),
			CONTROL_PARAM("delay_base_us", U32, REQUIRED, "the microseconds between interrupts at twice the threshold; 0 for none"),
			CONTROL_PARAM("iops_threshold", U32, REQUIRED, "a queue's requests a second above which it starts")),
	}, {
		.name = "vhost_get_controllers",
		.help = "Lists controllers and their sessions.",
		.run = get_controllers,
		.phase = CONTROL_PHASE_CONTROLLERS,
		.failure_code = CONTROL_INTERNAL_ERROR,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, OPTIONAL, "only this controller")),
	},
	{ 0 },
};
/* clang-format on */
