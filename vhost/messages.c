#include "vhost/messages.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vhost/notify.h"
#include "vhost/sharing.h"

#define PROTOCOL_FEATURES                                                              \
	(VHOST_BIT(VHOST_PROTOCOL_MQ) | VHOST_BIT(VHOST_PROTOCOL_LOG_SHMFD) |          \
	 VHOST_BIT(VHOST_PROTOCOL_REPLY_ACK) | VHOST_BIT(VHOST_PROTOCOL_BACKEND_REQ) | \
	 VHOST_BIT(VHOST_PROTOCOL_CONFIG) | VHOST_BIT(VHOST_PROTOCOL_INFLIGHT_SHMFD) | \
	 VHOST_BIT(VHOST_PROTOCOL_RESET_DEVICE) | VHOST_BIT(VHOST_PROTOCOL_MEM_SLOTS))

#define SIZE_OF(member) sizeof((union vhost_payload){ 0 }.member)
#define MEMORY_SIZE(count) (8 + (count) * sizeof(struct vhost_region_description))
#define CONFIG_HEADER_SIZE offsetof(union vhost_payload, config.bytes)
/* Older Cloud Hypervisor and Firecracker count from where config space sits in virtio-mmio. */
#define MMIO_CONFIG_OFFSET 0x100

/* A handler that replies leaves the reply's size, payload and descriptor in the message. */
typedef int handler_fn(struct vhost_device *device, struct vhost_message *message);

static int reply_u64(struct vhost_message *message, uint64_t value)
{
	message->header.size = sizeof value;
	message->payload.u64 = value;
	return 0;
}

static uint64_t offered_features(bool read_only)
{
	return vhost_blk_features(read_only) | VHOST_BIT(VHOST_F_PROTOCOL_FEATURES) |
	       VHOST_BIT(VHOST_F_LOG_ALL);
}

static int get_features(struct vhost_device *device, struct vhost_message *message)
{
	return reply_u64(message, offered_features(vhost_device_is_read_only(device)));
}

static int set_features(struct vhost_device *device, struct vhost_message *message)
{
	/* A guest may have negotiated with an earlier server, when the disk was or was not
	 * writable. */
	uint64_t unknown =
		message->payload.u64 & ~(offered_features(true) | offered_features(false));

	if (unknown)
		return core_fail(-EINVAL, "features %#lx were not offered", unknown);
	device->features = message->payload.u64;
	return vhost_device_apply(device);
}

static int get_protocol_features(struct vhost_device *device, struct vhost_message *message)
{
	return reply_u64(message, PROTOCOL_FEATURES);
}

static int set_protocol_features(struct vhost_device *device, struct vhost_message *message)
{
	uint64_t unknown = message->payload.u64 & ~PROTOCOL_FEATURES;

	return unknown ? core_fail(-EINVAL, "protocol features %#lx were not offered", unknown) : 0;
}

static int get_queue_num(struct vhost_device *device, struct vhost_message *message)
{
	return reply_u64(message, VHOST_MAX_QUEUES);
}

static int get_max_mem_slots(struct vhost_device *device, struct vhost_message *message)
{
	return reply_u64(message, VHOST_MAX_REGIONS);
}

static int ignore(struct vhost_device *device, struct vhost_message *message)
{
	return 0;
}

static int reset(struct vhost_device *device, struct vhost_message *message)
{
	vhost_device_reset(device);
	return 0;
}

static int set_back_channel(struct vhost_device *device, struct vhost_message *message)
{
	core_close(&device->back_channel);
	device->back_channel = core_take_fd(&message->fds[0]);
	return 0;
}

static int get_config(struct vhost_device *device, struct vhost_message *message)
{
	uint32_t offset = message->payload.config.offset, size = message->payload.config.size;
	union {
		struct virtio_blk_config fields;
		uint8_t bytes[VHOST_CONFIG_MAX];
	} space = { .bytes = { 0 } };

	offset -= offset >= MMIO_CONFIG_OFFSET ? MMIO_CONFIG_OFFSET : 0;
	if (size != message->header.size - CONFIG_HEADER_SIZE)
		return core_fail(-EINVAL, "it asks for %u bytes, and has room for another number",
				 size);
	if (offset > sizeof space - size) {
		message->header.size = 0; /* how this request is refused */
		return 0;
	}
	vhost_device_describe(device, &space.fields);
	memcpy(message->payload.config.bytes, space.bytes + offset, size);
	return 0;
}

/* ---- Memory ---- */

static int add_region(struct vhost_device *device, struct vhost_memory *memory,
		      const struct vhost_region_description *description, int fd)
{
	struct vhost_region region = {
		.guest_address = description->guest_address,
		.size = description->size,
		.user_address = description->user_address,
	};
	int rc = vhost_device_map(device, fd, description->file_offset, region.size, &region.dma);

	if (rc < 0)
		return rc;
	region.host = region.dma->addr;
	rc = vhost_memory_add(memory, &region);
	core_dma_put(region.dma);
	return rc;
}

/* Gives the device a table that is made of `kept`, less `removed`, and the message's new regions.
 */
static int change_memory(struct vhost_device *device, const struct vhost_memory *kept,
			 const struct vhost_region_description *removed,
			 const struct vhost_message *message, unsigned added)
{
	struct vhost_memory *memory = vhost_memory_clone(kept, added);
	int rc = 0;

	if (!memory)
		return core_fail(-ENOMEM, "out of memory");
	if (removed)
		rc = vhost_memory_remove(memory, removed->guest_address, removed->size);
	for (unsigned i = 0; rc == 0 && i < added; i++)
		rc = add_region(device, memory, &message->payload.memory.regions[i],
				message->fds[i]);
	if (rc == 0)
		return vhost_device_set_memory(device, memory);
	vhost_memory_free(memory);
	return rc;
}

static int set_mem_table(struct vhost_device *device, struct vhost_message *message)
{
	uint32_t count = message->payload.memory.count;

	if (count != message->fd_count || message->header.size < MEMORY_SIZE(count))
		return core_fail(-EINVAL, "%u regions came with %u descriptors and %u bytes", count,
				 message->fd_count, message->header.size);
	return change_memory(device, NULL, NULL, message, count);
}

static int add_mem_reg(struct vhost_device *device, struct vhost_message *message)
{
	return change_memory(device, device->memory, NULL, message, 1);
}

static int rem_mem_reg(struct vhost_device *device, struct vhost_message *message)
{
	return change_memory(device, device->memory, message->payload.memory.regions, message, 0);
}

static int set_log_base(struct vhost_device *device, struct vhost_message *message)
{
	struct core_dma_region *old = device->log;
	int rc = vhost_device_map(device, message->fds[0], message->payload.log.offset,
				  message->payload.log.size, &device->log);

	if (rc < 0)
		return rc;
	rc = vhost_device_apply(device);
	core_dma_put(old);
	core_close(&message->fds[0]); /* the reply echoes the payload alone */
	return rc;
}

/* ---- The inflight area ---- */

/* QEMU 10 asks for an area of its `queue-size`, and then lets the guest make rings this large. */
#define MIN_INFLIGHT_ENTRIES 1024

static int check_inflight_shape(const struct vhost_message *message)
{
	unsigned queues = message->payload.inflight.queue_count;
	unsigned entries = message->payload.inflight.queue_size;

	if (queues == 0 || queues > VHOST_MAX_QUEUES || entries == 0 ||
	    entries > VHOST_MAX_QUEUE_SIZE)
		return core_fail(-EINVAL, "%u queues of %u are past the limits; use up to %d of %d",
				 queues, entries, VHOST_MAX_QUEUES, VHOST_MAX_QUEUE_SIZE);
	return 0;
}

static uint64_t inflight_size(const struct vhost_message *message, unsigned entries)
{
	return message->payload.inflight.queue_count * vhost_inflight_region_size(entries);
}

/* The entries that each queue has in an area that this server makes. */
static unsigned new_inflight_entries(const struct vhost_message *message)
{
	return CORE_MAX(message->payload.inflight.queue_size, MIN_INFLIGHT_ENTRIES);
}

static int set_inflight_fd(struct vhost_device *device, struct vhost_message *message)
{
	struct vhost_session_info info = { 0 };
	struct core_dma_region *area;
	unsigned entries = new_inflight_entries(message);
	int rc = check_inflight_shape(message);

	if (rc < 0)
		return rc;
	/* Release 0.1 made areas of just the entries asked for. Only the size tells them apart. */
	if (message->payload.inflight.size != inflight_size(message, entries))
		entries = message->payload.inflight.queue_size;

	uint64_t size = inflight_size(message, entries);

	vhost_device_get_info(device, &info);
	if (info.running)
		return core_fail(-EBUSY, "the inflight area cannot change while a queue runs");
	if (message->payload.inflight.size < size || message->payload.inflight.offset % 8)
		return core_fail(-EINVAL,
				 "the inflight area is too small or misaligned: it needs %lu bytes",
				 size);
	rc = vhost_device_map(device, message->fds[0], message->payload.inflight.offset, size,
			      &area);
	if (rc < 0)
		return rc;
	core_dma_put(device->inflight);
	device->inflight = area;
	device->inflight_queues = message->payload.inflight.queue_count;
	device->inflight_entries = entries;
	return 0;
}

/* The front end hands the area back with SET_INFLIGHT_FD, to this server as to the next. */
static int get_inflight_fd(struct vhost_device *device, struct vhost_message *message)
{
	int rc = check_inflight_shape(message);

	if (rc < 0)
		return rc;
	message->payload.inflight.size = inflight_size(message, new_inflight_entries(message));
	message->payload.inflight.offset = 0;
	if ((rc = vhost_inflight_create(message->payload.inflight.size)) < 0)
		return rc;
	message->fds[0] = rc;
	return 0;
}

static int set_own_inflight(struct vhost_device *device, struct vhost_message *message)
{
	struct vhost_vring *ring;

	return vhost_device_get_ring(device, message->payload.u64, &ring)
		       ?: vhost_device_set_own_inflight(device, ring, message->fds[0]);
}

/* ---- Rings ---- */

static unsigned count_ring_entries(const struct vhost_device *device)
{
	unsigned count = 0;

	for (unsigned i = 0; i < VHOST_MAX_QUEUES; i++)
		count += device->rings[i] ? device->rings[i]->size : 0;
	return count;
}

static int set_vring_num(struct vhost_device *device, struct vhost_message *message)
{
	struct vhost_ring_state state = message->payload.state;
	struct vhost_vring *ring;
	int rc = vhost_device_get_ring(device, state.index, &ring);

	if (rc < 0)
		return rc;
	if (!core_is_power_of_two(state.num) || state.num > VHOST_MAX_QUEUE_SIZE)
		return core_fail(-EINVAL, "a ring of %u; use a power of two up to %d", state.num,
				 VHOST_MAX_QUEUE_SIZE);
	if (ring->queue && ring->size != state.num)
		return core_fail(-EBUSY, "queue %u cannot change its size while it runs",
				 state.index);
	/* Each entry takes memory of the server's. */
	if (count_ring_entries(device) - ring->size + state.num > VHOST_MAX_RING_ENTRIES)
		return core_fail(-ENOSPC,
				 "the rings have more than %d entries in all; use fewer queues, or "
				 "smaller ones",
				 VHOST_MAX_RING_ENTRIES);
	if (ring->size != state.num)
		vhost_device_set_own_inflight(device, ring, -1);
	ring->size = state.num;
	return vhost_device_apply_ring(device, state.index);
}

static int set_vring_addr(struct vhost_device *device, struct vhost_message *message)
{
	const struct vhost_ring_addresses *new = &message->payload.addresses;
	struct vhost_vring *ring;
	int rc = vhost_device_get_ring(device, new->index, &ring);

	if (rc < 0)
		return rc;
	if (ring->queue &&
	    (new->desc != ring->addresses.desc || new->avail != ring->addresses.avail ||
	     new->used != ring->addresses.used))
		return core_fail(-EBUSY, "queue %u cannot move while it runs", new->index);
	ring->addresses = *new;
	ring->has_addresses = true;
	return vhost_device_apply_ring(device, new->index);
}

/* Kept only to be given back if the ring never runs: see vhost_ring_init(). */
static int set_vring_base(struct vhost_device *device, struct vhost_message *message)
{
	struct vhost_vring *ring;
	int rc = vhost_device_get_ring(device, message->payload.state.index, &ring);

	if (rc == 0)
		ring->base = message->payload.state.num;
	return rc;
}

static int get_vring_base(struct vhost_device *device, struct vhost_message *message)
{
	struct vhost_vring *ring;
	int rc = vhost_device_get_ring(device, message->payload.state.index, &ring);

	if (rc < 0)
		return rc;
	vhost_device_stop_ring(ring);
	message->payload.state.num = ring->base;
	return 0;
}

static int set_vring_enable(struct vhost_device *device, struct vhost_message *message)
{
	struct vhost_ring_state state = message->payload.state;
	struct vhost_vring *ring;
	int rc = vhost_device_get_ring(device, state.index, &ring);

	if (rc < 0)
		return rc;
	ring->enabled = state.num != 0;
	return vhost_device_apply_ring(device, state.index);
}

/* SET_VRING_KICK, _CALL and _ERR. The old descriptor goes back into the message, to be closed. */
static int set_vring_fd(struct vhost_device *device, struct vhost_message *message)
{
	unsigned index = message->payload.u64 & VHOST_VRING_INDEX_MASK;
	bool kick = message->header.request == VHOST_SET_VRING_KICK;
	int fd = message->fds[0];
	struct vhost_vring *ring;
	int rc = vhost_device_get_ring(device, index, &ring);

	if (rc < 0)
		return rc;
	if ((fd < 0) != !!(message->payload.u64 & VHOST_VRING_NO_FD))
		return core_fail(-EINVAL, "its flag and its descriptors disagree");
	if (kick && fd < 0)
		return core_fail(-EINVAL, "queue %u has no kick descriptor; turn ioeventfd on",
				 index);
	if (kick && index == 0 && !device->is_held)
		vhost_sharing_check(device, ring);
	if (kick)
		vhost_device_stop_ring(ring);
	else if (fd >= 0)
		vhost_notify_prepare(fd);

	int *slot = &ring->kick_fd;

	if (!kick)
		slot = message->header.request == VHOST_SET_VRING_CALL ? &ring->call_fd
								       : &ring->error_fd;
	message->fds[0] = *slot;
	*slot = fd;
	return vhost_device_apply_ring(device, index);
}

/* ---- Dispatch ---- */

static const struct handler {
	const char *name;
	handler_fn *run;
	uint16_t min_size, max_size;
	uint8_t min_fds, max_fds;
	bool replies;
} handlers[] = {
#define HANDLER(name, ...) [VHOST_##name] = { #name, __VA_ARGS__ }
	HANDLER(GET_FEATURES, get_features, 0, 0, 0, 0, true),
	HANDLER(SET_FEATURES, set_features, 8, 8, 0, 0, false),
	HANDLER(SET_OWNER, ignore, 0, 0, 0, 0, false),
	HANDLER(RESET_OWNER, reset, 0, 0, 0, 0, false),
	HANDLER(SET_MEM_TABLE, set_mem_table, MEMORY_SIZE(0), SIZE_OF(memory), 0, VHOST_MESSAGE_FDS,
		false),
	HANDLER(SET_LOG_BASE, set_log_base, SIZE_OF(log), SIZE_OF(log), 1, 1, true),
	HANDLER(SET_LOG_FD, ignore, 0, 8, 0, 1, false),
	HANDLER(SET_VRING_NUM, set_vring_num, 8, 8, 0, 0, false),
	HANDLER(SET_VRING_ADDR, set_vring_addr, SIZE_OF(addresses), SIZE_OF(addresses), 0, 0,
		false),
	HANDLER(SET_VRING_BASE, set_vring_base, 8, 8, 0, 0, false),
	HANDLER(GET_VRING_BASE, get_vring_base, 8, 8, 0, 0, true),
	HANDLER(SET_VRING_KICK, set_vring_fd, 8, 8, 0, 1, false),
	HANDLER(SET_VRING_CALL, set_vring_fd, 8, 8, 0, 1, false),
	HANDLER(SET_VRING_ERR, set_vring_fd, 8, 8, 0, 1, false),
	HANDLER(GET_PROTOCOL_FEATURES, get_protocol_features, 0, 0, 0, 0, true),
	HANDLER(SET_PROTOCOL_FEATURES, set_protocol_features, 8, 8, 0, 0, false),
	HANDLER(GET_QUEUE_NUM, get_queue_num, 0, 0, 0, 0, true),
	HANDLER(SET_VRING_ENABLE, set_vring_enable, 8, 8, 0, 0, false),
	HANDLER(SET_BACKEND_REQ_FD, set_back_channel, 0, 0, 1, 1, false),
	HANDLER(GET_CONFIG, get_config, CONFIG_HEADER_SIZE, SIZE_OF(config), 0, 0, true),
	/* No field is writable, and a guest that writes one anyway must not lose its disk. */
	HANDLER(SET_CONFIG, ignore, CONFIG_HEADER_SIZE, SIZE_OF(config), 0, 0, false),
	/* Front ends differ on whether they send the padding. */
	HANDLER(GET_INFLIGHT_FD, get_inflight_fd, 20, SIZE_OF(inflight), 0, 0, true),
	HANDLER(SET_INFLIGHT_FD, set_inflight_fd, 20, SIZE_OF(inflight), 1, 1, false),
	HANDLER(RESET_DEVICE, reset, 0, 0, 0, 0, false),
	HANDLER(GET_MAX_MEM_SLOTS, get_max_mem_slots, 0, 0, 0, 0, true),
	HANDLER(ADD_MEM_REG, add_mem_reg, MEMORY_SIZE(1), MEMORY_SIZE(1), 1, 1, false),
	HANDLER(REM_MEM_REG, rem_mem_reg, MEMORY_SIZE(1), MEMORY_SIZE(1), 0, 1, false),
};

static int run_handler(struct vhost_device *device, const struct handler *handler,
		       struct vhost_message *message)
{
	const struct vhost_header *header = &message->header;
	int rc;

	if (!handler->run)
		return core_fail(-EOPNOTSUPP, "request %u is not one for a disk", header->request);
	if ((header->flags & VHOST_FLAG_VERSION_MASK) != VHOST_FLAG_VERSION ||
	    header->size < handler->min_size || header->size > handler->max_size ||
	    message->fd_count < handler->min_fds || message->fd_count > handler->max_fds)
		rc = core_fail(-EINVAL, "malformed, with flags %#x, %u bytes and %u descriptors",
			       header->flags, header->size, message->fd_count);
	else
		rc = handler->run(device, message);
	return rc < 0 ? core_fail(rc, "%s: %s", handler->name, core_error()) : 0;
}

/* A front end reads each reply before it asks again, so one that does not fit is not waited for. */
static int send_reply(const struct vhost_device *device, struct vhost_message *reply)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = { 0 };
	struct iovec parts[] = {
		{ &reply->header, sizeof reply->header },
		{ &reply->payload, reply->header.size },
	};
	struct msghdr packet = { .msg_iov = parts, .msg_iovlen = CORE_ARRAY_SIZE(parts) };

	reply->header.flags = VHOST_FLAG_VERSION | VHOST_FLAG_REPLY;
	if (reply->fds[0] >= 0) {
		*(struct cmsghdr *)control =
			(struct cmsghdr){ CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS };
		memcpy(CMSG_DATA((struct cmsghdr *)control), &reply->fds[0], sizeof(int));
		packet.msg_control = control;
		packet.msg_controllen = sizeof control;
	}

	ssize_t sent = sendmsg(device->socket, &packet, MSG_DONTWAIT | MSG_NOSIGNAL);

	/* A connection that has ended has a cause of its own, and the transport sees the end. */
	if (sent == (ssize_t)(parts[0].iov_len + parts[1].iov_len) ||
	    (sent < 0 && (errno == EPIPE || errno == ECONNRESET)))
		return 0;
	if (sent < 0 && errno != EAGAIN)
		return core_fail(-errno, "the server cannot send a reply: %m");
	return core_fail(-EAGAIN, "the front end does not read its replies");
}

static const struct handler *find_handler(const struct vhost_message *message)
{
	uint32_t request = message->header.request;

	return &handlers[request < CORE_ARRAY_SIZE(handlers) ? request : 0];
}

int vhost_message_restore(struct vhost_device *device, struct vhost_message *message)
{
	static const struct handler own = {
		"SET_OWN_INFLIGHT", set_own_inflight, 8, 8, 1, 1, false
	};
	bool is_own = message->header.request == VHOST_SET_OWN_INFLIGHT;

	return run_handler(device, is_own ? &own : find_handler(message), message);
}

int vhost_message_handle(struct vhost_device *device, struct vhost_message *message)
{
	const struct handler *handler = find_handler(message);
	int rc = run_handler(device, handler, message);

	if (handler->replies)
		return rc < 0 ? rc : send_reply(device, message);
	if (!(message->header.flags & VHOST_FLAG_NEED_REPLY))
		return rc;
	if (rc < 0 && core_ratelimit_pass(device->log_limit))
		core_log(CORE_LOG_WARNING, "disk %s: refused %s", device->disk->name, core_error());
	vhost_message_close_fds(message);
	reply_u64(message, rc < 0);
	return send_reply(device, message);
}

bool vhost_message_needs_bdev(const struct vhost_message *message)
{
	return message->header.request == VHOST_GET_CONFIG;
}
