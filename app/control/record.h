/*
 * A record keeps the call that made a bdev or a controller, and reserves its name while that is
 * being made or deleted. The record of a layer outlives its base: the layer is made whenever the
 * base is there. No lock is held while anything is made or deleted.
 */
#pragma once

#include <uuid/uuid.h>

#include "app/control/method.h"

enum control_kind { CONTROL_BDEV, CONTROL_CONTROLLER };

typedef int control_make_fn(const char *name, json_object *params);
typedef int control_unmake_fn(const char *name, const char *module);

/* `base` is NULL but for layers. A bdev's call gains a "uuid" if it has none. */
int control_record_create(enum control_kind kind, const char *name, const char *base,
			  struct control_call *call, control_make_fn *make);
int control_record_delete(enum control_kind kind, const char *name, const char *module,
			  control_unmake_fn *unmake);
/* A method that deletes the bdev "name" of the method's module. */
int control_bdev_delete(struct control_call *call);

/* Returns a copy of the parameters that a bdev was made with, or NULL. */
json_object *control_record_params(const char *name);
/* Keeps a bdev's record true after a change. */
void control_record_update(const char *name, const char *key, int64_t value);
/* Returns the name of a layer's base, to free(), or NULL. */
char *control_record_base(const char *name);
/* Makes each layer whose base is there. */
void control_records_make_layers(void);
/* Logs each layer whose base nothing will make. */
void control_records_warn_waiting(void);

/* Reads the checked parameter "uuid". */
void control_get_uuid(json_object *params, uuid_t uuid);

#define CONTROL_UUID_PARAM CONTROL_PARAM("uuid", UUID, OPTIONAL, "its UUID; random by default")
#define CONTROL_NAME_PARAM CONTROL_PARAM("name", STRING, REQUIRED, "the bdev's name")
#define CONTROL_DELETE_METHOD(module_, ...)                                                  \
	{                                                                                    \
		.name = "bdev_" module_ "_delete", .run = control_bdev_delete,               \
		.help = "Deletes a bdev once its requests have ended.", .module = (module_), \
		.params = CONTROL_PARAMS(CONTROL_NAME_PARAM), __VA_ARGS__                    \
	}
