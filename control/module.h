/*
 * What a module or an export gives the control plane, and may ask of it. docs/architecture.md
 * explains objects and transactions.
 */
#pragma once

#include "control/param.h"

struct control_call;
struct control_page;
struct control_source;
struct control_takeover;

/* ---- The descriptor ---- */

struct control_module {
	/* Each list ends with an empty entry. All fields are optional. */
	const struct control_method *const *methods; /* tables; creators name the module's kinds */
	const struct control_scheme *schemes;
	const struct control_scheme *export_schemes;
	/* Sets *source, to be freed, if `text` is one of its sources in another tool's spelling. */
	int (*respell)(const char *text, char **source);
	const struct control_layer *layer; /* one, which an option puts on any source */
	const char *subsystem;		   /* one of its own, for its kinds to be printed in */
	const struct control_metric *metrics;
	void (*put_metrics)(struct control_page *page);
	/* See control_seek(). With a `place` it may only load calls, whose objects then look. */
	int (*seek)(const char *name, const char *place);
	const struct control_takeover *takeover;
	int (*start)(void);
	void (*end_waits)(void); /* see control_end_waits(); it may run twice */
	void (*stop)(void);	 /* releases all that its objects started */
};

#define CONTROL_TABLES(...) ((const struct control_method *const[]){ __VA_ARGS__, NULL })

/* ---- Methods ---- */

enum control_code {
	CONTROL_PARSE_ERROR = -32700,
	CONTROL_INVALID_REQUEST = -32600,
	CONTROL_METHOD_NOT_FOUND = -32601,
	CONTROL_INVALID_PARAMS = -32602,
	CONTROL_INTERNAL_ERROR = -32603,
	CONTROL_INVALID_STATE = -1,
};

/* Files are read and printed phase by phase, so their entries may come in any order. */
enum control_phase {
	CONTROL_PHASE_OPTIONS = -1,
	CONTROL_PHASE_BDEVS,
	CONTROL_PHASE_GROW,
	CONTROL_PHASE_SPLIT, /* parts must find their base at its full size */
	CONTROL_PHASE_ADJUST,
	CONTROL_PHASE_CONTROLLERS,
	CONTROL_PHASE_LAST, /* what adjusts a controller */
};

/* A method has `plan` if it changes objects, `run` if it does not, or neither if it is ignored. */
struct control_method {
	const char *name;
	const char *help;
	const struct control_param *params; /* NULL: anything */
	/* Checks the call and edits objects, under their lock. It never waits, and may rerun. */
	int (*plan)(struct control_call *call);
	/* Optional, unlocked: after the new objects have started, and before they are saved. */
	int (*finish)(struct control_call *call);
	/* Unlocked, on several threads at once. With a plan too, it calls control_transact(). */
	int (*run)(struct control_call *call);
	/* For a setting: puts it into effect, each time that its bdev or object has started. */
	int (*apply)(struct control_call *call);
	const char *target;		 /* the parameter that names the bdev that it adjusts */
	const struct control_kind *kind; /* of the object that it is about */
	enum control_phase phase;
	bool early; /* it works before framework_start_init, as options and ignored methods do */
	/* The codes with which SPDK's method fails, which scripts may test. */
	enum control_code params_code;	/* for bad parameters; 0: CONTROL_INTERNAL_ERROR */
	enum control_code failure_code; /* for other failures; 0: the negative errno */
};

enum control_origin {
	CONTROL_FROM_CALL,
	CONTROL_FROM_FLAG,
	CONTROL_FROM_CONFIG,
	CONTROL_FROM_STATE
};

struct control_call {
	const struct control_method *method;
	json_object *params; /* checked; the method may add the defaults that it chose */
	json_object *result; /* the caller's to release; NULL stands for true */
	enum control_origin origin;
	const char *flag; /* set by a plan: the whole argument that its new objects come from */
	/* Set by a plan: its new objects start after the save, once the removed ones are gone. */
	bool starts_late;
	/* Set before a failure that only ends a trial: the storage that its objects made stays. */
	bool keeps_storage;
	/* Set by a plan: its removals undo a call, so the storage that they created goes too. */
	bool undoes;
	/* Optional, unlocked: runs once the call is saved, before any step or other save. */
	void (*saved)(struct control_call *call);

	/* The transaction's. */
	const char *place; /* set while loading, when objects are only added, and start later */
	struct control_object **objects;
	size_t object_count;
	bool must_wait; /* the plan met an object that is not free */
	bool save_failed;
	bool save_is_in_doubt; /* and the next start may find it all the same */
};

/* Checks a method's parameters. */
int control_check(const char *method, json_object *params);
/* Finds, checks and runs a method as a call of its own, and drops its result. */
int control_call(const char *method, json_object *params);
/* Runs one transaction: all of it takes effect and is saved, or none. `finish` may be NULL. */
int control_transact(struct control_call *call, int (*plan)(struct control_call *call),
		     int (*finish)(struct control_call *call));
/* In a plan: makes another method's plan a part of it. */
int control_plan(struct control_call *call, const char *method, json_object *params);
bool control_state_is_kept(void);
/* Whether the start found a state file, which an earlier server wrote. */
bool control_state_was_found(void);
bool control_is_starting(void);
bool control_waits_ended(void);

/* ---- Objects ---- */

enum control_state {
	CONTROL_WAITING,
	CONTROL_STARTING,
	CONTROL_UP,
	CONTROL_FAILED,
	CONTROL_STOPPING,
};

/* What an object does with the bdev that it needs. */
enum control_role {
	CONTROL_STANDS_ALONE,
	CONTROL_PASSES_ON,  /* a layer that shows the same bytes */
	CONTROL_TAKES_OVER, /* a layer that nobody may write beside */
	CONTROL_EXPORTS,    /* it starts without the bdev, and writes unless it has "readonly" */
};

/* What a kind's functions work from: copies, since they hold no lock. */
struct control_step {
	const char *name;
	json_object *params;
	json_object *facts;
	const char *need;  /* the bdev that it needs; NULL while an export has none */
	uint64_t serial;   /* of that bdev */
	bool from_startup; /* the object came with the server's start */
	bool is_new_disk;
	bool is_retry;
	bool may_refuse;    /* for a stop: the removal can still be taken back */
	bool is_taken_back; /* for a stop: the call that added it has failed */
};

struct control_kind {
	const char *noun;      /* kinds with one noun share their names */
	const char *type;      /* tells those apart */
	const char *subsystem; /* where it is printed */
	const char *need;      /* the parameter that names the bdev that it needs */
	enum control_role role;
	bool stop_may_fail; /* so it is stopped before its removal is saved */
	bool is_envelope;   /* a layer from under which its disk is copied, as encryption is */
	bool names_disk;    /* an export whose name stands for its bdev, as a vhost socket's does */

	/* Optional, on a thread of their own, one at a time for an object. They may block. */
	int (*start)(const struct control_step *step);
	int (*update)(const struct control_step *step); /* its parameters or its need changed */
	int (*stop)(const struct control_step *step);

	bool is_one_off; /* once up it has done its work, so a successor does not make it */

	/* Optional, under the lock. */
	/* Whether what it stands on, besides its `need`, is there. If not it stops, and waits. */
	bool (*can_run)(const struct control_object *object);
	/* Whether it may start on standby (core/succession.h). If not, it does after a takeover. */
	bool (*can_stand_by)(const struct control_object *object);
	/* For --check: fails as `start` would for these parameters, and changes nothing. */
	int (*check)(const char *name, json_object *params);
	/* Whether a bdev of this name would be the object's. */
	bool (*offers)(const struct control_object *object, const char *name);
	/* For bdevs that come and go by themselves: whether this one may be on its way. */
	bool (*expects)(const struct control_object *object, const char *name);
	/* May amend the list of calls that is printed for the object, which has the creator's. */
	void (*print)(const struct control_object *object, json_object *calls);
	/* May change the "source", "state" and "cause" of a report on the object. */
	void (*report)(const struct control_object *object, json_object *report);
	/* For an export at URLs: fills the report's array "urls", and may set "clients" and more.
	 */
	void (*report_export)(const struct control_object *object, json_object *report);
	/* In a plan, before its need changes: keeps in its spec what clients had of that bdev's. */
	void (*leave_bdev)(struct control_object *object);
	/* Removes the object of a source or a URL, with whatever else that added. */
	int (*remove)(struct control_call *call, struct control_object *object);
};

/* All that is saved of an object, and so all that a transaction may have to take back. */
struct control_spec {
	json_object *params;   /* of the call that would create it as it is now */
	json_object *settings; /* [{method, params, target}]: calls that adjust it or its bdevs */
	json_object *facts;    /* what the server found or chose, such as its "uuid" */
	bool removed;
};

#define CONTROL_CAUSE_MAX 1024

/* Under the lock, which CONTROL_LOCK_SCOPE() takes. */
struct control_object {
	const struct control_kind *kind;
	char *name;
	struct control_spec spec; /* a plan may edit it once it holds the object */
	enum control_origin origin;
	enum control_state state;
	int error; /* of the last step that failed, which `cause` explains */
	char cause[CONTROL_CAUSE_MAX];
	bool uuid_is_random; /* this server chose it, so only a state file would bring it back */
	bool is_new_disk;  /* an operator is adding it, so no guest of ours has written its bytes */
	bool is_connected; /* an export's guest, now; its fact "guest" also outlives the server */

	/* For control/ alone. */
	const struct control_method *creator;
	char *place; /* what to blame while its failure would end the start */
	bool from_startup;
	bool is_overdue;   /* the start went on without it, and would have failed with it */
	bool must_restart; /* see control_provider_restart() */
	bool is_taken_back;
	bool is_moving;		     /* see control_need_move() */
	bool outdated;		     /* its parameters have changed since it started */
	json_object *identities;     /* of its bdevs that can be substituted, by name */
	struct control_call *holder; /* the transaction that is changing it */
	struct control_spec before;  /* while held: as it is saved; empty if it is new */
	unsigned references;	     /* of calls and steps, which keep it listed */
	bool busy;		     /* a step is running */
	uint64_t since_ns;	     /* when the last step began, or if it failed ended */
	uint64_t starts;
	uint64_t need_serial; /* of the bdev that it is bound to */
	TAILQ_ENTRY(control_object) link;
};

extern pthread_mutex_t control_lock;
#define CONTROL_LOCK_SCOPE() CORE_LOCK_SCOPE(&control_lock)

/* The rest of this section is under the lock. Outside a plan, `call` is NULL. */

/* Returns the next object that is not removed. Both take NULL for the ends. */
struct control_object *control_object_next(const struct control_object *object);
#define CONTROL_FOREACH_OBJECT(object) \
	for (struct control_object *object = NULL; ((object) = control_object_next(object));)

/* By name, or by the UUID among its parameters. */
struct control_object *control_object_find(struct control_call *call, const char *noun,
					   const char *name);
/* Fails if no new object could have this name. */
int control_name_check(struct control_call *call, const char *noun, const char *name);
/* Adds an object with a copy of the call's parameters. `added` may be NULL. */
int control_object_add(struct control_call *call, const struct control_kind *kind, const char *name,
		       struct control_object **added);
/* Lets the plan edit the object's spec. */
int control_object_hold(struct control_call *call, struct control_object *object);
/* Holds it, and sets these of its parameters, for the kind's `update`. */
int control_object_edit(struct control_call *call, struct control_object *object,
			json_object *params);
/* Layers on its bdevs go back to waiting, and exports of them never bind again by themselves. */
int control_object_remove(struct control_call *call, struct control_object *object);

/* Returns the parameters of the object's setting for a bdev (NULL: itself), or NULL. */
json_object *control_setting_get(const struct control_object *object, const char *method,
				 const char *bdev);
/* Makes the call a setting of the object, in place of an earlier one of that method and bdev. */
int control_setting_put(struct control_call *call, struct control_object *object, const char *bdev);

/* For `print`. It takes `params`, and returns the call. */
json_object *control_print_call(json_object *calls, const char *method, json_object *params);

/* ---- Needs: under the lock too ---- */

#define CONTROL_NAME_MAX 255
#define CONTROL_LAYERS_MAX 64 /* deeper than any stack: layers may name each other in a circle */

/*
 * Given by the block layer. Returns a number that no other bdev ever has, and the bdev's own name;
 * or 0 if none has this name or UUID.
 */
extern uint64_t (*control_find_bdev)(const char *name, char found[CONTROL_NAME_MAX + 1]);
/* Likewise: whether there is such a bdev, of the module that is called `type`. */
extern bool (*control_bdev_has_type)(const char *name, const char *type);

/* Returns the object whose bdev this is or would be, and the bdev's own name; or NULL. */
struct control_object *control_provider_find(struct control_call *call, const char *name,
					     char found[CONTROL_NAME_MAX + 1]);
/* Likewise, but it fails with -ENODEV unless the bdev exists, or may come with no further call. */
int control_provider_expect(struct control_call *call, const char *name,
			    char found[CONTROL_NAME_MAX + 1], struct control_object **provider);
/* Likewise for the bdev that `user` needs. NULL also if that is lost, or a namesake. */
struct control_object *control_need_find(const struct control_object *user,
					 char found[CONTROL_NAME_MAX + 1]);
/* Returns an object of one of these roles (a mask of bits) that needs the bdev, or NULL. */
struct control_object *control_user_find(const char *bdev, unsigned roles,
					 const struct control_object *except);
/* Goes down from the provider of `bdev` through any envelopes. NULL if one has lost its base. */
struct control_object *control_envelope_open(struct control_object *object,
					     char bdev[CONTROL_NAME_MAX + 1]);
/* Points an export that the call holds at another bdev. */
int control_need_replace(struct control_call *call, struct control_object *user, const char *bdev);
/*
 * Points any user at a copy of its bdev, with no restart: the call's `saved` must switch its
 * handle. An export then has its `update`.
 */
int control_need_move(struct control_call *call, struct control_object *user, const char *bdev);
/* Sets the "state", "cause" and "source" of the storage that an export needs. */
void control_need_report(const struct control_object *user, json_object *report);
/* Likewise for the bdev that has the object's name. */
void control_storage_report(const struct control_object *provider, json_object *report);
/* Whether an export is known to have had this bdev of the provider's, now or before. */
bool control_was_exported(const struct control_object *provider, const char *bdev);
/* What tells the bdev from a substitute, or NULL if only its object does. */
const char *control_identity_get(const struct control_object *provider, const char *bdev);

/* ---- News from modules: these take the lock ---- */

/* If nothing makes this bdev, lets modules look for it in storage. NULL is passed over. */
int control_seek(const char *name, const char *place);
/* Has the objects look at their needs again. It takes no lock, and is safe under any. */
void control_objects_wake(void);
/* Likewise, and returns once they have, or have been slow for a second. It takes the lock. */
void control_objects_await(void);
/* Saves a fact about an object. It takes `value`, and with NULL drops the fact. */
void control_fact_save(const char *noun, const char *name, const char *key, json_object *value);
/* Has the object of this very bdev stop and start. Its layers and exports then follow. */
void control_provider_restart(const char *bdev, uint64_t serial);
/* In a step: saves a parameter that it had to choose, in place of `dropped`. */
void control_step_choose(const char *key, int64_t value, const char *dropped);
/* In a step: whether it should give up, as its object is removed or the server is stopping. */
bool control_step_is_cancelled(void);
/* Before a bdev appears by itself. -ESTALE if the state file has another under its name. */
int control_identity_admit(const char *bdev, const char *identity, const char *address);
/* Gives the path of a key's file. A key that was removed still serves what is being restored. */
int control_key_find(const char *name, bool withdrawn_too, char path[CONTROL_NAME_MAX + 1]);

/* ---- Sources: SOURCE[,OPTION...], as --disk takes it; and likewise an export's URL ---- */

struct control_scheme {
	const char *prefix;		     /* "" for what has no other's */
	const char *form;		     /* for --help */
	const struct control_param *options; /* BOOL, STRING, CHOICE, or STRINGS to repeat one */
	int (*plan)(struct control_call *call, const struct control_source *source);
	const char *variant; /* for schemes that share `plan` */
};

/* The layer takes the source's name, and the scheme's bdev under it is called NAME~base. */
struct control_layer {
	const struct control_param *options; /* the first asks for the layer */
	int (*plan)(struct control_call *call, const struct control_source *source);
};

struct control_source {
	const struct control_scheme *scheme;
	const struct control_layer *layer; /* or NULL */
	const char *name;		   /* the caller's string */
	char *storage;			   /* the name of the scheme's bdev */
	const char *address;		   /* what follows the prefix */
	json_object *options; /* checked against the scheme's, and those of every source */
	json_object *params;  /* for the call; "name" and any "block_size" are set */
	char *text;
};

#define CONTROL_BLOCK_SIZE_OPTION                     \
	CONTROL_PARAM("block-size", STRING, OPTIONAL, \
		      "such as 4096 (default: the device's, or 512)")
#define CONTROL_AUTO_SOURCE CORE_CLEANUP(control_source_release)

int control_source_parse(struct control_source *source, const char *name, const char *text);
void control_source_release(struct control_source *source);
/* A layer has this fact if its base was added with it, and so goes with it. */
#define CONTROL_FACT_OWNS_BASE "owns_base"

/* In a plan: adds its objects. */
int control_source_plan(struct control_call *call, const struct control_source *source);
/* Likewise: removes the object that has a source's name, and what was added with it. */
int control_source_remove(struct control_call *call, struct control_object *object);
/* Under the lock: whether that would leave no base behind. */
bool control_source_is_whole(const struct control_object *object);
/* Reads a number of bytes, such as 4096, 4k, 1G, 1.5GB or 2TiB. Every unit is a power of 1024. */
int control_parse_size(const char *text, uint64_t *bytes);
/* For a size that is refused: fails if it is a small bare number, whose unit was forgotten. */
int control_check_unit(const char *text);

/* ---- Exports at URLs: under the lock ---- */

/*
 * The plan of an export scheme finds the bdev's name in `params` as "name", and has no options but
 * its own. Among the objects that it adds, one is the export: its kind has a `need`, the role
 * CONTROL_EXPORTS and `report_export`.
 */

/* The fact of a bdev's object that makes it a disk although it has no socket: "ro" or "rw". */
#define CONTROL_FACT_DISK "disk"
/* The fact of an export that keeps the UUID which its clients were first shown. */
#define CONTROL_FACT_FIRST_UUID "first_uuid"
/* The fact of a bdev's object that names the disk which was moved there, and owns it. */
#define CONTROL_FACT_MOVED_DISK "moved_disk"

struct control_object *control_moved_disk_find(struct control_call *call, const char *disk);
/* The disk that was moved to this object, or else its own name. */
const char *control_disk_name(const struct control_object *storage);
/* Gives the bdev that the name of a disk or bdev stands for. Returns whether that is read-only. */
bool control_disk_find(struct control_call *call, const char *name,
		       char bdev[CONTROL_NAME_MAX + 1]);

/* Removes the bdev's exports at URLs, and returns how many. -EBUSY if one has a client. */
int control_exports_remove(struct control_call *call, const char *bdev);

/* ---- Metrics ---- */

struct control_metric {
	const char *name, *type, *help;
};

/* Puts a label at offset `at` of the page's labels, in place of the rest. Returns their length. */
size_t control_page_label(struct control_page *page, size_t at, const char *name,
			  const char *value);
/* Writes a line, with those labels, for the module's metric of this index. */
void control_page_put(struct control_page *page, unsigned metric, uint64_t value);
/* Likewise, in seconds. There must be a label. */
void control_page_put_duration(struct control_page *page, unsigned metric, uint64_t ns);
void control_page_put_seconds(struct control_page *page, unsigned metric,
			      const struct core_histogram *nanoseconds, uint64_t sum);
