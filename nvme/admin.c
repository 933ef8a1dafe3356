/*
 * How the controller's thread waits: for a command, a descriptor or the time. Whichever it is,
 * the admin queue is served meanwhile, so keep-alive and asynchronous events never stall.
 */
#include <assert.h>
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/epoll.h>

#include "nvme/internal.h"

#include <nvme/util.h> /* last, as it does not include all that it needs */

enum { SLOT_COMMAND, SLOT_EVENT, SLOT_KEEP_ALIVE };

#define CLOSING_TIMEOUT_NS (2 * CORE_SEC)
#define LOG_RETAIN_EVENT (1U << 15)

const char *nvme_status_text(const struct nvme_cqe *cqe, bool fabrics_command)
{
	return nvme_status_to_string(nvme_cqe_code(cqe), fabrics_command);
}

/* ---- Answers ---- */

static void admin_handle_event(struct nvme_ctrlr *ctrlr, uint32_t result)
{
	unsigned type = result & 7, info = (result >> 8) & 0xff;

	if (type == NVME_AER_NOTICE && info == NVME_AER_NOTICE_NS_CHANGED)
		ctrlr->admin.namespaces_changed = true;
	else if (type == NVME_AER_NOTICE && info == NVME_AER_NOTICE_ANA)
		ctrlr->admin.ana_due_ns = 0;
	else if (type == NVME_AER_NOTICE && info == NVME_AER_NOTICE_DISC_CHANGED)
		nvme_ctrlr_notify(ctrlr, NVME_EVENT_DISCOVERY);
	else if (type == NVME_AER_ERROR && info == NVME_AER_ERROR_PERSISTENT_INTERNAL_ERROR)
		nvme_ctrlr_fault(ctrlr, "the controller reports a persistent internal error");
	else if (type == NVME_AER_SMART)
		core_log(CORE_LOG_WARNING, "%s: the drive warns of its %s; read its health log",
			 ctrlr->name,
			 info == NVME_AER_SMART_TEMPERATURE_THRESHOLD ? "temperature"
			 : info == NVME_AER_SMART_SPARE_THRESHOLD     ? "spare capacity"
								      : "reliability");
	else
		core_log(type == NVME_AER_ERROR ? CORE_LOG_WARNING : CORE_LOG_INFO,
			 "%s: asynchronous event %#x", ctrlr->name, result);
}

void nvme_admin_complete(struct nvme_queue *queue, const struct nvme_cqe *cqe)
{
	struct nvme_ctrlr *ctrlr = nvme_link_ctrlr(queue->link);
	struct nvme_admin *admin = &ctrlr->admin;
	bool success = nvme_cqe_code(cqe) == NVME_SC_SUCCESS;

	if (queue == admin->command_queue && cqe->cid == admin->command_cid) {
		admin->answer = *cqe;
		admin->command_queue = NULL;
	} else if (queue->id == 0 && cqe->cid == SLOT_EVENT && admin->event_out) {
		admin->event_out = false;
		admin->event_wanted = success;
		if (success)
			admin_handle_event(ctrlr, cqe->result);
	} else if (queue->id == 0 && cqe->cid == SLOT_KEEP_ALIVE && admin->keep_alive_out) {
		admin->keep_alive_out = false;
		/* From the deadline of this one, to half a period after it was sent. */
		admin->keep_alive_ns -= ctrlr->options.policy.keep_alive_ns / 2;
		if (!success)
			nvme_queue_fail(queue, "Keep Alive failed: %s",
					nvme_status_text(cqe, false));
	} else {
		nvme_queue_fail(queue, "an answer to command %#x, which is not in flight",
				cqe->cid);
	}
}

/* ---- Waiting ---- */

static int queue_send(struct nvme_queue *queue, const struct nvme_command *command)
{
	const struct nvme_transport *transport = queue->link->transport;
	int rc = queue->failed ? 0 : transport->submit(queue, command);

	if (rc == 0 && !queue->failed)
		transport->commit(queue);
	return rc;
}

/* Sends the commands that nobody waits for. */
static void admin_tend(struct nvme_ctrlr *ctrlr)
{
	struct nvme_admin *admin = &ctrlr->admin;
	struct nvme_queue *queue = ctrlr->link->admin;
	uint64_t now = core_clock();

	if (admin->event_wanted && !admin->event_out) {
		admin->event_out = true;
		queue_send(queue, &(struct nvme_command){ .sqe = { .opcode = nvme_admin_async_event,
								   .cid = SLOT_EVENT } });
	}
	if (!admin->keep_alive_ns || now < admin->keep_alive_ns)
		return;
	if (admin->keep_alive_out) {
		nvme_queue_fail(queue, "no answer to Keep Alive; check the network and the target");
		return;
	}
	admin->keep_alive_out = true;
	admin->keep_alive_ns = now + ctrlr->options.policy.keep_alive_ns;
	queue_send(queue, &(struct nvme_command){ .sqe = { .opcode = nvme_admin_keep_alive,
							   .cid = SLOT_KEEP_ALIVE } });
}

/* Polls a queue, which may be NULL, and leaves it armed. Returns whether it had work. */
static bool queue_serve(struct nvme_queue *queue)
{
	if (!queue || queue->failed)
		return false;
	if (queue->link->transport->arm)
		queue->link->transport->arm(queue);
	return !queue->failed && queue->link->transport->poll(queue);
}

static void queue_disarm(struct nvme_queue *queue)
{
	if (queue && !queue->failed && queue->link->transport->disarm)
		queue->link->transport->disarm(queue);
}

static int admin_interruption(struct nvme_ctrlr *ctrlr)
{
	if (ctrlr->closing)
		return 0;
	/* Acquire: the text of the fault was written before the state. */
	if (__atomic_load_n(&ctrlr->fault_state, __ATOMIC_ACQUIRE) == NVME_FAULT_SET)
		return core_fail(-ECONNRESET, "%s: %s", ctrlr->name, ctrlr->fault);
	if (__atomic_load_n(&ctrlr->stopping, __ATOMIC_RELAXED))
		return core_fail(-ECANCELED, "%s: it is being detached", ctrlr->name);
	return 0;
}

/* Serves the queues and sleeps at most once. Returns 1 if `fd` is ready. */
static int admin_step(struct nvme_ctrlr *ctrlr, int fd, short events, uint64_t deadline_ns)
{
	struct nvme_link *link = ctrlr->link;
	struct nvme_admin *admin = &ctrlr->admin;
	struct nvme_queue *queue = admin->polled && !link->admin->failed ? link->admin : NULL;
	struct nvme_queue *awaited = admin->command_queue;
	struct nvme_queue *other = awaited != link->admin ? awaited : NULL;
	struct pollfd fds[] = {
		{ .fd = fd, .events = events },
		{ .fd = admin->epoll_fd, .events = POLLIN },
		{ .fd = ctrlr->closing ? -1 : link->event_fd, .events = POLLIN },
	};
	struct epoll_event edges[4];
	uint64_t now, sleep_ns;
	bool busy;
	int rc;

	if ((rc = admin_interruption(ctrlr)) < 0)
		return rc;
	busy = queue_serve(queue);
	busy |= queue_serve(other);
	/* A controller that shuts down takes no more commands, and expects no Keep Alive. */
	if (queue && !queue->failed && !NVME_CC_SHN(ctrlr->cc)) {
		admin_tend(ctrlr);
		if (admin->keep_alive_ns)
			deadline_ns = CORE_MIN(deadline_ns, admin->keep_alive_ns);
	}
	now = core_clock();
	sleep_ns = busy || deadline_ns <= now ? 0 : CORE_MIN(deadline_ns - now, 3600 * CORE_SEC);
	if ((awaited && awaited->fd < 0) || (queue && queue->fd < 0 && admin->keep_alive_out))
		sleep_ns = CORE_MIN(sleep_ns, 100 * CORE_USEC);
	ppoll(fds, CORE_ARRAY_SIZE(fds),
	      &(struct timespec){ (time_t)(sleep_ns / CORE_SEC), (long)(sleep_ns % CORE_SEC) },
	      NULL);
	if (fds[1].revents)
		epoll_wait(admin->epoll_fd, edges, CORE_ARRAY_SIZE(edges), 0);
	queue_disarm(queue);
	queue_disarm(other);
	if (fds[2].revents && (rc = link->transport->check(link)) < 0)
		return rc;
	return fds[0].revents != 0;
}

int nvme_admin_idle(struct nvme_ctrlr *ctrlr, uint64_t deadline_ns)
{
	return admin_step(ctrlr, -1, 0, deadline_ns);
}

int nvme_link_wait(struct nvme_link *link, int fd, short events, uint64_t deadline_ns)
{
	int rc;

	while ((rc = admin_step(nvme_link_ctrlr(link), fd, events, deadline_ns)) == 0) {
		if (core_clock() >= deadline_ns)
			return -ETIMEDOUT;
	}
	return rc < 0 ? rc : 0;
}

static void queue_watch(struct nvme_ctrlr *ctrlr, const struct nvme_queue *queue, int operation)
{
	struct epoll_event event = { .events = EPOLLIN | EPOLLET |
					       (queue->watch_writable ? EPOLLOUT : 0) };

	if (queue->fd >= 0)
		epoll_ctl(ctrlr->admin.epoll_fd, operation, queue->fd, &event);
}

void nvme_admin_forget(struct nvme_ctrlr *ctrlr)
{
	struct nvme_admin *admin = &ctrlr->admin;

	if (admin->polled)
		queue_watch(ctrlr, ctrlr->link->admin, EPOLL_CTL_DEL);
	*admin = (struct nvme_admin){ .epoll_fd = admin->epoll_fd, .buffer = admin->buffer };
}

/* ---- Blocking commands ---- */

static int admin_await_answer(struct nvme_ctrlr *ctrlr, struct nvme_queue *queue, const char *what)
{
	const struct nvme_policy *policy = &ctrlr->options.policy;
	bool connecting = ctrlr->link->transport->fabrics && ctrlr->info.state != NVME_CTRLR_LIVE;
	uint64_t timeout_ns = connecting ? policy->connect_timeout_ns : policy->admin_timeout_ns;
	uint64_t start_ns = core_clock();
	int rc;

	if (ctrlr->closing)
		timeout_ns = CORE_MIN(timeout_ns, CLOSING_TIMEOUT_NS);
	while (ctrlr->admin.command_queue) {
		bool late = core_clock() - start_ns >= timeout_ns;

		/* Even when late, look once more: it may be this thread that was held up. */
		if (!queue->failed && (rc = nvme_admin_idle(ctrlr, start_ns + timeout_ns)) < 0)
			return rc;
		if (!ctrlr->admin.command_queue)
			break;
		if (queue->failed)
			return admin_interruption(ctrlr)
				       ?: core_fail(-ECONNRESET, "%s: %s: the queue has failed",
						    ctrlr->name, what);
		if (late) {
			nvme_queue_fail(queue, "no answer to %s in %.1f s", what,
					(double)timeout_ns / CORE_SEC);
			return core_fail(-ETIMEDOUT, "%s: no answer to %s in %.1f s", ctrlr->name,
					 what, (double)timeout_ns / CORE_SEC);
		}
	}
	return 0;
}

int nvme_queue_execute(struct nvme_queue *queue, const char *what, const struct nvme_sqe *sqe,
		       void *data, size_t size, struct nvme_cqe *cqe)
{
	struct nvme_ctrlr *ctrlr = nvme_link_ctrlr(queue->link);
	struct nvme_admin *admin = &ctrlr->admin;
	struct nvme_command command = { *sqe, &admin->iov, size > 0, size };
	bool sends = nvme_sqe_sends_data(sqe);
	int rc;

	assert(size <= NVME_EXECUTE_MAX && !queue->qpair);
	/* A command that was given up on still owns the buffer, until the queues are closed. */
	if (admin->command_queue)
		return core_fail(-ECONNRESET, "%s: %s: an earlier command has had no answer",
				 ctrlr->name, what);
	if (queue->id != 0 || !admin->polled)
		queue_watch(ctrlr, queue, EPOLL_CTL_ADD);
	admin->polled |= queue->id == 0;
	admin->iov = (struct iovec){ admin->buffer->addr, size };
	if (size && sends)
		memcpy(admin->iov.iov_base, data, size);
	else
		memset(admin->iov.iov_base, 0, size);
	admin->command_cid = command.sqe.cid = ++admin->sequence << NVME_SLOT_BITS | SLOT_COMMAND;
	admin->command_queue = queue;
	if (queue_send(queue, &command) < 0)
		nvme_queue_fail(queue, "the buffer for %s is not mapped", what);
	rc = admin_await_answer(ctrlr, queue, what);
	if (queue->id != 0)
		queue_watch(ctrlr, queue, EPOLL_CTL_DEL);
	if (rc < 0)
		return rc;

	if (size && !sends)
		memcpy(data, admin->iov.iov_base, size);
	if (cqe)
		*cqe = admin->answer;
	if (nvme_cqe_code(&admin->answer) == NVME_SC_SUCCESS)
		return 0;
	return core_fail(-EREMOTEIO, "%s: %s failed: %s (%#x)", ctrlr->name, what,
			 nvme_status_text(&admin->answer, sqe->opcode == nvme_admin_fabrics),
			 nvme_cqe_code(&admin->answer));
}

int nvme_admin_execute(struct nvme_ctrlr *ctrlr, const char *what, const struct nvme_sqe *sqe,
		       void *data, size_t size, struct nvme_cqe *cqe)
{
	return nvme_queue_execute(ctrlr->link->admin, what, sqe, data, size, cqe);
}

int nvme_admin_identify_page(struct nvme_ctrlr *ctrlr, uint8_t cns, uint32_t nsid, void *page)
{
	struct nvme_sqe sqe = { .opcode = nvme_admin_identify, .nsid = nsid, .cdw10 = cns };
	struct nvme_cqe cqe = { 0 };
	int rc = nvme_admin_execute(ctrlr, "Identify", &sqe, page, NVME_IDENTIFY_DATA_SIZE, &cqe);
	uint16_t code = nvme_cqe_code(&cqe);

	if (rc == -EREMOTEIO && ((cqe.status >> 1) & NVME_SC_DNR || code == NVME_SC_INVALID_FIELD ||
				 code == NVME_SC_INVALID_NS))
		return -EOPNOTSUPP;
	return rc;
}

int nvme_admin_get_log(struct nvme_ctrlr *ctrlr, uint8_t log, uint8_t specific, uint32_t nsid,
		       void *data, size_t size)
{
	size_t most = nvme_admin_log_part(ctrlr);

	for (size_t offset = 0; offset < size; offset += most) {
		size_t part = CORE_MIN(size - offset, most);
		struct nvme_sqe sqe = {
			.opcode = nvme_admin_get_log_page,
			.nsid = nsid,
			.cdw10 = log | specific << 8 | (part / 4 - 1) << 16 |
				 (offset + part < size ? LOG_RETAIN_EVENT : 0),
			.cdw12 = offset,
		};
		int rc = nvme_admin_execute(ctrlr, "Get Log Page", &sqe, (char *)data + offset,
					    part, NULL);

		if (rc < 0)
			return rc;
	}
	return 0;
}

int nvme_admin_get_log_at(struct nvme_ctrlr *ctrlr, uint8_t log, uint32_t offset, void *data,
			  size_t size)
{
	struct nvme_sqe sqe = { .opcode = nvme_admin_get_log_page,
				.nsid = NVME_NSID_ALL,
				.cdw10 = log | (size / 4 - 1) << 16,
				.cdw12 = offset };

	return nvme_admin_execute(ctrlr, "Get Log Page", &sqe, data, size, NULL);
}
