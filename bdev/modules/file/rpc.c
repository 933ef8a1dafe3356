/* Methods and sources for files and block devices. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/file/file.h"
#include "bdev/modules/file/format.h"
#include "bdev/rpc.h"

/*
 * A guest would see an image's own tables as its disk, and destroy them with a write. But it can
 * write such a header itself, so only a disk that is being added is ever refused for one.
 */
static int check_format(const struct control_step *step, const char *path)
{
	const char *format = control_get_bool(step->facts, "raw") ? NULL : file_format_guess(path);

	if (format && step->is_new_disk && strstr(format, "LUKS"))
		return core_fail(-EINVAL,
				 "%s is %s; add \",luks-key=FILE\" to decrypt it, or \",raw\" to "
				 "leave that to the guest",
				 path, format);
	if (format && step->is_new_disk)
		return core_fail(
			-EINVAL,
			"%s is %s, and Ferrule serves raw images; unpack it or use qemu-img "
			"convert -O raw, %sor add \",raw\" to serve its bytes as they are",
			path, format,
			strstr(format, "qcow2") ? "clone it with base=qcow2:PATH, " : "");
	if (format && !step->is_retry)
		core_log(CORE_LOG_WARNING,
			 "%s seems to be %s, but is served as raw bytes; unless its guest wrote "
			 "those, "
			 "stop, and unpack it or use qemu-img convert -O raw",
			 path, format);
	return 0;
}

/* ---- The fact "image" ---- */

static struct bdev_file_history recall(json_object *facts)
{
	json_object *image = json_object_object_get(facts, "image");

	return (struct bdev_file_history){
		.identity = strtoull(control_get_string(image, "identity") ?: "", NULL, 16),
		.size = control_get_int(image, "size", 0),
		.cut = control_get_int(image, "cut", (int64_t)BDEV_FILE_UNCUT),
	};
}

static void remember(const char *name, const struct bdev_file_history *history)
{
	json_object *image = control_new_object();

	control_set(image, "identity", control_new_text("%016" PRIx64, history->identity));
	control_set_int(image, "size", (int64_t)history->size);
	if (history->cut != BDEV_FILE_UNCUT)
		control_set_int(image, "cut", (int64_t)history->cut);
	control_fact_save("bdev", name, "image", image);
}

/* An image that is stopped to be opened again is taken as it then is. */
static int stop_file(const struct control_step *step)
{
	int rc = bdev_rpc_stop(step);

	control_fact_save("bdev", step->name, "image", NULL);
	return rc;
}

/* ---- The object ---- */

static int start_file(const struct control_step *step,
		      int (*create)(const struct bdev_file_options *))
{
	json_object *params = step->params;
	struct bdev_file_options options = {
		.name = step->name,
		.path = control_get_string(params, "filename"),
		.block_size = control_get_int(params, "block_size", 0),
		.read_only = control_get_bool(params, "readonly"),
		.allow_mounted = control_get_bool(params, "allow_mounted"),
		.allow_shared = control_get_bool(params, "allow_shared"),
		.fail_when_full = strcmp(control_get_string(params, "on_full") ?: "", "fail") == 0,
		.stopping = control_step_is_cancelled,
		.history = recall(step->facts),
		.remember = remember,
		.reopen = control_provider_restart,
	};

	bdev_rpc_get_uuid(params, options.uuid);

	int rc = check_format(step, options.path) ?: create(&options);

	/* An empty image in place of one that is only away would be given to its guest. */
	if (rc == -ENOENT && step->is_new_disk)
		return core_fail(rc, "%s; or, for a new disk, create it with truncate -s",
				 core_error());
	if (rc == 0)
		control_fact_save("bdev", step->name, "raw", json_object_new_boolean(true));
	return rc;
}

static int start_aio(const struct control_step *step)
{
	return start_file(step, bdev_aio_create);
}

static int start_uring(const struct control_step *step)
{
	return start_file(step, bdev_uring_create);
}

static int rescan(struct control_call *call)
{
	return bdev_file_rescan(control_get_string(call->params, "name"), call->method->kind->type);
}

static int resize(const struct bdev_info *info, uint64_t size)
{
	return size ? bdev_file_grow(info->name, info->module, size)
		    : bdev_file_rescan(info->name, info->module);
}

static void describe(json_object *drivers, json_object *own, const struct bdev_info *info)
{
	control_set_bool(own, "block_size_override", control_get_int(own, "block_size", 0) != 0);
	control_set_bool(own, "readonly", info->read_only);
	control_set_bool(own, "fallocate", true);
	control_set_bool(own, "nowait", control_get_bool(own, "nowait"));
}

static void report(const struct control_object *object, json_object *item)
{
	control_set_string(item, "source", control_get_string(object->spec.params, "filename"));
}

static int plan_source(struct control_call *call, const struct control_source *source)
{
	json_object *params = source->params, *options = source->options;
	char method[32];

	control_set_string(params, "filename", source->address);
	control_set_bool(params, "readonly", control_get_bool(options, "ro"));
	control_set_bool(params, "allow_mounted", control_get_bool(options, "mounted"));
	control_set_bool(params, "allow_shared", control_get_bool(options, "shared"));
	if (control_get_string(options, "on-full"))
		control_set_string(params, "on_full", control_get_string(options, "on-full"));
	snprintf(method, sizeof(method), "bdev_%s_create",
		 control_get_string(options, "engine") ?: "aio");

	int rc = control_plan(call, method, params);

	if (rc < 0)
		return rc;

	struct control_object *file =
		control_object_find(call, "bdev", control_get_string(params, "name"));

	file->is_new_disk = call->origin == CONTROL_FROM_CALL;
	control_set_bool(file->spec.facts, "raw",
			 source->layer || control_get_bool(options, "raw"));
	return 0;
}

#define ON_FULL_HELP "wait (the default) or fail: what a write does on a full file system"
#define FILE_PARAMS                                                                               \
	BDEV_NAME_PARAM,                                                                          \
		CONTROL_PARAM("filename", PATH, REQUIRED, "the path of a raw image or a device"), \
		CONTROL_PARAM("block_size", U32, OPTIONAL,                                        \
			      "the device's own, or 512, by default"),                            \
		BDEV_UUID_PARAM,                                                                  \
		CONTROL_PARAM("readonly", BOOL, OPTIONAL, "open it for reading only"),            \
		CONTROL_PARAM("allow_mounted", BOOL, OPTIONAL,                                    \
			      "serve a device that the host holds"),                              \
		CONTROL_PARAM("allow_shared", BOOL, OPTIONAL,                                     \
			      "write an image that another server writes"),                       \
		CONTROL_PARAM("on_full", CHOICE, OPTIONAL, ON_FULL_HELP,                          \
			      CONTROL_CHOICES("wait", "fail"))

/* clang-format off */
#define RESCAN_METHOD(name_, kind_)                                                  \
	{                                                                            \
		.name = (name_), .help = "Takes up the file's current size.",        \
		.run = rescan, .target = "name", .kind = &(kind_).kind,              \
		.params = CONTROL_PARAMS(BDEV_NAME_PARAM), .phase = CONTROL_PHASE_ADJUST, \
	}

#define FILE_KIND(type_, start_)                                                           \
	{                                                                                  \
		.noun = "bdev", .type = (type_), .subsystem = "bdev", .offers = bdev_rpc_offers, \
		.can_stand_by = control_always, .start = (start_), .stop = stop_file, .report = report,                    \
	}

static const struct bdev_kind aio_kind = {
	.kind = FILE_KIND("aio", start_aio),
	.describe = describe,
	.resize = resize,
};
static const struct bdev_kind uring_kind = {
	.kind = FILE_KIND("uring", start_uring),
	.describe = describe,
	.resize = resize,
};

static const struct control_method methods[] = {
	{
		.name = "bdev_aio_create",
		.help = "Serves a file or a block device through Linux AIO.",
		.plan = bdev_rpc_create,
		.kind = &aio_kind.kind,
		.params = CONTROL_PARAMS(
			FILE_PARAMS,
			CONTROL_PARAM("fallocate", BOOL, IGNORED, "discard and zeroing are always on"),
			CONTROL_PARAM("nowait", BOOL, IGNORED, "a reactor never waits")),
	}, {
		.name = "bdev_uring_create",
		.help = "Serves a file or a block device through io_uring.",
		.plan = bdev_rpc_create,
		.kind = &uring_kind.kind,
		.failure_code = CONTROL_INTERNAL_ERROR,
		.params = CONTROL_PARAMS(FILE_PARAMS),
	},
	RESCAN_METHOD("bdev_aio_rescan", aio_kind),
	RESCAN_METHOD("bdev_uring_rescan", uring_kind),
	BDEV_DELETE_METHOD("bdev_aio_delete", aio_kind),
	BDEV_DELETE_METHOD("bdev_uring_delete", uring_kind),
	{ 0 },
};

static const struct control_param options[] = {
	CONTROL_BLOCK_SIZE_OPTION,
	CONTROL_PARAM("engine", CHOICE, OPTIONAL, "aio (the default) or uring", CONTROL_CHOICES("aio", "uring")),
	CONTROL_PARAM("raw", BOOL, OPTIONAL, "serve a file although it looks like a qcow2 image"),
	CONTROL_PARAM("mounted", BOOL, OPTIONAL, "serve a device although the host has mounted it"),
	CONTROL_PARAM("shared", BOOL, OPTIONAL, "write beside another server, for a migration"),
	CONTROL_PARAM("on-full", CHOICE, OPTIONAL, ON_FULL_HELP, CONTROL_CHOICES("wait", "fail")),
	{ 0 },
};

const struct control_module bdev_file_module = {
	.methods = CONTROL_TABLES(methods),
	.schemes = (const struct control_scheme[]){
		{ "", "a path", options, plan_source, NULL },
		{ 0 },
	},
};
/* clang-format on */
