/*
 * All that Ferrule knows of librte_vhost, its private details included: the layout of a message,
 * the wrappers of accept(), bind() and recvmsg(), and how to wake its thread.
 * tests/unit/vhost_transport.c fails if a new DPDK changes them.
 */
#include "vhost/transport.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_log.h>
#include <rte_vhost.h>
#include <search.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "core/core.h"

#define MAX_CONNECTIONS 1024 /* the library's bound on a vid */

/* The start of what the library passes to its hook. */
struct __attribute__((packed)) library_message {
	struct vhost_header header;
	uint8_t payload[];
};

static const struct vhost_transport_ops *ops;
/* For the library's thread. */
static void *owners[MAX_CONNECTIONS];
static __thread bool in_library;
static __thread int accepted_fd = -1;
/* The descriptors of the message that is being read, until the hook takes them. */
static int arrived_fds[VHOST_MESSAGE_FDS];
static unsigned arrived_count;

/* Makes each sequence of library calls one step. The library's thread never takes it. */
static pthread_mutex_t listen_lock = PTHREAD_MUTEX_INITIALIZER;
/* Paths whose start failed. The library cannot safely forget them, nor take them again. */
static void *spoilt_paths;

/* What the sockets that this thread is binding get; or NULL. */
static __thread const struct vhost_access *wanted_access;

/* Between bind() and listen(), when nobody can connect yet. It follows no link put in its place. */
static int restrict_socket(const char *path)
{
	const struct vhost_access *access = wanted_access;

	if (!access)
		return 0;

	bool given_away = access->owner != VHOST_UNSET || access->group != VHOST_UNSET;
	mode_t mode = access->mode;

	if (mode == VHOST_UNSET && given_away)
		mode = access->group != VHOST_UNSET ? 0660 : 0600;
	if ((mode != VHOST_UNSET && fchmodat(AT_FDCWD, path, mode, AT_SYMLINK_NOFOLLOW) < 0) ||
	    (given_away && lchown(path, access->owner, access->group) < 0)) {
		int error = errno;

		unlink(path);
		errno = error;
		return -1;
	}
	return 0;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
int __real_accept(int listener, struct sockaddr *address, socklen_t *length);
int __wrap_accept(int listener, struct sockaddr *address, socklen_t *length);
ssize_t __real_recvmsg(int socket, struct msghdr *packet, int flags);
ssize_t __wrap_recvmsg(int socket, struct msghdr *packet, int flags);

/* No library call gives a connection's descriptor, but new_connection() follows its accept(). */
__attribute__((used)) int __wrap_accept(int listener, struct sockaddr *address, socklen_t *length)
{
	in_library = true;
	accepted_fd = __real_accept(listener, address, length);
	return accepted_fd;
}

int __real_bind(int fd, const struct sockaddr *address, socklen_t length);
int __wrap_bind(int fd, const struct sockaddr *address, socklen_t length);

/* The library binds and listens in one call. */
__attribute__((used)) int __wrap_bind(int fd, const struct sockaddr *address, socklen_t length)
{
	if (__real_bind(fd, address, length) < 0)
		return -1;
	return restrict_socket(((const struct sockaddr_un *)address)->sun_path);
}

/*
 * The library leaks the descriptors of some messages that it rejects before the hook, so that one
 * front end could use up every disk's. It therefore never sees a descriptor.
 */
__attribute__((used)) ssize_t __wrap_recvmsg(int socket, struct msghdr *packet, int flags)
{
	ssize_t size = __real_recvmsg(socket, packet, flags);
	const struct cmsghdr *rights = size >= 0 && in_library ? CMSG_FIRSTHDR(packet) : NULL;

	if (rights && rights->cmsg_type == SCM_RIGHTS) {
		arrived_count =
			CORE_MIN((rights->cmsg_len - CMSG_LEN(0)) / sizeof(int), VHOST_MESSAGE_FDS);
		memcpy(arrived_fds, CMSG_DATA(rights), arrived_count * sizeof(int));
		packet->msg_controllen = 0;
	}
	return size;
}

#ifdef __SANITIZE_THREAD__
const char *__tsan_default_suppressions(void);

/* DPDK's heap passes blocks between threads under a spinlock that ThreadSanitizer cannot see. */
const char *__tsan_default_suppressions(void)
{
	return "race:malloc_elem_free\nrace:vhost_set_ifname\n";
}
#endif
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* Claims every message, so that the library neither acts on one nor replies. */
static enum rte_vhost_msg_result take_message(int vid, void *arg)
{
	struct library_message *original = arg;
	struct vhost_message message = { .header = original->header, .fd_count = arrived_count };

	memcpy(&message.payload, original->payload,
	       CORE_MIN(message.header.size, sizeof message.payload));
	for (unsigned i = 0; i < VHOST_MESSAGE_FDS; i++)
		message.fds[i] = i < message.fd_count ? arrived_fds[i] : -1;
	arrived_count = 0;
	original->header.flags &= ~VHOST_FLAG_NEED_REPLY;
	return ops->received(owners[vid], &message) ? RTE_VHOST_MSG_RESULT_OK
						    : RTE_VHOST_MSG_RESULT_ERR;
}

static int new_connection(int vid)
{
	static const struct rte_vhost_user_extern_ops hooks = { .pre_msg_handle = take_message };
	char path[CORE_SOCKET_PATH_MAX + 1];

	/* Without O_NONBLOCK, half a message from one front end would stop every disk's messages.
	 */
	if (vid >= MAX_CONNECTIONS || rte_vhost_get_ifname(vid, path, sizeof path) < 0 ||
	    rte_vhost_extern_callback_register(vid, &hooks, NULL) < 0 ||
	    fcntl(accepted_fd, F_SETFL, O_NONBLOCK) < 0)
		return -1;

	/* The library closes its number when it likes, and a late reply there would go astray. */
	int socket = fcntl(accepted_fd, F_DUPFD_CLOEXEC, 0);

	owners[vid] = socket < 0 ? NULL : ops->connected(path, socket, vid);
	return owners[vid] ? 0 : -1;
}

static void destroy_connection(int vid)
{
	while (arrived_count > 0)
		close(arrived_fds[--arrived_count]);
	if (owners[vid])
		ops->disconnected(owners[vid]);
	owners[vid] = NULL;
}

/* Front ends decide what the library complains of, and how often. */
static ssize_t write_library_log(void *cookie, const char *text, size_t size)
{
	static struct core_ratelimit limit;

	if (size > 1 && core_ratelimit_pass(&limit))
		core_log(CORE_LOG_INFO, "librte_vhost: %.*s", (int)size - (text[size - 1] == '\n'),
			 text);
	return (ssize_t)size;
}

/* The library's threads inherit their creator's signal mask. */
static sigset_t block_signals(void)
{
	sigset_t all, before;

	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, &before);
	return before;
}

static void restore_signals(sigset_t *mask)
{
	pthread_sigmask(SIG_SETMASK, mask, NULL);
}

int vhost_transport_start(const struct vhost_transport_ops *callbacks)
{
	CORE_CLEANUP(restore_signals) sigset_t mask = block_signals();
	/* One "lcore" that spans the process's cores: the EAL then pins nothing and starts no
	 * worker. */
	char lcores[8 + 5 * CPU_SETSIZE] = "0@(";
	char *argv[] = { "ferrule",
			 "--no-huge",
			 "-m",
			 "80",
			 "--no-pci",
			 "--no-shconf",
			 "--no-telemetry",
			 "--log-level=*:warning",
			 "--lcores",
			 lcores };
	size_t length = strlen(lcores);
	cpu_set_t cores;

	sched_getaffinity(0, sizeof cores, &cores);
	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &cores))
			length += sprintf(lcores + length, "%d,", cpu);
	lcores[length - 1] = ')';

	ops = callbacks;
	rte_openlog_stream(
		fopencookie(NULL, "w", (cookie_io_functions_t){ .write = write_library_log }));
	if (rte_eal_init(CORE_ARRAY_SIZE(argv), argv) < 0)
		return core_fail(
			-rte_errno,
			"DPDK cannot start: %s; check the limits on memory and descriptors",
			rte_strerror(rte_errno));
	return 0;
}

/* Returns a listener, or a negative errno. */
static int listen_on(const char *path)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	CORE_AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

	snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
	if (fd < 0 || __wrap_bind(fd, (struct sockaddr *)&address, sizeof address) < 0 ||
	    listen(fd, 1) < 0)
		return -errno;
	return core_take_fd(&fd);
}

/*
 * The library's thread overlooks a new listener for up to a second, but is woken by a connection
 * that the library makes itself. So it is made to connect to a socket of ours, beside `path`.
 */
static void wake_library(const char *path)
{
	static const struct rte_vhost_device_ops no_callbacks;
	CORE_AUTO_FREE char *copy = strdup(path);
	CORE_AUTO_CLOSE int directory = copy ? open(dirname(copy), O_PATH | O_CLOEXEC) : -1;
	char waker[CORE_SOCKET_PATH_MAX];

	snprintf(waker, sizeof waker, "/proc/self/fd/%d/.ferrule-%lx", directory, core_clock());

	CORE_AUTO_CLOSE int listener = listen_on(waker);

	if (listener < 0)
		return;
	if (rte_vhost_driver_register(waker, RTE_VHOST_USER_CLIENT | RTE_VHOST_USER_NO_RECONNECT) ==
	    0) {
		rte_vhost_driver_callback_register(waker, &no_callbacks);
		rte_vhost_driver_start(waker);
		rte_vhost_driver_unregister(waker);
	}
	unlink(waker);
}

static int compare_paths(const void *a, const void *b)
{
	return strcmp(a, b);
}

static int start_listening(const char *path)
{
	static const struct rte_vhost_device_ops callbacks = {
		.new_connection = new_connection,
		.destroy_connection = destroy_connection,
	};
	CORE_CLEANUP(restore_signals) sigset_t mask = block_signals();
	CORE_LOCK_SCOPE(&listen_lock);
	int rc = core_socket_claim(path);

	if (rc < 0)
		return rc;
	/* A trial of our own finds nearly every failure, with its cause, before the library can. */
	if ((rc = listen_on(path)) == -EPERM)
		return core_fail(rc,
				 "socket %s: this user may not give it that owner or group; name a "
				 "group that the user is in, and no owner",
				 path);
	if (rc < 0)
		return core_fail(rc, "socket %s: %s; use another directory, or raise the limits",
				 path, strerror(-rc));
	close(rc);
	unlink(path);
	if (tfind(path, &spoilt_paths, compare_paths) || rte_vhost_driver_register(path, 0) < 0)
		return core_fail(-EIO, "socket %s: librte_vhost cannot take it; use another name",
				 path);
	rte_vhost_driver_callback_register(path, &callbacks);
	if (rte_vhost_driver_start(path) < 0) {
		char *spoilt = strdup(path);

		if (spoilt)
			tsearch(spoilt, &spoilt_paths, compare_paths);
		return core_fail(-EIO,
				 "socket %s: librte_vhost cannot listen on it; use another name",
				 path);
	}
	wake_library(path);
	return 0;
}

int vhost_transport_listen(const char *path, const struct vhost_access *access)
{
	wanted_access = access;

	int rc = start_listening(path);

	wanted_access = NULL;
	return rc;
}

void vhost_transport_unlisten(const char *path)
{
	CORE_LOCK_SCOPE(&listen_lock);
	rte_vhost_driver_unregister(path);
}
