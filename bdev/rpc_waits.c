/* The methods that tell what a bdev's requests wait for, and which have failed. */
#include <errno.h>
#include <string.h>

#include "bdev/rpc.h"

void bdev_describe_waits(json_object *item, struct bdev *bdev)
{
	struct bdev_times times = { 0 };

	bdev_sum_times(bdev, &times);
	for (int kind = 0; kind < BDEV_TIME_COUNT; kind++)
		control_set(item, bdev_time_name(kind), json_object_new_uint64(times.ns[kind]));
}

static int get_waits(struct control_call *call)
{
	struct bdev **list = bdev_list();

	if (!list)
		return control_fail_memory();
	call->result = control_new_array();
	for (size_t i = 0; list[i]; i++) {
		json_object *item = control_append_object(call->result);
		struct bdev_info info;

		bdev_get_info(list[i], &info);
		control_set_string(item, "name", info.name);
		bdev_describe_waits(item, list[i]);
	}
	bdev_list_free(list);
	return 0;
}

static void set_age(json_object *item, const char *key, uint64_t then_ns)
{
	uint64_t now_ns = core_clock();

	control_set_int(item, key, (int64_t)((now_ns - CORE_MIN(then_ns, now_ns)) / CORE_MSEC));
}

static void describe_failures(json_object *array, struct bdev *bdev)
{
	struct bdev_failure failures[BDEV_FAILURES_KEPT];

	bdev_get_failures(bdev, failures);
	for (size_t i = 0; i < BDEV_FAILURES_KEPT && failures[i].status; i++) {
		json_object *item = control_append_object(array);

		set_age(item, "age_ms", failures[i].time_ns);
		control_set_string(item, "op", bdev_op_name(failures[i].op));
		control_set(item, "offset", json_object_new_uint64(failures[i].offset));
		control_set(item, "length", json_object_new_uint64(failures[i].length));
		control_set_int(item, "errno", -failures[i].status);
		control_set_string(item, "error", strerrordesc_np(-failures[i].status));
	}
}

static void describe_troubles(json_object *array, struct bdev *bdev)
{
	struct bdev_health health;

	bdev_get_health(bdev, &health);
	for (enum bdev_trouble trouble = 0; trouble < BDEV_TROUBLE_COUNT; trouble++) {
		const struct bdev_spell *spell = &health.spells[trouble];

		if (!spell->began_ns)
			continue;

		json_object *item = control_append_object(array);

		control_set_string(item, "state", bdev_trouble_name(trouble));
		set_age(item, "began_ms_ago", spell->began_ns);
		if (spell->ended_ns)
			set_age(item, "ended_ms_ago", spell->ended_ns);
	}
}

static int get_errors(struct control_call *call)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = NULL;
	int rc = bdev_rpc_find(control_get_string(call->params, "name"), &bdev);

	if (rc < 0)
		return rc;
	call->result = control_new_object();
	describe_failures(control_set_array(call->result, "requests"), bdev);
	describe_troubles(control_set_array(call->result, "troubles"), bdev);
	return 0;
}

/* clang-format off */
const struct control_method bdev_waits_methods[] = {
	{
		.name = "ferrule_get_waits",
		.help = "Lists each bdev with the nanoseconds that its requests have spent waiting for a `limit`, for `space`, for a `path` and in the `device`. Requests in flight count too, and no reset clears the sums.",
		.run = get_waits,
		.phase = CONTROL_PHASE_ADJUST,
		.params = CONTROL_NO_PARAMS,
	}, {
		.name = "ferrule_get_errors",
		.help = "Gives a bdev's last 8 failed `requests`, newest first, and when each of its storage's `troubles` last began and ended.",
		.run = get_errors,
		.phase = CONTROL_PHASE_ADJUST,
		.params = CONTROL_PARAMS(BDEV_NAME_PARAM),
	},
	{ 0 },
};
/* clang-format on */
