/* A request's way from its reactor, through the submitter and the library, and back. */
#include <assert.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/rbd/internal.h"

/* The library copies and queues whatever it is given, so an image gives it this much at most. */
#define IN_FLIGHT_MAX (32 * CORE_MIB)
/* About what it allocates for each object that a request touches. */
#define OBJECT_COST (16 * CORE_KIB)
#define RING_FULL_USEC 100

struct ceph_channel {
	struct ceph_device *device;
	struct core_reactor *reactor;
	struct bdev_io *newest, *oldest; /* of this batch */

	/* The library's threads push requests here, newest first. */
	_Alignas(CORE_CACHE_LINE) _Atomic(struct bdev_io *) ended;
};

/* It lies in a request's scratch space. */
struct ceph_request {
	struct ceph_channel *channel;
	TAILQ_ENTRY(ceph_request) link;
	uint64_t sent_ns;
	int status;
};

static_assert(sizeof(struct ceph_request) <= sizeof((struct bdev_io){ 0 }.scratch), "it must fit");

static struct ceph_request *request_of(struct bdev_io *io)
{
	return (struct ceph_request *)io->scratch;
}

/* ---- Stacks of requests between threads ---- */

/* Returns whether the stack was empty. The caller must then wake the thread that takes from it. */
static bool push(_Atomic(struct bdev_io *) *stack, struct bdev_io *newest, struct bdev_io *oldest)
{
	struct bdev_io *top = *stack;

	do
		oldest->next = top;
	while (!atomic_compare_exchange_weak(stack, &top, newest));
	return !top;
}

/* Returns them oldest first. */
static struct bdev_io *take_all(_Atomic(struct bdev_io *) *stack)
{
	struct bdev_io *ordered = NULL;

	for (struct bdev_io *io = atomic_exchange(stack, NULL), *older; io; io = older) {
		older = io->next;
		io->next = ordered;
		ordered = io;
	}
	return ordered;
}

/* ---- On reactors ---- */

/* With no cache, the cluster answers a write when it is durable, and a flush has nothing to do. */
void ceph_submit(void *context, struct bdev_io *io)
{
	struct ceph_channel *channel = context;

	if (io->op == BDEV_OP_FLUSH) {
		bdev_io_complete(io, ceph_is_fenced(channel->device) ? -EIO : 0);
		return;
	}
	request_of(io)->channel = channel;
	io->next = channel->newest;
	if (!channel->newest)
		channel->oldest = io;
	channel->newest = io;
}

void ceph_commit(void *context)
{
	struct ceph_channel *channel = context;
	struct ceph_device *device = channel->device;

	if (!channel->newest)
		return;
	if (push(&device->incoming, channel->newest, channel->oldest))
		sem_post(&device->has_incoming);
	channel->newest = NULL;
	core_patience_forgo(); /* the submitter may need this very core */
}

static void complete_ended(void *context)
{
	struct ceph_channel *channel = context;

	for (struct bdev_io *io = take_all(&channel->ended), *next; io; io = next) {
		next = io->next;
		bdev_io_complete(io, request_of(io)->status);
	}
}

/* ---- On the submitter, and on the library's threads ---- */

static uint64_t cost_of(const struct ceph_device *device, const struct bdev_io *io)
{
	return (io->op <= BDEV_OP_WRITE ? io->length : 0) +
	       (1 + io->length / device->object_size) * OBJECT_COST;
}

static void end(struct bdev_io *io, int status)
{
	struct ceph_request *request = request_of(io);
	struct ceph_channel *channel = request->channel;
	struct ceph_device *device = channel->device;

	if (status == CEPH_BLOCKLISTED)
		ceph_note_blocklisted(device);
	else if (status < 0 && !ceph_is_fenced(device) && core_ratelimit_pass(&device->log_limit))
		core_log(CORE_LOG_ERROR, "bdev %s: %s failed a request: %s", device->name,
			 device->uri, strerror(-status));
	request->status = status < 0 ? -EIO : 0;

	pthread_mutex_lock(&device->lock);
	TAILQ_REMOVE(&device->in_flight, request, link);
	device->in_flight_bytes -= cost_of(device, io);
	pthread_cond_signal(&device->may_submit);
	pthread_mutex_unlock(&device->lock);

	/* Only this message takes the request, so the channel lasts until it is sent. */
	if (push(&channel->ended, io, io))
		while (core_reactor_send(channel->reactor, complete_ended, channel) < 0)
			usleep(RING_FULL_USEC);
}

static void hear_completion(rbd_completion_t completion, void *arg)
{
	struct bdev_io *io = arg;
	ssize_t result = ceph.rbd_aio_get_return_value(completion);
	bool is_short = io->op == BDEV_OP_READ && result >= 0 && (uint64_t)result != io->length;

	ceph.rbd_aio_release(completion);
	/* A read is cut short where the image has shrunk. */
	end(io, is_short ? -ERANGE : (int)CORE_MIN(result, 0));
}

static int call_library(rbd_image_t image, const struct bdev_io *io, rbd_completion_t completion)
{
	switch (io->op) {
	case BDEV_OP_READ:
		return ceph.rbd_aio_readv(image, io->iov, io->iov_count, io->offset, completion);
	case BDEV_OP_WRITE:
		return ceph.rbd_aio_writev(image, io->iov, io->iov_count, io->offset, completion);
	case BDEV_OP_DISCARD:
		return ceph.rbd_aio_discard(image, io->offset, io->length, completion);
	default:
		return ceph.rbd_aio_write_zeroes(
			image, io->offset, io->length, completion,
			io->flags & BDEV_IO_UNMAP ? 0 : RBD_WRITE_ZEROES_FLAG_THICK_PROVISION, 0);
	}
}

static void admit(struct ceph_device *device, struct bdev_io *io)
{
	CORE_LOCK_SCOPE(&device->lock);

	while (device->in_flight_bytes + cost_of(device, io) > IN_FLIGHT_MAX)
		pthread_cond_wait(&device->may_submit, &device->lock);
	while (device->pause_count && ceph_wait(device, &device->may_submit, device->pause_end_ns))
		continue;
	device->in_flight_bytes += cost_of(device, io);
	request_of(io)->sent_ns = core_clock();
	TAILQ_INSERT_TAIL(&device->in_flight, request_of(io), link);
}

static void send_request(struct ceph_device *device, struct bdev_io *io)
{
	rbd_completion_t completion;

	admit(device, io);

	int rc = ceph_is_fenced(device) ? -EIO : 0;

	if (rc == 0 && device->awaits_predecessor && io->op != BDEV_OP_READ)
		rc = ceph_writers_succeed(device);
	rc = rc ?: ceph.rbd_aio_create_completion(io, hear_completion, &completion);
	if (rc == 0 && (rc = call_library(device->image, io, completion)) < 0)
		ceph.rbd_aio_release(completion);
	if (rc < 0)
		end(io, rc);
}

/* Being woken for no request is the sign to stop. */
static void *run_submitter(void *arg)
{
	struct ceph_device *device = arg;

	for (;;) {
		while (sem_wait(&device->has_incoming) < 0)
			continue;

		struct bdev_io *io = take_all(&device->incoming);

		if (!io)
			return NULL;
		for (struct bdev_io *next; io; io = next) {
			next = io->next;
			send_request(device, io);
		}
	}
}

/* ---- On control threads ---- */

int ceph_submitter_start(struct ceph_device *device)
{
	return core_thread_start(&device->submitter, "rbd-submit", run_submitter, device);
}

void ceph_submitter_stop(struct ceph_device *device)
{
	sem_post(&device->has_incoming);
	pthread_join(device->submitter, NULL);
}

void ceph_submitter_pause(struct ceph_device *device, uint64_t end_ns)
{
	CORE_LOCK_SCOPE(&device->lock);

	device->pause_count++;
	device->pause_end_ns = CORE_MAX(device->pause_end_ns, end_ns);
}

void ceph_submitter_resume(struct ceph_device *device)
{
	CORE_LOCK_SCOPE(&device->lock);

	device->pause_count--;
	pthread_cond_signal(&device->may_submit);
}

uint64_t ceph_oldest_request_ns(const struct ceph_device *device)
{
	return TAILQ_EMPTY(&device->in_flight) ? 0 : TAILQ_FIRST(&device->in_flight)->sent_ns;
}

int ceph_channel_open(void *device, struct core_reactor *reactor, void **opened)
{
	struct ceph_channel *channel = *opened = core_alloc_lines(sizeof *channel);

	if (!channel)
		return core_fail(-ENOMEM, "out of memory for a channel to Ceph");
	channel->device = device;
	channel->reactor = reactor;
	return 0;
}

void ceph_channel_close(void *device, void *channel)
{
	free(channel);
}
