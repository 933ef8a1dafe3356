/* A handle, as the files that quiesce one or many share it. */
#pragma once

#include "bdev/handle.h"

/* A quiesce asks the reactors this often, so that no completion has to look for one. */
#define BDEV_IDLE_POLL_US 50

struct bdev_handle_target {
	struct bdev *bdev; /* a reference, or NULL */
	bool mapped;	   /* it has all the handle's regions; otherwise none */
};

struct bdev_handle {
	const char *kind;
	char name[BDEV_NAME_MAX + 1];
	pthread_mutex_t bdev_lock; /* never held for long */

	/* Held across calls to bdevs, which may block, and from a quiesce to its resume. */
	pthread_mutex_t lock;
	struct bdev_handle_target current; /* `bdev` is written under both locks */
	struct bdev_handle_target
		spare;		 /* while quiesced: the next bdev, or after a switch the last */
	uint64_t fence_start_ns; /* the last bdev_handle_expect_late_blocks(), or 0 */
	LIST_HEAD(, region) regions;
	LIST_HEAD(, bdev_handle_channel) channels;

	/* Under `bdev_handles_lock`. */
	bool is_export;
	bool in_switch;	  /* so it stays open */
	bool in_takeover; /* likewise */
	LIST_ENTRY(bdev_handle) link;
	SLIST_ENTRY(bdev_handle) switch_link;

	/* For the thread of a takeover. */
	SLIST_ENTRY(bdev_handle) takeover_link;
	bool is_held; /* locked and quiesced */
	bool is_slow; /* so it stays held while others are waited for */
};

extern pthread_mutex_t bdev_handles_lock;
extern pthread_cond_t bdev_handle_let_go; /* by a switch or a takeover */
extern LIST_HEAD(bdev_handle_list, bdev_handle) bdev_handles;

/* For a struct bdev_handle_channel, on its reactor. Both find whether it is idle. */
void bdev_handle_channel_quiesce(void *arg);
void bdev_handle_channel_check(void *arg);
int bdev_handle_fail_stalled(const struct bdev_handle *handle, uint64_t timeout_ns);
