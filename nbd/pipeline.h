/*
 * A connection's block requests. Its thread fills *slots* and publishes them, a reactor submits
 * them, and the thread retires them in the same order.
 */
#pragma once

#include "nbd/internal.h"

#define NBD_SLOTS 32
#define NBD_SLOT_SIZE (256 * CORE_KIB)

/* A piece of a request. */
struct nbd_slot {
	struct bdev_io io; /* the thread sets `op`, `flags`, `offset`, `length` and `status` */
	struct iovec data; /* the thread sets its length */
	bool has_io;
	_Atomic bool is_done;
	struct nbd_pipeline *pipeline;

	/* For the reply. */
	uint64_t cookie;
	uint16_t command;
	bool is_first, is_last;
	uint32_t context;
	union {
		struct nbd_simple_reply simple;
		struct nbd_chunk chunk;
	} header;
};

struct nbd_pipeline {
	struct nbd_slot slots[NBD_SLOTS];
	struct core_dma_region *buffers;
	struct bdev_handle *handle;
	struct core_reactor *reactor;
	int wake_fd;
	bool is_mapped;

	/* Free-running counts of slots. These are the thread's. */
	unsigned filled, retired;
	_Atomic unsigned published;

	/* The reactor's. */
	_Alignas(CORE_CACHE_LINE) unsigned submitted;
	unsigned in_flight;
	struct bdev_handle_channel channel;
	struct bdev_user user;
	struct core_task wake;
};

/* The handle has a bdev. The eventfd is written when slots are done. */
int nbd_pipeline_open(struct bdev_handle *handle, int wake_fd, struct nbd_pipeline **pipeline);
/* Has the reactor submit the slots that were filled. */
void nbd_pipeline_publish(struct nbd_pipeline *pipeline);
/* Waits for the published slots, and frees it. Once `*must_hurry`, no limit holds them back. */
void nbd_pipeline_close(struct nbd_pipeline *pipeline, const _Atomic bool *must_hurry);

static inline struct nbd_slot *nbd_pipeline_slot(struct nbd_pipeline *pipeline, unsigned count)
{
	return &pipeline->slots[count % NBD_SLOTS];
}
