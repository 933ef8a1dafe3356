/*
 * Renaming. The pool is changed first, and then the objects follow. They go by UUIDs, so a crash in
 * between leaves every disk on its volume.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/pool/rpc.h"

/* What needs the volume by its alias needs it by its bdev's own name from now. */
static int repoint_users(struct control_call *call, const struct control_object *volume)
{
	char bdev[BDEV_NAME_MAX + 1];
	int rc = 0;

	CONTROL_FOREACH_OBJECT(user)
		if (rc == 0 && control_need_find(user, bdev) == volume &&
		    (rc = control_object_hold(call, user)) == 0)
			control_set_string(user->spec.params, user->kind->need, volume->name);
	return rc;
}

static int follow(struct control_call *call, struct control_object *volume, const char *pool_name,
		  struct pool *pool)
{
	const char *uuid = control_get_string(volume->spec.facts, "volume");
	struct pool_volume_info info;
	int rc = control_object_hold(call, volume) ?: repoint_users(call, volume);

	if (rc < 0)
		return rc;
	control_set_string(volume->spec.params, "pool", pool_name);
	if (uuid && pool_find(pool, uuid, &info) == 0)
		control_set_string(volume->spec.params, "volume", info.name);
	return 0;
}

/* "lvs_name" is what the objects call the pool, and "pool" what they are to. */
static int plan_volumes(struct control_call *call)
{
	const char *last = control_get_string(call->params, "lvs_name");
	POOL_AUTO_PUT struct open_pool *open = NULL;
	int rc = pool_rpc_get(last, &open);

	CONTROL_FOREACH_OBJECT(volume)
		if (rc == 0 && pool_rpc_is_volume(volume) &&
		    strcmp(control_get_string(volume->spec.params, "pool") ?: "", last) == 0)
			rc = follow(call, volume, control_get_string(call->params, "pool"),
				    open->pool);
	return rc;
}

static int set_aliases(const char *name, struct pool *pool)
{
	CORE_AUTO_FREE struct pool_volume_info *list = NULL;
	int count = pool_list(pool, &list);

	for (int i = 0; i < count; i++)
		pool_rpc_set_alias(name, &list[i]);
	return CORE_MIN(count, 0);
}

static int resolve(struct control_call *call, struct volume_name *name)
{
	CONTROL_LOCK_SCOPE();

	return pool_rpc_resolve(NULL, control_get_string(call->params, "old_name"), name);
}

static int rename_volume(struct control_call *call)
{
	const char *new_name = control_get_string(call->params, "new_name");
	POOL_AUTO_PUT struct open_pool *open = NULL;
	struct volume_name name;
	int rc = pool_rpc_check_volume_name(new_name)
			 ?: control_seek(control_get_string(call->params, "old_name"), NULL)
			 ?: resolve(call, &name) ?: pool_rpc_get(name.pool, &open);

	if (rc != 0 || strcmp(name.volume, new_name) == 0)
		return rc;
	control_set_string(call->params, "lvs_name", name.pool);
	control_set_string(call->params, "pool", name.pool);
	if ((rc = control_json_check_memory()
			  ?: pool_volume_rename(open->pool, name.volume, new_name)) < 0)
		return rc;
	if ((rc = control_transact(call, plan_volumes, NULL)) < 0) {
		pool_volume_rename(open->pool, new_name, name.volume);
		return rc;
	}
	return set_aliases(name.pool, open->pool);
}

/* ---- Pools ---- */

static int plan_pool(struct control_call *call)
{
	const char *new_name = control_get_string(call->params, "pool");
	struct control_object *pool;
	int rc = pool_rpc_find_object(call, control_get_string(call->params, "lvs_name"), &pool)
			 ?: control_name_check(call, POOL_NOUN, new_name);

	if (rc == 0 && pool->origin == CONTROL_FROM_FLAG)
		return core_fail(-EPERM, "pool %s is named by --pool; open it by a call instead",
				 pool->name);
	if (rc == 0 && (rc = control_object_hold(call, pool)) == 0)
		control_set_string(pool->spec.params, "name", new_name);
	return rc ?: plan_volumes(call);
}

/* Returns the string that is left over. A step would be using the last name, and stop the pool. */
static char *swap_names(struct open_pool *open, const char *last, char *name)
{
	CONTROL_LOCK_SCOPE();
	struct control_object *pool = control_object_find(NULL, POOL_NOUN, last);

	if (!pool || pool->busy)
		return name;

	char *spare = pool->name;

	pool->name = name;
	pool_rpc_set_name(open, name);
	return spare;
}

static int rename_pool(struct control_call *call)
{
	const char *last = control_get_string(call->params, "old_name");
	const char *name = control_get_string(call->params, "new_name");
	POOL_AUTO_PUT struct open_pool *open = NULL;
	int rc = pool_rpc_check_name(name) ?: pool_seek_pool(last, NULL) ?: pool_rpc_get(last, &open);

	if (rc != 0 || strcmp(last, name) == 0)
		return rc;
	control_set_string(call->params, "lvs_name", last);
	control_set_string(call->params, "pool", name);

	CORE_AUTO_FREE char *copy = strdup(name);

	if (!copy)
		return control_fail_memory();
	if ((rc = control_json_check_memory() ?: pool_rename(open->pool, name)) < 0)
		return rc;
	if ((rc = control_transact(call, plan_pool, NULL)) < 0) {
		pool_rename(open->pool, last);
		return rc;
	}
	copy = swap_names(open, last, copy);
	/* The state file keeps facts by their object's name, so it is written again. */
	control_fact_save(POOL_NOUN, name, "renamed", NULL);
	return set_aliases(name, open->pool);
}

#define RENAME_METHOD(name_, run_, help_, old_help_)                                       \
	{ .name = (name_),                                                                 \
	  .help = (help_),                                                                 \
	  .run = (run_),                                                                   \
	  .phase = CONTROL_PHASE_ADJUST,                                                   \
	  .params = CONTROL_PARAMS(CONTROL_PARAM("old_name", STRING, REQUIRED, old_help_), \
				   CONTROL_PARAM("new_name", STRING, REQUIRED, "its new name")) }

const struct control_method pool_rename_methods[] = {
	RENAME_METHOD("bdev_lvol_rename", rename_volume,
		      "Renames a volume. Its bdev keeps its name.", "its UUID, or POOL/VOLUME"),
	RENAME_METHOD("bdev_lvol_rename_lvstore", rename_pool, "Renames a pool.", "its name"),
	{ 0 },
};
