#include "vhost/drops.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void vhost_drop_log_write(struct vhost_drop_log *log, const char *disk, const char *what,
			  const char *why)
{
	CORE_LOCK_SCOPE(&lock);
	uint64_t now_ns = core_clock();
	uint64_t until_ns = CORE_MAX(log->paid_until_ns, now_ns) + CORE_SEC;

	if (until_ns > now_ns + VHOST_DROP_BURST * CORE_SEC) {
		if (log->left_out++ == 0)
			core_log(CORE_LOG_WARNING,
				 "disk %s: so many connections are dropped that only one a second "
				 "is logged",
				 disk);
		return;
	}
	if (log->left_out)
		core_log(CORE_LOG_WARNING, "disk %s: %s: %s (%u more were not logged)", disk, what,
			 why, log->left_out);
	else
		core_log(CORE_LOG_WARNING, "disk %s: %s: %s", disk, what, why);
	*log = (struct vhost_drop_log){ .paid_until_ns = until_ns };
}
