/* Admin commands, on the admin queue's thread. Identify and the log pages have their own files. */
#include <string.h>

#include "nvmf_target/target.h"

#define FEATURE_SAVE (1U << 31)
#define NOT_ABORTED 1

/* ---- Features ---- */

/* The mandatory ones that change nothing here, and the choice of events. */
static bool is_stored(const struct nvmf_ctrlr *ctrlr, uint8_t feature)
{
	switch (feature) {
	case NVME_FEAT_FID_ARBITRATION:
	case NVME_FEAT_FID_POWER_MGMT:
	case NVME_FEAT_FID_TEMP_THRESH:
	case NVME_FEAT_FID_ERR_RECOVERY:
	case NVME_FEAT_FID_WRITE_ATOMIC:
		return !ctrlr->subsystem->is_discovery;
	default:
		return feature == NVME_FEAT_FID_ASYNC_EVENT;
	}
}

static uint32_t queue_counts(const struct nvmf_ctrlr *ctrlr)
{
	return (ctrlr->io_queues - 1) << 16 | (ctrlr->io_queues - 1);
}

static uint16_t get_feature(struct nvmf_ctrlr *ctrlr, struct nvmf_request *request)
{
	uint8_t feature = request->sqe.cdw10;
	uint64_t *value = &request->cqe.result;

	if (request->sqe.cdw10 >> 8 & 7) /* there are no saved or default values to select */
		return NVMF_INVALID(NVME_SC_INVALID_FIELD);
	if (is_stored(ctrlr, feature))
		*value = ctrlr->features[feature];
	else if (feature == NVME_FEAT_FID_KATO)
		*value = ctrlr->keep_alive_ms;
	else if (ctrlr->subsystem->is_discovery)
		return NVMF_INVALID(NVME_SC_INVALID_FIELD);
	else if (feature == NVME_FEAT_FID_VOLATILE_WC)
		*value = 1;
	else if (feature == NVME_FEAT_FID_NUM_QUEUES)
		*value = queue_counts(ctrlr);
	else if (feature == NVME_FEAT_FID_HOST_ID && request->length >= sizeof ctrlr->hostid)
		memcpy(request->data, ctrlr->hostid, sizeof ctrlr->hostid);
	else
		return NVMF_INVALID(NVME_SC_INVALID_FIELD);
	return 0;
}

static uint16_t set_queue_count(struct nvmf_ctrlr *ctrlr, struct nvmf_request *request)
{
	uint32_t submission = request->sqe.cdw11 & 0xffff, completion = request->sqe.cdw11 >> 16;

	if (submission == 0xffff || completion == 0xffff)
		return NVMF_INVALID(NVME_SC_INVALID_FIELD);
	if (nvmf_ctrlr_has_io_queues(ctrlr))
		return NVMF_INVALID(NVME_SC_CMD_SEQ_ERROR);
	request->cqe.result = queue_counts(ctrlr);
	return 0;
}

static uint16_t set_feature(struct nvmf_ctrlr *ctrlr, struct nvmf_request *request)
{
	uint8_t feature = request->sqe.cdw10;
	uint32_t value = request->sqe.cdw11;

	if (request->sqe.cdw10 & FEATURE_SAVE)
		return NVMF_SPECIFIC(NVME_SC_FEATURE_NOT_SAVEABLE);
	if (feature == NVME_FEAT_FID_POWER_MGMT && value & 0x1f) /* there is one power state */
		return NVMF_INVALID(NVME_SC_INVALID_FIELD);
	if (is_stored(ctrlr, feature)) {
		ctrlr->features[feature] = value;
		return 0;
	}
	if (feature == NVME_FEAT_FID_KATO) {
		nvmf_qpair_set_keep_alive(request->qpair, value);
		request->cqe.result = ctrlr->keep_alive_ms;
		return 0;
	}
	if (ctrlr->subsystem->is_discovery)
		return NVMF_INVALID(NVME_SC_INVALID_FIELD);
	if (feature == NVME_FEAT_FID_NUM_QUEUES)
		return set_queue_count(ctrlr, request);
	if (feature == NVME_FEAT_FID_VOLATILE_WC)
		return value & 1 ? 0 : NVMF_SPECIFIC(NVME_SC_FEATURE_NOT_CHANGEABLE);
	return NVMF_INVALID(feature == NVME_FEAT_FID_HOST_ID ? NVME_SC_CMD_SEQ_ERROR
							     : NVME_SC_INVALID_FIELD);
}

/* ---- The rest ---- */

static uint16_t await_event(struct nvmf_ctrlr *ctrlr, struct nvmf_request *request)
{
	if (ctrlr->event_request_count == NVMF_EVENT_REQUESTS)
		return NVMF_SPECIFIC(NVME_SC_ASYNC_LIMIT);
	ctrlr->event_requests[ctrlr->event_request_count++] = request;
	return NVMF_LATER;
}

/* Storage gives no command back, so only a request for an event can be aborted. */
static uint16_t abort_command(struct nvmf_ctrlr *ctrlr, struct nvmf_request *request)
{
	uint16_t qid = request->sqe.cdw10, cid = request->sqe.cdw10 >> 16;

	request->cqe.result = NOT_ABORTED;
	for (unsigned i = 0; qid == 0 && i < ctrlr->event_request_count; i++) {
		struct nvmf_request *victim = ctrlr->event_requests[i];

		if (victim->sqe.cid != cid)
			continue;
		ctrlr->event_requests[i] = ctrlr->event_requests[--ctrlr->event_request_count];
		nvmf_qpair_complete(victim, NVME_SC_ABORT_REQ);
		request->cqe.result = 0;
		break;
	}
	return 0;
}

static uint16_t check_state(const struct nvmf_request *request)
{
	const struct nvmf_qpair *qpair = request->qpair;
	bool is_fabrics = request->sqe.opcode == nvme_admin_fabrics;

	if (!qpair->ctrlr)
		return NVMF_INVALID(NVME_SC_CMD_SEQ_ERROR);
	if (!qpair->admitted)
		return NVMF_SPECIFIC(NVME_SC_AUTH_REQUIRED);
	/* An I/O command comes here if it was sent before its queue was admitted. */
	if (qpair->id)
		return NVMF_INVALID(is_fabrics ? NVME_SC_INVALID_OPCODE : NVME_SC_CMD_SEQ_ERROR);
	return is_fabrics || nvmf_ctrlr_is_ready(qpair->ctrlr)
		       ? 0
		       : NVMF_INVALID(NVME_SC_CMD_SEQ_ERROR);
}

static uint16_t dispatch(struct nvmf_ctrlr *ctrlr, struct nvmf_request *request)
{
	switch (request->sqe.opcode) {
	case nvme_admin_fabrics:
		if (request->sqe.fctype == nvme_fabrics_type_property_get)
			return nvmf_ctrlr_get_property(ctrlr, request);
		if (request->sqe.fctype == nvme_fabrics_type_property_set)
			return nvmf_ctrlr_set_property(ctrlr, request);
		return NVMF_INVALID(NVME_SC_INVALID_OPCODE);
	case nvme_admin_get_log_page:
		return nvmf_get_log_page(ctrlr, request);
	case nvme_admin_identify:
		return nvmf_identify(ctrlr, request);
	case nvme_admin_abort_cmd:
		return abort_command(ctrlr, request);
	case nvme_admin_set_features:
		return set_feature(ctrlr, request);
	case nvme_admin_get_features:
		return get_feature(ctrlr, request);
	case nvme_admin_async_event:
		return await_event(ctrlr, request);
	case nvme_admin_keep_alive: /* sent along with the Connect, which started the timer */
		return 0;
	default:
		return NVMF_INVALID(NVME_SC_INVALID_OPCODE);
	}
}

uint16_t nvmf_admin_execute(struct nvmf_request *request)
{
	NVMF_LOCK_SCOPE();

	return check_state(request) ?: dispatch(request->qpair->ctrlr, request);
}
