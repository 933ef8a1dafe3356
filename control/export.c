/* Exports at URLs: added through their modules' schemes, and listed and removed alike. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "control/internal.h"

static const char *bdev_of(const struct control_object *export)
{
	return control_get_string(export->spec.params, export->kind->need);
}

static bool serves(const struct control_object *export, const char *bdev)
{
	char found[CONTROL_NAME_MAX + 1];

	control_need_find(export, found);
	return strcmp(found[0] ? found : bdev_of(export), bdev) == 0;
}

const char *control_disk_name(const struct control_object *storage)
{
	return control_get_string(storage->spec.facts, CONTROL_FACT_MOVED_DISK) ?: storage->name;
}

struct control_object *control_moved_disk_find(struct control_call *call, const char *disk)
{
	CONTROL_FOREACH_OBJECT(object) {
		const char *moved = control_get_string(object->spec.facts, CONTROL_FACT_MOVED_DISK);

		if (moved && strcmp(moved, disk) == 0) {
			control_call_meet(call, object);
			return object;
		}
	}
	return NULL;
}

bool control_disk_find(struct control_call *call, const char *name, char bdev[CONTROL_NAME_MAX + 1])
{
	CONTROL_FOREACH_OBJECT(object) {
		if (!object->kind->names_disk || strcmp(object->name, name) != 0)
			continue;
		control_call_meet(call, object);
		control_provider_find(call, bdev_of(object), bdev);
		return control_get_bool(object->spec.params, "readonly");
	}

	const struct control_object *moved = control_moved_disk_find(call, name);
	const struct control_object *provider =
		control_provider_find(call, moved ? moved->name : name, bdev);

	return provider &&
	       strcmp(control_get_string(provider->spec.facts, CONTROL_FACT_DISK) ?: "", "ro") == 0;
}

static json_object *new_report(const struct control_object *export)
{
	json_object *report = control_new_object();
	char bdev[CONTROL_NAME_MAX + 1];

	control_need_find(export, bdev);
	control_set_string(report, "bdev", bdev[0] ? bdev : bdev_of(export));
	control_set_array(report, "urls");
	control_set_bool(report, "readonly", control_get_bool(export->spec.params, "readonly"));
	control_set_int(report, "clients", 0);
	control_need_report(export, report);
	if (export->error) {
		control_set_string(report, "state", control_state_name(CONTROL_FAILED));
		control_set_string(report, "cause", export->cause);
	}
	export->kind->report_export(export, report);
	return report;
}

/* ---- Adding ---- */

/* Among the objects that the call holds. One that only gains a URL is not new. */
static struct control_object *find_added(const struct control_call *call)
{
	for (size_t i = 0; i < call->object_count; i++)
		if (call->objects[i]->kind->report_export && !call->objects[i]->spec.removed)
			return call->objects[i];
	return NULL;
}

static int plan_add(struct control_call *call)
{
	const char *disk = control_get_string(call->params, "disk");
	const char *text = control_get_string(call->params, "url");
	CONTROL_AUTO_PUT json_object *flag = control_new_text("%s=%s", disk, text);
	CONTROL_AUTO_SOURCE struct control_source url = { 0 };
	char bdev[CONTROL_NAME_MAX + 1], found[CONTROL_NAME_MAX + 1];
	bool is_read_only = control_disk_find(call, disk, bdev);
	struct control_object *provider;

	if (!call->place && control_provider_expect(call, bdev, found, &provider) < 0)
		return core_fail(-ENODEV, "disk %s: %s", disk, core_error());
	call->flag = call->origin == CONTROL_FROM_FLAG ? json_object_get_string(flag) : NULL;

	int rc = control_url_parse(&url, bdev, text) ?: url.scheme->plan(call, &url);
	const struct control_object *export = rc == 0 ? find_added(call) : NULL;

	call->flag = NULL;
	if (export && is_read_only && !control_get_bool(export->spec.params, "readonly"))
		return core_fail(-EROFS, "disk %s is read-only; export it so too, with \",ro\"",
				 disk);
	return rc;
}

static int finish_add(struct control_call *call)
{
	CONTROL_LOCK_SCOPE();
	const struct control_object *export = find_added(call);

	call->result = export ? new_report(export) : NULL;
	return 0;
}

/* ---- Removing ---- */

static bool has_url(json_object *report, const char *url)
{
	CONTROL_FOREACH_ITEM(item, json_object_object_get(report, "urls"))
		if (strcmp(json_object_get_string(item) ?: "", url) == 0)
			return true;
	return false;
}

/* With no `url`, all of the bdev's. Returns how many there were. */
static int remove_exports(struct control_call *call, const char *bdev, const char *url, bool force)
{
	int count = 0, rc;

	CONTROL_FOREACH_OBJECT(export) {
		if (!export->kind->report_export || !serves(export, bdev))
			continue;

		CONTROL_AUTO_PUT json_object *report = new_report(export);
		json_object *first = control_item(json_object_object_get(report, "urls"), 0);

		if (url && !has_url(report, url))
			continue;
		if (!force && control_get_int(report, "clients", 0) > 0)
			return core_fail(-EBUSY,
					 "disk %s: a client is connected to %s; disconnect it, or "
					 "cut it off with `ferrulectl unexport --force`",
					 bdev, json_object_get_string(first) ?: export->name);
		if ((rc = (export->kind->remove ?: control_object_remove)(call, export)) < 0)
			return rc;
		count++;
	}
	return count;
}

int control_exports_remove(struct control_call *call, const char *bdev)
{
	return remove_exports(call, bdev, NULL, false);
}

static int plan_remove(struct control_call *call)
{
	const char *disk = control_get_string(call->params, "disk");
	const char *url = control_get_string(call->params, "url");
	char bdev[CONTROL_NAME_MAX + 1];

	control_disk_find(call, disk, bdev);

	int count = remove_exports(call, bdev, url, control_get_bool(call->params, "force"));

	if (count == 0)
		return core_fail(-ENODEV, "disk %s has no export%s%s; `ferrulectl list` shows them",
				 disk, url ? " at " : "", url ?: "");
	return CORE_MIN(count, 0);
}

static int get_exports(struct control_call *call)
{
	CONTROL_LOCK_SCOPE();

	call->result = control_new_array();
	CONTROL_FOREACH_OBJECT(export)
		if (export->kind->report_export)
			control_append(call->result, new_report(export));
	return 0;
}

#define DISK_PARAM CONTROL_PARAM("disk", STRING, REQUIRED, "the name of a disk, or of any bdev")

/* clang-format off */
const struct control_method control_export_methods[] = {
	{
		.name = "ferrule_export_add",
		.help = "Serves a disk at a URL, as --export does. Returns what ferrule_get_exports has on it.",
		.plan = plan_add,
		.finish = finish_add,
		.phase = CONTROL_PHASE_CONTROLLERS,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			DISK_PARAM,
			CONTROL_PARAM("url", STRING, REQUIRED, "URL[,OPTION...]")),
	}, {
		.name = "ferrule_export_remove",
		.help = "Ends exports of a disk. Its vhost socket stays.",
		.plan = plan_remove,
		.phase = CONTROL_PHASE_LAST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			DISK_PARAM,
			CONTROL_PARAM("url", STRING, OPTIONAL, "as ferrule_get_exports lists it; all by default"),
			CONTROL_PARAM("force", BOOL, OPTIONAL, "cut off the clients that are connected")),
	}, {
		.name = "ferrule_get_exports",
		.help = "Lists each export's `bdev`, `urls`, `readonly` and `clients`, and the `state`, `cause` and `source` of its storage.",
		.run = get_exports,
		.phase = CONTROL_PHASE_CONTROLLERS,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	},
	{ 0 },
};
/* clang-format on */
