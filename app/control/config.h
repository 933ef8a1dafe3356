/* What the server needs of config files, beyond control_config_load(). */
#pragma once

#include "app/control/json.h"

#define CONTROL_CONFIG_MAX_MIB 4

/* Reads a JSON file as people write it. The caller names the file in the message. */
int control_config_read(const char *path, json_object **root);
/* From now on, an entry that is bad or fails is logged and passed over. */
void control_config_ignore_errors(void);
