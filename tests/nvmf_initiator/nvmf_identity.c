/* How a target's address is spelled, and who the host says it is. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "nvmf_initiator/fabrics.h"
#include "tests/harness/unit.h"

#define ID "0a1b2c3d-0000-4000-8000-00000000abcd"

static struct nvme_options options;

static int normalize(const char *adrfam, const char *traddr, const char *trsvcid)
{
	struct nvme_transport_id *trid = &options.trid;

	*trid = (struct nvme_transport_id){
		.trtype = "TCP", .subnqn = "nqn.a:B", .hostnqn = "nqn.a:host", .hostid = { 1 }
	};
	snprintf(trid->adrfam, sizeof trid->adrfam, "%s", adrfam);
	snprintf(trid->traddr, sizeof trid->traddr, "%s", traddr);
	snprintf(trid->trsvcid, sizeof trid->trsvcid, "%s", trsvcid);
	return nvmf_normalize(&options);
}

UNIT_TEST(test_equal_addresses_are_spelled_alike)
{
	static const char *const cases[][6] = {
		{ "", "192.0.2.1", "", "IPv4", "192.0.2.1", "4420" },
		{ "ipv4", "192.0.2.1", "04421", "IPv4", "192.0.2.1", "4421" },
		{ "", "[2001:DB8:0:0::01]", "1", "IPv6", "2001:db8::1", "1" },
		{ "IPV6", "FE80::1%Eth0", "65535", "IPv6", "fe80::1%Eth0", "65535" },
		{ "", "Store-1.Example", "", "", "store-1.example", "4420" },
		{ "ipv6", "store", "", "IPv6", "store", "4420" },
	};

	for (size_t i = 0; i < CORE_ARRAY_SIZE(cases); i++) {
		CU_ASSERT_EQUAL(normalize(cases[i][0], cases[i][1], cases[i][2]), 0);
		CU_ASSERT_STRING_EQUAL(options.trid.adrfam, cases[i][3]);
		CU_ASSERT_STRING_EQUAL(options.trid.traddr, cases[i][4]);
		CU_ASSERT_STRING_EQUAL(options.trid.trsvcid, cases[i][5]);
		CU_ASSERT_STRING_EQUAL(options.trid.subnqn, "nqn.a:B");
	}
}

UNIT_TEST(test_bad_address_is_refused_by_its_field)
{
	static const char *const cases[][4] = {
		{ "ib", "192.0.2.1", "", "adrfam 'ib'" },
		{ "IPv6", "192.0.2.1", "", "not an IPv6" },
		{ "IPv4", "::1", "", "not an IPv4" },
		{ "", "", "", "traddr ''" },
		{ "", "192.0.2.1:4420", "", "without a port" },
		{ "", "192.0.2.010", "", "traddr" },
		{ "", "192.0.2.256", "", "traddr" },
		{ "", "[store]", "", "traddr" },
		{ "", "a b", "", "traddr" },
		{ "", "store", "0", "trsvcid '0'" },
		{ "", "store", "65536", "trsvcid" },
		{ "", "store", "-1", "trsvcid" },
		{ "", "store", "44x", "trsvcid" },
	};

	for (size_t i = 0; i < CORE_ARRAY_SIZE(cases); i++) {
		CU_ASSERT_EQUAL(normalize(cases[i][0], cases[i][1], cases[i][2]), -EINVAL);
		CU_ASSERT_PTR_NOT_NULL(strstr(core_error(), cases[i][3]));
	}
}

/* Identifies a host whose /etc has these files, where NULL is none. */
static int identify(struct nvme_transport_id *trid, const char *machine, const char *hostid,
		    const char *hostnqn)
{
	const char *names[] = { "machine-id", "nvme/hostid", "nvme/hostnqn", "nvme", "" };
	const char *texts[] = { machine, hostid, hostnqn };
	char etc[] = "/tmp/ferrule-XXXXXX", paths[CORE_ARRAY_SIZE(names)][64];

	CU_ASSERT_PTR_NOT_NULL_FATAL(mkdtemp(etc));
	for (size_t i = 0; i < CORE_ARRAY_SIZE(names); i++)
		snprintf(paths[i], sizeof paths[i], "%s/%s", etc, names[i]);
	mkdir(paths[3], 0700);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(texts); i++) {
		FILE *file = texts[i] ? fopen(paths[i], "w") : NULL;

		if (file) {
			fputs(texts[i], file);
			fclose(file);
		}
	}
	*trid = (struct nvme_transport_id){ 0 };

	int rc = nvmf_host_identify(trid, etc);

	for (size_t i = 0; i < CORE_ARRAY_SIZE(names); i++)
		remove(paths[i]);
	return rc;
}

UNIT_TEST(test_host_is_who_nvme_cli_says_however_the_files_were_saved)
{
	struct nvme_transport_id trid;
	uuid_t id;

	uuid_parse(ID, id);
	CU_ASSERT_EQUAL(identify(&trid, "1\n",
				 "\xef\xbb\xbf 0A1B2C3D-0000-4000-8000-00000000ABCD\r\n",
				 "# ours\r\n\r\nnqn.2014-08.org.example:Host # since May\r\n"),
			0);
	CU_ASSERT_STRING_EQUAL(trid.hostnqn, "nqn.2014-08.org.example:Host");
	CU_ASSERT_EQUAL(uuid_compare(trid.hostid, id), 0);
	CU_ASSERT_EQUAL(identify(&trid, "1\n", ID, "\n"), 0);
	CU_ASSERT_STRING_EQUAL(trid.hostnqn, "nqn.2014-08.org.nvmexpress:uuid:" ID);
}

UNIT_TEST(test_host_without_files_is_named_for_its_machine)
{
	struct nvme_transport_id one, other;

	/* Targets list this name, so no release may derive another. */
	CU_ASSERT_EQUAL(identify(&one, "0123456789abcdef0123456789abcdef\n", NULL, NULL), 0);
	CU_ASSERT_STRING_EQUAL(
		one.hostnqn,
		"nqn.2014-08.org.nvmexpress:uuid:69470698-1356-54a2-b7c8-bb20665976ab");
	CU_ASSERT_EQUAL(identify(&other, "1123456789abcdef0123456789abcdef\n", NULL, NULL), 0);
	CU_ASSERT_STRING_NOT_EQUAL(one.hostnqn, other.hostnqn);
	CU_ASSERT(identify(&one, NULL, NULL, NULL) == 0 && identify(&other, "", NULL, NULL) == 0);
	CU_ASSERT_STRING_EQUAL(one.hostnqn, other.hostnqn);
}

UNIT_TEST(test_ambiguous_host_file_is_refused_by_name)
{
	struct nvme_transport_id trid;
	char too_long[NVMF_NQN_SIZE + 2] = "";

	memset(too_long, 'n', sizeof too_long - 1);
	CU_ASSERT(identify(&trid, NULL, "seven", NULL) < 0 && strstr(core_error(), "nvme/hostid"));
	CU_ASSERT(identify(&trid, NULL, ID, "a\nb\n") < 0 && strstr(core_error(), "nvme/hostnqn"));
	CU_ASSERT(identify(&trid, NULL, ID, too_long) < 0 && strstr(core_error(), "223 bytes"));
}

UNIT_TEST(test_each_host_nqn_has_an_id_of_its_own)
{
	struct nvme_transport_id own = { 0 }, named = { 0 }, other = { .hostnqn = "nqn.a:b" },
				 again = other;

	CU_ASSERT_EQUAL(nvmf_host_identify(&own, "/nonexistent"), 0);
	memcpy(named.hostnqn, own.hostnqn, sizeof named.hostnqn);
	CU_ASSERT_EQUAL(nvmf_host_identify(&named, "/nonexistent") |
				nvmf_host_identify(&other, "/nonexistent") |
				nvmf_host_identify(&again, "/nonexistent") |
				nvmf_host_identify(&again, "/nonexistent"),
			0);
	CU_ASSERT(!uuid_compare(named.hostid, own.hostid) &&
		  uuid_compare(other.hostid, own.hostid));
	CU_ASSERT_EQUAL(uuid_compare(other.hostid, again.hostid), 0);
}
