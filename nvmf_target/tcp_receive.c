/*
 * Turns received bytes into commands and their data. Every PDU is taken as it comes, since data is
 * asked for only once it has a buffer: a connection never has to stop reading.
 */
#include <string.h>

#include "nvmf_target/tcp.h"

/* It lies on the reactor's stack, so all connections share it and it stays in the cache. */
#define INPUT_SIZE (64 * CORE_KIB)
/* A batch ends once this much has been read, so that the reactor's other queues have their turn. */
#define BATCH_SIZE (512 * CORE_KIB)
/* From this size a PDU's data is worth a system call of its own, to spare it a copy. */
#define BULK_SIZE (32 * CORE_KIB)
#define ALIGNMENT_MAX 31
#define TCP_PDU_H2C_TERMINATE 2

#define COMMAND_HEADER (sizeof(struct tcp_common) + sizeof(struct nvme_sqe))
#define AT(field) offsetof(struct tcp_header, field)

/* Ends the connection, and returns 0, which stops the parser. */
__attribute__((cold)) static size_t refuse(struct tcp_qpair *tcp, enum tcp_fault fault,
					   uint32_t field, const char *what)
{
	tcp_send_termination(tcp, fault, field);
	nvmf_qpair_fail(&tcp->base, "it sent %s", what);
	return 0;
}

/* ---- Data ---- */

static void expect_payload(struct tcp_qpair *tcp, struct tcp_request *request, uint8_t *to,
			   uint32_t size)
{
	tcp->receiving = request;
	tcp->payload = to;
	tcp->payload_size = tcp->payload_left = size;
	tcp->bulk = size >= BULK_SIZE;
}

static void end_payload(struct tcp_qpair *tcp)
{
	struct tcp_request *request = tcp->receiving;

	tcp->receiving = NULL;
	if (request->stage != TCP_REQUEST_ASKED) {
		nvmf_request_start(&request->base, request->status);
		return;
	}
	tcp->fed_ns = core_now();
	if (request->received == request->base.length) {
		request->stage = TCP_REQUEST_OTHER;
		tcp->awaited--;
		nvmf_request_fetched(&request->base, request->status);
	}
}

static uint8_t *payload_cursor(const struct tcp_qpair *tcp)
{
	return tcp->payload + (tcp->payload_size - tcp->payload_left);
}

static void count_payload(struct tcp_qpair *tcp, size_t size)
{
	tcp->payload_left -= size;
	if (tcp->payload_left == 0 && !(tcp->digests & TCP_DATA_DIGEST))
		end_payload(tcp);
}

static size_t take_payload(struct tcp_qpair *tcp, const uint8_t *bytes, size_t size)
{
	size = CORE_MIN(size, tcp->payload_left);
	memcpy(payload_cursor(tcp), bytes, size);
	count_payload(tcp, size);
	return size;
}

/* Damaged data fails its command alone, which the host may send again. */
static size_t take_data_digest(struct tcp_qpair *tcp, const uint8_t *bytes, size_t size)
{
	uint32_t digest;

	if (size < sizeof digest)
		return 0;
	memcpy(&digest, bytes, sizeof digest);
	if (digest != tcp_digest(0, tcp->payload, tcp->payload_size))
		tcp->receiving->status = NVME_SC_TRAN_TPORT_ERROR;
	end_payload(tcp);
	return sizeof digest;
}

/* ---- Headers. Each of these returns false if it has ended the connection ---- */

static uint16_t check_sgl(const struct nvme_sgl *sgl, uint32_t data_size)
{
	if (sgl->type == TCP_SGL_TRANSPORT || (sgl->length == 0 && data_size == 0))
		return data_size ? NVMF_INVALID(NVME_SC_SGL_INVALID_DATA) : 0;
	if (sgl->type != TCP_SGL_IN_CAPSULE)
		return NVMF_INVALID(NVME_SC_SGL_INVALID_TYPE);
	if (sgl->address)
		return NVMF_INVALID(NVME_SC_SGL_INVALID_OFFSET);
	return sgl->length == data_size ? 0 : NVMF_INVALID(NVME_SC_SGL_INVALID_DATA);
}

static bool take_command(struct tcp_qpair *tcp, const uint8_t *header, uint32_t data_size)
{
	struct nvmf_request *base = STAILQ_FIRST(&tcp->unused);

	if (CORE_UNLIKELY(!base))
		return refuse(tcp, TCP_FAULT_SEQUENCE, 0, "more commands than its queue holds");
	if (CORE_UNLIKELY(data_size > tcp->base.limits.capsule_data))
		return refuse(tcp, TCP_FAULT_LIMIT, AT(common.length),
			      "too much data in a capsule");

	struct tcp_request *request = tcp_request(base);

	STAILQ_REMOVE_HEAD(&tcp->unused, link);
	memcpy(&base->sqe, header + sizeof(struct tcp_common), sizeof base->sqe);
	base->length = base->sqe.sgl.length;
	base->in_capsule = data_size > 0;
	request->status = check_sgl(&base->sqe.sgl, data_size);
	if (data_size)
		expect_payload(tcp, request, base->capsule, data_size);
	else
		nvmf_request_start(base, request->status);
	return true;
}

static bool take_data_header(struct tcp_qpair *tcp, const uint8_t *header, uint32_t data_size)
{
	struct tcp_transfer transfer;

	memcpy(&transfer, header + sizeof(struct tcp_common), sizeof transfer);

	struct tcp_request *request =
		transfer.tag < tcp->base.request_count
			? tcp_request(nvmf_qpair_request(&tcp->base, transfer.tag))
			: NULL;

	if (!request || request->stage != TCP_REQUEST_ASKED ||
	    request->base.sqe.cid != transfer.cid)
		return refuse(tcp, TCP_FAULT_HEADER_FIELD, AT(transfer.tag),
			      "data that was not asked for");
	if (data_size == 0 || transfer.length != data_size)
		return refuse(tcp, TCP_FAULT_HEADER_FIELD, AT(transfer.length),
			      "data of another length than its PDU");
	if (transfer.offset != request->received ||
	    data_size > request->base.length - request->received)
		return refuse(tcp, TCP_FAULT_OUT_OF_RANGE, 0, "data out of order, or too much");
	expect_payload(tcp, request, request->base.data + request->received, data_size);
	request->received += data_size;
	return true;
}

/* ---- Each of these returns how many bytes it took, which is 0 if it needs more ---- */

static size_t take_greeting(struct tcp_qpair *tcp, const struct tcp_common *common,
			    const uint8_t *bytes, size_t size)
{
	struct tcp_greeting greeting;

	if (common->type != TCP_PDU_IC_REQUEST || common->header_length != sizeof greeting ||
	    common->length != sizeof greeting)
		return refuse(tcp, TCP_FAULT_HEADER_FIELD, 0,
			      "no NVMe/TCP greeting (is TLS set alike on both sides?)");
	if (size < sizeof greeting)
		return 0;
	memcpy(&greeting, bytes, sizeof greeting);
	if (greeting.version != 0)
		return refuse(tcp, TCP_FAULT_UNSUPPORTED, offsetof(struct tcp_greeting, version),
			      "an unknown version of the PDU format");
	if (greeting.alignment > ALIGNMENT_MAX)
		return refuse(tcp, TCP_FAULT_HEADER_FIELD, offsetof(struct tcp_greeting, alignment),
			      "an invalid alignment");
	tcp->greeted = true;
	tcp->digests = greeting.digests & (TCP_HEADER_DIGEST | TCP_DATA_DIGEST);
	tcp->alignment = (greeting.alignment + 1) * 4;
	tcp_send_greeting(tcp);
	return sizeof greeting;
}

static size_t take_header(struct tcp_qpair *tcp, const uint8_t *bytes, size_t size)
{
	struct tcp_common common;

	if (size < sizeof common)
		return 0;
	memcpy(&common, bytes, sizeof common);
	if (CORE_UNLIKELY(!tcp->greeted))
		return take_greeting(tcp, &common, bytes, size);

	bool is_command = common.type == TCP_PDU_COMMAND;
	size_t header_size = is_command ? COMMAND_HEADER : sizeof(struct tcp_header);
	size_t digest_end = header_size + tcp_digest_size(tcp, TCP_HEADER_DIGEST);
	bool has_data = common.length != digest_end;
	size_t data_start = has_data ? common.data_offset : digest_end;
	size_t overhead = data_start + (has_data ? tcp_digest_size(tcp, TCP_DATA_DIGEST) : 0);

	if (CORE_UNLIKELY(common.type == TCP_PDU_H2C_TERMINATE)) {
		nvmf_qpair_fail(&tcp->base, "it reports a fatal error");
		return 0;
	}
	if (CORE_UNLIKELY(!is_command && common.type != TCP_PDU_H2C_DATA))
		return refuse(tcp, TCP_FAULT_HEADER_FIELD, AT(common.type),
			      "a PDU of a wrong type");
	if (CORE_UNLIKELY(common.header_length != header_size))
		return refuse(tcp, TCP_FAULT_HEADER_FIELD, AT(common.header_length),
			      "a header of a wrong length");
	if (CORE_UNLIKELY(data_start < digest_end || (has_data && common.length <= overhead)))
		return refuse(tcp, TCP_FAULT_HEADER_FIELD, AT(common.length),
			      "a PDU whose lengths do not add up");
	if (size < data_start)
		return 0;
	if (tcp->digests & TCP_HEADER_DIGEST &&
	    memcmp(bytes + header_size, &(uint32_t){ tcp_digest(0, bytes, header_size) },
		   sizeof(uint32_t)) != 0)
		return refuse(tcp, TCP_FAULT_HEADER_DIGEST, 0, "a header with a wrong digest");
	return (is_command ? take_command : take_data_header)(tcp, bytes, common.length - overhead)
		       ? data_start
		       : 0;
}

static void parse(struct tcp_qpair *tcp, const uint8_t *bytes, size_t size)
{
	for (size_t taken = 1; taken && size; bytes += taken, size -= taken) {
		if (!tcp->receiving)
			taken = take_header(tcp, bytes, size);
		else if (tcp->payload_left)
			taken = take_payload(tcp, bytes, size);
		else
			taken = take_data_digest(tcp, bytes, size);
	}
	tcp->kept = tcp->base.state == NVMF_QPAIR_CLOSED ? 0 : size;
	memcpy(tcp->partial, bytes, tcp->kept);
}

/* Returns how many bytes it has read, and sets whether the socket may have more. */
static size_t read_once(struct tcp_qpair *tcp, bool *has_more)
{
	_Alignas(CORE_CACHE_LINE) uint8_t input[TCP_HEADER_MAX + INPUT_SIZE];
	uint8_t *fresh = input + TCP_HEADER_MAX;
	size_t direct = tcp->receiving ? tcp->payload_left : 0;
	bool expects_bulk = tcp->bulk && (direct || tcp->awaited);
	struct iovec vectors[] = {
		{ direct ? payload_cursor(tcp) : NULL, direct },
		{ fresh, expects_bulk ? TCP_HEADER_MAX : INPUT_SIZE },
	};
	size_t size = tcp_receive_bytes(tcp, direct ? vectors : vectors + 1, direct ? 2 : 1);

	*has_more = size == direct + vectors[1].iov_len;
	if (size == 0)
		return 0;
	core_now_refresh(); /* after a stall, these may be the commands of a host that has gone */
	if (!tcp->awaited || direct)
		tcp->fed_ns = core_now();
	if (direct) {
		direct = CORE_MIN(direct, size);
		count_payload(tcp, direct);
	}
	parse(tcp, memcpy(fresh - tcp->kept, tcp->partial, tcp->kept), tcp->kept + size - direct);
	return size;
}

bool tcp_receive(struct tcp_qpair *tcp)
{
	size_t total = 0;
	bool has_more = true;

	if (CORE_UNLIKELY(tcp->gather.timer.running) && !tcp_gather_is_over(tcp))
		return false;
	while (has_more && total < BATCH_SIZE) {
		total += read_once(tcp, &has_more);
		if (CORE_UNLIKELY(tcp->base.state == NVMF_QPAIR_CLOSED))
			return true;
	}
	if (!has_more)
		tcp_gather_consider(tcp, total);
	if (total == 0)
		return false;
	tcp_renew_patience(tcp, tcp->base.in_flight);
	tcp_watch_host(tcp);
	return true;
}
