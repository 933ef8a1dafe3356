/* The thread that runs a move, and the record that outlasts it. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/mirror/rpc.h"
#include "bdev/track.h"
#include "core/succession.h"

#define DEFAULT_TIMEOUT_MS 10000
#define POLL_US 2000
#define RETRY_NS CORE_SEC
/* Each quiesce that gives up is followed by a longer one. */
#define FIRST_QUIESCE_NS (2 * CORE_SEC)
#define LAST_QUIESCE_NS (16 * CORE_SEC)
/* An outcome is shown once the storage has been let go, or after this long. */
#define RELEASE_GRACE_NS (2 * CORE_SEC)
#define RECORDS_MAX 256
#define IDENTITY_MAX 512

struct run {
	/* Fixed, or the thread's once the server has started. */
	char disk[BDEV_NAME_MAX + 1];
	char bdev[BDEV_NAME_MAX + 1];
	char uuid[UUID_STR_LEN];
	json_object *facts;
	struct mirror_options options;
	bool is_resumed;

	/* Under `lock`. */
	enum move_state state;
	enum move_state outcome; /* MOVE_WAITING until it has one */
	char cause[CONTROL_CAUSE_MAX];
	struct mirror *mirror;
	char written[IDENTITY_MAX]; /* the destination's storage, while writes may be in flight */
	uint64_t bandwidth, size, copied, pause_ns, concluded_ns;
	bool has_begun; /* the call that started it was not refused */
	bool is_stopped;
	bool has_thread;
	LIST_ENTRY(run) link;
};

/* Taken after the objects' lock, and never held for long. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, run) runs; /* newest first */

static struct run *find_last(const char *disk)
{
	struct run *run;

	LIST_FOREACH(run, &runs, link)
		if (strcmp(run->disk, disk) == 0 && (run->has_begun || !run->is_stopped))
			break;
	return run;
}

static void set_state(struct run *run, enum move_state state, const char *cause)
{
	CORE_LOCK_SCOPE(&lock);

	run->state = state;
	if (!run->outcome)
		snprintf(run->cause, sizeof run->cause, "%s", cause ?: "");
}

static int check_stopped(struct run *run)
{
	CORE_LOCK_SCOPE(&lock);

	return run->is_stopped || control_waits_ended()
		       ? core_fail(-ECANCELED, "the destination has gone")
		       : 0;
}

static int pause_for(struct run *run, uint64_t ns)
{
	uint64_t end_ns = core_clock() + ns;
	int rc;

	while ((rc = check_stopped(run)) == 0 && core_clock() < end_ns)
		usleep(POLL_US);
	return rc;
}

/* ---- Before the copy ---- */

/* The object starts before its call has checked the destination. Returns whether that is over. */
static bool take_facts(struct run *run)
{
	CONTROL_LOCK_SCOPE();
	const struct control_object *move = control_object_find(NULL, MOVE_NOUN, run->disk);

	if (!move || move->holder ||
	    strcmp(control_get_string(move->spec.facts, "uuid"), run->uuid) != 0)
		return false;
	run->facts = control_copy(move->spec.facts);
	return true;
}

static int await_call(struct run *run)
{
	int rc = 0;

	while (rc == 0 && !take_facts(run))
		rc = pause_for(run, CORE_MSEC);

	CORE_LOCK_SCOPE(&lock);
	run->has_begun = rc == 0;
	return rc;
}

/* Until then no call is saved, so the state file would not know of a switch. */
static int await_server(struct run *run)
{
	int rc = 0;

	while (rc == 0 && control_is_starting())
		rc = pause_for(run, CORE_MSEC);
	return rc;
}

static int find_source(const char *disk, struct bdev **source)
{
	CONTROL_LOCK_SCOPE();
	struct control_object *provider;
	char bdev[BDEV_NAME_MAX + 1];

	return move_find_source(NULL, disk, &provider, bdev) ?: bdev_rpc_find(bdev, source);
}

static int await_source(struct run *run)
{
	int rc = 0;

	while (!run->options.source &&
	       (rc = find_source(run->disk, &run->options.source)) == -EAGAIN) {
		set_state(run, MOVE_WAITING, core_error());
		if ((rc = pause_for(run, 20 * CORE_MSEC)) < 0)
			break;
	}
	return rc;
}

static int check_same(struct run *run, const char *side, struct bdev *bdev)
{
	CONTROL_AUTO_PUT json_object *fingerprint = move_fingerprint(bdev);

	return json_object_equal(fingerprint, json_object_object_get(run->facts, side))
		       ? 0
		       : core_fail(-ESTALE, "the %s is not the storage that it was", side);
}

/* A namespace is the same under any bdev. */
static void identify_storage(struct bdev *bdev, char identity[IDENTITY_MAX])
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bottom = bdev_get_bottom(bdev);
	char name[BDEV_NAME_MAX + 1];
	struct bdev_info info;

	bdev_get_info(bottom, &info);

	CONTROL_LOCK_SCOPE();
	const struct control_object *provider = control_provider_find(NULL, info.name, name);
	const char *known = provider ? control_identity_get(provider, name) : NULL;

	snprintf(identity, IDENTITY_MAX, "%s %lu", known ?: "bdev", known ? 0 : info.serial);
}

static bool claim_destination(struct run *run, const char identity[IDENTITY_MAX])
{
	CORE_LOCK_SCOPE(&lock);
	const struct run *other;

	LIST_FOREACH(other, &runs, link)
		if (strcmp(other->written, identity) == 0 && (other->is_stopped || other->outcome))
			return false;
	memcpy(run->written, identity, IDENTITY_MAX);
	return true;
}

/* A write of an earlier run could land over one of ours. So could any move's of a dead server. */
static int await_late_writes(struct run *run)
{
	uint64_t fence_ns = bdev_get_fence_ns(run->options.destination);
	uint64_t end_ns =
		control_state_was_found() && !run->mirror ? core_fresh_start() + fence_ns : 0;
	char identity[IDENTITY_MAX];
	int rc = 0;

	identify_storage(run->options.destination, identity);
	while (rc == 0 &&
	       (core_clock() < end_ns || (!run->mirror && bdev_is_tracked(run->options.source)) ||
		!claim_destination(run, identity))) {
		set_state(run, MOVE_WAITING, "earlier writes to the destination may still land");
		rc = pause_for(run, 20 * CORE_MSEC);
	}
	return rc;
}

/* ---- The copy and the switch ---- */

static int start_mirror(struct run *run)
{
	struct mirror *mirror;
	struct bdev_info source, destination;

	bdev_get_info(run->options.source, &source);
	bdev_get_info(run->options.destination, &destination);

	int rc = mirror_start(&run->options, &mirror);

	if (rc < 0)
		return rc;
	core_log(CORE_LOG_NOTICE, "disk %s: %s bdev %s to %s", run->disk,
		 run->is_resumed ? "starting again to move" : "moving", source.name,
		 destination.name);

	CORE_LOCK_SCOPE(&lock);
	run->mirror = mirror;
	run->size = source.size;
	mirror_set_bandwidth(mirror, run->bandwidth);
	if (run->is_stopped)
		mirror_cancel(mirror);
	return 0;
}

static int copy_and_switch(struct run *run)
{
	uint64_t quiesce_ns = FIRST_QUIESCE_NS;
	int rc = run->mirror ? 0 : start_mirror(run);

	if (run->options.is_held)
		mirror_release(run->mirror);
	set_state(run, MOVE_COPYING, NULL);
	while (rc == 0)
		rc = mirror_await_sweep(run->mirror, CORE_SEC);
	if (rc < 0)
		return rc;
	set_state(run, MOVE_SWITCHING, NULL);
	while ((rc = move_switch(run->disk, run->uuid, run->mirror, run->options.source,
				 run->options.destination, quiesce_ns)) == -EAGAIN) {
		set_state(run, MOVE_SWITCHING, core_error());
		if ((rc = pause_for(run, quiesce_ns)) < 0)
			break;
		quiesce_ns = CORE_MIN(2 * quiesce_ns, LAST_QUIESCE_NS);
	}
	return rc;
}

static int move_alone(struct run *run)
{
	struct bdev *source = run->options.source, *destination = run->options.destination;
	char cause[CONTROL_CAUSE_MAX];
	int rc = bdev_exclude_others(source, true);

	if (rc < 0)
		return rc;

	bool has_both = (rc = bdev_exclude_others(destination, true)) == 0;

	rc = rc ?: await_late_writes(run) ?: copy_and_switch(run);
	snprintf(cause, sizeof cause, "%s", core_error());
	if (run->mirror)
		mirror_cancel(run->mirror);
	if (has_both)
		bdev_exclude_others(destination, false);
	bdev_exclude_others(source, false);
	return rc < 0 ? core_fail(rc, "%s", cause) : 0;
}

/* A move that the server's stop cuts off stays, for the next server. */
static void give_up(struct run *run)
{
	char cause[CONTROL_CAUSE_MAX];
	int rc = -EAGAIN;

	snprintf(cause, sizeof cause, "%s", core_error());
	while (!control_waits_ended() &&
	       (rc = move_abandon(run->disk, run->uuid, MOVE_FAILED, cause)) < 0 && rc != -ENODEV) {
		set_state(run, MOVE_WAITING, core_error());
		usleep(RETRY_NS / CORE_USEC);
	}
}

static struct mirror *take_mirror(struct run *run)
{
	CORE_LOCK_SCOPE(&lock);
	struct mirror *mirror = run->mirror;

	run->copied = mirror ? mirror_get_progress(mirror) : 0;
	run->mirror = NULL;
	return mirror;
}

static void *run_move(void *arg)
{
	struct run *run = arg;
	struct mirror_options *options = &run->options;

	if (await_call(run) == 0 && await_server(run) == 0 &&
	    (await_source(run) ?: check_same(run, MOVE_SOURCE, options->source)
		     ?: check_same(run, MOVE_DESTINATION, options->destination) ?: move_alone(run)) < 0)
		give_up(run);
	mirror_free(take_mirror(run));
	json_object_put(run->facts);
	bdev_put(options->source);

	CORE_LOCK_SCOPE(&lock);
	bdev_put(options->destination);
	run->written[0] = '\0';
	run->has_thread = false;
	return NULL;
}

/* ---- The object's steps ---- */

static void forget_old_runs(unsigned kept)
{
	for (struct run *run = LIST_FIRST(&runs), *next; run; run = next) {
		next = LIST_NEXT(run, link);
		if (run->has_thread)
			continue;
		if (kept > 0 && run->has_begun) {
			kept--;
			continue;
		}
		LIST_REMOVE(run, link);
		free(run);
	}
}

static bool is_first_start(const char *disk)
{
	CONTROL_LOCK_SCOPE();
	const struct control_object *move = control_object_find(NULL, MOVE_NOUN, disk);

	return move && move->origin == CONTROL_FROM_CALL && move->starts == 0;
}

int move_run_start(const struct control_step *step)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *destination = bdev_rpc_find_need(step);
	struct run *run = destination ? malloc(sizeof *run) : NULL;
	bool is_first = is_first_start(step->name);
	pthread_t thread;

	if (!run)
		return destination ? control_fail_memory()
				   : core_fail(-ENODEV, "the destination has gone");
	*run = (struct run){
		.options.destination = destination,
		.options.is_zeroed = is_first && step->is_new_disk,
		.options.timeout_ns =
			(control_get_int(step->params, "timeout_ms", 0) ?: DEFAULT_TIMEOUT_MS) *
			CORE_MSEC,
		.options.bandwidth = control_get_int(step->params, "bandwidth", 0),
		.bandwidth = control_get_int(step->params, "bandwidth", 0),
		.is_resumed = !is_first,
		.has_thread = true,
	};
	snprintf(run->disk, sizeof run->disk, "%s", step->name);
	snprintf(run->bdev, sizeof run->bdev, "%s", step->need);
	snprintf(run->uuid, sizeof run->uuid, "%s", control_get_string(step->facts, "uuid"));

	CORE_LOCK_SCOPE(&lock);
	int rc = core_thread_start(&thread, "move", run_move, run);

	if (rc < 0) {
		free(run);
		return rc;
	}
	pthread_detach(thread);
	destination = NULL; /* the thread's */
	forget_old_runs(RECORDS_MAX);
	LIST_INSERT_HEAD(&runs, run, link);
	return 0;
}

int move_run_update(const struct control_step *step)
{
	CORE_LOCK_SCOPE(&lock);
	struct run *run = find_last(step->name);

	if (run)
		run->bandwidth = control_get_int(step->params, "bandwidth", 0);
	if (run && run->mirror)
		mirror_set_bandwidth(run->mirror, run->bandwidth);
	return 0;
}

static void stop_run(struct run *run)
{
	run->is_stopped = true;
	if (run->mirror)
		mirror_cancel(run->mirror);
}

/* It cannot wait for the thread, whose own transaction may be waiting for it. */
int move_run_stop(const struct control_step *step)
{
	CORE_LOCK_SCOPE(&lock);
	struct run *run = find_last(step->name);

	if (run)
		stop_run(run);
	return 0;
}

static struct bdev *get_destination(const char *disk, struct mirror_options *options)
{
	CORE_LOCK_SCOPE(&lock);
	const struct run *run = find_last(disk);

	if (!run || run->is_stopped)
		return NULL;
	*options = run->options;
	return bdev_get(options->destination);
}

static bool give_mirror(const char *disk, struct mirror *mirror,
			const struct mirror_options *options)
{
	CORE_LOCK_SCOPE(&lock);
	struct run *run = find_last(disk);
	struct bdev_info source;

	if (!run || run->is_stopped || run->options.destination != options->destination)
		return false;
	bdev_get_info(options->source, &source);
	run->options.source = bdev_get(options->source);
	run->options.is_held = true;
	run->mirror = mirror;
	run->size = source.size;
	return true;
}

/* If this fails, the run begins again once the server has started. */
void move_run_inherit(const char *disk)
{
	struct mirror_options options;
	CORE_CLEANUP(bdev_put_at) struct bdev *destination = get_destination(disk, &options);
	CORE_CLEANUP(bdev_put_at) struct bdev *source = NULL;
	struct mirror *mirror = NULL;

	if (!destination || find_source(disk, &source) < 0)
		return;
	options.source = source;
	options.is_held = true;
	if (mirror_start(&options, &mirror) == 0 && !give_mirror(disk, mirror, &options))
		mirror_free(mirror);
}

void move_run_conclude(const char *disk, enum move_state outcome, const char *cause,
		       uint64_t pause_ns)
{
	if (outcome == MOVE_DONE)
		core_log(CORE_LOG_NOTICE, "disk %s has moved, with a pause of %.1f ms", disk,
			 (double)pause_ns / CORE_MSEC);
	else if (outcome == MOVE_FAILED)
		core_log(CORE_LOG_ERROR, "disk %s stays where it was: %s", disk, cause);
	else
		core_log(CORE_LOG_NOTICE, "disk %s: its move is cancelled", disk);

	CORE_LOCK_SCOPE(&lock);
	struct run *run = find_last(disk);

	if (!run || run->outcome)
		return;
	run->outcome = outcome;
	run->pause_ns = pause_ns;
	run->concluded_ns = core_clock();
	snprintf(run->cause, sizeof run->cause, "%s", cause ?: "");
}

/* ---- All runs ---- */

static void report_run(json_object *report, const struct run *run)
{
	static const char *const names[] = { "waiting", "copying", "switching",
					     "done",	"failed",  "cancelled" };
	bool is_over = run->outcome &&
		       (!run->has_thread || core_clock() > run->concluded_ns + RELEASE_GRACE_NS);

	control_set_string(report, "name", run->disk);
	control_set_string(report, "id", run->uuid);
	control_set_string(report, "bdev", run->bdev);
	control_set_string(report, "state", names[is_over ? run->outcome : run->state]);
	control_set_string(report, "cause", run->cause[0] ? run->cause : NULL);
	control_set_int(report, "size", (int64_t)run->size);
	control_set_int(report, "copied",
			(int64_t)(run->mirror ? mirror_get_progress(run->mirror) : run->copied));
	control_set_int(report, "bandwidth", (int64_t)run->bandwidth);
	control_set_int(report, "pause_us", (int64_t)(run->pause_ns / CORE_USEC));
}

json_object *move_runs_report(void)
{
	CORE_LOCK_SCOPE(&lock);
	json_object *reports = control_new_object();
	const struct run *run;

	LIST_FOREACH(run, &runs, link)
		if (run == find_last(run->disk) &&
		    (run->outcome || (run->has_begun && run->has_thread)))
			report_run(control_set_object(reports, run->disk), run);
	return reports;
}

int move_runs_visit(move_visitor *visit, json_object *arg)
{
	CORE_LOCK_SCOPE(&lock);
	const struct run *run;
	int rc = 0;

	LIST_FOREACH(run, &runs, link)
		if (run->mirror && !run->is_stopped)
			rc = visit(run->disk, run->mirror, arg) ?: rc;
	return rc;
}

void move_runs_cancel(void)
{
	CORE_LOCK_SCOPE(&lock);
	struct run *run;

	LIST_FOREACH(run, &runs, link)
		stop_run(run);
}

/* Returns whether any thread is left, and the name of its destination. */
static bool find_thread(char bdev[BDEV_NAME_MAX + 1])
{
	CORE_LOCK_SCOPE(&lock);

	forget_old_runs(0);
	if (!LIST_EMPTY(&runs))
		memcpy(bdev, LIST_FIRST(&runs)->bdev, BDEV_NAME_MAX + 1);
	return !LIST_EMPTY(&runs);
}

/* A destination that holds requests on purpose lets them go when it is deleted. */
void move_runs_await(void)
{
	uint64_t start_ns = core_clock();
	char bdev[BDEV_NAME_MAX + 1];

	for (move_runs_cancel(); find_thread(bdev); usleep(POLL_US))
		if (core_clock() > start_ns + RELEASE_GRACE_NS)
			bdev_delete(bdev, NULL);
}
