/* Turns commands, and the data that the target asks for, into vectors for one system call. */
#include <assert.h>
#include <string.h>

#include "nvmf_initiator/tcp_stream.h"

/* Room for any one step: a header with its digest and padding, or a small piece of data. */
#define HEADROOM 256
/* A piece smaller than this is cheaper to copy than to give a vector. */
#define COPY_BELOW HEADROOM

void tcp_stream_submit(struct tcp_stream *stream, const struct nvme_command *command)
{
	struct tcp_slot *slot = &stream->slots[nvme_cid_slot(command->sqe.cid)];
	uint32_t room = command->sqe.opcode == nvme_admin_fabrics ? TCP_ADMIN_CAPSULE_DATA
								  : stream->capsule_data;
	bool in_capsule =
		command->length && command->length <= room && nvme_sqe_sends_data(&command->sqe);

	assert(nvme_cid_slot(command->sqe.cid) < stream->depth && !slot->active);
	slot->sqe = command->sqe;
	slot->sqe.flags = NVME_SQE_SGL;
	slot->sqe.sgl = (struct nvme_sgl){
		.length = command->length,
		.type = in_capsule ? TCP_SGL_IN_CAPSULE : TCP_SGL_TRANSPORT,
	};
	slot->cursor = (struct tcp_cursor){ command->iov, 0 };
	slot->start = slot->end = TCP_UNBUILT;
	slot->moved = 0;
	slot->requested = in_capsule ? command->length : 0;
	slot->active = true;
	stream->load.in_flight++;
	stream->load.awaited += tcp_answer_size(&slot->sqe);
	STAILQ_INSERT_TAIL(&stream->pending, slot, link);
}

static void append(struct tcp_stream *stream, struct iovec piece)
{
	struct iovec *next = &stream->vectors[stream->vector_count];

	stream->built += piece.iov_len;
	if (stream->vector_count &&
	    (char *)next[-1].iov_base + next[-1].iov_len == piece.iov_base) {
		next[-1].iov_len += piece.iov_len;
	} else {
		*next = piece;
		stream->vector_count++;
	}
}

/* Appends bytes of the stream's own memory, for the caller to fill in. */
static uint8_t *reserve(struct tcp_stream *stream, size_t size)
{
	uint8_t *bytes = stream->output + stream->output_used;

	stream->output_used += size;
	append(stream, (struct iovec){ bytes, size });
	return bytes;
}

/* Appends all that comes before a PDU's data. */
static inline void put_header(struct tcp_stream *stream, struct tcp_common common,
			      const void *specific, size_t specific_size, uint32_t data_size)
{
	unsigned header_size = sizeof common + specific_size;
	unsigned padding_start = header_size + tcp_stream_digest_size(stream, TCP_HEADER_DIGEST);
	unsigned size = padding_start;

	common.header_length = header_size;
	common.flags |= stream->digests & TCP_HEADER_DIGEST;
	common.length = size;
	if (data_size) {
		size = (size + stream->alignment - 1) / stream->alignment * stream->alignment;
		common.flags |= stream->digests & TCP_DATA_DIGEST;
		common.data_offset = size;
		common.length = size + data_size + tcp_stream_digest_size(stream, TCP_DATA_DIGEST);
	}

	uint8_t *bytes = reserve(stream, size);

	memcpy(bytes, &common, sizeof common);
	memcpy(bytes + sizeof common, specific, specific_size);
	if (stream->digests & TCP_HEADER_DIGEST) {
		uint32_t digest = tcp_digest(0, bytes, header_size);

		memcpy(bytes + header_size, &digest, sizeof digest);
	}
	if (size > padding_start)
		memset(bytes + padding_start, 0, size - padding_start);
}

/* Starts the next PDU of the first pending slot: its capsule, or data that an R2T asked for. */
static void begin_pdu(struct tcp_stream *stream)
{
	struct tcp_slot *slot = STAILQ_FIRST(&stream->pending);
	uint32_t size = slot->requested - slot->moved;

	if (slot->start == TCP_UNBUILT) {
		slot->start = stream->built;
		put_header(stream, (struct tcp_common){ .type = TCP_PDU_COMMAND }, &slot->sqe,
			   sizeof slot->sqe, size);
	} else {
		struct tcp_common common = { .type = TCP_PDU_H2C_DATA,
					     .flags = size <= stream->max_h2c_data ? TCP_LAST : 0 };

		size = CORE_MIN(size, stream->max_h2c_data);

		struct tcp_transfer transfer = { .cid = slot->sqe.cid,
						 .tag = slot->tag,
						 .offset = slot->moved,
						 .length = size };

		put_header(stream, common, &transfer, sizeof transfer, size);
	}
	slot->moved += size;
	if (slot->moved == slot->requested)
		STAILQ_REMOVE_HEAD(&stream->pending, link);
	if (size)
		stream->sending = (struct tcp_payload){ .slot = slot, .left = size };
	else
		slot->end = stream->built;
}

/* Appends one piece of the present PDU's data, and after the last, its digest. */
static void continue_pdu(struct tcp_stream *stream)
{
	struct tcp_payload *payload = &stream->sending;
	struct tcp_slot *slot = payload->slot;
	bool digest = stream->digests & TCP_DATA_DIGEST;
	size_t room = TCP_OUTPUT_SIZE - stream->output_used - sizeof payload->digest;
	size_t size = CORE_MIN(payload->left, stream->sent + stream->call_bytes - stream->built);
	struct iovec piece = tcp_cursor_take(&slot->cursor, digest ? CORE_MIN(size, room) : size);

	if (digest || piece.iov_len < COPY_BELOW) {
		void *copy = memcpy(reserve(stream, piece.iov_len), piece.iov_base, piece.iov_len);

		if (digest)
			payload->digest = tcp_digest(payload->digest, copy, piece.iov_len);
	} else {
		append(stream, piece);
	}
	payload->left -= piece.iov_len;
	if (payload->left)
		return;
	if (digest)
		memcpy(reserve(stream, sizeof payload->digest), &payload->digest,
		       sizeof payload->digest);
	if (slot->moved == slot->requested)
		slot->end = stream->built;
	payload->slot = NULL;
}

unsigned tcp_stream_output(struct tcp_stream *stream, struct iovec **vectors)
{
	/* A step adds one vector at most: a digest lies next to the copy that it covers. */
	while (stream->vector_count < TCP_VECTORS &&
	       stream->built - stream->sent < stream->call_bytes &&
	       stream->output_used <= TCP_OUTPUT_SIZE - HEADROOM) {
		if (stream->sending.slot)
			continue_pdu(stream);
		else if (!STAILQ_EMPTY(&stream->pending))
			begin_pdu(stream);
		else
			break;
	}
	*vectors = &stream->vectors[stream->first_vector];
	return stream->vector_count - stream->first_vector;
}

void tcp_stream_sent(struct tcp_stream *stream, size_t size)
{
	stream->sent += size;
	if (stream->sent == stream->built) {
		stream->first_vector = stream->vector_count = stream->output_used = 0;
		return;
	}

	struct iovec *vector = &stream->vectors[stream->first_vector];

	for (; size >= vector->iov_len; vector++)
		size -= vector->iov_len;
	vector->iov_base = (char *)vector->iov_base + size;
	vector->iov_len -= size;
	stream->first_vector = vector - stream->vectors;
}

bool tcp_stream_was_sent(const struct tcp_stream *stream, uint16_t cid)
{
	return stream->slots[nvme_cid_slot(cid)].start < stream->sent;
}
