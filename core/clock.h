/* The clock's insides, so that a reactor's loop reads it inline. */
#pragma once

#include <x86intrin.h>

#include "core/core.h"

/* Nanoseconds per tick of the time-stamp counter, times 2^32. Set before main(). */
extern uint64_t core_clock_scale;

static inline uint64_t core_clock_read(void)
{
	return (uint64_t)((unsigned __int128)__rdtsc() * core_clock_scale >> 32);
}
