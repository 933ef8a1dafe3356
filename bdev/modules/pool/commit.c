/*
 * Commits: a flush, a new root, a flush. The root names the records that were written before the
 * first flush was sent, so their data is durable before the root can be. One round runs at a time,
 * and serves all who were waiting when it began. With nothing to commit, it is the first flush
 * alone.
 */
#include "bdev/modules/pool/internal.h"

static void begin_round(struct pool *pool);

static void step_done(struct bdev_io *io)
{
	struct pool *pool = CORE_CONTAINER_OF(io, struct pool, commit.io);
	struct pool_commit *commit = &pool->commit;

	pool_link_done(&pool->home_port->device);
	/* An edit cannot be given up. A guest's flush can, when its path is down. */
	if ((commit->is_edit || io->op == BDEV_OP_WRITE) &&
	    pool_retry_later(pool, io, &commit->retry))
		return;
	commit->then(pool, io->status);
}

static void submit_step(struct core_timer *timer)
{
	struct pool *pool = CORE_CONTAINER_OF(timer, struct pool, commit.retry);

	pool_link_submit(&pool->home_port->device, &pool->commit.io);
}

/* A read or write is of the slot that the next root goes to. */
static void step(struct pool *pool, enum bdev_op op, void (*then)(struct pool *pool, int status))
{
	struct pool_commit *commit = &pool->commit;

	commit->then = then;
	commit->io = (struct bdev_io){ .done = step_done, .op = op };
	if (op != BDEV_OP_FLUSH) {
		commit->io.iov = &commit->iov;
		commit->io.iov_count = 1;
		commit->io.offset = pool_slot_offset(commit->durable.generation + 1);
		commit->io.length = POOL_SLOT_SIZE;
		commit->io.flags = BDEV_IO_COPY | (op == BDEV_OP_WRITE ? pool->write_flags : 0);
	}
	submit_step(&commit->retry);
}

static void end_round(struct pool *pool, int status)
{
	struct pool_commit *commit = &pool->commit;
	struct pool_change *change;

	/* Nobody can tell whether the new root stands, and so what may be reused. */
	if (status < 0 && commit->is_edit)
		pool_set_failed(pool, status, "its root cannot be written");
	while ((change = pool_change_pop(&commit->served)))
		pool_change_end(change, status);
	begin_round(pool);
}

static void marked_failed(struct pool *pool, int status)
{
	end_round(pool, pool->failure);
}

/*
 * The device may have dropped data, so no record past the last commit must ever be trusted, even in
 * this boot. A path that is down drops nothing, and the flush can be tried again.
 */
static void flush_failed(struct pool *pool, int status)
{
	struct pool_commit *commit = &pool->commit;

	if (status == -ENOLINK || status == -ETIMEDOUT || status == -ENODEV) {
		end_round(pool, status);
		return;
	}
	pool_set_failed(pool, status, "a flush of its device failed");
	commit->next = commit->durable;
	commit->next.generation++;
	commit->next.state = POOL_FAILED;
	pool_root_seal(&commit->next, commit->iov.iov_base);
	step(pool, BDEV_OP_WRITE, marked_failed);
}

static void root_flushed(struct pool *pool, int status)
{
	struct pool_commit *commit = &pool->commit;

	if (status < 0) {
		flush_failed(pool, status);
		return;
	}
	commit->durable = commit->next;
	commit->position = commit->durable.committed;
	pool->journal.start = commit->durable.journal_start;
	end_round(pool, 0);
}

static void root_written(struct pool *pool, int status)
{
	if (status < 0)
		end_round(pool, status);
	else
		step(pool, BDEV_OP_FLUSH, root_flushed);
}

/* A server that has taken the pool over has put its first root just where our next would go. */
static void slot_read(struct pool *pool, int status)
{
	struct pool_commit *commit = &pool->commit;
	const struct pool_root *found = commit->iov.iov_base;

	if (status == 0 && pool_root_is_intact(found) &&
	    (found->epoch > commit->durable.epoch || uuid_compare(found->uuid, pool->uuid) != 0)) {
		pool_set_failed(pool, -EIO, "another server has taken it over");
		end_round(pool, -EIO);
		return;
	}
	pool_root_seal(&commit->next, commit->iov.iov_base);
	step(pool, BDEV_OP_WRITE, root_written);
}

static void data_flushed(struct pool *pool, int status)
{
	struct pool_commit *commit = &pool->commit;

	if (status < 0)
		flush_failed(pool, status);
	else if (commit->is_edit || commit->next.committed != commit->durable.committed)
		step(pool, BDEV_OP_READ, slot_read);
	else
		end_round(pool, 0);
}

static void begin_round(struct pool *pool)
{
	struct pool_commit *commit = &pool->commit;
	struct pool_change *change;

	while (pool->failure && (change = pool_change_pop(&commit->waiting)))
		pool_change_end(change, pool->failure);
	if (STAILQ_EMPTY(&commit->waiting))
		return;
	STAILQ_CONCAT(&commit->served, &commit->waiting);
	commit->next = commit->durable;
	commit->is_edit = false;
	STAILQ_FOREACH(change, &commit->served, link) {
		if (change->root) {
			commit->next = *change->root;
			commit->is_edit = true;
		}
	}
	commit->next.generation = commit->durable.generation + 1;
	commit->next.committed = pool->journal.written;
	step(pool, BDEV_OP_FLUSH, data_flushed);
}

void pool_commit_add(struct pool_change *change)
{
	struct pool_commit *commit = &change->pool->commit;

	STAILQ_INSERT_TAIL(&commit->waiting, change, link);
	if (STAILQ_EMPTY(&commit->served))
		begin_round(change->pool);
}

int pool_commit(struct pool *pool, const struct pool_root *root)
{
	struct pool_change change = { .pool = pool, .kind = POOL_COMMIT, .root = root };

	if (pool_changes_run(&change, 1) < 0)
		return pool_fail_io(pool, change.status);
	if (root && root != &pool->image.root) {
		CORE_LOCK_SCOPE(&pool->table_lock);
		pool->image.root = *root;
	}
	return 0;
}

int pool_commit_init(struct pool *pool)
{
	struct pool_commit *commit = &pool->commit;

	commit->durable = pool->image.root;
	commit->position = commit->durable.committed;
	commit->retry.expire = submit_step;
	STAILQ_INIT(&commit->waiting);
	STAILQ_INIT(&commit->served);
	commit->iov = (struct iovec){ pool_buffer_alloc(POOL_SLOT_SIZE), POOL_SLOT_SIZE };
	return commit->iov.iov_base ? 0 : -ENOMEM;
}
