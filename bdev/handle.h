/*
 * A *handle* is how an export or a layer holds a bdev. It records the channels and
 * memory that its holder uses, so that it can be quiesced and pointed at another bdev. Requests do
 * not pass through it. All calls are for control threads, and explain a failure in core_error().
 */
#pragma once

#include "bdev/bdev.h"

struct bdev_handle;

/*
 * `bdev` is NULL for storage that is still to come. `kind` and `name` say who holds it, such as
 * "disk" and "vm0"; `kind` must outlive the handle.
 */
int bdev_handle_open(struct bdev *bdev, const char *kind, const char *name,
		     struct bdev_handle **handle);
/* Likewise for a holder whose requests come from outside, which a takeover stops first. */
int bdev_handle_open_export(struct bdev *bdev, const char *kind, const char *name,
			    struct bdev_handle **handle);
/* Its channels are closed and its regions unmapped. Accepts NULL. */
void bdev_handle_close(struct bdev_handle *handle);
/* Returns a reference to its bdev, or NULL. It never waits. */
struct bdev *bdev_handle_get_bdev(struct bdev_handle *handle);

/* ---- For the holder. These calls wait while the handle is quiesced. ---- */

/* As bdev_map() and bdev_unmap(), for this bdev and each later one. */
int bdev_handle_map(struct bdev_handle *handle, struct core_dma_region *region);
void bdev_handle_unmap(struct bdev_handle *handle, struct core_dma_region *region);
/* Likewise as bdev_expect_late_blocks(): a later bdev may be the same storage. */
void bdev_handle_expect_late_blocks(struct bdev_handle *handle, uint64_t since_ns);

/* A holder's way to the bdev from one reactor. The holder embeds it, and sets the two functions. */
struct bdev_handle_channel {
	/* Written on the reactor, for the holder to read there. */
	struct bdev_channel *channel; /* where to submit */
	bool quiesced;		      /* submit nothing */
	bool copy; /* this bdev could not map the regions: submit with BDEV_IO_COPY */

	/* On the reactor: the fields above have changed. */
	void (*changed)(struct bdev_handle_channel *channel);
	/* On the reactor: whether all that was submitted here has completed. */
	bool (*is_idle)(struct bdev_handle_channel *channel);

	/* Optional: set its `tell`, and the handle keeps it on `channel`. */
	struct bdev_witness witness;

	/* Owned by the handle. */
	struct bdev_handle *handle;
	struct core_reactor *reactor;
	struct bdev_channel *spare;
	bool idle;
	LIST_ENTRY(bdev_handle_channel) link;
};

/* The handle has a bdev. */
int bdev_handle_channel_open(struct bdev_handle *handle, struct core_reactor *reactor,
			     struct bdev_handle_channel *channel);
/* Its requests have all completed. Accepts a zeroed one. */
void bdev_handle_channel_close(struct bdev_handle_channel *channel);

/* ---- Moving a channel to another reactor: these calls, in this order ---- */

/* Opens the way from `reactor` while requests flow. Until the end the handle does not change. */
int bdev_handle_channel_begin_move(struct bdev_handle_channel *channel,
				   struct core_reactor *reactor, uint64_t timeout_ns);
/* Optional: on its reactor once it is idle, and then on the other, or on the same to stay. */
void bdev_handle_channel_leave(struct bdev_handle_channel *channel);
void bdev_handle_channel_arrive(struct bdev_handle_channel *channel);
void bdev_handle_channel_end_move(struct bdev_handle_channel *channel);

/* ---- Changing what is under a holder. One thread makes the calls, in this order. ---- */

/*
 * Returns once new requests wait and none is in flight, on every reactor. With `next`, it first
 * maps the regions and opens channels there, while requests still flow. If it fails the handle
 * runs on as before; -ETIMEDOUT means that a request did not complete in `timeout_ns`.
 */
int bdev_handle_quiesce(struct bdev_handle *handle, struct bdev *next, uint64_t timeout_ns);
/* Optional: points the handle at `next`. Whether that has the data, flushed, is for the caller. */
void bdev_handle_switch(struct bdev_handle *handle);
/* Lets requests flow, and then lets go of the bdev that is not in use. */
void bdev_handle_resume(struct bdev_handle *handle);

/* The three steps in one. `bdev` may be NULL if no channel is open. */
int bdev_handle_set_bdev(struct bdev_handle *handle, struct bdev *bdev, uint64_t timeout_ns);

/* ---- Likewise for all the handles on a bdev at once, and the layers that hold them ---- */

/* The caller sets the first two, and sees to it that meanwhile no handle is opened on `from`. */
struct bdev_switch {
	struct bdev *from;
	struct bdev *to;		/* of the same size and block size */
	uint64_t paused_ns, resumed_ns; /* when; 0: not yet */

	SLIST_HEAD(, bdev_handle) handles;
	unsigned locked_count; /* the first so many */
};

/* As bdev_handle_quiesce(), but bdev_switch_end() follows even if it fails. */
int bdev_switch_quiesce(struct bdev_switch *all, uint64_t timeout_ns);
/* Optional. */
void bdev_switch_commit(struct bdev_switch *all);
/* Lets requests flow. A second call does nothing. */
void bdev_switch_end(struct bdev_switch *all);
