/* A client's bytes, from the handshake on or after a good one, to the real NBD server. */
#include <assert.h>
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "bdev/modules/memory/memory.h"
#include "nbd/nbd.h"
#include "tests/fuzz/fuzz.h"

#define FLAGS "\0\0\0\3"
#define OPTION(number, length) "IHAVEOPT\0\0\0" number "\0\0\0" length
#define NAME(letter) "\0\0\0\1" letter
#define STRUCTURED(letter)     \
	OPTION("\x08", "\0")   \
	OPTION("\x0a", "\x1c") \
	NAME(letter)           \
	"\0\0\0\1\0\0\0\x0f"   \
	"base:allocation"
#define GO(letter) OPTION("\x07", "\x07") NAME(letter) "\0\0"
#define BYTES(text) { (text), sizeof(text) - 1 }

/* An input's first byte chooses one. The export "r" is read-only. */
static const struct iovec openings[] = {
	BYTES(""),
	BYTES(FLAGS),
	BYTES(FLAGS),
	BYTES(FLAGS),
	BYTES(FLAGS GO("r")),
	BYTES(FLAGS GO("w")),
	BYTES(FLAGS STRUCTURED("r") GO("r")),
	BYTES(FLAGS STRUCTURED("w") GO("w")),
};

static char directory[] = "/tmp/ferrule-XXXXXX";
static struct sockaddr_un address = { .sun_family = AF_UNIX };
static struct bdev *guarded;

static struct bdev *add_export(const char *name, bool read_only)
{
	struct bdev_memory_options memory = {
		.name = name, .num_blocks = 256, .block_size = 4096, .numa_node = -1
	};
	char url[256];

	snprintf(url, sizeof(url), "nbd+unix:///%s?socket=%s", name, address.sun_path);
	assert(bdev_malloc_create(&memory) == 0);

	struct nbd_export_options options = { .url = url,
					      .access = { CORE_UNSET, CORE_UNSET, CORE_UNSET },
					      .bdev = bdev_find(name),
					      .max_connections = 1,
					      .read_only = read_only };

	assert(nbd_export_create(&options) == 0);
	return options.bdev;
}

static void stop(void)
{
	nbd_export_delete_all();
	rmdir(directory);
}

static void start(void)
{
	prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0); /* or most of the time goes on zeroing buffers */
	core_log_set_level(CORE_LOG_ERROR);
	assert(mkdtemp(directory) && core_start_unpinned(1) == 0);
	snprintf(address.sun_path, sizeof(address.sun_path), "%s/nbd", directory);
	guarded = add_export("r", true);
	add_export("w", false);
	atexit(stop);
}

/* Eight bytes make a request that is nearly right, which chance alone would seldom do. */
static void put_request(FILE *out, const uint8_t *bytes)
{
	uint8_t request[28] = {
		0x25, 0x60, 0x95, 0x13, [5] = bytes[0] % 16 & bytes[1], [7] = bytes[0] / 16 % 9
	};
	static const uint8_t payload[4096];
	bool is_write = request[7] == 1;

	request[21] = bytes[2] % 17;
	request[22] = bytes[3] & ~1;
	request[25] = is_write ? 0 : bytes[4] % 9;
	request[26] = bytes[5] & (is_write ? 0x0e : 0xfe);
	if (bytes[6] >= 200)
		request[bytes[6] % sizeof(request)] = bytes[7];
	fwrite(request, sizeof(request), 1, out);
	fwrite(payload, is_write ? CORE_MIN(request[26] * 256U, sizeof(payload)) : 0, 1, out);
}

/* Likewise for an option: any of them, with the data of one that is right. */
static void put_option(FILE *out, const uint8_t *bytes)
{
	static const struct iovec samples[] = {
		BYTES(""),
		BYTES("w"),
		BYTES(NAME("r") "\0\1\0\3"),
		BYTES(NAME("r") "\0\0\0\0"),
		BYTES(NAME("w") "\0\0\0\2\0\0\0\5base:\0\0\0\x0f"
				"base:allocation"),
	};
	const struct iovec *sample = &samples[bytes[1] % CORE_ARRAY_SIZE(samples)];
	uint8_t option[64] = {
		'I', 'H', 'A', 'V', 'E', 'O', 'P', 'T', [11] = bytes[0] % 12, [15] = sample->iov_len
	};

	memcpy(option + 16, sample->iov_base, sample->iov_len);
	for (int i = 2; i < 8; i += 2)
		if (bytes[i] >= 192)
			option[bytes[i] % sizeof(option)] = bytes[i + 1];
	fwrite(option, 16 + sample->iov_len, 1, out);
}

/* The server must end the connection once it has read all, whatever that was. */
static void converse(const char *input, size_t size)
{
	CORE_AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
	static char replies[256 * CORE_KIB];
	ssize_t step;

	assert(connect(fd, (struct sockaddr *)&address, sizeof(address)) == 0);
	do {
		if (size && (step = send(fd, input, size, MSG_NOSIGNAL)) > 0) {
			input += step;
			size -= step;
		}
		if (!size)
			shutdown(fd, SHUT_WR);
		assert(poll(&(struct pollfd){ fd, POLLIN | (size ? POLLOUT : 0), 0 }, 1, 60000));
	} while ((step = read(fd, replies, sizeof(replies))) > 0 || (step < 0 && errno == EAGAIN));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	CORE_AUTO_FREE char *input = NULL;
	struct nbd_address parsed;
	struct bdev_stats stats;
	size_t length;

	if (!guarded)
		start();
	if (size == 0)
		return 0;

	FILE *out = open_memstream(&input, &length);
	const struct iovec *opening = &openings[data[0] % CORE_ARRAY_SIZE(openings)];
	size_t at = 1;

	fwrite(opening->iov_base, opening->iov_len, 1, out);
	for (; opening->iov_len && data[0] < 192 && at + 8 <= CORE_MIN(size, 80); at += 8)
		(opening->iov_len == sizeof(FLAGS) - 1 ? put_option : put_request)(out, data + at);
	fwrite(data + at, size - at, 1, out);
	fclose(out);
	converse(input, length);
	bdev_get_stats(guarded, &stats);
	for (int op = 0; op < BDEV_OP_COUNT; op++)
		assert(op == BDEV_OP_READ || stats.ops[op].count + stats.ops[op].errors == 0);
	nbd_address_parse(input, &parsed);
	return 0;
}
