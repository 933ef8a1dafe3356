/*
 * A front end's connection. The library's thread only queues its messages. A thread of the
 * session's own handles them in order, and may wait for I/O as long as it takes.
 */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "vhost/messages.h"
#include "vhost/session.h"

/* A front end may set up every queue, with eight messages and four descriptors, before it waits. */
#define MAX_QUEUED_MESSAGES (16 * VHOST_MAX_QUEUES)
#define MAX_QUEUED_FDS (5 * VHOST_MAX_QUEUES)
/*
 * A front end that starts its rings hears of the size only after this much silence. QEMU 6.0 to
 * 7.2.0 would act on the news while it waits for another reply, and mix the two replies up.
 */
#define QUIET_NS (100 * CORE_MSEC)

bool vhost_sessions_are_paused;

static void complain(struct vhost_controller *controller, const char *what, const char *why)
{
	vhost_drop_log_write(&controller->drops, controller->info.name, what, why);
}

static bool enqueue(struct vhost_session *session, struct vhost_letter *letter)
{
	CORE_LOCK_SCOPE(&vhost_lock);

	if (session->queued_messages == MAX_QUEUED_MESSAGES ||
	    session->queued_fds + letter->message.fd_count > MAX_QUEUED_FDS)
		return false;
	session->queued_messages++;
	session->queued_fds += letter->message.fd_count;
	STAILQ_INSERT_TAIL(&session->inbox, letter, link);
	session->is_in_message = false;
	pthread_cond_signal(&session->changed);
	return true;
}

bool vhost_session_receive(void *arg, struct vhost_message *message)
{
	struct vhost_session *session = arg;
	struct vhost_letter *letter = malloc(sizeof *letter);

	if (letter) {
		letter->message = *message;
		if (enqueue(session, letter))
			return true;
	}
	complain(session->controller, VHOST_HUNG_UP,
		 letter ? "too many of its messages wait" : "the server is out of memory");
	vhost_message_close_fds(message);
	free(letter);
	return false;
}

void vhost_session_disconnect(void *arg)
{
	struct vhost_session *session = arg;

	/* Our copy of the socket would keep the front end from seeing the end. */
	shutdown(session->socket, SHUT_RDWR);

	CORE_LOCK_SCOPE(&vhost_lock);
	session->ending = session->disconnected = true;
	pthread_cond_signal(&session->changed);
}

static bool has_work(const struct vhost_session *session)
{
	const struct vhost_letter *first = STAILQ_FIRST(&session->inbox);

	if (session != TAILQ_FIRST(&session->controller->sessions) ||
	    session->controller->switching)
		return false;
	if (session->bdev_changed || !first)
		return session->bdev_changed || session->has_moves;
	/* A resumed session's rings have requests to complete before they may be stopped. */
	return session->device.bdev ||
	       !(session->is_resumed || vhost_message_needs_bdev(&first->message));
}

static void await_change(struct vhost_session *session)
{
	uint64_t end_ns = session->device.admission.retry_ns;

	if (session->bdev_changed || vhost_sessions_are_paused ||
	    (!end_ns && !vhost_device_has_unannounced_size(&session->device))) {
		pthread_cond_wait(&session->changed, &vhost_lock);
		return;
	}

	struct timespec end = core_time_at(end_ns ?: core_clock() + QUIET_NS);

	if (pthread_cond_clockwait(&session->changed, &vhost_lock, CLOCK_MONOTONIC, &end) != 0)
		session->bdev_changed = true;
}

enum work { WORK_ENDS, WORK_BDEV, WORK_LETTER, WORK_MOVE };

static enum work await_work(struct vhost_session *session, struct vhost_letter **letter)
{
	CORE_LOCK_SCOPE(&vhost_lock);

	session->bdev_changed |= vhost_admission_is_due(&session->device.admission);
	session->is_waiting = true;
	while (!session->ending && (vhost_sessions_are_paused || !has_work(session)))
		await_change(session);
	session->is_waiting = false;
	if (session->ending)
		return WORK_ENDS;
	if (session->bdev_changed) {
		session->bdev_changed = false;
		return WORK_BDEV;
	}
	if (!(*letter = STAILQ_FIRST(&session->inbox)))
		return WORK_MOVE;
	STAILQ_REMOVE_HEAD(&session->inbox, link);
	session->queued_messages--;
	session->queued_fds -= (*letter)->message.fd_count;
	return WORK_LETTER;
}

static void report_guest(struct vhost_session *session, bool connected)
{
	const struct vhost_controller *controller = session->controller;

	if (connected != session->has_guest && controller->guest_changed)
		controller->guest_changed(controller->info.name, connected);
	session->has_guest = connected;
}

static bool is_ended_by_stop(const struct vhost_session *session)
{
	CORE_LOCK_SCOPE(&vhost_lock);
	return session->is_left_in_store ||
	       (session->controller->state == VHOST_CLOSING && !session->disconnected);
}

static bool outlives_server(const struct vhost_session *session)
{
	CORE_LOCK_SCOPE(&vhost_lock);
	return session->is_left_in_store && vhost_store_has_record(session);
}

static int serve(struct vhost_session *session)
{
	int rc = 0;

	while (rc == 0) {
		struct vhost_letter *letter = NULL;
		enum work work = await_work(session, &letter);

		if (work == WORK_ENDS)
			break;
		if (work == WORK_MOVE) {
			vhost_placement_carry_out(session);
			continue;
		}
		rc = letter ? vhost_message_handle(&session->device, &letter->message)
			    : vhost_store_restore(session) ?: vhost_device_refresh(&session->device);
		if (rc == 0)
			vhost_store_save(session);
		if (letter)
			vhost_letter_free(letter);
		report_guest(session, session->device.has_guest);
	}
	return rc;
}

/* Waits for the library to let go, and passes the disk to the next session. */
static void leave(struct vhost_session *session)
{
	struct vhost_controller *controller = session->controller;
	CORE_LOCK_SCOPE(&vhost_lock);

	session->has_left = true;
	while (!session->disconnected)
		pthread_cond_wait(&session->changed, &vhost_lock);
	TAILQ_REMOVE(&controller->sessions, session, link);
	vhost_sessions_refresh(controller);
	pthread_cond_broadcast(&vhost_controller_changed);
}

static void destroy(struct vhost_session *session)
{
	vhost_letters_free(&session->inbox);
	vhost_letters_free(&session->unrestored);
	vhost_device_release(&session->device);
	pthread_cond_destroy(&session->changed);
	pthread_mutex_destroy(&session->record_lock);
	core_close(&session->record_socket);
	core_close(&session->socket);
	free(session);
}

static void *run(void *arg)
{
	struct vhost_session *session = arg;
	struct vhost_controller *controller = session->controller;

	core_log(CORE_LOG_INFO, "disk %s: a front end connected", controller->info.name);
	if (serve(session) < 0) {
		complain(controller, VHOST_HUNG_UP, core_error());
		shutdown(session->socket, SHUT_RDWR);
	}
	if (session->device.memory_lost)
		complain(controller, VHOST_HUNG_UP, "it truncated memory that it had shared");
	if (!is_ended_by_stop(session))
		report_guest(session, false);
	/* When the server stops, the front end sees the end only once it has every completion. */
	vhost_device_shut_down(&session->device);
	if (!outlives_server(session)) {
		shutdown(session->socket, SHUT_RDWR);
		vhost_store_remove(session);
		core_log(CORE_LOG_INFO, "disk %s: the front end has left", controller->info.name);
	}
	leave(session);
	destroy(session);
	return NULL;
}

/* The library may report a new connection before the end of the old, so ask the socket. */
bool vhost_sessions_are_live(const struct vhost_controller *controller)
{
	const struct vhost_session *last = TAILQ_LAST(&controller->sessions, vhost_session_list);

	return last && poll(&(struct pollfd){ last->socket, POLLRDHUP, 0 }, 1, 0) <= 0;
}

struct vhost_session *vhost_session_start(struct vhost_controller *controller, int socket, int vid)
{
	bool taken = vhost_sessions_are_live(controller);
	struct vhost_session *session = taken ? NULL : calloc(1, sizeof *session);
	pthread_t thread;

	if (!session) {
		complain(controller, VHOST_REFUSED,
			 taken ? "another front end has the disk; give each guest a socket of its "
				 "own"
			       : "out of memory");
		core_close(&socket);
		return NULL;
	}
	session->controller = controller;
	session->socket = socket;
	session->vid = vid;
	session->id = controller->session_count++;
	session->bdev_changed = true;
	pthread_cond_init(&session->changed, NULL);
	session->record_socket = -1;
	pthread_mutex_init(&session->record_lock, NULL);
	STAILQ_INIT(&session->inbox);
	STAILQ_INIT(&session->unrestored);
	vhost_device_init(&session->device, &controller->info, &controller->log_limit, socket);
	session->device.coalescing = &controller->coalescing;
	session->device.poll_mode = &controller->poll_mode;
	session->device.handle = controller->handle;
	session->device.is_stored = vhost_store_is_on();
	session->device.admission.last = &controller->last_image;
	if (core_thread_start(&thread, controller->info.name, run, session) < 0) {
		complain(controller, VHOST_REFUSED, core_error());
		destroy(session);
		return NULL;
	}
	pthread_detach(thread);
	TAILQ_INSERT_TAIL(&controller->sessions, session, link);
	return session;
}

void vhost_sessions_refresh(struct vhost_controller *controller)
{
	struct vhost_session *session;

	TAILQ_FOREACH(session, &controller->sessions, link) {
		session->bdev_changed = true;
		pthread_cond_signal(&session->changed);
	}
}

bool vhost_sessions_accept_image(struct vhost_controller *controller)
{
	struct vhost_session *session = TAILQ_FIRST(&controller->sessions);

	if (!session || !session->device.admission.cause)
		return false;
	session->device.admission.accepted = true;
	return true;
}

void vhost_sessions_end(struct vhost_controller *controller)
{
	struct vhost_session *session;

	TAILQ_FOREACH(session, &controller->sessions, link) {
		session->ending = true;
		pthread_cond_signal(&session->changed);
	}
}

void vhost_sessions_leave_in_store(struct vhost_controller *controller)
{
	struct vhost_session *session;

	TAILQ_FOREACH(session, &controller->sessions, link) {
		session->is_left_in_store = !session->ending;
		session->disconnected = true;
	}
	vhost_sessions_end(controller);
}

bool vhost_sessions_get_info(const struct vhost_controller *controller,
			     struct vhost_session_info *info)
{
	struct vhost_session *session = TAILQ_FIRST(&controller->sessions);

	if (!session)
		return false;
	*info = (struct vhost_session_info){ .vid = session->vid, .id = session->id };
	vhost_device_get_info(&session->device, info);
	return true;
}
