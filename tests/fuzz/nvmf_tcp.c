/*
 * A hostile target against the NVMe/TCP stream. The input is a script: submit a command, send some
 * bytes, receive raw bytes, or receive a PDU that is right but for a few bytes.
 *
 * Each buffer is an allocation of its own, freed on completion, so that AddressSanitizer sees a
 * byte that is out of range or late. A success must also have moved all of its data.
 */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "nvmf_initiator/tcp_stream.h"
#include "tests/fuzz/fuzz.h"

#define DEPTH 4
#define PIECES 3
#define UNTOUCHED 0xa5 /* on the wire, only a digest can hold this byte */

static struct command {
	struct iovec iov[PIECES];
	bool active, write;
} commands[DEPTH];

static struct tcp_stream *stream;
static const uint8_t *script, *script_end;
static uint8_t wire[4 * CORE_KIB + 256 * CORE_KIB];

static uint8_t next(void)
{
	return script < script_end ? *script++ : 0;
}

/* Mostly small, and sometimes enough for a read that bypasses the stream's buffer. */
static size_t next_size(void)
{
	uint8_t size = next();

	return size < 240 ? size : (size - 239) * 4096;
}

static void release(struct command *command)
{
	for (unsigned i = 0; command->active && i < PIECES; i++)
		free(command->iov[i].iov_base);
	command->active = false;
}

static void on_complete(void *arg, const struct nvme_cqe *cqe)
{
	assert(cqe->cid < DEPTH && commands[cqe->cid].active);
	assert(tcp_stream_was_sent(stream, cqe->cid));

	struct command *command = &commands[cqe->cid];

	for (const struct iovec *iov = command->iov; iov < command->iov + PIECES; iov++) {
		const uint8_t *bytes = iov->iov_base;

		if (command->write && iov->iov_len)
			assert(*bytes == UNTOUCHED && !memcmp(bytes, bytes + 1, iov->iov_len - 1));
		else if (nvme_cqe_code(cqe) == 0)
			assert(!memchr(bytes, UNTOUCHED, iov->iov_len) || stream->digests);
	}
	release(command);
}

static void submit(uint16_t cid, bool write)
{
	struct command *command = &commands[cid];
	struct nvme_command request = { { .opcode = write ? nvme_cmd_write : nvme_cmd_read,
					  .cid = cid },
					command->iov,
					PIECES,
					0 };

	if (command->active)
		return;
	*command = (struct command){ .active = true, .write = write };
	for (unsigned i = 0; i < PIECES; i++) {
		size_t size = next_size();

		command->iov[i] =
			(struct iovec){ memset(malloc(size + !size), UNTOUCHED, size), size };
		request.length += size;
	}
	tcp_stream_submit(stream, &request);
}

static void transmit(size_t limit)
{
	struct iovec *vectors;
	unsigned count = tcp_stream_output(stream, &vectors);
	size_t size = 0;

	for (unsigned i = 0; i < count && size < limit; i++) {
		size_t part = CORE_MIN(vectors[i].iov_len, limit - size);

		memcpy(wire, vectors[i].iov_base, part);
		size += part;
	}
	tcp_stream_sent(stream, size);
}

/* The first system call takes at most `step` bytes. */
static int receive(size_t total, size_t step)
{
	for (size_t at = 0; at < total; step = SIZE_MAX) {
		struct iovec vectors[PIECES];
		unsigned count = tcp_stream_input(stream, vectors, PIECES);
		size_t limit = CORE_MIN(total - at, step), size = 0;

		for (unsigned i = 0; i < count; i++) {
			size_t part = CORE_MIN(vectors[i].iov_len, limit - size);

			memcpy(vectors[i].iov_base, wire + at + size, part);
			size += part;
		}
		if (tcp_stream_received(stream, size) < 0)
			return -1;
		at += size;
	}
	return 0;
}

/* Appends a digest to the `size` bytes at `at`, if the stream has that kind. Returns the end. */
static size_t seal(size_t at, size_t size, uint8_t which)
{
	uint32_t digest = tcp_digest(0, wire + at, size);
	unsigned digest_size = tcp_stream_digest_size(stream, which);

	memcpy(wire + at + size, &digest, digest_size);
	return at + size + digest_size;
}

static void avoid_untouched(size_t size)
{
	for (uint8_t *byte; (byte = memchr(wire, UNTOUCHED, size));)
		*byte = 0;
}

static size_t make_raw(void)
{
	size_t size = next();

	for (size_t i = 0; i < size; i++)
		wire[i] = next();
	avoid_untouched(size);
	return size;
}

static size_t make_pdu(uint8_t type, uint16_t cid)
{
	const struct tcp_slot *slot = &stream->slots[cid];
	uint32_t left = slot->sqe.sgl.length - slot->moved, change = next_size();
	uint8_t size =
		sizeof(struct tcp_header) + tcp_stream_digest_size(stream, TCP_HEADER_DIGEST);
	uint8_t choice = next();
	uint32_t length = choice & 0x80 ? left + change : left - CORE_MIN(left, change);
	struct tcp_header header = {
		.common = { type, stream->digests | (choice & (TCP_LAST | TCP_SUCCESS)),
			    sizeof header, 0, size },
		.transfer = { cid, 0, slot->moved, length, 0 },
	};

	if (type == TCP_PDU_RESPONSE)
		header.cqe = (struct nvme_cqe){ .cid = cid, .status = choice & 0x10 };
	if (type == TCP_PDU_C2H_DATA) {
		header.common.data_offset = size += choice & 0x60;
		header.common.length =
			size + length + tcp_stream_digest_size(stream, TCP_DATA_DIGEST);
	}
	memset(wire, 0, size);
	memcpy(wire, &header, sizeof header);
	for (unsigned faults = choice & 3; faults > 0; faults--) {
		uint8_t at = next() % sizeof header;

		wire[at] = next();
	}
	avoid_untouched(sizeof header);
	seal(0, sizeof header, TCP_HEADER_DIGEST);
	if (type != TCP_PDU_C2H_DATA)
		return size;
	memset(wire + size, 1, length);
	return seal(size, length, TCP_DATA_DIGEST);
}

static int step(void)
{
	static const uint8_t types[] = { TCP_PDU_RESPONSE, TCP_PDU_R2T, TCP_PDU_C2H_DATA };
	uint8_t choice = next(), action = choice % 8, cid = choice / 8 % DEPTH;

	if (action < 2) {
		submit(cid, action);
	} else if (action < 4) {
		transmit(action == 2 ? next_size() : SIZE_MAX);
	} else {
		size_t size = action == 4 ? make_raw() : make_pdu(types[action - 5], cid);

		return receive(size, next_size());
	}
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	script = data;
	script_end = data + size;

	uint8_t terms = next();
	struct tcp_greeting reply = {
		.common = { TCP_PDU_IC_RESPONSE, 0, sizeof reply, 0, sizeof reply },
		.alignment = terms / 4,
		.digests = terms % 4,
		.limit = 4096,
	};

	stream = tcp_stream_create(DEPTH, reply.digests);
	stream->complete = on_complete;
	stream->capsule_data = 256;
	if (tcp_stream_agree(stream, &reply) == 0) {
		while (script < script_end && step() == 0) {
		}
	}
	for (unsigned i = 0; i < DEPTH; i++)
		release(&commands[i]);
	tcp_stream_destroy(stream);
	return 0;
}
