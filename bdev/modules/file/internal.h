/* What the aio and uring bdevs share: everything but the engine that moves the data. */
#pragma once

#include <stdatomic.h>
#include <sys/types.h>

#include "bdev/module.h"
#include "bdev/modules/file/file.h"

struct file_engine;
struct statx;

/* Somebody who may be waiting for a file's storage. */
struct file_wait {
	_Atomic uint64_t since_ns; /* the last sign of life; 0: nothing is awaited */
	LIST_ENTRY(file_wait) link;
};

struct file_watch {
	pthread_mutex_t lock;		/* held while the size is looked at */
	struct bdev_file_history known; /* its size and cut are also read atomically */
	char name[BDEV_NAME_MAX + 1];
	void (*remember)(const char *name, const struct bdev_file_history *history);
};

struct file_device {
	const struct file_engine *engine;
	char *path;
	int fd;	      /* carries all I/O, so its locks last as long as any request */
	int alive_fd; /* carries none, so its lock ends with the process; or -1 */
	int claim_fd; /* holds a block device against mounting; or -1 */
	bool is_block;
	bool read_only;
	bool fail_when_full;
	bool use_engine; /* atomic: the file takes direct I/O with RWF_NOWAIT */
	uint32_t block_size;
	uint32_t
		alignment; /* of direct I/O, in the file and in memory; 0: the page cache is used */
	struct core_workers *workers;
	struct core_ratelimit log_limit;
	struct file_watch watch;
	struct bdev_monitor monitor;

	/* For workers. One sync runs at a time, because the kernel reports an error only once. */
	pthread_mutex_t sync_lock;
	uint64_t syncs_begun; /* atomic */
	bool sync_failed;

	/* Fixed: what other servers can tell this file by. */
	uint64_t identity;
	off_t slot; /* of its writer's locks; 0 if it is read-only */

	pthread_mutex_t exclusions_lock;
	int exclusions;

	pthread_mutex_t waits_lock;
	LIST_HEAD(, file_wait) waits;
};

/* A file system or block device, as one engine uses it. Its files stall together. */
struct file_volume {
	/* Reactors write these only when a call sticks or comes back. */
	atomic_uint stuck_calls;
	_Atomic uint64_t rest_until_ns; /* the engine is not used before then */
	_Atomic uint64_t rest_ns;

	/* They call the engine for a reactor that is tied elsewhere. NULL for a block device. */
	struct core_workers *submitters;
	dev_t device;
	const struct file_engine *engine;
	unsigned users;
	LIST_ENTRY(file_volume) link;
};

#define FILE_BATCH_MAX 32

/* Writes that a worker starts together, because they may block. They count as in the engine. */
struct file_batch {
	unsigned refusals; /* of writes with RWF_NOWAIT, in a row */
	unsigned untried;  /* writes that have come here at once, since the last that was tried */
	struct bdev_io_queue waiting;
	struct core_task send;
	uint64_t rest_until_ns; /* no batch is sent before then; 0 if the last sample was good */
	unsigned sample_writes;
	unsigned count; /* of `writes`; while it is not 0, a worker has the fields below */

	struct core_job job;
	unsigned started;
	unsigned sample_sleeps;
	bool was_cut;
	struct bdev_io *writes[FILE_BATCH_MAX];
};

/* The start of an engine's channel. Owned by its reactor. */
struct file_channel {
	struct core_poller poller; /* its `fd` is an eventfd for the engine to signal */
	struct file_device *file;
	struct file_volume *volume;
	unsigned in_engine;
	unsigned queued; /* of those, how many the kernel has yet to take */
	/*
	 * Another thread is in the engine's `submit`. Nothing is queued or reaped meanwhile, so the
	 * requests of that call keep the channel, the file and their buffers alive.
	 */
	bool away;
	int result;		      /* of `submit`; written by the thread that calls it */
	struct bdev_io_queue waiting; /* for room in the engine */
	struct core_task send;
	struct core_risky_call call;
	struct core_tie tie;
	struct file_wait wait;
	struct core_job job;
	struct file_batch batch;
};

/* An engine does only reads and writes, and for a reactor only with RWF_NOWAIT. */
struct file_engine {
	struct bdev_module module;
	size_t channel_size;
	unsigned depth;
	unsigned batch;	  /* the most that can be queued */
	bool ties_thread; /* see struct core_tie */

	/* On control threads. `open` may set the poller's `arm` and `disarm`. */
	int (*open)(struct file_channel *channel);
	void (*close)(struct file_channel *channel);

	/* On the reactor. Each request that is queued ends in file_channel_finish(). */
	void (*queue)(struct file_channel *channel, struct bdev_io *io);
	/* The system call alone, on any thread. The reactor passes its result to `submitted`. */
	int (*submit)(struct file_channel *channel);
	/* Updates `queued`. */
	void (*submitted)(struct file_channel *channel, int result);
	bool (*reap)(struct file_channel *channel);

	/*
	 * Optional. On a worker, beside any of the above, and it may block. Returns how many writes
	 * it has started, or an error. `reap` ends those with file_batch_finish().
	 */
	int (*start_writes)(struct file_channel *channel, struct bdev_io *const *writes,
			    unsigned count);
};

#define FILE_MODULE(module_name, product_name)       \
	{                                            \
		.name = (module_name),               \
		.product = (product_name),           \
		.is_device = true,                   \
		.submit = file_channel_submit,       \
		.commit = file_channel_commit,       \
		.check = file_check,                 \
		.get_extent = file_get_extent,       \
		.exclude = file_exclude,             \
		.check_unread = file_check_unread,   \
		.list_marks = file_list_marks,       \
		.open_channel = file_channel_open,   \
		.close_channel = file_channel_close, \
		.destroy = file_destroy,             \
	}

extern const struct file_engine file_aio_engine, file_uring_engine;

int file_create(const struct file_engine *engine, const struct bdev_file_options *options);
void file_destroy(void *device);
void file_check(void *device);
int file_exclude(void *device, bool on);
int file_check_unread(void *device);
void file_list_marks(void *device, void (*add)(void *arg, const char *mark), void *arg);
int file_get_extent(void *device, const char *since, uint64_t offset, struct bdev_extent *extent);

/* Tells the monitor of the file system's free space, and whether it is full. */
void file_check_space(struct file_device *file);
/* On a worker. Returns the status that the request ends with, which may be BDEV_NO_ROOM. */
int file_note_full(struct file_device *file, const struct bdev_io *io, int status);

/* The sector of the drive that holds a file; 0 if there is no one drive, as for btrfs or NFS. */
unsigned file_drive_sector(const struct statx *status);
/* Sets `alignment` and `use_engine`. `sector` is the block device's own, or the above. */
int file_choose_direct(struct file_device *file, const struct statx *status, unsigned sector);

int file_identify(const struct file_device *file, const struct statx *status,
		  struct bdev_image_id *id);

/* Once the file is open, and once the size that is to be served is known. */
void file_watch_start(struct file_device *file, const struct bdev_file_options *options,
		      uint64_t identity);
void file_watch_serve(struct file_device *file, uint64_t size);
/* Tells the monitor whether the image is truncated, replaced or deleted. It may block. */
void file_watch_check(struct file_device *file);
/* On a worker: performs a request, unless it reaches what was cut off. */
int file_watch_perform(struct file_device *file, const struct bdev_io *io,
		       int (*perform)(struct file_device *file, const struct bdev_io *io));
/* Likewise, before and after starting several writes: whether nothing has been cut off. */
bool file_watch_is_whole(struct file_device *file, struct bdev_io *const *started, unsigned count);
/* Whether a write stops short of the end, and so cannot hide a cut by growing the file again. */
bool file_watch_is_inside(const struct file_device *file, const struct bdev_io *write);
/* Looks afresh, and returns how much of what is served has never been cut off. */
uint64_t file_watch_intact_size(struct file_device *file);
/* Before and after a resize. The first refuses a size that takes in what was cut off. */
int file_watch_check_size(struct file_device *file, uint64_t size);
void file_watch_set_size(struct file_device *file, uint64_t size);

/* Applies the guards, takes the locks, and waits for the I/O of dead servers to end. */
int file_guard(struct file_device *file, const struct bdev_file_options *options);

/* For control threads. */
int file_volume_get(const struct file_device *file, struct file_volume **volume);
void file_volume_put(struct file_volume *volume);
/* On a reactor: one of its calls is stuck, and has come back. */
void file_volume_begin_stall(struct file_volume *volume);
void file_volume_end_stall(struct file_volume *volume);

/* For workers and control threads. */
void file_wait_add(struct file_device *file, struct file_wait *wait);
void file_wait_remove(struct file_device *file, struct file_wait *wait);
/* Tells the monitor whether any of them has waited too long. It never blocks. */
void file_check_stall(struct file_device *file);

int file_channel_open(void *device, struct core_reactor *reactor, void **opened);
void file_channel_close(void *device, void *opened);
void file_channel_submit(void *opened, struct bdev_io *io);
void file_channel_commit(void *opened);
/* `result` is a count of bytes or a negative errno. A write that would block joins a batch. */
void file_channel_finish(struct file_channel *channel, struct bdev_io *io, long result);
/* Likewise, but whatever is not done gets a worker of its own. */
void file_channel_end(struct file_channel *channel, struct bdev_io *io, long result);
/* Follows such calls, unless `reap` or `submitted` made them. */
void file_channel_advance(struct file_channel *channel);

void file_batch_init(struct file_batch *batch);
/* Takes a write that would block, or returns false. */
bool file_batch_add(struct file_channel *channel, struct bdev_io *io);
/* Likewise for any request, if the kernel is all but sure to refuse it. */
bool file_batch_add_untried(struct file_channel *channel, struct bdev_io *io);
void file_batch_finish(struct file_channel *channel, struct bdev_io *io, long result);
