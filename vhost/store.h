/*
 * Sessions that outlive the process. Each has a record socket, which a service manager keeps in its
 * descriptor store and hands to the next server. The socket holds the connection and the messages
 * that would set its device up again, except from the first byte of a message until that has been
 * answered. A crash then leaves nobody with the connection, and the front end sees its end.
 */
#pragma once

#include <stdbool.h>

#define VHOST_STORE_PREFIX "vhost." /* of each name in the store */

struct vhost_store_ops {
	void (*add)(const char *name, int fd);
	void (*remove)(const char *name);
};

/* Before vhost_start(). Without it, no record socket is made. */
void vhost_store_start(const struct vhost_store_ops *ops);
/* Likewise. Takes over a descriptor from the store. Its session resumes once it has a controller.
 */
void vhost_store_inherit(const char *name, int fd);
/*
 * Ends the inherited sessions that cannot resume, and those whose disks are not to come.
 * `disk_exists` runs under vhost_lock.
 */
void vhost_store_end_rest(bool (*disk_exists)(const char *name));
