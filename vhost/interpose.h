/*
 * A program's own definition of a function comes before the C library's, for a static library and
 * a shared one alike. Every caller in the process arrives there, and all but DPDK are passed on.
 */
#pragma once

#include <dlfcn.h>
#include <stdatomic.h>

#define INTERPOSED __attribute__((used, visibility("default")))
#define NEXT(name)                                      \
	({                                              \
		static void *_Atomic next;              \
		if (!next)                              \
			next = dlsym(RTLD_NEXT, #name); \
		(typeof(&(name)))atomic_load(&next);    \
	})
