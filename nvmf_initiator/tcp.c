/* The TCP transport: a socket under each stream. */
#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>

#include "nvmf_common/tls.h"
#include "nvmf_initiator/fabrics.h"
#include "nvmf_initiator/tcp_stream.h"

/* One command holds up the others on its connection for as long as its data takes. */
#define MAX_TRANSFER CORE_MIB
/*
 * A send costs as much as dozens of commands. More probably follow a batch of this many, so it
 * waits one turn of the reactor for them...
 */
#define LARGE_BATCH 16
/* ...until this many are waiting. */
#define SEND_BATCH 128

struct tcp_link {
	struct nvmf_link fabric;
	enum nvmf_psk_form psk_form; /* the last that the target took */
};

struct tcp_queue {
	struct nvme_queue base;
	struct tcp_stream *stream;
	struct nvmf_tls *tls;	      /* or NULL */
	bool backlog;		      /* the last send left something, so `poll` does the sending */
	bool expects_more;	      /* commands, so the next `poll` neither sends nor receives */
	unsigned uncommitted, unsent; /* commands */
	int mark;		      /* the socket's SO_RCVLOWAT */
	struct tcp_wakeup wakeup;
};

static struct tcp_queue *tcp_queue_of(struct nvme_queue *queue)
{
	return CORE_CONTAINER_OF(queue, struct tcp_queue, base);
}

/* ---- Moving bytes ---- */

/* The kernel takes a lone buffer faster without a message header. */
static ssize_t send_vectors(struct tcp_queue *queue, struct iovec *vectors, unsigned count)
{
	int fd = queue->base.fd;

	if (queue->tls)
		return nvmf_tls_send(queue->tls, vectors, count);
	if (count == 1)
		return send(fd, vectors->iov_base, vectors->iov_len, MSG_NOSIGNAL);
	return sendmsg(fd, &(struct msghdr){ .msg_iov = vectors, .msg_iovlen = count },
		       MSG_NOSIGNAL);
}

static ssize_t receive_vectors(struct tcp_queue *queue, struct iovec *vectors, unsigned count)
{
	if (queue->tls)
		return nvmf_tls_receive(queue->tls, vectors, count);
	if (count == 1)
		return recv(queue->base.fd, vectors->iov_base, vectors->iov_len, 0);
	return recvmsg(queue->base.fd, &(struct msghdr){ .msg_iov = vectors, .msg_iovlen = count },
		       0);
}

/*
 * A front end has truncated its memory, and the kernel answers EFAULT. Other disks share the
 * connection, so the PDU must go on: our own copy raises SIGBUS, on which the region's owner is
 * told and zeroes take its place.
 */
__attribute__((cold, noinline)) static ssize_t send_copy(int fd, const struct iovec *vectors,
							 unsigned count)
{
	struct tcp_cursor cursor = { vectors, 0 };
	char copy[64 * CORE_KIB];
	size_t size = 0;

	while (size < sizeof copy && cursor.iov < vectors + count) {
		struct iovec piece = tcp_cursor_take(&cursor, sizeof copy - size);

		memcpy(copy + size, piece.iov_base, piece.iov_len);
		size += piece.iov_len;
	}
	return send(fd, copy, size, MSG_NOSIGNAL);
}

/* Each of the next two returns 1 if bytes moved, 0 if none could, or -1 once the queue has failed.
 */

static int check_errno(struct tcp_queue *queue)
{
	if (errno == EAGAIN)
		return 0;
	nvme_queue_fail(&queue->base, "the connection broke: %m");
	return -1;
}

static int transmit(struct tcp_queue *queue)
{
	struct iovec *vectors;
	unsigned count = tcp_stream_output(queue->stream, &vectors);
	ssize_t size = send_vectors(queue, vectors, count);

	if (size < 0 && errno == EFAULT)
		size = send_copy(queue->base.fd, vectors, count);
	if (size >= 0)
		tcp_stream_sent(queue->stream, size);
	queue->unsent = 0;
	queue->backlog = tcp_stream_has_output(queue->stream);
	return size < 0 ? check_errno(queue) : 1;
}

static int receive(struct tcp_queue *queue)
{
	struct iovec vectors[TCP_VECTORS];
	ssize_t size = receive_vectors(queue, vectors,
				       tcp_stream_input(queue->stream, vectors, TCP_VECTORS));

	if (size < 0 && errno == EFAULT) /* as for send_copy() */
		size = receive_vectors(queue, vectors, tcp_stream_input(queue->stream, vectors, 1));
	if (size < 0)
		return check_errno(queue);
	if (size == 0)
		nvme_queue_fail(&queue->base, "the target closed the connection");
	else if (tcp_stream_received(queue->stream, size) < 0)
		nvme_queue_fail(&queue->base, "%s", queue->stream->error);
	else
		return 1;
	return -1;
}

static void complete(void *queue, const struct nvme_cqe *cqe)
{
	nvme_queue_complete(queue, cqe);
}

static int tcp_submit(struct nvme_queue *queue, const struct nvme_command *command)
{
	tcp_stream_submit(tcp_queue_of(queue)->stream, command);
	tcp_queue_of(queue)->uncommitted++;
	return 0;
}

/* Only a reactor has turns, neighbours and a clock of its own. */
static void note_load(struct tcp_queue *queue)
{
	if (!core_reactor_self())
		return;
	tcp_wakeup_note(&queue->wakeup, &queue->stream->load, core_now());
	queue->stream->call_bytes = 2 * core_turn_bytes();
}

static void tcp_commit(struct nvme_queue *base)
{
	struct tcp_queue *queue = tcp_queue_of(base);

	note_load(queue);
	queue->unsent += queue->uncommitted;
	queue->expects_more = queue->uncommitted >= LARGE_BATCH && queue->unsent < SEND_BATCH &&
			      !queue->backlog && core_reactor_self();
	queue->uncommitted = 0;
	if (!queue->expects_more && !queue->backlog && tcp_stream_has_output(queue->stream))
		transmit(queue);
}

static bool tcp_poll(struct nvme_queue *base)
{
	struct tcp_queue *queue = tcp_queue_of(base);

	/* Receiving now would hold the commands up, while the target may be running out of work. */
	if (queue->expects_more) {
		queue->expects_more = false;
		return true;
	}

	int sent = tcp_stream_has_output(queue->stream) ? transmit(queue) : 0;

	if (sent >= 0 && !receive(queue))
		return sent;
	note_load(queue);
	return true;
}

/* The mark only decides when the socket fires: a reactor that is awake reads whatever has come. */
static void tcp_arm(struct nvme_queue *base)
{
	struct tcp_queue *queue = tcp_queue_of(base);
	int mark = tcp_wakeup_mark(&queue->wakeup, &queue->stream->load);

	if (mark != queue->mark &&
	    setsockopt(base->fd, SOL_SOCKET, SO_RCVLOWAT, &mark, sizeof mark) == 0)
		queue->mark = mark;
	base->wake_ns = queue->mark > 1 ? core_now() + TCP_WAKEUP_WAIT_NS : 0;
}

static bool tcp_was_sent(struct nvme_queue *queue, uint16_t cid)
{
	return tcp_stream_was_sent(tcp_queue_of(queue)->stream, cid);
}

/* ---- Connecting ---- */

static int await(struct nvme_queue *queue, short events, uint64_t deadline_ns, const char *silence)
{
	int rc = nvme_link_wait(queue->link, queue->fd, events, deadline_ns);

	return rc == -ETIMEDOUT ? core_fail(rc, "%s: %s", queue->link->name, silence) : rc;
}

static int open_socket(struct nvme_queue *queue, const struct nvmf_route *route)
{
	/*
	 * Closing discards what is unsent, even when the process is killed. The kernel would
	 * otherwise go on offering old writes to the target for minutes.
	 */
	static const struct linger discard = { .l_onoff = 1 };
	static const int on = 1;
	union nvmf_address source = route->source;
	int tos = queue->link->options->policy.tos;

	queue->fd =
		socket(route->target.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	if (queue->fd < 0 || setsockopt(queue->fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) < 0 ||
	    setsockopt(queue->fd, SOL_SOCKET, SO_LINGER, &discard, sizeof discard) < 0)
		return core_fail(-errno, "%s: cannot open a socket: %m", queue->link->name);
	/* An IPv6 socket takes both, as its peer may have a mapped address. */
	if (tos && (setsockopt(queue->fd, IPPROTO_IP, IP_TOS, &tos, sizeof tos) < 0 ||
		    (route->target.any.sa_family == AF_INET6 &&
		     setsockopt(queue->fd, IPPROTO_IPV6, IPV6_TCLASS, &tos, sizeof tos) < 0)))
		return core_fail(-errno, "%s: cannot set transport_tos: %m", queue->link->name);
	/* Only one connection can have the given port, which lies alike in both families. */
	if (queue->id)
		source.v4.sin_port = 0;
	if (source.any.sa_family != AF_UNSPEC && bind(queue->fd, &source.any, sizeof source) < 0)
		return core_fail(
			-errno,
			"%s: cannot connect from hostaddr '%s' and hostsvcid '%s': %m; give "
			"an address of this host and a free port",
			queue->link->name, queue->link->options->trid.hostaddr,
			queue->link->options->trid.hostsvcid);
	return 0;
}

static int connect_socket(struct nvme_queue *queue, const struct nvmf_route *route,
			  uint64_t deadline_ns)
{
	int error = connect(queue->fd, &route->target.any, sizeof route->target) < 0 ? errno : 0;

	if (error == EINPROGRESS) {
		int rc = await(queue, POLLOUT, deadline_ns,
			       "no answer from that address; check it, and the network");

		if (rc < 0)
			return rc;
		getsockopt(queue->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){ sizeof error });
	}
	if (error)
		return core_fail(-error,
				 "%s: cannot connect: %s; check that the target listens there",
				 queue->link->name, strerror(error));
	return 0;
}

static void hang_up(struct nvme_queue *base)
{
	struct tcp_queue *queue = tcp_queue_of(base);

	nvmf_tls_destroy(queue->tls);
	queue->tls = NULL;
	core_close(&base->fd);
}

/* Opens the connection, and TLS on it if there is a `psk`. */
static int open_channel(struct nvme_queue *queue, const struct nvmf_route *route,
			const struct nvmf_psk *psk, uint64_t deadline_ns)
{
	struct nvmf_tls **tls = &tcp_queue_of(queue)->tls;
	int rc;

	if ((rc = open_socket(queue, route)) < 0 ||
	    (rc = connect_socket(queue, route, deadline_ns)) < 0 || !psk)
		return rc;
	if ((rc = nvmf_tls_connect(queue->fd, psk, tls)) == 0) {
		while ((rc = nvmf_tls_handshake(*tls)) > 0) {
			if ((rc = await(queue, (short)rc, deadline_ns,
					"no answer to TLS; check that the port is an NVMe/TCP "
					"target's, with TLS")) < 0)
				return rc;
		}
	}
	if (rc == 0)
		return 0;
	return core_fail(rc,
			 "%s: %s; check that the port has TLS, and that the target has key %s for "
			 "host %s",
			 queue->link->name, core_error(), queue->link->options->psk.name,
			 queue->link->options->trid.hostnqn);
}

/* A target cannot say which form of the key it knows, so each gets a connection until one fits. */
static int open_secure_channel(struct nvme_queue *queue, const struct nvmf_route *route,
			       uint64_t deadline_ns)
{
	struct tcp_link *link = CORE_CONTAINER_OF(queue->link, struct tcp_link, fabric.base);
	const struct nvme_options *options = queue->link->options;
	CORE_CLEANUP(nvmf_psk_wipe) struct nvmf_psk psk = { 0 };
	int rc = -EKEYREJECTED;

	for (unsigned i = 0; i < NVMF_PSK_FORMS && rc == -EKEYREJECTED; i++) {
		enum nvmf_psk_form form = (link->psk_form + i) % NVMF_PSK_FORMS;
		int derived = nvmf_psk_derive(&options->psk, options->trid.hostnqn,
					      options->trid.subnqn, form, &psk);

		if (derived == -ENAMETOOLONG)
			continue;
		if (derived < 0)
			return core_fail(derived, "%s: %s", queue->link->name, core_error());
		hang_up(queue);
		if ((rc = open_channel(queue, route, &psk, deadline_ns)) == 0) {
			link->psk_form = form;
			core_log(CORE_LOG_INFO, "%s: queue %u has TLS as %s", queue->link->name,
				 queue->id, psk.identity);
		}
	}
	return rc;
}

static int greet(struct nvme_queue *queue, uint64_t deadline_ns)
{
	struct tcp_stream *stream = tcp_queue_of(queue)->stream;
	struct tcp_greeting pdu = tcp_stream_greeting(stream);
	/* An empty socket has room for all of it. */
	ssize_t size = send_vectors(tcp_queue_of(queue), &(struct iovec){ &pdu, sizeof pdu }, 1);

	for (size_t have = 0; size > 0 && have < sizeof pdu; have += size) {
		struct iovec rest = { (char *)&pdu + have, sizeof pdu - have };

		while ((size = receive_vectors(tcp_queue_of(queue), &rest, 1)) < 0 &&
		       errno == EAGAIN) {
			int rc = await(
				queue, POLLIN, deadline_ns,
				"the port is open but silent; check that it is a running NVMe/TCP "
				"target's");

			if (rc < 0)
				return rc;
		}
		if (size > 0 && pdu.common.type != TCP_PDU_IC_RESPONSE)
			break; /* the rest may never come */
	}
	if (size <= 0)
		return core_fail(-ECONNRESET,
				 "%s: the connection was closed before any answer; check that the "
				 "port is an NVMe/TCP target's, and give psk if it has TLS",
				 queue->link->name);
	if (tcp_stream_agree(stream, &pdu) < 0)
		return core_fail(-EPROTO, "%s: %s", queue->link->name, stream->error);
	return 0;
}

static int dial(struct nvme_queue *queue, const struct nvmf_route *route, uint64_t deadline_ns)
{
	int rc = queue->link->options->psk.path[0] ? open_secure_channel(queue, route, deadline_ns)
						   : open_channel(queue, route, NULL, deadline_ns);

	if (rc < 0 || (rc = greet(queue, deadline_ns)) < 0)
		hang_up(queue);
	return rc;
}

static int tcp_open_queue(struct nvme_queue *queue)
{
	const struct nvme_options *options = queue->link->options;
	struct tcp_stream *stream = tcp_stream_create(
		queue->depth, (options->header_digest ? TCP_HEADER_DIGEST : 0) |
				      (options->data_digest ? TCP_DATA_DIGEST : 0));

	if (!stream)
		return core_fail(-ENOMEM, "%s: no memory for a queue", queue->link->name);
	stream->complete = complete;
	stream->arg = queue;
	stream->capsule_data =
		queue->id ? nvmf_capsule_data_size(queue->link) : TCP_ADMIN_CAPSULE_DATA;
	tcp_queue_of(queue)->stream = stream;
	tcp_queue_of(queue)->mark = 1;
	queue->watch_writable = true;
	return nvmf_queue_open(queue, dial);
}

static void tcp_close_queue(struct nvme_queue *base)
{
	struct tcp_queue *queue = tcp_queue_of(base);

	hang_up(base);
	tcp_stream_destroy(queue->stream);
	*queue = (struct tcp_queue){ .base = *base };
}

/* A link has nothing but its queues. */
static int tcp_create(struct nvme_link *link)
{
	return 0;
}

static void tcp_destroy(struct nvme_link *link)
{
}

static int tcp_configure(struct nvme_link *link)
{
	link->limits.max_transfer = MAX_TRANSFER;
	return 0;
}

const struct nvme_transport nvmf_tcp_transport = {
	.name = "TCP",
	.fabrics = true,
	.link_size = sizeof(struct tcp_link),
	.queue_size = sizeof(struct tcp_queue),
	.submit = tcp_submit,
	.commit = tcp_commit,
	.poll = tcp_poll,
	.arm = tcp_arm,
	.normalize = nvmf_normalize,
	.create = tcp_create,
	.destroy = tcp_destroy,
	.open_queue = tcp_open_queue,
	.close_queue = tcp_close_queue,
	.read_register = nvmf_property_get,
	.write_register = nvmf_property_set,
	.configure = tcp_configure,
	.was_sent = tcp_was_sent,
};
