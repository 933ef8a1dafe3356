/* A command's way through its reactor: a buffer, its data, its execution, and its response. */
#include <stdatomic.h>

#include "nvmf_target/target.h"

#define SQE_FUSED 0x03

/* ---- Buffers: a power of two of pages, aligned likewise, and the lowest that is free ---- */

static uint64_t page_mask(unsigned pages)
{
	return UINT64_MAX >> (64 - pages);
}

static bool take_buffer(struct nvmf_buffers *buffers, struct nvmf_request *request)
{
	unsigned pages = 1;

	while (pages * NVMF_PAGE < request->length)
		pages *= 2;
	for (size_t word = 0; word < buffers->words; word++) {
		for (unsigned bit = 0; bit < 64 && ~buffers->used[word]; bit += pages) {
			if (buffers->used[word] & page_mask(pages) << bit)
				continue;
			buffers->used[word] |= page_mask(pages) << bit;
			request->data = buffers->start + (word * 64 + bit) * NVMF_PAGE;
			request->pages = pages;
			return true;
		}
	}
	return false;
}

static void return_buffer(struct nvmf_buffers *buffers, struct nvmf_request *request)
{
	size_t page = (request->data - buffers->start) / NVMF_PAGE;

	buffers->used[page / 64] &= ~(page_mask(request->pages) << page % 64);
	request->pages = 0;
}

/* ---- The end ---- */

void nvmf_request_complete(struct nvmf_request *request, uint16_t status)
{
	struct nvmf_qpair *qpair = request->qpair;

	request->replies_with_data &= status == 0;
	request->cqe.sq_head = qpair->no_sq_head ? 0xffff : qpair->sq_head;
	request->cqe.sq_id = qpair->sq_id;
	request->cqe.cid = request->sqe.cid;
	request->cqe.status = status << 1;
	qpair->transport->respond(request);
}

void nvmf_request_finish(struct nvmf_request *request, uint16_t status)
{
	struct nvmf_qpair *qpair = request->qpair;

	qpair->executing--;
	if (CORE_LIKELY(qpair->state != NVMF_QPAIR_CLOSED)) {
		nvmf_request_complete(request, status);
	} else if (qpair->executing == 0) {
		qpair->drained = true;
		nvmf_qpair_wake(qpair);
	}
}

/* ---- The middle ---- */

static void send_to_thread(struct nvmf_request *request)
{
	struct nvmf_qpair *qpair = request->qpair;
	struct nvmf_request *newest = qpair->inbox;

	qpair->executing++;
	do
		STAILQ_NEXT(request, link) = newest;
	while (!atomic_compare_exchange_weak(&qpair->inbox, &newest, request));
	nvmf_qpair_wake(qpair);
}

/* Answered here, so that no slow command of the thread's can make a host seem dead. */
static void keep_alive(struct nvmf_request *request)
{
	nvmf_qpair_renew_keep_alive(request->qpair);
	nvmf_request_complete(request, 0);
}

static void execute(struct nvmf_request *request)
{
	enum nvmf_qpair_state state = request->qpair->state;
	uint8_t opcode = request->sqe.opcode;

	if (CORE_LIKELY(state == NVMF_QPAIR_IO && opcode != nvme_admin_fabrics))
		nvmf_io_execute(request);
	else if (state == NVMF_QPAIR_ADMIN && opcode == nvme_admin_keep_alive)
		keep_alive(request);
	else
		send_to_thread(request);
}

void nvmf_request_fetched(struct nvmf_request *request, uint16_t status)
{
	if (status)
		nvmf_request_complete(request, status);
	else
		execute(request);
}

/* The request has its buffer. */
static void proceed(struct nvmf_request *request)
{
	if (request->length && !request->in_capsule && nvme_sqe_sends_data(&request->sqe))
		request->qpair->transport->fetch(request);
	else
		execute(request);
}

void nvmf_request_release(struct nvmf_request *request)
{
	struct nvmf_qpair *qpair = request->qpair;
	struct nvmf_buffers *buffers = &qpair->buffers;

	qpair->in_flight--;
	if (CORE_LIKELY(!request->pages))
		return;
	return_buffer(buffers, request);
	while (qpair->state != NVMF_QPAIR_CLOSED && (request = STAILQ_FIRST(&buffers->waiting)) &&
	       take_buffer(buffers, request)) {
		STAILQ_REMOVE_HEAD(&buffers->waiting, link);
		proceed(request);
	}
}

/* ---- The start ---- */

static uint16_t check(const struct nvmf_request *request)
{
	const struct nvmf_qpair *qpair = request->qpair;
	/* A host that is not admitted gets to touch little memory. */
	uint32_t limit = qpair->state < NVMF_QPAIR_ADMIN ? qpair->limits.capsule_data
							 : qpair->limits.max_transfer;

	if (request->sqe.flags & SQE_FUSED || request->length > limit)
		return NVMF_INVALID(NVME_SC_INVALID_FIELD);
	if (request->in_capsule && request->length && !nvme_sqe_sends_data(&request->sqe))
		return NVMF_INVALID(NVME_SC_SGL_INVALID_TYPE);
	return 0;
}

void nvmf_request_start(struct nvmf_request *request, uint16_t status)
{
	struct nvmf_qpair *qpair = request->qpair;
	struct nvmf_buffers *buffers = &qpair->buffers;

	qpair->in_flight++;
	qpair->commands++;
	qpair->sq_head = qpair->sq_head + 1 == qpair->sq_entries ? 0 : qpair->sq_head + 1;
	request->cqe.result = 0;
	request->replies_with_data = request->is_withdrawn = false;
	request->data = request->capsule;
	if (CORE_UNLIKELY(status || (status = check(request)))) {
		nvmf_request_complete(request, status);
	} else if (request->length <= qpair->limits.capsule_data ||
		   (STAILQ_EMPTY(&buffers->waiting) && take_buffer(buffers, request))) {
		proceed(request);
	} else {
		qpair->stats->buffer_waits++;
		STAILQ_INSERT_TAIL(&buffers->waiting, request, link);
	}
}
