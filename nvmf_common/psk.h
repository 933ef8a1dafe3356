/* From a key in NVMe's interchange format to the identity and key that TLS uses. */
#pragma once

#include <sys/uio.h>

#include "nvmf_common/secret.h"

/* "NVMe1R01 HOSTNQN SUBNQN DIGEST", with its terminator. */
#define NVMF_PSK_IDENTITY_MAX (2 * NVME_NQN_LENGTH + 80)

/*
 * Peers derive from one key in four ways. Only version 1 of the identity has a digest of the key.
 * libnvme before 1.16 builds HKDF's label in a *legacy* way of its own, and not as RFC 8446 does.
 */
enum nvmf_psk_form {
	NVMF_PSK_V1,
	NVMF_PSK_V0,
	NVMF_PSK_V1_LEGACY,
	NVMF_PSK_V0_LEGACY,
	NVMF_PSK_FORMS,
};

/* Whoever holds one wipes it. */
struct nvmf_psk {
	char identity[NVMF_PSK_IDENTITY_MAX];
	unsigned hash; /* of the cipher suite: 1 or 2, as for nvmf_hash() */
	struct nvmf_secret key;
};

/* What an identity says of itself. */
struct nvmf_psk_claim {
	unsigned version;
	char hostnqn[NVME_NQN_LENGTH];
	char subnqn[NVME_NQN_LENGTH];
};

void nvmf_psk_wipe(struct nvmf_psk *psk);
/* Reads the key's file, and derives from it. */
int nvmf_psk_derive(const struct nvme_key *key, const char *hostnqn, const char *subnqn,
		    enum nvmf_psk_form form, struct nvmf_psk *psk);
/* Whether a first ClientHello, given up to its list of binders, has its binder from this key. */
bool nvmf_psk_binds(const struct nvmf_psk *psk, struct iovec hello, struct iovec binder);
/* Takes untrusted bytes. Returns false unless they name a retained key in a known version. */
bool nvmf_psk_parse_identity(const void *bytes, size_t size, struct nvmf_psk_claim *claim);
