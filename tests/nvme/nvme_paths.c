/* One namespace behind two simulated controllers, which show what each path was asked to do. */
#include <errno.h>
#include <string.h>

#include "bdev/modules/fault/fault.h"
#include "bdev/modules/nvme/nvme.h"
#include "tests/nvme/nvme_rig.h"

#define PATH_ERROR (NVME_SCT_PATH << NVME_SCT_SHIFT | NVME_SC_ANA_INTERNAL_PATH_ERROR)

static struct rig rig;
static struct sim *second;

static void start(const char *trtype, enum bdev_nvme_selector selector)
{
	rig = (struct rig){ .options.multipath.selector = selector };
	rig_create(&rig, trtype);
	rig.options.path.policy.keep_alive_ns = 300 * CORE_MSEC;
	second = sim_create("b", &rig.state);
	rig_attach(&rig);
}

static int attach(const char *address)
{
	rig.options.path.trid.traddr[0] = *address;
	return bdev_nvme_attach(&rig.options);
}

static int detach(const char *address)
{
	return bdev_nvme_detach("c", &(struct nvme_transport_id){ .traddr = { *address } });
}

static void finish(void)
{
	rig_destroy(&rig);
	sim_destroy(second);
}

/* Flushes, and returns the paths that it took: 1 for the first, 2 for the second. */
static unsigned flush(void)
{
	SIM_SET(rig.sim, commands[nvme_cmd_flush], 0);
	SIM_SET(second, commands[nvme_cmd_flush], 0);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_FLUSH), 0);
	return SIM_GET(rig.sim, commands[nvme_cmd_flush]) +
	       2 * SIM_GET(second, commands[nvme_cmd_flush]);
}

static void use_both_paths(void)
{
	bdev_nvme_set_multipath("cn1", &(struct bdev_nvme_multipath){ BDEV_NVME_ROUND_ROBIN, 1 });
	CU_ASSERT(rig_do(&rig, BDEV_OP_WRITE) == 0 && rig_do(&rig, BDEV_OP_WRITE) == 0);
	bdev_nvme_set_multipath("cn1", &(struct bdev_nvme_multipath){ 0 });
}

UNIT_TEST(flush_takes_each_path_that_has_been_written_through_and_no_other)
{
	start("sim", BDEV_NVME_ACTIVE_PASSIVE);
	CU_ASSERT_EQUAL(attach("b"), 0);
	CU_ASSERT_EQUAL(flush(), 3); /* an earlier server may have used either */
	CU_ASSERT_EQUAL(flush(), 1);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_WRITE), 0);
	CU_ASSERT_EQUAL(flush(), 1);
	use_both_paths();
	unit_disk_close(&rig.disk);
	unit_disk_open(&rig.disk, "cn1", 0);
	CU_ASSERT_EQUAL(flush(), 3);
	finish();
}

UNIT_TEST(flush_neither_leans_on_one_in_flight_nor_hides_a_later_write)
{
	struct rig_request early;

	start("sim", BDEV_NVME_ACTIVE_PASSIVE);
	CU_ASSERT_EQUAL(attach("b"), 0);
	for (int write_meanwhile = 0; write_meanwhile < 2; write_meanwhile++) {
		use_both_paths();
		SIM_SET(second, release, false);
		SIM_SET(second, hold, 1);
		rig_start(&rig, &early, BDEV_OP_FLUSH, 0);
		UNIT_AWAIT(SIM_GET(second, hold) == 0);
		if (write_meanwhile)
			use_both_paths();
		else
			CU_ASSERT(flush() & 2);
		SIM_SET(second, release, true);
		CU_ASSERT_EQUAL(unit_disk_finish(&early.request), 0);
		CU_ASSERT_EQUAL(flush(), write_meanwhile ? 3 : 1);
	}
	finish();
}

UNIT_TEST(flush_that_fails_on_any_path_fails)
{
	start("sim", BDEV_NVME_ACTIVE_PASSIVE);
	CU_ASSERT_EQUAL(attach("b"), 0);
	SIM_SET(second, fail_status, NVME_SC_INTERNAL | NVME_SC_DNR);
	SIM_SET(second, fail, 1);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_FLUSH), -EIO);
	CU_ASSERT_EQUAL(flush(), 2);
	finish();
}

UNIT_TEST(path_error_moves_the_request_and_the_path_is_tried_again)
{
	start("sim", BDEV_NVME_ACTIVE_PASSIVE);
	CU_ASSERT_EQUAL(attach("b"), 0);
	SIM_SET(rig.sim, fail_status, PATH_ERROR);
	SIM_SET(rig.sim, fail, UINT32_MAX);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_WRITE), 0);
	CU_ASSERT_EQUAL(SIM_GET(second, commands[nvme_cmd_write]), 1);
	SIM_SET(rig.sim, fail, 0);
	UNIT_AWAIT(rig_do(&rig, BDEV_OP_READ) == 0 && SIM_GET(rig.sim, commands[nvme_cmd_read]));
	CU_ASSERT_EQUAL(rig_info().resets, 0);
	finish();
}

UNIT_TEST(another_namespace_under_the_same_id_is_no_path)
{
	start("sim", BDEV_NVME_ROUND_ROBIN);
	SIM_SET(second, namespaces[0].identity, 2);
	CU_ASSERT_EQUAL(attach("b"), -EINVAL);
	CU_ASSERT_PTR_NOT_NULL(strstr(core_error(), "its identifier"));
	use_both_paths();
	CU_ASSERT_EQUAL(SIM_GET(rig.sim, commands[nvme_cmd_write]), 2);
	finish();
}

UNIT_TEST(request_that_waits_for_the_only_path_takes_a_new_one)
{
	struct rig_request write;

	start("simfabric", BDEV_NVME_ACTIVE_PASSIVE);
	SIM_SET(rig.sim, unreachable, true);
	CU_ASSERT(bdev_nvme_reset("c", 0) < 0);
	rig_start(&rig, &write, BDEV_OP_WRITE, 0);
	CU_ASSERT_EQUAL(attach("b"), 0);
	CU_ASSERT_EQUAL(unit_disk_finish(&write.request), 0);
	finish();
}

UNIT_TEST(unanswered_write_of_a_detached_path_waits_out_its_fence)
{
	struct rig_request write;

	start("simfabric", BDEV_NVME_ACTIVE_PASSIVE);
	CU_ASSERT_EQUAL(attach("b"), 0);
	SIM_SET(rig.sim, hold, 1);
	rig_start(&rig, &write, BDEV_OP_WRITE, 0);
	UNIT_AWAIT(SIM_GET(rig.sim, hold) == 0);
	SIM_SET(rig.sim, unreachable, true);

	uint64_t earliest_ns = core_clock() + rig_info().fence_ns;

	SIM_SET(rig.sim, fatal, true);
	CU_ASSERT_EQUAL(detach("a"), 0);
	CU_ASSERT_EQUAL(unit_disk_finish(&write.request), 0);
	CU_ASSERT(SIM_GET(second, last_write_ns) >= earliest_ns);
	finish();
}

/* The simulated IOMMU aborts at a buffer that is not mapped for the controller that takes it. */
UNIT_TEST(paths_are_added_removed_and_reset_under_load)
{
	for (int selector = 0; selector <= BDEV_NVME_QUEUE_DEPTH; selector++) {
		start("sim", selector);

		struct rig_load *load = rig_load_start(16);

		for (int i = 0; i < 4; i++) {
			CU_ASSERT_EQUAL(attach(i % 2 ? "a" : "b"), 0);
			rig_load_await_progress(load);
			CU_ASSERT_EQUAL(i == 1 ? bdev_nvme_reset("c", 0) : 0, 0);
			CU_ASSERT_EQUAL(detach(i % 2 ? "b" : "a"), 0);
			rig_load_await_progress(load);
		}
		CU_ASSERT_EQUAL(rig_load_stop(load), 0);
		finish();
	}
}

/* The dead server may have used any path, so the slowest counts, though it is attached later. */
UNIT_TEST(writes_wait_for_late_blocks_as_long_as_the_slowest_path_needs)
{
	struct rig_request write;

	rig = (struct rig){ .state.namespaces[0].block_shift = 12 };
	rig_create(&rig, "simfabric");
	rig.options.path.policy.keep_alive_ns = 300 * CORE_MSEC;
	second = sim_create("b", &rig.state);
	rig_attach(&rig);
	unit_disk_close(&rig.disk);
	CU_ASSERT_EQUAL_FATAL(bdev_error_create("layer", "cn1", (uuid_t){ 0 }), 0);
	unit_disk_open(&rig.disk, "layer", 1);

	uint64_t first_end_ns = core_clock() + rig_info().fence_ns, earliest_ns = first_end_ns;

	bdev_expect_late_blocks(rig.disk.bdev, core_clock());
	rig.options.path.policy.keep_alive_ns += 200 * CORE_MSEC;
	CU_ASSERT_EQUAL(attach("b"), 0);
	if (core_clock() < first_end_ns) /* a busy machine may be too late */
		earliest_ns += 400 * CORE_MSEC;
	rig_start(&rig, &write, BDEV_OP_WRITE, 0);
	CU_ASSERT_EQUAL(unit_disk_finish(&write.request), 0);
	CU_ASSERT(SIM_GET(rig.sim, last_write_ns) >= earliest_ns);
	finish();
}
