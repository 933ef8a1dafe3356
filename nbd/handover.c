/* Pausing connections between two requests, so that another server can go on with them. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "nbd/internal.h"

#define POLL_US 200

_Atomic bool nbd_is_paused;

/* ---- In the predecessor ---- */

void nbd_connection_rest(struct nbd_connection *connection)
{
	CORE_LOCK_SCOPE(&nbd_lock);

	connection->is_at_rest = true;
	while (nbd_is_paused && !connection->served->is_ending)
		pthread_cond_wait(&nbd_changed, &nbd_lock);
	connection->is_at_rest = false;
}

static int wake(struct nbd_connection *connection, void *unused)
{
	eventfd_write(connection->wake_fd, 1);
	return 0;
}

static int check_at_rest(struct nbd_connection *connection, void *unused)
{
	return connection->is_at_rest || connection->stage == NBD_ENDED ? 0 : -EBUSY;
}

void nbd_pause(uint64_t timeout_ns)
{
	uint64_t deadline_ns = core_clock() + timeout_ns;

	nbd_is_paused = true;
	nbd_connections_visit(wake, NULL);
	while (nbd_connections_visit(check_at_rest, NULL) < 0 && core_clock() < deadline_ns)
		usleep(POLL_US);
}

void nbd_resume(void)
{
	nbd_is_paused = false;
	nbd_connections_visit(wake, NULL);

	CORE_LOCK_SCOPE(&nbd_lock);
	pthread_cond_broadcast(&nbd_changed);
}

struct visit {
	int (*function)(const struct nbd_client *client, void *arg);
	void *arg;
};

/* The successor would look for the snapshot on the storage that its disk has now. */
static bool has_lost_its_disk(const struct nbd_export *served)
{
	struct bdev_info info = { 0 };

	if (served->snapshot_owner)
		bdev_get_info(served->snapshot_owner, &info);
	return info.deleted;
}

static int visit_if_at_rest(struct nbd_connection *connection, void *arg)
{
	const struct nbd_wire *wire = &connection->wire;
	const struct visit *visit = arg;

	if (!connection->is_at_rest || has_lost_its_disk(connection->served))
		return 0;

	struct nbd_client client = {
		.url = connection->served->url,
		.fd = wire->fd,
		.size = connection->size,
		.structured = connection->structured,
		.context_count = connection->context_count,
		.input = wire->input + wire->start,
		.input_size = wire->end - wire->start,
	};

	for (unsigned i = 0; i < client.context_count; i++)
		client.contexts[i] = connection->contexts[i].name;
	return visit->function(&client, visit->arg);
}

int nbd_visit_paused(int (*function)(const struct nbd_client *client, void *arg), void *arg)
{
	return nbd_connections_visit(visit_if_at_rest, &(struct visit){ function, arg });
}

/* ---- In the successor ---- */

int nbd_adopt(const struct nbd_client *client)
{
	CORE_AUTO_CLOSE int fd = client->fd;
	struct nbd_address address;
	int rc = nbd_address_parse(client->url, &address);

	if (rc < 0)
		return rc;

	struct nbd_connection *connection = calloc(1, sizeof(*connection));

	if (!connection)
		return core_fail(-ENOMEM, "the server is out of memory");
	connection->size = client->size;
	connection->structured = client->structured;
	connection->context_count = client->context_count;
	for (unsigned i = 0; i < client->context_count; i++)
		snprintf(connection->contexts[i].name, sizeof(connection->contexts->name), "%s",
			 client->contexts[i]);
	connection->wire.fd = core_take_fd(&fd);
	connection->wire.end = client->input_size;
	memcpy(connection->wire.input, client->input, client->input_size);
	return nbd_listener_adopt(&address, connection);
}
