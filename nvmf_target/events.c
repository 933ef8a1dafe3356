/* Asynchronous events. Each is reported once, and again only after the host has read its log. */
#include "nvmf_target/target.h"

static const struct {
	uint32_t enabled_by; /* in the feature Asynchronous Event Configuration */
	uint8_t notice, log;
} events[] = {
	[NVMF_EVENT_NAMESPACES] = { NVME_CTRL_OAES_NA, NVME_AER_NOTICE_NS_CHANGED,
				    NVME_LOG_LID_CHANGED_NS },
	[NVMF_EVENT_ANA] = { NVME_CTRL_OAES_ANA, NVME_AER_NOTICE_ANA, NVME_LOG_LID_ANA },
	[NVMF_EVENT_DISCOVERY] = { 1U << 31, NVME_AER_NOTICE_DISC_CHANGED, NVME_LOG_LID_DISCOVER },
};

void nvmf_event_raise(struct nvmf_ctrlr *ctrlr, enum nvmf_event event)
{
	if (!ctrlr->admin || (event == NVMF_EVENT_ANA && !ctrlr->subsystem->options.ana_reporting))
		return;
	ctrlr->pending_events |= 1U << event;
	nvmf_qpair_wake(ctrlr->admin);
}

/* One that was raised meanwhile stays pending: a log that is read in parts may have missed it. */
void nvmf_event_clear(struct nvmf_ctrlr *ctrlr, enum nvmf_event event)
{
	ctrlr->masked_events &= ~(1U << event);
}

void nvmf_events_deliver(struct nvmf_ctrlr *ctrlr)
{
	for (unsigned event = 0; event < NVMF_EVENT_COUNT && ctrlr->event_request_count; event++) {
		if (!(ctrlr->pending_events & ~ctrlr->masked_events & 1U << event) ||
		    !(ctrlr->features[NVME_FEAT_FID_ASYNC_EVENT] & events[event].enabled_by))
			continue;

		struct nvmf_request *request = ctrlr->event_requests[--ctrlr->event_request_count];

		ctrlr->pending_events &= ~(1U << event);
		ctrlr->masked_events |= 1U << event;
		request->cqe.result =
			NVME_AER_NOTICE | events[event].notice << 8 | events[event].log << 16;
		nvmf_qpair_complete(request, 0);
	}
}

void nvmf_events_abort(struct nvmf_ctrlr *ctrlr)
{
	while (ctrlr->event_request_count)
		nvmf_qpair_complete(ctrlr->event_requests[--ctrlr->event_request_count],
				    NVME_SC_ABORT_QUEUE);
}
