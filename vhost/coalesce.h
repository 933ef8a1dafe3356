/* How far apart a busy queue's interrupts are kept. */
#pragma once

#include "vhost/vhost.h"

#define VHOST_COALESCE_WINDOW_NS (10 * CORE_MSEC)

/* Zero it to start. */
struct vhost_coalescer {
	uint64_t window_start_ns;
	uint64_t completions; /* in this window */
	uint64_t rate;	      /* completions a second in the last one */
};

/*
 * Counts completions, and returns the least time between two interrupts: the base delay for each
 * multiple of the threshold by which the rate exceeds it, up to a window or one base delay.
 */
static inline uint64_t vhost_coalesce_gap(struct vhost_coalescer *coalescer,
					  struct vhost_coalescing setting, unsigned completions,
					  uint64_t now_ns)
{
	uint64_t elapsed_ns = now_ns - coalescer->window_start_ns;
	uint64_t base_ns = setting.delay_base_us * CORE_USEC;

	coalescer->completions += completions;
	if (elapsed_ns >= VHOST_COALESCE_WINDOW_NS)
		*coalescer = (struct vhost_coalescer){
			.window_start_ns = now_ns,
			.rate = coalescer->completions * CORE_SEC / elapsed_ns,
		};
	if (coalescer->rate <= setting.iops_threshold)
		return 0;

	uint64_t gap_ns =
		base_ns * (coalescer->rate - setting.iops_threshold) / setting.iops_threshold;

	return CORE_MIN(gap_ns, CORE_MAX(base_ns, VHOST_COALESCE_WINDOW_NS));
}
