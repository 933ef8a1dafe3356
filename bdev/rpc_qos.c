/* Methods for the rate limits of bdevs, and of groups of them. */
#include <errno.h>
#include <string.h>

#include "bdev/rpc.h"

/* SPDK rounds a limit of requests up to a multiple of this, and configs rely on the result. */
#define IOS_STEP 1000
/* No storage is this fast, so a higher limit means the same. */
#define IOS_MAX ((uint64_t)UINT32_MAX / IOS_STEP * IOS_STEP)
#define BYTES_MAX (IOS_MAX * CORE_MIB)
/* Less is a forgotten unit, and would hang the guest. */
#define BYTES_MIN (4 * CORE_KIB)
#define BURST_SECONDS "burst_seconds"
#define BURST_SECONDS_USUAL 60
#define BURST_SECONDS_MAX 86400

static const struct {
	const char *key;
	uint64_t min, max;
	const char *spdk_key; /* NULL if SPDK has no such limit */
	uint64_t spdk_unit, spdk_step;
} kinds[BDEV_QOS_COUNT] = {
	/* clang-format off */
	[BDEV_QOS_IOS] = { "ios_per_sec", 1, IOS_MAX, "rw_ios_per_sec", 1, IOS_STEP },
	[BDEV_QOS_BYTES] = { "bytes_per_sec", BYTES_MIN, BYTES_MAX, "rw_mbytes_per_sec", CORE_MIB, CORE_MIB },
	[BDEV_QOS_READ_BYTES] = { "read_bytes_per_sec", BYTES_MIN, BYTES_MAX, "r_mbytes_per_sec", CORE_MIB, CORE_MIB },
	[BDEV_QOS_WRITE_BYTES] = { "write_bytes_per_sec", BYTES_MIN, BYTES_MAX, "w_mbytes_per_sec", CORE_MIB, CORE_MIB },
	[BDEV_QOS_BURST_IOS] = { .key = "burst_ios_per_sec", .min = 1, .max = IOS_MAX },
	[BDEV_QOS_BURST_BYTES] = { .key = "burst_bytes_per_sec", .min = BYTES_MIN, .max = BYTES_MAX },
	/* clang-format on */
};

const char *bdev_qos_name(enum bdev_qos_kind kind)
{
	return kinds[kind].key;
}

/* ---- Parameters ---- */

static bool has(json_object *params, const char *key)
{
	return key && json_object_object_get(params, key);
}

static bool gives(json_object *params, enum bdev_qos_kind kind)
{
	return has(params, kinds[kind].key) || has(params, kinds[kind].spdk_key);
}

static uint64_t read_spdk_rate(json_object *params, enum bdev_qos_kind kind, const char *name)
{
	const char *key = kinds[kind].spdk_key;
	uint64_t value = control_get_int(params, key, 0), step = kinds[kind].spdk_step;
	uint64_t rate = CORE_MIN(value, IOS_MAX) * kinds[kind].spdk_unit;

	if (rate % step) {
		rate += step - rate % step;
		core_log(CORE_LOG_NOTICE, "%s: %s is rounded up to %lu; %s is exact", name, key,
			 rate, kinds[kind].key);
	}
	return rate;
}

/* Changes the limits that the parameters give. */
static void read_limits(json_object *params, const char *name, struct bdev_qos_limits *limits)
{
	for (int kind = 0; kind < BDEV_QOS_COUNT; kind++) {
		uint64_t rate =
			control_get_int(params, kinds[kind].key, (int64_t)limits->rates[kind]);

		limits->rates[kind] = has(params, kinds[kind].spdk_key)
					      ? read_spdk_rate(params, kind, name)
					      : CORE_MIN(rate, kinds[kind].max);
	}
	limits->burst_seconds = control_get_int(params, BURST_SECONDS, limits->burst_seconds);
}

/* In SPDK's terms where those are exact, so that SPDK and earlier releases can load the call. */
static void write_params(json_object *params, const struct bdev_qos_limits *limits)
{
	for (int kind = 0; kind < BDEV_QOS_COUNT; kind++) {
		const char *spdk_key = kinds[kind].spdk_key;
		uint64_t rate = limits->rates[kind];

		control_unset(params, kinds[kind].key);
		if (spdk_key)
			control_unset(params, spdk_key);
		if (spdk_key && rate % kinds[kind].spdk_step == 0)
			control_set_int(params, spdk_key, (int64_t)(rate / kinds[kind].spdk_unit));
		else if (rate)
			control_set_int(params, kinds[kind].key, (int64_t)rate);
	}
	control_unset(params, BURST_SECONDS);
	if (limits->burst_seconds)
		control_set_int(params, BURST_SECONDS, limits->burst_seconds);
}

static int check_rates(json_object *params, const char *name, const struct bdev_qos_limits *limits)
{
	for (int kind = 0; kind < BDEV_QOS_COUNT; kind++) {
		uint64_t rate = limits->rates[kind];

		if (has(params, kinds[kind].key) && has(params, kinds[kind].spdk_key))
			return core_fail(-EINVAL, "%s: %s and %s set the same limit; give one",
					 name, kinds[kind].key, kinds[kind].spdk_key);
		if (rate && rate < kinds[kind].min)
			return core_fail(
				-EINVAL,
				"%s: %lu bytes a second would hang a guest; give at least %lu",
				name, rate, kinds[kind].min);
	}
	return 0;
}

/* A burst from an earlier call ends when its limit is lifted, or is raised to meet it. */
static int settle_burst(json_object *params, const char *name, struct bdev_qos_limits *limits)
{
	bool has_burst = false;

	for (int kind = 0; kind < BDEV_QOS_BURSTS; kind++) {
		uint64_t rate = limits->rates[kind],
			 *peak = &limits->rates[BDEV_QOS_BURST_IOS + kind];
		bool fits = rate && *peak > rate;

		if (*peak && !fits && gives(params, BDEV_QOS_BURST_IOS + kind))
			return core_fail(
				-EINVAL,
				"%s: a burst of %lu %s a second needs a limit to rise from; "
				"give a lower one too",
				name, *peak, kind == BDEV_QOS_IOS ? "requests" : "bytes");
		*peak = fits ? *peak : 0;
		has_burst |= fits;
	}
	if (limits->burst_seconds > BURST_SECONDS_MAX)
		return core_fail(-EINVAL, "%s: a burst lasts at most %d seconds; give fewer", name,
				 BURST_SECONDS_MAX);
	if (!has_burst && control_get_int(params, BURST_SECONDS, 0))
		return core_fail(-EINVAL, "%s: the burst has a length and no rate; give that too",
				 name);
	limits->burst_seconds = has_burst ? limits->burst_seconds ?: BURST_SECONDS_USUAL : 0;
	return 0;
}

/* Takes each limit from `earlier` if it is left out. */
static int merge_limits(json_object *params, json_object *earlier, const char *name,
			struct bdev_qos_limits *limits)
{
	*limits = (struct bdev_qos_limits){ 0 };
	read_limits(earlier, name, limits);
	read_limits(params, name, limits);
	return check_rates(params, name, limits) ?: settle_burst(params, name, limits);
}

static bool gives_any(json_object *params)
{
	bool any = has(params, BURST_SECONDS);

	for (int kind = 0; kind < BDEV_QOS_COUNT; kind++)
		any |= gives(params, kind);
	return any;
}

/* ---- Reports ---- */

static void describe_as_spdk(json_object *item, const struct bdev_qos_limits *limits)
{
	for (int kind = 0; kinds[kind].spdk_key; kind++) {
		uint64_t unit = kinds[kind].spdk_unit;

		control_set_int(item, kinds[kind].spdk_key,
				(int64_t)((limits->rates[kind] + unit - 1) / unit));
	}
}

static void describe_exactly(json_object *item, const struct bdev_qos_status *status)
{
	const struct bdev_qos_limits *limits = &status->limits;
	json_object *rates = control_set_object(item, "rate_limits");

	for (int kind = 0; kind < BDEV_QOS_COUNT; kind++)
		if (limits->rates[kind])
			control_set_int(rates, kinds[kind].key, (int64_t)limits->rates[kind]);
	if (limits->burst_seconds) {
		control_set_int(rates, BURST_SECONDS, limits->burst_seconds);
		control_set_int(rates, "burst_seconds_left", status->burst_seconds_left);
	}
}

void bdev_qos_describe(json_object *item, struct bdev *bdev)
{
	struct bdev_qos_info info;

	bdev_qos_get(bdev, &info);
	describe_as_spdk(control_set_object(item, "assigned_rate_limits"), &info.own.limits);
	describe_exactly(item, &info.own);
	if (info.group[0]) {
		json_object *group = control_set_object(item, "qos_group");

		control_set_string(group, "name", info.group);
		describe_as_spdk(group, &info.shared.limits);
		describe_exactly(group, &info.shared);
	}
}

static void describe_group(void *array, const char *name, const struct bdev_qos_status *status)
{
	json_object *item = control_append_object(array);

	control_set_string(item, "name", name);
	describe_exactly(item, status);
}

/* A member whose storage is away counts too. Under the lock of the objects. */
static json_object *list_members(const char *group)
{
	json_object *names = control_new_array();

	CONTROL_FOREACH_OBJECT(object) {
		CONTROL_FOREACH_ITEM(setting, object->spec.settings) {
			json_object *params = json_object_object_get(setting, "params");

			if (group[0] &&
			    strcmp(control_get_string(params, "group") ?: "", group) == 0)
				control_append_string(names, control_get_string(params, "name"));
		}
	}
	return names;
}

static int get_groups(struct control_call *call)
{
	call->result = control_new_array();
	bdev_qos_visit_groups(describe_group, call->result);

	CONTROL_LOCK_SCOPE();
	CONTROL_FOREACH_ITEM(item, call->result)
		control_set(item, "bdevs", list_members(control_get_string(item, "name") ?: ""));
	return 0;
}

/* ---- Changes ---- */

static int find_group(struct control_call *call, const char *name, struct control_object **group)
{
	*group = control_object_find(call, "group", name);
	return *group ? 0 : core_fail(-ENODEV, BDEV_QOS_NO_GROUP, name);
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
	struct bdev_qos_limits limits;

	if (!gives_any(call->params) && !group)
		return core_fail(
			-EINVAL,
			"bdev %s: no limit is given; give one such as ios_per_sec, or a group",
			name);
	if ((rc = merge_limits(call->params, earlier, name, &limits)) < 0)
		return rc;
	write_params(call->params, &limits);
	if (!group && control_get_string(earlier, "group"))
		control_set_string(call->params, "group", control_get_string(earlier, "group"));
	return control_setting_put(call, provider, name);
}

static int apply_limit(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	struct bdev_qos_limits limits;

	return merge_limits(call->params, NULL, name, &limits)
		       ?: bdev_qos_set(name, &limits, control_get_string(call->params, "group"));
}

static int set_group(const struct control_step *step)
{
	struct bdev_qos_limits limits;

	return merge_limits(step->params, NULL, step->name, &limits)
		       ?: bdev_qos_group_set(step->name, &limits);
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
	struct bdev_qos_limits limits;
	int rc = merge_limits(call->params, group ? group->spec.params : NULL, name, &limits)
			 ?: group ? control_object_edit(call, group, call->params)
				  : control_object_add(call, &group_kind, name, &group);

	if (rc == 0)
		write_params(group->spec.params, &limits);
	return rc;
}

static int group_delete(struct control_call *call)
{
	const char *name = control_get_string(call->params, "group");
	CONTROL_AUTO_PUT json_object *members = list_members(name);
	struct control_object *group;

	if (control_count(members))
		return core_fail(-EBUSY, BDEV_QOS_GROUP_IN_USE, name,
				 json_object_get_string(control_item(members, 0)));
	return control_json_check_memory() ?: find_group(call, name, &group) ?: control_object_remove(call, group);
}

/* clang-format off */
#define GROUP_PARAM CONTROL_PARAM("group", STRING, REQUIRED, "the group's name")
#define RATE_PARAMS \
	CONTROL_PARAM("ios_per_sec", U63, OPTIONAL, "reads and writes a second, exactly"), \
	CONTROL_PARAM("bytes_per_sec", U63, OPTIONAL, "bytes read and written a second"), \
	CONTROL_PARAM("read_bytes_per_sec", U63, OPTIONAL, "bytes read a second"), \
	CONTROL_PARAM("write_bytes_per_sec", U63, OPTIONAL, "bytes written a second"), \
	CONTROL_PARAM("burst_ios_per_sec", U63, OPTIONAL, "what ios_per_sec may rise to after a lull"), \
	CONTROL_PARAM("burst_bytes_per_sec", U63, OPTIONAL, "what bytes_per_sec may rise to after a lull"), \
	CONTROL_PARAM(BURST_SECONDS, U32, OPTIONAL, "how long a burst may last; 60 by default, or with 0"), \
	CONTROL_PARAM("rw_ios_per_sec", U63, OPTIONAL, "as ios_per_sec, but rounded up to thousands"), \
	CONTROL_PARAM("rw_mbytes_per_sec", U63, OPTIONAL, "as bytes_per_sec, in MiB"), \
	CONTROL_PARAM("r_mbytes_per_sec", U63, OPTIONAL, "as read_bytes_per_sec, in MiB"), \
	CONTROL_PARAM("w_mbytes_per_sec", U63, OPTIONAL, "as write_bytes_per_sec, in MiB")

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
	}, {
		.name = "ferrule_qos_get_groups",
		.help = "Lists each group's `name`, `rate_limits` and `bdevs`.",
		.run = get_groups,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	},
	{ 0 },
};
/* clang-format on */
