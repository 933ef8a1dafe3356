/*
 * Discovery services. Each has a thread that reads its log, and attaches and detaches paths to
 * match. Subsystem number N of the service NAME is the controller NAMEN.
 */
#pragma once

#include "app/control/nvme.h"

/* `params` are those of bdev_nvme_start_discovery, checked. It does not wait for the network. */
int control_discovery_start(json_object *params);
/* Waits until the log is read and each of its paths has had one attempt. 0 ns: no limit. */
int control_discovery_wait(const char *name, uint64_t timeout_ns);
/* Detaches the service's paths too. */
int control_discovery_stop(const char *name);
void control_discovery_stop_all(void);

/* Returns the result of bdev_nvme_get_discovery_info. */
json_object *control_discovery_describe(void);
/* Adds "subnqns" to the call that started a service, so that a restart gives the same names. */
void control_discovery_pin_names(json_object *params);
/* Whether some service may bring a bdev of this name or UUID. */
bool control_discovery_expects(const char *name);
