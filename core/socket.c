/* Taking over the path of a Unix socket. */
#include <errno.h>
#include <libgen.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "core/core.h"

/* A datagram socket cannot connect to a stream's listener, and so probes it without being seen. */
static int probe(const struct sockaddr_un *address)
{
	CORE_AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	return fd < 0 || connect(fd, address, sizeof *address) < 0 ? -errno : 0;
}

/* Returns whether there is a socket. */
static int look(const char *path)
{
	char copy[CORE_SOCKET_PATH_MAX + 1];
	size_t length = strlen(path);
	struct stat file;

	if (length > CORE_SOCKET_PATH_MAX)
		return core_fail(
			-ENAMETOOLONG,
			"socket %s: the path is too long (%zu bytes, and Linux allows %d); "
			"use a shorter directory or name",
			path, length, CORE_SOCKET_PATH_MAX);

	const char *directory = dirname(memcpy(copy, path, length + 1));

	if (eaccess(directory, W_OK | X_OK) < 0)
		return core_fail(
			-errno,
			"socket %s: directory %s: %m; create it, or name one that this user "
			"may write",
			path, directory);
	if (lstat(path, &file) < 0)
		return errno == ENOENT ? 0
				       : core_fail(-errno, "socket %s: %m; check the path", path);
	if (!S_ISSOCK(file.st_mode))
		return core_fail(-EEXIST,
				 "socket %s: a file that is not a socket is there; move it, or use "
				 "another name or directory",
				 path);
	return 1;
}

int core_socket_check(const char *path)
{
	int rc = look(path);

	return CORE_MIN(rc, 0);
}

int core_socket_claim(const char *path)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int rc = look(path);

	if (rc <= 0)
		return rc;
	memcpy(address.sun_path, path, strlen(path) + 1);
	rc = probe(&address);
	if (rc == 0 || rc == -EPROTOTYPE)
		return core_fail(-EADDRINUSE,
				 "socket %s: in use by a running server; stop that one, or use "
				 "another name or directory",
				 path);
	if (rc != -ECONNREFUSED)
		return core_fail(rc, "socket %s: cannot tell if it is in use: %s; remove it if not",
				 path, strerror(-rc));
	if (unlink(path) < 0)
		return core_fail(-errno, "socket %s: stale, and cannot be removed: %m; remove it",
				 path);
	return 0;
}
