/* Reading and building JSON, over json-c. */
#pragma once

#include <errno.h>
#include <json-c/json.h>

#include "core/core.h"

#define CONTROL_JSON_MAX_DEPTH 32
#define CONTROL_AUTO_PUT CORE_CLEANUP(control_json_put_at)

void control_json_put_at(json_object **object);

/* Parses text that a person wrote, which ends in a newline. Its comments are overwritten. */
int control_json_parse(char *text, size_t length, json_object **root);
/* json-c lets the last of two equal keys win silently: this refuses them, and says where. */
int control_json_check_keys(const char *text, size_t length, size_t *offset);
/* A parser keeps the last strings that it read, and one may be a key. */
void control_json_wipe_parser(json_tokener *tokener);
/* Explains a failure of json-c's parser. */
int control_json_fail(enum json_tokener_error error);
/* Compact text, which lasts as long as the object. */
const char *control_json_text(json_object *object);
/* With json-c's flags. Returns NULL when out of memory. */
const char *control_json_format(json_object *object, int flags);
/* json-c's parser does not survive a failed allocation, so this first tries for all that it could
 * need. */
int control_json_check_room(size_t length);

/* Each getter takes a key that is absent, or null, for NULL, false or `otherwise`. */
const char *control_get_string(json_object *object, const char *key);
bool control_get_bool(json_object *object, const char *key);
int64_t control_get_int(json_object *object, const char *key, int64_t otherwise);

/* Each takes NULL for an empty array. */
size_t control_count(json_object *array);
json_object *control_item(json_object *array, size_t index);

#define CONTROL_FOREACH_ITEM(item, array)                                                     \
	for (json_object * item, *array_ = (array); array_; array_ = NULL)                    \
		for (size_t i_ = 0;                                                           \
		     i_ < control_count(array_) && ((item) = control_item(array_, i_), true); \
		     i_++)
/* lh_entry_k() and lh_entry_v() give the key and the value. */
#define CONTROL_FOREACH_KEY(entry, object)                                                    \
	for (struct lh_entry *entry = (object) ? json_object_get_object(object)->head : NULL; \
	     entry; (entry) = (entry)->next)

/*
 * Building needs no checks along the way. When memory runs out these return NULL, take NULL for a
 * parent or a value, and leave a mark on the thread, which control_json_check_memory() finds.
 */
json_object *control_new_object(void);
json_object *control_new_array(void);
json_object *control_new_text(const char *format, ...) CORE_PRINTF(1, 2);
json_object *control_copy(json_object *value);
/* Each takes `value`, and returns it. */
json_object *control_set(json_object *object, const char *key, json_object *value);
json_object *control_append(json_object *array, json_object *value);
void control_unset(json_object *object, const char *key);
/* Sets each key that `from` has a value for. */
void control_merge(json_object *into, json_object *from);
void control_set_string(json_object *object, const char *key, const char *value);
void control_set_bool(json_object *object, const char *key, bool value);
void control_set_int(json_object *object, const char *key, int64_t value);
/* Each of these returns the new, empty member, which its parent owns. */
json_object *control_set_object(json_object *object, const char *key);
json_object *control_set_array(json_object *object, const char *key);
json_object *control_append_object(json_object *array);
void control_append_string(json_object *array, const char *value);

/* Fails with -ENOMEM if the thread has the mark, and clears it. */
int control_json_check_memory(void);
#define control_fail_memory() \
	core_fail(-ENOMEM, "the server is out of memory; raise its limit, or free some")
