/*
 * Handles, under a guest: ferrule-perf's virtio driver, with a queue on each reactor. The bdevs are
 * *probes*, which share one store and so can stand in for each other.
 */
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "app/perf/target.h"
#include "bdev/modules/fault/fault.h"
#include "bdev/modules/memory/memory.h"
#include "bdev/stack.h"
#include "tests/harness/unit.h"
#include "vhost/vhost.h"

#define QUEUES 2
#define DEPTH 16
#define IO_SIZE 4096UL
#define DISK_SIZE (IO_SIZE * QUEUES * DEPTH)
#define GUEST_MEMORY (2 * CORE_MIB) /* what the driver shares */
#define SWITCHES 60
#define LONG_NS (30 * CORE_SEC)

/* ---- Probes ---- */

struct probe {
	struct bdev *bdev;
	bool refuses_guest_memory;
	atomic_uint in_flight;
	atomic_uint requests;
	atomic_uint channels;
	pthread_mutex_t lock;
	struct core_dma_region *regions[16];
};

struct probe_channel {
	struct probe *probe;
	struct core_timer timer;
	struct bdev_io_queue held;
};

static struct probe probes[3];
static uint8_t store[DISK_SIZE];
static atomic_uint overlaps; /* requests that came while another probe had some */
static atomic_uint unmapped; /* buffers that a device could not have reached */

static bool probe_reaches(struct probe *probe, const struct iovec *iov)
{
	CORE_LOCK_SCOPE(&probe->lock);

	for (size_t i = 0; i < CORE_ARRAY_SIZE(probe->regions); i++)
		if (probe->regions[i] &&
		    (uintptr_t)iov->iov_base - (uintptr_t)probe->regions[i]->addr <
			    probe->regions[i]->size)
			return true;
	return false;
}

static void probe_expire(struct core_timer *timer)
{
	struct probe_channel *channel = CORE_CONTAINER_OF(timer, struct probe_channel, timer);
	struct bdev_io *io = bdev_io_queue_pop(&channel->held);
	uint8_t *bytes = store + io->offset;

	for (const struct iovec *iov = io->iov; iov < io->iov + io->iov_count; iov++) {
		unmapped += !probe_reaches(channel->probe, iov);
		if (io->op == BDEV_OP_WRITE)
			memcpy(bytes, iov->iov_base, iov->iov_len);
		else
			memcpy(iov->iov_base, bytes, iov->iov_len);
		bytes += iov->iov_len;
	}
	channel->probe->in_flight--;
	bdev_io_complete(io, 0);
	if (channel->held.head)
		core_timer_start(timer, core_clock() + 10 * CORE_USEC);
}

static void probe_submit(void *opened, struct bdev_io *io)
{
	struct probe_channel *channel = opened;

	channel->probe->in_flight++;
	channel->probe->requests++;
	for (struct probe *other = probes; other < probes + CORE_ARRAY_SIZE(probes); other++)
		overlaps += other != channel->probe && other->in_flight;
	if (!channel->held.head)
		core_timer_start(&channel->timer, core_clock() + 10 * CORE_USEC);
	bdev_io_queue_push(&channel->held, io);
}

static int probe_open(void *device, struct core_reactor *reactor, void **opened)
{
	struct probe_channel *channel = *opened = calloc(1, sizeof *channel);

	*channel = (struct probe_channel){ .probe = device, .timer.expire = probe_expire };
	channel->probe->channels++;
	return 0;
}

static void probe_close(void *device, void *channel)
{
	((struct probe *)device)->channels--;
	free(channel);
}

static void probe_replace_region(struct probe *probe, const struct core_dma_region *from,
				 struct core_dma_region *to)
{
	CORE_LOCK_SCOPE(&probe->lock);

	for (size_t i = 0; i < CORE_ARRAY_SIZE(probe->regions); i++) {
		if (probe->regions[i] == from) {
			probe->regions[i] = to;
			return;
		}
	}
	abort();
}

static int probe_map(void *device, struct core_dma_region *region)
{
	if (((struct probe *)device)->refuses_guest_memory && region->size == GUEST_MEMORY)
		return core_fail(-ENOMEM, "the probe refuses this memory");
	probe_replace_region(device, NULL, region);
	return 0;
}

static void probe_unmap(void *device, struct core_dma_region *region)
{
	probe_replace_region(device, region, NULL);
}

static void probe_destroy(void *device)
{
}

static struct bdev *probe_create(unsigned index)
{
	static const struct bdev_module module = {
		.name = "probe",
		.submit = probe_submit,
		.open_channel = probe_open,
		.close_channel = probe_close,
		.map = probe_map,
		.unmap = probe_unmap,
		.destroy = probe_destroy,
	};
	struct probe *probe = &probes[index];
	char name[16];

	snprintf(name, sizeof name, "probe%u", index);
	probe->refuses_guest_memory = index == 2;
	probe->requests = 0;
	CU_ASSERT_EQUAL_FATAL(bdev_register(&(struct bdev_definition){
				      .module = &module,
				      .device = probe,
				      .info = { .name = name,
						.size = DISK_SIZE,
						.block_size = 512,
						.numa_node = -1 },
			      }),
			      0);
	return probe->bdev = bdev_find(name);
}

static bool probe_is_unused(struct probe *probe)
{
	CORE_LOCK_SCOPE(&probe->lock);

	for (size_t i = 0; i < CORE_ARRAY_SIZE(probe->regions); i++)
		if (probe->regions[i])
			return false;
	return probe->channels == 0;
}

/* ---- The guest. Each slot has a block of its own, which it writes and reads back in turn. ---- */

static struct guest {
	struct perf_target *target;
	struct perf_queue queues[QUEUES];
	struct perf_request requests[QUEUES][DEPTH];
	uint8_t expected[QUEUES][DEPTH][IO_SIZE];
	unsigned in_flight;
	unsigned completed;
	unsigned failed;
} guest;

static char socket_path[64];
static atomic_int arrivals, departures;

int perf_request_fail(const struct perf_request *request, const char *cause)
{
	return -EIO;
}

static void guest_submit(unsigned queue, uint16_t slot)
{
	struct perf_request *request = &guest.requests[queue][slot];
	char *buffer = guest.queues[queue].buffers + slot * IO_SIZE;

	request->offset = (queue * DEPTH + slot) * IO_SIZE;
	request->write = !request->write;
	unit_random_fill(buffer, 64);
	if (request->write)
		memcpy(guest.expected[queue][slot], buffer, IO_SIZE);
	guest.in_flight++;
	guest.target->ops->submit(&guest.queues[queue], &slot, 1);
}

static void guest_fill_queues(void)
{
	for (unsigned i = 0; i < QUEUES * DEPTH; i++)
		guest_submit(i / DEPTH, i % DEPTH);
}

/* Returns the number of requests that are still in flight. */
static unsigned guest_reap(bool submit_again)
{
	for (unsigned queue = 0; queue < QUEUES; queue++) {
		uint16_t slots[DEPTH];
		int count = guest.target->ops->reap(&guest.queues[queue], slots, DEPTH);

		guest.failed += count < 0;
		for (int i = 0; i < count; i++) {
			guest.failed += memcmp(guest.queues[queue].buffers + slots[i] * IO_SIZE,
					       guest.expected[queue][slots[i]], IO_SIZE) != 0;
			guest.in_flight--;
			guest.completed++;
			if (submit_again)
				guest_submit(queue, slots[i]);
		}
	}
	return guest.in_flight;
}

static bool reactors_are_idle(void)
{
	struct core_reactor_info info = { 0 };

	usleep(50000); /* being asked is work for them */
	for (unsigned i = 0; i < core_reactor_count() && info.load_percent < 5; i++)
		core_reactor_get_info(core_reactor_at(i), &info);
	return info.load_percent < 5;
}

static void guest_connect(void)
{
	struct perf_shape shape = { .queues = QUEUES, .depth = DEPTH, .io_size = IO_SIZE };

	memset(&guest, 0, sizeof guest);
	CU_ASSERT_EQUAL_FATAL(
		perf_vhost_create(socket_path, &shape,
				  &(struct perf_vhost_options){ .timeout_ns = LONG_NS },
				  &guest.target),
		0);
}

static void guest_start(void)
{
	for (unsigned i = 0; i < QUEUES; i++) {
		guest.queues[i].requests = guest.requests[i];
		CU_ASSERT_EQUAL_FATAL(guest.target->ops->open(guest.target, i, &guest.queues[i]),
				      0);
	}
}

/* A write and a read of every block. */
static void guest_verify(void)
{
	for (int round = 0; round < 2; round++) {
		guest_fill_queues();
		UNIT_AWAIT(guest_reap(false) == 0);
	}
	CU_ASSERT_EQUAL(guest.failed, 0);
}

static void guest_leave(void)
{
	for (unsigned i = 0; i < QUEUES; i++)
		guest.target->ops->close(&guest.queues[i]);
	guest.target->ops->destroy(guest.target);
}

/* ---- The server ---- */

static void guest_changed(const char *name, bool connected)
{
	++*(connected ? &arrivals : &departures);
}

static void serve(struct bdev *bdev, struct vhost_controller_options options)
{
	static bool started;

	if (!started) {
		CU_ASSERT_EQUAL_FATAL(vhost_start(), 0);
		core_log_set_level(CORE_LOG_ERROR);
		started = true;
	}
	snprintf(socket_path, sizeof socket_path, "/tmp/ferrule-handle-%d", getpid());
	arrivals = departures = 0;
	options.name = options.serial = "vm0";
	options.socket_path = socket_path;
	options.bdev = bdev;
	options.guest_changed = guest_changed;
	CU_ASSERT_EQUAL_FATAL(vhost_controller_create(&options), 0);
}

static struct vhost_controller_info controller_info(void)
{
	CORE_AUTO_FREE struct vhost_controller_info *list = NULL;

	CU_ASSERT_EQUAL_FATAL(vhost_controller_list(&list), 1);
	return list[0];
}

static void delete_bdevs(void)
{
	for (struct probe *probe = probes; probe < probes + CORE_ARRAY_SIZE(probes); probe++) {
		CU_ASSERT(probe_is_unused(probe));
		bdev_put(probe->bdev);
		probe->bdev = NULL;
	}
	bdev_delete_all();
	CU_ASSERT_EQUAL(atomic_exchange(&overlaps, 0), 0);
	CU_ASSERT_EQUAL(atomic_exchange(&unmapped, 0), 0);
}

static void finish(void)
{
	UNIT_AWAIT(!controller_info().connected);
	CU_ASSERT_EQUAL(vhost_controller_delete("vm0"), 0);
	delete_bdevs();
}

static struct bdev *null_create(const char *name, uint32_t block_size)
{
	struct bdev_memory_options options = {
		.name = name, .num_blocks = 1024, .block_size = block_size, .numa_node = -1
	};

	CU_ASSERT_EQUAL_FATAL(bdev_null_create(&options), 0);
	return bdev_find(name);
}

/* ---- Switching under load ---- */

struct switcher {
	struct bdev *layer; /* whose handle it switches; NULL for the vhost controller's */
	unsigned refused, unserved, misplaced, left_behind;
	atomic_bool done;
};

static int switch_to(struct switcher *switcher, struct bdev *bdev)
{
	int rc;

	if (switcher->layer)
		return stack_set_base(switcher->layer, bdev, LONG_NS);
	/* Its patience is fixed, and this machine may be busy. */
	while ((rc = vhost_controller_set_bdev("vm0", bdev)) == -ETIMEDOUT) {
	}
	return rc;
}

static void *keep_switching(void *arg)
{
	struct switcher *switcher = arg;

	for (unsigned i = 1; i <= SWITCHES; i++) {
		/* The probe that cannot map comes late, since a queue then copies for good. */
		struct probe *next = &probes[i % (i > SWITCHES / 2 ? 3 : 2)];
		uint64_t deadline_ns = core_clock() + LONG_NS;
		unsigned requests = next->requests;

		switcher->refused += switch_to(switcher, next->bdev) < 0;
		while (next->requests < requests + DEPTH && unit_pause_until(deadline_ns)) {
		}
		switcher->unserved += next->requests < requests + DEPTH;
		switcher->misplaced += next->channels != core_reactor_count();
		for (struct probe *other = probes; other < probes + 3; other++)
			switcher->left_behind += other != next && !probe_is_unused(other);
	}
	switcher->done = true;
	return NULL;
}

/* Queues go to the least loaded reactor, so on a busy machine they may not spread at first. */
static void guest_start_on_every_reactor(const struct probe *probe)
{
	for (;; guest_leave()) {
		UNIT_AWAIT(!controller_info().connected);
		guest_connect();
		while (!reactors_are_idle()) {
		}
		guest_start();
		UNIT_AWAIT(controller_info().session.running == QUEUES);
		if (probe->channels == core_reactor_count())
			return;
	}
}

static void switch_under_load(struct bdev *served, struct bdev *layer)
{
	struct switcher switcher = { .layer = layer };
	pthread_t thread;

	probe_create(1);
	probe_create(2);
	serve(served, (struct vhost_controller_options){ 0 });
	guest_start_on_every_reactor(&probes[0]);
	guest_fill_queues();
	CU_ASSERT_EQUAL_FATAL(core_thread_start(&thread, "switcher", keep_switching, &switcher), 0);
	while (!switcher.done) {
		guest_reap(true);
		usleep(20);
	}
	pthread_join(thread, NULL);
	UNIT_AWAIT(guest_reap(false) == 0);
	CU_ASSERT_EQUAL(switcher.refused, 0);
	CU_ASSERT_EQUAL(switcher.unserved, 0);
	CU_ASSERT_EQUAL(switcher.misplaced, 0);
	CU_ASSERT_EQUAL(switcher.left_behind, 0);
	guest_verify();
	guest_leave();
	finish();
}

UNIT_TEST(test_a_disk_switches_bdevs_under_load)
{
	switch_under_load(probe_create(0), NULL);
}

UNIT_TEST(test_a_layer_switches_bases_under_load)
{
	probe_create(0);
	CU_ASSERT_EQUAL_FATAL(bdev_error_create("layer", "probe0", (uuid_t){ 0 }), 0);

	CORE_CLEANUP(bdev_put_at) struct bdev *layer = bdev_find("layer");

	switch_under_load(layer, layer);
}

UNIT_TEST(test_a_layer_is_deleted_with_its_new_base_and_not_its_old)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *coarse = null_create("coarse", 4096);

	probe_create(0);
	CU_ASSERT_EQUAL_FATAL(bdev_error_create("layer", "probe0", (uuid_t){ 0 }), 0);

	CORE_CLEANUP(bdev_put_at) struct bdev *layer = bdev_find("layer");
	struct bdev_info info;

	CU_ASSERT_EQUAL(stack_set_base(layer, layer, LONG_NS), -ELOOP);
	CU_ASSERT_EQUAL(stack_set_base(layer, coarse, LONG_NS), -EINVAL);
	CU_ASSERT_EQUAL(stack_set_base(layer, probe_create(1), LONG_NS), 0);
	CU_ASSERT_EQUAL(bdev_delete("probe0", NULL), 0);
	CU_ASSERT_EQUAL(stack_set_base(layer, probes[0].bdev, LONG_NS), -ENODEV);
	bdev_get_info(layer, &info);
	CU_ASSERT_FALSE(info.deleted);
	CU_ASSERT_EQUAL(bdev_delete("probe1", NULL), 0);
	bdev_get_info(layer, &info);
	CU_ASSERT(info.deleted);
	delete_bdevs();
}

UNIT_TEST(test_a_stalled_request_makes_a_switch_give_up_and_resume)
{
	struct bdev_fault stall = { BDEV_FAULT_STALL, .ops = 1 << BDEV_OP_WRITE, .count = 1 };

	probe_create(0);
	CU_ASSERT_EQUAL_FATAL(bdev_error_create("layer", "probe0", (uuid_t){ 0 }), 0);

	CORE_CLEANUP(bdev_put_at) struct bdev *layer = bdev_find("layer");

	serve(layer, (struct vhost_controller_options){ 0 });
	guest_connect();
	guest_start();
	CU_ASSERT_EQUAL(bdev_error_inject("layer", &stall), 0);
	guest_fill_queues();
	UNIT_AWAIT(probes[0].requests == QUEUES * DEPTH - 1);
	CU_ASSERT_EQUAL(vhost_controller_set_bdev("vm0", probe_create(1)), -ETIMEDOUT);
	CU_ASSERT_PTR_NOT_NULL(strstr(core_error(), "disk vm0"));
	CU_ASSERT(probe_is_unused(&probes[1]));
	CU_ASSERT_STRING_EQUAL(controller_info().bdev_name, "layer");

	UNIT_AWAIT(guest_reap(true) && guest.completed > 4 * QUEUES * DEPTH);
	UNIT_AWAIT(guest_reap(false) == 1);
	CU_ASSERT_EQUAL(bdev_error_clear("layer"), 0);
	UNIT_AWAIT(guest_reap(false) == 0);
	CU_ASSERT_EQUAL(probes[1].requests, 0);
	CU_ASSERT_EQUAL(vhost_controller_set_bdev("vm0", probes[1].bdev), 0);
	guest_verify();
	CU_ASSERT_EQUAL(probes[1].requests, 2 * QUEUES * DEPTH);
	guest_leave();
	finish();
}

/* ---- Storage that is late, or comes back ---- */

static void *bind_once_connected(void *bdev)
{
	for (bool connected = false; !connected; usleep(1000)) {
		CORE_AUTO_FREE struct vhost_controller_info *list = NULL;

		connected = vhost_controller_list(&list) == 1 && list[0].connected;
	}
	return vhost_controller_set_bdev("vm0", bdev) == 0 ? bdev : NULL;
}

UNIT_TEST(test_a_guest_waits_for_late_storage_and_outlives_its_deletion)
{
	pthread_t thread;
	void *bound;

	serve(NULL, (struct vhost_controller_options){ 0 });
	CU_ASSERT_FALSE(controller_info().bdev_present);
	CU_ASSERT_EQUAL_FATAL(
		core_thread_start(&thread, "binder", bind_once_connected, probe_create(0)), 0);
	guest_connect();
	pthread_join(thread, &bound);
	CU_ASSERT_PTR_NOT_NULL(bound);
	CU_ASSERT_EQUAL(guest.target->size, DISK_SIZE);
	guest_start();
	guest_verify();

	CU_ASSERT_EQUAL(bdev_delete("probe0", NULL), 0);
	bdev_put(probes[0].bdev);
	probe_create(0);
	CU_ASSERT_FALSE(controller_info().bdev_present); /* a name binds nothing */
	CU_ASSERT_EQUAL(vhost_controller_set_bdev("vm0", probes[0].bdev), 0);
	CU_ASSERT(controller_info().bdev_present);
	guest_verify();
	CU_ASSERT_EQUAL(probes[0].requests, 2 * QUEUES * DEPTH);
	guest_leave();
	finish();
}

UNIT_TEST(test_a_connected_guest_keeps_its_block_size_and_its_right_to_write)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *coarse = null_create("coarse", 4096);
	static const struct bdev_module module = { .name = "rom", .destroy = probe_destroy };
	struct bdev_definition definition = {
		.module = &module,
		.info = { .name = "rom", .size = DISK_SIZE, .block_size = 512, .read_only = true },
	};

	CU_ASSERT_EQUAL_FATAL(bdev_register(&definition), 0);

	CORE_CLEANUP(bdev_put_at) struct bdev *rom = bdev_find("rom");

	serve(probe_create(0), (struct vhost_controller_options){ 0 });
	guest_connect();
	guest_start();
	CU_ASSERT_EQUAL(vhost_controller_set_bdev("vm0", coarse), -EBUSY);
	CU_ASSERT_PTR_NOT_NULL(strstr(core_error(), "blocks of 512 bytes"));
	CU_ASSERT_EQUAL(vhost_controller_set_bdev("vm0", rom), -EBUSY);
	CU_ASSERT_PTR_NOT_NULL(strstr(core_error(), "read-only"));
	CU_ASSERT_EQUAL(vhost_controller_set_bdev("vm1", rom), -ENODEV);
	guest_verify();
	guest_leave();
	UNIT_AWAIT(!controller_info().connected);
	CU_ASSERT_EQUAL(vhost_controller_set_bdev("vm0", rom), 0);
	CU_ASSERT_EQUAL(vhost_controller_set_bdev("vm0", coarse), 0);
	guest_connect();
	CU_ASSERT_EQUAL(guest.target->block_size, 4096);
	guest.target->ops->destroy(guest.target);
	finish();
}

UNIT_TEST(test_a_disk_lets_go_of_its_bdev_only_without_a_guest)
{
	serve(probe_create(0), (struct vhost_controller_options){ 0 });
	guest_connect();
	guest_start();
	CU_ASSERT_EQUAL(vhost_controller_release_bdev("vm0"), -EBUSY);
	CU_ASSERT_EQUAL(vhost_controller_set_bdev("vm0", probes[0].bdev), 0);
	guest_verify();
	guest_leave();
	UNIT_AWAIT(!controller_info().connected);
	CU_ASSERT_EQUAL(vhost_controller_release_bdev("vm0"), 0);
	CU_ASSERT_FALSE(controller_info().bdev_present);

	CU_ASSERT_EQUAL(vhost_controller_set_bdev("vm0", probe_create(1)), 0);
	guest_connect();
	guest_start();
	guest_verify();
	CU_ASSERT_EQUAL(probes[1].requests, 2 * QUEUES * DEPTH);
	guest_leave();
	finish();
}

/* It stops the server, so it comes last. */
UNIT_TEST(test_a_guest_is_reported_from_its_first_ring_until_it_hangs_up)
{
	serve(probe_create(0), (struct vhost_controller_options){ 0 });
	guest_connect();
	guest.target->ops->destroy(guest.target);
	UNIT_AWAIT(!controller_info().connected);
	CU_ASSERT(arrivals == 0 && departures == 0);

	guest_connect();
	guest_start();
	CU_ASSERT(arrivals == 1 && departures == 0);
	guest_leave();
	UNIT_AWAIT(departures == 1);

	guest_connect();
	guest_start();
	vhost_stop();
	CU_ASSERT(arrivals == 2 && departures == 1);
	guest_leave();
	delete_bdevs();
}
