/* The error and delay layers. A zero UUID asks for a random one. */
#pragma once

#include "bdev/bdev.h"

/* The error layer passes requests to its base, except those that a fault is injected for. */
int bdev_error_create(const char *name, const char *base, const uuid_t uuid);

enum bdev_fault_kind {
	BDEV_FAULT_FAIL,  /* complete with -EIO, without reaching the base */
	BDEV_FAULT_STALL, /* hold until the faults are cleared or the bdev deleted, then pass on */
	BDEV_FAULT_CORRUPT, /* flip bits in the data that is read or written */
	BDEV_FAULT_RETRIED, /* a shortage, which the caller never sees: pass the request on */
};

struct bdev_fault {
	enum bdev_fault_kind kind;
	unsigned ops;		 /* a mask of 1 << enum bdev_op */
	uint32_t count;		 /* how many requests of each op, over all channels */
	uint32_t min_depth;	 /* only while this many requests are in flight on the channel */
	uint64_t corrupt_offset; /* the byte of the request to change */
	uint8_t corrupt_value;	 /* XORed into it */
};

int bdev_error_inject(const char *name, const struct bdev_fault *fault);
int bdev_error_clear(const char *name);

/* The delay layer holds back completions: one in a hundred by the p99 figure, the rest by the mean.
 */
struct bdev_delay_latencies {
	uint64_t read_ns;
	uint64_t read_p99_ns;
	uint64_t write_ns;
	uint64_t write_p99_ns;
};

int bdev_delay_create(const char *name, const char *base, const uuid_t uuid,
		      const struct bdev_delay_latencies *latencies);
int bdev_delay_get_latencies(const char *name, struct bdev_delay_latencies *latencies);
int bdev_delay_set_latencies(const char *name, const struct bdev_delay_latencies *latencies);
