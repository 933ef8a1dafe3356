/* The parts of the ferrule program. All are for control threads, and fail through core_error(). */
#pragma once

#include <stdio.h>

#include "app/control/control.h"
#include "app/control/method.h"
#include "vhost/vhost.h"

/* ---- Controllers ---- */

extern const struct control_method server_vhost_methods[];

/* Sets the directory of vhost sockets (NULL: the working directory). The string is kept. */
int server_socket_dir_set(const char *directory);
/* Returns the path of the socket with this name and suffix, to free(), or NULL. */
char *server_socket_path(const char *name, const char *suffix);

/* Each text may be NULL, which stands for the server's default. */
int server_access_parse(const char *owner, const char *group, const char *mode,
			struct vhost_access *access);
int server_access_set_default(const char *owner, const char *group, const char *mode);

/* ---- --disk ---- */

extern const struct control_method server_disk_methods[];

struct server_disk {
	const char *text; /* NAME=SOURCE */
	char *name;
	const char *source;
	struct control_export export;
};

/* Splits NAME=SOURCE. `name` is to be freed, and `source` points into the text. */
int server_disk_parse(const char *text, struct server_disk *disk);
int server_disk_open(struct server_disk *disk);
int server_disk_serve(const struct server_disk *disk);
/* Prints one line of shell words. */
void server_disks_print_qemu_args(const struct server_disk *disks, size_t count,
				  const char *reconnect, FILE *out);

/* ---- Flags ---- */

#define SERVER_RPC_PATH "/var/tmp/spdk.sock"

/* Texts are NULL unless given. */
extern struct server_options {
	const char *config;
	const char *cpumask;
	const char *lcores;
	const char *socket_dir;
	const char *socket_owner;
	const char *socket_group;
	const char *socket_mode;
	const char *rpc_path;
	const char *pid_file;
	const char *rpcs_allowed;
	const char *state_file;
	const char *metrics;
	bool no_rpc;
	bool wait_for_rpc;
	bool ignore_errors;
	struct server_disk disks[VHOST_MAX_CONTROLLERS];
	size_t disk_count;
} server_options;

/* Returns 1 if there is nothing left to do. */
int server_flags_parse(int argc, char **argv);
int server_flags_choose_cores(cpu_set_t *cores);

/* ---- The state file ---- */

extern const struct control_method server_state_methods[];

/* Takes the file for this server. Returns 1 if it exists, and its calls are then owed. */
int server_state_open(const char *path);
/* Writes the file, now and after each change. */
int server_state_start(void);
/* Safe at any stage. */
void server_state_stop(void);

/* From now on, an NVMe bdev whose identity is saved is made of that namespace alone. */
void server_identities_enforce(void);
int server_identities_load(json_object *saved);
/* Learns those of new bdevs and forgets those of deleted ones. Returns a copy of them all. */
json_object *server_identities_update(void);

/* ---- Metrics ---- */

struct evbuffer;

int server_metrics_listen(const char *address);
int server_metrics_start(void);
/* Safe at any stage. */
void server_metrics_stop(void);
int server_metrics_write(struct evbuffer *out);

/* ---- RPC ---- */

/* Takes the socket. Clients can then connect, but get no answer before server_rpc_start(). */
int server_rpc_listen(const char *path);
int server_rpc_start(void);
/* Waits for the calls in progress, and removes the socket. Safe at any stage. */
void server_rpc_stop(void);

/* Answers one client until it leaves or `stop_fd` becomes readable. */
void server_rpc_converse(int fd, int stop_fd);
/* Tells a client, without waiting for it, that it is turned away because of core_error(). */
void server_rpc_refuse(int fd);
