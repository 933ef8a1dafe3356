/* The modules, and the table of their methods. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "control/internal.h"

static const struct control_module *modules[32] = { &control_runtime_module };

static const char *const aliases[][2] = {
	{ "bdev_aio_create", "construct_aio_bdev" },
	{ "bdev_aio_delete", "delete_aio_bdev" },
	{ "bdev_enable_histogram", "enable_bdev_histogram" },
	{ "bdev_error_create", "construct_error_bdev" },
	{ "bdev_error_delete", "delete_error_bdev" },
	{ "bdev_error_inject_error", "bdev_inject_error" },
	{ "bdev_get_bdevs", "get_bdevs" },
	{ "bdev_get_histogram", "get_bdev_histogram" },
	{ "bdev_get_iostat", "get_bdevs_iostat" },
	{ "bdev_lvol_clone", "clone_lvol_bdev" },
	{ "bdev_lvol_create", "construct_lvol_bdev" },
	{ "bdev_lvol_create_lvstore", "construct_lvol_store" },
	{ "bdev_lvol_delete", "destroy_lvol_bdev" },
	{ "bdev_lvol_delete_lvstore", "destroy_lvol_store" },
	{ "bdev_lvol_get_lvstores", "get_lvol_stores" },
	{ "bdev_lvol_resize", "resize_lvol_bdev" },
	{ "bdev_lvol_snapshot", "snapshot_lvol_bdev" },
	{ "bdev_malloc_create", "construct_malloc_bdev" },
	{ "bdev_malloc_delete", "delete_malloc_bdev" },
	{ "bdev_null_create", "construct_null_bdev" },
	{ "bdev_null_delete", "delete_null_bdev" },
	{ "bdev_nvme_attach_controller", "construct_nvme_bdev" },
	{ "bdev_nvme_detach_controller", "delete_nvme_controller" },
	{ "bdev_nvme_get_controllers", "get_nvme_controllers" },
	{ "bdev_nvme_set_hotplug", "set_bdev_nvme_hotplug" },
	{ "bdev_nvme_set_options", "set_bdev_nvme_options" },
	{ "bdev_passthru_create", "construct_passthru_bdev" },
	{ "bdev_passthru_delete", "delete_passthru_bdev" },
	{ "bdev_set_options", "set_bdev_options" },
	{ "bdev_set_qos_limit", "set_bdev_qos_limit" },
	{ "bdev_split_create", "construct_split_vbdev" },
	{ "bdev_split_delete", "destruct_split_vbdev" },
	{ "framework_get_config", "get_subsystem_config" },
	{ "framework_get_subsystems", "get_subsystems" },
	{ "framework_start_init", "start_subsystem_init" },
	{ "framework_wait_init", "wait_subsystem_init" },
	{ "log_clear_flag", "clear_log_flag" },
	{ "log_get_level", "get_log_level" },
	{ "log_get_print_level", "get_log_print_level" },
	{ "log_set_flag", "set_log_flag" },
	{ "log_set_level", "set_log_level" },
	{ "log_set_print_level", "set_log_print_level" },
	{ "rpc_get_methods", "get_rpc_methods" },
	{ "spdk_get_version", "get_spdk_version" },
	{ "spdk_kill_instance", "kill_instance" },
	{ "vhost_controller_set_coalescing", "set_vhost_controller_coalescing" },
	{ "vhost_create_blk_controller", "construct_vhost_blk_controller" },
	{ "vhost_delete_controller", "remove_vhost_controller" },
	{ "vhost_get_controllers", "get_vhost_controllers" },
};

static const char *exposed;

void control_module_add(const struct control_module *module)
{
	size_t count = 0;

	while (control_module_at(count))
		count++;
	if (count == CORE_ARRAY_SIZE(modules))
		abort();
	modules[count] = module;
}

const struct control_module *control_module_at(size_t index)
{
	return index < CORE_ARRAY_SIZE(modules) ? modules[index] : NULL;
}

/* Returns the method of this name, or with NULL the one at `index`. */
static const struct control_method *search(const char *name, size_t index)
{
	const struct control_module *module;

	for (size_t i = 0; (module = control_module_at(i)); i++)
		for (const struct control_method *const *table = module->methods; *table; table++)
			for (const struct control_method *method = *table; method->name; method++)
				if (name ? strcmp(method->name, name) == 0 : index-- == 0)
					return method;
	return NULL;
}

const struct control_method *control_method_at(size_t index)
{
	return search(NULL, index);
}

int control_method_find(const char *name, const struct control_method **method)
{
	struct control_guess guess = { .word = name };
	const struct control_method *other;

	for (size_t i = 0; i < CORE_ARRAY_SIZE(aliases); i++)
		if (strcmp(aliases[i][1], name) == 0)
			name = aliases[i][0];
	if ((*method = search(name, 0)))
		return 0;

	int rc = control_method_check_lacking(name);

	if (rc < 0)
		return rc;
	for (size_t i = 0; (other = control_method_at(i)); i++)
		control_guess_offer(&guess, other->name);
	if (guess.best)
		return core_fail(-ENOSYS, "Ferrule has no method \"%.64s\"; did you mean \"%s\"?",
				 name, guess.best);
	return core_fail(
		-ENOSYS,
		"Ferrule has no method \"%.64s\"; `ferrulectl rpc` lists those that it has", name);
}

const char *control_method_alias(const struct control_method *method)
{
	for (size_t i = 0; i < CORE_ARRAY_SIZE(aliases); i++)
		if (strcmp(aliases[i][0], method->name) == 0)
			return aliases[i][1];
	return NULL;
}

void control_methods_expose(const char *names)
{
	exposed = names;
}

bool control_method_is_exposed(const struct control_method *method)
{
	for (const char *name = exposed; name && *(name += strspn(name, ", "));) {
		size_t length = strcspn(name, ", ");

		if (length == strlen(method->name) && strncmp(name, method->name, length) == 0)
			return true;
		name += length;
	}
	return !exposed;
}

bool control_method_is_early(const struct control_method *method)
{
	return method->early || method->phase == CONTROL_PHASE_OPTIONS ||
	       !(method->run || method->plan);
}

bool control_method_is_current(const struct control_method *method)
{
	return control_init_is_held() ? control_method_is_early(method)
				      : strcmp(method->name, "framework_start_init") != 0;
}

int control_method_check(const struct control_method *method, json_object *params)
{
	int rc = control_json_check_memory()
			 ?: method->params ? control_params_check(method->params, params)
					   : 0;

	return rc < 0 ? core_fail(rc, "%s: %s", method->name, core_error()) : 0;
}

int control_check(const char *name, json_object *params)
{
	const struct control_method *method;

	return control_method_find(name, &method) ?: control_method_check(method, params);
}
