/* What the files of nbd/ share. */
#pragma once

#include "bdev/handle.h"
#include "bdev/snapshot.h"
#include "nbd/nbd.h"
#include "nbd/protocol.h"

#define NBD_PAYLOAD_MAX (32 * CORE_MIB)

/* Guards every list and count of this file. It is never held across anything that waits. */
extern pthread_mutex_t nbd_lock;
/* Broadcast when a connection or a pause ends. */
extern pthread_cond_t nbd_changed;

struct nbd_listener;
struct nbd_pipeline;

struct nbd_export {
	/* Fixed. */
	char *url;
	struct nbd_address address;
	struct nbd_listener *listener;
	struct bdev_handle *handle; /* on the snapshot, if it serves one */
	char *snapshot;
	unsigned max_connections;
	bool read_only;

	struct bdev *snapshot_owner; /* a reference, or NULL */
	_Atomic bool is_ending;
	LIST_HEAD(, nbd_connection) connections; /* that are using it, if only for one option */
	TAILQ_ENTRY(nbd_export) link;
};

/* ---- wire.c: a socket's bytes. A failure means that the connection must end ---- */

struct nbd_wire {
	int fd;
	uint64_t deadline_ns; /* 0: none */
	size_t start, end;    /* of what has been read ahead */
	uint8_t input[NBD_READ_AHEAD];
};

int nbd_wire_receive(struct nbd_wire *wire, void *buffer, size_t size);
/* Whether that many bytes have come, without waiting for them: 1, 0, or -EPIPE at the end. */
int nbd_wire_has(struct nbd_wire *wire, size_t size);
/* It uses `iov` up. */
int nbd_wire_send(struct nbd_wire *wire, struct iovec *iov, size_t count);

/* ---- contexts.c: base:allocation, and qemu:dirty-bitmap:SNAPSHOT ---- */

struct nbd_context {
	char name[BDEV_NAME_MAX + 32];
};

/* Returns how many the export has, in an array to free(). */
int nbd_contexts_list(struct nbd_export *served, struct nbd_context **contexts);
/* Describes the start of a range. Returns the number of descriptors, at most `room`. */
int nbd_context_describe(struct nbd_export *served, const struct nbd_context *context,
			 uint64_t offset, uint64_t length, struct nbd_descriptor *descriptors,
			 size_t room);

/* ---- A connection ---- */

struct nbd_connection {
	struct nbd_listener *listener;
	pthread_t thread;
	int wake_fd; /* an eventfd, for its thread */

	/* Its thread's. */
	struct nbd_wire wire;
	struct nbd_pipeline *pipeline;
	uint64_t size; /* as the client was told */
	bool read_only;
	bool structured;
	unsigned context_count;
	struct nbd_context contexts[NBD_CONTEXTS_MAX];

	/* Written by its thread, under the lock. */
	struct nbd_export *served;
	enum {
		NBD_NEGOTIATING,
		NBD_SERVING,
		NBD_LEAVING, /* the client has gone, and its last requests have yet to end */
		NBD_ENDED,
	} stage;
	bool is_at_rest; /* in nbd_connection_rest() */
	LIST_ENTRY(nbd_connection) export_link;
	TAILQ_ENTRY(nbd_connection) listener_link;
};

/* handshake.c: on success the connection has an export and a pipeline. */
int nbd_handshake(struct nbd_connection *connection);
/* Likewise for one that a predecessor has greeted, and that has its export. */
int nbd_handshake_skip(struct nbd_connection *connection);
/* transmission.c: serves requests until the client leaves. -EPROTO has a message. */
int nbd_transmit(struct nbd_connection *connection);

/* ---- handover.c ---- */

extern _Atomic bool nbd_is_paused;

/* On its thread, with no request under way: returns when the pause has ended. */
void nbd_connection_rest(struct nbd_connection *connection);

/* ---- listener.c ---- */

/* Listens at the address, or shares what already does. */
int nbd_listener_get(const struct nbd_address *address, const struct core_access *access,
		     struct nbd_listener **listener);
/* Accepts NULL. */
void nbd_listener_put(struct nbd_listener *listener);
/* Serves a predecessor's connection as a client of the export there, or frees it. */
int nbd_listener_adopt(const struct nbd_address *address, struct nbd_connection *connection);
/* Calls the function under nbd_lock for every connection, until it fails. */
typedef int nbd_visitor(struct nbd_connection *connection, void *arg);
int nbd_connections_visit(nbd_visitor *visit, void *arg);

/* ---- export.c: for a connection's thread ---- */

/* Keeps the export of this name for the connection, until it is released. -ENOENT. */
int nbd_export_attach(struct nbd_connection *connection, const char *name);
/* Counts the connection as a client of that export, if there is room. */
int nbd_export_admit(struct nbd_connection *connection);
/* Waits for earlier clients that have left to have no request under way. */
void nbd_export_await_leavers(struct nbd_connection *connection);
/* Does nothing if it has none. */
void nbd_export_release(struct nbd_connection *connection);
/* The names at a listener, in an array to free(). Returns how many. */
int nbd_export_list(const struct nbd_listener *listener, char (**names)[NBD_NAME_MAX + 1]);
