/*
 * I/O commands, on the reactor.
 *
 * Storage cannot be told to give a write back. So when a queue pair closes, the changes that a bdev
 * still has from it become *orphans*, and the namespace holds every newer change until they have
 * ended. A host's retry, and whatever it writes next, can then not be overwritten by one of them.
 */
#include <string.h>

#include "nvmf_target/target.h"

/* How often a channel looks whether the orphans, which may be another reactor's, have ended. */
#define ORPHAN_POLL_NS (2 * CORE_MSEC)

#define CDW12_FUA (1U << 30)
#define CDW12_DEALLOCATE (1U << 25)
#define PATH_ERROR(code) (NVME_SCT_PATH << 8 | (code))
#define MEDIA_ERROR(code) (NVME_SC_DNR | NVME_SCT_MEDIA << 8 | (code))

static bool is_change(const struct bdev_io *io)
{
	return io->op != BDEV_OP_READ && io->op != BDEV_OP_FLUSH;
}

static void finish(struct nvmf_request *request, uint16_t status)
{
	request->channel = NULL;
	request->qpair->stats->completed_io++;
	nvmf_request_finish(request, status);
}

/* ---- Submitting, and holding back ---- */

static void hold(struct nvmf_ns_channel *channel, struct nvmf_request *request)
{
	request->is_held = true;
	STAILQ_INSERT_TAIL(&channel->held, request, link);
	if (!channel->storage.quiesced && !channel->timer.running)
		core_timer_start(&channel->timer, core_now() + ORPHAN_POLL_NS);
}

static void submit(struct nvmf_request *request)
{
	struct nvmf_ns_channel *channel = request->channel;
	struct bdev_io *io = &request->io;

	/* Its host may have written newer data on another path. */
	if (CORE_UNLIKELY(nvmf_ctrlr_has_expired(request->qpair->ctrlr))) {
		finish(request, PATH_ERROR(NVME_SC_ANA_INTERNAL_PATH_ERROR));
		return;
	}
	if (CORE_UNLIKELY(channel->storage.quiesced || (is_change(io) && channel->ns->orphans))) {
		hold(channel, request);
		return;
	}
	if (CORE_UNLIKELY(channel->storage.copy || request->qpair->copy))
		io->flags |= BDEV_IO_COPY;
	/* Or the host would get what the buffer held before. */
	if (io->op == BDEV_OP_READ && !bdev_fills_buffers(channel->storage.channel))
		memset(request->data, 0, request->length);
	channel->in_flight++;
	bdev_submit(channel->storage.channel, io);
}

/* Submits, drops or holds again each held command. */
static void review_held(struct nvmf_ns_channel *channel)
{
	struct nvmf_request *request = STAILQ_FIRST(&channel->held), *next;

	STAILQ_INIT(&channel->held);
	core_timer_stop(&channel->timer);
	for (; request; request = next) {
		next = STAILQ_NEXT(request, link);
		request->is_held = false;
		if (channel->removed || request->qpair->state == NVMF_QPAIR_CLOSED)
			finish(request, NVMF_INVALID(NVME_SC_INVALID_NS));
		else
			submit(request);
	}
}

static void look_for_orphans(struct core_timer *timer)
{
	review_held(CORE_CONTAINER_OF(timer, struct nvmf_ns_channel, timer));
}

static void storage_changed(struct bdev_handle_channel *storage)
{
	review_held(CORE_CONTAINER_OF(storage, struct nvmf_ns_channel, storage));
	if (!storage->quiesced)
		nvmf_target_wake(); /* it may be another bdev, of another size */
}

static bool storage_is_idle(struct bdev_handle_channel *storage)
{
	return CORE_CONTAINER_OF(storage, struct nvmf_ns_channel, storage)->in_flight == 0;
}

void nvmf_io_channel_init(struct nvmf_ns_channel *channel, struct nvmf_ns *ns)
{
	channel->storage.changed = storage_changed;
	channel->storage.is_idle = storage_is_idle;
	channel->ns = ns;
	channel->timer.expire = look_for_orphans;
	STAILQ_INIT(&channel->held);
}

void nvmf_io_channel_remove(struct nvmf_ns_channel *channel)
{
	channel->removed = true;
	review_held(channel);
}

void nvmf_io_withdraw(struct nvmf_qpair *qpair, const struct nvmf_ns *ns)
{
	for (unsigned i = 0; i < qpair->request_count; i++) {
		struct nvmf_request *request = nvmf_qpair_request(qpair, i);

		if (request->channel && request->channel->ns == ns && !request->user.stop_ns)
			request->user.stop_ns = core_now();
		/* One that awaits a buffer or its data must not find another namespace there. */
		request->is_withdrawn |= request->sqe.nsid == ns->options.nsid;
	}
}

void nvmf_io_disown(struct nvmf_qpair *qpair)
{
	for (unsigned i = 0; i < qpair->request_count; i++) {
		struct nvmf_request *request = nvmf_qpair_request(qpair, i);

		if (!request->channel || request->is_held)
			continue;
		request->user.stop_ns = core_now();
		request->user.resubmits = true; /* so one that has found no room is dropped */
		request->is_orphan = is_change(&request->io);
		request->channel->ns->orphans += request->is_orphan;
	}
	/* Only now, since this may submit the held commands of other queue pairs. */
	for (unsigned i = 0; i < qpair->request_count; i++)
		if (nvmf_qpair_request(qpair, i)->is_held)
			review_held(nvmf_qpair_request(qpair, i)->channel);
}

/* ---- Completing ---- */

static uint16_t status_of(const struct bdev_io *io)
{
	switch (io->status) {
	case 0:
		return 0;
	case -ERANGE:
		return NVMF_INVALID(NVME_SC_LBA_RANGE);
	case -EROFS:
		return NVMF_INVALID(NVME_SC_NS_WRITE_PROTECTED);
	case -ENOSPC:
		return NVMF_INVALID(NVME_SC_CAP_EXCEEDED);
	case -ENODEV:
		return NVME_SC_NS_NOT_READY;
	case -ENOLINK:
	case -ETIMEDOUT:
		return PATH_ERROR(NVME_SC_ANA_INTERNAL_PATH_ERROR);
	default:
		return MEDIA_ERROR(io->op == BDEV_OP_READ ? NVME_SC_READ_ERROR
							  : NVME_SC_WRITE_FAULT);
	}
}

/* The bdev checks the range in bytes, so here it need only be kept from wrapping around. */
static void set_range(struct nvmf_request *request, uint64_t lba, uint64_t blocks)
{
	unsigned shift = request->channel->ns->block_shift;

	request->io.offset = CORE_MIN(lba, UINT64_MAX >> shift) << shift;
	request->io.length = blocks << shift;
}

/* Moves on to the next range of a Dataset Management command, if it has one. */
static bool take_range(struct nvmf_request *request)
{
	const struct nvme_dsm_range *ranges = (const void *)request->data;

	if (request->sqe.opcode != nvme_cmd_dsm ||
	    request->next_range > (request->sqe.cdw10 & 0xff))
		return false;

	struct nvme_dsm_range range = ranges[request->next_range++];

	set_range(request, range.slba, range.nlb);
	return true;
}

static void io_done(struct bdev_io *io)
{
	struct nvmf_request *request = CORE_CONTAINER_OF(io, struct nvmf_request, io);
	struct nvmf_ns_channel *channel = request->channel;

	channel->in_flight--;
	if (CORE_UNLIKELY(request->is_orphan)) {
		request->is_orphan = false;
		channel->ns->orphans--;
	} else if (CORE_UNLIKELY(io->status == 0 && take_range(request))) {
		if (channel->removed)
			finish(request, NVMF_INVALID(NVME_SC_INVALID_NS));
		else
			submit(request);
		return;
	}
	finish(request, status_of(io));
}

/* ---- Starting ---- */

static uint16_t check_ana(const struct nvmf_qpair *qpair, const struct nvmf_ns *ns)
{
	uint32_t group = ns->ana_group; /* as a subscript, gcc 12 would not load it atomically */
	uint8_t state = qpair->ctrlr->ana_states[group];

	switch (state) {
	case NVME_ANA_STATE_INACCESSIBLE:
		return PATH_ERROR(NVME_SC_ANA_INACCESSIBLE);
	case NVME_ANA_STATE_PERSISTENT_LOSS:
		return PATH_ERROR(NVME_SC_ANA_PERSISTENT_LOSS);
	case NVME_ANA_STATE_CHANGE:
		return PATH_ERROR(NVME_SC_ANA_TRANSITION);
	default:
		return 0;
	}
}

/* Fills in the bdev's request, or returns why not. */
static uint16_t translate(struct nvmf_request *request)
{
	const struct nvme_sqe *sqe = &request->sqe;
	struct bdev_io *io = &request->io;

	io->flags = sqe->opcode != nvme_cmd_read && sqe->cdw12 & CDW12_FUA ? BDEV_IO_FUA : 0;
	io->iov_count = 0;
	set_range(request, sqe->lba, (sqe->cdw12 & 0xffff) + 1);
	switch (sqe->opcode) {
	case nvme_cmd_read:
	case nvme_cmd_write:
		io->op = sqe->opcode == nvme_cmd_read ? BDEV_OP_READ : BDEV_OP_WRITE;
		request->replies_with_data = io->op == BDEV_OP_READ;
		request->iov = (struct iovec){ request->data, request->length };
		io->iov = &request->iov;
		io->iov_count = 1;
		return io->length == request->length ? 0 : NVMF_INVALID(NVME_SC_SGL_INVALID_DATA);
	case nvme_cmd_flush:
		io->op = BDEV_OP_FLUSH;
		io->offset = io->length = io->flags = 0;
		return 0;
	case nvme_cmd_write_zeroes:
		io->op = BDEV_OP_WRITE_ZEROES;
		io->flags |= sqe->cdw12 & CDW12_DEALLOCATE ? BDEV_IO_UNMAP : 0;
		return 0;
	case nvme_cmd_dsm:
		if (request->length < ((sqe->cdw10 & 0xff) + 1) * sizeof(struct nvme_dsm_range))
			return NVMF_INVALID(NVME_SC_SGL_INVALID_DATA);
		io->op = BDEV_OP_DISCARD;
		io->flags = request->next_range = 0;
		take_range(request);
		return 0;
	default:
		return NVMF_INVALID(NVME_SC_INVALID_OPCODE);
	}
}

void nvmf_io_execute(struct nvmf_request *request)
{
	struct nvmf_qpair *qpair = request->qpair;
	struct nvmf_ns *ns = nvmf_ns_active(qpair->subsystem, request->sqe.nsid);

	if (CORE_UNLIKELY(!ns || request->is_withdrawn ||
			  qpair->ctrlr->withdrawn[request->sqe.nsid])) {
		nvmf_request_complete(request, NVMF_INVALID(NVME_SC_INVALID_NS));
		return;
	}
	qpair->executing++;
	request->channel = &ns->channels[core_reactor_index(qpair->reactor)];

	uint16_t status = check_ana(qpair, ns) ?: translate(request);
	/* Without Deallocate, Dataset Management only gives hints. */
	bool is_hint =
		request->sqe.opcode == nvme_cmd_dsm && !(request->sqe.cdw11 & NVME_DSMGMT_AD);

	if (CORE_UNLIKELY(status || is_hint)) {
		finish(request, status);
	} else if (CORE_UNLIKELY(ns->options.read_only && is_change(&request->io))) {
		finish(request, NVMF_INVALID(NVME_SC_NS_WRITE_PROTECTED));
	} else {
		request->user = (struct bdev_user){ 0 };
		request->io.user = &request->user;
		request->io.done = io_done;
		submit(request);
	}
}
