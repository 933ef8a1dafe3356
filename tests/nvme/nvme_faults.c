/* The NVMe driver on a controller that errs, stalls, dies or is out of reach. */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "bdev/modules/fault/fault.h"
#include "bdev/modules/nvme/nvme.h"
#include "tests/nvme/nvme_rig.h"

#define SHORT_NS (100 * CORE_MSEC)
#define MEDIA_ERROR (NVME_SCT_MEDIA << NVME_SCT_SHIFT | NVME_SC_READ_ERROR)

static void attach_with_timeout(struct rig *rig, const char *trtype,
				enum nvme_timeout_action action)
{
	rig_create(rig, trtype);
	rig->options.path.policy.timeout_action = action;
	rig->options.path.policy.io_timeout_ns = SHORT_NS;
	rig_attach(rig);
}

static int fail_and_do(struct rig *rig, unsigned count, uint16_t status, enum bdev_op op)
{
	SIM_SET(rig->sim, fail_status, status);
	SIM_SET(rig->sim, fail, count);
	return rig_do(rig, op);
}

UNIT_TEST(test_errors_are_retried_unless_the_drive_says_not_to)
{
	struct rig rig = { 0 };

	rig_create(&rig, "sim");
	rig_attach(&rig);
	CU_ASSERT_EQUAL(fail_and_do(&rig, 3, MEDIA_ERROR, BDEV_OP_READ), 0);
	CU_ASSERT_EQUAL(fail_and_do(&rig, 4, MEDIA_ERROR, BDEV_OP_READ), -EIO);
	CU_ASSERT_EQUAL(fail_and_do(&rig, 1, MEDIA_ERROR | NVME_SC_DNR, BDEV_OP_FLUSH), -EIO);
	CU_ASSERT_EQUAL(fail_and_do(&rig, 1, NVME_SC_CAP_EXCEEDED | NVME_SC_DNR, BDEV_OP_WRITE),
			-ENOSPC);
	/* A drive that claims write-zeroes and then refuses it still ends up zeroed. */
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_WRITE), 0);
	CU_ASSERT_EQUAL(fail_and_do(&rig, 1, NVME_SC_INVALID_OPCODE, BDEV_OP_WRITE_ZEROES), 0);
	CU_ASSERT(rig.media[0] == 0 && rig_info().resets == 0);
	rig_destroy(&rig);
}

UNIT_TEST(test_a_lost_command_is_aborted_and_retried)
{
	struct rig rig = { .state.hold = 1 };

	attach_with_timeout(&rig, "sim", NVME_TIMEOUT_ABORT);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_WRITE), 0);
	CU_ASSERT(rig.media[0] == 0x5a && rig_info().timeouts >= 1);
	/* On a machine that stalls, the reset may come before the abort is served. */
	CU_ASSERT(SIM_GET(rig.sim, aborts) >= 1 || rig_info().resets >= 1);
	rig_destroy(&rig);
}

UNIT_TEST(test_an_abort_that_does_nothing_is_followed_by_a_reset)
{
	struct rig rig = { .state = { .hold = 1, .ignore_aborts = true } };

	attach_with_timeout(&rig, "sim", NVME_TIMEOUT_ABORT);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_WRITE), 0);
	CU_ASSERT(rig.media[0] == 0x5a && rig_info().resets >= 1);
	CU_ASSERT_PTR_NOT_NULL(strstr(rig_info().error, "a write timed out"));
	rig_destroy(&rig);
}

UNIT_TEST(test_a_command_that_is_always_lost_fails_in_the_end)
{
	struct rig rig = { .state.hold = 4 };

	attach_with_timeout(&rig, "sim", NVME_TIMEOUT_RESET);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_READ), -ETIMEDOUT);
	CU_ASSERT(SIM_GET(rig.sim, pending) == 0 && SIM_GET(rig.sim, aborts) == 0);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_READ), 0);
	rig_destroy(&rig);
}

UNIT_TEST(test_a_late_answer_is_waited_for_and_a_time_out_keeps_the_buffer)
{
	struct rig rig = { .state.hold = 1 };
	struct rig_request write;

	attach_with_timeout(&rig, "sim", NVME_TIMEOUT_NONE);
	rig_start(&rig, &write, BDEV_OP_WRITE, 0);
	UNIT_AWAIT(rig_info().timeouts == 1);
	CU_ASSERT(rig_do(&rig, BDEV_OP_READ) == 0 && !write.request.done);
	SIM_SET(rig.sim, release, true);
	CU_ASSERT_EQUAL(unit_disk_finish(&write.request), 0);
	CU_ASSERT(SIM_GET(rig.sim, commands[nvme_cmd_write]) == 1 && rig_info().resets == 0);
	rig_destroy(&rig);
}

static void load_through(struct rig *rig, const char *trtype, void (*upset)(struct rig *rig))
{
	rig_create(rig, trtype);
	rig->options.path.policy.retry_count = -1;
	rig_attach(rig);

	struct rig_load *load = rig_load_start(48);

	rig_load_await_progress(load);
	upset(rig);
	UNIT_AWAIT(rig_info().connections > 1);
	rig_load_await_progress(load);
	CU_ASSERT_EQUAL(rig_load_stop(load), 0);
	rig_destroy(rig);
}

static void reset_often(struct rig *rig)
{
	for (unsigned i = 0; i < 8; i++) {
		SIM_SET(rig->sim, io_queues, 1 + unit_random(2));
		CU_ASSERT_EQUAL(bdev_nvme_reset("c", 0), 0);
	}
}

UNIT_TEST(test_resets_under_load_lose_nothing)
{
	load_through(&(struct rig){ .state = { .reorder = true, .max_entries = 32 } }, "sim",
		     reset_often);
}

static void answer_twice(struct rig *rig)
{
	SIM_SET(rig->sim, repeat, 1);
}

UNIT_TEST(test_a_repeated_answer_completes_no_other_request)
{
	load_through(&(struct rig){ 0 }, "sim", answer_twice);
}

static void die_and_stick(struct rig *rig)
{
	SIM_SET(rig->sim, stuck, true);
	SIM_SET(rig->sim, fatal, true);
	UNIT_AWAIT(SIM_GET(rig->sim, function_resets) == 1);
}

UNIT_TEST(test_a_fatal_status_is_ended_by_whatever_reset_it_takes)
{
	load_through(&(struct rig){ 0 }, "sim", die_and_stick);
}

static void unplug_under_load(bool surprise)
{
	struct rig rig = { 0 };

	rig_create(&rig, "sim");
	rig_attach(&rig);

	struct rig_load *load = rig_load_start(16);

	rig_load_await_progress(load);
	if (surprise)
		SIM_SET(rig.sim, unplugged, true);
	else
		sim_request_removal(rig.sim);
	UNIT_AWAIT(rig_info().state == NVME_CTRLR_FAILED);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_WRITE), -ENOLINK);
	CU_ASSERT(rig_load_stop(load) > 0 && SIM_GET(rig.sim, released));
	CU_ASSERT(surprise || SIM_GET(rig.sim, shutdowns) == 1);
	CU_ASSERT_EQUAL(bdev_nvme_reset("c", 0), -ENODEV);
	CU_ASSERT_PTR_NOT_NULL(strstr(core_error(), "removed"));
	rig_destroy(&rig);
}

UNIT_TEST(test_an_unplugged_drive_gives_errors_and_is_let_go_of)
{
	unplug_under_load(true);
	unplug_under_load(false);
}

UNIT_TEST(test_a_drive_that_never_answers_fails_to_attach)
{
	struct rig rig = { .state.silent = true };

	rig_create(&rig, "sim");
	rig.options.path.policy.admin_timeout_ns = SHORT_NS;
	CU_ASSERT_EQUAL(bdev_nvme_attach(&rig.options), -ETIMEDOUT);
	CU_ASSERT_PTR_NOT_NULL(strstr(core_error(), "no answer to Identify"));
	CU_ASSERT(SIM_GET(rig.sim, released));
	rig_destroy(&rig);
}

UNIT_TEST(test_no_request_reaches_a_namespace_that_was_swapped)
{
	struct rig rig = { .state.hold = 1 };
	struct rig_request write;

	rig_create(&rig, "sim");
	rig_attach(&rig);
	rig_start(&rig, &write, BDEV_OP_WRITE, 0);
	UNIT_AWAIT(SIM_GET(rig.sim, pending) == 1);
	SIM_SET(rig.sim, namespaces[0].identity, 2);
	SIM_SET(rig.sim, fatal, true);
	CU_ASSERT_EQUAL(unit_disk_finish(&write.request), -ENODEV);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_WRITE), -ENODEV);
	CU_ASSERT_EQUAL(SIM_GET(rig.sim, commands[nvme_cmd_write]), 0);
	rig_destroy(&rig);
}

/* ---- What the driver does for a fabric ---- */

#define KEEP_ALIVE_NS (200 * CORE_MSEC)
#define FENCE_NS (2 * KEEP_ALIVE_NS + 50 * CORE_MSEC)

static struct nvme_policy *create_fabric(struct rig *rig)
{
	rig_create(rig, "simfabric");
	rig->options.path.policy.keep_alive_ns = KEEP_ALIVE_NS;
	return &rig->options.path.policy;
}

/* Returns a time before the queues were closed. */
static uint64_t cut(struct sim *sim)
{
	uint64_t now = core_clock();

	SIM_SET(sim, unreachable, true);
	SIM_SET(sim, silent, true);
	return now;
}

static void restore(struct sim *sim)
{
	SIM_SET(sim, silent, false);
	SIM_SET(sim, unreachable, false);
}

UNIT_TEST(test_a_write_whose_fate_is_unknown_waits_out_the_fence)
{
	struct rig rig = { .state.hold = 1 };
	struct rig_request write;

	create_fabric(&rig);
	rig_attach(&rig);
	CU_ASSERT_EQUAL(rig_info().fence_ns, FENCE_NS);
	UNIT_AWAIT(SIM_GET(rig.sim, keep_alives) >= 1);

	uint64_t start_ns = core_clock();

	rig_start(&rig, &write, BDEV_OP_WRITE, 0);
	UNIT_AWAIT(SIM_GET(rig.sim, hold) == 0);
	cut(rig.sim);
	UNIT_AWAIT(rig_info().state == NVME_CTRLR_WAITING);
	restore(rig.sim);
	CU_ASSERT_EQUAL(unit_disk_finish(&write.request), 0);
	CU_ASSERT(SIM_GET(rig.sim, last_write_ns) >= start_ns + FENCE_NS);
	rig_destroy(&rig);
}

/* The fence is an hour and more here, so whatever ends at all did not wait for it. */
UNIT_TEST(test_reads_and_unsent_writes_wait_for_no_fence)
{
	struct rig rig = { .state.hold = 1 };

	create_fabric(&rig)->keep_alive_ns = 3600 * CORE_SEC;
	rig.options.path.policy.io_timeout_ns = SHORT_NS;
	rig.options.path.policy.retry_count = -1;
	rig_attach(&rig);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_READ), 0);
	SIM_SET(rig.sim, unsent, true);
	SIM_SET(rig.sim, hold, 1);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_WRITE), 0);
	CU_ASSERT(rig_info().resets >= 2 && SIM_GET(rig.sim, aborts) == 0);
	rig_destroy(&rig);
}

/* A server that stands by has attached long before the one that it replaces dies. */
UNIT_TEST(test_a_replayed_write_waits_out_the_fence_through_a_layer_and_on_an_old_connection)
{
	struct rig rig = { 0 };
	struct rig_request write;

	create_fabric(&rig);
	rig_attach(&rig);
	unit_disk_close(&rig.disk);
	CU_ASSERT_FATAL(bdev_error_create("layer", "cn1", (uuid_t){ 0 }) == 0);
	unit_disk_open(&rig.disk, "layer", 1);
	UNIT_AWAIT(SIM_GET(rig.sim, keep_alives) >= 2);

	uint64_t start_ns = core_clock();

	rig_start(&rig, &write, BDEV_OP_WRITE, BDEV_IO_REPLAY);
	CU_ASSERT_EQUAL(unit_disk_finish(&write.request), 0);
	CU_ASSERT(SIM_GET(rig.sim, last_write_ns) >= start_ns + FENCE_NS);
	rig_destroy(&rig);
}

/* Disks that share a controller may come from servers that died at different times. */
UNIT_TEST(test_each_replayed_write_waits_a_whole_fence_of_its_own)
{
	struct rig rig = { 0 };
	struct rig_request first, during, after;

	create_fabric(&rig);
	rig_attach(&rig);
	rig_start(&rig, &first, BDEV_OP_WRITE, BDEV_IO_REPLAY);
	usleep(FENCE_NS / 2 / CORE_USEC);

	uint64_t start_ns = core_clock();

	rig_start(&rig, &during, BDEV_OP_WRITE, BDEV_IO_REPLAY);
	CU_ASSERT_EQUAL(unit_disk_finish(&first.request) + unit_disk_finish(&during.request), 0);
	CU_ASSERT(SIM_GET(rig.sim, last_write_ns) >= start_ns + FENCE_NS);
	start_ns = core_clock();
	rig_start(&rig, &after, BDEV_OP_WRITE, BDEV_IO_REPLAY);
	CU_ASSERT_EQUAL(unit_disk_finish(&after.request), 0);
	CU_ASSERT(SIM_GET(rig.sim, last_write_ns) >= start_ns + FENCE_NS);
	rig_destroy(&rig);
}

/* The simulator aborts at a command that comes after the shutdown has begun. */
UNIT_TEST(test_keep_alive_ends_before_a_slow_shutdown)
{
	struct rig rig = { .state.shutdown_ns = KEEP_ALIVE_NS };

	create_fabric(&rig);
	rig_attach(&rig);
	CU_ASSERT_EQUAL(bdev_nvme_detach("c", NULL), 0);
	CU_ASSERT_EQUAL(SIM_GET(rig.sim, shutdowns), 1);
	rig_destroy(&rig);
}

UNIT_TEST(test_fast_fail_ends_requests_but_not_a_fence_or_the_reconnecting)
{
	struct rig rig = { .state.hold = 1 };
	struct rig_request write;

	create_fabric(&rig)->fast_io_fail_ns = 20 * CORE_MSEC;
	rig_attach(&rig);

	uint64_t start_ns = core_clock();

	rig_start(&rig, &write, BDEV_OP_WRITE, 0);
	UNIT_AWAIT(SIM_GET(rig.sim, hold) == 0);
	cut(rig.sim);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_READ), -ENOLINK);
	CU_ASSERT_EQUAL(unit_disk_finish(&write.request), -ENOLINK);
	CU_ASSERT(core_clock() >= start_ns + FENCE_NS);
	restore(rig.sim);
	UNIT_AWAIT(rig_do(&rig, BDEV_OP_READ) == 0);
	rig_destroy(&rig);
}

UNIT_TEST(test_a_lost_controller_stays_failed_until_it_is_reset)
{
	struct rig rig = { 0 };

	create_fabric(&rig)->ctrlr_loss_ns = 50 * CORE_MSEC;
	rig_attach(&rig);
	cut(rig.sim);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_READ), -ENOLINK);
	UNIT_AWAIT(rig_info().state == NVME_CTRLR_FAILED);
	restore(rig.sim);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_READ), -ENOLINK);
	CU_ASSERT_EQUAL(bdev_nvme_reset("c", 0), 0);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_READ), 0);
	rig_destroy(&rig);
}

UNIT_TEST(test_a_target_that_is_down_at_first_is_served_when_it_comes)
{
	struct rig rig = { .state.unreachable = true };
	struct rig_request read;

	create_fabric(&rig);
	CU_ASSERT_EQUAL(bdev_nvme_attach(&rig.options), -ECONNREFUSED);
	rig.options.path.keep_trying = true;
	CU_ASSERT(bdev_nvme_attach(&rig.options) == 0 && !rig_has_bdev("cn1"));
	restore(rig.sim);
	UNIT_AWAIT(rig_has_bdev("cn1"));

	/* And detaching it ends what waits for it. */
	unit_disk_open(&rig.disk, "cn1", 0);
	cut(rig.sim);
	rig_start(&rig, &read, BDEV_OP_READ, 0);
	UNIT_AWAIT(rig_info().state == NVME_CTRLR_WAITING);
	CU_ASSERT_EQUAL(bdev_nvme_detach("c", NULL), 0);
	CU_ASSERT_EQUAL(unit_disk_finish(&read.request), -ENOLINK);
	rig_destroy(&rig);
}

UNIT_TEST(test_a_second_path_takes_over_and_either_can_be_detached)
{
	struct rig rig = { 0 };

	create_fabric(&rig);

	struct sim *other = sim_create("b", &rig.state);

	rig_attach(&rig);

	struct rig_load *load = rig_load_start(16);

	rig.options.path.trid.traddr[0] = 'b';
	CU_ASSERT_EQUAL(bdev_nvme_attach(&rig.options), 0);
	rig_load_await_progress(load);
	cut(rig.sim);
	rig_load_await_progress(load);
	CU_ASSERT(SIM_GET(other, commands[nvme_cmd_read]) > 0);
	restore(rig.sim);
	CU_ASSERT_EQUAL(bdev_nvme_detach("c", &rig.options.path.trid), 0);
	rig_load_await_progress(load);
	CU_ASSERT_EQUAL(rig_load_stop(load), 0);
	rig_destroy(&rig);
	sim_destroy(other);
}
