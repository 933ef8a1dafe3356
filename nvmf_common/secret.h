/* Secrets, in the files that `nvme gen-dhchap-key` and `nvme gen-tls-key` write. */
#pragma once

#include <openssl/evp.h>

#include "nvme/nvme.h"

#define NVMF_SECRET_FILE_MAX 4096
#define NVMF_HASH_LAST 3

/* Whoever holds one wipes it. */
struct nvmf_secret {
	size_t size;
	uint8_t bytes[EVP_MAX_MD_SIZE];
};

/* The hash with this identifier in the specification, or NULL. */
const EVP_MD *nvmf_hash(unsigned id);

/* Reads a DH-HMAC-CHAP key, and transforms it for its owner's NQN if the file asks for that. */
int nvmf_secret_read(const struct nvme_key *key, const char *nqn, struct nvmf_secret *secret);
/* Reads a TLS key as it stands, and the hash with which it is to be transformed, or 0. */
int nvmf_secret_read_psk(const struct nvme_key *key, struct nvmf_secret *secret, unsigned *hash);
