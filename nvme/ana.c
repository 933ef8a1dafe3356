/* Asymmetric namespace access: how well this path reaches each namespace, and waiting for it. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "nvme/internal.h"

#define LOG_MAX CORE_MIB
#define DOUBT_PACE_NS (100 * CORE_MSEC)
#define WATCH_PERIOD_NS CORE_SEC /* while something is out of reach, as an event may be lost */
#define LEAST_TRANSITION_SEC 10

const char *nvme_ana_state_name(unsigned state)
{
	switch (state) {
	case NVME_ANA_STATE_OPTIMIZED:
		return "optimized";
	case NVME_ANA_STATE_NONOPTIMIZED:
		return "non_optimized";
	case NVME_ANA_STATE_INACCESSIBLE:
		return "inaccessible";
	case NVME_ANA_STATE_PERSISTENT_LOSS:
		return "persistent_loss";
	case NVME_ANA_STATE_CHANGE:
		return "change";
	default:
		return NULL;
	}
}

int nvme_ana_log_find(const void *log, size_t size, uint32_t nsid, uint32_t group)
{
	const uint8_t *at = log, *end = at + size;
	int of_namespace = 0, of_group = 0;
	struct nvme_ana_log header;

	if (size < sizeof(header))
		return -EBADMSG;
	memcpy(&header, at, sizeof(header));
	at += sizeof(header);
	for (unsigned i = 0; i < header.ngrps; i++) {
		struct nvme_ana_group_desc found;
		uint32_t member;

		if ((size_t)(end - at) < sizeof(found))
			return -EBADMSG;
		memcpy(&found, at, sizeof(found));
		at += sizeof(found);
		found.state &= 0xf; /* the rest is reserved */
		if (!found.grpid || !nvme_ana_state_name(found.state) ||
		    found.nnsids > (size_t)(end - at) / sizeof(member))
			return -EBADMSG;
		if (found.grpid == group)
			of_group = found.state;
		for (uint32_t j = 0; j < found.nnsids; j++, at += sizeof(member)) {
			memcpy(&member, at, sizeof(member));
			if (member == nsid)
				of_namespace = found.state;
		}
	}
	/* A move to another group raises only an ANA event, so the log is the newer of the two. */
	return of_namespace ?: of_group;
}

static int read_log(struct nvme_ctrlr *ctrlr, struct nvme_ana_log **log, size_t *size)
{
	const struct nvme_id_ctrl *id = &ctrlr->link->id;
	uint64_t most = sizeof(**log) + id->nanagrpid * sizeof(struct nvme_ana_group_desc) +
			(id->mnan ?: id->nn) * sizeof(uint32_t);
	struct nvme_ana_log after;
	int rc;

	most = CORE_MIN(most, LOG_MAX);
	if (!(*log = malloc(most)))
		return core_fail(-ENOMEM, "%s: out of memory", ctrlr->name);
	/* An offset past the real log is an error, so each part is read only if it is needed. */
	*size = 0;
	do {
		size_t part = CORE_MIN(most - *size, nvme_admin_log_part(ctrlr));

		rc = nvme_admin_get_log_at(ctrlr, NVME_LOG_LID_ANA, *size, (char *)*log + *size,
					   part);
		*size += part;
	} while (rc == 0 && *size < most && nvme_ana_log_find(*log, *size, 0, 0) < 0);
	if (rc < 0 || *size <= nvme_admin_log_part(ctrlr))
		return rc;
	/* It came in parts, which fit together only if nothing changed between them. */
	rc = nvme_admin_get_log(ctrlr, NVME_LOG_LID_ANA, 0, NVME_NSID_ALL, &after, sizeof(after));
	if (rc == 0 && after.chgcnt != (*log)->chgcnt)
		ctrlr->admin.ana_due_ns = core_clock() + DOUBT_PACE_NS;
	return rc == -EREMOTEIO ? 0 : rc;
}

/* Out of reach is an outage like any other, and the same options bound it. */
static uint64_t give_up_time(const struct nvme_ctrlr *ctrlr)
{
	const struct nvme_policy *policy = &ctrlr->options.policy;
	uint64_t transition_ns = CORE_MAX(ctrlr->link->id.anatt, LEAST_TRANSITION_SEC) * CORE_SEC;
	uint64_t patience_ns = policy->fast_io_fail_ns ?: policy->ctrlr_loss_ns ?: transition_ns;

	return patience_ns == NVME_FOREVER ? NVME_FOREVER : core_clock() + patience_ns;
}

/* A transition that outlasts ANATT is a fault. As Linux does, we allow twice that, and reset. */
static void time_transition(struct nvme_ctrlr *ctrlr, struct nvme_ns *ns, unsigned state)
{
	unsigned seconds = 2 * (ctrlr->link->id.anatt ?: LEAST_TRANSITION_SEC);

	if (state != NVME_ANA_STATE_CHANGE) {
		ns->transition_end_ns = 0;
	} else if (!ns->transition_end_ns || ctrlr->info.state != NVME_CTRLR_LIVE) {
		ns->transition_end_ns = core_clock() + seconds * CORE_SEC;
	} else if (core_clock() >= ns->transition_end_ns && !ctrlr->reset_wanted) {
		core_log(CORE_LOG_WARNING,
			 "%s: the ANA state of namespace %u has been changing for %u s; resetting "
			 "the controller",
			 ctrlr->name, ns->nsid, seconds);
		ctrlr->reset_wanted = true;
	}
}

/* Returns whether all is well with the namespace. */
static bool take_state(struct nvme_ctrlr *ctrlr, struct nvme_ns *ns, unsigned state)
{
	CORE_LOCK_SCOPE(&ctrlr->lock);
	bool well = state <= NVME_ANA_STATE_NONOPTIMIZED;

	if (state != ns->info.ana_state)
		core_log(ctrlr->info.connections ? CORE_LOG_NOTICE : CORE_LOG_INFO,
			 "%s: the ANA state of namespace %u is now %s", ctrlr->name, ns->nsid,
			 nvme_ana_state_name(state));
	time_transition(ctrlr, ns, state);
	ns->info.ana_state = state;
	__atomic_store_n(&ns->ana_state, state, __ATOMIC_RELAXED);
	/* A path that fails commands is out of reach, whatever its log says. */
	well &= !__atomic_exchange_n(&ns->doubted, false, __ATOMIC_RELAXED);
	if (!ns->absent_since_ns && (well || ns->give_up_ns == NVME_FOREVER))
		__atomic_store_n(&ns->give_up_ns, well ? NVME_FOREVER : give_up_time(ctrlr),
				 __ATOMIC_RELAXED);
	return well;
}

int nvme_ana_refresh(struct nvme_ctrlr *ctrlr)
{
	bool reports = ctrlr->link->id.cmic & NVME_CTRL_CMIC_MULTI_ANA_REPORTING, well = true;
	CORE_AUTO_FREE struct nvme_ana_log *log = NULL;
	struct nvme_admin *admin = &ctrlr->admin;
	size_t size = 0;
	int rc;

	admin->ana_due_ns = NVME_FOREVER;
	if ((rc = reports ? read_log(ctrlr, &log, &size) : 0) < 0 && rc != -EREMOTEIO)
		return rc;
	if (reports && rc == 0 && (rc = nvme_ana_log_find(log, size, 0, 0)) < 0)
		core_error_set("%s: its ANA log is malformed", ctrlr->name);
	if (rc < 0 && !admin->ana_unreadable)
		core_log(CORE_LOG_WARNING, "%s; other paths are preferred", core_error());
	admin->ana_unreadable = rc < 0;
	for (struct nvme_ns *ns = NULL; (ns = nvme_ctrlr_next_ns(ctrlr, ns));) {
		int state = reports ? 0 : NVME_ANA_STATE_OPTIMIZED;

		if (reports && rc >= 0)
			state = nvme_ana_log_find(log, size, ns->nsid, ns->info.ana_group);
		/* Where the log does not say, the answers to commands will. */
		well &= take_state(ctrlr, ns, state ?: NVME_ANA_STATE_NONOPTIMIZED);
	}
	admin->ana_read_ns = core_clock();
	if (!well || rc < 0 || nvme_ns_awaited(ctrlr))
		admin->ana_due_ns =
			CORE_MIN(admin->ana_due_ns, admin->ana_read_ns + WATCH_PERIOD_NS);
	return 0;
}

uint64_t nvme_ana_due(struct nvme_ctrlr *ctrlr)
{
	struct nvme_admin *admin = &ctrlr->admin;

	/* Acquire: the next refresh must see the doubt that this flag announces. */
	if (__atomic_exchange_n(&ctrlr->doubts, false, __ATOMIC_ACQUIRE))
		admin->ana_due_ns = CORE_MIN(admin->ana_due_ns, admin->ana_read_ns + DOUBT_PACE_NS);
	return ctrlr->options.admin_only ? NVME_FOREVER : admin->ana_due_ns;
}

void nvme_ns_doubt(const struct nvme_ns *ns)
{
	if (__atomic_exchange_n(&((struct nvme_ns *)ns)->doubted, true, __ATOMIC_RELAXED))
		return;
	__atomic_store_n(&ns->ctrlr->doubts, true, __ATOMIC_RELEASE);
	nvme_ctrlr_wake(ns->ctrlr);
}
