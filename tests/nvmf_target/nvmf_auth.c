/* The target's DH-HMAC-CHAP against a host that errs: alone, with this file as its queue pair. */
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "nvmf_common/dhchap.h"
#include "nvmf_target/transport.h"
#include "tests/harness/unit.h"

#define KEY "DHHC-1:00:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:"
#define HASH_SIZE 32

static bool admitted, rejected;

void nvmf_qpair_admit(struct nvmf_qpair *qpair)
{
	admitted = true;
}

void nvmf_qpair_reject(struct nvmf_qpair *qpair, const char *why)
{
	rejected = true;
}

struct host {
	struct nvmf_qpair qpair;
	struct dhchap chap;
	struct dhchap_message in;
	int key_fd;
};

static void host_open(struct host *host)
{
	struct nvmf_qpair *qpair = &host->qpair;

	*host = (struct host){
		.qpair = { .hostnqn = "nqn.host",
			   .subnqn = "nqn.disk",
			   .dhchap_digests = 0xe,
			   .dhchap_dhgroups = 1 },
		.chap = { qpair->hostnqn, qpair->subnqn, .transaction = 7, .hash = nvmf_hash(1),
			  .hash_size = HASH_SIZE },
		.key_fd = memfd_create("key", 0),
	};
	CU_ASSERT_FATAL(write(host->key_fd, KEY, strlen(KEY)) == strlen(KEY));
	snprintf(qpair->keys.dhchap.path, NVME_TEXT_MAX, "/proc/self/fd/%d", host->key_fd);
	qpair->keys.dhchap_ctrlr = qpair->keys.dhchap;
	CU_ASSERT_FATAL(nvmf_secret_read(&qpair->keys.dhchap, "", &host->chap.host_secret) == 0);
	admitted = rejected = false;
}

static void host_close(struct host *host)
{
	nvmf_auth_release(&host->qpair);
	core_close(&host->key_fd);
}

/* In a buffer of just that size, so that a sanitizer sees any access past it. */
static uint16_t transfer(struct host *host, uint8_t fctype, struct dhchap_message *message,
			 size_t size)
{
	CORE_AUTO_FREE uint8_t *data = memcpy(malloc(size), message, size);
	struct nvmf_request request = {
		.sqe = { .opcode = nvme_admin_fabrics,
			 .fctype = fctype,
			 .cdw10 = DHCHAP_SECURITY_PROTOCOL,
			 .cdw11 = size },
		.length = size,
		.data = data,
		.qpair = &host->qpair,
	};
	uint16_t status = nvmf_auth_execute(&request);

	memcpy(message, data, size);
	return status;
}

static uint16_t fetch(struct host *host)
{
	host->in = (struct dhchap_message){ 0 };
	return transfer(host, nvme_fabrics_type_auth_receive, &host->in, sizeof host->in);
}

static void give(struct host *host, struct dhchap_message message)
{
	CU_ASSERT(transfer(host, nvme_fabrics_type_auth_send, &message, sizeof message) == 0);
}

static struct dhchap_message offer(void)
{
	return (struct dhchap_message){
		.transaction = 7,
		.negotiate = { .protocol_count = 1,
			       .protocol = 1,
			       .hash_count = 1,
			       .group_count = 1,
			       .hashes = { 1 } },
	};
}

/* The right answer to the challenge in `in`. */
static struct dhchap_message answer(const struct host *host, bool mutual)
{
	struct dhchap_message reply = {
		.kind = DHCHAP_REPLY, .transaction = 7, .hash_size = HASH_SIZE, .mutual = mutual
	};

	CU_ASSERT(dhchap_respond(&host->chap, true, host->in.values, host->in.sequence,
				 reply.values));
	return reply;
}

static void get_challenge(struct host *host)
{
	give(host, offer());
	CU_ASSERT(fetch(host) == 0 && host->in.kind == DHCHAP_CHALLENGE);
}

static bool fails(struct host *host)
{
	return fetch(host) == 0 && host->in.kind == DHCHAP_FAILURE1 && rejected && !admitted;
}

static const struct dhchap_message success2 = { .kind = DHCHAP_SUCCESS2, .transaction = 7 };

UNIT_TEST(host_is_admitted_only_at_the_last_step)
{
	for (int mutual = 0; mutual < 2; mutual++) {
		CORE_CLEANUP(host_close) struct host host;

		host_open(&host);
		get_challenge(&host);
		give(&host, answer(&host, mutual));
		CU_ASSERT(!admitted);
		CU_ASSERT(fetch(&host) == 0 && host.in.kind == DHCHAP_SUCCESS1 &&
			  admitted == !mutual);
		if (mutual)
			give(&host, success2);
		CU_ASSERT(admitted && !rejected);
	}
}

UNIT_TEST(connection_gets_one_guess)
{
	CORE_CLEANUP(host_close) struct host host;

	host_open(&host);
	get_challenge(&host);

	struct dhchap_message right = answer(&host, false), wrong = right;

	wrong.values[HASH_SIZE - 1] ^= 1;
	give(&host, wrong);
	give(&host, right);
	give(&host, offer());
	CU_ASSERT(fails(&host));
}

UNIT_TEST(answer_to_an_earlier_challenge_fails)
{
	CORE_CLEANUP(host_close) struct host host;

	host_open(&host);
	get_challenge(&host);

	struct dhchap_message stale = answer(&host, false);

	get_challenge(&host);
	give(&host, stale);
	CU_ASSERT(fails(&host));
}

UNIT_TEST(target_does_not_answer_its_own_challenge)
{
	CORE_CLEANUP(host_close) struct host host;

	host_open(&host);
	get_challenge(&host);

	struct dhchap_message reply = answer(&host, true);

	memcpy(reply.values + HASH_SIZE, host.in.values, HASH_SIZE);
	give(&host, reply);
	CU_ASSERT(fails(&host));
}

UNIT_TEST(no_order_or_damage_of_messages_admits_a_host_with_another_key)
{
	for (unsigned history = 0; history < 2000; history++) {
		CORE_CLEANUP(host_close) struct host host;

		host_open(&host);
		host.chap.host_secret.bytes[0] ^= 1;
		if (unit_random(2))
			get_challenge(&host);
		for (unsigned step = 0; step < 6 && !rejected; step++) {
			struct dhchap_message choices[] = { offer(), answer(&host, unit_random(2)),
							    success2, host.in };
			struct dhchap_message *message =
				&choices[unit_random(CORE_ARRAY_SIZE(choices))];

			if (unit_random(3) == 0)
				((uint8_t *)message)[unit_random(20)] = unit_random(256);
			transfer(&host,
				 unit_random(3) ? nvme_fabrics_type_auth_send
						: nvme_fabrics_type_auth_receive,
				 message, unit_random(2) ? sizeof *message : 1 + unit_random(100));
			if (unit_random(2))
				fetch(&host);
		}
		CU_ASSERT_FATAL(!admitted);
	}
}
