/* Listeners, and the ports that they share. Each port that listens has a thread to accept on it. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "nvmf_target/target.h"

/* Held while a port is bound or unbound, since that joins its thread. Taken before the target's. */
static pthread_mutex_t ports_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, nvmf_port) ports; /* under that lock */
static uint16_t last_port_id;

/* ---- Ports ---- */

void nvmf_port_put(struct nvmf_port *port)
{
	if (--port->references == 0)
		free(port);
}

static void *accept_hosts(void *arg)
{
	struct nvmf_port *port = arg;
	struct pollfd watched[] = { { port->stop_fd, POLLIN, 0 }, { port->fd, POLLIN, 0 } };

	while (poll(watched, CORE_ARRAY_SIZE(watched), -1) < 0 || !watched[0].revents)
		if (watched[1].revents)
			port->transport->accept(port);
	return NULL;
}

/* Under the target's lock. */
static int listen_on(struct nvmf_port *port)
{
	int rc = port->listening ? 0
				 : port->transport->listen(port)
					   ?: core_thread_start(&port->thread, "nvmf_port",
								accept_hosts, port);

	port->listening = rc == 0;
	return rc;
}

/* The port has no listener left. */
static void close_port(struct nvmf_port *port)
{
	struct nvmf_qpair *qpair;

	if (port->listening) {
		eventfd_write(port->stop_fd, 1);
		pthread_join(port->thread, NULL);
	}
	port->transport->unbind(port);
	core_close(&port->stop_fd);
	LIST_REMOVE(port, link);

	NVMF_LOCK_SCOPE();
	TAILQ_FOREACH(qpair, &nvmf_qpairs, link)
		if (qpair->port == port)
			nvmf_qpair_close(qpair);
	nvmf_port_put(port);
}

static int create_port(const struct nvmf_listener_options *options, struct nvmf_port **created)
{
	const struct nvmf_endpoint *endpoint = &options->endpoint;
	const struct nvmf_transport *transport = nvmf_transport_find(endpoint->trtype);
	struct nvmf_port *port = calloc(1, transport->port_size);
	bool is_v6 = strchr(endpoint->traddr, ':');
	int rc;

	if (!port)
		return core_fail(-ENOMEM, "listener %s: out of memory", endpoint->traddr);
	*port = (struct nvmf_port){
		.transport = transport,
		.endpoint = *endpoint,
		.limits = options->limits,
		.secure_channel = options->secure_channel,
		.fd = -1,
		.id = ++last_port_id,
		.references = 1,
		.stop_fd = eventfd(0, EFD_CLOEXEC),
	};
	snprintf(port->name, sizeof port->name, is_v6 ? "%s [%s]:%s" : "%s %s:%s", endpoint->trtype,
		 endpoint->traddr, endpoint->trsvcid);
	if (port->stop_fd < 0)
		rc = core_fail(-errno, "%s: %m; raise the limit on open files", port->name);
	else
		rc = nvmf_endpoint_resolve(endpoint, &port->address);
	if (rc < 0) {
		core_close(&port->stop_fd);
		free(port);
		return rc;
	}
	LIST_INSERT_HEAD(&ports, port, link);
	*created = port;
	return transport->bind(port);
}

/* ---- Listeners: the static functions run under the target's lock ---- */

struct nvmf_listener *nvmf_listener_find(const struct nvmf_subsystem *subsystem,
					 const struct nvmf_port *port)
{
	struct nvmf_listener *listener;

	TAILQ_FOREACH(listener, &subsystem->listeners, link)
		if (listener->port == port)
			break;
	return listener;
}

static struct nvmf_listener *find_at(const struct nvmf_subsystem *subsystem,
				     const struct nvmf_endpoint *endpoint)
{
	struct nvmf_listener *listener = NULL;

	if (subsystem)
		TAILQ_FOREACH(listener, &subsystem->listeners, link)
			if (memcmp(&listener->port->endpoint, endpoint, sizeof *endpoint) == 0)
				break;
	return listener;
}

/* A host that reconnected too soon would take a namespace that is late for one that has gone. */
static bool lacks_a_bdev(const struct nvmf_subsystem *subsystem)
{
	for (uint32_t nsid = 1; nsid <= subsystem->options.max_namespaces; nsid++)
		if (subsystem->namespaces[nsid] && !subsystem->namespaces[nsid]->has_bdev)
			return true;
	return false;
}

static int open_if_ready(const struct nvmf_subsystem *subsystem, struct nvmf_listener *listener)
{
	if (listener->is_open || (listener->awaits_namespaces && lacks_a_bdev(subsystem)))
		return 0;

	int rc = listen_on(listener->port);

	if (rc < 0)
		return rc;
	listener->is_open = true;
	core_log(CORE_LOG_NOTICE, "subsystem %s listens on %s", subsystem->options.nqn,
		 listener->port->name);
	nvmf_discovery_changed();
	return 0;
}

bool nvmf_listeners_open(void)
{
	static struct core_ratelimit limit;
	struct nvmf_subsystem *subsystem;
	struct nvmf_listener *listener;
	bool failed = false;

	TAILQ_FOREACH(subsystem, &nvmf_subsystems, link)
		TAILQ_FOREACH(listener, &subsystem->listeners, link)
			failed |= open_if_ready(subsystem, listener) < 0;
	if (failed && core_ratelimit_pass(&limit))
		core_log(CORE_LOG_ERROR, "%s", core_error());
	return failed;
}

static int attach(const char *nqn, const struct nvmf_listener_options *options,
		  struct nvmf_port *port)
{
	NVMF_LOCK_SCOPE();
	struct nvmf_subsystem *subsystem = nvmf_subsystem_find(nqn);

	if (!subsystem)
		return -ENODEV;
	if (nvmf_listener_find(subsystem, port))
		return core_fail(-EEXIST, "subsystem %s listens on %s already", nqn, port->name);
	if (port->secure_channel != options->secure_channel)
		return core_fail(-EINVAL, "%s is in use %s TLS; choose another port", port->name,
				 port->secure_channel ? "with" : "without");

	struct nvmf_listener *listener = malloc(sizeof *listener);

	if (!listener)
		return core_fail(-ENOMEM, "subsystem %s: out of memory", nqn);
	*listener = (struct nvmf_listener){ .port = port,
					    .awaits_namespaces = options->awaits_namespaces };
	memcpy(listener->ana_states, options->ana_states, sizeof listener->ana_states);

	int rc = open_if_ready(subsystem, listener);

	if (rc < 0) {
		free(listener);
		return rc;
	}
	TAILQ_INSERT_TAIL(&subsystem->listeners, listener, link);
	port->listeners++;
	return 0;
}

int nvmf_listener_add(const char *nqn, const struct nvmf_listener_options *options)
{
	CORE_LOCK_SCOPE(&ports_lock);
	struct nvmf_port *port;

	LIST_FOREACH(port, &ports, link)
		if (memcmp(&port->endpoint, &options->endpoint, sizeof port->endpoint) == 0)
			break;

	int rc = (port ? 0 : create_port(options, &port)) ?: attach(nqn, options, port);

	if (port && port->listeners == 0)
		close_port(port);
	return rc;
}

/* Removes the listener at `endpoint`, or with NULL any. Returns whether there was one. */
static bool detach(struct nvmf_subsystem *subsystem, const struct nvmf_endpoint *endpoint)
{
	CORE_LOCK_SCOPE(&ports_lock);
	struct nvmf_ctrlr *ctrlr;

	pthread_mutex_lock(&nvmf_lock);

	struct nvmf_listener *listener =
		endpoint ? find_at(subsystem, endpoint) : TAILQ_FIRST(&subsystem->listeners);

	if (listener) {
		TAILQ_REMOVE(&subsystem->listeners, listener, link);
		LIST_FOREACH(ctrlr, &subsystem->ctrlrs, link)
			if (ctrlr->port == listener->port)
				nvmf_ctrlr_end(ctrlr);
		nvmf_discovery_changed();
	}
	pthread_mutex_unlock(&nvmf_lock);
	if (!listener)
		return false;
	if (--listener->port->listeners == 0)
		close_port(listener->port);
	free(listener);
	return true;
}

void nvmf_listener_remove(const char *nqn, const struct nvmf_endpoint *endpoint)
{
	CORE_CLEANUP(nvmf_subsystem_put_at)
	struct nvmf_subsystem *subsystem = nvmf_subsystem_get(nqn);

	if (subsystem)
		detach(subsystem, endpoint);
}

void nvmf_listeners_remove_all(struct nvmf_subsystem *subsystem)
{
	while (detach(subsystem, NULL))
		continue;
}

int nvmf_listener_set_ana(const char *nqn, const struct nvmf_endpoint *endpoint,
			  const uint8_t states[NVMF_NAMESPACES_MAX + 1])
{
	NVMF_LOCK_SCOPE();
	struct nvmf_subsystem *subsystem = nvmf_subsystem_find(nqn);
	struct nvmf_listener *listener = find_at(subsystem, endpoint);
	struct nvmf_ctrlr *ctrlr;

	if (!listener)
		return core_fail(-ENODEV, "subsystem %s has no such listener", nqn);
	if (memcmp(listener->ana_states, states, sizeof listener->ana_states) == 0)
		return 0;
	memcpy(listener->ana_states, states, sizeof listener->ana_states);
	LIST_FOREACH(ctrlr, &subsystem->ctrlrs, link) {
		if (ctrlr->port != listener->port)
			continue;
		for (unsigned group = 1; group <= NVMF_NAMESPACES_MAX; group++)
			ctrlr->ana_states[group] = states[group];
		ctrlr->ana_changes++;
		nvmf_event_raise(ctrlr, NVMF_EVENT_ANA);
	}
	return 0;
}

bool nvmf_listener_is_open(const char *nqn, const struct nvmf_endpoint *endpoint)
{
	NVMF_LOCK_SCOPE();
	const struct nvmf_listener *listener = find_at(nvmf_subsystem_find(nqn), endpoint);

	return listener && listener->is_open;
}
