/* A queue, as the files that serve it and move it share it. */
#pragma once

#include <semaphore.h>

#include "vhost/queue.h"

/* Why a queue takes no requests. */
enum {
	PAUSED = 1 << 0,   /* by its session */
	QUIESCED = 1 << 1, /* by its handle */
	OWING = 1 << 2,	   /* for requests that an earlier stop took past the rate limits */
	MOVING = 1 << 3,   /* to another reactor */
};

struct vhost_queue {
	/* Owned by `reactor` while the poller is added. */
	struct vhost_ring ring;
	struct core_poller poller;
	struct core_patience patience;
	struct core_task publish;
	struct bdev_handle_channel storage;
	struct vhost_blk_policy policy;
	unsigned in_flight; /* taken, and not yet published */
	int call_fd;
	int error_fd;
	uint8_t halted;
	bool draining; /* the session's thread waits for `drained` */
	bool break_reported;
	uint8_t danger; /* as its witness was last told */
	struct vhost_queue_options options;
	struct vhost_coalescer coalescer;
	struct core_timer held_interrupt; /* runs while the guest is owed one */
	uint64_t last_interrupt_ns;	  /* kept only while coalescing */
	struct bdev_user user;
	struct core_timer repayment; /* runs while it is OWING */

	/* For the session's thread. */
	struct core_reactor *reactor;
	struct bdev_channel *early_channel; /* until it starts, so that the handle's is ready */
	const struct vhost_queue_setup *next_setup;
	sem_t drained;
};

static inline struct vhost_blk_request *request_of(struct vhost_chain *chain)
{
	return CORE_CONTAINER_OF(chain, struct vhost_blk_request, chain);
}

/* On its reactor. It sends any interrupt that is owed, and asks the guest for kicks. */
void vhost_queue_stop_polling(struct vhost_queue *queue);
/* Likewise: tells the log and the front end, once, why the ring is broken. */
void vhost_queue_report_break(struct vhost_queue *queue);
