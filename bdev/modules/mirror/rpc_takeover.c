/*
 * Moves in a takeover. The predecessor brings each mirror to rest, and says how far it has got. The
 * successor goes on from there, if its own mirror can hear of the first change.
 */
#include <errno.h>

#include "bdev/modules/mirror/rpc.h"

#define HOLD_NS (3 * CORE_SEC)	   /* while requests flow */
#define DRAIN_NS (500 * CORE_MSEC) /* while they wait */
#define POLL_US 50

/* ---- In the predecessor ---- */

/* Adds the move to the part once its mirror is at rest. One that has failed is left out. */
static int note_rest(const char *disk, struct mirror *mirror, bool drained, json_object *own)
{
	mirror_hold(mirror);

	int rc = mirror_is_at_rest(mirror, drained);

	if (rc == 0)
		return core_fail(
			-ETIMEDOUT,
			"disk %s: the storage of its move is slow; try again, or cancel that",
			disk);
	if (rc > 0)
		control_set_int(control_set_object(own, disk), "copied",
				(int64_t)mirror_get_progress(mirror));
	return 0;
}

static int note_held(const char *disk, struct mirror *mirror, json_object *own)
{
	return note_rest(disk, mirror, false, own);
}

static int note_drained(const char *disk, struct mirror *mirror, json_object *own)
{
	return note_rest(disk, mirror, true, own);
}

static int await_all(move_visitor *note, json_object *own, uint64_t timeout_ns)
{
	uint64_t deadline_ns = core_clock() + timeout_ns;
	int rc;

	while ((rc = move_runs_visit(note, own)) < 0 && core_clock() < deadline_ns)
		usleep(POLL_US);
	return rc;
}

static int describe(json_object *own)
{
	return await_all(note_held, own, HOLD_NS);
}

static int drain(json_object *own)
{
	return await_all(note_drained, own, DRAIN_NS);
}

static int release(const char *disk, struct mirror *mirror, json_object *unused)
{
	mirror_release(mirror);
	return 0;
}

static void resume(void)
{
	move_runs_visit(release, NULL);
}

/* ---- In the successor ---- */

static int prepare(json_object *described)
{
	CONTROL_FOREACH_KEY(entry, described)
		move_run_inherit(lh_entry_k(entry));
	return 0;
}

static int skip_copied(const char *disk, struct mirror *mirror, json_object *sealed)
{
	mirror_skip(mirror, control_get_int(json_object_object_get(sealed, disk), "copied", 0));
	return 0;
}

static int accept_progress(json_object *sealed)
{
	return move_runs_visit(skip_copied, sealed);
}

const struct control_takeover move_takeover = {
	.key = "moves",
	.describe = describe,
	.drain = drain,
	.resume = resume,
	.prepare = prepare,
	.accept = accept_progress,
};
