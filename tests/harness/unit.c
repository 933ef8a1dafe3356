/* main() of every unit test program. An argument runs only the tests whose names contain it. */
#include "tests/harness/unit.h"

#include <CUnit/Basic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct {
	const char *name, *file;
	int line;
	void (*run)(void);
} tests[256];
static unsigned test_count;
static unsigned short random_state[3];

void unit_register(const char *name, const char *file, int line, void (*test)(void))
{
	if (test_count == CORE_ARRAY_SIZE(tests))
		abort();

	unsigned at = test_count++;

	for (; at > 0 && (strcmp(tests[at - 1].file, file) ?: tests[at - 1].line - line) > 0; at--)
		tests[at] = tests[at - 1];
	tests[at].name = name;
	tests[at].file = file;
	tests[at].line = line;
	tests[at].run = test;
}

uint64_t unit_random(uint64_t bound)
{
	uint64_t high = (uint32_t)jrand48(random_state);

	return (high << 32 | (uint32_t)jrand48(random_state)) % bound;
}

void unit_random_fill(void *buffer, size_t size)
{
	for (size_t at = 0; at < size; at += sizeof(uint32_t)) {
		uint32_t word = jrand48(random_state);

		memcpy((char *)buffer + at, &word, CORE_MIN(sizeof word, size - at));
	}
}

bool unit_pause_until(uint64_t deadline_ns)
{
	usleep(100);
	return core_clock() < deadline_ns;
}

static void reseed(void)
{
	const char *text = getenv("FERRULE_SEED");
	uint64_t seed = text ? strtoull(text, NULL, 0) : 1;

	memcpy(random_state, &seed, sizeof random_state);
}

static int start_reactors(void)
{
	cpu_set_t cores;

	sched_getaffinity(0, sizeof cores, &cores);
	for (int cpu = CPU_SETSIZE - 1; CPU_COUNT(&cores) > 2; cpu--)
		CPU_CLR(cpu, &cores);
	return core_start(&cores);
}

int main(int argc, char **argv)
{
	if (start_reactors() < 0) {
		fprintf(stderr, "%s\n", core_error());
		return 1;
	}
	CU_initialize_registry();
	CU_pSuite suite = CU_add_suite_with_setup_and_teardown(argv[0], NULL, NULL, reseed, NULL);

	for (unsigned i = 0; i < test_count; i++)
		if (argc < 2 || strstr(tests[i].name, argv[1]))
			CU_add_test(suite, tests[i].name, tests[i].run);
	CU_basic_set_mode(CU_BRM_VERBOSE);
	CU_basic_run_tests();

	bool passed = CU_get_number_of_tests_run() > 0 && CU_get_number_of_failures() == 0;

	CU_cleanup_registry();
	core_stop();
	return passed ? 0 : 1;
}
