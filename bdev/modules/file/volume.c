/* What the files of one file system share, since they stall together. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "bdev/modules/file/internal.h"

/* After a stall the engine rests. The rest doubles if the next stall follows it closely. */
#define REST_MIN_NS CORE_SEC
#define REST_MAX_NS (32 * CORE_SEC)
#define RELAPSE_NS (10 * CORE_SEC)

static LIST_HEAD(, file_volume) volumes;
static pthread_mutex_t volumes_lock = PTHREAD_MUTEX_INITIALIZER;

static int add_volume(const struct file_device *file, dev_t device, struct file_volume **added)
{
	struct file_volume *volume = core_alloc_lines(sizeof *volume);
	int rc;

	if (!volume)
		return core_fail(-ENOMEM, "%s: out of memory", file->path);
	/* It is file systems that block in spite of RWF_NOWAIT. */
	if (!file->is_block &&
	    (rc = core_workers_create("submit", core_reactor_count(), &volume->submitters)) < 0) {
		free(volume);
		return rc;
	}
	volume->device = device;
	volume->engine = file->engine;
	LIST_INSERT_HEAD(&volumes, volume, link);
	*added = volume;
	return 0;
}

int file_volume_get(const struct file_device *file, struct file_volume **found)
{
	struct file_volume *volume;
	struct statx status;
	int rc;

	if (statx(file->fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, 0, &status) < 0)
		return core_fail(-errno, "%s: cannot examine it: %m", file->path);

	dev_t device = file->is_block ? makedev(status.stx_rdev_major, status.stx_rdev_minor)
				      : makedev(status.stx_dev_major, status.stx_dev_minor);
	CORE_LOCK_SCOPE(&volumes_lock);

	LIST_FOREACH(volume, &volumes, link)
		if (volume->device == device && volume->engine == file->engine)
			break;
	if (!volume && (rc = add_volume(file, device, &volume)) < 0)
		return rc;
	volume->users++;
	*found = volume;
	return 0;
}

void file_volume_put(struct file_volume *volume)
{
	CORE_LOCK_SCOPE(&volumes_lock);

	if (--volume->users > 0)
		return;
	LIST_REMOVE(volume, link);
	core_workers_destroy(volume->submitters);
	free(volume);
}

void file_volume_begin_stall(struct file_volume *volume)
{
	if (volume->stuck_calls++ > 0)
		return;

	bool relapsed = volume->rest_ns && core_now() < volume->rest_until_ns + RELAPSE_NS;

	volume->rest_ns = relapsed ? CORE_MIN(2 * volume->rest_ns, REST_MAX_NS) : REST_MIN_NS;
}

void file_volume_end_stall(struct file_volume *volume)
{
	volume->rest_until_ns = core_now() + volume->rest_ns;
	volume->stuck_calls--;
}
