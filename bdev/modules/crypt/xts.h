/* AES-XTS, over libgcrypt. */
#pragma once

#include "core/core.h"

#define XTS_KEY_MAX 64

/* What a sector's tweak of 16 bytes is made of. Numbers are little-endian.
 * A takeover passes these values. */
enum xts_tweak {
	XTS_TWEAK_LUKS,	     /* the offset divided by 512, whatever the sector size; then zeroes */
	XTS_TWEAK_LOW_HALF,  /* the sector's number, then zeroes */
	XTS_TWEAK_HIGH_HALF, /* zeroes, then the sector's number */
};

struct xts_key {
	uint8_t bytes[XTS_KEY_MAX]; /* that of the data, then that of the tweak */
	size_t size;		    /* 32 or 64 */
	enum xts_tweak tweak;
};

#define XTS_AUTO_WIPE CORE_CLEANUP(xts_key_wipe)

void xts_key_wipe(struct xts_key *key);
/* The start of the SHA-256 of two parts in a row. */
int xts_digest(const void *first, size_t first_size, const void *second, size_t second_size,
	       uint64_t *digest);

/* A keyed cipher, for one thread at a time. */
struct xts {
	struct gcry_cipher_handle *handle;
	uint32_t sector_size;
	uint8_t tweak_shift;
	uint8_t tweak_half;
	/* The caller may set it: xts_run() fetches as many bytes from there as it converts. */
	const char *upcoming;
};

int xts_open(struct xts *xts, const struct xts_key *key, uint32_t sector_size);
/* Wipes its key. Accepts a zeroed one. */
void xts_close(struct xts *xts);
/* Whole sectors, of which the first is at `offset` of the disk. `to` may be `from`. */
int xts_run(struct xts *xts, bool encrypt, uint64_t offset, void *to, const void *from,
	    size_t length);
