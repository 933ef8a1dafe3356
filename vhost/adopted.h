/*
 * Reads the connections that another server accepted, which librte_vhost cannot take. It has one
 * thread for them all, and makes the calls of a transport.
 */
#pragma once

#include "vhost/transport.h"

/* `socket` stays the owner's. It is first read after vhost_adopted_resume(). */
int vhost_adopted_add(const struct vhost_transport_ops *ops, const char *path, int socket,
		      void *owner);
/* As the transport's functions of these names. */
void vhost_adopted_pause(void);
void vhost_adopted_resume(void);
bool vhost_adopted_is_in_message(const void *owner);
/* No connection is left. */
void vhost_adopted_stop(void);
