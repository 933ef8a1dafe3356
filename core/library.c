#include "core/library.h"

#include <dlfcn.h>
#include <errno.h>
#include <string.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

int core_library_load(const char *file, const char *package, const char *const *names,
		      void *pointers, bool *loaded)
{
	CORE_LOCK_SCOPE(&lock);

	if (*loaded)
		return 0;

	void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);

	if (!library)
		return core_fail(-ELIBACC, "%s; install the package %s", dlerror(), package);
	for (size_t i = 0; names[i]; i++) {
		void *function = dlsym(library, names[i]);

		if (!function)
			return core_fail(-ELIBBAD, "%s lacks %s; install a newer %s", file,
					 names[i], package);
		memcpy((void **)pointers + i, &function, sizeof function);
	}
	*loaded = true;
	return 0;
}
