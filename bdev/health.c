/*
 * Keeps what modules tell of their storage, and has them look at it. A check may never return, so
 * checks run on threads of their own, and another is started when those are all stuck.
 */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/layer.h"

#define PERIOD_NS CORE_SEC
#define STUCK_NS (100 * CORE_MSEC) /* the other checks go on without this one */
#define SILENT_NS (3 * CORE_SEC)

/* Guards all that follows, and every monitor. It is never held across anything that waits. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t became_due = PTHREAD_COND_INITIALIZER;
static pthread_cond_t checked = PTHREAD_COND_INITIALIZER;
static pthread_cond_t stopped = PTHREAD_COND_INITIALIZER;
/* Those whose module has a check. One that is taken goes to the back. */
static TAILQ_HEAD(, bdev_monitor) monitors = TAILQ_HEAD_INITIALIZER(monitors);
static bool has_idle_checker;
static uint64_t last_start_ns; /* of a check or a checker */
static bool is_ticking;
static pthread_t ticker;

const char *bdev_trouble_name(enum bdev_trouble trouble)
{
	static const char *const names[BDEV_TROUBLE_COUNT] = {
		[BDEV_TROUBLE_FENCED] = "fenced",
		[BDEV_TROUBLE_TRUNCATED] = "truncated",
		[BDEV_TROUBLE_REPLACED] = "replaced",
		[BDEV_TROUBLE_DELETED] = "deleted",
		[BDEV_TROUBLE_FLUSH_FAILED] = "flush-failed",
		[BDEV_TROUBLE_STALLED] = "stalled",
		[BDEV_TROUBLE_SILENT] = "silent",
		[BDEV_TROUBLE_FULL] = "full",
	};

	return names[trouble];
}

/* ---- What modules tell ---- */

static void keep_texts(struct bdev_monitor *monitor, enum bdev_trouble trouble, const char *cause,
		       const char *remedy)
{
	free(monitor->causes[trouble]);
	free(monitor->remedies[trouble]);
	monitor->causes[trouble] = cause ? strdup(cause) : NULL;
	monitor->remedies[trouble] = remedy ? strdup(remedy) : NULL;
}

static void set_locked(struct bdev_monitor *monitor, enum bdev_trouble trouble, const char *cause,
		       const char *remedy)
{
	if (!monitor->bdev)
		return;
	keep_texts(monitor, trouble, cause, remedy);
	if (__atomic_fetch_or(&monitor->troubles, 1U << trouble, __ATOMIC_RELAXED) & 1U << trouble)
		return;
	monitor->spells[trouble] = (struct bdev_spell){ .began_ns = core_clock() };
	core_log(CORE_LOG_ERROR, "bdev %s: %s: %s; %s", monitor->bdev->name,
		 bdev_trouble_name(trouble), cause, remedy);
}

static void clear_locked(struct bdev_monitor *monitor, enum bdev_trouble trouble)
{
	if (!(__atomic_fetch_and(&monitor->troubles, ~(1U << trouble), __ATOMIC_RELAXED) &
	      1U << trouble))
		return;
	keep_texts(monitor, trouble, NULL, NULL);
	monitor->spells[trouble].ended_ns = core_clock();
	core_log(CORE_LOG_NOTICE, "bdev %s: no longer %s", monitor->bdev->name,
		 bdev_trouble_name(trouble));
}

void bdev_trouble_set(struct bdev_monitor *monitor, enum bdev_trouble trouble, const char *remedy,
		      const char *cause_format, ...)
{
	char cause[sizeof((struct bdev_health){ 0 }.cause)];
	va_list arguments;

	va_start(arguments, cause_format);
	vsnprintf(cause, sizeof(cause), cause_format, arguments);
	va_end(arguments);

	CORE_LOCK_SCOPE(&lock);
	set_locked(monitor, trouble, cause, remedy);
}

void bdev_trouble_clear(struct bdev_monitor *monitor, enum bdev_trouble trouble)
{
	if (!(__atomic_load_n(&monitor->troubles, __ATOMIC_RELAXED) & 1U << trouble))
		return;

	CORE_LOCK_SCOPE(&lock);
	clear_locked(monitor, trouble);
}

void bdev_space_set(struct bdev_monitor *monitor, const struct bdev_space *space)
{
	CORE_LOCK_SCOPE(&lock);
	monitor->space = *space;
}

void bdev_get_health(struct bdev *bdev, struct bdev_health *health)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bottom = bdev_get_bottom(bdev);

	*health = (struct bdev_health){ .state = "ok" };
	memcpy(health->storage, bottom->name, sizeof(health->storage));

	CORE_LOCK_SCOPE(&lock);
	const struct bdev_monitor *monitor = bottom->monitor;

	if (!monitor)
		return;
	health->space = monitor->space;
	memcpy(health->spells, monitor->spells, sizeof(health->spells));
	if (!(health->troubles = __atomic_load_n(&monitor->troubles, __ATOMIC_RELAXED)))
		return;

	enum bdev_trouble gravest = __builtin_ctz(health->troubles);

	health->state = bdev_trouble_name(gravest);
	snprintf(health->cause, sizeof(health->cause), "%s", monitor->causes[gravest] ?: "");
	snprintf(health->remedy, sizeof(health->remedy), "%s", monitor->remedies[gravest] ?: "");
}

void bdev_monitor_attach(struct bdev *bdev, struct bdev_monitor *monitor)
{
	CORE_LOCK_SCOPE(&lock);

	if (!(bdev->monitor = monitor))
		return;
	monitor->bdev = bdev;
	if (bdev->module->check) {
		monitor->is_due = true;
		TAILQ_INSERT_HEAD(&monitors, monitor, link);
		pthread_cond_signal(&became_due);
	}
}

void bdev_monitor_detach(struct bdev *bdev)
{
	CORE_LOCK_SCOPE(&lock);
	struct bdev_monitor *monitor = bdev->monitor;

	if (!monitor)
		return;
	if (bdev->module->check)
		TAILQ_REMOVE(&monitors, monitor, link);
	while (monitor->check_start_ns)
		pthread_cond_wait(&checked, &lock);
	for (enum bdev_trouble trouble = 0; trouble < BDEV_TROUBLE_COUNT; trouble++)
		keep_texts(monitor, trouble, NULL, NULL);
	__atomic_store_n(&monitor->troubles, 0, __ATOMIC_RELAXED);
	monitor->bdev = NULL;
	bdev->monitor = NULL;
}

/* ---- Checks ---- */

static struct bdev_monitor *find_due(void)
{
	struct bdev_monitor *monitor;

	TAILQ_FOREACH(monitor, &monitors, link)
		if (monitor->is_due && !monitor->check_start_ns)
			break;
	return monitor;
}

static void check(struct bdev_monitor *monitor)
{
	const struct bdev *bdev = monitor->bdev;

	TAILQ_REMOVE(&monitors, monitor, link);
	TAILQ_INSERT_TAIL(&monitors, monitor, link);
	monitor->is_due = false;
	monitor->check_start_ns = last_start_ns = core_clock();
	pthread_mutex_unlock(&lock);
	bdev->module->check(bdev->device);
	pthread_mutex_lock(&lock);
	monitor->checked_ns = monitor->check_start_ns;
	monitor->check_start_ns = 0;
	clear_locked(monitor, BDEV_TROUBLE_SILENT);
}

/* One checker stays when there is nothing to do. */
static void *run_checker(void *arg)
{
	CORE_LOCK_SCOPE(&lock);
	struct bdev_monitor *monitor;

	for (;;) {
		while ((monitor = find_due()))
			check(monitor);
		pthread_cond_broadcast(&checked);
		if (has_idle_checker)
			return NULL;
		has_idle_checker = true;
		pthread_cond_wait(&became_due, &lock);
		has_idle_checker = false;
	}
}

static int start_checker(void)
{
	pthread_t thread;
	int rc = core_thread_start(&thread, "health-check", run_checker, NULL);

	last_start_ns = core_clock();
	return rc ?: -pthread_detach(thread);
}

static void wait_for(pthread_cond_t *condition, uint64_t duration_ns)
{
	struct timespec end = core_time_in(duration_ns);

	pthread_cond_clockwait(condition, &lock, CLOCK_MONOTONIC, &end);
}

/* Marks the storage that is silent, and returns whether any other has yet to answer. */
static bool awaits_answer(void)
{
	uint64_t now_ns = core_clock();
	struct bdev_monitor *monitor;
	bool awaits = false;

	TAILQ_FOREACH(monitor, &monitors, link) {
		if (monitor->check_start_ns && now_ns - monitor->check_start_ns >= SILENT_NS)
			set_locked(monitor, BDEV_TROUBLE_SILENT,
				   "its storage has stopped answering, so its guest may be waiting",
				   "check the mount and the server or device behind it; the disk "
				   "goes on by itself");
		else
			awaits |= monitor->is_due || monitor->check_start_ns;
	}
	return awaits;
}

/* Under the lock. With `is_tick`, it ends when the ticker is stopped. */
static void check_all(bool is_tick)
{
	uint64_t end_ns = core_clock() + SILENT_NS + 5 * STUCK_NS;
	struct bdev_monitor *monitor;

	TAILQ_FOREACH(monitor, &monitors, link)
		monitor->is_due = true;
	while (awaits_answer() && core_clock() < end_ns && (is_ticking || !is_tick)) {
		if (has_idle_checker)
			pthread_cond_signal(&became_due);
		else if (find_due() && core_clock() - last_start_ns >= STUCK_NS)
			start_checker();
		wait_for(&checked, STUCK_NS);
	}
}

void bdev_check_health(void)
{
	CORE_LOCK_SCOPE(&lock);
	check_all(false);
}

bool bdev_check_one(struct bdev *bdev, uint64_t since_ns, uint64_t deadline_ns)
{
	CORE_LOCK_SCOPE(&lock);
	struct bdev_monitor *monitor;

	while ((monitor = bdev->monitor) && monitor->checked_ns < since_ns) {
		monitor->is_due |= monitor->check_start_ns < since_ns;
		if (has_idle_checker)
			pthread_cond_signal(&became_due);
		else if (find_due() && core_clock() - last_start_ns >= STUCK_NS)
			start_checker();
		if (core_clock() >= deadline_ns)
			return false;
		wait_for(&checked, STUCK_NS);
	}
	return true;
}

static void *run_ticker(void *arg)
{
	CORE_LOCK_SCOPE(&lock);

	while (is_ticking) {
		wait_for(&stopped, PERIOD_NS);
		check_all(true);
	}
	return NULL;
}

int bdev_health_start(void)
{
	CORE_LOCK_SCOPE(&lock);
	int rc = start_checker() ?: core_thread_start(&ticker, "health", run_ticker, NULL);

	is_ticking = rc == 0;
	return rc;
}

void bdev_health_stop(void)
{
	pthread_mutex_lock(&lock);

	bool was_ticking = is_ticking;

	is_ticking = false;
	pthread_cond_signal(&stopped);
	pthread_mutex_unlock(&lock);
	if (was_ticking)
		pthread_join(ticker, NULL);
}
