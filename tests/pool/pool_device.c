#include "tests/pool/pool_device.h"

#include <stdlib.h>
#include <string.h>

#include "tests/harness/unit.h"

#define RUBBISH 0xee
#define QUEUE_MAX 4096
#define EVENTS_MAX (1 << 18)
#define STALL_POLL_NS CORE_MSEC

struct sim_channel {
	struct sim_device *sim;
	struct core_reactor *reactor;
	struct core_task task;
	struct core_timer timer;
	size_t count;
	struct bdev_io *queue[QUEUE_MAX];
};

static void log_event(struct sim_device *sim, enum sim_event_kind kind, struct sim_request *request)
{
	if (sim->event_count == EVENTS_MAX)
		abort();
	*(kind == SIM_SENT ? &request->sent : &request->ended) = sim->event_count;
	sim->events[sim->event_count] = (struct sim_event){ kind, request };
	sim->event_count++;
}

static struct sim_request *log_sent(struct sim_device *sim, enum bdev_op op, uint64_t offset,
				    uint64_t length)
{
	struct sim_request *request = malloc(sizeof *request + 2 * length);

	*request = (struct sim_request){ op, offset, length, .ended = SIZE_MAX };
	request->before = request->data + length;
	log_event(sim, SIM_SENT, request);
	return request;
}

static void log_ended(struct sim_device *sim, struct sim_request *request)
{
	memcpy(request->before, sim->bytes + request->offset, request->length);
	log_event(sim, SIM_ENDED, request);
}

static void transfer(const struct bdev_io *io, uint8_t *bytes)
{
	if (io->op == BDEV_OP_DISCARD)
		memset(bytes, RUBBISH, io->length);
	for (unsigned i = 0; io->op <= BDEV_OP_WRITE && i < io->iov_count; i++) {
		if (io->op == BDEV_OP_READ)
			memcpy(io->iov[i].iov_base, bytes, io->iov[i].iov_len);
		else
			memcpy(bytes, io->iov[i].iov_base, io->iov[i].iov_len);
		bytes += io->iov[i].iov_len;
	}
}

static struct sim_request **logged(struct bdev_io *io)
{
	return (struct sim_request **)io->scratch;
}

static void submit(void *opened, struct bdev_io *io)
{
	struct sim_channel *channel = opened;
	struct sim_device *sim = channel->sim;
	CORE_LOCK_SCOPE(&sim->lock);
	int error = io->op == BDEV_OP_WRITE_ZEROES ? -EOPNOTSUPP : sim->errors[io->op];

	if (error && (!sim->error_length || io->length == sim->error_length)) {
		sim->error_count++;
		bdev_io_complete(io, error);
		return;
	}
	sim->cached_writes += io->op == BDEV_OP_WRITE && !(io->flags & BDEV_IO_FUA);
	*logged(io) = NULL;
	if (sim->is_logging && io->op != BDEV_OP_READ) {
		*logged(io) = log_sent(sim, io->op, io->offset, io->length);
		transfer(io, (*logged(io))->data);
	}
	if (channel->count == QUEUE_MAX)
		abort();
	channel->queue[channel->count++] = io;
	core_task_defer(&channel->task);
}

static uint64_t next_random(struct sim_device *sim)
{
	sim->random = sim->random * 6364136223846793005ULL + 1442695040888963407ULL;
	return sim->random >> 33;
}

/* It ends one request at a time, so that what follows from that can overtake the others. */
static void end_one(struct core_task *task)
{
	struct sim_channel *channel = CORE_CONTAINER_OF(task, struct sim_channel, task);
	struct sim_device *sim = channel->sim;
	CORE_LOCK_SCOPE(&sim->lock);
	size_t start = channel->count ? next_random(sim) % channel->count : 0;

	for (size_t i = 0; i < channel->count; i++) {
		struct bdev_io **place = &channel->queue[(start + i) % channel->count],
			       *io = *place;

		if (sim->stalled_ops & 1U << io->op &&
		    (!sim->stalled_length || io->length == sim->stalled_length))
			continue;
		*place = channel->queue[--channel->count];
		if (*logged(io))
			log_ended(sim, *logged(io));
		transfer(io, sim->bytes + io->offset);
		bdev_io_complete(io, 0);
		core_task_defer(task);
		return;
	}
	if (channel->count > 0) {
		sim->stalled_count++;
		core_timer_start(&channel->timer, core_now() + STALL_POLL_NS);
	}
}

static void look_again(struct core_timer *timer)
{
	end_one(&CORE_CONTAINER_OF(timer, struct sim_channel, timer)->task);
}

static int open_channel(void *device, struct core_reactor *reactor, void **opened)
{
	struct sim_channel *channel = *opened = malloc(sizeof *channel);

	channel->sim = device;
	channel->task = (struct core_task){ .run = end_one };
	channel->timer = (struct core_timer){ .expire = look_again };
	channel->count = 0;
	channel->reactor = reactor;
	return 0;
}

static void leave_reactor(void *arg)
{
	struct sim_channel *channel = arg;

	core_task_cancel(&channel->task);
	core_timer_stop(&channel->timer);
}

static void close_channel(void *device, void *opened)
{
	core_reactor_call(((struct sim_channel *)opened)->reactor, leave_reactor, opened);
	free(opened);
}

static void destroy(void *device)
{
}

#define MODULE(name_)                     \
	{ .name = (name_),                \
	  .product = "Simulated device",  \
	  .submit = submit,               \
	  .open_channel = open_channel,   \
	  .close_channel = close_channel, \
	  .destroy = destroy }

static const struct bdev_module sim_module = MODULE("sim"), drive_module = MODULE("nvme");

struct sim_device *sim_create(const char *name, uint64_t size, uint64_t fence_ns)
{
	struct sim_device *sim = calloc(1, sizeof *sim);
	bool is_drive = strcmp(name, drive_module.name) == 0;
	struct bdev_definition definition = {
		.module = is_drive ? &drive_module : &sim_module,
		.device = sim,
		.info = { .name = name, .size = size, .block_size = 512, .numa_node = -1 },
		.limits = { .fence_ns = fence_ns, .native_fua = is_drive },
	};

	sim->size = size;
	sim->bytes = memset(malloc(size), RUBBISH, size);
	sim->events = malloc(EVENTS_MAX * sizeof *sim->events);
	sim->random = unit_random(UINT64_MAX);
	pthread_mutex_init(&sim->lock, NULL);
	CU_ASSERT_EQUAL_FATAL(bdev_register(&definition), 0);
	sim->bdev = bdev_find(name);
	return sim;
}

static void forget_log(struct sim_device *sim)
{
	for (size_t i = 0; i < sim->event_count; i++)
		if (sim->events[i].kind == SIM_SENT)
			free(sim->events[i].request);
	sim->event_count = 0;
}

static const char *name_of(const struct sim_device *sim)
{
	struct bdev_info info;

	bdev_get_info(sim->bdev, &info);
	return info.name;
}

void sim_destroy(struct sim_device *sim)
{
	bdev_delete(name_of(sim), NULL);
	bdev_put(sim->bdev);
	forget_log(sim);
	free(sim->events);
	free(sim->bytes);
	free(sim);
}

static int resize(struct bdev *bdev, void *device, void *size)
{
	bdev_resize(bdev, *(uint64_t *)size);
	return 0;
}

void sim_resize(struct sim_device *sim, uint64_t size)
{
	CU_ASSERT_EQUAL(bdev_control(name_of(sim), &sim_module, resize, &size), 0);
}

void sim_fail_all(struct sim_device *sim, int status)
{
	CORE_LOCK_SCOPE(&sim->lock);

	for (enum bdev_op op = 0; op < BDEV_OP_COUNT; op++)
		sim->errors[op] = status;
}

void sim_start_log(struct sim_device *sim)
{
	CORE_LOCK_SCOPE(&sim->lock);

	forget_log(sim);
	sim->is_logging = true;
}

/* ---- Cuts ---- */

static void undo_since(struct sim_device *sim, size_t count)
{
	for (size_t i = sim->event_count; i-- > count;) {
		const struct sim_request *request = sim->events[i].request;

		if (sim->events[i].kind == SIM_ENDED)
			memcpy(sim->bytes + request->offset, request->before, request->length);
	}
}

void sim_replay_undo_use(struct sim_replay *replay)
{
	undo_since(replay->copy, replay->landed);
}

/* It is logged, to be undone. A torn one lands some of its sectors. */
static void land(struct sim_device *sim, const struct sim_request *request, bool is_torn)
{
	log_ended(sim, log_sent(sim, request->op, request->offset, request->length));
	for (uint64_t at = 0; at < request->length; at += BDEV_SECTOR_SIZE)
		if (!is_torn || unit_random(2))
			memcpy(sim->bytes + request->offset + at, request->data + at,
			       BDEV_SECTOR_SIZE);
}

/* A flush that has ended covers what had ended when it was sent. */
static void land_flushed(struct sim_replay *replay, size_t count)
{
	const struct sim_event *events = replay->source->events;

	for (size_t i = replay->durable; i < count; i++) {
		if (events[i].kind != SIM_ENDED || events[i].request->op != BDEV_OP_FLUSH)
			continue;
		for (; replay->durable < events[i].request->sent; replay->durable++) {
			const struct sim_request *request = events[replay->durable].request;

			if (events[replay->durable].kind == SIM_ENDED)
				memcpy(replay->copy->bytes + request->offset, request->data,
				       request->length);
		}
	}
}

void sim_replay_cut(struct sim_replay *replay, size_t count, bool loses_power)
{
	const struct sim_event *events = replay->source->events;
	CORE_AUTO_FREE size_t *doubtful = malloc((count + 1) * sizeof *doubtful);
	uint64_t keep_percent = 10 + 40 * unit_random(3);
	size_t doubts = 0;

	undo_since(replay->copy, 0);
	sim_start_log(replay->copy);
	land_flushed(replay, count);
	for (size_t i = 0; i < count; i++) {
		const struct sim_request *request = events[i].request;

		if (request->op == BDEV_OP_FLUSH || request->ended < replay->durable)
			continue;
		if (events[i].kind == SIM_ENDED && !loses_power)
			land(replay->copy, request, false);
		else if (events[i].kind == SIM_SENT && (loses_power || request->ended >= count))
			doubtful[doubts++] = i;
	}
	while (doubts > 0) {
		size_t *chosen = &doubtful[unit_random(doubts)];

		if (unit_random(100) < keep_percent)
			land(replay->copy, events[*chosen].request, unit_random(4) == 0);
		*chosen = doubtful[--doubts];
	}
	replay->landed = replay->copy->event_count;
}
