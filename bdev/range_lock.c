#include "bdev/range_lock.h"

/* ---- Under the mutex ---- */

static bool overlap(const struct bdev_range *a, const struct bdev_range *b)
{
	return a->start < b->end && b->start < a->end;
}

static void grant_if_free(const struct bdev_range_lock *lock, struct bdev_range *range)
{
	if (range->blockers > 0 || lock->bypassing > 0)
		return;
	STAILQ_INSERT_TAIL(&range->port->granted, range, port_link);
	range->port->has_news = true;
}

static void add_range(struct bdev_range_lock *lock, struct bdev_range *range)
{
	const struct bdev_range *earlier;
	struct bdev_range_port *port;

	if (!lock->in_use) {
		lock->in_use = true;
		LIST_FOREACH(port, &lock->ports, link)
			port->has_news |= port->bypassing;
	}
	range->blockers = 0;
	TAILQ_FOREACH(earlier, &lock->ranges, link)
		range->blockers += overlap(earlier, range);
	TAILQ_INSERT_TAIL(&lock->ranges, range, link);
	grant_if_free(lock, range);
}

static void remove_range(struct bdev_range_lock *lock, struct bdev_range *range)
{
	for (struct bdev_range *later = range; (later = TAILQ_NEXT(later, link));) {
		if (overlap(range, later)) {
			later->blockers--;
			grant_if_free(lock, later);
		}
	}
	TAILQ_REMOVE(&lock->ranges, range, link);
}

static void end_bypass(struct bdev_range_port *port)
{
	struct bdev_range_lock *lock = port->lock;
	struct bdev_range *range;

	if (!port->bypassing)
		return;
	port->bypassing = false;
	lock->bypassing--;
	TAILQ_FOREACH(range, &lock->ranges, link)
		grant_if_free(lock, range);
}

/* On the port's reactor, with or without the mutex. */
static void wake(void *arg)
{
	struct bdev_range_port *port = arg;

	if (!port->closed)
		core_task_defer(&port->task);
}

/* Returns false if a reactor had no room for the message. */
static bool wake_ports(struct bdev_range_lock *lock)
{
	struct bdev_range_port *port;
	bool all = true;

	LIST_FOREACH(port, &lock->ports, link) {
		if (port->has_news && !port->woken) {
			port->woken = core_reactor_send(port->reactor, wake, port) == 0;
			all &= port->woken;
		}
	}
	return all;
}

/* Hands in the port's releases and requests. The releases stay in their queue. */
static void hand_in(struct bdev_range_port *port)
{
	struct bdev_range *range;

	STAILQ_FOREACH(range, &port->to_release, port_link)
		remove_range(port->lock, range);
	while ((range = STAILQ_FIRST(&port->to_acquire))) {
		STAILQ_REMOVE_HEAD(&port->to_acquire, port_link);
		add_range(port->lock, range);
	}
}

/* ---- On the port's reactor ---- */

static void report(struct bdev_range_port *port, struct bdev_range_queue *ranges,
		   void (*callback)(struct bdev_range_port *port, struct bdev_range *range))
{
	for (struct bdev_range *range = STAILQ_FIRST(ranges), *next; range; range = next) {
		next = STAILQ_NEXT(range, port_link);
		callback(port, range);
	}
}

/* Runs once a batch. */
static void exchange(struct core_task *task)
{
	struct bdev_range_port *port = CORE_CONTAINER_OF(task, struct bdev_range_port, task);
	struct bdev_range_queue granted = STAILQ_HEAD_INITIALIZER(granted);
	struct bdev_range_queue released = STAILQ_HEAD_INITIALIZER(released);
	struct bdev_range_lock *lock = port->lock;

	if (pthread_mutex_trylock(&lock->mutex) != 0) {
		core_task_defer(task);
		return;
	}
	if (port->bypass_ended)
		end_bypass(port);
	hand_in(port);
	STAILQ_CONCAT(&released, &port->to_release);
	STAILQ_CONCAT(&granted, &port->granted);

	bool recalled = port->has_news && port->bypassing;

	port->has_news = port->woken = false;
	if (!wake_ports(lock))
		core_task_defer(task);
	pthread_mutex_unlock(&lock->mutex);

	if (recalled)
		port->ops->recalled(port);
	report(port, &granted, port->ops->granted);
	report(port, &released, port->ops->released);
}

void bdev_range_acquire(struct bdev_range_port *port, struct bdev_range *range)
{
	range->port = port;
	STAILQ_INSERT_TAIL(&port->to_acquire, range, port_link);
	core_task_defer(&port->task);
}

void bdev_range_release(struct bdev_range *range)
{
	STAILQ_INSERT_TAIL(&range->port->to_release, range, port_link);
	core_task_defer(&range->port->task);
}

void bdev_range_port_end_bypass(struct bdev_range_port *port)
{
	port->bypass_ended = true;
	wake(port);
}

/* ---- On control threads ---- */

void bdev_range_lock_init(struct bdev_range_lock *lock)
{
	*lock = (struct bdev_range_lock){ .mutex = PTHREAD_MUTEX_INITIALIZER };
	TAILQ_INIT(&lock->ranges);
}

bool bdev_range_port_open(struct bdev_range_port *port, struct bdev_range_lock *lock,
			  struct core_reactor *reactor, const struct bdev_range_port_ops *ops)
{
	port->ops = ops;
	port->lock = lock;
	port->reactor = reactor;
	port->task.run = exchange;
	STAILQ_INIT(&port->to_acquire);
	STAILQ_INIT(&port->to_release);
	STAILQ_INIT(&port->granted);

	CORE_LOCK_SCOPE(&lock->mutex);
	port->bypassing = !lock->in_use;
	lock->bypassing += port->bypassing;
	LIST_INSERT_HEAD(&lock->ports, port, link);
	return port->bypassing;
}

static void leave_reactor(void *arg)
{
	struct bdev_range_port *port = arg;

	port->closed = true;
	core_task_cancel(&port->task);
}

/* Hands in what the reactor had not, and unlinks the port. */
static void leave_lock(struct bdev_range_port *port)
{
	CORE_LOCK_SCOPE(&port->lock->mutex);

	end_bypass(port);
	hand_in(port);
	LIST_REMOVE(port, link);
}

static bool try_to_wake_ports(struct bdev_range_lock *lock)
{
	CORE_LOCK_SCOPE(&lock->mutex);
	return wake_ports(lock);
}

void bdev_range_port_close(struct bdev_range_port *port)
{
	core_reactor_call(port->reactor, leave_reactor, port);
	leave_lock(port);
	while (!try_to_wake_ports(port->lock))
		sched_yield();
	/* Messages run in order, so after this call none that names the port is left. */
	core_reactor_call(port->reactor, leave_reactor, port);
}
