/* What each method leaves behind, for saved.c. */
#pragma once

#include "app/control/method.h"

struct control_rule {
	const char *method;
	enum { CONTROL_CREATES, CONTROL_SETS, CONTROL_DELETES } action;
	/* Each kind of object has names of its own. */
	const struct control_rule_kind {
		const char *subsystem;
		/* What follows its name in those of its bdevs, with # for a number; or NULL. */
		const char *bdev_suffix;
	} * kind;
	const char *key;    /* the parameter that names the object; NULL if there is only one */
	const char *prefix; /* what goes before that to make the name */
	const char *facet;  /* a parameter that says which of several things a call sets */
	const char *bdev;   /* a parameter that names a bdev, with which the call is forgotten */
	const char *path;   /* a parameter that names a file */
	const char *deleter;
};

/* Returns NULL for a method that leaves nothing to save. */
const struct control_rule *control_rule_find(const char *method);
/* Whether its objects are bdevs. */
bool control_rule_names_bdev(const struct control_rule *rule);
/* Whether the object `name` that this rule creates would have a bdev called `bdev`. */
bool control_rule_makes(const struct control_rule *rule, const char *name, const char *bdev);
/*
 * Whether a call on an object reaches what the earlier call `made` created. It does, except that an
 * NVMe controller has a call for each path. `ran` says whether `made` has succeeded.
 */
bool control_rule_reaches(const struct control_rule *rule, json_object *params, json_object *made,
			  bool ran);
/* Adds to a saved call what has been settled since it returned. */
void control_rule_refresh(const struct control_rule *rule, json_object *params);
/* Whether the call `user` cannot be run again without the object that this rule deletes. */
bool control_rule_is_needed(const struct control_rule *rule, const char *name, json_object *user);
