/*
 * What ferrule-perf drives. A *target* is a disk with one or more *queues*, each used by one
 * reactor. A queue has a fixed number of *slots*, each with one request and one buffer, and takes
 * and returns them in batches, so that an indirect call is paid once a batch.
 */
#pragma once

#include "core/core.h"

#define PERF_DEPTH_MAX 4096

struct perf_request {
	uint64_t offset;
	uint64_t start_ns;
	bool write;
};

struct perf_queue {
	/* Set by the job before open(). */
	struct core_reactor *reactor;
	struct core_poller *poller; /* to wake when there is something to reap */
	const struct perf_request *requests;

	/* Set by open(). */
	char *buffers;	/* slot after slot, of io_size bytes each */
	int fd;		/* fires when there is something to reap; or -1 */
	bool must_poll; /* neither `fd` nor a wake-up tells of completions */
	bool is_guest;	/* it stands for a guest, and not for the server */
	void *state;
};

/* The same for every queue of every target. */
struct perf_shape {
	unsigned queues;
	unsigned depth;
	uint32_t io_size;
	bool discards; /* in place of reads; only a socket can */
};

struct perf_target;

/* Failures are a negative errno, explained in the calling thread's core_error(). */
struct perf_target_ops {
	/* On the main thread. Queues are opened in order, and closed with nothing in flight. */
	int (*open)(struct perf_target *target, unsigned index, struct perf_queue *queue);
	void (*close)(struct perf_queue *queue);
	/* Optional: fails if the target has gone. */
	int (*check)(struct perf_target *target);
	void (*destroy)(struct perf_target *target);

	/* On the queue's reactor. */
	void (*submit)(struct perf_queue *queue, const uint16_t *slots, unsigned count);
	/* Stores up to `max` finished slots and returns their number. Fails if a request did. */
	int (*reap)(struct perf_queue *queue, uint16_t *slots, unsigned max);
};

struct perf_target {
	const struct perf_target_ops *ops;
	const char *name;
	uint64_t size;
	uint32_t block_size;
	bool read_only;
	struct perf_shape shape;
};

int perf_bdev_create(const char *name, const struct perf_shape *shape, struct perf_target **target);
/* `uri` is as for --disk, and is kept. */
int perf_nvme_create(const char *uri, const struct perf_shape *shape, struct perf_target **target);

struct perf_vhost_options {
	uint64_t timeout_ns; /* for each reply */
	bool interrupts;     /* wait for them and offer EVENT_IDX, as a Linux guest does */
	bool wait;	     /* for a server that does not listen yet */
};

int perf_vhost_create(const char *path, const struct perf_shape *shape,
		      const struct perf_vhost_options *options, struct perf_target **target);

/* Explains that a request failed, and returns -EIO. */
int perf_request_fail(const struct perf_request *request, const char *cause);
