/* A session, as session.c and takeover.c share it. */
#pragma once

#include "vhost/controller.h"
#include "vhost/device.h"

struct vhost_letter {
	struct vhost_message message;
	STAILQ_ENTRY(vhost_letter) link;
};

struct vhost_session {
	struct vhost_controller *controller;
	int socket;
	int vid;
	unsigned id;
	struct vhost_device device;
	bool has_guest; /* `guest_changed` was last told so */

	/* Under vhost_lock. */
	pthread_cond_t changed;
	STAILQ_HEAD(, vhost_letter) inbox;
	unsigned queued_messages;
	unsigned queued_fds;
	bool bdev_changed;
	bool is_waiting; /* its thread does nothing until it has had the lock again */
	bool ending;
	bool disconnected; /* the library has let go */
	TAILQ_ENTRY(vhost_session) link;
};

/* Under vhost_lock. */
extern bool vhost_sessions_are_paused;
