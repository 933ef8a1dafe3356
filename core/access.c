/* Who may connect to a Unix socket, as users write it: names, numbers and an octal mode. */
#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>

#include "core/core.h"

/* The lookups return static storage. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static bool parse_number(const char *text, int base, unsigned long max, unsigned *number)
{
	char *end;
	unsigned long value = strtoul(text, &end, base);

	*number = value;
	return text[0] >= '0' && text[0] <= '9' && !*end && value <= max;
}

int core_access_parse(const char *owner, const char *group, const char *mode,
		      struct core_access *access)
{
	CORE_LOCK_SCOPE(&lock);
	const struct passwd *user = owner ? getpwnam(owner) : NULL;
	const struct group *members = group ? getgrnam(group) : NULL;

	if (user)
		access->owner = user->pw_uid;
	else if (owner && !parse_number(owner, 10, CORE_UNSET - 1, &access->owner))
		return core_fail(-EINVAL,
				 "socket owner \"%.64s\": there is no such user; give a name from "
				 "/etc/passwd, or a number",
				 owner);
	if (members)
		access->group = members->gr_gid;
	else if (group && !parse_number(group, 10, CORE_UNSET - 1, &access->group))
		return core_fail(-EINVAL,
				 "socket group \"%.64s\": there is no such group; give a name from "
				 "/etc/group, or a number",
				 group);
	if (mode && !parse_number(mode, 8, 0777, &access->mode))
		return core_fail(
			-EINVAL,
			"socket mode \"%.64s\" is not a mode; give octal digits such as 0660",
			mode);
	return 0;
}
