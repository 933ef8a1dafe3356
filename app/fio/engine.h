/*
 * An I/O engine for fio. Each job borrows a reactor, and so submits to its own channels and polls
 * them on its own thread. A function that returns a negative errno explains it in core_error().
 */
#pragma once

/* fio's headers depend on what its configure script found. */
#include <config-host.h>

#include <fio.h>

#include "bdev/bdev.h"

struct engine_options {
	void *thread; /* fio's: it takes an option at offset 0 for one that is not stored */
	char *config;
	char *ignored;
	char *rpc_address, *zone_reset, *zone_append; /* SPDK's, to be refused by name */
};

/* The one symbol that is exported. */
extern struct ioengine_ops ioengine;

/* run.c: what the jobs of one fio process share. */

/* The first call starts the reactors and loads the config; it lasts until fio exits. */
int engine_run_prepare(struct thread_data *td);
/* A reactor that no other job has. */
int engine_run_claim(struct core_reactor **reactor);
void engine_run_unclaim(struct core_reactor *reactor);
/* Whether the user has asked fio to stop. */
bool engine_run_interrupted(void);
/* Shows core_error() unless another job just did, and fails the job. Returns 1, as fio expects. */
int engine_run_fail(struct thread_data *td, int rc);

/* check.c: users' mistakes. */

/* Refuses a job that cannot run here. Its files then have their sizes. */
int engine_check_job(struct thread_data *td);
/* Returns a reference to the bdev that a file names, if the job can use it, and sets its size. */
int engine_check_file(struct thread_data *td, struct fio_file *file, struct bdev **bdev);

/* job.c: fio's calls on the thread of a job. */

int engine_job_init(struct thread_data *td);
int engine_job_start(struct thread_data *td);
void engine_job_cleanup(struct thread_data *td);
int engine_job_open_file(struct thread_data *td, struct fio_file *file);
int engine_job_alloc_buffers(struct thread_data *td, size_t size);
void engine_job_free_buffers(struct thread_data *td);
enum fio_q_status engine_job_queue(struct thread_data *td, struct io_u *io_u);
int engine_job_commit(struct thread_data *td);
int engine_job_reap(struct thread_data *td, unsigned min, unsigned max,
		    const struct timespec *timeout);
struct io_u *engine_job_event(struct thread_data *td, int index);
