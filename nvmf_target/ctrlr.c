/* Controllers, and their properties. */
#include <stdlib.h>

#include "nvmf_target/target.h"

#define READY_TIMEOUT 30 /* in half seconds */

#define CAP_CONTIGUOUS_QUEUES (1ULL << 16)
#define CAP_NVM_COMMAND_SET (1ULL << 37)
#define CAP_READY_WITH_MEDIA (1ULL << 59)
#define CC_ENABLE 1U
#define CC_UNSUPPORTED 0x3ff0U /* another command set, page size or arbitration */
#define CC_SHUTDOWN (3U << 14)
#define CSTS_READY 1U
#define CSTS_FATAL 2U

struct nvmf_ctrlr *nvmf_ctrlr_find(const struct nvmf_subsystem *subsystem, uint16_t cntlid)
{
	struct nvmf_ctrlr *ctrlr;

	LIST_FOREACH(ctrlr, &subsystem->ctrlrs, link)
		if (ctrlr->cntlid == cntlid)
			break;
	return ctrlr;
}

/* In turn, so that an id is not soon used again. Returns 0 if all are taken. */
static uint16_t choose_cntlid(struct nvmf_subsystem *subsystem)
{
	uint16_t lowest = subsystem->options.min_cntlid, highest = subsystem->options.max_cntlid;
	uint16_t *last = &subsystem->last_cntlid;

	for (int tried = lowest; tried <= highest; tried++) {
		*last = *last >= lowest && *last < highest ? *last + 1 : lowest;
		if (!nvmf_ctrlr_find(subsystem, *last))
			return *last;
	}
	return 0;
}

struct nvmf_ctrlr *nvmf_ctrlr_create(struct nvmf_subsystem *subsystem, struct nvmf_qpair *admin,
				     const uuid_t hostid)
{
	const struct nvmf_listener *listener = nvmf_listener_find(subsystem, admin->port);
	uint16_t cntlid = choose_cntlid(subsystem);
	struct nvmf_ctrlr *ctrlr = cntlid ? calloc(1, sizeof *ctrlr) : NULL;

	if (!ctrlr)
		return NULL;
	ctrlr->subsystem = subsystem;
	ctrlr->port = admin->port;
	ctrlr->admin = admin;
	ctrlr->cntlid = cntlid;
	ctrlr->expiry_ns = UINT64_MAX;
	ctrlr->io_queues = admin->limits.io_queues;
	uuid_copy(ctrlr->hostid, hostid);
	for (unsigned group = 1; listener && group <= NVMF_NAMESPACES_MAX; group++)
		ctrlr->ana_states[group] = listener->ana_states[group];
	subsystem->references++;
	LIST_INSERT_HEAD(&subsystem->ctrlrs, ctrlr, link);
	return ctrlr;
}

static void close_io_queues(struct nvmf_ctrlr *ctrlr)
{
	struct nvmf_qpair *qpair;

	LIST_FOREACH(qpair, &ctrlr->qpairs, ctrlr_link)
		if (qpair->id)
			nvmf_qpair_close(qpair);
}

void nvmf_ctrlr_end(struct nvmf_ctrlr *ctrlr)
{
	close_io_queues(ctrlr);
	if (ctrlr->admin)
		nvmf_qpair_close(ctrlr->admin);
	ctrlr->admin = NULL;
}

void nvmf_ctrlr_leave(struct nvmf_qpair *qpair)
{
	struct nvmf_ctrlr *ctrlr = qpair->ctrlr;

	LIST_REMOVE(qpair, ctrlr_link);
	if (!LIST_EMPTY(&ctrlr->qpairs))
		return;
	LIST_REMOVE(ctrlr, link);
	nvmf_subsystem_put(ctrlr->subsystem);
	free(ctrlr);
}

/* One that is closed counts until its storage has ended its commands. */
bool nvmf_ctrlr_has_io_queues(const struct nvmf_ctrlr *ctrlr)
{
	const struct nvmf_qpair *qpair;

	LIST_FOREACH(qpair, &ctrlr->qpairs, ctrlr_link)
		if (qpair->id && !qpair->drained)
			return true;
	return false;
}

/* ---- Properties ---- */

bool nvmf_ctrlr_is_ready(const struct nvmf_ctrlr *ctrlr)
{
	return (ctrlr->cc & (CC_ENABLE | CC_UNSUPPORTED | CC_SHUTDOWN)) == CC_ENABLE;
}

/* A reset or shutdown is not done while a command of the controller can still land. */
static uint32_t status_of(const struct nvmf_ctrlr *ctrlr)
{
	bool busy = nvmf_ctrlr_has_io_queues(ctrlr);
	uint32_t status = ctrlr->cc & CC_ENABLE || busy ? CSTS_READY : 0;

	if (ctrlr->cc & CC_ENABLE && ctrlr->cc & CC_UNSUPPORTED)
		return CSTS_FATAL;
	if (ctrlr->cc & CC_SHUTDOWN)
		status |= (busy ? NVME_CSTS_SHST_OCCUR : NVME_CSTS_SHST_CMPLT) << 2;
	return status;
}

uint16_t nvmf_ctrlr_get_property(struct nvmf_ctrlr *ctrlr, struct nvmf_request *request)
{
	uint32_t offset = request->sqe.cdw11, size = request->sqe.cdw10 & 7;
	uint64_t capabilities = request->qpair->limits.queue_depth | CAP_CONTIGUOUS_QUEUES |
				READY_TIMEOUT << 24 | CAP_NVM_COMMAND_SET | CAP_READY_WITH_MEDIA;
	uint64_t *value = &request->cqe.result;

	if (size != (offset == NVME_REG_CAP))
		return NVMF_INVALID(NVME_SC_INVALID_FIELD);
	switch (offset) {
	case NVME_REG_CAP:
		*value = capabilities;
		return 0;
	case NVME_REG_VS:
		*value = NVMF_VERSION;
		return 0;
	case NVME_REG_CC:
		*value = ctrlr->cc;
		return 0;
	case NVME_REG_CSTS:
		*value = status_of(ctrlr);
		return 0;
	case NVME_REG_CRTO:
		*value = READY_TIMEOUT;
		return 0;
	default:
		return NVMF_INVALID(NVME_SC_INVALID_FIELD);
	}
}

uint16_t nvmf_ctrlr_set_property(struct nvmf_ctrlr *ctrlr, struct nvmf_request *request)
{
	uint32_t before = ctrlr->cc;

	if (request->sqe.cdw11 != NVME_REG_CC || request->sqe.cdw10 & 7)
		return NVMF_INVALID(NVME_SC_INVALID_FIELD);
	ctrlr->cc = request->sqe.cdw12;
	if (!nvmf_ctrlr_is_ready(ctrlr))
		close_io_queues(ctrlr);
	if (before & ~ctrlr->cc & CC_ENABLE) {
		nvmf_events_abort(ctrlr);
		ctrlr->pending_events = ctrlr->masked_events = 0;
		ctrlr->io_queues = request->qpair->limits.io_queues;
	}
	return 0;
}
