/* Deriving TLS's keys, and sessions over a pair of sockets. */
#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "nvmf_common/tls_session.h"
#include "tests/harness/unit.h"

#define HOST "nqn.2014-08.org.example:host"
#define DISK "nqn.2014-08.org.example:disk"
/* The bytes 0 to 31 and 47. */
#define BODY32 "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR"
#define BODY48 "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8gISIjJCUmJygpKissLS4vcSEgBQ=="
#define KEY32 "NVMeTLSkey-1:01:" BODY32 ":"
#define KEY48 "NVMeTLSkey-1:02:" BODY48 ":"

static int make_key(const char *text, struct nvme_key *key)
{
	int fd = memfd_create("key", 0);

	CU_ASSERT_FATAL(write(fd, text, strlen(text)) == (ssize_t)strlen(text));
	*key = (struct nvme_key){ .name = "key0" };
	snprintf(key->path, sizeof key->path, "/proc/self/fd/%d", fd);
	return fd;
}

static int derive(const char *text, const char *hostnqn, enum nvmf_psk_form form,
		  struct nvmf_psk *psk)
{
	struct nvme_key key;
	CORE_AUTO_CLOSE int fd = make_key(text, &key);

	return nvmf_psk_derive(&key, hostnqn, DISK, form, psk);
}

/* The answers were worked out apart from Ferrule, with Python's hmac. */
UNIT_TEST(each_form_derives_the_known_identity_and_key)
{
	static const struct {
		const char *text;
		enum nvmf_psk_form form;
		const char *identity;
		uint64_t key_start;
	} cases[] = {
		{ "NVMeTLSkey-1:01:" BODY32 ":", NVMF_PSK_V1,
		  "NVMe1R01 " HOST " " DISK " rgCIzI93cCVJvKj3FRz+OQ90az0i9WIFieeHGQ3UOP4=",
		  0xef49816e3dfbe048 },
		{ "NVMeTLSkey-1:01:" BODY32 ":", NVMF_PSK_V0, "NVMe0R01 " HOST " " DISK,
		  0xa67c4d582c85532c },
		{ "NVMeTLSkey-1:00:" BODY32 ":", NVMF_PSK_V0, "NVMe0R01 " HOST " " DISK,
		  0x548d56c57d2ba208 },
		{ "NVMeTLSkey-1:02:" BODY48 ":", NVMF_PSK_V1,
		  "NVMe1R02 " HOST " " DISK
		  " +pNKFZl0cO8kTG+hJa9Nc69uBVz026mlwHp1aOA7KIJ02DGuFGcpARs7bTkqLGo2",
		  0x69a20e589b1abf27 },
		{ "NVMeTLSkey-1:01:" BODY32 ":", NVMF_PSK_V1_LEGACY,
		  "NVMe1R01 " HOST " " DISK " X3b/t6G8z+xObHWgMZnW7jqv4kOymhh1SkBKQfHCwHk=",
		  0x57c5c9d07c04edf4 },
		{ "NVMeTLSkey-1:02:" BODY48 ":", NVMF_PSK_V0_LEGACY, "NVMe0R02 " HOST " " DISK,
		  0x1f9a746f8c568927 },
	};

	for (size_t i = 0; i < CORE_ARRAY_SIZE(cases); i++) {
		struct nvmf_psk psk;
		uint64_t start = htobe64(cases[i].key_start);

		CU_ASSERT_FATAL(derive(cases[i].text, HOST, cases[i].form, &psk) == 0);
		CU_ASSERT_STRING_EQUAL(psk.identity, cases[i].identity);
		CU_ASSERT(memcmp(psk.key.bytes, &start, sizeof start) == 0);
	}
}

UNIT_TEST(key_of_another_kind_or_names_that_are_too_long_are_refused)
{
	char longest[NVMF_NQN_SIZE + 1] = { 0 };
	struct nvmf_psk psk;

	CU_ASSERT(derive("DHHC-1:00:" BODY32 ":", HOST, NVMF_PSK_V1, &psk) == -EINVAL &&
		  strstr(core_error(), "gen-tls-key") && !strstr(core_error(), "AAECAw"));
	CU_ASSERT(derive("NVMeTLSkey-1:03:" BODY32 ":", HOST, NVMF_PSK_V1, &psk) == -EINVAL);
	CU_ASSERT(derive("\xef\xbb\xbf# mine\r\n" KEY32 "\r\n", HOST, NVMF_PSK_V1, &psk) == 0);
	memset(longest, 'n', NVMF_NQN_SIZE);
	CU_ASSERT(derive(KEY48, longest, NVMF_PSK_V0, &psk) == -ENAMETOOLONG);
	CU_ASSERT(derive(KEY48, longest, NVMF_PSK_V1, &psk) == 0);
}

struct pair {
	int fds[2];
	struct nvmf_tls *host, *target;
	struct nvme_key key;
	int key_fd;
	bool retried; /* the target asks for another key share */
};

static void pair_close(struct pair *pair)
{
	nvmf_tls_destroy(pair->host);
	nvmf_tls_destroy(pair->target);
	core_close(&pair->fds[0]);
	core_close(&pair->fds[1]);
	core_close(&pair->key_fd);
}

static bool find(void *arg, const char *hostnqn, const char *subnqn, struct nvme_key *key)
{
	*key = ((struct pair *)arg)->key;
	return strcmp(hostnqn, HOST) == 0 && strcmp(subnqn, DISK) == 0;
}

static void pair_start(struct pair *pair, const char *host_key, const char *hostnqn,
		       enum nvmf_psk_form form, const char *target_key)
{
	struct nvmf_psk psk;

	pair->key_fd = make_key(target_key, &pair->key);
	CU_ASSERT_FATAL(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair->fds) == 0 &&
			derive(host_key, hostnqn, form, &psk) == 0 &&
			nvmf_tls_connect(pair->fds[0], &psk, &pair->host) == 0 &&
			nvmf_tls_accept(pair->fds[1], find, pair, &pair->target) == 0);
	if (pair->retried)
		CU_ASSERT(SSL_set1_groups_list(pair->target->ssl, "P-384"));
}

/* Returns the result of the target's handshake. */
static int pair_open(struct pair *pair, const char *host_key, const char *hostnqn,
		     enum nvmf_psk_form form, const char *target_key)
{
	int rc = 1;

	pair_start(pair, host_key, hostnqn, form, target_key);
	for (unsigned turn = 0; rc > 0; turn++) {
		CU_ASSERT_FATAL(turn < 10 && nvmf_tls_handshake(pair->host) >= 0);
		rc = nvmf_tls_handshake(pair->target);
	}
	return rc;
}

UNIT_TEST(target_takes_each_form_with_each_hash)
{
	static const char *const keys[] = { KEY32, KEY48, "NVMeTLSkey-1:00:" BODY32 };

	for (unsigned i = 0; i < 2 * NVMF_PSK_FORMS * CORE_ARRAY_SIZE(keys); i++) {
		CORE_CLEANUP(pair_close) struct pair pair = { .retried = i % 2 };
		const char *key = keys[i / 2 / NVMF_PSK_FORMS];

		CU_ASSERT_FATAL(pair_open(&pair, key, HOST, i / 2 % NVMF_PSK_FORMS, key) == 0);
		CU_ASSERT_STRING_EQUAL(nvmf_tls_claim(pair.target)->hostnqn, HOST);
		CU_ASSERT_STRING_EQUAL(nvmf_tls_claim(pair.target)->subnqn, DISK);
	}
}

static bool is_refused(const char *key, const char *hostnqn, enum nvmf_psk_form form,
		       const char *cause)
{
	CORE_CLEANUP(pair_close) struct pair pair = { 0 };

	return pair_open(&pair, key, hostnqn, form, KEY32) == -EKEYREJECTED &&
	       strstr(core_error(), cause) && nvmf_tls_handshake(pair.host) == -EKEYREJECTED;
}

UNIT_TEST(wrong_key_or_host_is_refused_with_the_cause)
{
	CU_ASSERT(is_refused(KEY32, "nqn.other", NVMF_PSK_V1, "host nqn.other has no TLS key"));
	CU_ASSERT(is_refused(KEY48, HOST, NVMF_PSK_V0, "another TLS key than key0"));
	CU_ASSERT(is_refused("NVMeTLSkey-1:00:" BODY32, HOST, NVMF_PSK_V1, "another TLS key"));
	CU_ASSERT(is_refused("NVMeTLSkey-1:00:" BODY32, HOST, NVMF_PSK_V0, "another TLS key"));
}

UNIT_TEST(hello_with_any_byte_of_its_keys_changed_is_refused)
{
	enum { EXTENSION_SIZE = sizeof "NVMe0R01 " HOST " " DISK - 1 + 2 + 2 + 4 + 2 + 1 + 32 };

	for (unsigned back = 1; back <= EXTENSION_SIZE; back++) {
		CORE_CLEANUP(pair_close) struct pair pair = { 0 };
		uint8_t hello[4096];

		pair_start(&pair, KEY32, HOST, NVMF_PSK_V0, KEY32);
		CU_ASSERT_FATAL(nvmf_tls_handshake(pair.host) > 0);

		ssize_t size = read(pair.fds[1], hello, sizeof hello);

		CU_ASSERT_FATAL(size > EXTENSION_SIZE);
		hello[size - back] ^= 1 + unit_random(255);
		CU_ASSERT(write(pair.fds[0], hello, size) == size);
		CU_ASSERT(nvmf_tls_handshake(pair.target) == -EKEYREJECTED);
	}
}

/* Cuts the start of a buffer into some vectors, of all sizes. */
static unsigned scatter(struct iovec vectors[8], uint8_t *bytes, size_t size)
{
	unsigned count = 0;

	for (unsigned most = 1 + unit_random(8); size && count < most; count++) {
		size_t length = 1 + unit_random(1ULL << unit_random(18));

		vectors[count] = (struct iovec){ bytes, CORE_MIN(length, size) };
		bytes += vectors[count].iov_len;
		size -= vectors[count].iov_len;
	}
	return count;
}

UNIT_TEST(peer_can_read_exactly_the_bytes_that_count_as_taken)
{
	CORE_CLEANUP(pair_close) struct pair pair = { 0 };
	const size_t total = 4 * CORE_MIB;
	CORE_AUTO_FREE uint8_t *out = malloc(total);
	CORE_AUTO_FREE uint8_t *in = calloc(1, total);
	size_t sent = 0, received = 0;
	struct iovec vectors[8];
	ssize_t size;

	unit_random_fill(out, total);
	CU_ASSERT_FATAL(pair_open(&pair, KEY32, HOST, NVMF_PSK_V1, KEY32) == 0);
	setsockopt(pair.fds[0], SOL_SOCKET, SO_SNDBUF, &(int){ 12000 }, sizeof(int));
	while (received < total) {
		for (unsigned i = 1 + unit_random(3); i && sent < total; i--) {
			size = nvmf_tls_send(pair.host, vectors,
					     scatter(vectors, out + sent, total - sent));
			CU_ASSERT_FATAL(size > 0 || errno == EAGAIN);
			sent += CORE_MAX(size, 0);
		}
		do {
			size = nvmf_tls_receive(pair.target, vectors,
						scatter(vectors, in + received, total - received));
			received += CORE_MAX(size, 0);
		} while (size > 0 && received < total);
		CU_ASSERT_FATAL((size > 0 || errno == EAGAIN) && received == sent);
	}
	CU_ASSERT(memcmp(in, out, total) == 0);
	core_close(&pair.fds[0]);
	CU_ASSERT(nvmf_tls_receive(pair.target, &(struct iovec){ in, 1 }, 1) == 0);
}

UNIT_TEST(forged_record_ends_the_session)
{
	CORE_CLEANUP(pair_close) struct pair pair = { 0 };
	uint8_t record[5 + 32] = { 0x17, 3, 3, 0, 32 };
	struct iovec room = { record, sizeof record };

	CU_ASSERT_FATAL(pair_open(&pair, KEY32, HOST, NVMF_PSK_V1, KEY32) == 0);
	CU_ASSERT(write(pair.fds[0], record, sizeof record) == sizeof record);
	CU_ASSERT(nvmf_tls_receive(pair.target, &room, 1) < 0 && errno == EBADMSG);
	CU_ASSERT(nvmf_tls_send(pair.target, &room, 1) < 0 && errno == EBADMSG);
}

static ssize_t receive_after_key_updates(struct pair *pair, unsigned updates)
{
	struct iovec byte = { &(char){ 0 }, 1 };

	while (updates--)
		CU_ASSERT(SSL_key_update(pair->host->ssl, SSL_KEY_UPDATE_REQUESTED) &&
			  SSL_do_handshake(pair->host->ssl) == 1);
	CU_ASSERT(nvmf_tls_send(pair->host, &byte, 1) == 1);
	return nvmf_tls_receive(pair->target, &byte, 1);
}

UNIT_TEST(keys_may_be_updated_but_not_without_end)
{
	CORE_CLEANUP(pair_close) struct pair pair = { 0 };

	CU_ASSERT_FATAL(pair_open(&pair, KEY32, HOST, NVMF_PSK_V1, KEY32) == 0);
	for (unsigned i = 0; i < 40; i++)
		CU_ASSERT(receive_after_key_updates(&pair, 1) == 1);
	CU_ASSERT(receive_after_key_updates(&pair, 40) < 0 && errno == EPROTO);
}
