/*
 * The CPU time of a 4 KiB read at depth 128, through the driver alone and through the bdev layer,
 * on the simulated controller. The figures include the simulator and the reactor's loop, and leave
 * out MMIO and the cache misses of DMA. Usage: bench-nvme [ROUNDS]
 */
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "bdev/bdev.h"
#include "bdev/modules/nvme/nvme.h"
#include "tests/nvme/nvme_sim.h"

#define DEPTH 128
#define BLOCK 4096
#define BLOCKS (1U << 20)
#define READS 50000
#define MAX_ROUNDS 1000

static struct {
	struct sim *sim;
	struct nvme_qpair *qpair;
	struct bdev_channel *channel;
	struct core_poller device;
	struct nvme_request requests[DEPTH];
	_Alignas(CORE_CACHE_LINE) struct bdev_io ios[DEPTH];
	struct iovec iovs[DEPTH];
	union {
		void *ready[DEPTH];
		struct bdev_io *ready_ios[DEPTH];
	};
	struct core_task resubmit;
	unsigned ready_count, batch, left, running;
	double seconds;
	sem_t finished;
} bench;

static void require(int rc)
{
	if (rc >= 0)
		return;
	fprintf(stderr, "bench-nvme: %s\n", core_error());
	exit(1);
}

static double thread_seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return (double)now.tv_sec + (double)now.tv_nsec / CORE_SEC;
}

static bool serve(struct core_poller *poller)
{
	sim_answer(bench.sim, bench.batch);
	return bench.running;
}

static inline bool go_on(int status, uint64_t *offset)
{
	if (status < 0)
		require(core_fail(status, "a read failed with %d", status));
	if (bench.left > 0) {
		*offset = (uint64_t)(bench.left-- * 2654435761U % BLOCKS) * BLOCK;
		return true;
	}
	if (--bench.running == 0) {
		bench.seconds += thread_seconds();
		sem_post(&bench.finished);
	}
	return false;
}

/* Requests go out again a batch at a time, as those from a virtqueue do. */
static inline void make_ready(void *request)
{
	if (bench.ready_count == 0)
		core_task_defer(&bench.resubmit);
	bench.ready[bench.ready_count++] = request;
}

static void driver_read(struct nvme_request *request)
{
	if (go_on(request->status, &request->offset))
		make_ready(request);
}

static void bdev_read(struct bdev_io *io)
{
	if (go_on(io->status, &io->offset))
		make_ready(io);
}

static void submit_to_driver(struct core_task *task)
{
	for (unsigned i = 0; i < bench.ready_count; i++)
		nvme_qpair_submit(bench.qpair, bench.ready[i]);
	bench.ready_count = 0;
}

static void submit_to_bdev(struct core_task *task)
{
	bdev_submit_batch(bench.channel, bench.ready_ios, bench.ready_count);
	bench.ready_count = 0;
}

static void start(void *through_bdev)
{
	bench.resubmit.run = through_bdev ? submit_to_bdev : submit_to_driver;
	bench.left = READS;
	bench.running = DEPTH;
	bench.seconds = -thread_seconds();
	core_poller_wake(&bench.device);
	for (unsigned i = 0; i < DEPTH; i++) {
		if (through_bdev)
			bdev_read(&bench.ios[i]);
		else
			driver_read(&bench.requests[i]);
	}
}

static double measure(struct sim *sim, bool through_bdev)
{
	bench.sim = sim;
	bench.device = (struct core_poller){ .poll = serve, .fd = -1 };
	require(core_poller_add(core_reactor_at(0), &bench.device));
	core_reactor_call(core_reactor_at(0), start, through_bdev ? sim : NULL);
	sem_wait(&bench.finished);
	core_poller_remove(&bench.device);
	return bench.seconds * CORE_SEC / READS;
}

static int compare(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv)
{
	static const unsigned batches[] = { 128, 32, 8, 1 };
	const struct sim_state state = { .namespaces[0] = { BLOCKS, 12 } };
	struct sim *raw = sim_create("raw", &state), *layered = sim_create("layered", &state);
	struct nvme_options path = { { "sim", .traddr = "raw" }, .policy = nvme_default_policy };
	struct bdev_nvme_options options = { "c", .path = { { "sim", .traddr = "layered" },
							    .policy = nvme_default_policy } };
	unsigned long rounds = argc > 1 ? strtoul(argv[1], NULL, 10) : 101;
	struct core_dma_region *buffers;
	struct nvme_ctrlr *ctrlr;
	struct bdev *bdev;
	cpu_set_t core;

	if (rounds < 1 || rounds > MAX_ROUNDS)
		require(core_fail(-1, "give from 1 to %d rounds", MAX_ROUNDS));
	CPU_ZERO(&core);
	CPU_SET(sched_getcpu(), &core);
	sem_init(&bench.finished, 0, 0);
	require(core_start(&core));
	require(core_dma_alloc((size_t)DEPTH * BLOCK, -1, &buffers));
	require(nvme_ctrlr_attach(&path, NULL, NULL, &ctrlr));
	require(nvme_ctrlr_wait(ctrlr, NVME_FOREVER));
	require(nvme_ctrlr_map(ctrlr, buffers));
	require(bdev_nvme_attach(&options));
	require(bdev_channel_open(bdev = bdev_find("cn1"), core_reactor_at(0), &bench.channel));
	require(bdev_map(bdev, buffers));
	bench.qpair = nvme_ctrlr_qpair(ctrlr, core_reactor_at(0));
	for (size_t i = 0; i < DEPTH; i++) {
		bench.iovs[i] = (struct iovec){ (char *)buffers->addr + i * BLOCK, BLOCK };
		bench.requests[i] =
			(struct nvme_request){ driver_read, nvme_ctrlr_next_ns(ctrlr, NULL),
					       &bench.iovs[i], .length = BLOCK, .iov_count = 1 };
		bench.ios[i] = (struct bdev_io){ bdev_read, &bench.iovs[i], .length = BLOCK,
						 .iov_count = 1 };
	}
	sim_hand_over(raw);
	sim_hand_over(layered);

	printf("SIMULATED controller: ns of CPU for a 4 KiB read at depth %d, over %lu rounds\n"
	       "answers a poll  driver: median  best  bdev layer adds: median  best\n",
	       DEPTH, rounds);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(batches); i++) {
		double driver[MAX_ROUNDS], both[MAX_ROUNDS], added[MAX_ROUNDS];

		bench.batch = batches[i];
		for (unsigned round = 0; round < rounds; round++) {
			driver[round] = measure(raw, false);
			both[round] = measure(layered, true);
			added[round] = both[round] - driver[round];
		}
		qsort(driver, rounds, sizeof(double), compare);
		qsort(both, rounds, sizeof(double), compare);
		qsort(added, rounds, sizeof(double), compare);
		printf("%14u  %14.1f %5.1f  %23.1f %5.1f\n", batches[i], driver[rounds / 2],
		       driver[0], added[rounds / 2], both[0] - driver[0]);
	}
	bdev_channel_close(bench.channel);
	bdev_put(bdev);
	bdev_nvme_detach_all();
	nvme_ctrlr_unmap(ctrlr, buffers);
	nvme_ctrlr_detach(ctrlr);
	core_dma_put(buffers);
	sim_destroy(raw);
	sim_destroy(layered);
	core_stop();
	return 0;
}
