/* A session, as session.c, store.c and takeover.c share it. */
#pragma once

#include "vhost/controller.h"
#include "vhost/device.h"
#include "vhost/record_socket.h"

struct vhost_session {
	struct vhost_controller *controller;
	int socket;
	int vid;
	unsigned id;
	struct vhost_device device;
	bool has_guest; /* `guest_changed` was last told so */

	/* See store.h. */
	int record_socket; /* or -1 */
	/* Held to fill or clear that socket, and taken before vhost_lock. */
	pthread_mutex_t record_lock;
	atomic_bool is_in_message;	 /* one is being read */
	bool is_resumed;		 /* from the store */
	struct vhost_letters unrestored; /* what its record held, until the device has had it */

	/* Under vhost_lock. */
	pthread_cond_t changed;
	struct vhost_letters inbox;
	unsigned queued_messages;
	unsigned queued_fds;
	bool bdev_changed;
	bool has_moves;	 /* a ring's placement may ask for one */
	bool is_waiting; /* its thread does nothing until it has had the lock again */
	bool ending;
	bool has_left;	       /* it only waits to be disconnected */
	bool is_left_in_store; /* it ends with the server, and its connection need not */
	bool disconnected;     /* the library has let go */
	TAILQ_ENTRY(vhost_session) link;
};

/* Under vhost_lock. */
extern bool vhost_sessions_are_paused;

/* store.c, for the session's thread. */

/* Sets a resumed session's device up. It does nothing the second time, or for any other. */
int vhost_store_restore(struct vhost_session *session);
/* Writes the record, unless that is there, or a message is still to be read or answered. */
void vhost_store_save(struct vhost_session *session);
bool vhost_store_has_record(const struct vhost_session *session);
void vhost_store_remove(struct vhost_session *session);
