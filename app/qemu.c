#include "app/qemu.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/core.h"

#define ANSWER_TIMEOUT_MS 5000
#define USE_WAIT_NS (50 * CORE_MSEC)

/* QEMU 9.2 added the second, and 10.2 removed the first. */
static const char old_option[] = "reconnect=1";
static const char new_option[] = "reconnect-ms=1000";

static const char *named_option;
static void (*use_option)(const char *option);

/* Takes MAJOR[.MINOR[.anything]]; returns NULL for other text. */
static const char *option_for(const char *version)
{
	char *end;
	unsigned long major = strtoul(version, &end, 10), minor = 0;

	if (*end == '.' && isdigit((unsigned char)end[1]))
		minor = strtoul(end + 1, &end, 10);
	if (!isdigit((unsigned char)version[0]) || (*end && *end != '.') ||
	    end == strchr(version, '.'))
		return NULL;
	return major > 9 || (major == 9 && minor >= 2) ? new_option : old_option;
}

int qemu_set_version(const char *text)
{
	if (!(named_option = option_for(text)))
		return core_fail(-EINVAL, "--qemu-version %s is no version; write one such as 9.2",
				 text);
	return 0;
}

/* The child gets none of our descriptors, which hold sockets and the locks of images. */
static bool spawn_version(const char *program, int output, pid_t *child)
{
	char *words[] = { (char *)program, "--version", NULL };
	posix_spawn_file_actions_t actions;
	bool started;

	posix_spawn_file_actions_init(&actions);
	started = !posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO) &&
		  !posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY,
						    0) &&
		  !posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1) &&
		  !posix_spawnp(child, program, &actions, NULL, words, environ);
	posix_spawn_file_actions_destroy(&actions);
	return started;
}

/* QEMU answers, in one write, "QEMU emulator version 7.2.19 (Debian ...". */
static const char *ask(const char *program)
{
	char answer[256] = "", version[32];
	pid_t child;
	int ends[2];

	if (pipe2(ends, O_CLOEXEC) < 0)
		return NULL;

	CORE_AUTO_CLOSE int input = ends[0];
	bool started = spawn_version(program, ends[1], &child);

	close(ends[1]);
	if (!started)
		return NULL;

	struct pollfd ready = { .fd = input, .events = POLLIN };
	bool answered = poll(&ready, 1, ANSWER_TIMEOUT_MS) > 0 &&
			read(input, answer, sizeof(answer) - 1) > 0 &&
			sscanf(answer, "QEMU emulator version %31[0-9.]", version) == 1;

	kill(child, SIGKILL);
	waitpid(child, NULL, 0);
	return answered ? option_for(version) : NULL;
}

static const char *ask_installed(void)
{
	const char *chosen = getenv("FERRULE_QEMU");
	struct utsname host;
	char usual[sizeof("qemu-system-") + sizeof(host.machine)];

	if (chosen && chosen[0])
		return ask(chosen);
	uname(&host);
	snprintf(usual, sizeof(usual), "qemu-system-%s", host.machine);
	return ask(usual) ?: ask("/usr/libexec/qemu-kvm"); /* RHEL's */
}

static void use_found(const char *option)
{
	if (!option)
		core_log(CORE_LOG_NOTICE,
			 "no QEMU here told its version, so the arguments suit those up to 10.1; "
			 "name another with --qemu-version");
	use_option(option ?: old_option);
}

static void *find(void *unused)
{
	use_found(named_option ?: ask_installed());
	return NULL;
}

void qemu_find_reconnect_option(void (*use)(const char *option))
{
	pthread_t thread;

	use_option = use;
	if (core_thread_start(&thread, "qemu-version", find, NULL) < 0) {
		core_log(CORE_LOG_WARNING, "QEMU's arguments are not printed: %s", core_error());
		return;
	}

	/* With nobody to ask, the call is as a rule over before the server says that it is ready.
	 */
	struct timespec end;

	clock_gettime(CLOCK_REALTIME, &end);
	end.tv_nsec += USE_WAIT_NS;
	end.tv_sec += end.tv_nsec / (long)CORE_SEC;
	end.tv_nsec %= (long)CORE_SEC;
	if (!named_option || pthread_timedjoin_np(thread, NULL, &end) != 0)
		pthread_detach(thread);
}
