/* Whether storage is free to be overwritten. For control threads. */
#pragma once

#include "bdev/bdev.h"

/*
 * Fails with -EEXIST unless the bdev is *blank*: libblkid and Ferrule know no signature on it, and
 * its first MiBs are erased. core_error() is then a phrase for the caller's message, such as "a
 * gpt partition table" or "an SPDK store". Any other failure is explained as usual.
 */
int bdev_check_blank(struct bdev *bdev);
/* Zeroes what that looks at, and flushes. */
int bdev_make_blank(struct bdev *bdev);
