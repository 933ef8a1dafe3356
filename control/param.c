#include "control/param.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <uuid/uuid.h>

#define WORD_MAX 64
#define LIST_MAX 512

static const struct {
	json_type json;
	const char *description;
	int64_t min, max;
} types[] = {
	[CONTROL_STRING] = { json_type_string, "a string", 0, 0 },
	[CONTROL_PATH] = { json_type_string, "a string", 0, 0 },
	[CONTROL_KEY] = { json_type_string, "a string", 0, 0 },
	[CONTROL_SECRET] = { json_type_string, "a string", 0, 0 },
	[CONTROL_BOOL] = { json_type_boolean, "true or false", 0, 0 },
	[CONTROL_U8] = { json_type_int, "a whole number from 0 to 255", 0, UINT8_MAX },
	[CONTROL_U32] = { json_type_int, "a whole number from 0 to 4294967295", 0, UINT32_MAX },
	/* json-c reads every larger number as INT64_MAX. */
	[CONTROL_U63] = { json_type_int, "a whole number from 0 to 2^63 - 2", 0, INT64_MAX - 1 },
	[CONTROL_LIMIT] = { json_type_int, "a whole number from -1 to 2147483647", -1, INT32_MAX },
	[CONTROL_UUID] = { json_type_string, "a UUID as uuidgen prints it", 0, 0 },
	[CONTROL_CHOICE] = { json_type_string, "one of ", 0, 0 },
	[CONTROL_STRINGS] = { json_type_array, "a list of strings", 0, 0 },
	[CONTROL_ARRAY] = { json_type_array, "a list in [ ]", 0, 0 },
	[CONTROL_OBJECT] = { json_type_object, "an object in { }", 0, 0 },
};

/* Levenshtein's distance, without regard to letter case. */
static size_t edit_distance(const char *a, const char *b)
{
	size_t row[WORD_MAX + 1], length = strnlen(b, WORD_MAX);

	for (size_t j = 0; j <= length; j++)
		row[j] = j;
	for (size_t i = 0; i < WORD_MAX && a[i]; i++) {
		size_t diagonal = row[0]++;

		for (size_t j = 1; j <= length; j++) {
			size_t replace = diagonal + (tolower((unsigned char)a[i]) !=
						     tolower((unsigned char)b[j - 1]));
			size_t insert = CORE_MIN(row[j], row[j - 1]) + 1;

			diagonal = row[j];
			row[j] = CORE_MIN(replace, insert);
		}
	}
	return row[length];
}

void control_guess_offer(struct control_guess *guess, const char *candidate)
{
	size_t distance = edit_distance(guess->word, candidate);

	if (distance <= CORE_MIN((strlen(candidate) + 1) / 2, 4) &&
	    (!guess->best || distance < guess->distance)) {
		guess->best = candidate;
		guess->distance = distance;
	}
}

static void list_append(char list[LIST_MAX], const char *word)
{
	size_t used = strlen(list);

	snprintf(list + used, LIST_MAX - used, "%s%s", used ? ", " : "", word);
}

const struct control_param *control_param_get(const struct control_param *params, const char *name)
{
	for (; params && params->name; params++)
		if (strcmp(params->name, name) == 0)
			return params;
	return NULL;
}

int control_param_find(const struct control_param *params, const char *noun, const char *name,
		       const struct control_param **found)
{
	struct control_guess guess = { .word = name };
	char known[LIST_MAX] = "";

	if ((*found = control_param_get(params, name)))
		return 0;
	for (const struct control_param *param = params; param->name; param++) {
		control_guess_offer(&guess, param->name);
		if (param->use == CONTROL_OPTIONAL || param->use == CONTROL_REQUIRED)
			list_append(known, param->name);
	}
	if (guess.best)
		return core_fail(-EINVAL, "unknown %s \"%.64s\"; did you mean \"%s\"?", noun, name,
				 guess.best);
	return core_fail(-EINVAL, "unknown %s \"%.64s\"; %s%s", noun, name,
			 known[0] ? "the known ones are " : "remove it", known);
}

int control_choice_index(const char *const *choices, const char *value)
{
	for (int i = 0; choices[i]; i++)
		if (strcasecmp(choices[i], value) == 0)
			return i;
	return -1;
}

/* A string with a NUL inside would be cut short, and name something else. */
static bool is_text(json_object *value)
{
	return json_object_is_type(value, json_type_string) &&
	       strlen(json_object_get_string(value)) == (size_t)json_object_get_string_len(value);
}

/* Some programs write 512 as 512.0. A double is exact only up to 2^53. */
static bool is_whole(json_object *value)
{
	int64_t whole = json_object_get_int64(value);

	return json_object_is_type(value, json_type_int) ||
	       (json_object_is_type(value, json_type_double) && whole < 1LL << 53 &&
		(double)whole == json_object_get_double(value));
}

static bool value_fits(const struct control_param *param, json_object *value)
{
	uuid_t uuid;

	if (types[param->type].json == json_type_int)
		return is_whole(value) && json_object_get_int64(value) >= types[param->type].min &&
		       json_object_get_int64(value) <= types[param->type].max;
	if (!json_object_is_type(value, types[param->type].json))
		return false;
	if (types[param->type].json == json_type_string && !is_text(value))
		return false;
	if (param->type == CONTROL_UUID)
		return uuid_parse(json_object_get_string(value), uuid) == 0;
	if (param->type == CONTROL_CHOICE) {
		int index = control_choice_index(param->choices, json_object_get_string(value));

		return index >= 0 && json_object_set_string(value, param->choices[index]);
	}
	if (param->type == CONTROL_STRINGS)
		for (size_t i = 0; i < json_object_array_length(value); i++)
			if (!is_text(json_object_array_get_idx(value, i)))
				return false;
	return true;
}

static int check_value(const struct control_param *param, json_object *value)
{
	char choices[LIST_MAX] = "";

	if (!value && param->use == CONTROL_REQUIRED)
		return core_fail(-EINVAL, "\"%s\" is missing; give %s", param->name, param->help);
	if (value && !value_fits(param, value)) {
		for (size_t i = 0; param->choices && param->choices[i]; i++)
			list_append(choices, param->choices[i]);
		return core_fail(-EINVAL, "\"%s\" must be %s%s, not %.64s", param->name,
				 types[param->type].description, choices,
				 param->type == CONTROL_SECRET ? "what was given"
							       : control_json_text(value));
	}
	if (param->use == CONTROL_REFUSED && json_object_get_boolean(value))
		return core_fail(-ENOTSUP,
				 "\"%s\" asks for %s, which Ferrule does not have; leave it out",
				 param->name, param->help);
	return 0;
}

int control_params_check(const struct control_param *params, json_object *object)
{
	const struct control_param *param;
	int rc;

	if (!json_object_is_type(object, json_type_object))
		return core_fail(-EINVAL, "expected named values in { }, not %.64s",
				 control_json_text(object));
	/* Unknown keys first: a misspelling is the likely reason for a missing one. */
	CONTROL_FOREACH_KEY(entry, object)
		if ((rc = control_param_find(params, "key", lh_entry_k(entry), &param)) < 0)
			return rc;
	for (param = params; param->name; param++)
		if ((rc = check_value(param, json_object_object_get(object, param->name))) < 0)
			return rc;
	return 0;
}

void control_params_wipe(const struct control_param *params, json_object *object)
{
	for (const struct control_param *param = params; param && param->name; param++) {
		json_object *value = json_object_object_get(object, param->name);

		if (param->type == CONTROL_SECRET && json_object_is_type(value, json_type_string))
			explicit_bzero((char *)json_object_get_string(value),
				       json_object_get_string_len(value));
	}
}

json_object *control_params_describe(const struct control_param *params)
{
	static const char *const uses[] = { "optional", "required", "ignored", "refused" };
	json_object *list = control_new_array();

	for (const struct control_param *param = params; param && param->name; param++) {
		json_object *item = control_append_object(list);
		json_object *choices = param->choices ? control_set_array(item, "choices") : NULL;

		for (size_t i = 0; choices && param->choices[i]; i++)
			control_append_string(choices, param->choices[i]);
		control_set_string(item, "name", param->name);
		control_set_string(item, "type", json_type_to_name(types[param->type].json));
		control_set_string(item, "use", uses[param->use]);
		control_set_string(item, "help", param->help);
	}
	return list;
}
