/*
 * A hostile guest against a ring. The input is the guest's memory, the inflight area, and a script
 * that takes, completes and publishes requests while it rewrites both.
 *
 * Each region is an allocation of its own, so that AddressSanitizer sees a byte outside it.
 */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/fuzz.h"
#include "vhost/blk.h"

#define SIZE 8
#define REGION 256UL /* small, so that a mutated address is often inside one */

enum { DESC, AVAIL, USED, INFLIGHT, LOW, HIGH, LOG, AREAS };

static const size_t sizes[AREAS] = {
	VHOST_DESC_BYTES(SIZE),
	VHOST_AVAIL_BYTES(SIZE),
	VHOST_USED_BYTES(SIZE),
	16 + 16 * SIZE,
	REGION,
	REGION,
	1,
};

static struct vhost_blk_request *held[SIZE];
static unsigned held_count;

static void take(struct vhost_ring *ring, bool read_only)
{
	const struct vhost_blk_policy policy = { .read_only = read_only };
	struct vhost_chain *chains[VHOST_RING_BATCH];
	unsigned count = vhost_ring_take(ring, chains);

	for (unsigned i = 0; i < count; i++) {
		struct vhost_blk_request *request =
			CORE_CONTAINER_OF(chains[i], struct vhost_blk_request, chain);
		int status = vhost_blk_parse(request, &policy);

		if (status != VHOST_BLK_SUBMIT) {
			vhost_blk_complete(request, ring, status);
			continue;
		}
		assert(held_count < SIZE);
		assert(!read_only || request->io.op == BDEV_OP_READ ||
		       request->io.op == BDEV_OP_FLUSH);
		held[held_count++] = request;
	}
}

static void complete(struct vhost_ring *ring, unsigned which)
{
	struct vhost_blk_request *request = held[which];
	uint64_t total = 0;

	for (unsigned i = 0; i < request->io.iov_count; i++) {
		assert(request->io.iov[i].iov_len > 0);
		memset(request->io.iov[i].iov_base, 1, request->io.iov[i].iov_len);
		total += request->io.iov[i].iov_len;
	}
	assert(request->io.op > BDEV_OP_WRITE || total == request->io.length);
	vhost_blk_complete(request, ring, VIRTIO_BLK_S_OK);
	held[which] = held[--held_count];
}

static void play(struct vhost_ring *ring, uint8_t *areas[AREAS], const uint8_t *script, size_t size)
{
	held_count = 0;
	for (; size >= 3; script += 3, size -= 3) {
		unsigned area = script[0] / 8 % AREAS;

		switch (script[0] % 8) {
		case 0:
			take(ring, script[1] & 1);
			break;
		case 1:
			if (held_count)
				complete(ring, script[1] % held_count);
			break;
		case 2:
			vhost_ring_publish(ring);
			vhost_ring_want_kicks(ring, script[1] & 1);
			break;
		case 3: /* offer a head, as a driver would */
			areas[AVAIL][4 + 2 * (areas[AVAIL][2]++ % SIZE)] = script[1] % SIZE;
			break;
		default:
			areas[area][script[1] % sizes[area]] = script[2];
		}
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct vhost_memory *memory = vhost_memory_clone(NULL, 2);
	uint8_t *areas[AREAS], choices = size ? data[0] : 0;
	struct vhost_ring ring;

	for (int i = 0; i < AREAS; i++)
		areas[i] = calloc(1, sizes[i]);
	/* A start that is valid, so that the script's few changes are the only faults. */
	for (unsigned i = 0; i < SIZE; i++) {
		struct vring_desc desc = { 64 * i, i % 3 == 2 ? 1 : 16,
					   i % 3 == 2 ? VRING_DESC_F_WRITE : VRING_DESC_F_NEXT,
					   i + 1 };

		((struct vring_desc *)areas[DESC])[i] = ((struct vring_desc *)areas[HIGH])[i] =
			desc;
	}
	((struct vring_desc *)areas[DESC])[SIZE - 1] =
		(struct vring_desc){ REGION, 48, VRING_DESC_F_INDIRECT, 0 };
	if (choices & 4 && size > sizes[INFLIGHT]) {
		size -= sizes[INFLIGHT];
		memcpy(areas[INFLIGHT], data + size, sizes[INFLIGHT]);
	}
	for (int i = LOW; i <= HIGH; i++)
		vhost_memory_add(memory,
				 &(struct vhost_region){ .guest_address = (i - LOW) * REGION,
							 .size = REGION,
							 .host = (char *)areas[i] });

	struct core_dma_region log = { areas[LOG], sizes[LOG] };
	struct vhost_ring_setup setup = {
		.desc = (void *)areas[DESC],
		.avail = (void *)areas[AVAIL],
		.used = (void *)areas[USED],
		.memory = memory,
		.log = choices & 1 ? &log : NULL,
		.log_used = true,
		.used_guest_address = (choices >> 3) * 2047,
		.event_idx = choices & 2,
	};

	if (vhost_ring_init(&ring, SIZE, sizeof(struct vhost_blk_request)) == 0 &&
	    vhost_ring_start(&ring, &setup, (void *)areas[INFLIGHT], SIZE) == 0 && size)
		play(&ring, areas, data + 1, size - 1);
	vhost_ring_release(&ring);
	vhost_memory_free(memory);
	for (int i = 0; i < AREAS; i++)
		free(areas[i]);
	return 0;
}
