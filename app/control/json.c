#include "app/control/json.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

void control_json_put_at(json_object **object)
{
	json_object_put(*object);
}

static bool is_quote(char c)
{
	return c == '"' || c == '\'';
}

/* Returns the offset of the quote that closes the one at `start`, or `length`. */
static size_t string_end(const char *text, size_t length, size_t start)
{
	size_t i = start + 1;

	while (i < length && text[i] != text[start])
		i += text[i] == '\\' ? 2 : 1;
	return CORE_MIN(i, length);
}

/* json-c reads comments itself, but misses the end of one that closes with several stars. */
static void blank_comments(char *text, size_t length)
{
	for (size_t i = 0; i + 1 < length; i++) {
		size_t end = i;

		if (is_quote(text[i])) {
			i = string_end(text, length, i);
		} else if (text[i] == '/' && text[i + 1] == '/') {
			end = i + strcspn(text + i, "\r\n");
		} else if (text[i] == '/' && text[i + 1] == '*') {
			const char *close = memmem(text + i + 2, length - i - 2, "*/", 2);

			if (!close)
				return;
			end = close + 2 - text;
		}
		for (size_t j = i; j < end; j++)
			text[j] = text[j] == '\n' ? '\n' : ' ';
	}
}

static int remember_key(json_object *seen, const char *quoted, size_t length)
{
	CORE_AUTO_FREE char *copy = strndup(quoted, length);
	CONTROL_AUTO_PUT json_object *decoded = copy ? json_tokener_parse(copy) : NULL;
	const char *key = json_object_get_string(decoded);

	if (!key || !seen)
		return core_fail(-ENOMEM, "out of memory while reading JSON");
	if (json_object_object_get_ex(seen, key, NULL))
		return core_fail(-EINVAL, "the key \"%.64s\" is given twice; remove one", key);
	json_object_object_add(seen, key, NULL);
	return 0;
}

int control_json_check_keys(const char *text, size_t length, size_t *offset)
{
	json_object *seen[CONTROL_JSON_MAX_DEPTH + 1];
	size_t depth = 0, start = 0, end = 0;
	int rc = 0;

	for (size_t i = 0; i < length && rc == 0; i++) {
		if (is_quote(text[i])) {
			start = i;
			i = end = string_end(text, length, i);
		} else if (text[i] == '{' && depth < CORE_ARRAY_SIZE(seen)) {
			seen[depth++] = json_object_new_object();
		} else if (text[i] == '}' && depth > 0) {
			json_object_put(seen[--depth]);
		} else if (text[i] == ':' && depth > 0) {
			rc = remember_key(seen[depth - 1], text + start, end + 1 - start);
		}
	}
	while (depth > 0)
		json_object_put(seen[--depth]);
	*offset = start;
	return rc;
}

int control_json_fail(enum json_tokener_error error)
{
	if (error == json_tokener_error_depth)
		return core_fail(-E2BIG, "the JSON is nested more than %d deep; check its brackets",
				 CONTROL_JSON_MAX_DEPTH);
	if (error == json_tokener_continue)
		return core_fail(-EINVAL,
				 "the JSON ends early; close every bracket, quote and comment");
	return core_fail(-EINVAL, "not valid JSON (%s); check the commas, quotes and brackets",
			 json_tokener_error_desc(error));
}

int control_json_parse(char *text, size_t length, json_object **root)
{
	json_tokener *tokener = json_tokener_new_ex(CONTROL_JSON_MAX_DEPTH);
	unsigned line = 1;
	int rc;

	if (!tokener)
		return core_fail(-ENOMEM, "out of memory while reading JSON");
	blank_comments(text, length);
	*root = json_tokener_parse_ex(tokener, text, (int)length);

	enum json_tokener_error error = json_tokener_get_error(tokener);
	size_t offset = json_tokener_get_parse_end(tokener);

	json_tokener_free(tokener);
	if (error != json_tokener_success)
		rc = control_json_fail(error);
	else if (offset < length)
		rc = core_fail(-EINVAL, "text follows the end of the JSON; remove it, or the "
					"bracket that closes too early");
	else if ((rc = control_json_check_keys(text, length, &offset)) == 0)
		return 0;

	while (length > 0 && isspace((unsigned char)text[length - 1]))
		length--;
	for (size_t i = 0; i < CORE_MIN(offset, length); i++)
		line += text[i] == '\n';
	return core_fail(rc, "line %u: %s", line, core_error());
}

const char *control_json_text(json_object *object)
{
	return json_object_to_json_string_ext(object, JSON_C_TO_STRING_NOSLASHESCAPE);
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

static json_object *set(json_object *object, const char *key, json_object *value)
{
	json_object_object_add(object, key, value);
	return value;
}

void control_set_string(json_object *object, const char *key, const char *value)
{
	set(object, key, value ? json_object_new_string(value) : NULL);
}

void control_set_bool(json_object *object, const char *key, bool value)
{
	set(object, key, json_object_new_boolean(value));
}

void control_set_int(json_object *object, const char *key, int64_t value)
{
	set(object, key, json_object_new_int64(value));
}

json_object *control_set_object(json_object *object, const char *key)
{
	return set(object, key, json_object_new_object());
}

json_object *control_set_array(json_object *object, const char *key)
{
	return set(object, key, json_object_new_array());
}

json_object *control_append_object(json_object *array)
{
	json_object *object = json_object_new_object();

	json_object_array_add(array, object);
	return object;
}

void control_append_string(json_object *array, const char *value)
{
	json_object_array_add(array, json_object_new_string(value));
}
