/* Exports: their storage, their names at a listener, and the connections that use them. */
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "core/succession.h"
#include "nbd/internal.h"

#define SWITCH_TIMEOUT_NS (2 * CORE_SEC)
#define LEAVER_GRACE_NS CORE_SEC

pthread_mutex_t nbd_lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t nbd_changed = PTHREAD_COND_INITIALIZER;
static TAILQ_HEAD(, nbd_export) exports = TAILQ_HEAD_INITIALIZER(exports);

/* ---- Under the lock ---- */

static struct nbd_export *find_by_url(const char *url)
{
	struct nbd_export *served;

	TAILQ_FOREACH(served, &exports, link)
		if (strcmp(served->url, url) == 0)
			break;
	return served;
}

static struct nbd_export *find_by_name(const struct nbd_listener *listener, const char *name)
{
	struct nbd_export *served;

	TAILQ_FOREACH(served, &exports, link)
		if (served->listener == listener && strcmp(served->address.name, name) == 0)
			break;
	return served;
}

static unsigned count_connections(const struct nbd_export *served, unsigned stage)
{
	const struct nbd_connection *connection;
	unsigned count = 0;

	LIST_FOREACH(connection, &served->connections, export_link)
		count += connection->stage == stage;
	return count;
}

/* Its thread then finds that `is_ending`, wherever it waits. */
static void cut_off(struct nbd_export *served)
{
	struct nbd_connection *connection;

	TAILQ_REMOVE(&exports, served, link);
	served->is_ending = true;
	LIST_FOREACH(connection, &served->connections, export_link) {
		shutdown(connection->wire.fd, SHUT_RDWR);
		eventfd_write(connection->wake_fd, 1);
	}
	pthread_cond_broadcast(&nbd_changed);
}

/* ---- Storage ---- */

static void close_snapshot(struct bdev *snapshot)
{
	struct bdev_info info = { .deleted = true };

	if (snapshot)
		bdev_get_info(snapshot, &info);
	if (!info.deleted)
		bdev_delete(info.name, NULL);
}

static int open_snapshot(struct bdev *owner, const char *snapshot, struct bdev **opened)
{
	static _Atomic unsigned serial;
	char name[BDEV_NAME_MAX + 1];
	struct bdev_info info;

	bdev_get_info(owner, &info);
	snprintf(name, sizeof(name), "%.128s@%.100s~nbd%u", info.name, snapshot, ++serial);

	int rc = bdev_snapshot_open(owner, snapshot, name);

	if (rc == 0 && !(*opened = bdev_find(name)))
		return core_fail(-ENODEV, "bdev %s has just been deleted", info.name);
	return rc;
}

/* A snapshot that is open stays so when its disk moves away. */
static int bind_snapshot(struct nbd_export *served, struct bdev *owner)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *last = bdev_handle_get_bdev(served->handle);
	CORE_CLEANUP(bdev_put_at) struct bdev *next = NULL;
	CORE_CLEANUP(bdev_put_at) struct bdev *last_owner = NULL;
	struct bdev_info info = { .deleted = true };

	if (last)
		bdev_get_info(last, &info);
	if (!info.deleted)
		return 0;

	int rc = open_snapshot(owner, served->snapshot, &next)
			 ?: bdev_handle_set_bdev(served->handle, next, SWITCH_TIMEOUT_NS);

	if (rc < 0) {
		close_snapshot(next);
		return rc;
	}

	CORE_LOCK_SCOPE(&nbd_lock);
	last_owner = served->snapshot_owner;
	served->snapshot_owner = bdev_get(owner);
	return 0;
}

static int bind_storage(struct nbd_export *served, struct bdev *bdev)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *last = bdev_handle_get_bdev(served->handle);
	struct bdev_info info;

	if (served->snapshot)
		return bind_snapshot(served, bdev);
	bdev_get_info(bdev, &info);
	if (info.read_only && !served->read_only)
		return core_fail(-EROFS, "bdev %s is read-only; export it so too", info.name);
	return bdev == last ? 0 : bdev_handle_set_bdev(served->handle, bdev, SWITCH_TIMEOUT_NS);
}

/* ---- Creating and deleting: the caller makes one call at a time for an export ---- */

static void destroy(struct nbd_export *served)
{
	pthread_mutex_lock(&nbd_lock);
	while (!LIST_EMPTY(&served->connections))
		pthread_cond_wait(&nbd_changed, &nbd_lock);
	pthread_mutex_unlock(&nbd_lock);
	nbd_listener_put(served->listener);

	CORE_CLEANUP(bdev_put_at)
	struct bdev *snapshot =
		served->snapshot_owner ? bdev_handle_get_bdev(served->handle) : NULL;

	bdev_handle_close(served->handle);
	close_snapshot(snapshot);
	bdev_put(served->snapshot_owner);
	free(served->snapshot);
	free(served->url);
	free(served);
}

static int publish(struct nbd_export *served)
{
	CORE_LOCK_SCOPE(&nbd_lock);
	const struct nbd_export *other = find_by_name(served->listener, served->address.name);

	if (other)
		return core_fail(-EEXIST, "%s is the same place; give another name", other->url);
	TAILQ_INSERT_TAIL(&exports, served, link);
	return 0;
}

static int set_up(struct nbd_export *served, const struct nbd_export_options *options)
{
	int rc;

	served->max_connections = options->max_connections;
	served->read_only = options->read_only;
	if (!(served->url = strdup(options->url)) ||
	    (options->snapshot && !(served->snapshot = strdup(options->snapshot))))
		return core_fail(-ENOMEM, "out of memory");
	if ((rc = nbd_address_parse(options->url, &served->address)) < 0 ||
	    (rc = bdev_handle_open_export(NULL, "export", options->url, &served->handle)) < 0)
		return rc;
	/* Clients keep no record of what was in flight, so every write must wait. */
	if (options->follows_restart && !options->read_only)
		bdev_handle_expect_late_blocks(served->handle, core_fresh_start());
	if (options->bdev && (rc = bind_storage(served, options->bdev)) < 0)
		return rc;
	return nbd_listener_get(&served->address, &options->access, &served->listener)
		       ?: publish(served);
}

int nbd_export_create(const struct nbd_export_options *options)
{
	struct nbd_export *served = calloc(1, sizeof(*served));
	int rc = served ? set_up(served, options) : core_fail(-ENOMEM, "out of memory");
	char cause[1024];

	if (rc == 0)
		return 0;
	snprintf(cause, sizeof(cause), "%s", core_error());
	if (served)
		destroy(served);
	return core_fail(rc, "export %s: %s", options->url, cause);
}

int nbd_export_set_bdev(const char *url, struct bdev *bdev)
{
	pthread_mutex_lock(&nbd_lock);

	struct nbd_export *served = find_by_url(url);

	pthread_mutex_unlock(&nbd_lock);
	return served ? bind_storage(served, bdev) : 0;
}

void nbd_export_delete(const char *url)
{
	pthread_mutex_lock(&nbd_lock);

	struct nbd_export *served = find_by_url(url);

	if (served)
		cut_off(served);
	pthread_mutex_unlock(&nbd_lock);
	if (served)
		destroy(served);
}

/* All are cut off first, so that none goes on serving while another drains. */
void nbd_export_delete_all(void)
{
	TAILQ_HEAD(, nbd_export) ending = TAILQ_HEAD_INITIALIZER(ending);
	struct nbd_export *served;

	pthread_mutex_lock(&nbd_lock);
	while ((served = TAILQ_FIRST(&exports))) {
		cut_off(served);
		TAILQ_INSERT_TAIL(&ending, served, link);
	}
	pthread_mutex_unlock(&nbd_lock);
	while ((served = TAILQ_FIRST(&ending))) {
		TAILQ_REMOVE(&ending, served, link);
		destroy(served);
	}
}

unsigned nbd_export_count_clients(const char *url)
{
	CORE_LOCK_SCOPE(&nbd_lock);
	const struct nbd_export *served = find_by_url(url);

	return served ? count_connections(served, NBD_SERVING) : 0;
}

/* ---- For connections ---- */

int nbd_export_attach(struct nbd_connection *connection, const char *name)
{
	CORE_LOCK_SCOPE(&nbd_lock);

	if (!(connection->served = find_by_name(connection->listener, name)))
		return core_fail(-ENOENT,
				 "no export here has that name; nbdinfo --list shows them");
	LIST_INSERT_HEAD(&connection->served->connections, connection, export_link);
	return 0;
}

int nbd_export_admit(struct nbd_connection *connection)
{
	CORE_LOCK_SCOPE(&nbd_lock);
	const struct nbd_export *served = connection->served;

	if (count_connections(served, NBD_SERVING) + count_connections(served, NBD_LEAVING) >=
	    served->max_connections)
		return core_fail(
			-EUSERS,
			"the export has its %u connections; close one, or raise its option "
			"max-connections",
			served->max_connections);
	connection->stage = NBD_SERVING;
	return 0;
}

/* Its own thread may not have noticed yet. */
static bool has_left(const struct nbd_connection *connection)
{
	return connection->stage == NBD_LEAVING ||
	       (connection->stage == NBD_SERVING &&
		poll(&(struct pollfd){ connection->wire.fd, POLLRDHUP, 0 }, 1, 0) > 0);
}

static bool find_earlier_leavers(struct nbd_connection *connection, bool cut)
{
	bool found = false;

	while ((connection = LIST_NEXT(connection, export_link))) {
		if (!has_left(connection))
			continue;
		found = true;
		if (cut)
			shutdown(connection->wire.fd, SHUT_RDWR);
	}
	return found;
}

/*
 * A client that reconnects sends its writes again, and the first copies must not land over newer.
 * One that has only stopped sending has a moment to read its replies.
 */
void nbd_export_await_leavers(struct nbd_connection *connection)
{
	CORE_LOCK_SCOPE(&nbd_lock);
	const struct nbd_export *served = connection->served;
	uint64_t cut_ns = core_clock() + LEAVER_GRACE_NS;

	while (!served->read_only && !served->is_ending &&
	       find_earlier_leavers(connection, core_clock() >= cut_ns)) {
		struct timespec until = core_time_in(LEAVER_GRACE_NS);

		pthread_cond_clockwait(&nbd_changed, &nbd_lock, CLOCK_MONOTONIC, &until);
	}
}

void nbd_export_release(struct nbd_connection *connection)
{
	CORE_LOCK_SCOPE(&nbd_lock);

	if (connection->served)
		LIST_REMOVE(connection, export_link);
	connection->served = NULL;
	connection->stage = NBD_NEGOTIATING;
	pthread_cond_broadcast(&nbd_changed);
}

int nbd_export_list(const struct nbd_listener *listener, char (**names)[NBD_NAME_MAX + 1])
{
	CORE_LOCK_SCOPE(&nbd_lock);
	const struct nbd_export *served;
	int count = 0;

	TAILQ_FOREACH(served, &exports, link)
		count++;
	if (!(*names = calloc(count + 1, sizeof(**names))))
		return core_fail(-ENOMEM, "the server is out of memory");
	count = 0;
	TAILQ_FOREACH(served, &exports, link)
		if (served->listener == listener)
			memcpy((*names)[count++], served->address.name, sizeof(**names));
	return count;
}
