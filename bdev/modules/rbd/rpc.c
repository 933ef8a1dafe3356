/* Methods and sources for RBD images. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/rbd/rpc.h"

#define FORM "rbd://POOL[/NAMESPACE]/IMAGE[@SNAPSHOT]"

static int read_name(json_object *params, const char *key, char name[BDEV_RBD_NAME_MAX + 1])
{
	if (snprintf(name, BDEV_RBD_NAME_MAX + 1, "%s", control_get_string(params, key) ?: "") >
	    BDEV_RBD_NAME_MAX)
		return core_fail(-ENAMETOOLONG, "%s is too long; give at most %d bytes", key,
				 BDEV_RBD_NAME_MAX);
	return 0;
}

static int read_address(json_object *params, struct bdev_rbd_address *address)
{
	return read_name(params, "pool_name", address->pool)
		       ?: read_name(params, "namespace_name", address->namespace)
		       ?: read_name(params, "rbd_name", address->image)
		       ?: read_name(params, "snapshot_name", address->snapshot);
}

static void set_source(json_object *item, json_object *params)
{
	struct bdev_rbd_address address;
	char uri[BDEV_RBD_URI_SIZE];

	if (read_address(params, &address) == 0)
		control_set_string(item, "source", bdev_rbd_format(&address, uri));
}

/* ---- The object ---- */

/* Only a caller is told that the cluster is down. For anybody else that is a pause. */
static int start(const struct control_step *step)
{
	CORE_CLEANUP(rbd_rpc_cluster_release) struct rbd_rpc_cluster cluster = { 0 };
	json_object *params = step->params;
	struct bdev_rbd_options options = {
		.name = step->name,
		.block_size = control_get_int(params, "block_size", 0),
		.read_only = control_get_bool(params, "read_only"),
		.allow_shared = control_get_bool(params, "allow_shared"),
		.predecessor = rbd_rpc_get_predecessor(step->name),
		.is_retry = step->is_retry,
		.waits_for_cluster = step->from_startup || step->is_retry,
		.stopping = control_step_is_cancelled,
		.reopen = control_provider_restart,
	};

	bdev_rpc_get_uuid(params, options.uuid);
	return read_address(params, &options.address)
		       ?: rbd_rpc_cluster_read(params, &cluster)
		       ?: bdev_rbd_create(&cluster.description, &options);
}

static void report(const struct control_object *object, json_object *item)
{
	set_source(item, object->spec.params);
	if (object->state == CONTROL_STARTING && !object->error)
		control_set_string(item, "cause",
				   "it waits for its Ceph cluster; see ceph status, and check the "
				   "monitors' addresses");
}

static void describe(json_object *drivers, json_object *own, const struct bdev_info *info)
{
	set_source(own, own);
	rbd_rpc_hide_key(json_object_object_get(own, "config"));
}

static int resize(const struct bdev_info *info, uint64_t size)
{
	return bdev_rbd_resize(info->name, size);
}

static const struct bdev_kind kind = {
	.kind = { BDEV_KIND("rbd"), .can_stand_by = rbd_rpc_can_stand_by, .start = start,
		  .report = report },
	.describe = describe,
	.resize = resize,
};
const struct control_kind *const rbd_rpc_image_kind = &kind.kind;

/* ---- Methods and sources ---- */

static int plan_create(struct control_call *call)
{
	static unsigned next_number; /* under the objects' lock */
	struct bdev_rbd_address address;
	char name[32];

	while (!control_get_string(call->params, "name")) {
		snprintf(name, sizeof(name), "Ceph%u", next_number++);
		if (!control_object_find(NULL, "bdev", name))
			control_set_string(call->params, "name", name);
		if (control_json_check_memory() < 0)
			return -ENOMEM;
	}
	return read_address(call->params, &address)
		       ?: rbd_rpc_cluster_check(call) ?: bdev_rpc_create(call);
}

static int run_resize(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	int64_t mib = control_get_int(call->params, "new_size", 0);

	if (mib == 0 || mib > (int64_t)(INT64_MAX / CORE_MIB))
		return core_fail(-EINVAL, "bdev %s: new_size is out of range; it counts MiB", name);
	return bdev_rbd_resize(name, mib * CORE_MIB);
}

static int parse_address(const char *address, json_object *params)
{
	CORE_AUTO_FREE char *text = strdup(address);

	if (!text)
		return control_fail_memory();

	char *snapshot = text, *rest = strsep(&snapshot, "@");
	const char *pool = strsep(&rest, "/"), *middle = strsep(&rest, "/");

	if (!pool[0] || !middle || !middle[0] || (rest && (!rest[0] || strchr(rest, '/'))) ||
	    (snapshot && !snapshot[0]))
		return core_fail(-EINVAL, "rbd://%.200s is not an image; write " FORM, address);
	control_set_string(params, "pool_name", pool);
	if (rest)
		control_set_string(params, "namespace_name", middle);
	control_set_string(params, "rbd_name", rest ?: middle);
	if (snapshot)
		control_set_string(params, "snapshot_name", snapshot);
	return 0;
}

static int plan_source(struct control_call *call, const struct control_source *source)
{
	static const char *const params_of[][2] = {
		{ "conf", "config_file" }, { "user", "user_id" },	 { "keyring", "key_file" },
		{ "ro", "read_only" },	   { "shared", "allow_shared" },
	};
	json_object *params = source->params;

	for (size_t i = 0; i < CORE_ARRAY_SIZE(params_of); i++) {
		json_object *value = json_object_object_get(source->options, params_of[i][0]);

		if (value)
			control_set(params, params_of[i][1], json_object_get(value));
	}
	return parse_address(source->address, params)
		       ?: control_plan(call, "bdev_rbd_create", params);
}

/* clang-format off */
static const struct control_method methods[] = {
	{
		.name = "bdev_rbd_create",
		.help = "Serves an image of a Ceph cluster.",
		.plan = plan_create,
		.kind = &kind.kind,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, OPTIONAL, "Ceph0, Ceph1... by default"),
			CONTROL_PARAM("pool_name", STRING, REQUIRED, "the image's pool"),
			CONTROL_PARAM("namespace_name", STRING, OPTIONAL, "its namespace there"),
			CONTROL_PARAM("rbd_name", STRING, REQUIRED, "the image's name"),
			CONTROL_PARAM("snapshot_name", STRING, OPTIONAL, "serve this snapshot, read-only"),
			CONTROL_PARAM("block_size", U32, OPTIONAL, "512 by default"),
			CONTROL_PARAM("cluster_name", STRING, OPTIONAL, "a registered cluster, in place of the next four"),
			CONTROL_PARAM("user_id", STRING, OPTIONAL, "Ceph's user; admin by default"),
			CONTROL_PARAM("config", OBJECT, OPTIONAL, "Ceph's settings"),
			CONTROL_PARAM("config_file", PATH, OPTIONAL, "by default none if there is `config`, or else where Ceph's tools look"),
			CONTROL_PARAM("key_file", PATH, OPTIONAL, "the user's keyring"),
			BDEV_UUID_PARAM,
			CONTROL_PARAM("read_only", BOOL, OPTIONAL, "open it for reading only"),
			CONTROL_PARAM("allow_shared", BOOL, OPTIONAL, "write an image that another client writes")),
	}, {
		.name = "bdev_rbd_resize",
		.help = "Grows an image.",
		.run = run_resize,
		.target = "name",
		.kind = &kind.kind,
		.phase = CONTROL_PHASE_GROW,
		.params = CONTROL_PARAMS(
			BDEV_NAME_PARAM,
			CONTROL_PARAM("new_size", U63, REQUIRED, "the size in MiB")),
	},
	BDEV_DELETE_METHOD("bdev_rbd_delete", kind),
	{ 0 },
};

static const struct control_param options[] = {
	CONTROL_BLOCK_SIZE_OPTION,
	CONTROL_PARAM("conf", STRING, OPTIONAL, "Ceph's configuration (default: /etc/ceph/ceph.conf)"),
	CONTROL_PARAM("user", STRING, OPTIONAL, "Ceph's user (default: admin)"),
	CONTROL_PARAM("keyring", STRING, OPTIONAL, "the file of that user's key (default: as configured)"),
	CONTROL_PARAM("shared", BOOL, OPTIONAL, "write beside another server, for a migration"),
	{ 0 },
};

const struct control_module bdev_rbd_module = {
	.methods = CONTROL_TABLES(methods, rbd_rpc_cluster_methods),
	.takeover = &rbd_takeover,
	.schemes = (const struct control_scheme[]){
		{ "rbd://", FORM, options, plan_source, NULL },
		{ 0 },
	},
};
/* clang-format on */
