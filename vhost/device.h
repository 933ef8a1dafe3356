/*
 * The device as one front end has set it up: features, memory, rings, inflight area and dirty log.
 * It belongs to the session's thread. A call that changes it returns once every reactor has
 * switched, and starts each ring as soon as that ring has all that it needs.
 */
#pragma once

#include "vhost/admission.h"
#include "vhost/placement.h"
#include "vhost/protocol.h"
#include "vhost/queue.h"
#include "vhost/vhost.h"

struct vhost_vring {
	struct vhost_queue_status status;
	struct vhost_queue *queue; /* while it runs */
	struct vhost_queue
		*next_queue; /* made while the device is held, so that it starts quickly */
	/* For a front end that gives no inflight area, from the ring's start to its stop; or NULL.
	 */
	struct core_dma_region *own_inflight;
	struct vhost_ring_addresses addresses;
	unsigned size; /* 0 until it is given */
	uint16_t base;
	bool has_addresses;
	bool enabled;
	int kick_fd;
	int call_fd;
	int error_fd;
	struct vhost_placement placement; /* under vhost_lock */
};

struct vhost_device {
	/* Set by the session. */
	const struct vhost_controller_info *disk;
	struct core_ratelimit *log_limit;
	const _Atomic struct vhost_coalescing *coalescing;
	const _Atomic enum core_poll_mode *poll_mode;
	struct bdev_handle *handle;
	int socket;
	bool is_stored;	 /* it may outlive the process, so its inflight records must too */
	pid_t front_end; /* 0 if it is outside our pid namespace */

	struct bdev *bdev;  /* a reference to the handle's, as last seen; NULL until it has one */
	bool has_guest;	    /* the front end has started a ring, even one that waits for the bdev */
	bool is_held;	    /* no queue starts, since a predecessor still runs them */
	bool has_run;	    /* a queue has started */
	uint64_t read_size; /* what the front end last read over this connection, or 0 */
	uint64_t announced_size; /* what it has read, or been told to read since a queue started */
	uint64_t features;
	bool copy; /* guest pages are not mapped for DMA */
	int back_channel;
	struct vhost_memory *memory;
	struct core_dma_region *log;
	struct core_dma_region *inflight;
	unsigned inflight_queues;
	unsigned inflight_entries;
	atomic_bool memory_lost;
	atomic_int numa_node; /* of its bdev, or -1 */
	struct vhost_admission admission;

	/* Made on first use. Other threads may read `status` until the device is released. */
	_Atomic(struct vhost_vring *) rings[VHOST_MAX_QUEUES];
	atomic_uint ring_end; /* none has been made from this index on */
};

void vhost_device_init(struct vhost_device *device, const struct vhost_controller_info *disk,
		       struct core_ratelimit *log_limit, int socket);
/* Waits for every request, and lets go of all that the front end gave. */
void vhost_device_shut_down(struct vhost_device *device);
void vhost_device_release(struct vhost_device *device);
/* Stops the rings and forgets them, as a reset of the device does. Memory stays. */
void vhost_device_reset(struct vhost_device *device);
/* On any thread. */
void vhost_device_get_info(struct vhost_device *device, struct vhost_session_info *info);

/* Once it has been set up as a server left it that may have crashed, and before any ring runs. */
void vhost_device_recover(struct vhost_device *device);
/* The handle may have another bdev, or its bdev another size. */
int vhost_device_refresh(struct vhost_device *device);
/* Whether vhost_device_refresh() would tell the front end to read the size. */
bool vhost_device_has_unannounced_size(const struct vhost_device *device);
/* Gives the front end its configuration space. The device has a bdev. */
void vhost_device_describe(struct vhost_device *device, struct virtio_blk_config *config);
bool vhost_device_is_read_only(const struct vhost_device *device);

/* Maps memory that the front end shares. If it is truncated, the session ends. */
int vhost_device_map(struct vhost_device *device, int fd, uint64_t offset, uint64_t size,
		     struct core_dma_region **region);
/* Takes over the table. */
int vhost_device_set_memory(struct vhost_device *device, struct vhost_memory *memory);

int vhost_device_get_ring(struct vhost_device *device, unsigned index, struct vhost_vring **ring);
/* Gives a ring that does not run the inflight region that is in `fd`; with -1, none. */
int vhost_device_set_own_inflight(struct vhost_device *device, struct vhost_vring *ring, int fd);
/* Starts, updates or stops a ring to match what has been set; or all of them. */
int vhost_device_apply_ring(struct vhost_device *device, unsigned index);
int vhost_device_apply(struct vhost_device *device);
/* Waits for the ring's requests. It starts again only with a new kick descriptor. */
void vhost_device_stop_ring(struct vhost_vring *ring);
