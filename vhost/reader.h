/*
 * Receives a message's header and descriptors, and gathers a payload that is not there to be read
 * in one go. It never waits, and never reads past the message.
 */
#pragma once

#include <stddef.h>

#include "vhost/protocol.h"

#define VHOST_OUT_OF_DESCRIPTORS \
	"the server has run out of file descriptors; raise its limit (LimitNOFILE, or ulimit -n)"

struct vhost_reader {
	struct vhost_message message; /* as far as it has come; the reader holds its descriptors */
	size_t received;	      /* bytes */
};

enum vhost_reader_state {
	VHOST_READER_ENDED,   /* the other side has gone, between two messages */
	VHOST_READER_PARTIAL, /* more must come */
	VHOST_READER_HEADER,  /* one read() will give the whole payload, which is left to it */
	VHOST_READER_WHOLE,
};

/* Also after each message, whose descriptors the caller has then taken over. */
void vhost_reader_init(struct vhost_reader *reader);
/*
 * Returns a state, or a negative errno if the connection must end. A payload of more than
 * `leave_max` bytes is never left.
 */
int vhost_reader_read(struct vhost_reader *reader, int socket, size_t leave_max);
