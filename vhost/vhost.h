/*
 * The vhost-user-blk server. A *controller* is a socket that offers one bdev; a *session* is one
 * front end's connection to it. All calls are for control threads, and explain a failure in
 * core_error().
 */
#pragma once

#include <sys/types.h>

#include "bdev/reopen.h"

#define VHOST_NAME_MAX 255
#define VHOST_PATH_MAX 107
#define VHOST_SERIAL_MAX 20
#define VHOST_MAX_CONTROLLERS 320
#define VHOST_MAX_QUEUES 256
#define VHOST_MAX_QUEUE_SIZE 32768
#define VHOST_MAX_RING_ENTRIES 1048576 /* of all a disk's queues together */
#define VHOST_MAX_REGIONS 512
#define VHOST_MAX_SEGMENTS 2048 /* buffers in one request */

/* Call it once, after core_start(). */
int vhost_start(void);
/*
 * Says that the server is about to stop. A request whose storage is then taken away is not failed,
 * but stays in the inflight area for the next server.
 */
void vhost_announce_stop(void);
/*
 * Stops taking requests, waits for those in flight, ends every session and removes the sockets.
 * Connections that are in a store (store.h) stay open there.
 */
void vhost_stop(void);

struct vhost_controller_options {
	const char *name;
	const char *socket_path; /* a stale socket there is replaced; a live one is an error */
	const struct core_access *access; /* NULL: all unset */
	struct bdev *bdev;  /* NULL: listen now, and serve from vhost_controller_set_bdev() on */
	const char *serial; /* NULL: the bdev's name, cut to VHOST_SERIAL_MAX */
	const cpu_set_t *cpumask; /* the reactors that its queues may use; NULL: all */
	bool read_only;
	bool copy;	  /* never pin guest pages for DMA, as a guest with a balloon needs */
	bool emulate_512; /* present larger blocks as physical ones, made of 512-byte sectors */
	enum core_poll_mode poll_mode;
	/*
	 * Optional. Told when a front end starts its first ring, and when its connection ends,
	 * unless vhost_stop() ends it. It runs on the session's thread with no lock held, and must
	 * be brief.
	 */
	void (*guest_changed)(const char *name, bool connected);
	/* The image that the last guest ran on, if that is known. Likewise told of another. */
	struct bdev_image_id last_image;
	void (*image_changed)(const char *name, struct bdev_image_id id);
};

int vhost_controller_create(const struct vhost_controller_options *options);
/* Fails as that would for bad options, and changes nothing. */
int vhost_controller_check(const struct vhost_controller_options *options);
/*
 * Serves `bdev` from now on. A connected guest carries on, and is told if the size differs. -EBUSY
 * if it would see another block size or lose the right to write; -ETIMEDOUT if the present bdev
 * holds one of its requests for two seconds. After a failure nothing has changed.
 */
int vhost_controller_set_bdev(const char *name, struct bdev *bdev);
/* Leaves it with no bdev. -EBUSY as for vhost_controller_delete(). */
int vhost_controller_release_bdev(const char *name);
/* Gives a guest that waits for its own image what is at the path. -EINVAL if none waits. */
int vhost_controller_accept_image(const char *name);
/* -EBUSY while a front end is connected, or its requests are still draining. */
int vhost_controller_delete(const char *name);
/* Likewise, but it disconnects a front end, and waits for its requests. */
int vhost_controller_abort(const char *name);

#define VHOST_COALESCING_MAX_US 1000000
#define VHOST_COALESCING_MIN_IOPS 100

/* Aligned, so that a reactor reads both fields at once. */
struct vhost_coalescing {
	_Alignas(8) uint32_t delay_base_us; /* 0: every interrupt is sent at once */
	uint32_t iops_threshold;	    /* of each queue */
};

/* Whether vhost_controller_set_coalescing() would take these values. */
int vhost_coalescing_check(const char *name, struct vhost_coalescing coalescing);
/* Spaces out the interrupts of busy queues, from their next completions on. */
int vhost_controller_set_coalescing(const char *name, struct vhost_coalescing coalescing);

/* Returns once its running queues follow the mode. */
int vhost_controller_set_poll_mode(const char *name, enum core_poll_mode mode);

/* Whether busy queues move by themselves to reactors that have room. At first they do. */
void vhost_set_balancing(bool enabled);
/* Moves a running queue to the reactor on `cpu`. After -EBUSY it goes on where it was. */
int vhost_controller_move_queue(const char *name, unsigned index, unsigned cpu);

struct vhost_queue_info {
	unsigned index;
	int cpu;
	unsigned in_flight;
	unsigned moves; /* in this session */
};

/* Describes the queues that run, and returns how many. */
unsigned vhost_controller_list_queues(const char *name,
				      struct vhost_queue_info list[VHOST_MAX_QUEUES]);

struct vhost_session_info {
	int vid;		/* the connection's number in librte_vhost */
	unsigned id;		/* counts this controller's sessions */
	pid_t pid;		/* the front end's; 0 if it is outside our pid namespace */
	unsigned queues;	/* set up by the front end */
	unsigned running;	/* being served */
	unsigned in_flight;	/* requests */
	const char *wait_cause; /* why its guest is kept from the image, and the remedy; or NULL */
};

struct vhost_controller_info {
	char name[VHOST_NAME_MAX + 1];
	char socket_path[VHOST_PATH_MAX + 1];
	char bdev_name[VHOST_NAME_MAX + 1]; /* empty until it has had one */
	char serial[VHOST_SERIAL_MAX + 1];
	cpu_set_t cpumask;
	bool read_only;
	bool copy;
	bool emulate_512;
	struct vhost_coalescing coalescing;
	enum core_poll_mode poll_mode;
	uint64_t queue_moves;
	bool bdev_present; /* false while it is awaited, and after it is deleted */
	bool connected;
	struct vhost_session_info session; /* if connected */
};

/* Returns the number of controllers, and a snapshot of them, oldest first, to free(). */
int vhost_controller_list(struct vhost_controller_info **list);
