/* Reading and writing a connection's socket, which does not block. */
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "nbd/internal.h"

static bool is_late(const struct nbd_wire *wire)
{
	return wire->deadline_ns && core_clock() >= wire->deadline_ns;
}

/* After a call that has moved nothing: waits until the next may. */
static int wait_after(const struct nbd_wire *wire, ssize_t result, short event)
{
	if (result == 0 || errno != EAGAIN)
		return -EPIPE;
	poll(&(struct pollfd){ wire->fd, event, 0 }, 1, wire->deadline_ns ? 1000 : -1);
	return 0;
}

int nbd_wire_has(struct nbd_wire *wire, size_t size)
{
	if (wire->end - wire->start >= size)
		return 1;
	memmove(wire->input, wire->input + wire->start, wire->end - wire->start);
	wire->end -= wire->start;
	wire->start = 0;

	ssize_t got = recv(wire->fd, wire->input + wire->end, sizeof(wire->input) - wire->end, 0);

	if (got <= 0)
		return got < 0 && errno == EAGAIN ? 0 : -EPIPE;
	wire->end += got;
	return wire->end >= size;
}

int nbd_wire_receive(struct nbd_wire *wire, void *buffer, size_t size)
{
	size_t done = CORE_MIN(size, wire->end - wire->start);

	memcpy(buffer, wire->input + wire->start, done);
	wire->start += done;
	while (done < size) {
		if (is_late(wire))
			return -ETIMEDOUT;

		ssize_t got = recv(wire->fd, (char *)buffer + done, size - done, 0);

		if (got > 0)
			done += got;
		else if (wait_after(wire, got, POLLIN) < 0)
			return -EPIPE;
	}
	return 0;
}

int nbd_wire_send(struct nbd_wire *wire, struct iovec *iov, size_t count)
{
	while (count > 0) {
		if (is_late(wire))
			return -ETIMEDOUT;

		ssize_t sent =
			sendmsg(wire->fd, &(struct msghdr){ .msg_iov = iov, .msg_iovlen = count },
				MSG_NOSIGNAL);

		if (sent <= 0 && wait_after(wire, sent, POLLOUT) < 0)
			return -EPIPE;
		for (; count > 0 && sent >= (ssize_t)iov->iov_len; count--)
			sent -= (ssize_t)iov++->iov_len;
		if (count > 0 && sent > 0)
			*iov = (struct iovec){ (char *)iov->iov_base + sent, iov->iov_len - sent };
	}
	return 0;
}
