/* The Connect command, which makes a controller or gives one an I/O queue. */
#include <string.h>

#include "nvmf_target/target.h"

#define CNTLID_ANY 0xffff
#define NO_SQ_FLOW_CONTROL (1U << 18) /* in cdw11 */
#define NEEDS_AUTHENTICATION (1U << 17)
/* A host may reuse a queue's id before the end of its last connection has been noticed. */
#define REUSE_TRIES 20
#define REUSE_PAUSE_US 10000

/* Where an invalid parameter is. */
#define IN_DATA(field) (1U << 16 | offsetof(struct nvmf_connect_data, field))
#define AT_QID 42
#define AT_SQSIZE 44

/* Linux gives a controller up for good if a reconnection is refused with Do Not Retry. */
#define FOR_NOW(code) (NVME_SCT_CMD_SPECIFIC << 8 | (code))

static uint16_t invalid_at(struct nvmf_request *request, uint32_t place)
{
	request->cqe.result = place;
	return NVMF_SPECIFIC(NVME_SC_CONNECT_INVALID_PARAM);
}

static bool is_nqn(const char field[NVME_NQN_LENGTH])
{
	return field[0] && strnlen(field, NVME_NQN_LENGTH) <= NVMF_NQN_SIZE;
}

static uint16_t check_form(struct nvmf_request *request, const struct nvmf_connect_data *data)
{
	uint16_t sqsize = request->sqe.cdw11;

	if ((uint16_t)request->sqe.cdw10 != 0)
		return NVMF_SPECIFIC(NVME_SC_CONNECT_FORMAT);
	if (sqsize == 0 || sqsize > request->qpair->limits.queue_depth)
		return invalid_at(request, AT_SQSIZE);
	if (!is_nqn(data->subsysnqn))
		return invalid_at(request, IN_DATA(subsysnqn));
	return is_nqn(data->hostnqn) ? 0 : invalid_at(request, IN_DATA(hostnqn));
}

/* Returns NULL if the host may connect, and else why not. */
static const char *check_host(const struct nvmf_qpair *qpair,
			      const struct nvmf_subsystem *subsystem,
			      const struct nvmf_connect_data *data)
{
	const struct nvmf_host *host = nvmf_host_find(subsystem, data->hostnqn);

	if (!nvmf_subsystem_admits(subsystem, data->hostnqn))
		return "it is not one of its hosts; admit it with `ferrulectl admit NQN HOST`";
	if (!qpair->tls_hostnqn[0])
		return host && host->keys.psk.path[0] && qpair->transport == &nvmf_target_tcp
			       ? "it has a TLS key, and came without TLS"
			       : NULL;
	if (strcmp(qpair->tls_hostnqn, data->hostnqn) != 0 ||
	    strcmp(qpair->tls_subnqn, data->subsysnqn) != 0)
		return "its TLS key is for another host or subsystem";
	return NULL;
}

static uint16_t find_subsystem(struct nvmf_request *request, const struct nvmf_connect_data *data,
			       struct nvmf_subsystem **found)
{
	struct nvmf_qpair *qpair = request->qpair;
	struct nvmf_subsystem *subsystem = *found = nvmf_subsystem_find(data->subsysnqn);
	struct nvmf_listener *listener =
		subsystem ? nvmf_listener_find(subsystem, qpair->port) : NULL;
	const char *refusal;

	if (!subsystem || (!listener && !subsystem->is_discovery)) {
		nvmf_qpair_log(qpair, "it asks for subsystem %s, which does not listen here",
			       data->subsysnqn);
		request->cqe.result = IN_DATA(subsysnqn);
		return FOR_NOW(NVME_SC_CONNECT_INVALID_PARAM);
	}
	if (listener && !listener->is_open)
		return FOR_NOW(NVME_SC_CONNECT_CTRL_BUSY);
	if ((refusal = check_host(qpair, subsystem, data))) {
		nvmf_qpair_log(qpair, "subsystem %s refuses %s: %s", data->subsysnqn, data->hostnqn,
			       refusal);
		/* After a start, the host's entry may still be waiting for its key. */
		return FOR_NOW(NVME_SC_CONNECT_INVALID_HOST);
	}
	if (!nvmf_admission_has_share(subsystem, qpair)) {
		nvmf_qpair_log(qpair, "subsystem %s has too many connections", data->subsysnqn);
		return FOR_NOW(NVME_SC_CONNECT_CTRL_BUSY);
	}
	return 0;
}

static uint16_t make_ctrlr(struct nvmf_request *request, const struct nvmf_connect_data *data,
			   struct nvmf_subsystem *subsystem, struct nvmf_ctrlr **made)
{
	struct nvmf_qpair *qpair = request->qpair;

	if (data->cntlid != CNTLID_ANY)
		return invalid_at(request, IN_DATA(cntlid));
	if (!(*made = nvmf_ctrlr_create(subsystem, qpair, data->hostid)))
		return FOR_NOW(NVME_SC_CONNECT_CTRL_BUSY);
	memcpy((*made)->hostnqn, data->hostnqn, sizeof data->hostnqn);
	(*made)->keep_alive_ms = request->sqe.cdw12;
	/* An admin queue is no load, and would push every host's I/O queue to the same reactors. */
	core_reactor_unclaim(qpair->reactor);
	qpair->claims_reactor = false;
	return 0;
}

static uint16_t find_ctrlr(struct nvmf_request *request, const struct nvmf_connect_data *data,
			   struct nvmf_subsystem *subsystem, struct nvmf_ctrlr **found)
{
	struct nvmf_ctrlr *ctrlr = *found = nvmf_ctrlr_find(subsystem, data->cntlid);
	uint16_t qid = request->sqe.cdw10 >> 16;
	const struct nvmf_qpair *other;

	if (!ctrlr || !ctrlr->admin || ctrlr->port != request->qpair->port ||
	    strcmp(ctrlr->hostnqn, data->hostnqn) != 0) {
		request->cqe.result = IN_DATA(cntlid);
		return FOR_NOW(NVME_SC_CONNECT_INVALID_PARAM);
	}
	if (uuid_compare(ctrlr->hostid, data->hostid) != 0)
		return invalid_at(request, IN_DATA(hostid));
	if (subsystem->is_discovery || qid > ctrlr->io_queues)
		return invalid_at(request, AT_QID);
	if (!ctrlr->admin->admitted || !nvmf_ctrlr_is_ready(ctrlr))
		return NVMF_INVALID(NVME_SC_CMD_SEQ_ERROR);
	LIST_FOREACH(other, &ctrlr->qpairs, ctrlr_link)
		if (other->id == qid && !other->closing)
			return NVME_SC_CMD_SEQ_ERROR;
	return 0;
}

static void size_queue(void *arg)
{
	const struct nvmf_request *request = arg;
	struct nvmf_qpair *qpair = request->qpair;

	qpair->sq_id = request->sqe.cdw10 >> 16;
	qpair->sq_entries = (uint16_t)request->sqe.cdw11 + 1;
	qpair->sq_head %= qpair->sq_entries;
	qpair->no_sq_head = request->sqe.cdw11 & NO_SQ_FLOW_CONTROL;
}

static uint16_t join(struct nvmf_request *request, const struct nvmf_connect_data *data)
{
	NVMF_LOCK_SCOPE();
	struct nvmf_qpair *qpair = request->qpair;
	uint16_t qid = request->sqe.cdw10 >> 16;
	struct nvmf_subsystem *subsystem;
	struct nvmf_ctrlr *ctrlr;
	uint16_t status = find_subsystem(request, data, &subsystem);

	if (status || (status = (qid ? find_ctrlr : make_ctrlr)(request, data, subsystem, &ctrlr)))
		return status;

	const struct nvmf_host *host = nvmf_host_find(subsystem, data->hostnqn);

	qpair->id = qid;
	qpair->ctrlr = ctrlr;
	LIST_INSERT_HEAD(&ctrlr->qpairs, qpair, ctrlr_link);
	memcpy(qpair->hostnqn, data->hostnqn, sizeof qpair->hostnqn);
	memcpy(qpair->subnqn, data->subsysnqn, sizeof qpair->subnqn);
	if (host)
		qpair->keys = host->keys;
	qpair->dhchap_digests = nvmf_dhchap_digests;
	qpair->dhchap_dhgroups = nvmf_dhchap_dhgroups;
	request->cqe.result = ctrlr->cntlid;
	return 0;
}

uint16_t nvmf_connect(struct nvmf_request *request)
{
	struct nvmf_qpair *qpair = request->qpair;
	struct nvmf_connect_data data;
	uint16_t status;

	if (qpair->ctrlr)
		return NVMF_INVALID(NVME_SC_CMD_SEQ_ERROR);
	if (request->length != sizeof data)
		return NVMF_INVALID(NVME_SC_SGL_INVALID_DATA);
	memcpy(&data, request->data, sizeof data);
	if ((status = check_form(request, &data)))
		return status;
	for (unsigned tries = 1;
	     (status = join(request, &data)) == NVME_SC_CMD_SEQ_ERROR && tries < REUSE_TRIES;
	     tries++)
		usleep(REUSE_PAUSE_US);
	if (status)
		return status;
	core_reactor_call(qpair->reactor, size_queue, request);
	if (qpair->keys.dhchap.path[0]) {
		request->cqe.result |= NEEDS_AUTHENTICATION;
		nvmf_qpair_begin_auth(qpair);
	} else {
		nvmf_qpair_admit(qpair);
	}
	return 0;
}
