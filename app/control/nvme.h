/* What the NVMe methods share. */
#pragma once

#include "app/control/method.h"
#include "bdev/bdev.h"

#define CONTROL_AUTO_NVME_LIST CORE_CLEANUP(control_nvme_list_free_at)

/* clang-format off */
#define CONTROL_NVME_NAME_PARAM CONTROL_PARAM("name", STRING, REQUIRED, "the controller's name")
/* `use` is that of the two that every address has. */
#define CONTROL_NVME_ADDRESS_PARAMS(use)                                                          \
	CONTROL_PARAM("trtype", CHOICE, use, "PCIe, TCP or RDMA", CONTROL_CHOICES("PCIe", "TCP", "RDMA")), \
	CONTROL_PARAM("traddr", STRING, use, "a PCI address, an IP address or a host name"),      \
	CONTROL_PARAM("adrfam", STRING, OPTIONAL, "IPv4 or IPv6"),                                \
	CONTROL_PARAM("trsvcid", STRING, OPTIONAL, "the target's port"),                          \
	CONTROL_PARAM("subnqn", STRING, OPTIONAL, "the subsystem's NQN"),                         \
	CONTROL_PARAM("hostaddr", STRING, OPTIONAL, "the address to connect from"),               \
	CONTROL_PARAM("hostsvcid", STRING, OPTIONAL, "the port to connect from")
#define CONTROL_NVME_MULTIPATH_PARAM CONTROL_PARAM("multipath_opts", OBJECT, OPTIONAL, "policy, selector and min_io")
#define CONTROL_NVME_RECONNECT_PARAMS                                                             \
	CONTROL_PARAM("ctrlr_loss_timeout_sec", LIMIT, OPTIONAL, "how long to reconnect for; -1: for ever"), \
	CONTROL_PARAM("reconnect_delay_sec", U32, OPTIONAL, "the time between attempts"),         \
	CONTROL_PARAM("fast_io_fail_timeout_sec", U32, OPTIONAL, "how long requests wait; 0: as long as it reconnects")
/* clang-format on */

/* nvme_options.c: from checked parameters to the driver's options. */

/* -A and -B: allows only the drives that it is called for, or all but those. */
int control_nvme_list_drive(const char *address, bool allowed);
int control_nvme_read_trid(json_object *params, struct nvme_transport_id *trid);
/* Reads whichever of bdev_nvme_attach_controller's parameters are there. It does not normalize. */
int control_nvme_read_options(json_object *params, struct nvme_options *options);

/* nvme_report.c */

void control_nvme_list_free_at(struct bdev_nvme_ctrlr_info **list);
void control_nvme_describe_trid(json_object *object, const struct nvme_transport_id *trid);
/* Fills the "driver_specific" of an NVMe bdev. */
void control_nvme_describe_bdev(json_object *drivers, const char *name);

/* nvme_methods.c */

/* Whether this is the "nN" that ends the name of a namespace. */
bool control_nvme_is_namespace_suffix(const char *text);
/* Whether a target that has yet to answer may bring a bdev of this name or UUID. */
bool control_nvme_expects(const char *name);
/* For shutdown: from now on, a controller that stays down is detached, which ends its requests. */
void control_nvme_end_waits(void);
void control_nvme_stop(void);

/* multipath_methods.c */

extern const char *const control_nvme_modes[]; /* by enum bdev_nvme_mode */

/* What bdev_nvme_set_options has set. */
struct control_multipath_defaults {
	struct bdev_nvme_multipath multipath;
	bool no_failback;
};

/* Reads "multipath_opts" and "disable_auto_failback" over the present defaults. */
int control_multipath_read_defaults(json_object *params, struct control_multipath_defaults *next);
void control_multipath_set_defaults(const struct control_multipath_defaults *next);
/* Fills in the multipath fields of an attach. */
int control_nvme_read_multipath(json_object *params, struct bdev_nvme_options *options);
/* SPDK's methods differ in two of the keys. */
void control_multipath_describe(json_object *object, const struct bdev_nvme_multipath *multipath,
				const char *policy_key, const char *min_io_key);

/* keyring.c */

int control_key_find(const char *name, struct nvme_key *key);
void control_keys_forget(void);
