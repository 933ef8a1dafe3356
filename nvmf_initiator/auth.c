/* The host's part in DH-HMAC-CHAP. */
#include <errno.h>
#include <string.h>

#include "nvmf_common/dhchap.h"
#include "nvmf_initiator/auth.h"

/* One queue's transaction. Everything secret is in here, and is wiped with it. */
struct exchange {
	struct nvme_queue *queue;
	const struct nvme_options *options;
	const char *name;
	bool mutual;
	struct dhchap chap;
	uint8_t expected[EVP_MAX_MD_SIZE]; /* from the controller */

	struct dhchap_message in, out;
};

static void exchange_wipe(struct exchange *exchange)
{
	dhchap_wipe(&exchange->chap);
	explicit_bzero(exchange, sizeof *exchange);
}

/* ---- Messages ---- */

static int transfer(struct exchange *exchange, uint8_t fctype, struct dhchap_message *message,
		    size_t size)
{
	struct nvme_sqe sqe = {
		.opcode = nvme_admin_fabrics,
		.fctype = fctype,
		.cdw10 = DHCHAP_SECURITY_PROTOCOL,
		.cdw11 = size,
	};

	return nvme_queue_execute(exchange->queue,
				  message == &exchange->out ? "Authentication Send"
							    : "Authentication Receive",
				  &sqe, message, size, NULL);
}

/* Sends `out`, and clears it for the next. */
static int send_message(struct exchange *exchange, enum dhchap_kind kind, size_t size)
{
	exchange->out.kind = kind;
	exchange->out.transaction = exchange->chap.transaction;

	int rc = transfer(exchange, nvme_fabrics_type_auth_send, &exchange->out, size);

	memset(&exchange->out, 0, sizeof exchange->out);
	return rc;
}

/* Tells the controller why we give up, if it still listens. The caller then tells the user. */
static void give_up(struct exchange *exchange, enum dhchap_explanation explanation)
{
	exchange->out =
		(struct dhchap_message){ .failure = { .reason = 1, .explanation = explanation } };
	send_message(exchange, DHCHAP_FAILURE2, DHCHAP_SIZE_THROUGH(failure));
}

static int fail_protocol(struct exchange *exchange, enum dhchap_explanation explanation,
			 const char *what)
{
	give_up(exchange, explanation);
	return core_fail(-EPROTO, "%s: authentication failed: the target sent %s; see its log",
			 exchange->name, what);
}

static int fail_unusable(struct exchange *exchange, enum dhchap_explanation explanation)
{
	return core_fail(-ENOPROTOOPT,
			 "%s: authentication failed: the target uses none of the allowed %s",
			 exchange->name,
			 explanation == DHCHAP_HASH_UNUSABLE ? "hashes; widen dhchap_digests"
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

static int receive_message(struct exchange *exchange, enum dhchap_kind kind)
{
	struct dhchap_message *in = &exchange->in;
	int rc = transfer(exchange, nvme_fabrics_type_auth_receive, in, sizeof *in);

	if (rc < 0)
		return rc;
	if (in->kind == DHCHAP_FAILURE1) {
		unsigned explanation = in->failure.explanation;

		if (explanation == DHCHAP_HASH_UNUSABLE || explanation == DHCHAP_GROUP_UNUSABLE)
			return fail_unusable(exchange, explanation);
		if (explanation == DHCHAP_FAILED)
			return fail_rejected(exchange, "the target rejects");
		return core_fail(-EPROTO,
				 "%s: authentication failed: the target gave up with explanation "
				 "%u; see its log",
				 exchange->name, explanation);
	}
	if (in->kind != kind || in->transaction != exchange->chap.transaction)
		return fail_protocol(exchange, DHCHAP_INCORRECT_MESSAGE, "a message out of turn");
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

	int rc = nvmf_secret_read(&options->dhchap_key, trid->hostnqn, &exchange->chap.host_secret);

	if (rc == 0 && exchange->mutual)
		rc = nvmf_secret_read(&options->dhchap_ctrlr_key, trid->subnqn,
				      &exchange->chap.ctrlr_secret);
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
	for (unsigned id = 0; id < DHCHAP_GROUPS; id++)
		if (policy->dhchap_dhgroups >> id & 1)
			offer->groups[offer->group_count++] = id;
	return send_message(exchange, DHCHAP_NEGOTIATE, DHCHAP_SIZE_THROUGH(negotiate));
}

/* The choice is checked against the offer: Linux's target names its own group, offered or not. */
static int take_challenge(struct exchange *exchange)
{
	const struct nvme_policy *policy = &exchange->options->policy;
	const struct dhchap_message *in = &exchange->in;
	int rc = receive_message(exchange, DHCHAP_CHALLENGE);

	if (rc < 0)
		return rc;
	exchange->chap.hash = nvmf_hash(in->hash);
	exchange->chap.hash_size = in->hash_size;
	exchange->chap.group = in->group;

	bool hash_offered = exchange->chap.hash && policy->dhchap_digests >> in->hash & 1;

	if (!hash_offered || in->group >= DHCHAP_GROUPS ||
	    !(policy->dhchap_dhgroups >> in->group & 1)) {
		give_up(exchange, hash_offered ? DHCHAP_GROUP_UNUSABLE : DHCHAP_HASH_UNUSABLE);
		return fail_unusable(exchange,
				     hash_offered ? DHCHAP_GROUP_UNUSABLE : DHCHAP_HASH_UNUSABLE);
	}
	if (in->hash_size != EVP_MD_get_size(exchange->chap.hash) ||
	    in->dh_size != dhchap_groups[in->group].size)
		return fail_protocol(exchange, DHCHAP_INCORRECT_PAYLOAD,
				     "a challenge of the wrong size");
	return 0;
}

static int reply(struct exchange *exchange)
{
	const struct dhchap_message *in = &exchange->in;
	struct dhchap_message *out = &exchange->out;
	struct dhchap *chap = &exchange->chap;
	size_t size = chap->hash_size;
	uint8_t *challenge = out->values + size;
	uint32_t sequence = 0;

	if (!dhchap_make_key(chap, challenge + size) || !dhchap_agree(chap, in->values + size))
		return fail_protocol(exchange, DHCHAP_INCORRECT_PAYLOAD,
				     "a DH value that OpenSSL refuses");
	out->hash_size = size;
	out->dh_size = in->dh_size;
	out->mutual = exchange->mutual;

	bool done = dhchap_respond(chap, true, in->values, in->sequence, out->values);

	if (done && exchange->mutual)
		done = dhchap_challenge(chap, challenge, &sequence) &&
		       dhchap_respond(chap, false, challenge, sequence, exchange->expected);
	out->sequence = sequence;
	if (!done)
		return core_fail(-EIO,
				 "%s: OpenSSL cannot compute an HMAC; check its configuration",
				 exchange->name);
	return send_message(exchange, DHCHAP_REPLY,
			    DHCHAP_SIZE_THROUGH(sequence) + 2 * size + out->dh_size);
}

static int conclude(struct exchange *exchange)
{
	const struct dhchap_message *in = &exchange->in;
	int rc = receive_message(exchange, DHCHAP_SUCCESS1);

	/* Linux's target ends the connection as it refuses, and its answer may lose that race. */
	if (rc == -ECONNRESET)
		return fail_rejected(exchange, "the connection ended, so the target may reject");
	if (rc < 0 || !exchange->mutual)
		return rc;
	if (!(in->mutual & 1) || in->hash_size != exchange->chap.hash_size ||
	    CRYPTO_memcmp(in->values, exchange->expected, exchange->chap.hash_size) != 0) {
		give_up(exchange, DHCHAP_FAILED);
		return core_fail(
			-EKEYREJECTED,
			"%s: authentication failed: the target does not prove that it has "
			"controller key %s; either that key is wrong or this is an impostor",
			exchange->name, exchange->options->dhchap_ctrlr_key.name);
	}
	return send_message(exchange, DHCHAP_SUCCESS2, DHCHAP_SIZE_THROUGH(sequence));
}

int nvmf_authenticate(struct nvme_queue *queue)
{
	static uint16_t transactions;
	CORE_CLEANUP(exchange_wipe)
	struct exchange exchange = {
		.queue = queue,
		.options = queue->link->options,
		.name = queue->link->name,
		.chap = { .hostnqn = queue->link->options->trid.hostnqn,
			  .subnqn = queue->link->options->trid.subnqn,
			  .transaction = __atomic_add_fetch(&transactions, 1, __ATOMIC_RELAXED) },
		.mutual = queue->link->options->dhchap_ctrlr_key.path[0],
	};
	int rc;

	if ((rc = read_secrets(&exchange)) < 0 || (rc = negotiate(&exchange)) < 0 ||
	    (rc = take_challenge(&exchange)) < 0 || (rc = reply(&exchange)) < 0 ||
	    (rc = conclude(&exchange)) < 0)
		return rc;
	core_log(CORE_LOG_INFO, "%s: queue %u authenticated %s with sha%zu and DH group %s",
		 exchange.name, queue->id, exchange.mutual ? "both ways" : "one way",
		 exchange.chap.hash_size * 8, dhchap_groups[exchange.chap.group].name);
	return 0;
}
