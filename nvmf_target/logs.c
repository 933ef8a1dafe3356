/* Get Log Page. A page is built whole, and the host gets the part that it asks for. */
#include <stdlib.h>
#include <string.h>

#include "nvmf_target/target.h"

#define RETAIN_EVENT (1U << 15)
#define OFFSET_IS_INDEX (1U << 23)
#define ANA_GROUPS_ONLY (1U << 8)
#define SUPPORTED 1
#define ANA_LOG_MAX                    \
	(sizeof(struct nvme_ana_log) + \
	 NVMF_NAMESPACES_MAX * (sizeof(struct nvme_ana_group_desc) + sizeof(uint32_t)))

/* What a page is built from, and in. `bytes` is zeroed. */
struct page {
	struct nvmf_ctrlr *ctrlr;
	const struct nvme_sqe *sqe;
	void *bytes;
};

static void build_list_of_logs(const struct page *page);

static void add_health(struct bdev *bdev, struct bdev_op_stats totals[2])
{
	struct core_histogram *const no_latencies[BDEV_OP_COUNT] = { 0 };
	struct bdev_stats stats;

	bdev_get_totals(bdev, &stats, no_latencies);
	for (int op = BDEV_OP_READ; op <= BDEV_OP_WRITE; op++) {
		totals[op].count += stats.ops[op].count;
		totals[op].bytes += stats.ops[op].bytes;
		totals[op].errors += stats.ops[op].errors;
	}
}

static void put_counter(uint8_t field[16], uint64_t value)
{
	memcpy(field, &value, sizeof value);
}

/* The counts are those of the bdevs, with all their users. */
static void build_health(const struct page *page)
{
	static const uint64_t unit = 1000ULL * 512;
	const struct nvmf_subsystem *subsystem = page->ctrlr->subsystem;
	struct nvme_smart_log *log = page->bytes;
	struct bdev_op_stats totals[2] = { 0 };
	uint32_t wanted = page->sqe->nsid ?: NVME_NSID_ALL;

	for (uint32_t nsid = 1; nsid <= subsystem->options.max_namespaces; nsid++) {
		if (!subsystem->active[nsid] || (wanted != NVME_NSID_ALL && wanted != nsid))
			continue;

		struct bdev *bdev = bdev_handle_get_bdev(subsystem->active[nsid]->handle);

		/* A bdev may make this wait. */
		pthread_mutex_unlock(&nvmf_lock);
		add_health(bdev, totals);
		bdev_put(bdev);
		pthread_mutex_lock(&nvmf_lock);
	}
	log->avail_spare = 100;
	put_counter(log->data_units_read, (totals[BDEV_OP_READ].bytes + unit - 1) / unit);
	put_counter(log->data_units_written, (totals[BDEV_OP_WRITE].bytes + unit - 1) / unit);
	put_counter(log->host_reads, totals[BDEV_OP_READ].count);
	put_counter(log->host_writes, totals[BDEV_OP_WRITE].count);
}

static void build_firmware(const struct page *page)
{
	struct nvme_firmware_slot *log = page->bytes;

	log->afi = 1;
	nvmf_put_text(log->frs[0], sizeof log->frs[0], FERRULE_VERSION);
}

static void build_changed_namespaces(const struct page *page)
{
	bool *changed = page->ctrlr->changed_namespaces;
	uint32_t *list = page->bytes;

	for (uint32_t nsid = 1; nsid <= NVMF_NAMESPACES_MAX; nsid++) {
		if (changed[nsid])
			*list++ = nsid;
		changed[nsid] &= (page->sqe->cdw10 & RETAIN_EVENT) != 0;
	}
}

static void build_effects(const struct page *page)
{
	static const uint8_t admin[] = { nvme_admin_get_log_page, nvme_admin_identify,
					 nvme_admin_abort_cmd,	  nvme_admin_set_features,
					 nvme_admin_get_features, nvme_admin_async_event,
					 nvme_admin_keep_alive };
	struct nvme_cmd_effects_log *log = page->bytes;

	for (size_t i = 0; i < sizeof admin; i++)
		log->acs[admin[i]] = SUPPORTED;
	log->iocs[nvme_cmd_read] = log->iocs[nvme_cmd_flush] = SUPPORTED;
	log->iocs[nvme_cmd_write] = log->iocs[nvme_cmd_write_zeroes] = log->iocs[nvme_cmd_dsm] =
		SUPPORTED | NVME_CMD_EFFECTS_LBCC;
}

static void build_features(const struct page *page)
{
	static const uint8_t features[] = { NVME_FEAT_FID_ARBITRATION,	NVME_FEAT_FID_POWER_MGMT,
					    NVME_FEAT_FID_TEMP_THRESH,	NVME_FEAT_FID_ERR_RECOVERY,
					    NVME_FEAT_FID_VOLATILE_WC,	NVME_FEAT_FID_NUM_QUEUES,
					    NVME_FEAT_FID_WRITE_ATOMIC, NVME_FEAT_FID_ASYNC_EVENT,
					    NVME_FEAT_FID_KATO,		NVME_FEAT_FID_HOST_ID };
	uint32_t *log = page->bytes;

	for (size_t i = 0; i < sizeof features; i++)
		log[features[i]] = SUPPORTED;
}

/* Appends a group, unless it has no namespace. Returns where the next goes. */
static uint8_t *put_group(const struct page *page, uint32_t group, uint8_t *at)
{
	const struct nvmf_ctrlr *ctrlr = page->ctrlr;
	struct nvme_ana_group_desc head = { .grpid = group,
					    .chgcnt = ctrlr->ana_changes,
					    .state = ctrlr->ana_states[group] };
	uint32_t count = 0;

	for (uint32_t nsid = 1; nsid <= ctrlr->subsystem->options.max_namespaces; nsid++) {
		const struct nvmf_ns *ns = ctrlr->subsystem->active[nsid];

		if (!ns || ns->ana_group != group)
			continue;
		count++;
		if (!(page->sqe->cdw10 & ANA_GROUPS_ONLY))
			memcpy(at + sizeof head + head.nnsids++ * sizeof nsid, &nsid, sizeof nsid);
	}
	if (count == 0)
		return at;
	((struct nvme_ana_log *)page->bytes)->ngrps++;
	return (uint8_t *)mempcpy(at, &head, sizeof head) + head.nnsids * sizeof(uint32_t);
}

static void build_ana(const struct page *page)
{
	const struct nvmf_subsystem *subsystem = page->ctrlr->subsystem;
	struct nvme_ana_log *log = page->bytes;
	uint8_t *at = (uint8_t *)(log + 1);
	bool used[NVMF_NAMESPACES_MAX + 1] = { 0 };

	log->chgcnt = page->ctrlr->ana_changes;
	for (uint32_t nsid = 1; nsid <= subsystem->options.max_namespaces; nsid++)
		if (subsystem->active[nsid])
			used[subsystem->active[nsid]->ana_group] = true;
	for (uint32_t group = 1; group <= NVMF_NAMESPACES_MAX; group++)
		if (used[group])
			at = put_group(page, group, at);
}

static const struct log {
	uint8_t id;
	size_t size;
	void (*build)(const struct page *page); /* NULL: zeroes */
	enum nvmf_event event;			/* that reading it clears */
} logs[] = {
	{ NVME_LOG_LID_SUPPORTED_LOG_PAGES, 1024, build_list_of_logs, NVMF_EVENT_COUNT },
	{ NVME_LOG_LID_ERROR, sizeof(struct nvme_error_log_page), NULL, NVMF_EVENT_COUNT },
	{ NVME_LOG_LID_SMART, sizeof(struct nvme_smart_log), build_health, NVMF_EVENT_COUNT },
	{ NVME_LOG_LID_FW_SLOT, sizeof(struct nvme_firmware_slot), build_firmware,
	  NVMF_EVENT_COUNT },
	{ NVME_LOG_LID_CHANGED_NS, 4096, build_changed_namespaces, NVMF_EVENT_NAMESPACES },
	{ NVME_LOG_LID_CMD_EFFECTS, 4096, build_effects, NVMF_EVENT_COUNT },
	{ NVME_LOG_LID_ANA, ANA_LOG_MAX, build_ana, NVMF_EVENT_ANA },
	{ NVME_LOG_LID_FID_SUPPORTED_EFFECTS, 1024, build_features, NVMF_EVENT_COUNT },
	{ NVME_LOG_LID_DISCOVER, 0, NULL, NVMF_EVENT_DISCOVERY },
};

static bool is_offered(const struct nvmf_subsystem *subsystem, uint8_t id)
{
	if (id == NVME_LOG_LID_SUPPORTED_LOG_PAGES)
		return true;
	if (subsystem->is_discovery || id == NVME_LOG_LID_DISCOVER)
		return subsystem->is_discovery && id == NVME_LOG_LID_DISCOVER;
	return id != NVME_LOG_LID_ANA || subsystem->options.ana_reporting;
}

static void build_list_of_logs(const struct page *page)
{
	uint32_t *list = page->bytes;

	for (size_t i = 0; i < CORE_ARRAY_SIZE(logs); i++)
		list[logs[i].id] = is_offered(page->ctrlr->subsystem, logs[i].id);
}

static const struct log *find_log(const struct nvmf_subsystem *subsystem, uint8_t id)
{
	for (size_t i = 0; i < CORE_ARRAY_SIZE(logs); i++)
		if (logs[i].id == id && is_offered(subsystem, id))
			return &logs[i];
	return NULL;
}

uint16_t nvmf_get_log_page(struct nvmf_ctrlr *ctrlr, struct nvmf_request *request)
{
	const struct nvme_sqe *sqe = &request->sqe;
	const struct log *log = find_log(ctrlr->subsystem, sqe->cdw10);
	uint64_t length = 4 * (((uint64_t)(sqe->cdw11 & 0xffff) << 16 | sqe->cdw10 >> 16) + 1);
	uint64_t offset = (uint64_t)sqe->cdw13 << 32 | sqe->cdw12;

	if (!log)
		return NVMF_SPECIFIC(NVME_SC_INVALID_LOG_PAGE);
	if (length > request->length)
		return NVMF_INVALID(NVME_SC_SGL_INVALID_DATA);
	if (log->id == NVME_LOG_LID_SMART && sqe->nsid && sqe->nsid != NVME_NSID_ALL &&
	    !nvmf_ns_active(ctrlr->subsystem, sqe->nsid))
		return NVMF_INVALID(NVME_SC_INVALID_NS);

	size_t size = log->size;
	CORE_AUTO_FREE uint8_t *bytes =
		size ? calloc(1, size) : nvmf_discovery_log(request->qpair, &size);

	if (!bytes)
		return NVME_SC_INTERNAL;
	/* The discovery log may have shrunk since the host read its size. */
	if (offset % 4 || sqe->cdw14 & OFFSET_IS_INDEX || (offset > size && log->size))
		return NVMF_INVALID(NVME_SC_INVALID_FIELD);
	if (log->build)
		log->build(&(struct page){ ctrlr, sqe, bytes });
	if (offset < size)
		memcpy(request->data, bytes + offset, CORE_MIN(length, size - offset));
	if (log->event != NVMF_EVENT_COUNT && !(sqe->cdw10 & RETAIN_EVENT))
		nvmf_event_clear(ctrlr, log->event);
	return 0;
}
