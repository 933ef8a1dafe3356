/* Making a new LUKS volume. */
#include <errno.h>

#include "bdev/blocking.h"
#include "bdev/modules/crypt/cryptsetup.h"
#include "bdev/modules/crypt/luks.h"
#include "bdev/modules/crypt/secret.h"

#define LEAST_ITERATIONS 1000 /* that the library takes */

struct format {
	const struct luks_format_options *options;
	uint32_t sector_size;
	struct header header;
	struct secret passphrase;
};

static void release(struct format *format)
{
	secret_wipe(&format->passphrase);
	header_close(&format->header);
}

/* A key that could be guessed gets the library's own costs, which it measures here. */
static int make_header(void *arg)
{
	static const struct crypt_pbkdf_type cheap = { .type = CRYPT_KDF_PBKDF2,
						       .hash = "sha256",
						       .iterations = LEAST_ITERATIONS,
						       .flags = CRYPT_PBKDF_NO_BENCHMARK };
	struct format *format = arg;
	struct crypt_device *device = format->header.device;
	struct crypt_params_luks2 luks2 = { .sector_size = format->sector_size };
	bool is_luks1 = format->options->version == 1;
	int rc = cryptsetup.crypt_set_data_offset(device,
						  LUKS_FORMAT_HEADER_SIZE / BDEV_SECTOR_SIZE);
	const char *type = is_luks1 ? CRYPT_LUKS1 : CRYPT_LUKS2;
	const struct crypt_pbkdf_type *costs =
		format->options->key_is_random ? &cheap : cryptsetup.crypt_get_pbkdf_default(type);

	rc = rc ?: cryptsetup.crypt_set_pbkdf_type(device, costs)
		     ?: cryptsetup.crypt_format(device, type, "aes",
						"xts-plain64", NULL, NULL, XTS_KEY_MAX,
						is_luks1 ? NULL : &luks2);
	return rc
		       ?: cryptsetup.crypt_keyslot_add_by_volume_key(device, 0, NULL, 0,
								     format->passphrase.bytes,
								     format->passphrase.size);
}

static int check(const struct format *format, const struct bdev_info *info)
{
	uint32_t size = format->sector_size;

	if (!core_is_power_of_two(size) || size < BDEV_SECTOR_SIZE || size > LUKS_SECTOR_MAX)
		return core_fail(-EINVAL, "LUKS has no sectors of %u bytes; give 512 or 4096",
				 size);
	if (format->options->version == 1 && size != BDEV_SECTOR_SIZE)
		return core_fail(-EINVAL, "LUKS1 has only sectors of 512 bytes; use LUKS2 for %u",
				 size);
	if (info->size < LUKS_FORMAT_HEADER_SIZE + CORE_MAX(size, info->block_size))
		return core_fail(
			-ENOSPC,
			"it has %lu bytes, and the header alone takes %llu MiB; make it larger",
			info->size, LUKS_FORMAT_HEADER_SIZE / CORE_MIB);
	if (format->options->key_is_random && format->passphrase.size < LUKS_RANDOM_KEY_MIN)
		return core_fail(
			-EINVAL,
			"key file %s is too short to count as random; give %d bytes or more",
			format->options->key_file, LUKS_RANDOM_KEY_MIN);
	return 0;
}

static int write_header(struct bdev *bdev, const struct header *header)
{
	CORE_CLEANUP(bdev_blocking_close_at) struct bdev_blocking *blocking = NULL;

	return bdev_blocking_open(bdev, &blocking)
		       ?: bdev_blocking_write(blocking, 0, LUKS_FORMAT_HEADER_SIZE, header->bytes)
		       ?: bdev_blocking_flush(blocking);
}

int luks_format(struct bdev *bdev, const struct luks_format_options *options)
{
	CORE_CLEANUP(release) struct format format = { .options = options };
	struct bdev_info info;
	int rc;

	bdev_get_info(bdev, &info);
	format.sector_size = options->version == 1 ? BDEV_SECTOR_SIZE
						   : CORE_MIN(info.block_size, LUKS_SECTOR_MAX);
	format.sector_size = options->sector_size ?: format.sector_size;
	if ((rc = secret_read(options->key_file, &format.passphrase)) < 0 ||
	    (rc = check(&format, &info)) < 0 ||
	    (rc = header_open(&format.header, LUKS_FORMAT_HEADER_SIZE + LUKS_SECTOR_MAX)) < 0)
		return rc;
	rc = options->key_is_random
		     ? make_header(&format)
		     : cryptsetup_run_slowly(make_header, &format, options->is_cancelled);
	return rc < 0 ? header_fail(&format.header, rc, "make a LUKS header")
		      : write_header(bdev, &format.header);
}
