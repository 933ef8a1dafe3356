/* The start and end of an NVMe/TCP stream. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>

#include "nvmf_initiator/tcp_stream.h"

#define ALIGNMENT_MAX 31
#define H2C_DATA_MIN 4096

static size_t size_for(uint16_t depth)
{
	return sizeof(struct tcp_stream) + depth * sizeof(struct tcp_slot);
}

struct tcp_stream *tcp_stream_create(uint16_t depth, uint8_t digests)
{
	/* Mapped, so that a quiet connection's buffers take no memory. */
	struct tcp_stream *stream = mmap(NULL, size_for(depth), PROT_READ | PROT_WRITE,
					 MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (stream == MAP_FAILED)
		return NULL;
	stream->depth = depth;
	stream->digests = digests;
	stream->call_bytes = UINT32_MAX;
	STAILQ_INIT(&stream->pending);
	return stream;
}

void tcp_stream_destroy(struct tcp_stream *stream)
{
	if (stream)
		munmap(stream, size_for(stream->depth));
}

int tcp_stream_fail(struct tcp_stream *stream, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(stream->error, sizeof stream->error, format, arguments);
	va_end(arguments);
	return -EPROTO;
}

/* It asks for no padding, and for one R2T at a time to each command. */
struct tcp_greeting tcp_stream_greeting(const struct tcp_stream *stream)
{
	return (struct tcp_greeting){
		.common = { .type = TCP_PDU_IC_REQUEST,
			    .header_length = sizeof(struct tcp_greeting),
			    .length = sizeof(struct tcp_greeting) },
		.digests = stream->digests,
	};
}

int tcp_stream_agree(struct tcp_stream *stream, const struct tcp_greeting *reply)
{
	uint8_t disputed =
		(reply->digests ^ stream->digests) & (TCP_HEADER_DIGEST | TCP_DATA_DIGEST);

	if (reply->common.type != TCP_PDU_IC_RESPONSE ||
	    reply->common.header_length != sizeof *reply || reply->common.length != sizeof *reply)
		return tcp_stream_fail(stream, "what answers there is no NVMe/TCP target; check "
					       "the port, and give psk if it has TLS");
	if (reply->version || reply->alignment > ALIGNMENT_MAX || reply->limit < H2C_DATA_MIN ||
	    reply->limit % 4)
		return tcp_stream_fail(
			stream, "the target's terms are invalid: PFV %u, CPDA %u, MAXH2CDATA %u",
			reply->version, reply->alignment, reply->limit);
	if (disputed)
		return tcp_stream_fail(stream,
				       "the target disagrees about %s; set it alike on both sides",
				       disputed & TCP_HEADER_DIGEST ? "the header digest (hdgst)"
								    : "the data digest (ddgst)");
	stream->alignment = (reply->alignment + 1) * 4;
	stream->max_h2c_data = reply->limit;
	return 0;
}
