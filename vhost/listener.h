/* Making a disk's socket, so that it appears once, with its owner and mode, and listening. */
#pragma once

#include "vhost/vhost.h"

/* Returns a listener that does not block, or a negative errno. `access` may be NULL. */
int vhost_listener_open(const char *path, const struct vhost_access *access);
