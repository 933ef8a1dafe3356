/* Methods about the process itself. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "app/control/method.h"

static int get_methods(struct control_call *call)
{
	const struct control_method *method;

	call->result = json_object_new_array();
	for (size_t i = 0; (method = control_method_at(i)); i++)
		control_append_string(call->result, method->name);
	return 0;
}

static int describe_methods(struct control_call *call)
{
	const struct control_method *method;

	call->result = json_object_new_array();
	for (size_t i = 0; (method = control_method_at(i)); i++) {
		json_object *item = control_append_object(call->result);

		control_set_string(item, "name", method->name);
		control_set_string(item, "help", method->help);
		json_object_object_add(item, "params", control_params_describe(method->params));
	}
	return 0;
}

static int get_version(struct control_call *call)
{
	static const char *const parts[] = { "major", "minor", "patch" };
	char *rest = FERRULE_VERSION;

	call->result = json_object_new_object();
	control_set_string(call->result, "version", "Ferrule v" FERRULE_VERSION);

	json_object *fields = control_set_object(call->result, "fields");

	for (size_t i = 0; i < CORE_ARRAY_SIZE(parts); i++)
		control_set_int(fields, parts[i], strtol(rest + (*rest == '.'), &rest, 10));
	control_set_string(fields, "suffix", rest);
	return 0;
}

static int get_reactors(struct control_call *call)
{
	call->result = json_object_new_object();
	control_set_int(call->result, "tick_rate", CORE_SEC);
	control_set_int(call->result, "pid", getpid());

	json_object *reactors = control_set_array(call->result, "reactors");

	for (unsigned i = 0; i < core_reactor_count(); i++) {
		json_object *item = control_append_object(reactors);
		struct core_reactor_info info;

		core_reactor_get_info(core_reactor_at(i), &info);
		control_set_int(item, "lcore", info.cpu);
		control_set_int(item, "numa_id", info.numa_node);
		control_set_int(item, "tid", info.tid);
		control_set_int(item, "busy", (int64_t)info.busy_ns);
		control_set_int(item, "idle", (int64_t)(info.spin_ns + info.sleep_ns));
		control_set_int(item, "asleep", (int64_t)info.sleep_ns);
		control_set_int(item, "queues", info.claims);
		control_set_bool(item, "in_interrupt", false);
		control_set_array(item, "lw_threads");
	}
	return 0;
}

static const char *const signal_names[] = { "SIGINT",  "SIGTERM", "SIGQUIT", "SIGHUP",
					    "SIGKILL", "SIGUSR1", NULL };
static const int signal_numbers[] = { SIGINT, SIGTERM, SIGQUIT, SIGHUP, SIGKILL, SIGUSR1 };

static int kill_instance(struct control_call *call)
{
	const char *name = control_get_string(call->params, "sig_name");

	kill(getpid(), signal_numbers[control_choice_index(signal_names, name)]);
	return 0;
}

static const char *const log_levels[] = {
	[CORE_LOG_ERROR] = "ERROR", [CORE_LOG_WARNING] = "WARNING", [CORE_LOG_NOTICE] = "NOTICE",
	[CORE_LOG_INFO] = "INFO",   [CORE_LOG_DEBUG] = "DEBUG",	    NULL,
};

static int set_log_level(struct control_call *call)
{
	core_log_set_level(
		control_choice_index(log_levels, control_get_string(call->params, "level")));
	return 0;
}

#define IGNORED_METHOD(name_)                                                 \
	{                                                                     \
		.name = (name_), .help = "Tunes SPDK, and does nothing here." \
	}

/* clang-format off */
const struct control_method control_runtime_methods[] = {
	{
		.name = "rpc_get_methods",
		.help = "Lists the names of the methods.",
		.run = get_methods,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("current", BOOL, IGNORED, "every method can always be called"),
			CONTROL_PARAM("include_aliases", BOOL, IGNORED, "there are none")),
	}, {
		.name = "rpc_describe_methods",
		.help = "Lists the methods with their parameters.",
		.run = describe_methods,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	}, {
		.name = "spdk_get_version",
		.help = "Gives Ferrule's version.",
		.run = get_version,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	}, {
		.name = "framework_get_reactors",
		.help = "Lists the reactors and their load.",
		.run = get_reactors,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	}, {
		.name = "spdk_kill_instance",
		.help = "Sends the server a signal.",
		.run = kill_instance,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("sig_name", CHOICE, REQUIRED, "a signal such as SIGTERM", signal_names)),
	}, {
		.name = "log_set_level",
		.help = "Sets how much is logged.",
		.run = set_log_level,
		.phase = CONTROL_PHASE_OPTIONS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("level", CHOICE, REQUIRED, "a level such as NOTICE", log_levels)),
	},
	IGNORED_METHOD("accel_set_options"),
	IGNORED_METHOD("bdev_raid_set_options"),
	IGNORED_METHOD("bdev_set_options"),
	IGNORED_METHOD("bdev_wait_for_examine"),
	IGNORED_METHOD("framework_set_scheduler"),
	IGNORED_METHOD("fsdev_set_opts"),
	IGNORED_METHOD("iobuf_set_options"),
	IGNORED_METHOD("scheduler_set_options"),
	IGNORED_METHOD("sock_impl_set_options"),
	IGNORED_METHOD("sock_set_default_impl"),
	{ 0 },
};
/* clang-format on */
