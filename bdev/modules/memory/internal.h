/* What the null and malloc modules share. */
#pragma once

#include "bdev/module.h"
#include "bdev/modules/memory/memory.h"

/* Fills in a definition's `info`. */
int bdev_memory_describe(const struct bdev_memory_options *options, struct bdev_info *info);
