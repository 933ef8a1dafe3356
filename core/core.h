/*
 * The runtime under every other module: reactors, messages, timers, workers, DMA regions, the log.
 *
 * A *reactor* is a thread pinned to one core that never blocks, locks or allocates for a request.
 * Every other thread is a *control thread*, and runs plain blocking code. Times are nanoseconds.
 */
#pragma once

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>
#include <sys/types.h>
#include <unistd.h>

#define CORE_CACHE_LINE 64
#define CORE_KIB 1024ULL
#define CORE_MIB (1024 * CORE_KIB)
#define CORE_GIB (1024 * CORE_MIB)
#define CORE_USEC 1000ULL
#define CORE_MSEC (1000 * CORE_USEC)
#define CORE_SEC (1000 * CORE_MSEC)

#define CORE_ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define CORE_CONTAINER_OF(ptr, type, member) ((type *)((char *)(ptr) - offsetof(type, member)))
#define CORE_MIN(a, b) ((a) < (b) ? (a) : (b))
#define CORE_MAX(a, b) ((a) > (b) ? (a) : (b))
#define CORE_LIKELY(x) __builtin_expect(!!(x), 1)
#define CORE_UNLIKELY(x) __builtin_expect(!!(x), 0)
#define CORE_PRINTF(fmt, args) __attribute__((format(printf, fmt, args)))

static inline bool core_is_power_of_two(uint64_t n)
{
	return n != 0 && (n & (n - 1)) == 0;
}

static inline uint64_t core_align_up(uint64_t n, uint64_t power_of_two)
{
	return (n + power_of_two - 1) & ~(power_of_two - 1);
}

/* The host's page, which on arm64 may be 4, 16 or 64 KiB. */
static inline size_t core_page_size(void)
{
	return (size_t)getpagesize();
}

/* Keeps later loads behind earlier stores, as other cores see them. Devices need more. */
static inline void core_full_fence(void)
{
#ifdef __x86_64__
	/* Quicker than MFENCE, and TSan accepts it. */
	__asm__ volatile("lock orl $0, -4(%%rsp)" : : : "memory", "cc");
#else
	__atomic_thread_fence(__ATOMIC_SEQ_CST);
#endif
}

/* Keeps later loads behind earlier loads. */
static inline void core_load_fence(void)
{
#ifdef __x86_64__
	__atomic_signal_fence(__ATOMIC_ACQUIRE);
#else
	__atomic_thread_fence(__ATOMIC_ACQUIRE);
#endif
}

/* ---- Release by scope ---- */

#define CORE_CLEANUP(function) __attribute__((cleanup(function), unused))
#define CORE_AUTO_FREE CORE_CLEANUP(core_free_at)
#define CORE_AUTO_CLOSE CORE_CLEANUP(core_close)
/* Holds `mutex` to the end of the scope. */
#define CORE_LOCK_SCOPE(mutex) \
	CORE_CLEANUP(core_unlock_at) pthread_mutex_t *scope_lock_ = core_lock(mutex)

void core_free_at(void *pointer_to_pointer);
/* Closes *fd unless it is negative, and sets it to -1. */
void core_close(int *fd);
/* Returns *fd and sets it to -1: the caller now owns the descriptor. */
int core_take_fd(int *fd);
pthread_mutex_t *core_lock(pthread_mutex_t *mutex);
/* Or else -ETIMEDOUT. */
int core_lock_within(pthread_mutex_t *mutex, uint64_t timeout_ns);
void core_unlock_at(pthread_mutex_t **mutex);
/* Zeroed memory that starts a cache line and shares none. Release it with free(). */
void *core_alloc_lines(size_t size);

/* ---- Failures ---- */

/* The static analyser does not know that errno is positive after a failure. */
#ifdef __clang_analyzer__
#define CORE_ANALYZER_ASSUME(condition) ((condition) ? (void)0 : __builtin_unreachable())
#else
#define CORE_ANALYZER_ASSUME(condition)
#endif

/*
 * A control call fails with a negative errno and one message that names object, cause and remedy:
 * `return core_fail(-ENOENT, "...")`. Whoever faces the user prints or sends core_error(), which
 * is this thread's last message and may itself be an argument of core_fail().
 */
#define core_fail(rc, ...)                          \
	({                                          \
		int failure_ = (rc);                \
		core_error_set(__VA_ARGS__);        \
		CORE_ANALYZER_ASSUME(failure_ < 0); \
		failure_;                           \
	})
void core_error_set(const char *format, ...) CORE_PRINTF(1, 2);
const char *core_error(void);

/* ---- The log ---- */

enum core_log_level {
	CORE_LOG_ERROR,
	CORE_LOG_WARNING,
	CORE_LOG_NOTICE,
	CORE_LOG_INFO,
	CORE_LOG_DEBUG,
};

/*
 * Queues one line for standard error, from any thread. It never blocks: when nobody reads the log,
 * lines are dropped and counted. Control characters are escaped, so a line stays one line.
 */
void core_log(enum core_log_level level, const char *format, ...) CORE_PRINTF(2, 3);
void core_log_set_level(enum core_log_level level);
enum core_log_level core_log_get_level(void);
/* Waits for queued lines to be written, but not for long. It also runs at exit. */
void core_log_flush(void);

/* Lets one event a second pass, from any threads. Zero it to start. */
struct core_ratelimit {
	uint64_t next_ns;
};

bool core_ratelimit_pass(struct core_ratelimit *limit);

/* ---- Time ---- */

/* On any thread. It never goes back, and its origin is this process's own. */
uint64_t core_clock(void);
/* That much from now on CLOCK_MONOTONIC, which is not core_clock(): for timed waits. */
struct timespec core_time_in(uint64_t ns);
/* Likewise for a time of core_clock(). */
struct timespec core_time_at(uint64_t clock_ns);
/* On a reactor: the clock as read once for this batch. */
uint64_t core_now(void);
/* On a reactor: reads that clock again, after work in a task that has taken long. */
void core_now_refresh(void);

/* ---- Sets of cores ---- */

#define CORE_CPUSET_TEXT_MAX (CPU_SETSIZE / 4 + 1)

/* Reads a hex mask, with or without 0x, or a list such as [0,2-3]. An empty set is an error. */
int core_cpuset_parse(const char *text, cpu_set_t *set);
/* Writes the set as a hex mask with no prefix, and returns `text`. */
const char *core_cpuset_format(const cpu_set_t *set, char text[CORE_CPUSET_TEXT_MAX]);

/* ---- Unix sockets ---- */

#define CORE_SOCKET_PATH_MAX 107

/*
 * Makes `path` free to bind: removes a stale socket, and refuses a live one (-EADDRINUSE), another
 * kind of file, a path that is too long and a directory that cannot take it.
 */
int core_socket_claim(const char *path);
/* Fails as that would, unless for a live socket, and changes nothing. */
int core_socket_check(const char *path);

#define CORE_UNSET (~0U)

/*
 * Who may connect to a socket. An unset owner or group is the process's. An unset mode is 0660 with
 * a group, 0600 with an owner alone, and otherwise follows the umask.
 */
struct core_access {
	uid_t owner;
	gid_t group;
	mode_t mode;
};

/* Sets those of the three that are not NULL, from names, numbers and octal digits. */
int core_access_parse(const char *owner, const char *group, const char *mode,
		      struct core_access *access);
/* Claims `path`, and returns a listener there that does not block. `access` may be NULL. */
int core_socket_listen(const char *path, const struct core_access *access);

/* ---- Whether a reactor with no work polls or sleeps ---- */

/* In rising order of eagerness. A reactor follows the most eager of its queues. */
enum core_poll_mode {
	CORE_POLL_DEFAULT, /* for a queue: as the process does */
	CORE_POLL_NEVER,
	CORE_POLL_ADAPTIVE,
	CORE_POLL_ALWAYS,
};

/* By mode, and then NULL. */
extern const char *const core_poll_mode_names[];

/* The process's mode, which starts as adaptive. For control threads. */
void core_poll_mode_set(enum core_poll_mode mode);
/* On any thread: the mode itself, or for CORE_POLL_DEFAULT the process's. */
enum core_poll_mode core_poll_mode_resolve(enum core_poll_mode mode);
/* For control threads: returns once every reactor has read its pollers' `choice` again. */
void core_poll_modes_refresh(void);

/* ---- Threads and reactors ---- */

/* A killed process keeps its number and its descriptors while any of its threads is in the kernel.
 */
bool core_process_is_dying(int pid);
/* Tells a process from a later one of its number. It is 0 for one that has ended or is hidden. */
uint64_t core_process_started(int pid);
/* Whether another process of this one's name has begun to exit, and may still hold its files. */
bool core_namesake_is_exiting(void);

/* Starts a named, joinable control thread with a small stack and asynchronous signals blocked. */
int core_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *arg);

struct core_reactor;

/* Starts one reactor on each core of the set. */
int core_start(const cpu_set_t *cores);
/* Starts reactors that have no cores of their own, for a program that will borrow them. */
int core_start_unpinned(unsigned count);
/* Stops the reactors. Every poller and timer has been removed by then. */
void core_stop(void);

/* The process's cores that have no reactor, or all of them if each has one. */
void core_spare_cores(cpu_set_t *cores);
unsigned core_reactor_count(void);
struct core_reactor *core_reactor_at(unsigned index);
/* The calling reactor, or NULL on a control thread. */
struct core_reactor *core_reactor_self(void);
unsigned core_reactor_index(const struct core_reactor *reactor);
int core_reactor_cpu(const struct core_reactor *reactor);

/* The one asynchronous signal that a reactor's thread does not block. */
#define CORE_INTERRUPT SIGURG
/* It changes after a stall, so keep nothing of a reactor's in thread-local storage. */
pthread_t core_reactor_thread(const struct core_reactor *reactor);

struct core_reactor_info {
	int cpu;
	int numa_node;
	int tid;
	unsigned claims;       /* queues placed here by core_reactor_claim() */
	unsigned pollers;      /* awake or parked */
	unsigned load_percent; /* busy, in about the last quarter of a second */
	uint64_t busy_ns;      /* doing work */
	uint64_t spin_ns;      /* polling and finding nothing */
	uint64_t sleep_ns;     /* in the kernel, off the core */
	enum core_poll_mode poll_mode;
};

void core_reactor_get_info(struct core_reactor *reactor, struct core_reactor_info *info);

/*
 * Chooses the least loaded reactor among `allowed` (NULL: all), on `numa_node` if one is there
 * (-1: any), and counts one more queue on it. Returns NULL if no reactor is allowed.
 */
struct core_reactor *core_reactor_claim(const cpu_set_t *allowed, int numa_node);
void core_reactor_unclaim(struct core_reactor *reactor);

/* Has the reactor run `function` soon, in the order sent. Any thread; -EAGAIN if its ring is full.
 */
int core_reactor_send(struct core_reactor *reactor, void (*function)(void *), void *arg);
/* Runs `function` on the reactor and waits for it. For control threads, and that reactor itself. */
void core_reactor_call(struct core_reactor *reactor, void (*function)(void *), void *arg);
/* On every reactor, one after another. */
void core_reactors_call(void (*function)(void *), void *arg);

/* ---- Loans: a thread with a loop of its own, such as a fio job, acts as a reactor ---- */

/*
 * From core_loan_enter() to core_loan_leave() the borrower is the reactor, and otherwise a control
 * thread. If it stays away for some milliseconds the reactor's own thread takes turns, so that
 * nobody waits on it for long: what callbacks write, the borrower touches only while it is inside.
 */
struct core_loan;

/* For control threads. A reactor has one loan at most. */
int core_loan_begin(struct core_reactor *reactor, struct core_loan **loan);
/* Accepts NULL. */
void core_loan_end(struct core_loan *loan);
void core_loan_enter(struct core_loan *loan);
/* Inside: takes one turn. With `may_sleep` it waits for work as an idle reactor does. */
void core_loan_poll(struct core_loan *loan, bool may_sleep);
/* Inside: ends a batch. It runs the tasks, and the messages and timers that are due. */
void core_loan_settle(struct core_loan *loan);
void core_loan_leave(struct core_loan *loan);

/* ---- Pollers ---- */

/*
 * A source of work. An *awake* poller is polled on every turn of its reactor. One that has found
 * nothing for a while is armed, polled once more and *parked*: it then costs nothing until `fd`
 * fires or core_poller_wake() is called, and is disarmed before its next poll. A reactor whose
 * pollers are all parked sleeps.
 */
struct core_poller {
	/* Does a bounded batch of work, and returns whether there was any. */
	bool (*poll)(struct core_poller *poller);
	/* Optional: ask that `fd` fire on new work, and stop asking. */
	void (*arm)(struct core_poller *poller);
	void (*disarm)(struct core_poller *poller);
	/* Watched edge-triggered, so an eventfd need never be read; or -1. */
	int fd;
	bool watch_writable; /* wake on EPOLLOUT too */
	/* Optional, for a guest's queue: its disk's mode. With `always` it is never parked. */
	const _Atomic enum core_poll_mode *choice;

	/* Owned by the reactor. */
	enum core_poll_mode mode; /* `choice`, resolved; CORE_POLL_DEFAULT without one */
	bool parked;
	uint64_t last_work_ns;
	struct core_reactor *reactor;
	TAILQ_ENTRY(core_poller) link;
};

/* For control threads, and that reactor itself. A poller starts awake, and may remove itself. */
int core_poller_add(struct core_reactor *reactor, struct core_poller *poller);
/* Does nothing to a poller that is not added. Call it before closing `fd`. */
void core_poller_remove(struct core_poller *poller);
/* On the poller's reactor: work is expected, so poll for it. Cheap enough for every batch. */
void core_poller_wake(struct core_poller *poller);

/* What a queue of requests has learnt of its waits, to keep its reactor polling. Zero it to start.
 */
struct core_patience {
	uint64_t since_ns;
	uint64_t spin_ns[2];
	uint8_t doubt[2];
	uint8_t wait;
};

/* On the queue's reactor, whenever requests have come or gone and `under_way` are left. */
void core_patience_renew(struct core_patience *patience, unsigned under_way);
/* Likewise for a queue that has a mode of its own. */
void core_patience_renew_as(struct core_patience *patience, unsigned under_way,
			    enum core_poll_mode mode);
/* Takes the last renewal back: its requests have gone to storage that is too slow to poll for. */
void core_patience_forgo(void);

/* ---- Tasks and timers: for reactors only, each on the reactor that started it ---- */

/* Work that is done once a batch, such as ringing a doorbell. */
struct core_task {
	void (*run)(struct core_task *task);

	/* Owned by the reactor. */
	struct core_task *next;
	bool queued;
};

/* Runs the task once after the current poll, message or timer, however often it is deferred. */
void core_task_defer(struct core_task *task);
/* Likewise, but only after every awake poller has had another turn. */
void core_task_yield(struct core_task *task);
void core_task_cancel(struct core_task *task);

/* How many bytes a queue may copy, cipher or submit in one turn: fewer if the reactor is shared. */
uint64_t core_turn_bytes(void);

/*
 * Cuts long work into turns. Its owner adds to `spent` and asks before each piece, and sets
 * `renewal.run` to a function that zeroes `spent` and goes on.
 */
struct core_budget {
	uint64_t spent;
	struct core_task renewal;
};

/* Only with work that waits: after false the renewal is queued, and so must not be freed. */
static inline bool core_budget_allows(struct core_budget *budget)
{
	if (CORE_LIKELY(budget->spent < core_turn_bytes() && !budget->renewal.queued))
		return true;
	core_task_yield(&budget->renewal);
	return false;
}

struct core_timer {
	void (*expire)(struct core_timer *timer);

	/* Owned by the reactor. */
	uint64_t deadline_ns;
	bool running;
	TAILQ_ENTRY(core_timer) link;
};

/* Fires once, no sooner than `deadline_ns` of core_clock(). Starting a running timer moves it. */
void core_timer_start(struct core_timer *timer, uint64_t deadline_ns);
void core_timer_stop(struct core_timer *timer);

/* ---- Risky calls: system calls that are not meant to block, and sometimes do ---- */

struct core_risky_call {
	/* Makes the call. Once it is stuck the reactor goes on beside it, so it shares nothing. */
	void (*run)(struct core_risky_call *call);
	/* On the reactor, and only if `run` blocks: when that is noticed, and when it has ended. */
	void (*stuck)(struct core_risky_call *call);
	void (*returned)(struct core_risky_call *call);
};

/*
 * Only from a task. If such calls block for some 20 ms, another thread takes the reactor over,
 * and this function never returns: the rest of the task is dropped. A reactor on loan just waits.
 */
void core_risky_call_make(struct core_risky_call *call);

/*
 * io_uring ends a request on the thread that submitted it, and no stand-in can do that for it. So
 * such requests *tie* the reactor's thread to their storage, and it must then leave risky calls for
 * any other storage to a worker. Zero a tie to start; `storage` is only compared.
 */
struct core_tie {
	uint64_t era; /* 0: not set */
};

/* On a reactor. Setting a tie that is set, or clearing one that is not, does nothing. */
void core_tie_set(struct core_tie *tie, const void *storage);
void core_tie_clear(struct core_tie *tie);
bool core_tie_is_elsewhere(const void *storage);

/* ---- Workers: threads that block on a reactor's behalf ---- */

struct core_job {
	void (*run)(struct core_job *job);  /* on a worker */
	void (*done)(struct core_job *job); /* then on the reactor that submitted it */

	/* Owned by the pool. */
	struct core_job *next;
	struct core_reactor *reactor;
};

/* A pool grows from one thread as jobs pile up. Give each device its own, so that it stalls alone.
 */
struct core_workers;

int core_workers_create(const char *name, unsigned max_threads, struct core_workers **workers);
/* On a reactor. It takes no lock and cannot fail. Jobs start in order. */
void core_workers_submit(struct core_workers *workers, struct core_job *job);
/* Every job is done by then. Accepts NULL. */
void core_workers_destroy(struct core_workers *workers);

/* ---- DMA regions ---- */

/*
 * Mapped memory with a count of references. Whoever lets a request or a device touch it holds one,
 * and the last core_dma_put() unmaps it. For control threads.
 */
struct core_dma_region {
	void *addr;
	size_t size;
};

/* Private, zeroed, page-aligned memory, on `numa_node` by preference (-1: any). */
int core_dma_alloc(size_t size, int numa_node, struct core_dma_region **region);
/* Likewise, for a large table of which little is used: a page costs nothing until it is touched. */
int core_dma_reserve(size_t size, struct core_dma_region **region);

/*
 * Maps part of a file that an untrusted process shares with us. If that process truncates the file,
 * the first touch replaces the whole region with private zeroes and calls `lost` from the SIGBUS
 * handler, on the thread that touched it. `arg` must outlive the region. Regions of one range from
 * one `owner` (0: not known), with different `arg`s, have the same address and so are pinned once.
 * -ERANGE: the file is too short. -EPERM: it is sealed against writing.
 */
int core_dma_map_shared(int fd, pid_t owner, uint64_t offset, uint64_t size, void (*lost)(void *),
			void *arg, struct core_dma_region **region);
/* Likewise maps a device's registers, which raise SIGBUS once it is unplugged or switched off. */
int core_dma_map_device(int fd, uint64_t offset, uint64_t size, void (*lost)(void *), void *arg,
			struct core_dma_region **region);
struct core_dma_region *core_dma_get(struct core_dma_region *region);
/* Accepts NULL. */
void core_dma_put(struct core_dma_region *region);
/* The descriptor of a shared region, which stays the region's, and where it lies in that. */
int core_dma_get_file(struct core_dma_region *region, uint64_t *offset);
/* The one region that stands for all those of this address, and never calls `lost`. */
struct core_dma_region *core_dma_origin(struct core_dma_region *region);

/* ---- DMA domains: the regions that one IOMMU domain or RDMA device can reach ---- */

struct core_dma_domain;

/* They tell the device of a region. `key` is what it knows that by: an address, or a handle. */
struct core_dma_domain_ops {
	int (*map)(void *arg, struct core_dma_region *region, uint64_t *key);
	void (*unmap)(void *arg, struct core_dma_region *region, uint64_t key);
};

/* NULL when out of memory. The functions in `ops` never run two at once. */
struct core_dma_domain *core_dma_domain_create(const struct core_dma_domain_ops *ops, void *arg);
/* Every region is unmapped by then. Accepts NULL. */
void core_dma_domain_destroy(struct core_dma_domain *domain);
/* For control threads. Calls are counted, so the device hears only of the first and the last. */
int core_dma_domain_map(struct core_dma_domain *domain, struct core_dma_region *region);
void core_dma_domain_unmap(struct core_dma_domain *domain, struct core_dma_region *region);

/* One thread's view of a domain, which remembers the last region that it found. */
struct core_dma_cursor {
	uintptr_t start;
	size_t size;
	uint64_t key;
	uint64_t generation;
	const uint64_t *domain_generation;
	struct core_dma_domain *domain;
};

void core_dma_cursor_init(struct core_dma_cursor *cursor, struct core_dma_domain *domain);
bool core_dma_cursor_search(struct core_dma_cursor *cursor, const void *addr, size_t size);

/* Whether the region that the cursor is at is still mapped, and holds all of a buffer. */
static inline bool core_dma_cursor_holds(const struct core_dma_cursor *cursor, const void *addr,
					 size_t size)
{
	size_t offset = (uintptr_t)addr - cursor->start;

	return offset < cursor->size && size <= cursor->size - offset &&
	       cursor->generation == __atomic_load_n(cursor->domain_generation, __ATOMIC_RELAXED);
}

/* Moves to the region that holds all of a buffer, if one does. On a reactor it takes no lock. */
static inline bool core_dma_cursor_seek(struct core_dma_cursor *cursor, const void *addr,
					size_t size)
{
	return CORE_LIKELY(core_dma_cursor_holds(cursor, addr, size)) ||
	       core_dma_cursor_search(cursor, addr, size);
}

/* ---- Histograms ---- */

/* Buckets are exact up to 2^precision, then there are 2^precision of them to each doubling. */
struct core_histogram {
	unsigned precision;
	unsigned bucket_count;
	uint64_t buckets[];
};

/* Covers 0 to 2^40 (18 minutes); larger values land in the last bucket. Release it with free(). */
struct core_histogram *core_histogram_create(unsigned precision);
void core_histogram_add(struct core_histogram *histogram, uint64_t value, uint64_t count);
/* Both have the same precision. */
void core_histogram_merge(struct core_histogram *into, const struct core_histogram *from);
void core_histogram_reset(struct core_histogram *histogram);
/* The smallest value that lands beyond this bucket. */
uint64_t core_histogram_bucket_end(const struct core_histogram *histogram, unsigned bucket);
/* A bound on `percent` of the values: the largest value of their last bucket. 0 when empty. */
uint64_t core_histogram_percentile(const struct core_histogram *histogram, double percent);
