/* The method that chooses between polling and sleeping, for the server or for one disk. */
#include <errno.h>

#include "control/takeover.h"
#include "vhost/rpc.h"

#define SERVER "server"

static enum core_poll_mode flag_mode; /* CORE_POLL_DEFAULT if no flag was given */

enum core_poll_mode vhost_poll_mode_read(json_object *params, const char *key)
{
	const char *name = control_get_string(params, key);

	return name ? control_choice_index(core_poll_mode_names, name) : CORE_POLL_DEFAULT;
}

int vhost_poll_mode_set_default(const char *name)
{
	int mode = control_choice_index(core_poll_mode_names, name);

	if (mode <= CORE_POLL_DEFAULT)
		return core_fail(-EINVAL,
				 "--poll %.64s is not a mode; give always, adaptive or never",
				 name);
	if (flag_mode && flag_mode != (enum core_poll_mode)mode)
		return core_fail(-EINVAL,
				 "the flags ask for both --poll %s and --poll %s; remove one "
				 "(--interrupt-mode means never)",
				 core_poll_mode_names[flag_mode], core_poll_mode_names[mode]);
	core_poll_mode_set(flag_mode = mode);
	return 0;
}

static int start_server_mode(const struct control_step *step)
{
	enum core_poll_mode mode = vhost_poll_mode_read(step->params, "mode");

	if (control_is_starting() && flag_mode && flag_mode != mode)
		core_log(CORE_LOG_WARNING,
			 "the saved polling mode %s holds, and not --poll %s; to drop it, run "
			 "`ferrulectl poll default`",
			 core_poll_mode_names[mode], core_poll_mode_names[flag_mode]);
	core_poll_mode_set(mode);
	return 0;
}

static int stop_server_mode(const struct control_step *step)
{
	core_poll_mode_set(flag_mode ?: CORE_POLL_ADAPTIVE);
	return 0;
}

/* It exists while a call's mode stands in place of the flag's. */
static const struct control_kind server_mode_kind = {
	.noun = "polling",
	.subsystem = "vhost_blk",
	.can_stand_by = control_always,
	.start = start_server_mode,
	.update = start_server_mode,
	.stop = stop_server_mode,
};

static int plan_server_mode(struct control_call *call)
{
	struct control_object *saved = control_object_find(call, server_mode_kind.noun, SERVER);

	if (vhost_poll_mode_read(call->params, "mode") == CORE_POLL_DEFAULT)
		return saved ? control_object_remove(call, saved) : 0;
	return saved ? control_object_edit(call, saved, call->params)
		     : control_object_add(call, &server_mode_kind, SERVER, NULL);
}

static int plan_disk_mode(struct control_call *call)
{
	struct control_object *controller;

	return vhost_rpc_find_controller(call, &controller)
		       ?: control_setting_put(call, controller, NULL);
}

static int apply_disk_mode(struct control_call *call)
{
	return vhost_controller_set_poll_mode(control_get_string(call->params, "ctrlr"),
					      vhost_poll_mode_read(call->params, "mode"));
}

/* clang-format off */
const struct control_method vhost_poll_methods[] = {
	{
		.name = "ferrule_set_poll_mode",
		.help = "Sets whether reactors with no work poll or sleep, in place of --poll.",
		.plan = plan_server_mode,
		.phase = CONTROL_PHASE_OPTIONS,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("mode", CHOICE, REQUIRED, "default goes back to that of --poll", core_poll_mode_names)),
	}, {
		.name = "vhost_controller_set_poll_mode",
		.help = "Sets whether a controller's queues are polled, in place of its parameter `poll`.",
		.plan = plan_disk_mode,
		.apply = apply_disk_mode,
		.phase = CONTROL_PHASE_LAST,
		.params_code = CONTROL_INVALID_PARAMS,
		.failure_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("ctrlr", STRING, REQUIRED, "the controller's name"),
			CONTROL_PARAM("mode", CHOICE, REQUIRED, "default follows the server", core_poll_mode_names)),
	},
	{ 0 },
};
/* clang-format on */
