/* What tls.c and tls_records.c share. */
#pragma once

#include <openssl/ssl.h>

#include "nvmf_common/tls.h"

#define TLS_RECORD_SIZE SSL3_RT_MAX_PLAIN_LENGTH
#define TLS_BATCH_RECORDS 8 /* in one system call */
#define TLS_BATCH_SIZE (TLS_BATCH_RECORDS * (TLS_RECORD_SIZE + 256))

struct nvmf_tls {
	SSL *ssl;    /* it reads from the socket, and writes to `unsent` */
	BIO *unsent; /* what has been encrypted and not yet sent */
	int fd;
	unsigned messages; /* TLS's own, such as key updates, in the present read */
	int error;	   /* an errno, which is final */

	/* The batch in `unsent`. Places count bytes of ciphertext since the session began. */
	uint64_t sent;
	unsigned first_record, record_count;
	struct tls_record {
		uint64_t end;
		uint32_t plain_size;
	} records[TLS_BATCH_RECORDS];
	uint8_t gathered[TLS_RECORD_SIZE];

	/* For the handshake. */
	nvmf_tls_find_fn *find;
	void *arg;
	size_t hello_size; /* of the host's ClientHello, which is in `gathered` */
	bool has_key;
	struct nvmf_psk psk;
	struct nvmf_psk_claim claim;
	char refusal[NVME_MESSAGE_MAX];
};

/* Once the handshake is done. */
void nvmf_tls_start_records(struct nvmf_tls *tls);
/* Sends what it can of `unsent`. Returns 0 once that is empty, or -1 with errno. */
int nvmf_tls_flush(struct nvmf_tls *tls);
