#include "app/control/saved_rules.h"

#include <stdio.h>
#include <string.h>

#include "app/control/discovery.h"
#include "app/control/record.h"

static const struct control_rule_kind key = { "keyring", NULL }, options = { "bdev", NULL },
				      group = { "bdev", NULL }, bdev = { "bdev", "" },
				      split = { "bdev", "p#" }, nvme = { "bdev", "n#" },
				      discovery = { "bdev", "#n#" },
				      controller = { "vhost_blk", NULL };

/* clang-format off */
#define OBJECT(kind_, key_, creator_, deleter_, ...)                                                \
	{ (creator_), CONTROL_CREATES, &(kind_), (key_), .deleter = (deleter_), __VA_ARGS__ },      \
	{ (deleter_), CONTROL_DELETES, &(kind_), .key = (key_) }
#define BDEV(module, ...) \
	OBJECT(bdev, "name", "bdev_" module "_create", "bdev_" module "_delete", __VA_ARGS__)
#define BDEV_SETTING(method_, key_, ...) \
	{ (method_), CONTROL_SETS, &bdev, (key_), .bdev = (key_), __VA_ARGS__ }

static const struct control_rule rules[] = {
	OBJECT(key, "name", "keyring_file_add_key", "keyring_file_remove_key", .path = "path"),
	{ "bdev_nvme_set_options", CONTROL_SETS, .kind = &options },
	OBJECT(group, "group", "ferrule_qos_group_set", "ferrule_qos_group_delete"),
	BDEV("null"),
	BDEV("malloc"),
	BDEV("aio", .path = "filename"),
	BDEV("uring", .path = "filename"),
	BDEV("delay"),
	{ "bdev_error_create", CONTROL_CREATES, &bdev, "base_name", "EE_", .deleter = "bdev_error_delete" },
	{ "bdev_error_delete", CONTROL_DELETES, &bdev, .key = "name" },
	OBJECT(split, "base_bdev", "bdev_split_create", "bdev_split_delete"),
	OBJECT(nvme, "name", "bdev_nvme_attach_controller", "bdev_nvme_detach_controller"),
	OBJECT(discovery, "name", "bdev_nvme_start_discovery", "bdev_nvme_stop_discovery"),
	BDEV_SETTING("bdev_null_resize", "name"),
	BDEV_SETTING("bdev_delay_update_latency", "delay_bdev_name", .facet = "latency_type"),
	BDEV_SETTING("bdev_enable_histogram", "name"),
	BDEV_SETTING("bdev_nvme_set_multipath_policy", "name"),
	BDEV_SETTING("bdev_set_qos_limit", "name"),
	OBJECT(controller, "ctrlr", "vhost_create_blk_controller", "vhost_delete_controller", .bdev = "dev_name"),
	{ "vhost_controller_set_coalescing", CONTROL_SETS, &controller, .key = "ctrlr" },
};
/* clang-format on */

const struct control_rule *control_rule_find(const char *method)
{
	for (size_t i = 0; i < CORE_ARRAY_SIZE(rules); i++)
		if (strcmp(rules[i].method, method) == 0)
			return &rules[i];
	return NULL;
}

bool control_rule_names_bdev(const struct control_rule *rule)
{
	return rule->kind == &bdev || rule->kind == &split;
}

bool control_rule_makes(const struct control_rule *rule, const char *name, const char *candidate)
{
	const char *suffix = rule->kind->bdev_suffix;

	if (rule->action != CONTROL_CREATES || !suffix ||
	    strncmp(name, candidate, strlen(name)) != 0)
		return false;
	candidate += strlen(name);
	/* A controller that serves one namespace gives it its own name. */
	if (rule->kind == &nvme && !*candidate)
		return true;
	for (; *suffix; suffix++) {
		size_t length =
			*suffix == '#' ? strspn(candidate, "0123456789") : *candidate == *suffix;

		if (length == 0)
			return false;
		candidate += length;
	}
	return !*candidate;
}

static bool read_address(json_object *params, struct nvme_transport_id *trid)
{
	struct nvme_options path = { .policy = nvme_default_policy };
	bool good = control_nvme_read_trid(params, &path.trid) == 0 &&
		    nvme_options_normalize(&path) == 0;

	*trid = path.trid;
	return good;
}

static bool same_path(const struct nvme_transport_id *a, const struct nvme_transport_id *b)
{
	return strcmp(a->trtype, b->trtype) == 0 && strcmp(a->traddr, b->traddr) == 0 &&
	       strcmp(a->trsvcid, b->trsvcid) == 0 && strcmp(a->hostaddr, b->hostaddr) == 0 &&
	       strcmp(a->hostsvcid, b->hostsvcid) == 0;
}

static bool is_attached(json_object *made)
{
	CONTROL_AUTO_NVME_LIST struct bdev_nvme_ctrlr_info *list = NULL;
	struct nvme_transport_id trid;

	if (bdev_nvme_list(control_get_string(made, "name"), &list) < 0)
		return false;
	if (!read_address(made, &trid))
		return true;
	for (unsigned i = 0; i < list->path_count; i++)
		if (same_path(&list->paths[i].options.trid, &trid))
			return true;
	return false;
}

bool control_rule_reaches(const struct control_rule *rule, json_object *params, json_object *made,
			  bool ran)
{
	struct nvme_transport_id a, b;

	if (rule->kind != &nvme)
		return true;
	if (ran)
		return rule->action == CONTROL_DELETES && !is_attached(made);
	/* A drive that is attached at a new address has moved from the old one. */
	if (rule->action == CONTROL_CREATES)
		return !read_address(params, &a) || !read_address(made, &b) || same_path(&a, &b) ||
		       strcmp(b.trtype, "PCIe") == 0;
	json_object_object_foreach(params, field, value) {
		const char *wanted = json_object_get_string(value),
			   *has = control_get_string(made, field);

		if (wanted && wanted[0] && has && strcasecmp(wanted, has) != 0)
			return false;
	}
	return true;
}

/*
 * A split that waited for its base has chosen the size of its parts since. A null disk that has
 * grown must be that large before it is split again. Discovery has numbered subsystems.
 */
void control_rule_refresh(const struct control_rule *rule, json_object *params)
{
	static const char *const sizes[] = { "split_size_mb", "split_size_bytes", "num_blocks" };
	char name[BDEV_NAME_MAX + 3];

	if (rule->kind == &discovery)
		control_discovery_pin_names(params);
	if (rule->action != CONTROL_CREATES || !control_rule_names_bdev(rule) || rule->prefix)
		return;
	snprintf(name, sizeof(name), rule->kind == &split ? "%sp0" : "%s",
		 control_get_string(params, rule->key));

	CONTROL_AUTO_PUT json_object *made = control_record_params(name);

	for (size_t i = 0; i < CORE_ARRAY_SIZE(sizes); i++) {
		if (control_get_int(made, sizes[i], 0)) {
			json_object_object_del(params, "split_size_bytes");
			control_set_int(params, sizes[i], control_get_int(made, sizes[i], 0));
			return;
		}
	}
}

bool control_rule_is_needed(const struct control_rule *rule, const char *name, json_object *user)
{
	return rule->kind == &key &&
	       (strcmp(control_get_string(user, "dhchap_key") ?: "", name) == 0 ||
		strcmp(control_get_string(user, "dhchap_ctrlr_key") ?: "", name) == 0);
}
