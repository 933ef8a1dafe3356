/* Methods and sources for null and RAM disks. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/memory/memory.h"
#include "bdev/modules/memory/rpc_takeover.h"
#include "bdev/rpc.h"

static int start_memory(const struct control_step *step, struct core_dma_region *memory,
			int (*create)(const struct bdev_memory_options *))
{
	json_object *params = step->params;
	struct bdev_memory_options options = {
		.memory = memory,
		.name = step->name,
		.num_blocks = control_get_int(params, "num_blocks", 0),
		.block_size = control_get_int(params, "block_size", 0),
		.physical_block_size = control_get_int(params, "physical_block_size", 0),
		.numa_node = (int)control_get_int(params, "numa_id", -1),
	};
	uint64_t optimal =
		(uint64_t)control_get_int(params, "optimal_io_boundary", 0) * options.block_size;

	if (optimal > UINT32_MAX)
		return core_fail(-EINVAL, "bdev %s: optimal_io_boundary must be under 4 GiB",
				 step->name);
	options.optimal_io_size = optimal;
	bdev_rpc_get_uuid(params, options.uuid);
	return create(&options);
}

static int start_null(const struct control_step *step)
{
	return start_memory(step, NULL, bdev_null_create);
}

static int start_malloc(const struct control_step *step)
{
	struct core_dma_region *memory;
	int rc = memory_inheritance_get(step, &memory)
			 ?: start_memory(step, memory, bdev_malloc_create);

	if (rc == 0)
		memory_inheritance_drop(step->name);
	return rc;
}

static int create_malloc(struct control_call *call)
{
	static unsigned next_number; /* under the objects' lock */
	char name[32];

	while (!control_get_string(call->params, "name")) {
		snprintf(name, sizeof(name), "Malloc%u", next_number++);
		if (!control_object_find(NULL, "bdev", name))
			control_set_string(call->params, "name", name);
		if (control_json_check_memory() < 0)
			return -ENOMEM;
	}
	return bdev_rpc_create(call);
}

/* A setting, not a parameter, so that it lasts for the disk of a flag too. */
static int plan_resize(struct control_call *call)
{
	int64_t mib = control_get_int(call->params, "new_size", 0);
	struct control_object *null;
	char name[BDEV_NAME_MAX + 1];
	int rc = bdev_rpc_target(call, &null, name);

	if (rc < 0)
		return rc;

	json_object *earlier = control_setting_get(null, call->method->name, name);
	uint64_t size = earlier ? control_get_int(earlier, "new_size", 0) * CORE_MIB
				: (uint64_t)control_get_int(null->spec.params, "num_blocks", 0) *
					  control_get_int(null->spec.params, "block_size", 0);

	if (mib > (int64_t)(INT64_MAX / CORE_MIB))
		return core_fail(-EINVAL, "bdev %s: new_size is too large; it counts MiB", name);
	if (mib * CORE_MIB < size)
		return core_fail(call->origin == CONTROL_FROM_STATE ? -ENODEV : -EINVAL,
				 "bdev %s: it has %lu bytes, and cannot shrink; give more", name,
				 size);
	return control_setting_put(call, null, name);
}

static int apply_resize(struct control_call *call)
{
	return bdev_null_resize(control_get_string(call->params, "name"),
				control_get_int(call->params, "new_size", 0) * CORE_MIB);
}

static int resize_null(const struct bdev_info *info, uint64_t size)
{
	CONTROL_AUTO_PUT json_object *params = control_new_object();

	control_set_string(params, "name", info->name);
	control_set_int(params, "new_size", (int64_t)(size / CORE_MIB));
	return size ? control_call("bdev_null_resize", params) : 0;
}

static void describe_null(json_object *drivers, json_object *own, const struct bdev_info *info)
{
	control_set_int(own, "num_blocks", (int64_t)(info->size / info->block_size));
}

static void report_ram(const struct control_object *object, json_object *report)
{
	control_set_string(report, "source", "ram");
}

static int plan_source(struct control_call *call, const struct control_source *source)
{
	int64_t block_size = control_get_int(source->params, "block_size", BDEV_SECTOR_SIZE);
	uint64_t size;
	int rc = control_parse_size(source->address, &size);

	if (rc < 0 || (size % block_size && (rc = control_check_unit(source->address)) < 0))
		return rc;
	if (size == 0 || size % block_size)
		return core_fail(-EINVAL,
				 "the size %s is not a positive multiple of the %d-byte "
				 "block; write one such as 64M or 1G",
				 source->address, (int)block_size);
	control_set_int(source->params, "block_size", block_size);
	control_set_int(source->params, "num_blocks", (int64_t)size / block_size);
	return control_plan(call, source->scheme->variant, source->params);
}

#define MEMORY_PARAMS                                                                         \
	CONTROL_PARAM("num_blocks", U63, REQUIRED, "the size in blocks"),                     \
		CONTROL_PARAM("block_size", U32, REQUIRED,                                    \
			      "the bytes in a block, such as 512 or 4096"),                   \
		CONTROL_PARAM("physical_block_size", U32, OPTIONAL,                           \
			      "what guests align their writes to"),                           \
		BDEV_UUID_PARAM, CONTROL_PARAM("md_size", U32, REFUSED, "block metadata"),    \
		CONTROL_PARAM("dif_type", U32, REFUSED, "protection information (DIF)"),      \
		CONTROL_PARAM("dif_pi_format", U32, REFUSED, "protection information (DIF)"), \
		CONTROL_PARAM("dif_is_head_of_md", BOOL, REFUSED, "protection information (DIF)")

/* clang-format off */
static const struct bdev_kind null_kind = {
	.kind = { BDEV_KIND("null"), .can_stand_by = control_always, .start = start_null },
	.describe = describe_null,
	.resize = resize_null,
	.size_unit = CORE_MIB,
};
static const struct bdev_kind malloc_kind = {
	.kind = { BDEV_KIND("malloc"), .start = start_malloc, .report = report_ram },
};

static const struct control_method methods[] = {
	{
		.name = "bdev_null_create",
		.help = "Creates a disk that discards writes.",
		.plan = bdev_rpc_create,
		.kind = &null_kind.kind,
		.params = CONTROL_PARAMS(
			BDEV_NAME_PARAM,
			MEMORY_PARAMS,
			CONTROL_PARAM("preferred_write_granularity", U32, IGNORED, "a hint"),
			CONTROL_PARAM("preferred_write_alignment", U32, IGNORED, "a hint"),
			CONTROL_PARAM("optimal_write_size", U32, IGNORED, "a hint"),
			CONTROL_PARAM("preferred_unmap_granularity", U32, IGNORED, "a hint"),
			CONTROL_PARAM("preferred_unmap_alignment", U32, IGNORED, "a hint")),
	}, {
		.name = "bdev_null_resize",
		.help = "Grows a null disk.",
		.plan = plan_resize,
		.apply = apply_resize,
		.target = "name",
		.kind = &null_kind.kind,
		.phase = CONTROL_PHASE_GROW,
		.params = CONTROL_PARAMS(
			BDEV_NAME_PARAM,
			CONTROL_PARAM("new_size", U63, REQUIRED, "the size in MiB")),
	}, {
		.name = "bdev_malloc_create",
		.help = "Creates a RAM disk.",
		.plan = create_malloc,
		.kind = &malloc_kind.kind,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, OPTIONAL, "Malloc0, Malloc1... by default"),
			MEMORY_PARAMS,
			CONTROL_PARAM("optimal_io_boundary", U32, OPTIONAL, "the best I/O size in blocks"),
			CONTROL_PARAM("numa_id", LIMIT, OPTIONAL, "the NUMA node of its memory"),
			CONTROL_PARAM("md_interleave", BOOL, REFUSED, "block metadata")),
	},
	BDEV_DELETE_METHOD("bdev_null_delete", null_kind),
	BDEV_DELETE_METHOD("bdev_malloc_delete", malloc_kind),
	{ 0 },
};

static const struct control_param options[] = { CONTROL_BLOCK_SIZE_OPTION, { 0 } };

const struct control_module bdev_memory_module = {
	.methods = CONTROL_TABLES(methods),
	.takeover = &memory_takeover,
	.schemes = (const struct control_scheme[]){
		{ "ram:", "ram:SIZE", options, plan_source, "bdev_malloc_create" },
		{ "null:", "null:SIZE", options, plan_source, "bdev_null_create" },
		{ 0 },
	},
};
/* clang-format on */
