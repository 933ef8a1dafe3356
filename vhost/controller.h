/* What controllers and their sessions share. */
#pragma once

#include "bdev/handle.h"
#include "vhost/admission.h"
#include "vhost/drops.h"
#include "vhost/transport.h"
#include "vhost/vhost.h"

struct vhost_session;

struct vhost_controller {
	struct vhost_controller_info info; /* fixed; its fields about the present are unused */
	struct core_ratelimit log_limit;
	struct vhost_drop_log drops;
	_Atomic struct vhost_coalescing coalescing;
	_Atomic enum core_poll_mode poll_mode;
	struct bdev_handle *handle;
	void (*guest_changed)(const char *name, bool connected);
	struct vhost_last_image last_image; /* the first session's, or with none, a switch's */

	/* Under vhost_lock. */
	enum { VHOST_OPENING, VHOST_OPEN, VHOST_CLOSING } state;
	bool switching; /* to another bdev; meanwhile its sessions handle no message */
	/* Oldest first. Each waits for those before it to drain, and all but the last have hung up.
	 */
	TAILQ_HEAD(vhost_session_list, vhost_session) sessions;
	unsigned session_count; /* ever */
	uint64_t queue_moves;	/* likewise */
	TAILQ_ENTRY(vhost_controller) link;
};

/* Guards controllers and sessions. The library's thread takes it, so no holder ever blocks. */
extern pthread_mutex_t vhost_lock;
/* Broadcast when a session has gone, or a switch has ended. */
extern pthread_cond_t vhost_controller_changed;

extern TAILQ_HEAD(vhost_controllers, vhost_controller) vhost_controllers;
extern const struct vhost_transport_ops vhost_connection_ops;

/* One that is open. The caller holds the lock. NULL is explained in core_error(). */
struct vhost_controller *vhost_controller_find(const char *name);

/* How long a guest's requests may wait for a switch to another bdev. */
#define VHOST_SWITCH_TIMEOUT_NS (2 * CORE_SEC)

/* session.c; the caller holds vhost_lock. */

/* Takes over `socket`. Returns NULL if the controller has a live session. */
struct vhost_session *vhost_session_start(struct vhost_controller *controller, int socket, int vid);
bool vhost_sessions_are_live(const struct vhost_controller *controller);
/* Has the sessions look at their bdev again. */
void vhost_sessions_refresh(struct vhost_controller *controller);
/* As vhost_controller_accept_image(). Returns false if no guest waits. */
bool vhost_sessions_accept_image(struct vhost_controller *controller);
/* Has the sessions drain, and then hang up. */
void vhost_sessions_end(struct vhost_controller *controller);
/* Once no connection will ever be read again: likewise, but a stored one stays for the next server.
 */
void vhost_sessions_leave_in_store(struct vhost_controller *controller);
/* Describes the session that holds the disk. Returns false if there is none. */
bool vhost_sessions_get_info(const struct vhost_controller *controller,
			     struct vhost_session_info *info);

/* session.c, for the transport. */

bool vhost_session_receive(void *session, struct vhost_message *message);
void vhost_session_disconnect(void *session);

/* store.c */

bool vhost_store_is_on(void);
/* Under vhost_lock: whether an inherited session waits for this controller. */
bool vhost_store_awaits(const char *disk);
/* Starts that session, if there is one. */
void vhost_store_resume(struct vhost_controller *controller);
/* For the transport. */
void vhost_store_begin_message(void *session);
