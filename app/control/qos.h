/* Rate limits, as other methods show them. */
#pragma once

#include "app/control/json.h"
#include "bdev/bdev.h"

/* Adds "assigned_rate_limits" and, if the bdev is in a group, "qos_group". */
void control_qos_describe(json_object *item, struct bdev *bdev);
