/*
 * A module's part in a takeover. docs/takeover-format.md has the messages, and core/succession.h
 * the words. A module needs none of this if its objects may start after the commitment, as they
 * would after a crash that left nothing in flight.
 */
#pragma once

#include "control/module.h"
#include "core/succession.h"

/*
 * All are optional, and each stage goes through the modules in their order. `own` is the module's
 * part of a message; what is in it is a format, which later releases must read. Until the
 * commitment, a failure ends the takeover.
 */
struct control_takeover {
	const char *key; /* of that part */

	/* In the predecessor, where no object changes any more. */
	int (*describe)(json_object *own);  /* while requests flow */
	int (*drain)(json_object *own);	    /* exports have stopped, and every bdev still serves */
	int (*quiesce)(json_object *own);   /* only a layer's own work is left, and devices serve */
	int (*seal)(json_object *own);	    /* no device is sent anything more */
	void (*resume)(void);		    /* last module first: it has failed, at any stage */
	void (*conclude)(json_object *own); /* committed: it exits next, and may write nothing */

	/* In the successor. Each gets what the stage named wrote, or NULL. */
	int (*inherit)(json_object *described); /* before any object is loaded */
	int (*prepare)(json_object *described); /* the objects that can stand by have started */
	int (*accept)(json_object *sealed);	/* of `drain` to `seal`; guests are waiting */
	void (*proceed)(void);			/* committed: serve */
	void (*settle)(json_object *concluded); /* the other objects have started too */
};

/*
 * In a stage of the predecessor's: sends a descriptor, which stays open until `resume`, for
 * core_inherited(). With no `key` it gets a number as its key, and that is returned.
 */
int control_takeover_give(const char *key, int fd);

/* For a kind's `can_stand_by`. */
bool control_always(const struct control_object *object);
/* It takes the lock. Whether this bdev, and all under it, would be made on standby. */
bool control_bdev_can_stand_by(const char *name);
