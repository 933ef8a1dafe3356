/* The discovery log: the open listeners of the subsystems that admit a host, and the referrals. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nvmf_target/target.h"

#define CNTLID_DYNAMIC 0xffff
#define ADMIN_QUEUE_SIZE 32

struct referral {
	struct nvmf_referral is;
	TAILQ_ENTRY(referral) link;
};

static TAILQ_HEAD(, referral) referrals = TAILQ_HEAD_INITIALIZER(referrals);
static uint64_t generation;

void nvmf_discovery_changed(void)
{
	struct nvmf_subsystem *discovery = TAILQ_FIRST(&nvmf_subsystems);
	struct nvmf_ctrlr *ctrlr;

	generation++;
	LIST_FOREACH(ctrlr, &discovery->ctrlrs, link)
		nvmf_event_raise(ctrlr, NVMF_EVENT_DISCOVERY);
}

/* ---- The log ---- */

/* With no `log`, these only count. */
struct builder {
	struct nvmf_discovery_log *log;
	size_t count;
};

static void add_record(struct builder *builder, const struct nvmf_referral *place, uint8_t subtype,
		       uint16_t port_id)
{
	const struct nvmf_endpoint *endpoint = &place->endpoint;
	const struct nvmf_transport *transport = nvmf_transport_find(endpoint->trtype);

	builder->count++;
	if (!builder->log)
		return;

	struct nvmf_disc_log_entry *record = &builder->log->entries[builder->count - 1];

	record->trtype = transport->trtype;
	record->adrfam =
		strchr(endpoint->traddr, ':') ? NVMF_ADDR_FAMILY_IP6 : NVMF_ADDR_FAMILY_IP4;
	record->subtype = subtype;
	record->treq = NVMF_TREQ_DISABLE_SQFLOW |
		       (place->secure_channel ? NVMF_TREQ_REQUIRED : NVMF_TREQ_NOT_REQUIRED);
	record->portid = port_id;
	record->cntlid = CNTLID_DYNAMIC;
	record->asqsz = ADMIN_QUEUE_SIZE;
	if (subtype == NVME_NQN_CURR)
		record->eflags = NVMF_DISC_EFLAGS_DUPRETINFO | NVMF_DISC_EFLAGS_EPCSD;
	nvmf_put_text(record->trsvcid, sizeof record->trsvcid, endpoint->trsvcid);
	nvmf_put_text(record->traddr, sizeof record->traddr, endpoint->traddr);
	memcpy(record->subnqn, place->nqn, strlen(place->nqn));
	memcpy(&record->tsas, transport->tsas, sizeof transport->tsas);
	if (place->secure_channel)
		record->tsas.tcp.sectype = NVMF_TCP_SECTYPE_TLS13;
}

static void add_listener(struct builder *builder, const struct nvmf_subsystem *subsystem,
			 const struct nvmf_port *port, const struct nvmf_endpoint *asked_at)
{
	struct nvmf_referral place = { port->endpoint, "", port->secure_channel };
	char *address = place.endpoint.traddr;

	/* For a listener on every address, the one that the host has reached will do. */
	if (strcmp(address, "0.0.0.0") == 0 || strcmp(address, "::") == 0) {
		if (strcmp(place.endpoint.adrfam, asked_at->adrfam) != 0)
			return;
		memcpy(address, asked_at->traddr, sizeof asked_at->traddr);
	}
	address[strcspn(address, "%")] = '\0'; /* the host has other names for its interfaces */
	memcpy(place.nqn, subsystem->options.nqn, sizeof place.nqn);
	add_record(builder, &place, subsystem->is_discovery ? NVME_NQN_CURR : NVME_NQN_NVME,
		   port->id);
}

static void add_records(struct builder *builder, const struct nvmf_qpair *qpair)
{
	const struct nvmf_subsystem *subsystem;
	const struct nvmf_listener *listener;
	const struct referral *referral;

	TAILQ_FOREACH(subsystem, &nvmf_subsystems, link)
		TAILQ_FOREACH(listener, &subsystem->listeners, link)
			if (listener->is_open && nvmf_subsystem_admits(subsystem, qpair->hostnqn))
				add_listener(builder, subsystem, listener->port, &qpair->local);
	TAILQ_FOREACH(referral, &referrals, link)
		add_record(builder, &referral->is,
			   strcmp(referral->is.nqn, NVME_DISC_SUBSYS_NAME) == 0 ? NVME_NQN_DISC
										: NVME_NQN_NVME,
			   0);
}

void *nvmf_discovery_log(const struct nvmf_qpair *qpair, size_t *size)
{
	struct builder counter = { 0 }, builder = { 0 };

	add_records(&counter, qpair);
	*size = sizeof *builder.log + counter.count * sizeof builder.log->entries[0];
	if (!(builder.log = calloc(1, *size)))
		return NULL;
	add_records(&builder, qpair);
	builder.log->genctr = generation;
	builder.log->numrec = builder.count;
	return builder.log;
}

/* ---- Referrals ---- */

int nvmf_referral_add(const struct nvmf_referral *added)
{
	NVMF_LOCK_SCOPE();
	struct referral *referral = malloc(sizeof *referral);

	if (!referral)
		return core_fail(-ENOMEM, "referral to %s: out of memory", added->endpoint.traddr);
	referral->is = *added;
	TAILQ_INSERT_TAIL(&referrals, referral, link);
	nvmf_discovery_changed();
	return 0;
}

void nvmf_referral_remove(const struct nvmf_referral *removed)
{
	NVMF_LOCK_SCOPE();
	struct referral *referral;

	TAILQ_FOREACH(referral, &referrals, link) {
		if (memcmp(&referral->is.endpoint, &removed->endpoint, sizeof removed->endpoint) ||
		    strcmp(referral->is.nqn, removed->nqn) != 0)
			continue;
		TAILQ_REMOVE(&referrals, referral, link);
		free(referral);
		nvmf_discovery_changed();
		return;
	}
}

void nvmf_referrals_clear(void)
{
	for (struct referral *referral = TAILQ_FIRST(&referrals), *next; referral;
	     referral = next) {
		next = TAILQ_NEXT(referral, link);
		free(referral);
	}
	TAILQ_INIT(&referrals);
}
