/* The delay layer: holds back the completions of reads and writes. */
#include <stdlib.h>

#include "bdev/modules/fault/fault.h"
#include "bdev/stack.h"

enum { READ_MEAN, READ_P99, WRITE_MEAN, WRITE_P99, CLASS_COUNT };
/* Words of a request's scratch space. */
enum { DEADLINE, STATUS };

struct delay_device {
	struct stack_device stack;
	uint64_t latency_ns[CLASS_COUNT]; /* atomic */
};

struct delay_channel {
	struct stack_channel stack;
	struct core_timer timer;
	unsigned seen[2];			/* reads, writes */
	struct bdev_io_queue held[CLASS_COUNT]; /* each by deadline */
};

/* Completes what is due at `now`, and sets the timer for the rest. */
static void complete_due(struct delay_channel *channel, uint64_t now)
{
	uint64_t next = UINT64_MAX;

	for (struct bdev_io_queue *held = channel->held; held < channel->held + CLASS_COUNT;
	     held++) {
		while (held->head && held->head->scratch[DEADLINE] <= now) {
			struct bdev_io *io = bdev_io_queue_pop(held);

			bdev_io_complete(io, (int)io->scratch[STATUS]);
		}
		if (held->head)
			next = CORE_MIN(next, held->head->scratch[DEADLINE]);
	}
	if (next == UINT64_MAX)
		core_timer_stop(&channel->timer);
	else
		core_timer_start(&channel->timer, next);
}

static void delay_expire(struct core_timer *timer)
{
	complete_due(CORE_CONTAINER_OF(timer, struct delay_channel, timer), core_clock());
}

static void delay_release(void *channel)
{
	complete_due(channel, UINT64_MAX);
}

static void hold(struct bdev_io_queue *held, struct bdev_io *io)
{
	struct bdev_io **link = &held->head;

	if (!held->head || held->tail->scratch[DEADLINE] <= io->scratch[DEADLINE]) {
		bdev_io_queue_push(held, io);
		return;
	}
	/* The latency has been lowered. */
	while ((*link)->scratch[DEADLINE] <= io->scratch[DEADLINE])
		link = &(*link)->next;
	io->next = *link;
	*link = io;
}

static void delay_forwarded(struct stack_channel *stack, struct bdev_io *io, int status)
{
	struct delay_channel *channel = (struct delay_channel *)stack;
	const struct delay_device *device = (struct delay_device *)stack->device;
	bool write = io->op == BDEV_OP_WRITE;

	if ((!write && io->op != BDEV_OP_READ) || stack_is_deleting(stack)) {
		bdev_io_complete(io, status);
		return;
	}

	unsigned class = (write ? WRITE_MEAN : READ_MEAN) + (++channel->seen[write] % 100 == 0);
	uint64_t latency = __atomic_load_n(&device->latency_ns[class], __ATOMIC_RELAXED);
	uint64_t now = core_clock();

	io->scratch[DEADLINE] = now + CORE_MIN(latency, (uint64_t)INT64_MAX / 2);
	io->scratch[STATUS] = (uint64_t)status;
	hold(&channel->held[class], io);
	channel->timer.expire = delay_expire;
	complete_due(channel, now);
}

static const struct stack_layer delay_layer = {
	.module = STACK_MODULE("delay", "delay", stack_submit, .adds_delay = true),
	.channel_size = sizeof(struct delay_channel),
	.forwarded = delay_forwarded,
	.release = delay_release,
};

static int set_latencies(struct bdev *bdev, void *device, void *arg)
{
	const struct bdev_delay_latencies *wanted = arg;
	uint64_t *latency = ((struct delay_device *)device)->latency_ns;

	__atomic_store_n(&latency[READ_MEAN], wanted->read_ns, __ATOMIC_RELAXED);
	__atomic_store_n(&latency[READ_P99], wanted->read_p99_ns, __ATOMIC_RELAXED);
	__atomic_store_n(&latency[WRITE_MEAN], wanted->write_ns, __ATOMIC_RELAXED);
	__atomic_store_n(&latency[WRITE_P99], wanted->write_p99_ns, __ATOMIC_RELAXED);
	return 0;
}

static int get_latencies(struct bdev *bdev, void *device, void *arg)
{
	const uint64_t *latency = ((struct delay_device *)device)->latency_ns;

	*(struct bdev_delay_latencies *)arg =
		(struct bdev_delay_latencies){ latency[READ_MEAN], latency[READ_P99],
					       latency[WRITE_MEAN], latency[WRITE_P99] };
	return 0;
}

int bdev_delay_create(const char *name, const char *base, const uuid_t uuid,
		      const struct bdev_delay_latencies *latencies)
{
	struct stack_device *device = calloc(1, sizeof(struct delay_device));

	if (device)
		set_latencies(NULL, device, (void *)latencies);
	return stack_create(&delay_layer, device, name, base, uuid);
}

int bdev_delay_get_latencies(const char *name, struct bdev_delay_latencies *latencies)
{
	return bdev_control(name, &delay_layer.module, get_latencies, latencies);
}

int bdev_delay_set_latencies(const char *name, const struct bdev_delay_latencies *latencies)
{
	return bdev_control(name, &delay_layer.module, set_latencies, (void *)latencies);
}
