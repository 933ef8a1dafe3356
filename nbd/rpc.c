/* NBD exports as objects, each named by its URL. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/rpc.h"
#include "nbd/nbd.h"
#include "nbd/rpc.h"

#define NOUN "export"
#define CREATE_METHOD "ferrule_nbd_create"
#define PRIVATE_MODE 0600

/* The options of a URL that are parameters of the method as they are. */
static const char *const text_options[][2] = {
	{ "snapshot", "snapshot" },
	{ "socket-owner", "socket_owner" },
	{ "socket-group", "socket_group" },
	{ "socket-mode", "socket_mode" },
};

/* Neither the umask nor the flags for guests' sockets open it to others. */
static int read_access(json_object *params, struct core_access *access)
{
	const char *group = control_get_string(params, "socket_group");

	*access = (struct core_access){ CORE_UNSET, CORE_UNSET, group ? CORE_UNSET : PRIVATE_MODE };
	return core_access_parse(control_get_string(params, "socket_owner"), group,
				 control_get_string(params, "socket_mode"), access);
}

static int start_export(const struct control_step *step)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_rpc_find_need(step);
	struct nbd_export_options options = {
		.url = step->name,
		.bdev = bdev,
		.snapshot = control_get_string(step->params, "snapshot"),
		.max_connections =
			control_get_int(step->params, "max_connections", NBD_CONNECTIONS_DEFAULT),
		.read_only = control_get_bool(step->params, "readonly"),
		.follows_restart = step->from_startup,
	};

	return read_access(step->params, &options.access) ?: nbd_export_create(&options);
}

static int bind_export(const struct control_step *step)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_rpc_find_need(step);

	return bdev ? nbd_export_set_bdev(step->name, bdev) : 0;
}

static int stop_export(const struct control_step *step)
{
	nbd_export_delete(step->name);
	return 0;
}

static void report_export(const struct control_object *object, json_object *report)
{
	control_append_string(json_object_object_get(report, "urls"), object->name);
	control_set_int(report, "clients", nbd_export_count_clients(object->name));
	control_set_string(report, "snapshot", control_get_string(object->spec.params, "snapshot"));
}

static const struct control_kind export_kind = {
	.noun = NOUN,
	.subsystem = "nbd",
	.need = "bdev_name",
	.role = CONTROL_EXPORTS,
	.start = start_export,
	.update = bind_export,
	.stop = stop_export,
	.report_export = report_export,
};

static int check_export(json_object *params, const struct nbd_address *address)
{
	int64_t connections = control_get_int(params, "max_connections", NBD_CONNECTIONS_DEFAULT);

	if (connections < 1 || connections > NBD_CONNECTIONS_MAX)
		return core_fail(-EINVAL, "max-connections is a number from 1 to %d",
				 NBD_CONNECTIONS_MAX);
	if (control_get_string(params, "snapshot") && !control_get_bool(params, "readonly"))
		return core_fail(-EROFS, "a snapshot cannot be written; export it read-only");
	if (!address->socket[0] && (control_get_string(params, "socket_owner") ||
				    control_get_string(params, "socket_group") ||
				    control_get_string(params, "socket_mode")))
		return core_fail(-EINVAL,
				 "only a Unix socket has an owner, group or mode; anybody who "
				 "can reach a TCP port may connect");
	return 0;
}

static int create_export(struct control_call *call)
{
	json_object *params = call->params;
	char bdev[BDEV_NAME_MAX + 1];
	struct nbd_address address;

	if (!json_object_object_get(params, "readonly"))
		control_set_bool(params, "readonly", true);

	int rc = nbd_address_parse(control_get_string(params, "url"), &address)
			 ?: check_export(params, &address);

	if (rc < 0)
		return rc;

	CORE_AUTO_FREE char *url = nbd_address_format(&address);

	if (!url)
		return control_fail_memory();
	control_set_string(params, "url", url);
	if (control_provider_find(call, control_get_string(params, "bdev_name"), bdev))
		control_set_string(params, "bdev_name", bdev);
	call->result = control_new_text("%s", url);
	return control_object_add(call, &export_kind, url, NULL);
}

static int plan_url(struct control_call *call, const struct control_source *url)
{
	CONTROL_AUTO_PUT json_object *params = control_new_object();
	const char *connections = control_get_string(url->options, "max-connections");
	bool is_writable = control_get_bool(url->options, "writable");
	uint64_t count = 0;

	if (is_writable && control_get_bool(url->options, "ro"))
		return core_fail(-EINVAL, "the options ro and writable disagree; remove one");
	control_set_string(params, "bdev_name", control_get_string(url->params, "name"));
	control_set(params, "url", control_new_text("%s%s", url->scheme->prefix, url->address));
	control_set_bool(params, "readonly", !is_writable);
	if (connections)
		control_set_int(params, "max_connections",
				control_parse_size(connections, &count) < 0 ? 0 : (int64_t)count);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(text_options); i++) {
		const char *value = control_get_string(url->options, text_options[i][0]);

		if (value)
			control_set_string(params, text_options[i][1], value);
	}
	return control_plan(call, CREATE_METHOD, params);
}

/* clang-format off */
static const struct control_method methods[] = {
	{
		.name = CREATE_METHOD,
		.help = "Serves a bdev or one of its snapshots over NBD, and returns the URL in full. ferrule_export_remove ends it.",
		.plan = create_export,
		.phase = CONTROL_PHASE_CONTROLLERS,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("bdev_name", STRING, REQUIRED, "the bdev to serve"),
			CONTROL_PARAM("url", STRING, REQUIRED, "`nbd://HOST[:PORT][/NAME]` or `nbd+unix:///[NAME]?socket=PATH`"),
			CONTROL_PARAM("readonly", BOOL, OPTIONAL, "true by default"),
			CONTROL_PARAM("snapshot", STRING, OPTIONAL, "serve this snapshot of the bdev"),
			CONTROL_PARAM("max_connections", U32, OPTIONAL, "16 by default"),
			CONTROL_PARAM("socket_owner", STRING, OPTIONAL, "a Unix socket's user"),
			CONTROL_PARAM("socket_group", STRING, OPTIONAL, "its group"),
			CONTROL_PARAM("socket_mode", STRING, OPTIONAL, "its octal mode; 0600, or 0660 with a group, by default")),
	},
	{ 0 },
};

static const struct control_param options[] = {
	CONTROL_PARAM("ro", BOOL, OPTIONAL, "read-only, which is the default"),
	CONTROL_PARAM("writable", BOOL, OPTIONAL, "let clients write"),
	CONTROL_PARAM("snapshot", STRING, OPTIONAL, "serve this snapshot of the disk"),
	CONTROL_PARAM("max-connections", STRING, OPTIONAL, "at once (default: 16)"),
	CONTROL_PARAM("socket-owner", STRING, OPTIONAL, "a Unix socket's user"),
	CONTROL_PARAM("socket-group", STRING, OPTIONAL, "its group"),
	CONTROL_PARAM("socket-mode", STRING, OPTIONAL, "its mode (default: 0600, or 0660 with a group)"),
	{ 0 },
};

const struct control_module nbd_control_module = {
	.methods = CONTROL_TABLES(methods),
	.export_schemes = (const struct control_scheme[]){
		{ "nbd://", "nbd://HOST[/NAME]", options, plan_url, NULL },
		{ "nbd+unix://", "nbd+unix:///[NAME]?socket=PATH", options, plan_url, NULL },
		{ 0 },
	},
	.subsystem = "nbd",
	.takeover = &nbd_takeover,
	.stop = nbd_export_delete_all,
};
/* clang-format on */
