/* What the files of control/ share. */
#pragma once

#include "control/control.h"

/* How long a step is waited for by those who did not ask for it. */
#define CONTROL_GRACE_NS CORE_SEC
/* How often a wait looks at what no broadcast tells of, such as the end of a grace. */
#define CONTROL_POLL_NS (20 * CORE_MSEC)
#define CONTROL_FILE_MAX_MIB 4

/* ---- method.c ---- */

extern const struct control_module control_runtime_module;
extern const struct control_method control_framework_methods[], control_keyring_methods[],
	control_state_methods[], control_export_methods[];

/* Each counts through all that there are, and returns NULL past the end. */
const struct control_module *control_module_at(size_t index);
const struct control_method *control_method_at(size_t index);
/* Fails if this is a method of SPDK for something that we lack. */
int control_method_check_lacking(const char *name);
/* It takes old names too. -ENOTSUP: a kind of disk that we lack. -ENOSYS: any other. */
int control_method_find(const char *name, const struct control_method **method);
/* Also refuses parameters that could not be built for lack of memory. */
int control_method_check(const struct control_method *method, json_object *params);
/* The name that it had in older SPDKs, or NULL. */
const char *control_method_alias(const struct control_method *method);
bool control_method_is_exposed(const struct control_method *method);
bool control_method_is_early(const struct control_method *method);
/* Whether it has a use now: framework_start_init only while the start is held. */
bool control_method_is_current(const struct control_method *method);
bool control_init_is_held(void);

/* ---- transaction.c ---- */

/* Runs a checked call. */
int control_call_run(struct control_call *call);
/* Under the lock: makes the call wait, and plan again, if another is at work on the object. */
void control_call_meet(struct control_call *call, const struct control_object *object);
/* Under the lock: the call's changes are saved, so its objects are free again. */
void control_call_commit(struct control_call *call);

/* ---- object.c: under the lock ---- */

extern TAILQ_HEAD(control_object_list, control_object) control_objects;
/* Broadcast whenever a step or a transaction ends. */
extern pthread_cond_t control_changed;

/* Waits for that, for `limit_ns` at most. */
void control_wait(uint64_t limit_ns);
/* Frees a removed object that has stopped, with its last reference. */
void control_object_put(struct control_object *object);
void control_object_free(struct control_object *object);
void control_spec_release(struct control_spec *spec);
/* Drops the settings of one of the object's bdevs, or with NULL of them all. */
void control_settings_drop(struct control_object *object, const char *bdev);
/* The serial number of what a setting adjusts, if it has yet to be applied to that; or 0. */
uint64_t control_setting_due(const struct control_object *object, json_object *setting);
json_object *control_setting_next_due(const struct control_object *object);

/* ---- need.c: under the lock ---- */

bool control_name_is_uuid(const char *name);
/* Returns the serial number of the bdev of this name, if there is one and it is the provider's. */
uint64_t control_provided_serial(const struct control_object *provider, const char *name);
/* Returns the serial number of the bdev that `user` may bind to now, or 0. */
uint64_t control_need_ready(const struct control_object *user, char found[CONTROL_NAME_MAX + 1]);
/* From now on, `user` takes no bdev but the one that it has found. */
void control_need_bind(struct control_object *user);
/* Records what control_was_exported() tells, for the bdev that `user` needs. */
void control_note_exported(const struct control_object *user, unsigned depth);
/* Fails with -ENODEV if `user` is an export of a bdev that is neither there nor on its way. */
int control_need_check(struct control_call *call, const struct control_object *user);
/* After control_need_move(), once the call is saved. */
void control_need_end_move(struct control_object *user);
/* Holds the objects that need a bdev of `provider`, and theirs. If it `goes`, they lose it. */
int control_users_hold(struct control_call *call, struct control_object *provider, bool goes);
/* claim.c: refuses a new user that would let a guest write under a layer. */
int control_claim_check(struct control_call *call, const struct control_object *user);

/* ---- lifecycle.c: under the lock ---- */

enum control_action {
	CONTROL_REST,
	CONTROL_START,
	CONTROL_UPDATE,
	CONTROL_APPLY, /* a setting */
	CONTROL_STOP,
};

const char *control_state_name(enum control_state state);
/* The step that would bring the object nearer to its spec. */
enum control_action control_object_action(const struct control_object *object);
/* Begins that step, on a thread of its own. A step that is not `quiet` logs its failure. */
void control_object_act(struct control_object *object, enum control_action action, bool quiet);
/* Waits for the object's step, for `limit_ns` at most. Returns whether it has ended. */
bool control_object_wait(struct control_object *object, uint64_t limit_ns);

/* ---- supervisor.c ---- */

/* Under the lock. Objects of later phases than this do not start by themselves. */
extern enum control_phase control_last_phase;
/* Returns once no object has a step to take, but for those that are over `grace_ns` into one. */
void control_objects_settle(uint64_t grace_ns);
/* Returns once no step or transaction runs. None begins until the thaw, even after a failure. */
int control_objects_freeze(uint64_t deadline_ns);
void control_objects_thaw(void);
/* Under the lock: around each transaction. The first waits for a thaw. */
void control_transaction_begin(void);
void control_transaction_end(void);

/* ---- predecessor.c, successor.c ---- */

/* Answers a successor, and exits if that takes over. */
void control_takeover_serve(int socket);
/* Under the lock. */
bool control_object_can_stand_by(const struct control_object *object);

/* ---- load.c ---- */

/* Reads a JSON file as people write it. The caller names the file in the message. */
int control_file_read(const char *path, json_object **root);
/* Logs core_error() and returns 0 if a config's errors are ignored; otherwise returns `rc`. */
int control_load_pass_over(int rc);

/* Under the lock: whether this failure of an overdue object ends the server. It is then logged. */
bool control_load_fails_late(struct control_object *failed);

/* ---- print.c: under the lock ---- */

/* Returns the calls of one subsystem. Only those of `call`'s changes are in that are unsaved. */
json_object *control_print_calls(const char *subsystem, const struct control_call *call,
				 bool with_flags);
/* Adds "subsystems", "namespaces" and "objects". */
void control_print_state(json_object *root, const struct control_call *call);
/* Returns the saved calls that are not in effect, each with its error. */
json_object *control_print_unrestored(void);
/* Counts through the subsystems in their order, and returns NULL past the end. It needs no lock. */
const char *control_subsystem_at(size_t index);

/* ---- source.c ---- */

/* As control_source_parse(), for an export of `bdev`. */
int control_url_parse(struct control_source *url, const char *bdev, const char *text);

/* ---- state.c ---- */

#define CONTROL_STATE_KEY "ferrule_state"
#define CONTROL_STATE_VERSION 2

extern int64_t control_state_loaded_version;

/* Unlocked. Saves the call's changes, if there is a state file, and commits them. */
int control_state_commit(struct control_call *call);
/* Has the file written soon, for a change that no call made. Safe under any lock. */
void control_state_touch(void);
/* NULL if there is none. */
const char *control_state_path(void);
bool control_state_save_fails(void);
/* Returns once the file is not being written. One thread pauses, and resumes whatever came of it.
 */
int control_state_pause(uint64_t deadline_ns);
void control_state_resume(void);
/* state_load.c: as control_state_load(), from what is in such a file. */
int control_state_read(json_object *root, int (*add_flags)(void));

/* ---- rpc_socket.c ---- */

/* Around a client's calls, from the first byte read to the last reply. The first may wait. */
void control_rpc_begin_work(void);
void control_rpc_end_work(void);
/* Returns once no client is being answered, and none can be, even after a failure. */
int control_rpc_pause(uint64_t deadline_ns);
void control_rpc_resume(void);
/* Passes the connections of clients to a successor, in its message. */
int control_rpc_give_clients(json_object *described);
void control_rpc_inherit_clients(json_object *described);

/* ---- rpc.c, metrics_page.c ---- */

/* Answers one client until it leaves or `stop_fd` becomes readable. It returns at work. */
void control_rpc_converse(int fd, int stop_fd);
/* Tells a client, without waiting for it, that it is turned away because of core_error(). */
void control_rpc_refuse(int fd);
int control_page_write(FILE *out);
