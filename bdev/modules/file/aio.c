/* The libaio engine. */
#include <errno.h>
#include <libaio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/file/internal.h"

#define DEPTH 128
/* The kernel makes room for twice the events that it charges to fs.aio-max-nr. */
#define CHARGED_EVENTS (DEPTH / 2)
/* Added to a request's address, in the events of aio_start_writes(). */
#define BATCHED 1

/* A context is the address of this ring (fs/aio.c), which libaio itself also reads. */
struct aio_ring {
	unsigned id, size, head, tail;
	unsigned magic, compatible_features, incompatible_features, header_length;
	struct io_event events[];
};

struct aio_context {
	io_context_t id;
	SLIST_ENTRY(aio_context) link;
};

struct aio_channel {
	struct file_channel common;
	io_context_t id; /* a copy of the context's, for the data path */
	struct aio_context *context;
	struct iocb *batch[DEPTH];
	struct iocb iocbs[DEPTH]; /* the kernel copies them during io_submit() */
};

/*
 * Contexts are used again and never destroyed, because io_destroy() waits for two RCU grace
 * periods: tens of milliseconds for each channel. The process's exit ends them all in one such
 * wait.
 */
static SLIST_HEAD(, aio_context) idle_contexts;
static pthread_mutex_t idle_lock = PTHREAD_MUTEX_INITIALIZER;

static int take_context(struct aio_context **context)
{
	CORE_LOCK_SCOPE(&idle_lock);

	if ((*context = SLIST_FIRST(&idle_contexts))) {
		SLIST_REMOVE_HEAD(&idle_contexts, link);
		return 0;
	}
	if (!(*context = calloc(1, sizeof **context)))
		return -ENOMEM;

	int rc = io_setup(CHARGED_EVENTS, &(*context)->id);

	if (rc < 0)
		free(*context);
	return rc;
}

static int aio_open(struct file_channel *common)
{
	struct aio_channel *channel = (struct aio_channel *)common;
	int rc = take_context(&channel->context);

	if (rc < 0)
		return core_fail(rc, "%s: cannot set up aio: %s; %s", common->file->path,
				 strerrordesc_np(-rc),
				 rc == -EAGAIN ? "raise the sysctl fs.aio-max-nr, or use uring"
					       : "use uring");
	channel->id = channel->context->id;
	for (int i = 0; i < DEPTH; i++)
		channel->batch[i] = &channel->iocbs[i];
	return 0;
}

/* Every request has been reaped, so the context's ring is empty. */
static void aio_close(struct file_channel *common)
{
	CORE_LOCK_SCOPE(&idle_lock);
	SLIST_INSERT_HEAD(&idle_contexts, ((struct aio_channel *)common)->context, link);
}

/* A single buffer spares the kernel the copy of a vector. */
static void prepare(struct iocb *iocb, const struct file_channel *common, const struct bdev_io *io)
{
	bool read = io->op == BDEV_OP_READ;
	long long offset = (long long)io->offset;

	if (io->iov_count == 1)
		(read ? io_prep_pread : io_prep_pwrite)(iocb, common->file->fd, io->iov->iov_base,
							io->length, offset);
	else
		(read ? io_prep_preadv : io_prep_pwritev)(iocb, common->file->fd, io->iov,
							  io->iov_count, offset);
	/* Always, since a request cannot ask for it later, when the reactor goes to sleep. */
	io_set_eventfd(iocb, common->poller.fd);
}

static void aio_queue(struct file_channel *common, struct bdev_io *io)
{
	struct iocb *iocb = &((struct aio_channel *)common)->iocbs[common->queued];

	prepare(iocb, common, io);
	iocb->aio_rw_flags = RWF_NOWAIT;
	iocb->data = io;
}

static int aio_start_writes(struct file_channel *common, struct bdev_io *const *writes,
			    unsigned count)
{
	struct iocb iocbs[FILE_BATCH_MAX], *pointers[FILE_BATCH_MAX];

	for (unsigned i = 0; i < count; i++) {
		prepare(pointers[i] = &iocbs[i], common, writes[i]);
		iocbs[i].data = (char *)writes[i] + BATCHED;
	}
	return io_submit(((struct aio_channel *)common)->id, count, pointers);
}

static int aio_submit(struct file_channel *common)
{
	struct aio_channel *channel = (struct aio_channel *)common;

	return io_submit(channel->id, common->queued, channel->batch);
}

/* The kernel stops at a request that it refuses, and says why only if that is the first. */
static void aio_submitted(struct file_channel *common, int result)
{
	struct aio_channel *channel = (struct aio_channel *)common;

	for (unsigned i = CORE_MAX(result, 0); i < common->queued; i++)
		file_channel_finish(common, channel->iocbs[i].data, result < 0 ? result : -EAGAIN);
	common->queued = 0;
}

static bool aio_reap(struct file_channel *common)
{
	struct aio_ring *ring = (struct aio_ring *)((struct aio_channel *)common)->id;
	/* Acquire: the events before the tail are written. */
	unsigned head = ring->head, tail = __atomic_load_n(&ring->tail, __ATOMIC_ACQUIRE);

	if (head == tail)
		return false;
	do {
		struct io_event event = ring->events[head];

		if (++head == ring->size)
			head = 0;
		/* Release: the kernel may reuse the slot only after we have copied it. */
		__atomic_store_n(&ring->head, head, __ATOMIC_RELEASE);
		if (CORE_UNLIKELY((uintptr_t)event.data & BATCHED))
			file_batch_finish(common, (void *)((char *)event.data - BATCHED),
					  (long)event.res);
		else
			file_channel_finish(common, event.data, (long)event.res);
	} while (head != tail);
	return true;
}

const struct file_engine file_aio_engine = {
	.module = FILE_MODULE("aio", "AIO disk"),
	.channel_size = sizeof(struct aio_channel),
	.depth = DEPTH,
	.batch = DEPTH,
	.open = aio_open,
	.close = aio_close,
	.queue = aio_queue,
	.submit = aio_submit,
	.submitted = aio_submitted,
	.reap = aio_reap,
	.start_writes = aio_start_writes,
};

int bdev_aio_create(const struct bdev_file_options *options)
{
	return file_create(&file_aio_engine, options);
}
