/* Signalling a descriptor that a front end gave us, and so can make block. */
#pragma once

#include <stdbool.h>

int vhost_notify_start(void);
void vhost_notify_stop(void);

/* On a control thread, for each descriptor that a front end hands over. */
void vhost_notify_prepare(int fd);
/* On a reactor. Returns false if `fd` blocked: the front end is hostile, so do not try again. */
bool vhost_notify(int fd);
