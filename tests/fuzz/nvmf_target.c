/* A host's PDUs and commands, from the greeting on or after a good Connect, to the real target. */
#include "nvmf_target/nvmf_target.h"

#include <assert.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/memory/memory.h"
#include "nvmf_common/address.h"
#include "nvmf_common/tcp_pdu.h"
#include "tests/fuzz/fuzz.h"

#define NQN "nqn.2026-01.test:fuzz"
#define RECIPE 16 /* bytes of input that make one command */

/* An input's first byte chooses how far a good host has come, and whether it uses digests. */
enum opening { NOTHING, GREETED, ADMIN, DISCOVERY, IO, OPENINGS };

struct connection {
	int fd;
	uint8_t digests;
};

static union nvmf_address address;
static struct bdev *guarded;

static struct bdev *add_namespace(const char *name, uint32_t nsid, bool read_only)
{
	struct bdev_memory_options memory = {
		.name = name, .num_blocks = 512, .block_size = 512, .numa_node = -1
	};
	struct nvmf_ns_options options = { .nsid = nsid, .ana_group = 1, .read_only = read_only };

	uuid_generate(memory.uuid);
	assert(bdev_malloc_create(&memory) == 0);

	struct bdev *bdev = bdev_find(name);

	assert(nvmf_ns_add(NQN, &options) == 0 && nvmf_ns_set_bdev(NQN, nsid, bdev) == 0);
	return bdev;
}

static void start(void)
{
	struct nvmf_subsystem_options subsystem = { NQN,
						    .max_namespaces = 3,
						    .min_cntlid = 1,
						    .max_cntlid = NVMF_CNTLID_MAX,
						    .allow_any_host = true,
						    .ana_reporting = true };
	struct nvmf_listener_options listener = { .limits = nvmf_default_limits };
	int probe = socket(AF_INET, SOCK_STREAM, 0);
	char port[8];

	address.v4 = (struct sockaddr_in){ AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	assert(bind(probe, &address.any, sizeof address) == 0 &&
	       getsockname(probe, &address.any, &(socklen_t){ sizeof address }) == 0);
	close(probe);
	snprintf(port, sizeof port, "%u", ntohs(address.v4.sin_port));
	memset(listener.ana_states, NVME_ANA_STATE_OPTIMIZED, sizeof listener.ana_states);
	listener.limits.queue_depth = 32;

	core_log_set_level(CORE_LOG_ERROR);
	assert(core_start_unpinned(1) == 0 && nvmf_target_start() == 0 &&
	       nvmf_subsystem_create(&subsystem) == 0);
	add_namespace("w", 1, false);
	guarded = add_namespace("r", 2, true);
	assert(nvmf_endpoint_normalize(&listener.endpoint, "TCP", NULL, "127.0.0.1", port) == 0 &&
	       nvmf_listener_add(NQN, &listener) == 0);
	atexit(nvmf_target_stop);
}

/* ---- PDUs ---- */

static void put_digest(FILE *out, const void *bytes, size_t size)
{
	fwrite(&(uint32_t){ tcp_digest(0, bytes, size) }, sizeof(uint32_t), 1, out);
}

/* `header` has room for the common part, and `size` counts that. */
static void put_pdu(FILE *out, uint8_t digests, uint8_t type, void *header, uint8_t size,
		    const void *data, uint32_t data_size)
{
	uint8_t start = size + (digests ? 4 : 0);

	*(struct tcp_common *)header =
		(struct tcp_common){ type, digests, size, data_size ? start : 0,
				     start + data_size + (data_size && digests ? 4 : 0) };
	fwrite(header, size, 1, out);
	if (digests)
		put_digest(out, header, size);
	if (data_size)
		fwrite(data, data_size, 1, out);
	if (data_size && digests)
		put_digest(out, data, data_size);
}

static void put_command(FILE *out, uint8_t digests, const struct nvme_sqe *sqe, const void *data,
			uint32_t size)
{
	struct {
		struct tcp_common common;
		struct nvme_sqe sqe;
	} header = { .sqe = *sqe };

	put_pdu(out, digests, TCP_PDU_COMMAND, &header, sizeof header, data, size);
}

/* A command that is nearly right, which chance alone would seldom make. */
static void put_recipe(FILE *out, uint8_t digests, const uint8_t *recipe)
{
	static const uint8_t opcodes[] = {
		0, 1, 1, 2, 2, 2, 6, 6, 8, 9, 9, 10, 12, 24, 0x7f, 0x7f
	};
	static const uint32_t lengths[] = { 0, 16, 512, 1024, 4096, 4096, 16384, 131072 };
	static uint8_t data[4096];
	uint32_t length = lengths[recipe[1] % 8];
	bool in_capsule = opcodes[recipe[0] % 16] & 1 && recipe[1] & 8 && length <= sizeof data;
	struct nvme_sqe sqe = {
		.opcode = opcodes[recipe[0] % 16],
		.nsid = recipe[0] / 16 % 7,
		.sgl = { .length = length,
			 .type = in_capsule ? TCP_SGL_IN_CAPSULE : TCP_SGL_TRANSPORT },
		.cdw10 = recipe[2] | (recipe[1] & 16 ? (length / 4 - 1) << 16 : 0),
		.cdw11 = recipe[3] & recipe[4],
		.cdw12 = recipe[1] & 32 ? length / 512 - 1 : recipe[5],
	};

	memcpy(data, recipe + 4, RECIPE - 4);
	memcpy(data + 256, NQN, sizeof NQN);
	data[16] = data[17] = data[512] = recipe[15];
	if (recipe[6] >= 192)
		((uint8_t *)&sqe)[recipe[6] % sizeof sqe] = recipe[7];
	put_command(out, digests, &sqe, data, in_capsule ? length : 0);
}

/* ---- Conversations ---- */

static void exchange(const struct connection *connection, const void *bytes, size_t size,
		     void *reply, size_t reply_size)
{
	assert(send(connection->fd, bytes, size, 0) == (ssize_t)size);
	assert(recv(connection->fd, reply, reply_size, MSG_WAITALL) == (ssize_t)reply_size);
}

static uint16_t execute(const struct connection *connection, struct nvme_sqe sqe, const void *data,
			uint32_t size)
{
	CORE_AUTO_FREE char *bytes = NULL;
	struct tcp_header reply[2];
	size_t length;
	FILE *out = open_memstream(&bytes, &length);

	sqe.sgl = (struct nvme_sgl){ .length = size, .type = TCP_SGL_IN_CAPSULE };
	put_command(out, connection->digests, &sqe, data, size);
	fclose(out);
	exchange(connection, bytes, length, reply, sizeof *reply + (connection->digests ? 4 : 0));
	assert(reply->cqe.status == 0);
	return reply->cqe.result;
}

/* Returns the controller's id, if it comes so far. */
static uint16_t open_as(struct connection *connection, enum opening opening, uint16_t cntlid)
{
	struct tcp_greeting greeting = { { TCP_PDU_IC_REQUEST, 0, sizeof greeting, 0,
					   sizeof greeting },
					 .digests = connection->digests };
	struct nvmf_connect_data data = { .cntlid = cntlid, .hostnqn = "host" };
	struct nvme_sqe connect_command = { nvme_admin_fabrics, .fctype = nvme_fabrics_type_connect,
					    .cdw10 = (opening == IO) << 16, .cdw11 = 31 };
	struct nvme_sqe enable = { nvme_admin_fabrics, .cdw11 = NVME_REG_CC, .cdw12 = 1 };

	connection->fd = socket(AF_INET, SOCK_STREAM, 0);
	/* So that a long run leaves no ports in TIME_WAIT. */
	setsockopt(connection->fd, SOL_SOCKET, SO_LINGER, &(struct linger){ 1, 0 },
		   sizeof(struct linger));
	setsockopt(connection->fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	assert(connect(connection->fd, &address.any, sizeof address.v4) == 0);
	if (opening >= GREETED)
		exchange(connection, &greeting, sizeof greeting, &greeting, sizeof greeting);
	if (opening < ADMIN)
		return 0;
	snprintf(data.subsysnqn, sizeof data.subsysnqn, "%s",
		 opening == DISCOVERY ? NVME_DISC_SUBSYS_NAME : NQN);
	cntlid = execute(connection, connect_command, &data, sizeof data);
	if (opening != IO)
		execute(connection, enable, NULL, 0);
	return cntlid;
}

/* Reads one PDU, and answers an R2T, with a slip if `slip` says so. False at the end. */
static bool take_reply(const struct connection *connection, FILE *out, unsigned *answers,
		       const uint8_t slip[2])
{
	static uint8_t rest[256 * CORE_KIB];
	struct tcp_header header;

	assert(poll(&(struct pollfd){ connection->fd, POLLIN, 0 }, 1, 60000) == 1);
	if (recv(connection->fd, &header, sizeof header, MSG_WAITALL) != sizeof header)
		return false;
	assert(header.common.length >= sizeof header && header.common.length <= sizeof rest);
	if (header.common.length > sizeof header)
		recv(connection->fd, rest, header.common.length - sizeof header, MSG_WAITALL);
	*answers += header.common.type == TCP_PDU_RESPONSE;
	if (header.common.type == TCP_PDU_R2T && out) {
		uint32_t length = header.transfer.length;

		if (slip[0] >= 224)
			((uint8_t *)&header.transfer)[slip[0] % sizeof header.transfer] ^= slip[1];
		put_pdu(out, connection->digests, TCP_PDU_H2C_DATA, &header, sizeof header, rest,
			length);
		fflush(out);
	}
	return true;
}

static ssize_t write_to_socket(void *connection, const char *bytes, size_t size)
{
	send(((struct connection *)connection)->fd, bytes, size, MSG_NOSIGNAL);
	return (ssize_t)size;
}

/* Each command is answered, but for a request for an event. Then come raw bytes, and the end. */
static void converse(struct connection *connection, const uint8_t *data, size_t size,
		     unsigned recipes)
{
	FILE *out =
		fopencookie(connection, "w", (cookie_io_functions_t){ .write = write_to_socket });
	unsigned answers = 0;
	bool open = true;

	for (; open && recipes && size >= RECIPE; recipes--, data += RECIPE, size -= RECIPE) {
		/* Only a changed opcode could be such a request unnoticed. */
		bool may_wait = data[0] % 16 == 12 || (data[6] == 192 && data[7] == 12);
		unsigned goal = answers + !may_wait;

		put_recipe(out, connection->digests, data);
		fflush(out);
		while (answers < goal && (open = take_reply(connection, out, &answers, data + 8)))
			continue;
	}
	fwrite(data, size, 1, out);
	fclose(out);
	shutdown(connection->fd, SHUT_WR);
	while (take_reply(connection, NULL, &answers, NULL))
		continue;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct bdev_stats stats;

	if (!guarded)
		start();
	if (size < 2)
		return 0;

	enum opening opening = data[0] % OPENINGS;
	struct connection admin = { -1, 0 }, tested = { -1, data[0] & 0x80 ? 3 : 0 };

	open_as(&tested, opening, opening == IO ? open_as(&admin, ADMIN, 0xffff) : 0xffff);
	converse(&tested, data + 2, size - 2, opening == NOTHING ? 0 : data[1] % 24);
	core_close(&tested.fd);
	core_close(&admin.fd);
	bdev_get_stats(guarded, &stats);
	for (int op = BDEV_OP_WRITE; op < BDEV_OP_COUNT; op++)
		assert(op == BDEV_OP_FLUSH || stats.ops[op].count + stats.ops[op].errors == 0);
	return 0;
}
