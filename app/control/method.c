#include "app/control/method.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static const struct control_method *tables[32] = {
	control_bdev_methods,	control_layer_methods,	     control_keyring_methods,
	control_nvme_methods,	control_nvme_option_methods, control_nvme_report_methods,
	control_report_methods, control_runtime_methods,     control_split_methods,
};

void control_methods_add(const struct control_method *table)
{
	for (size_t i = 0; i < CORE_ARRAY_SIZE(tables); i++) {
		if (!tables[i]) {
			tables[i] = table;
			return;
		}
	}
	abort();
}

const struct control_method *control_method_at(size_t index)
{
	for (size_t i = 0; i < CORE_ARRAY_SIZE(tables) && tables[i]; i++)
		for (const struct control_method *method = tables[i]; method->name; method++)
			if (index-- == 0)
				return method;
	return NULL;
}

int control_method_find(const char *name, const struct control_method **method)
{
	struct control_guess guess = { .word = name };
	const struct control_method *other;

	for (size_t i = 0; (*method = control_method_at(i)); i++)
		if (strcmp((*method)->name, name) == 0)
			return 0;
	for (size_t i = 0; (other = control_method_at(i)); i++)
		control_guess_offer(&guess, other->name);
	if (guess.best)
		return core_fail(-ENOSYS, "Ferrule has no method \"%.64s\"; did you mean \"%s\"?",
				 name, guess.best);
	return core_fail(-ENOSYS,
			 "Ferrule has no method \"%.64s\"; rpc_get_methods lists those that it has",
			 name);
}

int control_method_check(const struct control_method *method, json_object *params)
{
	int rc = method->params ? control_params_check(method->params, params) : 0;

	return rc < 0 ? core_fail(rc, "%s: %s", method->name, core_error()) : 0;
}

int control_method_call(const char *name, json_object *params)
{
	struct control_call call = { .params = params };
	int rc;

	if ((rc = control_method_find(name, &call.method)) < 0 ||
	    (rc = control_method_check(call.method, params)) < 0)
		return rc;
	rc = call.method->run ? call.method->run(&call) : 0;
	json_object_put(call.result);
	return rc;
}
