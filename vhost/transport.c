/*
 * All that Ferrule knows of librte_vhost, its private details included: the layout of a message,
 * and which calls to the C library it makes. tests/vhost/vhost_transport.c fails if a new DPDK
 * changes them.
 */
#include "vhost/transport.h"

#include <errno.h>
#include <fcntl.h>
#include <rte_errno.h>
#include <rte_log.h>
#include <rte_vhost.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/core.h"
#include "core/succession.h"
#include "vhost/drops.h"
#include "vhost/eal.h"
#include "vhost/interpose.h"
#include "vhost/reader.h"

#define MAX_CONNECTIONS 1024	/* the library's bound on a vid */
#define LIBRARY_PAYLOAD_MAX 512 /* what every release has room for */

/* The start of what the library passes to its hook. */
struct __attribute__((packed)) library_message {
	struct vhost_header header;
	uint8_t payload[];
};

struct listener {
	char path[CORE_SOCKET_PATH_MAX + 1];
	atomic_int fd; /* the library's; -1 if its start failed */
	LIST_ENTRY(listener) link;
};

struct connection {
	char path[CORE_SOCKET_PATH_MAX + 1];
	int fd; /* the library's */
	void *owner;
	struct vhost_reader reader;
	int state;	/* what the reader last returned */
	bool explained; /* its end needs no further line in the log */
};

static const struct vhost_transport_ops *ops;

/* Makes each sequence of library calls one step. The library's thread never takes it. */
static pthread_mutex_t library_lock = PTHREAD_MUTEX_INITIALIZER;
/* Held only to read or change the list. */
static pthread_mutex_t listeners_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, listener) listeners;
/* The listener that this thread is giving to the library, and its socket. */
static __thread struct listener *starting;
static __thread int starting_socket;
/* The library's thread waits in poll() with a pipe to wake it, or from 24.07 on in epoll. */
static atomic_int library_pipe = -1, library_epoll = -1;

/*
 * The library takes this eventfd for a listener, so writing to it calls the library's thread to
 * accept(), between two callbacks. There it waits.
 */
static struct listener brake = { .path = "/", .fd = -1 };
static sem_t braked, released;

/* For the library's thread. */
static __thread bool in_library;
static struct connection *connections[MAX_CONNECTIONS];
static struct {
	char path[CORE_SOCKET_PATH_MAX + 1];
	int fd;
} accepted = { .fd = -1 };  /* until new_connection() */
static int spare_fd = -1;   /* makes room to accept one, and refuse it */
static char complaint[256]; /* its first, since the last accept or read */

/* ---- Connections ---- */

static void refuse(const char *why)
{
	accepted.fd = -1;
	ops->dropped(accepted.path, VHOST_REFUSED, why);
}

/*
 * DPDK 24.07 to 24.11.1 close a connection before they take it out of epoll, where the owner's copy
 * of the socket then keeps it, always ready. So it is muted while the library might close it.
 */
static void set_events(const struct connection *connection, uint32_t events)
{
	if (library_epoll >= 0)
		epoll_ctl(library_epoll, EPOLL_CTL_MOD, connection->fd,
			  &(struct epoll_event){ .events = events, .data.fd = connection->fd });
}

/* Claims every message, so that the library neither acts on one nor replies. */
static enum rte_vhost_msg_result take_message(int vid, void *arg)
{
	struct connection *connection = connections[vid];
	struct vhost_message *message = &connection->reader.message;
	struct library_message *framed = arg;

	framed->header.flags &= ~VHOST_FLAG_NEED_REPLY;
	if (connection->state == VHOST_READER_HEADER)
		memcpy(&message->payload, framed->payload, message->header.size);
	if (connection->state != VHOST_READER_PARTIAL) {
		connection->explained = !ops->received(connection->owner, message);
		vhost_reader_init(&connection->reader);
	}
	if (connection->explained)
		return RTE_VHOST_MSG_RESULT_ERR;
	set_events(connection, EPOLLIN);
	return RTE_VHOST_MSG_RESULT_OK;
}

/*
 * Gives the library a header, whose payload it then reads. It can neither wait for the rest of a
 * message nor hold a table of 32 regions, so for those it gets an empty message, and the reader
 * gathers the real one. It gets no descriptor, because it leaks those of a message that it rejects.
 */
static ssize_t read_header(struct connection *connection, struct msghdr *packet)
{
	struct vhost_header header = { .flags = VHOST_FLAG_VERSION };

	complaint[0] = '\0';
	set_events(connection, EPOLLONESHOT);
	ops->begins(connection->owner);
	connection->state =
		vhost_reader_read(&connection->reader, connection->fd, LIBRARY_PAYLOAD_MAX);
	if (connection->state < 0)
		ops->dropped(connection->path, VHOST_HUNG_UP, core_error());
	if (connection->state < 0 || connection->state == VHOST_READER_ENDED) {
		connection->explained = true;
		return 0;
	}
	if (connection->state == VHOST_READER_HEADER)
		header = connection->reader.message.header;
	memcpy(packet->msg_iov->iov_base, &header, sizeof header);
	packet->msg_controllen = 0;
	packet->msg_flags = 0;
	return sizeof header;
}

static struct connection *find_connection(int fd)
{
	for (unsigned vid = 0; vid < MAX_CONNECTIONS; vid++)
		if (connections[vid] && connections[vid]->fd == fd)
			return connections[vid];
	return NULL;
}

/* No library call gives a connection's descriptor, but this follows its accept(). */
static int new_connection(int vid)
{
	static const struct rte_vhost_user_extern_ops hooks = { .pre_msg_handle = take_message };

	if (vid >= MAX_CONNECTIONS || rte_vhost_extern_callback_register(vid, &hooks, NULL) < 0) {
		refuse("librte_vhost has no room for it");
		return -1;
	}

	struct connection *connection = calloc(1, sizeof *connection);
	/* The library closes its number when it likes, and a late reply there would go astray. */
	int socket = connection ? fcntl(accepted.fd, F_DUPFD_CLOEXEC, 0) : -1;

	if (socket < 0) {
		refuse(connection ? VHOST_OUT_OF_DESCRIPTORS : "the server is out of memory");
		free(connection);
		return -1;
	}
	memcpy(connection->path, accepted.path, sizeof connection->path);
	connection->fd = core_take_fd(&accepted.fd);
	vhost_reader_init(&connection->reader);
	if (!(connection->owner = ops->connected(connection->path, socket, vid))) {
		free(connection);
		return -1;
	}
	connections[vid] = connection;
	return 0;
}

static void destroy_connection(int vid)
{
	struct connection *connection = connections[vid];

	if (!connection->explained) {
		core_error_set("librte_vhost ended the connection: %s", complaint);
		ops->dropped(connection->path, VHOST_HUNG_UP, core_error());
	}
	vhost_message_close_fds(&connection->reader.message);
	ops->disconnected(connection->owner);
	connections[vid] = NULL;
	free(connection);
}

/* A connection that stayed in the backlog would keep the library's thread spinning. */
static void refuse_for_want_of_descriptors(int listener)
{
	core_close(&spare_fd);

	int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);

	if (fd >= 0)
		refuse(VHOST_OUT_OF_DESCRIPTORS);
	else
		usleep(1000); /* another thread took the room */
	core_close(&fd);
	spare_fd = eventfd(0, EFD_CLOEXEC);
}

static int accept_connection(int listener)
{
	in_library = true;
	complaint[0] = '\0';
	if (spare_fd < 0)
		spare_fd = eventfd(0, EFD_CLOEXEC);
	accepted.fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
	if (accepted.fd < 0 && (errno == EMFILE || errno == ENFILE))
		refuse_for_want_of_descriptors(listener);
	return accepted.fd;
}

/* If `fd` is one of the library's listeners, notes its path for the connection to come. */
static bool note_listener(int fd)
{
	CORE_LOCK_SCOPE(&listeners_lock);
	struct listener *listener;

	LIST_FOREACH(listener, &listeners, link)
		if (listener->fd == fd)
			break;
	if (listener)
		memcpy(accepted.path, listener->path, sizeof accepted.path);
	return listener;
}

/* ---- Pausing ---- */

static int wait_at_brake(void)
{
	eventfd_read(brake.fd, &(eventfd_t){ 0 });
	sem_post(&braked);
	while (sem_wait(&released) < 0)
		continue;
	errno = EAGAIN;
	return -1;
}

void vhost_transport_pause(void)
{
	eventfd_write(brake.fd, 1);
	while (sem_wait(&braked) < 0)
		continue;
}

void vhost_transport_resume(void)
{
	sem_post(&released);
}

bool vhost_transport_is_in_message(const void *owner)
{
	for (unsigned vid = 0; vid < MAX_CONNECTIONS; vid++)
		if (connections[vid] && connections[vid]->owner == owner)
			return connections[vid]->reader.received > 0;
	return false;
}

/* ---- The library's calls to the C library ---- */

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's are reserved */
INTERPOSED int accept(int fd, __SOCKADDR_ARG address, socklen_t *length)
{
	if (fd >= 0 && fd == brake.fd)
		return wait_at_brake();
	return note_listener(fd) ? accept_connection(fd) : NEXT(accept)(fd, address, length);
}

INTERPOSED ssize_t recvmsg(int fd, struct msghdr *packet, int flags)
{
	/* The library passes no flag, and the reader always does. */
	struct connection *connection = in_library && !flags ? find_connection(fd) : NULL;

	return connection ? read_header(connection, packet) : NEXT(recvmsg)(fd, packet, flags);
}

/* The library's socket would appear before it listens. It gets one that is ready instead. */
INTERPOSED int bind(int fd, __CONST_SOCKADDR_ARG address, socklen_t length)
{
	if (!starting)
		return NEXT(bind)(fd, address, length);
	starting->fd = dup3(starting_socket, fd, O_CLOEXEC);
	return starting->fd < 0 ? -1 : 0;
}

/* The library would shorten the backlog. */
INTERPOSED int listen(int fd, int backlog)
{
	return starting ? 0 : NEXT(listen)(fd, backlog);
}

INTERPOSED int pipe(int fds[2])
{
	int rc = pipe2(fds, starting ? O_CLOEXEC | O_NONBLOCK : 0);

	if (starting && rc == 0)
		library_pipe = fds[1];
	return rc;
}

INTERPOSED int epoll_create(int size)
{
	int fd = NEXT(epoll_create)(size);

	if (starting)
		library_epoll = fd;
	return fd;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

#ifdef __SANITIZE_THREAD__
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the sanitizer's name */
const char *__tsan_default_suppressions(void);

/*
 * ThreadSanitizer sees neither the spinlock under which DPDK's heap passes blocks between threads,
 * nor the flag by which an unregistering thread waits for the library's.
 */
const char *__tsan_default_suppressions(void)
{
	return "race:malloc_elem_free\nrace:vhost_set_ifname\nrace:rte_vhost_driver_unregister\n";
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
#endif

/* ---- Starting ---- */

/* Front ends decide what the library complains of, and how often. */
static ssize_t write_library_log(void *cookie, const char *text, size_t size)
{
	static struct core_ratelimit limit;
	int length = (int)size - (size > 0 && text[size - 1] == '\n');

	if (length > 0 && core_ratelimit_pass(&limit))
		core_log(CORE_LOG_INFO, "librte_vhost: %.*s", length, text);
	if (in_library && !complaint[0])
		snprintf(complaint, sizeof complaint, "%.*s", length, text);
	if (in_library && accepted.fd >= 0) /* it will not come to new_connection() */
		refuse(complaint);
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

/* In poll(), the library's thread overlooks a new listener for up to a second. */
static void wake_library(void)
{
	/* A pipe that is full wakes it as well. */
	if (library_pipe >= 0 && write(library_pipe, "", 1) < 0 && errno != EAGAIN)
		core_log(CORE_LOG_WARNING, "librte_vhost cannot be woken: %m");
}

/* It also keeps the library's thread, which newer releases would end with their last socket. */
static int start_brake(void)
{
	CORE_AUTO_CLOSE int fd = starting_socket = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

	sem_init(&braked, 0, 0);
	sem_init(&released, 0, 0);
	starting = &brake;

	bool started = rte_vhost_driver_register(brake.path, 0) == 0 &&
		       rte_vhost_driver_start(brake.path) == 0;

	starting = NULL;
	if (!started)
		return core_fail(-EIO, "librte_vhost cannot start; check the limit on descriptors");
	wake_library();
	return 0;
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
	spare_fd = eventfd(0, EFD_CLOEXEC);
	rte_openlog_stream(
		fopencookie(NULL, "w", (cookie_io_functions_t){ .write = write_library_log }));
	if (vhost_eal_init(CORE_ARRAY_SIZE(argv), argv) < 0)
		return core_fail(
			-rte_errno,
			"DPDK cannot start: %s; check the limits on memory and descriptors",
			rte_strerror(rte_errno));
	return start_brake();
}

/* ---- Listeners ---- */

static struct listener *find_listener(const char *path)
{
	CORE_LOCK_SCOPE(&listeners_lock);
	struct listener *listener;

	LIST_FOREACH(listener, &listeners, link)
		if (strcmp(listener->path, path) == 0)
			break;
	return listener;
}

static void add_listener(struct listener *listener)
{
	CORE_LOCK_SCOPE(&listeners_lock);
	LIST_INSERT_HEAD(&listeners, listener, link);
}

static void remove_listener(struct listener *listener)
{
	CORE_LOCK_SCOPE(&listeners_lock);
	LIST_REMOVE(listener, link);
	free(listener);
}

/* Takes over `listener`. */
static int start_listener(struct listener *listener)
{
	static const struct rte_vhost_device_ops callbacks = {
		.new_connection = new_connection,
		.destroy_connection = destroy_connection,
	};
	CORE_CLEANUP(restore_signals) sigset_t mask = block_signals();
	CORE_LOCK_SCOPE(&library_lock);
	const char *path = listener->path;
	bool spoilt = find_listener(path);
	int rc = 0;

	add_listener(listener);
	if (spoilt || rte_vhost_driver_register(path, 0) < 0) {
		rc = core_fail(-EIO, "socket %s: librte_vhost cannot take it; %s", path,
			       spoilt ? "use another name" : "raise the limit on descriptors");
		remove_listener(listener);
		return rc;
	}
	rte_vhost_driver_callback_register(path, &callbacks);
	if (rte_vhost_driver_start(path) < 0) {
		/* The library can neither forget the path safely nor take it again, so it stays. */
		listener->fd = -1;
		return core_fail(-EIO,
				 "socket %s: librte_vhost cannot listen on it; use another name",
				 path);
	}
	core_offer(listener->fd, CORE_SOCKET_KEY, path);
	wake_library();
	return 0;
}

int vhost_transport_listen(const char *path, const struct core_access *access)
{
	int rc = core_socket_listen(path, access);

	if (rc < 0)
		return rc;

	CORE_AUTO_CLOSE int socket = starting_socket = rc;

	if ((starting = malloc(sizeof *starting))) {
		snprintf(starting->path, sizeof starting->path, "%s", path);
		starting->fd = -1;
		rc = start_listener(starting);
		starting = NULL;
	} else {
		rc = core_fail(-ENOMEM, "socket %s: out of memory", path);
	}
	if (rc < 0 && !core_standby_for())
		unlink(path);
	return rc;
}

void vhost_transport_unlisten(const char *path)
{
	CORE_LOCK_SCOPE(&library_lock);
	struct listener *listener = find_listener(path);

	if (!listener)
		return;
	core_withdraw(listener->fd);
	rte_vhost_driver_unregister(path);
	remove_listener(listener);
}
