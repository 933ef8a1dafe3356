/* Read-only bdevs of qcow2 images, and of the raw files that are bases of volumes. */
#pragma once

#include "bdev/bdev.h"

struct bdev_qcow2_options {
	const char *name;
	uuid_t uuid; /* zero asks for a random one */
	const char *path;
	bool is_raw;
	bool follow_backing;
};

/* `identity` gets a digest that changes when the image or a backing file has been written. */
int bdev_qcow2_create(const struct bdev_qcow2_options *options, uuid_t identity);
