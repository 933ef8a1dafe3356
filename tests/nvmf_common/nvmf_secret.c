/* Key files. The keys here were made for these tests by `nvme gen-dhchap-key --secret`. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "nvmf_common/secret.h"
#include "tests/harness/unit.h"

#define NQN "nqn.2014-08.org.example:host"
/* The bytes 0 to 31, 47 and 63. */
#define BODY32 "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR"
#define BODY48 "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8gISIjJCUmJygpKissLS4vcSEgBQ=="
#define BODY64                                                                                 \
	"AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8gISIjJCUmJygpKissLS4vMDEyMzQ1Njc4OTo7PD0+" \
	"P4zODhA="
#define KEY "DHHC-1:00:" BODY32 ":"

static int read_bytes(const char *bytes, size_t size, struct nvmf_secret *secret)
{
	CORE_AUTO_CLOSE int fd = memfd_create("key", 0);
	struct nvme_key key = { .name = "key0" };

	CU_ASSERT_FATAL(write(fd, bytes, size) == (ssize_t)size);
	snprintf(key.path, sizeof key.path, "/proc/self/fd/%d", fd);
	return nvmf_secret_read(&key, NQN, secret);
}

static bool counts_up(const struct nvmf_secret *secret, size_t size)
{
	for (size_t i = 0; i < secret->size; i++) {
		if (secret->bytes[i] != i)
			return false;
	}
	return secret->size == size;
}

static bool gives(const char *text, size_t size)
{
	struct nvmf_secret secret;

	return read_bytes(text, strlen(text), &secret) == 0 && counts_up(&secret, size);
}

static bool bytes_are_refused(const char *bytes, size_t size, const char *cause)
{
	struct nvmf_secret secret;

	return read_bytes(bytes, size, &secret) == -EINVAL && strstr(core_error(), cause) &&
	       strstr(core_error(), "key0") && !strstr(core_error(), "AAECAw");
}

static bool is_refused(const char *text, const char *cause)
{
	return bytes_are_refused(text, strlen(text), cause);
}

UNIT_TEST(secrets_of_each_size_are_read)
{
	CU_ASSERT(gives(KEY, 32));
	CU_ASSERT(gives("DHHC-1:00:" BODY48 ":", 48));
	CU_ASSERT(gives("DHHC-1:00:" BODY64 ":", 64));
}

UNIT_TEST(key_files_are_read_as_editors_save_them)
{
	CU_ASSERT(gives(KEY "\n", 32));
	CU_ASSERT(gives("\xef\xbb\xbf" KEY "\r\n", 32));
	CU_ASSERT(gives("\n  " KEY " \t\r\n\r\n", 32));
	CU_ASSERT(gives("# host a\r\n" KEY " # since May\n# end", 32));
	CU_ASSERT(gives("dhhc-1:00:" BODY32 ":", 32));
	CU_ASSERT(gives("DHHC-1:00:" BODY32 "\n", 32));
}

/* The value is Python's hmac.digest(bytes(range(32)), NQN + "NVMe-over-Fabrics", "sha256"). */
UNIT_TEST(a_key_that_names_a_hash_is_transformed_for_its_owner)
{
	struct nvmf_secret secret;

	CU_ASSERT_FATAL(read_bytes("DHHC-1:01:" BODY32 ":", strlen(KEY), &secret) == 0);
	CU_ASSERT(secret.size == 32);
	CU_ASSERT(memcmp(secret.bytes, "\x78\x63\xa3\x39\x22\x40\x10\xef", 8) == 0);
	CU_ASSERT(read_bytes("DHHC-1:03:" BODY32 ":", strlen(KEY), &secret) == 0);
	CU_ASSERT(secret.size == 64);
}

UNIT_TEST(a_bad_key_file_is_refused_by_cause_and_never_quoted)
{
	char large[NVMF_SECRET_FILE_MAX + 1], mistyped[] = KEY;

	mistyped[30] = 'x';
	CU_ASSERT(is_refused(mistyped, "checksum"));
	CU_ASSERT(is_refused("", "holds no key"));
	CU_ASSERT(is_refused(BODY32, "does not start with DHHC-1"));
	CU_ASSERT(is_refused("DHHC-1:0", "does not start with DHHC-1"));
	CU_ASSERT(is_refused("DHHC-1:04:" BODY32 ":", "hash of 00 to 03"));
	CU_ASSERT(is_refused("NVMeTLSkey-1:01:" BODY32 ":", "does not start with DHHC-1"));
	CU_ASSERT(is_refused("DHHC-1:00::", "32, 48 or 64"));
	CU_ASSERT(is_refused("DHHC-1:00:" BODY32 BODY32 BODY32 ":", "32, 48 or 64"));
	CU_ASSERT(is_refused(KEY "\n" KEY "\n", "more than one key"));
	CU_ASSERT(bytes_are_refused("\xff\xfe"
				    "D\0H\0",
				    6, "UTF-16"));
	memset(large, ' ', sizeof large);
	memcpy(large, KEY, strlen(KEY));
	CU_ASSERT(bytes_are_refused(large, sizeof large, "larger than 4096"));
}

UNIT_TEST(a_key_that_is_no_file_is_refused)
{
	struct nvmf_secret secret;

	CU_ASSERT(nvmf_secret_read(&(struct nvme_key){ "a", "/proc/none" }, NQN, &secret) ==
		  -ENOENT);
	CU_ASSERT(strstr(core_error(), "/proc/none") != NULL);
	CU_ASSERT(nvmf_secret_read(&(struct nvme_key){ "a", "/dev/zero" }, NQN, &secret) ==
		  -EINVAL);
	CU_ASSERT(strstr(core_error(), "not a regular file") != NULL);
}

UNIT_TEST(a_damaged_key_never_gives_another_secret)
{
	for (int round = 0; round < 2000; round++) {
		char text[] = "DHHC-1:00:" BODY64 ":";
		size_t size = unit_random(4) ? sizeof text - 1 : unit_random(sizeof text);
		struct nvmf_secret secret;

		text[10 + unit_random(sizeof text - 11)] = (char)unit_random(256);
		CU_ASSERT(read_bytes(text, size, &secret) == -EINVAL || counts_up(&secret, 64));
	}
}
