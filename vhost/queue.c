#include "vhost/queue_internal.h"

#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>

#include "vhost/notify.h"
#include "vhost/vhost.h"

static bool memory_is_lost(const struct vhost_queue *queue)
{
	core_load_fence(); /* behind the reads of guest memory, which may have found the zeroes */
	return atomic_load_explicit(queue->options.memory_lost, memory_order_relaxed);
}

static void set_in_flight(struct vhost_queue *queue, unsigned count)
{
	queue->in_flight = count;
	atomic_store_explicit(&queue->options.status->in_flight, count, memory_order_relaxed);
	core_patience_renew_as(&queue->patience, count, queue->poller.mode);
}

/* There is one writer, so it needs no locked instruction. */
static void count_completions(struct vhost_queue_status *status, unsigned count)
{
	count += atomic_load_explicit(&status->completed, memory_order_relaxed);
	atomic_store_explicit(&status->completed, count, memory_order_relaxed);
}

static void signal_front_end(struct vhost_queue *queue, int *fd)
{
	if (*fd >= 0 && !vhost_notify(*fd)) {
		*fd = -1;
		queue->ring.broken = "the front end made an event descriptor block";
	}
}

void vhost_queue_report_break(struct vhost_queue *queue)
{
	const struct vhost_queue_options *options = &queue->options;

	if (queue->break_reported)
		return;
	queue->break_reported = true;
	if (!memory_is_lost(queue) && core_ratelimit_pass(options->log_limit))
		core_log(CORE_LOG_ERROR,
			 "disk %s: queue %u is broken and has stopped: %s; reset the device in the "
			 "guest",
			 options->disk, options->index, queue->ring.broken);
	signal_front_end(queue, &queue->error_fd);
}

static void send_held_interrupt(struct core_timer *timer)
{
	struct vhost_queue *queue = CORE_CONTAINER_OF(timer, struct vhost_queue, held_interrupt);

	core_timer_stop(timer);
	queue->last_interrupt_ns = core_now();
	signal_front_end(queue, &queue->call_fd);
	if (queue->ring.broken)
		vhost_queue_report_break(queue);
}

__attribute__((noinline)) static void coalesce(struct vhost_queue *queue,
					       struct vhost_coalescing setting,
					       unsigned completions, bool wanted)
{
	uint64_t now_ns = core_now();
	uint64_t due_ns = queue->last_interrupt_ns +
			  vhost_coalesce_gap(&queue->coalescer, setting, completions, now_ns);

	if (!wanted && !queue->held_interrupt.running)
		return;
	if (due_ns <= now_ns)
		send_held_interrupt(&queue->held_interrupt);
	else
		core_timer_start(&queue->held_interrupt, due_ns);
}

/* `wanted`: the guest asks to hear of these completions. */
static void interrupt_guest(struct vhost_queue *queue, unsigned completions, bool wanted)
{
	struct vhost_coalescing setting =
		atomic_load_explicit(queue->options.coalescing, memory_order_relaxed);

	if (CORE_UNLIKELY(setting.delay_base_us))
		coalesce(queue, setting, completions, wanted);
	else if (wanted)
		signal_front_end(queue, &queue->call_fd);
}

void vhost_queue_stop_polling(struct vhost_queue *queue)
{
	core_timer_stop(&queue->repayment);
	if (queue->held_interrupt.running)
		send_held_interrupt(&queue->held_interrupt);
	core_poller_remove(&queue->poller);
	if (!memory_is_lost(queue))
		vhost_ring_want_kicks(&queue->ring, true); /* as the next server expects */
}

static void finish_drain(struct vhost_queue *queue)
{
	queue->draining = false;
	/* Again, since another queue may have found nothing owing while this one drained. */
	if (queue->user.stop_ns)
		bdev_hurry(queue->storage.channel);
	queue->user = (struct bdev_user){ 0 };
	vhost_queue_stop_polling(queue);
	sem_post(&queue->drained);
}

/* Runs once a batch. */
static void publish(struct core_task *task)
{
	struct vhost_queue *queue = CORE_CONTAINER_OF(task, struct vhost_queue, publish);
	unsigned completions = queue->ring.batch_end - queue->ring.batch;

	set_in_flight(queue, queue->in_flight - completions);
	count_completions(queue->options.status, completions);
	if (CORE_UNLIKELY(memory_is_lost(queue))) {
		queue->ring.broken = "shared memory was truncated";
		queue->ring.batch_end = queue->ring.batch; /* their data may have been zeroes */
	} else {
		interrupt_guest(queue, completions, vhost_ring_publish(&queue->ring));
	}
	/* A guest that has had completions soon sends more. */
	core_poller_wake(&queue->poller);
	if (CORE_UNLIKELY(queue->ring.broken))
		vhost_queue_report_break(queue);
	if (CORE_UNLIKELY(queue->draining) && queue->in_flight == 0 &&
	    !vhost_ring_is_replaying(&queue->ring))
		finish_drain(queue);
}

static atomic_bool server_stops;

void vhost_announce_stop(void)
{
	server_stops = true;
}

static bool is_left_to_next_server(const struct vhost_queue *queue, int status)
{
	return (status == -ENOLINK || status == -ENODEV) && queue->options.inflight && server_stops;
}

static void request_done(struct bdev_io *io)
{
	struct vhost_blk_request *request = CORE_CONTAINER_OF(io, struct vhost_blk_request, io);
	struct vhost_queue *queue = request->owner;

	core_task_defer(&queue->publish);
	if (CORE_LIKELY(io->status == 0))
		vhost_blk_complete(request, &queue->ring, VIRTIO_BLK_S_OK);
	else if (is_left_to_next_server(queue, io->status))
		queue->in_flight--;
	else
		vhost_blk_complete(request, &queue->ring, VIRTIO_BLK_S_IOERR);
}

__attribute__((noinline)) static void serve(struct vhost_queue *queue, struct vhost_chain **chains,
					    size_t count, uint8_t flags)
{
	struct bdev_io *ios[VHOST_RING_BATCH];
	size_t io_count = 0;

	for (size_t i = 0; i < count; i++) {
		struct vhost_blk_request *request = request_of(chains[i]);
		int status = vhost_blk_parse(request, &queue->policy);

		if (CORE_LIKELY(status == VHOST_BLK_SUBMIT)) {
			ios[io_count++] = &request->io;
		} else {
			vhost_blk_complete(request, &queue->ring, status);
			core_task_defer(&queue->publish);
		}
	}
	for (size_t i = 0; CORE_UNLIKELY(flags) && i < io_count; i++)
		ios[i]->flags |= flags;
	/* Only now is it known that the descriptors and headers were the guest's, and not zeroes.
	 */
	if (CORE_UNLIKELY(memory_is_lost(queue))) {
		count -= io_count;
		io_count = 0;
		core_task_defer(&queue->publish);
	}
	bdev_submit_batch(queue->storage.channel, ios, io_count);
	set_in_flight(queue, queue->in_flight + count);
	queue->ring.batch_bytes = core_turn_bytes();
}

static bool poll_queue(struct core_poller *poller)
{
	struct vhost_queue *queue = CORE_CONTAINER_OF(poller, struct vhost_queue, poller);
	struct vhost_chain *chains[VHOST_RING_BATCH];
	/* A replay goes on through a pause: its requests have been taken already. */
	bool replay = vhost_ring_is_replaying(&queue->ring);
	unsigned count = 0;

	if (CORE_LIKELY(!queue->halted) || (replay && queue->halted == PAUSED))
		count = vhost_ring_take(&queue->ring, chains);
	if (CORE_UNLIKELY(queue->ring.broken && !queue->break_reported))
		core_task_defer(&queue->publish);
	if (count == 0)
		return false;
	serve(queue, chains, count, replay ? BDEV_IO_REPLAY : 0);
	return true;
}

static void arm(struct core_poller *poller)
{
	vhost_ring_want_kicks(&CORE_CONTAINER_OF(poller, struct vhost_queue, poller)->ring, true);
}

static void disarm(struct core_poller *poller)
{
	vhost_ring_want_kicks(&CORE_CONTAINER_OF(poller, struct vhost_queue, poller)->ring, false);
}

static void copy_if_unmapped(struct vhost_queue *queue)
{
	if (queue->storage.copy) {
		queue->policy.flags[BDEV_OP_READ] |= BDEV_IO_COPY;
		queue->policy.flags[BDEV_OP_WRITE] |= BDEV_IO_COPY;
	}
}

/* While the handle is quiesced, new requests wait in the ring. */
static void storage_changed(struct bdev_handle_channel *storage)
{
	struct vhost_queue *queue = CORE_CONTAINER_OF(storage, struct vhost_queue, storage);

	queue->halted = (queue->halted & ~QUIESCED) | (storage->quiesced ? QUIESCED : 0);
	copy_if_unmapped(queue);
	if (queue->poller.reactor)
		core_poller_wake(&queue->poller);
}

static bool storage_is_idle(struct bdev_handle_channel *storage)
{
	return CORE_CONTAINER_OF(storage, struct vhost_queue, storage)->in_flight == 0;
}

static void note_late_blocks(struct bdev_witness *witness, enum bdev_danger danger)
{
	struct vhost_queue *queue = CORE_CONTAINER_OF(witness, struct vhost_queue, storage.witness);

	queue->danger = danger;
	vhost_inflight_note_late_blocks(&queue->ring.inflight, danger != BDEV_DANGER_NONE);
}

/* New requests wait in the ring, where a stop leaves them, until the limits have been paid. */
static void repay(struct core_timer *timer)
{
	struct vhost_queue *queue = CORE_CONTAINER_OF(timer, struct vhost_queue, repayment);
	uint64_t next_ns = bdev_repay(queue->storage.channel);

	queue->halted = (queue->halted & ~OWING) | (next_ns ? OWING : 0);
	if (next_ns)
		core_timer_start(timer, next_ns);
	else
		core_poller_wake(&queue->poller);
}

static void adopt_setup(void *arg)
{
	struct vhost_queue *queue = arg;
	const struct vhost_queue_setup *setup = queue->next_setup;
	bool starts = !queue->poller.reactor;

	vhost_ring_update(&queue->ring, &setup->ring);
	queue->policy = setup->policy;
	copy_if_unmapped(queue);
	queue->call_fd = setup->call_fd;
	queue->error_fd = setup->error_fd;
	queue->halted &= ~PAUSED;
	if (starts && core_poller_add(queue->reactor, &queue->poller) < 0) {
		queue->ring.broken = "its kick descriptor cannot be waited for";
		vhost_queue_report_break(queue);
		return;
	}
	if (starts)
		repay(&queue->repayment);
	core_poller_wake(&queue->poller);
	disarm(&queue->poller);
	/* An interrupt may have been lost with an earlier server or descriptor. A spare is
	 * harmless. */
	signal_front_end(queue, &queue->call_fd);
}

void vhost_queue_update(struct vhost_queue *queue, const struct vhost_queue_setup *setup)
{
	queue->next_setup = setup;
	core_reactor_call(queue->reactor, adopt_setup, queue);
}

static void begin_pause(void *arg)
{
	struct vhost_queue *queue = arg;

	if (!queue->poller.reactor) {
		sem_post(&queue->drained);
		return;
	}
	queue->halted |= PAUSED;
	queue->draining = true;
	if (queue->in_flight || vhost_ring_is_replaying(&queue->ring)) {
		queue->user.stop_ns = core_now();
		queue->user.resubmits = is_left_to_next_server(queue, -ENOLINK);
		bdev_hurry(queue->storage.channel);
	}
	core_task_defer(&queue->publish);
}

void vhost_queue_pause(struct vhost_queue *queue)
{
	core_reactor_call(queue->reactor, begin_pause, queue);
	while (sem_wait(&queue->drained) < 0) {
	}
}

/* No block that this server wrote back is still on its way, so the next need not wait for one. */
void vhost_queue_freeze(struct vhost_queue *queue)
{
	if (queue->reactor != core_reactor_self())
		return;
	vhost_queue_stop_polling(queue);
	if (queue->danger == BDEV_DANGER_THIS_SERVER)
		vhost_inflight_note_late_blocks(&queue->ring.inflight, false);
}

void vhost_queue_thaw(struct vhost_queue *queue)
{
	if (queue->reactor == core_reactor_self())
		note_late_blocks(&queue->storage.witness, queue->danger);
}

static atomic_uint without_inflight;

bool vhost_queues_can_resume(void)
{
	return without_inflight == 0;
}

void vhost_queue_free(struct vhost_queue *queue)
{
	if (!queue)
		return;
	bdev_handle_channel_close(&queue->storage);
	bdev_channel_close(queue->early_channel);
	core_reactor_unclaim(queue->reactor);
	vhost_ring_release(&queue->ring);
	sem_destroy(&queue->drained);
	free(queue);
}

int vhost_queue_create(unsigned size, const cpu_set_t *cpumask, struct bdev *bdev,
		       struct vhost_queue **created)
{
	size_t stride = core_align_up(sizeof(struct vhost_blk_request), CORE_CACHE_LINE);
	struct vhost_queue *queue = core_alloc_lines(sizeof *queue);
	struct bdev_info info;
	int rc;

	if (!queue)
		return core_fail(-ENOMEM, "out of memory");
	bdev_get_info(bdev, &info);
	queue->reactor = core_reactor_claim(cpumask, info.numa_node);
	queue->publish.run = publish;
	queue->held_interrupt.expire = send_held_interrupt;
	queue->repayment.expire = repay;
	queue->poller = (struct core_poller){ .poll = poll_queue, .arm = arm, .disarm = disarm };
	queue->storage.changed = storage_changed;
	queue->storage.is_idle = storage_is_idle;
	queue->storage.witness.tell = note_late_blocks;
	sem_init(&queue->drained, 0, 0);
	if ((rc = vhost_ring_init(&queue->ring, size, stride)) < 0 ||
	    (rc = bdev_channel_open(bdev, queue->reactor, &queue->early_channel)) < 0) {
		vhost_queue_free(queue);
		return rc;
	}
	for (unsigned head = 0; head < size; head++) {
		struct vhost_blk_request *request =
			request_of(vhost_ring_chain(&queue->ring, head));

		request->owner = queue;
		request->io.done = request_done;
		request->io.user = &queue->user;
	}
	*created = queue;
	return 0;
}

int vhost_queue_start(struct vhost_queue *queue, const struct vhost_queue_options *options,
		      const struct vhost_queue_setup *setup)
{
	queue->options = *options;
	queue->poller.fd = options->kick_fd;
	queue->poller.choice = options->poll_mode;

	int rc = vhost_ring_start(&queue->ring, &setup->ring,
				  options->inflight ?: options->own_inflight,
				  options->inflight_entries)
			 ?: bdev_handle_channel_open(options->handle, queue->reactor,
						     &queue->storage);

	if (rc < 0)
		return rc;
	bdev_channel_close(queue->early_channel);
	queue->early_channel = NULL;
	without_inflight += !options->inflight;
	if (queue->ring.replay_count)
		core_log(CORE_LOG_NOTICE,
			 "disk %s: queue %u resumes %u requests that were in flight", options->disk,
			 options->index, queue->ring.replay_count);
	core_log(CORE_LOG_INFO, "disk %s: queue %u runs on reactor %u", options->disk,
		 options->index, core_reactor_index(queue->reactor));
	options->status->reactor = core_reactor_index(queue->reactor);
	options->status->running = true;
	vhost_queue_update(queue, setup);
	return 0;
}

uint16_t vhost_queue_stop(struct vhost_queue *queue)
{
	vhost_queue_pause(queue);

	uint16_t base = queue->ring.avail_next;

	queue->options.status->running = false;
	without_inflight -= !queue->options.inflight;
	vhost_queue_free(queue);
	return base;
}
