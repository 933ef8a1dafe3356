/*
 * Parses what a target sends, trusting none of it.
 *
 * Whose data comes next is known only from the header before it. So one system call reads the rest
 * of the present PDU straight into its command's buffers, and what follows into the stream's own,
 * from which it is copied. Guessing further ahead could show one guest the data of another.
 */
#include <errno.h>
#include <string.h>

#include "nvmf_initiator/tcp_stream.h"

/* From this size, a PDU's own system call is cheaper than a copy of its data... */
#define BULK_SIZE (32 * CORE_KIB)
/* ...so read only this far ahead, which is enough for any header and some responses. */
#define BULK_READ_AHEAD 1024

unsigned tcp_stream_input(struct tcp_stream *stream, struct iovec *vectors, unsigned limit)
{
	const struct tcp_payload *payload = &stream->receiving;
	unsigned count = 0;
	uint32_t direct = 0;

	if (payload->slot && !(stream->digests & TCP_DATA_DIGEST)) {
		struct tcp_cursor cursor = payload->slot->cursor;
		uint32_t size = CORE_MIN(payload->left, stream->call_bytes);

		for (; direct < size && count + 1 < limit; count++) {
			vectors[count] = tcp_cursor_take(&cursor, size - direct);
			direct += vectors[count].iov_len;
		}
	}
	stream->input_direct = direct;
	vectors[count] = (struct iovec){
		stream->input + stream->input_kept,
		stream->bulk && (direct == payload->left || direct == stream->call_bytes)
			? BULK_READ_AHEAD
			: TCP_INPUT_SIZE - stream->input_kept,
	};
	return count + 1;
}

/*
 * A target cannot know of a command that we have not finished sending. To believe one that claims
 * to would give back buffers which the output still points at.
 */
static struct tcp_slot *find_slot(struct tcp_stream *stream, uint16_t cid, const char *what)
{
	unsigned index = nvme_cid_slot(cid);

	if (index >= stream->depth || !stream->slots[index].active ||
	    stream->slots[index].sqe.cid != cid)
		tcp_stream_fail(stream,
				"the target sent %s for command %#x, which is not in flight", what,
				cid);
	else if (stream->slots[index].end > stream->sent)
		tcp_stream_fail(stream,
				"the target sent %s for command %#x, which is still being sent",
				what, cid);
	else
		return &stream->slots[index];
	return NULL;
}

/* Its length is only the room for a message: Linux's target fills that, and SPDK's does not. */
static bool may_end_short(const struct nvme_sqe *sqe)
{
	return sqe->opcode == nvme_admin_fabrics && sqe->fctype == nvme_fabrics_type_auth_receive;
}

static int finish(struct tcp_stream *stream, struct tcp_slot *slot, const struct nvme_cqe *cqe)
{
	if (nvme_cqe_code(cqe) == 0 && slot->moved != slot->sqe.sgl.length &&
	    !may_end_short(&slot->sqe))
		return tcp_stream_fail(stream,
				       "the target claimed success for command %#x after %u of its "
				       "%u bytes",
				       cqe->cid, slot->moved, slot->sqe.sgl.length);
	slot->active = false;
	stream->load.in_flight--;
	stream->load.awaited -= tcp_answer_size(&slot->sqe);
	stream->load.completions++;
	stream->load.bytes += slot->moved;
	stream->complete(stream->arg, cqe);
	return 0;
}

/* Data moves in the command's direction, in order, and each byte once. */
static struct tcp_slot *find_transfer(struct tcp_stream *stream,
				      const struct tcp_transfer *transfer, bool to_target)
{
	const char *what = to_target ? "an R2T" : "data";
	struct tcp_slot *slot = find_slot(stream, transfer->cid, what);

	if (!slot)
		return NULL;
	if (nvme_sqe_sends_data(&slot->sqe) != to_target)
		tcp_stream_fail(stream, "the target sent %s for command %#x, which is no %s", what,
				transfer->cid, to_target ? "write" : "read");
	else if (transfer->offset != slot->moved || transfer->length == 0 ||
		 transfer->length > slot->sqe.sgl.length - slot->moved)
		tcp_stream_fail(
			stream,
			"the target sent %s for %u bytes at offset %u of command %#x, which "
			"is at %u of %u",
			what, transfer->length, transfer->offset, transfer->cid, slot->moved,
			slot->sqe.sgl.length);
	else
		return slot;
	return NULL;
}

static int take_response(struct tcp_stream *stream, const struct tcp_header *header)
{
	struct tcp_slot *slot = find_slot(stream, header->cqe.cid, "a response");

	return slot ? finish(stream, slot, &header->cqe) : -EPROTO;
}

static int take_r2t(struct tcp_stream *stream, const struct tcp_header *header)
{
	struct tcp_slot *slot = find_transfer(stream, &header->transfer, true);

	if (!slot)
		return -EPROTO;
	slot->requested = slot->moved + header->transfer.length;
	slot->tag = header->transfer.tag;
	slot->end = TCP_UNBUILT;
	STAILQ_INSERT_TAIL(&stream->pending, slot, link);
	return 0;
}

static int take_data_header(struct tcp_stream *stream, const struct tcp_header *header)
{
	struct tcp_slot *slot = find_transfer(stream, &header->transfer, false);
	uint32_t length = header->transfer.length;

	if (!slot)
		return -EPROTO;
	slot->moved += length;
	stream->receiving = (struct tcp_payload){ .slot = slot, .left = length };
	/* Meant for queues without flow control, but SPDK's target uses it on all. */
	stream->implies_success = header->common.flags & TCP_SUCCESS;
	stream->bulk = length >= BULK_SIZE && !(stream->digests & TCP_DATA_DIGEST);
	return 0;
}

/* Whether a header's lengths and flags agree with each other and with the greeting. */
static bool is_well_formed(const struct tcp_stream *stream, const struct tcp_header *header,
			   unsigned size)
{
	const struct tcp_common *common = &header->common;
	uint8_t disputed = common->flags ^ stream->digests;

	if (common->header_length != sizeof *header || disputed & TCP_HEADER_DIGEST)
		return false;
	if (common->type != TCP_PDU_C2H_DATA)
		return (common->type == TCP_PDU_RESPONSE || common->type == TCP_PDU_R2T) &&
		       common->length == size;
	return !(disputed & TCP_DATA_DIGEST) && common->data_offset >= size &&
	       (common->flags & (TCP_SUCCESS | TCP_LAST)) != TCP_SUCCESS &&
	       common->length == (uint64_t)common->data_offset + header->transfer.length +
					 tcp_stream_digest_size(stream, TCP_DATA_DIGEST);
}

static int report_termination(struct tcp_stream *stream, uint16_t status)
{
	static const char *const causes[] = {
		"no known cause",	    "an invalid header field", "a PDU out of sequence",
		"a wrong header digest",    "data out of range",       "too much data",
		"an unsupported parameter",
	};

	return tcp_stream_fail(stream, "the target ended the connection for %s (status %u)",
			       causes[status < CORE_ARRAY_SIZE(causes) ? status : 0], status);
}

static bool digest_is(const uint8_t *bytes, uint32_t digest)
{
	return memcmp(bytes, &digest, sizeof digest) == 0;
}

/* Each of the next three returns how many bytes it used, 0 if it needs more, or an error. */

static int parse_header(struct tcp_stream *stream, const uint8_t *bytes, size_t available)
{
	struct tcp_header header;
	unsigned size = sizeof header + tcp_stream_digest_size(stream, TCP_HEADER_DIGEST);
	int rc;

	if (available < sizeof header)
		return 0;
	memcpy(&header, bytes, sizeof header);
	if (header.common.type == TCP_PDU_C2H_TERMINATE) /* it never has a digest */
		return report_termination(stream, header.fatal_status);
	if (available < size)
		return 0;
	if (stream->digests & TCP_HEADER_DIGEST &&
	    !digest_is(bytes + sizeof header, tcp_digest(0, bytes, sizeof header)))
		return tcp_stream_fail(stream, "a header digest is wrong; check the network");
	if (!is_well_formed(stream, &header, size))
		return tcp_stream_fail(
			stream,
			"the target sent a malformed PDU: type %u, flags %#x, HLEN %u, "
			"PDO %u, PLEN %u",
			header.common.type, header.common.flags, header.common.header_length,
			header.common.data_offset, header.common.length);
	if (header.common.type == TCP_PDU_C2H_DATA) {
		size = header.common.data_offset;
		if (available < size)
			return 0;
		rc = take_data_header(stream, &header);
	} else if (header.common.type == TCP_PDU_RESPONSE) {
		rc = take_response(stream, &header);
	} else {
		rc = take_r2t(stream, &header);
	}
	return rc < 0 ? rc : (int)size;
}

static int end_payload(struct tcp_stream *stream, int used)
{
	struct tcp_slot *slot = stream->receiving.slot;

	stream->receiving.slot = NULL;
	if (stream->implies_success &&
	    finish(stream, slot, &(struct nvme_cqe){ .cid = slot->sqe.cid }) < 0)
		return -EPROTO;
	return used;
}

/* With no `bytes`, the data is in place already. */
static int parse_data(struct tcp_stream *stream, const uint8_t *bytes, size_t available)
{
	struct tcp_payload *payload = &stream->receiving;
	uint32_t size = CORE_MIN(available, payload->left);

	for (uint32_t done = 0; done < size;) {
		struct iovec piece = tcp_cursor_take(&payload->slot->cursor, size - done);

		if (bytes)
			memcpy(piece.iov_base, bytes + done, piece.iov_len);
		done += piece.iov_len;
	}
	payload->left -= size;
	if (stream->digests & TCP_DATA_DIGEST)
		payload->digest = tcp_digest(payload->digest, bytes, size);
	else if (payload->left == 0)
		return end_payload(stream, (int)size);
	return (int)size;
}

static int parse_data_digest(struct tcp_stream *stream, const uint8_t *bytes, size_t available)
{
	if (available < sizeof(uint32_t))
		return 0;
	if (!digest_is(bytes, stream->receiving.digest))
		return tcp_stream_fail(stream, "a data digest is wrong; check the network");
	return end_payload(stream, sizeof(uint32_t));
}

int tcp_stream_received(struct tcp_stream *stream, size_t size)
{
	size_t direct = CORE_MIN(size, stream->input_direct);
	size_t available = stream->input_kept + size - direct;
	const uint8_t *bytes = stream->input;
	int used = 1;

	if (direct == 0)
		stream->bulk = false;
	else
		used = parse_data(stream, NULL, direct);
	while (used > 0 && available) {
		if (!stream->receiving.slot)
			used = parse_header(stream, bytes, available);
		else if (stream->receiving.left)
			used = parse_data(stream, bytes, available);
		else
			used = parse_data_digest(stream, bytes, available);
		if (used > 0) {
			bytes += used;
			available -= used;
		}
	}
	if (used < 0)
		return used;
	memmove(stream->input, bytes, available);
	stream->input_kept = available;
	return 0;
}
