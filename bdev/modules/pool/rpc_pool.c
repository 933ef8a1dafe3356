/*
 * Pools as objects. The fact "pool" is the UUID of the one that was found or made, after which the
 * object takes no other, and makes none. The fact "take_over" serves for one opening.
 */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "bdev/blank.h"
#include "bdev/modules/pool/rpc.h"

#define STORAGE_SUFFIX "~pool"
#define ANY_USER (1 << CONTROL_PASSES_ON | 1 << CONTROL_TAKES_OVER | 1 << CONTROL_EXPORTS)

/* ---- Starting and stopping ---- */

int pool_rpc_erase(struct bdev *device)
{
	return pool_erase(device) ?: bdev_make_blank(device);
}

static bool is_in_ram(struct bdev *device)
{
	struct bdev_health health;

	bdev_get_health(device, &health);
	return control_bdev_has_type(health.storage, "malloc");
}

/* Returns 1 if it made the pool. A flag or a config makes only one that is absent. */
static int create(const struct control_step *step, struct bdev *device)
{
	struct pool_label label;
	int found = pool_probe(device, &label), rc = 0;

	if (found == 0 && step->from_startup && strcmp(label.name, step->name) == 0)
		return 0;
	if (!control_get_bool(step->params, "force"))
		rc = found == 0 ? core_fail(-EEXIST, "the pool %s", label.name)
				: bdev_check_blank(device);
	if (rc == -EEXIST)
		return core_fail(
			rc,
			"pool %s: its storage is not blank, but has %s; %s`ferrulectl pool "
			"create --force` destroys that",
			step->name, core_error(), found == 0 ? "`pool open` opens it, and " : "");
	return rc ?: pool_format(device, step->name, (uuid_t){ 0 }) ?: 1;
}

static int check_label(const struct control_step *step, struct bdev *device, const char *known,
		       char uuid[UUID_STR_LEN])
{
	struct pool_label label;
	int rc = pool_probe(device, &label);

	if (rc == -ENOENT && bdev_check_blank(device) == -EEXIST)
		return core_fail(rc, "pool %s: its storage has no pool, but %s; check the source",
				 step->name, core_error());
	if (rc == -ENOENT)
		return core_fail(rc, "pool %s: its storage is blank; check the source%s",
				 step->name, known ? "" : ", or use `ferrulectl pool create`");
	if (rc < 0)
		return rc;
	uuid_unparse_lower(label.uuid, uuid);
	if (known && strcmp(known, uuid) != 0)
		return core_fail(-ESTALE,
				 "pool %s: its storage has another pool than it had; put the right "
				 "storage there, or use `ferrulectl pool close`",
				 step->name);
	if (!known && strcmp(label.name, step->name) != 0)
		return core_fail(-ENOENT, "pool %s: its storage has the pool %s; give that name",
				 step->name, label.name);
	return 0;
}

static bool is_cancelled(void *unused)
{
	return control_step_is_cancelled();
}

/* Two connections to one namespace are two bdevs, so no claim keeps them apart. */
static int check_sole_writer(const struct control_step *step)
{
	CONTROL_LOCK_SCOPE();
	char bdev[BDEV_NAME_MAX + 1];
	const struct control_object *storage = control_provider_find(NULL, step->need, bdev);
	const char *identity = storage ? control_identity_get(storage, bdev) : NULL;

	CONTROL_FOREACH_OBJECT(user) {
		const struct control_object *other =
			identity ? control_need_find(user, bdev) : NULL;

		if (other && other != storage && !control_get_bool(user->spec.params, "readonly") &&
		    strcmp(control_identity_get(other, bdev) ?: "", identity) == 0)
			return core_fail(
				-EBUSY,
				"pool %s: %s %s already writes this namespace, as bdev %s; "
				"remove that first",
				step->name, user->kind->noun, user->name, bdev);
	}
	return 0;
}

static int start_pool(const struct control_step *step)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *device = bdev_rpc_find_need(step);

	if (!device)
		return core_fail(-ENODEV, "pool %s: its storage has gone", step->name);
	if (check_sole_writer(step) < 0)
		return -EBUSY;

	CORE_AUTO_CLOSE int offer = core_standby_for() ? pool_inherit_offer(step->name) : -1;

	if (core_standby_for() && offer < 0)
		return core_fail(-EBUSY, "pool %s is still the running server's", step->name);

	bool is_volatile = is_in_ram(device), creates = control_get_bool(step->params, "create");
	const char *known = is_volatile && creates ? NULL : control_get_string(step->facts, "pool");
	struct pool_options options = {
		.take_over = control_get_bool(known ? step->facts : step->params, "take_over"),
		.is_cancelled = is_cancelled,
		.offer = offer >= 0 ? &offer : NULL,
	};
	int created = creates && !known ? create(step, device) : 0;
	char uuid[UUID_STR_LEN];
	struct pool *pool = NULL;
	int rc = CORE_MIN(created, 0) ?: check_label(step, device, known, uuid)
		     ?: pool_open(device, &options, &pool)
		     ?: pool_rpc_publish(step->name, pool, is_volatile);

	if (rc == -EREMOTE)
		return core_fail(rc, "%s (`ferrulectl pool %s`)", core_error(),
				 known ? "take-over" : "open --take-over");
	if (rc < 0 && created > 0) {
		CONTROL_AUTO_PUT json_object *cause = control_new_text("%s", core_error());

		pool_rpc_erase(device);
		return core_fail(rc, "%s", json_object_get_string(cause) ?: "out of memory");
	}
	if (rc < 0)
		return rc;
	control_fact_save(POOL_NOUN, step->name, "pool", control_new_text("%s", uuid));
	control_fact_save(POOL_NOUN, step->name, "take_over", NULL);
	return 0;
}

static int stop_pool(const struct control_step *step)
{
	pool_rpc_close(step->name);
	if (step->is_taken_back && control_get_bool(step->params, "create")) {
		CORE_CLEANUP(bdev_put_at)
		struct bdev *device = bdev_find(control_get_string(step->params, "bdev"));

		if (device && !step->from_startup)
			pool_rpc_erase(device);
	}
	return 0;
}

/* What is saved only ever opens. */
static void print_pool(const struct control_object *pool, json_object *calls)
{
	json_object *call = control_item(calls, 0),
		    *params = json_object_object_get(call, "params");

	control_set_string(call, "method", "ferrule_pool_open");
	control_unset(params, "create");
	control_unset(params, "force");
	control_unset(params, "take_over");
}

/* ---- Plans ---- */

int pool_rpc_check_name(const char *name)
{
	if (!name[0] || strlen(name) > POOL_NAME_MAX || strpbrk(name, "/@~") ||
	    uuid_parse(name, (uuid_t){ 0 }) == 0)
		return core_fail(
			-EINVAL,
			"pool \"%.64s\": give a name of 1 to %d bytes that is no UUID, and "
			"has no /, @ or ~",
			name, POOL_NAME_MAX);
	return 0;
}

static int plan_storage(struct control_call *call, const char *pool, const char *text)
{
	CONTROL_AUTO_SOURCE struct control_source source = { 0 };
	char bdev[BDEV_NAME_MAX + 1];

	snprintf(bdev, sizeof(bdev), "%s" STORAGE_SUFFIX, pool);

	int rc = control_source_parse(&source, bdev, text);

	if (rc == 0 &&
	    (control_get_bool(source.options, "shared") || control_get_bool(source.options, "ro")))
		return core_fail(
			-EINVAL,
			"pool %s: one server owns and writes a pool; leave out shared and ro",
			pool);
	control_set_string(call->params, "bdev", bdev);
	control_unset(call->params, "source");
	return rc ?: control_source_plan(call, &source);
}

static int plan_open(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	const char *bdev = control_get_string(call->params, "bdev");
	const char *source = control_get_string(call->params, "source");
	CONTROL_AUTO_PUT json_object *flag = control_new_text("%s=%s", name, source ?: "");
	char found[BDEV_NAME_MAX + 1];
	struct control_object *provider;
	int rc = pool_rpc_check_name(name) ?: control_name_check(call, POOL_NOUN, name);

	if (rc == 0 && !bdev == !source)
		return core_fail(-EINVAL, "pool %s: give either a source or a bdev", name);
	if (call->origin == CONTROL_FROM_FLAG)
		call->flag = json_object_get_string(flag);
	if (rc == 0 && source)
		rc = plan_storage(call, name, source);
	else if (rc == 0 && !call->place)
		rc = control_provider_expect(call, bdev, found, &provider);
	rc = rc ?: control_object_add(call, call->method->kind, name, NULL);
	call->flag = NULL;
	return rc;
}

/* To name a pool that a search has found is to trust it. */
static int plan_open_or_trust(struct control_call *call)
{
	struct control_object *pool =
		control_object_find(call, POOL_NOUN, control_get_string(call->params, "name"));

	if (!pool || !control_get_bool(pool->spec.params, "untrusted") ||
	    !json_object_equal(json_object_object_get(pool->spec.params, "bdev"),
			       json_object_object_get(call->params, "bdev")))
		return plan_open(call);

	int rc = control_object_hold(call, pool);

	if (rc == 0)
		control_set_bool(pool->spec.params, "untrusted",
				 control_get_bool(call->params, "untrusted"));
	return rc;
}

static int plan_take_over(struct control_call *call)
{
	struct control_object *pool;
	int rc = pool_rpc_find_object(call, control_get_string(call->params, "name"), &pool);

	if (rc == 0 && pool->error != -EREMOTE)
		return core_fail(-EINVAL,
				 "pool %s is not kept closed by another host; see `ferrulectl "
				 "pool list`",
				 pool->name);
	if ((rc = rc ?: control_object_hold(call, pool)) == 0)
		control_set_bool(pool->spec.facts, "take_over", true);
	return rc;
}

static int plan_create(struct control_call *call)
{
	control_set_bool(call->params, "create", true);
	return plan_open(call);
}

/* A layer that waits for its base does not fail its call, but a pool must. */
static int check_opened(struct control_call *call)
{
	CONTROL_LOCK_SCOPE();
	const char *name = control_get_string(call->params, "name");
	const struct control_object *pool = control_object_find(NULL, POOL_NOUN, name);

	return pool && pool->state == CONTROL_UP
		       ? 0
		       : core_fail(-ENODEV, "pool %s: its storage is not up; try again when it is",
				   name);
}

struct control_object *pool_rpc_object(struct control_call *call, const char *name)
{
	CONTROL_FOREACH_OBJECT(other)
		if (strcmp(other->kind->noun, POOL_NOUN) == 0 &&
		    strcasecmp(control_get_string(other->spec.facts, "pool") ?: "", name) == 0)
			name = other->name;
	return control_object_find(call, POOL_NOUN, name);
}

int pool_rpc_find_object(struct control_call *call, const char *name, struct control_object **pool)
{
	*pool = pool_rpc_object(call, name);
	return *pool ? 0
		     : core_fail(-ENODEV,
				 "there is no pool named %s; see `ferrulectl pool list`, and "
				 "`pool open` or `pool create`",
				 name);
}

int pool_rpc_remove(struct control_call *call, struct control_object *pool, bool cuts_off)
{
	int rc = 0;

	CONTROL_FOREACH_OBJECT(volume) {
		if (rc < 0 || !pool_rpc_is_volume(volume) ||
		    strcmp(control_get_string(volume->spec.params, "pool") ?: "", pool->name) != 0)
			continue;
		if (!cuts_off && (control_user_find(volume->name, ANY_USER, NULL) ||
				  control_get_string(volume->spec.facts, CONTROL_FACT_DISK)))
			return core_fail(-EBUSY,
					 "pool %s: its volume %s is in use, as %s; `ferrulectl "
					 "remove` that first",
					 pool->name,
					 control_get_string(volume->spec.params, "volume"),
					 volume->name);
		rc = volume->kind->remove(call, volume);
	}
	return rc ?: control_object_remove(call, pool);
}

/* A move gives the storage another name, which starts as this one does. */
int pool_rpc_remove_storage(struct control_call *call, const char *bdev,
			    const struct control_object *pool)
{
	char found[BDEV_NAME_MAX + 1];
	struct control_object *storage = control_provider_find(call, bdev, found);

	return storage && strstr(storage->name, STORAGE_SUFFIX) &&
			       !control_user_find(found, ANY_USER, pool)
		       ? control_source_remove(call, storage)
		       : 0;
}

static int plan_close(struct control_call *call)
{
	struct control_object *pool;

	return pool_rpc_find_object(call, control_get_string(call->params, "name"), &pool)
		       ?: pool_rpc_remove(call, pool, false)
		       ?: pool_rpc_remove_storage(call, control_get_string(pool->spec.params, "bdev"),
						  pool);
}

static void stop(void)
{
	pool_flatten_stop_all();
	pool_rpc_close_all();
	pool_base_release_all();
}

#define STORAGE_PARAMS                                                                         \
	POOL_NAME_PARAM,                                                                       \
		CONTROL_PARAM("source", STRING, OPTIONAL, "SOURCE[,OPTION...], as of a disk"), \
		CONTROL_PARAM("bdev", STRING, OPTIONAL, "or else a bdev")

/* clang-format off */
static const struct control_kind pool_kind = {
	.noun = POOL_NOUN, .type = "pool", .subsystem = "bdev",
	.need = "bdev", .role = CONTROL_TAKES_OVER,
	.stop_may_fail = true, /* it never does, but is then closed before its storage goes */
	.start = start_pool, .stop = stop_pool, .print = print_pool, .can_stand_by = pool_can_stand_by,
};

const struct control_method pool_methods[] = {
	{
		.name = "ferrule_pool_create",
		.help = "Makes a pool on blank storage, and opens it. In a config it opens one that exists.",
		.plan = plan_create,
		.finish = check_opened,
		.kind = &pool_kind,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			STORAGE_PARAMS,
			CONTROL_PARAM("force", BOOL, OPTIONAL, "destroy what the storage holds")),
	}, {
		.name = "ferrule_pool_open",
		.help = "Opens a pool that exists.",
		.plan = plan_open_or_trust,
		.finish = check_opened,
		.kind = &pool_kind,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			STORAGE_PARAMS,
			CONTROL_PARAM("take_over", BOOL, OPTIONAL, "from another host, which no longer uses it"),
			CONTROL_PARAM("untrusted", BOOL, OPTIONAL, "open none of the bases that it names")),
	}, {
		.name = "ferrule_pool_take_over",
		.help = "Lets a pool of the state file's open within seconds, although it is another host's. That host must no longer use it.",
		.plan = plan_take_over,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(POOL_NAME_PARAM),
	}, {
		.name = "ferrule_pool_close",
		.help = "Lets go of a pool whose volumes are not in use, and of its source. The data stays.",
		.plan = plan_close,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(POOL_NAME_PARAM),
	},
	{ 0 },
};

const struct control_module bdev_pool_module = {
	.methods = CONTROL_TABLES(pool_methods, pool_upkeep_methods, pool_volume_methods,
				  pool_flatten_methods, pool_report_methods, pool_lvol_methods,
				  pool_lvol_report_methods, pool_rename_methods, pool_search_methods),
	.schemes = pool_schemes,
	.metrics = pool_metrics,
	.put_metrics = pool_put_metrics,
	.seek = pool_seek,
	.takeover = &pool_takeover,
	.end_waits = pool_end_waits,
	.stop = stop,
};
/* clang-format on */
