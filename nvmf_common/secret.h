/* DH-HMAC-CHAP secrets, in the files that `nvme gen-dhchap-key` writes. */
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

/* Reads a key's file, and transforms the secret for its owner's NQN if the file asks for that. */
int nvmf_secret_read(const struct nvme_key *key, const char *nqn, struct nvmf_secret *secret);
