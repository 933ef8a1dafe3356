/* What a writer's record says of its process. docs/formats.md has the format, which must stay. */
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "bdev/modules/rbd/internal.h"

#define VERSION "1"

int ceph_writer_get_self(struct ceph_writer *self)
{
	CORE_AUTO_CLOSE int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
	struct stat namespace;

	*self = (struct ceph_writer){ .pid = getpid(), .started = core_process_started(getpid()) };
	if (fd < 0 || read(fd, self->boot, sizeof(self->boot) - 1) < 0 ||
	    stat("/proc/self/ns/pid", &namespace) < 0)
		return core_fail(-errno, "cannot identify this process to Ceph: %m; mount /proc");
	self->namespace = namespace.st_ino;
	gethostname(self->host, sizeof(self->host));
	self->host[strcspn(self->host, " ")] = '\0';
	return 0;
}

void ceph_cookie_make(const struct ceph_writer *self, char cookie[CEPH_COOKIE_SIZE])
{
	static atomic_uint serial;

	snprintf(cookie, CEPH_COOKIE_SIZE, VERSION " %s %" PRIu64 "/%d %" PRIu64 " %u %s",
		 self->boot, self->namespace, self->pid, self->started, serial++, self->host);
}

struct ceph_writer ceph_cookie_read(const char *cookie)
{
	char text[CEPH_COOKIE_SIZE], *rest = text;
	struct ceph_writer writer = { 0 };

	snprintf(text, sizeof(text), "%s", cookie);
	if (strcmp(strsep(&rest, " "), VERSION) != 0)
		return writer;
	snprintf(writer.boot, sizeof(writer.boot), "%s", strsep(&rest, " ") ?: "");
	writer.namespace = strtoull(strsep(&rest, "/") ?: "", NULL, 10);
	writer.pid = (int)strtol(strsep(&rest, " ") ?: "", NULL, 10);
	writer.started = strtoull(strsep(&rest, " ") ?: "", NULL, 10);
	strsep(&rest, " "); /* the serial */
	snprintf(writer.host, sizeof(writer.host), "%s", strsep(&rest, " ") ?: "");
	writer.is_sole = rest && strcmp(rest, CEPH_SOLE) == 0;
	return writer;
}

bool ceph_writer_shares_boot(const struct ceph_writer *writer, const struct ceph_writer *self)
{
	return strcmp(writer->boot, self->boot) == 0;
}

bool ceph_writer_shares_host(const struct ceph_writer *writer, const struct ceph_writer *self)
{
	return ceph_writer_shares_boot(writer, self) || strcmp(writer->host, self->host) == 0;
}

bool ceph_writer_is_visible(const struct ceph_writer *writer, const struct ceph_writer *self)
{
	return ceph_writer_shares_boot(writer, self) && writer->namespace == self->namespace &&
	       writer->pid > 0;
}

bool ceph_writer_has_died(const struct ceph_writer *writer, const struct ceph_writer *self)
{
	if (!ceph_writer_is_visible(writer, self))
		return false;

	uint64_t started = core_process_started(writer->pid);

	return (started && started != writer->started) ||
	       (kill(writer->pid, 0) < 0 && errno == ESRCH) || core_process_is_dying(writer->pid);
}
