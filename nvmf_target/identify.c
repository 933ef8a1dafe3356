/* The Identify command. */
#include <string.h>

#include "nvmf_target/target.h"

#define CQT_OFFSET 386 /* newer than libnvme's headers */
/*
 * The command quiesce time. Once keep-alive has run out, it is only the time to close the I/O
 * queues: what storage still has of them can be overtaken by no newer write (see io.c).
 */
#define QUIESCE_MS 1000
#define ANA_TRANSITION_SECONDS 10
#define NO_BROADCAST_FLUSH (2 << 1)
#define NAMESPACE_READY 1
#define DIRECT_DISCOVERY 1

void nvmf_put_text(char *field, size_t size, const char *text)
{
	memset(field, ' ', size);
	memcpy(field, text, CORE_MIN(strlen(text), size));
}

static void describe_io_ctrlr(const struct nvmf_ctrlr *ctrlr, struct nvme_id_ctrl *id)
{
	const struct nvmf_subsystem_options *options = &ctrlr->subsystem->options;
	uint16_t quiesce_ms = QUIESCE_MS;

	id->cntrltype = NVME_CTRL_CNTRLTYPE_IO;
	id->cmic = NVME_CTRL_CMIC_MULTI_PORT | NVME_CTRL_CMIC_MULTI_CTRL;
	id->oaes = NVME_CTRL_OAES_NA;
	id->ctratt = NVME_CTRL_CTRATT_128_ID;
	id->acl = 3;
	id->frmw = NVME_CTRL_FRMW_1ST_RO | 1 << 1;
	id->lpa |= NVME_CTRL_LPA_SMART_PER_NS | NVME_CTRL_LPA_CMD_EFFECTS;
	id->sqes = 6 << 4 | 6;
	id->cqes = 4 << 4 | 4;
	id->nn = id->mnan = options->max_namespaces;
	id->oncs = NVME_CTRL_ONCS_DSM | NVME_CTRL_ONCS_WRITE_ZEROES;
	id->vwc = NVME_CTRL_VWC_PRESENT | NO_BROADCAST_FLUSH;
	id->ioccsz = (sizeof(struct nvme_sqe) + ctrlr->port->limits.capsule_data) / 16;
	id->iorcsz = sizeof(struct nvme_cqe) / 16;
	id->msdbd = 1;
	memcpy((char *)id + CQT_OFFSET, &quiesce_ms, sizeof quiesce_ms);
	if (!options->ana_reporting)
		return;
	id->cmic |= NVME_CTRL_CMIC_MULTI_ANA_REPORTING;
	id->oaes |= NVME_CTRL_OAES_ANA;
	id->anatt = ANA_TRANSITION_SECONDS;
	id->anacap = NVME_CTRL_ANACAP_OPT | NVME_CTRL_ANACAP_NON_OPT |
		     NVME_CTRL_ANACAP_INACCESSIBLE | NVME_CTRL_ANACAP_PERSISTENT_LOSS |
		     NVME_CTRL_ANACAP_CHANGE;
	id->anagrpmax = id->nanagrpid = options->max_namespaces;
}

static void describe_ctrlr(const struct nvmf_ctrlr *ctrlr, struct nvme_id_ctrl *id)
{
	const struct nvmf_subsystem_options *options = &ctrlr->subsystem->options;
	const struct nvmf_port *port = ctrlr->port;

	nvmf_put_text(id->sn, sizeof id->sn, options->serial);
	nvmf_put_text(id->mn, sizeof id->mn, options->model);
	nvmf_put_text(id->fr, sizeof id->fr, FERRULE_VERSION);
	memcpy(id->subnqn, options->nqn, strlen(options->nqn));
	id->mdts = __builtin_ctz(port->limits.max_transfer / NVMF_PAGE);
	id->cntlid = ctrlr->cntlid;
	id->ver = NVMF_VERSION;
	id->aerl = NVMF_EVENT_REQUESTS - 1;
	id->lpa = NVME_CTRL_LPA_EXTENDED;
	id->kas = NVMF_KEEP_ALIVE_STEP_MS / 100;
	id->maxcmd = port->limits.queue_depth;
	id->sgls = port->transport->sgls;
	if (ctrlr->subsystem->is_discovery) {
		id->cntrltype = NVME_CTRL_CNTRLTYPE_DISCOVERY;
		id->oaes = 1U << 31; /* changes of the log */
		id->dctype = DIRECT_DISCOVERY;
	} else {
		describe_io_ctrlr(ctrlr, id);
	}
}

static uint32_t group_of(const struct nvmf_ctrlr *ctrlr, const struct nvmf_ns *ns)
{
	return ctrlr->subsystem->options.ana_reporting ? ns->ana_group : 0;
}

static uint8_t attributes_of(const struct nvmf_ns *ns)
{
	return ns->options.read_only || ns->info.read_only ? NVME_NS_NSATTR_WRITE_PROTECTED : 0;
}

/* In blocks, less one. */
static uint16_t granule(const struct nvmf_ns *ns, uint32_t bytes)
{
	return CORE_MIN(CORE_MAX(bytes >> ns->block_shift, 1), 0x10000) - 1;
}

static void describe_ns(const struct nvmf_ctrlr *ctrlr, const struct nvmf_ns *ns,
			struct nvme_id_ns *id)
{
	const struct bdev_info *info = &ns->info;

	id->nsze = id->ncap = id->nuse = info->size >> ns->block_shift;
	id->nsfeat = NVME_NS_FEAT_IO_OPT;
	id->dlfeat = NVME_NS_DLFEAT_WRITE_ZEROES; /* so that a host's zeroing may leave a hole */
	id->nmic = NVME_NS_NMIC_SHARED;
	id->npwg = id->npwa = granule(ns, info->physical_block_size);
	id->npdg = id->npda = granule(ns, info->discard_granularity);
	id->nows = granule(ns, CORE_MAX(info->optimal_io_size, info->physical_block_size));
	id->anagrpid = group_of(ctrlr, ns);
	id->nsattr = attributes_of(ns);
	memcpy(id->nguid, ns->options.ids.nguid, sizeof id->nguid);
	memcpy(id->eui64, ns->options.ids.eui64, sizeof id->eui64);
	id->lbaf[0].ds = ns->block_shift;
}

static void describe_any_ns(const struct nvmf_ctrlr *ctrlr, const struct nvmf_ns *ns,
			    struct nvme_id_independent_id_ns *id)
{
	id->nmic = NVME_NS_NMIC_SHARED;
	id->anagrpid = group_of(ctrlr, ns);
	id->nsattr = attributes_of(ns);
	id->nstat = NAMESPACE_READY;
}

static uint8_t *put_id(uint8_t *at, uint8_t type, const void *id, uint8_t size)
{
	at[0] = type;
	at[1] = size;
	return mempcpy(at + sizeof(struct nvme_ns_id_desc), id, size);
}

static void list_ids(const struct nvme_ns_ids *ids, uint8_t *at)
{
	static const uint8_t zeroes[sizeof ids->eui64];

	if (memcmp(ids->eui64, zeroes, sizeof zeroes) != 0)
		at = put_id(at, NVME_NIDT_EUI64, ids->eui64, sizeof ids->eui64);
	at = put_id(at, NVME_NIDT_NGUID, ids->nguid, sizeof ids->nguid);
	at = put_id(at, NVME_NIDT_UUID, ids->uuid, sizeof ids->uuid);
	put_id(at, NVME_NIDT_CSI, &(uint8_t){ NVME_CSI_NVM }, 1);
}

static uint16_t list_namespaces(const struct nvmf_subsystem *subsystem, uint32_t after,
				uint32_t *list)
{
	if (after >= NVME_NSID_ALL - 1)
		return NVMF_INVALID(NVME_SC_INVALID_NS);
	for (uint32_t nsid = after + 1; nsid <= subsystem->options.max_namespaces; nsid++)
		if (subsystem->active[nsid])
			*list++ = nsid;
	return 0;
}

/* An id that is valid and not active gets zeroes. */
static uint16_t identify_ns(struct nvmf_ctrlr *ctrlr, uint8_t cns, uint32_t nsid, void *data)
{
	struct nvmf_subsystem *subsystem = ctrlr->subsystem;

	if (nsid == 0 || nsid > subsystem->options.max_namespaces)
		return NVMF_INVALID(NVME_SC_INVALID_NS);
	if (subsystem->namespaces[nsid])
		nvmf_ns_refresh(subsystem, subsystem->namespaces[nsid]);

	const struct nvmf_ns *ns = subsystem->active[nsid];

	if (!ns)
		return cns == NVME_IDENTIFY_CNS_NS_DESC_LIST ? NVMF_INVALID(NVME_SC_INVALID_NS) : 0;
	ctrlr->withdrawn[nsid] = false;
	if (cns == NVME_IDENTIFY_CNS_NS)
		describe_ns(ctrlr, ns, data);
	else if (cns == NVME_IDENTIFY_CNS_NS_DESC_LIST)
		list_ids(&ns->options.ids, data);
	else if (cns == NVME_IDENTIFY_CNS_CSI_INDEPENDENT_ID_NS)
		describe_any_ns(ctrlr, ns, data);
	return 0;
}

uint16_t nvmf_identify(struct nvmf_ctrlr *ctrlr, struct nvmf_request *request)
{
	uint8_t cns = request->sqe.cdw10, command_set = request->sqe.cdw11 >> 24;
	void *data = request->data;

	if (request->length != NVME_IDENTIFY_DATA_SIZE)
		return NVMF_INVALID(NVME_SC_SGL_INVALID_DATA);
	if (command_set != NVME_CSI_NVM ||
	    (ctrlr->subsystem->is_discovery && cns != NVME_IDENTIFY_CNS_CTRL))
		return NVMF_INVALID(NVME_SC_INVALID_FIELD);
	switch (cns) {
	case NVME_IDENTIFY_CNS_CTRL:
		describe_ctrlr(ctrlr, data);
		return 0;
	case NVME_IDENTIFY_CNS_CSI_CTRL: /* zeroes: no command has a limit of its own */
		return 0;
	case NVME_IDENTIFY_CNS_NS_ACTIVE_LIST:
	case NVME_IDENTIFY_CNS_CSI_NS_ACTIVE_LIST:
		return list_namespaces(ctrlr->subsystem, request->sqe.nsid, data);
	case NVME_IDENTIFY_CNS_NS:
	case NVME_IDENTIFY_CNS_NS_DESC_LIST:
	case NVME_IDENTIFY_CNS_CSI_NS:
	case NVME_IDENTIFY_CNS_CSI_INDEPENDENT_ID_NS:
		return identify_ns(ctrlr, cns, request->sqe.nsid, data);
	default:
		return NVMF_INVALID(NVME_SC_INVALID_FIELD);
	}
}
