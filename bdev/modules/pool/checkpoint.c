/*
 * Writes all records afresh into free clusters, so that the journal before them can be reused.
 *
 * Layers stand still meanwhile, since the caller holds the lock, but entries go on changing. Each
 * that does has a record from the journal's new start on, and the commit that names the checkpoint
 * covers those too. So what is read back is exact, and holds only committed state.
 */
#include <string.h>
#include <sys/random.h>

#include "bdev/modules/pool/internal.h"

struct writer {
	struct pool *pool;
	struct pool_batch *batch;
	struct pool_cluster_list list; /* the last is the batch's */
};

static int add_cluster(struct writer *writer)
{
	struct pool_cluster_list *list = &writer->list;
	uint32_t after = list->count ? list->clusters[list->count - 1] : 0;

	if (pool_cluster_list_add(list, 0) < 0)
		return -ENOMEM;
	if ((list->clusters[list->count - 1] = pool_space_take_for_checkpoint(writer->pool, after)))
		return 0;
	list->count--;
	return -ENOSPC;
}

static int write_batch(struct writer *writer, bool is_last)
{
	struct pool_batch *batch = writer->batch;
	int rc = is_last ? 0 : add_cluster(writer);

	if (rc < 0)
		return rc;

	const uint32_t *cluster = &writer->list.clusters[batch->position];

	batch->next = is_last ? 0 : cluster[1];
	rc = pool_device_do(writer->pool, BDEV_OP_WRITE, *cluster * POOL_CLUSTER_SIZE,
			    pool_batch_seal(batch, writer->pool->uuid), batch);
	batch->position++;
	batch->size = sizeof *batch;
	return rc;
}

static int put_record(void *arg, const void *record, size_t size)
{
	struct writer *writer = arg;
	struct pool_batch *batch = writer->batch;
	int rc;

	if (batch->size + size > POOL_CLUSTER_SIZE &&
	    (rc = writer->pool->is_halting ? -ECANCELED : write_batch(writer, false)) < 0)
		return rc;
	memcpy((char *)batch + batch->size, record, size);
	batch->size += size;
	return 0;
}

static int write_all(struct writer *writer, struct pool_root *root)
{
	int rc;

	getrandom(&root->checkpoint_id, sizeof root->checkpoint_id, 0);
	*writer->batch = (struct pool_batch){ .size = sizeof(struct pool_batch),
					      .epoch = root->checkpoint_id };
	if ((rc = add_cluster(writer)) < 0)
		return rc;
	root->checkpoint = writer->list.clusters[0];
	return pool_table_encode(&writer->pool->image.table, put_record, writer)
		       ?: write_batch(writer, true);
}

struct mark {
	const struct pool *pool;
	uint64_t position;
};

/* At home, where no batch is half published. */
static void mark_journal(void *arg)
{
	struct mark *mark = arg;

	mark->position = mark->pool->journal.written;
}

static int checkpoint(struct pool *pool)
{
	CORE_AUTO_FREE struct pool_batch *batch = pool_buffer_alloc(POOL_CLUSTER_SIZE);
	struct writer writer = { .pool = pool, .batch = batch };
	struct pool_root root = pool->image.root;
	struct mark mark = { .pool = pool };
	int rc;

	if (!batch)
		return -ENOMEM;
	core_reactor_call(pool->home, mark_journal, &mark);
	root.journal_start = mark.position;
	if ((rc = write_all(&writer, &root)) == 0 && (rc = pool_commit(pool, &root)) == 0) {
		struct pool_cluster_list last = pool->image.checkpoint;

		pool->image.checkpoint = writer.list;
		writer.list = last;
	}
	pool_space_free_checkpoint(pool, &writer.list);
	return rc;
}

static void wake_changes(void *arg)
{
	struct pool *pool = arg;

	core_task_defer(&pool->changes.task);
}

void pool_checkpoint_if_due(struct pool *pool)
{
	if (!pool_journal_wants_checkpoint(pool))
		return;

	int rc = pool->failure ?: checkpoint(pool);

	if (rc == -ECANCELED)
		return;
	if (rc < 0 && !pool->checkpoint_fails && !pool->failure)
		core_log(CORE_LOG_ERROR,
			 "pool %s: cannot write a checkpoint: %s; first writes will wait once the "
			 "journal is full, so check its storage and the free space there",
			 pool->image.root.name, strerrordesc_np(-rc));
	pool->checkpoint_fails = rc < 0;
	core_reactor_call(pool->home, wake_changes, pool);
}
