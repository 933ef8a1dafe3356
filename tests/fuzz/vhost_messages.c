/*
 * A hostile front end against a session's device, with a real reactor and a RAM disk behind it.
 * The input picks from the messages of a good start, and changes their headers, payloads and
 * descriptors. At the end no descriptor may be left open.
 */
#include <assert.h>
#include <fcntl.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "bdev/modules/memory/memory.h"
#include "tests/fuzz/fuzz.h"
#include "vhost/messages.h"
#include "vhost/notify.h"

#define MEMORY 0x10000
#define REGION(guest)                                   \
	{                                               \
		1, 0,                                   \
		{                                       \
			{                               \
				guest, MEMORY, guest, 0 \
			}                               \
		}                                       \
	}

enum file { NONE, SHARED, EVENT, DEVICE };

static const struct sample {
	uint32_t request, size;
	enum file file;
	union vhost_payload payload;
} samples[] = {
	/* The first five start a ring. */
	{ VHOST_SET_MEM_TABLE, 40, SHARED, { .memory = REGION(0) } },
	{ VHOST_SET_VRING_NUM, 8, NONE, { .state = { 0, 8 } } },
	{ VHOST_SET_VRING_ADDR,
	  40,
	  NONE,
	  { .addresses = { 0, 1, 0x1000, 0x1200, 0x1100, 0x1200 } } },
	{ VHOST_SET_VRING_CALL, 8, EVENT, { 0 } },
	{ VHOST_SET_VRING_KICK, 8, EVENT, { 0 } },
	{ VHOST_SET_VRING_ERR, 8, EVENT, { 0 } },
	{ VHOST_SET_FEATURES, 8, NONE, { VHOST_BIT(VHOST_F_LOG_ALL) } },
	{ VHOST_SET_VRING_ENABLE, 8, NONE, { .state = { 0, 1 } } },
	{ VHOST_GET_VRING_BASE, 8, NONE, { 0 } },
	{ VHOST_ADD_MEM_REG, 40, SHARED, { .memory = REGION(MEMORY) } },
	{ VHOST_REM_MEM_REG, 40, NONE, { .memory = REGION(0) } },
	{ VHOST_SET_LOG_BASE, 16, SHARED, { .log = { 64, 0x2000 } } },
	{ VHOST_GET_INFLIGHT_FD, 24, NONE, { .inflight = { 0, 0, 1, 8 } } },
	{ VHOST_SET_INFLIGHT_FD, 24, SHARED, { .inflight = { 4096, 0x3000, 1, 8 } } },
	{ VHOST_GET_CONFIG, 72, NONE, { .config = { 0, 60, 0, { 0 } } } },
	{ VHOST_RESET_DEVICE, 0, NONE, { 0 } },
};

static struct vhost_controller_info disk = { .name = "fuzz" };
static struct bdev_handle *handle;

static void start(void)
{
	struct bdev_memory_options ram = {
		.name = "ram", .num_blocks = 64, .block_size = 512, .numa_node = -1
	};

	CPU_SET(sched_getcpu(), &disk.cpumask);
	core_log_set_level(CORE_LOG_ERROR);
	assert(core_start(&disk.cpumask) == 0 && vhost_notify_start() == 0 &&
	       bdev_malloc_create(&ram) == 0);
	assert(bdev_handle_open(bdev_find("ram"), "disk", "fuzz", &handle) == 0);
}

static int open_file(enum file file, int shared)
{
	if (file == SHARED)
		return dup(shared);
	return file == EVENT ? eventfd(0, 0) : open("/dev/null", O_RDWR);
}

/* Each step is a sample's number, then a change to it: what to change, where, and to what. */
static void send_step(struct vhost_device *device, int shared, const uint8_t step[4])
{
	const struct sample *sample = &samples[step[0] % CORE_ARRAY_SIZE(samples)];
	struct vhost_message message = {
		.header = { sample->request, VHOST_FLAG_VERSION | VHOST_FLAG_NEED_REPLY,
			    sample->size },
		.payload = sample->payload,
		.fd_count = sample->file != NONE,
	};
	enum file file = sample->file;

	switch (step[1] % 8) {
	case 1:
		((uint8_t *)&message.header)[step[2] % sizeof message.header] = step[3];
		break;
	case 2:
	case 3:
		((uint8_t *)&message.payload)[step[2] % 48] = step[3];
		break;
	case 4:
		memset((uint8_t *)&message.payload + step[2] % 48, step[3], 8);
		break;
	case 5:
		message.fd_count = step[2] % (VHOST_MESSAGE_FDS + 1);
		file = step[3] % 4;
		break;
	case 6: /* the guest writes to its rings, or the front end to its inflight area */
		pwrite(shared, &step[3], 1,
		       (const off_t[]){ 0x1000, 0x1100, 0x1200, 0x3000 }[step[1] / 64] +
			       step[2] % 64);
		break;
	case 7:
		if (step[2] == 0)
			ftruncate(shared, 0);
		break;
	default:
		break;
	}
	for (unsigned i = 0; i < VHOST_MESSAGE_FDS; i++)
		message.fds[i] = i < message.fd_count ? open_file(file, shared) : -1;
	/* A failure would end the session; going on reaches more, and must be as safe. */
	vhost_message_handle(device, &message);
	vhost_message_close_fds(&message);
}

static unsigned count_open_fds(void)
{
	unsigned count = 0;

	for (int fd = 0; fd < 48; fd++)
		count += fcntl(fd, F_GETFD) >= 0;
	return count;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct core_ratelimit never = { UINT64_MAX };
	static _Atomic struct vhost_coalescing no_coalescing;
	static struct vhost_device device;

	if (!handle)
		start();

	unsigned open_fds = count_open_fds();
	int sockets[2], shared = memfd_create("guest", 0);

	assert(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0 && ftruncate(shared, MEMORY) == 0);
	vhost_device_init(&device, &disk, &never, sockets[0]);
	device.coalescing = &no_coalescing;
	device.handle = handle;
	vhost_device_refresh(&device);
	for (uint8_t i = 0; size % 2 && i < 4; i++)
		send_step(&device, shared, (uint8_t[]){ i, 0, 0, 0 });
	for (size_t at = 0; at + 4 <= CORE_MIN(size, 256); at += 4)
		send_step(&device, shared, data + at);
	vhost_device_shut_down(&device);
	vhost_device_release(&device);
	close(sockets[0]);
	close(sockets[1]);
	close(shared);
	assert(count_open_fds() == open_fds);
	return 0;
}
