/*
 * Libraries that are loaded when first used, so that a host which needs none pays nothing.
 *
 *	#define ZLIB_FUNCTIONS(X) X(inflate) X(inflateEnd)
 *	CORE_LIBRARY_DECLARE(zlib, ZLIB_FUNCTIONS);			   in a header
 *	CORE_LIBRARY_DEFINE(zlib, ZLIB_FUNCTIONS, "libz.so.1", "zlib1g");  in one file
 *
 * Once zlib_load() has returned 0 on a control thread, call zlib.inflate(...). The build needs
 * the library's headers, and must not link it.
 */
#pragma once

#include "core/core.h"

#define CORE_LIBRARY_POINTER(function) __typeof__(function) *function;
#define CORE_LIBRARY_NAME(function) #function,

#define CORE_LIBRARY_DECLARE(name, FUNCTIONS)   \
	int name##_load(void);                  \
	extern struct name##_functions {        \
		FUNCTIONS(CORE_LIBRARY_POINTER) \
	} name

#define CORE_LIBRARY_DEFINE(name, FUNCTIONS, file, package)                               \
	int name##_load(void)                                                             \
	{                                                                                 \
		static const char *const names[] = { FUNCTIONS(CORE_LIBRARY_NAME) NULL }; \
		static bool loaded;                                                       \
                                                                                          \
		return core_library_load(file, package, names, &(name), &loaded);         \
	}                                                                                 \
	struct name##_functions name

/* A library is never unloaded. A failure names the Debian package, and the next call tries again.
 */
int core_library_load(const char *file, const char *package, const char *const *names,
		      void *pointers, bool *loaded);
