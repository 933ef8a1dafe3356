/* The log of one disk's dropped connections. A front end decides how many there are. */
#pragma once

#include "core/core.h"

#define VHOST_DROP_BURST 50

#define VHOST_REFUSED "refused a connection"
#define VHOST_HUNG_UP "hung up on the front end"

/* Starts as zeroes. */
struct vhost_drop_log {
	uint64_t paid_until_ns; /* each line costs a second */
	unsigned left_out;
};

/*
 * Logs a burst of lines, and then one a second, which says how many were left out. On any thread;
 * it never waits.
 */
void vhost_drop_log_write(struct vhost_drop_log *log, const char *disk, const char *what,
			  const char *why);
