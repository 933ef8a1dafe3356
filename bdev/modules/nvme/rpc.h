/* What the NVMe methods share. */
#pragma once

#include "bdev/modules/nvme/nvme.h"
#include "bdev/rpc.h"

#define NVME_RPC_AUTO_LIST CORE_CLEANUP(nvme_rpc_list_free_at)

/* clang-format off */
#define NVME_RPC_NAME_PARAM CONTROL_PARAM("name", STRING, REQUIRED, "the controller's name")
/* `use` is that of the two that every address has. */
#define NVME_RPC_ADDRESS_PARAMS(use)                                                          \
	CONTROL_PARAM("trtype", CHOICE, use, "PCIe, TCP or RDMA", CONTROL_CHOICES("PCIe", "TCP", "RDMA")), \
	CONTROL_PARAM("traddr", STRING, use, "a PCI address, an IP address or a host name"),      \
	CONTROL_PARAM("adrfam", STRING, OPTIONAL, "IPv4 or IPv6"),                                \
	CONTROL_PARAM("trsvcid", STRING, OPTIONAL, "the target's port"),                          \
	CONTROL_PARAM("subnqn", STRING, OPTIONAL, "the subsystem's NQN"),                         \
	CONTROL_PARAM("hostaddr", STRING, OPTIONAL, "the address to connect from"),               \
	CONTROL_PARAM("hostsvcid", STRING, OPTIONAL, "the port to connect from")
#define NVME_RPC_MULTIPATH_PARAM CONTROL_PARAM("multipath_opts", OBJECT, OPTIONAL, "policy, selector and min_io")
#define NVME_RPC_RECONNECT_PARAMS                                                             \
	CONTROL_PARAM("ctrlr_loss_timeout_sec", LIMIT, OPTIONAL, "how long to reconnect for; -1: for ever"), \
	CONTROL_PARAM("command_quiesce_time_ms", U32, OPTIONAL, "how long a write can be stuck under the target"), \
	CONTROL_PARAM("reconnect_delay_sec", U32, OPTIONAL, "the time between attempts"),         \
	CONTROL_PARAM("fast_io_fail_timeout_sec", U32, OPTIONAL, "how long requests wait; 0: as long as it reconnects")
/* clang-format on */

extern const struct control_method nvme_rpc_option_methods[], nvme_rpc_report_methods[],
	nvme_multipath_methods[];
extern const struct control_scheme nvme_rpc_schemes[];
extern const struct control_metric nvme_rpc_metrics[];

/* rpc_options.c: from checked parameters to the driver's options. */

/* -A and -B: allows only the drives that it is called for, or all but those. */
int nvme_rpc_list_drive(const char *address, bool allowed);
int nvme_rpc_read_trid(json_object *params, struct nvme_transport_id *trid);
/* Reads whichever of bdev_nvme_attach_controller's parameters are there. It does not normalize. */
int nvme_rpc_read_options(json_object *params, bool from_startup, struct nvme_options *options);

/* rpc_pasted.c: see `respell` of struct control_module. */
int nvme_rpc_respell_source(const char *text, char **source);

/* rpc_source.c */

/* Reads an NVMe URI and its options, for whoever uses the driver itself. *nsid is 0 if not given.
 */
int nvme_rpc_read_source(const char *name, const char *text, struct nvme_options *options,
			 uint32_t *nsid);
/* Removes the keys that the URI of this disk added. */
int nvme_rpc_remove_source_keys(struct control_call *call, const char *name);

/* rpc_report.c */

void nvme_rpc_list_free_at(struct bdev_nvme_ctrlr_info **list);
void nvme_rpc_describe_trid(json_object *object, const struct nvme_transport_id *trid);
/* Fills the "driver_specific" of an NVMe bdev. */
void nvme_rpc_describe_bdev(json_object *drivers, json_object *own, const struct bdev_info *bdev);
void nvme_rpc_put_metrics(struct control_page *page);

/* rpc.c */

/* Whether this is the "nN" that ends the name of a namespace. */
bool nvme_rpc_is_namespace_suffix(const char *text);

/* rpc_stop.c: from end_waits on, a controller that stays down is detached, which ends its requests.
 */

void nvme_rpc_end_waits(void);
void nvme_rpc_stop(void);

/* rpc_multipath.c */

extern const char *const nvme_rpc_modes[]; /* by enum bdev_nvme_mode */

/* What bdev_nvme_set_options has set. */
struct nvme_multipath_defaults {
	struct bdev_nvme_multipath multipath;
	bool no_failback;
};

/* Reads "multipath_opts" and "disable_auto_failback" over *next. */
int nvme_multipath_read_defaults(json_object *params, struct nvme_multipath_defaults *next);
void nvme_multipath_set_defaults(const struct nvme_multipath_defaults *next);
/* Fills in the multipath fields of an attach. */
int nvme_rpc_read_multipath(json_object *params, struct bdev_nvme_options *options);
/* SPDK's methods differ in two of the keys. */
void nvme_multipath_describe(json_object *object, const struct bdev_nvme_multipath *multipath,
			     const char *policy_key, const char *min_io_key);

/* rpc_discovery.c */

extern const struct bdev_kind nvme_discovery_kind;

/* Returns the result of bdev_nvme_get_discovery_info. */
json_object *nvme_discovery_describe(void);
void nvme_discovery_stop_all(void);
