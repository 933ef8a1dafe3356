/*
 * Makes bdevs from what users write: config files and the SOURCE of --disk. It does not depend on
 * vhost, so that benchmarks can link it. All calls are for control threads, after core_start(), and
 * explain a failure in core_error().
 */
#pragma once

#include "core/core.h"

/* Reads a number of bytes, such as 4096, 4k, 1G, 1.5GB or 2TiB. Every unit is a power of 1024. */
int control_parse_size(const char *text, uint64_t *bytes);

/*
 * Runs the calls of a JSON config file. A program that has no vhost methods skips those entries.
 * `add_bdevs` may be NULL. It runs once the file's options are set, before its bdevs are made.
 */
int control_config_load(const char *path, int (*add_bdevs)(void));

#define CONTROL_SERIAL_MAX 255

/* The options of a SOURCE that concern whoever serves the bdev. */
struct control_export {
	bool read_only;
	bool copy;
	bool emulate_512;
	char serial[CONTROL_SERIAL_MAX + 1];	       /* empty if not given */
	char socket_access[3][CONTROL_SERIAL_MAX + 1]; /* owner, group and mode; likewise */
};

/*
 * Creates the bdev `name` from "SOURCE[,option...]", where SOURCE is a path, ram:SIZE, null:SIZE
 * or an NVMe URI. `export` may be NULL.
 */
int control_source_create(const char *name, const char *text, struct control_export *export);

struct nvme_options;

/* Reads an NVMe URI and its options, for whoever uses the driver itself. *nsid is 0 if not given.
 */
int control_source_read_nvme(const char *name, const char *text, struct nvme_options *options,
			     uint32_t *nsid);

/* Whether another bdev is stacked on this one. */
bool control_record_is_base(const char *name);

/* Deletes every bdev, and forgets how they were made. Call it before core_stop(). */
void control_stop(void);
