/*
 * The control plane, as programs use it. It keeps the configuration as a set of objects, and knows
 * no module: see module.h. All calls are for control threads, and explain a failure in
 * core_error().
 */
#pragma once

#include <stdio.h>

#include "control/module.h"

/* ---- From start to stop ---- */

/* Adds a module, before any other call. At the stop, later ones end first. */
void control_module_add(const struct control_module *module);
/* After core_start(). */
int control_start(void);
/*
 * Ends every wait that could last for ever: of a call for a bdev, of a start for its storage, and
 * of the requests that modules hold.
 */
void control_end_waits(void);
/*
 * Stops the modules and forgets all objects, before core_stop(). Returns false if a start hangs in
 * the kernel; the process must then end with _exit().
 */
bool control_stop(void);

/* ---- Loading: objects are added first, and started together ---- */

/* Makes a call of a flag or a file. If its objects fail to start, `place` is blamed. */
int control_load_call(const char *method, json_object *params, enum control_origin origin,
		      const char *place);
/* `add_flags` may be NULL. It runs after the file's options, and before its bdevs. */
int control_config_load(const char *path, int (*add_flags)(void));
/* From now on, a config's entry that is bad or fails is logged and passed over. */
void control_config_ignore_errors(void);
/* Starts the options and keys that were loaded. */
int control_load_start_options(void);
/* Starts all the rest. It waits for each object, but in a server for a second at most. */
int control_load_start(void);
/* In place of those two: fails as they would for a lack of files or bdevs, and starts nothing. */
int control_load_check(void);
/* `give_up` runs, and must not wait, if what was left to start fails and no other storage is up. */
void control_load_on_late_failure(void (*give_up)(void));
/* While a server starts, nothing waits for a remote target, and nothing fails because of one. */
void control_set_starting(bool starting);

/* --wait-for-rpc. `resume` runs once, on the thread that calls framework_start_init. */
void control_init_hold(void (*resume)(void));
/* Ends the hold, if there is one, and answers those who wait for that. */
void control_init_end(bool succeeded);

/* Creates the bdev `name` from "SOURCE[,OPTION...]". */
int control_source_create(const char *name, const char *text);
/* Describes the sources, the URLs of exports and their options, for --help. */
void control_source_print_help(FILE *out);

/* ---- The state file ---- */

/* Names the file, for a server that will only read it. Returns whether it exists. */
int control_state_find(const char *path);
/* Takes the file for this server. Returns whether it exists. */
int control_state_open(const char *path);
/* Loads the file. `add_flags` runs between its bdevs and its settings, which may be the flags'. */
int control_state_load(const char *path, int (*add_flags)(void));
/* Writes the file, now and after each change. */
int control_state_start(void);
/* Safe at any stage. */
void control_state_stop(void);

/* ---- Takeover. A successor makes the calls in this order, and after a failure only exits. ---- */

/* From here on it is on standby. -EPROTONOSUPPORT: that release has no takeover. */
int control_takeover_ask(const char *rpc_path);
/* In place of opening and loading the state file, which may be NULL. */
int control_takeover_load(const char *state_file, int (*add_flags)(void));
/* After control_load_start(). Once this has succeeded, guests are served. */
int control_takeover_commit(bool (*is_cancelled)(void));
/* Starts the objects that could not stand by. */
void control_takeover_finish(void);
/* Tells the predecessor of core_error(). */
void control_takeover_give_up(void);

/* What a predecessor calls, if it is given them. */
struct control_takeover_hooks {
	int (*admit)(pid_t successor);	   /* before anything else; it may refuse */
	void (*announce)(pid_t successor); /* once it has committed, just before it exits */
};

void control_takeover_set_hooks(const struct control_takeover_hooks *hooks);

/* ---- Metrics ---- */

int control_metrics_check(const char *address);
int control_metrics_listen(const char *address);
int control_metrics_start(void);
/* Safe at any stage. */
void control_metrics_stop(void);

/* ---- RPC ---- */

/* Hides from clients the methods that are not in this list, which has commas and is kept. */
void control_methods_expose(const char *names);
/* Takes the socket. Clients can then connect, but get no answer before control_rpc_start(). */
int control_rpc_listen(const char *path);
/* The descriptor that keeps other servers from that socket. */
int control_rpc_lock_fd(void);
int control_rpc_start(void);
/* Waits for the calls in progress, and removes the socket. Safe at any stage. */
void control_rpc_stop(void);
