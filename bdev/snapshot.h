/*
 * Snapshots of any bdev whose storage keeps them. Every call looks through the layers that show all
 * of their base, so an encrypted disk's snapshot is of the header and ciphertext beneath it. They
 * are for control threads, may block, and explain a failure in core_error().
 */
#pragma once

#include <time.h>

#include "bdev/bdev.h"

#define BDEV_SNAPSHOT_NAME_MAX 63

struct bdev_snapshot {
	char name[BDEV_NAME_MAX + 1]; /* other programs may have made longer ones than we do */
	char id[64];		      /* no other snapshot anywhere has it, before or after */
	uint64_t size;
	int64_t used; /* bytes of storage that it holds; -1: not known */
	time_t created;
};

/* What a module that keeps snapshots provides. They run beside any call but `destroy`. */
struct bdev_snapshot_ops {
	/*
	 * Snapshots all these devices of the module at one instant, or none: if a write is in one
	 * snapshot, every write that had completed before it was submitted is in the others, as is
	 * every write completed before this call. They are durable when it returns. -EEXIST.
	 */
	int (*create)(void *const *devices, size_t count, const char *name);
	/* -ENOENT if there is none of this name, here and below. */
	int (*remove)(void *device, const char *name);
	/* Inside bdev_control(), with no channel open, so it may call bdev_resize(). */
	int (*rollback)(struct bdev *bdev, void *device, const char *name);
	/* Oldest first, in an array to free(). Returns the count. */
	int (*list)(void *device, struct bdev_snapshot **snapshots);
	/*
	 * Registers a read-only bdev that shows the snapshot, until bdev_delete(). Its `get_extent`
	 * takes an older snapshot as `since`. Meanwhile `remove` may fail with -EBUSY.
	 */
	int (*open)(void *device, const char *name, const char *bdev_name);
};

/* Gives a reference to the bdev, this or one under it, that keeps the snapshots; or -ENOTSUP. */
int bdev_snapshot_keeper(struct bdev *bdev, struct bdev **keeper);

int bdev_snapshot_create(struct bdev *const *bdevs, size_t count, const char *name);
int bdev_snapshot_delete(struct bdev *bdev, const char *name);
/* -EBUSY while anything has a channel on the keeper. */
int bdev_snapshot_rollback(struct bdev *bdev, const char *name);
int bdev_snapshot_list(struct bdev *bdev, struct bdev_snapshot **snapshots);
int bdev_snapshot_open(struct bdev *bdev, const char *name, const char *bdev_name);
