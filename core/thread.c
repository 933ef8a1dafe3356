/* Starting threads. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "core/core.h"

/* Below 2 MiB, so that transparent huge pages cannot make hundreds of idle stacks resident. */
#define STACK_SIZE CORE_MIB

int core_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *arg)
{
	static const int faults[] = { SIGBUS, SIGSEGV, SIGILL, SIGFPE, SIGABRT, SIGTRAP };
	pthread_attr_t attributes;
	sigset_t blocked, before;
	char short_name[16];

	sigfillset(&blocked);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(faults); i++)
		sigdelset(&blocked, faults[i]);
	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, STACK_SIZE);
	pthread_sigmask(SIG_SETMASK, &blocked, &before);

	int rc = pthread_create(thread, &attributes, run, arg);

	pthread_sigmask(SIG_SETMASK, &before, NULL);
	pthread_attr_destroy(&attributes);
	if (rc)
		return core_fail(-rc,
				 "cannot start thread %s: %s; raise the limit on tasks or memory",
				 name, strerror(rc));
	snprintf(short_name, sizeof short_name, "%s", name);
	pthread_setname_np(*thread, short_name);
	return 0;
}
