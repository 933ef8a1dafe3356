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

/*
 * Derives the key that an identity names, or fails with the reason. Only the binder shows whether
 * the host derives in the legacy way. OpenSSL checks it too, but for one key alone.
 */
static int find_key(struct nvmf_tls *tls, struct iovec identity, struct iovec hello,
		    struct iovec binder)
{
	static const enum nvmf_psk_form forms[][2] = { { NVMF_PSK_V0, NVMF_PSK_V0_LEGACY },
						       { NVMF_PSK_V1, NVMF_PSK_V1_LEGACY } };
	const struct nvmf_psk_claim *claim = &tls->claim;
	struct nvme_key key;

	if (!nvmf_psk_parse_identity(identity.iov_base, identity.iov_len, &tls->claim))
		return core_fail(-EINVAL,
				 "the host's TLS identity is not NVMe's for a retained key");
	if (!tls->find(tls->arg, claim->hostnqn, claim->subnqn, &key))
		return core_fail(-ENOKEY,
				 "host %s has no TLS key for %s; add the host with its psk",
				 claim->hostnqn, claim->subnqn);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(forms[0]); i++) {
		int rc = nvmf_psk_derive(&key, claim->hostnqn, claim->subnqn,
					 forms[claim->version][i], &tls->psk);

		if (rc < 0 || (has_identity(&tls->psk, identity.iov_base, identity.iov_len) &&
			       nvmf_psk_binds(&tls->psk, hello, binder)))
			return rc;
	}
	return core_fail(-EKEYREJECTED, "host %s offers another TLS key than %s", claim->hostnqn,
			 key.name);
}

/* Takes `size` bytes from the start of `from`, or all that it has. */
static struct iovec take_bytes(struct iovec *from, size_t size)
{
	struct iovec taken = { from->iov_base, CORE_MIN(size, from->iov_len) };

	*from = (struct iovec){ (char *)from->iov_base + taken.iov_len,
				from->iov_len - taken.iov_len };
	return taken;
}

/* Takes a field that has `width` bytes of length before it. */
static struct iovec take_field(struct iovec *from, size_t width)
{
	struct iovec length = take_bytes(from, width);
	size_t size = 0;

	for (size_t i = 0; i < length.iov_len; i++)
		size = size << 8 | ((uint8_t *)length.iov_base)[i];
	return take_bytes(from, size);
}

/* Finds the first key that fits of those in the pre_shared_key extension, which ends the hello. */
static bool choose_key(struct nvmf_tls *tls)
{
	const uint8_t *bytes;
	size_t size;

	core_error_set("the host offers no pre-shared key");
	if (!SSL_client_hello_get0_ext(tls->ssl, TLSEXT_TYPE_psk, &bytes, &size) ||
	    size > tls->hello_size)
		return false;

	struct iovec rest = { (void *)bytes, size }, identities = take_field(&rest, 2);
	struct iovec hello = { tls->gathered, tls->hello_size - rest.iov_len };
	struct iovec binders = take_field(&rest, 2);

	for (unsigned i = 0; i < IDENTITIES_MAX && identities.iov_len; i++) {
		struct iovec identity = take_field(&identities, 2);

		if (find_key(tls, identity, hello, take_field(&binders, 1)) == 0)
			return true;
		take_bytes(&identities, sizeof(uint32_t)); /* its age */
	}
	return false;
}

static void keep_hello(int sending, int version, int type, const void *bytes, size_t size, SSL *ssl,
		       void *unused)
{
	struct nvmf_tls *tls = SSL_get_app_data(ssl);

	if (type == SSL3_RT_HANDSHAKE && !sending && size <= sizeof tls->gathered)
		memcpy(tls->gathered, bytes, tls->hello_size = size);
}

/*
 * OpenSSL chooses the cipher suite before it asks for a key, and the key must decide. A host that
 * is asked for another key share says hello twice, and keeps the key of the first.
 */
static int read_hello(SSL *ssl, int *alert, void *unused)
{
	struct nvmf_tls *tls = SSL_get_app_data(ssl);

	tls->has_key = tls->has_key || choose_key(tls);
	if (tls->has_key && SSL_set_ciphersuites(ssl, suites[tls->psk.hash].name))
		return SSL_CLIENT_HELLO_SUCCESS;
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
	SSL_set_msg_callback((*tls)->ssl, keep_hello);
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
	const char *reason =
		tls->refusal[0] ? tls->refusal : ERR_reason_error_string(ERR_peek_error());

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
