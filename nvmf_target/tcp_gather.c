/*
 * Lets a deep stream of writes gather in its socket, so that the reactor sleeps between large
 * batches. Taking each piece as it comes costs both ends more than the data does.
 *
 * Nothing tells how much a host will send before it needs an answer, so that is measured: a *probe*
 * leaves its input unread for WAIT_NS. If much has come, the socket's low-water mark is a third of
 * it for a while, which leaves the host the rest to go on with. A host that then fails to reach the
 * mark in WAIT_NS is served at once again, and probed less and less often.
 */
#include <poll.h>
#include <sys/ioctl.h>

#include "nvmf_target/tcp.h"

/* The longest that input is left unread. */
#define WAIT_NS (500 * CORE_USEC)
#define SPELL_NS (50 * CORE_MSEC)
/* A spell that has lasted this long has paid for its probe, and for the wait that ends it. */
#define PAID_NS (10 * CORE_MSEC)
#define BACKOFF_MAX_NS CORE_SEC
/* A probe follows a batch of this many bytes, with this many commands under way. */
#define DEEP_BYTES (64 * CORE_KIB)
#define DEEP_COMMANDS 16
/* What a probe must find, and the most that it waits for. */
#define PROBE_MIN (256 * CORE_KIB)
#define PROBE_MAX (1536 * CORE_KIB)

static void enter(struct tcp_qpair *tcp, enum tcp_gather_state state, int mark)
{
	tcp->gather.state = state;
	setsockopt(tcp->fd, SOL_SOCKET, SO_RCVLOWAT, &mark, sizeof mark);
}

static void back_off(struct tcp_qpair *tcp)
{
	struct tcp_gather *gather = &tcp->gather;

	gather->backoff_ns = CORE_MIN(2 * gather->backoff_ns + CORE_MSEC, BACKOFF_MAX_NS);
	gather->until_ns = core_now() + gather->backoff_ns;
	enter(tcp, TCP_GATHER_OFF, 1);
}

static void end_probe(struct tcp_qpair *tcp)
{
	int unread = 0;

	ioctl(tcp->fd, FIONREAD, &unread);
	if (unread < (int)PROBE_MIN) {
		back_off(tcp);
		return;
	}
	tcp->gather.until_ns = core_now() + SPELL_NS;
	enter(tcp, TCP_GATHER_ON, CORE_MIN(unread, (int)PROBE_MAX) / 3);
}

static bool has_reached_mark(const struct tcp_qpair *tcp)
{
	return poll(&(struct pollfd){ tcp->fd, POLLIN, 0 }, 1, 0) != 0;
}

static void time_out(struct core_timer *timer)
{
	struct tcp_qpair *tcp = CORE_CONTAINER_OF(timer, struct tcp_qpair, gather.timer);

	if (tcp->gather.state == TCP_GATHER_PROBING)
		end_probe(tcp);
	else if (!has_reached_mark(tcp))
		back_off(tcp);
	core_poller_wake(&tcp->base.poller);
}

bool tcp_gather_is_over(struct tcp_qpair *tcp)
{
	if (!has_reached_mark(tcp))
		return false;
	core_timer_stop(&tcp->gather.timer);
	if (tcp->gather.state == TCP_GATHER_PROBING)
		end_probe(tcp);
	return true;
}

void tcp_gather_consider(struct tcp_qpair *tcp, size_t batch_bytes)
{
	struct tcp_gather *gather = &tcp->gather;

	if (gather->state == TCP_GATHER_OFF) {
		/* OpenSSL may hold input that the socket no longer shows. */
		if (batch_bytes < DEEP_BYTES || tcp->base.in_flight < DEEP_COMMANDS || tcp->tls ||
		    core_now() < gather->until_ns)
			return;
		enter(tcp, TCP_GATHER_PROBING, PROBE_MAX);
	} else if (core_now() >= gather->until_ns) {
		enter(tcp, TCP_GATHER_PROBING, PROBE_MAX);
	} else if (core_now() + SPELL_NS >= gather->until_ns + PAID_NS) {
		gather->backoff_ns = 0;
	}
	gather->timer.expire = time_out;
	core_timer_start(&gather->timer, core_now() + WAIT_NS);
}
