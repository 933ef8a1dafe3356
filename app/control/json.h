/* Reading and building JSON, over json-c. */
#pragma once

#include <json-c/json.h>

#include "core/core.h"

#define CONTROL_JSON_MAX_DEPTH 32
#define CONTROL_AUTO_PUT CORE_CLEANUP(control_json_put_at)

void control_json_put_at(json_object **object);

/* Parses text that a person wrote, which ends in a newline. Its comments are overwritten. */
int control_json_parse(char *text, size_t length, json_object **root);
/* json-c lets the last of two equal keys win silently: this refuses them, and says where. */
int control_json_check_keys(const char *text, size_t length, size_t *offset);
/* Explains a failure of json-c's parser. */
int control_json_fail(enum json_tokener_error error);
/* Compact text, which lasts as long as the object. */
const char *control_json_text(json_object *object);

/* Each getter takes a key that is absent, or null, for NULL, false or `otherwise`. */
const char *control_get_string(json_object *object, const char *key);
bool control_get_bool(json_object *object, const char *key);
int64_t control_get_int(json_object *object, const char *key, int64_t otherwise);

void control_set_string(json_object *object, const char *key, const char *value);
void control_set_bool(json_object *object, const char *key, bool value);
void control_set_int(json_object *object, const char *key, int64_t value);
/* Each of these returns the new, empty member, which its parent owns. */
json_object *control_set_object(json_object *object, const char *key);
json_object *control_set_array(json_object *object, const char *key);
json_object *control_append_object(json_object *array);
void control_append_string(json_object *array, const char *value);
