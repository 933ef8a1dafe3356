/*
 * Notices an image that is truncated, replaced or deleted, and keeps requests off what was cut.
 *
 * A write past the end would grow the file again, and leave a hole that reads as zeroes. The kernel
 * does not extend a file for RWF_NOWAIT, so every such write comes to a worker, which looks first.
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bdev/modules/file/internal.h"

static uint64_t load(const uint64_t *field)
{
	return __atomic_load_n(field, __ATOMIC_ACQUIRE);
}

/* ---- Truncation. The size and the cut change under the watch's lock. ---- */

static void record(struct file_device *file, uint64_t size, uint64_t cut)
{
	struct file_watch *watch = &file->watch;

	__atomic_store_n(&watch->known.cut, cut, __ATOMIC_RELEASE);
	__atomic_store_n(&watch->known.size, size, __ATOMIC_RELEASE);
	/* Only workers look at the cut. */
	__atomic_store_n(&file->use_engine, file->alignment && cut == BDEV_FILE_UNCUT,
			 __ATOMIC_RELAXED);
	if (watch->remember)
		watch->remember(watch->name, &watch->known);
}

static bool is_reported_cut(const struct file_device *file)
{
	return __atomic_load_n(&file->monitor.troubles, __ATOMIC_RELAXED) &
	       1U << BDEV_TROUBLE_TRUNCATED;
}

static void report_cut(struct file_device *file, uint64_t cut)
{
	bool was_reported = is_reported_cut(file);

	if (cut == BDEV_FILE_UNCUT)
		bdev_trouble_clear(&file->monitor, BDEV_TROUBLE_TRUNCATED);
	else if (cut == 0)
		bdev_trouble_set(&file->monitor, BDEV_TROUBLE_TRUNCATED,
				 "shut the guest down, restore the image, and start the guest",
				 "%s was emptied, or truncated and then written, so requests fail",
				 file->path);
	else
		bdev_trouble_set(&file->monitor, BDEV_TROUBLE_TRUNCATED,
				 "shut the guest down, restore the image, and start the guest; or "
				 "if that was meant, run ferrulectl resize with no size",
				 "%s was cut to %ju bytes, so requests past that fail", file->path,
				 (uintmax_t)cut);
	if (is_reported_cut(file) != was_reported)
		bdev_announce_cut(file->watch.name);
}

/* On a block device, lseek() would wait behind a discard or zeroing that is stuck. */
static off_t find_end(const struct file_device *file)
{
	uint64_t size;

	if (!file->is_block)
		return lseek(file->fd, 0, SEEK_END);
	return ioctl(file->fd, BLKGETSIZE64, &size) < 0 ? -1 : (off_t)size;
}

/*
 * `write` has just ended, or is NULL. If a write has grown the file since
 * it was cut, ours or that of a program such as cp, the cut may have been anywhere.
 */
static void look_at_size(struct file_device *file, const struct bdev_io *write)
{
	CORE_LOCK_SCOPE(&file->watch.lock);
	const struct bdev_file_history *known = &file->watch.known;
	off_t end = find_end(file);
	uint64_t size = (uint64_t)end, cut = known->cut;
	bool ends_in_write = write && size > write->offset && size <= write->offset + write->length;

	if (end < 0)
		return;
	/* A device has no size while its storage is away, which cuts nothing for good. */
	if (file->is_block && size == 0) {
		report_cut(file, 0);
		return;
	}
	if (size < known->size && size <= cut)
		cut = size;
	if (!file->is_block && cut != 0 && cut != BDEV_FILE_UNCUT &&
	    (ends_in_write || (size > cut && lseek(file->fd, (off_t)cut, SEEK_DATA) >= 0)))
		cut = 0;
	if (cut != known->cut)
		record(file, known->size, cut);
	report_cut(file, cut);
}

/* It asks no server, and for no times: that would make the next write update them. */
static bool seems_short(const struct file_device *file)
{
	struct statx status;

	return !file->is_block &&
	       statx(file->fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_SIZE, &status) == 0 &&
	       status.stx_size < load(&file->watch.known.size);
}

static bool is_cut_off(const struct file_device *file, const struct bdev_io *io)
{
	return io->op != BDEV_OP_FLUSH && io->offset + io->length > load(&file->watch.known.cut);
}

int file_watch_perform(struct file_device *file, const struct bdev_io *io,
		       int (*perform)(struct file_device *file, const struct bdev_io *io))
{
	bool is_write = io->op == BDEV_OP_WRITE;

	if (is_write && seems_short(file))
		look_at_size(file, NULL);

	uint64_t cut = load(&file->watch.known.cut);

	if (is_cut_off(file, io))
		return -EIO;

	int status = perform(file, io);

	/* It may have been cut meanwhile. A write up to a cut that was known has grown nothing. */
	if (is_write && seems_short(file))
		look_at_size(file, io->offset + io->length < cut ? io : NULL);
	else if (status == -EIO || (status == -ENOSPC && file->is_block))
		look_at_size(file, NULL);
	return is_cut_off(file, io) ? -EIO : status;
}

bool file_watch_is_whole(struct file_device *file, struct bdev_io *const *started, unsigned count)
{
	if (seems_short(file)) {
		look_at_size(file, NULL);
		for (unsigned i = 0; i < count; i++)
			look_at_size(file, started[i]);
	}
	return load(&file->watch.known.cut) == BDEV_FILE_UNCUT;
}

bool file_watch_is_inside(const struct file_device *file, const struct bdev_io *write)
{
	return write->offset + write->length < load(&file->watch.known.size);
}

uint64_t file_watch_intact_size(struct file_device *file)
{
	look_at_size(file, NULL);
	return CORE_MIN(load(&file->watch.known.size), load(&file->watch.known.cut));
}

int file_watch_check_size(struct file_device *file, uint64_t size)
{
	look_at_size(file, NULL);
	if (size <= load(&file->watch.known.cut))
		return 0;
	return core_fail(-ESTALE,
			 "%s: it was truncated, and its guest would take what is lost for zeroes; "
			 "shut the guest down, restore the image, and start the guest",
			 file->path);
}

void file_watch_set_size(struct file_device *file, uint64_t size)
{
	CORE_LOCK_SCOPE(&file->watch.lock);
	uint64_t cut = file->watch.known.cut;

	record(file, size, size <= cut ? BDEV_FILE_UNCUT : cut);
	report_cut(file, file->watch.known.cut);
}

/* ---- The path ---- */

/* While the file is open, no other can have its numbers. */
static bool is_same(const struct statx *a, const struct statx *b)
{
	if (S_ISBLK(a->stx_mode) && S_ISBLK(b->stx_mode))
		return a->stx_rdev_major == b->stx_rdev_major &&
		       a->stx_rdev_minor == b->stx_rdev_minor;
	return a->stx_ino == b->stx_ino && a->stx_dev_major == b->stx_dev_major &&
	       a->stx_dev_minor == b->stx_dev_minor;
}

static void look_at_path(struct file_device *file)
{
	unsigned mask = STATX_TYPE | STATX_INO | STATX_NLINK;
	struct statx named, open;
	bool exists = statx(AT_FDCWD, file->path, 0, mask, &named) == 0;
	char fate[128] = "";

	/* Any other failure says nothing of what is there. */
	if ((!exists && errno != ENOENT && errno != ENOTDIR) ||
	    statx(file->fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, mask, &open) < 0)
		return;

	bool is_replaced = exists && !is_same(&named, &open);

	if (open.stx_nlink == 0 && !file->is_block)
		snprintf(fate, sizeof(fate),
			 ", which is lost when the server stops unless you copy /proc/%d/fd/%d",
			 getpid(), file->fd);
	if (is_replaced)
		bdev_trouble_set(&file->monitor, BDEV_TROUBLE_REPLACED,
				 "shut the guest down and start it to use the new one, or move the "
				 "old one back",
				 "%s is now other storage, and a running guest keeps the old one%s",
				 file->path, fate);
	if (!exists)
		bdev_trouble_set(&file->monitor, BDEV_TROUBLE_DELETED,
				 "put it back, or shut the guest down and restore it",
				 "%s is gone, and a running guest keeps the open image%s",
				 file->path, fate);
	if (!is_replaced)
		bdev_trouble_clear(&file->monitor, BDEV_TROUBLE_REPLACED);
	if (exists)
		bdev_trouble_clear(&file->monitor, BDEV_TROUBLE_DELETED);
}

void file_watch_check(struct file_device *file)
{
	look_at_size(file, NULL);
	look_at_path(file);
}

/* ---- Starting ---- */

void file_watch_start(struct file_device *file, const struct bdev_file_options *options,
		      uint64_t identity)
{
	struct file_watch *watch = &file->watch;

	pthread_mutex_init(&watch->lock, NULL);
	snprintf(watch->name, sizeof(watch->name), "%s", options->name);
	watch->remember = options->remember;
	watch->known = options->history.identity == identity
			       ? options->history
			       : (struct bdev_file_history){ identity, 0, BDEV_FILE_UNCUT };
	look_at_size(file, NULL);
}

void file_watch_serve(struct file_device *file, uint64_t size)
{
	CORE_LOCK_SCOPE(&file->watch.lock);

	record(file, size, file->watch.known.cut);
}
