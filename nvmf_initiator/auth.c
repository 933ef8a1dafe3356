/*
 * DH-HMAC-CHAP, as in the NVMe base specification. The host sends Negotiate, Reply and, if the
 * controller is to prove itself too, Success2; it fetches Challenge and Success1 in between.
 */
#include <errno.h>
#include <openssl/core_names.h>
#include <openssl/dh.h>
#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <string.h>

#include "nvmf_common/secret.h"
#include "nvmf_initiator/auth.h"

#define SECURITY_PROTOCOL 0xe9010100 /* DH-HMAC-CHAP, with both specific fields 1 */
#define DH_VALUE_MAX 1024

/* A message's type in the low byte, and its identifier in the high. */
enum kind {
	NEGOTIATE = 0x0000,
	CHALLENGE = 0x0101,
	REPLY = 0x0201,
	SUCCESS1 = 0x0301,
	SUCCESS2 = 0x0401,
	FAILURE2 = 0xf000,
	FAILURE1 = 0xf100,
};

enum explanation {
	FAILED = 1,
	PROTOCOL_UNUSABLE,
	CONCATENATION_MISMATCH,
	HASH_UNUSABLE,
	GROUP_UNUSABLE,
	INCORRECT_PAYLOAD,
	INCORRECT_MESSAGE,
};

struct __attribute__((packed)) message {
	uint16_t kind;
	uint16_t reserved;
	uint16_t transaction;
	union {
		struct {
			uint8_t secure_channel, protocol_count;
			uint8_t protocol, reserved, hash_count, group_count;
			uint8_t hashes[30], groups[30];
		} negotiate;
		struct {
			uint8_t reason, explanation;
		} failure;
		/* The DH-HMAC-CHAP messages, each of which leaves some of this reserved. */
		struct __attribute__((packed)) {
			uint8_t hash_size, reserved2;
			union {
				uint8_t hash;	/* Challenge */
				uint8_t mutual; /* Reply and Success1: bit 0 */
			};
			uint8_t group;
			uint16_t dh_size;
			uint32_t sequence;
			uint8_t values[2 * EVP_MAX_MD_SIZE + DH_VALUE_MAX];
		};
	};
};

#define SIZE_THROUGH(member) \
	(offsetof(struct message, member) + sizeof((struct message *)0)->member)

_Static_assert(SIZE_THROUGH(negotiate) == 72 && SIZE_THROUGH(sequence) == 16, "wire formats");

static const struct {
	const char *name;
	size_t size;
} groups[] = {
	{ "null", 0 },	      { "ffdhe2048", 256 }, { "ffdhe3072", 384 },
	{ "ffdhe4096", 512 }, { "ffdhe6144", 768 }, { "ffdhe8192", DH_VALUE_MAX },
};

/* One queue's transaction. Everything secret is in here, and is wiped with it. */
struct exchange {
	struct nvme_queue *queue;
	const struct nvme_options *options;
	const char *name;
	uint16_t transaction;
	bool mutual;
	struct nvmf_secret host_secret, ctrlr_secret;

	/* From the challenge on. */
	const EVP_MD *hash;
	size_t hash_size;
	unsigned group;
	uint8_t shared[DH_VALUE_MAX];
	uint8_t session_key[EVP_MAX_MD_SIZE]; /* the hash of `shared` */
	uint8_t expected[EVP_MAX_MD_SIZE];    /* from the controller */

	struct message in, out;
};

static void exchange_wipe(struct exchange *exchange)
{
	explicit_bzero(exchange, sizeof *exchange);
	ERR_clear_error();
}

/* ---- Cryptography: each returns whether OpenSSL did it ---- */

static void free_key(EVP_PKEY **key)
{
	EVP_PKEY_free(*key);
}

static void free_context(EVP_PKEY_CTX **context)
{
	EVP_PKEY_CTX_free(*context);
}

/* Makes a fresh key pair, writes its public value to `ours`, and derives the session key. */
static bool agree(struct exchange *exchange, const uint8_t *theirs, uint8_t *ours)
{
	CORE_CLEANUP(free_context)
	EVP_PKEY_CTX *maker = EVP_PKEY_CTX_new_from_name(NULL, "DH", NULL);
	CORE_CLEANUP(free_context) EVP_PKEY_CTX *deriver = NULL;
	CORE_CLEANUP(free_key) EVP_PKEY *peer = EVP_PKEY_new();
	CORE_CLEANUP(free_key) EVP_PKEY *own = NULL;
	size_t size = groups[exchange->group].size;

	/*
	 * Setting the peer's value checks that it is above 1 and below p - 1, which is all that a
	 * safe prime needs. Both values are padded to the size of p.
	 */
	return maker && peer && EVP_PKEY_keygen_init(maker) > 0 &&
	       EVP_PKEY_CTX_set_group_name(maker, groups[exchange->group].name) > 0 &&
	       EVP_PKEY_generate(maker, &own) > 0 && EVP_PKEY_copy_parameters(peer, own) > 0 &&
	       EVP_PKEY_set1_encoded_public_key(peer, theirs, size) > 0 &&
	       EVP_PKEY_get_octet_string_param(own, OSSL_PKEY_PARAM_ENCODED_PUBLIC_KEY, ours, size,
					       NULL) &&
	       (deriver = EVP_PKEY_CTX_new_from_pkey(NULL, own, NULL)) &&
	       EVP_PKEY_derive_init(deriver) > 0 && EVP_PKEY_CTX_set_dh_pad(deriver, 1) > 0 &&
	       EVP_PKEY_derive_set_peer_ex(deriver, peer, 0) > 0 &&
	       EVP_PKEY_derive(deriver, exchange->shared, &size) > 0 &&
	       EVP_Digest(exchange->shared, size, exchange->session_key, NULL, exchange->hash,
			  NULL);
}

/* Computes what the host, or else the controller, must answer to a challenge. */
static bool respond(const struct exchange *exchange, bool as_host, const uint8_t *challenge,
		    uint32_t sequence, uint8_t *response)
{
	const struct nvmf_secret *secret =
		as_host ? &exchange->host_secret : &exchange->ctrlr_secret;
	const struct nvme_transport_id *trid = &exchange->options->trid;
	char text[EVP_MAX_MD_SIZE + 32 + 2 * NVME_NQN_LENGTH];
	size_t size = exchange->hash_size;
	char *end = text + size;

	if (exchange->group == 0)
		memcpy(text, challenge, size);
	else if (!HMAC(exchange->hash, exchange->session_key, (int)size, challenge, size,
		       (uint8_t *)text, NULL))
		return false;
	end = mempcpy(end, &sequence, sizeof sequence);
	end = mempcpy(end, &exchange->transaction, sizeof exchange->transaction);
	*end++ = 0; /* no secure channel */
	end = stpcpy(end, as_host ? "HostHost" : "Controller");
	end = stpcpy(end, as_host ? trid->hostnqn : trid->subnqn) + 1;
	end = stpcpy(end, as_host ? trid->subnqn : trid->hostnqn);

	bool done = HMAC(exchange->hash, secret->bytes, (int)secret->size, (uint8_t *)text,
			 end - text, response, NULL);

	explicit_bzero(text, size);
	return done;
}

/* ---- Messages ---- */

static int transfer(struct exchange *exchange, uint8_t fctype, struct message *message, size_t size)
{
	struct nvme_sqe sqe = {
		.opcode = nvme_admin_fabrics,
		.fctype = fctype,
		.cdw10 = SECURITY_PROTOCOL,
		.cdw11 = size,
	};

	return nvme_queue_execute(exchange->queue,
				  message == &exchange->out ? "Authentication Send"
							    : "Authentication Receive",
				  &sqe, message, size, NULL);
}

/* Sends `out`, and clears it for the next. */
static int send_message(struct exchange *exchange, enum kind kind, size_t size)
{
	exchange->out.kind = kind;
	exchange->out.transaction = exchange->transaction;

	int rc = transfer(exchange, nvme_fabrics_type_auth_send, &exchange->out, size);

	memset(&exchange->out, 0, sizeof exchange->out);
	return rc;
}

/* Tells the controller why we give up, if it still listens. The caller then tells the user. */
static void give_up(struct exchange *exchange, enum explanation explanation)
{
	exchange->out = (struct message){ .failure = { .reason = 1, .explanation = explanation } };
	send_message(exchange, FAILURE2, SIZE_THROUGH(failure));
}

static int fail_protocol(struct exchange *exchange, enum explanation explanation, const char *what)
{
	give_up(exchange, explanation);
	return core_fail(-EPROTO, "%s: authentication failed: the target sent %s; see its log",
			 exchange->name, what);
}

static int fail_unusable(struct exchange *exchange, enum explanation explanation)
{
	return core_fail(-ENOPROTOOPT,
			 "%s: authentication failed: the target uses none of the allowed %s",
			 exchange->name,
			 explanation == HASH_UNUSABLE ? "hashes; widen dhchap_digests"
						      : "DH groups; widen dhchap_dhgroups");
}

/* Linux's target gives one answer to a wrong host key and to a controller key that it lacks. */
static int fail_rejected(struct exchange *exchange, const char *how)
{
	const struct nvme_options *options = exchange->options;

	return core_fail(-EKEYREJECTED,
			 "%s: authentication failed: %s key %s; it must be the key that the target "
			 "has for host %s%s",
			 exchange->name, how, options->dhchap_key.name, options->trid.hostnqn,
			 exchange->mutual ? ", and the target needs a controller key too" : "");
}

static int receive_message(struct exchange *exchange, enum kind kind)
{
	struct message *in = &exchange->in;
	int rc = transfer(exchange, nvme_fabrics_type_auth_receive, in, sizeof *in);

	if (rc < 0)
		return rc;
	if (in->kind == FAILURE1) {
		unsigned explanation = in->failure.explanation;

		if (explanation == HASH_UNUSABLE || explanation == GROUP_UNUSABLE)
			return fail_unusable(exchange, explanation);
		if (explanation == FAILED)
			return fail_rejected(exchange, "the target rejects");
		return core_fail(-EPROTO,
				 "%s: authentication failed: the target gave up with explanation "
				 "%u; see its log",
				 exchange->name, explanation);
	}
	if (in->kind != kind || in->transaction != exchange->transaction)
		return fail_protocol(exchange, INCORRECT_MESSAGE, "a message out of turn");
	return 0;
}

/* ---- The steps ---- */

static int read_secrets(struct exchange *exchange)
{
	const struct nvme_options *options = exchange->options;
	const struct nvme_transport_id *trid = &options->trid;

	if (!options->dhchap_key.path[0])
		return core_fail(-ENOKEY,
				 "%s: the target demands authentication; give the key that it has "
				 "for host %s as dhchap_key",
				 exchange->name, trid->hostnqn);

	int rc = nvmf_secret_read(&options->dhchap_key, trid->hostnqn, &exchange->host_secret);

	if (rc == 0 && exchange->mutual)
		rc = nvmf_secret_read(&options->dhchap_ctrlr_key, trid->subnqn,
				      &exchange->ctrlr_secret);
	return rc < 0 ? core_fail(rc, "%s: %s", exchange->name, core_error()) : 0;
}

static int negotiate(struct exchange *exchange)
{
	const struct nvme_policy *policy = &exchange->options->policy;
	typeof(exchange->out.negotiate) *offer = &exchange->out.negotiate;

	offer->protocol_count = 1;
	offer->protocol = 1;
	for (unsigned id = 1; id <= NVMF_HASH_LAST; id++)
		if (policy->dhchap_digests >> id & 1)
			offer->hashes[offer->hash_count++] = id;
	for (unsigned id = 0; id < CORE_ARRAY_SIZE(groups); id++)
		if (policy->dhchap_dhgroups >> id & 1)
			offer->groups[offer->group_count++] = id;
	return send_message(exchange, NEGOTIATE, SIZE_THROUGH(negotiate));
}

/* The choice is checked against the offer: Linux's target names its own group, offered or not. */
static int take_challenge(struct exchange *exchange)
{
	const struct nvme_policy *policy = &exchange->options->policy;
	const struct message *in = &exchange->in;
	int rc = receive_message(exchange, CHALLENGE);

	if (rc < 0)
		return rc;
	exchange->hash = nvmf_hash(in->hash);
	exchange->hash_size = in->hash_size;
	exchange->group = in->group;

	bool hash_offered = exchange->hash && policy->dhchap_digests >> in->hash & 1;

	if (!hash_offered || in->group >= CORE_ARRAY_SIZE(groups) ||
	    !(policy->dhchap_dhgroups >> in->group & 1)) {
		give_up(exchange, hash_offered ? GROUP_UNUSABLE : HASH_UNUSABLE);
		return fail_unusable(exchange, hash_offered ? GROUP_UNUSABLE : HASH_UNUSABLE);
	}
	if (in->hash_size != EVP_MD_get_size(exchange->hash) ||
	    in->dh_size != groups[in->group].size)
		return fail_protocol(exchange, INCORRECT_PAYLOAD, "a challenge of the wrong size");
	return 0;
}

/* Never 0, which would say that the controller need not prove itself. */
static uint32_t next_sequence(uint32_t random)
{
	static uint32_t last;
	uint32_t unset = 0, next;

	__atomic_compare_exchange_n(&last, &unset, random, false, __ATOMIC_RELAXED,
				    __ATOMIC_RELAXED);
	do
		next = __atomic_add_fetch(&last, 1, __ATOMIC_RELAXED);
	while (next == 0);
	return next;
}

static int reply(struct exchange *exchange)
{
	const struct message *in = &exchange->in;
	struct message *out = &exchange->out;
	size_t size = exchange->hash_size;
	uint8_t *challenge = out->values + size;
	uint32_t random;

	if (exchange->group && !agree(exchange, in->values + size, challenge + size))
		return fail_protocol(exchange, INCORRECT_PAYLOAD,
				     "a DH value that OpenSSL refuses");
	out->hash_size = size;
	out->dh_size = in->dh_size;
	out->mutual = exchange->mutual;

	bool done = respond(exchange, true, in->values, in->sequence, out->values);

	if (done && exchange->mutual) {
		done = RAND_bytes(challenge, (int)size) > 0 &&
		       RAND_bytes((uint8_t *)&random, sizeof random) > 0 &&
		       respond(exchange, false, challenge, out->sequence = next_sequence(random),
			       exchange->expected);
	}
	if (!done)
		return core_fail(-EIO,
				 "%s: OpenSSL cannot compute an HMAC; check its configuration",
				 exchange->name);
	return send_message(exchange, REPLY, SIZE_THROUGH(sequence) + 2 * size + out->dh_size);
}

static int conclude(struct exchange *exchange)
{
	const struct message *in = &exchange->in;
	int rc = receive_message(exchange, SUCCESS1);

	/* Linux's target ends the connection as it refuses, and its answer may lose that race. */
	if (rc == -ECONNRESET)
		return fail_rejected(exchange, "the connection ended, so the target may reject");
	if (rc < 0 || !exchange->mutual)
		return rc;
	if (!(in->mutual & 1) || in->hash_size != exchange->hash_size ||
	    CRYPTO_memcmp(in->values, exchange->expected, exchange->hash_size) != 0) {
		give_up(exchange, FAILED);
		return core_fail(
			-EKEYREJECTED,
			"%s: authentication failed: the target does not prove that it has "
			"controller key %s; either that key is wrong or this is an impostor",
			exchange->name, exchange->options->dhchap_ctrlr_key.name);
	}
	return send_message(exchange, SUCCESS2, SIZE_THROUGH(sequence));
}

int nvmf_authenticate(struct nvme_queue *queue)
{
	static uint16_t transactions;
	CORE_CLEANUP(exchange_wipe)
	struct exchange exchange = {
		.queue = queue,
		.options = queue->link->options,
		.name = queue->link->name,
		.transaction = __atomic_add_fetch(&transactions, 1, __ATOMIC_RELAXED),
		.mutual = queue->link->options->dhchap_ctrlr_key.path[0],
	};
	int rc;

	if ((rc = read_secrets(&exchange)) < 0 || (rc = negotiate(&exchange)) < 0 ||
	    (rc = take_challenge(&exchange)) < 0 || (rc = reply(&exchange)) < 0 ||
	    (rc = conclude(&exchange)) < 0)
		return rc;
	core_log(CORE_LOG_INFO, "%s: queue %u authenticated %s with sha%zu and DH group %s",
		 exchange.name, queue->id, exchange.mutual ? "both ways" : "one way",
		 exchange.hash_size * 8, groups[exchange.group].name);
	return 0;
}
