/* The parsers of the ANA log and the discovery log. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "nvmf_initiator/nvmf_initiator.h"
#include "tests/harness/unit.h"

/* ---- ANA ---- */

#define ANA_HEADER(groups) 7, 0, groups, 0
#define ANA_GROUP(id, count, state) id, count, 3, 0, state, 0, 0, 0

static const uint32_t ana_log[] = {
	ANA_HEADER(3),
	ANA_GROUP(1, 2, NVME_ANA_STATE_OPTIMIZED),
	1,
	5,
	ANA_GROUP(2, 0, NVME_ANA_STATE_INACCESSIBLE),
	ANA_GROUP(9, 1, 0xf0 | NVME_ANA_STATE_CHANGE),
	3,
};

UNIT_TEST(ana_state_is_that_of_the_group_that_lists_the_namespace)
{
	CU_ASSERT_EQUAL(nvme_ana_log_find(ana_log, sizeof(ana_log), 5, 2),
			NVME_ANA_STATE_OPTIMIZED);
	CU_ASSERT_EQUAL(nvme_ana_log_find(ana_log, sizeof(ana_log), 3, 1), NVME_ANA_STATE_CHANGE);
}

UNIT_TEST(unlisted_namespace_has_the_state_of_its_own_group_or_none)
{
	CU_ASSERT_EQUAL(nvme_ana_log_find(ana_log, sizeof(ana_log), 4, 2),
			NVME_ANA_STATE_INACCESSIBLE);
	CU_ASSERT_EQUAL(nvme_ana_log_find(ana_log, sizeof(ana_log), 4, 7), 0);
}

UNIT_TEST(ana_log_that_is_cut_anywhere_is_refused)
{
	for (size_t size = 1; size < sizeof(ana_log); size++) {
		CORE_AUTO_FREE void *exact = memcpy(malloc(size), ana_log, size);

		CU_ASSERT_EQUAL(nvme_ana_log_find(exact, size, 1, 1), -EBADMSG);
	}
}

UNIT_TEST(ana_log_with_a_bad_group_state_or_count_is_refused)
{
	const uint32_t logs[][13] = {
		{ ANA_HEADER(1), ANA_GROUP(0, 1, NVME_ANA_STATE_OPTIMIZED), 1 },
		{ ANA_HEADER(1), ANA_GROUP(1, 1, 0), 1 },
		{ ANA_HEADER(1), ANA_GROUP(1, 1, 5), 1 },
		{ ANA_HEADER(1), ANA_GROUP(1, 0x40000001, NVME_ANA_STATE_OPTIMIZED), 1 },
		{ ANA_HEADER(0xffff), ANA_GROUP(1, 1, NVME_ANA_STATE_OPTIMIZED), 1 },
	};

	for (size_t i = 0; i < CORE_ARRAY_SIZE(logs); i++)
		CU_ASSERT_EQUAL(nvme_ana_log_find(logs[i], sizeof(logs[i]), 1, 1), -EBADMSG);
}

/* ---- Discovery ---- */

static const struct nvmf_disc_log_entry good_record = {
	.trtype = NVMF_TRTYPE_TCP,
	.adrfam = NVMF_ADDR_FAMILY_IP6,
	.subtype = NVME_NQN_NVME,
	.treq = NVMF_TREQ_NOT_REQUIRED | NVMF_TREQ_DISABLE_SQFLOW,
	.trsvcid = "4420                            ",
	.subnqn = "nqn.2014-08.org.example:pool",
	.traddr = "2001:db8::5   ",
};

static size_t size_of_log(size_t count)
{
	return sizeof(struct nvmf_discovery_log) + count * sizeof(good_record);
}

static struct nvmf_discovery_log *good_log(size_t count)
{
	struct nvmf_discovery_log *log = calloc(1, size_of_log(count));

	log->genctr = 41;
	log->numrec = count;
	for (size_t i = 0; i < count; i++)
		log->entries[i] = good_record;
	return log;
}

UNIT_TEST(discovery_records_lose_their_padding)
{
	CORE_AUTO_FREE struct nvmf_discovery_log *log = good_log(2);
	CORE_AUTO_FREE struct nvmf_discovery *parsed = NULL;

	log->entries[1].trtype = NVMF_TRTYPE_RDMA;
	log->entries[1].subtype = NVME_NQN_DISC;
	CU_ASSERT_EQUAL_FATAL(nvmf_discovery_parse(log, size_of_log(2), &parsed), 0);
	CU_ASSERT(parsed->generation == 41 && parsed->count == 2 && !parsed->entries[0].refusal);
	CU_ASSERT_STRING_EQUAL(parsed->entries[0].trid.trtype, "TCP");
	CU_ASSERT_STRING_EQUAL(parsed->entries[0].trid.adrfam, "IPv6");
	CU_ASSERT_STRING_EQUAL(parsed->entries[0].trid.traddr, "2001:db8::5");
	CU_ASSERT_STRING_EQUAL(parsed->entries[0].trid.trsvcid, "4420");
	CU_ASSERT_STRING_EQUAL(parsed->entries[0].trid.subnqn, good_record.subnqn);
	CU_ASSERT_STRING_EQUAL(parsed->entries[1].trid.trtype, "RDMA");
	CU_ASSERT_EQUAL(parsed->entries[1].subtype, NVME_NQN_DISC);
}

UNIT_TEST(bad_discovery_record_is_refused_alone)
{
	static const char *const causes[] = { "transport", "IPv4",    "kind",	"NQN",
					      "address",   "address", "address" };
	const size_t bad = CORE_ARRAY_SIZE(causes);
	CORE_AUTO_FREE struct nvmf_discovery_log *log = good_log(bad + 1);
	CORE_AUTO_FREE struct nvmf_discovery *parsed = NULL;

	log->entries[0].trtype = NVMF_TRTYPE_UNSPECIFIED;
	log->entries[1].adrfam = NVMF_ADDR_FAMILY_FC;
	log->entries[2].subtype = 4;
	log->entries[bad].treq = NVMF_TREQ_REQUIRED | NVMF_TREQ_DISABLE_SQFLOW;
	memset(log->entries[3].subnqn, 'n', NVMF_NQN_SIZE + 1);
	memset(log->entries[4].traddr, '1', NVMF_TRADDR_SIZE);
	log->entries[5].traddr[3] = '\n';
	memset(log->entries[6].trsvcid, ' ', NVMF_TRSVCID_SIZE);
	CU_ASSERT_EQUAL_FATAL(nvmf_discovery_parse(log, size_of_log(bad + 1), &parsed), 0);
	for (size_t i = 0; i < bad; i++)
		CU_ASSERT(parsed->entries[i].refusal &&
			  strstr(parsed->entries[i].refusal, causes[i]));
	CU_ASSERT_PTR_NULL(parsed->entries[bad].refusal);
	CU_ASSERT(parsed->entries[bad].needs_tls);
}

UNIT_TEST(discovery_header_is_checked_against_the_size_and_the_limit)
{
	const size_t most = NVMF_DISCOVERY_MAX_ENTRIES;
	CORE_AUTO_FREE struct nvmf_discovery_log *log = good_log(most + 1);
	CORE_AUTO_FREE struct nvmf_discovery *parsed = NULL;

	CU_ASSERT_EQUAL(nvmf_discovery_parse(log, size_of_log(most + 1), &parsed), -E2BIG);
	log->numrec = 1ULL << 54; /* times the size of a record, it is 0 */
	CU_ASSERT_EQUAL(nvmf_discovery_parse(log, size_of_log(most), &parsed), -E2BIG);
	log->numrec = most;
	CU_ASSERT_EQUAL(nvmf_discovery_parse(log, size_of_log(0) - 1, &parsed), -EBADMSG);
	CU_ASSERT_EQUAL(nvmf_discovery_parse(log, size_of_log(most) - 1, &parsed), -EBADMSG);
	log->recfmt = 1;
	CU_ASSERT_EQUAL(nvmf_discovery_parse(log, size_of_log(most), &parsed), -EBADMSG);
	log->recfmt = 0;
	CU_ASSERT_EQUAL(nvmf_discovery_parse(log, size_of_log(most), &parsed), 0);
}
