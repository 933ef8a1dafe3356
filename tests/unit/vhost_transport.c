/* What vhost/transport.c assumes of librte_vhost's insides. A new DPDK that differs fails here. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "tests/unit/unit.h"
#include "vhost/transport.h"

static struct vhost_message last;
static atomic_int server_side = -1, messages, hang_ups;

static void *connected(const char *path, int socket, int vid)
{
	server_side = socket;
	return &last;
}

static bool received(void *owner, struct vhost_message *message)
{
	last = *message;
	messages++;
	return true;
}

static void disconnected(void *owner)
{
	hang_ups++;
}

static void send_with_fds(int socket, void *bytes, size_t size, const int fds[2])
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(2 * sizeof(int))];
	struct msghdr packet = { .msg_iov = &(struct iovec){ bytes, size },
				 .msg_iovlen = 1,
				 .msg_control = control,
				 .msg_controllen = sizeof control };

	*CMSG_FIRSTHDR(&packet) =
		(struct cmsghdr){ CMSG_LEN(2 * sizeof(int)), SOL_SOCKET, SCM_RIGHTS };
	memcpy(CMSG_DATA((struct cmsghdr *)control), fds, 2 * sizeof(int));
	CU_ASSERT_EQUAL(sendmsg(socket, &packet, 0), (ssize_t)size);
}

UNIT_TEST(test_the_library_hands_over_messages_descriptors_and_the_socket)
{
	static const struct vhost_transport_ops ops = { connected, received, disconnected, NULL };
	struct {
		struct vhost_header header;
		uint8_t payload[72];
	} sent = { .header = { VHOST_SET_MEM_TABLE, VHOST_FLAG_VERSION | VHOST_FLAG_NEED_REPLY,
			       72 } };
	int client = socket(AF_UNIX, SOCK_STREAM, 0), fds[] = { eventfd(11, 0), eventfd(22, 0) };
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	char directory[] = "/tmp/ferrule-XXXXXX", reply[16];
	eventfd_t first = 0, second = 0;

	sprintf(address.sun_path, "%s/socket", mkdtemp(directory));
	CU_ASSERT_EQUAL_FATAL(vhost_transport_start(&ops), 0);
	CU_ASSERT_EQUAL_FATAL(vhost_transport_listen(address.sun_path, NULL), 0);
	CU_ASSERT_EQUAL_FATAL(connect(client, &address, sizeof address), 0);
	unit_random_fill(sent.payload, sizeof sent.payload);
	send_with_fds(client, &sent, sizeof sent, fds);
	UNIT_AWAIT(messages == 1);
	CU_ASSERT(memcmp(&last.header, &sent.header, sizeof sent.header) == 0);
	CU_ASSERT(memcmp((char *)&last.payload, sent.payload, sizeof sent.payload) == 0);
	CU_ASSERT_FATAL(last.fd_count == 2 && last.fds[2] == -1);
	eventfd_read(last.fds[0], &first);
	eventfd_read(last.fds[1], &second);
	CU_ASSERT(first == 11 && second == 22);

	/* Half a message ends the connection. The library has replied to neither. */
	CU_ASSERT_EQUAL(write(client, &sent, 20), 20);
	UNIT_AWAIT(hang_ups == 1);
	CU_ASSERT_EQUAL(write(server_side, "ours", 4), 4);
	CU_ASSERT(read(client, reply, sizeof reply) == 4 && memcmp(reply, "ours", 4) == 0);

	vhost_transport_unlisten(address.sun_path);
	CU_ASSERT_EQUAL(rmdir(directory), 0); /* neither the socket nor the waker is left */
}
