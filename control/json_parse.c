/* Parsing JSON as people write it. */
#include "control/json.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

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
		return control_fail_memory();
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

void control_json_wipe_parser(json_tokener *tokener)
{
	explicit_bzero(tokener->pb->buf, tokener->pb->size);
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

int control_json_check_room(size_t length)
{
	/* An empty object takes three bytes of text, and about 800 of memory. */
	void *volatile room = malloc(CORE_MIN(300 * length, 80 * CORE_MIB) + 256 * CORE_KIB);
	bool found = room;

	free(room);
	return found ? 0 : control_fail_memory();
}

int control_json_parse(char *text, size_t length, json_object **root)
{
	json_tokener *tokener = json_tokener_new_ex(CONTROL_JSON_MAX_DEPTH);
	unsigned line = 1;
	int rc;

	if (!tokener || control_json_check_room(length) < 0) {
		if (tokener)
			json_tokener_free(tokener);
		return control_fail_memory();
	}
	blank_comments(text, length);
	*root = json_tokener_parse_ex(tokener, text, (int)length);

	enum json_tokener_error error = json_tokener_get_error(tokener);
	size_t offset = json_tokener_get_parse_end(tokener);

	control_json_wipe_parser(tokener);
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
