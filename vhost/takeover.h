/*
 * Passing sessions from one server to the next. One control thread makes these calls. A session is
 * passed as the vhost-user messages that would set its device up again, and a few facts besides.
 */
#pragma once

#include "bdev/reopen.h"
#include "vhost/protocol.h"

struct vhost_session;

struct vhost_session_facts {
	const char *disk;
	int socket;
	int record_socket; /* or -1 */
	int vid;
	unsigned id;
	uint64_t read_size;
	uint64_t announced_size;
	struct bdev_image_id image;
};

/* The descriptors in what these are given stay the session's. */
struct vhost_recorder {
	int (*session)(void *arg, const struct vhost_session_facts *facts);
	/* One that is `unanswered` is the front end's own, and has yet to be acted on. */
	int (*message)(void *arg, const struct vhost_message *message, bool unanswered);
	void *arg;
};

/* Returns once no socket is read or accepted from, and no session acts. Rings run on. */
int vhost_sessions_pause(uint64_t timeout_ns);
/* Also starts the rings that are frozen, or were adopted. Does nothing unless they are paused. */
void vhost_sessions_resume(void);

/* The rest are for while sessions are paused. */

/* It leaves out a session in the middle of a message, which therefore ends with the process. */
int vhost_sessions_record(const struct vhost_recorder *recorder);
/* Once no request is in flight: the process touches no ring, inflight area or log any more. */
void vhost_sessions_freeze(void);

/* Takes over the sockets. Its rings do not start yet. */
int vhost_session_adopt(const struct vhost_session_facts *facts, struct vhost_session **session);
/* Takes over the message's descriptors. */
int vhost_session_restore(struct vhost_session *session, struct vhost_message *message,
			  bool unanswered);
