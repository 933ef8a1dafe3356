/* The start and end of a TLS session. */
#include <errno.h>
#include <openssl/err.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>

#include "nvmf_common/tls_session.h"

#define IDENTITIES_MAX 4 /* that are looked at in one handshake, as each may cost a file's read */

/* By the key's hash. */
static const struct {
	const char *name;
	uint8_t id[2];
} suites[] = {
	[1] = { "TLS_AES_128_GCM_SHA256", { 0x13, 0x01 } },
	[2] = { "TLS_AES_256_GCM_SHA384", { 0x13, 0x02 } },
};

/* OpenSSL takes a pre-shared key in the shape of a session to resume. */
static SSL_SESSION *session_for(SSL *ssl, const struct nvmf_psk *psk)
{
	SSL_SESSION *session = SSL_SESSION_new();

	if (session && SSL_SESSION_set1_master_key(session, psk->key.bytes, psk->key.size) &&
	    SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, suites[psk->hash].id)) &&
	    SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION))
		return session;
	SSL_SESSION_free(session);
	return NULL;
}

/* ---- The host ---- */

static int offer_key(SSL *ssl, const EVP_MD *hash, const uint8_t **identity, size_t *size,
		     SSL_SESSION **session)
{
	const struct nvmf_tls *tls = SSL_get_app_data(ssl);

	*identity = (const uint8_t *)tls->psk.identity;
	*size = strlen(tls->psk.identity);
	return (*session = session_for(ssl, &tls->psk)) != NULL;
}

/* ---- The target ---- */

static bool has_identity(const struct nvmf_psk *psk, const uint8_t *identity, size_t size)
{
	return strlen(psk->identity) == size && memcmp(psk->identity, identity, size) == 0;
}

/* Derives the key that an identity names, or fails with the reason. */
static int find_key(struct nvmf_tls *tls, const uint8_t *identity, size_t size)
{
	const struct nvmf_psk_claim *claim = &tls->claim;
	struct nvme_key key;

	if (!nvmf_psk_parse_identity(identity, size, &tls->claim))
		return core_fail(-EINVAL,
				 "the host's TLS identity is not NVMe's for a retained key");
	if (!tls->find(tls->arg, claim->hostnqn, claim->subnqn, &key))
		return core_fail(-ENOKEY,
				 "host %s has no TLS key for %s; add the host with its psk",
				 claim->hostnqn, claim->subnqn);

	/* Only version 1, by its digest, can show that a host derives in the legacy way. */
	int rc = nvmf_psk_derive(&key, claim->hostnqn, claim->subnqn,
				 claim->version ? NVMF_PSK_V1 : NVMF_PSK_V0, &tls->psk);

	if (rc == 0 && claim->version && !has_identity(&tls->psk, identity, size))
		rc = nvmf_psk_derive(&key, claim->hostnqn, claim->subnqn, NVMF_PSK_V1_LEGACY,
				     &tls->psk);
	if (rc == 0 && !has_identity(&tls->psk, identity, size))
		return core_fail(-EKEYREJECTED, "host %s offers another TLS key than %s",
				 claim->hostnqn, key.name);
	return rc;
}

/* OpenSSL chooses the cipher suite before it asks for a key, and the key must decide. */
static int read_hello(SSL *ssl, int *alert, void *unused)
{
	struct nvmf_tls *tls = SSL_get_app_data(ssl);
	const uint8_t *bytes;
	size_t size, at = 2;

	if (!SSL_client_hello_get0_ext(ssl, TLSEXT_TYPE_psk, &bytes, &size) || size < at)
		size = 0;
	else
		size = CORE_MIN(size, at + (bytes[0] << 8 | bytes[1]));
	core_error_set("the host offers no pre-shared key");
	/* Each identity has two bytes of length before it, and four of age after. */
	for (unsigned i = 0; i < IDENTITIES_MAX && at + 2 <= size; i++) {
		size_t length = bytes[at] << 8 | bytes[at + 1];

		if (at + 2 + length <= size && find_key(tls, bytes + at + 2, length) == 0 &&
		    SSL_set_ciphersuites(ssl, suites[tls->psk.hash].name))
			return SSL_CLIENT_HELLO_SUCCESS;
		at += 2 + length + 4;
	}
	snprintf(tls->refusal, sizeof tls->refusal, "%s", core_error());
	*alert = SSL_AD_UNKNOWN_PSK_IDENTITY;
	return SSL_CLIENT_HELLO_ERROR;
}

static int accept_key(SSL *ssl, const uint8_t *identity, size_t size, SSL_SESSION **session)
{
	const struct nvmf_tls *tls = SSL_get_app_data(ssl);

	*session = has_identity(&tls->psk, identity, size) ? session_for(ssl, &tls->psk) : NULL;
	return 1;
}

const struct nvmf_psk_claim *nvmf_tls_claim(const struct nvmf_tls *tls)
{
	return &tls->claim;
}

/* ---- Either ---- */

static SSL *make_ssl(void)
{
	SSL_CTX *context = SSL_CTX_new(TLS_method());

	if (!context)
		return NULL;
	SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
	/* NVMe/TCP forbids resumption, and its PDUs show a stream that is cut short. */
	SSL_CTX_set_num_tickets(context, 0);
	SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
	SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF);
	SSL_CTX_set_read_ahead(context, 1);
	SSL_CTX_set_default_read_buffer_len(context, TLS_BATCH_SIZE);
	SSL_CTX_set_client_hello_cb(context, read_hello, NULL);
	SSL_CTX_set_psk_find_session_callback(context, accept_key);
	SSL_CTX_set_psk_use_session_callback(context, offer_key);

	SSL *ssl = SSL_new(context);

	SSL_CTX_free(context);
	return ssl;
}

static int fail_setup(struct nvmf_tls **tls)
{
	nvmf_tls_destroy(*tls);
	*tls = NULL;
	ERR_clear_error();
	return core_fail(-ENOMEM, "OpenSSL cannot start a TLS session; check its configuration");
}

static struct nvmf_tls *create(int fd)
{
	struct nvmf_tls *tls = calloc(1, sizeof *tls);
	BIO *encrypted;

	if (!tls || !(tls->ssl = make_ssl()) || !SSL_set_rfd(tls->ssl, fd) ||
	    !SSL_set_app_data(tls->ssl, tls) ||
	    !BIO_new_bio_pair(&encrypted, TLS_BATCH_SIZE, &tls->unsent, 1)) {
		nvmf_tls_destroy(tls);
		return NULL;
	}
	SSL_set0_wbio(tls->ssl, encrypted);
	tls->fd = fd;
	return tls;
}

int nvmf_tls_connect(int fd, const struct nvmf_psk *psk, struct nvmf_tls **tls)
{
	if (!(*tls = create(fd)) || !SSL_set_ciphersuites((*tls)->ssl, suites[psk->hash].name))
		return fail_setup(tls);
	(*tls)->psk = *psk;
	/* No authority is trusted, so a target cannot show a certificate in place of the key. */
	SSL_set_verify((*tls)->ssl, SSL_VERIFY_PEER, NULL);
	SSL_set_connect_state((*tls)->ssl);
	return 0;
}

int nvmf_tls_accept(int fd, nvmf_tls_find_fn *find, void *arg, struct nvmf_tls **tls)
{
	if (!(*tls = create(fd)))
		return fail_setup(tls);
	(*tls)->find = find;
	(*tls)->arg = arg;
	SSL_set_accept_state((*tls)->ssl);
	return 0;
}

void nvmf_tls_destroy(struct nvmf_tls *tls)
{
	if (!tls)
		return;
	SSL_free(tls->ssl);
	BIO_free(tls->unsent);
	explicit_bzero(tls, sizeof *tls);
	free(tls);
}

static int fail_handshake(struct nvmf_tls *tls)
{
	const char *reason = ERR_reason_error_string(ERR_peek_error());

	if (tls->refusal[0])
		reason = tls->refusal;
	else if (tls->find && ERR_GET_REASON(ERR_peek_error()) == SSL_R_BINDER_DOES_NOT_VERIFY)
		reason = "the host has another TLS key; or it has libnvme before 1.16, and needs "
			 "identity version 1 and a key with hash 01";
	core_error_set("the TLS handshake failed: %s", reason ?: "the connection was closed");
	ERR_clear_error();
	return -EKEYREJECTED;
}

int nvmf_tls_handshake(struct nvmf_tls *tls)
{
	int rc = SSL_do_handshake(tls->ssl);
	bool failed = rc <= 0 && SSL_get_error(tls->ssl, rc) != SSL_ERROR_WANT_READ;
	bool blocked = nvmf_tls_flush(tls) < 0; /* even after a failure, for its alert */

	if (failed || (blocked && errno != EAGAIN))
		return fail_handshake(tls);
	if (blocked || rc <= 0)
		return blocked ? POLLOUT : POLLIN;
	nvmf_psk_wipe(&tls->psk);
	nvmf_tls_start_records(tls);
	if (!SSL_session_reused(tls->ssl))
		return core_fail(-EKEYREJECTED, "the TLS handshake did not use the key");
	return 0;
}
