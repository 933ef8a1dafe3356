/* The parts of the NBD protocol that the server uses. Numbers are big-endian on the wire. */
#pragma once

#include <stdint.h>

#define NBD_PACKED __attribute__((packed))

/* ---- The handshake: fixed newstyle ---- */

#define NBD_MAGIC 0x4e42444d41474943ULL
#define NBD_OPTION_MAGIC 0x49484156454f5054ULL
#define NBD_OPTION_REPLY_MAGIC 0x3e889045565a9ULL

#define NBD_FLAG_FIXED_NEWSTYLE (1U << 0)
#define NBD_FLAG_NO_ZEROES (1U << 1)

#define NBD_FLAG_HAS_FLAGS (1U << 0)
#define NBD_FLAG_READ_ONLY (1U << 1)
#define NBD_FLAG_SEND_FLUSH (1U << 2)
#define NBD_FLAG_SEND_FUA (1U << 3)
#define NBD_FLAG_SEND_TRIM (1U << 5)
#define NBD_FLAG_SEND_WRITE_ZEROES (1U << 6)
#define NBD_FLAG_CAN_MULTI_CONN (1U << 8)

enum {
	NBD_OPT_EXPORT_NAME = 1,
	NBD_OPT_ABORT = 2,
	NBD_OPT_LIST = 3,
	NBD_OPT_INFO = 6,
	NBD_OPT_GO = 7,
	NBD_OPT_STRUCTURED_REPLY = 8,
	NBD_OPT_LIST_META_CONTEXT = 9,
	NBD_OPT_SET_META_CONTEXT = 10,
};

enum { NBD_REP_ACK = 1, NBD_REP_SERVER = 2, NBD_REP_INFO = 3, NBD_REP_META_CONTEXT = 4 };

#define NBD_REP_ERR_UNSUP 0x80000001U
#define NBD_REP_ERR_POLICY 0x80000002U
#define NBD_REP_ERR_INVALID 0x80000003U
#define NBD_REP_ERR_UNKNOWN 0x80000006U
#define NBD_REP_ERR_TOO_BIG 0x80000009U

enum { NBD_INFO_EXPORT = 0, NBD_INFO_BLOCK_SIZE = 3 };

struct nbd_greeting {
	uint64_t magic;
	uint64_t option_magic;
	uint16_t flags;
} NBD_PACKED;

struct nbd_option {
	uint64_t magic;
	uint32_t option;
	uint32_t length;
} NBD_PACKED;

struct nbd_option_reply {
	uint64_t magic;
	uint32_t option;
	uint32_t type;
	uint32_t length;
} NBD_PACKED;

/* The whole answer to NBD_OPT_EXPORT_NAME, and the first two fields that of NBD_INFO_EXPORT. */
struct nbd_export_info {
	uint64_t size;
	uint16_t flags;
	uint8_t zeroes[124];
} NBD_PACKED;

struct nbd_block_size_info {
	uint32_t minimum;
	uint32_t preferred;
	uint32_t maximum;
} NBD_PACKED;

/* ---- Transmission ---- */

#define NBD_REQUEST_MAGIC 0x25609513U
#define NBD_SIMPLE_REPLY_MAGIC 0x67446698U
#define NBD_CHUNK_MAGIC 0x668e33efU

enum {
	NBD_CMD_READ = 0,
	NBD_CMD_WRITE = 1,
	NBD_CMD_DISC = 2,
	NBD_CMD_FLUSH = 3,
	NBD_CMD_TRIM = 4,
	NBD_CMD_WRITE_ZEROES = 6,
	NBD_CMD_BLOCK_STATUS = 7,
};

#define NBD_CMD_FLAG_FUA (1U << 0)
#define NBD_CMD_FLAG_NO_HOLE (1U << 1)
#define NBD_CMD_FLAG_REQ_ONE (1U << 3)

#define NBD_REPLY_FLAG_DONE (1U << 0)

enum {
	NBD_REPLY_TYPE_OFFSET_DATA = 1,
	NBD_REPLY_TYPE_BLOCK_STATUS = 5,
	NBD_REPLY_TYPE_ERROR = 32769,
};

enum { NBD_EPERM = 1, NBD_EIO = 5, NBD_EINVAL = 22, NBD_ENOSPC = 28, NBD_EOVERFLOW = 75 };

#define NBD_STATE_HOLE (1U << 0)
#define NBD_STATE_ZERO (1U << 1)
#define NBD_STATE_DIRTY (1U << 0)

struct nbd_request {
	uint32_t magic;
	uint16_t flags;
	uint16_t type;
	uint64_t cookie;
	uint64_t offset;
	uint32_t length;
} NBD_PACKED;

struct nbd_simple_reply {
	uint32_t magic;
	uint32_t error;
	uint64_t cookie;
} NBD_PACKED;

/* A chunk of a structured reply, with the start of its payload. */
struct nbd_chunk {
	uint32_t magic;
	uint16_t flags;
	uint16_t type;
	uint64_t cookie;
	uint32_t length;
	union {
		uint64_t offset;
		uint32_t context;
		struct {
			uint32_t code;
			uint16_t message_length;
		} NBD_PACKED error;
	};
} NBD_PACKED;

struct nbd_descriptor {
	uint32_t length;
	uint32_t state;
} NBD_PACKED;
