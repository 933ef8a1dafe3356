/* The RDMA transport: listening, and taking requests for connections. */
#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "nvmf_target/rdma.h"

#define BACKLOG 1024
/* In Identify: SGLs, keyed descriptors, and descriptors that point into the capsule. */
#define SGLS (1U << 0 | 1U << 2 | 1U << 20)

/* The port's `fd` is an epoll set of `events` and `retry_fd`. */
struct rdma_port {
	struct nvmf_port base;
	struct rdma_event_channel *events;
	struct rdma_cm_id *id; /* NULL while its device is away */
	int retry_fd;	       /* which then fires each second */
};

static struct rdma_port *rdma_port_of(struct nvmf_port *port)
{
	return CORE_CONTAINER_OF(port, struct rdma_port, base);
}

static void release_address(struct rdma_port *port)
{
	if (port->id)
		rdma_destroy_id(port->id);
	port->id = NULL;
}

static int claim_address(struct rdma_port *port)
{
	if (rdma_create_id(port->events, &port->id, NULL, RDMA_PS_TCP) < 0)
		return nvmf_rdma_explain(port->base.name, "make a listener");
	if (rdma_bind_addr(port->id, (struct sockaddr *)&port->base.address) < 0)
		return core_fail(
			-errno,
			"%s: cannot listen: %m; give a free port, and an address of a link "
			"that `rdma link` lists",
			port->base.name);
	return 0;
}

static int watch(int set, int fd)
{
	return epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){ .events = EPOLLIN });
}

static int port_bind(struct nvmf_port *base)
{
	struct rdma_port *port = rdma_port_of(base);

	base->fd = port->retry_fd = -1;

	int rc = nvmf_rdma_open_events(base->name, &port->events);

	if (rc < 0)
		return rc;
	if ((base->fd = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
	    (port->retry_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC)) < 0 ||
	    watch(base->fd, port->events->fd) < 0 || watch(base->fd, port->retry_fd) < 0)
		return core_fail(-errno, "%s: cannot listen: %m", base->name);
	return claim_address(port);
}

static int port_listen(struct nvmf_port *port)
{
	if (rdma_listen(rdma_port_of(port)->id, BACKLOG) < 0)
		return nvmf_rdma_explain(port->name, "listen");
	return 0;
}

static void port_unbind(struct nvmf_port *base)
{
	struct rdma_port *port = rdma_port_of(base);

	release_address(port);
	if (port->events)
		rdma_destroy_event_channel(port->events);
	port->events = NULL;
	core_close(&port->retry_fd);
	core_close(&base->fd);
}

/* Setting the timer also makes it unreadable. */
static void listen_again(struct rdma_port *port)
{
	struct itimerspec retry = { 0 };

	release_address(port);
	if (claim_address(port) < 0 || port_listen(&port->base) < 0) {
		release_address(port);
		retry.it_value.tv_sec = 1;
	} else {
		core_log(CORE_LOG_NOTICE, "%s: listening again", port->base.name);
	}
	timerfd_settime(port->retry_fd, 0, &retry, NULL);
}

/* Copies the host's greeting. Returns 0, or why the request is rejected. */
static enum nvmf_rdma_rejection read_greeting(const struct rdma_conn_param *terms,
					      struct nvmf_rdma_greeting *greeting)
{
	if (!terms->private_data || terms->private_data_len < sizeof *greeting)
		return NVMF_RDMA_INVALID_LENGTH;
	memcpy(greeting, terms->private_data, sizeof *greeting);
	if (greeting->format)
		return NVMF_RDMA_INVALID_FORMAT;
	if (greeting->send_entries == 0)
		return NVMF_RDMA_INVALID_SEND_SIZE;
	return terms->initiator_depth ? 0 : NVMF_RDMA_INVALID_INCOMING_READS;
}

/* It acknowledges the event, which must precede moving or destroying the new id. */
static void take_request(struct nvmf_port *port, struct rdma_cm_event *event)
{
	struct rdma_cm_id *id = event->id;
	struct nvmf_rdma_greeting greeting;
	enum nvmf_rdma_rejection rejection = read_greeting(&event->param.conn, &greeting);
	uint8_t most_reads = event->param.conn.initiator_depth;

	rdma_ack_cm_event(event);

	struct nvmf_qpair *base = rejection ? NULL
					    : nvmf_qpair_create(port, rdma_get_local_addr(id),
								rdma_get_peer_addr(id));

	if (!base) {
		nvmf_target_rdma_reject(id, rejection ?: NVMF_RDMA_NO_RESOURCES);
		rdma_destroy_id(id);
		return;
	}

	struct rdma_qpair *qpair = rdma_qpair_of(base);

	qpair->id = id;
	qpair->is_admin = greeting.queue_id == 0;
	qpair->entries = CORE_MIN(greeting.send_entries, base->limits.queue_depth) + 1;
	qpair->most_reads = most_reads;
	/* Here, or this thread could take the new id's next event. */
	if (nvmf_rdma_open_events(port->name, &qpair->events) < 0 ||
	    rdma_migrate_id(id, qpair->events) < 0) {
		nvmf_target_rdma_reject(id, NVMF_RDMA_NO_RESOURCES);
		rdma_destroy_id(id);
		qpair->id = NULL;
	}
	nvmf_qpair_launch(base);
}

static void port_accept(struct nvmf_port *base)
{
	struct rdma_port *port = rdma_port_of(base);
	struct rdma_cm_event *event;

	if (!port->id)
		return listen_again(port);
	if (rdma_get_cm_event(port->events, &event) < 0)
		return;
	if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST)
		return take_request(base, event);
	/* A listener hears of nothing else but that its device or address has gone. */
	core_log(CORE_LOG_WARNING, "%s: %s; it listens again once it can", base->name,
		 rdma_event_str(event->event));
	rdma_ack_cm_event(event);
	listen_again(port);
}

const struct nvmf_transport nvmf_target_rdma = {
	.name = "RDMA",
	.trtype = NVMF_TRTYPE_RDMA,
	.sgls = SGLS,
	.tsas = { NVMF_RDMA_QPTYPE_CONNECTED, NVMF_RDMA_PRTYPE_NOT_SPECIFIED,
		  NVMF_RDMA_CMS_RDMA_CM },
	.port_size = sizeof(struct rdma_port),
	.qpair_size = sizeof(struct rdma_qpair),
	.request_size = sizeof(struct rdma_request),
	.bind = port_bind,
	.listen = port_listen,
	.unbind = port_unbind,
	.accept = port_accept,
	.open = nvmf_target_rdma_open,
	.admit = nvmf_target_rdma_admit,
	.event = nvmf_target_rdma_event,
	.tell_host = nvmf_target_rdma_tell_host,
	.close = nvmf_target_rdma_close,
	.fetch = nvmf_target_rdma_fetch,
	.respond = nvmf_target_rdma_respond,
	.disconnect = nvmf_target_rdma_disconnect,
};
