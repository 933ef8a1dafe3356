/* The table of methods. RPC requests, config entries and --disk all end as calls to it. */
#pragma once

#include "app/control/param.h"

enum control_code {
	CONTROL_PARSE_ERROR = -32700,
	CONTROL_INVALID_REQUEST = -32600,
	CONTROL_METHOD_NOT_FOUND = -32601,
	CONTROL_INVALID_PARAMS = -32602,
	CONTROL_INTERNAL_ERROR = -32603,
	CONTROL_INVALID_STATE = -1,
};

/* A config file runs phase by phase, so its entries may come in any order. */
enum control_phase {
	CONTROL_PHASE_OPTIONS = -1,
	CONTROL_PHASE_BDEVS,
	CONTROL_PHASE_GROW,
	CONTROL_PHASE_SPLIT, /* parts must find their base at its full size */
	CONTROL_PHASE_ADJUST,
	CONTROL_PHASE_CONTROLLERS,
	CONTROL_PHASE_LAST, /* what adjusts a controller */
};

struct control_call {
	const struct control_method *method;
	json_object *params; /* checked; the method may add the defaults that it chose */
	json_object *result; /* the caller's to release; NULL stands for true */
	bool unsaved;	     /* it took effect, and failed only in being saved */
};

struct control_method {
	const char *name;
	const char *help;
	/* On any control thread, and on several at once. NULL: accept and do nothing. */
	int (*run)(struct control_call *call);
	const struct control_param *params; /* NULL: anything */
	const char *module;		    /* for methods that share `run` */
	enum control_phase phase;
	bool early; /* it works before framework_start_init, as options and ignored methods do */
	/* The codes with which SPDK's method fails, which scripts may test. */
	enum control_code params_code;	/* for bad parameters; 0: CONTROL_INTERNAL_ERROR */
	enum control_code failure_code; /* when `run` fails; 0: its negative errno */
};

/* Each table ends with an empty entry. These are always present. */
extern const struct control_method control_bdev_methods[];
extern const struct control_method control_layer_methods[];
extern const struct control_method control_split_methods[];
extern const struct control_method control_qos_methods[];
extern const struct control_method control_keyring_methods[];
extern const struct control_method control_multipath_methods[];
extern const struct control_method control_nvme_methods[];
extern const struct control_method control_nvme_option_methods[];
extern const struct control_method control_nvme_report_methods[];
extern const struct control_method control_report_methods[];
extern const struct control_method control_runtime_methods[];
extern const struct control_method control_stats_methods[];
extern const struct control_method control_framework_methods[];

/* Adds a program's own table, before the first call. */
void control_methods_add(const struct control_method *table);
/* Counts through all tables, and returns NULL past the end. */
const struct control_method *control_method_at(size_t index);
/* It takes old names too. -ENOTSUP: a kind of disk that we lack. -ENOSYS: any other. */
int control_method_find(const char *name, const struct control_method **method);
int control_method_check(const struct control_method *method, json_object *params);
/* Finds, checks and runs a method, and drops its result. */
int control_method_call(const char *name, json_object *params);
/* The name that it had in older SPDKs, or NULL. */
const char *control_method_alias(const struct control_method *method);

/* Hides from RPC clients the methods that are not in this list, which has commas and is kept. */
void control_methods_expose(const char *names);
bool control_method_is_exposed(const struct control_method *method);
bool control_method_is_early(const struct control_method *method);
/* Whether it has a use now: framework_start_init only while the start is held. */
bool control_method_is_current(const struct control_method *method);

/* --wait-for-rpc. `resume` runs once, on the thread that calls framework_start_init. */
void control_init_hold(void (*resume)(void));
/* Ends the hold, if there is one, and answers those who wait for that. */
void control_init_end(bool succeeded);
bool control_init_is_held(void);

/*
 * For shutdown: ends every wait that would otherwise last for ever, of a call for a bdev to appear,
 * of a request that the error layer or a rate limit holds, and soon of one whose NVMe controller is
 * down.
 */
void control_end_waits(void);
bool control_waits_ended(void);
