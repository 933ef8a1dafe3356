/*
 * Sockets and framing, by DPDK's librte_vhost. The library serves every socket from one thread, so
 * the callbacks below run there and never wait.
 */
#pragma once

#include "vhost/protocol.h"
#include "vhost/vhost.h"

struct vhost_transport_ops {
	/* Takes over `socket`, which is for replies. Returns the connection's owner, or NULL to
	 * refuse. */
	void *(*connected)(const char *path, int socket, int vid);
	/* Takes over the message's descriptors, even if it returns false to end the connection. */
	bool (*received)(void *owner, struct vhost_message *message);
	/* The last call for this owner. A shutdown() of its socket brings it about. */
	void (*disconnected)(void *owner);
	/* Says why the transport itself refuses or ends a connection. */
	void (*dropped)(const char *path, const char *what, const char *why);
	/* Comes before any part of a message is taken from the socket. */
	void (*begins)(void *owner);
};

int vhost_transport_start(const struct vhost_transport_ops *ops);
/* The socket appears once, ready, and with `access` (or NULL). Several threads may call these. */
int vhost_transport_listen(const char *path, const struct core_access *access);
/* The socket has no connection that was accepted and has not been `disconnected`. */
void vhost_transport_unlisten(const char *path);

/* Returns once no callback runs, and none can. Front ends that connect or send meanwhile wait. */
void vhost_transport_pause(void);
void vhost_transport_resume(void);
/* While paused: whether part of a message of this connection's has been read. */
bool vhost_transport_is_in_message(const void *owner);
