/* What /proc tells of other processes. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/core.h"

bool core_process_is_dying(int pid)
{
	enum { FLAGS_FIELD = 9, SIGNALS_FIELD = 31, PF_EXITING = 4 }; /* see proc(5) */
	char path[32], text[1024] = "";

	snprintf(path, sizeof(path), "/proc/%d/stat", pid);
	CORE_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);

	if (fd < 0 || read(fd, text, sizeof(text) - 1) < 0)
		return false;

	const char *at = strrchr(text, ')');

	for (int field = 3; at && (at = strchr(at + 1, ' ')); field++) {
		unsigned long long value = strtoull(at, NULL, 10);

		if ((field == FLAGS_FIELD && (value & PF_EXITING)) ||
		    (field == SIGNALS_FIELD && (value & (1U << (SIGKILL - 1)))))
			return true;
	}
	return false;
}
