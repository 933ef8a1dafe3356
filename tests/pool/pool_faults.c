/* A pool that is full, whose device fails or stalls, or that is somebody else's. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "bdev/modules/memory/memory.h"
#include "bdev/modules/pool/format.h"
#include "tests/pool/pool_rig.h"

#define THIN(name) ((struct pool_volume_options){ name, .size = CORE_GIB })

/* Writes a block in each cluster from `offset` on. Returns where there was no more room. */
static uint64_t fill(struct unit_disk *disk, uint64_t offset, uint32_t stamp)
{
	int rc;

	while ((rc = rig_write(disk, offset, BLOCK, stamp)) == 0)
		offset += CLUSTER;
	CU_ASSERT_EQUAL(rc, -ENOSPC);
	return offset;
}

static bool is_in_state(const struct unit_disk *disk, const char *state)
{
	struct bdev_health health;

	bdev_check_health();
	bdev_get_health(disk->bdev, &health);
	return strcmp(health.state, state) == 0;
}

UNIT_TEST(test_a_full_pool_is_a_pause_that_every_remedy_ends)
{
	struct rig rig = { .sim = sim_create("device", 8 * CORE_MIB, 0) };
	struct rig_request held;

	sim_resize(rig.sim, 4 * CORE_MIB);
	MUST(pool_format(rig.sim->bdev, "test", NULL));
	MUST(rig_open_pool(rig.sim->bdev, 0, &rig.pool));

	struct unit_disk other = rig_add(&rig, THIN("other")), disk = rig_add(&rig, THIN("a"));

	MUST(rig_write(&other, 0, CLUSTER, 1));
	rig_detach(&other);
	MUST(rig_write(&disk, 0, CLUSTER, 1));
	MUST(bdev_snapshot_create(&disk.bdev, 1, "s"));
	CU_ASSERT(!rig_info(&rig).is_low);

	uint64_t end = fill(&disk, 0, 2);

	CU_ASSERT(rig_info(&rig).is_low && rig_info(&rig).free == 0);
	CU_ASSERT_EQUAL(end + 2 * CLUSTER, rig_info(&rig).total);
	for (int remedy = 0; remedy < 4; remedy++, end += CLUSTER) {
		rig_start_write(&disk, &held, end, 3);
		UNIT_AWAIT(is_in_state(&disk, "full") && rig_info(&rig).is_full);
		/* More records than the journal holds, so checkpoints must find room. */
		for (unsigned i = 0; i < POOL_JOURNAL_BLOCKS_MIN / 3; i++) {
			MUST(rig_write(&disk, BLOCK, BLOCK, 4));
			MUST(unit_disk_do(&disk, BDEV_OP_DISCARD, BLOCK, BLOCK, NULL, 0));
		}
		MUST(unit_disk_do(&disk, BDEV_OP_FLUSH, 0, 0, NULL, 0));
		CU_ASSERT(!held.unit.done);
		if (remedy == 0) {
			MUST(pool_volume_delete(rig.pool, "other"));
		} else if (remedy == 1) {
			MUST(bdev_snapshot_delete(disk.bdev, "s"));
		} else if (remedy == 2) {
			MUST(unit_disk_do(&disk, BDEV_OP_DISCARD, CLUSTER, CLUSTER, NULL, 0));
		} else {
			sim_resize(rig.sim, 8 * CORE_MIB);
			MUST(pool_grow(rig.pool));
		}
		MUST(unit_disk_finish(&held.unit));
		CU_ASSERT(rig_holds(&disk, end, BLOCK, 3));
	}
	UNIT_AWAIT(is_in_state(&disk, "ok"));
	CU_ASSERT(rig_holds(&disk, 2 * BLOCK, CLUSTER - 2 * BLOCK, 1));
	CU_ASSERT_EQUAL(fill(&disk, end, 5), end + 15 * CLUSTER);
	rig_detach(&disk);
	rig_stop(&rig);
}

UNIT_TEST(test_a_reserved_volume_never_finds_the_pool_full)
{
	struct rig rig = rig_start(4 * CORE_MIB);
	struct pool_volume_options options = { "safe", .size = 6 * CLUSTER, .reserve = true };
	struct unit_disk safe = rig_add(&rig, options), thin = rig_add(&rig, THIN("thin"));

	CU_ASSERT_EQUAL(rig_info(&rig).reserved, 6 * CLUSTER);
	options.name = "more";
	REFUSED(pool_volume_create(rig.pool, &options), -ENOSPC, "would have to reserve");
	CU_ASSERT_EQUAL(fill(&thin, 0, 1), rig_info(&rig).total - 6 * CLUSTER);
	MUST(rig_write(&safe, 0, 6 * CLUSTER, 2));
	REFUSED(bdev_snapshot_create(&safe.bdev, 1, "s"), -ENOSPC, "would have to reserve");
	REFUSED(pool_volume_resize(rig.pool, "safe", 7 * CLUSTER), -ENOSPC, "reserve");
	MUST(unit_disk_do(&safe, BDEV_OP_DISCARD, 0, 6 * CLUSTER, NULL, 0));
	MUST(pool_settle(rig.pool));
	CU_ASSERT_EQUAL(rig_write(&thin, CORE_GIB - BLOCK, BLOCK, 1), -ENOSPC);
	MUST(rig_write(&safe, 0, 6 * CLUSTER, 3));
	rig_detach(&safe);
	MUST(pool_volume_delete(rig.pool, "safe"));
	MUST(pool_volume_create(rig.pool, &options));
	MUST(pool_volume_set_reserved(rig.pool, "more", false));
	MUST(rig_write(&thin, CORE_GIB - BLOCK, BLOCK, 1));
	rig_detach(&thin);
	rig_stop(&rig);
}

/* Each clone hides a large base, so its map grows while it takes no cluster. */
UNIT_TEST(test_maps_of_zeroes_cannot_take_the_checkpoints_room)
{
	struct rig rig = rig_start(4 * CORE_MIB);
	struct unit_disk thin = rig_add(&rig, THIN("thin"));

	MUST(bdev_null_create(
		&(struct bdev_memory_options){ "base", .num_blocks = 4 * CORE_GIB / SECTOR,
					       .block_size = SECTOR, .numa_node = -1 }));

	struct unit_disk disk =
		rig_add(&rig, (struct pool_volume_options){ "a", .base = "base",
							    .base_size = 4 * CORE_GIB });

	fill(&thin, 0, 1);
	CU_ASSERT_EQUAL(unit_disk_do(&disk, BDEV_OP_WRITE_ZEROES, 0, 4 * CORE_GIB, NULL, 0),
			-ENOSPC);
	MUST(unit_disk_do(&disk, BDEV_OP_DISCARD, 0, 4 * CORE_GIB, NULL, 0));
	for (unsigned i = 0; i < POOL_JOURNAL_BLOCKS_MIN; i++) {
		MUST(rig_write(&thin, BLOCK, BLOCK, 2));
		MUST(unit_disk_do(&thin, BDEV_OP_DISCARD, BLOCK, BLOCK, NULL, 0));
	}
	rig_detach(&thin);
	MUST(pool_volume_delete(rig.pool, "thin"));
	MUST(pool_settle(rig.pool));
	MUST(unit_disk_do(&disk, BDEV_OP_WRITE_ZEROES, 0, 4 * CORE_GIB, NULL, 0));
	rig_detach(&disk);
	MUST(bdev_delete("base", NULL));
	rig_stop(&rig);
}

UNIT_TEST(test_a_full_file_system_under_a_pool_is_a_pause)
{
	struct rig rig = rig_start(4 * CORE_MIB);
	struct unit_disk disk = rig_add(&rig, THIN("a"));
	struct rig_request first, again;

	MUST(rig_write(&disk, 0, BLOCK, 1));
	MUST(unit_disk_do(&disk, BDEV_OP_FLUSH, 0, 0, NULL, 0));
	rig.sim->errors[BDEV_OP_WRITE] = -ENOSPC;
	rig_start_write(&disk, &first, CLUSTER, 2);
	rig_start_write(&disk, &again, 0, 3);
	UNIT_AWAIT(is_in_state(&disk, "full"));
	rig.sim->errors[BDEV_OP_WRITE] = 0;
	MUST(unit_disk_finish(&first.unit));
	MUST(unit_disk_finish(&again.unit));
	CU_ASSERT(rig_holds(&disk, 0, BLOCK, 3) && rig_holds(&disk, CLUSTER, BLOCK, 2));
	rig_detach(&disk);
	rig_stop(&rig);
}

UNIT_TEST(test_a_failed_write_changes_no_map)
{
	struct rig rig = rig_start(4 * CORE_MIB);
	struct unit_disk disk = rig_add(&rig, THIN("a"));

	rig.sim->errors[BDEV_OP_WRITE] = -EIO;
	CU_ASSERT_EQUAL(rig_write(&disk, SECTOR, CLUSTER, 1), -EIO);
	rig.sim->errors[BDEV_OP_WRITE] = 0;
	CU_ASSERT(rig_holds(&disk, 0, 2 * CLUSTER, 0));
	MUST(pool_settle(rig.pool));
	CU_ASSERT_EQUAL(rig_info(&rig).used, 0);
	rig_detach(&disk);
	rig_stop(&rig);
}

UNIT_TEST(test_what_a_failed_flush_may_have_dropped_is_never_trusted)
{
	struct rig rig = rig_start(4 * CORE_MIB);
	struct unit_disk disk = rig_add(&rig, THIN("a"));

	MUST(rig_write(&disk, 0, BLOCK, 1));
	rig.sim->errors[BDEV_OP_FLUSH] = -ENOLINK; /* a path that is down drops nothing */
	CU_ASSERT_EQUAL(unit_disk_do(&disk, BDEV_OP_FLUSH, 0, 0, NULL, 0), -ENOLINK);
	rig.sim->errors[BDEV_OP_FLUSH] = 0;
	MUST(unit_disk_do(&disk, BDEV_OP_FLUSH, 0, 0, NULL, 0));
	rig.sim->errors[BDEV_OP_FLUSH] = -EIO;
	MUST(rig_write(&disk, BLOCK, BLOCK, 2));
	CU_ASSERT_EQUAL(unit_disk_do(&disk, BDEV_OP_FLUSH, 0, 0, NULL, 0), -EIO);
	rig.sim->errors[BDEV_OP_FLUSH] = 0;
	CU_ASSERT_EQUAL(unit_disk_do(&disk, BDEV_OP_FLUSH, 0, 0, NULL, 0), -EIO);
	CU_ASSERT_EQUAL(rig_write(&disk, CLUSTER, BLOCK, 3), -EIO);
	CU_ASSERT(is_in_state(&disk, "flush-failed") && rig_info(&rig).failure == -EIO);
	REFUSED(pool_snapshot(rig.pool, "a", "s", NULL), -EIO, "open the pool again");
	rig_detach(&disk);
	rig_reopen(&rig);
	disk = rig_attach(rig.pool, "a", NULL, 0);
	CU_ASSERT(rig_holds(&disk, 0, BLOCK, 1) && rig_holds(&disk, BLOCK, BLOCK, 0));
	rig_detach(&disk);
	rig_stop(&rig);
}

static void *snapshot(void *pool)
{
	int rc;

	while ((rc = pool_snapshot(pool, "a", "s", NULL)) == -ETIMEDOUT) {
	}
	MUST(rc);
	return NULL;
}

/* From now, requests of this kind and length fail. */
static void start_trouble(struct sim_device *sim, enum bdev_op op, uint64_t length, int status)
{
	sim->error_count = 0;
	sim->error_length = length;
	sim->errors[op] = status;
}

static void end_trouble(struct sim_device *sim)
{
	UNIT_AWAIT(sim->error_count > 0);
	sim_fail_all(sim, 0);
}

UNIT_TEST(test_trouble_that_passes_never_fails_a_pool)
{
	static const struct {
		enum bdev_op op;
		uint64_t length;
		int status;
	} troubles[] = {
		{ BDEV_OP_WRITE, BLOCK, -ENOLINK }, /* the journal */
		{ BDEV_OP_WRITE, BLOCK, -ENOSPC },
		{ BDEV_OP_WRITE, POOL_SLOT_SIZE, -ETIMEDOUT },
		{ BDEV_OP_WRITE, POOL_SLOT_SIZE, -EDQUOT },
		{ BDEV_OP_FLUSH, 0, -ENOLINK },
	};

	for (size_t i = 0; i < CORE_ARRAY_SIZE(troubles); i++) {
		struct rig rig = rig_start(4 * CORE_MIB);
		struct unit_disk disk = rig_add(&rig, THIN("a"));
		pthread_t thread;

		start_trouble(rig.sim, troubles[i].op, troubles[i].length, troubles[i].status);
		MUST(core_thread_start(&thread, "snapshot", snapshot, rig.pool));
		end_trouble(rig.sim);
		pthread_join(thread, NULL);
		MUST(rig_write(&disk, 0, BLOCK, 1));
		MUST(unit_disk_do(&disk, BDEV_OP_FLUSH, 0, 0, NULL, 0));
		rig_detach(&disk);
		rig_stop(&rig);
	}
}

UNIT_TEST(test_a_flush_waits_for_room_for_the_root_until_the_server_stops)
{
	struct rig rig = rig_start(4 * CORE_MIB);
	struct unit_disk disk = rig_add(&rig, THIN("a"));

	for (int stops = false; stops <= true; stops++) {
		struct unit_request flush = { .io.op = BDEV_OP_FLUSH };

		start_trouble(rig.sim, BDEV_OP_WRITE, POOL_SLOT_SIZE, -ENOSPC);
		MUST(rig_write(&disk, stops * BLOCK, BLOCK, 1));
		unit_disk_start(&disk, &flush);
		if (stops)
			pool_end_waits();
		else
			end_trouble(rig.sim);
		CU_ASSERT_EQUAL(unit_disk_finish(&flush), stops ? -ENOLINK : 0);
	}
	end_trouble(rig.sim);
	rig_detach(&disk);
	rig_stop(&rig);
}

static void *settle(void *pool)
{
	MUST(pool_settle(pool));
	return NULL;
}

UNIT_TEST(test_a_cluster_is_not_reused_under_a_stalled_request)
{
	struct rig rig = rig_start(4 * CORE_MIB);
	struct unit_disk disk = rig_add(&rig, THIN("a"));
	struct rig_request stalled;
	pthread_t thread;

	MUST(rig_write(&disk, 0, BLOCK, 1));
	rig.sim->stalled_length = BLOCK; /* not the pool's reads of its root */
	rig.sim->stalled_ops = 1U << BDEV_OP_READ;
	rig_start_read(&disk, &stalled, 0);
	MUST(unit_disk_do(&disk, BDEV_OP_DISCARD, 0, CLUSTER, NULL, 0));
	MUST(core_thread_start(&thread, "settle", settle, rig.pool));
	UNIT_AWAIT(rig.sim->stalled_count > 50);
	CU_ASSERT_EQUAL(rig_info(&rig).used, CLUSTER);
	rig.sim->stalled_ops = 0;
	MUST(unit_disk_finish(&stalled.unit));
	CU_ASSERT_EQUAL(stamp_of(stalled.bytes, 0), 1);
	pthread_join(thread, NULL);
	CU_ASSERT_EQUAL(rig_info(&rig).used, 0);
	rig_detach(&disk);
	rig_stop(&rig);
}

UNIT_TEST(test_a_snapshot_waits_for_an_overwrite_in_flight)
{
	static uint64_t bytes[3 * BLOCK / sizeof(uint64_t)];
	struct iovec iov = { bytes, sizeof bytes };
	struct unit_request write = { .io = { NULL, &iov, 0, sizeof bytes, 1, BDEV_OP_WRITE } };
	struct rig rig = rig_start(4 * CORE_MIB);
	struct unit_disk disk = rig_add(&rig, THIN("a"));
	pthread_t thread;

	MUST(rig_write(&disk, 0, sizeof bytes, 1));
	rig.sim->stalled_length = sizeof bytes;
	rig.sim->stalled_ops = 1U << BDEV_OP_WRITE;
	unit_disk_start(&disk, &write);
	MUST(core_thread_start(&thread, "snapshot", snapshot, rig.pool));
	UNIT_AWAIT(rig.sim->stalled_count > 50);
	CU_ASSERT_EQUAL(rig_info(&rig).snapshots, 0);
	rig.sim->stalled_ops = 0;
	MUST(unit_disk_finish(&write));
	pthread_join(thread, NULL);
	rig_detach(&disk);
	rig_stop(&rig);
}

UNIT_TEST(test_records_that_a_power_cut_voided_never_come_back)
{
	struct rig rig = rig_start(4 * CORE_MIB);
	struct unit_disk disk = rig_add(&rig, THIN("a"));

	rig.sim->errors[BDEV_OP_FLUSH] = -ENOLINK; /* so that nothing commits it */
	MUST(rig_write(&disk, 0, BLOCK, 1));
	rig_detach(&disk);
	for (int opening = 0; opening < 2; opening++) {
		rig_kill(rig.sim, rig.pool);
		MUST(rig_open_pool(rig.sim->bdev, 7, &rig.pool));
		disk = rig_attach(rig.pool, "a", NULL, 0);
		CU_ASSERT(rig_holds(&disk, 0, BLOCK, 0));
		rig_detach(&disk);
	}
	rig_stop(&rig);
}

static uint64_t blocks_in_journal(struct sim_device *sim)
{
	CORE_CLEANUP(bdev_blocking_close_at) struct bdev_blocking *io = NULL;
	struct pool_root root;

	MUST(bdev_blocking_open(sim->bdev, &io));
	MUST(pool_root_read(sim->bdev, io, &root));
	return root.committed - root.journal_start;
}

UNIT_TEST(test_a_write_beside_a_checkpoint_is_kept)
{
	const uint64_t size = 300 * CLUSTER; /* whose records take three blocks */
	struct rig rig = rig_start(4 * CORE_MIB);
	uint64_t end = 0;

	MUST(bdev_null_create(&(struct bdev_memory_options){
		"base", .num_blocks = size / SECTOR, .block_size = SECTOR, .numa_node = -1 }));

	struct unit_disk zeroed = rig_add(
		&rig, (struct pool_volume_options){ "zeroed", .base = "base", .base_size = size });

	MUST(unit_disk_do(&zeroed, BDEV_OP_WRITE_ZEROES, 0, size, NULL, 0));
	rig_detach(&zeroed);

	struct unit_disk disk =
		rig_add(&rig, THIN("a")); /* which ends any checkpoint that is due */

	rig.sim->stalled_length = 3 * BLOCK;
	rig.sim->stalled_ops = 1U << BDEV_OP_WRITE;
	/* Enough for a checkpoint, and too few to have to wait for it. */
	for (uint64_t used = blocks_in_journal(rig.sim); used < 48; used++, end += BLOCK)
		MUST(rig_write(&disk, end, BLOCK, 1));
	UNIT_AWAIT(rig.sim->stalled_count > 0);
	MUST(rig_write(&disk, CLUSTER, BLOCK, 2));
	rig.sim->stalled_ops = 0;
	rig_detach(&disk);
	rig_reopen(&rig);
	disk = rig_attach(rig.pool, "a", NULL, 0);
	CU_ASSERT(rig_holds(&disk, 0, end, 1) && rig_holds(&disk, CLUSTER, BLOCK, 2));
	rig_detach(&disk);
	MUST(bdev_delete("base", NULL));
	rig_stop(&rig);
}

UNIT_TEST(test_on_a_drive_only_overwrites_stay_in_its_cache)
{
	struct rig rig = { .sim = sim_create("nvme", 4 * CORE_MIB, 0) };

	MUST(pool_format(rig.sim->bdev, "test", NULL));
	rig.sim->cached_writes = 0;
	MUST(rig_open_pool(rig.sim->bdev, 0, &rig.pool));

	struct unit_disk disk = rig_add(&rig, THIN("a"));

	for (unsigned i = 0; i < POOL_JOURNAL_BLOCKS_MIN; i++)
		MUST(rig_write(&disk, i * BLOCK, i % 2 ? BLOCK : SECTOR, 1));
	CU_ASSERT_EQUAL(rig.sim->cached_writes, 0);
	MUST(rig_write(&disk, 0, BLOCK, 2));
	CU_ASSERT_EQUAL(rig.sim->cached_writes, 1);
	rig_detach(&disk);
	rig_stop(&rig);
}

/* ---- Owners ---- */

static bool cancel(void *calls)
{
	return ++*(unsigned *)calls > 2;
}

UNIT_TEST(test_only_an_open_after_a_crash_waits_for_late_writes)
{
	struct sim_device *sim = sim_create("device", 4 * CORE_MIB, 3600 * CORE_SEC);
	unsigned calls = 0;
	const struct pool_options options = { .is_cancelled = cancel, .arg = &calls };
	struct pool *pool;

	MUST(pool_format(sim->bdev, "test", NULL));
	MUST(pool_open(sim->bdev, &options, &pool));
	pool_close(pool);
	MUST(pool_open(sim->bdev, &options, &pool));
	rig_kill(sim, pool);
	CU_ASSERT_EQUAL(calls, 0);
	REFUSED(pool_open(sim->bdev, &options, &pool), -ECANCELED, "cancelled");
	sim_destroy(sim);
}

UNIT_TEST(test_a_pool_has_one_owner)
{
	struct rig rig = rig_start(4 * CORE_MIB);
	struct pool_options other = { .host = "other", .boot = (uuid_t){ 9 } };
	struct pool_label label;
	struct pool *pool;

	REFUSED(rig_open_pool(rig.sim->bdev, 0, &pool), -EBUSY, "open already");
	REFUSED(pool_open(rig.sim->bdev, &other, &pool), -EREMOTE, "has not closed it");
	pool_close(rig.pool);
	REFUSED(pool_open(rig.sim->bdev, &other, &pool), -EREMOTE, "take it over");
	other.take_over = true;
	MUST(pool_open(rig.sim->bdev, &other, &pool));
	MUST(pool_rename(pool, "renamed"));
	pool_close(pool);
	MUST(pool_probe(rig.sim->bdev, &label));
	CU_ASSERT(strcmp(label.host, "other") == 0 && strcmp(label.name, "renamed") == 0);
	REFUSED(rig_open_pool(rig.sim->bdev, 0, &pool), -EREMOTE, "host other");
	MUST(pool_erase(rig.sim->bdev));
	REFUSED(pool_probe(rig.sim->bdev, &label), -ENOENT, "holds no pool");
	sim_destroy(rig.sim);
}

UNIT_TEST(test_storage_that_stalls_ends_a_takeover_and_nothing_else)
{
	CORE_AUTO_CLOSE int offer = memfd_create("offer", MFD_CLOEXEC);
	struct rig rig = rig_start(4 * CORE_MIB);
	struct unit_disk disk = rig_add(&rig, THIN("a"));
	struct rig_request stalled;

	rig.sim->stalled_ops = ~0U;
	rig_start_write(&disk, &stalled, 0, 1);
	UNIT_AWAIT(rig.sim->stalled_count > 0);
	MUST(pool_offer(rig.pool, offer));
	REFUSED(pool_halt(rig.pool, 10 * CORE_MSEC), -ETIMEDOUT, "has held a request");
	pool_withdraw(rig.pool);
	rig.sim->stalled_ops = 0;
	MUST(unit_disk_finish(&stalled.unit));
	MUST(pool_snapshot(rig.pool, "a", "s", NULL));
	rig_detach(&disk);
	rig_stop(&rig);
}

/* The cluster is released before the offer, or after it. */
UNIT_TEST(test_a_successor_reuses_no_cluster_before_its_release_is_committed)
{
	for (int is_late = false; is_late <= true; is_late++) {
		CORE_AUTO_CLOSE int offer = memfd_create("offer", MFD_CLOEXEC);
		struct rig rig = rig_start(4 * CORE_MIB);
		struct unit_disk disk = rig_add(&rig, THIN("a"));

		MUST(rig_write(&disk, 0, BLOCK, 1));
		MUST(unit_disk_do(&disk, BDEV_OP_FLUSH, 0, 0, NULL, 0));
		rig.sim->errors[BDEV_OP_FLUSH] = -ENOLINK;
		if (is_late)
			MUST(pool_offer(rig.pool, offer));
		MUST(unit_disk_do(&disk, BDEV_OP_DISCARD, 0, BLOCK, NULL, 0));
		if (!is_late)
			MUST(pool_offer(rig.pool, offer));
		rig_detach(&disk);
		rig_stand_by(rig.sim, &rig.pool, &(struct pool_options){ .offer = &offer });
		MUST(pool_accept(rig.pool));
		CU_ASSERT_EQUAL(rig_info(&rig).used, CLUSTER);
		pool_proceed(rig.pool);
		UNIT_AWAIT(rig_info(&rig).used == 0);
		rig_stop(&rig);
	}
}

UNIT_TEST(test_a_successor_can_offer_its_pool_before_its_keeper_has_run)
{
	CORE_AUTO_CLOSE int first = memfd_create("offer", MFD_CLOEXEC);
	CORE_AUTO_CLOSE int second = memfd_create("offer", MFD_CLOEXEC);
	struct rig rig = rig_start(4 * CORE_MIB);
	struct unit_disk disk = rig_add(&rig, THIN("a"));

	rig_detach(&disk);
	MUST(pool_offer(rig.pool, first));
	rig_stand_by(rig.sim, &rig.pool, &(struct pool_options){ .offer = &first });
	MUST(pool_accept(rig.pool));
	MUST(pool_offer(rig.pool, second));
	rig.sim->cached_writes = 0;
	pool_proceed(rig.pool);
	UNIT_AWAIT(rig.sim->cached_writes > 0); /* the keeper's root */
	disk = rig_attach(rig.pool, "a", NULL, 0);
	MUST(rig_write(&disk, 0, BLOCK, 1));
	rig_detach(&disk);
	rig_stand_by(rig.sim, &rig.pool, &(struct pool_options){ .offer = &second });
	MUST(pool_accept(rig.pool));
	pool_proceed(rig.pool);
	disk = rig_attach(rig.pool, "a", NULL, 0);
	CU_ASSERT(rig_holds(&disk, 0, BLOCK, 1));
	rig_detach(&disk);
	rig_stop(&rig);
}

/* Writes the next root, as another server's open would. */
static void usurp(struct sim_device *sim, struct pool_root *root)
{
	CORE_CLEANUP(bdev_blocking_close_at) struct bdev_blocking *io = NULL;
	CORE_AUTO_FREE void *slot = pool_buffer_alloc(POOL_SLOT_SIZE);

	MUST(bdev_blocking_open(sim->bdev, &io));
	MUST(pool_root_read(sim->bdev, io, root));
	root->generation++;
	root->epoch++;
	root->owner.pid = getppid();
	root->owner.started = core_process_started(getppid());
	pool_root_seal(root, slot);
	MUST(bdev_blocking_write(io, pool_slot_offset(root->generation), POOL_SLOT_SIZE, slot));
}

UNIT_TEST(test_a_server_that_has_lost_its_pool_commits_nothing)
{
	struct rig rig = rig_start(4 * CORE_MIB);
	struct unit_disk disk = rig_add(&rig, THIN("a"));
	struct pool_root root;

	usurp(rig.sim, &root);
	MUST(rig_write(&disk, 0, BLOCK, 1));
	CU_ASSERT_EQUAL(unit_disk_do(&disk, BDEV_OP_FLUSH, 0, 0, NULL, 0), -EIO);
	rig_detach(&disk);
	pool_close(rig.pool);
	REFUSED(rig_open_pool(rig.sim->bdev, 0, &rig.pool), -EBUSY, "is open in process");
	sim_destroy(rig.sim);
}
