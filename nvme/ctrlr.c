/* A controller as other threads see it: attaching, asking things of its thread, and detaching. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <time.h>

#include "nvme/internal.h"

void nvme_ctrlr_wake(struct nvme_ctrlr *ctrlr)
{
	eventfd_write(ctrlr->wake_fd, 1);
}

void nvme_ctrlr_fault(struct nvme_ctrlr *ctrlr, const char *format, ...)
{
	enum nvme_fault_state none = NVME_FAULT_NONE;
	va_list args;

	/* Acquire: the controller's thread has done with the last fault's text. */
	if (!__atomic_compare_exchange_n(&ctrlr->fault_state, &none, NVME_FAULT_WRITING, false,
					 __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
		return;
	va_start(args, format);
	vsnprintf(ctrlr->fault, sizeof(ctrlr->fault), format, args);
	va_end(args);
	/* Release: whoever sees the state sees the text. */
	__atomic_store_n(&ctrlr->fault_state, NVME_FAULT_SET, __ATOMIC_RELEASE);
	nvme_ctrlr_wake(ctrlr);
}

void nvme_ctrlr_notify(struct nvme_ctrlr *ctrlr, enum nvme_event event)
{
	if (ctrlr->notify)
		ctrlr->notify(ctrlr->notify_arg, event);
}

int nvme_ctrlr_map(struct nvme_ctrlr *ctrlr, struct core_dma_region *region)
{
	return ctrlr->link->transport->map ? ctrlr->link->transport->map(ctrlr->link, region) : 0;
}

void nvme_ctrlr_unmap(struct nvme_ctrlr *ctrlr, struct core_dma_region *region)
{
	if (ctrlr->link->transport->unmap)
		ctrlr->link->transport->unmap(ctrlr->link, region);
}

/* ---- Attaching and detaching ---- */

int nvme_link_alloc(struct nvme_link *link, size_t size, struct core_dma_region **region)
{
	struct core_dma_region *fresh;
	int rc = core_dma_alloc(size, link->numa_node, &fresh);

	if (rc < 0)
		return rc;
	if ((rc = nvme_ctrlr_map(nvme_link_ctrlr(link), fresh)) < 0) {
		core_dma_put(fresh);
		return rc;
	}
	*region = fresh;
	return 0;
}

void nvme_link_free(struct nvme_link *link, struct core_dma_region *region)
{
	if (region)
		nvme_ctrlr_unmap(nvme_link_ctrlr(link), region);
	core_dma_put(region);
}

static void ctrlr_free(struct nvme_ctrlr *ctrlr)
{
	nvme_qpairs_destroy(ctrlr);
	if (ctrlr->link) {
		nvme_link_free(ctrlr->link, ctrlr->ranges);
		nvme_link_free(ctrlr->link, ctrlr->admin.buffer);
		ctrlr->link->transport->destroy(ctrlr->link);
	}
	for (struct nvme_ns *ns = ctrlr->namespaces, *next; ns; ns = next) {
		next = ns->next;
		free(ns);
	}
	core_close(&ctrlr->wake_fd);
	core_close(&ctrlr->admin.epoll_fd);
	pthread_cond_destroy(&ctrlr->changed);
	pthread_mutex_destroy(&ctrlr->lock);
	free(ctrlr->queues);
	free(ctrlr->link);
	free(ctrlr);
}

static int ctrlr_init(struct nvme_ctrlr *ctrlr)
{
	const struct nvme_transport_id *trid = &ctrlr->options.trid;
	const struct nvme_transport *transport = nvme_transport_find(trid->trtype);
	struct epoll_event wake = { .events = EPOLLIN | EPOLLET };
	size_t slots = (size_t)core_reactor_count() * ctrlr->options.queue_depth;
	bool ipv6 = strchr(trid->traddr, ':');
	int rc;

	if (transport->fabrics)
		snprintf(ctrlr->name, sizeof(ctrlr->name), "nvme %s %s%s%s:%s", transport->name,
			 ipv6 ? "[" : "", trid->traddr, ipv6 ? "]" : "", trid->trsvcid);
	else
		snprintf(ctrlr->name, sizeof(ctrlr->name), "nvme %s", trid->traddr);
	if ((ctrlr->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 ||
	    (ctrlr->admin.epoll_fd = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
	    epoll_ctl(ctrlr->admin.epoll_fd, EPOLL_CTL_ADD, ctrlr->wake_fd, &wake) < 0 ||
	    !(ctrlr->queues = calloc(core_reactor_count(), sizeof(struct nvme_queue *))) ||
	    !(ctrlr->link = core_alloc_lines(transport->link_size)))
		return core_fail(-errno, "%s: %m", ctrlr->name);
	ctrlr->link->transport = transport;
	ctrlr->link->options = &ctrlr->options;
	ctrlr->link->name = ctrlr->name;
	ctrlr->link->quirks = ctrlr->options.quirks;
	ctrlr->link->numa_node = ctrlr->link->event_fd = -1;
	if ((rc = transport->create(ctrlr->link)) < 0 ||
	    (rc = nvme_link_alloc(ctrlr->link, NVME_EXECUTE_MAX, &ctrlr->admin.buffer)) < 0 ||
	    (rc = nvme_link_alloc(ctrlr->link, slots * sizeof(struct nvme_dsm_range),
				  &ctrlr->ranges)) < 0)
		return rc;
	ctrlr->info.options = ctrlr->options;
	ctrlr->info.numa_node = ctrlr->link->numa_node;
	return nvme_qpairs_create(ctrlr);
}

int nvme_ctrlr_attach(const struct nvme_options *options, nvme_notify_fn *notify, void *arg,
		      struct nvme_ctrlr **result)
{
	struct nvme_ctrlr *ctrlr = core_alloc_lines(sizeof(*ctrlr));
	int rc;

	if (!ctrlr)
		return core_fail(-ENOMEM, "nvme %s: out of memory", options->trid.traddr);
	ctrlr->options = *options;
	ctrlr->notify = notify;
	ctrlr->notify_arg = arg;
	ctrlr->wake_fd = ctrlr->admin.epoll_fd = -1;
	pthread_mutex_init(&ctrlr->lock, NULL);
	pthread_cond_init(&ctrlr->changed, NULL);
	if ((rc = nvme_options_normalize(&ctrlr->options)) < 0 || (rc = ctrlr_init(ctrlr)) < 0 ||
	    (rc = core_thread_start(&ctrlr->thread, "nvme", nvme_ctrlr_run, ctrlr)) < 0) {
		ctrlr_free(ctrlr);
		return rc;
	}
	*result = ctrlr;
	return 0;
}

void nvme_ctrlr_begin_stop(struct nvme_ctrlr *ctrlr)
{
	__atomic_store_n(&ctrlr->stopping, true, __ATOMIC_RELAXED);
	nvme_ctrlr_wake(ctrlr);
}

void nvme_ctrlr_stop(struct nvme_ctrlr *ctrlr)
{
	CORE_LOCK_SCOPE(&ctrlr->lock);

	nvme_ctrlr_begin_stop(ctrlr);
	while (!ctrlr->stopped)
		pthread_cond_wait(&ctrlr->changed, &ctrlr->lock);
}

void nvme_ctrlr_detach(struct nvme_ctrlr *ctrlr)
{
	nvme_ctrlr_stop(ctrlr);
	pthread_join(ctrlr->thread, NULL);
	ctrlr_free(ctrlr);
}

/* ---- Asking things of the controller's thread ---- */

/* Holding the lock. */
static int await_attempt(struct nvme_ctrlr *ctrlr, uint64_t attempt, uint64_t timeout_ns)
{
	struct timespec until = core_time_in(CORE_MIN(timeout_ns, NVME_FOREVER / 2));

	while (ctrlr->attempts_ended < attempt) {
		if (ctrlr->info.state == NVME_CTRLR_DELETING)
			return core_fail(-ECANCELED, "%s: it is being detached", ctrlr->name);
		if (pthread_cond_clockwait(&ctrlr->changed, &ctrlr->lock, CLOCK_MONOTONIC, &until))
			return core_fail(-EINPROGRESS, "%s: still connecting", ctrlr->name);
	}
	return ctrlr->attempt_result < 0 ? core_fail(ctrlr->attempt_result, "%s", ctrlr->info.error)
					 : 0;
}

int nvme_ctrlr_wait(struct nvme_ctrlr *ctrlr, uint64_t timeout_ns)
{
	CORE_LOCK_SCOPE(&ctrlr->lock);

	return await_attempt(ctrlr, 1, timeout_ns);
}

int nvme_ctrlr_reset(struct nvme_ctrlr *ctrlr)
{
	CORE_LOCK_SCOPE(&ctrlr->lock);

	__atomic_store_n(&ctrlr->stalled_until_ns, 0, __ATOMIC_RELAXED);
	ctrlr->reset_wanted = true;
	nvme_ctrlr_wake(ctrlr);
	return await_attempt(ctrlr, ctrlr->attempts_begun + 1, NVME_FOREVER);
}

void nvme_ctrlr_revive(struct nvme_ctrlr *ctrlr)
{
	CORE_LOCK_SCOPE(&ctrlr->lock);

	if (ctrlr->info.state == NVME_CTRLR_FAILED) {
		ctrlr->reset_wanted = true;
		nvme_ctrlr_wake(ctrlr);
	}
}

int nvme_ctrlr_get_log(struct nvme_ctrlr *ctrlr, uint8_t log, uint8_t specific, uint32_t nsid,
		       void *data, size_t size)
{
	CORE_LOCK_SCOPE(&ctrlr->lock);
	struct nvme_log_job job = {
		.log = log, .specific = specific, .nsid = nsid, .data = data, .size = size
	};

	/* The thread ends a job that it has begun before it leaves the live state. */
	while (!job.done && ctrlr->info.state == NVME_CTRLR_LIVE) {
		if (!ctrlr->job) {
			ctrlr->job = &job;
			nvme_ctrlr_wake(ctrlr);
		}
		pthread_cond_wait(&ctrlr->changed, &ctrlr->lock);
	}
	if (ctrlr->job == &job)
		ctrlr->job = NULL;
	if (!job.done)
		return core_fail(-ENOLINK, "%s: its log cannot be read while its state is %s",
				 ctrlr->name, nvme_ctrlr_state_name(ctrlr->info.state));
	return job.result < 0 ? core_fail(job.result, "%s", job.error) : 0;
}

int nvme_ctrlr_get_health(struct nvme_ctrlr *ctrlr, struct nvme_smart_log *health)
{
	return nvme_ctrlr_get_log(ctrlr, NVME_LOG_LID_SMART, 0, NVME_NSID_ALL, health,
				  sizeof(*health));
}

void nvme_ctrlr_get_info(struct nvme_ctrlr *ctrlr, struct nvme_ctrlr_info *info)
{
	CORE_LOCK_SCOPE(&ctrlr->lock);

	*info = ctrlr->info;
	info->timeouts = __atomic_load_n(&ctrlr->timeouts, __ATOMIC_RELAXED);
}

const char *nvme_ctrlr_state_name(enum nvme_ctrlr_state state)
{
	static const char *const names[] = {
		[NVME_CTRLR_CONNECTING] = "resetting",
		[NVME_CTRLR_LIVE] = "enabled",
		[NVME_CTRLR_RESETTING] = "resetting",
		[NVME_CTRLR_WAITING] = "reconnect_is_delayed",
		[NVME_CTRLR_FAILED] = "failed",
		[NVME_CTRLR_DELETING] = "deleting",
	};

	return names[state];
}
