#include "tests/bdev/bdev_support.h"

#include <stdlib.h>
#include <string.h>

#define DEPTH 8
#define MAX_LENGTH (384 * CORE_KIB)
#define MAX_SEGMENTS 160
#define ARENA_SIZE (MAX_LENGTH + (MAX_SEGMENTS + 1) * 2 * core_page_size())

void unit_disk_open(struct unit_disk *disk, const char *name, unsigned reactor)
{
	disk->bdev = bdev_find(name);
	CU_ASSERT_PTR_NOT_NULL_FATAL(disk->bdev);
	disk->reactor = core_reactor_at(CORE_MIN(reactor, core_reactor_count() - 1));
	bdev_get_info(disk->bdev, &disk->info);
	CU_ASSERT_EQUAL_FATAL(bdev_channel_open(disk->bdev, disk->reactor, &disk->channel), 0);
}

void unit_disk_close(struct unit_disk *disk)
{
	bdev_channel_close(disk->channel);
	bdev_put(disk->bdev);
}

static void mark_done(struct bdev_io *io)
{
	CORE_CONTAINER_OF(io, struct unit_request, io)->done = true;
}

static void submit(void *arg)
{
	struct unit_request *request = arg;

	bdev_submit(request->channel, &request->io);
	if (request->done)
		abort(); /* completion never runs inside submit */
}

void unit_disk_start(struct unit_disk *disk, struct unit_request *request)
{
	request->io.done = mark_done;
	request->channel = disk->channel;
	request->done = false;
	core_reactor_call(disk->reactor, submit, request);
}

int unit_disk_finish(struct unit_request *request)
{
	UNIT_AWAIT(request->done);
	return request->io.status;
}

int unit_disk_do(struct unit_disk *disk, enum bdev_op op, uint64_t offset, uint64_t length,
		 void *buffer, unsigned flags)
{
	struct iovec iov = { buffer, length };
	struct unit_request request = { .io = {
						.op = op,
						.offset = offset,
						.length = length,
						.flags = flags | (buffer ? BDEV_IO_COPY : 0),
						.iov = &iov,
						.iov_count = buffer != NULL,
					} };

	unit_disk_start(disk, &request);
	return unit_disk_finish(&request);
}

struct trial {
	struct unit_request request;
	struct iovec iov[MAX_SEGMENTS];
};

/* Scatters the request over `arena`, in pieces aligned to pages, sectors, words or nothing. */
static void scatter(struct trial *trial, uint8_t *arena)
{
	static const unsigned grains[] = { 4096, 4096, 512, 4, 1 };
	struct bdev_io *io = &trial->request.io;
	uint64_t grain = grains[unit_random(CORE_ARRAY_SIZE(grains))];
	uint64_t pieces = 1 + unit_random(unit_random(2) ? 3 : MAX_SEGMENTS);
	uint64_t left = io->length, at = 0;

	io->iov = trial->iov;
	for (io->iov_count = 0; left > 0; io->iov_count++) {
		uint64_t length = core_align_up(1 + unit_random(2 * io->length / pieces), grain);

		if (length > left || io->iov_count == MAX_SEGMENTS - 1)
			length = left;
		at = core_align_up(at + unit_random(core_page_size()), grain);
		trial->iov[io->iov_count] = (struct iovec){ arena + at, length };
		at += length;
		left -= length;
	}
}

/* A random request inside one stripe of the disk, so that those in flight never overlap. */
static void invent(struct trial *trial, const struct bdev_info *info, unsigned stripe,
		   uint8_t *arena)
{
	static const uint8_t ops[] = {
		BDEV_OP_READ,  BDEV_OP_READ,  BDEV_OP_READ,    BDEV_OP_WRITE,	     BDEV_OP_WRITE,
		BDEV_OP_WRITE, BDEV_OP_FLUSH, BDEV_OP_DISCARD, BDEV_OP_WRITE_ZEROES,
	};
	struct bdev_io *io = &trial->request.io;
	uint64_t blocks = info->size / info->block_size / DEPTH;
	uint64_t most = unit_random(4) ? 8 : MAX_LENGTH / info->block_size;
	uint64_t count = 1 + unit_random(CORE_MIN(most, blocks));

	*io = (struct bdev_io){ .op = ops[unit_random(CORE_ARRAY_SIZE(ops))] };
	if (io->op == BDEV_OP_FLUSH)
		return;
	io->offset = (stripe * blocks + unit_random(blocks - count + 1)) * info->block_size;
	io->length = count * info->block_size;
	if (io->op != BDEV_OP_READ && unit_random(16) == 0)
		io->flags |= BDEV_IO_FUA;
	if (unit_random(4) == 0)
		io->flags |= io->op <= BDEV_OP_WRITE ? BDEV_IO_COPY : BDEV_IO_UNMAP;
	if (io->op <= BDEV_OP_WRITE)
		scatter(trial, arena);
	for (unsigned i = 0; i < io->iov_count; i++)
		unit_random_fill(io->iov[i].iov_base, io->iov[i].iov_len);
}

static void apply(struct unit_disk *disk, const struct bdev_io *io, uint8_t *model)
{
	uint8_t *bytes = model + io->offset;

	if (io->op == BDEV_OP_WRITE_ZEROES)
		memset(bytes, 0, io->length);
	if (io->op == BDEV_OP_DISCARD) /* it may leave anything, but only inside its range */
		CU_ASSERT_EQUAL(unit_disk_do(disk, BDEV_OP_READ, io->offset, io->length, bytes, 0),
				0);
	for (unsigned i = 0; i < io->iov_count; bytes += io->iov[i++].iov_len) {
		if (io->op == BDEV_OP_WRITE)
			memcpy(bytes, io->iov[i].iov_base, io->iov[i].iov_len);
		else
			CU_ASSERT_FATAL(memcmp(bytes, io->iov[i].iov_base, io->iov[i].iov_len) ==
					0);
	}
}

uint8_t *unit_disk_compare(struct unit_disk *disk, unsigned rounds)
{
	static struct trial trials[DEPTH];
	uint64_t size = disk->info.size;
	uint8_t *model = calloc(1, size), *whole = malloc(size);
	struct core_dma_region *arenas;

	CU_ASSERT_EQUAL_FATAL(core_dma_alloc(DEPTH * ARENA_SIZE, -1, &arenas), 0);
	CU_ASSERT_EQUAL_FATAL(bdev_map(disk->bdev, arenas), 0);
	CU_ASSERT_EQUAL(unit_disk_do(disk, BDEV_OP_WRITE_ZEROES, 0, size, NULL, BDEV_IO_UNMAP), 0);
	while (rounds-- > 0) {
		for (unsigned i = 0; i < DEPTH; i++)
			invent(&trials[i], &disk->info, i,
			       (uint8_t *)arenas->addr + i * ARENA_SIZE);
		for (unsigned i = 0; i < DEPTH; i++)
			unit_disk_start(disk, &trials[i].request);
		for (unsigned i = 0; i < DEPTH; i++)
			CU_ASSERT_EQUAL(unit_disk_finish(&trials[i].request), 0);
		for (unsigned i = 0; i < DEPTH; i++)
			apply(disk, &trials[i].request.io, model);
	}
	CU_ASSERT_EQUAL(unit_disk_do(disk, BDEV_OP_READ, 0, size, whole, 0), 0);
	CU_ASSERT(memcmp(whole, model, size) == 0);
	free(whole);
	bdev_unmap(disk->bdev, arenas);
	core_dma_put(arenas);
	return model;
}
