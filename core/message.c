/* Messages: how every other thread reaches a reactor. */
#include <assert.h>
#include <errno.h>
#include <semaphore.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "core/reactor.h"
#include "core/ring.h"

#define RING_SIZE 4096
#define BATCH 64

struct message {
	void (*function)(void *);
	void *arg;
};

int core_messages_create(struct core_reactor *reactor)
{
	pthread_mutex_init(&reactor->control_senders, NULL);
	reactor->messages = core_ring_create(RING_SIZE, sizeof(struct message));
	return reactor->messages ? 0 : -ENOMEM;
}

bool core_messages_run(struct core_reactor *reactor)
{
	struct message message;

	if (CORE_LIKELY(core_ring_empty(reactor->messages)))
		return false;
	for (int i = 0; i < BATCH && core_ring_pop(reactor->messages, &message, sizeof message);
	     i++)
		message.function(message.arg);
	return true;
}

/*
 * A sender pushes and then reads `sleeping`; the reactor sets it and then reads the ring. Each side
 * has a full fence between the two: without one, both could miss the other's store, and the reactor
 * would sleep on a message.
 */
bool core_messages_arm(struct core_reactor *reactor)
{
	atomic_store_explicit(&reactor->sleeping, true, memory_order_relaxed);
	core_full_fence();
	return core_ring_empty(reactor->messages);
}

void core_messages_disarm(struct core_reactor *reactor)
{
	atomic_store_explicit(&reactor->sleeping, false, memory_order_relaxed);
}

/*
 * The ring's senders finish in the order that they began, and spin until then. Threads that share
 * a core would spin away whole time slices behind each other, so they queue on a lock instead.
 */
static bool push(struct core_reactor *reactor, struct message *message)
{
	if (core_reactor_self())
		return core_ring_push(reactor->messages, message, sizeof *message);

	CORE_LOCK_SCOPE(&reactor->control_senders);
	return core_ring_push(reactor->messages, message, sizeof *message);
}

int core_reactor_send(struct core_reactor *reactor, void (*function)(void *), void *arg)
{
	struct message message = { function, arg };

	if (!push(reactor, &message))
		return -EAGAIN;
	core_full_fence();
	if (atomic_load_explicit(&reactor->sleeping, memory_order_relaxed) &&
	    atomic_exchange(&reactor->sleeping, false))
		eventfd_write(reactor->wake_fd, 1);
	return 0;
}

void core_messages_post(struct core_reactor *reactor, void (*function)(void *), void *arg)
{
	while (core_reactor_send(reactor, function, arg) < 0)
		usleep(100);
}

struct call {
	void (*function)(void *);
	void *arg;
	sem_t returned;
};

static void run_call(void *arg)
{
	struct call *call = arg;

	call->function(call->arg);
	sem_post(&call->returned);
}

void core_reactor_call(struct core_reactor *reactor, void (*function)(void *), void *arg)
{
	struct call call = { .function = function, .arg = arg };

	if (core_reactor_self() == reactor) {
		function(arg);
		return;
	}
	assert(!core_reactor_self());
	sem_init(&call.returned, 0, 0);
	core_messages_post(reactor, run_call, &call);
	while (sem_wait(&call.returned) < 0) {
	}
	sem_destroy(&call.returned);
}

void core_reactors_call(void (*function)(void *), void *arg)
{
	for (unsigned i = 0; i < core_reactor_count(); i++)
		core_reactor_call(core_reactor_at(i), function, arg);
}
