/* What SPDK has and Ferrule lacks, so that its methods are not taken for misspellings. */
#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>

#include "control/internal.h"

#define COPY "copy such a disk to a raw image or a device, and serve that"
#define KERNEL "let the kernel attach it, and serve its block device"
#define NVME_CLI "use nvme-cli while the kernel has the controller"
#define OMIT "leave it out"

static const struct feature {
	const char *methods; /* an extended pattern */
	const char *name;
	const char *remedy;
	bool holds_data; /* passing over it would serve other bytes than the guest wrote */
} features[] = {
	{ "bdev_lvol_@(set_parent*|*shallow_copy)",
	  "a change of parent or a shallow copy of logical volumes (lvol)", COPY, true },
	{ "*raid*", "RAID", COPY, true },
	{ "*cryptodev*|construct_crypto_bdev", "DPDK's cryptodev", COPY, true },
	{ "*bdev_compress*|construct_compress_bdev", "compression", COPY, true },
	{ "*bdev_ocf*|construct_ocf_bdev", "caching (OCF)", COPY, true },
	{ "bdev_ftl_*|construct_ftl_bdev", "the flash translation layer (FTL)", COPY, false },
	{ "bdev_zone_*", "zoned disks", COPY, false },
	{ "bdev_daos_*", "DAOS", COPY, false },
	{ "bdev_pmem_*|construct_pmem_bdev", "pools of persistent memory", COPY, false },
	{ "bdev_?(nvme_)opal_*", "Opal drives", "encrypt with `ferrulectl luks-format`", false },
	{ "bdev_iscsi_*|construct_iscsi_bdev", "an iSCSI initiator", KERNEL, false },
	{ "bdev_virtio_*|construct_virtio_dev", "a virtio initiator", KERNEL, false },
	{ "bdev_xnvme_*", "xNVMe", "serve the device with `ferrulectl add NAME=PATH,engine=uring`",
	  false },
	{ "vmd_*", "Intel VMD", "turn it off in the firmware", false },
	{ "*vhost*scsi*|scsi_*", "vhost-scsi",
	  "give each disk a vhost-user-blk socket with `ferrulectl add`", false },
	{ "vfu_*|virtio_blk_*", "vfio-user and other virtio transports",
	  "serve the disk with `ferrulectl add`", false },
	{ "iscsi_*", "an iSCSI target", "use NVMe-oF or NBD, with `ferrulectl export`", false },
	{ "nbd_@(start_disk|stop_disk|get_disks)|ublk_*", "devices in the host's kernel",
	  "connect nbd-client or nvme-cli to the URL of `ferrulectl export`", false },
	{ "fsdev_*", "virtio-fs", "use virtiofsd", false },
	{ "*_scan_accel_module|accel_@(assign_*|error_*|get_*|mlx5_*|set_driver)", "accelerators",
	  OMIT, false },
	{ "bdev_nvme_*mdns*", "discovery by mDNS", "name the discovery controller's address",
	  false },
	{ "bdev_nvme_@(send_cmd|apply_firmware|cuse_*)", "raw NVMe commands", NVME_CLI, false },
	{ "bdev_nvme_*_error_injection|bdev_error_resume_pending", "this kind of injected fault",
	  OMIT, false },
	{ "bdev_nvme_@(enable_controller|disable_controller|set_preferred_path)",
	  "steering NVMe paths by hand", "detach the paths that are not to be used", false },
	{ "bdev_nvme_set_keys", "changing the keys of a live controller",
	  "attach it again with the new ones", false },
	{ "keyring_linux_*", "the kernel's keyring", "put each key in a file", false },
	{ "bdev_nvme_get_@(path_iostat|transport_statistics)|bdev_get_histogram_borders|"
	  "bdev_set_qd_sampling_period|thread_get_@(io_channels|pollers)|iobuf_get_stats|"
	  "env_dpdk_*|framework_@(get_pci_devices|monitor_*)",
	  "these statistics", "see `ferrulectl top`", false },
	{ "framework_@(get_governor|get_scheduler|*_cpumask_locks)|thread_set_cpumask",
	  "SPDK's threads and schedulers", OMIT, false },
	{ "sock_*get_*", "a choice of socket implementations", OMIT, false },
	{ "trace_*|log_@(enable_timestamps|get_flags)", "SPDK's tracing and log flags", OMIT,
	  false },
	{ "notify_*", "notifications", "poll `ferrulectl list --json`", false },
};

int control_method_check_lacking(const char *name)
{
	char pattern[256], method[64]; /* a long name would take long to match */

	snprintf(method, sizeof(method), "%s", name);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(features); i++) {
		const struct feature *feature = &features[i];

		snprintf(pattern, sizeof(pattern), "@(%s)", feature->methods);
		if (fnmatch(pattern, method, FNM_EXTMATCH) == 0)
			return core_fail(
				feature->holds_data ? -ENOTSUP : -ENOSYS,
				"%s asks for %s, a feature of SPDK that Ferrule does not have; %s",
				method, feature->name, feature->remedy);
	}
	return 0;
}
