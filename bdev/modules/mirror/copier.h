/*
 * The *copier* carries ranges from one bdev to another, many at once. One control thread drives
 * it, and a reactor makes the requests. Ranges that overlap are never under way together.
 */
#pragma once

#include <semaphore.h>

#include "bdev/bdev.h"

#define COPIER_JOBS 64
#define COPIER_CHUNK (256 * CORE_KIB)

enum copier_task {
	COPIER_COPY,	     /* up to a chunk, as are the next two */
	COPIER_COPY_OR_ZERO, /* what reads as zeroes becomes a hole */
	COPIER_COPY_OR_SKIP, /* it is one already */
	COPIER_ZERO,
	COPIER_DISCARD,
	COPIER_FLUSH,
};

struct copier_job {
	enum copier_task task;
	uint64_t offset;
	uint64_t length;
	uint64_t weight; /* the caller's */
};

struct copier;

/* `wakeup` is posted when jobs have ended. */
int copier_open(struct bdev *source, struct bdev *destination, sem_t *wakeup,
		struct copier **copier);
/* Waits for its jobs, however long they take. Accepts NULL. */
void copier_close(struct copier *copier);

/* Returns false if all jobs are taken, or one that overlaps is under way. */
bool copier_start(struct copier *copier, const struct copier_job *job);
/* Returns 1 and a job that has ended, 0 if there is none, or the failure of one. */
int copier_reap(struct copier *copier, struct copier_job *job);
/* Fails if the destination has held a request for longer than this, or a flush than that. */
int copier_check_stall(struct copier *copier, uint64_t timeout_ns, uint64_t flush_timeout_ns);
