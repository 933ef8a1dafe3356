/* What vhost/transport.c assumes of librte_vhost's insides. A new DPDK that differs fails here. */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "tests/harness/unit.h"
#include "vhost/transport.h"

static struct vhost_message last;
static char cause[512];
static atomic_int server_side = -1, messages, hang_ups, library_thread;

static void *connected(const char *path, int socket, int vid)
{
	if (strstr(path, "churn")) {
		close(socket);
		return NULL;
	}
	library_thread = gettid();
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

static void dropped(const char *path, const char *what, const char *why)
{
	snprintf(cause, sizeof cause, "%s", why);
}

static void begins(void *owner)
{
}

static bool library_sleeps(void)
{
	char path[64], line[256] = "";

	sprintf(path, "/proc/self/task/%d/stat", library_thread);

	CORE_AUTO_CLOSE int fd = open(path, O_RDONLY);

	return read(fd, line, sizeof line - 1) > 0 && strstr(line, ") S ");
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

static void start(void)
{
	static const struct vhost_transport_ops ops = { connected, received, disconnected, dropped,
							begins };
	static bool started;

	CU_ASSERT_FATAL(started || vhost_transport_start(&ops) == 0);
	started = true;
	messages = hang_ups = 0;
}

UNIT_TEST(test_the_library_hands_over_messages_descriptors_and_the_socket)
{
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
	start();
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

	/* It rejects this one itself, and says why. It has replied to neither. */
	sent.header.request = VHOST_GET_VRING_BASE;
	memset(sent.payload, 0xff, sizeof sent.payload);
	CU_ASSERT_EQUAL(write(client, &sent, sizeof sent), sizeof sent);
	UNIT_AWAIT(hang_ups == 1);
	CU_ASSERT(strstr(cause, "invalid vring index") != NULL);
	CU_ASSERT_EQUAL(write(server_side, "ours", 4), 4);
	CU_ASSERT(read(client, reply, sizeof reply) == 4 && memcmp(reply, "ours", 4) == 0);

	/* Our copy of the socket is open and at its end, and must not keep the library awake. */
	shutdown(server_side, SHUT_RDWR);
	UNIT_AWAIT(library_sleeps());

	vhost_transport_unlisten(address.sun_path);
	UNIT_AWAIT(library_sleeps());	      /* its thread outlives the last socket */
	CU_ASSERT_EQUAL(rmdir(directory), 0); /* neither the socket nor its draft is left */
}

static atomic_int churn_failures;

/* Each connection is refused, which shows that the library has seen its socket. */
static void *churn(void *directory)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	char byte;

	for (int round = 0; round < 200; round++) {
		CORE_AUTO_CLOSE int client = socket(AF_UNIX, SOCK_STREAM, 0);

		sprintf(address.sun_path, "%s/churn-%d-%d", (char *)directory, gettid(), round % 3);
		if (vhost_transport_listen(address.sun_path, NULL) < 0) {
			churn_failures++;
			continue;
		}
		churn_failures += connect(client, &address, sizeof address) < 0 ||
				  (round % 2 && read(client, &byte, 1) != 0);
		vhost_transport_unlisten(address.sun_path);
	}
	return NULL;
}

UNIT_TEST(test_threads_make_and_remove_sockets_at_once)
{
	char directory[] = "/tmp/ferrule-XXXXXX";
	pthread_t threads[8];

	start();
	CU_ASSERT_PTR_NOT_NULL_FATAL(mkdtemp(directory));
	for (size_t i = 0; i < CORE_ARRAY_SIZE(threads); i++)
		CU_ASSERT_EQUAL_FATAL(pthread_create(&threads[i], NULL, churn, directory), 0);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(threads); i++)
		pthread_join(threads[i], NULL);
	CU_ASSERT_EQUAL(churn_failures, 0);
	CU_ASSERT_EQUAL(rmdir(directory), 0);
}
