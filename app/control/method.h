/* The table of methods. RPC requests, config entries and --disk all end as calls to it. */
#pragma once

#include "app/control/param.h"

enum control_code {
	CONTROL_PARSE_ERROR = -32700,
	CONTROL_INVALID_REQUEST = -32600,
	CONTROL_METHOD_NOT_FOUND = -32601,
	CONTROL_INVALID_PARAMS = -32602,
	CONTROL_INTERNAL_ERROR = -32603,
};

/* A config file runs phase by phase, so its entries may come in any order. */
enum control_phase {
	CONTROL_PHASE_OPTIONS = -1,
	CONTROL_PHASE_BDEVS,
	CONTROL_PHASE_ADJUST,
	CONTROL_PHASE_CONTROLLERS,
};

struct control_call {
	const struct control_method *method;
	json_object *params; /* checked; the method may add the defaults that it chose */
	json_object *result; /* the caller's to release; NULL stands for true */
};

struct control_method {
	const char *name;
	const char *help;
	/* On any control thread, and on several at once. NULL: accept and do nothing. */
	int (*run)(struct control_call *call);
	const struct control_param *params; /* NULL: anything */
	const char *module;		    /* for methods that share `run` */
	enum control_phase phase;
	/* The codes with which SPDK's method fails, which scripts may test. */
	enum control_code params_code;	/* for bad parameters; 0: CONTROL_INTERNAL_ERROR */
	enum control_code failure_code; /* when `run` fails; 0: its negative errno */
};

/* Each table ends with an empty entry. These are always present. */
extern const struct control_method control_bdev_methods[];
extern const struct control_method control_layer_methods[];
extern const struct control_method control_split_methods[];
extern const struct control_method control_keyring_methods[];
extern const struct control_method control_nvme_methods[];
extern const struct control_method control_nvme_option_methods[];
extern const struct control_method control_nvme_report_methods[];
extern const struct control_method control_report_methods[];
extern const struct control_method control_runtime_methods[];

/* Adds a program's own table, before the first call. */
void control_methods_add(const struct control_method *table);
/* Counts through all tables, and returns NULL past the end. */
const struct control_method *control_method_at(size_t index);
int control_method_find(const char *name, const struct control_method **method);
int control_method_check(const struct control_method *method, json_object *params);
/* Finds, checks and runs a method, and drops its result. */
int control_method_call(const char *name, json_object *params);

/*
 * For shutdown: ends every wait that would otherwise last for ever, of a call for a bdev to appear,
 * of a request that the error layer stalls, and soon of one whose NVMe controller is down.
 */
void control_end_waits(void);
bool control_waits_ended(void);
