#include "vhost/adopted.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "vhost/drops.h"
#include "vhost/reader.h"

struct connection {
	const struct vhost_transport_ops *ops;
	const char *path; /* its controller's */
	int socket;
	void *owner;
	struct vhost_reader reader;
	LIST_ENTRY(connection) link;
};

/* The thread has the turn while it is at work, and so has whoever has paused it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t turn_ended = PTHREAD_COND_INITIALIZER;
static unsigned turn, next_turn; /* in order, or a busy front end could keep a pause waiting */

static LIST_HEAD(, connection) connections;
static int epoll_fd = -1, stop_fd = -1;
static pthread_t thread;

/* Returns false at the connection's end. */
static bool read_some(struct connection *connection)
{
	struct vhost_reader *reader = &connection->reader;

	connection->ops->begins(connection->owner);

	int state = vhost_reader_read(reader, connection->socket, 0);

	if (state < 0)
		connection->ops->dropped(connection->path, VHOST_HUNG_UP, core_error());
	if (state != VHOST_READER_WHOLE)
		return state == VHOST_READER_PARTIAL;

	bool goes_on = connection->ops->received(connection->owner, &reader->message);

	vhost_reader_init(reader);
	return goes_on;
}

static void serve(struct connection *connection)
{
	if (read_some(connection))
		return;
	epoll_ctl(epoll_fd, EPOLL_CTL_DEL, connection->socket, NULL);
	LIST_REMOVE(connection, link);
	vhost_message_close_fds(&connection->reader.message);
	connection->ops->disconnected(connection->owner);
	free(connection);
}

static void *run(void *unused)
{
	for (struct epoll_event event;;) {
		if (epoll_wait(epoll_fd, &event, 1, -1) <= 0)
			continue;
		if (!event.data.ptr)
			return NULL;
		vhost_adopted_pause();
		serve(event.data.ptr);
		vhost_adopted_resume();
	}
}

static int watch(int fd, struct connection *connection)
{
	struct epoll_event event = { .events = EPOLLIN, .data.ptr = connection };

	return epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event) < 0
		       ? core_fail(-errno, "cannot watch a connection: %m; raise the limits")
		       : 0;
}

static int start(void)
{
	epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	stop_fd = eventfd(0, EFD_CLOEXEC);

	int rc = watch(stop_fd, NULL) ?: core_thread_start(&thread, "vhost-adopted", run, NULL);

	if (rc < 0) {
		core_close(&epoll_fd);
		core_close(&stop_fd);
	}
	return rc;
}

int vhost_adopted_add(const struct vhost_transport_ops *ops, const char *path, int socket,
		      void *owner)
{
	struct connection *connection = malloc(sizeof *connection);
	int rc;

	if (!connection)
		return core_fail(-ENOMEM, "out of memory");
	*connection = (struct connection){ ops, path, socket, .owner = owner };
	vhost_reader_init(&connection->reader);
	if ((epoll_fd < 0 && (rc = start()) < 0) || (rc = watch(socket, connection)) < 0) {
		free(connection);
		return rc;
	}
	LIST_INSERT_HEAD(&connections, connection, link);
	return 0;
}

void vhost_adopted_pause(void)
{
	CORE_LOCK_SCOPE(&lock);

	for (unsigned own = next_turn++; turn != own;)
		pthread_cond_wait(&turn_ended, &lock);
}

void vhost_adopted_resume(void)
{
	CORE_LOCK_SCOPE(&lock);

	turn++;
	pthread_cond_broadcast(&turn_ended);
}

bool vhost_adopted_is_in_message(const void *owner)
{
	const struct connection *connection;

	LIST_FOREACH(connection, &connections, link)
		if (connection->owner == owner)
			return connection->reader.received > 0;
	return false;
}

void vhost_adopted_stop(void)
{
	if (epoll_fd < 0)
		return;
	eventfd_write(stop_fd, 1);
	pthread_join(thread, NULL);
	core_close(&epoll_fd);
	core_close(&stop_fd);
}
