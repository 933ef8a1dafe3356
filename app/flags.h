/* The server's command line. */
#pragma once

#include "vhost/vhost.h"

#define SERVER_RPC_PATH "/var/tmp/spdk.sock"
#define SERVER_POOL_FLAGS_MAX 64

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
	cpu_set_t cores; /* from -m or --lcores, or the default */
	bool check;
	bool detach;
	bool no_rpc;
	bool wait_for_rpc;
	bool takeover;
	bool ignore_errors;
	const char *disks[VHOST_MAX_CONTROLLERS]; /* each NAME=SOURCE */
	char *disk_names[VHOST_MAX_CONTROLLERS];
	size_t disk_count;
	const char *exports[VHOST_MAX_CONTROLLERS]; /* each DISK=URL */
	size_t export_count;
	const char *pools[SERVER_POOL_FLAGS_MAX]; /* each NAME=SOURCE */
	size_t pool_count;
} server_options;

/* Returns 1 if there is nothing left to do. */
int server_flags_parse(int argc, char **argv);
