/* The front end's side of a vhost-user socket. Every call blocks, but not past the time-out. */
#pragma once

#include "app/perf/target.h"

enum perf_link_request {
	PERF_LINK_GET_FEATURES = 1,
	PERF_LINK_SET_FEATURES = 2,
	PERF_LINK_SET_OWNER = 3,
	PERF_LINK_SET_MEM_TABLE = 5,
	PERF_LINK_SET_VRING_NUM = 8,
	PERF_LINK_SET_VRING_ADDR = 9,
	PERF_LINK_SET_VRING_BASE = 10,
	PERF_LINK_GET_VRING_BASE = 11,
	PERF_LINK_SET_VRING_KICK = 12,
	PERF_LINK_SET_VRING_CALL = 13,
	PERF_LINK_GET_PROTOCOL_FEATURES = 15,
	PERF_LINK_SET_PROTOCOL_FEATURES = 16,
	PERF_LINK_SET_VRING_ENABLE = 18,
	PERF_LINK_GET_CONFIG = 24,
	PERF_LINK_GET_INFLIGHT_FD = 31,
	PERF_LINK_SET_INFLIGHT_FD = 32,
};

/*
 * The first failure is kept in `rc` and explained in core_error(), and later calls do nothing, so a
 * sequence of messages needs one check at its end.
 */
struct perf_link {
	const char *path;
	uint64_t timeout_ns;
	int fd;
	int rc;
	bool acknowledged; /* REPLY_ACK was negotiated */
};

int perf_link_connect(struct perf_link *link, const char *path,
		      const struct perf_vhost_options *options);
/* Sends a message, with a descriptor unless `fd` is negative. */
void perf_link_set(struct perf_link *link, enum perf_link_request request, const void *payload,
		   uint32_t size, int fd);
void perf_link_set_u64(struct perf_link *link, enum perf_link_request request, uint64_t value,
		       int fd);
/* Sends `payload` and overwrites it with the reply. With `fd`, the reply may carry a descriptor. */
void perf_link_get(struct perf_link *link, enum perf_link_request request, void *payload,
		   uint32_t size, int *fd);
uint64_t perf_link_get_u64(struct perf_link *link, enum perf_link_request request);
/* Fails if the server has closed the connection. It does not block. */
int perf_link_check(struct perf_link *link);
