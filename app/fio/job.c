/* One job: its channels and buffers, and the way of its requests. */
#include "app/fio/engine.h"

#define TICK_NS (100 * CORE_MSEC)
/* After Ctrl-C, requests are abandoned once none has completed for this many ticks. */
#define GRACE_TICKS 10

/* A bdev as this job uses it. */
struct disk {
	struct bdev *bdev;
	struct bdev_channel *channel;
	uint8_t flags; /* BDEV_IO_COPY unless the device can reach the buffers */
	struct disk *next;
};

/* One for each of fio's io_u. */
struct slot {
	_Alignas(CORE_CACHE_LINE) struct bdev_io io;
	struct iovec iov;
	struct io_u *io_u; /* NULL unless it is queued or in flight */
	struct bdev_channel *channel;
	struct job *job;
};

struct job {
	struct core_loan *loan;
	struct bdev_io **batch; /* queued, and not yet committed */
	unsigned batch_count;
	uint8_t write_flags;

	/*
	 * The ring of completions, and counters that run freely. The reactor adds to the ring at
	 * `completed`; fio has been told of those before `reaped`, and last of those from `shown`.
	 */
	struct io_u **ring;
	unsigned mask;
	unsigned submitted, reaped, shown;
	unsigned completed;

	/* Owned by the reactor. */
	struct core_patience patience;
	struct core_timer tick;
	unsigned completed_at_tick;
	unsigned silent_ticks;
	bool abandoned; /* a device may still use the slots and the buffers */

	struct core_reactor *reactor;
	struct core_dma_region *buffers;
	struct disk *disks;
	unsigned depth;
	struct slot slots[];
};

/* ---- Requests ---- */

/* Acquire, as the reactor's own thread may have added to the ring while the job was outside. */
static unsigned count_completed(const struct job *job)
{
	return __atomic_load_n(&job->completed, __ATOMIC_ACQUIRE);
}

static void complete(struct slot *slot, int status)
{
	struct job *job = slot->job;

	slot->io_u->error = -status;
	job->ring[job->completed & job->mask] = slot->io_u;
	slot->io_u = NULL;
	__atomic_store_n(&job->completed, job->completed + 1, __ATOMIC_RELEASE);
}

static struct slot *slot_of(struct bdev_io *io)
{
	return CORE_CONTAINER_OF(io, struct slot, io);
}

static void slot_done(struct bdev_io *io)
{
	struct slot *slot = slot_of(io);

	if (CORE_LIKELY(!slot->job->abandoned))
		complete(slot, io->status);
}

enum fio_q_status engine_job_queue(struct thread_data *td, struct io_u *io_u)
{
	struct job *job = td->io_ops_data;
	const struct disk *disk = io_u->file->engine_data;
	struct slot *slot = &job->slots[io_u->index];
	struct bdev_io *io = &slot->io;

	if (CORE_UNLIKELY(job->abandoned)) {
		io_u->error = ECANCELED;
		return FIO_Q_COMPLETED;
	}
	slot->io_u = io_u;
	slot->channel = disk->channel;
	slot->iov = (struct iovec){ io_u->xfer_buf, io_u->xfer_buflen };
	io->offset = io_u->offset;
	io->length = io_u->xfer_buflen;
	if (io_u->ddir == DDIR_READ) {
		io->op = BDEV_OP_READ;
		io->flags = disk->flags;
	} else if (io_u->ddir == DDIR_WRITE) {
		io->op = BDEV_OP_WRITE;
		io->flags = disk->flags | job->write_flags;
	} else if (io_u->ddir == DDIR_TRIM) {
		io->op = BDEV_OP_DISCARD;
		io->flags = 0;
	} else { /* the three kinds of sync */
		io->op = BDEV_OP_FLUSH;
		io->offset = io->length = io->flags = 0;
	}
	job->batch[job->batch_count++] = io;
	return FIO_Q_QUEUED;
}

/* Before the requests go, so that all that the bdev does counts as completion latency. */
static void stamp_batch(struct thread_data *td, struct bdev_io **next, struct bdev_io **end)
{
	fio_gettime(&td->last_issue, NULL);
	for (; next < end; next++) {
		struct io_u *io_u = slot_of(*next)->io_u;

		io_u->issue_time = td->last_issue;
		io_u_queued(td, io_u);
	}
}

__attribute__((noinline)) static void submit_batch(struct thread_data *td, struct job *job)
{
	struct bdev_io **next = job->batch, **end = next + job->batch_count;

	if (fio_fill_issue_time(td))
		stamp_batch(td, next, end);
	io_u_mark_submit(td, job->batch_count);
	core_loan_enter(job->loan);
	do {
		struct bdev_io **first = next;
		struct bdev_channel *channel = slot_of(*first)->channel;

		while (++next < end && slot_of(*next)->channel == channel) {
		}
		bdev_submit_batch(channel, first, next - first);
	} while (next < end);
	job->submitted += job->batch_count;
	job->batch_count = 0;
	core_loan_settle(job->loan);
	core_loan_leave(job->loan);
}

/* fio also calls it before each wait, with nothing queued. */
int engine_job_commit(struct thread_data *td)
{
	struct job *job = td->io_ops_data;

	if (job->batch_count > 0)
		submit_batch(td, job);
	return 0;
}

/* Watches for storage that has stalled after Ctrl-C. */
static void tick(struct core_timer *timer)
{
	struct job *job = CORE_CONTAINER_OF(timer, struct job, tick);
	bool silent = job->completed == job->completed_at_tick && job->completed != job->submitted;

	job->completed_at_tick = job->completed;
	job->silent_ticks = silent && engine_run_interrupted() ? job->silent_ticks + 1 : 0;
	core_timer_start(timer, core_now() + TICK_NS);
}

/* Fails the requests in flight, and leaves them their memory. */
static void abandon(struct job *job)
{
	core_log(CORE_LOG_WARNING, "gave up on %u requests that the storage has not completed",
		 job->submitted - job->completed);
	job->abandoned = true;
	for (struct slot *slot = job->slots; slot < job->slots + job->depth; slot++)
		if (slot->io_u)
			complete(slot, -ECANCELED);
}

static void wait_for(struct job *job, unsigned wanted)
{
	core_patience_renew(&job->patience, job->submitted - job->completed);
	while (job->completed - job->reaped < wanted) {
		if (CORE_UNLIKELY(job->silent_ticks >= GRACE_TICKS))
			abandon(job);
		else
			core_loan_poll(job->loan, true);
	}
	core_patience_renew(&job->patience, 0);
}

/* Polls at least once, and until `wanted` completions wait for fio. */
static void poll_for(struct job *job, unsigned wanted)
{
	core_loan_enter(job->loan);
	core_loan_poll(job->loan, false);
	if (job->completed - job->reaped < wanted)
		wait_for(job, wanted);
	core_loan_leave(job->loan);
}

/* fio gives a timeout only with a `min` of 0, and then it is 0 too. */
int engine_job_reap(struct thread_data *td, unsigned min, unsigned max,
		    const struct timespec *timeout)
{
	struct job *job = td->io_ops_data;

	/* fio's depth also counts requests that its verify threads hold. */
	max = CORE_MIN(max, job->submitted - job->reaped);
	if (count_completed(job) - job->reaped < max)
		poll_for(job, CORE_MIN(min, max));

	unsigned ready = count_completed(job) - job->reaped, count = CORE_MIN(ready, max);

	job->shown = job->reaped;
	job->reaped += count;
	return (int)count;
}

/* fio does not look at the result of a sync that was queued. */
__attribute__((noinline)) static struct io_u *report_failure(struct thread_data *td,
							     struct io_u *io_u)
{
	if (ddir_sync(io_u->ddir))
		td_verror(td, io_u->error, "flush");
	return io_u;
}

struct io_u *engine_job_event(struct thread_data *td, int index)
{
	const struct job *job = td->io_ops_data;
	struct io_u *io_u = job->ring[(job->shown + index) & job->mask];

	return CORE_UNLIKELY(io_u->error) ? report_failure(td, io_u) : io_u;
}

/* ---- Buffers and channels ---- */

static void map_buffers(const struct job *job, struct disk *disk)
{
	if (!job->buffers)
		return;
	disk->flags = bdev_map(disk->bdev, job->buffers) < 0 ? BDEV_IO_COPY : 0;
	if (disk->flags)
		core_log(CORE_LOG_WARNING, "%s; the figures include a copy", core_error());
}

/* fio does this again when a log that it replays has longer requests. */
int engine_job_alloc_buffers(struct thread_data *td, size_t size)
{
	struct job *job = td->io_ops_data;
	int rc = core_dma_alloc(size, -1, &job->buffers);

	if (rc < 0)
		return engine_run_fail(td, rc);
	td->orig_buffer = job->buffers->addr;
	for (struct disk *disk = job->disks; disk; disk = disk->next)
		map_buffers(job, disk);
	return 0;
}

/* Every job comes here before its cleanup, and one that has failed may have requests in flight. */
void engine_job_free_buffers(struct thread_data *td)
{
	struct job *job = td->io_ops_data;

	if (!job)
		return;
	if (job->loan) {
		/* Those that were never committed belong to files that fio has freed. */
		while (job->batch_count > 0)
			slot_of(job->batch[--job->batch_count])->io_u = NULL;
		poll_for(job, job->submitted - job->reaped);
	}
	if (!job->buffers || job->abandoned)
		return;
	for (struct disk *disk = job->disks; disk; disk = disk->next)
		bdev_unmap(disk->bdev, job->buffers);
	core_dma_put(job->buffers);
	job->buffers = NULL;
}

static int add_disk(struct thread_data *td, struct fio_file *file)
{
	struct job *job = td->io_ops_data;
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = NULL;
	struct bdev_channel *channel;
	int rc;

	if ((rc = engine_check_file(td, file, &bdev)) < 0 ||
	    (rc = bdev_channel_open(bdev, job->reactor, &channel)) < 0)
		return rc;

	struct disk *disk = malloc(sizeof *disk);

	if (!disk) {
		bdev_channel_close(channel);
		return core_fail(-ENOMEM, "out of memory");
	}
	*disk = (struct disk){ .bdev = bdev, .channel = channel, .next = job->disks };
	file->engine_data = job->disks = disk;
	map_buffers(job, disk);
	return 0;
}

/* A channel lasts as long as the job, however often fio closes the file. */
int engine_job_open_file(struct thread_data *td, struct fio_file *file)
{
	int rc = file->engine_data ? 0 : add_disk(td, file);

	return rc < 0 ? engine_run_fail(td, rc) : 0;
}

/* ---- A job's life ---- */

static int create(struct thread_data *td)
{
	unsigned depth = td->o.iodepth, ring_size = 1;
	struct job *job = core_alloc_lines(sizeof *job + depth * sizeof(struct slot));

	while (ring_size < depth)
		ring_size *= 2;
	td->io_ops_data = job;
	if (!job || !(job->batch = core_alloc_lines(depth * sizeof(struct bdev_io *))) ||
	    !(job->ring = core_alloc_lines(ring_size * sizeof(struct io_u *))))
		return core_fail(-ENOMEM, "out of memory for iodepth=%u", depth);
	job->depth = depth;
	job->mask = ring_size - 1;
	job->write_flags = td->o.sync_io ? BDEV_IO_FUA : 0;
	job->tick.expire = tick;
	for (struct slot *slot = job->slots; slot < job->slots + depth; slot++)
		*slot = (struct slot){
			.io = { .done = slot_done, .iov = &slot->iov, .iov_count = 1 }, .job = job
		};
	return engine_run_claim(&job->reactor);
}

int engine_job_init(struct thread_data *td)
{
	int rc;

	/* With create_serialize=0, this comes before the setup. */
	if ((rc = engine_check_job(td)) < 0 || (rc = create(td)) < 0)
		return engine_run_fail(td, rc);
	/* Now, so that the time which it takes is not measured. */
	for (unsigned i = 0; i < td->files_index && rc == 0; i++)
		rc = engine_job_open_file(td, td->files[i]);
	return rc;
}

int engine_job_start(struct thread_data *td)
{
	struct job *job = td->io_ops_data;
	int rc;

	/* fio goes on when it could not get buffers. */
	if (td->error)
		return 1;
	if ((rc = core_loan_begin(job->reactor, &job->loan)) < 0)
		return engine_run_fail(td, rc);
	core_loan_enter(job->loan);
	tick(&job->tick);
	core_loan_leave(job->loan);
	return 0;
}

void engine_job_cleanup(struct thread_data *td)
{
	struct job *job = td->io_ops_data;

	if (!job)
		return;
	if (job->loan) {
		core_loan_enter(job->loan);
		core_timer_stop(&job->tick);
		core_loan_leave(job->loan);
		core_loan_end(job->loan);
	}
	if (job->abandoned)
		return;
	while (job->disks) {
		struct disk *disk = job->disks;

		job->disks = disk->next;
		bdev_channel_close(disk->channel);
		free(disk);
	}
	if (job->reactor)
		engine_run_unclaim(job->reactor);
	free(job->batch);
	free(job->ring);
	free(job);
}
