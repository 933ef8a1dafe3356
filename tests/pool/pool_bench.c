/*
 * Measures how a pool scales, on a simulated device: RAM that keeps the pool's metadata and drops
 * its volumes' data. So the times are the engine's own, and a real device adds that of the bytes
 * read.
 */
#include <malloc.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/module.h"
#include "bdev/modules/pool/pool.h"

#define TIB (1024 * CORE_GIB)
#define DEVICE_SIZE (2 * TIB)
#define DEPTH 256
#define VOLUMES 1000

static struct core_dma_region *metadata;
static _Atomic uint64_t bytes_read;
static char data[POOL_CLUSTER_SIZE];

static void submit(void *channel, struct bdev_io *io)
{
	char *bytes = (char *)metadata->addr + io->offset;

	if (io->op == BDEV_OP_READ) {
		memcpy(io->iov->iov_base, bytes, io->length);
		bytes_read += io->length;
	} else if (io->op == BDEV_OP_WRITE && io->iov->iov_base != data) {
		memcpy(bytes, io->iov->iov_base, io->length);
	}
	bdev_io_complete(io, 0);
}

static void destroy(void *device)
{
}

static const struct bdev_module module = {
	.name = "simulated",
	.submit = submit,
	.destroy = destroy,
};

static void must(int rc)
{
	if (rc < 0) {
		fprintf(stderr, "bench-pool: %s\n", core_error());
		exit(1);
	}
}

static double ms_since(uint64_t start_ns)
{
	return (double)(core_clock() - start_ns) / CORE_MSEC;
}

/* Of the process, less the simulated device. */
static double resident_mib(void)
{
	FILE *file = fopen("/proc/self/smaps", "r");
	unsigned long kib = 0, start = 0;
	char line[512], *end;

	malloc_trim(0);
	while (file && fgets(line, sizeof line, file)) {
		unsigned long number = strtoul(line, &end, 16);

		if (*end == '-')
			start = number;
		else if (strncmp(line, "Rss:", 4) == 0 && start != (uintptr_t)metadata->addr)
			kib += strtoul(line + 4, NULL, 10);
	}
	if (file)
		fclose(file);
	return (double)kib / 1024;
}

static struct {
	struct bdev_channel *channel;
	struct bdev_io ios[DEPTH];
	uint64_t next, end;
	unsigned running;
	sem_t done;
} filler;

static void write_next(struct bdev_io *io)
{
	static const struct iovec iov = { data, sizeof data };

	must(io->status < 0 ? core_fail(io->status, "a write failed") : 0);
	if (filler.next < filler.end) {
		*io = (struct bdev_io){ write_next,  &iov, filler.next,
					sizeof data, 1,	   .op = BDEV_OP_WRITE };
		filler.next += sizeof data;
		bdev_submit(filler.channel, io);
	} else if (--filler.running == 0) {
		sem_post(&filler.done);
	}
}

static void start_filling(void *unused)
{
	filler.running = DEPTH;
	for (int i = 0; i < DEPTH; i++)
		write_next(&filler.ios[i]);
}

/* Writes the first `mapped` bytes of a new volume. */
static void add_volume(struct pool *pool, const char *name, uint64_t size, uint64_t mapped)
{
	must(pool_volume_create(pool, &(struct pool_volume_options){ name, .size = size }));
	must(pool_attach(pool, name, name, NULL));

	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(name);

	must(bdev_channel_open(bdev, core_reactor_at(0), &filler.channel));
	filler.next = 0;
	filler.end = mapped;
	core_reactor_call(core_reactor_at(0), start_filling, NULL);
	sem_wait(&filler.done);
	bdev_channel_close(filler.channel);
	must(bdev_delete(name, NULL));
}

static struct pool *open_pool(struct bdev *device)
{
	struct pool *pool;

	must(pool_open(device, &(struct pool_options){ 0 }, &pool));
	return pool;
}

/* Its volumes are attached too. */
static struct pool *measure_open(const char *title, struct bdev *device, struct pool *pool)
{
	CORE_AUTO_FREE struct pool_volume_info *list = NULL;

	pool_close(pool);
	bytes_read = 0;

	double before = resident_mib();
	uint64_t start_ns = core_clock();
	int count = pool_list(pool = open_pool(device), &list);

	for (int i = 0; i < count; i++)
		must(pool_attach(pool, list[i].name, list[i].name, NULL));

	double ms = ms_since(start_ns);

	printf("%-44s opens in %4.0f ms, reads %3llu MiB and takes %3.0f MiB\n", title, ms,
	       bytes_read / CORE_MIB, resident_mib() - before);
	return pool;
}

static void measure_clone(struct pool *pool)
{
	uint64_t start_ns = core_clock();

	must(pool_snapshot(pool, "large", "snapshot", NULL));

	double snapshot_ms = ms_since(start_ns);

	start_ns = core_clock();
	must(pool_volume_create(pool,
				&(struct pool_volume_options){ "clone", .parent = "snapshot" }));
	printf("Its snapshot takes %.2f ms, and a clone of that %.2f ms\n", snapshot_ms,
	       ms_since(start_ns));
}

int main(void)
{
	struct bdev_definition definition = {
		.module = &module,
		.info = { .name = "device",
			  .size = DEVICE_SIZE,
			  .block_size = 512,
			  .numa_node = -1 },
	};
	char name[16];

	must(core_start_unpinned(1));
	must(core_dma_reserve(DEVICE_SIZE, &metadata));
	must(bdev_register(&definition));
	sem_init(&filler.done, 0, 0);

	CORE_CLEANUP(bdev_put_at) struct bdev *device = bdev_find("device");

	must(pool_format(device, "bench", NULL));

	struct pool *pool = open_pool(device);

	add_volume(pool, "large", TIB, TIB);
	measure_clone(pool = measure_open("One volume, 1 TiB mapped:", device, pool));
	pool_close(pool);
	must(pool_format(device, "bench", NULL));
	pool = open_pool(device);
	for (int i = 0; i < VOLUMES; i++) {
		snprintf(name, sizeof name, "v%d", i);
		add_volume(pool, name, 100 * CORE_GIB, CORE_GIB);
	}
	pool_close(measure_open("1,000 volumes of 100 GiB, 1 GiB mapped each:", device, pool));
	bdev_delete_all();
	core_dma_put(metadata);
	core_stop();
	return 0;
}
