/*
 * Reads "<prefix>:<hash>:<base64 of the secret and its CRC-32>:". No message quotes the file, for
 * even a damaged one gives most of a secret away.
 */
#include <errno.h>
#include <fcntl.h>
#include <isa-l/crc.h>
#include <openssl/hmac.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "nvmf_common/secret.h"

#define BLANKS " \t\r\n"
#define BASE64 "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
#define TRANSFORM_LABEL "NVMe-over-Fabrics"
#define CRC_SIZE 4

struct format {
	const char *prefix; /* up to the hash's last digit */
	unsigned last_hash;
	size_t largest;
	const char *wrong_start, *wrong_size, *maker;
};

static const struct format dhchap_format = {
	.prefix = "DHHC-1:0",
	.last_hash = NVMF_HASH_LAST,
	.largest = 64,
	.wrong_start = "does not start with DHHC-1 and a hash of 00 to 03",
	.wrong_size = "does not hold the base64 of a 32, 48 or 64-byte secret",
	.maker = "gen-dhchap-key",
};

static const struct format tls_format = {
	.prefix = "NVMeTLSkey-1:0",
	.last_hash = 2,
	.largest = 48,
	.wrong_start = "does not start with NVMeTLSkey-1 and a hash of 00 to 02",
	.wrong_size = "does not hold the base64 of a 32 or 48-byte secret",
	.maker = "gen-tls-key",
};

/* Every copy of the secret on its way, so that one call wipes them. */
struct reading {
	char text[NVMF_SECRET_FILE_MAX + 2];
	uint8_t decoded[EVP_MAX_MD_SIZE + CRC_SIZE + 2];
	size_t size; /* of the secret in `decoded` */
	unsigned hash;
};

static void reading_wipe(struct reading *reading)
{
	explicit_bzero(reading, sizeof *reading);
}

const EVP_MD *nvmf_hash(unsigned id)
{
	return id == 1 ? EVP_sha256() : id == 2 ? EVP_sha384() : id == 3 ? EVP_sha512() : NULL;
}

/* Skips blanks, and lines that start with #. */
static const char *skip_filler(const char *text)
{
	for (text += strspn(text, BLANKS); *text == '#'; text += strspn(text, BLANKS))
		text += strcspn(text, "\r\n");
	return text;
}

/* Returns NULL, or what is wrong with the file. */
static const char *parse(const struct format *format, struct reading *reading, size_t length)
{
	const char *text = reading->text;

	if (length > NVMF_SECRET_FILE_MAX)
		return "is larger than 4096 bytes";
	if (strlen(text) < length)
		return "is binary or UTF-16, not plain text";
	text = skip_filler(strncmp(text, "\xef\xbb\xbf", 3) ? text : text + 3);
	if (!*text)
		return "holds no key";
	if (strncasecmp(text, format->prefix, strlen(format->prefix)) != 0)
		return format->wrong_start;
	text += strlen(format->prefix);
	reading->hash = *text - '0';
	if (reading->hash > format->last_hash || text[1] != ':')
		return format->wrong_start;
	text += 2;

	size_t digits = strspn(text, BASE64), size = digits * 3 / 4;
	size_t padded = digits + strspn(text + digits, "=");

	reading->size = size - CRC_SIZE;
	if (reading->size < 32 || reading->size > format->largest || reading->size % 16 ||
	    padded != (size + 2) / 3 * 4 ||
	    EVP_DecodeBlock(reading->decoded, (const uint8_t *)text, (int)padded) < 0)
		return format->wrong_size;
	if (*skip_filler(text + padded + (text[padded] == ':')))
		return "holds more than one key, or other text after the key";

	uint32_t crc = crc32_gzip_refl(0, reading->decoded, reading->size);

	if (memcmp(&crc, reading->decoded + reading->size, CRC_SIZE) != 0)
		return "fails its checksum, so the key was mistyped or damaged";
	return NULL;
}

static int load(const struct format *format, const struct nvme_key *key, struct reading *reading)
{
	CORE_AUTO_CLOSE int fd = open(key->path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
	const char *fault = "is not a regular file";
	struct stat status;
	ssize_t length = 0;

	if (fd < 0 || fstat(fd, &status) < 0 ||
	    (S_ISREG(status.st_mode) &&
	     (length = read(fd, reading->text, sizeof reading->text - 1)) < 0))
		return core_fail(-errno, "key %s: cannot read %s: %m; check its path and owner",
				 key->name, key->path);
	if (S_ISREG(status.st_mode) && !(fault = parse(format, reading, length)))
		return 0;
	return core_fail(-EINVAL, "key %s: %s %s; it must hold one line as `nvme %s` prints it",
			 key->name, key->path, fault, format->maker);
}

int nvmf_secret_read(const struct nvme_key *key, const char *nqn, struct nvmf_secret *secret)
{
	CORE_CLEANUP(reading_wipe) struct reading reading = { 0 };
	char label[NVME_NQN_LENGTH + sizeof TRANSFORM_LABEL];
	int rc = load(&dhchap_format, key, &reading);

	if (rc < 0)
		return rc;
	if (reading.hash == 0) {
		secret->size = reading.size;
		memcpy(secret->bytes, reading.decoded, reading.size);
		return 0;
	}
	snprintf(label, sizeof label, "%s" TRANSFORM_LABEL, nqn);
	secret->size = EVP_MD_get_size(nvmf_hash(reading.hash));
	if (!HMAC(nvmf_hash(reading.hash), reading.decoded, (int)reading.size, (uint8_t *)label,
		  strlen(label), secret->bytes, NULL))
		return core_fail(-EIO, "key %s: OpenSSL cannot hash it; check its configuration",
				 key->name);
	return 0;
}

int nvmf_secret_read_psk(const struct nvme_key *key, struct nvmf_secret *secret, unsigned *hash)
{
	CORE_CLEANUP(reading_wipe) struct reading reading = { 0 };
	int rc = load(&tls_format, key, &reading);

	if (rc < 0)
		return rc;
	*hash = reading.hash;
	secret->size = reading.size;
	memcpy(secret->bytes, reading.decoded, reading.size);
	return 0;
}
