/* The parsers of the discovery log and the ANA log, on whatever a target may send. */
#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "nvmf_initiator/nvmf_initiator.h"
#include "tests/fuzz/fuzz.h"

static void check_text(const char *text, size_t room)
{
	assert(strnlen(text, room) < room && *text);
	for (; *text; text++)
		assert((uint8_t)*text >= ' ');
}

static void parse_discovery(const void *log, size_t size)
{
	CORE_AUTO_FREE struct nvmf_discovery *parsed = NULL;

	if (nvmf_discovery_parse(log, size, &parsed) < 0)
		return;
	assert((parsed->count + 1) * sizeof(struct nvmf_disc_log_entry) <= size);
	for (size_t i = 0; i < parsed->count; i++) {
		const struct nvme_transport_id *trid = &parsed->entries[i].trid;

		if (parsed->entries[i].refusal)
			continue;
		assert(!strcmp(trid->trtype, "TCP") || !strcmp(trid->trtype, "RDMA"));
		check_text(trid->subnqn, NVMF_NQN_SIZE + 1);
		check_text(trid->traddr, sizeof(trid->traddr));
		check_text(trid->trsvcid, sizeof(trid->trsvcid));
	}
}

/* Records are mostly padding, so short inputs are also repeated over one, under a good header. */
static void parse_as_record(const uint8_t *data, size_t size)
{
	const size_t length = sizeof(struct nvmf_disc_log_entry);
	CORE_AUTO_FREE struct nvmf_discovery_log *log = calloc(2, length);

	log->numrec = 1;
	for (size_t at = 0; size && at < length; at += size)
		memcpy((uint8_t *)log->entries + at, data, CORE_MIN(size, length - at));
	parse_discovery(log, 2 * length);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	int state = nvme_ana_log_find(data, size, 1, 2);

	assert(state == -EBADMSG || state == 0 || nvme_ana_state_name(state));
	/* Whether a log is malformed does not depend on what is looked for in it. */
	assert((state < 0) == (nvme_ana_log_find(data, size, 0, 0) < 0));
	parse_discovery(data, size);
	parse_as_record(data, size);
	return 0;
}
