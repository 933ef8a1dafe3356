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

#define MAX_CONNECTIONS 64
#define ACCEPT_RETRY_MS 100

struct connection {
	pthread_t thread;
	bool started;
	bool ended; /* set by its thread */
	int fd;	    /* closed by its thread */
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
} rpc = { .lock_fd = -1, .listen_fd = -1, .stop_fd = -1 };

/* Two servers that start together must not both find the socket stale. SPDK locks this file too. */
static int lock_socket(const char *path)
{
	snprintf(rpc.lock_path, sizeof(rpc.lock_path), "%s.lock", path);

	CORE_AUTO_CLOSE int fd =
		open(rpc.lock_path, O_RDONLY | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600);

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

	if ((rc = lock_socket(path)) < 0 || (rc = core_socket_claim(path)) < 0 ||
	    (rc = bind_socket(path)) < 0) {
		control_rpc_stop();
		return core_fail(rc, "RPC %s (-r PATH)", core_error());
	}
	return 0;
}

int control_rpc_lock_fd(void)
{
	return rpc.lock_fd;
}

static void *connection_run(void *arg)
{
	struct connection *connection = arg;

	control_rpc_converse(connection->fd, rpc.stop_fd);
	/* Before the close, so that a client who has seen that finds the place free. */
	__atomic_store_n(&connection->ended, true, __ATOMIC_RELAXED);
	close(connection->fd);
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

static void *acceptor_run(void *arg)
{
	struct pollfd watched[] = { { rpc.stop_fd, POLLIN, 0 }, { rpc.listen_fd, POLLIN, 0 } };

	while (poll(watched, 2, -1) < 0 || !watched[0].revents) {
		int fd = accept4(rpc.listen_fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

		if (fd < 0) {
			/* Out of descriptors, the socket stays readable: do not spin on it. */
			poll(watched, 1, ACCEPT_RETRY_MS);
		} else if (connection_start(fd) < 0) {
			control_rpc_refuse(fd);
			close(fd);
		}
	}
	return NULL;
}

int control_rpc_start(void)
{
	int rc = core_thread_start(&rpc.acceptor, "rpc-accept", acceptor_run, NULL);

	rpc.accepting = rc == 0;
	return rc;
}

void control_rpc_stop(void)
{
	if (rpc.accepting) {
		eventfd_write(rpc.stop_fd, 1);
		pthread_join(rpc.acceptor, NULL);
		rpc.accepting = false;
		control_end_waits();
		for (size_t i = 0; i < MAX_CONNECTIONS; i++)
			connection_join(&rpc.connections[i]);
	}
	if (rpc.address.sun_path[0])
		unlink(rpc.address.sun_path);
	rpc.address.sun_path[0] = '\0';
	if (rpc.lock_fd >= 0)
		unlink(rpc.lock_path);
	core_close(&rpc.listen_fd);
	core_close(&rpc.stop_fd);
	core_close(&rpc.lock_fd);
}
