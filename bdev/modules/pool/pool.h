/*
 * A *pool* keeps thin *volumes*, and their *snapshots*, on one bdev: its *device*. Both have a name
 * and a UUID that are unique in the pool, and either finds them. A *clone* is a volume that starts
 * as a snapshot, or as an *external base*: a read-only bdev, which the caller opens.
 *
 * All calls are for control threads, any number at once. They may block, and explain a failure in
 * core_error(). What a call has changed is durable when it returns. -ENOENT means no such name.
 */
#pragma once

#include <time.h>

#include "bdev/bdev.h"

#define POOL_MODULE "lvol"
#define POOL_BLOCK_SIZE 4096
#define POOL_CLUSTER_SIZE (256 * CORE_KIB)
#define POOL_NAME_MAX 63
#define POOL_HOST_MAX 64
#define POOL_VOLUME_NAME_MAX 255
#define POOL_VOLUME_SIZE_MAX (65536 * CORE_GIB)
#define POOL_BASE_MAX 4095

struct pool;

/* ---- Pools ---- */

struct pool_label {
	char name[POOL_NAME_MAX + 1];
	uuid_t uuid;
	char host[POOL_HOST_MAX + 1]; /* its owner */
};

/* Only reads. -ENOENT: no pool is there; -EUCLEAN: a damaged one; -EPROTO: of a later format. */
int pool_probe(struct bdev *device, struct pool_label *label);
/* Makes an empty pool that is this host's, whatever the device held. A null UUID is chosen here. */
int pool_format(struct bdev *device, const char *name, const uuid_t uuid);
/* Makes the device hold no pool. The pool is not open. The volumes' data is not overwritten. */
int pool_erase(struct bdev *device);

struct pool_options {
	bool take_over; /* from another host, or from a server that seems to be running */
	/* Optional: ends the wait for a dead server's writes with -ECANCELED. */
	bool (*is_cancelled)(void *arg);
	void *arg;
	const int *offer; /* optional: the file of pool_offer(), to open it on standby */
	/* For tests: stand in for this host's name and the identity of its boot. */
	const char *host;
	const unsigned char *boot;
};

/* Recovers it if need be. -EBUSY if it is open, -EREMOTE if it is another host's; or as above. */
int pool_open(struct bdev *device, const struct pool_options *options, struct pool **pool);
/*
 * Deletes the bdevs of its volumes and snapshots first. No other call on it is running. Call it
 * before the device is deleted, if you can: or else the next open is one after a crash.
 */
void pool_close(struct pool *pool);
/*
 * A pool's own writes wait while its storage is full or out of reach. From now on, in every pool
 * that is open, they fail instead. It is for a server that is stopping.
 */
void pool_end_waits(void);
int pool_rename(struct pool *pool, const char *name);
/* Takes up the space that the device has gained, if any. */
int pool_grow(struct pool *pool);
/* Waits until the space of what was deleted or discarded is free. */
int pool_settle(struct pool *pool);
/* How the pool holds its device: a move switches this handle. */
struct bdev_handle *pool_get_handle(struct pool *pool);

/* Sizes are bytes. */
struct pool_info {
	struct pool_label label;
	uint64_t total;	      /* for volumes and snapshots: the device, less metadata */
	uint64_t used;	      /* by them */
	uint64_t reserved;    /* promised to volumes, and not used yet */
	uint64_t free;	      /* the rest */
	uint64_t provisioned; /* the sum of the volumes' sizes */
	unsigned volumes;
	unsigned snapshots;
	bool is_low;  /* under a tenth is free, and volumes may need more than that */
	bool is_full; /* writes are waiting for room */
	bool is_tidy; /* no deleted snapshot is left to merge, and no space to free */
	int failure;  /* 0, or the device's error since which nothing can change */
};

/* It never waits for the device; nor do pool_list(), pool_find() and pool_get_base(). */
void pool_get_info(struct pool *pool, struct pool_info *info);

struct pool_report {
	struct pool_label label;
	unsigned volumes;
	unsigned snapshots;
	uint64_t used; /* bytes */
	bool is_clean; /* it was closed in order */
};

/*
 * Reads and verifies all metadata, and writes nothing. The pool may be open in this process.
 * -EUCLEAN says what is damaged.
 */
int pool_check(struct bdev *device, struct pool_report *report);

/* ---- A takeover. In each server, one thread makes the calls, in this order ---- */

/*
 * In the predecessor, which makes no other call that changes the pool from now on. It puts the maps
 * into an empty file in memory, and keeps that up to date. Requests go on; merges and flattens
 * wait.
 */
int pool_offer(struct pool *pool, int fd);
/* Returns once the pool sends its device nothing more, and the file is complete. */
int pool_halt(struct pool *pool, uint64_t timeout_ns);
/* Goes on as before. It follows either of those, also if that has failed. */
void pool_withdraw(struct pool *pool);

/*
 * In the successor, where the pool is on standby: its volumes can be attached and read, and it
 * writes nothing. This applies what the predecessor has changed so far.
 */
int pool_catch_up(struct pool *pool);
/* Likewise, once that has halted. */
int pool_accept(struct pool *pool);
/* The predecessor will never go on, so the pool is this server's. */
void pool_proceed(struct pool *pool);

/* ---- Volumes and snapshots ---- */

struct pool_volume_info {
	char name[POOL_VOLUME_NAME_MAX + 1];
	uuid_t uuid;
	uuid_t volume; /* of a snapshot: the volume that it was taken of, which may be gone */
	uuid_t parent; /* the nearest snapshot that it reads through; or null */
	uint64_t size;
	uint64_t used; /* bytes, with those of deleted snapshots that only it still needs */
	uint32_t block_size;
	time_t created;
	bool is_snapshot;
	bool is_reserved;
	bool is_read_only; /* every snapshot is */
	bool has_base;	   /* it reads through an external base, itself or by its snapshots */
	bool is_attached;
};

/* Volumes and snapshots, oldest first, in an array to free(). Returns the count. */
int pool_list(struct pool *pool, struct pool_volume_info **list);
int pool_find(struct pool *pool, const char *name, struct pool_volume_info *info);
/* The text that names its external base; empty if it has none. */
int pool_get_base(struct pool *pool, const char *name, char base[POOL_BASE_MAX + 1]);
/* Replaces that text, for all that read through the same clone of the base. */
int pool_set_base(struct pool *pool, const char *name, const char *base);

struct pool_volume_options {
	const char *name;
	uuid_t uuid;	     /* null: chosen here */
	uint64_t size;	     /* whole blocks, and no less than the parent or base; 0: theirs */
	uint32_t block_size; /* 512 to 4096; 0: the parent's, or 512 */
	bool reserve;	     /* room for all of it, or -ENOSPC */
	/* One of these at most. */
	const char *parent; /* a snapshot */
	const char *base;   /* any text: what the caller needs to open and recognise the base */
	uint64_t base_size; /* whole sectors */
};

/* -EEXIST if the name or the UUID is taken, here and below. */
int pool_volume_create(struct pool *pool, const struct pool_volume_options *options);
/*
 * Deletes a volume or a snapshot, whatever was cloned from it; -EBUSY while it is attached. A
 * volume's snapshots stay. Its space comes back in the background.
 */
int pool_volume_delete(struct pool *pool, const char *name);
/* A volume takes its snapshots that are named VOLUME@NAME along. */
int pool_volume_rename(struct pool *pool, const char *name, const char *new_name);
/* It only grows. Its bdev follows. */
int pool_volume_resize(struct pool *pool, const char *name, uint64_t size);
int pool_volume_set_reserved(struct pool *pool, const char *name, bool reserved);
/* Its bdev refuses changes from now, and is read-only from the next attach. */
int pool_volume_set_read_only(struct pool *pool, const char *name, bool read_only);

/*
 * Snapshots a volume, attached or not, under any name. Those that bdev/snapshot.h takes are named
 * VOLUME@NAME. A reserved volume needs room for all of it again. `uuid` may be NULL.
 */
int pool_snapshot(struct pool *pool, const char *volume, const char *name, const uuid_t uuid);
/* For a volume that is not attached; otherwise use bdev/snapshot.h. Later snapshots stay. */
int pool_rollback(struct pool *pool, const char *volume, const char *snapshot);

/*
 * Registers a volume or a snapshot as a bdev with its UUID, until bdev_delete(). `base` is its
 * external base, or NULL if it has none. Any number of volumes may share one.
 */
int pool_attach(struct pool *pool, const char *name, const char *bdev_name, struct bdev *base);

enum pool_flatten_depth {
	/* What it was cloned from. Its own snapshots stay, and are independent too. */
	POOL_FLATTEN_ORIGIN,
	POOL_FLATTEN_ALL,    /* every snapshot, and the base */
	POOL_FLATTEN_PARENT, /* its nearest snapshot; all, if that is the only one */
};

/*
 * Copies in what an attached volume reads from there, while it is in use. `progress` may be NULL;
 * if it returns false the call ends with -ECANCELED. That, a crash, -ENODEV (the bdev was deleted)
 * and -ENOSPC lose no work: call again. On success the volume has let go of a base that it no
 * longer needs, and `has_base` is false.
 */
int pool_flatten(struct pool *pool, const char *volume, enum pool_flatten_depth depth,
		 bool (*progress)(void *arg, uint64_t done, uint64_t total), void *arg);
