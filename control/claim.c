/* Claims: nobody writes under a layer. Two exports of one bdev are legal. */
#include <errno.h>
#include <string.h>

#include "control/internal.h"

static bool writes(const struct control_object *user)
{
	return user->kind->role == CONTROL_TAKES_OVER ||
	       (user->kind->role == CONTROL_EXPORTS &&
		!control_get_bool(user->spec.params, "readonly"));
}

/* Names the bdev whose bytes `user` works on. Returns whether it reaches them through `via`. */
static bool find_bytes(const struct control_object *user, const struct control_object *via,
		       char bdev[CONTROL_NAME_MAX + 1])
{
	bool met = false;
	unsigned depth = 0;

	do {
		met |= user == via;
		user = control_need_find(user, bdev);
	} while (user && user->kind->role == CONTROL_PASSES_ON && ++depth < CONTROL_LAYERS_MAX);
	return met;
}

static int refuse(const char *bdev, const struct control_object *layer,
		  const struct control_object *other)
{
	return core_fail(-EBUSY,
			 "bdev %s: %s %s would write under the %s layer %s; delete one of them, or "
			 "serve the bdev read-only",
			 bdev, other->kind->noun, other->name, layer->kind->type, layer->name);
}

static int find_conflict(const struct control_object *user)
{
	char bdev[CONTROL_NAME_MAX + 1], other_bdev[CONTROL_NAME_MAX + 1];
	const struct control_object *under;

	control_need_find(user, bdev);
	if (user->kind->role == CONTROL_EXPORTS && writes(user) &&
	    (under = control_user_find(bdev, 1 << CONTROL_PASSES_ON, NULL)))
		return refuse(bdev, under, user);
	CONTROL_FOREACH_OBJECT(layer) {
		if (layer->kind->role != CONTROL_TAKES_OVER)
			continue;

		bool is_new = find_bytes(layer, user, bdev);

		CONTROL_FOREACH_OBJECT(other)
			if (other != layer && writes(other) &&
			    (is_new || other == user || user->kind->role == CONTROL_PASSES_ON) &&
			    (find_bytes(other, user, other_bdev) || is_new) &&
			    strcmp(bdev, other_bdev) == 0)
				return refuse(bdev, layer, other);
	}
	return 0;
}

/* What another call does to the user's bdev, or to a user of the same bytes, may be taken back. */
static void meet_other_calls(struct control_call *call, const struct control_object *user)
{
	char bdev[CONTROL_NAME_MAX + 1], other_bdev[CONTROL_NAME_MAX + 1];
	const struct control_object *other;

	control_provider_find(call, control_get_string(user->spec.params, user->kind->need) ?: "",
			      bdev);
	find_bytes(user, NULL, bdev);
	TAILQ_FOREACH(other, &control_objects, link) {
		if (!other->holder || !other->kind->need)
			continue;
		find_bytes(other, NULL, other_bdev);
		if (strcmp(bdev, other_bdev) == 0)
			control_call_meet(call, other);
	}
}

/* A file that has worked so far must go on loading. */
int control_claim_check(struct control_call *call, const struct control_object *user)
{
	if (!user->kind->need)
		return 0;
	meet_other_calls(call, user);

	int rc = find_conflict(user);

	if (rc < 0 && call->place)
		core_log(CORE_LOG_WARNING, "%s", core_error());
	return call->place ? 0 : rc;
}
