/* How a pool reaches its device, and its volumes their bases, from each reactor. */
#include "bdev/modules/pool/internal.h"

#define POLL_US 200
#define RETRY_NS (100 * CORE_MSEC)

static struct pool_link *link_of(struct bdev_handle_channel *channel)
{
	return CORE_CONTAINER_OF(channel, struct pool_link, channel);
}

static void link_changed(struct bdev_handle_channel *channel)
{
	struct pool_link *link = link_of(channel);

	while (!channel->quiesced && link->waiting.head)
		pool_link_submit(link, bdev_io_queue_pop(&link->waiting));
}

static bool link_is_idle(struct bdev_handle_channel *channel)
{
	return link_of(channel)->in_flight == 0;
}

int pool_link_open(struct pool_link *link, struct bdev_handle *handle, unsigned reactor)
{
	if (link->channel.handle)
		return 0;
	link->channel.changed = link_changed;
	link->channel.is_idle = link_is_idle;
	return bdev_handle_channel_open(handle, core_reactor_at(reactor), &link->channel);
}

struct question {
	void *subject;
	bool is_busy;
};

/* The question is asked on the reactor, so that no request has to look for a waiter. */
static void await(struct core_reactor *reactor, void (*ask)(void *question), void *subject)
{
	struct question question = { .subject = subject };

	for (;;) {
		core_reactor_call(reactor, ask, &question);
		if (!question.is_busy)
			return;
		usleep(POLL_US);
	}
}

static void ask_link(void *arg)
{
	struct question *question = arg;
	const struct pool_link *link = question->subject;

	question->is_busy = link->in_flight || link->waiting.head;
}

void pool_link_close(struct pool_link *link)
{
	if (!link->channel.handle)
		return;
	await(link->channel.reactor, ask_link, link);
	bdev_handle_channel_close(&link->channel);
	link->channel.handle = NULL;
}

int pool_port_open(struct pool *pool, unsigned reactor)
{
	CORE_LOCK_SCOPE(&pool->ports_lock);
	return pool_link_open(&pool->ports[reactor].device, pool->device, reactor);
}

static void flip_phase(void *arg)
{
	struct pool_port *port = arg;

	port->phase ^= 1;
}

static void ask_last_phase(void *arg)
{
	struct question *question = arg;
	const struct pool_port *port = question->subject;

	question->is_busy = port->users[port->phase ^ 1] > 0;
}

void pool_await_requests(struct pool *pool)
{
	for (unsigned i = 0; i < core_reactor_count(); i++)
		core_reactor_call(core_reactor_at(i), flip_phase, &pool->ports[i]);
	for (unsigned i = 0; i < core_reactor_count(); i++)
		await(core_reactor_at(i), ask_last_phase, &pool->ports[i]);
}

static void do_nothing(void *arg)
{
}

void pool_await_lookups(void)
{
	for (unsigned i = 0; i < core_reactor_count(); i++)
		core_reactor_call(core_reactor_at(i), do_nothing, NULL);
}

bool pool_retry_later(struct pool *pool, struct bdev_io *io, struct core_timer *timer)
{
	/* A file system that copies on write needs room even to overwrite. */
	bool is_full = io->op == BDEV_OP_WRITE && (io->status == -ENOSPC || io->status == -EDQUOT);

	if (!is_full && io->status != -ENOLINK && io->status != -ETIMEDOUT)
		return false;
	if (pool->must_not_wait) {
		io->status = -ENOLINK; /* which leaves a guest's request to the next server */
		return false;
	}
	pool->retries_ns[is_full ? BDEV_TIME_SPACE : BDEV_TIME_PATH] += RETRY_NS;
	core_timer_start(timer, core_now() + RETRY_NS);
	return true;
}

struct request {
	struct bdev_io io;
	struct pool_link *link;
	sem_t done;
};

static void request_done(struct bdev_io *io)
{
	struct request *request = CORE_CONTAINER_OF(io, struct request, io);

	pool_link_done(request->link);
	sem_post(&request->done);
}

static void submit_request(void *arg)
{
	struct request *request = arg;

	pool_link_submit(request->link, &request->io);
}

int pool_device_do(struct pool *pool, enum bdev_op op, uint64_t offset, uint64_t length,
		   void *buffer)
{
	struct iovec iov = { buffer, length };
	struct request request = {
		.io = { request_done, &iov, offset, length, 1, .op = op },
		.link = &pool->home_port->device,
	};

	if (buffer)
		request.io.flags = BDEV_IO_COPY | (op == BDEV_OP_WRITE ? pool->write_flags : 0);
	sem_init(&request.done, 0, 0);
	core_reactor_call(pool->home, submit_request, &request);
	while (sem_wait(&request.done) < 0) {
	}
	sem_destroy(&request.done);
	return request.io.status;
}
