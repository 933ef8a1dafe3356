/* Releasing by scope. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/core.h"

void core_free_at(void *pointer_to_pointer)
{
	free(*(void **)pointer_to_pointer);
}

int core_take_fd(int *fd)
{
	int taken = *fd;

	*fd = -1;
	return taken;
}

void core_close(int *fd)
{
	if (*fd >= 0)
		close(core_take_fd(fd));
}

pthread_mutex_t *core_lock(pthread_mutex_t *mutex)
{
	pthread_mutex_lock(mutex);
	return mutex;
}

int core_lock_within(pthread_mutex_t *mutex, uint64_t timeout_ns)
{
	struct timespec time;

	clock_gettime(CLOCK_REALTIME, &time);
	timeout_ns += time.tv_nsec;
	time.tv_sec += (time_t)(timeout_ns / CORE_SEC);
	time.tv_nsec = (long)(timeout_ns % CORE_SEC);
	return -pthread_mutex_timedlock(mutex, &time);
}

void core_unlock_at(pthread_mutex_t **mutex)
{
	pthread_mutex_unlock(*mutex);
}

void *core_alloc_lines(size_t size)
{
	size = core_align_up(size, CORE_CACHE_LINE);

	void *memory = aligned_alloc(CORE_CACHE_LINE, size);

	return memory ? memset(memory, 0, size) : NULL;
}
