/* Making a Unix socket, so that it appears once, with its owner and mode, and listening. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "core/succession.h"

static int fail(const char *path)
{
	return core_fail(-errno, "socket %s: %m; use another directory, or raise the limits", path);
}

/*
 * Names a hidden file beside `path`. `ss` shows a socket by the name that it was bound to, so that
 * goes through the descriptor `directory` only if it would be too long.
 */
static int name_draft(const char *path, struct sockaddr_un *draft, int *directory)
{
	const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
	char parent[sizeof draft->sun_path + 1];

	if (snprintf(draft->sun_path, sizeof draft->sun_path, "%.*s.%s~", (int)(name - path), path,
		     name) <= CORE_SOCKET_PATH_MAX)
		return 0;
	snprintf(parent, sizeof parent, "%.*s.", (int)(name - path), path);
	if ((*directory = open(parent, O_PATH | O_CLOEXEC)) < 0)
		return fail(path);
	snprintf(draft->sun_path, sizeof draft->sun_path, "/proc/self/fd/%d/.%.80s~", *directory,
		 name + strlen(name) - CORE_MIN(strlen(name), 80));
	return 0;
}

/* It follows no link that was put in the socket's place. */
static int restrict_access(const char *path, const struct core_access *access)
{
	bool given_away = access->owner != CORE_UNSET || access->group != CORE_UNSET;
	mode_t mode = access->mode;

	if (mode == CORE_UNSET && given_away)
		mode = access->group != CORE_UNSET ? 0660 : 0600;
	if (mode != CORE_UNSET && fchmodat(AT_FDCWD, path, mode, AT_SYMLINK_NOFOLLOW) < 0)
		return -1;
	return given_away ? lchown(path, access->owner, access->group) : 0;
}

/* Nobody can connect before listen(), so `access` holds for every connection. */
static int publish(int fd, const char *draft, const char *path, const struct core_access *access)
{
	/* The draft keeps other servers out, but one may have finished since the first claim. */
	int rc = core_socket_claim(path);

	if (rc < 0)
		return rc;
	if (access && restrict_access(draft, access) < 0)
		return errno != EPERM ? fail(path)
				      : core_fail(-EPERM,
						  "socket %s: this user may not give it that owner "
						  "or group; name a group that the user is in, and "
						  "no owner",
						  path);
	return listen(fd, SOMAXCONN) < 0 || rename(draft, path) < 0 ? fail(path) : 0;
}

int core_socket_listen(const char *path, const struct core_access *access)
{
	struct sockaddr_un draft = { .sun_family = AF_UNIX };
	CORE_AUTO_CLOSE int directory = -1;
	int rc = core_inherited(CORE_SOCKET_KEY, path);

	if (rc >= 0)
		return rc;
	if ((rc = core_socket_claim(path)) < 0 || (rc = name_draft(path, &draft, &directory)) < 0 ||
	    (rc = core_socket_claim(draft.sun_path)) < 0)
		return rc;

	CORE_AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

	if (fd < 0 || bind(fd, (struct sockaddr *)&draft, sizeof draft) < 0)
		return fail(path);
	if ((rc = publish(fd, draft.sun_path, path, access)) < 0) {
		unlink(draft.sun_path);
		return rc;
	}
	return core_take_fd(&fd);
}
