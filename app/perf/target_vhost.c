/*
 * A vhost-user-blk socket as a target: a virtio-blk driver on split rings. It writes what Linux's
 * driver writes for a request, so the server meets the cache misses that a guest would cause. Slot
 * N is descriptor N, and an address in the "guest" is an offset into one shared file.
 */
#include <errno.h>
#include <linux/vhost_types.h>
#include <linux/virtio_blk.h>
#include <linux/virtio_ring.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "app/perf/vhost_link.h"

#define BIT(n) (1ULL << (n))
#define F_PROTOCOL_FEATURES BIT(30)
#define PROTOCOL_MQ BIT(0)
#define PROTOCOL_REPLY_ACK BIT(3)
#define PROTOCOL_CONFIG BIT(9)
#define PROTOCOL_INFLIGHT BIT(12)

#define SECTOR 512
#define RING_SIZE_MIN 256
#define RING_SIZE_MAX 1024
#define STATUS_UNSET 0xff
/* SPDK takes guest memory only in whole huge pages. */
#define MEMORY_ALIGN (2 * CORE_MIB)

/* On two cache lines, as in Linux, which allocates the table apart from the request. */
struct command {
	_Alignas(CORE_CACHE_LINE) struct vring_desc table[3];
	_Alignas(CORE_CACHE_LINE) struct virtio_blk_outhdr header;
	uint8_t status;
	struct virtio_blk_discard_write_zeroes range;
};

struct vhost_target {
	struct perf_target target;
	struct perf_link link;
	uint64_t features;
	bool interrupts;
	unsigned ring_size;
	char *memory;
	size_t memory_size;
	/* Each queue's part of the memory holds its ring, then its commands, then its buffers. */
	size_t commands_at, buffers_at, queue_size;
};

struct vhost_queue {
	struct vring ring;
	struct command *commands;
	uint64_t commands_address, buffers_address;
	uint32_t io_size;
	uint16_t avail_next, used_next;
	uint16_t used_seen; /* the server's index as last read */
	bool event_idx;
	bool discards;
	bool interrupted; /* an interrupt came, and the ring has not been seen empty since */
	int kick_fd, call_fd;
	struct vhost_target *owner;
	unsigned index;
	bool in_flight[RING_SIZE_MAX];
};

/* ---- The I/O path ---- */

static void queue_kick(struct vhost_queue *vq, uint16_t from, uint16_t to)
{
	/*
	 * A server asks for kicks, then rereads the index. If our load of its wish overtook our
	 * store of the index, each would miss the other and the server would sleep on requests.
	 */
	__atomic_exchange_n(&vq->ring.avail->idx, to, __ATOMIC_SEQ_CST);
	if (vq->event_idx ? vring_need_event(__atomic_load_n(&vring_avail_event(&vq->ring),
							     __ATOMIC_SEQ_CST),
					     to, from)
			  : !(__atomic_load_n(&vq->ring.used->flags, __ATOMIC_SEQ_CST) &
			      VRING_USED_F_NO_NOTIFY))
		eventfd_write(vq->kick_fd, 1);
}

/* A descriptor as two words, which the compiler would otherwise store field by field. */
static inline void describe(struct vring_desc *desc, uint64_t address, uint64_t length,
			    uint64_t flags, uint64_t next)
{
	const uint64_t words[] = { address, length | flags << 32 | next << 48 };

	memcpy(desc, words, sizeof(words));
}

/* Turns the reads among these, which the server has yet to be shown, into discards. */
static void make_discards(struct perf_queue *queue, const uint16_t *slots, unsigned count)
{
	struct vhost_queue *vq = queue->state;

	for (unsigned i = 0; i < count; i++) {
		struct command *command = &vq->commands[slots[i]];
		uint64_t address = vq->commands_address + slots[i] * sizeof(*command);

		if (queue->requests[slots[i]].write)
			continue;
		command->range = (struct virtio_blk_discard_write_zeroes){
			.sector = command->header.sector,
			.num_sectors = vq->io_size / SECTOR,
		};
		command->header = (struct virtio_blk_outhdr){ .type = VIRTIO_BLK_T_DISCARD };
		describe(&command->table[1], address + offsetof(struct command, range),
			 sizeof(command->range), VRING_DESC_F_NEXT, 2);
	}
}

static void queue_submit(struct perf_queue *queue, const uint16_t *slots, unsigned count)
{
	struct vhost_queue *vq = queue->state;
	/* Copies, because the compiler must assume that a store to the ring changes the queue. */
	const struct perf_request *requests = queue->requests;
	const struct vring ring = vq->ring;
	struct command *commands = vq->commands;
	const uint64_t base = vq->commands_address, buffers = vq->buffers_address;
	const uint64_t size = vq->io_size;
	const uint16_t from = vq->avail_next;

	for (unsigned i = 0; i < count; i++) {
		size_t slot = slots[i];
		struct command *command = &commands[slot];
		uint64_t address = base + slot * sizeof(*command);
		bool write = requests[slot].write;

		command->header = (struct virtio_blk_outhdr){
			.type = write ? VIRTIO_BLK_T_OUT : VIRTIO_BLK_T_IN,
			.sector = requests[slot].offset / SECTOR,
		};
		command->status = STATUS_UNSET;
		describe(&command->table[0], address + offsetof(struct command, header),
			 sizeof(command->header), VRING_DESC_F_NEXT, 1);
		describe(&command->table[1], buffers + slot * size, size,
			 VRING_DESC_F_NEXT | (write ? 0 : VRING_DESC_F_WRITE), 2);
		describe(&command->table[2], address + offsetof(struct command, status), 1,
			 VRING_DESC_F_WRITE, 0);
		describe(&ring.desc[slot], address, sizeof(command->table), VRING_DESC_F_INDIRECT,
			 0);
		ring.avail->ring[(from + i) & (ring.num - 1)] = slot;
		vq->in_flight[slot] = true;
	}
	if (CORE_UNLIKELY(vq->discards))
		make_discards(queue, slots, count);
	vq->avail_next = from + count;
	queue_kick(vq, from, vq->avail_next);
}

static int queue_reap_polled(struct perf_queue *queue, uint16_t *slots, unsigned max)
{
	struct vhost_queue *vq = queue->state;
	const struct vring ring = vq->ring;
	struct command *commands = vq->commands;
	const uint16_t from = vq->used_next;

	/* Acquire: the entries, status bytes and data are read after the index that shows them. */
	if (vq->used_seen == from)
		vq->used_seen = __atomic_load_n(&ring.used->idx, __ATOMIC_ACQUIRE);
	unsigned count = CORE_MIN(max, (uint16_t)(vq->used_seen - from));

	/* The lines are about to be written again: fetch them all at once, and as their owner. */
	for (unsigned i = 0; i < count; i++) {
		uint32_t slot = ring.used->ring[(from + i) & (ring.num - 1)].id;

		if (CORE_UNLIKELY(slot >= RING_SIZE_MAX || !vq->in_flight[slot]))
			return core_fail(-EPROTO,
					 "the server completed request %u, which was not in flight",
					 slot);
		vq->in_flight[slot] = false;
		__builtin_prefetch(&commands[slot].status, 1);
		__builtin_prefetch(commands[slot].table, 1);
		__builtin_prefetch(&ring.desc[slot], 1);
		slots[i] = slot;
	}
	for (unsigned i = 0; i < count; i++) {
		uint8_t status = commands[slots[i]].status;

		if (CORE_UNLIKELY(status != VIRTIO_BLK_S_OK))
			return perf_request_fail(&queue->requests[slots[i]],
						 status == VIRTIO_BLK_S_IOERR ? "I/O error"
						 : status == VIRTIO_BLK_S_UNSUPP
							 ? "not supported"
							 : "the server gave no valid status");
	}
	vq->used_next = from + count;
	return (int)count;
}

/* Like Linux's handler, it looks only once interrupted, and asks again when the ring is empty. */
static int queue_reap_interrupted(struct perf_queue *queue, uint16_t *slots, unsigned max)
{
	struct vhost_queue *vq = queue->state;
	uint16_t *flags = &vq->ring.avail->flags;
	eventfd_t calls;

	if (!vq->interrupted) {
		if (eventfd_read(vq->call_fd, &calls) < 0)
			return 0;
		vq->interrupted = true;
		if (!vq->event_idx)
			__atomic_store_n(flags, VRING_AVAIL_F_NO_INTERRUPT, __ATOMIC_RELAXED);
	}
	int count = queue_reap_polled(queue, slots, max);

	if (count < 0 || vq->used_next != vq->used_seen)
		return count;
	/* Ask, then look again: the mirror image of queue_kick(), ordered for the same reason. */
	if (vq->event_idx)
		__atomic_exchange_n(&vring_used_event(&vq->ring), vq->used_next, __ATOMIC_SEQ_CST);
	else
		__atomic_exchange_n(flags, 0, __ATOMIC_SEQ_CST);
	vq->used_seen = __atomic_load_n(&vq->ring.used->idx, __ATOMIC_SEQ_CST);
	vq->interrupted = vq->used_seen != vq->used_next;
	if (vq->interrupted)
		core_poller_wake(queue->poller);
	return count;
}

static int queue_reap(struct perf_queue *queue, uint16_t *slots, unsigned max)
{
	return queue->must_poll ? queue_reap_polled(queue, slots, max)
				: queue_reap_interrupted(queue, slots, max);
}

/* ---- Setting up ---- */

static struct vhost_target *vhost_target_of(struct perf_target *target)
{
	return CORE_CONTAINER_OF(target, struct vhost_target, target);
}

static void queue_set(struct vhost_queue *vq, enum perf_link_request request, unsigned value)
{
	struct vhost_vring_state state = { .index = vq->index, .num = value };

	perf_link_set(&vq->owner->link, request, &state, sizeof(state), -1);
}

static void queue_close(struct perf_queue *queue)
{
	struct vhost_queue *vq = queue->state;
	struct vhost_vring_state state = { .index = vq->index };

	perf_link_get(&vq->owner->link, PERF_LINK_GET_VRING_BASE, &state, sizeof(state), NULL);
	core_close(&vq->kick_fd);
	core_close(&vq->call_fd);
	free(vq);
}

static int queue_open(struct perf_target *target, unsigned index, struct perf_queue *queue)
{
	struct vhost_target *self = vhost_target_of(target);
	struct perf_link *link = &self->link;
	struct vhost_queue *vq = core_alloc_lines(sizeof(*vq));
	size_t start = index * self->queue_size;

	if (!vq)
		return core_fail(-ENOMEM, "out of memory");
	*vq = (struct vhost_queue){
		.commands = (struct command *)(self->memory + start + self->commands_at),
		.commands_address = start + self->commands_at,
		.buffers_address = start + self->buffers_at,
		.io_size = target->shape.io_size,
		.discards = target->shape.discards,
		.event_idx = self->features & BIT(VIRTIO_RING_F_EVENT_IDX),
		.kick_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC),
		.call_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC),
		.owner = self,
		.index = index,
	};
	if (vq->kick_fd < 0 || vq->call_fd < 0)
		link->rc = core_fail(-errno, "%s: no eventfd: %m; raise ulimit -n", target->name);
	vring_init(&vq->ring, self->ring_size, self->memory + start, core_page_size());
	vq->ring.avail->flags = self->interrupts ? 0 : VRING_AVAIL_F_NO_INTERRUPT;
	queue->state = vq;
	queue->buffers = self->memory + vq->buffers_address;
	queue->is_guest = true;
	queue->must_poll = !self->interrupts;
	queue->fd = self->interrupts ? vq->call_fd : -1;

	struct vhost_vring_addr addresses = {
		.index = index,
		.desc_user_addr = (uintptr_t)vq->ring.desc,
		.used_user_addr = (uintptr_t)vq->ring.used,
		.avail_user_addr = (uintptr_t)vq->ring.avail,
	};

	queue_set(vq, PERF_LINK_SET_VRING_NUM, self->ring_size);
	queue_set(vq, PERF_LINK_SET_VRING_BASE, 0);
	perf_link_set(link, PERF_LINK_SET_VRING_ADDR, &addresses, sizeof(addresses), -1);
	perf_link_set_u64(link, PERF_LINK_SET_VRING_KICK, index, vq->kick_fd);
	perf_link_set_u64(link, PERF_LINK_SET_VRING_CALL, index, vq->call_fd);
	queue_set(vq, PERF_LINK_SET_VRING_ENABLE, 1);
	/* Its reply shows that the server has handled all of the above. */
	perf_link_get_u64(link, PERF_LINK_GET_FEATURES);
	if (link->rc < 0)
		queue_close(queue);
	return link->rc;
}

static int read_config(struct vhost_target *self)
{
	/* The fields up to the number of queues, which every server has. */
	enum { CONFIG_SIZE = offsetof(struct virtio_blk_config, max_discard_sectors) };
	struct {
		uint32_t offset, size, flags;
		struct virtio_blk_config config;
	} message = { .size = CONFIG_SIZE };
	struct perf_target *target = &self->target;

	perf_link_get(&self->link, PERF_LINK_GET_CONFIG, &message,
		      offsetof(typeof(message), config) + CONFIG_SIZE, NULL);
	if (self->link.rc < 0)
		return self->link.rc;
	unsigned queues = self->features & BIT(VIRTIO_BLK_F_MQ) ? message.config.num_queues : 1;

	if (queues < target->shape.queues)
		return core_fail(-EINVAL, "%s: the server offers %u queue(s); lower --queues",
				 target->name, queues);
	target->size = message.config.capacity * SECTOR;
	target->read_only = self->features & BIT(VIRTIO_BLK_F_RO);
	target->block_size = SECTOR;
	if (self->features & BIT(VIRTIO_BLK_F_BLK_SIZE))
		target->block_size = CORE_MAX(SECTOR, message.config.blk_size);
	return 0;
}

/* Keeping these records is part of a server's cost under QEMU, so it is part of the measurement. */
static void share_inflight(struct vhost_target *self)
{
	struct {
		uint64_t size, offset;
		uint16_t queues, ring_size;
		uint32_t padding;
	} area = { .queues = self->target.shape.queues, .ring_size = self->ring_size };
	CORE_AUTO_CLOSE int fd = -1;

	perf_link_get(&self->link, PERF_LINK_GET_INFLIGHT_FD, &area, sizeof(area), &fd);
	if (fd >= 0)
		perf_link_set(&self->link, PERF_LINK_SET_INFLIGHT_FD, &area, sizeof(area), fd);
}

static int negotiate(struct vhost_target *self)
{
	const uint64_t needed =
		F_PROTOCOL_FEATURES | BIT(VIRTIO_F_VERSION_1) | BIT(VIRTIO_RING_F_INDIRECT_DESC);
	const uint64_t wanted = needed | BIT(VIRTIO_BLK_F_FLUSH) | BIT(VIRTIO_BLK_F_BLK_SIZE) |
				BIT(VIRTIO_BLK_F_RO) | BIT(VIRTIO_BLK_F_MQ) |
				(self->target.shape.discards ? BIT(VIRTIO_BLK_F_DISCARD) : 0) |
				(self->interrupts ? BIT(VIRTIO_RING_F_EVENT_IDX) : 0);
	struct perf_link *link = &self->link;
	uint64_t protocol = 0;

	self->features = perf_link_get_u64(link, PERF_LINK_GET_FEATURES) & wanted;
	if ((self->features & needed) == needed)
		protocol = perf_link_get_u64(link, PERF_LINK_GET_PROTOCOL_FEATURES) &
			   (PROTOCOL_MQ | PROTOCOL_REPLY_ACK | PROTOCOL_CONFIG | PROTOCOL_INFLIGHT);
	if (link->rc == 0 && !(protocol & PROTOCOL_CONFIG))
		return core_fail(-ENOTSUP,
				 "%s: the server lacks virtio 1, indirect descriptors or "
				 "GET_CONFIG; give the socket of a vhost-user-blk disk",
				 link->path);
	perf_link_set_u64(link, PERF_LINK_SET_PROTOCOL_FEATURES, protocol, -1);
	link->acknowledged = protocol & PROTOCOL_REPLY_ACK;
	perf_link_set(link, PERF_LINK_SET_OWNER, NULL, 0, -1);
	int rc = read_config(self);

	if (rc < 0)
		return rc;
	perf_link_set_u64(link, PERF_LINK_SET_FEATURES, self->features, -1);
	if (protocol & PROTOCOL_INFLIGHT)
		share_inflight(self);
	return link->rc;
}

static int share_memory(struct vhost_target *self)
{
	const struct perf_shape *shape = &self->target.shape;
	CORE_AUTO_CLOSE int fd = memfd_create("ferrule-perf-guest", MFD_CLOEXEC);
	void *memory = MAP_FAILED;

	self->commands_at =
		core_align_up(vring_size(self->ring_size, core_page_size()), core_page_size());
	self->buffers_at = self->commands_at +
			   core_align_up(shape->depth * sizeof(struct command), core_page_size());
	self->queue_size = self->buffers_at +
			   core_align_up((size_t)shape->depth * shape->io_size, core_page_size());
	self->memory_size = core_align_up(shape->queues * self->queue_size, MEMORY_ALIGN);
	if (fd >= 0 && ftruncate(fd, (off_t)self->memory_size) == 0)
		memory = mmap(NULL, self->memory_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (memory == MAP_FAILED)
		return core_fail(-ENOMEM, "%s: no memory to share: %m; lower -q or -o",
				 self->target.name);
	self->memory = memory;

	struct {
		uint32_t count, padding;
		uint64_t guest_address, size, user_address, file_offset;
	} table = { .count = 1, .size = self->memory_size, .user_address = (uintptr_t)memory };

	perf_link_set(&self->link, PERF_LINK_SET_MEM_TABLE, &table, sizeof(table), fd);
	return self->link.rc;
}

static int target_check(struct perf_target *target)
{
	return perf_link_check(&vhost_target_of(target)->link);
}

static void target_destroy(struct perf_target *target)
{
	struct vhost_target *self = vhost_target_of(target);

	core_close(&self->link.fd);
	if (self->memory)
		munmap(self->memory, self->memory_size);
	free(self);
}

static const struct perf_target_ops ops = {
	.open = queue_open,
	.close = queue_close,
	.check = target_check,
	.destroy = target_destroy,
	.submit = queue_submit,
	.reap = queue_reap,
};

int perf_vhost_create(const char *path, const struct perf_shape *shape,
		      const struct perf_vhost_options *options, struct perf_target **target)
{
	if (shape->depth > RING_SIZE_MAX)
		return core_fail(-EINVAL, "%s: a ring holds %u requests; lower -q and add --queues",
				 path, RING_SIZE_MAX);
	struct vhost_target *self = malloc(sizeof(*self));

	if (!self)
		return core_fail(-ENOMEM, "out of memory");
	*self = (struct vhost_target){
		.target = { .ops = &ops, .name = path, .shape = *shape },
		.interrupts = options->interrupts,
		.ring_size = RING_SIZE_MIN,
	};
	while (self->ring_size < shape->depth)
		self->ring_size *= 2;
	int rc = perf_link_connect(&self->link, path, options);

	if (rc == 0)
		rc = negotiate(self);
	if (rc == 0)
		rc = share_memory(self);
	if (rc < 0) {
		target_destroy(&self->target);
		return rc;
	}
	*target = &self->target;
	return 0;
}
