#include "app/control/saved.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "app/control/saved_rules.h"
#include "bdev/bdev.h"

struct subject {
	const struct control_rule *rule;
	char name[2 * BDEV_NAME_MAX];
};

struct entry {
	struct subject subject;
	const struct control_method *method;
	json_object *params;
	enum control_saved_set set;
	char *error; /* why an owed call last failed */
	bool dropped;
	TAILQ_ENTRY(entry) link;
};

/* A call in progress. Without turns, two could take effect in one order and be noted in another. */
struct turn {
	struct subject subject;
	LIST_ENTRY(turn) link;
};

/* It is never held across a call. json-c's objects are not for sharing, and leave as copies. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t turn_ended = PTHREAD_COND_INITIALIZER;
static TAILQ_HEAD(, entry) entries = TAILQ_HEAD_INITIALIZER(entries);
static LIST_HEAD(, turn) turns;
static int (*commit)(void);

static __thread struct {
	unsigned depth;
	bool changed;
	bool from_flags;
} thread;

void control_saved_set_commit(int (*function)(void))
{
	commit = function;
}

void control_saved_set_from_flags(bool from_flags)
{
	thread.from_flags = from_flags;
}

bool control_method_is_saved(const struct control_method *method)
{
	return control_rule_find(method->name) != NULL;
}

static bool bdev_exists(const char *name)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(name);

	return bdev != NULL;
}

static void identify(struct subject *subject, const struct control_rule *rule, json_object *params)
{
	const char *name = rule->key ? control_get_string(params, rule->key) : NULL;
	/* A bdev also goes by its UUID. */
	bool is_bdev = name && !rule->prefix && control_rule_names_bdev(rule);
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = is_bdev ? bdev_find(name) : NULL;
	struct bdev_info info = { .name = name ?: "" };

	if (bdev)
		bdev_get_info(bdev, &info);
	subject->rule = rule;
	snprintf(subject->name, sizeof(subject->name), "%s%s", rule->prefix ?: "", info.name);
}

static bool same_object(const struct subject *a, const struct subject *b)
{
	return a->rule->kind == b->rule->kind && strcmp(a->name, b->name) == 0;
}

/* The bdev with which the entry is forgotten, or NULL. */
static const char *entry_bdev(const struct entry *entry)
{
	const char *key = entry->subject.rule->bdev;

	return key ? control_get_string(entry->params, key) : NULL;
}

static void entry_free(struct entry *entry)
{
	json_object_put(entry->params);
	free(entry->error);
	free(entry);
}

/* Under `lock`, as is all down to control_saved_run(). Returns whether any entry went. */
static bool sweep(void)
{
	bool any = false;

	for (struct entry *entry = TAILQ_FIRST(&entries), *next; entry; entry = next) {
		next = TAILQ_NEXT(entry, link);
		if (entry->dropped) {
			TAILQ_REMOVE(&entries, entry, link);
			entry_free(entry);
			any = true;
		}
	}
	return any;
}

/* What a setting leaves out keeps its value, so an earlier call may still matter. */
static bool overrides(const struct control_rule *rule, json_object *later, json_object *earlier)
{
	json_object_object_foreach(earlier, key, value) {
		json_object *newer = json_object_object_get(later, key);

		if ((value && !newer) || (rule->facet && strcmp(key, rule->facet) == 0 &&
					  !json_object_equal(value, newer)))
			return false;
	}
	return true;
}

static bool replaces(const struct entry *entry, const struct entry *old)
{
	const struct control_rule *rule = entry->subject.rule;

	if (!same_object(&entry->subject, &old->subject))
		return false;
	if (rule->action == CONTROL_SETS)
		return rule == old->subject.rule && overrides(rule, entry->params, old->params);
	/* What the flags make takes no call's place, since the next start may lack the flag. */
	return old->subject.rule->action == CONTROL_CREATES && entry->set == CONTROL_SAVED_DONE &&
	       control_rule_reaches(rule, entry->params, old->params,
				    old->set != CONTROL_SAVED_OWED);
}

/* Links are kept: /dev/disk/by-id names a device better than where it leads today. */
static int make_absolute(json_object *params, const char *key)
{
	const char *path = key ? control_get_string(params, key) : NULL;

	if (!path || path[0] == '/')
		return 0;

	CORE_AUTO_FREE char *directory = getcwd(NULL, 0);
	char *absolute;

	if (!directory || asprintf(&absolute, "%s/%s", directory, path) < 0)
		return core_fail(-errno, "%s: cannot tell where it is: %m; give its whole path",
				 path);
	control_set_string(params, key, absolute);
	free(absolute);
	return 0;
}

static int add(const struct control_call *call, const struct control_rule *rule,
	       enum control_saved_set set)
{
	struct entry *entry = calloc(1, sizeof(*entry)), *old;
	int rc;

	if (!entry || json_object_deep_copy(call->params, &entry->params, NULL) < 0) {
		free(entry);
		return core_fail(-ENOMEM, "%s: out of memory to save the call", rule->method);
	}
	if ((rc = make_absolute(entry->params, rule->path)) < 0) {
		entry_free(entry);
		return rc;
	}
	identify(&entry->subject, rule, entry->params);
	entry->method = call->method;
	entry->set = set;
	TAILQ_FOREACH(old, &entries, link)
		old->dropped = replaces(entry, old);
	sweep();
	TAILQ_INSERT_TAIL(&entries, entry, link);
	return 0;
}

/* The settings of an object that goes, and those of its bdevs. */
static void drop_settings(const struct entry *maker)
{
	const struct subject *subject = &maker->subject;
	struct entry *entry;

	TAILQ_FOREACH(entry, &entries, link)
		if (entry->subject.rule->action == CONTROL_CREATES && !entry->dropped &&
		    same_object(&entry->subject, subject))
			return; /* another path is left */
	TAILQ_FOREACH(entry, &entries, link) {
		const char *bdev = entry_bdev(entry);

		if (entry->subject.rule->action == CONTROL_SETS &&
		    (same_object(&entry->subject, subject) ||
		     (bdev && control_rule_makes(subject->rule, subject->name, bdev) &&
		      !bdev_exists(bdev))))
			entry->dropped = true;
	}
}

static bool is_needed(const struct subject *subject)
{
	struct entry *entry;

	TAILQ_FOREACH(entry, &entries, link)
		if (control_rule_is_needed(subject->rule, subject->name, entry->params))
			return true;
	return false;
}

static bool was_among(struct bdev **bdevs, const char *name)
{
	struct bdev_info info;
	uuid_t uuid;

	for (; bdevs && *bdevs; bdevs++) {
		bdev_get_info(*bdevs, &info);
		if (info.deleted &&
		    (strcmp(info.name, name) == 0 ||
		     (uuid_parse(name, uuid) == 0 && uuid_compare(uuid, info.uuid) == 0)))
			return true;
	}
	return false;
}

/* `before` lists the bdevs as they were. NULL: the call found nothing, and took no bdev. */
static bool forget(const struct subject *subject, json_object *params, struct bdev **before)
{
	struct entry *entry;

	if (is_needed(subject))
		return false;
	TAILQ_FOREACH(entry, &entries, link) {
		const struct control_rule *rule = entry->subject.rule;
		const char *bdev = entry_bdev(entry);
		bool ran = entry->set != CONTROL_SAVED_OWED;

		if (rule->action == CONTROL_CREATES && same_object(&entry->subject, subject))
			entry->dropped =
				strcmp(rule->deleter, subject->rule->method) == 0 &&
				control_rule_reaches(subject->rule, params, entry->params, ran);
		else
			entry->dropped = bdev && was_among(before, bdev) && !bdev_exists(bdev);
	}
	TAILQ_FOREACH(entry, &entries, link)
		if (entry->dropped && entry->subject.rule->action == CONTROL_CREATES)
			drop_settings(entry);
	return sweep();
}

static int take_turn(struct turn *turn)
{
	CORE_LOCK_SCOPE(&lock);
	struct turn *other;

	for (;;) {
		LIST_FOREACH(other, &turns, link)
			if (turn->subject.name[0]
				    ? same_object(&other->subject, &turn->subject)
				    : !turn->subject.rule->key &&
					      other->subject.rule == turn->subject.rule)
				break;
		if (!other)
			break;
		/* A deletion lasts as long as its storage holds a request. */
		if (other->subject.rule->action == CONTROL_DELETES)
			return core_fail(-EBUSY, "%s: another call is deleting it; try later",
					 turn->subject.name);
		pthread_cond_wait(&turn_ended, &lock);
	}
	LIST_INSERT_HEAD(&turns, turn, link);
	return 0;
}

static int end_turn(struct turn *turn, struct control_call *call, int rc, struct bdev **before)
{
	CORE_LOCK_SCOPE(&lock);
	const struct control_rule *rule = turn->subject.rule;

	LIST_REMOVE(turn, link);
	pthread_cond_broadcast(&turn_ended);
	if (rule->action != CONTROL_DELETES && rc == 0)
		rc = add(call, rule, thread.from_flags ? CONTROL_SAVED_FLAGS : CONTROL_SAVED_DONE);
	else if (rule->action == CONTROL_DELETES && rc == 0)
		forget(&turn->subject, call->params, before);
	else if (rule->action == CONTROL_DELETES &&
		 (rc == -ENODEV || rc == -ENOENT || rc == -ENXIO || rc == -ENOKEY))
		rc = forget(&turn->subject, call->params, NULL) ? 0 : rc;
	thread.changed |= rc == 0;
	return rc;
}

static int run_in_turn(struct control_call *call, const struct control_rule *rule)
{
	struct bdev **before = NULL;
	struct turn turn;
	int rc;

	identify(&turn.subject, rule, call->params);
	if (rule->action == CONTROL_DELETES && !(before = bdev_list()))
		return core_fail(-ENOMEM, "%s: out of memory", rule->method);
	if ((rc = take_turn(&turn)) == 0)
		rc = end_turn(&turn, call, call->method->run(call), before);
	bdev_list_free(before);
	return rc;
}

int control_saved_run(struct control_call *call)
{
	const struct control_rule *rule = control_rule_find(call->method->name);

	if (!call->method->run)
		return 0;
	thread.depth++;

	int rc = rule ? run_in_turn(call, rule) : call->method->run(call);

	if (--thread.depth > 0 || !thread.changed)
		return rc;
	thread.changed = false;

	/* A call that failed may have done a part of its work. Its own cause is the one to tell. */
	CORE_AUTO_FREE char *cause = rc < 0 ? strdup(core_error()) : NULL;
	int committed = commit ? commit() : 0;

	call->unsaved = rc == 0 && committed < 0;
	return cause ? core_fail(rc, "%s", cause) : rc ?: committed;
}

int control_saved_owe(const char *name, json_object *params)
{
	struct control_call call = { .params = params };
	int rc;

	if ((rc = control_method_find(name, &call.method)) < 0 ||
	    (rc = control_method_check(call.method, params)) < 0)
		return rc;

	const struct control_rule *rule = control_rule_find(call.method->name);

	if (!rule || rule->action == CONTROL_DELETES)
		return core_fail(-EINVAL, "%s is not a call that is saved", name);

	CORE_LOCK_SCOPE(&lock);
	return add(&call, rule, CONTROL_SAVED_OWED);
}

json_object *control_saved_list(const char *subsystem, unsigned sets)
{
	CORE_LOCK_SCOPE(&lock);
	json_object *list = json_object_new_array();
	struct entry *entry;

	for (int phase = CONTROL_PHASE_OPTIONS; phase <= CONTROL_PHASE_LAST; phase++) {
		TAILQ_FOREACH(entry, &entries, link) {
			if (entry->method->phase != phase || !(entry->set & sets) ||
			    (subsystem &&
			     strcmp(subsystem, entry->subject.rule->kind->subsystem) != 0))
				continue;

			json_object *item = control_append_object(list), *params = NULL;

			if (entry->set != CONTROL_SAVED_OWED)
				control_rule_refresh(entry->subject.rule, entry->params);
			json_object_deep_copy(entry->params, &params, NULL);
			control_set_string(item, "method", entry->method->name);
			json_object_object_add(item, "params", params);
			if (sets == CONTROL_SAVED_OWED)
				control_set_string(item, "error", entry->error);
		}
	}
	return list;
}

/* Returns the owed entry of this call, if there still is one. */
static struct entry *find_owed(const struct control_rule *rule, json_object *params)
{
	struct entry *entry;

	TAILQ_FOREACH(entry, &entries, link)
		if (entry->set == CONTROL_SAVED_OWED && entry->subject.rule == rule &&
		    json_object_equal(entry->params, params))
			break;
	return entry;
}

static void pay(const struct control_rule *rule, json_object *params)
{
	CONTROL_AUTO_PUT json_object *copy = NULL;

	json_object_deep_copy(params, &copy, NULL);
	if (control_method_call(rule->method, copy) == 0)
		return;

	CORE_LOCK_SCOPE(&lock);
	struct entry *entry = find_owed(rule, params);

	if (entry) {
		core_log(CORE_LOG_ERROR, "%s is not restored, but stays saved: %s",
			 entry->subject.name[0] ? entry->subject.name : rule->method, core_error());
		free(entry->error);
		entry->error = strdup(core_error());
	}
}

static void pay_some(enum control_phase first, enum control_phase last, bool only_settings)
{
	static pthread_mutex_t paying = PTHREAD_MUTEX_INITIALIZER;
	CORE_LOCK_SCOPE(&paying);
	CONTROL_AUTO_PUT json_object *owed = control_saved_list(NULL, CONTROL_SAVED_OWED);

	for (size_t i = 0; i < json_object_array_length(owed); i++) {
		json_object *item = json_object_array_get_idx(owed, i);
		json_object *params = json_object_object_get(item, "params");
		const struct control_rule *rule =
			control_rule_find(control_get_string(item, "method"));
		bool is_setting = rule->action == CONTROL_SETS && rule->bdev;
		const struct control_method *method;

		if (control_method_find(rule->method, &method) == 0 && method->phase >= first &&
		    method->phase <= last &&
		    (is_setting ? bdev_exists(control_get_string(params, rule->bdev))
				: !only_settings))
			pay(rule, params);
	}
}

void control_saved_pay(enum control_phase first, enum control_phase last)
{
	pay_some(first, last, false);
}

void control_saved_catch_up(void)
{
	pay_some(CONTROL_PHASE_OPTIONS, CONTROL_PHASE_LAST, true);
}

const char *control_saved_deleter(const char *name)
{
	CORE_LOCK_SCOPE(&lock);
	struct entry *entry;

	TAILQ_FOREACH(entry, &entries, link)
		if (strcmp(entry->subject.name, name) == 0 &&
		    control_rule_makes(entry->subject.rule, name, name))
			return entry->subject.rule->deleter;
	return NULL;
}

bool control_saved_makes(const char *name, unsigned sets)
{
	CORE_LOCK_SCOPE(&lock);
	struct entry *entry;

	TAILQ_FOREACH(entry, &entries, link)
		if (entry->set & sets &&
		    control_rule_makes(entry->subject.rule, entry->subject.name, name))
			return true;
	return false;
}

static bool has_maker(const struct entry *setting)
{
	const char *bdev = entry_bdev(setting);
	const struct entry *entry;
	uuid_t uuid;

	if (!setting->subject.rule->key || uuid_parse(setting->subject.name, uuid) == 0)
		return true;
	TAILQ_FOREACH(entry, &entries, link)
		if (entry->subject.rule->action == CONTROL_CREATES &&
		    (same_object(&entry->subject, &setting->subject) ||
		     (bdev && control_rule_makes(entry->subject.rule, entry->subject.name, bdev))))
			return true;
	return false;
}

void control_saved_drop_strays(void)
{
	CORE_LOCK_SCOPE(&lock);
	struct entry *entry;

	TAILQ_FOREACH(entry, &entries, link) {
		entry->dropped = entry->subject.rule->action == CONTROL_SETS && !has_maker(entry);
		if (entry->dropped)
			core_log(CORE_LOG_NOTICE,
				 "nothing makes %s any more, so its %s is forgotten",
				 entry->subject.name, entry->method->name);
	}
	sweep();
}

void control_saved_forget(void)
{
	CORE_LOCK_SCOPE(&lock);
	struct entry *entry;

	TAILQ_FOREACH(entry, &entries, link)
		entry->dropped = true;
	sweep();
}
