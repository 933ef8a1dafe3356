/* The sessions' part in a takeover's messages. */
#include <string.h>

#include "control/takeover.h"
#include "vhost/rpc.h"
#include "vhost/takeover.h"

#define PAUSE_NS (3 * CORE_SEC)
#define WORD sizeof(uint64_t)

/* ---- The predecessor ---- */

static int put_session(void *sessions, const struct vhost_session_facts *facts)
{
	json_object *item = control_append_object(sessions);
	int socket = control_takeover_give(NULL, facts->socket);
	int record =
		facts->record_socket < 0 ? 0 : control_takeover_give(NULL, facts->record_socket);

	control_set_string(item, "disk", facts->disk);
	control_set_int(item, "socket", socket);
	if (facts->record_socket >= 0)
		control_set_int(item, "record_socket", record);
	control_set_int(item, "vid", facts->vid);
	control_set_int(item, "id", facts->id);
	control_set_int(item, "read_size", (int64_t)facts->read_size);
	control_set_int(item, "announced_size", (int64_t)facts->announced_size);
	control_set_int(item, "image_path", facts->image.path);
	control_set_int(item, "image", (int64_t)facts->image.identity);
	control_set_array(item, "messages");
	return CORE_MIN(socket, 0) ?: CORE_MIN(record, 0) ?: control_json_check_memory();
}

static int put_message(void *sessions, const struct vhost_message *message, bool unanswered)
{
	json_object *session = control_item(sessions, control_count(sessions) - 1);
	json_object *item = control_append_object(json_object_object_get(session, "messages"));
	json_object *words = control_set_array(item, "payload"),
		    *fds = control_set_array(item, "fds");

	control_set_int(item, "request", message->header.request);
	control_set_int(item, "flags", message->header.flags);
	control_set_int(item, "size", message->header.size);
	control_set_bool(item, "unanswered", unanswered);
	for (size_t at = 0; at < message->header.size; at += WORD) {
		int64_t word;

		memcpy(&word, (const char *)&message->payload + at, WORD);
		control_append(words, json_object_new_int64(word));
	}
	for (unsigned i = 0; i < message->fd_count; i++) {
		int number = control_takeover_give(NULL, message->fds[i]);

		if (number < 0)
			return number;
		control_append(fds, json_object_new_int(number));
	}
	return 0;
}

static int describe(json_object *own)
{
	struct vhost_recorder recorder = { put_session, put_message,
					   control_set_array(own, "sessions") };
	CORE_AUTO_FREE char *directory = vhost_socket_path("", "");

	control_set_string(own, "socket_directory", directory);
	return vhost_sessions_pause(PAUSE_NS) ?: vhost_sessions_record(&recorder);
}

static int seal(json_object *own)
{
	vhost_sessions_freeze();
	return 0;
}

/* ---- The successor ---- */

/* Front ends would find nobody at the old paths. */
static int inherit(json_object *described)
{
	const char *theirs = control_get_string(described, "socket_directory");
	CORE_AUTO_FREE char *ours = vhost_socket_path("", "");

	if (theirs && ours && strcmp(theirs, ours) != 0)
		return core_fail(-EINVAL,
				 "the running server has its sockets in %s; give the same -S",
				 theirs);
	return vhost_sessions_pause(PAUSE_NS);
}

static int restore_message(struct vhost_session *session, json_object *item)
{
	json_object *words = json_object_object_get(item, "payload");
	json_object *fds = json_object_object_get(item, "fds");
	struct vhost_message message = {
		.header = { control_get_int(item, "request", 0), control_get_int(item, "flags", 0),
			    control_get_int(item, "size", 0) },
		.fd_count = control_count(fds),
	};

	if (control_count(words) > sizeof message.payload / WORD ||
	    message.fd_count > VHOST_MESSAGE_FDS)
		return core_fail(-EMSGSIZE, "a message is too long");
	for (size_t i = 0; i < control_count(words); i++)
		memcpy((char *)&message.payload + i * WORD,
		       &(int64_t){ json_object_get_int64(control_item(words, i)) }, WORD);
	for (unsigned i = 0; i < VHOST_MESSAGE_FDS; i++)
		message.fds[i] =
			i < message.fd_count
				? core_inherited("%d", json_object_get_int(control_item(fds, i)))
				: -1;
	return vhost_session_restore(session, &message, control_get_bool(item, "unanswered"));
}

static int adopt(json_object *item)
{
	struct vhost_session_facts facts = {
		.disk = control_get_string(item, "disk") ?: "",
		.socket = core_inherited("%ld", control_get_int(item, "socket", 0)),
		.record_socket = core_inherited("%ld", control_get_int(item, "record_socket", -1)),
		.vid = (int)control_get_int(item, "vid", 0),
		.id = control_get_int(item, "id", 0),
		.read_size = control_get_int(item, "read_size", 0),
		.announced_size = control_get_int(item, "announced_size", 0),
		.image = { control_get_int(item, "image_path", 0),
			   control_get_int(item, "image", 0) },
	};
	struct vhost_session *session;
	int rc = vhost_session_adopt(&facts, &session);

	CONTROL_FOREACH_ITEM(message, json_object_object_get(item, "messages"))
		rc = rc ?: restore_message(session, message);
	return rc < 0 ? core_fail(rc, "disk %s: its guest cannot be taken over: %s", facts.disk,
				  core_error())
		      : 0;
}

static int prepare(json_object *described)
{
	int rc = 0;

	CONTROL_FOREACH_ITEM(item, json_object_object_get(described, "sessions"))
		rc = rc ?: adopt(item);
	return rc;
}

const struct control_takeover vhost_takeover = {
	.key = "vhost",
	.describe = describe,
	.seal = seal,
	.resume = vhost_sessions_resume,
	.inherit = inherit,
	.prepare = prepare,
	.proceed = vhost_sessions_resume,
};
