/* Methods for split bdevs. One object, named as its base is, offers all the parts. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/split/split.h"
#include "bdev/rpc.h"

static unsigned count_of(json_object *params)
{
	return control_get_int(params, "split_count", 0);
}

static bool offers_part(const struct control_object *split, const char *name)
{
	size_t length = strlen(split->name);
	char part[BDEV_NAME_MAX + 1];

	if (strncmp(name, split->name, length) != 0 || name[length] != 'p')
		return false;

	unsigned long index = strtoul(name + length + 1, NULL, 10);

	return index < count_of(split->spec.params) &&
	       bdev_split_name(split->name, index, part) == 0 && strcmp(part, name) == 0;
}

static int start_split(const struct control_step *step)
{
	uint64_t size = control_get_int(step->params, "split_size_mb", 0) * CORE_MIB
				?: (uint64_t)control_get_int(step->params, "split_size_bytes", 0);
	int rc = bdev_split_create(step->name, count_of(step->params), &size);

	/* Equal parts of a base that has grown would lie elsewhere, so their size is kept. */
	if (rc == 0 && size % CORE_MIB == 0 && size / CORE_MIB <= UINT32_MAX)
		control_step_choose("split_size_mb", (int64_t)(size / CORE_MIB),
				    "split_size_bytes");
	else if (rc == 0)
		control_step_choose("split_size_bytes", (int64_t)size, "split_size_mb");
	return rc;
}

static int stop_split(const struct control_step *step)
{
	bdev_split_delete(step->name, count_of(step->params));
	return 0;
}

static void describe_part(json_object *drivers, json_object *own, const struct bdev_info *info)
{
	control_set_int(own, "offset_blocks", (int64_t)(info->base_offset / info->block_size));
}

/* A base that is given by its UUID is renamed, so that it cannot be split twice. */
static const char *name_base(struct control_call *call)
{
	char name[BDEV_NAME_MAX + 1];

	if (control_provider_find(call, control_get_string(call->params, "base_bdev"), name))
		control_set_string(call->params, "base_bdev", name);
	return control_get_string(call->params, "base_bdev");
}

static int create_split(struct control_call *call)
{
	const char *base = name_base(call);
	unsigned count = count_of(call->params);
	char name[BDEV_NAME_MAX + 1];

	if (count < 1 || count > BDEV_SPLIT_MAX)
		return core_fail(-EINVAL, "bdev %s: give a split_count from 1 to %d", base,
				 BDEV_SPLIT_MAX);
	if (control_get_int(call->params, "split_size_mb", 0) &&
	    control_get_int(call->params, "split_size_bytes", 0))
		return core_fail(-EINVAL,
				 "bdev %s: give split_size_mb or split_size_bytes, not both", base);
	return bdev_split_name(base, count - 1, name)
		       ?: control_object_add(call, call->method->kind, base, NULL);
}

static int list_parts(struct control_call *call)
{
	const char *base = control_get_string(call->params, "base_bdev");
	char name[BDEV_NAME_MAX + 1];

	call->result = control_new_array();
	for (unsigned i = 0; i < count_of(call->params) && bdev_split_name(base, i, name) == 0; i++)
		if (control_bdev_has_type(name, "split"))
			control_append_string(call->result, name);
	return 0;
}

static int delete_split(struct control_call *call)
{
	const char *base = name_base(call);
	struct control_object *split = control_object_find(call, "split", base);

	return split ? control_object_remove(call, split)
		     : core_fail(-ENODEV,
				 "bdev %s is not split; `ferrulectl bdevs` shows the parts of "
				 "those that are",
				 base);
}

/* clang-format off */
static const struct bdev_kind split_kind = {
	.kind = {
		.noun = "split", .type = "split", .subsystem = "bdev",
		.need = "base_bdev", .role = CONTROL_TAKES_OVER,
		.can_stand_by = control_always, .offers = offers_part, .start = start_split, .stop = stop_split,
	},
	.describe = describe_part,
};

static const struct control_method methods[] = {
	{
		.name = "bdev_split_create",
		.help = "Divides a bdev into the parts <base_bdev>p0, p1..., now or when it appears.",
		.plan = create_split,
		.finish = list_parts,
		.kind = &split_kind.kind,
		.phase = CONTROL_PHASE_SPLIT,
		.params_code = CONTROL_INVALID_PARAMS,
		.failure_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("base_bdev", STRING, REQUIRED, "the bdev to divide"),
			CONTROL_PARAM("split_count", U32, REQUIRED, "how many parts, if they fit"),
			CONTROL_PARAM("split_size_mb", U32, OPTIONAL, "the MiB of each; equal parts by default"),
			CONTROL_PARAM("split_size_bytes", U63, OPTIONAL, "the same, in bytes")),
	}, {
		.name = "bdev_split_delete",
		.help = "Deletes all the parts of a bdev once their requests have ended.",
		.plan = delete_split,
		.phase = CONTROL_PHASE_SPLIT,
		.params_code = CONTROL_INVALID_PARAMS,
		.failure_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("base_bdev", STRING, REQUIRED, "the bdev that was divided")),
	},
	{ 0 },
};

const struct control_module bdev_split_module = { .methods = CONTROL_TABLES(methods) };
/* clang-format on */
