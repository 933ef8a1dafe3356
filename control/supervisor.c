/* The thread that moves every object toward its spec, and the control plane's start and end. */
#include <semaphore.h>
#include <stdatomic.h>
#include <time.h>

#include "control/internal.h"
#include "core/succession.h"

#define FIRST_PATIENCE_NS (250 * CORE_MSEC)
#define RETRY_TICK_NS (250 * CORE_MSEC)

enum control_phase control_last_phase;

static pthread_t thread;
static sem_t news;
static bool running; /* under the lock, as are the next two */
static enum { THAWED, FREEZING, FROZEN } frost;
static unsigned transactions;
static size_t started_modules;
static atomic_bool starting, waits_ended;

void control_objects_wake(void)
{
	sem_post(&news);
}

static enum control_action free_action(const struct control_object *object)
{
	if (frost != THAWED || (core_standby_for() && !control_object_can_stand_by(object)))
		return CONTROL_REST;
	return !running || object->holder || object->creator->phase > control_last_phase
		       ? CONTROL_REST
		       : control_object_action(object);
}

/*
 * Objects start one after another, so that bdevs keep the order of their file. Each one that is
 * slow halves the wait for the next, so that all of them delay the rest by half a second at most.
 * Returns whether any object has failed, and so will be tried again.
 */
static bool make_round(uint64_t *patience_ns)
{
	bool failed = false;

	for (struct control_object *object = TAILQ_FIRST(&control_objects), *next; object;
	     object = next) {
		enum control_action action = free_action(object);
		bool waits = object->state != CONTROL_FAILED && action != CONTROL_STOP;

		object->references++;
		if (action != CONTROL_REST) {
			control_object_act(object, action, false);
			if (waits && !control_object_wait(object, *patience_ns))
				*patience_ns /= 2;
		}
		failed |= object->error != 0;
		next = TAILQ_NEXT(object, link);
		control_object_put(object);
	}
	control_json_check_memory(); /* what failed for lack of it has said so */
	return failed;
}

static void *supervise(void *unused)
{
	uint64_t patience_ns = FIRST_PATIENCE_NS;

	CONTROL_LOCK_SCOPE();
	while (running) {
		bool failed = make_round(&patience_ns);
		struct timespec until = core_time_in(RETRY_TICK_NS);

		pthread_cond_broadcast(&control_changed);
		pthread_mutex_unlock(&control_lock);
		if (failed)
			sem_clockwait(&news, CLOCK_MONOTONIC, &until);
		else
			sem_wait(&news);
		while (sem_trywait(&news) == 0)
			continue;
		pthread_mutex_lock(&control_lock);
	}
	return NULL;
}

/* An object that fails again and again is not waited for, but for a try that is due at the call. */
static bool is_settled(uint64_t called_ns, uint64_t grace_ns)
{
	const struct control_object *object;

	/* The last to start is the likeliest to end the search. */
	TAILQ_FOREACH_REVERSE(object, &control_objects, control_object_list, link) {
		bool is_retry = object->error && object->state != CONTROL_UP;

		if (object->busy && core_clock() - object->since_ns < grace_ns)
			return false;
		if (free_action(object) != CONTROL_REST &&
		    !(is_retry && object->since_ns > called_ns))
			return false;
	}
	return true;
}

void control_objects_settle(uint64_t grace_ns)
{
	CONTROL_LOCK_SCOPE();
	uint64_t called_ns = core_clock();

	control_objects_wake();
	while (!waits_ended && !is_settled(called_ns, grace_ns))
		control_wait(CONTROL_POLL_NS);
}

void control_objects_await(void)
{
	control_objects_settle(CONTROL_GRACE_NS);
}

/* ---- Holding still for a takeover ---- */

void control_transaction_begin(void)
{
	while (frost == FROZEN)
		control_wait(CONTROL_POLL_NS);
	transactions++;
}

void control_transaction_end(void)
{
	transactions--;
}

static const struct control_object *find_busy(void)
{
	const struct control_object *object;

	TAILQ_FOREACH(object, &control_objects, link)
		if (object->busy || object->holder)
			break;
	return object;
}

int control_objects_freeze(uint64_t deadline_ns)
{
	CONTROL_LOCK_SCOPE();
	const struct control_object *busy;

	frost = FREEZING;
	while ((busy = find_busy()) || transactions) {
		if (core_clock() > deadline_ns)
			return core_fail(-EBUSY, "%s %s is %s; try again when that has ended",
					 busy ? busy->kind->noun : "the",
					 busy ? busy->name : "configuration",
					 busy && busy->state == CONTROL_STARTING ? "still starting"
										 : "being changed");
		control_wait(CORE_MSEC);
	}
	frost = FROZEN;
	return 0;
}

void control_objects_thaw(void)
{
	CONTROL_LOCK_SCOPE();

	frost = THAWED;
	control_objects_wake();
}

/* ---- Start and stop ---- */

void control_set_starting(bool value)
{
	starting = value;
}

bool control_is_starting(void)
{
	return starting;
}

bool control_waits_ended(void)
{
	return waits_ended;
}

int control_start(void)
{
	const struct control_module *module;
	int rc = 0;

	sem_init(&news, 0, 0);
	waits_ended = false;
	while ((module = control_module_at(started_modules)) &&
	       (rc = module->start ? module->start() : 0) == 0)
		started_modules++;

	CONTROL_LOCK_SCOPE();
	control_last_phase = CONTROL_PHASE_LAST;
	rc = rc ?: core_thread_start(&thread, "supervisor", supervise, NULL);
	running = rc == 0;
	return rc;
}

void control_end_waits(void)
{
	const struct control_module *module;

	waits_ended = true;
	for (size_t i = 0; (module = control_module_at(i)); i++)
		if (module->end_waits)
			module->end_waits();
}

/* A stop is waited for however long it takes, since it drains requests. */
static bool end_steps(void)
{
	CONTROL_LOCK_SCOPE();
	uint64_t deadline_ns = core_clock() + 2 * CONTROL_GRACE_NS;

	for (;; control_wait(CONTROL_POLL_NS)) {
		const struct control_object *object;
		bool busy = false, stopping = false;

		TAILQ_FOREACH(object, &control_objects, link) {
			busy |= object->busy;
			stopping |= object->state == CONTROL_STOPPING;
		}
		if (!busy || (!stopping && core_clock() > deadline_ns))
			return !busy;
	}
}

bool control_stop(void)
{
	pthread_mutex_lock(&control_lock);
	bool was_running = running;

	running = false;
	pthread_mutex_unlock(&control_lock);
	control_end_waits();
	control_objects_wake();
	if (was_running)
		pthread_join(thread, NULL);

	bool ended = end_steps();

	for (; started_modules > 0; started_modules--)
		if (control_module_at(started_modules - 1)->stop)
			control_module_at(started_modules - 1)->stop();

	CONTROL_LOCK_SCOPE();
	while (ended && !TAILQ_EMPTY(&control_objects))
		control_object_free(TAILQ_FIRST(&control_objects));
	return ended;
}
