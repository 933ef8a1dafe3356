#include "control/takeover_link.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "control/internal.h"

#define TEXT_MAX (256 * CORE_MIB)
#define FDS_AT_ONCE 250 /* Linux takes 253 */
#define STOP_POLL_MS 100

struct header {
	char magic[8];
	uint32_t length; /* of the text, which a byte for each batch of descriptors follows */
	uint32_t unused;
};

union rights {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(FDS_AT_ONCE * sizeof(int))];
};

/* For this thread's next message. Another thread may be turning a second successor away. */
static __thread struct {
	json_object *keys;
	int *fds;
	int numbered;
} given;

const struct control_takeover *takeover_next_part(const struct control_takeover *part)
{
	const struct control_module *module;

	for (size_t i = 0; (module = control_module_at(i)); i++) {
		if (module->takeover && !part)
			return module->takeover;
		if (module->takeover == part)
			part = NULL;
	}
	return NULL;
}

bool takeover_is_asked(int socket)
{
	struct header header;

	return recv(socket, &header, sizeof header, MSG_PEEK | MSG_DONTWAIT) == sizeof header &&
	       memcmp(header.magic, TAKEOVER_MAGIC, sizeof header.magic) == 0;
}

int takeover_check_peer(int socket, pid_t *pid)
{
	struct ucred peer = { .uid = -1 };

	getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof peer });
	*pid = peer.pid;
	if (peer.uid != geteuid() && peer.uid != 0)
		return core_fail(-EPERM, "the other server is of user %u; run both as one user",
				 peer.uid);
	return 0;
}

json_object *takeover_message(const char *step)
{
	json_object *message = control_new_object();

	control_set_string(message, "step", step);
	return message;
}

/* ---- Bytes and descriptors ---- */

static int await(int socket, short events, uint64_t deadline_ns)
{
	for (uint64_t now_ns; (now_ns = core_clock()) < deadline_ns;) {
		int wait_ms = (int)((deadline_ns - now_ns) / CORE_MSEC) + 1;

		if (poll(&(struct pollfd){ socket, events, 0 }, 1,
			 CORE_MIN(wait_ms, STOP_POLL_MS)) > 0)
			return 0;
		if (control_waits_ended())
			return core_fail(-ESHUTDOWN, "the running server is stopping");
	}
	return core_fail(-ETIMEDOUT, "the other server does not answer");
}

static int fail_gone(void)
{
	return core_fail(-EPIPE, "the other server has gone");
}

static int put(int socket, const void *bytes, size_t size, const int *fds, size_t fd_count,
	       uint64_t deadline_ns)
{
	union rights rights = { { CMSG_LEN(fd_count * sizeof *fds), SOL_SOCKET, SCM_RIGHTS } };
	struct iovec rest = { (void *)bytes, size };
	struct msghdr packet = { .msg_iov = &rest, .msg_iovlen = 1 };

	if (fd_count) {
		memcpy(CMSG_DATA(&rights.header), fds, fd_count * sizeof *fds);
		packet.msg_control = &rights;
		packet.msg_controllen = CMSG_SPACE(fd_count * sizeof *fds);
	}
	while (rest.iov_len > 0) {
		ssize_t sent = sendmsg(socket, &packet, MSG_DONTWAIT | MSG_NOSIGNAL);

		if (sent >= 0)
			rest = (struct iovec){ (char *)rest.iov_base + sent, rest.iov_len - sent };
		else if (errno == EPIPE || errno == ECONNRESET)
			return fail_gone();
		else if (errno != EAGAIN)
			return core_fail(-errno, "cannot send to the other server: %m");
		else if (await(socket, POLLOUT, deadline_ns) < 0)
			return -ETIMEDOUT;
	}
	return 0;
}

/* `rights`, unless NULL, gets the descriptors that come with a single byte. */
static int get(int socket, void *bytes, size_t size, union rights *rights, uint64_t deadline_ns)
{
	for (struct iovec rest = { bytes, size }; rest.iov_len > 0;) {
		struct msghdr packet = { .msg_iov = &rest,
					 .msg_iovlen = 1,
					 .msg_control = rights,
					 .msg_controllen = rights ? sizeof *rights : 0 };
		ssize_t count = recvmsg(socket, &packet, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);

		if (count > 0)
			rest = (struct iovec){ (char *)rest.iov_base + count,
					       rest.iov_len - count };
		else if (count == 0 || errno != EAGAIN)
			return fail_gone();
		else if (await(socket, POLLIN, deadline_ns) < 0)
			return -ETIMEDOUT;
	}
	return 0;
}

/* ---- Sending ---- */

int control_takeover_give(const char *key, int fd)
{
	size_t count = control_count(given.keys);
	int *fds = reallocarray(given.fds, count + 1, sizeof *fds);

	if (!fds)
		return control_fail_memory();
	fds[count] = fd;
	given.fds = fds;
	given.keys = given.keys ?: control_new_array();
	control_append(given.keys, key ? control_new_text("%s", key)
				       : control_new_text("%d", ++given.numbered));
	return control_json_check_memory() ?: key ? 0 : given.numbered;
}

int takeover_send(int socket, json_object *message, uint64_t timeout_ns)
{
	uint64_t deadline_ns = core_clock() + timeout_ns;
	size_t fd_count = control_count(given.keys);
	CORE_AUTO_FREE int *fds = given.fds;

	control_set(message, "descriptors", given.keys ?: control_new_array());
	given.keys = NULL;
	given.fds = NULL;

	char *text = control_json_check_memory() ? NULL : (char *)control_json_format(message, 0);

	if (!text)
		return control_fail_memory();

	size_t length = strlen(text);
	struct header header = { .length = length };

	memcpy(header.magic, TAKEOVER_MAGIC, sizeof header.magic);

	int rc = put(socket, &header, sizeof header, NULL, 0, deadline_ns)
			 ?: put(socket, text, length, NULL, 0, deadline_ns);

	explicit_bzero(text, length); /* it may have keys */
	for (size_t at = 0; at < fd_count && rc == 0; at += FDS_AT_ONCE)
		rc = put(socket, "", 1, fds + at, CORE_MIN(fd_count - at, FDS_AT_ONCE),
			 deadline_ns);
	return rc;
}

void takeover_send_failure(int socket)
{
	CONTROL_AUTO_PUT json_object *message = takeover_message("failed");

	control_set_string(message, "cause", core_error());
	json_object_put(given.keys);
	given.keys = NULL;
	if (takeover_send(socket, message, 0) < 0)
		core_error_set("%s", control_get_string(message, "cause") ?: "out of memory");
}

/* ---- Receiving ---- */

static int receive_fds(int socket, json_object *keys, uint64_t deadline_ns)
{
	size_t total = json_object_is_type(keys, json_type_array) ? control_count(keys) : 0;
	int rc = 0;

	for (size_t at = 0; at < total && rc == 0; at += FDS_AT_ONCE) {
		size_t count = CORE_MIN(total - at, FDS_AT_ONCE);
		union rights rights = { 0 };
		int fds[FDS_AT_ONCE];

		if ((rc = get(socket, &(char){ 0 }, 1, &rights, deadline_ns)) < 0)
			return rc;
		if (rights.header.cmsg_len != CMSG_LEN(count * sizeof *fds))
			return core_fail(-EMFILE, "the descriptors did not all arrive; raise the "
						  "limit on open files");
		memcpy(fds, CMSG_DATA(&rights.header), count * sizeof *fds);
		for (size_t i = 0; i < count && rc == 0; i++)
			rc = core_inherit(json_object_get_string(control_item(keys, at + i)) ?: "",
					  fds[i]);
	}
	return rc;
}

static int receive_text(int socket, uint64_t deadline_ns, json_object **message)
{
	struct header header;
	int rc = get(socket, &header, sizeof header, NULL, deadline_ns);

	if (rc < 0)
		return rc;
	if (memcmp(header.magic, TAKEOVER_MAGIC, sizeof header.magic) != 0)
		return core_fail(-EPROTONOSUPPORT,
				 "the running server is of a release that has no takeover; restart "
				 "it instead");

	CORE_AUTO_FREE char *text = header.length <= TEXT_MAX ? calloc(1, header.length + 1) : NULL;

	if (!text)
		return control_fail_memory();
	if ((rc = get(socket, text, header.length, NULL, deadline_ns)) == 0 &&
	    (rc = control_json_check_room(header.length)) == 0)
		*message = json_tokener_parse(text);
	explicit_bzero(text, header.length);
	return rc;
}

int takeover_receive(int socket, const char *step, uint64_t timeout_ns, json_object **message)
{
	uint64_t deadline_ns = core_clock() + timeout_ns;
	int rc = receive_text(socket, deadline_ns, message);

	if (rc < 0)
		return rc;

	const char *found = control_get_string(*message, "step") ?: "";

	if (strcmp(found, "failed") == 0)
		return core_fail(-EAGAIN, "%s", control_get_string(*message, "cause") ?: "");
	if (strcmp(found, step) != 0)
		return core_fail(-EPROTO, "the other server sent \"%.32s\" in place of \"%s\"",
				 found, step);
	return receive_fds(socket, json_object_object_get(*message, "descriptors"), deadline_ns);
}
