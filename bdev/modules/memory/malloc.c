/* The RAM disk. Its memory is taken as it is written, and given back when it is discarded. */
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "bdev/modules/memory/internal.h"

/* Copies run on the reactor, so a long one is done in pieces, between other disks' requests. */
#define MAX_COPY (128 * CORE_KIB)
#define SHORT_COPY (8 * CORE_KIB)
/* Writes so long, to a disk that is too large for the CPU's cache, bypass that. */
#define STREAMED_WRITE (32 * CORE_KIB)
#define STREAMED_DISK (64 * CORE_MIB)
#define STREAM_FETCH_AHEAD (2 * CORE_KIB)
/* The first write to a huge page waits while the kernel finds and zeroes it: a worker does that. */
#define CHUNK (2 * CORE_MIB)

struct ram_disk {
	struct core_dma_region *memory;
	uint64_t skew;		/* of the memory's start, within its chunk */
	atomic_bool *is_backed; /* for each chunk that it touches, and one more; only a hint */
	struct core_workers *workers; /* for zeroing and first writes, which can take long */
};

struct ram_channel {
	const struct ram_disk *disk;
	struct bdev_io_queue batch; /* reads and writes, until the commit */
};

struct __attribute__((may_alias)) slow_job {
	struct core_job job;
	const struct ram_disk *disk;
};

static struct bdev_io *io_of(struct core_job *job)
{
	return CORE_CONTAINER_OF(job, struct bdev_io, scratch);
}

static char *bytes_of(const struct ram_disk *disk, const struct bdev_io *io)
{
	return (char *)disk->memory->addr + io->offset;
}

static atomic_bool *chunk_at(const struct ram_disk *disk, uint64_t offset)
{
	return &disk->is_backed[(disk->skew + offset) / CHUNK];
}

static bool is_backed(const struct ram_disk *disk, uint64_t offset)
{
	return atomic_load_explicit(chunk_at(disk, offset), memory_order_relaxed);
}

static void set_backed(const struct ram_disk *disk, const struct bdev_io *io, bool backed)
{
	atomic_bool *last = chunk_at(disk, io->offset + io->length - 1);

	for (atomic_bool *chunk = chunk_at(disk, io->offset); chunk <= last; chunk++)
		atomic_store_explicit(chunk, backed, memory_order_relaxed);
}

/*
 * A short copy ends before the CPU's prefetchers have got going, and so waits for memory from
 * start to end. Fetching the next request's lines along with it keeps the memory busy instead.
 */
static void copy_and_fetch(char *to, const char *from, size_t size, const struct ram_disk *disk,
			   const struct bdev_io *next)
{
	const char *bytes = bytes_of(disk, next), *buffer = next->iov->iov_base;
	bool write = next->op == BDEV_OP_WRITE;
	const char *next_to = write ? bytes : buffer, *next_from = write ? buffer : bytes;
	size_t lines = CORE_MIN(size, next->iov->iov_len) / CORE_CACHE_LINE * CORE_CACHE_LINE;

	for (size_t at = 0; at < lines; at += CORE_CACHE_LINE) {
		__builtin_prefetch(next_to + at, 1);
		__builtin_prefetch(next_from + at);
		memcpy(to + at, from + at, CORE_CACHE_LINE);
	}
	memcpy(to + lines, from + lines, size - lines);
}

#ifdef __x86_64__
/*
 * Plain stores would first read each line that they replace. Reads do not go this way, since the
 * guest would then wait for memory in our place.
 */
static void stream_write(char *to, const struct bdev_io *io)
{
	for (const struct iovec *iov = io->iov; iov < io->iov + io->iov_count; iov++) {
		const char *from = iov->iov_base;
		size_t size = iov->iov_len;
		size_t lines = (uintptr_t)to % CORE_CACHE_LINE ? 0 : size - size % CORE_CACHE_LINE;

		for (size_t at = 0; at < lines; at += CORE_CACHE_LINE) {
			const __m128i *source = (const __m128i *)(from + at);
			__m128i *line = (__m128i *)(to + at);

			__builtin_prefetch(from + at + STREAM_FETCH_AHEAD);
#pragma GCC unroll 4
			for (size_t i = 0; i < CORE_CACHE_LINE / sizeof *line; i++)
				_mm_stream_si128(line + i, _mm_loadu_si128(source + i));
		}
		memcpy(to + lines, from + lines, size - lines);
		to += size;
	}
	/* No release orders these stores, so another core could see the completion before them. */
	_mm_sfence();
}
#endif

static void transfer(const struct ram_disk *disk, const struct bdev_io *io,
		     const struct bdev_io *next)
{
	char *bytes = bytes_of(disk, io);

#ifdef __x86_64__
	if (io->length >= STREAMED_WRITE && io->op == BDEV_OP_WRITE &&
	    disk->memory->size > STREAMED_DISK) {
		stream_write(bytes, io);
		return;
	}
#endif
	for (const struct iovec *iov = io->iov; iov < io->iov + io->iov_count; iov++) {
		char *to = io->op == BDEV_OP_WRITE ? bytes : iov->iov_base;
		const char *from = io->op == BDEV_OP_WRITE ? iov->iov_base : bytes;

		if (next && io->length <= SHORT_COPY)
			copy_and_fetch(to, from, iov->iov_len, disk, next);
		else
			memcpy(to, from, iov->iov_len);
		bytes += iov->iov_len;
	}
}

/* ---- On the worker ---- */

static void zero(struct core_job *job)
{
	const struct ram_disk *disk = ((struct slow_job *)job)->disk;
	const struct bdev_io *io = io_of(job);
	char *start = bytes_of(disk, io);
	uint64_t page = core_page_size(), head = CORE_MIN(-io->offset % page, io->length);
	uint64_t pages = (io->length - head) & ~(page - 1);

	if (io->op == BDEV_OP_WRITE_ZEROES && !(io->flags & BDEV_IO_UNMAP))
		pages = 0;
	if (pages)
		set_backed(disk, io, false);
	if (madvise(start + head, pages, MADV_DONTNEED) < 0)
		pages = 0;
	memset(start, 0, head);
	memset(start + head + pages, 0, io->length - head - pages);
}

static void write_first(struct core_job *job)
{
	const struct ram_disk *disk = ((struct slow_job *)job)->disk;

	transfer(disk, io_of(job), NULL);
	set_backed(disk, io_of(job), true);
}

/* ---- On the reactor ---- */

static void job_done(struct core_job *job)
{
	bdev_io_complete(io_of(job), 0);
}

__attribute__((noinline)) static void
give_to_worker(const struct ram_disk *disk, struct bdev_io *io, void (*run)(struct core_job *job))
{
	struct slow_job *slow = (struct slow_job *)io->scratch;

	*slow = (struct slow_job){ { .run = run, .done = job_done }, disk };
	core_workers_submit(disk->workers, &slow->job);
}

static void *malloc_locate(void *opened, uint64_t offset)
{
	const struct ram_disk *disk = ((struct ram_channel *)opened)->disk;

	return is_backed(disk, offset) && is_backed(disk, offset + MAX_COPY - 1)
		       ? (char *)disk->memory->addr + offset
		       : NULL;
}

static void malloc_submit(void *opened, struct bdev_io *io)
{
	struct ram_channel *channel = opened;
	const struct ram_disk *disk = channel->disk;

	if (io->op == BDEV_OP_READ || io->op == BDEV_OP_WRITE) {
		if (CORE_UNLIKELY(io->iov->iov_base == bytes_of(disk, io)))
			bdev_io_complete(io, 0);
		else if (io->op == BDEV_OP_READ ||
			 CORE_LIKELY(is_backed(disk, io->offset + io->length - 1)))
			bdev_io_queue_push(&channel->batch, io);
		else
			give_to_worker(disk, io, write_first);
	} else if (io->op == BDEV_OP_FLUSH) {
		bdev_io_complete(io, 0);
	} else {
		give_to_worker(disk, io, zero);
	}
}

static void malloc_commit(void *opened)
{
	struct ram_channel *channel = opened;
	struct bdev_io *io;

	while ((io = bdev_io_queue_pop(&channel->batch))) {
		transfer(channel->disk, io, channel->batch.head);
		bdev_io_complete(io, 0);
	}
	core_now_refresh(); /* so that the requests' latency includes the copies */
}

/* ---- On control threads ---- */

/* A page that is neither present nor swapped out was never written, or was discarded. */
static bool is_hole(uint64_t page_map_entry)
{
	return page_map_entry >> 62 == 0;
}

/* An emulator gives its own map, in which a page that is in use can look like a hole. */
static bool is_own_page_map(int map)
{
	uint64_t entry = 0;
	uint64_t index = (uintptr_t)&entry / core_page_size();

	return pread(map, &entry, sizeof entry, (off_t)(index * sizeof entry)) > 0 &&
	       !is_hole(entry);
}

static int malloc_get_extent(void *device, const char *since, uint64_t offset,
			     struct bdev_extent *extent)
{
	const struct ram_disk *disk = device;
	uint64_t page = core_page_size(), address = (uintptr_t)disk->memory->addr + offset;
	uint64_t pages[2048];
	CORE_AUTO_CLOSE int map = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
	ssize_t got = pread(map, pages, sizeof pages, (off_t)(address / page * sizeof *pages));
	size_t alike = 1;

	if (got <= 0 || !is_own_page_map(map))
		return 0;
	while (alike < got / sizeof *pages && is_hole(pages[alike]) == is_hole(pages[0]))
		alike++;
	extent->length = alike * page - offset % page;
	extent->hole = extent->zero = is_hole(pages[0]);
	return 0;
}

static int malloc_open_channel(void *device, struct core_reactor *reactor, void **opened)
{
	struct ram_channel *channel = *opened = core_alloc_lines(sizeof *channel);

	if (!channel)
		return core_fail(-ENOMEM, "out of memory");
	channel->disk = device;
	return 0;
}

static void malloc_close_channel(void *device, void *opened)
{
	free(opened);
}

static void malloc_destroy(void *device)
{
	struct ram_disk *disk = device;

	core_workers_destroy(disk->workers);
	core_dma_put(disk->memory);
	free(disk->is_backed);
	free(disk);
}

static const struct bdev_module malloc_module = {
	.name = "malloc",
	.product = "Malloc disk",
	.is_device = true,
	.submit = malloc_submit,
	.commit = malloc_commit,
	.locate = malloc_locate,
	.get_extent = malloc_get_extent,
	.open_channel = malloc_open_channel,
	.close_channel = malloc_close_channel,
	.destroy = malloc_destroy,
};

/* ---- Passing the contents to another server ---- */

#define COPY_STEP (64 * CORE_MIB)

static int save(struct bdev *bdev, void *device, void *fd)
{
	const struct core_dma_region *memory = ((struct ram_disk *)device)->memory;
	struct bdev_extent extent;

	for (uint64_t at = 0; at < memory->size; at += extent.length) {
		extent = (struct bdev_extent){ .length = COPY_STEP };
		malloc_get_extent(device, NULL, at, &extent);
		extent.length = CORE_MIN(extent.length, memory->size - at);
		if (!extent.zero && pwrite(*(int *)fd, (char *)memory->addr + at, extent.length,
					   (off_t)at) != (ssize_t)extent.length)
			return core_fail(-ENOMEM, "there is no memory for a copy of it");
	}
	return 0;
}

int bdev_malloc_save(const char *name)
{
	CORE_AUTO_CLOSE int fd = memfd_create("ferrule-ram-disk", MFD_CLOEXEC);
	int rc = fd < 0 ? core_fail(-errno, "cannot make a file for it: %m")
			: bdev_control(name, &malloc_module, save, &fd);

	return rc < 0 ? core_fail(rc, "bdev %s: %s", name, core_error()) : core_take_fd(&fd);
}

/* It gives the file's memory back as it goes. */
int bdev_malloc_load(const struct core_dma_region *memory, int fd)
{
	for (off_t at = 0, length; (at = lseek(fd, at, SEEK_DATA)) >= 0; at += length) {
		off_t end = CORE_MIN(lseek(fd, at, SEEK_HOLE), (off_t)memory->size);

		length = pread(fd, (char *)memory->addr + at, CORE_MIN(end - at, (off_t)COPY_STEP),
			       at);
		if (length <= 0)
			return core_fail(-EIO, "its contents cannot be read");
		fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, at, length);
	}
	return 0;
}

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
	definition.info.discard_granularity = CORE_MAX(core_page_size(), options->block_size);
	if (options->memory)
		disk->memory = core_dma_get(options->memory);
	else
		rc = core_dma_alloc(definition.info.size, options->numa_node, &disk->memory);
	if (rc == 0)
		disk->skew = (uintptr_t)disk->memory->addr % CHUNK;
	if (rc == 0 &&
	    !(disk->is_backed = calloc(definition.info.size / CHUNK + 3, sizeof *disk->is_backed)))
		rc = core_fail(-ENOMEM, "out of memory");
	if (rc < 0 || (rc = core_workers_create(options->name, 1, &disk->workers)) < 0)
		core_error_set("bdev %s: %s", options->name, core_error());
	rc = rc ?: bdev_register(&definition);
	if (rc < 0)
		malloc_destroy(disk);
	return rc;
}
