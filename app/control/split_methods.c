/* Methods for split bdevs. One record, named for the first part, stands for all the parts. */
#include <errno.h>
#include <string.h>

#include "app/control/record.h"
#include "bdev/bdev.h"

static int make_parts(const char *name, json_object *params)
{
	uint64_t size = control_get_int(params, "split_size_mb", 0) * CORE_MIB
				?: (uint64_t)control_get_int(params, "split_size_bytes", 0);
	int rc = bdev_split_create(control_get_string(params, "base_bdev"),
				   control_get_int(params, "split_count", 0), &size);

	if (rc < 0)
		return rc;

	/* Equal parts of a base that has grown would lie elsewhere, so their size is kept. */
	bool whole = size % CORE_MIB == 0 && size / CORE_MIB <= UINT32_MAX;
	const char *key = whole ? "split_size_mb" : "split_size_bytes";
	int64_t value = (int64_t)(whole ? size / CORE_MIB : size);

	json_object_object_del(params, "split_size_bytes");
	control_set_int(params, key, value);
	control_record_update(name, key, value);
	return 0;
}

static int unmake_parts(const char *name, const char *module)
{
	CONTROL_AUTO_PUT json_object *params = control_record_params(name);

	if (!params)
		return core_fail(-ENOMEM, "bdev %s: out of memory", name);
	bdev_split_delete(control_get_string(params, "base_bdev"),
			  control_get_int(params, "split_count", 0));
	return 0;
}

/* A base that is given by its UUID is renamed, so that it cannot be split twice. */
static const char *name_base(json_object *params)
{
	CORE_CLEANUP(bdev_put_at)
	struct bdev *bdev = bdev_find(control_get_string(params, "base_bdev"));
	struct bdev_info info;

	if (bdev) {
		bdev_get_info(bdev, &info);
		control_set_string(params, "base_bdev", info.name);
	}
	return control_get_string(params, "base_bdev");
}

static bool is_part(const char *name)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(name);
	struct bdev_info info = { .module = "" };

	if (bdev)
		bdev_get_info(bdev, &info);
	return strcmp(info.module, "split") == 0;
}

static int split_create(struct control_call *call)
{
	const char *base = name_base(call->params);
	int64_t count = control_get_int(call->params, "split_count", 0);
	char name[BDEV_NAME_MAX + 1];
	int rc;

	if (count < 1 || count > BDEV_SPLIT_MAX)
		return core_fail(-EINVAL, "bdev %s: give a split_count from 1 to %d", base,
				 BDEV_SPLIT_MAX);
	if (control_get_int(call->params, "split_size_mb", 0) &&
	    control_get_int(call->params, "split_size_bytes", 0))
		return core_fail(-EINVAL,
				 "bdev %s: give split_size_mb or split_size_bytes, not both", base);
	if ((rc = bdev_split_name(base, count - 1, name)) < 0 ||
	    (rc = bdev_split_name(base, 0, name)) < 0 ||
	    (rc = control_record_create(CONTROL_BDEV, name, base, call, make_parts)) < 0)
		return rc;
	call->result = json_object_new_array();
	for (unsigned i = 0; i < count && bdev_split_name(base, i, name) == 0 && is_part(name); i++)
		control_append_string(call->result, name);
	return 0;
}

static int split_delete(struct control_call *call)
{
	char name[BDEV_NAME_MAX + 1];
	int rc = bdev_split_name(name_base(call->params), 0, name);

	return rc < 0 ? rc : control_record_delete(CONTROL_BDEV, name, "split", unmake_parts);
}

/* clang-format off */
const struct control_method control_split_methods[] = {
	{
		.name = "bdev_split_create",
		.help = "Divides a bdev into the parts <base_bdev>p0, p1..., now or when it appears.",
		.run = split_create,
		.module = "split",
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
		.run = split_delete,
		.phase = CONTROL_PHASE_SPLIT,
		.params_code = CONTROL_INVALID_PARAMS,
		.failure_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("base_bdev", STRING, REQUIRED, "the bdev that was divided")),
	},
	{ 0 },
};
/* clang-format on */
