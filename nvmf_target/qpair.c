/* A queue pair's life, which its own thread leads: opening, serving commands, and closing. */
#include <poll.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "nvmf_target/target.h"

/* For a discovery controller without keep-alive, as the specification suggests. */
#define DISCOVERY_LIFE_NS (120 * CORE_SEC)
/* For a host that has failed to authenticate to fetch that news. */
#define FAREWELL_NS CORE_SEC

struct nvmf_qpairs nvmf_qpairs = TAILQ_HEAD_INITIALIZER(nvmf_qpairs);

static pthread_cond_t one_has_ended = PTHREAD_COND_INITIALIZER;
static bool hung_up; /* under the lock */

/* One for each reactor, which owns it. */
static struct reactor_stats {
	_Alignas(CORE_CACHE_LINE) struct nvmf_stats stats;
} *reactor_stats;

void nvmf_qpair_log(const struct nvmf_qpair *qpair, const char *format, ...)
{
	static struct core_ratelimit limit;
	char text[1024];
	va_list arguments;

	if (!core_ratelimit_pass(&limit))
		return;
	va_start(arguments, format);
	vsnprintf(text, sizeof text, format, arguments);
	va_end(arguments);
	core_log(CORE_LOG_WARNING, "%s: host %s port %s: %s", qpair->port->name, qpair->peer.traddr,
		 qpair->peer.trsvcid, text);
}

void nvmf_qpair_wake(struct nvmf_qpair *qpair)
{
	eventfd_write(qpair->wake_fd, 1);
}

/* ---- On the reactor ---- */

void nvmf_qpair_hang_up(struct nvmf_qpair *qpair)
{
	if (qpair->state == NVMF_QPAIR_CLOSED)
		return;
	qpair->state = NVMF_QPAIR_CLOSED;
	core_timer_stop(&qpair->timer);
	core_poller_remove(&qpair->poller);
	nvmf_io_disown(qpair); /* first: the host may retry as soon as it hears */
	qpair->transport->disconnect(qpair);
	qpair->closing = true;
	qpair->drained = qpair->executing == 0;
	nvmf_qpair_wake(qpair);
	if (qpair->subsystem && qpair->sq_id == 0)
		nvmf_target_wake();
}

void nvmf_qpair_fail(struct nvmf_qpair *qpair, const char *format, ...)
{
	char cause[256];
	va_list arguments;

	if (qpair->state == NVMF_QPAIR_CLOSED)
		return;
	va_start(arguments, format);
	vsnprintf(cause, sizeof cause, format, arguments);
	va_end(arguments);
	nvmf_qpair_log(qpair, "%s, so its connection is closed", cause);
	qpair->stats->dropped++;
	nvmf_qpair_hang_up(qpair);
}

static void time_out(struct core_timer *timer)
{
	struct nvmf_qpair *qpair = CORE_CONTAINER_OF(timer, struct nvmf_qpair, timer);

	if (qpair->state == NVMF_QPAIR_ADMIN)
		nvmf_qpair_fail(qpair, "it sent no keep-alive for %g s",
				(double)qpair->keep_alive_ns / CORE_SEC);
	else
		nvmf_qpair_fail(qpair, "it was not admitted in time");
}

static void start_on_reactor(void *arg)
{
	struct nvmf_qpair *qpair = arg;

	qpair->timer.expire = time_out;
	if (qpair->state != NVMF_QPAIR_CLOSED)
		core_timer_start(&qpair->timer, qpair->deadline_ns);
}

static void close_on_reactor(void *qpair)
{
	nvmf_qpair_hang_up(qpair);
}

void nvmf_qpair_renew_keep_alive(struct nvmf_qpair *qpair)
{
	if (nvmf_ctrlr_has_expired(qpair->ctrlr))
		return;
	if (qpair->keep_alive_ns) {
		qpair->ctrlr->expiry_ns = core_now() + qpair->keep_alive_ns;
		core_timer_start(&qpair->timer, qpair->ctrlr->expiry_ns);
	} else {
		qpair->ctrlr->expiry_ns = UINT64_MAX;
		core_timer_stop(&qpair->timer);
	}
}

/* What the thread asks of the reactor. */
struct change {
	struct nvmf_qpair *qpair;
	enum nvmf_qpair_state state;
	uint64_t time_ns; /* that the timer gives the host from now; 0: it stops */
};

static void change_state(void *arg)
{
	const struct change *change = arg;
	struct nvmf_qpair *qpair = change->qpair;

	if (qpair->state == NVMF_QPAIR_CLOSED)
		return;
	if (qpair->state != change->state) {
		qpair->stats->admin_qpairs += change->state == NVMF_QPAIR_ADMIN;
		qpair->stats->io_qpairs += change->state == NVMF_QPAIR_IO;
	}
	qpair->state = change->state;
	qpair->subsystem = qpair->ctrlr->subsystem;
	qpair->keep_alive_ns = change->time_ns;
	if (change->state == NVMF_QPAIR_ADMIN)
		nvmf_qpair_renew_keep_alive(qpair);
	else if (change->time_ns)
		core_timer_start(&qpair->timer, core_now() + change->time_ns);
	else
		core_timer_stop(&qpair->timer);
}

static void finish_on_reactor(void *arg)
{
	struct nvmf_request *request = arg;

	nvmf_request_finish(request, request->cqe.status);
}

/* ---- On the thread ---- */

static void move_to(struct nvmf_qpair *qpair, enum nvmf_qpair_state state, uint64_t time_ns)
{
	core_reactor_call(qpair->reactor, change_state, &(struct change){ qpair, state, time_ns });
}

void nvmf_qpair_complete(struct nvmf_request *request, uint16_t status)
{
	request->cqe.status = status;
	core_reactor_call(request->qpair->reactor, finish_on_reactor, request);
}

void nvmf_qpair_begin_auth(struct nvmf_qpair *qpair)
{
	move_to(qpair, NVMF_QPAIR_AUTHENTICATING, qpair->limits.host_timeout_ns);
}

void nvmf_qpair_set_keep_alive(struct nvmf_qpair *qpair, uint32_t milliseconds)
{
	struct nvmf_ctrlr *ctrlr = qpair->ctrlr;
	uint64_t step = NVMF_KEEP_ALIVE_STEP_MS, rounded = (milliseconds + step - 1) / step * step;

	ctrlr->keep_alive_ms = CORE_MIN(rounded, UINT32_MAX);
	move_to(qpair, NVMF_QPAIR_ADMIN,
		rounded * CORE_MSEC
			?: ctrlr->subsystem->is_discovery ? DISCOVERY_LIFE_NS
							  : 0);
}

void nvmf_qpair_admit(struct nvmf_qpair *qpair)
{
	if (qpair->transport->admit && qpair->transport->admit(qpair) < 0) {
		nvmf_qpair_log(qpair, "%s", core_error());
		core_reactor_call(qpair->reactor, close_on_reactor, qpair);
		return;
	}
	if (qpair->id && !qpair->mapped)
		nvmf_ns_map_all(qpair->ctrlr->subsystem, qpair);

	NVMF_LOCK_SCOPE();
	qpair->admitted = true;
	if (qpair->id)
		move_to(qpair, NVMF_QPAIR_IO, 0);
	else
		nvmf_qpair_set_keep_alive(qpair, qpair->ctrlr->keep_alive_ms);
}

void nvmf_qpair_reject(struct nvmf_qpair *qpair, const char *why)
{
	NVMF_LOCK_SCOPE();

	nvmf_qpair_log(qpair, "%s failed to authenticate to %s: %s", qpair->hostnqn, qpair->subnqn,
		       why);
	qpair->admitted = false;
	move_to(qpair, NVMF_QPAIR_AUTHENTICATING, qpair->rejected ? 1 : FAREWELL_NS);
	qpair->rejected = true;
}

/* A host that authenticates again does so with the keys that it has been given since. */
static void renew_keys(struct nvmf_qpair *qpair)
{
	NVMF_LOCK_SCOPE();
	const struct nvmf_host *host = nvmf_host_find(qpair->ctrlr->subsystem, qpair->hostnqn);

	if (host && qpair->admitted && !qpair->auth)
		qpair->keys = host->keys;
}

static uint16_t execute(struct nvmf_request *request)
{
	const struct nvme_sqe *sqe = &request->sqe;
	struct nvmf_qpair *qpair = request->qpair;

	if (request->length && !nvme_sqe_sends_data(sqe)) {
		memset(request->data, 0, request->length);
		request->replies_with_data = true;
	}
	if (sqe->opcode != nvme_admin_fabrics)
		return nvmf_admin_execute(request);
	if (sqe->fctype == nvme_fabrics_type_connect)
		return nvmf_connect(request);
	if (sqe->fctype != nvme_fabrics_type_auth_send &&
	    sqe->fctype != nvme_fabrics_type_auth_receive)
		return nvmf_admin_execute(request);
	if (!qpair->ctrlr || (qpair->rejected && sqe->fctype == nvme_fabrics_type_auth_send))
		return NVMF_INVALID(NVME_SC_CMD_SEQ_ERROR);
	renew_keys(qpair);
	return qpair->keys.dhchap.path[0] ? nvmf_auth_execute(request)
					  : NVMF_INVALID(NVME_SC_INVALID_OPCODE);
}

static void empty_inbox(struct nvmf_qpair *qpair)
{
	struct nvmf_request *request = atomic_exchange(&qpair->inbox, NULL), *next;
	struct nvmf_requests in_order = STAILQ_HEAD_INITIALIZER(in_order);

	for (; request; request = next) {
		next = STAILQ_NEXT(request, link);
		STAILQ_INSERT_HEAD(&in_order, request, link);
	}
	for (request = STAILQ_FIRST(&in_order); request; request = next) {
		uint16_t status = qpair->closing ? NVME_SC_ABORT_QUEUE : execute(request);

		next = STAILQ_NEXT(request, link);
		if (status != NVMF_LATER)
			nvmf_qpair_complete(request, status);
	}
}

static void tend_ctrlr(struct nvmf_qpair *qpair)
{
	NVMF_LOCK_SCOPE();

	if (!qpair->ctrlr || qpair->id)
		return;
	if (qpair->closing) {
		nvmf_ctrlr_end(qpair->ctrlr);
		nvmf_events_abort(qpair->ctrlr);
	} else {
		nvmf_events_deliver(qpair->ctrlr);
	}
}

static void take_event(struct nvmf_qpair *qpair)
{
	int rc = qpair->transport->event(qpair);

	if (rc == 0)
		return;
	if (rc != -ECONNRESET)
		nvmf_qpair_log(qpair, "%s", core_error());
	core_reactor_call(qpair->reactor, close_on_reactor, qpair);
}

static void serve(struct nvmf_qpair *qpair)
{
	for (bool drained = false; !drained;) {
		struct pollfd watched[] = { { qpair->wake_fd, POLLIN, 0 },
					    { qpair->closing ? -1 : qpair->event_fd, POLLIN, 0 } };
		eventfd_t count;

		poll(watched, CORE_ARRAY_SIZE(watched), -1);
		eventfd_read(qpair->wake_fd, &count);
		drained = qpair->drained;
		if (watched[1].revents)
			take_event(qpair);
		if (qpair->closing && qpair->transport->tell_host)
			qpair->transport->tell_host(qpair);
		empty_inbox(qpair);
		tend_ctrlr(qpair);
	}
	/* The reactor may still be in the function that said so. */
	core_reactor_call(qpair->reactor, close_on_reactor, qpair);
}

static int hand_to_reactor(struct nvmf_qpair *qpair)
{
	NVMF_LOCK_SCOPE();
	int rc = qpair->closing ? -ECANCELED : core_poller_add(qpair->reactor, &qpair->poller);

	if (rc < 0)
		return rc;
	core_reactor_call(qpair->reactor, start_on_reactor, qpair);
	qpair->on_reactor = true;
	return 0;
}

static void destroy(struct nvmf_qpair *qpair)
{
	qpair->transport->close(qpair);
	nvmf_auth_release(qpair);
	if (qpair->mapped)
		nvmf_ns_unmap_all(qpair->ctrlr->subsystem, qpair);
	core_dma_put(qpair->memory);

	NVMF_LOCK_SCOPE();
	if (qpair->ctrlr)
		nvmf_ctrlr_leave(qpair);
	if (qpair->claims_reactor)
		core_reactor_unclaim(qpair->reactor);
	TAILQ_REMOVE(&nvmf_qpairs, qpair, link);
	nvmf_port_put(qpair->port);
	close(qpair->wake_fd);
	free(qpair->requests);
	free(qpair);
	pthread_cond_broadcast(&one_has_ended);
}

static void *run(void *arg)
{
	struct nvmf_qpair *qpair = arg;
	int rc = qpair->transport->open(qpair) ?: hand_to_reactor(qpair);

	if (rc == 0)
		serve(qpair);
	else if (rc != -ECANCELED && rc != -ECONNRESET)
		nvmf_qpair_log(qpair, "%s", core_error());
	destroy(qpair);
	return NULL;
}

int nvmf_qpair_wait(struct nvmf_qpair *qpair, int fd, short events)
{
	struct pollfd watched[] = { { qpair->wake_fd, POLLIN, 0 }, { fd, events, 0 } };

	for (uint64_t now_ns; !qpair->closing;) {
		if ((now_ns = core_clock()) >= qpair->deadline_ns)
			return core_fail(-ETIMEDOUT, "it did not connect in time");
		if (poll(watched, CORE_ARRAY_SIZE(watched),
			 (int)((qpair->deadline_ns - now_ns) / CORE_MSEC) + 1) > 0 &&
		    watched[1].revents)
			return 0;
	}
	return core_fail(-ECANCELED, "the connection is being closed");
}

int nvmf_qpair_alloc(struct nvmf_qpair *qpair, unsigned request_count, size_t buffer_bytes)
{
	size_t capsules = (size_t)request_count * qpair->limits.capsule_data;
	int rc = core_dma_reserve(capsules + buffer_bytes, &qpair->memory);

	if (rc < 0)
		return rc;
	if (!(qpair->requests = core_alloc_lines(request_count * qpair->transport->request_size)))
		return core_fail(-ENOMEM, "there is no memory for its commands");
	qpair->request_count = request_count;
	for (unsigned i = 0; i < request_count; i++) {
		struct nvmf_request *request = nvmf_qpair_request(qpair, i);

		request->qpair = qpair;
		request->index = i;
		request->capsule =
			(uint8_t *)qpair->memory->addr + (size_t)i * qpair->limits.capsule_data;
	}
	qpair->buffers.start = (uint8_t *)qpair->memory->addr + capsules;
	qpair->buffers.words = buffer_bytes / NVMF_TRANSFER_MAX;
	STAILQ_INIT(&qpair->buffers.waiting);
	return 0;
}

/* ---- On other threads ---- */

struct nvmf_qpair *nvmf_qpair_create(struct nvmf_port *port, const struct sockaddr *local,
				     const struct sockaddr *peer)
{
	NVMF_LOCK_SCOPE();
	struct nvmf_qpair *qpair = hung_up ? NULL : core_alloc_lines(port->transport->qpair_size);

	if (!qpair)
		return NULL;
	qpair->transport = port->transport;
	qpair->port = port;
	qpair->limits = port->limits;
	qpair->event_fd = -1;
	qpair->deadline_ns = core_clock() + port->limits.host_timeout_ns;
	nvmf_endpoint_describe(&qpair->local, port->transport, local);
	nvmf_endpoint_describe(&qpair->peer, port->transport, peer);
	if (!nvmf_admission_make_room(&qpair->peer) ||
	    (qpair->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0) {
		nvmf_qpair_log(qpair, "it is refused, as there are too many connections");
		free(qpair);
		return NULL;
	}
	qpair->reactor = core_reactor_claim(NULL, -1);
	qpair->claims_reactor = true;
	qpair->stats = &reactor_stats[core_reactor_index(qpair->reactor)].stats;
	port->references++;
	TAILQ_INSERT_TAIL(&nvmf_qpairs, qpair, link);
	return qpair;
}

void nvmf_qpair_launch(struct nvmf_qpair *qpair)
{
	pthread_t thread;

	if (core_thread_start(&thread, "nvmf_qpair", run, qpair) == 0) {
		pthread_detach(thread);
		return;
	}
	nvmf_qpair_log(qpair, "%s", core_error());
	destroy(qpair);
}

void nvmf_qpair_close(struct nvmf_qpair *qpair)
{
	if (qpair->closing)
		return;
	if (qpair->on_reactor) {
		core_reactor_call(qpair->reactor, close_on_reactor, qpair);
	} else {
		qpair->closing = true;
		nvmf_qpair_wake(qpair);
	}
}

void nvmf_target_hang_up(void)
{
	NVMF_LOCK_SCOPE();
	struct nvmf_qpair *qpair;

	hung_up = true;
	TAILQ_FOREACH(qpair, &nvmf_qpairs, link)
		nvmf_qpair_close(qpair);
}

int nvmf_qpairs_start(void)
{
	hung_up = false;
	reactor_stats = core_alloc_lines(core_reactor_count() * sizeof *reactor_stats);
	return reactor_stats ? 0 : core_fail(-ENOMEM, "the NVMe-oF target is out of memory");
}

void nvmf_qpairs_stop(void)
{
	NVMF_LOCK_SCOPE();

	while (!TAILQ_EMPTY(&nvmf_qpairs))
		pthread_cond_wait(&one_has_ended, &nvmf_lock);
	free(reactor_stats);
}

static void read_stats(void *stats)
{
	*(struct nvmf_stats *)stats = reactor_stats[core_reactor_index(core_reactor_self())].stats;
}

void nvmf_get_stats(unsigned reactor, struct nvmf_stats *stats)
{
	core_reactor_call(core_reactor_at(reactor), read_stats, stats);
}
