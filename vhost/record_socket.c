#include "vhost/record_socket.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "core/core.h"

struct datagram_header {
	uint32_t version;
	uint32_t index;
};

/* Its payload follows it. */
struct entry {
	struct vhost_header header;
	uint32_t fd_count;
};

union rights {
	struct cmsghdr header;
	char space[CMSG_SPACE(VHOST_RECORD_FDS * sizeof(int))];
};

void vhost_letter_free(struct vhost_letter *letter)
{
	vhost_message_close_fds(&letter->message);
	free(letter);
}

void vhost_letters_free(struct vhost_letters *letters)
{
	for (struct vhost_letter *letter = STAILQ_FIRST(letters), *next; letter; letter = next) {
		next = STAILQ_NEXT(letter, link);
		vhost_letter_free(letter);
	}
	STAILQ_INIT(letters);
}

int vhost_record_socket_open(void)
{
	CORE_AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	socklen_t length = sizeof address;

	/* With no name, it gets an abstract one. Once it is connected, nobody else can send there.
	 */
	if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof address.sun_family) < 0 ||
	    getsockname(fd, (struct sockaddr *)&address, &length) < 0 ||
	    connect(fd, (struct sockaddr *)&address, length) < 0)
		return core_fail(-errno, "cannot make a socket: %m");
	vhost_record_socket_clear(fd);
	return core_take_fd(&fd);
}

bool vhost_record_socket_is_empty(int socket)
{
	return poll(&(struct pollfd){ socket, POLLIN, 0 }, 1, 0) == 0;
}

void vhost_record_socket_clear(int socket)
{
	while (recv(socket, NULL, 0, MSG_DONTWAIT) >= 0)
		continue;
}

/* ---- Writing ---- */

int vhost_record_socket_flush(struct vhost_record_buffer *buffer)
{
	struct datagram_header header = { VHOST_RECORD_VERSION, buffer->datagrams++ };
	struct iovec parts[] = { { &header, sizeof header }, { buffer->bytes, buffer->size } };
	size_t fds_size = buffer->fd_count * sizeof(int);
	union rights rights = { .space = { 0 } };
	struct msghdr packet = { .msg_iov = parts,
				 .msg_iovlen = CORE_ARRAY_SIZE(parts),
				 .msg_control = &rights,
				 .msg_controllen = CMSG_SPACE(fds_size) };

	rights.header = (struct cmsghdr){ CMSG_LEN(fds_size), SOL_SOCKET, SCM_RIGHTS };
	memcpy(rights.space + CMSG_LEN(0), buffer->fds, fds_size);
	buffer->size = buffer->fd_count = 0;
	if (sendmsg(buffer->socket, &packet, MSG_DONTWAIT) < 0)
		return core_fail(-errno, "%m; raise LimitNOFILE, or net.core.wmem_default");
	return 0;
}

int vhost_record_socket_put(struct vhost_record_buffer *buffer, const struct vhost_message *message)
{
	struct entry entry = { message->header, message->fd_count };
	size_t size = sizeof entry + entry.header.size;
	bool fits = buffer->size + size <= sizeof buffer->bytes &&
		    buffer->fd_count + entry.fd_count <= VHOST_RECORD_FDS;
	int rc = fits ? 0 : vhost_record_socket_flush(buffer);

	memcpy(buffer->bytes + buffer->size, &entry, sizeof entry);
	memcpy(buffer->bytes + buffer->size + sizeof entry, &message->payload, entry.header.size);
	memcpy(buffer->fds + buffer->fd_count, message->fds, entry.fd_count * sizeof(int));
	buffer->size += size;
	buffer->fd_count += entry.fd_count;
	return rc;
}

/* ---- Reading ---- */

static int fail_damaged(void)
{
	return core_fail(-EBADMSG, "its record is incomplete or damaged");
}

/* Takes the descriptors that it uses. */
static int take_letters(struct vhost_record_buffer *datagram, struct vhost_letters *letters)
{
	for (unsigned at = 0, next_fd = 0; at < datagram->size;) {
		struct vhost_letter *letter;
		struct entry entry;

		if (datagram->size - at < sizeof entry)
			return fail_damaged();
		memcpy(&entry, datagram->bytes + at, sizeof entry);
		at += sizeof entry;
		if (entry.header.size >
			    CORE_MIN(datagram->size - at, sizeof(union vhost_payload)) ||
		    entry.fd_count > CORE_MIN(datagram->fd_count - next_fd, VHOST_MESSAGE_FDS))
			return fail_damaged();
		if (!(letter = calloc(1, sizeof *letter)))
			return core_fail(-ENOMEM, "out of memory");
		letter->message.header = entry.header;
		letter->message.fd_count = entry.fd_count;
		memcpy(&letter->message.payload, datagram->bytes + at, entry.header.size);
		at += entry.header.size;
		for (unsigned i = 0; i < VHOST_MESSAGE_FDS; i++)
			letter->message.fds[i] =
				i < entry.fd_count ? core_take_fd(&datagram->fds[next_fd++]) : -1;
		STAILQ_INSERT_TAIL(letters, letter, link);
	}
	return 0;
}

static void close_rest(struct vhost_record_buffer *datagram)
{
	for (unsigned i = 0; i < datagram->fd_count; i++)
		core_close(&datagram->fds[i]);
}

/* Returns 0 after the last. */
static int peek(int socket, uint32_t index, struct vhost_letters *letters)
{
	CORE_CLEANUP(close_rest) struct vhost_record_buffer datagram = { 0 };
	struct datagram_header header = { 0 };
	struct iovec parts[] = { { &header, sizeof header },
				 { datagram.bytes, sizeof datagram.bytes } };
	union rights rights;
	struct msghdr packet = { .msg_iov = parts,
				 .msg_iovlen = CORE_ARRAY_SIZE(parts),
				 .msg_control = &rights,
				 .msg_controllen = CMSG_LEN(sizeof datagram.fds) };
	ssize_t size = recvmsg(socket, &packet, MSG_PEEK | MSG_DONTWAIT | MSG_CMSG_CLOEXEC);

	if (size < 0)
		return errno == EAGAIN ? 0 : core_fail(-errno, "its record cannot be read: %m");
	if (CMSG_FIRSTHDR(&packet) && rights.header.cmsg_type == SCM_RIGHTS)
		datagram.fd_count = (rights.header.cmsg_len - CMSG_LEN(0)) / sizeof(int);
	memcpy(datagram.fds, rights.space + CMSG_LEN(0), datagram.fd_count * sizeof(int));
	if (header.version != VHOST_RECORD_VERSION)
		return core_fail(-ENOTSUP, "its record has version %u, and this Ferrule reads %d",
				 header.version, VHOST_RECORD_VERSION);
	if (packet.msg_flags & MSG_CTRUNC)
		return core_fail(-EMFILE, "its descriptors did not arrive; raise LimitNOFILE");
	if ((size_t)size < sizeof header || packet.msg_flags & MSG_TRUNC || header.index != index)
		return fail_damaged();
	datagram.size = size - sizeof header;
	return take_letters(&datagram, letters) ?: 1;
}

int vhost_record_socket_read(int socket, struct vhost_letters *letters)
{
	int rc = 1;

	/* Each peek then goes on from the last. */
	if (setsockopt(socket, SOL_SOCKET, SO_PEEK_OFF, &(int){ 0 }, sizeof(int)) < 0)
		return core_fail(-errno, "its record cannot be read: %m");
	for (uint32_t index = 0; rc > 0; index++)
		rc = peek(socket, index, letters);
	return rc;
}
