/* What in QEMU's arguments depends on its version. tools/ferrule_ctl/qemu.py does the same. */
#pragma once

#include <stdio.h>

/* Names the version, such as 9.2, in place of the installed one. Fails through core_error(). */
int qemu_set_version(const char *text);

/*
 * Calls `use` with the option that makes QEMU's socket reconnect each second. Another thread
 * makes the call, which may block, and asks the installed QEMU if it must.
 */
void qemu_find_reconnect_option(void (*use)(const char *option));

/* Prints one line of shell words, for the disks of these names. */
void qemu_print_arguments(char *const *disks, size_t count, const char *reconnect, FILE *out);
