/* Files and block devices. A zero UUID asks for a random one. */
#pragma once

#include "bdev/bdev.h"

#define BDEV_FILE_UNCUT UINT64_MAX

/* What the next server must know of an image, so that it serves nothing that was cut off. */
struct bdev_file_history {
	uint64_t identity; /* as in struct bdev_image_id; 0: nothing is known */
	uint64_t size;	   /* as served */
	uint64_t cut;	   /* where its data ends, if it has been truncated */
};

/* aio and uring serve a file or a block device. */
struct bdev_file_options {
	const char *name;
	uuid_t uuid;
	const char *path;
	uint32_t block_size; /* 0: the device's own, or 512 for a file */
	bool read_only;
	bool allow_mounted;  /* serve a block device that the host has mounted or otherwise holds */
	bool allow_shared;   /* write an image that another server writes, as a migration does */
	bool fail_when_full; /* a write that finds no room fails; otherwise it waits */
	bool (*stopping)(void); /* optional: true ends the wait for a dead server's writes */

	/* All optional. `remember` is told of each change, on any thread but a reactor. */
	struct bdev_file_history history;
	void (*remember)(const char *name, const struct bdev_file_history *history);
	void (*reopen)(const char *name, uint64_t serial); /* as in struct bdev_definition */
};

int bdev_aio_create(const struct bdev_file_options *options);
int bdev_uring_create(const struct bdev_file_options *options);
/* Takes up the file's current size. `module` is "aio" or "uring". */
int bdev_file_rescan(const char *name, const char *module);
/* Lengthens an image, and never shortens one. */
int bdev_file_grow(const char *name, const char *module, uint64_t size);
