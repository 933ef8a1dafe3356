/*
 * Writes the journal. One batch is at the device at a time, and the next gathers records meanwhile.
 * So when a batch has been written, so have all before it, and the maps may show its records.
 */
#include <string.h>

#include "bdev/modules/pool/internal.h"

/* Changes of clusters leave this to transactions, so that a volume can always be deleted. */
#define SPARE_BLOCKS 48

_Static_assert(sizeof(struct pool_batch) + POOL_TRANSACTION_MAX +
			       2 * sizeof(struct pool_entry_record) * POOL_CHANGES_MAX <=
		       POOL_JOURNAL_BATCH_MAX,
	       "all that may wait fits in one batch");

/* At worst each change under way takes a block of its own. */
static uint64_t blocks_spoken_for(const struct pool *pool)
{
	const struct pool_journal *journal = &pool->journal;

	return journal->next - journal->start + pool_blocks_in(journal->filling->size) +
	       pool->changes.count;
}

bool pool_journal_admits(const struct pool *pool)
{
	return blocks_spoken_for(pool) < pool->journal_blocks - SPARE_BLOCKS;
}

bool pool_journal_wants_checkpoint(const struct pool *pool)
{
	uint64_t start = pool->journal.start;

	return pool->journal.written - start >= (pool->journal_blocks - SPARE_BLOCKS) / 2;
}

bool pool_journal_is_full(const struct pool *pool)
{
	uint64_t start = pool->journal.start;

	return pool->journal.written - start + 1 >= pool->journal_blocks - SPARE_BLOCKS;
}

void pool_journal_add(struct pool_change *change, const void *records, size_t size)
{
	struct pool_journal *journal = &change->pool->journal;

	memcpy((char *)journal->filling + journal->filling->size, records, size);
	journal->filling->size += size;
	STAILQ_INSERT_TAIL(&journal->filled, change, link);
	core_task_defer(&journal->task);
}

void pool_journal_add_transaction(struct pool_change *change)
{
	struct pool *pool = change->pool;

	if (blocks_spoken_for(pool) + pool_blocks_in(change->length) > pool->journal_blocks ||
	    (change->claim != POOL_NO_CLAIM && !pool_space_admits(pool, change->claim))) {
		pool_change_end(change, -ENOSPC);
		return;
	}
	pool->space.claimed = CORE_MAX(change->claim, 0);
	pool_journal_add(change, change->buffer, change->length);
}

static void end_batch(struct pool *pool, int status)
{
	struct pool_journal *journal = &pool->journal;
	struct pool_change *change;

	if (status == 0)
		journal->written = journal->next;
	if (status == 0 && pool->is_offered)
		pool_handover_add(pool, journal->writing + 1,
				  journal->writing->size - sizeof *journal->writing);
	while ((change = pool_change_pop(&journal->in_writing))) {
		if (change->kind == POOL_RECORDS) {
			pool_change_end(change, status);
			continue;
		}
		if (status == 0)
			pool_transfer_publish(change);
		pool_change_finish(change, status ?: change->status);
	}
	if (!STAILQ_EMPTY(&journal->filled))
		core_task_defer(&journal->task);
	if (pool_journal_wants_checkpoint(pool))
		pool_thread_wake(&pool->keeper);
}

static void submit_batch(struct core_timer *timer)
{
	struct pool *pool = CORE_CONTAINER_OF(timer, struct pool, journal.retry);

	pool_link_submit(&pool->home_port->device, &pool->journal.io);
}

static void batch_written(struct bdev_io *io)
{
	struct pool *pool = CORE_CONTAINER_OF(io, struct pool, journal.io);

	pool_link_done(&pool->home_port->device);
	if (pool_retry_later(pool, io, &pool->journal.retry))
		return;
	if (io->status < 0)
		pool_set_failed(pool, io->status, "its journal cannot be written");
	end_batch(pool, pool->failure);
}

static void write_batch(struct core_task *task)
{
	struct pool *pool = CORE_CONTAINER_OF(task, struct pool, journal.task);
	struct pool_journal *journal = &pool->journal;
	struct pool_batch *batch = journal->filling;

	if (!STAILQ_EMPTY(&journal->in_writing) || STAILQ_EMPTY(&journal->filled))
		return;
	STAILQ_CONCAT(&journal->in_writing, &journal->filled);
	journal->filling = journal->writing;
	journal->filling->size = sizeof *batch;
	journal->writing = batch;
	if (pool->failure) {
		end_batch(pool, pool->failure);
		return;
	}
	*batch = (struct pool_batch){
		.size = batch->size,
		.epoch = pool->commit.durable.epoch,
		.position = journal->next,
	};
	journal->iov = (struct iovec){ batch, pool_batch_seal(batch, pool->uuid) };
	journal->next += journal->iov.iov_len / POOL_BLOCK_SIZE;
	journal->io = (struct bdev_io){
		.done = batch_written,
		.iov = &journal->iov,
		.offset = pool_journal_offset(&pool->commit.durable, batch->position),
		.length = journal->iov.iov_len,
		.iov_count = 1,
		.op = BDEV_OP_WRITE,
		.flags = BDEV_IO_COPY | pool->write_flags,
	};
	submit_batch(&journal->retry);
}

int pool_journal_init(struct pool *pool)
{
	struct pool_journal *journal = &pool->journal;

	journal->start = pool->image.root.journal_start;
	journal->written = journal->next = pool->image.journal_end;
	journal->task.run = write_batch;
	journal->retry.expire = submit_batch;
	STAILQ_INIT(&journal->filled);
	STAILQ_INIT(&journal->in_writing);
	if (!(journal->filling = pool_buffer_alloc(POOL_JOURNAL_BATCH_MAX)) ||
	    !(journal->writing = pool_buffer_alloc(POOL_JOURNAL_BATCH_MAX)))
		return -ENOMEM;
	journal->filling->size = sizeof(struct pool_batch);
	return 0;
}
