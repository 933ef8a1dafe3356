/* Bringing a controller up, and taking it down, in the order that it happens. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "nvme/internal.h"

#define PAGE_SHIFT 12
#define MAX_TRANSFER                                                                         \
	(16 * CORE_MIB)		 /* 32,768 blocks of 512 bytes: half of what a command holds \
				  */
#define FENCE_MARGIN_NS CORE_SEC /* if nobody states a command quiesce time */
#define CQT_OFFSET 386		 /* in Identify Controller; newer than libnvme's headers */
#define CSTS_READY NVME_SET(1U, CSTS_RDY)
#define CSTS_SHUTDOWN_MASK NVME_SET(~0U, CSTS_SHST)
#define CSTS_SHUTDOWN_DONE NVME_SET((unsigned)NVME_CSTS_SHST_CMPLT, CSTS_SHST)
#define SMART_EVENTS 0x1fU
#define MAX_GRANTED_KEEP_ALIVE_MS                                       \
	(24U * 3600 * 1000) /* a fence must fit 31 bits of milliseconds \
			     */

static int read_register(struct nvme_ctrlr *ctrlr, uint32_t offset, unsigned size, uint64_t *value)
{
	return ctrlr->link->transport->read_register(ctrlr->link, offset, size, value);
}

static int write_cc(struct nvme_ctrlr *ctrlr, uint32_t cc)
{
	ctrlr->cc = cc;
	return ctrlr->link->transport->write_register(ctrlr->link, NVME_REG_CC, cc);
}

int nvme_link_await_status(struct nvme_link *link, uint32_t mask, uint32_t value,
			   uint64_t timeout_ns, const char *goal)
{
	uint64_t start_ns = core_clock(), csts;

	for (uint64_t pause_ns = 50 * CORE_USEC;;
	     pause_ns = CORE_MIN(2 * pause_ns, 20 * CORE_MSEC)) {
		bool late = core_clock() - start_ns > timeout_ns;
		int rc = link->transport->read_register(link, NVME_REG_CSTS, 4, &csts);

		if (rc < 0 || (csts & mask) == value)
			return rc;
		/* Only clearing CC.EN ends a fatal status, so only that is worth waiting for. */
		if (late || (NVME_CSTS_CFS(csts) && value != 0))
			return core_fail(late ? -ETIMEDOUT : -EIO,
					 "%s: the controller did not %s (status %#x%s)", link->name,
					 goal, (unsigned)csts,
					 NVME_CSTS_CFS(csts) ? ", fatal" : "");
		if ((rc = nvme_link_wait(link, -1, 0, core_clock() + pause_ns)) != -ETIMEDOUT)
			return rc;
	}
}

/* The queue is left in `*queue` even on failure, for tear-down to close. */
static int open_queue(struct nvme_ctrlr *ctrlr, unsigned id, unsigned depth,
		      struct nvme_queue **queue)
{
	*queue = core_alloc_lines(ctrlr->link->transport->queue_size);
	if (!*queue)
		return core_fail(-ENOMEM, "%s: out of memory", ctrlr->name);
	**queue = (struct nvme_queue){ .link = ctrlr->link, .id = id, .depth = depth, .fd = -1 };
	return ctrlr->link->transport->open_queue(*queue);
}

static void close_queue(struct nvme_queue **queue)
{
	if (*queue)
		(*queue)->link->transport->close_queue(*queue);
	free(*queue);
	*queue = NULL;
}

static int enable(struct nvme_ctrlr *ctrlr)
{
	struct nvme_link *link = ctrlr->link;
	uint64_t version, crto = 0, timeout;
	uint32_t cc = NVME_SET(6U, CC_IOSQES) | NVME_SET(4U, CC_IOCQES);
	int rc;

	if ((rc = read_register(ctrlr, NVME_REG_CAP, 8, &link->cap)) < 0)
		return rc;
	if (!link->transport->fabrics && NVME_CAP_MPSMIN(link->cap) != 0)
		return core_fail(-EOPNOTSUPP, "%s: it needs pages of %lu KiB, and ours are 4 KiB",
				 ctrlr->name, 4UL << NVME_CAP_MPSMIN(link->cap));
	/* With all command sets on, a zoned namespace is seen, and so can be refused by name. */
	if (NVME_CAP_CSS(link->cap) & NVME_CAP_CSS_CSI)
		cc |= NVME_SET((unsigned)NVME_CC_CSS_CSI, CC_CSS);
	/* The other fields are set before EN, and CAP.TO may change with them. */
	if ((rc = write_cc(ctrlr, cc)) < 0 ||
	    (rc = read_register(ctrlr, NVME_REG_CAP, 8, &link->cap)) < 0 ||
	    (NVME_CAP_CRMS(link->cap) & NVME_CAP_CRWMS &&
	     (rc = read_register(ctrlr, NVME_REG_CRTO, 4, &crto)) < 0))
		return rc;
	timeout = CORE_MAX(NVME_CAP_TO(link->cap), crto & NVME_CRTO_CRWMT_MASK) + 1;
	if ((rc = write_cc(ctrlr, cc | NVME_SET(1U, CC_EN))) < 0 ||
	    (rc = nvme_link_await_status(link, CSTS_READY, CSTS_READY, timeout * 500 * CORE_MSEC,
					 "become ready")) < 0 ||
	    (rc = read_register(ctrlr, NVME_REG_VS, 4, &version)) < 0)
		return rc;
	ctrlr->version = version;
	if (link->transport->fabrics)
		ctrlr->admin.keep_alive_ns = core_clock() + ctrlr->options.policy.keep_alive_ns / 2;
	return 0;
}

/* A size that is given as a power of two of the smallest page, where 0 means `otherwise`. */
static uint64_t pages_to_bytes(const struct nvme_link *link, unsigned power, uint64_t otherwise)
{
	if (power == 0)
		return otherwise;
	return 1ULL << CORE_MIN(power + PAGE_SHIFT + NVME_CAP_MPSMIN(link->cap), 40);
}

static int identify(struct nvme_ctrlr *ctrlr)
{
	struct nvme_link *link = ctrlr->link;
	struct nvme_id_ctrl_nvm nvm = { 0 };
	uint64_t mdts;
	int rc;

	if ((rc = nvme_admin_identify_page(ctrlr, NVME_IDENTIFY_CNS_CTRL, 0, &link->id)) < 0 ||
	    (rc = link->transport->configure(link)) < 0)
		return rc;
	mdts = CORE_MIN(pages_to_bytes(link, link->id.mdts, MAX_TRANSFER), MAX_TRANSFER);
	ctrlr->max_transfer = CORE_MIN(mdts, link->limits.max_transfer ?: mdts);
	if (ctrlr->options.admin_only)
		return 0;
	if (link->id.cntrltype > NVME_CTRL_CNTRLTYPE_IO)
		return core_fail(
			-EINVAL, "%s: this is %s controller, which has no namespaces", ctrlr->name,
			link->id.cntrltype == NVME_CTRL_CNTRLTYPE_DISCOVERY ? "a discovery"
									    : "an administrative");
	if (ctrlr->version >= NVME_VERSION(2, 0) || NVME_CC_CSS(ctrlr->cc) == NVME_CC_CSS_CSI) {
		rc = nvme_admin_identify_page(ctrlr, NVME_IDENTIFY_CNS_CSI_CTRL, 0, &nvm);
		if (rc == -EOPNOTSUPP)
			memset(&nvm, 0, sizeof(nvm));
		else if (rc < 0)
			return rc;
	}
	/* MDTS should not bind a command without data, but there are drives where it does. */
	ctrlr->max_zeroes = pages_to_bytes(link, nvm.wzsl, mdts);
	ctrlr->max_discard_blocks = CORE_MIN(nvm.dmrsl ?: UINT32_MAX, nvm.dmsl ?: UINT32_MAX);
	/* Stating a command's limits is another way to say that it is there. */
	if (!(link->id.oncs & NVME_CTRL_ONCS_WRITE_ZEROES || nvm.wzsl) ||
	    link->quirks & NVME_QUIRK_NO_WRITE_ZEROES)
		ctrlr->max_zeroes = 0;
	if (!(link->id.oncs & NVME_CTRL_ONCS_DSM || nvm.dmrl || nvm.dmrsl || nvm.dmsl))
		ctrlr->max_discard_blocks = 0;
	ctrlr->needs_flush |=
		link->id.vwc & NVME_CTRL_VWC_PRESENT || link->quirks & NVME_QUIRK_ALWAYS_FLUSH;
	return 0;
}

static int set_feature(struct nvme_ctrlr *ctrlr, const char *what, uint8_t feature, uint32_t value,
		       struct nvme_cqe *cqe)
{
	struct nvme_sqe sqe = { .opcode = nvme_admin_set_features,
				.cdw10 = feature,
				.cdw11 = value };

	return nvme_admin_execute(ctrlr, what, &sqe, NULL, 0, cqe);
}

static unsigned at_most(unsigned value, unsigned limit)
{
	return limit && limit < value ? limit : value;
}

static int open_io_queues(struct nvme_ctrlr *ctrlr)
{
	struct nvme_link *link = ctrlr->link;
	unsigned count = at_most(core_reactor_count(), ctrlr->options.max_io_queues);
	unsigned depth = at_most(ctrlr->options.queue_depth, NVME_CAP_MQES(link->cap) ?: 1);
	struct nvme_cqe cqe;
	int rc;

	count = at_most(count, link->max_io_queues);
	depth = at_most(depth, link->max_queue_depth);
	if (link->transport->fabrics && link->id.maxcmd)
		depth = at_most(depth, CORE_MAX(link->id.maxcmd - 1, 1));
	if ((rc = set_feature(ctrlr, "Set Features (number of queues)", NVME_FEAT_FID_NUM_QUEUES,
			      (count - 1) * 0x10001, &cqe)) < 0)
		return rc;
	count = at_most(count, CORE_MIN(cqe.result & 0xffff, (cqe.result >> 16) & 0xffff) + 1);
	while (ctrlr->queue_count < count) {
		struct nvme_queue **queue = &ctrlr->queues[ctrlr->queue_count];

		rc = open_queue(ctrlr, ctrlr->queue_count + 1, depth, queue);
		/* Some drives grant more than they then create. */
		if (rc == -EREMOTEIO && ctrlr->queue_count > 0 && !link->transport->fabrics)
			break;
		if (rc < 0)
			return rc;
		ctrlr->queue_count++;
	}
	return 0;
}

static int ask_for_events(struct nvme_ctrlr *ctrlr)
{
	uint32_t notices = NVME_CTRL_OAES_NA | NVME_CTRL_OAES_ANA | (uint32_t)NVME_CTRL_OAES_DL;
	uint32_t events =
		(ctrlr->link->id.oaes & notices) | (ctrlr->options.admin_only ? 0 : SMART_EVENTS);
	int rc = events ? set_feature(ctrlr, "Set Features (events)", NVME_FEAT_FID_ASYNC_EVENT,
				      events, NULL)
			: 0;

	if (rc == -EREMOTEIO)
		core_log(CORE_LOG_WARNING, "%s; changes will be seen only after a reset",
			 core_error());
	else if (rc < 0)
		return rc;
	ctrlr->admin.event_wanted = events != 0;
	return 0;
}

/* A target may lengthen the time that Connect asked for, as SPDK's does to its `min_kato`. */
static int read_keep_alive(struct nvme_ctrlr *ctrlr)
{
	struct nvme_sqe sqe = { .opcode = nvme_admin_get_features, .cdw10 = NVME_FEAT_FID_KATO };
	struct nvme_cqe cqe;
	int rc;

	ctrlr->keep_alive_ns = ctrlr->options.policy.keep_alive_ns;
	if (!ctrlr->link->transport->fabrics)
		return 0;
	if ((rc = nvme_admin_execute(ctrlr, "Get Features (keep-alive)", &sqe, NULL, 0, &cqe)) < 0)
		return rc == -EREMOTEIO ? 0 : rc;

	uint32_t granted_ms = cqe.result;

	if (granted_ms > MAX_GRANTED_KEEP_ALIVE_MS)
		return core_fail(-ERANGE,
				 "%s: the target keeps a lost connection for %u ms, which is too "
				 "long to hold a write for; lower its least keep-alive time",
				 ctrlr->name, granted_ms);
	ctrlr->keep_alive_ns = CORE_MAX(ctrlr->keep_alive_ns, granted_ms * CORE_MSEC);
	return 0;
}

/*
 * A target stops a lost host's commands once keep-alive runs out. It may notice up to a period
 * late, or two if traffic counts as keep-alive, and then takes its command quiesce time. Most
 * report none and wait for their storage without limit, so the operator may know of a longer one.
 */
static uint64_t fence_time(const struct nvme_ctrlr *ctrlr)
{
	const struct nvme_id_ctrl *id = &ctrlr->link->id;
	uint64_t step_ns = CORE_MAX(id->kas, 1) * 100 * CORE_MSEC;
	uint64_t period_ns = (ctrlr->keep_alive_ns + step_ns - 1) / step_ns * step_ns;
	uint16_t quiesce_ms;

	if (!ctrlr->link->transport->fabrics)
		return 0;
	memcpy(&quiesce_ms, (const char *)id + CQT_OFFSET, sizeof(quiesce_ms));
	return period_ns * (id->ctratt & NVME_CTRL_CTRATT_TBKAS ? 3 : 2) +
	       (CORE_MAX(quiesce_ms * CORE_MSEC, ctrlr->options.policy.quiesce_ns)
			?: FENCE_MARGIN_NS);
}

/* Identify's text is padded with spaces, and is whatever the device chose to send. */
static void copy_text(char *text, const char *field, size_t size)
{
	size = strnlen(field, size);
	while (size > 0 && field[size - 1] == ' ')
		size--;
	for (size_t i = 0; i < size; i++)
		text[i] = (char)(field[i] >= ' ' && field[i] <= '~' ? field[i] : '?');
	text[size] = '\0';
}

static void publish(struct nvme_ctrlr *ctrlr)
{
	CORE_LOCK_SCOPE(&ctrlr->lock);
	struct nvme_ctrlr_info *info = &ctrlr->info;

	info->connections++;
	info->numa_node = ctrlr->link->numa_node;
	info->version = ctrlr->version;
	info->io_queues = ctrlr->queue_count;
	info->queue_depth = ctrlr->queue_count ? ctrlr->queues[0]->depth : 0;
	__atomic_store_n(&info->fence_ns, fence_time(ctrlr), __ATOMIC_RELAXED); /* for reactors */
	info->id = ctrlr->link->id;
	copy_text(info->model, info->id.mn, sizeof(info->id.mn));
	copy_text(info->serial, info->id.sn, sizeof(info->id.sn));
	copy_text(info->firmware, info->id.fr, sizeof(info->id.fr));
}

int nvme_ctrlr_bring_up(struct nvme_ctrlr *ctrlr)
{
	bool io = !ctrlr->options.admin_only;
	int rc;

	/* Events are asked for before the scan, so that no change falls between the two. */
	if ((rc = open_queue(ctrlr, 0, NVME_ADMIN_DEPTH, &ctrlr->link->admin)) < 0 ||
	    (rc = enable(ctrlr)) < 0 || (rc = identify(ctrlr)) < 0 ||
	    (io && (rc = read_keep_alive(ctrlr)) < 0) || (io && (rc = open_io_queues(ctrlr)) < 0) ||
	    (rc = ask_for_events(ctrlr)) < 0 || (io && (rc = nvme_ns_scan(ctrlr)) < 0))
		return rc;
	ctrlr->was_shut_down = false;
	publish(ctrlr);
	return nvme_qpairs_start(ctrlr);
}

/* Has the controller write out its cache and make ready to lose power. */
static void shut_down_in_order(struct nvme_ctrlr *ctrlr)
{
	struct nvme_link *link = ctrlr->link;
	uint64_t timeout_ns =
		CORE_MIN(CORE_MAX(link->id.rtd3e * CORE_USEC, 5 * CORE_SEC), 60 * CORE_SEC);

	for (unsigned i = 0; i < ctrlr->queue_count && link->transport->delete_queue; i++) {
		if (link->transport->delete_queue(ctrlr->queues[i]) < 0)
			break;
	}
	ctrlr->was_shut_down =
		write_cc(ctrlr, ctrlr->cc | NVME_SET((unsigned)NVME_CC_SHN_NORMAL, CC_SHN)) == 0 &&
		nvme_link_await_status(link, CSTS_SHUTDOWN_MASK, CSTS_SHUTDOWN_DONE, timeout_ns,
				       "shut down") == 0;
	if (!ctrlr->was_shut_down)
		core_log(link->transport->fabrics ? CORE_LOG_INFO : CORE_LOG_WARNING, "%s",
			 core_error());
}

void nvme_ctrlr_tear_down(struct nvme_ctrlr *ctrlr, bool shut_down)
{
	struct nvme_link *link = ctrlr->link;

	nvme_qpairs_stop(ctrlr);
	if (shut_down && NVME_CC_EN(ctrlr->cc))
		shut_down_in_order(ctrlr);
	nvme_admin_forget(ctrlr);
	if (link->transport->disable)
		link->transport->disable(link);
	for (unsigned i = core_reactor_count(); i-- > 0;)
		close_queue(&ctrlr->queues[i]);
	close_queue(&link->admin);
	ctrlr->queue_count = ctrlr->cc = 0;
	nvme_qpairs_recover(ctrlr);
}
