/*
 * The io_uring engine. It too asks for RWF_NOWAIT: the kernel's own workers are shared by all the
 * rings of a thread, so one stalled file could use them up.
 */
#include <errno.h>
#include <liburing.h>
#include <string.h>

#include "bdev/modules/file/internal.h"

/* Small rings, because kernels may charge them to RLIMIT_MEMLOCK. */
#define BATCH 64
#define DEPTH 256

struct uring_channel {
	struct file_channel common;
	struct io_uring ring;
};

static struct io_uring *ring_of(struct file_channel *common)
{
	return &((struct uring_channel *)common)->ring;
}

static void uring_arm(struct core_poller *poller)
{
	io_uring_cq_eventfd_toggle(ring_of(CORE_CONTAINER_OF(poller, struct file_channel, poller)),
				   true);
	/* The last poll must not overtake that store, or a completion could go unannounced. */
	__sync_synchronize();
}

static void uring_disarm(struct core_poller *poller)
{
	io_uring_cq_eventfd_toggle(ring_of(CORE_CONTAINER_OF(poller, struct file_channel, poller)),
				   false);
}

static int uring_open(struct file_channel *common)
{
	struct io_uring_params params = { .flags = IORING_SETUP_CQSIZE, .cq_entries = DEPTH };
	struct io_uring *ring = ring_of(common);
	int rc = io_uring_queue_init_params(BATCH, ring, &params);

	if (rc == 0 && (rc = io_uring_register_eventfd(ring, common->poller.fd)) < 0)
		io_uring_queue_exit(ring);
	if (rc < 0)
		return core_fail(rc, "%s: cannot set up io_uring: %s; use aio, or %s",
				 common->file->path, strerrordesc_np(-rc),
				 rc == -EPERM || rc == -ENOSYS
					 ? "check kernel.io_uring_disabled and the seccomp profile"
					 : "raise ulimit -l and -n");
	common->poller.arm = uring_arm;
	common->poller.disarm = uring_disarm;
	uring_disarm(&common->poller);
	return 0;
}

static void uring_close(struct file_channel *common)
{
	io_uring_queue_exit(ring_of(common));
}

static int uring_submit(struct file_channel *common)
{
	return io_uring_submit(ring_of(common));
}

/* What the kernel does not take stays in the ring, and is offered again. */
static void uring_submitted(struct file_channel *common, int result)
{
	common->queued = io_uring_sq_ready(ring_of(common));
}

static void uring_queue(struct file_channel *common, struct bdev_io *io)
{
	struct io_uring_sqe *sqe = io_uring_get_sqe(ring_of(common));
	bool read = io->op == BDEV_OP_READ;

	if (io->iov_count == 1)
		io_uring_prep_rw(read ? IORING_OP_READ : IORING_OP_WRITE, sqe, common->file->fd,
				 io->iov->iov_base, io->length, io->offset);
	else
		io_uring_prep_rw(read ? IORING_OP_READV : IORING_OP_WRITEV, sqe, common->file->fd,
				 io->iov, io->iov_count, io->offset);
	sqe->rw_flags = RWF_NOWAIT;
	io_uring_sqe_set_data(sqe, io);
}

static bool uring_reap(struct file_channel *common)
{
	struct io_uring *ring = ring_of(common);
	struct io_uring_cqe *cqe;
	unsigned head, count = 0;

	io_uring_for_each_cqe(ring, head, cqe)
	{
		file_channel_finish(common, io_uring_cqe_get_data(cqe), cqe->res);
		count++;
	}
	io_uring_cq_advance(ring, count);
	return count != 0;
}

const struct file_engine file_uring_engine = {
	.module = FILE_MODULE("uring", "URING bdev"),
	.channel_size = sizeof(struct uring_channel),
	.depth = DEPTH,
	.batch = BATCH,
	.ties_thread = true,
	.open = uring_open,
	.close = uring_close,
	.queue = uring_queue,
	.submit = uring_submit,
	.submitted = uring_submitted,
	.reap = uring_reap,
};

int bdev_uring_create(const struct bdev_file_options *options)
{
	return file_create(&file_uring_engine, options);
}
