/* A device, as the messages that would set it up again. */
#pragma once

#include "vhost/device.h"
#include "vhost/takeover.h"

int vhost_device_record(const struct vhost_device *device, const struct vhost_recorder *recorder);
