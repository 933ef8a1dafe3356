/*
 * A *window* shows the start of a bdev, in blocks of any size. It keeps a disk's geometry on
 * storage that is larger, or has other blocks.
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/blocking.h"
#include "bdev/modules/mirror/rpc.h"
#include "bdev/stack.h"

static void forwarded(struct stack_channel *channel, struct bdev_io *io, int status)
{
	bdev_io_complete(io, status);
}

/* It is the only user of its base, whose lock serves parts of a block. */
static void define(const void *device, struct bdev_definition *definition)
{
	const struct stack_device *window = device;
	struct bdev_info *info = &definition->info;

	info->discard_granularity =
		CORE_MAX(info->discard_granularity ?: info->block_size, window->block_size);
	info->physical_block_size = CORE_MAX(info->physical_block_size, window->block_size);
	info->block_size = window->block_size;
	if (info->optimal_io_size % info->block_size)
		info->optimal_io_size = 0;
	definition->limits.takes_sectors = true;
}

static const struct stack_layer layer = {
	.module = STACK_MODULE("window", "Window", stack_submit),
	.channel_size = sizeof(struct stack_channel),
	.forwarded = forwarded,
	.define = define,
};

static int start_window(const struct control_step *step)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *base = bdev_rpc_find_need(step);
	uint64_t size = control_get_int(step->params, "size", 0);
	uint32_t block_size = control_get_int(step->params, "block_size", 0);
	struct bdev_info info = { 0 };
	uuid_t uuid;

	if (base)
		bdev_get_info(base, &info);
	if (size > info.size || !block_size)
		return core_fail(-EINVAL,
				 "bdev %s: give a block size, and no more than the %lu bytes of %s",
				 step->name, info.size, step->need);

	struct stack_device *window = malloc(sizeof *window);

	if (window)
		*window = (struct stack_device){ .size = size, .block_size = block_size };
	bdev_rpc_get_uuid(step->params, uuid);
	return stack_create(&layer, window, step->name, step->need, uuid);
}

/* ---- Growing: zero the new range, save the size, and only then show it ---- */

static int show_size(struct bdev *bdev, void *device, void *size)
{
	bdev_resize(bdev, *(uint64_t *)size);
	return 0;
}

static int update_window(const struct control_step *step)
{
	uint64_t size = control_get_int(step->params, "size", 0);

	return size ? bdev_control(step->name, &layer.module, show_size, &size) : 0;
}

static int plan_size(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	struct control_object *window = control_object_find(call, "bdev", name);

	call->starts_late = true;
	return window ? control_object_edit(call, window, call->params)
		      : core_fail(-ENODEV, "bdev %s has been deleted", name);
}

/* With size 0, the base takes up that of its storage, if it can. */
static int resize_base(struct bdev *base, uint64_t size)
{
	struct bdev_info info;

	bdev_get_info(base, &info);

	const struct bdev_kind *kind = bdev_rpc_get_kind(info.name, NULL);

	if (kind && kind->resize)
		return kind->resize(&info, size);
	return size ? core_fail(-ENOSPC, "bdev %s has only %lu bytes; grow that storage first",
				info.name, info.size)
		    : 0;
}

/* The range may hold a former tenant's data. */
static int zero_range(struct bdev *base, uint64_t start, uint64_t end)
{
	CORE_CLEANUP(bdev_blocking_close_at) struct bdev_blocking *blocking = NULL;

	return bdev_blocking_open(base, &blocking)
		       ?: bdev_blocking_do(blocking, BDEV_OP_WRITE_ZEROES, start, end - start, NULL,
					   BDEV_IO_UNMAP)
		       ?: bdev_blocking_flush(blocking);
}

static int grow(struct bdev *window, struct bdev *base, uint64_t size)
{
	CONTROL_AUTO_PUT json_object *params = control_new_object();
	struct bdev_info own, under;
	int rc;

	bdev_get_info(window, &own);
	bdev_get_info(base, &under);
	if (size && size < own.size)
		return core_fail(
			-EINVAL,
			"bdev %s: it has %lu bytes, and shrinking would lose data; give more",
			own.name, own.size);
	if ((!size || size > under.size) && (rc = resize_base(base, size)) < 0)
		return rc;
	bdev_get_info(base, &under);
	size = size ?: under.size - under.size % own.block_size;
	if (size <= own.size)
		return 0;
	control_set_string(params, "name", own.name);
	control_set_int(params, "size", (int64_t)size);
	return zero_range(base, own.size, size)
		       ?: control_transact(&(struct control_call){ .params = params }, plan_size,
					   NULL);
}

static int resize_window(const struct bdev_info *info, uint64_t size)
{
	/* Or one call could zero a range that another has just shown to the guest. */
	static pthread_mutex_t growing = PTHREAD_MUTEX_INITIALIZER;
	CORE_CLEANUP(bdev_put_at) struct bdev *window = NULL;
	CONTROL_AUTO_PUT json_object *params = NULL;
	int rc = bdev_rpc_find(info->name, &window);

	if (rc < 0)
		return rc;

	CORE_CLEANUP(bdev_put_at) struct bdev *base = bdev_get_base(window);

	bdev_rpc_get_kind(info->name, &params);
	if (!control_get_int(params, "size", 0))
		return resize_base(base, size);
	if (pthread_mutex_trylock(&growing) != 0)
		return core_fail(-EBUSY, "bdev %s: another resize is under way; try again",
				 info->name);
	rc = grow(window, base, size);
	pthread_mutex_unlock(&growing);
	return rc;
}

/* clang-format off */
static const struct bdev_kind window_kind = {
	.kind = {
		BDEV_KIND("window"), .need = "base_bdev_name", .role = CONTROL_TAKES_OVER,
		.can_stand_by = control_always, .start = start_window, .update = update_window,
	},
	.resize = resize_window,
};

const struct control_method window_methods[] = {
	{
		.name = "ferrule_window_create",
		.help = "Shows the start of a bdev, in blocks of any size. A move makes one where the destination's geometry is not the disk's.",
		.plan = bdev_rpc_create,
		.kind = &window_kind.kind,
		.params = CONTROL_PARAMS(
			BDEV_NAME_PARAM,
			CONTROL_PARAM("base_bdev_name", STRING, REQUIRED, "the bdev under it"),
			CONTROL_PARAM("block_size", U32, REQUIRED, "the bytes in a block"),
			CONTROL_PARAM("size", U63, OPTIONAL, "in bytes; by default it follows the base"),
			BDEV_UUID_PARAM),
	},
	BDEV_DELETE_METHOD("ferrule_window_delete", window_kind),
	{ 0 },
};
/* clang-format on */
