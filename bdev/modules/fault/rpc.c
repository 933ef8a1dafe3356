/* Methods for the layers that make a bdev faulty or slow: error and delay. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "bdev/modules/fault/fault.h"
#include "bdev/rpc.h"

#define LATENCY_MAX_US (3600 * CORE_SEC / CORE_USEC)

static int start_error(const struct control_step *step)
{
	uuid_t uuid;

	bdev_rpc_get_uuid(step->params, uuid);
	return bdev_error_create(step->name, step->need, uuid);
}

static int create_error(struct control_call *call)
{
	const char *base = control_get_string(call->params, "base_name");
	char name[BDEV_NAME_MAX + 1];

	if (snprintf(name, sizeof(name), "EE_%s", base) > BDEV_NAME_MAX)
		return core_fail(-ENAMETOOLONG,
				 "bdev EE_%.32s...: the name is over %d bytes; give "
				 "the base a shorter one",
				 base, BDEV_NAME_MAX);
	return control_object_add(call, call->method->kind, name, NULL);
}

static const char *const io_types[] = { "read", "write", "unmap", "flush", "all", "clear", NULL };
static const unsigned io_type_ops[] = {
	1 << BDEV_OP_READ,  1 << BDEV_OP_WRITE,	      1 << BDEV_OP_DISCARD,
	1 << BDEV_OP_FLUSH, (1 << BDEV_OP_COUNT) - 1, 0,
};
static const char *const error_types[] = { "failure",	   "pending", "corrupt_data",
					   "nvme_failure", "nomem",   NULL };
static const enum bdev_fault_kind error_kinds[] = { BDEV_FAULT_FAIL, BDEV_FAULT_STALL,
						    BDEV_FAULT_CORRUPT, BDEV_FAULT_FAIL,
						    BDEV_FAULT_RETRIED };

static int error_inject(struct control_call *call)
{
	json_object *params = call->params;
	const char *name = control_get_string(params, "name");
	const char *type = control_get_string(params, "error_type");
	struct bdev_fault fault = {
		.ops = io_type_ops[control_choice_index(io_types,
							control_get_string(params, "io_type"))],
		.count = control_get_int(params, "num", 1),
		.min_depth = control_get_int(params, "queue_depth", 0),
		.corrupt_offset = control_get_int(params, "corrupt_offset", 0),
		.corrupt_value = control_get_int(params, "corrupt_value", 0),
	};

	if (!fault.ops)
		return bdev_error_clear(name);
	if (!type)
		return core_fail(-EINVAL, "bdev %s: give an error_type, such as failure", name);
	fault.kind = error_kinds[control_choice_index(error_types, type)];
	return bdev_error_inject(name, &fault);
}

static void describe_error(json_object *drivers, json_object *own, const struct bdev_info *info)
{
	control_set(drivers, "error_disk", json_object_get(own));
	control_unset(drivers, info->module);
}

static void clear_faults(void)
{
	struct bdev **list = bdev_list();

	for (size_t i = 0; list && list[i]; i++) {
		struct bdev_info info;

		bdev_get_info(list[i], &info);
		if (strcmp(info.module, "error") == 0)
			bdev_error_clear(info.name);
	}
	bdev_list_free(list);
}

/* These three list the latencies in one order. */
static const char *const latency_types[] = { "avg_read", "p99_read", "avg_write", "p99_write",
					     NULL };
static const char *const latency_keys[] = { "avg_read_latency", "p99_read_latency",
					    "avg_write_latency", "p99_write_latency" };

static struct bdev_delay_latencies read_latencies(json_object *params)
{
	uint64_t ns[CORE_ARRAY_SIZE(latency_keys)];

	for (size_t i = 0; i < CORE_ARRAY_SIZE(ns); i++)
		ns[i] = control_get_int(params, latency_keys[i], 0) * CORE_USEC;
	return (struct bdev_delay_latencies){ ns[0], ns[1], ns[2], ns[3] };
}

static int check_latencies(const char *name, json_object *params)
{
	for (size_t i = 0; i < CORE_ARRAY_SIZE(latency_keys); i++)
		if ((uint64_t)control_get_int(params, latency_keys[i], 0) > LATENCY_MAX_US)
			return core_fail(-EINVAL,
					 "bdev %s: %s is over an hour; it counts microseconds",
					 name, latency_keys[i]);
	return 0;
}

static int start_delay(const struct control_step *step)
{
	struct bdev_delay_latencies latencies = read_latencies(step->params);
	uuid_t uuid;

	bdev_rpc_get_uuid(step->params, uuid);
	return bdev_delay_create(step->name, step->need, uuid, &latencies);
}

static int update_delay(const struct control_step *step)
{
	struct bdev_delay_latencies latencies = read_latencies(step->params);

	return bdev_delay_set_latencies(step->name, &latencies);
}

static int create_delay(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");

	for (size_t i = 0; i < CORE_ARRAY_SIZE(latency_keys); i += 2)
		if (control_get_int(call->params, latency_keys[i + 1], 0) <
		    control_get_int(call->params, latency_keys[i], 0))
			return core_fail(-EINVAL, "bdev %s: %s is below %s; raise it", name,
					 latency_keys[i + 1], latency_keys[i]);
	return check_latencies(name, call->params) ?: bdev_rpc_create(call);
}

static int change_latency(struct control_call *call)
{
	CONTROL_AUTO_PUT json_object *change = control_new_object();
	int index = control_choice_index(latency_types,
					 control_get_string(call->params, "latency_type"));
	const char *name = control_get_string(call->params, "delay_bdev_name");
	struct control_object *delay = control_object_find(call, "bdev", name);

	if (!delay || delay->kind != call->method->kind)
		return core_fail(-ENODEV,
				 "there is no delay bdev named %s; `ferrulectl bdevs` shows them",
				 name);
	control_set_int(change, latency_keys[index],
			control_get_int(call->params, "latency_us", 0));
	return check_latencies(name, change) ?: control_object_edit(call, delay, change);
}

/* Only a change can put a mean above its p99, so that is printed as one. */
static void print_delay(const struct control_object *delay, json_object *calls)
{
	json_object *params = json_object_object_get(control_item(calls, 0), "params");

	for (size_t i = 0; i < CORE_ARRAY_SIZE(latency_keys); i += 2) {
		int64_t mean = control_get_int(params, latency_keys[i], 0);
		int64_t p99 = control_get_int(params, latency_keys[i + 1], 0);

		if (mean <= p99)
			continue;

		json_object *change = control_new_object();

		control_set_int(params, latency_keys[i], p99);
		control_set_string(change, "delay_bdev_name", delay->name);
		control_set_string(change, "latency_type", latency_types[i]);
		control_set_int(change, "latency_us", mean);
		control_print_call(calls, "bdev_delay_update_latency", change);
	}
}

/* clang-format off */
static const struct bdev_kind error_kind = {
	.kind = { BDEV_KIND("error"), .can_stand_by = control_always, .need = "base_name", .role = CONTROL_PASSES_ON, .start = start_error },
	.describe = describe_error,
};
static const struct bdev_kind delay_kind = {
	.kind = { BDEV_KIND("delay"), .can_stand_by = control_always, .need = "base_bdev_name", .role = CONTROL_PASSES_ON, .start = start_delay, .update = update_delay, .print = print_delay },
};

static const struct control_method methods[] = {
	{
		.name = "bdev_error_create",
		.help = "Stacks the error layer EE_<base_name> on a bdev, now or when that appears.",
		.plan = create_error,
		.kind = &error_kind.kind,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("base_name", STRING, REQUIRED, "the bdev under it"),
			BDEV_UUID_PARAM),
	}, {
		.name = "bdev_error_inject_error",
		.help = "Makes the next requests fail, stall or change their data.",
		.run = error_inject,
		.target = "name",
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			BDEV_NAME_PARAM,
			CONTROL_PARAM("io_type", CHOICE, REQUIRED, "the requests to hit, or clear", io_types),
			CONTROL_PARAM("error_type", CHOICE, OPTIONAL, "what happens to them; needed except with clear", error_types),
			CONTROL_PARAM("num", U32, OPTIONAL, "how many requests; 1 by default"),
			CONTROL_PARAM("queue_depth", U32, OPTIONAL, "only while this many are in flight"),
			CONTROL_PARAM("corrupt_offset", U63, OPTIONAL, "the byte of a request to change"),
			CONTROL_PARAM("corrupt_value", U8, OPTIONAL, "the bits of it to flip"),
			CONTROL_PARAM("nvme_sct", U8, IGNORED, "a guest sees only an I/O error"),
			CONTROL_PARAM("nvme_sc", U8, IGNORED, "a guest sees only an I/O error")),
	}, {
		.name = "bdev_delay_create",
		.help = "Stacks a layer that adds latency on a bdev, now or when that appears.",
		.plan = create_delay,
		.kind = &delay_kind.kind,
		.params = CONTROL_PARAMS(
			BDEV_NAME_PARAM,
			CONTROL_PARAM("base_bdev_name", STRING, REQUIRED, "the bdev under it"),
			CONTROL_PARAM("avg_read_latency", U63, REQUIRED, "the microseconds of most reads"),
			CONTROL_PARAM("p99_read_latency", U63, REQUIRED, "the microseconds of 1 read in 100"),
			CONTROL_PARAM("avg_write_latency", U63, REQUIRED, "the microseconds of most writes"),
			CONTROL_PARAM("p99_write_latency", U63, REQUIRED, "the microseconds of 1 write in 100"),
			BDEV_UUID_PARAM),
	}, {
		.name = "bdev_delay_update_latency",
		.help = "Changes one latency of a delay layer.",
		.plan = change_latency,
		.kind = &delay_kind.kind,
		.phase = CONTROL_PHASE_ADJUST,
		.failure_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("delay_bdev_name", STRING, REQUIRED, "the layer's name"),
			CONTROL_PARAM("latency_type", CHOICE, REQUIRED, "the latency to change", latency_types),
			CONTROL_PARAM("latency_us", U63, REQUIRED, "its microseconds")),
	},
	BDEV_DELETE_METHOD("bdev_error_delete", error_kind, .params_code = CONTROL_INVALID_PARAMS),
	BDEV_DELETE_METHOD("bdev_delay_delete", delay_kind),
	{ 0 },
};

const struct control_module bdev_fault_module = { .methods = CONTROL_TABLES(methods), .end_waits = clear_faults };
/* clang-format on */
