/* Turns responses, their data and requests for data into vectors, a batch to a system call. */
#include <string.h>

#include "nvmf_target/tcp.h"

static void append(struct tcp_qpair *tcp, void *bytes, size_t size)
{
	struct iovec *next = &tcp->vectors[tcp->vector_count];

	tcp->built += size;
	if (tcp->vector_count && (char *)next[-1].iov_base + next[-1].iov_len == bytes) {
		next[-1].iov_len += size;
	} else {
		*next = (struct iovec){ bytes, size };
		tcp->vector_count++;
	}
}

/* Appends bytes of the connection's own memory, for the caller to fill in. */
static uint8_t *reserve(struct tcp_qpair *tcp, size_t size)
{
	uint8_t *bytes = tcp->output + tcp->output_used;

	tcp->output_used += size;
	append(tcp, bytes, size);
	return bytes;
}

/* Appends all that comes before a PDU's data. The caller has set the type and its own flags. */
static inline void put_header(struct tcp_qpair *tcp, struct tcp_header *header, uint32_t data_size)
{
	struct tcp_common *common = &header->common;
	unsigned padding_start = sizeof *header + tcp_digest_size(tcp, TCP_HEADER_DIGEST);
	unsigned size = padding_start;

	common->header_length = sizeof *header;
	common->flags |= tcp->digests & TCP_HEADER_DIGEST;
	common->length = size;
	if (data_size) {
		if (CORE_UNLIKELY(tcp->alignment > 4))
			size = (size + tcp->alignment - 1) / tcp->alignment * tcp->alignment;
		common->flags |= tcp->digests & TCP_DATA_DIGEST;
		common->data_offset = size;
		common->length = size + data_size + tcp_digest_size(tcp, TCP_DATA_DIGEST);
	}

	uint8_t *bytes = memcpy(reserve(tcp, size), header, sizeof *header);

	if (tcp->digests & TCP_HEADER_DIGEST)
		memcpy(bytes + sizeof *header, &(uint32_t){ tcp_digest(0, header, sizeof *header) },
		       sizeof(uint32_t));
	if (size > padding_start)
		memset(bytes + padding_start, 0, size - padding_start);
}

/* One R2T asks for all of a command's data. */
static void put_r2t(struct tcp_qpair *tcp, struct tcp_request *request)
{
	const struct nvmf_request *base = &request->base;
	struct tcp_header header = {
		.common.type = TCP_PDU_R2T,
		.transfer = { .cid = base->sqe.cid, .tag = base->index, .length = base->length },
	};

	put_header(tcp, &header, 0);
	request->stage = TCP_REQUEST_ASKED;
	if (tcp->awaited++ == 0)
		tcp->fed_ns = core_now();
}

static void put_answer(struct tcp_qpair *tcp, struct nvmf_request *request)
{
	/* Without flow control, the data can stand for the response. */
	bool implied = request->replies_with_data && tcp->base.no_sq_head && !request->cqe.result;

	if (request->replies_with_data) {
		struct tcp_header header = {
			.common = { .type = TCP_PDU_C2H_DATA,
				    .flags = TCP_LAST | (implied ? TCP_SUCCESS : 0) },
			.transfer = { .cid = request->sqe.cid, .length = request->length },
		};

		put_header(tcp, &header, request->length);
		append(tcp, request->data, request->length);
		if (tcp->digests & TCP_DATA_DIGEST)
			memcpy(reserve(tcp, sizeof(uint32_t)),
			       &(uint32_t){ tcp_digest(0, request->data, request->length) },
			       sizeof(uint32_t));
	}
	if (!implied)
		put_header(tcp,
			   &(struct tcp_header){ .common.type = TCP_PDU_RESPONSE,
						 .cqe = request->cqe },
			   0);
	tcp_request(request)->end = tcp->built;
	STAILQ_INSERT_TAIL(&tcp->sending, request, link);
}

static void begin_batch(struct tcp_qpair *tcp)
{
	tcp->first_vector = tcp->vector_count = tcp->output_used = tcp->built = tcp->sent = 0;
	tcp->drained_ns = core_now();
}

static void build_batch(struct tcp_qpair *tcp)
{
	struct nvmf_request *request;

	begin_batch(tcp);
	for (unsigned i = 0; i < TCP_BATCH && (request = STAILQ_FIRST(&tcp->pending)); i++) {
		STAILQ_REMOVE_HEAD(&tcp->pending, link);
		if (tcp_request(request)->stage == TCP_REQUEST_TO_ASK)
			put_r2t(tcp, tcp_request(request));
		else
			put_answer(tcp, request);
	}
}

/* The host may use a command's place again as soon as it has the answer, so each is freed then. */
static void advance(struct tcp_qpair *tcp, size_t size)
{
	struct iovec *vector = &tcp->vectors[tcp->first_vector];
	struct nvmf_request *request;

	tcp->sent += size;
	tcp->drained_ns = core_now();
	if (tcp_is_blocked(tcp)) {
		for (; size >= vector->iov_len; vector++)
			size -= vector->iov_len;
		vector->iov_base = (char *)vector->iov_base + size;
		vector->iov_len -= size;
		tcp->first_vector = vector - tcp->vectors;
	}
	while ((request = STAILQ_FIRST(&tcp->sending)) && tcp_request(request)->end <= tcp->sent) {
		STAILQ_REMOVE_HEAD(&tcp->sending, link);
		nvmf_request_release(request);
		STAILQ_INSERT_HEAD(&tcp->unused, request, link); /* its memory is in the cache */
	}
}

bool tcp_send(struct tcp_qpair *tcp)
{
	if (!tcp_is_blocked(tcp))
		build_batch(tcp);
	if (!tcp_is_blocked(tcp))
		return false;

	unsigned under_way = tcp->base.in_flight;
	size_t size = tcp_send_bytes(tcp, &tcp->vectors[tcp->first_vector],
				     tcp->vector_count - tcp->first_vector);

	if (size) {
		advance(tcp, size);
		if (!tcp_is_blocked(tcp) && !STAILQ_EMPTY(&tcp->pending))
			core_task_defer(&tcp->flush);
		/* The answers will bring more commands. */
		core_poller_wake(&tcp->base.poller);
		tcp_renew_patience(tcp, under_way > 1 ? under_way : 0);
	}
	tcp_watch_host(tcp);
	return size;
}

void tcp_respond(struct nvmf_request *request)
{
	struct tcp_qpair *tcp = tcp_qpair(request->qpair);

	STAILQ_INSERT_TAIL(&tcp->pending, request, link);
	core_task_defer(&tcp->flush);
}

void tcp_fetch(struct nvmf_request *request)
{
	tcp_request(request)->stage = TCP_REQUEST_TO_ASK;
	tcp_request(request)->received = 0;
	tcp_respond(request);
}

void tcp_send_greeting(struct tcp_qpair *tcp)
{
	struct tcp_greeting greeting = {
		.common = { .type = TCP_PDU_IC_RESPONSE,
			    .header_length = sizeof greeting,
			    .length = sizeof greeting },
		.digests = tcp->digests,
		.limit = tcp->base.limits.max_transfer,
	};

	begin_batch(tcp);
	memcpy(reserve(tcp, sizeof greeting), &greeting, sizeof greeting);
	core_task_defer(&tcp->flush);
}

void tcp_send_termination(struct tcp_qpair *tcp, enum tcp_fault fault, uint32_t field)
{
	struct tcp_header header = {
		.common = { .type = TCP_PDU_C2H_TERMINATE,
			    .header_length = sizeof header,
			    .length = sizeof header },
		.fatal_status = fault,
	};

	memcpy((char *)&header.fatal_status + sizeof header.fatal_status, &field, sizeof field);
	if (!tcp_is_blocked(tcp))
		tcp_send_bytes(tcp, &(struct iovec){ &header, sizeof header }, 1);
}
