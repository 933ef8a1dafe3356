/*
 * What a transport of the target provides and may use. A connection is a *queue pair*. It has a
 * reactor, which moves its capsules and runs its I/O, and a thread of its own, which does all that
 * may block or take long: handshakes, Connect, authentication, admin commands and the teardown.
 *
 *   the port's thread   accept -> nvmf_qpair_create, nvmf_qpair_launch
 *   its own thread      open -> nvmf_qpair_alloc
 *   its reactor         poller.poll -> nvmf_request_start
 *                         [fetch -> nvmf_request_fetched]  respond -> nvmf_request_release
 *                       ... until nvmf_qpair_fail or nvmf_qpair_hang_up, which call disconnect
 *   its own thread      once no bdev has a request of it: close
 *
 * A queue pair shares no buffer with another, so a host that holds on to its own delays nobody.
 */
#pragma once

#include <sys/socket.h>

#include "nvme/transport.h"
#include "nvmf_target/nvmf_target.h"

#define NVMF_PAGE 4096
#define NVMF_TRANSFER_MAX (64 * NVMF_PAGE) /* so that one word of a bitmap covers a buffer */
#define NVMF_BUFFER_BYTES_MAX (64 * CORE_MIB)

/* A status is NVME_SCT_ << 8 | NVME_SC_, with NVME_SC_DNR if a retry cannot help. 0 is success. */
#define NVMF_INVALID(code) (NVME_SC_DNR | (code))
#define NVMF_SPECIFIC(code) (NVME_SC_DNR | NVME_SCT_CMD_SPECIFIC << 8 | (code))

/* ---- Ports ---- */

/* A transport's state for one address starts with this. */
struct nvmf_port {
	/* Set before `bind`, and constant. */
	const struct nvmf_transport *transport;
	struct nvmf_endpoint endpoint;
	struct sockaddr_storage address;
	struct nvmf_limits limits;
	bool secure_channel;
	char name[96]; /* starts each message: "TCP 192.0.2.1:4420" */

	/* Set by `bind`. While it is readable, the port's thread calls `accept`. */
	int fd;

	/* The target's own. */
	uint16_t id;
	unsigned listeners, references;
	bool listening;
	int stop_fd;
	pthread_t thread;
	LIST_ENTRY(nvmf_port) link;
};

/* ---- Requests ---- */

/* A transport's state for one command starts with this. */
struct nvmf_request {
	/* Set by the transport, before nvmf_request_start(). */
	struct nvme_sqe sqe;
	uint32_t length; /* of the data, as the SGL says */
	bool in_capsule; /* that data is at `capsule` already */

	/* Set by the target, for `fetch` and `respond`. */
	bool replies_with_data; /* `length` bytes go to the host before the completion */
	uint8_t *data;		/* contiguous, and in the queue pair's `memory` */
	struct nvme_cqe cqe;

	/* Constant. */
	struct nvmf_qpair *qpair;
	uint8_t *capsule; /* `limits.capsule_data` bytes of its own; small replies use them too */
	uint16_t index;

	/* The transport's from `fetch` or `respond` until it hands the request back. */
	STAILQ_ENTRY(nvmf_request) link;

	/* The target's own. */
	uint8_t pages;	     /* that it holds of the queue pair's buffers */
	uint16_t next_range; /* of a Dataset Management command */
	bool is_held, is_orphan, is_withdrawn;
	struct nvmf_ns_channel *channel; /* while a namespace has it */
	struct iovec iov;
	struct bdev_user user;
	struct bdev_io io;
};

STAILQ_HEAD(nvmf_requests, nvmf_request);

/* ---- Queue pairs ---- */

enum nvmf_qpair_state {
	NVMF_QPAIR_CONNECTING,	   /* only Connect is served */
	NVMF_QPAIR_AUTHENTICATING, /* only Authentication Send and Receive are */
	NVMF_QPAIR_ADMIN,
	NVMF_QPAIR_IO,
	NVMF_QPAIR_CLOSED,
};

/* The pages for commands that are larger than a capsule. */
struct nvmf_buffers {
	uint8_t *start;
	unsigned words;
	struct nvmf_requests waiting;
	uint64_t used[NVMF_BUFFER_BYTES_MAX / NVMF_TRANSFER_MAX]; /* a bit for each page */
};

/* A transport's state for one connection starts with this. */
struct nvmf_qpair {
	/* Constant. */
	const struct nvmf_transport *transport;
	struct nvmf_port *port;
	struct core_reactor *reactor;
	struct nvmf_limits limits;
	struct nvmf_endpoint local, peer;

	/* Set by `open`. The target adds and removes the poller. */
	struct core_poller poller;
	int event_fd; /* starts as -1. While it is readable, the thread calls `event` */
	/* After TLS: whom the key was for. Connect must name the same. */
	char tls_hostnqn[NVME_NQN_LENGTH], tls_subnqn[NVME_NQN_LENGTH];

	/* Set by nvmf_qpair_alloc(). */
	struct core_dma_region *memory; /* all that `data` and `capsule` ever point into */
	char *requests;
	unsigned request_count;

	/* Set by Connect, on the thread. */
	uint16_t id; /* 0 is the admin queue */
	char hostnqn[NVME_NQN_LENGTH], subnqn[NVME_NQN_LENGTH];
	struct nvmf_host_keys keys;
	uint8_t dhchap_digests, dhchap_dhgroups;
	struct nvmf_auth *auth; /* auth.c's, and NULL at first */

	/* Owned by the reactor. A transport may read the first three. */
	enum nvmf_qpair_state state;
	bool no_sq_head;    /* the host has turned flow control off */
	unsigned in_flight; /* started and not released */
	unsigned executing; /* with a namespace or the thread */
	uint16_t sq_id, sq_head, sq_entries;
	struct nvmf_subsystem *subsystem;
	struct nvmf_stats *stats;
	uint64_t commands;
	struct core_patience patience; /* for the transport to renew */
	struct core_timer timer;       /* for the Connect, and then for keep-alive */
	uint64_t keep_alive_ns;
	struct nvmf_buffers buffers;

	/* Between the reactor and the thread. */
	int wake_fd;
	struct nvmf_request *_Atomic inbox; /* commands for the thread, newest first */
	_Atomic bool closing, drained;
	_Atomic bool copy; /* some bdev could not map `memory` */

	/* Under the target's lock. */
	struct nvmf_ctrlr *ctrlr; /* constant once it is set */
	LIST_ENTRY(nvmf_qpair) ctrlr_link;
	bool on_reactor, admitted, rejected, claims_reactor;
	uint64_t deadline_ns; /* for being admitted */
	TAILQ_ENTRY(nvmf_qpair) link;
	LIST_ENTRY(nvmf_qpair) mapped_link; /* under the subsystem's `storage_lock` */
	bool mapped;
};

struct nvmf_transport {
	const char *name; /* the trtype, as it is shown */
	uint8_t trtype;	  /* NVMF_TRTYPE_ */
	uint32_t sgls;	  /* for Identify Controller */
	uint8_t tsas[16]; /* the start of that field of a discovery record */
	/* The target allocates these, zeroed. */
	size_t port_size, qpair_size, request_size;

	/* On control threads. `unbind` follows even a failure, and may precede a `close`. */
	int (*bind)(struct nvmf_port *port);
	int (*listen)(struct nvmf_port *port); /* until then, hosts are refused */
	void (*unbind)(struct nvmf_port *port);
	/* On the port's thread. It does not wait for the host. */
	void (*accept)(struct nvmf_port *port);

	/* On the queue pair's thread. They wait for the host only in nvmf_qpair_wait(). */

	/* Makes the connection ready for its reactor. `close` follows even if it fails. */
	int (*open)(struct nvmf_qpair *qpair);
	/* Optional. The host is admitted: commit what a stranger is not worth. It may run twice. */
	int (*admit)(struct nvmf_qpair *qpair);
	/* Optional. A failure closes the queue pair; -ECONNRESET does so quietly. */
	int (*event)(struct nvmf_qpair *qpair);
	/* Optional. It is closed: tells the host, if `disconnect` could not. It may run often. */
	void (*tell_host)(struct nvmf_qpair *qpair);
	/* Once it returns, nothing touches `memory`. It may also be called with no `open`. */
	void (*close)(struct nvmf_qpair *qpair);

	/* On the reactor, and never once the queue pair is closed. None calls back at once. */

	/* Brings `length` bytes from the host to `data`. */
	void (*fetch)(struct nvmf_request *request);
	/* Sends any data, and `cqe`. Defer a task to send a whole batch at once. */
	void (*respond)(struct nvmf_request *request);
	/* Tells the host, and cancels tasks and timers. Requests that it has are just forgotten. */
	void (*disconnect)(struct nvmf_qpair *qpair);
};

extern const struct nvmf_transport nvmf_target_tcp, nvmf_target_rdma;

/* ---- For a transport, on the port's thread ---- */

/* Returns NULL, having logged why, if there is no room for another connection. */
struct nvmf_qpair *nvmf_qpair_create(struct nvmf_port *port, const struct sockaddr *local,
				     const struct sockaddr *peer);
/* Starts its thread, which owns it from here. If that fails, it calls `close`. */
void nvmf_qpair_launch(struct nvmf_qpair *qpair);

/* ---- For a transport, in `open` ---- */

/*
 * Makes the requests and the memory, of which a page costs nothing until it is touched or pinned.
 * There are at least `limits.queue_depth` requests, unless the transport has told the host of
 * fewer. An admin queue needs no more `buffer_bytes` than NVMF_TRANSFER_MAX.
 */
int nvmf_qpair_alloc(struct nvmf_qpair *qpair, unsigned request_count, size_t buffer_bytes);

static inline struct nvmf_request *nvmf_qpair_request(const struct nvmf_qpair *qpair, size_t index)
{
	return (struct nvmf_request *)(qpair->requests + index * qpair->transport->request_size);
}

/* Waits for poll(2) `events`. It fails once the host's time is up, or the queue pair must close. */
int nvmf_qpair_wait(struct nvmf_qpair *qpair, int fd, short events);

/* For a TLS handshake: the key of a host, if this subsystem listens on the port and has one. */
int nvmf_port_find_psk(const struct nvmf_port *port, const char *subnqn, const char *hostnqn,
		       struct nvme_key *psk);

/* ---- For a transport, on the reactor. After any of these, the queue pair may be closed ---- */

/* Takes a command. With a `status`, as for a bad SGL, that is its answer. */
void nvmf_request_start(struct nvmf_request *request, uint16_t status);
/* The data is there; or, with a `status`, it is damaged. */
void nvmf_request_fetched(struct nvmf_request *request, uint16_t status);
/* The response has left, and the request is the transport's to use again. It may call `fetch`. */
void nvmf_request_release(struct nvmf_request *request);

/* Closes the queue pair for a fault, as in "it sent a PDU of type 9". The log adds the names. */
void nvmf_qpair_fail(struct nvmf_qpair *qpair, const char *format, ...) CORE_PRINTF(2, 3);
/* Closes it because the host has. Both do nothing to one that is closed. */
void nvmf_qpair_hang_up(struct nvmf_qpair *qpair);

/* ---- auth.c: DH-HMAC-CHAP, on the queue pair's thread and under no lock ---- */

/*
 * Runs Authentication Send or Receive, and returns its status. The `length` bytes at `data` are
 * what the host sent, or are zeroed for the reply. It is called only if `keys.dhchap` is set.
 */
uint16_t nvmf_auth_execute(struct nvmf_request *request);
/* Releases `auth`, which may be NULL. */
void nvmf_auth_release(struct nvmf_qpair *qpair);

/* For auth.c: the host has proved itself, so its commands are served. Twice does no harm. */
void nvmf_qpair_admit(struct nvmf_qpair *qpair);
/* For auth.c: it has not. No more is served, and the connection ends once it has had its reply. */
void nvmf_qpair_reject(struct nvmf_qpair *qpair, const char *why);
