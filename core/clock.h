/* The clock's insides, so that a reactor's loop reads it inline. */
#pragma once

#ifdef __x86_64__
#include <x86intrin.h>
#define core_clock_ticks __rdtsc /* an instruction shorter than DPDK's */
#else
#include <rte_cycles.h>
#define core_clock_ticks rte_rdtsc
#endif

#include "core/core.h"

/* Nanoseconds per tick of the CPU's counter, times 2^32. Set before main(). */
extern uint64_t core_clock_scale;

static inline uint64_t core_clock_read(void)
{
	return (uint64_t)((unsigned __int128)core_clock_ticks() * core_clock_scale >> 32);
}
