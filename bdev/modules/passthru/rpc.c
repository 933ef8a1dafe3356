/* The passthru layer gives a bdev a second name, with statistics and limits of its own. */
#include <stdlib.h>

#include "bdev/rpc.h"
#include "bdev/stack.h"

static void forwarded(struct stack_channel *channel, struct bdev_io *io, int status)
{
	bdev_io_complete(io, status);
}

static const struct stack_layer layer = {
	.module = STACK_MODULE("passthru", "passthru", stack_submit),
	.channel_size = sizeof(struct stack_channel),
	.forwarded = forwarded,
};

static int start(const struct control_step *step)
{
	uuid_t uuid;

	bdev_rpc_get_uuid(step->params, uuid);
	return stack_create(&layer, calloc(1, sizeof(struct stack_device)), step->name, step->need,
			    uuid);
}

/* clang-format off */
static const struct bdev_kind kind = {
	.kind = { BDEV_KIND("passthru"), .can_stand_by = control_always, .need = "base_bdev_name", .role = CONTROL_PASSES_ON, .start = start },
};

static const struct control_method methods[] = {
	{
		.name = "bdev_passthru_create",
		.help = "Stacks a layer that changes nothing on a bdev, now or when that appears.",
		.plan = bdev_rpc_create,
		.kind = &kind.kind,
		.params = CONTROL_PARAMS(
			BDEV_NAME_PARAM,
			CONTROL_PARAM("base_bdev_name", STRING, REQUIRED, "the bdev under it"),
			BDEV_UUID_PARAM),
	},
	BDEV_DELETE_METHOD("bdev_passthru_delete", kind),
	{ 0 },
};

const struct control_module bdev_passthru_module = { .methods = CONTROL_TABLES(methods) };
/* clang-format on */
