/* Controllers that say what they can do in rarer ways, or break the specification. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "tests/nvme/nvme_rig.h"

static struct rig rig;

static void attach(struct sim_state state, const char *quirks)
{
	rig = (struct rig){ .state = state, .options.path.has_quirks = quirks };
	CU_ASSERT(!quirks || nvme_quirks_parse(quirks, &rig.options.path.quirks) == 0);
	rig_create(&rig, "sim");
	rig_attach(&rig);
}

/* Does one request, and returns how many commands of this kind the drive has then seen. */
static unsigned count_commands(enum bdev_op op, uint8_t opcode)
{
	CU_ASSERT_EQUAL(rig_do(&rig, op), 0);

	unsigned count = SIM_GET(rig.sim, commands[opcode]);

	rig_destroy(&rig);
	return count;
}

static void keep_ana_state(void *state, const struct bdev_nvme_io_path *path)
{
	*(uint8_t *)state = path->ana_state;
}

UNIT_TEST(ana_log_is_read_to_its_end_and_no_further)
{
	/* A part is 32 KiB, and the last group here ends just inside one and just outside. */
	static const uint32_t groups[] = { 1, 1023, 1024, 2048 };

	for (size_t i = 0; i < CORE_ARRAY_SIZE(groups); i++) {
		uint8_t state = 0;

		attach((struct sim_state){ .ana_groups = groups[i],
					   .ana_state = NVME_ANA_STATE_INACCESSIBLE },
		       NULL);
		bdev_nvme_visit_io_paths("cn1", keep_ana_state, &state);
		CU_ASSERT_EQUAL(state, NVME_ANA_STATE_INACCESSIBLE);
		rig_destroy(&rig);
	}
}

UNIT_TEST(stated_limits_mean_that_discard_and_zeroing_are_there)
{
	attach((struct sim_state){ .limits_only = true }, NULL);
	CU_ASSERT_EQUAL(count_commands(BDEV_OP_DISCARD, nvme_cmd_dsm), 1);
	attach((struct sim_state){ .limits_only = true }, NULL);
	CU_ASSERT_EQUAL(count_commands(BDEV_OP_WRITE_ZEROES, nvme_cmd_write_zeroes), 1);
}

UNIT_TEST(flush_is_left_out_only_if_there_has_never_been_a_cache)
{
	attach((struct sim_state){ .no_cache = true }, NULL);
	CU_ASSERT_EQUAL(count_commands(BDEV_OP_FLUSH, nvme_cmd_flush), 0);
	attach((struct sim_state){ .no_cache = true }, "always-flush");
	CU_ASSERT_EQUAL(count_commands(BDEV_OP_FLUSH, nvme_cmd_flush), 1);
	for (int at_first = 0; at_first < 2; at_first++) {
		attach((struct sim_state){ .no_cache = !at_first }, NULL);
		SIM_SET(rig.sim, no_cache, at_first);
		CU_ASSERT_EQUAL(bdev_nvme_reset("c", 0), 0);
		CU_ASSERT_EQUAL(count_commands(BDEV_OP_FLUSH, nvme_cmd_flush), 1);
	}
}

UNIT_TEST(quirks_come_from_the_pci_id_unless_the_option_gives_others)
{
	attach((struct sim_state){ .pci_id = 0x144da80b, .limits_only = true }, NULL);
	CU_ASSERT_EQUAL(count_commands(BDEV_OP_WRITE_ZEROES, nvme_cmd_write_zeroes), 0);
	attach((struct sim_state){ .pci_id = 0x144da80b }, "none");
	CU_ASSERT_EQUAL(count_commands(BDEV_OP_WRITE_ZEROES, nvme_cmd_write_zeroes), 1);
	attach((struct sim_state){ 0 }, "no-id-list+no-write-zeroes");
	CU_ASSERT_FALSE(rig_has_bdev("01010101-0101-0101-0101-010101010101"));
	CU_ASSERT_EQUAL(count_commands(BDEV_OP_WRITE_ZEROES, nvme_cmd_write), 1);
	for (const char *const *bad =
		     (const char *[]){ "", "stripe+", "strip", "none+stripe", NULL };
	     *bad; bad++)
		CU_ASSERT_EQUAL(nvme_quirks_parse(*bad, &(unsigned){ 0 }), -EINVAL);
}

/* The simulator aborts at a request that crosses a stripe. */
UNIT_TEST(drives_that_need_it_get_no_sgl_and_nothing_across_a_stripe)
{
	const struct sim_state drives[] = { { .pci_id = 0x19e51234, .sgl = true },
					    { .pci_id = 0x80860a54, .stripe = 2 } };

	for (size_t i = 0; i < CORE_ARRAY_SIZE(drives); i++) {
		attach(drives[i], NULL);

		CORE_AUTO_FREE uint8_t *model = unit_disk_compare(&rig.disk, 10);

		CU_ASSERT(memcmp(model, rig.media, RIG_SIZE) == 0 && SIM_GET(rig.sim, sgls) == 0);
		rig_destroy(&rig);
	}
}

UNIT_TEST(drive_that_needs_it_is_left_alone_after_it_is_disabled)
{
	attach((struct sim_state){ .pci_id = 0x1c580023 }, NULL);

	uint64_t start_ns = core_clock();

	CU_ASSERT_EQUAL(bdev_nvme_reset("c", 0), 0);
	CU_ASSERT(SIM_GET(rig.sim, last_enable_ns) >= start_ns + 2300 * CORE_MSEC);
	SIM_SET(rig.sim, unplugged, true); /* which spares the test a second delay */
	UNIT_AWAIT(rig_info().state == NVME_CTRLR_FAILED);
	rig_destroy(&rig);
}

UNIT_TEST(ana_transition_that_never_ends_is_reset)
{
	attach((struct sim_state){ .ana_groups = 1,
				   .ana_state = NVME_ANA_STATE_CHANGE,
				   .ana_seconds = 1 },
	       NULL);
	UNIT_AWAIT(rig_info().resets > 0);
	rig_destroy(&rig);
}

UNIT_TEST(drive_that_never_answers_a_queue_deletion_delays_no_other)
{
	attach((struct sim_state){ .ignores_deletes = true }, NULL);

	struct sim *other = sim_create("b", &(struct sim_state){ 0 });

	rig.options.name = "d";
	rig.options.path.trid.traddr[0] = 'b';
	CU_ASSERT_EQUAL(bdev_nvme_attach(&rig.options), 0);
	bdev_nvme_detach_all();
	CU_ASSERT(SIM_GET(other, shutdowns) == 1 && SIM_GET(rig.sim, shutdowns) == 1);
	CU_ASSERT(SIM_GET(other, last_shutdown_ns) < SIM_GET(rig.sim, last_shutdown_ns));
	rig_destroy(&rig);
	sim_destroy(other);
}

static void *map_region(void *region)
{
	CU_ASSERT_EQUAL(bdev_map(rig.disk.bdev, region), 0);
	return NULL;
}

UNIT_TEST(reset_does_not_wait_while_a_guest_is_pinned)
{
	struct core_dma_region *guest;
	pthread_t session;

	attach((struct sim_state){ 0 }, NULL);
	CU_ASSERT_FATAL(core_dma_alloc(CORE_MIB, -1, &guest) == 0);
	SIM_SET(rig.sim, slow_to_pin, true);
	pthread_create(&session, NULL, map_region, guest);
	UNIT_AWAIT(SIM_GET(rig.sim, pinning));
	SIM_SET(rig.sim, fatal, true);
	UNIT_AWAIT(rig_info().resets > 0);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_WRITE), 0);
	SIM_SET(rig.sim, slow_to_pin, false);
	pthread_join(session, NULL);
	bdev_unmap(rig.disk.bdev, guest);
	core_dma_put(guest);
	rig_destroy(&rig);
}

UNIT_TEST(write_protection_is_followed_both_ways)
{
	attach((struct sim_state){ 0 }, NULL);
	for (int protect = 1; protect >= 0; protect--) {
		SIM_SET(rig.sim, namespaces[0].write_protected, protect);
		SIM_SET(rig.sim, namespaces_changed, true);
		UNIT_AWAIT(rig_do(&rig, BDEV_OP_WRITE) == (protect ? -EROFS : 0));
		bdev_get_info(rig.disk.bdev, &rig.disk.info);
		CU_ASSERT_EQUAL(rig.disk.info.read_only, protect);
	}
	rig_destroy(&rig);
}

/* ---- Hot-plug ---- */

static void pull(bool surprise)
{
	nvme_set_hotplug(true);
	if (surprise)
		SIM_SET(rig.sim, unplugged, true);
	else
		sim_request_removal(rig.sim);
	UNIT_AWAIT(SIM_GET(rig.sim, released));
}

static void finish_hotplug(struct sim *back)
{
	rig_destroy(&rig);
	sim_destroy(back);
	nvme_set_hotplug(false);
}

/* The new drive's IOMMU aborts at a buffer that has not been mapped again. */
UNIT_TEST(drive_that_is_put_back_resumes_its_disks)
{
	for (int surprise = 0; surprise < 2; surprise++) {
		attach((struct sim_state){ .no_cache = surprise }, NULL);

		struct rig_load *load = rig_load_start(16);

		rig_load_await_progress(load);
		pull(surprise);
		UNIT_AWAIT(rig_info().state == NVME_CTRLR_WAITING);

		struct sim *back = sim_create("a", &rig.state);

		UNIT_AWAIT(SIM_GET(back, commands[nvme_cmd_read]) > 32);
		CU_ASSERT_EQUAL(rig_load_stop(load), 0);
		finish_hotplug(back);
	}
}

UNIT_TEST(drive_that_may_have_lost_its_cache_is_resumed_only_when_asked)
{
	attach((struct sim_state){ 0 }, NULL);
	pull(true);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_FLUSH), -ENOLINK);

	struct sim *back = sim_create("a", &rig.state);

	UNIT_AWAIT(rig_info().state == NVME_CTRLR_FAILED);
	CU_ASSERT_PTR_NOT_NULL(strstr(rig_info().error, "may be lost"));
	CU_ASSERT(bdev_nvme_reset("c", 0) == 0 && rig_do(&rig, BDEV_OP_FLUSH) == 0);
	finish_hotplug(back);
}

UNIT_TEST(another_drive_in_the_slot_gets_none_of_the_writes)
{
	struct rig_request write;

	attach((struct sim_state){ 0 }, NULL);
	pull(false);
	rig_start(&rig, &write, BDEV_OP_WRITE, 0);
	rig.state.serial = 1;

	struct sim *back = sim_create("a", &rig.state);

	CU_ASSERT_EQUAL(unit_disk_finish(&write.request), -ENODEV);
	CU_ASSERT_EQUAL(SIM_GET(back, commands[nvme_cmd_write]), 0);
	finish_hotplug(back);
}
