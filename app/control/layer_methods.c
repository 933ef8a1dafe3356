/* Methods for the bdevs that stack on another: error and delay. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "app/control/nvme.h"
#include "app/control/record.h"

#define LATENCY_MAX_US (3600 * CORE_SEC / CORE_USEC)

static bool waits_ended;

void control_end_waits(void)
{
	struct bdev **list = bdev_list();

	__atomic_store_n(&waits_ended, true, __ATOMIC_RELAXED);
	control_nvme_end_waits();
	bdev_qos_end();
	for (size_t i = 0; list && list[i]; i++) {
		struct bdev_info info;

		bdev_get_info(list[i], &info);
		if (strcmp(info.module, "error") == 0)
			bdev_error_clear(info.name);
	}
	if (list)
		bdev_list_free(list);
}

bool control_waits_ended(void)
{
	return __atomic_load_n(&waits_ended, __ATOMIC_RELAXED);
}

static int make_error(const char *name, json_object *params)
{
	uuid_t uuid;

	control_get_uuid(params, uuid);
	return bdev_error_create(name, control_get_string(params, "base_name"), uuid);
}

static int error_create(struct control_call *call)
{
	const char *base = control_get_string(call->params, "base_name");
	char name[BDEV_NAME_MAX + 1];

	if (snprintf(name, sizeof(name), "EE_%s", base) > BDEV_NAME_MAX)
		return core_fail(-ENAMETOOLONG,
				 "bdev EE_%.32s...: the name is over %d bytes; give "
				 "the base a shorter one",
				 base, BDEV_NAME_MAX);
	return control_record_create(CONTROL_BDEV, name, base, call, make_error);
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

/* These three list the latencies in one order. */
static const char *const latency_types[] = { "avg_read", "p99_read", "avg_write", "p99_write",
					     NULL };
static const char *const latency_keys[] = { "avg_read_latency", "p99_read_latency",
					    "avg_write_latency", "p99_write_latency" };

static int set_latency(const char *name, struct bdev_delay_latencies *latencies, size_t index,
		       uint64_t us)
{
	uint64_t *const fields[] = { &latencies->read_ns, &latencies->read_p99_ns,
				     &latencies->write_ns, &latencies->write_p99_ns };

	if (us > LATENCY_MAX_US)
		return core_fail(-EINVAL, "bdev %s: %s is over an hour; it counts microseconds",
				 name, latency_keys[index]);
	*fields[index] = us * CORE_USEC;
	return 0;
}

static int make_delay(const char *name, json_object *params)
{
	struct bdev_delay_latencies latencies;
	uuid_t uuid;

	for (size_t i = 0; i < CORE_ARRAY_SIZE(latency_keys); i++) {
		int rc = set_latency(name, &latencies, i,
				     control_get_int(params, latency_keys[i], 0));

		if (rc < 0)
			return rc;
	}
	control_get_uuid(params, uuid);
	return bdev_delay_create(name, control_get_string(params, "base_bdev_name"), uuid,
				 &latencies);
}

static int delay_create(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	const char *base = control_get_string(call->params, "base_bdev_name");

	if (strcmp(name, base) == 0)
		return core_fail(-EEXIST, "bdev %s: a layer needs a name other than its base's",
				 name);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(latency_keys); i += 2)
		if (control_get_int(call->params, latency_keys[i + 1], 0) <
		    control_get_int(call->params, latency_keys[i], 0))
			return core_fail(-EINVAL, "bdev %s: %s is below %s; raise it", name,
					 latency_keys[i + 1], latency_keys[i]);
	call->result = json_object_new_string(name);
	return control_record_create(CONTROL_BDEV, name, base, call, make_delay);
}

static int delay_update(struct control_call *call)
{
	const char *name = control_get_string(call->params, "delay_bdev_name");
	int64_t us = control_get_int(call->params, "latency_us", 0);
	int index = control_choice_index(latency_types,
					 control_get_string(call->params, "latency_type"));
	struct bdev_delay_latencies latencies;
	int rc;

	if ((rc = bdev_delay_get_latencies(name, &latencies)) < 0 ||
	    (rc = set_latency(name, &latencies, index, us)) < 0 ||
	    (rc = bdev_delay_set_latencies(name, &latencies)) < 0)
		return rc;
	control_record_update(name, latency_keys[index], us);
	return 0;
}

/* clang-format off */
const struct control_method control_layer_methods[] = {
	{
		.name = "bdev_error_create",
		.help = "Stacks the error layer EE_<base_name> on a bdev, now or when that appears.",
		.run = error_create,
		.module = "error",
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("base_name", STRING, REQUIRED, "the bdev under it"),
			CONTROL_UUID_PARAM),
	}, {
		.name = "bdev_error_inject_error",
		.help = "Makes the next requests fail, stall or change their data.",
		.run = error_inject,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_NAME_PARAM,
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
		.run = delay_create,
		.module = "delay",
		.params = CONTROL_PARAMS(
			CONTROL_NAME_PARAM,
			CONTROL_PARAM("base_bdev_name", STRING, REQUIRED, "the bdev under it"),
			CONTROL_PARAM("avg_read_latency", U63, REQUIRED, "the microseconds of most reads"),
			CONTROL_PARAM("p99_read_latency", U63, REQUIRED, "the microseconds of 1 read in 100"),
			CONTROL_PARAM("avg_write_latency", U63, REQUIRED, "the microseconds of most writes"),
			CONTROL_PARAM("p99_write_latency", U63, REQUIRED, "the microseconds of 1 write in 100"),
			CONTROL_UUID_PARAM),
	}, {
		.name = "bdev_delay_update_latency",
		.help = "Changes one latency of a delay layer.",
		.run = delay_update,
		.phase = CONTROL_PHASE_ADJUST,
		.failure_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("delay_bdev_name", STRING, REQUIRED, "the layer's name"),
			CONTROL_PARAM("latency_type", CHOICE, REQUIRED, "the latency to change", latency_types),
			CONTROL_PARAM("latency_us", U63, REQUIRED, "its microseconds")),
	},
	CONTROL_DELETE_METHOD("error", .params_code = CONTROL_INVALID_PARAMS),
	CONTROL_DELETE_METHOD("delay"),
	{ 0 },
};
/* clang-format on */
