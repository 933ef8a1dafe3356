/* Declared parameters: one description gives the checks, their messages and the reference. */
#pragma once

#include "control/json.h"

enum control_type {
	CONTROL_STRING,
	CONTROL_PATH,	/* a string that is saved as an absolute path */
	CONTROL_KEY,	/* a string that names a key, which then stays saved */
	CONTROL_SECRET, /* a string that is never repeated, and is wiped after the call */
	CONTROL_BOOL,
	CONTROL_U8,
	CONTROL_U32,
	CONTROL_U63,
	CONTROL_LIMIT, /* -1 for none, or up to INT32_MAX */
	CONTROL_UUID,
	CONTROL_CHOICE, /* one of `choices`, in any letter case */
	CONTROL_STRINGS,
	CONTROL_ARRAY,
	CONTROL_OBJECT,
};

enum control_use {
	CONTROL_OPTIONAL,
	CONTROL_REQUIRED,
	CONTROL_IGNORED, /* it tunes something that only SPDK has */
	CONTROL_REFUSED, /* `help` names a feature that we lack: only 0 and false pass */
};

struct control_param {
	const char *name;
	enum control_type type;
	enum control_use use;
	const char *help;
	const char *const *choices;
};

#define CONTROL_PARAM(name_, type_, use_, ...) \
	{ .name = (name_), .type = CONTROL_##type_, .use = CONTROL_##use_, .help = __VA_ARGS__ }
#define CONTROL_PARAMS(...) ((const struct control_param[]){ __VA_ARGS__, { 0 } })
#define CONTROL_NO_PARAMS ((const struct control_param[]){ { 0 } })
#define CONTROL_CHOICES(...) ((const char *const[]){ __VA_ARGS__, NULL })

/* Checks an object against its parameters, and respells each choice as it was declared. */
int control_params_check(const struct control_param *params, json_object *object);
/* Overwrites the secrets among them. */
void control_params_wipe(const struct control_param *params, json_object *object);
/* Finds a parameter by name, or fails with the nearest name. `noun` is what users call one. */
int control_param_find(const struct control_param *params, const char *noun, const char *name,
		       const struct control_param **found);
/* Returns NULL if there is none of this name. */
const struct control_param *control_param_get(const struct control_param *params, const char *name);
/* Returns a list that describes the parameters. */
json_object *control_params_describe(const struct control_param *params);
/* The index of `value` among the choices, or -1. */
int control_choice_index(const char *const *choices, const char *value);

/* Finds what a misspelt word was meant to be: set `word`, then offer each right one. */
struct control_guess {
	const char *word;
	const char *best; /* NULL if nothing came near */
	size_t distance;
};

void control_guess_offer(struct control_guess *guess, const char *candidate);
