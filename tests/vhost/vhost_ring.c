/* Rings, virtio-blk requests, inflight records and the dirty log, on plain memory. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/harness/unit.h"
#include "vhost/blk.h"
#include "vhost/dirty_log.h"

#define SIZE 16
#define BASE 0x100000ULL /* the guest's address of `heap` */
#define SEAM 0x4003	 /* where its two regions meet */
#define NEXT VRING_DESC_F_NEXT
#define WRITE VRING_DESC_F_WRITE

/* All that outlives a server. */
static struct shared {
	struct vring_desc desc[SIZE];
	uint16_t avail[2 + SIZE + 1];
	_Alignas(4) uint16_t used[2 + 4 * SIZE + 1];
	_Alignas(64) char inflight[512];
	char heap[0x10000];
} *guest;

static struct vhost_memory *memory;
static struct vhost_ring ring;
static struct vhost_chain *chains[VHOST_RING_BATCH];
static const struct vhost_blk_policy policy;

#define AVAIL(shared) ((struct vring_avail *)(shared)->avail)
#define USED(shared) ((struct vring_used *)(shared)->used)

static int start_ring(struct vhost_ring *which, struct shared *shared, bool event_idx)
{
	struct vhost_ring_setup setup = { shared->desc, AVAIL(shared), USED(shared), memory,
					  .event_idx = event_idx };

	return vhost_ring_init(which, SIZE, sizeof(struct vhost_blk_request))
		       ?: vhost_ring_start(which, &setup, (void *)shared->inflight, SIZE);
}

/* A new guest, whose ring has reached `index`. */
static void boot(uint16_t index, bool event_idx)
{
	if (!guest) {
		guest = mmap(NULL, sizeof *guest, PROT_READ | PROT_WRITE,
			     MAP_SHARED | MAP_ANONYMOUS, -1, 0);
		memory = vhost_memory_clone(NULL, 2);
		vhost_memory_add(memory, &(struct vhost_region){ .guest_address = BASE + SEAM,
								 .size = sizeof guest->heap - SEAM,
								 .host = guest->heap + SEAM });
		vhost_memory_add(memory, &(struct vhost_region){ .guest_address = BASE,
								 .size = SEAM,
								 .host = guest->heap });
	}
	vhost_ring_release(&ring);
	memset(guest, 0, sizeof *guest);
	AVAIL(guest)->idx = USED(guest)->idx = index;
	CU_ASSERT_EQUAL_FATAL(start_ring(&ring, guest, event_idx), 0);
}

static void offer(uint16_t head)
{
	AVAIL(guest)->ring[AVAIL(guest)->idx++ % SIZE] = head;
}

static void offer_status_alone(uint16_t head)
{
	guest->desc[head] = (struct vring_desc){ BASE + head, 1, WRITE, 0 };
	offer(head);
}

static struct vhost_blk_request *request_of(struct vhost_chain *chain)
{
	return CORE_CONTAINER_OF(chain, struct vhost_blk_request, chain);
}

/* Cuts `size` bytes at `at`, of which the first `readable` are, into random descriptors. */
static unsigned cut(struct vring_desc *table, unsigned most, uint64_t at, uint32_t readable,
		    uint32_t size)
{
	unsigned count = 0;

	for (uint32_t done = 0, length; done < size; done += length, count++) {
		uint32_t left = (done < readable ? readable : size) - done;

		length = count + 2 >= most || unit_random(3) == 0
				 ? left
				 : unit_random(CORE_MIN(left, 700) + 1);
		table[count] = (struct vring_desc){ at + done, length,
						    (done + length < size ? NEXT : 0) |
							    (done < readable ? 0 : WRITE),
						    count + 1 };
	}
	return count;
}

UNIT_TEST(test_a_request_means_the_same_however_it_is_cut)
{
	boot(65000, false);
	for (int round = 0; round < 3000; round++) {
		bool write = unit_random(2), indirect = unit_random(2);
		uint32_t length = 512 * (1 + unit_random(8)), at = SEAM - 5000 + unit_random(5100);
		struct virtio_blk_outhdr header = { .type = write,
						    .sector = unit_random(1ULL << 55) };
		struct vring_desc table[64];
		unsigned count = cut(table, indirect ? 64 : SIZE, BASE + at,
				     sizeof header + write * length, sizeof header + length + 1);

		memcpy(guest->heap + at, &header, sizeof header);
		memcpy(indirect ? guest->heap + 0x8001 : (char *)guest->desc, table,
		       count * sizeof *table);
		if (indirect)
			guest->desc[0] = (struct vring_desc){ BASE + 0x8001, count * sizeof *table,
							      VRING_DESC_F_INDIRECT, 0 };
		offer(0);
		CU_ASSERT_EQUAL_FATAL(vhost_ring_take(&ring, chains), 1);

		struct vhost_blk_request *request = request_of(chains[0]);
		const char *next = guest->heap + at + sizeof header;

		CU_ASSERT_EQUAL_FATAL(vhost_blk_parse(request, &policy), VHOST_BLK_SUBMIT);
		CU_ASSERT(request->io.op == (write ? BDEV_OP_WRITE : BDEV_OP_READ));
		CU_ASSERT(request->io.offset == header.sector * 512 &&
			  request->io.length == length);
		for (unsigned i = 0; i < request->io.iov_count;
		     next += request->io.iov[i++].iov_len)
			CU_ASSERT(request->io.iov[i].iov_base == next &&
				  request->io.iov[i].iov_len > 0);
		CU_ASSERT(next == guest->heap + at + sizeof header + length &&
			  next == (char *)request->chain.status);
		vhost_blk_complete(request, &ring, VIRTIO_BLK_S_OK);
		vhost_ring_publish(&ring);
		CU_ASSERT_EQUAL(USED(guest)->idx, AVAIL(guest)->idx);
		CU_ASSERT_EQUAL(USED(guest)->ring[(65000 + round) % SIZE].len,
				write ? 1 : length + 1);
	}
}

UNIT_TEST(test_an_indirect_table_may_cross_regions)
{
	const struct vring_desc table[] = { { BASE, 16, NEXT, 1 }, { BASE + 16, 1, WRITE, 0 } };

	boot(0, false);
	memcpy(guest->heap + SEAM - 20, table, sizeof table);
	guest->desc[0] =
		(struct vring_desc){ BASE + SEAM - 20, sizeof table, VRING_DESC_F_INDIRECT, 0 };
	offer(0);
	CU_ASSERT_EQUAL_FATAL(vhost_ring_take(&ring, chains), 1);
	CU_ASSERT(chains[0]->header == guest->heap &&
		  (char *)chains[0]->status == guest->heap + 16);
}

UNIT_TEST(test_a_malformed_chain_breaks_the_ring_after_the_good_ones_before_it)
{
	static const struct vring_desc bad[][2] = {
		{ { BASE, 16, NEXT, 0 } },
		{ { BASE, 0, NEXT, 0 } },
		{ { BASE, 16, NEXT, SIZE } },
		{ { BASE, 16, 0, 0 } },
		{ { BASE - 1, 1, WRITE, 0 } },
		{ { BASE + 0xffff, 2, WRITE, 0 } },
		{ { -1ULL, 2, WRITE, 0 } },
		{ { BASE, 1, WRITE | NEXT, 1 }, { BASE, 16, 0, 0 } },
		{ { BASE, 0, VRING_DESC_F_INDIRECT, 0 } },
		{ { BASE, 24, VRING_DESC_F_INDIRECT, 0 } },
		{ { 0, 48, VRING_DESC_F_INDIRECT, 0 } },
	};

	for (size_t i = 0; i < CORE_ARRAY_SIZE(bad); i++) {
		boot(0, false);
		offer_status_alone(5);
		memcpy(guest->desc, bad[i], sizeof bad[i]);
		offer(0);
		offer_status_alone(6);
		CU_ASSERT_EQUAL(vhost_ring_take(&ring, chains), 1);
		CU_ASSERT(ring.broken && ring.avail_next == 1 &&
			  vhost_ring_take(&ring, chains) == 0);
	}
}

UNIT_TEST(test_bad_indexes_break_the_ring)
{
	boot(7, false);
	AVAIL(guest)->idx += SIZE + 1;
	CU_ASSERT(vhost_ring_take(&ring, chains) == 0 && ring.broken);
	boot(7, false);
	offer(SIZE);
	CU_ASSERT(vhost_ring_take(&ring, chains) == 0 && ring.broken);
	boot(7, false);
	offer_status_alone(3);
	offer(3);
	CU_ASSERT(vhost_ring_take(&ring, chains) == 1 && ring.broken);
}

UNIT_TEST(test_event_index_interrupts_only_when_it_is_passed)
{
	boot(65530, true);
	for (int round = 0; round < 500; round++) {
		unsigned count = 1 + unit_random(SIZE), ahead = unit_random(2 * SIZE);
		uint16_t *used_event = &guest->avail[2 + SIZE],
			 *avail_event = &guest->used[2 + 4 * SIZE];

		*used_event = USED(guest)->idx + ahead;
		for (unsigned head = 0; head < count; head++)
			offer_status_alone(head);
		CU_ASSERT_EQUAL_FATAL(vhost_ring_take(&ring, chains), count);
		for (unsigned i = 0; i < count; i++)
			vhost_ring_complete(&ring, chains[i], 1);
		CU_ASSERT_EQUAL(vhost_ring_publish(&ring), ahead < count);
		vhost_ring_want_kicks(&ring, round % 2);
		CU_ASSERT_EQUAL(
			vring_need_event(*avail_event, AVAIL(guest)->idx + 1, AVAIL(guest)->idx),
			round % 2);
	}
}

static const uint16_t offered[] = { 9, 2, 14, 5, 0, 7 };
#define FIRST_INDEX 65533

/* Completes out of order, in two batches, and takes more in between. */
static void serve_until_killed(void)
{
	unsigned count;

	AVAIL(guest)->idx = FIRST_INDEX + 4 - 65536;
	count = vhost_ring_take(&ring, chains);
	vhost_ring_complete(&ring, chains[3], 1);
	vhost_ring_complete(&ring, chains[0], 1);
	vhost_ring_complete(&ring, chains[2], 1);
	vhost_ring_publish(&ring);
	AVAIL(guest)->idx += 2;
	count += vhost_ring_take(&ring, chains);
	vhost_ring_complete(&ring, chains[1], 1);
	vhost_ring_publish(&ring);
	_exit(count != CORE_ARRAY_SIZE(offered));
}

/* A successor must take, in order, exactly the requests that the guest has not been shown. */
static void check_successor(void)
{
	static struct shared copy;
	struct vhost_chain *taken[2 * VHOST_RING_BATCH];
	struct vhost_ring successor;
	bool shown[SIZE] = { 0 };
	unsigned count, next = 0;

	memcpy(&copy, guest, offsetof(struct shared, heap));
	AVAIL(&copy)->idx = (uint16_t)(FIRST_INDEX + CORE_ARRAY_SIZE(offered));
	for (uint16_t i = FIRST_INDEX; i != USED(&copy)->idx; i++)
		shown[USED(&copy)->ring[i % SIZE].id] = true;
	CU_ASSERT_EQUAL_FATAL(start_ring(&successor, &copy, false), 0);
	count = vhost_ring_take(&successor, taken);
	count += vhost_ring_take(&successor, taken + count);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(offered); i++)
		if (!shown[offered[i]])
			CU_ASSERT(next < count && taken[next++]->head == offered[i]);
	CU_ASSERT(next == count && !successor.broken);
	vhost_ring_release(&successor);
}

UNIT_TEST(test_a_crash_after_any_instruction_loses_and_repeats_nothing)
{
	static struct shared last;
	unsigned states = 0;
	int status;

	if (ptrace(PTRACE_CONT, getpid(), NULL, NULL) < 0 && errno == ENOSYS) {
		printf("skipped: qemu-user has no ptrace ");
		return;
	}
	boot(FIRST_INDEX, false);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(offered); i++)
		offer_status_alone(offered[i]);

	pid_t server = fork();

	if (server == 0) {
		if (ptrace(PTRACE_TRACEME, 0, NULL, NULL) < 0 || raise(SIGSTOP) != 0)
			_exit(2);
		serve_until_killed();
	}
	while (waitpid(server, &status, 0) == server && WIFSTOPPED(status)) {
		if (memcmp(&last, guest, offsetof(struct shared, heap)) != 0) {
			memcpy(&last, guest, offsetof(struct shared, heap));
			check_successor();
			states++;
		}
		ptrace(USED(guest)->idx == (uint16_t)(FIRST_INDEX + 4) &&
				       ((struct vhost_inflight_region *)guest->inflight)
						       ->used_index == USED(guest)->idx
			       ? PTRACE_CONT
			       : PTRACE_SINGLESTEP,
		       server, NULL, NULL);
	}
	CU_ASSERT(status == 0 && states > 25);
}

UNIT_TEST(test_a_corrupt_inflight_area_is_refused_or_stays_in_bounds)
{
	for (int round = 0; round < 500; round++) {
		struct vhost_inflight_region *region;
		struct vhost_ring successor;

		boot(3, false);
		region = (void *)guest->inflight;
		unit_random_fill(&region->last_batch_head, sizeof guest->inflight - 12);
		region->used_index = unit_random(5);
		region->last_batch_head %= 2 * SIZE;

		int rc = start_ring(&successor, guest, false);

		CU_ASSERT(rc == -EINVAL || (rc == 0 && successor.replay_count <= SIZE));
		vhost_ring_release(&successor);
	}
}

UNIT_TEST(test_the_dirty_log_marks_exactly_the_pages_touched)
{
	for (int round = 0; round < 2000; round++) {
		uint8_t bits[8] = { 0 };
		struct core_dma_region log = { bits, sizeof bits };
		uint64_t start = unit_random(66 * 4096), size = 1 + unit_random(20 * 4096);
		bool fits = start + size <= 64 * 4096;

		CU_ASSERT_EQUAL(vhost_dirty_log_mark(&log, start, size), fits);
		for (uint64_t page = 0; fits && page < 64; page++)
			CU_ASSERT_EQUAL(bits[page / 8] >> page % 8 & 1,
					page * 4096 < start + size && (page + 1) * 4096 > start);
	}
}
