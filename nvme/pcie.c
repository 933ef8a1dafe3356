/* The PCIe transport's control path: registers, making queues, and stopping the device. */
#include <errno.h>
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "nvme/pcie.h"

#define CC_ENABLE NVME_SET(1U, CC_EN)
#define CC_SHUTDOWN NVME_SET(~0U, CC_SHN)
#define CSTS_READY NVME_SET(1U, CSTS_RDY)
#define DISABLE_DELAY_NS (2500 * CORE_MSEC)
#define QUEUE_CONTIGUOUS 0x1
#define CQ_INTERRUPTS 0x2
#define SQ_MEDIUM_PRIORITY 0x4 /* unused by round robin, but some drives take 0 as urgent */

struct mapping {
	struct core_dma_region *region;
	LIST_ENTRY(mapping) link;
};

struct pcie_link {
	struct nvme_link base;
	/* Under `map_lock`. Only the controller's thread changes `device`, and reads it without. */
	pthread_mutex_t map_lock;
	LIST_HEAD(, mapping) mappings; /* for a drive that is put back, which has a new domain */
	struct nvme_pci_device *device;
	/*
	 * The memory of closed queues stays mapped, or a reset would have to wait while a large
	 * guest is pinned. For the controller's thread.
	 */
	LIST_HEAD(, mapping) spares;

	bool starting; /* CC.EN may be set, and CSTS.RDY not yet */
	bool leaving;  /* unplugged, or wanted back by the kernel */
	bool released;
};

static struct pcie_link *pcie_link(struct nvme_link *link)
{
	return CORE_CONTAINER_OF(link, struct pcie_link, base);
}

/* ---- The device ---- */

static int pcie_normalize(struct nvme_options *options)
{
	char *text = options->trid.traddr;
	unsigned long parts[4] = { 0 };
	regmatch_t match[6];
	regex_t pattern;
	bool valid;

	if (regcomp(&pattern,
		    "^(([0-9a-f]{1,8})[:.])?([0-9a-f]{1,2})[:.]([01]?[0-9a-f])\\.([0-7])$",
		    REG_EXTENDED | REG_ICASE) != 0)
		return core_fail(-ENOMEM, "nvme %s: out of memory", text);
	valid = regexec(&pattern, text, CORE_ARRAY_SIZE(match), match, 0) == 0;
	regfree(&pattern);
	if (!valid)
		return core_fail(-EINVAL,
				 "nvme: \"%s\" is not a PCI address; give one such as 0000:3b:00.0",
				 text);
	for (int i = 0; i < 4; i++) {
		if (match[i + 2].rm_so >= 0)
			parts[i] = strtoul(text + match[i + 2].rm_so, NULL, 16);
	}
	/* The other fields mean nothing here, and must not make one drive look like two. */
	options->trid = (struct nvme_transport_id){ .trtype = "PCIe" };
	snprintf(text, sizeof(options->trid.traddr), "%04lx:%02lx:%02lx.%lx", parts[0], parts[1],
		 parts[2], parts[3]);
	return 0;
}

static void take_device(struct nvme_link *link, struct nvme_pci_device *device)
{
	pcie_link(link)->device = device;
	link->numa_node = device->numa_node;
	link->event_fd = device->request_fd;
	if (!link->options->has_quirks)
		link->quirks = nvme_quirks_find(device->id);
}

void nvme_pcie_adopt(struct nvme_link *link, struct nvme_pci_device *device)
{
	pthread_mutex_init(&pcie_link(link)->map_lock, NULL);
	take_device(link, device);
}

static int pcie_create(struct nvme_link *link)
{
	struct nvme_pci_device *device;
	int rc = nvme_vfio_open(link->options->trid.traddr, core_reactor_count() + 1, &device);

	if (rc == 0)
		nvme_pcie_adopt(link, device);
	return rc;
}

static void release(struct pcie_link *pcie)
{
	if (!pcie->released)
		pcie->device->ops->release(pcie->device);
	pcie->released = true;
	pcie->base.event_fd = -1;
}

static void pcie_destroy(struct nvme_link *link)
{
	struct pcie_link *pcie = pcie_link(link);

	if (!pcie->device)
		return;
	while (!LIST_EMPTY(&pcie->spares)) {
		struct mapping *spare = LIST_FIRST(&pcie->spares);

		LIST_REMOVE(spare, link);
		nvme_link_free(link, spare->region);
		free(spare);
	}
	release(pcie);
	pcie->device->ops->free(pcie->device);
}

static int pcie_map(struct nvme_link *link, struct core_dma_region *region)
{
	struct pcie_link *pcie = pcie_link(link);
	CORE_LOCK_SCOPE(&pcie->map_lock);
	struct mapping *mapping = malloc(sizeof(*mapping));
	int rc = mapping ? core_dma_domain_map(pcie->device->domain, region)
			 : core_fail(-ENOMEM, "out of memory");

	if (rc < 0) {
		free(mapping);
		return core_fail(rc, "%s: %s", link->name, core_error());
	}
	mapping->region = region;
	LIST_INSERT_HEAD(&pcie->mappings, mapping, link);
	return 0;
}

static void pcie_unmap(struct nvme_link *link, struct core_dma_region *region)
{
	struct pcie_link *pcie = pcie_link(link);
	CORE_LOCK_SCOPE(&pcie->map_lock);
	struct mapping *mapping = LIST_FIRST(&pcie->mappings);

	while (mapping->region != region)
		mapping = LIST_NEXT(mapping, link);
	LIST_REMOVE(mapping, link);
	free(mapping);
	core_dma_domain_unmap(pcie->device->domain, region);
}

/* Frees a device that has been released, and has the mappings before `end`. */
static void discard_device(struct pcie_link *pcie, struct nvme_pci_device *device,
			   const struct mapping *end)
{
	for (struct mapping *mapping = LIST_FIRST(&pcie->mappings); mapping != end;
	     mapping = LIST_NEXT(mapping, link))
		core_dma_domain_unmap(device->domain, mapping->region);
	device->ops->free(device);
}

/* Any failure is -ENODEV, as a drive that is back may not be bound to vfio-pci just yet. */
static int open_again(struct pcie_link *pcie)
{
	CORE_LOCK_SCOPE(&pcie->map_lock);
	struct nvme_pci_device *fresh;
	struct mapping *mapping;

	if (pcie->device->ops->open_again(pcie->device, &fresh) < 0)
		return -ENODEV;
	LIST_FOREACH(mapping, &pcie->mappings, link) {
		if (core_dma_domain_map(fresh->domain, mapping->region) < 0) {
			fresh->ops->release(fresh);
			discard_device(pcie, fresh, mapping);
			return core_fail(-ENODEV, "%s: %s", pcie->base.name, core_error());
		}
	}
	discard_device(pcie, pcie->device, NULL);
	take_device(&pcie->base, fresh);
	pcie->starting = pcie->leaving = pcie->released = false;
	return 0;
}

/* ---- Registers ---- */

static uint32_t *register_at(struct nvme_link *link, size_t offset)
{
	return (uint32_t *)(pcie_link(link)->device->registers + offset);
}

static int fail_unplugged(struct nvme_link *link)
{
	pcie_link(link)->leaving = true;
	return core_fail(-ENODEV,
			 "%s: the drive has been removed; detach it, and attach it once it is back",
			 link->name);
}

static int pcie_read_register(struct nvme_link *link, uint32_t offset, unsigned size,
			      uint64_t *value)
{
	struct pcie_link *pcie = pcie_link(link);

	if (pcie->released)
		return fail_unplugged(link);
	*value = nvme_mmio_read(register_at(link, offset));
	/* A read that nothing answers gives all ones, which no register that we read can hold. */
	if (*value == UINT32_MAX || __atomic_load_n(&pcie->device->lost, __ATOMIC_RELAXED))
		return fail_unplugged(link);
	if (size == 8)
		*value |= (uint64_t)nvme_mmio_read(register_at(link, offset + 4)) << 32;
	return 0;
}

static int pcie_write_register(struct nvme_link *link, uint32_t offset, uint32_t value)
{
	if (pcie_link(link)->released)
		return fail_unplugged(link);
	nvme_mmio_write(register_at(link, offset), value);
	return 0;
}

static int pcie_check(struct nvme_link *link)
{
	eventfd_t requests;
	uint64_t csts;
	int rc;

	if (link->event_fd >= 0 && eventfd_read(link->event_fd, &requests) == 0)
		return fail_unplugged(link);
	if ((rc = pcie_read_register(link, NVME_REG_CSTS, 4, &csts)) < 0)
		return rc;
	if (NVME_CSTS_CFS(csts) || !NVME_CSTS_RDY(csts))
		return core_fail(-EIO, "%s: the controller %s (status %#x)", link->name,
				 NVME_CSTS_CFS(csts) ? "reports a fatal error" : "has reset itself",
				 (unsigned)csts);
	return 0;
}

/* Some drives hang if they are touched too soon. Not even a stop cuts this short. */
static void pause_after_disabling(const struct nvme_link *link, uint32_t cc_before)
{
	uint64_t end_ns = core_clock() + DISABLE_DELAY_NS;

	while (link->quirks & NVME_QUIRK_DELAY_AFTER_DISABLE && cc_before & CC_ENABLE &&
	       core_clock() < end_ns)
		usleep(10 * 1000);
}

static int clear_enable(struct nvme_link *link)
{
	uint64_t cap, cc, csts, timeout_ns;
	int rc;

	if ((rc = pcie_read_register(link, NVME_REG_CAP, 8, &cap)) < 0 ||
	    (rc = pcie_read_register(link, NVME_REG_CC, 4, &cc)) < 0)
		return rc;
	timeout_ns = (NVME_CAP_TO(cap) + 1) * 500 * CORE_MSEC;
	/* Clearing EN while the controller is still starting has no defined result. */
	if (cc & CC_ENABLE && pcie_link(link)->starting)
		nvme_link_await_status(link, CSTS_READY, CSTS_READY, timeout_ns, "become ready");
	pcie_link(link)->starting = false;
	if ((rc = pcie_write_register(link, NVME_REG_CC, cc & ~(CC_ENABLE | CC_SHUTDOWN))) < 0)
		return rc;
	pause_after_disabling(link, cc);
	if ((rc = nvme_link_await_status(link, CSTS_READY, 0, timeout_ns, "stop")) < 0 ||
	    (rc = pcie_read_register(link, NVME_REG_CSTS, 4, &csts)) < 0)
		return rc;
	if (NVME_CSTS_CFS(csts))
		return core_fail(-EIO, "%s: a reset did not end the controller's fatal status",
				 link->name);
	return 0;
}

/* However this goes, the device can reach no memory afterwards. */
static void pcie_disable(struct nvme_link *link)
{
	struct pcie_link *pcie = pcie_link(link);
	struct nvme_pci_device *device = pcie->device;
	int rc;

	if (pcie->released)
		return;
	rc = clear_enable(link);
	device->ops->set_bus_master(device, false);
	if (pcie->leaving) {
		release(pcie);
	} else if (rc < 0) {
		core_log(CORE_LOG_WARNING, "%s; resetting its PCI function", core_error());
		device->ops->reset(device);
	}
}

/* ---- Queues ---- */

static bool takes_sgls(const struct nvme_link *link)
{
	return link->id.sgls & NVME_CTRL_SGLS_SUPPORTED && !(link->quirks & NVME_QUIRK_NO_SGL);
}

static int pcie_configure(struct nvme_link *link)
{
	const struct nvme_pci_device *device = pcie_link(link)->device;
	bool sgl = takes_sgls(link);
	size_t pairs =
		(device->registers_size - NVME_PCI_DOORBELLS) / 8 >> NVME_CAP_DSTRD(link->cap);

	pcie_link(link)->starting = false;
	if (pairs < 2)
		return core_fail(-EIO,
				 "%s: its registers have no room for an I/O queue's doorbells",
				 link->name);
	link->max_io_queues = CORE_MIN(pairs - 1, UINT16_MAX);
	/* Sharing a queue is better than one that keeps its reactor from sleeping. */
	if (device->vector_count > 1)
		link->max_io_queues = CORE_MIN(link->max_io_queues, device->vector_count - 1);
	link->limits = (struct nvme_limits){
		.max_transfer = NVME_PCI_MAX_TRANSFER,
		.max_segments = sgl ? NVME_PCI_LIST_SIZE / sizeof(struct nvme_sgl) : 0,
		.alignment = 4,
		.gap_size = sgl ? 0 : NVME_PCI_PAGE_SIZE,
	};
	return 0;
}

static uint64_t iova_of(struct nvme_pcie_queue *queue, const void *address)
{
	core_dma_cursor_seek(&queue->cursor, address, 1);
	return nvme_pcie_iova(queue, address);
}

static int take_memory(struct nvme_link *link, size_t size, struct core_dma_region **memory)
{
	struct mapping *spare;

	LIST_FOREACH(spare, &pcie_link(link)->spares, link)
		if (spare->region->size == core_align_up(size, core_page_size()))
			break;
	if (!spare)
		return nvme_link_alloc(link, size, memory);
	*memory = spare->region;
	memset(spare->region->addr, 0, size);
	LIST_REMOVE(spare, link);
	free(spare);
	return 0;
}

static int lay_out(struct nvme_pcie_queue *queue)
{
	struct nvme_link *link = queue->base.link;
	struct nvme_pci_device *device = pcie_link(link)->device;
	size_t id = queue->base.id, entries = queue->base.depth + 1;
	size_t sq_size = core_align_up(entries * sizeof(struct nvme_sqe), NVME_PCI_PAGE_SIZE);
	size_t cq_size = core_align_up(entries * sizeof(struct nvme_cqe), NVME_PCI_PAGE_SIZE);
	size_t stride = 4UL << NVME_CAP_DSTRD(link->cap);
	int rc;

	if (NVME_PCI_DOORBELLS + (2 * id + 2) * stride > device->registers_size)
		return core_fail(-EIO, "%s: its doorbells lie outside its registers", link->name);
	if ((rc = take_memory(link, sq_size + cq_size + queue->base.depth * NVME_PCI_LIST_SIZE,
			      &queue->memory)) < 0)
		return rc;
	core_dma_cursor_init(&queue->cursor, device->domain);
	queue->sq = queue->memory->addr;
	queue->cq = (struct nvme_cqe *)((char *)queue->sq + sq_size);
	queue->lists = (char *)queue->cq + cq_size;
	queue->lists_iova = iova_of(queue, queue->lists);
	queue->phase = 1;
	queue->sq_doorbell = register_at(link, NVME_PCI_DOORBELLS + 2 * id * stride);
	queue->cq_doorbell = register_at(link, NVME_PCI_DOORBELLS + (2 * id + 1) * stride);
	if (id < device->vector_count)
		queue->base.fd = device->vectors[id].fd;
	return 0;
}

static int open_admin_queue(struct nvme_pcie_queue *queue)
{
	struct nvme_link *link = queue->base.link;
	uint64_t sq, cq;
	int rc;

	if (pcie_link(link)->released && link->may_reopen && (rc = open_again(pcie_link(link))) < 0)
		return rc;
	/* This also ends whatever a dead process left in flight, before any write is replayed. */
	if ((rc = clear_enable(link)) < 0 ||
	    (rc = pcie_read_register(link, NVME_REG_CAP, 8, &link->cap)) < 0 ||
	    (rc = lay_out(queue)) < 0)
		return rc;
	sq = iova_of(queue, queue->sq);
	cq = iova_of(queue, queue->cq);
	pcie_link(link)->device->ops->set_bus_master(pcie_link(link)->device, true);
	nvme_mmio_write(register_at(link, NVME_REG_AQA), queue->base.depth * 0x10001U);
	nvme_mmio_write(register_at(link, NVME_REG_ASQ), sq);
	nvme_mmio_write(register_at(link, NVME_REG_ASQ + 4), sq >> 32);
	nvme_mmio_write(register_at(link, NVME_REG_ACQ), cq);
	nvme_mmio_write(register_at(link, NVME_REG_ACQ + 4), cq >> 32);
	pcie_link(link)->starting = true;
	return 0;
}

static int open_io_queue(struct nvme_pcie_queue *queue)
{
	struct nvme_link *link = queue->base.link;
	uint32_t id = queue->base.id;
	struct nvme_sqe sqe = { .opcode = nvme_admin_create_cq,
				.cdw10 = (uint32_t)queue->base.depth << 16 | id,
				.cdw11 = QUEUE_CONTIGUOUS };
	int rc = lay_out(queue);

	if (rc < 0)
		return rc;
	queue->sgl = takes_sgls(link);
	if (queue->base.fd >= 0) {
		sqe.cdw11 |= id << 16 | CQ_INTERRUPTS;
		queue->vector_control = pcie_link(link)->device->vectors[id].control;
		queue->vector_bits = nvme_mmio_read(queue->vector_control) & ~1U;
		nvme_pcie_disarm(&queue->base);
	}
	sqe.prp[0] = iova_of(queue, queue->cq);
	if ((rc = nvme_queue_execute(link->admin, "Create I/O Completion Queue", &sqe, NULL, 0,
				     NULL)) < 0)
		return rc;
	sqe.opcode = nvme_admin_create_sq;
	sqe.prp[0] = iova_of(queue, queue->sq);
	sqe.cdw11 = id << 16 | SQ_MEDIUM_PRIORITY | QUEUE_CONTIGUOUS;
	return nvme_queue_execute(link->admin, "Create I/O Submission Queue", &sqe, NULL, 0, NULL);
}

static int pcie_open_queue(struct nvme_queue *queue)
{
	return (queue->id ? open_io_queue : open_admin_queue)(nvme_pcie_queue(queue));
}

static int pcie_delete_queue(struct nvme_queue *queue)
{
	struct nvme_queue *admin = queue->link->admin;
	struct nvme_sqe sq = { .opcode = nvme_admin_delete_sq, .cdw10 = queue->id };
	struct nvme_sqe cq = { .opcode = nvme_admin_delete_cq, .cdw10 = queue->id };

	return pcie_check(queue->link)
		       ?: nvme_queue_execute(admin, "Delete I/O Submission Queue", &sq, NULL, 0, NULL)
		       ?: nvme_queue_execute(admin, "Delete I/O Completion Queue", &cq, NULL, 0, NULL);
}

static void pcie_close_queue(struct nvme_queue *queue)
{
	struct core_dma_region *memory = nvme_pcie_queue(queue)->memory;
	struct mapping *spare = memory ? malloc(sizeof(*spare)) : NULL;

	if (!spare) {
		nvme_link_free(queue->link, memory);
		return;
	}
	spare->region = memory;
	LIST_INSERT_HEAD(&pcie_link(queue->link)->spares, spare, link);
}

const struct nvme_transport nvme_pcie_transport = {
	.name = "PCIe",
	.link_size = sizeof(struct pcie_link),
	.queue_size = sizeof(struct nvme_pcie_queue),
	.submit = nvme_pcie_submit,
	.commit = nvme_pcie_commit,
	.poll = nvme_pcie_poll,
	.arm = nvme_pcie_arm,
	.disarm = nvme_pcie_disarm,
	.normalize = pcie_normalize,
	.create = pcie_create,
	.destroy = pcie_destroy,
	.map = pcie_map,
	.unmap = pcie_unmap,
	.open_queue = pcie_open_queue,
	.close_queue = pcie_close_queue,
	.read_register = pcie_read_register,
	.write_register = pcie_write_register,
	.configure = pcie_configure,
	.check = pcie_check,
	.delete_queue = pcie_delete_queue,
	.disable = pcie_disable,
};
