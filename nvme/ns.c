/* Finding namespaces, and telling whether one is still the one that it was. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nvme/internal.h"

#define MAX_BLOCK_SHIFT 16
#define MAX_RANGE (2 * CORE_GIB) /* fits a request's length */
#define MAX_BLOCKS_PER_COMMAND 65536ULL
#define MAX_NAMESPACES 4096
#define LOCAL_PATIENCE_NS (30 * CORE_SEC) /* for a drive to identify a namespace again */

static bool is_tighter(uint32_t found, uint32_t known)
{
	return found && (!known || found < known);
}

const char *nvme_ns_info_mismatch(const struct nvme_ns_info *known,
				  const struct nvme_ns_info *found)
{
	if (strcmp(known->refusal, found->refusal) != 0)
		return "its format";
	if (known->nsid != found->nsid || memcmp(&known->ids, &found->ids, sizeof(known->ids)) != 0)
		return "its identifier";
	if (known->block_size != found->block_size)
		return "its block size";
	if (is_tighter(found->limits.max_transfer, known->limits.max_transfer) ||
	    is_tighter(found->limits.max_segments, known->limits.max_segments) ||
	    found->limits.alignment > known->limits.alignment ||
	    found->limits.gap_size > known->limits.gap_size)
		return "its limit on transfers";
	return NULL;
}

/* ---- Reading one ---- */

static void parse_descriptors(const uint8_t *page, struct nvme_ns_ids *ids, uint8_t *command_set)
{
	const size_t header = sizeof(struct nvme_ns_id_desc);

	for (size_t at = 0; at + header <= NVME_IDENTIFY_DATA_SIZE; at += header + page[at + 1]) {
		uint8_t type = page[at], length = page[at + 1];
		const uint8_t *value = page + at + header;

		if (length == 0 || at + header + length > NVME_IDENTIFY_DATA_SIZE)
			return;
		if (type == NVME_NIDT_UUID && length == sizeof(ids->uuid))
			memcpy(ids->uuid, value, length);
		else if (type == NVME_NIDT_NGUID && length == sizeof(ids->nguid))
			memcpy(ids->nguid, value, length);
		else if (type == NVME_NIDT_EUI64 && length == sizeof(ids->eui64))
			memcpy(ids->eui64, value, length);
		else if (type == NVME_NIDT_CSI && length == 1)
			*command_set = *value;
	}
}

static const struct nvme_lbaf *current_format(const struct nvme_id_ns *id)
{
	unsigned high = id->nlbaf >= 16 ? (id->flbas & NVME_NS_FLBAS_HIGHER_MASK) >> 1 : 0;

	return &id->lbaf[high | (id->flbas & NVME_NS_FLBAS_LOWER_MASK)];
}

static bool refuse_format(const struct nvme_ctrlr *ctrlr, const struct nvme_id_ns *id,
			  uint8_t command_set, struct nvme_ns_info *info)
{
	const struct nvme_lbaf *format = current_format(id);
	char *why = info->refusal;
	size_t size = sizeof(info->refusal);

	if (command_set == NVME_CSI_ZNS)
		snprintf(why, size, "it is zoned, and only conventional namespaces are served");
	else if (command_set != NVME_CSI_NVM)
		snprintf(why, size, "it has command set %u, and only block namespaces are served",
			 command_set);
	else if (format->ms)
		snprintf(why, size,
			 "it has %u bytes of metadata to a block; choose a format without, using "
			 "`nvme format`",
			 format->ms);
	else if (format->ds < 9 || format->ds > MAX_BLOCK_SHIFT ||
		 1U << format->ds > ctrlr->max_transfer)
		snprintf(why, size,
			 "its block size is 2^%u; choose 512 or 4096 bytes, using `nvme format`",
			 format->ds);
	else if (id->nsze > (uint64_t)INT64_MAX >> format->ds)
		snprintf(why, size, "it claims %" PRIu64 " blocks, which is past 2^63 bytes",
			 (uint64_t)id->nsze);
	return *why;
}

/* Blocks as bytes, or 0 for a hint that is too large to mean anything. */
static uint32_t hint_bytes(uint64_t blocks, unsigned shift)
{
	return blocks << shift <= CORE_GIB ? blocks << shift : 0;
}

static void describe(const struct nvme_ctrlr *ctrlr, const struct nvme_id_ns *id,
		     struct nvme_ns *ns)
{
	struct nvme_ns_info *info = &ns->info;
	unsigned shift = current_format(id)->ds;
	unsigned stripe = ctrlr->link->quirks & NVME_QUIRK_STRIPE ? ctrlr->link->id.vs[3] : 0;
	uint32_t whole_blocks = ~((1U << shift) - 1);

	ns->block_shift = shift;
	ns->zeroes_deallocate = id->dlfeat & NVME_NS_DLFEAT_WRITE_ZEROES;
	info->size = id->nsze << shift;
	info->block_size = info->physical_block_size = 1U << shift;
	if (id->nsfeat & NVME_NS_FEAT_IO_OPT) {
		/* A physical block is also a promise that writing it is atomic. */
		bool own = id->nsfeat & NVME_NS_FEAT_NATOMIC && id->nawupf;
		unsigned atomic = (own ? id->nawupf : ctrlr->link->id.awupf) + 1;
		uint32_t physical = hint_bytes(CORE_MIN(id->npwg + 1U, atomic), shift);

		if (core_is_power_of_two(physical) && physical <= 1U << MAX_BLOCK_SHIFT)
			info->physical_block_size = physical;
		info->optimal_io_size = id->nows ? hint_bytes(id->nows + 1, shift) : 0;
		info->discard_granularity = hint_bytes(id->npdg + 1, shift);
	}
	info->boundary = core_is_power_of_two(id->noiob) ? hint_bytes(id->noiob, shift) : 0;
	/* As a power of two of 4 KiB. */
	if (stripe && stripe + 12 >= shift && stripe + 12 <= 30)
		info->boundary = 1U << (stripe + 12);
	info->max_discard = CORE_MIN(ctrlr->max_discard_blocks << shift, MAX_RANGE);
	info->max_zeroes =
		CORE_MIN(CORE_MIN(ctrlr->max_zeroes, MAX_RANGE), MAX_BLOCKS_PER_COMMAND << shift) &
		whole_blocks;
	info->limits = ctrlr->link->limits;
	info->limits.max_transfer = ctrlr->max_transfer & whole_blocks;
	info->ana_group = id->anagrpid;
	info->read_only = id->nsattr & NVME_NS_NSATTR_WRITE_PROTECTED;
	info->shared = id->nmic & NVME_NS_NMIC_SHARED;
}

/* Fills in `ns`, or returns -ENOENT if the id is not active. */
static int identify_ns(struct nvme_ctrlr *ctrlr, uint32_t nsid, struct nvme_ns *ns)
{
	uint8_t descriptors[NVME_IDENTIFY_DATA_SIZE], command_set = NVME_CSI_NVM;
	struct nvme_id_ns id;
	int rc = nvme_admin_identify_page(ctrlr, NVME_IDENTIFY_CNS_NS, nsid, &id);

	if (rc == -EOPNOTSUPP || (rc == 0 && id.nsze == 0))
		return -ENOENT;
	if (rc < 0)
		return rc;
	*ns = (struct nvme_ns){ .nsid = nsid, .info.nsid = nsid, .ctrlr = ctrlr };
	ns->ana_state = ns->info.ana_state = NVME_ANA_STATE_OPTIMIZED;
	ns->give_up_ns = NVME_FOREVER;
	memcpy(ns->serial, ctrlr->link->id.sn, sizeof(ns->serial));
	memcpy(ns->info.ids.nguid, id.nguid, sizeof(id.nguid));
	memcpy(ns->info.ids.eui64, id.eui64, sizeof(id.eui64));
	if ((ctrlr->version >= NVME_VERSION(1, 3) || NVME_CC_CSS(ctrlr->cc) == NVME_CC_CSS_CSI) &&
	    !(ctrlr->link->quirks & NVME_QUIRK_NO_ID_LIST)) {
		rc = nvme_admin_identify_page(ctrlr, NVME_IDENTIFY_CNS_NS_DESC_LIST, nsid,
					      descriptors);
		if (rc == 0)
			parse_descriptors(descriptors, &ns->info.ids, &command_set);
		else if (rc != -EOPNOTSUPP)
			return rc;
	}
	if (!refuse_format(ctrlr, &id, command_set, &ns->info))
		describe(ctrlr, &id, ns);
	return 0;
}

/* ---- Keeping the list ---- */

static const char *ns_mismatch(const struct nvme_ns *known, const struct nvme_ns *found)
{
	static const struct nvme_ns_ids none;

	/* Some drives all have the same identifiers, but a target may make up its serial at boot.
	 */
	if ((!known->ctrlr->link->transport->fabrics ||
	     memcmp(&known->info.ids, &none, sizeof(none)) == 0) &&
	    memcmp(known->serial, found->serial, sizeof(known->serial)) != 0)
		return "its controller's serial number";
	return nvme_ns_info_mismatch(&known->info, &found->info);
}

static void ns_remove(struct nvme_ns *ns)
{
	ns->info.removed = true;
	/* After a reset, the call that restarts each queue pair orders this before any request. */
	__atomic_store_n(&ns->removed, true, __ATOMIC_RELAXED);
	__atomic_store_n(&ns->barred, true, __ATOMIC_RELAXED);
}

/* Another namespace may take its id at any time, so no command is sent until a scan has seen it. */
static void ns_mark_absent(struct nvme_ctrlr *ctrlr, struct nvme_ns *ns, uint64_t since_ns)
{
	const struct nvme_policy *policy = &ctrlr->options.policy;
	uint64_t patience_ns = ctrlr->link->transport->fabrics
				       ? policy->fast_io_fail_ns ?: policy->ctrlr_loss_ns
				       : LOCAL_PATIENCE_NS;

	if (ns->absent_since_ns)
		return;
	ns->absent_since_ns = since_ns;
	ns->info.absent = true;
	__atomic_store_n(&ns->give_up_ns,
			 patience_ns == NVME_FOREVER ? NVME_FOREVER : since_ns + patience_ns,
			 __ATOMIC_RELAXED);
	__atomic_store_n(&ns->barred, true, __ATOMIC_RELAXED);
	core_log(CORE_LOG_WARNING,
		 "%s: namespace %u is absent, and its requests wait; bring it back, or detach the "
		 "controller",
		 ctrlr->name, ns->nsid);
}

static void ns_mark_present(struct nvme_ctrlr *ctrlr, struct nvme_ns *ns)
{
	if (!ns->absent_since_ns)
		return;
	ns->absent_since_ns = 0;
	ns->info.absent = false;
	__atomic_store_n(&ns->give_up_ns, NVME_FOREVER, __ATOMIC_RELAXED);
	__atomic_store_n(&ns->barred, false, __ATOMIC_RELAXED);
	core_log(CORE_LOG_NOTICE, "%s: namespace %u is back", ctrlr->name, ns->nsid);
}

/* Returns whether the owner has anything to hear of. */
static int ns_record(struct nvme_ctrlr *ctrlr, const struct nvme_ns *found)
{
	CORE_LOCK_SCOPE(&ctrlr->lock);
	struct nvme_ns **at = &ctrlr->namespaces, *ns;

	while (*at && ((*at)->nsid < found->nsid || (*at)->removed)) {
		if ((*at)->nsid > found->nsid)
			break;
		at = &(*at)->next;
	}
	if ((ns = *at) && ns->nsid == found->nsid) {
		const char *change = ns_mismatch(ns, found);
		bool news = ns->info.absent || ns->info.size != found->info.size ||
			    ns->info.ana_group != found->info.ana_group ||
			    ns->info.read_only != found->info.read_only;

		if (!change) {
			ns->info.size = found->info.size;
			ns->info.ana_group = found->info.ana_group;
			ns->info.read_only = found->info.read_only;
			ns->scan = ctrlr->scan;
			ns_mark_present(ctrlr, ns);
			return news;
		}
		core_log(CORE_LOG_ERROR,
			 "%s: namespace %u is not the one that it was, as %s has changed; I/O to "
			 "the old one fails",
			 ctrlr->name, ns->nsid, change);
		ns_remove(ns);
		at = &ns->next;
	}
	if (!(ns = core_alloc_lines(sizeof(*ns))))
		return core_fail(-ENOMEM, "%s: out of memory", ctrlr->name);
	*ns = *found;
	ns->scan = ctrlr->scan;
	ns->next = *at;
	*at = ns;
	if (*ns->info.refusal)
		core_log(CORE_LOG_WARNING, "%s: namespace %u is not served: %s", ctrlr->name,
			 ns->nsid, ns->info.refusal);
	return true;
}

/* When the trouble that this scan finds began. */
static uint64_t trouble_since(const struct nvme_ctrlr *ctrlr)
{
	return ctrlr->info.state == NVME_CTRLR_LIVE ? core_clock() : ctrlr->outage.since_ns;
}

/* One namespace that cannot be identified costs the others nothing. */
static void skip_unidentified(struct nvme_ctrlr *ctrlr, uint32_t nsid, bool is_news)
{
	CORE_LOCK_SCOPE(&ctrlr->lock);

	ctrlr->unidentified++;
	if (is_news)
		core_log(CORE_LOG_WARNING, "%s; namespace %u is left out until that works",
			 core_error(), nsid);
	for (struct nvme_ns *ns = ctrlr->namespaces; ns; ns = ns->next) {
		if (ns->nsid == nsid && !ns->removed) {
			ns->scan = ctrlr->scan;
			ns_mark_absent(ctrlr, ns, trouble_since(ctrlr));
		}
	}
}

static bool has_moved(const struct nvme_ctrlr *ctrlr, const struct nvme_ns *ns)
{
	static const struct nvme_ns_ids none;

	for (const struct nvme_ns *other = ctrlr->namespaces; other; other = other->next) {
		if (other->scan == ctrlr->scan && !other->removed &&
		    memcmp(&other->info.ids, &ns->info.ids, sizeof(none)) == 0)
			return memcmp(&ns->info.ids, &none, sizeof(none)) != 0;
	}
	return false;
}

/*
 * A target that starts may listen before it has its namespaces. But one that goes while we are
 * connected has been taken away on purpose.
 */
static bool may_come_back(const struct nvme_ctrlr *ctrlr, const struct nvme_ns *ns)
{
	uint64_t since_ns = ns->absent_since_ns ?: trouble_since(ctrlr);

	return ctrlr->link->transport->fabrics && !*ns->info.refusal && ctrlr->info.connections &&
	       (ns->absent_since_ns || ctrlr->info.state != NVME_CTRLR_LIVE) &&
	       core_clock() - since_ns < ctrlr->options.policy.ctrlr_loss_ns &&
	       !has_moved(ctrlr, ns);
}

static bool settle_unseen(struct nvme_ctrlr *ctrlr)
{
	CORE_LOCK_SCOPE(&ctrlr->lock);
	bool news = false;

	ctrlr->info.absent_namespaces = 0;
	for (struct nvme_ns *ns = ctrlr->namespaces; ns; ns = ns->next) {
		bool unseen = !ns->removed && ns->scan != ctrlr->scan;

		if (unseen && may_come_back(ctrlr, ns)) {
			ns_mark_absent(ctrlr, ns, trouble_since(ctrlr));
		} else if (unseen) {
			core_log(CORE_LOG_WARNING, "%s: namespace %u is gone", ctrlr->name,
				 ns->nsid);
			ns_remove(ns);
			news = true;
		}
		ctrlr->info.absent_namespaces += !ns->removed && ns->absent_since_ns;
	}
	return news;
}

/* The ids above `last` that are worth a look, in order; zeroes follow them. */
static int list_ids(struct nvme_ctrlr *ctrlr, uint32_t last, struct nvme_ns_list *list)
{
	int rc = -EOPNOTSUPP;

	if (ctrlr->version >= NVME_VERSION(1, 1))
		rc = nvme_admin_identify_page(ctrlr, NVME_IDENTIFY_CNS_NS_ACTIVE_LIST, last, list);
	if (rc != -EOPNOTSUPP)
		return rc;
	for (uint64_t i = 0; i < NVME_ID_NS_LIST_MAX; i++)
		list->ns[i] = last + i < ctrlr->link->id.nn ? last + i + 1 : 0;
	return 0;
}

static int scan_all(struct nvme_ctrlr *ctrlr, bool *news)
{
	struct nvme_ns_list list;
	struct nvme_ns found;
	bool all_were_identified = !ctrlr->unidentified;
	uint32_t last = 0;
	int rc;

	ctrlr->unidentified = 0;
	for (unsigned i = 0; i < MAX_NAMESPACES; i++) {
		unsigned index = i % NVME_ID_NS_LIST_MAX;

		if (index == 0 && (rc = list_ids(ctrlr, last, &list)) < 0)
			return rc;
		if (list.ns[index] <= last || list.ns[index] == NVME_NSID_ALL)
			return 0;
		last = list.ns[index];
		if ((rc = identify_ns(ctrlr, last, &found)) == -EREMOTEIO)
			skip_unidentified(ctrlr, last, all_were_identified);
		if (rc == -EREMOTEIO || rc == -ENOENT)
			continue;
		if (rc < 0 || (rc = ns_record(ctrlr, &found)) < 0)
			return rc;
		*news |= rc;
	}
	core_log(CORE_LOG_WARNING, "%s: only its first %u namespaces are looked at", ctrlr->name,
		 MAX_NAMESPACES);
	return 0;
}

int nvme_ns_scan(struct nvme_ctrlr *ctrlr)
{
	unsigned absent_before = ctrlr->info.absent_namespaces;
	bool news = false;
	int rc;

	ctrlr->scan++;
	if ((rc = scan_all(ctrlr, &news)) == 0)
		news |= settle_unseen(ctrlr);
	if (rc == 0)
		rc = nvme_ana_refresh(ctrlr);
	if (news || ctrlr->info.absent_namespaces != absent_before)
		nvme_ctrlr_notify(ctrlr, NVME_EVENT_NAMESPACES);
	return rc;
}

struct nvme_ns *nvme_ctrlr_next_ns(struct nvme_ctrlr *ctrlr, const struct nvme_ns *previous)
{
	CORE_LOCK_SCOPE(&ctrlr->lock);
	struct nvme_ns *ns = previous ? previous->next : ctrlr->namespaces;

	while (ns && ns->info.removed)
		ns = ns->next;
	return ns;
}

void nvme_ns_get_info(const struct nvme_ns *ns, struct nvme_ns_info *info)
{
	CORE_LOCK_SCOPE(&ns->ctrlr->lock);

	*info = ns->info;
}
