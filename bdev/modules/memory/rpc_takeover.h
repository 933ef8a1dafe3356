#pragma once

#include "control/takeover.h"

extern const struct control_takeover memory_takeover;

/* Gives the memory that has what a predecessor's RAM disk held, until it is dropped; or NULL. */
int memory_inheritance_get(const struct control_step *step, struct core_dma_region **memory);
void memory_inheritance_drop(const char *name);
