/* LUKS headers on any bdev, through libcryptsetup. For control threads; these may take seconds. */
#pragma once

#include "bdev/modules/crypt/layer.h"

#define LUKS_SECTOR_MAX 4096

struct luks_unlock_options {
	const char *key_file;
	bool is_retry;		    /* so a key that has been found wrong is not derived again */
	bool (*is_cancelled)(void); /* asked while it waits for its turn */
};

/* Sets the layer's `key`, `offset` and `sector_size`. -EKEYREJECTED if the key is wrong. */
int luks_unlock(struct bdev *base, const struct luks_unlock_options *options,
		struct crypt_layer_options *layer);

#define LUKS_FORMAT_HEADER_SIZE (2 * CORE_MIB)
#define LUKS_RANDOM_KEY_MIN 32

struct luks_format_options {
	const char *key_file;
	unsigned version;
	uint32_t sector_size; /* 0: the bdev's block size, as far as LUKS allows */
	bool key_is_random;   /* it cannot be guessed, so its derivation may be cheap */
	bool (*is_cancelled)(void);
};

/* Writes a header with a new volume key over the start of the bdev, and flushes it. */
int luks_format(struct bdev *bdev, const struct luks_format_options *options);
