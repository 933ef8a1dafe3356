/*
 * What a change does with the blocks that it has to itself: it moves their data, and only then
 * makes a record. A record holds the whole entry, so applying it twice does no harm.
 */
#include <string.h>

#include "bdev/modules/pool/internal.h"

static struct pool_change *change_of(struct bdev_io *io)
{
	return CORE_CONTAINER_OF(io, struct pool_change, io);
}

static uint64_t start_of(uint64_t mask)
{
	return (uint64_t)__builtin_ctzll(mask) * POOL_BLOCK_SIZE;
}

static uint64_t length_of(uint64_t mask)
{
	return (uint64_t)__builtin_popcountll(mask) * POOL_BLOCK_SIZE;
}

/* ---- Records ---- */

/* The cluster goes once it holds nothing, and nobody is about to put anything there. */
static struct pool_entry next_entry(struct pool_change *change)
{
	struct pool_turn *turn = change->turn;
	struct pool_entry entry = turn->entry;

	entry.held = (entry.held | change->held) & ~(change->zero | change->inherited);
	entry.zero = (entry.zero | change->zero) & ~(change->held | change->inherited);
	turn->writers -= change->has_cluster;
	if (entry.held) {
		entry.cluster = turn->cluster;
	} else if (!turn->writers) {
		if (turn->cluster != entry.cluster) /* no record has named it */
			pool_space_release(change->pool, turn->cluster);
		turn->cluster = entry.cluster = 0;
	}
	return entry;
}

static void record(struct pool_change *change, int status)
{
	struct pool_turn *turn = change->turn;
	struct pool_entry last = turn->entry, entry = next_entry(change);
	struct pool_entry_record records[2] = {
		pool_entry_encode(change->layer, change->index, entry),
	};
	size_t count = 1;

	if (change->kind == POOL_MERGE && status == 0) {
		records[count++] =
			pool_entry_encode(change->last, change->index, (struct pool_entry){ 0 });
	} else if (entry.held == last.held && entry.zero == last.zero &&
		   entry.cluster == last.cluster) {
		pool_change_finish(change, status);
		return;
	} else if (pool_entry_is_empty(last) && !entry.cluster &&
		   !pool_space_admits(change->pool, 0)) {
		pool_change_finish(change, -ENOSPC);
		return;
	}
	change->status = status;
	turn->entry = change->entry = entry;
	pool_journal_add(change, records, count * sizeof *records);
}

void pool_transfer_publish(struct pool_change *change)
{
	struct pool *pool = change->pool;
	struct pool_table *table = &pool->image.table;
	bool merges = change->kind == POOL_MERGE && change->status == 0;
	bool is_shared = merges || change->layer->spec.is.kind != POOL_VOLUME;
	_Atomic uint64_t *sequence = is_shared ? &table->sequence : &change->layer->sequence;
	uint32_t last[2] = { 0 };

	pool_sequence_step(sequence);
	last[0] = pool_map_set(table, change->layer, change->index, change->entry);
	if (merges)
		last[1] =
			pool_map_set(table, change->last, change->index, (struct pool_entry){ 0 });
	pool_sequence_step(sequence);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(last); i++)
		if (last[i] && last[i] != change->entry.cluster)
			pool_space_release(pool, last[i]);
}

/* ---- Writing ---- */

static void copy_next(struct pool_change *change);

static void written(struct bdev_io *io)
{
	struct pool_change *change = change_of(io);

	pool_link_done(&change->pool->home_port->device);
	if (io->status < 0) {
		record(change, io->status == -EDQUOT ? -ENOSPC : io->status);
		return;
	}
	change->held |= change->run;
	copy_next(change);
}

/* Writes into the blocks of `run`, from `start` in the cluster. */
static void write_run(struct pool_change *change, uint64_t start, uint64_t length,
		      const struct iovec *iov, uint16_t iov_count)
{
	struct pool *pool = change->pool;
	struct pool_turn *turn = change->turn;

	if (!turn->cluster && !(turn->cluster = pool_space_take(pool, change->layer))) {
		record(change, -ENOSPC);
		return;
	}
	turn->writers += !change->has_cluster;
	change->has_cluster = true;
	change->io = (struct bdev_io){
		.done = written,
		.iov = iov,
		.offset = turn->cluster * POOL_CLUSTER_SIZE + start,
		.length = length,
		.iov_count = iov_count,
		.op = BDEV_OP_WRITE,
		.flags = pool->write_flags | (change->kind == POOL_WRITE ? 0 : BDEV_IO_COPY),
	};
	pool_link_submit(&pool->home_port->device, &change->io);
}

static void write_buffer(struct pool_change *change, uint64_t start, uint64_t length, void *bytes)
{
	change->own_iov = (struct iovec){ bytes, length };
	write_run(change, start, length, &change->own_iov, 1);
}

/* ---- Copying what is inherited ---- */

static char *patch_of(const struct pool_change *change)
{
	return (char *)change->buffer + POOL_BLOCK_SIZE + change->offset % POOL_BLOCK_SIZE;
}

static void write_patched(struct pool_change *change)
{
	memcpy(patch_of(change) - POOL_BLOCK_SIZE, patch_of(change), change->length);
	write_buffer(change, start_of(change->run), POOL_BLOCK_SIZE, change->buffer);
}

/* With nothing left under the layer, a block that stays inherited will read as zeroes. */
static void fill_with_zeroes(struct pool_change *change)
{
	if (change->last)
		change->zero |= change->run;
}

static bool is_all_zero(const char *bytes, size_t length)
{
	return bytes[0] == 0 && memcmp(bytes, bytes + 1, length - 1) == 0;
}

static void fetched(struct bdev_io *io)
{
	struct pool_change *change = change_of(io);
	struct pool_port *port = change->pool->home_port;

	pool_link_done(change->reads_base ? change->base : &port->device);
	if (!change->reads_base)
		port->users[change->phase]--;
	if (io->status < 0) {
		record(change, io->status);
	} else if (change->kind == POOL_PATCH) {
		write_patched(change);
	} else if (is_all_zero(change->buffer, length_of(change->run))) {
		fill_with_zeroes(change);
		copy_next(change);
	} else {
		write_buffer(change, start_of(change->run), length_of(change->run), change->buffer);
	}
}

static void fetch(struct pool_change *change, struct pool_run run)
{
	struct pool_port *port = change->pool->home_port;
	uint64_t length = length_of(run.mask), offset = start_of(run.mask);

	change->reads_base = run.source == POOL_FROM_BASE;
	if (change->reads_base) {
		offset += change->index * POOL_CLUSTER_SIZE;
		length = CORE_MIN(length, run.base_size - offset);
		memset((char *)change->buffer + length, 0, length_of(run.mask) - length);
	} else {
		offset += run.cluster * POOL_CLUSTER_SIZE;
		change->phase = port->phase;
		port->users[port->phase]++;
	}
	change->own_iov = (struct iovec){ change->buffer, length };
	change->io = (struct bdev_io){
		.done = fetched,
		.iov = &change->own_iov,
		.offset = offset,
		.length = length,
		.iov_count = 1,
		.op = BDEV_OP_READ,
		.flags = BDEV_IO_COPY,
	};
	pool_link_submit(change->reads_base ? change->base : &port->device, &change->io);
}

static void copy_next(struct pool_change *change)
{
	while (change->todo) {
		struct pool_run run =
			pool_map_resolve(&change->pool->image.table, change->layer, change->last,
					 change->index, pool_first_row(change->todo));

		change->run = run.mask;
		change->todo &= ~run.mask;
		if (run.source == POOL_FROM_BEYOND)
			continue;
		if (run.source != POOL_FROM_ZERO) {
			fetch(change, run);
			return;
		}
		if (change->kind == POOL_PATCH) {
			memset(change->buffer, 0, POOL_BLOCK_SIZE);
			write_patched(change);
			return;
		}
		fill_with_zeroes(change);
	}
	record(change, 0);
}

/* ---- Each kind ---- */

static void begin_patch(struct pool_change *change)
{
	if (change->turn->entry.held & change->mask) { /* it has become so while this waited */
		write_buffer(change, change->offset % POOL_CLUSTER_SIZE, change->length,
			     patch_of(change));
	} else {
		change->todo = change->mask;
		copy_next(change);
	}
}

/*
 * A block is marked only if there is data to hide, so that a discarded volume has no map. An
 * ancestor's own mark does not count: a merge may be past this cluster, and would not hand it on.
 */
static void begin_zero(struct pool_change *change)
{
	uint64_t backed = pool_map_backed(change->layer, change->index);

	change->zero = change->mask & backed;
	change->inherited = change->mask & ~backed;
	record(change, 0);
}

static void begin_fill(struct pool_change *change)
{
	struct pool_turn *turn = change->turn;

	change->todo = ~(turn->entry.held | turn->entry.zero);
	/* One of the two clusters is kept, so a merge needs no free space. */
	if (change->kind == POOL_MERGE && !turn->cluster) {
		struct pool_entry parents = pool_map_get(change->last, change->index);

		change->held = parents.held & change->todo;
		change->zero = parents.zero & change->todo;
		turn->cluster = change->held ? parents.cluster : 0;
		change->todo = 0;
	}
	copy_next(change);
}

void pool_transfer_begin(struct pool_change *change)
{
	change->held = change->zero = change->inherited = change->todo = 0;
	change->has_cluster = false;
	change->run = change->mask;
	if (pool_map_prepare(change->layer, change->index) < 0)
		pool_change_finish(change, -ENOMEM);
	else if (change->kind == POOL_WRITE)
		write_run(change, start_of(change->mask), change->length, change->iov,
			  change->iov_count);
	else if (change->kind == POOL_PATCH)
		begin_patch(change);
	else if (change->kind == POOL_ZERO)
		begin_zero(change);
	else
		begin_fill(change);
}
