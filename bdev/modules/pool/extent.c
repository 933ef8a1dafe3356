/* Holes, and what has changed since a snapshot: both follow from the maps. */
#include "bdev/modules/pool/internal.h"

/* One answer covers no more, since the table is locked meanwhile. */
#define ANSWER_MAX CORE_GIB

struct question {
	const struct pool_table *table;
	const struct pool_layer *layer;
	const struct pool_layer *since;
	uint64_t base_size;
};

enum answer { SAME, CHANGED, HOLE, DATA, IN_BASE };

/* What the first block of `row` is. It shortens `row` to those that are the same. */
static enum answer ask(struct question *question, uint32_t index, uint64_t *row)
{
	if (question->since) {
		uint64_t differ =
			pool_map_differ(question->table, question->layer, question->since, index);
		bool is_changed = differ & *row & -*row;

		*row = pool_first_row(*row & (is_changed ? differ : ~differ));
		return is_changed ? CHANGED : SAME;
	}

	struct pool_run run = pool_map_resolve(question->table, question->layer, NULL, index, *row);

	*row = run.mask;
	if (run.source != POOL_FROM_BASE)
		return run.source == POOL_FROM_ZERO ? HOLE : DATA;
	question->base_size = run.base_size;
	return IN_BASE;
}

/* Shortens `length` to the blocks for which the answer is the same. */
static enum answer ask_range(struct question *question, uint64_t offset, uint64_t *length)
{
	uint64_t at = offset / POOL_BLOCK_SIZE, end = offset + CORE_MIN(*length, ANSWER_MAX);
	enum answer first = SAME;

	while (at * POOL_BLOCK_SIZE < end) {
		uint64_t row = POOL_ALL_BLOCKS << at % POOL_CLUSTER_BLOCKS;
		enum answer answer = ask(question, at / POOL_CLUSTER_BLOCKS, &row);

		if (at == offset / POOL_BLOCK_SIZE)
			first = answer;
		else if (answer != first)
			break;
		at += __builtin_popcountll(row);
	}
	*length = CORE_MIN(at * POOL_BLOCK_SIZE, end) - offset;
	return first;
}

/* Returns the answer, or a failure. */
static int ask_volume(struct pool_volume *volume, struct question *question, const char *since,
		      uint64_t offset, uint64_t *length)
{
	CORE_LOCK_SCOPE(&volume->pool->table_lock);

	question->layer = volume->layer;
	if (since && !(question->since = pool_snapshot_find(
			       volume->pool, question->layer->spec.is.volume, since)))
		return pool_fail_no_snapshot(volume, since);
	return ask_range(question, offset, length);
}

int pool_get_extent(void *device, const char *since, uint64_t offset, struct bdev_extent *extent)
{
	struct pool_volume *volume = device;
	CORE_CLEANUP(bdev_put_at) struct bdev *base = bdev_handle_get_bdev(volume->base);
	struct question question = { .table = &volume->pool->image.table };
	int answer = ask_volume(volume, &question, since, offset, &extent->length);

	if (answer < 0)
		return answer;
	if (answer == IN_BASE && offset < question.base_size)
		return bdev_get_extent(base, NULL, offset,
				       CORE_MIN(extent->length, question.base_size - offset),
				       extent);
	extent->changed = answer == CHANGED;
	extent->hole = extent->zero = answer == HOLE || answer == IN_BASE;
	return 0;
}
