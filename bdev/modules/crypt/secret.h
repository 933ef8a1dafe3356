/* Keys in memory, and the files that they come from. For control threads. */
#pragma once

#include "core/core.h"

/*
 * Call it before touching a key. From then on the process leaves no core dump: the libraries keep
 * keys on their heaps and stacks, and a reactor has one in its registers.
 */
void secret_forbid_dumps(void);

struct secret {
	char *bytes;
	size_t size;
};

#define SECRET_AUTO_WIPE CORE_CLEANUP(secret_wipe)

/* Reads all of a file, as cryptsetup's --key-file does. Wipe the secret even if this fails. */
int secret_read(const char *path, struct secret *secret);
/* Also frees it. */
void secret_wipe(struct secret *secret);
/* The part that is left without what an editor adds: a byte order mark, and the end of a line. */
struct secret secret_as_typed(struct secret secret);
