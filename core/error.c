/* Each thread's last failure, in words. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "core/core.h"

static __thread char last_error[1024];

void core_error_set(const char *format, ...)
{
	char text[sizeof last_error]; /* an argument may be last_error itself */
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof text, format, args);
	va_end(args);
	memcpy(last_error, text, strlen(text) + 1);
}

const char *core_error(void)
{
	return last_error;
}
