/*
 * Preloaded into the server, to make faults at an exact step. The test shares the file that
 * FERRULE_FAULTS names, and sets its counters; one that is negative is off.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct faults {
	_Atomic int64_t allocations; /* that succeed before all the rest fail */
	_Atomic int64_t steps;	     /* that others can see, before the process is killed */
	_Atomic int64_t slow_opens;  /* of a file named slow.img, before the rest hang */
	_Atomic int64_t syncs;	     /* that succeed before all the rest fail */
};

static struct faults *faults;

__attribute__((constructor)) static void map_faults(void)
{
	const char *path = getenv("FERRULE_FAULTS");
	int fd = path ? open(path, O_RDWR) : -1;

	if (fd < 0)
		return;
	faults = mmap(NULL, sizeof(*faults), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	close(fd);
	unsetenv("LD_PRELOAD");
}

static bool has_run_out(_Atomic int64_t *counter)
{
	int64_t left = *counter;

	while (left > 0 && !atomic_compare_exchange_weak(counter, &left, left - 1))
		continue;
	return left == 0;
}

static bool lacks_memory(void)
{
	bool lacks = faults && has_run_out(&faults->allocations);

	if (lacks)
		errno = ENOMEM;
	return lacks;
}

/* glibc's own names for its allocator; dlsym() would allocate. */
void *libc_malloc(size_t size) __asm__("__libc_malloc");
void *libc_calloc(size_t count, size_t size) __asm__("__libc_calloc");
void *libc_realloc(void *old, size_t size) __asm__("__libc_realloc");
void *libc_memalign(size_t alignment, size_t size) __asm__("__libc_memalign");

void *malloc(size_t size)
{
	return lacks_memory() ? NULL : libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
	return lacks_memory() ? NULL : libc_calloc(count, size);
}

void *realloc(void *old, size_t size)
{
	return lacks_memory() ? NULL : libc_realloc(old, size);
}

void *aligned_alloc(size_t alignment, size_t size)
{
	return lacks_memory() ? NULL : libc_memalign(alignment, size);
}

static void *step(const char *name)
{
	if (faults && has_run_out(&faults->steps)) {
		kill(getpid(), SIGKILL);
		pause();
	}
	return dlsym(RTLD_NEXT, name);
}

int fsync(int fd)
{
	if (faults && has_run_out(&faults->syncs)) {
		errno = EIO;
		return -1;
	}
	return ((int (*)(int))step("fsync"))(fd);
}

int listen(int fd, int backlog)
{
	return ((int (*)(int, int))step("listen"))(fd, backlog);
}

int rename(const char *from, const char *to)
{
	return ((int (*)(const char *, const char *))step("rename"))(from, to);
}

int unlink(const char *path)
{
	return ((int (*)(const char *))step("unlink"))(path);
}

/* Meson builds with _FILE_OFFSET_BITS=64, so this is the server's open(). */
int open64(const char *path, int flags, ...)
{
	va_list rest;

	va_start(rest, flags);
	mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;

	va_end(rest);
	while (faults && strstr(path, "slow.img") && has_run_out(&faults->slow_opens))
		usleep(5000);
	return openat(AT_FDCWD, path, flags, mode);
}
