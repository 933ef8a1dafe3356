#include "bdev/blocking.h"

#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/layer.h"

struct bdev_blocking {
	struct core_reactor *reactor;
	struct bdev_channel *channel;
};

struct request {
	struct bdev_io io;
	struct bdev_channel *channel;
	sem_t ended;
};

int bdev_blocking_open(struct bdev *bdev, struct bdev_blocking **opened)
{
	struct bdev_blocking *blocking = calloc(1, sizeof *blocking);
	int rc;

	if (!blocking)
		return core_fail(-ENOMEM, "bdev %s: out of memory", bdev->name);
	blocking->reactor = core_reactor_claim(NULL, bdev->info.numa_node);
	if ((rc = bdev_channel_open(bdev, blocking->reactor, &blocking->channel)) < 0) {
		bdev_blocking_close(blocking);
		return rc;
	}
	*opened = blocking;
	return 0;
}

void bdev_blocking_close(struct bdev_blocking *blocking)
{
	if (!blocking)
		return;
	bdev_channel_close(blocking->channel);
	core_reactor_unclaim(blocking->reactor);
	free(blocking);
}

void bdev_blocking_close_at(struct bdev_blocking **blocking)
{
	bdev_blocking_close(*blocking);
}

static void wake_caller(struct bdev_io *io)
{
	sem_post(&CORE_CONTAINER_OF(io, struct request, io)->ended);
}

static void submit(void *arg)
{
	struct request *request = arg;

	bdev_submit(request->channel, &request->io);
}

int bdev_blocking_do(struct bdev_blocking *blocking, enum bdev_op op, uint64_t offset,
		     uint64_t length, void *buffer, unsigned flags)
{
	static const char *const verbs[] = { "read", "write", "flush", "discard", "zero" };
	bool has_data = op == BDEV_OP_READ || op == BDEV_OP_WRITE;
	struct iovec iov = { buffer, length };
	struct request request = {
		.io = { .done = wake_caller,
			.iov = &iov,
			.iov_count = has_data && length,
			.offset = offset,
			.length = length,
			.op = op,
			.flags = flags | (has_data ? BDEV_IO_COPY : 0) },
		.channel = blocking->channel,
	};

	sem_init(&request.ended, 0, 0);
	core_reactor_call(blocking->reactor, submit, &request);
	while (sem_wait(&request.ended) < 0)
		continue;
	if (request.io.status == 0)
		return 0;
	return core_fail(request.io.status, "bdev %s: cannot %s %lu bytes at %lu: %s",
			 blocking->channel->bdev->name, verbs[op], length, offset,
			 strerror(-request.io.status));
}
