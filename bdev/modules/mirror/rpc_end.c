/* The two transactions that end a move. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/handle.h"
#include "bdev/modules/mirror/rpc.h"
#include "bdev/reopen.h"

#define LIMIT_METHOD "bdev_set_qos_limit"
#define SAVE_RETRY_US 1000000

struct ending {
	struct control_call call;
	const char *disk;
	const char *uuid;

	/* To switch. */
	struct mirror *mirror;
	struct bdev_switch handles;
	uint64_t quiesce_ns;

	/* To abandon. */
	enum move_state outcome;
	const char *cause;
	json_object *image;
};

static struct ending *ending_of(struct control_call *call)
{
	return CORE_CONTAINER_OF(call, struct ending, call);
}

static int remove_move(struct ending *ending, struct control_object **move)
{
	*move = control_object_find(&ending->call, MOVE_NOUN, ending->disk);
	if (!*move || (ending->uuid &&
		       strcmp(control_get_string((*move)->spec.facts, "uuid"), ending->uuid) != 0))
		return core_fail(-ENODEV, "disk %s is not being moved", ending->disk);
	return control_object_remove(&ending->call, *move);
}

/* ---- Abandoning ---- */

static int plan_abandon(struct control_call *call)
{
	struct ending *ending = ending_of(call);
	struct control_object *move;
	char bdev[BDEV_NAME_MAX + 1];
	int rc = remove_move(ending, &move);

	json_object_put(ending->image);
	ending->image = NULL;
	if (rc < 0)
		return rc;

	/* A destination that a call has deleted is no longer bound, and a namesake is not ours. */
	struct control_object *destination =
		control_get_string(move->spec.facts, "need") ? control_need_find(move, bdev) : NULL;

	if (!destination || !control_get_bool(move->spec.facts, MOVE_OWNS) ||
	    control_user_find(bdev, ~0U, NULL))
		return 0;
	ending->image = control_copy(json_object_object_get(move->spec.facts, MOVE_CREATED));
	call->undoes = true;
	return control_source_remove(call, destination);
}

static void note_abandoned(struct control_call *call)
{
	move_run_conclude(ending_of(call)->disk, ending_of(call)->outcome, ending_of(call)->cause,
			  0);
}

int move_abandon(const char *disk, const char *uuid, enum move_state outcome, const char *cause)
{
	struct ending ending = {
		.call.saved = note_abandoned,
		.disk = disk,
		.uuid = uuid,
		.outcome = outcome,
		.cause = cause,
	};
	int rc = control_transact(&ending.call, plan_abandon, NULL);

	if (rc == 0)
		move_remove_image(ending.image);
	json_object_put(ending.image);
	return rc;
}

/* ---- Switching ---- */

static int move_users(struct control_call *call, const struct control_object *source,
		      const struct bdev_info *from, const char *to)
{
	char bdev[BDEV_NAME_MAX + 1];
	int rc = 0;

	CONTROL_FOREACH_OBJECT(user) {
		if (rc < 0 || control_need_find(user, bdev) != source ||
		    strcmp(bdev, from->name) != 0)
			continue;
		rc = control_need_move(call, user, to);
		if (rc == 0 && from->read_only && user->kind->names_disk)
			control_set_bool(user->spec.params, "readonly", true);
	}
	return rc;
}

static int move_limits(struct control_call *call, const struct control_object *source,
		       const char *from, const char *to)
{
	CONTROL_AUTO_PUT json_object *limits =
		control_copy(control_setting_get(source, LIMIT_METHOD, from));

	if (!limits)
		return 0;
	control_set_string(limits, "name", to);
	return control_plan(call, LIMIT_METHOD, limits);
}

/* Under a layer, the destination is the layer's business and not the disk's. */
static void move_name(struct ending *ending, struct control_object *source, const char *from,
		      struct control_object *destination, const char *to)
{
	char top[BDEV_NAME_MAX + 1];

	control_disk_find(NULL, ending->disk, top);
	if (strcmp(top, from) != 0 || strcmp(destination->name, to) != 0)
		return;
	control_set_string(destination->spec.facts, CONTROL_FACT_MOVED_DISK, ending->disk);
	control_set_string(destination->spec.facts, CONTROL_FACT_DISK,
			   control_get_string(source->spec.facts, CONTROL_FACT_DISK));
	control_unset(source->spec.facts, CONTROL_FACT_MOVED_DISK);
	control_unset(source->spec.facts, CONTROL_FACT_DISK);
}

/* A bdev that shares its object, such as a part of a split, stays. So does a clone's base. */
static int plan_switch(struct control_call *call)
{
	struct ending *ending = ending_of(call);
	struct control_object *move, *source, *destination;
	char bdev[BDEV_NAME_MAX + 1], name[BDEV_NAME_MAX + 1];
	struct bdev_info from, to;
	int rc;

	if ((rc = remove_move(ending, &move)) < 0 ||
	    (rc = move_find_source(call, ending->disk, &source, bdev)) < 0)
		return rc;
	bdev_get_info(ending->handles.from, &from);
	bdev_get_info(ending->handles.to, &to);
	destination = control_provider_find(call, to.name, name);
	if (control_find_bdev(bdev, name) != from.serial)
		return core_fail(-ESTALE, "the disk has been given other storage");
	if (!destination || to.deleted)
		return core_fail(-ESTALE, "the destination has gone");
	if ((rc = control_object_hold(call, source) ?: control_object_hold(call, destination)) < 0)
		return rc;
	move_name(ending, source, from.name, destination, to.name);
	rc = move_users(call, source, &from, to.name)
		     ?: move_limits(call, source, from.name, to.name);
	if (rc < 0 || strcmp(source->name, from.name) != 0 || !control_source_is_whole(source) ||
	    source->kind->stop_may_fail)
		return rc;
	rc = control_source_remove(call, source);
	return rc == -EBUSY ? 0 : rc;
}

/* The guest is paused from here until the call has been saved. */
static int catch_up(struct control_call *call)
{
	struct ending *ending = ending_of(call);
	int rc = bdev_switch_quiesce(&ending->handles, ending->quiesce_ns);

	if (rc < 0)
		return rc == -ETIMEDOUT ? -EAGAIN : rc;
	return mirror_sync(ending->mirror);
}

static void switch_handles(struct control_call *call)
{
	struct ending *ending = ending_of(call);
	struct bdev_switch *handles = &ending->handles;

	bdev_switch_commit(handles);
	bdev_switch_end(handles);
	move_run_conclude(ending->disk, MOVE_DONE, NULL, handles->resumed_ns - handles->paused_ns);
}

/* A cut image's holes are no data, and an image that lost its path is gone at a restart. */
static int check_images(struct bdev *source, struct bdev *destination)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *from = bdev_image_find(source);
	CORE_CLEANUP(bdev_put_at) struct bdev *to = bdev_image_find(destination);
	enum bdev_image_state state = to ? bdev_image_look(to, core_clock()) : BDEV_IMAGE_INTACT;

	if (state == BDEV_IMAGE_SILENT ||
	    (from && bdev_image_look(from, core_clock()) == BDEV_IMAGE_SILENT))
		return core_fail(-EAGAIN, "an image's file system does not answer");
	if (from && bdev_image_is_cut(from))
		return core_fail(-ESTALE, "the source has been truncated");
	return state == BDEV_IMAGE_INTACT
		       ? 0
		       : core_fail(-ESTALE,
				   "the destination has been truncated, replaced or deleted");
}

static int plan_nothing(struct control_call *call)
{
	return 0;
}

/* The state file may name the destination, so the source must not change until it does not. */
static void save_source_again(const char *disk)
{
	CORE_AUTO_FREE char *cause = strdup(core_error());

	for (unsigned tries = 0; !control_waits_ended(); tries++) {
		if (control_transact(&(struct control_call){ 0 }, plan_nothing, NULL) == 0)
			break;
		if (tries == 0)
			core_log(CORE_LOG_ERROR,
				 "disk %s is paused until the state file can be written: that may "
				 "name either side of its move",
				 disk);
		usleep(SAVE_RETRY_US);
	}
	core_error_set("%s", cause ?: "the state file could not be written");
}

int move_switch(const char *disk, const char *uuid, struct mirror *mirror, struct bdev *source,
		struct bdev *destination, uint64_t quiesce_ns)
{
	struct ending ending = {
		.call.saved = switch_handles,
		.disk = disk,
		.uuid = uuid,
		.mirror = mirror,
		.handles = { .from = source, .to = destination },
		.quiesce_ns = quiesce_ns,
	};
	int rc = mirror_tighten(mirror) ?: check_images(source, destination)
			 ?: control_transact(&ending.call, plan_switch, catch_up);

	if (ending.call.save_is_in_doubt)
		save_source_again(disk);
	bdev_switch_end(&ending.handles);
	return rc;
}
