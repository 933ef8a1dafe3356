/* Bringing all I/O of the process to rest, for a takeover. One control thread makes the calls. */
#pragma once

#include "bdev/handle.h"

/*
 * Quiesces every handle of an export. One whose storage is slow is waited for while the others go
 * on, until `timeout_ns`.
 */
int bdev_exports_quiesce(uint64_t timeout_ns);
/* Returns once no device has a request, and none can be given one, whoever submits it. */
int bdev_seal(uint64_t timeout_ns);
/* Each undoes the above, also after a failure, and otherwise does nothing. */
void bdev_unseal(void);
void bdev_exports_resume(void);
