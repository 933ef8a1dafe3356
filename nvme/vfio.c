/* A PCI function through VFIO: finding it, its registers, its interrupts, and giving it back. */
#include <errno.h>
#include <limits.h>
#include <linux/pci_regs.h>
#include <linux/vfio.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "nvme/iommu.h"
#include "nvme/pcie.h"

#define SYSFS "/sys/bus/pci/devices/"
#define CLASS_NVME 0x010802

struct vfio_device {
	struct nvme_pci_device base;
	char address[32];
	struct nvme_iommu_group *group;
	unsigned max_vectors;
	int fd;
	off_t config; /* where its configuration space is in `fd` */
	struct core_dma_region *bar;
	struct core_dma_region *msix_table;
};

static struct vfio_device *vfio_device(struct nvme_pci_device *device)
{
	return CORE_CONTAINER_OF(device, struct vfio_device, base);
}

/* ---- What sysfs says ---- */

static long sysfs_number(const char *address, const char *name, long otherwise)
{
	char path[PATH_MAX], text[32];
	FILE *file;

	snprintf(path, sizeof(path), SYSFS "%s/%s", address, name);
	if (!(file = fopen(path, "re")))
		return otherwise;
	if (fgets(text, sizeof(text), file))
		otherwise = strtol(text, NULL, 0);
	fclose(file);
	return otherwise;
}

/* The last part of a link's target, or NULL. */
static const char *sysfs_link(const char *address, const char *name, char target[PATH_MAX])
{
	char path[PATH_MAX], whole[PATH_MAX] = "";

	snprintf(path, sizeof(path), SYSFS "%s/%s", address, name);
	if (readlink(path, whole, sizeof(whole) - 1) < 0)
		return NULL;
	return memcpy(target, basename(whole), strlen(basename(whole)) + 1);
}

/* Returns the number of the device's IOMMU group. */
static int find_group(const char *address)
{
	long class = sysfs_number(address, "class", -1);
	char driver_name[PATH_MAX], group_name[PATH_MAX], node[48];
	const char *driver = sysfs_link(address, "driver", driver_name);
	const char *group = sysfs_link(address, "iommu_group", group_name);

	if (class < 0)
		return core_fail(
			-ENODEV,
			"there is no such PCI device; `ferrule-nvme list` shows the drives");
	if (class != CLASS_NVME)
		return core_fail(-ENODEV, "this is not an NVMe drive, but of PCI class %06lx",
				 class);
	snprintf(node, sizeof(node), "/dev/vfio/noiommu-%.16s", group ?: "");
	/* In its no-IOMMU mode, VFIO makes a group up, and the drive can reach all memory. */
	if (!group || access(node, F_OK) == 0)
		return core_fail(
			-EOPNOTSUPP,
			"it has no IOMMU; turn on VT-d, AMD-Vi or the SMMU in the firmware (VT-d "
			"also "
			"needs intel_iommu=on), or serve the kernel's device with `ferrulectl add "
			"NAME=/dev/DISK`");
	if (!driver)
		return core_fail(-EBUSY, "it has no driver; run `ferrule-nvme bind %s`", address);
	if (strcmp(driver, "vfio-pci") != 0)
		return core_fail(-EBUSY,
				 "held by the kernel's %s driver; run `ferrule-nvme bind %s`",
				 driver, address);
	return (int)strtol(group, NULL, 10);
}

/* ---- Configuration space and registers ---- */

/* All ones if it cannot be read, as from a device that is gone. */
static uint32_t config_read(const struct vfio_device *device, unsigned offset, size_t size)
{
	uint32_t value = 0;

	return pread(device->fd, &value, size, device->config + offset) == (ssize_t)size
		       ? value
		       : UINT32_MAX;
}

static void vfio_set_bus_master(struct nvme_pci_device *base, bool on)
{
	struct vfio_device *device = vfio_device(base);
	uint16_t command =
		config_read(device, PCI_COMMAND, 2) | PCI_COMMAND_MEMORY | PCI_COMMAND_INTX_DISABLE;

	command = on ? command | PCI_COMMAND_MASTER : command & ~PCI_COMMAND_MASTER;
	if (pwrite(device->fd, &command, sizeof(command), device->config + PCI_COMMAND) < 0)
		core_log(CORE_LOG_WARNING, "nvme %s: cannot write its PCI command register: %m",
			 device->address);
	/* The answer comes behind any write to memory that the device had already posted. */
	config_read(device, PCI_COMMAND, 2);
}

static void vfio_reset(struct nvme_pci_device *base)
{
	if (ioctl(vfio_device(base)->fd, VFIO_DEVICE_RESET) < 0)
		core_log(CORE_LOG_WARNING, "nvme %s: cannot reset its PCI function: %m",
			 vfio_device(base)->address);
}

static int region_info(const struct vfio_device *device, unsigned index,
		       struct vfio_region_info *info)
{
	*info = (struct vfio_region_info){ .argsz = sizeof(*info), .index = index };
	if (ioctl(device->fd, VFIO_DEVICE_GET_REGION_INFO, info) < 0)
		return core_fail(-errno, "VFIO cannot describe its region %u: %m", index);
	return 0;
}

/* In the SIGBUS handler. */
static void mark_lost(void *device)
{
	__atomic_store_n(&((struct nvme_pci_device *)device)->lost, true, __ATOMIC_RELAXED);
}

/* Maps a BAR from `offset` to its end, which is at least `size` bytes away. */
static int map_bar(struct vfio_device *device, unsigned bar, uint64_t offset, uint64_t size,
		   struct core_dma_region **region)
{
	struct vfio_region_info info;
	int rc = region_info(device, bar, &info);

	if (rc < 0)
		return rc;
	if (!(info.flags & VFIO_REGION_INFO_FLAG_MMAP) || offset + size > info.size)
		return core_fail(-EIO, "its BAR %u cannot be mapped; see the kernel's log", bar);
	return core_dma_map_device(device->fd, info.offset + offset, info.size - offset, mark_lost,
				   &device->base, region);
}

/* ---- Interrupts ---- */

static unsigned find_capability(const struct vfio_device *device, unsigned id)
{
	unsigned at = config_read(device, PCI_CAPABILITY_LIST, 1) & 0xfc;

	/* There is room for 48, so a longer list is a loop. */
	for (int i = 0; i < 48 && at; i++) {
		if (config_read(device, at + PCI_CAP_LIST_ID, 1) == id)
			return at;
		at = config_read(device, at + PCI_CAP_LIST_NEXT, 1) & 0xfc;
	}
	return 0;
}

/* Returns 0, or how many vectors the host has if that is fewer, or -1 and errno. */
static int set_triggers(const struct vfio_device *device, unsigned index,
			const struct nvme_pci_vector *vectors, unsigned count)
{
	size_t size = sizeof(struct vfio_irq_set) + count * sizeof(int);
	CORE_AUTO_FREE struct vfio_irq_set *set = malloc(size);

	if (!set)
		return -1;
	*set = (struct vfio_irq_set){
		.argsz = size,
		.flags = VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER,
		.index = index,
		.count = count,
	};
	for (unsigned i = 0; i < count; i++)
		memcpy(set->data + i * sizeof(int), &vectors[i].fd, sizeof(int));
	return ioctl(device->fd, VFIO_DEVICE_SET_IRQS, set);
}

static int open_eventfd(void)
{
	int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

	return fd < 0 ? core_fail(-errno, "no descriptor for an interrupt: %m") : fd;
}

static int enable_msix(struct vfio_device *device, unsigned max_vectors)
{
	struct nvme_pci_device *base = &device->base;
	unsigned msix = find_capability(device, PCI_CAP_ID_MSIX);
	uint32_t table, count;
	int rc;

	if (!msix)
		return 0;
	table = config_read(device, msix + PCI_MSIX_TABLE, 4);
	count = (config_read(device, msix + PCI_MSIX_FLAGS, 2) & PCI_MSIX_FLAGS_QSIZE) + 1;
	count = CORE_MIN(count, max_vectors);
	if ((rc = map_bar(device, table & PCI_MSIX_TABLE_BIR, table & PCI_MSIX_TABLE_OFFSET,
			  (uint64_t)count * PCI_MSIX_ENTRY_SIZE, &device->msix_table)) < 0)
		return rc;
	if (!(base->vectors = calloc(count, sizeof(*base->vectors))))
		return core_fail(-ENOMEM, "out of memory");
	for (size_t i = 0; i < count; i++, base->vector_count++) {
		if ((base->vectors[i].fd = open_eventfd()) < 0)
			return base->vectors[i].fd;
		base->vectors[i].control =
			(uint32_t *)((char *)device->msix_table->addr + i * PCI_MSIX_ENTRY_SIZE +
				     PCI_MSIX_ENTRY_VECTOR_CTRL);
	}
	while ((rc = set_triggers(device, VFIO_PCI_MSIX_IRQ_INDEX, base->vectors,
				  base->vector_count)) > 0 &&
	       (unsigned)rc < base->vector_count) {
		while (base->vector_count > (unsigned)rc)
			close(base->vectors[--base->vector_count].fd);
	}
	return rc ? core_fail(-EIO, "cannot enable its MSI-X interrupts: %m") : 0;
}

/* An unbind or a hot-unplug waits in the kernel until we close the device. */
static int hear_requests(struct vfio_device *device)
{
	struct nvme_pci_vector request = { .fd = device->base.request_fd = open_eventfd() };

	if (request.fd < 0)
		return request.fd;
	if (set_triggers(device, VFIO_PCI_REQ_IRQ_INDEX, &request, 1) != 0)
		return core_fail(-EIO, "cannot ask VFIO for notice of its removal: %m");
	return 0;
}

/* ---- Opening and closing ---- */

static void vfio_release(struct nvme_pci_device *base)
{
	struct vfio_device *device = vfio_device(base);

	/* A mapping keeps the device open as a descriptor does. */
	core_dma_put(device->bar);
	core_dma_put(device->msix_table);
	nvme_iommu_close_device(device->group, device->address, device->fd);
	for (unsigned i = 0; i < base->vector_count; i++)
		close(base->vectors[i].fd);
	free(base->vectors);
	core_close(&base->request_fd);
}

static void vfio_free(struct nvme_pci_device *base)
{
	nvme_iommu_put(vfio_device(base)->group);
	free(vfio_device(base));
}

static int vfio_open_again(struct nvme_pci_device *base, struct nvme_pci_device **fresh)
{
	return nvme_vfio_open(vfio_device(base)->address, vfio_device(base)->max_vectors, fresh);
}

static int set_up(struct vfio_device *device, unsigned max_vectors)
{
	struct vfio_region_info config;
	int rc;

	if ((rc = region_info(device, VFIO_PCI_CONFIG_REGION_INDEX, &config)) < 0)
		return rc;
	device->config = (off_t)config.offset;
	vfio_set_bus_master(&device->base, false);
	if ((rc = map_bar(device, VFIO_PCI_BAR0_REGION_INDEX, 0, NVME_PCI_DOORBELLS + 8,
			  &device->bar)) < 0 ||
	    (rc = enable_msix(device, max_vectors)) < 0 || (rc = hear_requests(device)) < 0)
		return rc;
	device->base.registers = device->bar->addr;
	device->base.registers_size = device->bar->size;
	device->base.domain = nvme_iommu_domain(device->group);
	device->base.id =
		config_read(device, PCI_VENDOR_ID, 2) << 16 | config_read(device, PCI_DEVICE_ID, 2);
	device->base.numa_node = (int)sysfs_number(device->address, "numa_node", -1);
	return 0;
}

static int open_device(const char *address, unsigned max_vectors, struct nvme_pci_device **opened)
{
	static const struct nvme_pci_ops ops = { vfio_set_bus_master, vfio_reset, vfio_release,
						 vfio_open_again, vfio_free };
	struct vfio_device *device;
	int rc = find_group(address);

	if (rc < 0)
		return rc;
	if (!(device = calloc(1, sizeof(*device))))
		return core_fail(-ENOMEM, "out of memory");
	device->base = (struct nvme_pci_device){ .ops = &ops, .request_fd = -1 };
	device->max_vectors = max_vectors;
	snprintf(device->address, sizeof(device->address), "%.31s", address);
	if ((rc = device->fd = nvme_iommu_open_device(rc, address, &device->group)) < 0) {
		free(device);
		return rc;
	}
	if ((rc = set_up(device, max_vectors)) < 0) {
		vfio_release(&device->base);
		vfio_free(&device->base);
		return rc;
	}
	*opened = &device->base;
	return 0;
}

int nvme_vfio_open(const char *address, unsigned max_vectors, struct nvme_pci_device **device)
{
	int rc = open_device(address, max_vectors, device);

	return rc < 0 ? core_fail(rc, "nvme %s: %s", address, core_error()) : 0;
}
