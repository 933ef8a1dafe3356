/* Requests for parts of a block, over a device that lands requests late and in any order. */
#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bdev/handle.h"
#include "bdev/module.h"
#include "bdev/modules/fault/fault.h"
#include "tests/bdev/bdev_support.h"

#define SECTOR BDEV_SECTOR_SIZE
#define DISK_SIZE (256 * CORE_KIB)
#define SECTORS (DISK_SIZE / SECTOR)
#define DISCARDED 0xdd /* what the device leaves */
#define FENCE_NS (200 * CORE_MSEC)
/* Long enough for a request that is wrongly let through to end. */
#define PATIENCE_US 30000

/* ---- The device ---- */

static struct device {
	struct bdev_limits limits;
	bool cannot_zero;
	atomic_uint stalled_ops; /* a mask: these wait at the device */
	atomic_uint failing_ops;
	atomic_uint arrived, violations, flushes, unflushed, most_queued;
	_Atomic uint64_t first_change_ns, discarded_bytes;
	uint8_t bytes[DISK_SIZE];
} device;

static pthread_mutex_t media_lock = PTHREAD_MUTEX_INITIALIZER;

struct device_channel {
	struct core_timer timer;
	struct bdev_io_queue queue;
	unsigned queued;
	unsigned seed;
};

static int land(const struct bdev_io *io)
{
	CORE_LOCK_SCOPE(&media_lock);
	uint8_t *bytes = device.bytes + io->offset % DISK_SIZE;

	if (device.failing_ops & 1U << io->op)
		return -EIO;
	if (io->op == BDEV_OP_WRITE_ZEROES && device.cannot_zero)
		return -EOPNOTSUPP;
	if (io->op == BDEV_OP_FLUSH) {
		device.flushes++;
		device.unflushed = 0;
	} else if (io->op != BDEV_OP_READ) {
		device.unflushed += !(io->flags & BDEV_IO_FUA);
	}
	if (io->op == BDEV_OP_DISCARD)
		device.discarded_bytes += io->length;
	if (io->op > BDEV_OP_FLUSH && io->offset + io->length <= DISK_SIZE)
		memset(bytes, io->op == BDEV_OP_DISCARD ? DISCARDED : 0, io->length);
	for (unsigned i = 0; io->op <= BDEV_OP_WRITE && i < io->iov_count; i++) {
		memcpy(io->op == BDEV_OP_READ ? io->iov[i].iov_base : bytes,
		       io->op == BDEV_OP_READ ? bytes : io->iov[i].iov_base, io->iov[i].iov_len);
		bytes += io->iov[i].iov_len;
	}
	return 0;
}

static void land_some(struct core_timer *timer)
{
	struct device_channel *channel = CORE_CONTAINER_OF(timer, struct device_channel, timer);

	for (unsigned left = channel->queued; left > 0; left--) {
		struct bdev_io *io = bdev_io_queue_pop(&channel->queue);

		if (device.stalled_ops & 1U << io->op || rand_r(&channel->seed) % 2) {
			bdev_io_queue_push(&channel->queue, io);
		} else {
			channel->queued--;
			bdev_io_complete(io, land(io));
		}
	}
	if (channel->queued > 0)
		core_timer_start(timer, core_now() + 10 * CORE_USEC);
}

static void device_submit(void *opened, struct bdev_io *io)
{
	struct device_channel *channel = opened;

	device.violations += (io->offset | io->length) % device.limits.device_block_size != 0 ||
			     (io->length == 0) != (io->op == BDEV_OP_FLUSH) ||
			     (io->flags & BDEV_IO_FUA && !device.limits.native_fua) ||
			     (io->flags & BDEV_IO_REPLAY && io->op != BDEV_OP_READ);
	if (io->op != BDEV_OP_READ && io->op != BDEV_OP_FLUSH && !device.first_change_ns)
		device.first_change_ns = core_clock();
	bdev_io_queue_push(&channel->queue, io);
	channel->queued++;
	device.most_queued = CORE_MAX(device.most_queued, channel->queued);
	device.arrived++;
	if (!channel->timer.running)
		core_timer_start(&channel->timer, core_now());
}

static int device_open_channel(void *unused, struct core_reactor *reactor, void **opened)
{
	struct device_channel *channel = *opened = calloc(1, sizeof *channel);

	channel->timer.expire = land_some;
	channel->seed = unit_random(UINT32_MAX);
	return 0;
}

static void device_close_channel(void *unused, void *opened)
{
	free(opened);
}

static void device_destroy(void *unused)
{
	CU_ASSERT_EQUAL(device.violations, 0);
}

/* `limits` names the device's block size. The bdev's is the same, or at random a sector. */
static void create_device(uint64_t size, struct bdev_limits limits)
{
	static const struct bdev_module module = {
		.name = "late",
		.submit = device_submit,
		.open_channel = device_open_channel,
		.close_channel = device_close_channel,
		.destroy = device_destroy,
	};
	struct bdev_definition definition = {
		.module = &module,
		.info = { .name = "disk", .size = size, .block_size = SECTOR, .numa_node = -1 },
		.limits = limits,
	};

	if (limits.fence_ns || unit_random(2)) {
		definition.info.block_size = limits.device_block_size;
		definition.limits.device_block_size = 0;
	}
	memset(&device, 0, sizeof device);
	device.limits = limits;
	CU_ASSERT_EQUAL_FATAL(bdev_register(&definition), 0);
}

/* A user of one bdev on each of two reactors. */
static struct unit_disk disks[2];

static void open_disks(const char *name)
{
	unit_disk_open(&disks[0], name, 0);
	unit_disk_open(&disks[1], name, 1);
}

static void open_4k(void)
{
	create_device(DISK_SIZE, (struct bdev_limits){ .device_block_size = 4096 });
	open_disks("disk");
}

static void close_and_delete(void)
{
	unit_disk_close(&disks[0]);
	unit_disk_close(&disks[1]);
	CU_ASSERT_EQUAL(bdev_delete("disk", NULL), 0);
}

/* ---- Random requests against a model ---- */

#define DEPTH 24
#define MAX_SECTORS 300

/* Requests in flight share blocks, but never a sector, so each byte has one right value. */
static struct {
	uint8_t bytes[DISK_SIZE];
	bool busy[SECTORS];
	bool maybe_discarded[SECTORS];
} model;

static struct trial {
	struct unit_request request;
	bool in_flight;
	struct iovec iov[2];
	uint8_t data[MAX_SECTORS * SECTOR];
} trials[DEPTH];

static void compare(const uint8_t *found, uint64_t offset, uint64_t length)
{
	uint8_t discarded[SECTOR];

	memset(discarded, DISCARDED, SECTOR);
	for (uint64_t at = offset; at < offset + length; at += SECTOR, found += SECTOR)
		if (memcmp(found, model.bytes + at, SECTOR) != 0)
			CU_ASSERT_FATAL(model.maybe_discarded[at / SECTOR] &&
					memcmp(found, discarded, SECTOR) == 0);
}

/* Starts a request that is aligned to `grain` sectors, unless the range that comes up is busy. */
static void start_trial(struct trial *trial, unsigned grain)
{
	static const uint8_t ops[] = { BDEV_OP_READ,  BDEV_OP_READ,    BDEV_OP_WRITE,
				       BDEV_OP_WRITE, BDEV_OP_WRITE,   BDEV_OP_WRITE,
				       BDEV_OP_WRITE, BDEV_OP_DISCARD, BDEV_OP_WRITE_ZEROES };
	static const unsigned lengths[] = { 1, 2, 4, 20, 20, MAX_SECTORS - 128 };
	unsigned most = lengths[unit_random(CORE_ARRAY_SIZE(lengths))];
	uint64_t count = core_align_up(1 + unit_random(most), grain);
	uint64_t first = unit_random(SECTORS - count + 1) / grain * grain;
	uint64_t length = count * SECTOR, cut = 1 + unit_random(length - 1);
	uint8_t op = ops[unit_random(CORE_ARRAY_SIZE(ops))];

	if (memchr(model.busy + first, true, count))
		return;
	memset(model.busy + first, true, count);
	trial->iov[0] = (struct iovec){ trial->data, cut };
	trial->iov[1] = (struct iovec){ trial->data + cut, length - cut };
	trial->request.io = (struct bdev_io){
		.op = op,
		.flags = op != BDEV_OP_READ && unit_random(8) == 0 ? BDEV_IO_FUA : 0,
		.offset = first * SECTOR,
		.length = length,
		.iov = trial->iov,
		.iov_count = op <= BDEV_OP_WRITE ? 2 : 0,
	};
	if (op == BDEV_OP_WRITE)
		unit_random_fill(trial->data, length);
	trial->in_flight = true;
	unit_disk_start(&disks[unit_random(2)], &trial->request);
}

static void finish_trial(struct trial *trial)
{
	const struct bdev_io *io = &trial->request.io;
	uint64_t first = io->offset / SECTOR, count = io->length / SECTOR;

	CU_ASSERT_EQUAL_FATAL(unit_disk_finish(&trial->request), 0);
	if (io->op == BDEV_OP_READ)
		compare(trial->data, io->offset, io->length);
	else
		memset(model.maybe_discarded + first, io->op == BDEV_OP_DISCARD, count);
	if (io->op == BDEV_OP_WRITE)
		memcpy(model.bytes + io->offset, trial->data, io->length);
	if (io->op == BDEV_OP_WRITE_ZEROES)
		memset(model.bytes + io->offset, 0, io->length);
	memset(model.busy + first, false, count);
	trial->in_flight = false;
}

/* Starts with aligned requests alone, so that the first unaligned one finds them in flight. */
static void run_trials(unsigned count, unsigned block_sectors)
{
	memset(&model, 0, sizeof model);
	for (unsigned i = 0; i < count; i++) {
		struct trial *trial = &trials[i % DEPTH];

		if (trial->in_flight)
			finish_trial(trial);
		start_trial(trial, i < DEPTH || unit_random(4) == 0 ? block_sectors : 1);
	}
	for (struct trial *trial = trials; trial < trials + DEPTH; trial++)
		if (trial->in_flight)
			finish_trial(trial);
	compare(device.bytes, 0, DISK_SIZE);
}

UNIT_TEST(test_requests_that_share_blocks_on_two_reactors_match_the_model)
{
	static const uint32_t blocks[] = { 1024, 4096, 4096, 65536 };
	struct bdev_delay_latencies latencies = { 1000, 100000, 1000, 100000 };

	for (int i = 0; i < 16; i++) {
		uint32_t block = blocks[i % CORE_ARRAY_SIZE(blocks)];
		struct bdev_limits limits = {
			.device_block_size = block,
			.max_transfer = unit_random(2) * block * (1 + unit_random(4)),
			.max_discard = unit_random(2) * block * (1 + unit_random(4)),
			.max_zeroes = unit_random(2) * block * (1 + unit_random(4)),
			.boundary = unit_random(2) * block * (1 + unit_random(4)),
			.alignment = unit_random(2) * SECTOR,
			.native_fua = unit_random(2),
		};
		struct bdev_qos_limits rates = { .rates[BDEV_QOS_IOS] = i % 5 == 4 ? 5000 : 0 };
		const char *top = i % 3 == 2 ? "slow" : "disk";

		create_device(DISK_SIZE, limits);
		device.cannot_zero = unit_random(2);
		CU_ASSERT_EQUAL(bdev_delay_create("slow", "disk", (uuid_t){ 0 }, &latencies), 0);
		CU_ASSERT_EQUAL(bdev_qos_set(top, &rates, NULL), 0);
		unit_disk_open(&disks[0], top, 0);
		unit_disk_open(&disks[1], i % 3 ? "slow" : "disk", 1);
		run_trials(500, block / SECTOR);
		close_and_delete();
	}
}

/* ---- One race at a time ---- */

struct write {
	struct unit_request request;
	struct iovec iov;
	uint8_t data[8192];
};

static void start_write(struct unit_disk *disk, struct write *write, uint64_t offset,
			uint64_t length, char letter, unsigned flags)
{
	memset(write->data, letter, length);
	write->iov = (struct iovec){ write->data, length };
	write->request.io = (struct bdev_io){ .op = BDEV_OP_WRITE,
					      .flags = flags,
					      .offset = offset,
					      .length = length,
					      .iov = &write->iov,
					      .iov_count = 1 };
	unit_disk_start(disk, &write->request);
}

static int do_write(struct unit_disk *disk, uint64_t offset, uint64_t length, char letter,
		    unsigned flags)
{
	struct write write;

	start_write(disk, &write, offset, length, letter, flags);
	return unit_disk_finish(&write.request);
}

/* A letter for each of the disk's first sectors; a dot for zeroes. */
static bool sectors_are(const char *letters)
{
	CORE_LOCK_SCOPE(&media_lock);

	for (size_t at = 0; at < strlen(letters) * SECTOR; at++)
		if ((device.bytes[at] ?: '.') != letters[at / SECTOR])
			return false;
	return true;
}

static void assert_arrivals_stop_at(unsigned count)
{
	UNIT_AWAIT(device.arrived >= count);
	usleep(PATIENCE_US);
	CU_ASSERT_EQUAL(device.arrived, count);
}

UNIT_TEST(test_first_partial_write_waits_for_aligned_writes_on_every_reactor)
{
	for (int reactor = 0; reactor < 2; reactor++) {
		struct write whole, part;

		open_4k();
		device.stalled_ops = 1U << BDEV_OP_WRITE;
		start_write(&disks[reactor], &whole, 0, 4096, 'a', 0);
		start_write(&disks[0], &part, SECTOR, SECTOR, 'b', 0);
		assert_arrivals_stop_at(1);
		device.stalled_ops = 0;
		CU_ASSERT(!unit_disk_finish(&whole.request) && !unit_disk_finish(&part.request));
		CU_ASSERT(sectors_are("abaaaaaa."));
		close_and_delete();
	}
}

UNIT_TEST(test_a_locked_block_holds_up_its_own_changes_and_nothing_else)
{
	struct unit_request discard = { .io = { .op = BDEV_OP_DISCARD, .length = 4096 } };
	struct write part, whole;
	uint8_t sector[SECTOR];

	open_4k();
	unit_disk_close(&disks[1]);
	device.stalled_ops = 1U << BDEV_OP_READ;
	start_write(&disks[0], &part, 0, SECTOR, 'a', 0);
	UNIT_AWAIT(device.arrived == 1);
	unit_disk_open(&disks[1], "disk", 1); /* a channel that comes late locks too */
	unit_disk_start(&disks[1], &discard);
	start_write(&disks[1], &whole, 0, 4096, 'b', 0);
	CU_ASSERT_EQUAL(do_write(&disks[1], 4096, 4096, 'c', 0), 0);
	CU_ASSERT_EQUAL(unit_disk_do(&disks[1], BDEV_OP_FLUSH, 0, 0, NULL, 0), 0);
	assert_arrivals_stop_at(3);
	device.stalled_ops = 1U << BDEV_OP_WRITE;
	CU_ASSERT_EQUAL(unit_disk_do(&disks[1], BDEV_OP_READ, SECTOR, SECTOR, sector, 0), 0);
	device.stalled_ops = 0;
	CU_ASSERT(!unit_disk_finish(&part.request) && !unit_disk_finish(&discard) &&
		  !unit_disk_finish(&whole.request));
	CU_ASSERT(sectors_are("bbbbbbbbcccccccc."));
	close_and_delete();
}

UNIT_TEST(test_partial_reads_and_discards_do_not_start_the_locking)
{
	struct write first, second;
	uint8_t sector[SECTOR];

	open_4k();
	CU_ASSERT_EQUAL(unit_disk_do(&disks[0], BDEV_OP_READ, SECTOR, SECTOR, sector, 0), 0);
	CU_ASSERT_EQUAL(unit_disk_do(&disks[0], BDEV_OP_DISCARD, SECTOR, 4096, NULL, 0), 0);
	CU_ASSERT_EQUAL(unit_disk_do(&disks[0], BDEV_OP_DISCARD, SECTOR, 8192, NULL, 0), 0);
	CU_ASSERT_EQUAL(device.discarded_bytes, 4096);
	device.stalled_ops = 1U << BDEV_OP_WRITE;
	start_write(&disks[0], &first, 0, 4096, 'a', 0);
	start_write(&disks[1], &second, 0, 4096, 'a', 0);
	UNIT_AWAIT(device.arrived == 4);
	device.stalled_ops = 0;
	CU_ASSERT(!unit_disk_finish(&first.request) && !unit_disk_finish(&second.request));
	close_and_delete();
}

UNIT_TEST(test_a_failed_read_writes_nothing_and_a_failure_unlocks)
{
	open_4k();
	CU_ASSERT_EQUAL(do_write(&disks[0], 0, 4096, 'a', 0), 0);
	for (enum bdev_op op = BDEV_OP_READ; op <= BDEV_OP_WRITE; op++) {
		device.failing_ops = 1U << op;
		CU_ASSERT_EQUAL(do_write(&disks[0], SECTOR, SECTOR, 'b', 0), -EIO);
	}
	device.failing_ops = 0;
	CU_ASSERT_EQUAL(do_write(&disks[1], 0, SECTOR, 'c', 0), 0);
	CU_ASSERT(sectors_are("caaaaaaa."));
	close_and_delete();
}

UNIT_TEST(test_partial_changes_with_fua_are_durable_and_counted_once)
{
	for (int native = 0; native < 2; native++) {
		struct bdev_stats stats;

		create_device(DISK_SIZE, (struct bdev_limits){ .device_block_size = 4096,
							       .native_fua = native });
		open_disks("disk");
		CU_ASSERT_EQUAL(do_write(&disks[0], SECTOR, 8192, 'a', BDEV_IO_FUA), 0);
		CU_ASSERT(device.unflushed == 0 && device.flushes == !native);
		CU_ASSERT_EQUAL(unit_disk_do(&disks[0], BDEV_OP_WRITE_ZEROES, 1024, 1024, NULL,
					     BDEV_IO_FUA),
				0);
		CU_ASSERT(device.unflushed == 0 && sectors_are(".a..aaaaaaaaaaaaa."));
		bdev_get_stats(disks[0].bdev, &stats);
		CU_ASSERT(stats.ops[BDEV_OP_WRITE].count == 1 &&
			  stats.ops[BDEV_OP_WRITE].bytes == 8192 &&
			  stats.ops[BDEV_OP_READ].count == 0 && stats.in_flight == 0);
		close_and_delete();
	}
}

UNIT_TEST(test_closing_an_idle_channel_never_strands_a_partial_write)
{
	for (int i = 0; i < 50; i++) {
		struct write part;

		open_4k();
		start_write(&disks[0], &part, 0, SECTOR, 'a', 0);
		unit_disk_close(&disks[1]);
		unit_disk_open(&disks[1], "disk", 1);
		CU_ASSERT_EQUAL(do_write(&disks[1], SECTOR, SECTOR, 'b', 0), 0);
		unit_disk_close(&disks[1]);
		CU_ASSERT_EQUAL(unit_disk_finish(&part.request), 0);
		CU_ASSERT(sectors_are("ab."));
		unit_disk_close(&disks[0]);
		CU_ASSERT_EQUAL(bdev_delete("disk", NULL), 0);
	}
}

static void *delete_disk(void *unused)
{
	bdev_delete("disk", NULL);
	return NULL;
}

static bool is_deleted(struct bdev *bdev)
{
	struct bdev_info info;

	bdev_get_info(bdev, &info);
	return info.deleted;
}

/* More writes than a channel has slots, parts or bounce memory for. */
UNIT_TEST(test_deletion_waits_for_every_write_that_waits)
{
	static struct write writes[SECTORS];
	pthread_t deleter;

	open_4k();
	device.stalled_ops = 1U << BDEV_OP_WRITE;
	for (unsigned i = 0; i < SECTORS; i++)
		start_write(&disks[i % 2], &writes[i], i * SECTOR, SECTOR, (char)('a' + i % 8), 0);
	CU_ASSERT_EQUAL_FATAL(core_thread_start(&deleter, "delete", delete_disk, NULL), 0);
	UNIT_AWAIT(is_deleted(disks[0].bdev));
	usleep(PATIENCE_US);
	device.stalled_ops = 0;
	pthread_join(deleter, NULL);
	for (unsigned i = 0; i < SECTORS; i++) {
		CU_ASSERT_EQUAL(unit_disk_finish(&writes[i].request), 0);
		CU_ASSERT(memcmp(device.bytes + i * SECTOR, writes[i].data, SECTOR) == 0);
	}
	CU_ASSERT_EQUAL(do_write(&disks[0], 0, SECTOR, 'z', 0), -ENODEV);
	unit_disk_close(&disks[0]);
	unit_disk_close(&disks[1]);
}

/* ---- After a crash ---- */

UNIT_TEST(test_all_writes_wait_for_those_of_a_dead_server)
{
	for (int late_channel = 0; late_channel < 2; late_channel++) {
		uint64_t crash_ns = core_clock();
		struct write whole, part;

		create_device(DISK_SIZE, (struct bdev_limits){ .device_block_size = 4096,
							       .fence_ns = FENCE_NS });
		CU_ASSERT_EQUAL(bdev_error_create("layer", "disk", (uuid_t){ 0 }), 0);

		CORE_CLEANUP(bdev_put_at) struct bdev *layer = bdev_find("layer");

		if (late_channel)
			bdev_expect_late_blocks(layer, crash_ns);
		open_disks("layer");
		if (!late_channel)
			bdev_expect_late_blocks(layer, crash_ns);
		start_write(&disks[0], &whole, 4096, 4096, 'a', 0);
		start_write(&disks[1], &part, 0, SECTOR, 'b', 0);
		CU_ASSERT(!unit_disk_finish(&whole.request) && !unit_disk_finish(&part.request));
		CU_ASSERT(device.first_change_ns >= crash_ns + FENCE_NS);
		close_and_delete();
	}
}

/* As when a namespace vanishes, and is found again. */
UNIT_TEST(test_the_wait_follows_a_handle_to_its_next_bdev)
{
	struct bdev_limits limits = { .device_block_size = 4096, .fence_ns = FENCE_NS };
	uint64_t crash_ns = core_clock();
	struct bdev_handle *handle;

	create_device(DISK_SIZE, limits);
	open_disks("disk");
	CU_ASSERT_EQUAL_FATAL(bdev_handle_open(disks[0].bdev, "disk", "vm0", &handle), 0);
	bdev_handle_expect_late_blocks(handle, core_clock());
	close_and_delete();
	create_device(DISK_SIZE, limits);
	open_disks("disk");
	CU_ASSERT_EQUAL(bdev_handle_set_bdev(handle, disks[0].bdev, CORE_SEC), 0);
	CU_ASSERT_EQUAL(do_write(&disks[1], 0, 4096, 'a', 0), 0);
	CU_ASSERT(device.first_change_ns >= crash_ns + FENCE_NS);
	bdev_handle_close(handle);
	close_and_delete();
}

/* The device counts a write that still has BDEV_IO_REPLAY, and would wait again, as a violation. */
UNIT_TEST(test_replays_of_one_block_wait_together_and_keep_their_order)
{
	uint64_t crash_ns = core_clock();
	struct write writes[3];

	create_device(DISK_SIZE,
		      (struct bdev_limits){ .device_block_size = 4096, .fence_ns = FENCE_NS });
	open_disks("disk");
	start_write(&disks[0], &writes[0], 0, 2048, 'a', BDEV_IO_REPLAY);
	start_write(&disks[0], &writes[1], 0, 4096, 'b', BDEV_IO_REPLAY);
	start_write(&disks[0], &writes[2], 0, SECTOR, 'c', BDEV_IO_REPLAY);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(writes); i++)
		CU_ASSERT_EQUAL(unit_disk_finish(&writes[i].request), 0);
	CU_ASSERT(device.first_change_ns + CORE_MSEC >= crash_ns + FENCE_NS);
	CU_ASSERT(sectors_are("cbbbbbbb."));
	close_and_delete();
}

/* ---- Long ranges ---- */

UNIT_TEST(test_a_huge_discard_goes_in_pieces_and_leaves_room_for_other_requests)
{
	uint64_t size = 256 * CORE_GIB;
	struct unit_request discard = { .io = { .op = BDEV_OP_DISCARD, .length = size } };
	uint8_t sector[SECTOR];

	create_device(size, (struct bdev_limits){ .device_block_size = 4096 });
	open_disks("disk");
	device.stalled_ops = 1U << BDEV_OP_DISCARD;
	unit_disk_start(&disks[0], &discard);
	CU_ASSERT_EQUAL(unit_disk_do(&disks[0], BDEV_OP_READ, SECTOR, SECTOR, sector, 0), 0);
	device.stalled_ops = 0;
	CU_ASSERT_EQUAL(unit_disk_finish(&discard), 0);
	CU_ASSERT(device.discarded_bytes == size && device.arrived == 256 + 1);
	CU_ASSERT(device.most_queued <= 8 + 1);
	close_and_delete();
}
