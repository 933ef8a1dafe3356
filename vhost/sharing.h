/* Finds a guest whose memory is not shared. QEMU says nothing then, and the guest hangs. */
#pragma once

#include "vhost/device.h"

/* Logs the cause and the remedy if the server will not see what the guest writes to this ring. */
void vhost_sharing_check(const struct vhost_device *device, const struct vhost_vring *ring);
