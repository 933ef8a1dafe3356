/* The PCIe transport, and the PCI function under it: VFIO's, or one that a test simulates. */
#pragma once

#include <rte_atomic.h>

#include "nvme/transport.h"

/* The controller's page (CC.MPS is 0), whatever the host's. PRPs and queues are laid out in it. */
#define NVME_PCI_PAGE_SIZE 4096UL
#define NVME_PCI_DOORBELLS 0x1000
#define NVME_PCI_MAX_TRANSFER CORE_MIB
/* For each slot: a PRP entry for every page of the largest transfer but its first, or an SGL. */
#define NVME_PCI_LIST_SIZE (NVME_PCI_MAX_TRANSFER / NVME_PCI_PAGE_SIZE * sizeof(uint64_t))

struct nvme_pci_vector {
	int fd;		   /* an eventfd */
	uint32_t *control; /* in the MSI-X table; bit 0 masks it */
};

struct nvme_pci_device {
	const struct nvme_pci_ops *ops;
	struct core_dma_domain *domain; /* its keys are I/O addresses */
	int numa_node;
	uint32_t id; /* the vendor's in the high half, and the device's in the low */

	/* Until `release`. */
	char *registers;
	size_t registers_size;
	struct nvme_pci_vector *vectors;
	unsigned vector_count;
	int request_fd; /* readable when the kernel wants the device back; or -1 */
	bool lost;	/* atomic: a touch of the registers has faulted */
};

struct nvme_pci_ops {
	void (*set_bus_master)(struct nvme_pci_device *device, bool on);
	/* Resets the function, for a controller that ignores CC.EN. */
	void (*reset)(struct nvme_pci_device *device);
	/* Gives the device back, once. Its domain goes on taking regions, to no effect. */
	void (*release)(struct nvme_pci_device *device);
	/* After `release`: opens whatever is now at the device's address. */
	int (*open_again)(struct nvme_pci_device *device, struct nvme_pci_device **fresh);
	/* After `release`, with every region unmapped. */
	void (*free)(struct nvme_pci_device *device);
};

/* Opens a device that is bound to vfio-pci, with up to `max_vectors` of MSI-X. */
int nvme_vfio_open(const char *address, unsigned max_vectors, struct nvme_pci_device **device);

/* What is known of the drives with this id. */
unsigned nvme_quirks_find(uint32_t id);

extern const struct nvme_transport nvme_pcie_transport;

/* All that `create` does with an open device, which the link then owns. */
void nvme_pcie_adopt(struct nvme_link *link, struct nvme_pci_device *device);

/* ---- Shared by pcie.c and pcie_queue.c ---- */

struct nvme_pcie_queue {
	struct nvme_queue base;
	struct nvme_sqe *sq;
	struct nvme_cqe *cq;
	uint16_t sq_tail;
	uint16_t sq_shown; /* the tail as the device knows it */
	uint16_t cq_head;
	uint16_t phase;
	bool sgl;
	struct core_dma_cursor cursor;
	uint32_t *sq_doorbell;
	uint32_t *cq_doorbell;
	char *lists;
	uint64_t lists_iova;

	uint32_t *vector_control; /* NULL: never masked */
	uint32_t vector_bits;	  /* its reserved bits, which a write must keep */
	struct core_dma_region *memory;
};

static inline struct nvme_pcie_queue *nvme_pcie_queue(struct nvme_queue *queue)
{
	return CORE_CONTAINER_OF(queue, struct nvme_pcie_queue, base);
}

/* The I/O address of a buffer in the region that the queue's cursor is at. */
static inline uint64_t nvme_pcie_iova(const struct nvme_pcie_queue *queue, const void *address)
{
	return queue->cursor.key + ((uintptr_t)address - queue->cursor.start);
}

/*
 * One access of 32 bits, which is all that some drives take. The device must see what was written
 * to its queues, and we must have done reading them, before it sees a doorbell. C's orderings bind
 * only cores, which is enough for a simulated drive; the I/O barriers bind a real one, and on x86
 * are no instruction.
 */
static inline void nvme_mmio_write(uint32_t *reg, uint32_t value)
{
	rte_io_rmb();
	rte_io_wmb();
	__atomic_store_n((volatile uint32_t *)reg, value, __ATOMIC_RELEASE);
}

/* What follows waits for the answer: a buffer is used again once a register says "stopped". */
static inline uint32_t nvme_mmio_read(const uint32_t *reg)
{
	uint32_t value = __atomic_load_n((const volatile uint32_t *)reg, __ATOMIC_ACQUIRE);

	rte_io_rmb();
	return value;
}

int nvme_pcie_submit(struct nvme_queue *queue, const struct nvme_command *command);
void nvme_pcie_commit(struct nvme_queue *queue);
bool nvme_pcie_poll(struct nvme_queue *queue);
void nvme_pcie_arm(struct nvme_queue *queue);
void nvme_pcie_disarm(struct nvme_queue *queue);
