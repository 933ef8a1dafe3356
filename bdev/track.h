/*
 * A *tracker* hears of every change to one bdev, whoever makes it, after it has landed and before
 * its user is told. It costs a bdev that has none one test a batch.
 */
#pragma once

#include "bdev/bdev.h"

/* Both functions run on any reactor, and on several at once. */
struct bdev_tracker {
	/*
	 * A write, discard or zeroing within the bdev has ended, perhaps badly. If this returns
	 * false its completion waits, and it is offered again shortly.
	 */
	bool (*note)(struct bdev_tracker *tracker, const struct bdev_io *io);
	/* After a batch in which requests ended, other than those with BDEV_IO_UNLIMITED. */
	void (*end_batch)(struct bdev_tracker *tracker, bool had_changes);
};

/* For control threads. -EBUSY if the bdev has a tracker. */
int bdev_track(struct bdev *bdev, struct bdev_tracker *tracker);
/* It never waits for storage. Completions that were waiting go ahead. */
void bdev_untrack(struct bdev *bdev);
bool bdev_is_tracked(struct bdev *bdev);

/*
 * A tracker hears only of this server's changes. This fails with -EBUSY if the storage under the
 * bdev can tell that another server writes it, and otherwise keeps others out until it is undone.
 */
int bdev_exclude_others(struct bdev *bdev, bool on);
/* Before it is overwritten: -EBUSY if that storage can tell that anybody else reads it. */
int bdev_check_unread(struct bdev *bdev);
