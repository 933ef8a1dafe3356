#include "app/detach.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>

#include "core/core.h"

#define STATUS_FD_VARIABLE "FERRULE_DETACHED_FD"

static int status_fd = -1;

/*
 * It forks again, since systemd follows a main process properly only if that is its own child.
 * The exec brings back the threads that a fork leaves behind.
 */
static _Noreturn void run_server(const char *program, char **argv, int fd)
{
	setsid();
	if (fork() == 0 && fcntl(fd, F_SETFD, 0) == 0)
		execv(program, argv);
	_exit(EXIT_SUCCESS);
}

static int run_command(char **argv)
{
	CORE_AUTO_FREE char *program = realpath("/proc/self/exe", NULL);
	char number[16];
	uint8_t status;
	int ends[2];
	pid_t child;

	if (!program || pipe2(ends, O_CLOEXEC) < 0 ||
	    snprintf(number, sizeof number, "%d", ends[1]) < 0 ||
	    setenv(STATUS_FD_VARIABLE, number, 1) < 0 || (child = fork()) < 0)
		return core_fail(-errno, "--detach: cannot start a process: %m");
	if (child == 0)
		run_server(program, argv, ends[1]);
	close(ends[1]);
	waitpid(child, NULL, 0);
	if (read(ends[0], &status, 1) != 1)
		return core_fail(-ECHILD, "the server died before it was ready");
	_exit(status);
}

int detach_start(char **argv)
{
	const char *number = getenv(STATUS_FD_VARIABLE);

	if (!number)
		return run_command(argv);
	status_fd = (int)strtol(number, NULL, 10);
	fcntl(status_fd, F_SETFD, FD_CLOEXEC);
	unsetenv(STATUS_FD_VARIABLE);
	return 0;
}

void detach_end(int status)
{
	if (status_fd < 0)
		return;
	core_log_flush();
	if (write(status_fd, &(uint8_t){ status }, 1) < 0)
		core_log(CORE_LOG_INFO, "the command that started the server has gone");
	core_close(&status_fd);
}
