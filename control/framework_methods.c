/* The methods behind save_config, and those of a start that waits for RPC. */
#include <errno.h>
#include <string.h>

#include "control/internal.h"

/* Scripts may ask for these by name. */
static const char *const empty_subsystems[] = { "scheduler", "sock", "iobuf",	   "vmd", "fsdev",
						"accel",     "scsi", "vhost_scsi", NULL };

static int get_subsystems(struct control_call *call)
{
	call->result = control_new_array();
	for (size_t i = 0; control_subsystem_at(i); i++) {
		json_object *item = control_append_object(call->result);

		control_set_string(item, "subsystem", control_subsystem_at(i));

		json_object *depends_on = control_set_array(item, "depends_on");

		if (i > 0)
			control_append_string(depends_on, control_subsystem_at(i - 1));
	}
	return 0;
}

static int get_config(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");

	if (strcasecmp(name, "vhost") == 0)
		name = "vhost_blk";

	const char *subsystem;

	for (size_t i = 0; (subsystem = control_subsystem_at(i)); i++)
		if (strcasecmp(subsystem, name) == 0)
			break;
	if (!subsystem && control_choice_index(empty_subsystems, name) < 0)
		return core_fail(-ENOENT,
				 "there is no subsystem named %.64s; `ferrulectl rpc "
				 "framework_get_subsystems` shows them",
				 name);

	CONTROL_LOCK_SCOPE();
	call->result = control_print_calls(subsystem ?: name, NULL, true);
	return 0;
}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static enum { RUNNING, WAITING, FAILED } state;
static void (*resume)(void);

void control_init_hold(void (*function)(void))
{
	CORE_LOCK_SCOPE(&lock);

	state = WAITING;
	resume = function;
}

void control_init_end(bool succeeded)
{
	CORE_LOCK_SCOPE(&lock);

	if (state == WAITING)
		state = succeeded ? RUNNING : FAILED;
	pthread_cond_broadcast(&changed);
}

bool control_init_is_held(void)
{
	CORE_LOCK_SCOPE(&lock);

	return state != RUNNING;
}

static int wait_init(struct control_call *call)
{
	CORE_LOCK_SCOPE(&lock);

	while (state == WAITING)
		pthread_cond_wait(&changed, &lock);
	return state == RUNNING
		       ? 0
		       : core_fail(-ECANCELED, "the server did not start; its log says why");
}

static int start_init(struct control_call *call)
{
	pthread_mutex_lock(&lock);
	if (resume)
		resume();
	resume = NULL;
	pthread_mutex_unlock(&lock);
	return wait_init(call);
}

/* clang-format off */
const struct control_method control_framework_methods[] = {
	{
		.name = "framework_get_subsystems",
		.help = "Lists the parts of a saved config.",
		.run = get_subsystems,
		.early = true,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	}, {
		.name = "framework_get_config",
		.help = "Lists the calls that would build one subsystem again.",
		.run = get_config,
		.params_code = CONTROL_INVALID_PARAMS,
		.failure_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, REQUIRED, "as framework_get_subsystems lists it"),
			CONTROL_PARAM("with_batches", BOOL, IGNORED, "calls are listed one by one")),
	}, {
		.name = "framework_start_init",
		.help = "Ends the wait of --wait-for-rpc, and replies when the server has started.",
		.run = start_init,
		.early = true,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	}, {
		.name = "framework_wait_init",
		.help = "Replies when the server has started.",
		.run = wait_init,
		.early = true,
	},
	{ 0 },
};
/* clang-format on */
