/* What /proc tells of other processes. */
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/core.h"

#define PF_EXITING 4

/* Fields of /proc/PID/stat, as proc(5) numbers them. */
enum { STATE = 3, FLAGS = 9, THREADS = 20, STARTED = 22, SIGNALS = 31 };

struct process {
	char name[32];
	bool is_zombie; /* its first thread is */
	unsigned long long fields[SIGNALS + 1];
};

static bool read_process(int pid, struct process *process)
{
	char path[32], text[1024] = "";

	snprintf(path, sizeof(path), "/proc/%d/stat", pid);
	CORE_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);

	if (fd < 0 || read(fd, text, sizeof(text) - 1) <= 0)
		return false;

	const char *name = strchr(text, '(') + 1, *at = strrchr(text, ')');

	*process = (struct process){ .is_zombie = at[2] == 'Z' };
	snprintf(process->name, sizeof(process->name), "%.*s", (int)(at - name), name);
	for (int field = STATE; field <= SIGNALS && at && (at = strchr(at + 1, ' ')); field++)
		process->fields[field] = strtoull(at, NULL, 10);
	return true;
}

static bool is_dying(const struct process *process)
{
	return process->fields[FLAGS] & PF_EXITING ||
	       process->fields[SIGNALS] & 1U << (SIGKILL - 1);
}

bool core_process_is_dying(int pid)
{
	struct process process;

	return read_process(pid, &process) && is_dying(&process);
}

uint64_t core_process_started(int pid)
{
	struct process process;

	return read_process(pid, &process) && !process.is_zombie ? process.fields[STARTED] : 0;
}

bool core_namesake_is_exiting(void)
{
	struct process self, other;
	bool found = false;
	glob_t paths;

	if (!read_process(getpid(), &self) || glob("/proc/[0-9]*", GLOB_NOSORT, NULL, &paths) != 0)
		return false;
	/* The last thread closes the files, so a zombie that is alone has none. */
	for (size_t i = 0; i < paths.gl_pathc && !found; i++)
		found = read_process((int)strtol(basename(paths.gl_pathv[i]), NULL, 10), &other) &&
			strcmp(other.name, self.name) == 0 && is_dying(&other) &&
			!(other.is_zombie && other.fields[THREADS] == 1);
	globfree(&paths);
	return found;
}
