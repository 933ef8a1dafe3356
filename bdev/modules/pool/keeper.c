/* The two threads of an open pool, which do what no caller waits for. */
#include <string.h>

#include "bdev/modules/pool/internal.h"

#define TICK_NS (2 * CORE_SEC)
#define SETTLE_POLL_US 500

void pool_thread_wake(struct pool_thread *thread)
{
	if (!atomic_exchange(&thread->is_woken, true))
		sem_post(&thread->wake);
}

/* Returns false once the pool is closing. */
static bool rest(struct pool *pool, struct pool_thread *thread, uint64_t until_ns)
{
	struct timespec end = core_time_at(until_ns);

	sem_clockwait(&thread->wake, CLOCK_MONOTONIC, &end);
	thread->is_woken = false;
	return !pool->is_closing;
}

/*
 * A drive or a target can lose power while this host stays up, and a record that was kept must not
 * then outlive its data. On one with no volatile cache, FUA costs nothing.
 */
void pool_study_device(struct pool *pool)
{
	struct bdev *bdev = bdev_handle_get_bdev(pool->device), *base;
	struct bdev_info info;

	for (; (base = bdev_get_base(bdev)); bdev = base)
		bdev_put(bdev);
	bdev_get_info(bdev, &info);
	pool->write_flags = strcmp(info.module, "nvme") == 0 ? BDEV_IO_FUA : 0;
	bdev_put(bdev);
}

static void keep_journal(struct pool *pool)
{
	if (pool_journal_wants_checkpoint(pool) && !pool->is_halting) {
		CORE_LOCK_SCOPE(&pool->lock);
		pool_checkpoint_if_due(pool);
	}
}

static void warn_if_low(struct pool *pool, bool *was_low)
{
	struct pool_info info;

	pool_get_info(pool, &info);
	if (info.is_low && !*was_low)
		core_log(CORE_LOG_WARNING,
			 "pool %s: only %llu of %llu MiB are free, and writes will wait when none "
			 "is; grow the pool, or delete snapshots or volumes",
			 info.label.name, info.free / CORE_MIB, info.total / CORE_MIB);
	/* A pool that hovers at the mark is not worth a line each time. */
	*was_low = info.is_low || (*was_low && info.free < info.total / 8);
}

/* Returns false if the pool closes first. */
static bool stand_by(struct pool *pool, struct pool_thread *thread)
{
	while (pool->is_on_standby)
		if (!rest(pool, thread, core_clock() + TICK_NS))
			return false;
	return true;
}

static void *run_keeper(void *arg)
{
	struct pool *pool = arg;
	uint64_t tick_ns = core_clock() + TICK_NS;
	bool was_low = false;

	if (!stand_by(pool, &pool->keeper))
		return NULL;
	if (pool->is_inherited)
		pool_handover_end(pool);
	pool_thread_wake(&pool->keeper);
	while (rest(pool, &pool->keeper, tick_ns)) {
		keep_journal(pool);
		pool_space_reclaim(pool, keep_journal);
		pool->reclaims++;
		if (core_clock() < tick_ns)
			continue;
		if (pool->journal.written != pool->commit.position && !pool->is_offered)
			pool_commit(pool, NULL);
		pool_study_device(pool);
		warn_if_low(pool, &was_low);
		tick_ns = core_clock() + TICK_NS;
	}
	return NULL;
}

static void *run_merger(void *arg)
{
	struct pool *pool = arg;

	if (!stand_by(pool, &pool->merger))
		return NULL;
	do {
		int rc = pool->failure ? 0 : pool_merge_all(pool);

		if (rc < 0 && !pool->merge_failure)
			core_log(CORE_LOG_WARNING,
				 "the space of deleted snapshots is not free yet: %s",
				 core_error());
		pool->merge_failure = rc;
		pool->is_merging = false;
	} while (rest(pool, &pool->merger, core_clock() + TICK_NS));
	return NULL;
}

static int start(struct pool *pool, struct pool_thread *thread, const char *name,
		 void *(*run)(void *pool))
{
	int rc = core_thread_start(&thread->thread, name, run, pool);

	thread->is_running = rc == 0;
	return rc;
}

int pool_threads_start(struct pool *pool)
{
	return start(pool, &pool->keeper, "pool-keeper", run_keeper)
		       ?: start(pool, &pool->merger, "pool-merger", run_merger);
}

static void stop(struct pool_thread *thread)
{
	sem_post(&thread->wake);
	if (thread->is_running)
		pthread_join(thread->thread, NULL);
}

void pool_threads_stop(struct pool *pool)
{
	pool->is_closing = true;
	stop(&pool->merger);
	stop(&pool->keeper);
}

static bool has_merges(struct pool *pool)
{
	CORE_LOCK_SCOPE(&pool->table_lock);
	return pool_has_merges(pool) || pool->is_merging;
}

int pool_settle(struct pool *pool)
{
	int rc;

	while (!(rc = pool->failure ?: pool->merge_failure) && has_merges(pool))
		usleep(SETTLE_POLL_US);
	/* Guests may go on discarding. The second round from now has begun after this call. */
	for (uint64_t end = pool->reclaims + 2; pool->space.releasing && pool->reclaims < end;) {
		pool_thread_wake(&pool->keeper);
		usleep(SETTLE_POLL_US);
	}
	return rc < 0 ? pool_fail_io(pool, rc) : 0;
}
