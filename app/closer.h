/*
 * Linux keeps a dead process's descriptors open while one of its threads is stuck in the kernel,
 * and with them its sockets and locks. The *closer* is a process that shares the server's table of
 * descriptors, and closes them all when the server dies. A call that is stuck has a reference of
 * its own to its file, so that image alone stays locked.
 */
#pragma once

#include <stdbool.h>

/* On the main thread, before memory is pinned or shared. */
int closer_start(void);
/* Whoever finds this descriptor closed will find the others closed too. */
void closer_close_last(int fd);
/* For an orderly exit, after which Linux closes the descriptors as usual. */
void closer_stop(void);

/* After a failure to listen at `rpc_path`: whether the server that has it may be dead. */
bool closer_may_be_at_work(const char *rpc_path);
