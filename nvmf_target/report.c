/* The list of queue pairs, for queries and metrics. */
#include <stdlib.h>
#include <string.h>

#include "nvmf_target/target.h"

/* The caller's lock keeps the list still. It fills in what this reactor owns. */
static void read_counters(void *list)
{
	static const char *const states[] = { "connecting", "authenticating", "enabled", "enabled",
					      "deactivating" };
	struct nvmf_qpair_info *info = list;
	const struct nvmf_qpair *qpair;

	TAILQ_FOREACH(qpair, &nvmf_qpairs, link) {
		if (!qpair->ctrlr)
			continue;
		if (qpair->reactor == core_reactor_self()) {
			info->state = states[qpair->state];
			info->closed = qpair->state == NVMF_QPAIR_CLOSED;
			info->in_flight = info->closed ? qpair->executing : qpair->in_flight;
			info->commands = qpair->commands;
		}
		info++;
	}
}

static void describe(const struct nvmf_qpair *qpair, struct nvmf_qpair_info *info)
{
	memcpy(info->nqn, qpair->subnqn, sizeof info->nqn);
	memcpy(info->hostnqn, qpair->hostnqn, sizeof info->hostnqn);
	uuid_copy(info->hostid, qpair->ctrlr->hostid);
	info->local = qpair->port->endpoint;
	info->peer = qpair->peer;
	info->cntlid = qpair->ctrlr->cntlid;
	info->qid = qpair->id;
	info->reactor = core_reactor_index(qpair->reactor);
	info->secure_channel = qpair->tls_hostnqn[0];
	info->authenticated = qpair->admitted && qpair->keys.dhchap.path[0];
}

int nvmf_qpair_list(struct nvmf_qpair_info **list)
{
	NVMF_LOCK_SCOPE();
	const struct nvmf_qpair *qpair;
	int count = 0;

	TAILQ_FOREACH(qpair, &nvmf_qpairs, link)
		count += qpair->ctrlr != NULL;
	if (!(*list = calloc(count + 1, sizeof **list)))
		return core_fail(-ENOMEM, "out of memory for the list of connections");
	count = 0;
	TAILQ_FOREACH(qpair, &nvmf_qpairs, link)
		if (qpair->ctrlr)
			describe(qpair, &(*list)[count++]);
	for (unsigned i = 0; count && i < core_reactor_count(); i++)
		core_reactor_call(core_reactor_at(i), read_counters, *list);
	return count;
}

unsigned nvmf_subsystem_count_ctrlrs(const char *nqn)
{
	NVMF_LOCK_SCOPE();
	const struct nvmf_subsystem *subsystem = nvmf_subsystem_find(nqn);
	const struct nvmf_ctrlr *ctrlr;
	unsigned count = 0;

	if (subsystem)
		LIST_FOREACH(ctrlr, &subsystem->ctrlrs, link)
			count += ctrlr->admin != NULL;
	return count;
}
