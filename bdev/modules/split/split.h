/* Fixed parts of a bdev. */
#pragma once

#include "bdev/bdev.h"

#define BDEV_SPLIT_MAX 1024

/*
 * Makes as many of the parts BASEp0, BASEp1... as fit, or none if it fails. `count` is not 0. A
 * *part_size of 0 asks for equal parts, and is set to their size.
 */
int bdev_split_create(const char *base, unsigned count, uint64_t *part_size);
/* Deletes those of the first `count` parts that exist. */
void bdev_split_delete(const char *base, unsigned count);
int bdev_split_name(const char *base, unsigned index, char name[BDEV_NAME_MAX + 1]);
