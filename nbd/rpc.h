/* The NBD server's descriptor. */
#pragma once

#include "control/takeover.h"

extern const struct control_module nbd_control_module;
extern const struct control_takeover nbd_takeover;
