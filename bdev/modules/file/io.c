/* A file's requests: the engine takes those that need not wait, and the file's workers the rest. */
#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "bdev/modules/file/internal.h"

/* Lives in a request's scratch space. */
struct __attribute__((may_alias)) file_job {
	struct core_job job;
	struct file_device *file;
	int status;
};

_Static_assert(sizeof(struct file_job) <= sizeof(((struct bdev_io *)0)->scratch), "job too large");

/* ---- On workers ---- */

static int transfer(const struct file_device *file, const struct bdev_io *io)
{
	const struct iovec *iov = io->iov, *end = iov + io->iov_count;
	off_t offset = (off_t)io->offset;
	size_t skip = 0; /* bytes of *iov that are done */

	while (iov < end) {
		struct iovec rest = { (char *)iov->iov_base + skip, iov->iov_len - skip };
		ssize_t moved = (io->op == BDEV_OP_READ ? preadv : pwritev)(
			file->fd, skip ? &rest : iov, skip ? 1 : (int)(end - iov), offset);

		if (moved < 0 && errno == EINTR)
			continue;
		if (moved <= 0) /* zero: the file has shrunk */
			return moved < 0 ? -errno : -EIO;
		offset += moved;
		for (skip += moved; iov < end && skip >= iov->iov_len; iov++)
			skip -= iov->iov_len;
	}
	return 0;
}

static int flush(struct file_device *file)
{
	uint64_t begun = __atomic_load_n(&file->syncs_begun, __ATOMIC_SEQ_CST);
	CORE_LOCK_SCOPE(&file->sync_lock);

	/* A sync that began while we waited for the lock has covered our writes too. */
	if (!file->sync_failed && begun == __atomic_load_n(&file->syncs_begun, __ATOMIC_SEQ_CST)) {
		__atomic_fetch_add(&file->syncs_begun, 1, __ATOMIC_SEQ_CST);
		if (!file->read_only && fdatasync(file->fd) < 0) {
			core_log(CORE_LOG_ERROR,
				 "%s: flush failed: %m; writes may be lost, so flushes will fail "
				 "until the bdev is created again",
				 file->path);
			file->sync_failed = true;
		}
	}
	return file->sync_failed ? -EIO : 0;
}

/* A block device also refuses ranges off its own sectors, and those that its holder has cached. */
static int range_error(const struct file_device *file)
{
	return file->is_block && (errno == EINVAL || errno == EBUSY) ? -EOPNOTSUPP : -errno;
}

static int allocate(const struct file_device *file, const struct bdev_io *io, int mode)
{
	if (fallocate(file->fd, mode | FALLOC_FL_KEEP_SIZE, (off_t)io->offset, (off_t)io->length))
		return range_error(file);
	return 0;
}

static int perform(struct file_device *file, const struct bdev_io *io)
{
	uint64_t range[2] = { io->offset, io->length };
	int rc;

	switch (io->op) {
	case BDEV_OP_FLUSH:
		return flush(file);
	case BDEV_OP_DISCARD:
		if (file->is_block)
			return ioctl(file->fd, BLKDISCARD, range) < 0 ? range_error(file) : 0;
		return allocate(file, io, FALLOC_FL_PUNCH_HOLE);
	case BDEV_OP_WRITE_ZEROES:
		if ((io->flags & BDEV_IO_UNMAP) &&
		    (rc = allocate(file, io, FALLOC_FL_PUNCH_HOLE)) != -EOPNOTSUPP)
			return rc;
		return allocate(file, io, FALLOC_FL_ZERO_RANGE);
	default:
		return transfer(file, io);
	}
}

static void job_run(struct core_job *job)
{
	struct file_job *work = (struct file_job *)job;
	const struct bdev_io *io = CORE_CONTAINER_OF(job, struct bdev_io, scratch);

	work->status = perform(work->file, io);
	if (work->status < 0 && work->status != -EOPNOTSUPP && io->op != BDEV_OP_FLUSH &&
	    core_ratelimit_pass(&work->file->log_limit))
		core_log(CORE_LOG_ERROR, "%s: a request at byte %llu failed: %s", work->file->path,
			 (unsigned long long)io->offset, strerrordesc_np(-work->status));
}

/* ---- On the reactor ---- */

static void job_done(struct core_job *job)
{
	bdev_io_complete(CORE_CONTAINER_OF(job, struct bdev_io, scratch),
			 ((struct file_job *)job)->status);
}

static void give_to_worker(struct file_device *file, struct bdev_io *io)
{
	struct file_job *work = (struct file_job *)io->scratch;

	*work = (struct file_job){ .job = { .run = job_run, .done = job_done }, .file = file };
	core_workers_submit(file->workers, &work->job);
}

void file_channel_submit(void *opened, struct bdev_io *io)
{
	struct file_channel *channel = opened;

	if ((io->op == BDEV_OP_READ || io->op == BDEV_OP_WRITE) &&
	    __atomic_load_n(&channel->file->use_engine, __ATOMIC_RELAXED))
		bdev_io_queue_push(&channel->waiting, io);
	else
		give_to_worker(channel->file, io);
}

/*
 * The kernel shows the device none of a system call's requests until it has prepared them all. So a
 * call takes no more than the device has already: an idle one starts at once, and a busy one gets
 * the whole batch in one call.
 */
void file_channel_commit(void *opened)
{
	struct file_channel *channel = opened;
	const struct file_engine *engine = channel->file->engine;

	while (channel->waiting.head && channel->in_engine < engine->depth) {
		unsigned end = CORE_MIN(2 * channel->in_engine, engine->depth);

		do {
			channel->in_engine++;
			engine->queue(channel, bdev_io_queue_pop(&channel->waiting));
		} while (channel->waiting.head && channel->in_engine < end);
		engine->commit(channel); /* what the kernel refuses makes room for more */
		core_poller_wake(&channel->poller);
	}
}

void file_channel_finish(struct file_channel *channel, struct bdev_io *io, long result)
{
	channel->in_engine--;
	if (CORE_LIKELY(result == (long)io->length)) {
		bdev_io_complete(io, 0);
		return;
	}
	if (result == -EOPNOTSUPP)
		__atomic_store_n(&channel->file->use_engine, false, __ATOMIC_RELAXED);
	/*
	 * A worker repeats the whole request and has the last word, even after an error: some
	 * stacked devices report "would block" as EIO.
	 */
	give_to_worker(channel->file, io);
}

static bool channel_poll(struct core_poller *poller)
{
	struct file_channel *channel = CORE_CONTAINER_OF(poller, struct file_channel, poller);
	bool backlog = channel->waiting.head != NULL;

	if (!channel->in_engine || !channel->file->engine->reap(channel))
		return false;
	if (backlog)
		file_channel_commit(channel);
	return true;
}

/* ---- On control threads ---- */

int file_channel_open(void *device, struct core_reactor *reactor, void **opened)
{
	struct file_device *file = device;
	CORE_AUTO_FREE struct file_channel *channel = core_alloc_lines(file->engine->channel_size);
	CORE_AUTO_CLOSE int event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	int rc;

	if (event_fd < 0)
		return core_fail(-errno, "%s: no eventfd: %m; raise ulimit -n", file->path);
	if (!channel)
		return core_fail(-ENOMEM, "%s: out of memory", file->path);
	channel->file = file;
	channel->poller = (struct core_poller){ .poll = channel_poll, .fd = event_fd };
	if ((rc = file->engine->open(channel)) < 0)
		return rc;
	if ((rc = core_poller_add(reactor, &channel->poller)) < 0) {
		file->engine->close(channel);
		return rc;
	}
	core_take_fd(&event_fd);
	*opened = channel;
	channel = NULL;
	return 0;
}

void file_channel_close(void *device, void *opened)
{
	struct file_channel *channel = opened;

	core_poller_remove(&channel->poller);
	channel->file->engine->close(channel);
	close(channel->poller.fd);
	free(channel);
}
