#include "app/closer.h"

#include <errno.h>
#include <limits.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include "core/core.h"

#define STACK_SIZE (256 * CORE_KIB)

/*
 * A thread that does nothing else holds a robust mutex. Linux frees that as the thread dies, before
 * it waits for any I/O; every other sign of a process's death comes after.
 */
static struct {
	pthread_mutex_t alive;
	atomic_int last_fd;
} *shared;

static pid_t closer;
static pthread_t holder;
static sem_t held, stopping;

static void *hold(void *unused)
{
	pthread_mutex_lock(&shared->alive);
	sem_post(&held);
	while (sem_wait(&stopping) < 0) {
	}
	pthread_mutex_unlock(&shared->alive);
	return NULL;
}

static int close_at_death(void *unused)
{
	setpgid(0, 0); /* so that it outlives a kill of the server's group */
	prctl(PR_SET_NAME, "closer");
	if (pthread_mutex_lock(&shared->alive) != EOWNERDEAD)
		return 0;

	int last = shared->last_fd;

	close_range(last + 1, UINT_MAX, 0);
	if (last > 0)
		close_range(0, last - 1, 0);
	close(last);
	return 0;
}

/* It gets no signal but SIGKILL and SIGSTOP, and sends none when it ends. */
static int spawn(void)
{
	static _Alignas(16) char stack[STACK_SIZE];
	sigset_t all, before;

	/* Valgrind ends a program at such a clone(), and the closer only makes a restart sooner. */
	if (strstr(getenv("LD_PRELOAD") ?: "", "/vgpreload_core"))
		return 0;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	closer = clone(close_at_death, stack + sizeof stack, CLONE_FILES, NULL);

	int rc = closer < 0
			 ? core_fail(-errno, "cannot start a process: %m; raise the limit on tasks")
			 : 0;

	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return rc;
}

int closer_start(void)
{
	pthread_mutexattr_t attributes;
	int rc;

	shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
		      0);
	if (shared == MAP_FAILED)
		return core_fail(-ENOMEM, "out of memory");
	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
	pthread_mutex_init(&shared->alive, &attributes);
	sem_init(&held, 0, 0);
	sem_init(&stopping, 0, 0);
	if ((rc = core_thread_start(&holder, "alive", hold, NULL)) < 0)
		return rc;
	while (sem_wait(&held) < 0) {
	}
	if ((rc = spawn()) < 0)
		closer_stop();
	return rc;
}

void closer_close_last(int fd)
{
	shared->last_fd = fd;
}

void closer_stop(void)
{
	if (closer > 0) {
		kill(closer, SIGKILL);
		while (waitpid(closer, NULL, __WCLONE) < 0 && errno == EINTR) {
		}
	}
	sem_post(&stopping);
	pthread_join(holder, NULL);
}

bool closer_may_be_at_work(const char *rpc_path)
{
	CORE_AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	struct ucred owner;

	snprintf(address.sun_path, sizeof address.sun_path, "%s", rpc_path);
	if (connect(fd, (struct sockaddr *)&address, sizeof address) < 0)
		return errno == ECONNREFUSED;
	/* The process of another namespace shows as 0. */
	return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &owner, &(socklen_t){ sizeof owner }) == 0 &&
	       owner.pid > 0 && kill(owner.pid, 0) < 0 && errno == ESRCH;
}
