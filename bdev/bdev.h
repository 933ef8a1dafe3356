/*
 * The block layer. A *bdev* is a named disk made by a module. A user finds it, opens a *channel*
 * for each reactor that will do I/O, and submits requests there. Offsets and lengths are bytes.
 *
 * Only submitting runs on a reactor. Everything else is for control threads, may block, and
 * explains a failure in core_error().
 */
#pragma once

#include <sys/uio.h>
#include <uuid/uuid.h>

#include "core/core.h"

#define BDEV_NAME_MAX 255
/* Any bdev serves multiples of this. Part of a larger block is written by read-modify-write. */
#define BDEV_SECTOR_SIZE 512

struct bdev;
struct bdev_channel;

/* ---- Requests ---- */

enum bdev_op {
	BDEV_OP_READ,
	BDEV_OP_WRITE,
	BDEV_OP_FLUSH, /* covers every write completed on any channel; offset and length are 0 */
	BDEV_OP_DISCARD,
	BDEV_OP_WRITE_ZEROES,
	BDEV_OP_COUNT,
};

const char *bdev_op_name(enum bdev_op op);

enum bdev_io_flag {
	BDEV_IO_FUA = 1 << 0,	/* a write, discard or zeroing is durable before it completes */
	BDEV_IO_UNMAP = 1 << 1, /* zeroing may give the space back */
	BDEV_IO_COPY = 1 << 2,	/* the buffers were not given to bdev_map(), so bounce them */
	BDEV_IO_REPLAY =
		1 << 3, /* a server that died may have sent it, and that copy may still land */
	BDEV_IO_UNLIMITED = 1 << 4, /* the server's own work, which rate limits leave out */
};

/* Whose requests these are, such as one virtqueue's. It belongs to their reactor. */
struct bdev_user {
	uint64_t stop_ns; /* since when it has been waiting to stop, or 0: see bdev_hurry() */
	bool resubmits;	  /* the next server is sent those that end with -ENOLINK or -ENODEV */
};

/* The caller owns a request and its buffers, and leaves both alone from submit to `done`. */
struct bdev_io {
	/* Set by the caller, and unchanged on completion, but for BDEV_IO_REPLAY. */
	void (*done)(struct bdev_io *io);
	const struct iovec
		*iov; /* reads and writes: any addresses, no empty entry, `length` in all */
	uint64_t offset;
	uint64_t length;
	uint16_t iov_count;
	uint8_t op;
	uint8_t flags;

	/*
	 * The result: 0, -ERANGE past the end, -EINVAL off a sector boundary, -EROFS, -ENODEV once
	 * the bdev is deleted, or the device's error.
	 */
	int32_t status;

	/* Owned by the layer, and lent to the module that holds the request. */
	struct bdev_io *next;
	struct bdev_channel *channel;
	uint64_t start_ns;
	uint64_t scratch[8];

	/* Set by the caller, or NULL. It is last because a plain request never reads it. */
	const struct bdev_user *user;
};

/*
 * On the channel's reactor. `done` runs there later, never inside this call, and may submit again.
 * The layer commits what was submitted once the current batch ends.
 */
void bdev_submit(struct bdev_channel *channel, struct bdev_io *io);
/* The same, for less than it costs to submit each. */
void bdev_submit_batch(struct bdev_channel *channel, struct bdev_io *const *ios, size_t count);
/* Likewise: false on a null disk, under any layers, whose reads leave their buffers as they were.
 */
bool bdev_fills_buffers(const struct bdev_channel *channel);

/*
 * On the channel's reactor: a user has set its `stop_ns`, so its requests must end soon. Rate
 * limits, here and under any layers, let them through, and what they cost becomes a *debt*.
 */
void bdev_hurry(struct bdev_channel *channel);
/*
 * Likewise, for a user that starts. It must submit nothing until this returns 0, or stopping would
 * be a way round the limits. Pays some of the debt, and returns when to call again.
 */
uint64_t bdev_repay(struct bdev_channel *channel);

/* ---- Finding bdevs ---- */

/*
 * Returns a reference to the bdev with this name or UUID, or NULL. A reference and its channels
 * stay valid when the bdev is deleted; its requests then fail.
 */
struct bdev *bdev_find(const char *name);
struct bdev *bdev_get(struct bdev *bdev);
/* Returns a reference to the bdev under a layer, or NULL. */
struct bdev *bdev_get_base(struct bdev *layer);
/* Returns a reference to the bdev under all its layers, which may be itself. */
struct bdev *bdev_get_bottom(struct bdev *bdev);
/* Returns a reference to what a copy of the disk is made from: the bdev under any encryption. */
struct bdev *bdev_get_stored(struct bdev *bdev);
/* Accepts NULL. */
void bdev_put(struct bdev *bdev);
/* For CORE_CLEANUP. */
void bdev_put_at(struct bdev **bdev);
/* Gives it one more name to be found by, in place of the last. Other bdevs' own names come first.
 */
void bdev_set_alias(struct bdev *bdev, const char *alias);
/* It is empty if there is none. */
void bdev_get_alias(struct bdev *bdev, char alias[BDEV_NAME_MAX + 1]);
/* References to all bdevs, oldest first, ending with NULL. Returns NULL when out of memory. */
struct bdev **bdev_list(void);
void bdev_list_free(struct bdev **list);

struct bdev_info {
	const char *name;    /* the strings last as long as the reference */
	const char *module;  /* "null", "malloc", "aio", ... */
	const char *product; /* "Null disk", ... */
	uuid_t uuid;
	uint64_t serial; /* no other bdev of this process ever has it, and it is not 0 */
	uint64_t size;
	uint64_t base_offset; /* where a layer starts on its base */
	uint32_t block_size;  /* a power of two, at least 512 */
	uint32_t physical_block_size;
	uint32_t optimal_io_size;     /* 0: no preference */
	uint32_t discard_granularity; /* 0: the block size */
	int numa_node;		      /* -1: none */
	bool read_only;
	bool deleted;
};

void bdev_get_info(struct bdev *bdev, struct bdev_info *info);

/* Gives any *marks* of its storage: texts that other servers have too only if they share it. */
void bdev_list_marks(struct bdev *bdev, void (*add)(void *arg, const char *mark), void *arg);

enum bdev_event {
	BDEV_EVENT_ADDED,
	BDEV_EVENT_RESIZED,
	BDEV_EVENT_DELETED,
	BDEV_EVENT_CUT,	  /* it has become truncated, or is so no longer */
	BDEV_EVENT_MOVED, /* its handles have been switched to a copy */
};

/* Hears of changes to every bdev, under a lock: `notify` may only pass the news to a thread. */
struct bdev_listener {
	void (*notify)(struct bdev_listener *listener, const char *name, enum bdev_event event);
	LIST_ENTRY(bdev_listener) link;
};

void bdev_listener_add(struct bdev_listener *listener);
void bdev_listener_remove(struct bdev_listener *listener);

/* ---- Health ---- */

/* The gravest first. */
enum bdev_trouble {
	BDEV_TROUBLE_FENCED, /* its storage has shut this server out, until it is opened again */
	BDEV_TROUBLE_TRUNCATED,
	BDEV_TROUBLE_REPLACED, /* its path now names other storage */
	BDEV_TROUBLE_DELETED,
	BDEV_TROUBLE_FLUSH_FAILED,
	BDEV_TROUBLE_STALLED, /* a request has been with the storage for too long */
	BDEV_TROUBLE_SILENT,  /* so has the module's check; the layer finds this out */
	BDEV_TROUBLE_FULL,
	BDEV_TROUBLE_COUNT,
};

/* Of the file system that holds an image, in bytes. All are 0 for other storage. */
struct bdev_space {
	uint64_t total;
	uint64_t free;
	uint64_t unallocated; /* what the image may yet take */
	uint64_t file_system; /* the same for images that share one */
};

/* When a trouble last began and ended, by core_clock(). 0: it has not. */
struct bdev_spell {
	uint64_t began_ns;
	uint64_t ended_ns;
};

struct bdev_health {
	char storage[BDEV_NAME_MAX + 1]; /* the bdev under the layers */
	unsigned troubles;		 /* a mask of bits */
	/* Of the gravest; "ok" and empty if there is none. */
	const char *state;
	char cause[1024];
	char remedy[512];
	struct bdev_space space;
	struct bdev_spell spells[BDEV_TROUBLE_COUNT];
};

const char *bdev_trouble_name(enum bdev_trouble trouble);
/* What was last found out about the storage under the bdev's layers. It never waits for that. */
void bdev_get_health(struct bdev *bdev, struct bdev_health *health);
/* Has every module look at its storage now. It waits a few seconds for one that is silent. */
void bdev_check_health(void);
/* Starts, and stops, a thread that does so every second. */
int bdev_health_start(void);
void bdev_health_stop(void);

/* ---- Using a bdev ---- */

/* Users on one reactor share one counted channel, which holds a reference to the bdev. */
int bdev_channel_open(struct bdev *bdev, struct core_reactor *reactor,
		      struct bdev_channel **channel);
/* The caller's requests have all completed. Accepts NULL. */
void bdev_channel_close(struct bdev_channel *channel);

/*
 * A block that is written back for a partial write may land after the server has died, over any
 * later write to it.
 */
enum bdev_danger {
	BDEV_DANGER_NONE,
	BDEV_DANGER_THIS_SERVER, /* it writes blocks back */
	BDEV_DANGER_DEAD_SERVER, /* one's blocks may yet land */
};

/* A *witness* keeps word of the danger where the next server will find it. */
struct bdev_witness {
	/* On the reactor. It is told before any user of the bdev writes a block back. */
	void (*tell)(struct bdev_witness *witness, enum bdev_danger danger);

	/* Owned by the layer. */
	struct bdev_witnesses *among;
	LIST_ENTRY(bdev_witness) link;
};

/* On the reactor: attaches it to this channel alone, or with NULL, before closing, to none. */
void bdev_witness_move(struct bdev_witness *witness, struct bdev_channel *channel);
/*
 * A dead server's witness was left told of danger: all writes now wait until that server's cannot
 * land. It had died by `since_ns`. Call this before submitting for that user on any channel.
 */
void bdev_expect_late_blocks(struct bdev *bdev, uint64_t since_ns);
/* How long a dead server's write may still land. */
uint64_t bdev_get_fence_ns(const struct bdev *bdev);

/*
 * Lets the device reach a region of buffers directly, which pins it if the device does DMA. If this
 * fails, requests on the region still work with BDEV_IO_COPY. Unmap once none is in flight.
 */
int bdev_map(struct bdev *bdev, struct core_dma_region *region);
void bdev_unmap(struct bdev *bdev, struct core_dma_region *region);

/* A range whose sectors are all alike. Data, and changed, are always safe answers. */
struct bdev_extent {
	uint64_t length;
	bool hole;    /* it takes no space */
	bool zero;    /* it reads as zeroes */
	bool changed; /* it may differ from the snapshot that was asked about */
};

/*
 * Describes one sector or more from the start of a range, as of every write completed so far. The
 * next extent may be of the same kind. With `since`, a snapshot's name, it sets `changed` alone.
 */
int bdev_get_extent(struct bdev *bdev, const char *since, uint64_t offset, uint64_t length,
		    struct bdev_extent *extent);

/* ---- Statistics ---- */

#define BDEV_HISTOGRAM_PRECISION 3

struct bdev_op_stats {
	uint64_t count; /* all but `errors` count successes alone */
	uint64_t bytes;
	uint64_t errors;
	uint64_t latency_ns; /* the sum */
	uint64_t min_latency_ns;
	uint64_t max_latency_ns;
};

struct bdev_stats {
	struct bdev_op_stats ops[BDEV_OP_COUNT];
	uint64_t in_flight;
};

/* Totals over all channels, closed ones included, since the last reset. */
void bdev_get_stats(struct bdev *bdev, struct bdev_stats *stats);

enum bdev_reset { BDEV_RESET_NONE, BDEV_RESET_ALL, BDEV_RESET_EXTREMES, BDEV_RESET_ERRORS };

/*
 * Reads and resets in one step, so that no request goes uncounted. With `reactor` it covers that
 * one's channel alone, and returns false if there is none.
 */
bool bdev_take_stats(struct bdev *bdev, struct core_reactor *reactor, enum bdev_reset reset,
		     struct bdev_stats *stats);
/* Totals that no reset touches. The latencies of the same requests are added to the histograms. */
void bdev_get_totals(struct bdev *bdev, struct bdev_stats *stats,
		     struct core_histogram *const latencies[BDEV_OP_COUNT]);
/* Adds what a predecessor counted: as of bdev_get_stats(), and of bdev_get_totals(). */
void bdev_add_history(struct bdev *bdev, const struct bdev_stats *recent,
		      const struct bdev_stats *totals,
		      struct core_histogram *const latencies[BDEV_OP_COUNT]);
/* Adds the latencies of one operation to a histogram of BDEV_HISTOGRAM_PRECISION. */
void bdev_get_latencies(struct bdev *bdev, enum bdev_op op, struct core_histogram *into);

/* Has bdev_histogram_get() count a mask of operations from now, or with 0 all since creation. */
int bdev_histogram_restart(struct bdev *bdev, unsigned ops);
/* Adds those latencies to `into`; or, given a mask of `ops`, all of theirs since creation. */
void bdev_histogram_get(struct bdev *bdev, unsigned ops, struct core_histogram *into);

#define BDEV_FAILURES_KEPT 8

struct bdev_failure {
	uint64_t time_ns; /* of core_clock() */
	uint64_t offset;
	uint64_t length;
	int status; /* 0: this entry is not used */
	uint8_t op;
};

/* The last requests that failed, newest first. */
void bdev_get_failures(struct bdev *bdev, struct bdev_failure failures[BDEV_FAILURES_KEPT]);

/* What a request waits for. */
enum bdev_time {
	BDEV_TIME_LIMIT,
	BDEV_TIME_SPACE,
	BDEV_TIME_PATH,
	BDEV_TIME_DEVICE, /* all the rest */
	BDEV_TIME_COUNT,
};

struct bdev_times {
	uint64_t ns[BDEV_TIME_COUNT];
};

const char *bdev_time_name(enum bdev_time kind);
/* Adds the time of all its requests so far, in flight or not, to `sum`. Accepts a NULL bdev. */
void bdev_sum_times(struct bdev *bdev, struct bdev_times *sum);
/* Counts on from what a predecessor had summed. */
void bdev_inherit_times(struct bdev *bdev, const struct bdev_times *times);

/* ---- Rate limits: they hold reads and writes back, over all channels together ---- */

enum bdev_qos_kind {
	BDEV_QOS_IOS,
	BDEV_QOS_BYTES,
	BDEV_QOS_READ_BYTES,
	BDEV_QOS_WRITE_BYTES,
	/* What the first two may rise to for a time, once they have been used less. */
	BDEV_QOS_BURST_IOS,
	BDEV_QOS_BURST_BYTES,
	BDEV_QOS_COUNT,
};

#define BDEV_QOS_BURSTS (BDEV_QOS_COUNT - BDEV_QOS_BURST_IOS)

#define BDEV_QOS_NO_GROUP "group %.64s does not exist; `ferrulectl group` lists and creates groups"
#define BDEV_QOS_GROUP_IN_USE \
	"group %s: bdev %s is in it; take it out with `ferrulectl limit DISK --group ''`"

struct bdev_qos_limits {
	uint64_t rates[BDEV_QOS_COUNT]; /* each a count a second below 2^53, or 0 for no limit */
	uint32_t burst_seconds;
};

/* The bdev is also held to the limits of `group`, unless that is NULL or empty. */
int bdev_qos_set(const char *name, const struct bdev_qos_limits *limits, const char *group);
/* Likewise for a group, which is created if it is new. */
int bdev_qos_group_set(const char *name, const struct bdev_qos_limits *limits);
/* -EBUSY while a bdev is in it. */
int bdev_qos_group_delete(const char *name);
/* For shutdown: no limit holds a request any more. */
void bdev_qos_end(void);

/* Of a bdev or a group. */
struct bdev_qos_status {
	struct bdev_qos_limits limits;
	uint32_t burst_seconds_left; /* of the burst that has less */
};

struct bdev_qos_info {
	struct bdev_qos_status own;
	char group[BDEV_NAME_MAX + 1]; /* empty if it is in none */
	struct bdev_qos_status shared;
};

void bdev_qos_get(struct bdev *bdev, struct bdev_qos_info *info);
/* `visit` runs under the lock of the limits. */
void bdev_qos_visit_groups(void (*visit)(void *arg, const char *name,
					 const struct bdev_qos_status *status),
			   void *arg);

/* ---- Deleting. Each module has its own calls to create ---- */

/*
 * Deletes the layers stacked on the bdev, waits for its requests however long they take, and
 * releases its storage. With `module`, a bdev of any other module counts as missing (-ENODEV).
 */
int bdev_delete(const char *name, const char *module);
/* For shutdown: deletes every bdev, newest first. */
void bdev_delete_all(void);
