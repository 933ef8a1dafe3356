#include "app/check.h"

#include <stdlib.h>

#include "app/flags.h"
#include "control/control.h"

static const struct server_options *const options = &server_options;

static int check_rpc_socket(void)
{
	if (options->rpc_path && !options->no_rpc && core_socket_check(options->rpc_path) < 0)
		return core_fail(-EINVAL, "RPC %s (-r PATH)", core_error());
	return 0;
}

int server_check(int (*add_flags)(void))
{
	int has_state = options->state_file ? control_state_find(options->state_file) : 0;
	int rc = CORE_MIN(has_state, 0) ?: check_rpc_socket();

	if (rc < 0)
		return rc;
	control_set_starting(true);
	if (options->ignore_errors && !has_state)
		control_config_ignore_errors();
	if (has_state)
		rc = control_state_load(options->state_file, add_flags);
	else
		rc = options->config ? control_config_load(options->config, add_flags)
				     : add_flags();
	if (rc < 0 || (rc = control_load_check()) < 0)
		return rc;
	core_log(CORE_LOG_NOTICE, "no fault found in the flags%s%s",
		 has_state ? " or the state file " : options->config ? " or the config " : "",
		 has_state ? options->state_file : options->config ?: "");
	return 0;
}
