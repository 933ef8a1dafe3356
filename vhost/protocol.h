/* The vhost-user wire format, as far as a disk needs it. Fields are in the host's byte order. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum vhost_request_type {
	VHOST_GET_FEATURES = 1,
	VHOST_SET_FEATURES = 2,
	VHOST_SET_OWNER = 3,
	VHOST_RESET_OWNER = 4,
	VHOST_SET_MEM_TABLE = 5,
	VHOST_SET_LOG_BASE = 6,
	VHOST_SET_LOG_FD = 7,
	VHOST_SET_VRING_NUM = 8,
	VHOST_SET_VRING_ADDR = 9,
	VHOST_SET_VRING_BASE = 10,
	VHOST_GET_VRING_BASE = 11,
	VHOST_SET_VRING_KICK = 12,
	VHOST_SET_VRING_CALL = 13,
	VHOST_SET_VRING_ERR = 14,
	VHOST_GET_PROTOCOL_FEATURES = 15,
	VHOST_SET_PROTOCOL_FEATURES = 16,
	VHOST_GET_QUEUE_NUM = 17,
	VHOST_SET_VRING_ENABLE = 18,
	VHOST_SET_BACKEND_REQ_FD = 21,
	VHOST_GET_CONFIG = 24,
	VHOST_SET_CONFIG = 25,
	VHOST_GET_INFLIGHT_FD = 31,
	VHOST_SET_INFLIGHT_FD = 32,
	VHOST_RESET_DEVICE = 34,
	VHOST_GET_MAX_MEM_SLOTS = 36,
	VHOST_ADD_MEM_REG = 37,
	VHOST_REM_MEM_REG = 38,
	/* Ferrule's own, from one server to the next. A front end cannot send them. */
	VHOST_SET_OWN_INFLIGHT = 0x10001,
	VHOST_STORED_SESSION = 0x10002,
};

/* The one request that we send, on the back channel. */
#define VHOST_BACKEND_CONFIG_CHANGE 2

enum vhost_protocol_feature {
	VHOST_PROTOCOL_MQ = 0,
	VHOST_PROTOCOL_LOG_SHMFD = 1,
	VHOST_PROTOCOL_REPLY_ACK = 3,
	VHOST_PROTOCOL_BACKEND_REQ = 5,
	VHOST_PROTOCOL_CONFIG = 9,
	VHOST_PROTOCOL_INFLIGHT_SHMFD = 12,
	VHOST_PROTOCOL_RESET_DEVICE = 13,
	VHOST_PROTOCOL_MEM_SLOTS = 15,
};

#define VHOST_BIT(number) (1ULL << (number))
#define VHOST_F_LOG_ALL 26
#define VHOST_F_PROTOCOL_FEATURES 30

#define VHOST_FLAG_VERSION 0x1
#define VHOST_FLAG_VERSION_MASK 0x3
#define VHOST_FLAG_REPLY 0x4
#define VHOST_FLAG_NEED_REPLY 0x8

/* The u64 of SET_VRING_KICK, _CALL and _ERR. */
#define VHOST_VRING_INDEX_MASK 0xff
#define VHOST_VRING_NO_FD 0x100

/* The specification has 8, and the `vhost` crate of Cloud Hypervisor and Firecracker 32. */
#define VHOST_MESSAGE_FDS 32
#define VHOST_CONFIG_MAX 256

struct vhost_header {
	uint32_t request;
	uint32_t flags;
	uint32_t size; /* of the payload */
};

struct vhost_ring_state {
	uint32_t index;
	uint32_t num;
};

#define VHOST_RING_LOG_USED 0x1

struct vhost_ring_addresses {
	uint32_t index;
	uint32_t flags;
	uint64_t desc; /* these three in the front end's process */
	uint64_t used;
	uint64_t avail;
	uint64_t used_for_log; /* a guest address */
};

struct vhost_region_description {
	uint64_t guest_address;
	uint64_t size;
	uint64_t user_address; /* in the front end's process */
	uint64_t file_offset;
};

union vhost_payload {
	uint64_t u64;
	struct vhost_ring_state state;
	struct vhost_ring_addresses addresses;
	struct {
		uint32_t count;
		uint32_t padding;
		struct vhost_region_description regions[VHOST_MESSAGE_FDS];
	} memory; /* a single region is sent as the first of these */
	struct {
		uint64_t size;
		uint64_t offset;
	} log;
	struct {
		uint32_t offset;
		uint32_t size;
		uint32_t flags;
		uint8_t bytes[VHOST_CONFIG_MAX];
	} config;
	struct {
		uint64_t size;
		uint64_t offset;
		uint16_t queue_count;
		uint16_t queue_size;
	} inflight;
};

struct vhost_message {
	struct vhost_header header;
	union vhost_payload payload; /* zero beyond `size` */
	int fds[VHOST_MESSAGE_FDS];  /* the holder closes those that are not -1 */
	unsigned fd_count;
};

void vhost_message_close_fds(struct vhost_message *message);
