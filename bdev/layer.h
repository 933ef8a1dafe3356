/* The block layer's own state, shared by its files and hidden from modules. */
#pragma once

#include <stdatomic.h>

#include "bdev/module.h"
#include "bdev/range_lock.h"
#include "bdev/rate.h"

/* Counters of one channel, or of all the channels that a bdev has closed. */
struct bdev_counters {
	struct bdev_op_stats ops[BDEV_OP_COUNT]; /* the minimum of nothing is UINT64_MAX */
	struct core_histogram *latencies[BDEV_OP_COUNT];
	struct bdev_op_stats cleared[BDEV_OP_COUNT];	  /* what resets took from `ops` */
	struct bdev_failure failures[BDEV_FAILURES_KEPT]; /* newest first */
};

/*
 * The time that requests have spent at one bdev. A channel keeps each as a sum from which a wait's
 * start is subtracted, and to which its end is added. So a reader adds the present time for each
 * request that still waits.
 */
struct bdev_own_times {
	uint64_t all_ns;
	uint64_t limit_ns;
	uint64_t space_ns;
	uint64_t path_ns;
};

struct bdev_mapping {
	struct core_dma_region *region;
	LIST_ENTRY(bdev_mapping) link;
};

/* The rate limits of a bdev or a group. */
struct bdev_allowance {
	struct bdev_qos_limits limits;
	uint64_t clocks[BDEV_QOS_COUNT]; /* atomic, for the reactors: see rate.h */
};

enum { BDEV_SCOPE_OWN, BDEV_SCOPE_GROUP, BDEV_SCOPE_COUNT };

/* An allowance as channels are to enforce it. */
struct bdev_terms {
	uint64_t rates[BDEV_QOS_COUNT];
	uint64_t windows_ns[BDEV_QOS_COUNT];
	uint64_t *clocks;
};

#define BDEV_LANE_LIMITS 5

/* The reads, or the writes, of a channel. A limit on the one never holds up the other. */
struct bdev_lane {
	bool limited;
	struct bdev_io_queue waiting;
	unsigned waiting_count;
	struct core_timer timer;
	struct bdev_rate_account accounts[BDEV_SCOPE_COUNT][BDEV_LANE_LIMITS];
};

/* What the limits of a bdev are owed for the requests that they let through to a stopping user. */
struct bdev_debt {
	/* Counts of such requests. While they are equal, nothing is owed here. */
	_Atomic uint64_t incurred, repaid;
	/* Counts of bdev_hurry(). While they are equal, what is owed under it is others' doing. */
	_Atomic uint64_t hurried, cleared;
	_Atomic uint64_t latest_ns;
	_Atomic uint64_t uncharged[BDEV_SCOPE_COUNT][BDEV_QOS_COUNT];
	/* Under `channels_lock`, which a reactor only tries. */
	struct bdev_rate_account accounts[BDEV_SCOPE_COUNT][BDEV_QOS_COUNT];
};

/* The requests of a channel that wait for room. */
struct bdev_holder {
	struct bdev_io_queue held;
	unsigned count;
	struct core_timer timer;	  /* runs only while there are any */
	struct bdev_io *tried;		  /* one more, which has been started again */
	void (*done)(struct bdev_io *io); /* its caller's, while ours stands in for it */
	uint64_t held_ns;		  /* see bdev_own_times */
};

struct bdev {
	/* Fixed. */
	const struct bdev_module *module;
	void *device;
	struct bdev_limits limits; /* with real numbers in place of "no limit" */
	bool keeps_size;
	struct bdev_info info; /* but for `size`, `read_only` and `deleted` */
	char name[BDEV_NAME_MAX + 1];
	struct bdev_image_id image_id;
	void (*reopen)(const char *name, uint64_t serial); /* NULL unless it is an image */

	struct bdev *_Atomic base; /* a reference; NULL unless it is a layer */
	_Atomic uint64_t size;
	atomic_bool read_only;
	_Atomic uint64_t fence_ns; /* it only grows, under the registry's lock */
	atomic_bool deleted;
	atomic_bool moved; /* its users have gone on to a copy */
	atomic_uint references;
	/* Written under the registry's lock: the deletions, of it or its layers, that are draining.
	 */
	unsigned deletions;
	_Atomic uint64_t delete_ns;    /* since when there have been any, or 0 */
	char alias[BDEV_NAME_MAX + 1]; /* under the registry's lock */
	TAILQ_ENTRY(bdev) link;	       /* under the registry's lock */

	/* Held across calls to the module, which may block for long. */
	pthread_mutex_t control_lock;
	LIST_HEAD(, bdev_mapping) mappings;
	bool destroyed;
	pthread_rwlock_t device_lock; /* see bdev_borrow_device() */
	/* Keeps the device for `sum_times_under`, which a takeover calls under modules' locks. */
	pthread_mutex_t under_lock;
	uint64_t fence_start_ns; /* the latest given to bdev_expect_late_blocks(), or 0 */

	/* Never held for long, so that statistics do not wait for storage. Writers hold both. */
	pthread_mutex_t channels_lock;
	LIST_HEAD(, bdev_channel) channels;
	struct bdev_counters closed;
	struct core_histogram *histogram_start; /* as of bdev_histogram_restart(), or NULL */
	unsigned histogram_ops;
	struct bdev_terms terms[BDEV_SCOPE_COUNT]; /* written under this lock alone */
	struct bdev_tracker *tracker;		   /* likewise */
	struct {				   /* likewise */
		struct bdev_own_times closed;
		/* As of the last reading. */
		struct bdev_own_times own;
		struct bdev_times under, split;
	} times;

	/* Under the lock of qos.c, which is taken after the control lock and before the other. */
	struct {
		struct bdev_allowance own;
		struct bdev_group *group;
		int suspensions;
		bool listed;
		LIST_ENTRY(bdev) link;
	} qos;
	struct bdev_debt debt;

	struct bdev_monitor *monitor; /* or NULL. Under the lock of health.c, but for a request */
	struct {
		_Atomic uint64_t expired_ns; /* when a request was last held for all of its grace */
		_Atomic uint64_t gave_up_ns; /* when one last failed */
		struct core_ratelimit log_limit;
	} holds;

	atomic_int pins;	/* see reopen.h */
	atomic_bool was_fenced; /* likewise */

	struct bdev_range_lock range_lock; /* for the channels' gates */
};

struct bdev_channel {
	/* Owned by `reactor`. */
	void (*submit)(void *context, struct bdev_io *io);
	void *context;
	uint64_t size;	     /* 0 once the bdev is deleted */
	uint64_t block_mask; /* of the device's blocks */
	uint64_t alignment_mask;
	/* A read or write up to this long needs no closer look, if the device takes its buffers. */
	uint64_t direct_length[2];
	bool any_buffers; /* the device takes any buffers; otherwise, one that is aligned */
	bool uncommitted;
	bool deleted;
	bool watched; /* `drain` or the gate waits for requests to end */
	unsigned in_flight;
	uint64_t in_flight_ns; /* see bdev_own_times */
	struct bdev_io *completed;
	struct bdev_io **completed_end;
	struct core_task settle;
	void (*commit)(void *context); /* or NULL */
	struct bdev_tracker *tracker;  /* or NULL */
	struct bdev_reshaper *reshaper;
	struct bdev *bdev;
	struct bdev_counters counters;
	struct bdev_drain *drain; /* who waits for in_flight to reach 0 */
	struct bdev_lane lanes[2];
	uint64_t limited_ns;		    /* of both; see bdev_own_times */
	struct bdev_gate *gate;		    /* NULL if it needs none: see gate.c */
	uint64_t gate_masks[BDEV_OP_COUNT]; /* the offsets and lengths that go there */
	struct bdev_witnesses witnesses;
	struct bdev_holder holder;
	struct bdev_io_queue sealed;  /* requests that wait for bdev_unseal() */
	struct bdev_io_queue unnoted; /* changes that have ended, and wait for the tracker */
	struct core_timer unnoted_timer;
	struct {
		unsigned count;	    /* requests that waited for one, at the last look */
		uint64_t waited_ns; /* see bdev_own_times */
		uint64_t watched_until_ns;
		struct core_timer timer;
	} paths;

	/* Under the bdev's control lock. */
	struct core_reactor *reactor;
	unsigned users;
	LIST_ENTRY(bdev_channel) link;
};

static inline bool bdev_op_is_change(enum bdev_op op)
{
	return op != BDEV_OP_READ && op != BDEV_OP_FLUSH;
}

static inline bool bdev_qos_counts_requests(enum bdev_qos_kind kind)
{
	return kind == BDEV_QOS_IOS || kind == BDEV_QOS_BURST_IOS;
}

/* io.c */

/* Readies the request path of a new channel. */
void bdev_io_init(struct bdev_channel *channel);
/* Takes a submitted request the slow way. */
void bdev_io_admit(struct bdev_channel *channel, struct bdev_io *io);
/* Checks and serves a request that no rate limit holds. */
void bdev_io_start(struct bdev_channel *channel, struct bdev_io *io);
/* Likewise for one that was held for room, which a deletion does not refuse. */
void bdev_io_restart(struct bdev_channel *channel, struct bdev_io *io);
/* Serves a checked request that nothing holds any more. */
void bdev_io_serve(struct bdev_channel *channel, struct bdev_io *io);
/* Opens or closes the fast path, after a change to the channel's lanes. */
void bdev_io_update_fast_path(struct bdev_channel *channel);
/* Says which aligned requests go to the gate. Unaligned ones always do. */
void bdev_io_set_gated(struct bdev_channel *channel, bool changes, bool others);
/* Has bdev_gate_watch() called after each batch. */
void bdev_io_watch(struct bdev_channel *channel);
/* Hands a request that the device can take to the module. */
void bdev_io_issue(struct bdev_channel *channel, struct bdev_io *io);
/* From a control thread: fails new requests, and returns when the others have completed. */
void bdev_io_shut_down(struct bdev_channel *channel);

/* channel.c; the caller holds the control lock. */

/* After a change of size or write protection. */
void bdev_channels_update(struct bdev *bdev);
/* Drains every channel and closes the module's side of it. */
void bdev_channels_shut_down(struct bdev *bdev);

/* gate.c */

/* Sets `gate`, if the channel needs one. Release it with free(). */
int bdev_gate_create(struct bdev_channel *channel);
/* Under the control lock, once the channel is complete, and when it has no request left. */
void bdev_gate_start(struct bdev_gate *gate);
void bdev_gate_stop(struct bdev_gate *gate);
/* Takes a checked request that is unaligned or gated. */
void bdev_gate_submit(struct bdev_gate *gate, struct bdev_io *io);
/* Takes back the range of a request that has ended, if it has one. */
void bdev_gate_release(struct bdev_gate *gate, struct bdev_io *io);
/* `started` requests are past the rate limits and have not ended. Returns whether to call again. */
bool bdev_gate_watch(struct bdev_gate *gate, unsigned started);

/* health.c */

/* Accepts a NULL monitor. */
void bdev_monitor_attach(struct bdev *bdev, struct bdev_monitor *monitor);
/* Waits for a check that is running. */
void bdev_monitor_detach(struct bdev *bdev);
/* Asks for a check that begins after `since_ns`. Returns false if none has ended in time. */
bool bdev_check_one(struct bdev *bdev, uint64_t since_ns, uint64_t deadline_ns);

/* hold.c */

/* On the reactor: takes a request that has ended with BDEV_NO_ROOM. */
void bdev_hold(struct bdev_channel *channel, struct bdev_io *io);

/* reshape.c */

int bdev_reshaper_create(struct bdev_channel *channel);
void bdev_reshaper_destroy(struct bdev_channel *channel);
/* Whether the device can take this read or write as it is. */
bool bdev_reshape_fits(const struct bdev *bdev, const struct bdev_io *io);
/* Serves the request through others that the device can take. */
void bdev_reshape(struct bdev_channel *channel, struct bdev_io *io);
/* Serves a zeroing request by writing zeroes. */
void bdev_reshape_as_writes(struct bdev_channel *channel, struct bdev_io *io);
/* Issues a bounded number of the parts that wait. */
void bdev_reshape_pump(struct bdev_channel *channel);

/* throttle.c, on the channel's reactor */

/* Starts the request once the lane's limits allow it. */
void bdev_throttle_submit(struct bdev_lane *lane, struct bdev_io *io);
/* Takes up the bdev's terms, under its `channels_lock`. On any thread for a channel that is new. */
void bdev_throttle_adopt(void *channel);

/* times.c */

/* On the channel's reactor: its requests may be about to wait for a path. */
void bdev_times_watch_paths(void *channel);
/* Under `channels_lock`: keeps the times of a channel that is shut down, and leaves the list. */
void bdev_times_retire(struct bdev_channel *channel);

/* track.c, on the channel's reactor */

/* Takes the changes out of `completed` until the tracker has noted them. */
void bdev_track_completed(struct bdev_channel *channel);

/* qos.c */

/* Sets aside, or restores, the limits of a bdev and of those under it. Calls are counted. */
void bdev_qos_suspend(struct bdev *bdev, bool suspend);
/* Sets `base`, and moves the layer's suspensions there. */
void bdev_qos_set_base(struct bdev *layer, struct bdev *base);
/* For a deleted bdev whose limits are suspended. */
void bdev_qos_forget(struct bdev *bdev);
/* Once every bdev is deleted. */
void bdev_qos_forget_groups(void);

/* seal.c */

extern atomic_bool bdev_devices_are_sealed;

static inline bool bdev_is_sealed(const struct bdev *bdev)
{
	return bdev_devices_are_sealed && bdev->module->is_device;
}

/* stats.c */

int bdev_counters_init(struct bdev_counters *counters);
void bdev_counters_release(struct bdev_counters *counters);
/* Counts `count` successes that took the same time. */
void bdev_counters_add(struct bdev_counters *counters, enum bdev_op op, uint64_t count,
		       uint64_t bytes, uint64_t latency_ns);
void bdev_counters_add_failure(struct bdev_counters *counters, const struct bdev_io *io);
void bdev_counters_merge(struct bdev_counters *into, const struct bdev_counters *from);

/* registry.c */

/* Sets the base of every layer on `from`. */
void bdev_move_layers(struct bdev *from, struct bdev *to);
void bdev_announce(struct bdev *bdev, enum bdev_event event);

/* Keeps the device from being destroyed, without the control lock. -ENODEV once it is deleted. */
int bdev_borrow_device(struct bdev *bdev);
void bdev_return_device(struct bdev *bdev);

/* For these the caller holds the control lock. */

int bdev_set_base(struct bdev *layer, struct bdev *base);
int bdev_map_locked(struct bdev *bdev, struct core_dma_region *region);
void bdev_unmap_locked(struct bdev *bdev, struct core_dma_region *region);
