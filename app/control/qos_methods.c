/* Methods for the rate limits of bdevs, and of groups of them. */
#include <errno.h>

#include "app/control/qos.h"
#include "app/control/record.h"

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

/* Returns whether any limit was given. */
static bool read_rates(json_object *params, const char *name, uint64_t rates[BDEV_QOS_COUNT])
{
	bool any = false;

	for (int kind = 0; kind < BDEV_QOS_COUNT; kind++) {
		int64_t value = control_get_int(params, kinds[kind].key, -1);

		/* No storage is this fast, so a higher limit means the same. */
		value = CORE_MIN(value, (int64_t)UINT32_MAX / IOS_STEP * IOS_STEP);
		if (kind == BDEV_QOS_IOS && value > 0 && value % IOS_STEP) {
			value += IOS_STEP - value % IOS_STEP;
			core_log(CORE_LOG_NOTICE, "%s: %s is rounded up to %ld", name,
				 kinds[kind].key, value);
		}
		rates[kind] = value < 0 ? BDEV_QOS_KEEP : value * kinds[kind].unit;
		any |= value >= 0;
	}
	return any;
}

static void write_rates(json_object *object, const uint64_t rates[BDEV_QOS_COUNT])
{
	for (int kind = 0; kind < BDEV_QOS_COUNT; kind++)
		control_set_int(object, kinds[kind].key, (int64_t)(rates[kind] / kinds[kind].unit));
}

void control_qos_describe(json_object *item, struct bdev *bdev)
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

static int set_limit(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	const char *group = control_get_string(call->params, "group");
	uint64_t rates[BDEV_QOS_COUNT];

	if (!read_rates(call->params, name, rates) && !group)
		return core_fail(
			-EINVAL,
			"bdev %s: no limit is given; give one such as rw_ios_per_sec, or a group",
			name);

	int rc = bdev_qos_set(name, rates, group);

	/* A whole call replaces the earlier ones where they are saved, whose groups may be gone. */
	if (rc == 0 && group)
		write_rates(call->params, rates);
	return rc;
}

static int group_set(struct control_call *call)
{
	const char *name = control_get_string(call->params, "group");
	uint64_t rates[BDEV_QOS_COUNT];

	read_rates(call->params, name, rates);

	int rc = bdev_qos_group_set(name, rates);

	if (rc == 0)
		write_rates(call->params, rates);
	return rc;
}

static int group_delete(struct control_call *call)
{
	return bdev_qos_group_delete(control_get_string(call->params, "group"));
}

/* clang-format off */
#define GROUP_PARAM CONTROL_PARAM("group", STRING, REQUIRED, "the group's name")
#define RATE_PARAMS                                                                        \
	CONTROL_PARAM("rw_ios_per_sec", U63, OPTIONAL, "reads and writes a second, rounded up to thousands"), \
	CONTROL_PARAM("rw_mbytes_per_sec", U63, OPTIONAL, "MiB read and written a second"), \
	CONTROL_PARAM("r_mbytes_per_sec", U63, OPTIONAL, "MiB read a second"),              \
	CONTROL_PARAM("w_mbytes_per_sec", U63, OPTIONAL, "MiB written a second")

const struct control_method control_qos_methods[] = {
	{
		.name = "bdev_set_qos_limit",
		.help = "Limits a bdev's rates. 0 lifts a limit, and one that is left out stays.",
		.run = set_limit,
		.phase = CONTROL_PHASE_ADJUST,
		.params = CONTROL_PARAMS(
			CONTROL_NAME_PARAM,
			RATE_PARAMS,
			CONTROL_PARAM("group", STRING, OPTIONAL, "a group whose limits it also shares; empty to leave it")),
	}, {
		.name = "ferrule_qos_group_set",
		.help = "Creates or changes a group, whose limits hold for all its bdevs together.",
		.run = group_set,
		.phase = CONTROL_PHASE_OPTIONS,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(GROUP_PARAM, RATE_PARAMS),
	}, {
		.name = "ferrule_qos_group_delete",
		.help = "Deletes a group that has no bdevs.",
		.run = group_delete,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(GROUP_PARAM),
	},
	{ 0 },
};
/* clang-format on */
