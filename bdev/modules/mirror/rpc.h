/*
 * A *move* is an object that is named as its disk is, and needs the destination. While it is up, a
 * thread *runs* it: mirrors the source, and then ends the object in one transaction that either
 * switches the source's users over or lets the destination go. So the state file always names one
 * side as the disk's, and a run that is cut off starts again from the beginning. Only a takeover
 * passes its progress on.
 */
#pragma once

#include "bdev/modules/mirror/mirror.h"
#include "bdev/rpc.h"
#include "control/takeover.h"

#define MOVE_NOUN "move"

/* The object's facts. */
#define MOVE_SOURCE "source" /* fingerprints: see move_fingerprint() */
#define MOVE_DESTINATION "destination"
#define MOVE_OWNS "owns_destination" /* it was added for the move */
#define MOVE_CREATED "created"	     /* {path, inode} of an image that was made for it */

extern const struct control_kind move_kind;

/* rpc_start.c */

int move_start(struct control_call *call);
/* Adds the object of a state file. */
int move_plan_restore(struct control_call *call);

/* rpc_image.c */

/* Makes an empty image if the path is free, and then gives the fact MOVE_CREATED. */
int move_create_image(const char *path, uint64_t size, json_object **image);
/* Unless another file has taken its place. Accepts NULL. */
void move_remove_image(json_object *image);

/* rpc_source.c */

/* Under the lock: refuses an object that a flag or config would make again as it was. */
int move_check_origin(const struct control_object *object, const char *disk);
/* Likewise a layer whose bytes can also be reached by another way. */
int move_check_sole_way(const struct control_object *layer, const char *disk);
/* Under the lock: finds the bdev that a move of this disk copies, and checks that it may. */
int move_find_source(struct control_call *call, const char *disk, struct control_object **provider,
		     char bdev[BDEV_NAME_MAX + 1]);
/* Returns text that tells a bdev from a namesake, or from another image at its path. */
json_object *move_fingerprint(struct bdev *bdev);

/* rpc_run.c */

enum move_state {
	MOVE_WAITING,
	MOVE_COPYING,
	MOVE_SWITCHING,
	MOVE_DONE, /* this and the rest are outcomes */
	MOVE_FAILED,
	MOVE_CANCELLED,
};

int move_run_start(const struct control_step *step);
int move_run_update(const struct control_step *step);
int move_run_stop(const struct control_step *step);
/* Gives the disk's last run its outcome, unless it has one. */
void move_run_conclude(const char *disk, enum move_state outcome, const char *cause,
		       uint64_t pause_ns);
/* Returns an object with a report on the last run of each disk. */
json_object *move_runs_report(void);
/* On standby: starts the run's mirror, held, if both of its sides are there. */
void move_run_inherit(const char *disk);
/* For each run that has a mirror. It must not wait. The last failure is returned. */
typedef int move_visitor(const char *disk, struct mirror *mirror, json_object *arg);
int move_runs_visit(move_visitor *visit, json_object *arg);
void move_runs_cancel(void);
void move_runs_await(void);

/* rpc_end.c. With `uuid`, each acts only on the object that has it. */

/* -EAGAIN if it is worth another try. */
int move_switch(const char *disk, const char *uuid, struct mirror *mirror, struct bdev *source,
		struct bdev *destination, uint64_t quiesce_ns);
/* -ENODEV if there is no such move. */
int move_abandon(const char *disk, const char *uuid, enum move_state outcome, const char *cause);

/* rpc_sample.c */

int move_sample(struct control_call *call);

/* rpc_takeover.c */

extern const struct control_takeover move_takeover;

/* rpc_window.c */

extern const struct control_method window_methods[];
