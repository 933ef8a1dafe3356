/*
 * What a transport provides and may use. A transport moves commands and completions; the driver
 * above it does the rest: command ids, queueing, time-outs, retries, keep-alive, reconnection and
 * the fencing of writes. A command ends in one of three ways:
 *
 *   answered    the transport passed its completion to nvme_queue_complete();
 *   never sent  its queue was closed, and `was_sent` said no: it is retried at once;
 *   unknown     its queue was closed: a read is retried at once, and a write after the fence.
 *
 * The controller's thread makes these calls, and repeats all but the first and last to reset:
 *
 *   create
 *     open_queue(0), CAP, CC.EN, CSTS.RDY, Identify, configure, Set Features, open_queue(1...n)
 *     ... I/O, until a fault, a time-out, a reset or a stop (which also sets CC.SHN) ...
 *     the reactors let go of their queues, disable, was_sent, close_queue(n...0)
 *   destroy
 *
 * The host is little-endian, as NVMe is, so fields are used as they stand.
 */
#pragma once

#include "nvme/nvme.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "NVMe structures are used in place");

/* ---- Commands and completions ---- */

#define NVME_SQE_SGL 0x40 /* in `flags`: the data pointer is an SGL descriptor */

struct nvme_sgl {
	uint64_t address;
	uint32_t length; /* a keyed descriptor has 3 bytes of length, then 4 of key */
	uint8_t reserved[3];
	uint8_t type; /* the type in the high half, the subtype in the low */
};

struct nvme_sqe {
	uint8_t opcode;
	uint8_t flags;
	uint16_t cid;
	union {
		uint32_t nsid;
		uint8_t fctype;
	};
	uint64_t reserved;
	uint64_t metadata;
	union {
		uint64_t prp[2];
		struct nvme_sgl sgl;
	};
	union {
		struct {
			uint32_t cdw10, cdw11;
		};
		uint64_t lba;
	};
	uint32_t cdw12, cdw13, cdw14, cdw15;
};

struct nvme_cqe {
	uint64_t result;
	uint16_t sq_head;
	uint16_t sq_id;
	uint16_t cid;
	uint16_t status; /* the phase in bit 0, and the status field above it */
};

_Static_assert(sizeof(struct nvme_sqe) == 64 && sizeof(struct nvme_cqe) == 16, "wire formats");

/* The type and code of a status, as in NVME_SCT_PATH << 8 | NVME_SC_ANA_TRANSITION. */
static inline uint16_t nvme_cqe_code(const struct nvme_cqe *cqe)
{
	return (cqe->status >> 1) & 0x7ff;
}

/* Whether the command's data, if it has any, goes to the controller. */
static inline bool nvme_sqe_sends_data(const struct nvme_sqe *sqe)
{
	return (sqe->opcode == nvme_admin_fabrics ? sqe->fctype : sqe->opcode) & 1;
}

/*
 * A command id holds a *slot*, below the queue's depth and unique among commands in flight, by
 * which a transport indexes its own state. The bits above count the slot's uses.
 */
#define NVME_SLOT_BITS 12

static inline unsigned nvme_cid_slot(uint16_t cid)
{
	return cid & ((1U << NVME_SLOT_BITS) - 1);
}

/* It lasts only for the call to `submit`, but the array `iov` lasts until the command ends. */
struct nvme_command {
	struct nvme_sqe sqe;	 /* complete but for `flags` and the data pointer */
	const struct iovec *iov; /* in mapped regions, and within the link's limits */
	uint32_t iov_count;	 /* 0: no data */
	uint32_t length;
};

/* ---- Links and queues ---- */

/* A transport's state for one controller starts with this. It lasts through every reset. */
struct nvme_link {
	/* Set by the driver. */
	const struct nvme_transport *transport;
	const struct nvme_options *options;
	const char *name;	  /* starts each message: "nvme 0000:3b:00.0" */
	struct nvme_queue *admin; /* from before open_queue(0) until it is closed */
	uint64_t cap;		  /* once the admin queue is open */
	struct nvme_id_ctrl id;	  /* from `configure` on */

	bool may_reopen; /* a device that has been removed, in this attempt */

	/* Set by the transport, in `configure` at the latest. */
	int numa_node;		   /* starts as -1 */
	unsigned quirks;	   /* starts as the options' */
	struct nvme_limits limits; /* the driver applies MDTS on top */
	unsigned max_io_queues;	   /* 0: no limit; the driver asks the controller too */
	unsigned max_queue_depth;  /* 0: no limit; the driver applies MQES and MAXCMD on top */
	uint16_t cntlid;	   /* fabrics: from the admin queue's Connect, for the others' */
	/* Starts as -1. While it is readable, the driver calls `check`. */
	int event_fd;
};

/*
 * A transport's state for one queue starts with this. One thread uses it at a time: the
 * controller's, except that an I/O queue belongs to a reactor while the controller is live.
 */
struct nvme_queue {
	/* Set by the driver. */
	struct nvme_link *link;
	uint16_t id;	/* 0 is the admin queue */
	uint16_t depth; /* commands in flight at most, so a ring has depth + 1 entries */

	/* Set by the transport. Without an `fd`, the queue is polled while it has commands. */
	int fd; /* fires, while armed, when `poll` has work; edge-triggered. Starts as -1 */
	bool watch_writable; /* and when it becomes writable */
	uint64_t wake_ns;    /* from `arm`: when to `poll` even if `fd` has not fired, or 0 */

	/* The driver's own. */
	bool failed;
	struct nvme_qpair *qpair;
};

struct nvme_transport {
	const char *name; /* the trtype, as it is shown */
	/* Needs keep-alive and reconnection, and a write may outlive its queue. */
	bool fabrics;
	/* The driver allocates these, zeroed and on their own cache lines. */
	size_t link_size;
	size_t queue_size;

	/* On the thread that owns the queue. None of them blocks, locks or allocates. */

	/*
	 * Takes a command, for which there is always room. Fails only with -EFAULT, for a buffer
	 * that is not mapped; a broken connection is reported with nvme_queue_fail().
	 */
	int (*submit)(struct nvme_queue *queue, const struct nvme_command *command);
	/* Runs once after each batch of submits: the place for a doorbell or system call. */
	void (*commit)(struct nvme_queue *queue);
	/* Does a bounded batch of work, and returns whether there was any. */
	bool (*poll)(struct nvme_queue *queue);
	/* Optional, and as for a core_poller: `poll` runs once more after `arm`. */
	void (*arm)(struct nvme_queue *queue);
	void (*disarm)(struct nvme_queue *queue);

	/* On the caller's thread, without waiting for the network. */

	/* Checks and respells the address, and fills in defaults such as the host's NQN. */
	int (*normalize)(struct nvme_options *options);
	/* `destroy` follows even if it fails. */
	int (*create)(struct nvme_link *link);
	void (*destroy)(struct nvme_link *link);

	/*
	 * Optional. On any control threads at once, and in any state: see nvme_ctrlr_map(). The
	 * driver maps its own buffers this way too, the first of them before any queue is open.
	 */
	int (*map)(struct nvme_link *link, struct core_dma_region *region);
	void (*unmap)(struct nvme_link *link, struct core_dma_region *region);

	/* On the controller's thread. They wait only in the calls at the end of this file. */

	/*
	 * Makes the queue ready for commands: on a fabric it connects, sends Connect (with the
	 * policy's keep-alive time) and authenticates. `close_queue` follows even if it fails.
	 */
	int (*open_queue)(struct nvme_queue *queue);
	/* Once it returns, nothing touches the buffers of the queue's commands. It sends none. */
	void (*close_queue)(struct nvme_queue *queue);
	/* Registers, or properties. `size` is 4 or 8. -ENODEV says that the device is gone. */
	int (*read_register)(struct nvme_link *link, uint32_t offset, unsigned size,
			     uint64_t *value);
	int (*write_register)(struct nvme_link *link, uint32_t offset, uint32_t value);
	/* The controller is identified: check what it offers, and set the link's limits. */
	int (*configure)(struct nvme_link *link);
	/* Optional. Runs each second while live; a failure starts a reset. */
	int (*check)(struct nvme_link *link);
	/* Optional. Before an orderly shutdown, tells the controller that an I/O queue is done. */
	int (*delete_queue)(struct nvme_queue *queue);
	/* Optional. Makes the device stop, before its queues are closed. It cannot fail. */
	void (*disable)(struct nvme_link *link);
	/* Optional. False if no byte of this unanswered command can have left the host. */
	bool (*was_sent)(struct nvme_queue *queue, uint16_t cid);
};

/* Makes a trtype known, before any controller uses it. PCIe is built in. Twice does no harm. */
void nvme_transport_register(const struct nvme_transport *transport);

/* Zeroed memory on the link's NUMA node, mapped with the transport's own `map`. */
int nvme_link_alloc(struct nvme_link *link, size_t size, struct core_dma_region **region);
/* Accepts NULL. */
void nvme_link_free(struct nvme_link *link, struct core_dma_region *region);

/* ---- For a transport, on the thread that owns the queue ---- */

/*
 * Ends a command, from `poll` alone, once the transport is done with its slot and buffers. It may
 * call `submit`, also for the same slot. An id that is not in flight fails the queue.
 */
void nvme_queue_complete(struct nvme_queue *queue, const struct nvme_cqe *cqe);

/*
 * Reports a broken connection or protocol, as in "the target closed the connection"; the driver
 * adds the names. The queue gets no more commands or polls, and the controller is reset.
 */
void nvme_queue_fail(struct nvme_queue *queue, const char *format, ...) CORE_PRINTF(2, 3);

/* ---- For a transport, on the controller's thread ---- */

#define NVME_EXECUTE_MAX (32 * CORE_KIB)

/*
 * Runs one command on the admin queue, or on an I/O queue inside `open_queue`, and waits for it.
 * `data` is any memory, of at most NVME_EXECUTE_MAX bytes. `what` names the command in messages.
 * Returns -EREMOTEIO if the controller answered with an error; then, as on success, the optional
 * `cqe` is filled in. After any other failure the queue is of no more use.
 */
int nvme_queue_execute(struct nvme_queue *queue, const char *what, const struct nvme_sqe *sqe,
		       void *data, size_t size, struct nvme_cqe *cqe);

/*
 * Waits for poll(2) `events` on `fd`, while keeping the admin queue alive. Returns -ETIMEDOUT at
 * `deadline_ns` of core_clock(), with no message, and another error, with one, if the controller
 * is being stopped or has a fault. With an `fd` of -1 it is a sleep.
 */
int nvme_link_wait(struct nvme_link *link, int fd, short events, uint64_t deadline_ns);

/* Waits for the bits `mask` of CSTS to equal `value`; else "the controller did not `goal`". */
int nvme_link_await_status(struct nvme_link *link, uint32_t mask, uint32_t value,
			   uint64_t timeout_ns, const char *goal);
