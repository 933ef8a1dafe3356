/* The NVMe driver on a sound controller: buffers, rings, commands and namespaces. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/nvme/nvme.h"
#include "tests/nvme/nvme_rig.h"

static void compare_with_model(struct rig *rig)
{
	rig_create(rig, "sim");
	rig_attach(rig);

	uint8_t *model = unit_disk_compare(&rig->disk, 40);

	CU_ASSERT(memcmp(model, rig->media, RIG_SIZE) == 0);
	CU_ASSERT_EQUAL(SIM_GET(rig->sim, sgls) > 0, rig->state.sgl);
	CU_ASSERT_EQUAL(rig_info().resets, 0);
	free(model);
	rig_destroy(rig);
}

UNIT_TEST(test_prps_carry_any_buffers)
{
	compare_with_model(&(struct rig){ .state = { .reorder = true } });
}

UNIT_TEST(test_sgls_carry_any_buffers)
{
	compare_with_model(&(struct rig){ .state = { .sgl = true, .reorder = true } });
}

UNIT_TEST(test_requests_are_split_at_mdts_and_boundaries)
{
	compare_with_model(&(struct rig){
		.state = { .mdts = 2, .namespaces[0] = { .block_shift = 12, .boundary = 8 } } });
}

UNIT_TEST(test_a_drive_without_extras_is_served)
{
	compare_with_model(&(struct rig){ .state = { .plain = true,
						     .no_interrupts = true,
						     .doorbell_stride = 3,
						     .max_entries = 8 } });
}

/* The longest PRP list fills its room exactly, in slots at either end of a page. */
UNIT_TEST(test_the_largest_transfer_works_off_a_page_boundary)
{
	struct rig rig = { 0 };
	struct unit_request requests[2];
	struct core_dma_region *region;
	struct iovec iov[2];

	rig_create(&rig, "sim");
	rig_attach(&rig);
	core_dma_alloc(3 * CORE_MIB, -1, &region);
	unit_random_fill(region->addr, region->size);
	CU_ASSERT_EQUAL(bdev_map(rig.disk.bdev, region), 0);
	SIM_SET(rig.sim, hold, 2);
	for (unsigned i = 0; i < 2; i++) {
		iov[i] = (struct iovec){ (char *)region->addr + 4092 + i * CORE_MIB, CORE_MIB };
		requests[i].io = (struct bdev_io){ .iov = &iov[i],
						   .offset = i * CORE_MIB,
						   .length = CORE_MIB,
						   .iov_count = 1,
						   .op = BDEV_OP_WRITE };
		unit_disk_start(&rig.disk, &requests[i]);
	}
	UNIT_AWAIT(SIM_GET(rig.sim, pending) == 2);
	SIM_SET(rig.sim, release, true);
	CU_ASSERT(unit_disk_finish(&requests[0]) == 0 && unit_disk_finish(&requests[1]) == 0);
	CU_ASSERT_EQUAL(SIM_GET(rig.sim, commands[nvme_cmd_write]), 2);
	CU_ASSERT(memcmp(rig.media, iov[0].iov_base, 2 * CORE_MIB) == 0);

	bdev_unmap(rig.disk.bdev, region);
	unit_disk_start(&rig.disk, &requests[0]);
	CU_ASSERT_EQUAL(unit_disk_finish(&requests[0]), -EFAULT);
	core_dma_put(region);
	rig_destroy(&rig);
}

static void run_load(struct rig *rig, unsigned queues, unsigned depth)
{
	rig_create(rig, "sim");
	rig_attach(rig);
	CU_ASSERT_EQUAL(rig_info().io_queues, queues);
	CU_ASSERT_EQUAL(rig_info().queue_depth, depth);

	struct rig_load *load = rig_load_start(64);

	rig_load_await_progress(load);
	CU_ASSERT_EQUAL(rig_load_stop(load), 0);
	CU_ASSERT(SIM_GET(rig->sim, most_pending) <= queues * depth);
	CU_ASSERT_EQUAL(rig_info().resets, 0);
	rig_destroy(rig);
}

UNIT_TEST(test_full_queues_make_requests_wait_and_wrap)
{
	run_load(&(struct rig){ .state = { .max_entries = 2 } }, core_reactor_count(), 1);
	run_load(&(struct rig){ .state = { .max_entries = 7, .reorder = true } },
		 core_reactor_count(), 6);
}

UNIT_TEST(test_reactors_share_a_queue_when_the_drive_grants_few)
{
	run_load(&(struct rig){ .state = { .io_queues = 1, .max_entries = 32, .reorder = true } },
		 1, 31);
}

UNIT_TEST(test_flush_and_fua_reach_the_drive)
{
	struct rig rig = { 0 };
	struct rig_request write;

	rig_create(&rig, "sim");
	rig_attach(&rig);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_FLUSH), 0);
	CU_ASSERT_EQUAL(SIM_GET(rig.sim, commands[nvme_cmd_flush]), 1);
	rig_start(&rig, &write, BDEV_OP_WRITE, BDEV_IO_FUA);
	CU_ASSERT_EQUAL(unit_disk_finish(&write.request), 0);
	CU_ASSERT_EQUAL(SIM_GET(rig.sim, fua), 1);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_DISCARD), 0);
	CU_ASSERT(rig.media[4095] == 0xdd && rig.media[4096] == 0);
	rig_destroy(&rig);
}

UNIT_TEST(test_detach_shuts_the_drive_down_and_gives_it_back)
{
	struct rig rig = { 0 };
	struct nvme_ctrlr_info info;
	struct nvme_smart_log health;

	rig_create(&rig, "sim");
	rig_attach(&rig);
	CU_ASSERT_EQUAL(bdev_nvme_get_health("c", &info, &health), 0);
	CU_ASSERT_EQUAL(health.temperature[0] | health.temperature[1] << 8, 300);
	CU_ASSERT_STRING_EQUAL(info.model, "Simulated?");
	CU_ASSERT_EQUAL(bdev_nvme_attach(&rig.options), -EALREADY);
	CU_ASSERT_EQUAL(bdev_nvme_set_policy(&nvme_default_policy), -EPERM);
	CU_ASSERT_EQUAL(bdev_nvme_detach("c", &(struct nvme_transport_id){ .traddr = "b" }),
			-ENXIO);

	struct rig_load *load = rig_load_start(16);

	rig_load_await_progress(load);
	CU_ASSERT_EQUAL(bdev_nvme_detach("c", NULL), 0);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_READ), -ENODEV);
	rig_load_stop(load);
	CU_ASSERT(SIM_GET(rig.sim, shutdowns) == 1 && SIM_GET(rig.sim, released));
	CU_ASSERT_EQUAL(bdev_nvme_detach("c", NULL), -ENODEV);
	rig_destroy(&rig);
}

static uint64_t size_now(struct rig *rig)
{
	bdev_get_info(rig->disk.bdev, &rig->disk.info);
	return rig->disk.info.size;
}

UNIT_TEST(test_bdevs_follow_namespaces_that_come_grow_and_go)
{
	struct rig rig = { .state.namespaces[0].blocks = 1024 };
	struct sim_state *state;

	rig_create(&rig, "sim");
	rig_attach(&rig);
	state = sim_lock(rig.sim);
	state->namespaces[0].blocks = 2048;
	state->namespaces[2] = (struct sim_namespace){ 16, 12, .identity = 3 };
	state->namespaces_changed = true;
	sim_unlock(rig.sim);
	UNIT_AWAIT(rig_has_bdev("cn3") && size_now(&rig) == CORE_MIB);
	CU_ASSERT(rig_has_bdev("03030303-0303-0303-0303-030303030303"));

	SIM_SET(rig.sim, namespaces[0].blocks, 0);
	SIM_SET(rig.sim, namespaces_changed, true);
	UNIT_AWAIT(!rig_has_bdev("cn1"));
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_READ), -ENODEV);
	CU_ASSERT(rig_has_bdev("cn3") && rig_info().resets == 0);
	rig_destroy(&rig);
}

static void assert_attach_fails(struct rig *rig, uint32_t nsid, const char *words)
{
	rig->options.single = true;
	rig->options.nsid = nsid;
	CU_ASSERT(bdev_nvme_attach(&rig->options) < 0);
	CU_ASSERT_PTR_NOT_NULL(strstr(core_error(), words));
}

UNIT_TEST(test_formats_that_cannot_be_served_are_refused_by_name)
{
	struct rig rig = { .state.namespaces = {
				   [1] = { 16, 12, .metadata = 8 },
				   [2] = { 16, 12, .command_set = NVME_CSI_ZNS },
			   } };

	rig_create(&rig, "sim");
	assert_attach_fails(&rig, 0, "several namespaces");
	assert_attach_fails(&rig, 2, "8 bytes of metadata");
	assert_attach_fails(&rig, 3, "zoned");
	assert_attach_fails(&rig, 4, "no namespace 4");
	rig.options.single = false;
	rig.options.nsid = 0;
	rig_attach(&rig);
	CU_ASSERT(!rig_has_bdev("cn2") && !rig_has_bdev("cn3"));
	rig_destroy(&rig);
}

UNIT_TEST(test_two_disks_can_each_take_a_namespace_of_one_drive)
{
	struct rig rig = { .state.namespaces[1] = { 16, 12, .identity = 2 } };

	rig_create(&rig, "sim");
	rig.options.single = true;
	rig.options.nsid = 2;
	rig.options.name = "second";
	CU_ASSERT_EQUAL(bdev_nvme_attach(&rig.options), 0);
	rig.options.nsid = 1;
	rig.options.name = "cn1";
	rig_attach(&rig);
	CU_ASSERT_EQUAL(bdev_nvme_detach("second", NULL), 0);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_WRITE), 0);
	CU_ASSERT(SIM_GET(rig.sim, enables) == 1 && !rig_has_bdev("second"));
	rig_destroy(&rig);
}

UNIT_TEST(test_pci_addresses_are_read_in_every_spelling)
{
	static const char *const cases[][2] = {
		{ "0000:3B:00.0", "0000:3b:00.0" },
		{ "3b:00.1", "0000:3b:00.1" },
		{ "0000.3b.1f.7", "0000:3b:1f.7" },
		{ "10000:1:0.0", "10000:01:00.0" },
		{ "0000:3b:20.0" },
		{ "0000:3b:00.8" },
		{ "../3b:00.0" },
		{ "" },
	};

	for (size_t i = 0; i < CORE_ARRAY_SIZE(cases); i++) {
		struct nvme_options options = { .trid.trtype = "pcie",
						.policy = nvme_default_policy };

		memcpy(options.trid.traddr, cases[i][0], strlen(cases[i][0]));
		CU_ASSERT_EQUAL(nvme_options_normalize(&options), cases[i][1] ? 0 : -EINVAL);
		CU_ASSERT_STRING_EQUAL(options.trid.traddr, cases[i][1] ?: cases[i][0]);
	}
}

UNIT_TEST(test_io_addresses_never_overlap_or_leave_their_ranges)
{
	const uint64_t hole = 64 * CORE_MIB, end = 128 * CORE_MIB;
	struct nvme_iova_range taken[32] = { 0 };
	struct nvme_iova_space space = { 0 };
	uint64_t start;

	nvme_iova_give(&space, hole + CORE_MIB, end - hole - CORE_MIB);
	nvme_iova_give(&space, CORE_MIB, hole - CORE_MIB);
	CU_ASSERT_EQUAL(nvme_iova_take(&space, hole, 0, &start), -ENOSPC);
	CU_ASSERT_EQUAL(nvme_iova_take(&space, 4 * CORE_MIB, CORE_GIB + 8192, &start), 0);
	CU_ASSERT_EQUAL(start % (2 * CORE_MIB), 8192);
	nvme_iova_give(&space, start, 4 * CORE_MIB);
	for (unsigned round = 0; round < 5000 + 32; round++) {
		struct nvme_iova_range *range =
			&taken[round < 5000 ? unit_random(32) : round - 5000];
		uint64_t size = (1 + unit_random(2048)) * core_page_size();

		nvme_iova_give(&space, range->start, range->end - range->start);
		*range = (struct nvme_iova_range){ 0 };
		if (round >= 5000 ||
		    nvme_iova_take(&space, size, unit_random(999) << 12, &start) < 0)
			continue;
		CU_ASSERT_FATAL(start >= CORE_MIB && start + size <= end &&
				(start + size <= hole || start >= hole + CORE_MIB));
		for (unsigned i = 0; i < 32; i++)
			CU_ASSERT_FATAL(start >= taken[i].end || start + size <= taken[i].start);
		*range = (struct nvme_iova_range){ start, start + size };
	}
	CU_ASSERT(space.count == 2 && space.ranges[0].end == hole && space.ranges[1].end == end);
	free(space.ranges);
}

UNIT_TEST(test_memory_comes_and_goes_under_load)
{
	struct rig rig = { 0 };
	struct core_dma_region *regions[8] = { 0 };

	rig_create(&rig, "sim");
	rig_attach(&rig);

	struct rig_load *load = rig_load_start(16);

	for (unsigned round = 0; round < 64 + 8; round++) {
		struct core_dma_region **region =
			&regions[round < 64 ? unit_random(8) : round - 64];

		if (*region) {
			bdev_unmap(rig.disk.bdev, *region);
			core_dma_put(*region);
			*region = NULL;
		} else if (round < 64) {
			core_dma_alloc(1 + unit_random(CORE_MIB), -1, region);
			CU_ASSERT_EQUAL(bdev_map(rig.disk.bdev, *region), 0);
		}
	}
	rig_load_await_progress(load);
	CU_ASSERT_EQUAL(rig_load_stop(load), 0);
	rig_destroy(&rig);
}
