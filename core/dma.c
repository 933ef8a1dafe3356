/* DMA regions, and surviving the loss of those that another process can truncate. */
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <numaif.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "core/core.h"

#define HUGE_PAGE_SIZE (2 * CORE_MIB)

/* Inode numbers can repeat, so they are compared only between the files of one process. */
struct source {
	uint64_t owner; /* 0: not known */
	uint64_t device, inode, offset, size;
};

struct region {
	struct core_dma_region public;
	atomic_uint references;
	char *mapping; /* whole pages around the region */
	size_t mapping_size;

	/* The mapping of a file, which its users reach through *views*. */
	struct source source;
	int fd;	      /* for a successor; or -1 */
	bool is_lost; /* under `shared_lock` */

	/* A view. */
	struct region *viewed;
	void (*lost)(void *);
	void *lost_arg;
	LIST_ENTRY(region) link;
};

/*
 * The SIGBUS handler takes this lock. That is safe because the signal comes only from a touch of
 * shared memory, which no holder of the lock makes.
 */
static pthread_mutex_t shared_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, region) views;
static struct sigaction previous_action;

static bool replace_lost_region(const char *address)
{
	CORE_LOCK_SCOPE(&shared_lock);
	struct region *view, *region = NULL;

	/* First, so that whoever reads the zeroes can already tell that they are not data. */
	LIST_FOREACH(view, &views, link) {
		if ((uintptr_t)address - (uintptr_t)view->viewed->mapping >=
		    view->viewed->mapping_size)
			continue;
		region = view->viewed;
		region->is_lost = true;
		view->lost(view->lost_arg);
	}
	return region &&
	       mmap(region->mapping, region->mapping_size, PROT_READ | PROT_WRITE,
		    MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED;
}

static void handle_sigbus(int signal, siginfo_t *info, void *context)
{
	int saved_errno = errno;

	/* Any other fault is our own: it recurs on return, and ends the process as it would have.
	 */
	if (info->si_code <= 0 || !replace_lost_region(info->si_addr))
		sigaction(SIGBUS, &previous_action, NULL);
	errno = saved_errno;
}

static void catch_sigbus(void)
{
	struct sigaction action = { .sa_sigaction = handle_sigbus, .sa_flags = SA_SIGINFO };

	sigaction(SIGBUS, &action, &previous_action);
}

/* Takes over `mapping`, also when it fails. */
static struct region *adopt(char *mapping, size_t mapping_size, size_t skip, size_t size)
{
	struct region *region = mapping == MAP_FAILED ? NULL : calloc(1, sizeof *region);

	if (!region) {
		if (mapping != MAP_FAILED)
			munmap(mapping, mapping_size);
		return NULL;
	}
	region->public = (struct core_dma_region){ mapping + skip, size };
	region->references = 1;
	region->fd = -1;
	region->mapping = mapping;
	region->mapping_size = mapping_size;
	madvise(mapping, mapping_size, MADV_DONTDUMP); /* guests' data stays out of core files */
	return region;
}

static int allocate(size_t size, int flags, int advice, struct core_dma_region **created)
{
	size_t whole = core_align_up(size, core_page_size());
	struct region *region = adopt(mmap(NULL, whole, PROT_READ | PROT_WRITE,
					   MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0),
				      whole, 0, whole);

	if (!region)
		return core_fail(-ENOMEM,
				 "cannot allocate %zu bytes; ask for less, or free some memory",
				 size);
	madvise(region->mapping, whole, advice);
	*created = &region->public;
	return 0;
}

int core_dma_alloc(size_t size, int numa_node, struct core_dma_region **region)
{
	/* Small regions that lie side by side would otherwise be merged into resident huge pages.
	 */
	int rc = allocate(size, 0, size > HUGE_PAGE_SIZE ? MADV_HUGEPAGE : MADV_NOHUGEPAGE, region);

	if (rc == 0 && numa_node >= 0 && numa_node < 64)
		mbind((*region)->addr, (*region)->size, MPOL_PREFERRED,
		      &(unsigned long){ 1UL << numa_node }, 65, 0);
	return rc;
}

int core_dma_reserve(size_t size, struct core_dma_region **region)
{
	return allocate(size, MAP_NORESERVE, MADV_NOHUGEPAGE, region);
}

static bool has_view(const struct region *region, const void *lost_arg)
{
	const struct region *view;

	LIST_FOREACH(view, &views, link)
		if (view->viewed == region && view->lost_arg == lost_arg)
			return true;
	return false;
}

/* No user gets one mapping twice, so that each of its regions has addresses of its own. */
static struct region *find_twin(const struct region *fresh, const void *lost_arg)
{
	struct region *view;

	LIST_FOREACH(view, &views, link)
		if (fresh->source.owner && !view->viewed->is_lost &&
		    memcmp(&view->viewed->source, &fresh->source, sizeof fresh->source) == 0 &&
		    !has_view(view->viewed, lost_arg))
			return view->viewed;
	return NULL;
}

/* The file is mapped even if a twin is then used: that proves the descriptor's rights. */
static int map_guarded(int fd, struct source source, size_t page, void (*lost)(void *), void *arg,
		       struct core_dma_region **created)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	size_t skip = source.offset % page, whole = core_align_up(skip + source.size, page);
	struct region *fresh = adopt(mmap(NULL, whole, PROT_READ | PROT_WRITE, MAP_SHARED, fd,
					  (off_t)(source.offset - skip)),
				     whole, skip, source.size);

	if (!fresh)
		return core_fail(-errno, "cannot map %lu bytes of shared memory: %m", source.size);

	if (source.inode && (fresh->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)) < 0) {
		core_dma_put(&fresh->public);
		return core_fail(-EMFILE, "the server is out of descriptors; raise its limit");
	}

	struct region *view = calloc(1, sizeof *view);

	fresh->source = source;
	pthread_once(&once, catch_sigbus);
	if (view) {
		CORE_LOCK_SCOPE(&shared_lock);

		view->viewed = find_twin(fresh, arg) ?: fresh;
		view->public = *core_dma_get(&view->viewed->public);
		view->references = 1;
		view->lost = lost;
		view->lost_arg = arg;
		LIST_INSERT_HEAD(&views, view, link);
		*created = &view->public;
	}
	core_dma_put(&fresh->public);
	return view ? 0 : core_fail(-ENOMEM, "out of memory");
}

int core_dma_map_shared(int fd, pid_t owner, uint64_t offset, uint64_t size, void (*lost)(void *),
			void *arg, struct core_dma_region **created)
{
	struct statfs file_system;
	struct stat file;

	if (fstat(fd, &file) < 0 || fstatfs(fd, &file_system) < 0 || !S_ISREG(file.st_mode))
		return core_fail(-EBADF,
				 "shared memory is not a file; use memfd, tmpfs or hugetlbfs");
	if (size == 0 || offset > (uint64_t)file.st_size || size > file.st_size - offset)
		return core_fail(-ERANGE,
				 "shared memory of %lu bytes at %lu is not inside its file of %ld",
				 size, offset, file.st_size);

	size_t page = file_system.f_type == HUGETLBFS_MAGIC ? (size_t)file_system.f_bsize
							    : core_page_size();

	return map_guarded(fd, (struct source){ owner, file.st_dev, file.st_ino, offset, size },
			   page, lost, arg, created);
}

int core_dma_map_device(int fd, uint64_t offset, uint64_t size, void (*lost)(void *), void *arg,
			struct core_dma_region **created)
{
	return map_guarded(fd, (struct source){ .offset = offset, .size = size }, core_page_size(),
			   lost, arg, created);
}

struct core_dma_region *core_dma_get(struct core_dma_region *public)
{
	CORE_CONTAINER_OF(public, struct region, public)->references++;
	return public;
}

void core_dma_put(struct core_dma_region *public)
{
	if (!public)
		return;

	struct region *region = CORE_CONTAINER_OF(public, struct region, public);

	if (--region->references > 0)
		return;
	if (region->viewed) {
		pthread_mutex_lock(&shared_lock);
		LIST_REMOVE(region, link);
		pthread_mutex_unlock(&shared_lock);
		core_dma_put(&region->viewed->public);
	} else {
		munmap(region->mapping, region->mapping_size);
		core_close(&region->fd);
	}
	free(region);
}

struct core_dma_region *core_dma_origin(struct core_dma_region *public)
{
	struct region *viewed = CORE_CONTAINER_OF(public, struct region, public)->viewed;

	return viewed ? &viewed->public : public;
}

int core_dma_get_file(struct core_dma_region *public, uint64_t *offset)
{
	const struct region *region =
		CORE_CONTAINER_OF(core_dma_origin(public), struct region, public);

	*offset = region->source.offset;
	return region->fd;
}
