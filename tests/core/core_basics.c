/* The parts of core that need no reactor. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "tests/harness/unit.h"

UNIT_TEST(test_core_masks_are_read_as_spdk_writes_them)
{
	static const char *const good[][2] = {
		{ "10", "10" },	   { "0X0F", "f" },   { "[0,2-3]", "d" },
		{ "2-3", "c" },	   { "0,2-3", "d" },  { "2,3", "23" },
		{ "[ 4 ]", "10" }, { "1,00", "100" }, { "[64]", "10000000000000000" },
	};
	static const char *const bad[] = { "",	   "0",	 "0x",	  "g",	  "-1",
					   "[]",   "[1", "[3-1]", "[1,]", "[1024]",
					   "[1]x", "2-", "3-1",	  "2-3]", "2-3," };
	char text[CORE_CPUSET_TEXT_MAX];
	cpu_set_t set;

	for (size_t i = 0; i < CORE_ARRAY_SIZE(good); i++) {
		CU_ASSERT_EQUAL(core_cpuset_parse(good[i][0], &set), 0);
		CU_ASSERT_STRING_EQUAL(core_cpuset_format(&set, text), good[i][1]);
	}
	for (size_t i = 0; i < CORE_ARRAY_SIZE(bad); i++)
		CU_ASSERT_EQUAL(core_cpuset_parse(bad[i], &set), -EINVAL);
}

UNIT_TEST(test_a_histogram_bounds_any_value_within_its_precision)
{
	for (unsigned precision = 0; precision <= 7; precision++) {
		CORE_AUTO_FREE struct core_histogram *histogram = core_histogram_create(precision);

		for (int i = 0; i < 300; i++) {
			uint64_t value = unit_random(1ULL << unit_random(41));

			core_histogram_reset(histogram);
			core_histogram_add(histogram, 0, 98);
			core_histogram_add(histogram, value, 2);

			uint64_t bound = core_histogram_percentile(histogram, 99);

			CU_ASSERT(bound >= value && bound - value <= value >> precision);
			CU_ASSERT_EQUAL(core_histogram_percentile(histogram, 98), 0);
		}
	}
}

UNIT_TEST(test_only_a_stale_socket_is_replaced)
{
	char directory[] = "/tmp/ferrule-XXXXXX";
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	const char *path = address.sun_path;
	int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);

	sprintf(address.sun_path, "%s/socket", mkdtemp(directory));
	CU_ASSERT(bind(listener, &address, sizeof address) == 0 && listen(listener, 1) == 0);
	CU_ASSERT_EQUAL(core_socket_claim(path), -EADDRINUSE);
	CU_ASSERT(accept4(listener, NULL, NULL, 0) < 0); /* its owner saw nothing */
	close(listener);
	CU_ASSERT(core_socket_claim(path) == 0 && access(path, F_OK) < 0);
	close(creat(path, 0600));
	CU_ASSERT(core_socket_claim(path) == -EEXIST && unlink(path) == 0);
	rmdir(directory);
	CU_ASSERT_EQUAL(core_socket_claim(path), -ENOENT);
}

static void count_loss(void *losses)
{
	++*(volatile int *)losses;
}

UNIT_TEST(test_truncated_shared_memory_is_reported_and_reads_as_zeroes)
{
	CORE_AUTO_CLOSE int fd = memfd_create("guest", 0);
	struct core_dma_region *region;
	volatile int losses = 0;

	CU_ASSERT_EQUAL(pwrite(fd, "x", 1, 20000), 1);
	CU_ASSERT_EQUAL(core_dma_map_shared(fd, 0, 100, 20000, count_loss, NULL, &region), -ERANGE);
	CU_ASSERT_FATAL(
		core_dma_map_shared(fd, 0, 100, 19901, count_loss, (void *)&losses, &region) == 0);

	volatile char *last = (char *)region->addr + region->size - 1;

	CU_ASSERT_EQUAL(*last, 'x');
	CU_ASSERT_EQUAL(ftruncate(fd, 0), 0);
	CU_ASSERT_EQUAL(*last, 0);
	CU_ASSERT_EQUAL(losses, 1);
	core_dma_put(region);
}

static int count_pin(void *pins, struct core_dma_region *region, uint64_t *key)
{
	++*(int *)pins;
	return 0;
}

static void count_unpin(void *pins, struct core_dma_region *region, uint64_t key)
{
	--*(int *)pins;
}

UNIT_TEST(test_the_disks_of_one_guest_pin_it_once_and_each_hears_of_its_loss)
{
	static const struct core_dma_domain_ops ops = { count_pin, count_unpin };
	static const pid_t owners[] = { 7, 7, 7, 8 };
	CORE_AUTO_CLOSE int fd = memfd_create("guest", 0);
	struct core_dma_region *regions[5];
	volatile int losses[5] = { 0 };
	int pins = 0;
	struct core_dma_domain *domain = core_dma_domain_create(&ops, &pins);

	CU_ASSERT_EQUAL(ftruncate(fd, 4096), 0);
	for (int i = 0; i < 4; i++) {
		CU_ASSERT_FATAL(core_dma_map_shared(fd, owners[i], 0, 4096, count_loss,
						    (void *)&losses[i], &regions[i]) == 0);
		CU_ASSERT_EQUAL(core_dma_domain_map(domain, regions[i]), 0);
	}
	CU_ASSERT_EQUAL(pins, 2);
	core_dma_domain_unmap(domain, regions[0]);
	core_dma_put(regions[0]);
	CU_ASSERT_EQUAL(ftruncate(fd, 0), 0);
	CU_ASSERT_EQUAL(*(volatile char *)regions[1]->addr, 0);
	CU_ASSERT(losses[0] == 0 && losses[1] == 1 && losses[2] == 1 && losses[3] == 0);

	/* What stands in for lost memory is given to no newcomer. */
	CU_ASSERT_EQUAL(pwrite(fd, "x", 1, 4095), 1);
	CU_ASSERT_FATAL(core_dma_map_shared(fd, 7, 0, 4096, count_loss, (void *)&losses[4],
					    &regions[4]) == 0);
	CU_ASSERT_EQUAL(((char *)regions[4]->addr)[4095], 'x');
	core_dma_put(regions[4]);
	for (int i = 1; i < 4; i++) {
		core_dma_domain_unmap(domain, regions[i]);
		core_dma_put(regions[i]);
	}
	CU_ASSERT_EQUAL(pins, 0);
	core_dma_domain_destroy(domain);
}

UNIT_TEST(test_an_unread_log_drops_lines_and_says_so)
{
	static char seen[CORE_MIB];
	int ends[2], saved = dup(STDERR_FILENO);
	size_t length = 0;

	CU_ASSERT_FATAL(pipe(ends) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
	/* Far more than the pipe and the log hold: a log that waited would hang here. */
	for (int i = 0; i < 20000; i++)
		core_log(CORE_LOG_NOTICE, "guest\ntext %80d", i);
	while (!strstr(seen, "not read in time\n") && length < sizeof seen - 1)
		length += read(ends[0], seen + length, sizeof seen - 1 - length);
	CU_ASSERT_PTR_NOT_NULL(strstr(seen, "lines were dropped"));
	CU_ASSERT_PTR_NOT_NULL(strstr(seen, ": guest\\x0atext"));
	/* The writer may have caught up once in mid-flood, so empty the pipe for what followed. */
	fcntl(ends[0], F_SETPIPE_SZ, CORE_MIB);
	core_log_flush();
	dup2(saved, STDERR_FILENO);
	close(saved);
	close(ends[0]);
	close(ends[1]);
}
