/*
 * One server, the *successor*, takes the place of another, its *predecessor*. Until the moment of
 * commitment the successor is on *standby*: it may open and read what the predecessor uses, and
 * must write, accept and remove nothing. All calls are for control threads.
 */
#pragma once

#include <sys/socket.h>

#include "core/core.h"

/* `pid` is the predecessor's, as that knows itself; 0 ends the standby. */
void core_standby_set(pid_t pid);
/* The predecessor's pid while on standby, and otherwise 0. */
pid_t core_standby_for(void);

/*
 * When the last server that had no predecessor started. The one before that may have crashed, so a
 * fence for its writes counts from then, and a takeover does not start it again.
 */
uint64_t core_fresh_start(void);
void core_fresh_start_set(uint64_t start_ns);

/*
 * Offers a descriptor to any successor, under a key that is part of the takeover's format. Withdraw
 * it before it is closed; that does nothing to one which is not on offer.
 */
void core_offer(int fd, const char *key_format, ...) CORE_PRINTF(2, 3);
void core_withdraw(int fd);
int core_offers_visit(int (*visit)(const char *key, int fd));

/* Takes over `fd`, which the predecessor has sent. */
int core_inherit(const char *key, int fd);
/* Returns the inherited descriptor of this key, which is then the caller's; or -1. */
int core_inherited(const char *key_format, ...) CORE_PRINTF(1, 2);
/* Closes those that nobody has asked for. */
void core_inherited_close_rest(void);

/* The same for a TCP listener, by its address. core_socket_listen() inherits by itself. */
void core_offer_port(int fd);
int core_inherited_port(const struct sockaddr *address);
#define CORE_SOCKET_KEY "socket %s"
