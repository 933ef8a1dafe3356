/*
 * Writes that the kernel will not start without waiting: those into holes, nearly all on btrfs, and
 * on XFS those that change the file's times. The wait is for a lock or the journal, and seldom for
 * the data. So one worker starts a whole batch in a call that may block, and the reactor reaps the
 * writes like any others. That saves two thread switches for each.
 */
#include <errno.h>
#include <sys/resource.h>

#include "bdev/modules/file/internal.h"

/*
 * Some writes do end inside the call, such as those that btrfs passes through the page cache. In a
 * batch they would go one by one. So if the worker has slept for each of this many...
 */
#define SAMPLE_WRITES 8
/* ...then for this long each write gets a worker of its own. */
#define REST_NS (8 * CORE_SEC)
/* After so many refusals in a row, only one write in TRY_EVERY is offered with RWF_NOWAIT. */
#define REFUSALS_TO_SKIP 64
#define TRY_EVERY 16

/* Lives in a request's scratch space. Only the reactor uses it. */
struct __attribute__((may_alias)) batched {
	bool in_call; /* the worker still reads the request, and has yet to look for a cut */
	bool ended;
	long result;
};

static struct batched *state_of(struct bdev_io *io)
{
	return (struct batched *)io->scratch;
}

/* ---- On a worker ---- */

static long count_sleeps(void)
{
	struct rusage usage;

	getrusage(RUSAGE_THREAD, &usage);
	return usage.ru_nvcsw;
}

static void start_batch(struct file_channel *channel)
{
	struct file_batch *batch = &channel->batch;
	struct file_device *file = channel->file;

	batch->started = 0;
	if (!file_watch_is_whole(file, NULL, 0))
		return;

	long sleeps_before = count_sleeps();
	int started = file->engine->start_writes(channel, batch->writes, batch->count);

	batch->sample_sleeps += count_sleeps() - sleeps_before;
	batch->started = CORE_MAX(started, 0);
	batch->was_cut = !file_watch_is_whole(file, batch->writes, batch->started);
}

/* It has a wait of its own, since each read that ends meanwhile renews the channel's. */
static void call_run(struct core_job *job)
{
	struct file_channel *channel = CORE_CONTAINER_OF(job, struct file_channel, batch.job);
	struct file_wait wait = { .since_ns = core_clock() };

	file_wait_add(channel->file, &wait);
	start_batch(channel);
	file_wait_remove(channel->file, &wait);
}

/* ---- On the reactor ---- */

void file_batch_finish(struct file_channel *channel, struct bdev_io *io, long result)
{
	struct batched *state = state_of(io);

	state->ended = true;
	state->result = state->result ?: result;
	if (!state->in_call)
		file_channel_end(channel, io, state->result);
}

static void judge_sleeps(struct file_batch *batch)
{
	batch->sample_writes += batch->started;
	if (batch->sample_writes < SAMPLE_WRITES)
		return;
	batch->rest_until_ns =
		batch->sample_sleeps >= batch->sample_writes ? core_now() + REST_NS : 0;
	batch->sample_writes = batch->sample_sleeps = 0;
}

static void call_done(struct core_job *job)
{
	struct file_channel *channel = CORE_CONTAINER_OF(job, struct file_channel, batch.job);
	struct file_batch *batch = &channel->batch;

	judge_sleeps(batch);
	for (unsigned i = 0; i < batch->count; i++) {
		struct batched *state = state_of(batch->writes[i]);

		state->in_call = false;
		if (i >= batch->started || batch->was_cut)
			state->result = -ECANCELED;
		if (i >= batch->started || state->ended)
			file_channel_end(channel, batch->writes[i], state->result);
	}
	batch->count = 0;
	if (batch->waiting.head)
		core_task_defer(&batch->send);
	file_channel_advance(channel);
}

static void send_batch(struct core_task *task)
{
	struct file_channel *channel = CORE_CONTAINER_OF(task, struct file_channel, batch.send);
	struct file_batch *batch = &channel->batch;
	/* After a rest, a sample comes first. */
	unsigned most = batch->rest_until_ns ? SAMPLE_WRITES : FILE_BATCH_MAX;

	if (batch->count)
		return;
	if (core_now() < batch->rest_until_ns) {
		while (batch->waiting.head)
			file_channel_end(channel, bdev_io_queue_pop(&batch->waiting), -ECANCELED);
		file_channel_advance(channel);
		return;
	}
	while (batch->waiting.head && batch->count < most) {
		struct bdev_io *io = batch->writes[batch->count++] =
			bdev_io_queue_pop(&batch->waiting);

		*state_of(io) = (struct batched){ .in_call = true };
	}
	core_workers_submit(channel->file->workers, &batch->job);
	core_patience_forgo(); /* the worker may need this very core */
}

bool file_batch_add(struct file_channel *channel, struct bdev_io *io)
{
	if (!channel->file->engine->start_writes || !file_watch_is_inside(channel->file, io))
		return false;
	bdev_io_queue_push(&channel->batch.waiting, io);
	core_task_defer(&channel->batch.send);
	return true;
}

bool file_batch_add_untried(struct file_channel *channel, struct bdev_io *io)
{
	struct file_batch *batch = &channel->batch;

	if (io->op != BDEV_OP_WRITE || batch->refusals < REFUSALS_TO_SKIP)
		return false;
	batch->untried = (batch->untried + 1) % TRY_EVERY;
	return batch->untried && file_batch_add(channel, io);
}

void file_batch_init(struct file_batch *batch)
{
	batch->send.run = send_batch;
	batch->job = (struct core_job){ .run = call_run, .done = call_done };
}
