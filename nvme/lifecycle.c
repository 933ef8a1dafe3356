/* The controller's thread: its states, and what moves it from one to the next. */
#include <assert.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "nvme/internal.h"

#define CHECK_PERIOD_NS CORE_SEC
#define DRAIN_NS (2 * CORE_SEC)
#define IDLE_FLAP_NS (2 * CORE_SEC)
#define LOCAL_ATTEMPTS 3
#define HOTPLUG_PACE_NS (500 * CORE_MSEC)
#define LOCAL_PACE_NS (100 * CORE_MSEC)

static void set_state(struct nvme_ctrlr *ctrlr, enum nvme_ctrlr_state state)
{
#define TO(state) (1U << NVME_CTRLR_##state)
	static const unsigned legal_moves[] = {
		[NVME_CTRLR_CONNECTING] = TO(LIVE) | TO(WAITING) | TO(FAILED) | TO(DELETING),
		[NVME_CTRLR_LIVE] = TO(RESETTING) | TO(DELETING),
		[NVME_CTRLR_RESETTING] = TO(LIVE) | TO(WAITING) | TO(FAILED) | TO(DELETING),
		[NVME_CTRLR_WAITING] = TO(RESETTING) | TO(DELETING),
		[NVME_CTRLR_FAILED] = TO(RESETTING) | TO(DELETING),
		[NVME_CTRLR_DELETING] = 0,
	};
#undef TO
	bool legal = legal_moves[ctrlr->info.state] & 1U << state;

	assert(legal || state == ctrlr->info.state);
	if (!legal)
		return;
	pthread_mutex_lock(&ctrlr->lock);
	ctrlr->info.resets += ctrlr->info.state == NVME_CTRLR_LIVE && state == NVME_CTRLR_RESETTING;
	ctrlr->info.state = state;
	pthread_cond_broadcast(&ctrlr->changed);
	pthread_mutex_unlock(&ctrlr->lock);
	nvme_ctrlr_notify(ctrlr, NVME_EVENT_STATE);
}

static bool is_stopping(const struct nvme_ctrlr *ctrlr)
{
	return __atomic_load_n(&ctrlr->stopping, __ATOMIC_RELAXED);
}

static bool has_fault(const struct nvme_ctrlr *ctrlr)
{
	return __atomic_load_n(&ctrlr->fault_state, __ATOMIC_RELAXED) != NVME_FAULT_NONE;
}

static bool is_reset_wanted(struct nvme_ctrlr *ctrlr)
{
	CORE_LOCK_SCOPE(&ctrlr->lock);

	return ctrlr->reset_wanted;
}

/* Keeps this thread's last message, and returns whether it is news. */
static bool record_error(struct nvme_ctrlr *ctrlr)
{
	CORE_LOCK_SCOPE(&ctrlr->lock);
	bool news = strncmp(ctrlr->info.error, core_error(), sizeof(ctrlr->info.error) - 1) != 0;

	snprintf(ctrlr->info.error, sizeof(ctrlr->info.error), "%s", core_error());
	return news;
}

/* ---- While live ---- */

static int check_link(struct nvme_link *link)
{
	return link->transport->check ? link->transport->check(link) : 0;
}

static int abort_late_commands(struct nvme_ctrlr *ctrlr)
{
	uint16_t queue_id, cid;
	int rc;

	if (!__atomic_exchange_n(&ctrlr->abort_wanted, false, __ATOMIC_RELAXED))
		return 0;
	/* A controller that has died needs a reset, and would not answer an abort. */
	if ((rc = check_link(ctrlr->link)) < 0)
		return rc;
	/* One at a time, which is within any controller's limit. */
	while (nvme_qpairs_next_abort(ctrlr, &queue_id, &cid)) {
		struct nvme_sqe sqe = { .opcode = nvme_admin_abort_cmd,
					.cdw10 = (uint32_t)cid << 16 | queue_id };

		rc = nvme_admin_execute(ctrlr, "Abort", &sqe, NULL, 0, NULL);
		if (rc < 0 && rc != -EREMOTEIO)
			return rc;
	}
	return 0;
}

static int follow_namespaces(struct nvme_ctrlr *ctrlr)
{
	while (ctrlr->admin.namespaces_changed && !ctrlr->options.admin_only) {
		struct nvme_ns_list changed;
		int rc;

		ctrlr->admin.namespaces_changed = false;
		/* Reading the log lets the event come again. The scan trusts no part of it. */
		rc = nvme_admin_get_log(ctrlr, NVME_LOG_LID_CHANGED_NS, 0, NVME_NSID_ALL, &changed,
					sizeof(changed));
		if ((rc < 0 && rc != -EREMOTEIO) || (rc = nvme_ns_scan(ctrlr)) < 0)
			return rc;
	}
	return 0;
}

static int run_job(struct nvme_ctrlr *ctrlr)
{
	struct nvme_log_job *job;
	int rc;

	pthread_mutex_lock(&ctrlr->lock);
	job = ctrlr->job;
	pthread_mutex_unlock(&ctrlr->lock);
	if (!job)
		return 0;
	rc = nvme_admin_get_log(ctrlr, job->log, job->specific, job->nsid, job->data, job->size);

	CORE_LOCK_SCOPE(&ctrlr->lock);
	snprintf(job->error, sizeof(job->error), "%s", core_error());
	job->result = rc;
	job->done = true;
	ctrlr->job = NULL;
	pthread_cond_broadcast(&ctrlr->changed);
	return rc == -EREMOTEIO ? 0 : rc;
}

static int follow_ana(struct nvme_ctrlr *ctrlr)
{
	if (core_clock() < nvme_ana_due(ctrlr))
		return 0;
	if (__atomic_exchange_n(&ctrlr->rescan_wanted, false, __ATOMIC_RELAXED) ||
	    nvme_ns_awaited(ctrlr))
		ctrlr->admin.namespaces_changed = true;
	return ctrlr->admin.namespaces_changed ? 0 : nvme_ana_refresh(ctrlr); /* as a scan does */
}

/* A blocking command may have used up the wake-up that announced more work. */
static bool has_work(struct nvme_ctrlr *ctrlr)
{
	CORE_LOCK_SCOPE(&ctrlr->lock);

	return ctrlr->job || ctrlr->reset_wanted ||
	       (ctrlr->admin.namespaces_changed && !ctrlr->options.admin_only) ||
	       __atomic_load_n(&ctrlr->abort_wanted, __ATOMIC_RELAXED);
}

/* Returns the fault that ends it, or 0 for a reset or a stop that was asked for. */
static int serve(struct nvme_ctrlr *ctrlr)
{
	struct nvme_link *link = ctrlr->link;
	uint64_t check_ns = link->transport->check ? 0 : NVME_FOREVER;
	int rc = 0;

	while (rc == 0 && !is_reset_wanted(ctrlr)) {
		if (core_clock() >= check_ns) {
			check_ns = core_clock() + CHECK_PERIOD_NS;
			rc = check_link(link);
		} else if ((rc = abort_late_commands(ctrlr)) == 0 &&
			   (rc = follow_ana(ctrlr)) == 0 && (rc = follow_namespaces(ctrlr)) == 0 &&
			   (rc = run_job(ctrlr)) == 0) {
			uint64_t ana_ns = nvme_ana_due(ctrlr);

			rc = nvme_admin_idle(ctrlr,
					     has_work(ctrlr) ? 0 : CORE_MIN(check_ns, ana_ns));
		}
	}
	return rc == -ECANCELED ? 0 : rc;
}

/* ---- Going down, and coming back ---- */

/* When requests stop waiting for the controller. */
static uint64_t give_up_time(const struct nvme_ctrlr *ctrlr, const struct nvme_outage *outage)
{
	const struct nvme_policy *policy = &ctrlr->options.policy;
	uint64_t patience_ns = policy->fast_io_fail_ns ?: policy->ctrlr_loss_ns;

	if (is_stopping(ctrlr))
		return 0;
	if (ctrlr->awaits_drive && patience_ns != NVME_FOREVER)
		return outage->since_ns + patience_ns;
	/* With a loss time-out of 0 there is still one attempt, and its failure ends the wait. */
	if (!ctrlr->link->transport->fabrics || patience_ns == 0 || patience_ns == NVME_FOREVER)
		return NVME_FOREVER;
	return outage->since_ns + patience_ns;
}

static void go_down(struct nvme_ctrlr *ctrlr, const struct nvme_outage *outage, int fault)
{
	uint64_t drain_until_ns = fault ? 0 : core_clock() + DRAIN_NS;
	/* A drive that the kernel wants back is still there to be shut down. */
	bool shut_down = ctrlr->link->transport->fabrics ? is_stopping(ctrlr) && !fault
							 : is_stopping(ctrlr) || fault == -ENODEV;

	ctrlr->closing = true;
	/* A command that is allowed to finish needs no retry and no fence. */
	while (nvme_qpairs_pause(ctrlr, give_up_time(ctrlr, outage)) > 0 &&
	       core_clock() < drain_until_ns && !has_fault(ctrlr))
		nvme_link_wait(ctrlr->link, -1, 0, core_clock() + CORE_MSEC);
	nvme_ctrlr_tear_down(ctrlr, shut_down);
	ctrlr->closing = false;
	/* No queue is left to report another. */
	__atomic_store_n(&ctrlr->fault_state, NVME_FAULT_NONE, __ATOMIC_RELEASE);
}

static bool may_lose_cache(const struct nvme_ctrlr *ctrlr)
{
	return ctrlr->needs_flush && !ctrlr->was_shut_down;
}

/* A drive that has lost its cache must not come back as if nothing had happened. */
static void decide_to_await_drive(struct nvme_ctrlr *ctrlr, struct nvme_outage *outage, int rc)
{
	bool removed = !ctrlr->link->transport->fabrics && rc == -ENODEV &&
		       ctrlr->info.connections && nvme_get_hotplug();

	ctrlr->awaits_drive = removed && !may_lose_cache(ctrlr);
	if (ctrlr->awaits_drive)
		outage->attempts = 0;
	else if (removed)
		core_error_set("%s: the drive has been removed with no shutdown, so writes in its "
			       "cache may be lost; once it is back, run "
			       "`ferrulectl reconnect` on it, and check its guests' file systems",
			       ctrlr->name);
}

static bool should_give_up(const struct nvme_ctrlr *ctrlr, const struct nvme_outage *outage, int rc)
{
	if (!ctrlr->info.connections && !ctrlr->options.keep_trying)
		return true;
	if (!ctrlr->link->transport->fabrics)
		return (rc == -ENODEV && !ctrlr->awaits_drive) ||
		       outage->attempts >= LOCAL_ATTEMPTS;
	return core_clock() - outage->since_ns >= ctrlr->options.policy.ctrlr_loss_ns;
}

static void begin_attempt(struct nvme_ctrlr *ctrlr, struct nvme_outage *outage)
{
	CORE_LOCK_SCOPE(&ctrlr->lock);

	ctrlr->link->may_reopen =
		nvme_get_hotplug() && (ctrlr->reset_wanted || !may_lose_cache(ctrlr));
	ctrlr->attempts_begun++;
	ctrlr->reset_wanted = false;
	outage->attempts++;
	outage->last_attempt_ns = core_clock();
}

static void end_attempt(struct nvme_ctrlr *ctrlr, int result)
{
	CORE_LOCK_SCOPE(&ctrlr->lock);

	ctrlr->attempts_ended++;
	ctrlr->attempt_result = result;
	pthread_cond_broadcast(&ctrlr->changed);
}

static uint64_t count_timeouts(const struct nvme_ctrlr *ctrlr)
{
	return __atomic_load_n(&ctrlr->timeouts, __ATOMIC_RELAXED);
}

/*
 * Whether a reconnection that has just been lost was too brief to have ended the outage. If a
 * request timed out on it, the link was sound and the storage stalled, which retries bound.
 */
static bool has_flapped(struct nvme_ctrlr *ctrlr, uint64_t lasted_ns, uint64_t timeouts_before)
{
	if (!ctrlr->link->transport->fabrics || ctrlr->info.connections == 1 ||
	    count_timeouts(ctrlr) != timeouts_before)
		return false;
	switch (nvme_qpairs_progress(ctrlr)) {
	case NVME_PROGRESS_IDLE:
		return lasted_ns < IDLE_FLAP_NS;
	case NVME_PROGRESS_NONE:
		/* A write is not even sent until its fence has run out. */
		return lasted_ns < CORE_MAX(2 * ctrlr->info.fence_ns, IDLE_FLAP_NS);
	default:
		return false;
	}
}

static void live(struct nvme_ctrlr *ctrlr, struct nvme_outage *outage)
{
	const struct nvme_ctrlr_info *info = &ctrlr->info;
	uint64_t start_ns = core_clock(), timeouts = count_timeouts(ctrlr);
	bool flapped;
	int rc;

	core_log(info->connections > 1 ? CORE_LOG_NOTICE : CORE_LOG_INFO,
		 "%s: %s (%s, serial %s, %u I/O queues of depth %u)", ctrlr->name,
		 info->connections > 1 ? "back in service" : "ready", info->model, info->serial,
		 info->io_queues, info->queue_depth);
	if (info->connections == 1 && info->io_queues && info->io_queues < core_reactor_count())
		core_log(CORE_LOG_NOTICE,
			 "%s: %u I/O queues for %u reactors; the others pass their requests on",
			 ctrlr->name, info->io_queues, core_reactor_count());
	ctrlr->awaits_drive = false;
	set_state(ctrlr, NVME_CTRLR_LIVE);
	end_attempt(ctrlr, 0);
	if ((rc = serve(ctrlr)) < 0) {
		record_error(ctrlr);
		if (ctrlr->link->transport->fabrics || rc != -ENODEV)
			core_log(CORE_LOG_WARNING, "%s; %s", core_error(),
				 ctrlr->link->transport->fabrics ? "reconnecting" : "resetting it");
	}
	if (!(flapped = rc < 0 && has_flapped(ctrlr, core_clock() - start_ns, timeouts))) {
		outage->since_ns = core_clock();
		outage->attempts = 0;
	}
	set_state(ctrlr, is_stopping(ctrlr) ? NVME_CTRLR_DELETING : NVME_CTRLR_RESETTING);
	go_down(ctrlr, outage, rc);
	if (flapped && info->state == NVME_CTRLR_RESETTING && should_give_up(ctrlr, outage, rc)) {
		core_log(CORE_LOG_ERROR, "%s: each connection is lost again; its I/O now fails",
			 ctrlr->name);
		nvme_qpairs_pause(ctrlr, 0);
		set_state(ctrlr, NVME_CTRLR_FAILED);
	}
}

static void fail_attempt(struct nvme_ctrlr *ctrlr, struct nvme_outage *outage, int rc)
{
	decide_to_await_drive(ctrlr, outage, rc);

	bool news = record_error(ctrlr), for_good = should_give_up(ctrlr, outage, rc);
	/* Otherwise whoever attached it is waiting, and is told. */
	bool unheard =
		(ctrlr->info.connections || ctrlr->options.keep_trying) && !is_stopping(ctrlr);

	if (unheard && (news || for_good))
		core_log(for_good ? CORE_LOG_ERROR : CORE_LOG_WARNING, "%s; %s", core_error(),
			 for_good ? "its I/O now fails" : "trying again");
	go_down(ctrlr, outage, rc);
	if (for_good)
		nvme_qpairs_pause(ctrlr, 0);
	set_state(ctrlr, for_good ? NVME_CTRLR_FAILED : NVME_CTRLR_WAITING);
	end_attempt(ctrlr, rc);
}

/* Attempts are paced even if they succeed, or a link that drops at once would make a busy loop. */
static void await_next_attempt(struct nvme_ctrlr *ctrlr, struct nvme_outage *outage)
{
	bool failed = ctrlr->info.state == NVME_CTRLR_FAILED;
	uint64_t pace_ns = ctrlr->link->transport->fabrics
				   ? ctrlr->options.policy.reconnect_delay_ns
			   : ctrlr->awaits_drive ? HOTPLUG_PACE_NS
						 : LOCAL_PACE_NS;
	uint64_t due_ns = failed ? NVME_FOREVER : outage->last_attempt_ns + pace_ns;

	while (!is_stopping(ctrlr) && !is_reset_wanted(ctrlr) && core_clock() < due_ns) {
		/* A drive that has failed may yet be unplugged, and must then be let go of. */
		if (nvme_admin_idle(ctrlr, due_ns) < 0 && !is_stopping(ctrlr))
			nvme_ctrlr_tear_down(ctrlr, false);
	}
	if (failed)
		*outage = (struct nvme_outage){ .since_ns = core_clock() };
}

void *nvme_ctrlr_run(void *arg)
{
	struct nvme_ctrlr *ctrlr = arg;
	struct nvme_outage *outage = &ctrlr->outage;

	outage->since_ns = core_clock();
	for (;;) {
		int rc;

		begin_attempt(ctrlr, outage);
		if ((rc = nvme_ctrlr_bring_up(ctrlr)) == 0)
			live(ctrlr, outage);
		else
			fail_attempt(ctrlr, outage, rc);
		await_next_attempt(ctrlr, outage);
		if (is_stopping(ctrlr))
			break;
		set_state(ctrlr, NVME_CTRLR_RESETTING);
	}
	nvme_qpairs_pause(ctrlr, 0);
	set_state(ctrlr, NVME_CTRLR_DELETING);

	CORE_LOCK_SCOPE(&ctrlr->lock);
	ctrlr->stopped = true;
	pthread_cond_broadcast(&ctrlr->changed);
	return NULL;
}
