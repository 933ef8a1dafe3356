/* What volumes, snapshots and clones do when nothing goes wrong. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/handle.h"
#include "tests/pool/pool_rig.h"

static struct pool_volume_info find(const struct rig *rig, const char *name)
{
	struct pool_volume_info info;

	MUST(pool_find(rig->pool, name, &info));
	return info;
}

static uint64_t used_when_settled(const struct rig *rig)
{
	MUST(pool_settle(rig->pool));
	return rig_info(rig).used;
}

UNIT_TEST(test_a_volume_behaves_as_a_disk)
{
	struct rig rig = rig_start(16 * CORE_MIB);
	struct unit_disk disk =
		rig_add(&rig, (struct pool_volume_options){ "a", .size = 3 * CORE_MIB });
	CORE_AUTO_FREE uint8_t *expected = unit_disk_compare(&disk, 20);
	CORE_AUTO_FREE uint8_t *found = malloc(disk.info.size);

	MUST(bdev_snapshot_create(&disk.bdev, 1, "then"));
	free(unit_disk_compare(&disk, 20));
	rig_detach(&disk);
	rig_reopen(&rig);
	disk = rig_attach(rig.pool, "a@then", NULL, 0);
	MUST(unit_disk_do(&disk, BDEV_OP_READ, 0, disk.info.size, found, 0));
	CU_ASSERT(memcmp(found, expected, disk.info.size) == 0);
	CU_ASSERT_EQUAL(rig_write(&disk, 0, BLOCK, 1), -EROFS);
	rig_detach(&disk);
	rig_stop(&rig);
}

UNIT_TEST(test_a_first_write_copies_nothing)
{
	struct rig rig = rig_start(8 * CORE_MIB);
	struct unit_disk disk =
		rig_add(&rig, (struct pool_volume_options){ "a", .size = CORE_GIB });
	uint64_t written = 0;

	MUST(rig_write(&disk, 0, CLUSTER, 1));
	MUST(bdev_snapshot_create(&disk.bdev, 1, "s"));
	sim_start_log(rig.sim);
	rig.sim->errors[BDEV_OP_READ] = -EIO;
	MUST(rig_write(&disk, BLOCK, BLOCK, 2));
	rig.sim->errors[BDEV_OP_READ] = 0;
	for (size_t i = 0; i < rig.sim->event_count; i++)
		if (rig.sim->events[i].kind == SIM_SENT &&
		    rig.sim->events[i].request->offset >= CLUSTER)
			written += rig.sim->events[i].request->length;
	CU_ASSERT_EQUAL(written, 2 * BLOCK); /* its data, and its record */
	rig_detach(&disk);
	rig_stop(&rig);
}

UNIT_TEST(test_discard_frees_space_and_needs_no_map)
{
	struct rig rig = rig_start(8 * CORE_MIB);
	struct unit_disk disk =
		rig_add(&rig, (struct pool_volume_options){ "a", .size = 4 * CORE_GIB });

	MUST(rig_write(&disk, CLUSTER - BLOCK, 4 * CLUSTER, 1));
	CU_ASSERT_EQUAL(find(&rig, "a").used, 5 * CLUSTER);
	MUST(unit_disk_do(&disk, BDEV_OP_DISCARD, CLUSTER + BLOCK, 2 * CLUSTER, NULL, 0));
	CU_ASSERT_EQUAL(used_when_settled(&rig), 4 * CLUSTER);
	MUST(unit_disk_do(&disk, BDEV_OP_DISCARD, 0, disk.info.size, NULL, 0));
	CU_ASSERT_EQUAL(used_when_settled(&rig), 0);
	CU_ASSERT(rig_holds(&disk, 0, 6 * CLUSTER, 0));
	sim_start_log(rig.sim);
	MUST(unit_disk_do(&disk, BDEV_OP_WRITE_ZEROES, SECTOR, disk.info.size - SECTOR, NULL, 0));
	CU_ASSERT_EQUAL(rig.sim->event_count, 0);
	rig_detach(&disk);
	rig_stop(&rig);
}

UNIT_TEST(test_a_snapshot_can_be_deleted_under_its_clones)
{
	struct rig rig = rig_start(8 * CORE_MIB);
	struct unit_disk gold =
		rig_add(&rig, (struct pool_volume_options){ "gold", .size = CORE_MIB });

	MUST(rig_write(&gold, 0, CORE_MIB, 1));
	MUST(bdev_snapshot_create(&gold.bdev, 1, "s"));

	struct unit_disk a = rig_add(&rig, (struct pool_volume_options){ "a", .parent = "gold@s" });
	struct unit_disk b = rig_add(&rig, (struct pool_volume_options){ "b", .parent = "gold@s",
									 .size = 2 * CORE_MIB });

	CU_ASSERT_EQUAL(uuid_compare(find(&rig, "a").parent, find(&rig, "gold@s").uuid), 0);
	MUST(rig_write(&a, 0, CLUSTER, 2));
	MUST(rig_write(&b, SECTOR, SECTOR, 3));
	REFUSED(pool_volume_delete(rig.pool, "gold"), -EBUSY, "as bdev gold");
	MUST(bdev_snapshot_delete(gold.bdev, "s"));
	rig_detach(&gold);
	MUST(pool_volume_delete(rig.pool, "gold"));
	CU_ASSERT_EQUAL(used_when_settled(&rig), 6 * CLUSTER);
	CU_ASSERT(rig_holds(&a, 0, CLUSTER, 2) && rig_holds(&a, CLUSTER, 3 * CLUSTER, 1));
	rig_detach(&a);
	MUST(pool_volume_delete(rig.pool, "a"));
	CU_ASSERT_EQUAL(used_when_settled(&rig), 4 * CLUSTER);
	CU_ASSERT_EQUAL(find(&rig, "b").used, 4 * CLUSTER);
	CU_ASSERT(rig_info(&rig).is_tidy);
	CU_ASSERT(rig_holds(&b, 0, SECTOR, 1) && rig_holds(&b, SECTOR, SECTOR, 3) &&
		  rig_holds(&b, 2 * SECTOR, CORE_MIB - 2 * SECTOR, 1) &&
		  rig_holds(&b, CORE_MIB, CORE_MIB, 0));
	rig_detach(&b);
	rig_stop(&rig);
}

UNIT_TEST(test_a_rollback_restores_size_and_keeps_later_snapshots)
{
	struct rig rig = rig_start(8 * CORE_MIB);
	struct unit_disk disk = rig_add(&rig, (struct pool_volume_options){ "a", .size = CLUSTER });
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_get(disk.bdev);
	CORE_AUTO_FREE struct bdev_snapshot *list = NULL;

	MUST(rig_write(&disk, 0, CLUSTER, 1));
	MUST(bdev_snapshot_create(&bdev, 1, "monday"));
	REFUSED(bdev_snapshot_create(&bdev, 1, "monday"), -EEXIST, "already has");
	MUST(pool_volume_resize(rig.pool, "a", CORE_GIB));
	REFUSED(pool_volume_resize(rig.pool, "a", CLUSTER), -EINVAL, "would lose data");
	MUST(rig_write(&disk, CORE_GIB - BLOCK, BLOCK, 2));
	MUST(bdev_snapshot_create(&bdev, 1, "tuesday"));
	REFUSED(pool_rollback(rig.pool, "a", "a@monday"), -EBUSY, "in use");
	unit_disk_close(&disk);
	REFUSED(bdev_snapshot_rollback(bdev, "sunday"), -ENOENT, "no snapshot sunday");
	MUST(bdev_snapshot_rollback(bdev, "monday"));
	unit_disk_open(&disk, "a", 0);
	CU_ASSERT(disk.info.size == CLUSTER && rig_holds(&disk, 0, CLUSTER, 1));
	MUST(pool_volume_resize(rig.pool, "a", CORE_GIB));
	CU_ASSERT(rig_holds(&disk, CORE_GIB - BLOCK, BLOCK, 0));
	unit_disk_close(&disk);
	MUST(pool_volume_rename(rig.pool, "a", "b"));
	CU_ASSERT_EQUAL_FATAL(bdev_snapshot_list(bdev, &list), 2);
	CU_ASSERT(strcmp(list[0].name, "monday") == 0 && strcmp(list[1].name, "tuesday") == 0);
	CU_ASSERT(find(&rig, "b@tuesday").size == CORE_GIB && list[1].used == CLUSTER);
	MUST(bdev_snapshot_rollback(bdev, "tuesday"));
	unit_disk_open(&disk, "a", 0);
	CU_ASSERT(rig_holds(&disk, CORE_GIB - BLOCK, BLOCK, 2));
	rig_detach(&disk);
	rig_stop(&rig);
}

static bool stop_at_once(void *calls, uint64_t done, uint64_t total)
{
	CU_ASSERT(done > 0 && done <= total);
	return ++*(unsigned *)calls > 1;
}

UNIT_TEST(test_flatten_frees_a_volume_and_its_snapshots_from_the_base)
{
	const uint64_t size = 5 * CORE_MIB + SECTOR;
	struct rig rig = rig_start(16 * CORE_MIB);
	struct bdev *base = rig_make_base("base", size, 1);
	struct unit_disk image,
		disk = rig_add(&rig,
			       (struct pool_volume_options){ "a", .size = CORE_GIB, .base = "base",
							     .base_size = size });
	char text[POOL_BASE_MAX + 1];
	unsigned calls = 0;

	unit_disk_open(&image, "base", 0);
	MUST(unit_disk_do(&image, BDEV_OP_DISCARD, CLUSTER, CLUSTER, NULL, 0));
	MUST(rig_write(&image, 2 * CLUSTER, CLUSTER, 0));
	unit_disk_close(&image);
	MUST(bdev_snapshot_create(&disk.bdev, 1, "s"));
	MUST(rig_write(&disk, 0, BLOCK, 2));
	REFUSED(pool_attach(rig.pool, "a@s", "x", NULL), -EINVAL, "needs its base");
	MUST(pool_set_base(rig.pool, "a", "moved"));
	MUST(pool_get_base(rig.pool, "a@s", text));
	CU_ASSERT_STRING_EQUAL(text, "moved");
	REFUSED(pool_flatten(rig.pool, "a", POOL_FLATTEN_ORIGIN, stop_at_once, &calls), -ECANCELED,
		"cancelled");
	CU_ASSERT(find(&rig, "a").has_base);
	MUST(pool_flatten(rig.pool, "a", POOL_FLATTEN_ORIGIN, stop_at_once, &calls));
	CU_ASSERT(!find(&rig, "a").has_base && !find(&rig, "a@s").has_base);
	rig_delete_base(base);
	CU_ASSERT_EQUAL(find(&rig, "a@s").used, (21 - 2) * CLUSTER);
	CU_ASSERT(rig_holds(&disk, 0, BLOCK, 2) && rig_holds(&disk, CLUSTER, 2 * CLUSTER, 0) &&
		  rig_holds(&disk, 3 * CLUSTER, size - 3 * CLUSTER, 1) &&
		  rig_holds(&disk, size, CLUSTER, 0));
	rig_detach(&disk);
	disk = rig_attach(rig.pool, "a@s", NULL, 0);
	CU_ASSERT(rig_holds(&disk, 0, CLUSTER, 1));
	rig_detach(&disk);
	rig_stop(&rig);
}

/* A letter for each block: data, hole, changed or same. */
static bool extents_are(const struct unit_disk *disk, const char *since, uint64_t offset,
			const char *expected)
{
	uint64_t length = strlen(expected) * BLOCK;
	struct bdev_extent extent;
	char found[32] = "";

	for (uint64_t at = 0; at < length; at += extent.length) {
		MUST(bdev_get_extent(disk->bdev, since, offset + at, length - at, &extent));
		memset(found + at / BLOCK,
		       since ? "sc"[extent.changed] : "dh"[extent.zero && extent.hole],
		       extent.length / BLOCK);
	}
	if (strcmp(found, expected) != 0)
		fprintf(stderr, "extents are %s, not %s\n", found, expected);
	return strcmp(found, expected) == 0;
}

UNIT_TEST(test_extents_show_holes_and_changes)
{
	const uint64_t start = CLUSTER - 4 * BLOCK;
	struct rig rig = rig_start(8 * CORE_MIB);
	struct bdev *base = rig_make_base("base", start + 2 * BLOCK, 1);
	struct unit_disk frozen,
		disk = rig_add(&rig,
			       (struct pool_volume_options){ "a", .size = CORE_MIB, .base = "base",
							     .base_size = start + 2 * BLOCK });

	MUST(rig_write(&disk, start + 3 * BLOCK, 2 * BLOCK, 2));
	CU_ASSERT(extents_are(&disk, NULL, start, "ddhddhhh"));
	MUST(bdev_snapshot_create(&disk.bdev, 1, "one"));
	MUST(unit_disk_do(&disk, BDEV_OP_DISCARD, start, BLOCK, NULL, 0));
	MUST(bdev_snapshot_create(&disk.bdev, 1, "two"));
	MUST(rig_write(&disk, start + 4 * BLOCK + SECTOR, BLOCK, 3));
	MUST(bdev_snapshot_create(&disk.bdev, 1, "three"));
	MUST(rig_write(&disk, start + 7 * BLOCK, BLOCK, 4));
	MUST(bdev_snapshot_open(disk.bdev, "three", "frozen"));
	unit_disk_open(&frozen, "frozen", 0);
	CU_ASSERT(extents_are(&frozen, NULL, start, "hdhdddhh"));
	CU_ASSERT(extents_are(&frozen, "two", start, "ssssccss"));
	REFUSED(bdev_snapshot_delete(disk.bdev, "three"), -EBUSY, "as bdev frozen");
	MUST(bdev_snapshot_delete(disk.bdev, "two"));
	MUST(pool_settle(rig.pool));
	MUST(pool_flatten(rig.pool, "a", POOL_FLATTEN_ORIGIN, NULL, NULL));
	CU_ASSERT(extents_are(&frozen, "one", start, "csssccss"));
	CU_ASSERT(extents_are(&disk, "three", start, "sssssssc"));
	rig_detach(&frozen);

	/* After a rollback, what a later snapshot has counts as a change too. */
	rig_detach(&disk);
	MUST(pool_rollback(rig.pool, "a", "a@one"));
	disk = rig_attach(rig.pool, "a", NULL, 0);
	MUST(rig_write(&disk, start + BLOCK, BLOCK, 5));
	CU_ASSERT(extents_are(&disk, "three", start, "ccssccss"));
	rig_detach(&disk);
	rig_delete_base(base);
	rig_stop(&rig);
}

UNIT_TEST(test_bad_volumes_are_refused_by_name)
{
	struct rig rig = rig_start(4 * CORE_MIB);
	struct pool_volume_options options = { "a", { 1 }, .size = CORE_MIB };
	struct unit_disk disk = rig_add(&rig, options);
	const struct {
		struct pool_volume_options options;
		int rc;
		const char *words;
	} cases[] = {
		{ { "a", .size = CORE_MIB }, -EEXIST, "already has a" },
		{ { "b", { 1 }, .size = CORE_MIB }, -EEXIST, "that UUID" },
		{ { "", .size = CORE_MIB }, -EINVAL, "give a name" },
		{ { "b", .size = 0 }, -EINVAL, "whole blocks" },
		{ { "b", .size = POOL_VOLUME_SIZE_MAX + BLOCK }, -EINVAL, "64 TiB" },
		{ { "b", .size = CORE_MIB, .block_size = 65536 + 512 }, -EINVAL, "block size" },
		{ { "b", .parent = "a" }, -EINVAL, "take a snapshot" },
		{ { "b", .parent = "a@x" }, -ENOENT, "no volume or snapshot a@x" },
		{ { "b", .size = BLOCK, .base = "x", .base_size = CLUSTER }, -EINVAL, "lose data" },
	};

	for (size_t i = 0; i < CORE_ARRAY_SIZE(cases); i++)
		REFUSED(pool_volume_create(rig.pool, &cases[i].options), cases[i].rc,
			cases[i].words);
	REFUSED(pool_attach(rig.pool, "01000000-0000-0000-0000-000000000000", "again", NULL),
		-EBUSY, "open already");
	MUST(pool_volume_set_read_only(rig.pool, "a", true));
	CU_ASSERT_EQUAL(rig_write(&disk, 0, BLOCK, 1), -EROFS);
	CU_ASSERT_EQUAL(rig_info(&rig).volumes, 1);
	rig_detach(&disk);
	rig_stop(&rig);
}

UNIT_TEST(test_a_pool_follows_its_handle_to_another_device)
{
	struct rig rig = rig_start(4 * CORE_MIB);
	struct sim_device *last = rig.sim, *next = sim_create("next", 4 * CORE_MIB, 0);
	struct unit_disk disk =
		rig_add(&rig, (struct pool_volume_options){ "a", .size = CORE_MIB });
	struct bdev_handle *handle = pool_get_handle(rig.pool);
	struct rig_request request;

	MUST(rig_write(&disk, 0, BLOCK, 1));
	MUST(bdev_handle_quiesce(handle, next->bdev, 30 * CORE_SEC));
	rig_start_write(&disk, &request, BLOCK, 2);
	memcpy(next->bytes, last->bytes, last->size);
	bdev_handle_switch(handle);
	bdev_handle_resume(handle);
	sim_destroy(last);
	MUST(unit_disk_finish(&request.unit));
	rig_detach(&disk);
	rig.sim = next;
	rig_reopen(&rig);
	disk = rig_attach(rig.pool, "a", NULL, 0);
	CU_ASSERT(rig_holds(&disk, 0, BLOCK, 1) && rig_holds(&disk, BLOCK, BLOCK, 2));
	rig_detach(&disk);
	rig_stop(&rig);
}
