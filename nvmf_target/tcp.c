/* The TCP transport's sockets, and the time-outs on hosts that stop halfway. */
#include "nvmf_target/tcp.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>

#include "core/succession.h"
#include "nvmf_common/address.h"

#define BACKLOG 1024
#define ACCEPT_PAUSE_US 100000

/* ---- Ports ---- */

static void turn_on(int fd, int level, int option)
{
	setsockopt(fd, level, option, &(int){ 1 }, sizeof(int));
}

static int fail_port(const struct nvmf_port *port)
{
	return core_fail(-errno, "cannot listen on %s: %m; %s", port->name,
			 errno == EADDRNOTAVAIL ? "give an address of this machine"
						: "choose another port");
}

static int bind_port(struct nvmf_port *port)
{
	int family = port->address.ss_family;

	if ((port->fd = core_inherited_port((const struct sockaddr *)&port->address)) >= 0)
		return 0;
	if ((port->fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) < 0)
		return fail_port(port);
	turn_on(port->fd, SOL_SOCKET, SO_REUSEADDR);
	/* Connections inherit these two. The first finds a dead host that has no keep-alive. */
	turn_on(port->fd, SOL_SOCKET, SO_KEEPALIVE);
	turn_on(port->fd, IPPROTO_TCP, TCP_NODELAY);
	if (family == AF_INET6)
		turn_on(port->fd, IPPROTO_IPV6, IPV6_V6ONLY);
	if (bind(port->fd, (const struct sockaddr *)&port->address, sizeof port->address) < 0)
		return fail_port(port);
	return 0;
}

static int listen_on_port(struct nvmf_port *port)
{
	if (listen(port->fd, BACKLOG) < 0)
		return fail_port(port);
	core_offer_port(port->fd);
	return 0;
}

static void unbind_port(struct nvmf_port *port)
{
	core_withdraw(port->fd);
	core_close(&port->fd);
}

static void accept_host(struct nvmf_port *port)
{
	union nvmf_address local = { 0 }, peer = { 0 };
	CORE_AUTO_CLOSE int fd = accept4(port->fd, &peer.any, &(socklen_t){ sizeof peer },
					 SOCK_NONBLOCK | SOCK_CLOEXEC);

	if (fd < 0) {
		/* Descriptors or memory have run out, and the port stays readable. */
		if (errno != EAGAIN && errno != ECONNABORTED)
			usleep(ACCEPT_PAUSE_US);
		return;
	}
	getsockname(fd, &local.any, &(socklen_t){ sizeof local });

	struct nvmf_qpair *qpair = nvmf_qpair_create(port, &local.any, &peer.any);

	if (!qpair)
		return;
	tcp_qpair(qpair)->fd = core_take_fd(&fd);
	nvmf_qpair_launch(qpair);
}

/* ---- Bytes ---- */

static size_t check_result(struct tcp_qpair *tcp, ssize_t result)
{
	if (CORE_LIKELY(result > 0))
		return result;
	if (result == 0 || errno == ECONNRESET || errno == EPIPE)
		nvmf_qpair_hang_up(&tcp->base);
	else if (errno != EAGAIN && errno != EINTR)
		nvmf_qpair_fail(&tcp->base, "its socket has failed (%m)");
	return 0;
}

size_t tcp_receive_bytes(struct tcp_qpair *tcp, struct iovec *vectors, unsigned count)
{
	struct msghdr message = { .msg_iov = vectors, .msg_iovlen = count };

	if (tcp->tls)
		return check_result(tcp, nvmf_tls_receive(tcp->tls, vectors, count));
	return check_result(tcp, count == 1 ? recv(tcp->fd, vectors->iov_base, vectors->iov_len, 0)
					    : recvmsg(tcp->fd, &message, 0));
}

size_t tcp_send_bytes(struct tcp_qpair *tcp, struct iovec *vectors, unsigned count)
{
	struct msghdr message = { .msg_iov = vectors, .msg_iovlen = count };

	if (tcp->tls)
		return check_result(tcp, nvmf_tls_send(tcp->tls, vectors, count));
	return check_result(tcp, sendmsg(tcp->fd, &message, MSG_NOSIGNAL));
}

/* ---- Hosts that stop halfway ---- */

static bool owes_input(const struct tcp_qpair *tcp)
{
	return tcp->awaited || tcp->receiving || tcp->kept;
}

void tcp_watch_host(struct tcp_qpair *tcp)
{
	if (CORE_LIKELY(tcp->watchdog.running || tcp->base.state == NVMF_QPAIR_CLOSED))
		return;

	uint64_t since_ns = CORE_MIN(owes_input(tcp) ? tcp->fed_ns : UINT64_MAX,
				     tcp_is_blocked(tcp) ? tcp->drained_ns : UINT64_MAX);

	if (since_ns != UINT64_MAX)
		core_timer_start(&tcp->watchdog, since_ns + tcp->base.limits.host_timeout_ns);
}

static void check_host(struct core_timer *timer)
{
	struct tcp_qpair *tcp = CORE_CONTAINER_OF(timer, struct tcp_qpair, watchdog);
	uint64_t patience_ns = tcp->base.limits.host_timeout_ns;
	double seconds = (double)patience_ns / CORE_SEC;

	if (tcp_is_blocked(tcp) && core_now() >= tcp->drained_ns + patience_ns) {
		/* Or the kernel would go on offering it the rest. */
		setsockopt(tcp->fd, SOL_SOCKET, SO_LINGER, &(struct linger){ .l_onoff = 1 },
			   sizeof(struct linger));
		nvmf_qpair_fail(&tcp->base, "it has read nothing for %g s", seconds);
	} else if (owes_input(tcp) && core_now() >= tcp->fed_ns + patience_ns) {
		nvmf_qpair_fail(&tcp->base, "it has owed data for %g s", seconds);
	} else {
		tcp_watch_host(tcp);
	}
}

/* ---- Connections ---- */

static bool poll_connection(struct core_poller *poller)
{
	struct tcp_qpair *tcp = CORE_CONTAINER_OF(poller, struct tcp_qpair, base.poller);
	bool worked = CORE_UNLIKELY(tcp_is_blocked(tcp)) && tcp_send(tcp);

	return (tcp->base.state != NVMF_QPAIR_CLOSED && tcp_receive(tcp)) || worked;
}

static void flush(struct core_task *task)
{
	tcp_send(CORE_CONTAINER_OF(task, struct tcp_qpair, flush));
}

static bool find_psk(void *port, const char *hostnqn, const char *subnqn, struct nvme_key *key)
{
	return nvmf_port_find_psk(port, subnqn, hostnqn, key) == 0;
}

static int shake_hands(struct tcp_qpair *tcp)
{
	struct nvmf_qpair *qpair = &tcp->base;
	int rc = nvmf_tls_accept(tcp->fd, find_psk, qpair->port, &tcp->tls);

	while (rc == 0 && (rc = nvmf_tls_handshake(tcp->tls)) > 0)
		rc = nvmf_qpair_wait(qpair, tcp->fd, (short)rc);
	if (rc < 0)
		return rc;
	memcpy(qpair->tls_hostnqn, nvmf_tls_claim(tcp->tls)->hostnqn, NVME_NQN_LENGTH);
	memcpy(qpair->tls_subnqn, nvmf_tls_claim(tcp->tls)->subnqn, NVME_NQN_LENGTH);
	return 0;
}

static int open_connection(struct nvmf_qpair *qpair)
{
	struct tcp_qpair *tcp = tcp_qpair(qpair);
	int rc = qpair->port->secure_channel ? shake_hands(tcp) : 0;

	if (rc < 0 || (rc = nvmf_qpair_alloc(qpair, qpair->limits.queue_depth,
					     qpair->limits.buffer_bytes)) < 0)
		return rc;
	STAILQ_INIT(&tcp->unused);
	STAILQ_INIT(&tcp->pending);
	STAILQ_INIT(&tcp->sending);
	for (unsigned i = 0; i < qpair->request_count; i++)
		STAILQ_INSERT_TAIL(&tcp->unused, nvmf_qpair_request(qpair, i), link);
	tcp->flush.run = flush;
	tcp->watchdog.expire = check_host;
	qpair->poller.poll = poll_connection;
	qpair->poller.fd = tcp->fd;
	qpair->poller.watch_writable = true;
	return 0;
}

static void disconnect(struct nvmf_qpair *qpair)
{
	struct tcp_qpair *tcp = tcp_qpair(qpair);

	core_task_cancel(&tcp->flush);
	core_timer_stop(&tcp->watchdog);
	core_timer_stop(&tcp->gather.timer);
	shutdown(tcp->fd, SHUT_RDWR);
}

static void close_connection(struct nvmf_qpair *qpair)
{
	nvmf_tls_destroy(tcp_qpair(qpair)->tls);
	core_close(&tcp_qpair(qpair)->fd);
}

const struct nvmf_transport nvmf_target_tcp = {
	.name = "TCP",
	.trtype = NVMF_TRTYPE_TCP,
	.sgls = 1 | NVME_CTRL_SGLS_OFFSET | NVME_CTRL_SGLS_TPORT,
	.port_size = sizeof(struct nvmf_port),
	.qpair_size = sizeof(struct tcp_qpair),
	.request_size = sizeof(struct tcp_request),
	.bind = bind_port,
	.listen = listen_on_port,
	.unbind = unbind_port,
	.accept = accept_host,
	.open = open_connection,
	.close = close_connection,
	.fetch = tcp_fetch,
	.respond = tcp_respond,
	.disconnect = disconnect,
};
