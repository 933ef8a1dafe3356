/*
 * The host's side of one NVMe/TCP connection, with no socket: commands become bytes to send, and
 * received bytes become data and completions. One thread uses a stream at a time.
 *
 * A command's buffers may change at any moment, and may overlap each other. So a digest is always
 * taken over the stream's own copy of the data, which is the copy that crosses the wire.
 */
#pragma once

#include "nvmf_common/tcp_pdu.h"
#include "nvmf_initiator/tcp_wakeup.h"

#define TCP_INPUT_SIZE (256 * CORE_KIB)
#define TCP_OUTPUT_SIZE CORE_MIB
#define TCP_VECTORS 512 /* in one system call */

struct tcp_slot {
	struct nvme_sqe sqe;
	struct tcp_cursor cursor;
	STAILQ_ENTRY(tcp_slot) link;
	/* Places in the output: its first byte, and the end of its last PDU. TCP_UNBUILT until
	 * known. */
	uint64_t start, end;
	uint32_t moved;	    /* bytes of data that PDUs have announced so far */
	uint32_t requested; /* where the data that the target has asked for ends */
	uint16_t tag;	    /* of that R2T */
	bool active;
};

#define TCP_UNBUILT UINT64_MAX

/* The data of a PDU whose header is behind us. */
struct tcp_payload {
	struct tcp_slot *slot; /* NULL between PDUs */
	uint32_t left;
	uint32_t digest;
};

struct tcp_stream {
	/* Set by the owner. `complete` may submit. */
	void (*complete)(void *arg, const struct nvme_cqe *cqe);
	void *arg;
	uint32_t capsule_data; /* the most that a command other than a fabrics one carries */
	uint32_t call_bytes;   /* about the most for one system call to move; it may change */

	/* Agreed in the greeting. */
	uint32_t max_h2c_data;
	uint8_t alignment; /* of data that we send, in bytes */
	uint8_t digests;
	uint16_t depth;

	struct tcp_load load;

	/* Output: slots wait in `pending` to become vectors, which point at `output` or at buffers.
	 */
	STAILQ_HEAD(, tcp_slot) pending;
	struct tcp_payload sending;
	uint64_t built, sent; /* bytes since the greeting */
	unsigned first_vector, vector_count;
	uint32_t output_used;

	/* Input. */
	struct tcp_payload receiving;
	uint32_t input_kept; /* bytes of an incomplete header or digest, at the start of `input` */
	uint32_t input_direct; /* bytes that the last vectors offered in a command's own buffers */
	bool implies_success;  /* of the PDU being received */
	bool bulk;	       /* data has been coming in large PDUs */

	char error[160]; /* after -EPROTO, which is final */
	struct iovec vectors[TCP_VECTORS];
	_Alignas(CORE_CACHE_LINE) uint8_t output[TCP_OUTPUT_SIZE];
	uint8_t input[TCP_INPUT_SIZE];
	struct tcp_slot slots[];
};

static inline unsigned tcp_stream_digest_size(const struct tcp_stream *stream, uint8_t which)
{
	return stream->digests & which ? sizeof(uint32_t) : 0;
}

/* The least that the target sends for a command that succeeds. */
static inline uint32_t tcp_answer_size(const struct nvme_sqe *sqe)
{
	return sizeof(struct tcp_header) + (nvme_sqe_sends_data(sqe) ? 0 : sqe->sgl.length);
}

/* ---- tcp_stream.c ---- */

/* `digests` are the ones to ask for. Returns NULL if there is no memory. */
struct tcp_stream *tcp_stream_create(uint16_t depth, uint8_t digests);
/* Accepts NULL. */
void tcp_stream_destroy(struct tcp_stream *stream);
struct tcp_greeting tcp_stream_greeting(const struct tcp_stream *stream);
/* Takes the target's terms, before any command. */
int tcp_stream_agree(struct tcp_stream *stream, const struct tcp_greeting *reply);
/* Sets `error`, and returns -EPROTO. */
__attribute__((cold)) int tcp_stream_fail(struct tcp_stream *stream, const char *format, ...)
	CORE_PRINTF(2, 3);

/* ---- tcp_send.c ---- */

void tcp_stream_submit(struct tcp_stream *stream, const struct nvme_command *command);
/* Returns how many vectors there are to send. They hold until the next call on the stream. */
unsigned tcp_stream_output(struct tcp_stream *stream, struct iovec **vectors);
void tcp_stream_sent(struct tcp_stream *stream, size_t size);
bool tcp_stream_was_sent(const struct tcp_stream *stream, uint16_t cid);

static inline bool tcp_stream_has_output(const struct tcp_stream *stream)
{
	return stream->sent < stream->built || stream->sending.slot ||
	       !STAILQ_EMPTY(&stream->pending);
}

/* ---- tcp_receive.c ---- */

/* Says where the next bytes go, in 1 to `limit` vectors. The last is the stream's own memory. */
unsigned tcp_stream_input(struct tcp_stream *stream, struct iovec *vectors, unsigned limit);
/* Takes the bytes that have been put there, and completes commands. */
int tcp_stream_received(struct tcp_stream *stream, size_t size);
