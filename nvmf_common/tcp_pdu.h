/* The protocol data units of NVMe/TCP, as they are on the wire. */
#pragma once

#include <isa-l/crc.h>

#include "nvme/transport.h"

enum tcp_pdu_type {
	TCP_PDU_IC_REQUEST = 0,
	TCP_PDU_IC_RESPONSE = 1,
	TCP_PDU_C2H_TERMINATE = 3,
	TCP_PDU_COMMAND = 4,
	TCP_PDU_RESPONSE = 5,
	TCP_PDU_H2C_DATA = 6,
	TCP_PDU_C2H_DATA = 7,
	TCP_PDU_R2T = 9,
};

/* The first two are also the bits of a greeting's `digests`. */
enum tcp_pdu_flag {
	TCP_HEADER_DIGEST = 1 << 0,
	TCP_DATA_DIGEST = 1 << 1,
	TCP_LAST = 1 << 2,
	TCP_SUCCESS = 1 << 3, /* no response follows */
};

#define TCP_SGL_IN_CAPSULE 0x01
#define TCP_SGL_TRANSPORT 0x5a
/* What the capsule of any admin or fabrics command may carry. */
#define TCP_ADMIN_CAPSULE_DATA 8192

/* A PDU is a header, its digest, padding, data and the data's digest. */
struct tcp_common {
	uint8_t type;
	uint8_t flags;
	uint8_t header_length;
	uint8_t data_offset; /* 0 if there is no data */
	uint32_t length;
};

/* ICReq and ICResp. */
struct tcp_greeting {
	struct tcp_common common;
	uint16_t version;
	uint8_t alignment; /* HPDA or CPDA: in dwords, less one */
	uint8_t digests;
	uint32_t limit; /* MAXR2T, less one, or MAXH2CDATA */
	uint8_t reserved[112];
};

/* H2CData, C2HData and R2T. */
struct tcp_transfer {
	uint16_t cid;
	uint16_t tag;
	uint32_t offset;
	uint32_t length;
	uint32_t reserved;
};

/* The header of every PDU that a controller sends after its greeting. */
struct tcp_header {
	struct tcp_common common;
	union {
		struct nvme_cqe cqe;
		struct tcp_transfer transfer;
		uint16_t fatal_status;
	};
};

_Static_assert(sizeof(struct tcp_greeting) == 128 && sizeof(struct tcp_header) == 24,
	       "wire formats");

/* Extends the CRC32C `digest`, which is 0 for no bytes. */
static inline uint32_t tcp_digest(uint32_t digest, const void *bytes, size_t size)
{
	return ~crc32_iscsi((unsigned char *)bytes, (int)size, ~digest);
}

/* A place in a command's buffers. */
struct tcp_cursor {
	const struct iovec *iov;
	size_t offset;
};

/* Takes the next contiguous piece, of at most `limit` bytes, which the buffers must still have. */
static inline struct iovec tcp_cursor_take(struct tcp_cursor *cursor, size_t limit)
{
	struct iovec piece = { (char *)cursor->iov->iov_base + cursor->offset,
			       CORE_MIN(cursor->iov->iov_len - cursor->offset, limit) };

	cursor->offset += piece.iov_len;
	if (cursor->offset == cursor->iov->iov_len)
		*cursor = (struct tcp_cursor){ cursor->iov + 1, 0 };
	return piece;
}
