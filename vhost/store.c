#include "vhost/store.h"

#include <ctype.h>
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "vhost/adopted.h"
#include "vhost/messages.h"
#include "vhost/record.h"
#include "vhost/session.h"

#define NAME_SIZE 256 /* systemd's limit */

/* The payload of VHOST_STORED_SESSION, which ends a record and carries the connection. */
struct facts {
	uint64_t read_size;
	uint32_t id;
	int32_t vid;
	char disk[VHOST_NAME_MAX + 1];
};

struct inherited {
	char name[NAME_SIZE];
	int record_socket;
	int connection; /* -1 if the session cannot resume, for `cause` */
	char cause[128];
	struct facts facts;
	struct vhost_letters messages;
	LIST_ENTRY(inherited) link;
};

static const struct vhost_store_ops *ops;
static LIST_HEAD(, inherited) waiting; /* under vhost_lock */

void vhost_store_start(const struct vhost_store_ops *store)
{
	ops = store;
}

bool vhost_store_is_on(void)
{
	return ops;
}

/* ---- Keeping a session ---- */

/* It follows from the socket, so that each server that has the session finds the same. */
static const char *name_entry(const struct vhost_session *session, char name[NAME_SIZE])
{
	uint64_t cookie = 0;

	getsockopt(session->record_socket, SOL_SOCKET, SO_COOKIE, &cookie,
		   &(socklen_t){ sizeof cookie });
	snprintf(name, NAME_SIZE, VHOST_STORE_PREFIX "%lu.%.64s", cookie,
		 session->controller->info.name);
	for (char *c = name; *c; c++)
		if (!isascii(*c) || !isgraph(*c) || *c == ':' || *c == '\\')
			*c = '_';
	return name;
}

static int add_entry(struct vhost_session *session)
{
	char name[NAME_SIZE];
	int fd = vhost_record_socket_open();

	if (fd < 0)
		return fd;
	pthread_mutex_lock(&session->record_lock);
	session->record_socket = fd;
	pthread_mutex_unlock(&session->record_lock);
	ops->add(name_entry(session, name), fd);
	return 0;
}

static int put_message(void *buffer, const struct vhost_message *message, bool unanswered)
{
	return vhost_record_socket_put(buffer, message);
}

static int put_record(const struct vhost_session *session)
{
	struct vhost_record_buffer buffer = { .socket = session->record_socket };
	struct vhost_recorder recorder = { .message = put_message, .arg = &buffer };
	struct facts facts = { session->device.read_size, session->id, session->vid, "" };
	struct vhost_message last = {
		.header = { VHOST_STORED_SESSION, VHOST_FLAG_VERSION, sizeof facts },
		.fds = { session->socket },
		.fd_count = 1,
	};

	memcpy(facts.disk, session->controller->info.name, sizeof facts.disk);
	memcpy(&last.payload, &facts, sizeof facts);
	return vhost_device_record(&session->device, &recorder)
		       ?: vhost_record_socket_put(&buffer, &last)
		       ?: vhost_record_socket_flush(&buffer);
}

static bool is_between_messages(const struct vhost_session *session)
{
	CORE_LOCK_SCOPE(&vhost_lock);

	return !session->is_in_message && STAILQ_EMPTY(&session->inbox);
}

static int fill(struct vhost_session *session)
{
	CORE_LOCK_SCOPE(&session->record_lock);

	if (!is_between_messages(session) || !vhost_record_socket_is_empty(session->record_socket))
		return 0;

	int rc = put_record(session);

	if (rc < 0)
		vhost_record_socket_clear(session->record_socket);
	return rc;
}

void vhost_store_save(struct vhost_session *session)
{
	if (!ops && session->record_socket < 0)
		return;

	int rc = (session->record_socket < 0 ? add_entry(session) : 0) ?: fill(session);

	if (rc < 0 && core_ratelimit_pass(&session->controller->log_limit))
		core_log(CORE_LOG_WARNING, "disk %s: its connection would not outlive a crash: %s",
			 session->controller->info.name, core_error());
}

void vhost_store_begin_message(void *arg)
{
	struct vhost_session *session = arg;
	CORE_LOCK_SCOPE(&session->record_lock);

	session->is_in_message = true;
	if (session->record_socket >= 0)
		vhost_record_socket_clear(session->record_socket);
}

bool vhost_store_has_record(const struct vhost_session *session)
{
	return session->record_socket >= 0 && !vhost_record_socket_is_empty(session->record_socket);
}

void vhost_store_remove(struct vhost_session *session)
{
	char name[NAME_SIZE];

	if (session->record_socket < 0)
		return;
	vhost_record_socket_clear(session->record_socket);
	if (ops)
		ops->remove(name_entry(session, name));
}

/* ---- Resuming one ---- */

static int read_record(struct inherited *inherited)
{
	struct vhost_letter *letter, *last = NULL;
	int rc = vhost_record_socket_read(inherited->record_socket, &inherited->messages);

	if (rc < 0)
		return rc;
	STAILQ_FOREACH(letter, &inherited->messages, link)
		last = letter;
	if (!last || last->message.header.request != VHOST_STORED_SESSION)
		return core_fail(-EPROTO, "the last server ended in the middle of a message");
	if (poll(&(struct pollfd){ last->message.fds[0], POLLRDHUP, 0 }, 1, 0) > 0)
		return core_fail(-ECONNRESET, "its front end has left");
	memcpy(&inherited->facts, &last->message.payload, sizeof inherited->facts);
	inherited->facts.disk[VHOST_NAME_MAX] = '\0';
	inherited->connection = core_take_fd(&last->message.fds[0]);
	STAILQ_REMOVE(&inherited->messages, last, vhost_letter, link);
	vhost_letter_free(last);
	return 0;
}

void vhost_store_inherit(const char *name, int fd)
{
	struct inherited *inherited = malloc(sizeof *inherited);

	if (!inherited) {
		vhost_record_socket_clear(fd); /* so that the front end sees the end */
		close(fd);
		return;
	}
	*inherited = (struct inherited){ .record_socket = fd, .connection = -1 };
	snprintf(inherited->name, sizeof inherited->name, "%s", name);
	STAILQ_INIT(&inherited->messages);
	if (read_record(inherited) < 0)
		snprintf(inherited->cause, sizeof inherited->cause, "%s", core_error());
	LIST_INSERT_HEAD(&waiting, inherited, link);
}

static struct inherited *find_waiting(const char *disk)
{
	struct inherited *inherited;

	LIST_FOREACH(inherited, &waiting, link)
		if (inherited->connection >= 0 && strcmp(inherited->facts.disk, disk) == 0)
			break;
	return inherited;
}

bool vhost_store_awaits(const char *disk)
{
	return find_waiting(disk);
}

static void resume(struct vhost_controller *controller)
{
	CORE_LOCK_SCOPE(&vhost_lock);
	struct inherited *inherited = find_waiting(controller->info.name);
	struct vhost_session *session =
		inherited ? vhost_session_start(controller, core_take_fd(&inherited->connection),
						inherited->facts.vid)
			  : NULL;

	if (!session) {
		if (inherited) /* so that the front end sees the end */
			vhost_record_socket_clear(inherited->record_socket);
		return;
	}
	session->id = inherited->facts.id;
	controller->session_count = session->id + 1;
	session->device.read_size = inherited->facts.read_size;
	session->record_socket = inherited->record_socket;
	session->is_resumed = true;
	STAILQ_CONCAT(&session->unrestored, &inherited->messages);
	LIST_REMOVE(inherited, link);
	free(inherited);
	if (vhost_adopted_add(&vhost_connection_ops, controller->info.socket_path, session->socket,
			      session) < 0) {
		vhost_drop_log_write(&controller->drops, controller->info.name, VHOST_HUNG_UP,
				     core_error());
		session->ending = session->disconnected = true;
	}
}

void vhost_store_resume(struct vhost_controller *controller)
{
	pthread_mutex_lock(&vhost_lock);

	bool is_awaited = vhost_store_awaits(controller->info.name);

	pthread_mutex_unlock(&vhost_lock);
	if (!is_awaited)
		return;
	vhost_adopted_pause();
	resume(controller);
	vhost_adopted_resume();
}

/* No ring starts meanwhile, since the device has yet to look for its bdev. */
int vhost_store_restore(struct vhost_session *session)
{
	struct vhost_letter *letter;
	int rc = 0;

	if (STAILQ_EMPTY(&session->unrestored))
		return 0;
	STAILQ_FOREACH(letter, &session->unrestored, link)
		rc = rc ?: vhost_message_restore(&session->device, &letter->message);
	vhost_letters_free(&session->unrestored);
	if (rc < 0)
		return core_fail(rc, "its connection cannot be resumed: %s", core_error());
	vhost_device_recover(&session->device);
	core_log(CORE_LOG_NOTICE, "disk %s: its front end's connection is resumed",
		 session->controller->info.name);
	return 0;
}

static void end(struct inherited *inherited)
{
	core_log(CORE_LOG_WARNING, "the stored connection %s is ended: %s", inherited->name,
		 inherited->cause[0] ? inherited->cause : "this server does not serve its disk");
	vhost_record_socket_clear(inherited->record_socket);
	ops->remove(inherited->name);
	vhost_letters_free(&inherited->messages);
	core_close(&inherited->connection);
	core_close(&inherited->record_socket);
	free(inherited);
}

void vhost_store_end_rest(bool (*disk_exists)(const char *name))
{
	typeof(waiting) ended = LIST_HEAD_INITIALIZER(ended);
	struct inherited *inherited, *next;

	pthread_mutex_lock(&vhost_lock);
	for (inherited = LIST_FIRST(&waiting); inherited; inherited = next) {
		next = LIST_NEXT(inherited, link);
		if (inherited->connection >= 0 && disk_exists(inherited->facts.disk))
			continue;
		LIST_REMOVE(inherited, link);
		LIST_INSERT_HEAD(&ended, inherited, link);
	}
	pthread_mutex_unlock(&vhost_lock);
	for (inherited = LIST_FIRST(&ended); inherited; inherited = next) {
		next = LIST_NEXT(inherited, link);
		end(inherited);
	}
}
