/* The methods for LUKS, and the option luks-key. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/blank.h"
#include "bdev/modules/crypt/luks.h"
#include "bdev/modules/crypt/rpc.h"
#include "bdev/snapshot.h"

static int unlock(const struct control_step *step, struct bdev *base,
		  struct crypt_layer_options *layer)
{
	const struct luks_unlock_options options = {
		.key_file = control_get_string(step->params, "key_file"),
		.is_retry = step->is_retry,
		.is_cancelled = control_step_is_cancelled,
	};

	layer->passes_discards = control_get_bool(step->params, "discard");
	return crypt_rpc_inherit_volume(layer) ? 0 : luks_unlock(base, &options, layer);
}

static int start(const struct control_step *step)
{
	return crypt_rpc_start(step, unlock);
}

static void describe(json_object *drivers, json_object *own, const struct bdev_info *info)
{
	control_set_int(own, "header_size", (int64_t)info->base_offset);
}

static int plan_option(struct control_call *call, const struct control_source *source)
{
	CONTROL_AUTO_PUT json_object *params = control_new_object();

	control_set_string(params, "name", source->name);
	control_set_string(params, "base_bdev_name", source->storage);
	control_set_string(params, "key_file", control_get_string(source->options, "luks-key"));
	control_set_bool(params, "discard", control_get_bool(source->options, "luks-discard"));
	return control_plan(call, "bdev_luks_create", params);
}

/* ---- Formatting ---- */

/* A rollback would put another header, or none, under the layer. */
static int check_no_snapshots(struct bdev *bdev)
{
	CORE_AUTO_FREE struct bdev_snapshot *snapshots = NULL;
	int count = bdev_snapshot_list(bdev, &snapshots);

	if (count > 0)
		return core_fail(
			-EEXIST,
			"it has snapshots, which would stay as they are; delete them first");
	return count == -ENOTSUP ? 0 : count;
}

static int check_blank(struct bdev *bdev)
{
	int rc = bdev_check_blank(bdev);

	return rc == -EEXIST ? core_fail(rc,
					 "it holds %s, which would be lost and not encrypted; give "
					 "--force to erase it",
					 core_error())
			     : rc;
}

static int format_bdev(json_object *params, const char *name)
{
	const struct luks_format_options options = {
		.key_file = control_get_string(params, "key_file"),
		.version = control_get_bool(params, "luks1") ? 1 : 2,
		.sector_size = control_get_int(params, "sector_size", 0),
		.key_is_random = control_get_bool(params, "key_is_random"),
		.is_cancelled = control_waits_ended,
	};
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = NULL;
	int rc = bdev_rpc_find(name, &bdev) ?: check_no_snapshots(bdev)
			 ?: (control_get_bool(params, "force") ? 0 : check_blank(bdev))
			 ?: luks_format(bdev, &options);

	return rc < 0 ? core_fail(rc, "%s is not formatted: %s",
				  control_get_string(params, "source") ?: name, core_error())
		      : 0;
}

/* Holding its object keeps other calls from building on the bdev meanwhile. */
static int plan_format_bdev(struct control_call *call)
{
	struct control_object *provider;
	char bdev[BDEV_NAME_MAX + 1];
	int rc = control_provider_expect(call, control_get_string(call->params, "name"), bdev,
					 &provider);
	const struct control_object *user = rc == 0 ? control_user_find(bdev, ~0U, NULL) : NULL;

	if (user)
		return core_fail(-EBUSY, "bdev %s is in use by %s %s; delete that first", bdev,
				 user->kind->noun, user->name);
	return rc ?: control_object_hold(call, provider);
}

static int finish_format_bdev(struct control_call *call)
{
	return format_bdev(call->params, control_get_string(call->params, "name"));
}

/* A source is opened under a name of the calling thread's own. */
static void name_source(char name[BDEV_NAME_MAX + 1])
{
	snprintf(name, BDEV_NAME_MAX + 1, "luks-format~%d", gettid());
}

static int plan_format_source(struct control_call *call)
{
	CONTROL_AUTO_SOURCE struct control_source source = { 0 };
	char name[BDEV_NAME_MAX + 1];

	name_source(name);

	int rc = control_source_parse(&source, name, control_get_string(call->params, "source"));

	if (rc < 0)
		return rc;
	if (source.layer || control_get_bool(source.options, "shared"))
		return core_fail(-EINVAL,
				 "a source is formatted by itself; leave out luks-key and shared");
	control_set_bool(source.options, "raw", true); /* whatever it holds is checked later */
	return control_source_plan(call, &source);
}

/* Nothing that was opened stays, so a success is taken back too, with -ESHUTDOWN. */
static int finish_format_source(struct control_call *call)
{
	char name[BDEV_NAME_MAX + 1];

	name_source(name);

	int rc = format_bdev(call->params, name);

	call->keeps_storage = rc == 0;
	return rc ?: core_fail(-ESHUTDOWN, "it is formatted");
}

static int format(struct control_call *call)
{
	bool has_source = control_get_string(call->params, "source");

	if (has_source == (control_get_string(call->params, "name") != NULL))
		return core_fail(-EINVAL, "give either a source or the name of a bdev");
	if (!has_source)
		return control_transact(call, plan_format_bdev, finish_format_bdev);

	int rc = control_transact(call, plan_format_source, finish_format_source);

	return rc == -ESHUTDOWN ? 0 : rc;
}

/* clang-format off */
static const struct bdev_kind kind = {
	.kind = { CRYPT_KIND("luks", start) },
	.describe = describe,
	.resize = crypt_rpc_resize,
};

const struct control_method crypt_luks_methods[] = {
	{
		.name = "bdev_luks_create",
		.help = "Opens the LUKS1 or LUKS2 volume on a bdev, now or when that appears.",
		.plan = bdev_rpc_create,
		.kind = &kind.kind,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			BDEV_NAME_PARAM,
			CRYPT_BASE_PARAM,
			CONTROL_PARAM("key_file", PATH, REQUIRED, "the file of a key or passphrase"),
			CONTROL_PARAM("discard", BOOL, OPTIONAL, CRYPT_DISCARD_HELP),
			BDEV_UUID_PARAM),
	},
	BDEV_DELETE_METHOD("bdev_luks_delete", kind, .params_code = CONTROL_INVALID_PARAMS),
	{
		.name = "ferrule_luks_format",
		.help = "Makes a new LUKS volume on a blank source, or on a blank bdev that nothing uses.",
		.run = format,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("source", STRING, OPTIONAL, "SOURCE[,OPTION...]"),
			CONTROL_PARAM("name", STRING, OPTIONAL, "or a bdev's name"),
			CONTROL_PARAM("key_file", PATH, REQUIRED, "the file of a key or passphrase"),
			CONTROL_PARAM("key_is_random", BOOL, OPTIONAL, "it cannot be guessed, so unlocking may be quick"),
			CONTROL_PARAM("luks1", BOOL, OPTIONAL, "LUKS1, which QEMU reads too, and not LUKS2"),
			CONTROL_PARAM("sector_size", U32, OPTIONAL, "512 to 4096; the storage's block size by default"),
			CONTROL_PARAM("force", BOOL, OPTIONAL, "erase what it holds")),
	},
	{ 0 },
};

const struct control_layer crypt_luks_option = {
	.options = CONTROL_PARAMS(
		CONTROL_PARAM("luks-key", STRING, OPTIONAL, "it is a LUKS volume: the file of its key"),
		CONTROL_PARAM("luks-discard", BOOL, OPTIONAL, CRYPT_DISCARD_HELP)),
	.plan = plan_option,
};
/* clang-format on */
