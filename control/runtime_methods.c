/* Methods about the process itself. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "control/internal.h"

static int get_methods(struct control_call *call)
{
	bool current = control_get_bool(call->params, "current");
	const struct control_method *method;

	call->result = control_new_array();
	for (size_t i = 0; (method = control_method_at(i)); i++) {
		if (!control_method_is_exposed(method) ||
		    (current && !control_method_is_current(method)))
			continue;
		control_append_string(call->result, method->name);
		if (control_get_bool(call->params, "include_aliases") &&
		    control_method_alias(method))
			control_append_string(call->result, control_method_alias(method));
	}
	return 0;
}

static int describe_methods(struct control_call *call)
{
	const struct control_method *method;

	call->result = control_new_array();
	for (size_t i = 0; (method = control_method_at(i)); i++) {
		json_object *item = control_append_object(call->result);

		control_set_string(item, "name", method->name);
		control_set_string(item, "help", method->help);
		control_set_string(item, "alias", control_method_alias(method));
		control_set_bool(item, "saved", method->plan != NULL);
		control_set(item, "params", control_params_describe(method->params));
	}
	return 0;
}

static int get_version(struct control_call *call)
{
	static const char *const parts[] = { "major", "minor", "patch" };
	char *rest = FERRULE_VERSION;

	call->result = control_new_object();
	control_set_string(call->result, "version", "Ferrule v" FERRULE_VERSION);

	json_object *fields = control_set_object(call->result, "fields");

	for (size_t i = 0; i < CORE_ARRAY_SIZE(parts); i++)
		control_set_int(fields, parts[i], strtol(rest + (*rest == '.'), &rest, 10));
	control_set_string(fields, "suffix", rest);
	return 0;
}

/* SPDK's threads move between reactors. Here a reactor is one thread, numbered from 1. */
static void describe_thread(json_object *item, unsigned index, const struct core_reactor_info *info)
{
	char text[CORE_CPUSET_TEXT_MAX];
	cpu_set_t core;

	snprintf(text, sizeof(text), "reactor_%d", info->cpu);
	control_set_string(item, "name", text);
	control_set_int(item, "id", index + 1);
	CPU_ZERO(&core);
	CPU_SET(info->cpu, &core);
	control_set_string(item, "cpumask", core_cpuset_format(&core, text));
	control_set_int(item, "elapsed", (int64_t)(info->busy_ns + info->spin_ns + info->sleep_ns));
}

static int get_thread_stats(struct control_call *call)
{
	call->result = control_new_object();
	control_set_int(call->result, "tick_rate", CORE_SEC);

	json_object *threads = control_set_array(call->result, "threads");

	for (unsigned i = 0; i < core_reactor_count(); i++) {
		json_object *item = control_append_object(threads);
		struct core_reactor_info info;

		core_reactor_get_info(core_reactor_at(i), &info);
		describe_thread(item, i, &info);
		control_set_int(item, "busy", (int64_t)info.busy_ns);
		control_set_int(item, "idle", (int64_t)(info.spin_ns + info.sleep_ns));
		control_set_int(item, "active_pollers_count", info.pollers);
		control_set_int(item, "timed_pollers_count", 0);
		control_set_int(item, "paused_pollers_count", 0);
	}
	return 0;
}

/* The core's time as the kernel counts it, whoever used it. */
static void describe_core(json_object *item, int cpu)
{
	FILE *file = fopen("/proc/stat", "re");
	int64_t times[7] = { 0 }; /* user, nice, system, idle, iowait, irq, softirq */
	char line[512], label[32];
	int length = snprintf(label, sizeof(label), "cpu%d ", cpu);

	while (file && fgets(line, sizeof(line), file)) {
		char *rest = line + length;

		for (size_t i = 0; strncmp(line, label, length) == 0 && i < CORE_ARRAY_SIZE(times);
		     i++)
			times[i] = strtoll(rest, &rest, 10);
	}
	if (file)
		fclose(file);
	control_set_int(item, "usr", times[0]);
	control_set_int(item, "sys", times[2]);
	control_set_int(item, "irq", times[5] + times[6]);
}

static int get_reactors(struct control_call *call)
{
	call->result = control_new_object();
	control_set_int(call->result, "tick_rate", CORE_SEC);
	control_set_int(call->result, "pid", getpid());
	control_set_string(call->result, "poll_mode",
			   core_poll_mode_names[core_poll_mode_resolve(CORE_POLL_DEFAULT)]);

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
		control_set_int(item, "load_percent", info.load_percent);
		control_set_bool(item, "in_interrupt", info.poll_mode == CORE_POLL_NEVER);
		control_set_string(item, "poll_mode", core_poll_mode_names[info.poll_mode]);
		describe_core(item, info.cpu);
		describe_thread(control_append_object(control_set_array(item, "lw_threads")), i,
				&info);
	}
	return 0;
}

static const char *const signal_names[] = { "SIGINT",  "SIGTERM", "SIGQUIT", "SIGHUP",
					    "SIGKILL", "SIGUSR1", NULL };
static const int signal_numbers[] = { SIGINT, SIGTERM, SIGQUIT, SIGHUP, SIGKILL, SIGUSR1 };

static int kill_instance(struct control_call *call)
{
	const char *name = control_get_string(call->params, "sig_name");
	char number[16];

	for (size_t i = 0; signal_names[i]; i++) {
		snprintf(number, sizeof(number), "%d", signal_numbers[i]);
		if (strcasecmp(name, signal_names[i]) == 0 || strcmp(name, number) == 0)
			return kill(getpid(), signal_numbers[i]);
	}
	return core_fail(-EINVAL,
			 "\"%.64s\" is not a signal that it sends; give one such as SIGTERM", name);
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

static int get_log_level(struct control_call *call)
{
	call->result = control_new_text("%s", log_levels[core_log_get_level()]);
	return 0;
}

static int set_log_flag(struct control_call *call)
{
	core_log_set_level(CORE_LOG_DEBUG);
	return 0;
}

static int clear_log_flag(struct control_call *call)
{
	if (core_log_get_level() == CORE_LOG_DEBUG)
		core_log_set_level(CORE_LOG_NOTICE);
	return 0;
}

/* ---- Metrics ---- */

enum { INFO, REACTOR_TICKS, REACTOR_QUEUES, UNRESTORED, SAVE_FAILING };

static void put_metrics(struct control_page *page)
{
	pthread_mutex_lock(&control_lock);
	CONTROL_AUTO_PUT json_object *unrestored = control_print_unrestored();

	pthread_mutex_unlock(&control_lock);
	control_page_put(page, UNRESTORED, control_count(unrestored));
	control_page_put(page, SAVE_FAILING, control_state_save_fails());
	control_page_label(page, 0, "version", FERRULE_VERSION);
	control_page_put(page, INFO, 1);
	for (unsigned i = 0; i < core_reactor_count(); i++) {
		struct core_reactor_info info;
		char core[16];

		core_reactor_get_info(core_reactor_at(i), &info);
		snprintf(core, sizeof(core), "%d", info.cpu);

		size_t at = control_page_label(page, 0, "core", core);

		control_page_put(page, REACTOR_QUEUES, info.claims);
		control_page_label(page, at, "state", "busy");
		control_page_put(page, REACTOR_TICKS, info.busy_ns);
		control_page_label(page, at, "state", "polling");
		control_page_put(page, REACTOR_TICKS, info.spin_ns);
		control_page_label(page, at, "state", "asleep");
		control_page_put(page, REACTOR_TICKS, info.sleep_ns);
	}
}

#define LOG_METHOD(name_, run_, help_, params_) \
	{ .name = (name_),                      \
	  .help = (help_),                      \
	  .run = (run_),                        \
	  .phase = CONTROL_PHASE_OPTIONS,       \
	  .params = (params_) }
#define LEVEL_PARAMS    \
	CONTROL_PARAMS( \
		CONTROL_PARAM("level", CHOICE, REQUIRED, "a level such as NOTICE", log_levels))
#define FLAG_PARAMS \
	CONTROL_PARAMS(CONTROL_PARAM("flag", STRING, REQUIRED, "any name: the log has no parts"))
#define IGNORED_METHOD(name_) { .name = (name_), .help = "Tunes SPDK, and does nothing here." }

/* clang-format off */
static const struct control_method methods[] = {
	{
		.name = "rpc_get_methods",
		.help = "Lists the names of the methods.",
		.run = get_methods,
		.early = true,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("current", BOOL, OPTIONAL, "only those that can be called now"),
			CONTROL_PARAM("include_aliases", BOOL, OPTIONAL, "their old names too")),
	}, {
		.name = "rpc_describe_methods",
		.help = "Lists the methods with their parameters.",
		.run = describe_methods,
		.early = true,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	}, {
		.name = "spdk_get_version",
		.help = "Gives Ferrule's version.",
		.run = get_version,
		.early = true,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	}, {
		.name = "framework_get_reactors",
		.help = "Lists the reactors. `busy`, `idle` and `asleep` (a part of `idle`) are nanoseconds. `load_percent` is the recent share of `busy`, by which queues are placed. `poll_mode` is the server's, and for each reactor the one in force there.",
		.run = get_reactors,
		.early = true,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	}, {
		.name = "thread_get_stats",
		.help = "Lists each reactor as a thread, with its load.",
		.run = get_thread_stats,
		.early = true,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	}, {
		.name = "spdk_kill_instance",
		.help = "Sends the server a signal.",
		.run = kill_instance,
		.early = true,
		.failure_code = CONTROL_INVALID_PARAMS,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("sig_name", STRING, REQUIRED, "SIGTERM or SIGINT to stop cleanly; SIGQUIT, SIGHUP, SIGKILL or SIGUSR1; or its number")),
	},
	LOG_METHOD("log_set_level", set_log_level, "Sets how much is logged.", LEVEL_PARAMS),
	LOG_METHOD("log_set_print_level", set_log_level, "Sets how much is logged.", LEVEL_PARAMS),
	LOG_METHOD("log_get_level", get_log_level, "Tells how much is logged.", CONTROL_NO_PARAMS),
	LOG_METHOD("log_get_print_level", get_log_level, "Tells how much is logged.", CONTROL_NO_PARAMS),
	LOG_METHOD("log_set_flag", set_log_flag, "Logs everything, as -L does.", FLAG_PARAMS),
	LOG_METHOD("log_clear_flag", clear_log_flag, "Goes back from DEBUG to NOTICE.", FLAG_PARAMS),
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

const struct control_module control_runtime_module = {
	.methods = CONTROL_TABLES(methods, control_framework_methods, control_keyring_methods, control_state_methods,
				  control_export_methods),
	.metrics = (const struct control_metric[]){
		[INFO] = { "ferrule_build_info", "gauge", "Always 1, with the version as a label." },
		[REACTOR_TICKS] = { "ferrule_reactor_ticks_total", "counter", "Nanoseconds spent busy, polling in vain or asleep." },
		[REACTOR_QUEUES] = { "ferrule_reactor_queues", "gauge", "Guests' queues that the reactor serves." },
		[UNRESTORED] = { "ferrule_state_unrestored_calls", "gauge", "Saved calls that are not in effect." },
		[SAVE_FAILING] = { "ferrule_state_save_failing", "gauge", "1 while the state file cannot be written." },
		{ 0 },
	},
	.put_metrics = put_metrics,
};
/* clang-format on */
