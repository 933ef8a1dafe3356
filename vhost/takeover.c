#include "vhost/takeover.h"

#include <errno.h>
#include <stdlib.h>

#include "vhost/adopted.h"
#include "vhost/messages.h"
#include "vhost/record.h"
#include "vhost/session.h"

#define IDLE_POLL_US 500

/* While sessions are paused and objects are frozen, neither list changes. */
#define FOREACH_SESSION(session)                                                           \
	for (struct vhost_controller *at_ = TAILQ_FIRST(&vhost_controllers); at_;          \
	     at_ = TAILQ_NEXT(at_, link))                                                  \
		for (struct vhost_session *session = TAILQ_FIRST(&at_->sessions); session; \
		     (session) = TAILQ_NEXT(session, link))

static bool is_frozen;

static void pause_readers(void)
{
	vhost_transport_pause();
	vhost_adopted_pause();
}

static void resume_readers(void)
{
	vhost_adopted_resume();
	vhost_transport_resume();
}

static void set_paused(bool are_paused)
{
	CORE_LOCK_SCOPE(&vhost_lock);

	vhost_sessions_are_paused = are_paused;
	FOREACH_SESSION(session)
		pthread_cond_signal(&session->changed);
}

/* Each holds still after its present message. One that is ending goes as far as it can. */
static int check_still(void)
{
	CORE_LOCK_SCOPE(&vhost_lock);

	FOREACH_SESSION(session)
		if (session->has_left ? session->disconnected
				      : !session->is_waiting || session->ending)
			return core_fail(-EBUSY,
					 "disk %s: its front end waits for requests to end; try "
					 "again when they have",
					 session->controller->info.name);
	return 0;
}

int vhost_sessions_pause(uint64_t timeout_ns)
{
	uint64_t deadline_ns = core_clock() + timeout_ns;
	int rc;

	pause_readers();
	set_paused(true);
	while ((rc = check_still()) < 0 && core_clock() < deadline_ns)
		usleep(IDLE_POLL_US);
	if (rc < 0) {
		set_paused(false);
		resume_readers();
	}
	return rc;
}

static void visit_queues(void *arg)
{
	void (*function)(struct vhost_queue *queue) = arg;

	FOREACH_SESSION(session)
		for (unsigned i = 0; i < VHOST_MAX_QUEUES; i++)
			if (session->device.rings[i] && session->device.rings[i]->queue)
				function(session->device.rings[i]->queue);
}

void vhost_sessions_freeze(void)
{
	core_reactors_call(visit_queues, vhost_queue_freeze);
	is_frozen = true;
}

static bool wake_sessions(void)
{
	CORE_LOCK_SCOPE(&vhost_lock);

	if (!vhost_sessions_are_paused)
		return false;
	vhost_sessions_are_paused = false;
	FOREACH_SESSION(session) {
		/* So that its rings are applied, as they are for a new bdev. */
		if (session->device.bdev)
			session->device.admission.retry_ns = 1;
		session->ending |= session->device.memory_lost;
		session->bdev_changed = true;
		pthread_cond_signal(&session->changed);
	}
	return true;
}

void vhost_sessions_resume(void)
{
	if (is_frozen)
		core_reactors_call(visit_queues, vhost_queue_thaw);
	is_frozen = false;
	if (wake_sessions())
		resume_readers();
}

static int record(const struct vhost_session *session, const struct vhost_recorder *recorder)
{
	const struct vhost_device *device = &session->device;
	const struct vhost_letter *letter;
	struct vhost_session_facts facts = {
		.disk = session->controller->info.name,
		.socket = session->socket,
		.record_socket = session->record_socket,
		.vid = session->vid,
		.id = session->id,
		.read_size = device->read_size,
		.announced_size = device->announced_size,
		.image = device->admission.own,
	};
	int rc = recorder->session(recorder->arg, &facts) ?: vhost_device_record(device, recorder);

	STAILQ_FOREACH(letter, &session->inbox, link)
		rc = rc ?: recorder->message(recorder->arg, &letter->message, true);
	return rc;
}

static bool can_be_passed(const struct vhost_session *session)
{
	return !session->has_left && !session->device.memory_lost &&
	       !vhost_transport_is_in_message(session) && !vhost_adopted_is_in_message(session);
}

int vhost_sessions_record(const struct vhost_recorder *recorder)
{
	int rc = 0;

	FOREACH_SESSION(session)
		if (rc == 0 && can_be_passed(session))
			rc = record(session, recorder);
	return rc;
}

int vhost_session_adopt(const struct vhost_session_facts *facts, struct vhost_session **adopted)
{
	CORE_LOCK_SCOPE(&vhost_lock);
	struct vhost_controller *controller = vhost_controller_find(facts->disk);
	struct vhost_session *session =
		controller ? vhost_session_start(controller, facts->socket, facts->vid) : NULL;

	if (!session)
		return controller ? core_fail(-ENOMEM, "its session cannot start") : -ENODEV;

	struct vhost_device *device = &session->device;

	session->id = facts->id;
	controller->session_count = facts->id + 1;
	session->record_socket = facts->record_socket;
	device->is_held = true;
	device->is_stored |= facts->record_socket >= 0;
	device->read_size = facts->read_size;
	device->announced_size = facts->announced_size;
	device->admission.own = facts->image;
	device->bdev = bdev_handle_get_bdev(controller->handle);
	*adopted = session;
	return vhost_adopted_add(&vhost_connection_ops, controller->info.socket_path, facts->socket,
				 session);
}

int vhost_session_restore(struct vhost_session *session, struct vhost_message *message,
			  bool unanswered)
{
	if (unanswered)
		return vhost_session_receive(session, message)
			       ? 0
			       : core_fail(-ENOMEM, "out of memory");

	struct vhost_device *device = &session->device;
	int rc = device->memory_lost ? 0 : vhost_message_restore(device, message);

	vhost_message_close_fds(message);
	/* It has spoilt its memory, which ends its own session and not the takeover. */
	if (rc == -ERANGE || rc == -EPERM) {
		device->memory_lost = true;
		return 0;
	}
	return rc;
}
