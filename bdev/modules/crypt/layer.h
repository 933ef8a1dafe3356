/* The layer that encrypts a bdev. For control threads. */
#pragma once

#include "bdev/bdev.h"
#include "bdev/modules/crypt/xts.h"

struct crypt_layer_options {
	const char *name;
	const char *base;
	uuid_t uuid;
	struct xts_key key;
	uint64_t offset;      /* of the ciphertext on the base: the size of LUKS's header, or 0 */
	uint32_t sector_size; /* what is encrypted as one */
	bool passes_discards;
};

#define CRYPT_AUTO_WIPE CORE_CLEANUP(crypt_layer_options_wipe)

void crypt_layer_options_wipe(struct crypt_layer_options *options);
/* Its module is "luks" if it has a header, and otherwise "crypto". It copies the key. */
int crypt_layer_create(const struct crypt_layer_options *options);
/* Sets `key`, `offset` and `sector_size` to those of a LUKS bdev. -ENODEV if this is none. */
int crypt_layer_get_luks(const char *name, struct crypt_layer_options *options);
