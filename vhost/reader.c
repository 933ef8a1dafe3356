#include "vhost/reader.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/core.h"

/* Linux's SCM_MAX_FD. With room for so many, it is never the sender's fault that some are lost. */
#define MAX_SENT_FDS 253
#define HEADER_SIZE sizeof(struct vhost_header)

void vhost_reader_init(struct vhost_reader *reader)
{
	memset(reader, 0, sizeof *reader);
	for (unsigned i = 0; i < VHOST_MESSAGE_FDS; i++)
		reader->message.fds[i] = -1;
}

void vhost_message_close_fds(struct vhost_message *message)
{
	for (unsigned i = 0; i < VHOST_MESSAGE_FDS; i++)
		core_close(&message->fds[i]);
}

/* Linux does not say why it held descriptors back. */
static int explain_lost_fds(int socket)
{
	CORE_AUTO_CLOSE int trial = fcntl(socket, F_DUPFD_CLOEXEC, 0);

	if (trial < 0)
		return core_fail(-EMFILE, VHOST_OUT_OF_DESCRIPTORS);
	return core_fail(-EACCES,
			 "its descriptors did not arrive: the server ran out of them for a moment, "
			 "or SELinux or AppArmor forbids them; check the limit and the audit log");
}

static int take_fds(struct vhost_message *message, int socket, struct msghdr *packet)
{
	struct cmsghdr *rights = CMSG_FIRSTHDR(packet);
	size_t count = rights && rights->cmsg_type == SCM_RIGHTS
			       ? (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int)
			       : 0;
	int rc = packet->msg_flags & MSG_CTRUNC ? explain_lost_fds(socket) : 0;

	for (size_t i = 0; i < count; i++) {
		int fd;

		memcpy(&fd, CMSG_DATA(rights) + i * sizeof fd, sizeof fd);
		if (message->fd_count < VHOST_MESSAGE_FDS) {
			message->fds[message->fd_count++] = fd;
			continue;
		}
		close(fd);
		rc = core_fail(-E2BIG,
			       "a message came with more than %d descriptors; give the guest fewer "
			       "regions of memory",
			       VHOST_MESSAGE_FDS);
	}
	return rc;
}

static int explain_end(const struct vhost_reader *reader)
{
	const struct vhost_header *header = &reader->message.header;

	if (reader->received == 0)
		return VHOST_READER_ENDED;
	if (reader->received < HEADER_SIZE)
		return core_fail(-EPROTO, "it left an incomplete message: %zu bytes of a header",
				 reader->received);
	return core_fail(-EPROTO,
			 "it left an incomplete message: %zu of the %u bytes of request %u",
			 reader->received - HEADER_SIZE, header->size, header->request);
}

/* Receives up to `size` bytes. Returns WHOLE if that many came. */
static int receive(struct vhost_reader *reader, int socket, void *to, size_t size)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(MAX_SENT_FDS * sizeof(int))];
	struct msghdr packet = { .msg_iov = &(struct iovec){ to, size },
				 .msg_iovlen = 1,
				 .msg_control = control,
				 .msg_controllen = sizeof control };
	ssize_t count = recvmsg(socket, &packet, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);

	if (count == 0 || (count < 0 && errno == ECONNRESET))
		return explain_end(reader);
	if (count < 0)
		return errno == EAGAIN ? VHOST_READER_PARTIAL
				       : core_fail(-errno, "its socket cannot be read: %m");
	reader->received += count;
	return take_fds(&reader->message, socket, &packet)
		       ?: ((size_t)count == size ? VHOST_READER_WHOLE : VHOST_READER_PARTIAL);
}

/* A read() would lose descriptors that come with the payload. */
static bool is_one_read_away(struct vhost_message *message, int socket)
{
	struct msghdr packet = {
		.msg_iov = &(struct iovec){ &message->payload, message->header.size },
		.msg_iovlen = 1,
	};

	return recvmsg(socket, &packet, MSG_DONTWAIT | MSG_PEEK) == (ssize_t)message->header.size &&
	       !(packet.msg_flags & MSG_CTRUNC);
}

int vhost_reader_read(struct vhost_reader *reader, int socket, size_t leave_max)
{
	struct vhost_message *message = &reader->message;

	if (reader->received < HEADER_SIZE) {
		int rc = receive(reader, socket, (char *)&message->header + reader->received,
				 HEADER_SIZE - reader->received);

		if (rc != VHOST_READER_WHOLE || message->header.size == 0)
			return rc;
		if (message->header.size > sizeof message->payload)
			return core_fail(
				-EMSGSIZE,
				"request %u has %u bytes, and the longest is a table of %d "
				"regions of memory, with %zu",
				message->header.request, message->header.size, VHOST_MESSAGE_FDS,
				sizeof message->payload);
		if (message->header.size <= leave_max && is_one_read_away(message, socket))
			return VHOST_READER_HEADER;
	}

	size_t done = reader->received - HEADER_SIZE;

	return receive(reader, socket, (char *)&message->payload + done,
		       message->header.size - done);
}
