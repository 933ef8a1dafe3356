/*
 * SPDK's configs and scripts name volumes, and never open their pool. So while a name is unknown,
 * it is looked for on the bdevs that no guest can have written, as far as the server knows.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/pool/rpc.h"
#include "control/control.h"

#define NOUN "search"
#define PAUSE_US 100000

/* ---- Where to look ---- */

static bool may_look_at(const char *name)
{
	CONTROL_LOCK_SCOPE();
	char bdev[BDEV_NAME_MAX + 1];
	const struct control_object *provider = control_provider_find(NULL, name, bdev);

	if (!provider || provider->state != CONTROL_UP || control_user_find(name, ~0U, NULL))
		return false;
	/* It is up, so its layers do not form a circle. */
	for (; provider; provider = control_need_find(provider, bdev))
		if (pool_rpc_is_volume(provider) || control_was_exported(provider, bdev))
			return false;
	return true;
}

static bool is_called(const struct pool_label *label, const char *name)
{
	uuid_t uuid;

	return uuid_parse(name, uuid) == 0 ? uuid_compare(uuid, label->uuid) == 0
					   : strcmp(label->name, name) == 0;
}

/* Returns [{name, bdev}] of the pools that are called so, or with NULL of all. */
static json_object *find_pools(const char *name)
{
	json_object *found = control_new_array();
	struct bdev **list = bdev_list();

	for (struct bdev **bdev = list; bdev && *bdev; bdev++) {
		struct pool_label label;
		struct bdev_info info;

		bdev_get_info(*bdev, &info);
		if (info.read_only || !may_look_at(info.name) || pool_probe(*bdev, &label) < 0 ||
		    (name && !is_called(&label, name)))
			continue;

		json_object *item = control_append_object(found);

		control_set_string(item, "name", label.name);
		control_set_string(item, "bdev", info.name);
	}
	bdev_list_free(list);
	return found;
}

/* ---- Opening what was found ---- */

static int open_volume(const char *pool, const struct pool_volume_info *info)
{
	CONTROL_AUTO_PUT json_object *params = control_new_object();

	pool_rpc_set_uuid(params, "name", info->uuid);
	control_set_string(params, "pool", pool);
	control_set_string(params, "volume", info->name);
	return control_call("ferrule_volume_open", params);
}

/* As in SPDK, each of its volumes becomes a bdev, unless its base is missing. */
static int open_found(json_object *params)
{
	const char *name = control_get_string(params, "name");
	CORE_AUTO_FREE struct pool_volume_info *list = NULL;
	POOL_AUTO_PUT struct open_pool *open = NULL;

	control_set_bool(params, "untrusted", true);

	int rc = control_call("ferrule_pool_open", params) ?: pool_rpc_get(name, &open);

	if (rc != 0)
		return rc;

	int count = pool_list(open->pool, &list);

	for (int i = 0; i < count; i++)
		if (!list[i].has_base && open_volume(name, &list[i]) < 0)
			core_log(CORE_LOG_WARNING, "%s", core_error());
	core_log(CORE_LOG_NOTICE, "pool %s was found on bdev %s", name,
		 control_get_string(params, "bdev"));
	return CORE_MIN(count, 0);
}

static bool has_pool(const char *name)
{
	CONTROL_LOCK_SCOPE();

	return pool_rpc_object(NULL, name);
}

static int check_alone(json_object *found, json_object *pool)
{
	const char *name = control_get_string(pool, "name");

	CONTROL_FOREACH_ITEM(other, found)
		if (other != pool && strcmp(control_get_string(other, "name"), name) == 0)
			return core_fail(-ENOTUNIQ,
					 "bdevs %s and %s both have a pool named %s; open the "
					 "right one with `ferrulectl pool open`",
					 control_get_string(pool, "bdev"),
					 control_get_string(other, "bdev"), name);
	return 0;
}

/* A label does not tell which volumes a pool has, so for one's UUID `name` is NULL: any pool. */
static int open_pools(const char *name)
{
	if (name && has_pool(name))
		return 0;

	CONTROL_AUTO_PUT json_object *found = find_pools(name);
	int rc = control_json_check_memory();

	if (rc < 0)
		return rc;
	CONTROL_FOREACH_ITEM(pool, found) {
		const char *own = control_get_string(pool, "name");

		rc = has_pool(own) ? 0 : check_alone(found, pool) ?: open_found(pool);
		/* Another search may have come first. */
		if (rc < 0 && name && !has_pool(own))
			return rc;
		if (rc < 0 && !has_pool(own))
			core_log(CORE_LOG_WARNING, "%s", core_error());
	}
	return 0;
}

/* Gives the volume that the text names, if that is in an open pool and has no object. */
static bool find_unopened(const char *text, struct volume_name *name)
{
	CONTROL_LOCK_SCOPE();

	return pool_rpc_resolve(NULL, text, name) == 0 && !pool_rpc_find_opener(NULL, name);
}

static int open_named(const char *text)
{
	POOL_AUTO_PUT struct open_pool *open = NULL;
	struct pool_volume_info info;
	struct volume_name name;

	if (!find_unopened(text, &name))
		return 0;

	int rc = pool_rpc_get(name.pool, &open) ?: pool_find(open->pool, name.volume, &info)
			 ?: open_volume(name.pool, &info);

	return rc == -EEXIST ? 0 : rc;
}

static bool is_uuid(const char *text)
{
	return uuid_parse(text, (uuid_t){ 0 }) == 0;
}

static int look_for_volume(const char *text)
{
	struct volume_name name;

	if (find_unopened(text, &name))
		return open_named(text);
	if (is_uuid(text))
		return open_pools(NULL) ?: open_named(text);
	return pool_rpc_parse_name(text, &name) ?: open_pools(name.pool) ?: open_named(text);
}

/* ---- A config's search is an object, which goes on while storage is still to come ---- */

static bool is_found(const struct control_step *step)
{
	char bdev[BDEV_NAME_MAX + 1];

	if (control_get_bool(step->params, "pool"))
		return has_pool(step->name);

	CONTROL_LOCK_SCOPE();
	return control_provider_find(NULL, step->name, bdev);
}

/* Returns whether any storage is still to come. `mark` changes when some has. */
static bool watch_storage(uint64_t *mark)
{
	struct bdev **list = bdev_list();
	char base[BDEV_NAME_MAX + 1];
	bool is_coming = false;
	struct bdev_info info;

	*mark = 1;
	for (struct bdev **bdev = list; bdev && *bdev; bdev++) {
		bdev_get_info(*bdev, &info);
		*mark += info.serial;
	}
	bdev_list_free(list);

	CONTROL_LOCK_SCOPE();
	CONTROL_FOREACH_OBJECT(object) {
		if (!object->kind->offers && strcmp(object->kind->noun, POOL_NOUN) != 0)
			continue;
		*mark += object->starts;
		is_coming |= object->state == CONTROL_STARTING ||
			     (object->kind->expects && object->kind->expects(object, "")) ||
			     (object->state == CONTROL_WAITING && control_need_find(object, base) &&
			      control_find_bdev(base, base));
	}
	return is_coming;
}

/* If it finds nothing, what needs the name says so. */
static int start_search(const struct control_step *step)
{
	uint64_t mark, searched = 0;
	int rc = 0;

	while (rc == 0 && !is_found(step)) {
		bool is_coming = watch_storage(&mark);

		if (control_step_is_cancelled())
			return core_fail(-ECANCELED, "the search for %s is given up", step->name);
		if (mark != searched)
			rc = control_get_bool(step->params, "pool") ? open_pools(step->name)
								    : look_for_volume(step->name);
		else if (is_coming)
			usleep(PAUSE_US);
		else
			break;
		searched = mark;
	}
	return rc;
}

static bool expects(const struct control_object *search, const char *name)
{
	return search->state != CONTROL_UP && strcmp(search->name, name) == 0;
}

/* One that has ended has left the objects that it found. */
static void print_search(const struct control_object *search, json_object *calls)
{
	if (search->state == CONTROL_UP)
		json_object_array_del_idx(calls, 0, 1);
}

static int plan_search(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");

	if (!call->place)
		return core_fail(-EINVAL, "this is for configs; a call need only name the volume");
	return control_object_find(call, NOUN, name)
		       ? 0
		       : control_object_add(call, call->method->kind, name, NULL);
}

static int load_search(const char *name, bool is_pool, const char *place)
{
	CONTROL_AUTO_PUT json_object *params = control_new_object();

	control_set_string(params, "name", name);
	control_set_bool(params, "pool", is_pool);
	return control_load_call("ferrule_volume_search", params, CONTROL_FROM_CONFIG, place);
}

int pool_seek(const char *text, const char *place)
{
	struct volume_name name;

	if (!is_uuid(text) && pool_rpc_parse_name(text, &name) < 0)
		return 0;
	return place ? load_search(text, false, place) : look_for_volume(text);
}

int pool_seek_pool(const char *name, const char *place)
{
	return has_pool(name) ? 0 : place ? load_search(name, true, place) : open_pools(name);
}

/* The caller names the bdev, so it need not be one that a search may look at. */
static int examine(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	CONTROL_AUTO_PUT json_object *params = control_new_object();
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = NULL;
	struct pool_label label;
	int rc = bdev_rpc_find(name, &bdev);

	if (rc < 0 || bdev_rpc_is_claimed(name) || (rc = pool_probe(bdev, &label)) < 0)
		return rc == -ENOENT ? 0 : rc;
	control_set_string(params, "name", label.name);
	control_set_string(params, "bdev", name);
	return control_json_check_memory() ?: open_found(params);
}

/* clang-format off */
static const struct control_kind search_kind = {
	.noun = NOUN, .type = NOUN, .subsystem = "bdev",
	.start = start_search, .expects = expects, .print = print_search, .is_one_off = true,
};

const struct control_method pool_search_methods[] = {
	{
		.name = "ferrule_volume_search",
		.help = "Looks for a volume's pool, as a config does by itself for each volume that it names.",
		.plan = plan_search,
		.kind = &search_kind,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, REQUIRED, "POOL/VOLUME, or a UUID"),
			CONTROL_PARAM("pool", BOOL, OPTIONAL, "the name is a pool's")),
	}, {
		.name = "bdev_examine",
		.help = "Opens the pool on a bdev, if there is one, and its volumes that have no external base.",
		.run = examine,
		.phase = CONTROL_PHASE_ADJUST,
		.params = CONTROL_PARAMS(BDEV_NAME_PARAM),
	},
	{ 0 },
};
/* clang-format on */
