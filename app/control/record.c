#include "app/control/record.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "app/control/await.h"
#include "app/control/control.h"
#include "app/control/nvme.h"
#include "app/control/saved.h"

struct record {
	enum control_kind kind;
	char *name;
	char *base;
	const struct control_method *method;
	control_make_fn *make;

	/* Under `lock`. json-c's objects are not for sharing, so `params` leaves only as a copy. */
	json_object *params;
	bool busy; /* one thread is making or deleting it, and no other may remove the record */
	TAILQ_ENTRY(record) link;
};

static const char *const nouns[] = { [CONTROL_BDEV] = "bdev", [CONTROL_CONTROLLER] = "controller" };
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, record) records = TAILQ_HEAD_INITIALIZER(records);

static json_object *copy_params(json_object *params)
{
	json_object *copy = NULL;

	json_object_deep_copy(params, &copy, NULL);
	return copy;
}

static void record_free(struct record *record)
{
	json_object_put(record->params);
	free(record->name);
	free(record->base);
	free(record);
}

/* The record of a split stands for all its parts. */
static bool record_has_part(const struct record *record, const char *name)
{
	int64_t count = control_get_int(record->params, "split_count", 0);
	char part[BDEV_NAME_MAX + 1];

	if (count == 0 || !strrchr(name, 'p'))
		return false;

	long index = strtol(strrchr(name, 'p') + 1, NULL, 10);

	return index >= 0 && index < count && bdev_split_name(record->base, index, part) == 0 &&
	       strcmp(part, name) == 0;
}

/* Under `lock`. A bdev also goes by its UUID. */
static struct record *record_find(enum control_kind kind, const char *name)
{
	struct record *record;

	TAILQ_FOREACH(record, &records, link) {
		const char *uuid = control_get_string(record->params, "uuid");

		if (record->kind == kind &&
		    (strcmp(record->name, name) == 0 || (uuid && strcasecmp(uuid, name) == 0) ||
		     record_has_part(record, name)))
			return record;
	}
	return NULL;
}

static void record_release(struct record *record, bool keep)
{
	CORE_LOCK_SCOPE(&lock);

	record->busy = false;
	if (!keep) {
		TAILQ_REMOVE(&records, record, link);
		record_free(record);
	}
}

static bool bdev_exists(const char *name)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(name);

	return bdev != NULL;
}

/* A bdev that is being deleted keeps its name, but takes no new layer. */
static bool bdev_is_usable(const char *name)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(name);
	struct bdev_info info = { .deleted = true };

	if (bdev)
		bdev_get_info(bdev, &info);
	return !info.deleted;
}

static struct record *take_ready_layer(json_object **params)
{
	CORE_LOCK_SCOPE(&lock);
	struct record *record;

	TAILQ_FOREACH(record, &records, link) {
		if (record->base && !record->busy && !bdev_exists(record->name) &&
		    bdev_is_usable(record->base)) {
			record->busy = true;
			*params = copy_params(record->params);
			return record;
		}
	}
	return NULL;
}

void control_records_make_layers(void)
{
	for (;;) {
		CONTROL_AUTO_PUT json_object *params = NULL;
		struct record *record = take_ready_layer(&params);

		if (!record)
			return;
		/* -ENODEV: the base is on its way out again, so the layer goes on waiting. */
		int rc = record->make(record->name, params);

		if (rc < 0 && rc != -ENODEV)
			core_log(CORE_LOG_ERROR, "%s", core_error());
		record_release(record, rc == 0 || rc == -ENODEV);
	}
}

static int record_insert(struct record *record)
{
	CORE_LOCK_SCOPE(&lock);

	if (record_find(record->kind, record->name))
		return core_fail(-EEXIST, "%s %s: the name is taken; choose another",
				 nouns[record->kind], record->name);
	TAILQ_INSERT_TAIL(&records, record, link);
	return 0;
}

void control_get_uuid(json_object *params, uuid_t uuid)
{
	const char *text = control_get_string(params, "uuid");

	if (!text || uuid_parse(text, uuid) < 0)
		uuid_clear(uuid);
}

/* Chosen here, so that the record makes the same disk again. */
static void choose_uuid(json_object *params)
{
	char text[UUID_STR_LEN];
	uuid_t uuid;

	control_get_uuid(params, uuid);
	if (uuid_is_null(uuid))
		uuid_generate_random(uuid);
	uuid_unparse_lower(uuid, text);
	control_set_string(params, "uuid", text);
}

int control_record_create(enum control_kind kind, const char *name, const char *base,
			  struct control_call *call, control_make_fn *make)
{
	struct record *record = malloc(sizeof(*record));
	int rc;

	if (!record)
		return core_fail(-ENOMEM, "%s %s: out of memory", nouns[kind], name);
	/* The parts of a split derive their UUIDs from the base's. */
	if (kind == CONTROL_BDEV && !control_get_int(call->params, "split_count", 0))
		choose_uuid(call->params);
	*record = (struct record){
		.kind = kind,
		.name = strdup(name),
		.base = base ? strdup(base) : NULL,
		.method = call->method,
		.make = make,
		.params = copy_params(call->params),
		.busy = true,
	};
	if (!record->name || !record->params || (base && !record->base))
		rc = core_fail(-ENOMEM, "%s %s: out of memory", nouns[kind], name);
	else
		rc = record_insert(record);
	if (rc < 0) {
		record_free(record);
		return rc;
	}
	rc = make(name, call->params);
	if (base && rc == -ENODEV)
		rc = 0;
	record_release(record, rc == 0);
	if (rc == 0)
		control_records_make_layers();
	return rc;
}

/* Leaves *taken NULL if the module has no record of this name. */
static int record_take(enum control_kind kind, const char *name, const char *module,
		       struct record **taken)
{
	CORE_LOCK_SCOPE(&lock);
	struct record *record = record_find(kind, name);

	if (!record || (module && strcmp(module, record->method->module) != 0))
		return 0;
	if (record->busy)
		return core_fail(-EBUSY, "%s %s: another call is making or deleting it; try later",
				 nouns[kind], name);
	record->busy = true;
	*taken = record;
	return 0;
}

int control_record_delete(enum control_kind kind, const char *name, const char *module,
			  control_unmake_fn *unmake)
{
	struct record *record = NULL;
	int rc = record_take(kind, name, module, &record);

	if (rc < 0)
		return rc;
	if (!record)
		return core_fail(-ENODEV, "there is no %s%s%s named %s; %s lists them",
				 module ? module : "", module ? " " : "", nouns[kind], name,
				 kind == CONTROL_BDEV ? "bdev_get_bdevs" : "vhost_get_controllers");
	rc = unmake(record->name, module);
	if (record->base && rc == -ENODEV)
		rc = 0;
	record_release(record, rc < 0);
	return rc;
}

int control_bdev_delete(struct control_call *call)
{
	return control_record_delete(CONTROL_BDEV, control_get_string(call->params, "name"),
				     call->method->module, bdev_delete);
}

json_object *control_record_params(const char *name)
{
	CORE_LOCK_SCOPE(&lock);
	struct record *record = record_find(CONTROL_BDEV, name);

	return record ? copy_params(record->params) : NULL;
}

void control_record_update(const char *name, const char *key, int64_t value)
{
	CORE_LOCK_SCOPE(&lock);
	struct record *record = record_find(CONTROL_BDEV, name);

	if (record)
		control_set_int(record->params, key, value);
}

bool control_record_is_base(const char *name)
{
	CORE_LOCK_SCOPE(&lock);
	struct record *record;

	TAILQ_FOREACH(record, &records, link)
		if (record->base && strcmp(record->base, name) == 0)
			return true;
	return false;
}

char *control_record_base(const char *name)
{
	CORE_LOCK_SCOPE(&lock);
	struct record *record = record_find(CONTROL_BDEV, name);

	return record && record->base ? strdup(record->base) : NULL;
}

void control_records_warn_waiting(void)
{
	CORE_LOCK_SCOPE(&lock);
	struct record *record;

	TAILQ_FOREACH(record, &records, link)
		if (record->base && !bdev_exists(record->base) &&
		    !record_find(CONTROL_BDEV, record->base) && !control_nvme_expects(record->base))
			core_log(CORE_LOG_WARNING, "bdev %s waits for its base %s to be created",
				 record->name, record->base);
}

void control_stop(void)
{
	control_nvme_stop();
	control_await_stop();
	control_saved_forget();
	bdev_delete_all();
	for (struct record *record = TAILQ_FIRST(&records), *next; record; record = next) {
		next = TAILQ_NEXT(record, link);
		record_free(record);
	}
	TAILQ_INIT(&records);
}
