/*
 * Hands an open pool from a predecessor to its successor, through a file in memory.
 *
 * The predecessor puts all its maps there, and from then on each record that it has journalled. So
 * it goes on with checkpoints and reuses its journal, however long the successor takes. That one
 * applies the records as they come, and in the end takes up the same journal in the same epoch: it
 * need not flush or read the device while guests wait.
 */
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "bdev/modules/pool/internal.h"

#define VERSION 1
#define RECORDS_MAX (256 * CORE_MIB)
#define HOLD_NS (2 * CORE_SEC)

/*
 * The start of the file, which docs/takeover-format.md describes. The maps follow, as records, and
 * then a bit for each cluster that was not free.
 */
struct pool_handover {
	uint32_t version;
	uint32_t checkpoint_count; /* once halted; its clusters follow the records */
	uint64_t settled;	   /* of the records: with these the maps are whole */
	_Atomic uint64_t size;	   /* of the records */
	uint64_t journal_end;	   /* once halted */
	struct pool_root root;	   /* likewise */
	char records[RECORDS_MAX];
};

static uint32_t bitmap_words(const struct pool *pool)
{
	return (pool->image.root.cluster_count + 63) / 64;
}

static struct pool_handover *map_file(int fd, size_t size, int protection)
{
	void *file = mmap(NULL, size, protection, MAP_SHARED, fd, 0);

	return file == MAP_FAILED ? NULL : file;
}

/* ---- The predecessor ---- */

void pool_handover_add(struct pool *pool, const void *records, size_t size)
{
	struct pool_handover *file = pool->offer.file;
	uint64_t end = file->size;

	if ((pool->offer.has_overflowed |= size > RECORDS_MAX - end))
		return;
	memcpy(file->records + end, records, size);
	/* Release: the successor reads all the records that this covers. */
	atomic_store_explicit(&file->size, end + size, memory_order_release);
}

static void start_offer(void *pool)
{
	((struct pool *)pool)->is_offered = true;
}

static void end_offer(void *pool)
{
	((struct pool *)pool)->is_offered = false;
}

static int put_record(void *stream, const void *record, size_t size)
{
	return fwrite_unlocked(record, size, 1, stream) == 1 ? 0 : -ENOMEM;
}

/* As in a checkpoint, an entry that changes meanwhile is put right by its record. */
static int write_maps(struct pool *pool, int fd)
{
	CORE_LOCK_SCOPE(&pool->table_lock);
	CORE_AUTO_CLOSE int copy = dup(fd);
	FILE *stream = fdopen(copy, "a");

	if (!stream)
		return core_fail(-errno, "pool %s: %m", pool->image.root.name);
	core_take_fd(&copy);
	pool->offer.file->root = pool->image.root;
	core_reactor_call(pool->home, start_offer, pool);

	int rc = pool_table_encode(&pool->image.table, put_record, stream);

	pool->offer.file->version = VERSION;
	pool->offer.file->settled = pool->offer.file->size;
	/* Only now, so that it has each cluster whose release those maps show, until that is safe.
	 */
	for (uint32_t word = 0; word < bitmap_words(pool) && rc == 0; word++)
		rc = put_record(stream, &(uint64_t){ pool->space.used[word] }, sizeof(uint64_t));
	return fclose(stream) != 0 || rc < 0 ? pool_fail_memory(pool->image.root.name) : 0;
}

static int fail_busy(struct pool *pool)
{
	return core_fail(-EBUSY, "pool %s is waiting for its storage or a base; try again later",
			 POOL_NAME(pool));
}

/* With merges and flattens held up, only entries change. */
static int hold_fills(struct pool *pool)
{
	if (core_lock_within(&pool->fill_turnstile, HOLD_NS) < 0)
		return fail_busy(pool);
	pool->offer.holds_fills = core_lock_within(&pool->fill_lock, HOLD_NS) == 0;
	pthread_mutex_unlock(&pool->fill_turnstile);
	return pool->offer.holds_fills ? 0 : fail_busy(pool);
}

int pool_offer(struct pool *pool, int fd)
{
	if (ftruncate(fd, sizeof(struct pool_handover)) < 0)
		return core_fail(-errno, "pool %s: cannot make a file for its maps: %m",
				 POOL_NAME(pool));
	if (!(pool->offer.file = map_file(fd, sizeof *pool->offer.file, PROT_READ | PROT_WRITE)))
		return pool_fail_memory(POOL_NAME(pool));
	return hold_fills(pool) ?: write_maps(pool, fd);
}

/* A commit that is cut short here has moved nothing but `committed`, so the last root serves. */
static void note_end(void *arg)
{
	struct pool *pool = arg;
	struct pool_handover *file = pool->offer.file;
	const struct pool_cluster_list *checkpoint = &pool->image.checkpoint;
	size_t size = checkpoint->count * sizeof *checkpoint->clusters;

	file->root = pool->commit.durable;
	file->journal_end = pool->journal.written;
	file->checkpoint_count = checkpoint->count;
	if (!(pool->offer.has_overflowed |= size > RECORDS_MAX - file->size) && size)
		memcpy(file->records + file->size, checkpoint->clusters, size);
}

int pool_halt(struct pool *pool, uint64_t timeout_ns)
{
	int rc;

	pool->is_halting = true;
	if (!(pool->offer.holds_lock = core_lock_within(&pool->lock, timeout_ns) == 0))
		return fail_busy(pool);
	if ((rc = bdev_handle_quiesce(pool->device, NULL, timeout_ns)) < 0)
		return rc;
	pool->offer.holds_device = true;
	core_reactor_call(pool->home, note_end, pool);
	if (pool->offer.has_overflowed)
		return core_fail(-ENOBUFS, "pool %s has changed too much meanwhile; try again",
				 POOL_NAME(pool));
	return pool->failure ? pool_fail_io(pool, pool->failure) : 0;
}

void pool_withdraw(struct pool *pool)
{
	core_reactor_call(pool->home, end_offer, pool);
	pool->is_halting = false;
	if (pool->offer.holds_device)
		bdev_handle_resume(pool->device);
	if (pool->offer.holds_lock)
		pthread_mutex_unlock(&pool->lock);
	if (pool->offer.holds_fills)
		pthread_mutex_unlock(&pool->fill_lock);
	if (pool->offer.file)
		munmap(pool->offer.file, sizeof *pool->offer.file);
	pool->offer = (struct pool_offer_state){ 0 };
	pool_thread_wake(&pool->keeper);
}

/* ---- The successor ---- */

static int fail_nonsense(struct pool *pool)
{
	return core_fail(
		-EPROTO,
		"pool %s: this server cannot follow the running one's maps; restart instead",
		pool->image.root.name);
}

static bool is_same_opening(const struct pool_root *a, const struct pool_root *b)
{
	return uuid_compare(a->uuid, b->uuid) == 0 && a->epoch == b->epoch &&
	       a->cluster_count == b->cluster_count;
}

int pool_handover_load(struct pool *pool, struct bdev *device, int fd)
{
	struct pool_image *image = &pool->image;
	size_t least = sizeof(struct pool_handover) + bitmap_words(pool) * sizeof(uint64_t);
	struct stat status;
	int rc;

	if (fstat(fd, &status) < 0 || (size_t)status.st_size < least)
		return fail_nonsense(pool);
	pool->inherited.mapped = status.st_size;
	if (!(pool->inherited.file = map_file(fd, status.st_size, PROT_READ)))
		return pool_fail_memory(image->root.name);

	const struct pool_handover *file = pool->inherited.file;

	if (file->version != VERSION || !is_same_opening(&file->root, &image->root))
		return fail_nonsense(pool);
	pool->inherited.applied = file->settled;
	rc = pool_table_apply(&image->table, file + 1, status.st_size - least, NULL)
		     ?: pool_table_apply(&image->table, file->records, file->settled, NULL);
	if (rc < 0)
		return rc == -ENOMEM ? pool_fail_memory(image->root.name) : fail_nonsense(pool);
	return pool_image_begin(image, device) ?: pool_image_verify(image);
}

void pool_handover_load_space(struct pool *pool)
{
	const char *end = (const char *)pool->inherited.file + pool->inherited.mapped;
	const uint64_t *used = (const uint64_t *)end - bitmap_words(pool);

	for (uint32_t word = 0; word < bitmap_words(pool); word++) {
		for (uint64_t bits = used[word] & ~pool->space.used[word]; bits; bits &= bits - 1) {
			uint32_t cluster = word * 64 + __builtin_ctzll(bits);

			pool_space_toggle(pool, cluster);
			pool_space_release(pool, cluster);
		}
	}
}

static int follow_cluster(struct pool *pool, uint32_t cluster)
{
	if (cluster >= pool->space.cluster_count)
		return -EUCLEAN;
	if (cluster)
		pool_space_toggle(pool, cluster);
	return 0;
}

static int follow(struct pool *pool, const struct pool_entry_record *record)
{
	struct pool_table *table = &pool->image.table;
	const struct pool_layer *layer = pool_table_get(table, record->header.layer);

	if (record->header.type != POOL_RECORD_ENTRY || !layer)
		return -EUCLEAN;

	int rc = follow_cluster(pool, pool_map_get(layer, record->index).cluster)
			 ?: follow_cluster(pool, record->cluster);

	pool_sequence_step(&table->sequence);
	rc = rc ?: pool_table_apply(table, record, sizeof *record, NULL);
	pool_sequence_step(&table->sequence);
	return rc;
}

int pool_catch_up(struct pool *pool)
{
	CORE_LOCK_SCOPE(&pool->table_lock);
	const struct pool_handover *file = pool->inherited.file;
	uint64_t *applied = &pool->inherited.applied, end = file->size;
	int rc = 0;

	for (; *applied < end && rc == 0; *applied += sizeof(struct pool_entry_record))
		rc = follow(pool, (const struct pool_entry_record *)(file->records + *applied));
	if (rc < 0)
		return rc == -ENOMEM ? pool_fail_memory(pool->image.root.name)
				     : fail_nonsense(pool);
	return 0;
}

int pool_accept(struct pool *pool)
{
	int rc = pool_catch_up(pool);

	if (rc < 0)
		return rc;

	CORE_LOCK_SCOPE(&pool->table_lock);
	const struct pool_handover *file = pool->inherited.file;
	const uint32_t *clusters = (const uint32_t *)(file->records + file->size);

	for (uint32_t i = 0; i < file->checkpoint_count && rc == 0; i++)
		rc = follow_cluster(pool, clusters[i])
			     ?: pool_cluster_list_add(&pool->image.checkpoint, clusters[i]);
	if (rc < 0 || !is_same_opening(&file->root, &pool->image.root))
		return fail_nonsense(pool);
	pool->space.checkpoints = file->checkpoint_count;
	pool->image.root = pool->commit.durable = file->root;
	pool->commit.position = file->root.committed;
	pool->journal.start = file->root.journal_start;
	pool->journal.written = pool->journal.next = file->journal_end;
	return 0;
}

void pool_proceed(struct pool *pool)
{
	pool->is_on_standby = false;
	pool_thread_wake(&pool->keeper);
	pool_thread_wake(&pool->merger);
}

void pool_handover_unmap(struct pool *pool)
{
	if (pool->inherited.file)
		munmap(pool->inherited.file, pool->inherited.mapped);
	pool->inherited.file = NULL;
}

/* The epoch stays, since guests' batches are being written in it. */
void pool_handover_end(struct pool *pool)
{
	CORE_LOCK_SCOPE(&pool->lock);
	struct pool_root root = pool->image.root;

	pool_handover_unmap(pool);
	root.owner = pool->owner;
	pool_commit(pool, &root);
}
