/* DH-HMAC-CHAP's arithmetic. */
#include <openssl/core_names.h>
#include <openssl/dh.h>
#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <string.h>

#include "nvmf_common/dhchap.h"

const struct dhchap_group dhchap_groups[DHCHAP_GROUPS] = {
	{ "null", 0 },	      { "ffdhe2048", 256 }, { "ffdhe3072", 384 },
	{ "ffdhe4096", 512 }, { "ffdhe6144", 768 }, { "ffdhe8192", DHCHAP_VALUE_MAX },
};

void dhchap_wipe(struct dhchap *chap)
{
	EVP_PKEY_free(chap->own);
	explicit_bzero(chap, sizeof *chap);
	ERR_clear_error();
}

static void free_key(EVP_PKEY **key)
{
	EVP_PKEY_free(*key);
}

static void free_context(EVP_PKEY_CTX **context)
{
	EVP_PKEY_CTX_free(*context);
}

bool dhchap_make_key(struct dhchap *chap, uint8_t *ours)
{
	const struct dhchap_group *group = &dhchap_groups[chap->group];

	if (group->size == 0)
		return true;

	CORE_CLEANUP(free_context)
	EVP_PKEY_CTX *maker = EVP_PKEY_CTX_new_from_name(NULL, "DH", NULL);

	/* The value is padded to the size of p. */
	return maker && EVP_PKEY_keygen_init(maker) > 0 &&
	       EVP_PKEY_CTX_set_group_name(maker, group->name) > 0 &&
	       EVP_PKEY_generate(maker, &chap->own) > 0 &&
	       EVP_PKEY_get_octet_string_param(chap->own, OSSL_PKEY_PARAM_ENCODED_PUBLIC_KEY, ours,
					       group->size, NULL);
}

bool dhchap_agree(struct dhchap *chap, const uint8_t *theirs)
{
	size_t size = dhchap_groups[chap->group].size;

	if (size == 0)
		return true;

	CORE_CLEANUP(free_context) EVP_PKEY_CTX *deriver = NULL;
	CORE_CLEANUP(free_key) EVP_PKEY *peer = EVP_PKEY_new();
	uint8_t shared[DHCHAP_VALUE_MAX];

	/*
	 * Setting the peer's value checks that it is above 1 and below p - 1, which is all that a
	 * safe prime needs.
	 */
	bool done = peer && EVP_PKEY_copy_parameters(peer, chap->own) > 0 &&
		    EVP_PKEY_set1_encoded_public_key(peer, theirs, size) > 0 &&
		    (deriver = EVP_PKEY_CTX_new_from_pkey(NULL, chap->own, NULL)) &&
		    EVP_PKEY_derive_init(deriver) > 0 && EVP_PKEY_CTX_set_dh_pad(deriver, 1) > 0 &&
		    EVP_PKEY_derive_set_peer_ex(deriver, peer, 0) > 0 &&
		    EVP_PKEY_derive(deriver, shared, &size) > 0 &&
		    EVP_Digest(shared, size, chap->session_key, NULL, chap->hash, NULL);

	explicit_bzero(shared, sizeof shared);
	return done;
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

bool dhchap_challenge(const struct dhchap *chap, uint8_t *challenge, uint32_t *sequence)
{
	uint32_t random;

	if (RAND_bytes(challenge, (int)chap->hash_size) <= 0 ||
	    RAND_bytes((uint8_t *)&random, sizeof random) <= 0)
		return false;
	*sequence = next_sequence(random);
	return true;
}

bool dhchap_respond(const struct dhchap *chap, bool as_host, const uint8_t *challenge,
		    uint32_t sequence, uint8_t *response)
{
	const struct nvmf_secret *secret = as_host ? &chap->host_secret : &chap->ctrlr_secret;
	char text[EVP_MAX_MD_SIZE + 32 + 2 * NVME_NQN_LENGTH];
	size_t size = chap->hash_size;
	char *end = text + size;

	if (chap->group == 0)
		memcpy(text, challenge, size);
	else if (!HMAC(chap->hash, chap->session_key, (int)size, challenge, size, (uint8_t *)text,
		       NULL))
		return false;
	end = mempcpy(end, &sequence, sizeof sequence);
	end = mempcpy(end, &chap->transaction, sizeof chap->transaction);
	*end++ = 0; /* no secure channel */
	end = stpcpy(end, as_host ? "HostHost" : "Controller");
	end = stpcpy(end, as_host ? chap->hostnqn : chap->subnqn) + 1;
	end = stpcpy(end, as_host ? chap->subnqn : chap->hostnqn);

	bool done = HMAC(chap->hash, secret->bytes, (int)secret->size, (uint8_t *)text, end - text,
			 response, NULL);

	explicit_bzero(text, size);
	return done;
}
