/* The format is a promise: a pool that the first release wrote keeps opening. And damage is told.
 */
#include <isa-l/igzip_lib.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/pool/format.h"
#include "tests/pool/pool_rig.h"

#define SIZE (4 * CORE_MIB)
#define BASE_SIZE (CLUSTER + SECTOR)
/* The pool was left open in this boot, with one write that is not committed. */
#define BOOT 7

/*
 * How pool-v1.img.gz was made. It has a checkpoint, a journal that has wrapped, and every kind of
 * record and layer. A new version of the format adds a file, and leaves that one as it is.
 */
static void make_pool(struct sim_device *sim)
{
	const struct pool_options options = { .take_over = true,
					      .host = "first",
					      .boot = (uuid_t){ BOOT } };
	struct rig rig = { .sim = sim };

	MUST(pool_format(sim->bdev, "promise", NULL));
	MUST(pool_open(sim->bdev, &options, &rig.pool));

	struct unit_disk a =
		rig_add(&rig, (struct pool_volume_options){ "a", .size = CORE_GIB, .base = "base",
							    .base_size = BASE_SIZE });

	MUST(rig_write(&a, SECTOR, SECTOR, 2));
	MUST(bdev_snapshot_create(&a.bdev, 1, "shared"));
	MUST(pool_volume_create(rig.pool, &(struct pool_volume_options){ "b", .parent = "a@shared",
									 .block_size = BLOCK }));
	MUST(bdev_snapshot_delete(a.bdev, "shared"));
	for (unsigned i = 0; i < POOL_JOURNAL_BLOCKS_MIN * 3 / 4; i++) {
		MUST(rig_write(&a, BLOCK, 2 * BLOCK, 3));
		MUST(unit_disk_do(&a, BDEV_OP_DISCARD, BLOCK, BLOCK, NULL, 0));
	}
	MUST(bdev_snapshot_create(&a.bdev, 1, "merged"));
	MUST(rig_write(&a, CORE_GIB - BLOCK, BLOCK, 4));
	MUST(bdev_snapshot_create(&a.bdev, 1, "kept"));
	MUST(bdev_snapshot_delete(a.bdev, "merged"));
	MUST(pool_settle(rig.pool));
	MUST(pool_volume_create(
		rig.pool, &(struct pool_volume_options){ "c", .size = CLUSTER, .reserve = true }));
	sim->stalled_ops = 1U << BDEV_OP_FLUSH;
	MUST(rig_write(&a, 2 * BLOCK, BLOCK, 5));
	rig_detach(&a);
	sim_fail_all(sim, -ENODEV);
	sim->stalled_ops = 0;
	rig_kill(sim, rig.pool);
}

static void load_stored(struct sim_device *sim)
{
	static uint8_t packed[CLUSTER];
	CORE_AUTO_FREE struct inflate_state *state = malloc(sizeof *state);
	FILE *file = fopen(TEST_DATA "/pool-v1.img.gz", "r");

	CU_ASSERT_PTR_NOT_NULL_FATAL(file);
	isal_inflate_init(state);
	state->crc_flag = ISAL_GZIP;
	state->next_in = packed;
	state->avail_in = fread(packed, 1, sizeof packed, file);
	state->next_out = sim->bytes;
	state->avail_out = SIZE;
	fclose(file);
	CU_ASSERT_EQUAL_FATAL(isal_inflate(state), ISAL_DECOMP_OK);
}

static void verify(struct sim_device *sim, struct bdev *base, uint8_t boot)
{
	const struct pool_options options = { .take_over = true, .boot = (uuid_t){ boot } };
	struct pool_volume_info info;
	struct pool *pool;

	MUST(pool_open(sim->bdev, &options, &pool));
	for (const char *const *name = (const char *[]){ "a", "a@kept", "b", NULL }; *name;
	     name++) {
		struct unit_disk disk = rig_attach(pool, *name, base, 0);
		bool is_b = strcmp(*name, "b") == 0,
		     has_last = strcmp(*name, "a") == 0 && boot == BOOT;

		CU_ASSERT_EQUAL(disk.info.block_size, is_b ? BLOCK : SECTOR);
		CU_ASSERT(rig_holds(&disk, 0, SECTOR, 1) && rig_holds(&disk, SECTOR, SECTOR, 2) &&
			  rig_holds(&disk, BLOCK, BLOCK, is_b ? 1 : 0) &&
			  rig_holds(&disk, 2 * BLOCK, BLOCK,
				    is_b       ? 1
				    : has_last ? 5
					       : 3) &&
			  rig_holds(&disk, CLUSTER, SECTOR, 1) &&
			  rig_holds(&disk, BASE_SIZE, BLOCK, 0) &&
			  rig_holds(&disk, CORE_GIB - BLOCK, BLOCK, is_b ? 0 : 4));
		rig_detach(&disk);
	}
	MUST(pool_find(pool, "c", &info));
	CU_ASSERT(info.is_reserved && info.size == CLUSTER && !info.has_base);
	CU_ASSERT_EQUAL(pool_find(pool, "a@shared", &info), -ENOENT);
	pool_close(pool);
}

UNIT_TEST(test_a_pool_of_the_first_format_opens)
{
	struct sim_device *sim = sim_create("device", SIZE, 0);
	struct bdev *base = rig_make_base("base", BASE_SIZE, 1);

	make_pool(sim);
	verify(sim, base, BOOT);
	for (uint8_t boot = BOOT; boot <= BOOT + 1; boot++) {
		load_stored(sim);
		verify(sim, base, boot);
	}
	rig_delete_base(base);
	sim_destroy(sim);
}

static struct pool_root *newest_root(struct sim_device *sim)
{
	struct pool_root *even = (struct pool_root *)sim->bytes;
	struct pool_root *odd = (struct pool_root *)(sim->bytes + POOL_SLOT_DISTANCE);

	return even->generation > odd->generation ? even : odd;
}

static struct pool_batch *batch_at(struct sim_device *sim, uint64_t offset)
{
	return (struct pool_batch *)(sim->bytes + offset);
}

UNIT_TEST(test_damage_is_reported_and_a_root_has_a_copy)
{
	struct sim_device *sim = sim_create("device", SIZE, 0);
	struct bdev *base = rig_make_base("base", BASE_SIZE, 1);
	struct pool_report report;
	struct pool *pool;

	load_stored(sim);

	struct pool_root root = *newest_root(sim);
	const struct pool_options options = { .take_over = true };
	const uint64_t places[] = { root.checkpoint * CLUSTER,
				    pool_journal_offset(&root, root.journal_start),
				    pool_journal_offset(&root, root.committed - 1) };

	MUST(pool_check(sim->bdev, &report));
	CU_ASSERT(report.volumes == 3 && report.snapshots == 1 && !report.is_clean);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(places); i++) {
		for (uint64_t at = places[i], end = at + batch_at(sim, at)->size; at < end;
		     at += 13) {
			sim->bytes[at] ^= 4;
			REFUSED(pool_check(sim->bdev, &report), -EUCLEAN, "fails its checksum");
			REFUSED(pool_open(sim->bdev, &options, &pool), -EUCLEAN, "is damaged");
			sim->bytes[at] ^= 4;
		}
	}
	sim_resize(sim, SIZE - CLUSTER);
	REFUSED(pool_check(sim->bdev, &report), -EUCLEAN, "restore the storage's size");
	sim_resize(sim, SIZE);
	root.version++;
	pool_root_seal(&root, newest_root(sim));
	REFUSED(pool_check(sim->bdev, &report), -EPROTO, "use a later release");
	load_stored(sim);
	memset(newest_root(sim), 0, BLOCK);
	verify(sim, base, BOOT);
	rig_delete_base(base);
	sim_destroy(sim);
}

/* A checksum vouches for nothing on storage that somebody else has prepared. */
UNIT_TEST(test_records_that_make_no_sense_are_refused)
{
	struct sim_device *sim = sim_create("device", SIZE, 0);
	unsigned refusals = 0;
	struct pool_report report;

	load_stored(sim);

	const struct pool_root *root = newest_root(sim);

	for (unsigned round = 0; round < 200; round++) {
		uint64_t position =
			root->journal_start + unit_random(root->committed - root->journal_start);
		struct pool_batch *batch =
			batch_at(sim, round % 2 ? root->checkpoint * CLUSTER
						: pool_journal_offset(root, position));
		uint8_t *byte = (uint8_t *)(batch + 1) + unit_random(batch->size - sizeof *batch);
		uint8_t flip = unit_random(2) ? 1U << unit_random(8) : unit_random(256);

		*byte ^= flip;
		pool_batch_seal(batch, root->uuid);

		int rc = pool_check(sim->bdev, &report);

		CU_ASSERT(rc == 0 || rc == -EUCLEAN);
		refusals += rc < 0;
		*byte ^= flip;
		pool_batch_seal(batch, root->uuid);
	}
	CU_ASSERT(refusals > 20);
	sim_destroy(sim);
}
