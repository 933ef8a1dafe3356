/*
 * Decides whether a guest may have the image that is behind its socket. A *fresh* guest, one with
 * no inflight area of an earlier run and with rings at used index 0, gets what is now at the path.
 * Any other gets only the image that it ran on. Meanwhile its rings wait, and nothing fails.
 */
#pragma once

#include <stdatomic.h>

#include "bdev/reopen.h"

struct vhost_device;

/* What a controller knows from one session to the next. */
struct vhost_last_image {
	struct bdev_image_id id;				    /* of the last guest that ran */
	void (*changed)(const char *disk, struct bdev_image_id id); /* optional */
};

/* Zero it to start. It belongs to the session's thread. */
struct vhost_admission {
	struct vhost_last_image *last; /* set by the session */
	struct bdev *pinned;
	struct bdev_image_id own; /* what a guest has run on over this connection */
	uint64_t retry_ns;	  /* 0 unless rings wait */
	uint64_t asked_ns;	  /* for a look at the image that has not ended; or 0 */
	unsigned rings_seen;	  /* at the last try */
	const char *logged;

	/* For any thread. */
	_Atomic(const char *) cause; /* why the rings wait, with the remedy; or NULL */
	atomic_bool accepted;	     /* the operator has the waiting guest count as fresh */
};

/* Whether a queue may start. If not, vhost_admission_retry() is due at `retry_ns`. */
bool vhost_admit(struct vhost_device *device);

static inline bool vhost_admission_is_due(const struct vhost_admission *admission)
{
	return admission->retry_ns && core_clock() >= admission->retry_ns;
}

/* Has the inflight area say whether the image is truncated, for a server with no state file. */
void vhost_admission_note_cut(struct vhost_device *device);
/* After a move, the guest's own image is the new one, or none. */
void vhost_admission_follow_move(struct vhost_device *device);
/* Applies the device's rings again. */
int vhost_admission_retry(struct vhost_device *device);
/* No queue runs any more. */
void vhost_admission_end(struct vhost_admission *admission);
