/* Unlocking LUKS. Only the metadata and the key slots that are tried are read from the bdev. */
#include "bdev/modules/crypt/luks.h"

#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "bdev/blocking.h"
#include "bdev/modules/crypt/cryptsetup.h"
#include "bdev/modules/crypt/secret.h"

#define MAGIC "LUKS\xba\xbe"
/* LUKS2 has two copies of its metadata, of up to 4 MiB each, and up to 128 MiB of key slots. */
#define METADATA_MIN (32 * CORE_KIB)
#define METADATA_MAX (8 * CORE_MIB)
#define HEADER_MAX (METADATA_MAX + 128 * CORE_MIB)
/* PBKDF2 takes some milliseconds for this many. */
#define CHEAP_ITERATIONS 10000
#define WRONG_KEYS_KEPT 256

struct __attribute__((packed)) header_start {
	char magic[sizeof MAGIC - 1];
	uint16_t version;
	uint64_t copy_size; /* in version 2 */
};

struct unlock {
	const struct luks_unlock_options *options;
	struct bdev_blocking *base;
	struct header header;
	size_t metadata_size;
	struct secret passphrase;
	int slot;
	struct xts_key *key;
};

static void release(struct unlock *unlock)
{
	secret_wipe(&unlock->passphrase);
	header_close(&unlock->header);
	bdev_blocking_close(unlock->base);
}

/* ---- The header ---- */

static int fetch(struct unlock *unlock, uint64_t offset, uint64_t length)
{
	uint64_t end =
		CORE_MIN(core_align_up(offset + length, BDEV_SECTOR_SIZE), unlock->header.size);

	offset -= offset % BDEV_SECTOR_SIZE;
	return offset < end ? bdev_blocking_read(unlock->base, offset, end - offset,
						 unlock->header.bytes + offset)
			    : 0;
}

/* If the first copy is damaged, the library looks for the second wherever that could be. */
static uint64_t metadata_size(const struct header_start *start)
{
	if (memcmp(start->magic, MAGIC, sizeof start->magic) != 0)
		return METADATA_MAX;
	if (be16toh(start->version) == 1)
		return METADATA_MIN;

	uint64_t size = be64toh(start->copy_size);

	return core_is_power_of_two(size) ? 2 * CORE_MIN(size, METADATA_MAX / 2) : METADATA_MAX;
}

static int load_metadata(struct unlock *unlock)
{
	struct header *header = &unlock->header;
	const struct header_start *start = (const struct header_start *)header->bytes;
	int rc = fetch(unlock, 0, METADATA_MIN);

	if (rc < 0)
		return rc;
	unlock->metadata_size = CORE_MIN(metadata_size(start), header->size);
	if (unlock->metadata_size > METADATA_MIN &&
	    (rc = fetch(unlock, 0, unlock->metadata_size)) < 0)
		return rc;
	if ((rc = cryptsetup.crypt_load(header->device, CRYPT_LUKS, NULL)) == 0)
		return 0;
	if (memcmp(start->magic, MAGIC, sizeof start->magic) != 0)
		return core_fail(
			-EMEDIUMTYPE,
			"it has no LUKS header; leave the key out to serve it as it is, or "
			"make a new disk with ferrulectl luks-format");
	return core_fail(rc,
			 "its LUKS header is damaged or cut short%s%s; try cryptsetup repair or "
			 "luksHeaderRestore",
			 header->complaint[0] ? ": " : "", header->complaint);
}

static int check_kind(struct crypt_device *device)
{
	struct crypt_params_integrity integrity = { 0 };
	uint32_t requirements = 0;

	if (strcmp(cryptsetup.crypt_get_type(device), CRYPT_LUKS2) == 0) {
		cryptsetup.crypt_persistent_flags_get(device, CRYPT_FLAGS_REQUIREMENTS,
						      &requirements);
		cryptsetup.crypt_get_integrity_info(device, &integrity);
	}
	if (requirements)
		return core_fail(-ENOTSUP, "it is being encrypted anew, or needs a feature of LUKS "
					   "that Ferrule lacks; let cryptsetup reencrypt finish");
	if (integrity.integrity || cryptsetup.crypt_get_iv_offset(device))
		return core_fail(-ENOTSUP, "it has integrity tags or shifted tweaks, which Ferrule "
					   "lacks; open it with cryptsetup, and serve that device");
	return 0;
}

static int read_layout(struct crypt_device *device, uint64_t base_size,
		       struct crypt_layer_options *layer)
{
	const char *cipher = cryptsetup.crypt_get_cipher(device) ?: "";
	const char *mode = cryptsetup.crypt_get_cipher_mode(device) ?: "";
	size_t key_size = cryptsetup.crypt_get_volume_key_size(device);
	uint64_t sectors = cryptsetup.crypt_get_data_offset(device);

	if (key_size == 0)
		return core_fail(-ENOKEY, "its key slots have been erased; restore its header with "
					  "cryptsetup luksHeaderRestore");
	if (strcmp(cipher, "aes") != 0 || strcmp(mode, "xts-plain64") != 0 ||
	    (key_size != XTS_KEY_MAX && key_size != XTS_KEY_MAX / 2))
		return core_fail(
			-ENOTSUP,
			"its cipher is %.32s-%.32s with %zu bits, and Ferrule has aes-xts-plain64 "
			"with 256 or 512; change it with cryptsetup reencrypt",
			cipher, mode, 8 * key_size);
	layer->key = (struct xts_key){ .size = key_size, .tweak = XTS_TWEAK_LUKS };
	layer->offset = sectors * BDEV_SECTOR_SIZE;
	layer->sector_size = cryptsetup.crypt_get_sector_size(device);
	if (!core_is_power_of_two(layer->sector_size) || layer->sector_size < BDEV_SECTOR_SIZE ||
	    layer->sector_size > LUKS_SECTOR_MAX)
		return core_fail(-ENOTSUP, "its sectors have %u bytes, and Ferrule takes 512 to %d",
				 layer->sector_size, LUKS_SECTOR_MAX);
	if (sectors == 0 || sectors >= base_size / BDEV_SECTOR_SIZE)
		return core_fail(-EINVAL, "it is a LUKS header with no data behind it; give a "
					  "volume that holds both");
	return 0;
}

/* ---- Key slots ---- */

static int derive(void *arg)
{
	struct unlock *unlock = arg;
	const struct secret tries[] = { unlock->passphrase, secret_as_typed(unlock->passphrase) };
	int rc = -EPERM;

	for (int i = 0; rc == -EPERM && i <= (tries[1].size != tries[0].size); i++)
		rc = cryptsetup.crypt_volume_key_get(
			unlock->header.device, unlock->slot, (char *)unlock->key->bytes,
			&(size_t){ unlock->key->size }, tries[i].bytes, tries[i].size);
	return CORE_MIN(rc, 0);
}

static bool slot_is_of_sort(struct crypt_device *device, int slot, bool cheap)
{
	crypt_keyslot_info status = cryptsetup.crypt_keyslot_status(device, slot);
	struct crypt_pbkdf_type kdf;

	return (status == CRYPT_SLOT_ACTIVE || status == CRYPT_SLOT_ACTIVE_LAST) &&
	       cryptsetup.crypt_keyslot_get_pbkdf(device, slot, &kdf) == 0 &&
	       cheap == (strcmp(kdf.type, CRYPT_KDF_PBKDF2) == 0 &&
			 kdf.iterations <= CHEAP_ITERATIONS);
}

/* Returns -EPERM if no slot of this sort takes the key. One that is broken hides no other. */
static int try_slots(struct unlock *unlock, bool cheap)
{
	struct crypt_device *device = unlock->header.device;
	int count = cryptsetup.crypt_keyslot_max(cryptsetup.crypt_get_type(device));
	int result = -EPERM;

	for (unlock->slot = 0; unlock->slot < count; unlock->slot++) {
		uint64_t offset, length;
		int rc;

		if (!slot_is_of_sort(device, unlock->slot, cheap) ||
		    cryptsetup.crypt_keyslot_area(device, unlock->slot, &offset, &length) < 0)
			continue;
		if ((rc = fetch(unlock, offset, length)) < 0)
			return rc;
		unlock->header.complaint[0] = '\0';
		rc = cheap ? derive(unlock)
			   : cryptsetup_run_slowly(derive, unlock, unlock->options->is_cancelled);
		if (rc == 0)
			return 0;
		if (rc != -EPERM)
			result = header_fail(&unlock->header, rc, "try a key slot");
	}
	return result;
}

/* A failed start is tried again each second, which must not cost a derivation each time. */
static struct {
	pthread_mutex_t lock;
	uint64_t digests[WRONG_KEYS_KEPT]; /* of a header and a key that does not open it */
	unsigned next;
} wrong = { .lock = PTHREAD_MUTEX_INITIALIZER };

static bool is_known_wrong(uint64_t digest)
{
	CORE_LOCK_SCOPE(&wrong.lock);

	for (unsigned i = 0; i < WRONG_KEYS_KEPT; i++)
		if (wrong.digests[i] == digest)
			return true;
	return false;
}

static void remember_wrong(uint64_t digest)
{
	CORE_LOCK_SCOPE(&wrong.lock);

	wrong.digests[wrong.next++ % WRONG_KEYS_KEPT] = digest;
}

static int try_slow_slots(struct unlock *unlock, uint64_t digest)
{
	if (unlock->options->is_retry && is_known_wrong(digest))
		return -EPERM;

	int rc = try_slots(unlock, false);

	if (rc == -EPERM)
		remember_wrong(digest);
	return rc;
}

static int find_volume_key(struct unlock *unlock)
{
	uint64_t digest;
	int rc = xts_digest(unlock->header.bytes, unlock->metadata_size, unlock->passphrase.bytes,
			    unlock->passphrase.size, &digest);

	if (rc < 0 || (rc = try_slots(unlock, true)) == 0)
		return rc;

	int slow_rc = try_slow_slots(unlock, digest);

	if (slow_rc != -EPERM)
		return slow_rc;
	return rc != -EPERM ? rc
			    : core_fail(-EKEYREJECTED,
					"wrong key: %s opens none of its key slots; give the file "
					"that it was formatted with",
					unlock->options->key_file);
}

int luks_unlock(struct bdev *base, const struct luks_unlock_options *options,
		struct crypt_layer_options *layer)
{
	CORE_CLEANUP(release) struct unlock unlock = { .options = options, .key = &layer->key };
	struct bdev_info info;

	bdev_get_info(base, &info);
	return secret_read(options->key_file, &unlock.passphrase)
		       ?: header_open(&unlock.header, CORE_MIN(info.size, HEADER_MAX))
		       ?: bdev_blocking_open(base, &unlock.base) ?: load_metadata(&unlock)
		       ?: check_kind(unlock.header.device)
		       ?: read_layout(unlock.header.device, info.size, layer)
		       ?: find_volume_key(&unlock);
}
