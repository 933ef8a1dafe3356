#include "vhost/device.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "vhost/dirty_log.h"

void vhost_device_init(struct vhost_device *device, const struct vhost_controller_info *disk,
		       struct core_ratelimit *log_limit, int socket)
{
	struct ucred peer = { 0 };

	getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof peer });
	*device = (struct vhost_device){
		.front_end = peer.pid,
		.disk = disk,
		.log_limit = log_limit,
		.socket = socket,
		.copy = disk->copy,
		.back_channel = -1,
		.numa_node = -1,
	};
}

/* In the SIGBUS handler. */
static void lose_memory(void *arg)
{
	struct vhost_device *device = arg;

	device->memory_lost = true;
	shutdown(device->socket, SHUT_RDWR);
}

int vhost_device_map(struct vhost_device *device, int fd, uint64_t offset, uint64_t size,
		     struct core_dma_region **region)
{
	return core_dma_map_shared(fd, device->front_end, offset, size, lose_memory, device,
				   region);
}

bool vhost_device_is_read_only(const struct vhost_device *device)
{
	struct bdev_info info = { 0 };

	if (device->bdev)
		bdev_get_info(device->bdev, &info);
	return device->disk->read_only || info.read_only;
}

int vhost_device_get_ring(struct vhost_device *device, unsigned index, struct vhost_vring **ring)
{
	if (index >= VHOST_MAX_QUEUES)
		return core_fail(-EINVAL, "queue %u is past the limit of %d; use fewer", index,
				 VHOST_MAX_QUEUES);
	if ((*ring = device->rings[index]))
		return 0;
	if (!(*ring = core_alloc_lines(sizeof **ring)))
		return core_fail(-ENOMEM, "out of memory");
	(*ring)->kick_fd = (*ring)->call_fd = (*ring)->error_fd = -1;
	device->rings[index] = *ring;
	if (index >= device->ring_end)
		device->ring_end = index + 1;
	return 0;
}

static void *locate(const struct vhost_device *device, uint64_t address, uint64_t size,
		    unsigned alignment)
{
	void *host = vhost_memory_from_user(device->memory, address, size);

	return (uintptr_t)host % alignment ? NULL : host;
}

/* Returns false if the ring is not in guest memory. */
static bool describe_ring(const struct vhost_device *device, const struct vhost_vring *ring,
			  struct vhost_queue_setup *setup)
{
	const struct vhost_ring_addresses *at = &ring->addresses;
	uint8_t copy = device->copy ? BDEV_IO_COPY : 0;
	/* A guest that cannot flush relies on each write being durable. */
	uint8_t durable = device->features & VHOST_BIT(VIRTIO_BLK_F_FLUSH) ? 0 : BDEV_IO_FUA;

	*setup = (struct vhost_queue_setup){
		.ring.desc = locate(device, at->desc, VHOST_DESC_BYTES(ring->size),
				    VRING_DESC_ALIGN_SIZE),
		.ring.avail = locate(device, at->avail, VHOST_AVAIL_BYTES(ring->size),
				     VRING_AVAIL_ALIGN_SIZE),
		.ring.used = locate(device, at->used, VHOST_USED_BYTES(ring->size),
				    VRING_USED_ALIGN_SIZE),
		.ring.memory = device->memory,
		.ring.log = device->features & VHOST_BIT(VHOST_F_LOG_ALL) ? device->log : NULL,
		.ring.log_used = at->flags & VHOST_RING_LOG_USED,
		.ring.used_guest_address = at->used_for_log,
		.ring.event_idx = device->features & VHOST_BIT(VIRTIO_RING_F_EVENT_IDX),
		.policy.read_only = vhost_device_is_read_only(device),
		.policy.flags = { [BDEV_OP_READ] = copy,
				  [BDEV_OP_WRITE] = copy | durable,
				  [BDEV_OP_DISCARD] = durable,
				  [BDEV_OP_WRITE_ZEROES] = durable },
		.call_fd = ring->call_fd,
		.error_fd = ring->error_fd,
	};
	memcpy(setup->policy.serial, device->disk->serial, sizeof setup->policy.serial);
	return setup->ring.desc && setup->ring.avail && setup->ring.used;
}

static int make_next_queue(const struct vhost_device *device, struct vhost_vring *ring)
{
	return ring->next_queue ? 0
				: vhost_queue_create(ring->size, &device->disk->cpumask,
						     device->bdev, &ring->next_queue);
}

static void drop_next_queue(struct vhost_vring *ring)
{
	vhost_queue_free(ring->next_queue);
	ring->next_queue = NULL;
}

static void drop_own_inflight(struct vhost_vring *ring)
{
	core_dma_put(ring->own_inflight);
	ring->own_inflight = NULL;
}

int vhost_device_set_own_inflight(struct vhost_device *device, struct vhost_vring *ring, int fd)
{
	drop_own_inflight(ring);
	return fd < 0 ? 0
		      : vhost_device_map(device, fd, 0, vhost_inflight_region_size(ring->size),
					 &ring->own_inflight);
}

static int make_own_inflight(struct vhost_device *device, struct vhost_vring *ring)
{
	CORE_AUTO_CLOSE int fd = vhost_inflight_create(vhost_inflight_region_size(ring->size));

	return fd < 0 ? fd : vhost_device_set_own_inflight(device, ring, fd);
}

static bool has_late_blocks(const struct vhost_device *device)
{
	if (device->inflight)
		return vhost_inflight_has_late_blocks(
			device->inflight->addr, device->inflight_queues, device->inflight_entries);
	for (unsigned i = 0; i < VHOST_MAX_QUEUES; i++) {
		const struct vhost_vring *ring = device->rings[i];

		if (ring && ring->own_inflight &&
		    vhost_inflight_has_late_blocks(ring->own_inflight->addr, 1, ring->size))
			return true;
	}
	return false;
}

static int start_queue(struct vhost_device *device, unsigned index,
		       const struct vhost_queue_setup *setup)
{
	struct vhost_vring *ring = device->rings[index];
	struct vhost_queue_options options = {
		.disk = device->disk->name,
		.log_limit = device->log_limit,
		.index = index,
		.kick_fd = ring->kick_fd,
		.inflight_entries = device->inflight ? device->inflight_entries : ring->size,
		.own_inflight = ring->own_inflight ? ring->own_inflight->addr : NULL,
		.handle = device->handle,
		.memory_lost = &device->memory_lost,
		.status = &ring->status,
		.coalescing = device->coalescing,
		.poll_mode = device->poll_mode,
	};

	if (device->inflight && index >= device->inflight_queues)
		return core_fail(-EINVAL, "the inflight area is for only %u queues",
				 device->inflight_queues);
	if (device->inflight)
		options.inflight =
			(void *)((char *)device->inflight->addr +
				 index * vhost_inflight_region_size(device->inflight_entries));
	/* Before any queue runs: a write on any of them may share a block with a late one. */
	if (!device->has_run && has_late_blocks(device))
		bdev_handle_expect_late_blocks(device->handle, core_clock());

	int rc = make_next_queue(device, ring)
			 ?: vhost_queue_start(ring->next_queue, &options, setup);

	if (rc == 0) {
		ring->queue = ring->next_queue;
		ring->next_queue = NULL;
	}
	return rc;
}

static void stop_queue(struct vhost_vring *ring)
{
	drop_next_queue(ring);
	if (ring->queue)
		ring->base = vhost_queue_stop(ring->queue);
	ring->queue = NULL;
}

void vhost_device_stop_ring(struct vhost_vring *ring)
{
	stop_queue(ring);
	core_close(&ring->kick_fd);
	drop_own_inflight(ring);
}

/* With `may_wait`, a ring that is not in guest memory waits for the memory to come back. */
static int apply_ring(struct vhost_device *device, unsigned index, bool may_wait)
{
	struct vhost_vring *ring = device->rings[index];
	struct vhost_queue_setup setup;
	int rc = 0;

	if (!ring)
		return 0;

	bool enabled = ring->enabled || !(device->features & VHOST_BIT(VHOST_F_PROTOCOL_FEATURES));
	bool started = enabled && ring->kick_fd >= 0 && ring->size && ring->has_addresses &&
		       device->memory;

	device->has_guest |= started;
	/* Now, for the record, even if the ring must wait. */
	if (started && device->is_stored && !device->inflight && !ring->own_inflight)
		rc = make_own_inflight(device, ring);
	if (rc < 0 || !started || !device->bdev) {
		stop_queue(ring);
	} else if (device->is_held) {
		rc = make_next_queue(device, ring);
	} else if (!describe_ring(device, ring, &setup)) {
		stop_queue(ring);
		if (!may_wait)
			rc = core_fail(-EFAULT,
				       "its ring is misaligned, or not in shared guest memory");
	} else if (ring->queue) {
		vhost_queue_update(ring->queue, &setup);
	} else if (vhost_admit(device) && (rc = start_queue(device, index, &setup)) == 0) {
		device->has_run = true;
		/*
		 * QEMU ignores news while its device is stopped, and does not read the size again
		 * when it reconnects or its guest reboots.
		 */
		device->announced_size = device->read_size;
	}
	if (!device->is_held) /* its ring may change while the guest waits */
		drop_next_queue(ring);
	return rc < 0 ? core_fail(rc, "queue %u cannot start: %s", index, core_error()) : 0;
}

int vhost_device_apply_ring(struct vhost_device *device, unsigned index)
{
	return apply_ring(device, index, false);
}

int vhost_device_apply(struct vhost_device *device)
{
	int result = 0;

	/* Go on after a failure: no ring may be left on what the caller is about to free. */
	for (unsigned i = 0; i < VHOST_MAX_QUEUES; i++)
		result = apply_ring(device, i, true) ?: result;
	return result;
}

/* Maps for DMA the regions that `known` lacks. If the device cannot take one, all I/O is copied. */
static void map_regions(struct vhost_device *device, const struct vhost_memory *memory,
			const struct vhost_memory *known)
{
	for (unsigned i = 0; memory && !device->copy && i < memory->count; i++) {
		struct core_dma_region *dma = memory->regions[i].dma;

		if (vhost_memory_holds(known, dma) || bdev_handle_map(device->handle, dma) == 0)
			continue;
		device->copy = true;
		if (core_ratelimit_pass(device->log_limit))
			core_log(CORE_LOG_WARNING, "disk %s: copying all data, which is slower: %s",
				 device->disk->name, core_error());
	}
}

static void retire_memory(struct vhost_device *device, struct vhost_memory *memory)
{
	for (unsigned i = 0; memory && i < memory->count; i++)
		if (!vhost_memory_holds(device->memory, memory->regions[i].dma))
			bdev_handle_unmap(device->handle, memory->regions[i].dma);
	vhost_memory_free(memory);
}

static void pause_queues(struct vhost_device *device)
{
	for (unsigned i = 0; i < VHOST_MAX_QUEUES; i++)
		if (device->rings[i] && device->rings[i]->queue)
			vhost_queue_pause(device->rings[i]->queue);
}

int vhost_device_set_memory(struct vhost_device *device, struct vhost_memory *memory)
{
	struct vhost_memory *old = device->memory;
	bool shrinks = false;

	for (unsigned i = 0; old && i < old->count; i++)
		shrinks |= !vhost_memory_holds(memory, old->regions[i].dma);
	map_regions(device, memory, old);
	if (shrinks)
		pause_queues(device); /* a request in flight may be using any region */
	device->memory = memory;

	int rc = vhost_device_apply(device);

	retire_memory(device, old);
	return rc;
}

void vhost_device_recover(struct vhost_device *device)
{
	for (unsigned i = 0; i < VHOST_MAX_QUEUES; i++) {
		struct vhost_vring *ring = device->rings[i];
		struct vhost_queue_setup setup;

		if (!ring || ring->kick_fd < 0 || !ring->has_addresses || !device->memory ||
		    !describe_ring(device, ring, &setup))
			continue;
		/* The record has the base from which the ring first started. */
		ring->base = __atomic_load_n(&setup.ring.used->idx, __ATOMIC_RELAXED);
		/* Completions are shown before they are logged. */
		if (setup.ring.log && setup.ring.log_used)
			vhost_dirty_log_mark(setup.ring.log, setup.ring.used_guest_address,
					     VHOST_USED_BYTES(ring->size));
	}
}

/* A front end that has no back channel, or does not read it, learns the size when it next asks. */
static void announce_config_change(const struct vhost_device *device)
{
	struct vhost_header header = { VHOST_BACKEND_CONFIG_CHANGE, VHOST_FLAG_VERSION, 0 };

	if (device->back_channel >= 0)
		send(device->back_channel, &header, sizeof header, MSG_DONTWAIT | MSG_NOSIGNAL);
}

int vhost_device_refresh(struct vhost_device *device)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *last = device->bdev;
	struct bdev_info info;

	if (device->is_held) /* its predecessor has let go */
		vhost_device_recover(device);
	device->is_held = false;
	if (!(device->bdev = bdev_handle_get_bdev(device->handle)))
		return 0;
	bdev_get_info(device->bdev, &info);
	device->numa_node = info.numa_node;
	if (last && info.size != device->announced_size)
		announce_config_change(device);
	device->announced_size = info.size;
	vhost_admission_follow_move(device);
	vhost_admission_note_cut(device);
	return device->bdev != last || vhost_admission_is_due(&device->admission)
		       ? vhost_admission_retry(device)
		       : 0;
}

bool vhost_device_has_unannounced_size(const struct vhost_device *device)
{
	struct bdev_info info = { 0 };

	if (device->bdev)
		bdev_get_info(device->bdev, &info);
	return info.size != device->announced_size;
}

void vhost_device_describe(struct vhost_device *device, struct virtio_blk_config *config)
{
	struct bdev_info info;

	bdev_get_info(device->bdev, &info);
	device->read_size = device->announced_size = info.size;
	if (device->disk->emulate_512) {
		/* A discard of less than a real block frees nothing. */
		info.discard_granularity = CORE_MAX(info.discard_granularity, info.block_size);
		info.block_size = BDEV_SECTOR_SIZE;
	}
	vhost_blk_describe(&info, config);
}

void vhost_device_reset(struct vhost_device *device)
{
	for (unsigned i = 0; i < VHOST_MAX_QUEUES; i++) {
		struct vhost_vring *ring = device->rings[i];

		if (!ring)
			continue;
		vhost_device_stop_ring(ring);
		core_close(&ring->call_fd);
		core_close(&ring->error_fd);
		ring->size = ring->base = 0;
		ring->enabled = ring->has_addresses = false;
	}
	core_dma_put(device->inflight);
	device->inflight = NULL;
}

void vhost_device_shut_down(struct vhost_device *device)
{
	vhost_device_reset(device);
	vhost_admission_end(&device->admission);
	vhost_device_set_memory(device, NULL);
	core_dma_put(device->log);
	core_close(&device->back_channel);
}

void vhost_device_release(struct vhost_device *device)
{
	for (unsigned i = 0; i < VHOST_MAX_QUEUES; i++)
		free(device->rings[i]);
	bdev_put(device->bdev);
}

void vhost_device_get_info(struct vhost_device *device, struct vhost_session_info *info)
{
	info->pid = device->front_end;
	info->wait_cause = device->admission.cause;
	for (unsigned i = 0; i < VHOST_MAX_QUEUES; i++) {
		const struct vhost_vring *ring = device->rings[i];

		if (!ring)
			continue;
		info->queues++;
		info->running += ring->status.running;
		info->in_flight += ring->status.in_flight;
	}
}
