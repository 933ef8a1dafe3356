/* I/O from a control thread, which waits for each request: for headers, journals and checks. */
#pragma once

#include "bdev/bdev.h"

struct bdev_blocking;

/* It opens a channel, on the least loaded reactor. */
int bdev_blocking_open(struct bdev *bdev, struct bdev_blocking **blocking);
/* Accepts NULL. */
void bdev_blocking_close(struct bdev_blocking *blocking);
/* For CORE_CLEANUP. */
void bdev_blocking_close_at(struct bdev_blocking **blocking);

/*
 * One request, however long the storage takes; several threads may call at once. `buffer` is for
 * reads and writes, and may be any memory. A failure is explained in core_error().
 */
int bdev_blocking_do(struct bdev_blocking *blocking, enum bdev_op op, uint64_t offset,
		     uint64_t length, void *buffer, unsigned flags);

static inline int bdev_blocking_read(struct bdev_blocking *blocking, uint64_t offset,
				     uint64_t length, void *buffer)
{
	return bdev_blocking_do(blocking, BDEV_OP_READ, offset, length, buffer, 0);
}

static inline int bdev_blocking_write(struct bdev_blocking *blocking, uint64_t offset,
				      uint64_t length, const void *buffer)
{
	return bdev_blocking_do(blocking, BDEV_OP_WRITE, offset, length, (void *)buffer, 0);
}

static inline int bdev_blocking_flush(struct bdev_blocking *blocking)
{
	return bdev_blocking_do(blocking, BDEV_OP_FLUSH, 0, 0, NULL, 0);
}
