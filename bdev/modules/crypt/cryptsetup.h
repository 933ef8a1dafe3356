/* What unlocking and formatting share: the library, and the running of its slow work. */
#pragma once

#include <libcryptsetup.h>

#include "core/library.h"

/* clang-format off */
#define CRYPTSETUP_FUNCTIONS(X)                                                                   \
	X(crypt_init) X(crypt_free) X(crypt_load) X(crypt_format) X(crypt_metadata_locking)       \
	X(crypt_set_log_callback) X(crypt_set_pbkdf_type) X(crypt_set_data_offset)                \
	X(crypt_get_pbkdf_default)                                                                \
	X(crypt_get_type) X(crypt_get_cipher) X(crypt_get_cipher_mode) X(crypt_get_iv_offset)     \
	X(crypt_get_data_offset) X(crypt_get_sector_size) X(crypt_get_volume_key_size)            \
	X(crypt_get_integrity_info) X(crypt_persistent_flags_get) X(crypt_volume_key_get)         \
	X(crypt_keyslot_max) X(crypt_keyslot_status) X(crypt_keyslot_area)                        \
	X(crypt_keyslot_get_pbkdf) X(crypt_keyslot_add_by_volume_key)
/* clang-format on */

CORE_LIBRARY_DECLARE(cryptsetup, CRYPTSETUP_FUNCTIONS);

/* The library reads only files, so it works on a copy of the header, in a sparse one in memory. */
struct header {
	int fd;
	char *bytes; /* the file, mapped */
	size_t size;
	struct crypt_device *device;
	char complaint[256]; /* the library's first error since this was cleared */
};

#define HEADER_AUTO_CLOSE CORE_CLEANUP(header_close)

/* Makes one of zeroes. Close it even if this fails. */
int header_open(struct header *header, size_t size);
void header_close(struct header *header);
/* Explains a failure of the library's. */
int header_fail(const struct header *header, int rc, const char *doing);

/*
 * Runs a key derivation that takes seconds and much memory, beside only a few others and out of
 * the reactors' way. Returns what `derive` does, which cannot use core_error().
 */
int cryptsetup_run_slowly(int (*derive)(void *arg), void *arg, bool (*is_cancelled)(void));
