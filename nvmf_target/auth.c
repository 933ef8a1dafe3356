/*
 * The controller's part in DH-HMAC-CHAP. A message that is wrong still succeeds as a command: the
 * host learns why from the Failure1 that it fetches next. So a connection gets one guess.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nvmf_common/dhchap.h"
#include "nvmf_target/transport.h"

/* The strongest hash. Groups larger than ffdhe3072 cost both ends much, for every queue. */
static const uint8_t hash_preference[] = { 3, 2, 1 };
static const uint8_t group_preference[] = { 2, 3, 1, 4, 5, 0 };

/* One transaction. Everything secret is in here, and is wiped with it. */
struct nvmf_auth {
	struct dhchap chap;
	enum dhchap_kind next; /* the message whose turn it is, in either direction */
	bool mutual;
	uint8_t challenge[EVP_MAX_MD_SIZE];
	uint32_t sequence;
	struct dhchap_message out;
	size_t out_size;
	char failure[NVME_MESSAGE_MAX];
};

void nvmf_auth_release(struct nvmf_qpair *qpair)
{
	if (!qpair->auth)
		return;
	dhchap_wipe(&qpair->auth->chap);
	explicit_bzero(qpair->auth, sizeof *qpair->auth);
	free(qpair->auth);
	qpair->auth = NULL;
}

/* Starts the message that the host is to fetch next. */
static struct dhchap_message *prepare(struct nvmf_auth *auth, enum dhchap_kind kind, size_t size)
{
	memset(&auth->out, 0, sizeof auth->out);
	auth->out.kind = auth->next = kind;
	auth->out.transaction = auth->chap.transaction;
	auth->out_size = size;
	return &auth->out;
}

static void refuse(struct nvmf_auth *auth, enum dhchap_explanation explanation, const char *why)
{
	struct dhchap_message *out = prepare(auth, DHCHAP_FAILURE1, DHCHAP_SIZE_THROUGH(failure));

	out->failure.reason = 1;
	out->failure.explanation = explanation;
	snprintf(auth->failure, sizeof auth->failure, "%s", why);
}

/* The first of `preference` that is both allowed and offered, or -1. */
static int choose(const uint8_t *preference, size_t count, uint8_t allowed, const uint8_t *offer,
		  size_t offered)
{
	for (size_t i = 0; i < count; i++)
		if (allowed >> preference[i] & 1 && memchr(offer, preference[i], offered))
			return preference[i];
	return -1;
}

static void challenge(struct nvmf_auth *auth, unsigned hash, unsigned group)
{
	struct dhchap *chap = &auth->chap;
	size_t size = EVP_MD_get_size(nvmf_hash(hash)), dh_size = dhchap_groups[group].size;
	struct dhchap_message *out =
		prepare(auth, DHCHAP_CHALLENGE, DHCHAP_SIZE_THROUGH(sequence) + size + dh_size);

	chap->hash = nvmf_hash(out->hash = hash);
	chap->hash_size = out->hash_size = size;
	chap->group = out->group = group;
	out->dh_size = dh_size;
	if (!dhchap_challenge(chap, auth->challenge, &auth->sequence) ||
	    !dhchap_make_key(chap, out->values + size))
		return refuse(auth, DHCHAP_FAILED, "OpenSSL cannot make a challenge");
	memcpy(out->values, auth->challenge, size);
	out->sequence = auth->sequence;
}

static void take_negotiate(struct nvmf_qpair *qpair, const struct dhchap_message *in, size_t size)
{
	struct nvmf_auth *auth = qpair->auth;
	const typeof(in->negotiate) *offer = &in->negotiate;

	dhchap_wipe(&auth->chap);
	auth->chap.hostnqn = qpair->hostnqn;
	auth->chap.subnqn = qpair->subnqn;
	auth->chap.transaction = in->transaction;
	if (size < DHCHAP_SIZE_THROUGH(negotiate) || offer->hash_count > sizeof offer->hashes ||
	    offer->group_count > sizeof offer->groups)
		return refuse(auth, DHCHAP_INCORRECT_PAYLOAD, "its offer is malformed");
	if (offer->secure_channel)
		return refuse(auth, DHCHAP_CONCATENATION_MISMATCH,
			      "it asks for a TLS key from authentication; give it a psk instead");
	if (offer->protocol_count == 0 || offer->protocol != 1)
		return refuse(auth, DHCHAP_PROTOCOL_UNUSABLE, "it does not offer DH-HMAC-CHAP");

	int hash = choose(hash_preference, sizeof hash_preference, qpair->dhchap_digests,
			  offer->hashes, offer->hash_count);
	int group = choose(group_preference, sizeof group_preference, qpair->dhchap_dhgroups,
			   offer->groups, offer->group_count);

	if (hash < 0)
		return refuse(auth, DHCHAP_HASH_UNUSABLE, "it offers no hash of dhchap_digests");
	if (group < 0)
		return refuse(auth, DHCHAP_GROUP_UNUSABLE, "it offers no group of dhchap_dhgroups");
	if (nvmf_secret_read(&qpair->keys.dhchap, qpair->hostnqn, &auth->chap.host_secret) < 0)
		return refuse(auth, DHCHAP_FAILED, core_error());
	challenge(auth, hash, group);
}

/* Adds to Success1 the answer to the host's own challenge. */
static void prove(struct nvmf_qpair *qpair, const uint8_t *theirs, uint32_t sequence)
{
	struct nvmf_auth *auth = qpair->auth;
	struct dhchap *chap = &auth->chap;

	if (!qpair->keys.dhchap_ctrlr.path[0])
		return refuse(
			auth, DHCHAP_FAILED,
			"it asks the target to prove itself; give the host a dhchap_ctrlr_key");
	if (memcmp(theirs, auth->challenge, chap->hash_size) == 0)
		return refuse(auth, DHCHAP_FAILED, "it sent the target's challenge back");
	if (nvmf_secret_read(&qpair->keys.dhchap_ctrlr, qpair->subnqn, &chap->ctrlr_secret) < 0)
		return refuse(auth, DHCHAP_FAILED, core_error());
	if (!dhchap_respond(chap, false, theirs, sequence, auth->out.values))
		return refuse(auth, DHCHAP_FAILED, "OpenSSL cannot compute an HMAC");
	auth->out.mutual = 1;
	auth->out_size += chap->hash_size;
}

static void take_reply(struct nvmf_qpair *qpair, const struct dhchap_message *in, size_t size)
{
	struct nvmf_auth *auth = qpair->auth;
	struct dhchap *chap = &auth->chap;
	size_t hash_size = chap->hash_size;
	uint8_t expected[EVP_MAX_MD_SIZE];

	if (in->hash_size != hash_size || in->dh_size != dhchap_groups[chap->group].size ||
	    size < DHCHAP_SIZE_THROUGH(sequence) + 2 * hash_size + in->dh_size ||
	    !dhchap_agree(chap, in->values + 2 * hash_size))
		return refuse(auth, DHCHAP_INCORRECT_PAYLOAD, "its reply is malformed");
	if (!dhchap_respond(chap, true, auth->challenge, auth->sequence, expected) ||
	    CRYPTO_memcmp(in->values, expected, hash_size) != 0) {
		core_error_set("it does not prove that it has key %s", qpair->keys.dhchap.name);
		return refuse(auth, DHCHAP_FAILED, core_error());
	}
	prepare(auth, DHCHAP_SUCCESS1, DHCHAP_SIZE_THROUGH(sequence))->hash_size = hash_size;
	if ((auth->mutual = in->mutual & 1))
		prove(qpair, in->values + hash_size, in->sequence);
}

static void conclude(struct nvmf_qpair *qpair)
{
	const struct nvmf_auth *auth = qpair->auth;

	core_log(CORE_LOG_INFO, "%s: queue %u of %s authenticated %s with sha%zu and DH group %s",
		 qpair->subnqn, qpair->id, qpair->hostnqn, auth->mutual ? "both ways" : "one way",
		 auth->chap.hash_size * 8, dhchap_groups[auth->chap.group].name);
	nvmf_auth_release(qpair);
	nvmf_qpair_admit(qpair);
}

static uint16_t take_message(struct nvmf_qpair *qpair, const uint8_t *data, size_t size)
{
	struct dhchap_message in = { 0 };

	memcpy(&in, data, CORE_MIN(size, sizeof in));
	if (in.kind == DHCHAP_FAILURE2) {
		nvmf_qpair_reject(qpair, "it gave up; check its key for the controller");
		return 0;
	}
	if (!qpair->auth && !(qpair->auth = calloc(1, sizeof *qpair->auth)))
		return NVME_SC_INTERNAL;

	struct nvmf_auth *auth = qpair->auth;
	bool in_turn = in.kind == auth->next && in.transaction == auth->chap.transaction;

	if (auth->next == DHCHAP_FAILURE1)
		return 0;
	if (in.kind == DHCHAP_NEGOTIATE) /* at any time, as a host may authenticate again */
		take_negotiate(qpair, &in, size);
	else if (in_turn && in.kind == DHCHAP_REPLY)
		take_reply(qpair, &in, size);
	else if (in_turn && in.kind == DHCHAP_SUCCESS2)
		conclude(qpair);
	else
		refuse(auth, DHCHAP_INCORRECT_MESSAGE, "it sent a message out of turn");
	return 0;
}

static uint16_t give_message(struct nvmf_qpair *qpair, uint8_t *data, size_t size)
{
	struct nvmf_auth *auth = qpair->auth;

	if (!auth || auth->out_size == 0)
		return NVMF_INVALID(NVME_SC_CMD_SEQ_ERROR);
	if (size < auth->out_size)
		return NVMF_INVALID(NVME_SC_INVALID_FIELD);
	memcpy(data, &auth->out, auth->out_size);
	auth->out_size = 0;
	if (auth->next == DHCHAP_FAILURE1)
		nvmf_qpair_reject(qpair, auth->failure);
	else if (auth->next == DHCHAP_CHALLENGE)
		auth->next = DHCHAP_REPLY;
	else if (auth->mutual)
		auth->next = DHCHAP_SUCCESS2;
	else
		conclude(qpair);
	return 0;
}

uint16_t nvmf_auth_execute(struct nvmf_request *request)
{
	const struct nvme_sqe *sqe = &request->sqe;

	if ((sqe->cdw10 & ~0xffU) != DHCHAP_SECURITY_PROTOCOL || sqe->cdw11 > request->length ||
	    sqe->cdw11 < DHCHAP_SIZE_THROUGH(failure))
		return NVMF_INVALID(NVME_SC_INVALID_FIELD);
	if (nvme_sqe_sends_data(sqe))
		return take_message(request->qpair, request->data, sqe->cdw11);
	return give_message(request->qpair, request->data, sqe->cdw11);
}
