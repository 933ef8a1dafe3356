#include "app/perf/vhost_link.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define FLAG_VERSION 1U
#define FLAG_REPLY 4U
#define FLAG_NEED_REPLY 8U

struct header {
	uint32_t request, flags, size;
};

union descriptor_space {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(sizeof(int))];
};

static void link_fail(struct perf_link *link, int error)
{
	if (error == EAGAIN)
		link->rc = core_fail(-ETIMEDOUT,
				     "%s: no answer in %g s; check that the server runs and has no "
				     "other client, or raise -k",
				     link->path, (double)link->timeout_ns / CORE_SEC);
	else if (error == EPIPE || error == ECONNRESET)
		link->rc = core_fail(-ECONNRESET,
				     "%s: the server closed the connection; see its log, and check "
				     "that the disk has no other client",
				     link->path);
	else if (error == EPROTO)
		link->rc = core_fail(
			-EPROTO, "%s: the reply is not vhost-user-blk; give the socket of a disk",
			link->path);
	else
		link->rc = core_fail(-error, "%s: %s; give the socket of a running server's disk",
				     link->path, strerror(error));
}

int perf_link_connect(struct perf_link *link, const char *path,
		      const struct perf_vhost_options *options)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	struct timeval timeout = { .tv_sec = (time_t)(options->timeout_ns / CORE_SEC),
				   .tv_usec = (long)(options->timeout_ns % CORE_SEC / CORE_USEC) };
	uint64_t deadline_ns = core_clock() + options->timeout_ns;
	struct stat file;

	*link = (struct perf_link){ .path = path, .timeout_ns = options->timeout_ns, .fd = -1 };
	if (stat(path, &file) == 0 && !S_ISSOCK(file.st_mode))
		return core_fail(-ENOTSOCK, "%s: not a socket; give a file or device to --disk",
				 path);
	if (strlen(path) >= sizeof(address.sun_path))
		return core_fail(-ENAMETOOLONG,
				 "%s: a socket's path has at most %zu bytes; give a relative one",
				 path, sizeof(address.sun_path) - 1);
	memcpy(address.sun_path, path, strlen(path));
	link->fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (link->fd < 0 ||
	    setsockopt(link->fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)) < 0 ||
	    setsockopt(link->fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout)) < 0) {
		link_fail(link, errno);
		return link->rc;
	}
	for (bool told = false; connect(link->fd, (struct sockaddr *)&address, sizeof(address)) < 0;
	     told = true) {
		int error = errno;

		if (!options->wait || (error != ENOENT && error != ECONNREFUSED) ||
		    core_clock() > deadline_ns) {
			link_fail(link, error);
			break;
		}
		if (!told)
			core_log(CORE_LOG_NOTICE, "waiting for %s", path);
		usleep(500);
	}
	return link->rc;
}

static void link_send(struct perf_link *link, struct header header, const void *payload, int fd)
{
	struct iovec iov[] = { { &header, sizeof(header) }, { (void *)payload, header.size } };
	struct msghdr message = { .msg_iov = iov, .msg_iovlen = CORE_ARRAY_SIZE(iov) };
	union descriptor_space control = { 0 };

	if (link->rc < 0)
		return;
	if (fd >= 0) {
		control.header.cmsg_len = CMSG_LEN(sizeof(fd));
		control.header.cmsg_level = SOL_SOCKET;
		control.header.cmsg_type = SCM_RIGHTS;
		memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
		message.msg_control = &control;
		message.msg_controllen = sizeof(control);
	}
	if (sendmsg(link->fd, &message, MSG_NOSIGNAL) < 0)
		link_fail(link, errno);
}

static void link_read(struct perf_link *link, void *data, size_t size, int *fd)
{
	union descriptor_space control = { 0 };
	struct iovec iov = { data, size };
	struct msghdr message = { .msg_iov = &iov,
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = fd ? CMSG_LEN(sizeof(*fd)) : 0 };

	while (link->rc == 0 && iov.iov_len > 0) {
		ssize_t got = recvmsg(link->fd, &message, MSG_CMSG_CLOEXEC);

		if (got <= 0) {
			link_fail(link, got < 0 ? errno : ECONNRESET);
			return;
		}
		if (fd && control.header.cmsg_type == SCM_RIGHTS)
			memcpy(fd, CMSG_DATA(&control.header), sizeof(*fd));
		iov.iov_base = (char *)iov.iov_base + got;
		iov.iov_len -= got;
	}
}

static void link_receive(struct perf_link *link, uint32_t request, void *payload, uint32_t size,
			 int *fd)
{
	struct header header = { 0 };

	link_read(link, &header, sizeof(header), fd);
	if (link->rc == 0 &&
	    (header.request != request || !(header.flags & FLAG_REPLY) || header.size != size))
		link_fail(link, EPROTO);
	link_read(link, payload, size, NULL);
}

void perf_link_set(struct perf_link *link, enum perf_link_request request, const void *payload,
		   uint32_t size, int fd)
{
	uint32_t flags = FLAG_VERSION | (link->acknowledged ? FLAG_NEED_REPLY : 0);
	uint64_t refused = 0;

	link_send(link, (struct header){ request, flags, size }, payload, fd);
	if (link->acknowledged)
		link_receive(link, request, &refused, sizeof(refused), NULL);
	if (link->rc == 0 && refused)
		link->rc = core_fail(-EPROTO,
				     "%s: the server refused vhost-user request %u; see its log",
				     link->path, request);
}

void perf_link_set_u64(struct perf_link *link, enum perf_link_request request, uint64_t value,
		       int fd)
{
	perf_link_set(link, request, &value, sizeof(value), fd);
}

void perf_link_get(struct perf_link *link, enum perf_link_request request, void *payload,
		   uint32_t size, int *fd)
{
	link_send(link, (struct header){ request, FLAG_VERSION, size }, payload, -1);
	link_receive(link, request, payload, size, fd);
}

uint64_t perf_link_get_u64(struct perf_link *link, enum perf_link_request request)
{
	uint64_t value = 0;

	link_send(link, (struct header){ request, FLAG_VERSION, 0 }, NULL, -1);
	link_receive(link, request, &value, sizeof(value), NULL);
	return value;
}

int perf_link_check(struct perf_link *link)
{
	struct pollfd end = { .fd = link->fd, .events = POLLRDHUP };

	if (poll(&end, 1, 0) > 0)
		link->rc = core_fail(-ECONNRESET,
				     "%s: the server closed the connection under load; see its log",
				     link->path);
	return link->rc;
}
