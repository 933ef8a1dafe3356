/*
 * Keeps two writers off one image, and a new server behind a dead one's I/O. docs/formats.md gives
 * the layout of the locks, which every version must keep.
 *
 * All are OFD locks, which belong to one open file. A POSIX lock would be lost whenever any part of
 * this process closed a descriptor of the same image.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "bdev/modules/file/internal.h"
#include "core/succession.h"

#define QEMU_READS 100
#define QEMU_WRITES 101
#define QEMU_FORBIDS_WRITES 201
#define IO_BASE (1LL << 48)
#define ALIVE_BASE (1LL << 49)
#define READS_BASE (1LL << 50)
#define MOVING (1LL << 51)
#define SLOT_PID_SHIFT 20
#define SLOT_COUNT (1LL << 42)

#define RETRY_USEC 5000
#define CLAIM_TRIES 20
#define CLAIM_KEY "claim %s"

struct writers {
	int live_pid; /* 0: none */
	int dead_pid;
	bool has_predecessor; /* which does not count as either */
};

static int reopen(const struct file_device *file, int flags)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", file->fd);
	return open(path, flags | O_CLOEXEC);
}

static int lock_byte(int fd, off_t byte)
{
	struct flock lock = { .l_type = F_RDLCK, .l_start = byte, .l_len = 1 };

	return fcntl(fd, F_OFD_SETLK, &lock);
}

/* Returns 1 and one of the locks that others hold in [start, end), 0 if there is none, or -1. */
static int find_lock(int fd, off_t start, off_t end, struct flock *lock)
{
	*lock = (struct flock){ .l_type = F_WRLCK, .l_start = start, .l_len = end - start };
	if (start >= end)
		return 0;
	return fcntl(fd, F_OFD_GETLK, lock) < 0 ? -1 : lock->l_type != F_UNLCK;
}

/* Finds the other servers whose I/O may be in flight. Returns -1 and sets errno on failure. */
static int find_writers(int fd, struct writers *writers)
{
	struct flock lock;

	*writers = (struct writers){ 0 };
	for (off_t from = IO_BASE;;) {
		off_t lowest = IO_BASE + SLOT_COUNT;
		int found;

		/* The kernel names any lock in the range, not the first. */
		while ((found = find_lock(fd, from, lowest, &lock)) > 0) {
			if (lock.l_start < from) { /* another program has locked the whole file */
				errno = EBUSY;
				return -1;
			}
			lowest = lock.l_start;
		}
		if (found < 0 || lowest == IO_BASE + SLOT_COUNT)
			return found;

		off_t slot = lowest - IO_BASE;
		int pid = (int)(slot >> SLOT_PID_SHIFT);

		if ((found = find_lock(fd, ALIVE_BASE + slot, ALIVE_BASE + slot + 1, &lock)) < 0)
			return -1;
		if (pid == core_standby_for())
			writers->has_predecessor = true;
		else if (found && !core_process_is_dying(pid))
			writers->live_pid = pid;
		else
			writers->dead_pid = pid;
		from = lowest + 1;
	}
}

static int fail_to_lock(const struct file_device *file)
{
	return core_fail(-errno,
			 "%s: cannot lock it: %m; stop the program that has locked it, or use a "
			 "file system with locks",
			 file->path);
}

static int pause_for_dead(const struct file_device *file, const struct bdev_file_options *options,
			  int pid, unsigned tries)
{
	if (options->stopping && options->stopping())
		return core_fail(-ECANCELED, "%s: gave up waiting for a dead server's I/O",
				 file->path);
	if (tries % 2000 == 100)
		core_log(CORE_LOG_NOTICE,
			 "%s: waiting for the I/O of a dead server (process %d) to end", file->path,
			 pid);
	usleep(RETRY_USEC);
	return 0;
}

static int lock_for_writing(struct file_device *file, const struct bdev_file_options *options,
			    struct writers *writers)
{
	bool allow_shared = options->allow_shared;
	struct flock lock;
	uint32_t random_bits;

	if (getrandom(&random_bits, sizeof random_bits, 0) < 0)
		return core_fail(-errno, "%s: no random number for its lock: %m", file->path);

	off_t slot = file->slot =
		(off_t)getpid() << SLOT_PID_SHIFT | random_bits % (1U << SLOT_PID_SHIFT);

	/* Lock first and look second, so that of two servers starting at once, one sees the other.
	 */
	if ((file->alive_fd = reopen(file, O_RDONLY)) < 0 ||
	    lock_byte(file->alive_fd, ALIVE_BASE + slot) < 0 ||
	    lock_byte(file->fd, IO_BASE + slot) < 0)
		return fail_to_lock(file);
	for (unsigned tries = 0;; tries++) {
		if (find_writers(file->fd, writers) < 0)
			return fail_to_lock(file);
		if (writers->live_pid && !allow_shared)
			return core_fail(
				-EBUSY,
				"%s: another server or bdev (process %d) writes this image; "
				"stop it, or set allow_shared for a migration",
				file->path, writers->live_pid);
		if (writers->live_pid && find_lock(file->fd, MOVING, MOVING + 1, &lock) > 0)
			return core_fail(
				-EBUSY,
				"%s: another server (process %d) is moving a disk from or to "
				"this image; wait for that to end, or cancel it",
				file->path, writers->live_pid);
		if (!writers->dead_pid)
			break;
		if (pause_for_dead(file, options, writers->dead_pid, tries) < 0)
			return -ECANCELED;
	}
	if (lock_byte(file->fd, QEMU_WRITES) < 0 || lock_byte(file->fd, QEMU_FORBIDS_WRITES) < 0)
		return fail_to_lock(file);
	/* A predecessor holds the same locks, and has kept QEMU out with them. */
	if (!allow_shared && !writers->has_predecessor &&
	    (find_lock(file->fd, QEMU_WRITES, QEMU_WRITES + 1, &lock) > 0 ||
	     find_lock(file->fd, QEMU_FORBIDS_WRITES, QEMU_FORBIDS_WRITES + 1, &lock) > 0))
		return core_fail(-EBUSY,
				 "%s: QEMU or one of its tools has locked this image; stop it, or "
				 "set allow_shared",
				 file->path);
	return 0;
}

/* Returns a process that has died with reads in flight, or 0. */
static int find_dead_reader(int fd, off_t start, off_t end)
{
	struct flock lock;

	if (find_lock(fd, start, end, &lock) <= 0 || lock.l_start < start)
		return 0;

	off_t slot = lock.l_start - READS_BASE;
	int pid = (int)(slot >> SLOT_PID_SHIFT);
	off_t first = READS_BASE + ((off_t)pid << SLOT_PID_SHIFT);

	if (find_lock(fd, ALIVE_BASE + slot, ALIVE_BASE + slot + 1, &lock) == 0 ||
	    core_process_is_dying(pid))
		return pid;
	/* That slot speaks for all of its process's, which may be hundreds. */
	return find_dead_reader(fd, start, first)
		       ?: find_dead_reader(fd, first + (1 << SLOT_PID_SHIFT), end);
}

/*
 * A dead server's read may still land in a buffer that the guest would by then have used again. An
 * image that cannot be locked is read all the same.
 */
static int lock_for_reading(struct file_device *file, const struct bdev_file_options *options)
{
	static atomic_uint count;
	off_t slot = (off_t)getpid() << SLOT_PID_SHIFT | count++ % (1U << SLOT_PID_SHIFT);
	int pid;

	for (unsigned tries = 0;
	     (pid = find_dead_reader(file->fd, READS_BASE, READS_BASE + SLOT_COUNT)); tries++)
		if (pause_for_dead(file, options, pid, tries) < 0)
			return -ECANCELED;
	if ((file->alive_fd = reopen(file, O_RDONLY)) >= 0 &&
	    lock_byte(file->alive_fd, ALIVE_BASE + slot) == 0)
		lock_byte(file->fd, READS_BASE + slot);
	return 0;
}

int file_guard(struct file_device *file, const struct bdev_file_options *options)
{
	struct writers writers = { 0 };
	int rc = file->read_only ? lock_for_reading(file, options)
				 : lock_for_writing(file, options, &writers);

	if (rc < 0)
		return rc;
	if (!file->is_block || options->allow_mounted)
		return 0;
	file->claim_fd = core_inherited(CLAIM_KEY, options->name);
	/* The server that we share a device with has made this check, and holds the claim. */
	if (file->claim_fd < 0 && writers.live_pid)
		return 0;
	/* A dead server's claim can outlast its locks by a moment. */
	for (int tries = 1;
	     file->claim_fd < 0 && (file->claim_fd = reopen(file, O_RDONLY | O_EXCL)) < 0;
	     tries++) {
		if (errno != EBUSY)
			return core_fail(-errno, "%s: cannot claim the device: %m", file->path);
		if (tries == CLAIM_TRIES)
			return core_fail(-EBUSY,
					 "%s: mounted, or held by LVM, RAID or another program; "
					 "release it, or set allow_mounted",
					 file->path);
		usleep(RETRY_USEC);
	}
	if (file->read_only) /* leave it free for other readers */
		core_close(&file->claim_fd);
	else
		core_offer(file->claim_fd, CLAIM_KEY, options->name);
	return 0;
}

/* The parts of a split may be moved at once, so the calls are counted. */
int file_exclude(void *device, bool on)
{
	struct file_device *file = device;
	struct flock moving = { .l_type = F_UNLCK, .l_start = MOVING, .l_len = 1 }, other;
	struct writers writers;
	int rc = 0;

	CORE_LOCK_SCOPE(&file->exclusions_lock);
	if (on) {
		/* Lock first and look second, as a server that opens the image does. */
		if (lock_byte(file->fd, MOVING) < 0 || find_writers(file->fd, &writers) < 0)
			rc = fail_to_lock(file);
		else if (writers.live_pid ||
			 find_lock(file->fd, QEMU_WRITES, QEMU_WRITES + 1, &other) > 0)
			rc = core_fail(
				-EBUSY,
				"%s: another server, bdev or QEMU writes this image too; stop "
				"that first",
				file->path);
	}
	file->exclusions += !on ? -1 : rc == 0;
	if (!file->exclusions)
		fcntl(file->fd, F_OFD_SETLK, &moving);
	return rc;
}

int file_check_unread(void *device)
{
	const struct file_device *file = device;
	struct flock lock;

	if (find_lock(file->fd, READS_BASE, READS_BASE + SLOT_COUNT, &lock) <= 0 &&
	    find_lock(file->fd, QEMU_READS, QEMU_FORBIDS_WRITES + 1, &lock) <= 0)
		return 0;
	return core_fail(-EBUSY, "%s: a disk, a clone or QEMU reads this image; stop that first",
			 file->path);
}

static void mark_slot(off_t slot, void (*add)(void *arg, const char *mark), void *arg)
{
	char mark[32];

	snprintf(mark, sizeof(mark), "lock %jx", (intmax_t)slot);
	add(arg, mark);
}

static void mark_writers(int fd, off_t start, off_t end, void (*add)(void *arg, const char *mark),
			 void *arg)
{
	struct flock lock;

	if (find_lock(fd, start, end, &lock) <= 0 || lock.l_start < start)
		return;
	mark_slot(lock.l_start - IO_BASE, add, arg);
	mark_writers(fd, start, lock.l_start, add, arg);
	mark_writers(fd, lock.l_start + 1, end, add, arg);
}

/*
 * Writers see each other's locks, which no copy of a file has, even on a host's clone. A device's
 * locks stay on one host, and a reader's are not random, so those go by their identity.
 */
void file_list_marks(void *device, void (*add)(void *arg, const char *mark), void *arg)
{
	const struct file_device *file = device;
	char mark[32];

	if (file->slot)
		mark_slot(file->slot, add, arg);
	mark_writers(file->fd, IO_BASE, IO_BASE + SLOT_COUNT, add, arg);
	snprintf(mark, sizeof(mark), "image %lx", file->identity);
	/* A device that has no identifier gives 1. */
	if ((file->is_block || file->read_only) && file->identity != 1)
		add(arg, mark);
}
