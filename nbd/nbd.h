/*
 * The NBD server. Each connection has a thread of its own, which alone touches its socket, so a
 * reactor sees only block requests. All calls are for control threads, and explain a failure in
 * core_error().
 */
#pragma once

#include "bdev/bdev.h"

#define NBD_NAME_MAX 255
#define NBD_HOST_MAX 255
#define NBD_CONNECTIONS_DEFAULT 16
#define NBD_CONNECTIONS_MAX 256
#define NBD_CONTEXTS_MAX 8
#define NBD_READ_AHEAD 4096

/* Where an export is. Those at one socket, or one host and port, differ in their names. */
struct nbd_address {
	char socket[CORE_SOCKET_PATH_MAX + 1]; /* absolute; empty for TCP */
	char host[NBD_HOST_MAX + 1];
	uint16_t port; /* 0: the usual one */
	char name[NBD_NAME_MAX + 1];
};

/* Reads nbd://HOST[:PORT][/NAME] or nbd+unix:///[NAME]?socket=PATH. */
int nbd_address_parse(const char *url, struct nbd_address *address);
/* Returns the URL, to free(); or NULL. */
char *nbd_address_format(const struct nbd_address *address);

struct nbd_export_options {
	const char *url;	   /* the other calls know the export by this text */
	struct core_access access; /* of a Unix socket */
	struct bdev *bdev;	   /* NULL: clients are turned away until it is set */
	const char *snapshot;	   /* of that bdev, to serve in its place; or NULL */
	unsigned max_connections;
	bool read_only;
	bool follows_restart; /* a dead server's writes may still land */
};

int nbd_export_create(const struct nbd_export_options *options);
int nbd_export_set_bdev(const char *url, struct bdev *bdev);
/* Cuts off its clients, and waits for their requests. */
void nbd_export_delete(const char *url);
void nbd_export_delete_all(void);
/* How many are past the handshake. It never waits. */
unsigned nbd_export_count_clients(const char *url);

/* ---- Handing clients over to another server ---- */

/* A connection between two requests, with every earlier one answered. */
struct nbd_client {
	const char *url; /* of its export */
	int fd;
	uint64_t size; /* as it was told */
	bool structured;
	unsigned context_count;
	const char *contexts[NBD_CONTEXTS_MAX];
	const uint8_t *input; /* what has been read ahead */
	size_t input_size;
};

/* No more clients or requests are taken. Waits so long for those under way to end. */
void nbd_pause(uint64_t timeout_ns);
void nbd_resume(void);
/* Visits those that have come to rest, until one fails. The function must not wait. */
int nbd_visit_paused(int (*function)(const struct nbd_client *client, void *arg), void *arg);
/* Takes over its `fd`. The export exists, and its storage may be on its way. */
int nbd_adopt(const struct nbd_client *client);
