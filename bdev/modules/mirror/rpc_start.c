/* The call that starts a move: it finds the source, and adds and checks the destination. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/blank.h"
#include "bdev/modules/mirror/rpc.h"
#include "bdev/track.h"

/* What an attempt fails with when it has learnt how the next must differ. */
#define TRY_AGAIN (-ERESTART)

struct attempt {
	struct control_call call; /* its parameters become the object's */
	json_object *given;
	const char *disk;
	const char *text; /* the destination as a source; NULL if it is a bdev */
	struct bdev *source;
	struct bdev_info geometry; /* the source's */

	json_object *image; /* the fact MOVE_CREATED, if we have made one */
	bool creates;	    /* the scheme is to make the storage */
	bool has_window;
	uint64_t window_size;
};

static struct attempt *attempt_of(struct control_call *call)
{
	return CORE_CONTAINER_OF(call, struct attempt, call);
}

static int take_source(struct attempt *attempt)
{
	CONTROL_LOCK_SCOPE();
	struct control_object *provider;
	char bdev[BDEV_NAME_MAX + 1];
	int rc = move_find_source(NULL, attempt->disk, &provider, bdev)
			 ?: bdev_rpc_find(bdev, &attempt->source);

	if (rc == 0)
		bdev_get_info(attempt->source, &attempt->geometry);
	return rc;
}

/* ---- Planning the destination ---- */

/* These belong to whoever serves a disk, and that stays as it is. */
static int check_options(const struct control_source *source)
{
	CONTROL_FOREACH_KEY(entry, source->options) {
		const char *option = lh_entry_k(entry);

		if (!control_param_get(source->scheme->options, option))
			return core_fail(
				-EINVAL,
				"the option %s is the disk's, which stays as it is; leave it out",
				option);
	}
	return 0;
}

static int prepare_image(struct attempt *attempt)
{
	CONTROL_AUTO_SOURCE struct control_source source = { 0 };
	int rc = control_source_parse(&source, attempt->disk, attempt->text)
			 ?: check_options(&source);

	if (rc < 0 || source.scheme->prefix[0])
		return rc;
	return move_create_image(source.address, attempt->geometry.size, &attempt->image);
}

/* The disk's own name if that is free again; or else NAME~1, NAME~2... */
static void choose_names(struct control_call *call, const char *disk, char name[BDEV_NAME_MAX + 1],
			 char base[BDEV_NAME_MAX + 1])
{
	for (unsigned number = 0;; number++) {
		snprintf(name, BDEV_NAME_MAX + 1, number ? "%.200s~%u" : "%.200s", disk, number);
		snprintf(base, BDEV_NAME_MAX + 1, "%.220s~base", name);
		if (control_name_check(call, "bdev", name) == 0 &&
		    control_name_check(call, "bdev", base) == 0)
			return;
	}
}

static int plan_storage(struct attempt *attempt, const char *name)
{
	CONTROL_AUTO_SOURCE struct control_source source = { 0 };
	int rc = control_source_parse(&source, name, attempt->text);

	if (rc < 0)
		return rc;

	const struct control_param *options = source.scheme->options;
	bool can_create = control_param_get(options, "size");

	if (attempt->creates && (!can_create || control_get_string(source.options, "size")))
		return -ENOENT;
	if (attempt->creates)
		control_set(source.options, "size",
			    control_new_text("%lu", attempt->geometry.size));
	/* Storage that is made to size has the block size that it was made with. */
	if (control_param_get(options, "block-size") &&
	    (!can_create || control_get_string(source.options, "size")) &&
	    !control_get_int(source.params, "block_size", 0))
		control_set_int(source.params, "block_size", attempt->geometry.block_size);
	return control_source_plan(&attempt->call, &source);
}

static int plan_window(struct attempt *attempt, const char *name, const char *base)
{
	CONTROL_AUTO_PUT json_object *params = control_new_object();

	control_set_string(params, "name", name);
	control_set_string(params, "base_bdev_name", base);
	control_set_int(params, "block_size", attempt->geometry.block_size);
	control_set_int(params, "size", (int64_t)attempt->window_size);

	int rc = control_plan(&attempt->call, "ferrule_window_create", params);
	struct control_object *window = control_object_find(&attempt->call, "bdev", name);

	if (rc == 0 && window)
		control_set_bool(window->spec.facts, CONTROL_FACT_OWNS_BASE, attempt->text);
	return rc;
}

/* Nor may anything else use what is under it, unless that is divided into parts. */
static int find_unused_bdev(struct attempt *attempt, char bdev[BDEV_NAME_MAX + 1])
{
	const char *name = control_get_string(attempt->given, "bdev");
	struct control_object *provider, *user;
	int rc = control_provider_expect(&attempt->call, name, bdev, &provider);

	if (rc == 0 && (user = control_user_find(bdev, ~0U, NULL)))
		return core_fail(-EBUSY, "bdev %s is in use, by %s %s", bdev, user->kind->noun,
				 user->name);
	if (rc == 0 && (strcmp(bdev, attempt->geometry.name) == 0 ||
			control_get_string(provider->spec.facts, CONTROL_FACT_DISK)))
		return core_fail(-EBUSY, "bdev %s is in use, as a disk", bdev);
	return rc ?: move_check_origin(provider, attempt->disk) ?: move_check_sole_way(provider, bdev);
}

static int check_not_moving(struct attempt *attempt)
{
	CONTROL_FOREACH_OBJECT(move) {
		struct control_object *provider;
		char bdev[BDEV_NAME_MAX + 1];

		if (move->kind == &move_kind &&
		    move_find_source(NULL, move->name, &provider, bdev) == 0 &&
		    strcmp(bdev, attempt->geometry.name) == 0)
			return core_fail(
				-EBUSY,
				"it is being moved already; see `ferrulectl move %s --watch`, or "
				"--cancel",
				move->name);
	}
	return 0;
}

static int plan_move(struct control_call *call)
{
	struct attempt *attempt = attempt_of(call);
	char name[BDEV_NAME_MAX + 1], base[BDEV_NAME_MAX + 1];
	char *storage = attempt->has_window ? base : name;
	struct control_object *move;

	choose_names(call, attempt->disk, name, base);

	int rc = check_not_moving(attempt)
			 ?: (attempt->text ? plan_storage(attempt, storage)
					   : find_unused_bdev(attempt, storage))
			 ?: attempt->has_window ? plan_window(attempt, name, base) : 0;

	control_set_string(call->params, "bdev", name);
	if (rc < 0 || (rc = control_object_add(call, &move_kind, attempt->disk, &move)) < 0)
		return rc;
	json_object_put(call->result);
	call->result = control_new_object();
	control_set_string(call->result, "id", control_get_string(move->spec.facts, "uuid"));
	control_set_string(call->result, "bdev", name);
	move->is_new_disk = attempt->image || attempt->creates;
	control_set_bool(move->spec.facts, MOVE_OWNS, attempt->text || attempt->has_window);
	if (attempt->image)
		control_set(move->spec.facts, MOVE_CREATED, control_copy(attempt->image));
	return 0;
}

/* ---- Checking it, once it has started ---- */

/* Whether a namespace of this identity is the export. */
static bool is_served_by(const char *identity, const struct control_object *export)
{
	const char *uuid =
		control_get_string(export->spec.params, "uuid")
			?: control_get_string(export->spec.facts, CONTROL_FACT_FIRST_UUID);
	char digits[UUID_STR_LEN] = "", *end = digits;

	for (; uuid && *uuid && end < digits + UUID_STR_LEN - 1; uuid++)
		if (*uuid != '-')
			*end++ = *uuid;
	return export->kind->role == CONTROL_EXPORTS && digits[0] && strcasestr(identity, digits);
}

/* A file has its locks for this. */
static int check_no_twin(const char *bdev)
{
	CONTROL_LOCK_SCOPE();
	char name[BDEV_NAME_MAX + 1];
	const struct control_object *own = control_provider_find(NULL, bdev, name);
	const char *identity = own ? control_identity_get(own, name) : NULL;

	CONTROL_FOREACH_OBJECT(user) {
		const struct control_object *other = control_need_find(user, name);

		if (identity && other && other != own &&
		    (strcmp(control_identity_get(other, name) ?: "", identity) == 0 ||
		     is_served_by(identity, user)))
			return core_fail(-EBUSY, "%s %s has this namespace, as bdev %s",
					 user->kind->noun, user->name, name);
	}
	return 0;
}

static int check_geometry(struct attempt *attempt, const struct bdev_info *info)
{
	const struct bdev_info *source = &attempt->geometry;

	if (strcmp(info->module, "null") == 0 || info->read_only)
		return core_fail(-EROFS, "the destination cannot keep data; give another");
	if (info->size < source->size)
		return core_fail(
			-ENOSPC,
			"the destination has %lu bytes, and the disk %lu; give a larger one",
			info->size, source->size);
	if (attempt->has_window ||
	    (info->size == source->size && info->block_size == source->block_size))
		return 0;
	attempt->has_window = true;
	attempt->window_size = info->size == source->size ? 0 : source->size;
	return core_fail(TRY_AGAIN, "the destination needs a window");
}

static int check_blank(struct attempt *attempt, struct bdev *storage)
{
	bool is_known =
		attempt->image || attempt->creates || control_get_bool(attempt->given, "force");
	int rc = is_known ? 0 : bdev_check_blank(storage);

	return rc != -EEXIST
		       ? rc
		       : core_fail(rc,
				   "the destination is not blank: it has %s; --force overwrites it",
				   core_error());
}

static int check_unshared(struct bdev *bdev)
{
	return bdev_exclude_others(bdev, true) ?: bdev_exclude_others(bdev, false);
}

static int check_move(struct control_call *call)
{
	struct attempt *attempt = attempt_of(call);
	CORE_CLEANUP(bdev_put_at) struct bdev *destination = NULL;
	int rc = bdev_rpc_find(control_get_string(call->params, "bdev"), &destination);
	struct bdev_info info;

	if (rc < 0)
		return rc;

	CORE_CLEANUP(bdev_put_at)
	struct bdev *storage =
		attempt->has_window ? bdev_get_base(destination) : bdev_get(destination);

	bdev_get_info(storage, &info);
	rc = check_no_twin(info.name) ?: check_unshared(storage) ?: bdev_check_unread(storage) ?: check_geometry(attempt, &info)
		     ?: check_blank(attempt, storage);
	if (rc < 0)
		return rc;
	control_fact_save(MOVE_NOUN, attempt->disk, MOVE_SOURCE, move_fingerprint(attempt->source));
	control_fact_save(MOVE_NOUN, attempt->disk, MOVE_DESTINATION,
			  move_fingerprint(destination));
	return 0;
}

/* ---- The call ---- */

static int make_attempts(struct attempt *attempt)
{
	CORE_AUTO_FREE char *missing = NULL;
	int rc;

	while ((rc = control_transact(&attempt->call, plan_move, check_move)) == TRY_AGAIN ||
	       (rc == -ENOENT && attempt->text && !attempt->creates)) {
		if (rc == -ENOENT)
			missing = strdup(core_error());
		attempt->creates |= rc == -ENOENT;
	}
	return rc == -ENOENT && missing ? core_fail(rc, "%s", missing) : rc;
}

int move_plan_restore(struct control_call *call)
{
	return control_object_add(call, &move_kind, control_get_string(call->params, "name"), NULL);
}

/* Only the state file knows that the destination was checked, and is still the same. */
static int load(struct control_call *call)
{
	if (call->origin == CONTROL_FROM_STATE)
		return control_transact(call, move_plan_restore, NULL);
	core_log(CORE_LOG_WARNING, "the move of disk %s is passed over: only a call starts one",
		 control_get_string(call->params, "name"));
	return 0;
}

int move_start(struct control_call *call)
{
	if (call->place)
		return load(call);

	CONTROL_AUTO_PUT json_object *params = control_copy(call->params);
	struct attempt attempt = {
		.call = { .method = call->method, .params = params },
		.given = call->params,
		.disk = control_get_string(call->params, "name"),
		.text = control_get_string(call->params, "destination"),
	};

	if (!attempt.text == !control_get_string(call->params, "bdev"))
		return core_fail(-EINVAL, "disk %s: give either a destination or a bdev",
				 attempt.disk);
	control_unset(params, "destination");
	control_unset(params, "force");

	int rc = control_json_check_memory() ?: take_source(&attempt);

	if (rc < 0)
		return rc;
	rc = check_unshared(attempt.source) ?: (attempt.text ? prepare_image(&attempt) : 0)
		     ?: make_attempts(&attempt);
	if (rc < 0)
		move_remove_image(attempt.image);
	call->result = attempt.call.result;
	json_object_put(attempt.image);
	bdev_put(attempt.source);
	return rc < 0 ? core_fail(rc, "disk %s is not moved: %s", attempt.disk, core_error()) : 0;
}
