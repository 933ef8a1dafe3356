/*
 * O_NONBLOCK is shared with the front end, which can clear it and fill the counter; and a write to
 * an eventfd has no flag of its own. Linux AIO signals one without ever waiting, but costs more.
 * So plain writes are used until a descriptor is found full: when it is handed over, or by a
 * watchdog, which interrupts a reactor that it finds inside one write twice in a row.
 */
#include "vhost/notify.h"

#include <errno.h>
#include <fcntl.h>
#include <libaio.h>
#include <poll.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/uio.h>
#include <time.h>

#include "core/core.h"

#define PERIOD_NS (25 * CORE_MSEC)

static struct watch {
	_Alignas(CORE_CACHE_LINE) atomic_uint edges; /* odd inside a write */
	unsigned last_seen;
} *watches;

static pthread_t watchdog;
static sem_t stopping;

/* It is never cleared, or a front end could have a reactor wait again and again. */
static atomic_bool wary;
static io_context_t context;

static void open_context(void)
{
	int rc = io_setup((int)core_reactor_count(), &context);

	if (rc < 0) {
		core_log(
			CORE_LOG_ERROR,
			"a front end filled a call descriptor, and can go on delaying other disks: "
			"no AIO context: %s; raise fs.aio-max-nr, and restart",
			strerrordesc_np(-rc));
		return;
	}
	core_log(CORE_LOG_WARNING,
		 "a front end filled a call descriptor; until the server restarts, "
		 "all interrupts go a slower way, which cannot block");
	wary = true;
}

static void become_wary(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, open_context);
}

void vhost_notify_prepare(int fd)
{
	fcntl(fd, F_SETFL, O_NONBLOCK);
	if (poll(&(struct pollfd){ fd, POLLOUT, 0 }, 1, 0) == 0)
		become_wary();
}

/* An eventfd is always readable or writable, so the poll ends at once, and its end is signalled. */
__attribute__((noinline)) static bool notify_warily(int fd)
{
	struct iocb request, *requests = &request;
	struct io_event event;
	uint64_t one = 1;

	io_prep_poll(&request, fd, POLLIN | POLLOUT);
	io_set_eventfd(&request, fd);
	if (io_submit(context, 1, &requests) == 1) {
		io_getevents(context, 1, 1, &event, &(struct timespec){ 0 });
		return true;
	}
	/* It is no eventfd. A pipe that is full holds a signal already. */
	return pwritev2(fd, &(struct iovec){ &one, sizeof one }, 1, -1, RWF_NOWAIT) >= 0 ||
	       errno == EAGAIN || errno == EPIPE;
}

bool vhost_notify(int fd)
{
	if (CORE_UNLIKELY(atomic_load_explicit(&wary, memory_order_acquire)))
		return notify_warily(fd);

	struct watch *own_watch = &watches[core_reactor_index(core_reactor_self())];
	unsigned edges = atomic_load_explicit(&own_watch->edges, memory_order_relaxed);

	atomic_store_explicit(&own_watch->edges, edges + 1, memory_order_relaxed);

	bool blocked = eventfd_write(fd, 1) < 0 && errno == EINTR;

	atomic_store_explicit(&own_watch->edges, edges + 2, memory_order_relaxed);
	if (CORE_UNLIKELY(blocked))
		become_wary();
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
