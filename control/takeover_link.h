/* The messages between a successor and its predecessor: JSON, with descriptors. */
#pragma once

#include "control/takeover.h"

#define TAKEOVER_VERSION 1
#define TAKEOVER_MAGIC \
	"\x89"         \
	"FERRULE"

/* Whether what a client of the RPC socket has sent so far begins a takeover. It reads nothing. */
bool takeover_is_asked(int socket);
/* Fails unless the other end is of this user, or root. `pid` is 0 if it is not visible. */
int takeover_check_peer(int socket, pid_t *pid);

/* Returns a new message. */
json_object *takeover_message(const char *step);
/* Sends it, with the descriptors that have been given since the last. */
int takeover_send(int socket, json_object *message, uint64_t timeout_ns);
/* Tells the other end of core_error(), if that can be done at once. */
void takeover_send_failure(int socket);
/* Fails unless the next message is of this step. Its descriptors go to core_inherit(). */
int takeover_receive(int socket, const char *step, uint64_t timeout_ns, json_object **message);

/* Returns the next module's part, or NULL past the end. It takes NULL for the start. */
const struct control_takeover *takeover_next_part(const struct control_takeover *part);

#define TAKEOVER_FOREACH_PART(part) \
	for (const struct control_takeover *part = NULL; ((part) = takeover_next_part(part));)
