/* The NVMe/TCP stream, against a target that is played here byte by byte. */
#include <errno.h>
#include <string.h>

#include "nvmf_initiator/tcp_stream.h"
#include "tests/harness/unit.h"

#define DEPTH 8
#define MAX_DATA (1100 * CORE_KIB) /* more than either of the stream's buffers */
#define MAX_PIECES 700		   /* more than its vectors */
#define BOTH_DIGESTS (TCP_HEADER_DIGEST | TCP_DATA_DIGEST)

struct command {
	struct iovec iov[MAX_PIECES];
	uint8_t host[MAX_DATA], target[MAX_DATA];
	uint32_t length;
	uint32_t moved, requested; /* as the target sees them */
	uint16_t cid, tag;
	bool write, active;
};

struct wire {
	uint8_t bytes[(DEPTH + 1) * 2 * MAX_DATA];
	size_t size;
};

static struct tcp_stream *stream;
static struct command commands[DEPTH];
static struct wire up, down; /* to and from the target */
static unsigned completions;
static uint16_t last_status;

static void on_complete(void *arg, const struct nvme_cqe *cqe)
{
	commands[nvme_cid_slot(cqe->cid)].active = false;
	last_status = cqe->status;
	completions++;
}

static struct tcp_greeting terms(uint8_t digests, uint8_t cpda, uint32_t max_h2c_data)
{
	return (struct tcp_greeting){ .common = { TCP_PDU_IC_RESPONSE, 0, 128, 0, 128 },
				      .alignment = cpda,
				      .digests = digests,
				      .limit = max_h2c_data };
}

static void start(struct tcp_greeting reply)
{
	tcp_stream_destroy(stream);
	stream = tcp_stream_create(DEPTH, reply.digests);
	stream->complete = on_complete;
	stream->capsule_data = 4096;
	CU_ASSERT_FATAL(tcp_stream_agree(stream, &reply) == 0);
	up.size = down.size = completions = 0;
	for (unsigned i = 0; i < DEPTH; i++)
		commands[i].active = false;
}

static void issue(struct command *command, unsigned pieces)
{
	command->cid = (command - commands) | 1 << NVME_SLOT_BITS;
	command->moved = command->requested = 0;
	command->active = true;
	tcp_stream_submit(stream,
			  &(struct nvme_command){
				  { .opcode = command->write ? nvme_cmd_write : nvme_cmd_read,
				    .cid = command->cid },
				  command->iov,
				  pieces,
				  command->length,
			  });
}

/* The pieces lie in memory in reverse order, so that no two can pass for one. */
static struct command *submit(unsigned slot, bool write, uint32_t length, unsigned pieces)
{
	struct command *command = &commands[slot];
	uint32_t left = length;

	command->write = write;
	command->length = length;
	unit_random_fill(command->host, length);
	unit_random_fill(command->target, length);
	for (unsigned i = 0; i < pieces; i++) {
		size_t size = i + 1 == pieces ? left : unit_random(2 * left / (pieces - i) + 1);

		left -= size;
		command->iov[i] = (struct iovec){ command->host + left, size };
	}
	issue(command, pieces);
	return command;
}

static bool arrived_whole(const struct command *command)
{
	const struct iovec *iov = command->iov;

	for (uint32_t at = 0; at < command->length; at += iov++->iov_len) {
		if (memcmp(iov->iov_base, command->target + at, iov->iov_len) != 0)
			return false;
	}
	return true;
}

/* ---- The socket ---- */

static void transmit(size_t limit)
{
	struct iovec *vectors;
	unsigned count = tcp_stream_output(stream, &vectors);
	size_t size = 0;

	for (unsigned i = 0; i < count && size < limit; i++) {
		size_t part = CORE_MIN(vectors[i].iov_len, limit - size);

		memcpy(up.bytes + up.size + size, vectors[i].iov_base, part);
		size += part;
	}
	up.size += size;
	tcp_stream_sent(stream, size);
}

static void consume(struct wire *wire, size_t size)
{
	wire->size -= size;
	memmove(wire->bytes, wire->bytes + size, wire->size);
}

static int receive(size_t limit)
{
	struct iovec vectors[TCP_VECTORS];
	unsigned count = tcp_stream_input(stream, vectors, unit_random(8) ? TCP_VECTORS : 1);
	size_t size = 0;

	limit = CORE_MIN(limit, down.size);
	for (unsigned i = 0; i < count; i++) {
		size_t part = CORE_MIN(vectors[i].iov_len, limit - size);

		memcpy(vectors[i].iov_base, down.bytes + size, part);
		size += part;
	}
	consume(&down, size);
	return tcp_stream_received(stream, size);
}

static int receive_all(size_t step)
{
	int rc = 0;

	while (rc == 0 && down.size)
		rc = receive(step);
	return rc;
}

/* ---- The target ---- */

static void put(const void *bytes, size_t size, bool digest)
{
	uint32_t value = tcp_digest(0, bytes, size);

	memcpy(down.bytes + down.size, bytes, size);
	memcpy(down.bytes + down.size + size, &value, sizeof value);
	down.size += size + (digest ? sizeof value : 0);
}

static struct tcp_header plain_header(uint8_t type)
{
	uint8_t digest = stream->digests & TCP_HEADER_DIGEST;

	return (struct tcp_header){ .common = { type, digest, 24, 0, digest ? 28 : 24 } };
}

static struct tcp_header response(uint16_t cid)
{
	struct tcp_header header = plain_header(TCP_PDU_RESPONSE);

	header.cqe.cid = cid;
	return header;
}

static struct tcp_header r2t(uint16_t cid, uint32_t offset, uint32_t length)
{
	struct tcp_header header = plain_header(TCP_PDU_R2T);

	header.transfer = (struct tcp_transfer){ .cid = cid, .offset = offset, .length = length };
	return header;
}

static struct tcp_header data(uint16_t cid, uint32_t offset, uint32_t length, uint8_t flags)
{
	struct tcp_header header = r2t(cid, offset, length);

	header.common.type = TCP_PDU_C2H_DATA;
	header.common.flags = stream->digests | flags;
	header.common.data_offset = header.common.length + 4 * unit_random(3);
	header.common.length = header.common.data_offset + length +
			       tcp_stream_digest_size(stream, TCP_DATA_DIGEST);
	return header;
}

/* `source` is the whole command's data, or NULL to send only what comes before it. */
static void reply(struct tcp_header header, const uint8_t *source)
{
	size_t start_size = down.size;

	put(&header, sizeof header, stream->digests & TCP_HEADER_DIGEST);
	down.size = CORE_MAX(down.size, start_size + header.common.data_offset);
	if (source)
		put(source + header.transfer.offset, header.transfer.length,
		    stream->digests & TCP_DATA_DIGEST);
}

static uint32_t some_of(uint32_t left)
{
	return unit_random(2) ? left : 1 + unit_random(left);
}

static void go_on(struct command *command)
{
	bool implied = !command->write && command->length && unit_random(2);

	while (!command->write && command->moved < command->length) {
		uint32_t size = some_of(command->length - command->moved);
		bool last = command->moved + size == command->length;

		reply(data(command->cid, command->moved, size,
			   last ? TCP_LAST | (implied ? TCP_SUCCESS : 0) : 0),
		      command->target);
		command->moved += size;
	}
	if (command->moved < command->length) {
		struct tcp_header header = r2t(command->cid, command->moved,
					       some_of(command->length - command->moved));

		command->requested = command->moved + header.transfer.length;
		command->tag = header.transfer.tag = unit_random(65536);
		reply(header, NULL);
	} else if (!implied) {
		reply(response(command->cid), NULL);
	}
}

static void check_digest(const uint8_t *bytes, size_t size, uint8_t flags, uint8_t which)
{
	uint32_t value = tcp_digest(0, bytes, size);

	CU_ASSERT_FATAL((flags & which) == (stream->digests & which));
	CU_ASSERT_FATAL(!(flags & which) || memcmp(bytes + size, &value, sizeof value) == 0);
}

/* Checks and answers one PDU, if a whole one has come. */
static bool serve(const struct tcp_greeting *agreed)
{
	struct tcp_header header;
	struct nvme_sqe sqe;
	const struct tcp_common *common = &header.common;

	memcpy(&header, up.bytes, sizeof header);
	memcpy(&sqe, up.bytes + sizeof *common, sizeof sqe);
	if (up.size < sizeof header || up.size < common->length)
		return false;

	bool capsule = common->type == TCP_PDU_COMMAND;
	struct command *command = &commands[nvme_cid_slot(capsule ? sqe.cid : header.transfer.cid)];
	unsigned front = common->header_length + tcp_stream_digest_size(stream, TCP_HEADER_DIGEST);
	uint32_t size = header.transfer.length;

	check_digest(up.bytes, common->header_length, common->flags, TCP_HEADER_DIGEST);
	if (capsule) {
		size = command->write && command->length <= 4096 ? command->length : 0;
		command->requested = size;
		CU_ASSERT_FATAL(common->header_length == 72 && sqe.flags == NVME_SQE_SGL);
		CU_ASSERT_FATAL(sqe.sgl.length == command->length && sqe.sgl.address == 0);
		CU_ASSERT_FATAL(sqe.sgl.type == (size ? 0x01 : 0x5a));
	} else {
		CU_ASSERT_FATAL(common->type == TCP_PDU_H2C_DATA && common->header_length == 24);
		CU_ASSERT_FATAL(header.transfer.tag == command->tag);
		CU_ASSERT_FATAL(header.transfer.offset == command->moved);
		/* As few PDUs as can be: Linux's target takes only one to an R2T. */
		CU_ASSERT_FATAL(size ==
				CORE_MIN(agreed->limit, command->requested - command->moved));
		CU_ASSERT_FATAL(!(common->flags & TCP_LAST) ==
				(command->moved + size < command->requested));
	}
	if (size) {
		CU_ASSERT_FATAL(common->data_offset >= front);
		CU_ASSERT_FATAL(common->data_offset % (4 * agreed->alignment + 4) == 0);
		check_digest(up.bytes + common->data_offset, size, common->flags, TCP_DATA_DIGEST);
		memcpy(command->target + command->moved, up.bytes + common->data_offset, size);
		front = common->data_offset + tcp_stream_digest_size(stream, TCP_DATA_DIGEST);
	}
	CU_ASSERT_FATAL(common->length == front + size);
	consume(&up, common->length);
	command->moved += size;
	if (command->moved == command->requested)
		go_on(command);
	return true;
}

/* ---- Tests ---- */

UNIT_TEST(test_digest_is_crc32c)
{
	CU_ASSERT_EQUAL(tcp_digest(0, "123456789", 9), 0xe3069283);
	CU_ASSERT_EQUAL(tcp_digest(tcp_digest(0, "1234", 4), "56789", 5), 0xe3069283);
}

static size_t random_size(size_t most)
{
	return unit_random(1 + (unit_random(4) ? most >> unit_random(14) : most));
}

UNIT_TEST(test_data_survives_any_terms_buffers_and_fragments)
{
	for (unsigned round = 0; round < 16; round++) {
		struct tcp_greeting agreed =
			terms(round % 4, unit_random(32), 4096 + 4 * random_size(MAX_DATA / 4));
		bool unchecked[DEPTH] = { false };

		start(agreed);
		if (round & 4)
			stream->call_bytes = 1000 + random_size(MAX_DATA);
		for (unsigned submitted = 0, checked = 0; checked < 40;) {
			unsigned slot = unit_random(DEPTH);

			if (!commands[slot].active && unchecked[slot]) {
				CU_ASSERT_FATAL(arrived_whole(&commands[slot]));
				unchecked[slot] = false;
				checked++;
			} else if (!commands[slot].active && submitted++ < 40) {
				submit(slot, unit_random(2), random_size(MAX_DATA),
				       1 + random_size(MAX_PIECES - 1));
				unchecked[slot] = true;
			}
			transmit(random_size(MAX_DATA));
			while (serve(&agreed)) {
			}
			CU_ASSERT_FATAL(receive(random_size(MAX_DATA)) == 0);
		}
		CU_ASSERT(completions == 40 && !tcp_stream_has_output(stream));
		CU_ASSERT(stream->load.completions == 40 && !stream->load.in_flight &&
			  !stream->load.awaited);
	}
}

UNIT_TEST(test_read_into_one_page_four_times_passes_its_digest)
{
	struct command *command = &commands[0];

	start(terms(BOTH_DIGESTS, 0, 4096));
	command->write = false;
	command->length = 4 * 4096;
	unit_random_fill(command->target, command->length);
	for (unsigned i = 0; i < 4; i++)
		command->iov[i] = (struct iovec){ command->host, 4096 };
	issue(command, 4);
	transmit(SIZE_MAX);
	go_on(command);
	CU_ASSERT(receive_all(1000) == 0 && completions == 1);
	CU_ASSERT(memcmp(command->host, command->target + command->length - 4096, 4096) == 0);
}

UNIT_TEST(test_write_whose_buffer_changes_still_passes_its_digest)
{
	struct tcp_greeting agreed = terms(BOTH_DIGESTS, 0, MAX_DATA);

	start(agreed);

	struct command *command = submit(0, true, MAX_DATA, 3);

	while (command->active) {
		transmit(20000);
		unit_random_fill(command->host, MAX_DATA);
		serve(&agreed);
		CU_ASSERT_FATAL(receive_all(SIZE_MAX) == 0);
	}
	CU_ASSERT_EQUAL(command->moved, MAX_DATA);
}

UNIT_TEST(test_large_read_goes_straight_to_its_buffers)
{
	struct iovec vectors[TCP_VECTORS];

	start(terms(0, 0, 4096));

	struct command *command = submit(0, false, MAX_DATA, 1);

	transmit(SIZE_MAX);
	reply(data(command->cid, 0, MAX_DATA, TCP_LAST), NULL);
	CU_ASSERT(receive_all(SIZE_MAX) == 0);
	CU_ASSERT(tcp_stream_input(stream, vectors, TCP_VECTORS) == 2);
	CU_ASSERT(vectors[0].iov_base == command->host && vectors[0].iov_len == MAX_DATA);
}

static size_t total_size(const struct iovec *vectors, unsigned count)
{
	size_t size = 0;

	while (count)
		size += vectors[--count].iov_len;
	return size;
}

UNIT_TEST(test_one_call_moves_no_more_than_its_share_of_a_turn)
{
	struct iovec input[TCP_VECTORS], *output;

	for (unsigned digests = 0; digests <= BOTH_DIGESTS; digests += BOTH_DIGESTS) {
		start(terms(digests, 0, MAX_DATA));
		stream->capsule_data = MAX_DATA;
		stream->call_bytes = 64 * CORE_KIB;
		submit(0, true, MAX_DATA, 1);

		unsigned count = tcp_stream_output(stream, &output);

		CU_ASSERT(total_size(output, count) == stream->call_bytes);
	}
	start(terms(0, 0, 4096));
	stream->call_bytes = 64 * CORE_KIB;
	reply(data(submit(0, false, MAX_DATA, 1)->cid, 0, MAX_DATA, TCP_LAST), NULL);
	transmit(SIZE_MAX);
	CU_ASSERT(receive_all(SIZE_MAX) == 0);
	CU_ASSERT(total_size(input, tcp_stream_input(stream, input, TCP_VECTORS)) < 66 * CORE_KIB);
}

UNIT_TEST(test_command_counts_as_sent_from_its_first_byte)
{
	start(terms(0, 0, 4096));

	uint16_t first = submit(0, true, 512, 1)->cid, second = submit(1, true, 512, 1)->cid;

	CU_ASSERT(!tcp_stream_was_sent(stream, first));
	transmit(72 + 512);
	CU_ASSERT(tcp_stream_was_sent(stream, first) && !tcp_stream_was_sent(stream, second));
	transmit(1);
	CU_ASSERT(tcp_stream_was_sent(stream, second));
}

/* Ids of the commands that start_busy() leaves in flight, and of none. */
enum { READ = 1 << NVME_SLOT_BITS, SMALL_WRITE, LARGE_WRITE, HALF_SENT, UNSENT, IDLE };

static void start_busy(uint8_t digests)
{
	start(terms(digests, 0, 4096));
	submit(0, false, 8192, 2);
	submit(1, true, 512, 2);
	submit(2, true, 8192, 2);
	transmit(SIZE_MAX);
	submit(3, true, 4096, 1);
	transmit(2000);
	submit(4, false, 512, 1);
}

static void expect_failure(const char *words, int line)
{
	int rc = receive_all(1 + unit_random(100));

	CU_assertImplementation(rc == -EPROTO && strstr(stream->error, words) && completions == 0,
				line, words, __FILE__, "", CU_FALSE);
	start_busy(stream->digests);
}

#define REFUSED(header, words) (reply(header, NULL), expect_failure(words, __LINE__))
#define WITH(base, change)                          \
	({                                          \
		struct tcp_header changed = (base); \
		changed.change;                     \
		changed;                            \
	})

static void check_refusals(uint8_t digests)
{
	start_busy(digests);
	REFUSED(response(IDLE), "not in flight");
	REFUSED(response(DEPTH), "not in flight");
	REFUSED(response(0xffff), "not in flight");
	REFUSED(response(SMALL_WRITE + (1 << NVME_SLOT_BITS)), "not in flight");
	REFUSED(response(HALF_SENT), "still being sent");
	REFUSED(WITH(response(HALF_SENT), cqe.status = 2), "still being sent");
	REFUSED(data(UNSENT, 0, 512, TCP_LAST), "still being sent");
	REFUSED(response(READ), "after 0 of its 8192");
	REFUSED(response(LARGE_WRITE), "after 0 of its 8192");
	reply(data(READ, 0, 4096, TCP_LAST), commands[0].target);
	REFUSED(response(READ), "after 4096 of its 8192");
	reply(data(READ, 0, 4096, TCP_LAST | TCP_SUCCESS), commands[0].target);
	expect_failure("after 4096 of its 8192", __LINE__);

	REFUSED(data(LARGE_WRITE, 0, 512, 0), "no read");
	REFUSED(data(READ, 0, 8193, 0), "8193 bytes");
	REFUSED(data(READ, 0, 0, 0), "0 bytes");
	REFUSED(data(READ, 512, 512, 0), "offset 512");
	REFUSED(data(READ, UINT32_MAX, 2, 0), "offset 4294967295");
	reply(data(READ, 0, 4096, 0), commands[0].target);
	REFUSED(data(READ, 0, 4096, 0), "at 4096 of 8192");

	REFUSED(r2t(READ, 0, 512), "no write");
	REFUSED(r2t(SMALL_WRITE, 0, 512), "at 512 of 512");
	REFUSED(r2t(LARGE_WRITE, 0, 8193), "8193 bytes");
	REFUSED(r2t(LARGE_WRITE, 0, 0), "0 bytes");
	REFUSED(r2t(LARGE_WRITE, 4096, 4096), "offset 4096");
	reply(r2t(LARGE_WRITE, 0, 4096), NULL);
	REFUSED(r2t(LARGE_WRITE, 4096, 4096), "still being sent");
	reply(r2t(LARGE_WRITE, 0, 8192), NULL);
	REFUSED(response(LARGE_WRITE), "still being sent");

	REFUSED(plain_header(TCP_PDU_COMMAND), "malformed");
	REFUSED(WITH(response(SMALL_WRITE), common.header_length++), "malformed");
	REFUSED(WITH(response(SMALL_WRITE), common.length++), "malformed");
	REFUSED(WITH(response(SMALL_WRITE), common.flags ^= TCP_HEADER_DIGEST), "malformed");
	REFUSED(WITH(data(READ, 0, 512, 0), common.flags ^= TCP_DATA_DIGEST), "malformed");
	REFUSED(WITH(data(READ, 0, 512, 0), common.length--), "malformed");
	REFUSED(WITH(data(READ, 0, 512, 0), common.data_offset = 8), "malformed");
	REFUSED(data(READ, 0, UINT32_MAX, 0), "malformed");
	REFUSED(data(READ, 0, 8192, TCP_SUCCESS), "malformed");
	REFUSED(WITH(plain_header(TCP_PDU_C2H_TERMINATE), fatal_status = 3), "wrong header digest");
	REFUSED(WITH(plain_header(TCP_PDU_C2H_TERMINATE), fatal_status = 7), "status 7");
}

UNIT_TEST(test_bad_pdu_ends_the_stream_and_completes_nothing)
{
	for (unsigned digests = 0; digests <= BOTH_DIGESTS; digests++)
		check_refusals(digests);
}

UNIT_TEST(test_failure_may_come_before_all_data)
{
	start_busy(0);
	reply(data(READ, 0, 4096, 0), commands[0].target);
	reply(WITH(response(READ), cqe.status = 2), NULL);
	reply(WITH(response(LARGE_WRITE), cqe.status = 4), NULL);
	CU_ASSERT(receive_all(SIZE_MAX) == 0 && completions == 2 && last_status == 4);
}

UNIT_TEST(test_authentication_message_may_be_shorter_than_its_buffer)
{
	struct iovec room = { commands[0].host, 1024 };
	struct nvme_sqe sqe = { .opcode = nvme_admin_fabrics,
				.cid = READ,
				.fctype = nvme_fabrics_type_auth_receive };

	start(terms(0, 0, 4096));
	tcp_stream_submit(stream, &(struct nvme_command){ sqe, &room, 1, room.iov_len });
	transmit(SIZE_MAX);
	reply(data(READ, 0, 48, TCP_LAST | TCP_SUCCESS), commands[0].target);
	CU_ASSERT(receive_all(SIZE_MAX) == 0 && completions == 1 && last_status == 0);
}

UNIT_TEST(test_digests_catch_a_flipped_bit)
{
	start_busy(BOTH_DIGESTS);
	for (unsigned i = 0; i < 100; i++) {
		reply(response(SMALL_WRITE), NULL);
		down.bytes[unit_random(down.size)] ^= 1 << unit_random(8);
		expect_failure("header digest", __LINE__);
		reply(data(READ, 0, 8192, TCP_LAST | TCP_SUCCESS), commands[0].target);
		down.bytes[down.size - 1 - unit_random(8196)] ^= 1 << unit_random(8);
		expect_failure("data digest", __LINE__);
	}
}

UNIT_TEST(test_bad_terms_are_refused)
{
	struct tcp_greeting bad[] = {
		terms(0, 32, 4096), terms(0, 0, 4092), terms(0, 0, 4097), terms(1, 0, 4096),
		terms(2, 0, 4096),  terms(0, 0, 4096), terms(0, 0, 4096), terms(0, 0, 4096),
	};

	bad[5].version = 1;
	bad[6].common.type = 'H';
	bad[7].common.length = 132;
	start(terms(0, 31, 4096));
	for (size_t i = 0; i < CORE_ARRAY_SIZE(bad); i++)
		CU_ASSERT_EQUAL(tcp_stream_agree(stream, &bad[i]), -EPROTO);
}
