/* The target's side of an NVMe/TCP connection. Its reactor owns all of it. */
#pragma once

#include "nvmf_common/tcp_pdu.h"
#include "nvmf_common/tls.h"
#include "nvmf_target/transport.h"

/* The longest run of bytes that is parsed as one: a header, with its digest and padding. */
#define TCP_HEADER_MAX 256
/* Commands whose answers go out in one system call. */
#define TCP_BATCH 128
/* What one answer adds besides its data: a padded header, a digest, and a response with its own. */
#define TCP_ANSWER_MAX (128 + 4 + 24 + 4)

/* The Fatal Error Status of a C2HTermReq. */
enum tcp_fault {
	TCP_FAULT_HEADER_FIELD = 1,
	TCP_FAULT_SEQUENCE = 2,
	TCP_FAULT_HEADER_DIGEST = 3,
	TCP_FAULT_OUT_OF_RANGE = 4,
	TCP_FAULT_LIMIT = 5,
	TCP_FAULT_UNSUPPORTED = 6,
};

enum tcp_request_stage {
	TCP_REQUEST_OTHER,
	TCP_REQUEST_TO_ASK, /* its R2T is yet to be built */
	TCP_REQUEST_ASKED,
};

struct tcp_request {
	_Alignas(CORE_CACHE_LINE) struct nvmf_request base;
	uint8_t stage;
	uint16_t status;   /* of its SGL, or of its data so far */
	uint32_t received; /* bytes of data that PDUs have announced */
	uint32_t end;	   /* where its answer ends in the batch */
};

enum tcp_gather_state { TCP_GATHER_OFF, TCP_GATHER_PROBING, TCP_GATHER_ON };

struct tcp_gather {
	enum tcp_gather_state state;
	struct core_timer timer; /* runs while input is left unread */
	uint64_t until_ns;	 /* when the next probe is due */
	uint64_t backoff_ns;
};

struct tcp_qpair {
	struct nvmf_qpair base;
	int fd;
	struct nvmf_tls *tls; /* or NULL */

	/* Agreed in the greeting. */
	bool greeted;
	uint8_t digests;
	uint8_t alignment; /* of data that we send, in bytes */

	/* Input. */
	struct nvmf_requests unused;
	struct tcp_request *receiving; /* whose data or data digest comes next, or NULL */
	uint8_t *payload;	       /* of that PDU */
	uint32_t payload_size, payload_left;
	unsigned awaited; /* commands whose data has been asked for */
	bool bulk;	  /* data has been coming in large PDUs */
	unsigned kept;	  /* bytes of an incomplete header or digest */
	uint8_t partial[TCP_HEADER_MAX];
	struct tcp_gather gather;

	/* Output: requests wait in `pending` for a batch, and then in `sending` for it to leave. */
	struct nvmf_requests pending, sending;
	struct core_task flush;
	unsigned first_vector, vector_count;
	uint32_t built, sent; /* bytes of the batch */
	uint32_t output_used;

	/* When the host last did what it owed. */
	struct core_timer watchdog;
	uint64_t fed_ns, drained_ns;

	struct iovec vectors[2 * TCP_BATCH + 1];
	uint8_t output[TCP_BATCH * TCP_ANSWER_MAX];
};

static inline struct tcp_qpair *tcp_qpair(struct nvmf_qpair *qpair)
{
	return CORE_CONTAINER_OF(qpair, struct tcp_qpair, base);
}

static inline struct tcp_request *tcp_request(struct nvmf_request *request)
{
	return CORE_CONTAINER_OF(request, struct tcp_request, base);
}

static inline unsigned tcp_digest_size(const struct tcp_qpair *tcp, uint8_t which)
{
	return tcp->digests & which ? sizeof(uint32_t) : 0;
}

/* ---- tcp.c ---- */

/* Both return how many bytes have moved, which is 0 if none can now or the queue pair closes. */
size_t tcp_receive_bytes(struct tcp_qpair *tcp, struct iovec *vectors, unsigned count);
size_t tcp_send_bytes(struct tcp_qpair *tcp, struct iovec *vectors, unsigned count);
/* Starts the time that the host has, if it owes anything. */
void tcp_watch_host(struct tcp_qpair *tcp);

/* ---- tcp_gather.c ---- */

/* A batch of input has emptied the socket. This may start the gathering's timer. */
void tcp_gather_consider(struct tcp_qpair *tcp, size_t batch_bytes);
/* While that timer runs: whether enough has come, which stops it. */
bool tcp_gather_is_over(struct tcp_qpair *tcp);

/* As core_patience_renew(), but input that is gathering is not worth polling for. */
static inline void tcp_renew_patience(struct tcp_qpair *tcp, unsigned under_way)
{
	if (CORE_LIKELY(tcp->gather.state == TCP_GATHER_OFF))
		core_patience_renew(&tcp->base.patience, under_way);
}

/* ---- tcp_receive.c ---- */

/* Reads a batch, and starts the commands that have come. Returns whether it read anything. */
bool tcp_receive(struct tcp_qpair *tcp);

/* ---- tcp_send.c ---- */

void tcp_fetch(struct nvmf_request *request);
void tcp_respond(struct nvmf_request *request);
void tcp_send_greeting(struct tcp_qpair *tcp);
/* Tells the host why its connection ends, if that needs no wait. `field` is an offset in a header.
 */
void tcp_send_termination(struct tcp_qpair *tcp, enum tcp_fault fault, uint32_t field);
/* Sends what the socket takes. Returns whether that was anything. */
bool tcp_send(struct tcp_qpair *tcp);

static inline bool tcp_is_blocked(const struct tcp_qpair *tcp)
{
	return tcp->sent < tcp->built;
}
