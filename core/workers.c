/* Pools of threads that make blocking calls for reactors. */
#include <errno.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/reactor.h"

struct core_workers {
	/* Reactors push here, newest first. Unlike a ring, a stack is never full. */
	_Atomic(struct core_job *) incoming;
	sem_t waiting; /* one count a job, and one a thread when the pool ends */

	/* Workers alone take the lock. */
	pthread_mutex_t lock;
	struct core_job *ordered; /* oldest first */
	unsigned idle_count;
	unsigned thread_count;
	unsigned max_threads;
	char name[16];
	pthread_t threads[];
};

static void *work(void *arg);

static int add_thread(struct core_workers *workers)
{
	int rc = core_thread_start(&workers->threads[workers->thread_count], workers->name, work,
				   workers);

	if (rc == 0) {
		workers->thread_count++;
		workers->idle_count++;
	}
	return rc;
}

/* Returns NULL when the pool ends. */
static struct core_job *take_job(struct core_workers *workers)
{
	while (sem_wait(&workers->waiting) < 0) {
	}

	CORE_LOCK_SCOPE(&workers->lock);
	struct core_job *job = workers->ordered ? NULL : atomic_exchange(&workers->incoming, NULL);

	while (job) {
		struct core_job *older = job->next;

		job->next = workers->ordered;
		workers->ordered = job;
		job = older;
	}
	job = workers->ordered;
	if (!job)
		return NULL;
	workers->ordered = job->next;
	/* This job may block, so leave a thread for the next. If none can start, the next waits. */
	if (--workers->idle_count == 0 && workers->thread_count < workers->max_threads)
		add_thread(workers);
	return job;
}

static void finish_job(void *arg)
{
	struct core_job *job = arg;

	job->done(job);
}

static void *work(void *arg)
{
	struct core_workers *workers = arg;
	struct core_job *job;
	cpu_set_t cores;

	/* On a reactor's core, a job that takes CPU time would hold up every disk there. */
	core_spare_cores(&cores);
	sched_setaffinity(0, sizeof cores, &cores);
	while ((job = take_job(workers))) {
		job->run(job);
		pthread_mutex_lock(&workers->lock);
		workers->idle_count++;
		pthread_mutex_unlock(&workers->lock);
		core_messages_post(job->reactor, finish_job, job);
	}
	return NULL;
}

int core_workers_create(const char *name, unsigned max_threads, struct core_workers **created)
{
	struct core_workers *workers = calloc(1, sizeof *workers + max_threads * sizeof(pthread_t));

	if (!workers)
		return core_fail(-ENOMEM, "%s: out of memory for workers", name);
	sem_init(&workers->waiting, 0, 0);
	pthread_mutex_init(&workers->lock, NULL);
	workers->max_threads = max_threads;
	snprintf(workers->name, sizeof workers->name, "%s", name);

	int rc = add_thread(workers);

	if (rc < 0)
		free(workers);
	else
		*created = workers;
	return rc;
}

void core_workers_submit(struct core_workers *workers, struct core_job *job)
{
	job->reactor = core_reactor_self();
	job->next = workers->incoming;
	while (!atomic_compare_exchange_weak(&workers->incoming, &job->next, job)) {
	}
	sem_post(&workers->waiting);
}

void core_workers_destroy(struct core_workers *workers)
{
	if (!workers)
		return;
	for (unsigned i = 0; i < workers->thread_count; i++)
		sem_post(&workers->waiting);
	for (unsigned i = 0; i < workers->thread_count; i++)
		pthread_join(workers->threads[i], NULL);
	sem_destroy(&workers->waiting);
	free(workers);
}
