/* A running virtqueue: a ring on a reactor, feeding a bdev channel. For its session's thread. */
#pragma once

#include <stdatomic.h>

#include "bdev/handle.h"
#include "vhost/blk.h"
#include "vhost/coalesce.h"

/* What may change while a queue runs. The caller keeps all that it refers to until it is replaced.
 */
struct vhost_queue_setup {
	struct vhost_ring_setup ring;
	struct vhost_blk_policy policy;
	int call_fd; /* or -1 */
	int error_fd;
};

/* How a queue is doing, for any thread to read. It outlasts the queue. */
struct vhost_queue_status {
	_Alignas(CORE_CACHE_LINE) atomic_uint in_flight;
	atomic_bool running;
	atomic_uint completed; /* it wraps */
	atomic_uint reactor;   /* the index, while it runs */
};

struct vhost_queue_options {
	const char *disk; /* for the log */
	struct core_ratelimit *log_limit;
	unsigned index;
	int kick_fd;
	struct vhost_inflight_region *inflight;	    /* or NULL */
	struct vhost_inflight_region *own_inflight; /* used in its place; or NULL */
	unsigned inflight_entries;
	struct bdev_handle *handle;
	const atomic_bool
		*memory_lost; /* once it is set, what is read from the guest is not data */
	struct vhost_queue_status *status;
	const _Atomic struct vhost_coalescing *coalescing;
	const _Atomic enum core_poll_mode *poll_mode;
};

struct vhost_queue;

/* Does the slow part of a start, and touches nothing that the front end shares. */
int vhost_queue_create(unsigned size, const cpu_set_t *cpumask, struct bdev *bdev,
		       struct vhost_queue **queue);
/* For one that has not started. Accepts NULL. */
void vhost_queue_free(struct vhost_queue *queue);
int vhost_queue_start(struct vhost_queue *queue, const struct vhost_queue_options *options,
		      const struct vhost_queue_setup *setup);
/* Takes no more requests, and returns when the guest has the completions of all those taken. */
void vhost_queue_pause(struct vhost_queue *queue);
/* Returns once the reactor has switched, and ends a pause. Pause first to take memory away. */
void vhost_queue_update(struct vhost_queue *queue, const struct vhost_queue_setup *setup);
/*
 * Has the reactor on `cpu` serve it, once the requests taken so far have completed. If they are
 * slow it fails with -EBUSY. After a failure the queue goes on where it was.
 */
int vhost_queue_move(struct vhost_queue *queue, int cpu);
/* These two act only on the queue's reactor. The first stops an idle queue until an update. */
void vhost_queue_freeze(struct vhost_queue *queue);
/* Before any bdev serves again: restores what the inflight area said of late blocks. */
void vhost_queue_thaw(struct vhost_queue *queue);
/* On any thread: whether every running queue keeps its requests in an inflight area. */
bool vhost_queues_can_resume(void);
/* Pauses and frees the queue. Returns the index of the first request that it did not take. */
uint16_t vhost_queue_stop(struct vhost_queue *queue);
