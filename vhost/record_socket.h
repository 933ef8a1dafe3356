/*
 * A *record socket* is a datagram socket that is connected to itself, and whose queue holds
 * messages with their descriptors. So they outlive the process, if anyone else has the socket.
 * docs/takeover-format.md has the layout. No call waits.
 */
#pragma once

#include <sys/queue.h>

#include "vhost/protocol.h"

#define VHOST_RECORD_VERSION 1
#define VHOST_RECORD_FDS 253 /* in one datagram: Linux's limit */

struct vhost_letter {
	struct vhost_message message;
	STAILQ_ENTRY(vhost_letter) link;
};

STAILQ_HEAD(vhost_letters, vhost_letter);

/* Closes their descriptors too. */
void vhost_letter_free(struct vhost_letter *letter);
void vhost_letters_free(struct vhost_letters *letters);

/* One datagram. To write, set `socket` and zero the rest. */
struct vhost_record_buffer {
	int socket;
	uint32_t datagrams; /* sent */
	unsigned size, fd_count;
	int fds[VHOST_RECORD_FDS];
	char bytes[16384];
};

int vhost_record_socket_open(void);
bool vhost_record_socket_is_empty(int socket);
void vhost_record_socket_clear(int socket);
/* The message's descriptors must stay open until the flush. */
int vhost_record_socket_put(struct vhost_record_buffer *buffer,
			    const struct vhost_message *message);
int vhost_record_socket_flush(struct vhost_record_buffer *buffer);
/* Appends copies of the messages, also after a failure. The socket keeps them. */
int vhost_record_socket_read(int socket, struct vhost_letters *letters);
