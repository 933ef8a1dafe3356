/* Time from the CPU's counter (TSC or CNTVCT), at a third of the cost of clock_gettime(). */
#include "core/clock.h"

#include <time.h>
#include <unistd.h>

uint64_t core_clock_scale;

struct sample {
	uint64_t ticks;
	uint64_t ns;
};

/* Reads both clocks at one instant: the tightest of a few tries, since any may be interrupted. */
static struct sample sample_clocks(void)
{
	struct sample best = { 0 };
	uint64_t best_width = UINT64_MAX;

	for (int i = 0; i < 16; i++) {
		struct timespec now;
		uint64_t before = core_clock_ticks();

		clock_gettime(CLOCK_MONOTONIC_RAW, &now);

		uint64_t width = core_clock_ticks() - before;

		if (width < best_width) {
			best_width = width;
			best.ticks = before + width / 2;
			best.ns = now.tv_sec * CORE_SEC + now.tv_nsec;
		}
	}
	return best;
}

/* Two milliseconds give the rate to about one part in 100,000. */
__attribute__((constructor)) static void calibrate(void)
{
	struct sample start = sample_clocks();

	usleep(2000);

	struct sample end = sample_clocks();

	core_clock_scale =
		((unsigned __int128)(end.ns - start.ns) << 32) / (end.ticks - start.ticks);
}

uint64_t core_clock(void)
{
	return core_clock_read();
}

struct timespec core_time_in(uint64_t ns)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	ns += now.tv_nsec;
	return (struct timespec){ now.tv_sec + ns / CORE_SEC, ns % CORE_SEC };
}

struct timespec core_time_at(uint64_t clock_ns)
{
	uint64_t now_ns = core_clock();

	return core_time_in(clock_ns > now_ns ? clock_ns - now_ns : 0);
}
