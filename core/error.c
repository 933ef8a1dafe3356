/* Each thread's last failure, in words. */
#include "core/error.h"

#include <pwd.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "core/core.h"

#define DENIED "Permission denied"
#define FOR_USER " for the server's user, "

static __thread char last_error[1024];
static char denied_user[128];

void core_error_name_server_user(void)
{
	const struct passwd *user = getpwuid(geteuid());

	if (user)
		snprintf(denied_user, sizeof denied_user, FOR_USER "%s", user->pw_name);
	else
		snprintf(denied_user, sizeof denied_user, FOR_USER "%u", geteuid());
}

void core_error_set(const char *format, ...)
{
	char text[sizeof last_error]; /* an argument may be last_error itself */
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof text, format, args);
	va_end(args);

	const char *denial = strstr(text, DENIED FOR_USER) ? NULL : strstr(text, DENIED);
	int split = denial ? (int)(denial - text + strlen(DENIED)) : 0;

	if (snprintf(last_error, sizeof last_error, "%.*s%s%s", split, text,
		     denial ? denied_user : "", text + split) < 0)
		last_error[0] = '\0';
}

const char *core_error(void)
{
	return last_error;
}
