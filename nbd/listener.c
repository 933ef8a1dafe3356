/* Listening sockets, which exports share, and the thread of each connection. */
#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "core/succession.h"
#include "nbd/pipeline.h"

#define USUAL_PORT 10809
#define HANDSHAKES_MAX 64
#define ACCEPT_PAUSE_MS 100
#define UNIX_SEND_BUFFER CORE_MIB /* the kernel allows twice net.core.wmem_max at most */
/* A peer that has vanished is given up after two minutes. */
#define KEEPALIVE_IDLE_S 60
#define KEEPALIVE_INTERVAL_S 10
#define KEEPALIVE_PROBES 6

struct nbd_listener {
	struct nbd_address address; /* but for the name */
	struct core_access access;
	int fd;
	int wake_fd;
	pthread_t thread;
	_Atomic bool is_ending;
	struct core_ratelimit log_limit;
	TAILQ_HEAD(, nbd_connection) connections; /* oldest first, under nbd_lock */

	/* Under `listeners_lock`. */
	unsigned references;
	LIST_ENTRY(nbd_listener) link;
};

/* Held while a socket opens or closes, so that two at one address never overlap. */
static pthread_mutex_t listeners_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, nbd_listener) listeners;

static void complain(struct nbd_listener *listener, const char *what, const char *why)
{
	if (core_ratelimit_pass(&listener->log_limit))
		core_log(CORE_LOG_WARNING, "NBD at %s%s: %s: %s", listener->address.socket,
			 listener->address.host, what, why);
}

/* ---- Connections ---- */

static void *converse(void *arg)
{
	struct nbd_connection *connection = arg;
	int rc = (connection->served ? nbd_handshake_skip : nbd_handshake)(connection)
			 ?: nbd_transmit(connection);

	if (rc == -EPROTO)
		complain(connection->listener, "dropped a client", core_error());
	if (connection->pipeline) {
		pthread_mutex_lock(&nbd_lock);
		connection->stage = NBD_LEAVING;
		pthread_mutex_unlock(&nbd_lock);
		nbd_pipeline_close(connection->pipeline, &connection->served->is_ending);
	}
	nbd_export_release(connection);

	/* The listener's thread closes the socket, so a client that waits for that finds room. */
	CORE_LOCK_SCOPE(&nbd_lock);
	connection->stage = NBD_ENDED;
	eventfd_write(connection->listener->wake_fd, 1);
	return NULL;
}

static void free_connection(struct nbd_connection *connection)
{
	core_close(&connection->wire.fd);
	core_close(&connection->wake_fd);
	free(connection);
}

static struct nbd_connection *take_ended(struct nbd_listener *listener)
{
	CORE_LOCK_SCOPE(&nbd_lock);
	struct nbd_connection *connection;

	TAILQ_FOREACH(connection, &listener->connections, listener_link)
		if (connection->stage == NBD_ENDED)
			break;
	if (connection)
		TAILQ_REMOVE(&listener->connections, connection, listener_link);
	return connection;
}

static void reap(struct nbd_listener *listener)
{
	struct nbd_connection *connection;

	while ((connection = take_ended(listener))) {
		pthread_join(connection->thread, NULL);
		free_connection(connection);
	}
}

/* Cuts off the oldest handshakes but `kept`, so that silent clients keep no other out. */
static unsigned cut_handshakes(struct nbd_listener *listener, unsigned kept)
{
	CORE_LOCK_SCOPE(&nbd_lock);
	struct nbd_connection *connection;
	unsigned count = 0, cut = 0;

	TAILQ_FOREACH(connection, &listener->connections, listener_link)
		count += connection->stage == NBD_NEGOTIATING;
	TAILQ_FOREACH(connection, &listener->connections, listener_link)
		if (connection->stage == NBD_NEGOTIATING && count - cut > kept) {
			shutdown(connection->wire.fd, SHUT_RDWR);
			cut++;
		}
	return cut;
}

static void set_option(int fd, int level, int name, int value)
{
	setsockopt(fd, level, name, &value, sizeof(value));
}

static int start_connection(struct nbd_connection *connection)
{
	CORE_LOCK_SCOPE(&nbd_lock);

	if ((connection->wake_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) < 0)
		return core_fail(-errno, "%m");

	int rc = core_thread_start(&connection->thread, "nbd", converse, connection);

	if (rc == 0)
		TAILQ_INSERT_TAIL(&connection->listener->connections, connection, listener_link);
	return rc;
}

static int welcome(struct nbd_listener *listener)
{
	CORE_AUTO_CLOSE int fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

	if (fd < 0)
		return errno == EAGAIN || errno == ECONNABORTED ? 0 : -errno;

	struct nbd_connection *connection = calloc(1, sizeof(*connection));

	if (!connection)
		return -ENOMEM;
	/* TCP tunes its own. */
	if (listener->address.socket[0])
		set_option(fd, SOL_SOCKET, SO_SNDBUF, UNIX_SEND_BUFFER);
	connection->listener = listener;
	connection->wire.fd = core_take_fd(&fd);

	int rc = start_connection(connection);

	if (rc < 0)
		free_connection(connection);
	return rc;
}

static void *accept_clients(void *arg)
{
	struct nbd_listener *listener = arg;
	struct pollfd fds[] = { { listener->wake_fd, POLLIN, 0 }, { listener->fd, POLLIN, 0 } };
	eventfd_t count;
	int rc = 0;

	while (!listener->is_ending || !TAILQ_EMPTY(&listener->connections)) {
		bool is_ending = listener->is_ending;
		bool pauses = cut_handshakes(listener, is_ending ? 0 : HANDSHAKES_MAX) > 0 ||
			      rc < 0 || nbd_is_paused;

		fds[1].revents = 0;
		poll(fds, pauses || is_ending ? 1 : 2, pauses ? ACCEPT_PAUSE_MS : -1);
		eventfd_read(listener->wake_fd, &count);
		reap(listener);
		if ((rc = fds[1].revents && !nbd_is_paused ? welcome(listener) : 0) < 0)
			complain(listener, "cannot take a client", strerror(-rc));
	}
	return NULL;
}

/* ---- Sockets ---- */

static unsigned port_of(const struct nbd_address *address)
{
	return address->port ?: USUAL_PORT;
}

static int resolve(const struct nbd_address *address, struct addrinfo **found)
{
	char port[8];

	snprintf(port, sizeof(port), "%u", port_of(address));

	int rc = getaddrinfo(address->host, port, &(struct addrinfo){ .ai_socktype = SOCK_STREAM },
			     found);

	return rc ? core_fail(-EADDRNOTAVAIL, "host %s: %s; give an address of this host",
			      address->host, gai_strerror(rc))
		  : 0;
}

/* Connections inherit its options. */
static int listen_tcp(const struct addrinfo *at)
{
	CORE_AUTO_CLOSE int fd = core_inherited_port(at->ai_addr);

	if (fd >= 0)
		return core_take_fd(&fd);
	if ((fd = socket(at->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) >= 0) {
		set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
		set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
		set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
		set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_S);
		set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_INTERVAL_S);
		set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_PROBES);
	}
	if (fd < 0 || bind(fd, at->ai_addr, at->ai_addrlen) < 0 || listen(fd, SOMAXCONN) < 0)
		return core_fail(-errno,
				 "cannot listen: %m; give a free port on an address of this host");
	return core_take_fd(&fd);
}

static void close_listener(struct nbd_listener *listener)
{
	if (listener->fd >= 0 && listener->address.socket[0])
		unlink(listener->address.socket);
	core_withdraw(listener->fd);
	core_close(&listener->fd);
	core_close(&listener->wake_fd);
	free(listener);
}

static int open_listener(const struct nbd_address *address, const struct core_access *access,
			 const struct addrinfo *tcp, struct nbd_listener **opened)
{
	struct nbd_listener *listener = malloc(sizeof(*listener));

	if (!listener)
		return core_fail(-ENOMEM, "out of memory");
	*listener = (struct nbd_listener){
		.address = *address,
		.access = *access,
		.fd = tcp ? listen_tcp(tcp) : core_socket_listen(address->socket, access),
		.wake_fd = -1,
		.connections = TAILQ_HEAD_INITIALIZER(listener->connections),
		.references = 1,
	};

	int rc = CORE_MIN(listener->fd, 0);

	if (rc == 0 && tcp)
		core_offer_port(listener->fd);
	else if (rc == 0)
		core_offer(listener->fd, CORE_SOCKET_KEY, address->socket);
	if (rc == 0 && (listener->wake_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) < 0)
		rc = core_fail(-errno, "cannot listen: %m; raise the limits");
	rc = rc ?: core_thread_start(&listener->thread, "nbd-listen", accept_clients, listener);
	if (rc < 0) {
		close_listener(listener);
		return rc;
	}
	LIST_INSERT_HEAD(&listeners, listener, link);
	*opened = listener;
	return 0;
}

static struct nbd_listener *find_listener(const struct nbd_address *address)
{
	struct nbd_listener *listener;

	LIST_FOREACH(listener, &listeners, link)
		if (strcmp(listener->address.socket, address->socket) == 0 &&
		    strcasecmp(listener->address.host, address->host) == 0 &&
		    port_of(&listener->address) == port_of(address))
			break;
	return listener;
}

static int share_or_open(const struct nbd_address *address, const struct core_access *access,
			 const struct addrinfo *tcp, struct nbd_listener **found)
{
	CORE_LOCK_SCOPE(&listeners_lock);
	struct nbd_listener *listener = find_listener(address);

	if (!listener)
		return open_listener(address, access, tcp, found);
	if (memcmp(&listener->access, access, sizeof(*access)) != 0)
		return core_fail(-EINVAL,
				 "another export has that socket with another owner, group "
				 "or mode; give the same, or another socket");
	listener->references++;
	*found = listener;
	return 0;
}

int nbd_listener_get(const struct nbd_address *address, const struct core_access *access,
		     struct nbd_listener **listener)
{
	struct addrinfo *tcp = NULL;
	int rc = address->socket[0] ? 0 : resolve(address, &tcp);

	rc = rc ?: share_or_open(address, access, tcp, listener);
	if (tcp)
		freeaddrinfo(tcp);
	return rc;
}

/* With no export left, none of its connections can be waiting for storage. */
void nbd_listener_put(struct nbd_listener *listener)
{
	CORE_LOCK_SCOPE(&listeners_lock);

	if (!listener || --listener->references > 0)
		return;
	LIST_REMOVE(listener, link);
	listener->is_ending = true;
	eventfd_write(listener->wake_fd, 1);
	pthread_join(listener->thread, NULL);
	close_listener(listener);
}

int nbd_listener_adopt(const struct nbd_address *address, struct nbd_connection *connection)
{
	CORE_LOCK_SCOPE(&listeners_lock);

	connection->listener = find_listener(address);
	connection->wake_fd = -1;

	int rc = nbd_export_attach(connection, address->name) ?: nbd_export_admit(connection)
			 ?: start_connection(connection);

	if (rc < 0) {
		nbd_export_release(connection);
		free_connection(connection);
	}
	return rc;
}

static int visit_listener(struct nbd_listener *listener, nbd_visitor *visit, void *arg)
{
	CORE_LOCK_SCOPE(&nbd_lock);
	struct nbd_connection *connection;
	int rc = 0;

	TAILQ_FOREACH(connection, &listener->connections, listener_link)
		rc = rc ?: visit(connection, arg);
	return rc;
}

int nbd_connections_visit(nbd_visitor *visit, void *arg)
{
	CORE_LOCK_SCOPE(&listeners_lock);
	struct nbd_listener *listener;
	int rc = 0;

	LIST_FOREACH(listener, &listeners, link)
		rc = rc ?: visit_listener(listener, visit, arg);
	return rc;
}
