/* The handshake: a client's options, up to its choice of an export. */
#include <endian.h>
#include <errno.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "nbd/pipeline.h"

#define TIMEOUT_NS (10 * CORE_SEC)
#define STORAGE_WAIT_NS (60 * CORE_SEC)
#define STORAGE_POLL_US 2000
#define OPTION_MAX (16 * CORE_KIB)
#define PREFERRED_BLOCK_SIZE 4096

/* What the handling of an option returns when the next is to be read. */
#define GO_ON 0
#define TRANSMIT 1

struct handshake {
	struct nbd_connection *connection;
	bool no_zeroes;
	char contexts_name[NBD_NAME_MAX + 1]; /* of the export that they were selected for */

	/* The option at hand. */
	uint32_t option;
	uint32_t length, position;
	bool is_malformed;
	char name[NBD_NAME_MAX + 1];
	bool is_name_possible;
	char data[OPTION_MAX];
};

/* ---- An option's data. A read past its end gives nothing, and marks it ---- */

static const char *take(struct handshake *self, uint64_t size)
{
	self->is_malformed |= size > self->length - self->position;
	if (self->is_malformed)
		return NULL;
	self->position += size;
	return self->data + self->position - size;
}

static uint32_t take_number(struct handshake *self, size_t size)
{
	const char *bytes = take(self, size);
	uint32_t number = 0;

	for (size_t i = 0; bytes && i < size; i++)
		number = number << 8 | (uint8_t)bytes[i];
	return number;
}

static void take_name(struct handshake *self, uint32_t length)
{
	const char *name = take(self, length);

	memset(self->name, 0, sizeof(self->name));
	self->is_name_possible = name && length <= NBD_NAME_MAX && !memchr(name, 0, length);
	if (self->is_name_possible)
		memcpy(self->name, name, length);
}

static bool is_well_formed(const struct handshake *self)
{
	return !self->is_malformed && self->position == self->length;
}

/* ---- Replies ---- */

static int reply(struct handshake *self, uint32_t type, const void *head, size_t head_size,
		 const void *tail, size_t tail_size)
{
	struct nbd_option_reply header = { htobe64(NBD_OPTION_REPLY_MAGIC), htobe32(self->option),
					   htobe32(type), htobe32(head_size + tail_size) };
	struct iovec iov[] = { { &header, sizeof(header) },
			       { (void *)head, head_size },
			       { (void *)tail, tail_size } };

	return nbd_wire_send(&self->connection->wire, iov, CORE_ARRAY_SIZE(iov));
}

static int reply_named(struct handshake *self, uint32_t type, uint32_t number, const char *name)
{
	return reply(self, type, &(uint32_t){ htobe32(number) }, sizeof(number), name,
		     strlen(name));
}

static int reply_info(struct handshake *self, uint16_t kind, const void *info, size_t size)
{
	return reply(self, NBD_REP_INFO, &(uint16_t){ htobe16(kind) }, sizeof(kind), info, size);
}

static int acknowledge(struct handshake *self)
{
	return reply(self, NBD_REP_ACK, NULL, 0, NULL, 0);
}

static int refuse(struct handshake *self, uint32_t error, const char *why)
{
	return reply(self, error, NULL, 0, why, strlen(why));
}

static int refuse_malformed(struct handshake *self)
{
	return refuse(self, NBD_REP_ERR_INVALID, "the option's data does not fit its length");
}

static int refuse_failed(struct handshake *self, int rc)
{
	return refuse(self, rc == -EUSERS ? NBD_REP_ERR_POLICY : NBD_REP_ERR_UNKNOWN, core_error());
}

/* ---- Exports ---- */

static int attach(struct handshake *self)
{
	return self->is_name_possible ? nbd_export_attach(self->connection, self->name)
				      : core_fail(-ENOENT, "no export can have that name");
}

static int describe(struct nbd_connection *connection, struct nbd_export_info *served,
		    struct nbd_block_size_info *sizes)
{
	CORE_CLEANUP(bdev_put_at)
	struct bdev *bdev = bdev_handle_get_bdev(connection->served->handle);
	struct bdev_info info = { .deleted = true };

	if (bdev)
		bdev_get_info(bdev, &info);
	if (info.deleted)
		return core_fail(-ENODEV,
				 "the export's storage is not there; ferrulectl list says why");
	connection->size = info.size;
	connection->read_only = connection->served->read_only;
	*served = (struct nbd_export_info){
		.size = htobe64(info.size),
		.flags =
			htobe16(NBD_FLAG_HAS_FLAGS | NBD_FLAG_CAN_MULTI_CONN | NBD_FLAG_SEND_FLUSH |
				(connection->read_only ? NBD_FLAG_READ_ONLY
						       : NBD_FLAG_SEND_FUA | NBD_FLAG_SEND_TRIM |
								 NBD_FLAG_SEND_WRITE_ZEROES)),
	};
	*sizes = (struct nbd_block_size_info){
		htobe32(BDEV_SECTOR_SIZE),
		htobe32(CORE_MAX(info.block_size, PREFERRED_BLOCK_SIZE)),
		htobe32(NBD_PAYLOAD_MAX),
	};
	return 0;
}

static int enter(struct handshake *self)
{
	struct nbd_connection *connection = self->connection;
	int rc = nbd_export_admit(connection)
			 ?: nbd_pipeline_open(connection->served->handle, connection->wake_fd,
					      &connection->pipeline);

	if (rc < 0)
		return rc;
	if (strcmp(self->contexts_name, self->name) != 0)
		connection->context_count = 0;
	/* The time that storage took is not the client's fault. */
	connection->wire.deadline_ns = core_clock() + TIMEOUT_NS;
	return 0;
}

/* The oldest way to choose, which has no refusal but to hang up. */
static int choose_by_name(struct handshake *self)
{
	struct nbd_export_info served;
	struct nbd_block_size_info sizes;
	struct iovec iov = { &served, self->no_zeroes ? offsetof(struct nbd_export_info, zeroes)
						      : sizeof(served) };

	take_name(self, self->length);
	if (attach(self) < 0 || describe(self->connection, &served, &sizes) < 0 || enter(self) < 0)
		return -EPROTO;
	return nbd_wire_send(&self->connection->wire, &iov, 1) ?: TRANSMIT;
}

/* Every client is told the block sizes, whatever it asks for. */
static int inform(struct handshake *self)
{
	bool goes = self->option == NBD_OPT_GO;
	struct nbd_export_info served;
	struct nbd_block_size_info sizes;
	int rc;

	take_name(self, take_number(self, sizeof(uint32_t)));
	take(self, take_number(self, sizeof(uint16_t)) * sizeof(uint16_t));
	if (!is_well_formed(self))
		return refuse_malformed(self);
	if ((rc = attach(self)) < 0 || (rc = describe(self->connection, &served, &sizes)) < 0 ||
	    (goes && (rc = enter(self)) < 0))
		return refuse_failed(self, rc);
	return reply_info(self, NBD_INFO_BLOCK_SIZE, &sizes, sizeof(sizes))
		       ?: reply_info(self, NBD_INFO_EXPORT, &served, offsetof(struct nbd_export_info, zeroes))
		       ?: acknowledge(self) ?: goes ? TRANSMIT : GO_ON;
}

static int list_exports(struct handshake *self)
{
	CORE_AUTO_FREE char(*names)[NBD_NAME_MAX + 1] = NULL;

	if (self->length)
		return refuse_malformed(self);

	int rc = 0, count = nbd_export_list(self->connection->listener, &names);

	if (count < 0)
		return refuse_failed(self, count);
	for (int i = 0; i < count && rc == 0; i++)
		rc = reply_named(self, NBD_REP_SERVER, strlen(names[i]), names[i]);
	return rc ?: acknowledge(self);
}

/* ---- Metadata contexts ---- */

/* Goes through the queries. In a listing, none at all or one that ends in a colon asks for many. */
static bool is_asked_for(struct handshake *self, uint32_t queries_position, const char *name)
{
	bool lists = self->option == NBD_OPT_LIST_META_CONTEXT;

	self->position = queries_position;

	uint32_t count = take_number(self, sizeof(uint32_t));
	bool is_asked = lists && count == 0;

	while (count-- > 0 && !self->is_malformed) {
		uint32_t length = take_number(self, sizeof(uint32_t));
		const char *query = take(self, length);

		if (query && length > 0 && length <= strlen(name) &&
		    memcmp(query, name, length) == 0)
			is_asked |= !name[length] || (lists && query[length - 1] == ':');
	}
	return is_asked;
}

static int answer_contexts(struct handshake *self)
{
	struct nbd_connection *connection = self->connection;
	bool selects = self->option == NBD_OPT_SET_META_CONTEXT;
	CORE_AUTO_FREE struct nbd_context *contexts = NULL;
	int rc = 0, found = 0;

	if (selects)
		connection->context_count = 0;
	if (selects && !connection->structured)
		return refuse(self, NBD_REP_ERR_INVALID, "ask for structured replies first");
	take_name(self, take_number(self, sizeof(uint32_t)));

	uint32_t queries_position = self->position;

	is_asked_for(self, queries_position, "");
	if (!is_well_formed(self))
		return refuse_malformed(self);

	int count = attach(self) ?: nbd_contexts_list(connection->served, &contexts);

	if (!contexts)
		return refuse_failed(self, count);
	for (int i = 0; i < count; i++)
		if (is_asked_for(self, queries_position, contexts[i].name))
			contexts[found++] = contexts[i];
	if (selects && found > NBD_CONTEXTS_MAX)
		return refuse(self, NBD_REP_ERR_TOO_BIG, "that is too many contexts at once");
	if (selects) {
		memcpy(connection->contexts, contexts, found * sizeof(*contexts));
		memcpy(self->contexts_name, self->name, sizeof(self->name));
		connection->context_count = found;
	}
	for (int i = 0; i < found && rc == 0; i++)
		rc = reply_named(self, NBD_REP_META_CONTEXT, selects ? i : 0, contexts[i].name);
	return rc ?: acknowledge(self);
}

/* ---- Options ---- */

static int answer(struct handshake *self)
{
	switch (self->option) {
	case NBD_OPT_EXPORT_NAME:
		return choose_by_name(self);
	case NBD_OPT_ABORT:
		return acknowledge(self) ?: -EPIPE;
	case NBD_OPT_LIST:
		return list_exports(self);
	case NBD_OPT_INFO:
	case NBD_OPT_GO:
		return inform(self);
	case NBD_OPT_STRUCTURED_REPLY:
		if (self->length)
			return refuse_malformed(self);
		self->connection->structured = true;
		return acknowledge(self);
	case NBD_OPT_LIST_META_CONTEXT:
	case NBD_OPT_SET_META_CONTEXT:
		return answer_contexts(self);
	default:
		return refuse(self, NBD_REP_ERR_UNSUP, "Ferrule does not have this option");
	}
}

static int read_option(struct handshake *self)
{
	struct nbd_wire *wire = &self->connection->wire;
	struct nbd_option header;
	int rc = nbd_wire_receive(wire, &header, sizeof(header));

	if (rc < 0)
		return rc;
	if (be64toh(header.magic) != NBD_OPTION_MAGIC)
		return core_fail(-EPROTO, "it does not speak NBD");
	self->option = be32toh(header.option);
	self->length = be32toh(header.length);
	self->position = 0;
	self->is_malformed = false;
	if (self->length <= OPTION_MAX)
		return nbd_wire_receive(wire, self->data, self->length);
	if (self->option != NBD_OPT_EXPORT_NAME)
		refuse(self, NBD_REP_ERR_TOO_BIG, "the option is too long");
	return core_fail(-EPROTO, "it sent an option of %u bytes, and the limit is %llu",
			 self->length, OPTION_MAX);
}

static int greet(struct handshake *self)
{
	struct nbd_wire *wire = &self->connection->wire;
	struct nbd_greeting greeting = { htobe64(NBD_MAGIC), htobe64(NBD_OPTION_MAGIC),
					 htobe16(NBD_FLAG_FIXED_NEWSTYLE | NBD_FLAG_NO_ZEROES) };
	uint32_t flags = 0;
	int rc = nbd_wire_send(wire, &(struct iovec){ &greeting, sizeof(greeting) }, 1)
			 ?: nbd_wire_receive(wire, &flags, sizeof(flags));

	if (rc == 0 && be32toh(flags) & ~(NBD_FLAG_FIXED_NEWSTYLE | NBD_FLAG_NO_ZEROES))
		return core_fail(-EPROTO, "it does not speak NBD");
	self->no_zeroes = be32toh(flags) & NBD_FLAG_NO_ZEROES;
	return rc;
}

int nbd_handshake(struct nbd_connection *connection)
{
	struct handshake self = { .connection = connection };

	connection->wire.deadline_ns = core_clock() + TIMEOUT_NS;

	int rc = greet(&self);

	while (rc == GO_ON)
		if ((rc = read_option(&self) ?: answer(&self)) == GO_ON)
			nbd_export_release(connection);
	connection->wire.deadline_ns = 0;
	if (rc == -ETIMEDOUT)
		return core_fail(-EPROTO, "it chose no export in %llu s", TIMEOUT_NS / CORE_SEC);
	return CORE_MIN(rc, 0);
}

/* Storage that could not be opened beside the predecessor may still be on its way. */
int nbd_handshake_skip(struct nbd_connection *connection)
{
	uint64_t size = connection->size, deadline_ns = core_clock() + STORAGE_WAIT_NS;
	struct nbd_export_info served;
	struct nbd_block_size_info sizes;

	while (describe(connection, &served, &sizes) < 0) {
		if (connection->served->is_ending || core_clock() > deadline_ns)
			return -EPROTO;
		usleep(STORAGE_POLL_US);
	}
	connection->size = size;
	return nbd_pipeline_open(connection->served->handle, connection->wake_fd,
				 &connection->pipeline) < 0
		       ? -EPROTO
		       : 0;
}
