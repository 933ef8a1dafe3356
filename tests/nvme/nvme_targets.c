/* What real targets do that a sound controller does not: they linger, stall, flap and start slowly.
 */
#include <errno.h>
#include <string.h>

#include "tests/nvme/nvme_rig.h"

#define KEEP_ALIVE_NS (100 * CORE_MSEC)
#define FENCE_NS (2 * KEEP_ALIVE_NS + 50 * CORE_MSEC)

static struct rig rig;

static struct nvme_policy *create(struct sim_state state)
{
	rig = (struct rig){ .state = state };
	rig_create(&rig, "simfabric");
	rig.options.path.policy.keep_alive_ns = KEEP_ALIVE_NS;
	return &rig.options.path.policy;
}

/* On a busy machine, a keep-alive this short may end an attempt. */
static void attach_path(void)
{
	int rc;

	for (int i = 0; (rc = bdev_nvme_attach(&rig.options)) == -ECONNRESET && i < 20; i++) {
	}
	CU_ASSERT_EQUAL_FATAL(rc, 0);
}

static void attach(void)
{
	attach_path();
	unit_disk_open(&rig.disk, "cn1", 1);
}

static struct sim *add_path(struct sim_state state)
{
	memcpy(state.namespaces, rig.state.namespaces, sizeof(state.namespaces));

	struct sim *second = sim_create("b", &state);

	rig.options.path.trid.traddr[0] = 'b';
	attach_path();
	return second;
}

UNIT_TEST(write_that_is_stuck_under_the_target_lands_before_its_retry)
{
	struct rig_request write;

	create((struct sim_state){ .hold = 1, .linger_ns = 2 * FENCE_NS })->quiesce_ns =
		2 * FENCE_NS;
	attach();
	rig_start(&rig, &write, BDEV_OP_WRITE, 0);
	UNIT_AWAIT(SIM_GET(rig.sim, hold) == 0);
	SIM_SET(rig.sim, fatal, true);
	CU_ASSERT_EQUAL(unit_disk_finish(&write.request), 0);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_WRITE_ZEROES), 0);
	UNIT_AWAIT(SIM_GET(rig.sim, late_writes) == 1);
	CU_ASSERT_EQUAL(rig.media[0], 0);
	rig_destroy(&rig);
}

UNIT_TEST(fence_counts_the_longer_of_what_was_asked_and_what_the_target_says)
{
	static const uint64_t granted_quiesce_fence_ms[][3] = {
		{ 30000, 0, 60050 }, { 1, 0, 250 }, { 0, 10, 250 }, { 0, 9000, 9200 }
	};

	for (size_t i = 0; i < CORE_ARRAY_SIZE(granted_quiesce_fence_ms); i++) {
		const uint64_t *ms = granted_quiesce_fence_ms[i];

		create((struct sim_state){ .keep_alive_ms = ms[0] })->quiesce_ns =
			ms[1] * CORE_MSEC;
		rig.options.path.keep_trying = true;
		CU_ASSERT_EQUAL(bdev_nvme_attach(&rig.options), 0);
		UNIT_AWAIT(rig_info().connections);
		CU_ASSERT_EQUAL(rig_info().fence_ns, ms[2] * CORE_MSEC);
		rig_destroy(&rig);
	}
	create((struct sim_state){ .keep_alive_ms = UINT32_MAX })->keep_alive_ns = 60 * CORE_SEC;
	CU_ASSERT_EQUAL(bdev_nvme_attach(&rig.options), -ERANGE);
	rig_destroy(&rig);
}

UNIT_TEST(write_leaves_a_path_that_connects_but_stalls)
{
	create((struct sim_state){ .hold = UINT32_MAX })->io_timeout_ns = 100 * CORE_MSEC;
	attach();
	rig.options.path.policy = nvme_default_policy;

	struct sim *second = add_path((struct sim_state){ 0 });

	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_WRITE), 0);
	CU_ASSERT_EQUAL(SIM_GET(second, commands[nvme_cmd_write]), 1);

	/* Nor do later requests wait for it, unless a busy machine has taken all that time. */
	uint64_t timeouts = rig_info().timeouts;

	CU_ASSERT(rig_do(&rig, BDEV_OP_FLUSH) == 0 && rig_do(&rig, BDEV_OP_READ) == 0);
	CU_ASSERT(rig_info().timeouts == timeouts ||
		  core_clock() > SIM_GET(second, last_write_ns) + FENCE_NS);
	SIM_SET(rig.sim, hold, 0);
	bdev_nvme_reset("c", 0);
	UNIT_AWAIT(rig_do(&rig, BDEV_OP_READ) == 0 && SIM_GET(rig.sim, commands[nvme_cmd_read]));
	rig_destroy(&rig);
	sim_destroy(second);
}

UNIT_TEST(write_fails_once_it_has_spent_its_retries_on_paths_that_all_stall)
{
	create((struct sim_state){ .hold = UINT32_MAX })->io_timeout_ns = 20 * CORE_MSEC;
	rig.options.path.policy.retry_count = 1;
	attach();

	struct sim *second = add_path(rig.state);

	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_WRITE), -ETIMEDOUT);
	CU_ASSERT(SIM_GET(second, hold) < UINT32_MAX);
	rig_destroy(&rig);
	sim_destroy(second);
}

/* Both paths start dirty, as an earlier server may have written through either. */
UNIT_TEST(flush_takes_each_written_path_while_all_have_stalled)
{
	struct nvme_policy *policy = create((struct sim_state){ 0 });

	policy->keep_alive_ns = 3600 * CORE_SEC;
	policy->io_timeout_ns = 300 * CORE_MSEC;
	policy->retry_count = -1;
	rig.options.multipath.selector = BDEV_NVME_ROUND_ROBIN;
	attach();

	struct sim *second = add_path((struct sim_state){ 0 });

	SIM_SET(rig.sim, hold, 1);
	SIM_SET(second, hold, 1);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_READ), 0);
	UNIT_AWAIT(rig_do(&rig, BDEV_OP_READ) == 0 && SIM_GET(rig.sim, commands[nvme_cmd_read]) &&
		   SIM_GET(second, commands[nvme_cmd_read]));
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_FLUSH), 0);
	CU_ASSERT(SIM_GET(rig.sim, commands[nvme_cmd_flush]) &&
		  SIM_GET(second, commands[nvme_cmd_flush]));
	rig_destroy(&rig);
	sim_destroy(second);
}

UNIT_TEST(storage_that_stalls_for_a_few_time_outs_does_not_lose_the_controller)
{
	struct nvme_policy *policy = create((struct sim_state){ .hold = 3 });

	policy->keep_alive_ns = 3600 * CORE_SEC;
	policy->io_timeout_ns = 20 * CORE_MSEC;
	policy->ctrlr_loss_ns = policy->reconnect_delay_ns = 0; /* as SPDK's configs have it */
	policy->retry_count = -1;
	attach();
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_READ), 0);
	CU_ASSERT_NOT_EQUAL(rig_info().state, NVME_CTRLR_FAILED);
	rig_destroy(&rig);
}

/* ---- A target that restarts ---- */

static void restart_without_namespace(void)
{
	attach();
	SIM_SET(rig.sim, namespaces[0].blocks, 0);
	CU_ASSERT_EQUAL(bdev_nvme_reset("c", 0), 0);
}

/* Its keep-alive is long, as these tests count on a connection that stays. */
static struct nvme_policy *create_patient(struct sim_state state)
{
	create(state)->keep_alive_ns = 3600 * CORE_SEC;
	return &rig.options.path.policy;
}

static bool is_healthy(void)
{
	struct bdev_health health;

	bdev_get_health(rig.disk.bdev, &health);
	return !health.troubles;
}

UNIT_TEST(namespace_that_comes_after_the_listener_is_a_pause_and_no_substitute_is_written)
{
	for (int identity = 1; identity <= 2; identity++) {
		struct rig_request write;

		create_patient((struct sim_state){ 0 });
		restart_without_namespace();
		CU_ASSERT_EQUAL(rig_info().absent_namespaces, 1);
		UNIT_AWAIT(!is_healthy());
		SIM_SET(rig.sim, namespaces[0].identity, identity);
		rig_start(&rig, &write, BDEV_OP_WRITE, 0);
		SIM_SET(rig.sim, namespaces[0].blocks, RIG_SIZE / 512);
		SIM_SET(rig.sim, namespaces_changed, identity == 2); /* the event may be lost */
		CU_ASSERT_EQUAL(unit_disk_finish(&write.request), identity == 1 ? 0 : -ENODEV);
		CU_ASSERT_EQUAL(SIM_GET(rig.sim, commands[nvme_cmd_write]), identity == 1);
		UNIT_AWAIT(rig_info().absent_namespaces == 0 && (identity == 2 || is_healthy()));
		rig_destroy(&rig);
	}
}

UNIT_TEST(absent_namespace_has_the_time_outs_of_a_lost_link)
{
	create_patient((struct sim_state){ 0 })->fast_io_fail_ns = 50 * CORE_MSEC;
	restart_without_namespace();
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_READ), -ENOLINK);
	SIM_SET(rig.sim, namespaces[0].blocks, RIG_SIZE / 512);
	SIM_SET(rig.sim, namespaces_changed, true);
	UNIT_AWAIT(rig_do(&rig, BDEV_OP_READ) == 0);
	rig_destroy(&rig);

	create_patient((struct sim_state){ 0 })->ctrlr_loss_ns = 50 * CORE_MSEC;
	restart_without_namespace();
	CU_ASSERT(rig_do(&rig, BDEV_OP_READ) < 0);
	SIM_SET(rig.sim, namespaces_changed, true);
	UNIT_AWAIT(!rig_has_bdev("cn1"));
	rig_destroy(&rig);
}

UNIT_TEST(request_for_an_absent_namespace_takes_a_new_path_or_ends_at_a_detach)
{
	for (int has_second = 0; has_second < 2; has_second++) {
		struct rig_request write;

		create_patient((struct sim_state){ 0 });
		restart_without_namespace();
		rig_start(&rig, &write, BDEV_OP_WRITE, 0);

		struct sim *second = has_second ? add_path((struct sim_state){ 0 }) : NULL;

		CU_ASSERT(second || bdev_nvme_detach("c", NULL) == 0);
		CU_ASSERT_EQUAL(unit_disk_finish(&write.request) == 0, has_second);
		rig_destroy(&rig);
		if (second)
			sim_destroy(second);
	}
}

UNIT_TEST(target_that_flaps_does_not_restart_the_time_outs)
{
	create((struct sim_state){ .flapping = true })->fast_io_fail_ns = 200 * CORE_MSEC;
	attach();
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_WRITE), -ENOLINK);
	CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_READ), -ENOLINK);
	SIM_SET(rig.sim, flapping, false);
	UNIT_AWAIT(rig_do(&rig, BDEV_OP_READ) == 0);
	rig_destroy(&rig);

	create((struct sim_state){ .flapping = true })->ctrlr_loss_ns = 200 * CORE_MSEC;
	attach();
	UNIT_AWAIT(rig_do(&rig, BDEV_OP_READ) == -ENOLINK && rig_info().state == NVME_CTRLR_FAILED);
	rig_destroy(&rig);
}

UNIT_TEST(paths_that_all_flap_do_not_pass_a_request_round_for_ever)
{
	create((struct sim_state){ .flapping = true })->fast_io_fail_ns = 100 * CORE_MSEC;
	rig.options.path.policy.retry_count = 1;
	attach();

	struct sim *second = add_path(rig.state);

	CU_ASSERT(rig_do(&rig, BDEV_OP_WRITE) < 0);
	rig_destroy(&rig);
	sim_destroy(second);
}

UNIT_TEST(connection_that_has_answered_does_restart_the_time_outs)
{
	create_patient((struct sim_state){ 0 })->ctrlr_loss_ns = 10 * CORE_MSEC;
	attach();
	for (unsigned connection = 1; connection <= 4; connection++) {
		SIM_SET(rig.sim, repeat, 1); /* an answer, and then a breach that ends it */
		CU_ASSERT_EQUAL(rig_do(&rig, BDEV_OP_READ), 0);
		UNIT_AWAIT(rig_info().connections > connection &&
			   rig_info().state == NVME_CTRLR_LIVE);
	}
	rig_destroy(&rig);
}

UNIT_TEST(namespace_that_cannot_be_identified_costs_the_others_nothing)
{
	struct rig_request write;

	create_patient((struct sim_state){
		.namespaces[1] = { 16, 12, .identity = 2, .unidentifiable = true } });
	attach();
	CU_ASSERT(rig_do(&rig, BDEV_OP_READ) == 0 && !rig_has_bdev("cn2"));
	SIM_SET(rig.sim, namespaces[0].unidentifiable, true);
	SIM_SET(rig.sim, namespaces[1].unidentifiable, false);
	CU_ASSERT_EQUAL(bdev_nvme_reset("c", 0), 0);
	rig_start(&rig, &write, BDEV_OP_WRITE, 0);
	UNIT_AWAIT(rig_has_bdev("cn2"));
	CU_ASSERT_EQUAL(SIM_GET(rig.sim, commands[nvme_cmd_write]), 0);
	SIM_SET(rig.sim, namespaces[0].unidentifiable, false);
	SIM_SET(rig.sim, namespaces_changed, true);
	CU_ASSERT_EQUAL(unit_disk_finish(&write.request), 0);
	rig_destroy(&rig);
}

UNIT_TEST(path_with_the_limits_of_rdma_joins_one_with_those_of_tcp)
{
	create_patient((struct sim_state){ .sgl = true });
	rig.options.multipath.selector = BDEV_NVME_ROUND_ROBIN;
	attach();

	struct sim *second = add_path((struct sim_state){ .sgl = true, .mdts = 6 });
	CORE_AUTO_FREE uint8_t *model = unit_disk_compare(&rig.disk, 20);

	CU_ASSERT(memcmp(model, rig.media, RIG_SIZE) == 0 &&
		  SIM_GET(second, commands[nvme_cmd_write]));
	rig_destroy(&rig);
	sim_destroy(second);
}
