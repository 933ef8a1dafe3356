/* Opens a file or block device as a bdev, and finds its geometry. */
#include "bdev/modules/file/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/fs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/succession.h"

#define MAX_WORKERS 16

static int fail_errno(const struct file_device *file, const char *action)
{
	return core_fail(-errno, "%s: cannot %s: %m", file->path, action);
}

static int measure(const struct file_device *file, uint64_t *size)
{
	unsigned block = CORE_MAX(file->block_size, file->alignment);
	off_t end = lseek(file->fd, 0, SEEK_END);

	if (end < 0)
		return fail_errno(file, "find its size");
	if (end < block)
		return core_fail(-EINVAL,
				 "%s: smaller than one block of %u bytes; size it with truncate -s",
				 file->path, block);
	*size = end - end % block;
	if (*size != (uint64_t)end)
		core_log(CORE_LOG_WARNING, "%s: its last %u bytes fill no block and are not served",
			 file->path, (unsigned)(end - *size));
	return 0;
}

static int open_path(struct file_device *file, struct statx *status)
{
	/* O_NONBLOCK, or a FIFO given by mistake would hang us. */
	file->fd = open(file->path, (file->read_only ? O_RDONLY : O_RDWR) | O_CLOEXEC | O_NONBLOCK);
	if (file->fd < 0)
		return core_fail(-errno, "%s: cannot open it: %m; %s", file->path,
				 errno == ENOENT
					 ? "check the path, and that its file system is mounted"
					 : "check the path and its permissions");
	if (statx(file->fd, "", AT_EMPTY_PATH,
		  STATX_TYPE | STATX_INO | STATX_BTIME | STATX_DIOALIGN, status) < 0)
		return fail_errno(file, "examine it");
	file->is_block = S_ISBLK(status->stx_mode);
	if (!file->is_block && !S_ISREG(status->stx_mode))
		return core_fail(-EINVAL,
				 "%s: not a file or block device; name a raw image or disk",
				 file->path);
	return 0;
}

static int find_geometry(struct file_device *file, const struct statx *status,
			 struct bdev_definition *definition)
{
	struct bdev_info *info = &definition->info;
	unsigned sector = file->is_block ? 0 : file_drive_sector(status), physical = 0;
	int write_protected = 0, rc;

	if (file->is_block && (ioctl(file->fd, BLKSSZGET, &sector) < 0 ||
			       ioctl(file->fd, BLKPBSZGET, &physical) < 0 ||
			       ioctl(file->fd, BLKIOOPT, &info->optimal_io_size) < 0 ||
			       ioctl(file->fd, BLKROGET, &write_protected) < 0))
		return fail_errno(file, "read its geometry");
	if (write_protected && !file->read_only)
		return core_fail(-EROFS, "%s: the device is write-protected; serve it read-only",
				 file->path);
	if (!file->block_size)
		file->block_size = file->is_block ? sector : BDEV_SECTOR_SIZE;
	if ((rc = file_choose_direct(file, status, sector)) < 0)
		return rc;

	definition->limits.alignment = definition->limits.device_block_size = file->alignment;
	info->block_size = file->block_size;
	info->physical_block_size = CORE_MAX(file->block_size, CORE_MAX(physical, sector));
	info->discard_granularity = CORE_MAX(file->block_size, status->stx_blksize);
	if (info->optimal_io_size % file->block_size)
		info->optimal_io_size = 0;
	return measure(file, &info->size);
}

/* The watch comes first, so that an image which is too short to serve is known to have been cut. */
static int examine(struct file_device *file, const struct statx *status,
		   const struct bdev_file_options *options, struct bdev_definition *definition)
{
	int rc = file_identify(file, status, &definition->image_id);

	if (rc < 0)
		return rc;
	file->identity = definition->image_id.identity;
	definition->reopen = options->reopen;
	file_watch_start(file, options, definition->image_id.identity);
	if ((rc = find_geometry(file, status, definition)) == 0)
		file_watch_serve(file, definition->info.size);
	return rc;
}

/* Finds out now, and not when a guest connects, whether the kernel lets us use the engine. */
static int probe_engine(struct file_device *file)
{
	void *channel;
	int rc = file_channel_open(file, core_reactor_at(0), &channel);

	if (rc == 0)
		file_channel_close(file, channel);
	return rc;
}

int file_create(const struct file_engine *engine, const struct bdev_file_options *options)
{
	struct file_device *file = malloc(sizeof(*file));
	char *path = strdup(options->path);
	struct bdev_definition definition = {
		.module = &engine->module,
		.device = file,
		.info = { .name = options->name, .numa_node = -1, .read_only = options->read_only },
		/* The reactor pins a request's pages, and serves no other disk meanwhile. */
		.limits = { .max_transfer = CORE_MIB, .max_segments = IOV_MAX },
	};
	struct statx status;
	int rc;

	if (!file || !path) {
		free(file);
		free(path);
		return core_fail(-ENOMEM, "%s: out of memory", options->path);
	}
	*file = (struct file_device){
		.engine = engine,
		.path = path,
		.fd = -1,
		.alive_fd = -1,
		.claim_fd = -1,
		.read_only = options->read_only,
		.fail_when_full = options->fail_when_full,
		.block_size = options->block_size,
		.sync_lock = PTHREAD_MUTEX_INITIALIZER,
		.exclusions_lock = PTHREAD_MUTEX_INITIALIZER,
		.waits_lock = PTHREAD_MUTEX_INITIALIZER,
	};
	definition.monitor = &file->monitor;
	uuid_copy(definition.info.uuid, options->uuid);
	if ((rc = open_path(file, &status)) < 0 || (rc = file_guard(file, options)) < 0 ||
	    (rc = examine(file, &status, options, &definition)) < 0 ||
	    (rc = core_workers_create(engine->module.name, MAX_WORKERS, &file->workers)) < 0 ||
	    (rc = probe_engine(file)) < 0 || (rc = bdev_register(&definition)) < 0)
		file_destroy(file);
	return rc;
}

void file_check(void *device)
{
	file_check_stall(device); /* first, since the rest may block */
	file_check_space(device);
	file_watch_check(device);
}

void file_destroy(void *device)
{
	struct file_device *file = device;

	core_workers_destroy(file->workers);
	core_withdraw(file->claim_fd);
	core_close(&file->claim_fd);
	core_close(&file->alive_fd);
	core_close(&file->fd);
	free(file->path);
	free(file);
}

static int rescan(struct bdev *bdev, void *device, void *arg)
{
	struct bdev_info info;
	uint64_t size = 0;
	int rc = measure(device, &size) ?: file_watch_check_size(device, size);

	if (rc < 0)
		return rc;
	bdev_get_info(bdev, &info);
	if (size != info.size)
		bdev_resize(bdev, size);
	file_watch_set_size(device, size);
	return 0;
}

/* No sync: it could use up an error that is due to a guest's flush, which also saves the size. */
static int grow(struct bdev *bdev, void *device, void *arg)
{
	struct file_device *file = device;
	off_t size = *(const off_t *)arg, end = lseek(file->fd, 0, SEEK_END);

	if (file->is_block || file->read_only)
		return core_fail(-ENOTSUP,
				 "%s: it is %s; grow it by other means, then resize with no size",
				 file->path, file->is_block ? "a block device" : "read-only");
	if (end < 0)
		return fail_errno(file, "find its size");
	if (size < end)
		return core_fail(-EINVAL,
				 "%s: it has %jd bytes, and shrinking would lose data; give more",
				 file->path, (intmax_t)end);
	if (file_watch_check_size(file, size) < 0)
		return -ESTALE;
	if (ftruncate(file->fd, size) < 0)
		return fail_errno(file, "grow it");
	return rescan(bdev, device, NULL);
}

static const struct bdev_module *find_module(const char *name)
{
	return strcmp(name, "aio") == 0 ? &file_aio_engine.module : &file_uring_engine.module;
}

int bdev_file_rescan(const char *name, const char *module)
{
	return bdev_control(name, find_module(module), rescan, NULL);
}

int bdev_file_grow(const char *name, const char *module, uint64_t size)
{
	return bdev_control(name, find_module(module), grow, &(off_t){ (off_t)size });
}
