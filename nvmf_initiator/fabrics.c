/* The fabrics commands: Connect, Property Get and Property Set. */
#include <errno.h>
#include <string.h>

#include "nvmf_initiator/auth.h"
#include "nvmf_initiator/fabrics.h"

#define CNTLID_ANY 0xffff

/* In the result of a Connect that succeeded. */
#define CONNECT_NEEDS_AUTHENTICATION (1U << 17)
#define CONNECT_NEEDS_SECURE_CHANNEL (1U << 18)
/* In the result of one with an invalid parameter: the field at this offset of the data. */
#define IN_CONNECT_DATA(field) (1U << 16 | offsetof(struct nvmf_connect_data, field))

#define COMMAND_SPECIFIC(code) (NVME_SCT_CMD_SPECIFIC << 8 | (code))

static int explain_refusal(const struct nvme_queue *queue, const struct nvme_cqe *cqe)
{
	const struct nvme_transport_id *trid = &queue->link->options->trid;
	const char *name = queue->link->name;
	bool invalid = nvme_cqe_code(cqe) == COMMAND_SPECIFIC(NVME_SC_CONNECT_INVALID_PARAM);
	uint32_t field = cqe->result & 0x1ffff;

	if (invalid && field == IN_CONNECT_DATA(subsysnqn))
		return core_fail(-ENOENT,
				 "%s: the target has no subsystem %s on this port; check the NQN, "
				 "in which letter case matters",
				 name, trid->subnqn);
	if (nvme_cqe_code(cqe) == COMMAND_SPECIFIC(NVME_SC_CONNECT_INVALID_HOST) ||
	    (invalid && field == IN_CONNECT_DATA(hostnqn)))
		return core_fail(-EACCES,
				 "%s: subsystem %s refuses host %s; allow that host on the target, "
				 "or give another hostnqn",
				 name, trid->subnqn, trid->hostnqn);
	if (nvme_cqe_code(cqe) == COMMAND_SPECIFIC(NVME_SC_CONNECT_CTRL_BUSY))
		return core_fail(-EBUSY,
				 "%s: subsystem %s has no controller to spare; disconnect another "
				 "host, or raise the target's limit",
				 name, trid->subnqn);
	if (invalid)
		return core_fail(-EINVAL,
				 "%s: subsystem %s rejects byte %u of the Connect %s for queue %u; "
				 "see the target's log",
				 name, trid->subnqn, field & 0xffff,
				 field >> 16 ? "data" : "command", queue->id);
	return -EREMOTEIO; /* the driver's message gives the status */
}

static int send_connect(struct nvme_queue *queue, uint32_t *result)
{
	struct nvme_link *link = queue->link;
	const struct nvme_transport_id *trid = &link->options->trid;
	uint64_t keep_alive_ms = (link->options->policy.keep_alive_ns + CORE_MSEC - 1) / CORE_MSEC;
	struct nvmf_connect_data data = { .cntlid = queue->id ? link->cntlid : CNTLID_ANY };
	struct nvme_cqe cqe;
	struct nvme_sqe sqe = {
		.opcode = nvme_admin_fabrics,
		.fctype = nvme_fabrics_type_connect,
		.cdw10 = (uint32_t)queue->id << 16,
		.cdw11 = queue->depth, /* the entries, less one */
		.cdw12 = queue->id ? 0 : CORE_MIN(keep_alive_ms, UINT32_MAX),
	};

	memcpy(data.hostid, trid->hostid, sizeof data.hostid);
	memcpy(data.subsysnqn, trid->subnqn, strlen(trid->subnqn));
	memcpy(data.hostnqn, trid->hostnqn, strlen(trid->hostnqn));

	int rc = nvme_queue_execute(queue, "Connect", &sqe, &data, sizeof data, &cqe);

	if (rc < 0)
		return rc == -EREMOTEIO ? explain_refusal(queue, &cqe) : rc;
	*result = cqe.result;
	return 0;
}

static int dial_any(struct nvme_queue *queue, nvmf_dial_fn *dial)
{
	struct nvmf_link *link = CORE_CONTAINER_OF(queue->link, struct nvmf_link, base);
	uint64_t patience = link->base.options->policy.connect_timeout_ns;
	struct nvmf_routes routes = { .count = 1, .at = { link->route } };
	int rc = queue->id ? 0 : nvmf_resolve(&link->base, &routes);

	if (rc < 0)
		return rc;
	for (unsigned i = 0; i < routes.count; i++) {
		link->route = routes.at[i];
		if ((rc = dial(queue, &link->route, core_clock() + patience)) == 0)
			break;
	}
	return rc;
}

int nvmf_queue_open(struct nvme_queue *queue, nvmf_dial_fn *dial)
{
	struct nvme_link *link = queue->link;
	uint32_t result = 0;
	int rc;

	if ((rc = dial_any(queue, dial)) < 0 || (rc = send_connect(queue, &result)) < 0)
		return rc;
	if (queue->id == 0)
		link->cntlid = (uint16_t)result;
	if (result & CONNECT_NEEDS_SECURE_CHANNEL)
		return core_fail(-EOPNOTSUPP,
				 "%s: the target demands a TLS key that comes from authentication, "
				 "which Ferrule lacks; use a port with a pre-shared key",
				 link->name);
	if (result & CONNECT_NEEDS_AUTHENTICATION)
		return nvmf_authenticate(queue);
	/*
	 * Or an impostor could pass by not asking. Linux's target asks on the admin queue alone,
	 * and never for discovery; what a service lists must still prove itself.
	 */
	if (queue->id == 0 && !link->options->admin_only && link->options->dhchap_ctrlr_key.path[0])
		return core_fail(
			-EKEYREJECTED,
			"%s: the target offers no authentication, so it cannot prove that "
			"it has key %s; set the keys on the target, or give no controller key",
			link->name, link->options->dhchap_ctrlr_key.name);
	return 0;
}

int nvmf_property_get(struct nvme_link *link, uint32_t offset, unsigned size, uint64_t *value)
{
	struct nvme_cqe cqe;
	struct nvme_sqe sqe = {
		.opcode = nvme_admin_fabrics,
		.fctype = nvme_fabrics_type_property_get,
		.cdw10 = size == 8,
		.cdw11 = offset,
	};
	int rc = nvme_queue_execute(link->admin, "Property Get", &sqe, NULL, 0, &cqe);

	if (rc == 0)
		*value = size == 8 ? cqe.result : (uint32_t)cqe.result;
	return rc;
}

int nvmf_property_set(struct nvme_link *link, uint32_t offset, uint32_t value)
{
	struct nvme_sqe sqe = {
		.opcode = nvme_admin_fabrics,
		.fctype = nvme_fabrics_type_property_set,
		.cdw11 = offset,
		.cdw12 = value,
	};

	return nvme_queue_execute(link->admin, "Property Set", &sqe, NULL, 0, NULL);
}

uint32_t nvmf_capsule_data_size(const struct nvme_link *link)
{
	uint64_t capsule = link->id.ioccsz * 16ULL;

	if (link->id.icdoff || capsule < sizeof(struct nvme_sqe))
		return 0;
	return CORE_MIN(capsule - sizeof(struct nvme_sqe), UINT32_MAX);
}
