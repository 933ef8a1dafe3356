/* Methods for the bdevs that hold data: null, malloc, aio and uring. */
#include <errno.h>
#include <stdio.h>

#include "app/control/record.h"
#include "bdev/bdev.h"

static int create_named(struct control_call *call, control_make_fn *make)
{
	const char *name = control_get_string(call->params, "name");
	int rc = control_record_create(CONTROL_BDEV, name, NULL, call, make);

	if (rc == 0)
		call->result = json_object_new_string(name);
	return rc;
}

static int make_memory(const char *name, json_object *params,
		       int (*create)(const struct bdev_memory_options *))
{
	struct bdev_memory_options options = {
		.name = name,
		.num_blocks = control_get_int(params, "num_blocks", 0),
		.block_size = control_get_int(params, "block_size", 0),
		.physical_block_size = control_get_int(params, "physical_block_size", 0),
		.numa_node = (int)control_get_int(params, "numa_id", -1),
	};
	uint64_t optimal =
		(uint64_t)control_get_int(params, "optimal_io_boundary", 0) * options.block_size;

	if (optimal > UINT32_MAX)
		return core_fail(-EINVAL, "bdev %s: optimal_io_boundary must be under 4 GiB", name);
	options.optimal_io_size = optimal;
	control_get_uuid(params, options.uuid);
	return create(&options);
}

static int make_null(const char *name, json_object *params)
{
	return make_memory(name, params, bdev_null_create);
}

static int make_malloc(const char *name, json_object *params)
{
	return make_memory(name, params, bdev_malloc_create);
}

static int null_create(struct control_call *call)
{
	return create_named(call, make_null);
}

static int malloc_create(struct control_call *call)
{
	static unsigned next_number;
	char name[32];

	while (!control_get_string(call->params, "name")) {
		snprintf(name, sizeof(name), "Malloc%u",
			 __atomic_fetch_add(&next_number, 1, __ATOMIC_RELAXED));
		CONTROL_AUTO_PUT json_object *taken = control_record_params(name);

		if (!taken)
			control_set_string(call->params, "name", name);
	}
	return create_named(call, make_malloc);
}

static int null_resize(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	uint64_t mib = control_get_int(call->params, "new_size", 0);
	CONTROL_AUTO_PUT json_object *made_with = control_record_params(name);
	int rc;

	if (mib > INT64_MAX / CORE_MIB)
		return core_fail(-EINVAL, "bdev %s: new_size is too large; it counts MiB", name);
	if ((rc = bdev_null_resize(name, mib * CORE_MIB)) < 0)
		return rc;
	control_record_update(name, "num_blocks",
			      (int64_t)(mib * CORE_MIB) /
				      control_get_int(made_with, "block_size", 1));
	return 0;
}

static int make_file(const char *name, json_object *params,
		     int (*create)(const struct bdev_file_options *))
{
	struct bdev_file_options options = {
		.name = name,
		.path = control_get_string(params, "filename"),
		.block_size = control_get_int(params, "block_size", 0),
		.read_only = control_get_bool(params, "readonly"),
		.allow_mounted = control_get_bool(params, "allow_mounted"),
		.allow_shared = control_get_bool(params, "allow_shared"),
	};

	control_get_uuid(params, options.uuid);
	return create(&options);
}

static int make_aio(const char *name, json_object *params)
{
	return make_file(name, params, bdev_aio_create);
}

static int make_uring(const char *name, json_object *params)
{
	return make_file(name, params, bdev_uring_create);
}

static int aio_create(struct control_call *call)
{
	return create_named(call, make_aio);
}

static int uring_create(struct control_call *call)
{
	return create_named(call, make_uring);
}

static int file_rescan(struct control_call *call)
{
	return bdev_file_rescan(control_get_string(call->params, "name"), call->method->module);
}

#define MEMORY_PARAMS                                                                         \
	CONTROL_PARAM("num_blocks", U63, REQUIRED, "the size in blocks"),                     \
		CONTROL_PARAM("block_size", U32, REQUIRED,                                    \
			      "the bytes in a block, such as 512 or 4096"),                   \
		CONTROL_PARAM("physical_block_size", U32, OPTIONAL,                           \
			      "what guests align their writes to"),                           \
		CONTROL_UUID_PARAM, CONTROL_PARAM("md_size", U32, REFUSED, "block metadata"), \
		CONTROL_PARAM("dif_type", U32, REFUSED, "protection information (DIF)"),      \
		CONTROL_PARAM("dif_pi_format", U32, REFUSED, "protection information (DIF)"), \
		CONTROL_PARAM("dif_is_head_of_md", BOOL, REFUSED, "protection information (DIF)")

#define FILE_PARAMS                                                                    \
	CONTROL_NAME_PARAM,                                                            \
		CONTROL_PARAM("filename", STRING, REQUIRED,                            \
			      "the path of a raw image or a device"),                  \
		CONTROL_PARAM("block_size", U32, OPTIONAL,                             \
			      "the device's own, or 512, by default"),                 \
		CONTROL_UUID_PARAM,                                                    \
		CONTROL_PARAM("readonly", BOOL, OPTIONAL, "open it for reading only"), \
		CONTROL_PARAM("allow_mounted", BOOL, OPTIONAL,                         \
			      "serve a device that the host holds"),                   \
		CONTROL_PARAM("allow_shared", BOOL, OPTIONAL,                          \
			      "write an image that another server writes")

#define RESCAN_METHOD(module_)                                                              \
	{                                                                                   \
		.name = "bdev_" module_ "_rescan", .run = file_rescan,                      \
		.help = "Takes up the file's current size.", .module = (module_),           \
		.params = CONTROL_PARAMS(CONTROL_NAME_PARAM), .phase = CONTROL_PHASE_ADJUST \
	}

/* clang-format off */
const struct control_method control_bdev_methods[] = {
	{
		.name = "bdev_null_create",
		.help = "Creates a disk that discards writes.",
		.run = null_create,
		.module = "null",
		.params = CONTROL_PARAMS(
			CONTROL_NAME_PARAM,
			MEMORY_PARAMS,
			CONTROL_PARAM("preferred_write_granularity", U32, IGNORED, "a hint"),
			CONTROL_PARAM("preferred_write_alignment", U32, IGNORED, "a hint"),
			CONTROL_PARAM("optimal_write_size", U32, IGNORED, "a hint"),
			CONTROL_PARAM("preferred_unmap_granularity", U32, IGNORED, "a hint"),
			CONTROL_PARAM("preferred_unmap_alignment", U32, IGNORED, "a hint")),
	}, {
		.name = "bdev_null_resize",
		.help = "Grows a null disk.",
		.run = null_resize,
		.phase = CONTROL_PHASE_GROW,
		.params = CONTROL_PARAMS(
			CONTROL_NAME_PARAM,
			CONTROL_PARAM("new_size", U63, REQUIRED, "the size in MiB")),
	}, {
		.name = "bdev_malloc_create",
		.help = "Creates a RAM disk.",
		.run = malloc_create,
		.module = "malloc",
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, OPTIONAL, "Malloc0, Malloc1... by default"),
			MEMORY_PARAMS,
			CONTROL_PARAM("optimal_io_boundary", U32, OPTIONAL, "the best I/O size in blocks"),
			CONTROL_PARAM("numa_id", LIMIT, OPTIONAL, "the NUMA node of its memory"),
			CONTROL_PARAM("md_interleave", BOOL, REFUSED, "block metadata")),
	}, {
		.name = "bdev_aio_create",
		.help = "Serves a file or a block device through Linux AIO.",
		.run = aio_create,
		.module = "aio",
		.params = CONTROL_PARAMS(
			FILE_PARAMS,
			CONTROL_PARAM("fallocate", BOOL, IGNORED, "discard and zeroing are always on"),
			CONTROL_PARAM("nowait", BOOL, IGNORED, "a reactor never waits")),
	}, {
		.name = "bdev_uring_create",
		.help = "Serves a file or a block device through io_uring.",
		.run = uring_create,
		.module = "uring",
		.failure_code = CONTROL_INTERNAL_ERROR,
		.params = CONTROL_PARAMS(FILE_PARAMS),
	},
	RESCAN_METHOD("aio"),
	RESCAN_METHOD("uring"),
	CONTROL_DELETE_METHOD("null"),
	CONTROL_DELETE_METHOD("malloc"),
	CONTROL_DELETE_METHOD("aio"),
	CONTROL_DELETE_METHOD("uring"),
	{ 0 },
};
/* clang-format on */
