#include "tests/nvme/nvme_sim.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define PAGE 4096UL /* for CC.MPS 0 */
#define MAX_MAPPINGS 64
#define NO_ANSWER UINT16_MAX
#define REFUSED (NVME_SC_INVALID_FIELD | NVME_SC_DNR)

#define REQUIRE(condition)                                                               \
	do {                                                                             \
		if (!(condition)) {                                                      \
			fprintf(stderr, "the driver broke this rule: %s\n", #condition); \
			abort();                                                         \
		}                                                                        \
	} while (0)

struct queue {
	struct nvme_sqe *sq;
	struct nvme_cqe *cq;
	unsigned entries, sq_head, cq_tail, phase;
	bool interrupts, interrupt_due;
};

struct command {
	struct nvme_sqe sqe;
	unsigned queue;
	bool held;
};

struct sim {
	struct nvme_pci_device device;
	const char *address;
	pthread_t thread;
	pthread_mutex_t lock;
	struct sim_state state;
	bool stopping, handed_over, bus_master, ready, shut_down;
	uint32_t last_admin_tail; /* at the shutdown */
	uint64_t shutdown_end_ns;
	uint32_t registers[2 * PAGE / 4];
	uint32_t masks[SIM_QUEUES];
	struct nvme_pci_vector vectors[SIM_QUEUES];
	struct nvme_iova_space space;
	struct {
		uint64_t iova;
		struct core_dma_region *region;
	} mappings[MAX_MAPPINGS];
	struct queue queues[SIM_QUEUES];
	struct command pending[SIM_MAX_PENDING];
	int event_cid; /* -1: no request for events is out */
	struct {
		uint8_t data[PAGE], *media;
		uint64_t due_ns;
	} late;
	unsigned seed;
	struct sim *successor; /* atomic */
	LIST_ENTRY(sim) link;
};

static LIST_HEAD(, sim) sims; /* the test's own thread alone attaches */

struct sim_state *sim_lock(struct sim *sim)
{
	pthread_mutex_lock(&sim->lock);
	return &sim->state;
}

void sim_unlock(struct sim *sim)
{
	pthread_mutex_unlock(&sim->lock);
}

/* ---- Memory ---- */

static int iommu_map(void *arg, struct core_dma_region *region, uint64_t *key)
{
	struct sim *sim = arg;

	while (SIM_GET(sim, slow_to_pin)) {
		SIM_SET(sim, pinning, true);
		usleep(1000);
	}

	CORE_LOCK_SCOPE(&sim->lock);
	unsigned i = 0;

	while (sim->mappings[i].region)
		REQUIRE(++i < MAX_MAPPINGS);
	REQUIRE(nvme_iova_take(&sim->space, region->size, (uintptr_t)region->addr, key) == 0);
	sim->mappings[i].iova = *key;
	sim->mappings[i].region = region;
	return 0;
}

static bool holds(const struct core_dma_region *region, const void *address)
{
	return (uintptr_t)address - (uintptr_t)region->addr < region->size;
}

static void iommu_unmap(void *arg, struct core_dma_region *region, uint64_t key)
{
	struct sim *sim = arg;
	CORE_LOCK_SCOPE(&sim->lock);

	for (unsigned i = 0; i < SIM_QUEUES; i++)
		REQUIRE(!sim->bus_master || !holds(region, sim->queues[i].cq));
	for (unsigned i = 0; i < MAX_MAPPINGS; i++) {
		if (sim->mappings[i].region == region)
			sim->mappings[i].region = NULL;
	}
	nvme_iova_give(&sim->space, key, region->size);
}

static void *reach(struct sim *sim, uint64_t iova, size_t size)
{
	REQUIRE(sim->bus_master && iova % 4 == 0 && size % 4 == 0);
	for (unsigned i = 0;; i++) {
		REQUIRE(i < MAX_MAPPINGS);

		const struct core_dma_region *region = sim->mappings[i].region;
		uint64_t offset = iova - sim->mappings[i].iova;

		if (region && offset < region->size && size <= region->size - offset)
			return (char *)region->addr + offset;
	}
}

static size_t move(struct sim *sim, const struct nvme_sqe *sqe, uint64_t iova, uint8_t *data,
		   size_t size)
{
	if (nvme_sqe_sends_data(sqe))
		memcpy(data, reach(sim, iova, size), size);
	else
		memcpy(reach(sim, iova, size), data, size);
	return size;
}

static void transfer_sgl(struct sim *sim, const struct nvme_sqe *sqe, uint8_t *data, size_t size)
{
	const struct nvme_sgl *list = &sqe->sgl;
	size_t count = 1, done = 0;

	sim->state.sgls++;
	if (list->type == 0x30) {
		REQUIRE(list->length > 0 && list->length % 16 == 0 && list->address % 8 == 0);
		count = list->length / 16;
		list = reach(sim, list->address, list->length);
	}
	for (size_t i = 0; i < count; i++) {
		REQUIRE(list[i].type == 0 && list[i].length <= size - done);
		done += move(sim, sqe, list[i].address, data + done, list[i].length);
	}
	REQUIRE(done == size);
}

static void transfer(struct sim *sim, const struct nvme_sqe *sqe, void *buffer, size_t size)
{
	uint64_t list = sqe->prp[1];
	uint8_t *data = buffer;

	REQUIRE(!sim->state.mdts || size <= PAGE << sim->state.mdts);
	if (sqe->flags) {
		REQUIRE(sqe->flags == NVME_SQE_SGL && sim->state.sgl);
		transfer_sgl(sim, sqe, data, size);
		return;
	}

	size_t done = move(sim, sqe, sqe->prp[0], data, CORE_MIN(size, PAGE - sqe->prp[0] % PAGE));
	bool listed = size - done > PAGE;

	for (; done < size; list += 8) {
		uint64_t page = listed ? *(uint64_t *)reach(sim, list, 8) : list;

		/* The last entry of a page would be taken as a pointer to more. */
		REQUIRE(!listed || (list % 8 == 0 && ((list + 8) % PAGE || size - done <= PAGE)));
		REQUIRE(page % PAGE == 0);
		done += move(sim, sqe, page, data + done, CORE_MIN(size - done, PAGE));
	}
}

/* ---- Rings ---- */

static uint32_t *reg(struct sim *sim, unsigned offset)
{
	return &sim->registers[offset / 4];
}

static uint32_t *doorbell(struct sim *sim, unsigned index)
{
	return reg(sim, NVME_PCI_DOORBELLS + (index << (2 + sim->state.doorbell_stride)));
}

static inline void post(struct queue *queue, uint16_t cid, uint16_t status, uint32_t result)
{
	struct nvme_cqe *cqe = &queue->cq[queue->cq_tail];

	cqe->result = result;
	cqe->cid = cid;
	__atomic_store_n(&cqe->status, status << 1 | queue->phase, __ATOMIC_RELEASE);
	if (++queue->cq_tail == queue->entries) {
		queue->cq_tail = 0;
		queue->phase ^= 1;
	}
}

static void answer(struct sim *sim, unsigned id, uint16_t cid, uint16_t status, uint32_t result)
{
	struct queue *queue = &sim->queues[id];

	REQUIRE((queue->cq_tail + 1) % queue->entries != nvme_mmio_read(doorbell(sim, 2 * id + 1)));
	post(queue, cid, status, result);
	queue->interrupt_due = queue->interrupts;
}

static void open_cq(struct sim *sim, unsigned id, uint64_t iova, unsigned entries, bool interrupts)
{
	REQUIRE(iova % PAGE == 0 && entries >= 2 && !sim->queues[id].cq);
	sim->queues[id] = (struct queue){ .cq = reach(sim, iova, entries * sizeof(struct nvme_cqe)),
					  .entries = entries,
					  .phase = 1,
					  .interrupts = interrupts && !sim->state.no_interrupts };
}

static void open_sq(struct sim *sim, unsigned id, uint64_t iova, unsigned entries)
{
	REQUIRE(iova % PAGE == 0 && sim->queues[id].cq && entries == sim->queues[id].entries);
	sim->queues[id].sq = reach(sim, iova, entries * sizeof(struct nvme_sqe));
}

/* ---- Commands ---- */

static struct sim_namespace *find_namespace(struct sim *sim, uint32_t nsid)
{
	bool active = nsid - 1 < SIM_NAMESPACES && sim->state.namespaces[nsid - 1].blocks;

	return active ? &sim->state.namespaces[nsid - 1] : NULL;
}

static uint16_t identify(struct sim *sim, const struct nvme_sqe *sqe)
{
	const struct sim_namespace *ns = find_namespace(sim, sqe->nsid);
	union {
		struct nvme_id_ctrl ctrlr;
		struct nvme_id_ctrl_nvm nvm;
		struct nvme_id_ns ns;
		uint32_t list[PAGE / 4];
		uint8_t bytes[PAGE];
	} page = { .bytes = { 0 } };

	if (sqe->cdw10 == NVME_IDENTIFY_CNS_NS && ns && ns->unidentifiable)
		return NVME_SC_INTERNAL;
	if (sqe->cdw10 == NVME_IDENTIFY_CNS_CTRL) {
		page.ctrlr = (struct nvme_id_ctrl){
			.mn = "Simulated\n   ",
			.sn = "sim0",
			.mdts = sim->state.mdts,
			.oaes = NVME_CTRL_OAES_NA,
			.nn = SIM_NAMESPACES,
			.cmic = sim->state.ana_groups ? NVME_CTRL_CMIC_MULTI_ANA_REPORTING : 0,
			.nanagrpid = 2048,
			.anatt = sim->state.ana_seconds,
			.vwc = !sim->state.no_cache,
			.vs[3] = sim->state.stripe,
			.oncs = sim->state.plain || sim->state.limits_only
					? 0
					: NVME_CTRL_ONCS_DSM | NVME_CTRL_ONCS_WRITE_ZEROES,
			.sgls = sim->state.sgl ? 2 : 0,
		};
		page.ctrlr.sn[3] = (char)('0' + sim->state.serial);
		page.bytes[386] = 50; /* the command quiesce time in ms; older libnvmes lack it */
	} else if (sqe->cdw10 == NVME_IDENTIFY_CNS_CSI_CTRL) {
		page.nvm =
			(struct nvme_id_ctrl_nvm){ .wzsl = 4, .dmrl = 1, .dmrsl = 64, .dmsl = 64 };
	} else if (sqe->cdw10 == NVME_IDENTIFY_CNS_NS_ACTIVE_LIST) {
		for (uint32_t nsid = sqe->nsid + 1, count = 0; nsid <= SIM_NAMESPACES; nsid++) {
			if (find_namespace(sim, nsid))
				page.list[count++] = nsid;
		}
	} else if (sqe->cdw10 == NVME_IDENTIFY_CNS_NS && ns) {
		page.ns = (struct nvme_id_ns){
			.nsze = ns->blocks,
			.nlbaf = 1,
			.flbas = 1,
			.noiob = ns->boundary,
			.nsattr = ns->write_protected,
			.lbaf[1] = { .ms = ns->metadata, .ds = ns->block_shift },
		};
	} else if (sqe->cdw10 == NVME_IDENTIFY_CNS_NS_DESC_LIST && ns) {
		memcpy(page.bytes,
		       (uint8_t[]){ NVME_NIDT_CSI, 1, 0, 0, ns->command_set, NVME_NIDT_UUID, 16 },
		       7);
		memset(page.bytes + 9, ns->identity, 16);
	} else {
		return REFUSED;
	}
	transfer(sim, sqe, &page, PAGE);
	return 0;
}

static void abort_command(struct sim *sim, unsigned queue, uint16_t cid)
{
	sim->state.aborts++;
	for (unsigned i = 0; i < sim->state.pending && !sim->state.ignore_aborts; i++) {
		if (sim->pending[i].queue == queue && sim->pending[i].sqe.cid == cid) {
			sim->pending[i] = sim->pending[--sim->state.pending];
			answer(sim, queue, cid, NVME_SC_ABORT_REQ, 0);
		}
	}
}

static uint16_t get_ana_log(struct sim *sim, const struct nvme_sqe *sqe, size_t size)
{
	uint32_t groups = sim->state.ana_groups;
	size_t words = 4 + 8 * groups + 1;
	CORE_AUTO_FREE uint32_t *log = calloc(words + size / 4, 4);

	if (sqe->cdw12 >= words * 4)
		return REFUSED;
	log[2] = groups;
	for (uint32_t id = 1, *group = log + 4; id <= groups; id++, group += 8) {
		group[0] = id;
		group[1] = id == groups;
		group[4] = id == groups ? sim->state.ana_state : NVME_ANA_STATE_OPTIMIZED;
	}
	log[words - 1] = 1;
	transfer(sim, sqe, log + sqe->cdw12 / 4, size);
	return 0;
}

static uint16_t run_admin(struct sim *sim, const struct nvme_sqe *sqe, uint32_t *result)
{
	unsigned id = sqe->cdw10 & 0xffff, entries = (sqe->cdw10 >> 16) + 1;
	unsigned granted = sim->state.io_queues ?: SIM_QUEUES - 1U;
	uint8_t log[PAGE] = { [1] = 300 & 0xff, [2] = 300 >> 8 };

	REQUIRE(sqe->flags == 0);
	switch (sqe->opcode) {
	case nvme_admin_identify:
		return identify(sim, sqe);
	case nvme_admin_set_features:
		*result = (granted - 1) * 0x10001;
		return 0;
	case nvme_admin_get_features:
		REQUIRE(sqe->cdw10 == NVME_FEAT_FID_KATO);
		*result = sim->state.keep_alive_ms;
		return *result ? 0 : REFUSED;
	case nvme_admin_create_cq:
		REQUIRE(id >= 1 && id <= granted && entries <= (sim->state.max_entries ?: 1024U));
		REQUIRE(sqe->cdw11 == 1 || sqe->cdw11 == (id << 16 | 3));
		open_cq(sim, id, sqe->prp[0], entries, sqe->cdw11 & 2);
		return 0;
	case nvme_admin_create_sq:
		REQUIRE(sqe->cdw11 >> 16 == id && sqe->cdw11 & 1);
		open_sq(sim, id, sqe->prp[0], entries);
		return 0;
	case nvme_admin_delete_sq:
		if (sim->state.ignores_deletes)
			return NO_ANSWER;
		sim->queues[id].sq = NULL;
		return 0;
	case nvme_admin_delete_cq:
		REQUIRE(!sim->queues[id].sq);
		sim->queues[id].cq = NULL;
		return 0;
	case nvme_admin_get_log_page:
		if ((id & 0xff) == NVME_LOG_LID_ANA)
			return get_ana_log(sim, sqe, (size_t)entries * 4);
		transfer(sim, sqe, log, (size_t)entries * 4);
		return 0;
	case nvme_admin_abort_cmd:
		abort_command(sim, id, entries - 1);
		return 0;
	case nvme_admin_keep_alive:
		sim->state.keep_alives++;
		return 0;
	case nvme_admin_async_event:
		REQUIRE(sim->event_cid < 0);
		sim->event_cid = sqe->cid;
		return NO_ANSWER;
	default:
		return NVME_SC_INVALID_OPCODE | NVME_SC_DNR;
	}
}

static uint16_t run_io(struct sim *sim, const struct nvme_sqe *sqe)
{
	const struct sim_namespace *ns = find_namespace(sim, sqe->nsid);
	struct nvme_dsm_range range = { .slba = sqe->lba, .nlb = (sqe->cdw12 & 0xffff) + 1 };

	sim->state.commands[sqe->opcode % 16]++;
	sim->state.fua += (sqe->cdw12 >> 16 & NVME_IO_FUA) != 0;
	if (sim->state.fail && sim->state.fail--)
		return sim->state.fail_status;
	if (!ns)
		return NVME_SC_INVALID_NS | NVME_SC_DNR;
	if (sqe->opcode == nvme_cmd_flush)
		return 0;
	if (sqe->opcode == nvme_cmd_dsm) {
		REQUIRE(sqe->cdw10 == 0 && sqe->cdw11 == NVME_DSMGMT_AD);
		transfer(sim, sqe, &range, sizeof(range));
	}
	if (range.slba + range.nlb > ns->blocks)
		return NVME_SC_LBA_RANGE | NVME_SC_DNR;

	uint8_t *media = ns->media + (range.slba << ns->block_shift);
	size_t size = (size_t)range.nlb << ns->block_shift;

	if (sqe->opcode == nvme_cmd_read || sqe->opcode == nvme_cmd_write) {
		REQUIRE(!ns->boundary || range.slba % ns->boundary + range.nlb <= ns->boundary);
		REQUIRE(!sim->state.stripe ||
			(media - ns->media) % (PAGE << sim->state.stripe) + size <=
				PAGE << sim->state.stripe);
		transfer(sim, sqe, media, size);
	} else {
		REQUIRE(!sim->state.plain);
		memset(media, sqe->opcode == nvme_cmd_dsm ? 0xdd : 0, size);
	}
	if (sqe->opcode == nvme_cmd_write)
		sim->state.last_write_ns = core_clock();
	return 0;
}

static void take(struct sim *sim, unsigned id, const struct nvme_sqe *sqe)
{
	struct sim_state *state = &sim->state;
	uint32_t result = 0;

	if (id == 0) {
		uint16_t status = run_admin(sim, sqe, &result);

		if (status != NO_ANSWER)
			answer(sim, 0, sqe->cid, status, result);
		return;
	}
	for (unsigned i = 0; i < state->pending; i++)
		REQUIRE(sim->pending[i].queue != id || sim->pending[i].sqe.cid != sqe->cid);
	if (state->flapping) {
		state->fatal = true;
		return;
	}
	if (state->hold && state->linger_ns) {
		const struct sim_namespace *ns = find_namespace(sim, sqe->nsid);

		transfer(sim, sqe, sim->late.data, PAGE);
		sim->late.media = ns->media + (sqe->lba << ns->block_shift);
	}
	sim->pending[state->pending++] = (struct command){ *sqe, id, state->hold && state->hold-- };
	state->most_pending = CORE_MAX(state->most_pending, state->pending);
}

static void run_pending(struct sim *sim)
{
	struct sim_state *state = &sim->state;
	unsigned kept = 0;

	for (unsigned i = 0; i < state->pending; i++) {
		const struct command *command = &sim->pending[i];

		if ((command->held && !state->release) ||
		    (state->reorder && rand_r(&sim->seed) % 2)) {
			sim->pending[kept++] = *command;
			continue;
		}
		answer(sim, command->queue, command->sqe.cid, run_io(sim, &command->sqe), 0);
		if (state->repeat && state->repeat--)
			answer(sim, command->queue, command->sqe.cid, 0, 0);
	}
	state->pending = kept;
}

static void serve_queues(struct sim *sim)
{
	for (unsigned id = 0; id < (sim->handed_over ? 1 : SIM_QUEUES); id++) {
		struct queue *queue = &sim->queues[id];
		uint32_t tail = nvme_mmio_read(doorbell(sim, 2 * id));

		for (; queue->sq && queue->sq_head != tail;
		     queue->sq_head = (queue->sq_head + 1) % queue->entries) {
			REQUIRE(tail < queue->entries);
			take(sim, id, &queue->sq[queue->sq_head]);
		}
	}
	run_pending(sim);
	if (sim->state.namespaces_changed && sim->event_cid >= 0) {
		answer(sim, 0, sim->event_cid, 0, NVME_LOG_LID_CHANGED_NS << 16 | NVME_AER_NOTICE);
		sim->state.namespaces_changed = false;
		sim->event_cid = -1;
	}
	for (unsigned id = 0; id < SIM_QUEUES; id++) {
		if (sim->queues[id].interrupt_due && !(nvme_mmio_read(&sim->masks[id]) & 1)) {
			sim->queues[id].interrupt_due = false;
			eventfd_write(sim->vectors[id].fd, 1);
		}
	}
}

/* ---- Registers ---- */

static uint64_t read_pair(struct sim *sim, unsigned offset)
{
	return nvme_mmio_read(reg(sim, offset)) | (uint64_t)nvme_mmio_read(reg(sim, offset + 4))
							  << 32;
}

static void reset(struct sim *sim)
{
	memset(sim->queues, 0, sizeof(sim->queues));
	for (unsigned i = 0; i < 2 * SIM_QUEUES; i++)
		nvme_mmio_write(doorbell(sim, i), 0);
	sim->ready = sim->shut_down = sim->state.fatal = false;
	sim->state.pending = 0;
	sim->event_cid = -1;
	if (sim->late.media && !sim->late.due_ns)
		sim->late.due_ns = core_clock() + sim->state.linger_ns;
}

static void land_late_write(struct sim *sim)
{
	if (!sim->late.due_ns || core_clock() < sim->late.due_ns)
		return;
	memcpy(sim->late.media, sim->late.data, PAGE);
	memset(&sim->late, 0, sizeof(sim->late));
	sim->state.late_writes++;
}

static void step(struct sim *sim)
{
	struct sim_state *state = &sim->state;
	uint32_t cc = nvme_mmio_read(reg(sim, NVME_REG_CC));
	/* A stuck one is given up on after CAP.TO; a sound one must outlast a loaded machine. */
	uint32_t cap = ((state->max_entries ?: 1024) - 1) | (state->stuck ? 0 : 60U << 24);

	land_late_write(sim);
	if (!NVME_CC_EN(cc) && sim->ready && !state->stuck) {
		reset(sim);
	} else if (NVME_CC_EN(cc) && !sim->ready && sim->bus_master) {
		uint32_t aqa = nvme_mmio_read(reg(sim, NVME_REG_AQA));

		REQUIRE(NVME_CC_IOSQES(cc) == 6 && NVME_CC_IOCQES(cc) == 4 && !NVME_CC_MPS(cc));
		open_cq(sim, 0, read_pair(sim, NVME_REG_ACQ), (aqa >> 16) + 1, true);
		open_sq(sim, 0, read_pair(sim, NVME_REG_ASQ), (aqa & 0xffff) + 1);
		sim->ready = true;
		state->enables++;
		state->last_enable_ns = core_clock();
	} else if (NVME_CC_SHN(cc) && sim->ready && !sim->shut_down) {
		sim->shut_down = true;
		sim->shutdown_end_ns = core_clock() + state->shutdown_ns;
		sim->last_admin_tail = nvme_mmio_read(doorbell(sim, 0));
		state->shutdowns++;
		state->last_shutdown_ns = core_clock();
	}
	REQUIRE(!sim->shut_down || nvme_mmio_read(doorbell(sim, 0)) == sim->last_admin_tail);

	bool down = sim->shut_down && core_clock() >= sim->shutdown_end_ns;

	if (sim->ready && sim->bus_master && !sim->shut_down && !state->fatal && !state->silent &&
	    !state->unplugged)
		serve_queues(sim);
	nvme_mmio_write(reg(sim, NVME_REG_CAP), state->unplugged ? UINT32_MAX : cap);
	nvme_mmio_write(reg(sim, NVME_REG_CSTS),
			state->unplugged ? UINT32_MAX
					 : (uint32_t)(sim->ready | state->fatal << 1 | down << 3));
}

static void *run(void *arg)
{
	struct sim *sim = arg;

	for (unsigned pause_us = 1; pause_us; usleep(pause_us)) {
		CORE_LOCK_SCOPE(&sim->lock);

		step(sim);
		pause_us = sim->stopping ? 0 : sim->handed_over ? 20000 : 20;
	}
	return NULL;
}

/* ---- The device and its transports ---- */

static struct sim *device_sim(struct nvme_pci_device *device)
{
	return CORE_CONTAINER_OF(device, struct sim, device);
}

static void set_bus_master(struct nvme_pci_device *device, bool on)
{
	CORE_LOCK_SCOPE(&device_sim(device)->lock);

	device_sim(device)->bus_master = on;
}

static void reset_function(struct nvme_pci_device *device)
{
	struct sim *sim = device_sim(device);
	CORE_LOCK_SCOPE(&sim->lock);

	sim->state.stuck = false;
	sim->state.function_resets++;
	step(sim);
}

static void release(struct nvme_pci_device *device)
{
	SIM_SET(device_sim(device), released, true);
}

static int open_again(struct nvme_pci_device *device, struct nvme_pci_device **fresh)
{
	struct sim *next = __atomic_load_n(&device_sim(device)->successor, __ATOMIC_ACQUIRE);

	if (!next)
		return core_fail(-ENODEV, "there is no such PCI device");
	*fresh = &next->device;
	return 0;
}

static void forget(struct nvme_pci_device *device)
{
}

static int normalize(struct nvme_options *options)
{
	return 0;
}

static struct sim *link_sim(const struct nvme_link *link)
{
	struct sim *sim = LIST_FIRST(&sims);

	while (strcmp(sim->address, link->options->trid.traddr) != 0)
		sim = LIST_NEXT(sim, link);
	return sim;
}

static int create(struct nvme_link *link)
{
	nvme_pcie_adopt(link, &link_sim(link)->device);
	return 0;
}

static int fabric_open_queue(struct nvme_queue *queue)
{
	if (SIM_GET(link_sim(queue->link), unreachable))
		return core_fail(-ECONNREFUSED, "%s: unreachable", queue->link->name);
	return nvme_pcie_transport.open_queue(queue);
}

static bool fabric_was_sent(struct nvme_queue *queue, uint16_t cid)
{
	return !SIM_GET(link_sim(queue->link), unsent);
}

__attribute__((constructor)) static void register_transports(void)
{
	static struct nvme_transport local, fabric;

	local = nvme_pcie_transport;
	local.name = "sim";
	local.normalize = normalize;
	local.create = create;
	nvme_transport_register(&local);
	fabric = local;
	fabric.name = "simfabric";
	fabric.fabrics = true;
	fabric.open_queue = fabric_open_queue;
	fabric.was_sent = fabric_was_sent;
	fabric.delete_queue = NULL;
	nvme_transport_register(&fabric);
}

struct sim *sim_create(const char *address, const struct sim_state *state)
{
	static const struct nvme_pci_ops ops = { set_bus_master, reset_function, release,
						 open_again, forget };
	static const struct core_dma_domain_ops iommu = { iommu_map, iommu_unmap };
	struct sim *sim = calloc(1, sizeof(*sim));

	sim->address = address;
	sim->state = *state;
	sim->device = (struct nvme_pci_device){
		.ops = &ops,
		.domain = core_dma_domain_create(&iommu, sim),
		.numa_node = -1,
		.id = state->pci_id,
		.registers = (char *)sim->registers,
		.registers_size = sizeof(sim->registers),
		.vectors = sim->vectors,
		.vector_count = state->no_interrupts ? 0 : SIM_QUEUES,
		.request_fd = eventfd(0, EFD_NONBLOCK),
	};
	for (unsigned i = 0; i < SIM_QUEUES; i++)
		sim->vectors[i] = (struct nvme_pci_vector){ eventfd(0, 0), &sim->masks[i] };
	/* Across 4 GiB, so that both halves of an address matter. */
	nvme_iova_give(&sim->space, 4 * CORE_GIB - 64 * CORE_KIB, 4 * CORE_GIB);
	*reg(sim, NVME_REG_CAP + 4) = state->doorbell_stride | 1 << (NVME_CAP_CSS_SHIFT - 32);
	*reg(sim, NVME_REG_VS) = state->limits_only ? 0x20000 : 0x10400;
	pthread_mutex_init(&sim->lock, NULL);
	reset(sim);
	step(sim);
	for (struct sim *other = LIST_FIRST(&sims); other; other = LIST_NEXT(other, link)) {
		if (strcmp(other->address, address) == 0)
			__atomic_store_n(&other->successor, sim, __ATOMIC_RELEASE);
	}
	LIST_INSERT_HEAD(&sims, sim, link);
	core_thread_start(&sim->thread, "sim", run, sim);
	return sim;
}

void sim_destroy(struct sim *sim)
{
	sim_lock(sim);
	sim->stopping = true;
	sim_unlock(sim);
	pthread_join(sim->thread, NULL);
	for (unsigned i = 0; i < MAX_MAPPINGS; i++)
		REQUIRE(!sim->mappings[i].region);
	LIST_REMOVE(sim, link);
	for (unsigned i = 0; i < SIM_QUEUES; i++)
		close(sim->vectors[i].fd);
	close(sim->device.request_fd);
	core_dma_domain_destroy(sim->device.domain);
	free(sim->space.ranges);
	free(sim);
}

void sim_request_removal(struct sim *sim)
{
	eventfd_write(sim->device.request_fd, 1);
}

void sim_hand_over(struct sim *sim)
{
	CORE_LOCK_SCOPE(&sim->lock);

	sim->handed_over = true;
}

unsigned sim_answer(struct sim *sim, unsigned most)
{
	struct queue *queue = &sim->queues[1];
	unsigned tail = nvme_mmio_read(doorbell(sim, 2)), count = 0;

	for (; queue->sq_head != tail && count < most; count++) {
		post(queue, queue->sq[queue->sq_head].cid, 0, 0);
		if (++queue->sq_head == queue->entries)
			queue->sq_head = 0;
	}
	return count;
}
