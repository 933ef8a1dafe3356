#include "bdev/modules/crypt/xts.h"

#include <endian.h>
#include <errno.h>
#include <gcrypt.h>
#include <string.h>

#include "core/library.h"

#define LUKS_TWEAK_SHIFT 9

/* clang-format off */
#define GCRYPT_FUNCTIONS(X)                                                      \
	X(gcry_check_version) X(gcry_strerror) X(gcry_md_hash_buffers)           \
	X(gcry_cipher_open) X(gcry_cipher_close) X(gcry_cipher_setkey)           \
	X(gcry_cipher_setiv) X(gcry_cipher_encrypt) X(gcry_cipher_decrypt)
/* clang-format on */

CORE_LIBRARY_DECLARE(gcrypt, GCRYPT_FUNCTIONS);
CORE_LIBRARY_DEFINE(gcrypt, GCRYPT_FUNCTIONS, "libgcrypt.so.20", "libgcrypt20");

static void initialise(void)
{
	gcrypt.gcry_check_version(NULL);
}

static int load(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	return gcrypt_load() ?: -pthread_once(&once, initialise);
}

static int explain(gcry_error_t error)
{
	return error ? core_fail(-EINVAL, "libgcrypt: %s", gcrypt.gcry_strerror(error)) : 0;
}

void xts_key_wipe(struct xts_key *key)
{
	explicit_bzero(key, sizeof *key);
}

int xts_digest(const void *first, size_t first_size, const void *second, size_t second_size,
	       uint64_t *digest)
{
	const gcry_buffer_t parts[] = { { .len = first_size, .data = (void *)first },
					{ .len = second_size, .data = (void *)second } };
	uint64_t whole[4] = { 0 };
	int rc = load() ?: explain(gcrypt.gcry_md_hash_buffers(GCRY_MD_SHA256, 0, whole, parts, 2));

	*digest = be64toh(whole[0]);
	return rc;
}

int xts_open(struct xts *xts, const struct xts_key *key, uint32_t sector_size)
{
	int cipher = key->size == XTS_KEY_MAX ? GCRY_CIPHER_AES256 : GCRY_CIPHER_AES128;

	*xts = (struct xts){
		.sector_size = sector_size,
		.tweak_shift = key->tweak == XTS_TWEAK_LUKS ? LUKS_TWEAK_SHIFT
							    : __builtin_ctz(sector_size),
		.tweak_half = key->tweak == XTS_TWEAK_HIGH_HALF,
	};
	return load()
		       ?: explain(gcrypt.gcry_cipher_open(&xts->handle, cipher,
							  GCRY_CIPHER_MODE_XTS, 0)
					  ?: gcrypt.gcry_cipher_setkey(xts->handle, key->bytes,
								       key->size));
}

void xts_close(struct xts *xts)
{
	if (xts->handle)
		gcrypt.gcry_cipher_close(xts->handle);
	xts->handle = NULL;
}

/* Into the second cache, which can wait for more lines at once than the first. */
static void fetch_upcoming(struct xts *xts)
{
	for (size_t at = 0; at < xts->sector_size; at += CORE_CACHE_LINE)
		__builtin_prefetch(xts->upcoming + at, 0, 2);
	xts->upcoming += xts->sector_size;
}

int xts_run(struct xts *xts, bool encrypt, uint64_t offset, void *to, const void *from,
	    size_t length)
{
	__auto_type run = encrypt ? gcrypt.gcry_cipher_encrypt : gcrypt.gcry_cipher_decrypt;
	size_t size = xts->sector_size;
	uint64_t tweak[2] = { 0 };

	for (size_t at = 0; at < length; at += size) {
		if (xts->upcoming)
			fetch_upcoming(xts);
		tweak[xts->tweak_half] = htole64((offset + at) >> xts->tweak_shift);
		if (gcrypt.gcry_cipher_setiv(xts->handle, tweak, sizeof tweak) ||
		    run(xts->handle, (char *)to + at, size, (const char *)from + at, size))
			return -EIO;
	}
	return 0;
}
