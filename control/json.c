/* Reading and building JSON values. */
#include "control/json.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static __thread bool out_of_memory;

int control_json_check_memory(void)
{
	bool marked = out_of_memory;

	out_of_memory = false;
	return marked ? control_fail_memory() : 0;
}

void control_json_put_at(json_object **object)
{
	json_object_put(*object);
}

/* json-c leaves out what it has no memory for, and only errno tells. */
const char *control_json_format(json_object *object, int flags)
{
	errno = 0;

	const char *text =
		json_object_to_json_string_ext(object, flags | JSON_C_TO_STRING_NOSLASHESCAPE);

	return errno == ENOMEM ? NULL : text;
}

const char *control_json_text(json_object *object)
{
	return control_json_format(object, 0) ?: "?";
}

const char *control_get_string(json_object *object, const char *key)
{
	return json_object_get_string(json_object_object_get(object, key));
}

bool control_get_bool(json_object *object, const char *key)
{
	return json_object_get_boolean(json_object_object_get(object, key));
}

int64_t control_get_int(json_object *object, const char *key, int64_t otherwise)
{
	json_object *value = json_object_object_get(object, key);

	return value ? json_object_get_int64(value) : otherwise;
}

size_t control_count(json_object *array)
{
	return array ? json_object_array_length(array) : 0;
}

json_object *control_item(json_object *array, size_t index)
{
	return array ? json_object_array_get_idx(array, index) : NULL;
}

static json_object *made(json_object *value)
{
	out_of_memory |= !value;
	return value;
}

json_object *control_new_object(void)
{
	return made(json_object_new_object());
}

json_object *control_new_array(void)
{
	return made(json_object_new_array());
}

json_object *control_new_text(const char *format, ...)
{
	va_list args;
	char *text;

	va_start(args, format);

	int length = vasprintf(&text, format, args);

	va_end(args);

	CORE_AUTO_FREE char *owned = length < 0 ? NULL : text;

	return made(owned ? json_object_new_string(owned) : NULL);
}

/* json-c's own deep copy does not notice every failure. */
json_object *control_copy(json_object *value)
{
	json_object *copy = NULL;

	if (json_object_is_type(value, json_type_object)) {
		copy = control_new_object();
		CONTROL_FOREACH_KEY(entry, value)
			if (lh_entry_v(entry) &&
			    !control_set(copy, lh_entry_k(entry), control_copy(lh_entry_v(entry))))
				goto fail;
	} else if (json_object_is_type(value, json_type_array)) {
		copy = control_new_array();
		CONTROL_FOREACH_ITEM(item, value)
			if (item && !control_append(copy, control_copy(item)))
				goto fail;
	} else if (value && json_object_deep_copy(value, &copy, NULL) < 0) {
		goto fail;
	}
	return copy;
fail:
	json_object_put(copy);
	return made(NULL);
}

json_object *control_set(json_object *object, const char *key, json_object *value)
{
	if (object && value && json_object_object_add(object, key, value) == 0)
		return value;
	json_object_put(value);
	return made(NULL);
}

json_object *control_append(json_object *array, json_object *value)
{
	if (array && value && json_object_array_add(array, value) == 0)
		return value;
	json_object_put(value);
	return made(NULL);
}

void control_unset(json_object *object, const char *key)
{
	if (object)
		json_object_object_del(object, key);
}

void control_merge(json_object *into, json_object *from)
{
	CONTROL_FOREACH_KEY(entry, from)
		if (lh_entry_v(entry))
			control_set(into, lh_entry_k(entry), control_copy(lh_entry_v(entry)));
}

void control_set_string(json_object *object, const char *key, const char *value)
{
	if (value)
		control_set(object, key, json_object_new_string(value));
	else
		out_of_memory |= !object || json_object_object_add(object, key, NULL) < 0;
}

void control_set_bool(json_object *object, const char *key, bool value)
{
	control_set(object, key, json_object_new_boolean(value));
}

void control_set_int(json_object *object, const char *key, int64_t value)
{
	control_set(object, key, json_object_new_int64(value));
}

json_object *control_set_object(json_object *object, const char *key)
{
	return control_set(object, key, json_object_new_object());
}

json_object *control_set_array(json_object *object, const char *key)
{
	return control_set(object, key, json_object_new_array());
}

json_object *control_append_object(json_object *array)
{
	return control_append(array, json_object_new_object());
}

void control_append_string(json_object *array, const char *value)
{
	control_append(array, json_object_new_string(value));
}
