#include "app/stop_watch.h"

#include <semaphore.h>
#include <string.h>
#include <time.h>

#include "bdev/bdev.h"
#include "vhost/queue.h"

#define PATIENCE_NS (500 * CORE_MSEC)
#define PERIOD_NS (100 * CORE_MSEC)

static pthread_t thread;
static bool running;
static sem_t stopped;
static int exit_status;

static bool next_server_waits_or_fences(const char *module)
{
	return strcmp(module, "aio") == 0 || strcmp(module, "uring") == 0 ||
	       strcmp(module, "rbd") == 0;
}

/* Returns whether there was any. */
static bool log_busy_bdevs(void)
{
	struct bdev **list = bdev_list();
	bool found = false;

	for (struct bdev **bdev = list; bdev && *bdev; bdev++) {
		struct bdev_health health;
		struct bdev_stats stats;
		struct bdev_info info;

		bdev_get_info(*bdev, &info);
		if (!next_server_waits_or_fences(info.module))
			continue;
		bdev_get_stats(*bdev, &stats);
		bdev_get_health(*bdev, &health);

		bool is_stalled = health.troubles & 1U << BDEV_TROUBLE_STALLED;

		if (stats.in_flight)
			core_log(CORE_LOG_WARNING,
				 "bdev %s: its storage still holds %llu requests; stopping without "
				 "them, for the next server to send again",
				 info.name, (unsigned long long)stats.in_flight);
		else if (is_stalled) /* a call, such as for a snapshot, may be waiting for it */
			core_log(CORE_LOG_WARNING,
				 "bdev %s: its storage is stalled; stopping without it", info.name);
		found |= stats.in_flight || is_stalled;
	}
	if (list)
		bdev_list_free(list);
	return found;
}

static void *watch(void *unused)
{
	for (uint64_t wait_ns = PATIENCE_NS;; wait_ns = PERIOD_NS) {
		struct timespec next = core_time_in(wait_ns);

		if (sem_clockwait(&stopped, CLOCK_MONOTONIC, &next) == 0)
			return NULL;
		if (vhost_queues_can_resume() && log_busy_bdevs()) {
			core_log_flush();
			_exit(exit_status);
		}
	}
}

void stop_watch_start(int status)
{
	exit_status = status;
	sem_init(&stopped, 0, 0);
	running = core_thread_start(&thread, "stop-watch", watch, NULL) == 0;
}

void stop_watch_stop(void)
{
	sem_post(&stopped);
	if (running)
		pthread_join(thread, NULL);
}
