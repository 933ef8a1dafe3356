/*
 * O_NONBLOCK is shared with the front end, which can clear it and fill the counter; and Linux has
 * no other way to write an eventfd without waiting. So a watchdog interrupts a reactor that it
 * finds inside one write twice in a row.
 */
#include "vhost/notify.h"

#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <time.h>

#include "core/core.h"

#define PERIOD_NS (25 * CORE_MSEC)

static struct watch {
	_Alignas(CORE_CACHE_LINE) atomic_uint edges; /* odd inside a write */
	unsigned last_seen;
} *watches;

static pthread_t watchdog;
static sem_t stopping;

bool vhost_notify(int fd)
{
	struct watch *own_watch = &watches[core_reactor_index(core_reactor_self())];
	unsigned edges = atomic_load_explicit(&own_watch->edges, memory_order_relaxed);

	atomic_store_explicit(&own_watch->edges, edges + 1, memory_order_relaxed);

	bool blocked = eventfd_write(fd, 1) < 0 && errno == EINTR;

	atomic_store_explicit(&own_watch->edges, edges + 2, memory_order_relaxed);
	return !blocked;
}

static void *watch_reactors(void *unused)
{
	while (sem_trywait(&stopping) < 0) {
		nanosleep(&(struct timespec){ .tv_nsec = PERIOD_NS }, NULL);
		for (unsigned i = 0; i < core_reactor_count(); i++) {
			struct watch *watch = &watches[i];
			unsigned edges = watch->edges;

			if (edges % 2 && edges == watch->last_seen)
				pthread_kill(core_reactor_thread(core_reactor_at(i)),
					     CORE_INTERRUPT);
			watch->last_seen = edges;
		}
	}
	return NULL;
}

static void interrupt(int signal)
{
}

int vhost_notify_start(void)
{
	watches = core_alloc_lines(core_reactor_count() * sizeof *watches);
	if (!watches)
		return core_fail(-ENOMEM, "out of memory");
	sigaction(CORE_INTERRUPT, &(struct sigaction){ .sa_handler = interrupt }, NULL);
	sem_init(&stopping, 0, 0);
	return core_thread_start(&watchdog, "watchdog", watch_reactors, NULL);
}

void vhost_notify_stop(void)
{
	sem_post(&stopping);
	pthread_join(watchdog, NULL);
	free(watches);
}
