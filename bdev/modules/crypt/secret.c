#include "bdev/modules/crypt/secret.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#define FILE_MAX_MIB 8 /* as in cryptsetup */
#define UTF8_BOM "\xef\xbb\xbf"

static void forbid_dumps(void)
{
	/* A debugger that writes a core file obeys only the filter. */
	CORE_AUTO_CLOSE int filter = open("/proc/self/coredump_filter", O_WRONLY | O_CLOEXEC);

	if (write(filter, "0", 1) < 0)
		core_log(CORE_LOG_INFO, "cannot clear the filter of core dumps: %m");
	prctl(PR_SET_DUMPABLE, 0);
}

void secret_forbid_dumps(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, forbid_dumps);
}

static int check_file(const char *path, const struct stat *status)
{
	if (!S_ISREG(status->st_mode))
		return core_fail(-EINVAL,
				 "key file %s is not a plain file; give one that can be read again "
				 "at each start",
				 path);
	if (status->st_mode & S_IRWXO)
		return core_fail(-EPERM, "key file %s is open to every user; chmod it to 600",
				 path);
	if (status->st_size == 0 || status->st_size > (off_t)(FILE_MAX_MIB * CORE_MIB))
		return core_fail(-EINVAL,
				 "key file %s has %ld bytes; give a key of 1 byte to %d MiB", path,
				 status->st_size, FILE_MAX_MIB);
	return 0;
}

int secret_read(const char *path, struct secret *secret)
{
	CORE_AUTO_CLOSE int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
	struct stat status;
	int rc;

	if (fd < 0 || fstat(fd, &status) < 0)
		return core_fail(-errno, "key file %s: %m; give a file that uid %u can read", path,
				 geteuid());
	if ((rc = check_file(path, &status)) < 0)
		return rc;
	secret_forbid_dumps();
	if (!(secret->bytes = malloc(status.st_size)))
		return core_fail(-ENOMEM, "key file %s: out of memory", path);
	secret->size = status.st_size;
	if (read(fd, secret->bytes, secret->size) != status.st_size)
		return core_fail(-EIO, "key file %s cannot be read to its end; try again", path);
	return 0;
}

void secret_wipe(struct secret *secret)
{
	if (secret->bytes)
		explicit_bzero(secret->bytes, secret->size);
	free(secret->bytes);
	*secret = (struct secret){ 0 };
}

struct secret secret_as_typed(struct secret secret)
{
	size_t mark = strlen(UTF8_BOM);

	if (secret.size > mark && memcmp(secret.bytes, UTF8_BOM, mark) == 0)
		secret = (struct secret){ secret.bytes + mark, secret.size - mark };
	secret.size -= secret.size > 1 && secret.bytes[secret.size - 1] == '\n';
	secret.size -= secret.size > 1 && secret.bytes[secret.size - 1] == '\r';
	return secret;
}
