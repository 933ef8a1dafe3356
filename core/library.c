#include "core/library.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#define STACK_SIZE (8 * CORE_MIB)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

struct opening {
	const char *file;
	void *library;
	char error[512];
};

static void *open_library(void *arg)
{
	struct opening *opening = arg;

	if (!(opening->library = dlopen(opening->file, RTLD_NOW | RTLD_LOCAL)))
		snprintf(opening->error, sizeof(opening->error), "%s", dlerror());
	return NULL;
}

/* Constructors expect a main thread's stack: one of Ceph's alone takes hundreds of KiB. */
static int open_on_large_stack(struct opening *opening)
{
	pthread_attr_t attributes;
	pthread_t thread;

	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, STACK_SIZE);

	int error = pthread_create(&thread, &attributes, open_library, opening)
			    ?: pthread_join(thread, NULL);

	pthread_attr_destroy(&attributes);
	return error ? core_fail(-error,
				 "cannot start a thread to load %s: %s; raise the limit on tasks "
				 "or memory",
				 opening->file, strerror(error))
		     : 0;
}

int core_library_load(const char *file, const char *package, const char *const *names,
		      void *pointers, bool *loaded)
{
	CORE_LOCK_SCOPE(&lock);

	if (*loaded)
		return 0;

	struct opening opening = { .file = file };
	int rc = open_on_large_stack(&opening);

	if (rc < 0)
		return rc;
	if (!opening.library)
		return core_fail(-ELIBACC, "%s; install the package %s", opening.error, package);
	for (size_t i = 0; names[i]; i++) {
		void *function = dlsym(opening.library, names[i]);

		if (!function)
			return core_fail(-ELIBBAD, "%s lacks %s; install a newer %s", file,
					 names[i], package);
		memcpy((void **)pointers + i, &function, sizeof function);
	}
	*loaded = true;
	return 0;
}
