/*
 * The saved calls: those that would build the present configuration again. Every call passes
 * through here, and a table says what its method leaves behind. A call is *owed* while it belongs
 * to the configuration but has not succeeded, as when its image is missing after a restart.
 */
#pragma once

#include "app/control/method.h"

/* Runs a checked call, and notes what it changed. Calls about one object take turns. */
int control_saved_run(struct control_call *call);
/* `commit` runs after each outermost call that changed something; its failure is the call's. */
void control_saved_set_commit(int (*commit)(void));
/* Marks this thread's calls as those of the command line, which makes them again at each start. */
void control_saved_set_from_flags(bool from_flags);
bool control_method_is_saved(const struct control_method *method);

/* Adds a call without running it. It fails if the call is bad, or of a kind that is not saved. */
int control_saved_owe(const char *method, json_object *params);
/* Runs the owed calls of these phases, and logs those that fail. */
void control_saved_pay(enum control_phase first, enum control_phase last);
/* Runs the owed settings whose bdevs have appeared. */
void control_saved_catch_up(void);
/* Forgets the settings of what no call makes, or a later disk of that name would get them. */
void control_saved_drop_strays(void);

/* Sets of calls, which may be combined. */
enum control_saved_set { CONTROL_SAVED_DONE = 1, CONTROL_SAVED_OWED = 2, CONTROL_SAVED_FLAGS = 4 };

/* Returns a list of {method, params}, in an order that works. `subsystem` NULL means all. */
json_object *control_saved_list(const char *subsystem, unsigned sets);
/* Returns a list of {subsystem, config}, as a config file has it. */
json_object *control_saved_subsystems(unsigned sets);
/* The method that deletes, by this "name", whatever makes a bdev of this name; or NULL. */
const char *control_saved_deleter(const char *name);
/* Whether a call of these sets makes a bdev of this name, now or when its storage is there. */
bool control_saved_makes(const char *name, unsigned sets);
void control_saved_forget(void);
