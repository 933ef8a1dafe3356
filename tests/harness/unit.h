/* The little that CUnit leaves to do: tests that register themselves, and seeded random numbers. */
#pragma once

#include <CUnit/CUnit.h>

#include "core/core.h"

/* Defines a test. It runs on a control thread, beside a reactor on each of up to two cores. */
#define UNIT_TEST(name)                                                \
	static void name(void);                                        \
	__attribute__((constructor)) static void register_##name(void) \
	{                                                              \
		unit_register(#name, __FILE__, __LINE__, name);        \
	}                                                              \
	static void name(void)

/* Tests run in the order of their files and lines, since LTO reorders the constructors. */
void unit_register(const char *name, const char *file, int line, void (*test)(void));

/* A number below `bound`. Each test starts from the same seed: FERRULE_SEED, or else 1. */
uint64_t unit_random(uint64_t bound);
void unit_random_fill(void *buffer, size_t size);

/* Waits for a condition that another thread brings about; the test fails after 30 seconds. */
#define UNIT_AWAIT(condition)                                    \
	do {                                                     \
		uint64_t end_ = core_clock() + 30 * CORE_SEC;    \
		while (!(condition) && unit_pause_until(end_)) { \
		}                                                \
		CU_ASSERT_FATAL(condition);                      \
	} while (0)

bool unit_pause_until(uint64_t deadline_ns);
