/* What a connection holds on the device, from its acceptance to its end. */
#include <errno.h>
#include <poll.h>

#include "nvmf_target/rdma.h"

#define RETRIES_MOST 7
#define RETRY_AFTER_640_US 12 /* what a host is told when no receive is posted */
/* Work requests for one command at most: a transfer, and the response. */
#define COMMAND_WORK 2

void nvmf_target_rdma_reject(struct rdma_cm_id *id, enum nvmf_rdma_rejection rejection)
{
	struct nvmf_rdma_greeting reply = { .rejection = rejection };

	rdma_reject(id, &reply, offsetof(struct nvmf_rdma_greeting, receive_entries));
}

static int fail(const struct rdma_qpair *qpair, const char *what)
{
	return nvmf_rdma_explain(qpair->base.port->name, what);
}

static int create_queue_pair(struct rdma_qpair *qpair, unsigned requests)
{
	static unsigned turn;
	struct ibv_context *device = qpair->id->verbs;

	if (!(qpair->pd = ibv_alloc_pd(device)))
		return fail(qpair, "make a protection domain");
	/* When a connection breaks, every work request completes. */
	if (nvmf_rdma_cq_create(&qpair->completions, device, requests * COMMAND_WORK,
				__atomic_fetch_add(&turn, 1, __ATOMIC_RELAXED)) < 0)
		return fail(qpair, "make a completion queue");

	/* No device says how much it can send inline, but for refusing. */
	for (int is_inline = 1; is_inline >= 0; is_inline--) {
		struct ibv_qp_init_attr attributes = {
			.send_cq = qpair->completions.cq,
			.recv_cq = qpair->completions.cq,
			.cap = { .max_send_wr = requests * COMMAND_WORK,
				 .max_recv_wr = requests,
				 .max_send_sge = 1,
				 .max_recv_sge = 2,
				 .max_inline_data = is_inline ? sizeof(struct nvme_cqe) : 0 },
			.qp_type = IBV_QPT_RC,
		};

		if (rdma_create_qp(qpair->id, qpair->pd, &attributes) == 0) {
			qpair->qp = qpair->id->qp;
			qpair->send_flags = is_inline ? IBV_SEND_INLINE : 0;
			return 0;
		}
	}
	return fail(qpair, "make a queue pair");
}

static int pin(struct rdma_qpair *qpair, void *start, size_t size, int access, struct ibv_mr **mr)
{
	*mr = ibv_reg_mr(qpair->pd, start, size, IBV_ACCESS_LOCAL_WRITE | access);
	return *mr ? 0 : fail(qpair, "pin a queue's memory");
}

static int pin_data(struct rdma_qpair *qpair, size_t size, struct ibv_mr **mr)
{
	/* iWARP answers a read with a write. */
	bool iwarp = qpair->id->verbs->device->transport_type == IBV_TRANSPORT_IWARP;

	return pin(qpair, qpair->base.memory->addr, size, iwarp ? IBV_ACCESS_REMOTE_WRITE : 0, mr);
}

static int equip(struct rdma_qpair *qpair)
{
	struct nvmf_qpair *base = &qpair->base;
	struct ibv_device_attr device;
	int rc;

	if ((errno = ibv_query_device(qpair->id->verbs, &device)))
		return fail(qpair, "report its limits");
	qpair->can_invalidate = device.device_cap_flags & IBV_DEVICE_MEM_MGT_EXTENSIONS;
	qpair->most_reads = CORE_MIN(qpair->most_reads, device.max_qp_init_rd_atom);

	/* A host may use an entry again before the device reports that its response has left. */
	unsigned requests = CORE_MIN(2 * qpair->entries, (unsigned)device.max_qp_wr / COMMAND_WORK);

	qpair->entries = CORE_MIN(qpair->entries, requests);
	if ((rc = nvmf_qpair_alloc(base, requests,
				   qpair->is_admin ? NVMF_TRANSFER_MAX
						   : base->limits.buffer_bytes)) < 0 ||
	    (rc = create_queue_pair(qpair, requests)) < 0 ||
	    (rc = pin(qpair, base->requests, requests * sizeof(struct rdma_request), 0,
		      &qpair->request_mr)) < 0 ||
	    (rc = pin_data(qpair, (size_t)RDMA_STRANGER_REQUESTS * base->limits.capsule_data,
			   &qpair->stranger_mr)) < 0)
		return rc;
	return nvmf_target_rdma_prepare(qpair);
}

/* Takes an event, or returns -EAGAIN. Any but the connection's establishment is its end. */
static int take_event(struct rdma_qpair *qpair)
{
	struct rdma_cm_event *event;

	if (rdma_get_cm_event(qpair->events, &event) < 0)
		return errno == EAGAIN ? -EAGAIN : fail(qpair, "report an event");

	enum rdma_cm_event_type type = event->event;

	rdma_ack_cm_event(event);
	if (type == RDMA_CM_EVENT_ESTABLISHED)
		return 0;
	if (type == RDMA_CM_EVENT_DISCONNECTED || type == RDMA_CM_EVENT_REJECTED)
		return core_fail(-ECONNRESET, "the host closed the connection");
	return core_fail(-ECONNABORTED, "the connection ended with %s", rdma_event_str(type));
}

int nvmf_target_rdma_event(struct nvmf_qpair *qpair)
{
	int rc = take_event(rdma_qpair_of(qpair));

	return rc == -EAGAIN ? 0 : rc;
}

static int handshake(struct rdma_qpair *qpair)
{
	struct nvmf_rdma_greeting reply = { .accepted_entries = qpair->entries };
	struct rdma_conn_param terms = {
		.private_data = &reply,
		.private_data_len = sizeof reply,
		.initiator_depth = qpair->most_reads,
		.flow_control = 1,
		.rnr_retry_count = RETRIES_MOST, /* which here means endless */
	};
	int rc;

	if (rdma_accept(qpair->id, &terms) < 0)
		return fail(qpair, "accept a connection");
	qpair->accepted = true;
	/* It would be 655 ms. iWARP has no such timer, and refuses. */
	ibv_modify_qp(qpair->qp, &(struct ibv_qp_attr){ .min_rnr_timer = RETRY_AFTER_640_US },
		      IBV_QP_MIN_RNR_TIMER);
	while ((rc = take_event(qpair)) == -EAGAIN)
		if ((rc = nvmf_qpair_wait(&qpair->base, qpair->events->fd, POLLIN)) < 0)
			break;
	return rc;
}

int nvmf_target_rdma_open(struct nvmf_qpair *base)
{
	struct rdma_qpair *qpair = rdma_qpair_of(base);
	int rc;

	if (!qpair->id)
		return core_fail(
			-EMFILE,
			"it could get no channel for events; raise the limit on open files");
	if ((rc = equip(qpair)) < 0 || (rc = handshake(qpair)) < 0)
		return rc;
	base->event_fd = qpair->events->fd;
	return 0;
}

int nvmf_target_rdma_admit(struct nvmf_qpair *base)
{
	struct rdma_qpair *qpair = rdma_qpair_of(base);

	if (qpair->data_mr)
		return 0;

	int rc = pin_data(qpair, base->memory->size, &qpair->data_mr);

	if (rc == 0)
		core_reactor_call(base->reactor, nvmf_target_rdma_widen, qpair);
	return rc;
}

/* Storage may keep the queue pair for any time, and the host should try another path meanwhile. */
void nvmf_target_rdma_tell_host(struct nvmf_qpair *base)
{
	struct rdma_qpair *qpair = rdma_qpair_of(base);

	if (qpair->told || !qpair->id)
		return;
	qpair->told = true;
	if (qpair->accepted)
		rdma_disconnect(qpair->id);
	else
		nvmf_target_rdma_reject(qpair->id, NVMF_RDMA_NO_RESOURCES);
}

void nvmf_target_rdma_close(struct nvmf_qpair *base)
{
	struct rdma_qpair *qpair = rdma_qpair_of(base);

	nvmf_target_rdma_tell_host(base);
	if (qpair->qp)
		rdma_destroy_qp(qpair->id);
	nvmf_rdma_cq_destroy(&qpair->completions);
	if (qpair->request_mr)
		ibv_dereg_mr(qpair->request_mr);
	if (qpair->stranger_mr)
		ibv_dereg_mr(qpair->stranger_mr);
	if (qpair->data_mr)
		ibv_dereg_mr(qpair->data_mr);
	if (qpair->pd)
		ibv_dealloc_pd(qpair->pd);
	if (qpair->id)
		rdma_destroy_id(qpair->id);
	if (qpair->events)
		rdma_destroy_event_channel(qpair->events);
	base->event_fd = -1;
}
