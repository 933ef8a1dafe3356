/*
 * Moving bytes through a TLS session, several records to a system call. OpenSSL copies plaintext
 * before it encrypts and after it verifies, so the caller's buffers may change at any moment.
 */
#include <errno.h>
#include <openssl/err.h>
#include <string.h>
#include <sys/socket.h>

#include "nvmf_common/tcp_pdu.h"
#include "nvmf_common/tls_session.h"

/* In one call, so that no peer keeps a reactor there with records that bring little or no data. */
#define READS_MAX 64
#define MESSAGES_MAX 16

static void count_message(int sending, int version, int type, const void *bytes, size_t size,
			  SSL *ssl, void *unused)
{
	if (type != SSL3_RT_HANDSHAKE || sending)
		return;

	struct nvmf_tls *tls = SSL_get_app_data(ssl);

	if (++tls->messages > MESSAGES_MAX) {
		tls->error = EPROTO;
		SSL_set_shutdown(ssl, SSL_RECEIVED_SHUTDOWN); /* which ends the read */
	}
}

void nvmf_tls_start_records(struct nvmf_tls *tls)
{
	SSL_set_msg_callback(tls->ssl, count_message);
}

int nvmf_tls_flush(struct nvmf_tls *tls)
{
	while (BIO_ctrl_pending(tls->unsent)) {
		char *bytes;
		ssize_t size = BIO_nread0(tls->unsent, &bytes);

		if ((size = send(tls->fd, bytes, size, MSG_NOSIGNAL)) < 0)
			return -1;
		BIO_nread(tls->unsent, &bytes, (int)size);
		tls->sent += size;
	}
	return 0;
}

/* Takes one record's worth of the vectors: in place if that is one piece, or else as a copy. */
static struct iovec gather(struct nvmf_tls *tls, struct tcp_cursor *cursor, const struct iovec *end)
{
	size_t size = 0;

	while (size < TLS_RECORD_SIZE && cursor->iov < end) {
		struct iovec piece = tcp_cursor_take(cursor, TLS_RECORD_SIZE - size);

		if (size == 0 && (piece.iov_len == TLS_RECORD_SIZE || cursor->iov == end))
			return piece;
		memcpy(tls->gathered + size, piece.iov_base, piece.iov_len);
		size += piece.iov_len;
	}
	return (struct iovec){ tls->gathered, size };
}

static void encrypt_batch(struct nvmf_tls *tls, const struct iovec *vectors, unsigned count)
{
	struct tcp_cursor cursor = { vectors, 0 };

	tls->first_record = tls->record_count = 0;
	while (tls->record_count < TLS_BATCH_RECORDS) {
		struct iovec plain = gather(tls, &cursor, vectors + count);

		if (plain.iov_len == 0)
			return;
		if (SSL_write(tls->ssl, plain.iov_base, (int)plain.iov_len) <= 0) {
			ERR_clear_error();
			tls->error = EPROTO;
			return;
		}
		tls->records[tls->record_count++] = (struct tls_record){
			.end = tls->sent + BIO_ctrl_pending(tls->unsent),
			.plain_size = plain.iov_len,
		};
	}
}

/* Bytes count as taken once their whole record is sent, for until then the peer cannot use them. */
ssize_t nvmf_tls_send(struct nvmf_tls *tls, const struct iovec *vectors, unsigned count)
{
	ssize_t taken = 0;

	if (tls->first_record == tls->record_count && !tls->error)
		encrypt_batch(tls, vectors, count);
	if (tls->error) {
		errno = tls->error;
		return -1;
	}

	int rc = nvmf_tls_flush(tls);

	while (tls->first_record < tls->record_count &&
	       tls->records[tls->first_record].end <= tls->sent)
		taken += tls->records[tls->first_record++].plain_size;
	return taken ?: rc;
}

/* Returns what recv(2) would, for a read that gave nothing. */
static int explain_read(struct nvmf_tls *tls)
{
	int cause = errno, kind = SSL_get_error(tls->ssl, -1);

	if (kind == SSL_ERROR_WANT_READ && !tls->error) {
		errno = EAGAIN;
		return -1;
	}
	ERR_clear_error();
	if (!tls->error && SSL_get_shutdown(tls->ssl) & SSL_RECEIVED_SHUTDOWN)
		return 0;
	if (!tls->error)
		tls->error = kind == SSL_ERROR_SYSCALL && cause ? cause : EBADMSG;
	errno = tls->error;
	return -1;
}

ssize_t nvmf_tls_receive(struct nvmf_tls *tls, const struct iovec *vectors, unsigned count)
{
	ssize_t total = 0;
	unsigned reads = 0;

	if (tls->error) {
		errno = tls->error;
		return -1;
	}
	tls->messages = 0;
	for (const struct iovec *vector = vectors; vector < vectors + count; vector++) {
		for (size_t done = 0, size; done < vector->iov_len; done += size) {
			/* Only the first read should go to the socket. */
			if (total && (!SSL_has_pending(tls->ssl) || ++reads == READS_MAX))
				return total;
			if (!SSL_read_ex(tls->ssl, (char *)vector->iov_base + done,
					 vector->iov_len - done, &size)) {
				int rc = explain_read(tls);

				return total ?: rc;
			}
			total += (ssize_t)size;
		}
	}
	return total;
}
