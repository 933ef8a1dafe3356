/* The derivations of the NVMe/TCP specification: configured key, retained key, then TLS's key. */
#include <errno.h>
#include <openssl/core_names.h>
#include <openssl/hmac.h>
#include <openssl/kdf.h>
#include <stdio.h>
#include <string.h>

#include "nvmf_common/psk.h"

#define CONTEXT_MAX 255 /* of HKDF-Expand-Label */
#define PREFIX_SIZE (sizeof "NVMe1R01 " - 1)

void nvmf_psk_wipe(struct nvmf_psk *psk)
{
	explicit_bzero(psk, sizeof *psk);
}

static uint8_t *put_text(uint8_t *at, const char *text, bool legacy)
{
	if (!legacy)
		*at++ = strlen(text);
	return mempcpy(at, text, strlen(text));
}

/* HKDF-Extract, then HKDF-Expand-Label to the same size, in place. */
static bool expand(struct nvmf_secret *key, unsigned hash, const char *label, const char *context,
		   bool legacy)
{
	uint8_t info[32 + CONTEXT_MAX] = { 0 };
	const uint8_t *end = put_text(put_text(info + 2, label, legacy), context, legacy);
	EVP_KDF *hkdf = EVP_KDF_fetch(NULL, "HKDF", NULL);
	EVP_KDF_CTX *deriver = hkdf ? EVP_KDF_CTX_new(hkdf) : NULL;
	OSSL_PARAM params[] = {
		OSSL_PARAM_construct_utf8_string(OSSL_KDF_PARAM_DIGEST,
						 (char *)EVP_MD_get0_name(nvmf_hash(hash)), 0),
		OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_KEY, key->bytes, key->size),
		OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_INFO, info, end - info),
		OSSL_PARAM_construct_end(),
	};

	info[legacy ? 0 : 1] = key->size; /* 16 bits: little-endian, or else big-endian */

	/* Setting the parameters copies the key. */
	bool done = deriver && EVP_KDF_CTX_set_params(deriver, params) > 0 &&
		    EVP_KDF_derive(deriver, key->bytes, key->size, NULL) > 0;

	EVP_KDF_CTX_free(deriver);
	EVP_KDF_free(hkdf);
	return done;
}

/* HKDF-Expand-Label to the hash's size, which takes one block. It replaces `secret`. */
static bool expand_once(const EVP_MD *hash, struct nvmf_secret *secret, const char *label,
			const uint8_t *context, uint8_t context_size)
{
	uint8_t info[32 + EVP_MAX_MD_SIZE] = { 0, secret->size };
	uint8_t *end = put_text(info + 2, label, false);

	*end++ = context_size;
	end = mempcpy(end, context, context_size);
	*end++ = 1;
	return HMAC(hash, secret->bytes, (int)secret->size, info, end - info, secret->bytes, NULL);
}

/* RFC 8446, section 4.2.11.2. */
bool nvmf_psk_binds(const struct nvmf_psk *psk, struct iovec hello, struct iovec binder)
{
	const EVP_MD *hash = nvmf_hash(psk->hash);
	struct nvmf_secret secret = { .size = psk->key.size };
	uint8_t digest[EVP_MAX_MD_SIZE];
	size_t size = secret.size;
	bool binds = binder.iov_len == size &&
		     HMAC(hash, "", 0, psk->key.bytes, size, secret.bytes, NULL) &&
		     EVP_Digest("", 0, digest, NULL, hash, NULL) &&
		     expand_once(hash, &secret, "tls13 ext binder", digest, size) &&
		     expand_once(hash, &secret, "tls13 finished", digest, 0) &&
		     EVP_Digest(hello.iov_base, hello.iov_len, digest, NULL, hash, NULL) &&
		     HMAC(hash, secret.bytes, (int)size, digest, size, secret.bytes, NULL) &&
		     CRYPTO_memcmp(secret.bytes, binder.iov_base, size) == 0;

	explicit_bzero(&secret, sizeof secret);
	return binds;
}

/* Appends the digest of the retained key to the identity, and writes the context that has it. */
static bool add_digest(struct nvmf_psk *psk, char context[CONTEXT_MAX + 1])
{
	char text[NVMF_PSK_IDENTITY_MAX], *end = strchr(psk->identity, 0);
	int length =
		snprintf(text, sizeof text, "%s NVMe-over-Fabrics", psk->identity + PREFIX_SIZE);
	uint8_t digest[EVP_MAX_MD_SIZE];
	unsigned size;

	if (!HMAC(nvmf_hash(psk->hash), psk->key.bytes, (int)psk->key.size, (uint8_t *)text, length,
		  digest, &size))
		return false;
	*end++ = ' ';
	EVP_EncodeBlock((uint8_t *)end, digest, (int)size);
	snprintf(context, CONTEXT_MAX + 1, "%02u %.64s", psk->hash, end);
	return true;
}

int nvmf_psk_derive(const struct nvme_key *key, const char *hostnqn, const char *subnqn,
		    enum nvmf_psk_form form, struct nvmf_psk *psk)
{
	bool legacy = form == NVMF_PSK_V1_LEGACY || form == NVMF_PSK_V0_LEGACY;
	unsigned version = form == NVMF_PSK_V1 || form == NVMF_PSK_V1_LEGACY, transform;
	char context[CONTEXT_MAX + 1];
	int rc = nvmf_secret_read_psk(key, &psk->key, &transform);

	if (rc < 0)
		return rc;
	psk->hash = psk->key.size == 32 ? 1 : 2;

	int length = snprintf(psk->identity, sizeof psk->identity, "NVMe%uR%02u %.*s %.*s", version,
			      psk->hash, NVMF_NQN_SIZE, hostnqn, NVMF_NQN_SIZE, subnqn);

	if (version == 0 && length > CONTEXT_MAX)
		return core_fail(
			-ENAMETOOLONG,
			"key %s: the two NQNs are too long for version 0 of a TLS identity; "
			"shorten them",
			key->name);
	if ((transform && !expand(&psk->key, transform, "tls13 HostNQN", hostnqn, legacy)) ||
	    (version && !add_digest(psk, context)) ||
	    !expand(&psk->key, psk->hash, "tls13 nvme-tls-psk", version ? context : psk->identity,
		    legacy))
		return core_fail(-EIO, "key %s: OpenSSL cannot hash it; check its configuration",
				 key->name);
	return 0;
}

bool nvmf_psk_parse_identity(const void *bytes, size_t size, struct nvmf_psk_claim *claim)
{
	char text[NVMF_PSK_IDENTITY_MAX] = { 0 }, version[2];

	if (size >= sizeof text || memchr(bytes, 0, size))
		return false;
	memcpy(text, bytes, size);
	if (sscanf(text, "NVMe%1[01]R0%*1[12] %223[^ ] %223[^ ]", version, claim->hostnqn,
		   claim->subnqn) != 3)
		return false;
	claim->version = version[0] - '0';
	return true;
}
