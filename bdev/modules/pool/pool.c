/* Opening, closing, checking and growing a pool. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/layer.h"
#include "bdev/modules/pool/internal.h"

#define FENCE_POLL_US 10000

/* Guards the pools that are open or opening, and their `checkers`. It is never held for long. */
static pthread_mutex_t pools_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t check_ended = PTHREAD_COND_INITIALIZER;
static LIST_HEAD(, pool) pools;

void pool_set_failed(struct pool *pool, int status, const char *cause)
{
	int none = 0;

	/* With these, the layer would hold a request or drop it. */
	if (status == -ENOSPC || status == -EDQUOT || status == -EOPNOTSUPP)
		status = -EIO;
	if (!atomic_compare_exchange_strong(&pool->failure, &none, status))
		return;
	core_log(CORE_LOG_ERROR,
		 "pool %s: %s (%s), so flushes and first writes fail; check its storage, and then "
		 "open the pool again",
		 pool->commit.durable.name, cause, strerrordesc_np(-status));
	pool_thread_wake(&pool->keeper);
}

const char *pool_get_name(struct pool *pool, char name[POOL_NAME_MAX + 1])
{
	CORE_LOCK_SCOPE(&pool->table_lock);
	return memcpy(name, pool->image.root.name, POOL_NAME_MAX + 1);
}

int pool_fail_io(struct pool *pool, int status)
{
	if (status == -ENOSPC)
		return core_fail(status,
				 "pool %s, or the storage under it, is full; grow it, or delete "
				 "snapshots or volumes",
				 POOL_NAME(pool));
	return core_fail(status, "pool %s: %s; check its storage%s", POOL_NAME(pool),
			 strerrordesc_np(-status),
			 pool->failure ? ", and then open the pool again" : "");
}

struct bdev_handle *pool_get_handle(struct pool *pool)
{
	return pool->device;
}

/* ---- The list ---- */

static struct pool *find_locked(const uuid_t uuid)
{
	struct pool *pool;

	LIST_FOREACH(pool, &pools, link)
		if (uuid_compare(pool->uuid, uuid) == 0)
			break;
	return pool;
}

static int enlist(struct pool *pool)
{
	CORE_LOCK_SCOPE(&pools_lock);

	if (find_locked(pool->image.root.uuid))
		return core_fail(-EBUSY,
				 "pool %s, or a copy of it, is open already; close that first",
				 pool->image.root.name);
	uuid_copy(pool->uuid, pool->image.root.uuid);
	LIST_INSERT_HEAD(&pools, pool, link);
	return 0;
}

static void unlist(struct pool *pool)
{
	CORE_LOCK_SCOPE(&pools_lock);

	while (pool->checkers)
		pthread_cond_wait(&check_ended, &pools_lock);
	if (find_locked(pool->uuid) == pool)
		LIST_REMOVE(pool, link);
}

/* ---- Closing ---- */

void pool_end_waits(void)
{
	CORE_LOCK_SCOPE(&pools_lock);
	struct pool *pool;

	LIST_FOREACH(pool, &pools, link)
		pool->must_not_wait = true;
}

static void leave_home(void *arg)
{
	struct pool *pool = arg;

	core_task_cancel(&pool->changes.task);
	core_task_cancel(&pool->journal.task);
}

static void destroy(struct pool *pool)
{
	unlist(pool);
	for (unsigned i = 0; pool->ports && i < core_reactor_count(); i++)
		pool_link_close(&pool->ports[i].device);
	if (pool->home) {
		core_reactor_call(pool->home, leave_home, pool);
		core_reactor_unclaim(pool->home);
	}
	bdev_handle_close(pool->device);
	pool_handover_unmap(pool);
	pool_space_destroy(&pool->space);
	pool_image_release(&pool->image);
	free(pool->journal.filling);
	free(pool->journal.writing);
	free(pool->commit.iov.iov_base);
	free(pool->ports);
	free(pool);
}

static bool name_a_bdev(struct pool *pool, char name[BDEV_NAME_MAX + 1])
{
	CORE_LOCK_SCOPE(&pool->table_lock);
	const struct pool_volume *volume = LIST_FIRST(&pool->volumes);

	if (volume)
		memcpy(name, volume->bdev_name, sizeof volume->bdev_name);
	return volume;
}

static void commit_closed(struct pool *pool)
{
	CORE_LOCK_SCOPE(&pool->lock);
	struct pool_root root = pool->image.root;

	root.state = POOL_CLOSED;
	pool_commit(pool, &root);
}

void pool_close(struct pool *pool)
{
	char name[BDEV_NAME_MAX + 1];

	pool->is_closing = pool->must_not_wait = true;
	while (name_a_bdev(pool, name))
		bdev_delete(name, POOL_MODULE);
	pool_threads_stop(pool);
	if (!pool->is_on_standby)
		commit_closed(pool);
	destroy(pool);
}

/* ---- Opening ---- */

/* A dead server's write could land in the journal, or in a cluster that seems to be free. */
static int await_fence(struct pool *pool, struct bdev *device, const struct pool_options *options)
{
	uint64_t start_ns = core_clock();

	if (device->fence_ns)
		core_log(CORE_LOG_NOTICE,
			 "pool %s was not closed; waiting %.1f s for the last server's writes",
			 pool->image.root.name, (double)device->fence_ns / CORE_SEC);
	while (core_clock() < start_ns + device->fence_ns) {
		if (options->is_cancelled && options->is_cancelled(options->arg))
			return core_fail(-ECANCELED, "pool %s: opening it was cancelled",
					 pool->image.root.name);
		usleep(FENCE_POLL_US);
	}
	return 0;
}

static int read_root(struct pool *pool, struct bdev *device, struct bdev_blocking *io,
		     const struct pool_options *options)
{
	int rc = pool_root_read(device, io, &pool->image.root);

	if (rc < 0 || options->take_over || options->offer)
		return rc;
	return pool_owner_check(&pool->image.root, &pool->owner);
}

/* It writes nothing. */
static int load(struct pool *pool, struct bdev *device, const struct pool_options *options)
{
	CORE_CLEANUP(bdev_blocking_close_at) struct bdev_blocking *io = NULL;
	const struct pool_root *root = &pool->image.root;
	int rc;

	if ((rc = bdev_blocking_open(device, &io)) < 0 ||
	    (rc = read_root(pool, device, io, options)) < 0 || (rc = enlist(pool)) < 0)
		return rc;
	if (options->offer)
		return pool_handover_load(pool, device, *options->offer);
	if (root->state != POOL_CLOSED && ((rc = await_fence(pool, device, options)) < 0 ||
					   (rc = read_root(pool, device, io, options)) < 0))
		return rc;
	return pool_image_load(&pool->image, device, io, pool_owner_is_trusted(root, &pool->owner));
}

static int set_up(struct pool *pool, struct bdev *device)
{
	const char *name = pool->image.root.name;
	struct bdev_info info;
	int rc;

	bdev_get_info(device, &info);
	if (info.read_only)
		return core_fail(-EROFS, "pool %s: bdev %s is read-only; open it for writing", name,
				 info.name);
	pool->journal_blocks = pool->image.root.journal_blocks;
	if (!(pool->ports = core_alloc_lines(core_reactor_count() * sizeof *pool->ports)) ||
	    pool_space_init(pool) < 0 || pool_journal_init(pool) < 0 || pool_commit_init(pool) < 0)
		return pool_fail_memory(name);
	if (pool->is_inherited)
		pool_handover_load_space(pool);
	pool_changes_init(pool);
	if ((rc = bdev_handle_open(device, "pool", name, &pool->device)) < 0)
		return rc;
	pool_study_device(pool);
	pool->home = core_reactor_claim(NULL, info.numa_node);
	pool->home_port = &pool->ports[core_reactor_index(pool->home)];
	return pool_port_open(pool, core_reactor_index(pool->home));
}

/* The commit keeps the records that were accepted, and the new epoch voids the others. */
static int claim(struct pool *pool)
{
	CORE_LOCK_SCOPE(&pool->lock);
	struct pool_root root = pool->image.root;

	root.epoch++;
	root.state = POOL_OPEN;
	root.owner = pool->owner;
	return pool_commit(pool, &root);
}

int pool_open(struct bdev *device, const struct pool_options *options, struct pool **opened)
{
	struct pool *pool = core_alloc_lines(sizeof *pool);
	int rc;

	if (!pool)
		return core_fail(-ENOMEM, "out of memory for a pool");
	pthread_mutex_init(&pool->fill_lock, NULL);
	pthread_mutex_init(&pool->fill_turnstile, NULL);
	pthread_mutex_init(&pool->lock, NULL);
	pthread_mutex_init(&pool->table_lock, NULL);
	pthread_mutex_init(&pool->ports_lock, NULL);
	pthread_cond_init(&pool->volume_returned, NULL);
	sem_init(&pool->keeper.wake, 0, 0);
	sem_init(&pool->merger.wake, 0, 0);
	pool->is_on_standby = pool->is_inherited = options->offer != NULL;
	if ((rc = pool_owner_get(options, &pool->owner)) < 0 ||
	    (rc = load(pool, device, options)) < 0 || (rc = set_up(pool, device)) < 0 ||
	    (!options->offer && (rc = claim(pool)) < 0) || (rc = pool_threads_start(pool)) < 0) {
		pool_threads_stop(pool);
		destroy(pool);
		return rc;
	}
	*opened = pool;
	return 0;
}

/* ---- Changing the root ---- */

int pool_rename(struct pool *pool, const char *name)
{
	CORE_LOCK_SCOPE(&pool->lock);
	struct pool_root root = pool->image.root;

	strncpy(root.name, name, POOL_NAME_MAX);
	return pool_check_name(name) ?: pool_commit(pool, &root);
}

int pool_grow(struct pool *pool)
{
	CORE_LOCK_SCOPE(&pool->lock);
	CORE_CLEANUP(bdev_put_at) struct bdev *device = bdev_handle_get_bdev(pool->device);
	struct pool_root root = pool->image.root;
	uint32_t last_count = root.cluster_count;
	struct bdev_info info;
	int rc;

	bdev_get_info(device, &info);
	root.cluster_count = CORE_MIN(info.size / POOL_CLUSTER_SIZE, POOL_CLUSTERS_MAX);
	if (root.cluster_count <= last_count)
		return 0;
	if ((rc = pool_commit(pool, &root)) < 0)
		return rc;
	pool->space.cluster_count = root.cluster_count;
	pool->space.free += root.cluster_count - last_count;
	return 0;
}

/* ---- Checking ---- */

/* Returns the pool with its lock held, so that its checkpoint and journal stay; or NULL. */
static struct pool *hold_if_open(const uuid_t uuid)
{
	pthread_mutex_lock(&pools_lock);

	struct pool *pool = find_locked(uuid);

	if (pool)
		pool->checkers++;
	pthread_mutex_unlock(&pools_lock);
	if (pool)
		pthread_mutex_lock(&pool->lock);
	return pool;
}

static void let_go_at(struct pool **pool)
{
	if (!*pool)
		return;
	pthread_mutex_unlock(&(*pool)->lock);

	CORE_LOCK_SCOPE(&pools_lock);
	(*pool)->checkers--;
	pthread_cond_broadcast(&check_ended);
}

int pool_check(struct bdev *device, struct pool_report *report)
{
	CORE_CLEANUP(bdev_blocking_close_at) struct bdev_blocking *io = NULL;
	CORE_CLEANUP(pool_image_release) struct pool_image image = { 0 };
	struct pool_owner self;
	int rc;

	if ((rc = pool_owner_get(NULL, &self)) < 0 || (rc = bdev_blocking_open(device, &io)) < 0 ||
	    (rc = pool_root_read(device, io, &image.root)) < 0)
		return rc;

	CORE_CLEANUP(let_go_at) struct pool *open = hold_if_open(image.root.uuid);

	if ((rc = pool_root_read(device, io, &image.root)) < 0 ||
	    (rc = pool_image_load(&image, device, io, pool_owner_is_trusted(&image.root, &self))) <
		    0)
		return rc;
	*report = (struct pool_report){ .is_clean = image.root.state == POOL_CLOSED };
	pool_root_get_label(&image.root, &report->label);
	POOL_EACH_LAYER(layer, &image.table) {
		report->volumes += layer->spec.is.kind == POOL_VOLUME;
		report->snapshots += layer->spec.is.kind == POOL_SNAPSHOT;
		report->used += layer->clusters * POOL_CLUSTER_SIZE;
	}
	return 0;
}
