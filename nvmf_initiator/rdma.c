/* The RDMA transport: connecting through the connection manager, and hearing of its end. */
#include <errno.h>
#include <poll.h>
#include <string.h>

#include "nvmf_initiator/rdma.h"

#define SGLS_KEYED (1U << 2) /* in Identify */
#define RETRIES_MOST 7
/* Short, because the kernel can miss a quick ARP reply, and then looks again only at this time. */
#define NEIGHBOUR_TIMEOUT_MS 2000

/* Reasons for a rejection, from InfiniBand's connection manager. iWARP gives an errno. */
#define REJECT_NO_SERVICE 8
#define REJECT_BY_TARGET 28

_Static_assert(NVMF_RDMA_MAX_TRANSFER >= NVME_FABRICS_MAX_TRANSFER, "it may join any path");

static int explain_rejection(const char *name, const struct rdma_cm_event *event)
{
	static const char *const reasons[] = {
		"no reason given",
		"wrong length of private data",
		"unknown record format",
		"invalid queue id",
		"invalid send queue size",
		"invalid receive queue size",
		"no resources",
		"invalid number of incoming RDMA reads",
		"invalid number of outgoing RDMA reads",
		"invalid controller id",
	};
	const struct rdma_conn_param *reply = &event->param.conn;
	struct nvmf_rdma_greeting data = { 0 };

	if ((event->status == REJECT_BY_TARGET || event->status < 0) && reply->private_data)
		memcpy(&data, reply->private_data, CORE_MIN(reply->private_data_len, sizeof data));
	if (event->status == REJECT_NO_SERVICE || (event->status < 0 && !data.rejection))
		return core_fail(-ECONNREFUSED,
				 "%s: connection refused: no RDMA target listens there; check the "
				 "address and port, and that the target exports a subsystem on it",
				 name);
	return core_fail(
		-ECONNREFUSED,
		"%s: the target rejects the RDMA connection: %s (reason %d, status %u); see "
		"its log",
		name, reasons[data.rejection < CORE_ARRAY_SIZE(reasons) ? data.rejection : 0],
		event->status, data.rejection);
}

static int fail_address(const char *name, int cause)
{
	if (cause == ETIMEDOUT)
		return core_fail(
			-EHOSTUNREACH,
			"%s: no answer from that address; check the network and the target", name);
	return core_fail(-cause,
			 "%s: no RDMA device reaches that address: %s; check `rdma link` and "
			 "`ip route get`, and hostaddr if it is given",
			 name, strerrordesc_np(cause) ?: "unknown error");
}

/* Any event but the one awaited ends the link. */
static int explain_event(const char *name, const struct rdma_cm_event *event)
{
	switch (event->event) {
	case RDMA_CM_EVENT_ADDR_ERROR:
	case RDMA_CM_EVENT_ROUTE_ERROR:
		return fail_address(name, event->status < 0 ? -event->status : EHOSTUNREACH);
	case RDMA_CM_EVENT_REJECTED:
		return explain_rejection(name, event);
	case RDMA_CM_EVENT_UNREACHABLE:
		return core_fail(-EHOSTUNREACH,
				 "%s: no answer over RDMA; check the network and the target", name);
	case RDMA_CM_EVENT_DISCONNECTED:
		return core_fail(-ECONNRESET, "%s: the target closed the connection", name);
	case RDMA_CM_EVENT_DEVICE_REMOVAL:
		return core_fail(-ECONNRESET, "%s: its RDMA device was removed", name);
	default:
		return core_fail(-ECONNRESET, "%s: the RDMA connection ended with %s, status %d",
				 name, rdma_event_str(event->event), event->status);
	}
}

/* Takes an event, or returns -EAGAIN. It is a failure unless it is `awaited` of `id`. */
static int take_event(struct nvmf_rdma_link *link, const struct rdma_cm_id *id,
		      enum rdma_cm_event_type awaited)
{
	const char *name = link->fabric.base.name;
	struct rdma_cm_event *event;
	int rc = 0;

	if (rdma_get_cm_event(link->events, &event) < 0)
		return errno == EAGAIN ? -EAGAIN : nvmf_rdma_fail(link, "report an event");
	if (event->id != id || event->event != awaited)
		rc = explain_event(name, event);
	rdma_ack_cm_event(event);
	return rc;
}

static int check(struct nvme_link *base)
{
	struct nvmf_rdma_link *link = nvmf_rdma_link(base);
	int rc = link->events ? take_event(link, NULL, RDMA_CM_EVENT_ESTABLISHED) : 0;

	return rc == -EAGAIN ? 0 : rc;
}

static int await_event(struct nvmf_rdma_queue *queue, enum rdma_cm_event_type awaited,
		       uint64_t deadline_ns)
{
	struct nvme_link *base = queue->base.link;
	struct nvmf_rdma_link *link = nvmf_rdma_link(base);
	int rc;

	base->event_fd = -1; /* or check() would take the event */
	while ((rc = take_event(link, queue->id, awaited)) == -EAGAIN) {
		if ((rc = nvme_link_wait(base, link->events->fd, POLLIN, deadline_ns)) ==
		    -ETIMEDOUT)
			core_error_set("%s: no answer over RDMA in %.1f s; check the network and "
				       "the target",
				       base->name,
				       (double)base->options->policy.connect_timeout_ns / CORE_SEC);
		if (rc < 0)
			break;
	}
	base->event_fd = link->events->fd;
	return rc;
}

static int find_route(struct nvmf_rdma_queue *queue, struct nvmf_route route, uint64_t deadline_ns)
{
	struct nvmf_rdma_link *link = nvmf_rdma_link(queue->base.link);
	const struct nvme_link *base = queue->base.link;
	int timeout_ms =
		(int)CORE_MIN(base->options->policy.connect_timeout_ns / CORE_MSEC + 1, INT32_MAX);
	uint8_t tos = base->options->policy.tos;
	int rc;

	if (queue->base.id)
		route.source.v4.sin_port = 0; /* IPv6's too: a port serves one connection */
	/* Not in `create`: a device that is missing at first is like a target that is down. */
	if (!link->events && (rc = nvmf_rdma_open_events(base->name, &link->events)) < 0)
		return rc;
	if (rdma_create_id(link->events, &queue->id, NULL, RDMA_PS_TCP) < 0)
		return nvmf_rdma_fail(link, "make a connection");
	if (rdma_resolve_addr(queue->id, route.source.any.sa_family ? &route.source.any : NULL,
			      &route.target.any,
			      CORE_MIN(timeout_ms / 2 + 1, NEIGHBOUR_TIMEOUT_MS)) < 0)
		return fail_address(base->name, errno);
	if ((rc = await_event(queue, RDMA_CM_EVENT_ADDR_RESOLVED, deadline_ns)) < 0)
		return rc;
	/* It chooses the route's service level, so it comes first. */
	if (tos &&
	    rdma_set_option(queue->id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, sizeof tos) < 0)
		return nvmf_rdma_fail(link, "set transport_tos");
	if (rdma_resolve_route(queue->id, timeout_ms) < 0)
		return fail_address(base->name, errno);
	return await_event(queue, RDMA_CM_EVENT_ROUTE_RESOLVED, deadline_ns);
}

static int choose_device(struct nvmf_rdma_queue *queue)
{
	struct nvmf_rdma_link *link = nvmf_rdma_link(queue->base.link);

	if (queue->base.id == 0)
		return nvmf_rdma_use_device(link, queue->id->verbs);
	if (queue->id->verbs == link->pd->context)
		return 0;
	return core_fail(-EXDEV,
			 "%s: the route moved to another RDMA device between two queues; give "
			 "hostaddr to fix it to one",
			 queue->base.link->name);
}

/*
 * The size of the target's receive queue, in its acceptance, needs no heed: the device repeats a
 * send until there is room.
 */
static int handshake(struct nvmf_rdma_queue *queue, uint64_t deadline_ns)
{
	struct nvmf_rdma_link *link = nvmf_rdma_link(queue->base.link);
	struct nvmf_rdma_greeting request = {
		.queue_id = queue->base.id,
		.receive_entries = queue->base.depth + 1,
		.send_entries = queue->base.depth,
		.cntlid = queue->base.id ? link->fabric.base.cntlid : 0,
	};
	struct rdma_conn_param parameters = {
		.private_data = &request,
		.private_data_len = sizeof request,
		.responder_resources = CORE_MIN(link->device.max_qp_rd_atom, RDMA_MAX_RESP_RES),
		.flow_control = 1,
		.retry_count = RETRIES_MOST,
		.rnr_retry_count = RETRIES_MOST, /* which here means endless */
	};

	if (rdma_connect(queue->id, &parameters) < 0)
		return nvmf_rdma_fail(link, "ask for a connection");
	return await_event(queue, RDMA_CM_EVENT_ESTABLISHED, deadline_ns);
}

static int dial(struct nvme_queue *base, const struct nvmf_route *route, uint64_t deadline_ns)
{
	struct nvmf_rdma_queue *queue = nvmf_rdma_queue(base);
	int rc = find_route(queue, *route, deadline_ns);
	uint64_t pause_ns = core_clock();

	/* Pinning large guests takes seconds, which are not the target's fault. */
	if (rc < 0 || (rc = choose_device(queue)) < 0 || (rc = nvmf_rdma_queue_equip(queue)) < 0 ||
	    (rc = handshake(queue, deadline_ns + (core_clock() - pause_ns))) < 0)
		nvmf_rdma_queue_release(base);
	return rc;
}

static int open_queue(struct nvme_queue *queue)
{
	return nvmf_queue_open(queue, dial);
}

static int configure(struct nvme_link *base)
{
	const struct ibv_device_attr *device = &nvmf_rdma_link(base)->device;
	int entries = CORE_MIN(device->max_qp_wr, device->max_cqe / 2);

	if (!(base->id.sgls & SGLS_KEYED))
		return core_fail(
			-EPROTO,
			"%s: the target takes no keyed SGL descriptors, which RDMA requires",
			base->name);
	base->limits = (struct nvme_limits){
		.max_transfer = NVMF_RDMA_MAX_TRANSFER, .max_segments = NVME_FABRICS_MAX_SEGMENTS
	}; /* staging takes any */
	base->max_queue_depth = (entries - NVMF_RDMA_SEND_LAG) / NVMF_RDMA_COMMAND_WORK;
	return 0;
}

static void destroy(struct nvme_link *base)
{
	struct nvmf_rdma_link *link = nvmf_rdma_link(base);

	nvmf_rdma_memory_destroy(link);
	if (link->events)
		rdma_destroy_event_channel(link->events);
}

static int normalize(struct nvme_options *options)
{
	if (options->header_digest || options->data_digest)
		return core_fail(-EINVAL,
				 "digests belong to TCP; leave hdgst and ddgst out for RDMA");
	if (options->psk.path[0])
		return core_fail(-EINVAL, "TLS belongs to TCP; leave psk out for RDMA");
	return nvmf_normalize(options);
}

const struct nvme_transport nvmf_rdma_transport = {
	.name = "RDMA",
	.fabrics = true,
	.link_size = sizeof(struct nvmf_rdma_link),
	.queue_size = sizeof(struct nvmf_rdma_queue),
	.submit = nvmf_rdma_submit,
	.commit = nvmf_rdma_commit,
	.poll = nvmf_rdma_poll,
	.arm = nvmf_rdma_arm,
	.normalize = normalize,
	.create = nvmf_rdma_memory_create,
	.destroy = destroy,
	.map = nvmf_rdma_map,
	.unmap = nvmf_rdma_unmap,
	.open_queue = open_queue,
	.close_queue = nvmf_rdma_queue_release,
	.read_register = nvmf_property_get,
	.write_register = nvmf_property_set,
	.configure = configure,
	.check = check,
	.was_sent = nvmf_rdma_was_sent,
};
