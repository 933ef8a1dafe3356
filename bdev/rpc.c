/* Bdevs as objects of the control plane. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "bdev/rpc.h"

bool bdev_rpc_offers(const struct control_object *object, const char *name)
{
	return strcmp(object->name, name) == 0;
}

/* A layer may have gone with its base. */
int bdev_rpc_stop(const struct control_step *step)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(step->name);

	if (bdev)
		bdev_delete(step->name, NULL);
	return 0;
}

int bdev_rpc_create(struct control_call *call)
{
	const struct control_kind *kind = call->method->kind;
	const char *name = control_get_string(call->params, "name");

	if (kind->need && strcmp(name, control_get_string(call->params, kind->need)) == 0)
		return core_fail(-EEXIST, "bdev %s: a layer needs a name other than its base's",
				 name);
	call->result = control_new_text("%s", name);
	return control_object_add(call, kind, name, NULL);
}

int bdev_rpc_delete(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	struct control_object *object = control_object_find(call, "bdev", name);

	if (!object || object->kind != call->method->kind)
		return core_fail(-ENODEV,
				 "there is no %s bdev named %s; `ferrulectl bdevs` shows them",
				 call->method->kind->type, name);
	return control_object_remove(call, object);
}

int bdev_rpc_target(struct control_call *call, struct control_object **provider,
		    char name[BDEV_NAME_MAX + 1])
{
	const struct control_kind *kind = call->method->kind;
	int rc = control_provider_expect(
		call, control_get_string(call->params, call->method->target), name, provider);

	if (rc == 0 && kind && strcmp((*provider)->kind->type, kind->type) != 0)
		return core_fail(-ENODEV,
				 "bdev %s belongs to module %s, not %s; use that module's call",
				 name, (*provider)->kind->type, kind->type);
	return rc;
}

int bdev_rpc_set(struct control_call *call)
{
	struct control_object *provider;
	char name[BDEV_NAME_MAX + 1];

	return bdev_rpc_target(call, &provider, name) ?: control_setting_put(call, provider, name);
}

void bdev_rpc_get_uuid(json_object *params, uuid_t uuid)
{
	const char *text = control_get_string(params, "uuid");

	if (!text || uuid_parse(text, uuid) < 0)
		uuid_clear(uuid);
}

int bdev_rpc_find(const char *name, struct bdev **bdev)
{
	*bdev = bdev_find(name);
	return *bdev ? 0
		     : core_fail(-ENODEV,
				 "there is no bdev named %s; `ferrulectl bdevs` shows them", name);
}

struct bdev *bdev_rpc_find_need(const struct control_step *step)
{
	struct bdev *bdev = step->need ? bdev_find(step->need) : NULL;
	struct bdev_info info = { 0 };

	if (bdev)
		bdev_get_info(bdev, &info);
	if (info.serial == step->serial)
		return bdev;
	bdev_put(bdev);
	return NULL;
}

const struct bdev_kind *bdev_rpc_get_kind(const char *name, json_object **params)
{
	CONTROL_LOCK_SCOPE();
	char found[BDEV_NAME_MAX + 1];
	const struct control_object *provider = control_provider_find(NULL, name, found);

	if (provider && params)
		*params = control_copy(provider->spec.params);
	return provider ? CORE_CONTAINER_OF(provider->kind, struct bdev_kind, kind) : NULL;
}

bool bdev_rpc_is_claimed(const char *name)
{
	CONTROL_LOCK_SCOPE();

	return control_user_find(name, 1 << CONTROL_PASSES_ON | 1 << CONTROL_TAKES_OVER, NULL);
}

/* ---- The descriptor ---- */

static uint64_t find_serial(const char *name, char found[CONTROL_NAME_MAX + 1])
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(name);
	struct bdev_info info = { .deleted = true };

	if (bdev)
		bdev_get_info(bdev, &info);
	if (info.deleted)
		return 0;
	memmove(found, info.name, strlen(info.name) + 1);
	return info.serial;
}

static bool has_type(const char *name, const char *type)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(name);
	struct bdev_info info = { .module = "" };

	if (bdev)
		bdev_get_info(bdev, &info);
	return strcmp(info.module, type) == 0;
}

static void hear(struct bdev_listener *self, const char *name, enum bdev_event event)
{
	control_objects_wake();
}

static struct bdev_listener listener = { .notify = hear };

static int start(void)
{
	control_find_bdev = find_serial;
	control_bdev_has_type = has_type;
	bdev_listener_add(&listener);
	return bdev_health_start();
}

static void stop(void)
{
	bdev_listener_remove(&listener);
	bdev_health_stop();
	bdev_delete_all();
}

const struct control_module bdev_control_module = {
	.methods = CONTROL_TABLES(bdev_report_methods, bdev_qos_methods, bdev_stats_methods,
				  bdev_health_methods, bdev_snapshot_methods, bdev_waits_methods),
	.subsystem = "bdev",
	.metrics = bdev_metrics,
	.put_metrics = bdev_put_metrics,
	.takeover = &bdev_takeover,
	.start = start,
	.end_waits = bdev_qos_end,
	.stop = stop,
};
