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
			bdev_trouble_set(
				&file->monitor, BDEV_TROUBLE_FLUSH_FAILED,
				"stop its guest, put the storage right, add the disk again "
				"and check its file systems",
				"%s: flush failed: %m, so writes may be lost and every "
				"flush fails",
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
	struct file_wait wait = { .since_ns = core_clock() };

	file_wait_add(work->file, &wait);
	work->status = file_note_full(work->file, io, file_watch_perform(work->file, io, perform));
	file_wait_remove(work->file, &wait);
	if (work->status < 0 && work->status != -EOPNOTSUPP && io->op != BDEV_OP_FLUSH &&
	    work->status != BDEV_NO_ROOM && core_ratelimit_pass(&work->file->log_limit))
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

void file_channel_commit(void *opened)
{
	struct file_channel *channel = opened;

	if (channel->waiting.head)
		core_task_defer(&channel->send);
}

/*
 * The kernel shows the device none of a system call's requests until it has prepared them all. So a
 * call takes no more than the device has already: an idle one starts at once, and a busy one gets
 * the whole batch in one call.
 */
static void fill_engine(struct file_channel *channel)
{
	const struct file_engine *engine = channel->file->engine;
	unsigned most = CORE_MIN(CORE_MAX(channel->in_engine, 1), engine->batch);

	if (!channel->in_engine && channel->waiting.head)
		atomic_store_explicit(&channel->wait.since_ns, core_now(), memory_order_relaxed);
	while (channel->waiting.head && channel->in_engine < engine->depth &&
	       channel->queued < most) {
		struct bdev_io *io = bdev_io_queue_pop(&channel->waiting);

		channel->in_engine++;
		if (CORE_UNLIKELY(channel->batch.refusals) && file_batch_add_untried(channel, io))
			continue;
		engine->queue(channel, io);
		channel->queued++;
	}
}

static void note_progress(struct file_channel *channel)
{
	atomic_store_explicit(&channel->wait.since_ns, channel->in_engine ? core_now() : 0,
			      memory_order_relaxed);
	if (!channel->in_engine)
		core_tie_clear(&channel->tie);
}

void file_channel_advance(struct file_channel *channel)
{
	note_progress(channel);
	file_channel_commit(channel);
}

static void end_call(struct file_channel *channel)
{
	channel->file->engine->submitted(channel, channel->result);
	if (CORE_UNLIKELY(!channel->in_engine))
		note_progress(channel);
	core_poller_wake(&channel->poller);
}

static void come_back(struct file_channel *channel)
{
	channel->away = false;
	end_call(channel);
	file_channel_commit(channel);
}

static void call_run(struct core_risky_call *call)
{
	struct file_channel *channel = CORE_CONTAINER_OF(call, struct file_channel, call);

	channel->result = channel->file->engine->submit(channel);
}

static void call_stuck(struct core_risky_call *call)
{
	struct file_channel *channel = CORE_CONTAINER_OF(call, struct file_channel, call);

	channel->away = true;
	file_volume_begin_stall(channel->volume);
	file_channel_commit(channel);
}

static void call_returned(struct core_risky_call *call)
{
	struct file_channel *channel = CORE_CONTAINER_OF(call, struct file_channel, call);

	file_volume_end_stall(channel->volume);
	core_log(CORE_LOG_NOTICE,
		 "%s: its storage blocked a reactor, and a stand-in took over; it has answered, "
		 "and is served by workers for %llu s more",
		 channel->file->path, channel->volume->rest_ns / CORE_SEC);
	come_back(channel);
}

static void submitter_run(struct core_job *job)
{
	call_run(&CORE_CONTAINER_OF(job, struct file_channel, job)->call);
}

static void submitter_done(struct core_job *job)
{
	come_back(CORE_CONTAINER_OF(job, struct file_channel, job));
}

/* Returns whether the kernel has dealt with all that was queued. It may never return. */
static bool call_engine(struct file_channel *channel)
{
	if (channel->file->engine->ties_thread)
		core_tie_set(&channel->tie, channel->volume);
	core_risky_call_make(&channel->call);
	end_call(channel);
	return channel->queued == 0;
}

/*
 * The reactor's thread takes an io_uring's lock to end what it submitted there, and a submitter
 * that is stuck holds that lock. So the channel's own tie must end first.
 */
static void call_submitter(struct file_channel *channel)
{
	if (channel->tie.era && !channel->queued)
		return;
	fill_engine(channel);
	channel->away = channel->queued != 0;
	if (channel->away)
		core_workers_submit(channel->volume->submitters, &channel->job);
}

static void send_waiting(struct core_task *task)
{
	struct file_channel *channel = CORE_CONTAINER_OF(task, struct file_channel, send);
	const struct file_volume *volume = channel->volume;

	if (CORE_UNLIKELY(volume->stuck_calls || core_now() < volume->rest_until_ns))
		while (channel->waiting.head)
			give_to_worker(channel->file, bdev_io_queue_pop(&channel->waiting));
	if (CORE_UNLIKELY(channel->away))
		return;
	if (CORE_UNLIKELY(core_tie_is_elsewhere(volume)) && volume->submitters) {
		call_submitter(channel);
		return;
	}
	do
		fill_engine(channel);
	while (channel->queued && call_engine(channel));
}

void file_channel_finish(struct file_channel *channel, struct bdev_io *io, long result)
{
	if (io->op == BDEV_OP_WRITE) {
		channel->batch.refusals = result == -EAGAIN ? channel->batch.refusals + 1 : 0;
		if (CORE_UNLIKELY(result == -EAGAIN) && file_batch_add(channel, io))
			return;
	}
	file_channel_end(channel, io, result);
}

void file_channel_end(struct file_channel *channel, struct bdev_io *io, long result)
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

	if (!channel->in_engine || CORE_UNLIKELY(channel->away))
		return false;
	if (channel->file->engine->reap(channel))
		note_progress(channel);
	else if (CORE_LIKELY(!channel->queued))
		return false;
	if (channel->waiting.head || channel->queued)
		core_task_defer(&channel->send);
	return true;
}

static void leave_reactor(void *arg)
{
	struct file_channel *channel = arg;

	core_task_cancel(&channel->send);
	core_task_cancel(&channel->batch.send);
	core_poller_remove(&channel->poller);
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
	channel->send.run = send_waiting;
	channel->call = (struct core_risky_call){ call_run, call_stuck, call_returned };
	channel->job = (struct core_job){ .run = submitter_run, .done = submitter_done };
	file_batch_init(&channel->batch);
	if ((rc = file_volume_get(file, &channel->volume)) < 0)
		return rc;
	if ((rc = file->engine->open(channel)) == 0 &&
	    (rc = core_poller_add(reactor, &channel->poller)) < 0)
		file->engine->close(channel);
	if (rc < 0) {
		file_volume_put(channel->volume);
		return rc;
	}
	file_wait_add(file, &channel->wait);
	core_take_fd(&event_fd);
	*opened = channel;
	channel = NULL;
	return 0;
}

void file_channel_close(void *device, void *opened)
{
	struct file_channel *channel = opened;

	core_reactor_call(channel->poller.reactor, leave_reactor, channel);
	file_wait_remove(channel->file, &channel->wait);
	channel->file->engine->close(channel);
	file_volume_put(channel->volume);
	close(channel->poller.fd);
	free(channel);
}
