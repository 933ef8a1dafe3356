/* virtio-blk: the device that the guest sees, and what each request asks of the bdev. */
#pragma once

#include <linux/virtio_blk.h>

#include "bdev/bdev.h"
#include "vhost/ring.h"

/* How a disk's requests are served. */
struct vhost_blk_policy {
	bool read_only;
	uint8_t flags[BDEV_OP_COUNT]; /* for each kind of request to the bdev */
	char serial[VIRTIO_BLK_ID_BYTES];
};

/* What a plain read or write touches fills two cache lines. */
struct vhost_blk_request {
	struct vhost_chain chain;
	void *owner;
	struct bdev_io io;
};

/* What vhost_blk_parse() returns in place of a status, when `io` is ready to submit. */
#define VHOST_BLK_SUBMIT (-1)

uint64_t vhost_blk_features(bool read_only);
void vhost_blk_describe(const struct bdev_info *info, struct virtio_blk_config *config);

/* Reads the request in a chain. Returns its status if that is the end of it. */
int vhost_blk_parse(struct vhost_blk_request *request, const struct vhost_blk_policy *policy);
/* Writes the status, and completes the request on its ring. */
void vhost_blk_complete(struct vhost_blk_request *request, struct vhost_ring *ring, uint8_t status);
