/*
 * A reactor's load is measured, and a queue's part of it is not: that would take a clock for each
 * request. So the part is estimated, and each move corrects the estimate.
 */
#include "vhost/balance.h"

#include <limits.h>

/* Below this load, queues that share a reactor seldom wait for each other. */
#define CROWDED_PERCENT 50
/* A move must leave its destination this much less busy than its source was. */
#define MARGIN_PERCENT 10

struct scene {
	uint64_t tick;
	struct vhost_balance_reactor *reactors;
	unsigned reactor_count;
	struct vhost_balance_queue *queues, *queues_end;
};

static bool has_home(const struct vhost_balance_reactor *reactors, unsigned count,
		     const struct vhost_balance_queue *queue)
{
	for (unsigned i = 0; queue->numa_node >= 0 && i < count; i++)
		if (reactors[i].numa_node == queue->numa_node &&
		    CPU_ISSET(reactors[i].cpu, queue->allowed))
			return true;
	return false;
}

/* As after its disk has moved to another drive. */
static bool is_astray(const struct vhost_balance_reactor *reactors, unsigned count,
		      const struct vhost_balance_queue *queue)
{
	return reactors[queue->reactor].numa_node != queue->numa_node &&
	       has_home(reactors, count, queue);
}

bool vhost_balance_is_needed(const struct vhost_balance_reactor *reactors, unsigned reactor_count,
			     const struct vhost_balance_queue *queues, size_t queue_count)
{
	bool is_used[CPU_SETSIZE] = { false };

	for (const struct vhost_balance_queue *queue = queues; queue < queues + queue_count;
	     queue++) {
		if (is_used[queue->reactor] || is_astray(reactors, reactor_count, queue))
			return true;
		is_used[queue->reactor] = true;
	}
	return false;
}

static bool is_settled(const struct vhost_balance_reactor *reactor)
{
	return reactor->seen.ticks >= VHOST_BALANCE_WINDOW;
}

static void observe_reactor(struct vhost_balance_reactor *reactor, uint64_t tick)
{
	reactor->seen.loads[tick % VHOST_BALANCE_WINDOW] = CORE_MIN(reactor->load, 100);
	reactor->seen.ticks += !is_settled(reactor);
	reactor->seen.least = 100;
	reactor->seen.most = reactor->seen.queues = 0;
	reactor->seen.requests = 0;
	for (unsigned i = 0; i < VHOST_BALANCE_WINDOW; i++) {
		reactor->seen.least = CORE_MIN(reactor->seen.least, reactor->seen.loads[i]);
		reactor->seen.most = CORE_MAX(reactor->seen.most, reactor->seen.loads[i]);
	}
}

static bool is_steady(const struct vhost_balance_queue *queue)
{
	return queue->memory->active_ticks >= VHOST_BALANCE_WINDOW;
}

static void observe_queue(const struct scene *scene, struct vhost_balance_queue *queue)
{
	struct vhost_balance_reactor *reactor = &scene->reactors[queue->reactor];
	struct vhost_balance_memory *memory = queue->memory;

	if (memory->tick + 1 != scene->tick)
		memory->active_ticks = 0;
	memory->tick = scene->tick;
	memory->active_ticks += !is_steady(queue);
	queue->destination = VHOST_BALANCE_STAY;
	if (is_steady(queue)) {
		reactor->seen.queues++;
		reactor->seen.requests += queue->requests;
	}
}

static bool is_crowded(const struct vhost_balance_reactor *reactor)
{
	return is_settled(reactor) && reactor->seen.queues > 1 &&
	       reactor->seen.least >= CROWDED_PERCENT;
}

static bool is_vacant(const struct vhost_balance_reactor *reactor)
{
	return reactor->seen.queues == 0 && reactor->seen.most <= MARGIN_PERCENT;
}

/* What its new reactor has gained is the queue's own load. */
static void learn_from_move(const struct scene *scene, const struct vhost_balance_queue *queue)
{
	const struct vhost_balance_reactor *reactor = &scene->reactors[queue->reactor];
	struct vhost_balance_memory *memory = queue->memory;

	if (!memory->moved_tick || scene->tick != memory->moved_tick + VHOST_BALANCE_WINDOW ||
	    queue->reactor != memory->sent_to || reactor->seen.most < memory->load_there)
		return;
	memory->known_load = reactor->seen.most - memory->load_there;
	memory->known_requests = queue->requests;
}

static bool may_move(const struct scene *scene, const struct vhost_balance_queue *queue)
{
	return is_steady(queue) &&
	       scene->tick >= queue->memory->moved_tick + queue->memory->rest_ticks;
}

/* The least busy of the other reactors that it may use. One that has just changed is passed over.
 */
static unsigned find_destination(const struct scene *scene, const struct vhost_balance_queue *queue)
{
	bool is_bound = has_home(scene->reactors, scene->reactor_count, queue);
	unsigned best = VHOST_BALANCE_STAY;

	for (unsigned i = 0; i < scene->reactor_count; i++) {
		const struct vhost_balance_reactor *reactor = &scene->reactors[i];

		if (i != queue->reactor && is_settled(reactor) &&
		    CPU_ISSET(reactor->cpu, queue->allowed) &&
		    (!is_bound || reactor->numa_node == queue->numa_node) &&
		    (best == VHOST_BALANCE_STAY ||
		     reactor->seen.most < scene->reactors[best].seen.most))
			best = i;
	}
	return best;
}

/* Its rest doubles with each move, and is short again once it has stayed put for long. */
static void send_to(const struct scene *scene, struct vhost_balance_queue *queue, unsigned to)
{
	struct vhost_balance_memory *memory = queue->memory;
	bool was_calm = scene->tick - memory->moved_tick >= 4ULL * memory->rest_ticks;

	memory->rest_ticks = was_calm ? VHOST_BALANCE_REST_MIN
				      : CORE_MIN(2 * memory->rest_ticks, VHOST_BALANCE_REST_MAX);
	memory->moved_tick = scene->tick;
	memory->load_there = scene->reactors[to].seen.least;
	queue->destination = memory->sent_to = to;
	scene->reactors[to].seen.ticks = 0;
}

/*
 * Its part by the count of requests. Few may be costly ones, so it is no less than an equal part,
 * nor than a move has shown while it did much the same.
 */
static unsigned estimate_load(const struct vhost_balance_reactor *reactor,
			      const struct vhost_balance_queue *queue)
{
	const struct vhost_balance_memory *memory = queue->memory;
	uint64_t load = reactor->seen.least;
	unsigned part = CORE_MAX(load / reactor->seen.queues,
				 load * queue->requests / reactor->seen.requests);
	bool is_known = queue->requests <= 4ULL * memory->known_requests &&
			memory->known_requests <= 4ULL * queue->requests;

	return is_known ? CORE_MAX(part, memory->known_load) : part;
}

/*
 * Moves the queue that leaves the busier of the two reactors least busy, and returns whether one
 * could move. `load` is what the source is thought to have left.
 */
static bool move_best(const struct scene *scene, unsigned from, unsigned load)
{
	const struct vhost_balance_reactor *source = &scene->reactors[from];
	struct vhost_balance_queue *best = NULL;
	unsigned best_peak = UINT_MAX;

	for (struct vhost_balance_queue *queue = scene->queues; queue < scene->queues_end;
	     queue++) {
		if (queue->reactor != from || !may_move(scene, queue))
			continue;

		unsigned to = find_destination(scene, queue), part = estimate_load(source, queue);

		if (to == VHOST_BALANCE_STAY)
			continue;

		unsigned there = scene->reactors[to].seen.most + part;

		/* However wrong the estimate is, a queue loses nothing where it is alone. */
		if (there + MARGIN_PERCENT > load && !is_vacant(&scene->reactors[to]))
			continue;

		unsigned peak = CORE_MAX(there, load - CORE_MIN(part, load));

		if (!best || peak < best_peak ||
		    (peak == best_peak && queue->requests > best->requests)) {
			best = queue;
			best_peak = peak;
		}
	}
	if (!best)
		return false;
	send_to(scene, best, find_destination(scene, best));
	return true;
}

static void relieve(const struct scene *scene, unsigned from)
{
	struct vhost_balance_reactor *source = &scene->reactors[from];
	unsigned load = source->seen.least, left = source->seen.queues;

	while (left > 1 && load >= CROWDED_PERCENT && move_best(scene, from, load))
		load = source->seen.least * --left / source->seen.queues;
	if (left < source->seen.queues)
		source->seen.ticks = 0;
}

static void send_home(const struct scene *scene, struct vhost_balance_queue *queue)
{
	unsigned to = find_destination(scene, queue);

	if (to == VHOST_BALANCE_STAY)
		return;
	send_to(scene, queue, to);
	scene->reactors[queue->reactor].seen.ticks = 0;
}

void vhost_balance(uint64_t tick, struct vhost_balance_reactor *reactors, unsigned reactor_count,
		   struct vhost_balance_queue *queues, size_t queue_count)
{
	const struct scene scene = { tick, reactors, reactor_count, queues, queues + queue_count };

	for (unsigned i = 0; i < reactor_count; i++)
		observe_reactor(&reactors[i], tick);
	for (size_t i = 0; i < queue_count; i++)
		observe_queue(&scene, &queues[i]);
	for (size_t i = 0; i < queue_count; i++)
		learn_from_move(&scene, &queues[i]);
	for (size_t i = 0; i < queue_count; i++)
		if (may_move(&scene, &queues[i]) && is_astray(reactors, reactor_count, &queues[i]))
			send_home(&scene, &queues[i]);
	for (unsigned i = 0; i < reactor_count; i++)
		if (is_crowded(&reactors[i]))
			relieve(&scene, i);
}
