/* How images' parameters describe a cluster, and SPDK's methods that give one a name. */
#include <string.h>

#include "bdev/modules/rbd/rpc.h"

#define NOUN "Ceph cluster"

static int read_settings(json_object *settings, struct rbd_rpc_cluster *cluster)
{
	const char **next = cluster->settings;

	if (settings && json_object_object_length(settings) > RBD_SETTINGS_MAX)
		return core_fail(-E2BIG, "more than %d settings for Ceph; put them in config_file",
				 RBD_SETTINGS_MAX);
	CONTROL_FOREACH_KEY(entry, settings) {
		*next++ = lh_entry_k(entry);
		if (!(*next++ = json_object_get_string(lh_entry_v(entry))))
			return core_fail(-EINVAL, "Ceph's setting %.64s has no value; give one",
					 (const char *)lh_entry_k(entry));
	}
	return 0;
}

/* The parameters are an image's or a registration's. As in SPDK, `config` replaces the file. */
static int read_params(json_object *params, struct rbd_rpc_cluster *cluster)
{
	json_object *config = json_object_object_get(params, "config");

	cluster->description = (struct bdev_rbd_cluster){
		.user = control_get_string(params, "user_id"),
		.conf = control_get_string(params, "config_file") ?: (config ? "" : NULL),
		.keyring = control_get_string(params, "key_file"),
		.cores = control_get_string(params, "core_mask"),
		.settings = cluster->settings,
	};
	return read_settings(config ?: json_object_object_get(params, "config_param"), cluster);
}

static int find(struct control_call *call, const char *name, struct control_object **found)
{
	*found = control_object_find(call, NOUN, name);
	return *found ? 0
		      : core_fail(-ENOENT,
				  "there is no Ceph cluster named %s; add it with `ferrulectl rpc "
				  "bdev_rbd_register_cluster`",
				  name);
}

int rbd_rpc_cluster_check(struct control_call *call)
{
	const char *name = control_get_string(call->params, "cluster_name");
	struct control_object *registered;

	if (!name)
		return read_params(call->params, &(struct rbd_rpc_cluster){ 0 });
	return find(call, name, &registered);
}

int rbd_rpc_cluster_read(json_object *params, struct rbd_rpc_cluster *cluster)
{
	const char *name = control_get_string(params, "cluster_name");

	if (!name)
		return read_params(params, cluster);

	CONTROL_LOCK_SCOPE();
	struct control_object *registered;
	int rc = find(NULL, name, &registered);

	if (rc < 0)
		return rc;
	cluster->params = control_copy(registered->spec.params);
	return control_json_check_memory() ?: read_params(cluster->params, cluster);
}

void rbd_rpc_cluster_release(struct rbd_rpc_cluster *cluster)
{
	json_object_put(cluster->params);
}

void rbd_rpc_hide_key(json_object *settings)
{
	if (settings && control_get_string(settings, "key"))
		control_set_string(settings, "key", "(hidden)");
}

/* ---- Registered clusters. One is connected to while it has images. ---- */

static int start(const struct control_step *step)
{
	struct rbd_rpc_cluster cluster = { 0 };

	return read_params(step->params, &cluster) ?: bdev_rbd_check_cluster(&cluster.description);
}

static const struct control_kind kind = {
	.noun = NOUN, .subsystem = "bdev", .can_stand_by = control_always, .start = start
};

static int plan_register(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");

	call->result = control_new_text("%s", name);
	return control_object_add(call, &kind, name, NULL);
}

static int plan_unregister(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	struct control_object *registered;
	int rc = find(call, name, &registered);

	if (rc < 0)
		return rc;
	CONTROL_FOREACH_OBJECT(image)
		if (image->kind == rbd_rpc_image_kind &&
		    strcmp(control_get_string(image->spec.params, "cluster_name") ?: "", name) == 0)
			return core_fail(-EPERM,
					 "Ceph cluster %s: bdev %s uses it; delete that first",
					 name, image->name);
	return control_object_remove(call, registered);
}

static json_object *describe(const struct control_object *registered)
{
	json_object *item = control_new_object();

	control_set_string(item, "cluster_name", registered->name);
	control_merge(item, registered->spec.params);
	control_unset(item, "name");
	rbd_rpc_hide_key(json_object_object_get(item, "config_param"));
	return item;
}

static int get_clusters(struct control_call *call)
{
	CONTROL_LOCK_SCOPE();
	const char *name = control_get_string(call->params, "name");
	struct control_object *registered;

	if (name) {
		int rc = find(NULL, name, &registered);

		call->result = rc == 0 ? describe(registered) : NULL;
		return rc;
	}
	call->result = control_new_array();
	CONTROL_FOREACH_OBJECT(object)
		if (object->kind == &kind)
			control_append(call->result, describe(object));
	return 0;
}

/* clang-format off */
const struct control_method rbd_rpc_cluster_methods[] = {
	{
		.name = "bdev_rbd_register_cluster",
		.help = "Names a way to reach a Ceph cluster. Its first image makes the connection.",
		.plan = plan_register,
		.phase = CONTROL_PHASE_OPTIONS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, REQUIRED, "the name for `cluster_name`"),
			CONTROL_PARAM("user_id", STRING, OPTIONAL, "Ceph's user; admin by default"),
			CONTROL_PARAM("config_param", OBJECT, OPTIONAL, "settings that outrank the file's"),
			CONTROL_PARAM("config_file", PATH, OPTIONAL, "where Ceph's tools look, by default"),
			CONTROL_PARAM("key_file", PATH, OPTIONAL, "the user's keyring"),
			CONTROL_PARAM("core_mask", STRING, OPTIONAL, "the cores of its threads; those with no reactor by default")),
	}, {
		.name = "bdev_rbd_unregister_cluster",
		.help = "Forgets a cluster that no bdev uses.",
		.plan = plan_unregister,
		.phase = CONTROL_PHASE_OPTIONS,
		.params = CONTROL_PARAMS(CONTROL_PARAM("name", STRING, REQUIRED, "the cluster's name")),
	}, {
		.name = "bdev_rbd_get_clusters_info",
		.help = "Lists the registered clusters, or describes one.",
		.run = get_clusters,
		.params = CONTROL_PARAMS(CONTROL_PARAM("name", STRING, OPTIONAL, "only this cluster")),
	},
	{ 0 },
};
/* clang-format on */
