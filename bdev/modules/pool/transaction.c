/* Changes to layers: made as records, journalled in one batch, and then applied as a load would. */
#include <stdlib.h>

#include "bdev/modules/pool/internal.h"

struct pool_transaction pool_transaction_begin(struct pool *pool)
{
	char *records = malloc(POOL_TRANSACTION_MAX);

	pool_checkpoint_if_due(pool);
	return (struct pool_transaction){
		.pool = pool,
		.records = records,
		.claim = POOL_NO_CLAIM,
		.last_id = pool->image.table.last_id,
		.rc = records ? 0 : pool_fail_memory(pool->image.root.name),
	};
}

void pool_transaction_end(struct pool_transaction *transaction)
{
	free(transaction->records);
}

static void *make_room(struct pool_transaction *transaction, size_t size)
{
	if (transaction->rc == 0 && transaction->size + size > POOL_TRANSACTION_MAX)
		transaction->rc =
			core_fail(-E2BIG, "pool %s: too many volumes for one call; name fewer",
				  transaction->pool->image.root.name);
	if (transaction->rc < 0)
		return NULL;
	transaction->size += size;
	return transaction->records + transaction->size - size;
}

void pool_transaction_put(struct pool_transaction *transaction, const struct pool_spec *spec)
{
	struct pool_layer_record *record = make_room(transaction, pool_spec_record_size(spec));

	if (!record)
		return;
	pool_spec_encode(spec, record);
	if (!spec->id)
		record->header.layer = ++transaction->last_id;
}

void pool_transaction_drop(struct pool_transaction *transaction, const struct pool_layer *layer)
{
	struct pool_record *record = make_room(transaction, sizeof *record);

	if (record)
		*record = (struct pool_record){ POOL_RECORD_DROP, sizeof *record, layer->spec.id };
}

void pool_transaction_claim(struct pool_transaction *transaction, uint64_t clusters)
{
	transaction->claim = CORE_MAX(transaction->claim, 0) + (int64_t)clusters;
}

static void apply_at_home(void *arg)
{
	struct pool_transaction *transaction = arg;
	struct pool *pool = transaction->pool;
	struct pool_table *table = &pool->image.table;

	pool_sequence_step(&table->sequence);
	transaction->rc = pool_table_apply(table, transaction->records, transaction->size,
					   &transaction->dropped);
	pool_sequence_step(&table->sequence);
	pool->space.claimed = 0;
	if (transaction->rc < 0)
		pool_set_failed(pool, transaction->rc, "a change could not be applied");
}

static void apply(struct pool_transaction *transaction)
{
	struct pool *pool = transaction->pool;
	CORE_LOCK_SCOPE(&pool->table_lock);
	struct pool_volume *volume;

	core_reactor_call(pool->home, apply_at_home, transaction);
	LIST_FOREACH(volume, &pool->volumes, link) {
		const struct pool_layer_fields *is = &volume->layer->spec.is;

		/* If memory ran out half way, it stays on a frozen layer, and so is read-only. */
		if (is->kind == POOL_DELETED || uuid_compare(is->uuid, volume->uuid) != 0)
			volume->layer = pool_table_find_uuid(&pool->image.table, volume->uuid)
						?: volume->layer;
		is = &volume->layer->spec.is;
		volume->is_read_only = is->kind != POOL_VOLUME || is->flags & POOL_READ_ONLY;
	}
}

int pool_transaction_write(struct pool_transaction *transaction)
{
	struct pool *pool = transaction->pool;
	struct pool_change change = {
		.pool = pool,
		.kind = POOL_RECORDS,
		.buffer = transaction->records,
		.length = transaction->size,
		.claim = transaction->claim,
	};
	struct pool_info info;

	if (transaction->rc < 0)
		return transaction->rc;
	if ((transaction->rc = pool_changes_run(&change, 1)) == 0)
		apply(transaction);
	if (transaction->rc != -ENOSPC || transaction->claim <= 0)
		return transaction->rc < 0 ? pool_fail_io(pool, transaction->rc) : 0;
	pool_space_describe(pool, &info);
	return core_fail(
		-ENOSPC,
		"pool %s has %llu MiB free, and would have to reserve %llu; grow it, delete "
		"snapshots or volumes, or do without the reservation",
		pool->image.root.name, info.free / CORE_MIB,
		(transaction->claim * POOL_CLUSTER_SIZE + CORE_MIB - 1) / CORE_MIB);
}

int pool_transaction_commit(struct pool_transaction *transaction)
{
	struct pool *pool = transaction->pool;

	return pool_transaction_write(transaction) ?: pool_commit(pool, &pool->image.root);
}
