/* The RPC socket. Each connection has a thread, so that a slow call or client delays no other. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "control/internal.h"
#include "control/takeover_link.h"

#define MAX_CONNECTIONS 64
#define ACCEPT_RETRY_MS 100

struct connection {
	pthread_t thread;
	bool started;
	bool ended; /* set by its thread, as is the next */
	bool is_successor;
	int fd; /* closed by its thread */
};

static struct {
	struct sockaddr_un address; /* the path is set while the file is ours */
	char lock_path[PATH_MAX];
	int lock_fd;
	int listen_fd;
	int stop_fd;
	bool accepting;
	pthread_t acceptor;
	struct connection connections[MAX_CONNECTIONS]; /* the acceptor's, until it is joined */
	int inherited[MAX_CONNECTIONS]; /* a predecessor's clients, which wait for the start */
	unsigned inherited_count;
} rpc = { .lock_fd = -1, .listen_fd = -1, .stop_fd = -1 };

static struct {
	pthread_mutex_t lock;
	pthread_cond_t resumed;
	unsigned count; /* of threads that are at work */
	bool is_paused;
} work = { PTHREAD_MUTEX_INITIALIZER, .resumed = PTHREAD_COND_INITIALIZER };

/* Two servers that start together must not both find the socket stale. SPDK locks this file too. */
static int lock_socket(const char *path)
{
	snprintf(rpc.lock_path, sizeof(rpc.lock_path), "%s.lock", path);

	CORE_AUTO_CLOSE int fd = core_inherited("rpc lock");

	if (fd < 0)
		fd = open(rpc.lock_path, O_RDONLY | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC,
			  0600);
	if (fd < 0)
		return core_fail(-errno,
				 "socket %s: cannot create its lock file: %m; use a directory that "
				 "this user may write",
				 path);
	if (flock(fd, LOCK_EX | LOCK_NB) < 0)
		return core_fail(
			-EADDRINUSE,
			"socket %s: in use by a running server; stop that one, or use another path",
			path);
	rpc.lock_fd = core_take_fd(&fd);
	return 0;
}

static int bind_socket(const char *path)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };

	snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
	rpc.stop_fd = eventfd(0, EFD_CLOEXEC);
	if (rpc.stop_fd >= 0 && (rpc.listen_fd = core_inherited("rpc socket")) >= 0) {
		rpc.address = address;
		return 0;
	}

	int rc = core_socket_claim(path);

	if (rc < 0)
		return rc;
	rpc.listen_fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	/* The file takes the socket's mode, so it is never open to others. */
	if (rpc.stop_fd < 0 || rpc.listen_fd < 0 || fchmod(rpc.listen_fd, 0600) < 0 ||
	    bind(rpc.listen_fd, (struct sockaddr *)&address, sizeof(address)) < 0)
		return core_fail(-errno, "socket %s: cannot create it: %m", path);
	rpc.address = address;
	if (listen(rpc.listen_fd, SOMAXCONN) < 0)
		return core_fail(-errno, "socket %s: cannot listen: %m", path);
	return 0;
}

int control_rpc_listen(const char *path)
{
	int rc;

	if ((rc = lock_socket(path)) < 0 || (rc = bind_socket(path)) < 0) {
		if (!core_standby_for())
			control_rpc_stop();
		return core_fail(rc, "RPC %s (-r PATH)", core_error());
	}
	core_offer(rpc.lock_fd, "rpc lock");
	core_offer(rpc.listen_fd, "rpc socket");
	return 0;
}

int control_rpc_lock_fd(void)
{
	return rpc.lock_fd;
}

static void *connection_run(void *arg)
{
	struct connection *connection = arg;
	struct pollfd watched[] = { { rpc.stop_fd, POLLIN, 0 }, { connection->fd, POLLIN, 0 } };

	poll(watched, 2, -1);
	if (takeover_is_asked(connection->fd)) {
		__atomic_store_n(&connection->is_successor, true, __ATOMIC_RELAXED);
		control_takeover_serve(connection->fd);
		shutdown(connection->fd, SHUT_RDWR);
		control_rpc_begin_work();
	} else {
		control_rpc_converse(connection->fd, rpc.stop_fd);
	}
	/* Before the close, so that a client who has seen that finds the place free. */
	__atomic_store_n(&connection->ended, true, __ATOMIC_RELAXED);
	close(connection->fd);
	control_rpc_end_work();
	return NULL;
}

static void connection_join(struct connection *connection)
{
	if (connection->started)
		pthread_join(connection->thread, NULL);
	*connection = (struct connection){ 0 };
}

static int connection_start(int fd)
{
	struct connection *vacant = NULL;

	for (struct connection *c = rpc.connections; c < rpc.connections + MAX_CONNECTIONS; c++) {
		if (__atomic_load_n(&c->ended, __ATOMIC_RELAXED))
			connection_join(c);
		if (!c->started)
			vacant = c;
	}
	if (!vacant)
		return core_fail(-EMFILE,
				 "the server has its limit of %d RPC connections; close one",
				 MAX_CONNECTIONS);
	vacant->fd = fd;

	int rc = core_thread_start(&vacant->thread, "rpc", connection_run, vacant);

	vacant->started = rc == 0;
	return rc;
}

static void welcome(int fd)
{
	if (fd >= 0 && connection_start(fd) < 0) {
		control_rpc_refuse(fd);
		close(fd);
	}
}

static void *acceptor_run(void *arg)
{
	struct pollfd watched[] = { { rpc.stop_fd, POLLIN, 0 }, { rpc.listen_fd, POLLIN, 0 } };

	while (poll(watched, 2, -1) < 0 || !watched[0].revents) {
		control_rpc_begin_work();

		int fd = accept4(rpc.listen_fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

		welcome(fd);
		control_rpc_end_work();
		/* Out of descriptors, the socket stays readable: do not spin on it. */
		if (fd < 0)
			poll(watched, 1, ACCEPT_RETRY_MS);
	}
	return NULL;
}

int control_rpc_start(void)
{
	while (rpc.inherited_count > 0)
		welcome(rpc.inherited[--rpc.inherited_count]);

	int rc = core_thread_start(&rpc.acceptor, "rpc-accept", acceptor_run, NULL);

	rpc.accepting = rc == 0;
	return rc;
}

void control_rpc_stop(void)
{
	if (rpc.accepting) {
		eventfd_write(rpc.stop_fd, 1);
		control_end_waits(); /* first, since a takeover may be holding the acceptor up */
		pthread_join(rpc.acceptor, NULL);
		rpc.accepting = false;
		for (size_t i = 0; i < MAX_CONNECTIONS; i++)
			connection_join(&rpc.connections[i]);
	}
	if (rpc.address.sun_path[0])
		unlink(rpc.address.sun_path);
	rpc.address.sun_path[0] = '\0';
	if (rpc.lock_fd >= 0)
		unlink(rpc.lock_path);
	core_withdraw(rpc.listen_fd);
	core_withdraw(rpc.lock_fd);
	core_close(&rpc.listen_fd);
	core_close(&rpc.stop_fd);
	core_close(&rpc.lock_fd);
}

/* ---- Takeover ---- */

void control_rpc_begin_work(void)
{
	CORE_LOCK_SCOPE(&work.lock);

	while (work.is_paused)
		pthread_cond_wait(&work.resumed, &work.lock);
	work.count++;
}

void control_rpc_end_work(void)
{
	CORE_LOCK_SCOPE(&work.lock);

	work.count--;
}

static unsigned set_paused(bool is_paused)
{
	CORE_LOCK_SCOPE(&work.lock);

	work.is_paused = is_paused;
	pthread_cond_broadcast(&work.resumed);
	return work.count;
}

int control_rpc_pause(uint64_t deadline_ns)
{
	while (set_paused(true) > 0) {
		if (core_clock() > deadline_ns)
			return core_fail(-EBUSY, "a call is still running; try again when it ends");
		usleep(1000);
	}
	return 0;
}

void control_rpc_resume(void)
{
	set_paused(false);
}

int control_rpc_give_clients(json_object *described)
{
	json_object *clients = control_set_array(described, "rpc_clients");

	for (struct connection *c = rpc.connections; c < rpc.connections + MAX_CONNECTIONS; c++) {
		if (!c->started || c->ended || __atomic_load_n(&c->is_successor, __ATOMIC_RELAXED))
			continue;

		int number = control_takeover_give(NULL, c->fd);

		if (number < 0)
			return number;
		control_append(clients, json_object_new_int(number));
	}
	return 0;
}

void control_rpc_inherit_clients(json_object *described)
{
	listen(rpc.listen_fd, SOMAXCONN); /* so that SO_PEERCRED names this process */
	CONTROL_FOREACH_ITEM(number, json_object_object_get(described, "rpc_clients"))
		if (rpc.inherited_count < MAX_CONNECTIONS)
			rpc.inherited[rpc.inherited_count++] =
				core_inherited("%d", json_object_get_int(number));
}
