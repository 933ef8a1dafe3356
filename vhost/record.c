#include "vhost/record.h"

#define REGION_SIZE (8 + sizeof(struct vhost_region_description))

/* `fd` may be -1. */
static int put(const struct vhost_recorder *recorder, enum vhost_request_type request,
	       const union vhost_payload *payload, size_t size, int fd)
{
	struct vhost_message message = {
		.header = { request, VHOST_FLAG_VERSION, size },
		.payload = *payload,
		.fds = { fd },
		.fd_count = fd >= 0,
	};

	return recorder->message(recorder->arg, &message, false);
}

static int put_u64(const struct vhost_recorder *recorder, enum vhost_request_type request,
		   uint64_t value, int fd)
{
	return put(recorder, request, &(union vhost_payload){ .u64 = value }, sizeof value, fd);
}

static int put_state(const struct vhost_recorder *recorder, enum vhost_request_type request,
		     unsigned index, unsigned number)
{
	union vhost_payload payload = { .state = { index, number } };

	return put(recorder, request, &payload, sizeof payload.state, -1);
}

static int put_memory(const struct vhost_memory *memory, const struct vhost_recorder *recorder)
{
	int rc = 0;

	for (unsigned i = 0; memory && i < memory->count && rc == 0; i++) {
		const struct vhost_region *region = &memory->regions[i];
		union vhost_payload payload = { .memory.regions = { {
							.guest_address = region->guest_address,
							.size = region->size,
							.user_address = region->user_address,
						} } };
		int fd = core_dma_get_file(region->dma, &payload.memory.regions[0].file_offset);

		rc = put(recorder, VHOST_ADD_MEM_REG, &payload, REGION_SIZE, fd);
	}
	return rc;
}

static int put_log(struct core_dma_region *log, const struct vhost_recorder *recorder)
{
	union vhost_payload payload = { .log.size = log->size };
	int fd = core_dma_get_file(log, &payload.log.offset);

	return put(recorder, VHOST_SET_LOG_BASE, &payload, sizeof payload.log, fd);
}

static int put_inflight(const struct vhost_device *device, const struct vhost_recorder *recorder)
{
	union vhost_payload payload = { .inflight = { .size = device->inflight->size,
						      .queue_count = device->inflight_queues,
						      .queue_size = device->inflight_entries } };
	int fd = core_dma_get_file(device->inflight, &payload.inflight.offset);

	return put(recorder, VHOST_SET_INFLIGHT_FD, &payload, sizeof payload.inflight, fd);
}

static int put_ring(const struct vhost_vring *ring, unsigned index,
		    const struct vhost_recorder *recorder)
{
	const int fds[][2] = { { VHOST_SET_VRING_CALL, ring->call_fd },
			       { VHOST_SET_VRING_ERR, ring->error_fd },
			       { VHOST_SET_VRING_KICK, ring->kick_fd } };
	int rc = put_state(recorder, VHOST_SET_VRING_BASE, index, ring->base)
			 ?: put_state(recorder, VHOST_SET_VRING_ENABLE, index, ring->enabled);

	if (rc == 0 && ring->size)
		rc = put_state(recorder, VHOST_SET_VRING_NUM, index, ring->size);
	if (rc == 0 && ring->has_addresses)
		rc = put(recorder, VHOST_SET_VRING_ADDR,
			 &(union vhost_payload){ .addresses = ring->addresses },
			 sizeof ring->addresses, -1);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(fds) && rc == 0; i++)
		if (fds[i][1] >= 0)
			rc = put_u64(recorder, fds[i][0], index, fds[i][1]);
	if (rc == 0 && ring->own_inflight)
		rc = put_u64(recorder, VHOST_SET_OWN_INFLIGHT, index,
			     core_dma_get_file(ring->own_inflight, &(uint64_t){ 0 }));
	return rc;
}

int vhost_device_record(const struct vhost_device *device, const struct vhost_recorder *recorder)
{
	int rc = put_u64(recorder, VHOST_SET_FEATURES, device->features, -1)
			 ?: put_memory(device->memory, recorder);

	if (rc == 0 && device->log)
		rc = put_log(device->log, recorder);
	if (rc == 0 && device->inflight)
		rc = put_inflight(device, recorder);
	if (rc == 0 && device->back_channel >= 0)
		rc = put(recorder, VHOST_SET_BACKEND_REQ_FD, &(union vhost_payload){ 0 }, 0,
			 device->back_channel);
	for (unsigned i = 0; i < VHOST_MAX_QUEUES && rc == 0; i++)
		if (device->rings[i])
			rc = put_ring(device->rings[i], i, recorder);
	return rc;
}
