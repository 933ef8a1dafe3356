/* The target's start and stop, and the thread that watches its bdevs and controllers. */
#include "nvmf_target/target.h"

#include <semaphore.h>
#include <time.h>

#define CAPSULE_DATA_MIN 8192 /* what every admin queue must take */
#define CAPSULE_DATA_MAX (64 * CORE_KIB)
#define TRANSFER_MIN (64 * CORE_KIB) /* hosts read the ANA log in one piece */

pthread_mutex_t nvmf_lock = PTHREAD_MUTEX_INITIALIZER;

const struct nvmf_limits nvmf_default_limits = {
	.queue_depth = 128,
	.io_queues = 127,
	.capsule_data = 8192,
	.max_transfer = 128 * CORE_KIB,
	.buffer_bytes = 4 * CORE_MIB,
	.host_timeout_ns = 30 * CORE_SEC,
};

static pthread_t watcher;
static sem_t news;
static bool watching; /* under the lock */

static uint32_t clamp(uint32_t value, uint32_t lowest, uint32_t highest)
{
	return CORE_MIN(CORE_MAX(value, lowest), highest);
}

void nvmf_limits_clamp(struct nvmf_limits *limits)
{
	uint32_t transfer = clamp(limits->max_transfer, TRANSFER_MIN, NVMF_TRANSFER_MAX);

	limits->queue_depth = clamp(limits->queue_depth, 32, 1024);
	limits->io_queues = clamp(limits->io_queues, 1, 512);
	limits->capsule_data = core_align_up(
		clamp(limits->capsule_data, CAPSULE_DATA_MIN, CAPSULE_DATA_MAX), NVMF_PAGE);
	limits->max_transfer = 1U << (31 - __builtin_clz(transfer));
	limits->buffer_bytes =
		core_align_up(clamp(limits->buffer_bytes, NVMF_TRANSFER_MAX, NVMF_BUFFER_BYTES_MAX),
			      NVMF_TRANSFER_MAX);
	limits->host_timeout_ns = CORE_MAX(limits->host_timeout_ns, 100 * CORE_MSEC);
}

void nvmf_target_wake(void)
{
	sem_post(&news);
}

static void hear_of_bdev(struct bdev_listener *listener, const char *name, enum bdev_event event)
{
	nvmf_target_wake();
}

static struct bdev_listener bdev_news = { .notify = hear_of_bdev };

static void refresh_namespaces(void)
{
	struct nvmf_subsystem *subsystem;

	TAILQ_FOREACH(subsystem, &nvmf_subsystems, link)
		for (uint32_t nsid = 1; nsid <= subsystem->options.max_namespaces; nsid++)
			if (subsystem->namespaces[nsid])
				nvmf_ns_refresh(subsystem, subsystem->namespaces[nsid]);
}

/* The command quiesce time must hold even while an admin queue's own thread is busy. */
static void end_lost_ctrlrs(void)
{
	struct nvmf_subsystem *subsystem;
	struct nvmf_ctrlr *ctrlr;

	TAILQ_FOREACH(subsystem, &nvmf_subsystems, link)
		LIST_FOREACH(ctrlr, &subsystem->ctrlrs, link)
			if (ctrlr->admin && ctrlr->admin->closing)
				nvmf_ctrlr_end(ctrlr);
}

static void await_news(bool for_a_second)
{
	struct timespec until = core_time_in(CORE_SEC);

	if (for_a_second)
		sem_clockwait(&news, CLOCK_MONOTONIC, &until);
	else
		sem_wait(&news);
	while (sem_trywait(&news) == 0)
		continue;
}

static void *watch(void *unused)
{
	NVMF_LOCK_SCOPE();

	while (watching) {
		end_lost_ctrlrs();
		refresh_namespaces();

		bool must_retry = nvmf_listeners_open();

		pthread_mutex_unlock(&nvmf_lock);
		await_news(must_retry);
		pthread_mutex_lock(&nvmf_lock);
	}
	return NULL;
}

int nvmf_target_start(void)
{
	static const struct nvmf_subsystem_options discovery = {
		.nqn = NVME_DISC_SUBSYS_NAME,
		.model = "Ferrule discovery",
		.min_cntlid = 1,
		.max_cntlid = NVMF_CNTLID_MAX,
		.allow_any_host = true,
	};
	int rc;

	sem_init(&news, 0, 0);
	watching = true;
	if ((rc = nvmf_qpairs_start()) < 0 || (rc = nvmf_subsystem_create(&discovery)) < 0 ||
	    (rc = core_thread_start(&watcher, "nvmf_watch", watch, NULL)) < 0)
		return rc;
	bdev_listener_add(&bdev_news);
	return 0;
}

void nvmf_target_stop(void)
{
	struct nvmf_subsystem *subsystem;

	nvmf_target_hang_up();
	bdev_listener_remove(&bdev_news);
	pthread_mutex_lock(&nvmf_lock);
	watching = false;
	nvmf_referrals_clear();
	while ((subsystem = TAILQ_LAST(&nvmf_subsystems, nvmf_subsystems))) {
		struct nvmf_subsystem_options options = subsystem->options;

		pthread_mutex_unlock(&nvmf_lock);
		nvmf_subsystem_delete(options.nqn);
		pthread_mutex_lock(&nvmf_lock);
	}
	pthread_mutex_unlock(&nvmf_lock);
	nvmf_target_wake();
	pthread_join(watcher, NULL);
	nvmf_qpairs_stop();
}
