/*
 * A successor opens each image while its predecessor writes it, and records itself beside that. At
 * the commitment the predecessor closes them all. The successor's first write waits for that.
 */
#include "bdev/modules/rbd/rpc.h"

/* An image that takes longer is left as in a crash. */
#define CLOSE_NS (500 * CORE_MSEC)

static json_object *clients; /* of the predecessor, by bdev. Under the lock */

static int describe(json_object *own)
{
	struct bdev **list = bdev_list();
	int rc = list ? 0 : control_fail_memory();

	for (size_t i = 0; rc == 0 && list[i]; i++) {
		struct bdev_info info;
		uint64_t client;

		bdev_get_info(list[i], &info);
		if (bdev_rbd_get_client(info.name, &client) == 0)
			control_set_int(own, info.name, (int64_t)client);
	}
	bdev_list_free(list);
	return rc;
}

static int seal(json_object *own)
{
	return bdev_rbd_check_all();
}

static void conclude(json_object *own)
{
	bdev_rbd_close_all(core_clock() + CLOSE_NS);
}

static int inherit(json_object *described)
{
	clients = json_object_get(described);
	return 0;
}

static void settle(json_object *concluded)
{
	CONTROL_LOCK_SCOPE();

	json_object_put(clients);
	clients = NULL;
}

/* Any other would have to fence or refuse whoever has the image, which is for a server that runs.
 */
bool rbd_rpc_can_stand_by(const struct control_object *image)
{
	return json_object_object_get(clients, image->name);
}

uint64_t rbd_rpc_get_predecessor(const char *name)
{
	CONTROL_LOCK_SCOPE();

	return core_standby_for() ? control_get_int(clients, name, 0) : 0;
}

const struct control_takeover rbd_takeover = {
	.key = "rbd",
	.describe = describe,
	.seal = seal,
	.conclude = conclude,
	.inherit = inherit,
	.settle = settle,
};
