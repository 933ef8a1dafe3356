#include "bdev/modules/crypt/cryptsetup.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define SLOW_AT_ONCE 2
#define TURN_POLL_US 20000
#define SHARED_CORE_NICENESS 10

CORE_LIBRARY_DEFINE(cryptsetup, CRYPTSETUP_FUNCTIONS, "libcryptsetup.so.12", "libcryptsetup12");

/* Making and freeing a context changes the library's global state. */
static pthread_mutex_t context_lock = PTHREAD_MUTEX_INITIALIZER;

static void note_complaint(int level, const char *message, void *arg)
{
	struct header *header = arg;

	if (header && level == CRYPT_LOG_ERROR && !header->complaint[0])
		snprintf(header->complaint, sizeof header->complaint, "%.*s",
			 (int)strcspn(message, "\n"), message);
}

static int create_context(struct header *header)
{
	CORE_LOCK_SCOPE(&context_lock);
	char path[32];

	/* It would print to our output, and want a folder of root's for locks. */
	cryptsetup.crypt_set_log_callback(NULL, note_complaint, NULL);
	cryptsetup.crypt_metadata_locking(NULL, 0);
	snprintf(path, sizeof path, "/proc/self/fd/%d", header->fd);

	int rc = cryptsetup.crypt_init(&header->device, path);

	if (rc < 0)
		return header_fail(header, rc, "open a LUKS header");
	cryptsetup.crypt_set_log_callback(header->device, note_complaint, header);
	/* Its first call that needs cryptography starts that, with no lock of its own. */
	return cryptsetup.crypt_set_pbkdf_type(header->device, NULL);
}

int header_open(struct header *header, size_t size)
{
	*header = (struct header){ .fd = memfd_create("luks", MFD_CLOEXEC), .size = size };

	void *bytes = ftruncate(header->fd, (off_t)size) < 0
			      ? MAP_FAILED
			      : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, header->fd, 0);

	if (bytes == MAP_FAILED)
		return core_fail(
			-ENOMEM,
			"no memory or descriptor is left for a LUKS header; raise the limits");
	header->bytes = bytes;
	return cryptsetup_load() ?: create_context(header);
}

void header_close(struct header *header)
{
	CORE_LOCK_SCOPE(&context_lock);

	if (header->device)
		cryptsetup.crypt_free(header->device);
	if (header->bytes)
		munmap(header->bytes, header->size);
	if (header->size)
		core_close(&header->fd);
}

int header_fail(const struct header *header, int rc, const char *doing)
{
	return core_fail(rc, "cannot %s: %s", doing,
			 header->complaint[0] ? header->complaint : strerror(-rc));
}

/* ---- Slow work ---- */

struct slow_work {
	int (*derive)(void *arg);
	void *arg;
	int rc;
};

static pthread_mutex_t turn_lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned running;

static bool take_turn(void)
{
	CORE_LOCK_SCOPE(&turn_lock);

	return running < SLOW_AT_ONCE && ++running;
}

static void end_turn(void)
{
	CORE_LOCK_SCOPE(&turn_lock);

	running--;
}

/* Argon2's threads inherit the cores and the priority. */
static void *run_work(void *arg)
{
	struct slow_work *work = arg;
	struct core_reactor_info reactor;
	cpu_set_t cores;

	core_spare_cores(&cores);
	sched_setaffinity(0, sizeof cores, &cores);
	core_reactor_get_info(core_reactor_at(0), &reactor);
	if (CPU_ISSET(reactor.cpu, &cores))
		setpriority(PRIO_PROCESS, gettid(), SHARED_CORE_NICENESS);
	work->rc = work->derive(work->arg);
	return NULL;
}

int cryptsetup_run_slowly(int (*derive)(void *arg), void *arg, bool (*is_cancelled)(void))
{
	struct slow_work work = { .derive = derive, .arg = arg };
	pthread_t thread;

	for (; !take_turn(); usleep(TURN_POLL_US))
		if (is_cancelled())
			return -ECANCELED;

	int rc = core_thread_start(&thread, "luks-kdf", run_work, &work);

	if (rc == 0)
		pthread_join(thread, NULL);
	end_turn();
	return rc ?: work.rc;
}
