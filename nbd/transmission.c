/*
 * Requests and replies. A request is cut into pieces of one slot each, so a connection needs the
 * same memory whatever its client asks for. Replies go in the order of the requests.
 */
#include <endian.h>
#include <errno.h>
#include <poll.h>
#include <stddef.h>
#include <sys/eventfd.h>

#include "nbd/pipeline.h"

/* Of a trim or a zeroing, so that a reactor's other work gets its turn. */
#define RANGE_PIECE_MAX (16 * CORE_MIB)

struct transmission {
	struct nbd_connection *connection;
	struct nbd_pipeline *pipeline;
	bool input_ended;
	bool has_hung_up;
	bool is_pausing; /* nbd_is_paused, for one turn of the loop */

	/* The request that is being cut, in our byte order. Its range shrinks. */
	struct nbd_request request;
	bool has_request;
	unsigned pieces;
	int refusal;

	/* The request that is being answered: the first failure of its pieces. */
	int status;
};

/* ---- Taking requests ---- */

static int check_request(const struct nbd_connection *connection, const struct nbd_request *request)
{
	bool fills = request->type == NBD_CMD_WRITE || request->type == NBD_CMD_WRITE_ZEROES;
	unsigned flags = NBD_CMD_FLAG_FUA;

	switch (request->type) {
	case NBD_CMD_FLUSH:
		return request->flags & ~flags || request->offset || request->length ? -EINVAL : 0;
	case NBD_CMD_READ:
		if (request->length > NBD_PAYLOAD_MAX)
			return -EOVERFLOW;
		break;
	case NBD_CMD_BLOCK_STATUS:
		if (!connection->context_count)
			return -EINVAL;
		flags |= NBD_CMD_FLAG_REQ_ONE;
		break;
	case NBD_CMD_WRITE_ZEROES:
	case NBD_CMD_WRITE:
	case NBD_CMD_TRIM:
		if (connection->read_only)
			return -EROFS;
		flags |= request->type == NBD_CMD_WRITE_ZEROES ? NBD_CMD_FLAG_NO_HOLE : 0;
		break;
	default:
		return -EINVAL;
	}
	if (request->offset > connection->size ||
	    request->length > connection->size - request->offset)
		return fills ? -ENOSPC : -EINVAL;
	if (request->flags & ~flags || !request->length ||
	    (request->offset | request->length) % BDEV_SECTOR_SIZE)
		return -EINVAL;
	return 0;
}

/* Returns whether there is one, without waiting for it. */
static int take_request(struct transmission *self)
{
	struct nbd_wire *wire = &self->connection->wire;
	struct nbd_request raw;
	int rc = self->input_ended || self->is_pausing ? 0 : nbd_wire_has(wire, sizeof(raw));

	self->input_ended |= rc < 0;
	if (rc <= 0)
		return 0;
	nbd_wire_receive(wire, &raw, sizeof(raw));
	if (be32toh(raw.magic) != NBD_REQUEST_MAGIC)
		return core_fail(-EPROTO, "it sent something other than a request");
	self->request = (struct nbd_request){ .flags = be16toh(raw.flags),
					      .type = be16toh(raw.type),
					      .cookie = raw.cookie,
					      .offset = be64toh(raw.offset),
					      .length = be32toh(raw.length) };
	if (self->request.type == NBD_CMD_WRITE && self->request.length > NBD_PAYLOAD_MAX)
		return core_fail(-EPROTO, "it sent a write of %u bytes, and the limit is %llu",
				 self->request.length, NBD_PAYLOAD_MAX);
	self->input_ended = self->request.type == NBD_CMD_DISC;
	self->refusal = check_request(self->connection, &self->request);
	self->pieces = 0;
	return self->has_request = !self->input_ended;
}

/* One piece for each context. */
static void fill_status(struct transmission *self, struct nbd_slot *slot)
{
	const struct nbd_request *request = &self->request;
	struct nbd_connection *connection = self->connection;
	size_t room = NBD_SLOT_SIZE / sizeof(struct nbd_descriptor);
	int count = nbd_context_describe(connection->served, &connection->contexts[self->pieces],
					 request->offset, request->length, slot->data.iov_base,
					 request->flags & NBD_CMD_FLAG_REQ_ONE ? 1 : room);

	slot->context = self->pieces;
	slot->io.status = CORE_MIN(count, 0);
	slot->data.iov_len = CORE_MAX(count, 0) * sizeof(struct nbd_descriptor);
	slot->is_last = self->pieces + 1 == connection->context_count;
}

/* A write that is refused still has its data read. */
static int fill_io(struct transmission *self, struct nbd_slot *slot)
{
	static const uint8_t ops[] = { [NBD_CMD_READ] = BDEV_OP_READ,
				       [NBD_CMD_WRITE] = BDEV_OP_WRITE,
				       [NBD_CMD_FLUSH] = BDEV_OP_FLUSH,
				       [NBD_CMD_TRIM] = BDEV_OP_DISCARD,
				       [NBD_CMD_WRITE_ZEROES] = BDEV_OP_WRITE_ZEROES };
	struct nbd_request *request = &self->request;
	struct bdev_io *io = &slot->io;
	uint8_t op = ops[request->type];
	bool has_data = op == BDEV_OP_READ || op == BDEV_OP_WRITE;
	uint64_t limit = has_data ? NBD_SLOT_SIZE : RANGE_PIECE_MAX;

	io->op = op;
	io->offset = request->offset;
	/* Pieces meet at multiples of their size, so that none shares a device's block. */
	io->length = request->length <= limit ? request->length : limit - request->offset % limit;
	io->flags = 0;
	if (request->flags & NBD_CMD_FLAG_FUA && op != BDEV_OP_READ && op != BDEV_OP_FLUSH)
		io->flags |= BDEV_IO_FUA;
	if (op == BDEV_OP_WRITE_ZEROES && !(request->flags & NBD_CMD_FLAG_NO_HOLE))
		io->flags |= BDEV_IO_UNMAP;
	slot->data.iov_len = has_data ? io->length : 0;
	slot->has_io = !self->refusal && !(op == BDEV_OP_FLUSH && self->connection->read_only);
	request->offset += io->length;
	request->length -= io->length;
	slot->is_last = request->length == 0;
	if (op != BDEV_OP_WRITE)
		return 0;
	/* The client may take its time, and the storage need not be idle meanwhile. */
	if (io->length > self->connection->wire.end - self->connection->wire.start)
		nbd_pipeline_publish(self->pipeline);
	return nbd_wire_receive(&self->connection->wire, slot->data.iov_base, io->length);
}

static int fill_slot(struct transmission *self)
{
	struct nbd_slot *slot = nbd_pipeline_slot(self->pipeline, self->pipeline->filled);
	int rc = 0;

	slot->cookie = self->request.cookie;
	slot->command = self->request.type;
	slot->is_first = self->pieces == 0;
	slot->is_last = true;
	slot->is_done = slot->has_io = false;
	slot->io.status = self->refusal;
	if (!self->refusal && slot->command == NBD_CMD_BLOCK_STATUS)
		fill_status(self, slot);
	else if (!self->refusal || slot->command == NBD_CMD_WRITE)
		rc = fill_io(self, slot);
	if (rc < 0)
		return rc;
	self->pieces++;
	self->has_request = !slot->is_last;
	self->pipeline->filled++;
	return 0;
}

static bool has_room(const struct nbd_pipeline *pipeline)
{
	return pipeline->filled - pipeline->retired < NBD_SLOTS;
}

static int take_requests(struct transmission *self)
{
	int rc = 0;

	while (has_room(self->pipeline) && (self->has_request || (rc = take_request(self)) > 0))
		if ((rc = fill_slot(self)) < 0)
			break;
	nbd_pipeline_publish(self->pipeline);
	return CORE_MIN(rc, 0);
}

/* ---- Replying ---- */

static uint32_t error_code(int status)
{
	switch (-status) {
	case 0:
		return 0;
	case EROFS:
		return NBD_EPERM;
	case EINVAL:
		return NBD_EINVAL;
	case ENOSPC:
	case EDQUOT:
	case EFBIG:
		return NBD_ENOSPC;
	case EOVERFLOW:
		return NBD_EOVERFLOW;
	default:
		return NBD_EIO;
	}
}

static struct iovec put_simple(struct nbd_slot *slot, int status)
{
	slot->header.simple =
		(struct nbd_simple_reply){ htobe32(NBD_SIMPLE_REPLY_MAGIC),
					   htobe32(error_code(status)), slot->cookie };
	return (struct iovec){ &slot->header, sizeof(slot->header.simple) };
}

static struct iovec put_chunk(struct nbd_slot *slot, int status)
{
	struct nbd_chunk *chunk = &slot->header.chunk;
	size_t size;

	*chunk = (struct nbd_chunk){ .magic = htobe32(NBD_CHUNK_MAGIC),
				     .flags = htobe16(slot->is_last ? NBD_REPLY_FLAG_DONE : 0),
				     .cookie = slot->cookie };
	if (status < 0) {
		chunk->type = htobe16(NBD_REPLY_TYPE_ERROR);
		chunk->error.code = htobe32(error_code(status));
		size = sizeof(chunk->error);
	} else if (slot->command == NBD_CMD_READ) {
		chunk->type = htobe16(NBD_REPLY_TYPE_OFFSET_DATA);
		chunk->offset = htobe64(slot->io.offset);
		size = sizeof(chunk->offset);
	} else {
		chunk->type = htobe16(NBD_REPLY_TYPE_BLOCK_STATUS);
		chunk->context = htobe32(slot->context);
		size = sizeof(chunk->context);
	}
	chunk->length = htobe32(size + (status < 0 ? 0 : slot->data.iov_len));
	return (struct iovec){ chunk, offsetof(struct nbd_chunk, offset) + size };
}

/* Adds what a piece has for the client, and returns how many entries that is. */
static int put_reply(struct transmission *self, struct nbd_slot *slot, struct iovec *iov)
{
	bool has_data = slot->command == NBD_CMD_READ || slot->command == NBD_CMD_BLOCK_STATUS;
	int earlier = slot->is_first ? 0 : self->status, count = 0;
	int status = self->status = earlier ?: slot->io.status;

	if (!has_data) {
		if (slot->is_last)
			iov[count++] = put_simple(slot, status);
	} else if (self->connection->structured) {
		if (status == 0 || slot->is_last)
			iov[count++] = put_chunk(slot, status);
	} else if (slot->is_first) {
		iov[count++] = put_simple(slot, status);
	} else if (status < 0 && earlier == 0) {
		return core_fail(-EPROTO,
				 "a read failed part-way, which only a structured reply can tell");
	}
	if (has_data && status == 0)
		iov[count++] = slot->data;
	return count;
}

/* Returns how many slots have become free. */
static int send_replies(struct transmission *self)
{
	struct nbd_pipeline *pipeline = self->pipeline;
	struct iovec iov[2 * NBD_SLOTS];
	unsigned first = pipeline->retired;
	size_t count = 0;
	int rc = 0;

	while (pipeline->retired != pipeline->filled) {
		struct nbd_slot *slot = nbd_pipeline_slot(pipeline, pipeline->retired);

		if (!slot->is_done || (rc = put_reply(self, slot, iov + count)) < 0)
			break;
		count += rc;
		pipeline->retired++;
	}
	return nbd_wire_send(&self->connection->wire, iov, count)
		       ?: rc < 0 ? rc
				 : (int)(pipeline->retired - first);
}

/* ---- The loop ---- */

/* A client that has only stopped sending is still owed its replies. */
static int wait_for_work(struct transmission *self)
{
	struct nbd_connection *connection = self->connection;
	bool reads = has_room(self->pipeline) && !self->input_ended && !self->is_pausing;
	struct pollfd fds[] = {
		{ connection->wake_fd, POLLIN, 0 },
		{ connection->wire.fd, (reads ? POLLIN : 0) | (self->has_hung_up ? 0 : POLLRDHUP),
		  0 },
	};
	eventfd_t count;

	poll(fds, CORE_ARRAY_SIZE(fds), -1);
	if (fds[0].revents)
		eventfd_read(connection->wake_fd, &count);
	if (fds[1].revents & POLLRDHUP) {
		CORE_LOCK_SCOPE(&nbd_lock);

		self->has_hung_up = true;
		connection->stage = NBD_LEAVING;
	}
	return fds[1].revents & (POLLHUP | POLLERR) ? -EPIPE : 0;
}

int nbd_transmit(struct nbd_connection *connection)
{
	struct transmission self = { .connection = connection, .pipeline = connection->pipeline };
	int rc;

	nbd_export_await_leavers(connection);
	while (!connection->served->is_ending) {
		self.is_pausing = nbd_is_paused;
		if ((rc = take_requests(&self)) < 0 || (rc = send_replies(&self)) < 0)
			return rc;

		bool is_idle = !self.has_request && self.pipeline->retired == self.pipeline->filled;

		if (is_idle && self.input_ended)
			break;
		if (is_idle && self.is_pausing)
			nbd_connection_rest(connection);
		else if (rc == 0 && (rc = wait_for_work(&self)) < 0)
			return rc;
	}
	return 0;
}
