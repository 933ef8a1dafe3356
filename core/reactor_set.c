/* The process's reactors: starting and stopping them, and choosing one for a queue. */
#include <errno.h>
#include <numa.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "core/reactor.h"

/* Loads within one step count as equal, and the number of queues then decides. */
#define LOAD_STEP_PERCENT 20
/*
 * A guest starts its queues together and loads them later. So that they do not all go where it is a
 * little quieter, each counts as half a step for this long.
 */
#define NEW_CLAIM_NS CORE_SEC

static struct core_reactor *reactors;
static unsigned reactor_count;
static pthread_mutex_t claims_lock = PTHREAD_MUTEX_INITIALIZER;
static uint64_t new_claims_end_ns;

static int watch(struct core_reactor *reactor, int *fd)
{
	struct epoll_event event = { .events = EPOLLIN | EPOLLET, .data.ptr = fd };

	return epoll_ctl(reactor->epoll_fd, EPOLL_CTL_ADD, *fd, &event);
}

static void release(struct core_reactor *reactor)
{
	core_close(&reactor->epoll_fd);
	core_close(&reactor->wake_fd);
	core_close(&reactor->alarm_fd);
	free(reactor->messages);
}

static int start_one(struct core_reactor *reactor, int cpu)
{
	int rc;

	reactor->cpu = cpu;
	/* Asked once, since libnuma ends the process when it lacks memory. */
	reactor->numa_node = numa_node_of_cpu(cpu);
	reactor->index = reactor_count;
	reactor->tasks_end = &reactor->tasks;
	TAILQ_INIT(&reactor->awake);
	TAILQ_INIT(&reactor->parked);
	TAILQ_INIT(&reactor->timers);
	reactor->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	reactor->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	reactor->alarm_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
	if (watch(reactor, &reactor->wake_fd) < 0 || watch(reactor, &reactor->alarm_fd) < 0 ||
	    core_messages_create(reactor) < 0)
		rc = core_fail(-EMFILE,
			       "core %d: no descriptors or memory for a reactor; raise the limits",
			       cpu);
	else
		rc = core_reactor_threads_start(reactor);
	if (rc < 0) {
		release(reactor);
		return rc;
	}
	reactor_count++;
	return 0;
}

static int start_pinned(struct core_reactor *reactor, int cpu)
{
	int rc = start_one(reactor, cpu);

	if (rc < 0 || core_reactor_threads_pin(reactor))
		return rc;

	cpu_set_t only;
	char usable[CORE_CPUSET_TEXT_MAX];

	sched_getaffinity(0, sizeof only, &only);
	return core_fail(
		-EINVAL,
		"core %d does not exist, or this process may not use it; choose from mask 0x%s",
		cpu, core_cpuset_format(&only, usable));
}

/* With no `cores`, the reactors run wherever the caller may. */
static int start_all(unsigned count, const cpu_set_t *cores)
{
	int rc = 0;

	reactors = core_alloc_lines(count * sizeof *reactors);
	if (!reactors)
		return core_fail(-ENOMEM, "out of memory for the reactors");
	for (int cpu = 0; reactor_count < count && rc == 0; cpu++) {
		if (!cores)
			rc = start_one(&reactors[reactor_count], sched_getcpu());
		else if (CPU_ISSET(cpu, cores))
			rc = start_pinned(&reactors[reactor_count], cpu);
	}
	if (rc < 0)
		core_stop();
	return rc;
}

int core_start(const cpu_set_t *cores)
{
	return start_all(CPU_COUNT(cores), cores);
}

int core_start_unpinned(unsigned count)
{
	return start_all(count, NULL);
}

static void stop_self(void *unused)
{
	core_reactor_self()->stopping = true;
}

void core_stop(void)
{
	for (unsigned i = 0; i < reactor_count; i++) {
		core_messages_post(&reactors[i], stop_self, NULL);
		core_reactor_threads_join(&reactors[i]);
	}
	while (reactor_count > 0)
		release(&reactors[--reactor_count]);
	free(reactors);
	reactors = NULL;
}

void core_spare_cores(cpu_set_t *cores)
{
	sched_getaffinity(getpid(), sizeof *cores, cores);
	for (unsigned i = 0; i < reactor_count; i++)
		CPU_CLR(reactors[i].cpu, cores);
	if (CPU_COUNT(cores) == 0)
		sched_getaffinity(getpid(), sizeof *cores, cores);
}

unsigned core_reactor_count(void)
{
	return reactor_count;
}

struct core_reactor *core_reactor_at(unsigned index)
{
	return &reactors[index];
}

unsigned core_reactor_index(const struct core_reactor *reactor)
{
	return reactor->index;
}

int core_reactor_cpu(const struct core_reactor *reactor)
{
	return reactor->cpu;
}

static unsigned load_of(const struct core_reactor *reactor)
{
	bool slept = core_clock() > reactor->load_taken_ns + 2 * CORE_LOAD_PERIOD_NS;

	return slept ? 0 : CORE_MIN(reactor->load_percent, 100);
}

static void read_own_info(void *arg)
{
	const struct core_reactor *reactor = core_reactor_self();
	struct core_reactor_info *info = arg;

	info->tid = gettid();
	info->poll_mode = core_reactor_mode(reactor);
	info->pollers = reactor->poller_count;
	info->busy_ns = reactor->busy_ns;
	info->sleep_ns = reactor->sleep_ns;
	info->spin_ns = core_now() - reactor->started_ns - reactor->busy_ns - reactor->sleep_ns;
}

void core_reactor_get_info(struct core_reactor *reactor, struct core_reactor_info *info)
{
	core_reactor_call(reactor, read_own_info, info);

	CORE_LOCK_SCOPE(&claims_lock);
	info->cpu = reactor->cpu;
	info->numa_node = CORE_MAX(reactor->numa_node, 0);
	info->claims = reactor->claims;
	info->load_percent = load_of(reactor);
}

struct core_reactor *core_reactor_claim(const cpu_set_t *allowed, int numa_node)
{
	CORE_LOCK_SCOPE(&claims_lock);
	struct core_reactor *best = NULL;
	uint64_t best_cost = UINT64_MAX;

	if (core_clock() > new_claims_end_ns) {
		new_claims_end_ns = core_clock() + NEW_CLAIM_NS;
		for (unsigned i = 0; i < reactor_count; i++)
			reactors[i].new_claims = 0;
	}
	for (struct core_reactor *reactor = reactors; reactor < reactors + reactor_count;
	     reactor++) {
		bool remote = numa_node >= 0 && reactor->numa_node != numa_node;
		uint64_t load = load_of(reactor) / LOAD_STEP_PERCENT * 2 + reactor->new_claims;
		uint64_t cost = (uint64_t)remote << 48 | load << 32 | reactor->claims;

		if ((!allowed || CPU_ISSET(reactor->cpu, allowed)) && cost < best_cost) {
			best = reactor;
			best_cost = cost;
		}
	}
	if (best) {
		best->claims++;
		best->new_claims++;
	}
	return best;
}

void core_reactor_unclaim(struct core_reactor *reactor)
{
	CORE_LOCK_SCOPE(&claims_lock);
	reactor->claims--;
	reactor->new_claims = CORE_MIN(reactor->new_claims, reactor->claims);
}
