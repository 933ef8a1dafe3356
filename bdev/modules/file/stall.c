/* Finds out, and reports, that a file's storage has stopped answering. */
#include "bdev/modules/file/internal.h"

#define STALLED_AFTER_NS (3 * CORE_SEC)

void file_wait_add(struct file_device *file, struct file_wait *wait)
{
	CORE_LOCK_SCOPE(&file->waits_lock);
	LIST_INSERT_HEAD(&file->waits, wait, link);
}

void file_wait_remove(struct file_device *file, struct file_wait *wait)
{
	CORE_LOCK_SCOPE(&file->waits_lock);
	LIST_REMOVE(wait, link);
}

static bool is_stalled(struct file_device *file)
{
	CORE_LOCK_SCOPE(&file->waits_lock);
	const struct file_wait *wait;

	LIST_FOREACH(wait, &file->waits, link) {
		uint64_t since_ns = wait->since_ns;

		if (since_ns && core_clock() > since_ns + STALLED_AFTER_NS)
			return true;
	}
	return false;
}

void file_check_stall(struct file_device *file)
{
	if (!is_stalled(file))
		bdev_trouble_clear(&file->monitor, BDEV_TROUBLE_STALLED);
	else
		bdev_trouble_set(&file->monitor, BDEV_TROUBLE_STALLED,
				 file->is_block
					 ? "resume the device if it is suspended (dmsetup "
					   "resume), or see dmesg; the guest waits until then"
					 : "thaw its file system if it is frozen (fsfreeze "
					   "-u), or see dmesg; the guest waits until then",
				 "%s has left a request unanswered for more than %llu s",
				 file->path, STALLED_AFTER_NS / CORE_SEC);
}
