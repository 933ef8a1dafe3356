/*
 * Bdevs that appear on their own, as a remote namespace does when its target answers, and the
 * layers and calls that wait for them.
 */
#pragma once

#include "app/control/method.h"

/* While a server starts, no call waits for a remote target, and none fails because of one. */
void control_set_starting(bool starting);
bool control_is_starting(void);

/* Whether a bdev of this name may come with no further call: from a target, or as a layer on one.
 */
bool control_bdev_is_expected(const char *name);

/* Like control_method_call(), but if the bdev that it adjusts is still to come, it runs then. */
int control_call_or_defer(const char *method, json_object *params);

/* Call it before anything that makes bdevs appear later. It may be called again. */
int control_await_start(void);
/* Makes the layers, and runs the deferred calls, whose bdevs are there. */
void control_await_catch_up(void);
void control_await_stop(void);
