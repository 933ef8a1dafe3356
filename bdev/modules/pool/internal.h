/*
 * An open pool. Its work is divided among threads thus:
 *
 *   Any reactor    Reads and overwrites, straight from the maps (io.c).
 *   Its *home*     One reactor, which alone changes the table. It serves *changes* (change.c), and
 *                  writes the journal (journal.c) and the commits (commit.c).
 *   The keeper     A thread for checkpoints, periodic commits and freeing space (keeper.c).
 *   The merger     A thread that does away with deleted layers (merge.c).
 *   Callers        Change layers by *transactions* (transaction.c).
 *
 * Locks are taken in this order: a bdev's, `fill_lock`, `lock`, a volume's, `table_lock`.
 */
#pragma once

#include <semaphore.h>

#include "bdev/handle.h"
#include "bdev/module.h"
#include "bdev/modules/pool/table.h"

/* Changes under way at home. Their records and a transaction's fit in one batch. */
#define POOL_CHANGES_MAX 1000
#define POOL_TRANSACTION_MAX (64 * CORE_KIB)
/* How long a snapshot waits for the requests in flight. */
#define POOL_PAUSE_TIMEOUT_NS (2 * CORE_SEC)

/* ---- link.c ---- */

/* The way to a bdev from one reactor, through a handle. */
struct pool_link {
	struct bdev_handle_channel channel;
	unsigned in_flight;
	struct bdev_io_queue waiting; /* for the handle to resume */
};

STAILQ_HEAD(pool_change_queue, pool_change);

/* What a pool has on each reactor. */
struct pool_port {
	_Alignas(CORE_CACHE_LINE) struct pool_link device;
	/* Requests that use a cluster are counted in the phase in which they looked it up. */
	unsigned phase;
	unsigned users[2];
	struct pool_change_queue unsent; /* another reactor's ring was full */
	struct core_task resend;
};

/* Does nothing to one that is open. */
int pool_link_open(struct pool_link *link, struct bdev_handle *handle, unsigned reactor);
/* Waits for its requests. Accepts one that is not open. */
void pool_link_close(struct pool_link *link);

/* The request's `done` must call pool_link_done(). */
static inline void pool_link_submit(struct pool_link *link, struct bdev_io *io)
{
	if (CORE_UNLIKELY(link->channel.quiesced)) {
		bdev_io_queue_push(&link->waiting, io);
		return;
	}
	if (CORE_UNLIKELY(link->channel.copy) && io->op <= BDEV_OP_WRITE)
		io->flags |= BDEV_IO_COPY;
	link->in_flight++;
	bdev_submit(link->channel.channel, io);
}

static inline void pool_link_done(struct pool_link *link)
{
	link->in_flight--;
}

int pool_port_open(struct pool *pool, unsigned reactor);
/* Returns once no request uses a cluster that it looked up before this call. For the keeper. */
void pool_await_requests(struct pool *pool);
/* Returns once no reactor is in a lookup that it began before this call. */
void pool_await_lookups(void);
/*
 * At home, when a request for the journal or the root has ended: if its trouble may pass, this
 * starts the timer, which is to send it again. If nobody may wait, the status becomes -ENOLINK.
 */
bool pool_retry_later(struct pool *pool, struct bdev_io *io, struct core_timer *timer);
/* One request to the device, for a control thread. `buffer` is from pool_buffer_alloc(). */
int pool_device_do(struct pool *pool, enum bdev_op op, uint64_t offset, uint64_t length,
		   void *buffer);

/* ---- change.c ---- */

enum pool_change_kind {
	/* Of some blocks of one cluster. */
	POOL_WRITE, /* whole blocks */
	POOL_PATCH, /* part of one block, which is in place in `buffer` + POOL_BLOCK_SIZE */
	POOL_ZERO,
	POOL_FILL,  /* copies in what the layer inherits */
	POOL_MERGE, /* likewise from its parent, `last`, which gives the cluster up */
	/* Of the pool. */
	POOL_RECORDS,
	POOL_COMMIT,
};

struct pool_change {
	/* Set by the caller. */
	struct pool *pool;
	enum pool_change_kind kind;
	void (*done)(struct pool_change *change);
	struct pool_layer *layer;
	struct pool_layer *last; /* a fill looks no further, if this is given */
	struct pool_link *base;	 /* at home */
	uint64_t offset;	 /* in the layer */
	uint64_t length;	 /* or of the records */
	const struct iovec *iov; /* to write */
	uint16_t iov_count;
	void *buffer;		      /* a cluster to copy through; two blocks; or the records */
	int64_t claim;		      /* for records: see pool_transaction_claim() */
	const struct pool_root *root; /* for a commit: what else it changes, or NULL */

	int status; /* -ENOSPC: there is no room, in the pool or under it */

	/* Owned by the home reactor. */
	STAILQ_ENTRY(pool_change) link;
	struct core_reactor *origin; /* where `done` runs; NULL: at home */
	sem_t *waiter;
	struct pool_turn *turn;
	uint32_t index;
	uint64_t mask;			/* the blocks that it has to itself */
	uint64_t todo;			/* of those, still to copy */
	uint64_t run;			/* being read or written */
	uint64_t held, zero, inherited; /* what they have become */
	struct pool_entry entry;	/* as recorded */
	bool has_cluster;
	bool reads_base;
	unsigned phase;
	struct iovec own_iov;
	struct bdev_io io;
};

/* The changes of one cluster take turns here, block by block. */
struct pool_turn {
	struct pool_layer *layer;
	uint32_t index;
	struct pool_entry entry; /* as last recorded, which may be ahead of the map */
	uint32_t cluster;	 /* the entry's, or one that is not recorded yet */
	unsigned writers;	 /* changes that use it, and have made no record */
	uint64_t taken;		 /* blocks */
	uint64_t wanted;	 /* by those waiting */
	struct pool_change_queue waiting;
	LIST_ENTRY(pool_turn) link;
};

struct pool_changes {
	struct core_task task;
	struct pool_change_queue arrived; /* for room in the journal */
	struct pool_change_queue ready;	  /* whose turn has come */
	unsigned count;			  /* past `arrived` */
	unsigned fresh_turns;
	LIST_HEAD(, pool_turn) free_turns, buckets[1024];
	struct pool_turn turns[POOL_CHANGES_MAX];
};

static inline struct pool_change *pool_change_pop(struct pool_change_queue *queue)
{
	struct pool_change *change = STAILQ_FIRST(queue);

	if (change)
		STAILQ_REMOVE_HEAD(queue, link);
	return change;
}

void pool_changes_init(struct pool *pool);
/* On a reactor with an open port. `done` runs later, never inside this call. */
void pool_change_submit(struct pool_change *change);
/* For a control thread: runs changes side by side, and returns the first failure. */
int pool_changes_run(struct pool_change *changes, size_t count);
/* At home: tells the caller. */
void pool_change_end(struct pool_change *change, int status);
/* At home: a change of a cluster has been recorded, or has failed. */
void pool_change_finish(struct pool_change *change, int status);

/* transfer.c, at home: moves the data of a change whose turn has come, and records it. */
void pool_transfer_begin(struct pool_change *change);
/* At home: its record is written, so the map may show it. */
void pool_transfer_publish(struct pool_change *change);

/* ---- journal.c: at home ---- */

struct pool_journal {
	_Atomic uint64_t start;	  /* of what the committed checkpoint may lack */
	_Atomic uint64_t written; /* all before this position is in the maps */
	uint64_t next;		  /* where the next batch goes */
	struct pool_batch *filling, *writing;
	struct pool_change_queue filled, in_writing; /* whose records those are */
	struct core_task task;
	struct core_timer retry;
	struct iovec iov;
	struct bdev_io io;
};

int pool_journal_init(struct pool *pool);
/* Whether one more change of a cluster is sure to fit. */
bool pool_journal_admits(const struct pool *pool);
/* On any thread. */
bool pool_journal_wants_checkpoint(const struct pool *pool);
bool pool_journal_is_full(const struct pool *pool);
void pool_journal_add(struct pool_change *change, const void *records, size_t size);
void pool_journal_add_transaction(struct pool_change *change);

/* ---- commit.c ---- */

struct pool_commit {
	_Atomic uint64_t position; /* as `durable` says */
	struct pool_root durable, next;
	struct pool_change_queue waiting, served;
	bool is_edit; /* this round changes more of the root than the commit */
	void (*then)(struct pool *pool, int status);
	struct core_timer retry;
	struct iovec iov;
	struct bdev_io io;
};

int pool_commit_init(struct pool *pool);
/* At home. */
void pool_commit_add(struct pool_change *change);
/* For control threads. With `root` they hold the lock, and that becomes the pool's root. */
int pool_commit(struct pool *pool, const struct pool_root *root);

/* ---- space.c ---- */

/* The bitmaps have a bit for each cluster. A *released* one is no layer's, but not free yet. */
struct pool_space {
	_Atomic uint64_t *used, *released;
	uint64_t *freeing; /* what the keeper has taken from `released` */
	struct core_dma_region *regions[2];
	_Atomic uint32_t cluster_count;
	_Atomic int64_t free;
	_Atomic int64_t releasing;
	_Atomic int64_t checkpoints; /* clusters, of the last one and of one being written */
	_Atomic int64_t claimed;
	_Atomic uint64_t refused_ns;
	uint32_t cursor; /* at home */
};

#define POOL_NO_CLAIM (-1)

int pool_space_init(struct pool *pool);
void pool_space_destroy(struct pool_space *space);
/* At home: a cluster for the layer, or 0 if there is no room. */
uint32_t pool_space_take(struct pool *pool, const struct pool_layer *layer);
/* Whether the checkpoint has room to grow, and these many clusters can be promised too. */
bool pool_space_admits(const struct pool *pool, int64_t claim);
/* For the lock's holder: a free cluster, by choice the next `after`, or 0; and the way back. */
uint32_t pool_space_take_for_checkpoint(struct pool *pool, uint32_t after);
void pool_space_free_checkpoint(struct pool *pool, struct pool_cluster_list *list);
/* On any thread, once no record that is still to be written names the cluster. */
void pool_space_release(struct pool *pool, uint32_t cluster);
/* For the keeper: frees what was released. It calls `meanwhile` between requests. */
void pool_space_reclaim(struct pool *pool, void (*meanwhile)(struct pool *pool));
/* On standby: a cluster that nothing named is named now, or else it is released. */
void pool_space_toggle(struct pool *pool, uint32_t cluster);
/* On any thread. It fills in the sizes but for `provisioned`, and `is_full`. */
void pool_space_describe(const struct pool *pool, struct pool_info *info);

/* ---- handover.c ---- */

/* For the thread of a takeover; but `has_overflowed` is written at home. */
struct pool_offer_state {
	struct pool_handover *file;
	bool holds_fills, holds_lock, holds_device;
	bool has_overflowed;
};

/* Likewise on standby, and then the keeper's: that may be after the next offer has begun. */
struct pool_inherited_state {
	struct pool_handover *file;
	size_t mapped;
	uint64_t applied; /* bytes of the records */
};

/* At home, while the pool is offered: these are in the journal, and not in the maps yet. */
void pool_handover_add(struct pool *pool, const void *records, size_t size);
/* As pool_image_load(), but from an offer. */
int pool_handover_load(struct pool *pool, struct bdev *device, int fd);
/* Once the pool is set up: releases the clusters that no map names, but that are not free yet. */
void pool_handover_load_space(struct pool *pool);
/* For the keeper, after the standby: records the new owner. */
void pool_handover_end(struct pool *pool);
void pool_handover_unmap(struct pool *pool);

/* ---- The pool ---- */

struct pool_thread {
	pthread_t thread;
	sem_t wake;
	atomic_bool is_woken;
	bool is_running;
};

struct pool {
	struct pool_image image; /* its root and checkpoint are under `lock` */

	/* Fixed. */
	struct bdev_handle *device;
	struct core_reactor *home;
	struct pool_port *home_port;
	struct pool_port *ports; /* by reactor; opened under `ports_lock` */
	uuid_t uuid;
	uint32_t journal_blocks;
	struct pool_owner owner; /* this process */
	bool is_inherited;

	_Atomic int failure;
	_Atomic uint8_t write_flags; /* of what changes a map */
	atomic_bool is_closing;
	atomic_bool must_not_wait;
	_Atomic uint64_t retries_ns[BDEV_TIME_COUNT]; /* the pauses of pool_retry_later() */

	_Alignas(CORE_CACHE_LINE) struct pool_space space;
	struct pool_journal journal;
	struct pool_commit commit;
	struct pool_changes changes;

	/* Held across a step of a merge or a flatten. Only its holder changes parents, or drops. */
	pthread_mutex_t fill_lock;
	pthread_mutex_t fill_turnstile; /* so that one such job cannot starve another */
	/* Held across a transaction or a checkpoint. */
	pthread_mutex_t lock;
	/* Never held while storage is awaited. Writers of layers and of the root hold both. */
	pthread_mutex_t table_lock;
	pthread_mutex_t ports_lock;
	LIST_HEAD(, pool_volume) volumes; /* under `table_lock` */
	pthread_cond_t volume_returned;

	struct pool_thread keeper, merger;
	_Atomic uint64_t reclaims; /* rounds that the keeper has ended */
	atomic_bool is_merging;
	_Atomic int merge_failure;
	atomic_bool checkpoint_fails;

	atomic_bool is_offered, is_halting, is_on_standby;
	struct pool_offer_state offer;
	struct pool_inherited_state inherited;

	/* Under the lock of pool.c. */
	unsigned checkers;
	LIST_ENTRY(pool) link;
};

/* pool.c */

/* At home: from now on nothing can change. The first cause is logged. */
void pool_set_failed(struct pool *pool, int status, const char *cause);
/* Explains an error of the device. */
int pool_fail_io(struct pool *pool, int status);
/* A copy of the pool's name that lasts to the end of the scope. Not under `table_lock`. */
#define POOL_NAME(pool) pool_get_name(pool, (char[POOL_NAME_MAX + 1]){ 0 })
const char *pool_get_name(struct pool *pool, char name[POOL_NAME_MAX + 1]);

/* checkpoint.c */

/* Under the lock. It writes one if the journal wants it. */
void pool_checkpoint_if_due(struct pool *pool);

/* keeper.c */

int pool_threads_start(struct pool *pool);
void pool_threads_stop(struct pool *pool);
/* On any thread, reactors too. */
void pool_thread_wake(struct pool_thread *thread);
/* Sets `write_flags` for the device that the pool has now. */
void pool_study_device(struct pool *pool);

/* merge.c */

#define POOL_FILL_WIDTH 16

/* Fills or merges that run side by side. */
struct pool_fills {
	char *buffers;
	size_t count;
	struct pool_change changes[POOL_FILL_WIDTH];
};

/* Holds `fill_lock` to the end of the scope. */
#define POOL_FILL_SCOPE(pool) \
	CORE_CLEANUP(core_unlock_at) pthread_mutex_t *fill_lock_ = pool_fill_lock(pool)

pthread_mutex_t *pool_fill_lock(struct pool *pool);
/* Adds one like `model`, for the cluster at `index`. Returns whether there is room for another. */
bool pool_fills_add(struct pool_fills *fills, const struct pool_change *model, uint32_t index);
/* Runs and forgets those that were added. */
int pool_fills_run(struct pool_fills *fills);
/* For the merger: drops and merges deleted layers until none is left, or the pool closes. */
int pool_merge_all(struct pool *pool);
/* Under `table_lock`. */
bool pool_has_merges(const struct pool *pool);

/* ---- transaction.c: all under the lock ---- */

/* Records that are applied together or not at all. */
struct pool_transaction {
	struct pool *pool;
	char *records;
	size_t size;
	int64_t claim;
	uint32_t last_id;
	int rc;
	struct pool_layer *dropped; /* for the caller to free, once it is applied */
};

#define POOL_AUTO_END CORE_CLEANUP(pool_transaction_end)

/* A failure of these steps is kept for pool_transaction_write(). */
struct pool_transaction pool_transaction_begin(struct pool *pool);
/* Changes a layer, or with an id of 0 adds one. */
void pool_transaction_put(struct pool_transaction *transaction, const struct pool_spec *spec);
void pool_transaction_drop(struct pool_transaction *transaction, const struct pool_layer *layer);
/* It fails unless the metadata has room to grow, and these many more clusters can be reserved. */
void pool_transaction_claim(struct pool_transaction *transaction, uint64_t clusters);
/* Journals and applies the records. Attached volumes follow their UUIDs to new layers. */
int pool_transaction_write(struct pool_transaction *transaction);
/* That, and a commit. */
int pool_transaction_commit(struct pool_transaction *transaction);
void pool_transaction_end(struct pool_transaction *transaction);

/* ---- Volumes and snapshots that are attached ---- */

struct pool_volume {
	struct pool *pool;
	struct pool_layer *_Atomic layer; /* written under `table_lock` */
	atomic_bool is_read_only;
	atomic_bool is_deleting;
	uuid_t uuid; /* of the layer */
	char bdev_name[BDEV_NAME_MAX + 1];
	struct bdev_monitor monitor;

	pthread_mutex_t base_lock;
	struct bdev_handle *base;     /* it has no bdev unless the volume needs one */
	struct pool_link *base_links; /* by reactor */

	pthread_mutex_t lock; /* held across a pause */
	LIST_HEAD(, pool_channel) channels;

	/* Under `table_lock`. */
	unsigned borrowers;
	LIST_ENTRY(pool_volume) link;
};

struct pool_channel {
	/* Fixed. */
	struct pool_volume *volume;
	struct pool *pool;
	struct pool_port *port;
	struct pool_link *base, *home_base;
	struct core_reactor *reactor;
	struct core_dma_region *parts, *buffers;

	/* Owned by the reactor. */
	struct pool_part *free_parts;
	unsigned fresh_parts;
	unsigned changes; /* writes, discards and zeroing under way */
	bool is_paused;
	bool is_still;		      /* as it last told the thread that pauses it */
	struct bdev_io_queue waiting; /* for parts */
	struct bdev_io_queue paused;

	LIST_ENTRY(pool_channel) link;
};

/* io.c */

#define POOL_SEGMENTS_MAX 128

int pool_channel_init(struct pool_channel *channel);
void pool_channel_release(struct pool_channel *channel);
void pool_submit(void *channel, struct bdev_io *io);
/* Under the pool's lock. Returns with the volume's, once changes wait and none is under way. */
int pool_volume_pause(struct pool_volume *volume);
void pool_volume_resume(struct pool_volume *volume);

/* attach.c */

extern const struct bdev_module pool_module;

/* Under the lock. With no `uuid` the bdev gets a random one. */
int pool_attach_layer(struct pool *pool, struct pool_layer *layer, const char *bdev_name,
		      const uuid_t uuid, struct bdev *base);
/* Under `table_lock`: how the layer is attached, or NULL. */
struct pool_volume *pool_volume_of(const struct pool *pool, const struct pool_layer *layer);
/* Likewise for a name, without that lock. The volume lasts until it is returned. */
struct pool_volume *pool_volume_borrow(struct pool *pool, const char *name);
/* For CORE_CLEANUP. */
void pool_volume_return_at(struct pool_volume **volume);
/* Lets go of the base, if the volume no longer reads through it. */
void pool_volume_drop_base(struct pool_volume *volume);

/* volume.c: under the lock */

int pool_layer_find(struct pool *pool, const char *name, struct pool_layer **layer);
/* Likewise, but it must be of this kind. */
int pool_layer_find_kind(struct pool *pool, const char *name, enum pool_layer_kind kind,
			 struct pool_layer **layer);
/* Gives a new layer its name, time and UUID (NULL or null: a random one), if they are free. */
int pool_spec_identify(struct pool *pool, struct pool_spec *spec, const char *name,
		       const uuid_t uuid);
struct pool_spec pool_spec_deleted(const struct pool_layer *layer);
int pool_layer_check_detached(struct pool *pool, const struct pool_layer *layer);
int pool_layer_delete(struct pool *pool, struct pool_layer *layer);
/* For bdev_control(), and without the lock: gives the bdev its volume's size. */
int pool_volume_follow_size(struct bdev *bdev, void *device, void *unused);

/* snapshot.c */

extern const struct bdev_snapshot_ops pool_snapshot_ops;

/* Under either lock: the volume's snapshot of this name, less any VOLUME@; or NULL. */
struct pool_layer *pool_snapshot_find(const struct pool *pool, const uuid_t volume,
				      const char *name);
int pool_fail_no_snapshot(const struct pool_volume *volume, const char *name);

/* report.c */

/* Under either lock, in bytes: see `used` in pool_volume_info. */
uint64_t pool_layer_used(const struct pool_layer *layer);
void pool_volume_check(void *device);
void pool_volume_sum_times(void *device, struct bdev_times *sum);

/* extent.c */

int pool_get_extent(void *device, const char *since, uint64_t offset, struct bdev_extent *extent);
