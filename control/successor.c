/* A takeover, as the new server takes part in it. If it fails, the process must just exit. */
#include <libgen.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "control/internal.h"
#include "control/takeover_link.h"

#define ANSWER_NS (60 * CORE_SEC)
#define START_NS (20 * CORE_SEC) /* for the objects, within what the predecessor allows */
#define EXIT_MS 2000

static int link_fd = -1, predecessor_fd = -1;
static json_object *described, *concluded;
static uint64_t committed_ns;

static json_object *part_of(json_object *message, const struct control_takeover *part)
{
	return json_object_object_get(json_object_object_get(message, "parts"), part->key);
}

bool control_always(const struct control_object *object)
{
	return true;
}

bool control_object_can_stand_by(const struct control_object *object)
{
	return object->kind->can_stand_by ? object->kind->can_stand_by(object)
					  : !object->kind->start;
}

bool control_bdev_can_stand_by(const char *name)
{
	CONTROL_LOCK_SCOPE();
	char bdev[CONTROL_NAME_MAX + 1];
	const struct control_object *object = control_provider_find(NULL, name, bdev);

	for (int depth = 0; object && depth < CONTROL_LAYERS_MAX; depth++) {
		if (!control_object_can_stand_by(object))
			return false;
		if (!object->kind->need)
			return true;
		object = control_need_find(object, bdev);
	}
	return false;
}

/* ---- Asking ---- */

/* Root would open whatever it is told to, for a server that anyone may have put at this path. */
static int check_predecessor(const char *path)
{
	CORE_AUTO_FREE char *directory = strdup(path);
	struct stat status;
	pid_t pid;
	int rc = takeover_check_peer(link_fd, &pid);

	if (rc == 0 || geteuid() != 0)
		return rc;
	if (directory && stat(dirname(directory), &status) == 0 && !(status.st_mode & S_IWOTH))
		return 0;
	return core_fail(rc, "any user may make a socket at %s, and %s", path, core_error());
}

static int connect_to(const char *path)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };

	snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
	link_fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	if (connect(link_fd, (struct sockaddr *)&address, sizeof address) < 0)
		return core_fail(-errno,
				 "no server answers at %s: %m; give the running one's flags, or "
				 "leave out --takeover",
				 path);
	return check_predecessor(path);
}

static int check_parts(void)
{
	CONTROL_FOREACH_KEY(entry, json_object_object_get(described, "parts")) {
		bool is_known = false;

		TAKEOVER_FOREACH_PART(part)
			is_known |= strcmp(part->key, lh_entry_k(entry)) == 0;
		if (!is_known)
			return core_fail(-ENOTSUP,
					 "the running server has a part that this one lacks: %.32s",
					 (const char *)lh_entry_k(entry));
	}
	return 0;
}

static uint64_t time_before(uint64_t age_ns)
{
	uint64_t now_ns = core_clock();

	return now_ns > age_ns ? now_ns - age_ns : 1;
}

int control_takeover_ask(const char *rpc_path)
{
	CONTROL_AUTO_PUT json_object *hello = takeover_message("hello");
	int rc;

	control_set_int(hello, "version", TAKEOVER_VERSION);
	if ((rc = connect_to(rpc_path)) < 0)
		return rc;
	/* An older release answers, and hangs up, before it has read it all. */
	takeover_send(link_fd, hello, ANSWER_NS);
	if ((rc = takeover_receive(link_fd, "described", ANSWER_NS, &described)) < 0)
		return rc;
	core_standby_set((pid_t)control_get_int(described, "pid", 1));
	core_fresh_start_set(time_before(control_get_int(described, "since_fresh_start_ns", 0)));
	if (core_log_get_level() == CORE_LOG_NOTICE) /* no flag has set it */
		core_log_set_level(control_get_int(described, "log_level", CORE_LOG_NOTICE));
	predecessor_fd = core_inherited("process");
	return check_parts();
}

/* ---- Standing by ---- */

static struct control_object *find_described(json_object *item)
{
	return control_object_find(NULL, control_get_string(item, "noun") ?: "",
				   control_get_string(item, "name") ?: "");
}

/* Another flag could put other storage behind a running guest. */
static int match_objects(void)
{
	CONTROL_LOCK_SCOPE();

	CONTROL_FOREACH_ITEM(item, json_object_object_get(described, "objects")) {
		struct control_object *object = find_described(item);
		const char *flag = control_get_string(item, "flag");

		if (!object ||
		    strcmp(control_get_string(object->spec.facts, "flag") ?: "", flag ?: "") != 0)
			return core_fail(-EINVAL,
					 "the running server has %s %s%s%s, and this one would "
					 "not; give the same flags",
					 control_get_string(item, "noun"),
					 control_get_string(item, "name"), flag ? " from " : "",
					 flag ?: "");
		if (control_get_bool(item, "config"))
			object->origin = CONTROL_FROM_CONFIG;
	}
	return 0;
}

int control_takeover_load(const char *state_file, int (*add_flags)(void))
{
	int rc = state_file ? control_state_open(state_file) : 0;
	const char *theirs = control_get_string(described, "state_file");

	if (rc < 0)
		return rc;
	if (theirs && !state_file)
		return core_fail(-EINVAL,
				 "the running server has the state file %s; give the same flags",
				 theirs);
	rc = 0;
	TAKEOVER_FOREACH_PART(part)
		rc = rc ?: part->inherit ? part->inherit(part_of(described, part)) : 0;
	return rc ?: control_state_read(json_object_object_get(described, "state"), add_flags)
		       ?: match_objects();
}

static int check_objects(void)
{
	CONTROL_LOCK_SCOPE();

	CONTROL_FOREACH_ITEM(item, json_object_object_get(described, "objects")) {
		const struct control_object *object = find_described(item);

		if (object && control_get_bool(item, "up") && object->state != CONTROL_UP &&
		    object->state != CONTROL_WAITING)
			return core_fail(-EIO, "%s %s: %s", object->kind->noun, object->name,
					 object->error ? object->cause : "it is slow to start");
	}
	return 0;
}

static int prepare(void)
{
	int rc;

	control_objects_settle(START_NS);
	rc = check_objects();
	TAKEOVER_FOREACH_PART(part)
		rc = rc ?: part->prepare ? part->prepare(part_of(described, part)) : 0;
	return rc;
}

static int exchange(const char *step, bool is_cancelled, const char *expected, json_object **answer)
{
	CONTROL_AUTO_PUT json_object *message = takeover_message(step);

	if (is_cancelled)
		return core_fail(-ECANCELED, "the new server was told to stop");
	/* If the predecessor has given up, its reason is waiting to be read. */
	takeover_send(link_fd, message, ANSWER_NS);
	return takeover_receive(link_fd, expected, ANSWER_NS, answer);
}

int control_takeover_commit(bool (*is_cancelled)(void))
{
	CONTROL_AUTO_PUT json_object *sealed = NULL;
	CONTROL_AUTO_PUT json_object *committed = NULL;
	int rc = prepare() ?: exchange("prepared", is_cancelled(), "sealed", &sealed);

	TAKEOVER_FOREACH_PART(part)
		rc = rc ?: part->accept ? part->accept(part_of(sealed, part)) : 0;
	if (rc < 0 || (rc = exchange("accepted", is_cancelled(), "committed", &committed)) < 0)
		return rc;
	committed_ns = core_clock();
	TAKEOVER_FOREACH_PART(part)
		if (part->proceed)
			part->proceed();
	return 0;
}

void control_takeover_give_up(void)
{
	if (link_fd >= 0)
		takeover_send_failure(link_fd);
}

/* ---- After the commitment ---- */

void control_takeover_finish(void)
{
	takeover_receive(link_fd, "concluded", EXIT_MS * CORE_MSEC, &concluded);
	/* What could not stand by may need its locks, ports and drives. */
	poll(&(struct pollfd){ predecessor_fd, POLLIN, 0 }, predecessor_fd >= 0, EXIT_MS);
	core_log(CORE_LOG_NOTICE, "took over from process %d, which exited %.1f ms after it let go",
		 core_standby_for(), (double)(core_clock() - committed_ns) / CORE_MSEC);
	core_standby_set(0);
	control_objects_settle(CONTROL_GRACE_NS);
	TAKEOVER_FOREACH_PART(part)
		if (part->settle)
			part->settle(part_of(concluded, part));
	control_rpc_inherit_clients(described);
	core_inherited_close_rest();
	json_object_put(described);
	json_object_put(concluded);
	described = concluded = NULL;
	core_close(&link_fd);
	core_close(&predecessor_fd);
}
