/*
 * Needs. A *user* names a bdev, and the bdev's *provider* is the object that makes it. Once a user
 * has found its bdev, its fact "need" holds that one's identity, and it takes no other. An export
 * whose bdev a call deleted has the fact "lost".
 */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <uuid/uuid.h>

#include "control/internal.h"

#define IDENTITY_MAX 512
#define SUBSTITUTE_FORMAT \
	"bdev %s is not the storage that it was; ferrulectl replace accepts other storage"

uint64_t (*control_find_bdev)(const char *name, char found[CONTROL_NAME_MAX + 1]);
bool (*control_bdev_has_type)(const char *name, const char *type);

bool control_name_is_uuid(const char *name)
{
	uuid_t uuid;

	return uuid_parse(name, uuid) == 0;
}

/* A bdev also goes by its UUID, and a volume by POOL/VOLUME. */
static void spell_out(const char *name, char found[CONTROL_NAME_MAX + 1])
{
	if ((strchr(name, '/') || control_name_is_uuid(name)) && control_find_bdev(name, found))
		return;

	const struct control_object *object =
		control_name_is_uuid(name) ? control_object_find(NULL, "bdev", name) : NULL;

	snprintf(found, CONTROL_NAME_MAX + 1, "%s", object ? object->name : name);
}

struct control_object *control_provider_find(struct control_call *call, const char *name,
					     char found[CONTROL_NAME_MAX + 1])
{
	struct control_object *object, *best = NULL;

	spell_out(name, found);
	TAILQ_FOREACH(object, &control_objects, link) {
		if (strlen(name) > CONTROL_NAME_MAX || !object->kind->offers ||
		    !object->kind->offers(object, found))
			continue;
		control_call_meet(call, object);
		if (!object->spec.removed &&
		    (!best || (strcmp(object->name, found) == 0 && strcmp(best->name, found) != 0)))
			best = object;
	}
	return best;
}

/* While a namespace is away, any other bdev may take its name. */
uint64_t control_provided_serial(const struct control_object *provider, const char *name)
{
	char found[CONTROL_NAME_MAX + 1];
	uint64_t serial = control_find_bdev(name, found);

	return !provider->kind->expects || control_bdev_has_type(name, provider->kind->type)
		       ? serial
		       : 0;
}

static const char *need_name(const struct control_object *user)
{
	return user->kind->need && !control_get_bool(user->spec.facts, "lost")
		       ? control_get_string(user->spec.params, user->kind->need)
		       : NULL;
}

static const char *uuid_of(const struct control_object *object)
{
	return control_get_string(object->spec.facts, "uuid") ?: "";
}

struct control_object *control_need_find(const struct control_object *user,
					 char found[CONTROL_NAME_MAX + 1])
{
	found[0] = '\0';

	const char *known = control_get_string(user->spec.facts, "need");
	struct control_object *provider =
		need_name(user) ? control_provider_find(NULL, need_name(user), found) : NULL;

	return provider && known && strncmp(known, uuid_of(provider), UUID_STR_LEN - 1) != 0
		       ? NULL
		       : provider;
}

struct control_object *control_user_find(const char *bdev, unsigned roles,
					 const struct control_object *except)
{
	char found[CONTROL_NAME_MAX + 1];

	CONTROL_FOREACH_OBJECT(user) {
		if (user == except || !(roles & 1U << user->kind->role) || !need_name(user))
			continue;
		spell_out(need_name(user), found);
		if (strcmp(found, bdev) == 0)
			return user;
	}
	return NULL;
}

/* ---- What is there, and what may come ---- */

/*
 * A UUID says nothing of whose bdev it will be, so anything that expects bdevs may bring it. An
 * object that offers none is looking for one.
 */
static struct control_object *find_expecting(const char *name)
{
	CONTROL_FOREACH_OBJECT(object)
		if (object->kind->expects &&
		    (!object->kind->offers || control_name_is_uuid(name)) &&
		    object->kind->expects(object, name))
			return object;
	return NULL;
}

static bool may_come(const char *name, unsigned depth)
{
	char bdev[CONTROL_NAME_MAX + 1];
	const struct control_object *provider = control_provider_find(NULL, name, bdev);

	if (!provider || depth == CONTROL_LAYERS_MAX)
		return find_expecting(name) != NULL;
	/* A layer whose base has been deleted is only draining, and will return on another. */
	if (need_name(provider) && !may_come(need_name(provider), depth + 1))
		return false;
	if (control_find_bdev(name, bdev))
		return true;
	return provider->kind->expects ? provider->kind->expects(provider, bdev)
				       : provider->state != CONTROL_UP;
}

/* A start that fails leaves no server to ask. Quotes show a stray space in a name. */
static int fail_for_config(const char *name)
{
	char known[CONTROL_CAUSE_MAX / 4] = "";

	CONTROL_FOREACH_OBJECT(object) {
		size_t used = strlen(known);

		if (strcmp(object->kind->noun, "bdev") == 0 &&
		    used + strlen(object->name) + sizeof(", \"\"") < sizeof(known))
			sprintf(known + used, "%s\"%s\"", used ? ", " : "", object->name);
	}
	return core_fail(-ENODEV, "bdev %s does not exist; add an entry that makes \"%s\"%s%s",
			 name, name, known[0] ? ", or name one such as " : "", known);
}

int control_provider_expect(struct control_call *call, const char *name,
			    char found[CONTROL_NAME_MAX + 1], struct control_object **provider)
{
	*provider = control_provider_find(call, name, found) ?: find_expecting(name);
	/* What is being loaded has not started, and so cannot tell. */
	if (*provider && ((call && call->place) || may_come(name, 0)))
		return 0;

	const struct control_object *layer = *provider;
	char base[CONTROL_NAME_MAX + 1];

	for (unsigned depth = 0; layer && need_name(layer) && depth < CONTROL_LAYERS_MAX; depth++)
		if (!(layer = control_need_find(layer, base)))
			return core_fail(-ENODEV,
					 "bdev %s does not exist, as nothing makes its base %s; "
					 "create that first",
					 name, base);
	if (call && call->place)
		return fail_for_config(name);
	return core_fail(-ENODEV, "bdev %s does not exist; `ferrulectl bdevs` shows those that do",
			 name);
}

int control_need_check(struct control_call *call, const struct control_object *user)
{
	struct control_object *provider;
	char bdev[CONTROL_NAME_MAX + 1];

	if (user->kind->role != CONTROL_EXPORTS ||
	    control_provider_expect(call, control_get_string(user->spec.params, user->kind->need),
				    bdev, &provider) == 0)
		return 0;
	if (!provider && user->place)
		fail_for_config(control_get_string(user->spec.params, user->kind->need));
	return core_fail(-ENODEV, "%s %s: %s", user->kind->noun, user->name, core_error());
}

static bool is_provided(const char *name)
{
	CONTROL_LOCK_SCOPE();
	char bdev[CONTROL_NAME_MAX + 1];

	return control_provider_find(NULL, name, bdev);
}

int control_seek(const char *name, const char *place)
{
	const struct control_module *module;
	int rc = 0;

	for (size_t i = 0; name && rc == 0 && (module = control_module_at(i)); i++)
		if (module->seek && !is_provided(name))
			rc = module->seek(name, place);
	return rc;
}

/* ---- Identities ---- */

const char *control_identity_get(const struct control_object *provider, const char *bdev)
{
	return control_get_string(provider->identities, bdev);
}

static const char *identify(const struct control_object *provider, const char *bdev,
			    char text[IDENTITY_MAX])
{
	const char *storage = control_identity_get(provider, bdev);

	snprintf(text, IDENTITY_MAX, "%s%s%s", uuid_of(provider), storage ? " " : "",
		 storage ?: "");
	return text;
}

/* A user that has yet to see the storage knows only its object. */
static bool is_substitute(const struct control_object *user, const struct control_object *provider,
			  const char *bdev)
{
	const char *known = control_get_string(user->spec.facts, "need");
	char text[IDENTITY_MAX];

	return known && strchr(known, ' ') && strcmp(known, identify(provider, bdev, text)) != 0;
}

uint64_t control_need_ready(const struct control_object *user, char found[CONTROL_NAME_MAX + 1])
{
	uint64_t serial = need_name(user) ? control_find_bdev(need_name(user), found) : 0;

	if (!serial || serial == user->need_serial)
		return serial;

	const struct control_object *provider = control_need_find(user, found);

	/* No guest may get ahead of its limits. */
	return provider && provider->state == CONTROL_UP && !provider->busy &&
			       !control_setting_next_due(provider) &&
			       !is_substitute(user, provider, found)
		       ? control_provided_serial(provider, found)
		       : 0;
}

bool control_was_exported(const struct control_object *provider, const char *bdev)
{
	return control_get_bool(json_object_object_get(provider->spec.facts, "exported"), bdev);
}

/* The guest can write what is under the layers that pass its bytes on, too. */
void control_note_exported(const struct control_object *user, unsigned depth)
{
	char bdev[CONTROL_NAME_MAX + 1];
	const struct control_object *provider = control_need_find(user, bdev);

	if (!provider || depth == CONTROL_LAYERS_MAX)
		return;
	control_set_bool(json_object_object_get(provider->spec.facts, "exported")
				 ?: control_set_object(provider->spec.facts, "exported"),
			 bdev, true);
	if (provider->kind->role == CONTROL_PASSES_ON)
		control_note_exported(provider, depth + 1);
}

void control_need_bind(struct control_object *user)
{
	char bdev[CONTROL_NAME_MAX + 1], text[IDENTITY_MAX];
	const struct control_object *provider = control_need_find(user, bdev);

	if (provider && !is_substitute(user, provider, bdev))
		control_set_string(user->spec.facts, "need", identify(provider, bdev, text));
}

int control_identity_admit(const char *bdev, const char *identity, const char *address)
{
	CONTROL_LOCK_SCOPE();
	char found[CONTROL_NAME_MAX + 1];
	struct control_object *provider = control_provider_find(NULL, bdev, found);

	if (!provider || !provider->kind->expects)
		return 0;

	const char *known = control_identity_get(provider, bdev);

	if (known && strcmp(known, identity) == 0)
		return 0;
	if (known && control_state_is_kept())
		return core_fail(-ESTALE,
				 "bdev %s: the state file has it as [%s], but %s has [%s]; put the "
				 "right drive there, or to serve this one %s",
				 bdev, known, address, identity,
				 provider->origin == CONTROL_FROM_FLAG
					 ? "remove its line from the file"
					 : "use ferrulectl replace");
	if (known)
		control_settings_drop(provider, bdev);
	control_set_string(provider->identities, bdev, identity);
	control_state_touch();
	return control_json_check_memory();
}

/* ---- When a call changes what users stand on ---- */

static void lose_need(struct control_object *user)
{
	if (user->kind->role == CONTROL_EXPORTS) {
		control_set_bool(user->spec.facts, "lost", true);
		return;
	}
	control_settings_drop(user, NULL);
	control_unset(user->spec.facts, "need");
	/* A layer that never fitted its base does not lie in wait for the next of that name. */
	user->spec.removed |= user->state == CONTROL_FAILED;
}

static int hold_users(struct control_call *call, struct control_object *provider, bool goes,
		      unsigned depth)
{
	char bdev[CONTROL_NAME_MAX + 1];
	int rc = 0;

	CONTROL_FOREACH_OBJECT(user) {
		if (rc < 0 || !provider->kind->offers || depth == CONTROL_LAYERS_MAX)
			break;
		if (user == provider || !need_name(user))
			continue;
		spell_out(need_name(user), bdev);
		/* The first test only saves time. */
		if (!provider->kind->offers(provider, bdev) ||
		    control_need_find(user, bdev) != provider)
			continue;
		rc = control_object_hold(call, user) ?: hold_users(call, user, goes, depth + 1);
		if (rc == 0 && goes)
			lose_need(user);
	}
	return rc;
}

int control_users_hold(struct control_call *call, struct control_object *provider, bool goes)
{
	return hold_users(call, provider, goes, 0);
}

int control_need_replace(struct control_call *call, struct control_object *user, const char *bdev)
{
	control_set_string(user->spec.params, user->kind->need, bdev);
	control_unset(user->spec.facts, "lost");
	control_unset(user->spec.facts, "need");
	control_need_bind(user);
	user->need_serial = 0;
	return control_claim_check(call, user);
}

int control_need_move(struct control_call *call, struct control_object *user, const char *bdev)
{
	int rc = control_object_hold(call, user);

	if (rc < 0)
		return rc;
	if (user->busy)
		return core_fail(-EAGAIN, "%s %s is busy", user->kind->noun, user->name);
	if (user->kind->leave_bdev)
		user->kind->leave_bdev(user);
	control_set_string(user->spec.params, user->kind->need, bdev);
	control_unset(user->spec.facts, "need");
	control_need_bind(user);
	user->is_moving = true;
	return 0;
}

void control_need_end_move(struct control_object *user)
{
	char bdev[CONTROL_NAME_MAX + 1];

	if (user->is_moving && user->need_serial && user->kind->role != CONTROL_EXPORTS)
		user->need_serial = control_find_bdev(need_name(user), bdev);
	user->is_moving = false;
}

/* ---- Reports ---- */

static void report_waiting(json_object *report, const char *format, const char *bdev)
{
	char cause[CONTROL_CAUSE_MAX];

	snprintf(cause, sizeof(cause), format, bdev);
	control_set_string(report, "state", control_state_name(CONTROL_WAITING));
	control_set_string(report, "cause", cause);
}

static void report_stack(const struct control_object *user, json_object *report, unsigned depth);

/* The state and cause are those of the lowest object in trouble. Returns whether that is lower. */
static bool report_provider(const struct control_object *provider, const char *bdev,
			    json_object *report, unsigned depth)
{
	char source[CONTROL_CAUSE_MAX];

	if (provider->kind->need)
		report_stack(provider, report, depth + 1);

	const char *lower = control_get_string(report, "source");

	snprintf(source, sizeof(source), "%s%s%s", provider->kind->type, lower ? " on " : "",
		 lower ?: "");
	control_set_string(report, "source", source);
	if (control_get_string(report, "cause"))
		return true;
	control_set_string(report, "state", control_state_name(provider->state));
	control_set_string(report, "cause",
			   provider->state != CONTROL_UP && provider->error ? provider->cause
									    : NULL);
	if (provider->state == CONTROL_UP && !control_find_bdev(bdev, source))
		report_waiting(report, "bdev %s is not there", bdev);
	if (provider->kind->report)
		provider->kind->report(provider, report);
	return false;
}

static void report_stack(const struct control_object *user, json_object *report, unsigned depth)
{
	char bdev[CONTROL_NAME_MAX + 1];
	const struct control_object *provider = control_need_find(user, bdev);

	if (!provider || depth == CONTROL_LAYERS_MAX) {
		const char *format = "nothing makes bdev %s";

		if (!need_name(user))
			format = "bdev %s was deleted; ferrulectl replace gives other storage";
		else if (control_provider_find(NULL, need_name(user), bdev))
			format = SUBSTITUTE_FORMAT;
		report_waiting(report, format,
			       control_get_string(user->spec.params, user->kind->need));
		return;
	}
	if (!report_provider(provider, bdev, report, depth) && is_substitute(user, provider, bdev))
		report_waiting(report, SUBSTITUTE_FORMAT, bdev);
}

void control_need_report(const struct control_object *user, json_object *report)
{
	control_set_string(report, "source", NULL);
	control_set_string(report, "cause", NULL);
	report_stack(user, report, 0);
}

void control_storage_report(const struct control_object *provider, json_object *report)
{
	control_set_string(report, "source", NULL);
	control_set_string(report, "cause", NULL);
	report_provider(provider, provider->name, report, 0);
}
