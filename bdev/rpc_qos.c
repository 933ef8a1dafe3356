/* Methods for the rate limits of bdevs, and of groups of them. */
#include <errno.h>
#include <string.h>

#include "bdev/rpc.h"

/* SPDK rounds a limit of requests up to a multiple of this, and configs rely on the result. */
#define IOS_STEP 1000

static const struct {
	const char *key;
	uint64_t unit;
} kinds[BDEV_QOS_COUNT] = {
	[BDEV_QOS_IOS] = { "rw_ios_per_sec", 1 },
	[BDEV_QOS_BYTES] = { "rw_mbytes_per_sec", CORE_MIB },
	[BDEV_QOS_READ_BYTES] = { "r_mbytes_per_sec", CORE_MIB },
	[BDEV_QOS_WRITE_BYTES] = { "w_mbytes_per_sec", CORE_MIB },
};

static void read_rates(json_object *params, uint64_t rates[BDEV_QOS_COUNT])
{
	for (int kind = 0; kind < BDEV_QOS_COUNT; kind++)
		rates[kind] = control_get_int(params, kinds[kind].key, 0) * kinds[kind].unit;
}

/* Fills in each limit, from `earlier` if it is left out. Returns whether any was given. */
static bool complete_rates(json_object *params, json_object *earlier, const char *name)
{
	bool any = false;

	for (int kind = 0; kind < BDEV_QOS_COUNT; kind++) {
		const char *key = kinds[kind].key;
		int64_t value = control_get_int(params, key, control_get_int(earlier, key, 0));

		any |= json_object_object_get(params, key) != NULL;
		/* No storage is this fast, so a higher limit means the same. */
		value = CORE_MIN(value, (int64_t)UINT32_MAX / IOS_STEP * IOS_STEP);
		if (kind == BDEV_QOS_IOS && value % IOS_STEP) {
			value += IOS_STEP - value % IOS_STEP;
			core_log(CORE_LOG_NOTICE, "%s: %s is rounded up to %ld", name, key, value);
		}
		control_set_int(params, key, value);
	}
	return any;
}

static void write_rates(json_object *object, const uint64_t rates[BDEV_QOS_COUNT])
{
	for (int kind = 0; kind < BDEV_QOS_COUNT; kind++)
		control_set_int(object, kinds[kind].key, (int64_t)(rates[kind] / kinds[kind].unit));
}

void bdev_qos_describe(json_object *item, struct bdev *bdev)
{
	struct bdev_qos_info info;

	bdev_qos_get(bdev, &info);
	write_rates(control_set_object(item, "assigned_rate_limits"), info.rates);
	if (info.group[0]) {
		json_object *group = control_set_object(item, "qos_group");

		control_set_string(group, "name", info.group);
		write_rates(group, info.group_rates);
	}
}

static int find_group(struct control_call *call, const char *name, struct control_object **group)
{
	*group = control_object_find(call, "group", name);
	return *group ? 0
		      : core_fail(-ENODEV,
				  "group %.64s does not exist; ferrule_qos_group_set makes one",
				  name);
}

static int plan_limit(struct control_call *call)
{
	const char *group = control_get_string(call->params, "group");
	struct control_object *provider, *found;
	char name[BDEV_NAME_MAX + 1];
	int rc = bdev_rpc_target(call, &provider, name);

	/* While a file is loaded, a script may yet make the group. */
	if (rc < 0 ||
	    (group && group[0] && !call->place && (rc = find_group(call, group, &found)) < 0))
		return rc;

	json_object *earlier = control_setting_get(provider, call->method->name, name);

	if (!complete_rates(call->params, earlier, name) && !group)
		return core_fail(
			-EINVAL,
			"bdev %s: no limit is given; give one such as rw_ios_per_sec, or a group",
			name);
	if (!group && control_get_string(earlier, "group"))
		control_set_string(call->params, "group", control_get_string(earlier, "group"));
	return control_setting_put(call, provider, name);
}

static int apply_limit(struct control_call *call)
{
	uint64_t rates[BDEV_QOS_COUNT];

	read_rates(call->params, rates);
	return bdev_qos_set(control_get_string(call->params, "name"), rates,
			    control_get_string(call->params, "group") ?: "");
}

static int set_group(const struct control_step *step)
{
	uint64_t rates[BDEV_QOS_COUNT];

	read_rates(step->params, rates);
	return bdev_qos_group_set(step->name, rates);
}

static int stop_group(const struct control_step *step)
{
	return bdev_qos_group_delete(step->name);
}

static const struct control_kind group_kind = {
	.noun = "group",
	.subsystem = "bdev",
	.stop_may_fail = true,
	.can_stand_by = control_always,
	.start = set_group,
	.update = set_group,
	.stop = stop_group,
};

static int group_set(struct control_call *call)
{
	const char *name = control_get_string(call->params, "group");
	struct control_object *group = control_object_find(call, "group", name);

	complete_rates(call->params, group ? group->spec.params : NULL, name);
	return group ? control_object_edit(call, group, call->params)
		     : control_object_add(call, &group_kind, name, NULL);
}

/* A member whose storage is away counts too. */
static int group_delete(struct control_call *call)
{
	const char *name = control_get_string(call->params, "group");
	struct control_object *group;

	CONTROL_FOREACH_OBJECT(object) {
		CONTROL_FOREACH_ITEM(setting, object->spec.settings) {
			json_object *params = json_object_object_get(setting, "params");

			if (name[0] && strcmp(control_get_string(params, "group") ?: "", name) == 0)
				return core_fail(-EBUSY,
						 "group %s: bdev %s is in it; give that the group "
						 "\"\" first",
						 name, control_get_string(params, "name"));
		}
	}
	return find_group(call, name, &group) ?: control_object_remove(call, group);
}

/* clang-format off */
#define GROUP_PARAM CONTROL_PARAM("group", STRING, REQUIRED, "the group's name")
#define RATE_PARAMS                                                                        \
	CONTROL_PARAM("rw_ios_per_sec", U63, OPTIONAL, "reads and writes a second, rounded up to thousands"), \
	CONTROL_PARAM("rw_mbytes_per_sec", U63, OPTIONAL, "MiB read and written a second"), \
	CONTROL_PARAM("r_mbytes_per_sec", U63, OPTIONAL, "MiB read a second"),              \
	CONTROL_PARAM("w_mbytes_per_sec", U63, OPTIONAL, "MiB written a second")

const struct control_method bdev_qos_methods[] = {
	{
		.name = "bdev_set_qos_limit",
		.help = "Limits a bdev's rates. 0 lifts a limit, and one that is left out stays.",
		.plan = plan_limit,
		.apply = apply_limit,
		.target = "name",
		.phase = CONTROL_PHASE_ADJUST,
		.params = CONTROL_PARAMS(
			BDEV_NAME_PARAM,
			RATE_PARAMS,
			CONTROL_PARAM("group", STRING, OPTIONAL, "a group whose limits it also shares; empty to leave it")),
	}, {
		.name = "ferrule_qos_group_set",
		.help = "Creates or changes a group, whose limits hold for all its bdevs together.",
		.plan = group_set,
		.phase = CONTROL_PHASE_OPTIONS,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(GROUP_PARAM, RATE_PARAMS),
	}, {
		.name = "ferrule_qos_group_delete",
		.help = "Deletes a group that has no bdevs.",
		.plan = group_delete,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(GROUP_PARAM),
	},
	{ 0 },
};
/* clang-format on */
