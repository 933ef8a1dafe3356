/* The NBD server's descriptor. */
#pragma once

#include "control/module.h"

extern const struct control_module nbd_control_module;
