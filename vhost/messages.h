/* What each vhost-user message does to a device, and its reply. For the session's thread. */
#pragma once

#include "vhost/device.h"

/* Whether the message can be answered only once the device has its bdev. */
bool vhost_message_needs_bdev(const struct vhost_message *message);
/* Handles and answers the message. A failure means that the session must end. */
int vhost_message_handle(struct vhost_device *device, struct vhost_message *message);
/* Acts on a message as vhost_message_handle() does, but never replies. */
int vhost_message_restore(struct vhost_device *device, struct vhost_message *message);
