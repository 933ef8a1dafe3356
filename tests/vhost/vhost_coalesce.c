/* The gap between interrupts, on a simulated clock. */
#include "tests/harness/unit.h"
#include "vhost/coalesce.h"

/* After 30 ms at a steady rate. */
static uint64_t gap_at(struct vhost_coalescer *coalescer, uint64_t *now_ns, unsigned iops)
{
	struct vhost_coalescing setting = { .delay_base_us = 50, .iops_threshold = 10000 };
	uint64_t gap_ns = 0;

	for (int ms = 0; ms < 30; ms++)
		gap_ns = vhost_coalesce_gap(coalescer, setting, iops / 1000, *now_ns += CORE_MSEC);
	return gap_ns;
}

UNIT_TEST(test_the_gap_follows_the_rate_above_the_threshold_up_to_a_bound)
{
	struct vhost_coalescer coalescer = { 0 };
	uint64_t now_ns = CORE_SEC;

	CU_ASSERT_EQUAL(gap_at(&coalescer, &now_ns, 10000), 0);
	CU_ASSERT_EQUAL(gap_at(&coalescer, &now_ns, 20000), 50 * CORE_USEC);
	CU_ASSERT_EQUAL(gap_at(&coalescer, &now_ns, 50000), 200 * CORE_USEC);
	CU_ASSERT_EQUAL(gap_at(&coalescer, &now_ns, 9000000), VHOST_COALESCE_WINDOW_NS);
	CU_ASSERT_EQUAL(gap_at(&coalescer, &now_ns, 1000), 0);
}
