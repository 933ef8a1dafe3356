/* For tests of any bdev: requests that are waited for, and a comparison against a model. */
#pragma once

#include "bdev/bdev.h"
#include "tests/harness/unit.h"

struct unit_disk {
	struct bdev *bdev;
	struct bdev_channel *channel;
	struct core_reactor *reactor;
	struct bdev_info info;
};

/* Opens a channel on this reactor, or on the last one if there are not so many. */
void unit_disk_open(struct unit_disk *disk, const char *name, unsigned reactor);
void unit_disk_close(struct unit_disk *disk);

struct unit_request {
	struct bdev_io io; /* but for `done` */
	struct bdev_channel *channel;
	_Atomic bool done;
};

void unit_disk_start(struct unit_disk *disk, struct unit_request *request);
/* Waits for the request, and returns its status. */
int unit_disk_finish(struct unit_request *request);
/* One request from start to finish. `buffer` is for reads and writes, and need not be mapped. */
int unit_disk_do(struct unit_disk *disk, enum bdev_op op, uint64_t offset, uint64_t length,
		 void *buffer, unsigned flags);

/*
 * Zeroes the disk (64 MiB at most), then runs `rounds` batches of random requests of every kind
 * with awkward buffers, checking each read. Returns what the disk should hold, to free().
 */
uint8_t *unit_disk_compare(struct unit_disk *disk, unsigned rounds);
