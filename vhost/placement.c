#include "vhost/placement.h"

#include <errno.h>
#include <stdio.h>

#include "vhost/session.h"

/* How long a caller waits for a session's thread, which may itself be waiting for storage. */
#define CALLER_PATIENCE_NS (3 * CORE_SEC)

bool vhost_placement_ask(struct vhost_session *session, struct vhost_placement *placement, int cpu)
{
	if (placement->state != VHOST_PLACED)
		return false;
	placement->state = VHOST_MOVE_ASKED;
	placement->cpu = cpu;
	session->has_moves = true;
	pthread_cond_signal(&session->changed);
	return true;
}

/* Returns the index of a ring that is to move, or -1. */
static int begin_next(struct vhost_session *session)
{
	CORE_LOCK_SCOPE(&vhost_lock);

	for (unsigned i = 0; i < session->device.ring_end; i++) {
		struct vhost_vring *ring = session->device.rings[i];

		if (ring && ring->placement.state == VHOST_MOVE_ASKED) {
			ring->placement.state = VHOST_MOVE_UNDER_WAY;
			return (int)i;
		}
	}
	session->has_moves = false;
	return -1;
}

void vhost_placement_carry_out(struct vhost_session *session)
{
	int index = begin_next(session);

	if (index < 0)
		return;

	struct vhost_controller *controller = session->controller;
	struct vhost_vring *ring = session->device.rings[index];
	struct vhost_placement *placement = &ring->placement;
	unsigned from = ring->status.reactor;
	int rc = ring->queue ? vhost_queue_move(ring->queue, placement->cpu)
			     : core_fail(-EBUSY, "its front end has stopped it");
	bool has_moved = ring->status.reactor != from;

	if (has_moved)
		core_log(CORE_LOG_INFO, "disk %s: queue %d has moved to core %d",
			 controller->info.name, index, placement->cpu);
	else if (rc < 0)
		core_log(CORE_LOG_INFO, "disk %s: queue %d cannot move to core %d: %s",
			 controller->info.name, index, placement->cpu, core_error());

	CORE_LOCK_SCOPE(&vhost_lock);
	placement->state = VHOST_PLACED;
	placement->result = rc;
	snprintf(placement->error, sizeof placement->error, "%s", rc < 0 ? core_error() : "");
	placement->moves += has_moved;
	controller->queue_moves += has_moved;
	pthread_cond_broadcast(&vhost_controller_changed);
}

/* The session that holds the disk. The caller holds the lock. */
static int find_session(const char *name, struct vhost_session **session)
{
	struct vhost_controller *controller = vhost_controller_find(name);

	if (!controller)
		return -ENODEV;
	if (!(*session = TAILQ_FIRST(&controller->sessions)))
		return core_fail(-ENOENT, "disk %s has no guest, and so no queues", name);
	return 0;
}

static int check_move(const struct vhost_session *session, unsigned index, unsigned cpu)
{
	const struct vhost_controller_info *disk = &session->controller->info;
	const struct vhost_vring *ring =
		index < VHOST_MAX_QUEUES ? session->device.rings[index] : NULL;
	char mask[CORE_CPUSET_TEXT_MAX];

	if (cpu >= CPU_SETSIZE || !CPU_ISSET(cpu, &disk->cpumask))
		return core_fail(-EINVAL, "disk %s may not use core %u; choose from mask 0x%s",
				 disk->name, cpu, core_cpuset_format(&disk->cpumask, mask));
	if (!ring || !ring->status.running)
		return core_fail(-ENOENT,
				 "disk %s: queue %u is not running; `ferrulectl show` lists "
				 "those that are",
				 disk->name, index);
	return 0;
}

/* It looks the ring up again after each wait, since the session may have ended. */
int vhost_controller_move_queue(const char *name, unsigned index, unsigned cpu)
{
	struct timespec end = core_time_in(CALLER_PATIENCE_NS);
	CORE_LOCK_SCOPE(&vhost_lock);
	bool has_asked = false, is_late = false;
	unsigned asked_session = 0;

	for (;;) {
		struct vhost_session *session;
		int rc = find_session(name, &session) ?: check_move(session, index, cpu);

		if (rc < 0)
			return rc;

		struct vhost_placement *placement = &session->device.rings[index]->placement;
		bool is_ours =
			has_asked && session->id == asked_session && placement->cpu == (int)cpu;

		if (is_ours && placement->state == VHOST_PLACED)
			return placement->result == 0
				       ? 0
				       : core_fail(placement->result,
						   "disk %s: queue %u cannot move: %s", name, index,
						   placement->error);
		if (is_late) {
			if (is_ours && placement->state == VHOST_MOVE_ASKED) {
				placement->state = VHOST_PLACED;
				placement->cpu = -1;
			}
			return core_fail(-EBUSY,
					 "disk %s: queue %u has not moved, as the disk is waiting "
					 "for its storage; try again",
					 name, index);
		}
		if (!is_ours) {
			has_asked = vhost_placement_ask(session, placement, (int)cpu);
			asked_session = session->id;
		}
		is_late = pthread_cond_clockwait(&vhost_controller_changed, &vhost_lock,
						 CLOCK_MONOTONIC, &end) != 0;
	}
}

unsigned vhost_controller_list_queues(const char *name,
				      struct vhost_queue_info list[VHOST_MAX_QUEUES])
{
	CORE_LOCK_SCOPE(&vhost_lock);
	struct vhost_session *session;
	unsigned count = 0;

	if (find_session(name, &session) < 0)
		return 0;
	for (unsigned i = 0; i < session->device.ring_end; i++) {
		const struct vhost_vring *ring = session->device.rings[i];

		if (ring && ring->status.running)
			list[count++] = (struct vhost_queue_info){
				.index = i,
				.cpu = core_reactor_cpu(core_reactor_at(ring->status.reactor)),
				.in_flight = ring->status.in_flight,
				.moves = ring->placement.moves,
			};
	}
	return count;
}
