/* The descriptor of moves. */
#include <errno.h>
#include <string.h>

#include "bdev/modules/mirror/rpc.h"

const struct control_kind move_kind = {
	.noun = MOVE_NOUN,
	.type = "move",
	.subsystem = "bdev",
	.need = "bdev",
	.role = CONTROL_TAKES_OVER,
	.can_stand_by = control_always,
	.start = move_run_start,
	.update = move_run_update,
	.stop = move_run_stop,
};

static int cancel_move(struct control_call *call)
{
	return move_abandon(control_get_string(call->params, "name"), NULL, MOVE_CANCELLED, NULL);
}

static int create_image(struct control_call *call)
{
	const char *path = control_get_string(call->params, "filename");
	CONTROL_AUTO_PUT json_object *image = NULL;
	int rc = move_create_image(path, control_get_int(call->params, "size", 0), &image);

	call->result = json_object_new_boolean(image != NULL);
	return rc;
}

static int plan_bandwidth(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	struct control_object *move = control_object_find(call, MOVE_NOUN, name);

	return move ? control_object_edit(call, move, call->params)
		    : core_fail(-ENODEV, "disk %s is not being moved", name);
}

/* A move has no run while its destination is away. */
static void report_waiting(json_object *report, const struct control_object *move)
{
	CONTROL_AUTO_PUT json_object *destination = control_new_object();

	control_need_report(move, destination);
	control_set_string(report, "name", move->name);
	control_set_string(report, "id", control_get_string(move->spec.facts, "uuid"));
	control_set_string(report, "bdev", control_get_string(move->spec.params, "bdev"));
	control_set_string(report, "state", "waiting");
	control_set_string(report, "cause", control_get_string(destination, "cause"));
	control_set_int(report, "size", 0);
	control_set_int(report, "copied", 0);
	control_set_int(report, "bandwidth", control_get_int(move->spec.params, "bandwidth", 0));
	control_set_int(report, "pause_us", 0);
}

/* Returns an object with a report for each disk. */
static json_object *report_moves(void)
{
	CONTROL_LOCK_SCOPE();
	json_object *reports = move_runs_report();

	CONTROL_FOREACH_OBJECT(move) {
		if (move->kind != &move_kind || (move->holder && !move->before.params))
			continue;

		const char *id =
			control_get_string(json_object_object_get(reports, move->name), "id");

		if (!id || strcmp(id, control_get_string(move->spec.facts, "uuid")) != 0)
			report_waiting(control_set_object(reports, move->name), move);
	}
	return reports;
}

static int get_moves(struct control_call *call)
{
	CONTROL_AUTO_PUT json_object *reports = report_moves();

	call->result = control_new_array();
	CONTROL_FOREACH_KEY(entry, reports)
		control_append(call->result, json_object_get(lh_entry_v(entry)));
	return 0;
}

static void put_metrics(struct control_page *page)
{
	CONTROL_AUTO_PUT json_object *reports = report_moves();

	CONTROL_FOREACH_KEY(entry, reports) {
		json_object *report = lh_entry_v(entry);

		control_page_label(page, control_page_label(page, 0, "disk", lh_entry_k(entry)),
				   "state", control_get_string(report, "state") ?: "");
		control_page_put(page, 0,
				 control_get_int(report, "size", 0) -
					 control_get_int(report, "copied", 0));
	}
}

#define DISK_PARAM CONTROL_PARAM("name", STRING, REQUIRED, "the disk's name")
#define BANDWIDTH_HELP "the bytes to copy a second, besides the guest's writes; 0 for no limit"

/* clang-format off */
static const struct control_method methods[] = {
	{
		.name = "ferrule_move_start",
		.help = "Starts to move a disk to other storage, under its guest. Returns the move's `id`, and the `bdev` that it fills.",
		.plan = move_plan_restore,
		.run = move_start,
		.phase = CONTROL_PHASE_LAST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			DISK_PARAM,
			CONTROL_PARAM("destination", STRING, OPTIONAL, "SOURCE[,OPTION...], as for --disk"),
			CONTROL_PARAM("bdev", STRING, OPTIONAL, "or a bdev that nothing uses"),
			CONTROL_PARAM("bandwidth", U63, OPTIONAL, BANDWIDTH_HELP),
			CONTROL_PARAM("timeout_ms", U32, OPTIONAL, "how long the destination may hold a request; 10000 by default"),
			CONTROL_PARAM("force", BOOL, OPTIONAL, "overwrite a destination that is not blank")),
	}, {
		.name = "ferrule_move_set_bandwidth",
		.help = "Changes the rate of a move.",
		.plan = plan_bandwidth,
		.phase = CONTROL_PHASE_LAST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(DISK_PARAM, CONTROL_PARAM("bandwidth", U63, REQUIRED, BANDWIDTH_HELP)),
	}, {
		.name = "ferrule_move_cancel",
		.help = "Ends a move, and leaves the disk where it was.",
		.run = cancel_move,
		.phase = CONTROL_PHASE_LAST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(DISK_PARAM),
	}, {
		.name = "ferrule_get_moves",
		.help = "Lists each disk's last move: `name`, `id`, `bdev`, `state`, `cause`, `size`, `copied`, `bandwidth` and `pause_us`. A restart forgets those that have ended.",
		.run = get_moves,
		.phase = CONTROL_PHASE_LAST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	}, {
		.name = "ferrule_image_create",
		.help = "Makes an empty image, unless the path exists. Returns whether it did.",
		.run = create_image,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("filename", PATH, REQUIRED, "its path"),
			CONTROL_PARAM("size", U63, REQUIRED, "in bytes")),
	}, {
		.name = "ferrule_get_samples",
		.help = "For `ferrulectl same-data`. Gives `digests` of a bdev's data; the bdev that is its `storage`, and its `offset` there; the identity of that `namespace`; and `marks` that every server of that storage has.",
		.run = move_sample,
		.phase = CONTROL_PHASE_LAST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			BDEV_NAME_PARAM,
			CONTROL_PARAM("count", U32, OPTIONAL, "how many samples of 16 KiB, up to 1024"),
			CONTROL_PARAM("seed", U63, OPTIONAL, "chooses their places")),
	},
	{ 0 },
};

const struct control_module bdev_mirror_module = {
	.methods = CONTROL_TABLES(methods, window_methods),
	.metrics = (const struct control_metric[]){
		{ "ferrule_move_remaining_bytes", "gauge", "What a disk's last move has yet to copy." },
		{ 0 },
	},
	.put_metrics = put_metrics,
	.takeover = &move_takeover,
	.end_waits = move_runs_cancel,
	.stop = move_runs_await,
};
/* clang-format on */
