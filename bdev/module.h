/*
 * What a bdev module provides and may use. The layer checks, splits and bounces, so a module sees
 * only requests that are in range, not empty (but for flushes), allowed, and within its limits.
 */
#pragma once

#include <errno.h>

#include "bdev/bdev.h"
#include "bdev/reopen.h"
#include "bdev/snapshot.h"

/* What the device can take in one request. Zero means no limit. */
struct bdev_limits {
	uint64_t max_transfer; /* bytes of a read or write; a multiple of the block size */
	uint64_t max_discard;  /* likewise */
	uint64_t max_zeroes;   /* likewise */
	uint64_t boundary;     /* no read or write crosses a multiple of this disk offset */
	uint32_t max_segments;
	uint32_t alignment; /* of each buffer's address and length; a power of two, up to a page */
	uint32_t
		gap_size; /* buffers meet only at multiples of this power of two, as in PRP lists */
	bool native_fua;  /* writes honour BDEV_IO_FUA; otherwise the layer follows with a flush */
	/*
	 * The module sees only multiples of this power of two, which divides the bdev's size and
	 * the limits above. It is for a device whose blocks are larger than the bdev's; 0: the
	 * same.
	 */
	uint32_t device_block_size;
	/*
	 * The module sees any multiple of a sector. A layer that passes these on leaves them to the
	 * lock of its base, which orders them with those of the base's other layers.
	 */
	bool takes_sectors;
	/* How long a dead server's write may still land, at first. A layer has its base's. */
	uint64_t fence_ns;
};

/* Those of one channel. */
struct bdev_witnesses {
	enum bdev_danger danger;
	LIST_HEAD(, bdev_witness) list;
};

void bdev_witnesses_tell(struct bdev_witnesses *witnesses, enum bdev_danger danger);

/*
 * Where a module tells of its storage's health. Zero it, keep it in the device and name it in the
 * definition. The layer owns the fields. It is deaf before registration, and once `destroy` runs.
 */
struct bdev_monitor {
	struct bdev *bdev; /* the module's `check` may read it */
	unsigned troubles; /* atomic */
	char *causes[BDEV_TROUBLE_COUNT];
	char *remedies[BDEV_TROUBLE_COUNT];
	struct bdev_space space;
	struct bdev_spell spells[BDEV_TROUBLE_COUNT];
	_Atomic unsigned held_count; /* of requests that wait for room; the module may read it */
	bool is_due;
	uint64_t check_start_ns; /* 0: none is running */
	uint64_t checked_ns;	 /* when the last one that has ended began */
	TAILQ_ENTRY(bdev_monitor) link;
};

/* These are for any thread, reactors too. A trouble is logged when it begins and when it ends. */
void bdev_trouble_set(struct bdev_monitor *monitor, enum bdev_trouble trouble, const char *remedy,
		      const char *cause_format, ...) CORE_PRINTF(4, 5);
/* It costs one load if there is no such trouble. */
void bdev_trouble_clear(struct bdev_monitor *monitor, enum bdev_trouble trouble);
void bdev_space_set(struct bdev_monitor *monitor, const struct bdev_space *space);

struct bdev_module {
	const char *name;
	const char *product;
	bool is_device;	    /* it keeps data, and not on another bdev */
	bool keeps_nothing; /* its reads do not touch their buffers */
	bool is_envelope;   /* a layer that bdev_get_stored() looks under */
	bool adds_delay;    /* a layer that holds requests itself, and not because its base does */

	/* On the channel's reactor. `channel` is what open_channel() gave. */

	/*
	 * Takes the request, queueing it if the device is full, and ends it with
	 * bdev_io_complete(), now or later. Until then `next` and `scratch` are the module's. A
	 * discard or zeroing that the device cannot do ends with -EOPNOTSUPP: the layer drops the
	 * one and writes the other.
	 */
	void (*submit)(void *channel, struct bdev_io *io);
	/* Optional. Runs once after each batch of submits: the place for a doorbell or system call.
	 */
	void (*commit)(void *channel);
	/* For a device that is plain memory: see bdev_locate(). */
	void *(*locate)(void *channel, uint64_t offset);
	/* For a layer: passes bdev_hurry() on. */
	void (*hurry)(void *channel);
	/* For a layer that passes sectors on: from now, tell these of the danger on its base. */
	void (*relay_danger)(void *channel, struct bdev_witnesses *witnesses);
	/*
	 * For a device at the end of paths: how many requests wait for one, or UINT_MAX while any
	 * would. It is asked only from time to time: see bdev_paths_changed().
	 */
	unsigned (*count_pathless)(void *channel);

	/*
	 * Optional: looks at the storage, and tells the monitor. It may block. It runs on a thread
	 * of the layer's, beside any call but `destroy` and itself. See bdev_check_health().
	 */
	void (*check)(void *device);
	/*
	 * Optional, and likewise on any control thread: see bdev_get_extent(). `extent` starts as
	 * the whole range of changed data, and the layer cuts the answer to whole sectors of that.
	 */
	int (*get_extent)(void *device, const char *since, uint64_t offset,
			  struct bdev_extent *extent);
	/* Optional, likewise: bdev_sum_times() of what it is stored on, if that is no `base`. */
	void (*sum_times_under)(void *device, struct bdev_times *sum);
	const struct bdev_snapshot_ops *snapshots; /* optional */
	/* Optional, likewise, for storage that servers can share: see bdev_exclude_others(). */
	int (*exclude)(void *device, bool on);
	/* Optional, likewise: see bdev_check_unread(). */
	int (*check_unread)(void *device);
	/* Optional, likewise: see bdev_list_marks(). */
	void (*list_marks)(void *device, void (*add)(void *arg, const char *mark), void *arg);

	/* On control threads, never two at once for one bdev. All but `destroy` are optional. */

	/* Without it, `channel` is the device. */
	int (*open_channel)(void *device, struct core_reactor *reactor, void **channel);
	/* No request is in flight. */
	void (*close_channel)(void *device, void *channel);
	/*
	 * For devices that do DMA: see bdev_map(). A region may be mapped twice, and is unmapped as
	 * often. Layers pass BDEV_IO_COPY on; a device never sees it.
	 */
	int (*map)(void *device, struct core_dma_region *region);
	void (*unmap)(void *device, struct core_dma_region *region);
	/* Deletion has begun and will wait for all requests: let go of those held on purpose. */
	void (*begin_delete)(void *device);
	/* Every channel is closed and every region unmapped. */
	void (*destroy)(void *device);
};

struct bdev_definition {
	const struct bdev_module *module;
	void *device;
	struct bdev_info info; /* but for `module`, `product` and `deleted` */
	struct bdev_limits limits;
	struct bdev_monitor *monitor; /* optional */
	/*
	 * A layer names the bdev under it. It is then deleted before that one, and resized with it
	 * if it reached to that one's end.
	 */
	struct bdev *base;
	bool keeps_size; /* a layer that is never resized with its base */
	/* Both make it an image. `reopen` asks for what bdev_image_reopen() says, and never waits.
	 */
	struct bdev_image_id image_id;
	void (*reopen)(const char *name, uint64_t serial);
	bool was_fenced; /* see bdev_image_was_fenced() */
};

/*
 * Checks the name and geometry and publishes the bdev. On success `destroy` will release the
 * device; on failure the caller does.
 */
int bdev_register(const struct bdev_definition *definition);

/*
 * Runs `function` on the device of a module's bdev, as one of the control calls above.
 * -ENODEV if that module has no bdev of this name.
 */
int bdev_control(const char *name, const struct bdev_module *module,
		 int (*function)(struct bdev *bdev, void *device, void *arg), void *arg);
/* Inside bdev_control(): returns once every channel and listener knows the new size. */
void bdev_resize(struct bdev *bdev, uint64_t size);
/* Likewise. A guest is told when it next connects; a layer stays as it was made. */
void bdev_set_read_only(struct bdev *bdev, bool read_only);

/*
 * Likewise, in a process that is about to exit: waits for the module's calls that run beside these,
 * such as `get_extent`, and holds later ones for good. Returns false at the deadline.
 */
bool bdev_retire_device(struct bdev *bdev, uint64_t deadline_ns);

/* Tells listeners of BDEV_EVENT_CUT. Not for reactors. */
void bdev_announce_cut(const char *name);

/* Has `count_pathless` asked from now until it finds none. Not for reactors. */
void bdev_paths_changed(struct bdev *bdev);

/* The bdev has gained a path on which a dead server's write may land for this long. */
void bdev_raise_fence(struct bdev *bdev, uint64_t fence_ns);

/* Marks the requests that the reshaper makes, which are no user's and are not counted. */
#define BDEV_IO_PART (1 << 7)

/*
 * A status for a write or zeroing that has a `user`, from a module that has a monitor. The layer
 * holds the request and submits it again, until it fits or its user has had to stop.
 */
#define BDEV_NO_ROOM (-EXFULL)

/*
 * For a layer that changes every byte, on the channel's reactor: where this offset of a RAM disk
 * lies, or NULL. A request of whole blocks that has that as its buffer copies nothing. It must be
 * submitted in the same turn, and the address serves until its `done` returns.
 */
void *bdev_locate(struct bdev_channel *channel, uint64_t offset);

/* On the request's reactor. */
void bdev_io_complete(struct bdev_io *io, int status);

/* Likewise: since when its user has been waiting for it in order to stop, or 0. */
static inline uint64_t bdev_io_stop_ns(const struct bdev_io *io)
{
	return io->user ? io->user->stop_ns : 0;
}

/* A first-in, first-out list of requests, linked through `next`. Zero it to start. */
struct bdev_io_queue {
	struct bdev_io *head;
	struct bdev_io *tail;
};

static inline void bdev_io_queue_push(struct bdev_io_queue *queue, struct bdev_io *io)
{
	io->next = NULL;
	if (queue->head)
		queue->tail->next = io;
	else
		queue->head = io;
	queue->tail = io;
}

static inline struct bdev_io *bdev_io_queue_pop(struct bdev_io_queue *queue)
{
	struct bdev_io *io = queue->head;

	if (io)
		queue->head = io->next;
	return io;
}
