/* The discovery log: reading one consistent copy, and checking each of its records. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nvmf_initiator/nvmf_initiator.h"

#define READ_ATTEMPTS 10
#define TREQ_SECURE_MASK 3

/* A field ends at a NUL or fills its room, and may be padded with spaces. */
static bool take_text(char *text, size_t room, const char *field, size_t size)
{
	size = strnlen(field, size);
	while (size > 0 && field[size - 1] == ' ')
		size--;
	if (size == 0 || size >= room)
		return false;
	for (size_t i = 0; i < size; i++) {
		if ((uint8_t)field[i] < ' ' || field[i] == 0x7f)
			return false;
	}
	memcpy(text, field, size);
	return true;
}

static const char *parse_record(const struct nvmf_disc_log_entry *record,
				struct nvmf_discovery_entry *entry)
{
	struct nvme_transport_id *trid = &entry->trid;

	entry->subtype = record->subtype;
	if (!take_text(trid->subnqn, NVMF_NQN_SIZE + 1, record->subnqn, sizeof(record->subnqn)))
		return "its NQN is malformed";
	if (record->subtype < NVME_NQN_DISC || record->subtype > NVME_NQN_CURR)
		return "its kind of subsystem is unknown";
	/* Above all, a remote service cannot name a local drive. */
	if (record->trtype != NVMF_TRTYPE_TCP && record->trtype != NVMF_TRTYPE_RDMA)
		return "its transport is neither TCP nor RDMA";
	if (record->adrfam != NVMF_ADDR_FAMILY_IP4 && record->adrfam != NVMF_ADDR_FAMILY_IP6)
		return "its address is neither IPv4 nor IPv6";
	snprintf(trid->trtype, sizeof(trid->trtype),
		 record->trtype == NVMF_TRTYPE_TCP ? "TCP" : "RDMA");
	snprintf(trid->adrfam, sizeof(trid->adrfam),
		 record->adrfam == NVMF_ADDR_FAMILY_IP4 ? "IPv4" : "IPv6");
	if (!take_text(trid->traddr, sizeof(trid->traddr), record->traddr,
		       sizeof(record->traddr)) ||
	    !take_text(trid->trsvcid, sizeof(trid->trsvcid), record->trsvcid,
		       sizeof(record->trsvcid)))
		return "its address is malformed";
	entry->needs_tls = (record->treq & TREQ_SECURE_MASK) == NVMF_TREQ_REQUIRED;
	return NULL;
}

static int check_header(const struct nvmf_discovery_log *header)
{
	if (header->recfmt != 0)
		return core_fail(-EBADMSG, "the log has record format %u, and only 0 is known",
				 header->recfmt);
	if (header->numrec > NVMF_DISCOVERY_MAX_ENTRIES)
		return core_fail(-E2BIG,
				 "the log has %" PRIu64 " records, and the limit is %d; show this "
				 "host fewer subsystems",
				 (uint64_t)header->numrec, NVMF_DISCOVERY_MAX_ENTRIES);
	return 0;
}

int nvmf_discovery_parse(const void *log, size_t size, struct nvmf_discovery **parsed)
{
	struct nvmf_discovery_log header;
	struct nvmf_disc_log_entry record;
	struct nvmf_discovery *result;
	int rc;

	if (size < sizeof(header))
		return core_fail(-EBADMSG, "the log has no header");
	memcpy(&header, log, sizeof(header));
	if ((rc = check_header(&header)) < 0)
		return rc;
	if (header.numrec > (size - sizeof(header)) / sizeof(record))
		return core_fail(-EBADMSG, "the log is shorter than its header says");
	if (!(result = calloc(1, sizeof(*result) + header.numrec * sizeof(result->entries[0]))))
		return core_fail(-ENOMEM, "out of memory for the log");
	result->generation = header.genctr;
	result->count = header.numrec;
	for (size_t i = 0; i < result->count; i++) {
		memcpy(&record, (const char *)log + sizeof(header) + i * sizeof(record),
		       sizeof(record));
		result->entries[i].refusal = parse_record(&record, &result->entries[i]);
	}
	*parsed = result;
	return 0;
}

static int get_log(struct nvme_ctrlr *ctrlr, void *log, size_t size)
{
	return nvme_ctrlr_get_log(ctrlr, NVME_LOG_LID_DISCOVER, 0, 0, log, size);
}

int nvmf_discovery_read(struct nvme_ctrlr *ctrlr, struct nvmf_discovery **parsed)
{
	struct nvmf_discovery_log before, after;
	int rc = get_log(ctrlr, &before, sizeof(before));

	for (int i = 0; i < READ_ATTEMPTS; i++, before = after) {
		if (rc < 0 || (rc = check_header(&before)) < 0)
			return rc;

		size_t size = sizeof(before) + before.numrec * sizeof(before.entries[0]);
		CORE_AUTO_FREE void *log = malloc(size);

		if (!log)
			return core_fail(-ENOMEM, "out of memory for the log");
		if ((rc = get_log(ctrlr, log, size)) < 0 ||
		    (rc = get_log(ctrlr, &after, sizeof(after))) < 0)
			return rc;
		/* A long log comes in parts, which fit together only if nothing changed. */
		if (after.genctr == before.genctr && after.numrec == before.numrec)
			return nvmf_discovery_parse(log, size, parsed);
	}
	return core_fail(-EAGAIN, "the log changed each time that it was read");
}
