/* The RAM disk. Its memory is taken as it is written, and given back when it is discarded. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "bdev/memory.h"

/* Copies run on the reactor, so a long one is done in pieces, between other disks' requests. */
#define MAX_COPY (128 * CORE_KIB)

struct ram_disk {
	struct core_dma_region *memory;
	struct core_workers *workers; /* for zeroing, which can take long */
};

struct __attribute__((may_alias)) zeroing {
	struct core_job job;
	char *start;
};

static struct bdev_io *io_of(struct core_job *job)
{
	return CORE_CONTAINER_OF(job, struct bdev_io, scratch);
}

static void zero(struct core_job *job)
{
	const struct bdev_io *io = io_of(job);
	char *start = ((struct zeroing *)job)->start;
	uint64_t head = CORE_MIN(-io->offset % CORE_PAGE_SIZE, io->length);
	uint64_t pages = (io->length - head) & ~(CORE_PAGE_SIZE - 1);

	if ((io->op == BDEV_OP_WRITE_ZEROES && !(io->flags & BDEV_IO_UNMAP)) ||
	    madvise(start + head, pages, MADV_DONTNEED) < 0)
		pages = 0;
	memset(start, 0, head);
	memset(start + head + pages, 0, io->length - head - pages);
}

static void zeroed(struct core_job *job)
{
	bdev_io_complete(io_of(job), 0);
}

static void malloc_submit(void *channel, struct bdev_io *io)
{
	const struct ram_disk *disk = channel;
	char *bytes = (char *)disk->memory->addr + io->offset;

	if (io->op == BDEV_OP_DISCARD || io->op == BDEV_OP_WRITE_ZEROES) {
		struct zeroing *zeroing = (struct zeroing *)io->scratch;

		*zeroing = (struct zeroing){ { .run = zero, .done = zeroed }, bytes };
		core_workers_submit(disk->workers, &zeroing->job);
		return;
	}
	for (unsigned i = 0; io->op != BDEV_OP_FLUSH && i < io->iov_count; i++) {
		if (io->op == BDEV_OP_READ)
			memcpy(io->iov[i].iov_base, bytes, io->iov[i].iov_len);
		else
			memcpy(bytes, io->iov[i].iov_base, io->iov[i].iov_len);
		bytes += io->iov[i].iov_len;
	}
	bdev_io_complete(io, 0);
}

static void malloc_destroy(void *device)
{
	struct ram_disk *disk = device;

	core_workers_destroy(disk->workers);
	core_dma_put(disk->memory);
	free(disk);
}

static const struct bdev_module malloc_module = {
	.name = "malloc",
	.product = "Malloc disk",
	.submit = malloc_submit,
	.destroy = malloc_destroy,
};

int bdev_malloc_create(const struct bdev_memory_options *options)
{
	struct bdev_definition definition = {
		.module = &malloc_module,
		.limits = { .max_transfer = MAX_COPY, .native_fua = true },
	};
	int rc = bdev_memory_describe(options, &definition.info);

	if (rc < 0)
		return rc;

	struct ram_disk *disk = definition.device = calloc(1, sizeof *disk);

	if (!disk)
		return core_fail(-ENOMEM, "bdev %s: out of memory", options->name);
	definition.info.discard_granularity = CORE_MAX(CORE_PAGE_SIZE, options->block_size);
	if ((rc = core_dma_alloc(definition.info.size, options->numa_node, &disk->memory)) < 0 ||
	    (rc = core_workers_create(options->name, 1, &disk->workers)) < 0)
		core_error_set("bdev %s: %s", options->name, core_error());
	else
		rc = bdev_register(&definition);
	if (rc < 0)
		malloc_destroy(disk);
	return rc;
}
