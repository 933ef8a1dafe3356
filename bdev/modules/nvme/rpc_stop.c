/* The end of NVMe controllers when the server stops. */
#include <unistd.h>

#include "bdev/modules/nvme/rpc.h"

/* At shutdown, how long requests get to end: on a controller that is down, and on any. */
#define DOWN_GRACE_NS (2 * CORE_SEC)
#define LIVE_GRACE_NS (60 * CORE_SEC)
#define WATCH_STEP_US 10000

/* Owned by the main thread. */
static struct {
	pthread_t thread;
	bool running;
	bool done; /* the thread reads it */
} watch;

static void detach_stuck(bool live_too)
{
	NVME_RPC_AUTO_LIST struct bdev_nvme_ctrlr_info *list = NULL;

	bdev_nvme_list(NULL, &list);
	for (const struct bdev_nvme_ctrlr_info *item = list; item; item = item->next) {
		bool live = false;

		for (unsigned i = 0; i < item->path_count; i++)
			live |= item->paths[i].state == NVME_CTRLR_LIVE &&
				!item->paths[i].absent_namespaces;
		if ((!live || live_too) && bdev_nvme_detach(item->name, NULL) == 0)
			core_log(CORE_LOG_WARNING,
				 "nvme controller %s does not answer; stopping without it",
				 item->name);
	}
}

static void *watch_shutdown(void *unused)
{
	uint64_t start = core_clock();

	while (!__atomic_load_n(&watch.done, __ATOMIC_RELAXED)) {
		if (core_clock() - start >= DOWN_GRACE_NS)
			detach_stuck(core_clock() - start >= LIVE_GRACE_NS);
		usleep(WATCH_STEP_US);
	}
	return NULL;
}

void nvme_rpc_end_waits(void)
{
	if (!watch.running)
		watch.running =
			core_thread_start(&watch.thread, "nvme-stop", watch_shutdown, NULL) == 0;
}

void nvme_rpc_stop(void)
{
	__atomic_store_n(&watch.done, true, __ATOMIC_RELAXED);
	if (watch.running)
		pthread_join(watch.thread, NULL);
	watch.running = watch.done = false;
	nvme_discovery_stop_all();
	bdev_nvme_detach_all();
}
