/* A takeover, as the running server takes part in it. Until it commits, it can always go on. */
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/pidfd.h>

#include "control/internal.h"
#include "control/takeover_link.h"

#define HOLD_NS (3 * CORE_SEC)	   /* for calls and steps to end */
#define PREPARE_NS (30 * CORE_SEC) /* for the successor to open its storage */
#define PAUSE_NS CORE_SEC	   /* for any answer, while guests wait */

static const struct control_takeover_hooks *hooks;

void control_takeover_set_hooks(const struct control_takeover_hooks *given)
{
	hooks = given;
}

static json_object *part_of(json_object *message, const struct control_takeover *part)
{
	json_object *parts =
		json_object_object_get(message, "parts") ?: control_set_object(message, "parts");

	return json_object_object_get(parts, part->key) ?: control_set_object(parts, part->key);
}

static int greet(int socket)
{
	CONTROL_AUTO_PUT json_object *hello = NULL;
	int rc = takeover_receive(socket, "hello", PAUSE_NS, &hello);

	if (rc < 0)
		return rc;
	if (control_get_int(hello, "version", 0) < TAKEOVER_VERSION)
		return core_fail(-EPROTO, "the new server is of an older release; restart instead");
	if (control_is_starting() || control_waits_ended())
		return core_fail(-EBUSY, "the running server is starting or stopping; try again");
	return 0;
}

/* What the state file leaves out. */
static void describe_objects(json_object *message)
{
	CONTROL_LOCK_SCOPE();
	json_object *state = control_set_object(message, "state");
	json_object *objects = control_set_array(message, "objects");

	control_set_int(state, CONTROL_STATE_KEY, CONTROL_STATE_VERSION);
	control_print_state(state, NULL);
	CONTROL_FOREACH_OBJECT(object) {
		if (control_get_bool(object->spec.facts, "lost") ||
		    (object->kind->is_one_off && object->state == CONTROL_UP))
			continue;

		json_object *item = control_append_object(objects);

		control_set_string(item, "noun", object->kind->noun);
		control_set_string(item, "name", object->name);
		control_set_string(item, "flag", control_get_string(object->spec.facts, "flag"));
		control_set_bool(item, "config", object->origin == CONTROL_FROM_CONFIG);
		control_set_bool(item, "up", object->state == CONTROL_UP);
	}
}

static int describe(int socket)
{
	CONTROL_AUTO_PUT json_object *message = takeover_message("described");
	CONTROL_AUTO_PUT json_object *answer = NULL;
	CORE_AUTO_CLOSE int process = pidfd_open(getpid(), 0);
	int rc = process < 0 ? 0 : control_takeover_give("process", process);

	control_set_int(message, "version", TAKEOVER_VERSION);
	control_set_int(message, "pid", getpid());
	control_set_int(message, "since_fresh_start_ns",
			(int64_t)(core_clock() - core_fresh_start()));
	control_set_int(message, "log_level", core_log_get_level());
	control_set_string(message, "state_file", control_state_path());
	TAKEOVER_FOREACH_PART(part)
		rc = rc ?: part->describe ? part->describe(part_of(message, part)) : 0;
	describe_objects(message);
	return rc ?: control_rpc_give_clients(message) ?: core_offers_visit(control_takeover_give)
		       ?: takeover_send(socket, message, PREPARE_NS)
		       ?: takeover_receive(socket, "prepared", PREPARE_NS, &answer);
}

static int seal(int socket)
{
	CONTROL_AUTO_PUT json_object *message = takeover_message("sealed");
	CONTROL_AUTO_PUT json_object *answer = NULL;
	int rc = 0;

	TAKEOVER_FOREACH_PART(part)
		rc = rc ?: part->drain ? part->drain(part_of(message, part)) : 0;
	TAKEOVER_FOREACH_PART(part)
		rc = rc ?: part->quiesce ? part->quiesce(part_of(message, part)) : 0;
	TAKEOVER_FOREACH_PART(part)
		rc = rc ?: part->seal ? part->seal(part_of(message, part)) : 0;
	return rc ?: takeover_send(socket, message, PAUSE_NS)
		       ?: takeover_receive(socket, "accepted", PAUSE_NS, &answer);
}

/* The successor acts on the whole of this message alone, so after a failure it never will. */
static int commit(int socket)
{
	CONTROL_AUTO_PUT json_object *message = takeover_message("committed");

	if (control_waits_ended())
		return core_fail(-ESHUTDOWN, "the running server is stopping");
	return takeover_send(socket, message, PAUSE_NS);
}

/* Sockets, files and the state are the successor's now, so nothing is tidied up. */
static _Noreturn void conclude(int socket, pid_t successor)
{
	json_object *message = takeover_message("concluded");

	if (hooks)
		hooks->announce(successor);
	TAKEOVER_FOREACH_PART(part)
		if (part->conclude)
			part->conclude(part_of(message, part));
	takeover_send(socket, message, PAUSE_NS);
	core_log(CORE_LOG_NOTICE, "process %d has taken over", successor);
	core_log_flush();
	_exit(EXIT_SUCCESS);
}

static void resume_from(const struct control_takeover *part)
{
	if (!part)
		return;
	resume_from(takeover_next_part(part));
	if (part->resume)
		part->resume();
}

static void try(int socket, pid_t successor)
{
	uint64_t deadline_ns = core_clock() + HOLD_NS;
	int rc = control_rpc_pause(deadline_ns) ?: control_objects_freeze(deadline_ns)
			 ?: control_state_pause(deadline_ns) ?: describe(socket) ?: seal(socket)
			 ?: commit(socket);

	if (rc == 0)
		conclude(socket, successor);
	takeover_send_failure(socket);
	shutdown(socket, SHUT_RDWR);
	core_log(CORE_LOG_WARNING, "process %d has not taken over: %s", successor, core_error());
	resume_from(takeover_next_part(NULL));
	control_state_resume();
	control_objects_thaw();
	control_rpc_resume();
}

void control_takeover_serve(int socket)
{
	static atomic_bool is_under_way;
	pid_t successor;
	int rc = takeover_check_peer(socket, &successor) ?: greet(socket) ?: hooks ? hooks->admit(successor) : 0;

	if (rc == 0 && atomic_exchange(&is_under_way, true))
		rc = core_fail(-EBUSY, "another takeover is under way");
	if (rc < 0) {
		takeover_send_failure(socket);
		return;
	}
	try(socket, successor);
	is_under_way = false;
}
