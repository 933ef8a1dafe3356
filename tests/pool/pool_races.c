/* Requests on every reactor, beside snapshots, merges, flattening, checkpoints and checks. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/pool/pool_rig.h"

#define WRITERS 16
#define SIZE (3 * CLUSTER)
/* Writers own such stripes in turn, so each shares blocks with its neighbours. */
#define STRIPE (3 * BLOCK + 3 * SECTOR)
#define BASE_STAMP 1

/* One request after another, from its reactor. */
struct writer {
	struct bdev_io io;
	struct bdev_user user;
	struct iovec iov;
	struct unit_disk *disk;
	unsigned number;
	unsigned short random[3];
	uint32_t *stamps; /* of the whole disk */
	uint32_t last_stamp;
	atomic_uint requests, faults;
	atomic_bool must_stop, has_stopped;
	uint64_t bytes[STRIPE / sizeof(uint64_t)];
};

static void note_result(struct writer *writer)
{
	const struct bdev_io *io = &writer->io;

	writer->faults += io->status != 0;
	for (uint64_t at = 0; at < io->length; at += SECTOR) {
		uint32_t *stamp = &writer->stamps[(io->offset + at) / SECTOR];

		if (io->op == BDEV_OP_READ)
			writer->faults +=
				stamp_of((char *)writer->bytes + at, io->offset + at) != *stamp;
		else
			*stamp = io->op == BDEV_OP_WRITE ? writer->last_stamp : 0;
	}
	writer->requests++;
}

static void write_on(struct bdev_io *io)
{
	static const uint8_t ops[] = { BDEV_OP_READ,  BDEV_OP_READ,	    BDEV_OP_READ,
				       BDEV_OP_WRITE, BDEV_OP_WRITE_ZEROES, BDEV_OP_WRITE_ZEROES };
	struct writer *writer = CORE_CONTAINER_OF(io, struct writer, io);
	uint64_t stripe = nrand48(writer->random) % (SIZE / STRIPE / WRITERS) * WRITERS;
	uint64_t skip = nrand48(writer->random) % 2 * (nrand48(writer->random) % STRIPE / SECTOR);

	note_result(writer);
	if (writer->must_stop) {
		writer->has_stopped = true;
		return;
	}
	io->op = ops[nrand48(writer->random) % sizeof ops];
	io->offset = (stripe + writer->number) * STRIPE + skip * SECTOR;
	io->length = writer->iov.iov_len = STRIPE - skip * SECTOR;
	if (io->op == BDEV_OP_WRITE)
		stamp_fill(writer->bytes, io->offset, io->length, ++writer->last_stamp);
	bdev_submit(writer->disk->channel, io);
}

static void start_writer(void *writer)
{
	write_on(&((struct writer *)writer)->io);
}

static void make_a_call(struct rig *rig, struct unit_disk *disk, unsigned round)
{
	char name[16];
	struct pool_report report;

	snprintf(name, sizeof name, "s%lu", unit_random(4));
	if (bdev_snapshot_delete(disk->bdev, name) == -ENOENT)
		MUST(bdev_snapshot_create(&disk->bdev, 1, name));
	if (round % 16 == 15)
		MUST(pool_flatten(rig->pool, "a", unit_random(3), NULL, NULL));
	if (round % 8 == 0)
		MUST(pool_check(rig->sim->bdev, &report));
}

UNIT_TEST(test_nothing_that_goes_on_beside_requests_changes_what_they_read)
{
	unsigned long rounds = 24 * strtoul(getenv("FERRULE_POOL_HISTORIES") ?: "2", NULL, 10);
	static struct writer writers[WRITERS];
	static uint32_t stamps[SIZE / SECTOR];
	struct rig rig = rig_start(32 * CORE_MIB);
	struct bdev *base = rig_make_base("base", SIZE, BASE_STAMP);
	struct unit_disk disks[2];

	MUST(pool_volume_create(
		rig.pool, &(struct pool_volume_options){ "a", .base = "base", .base_size = SIZE }));
	disks[0] = rig_attach(rig.pool, "a", base, 0);
	unit_disk_open(&disks[1], "a", 1);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(stamps); i++)
		stamps[i] = BASE_STAMP;
	for (unsigned i = 0; i < WRITERS; i++) {
		struct writer *writer = &writers[i];

		*writer = (struct writer){
			.io = { write_on, &writer->iov, .iov_count = 1, .user = &writer->user },
			.iov.iov_base = writer->bytes,
			.disk = &disks[i % 2],
			.number = i,
			.stamps = stamps,
			.last_stamp = BASE_STAMP,
		};
		unit_random_fill(writer->random, sizeof writer->random);
		core_reactor_call(writer->disk->reactor, start_writer, writer);
	}
	for (unsigned round = 0; round < rounds; round++) {
		unsigned requests = writers[round % WRITERS].requests;

		make_a_call(&rig, &disks[0], round);
		UNIT_AWAIT(writers[round % WRITERS].requests > requests + 4);
	}
	for (struct writer *writer = writers; writer < writers + WRITERS; writer++) {
		writer->must_stop = true;
		UNIT_AWAIT(writer->has_stopped);
		CU_ASSERT_EQUAL(writer->faults, 0);
	}
	unit_disk_close(&disks[1]);
	rig_detach(&disks[0]);
	rig_kill(rig.sim, rig.pool);
	MUST(rig_open_pool(rig.sim->bdev, 0, &rig.pool));
	disks[0] = rig_attach(rig.pool, "a", base, 0);

	CORE_AUTO_FREE char *bytes = malloc(SIZE);
	unsigned faults = 0;

	MUST(unit_disk_do(&disks[0], BDEV_OP_READ, 0, SIZE, bytes, 0));
	for (uint64_t at = 0; at < SIZE; at += SECTOR)
		faults += stamp_of(bytes + at, at) != stamps[at / SECTOR];
	CU_ASSERT_EQUAL(faults, 0);
	rig_detach(&disks[0]);
	rig_delete_base(base);
	rig_stop(&rig);
}

struct counter {
	struct unit_disk disks[3];
	atomic_uint count;
	atomic_bool must_stop;
};

/* Each write is submitted only when the one before it, to another disk, has completed. */
static void *count_up(void *arg)
{
	struct counter *counter = arg;
	uint64_t bytes[BLOCK / sizeof(uint64_t)];

	while (!counter->must_stop) {
		stamp_fill(bytes, 0, BLOCK, counter->count + 1);
		for (size_t i = 0; i < CORE_ARRAY_SIZE(counter->disks); i++)
			MUST(unit_disk_do(&counter->disks[i], BDEV_OP_WRITE, 0, BLOCK, bytes, 0));
		counter->count++;
	}
	return NULL;
}

static uint32_t stamp_in_snapshot(struct bdev *bdev)
{
	uint64_t bytes[SECTOR / sizeof(uint64_t)];
	struct unit_disk frozen;

	MUST(bdev_snapshot_open(bdev, "s", "frozen"));
	unit_disk_open(&frozen, "frozen", 0);
	MUST(unit_disk_do(&frozen, BDEV_OP_READ, 0, SECTOR, bytes, 0));
	rig_detach(&frozen);
	MUST(bdev_snapshot_delete(bdev, "s"));
	return stamp_of(bytes, 0);
}

UNIT_TEST(test_disks_of_several_pools_are_snapshotted_at_one_instant)
{
	struct rig rig = rig_start(16 * CORE_MIB),
		   other = { sim_create("other", 16 * CORE_MIB, 0), NULL };
	struct counter counter = { 0 };
	struct bdev *bdevs[3];
	pthread_t thread;

	MUST(pool_format(other.sim->bdev, "other", NULL));
	MUST(rig_open_pool(other.sim->bdev, 0, &other.pool));
	for (int i = 0; i < 3; i++) {
		counter.disks[i] = rig_add(i == 1 ? &other : &rig,
					   (struct pool_volume_options){
						   (char[]){ (char)('a' + i), 0 }, .size = BLOCK });
		bdevs[i] = counter.disks[i].bdev;
	}
	MUST(core_thread_start(&thread, "counter", count_up, &counter));
	for (int round = 0; round < 12; round++) {
		unsigned before = counter.count;

		UNIT_AWAIT(counter.count > before);
		MUST(bdev_snapshot_create(bdevs, 3, "s"));

		uint32_t a = stamp_in_snapshot(bdevs[0]), b = stamp_in_snapshot(bdevs[1]);
		uint32_t c = stamp_in_snapshot(bdevs[2]);

		CU_ASSERT(a >= b && b >= c && c + 1 >= a && c > before);
	}
	counter.must_stop = true;
	pthread_join(thread, NULL);

	/* If one pool cannot take it, no disk has it. */
	MUST(pool_settle(other.pool));
	other.sim->errors[BDEV_OP_FLUSH] = -EIO;
	CU_ASSERT_EQUAL(bdev_snapshot_create(bdevs, 3, "s"), -EIO);
	CU_ASSERT_EQUAL(rig_info(&rig).snapshots, 0);
	for (int i = 0; i < 3; i++)
		rig_detach(&counter.disks[i]);
	pool_close(other.pool);
	sim_destroy(other.sim);
	rig_stop(&rig);
}
