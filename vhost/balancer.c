#include "vhost/balancer.h"

#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

#include "vhost/session.h"

static pthread_t thread;
static sem_t stopping;
static atomic_bool is_enabled = true;

/* The thread's own. */
static struct vhost_balance_reactor *reactors;
static struct reading {
	uint64_t busy_ns, total_ns;
} *readings;
static struct vhost_balance_queue *queues;
static size_t queue_count, queue_room;

void vhost_set_balancing(bool enabled)
{
	is_enabled = enabled;
}

/* This wakes every reactor, so it is done only while a move is possible. */
static void read_loads(void)
{
	for (unsigned i = 0; i < core_reactor_count(); i++) {
		struct reading last = readings[i], *now = &readings[i];
		struct core_reactor_info info;

		core_reactor_get_info(core_reactor_at(i), &info);
		*now = (struct reading){ info.busy_ns,
					 info.busy_ns + info.spin_ns + info.sleep_ns };
		reactors[i].cpu = info.cpu;
		reactors[i].numa_node = info.numa_node;
		reactors[i].load =
			(now->busy_ns - last.busy_ns) * 100 / (now->total_ns - last.total_ns ?: 1);
	}
}

static bool make_room(void)
{
	size_t room = 2 * queue_room + 16;
	void *grown = reallocarray(queues, room, sizeof *queues);

	if (grown) {
		queues = grown;
		queue_room = room;
	}
	return grown;
}

/* Lists the queues that have completed a request since the last tick. */
static void survey(struct vhost_session *session)
{
	for (unsigned i = 0; i < session->device.ring_end; i++) {
		struct vhost_vring *ring = session->device.rings[i];

		if (!ring || !ring->status.running)
			continue;

		unsigned requests = ring->status.completed - ring->placement.completed;

		ring->placement.completed += requests;
		if (requests && (queue_count < queue_room || make_room()))
			queues[queue_count++] = (struct vhost_balance_queue){
				.allowed = &session->controller->info.cpumask,
				.numa_node = session->device.numa_node,
				.reactor = ring->status.reactor,
				.requests = requests,
				.memory = &ring->placement.memory,
				.owner = session,
			};
	}
}

/* Returns whether the next tick needs loads. */
static bool balance(uint64_t tick, bool has_loads)
{
	CORE_LOCK_SCOPE(&vhost_lock);
	struct vhost_controller *controller;

	queue_count = 0;
	TAILQ_FOREACH(controller, &vhost_controllers, link)
		if (!TAILQ_EMPTY(&controller->sessions))
			survey(TAILQ_FIRST(&controller->sessions));
	if (!queue_count ||
	    !vhost_balance_is_needed(reactors, core_reactor_count(), queues, queue_count))
		return false;
	if (!has_loads)
		return true;
	vhost_balance(tick, reactors, core_reactor_count(), queues, queue_count);
	for (const struct vhost_balance_queue *queue = queues; queue < queues + queue_count;
	     queue++)
		if (queue->destination != VHOST_BALANCE_STAY)
			vhost_placement_ask(
				queue->owner,
				CORE_CONTAINER_OF(queue->memory, struct vhost_placement, memory),
				reactors[queue->destination].cpu);
	return true;
}

static bool await_tick(void)
{
	struct timespec end = core_time_in(VHOST_BALANCE_TICK_NS);

	return sem_clockwait(&stopping, CLOCK_MONOTONIC, &end) < 0;
}

static void *run(void *unused)
{
	bool has_loads = false;

	for (uint64_t tick = 1; await_tick(); tick++) {
		bool had_loads = has_loads;

		if (had_loads)
			read_loads();
		has_loads = is_enabled && balance(tick, had_loads);
		if (has_loads && !had_loads) {
			memset(reactors, 0, core_reactor_count() * sizeof *reactors);
			read_loads();
		}
	}
	return NULL;
}

static void release(void)
{
	free(queues);
	free(readings);
	free(reactors);
	queues = NULL;
	readings = NULL;
	reactors = NULL;
	queue_room = 0;
}

int vhost_balancer_start(void)
{
	int rc;

	if (core_reactor_count() < 2)
		return 0;
	reactors = calloc(core_reactor_count(), sizeof *reactors);
	readings = calloc(core_reactor_count(), sizeof *readings);
	if (reactors && readings) {
		read_loads();
		sem_init(&stopping, 0, 0);
		rc = core_thread_start(&thread, "balancer", run, NULL);
	} else {
		rc = core_fail(-ENOMEM, "out of memory");
	}
	if (rc < 0)
		release();
	return rc;
}

void vhost_balancer_stop(void)
{
	if (!reactors)
		return;
	sem_post(&stopping);
	pthread_join(thread, NULL);
	release();
}
