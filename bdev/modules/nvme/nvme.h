/*
 * NVMe. A named *controller* has one or more *paths* to one subsystem, each a controller of the
 * driver. Namespace N of controller NAME is the bdev NAMEnN, which comes, goes and grows with it.
 */
#pragma once

#include "bdev/bdev.h"
#include "nvme/nvme.h"

/* The policy that new paths should start from. Setting it is -EPERM while any is attached. */
void bdev_nvme_get_policy(struct nvme_policy *policy);
int bdev_nvme_set_policy(const struct nvme_policy *policy);

/* What a second attach under one name means. */
enum bdev_nvme_mode {
	BDEV_NVME_MULTIPATH,
	BDEV_NVME_FAILOVER, /* one path at a time, and no failback */
	BDEV_NVME_DISABLE,  /* it is refused */
};

/* How a bdev chooses among the paths with the best ANA state. */
struct bdev_nvme_multipath {
	enum bdev_nvme_selector {
		BDEV_NVME_ACTIVE_PASSIVE, /* the one that was attached first */
		BDEV_NVME_ROUND_ROBIN,
		BDEV_NVME_QUEUE_DEPTH,
	} selector;
	uint32_t min_io; /* round robin: the requests of one turn; 0 is 1 */
};

struct bdev_nvme_options {
	const char *name;
	struct nvme_options path;
	/* All paths of a controller agree on the next two. */
	enum bdev_nvme_mode mode;
	struct bdev_nvme_multipath multipath;
	bool no_failback; /* active-passive: stay on a path for as long as none is better */
	/* Serve one namespace alone, as the bdev `name` itself: `nsid`, or if 0 the only one. */
	bool single;
	uint32_t nsid;
	/*
	 * With `path.keep_trying`, how long to wait for the first attempt. The call then succeeds
	 * whatever came of it, and the bdevs appear when the target answers.
	 */
	uint64_t wait_ns;
	/* Optional. Without `path.keep_trying`, true ends the wait for the first attempt. */
	bool (*stopping)(void);
};

/* Makes the controller, or adds a path to it (-EALREADY if it has that one), and its bdevs. */
int bdev_nvme_attach(const struct bdev_nvme_options *options);
/*
 * Removes the paths that match the fields given in `match` (NULL: all), and with the last one the
 * controller and its bdevs. -ENODEV: no such controller. -ENXIO: no such path.
 */
int bdev_nvme_detach(const char *name, const struct nvme_transport_id *match);
/* Likewise, for the one path of this normalized address. */
int bdev_nvme_detach_path(const char *name, const struct nvme_transport_id *trid);
/* Whether the fields that `match` has are those of `trid`. */
bool bdev_nvme_trid_matches(const struct nvme_transport_id *trid,
			    const struct nvme_transport_id *match);
/* For shutdown, before bdev_delete_all(): requests that wait for a path fail, and drives stop. */
void bdev_nvme_detach_all(void);
/* Resets the path with this controller id, or with 0 all paths. */
int bdev_nvme_reset(const char *name, uint16_t cntlid);
/* Has the matching paths that have failed for good try again, and does not wait. */
void bdev_nvme_revive(const char *name, const struct nvme_transport_id *match);
/* Asks the first live path. */
int bdev_nvme_get_health(const char *name, struct nvme_ctrlr_info *info,
			 struct nvme_smart_log *health);

/* May refuse a namespace its bdev. `path` is the one that it was found on. */
typedef int bdev_nvme_guard_fn(const char *name, const struct nvme_ns_info *ns,
			       const struct nvme_ctrlr_info *path);
/* Call it before the first attach. */
void bdev_nvme_set_guard(bdev_nvme_guard_fn *guard);

/* For one bdev, until it is deleted. */
int bdev_nvme_set_multipath(const char *bdev, const struct bdev_nvme_multipath *multipath);

struct bdev_nvme_path_status {
	enum nvme_ctrlr_state state;
	bool settled; /* its first attempt has ended, and what that found is served */
	bool needed;  /* it is the last path of a bdev that is in use */
};

/* Of the first path that matches. Fails as bdev_nvme_detach() does. */
int bdev_nvme_get_path_status(const char *name, const struct nvme_transport_id *match,
			      struct bdev_nvme_path_status *status);

/* One path of one bdev, as one reactor sees it. */
struct bdev_nvme_io_path {
	const char *bdev;
	unsigned reactor;
	const struct nvme_ctrlr_info *path;
	uint8_t ana_state;
	bool current; /* the next request may take it */
};

/* Visits the paths of one bdev (-ENODEV if there is none), under its lock. */
int bdev_nvme_visit_io_paths(const char *bdev,
			     void (*visit)(void *arg, const struct bdev_nvme_io_path *path),
			     void *arg);

/* A snapshot of one controller. */
struct bdev_nvme_ctrlr_info {
	struct bdev_nvme_ctrlr_info *next;
	char name[BDEV_NAME_MAX + 1];
	char refusal[NVME_MESSAGE_MAX]; /* why a namespace last got no bdev */
	bool single;
	uint32_t nsid;
	enum bdev_nvme_mode mode;
	struct bdev_nvme_multipath multipath;
	unsigned path_count;
	struct nvme_ctrlr_info *paths; /* in the order that they were attached */
	unsigned disk_count;
	struct bdev_nvme_disk_info {
		char name[BDEV_NAME_MAX + 1];
		struct nvme_ns_info ns;
		struct bdev_nvme_multipath multipath;
		unsigned routes; /* a mask of the `paths` that reach it */
	} *disks;
};

/* Lists one controller (-ENODEV if there is none), or with NULL all of them, oldest first. */
int bdev_nvme_list(const char *name, struct bdev_nvme_ctrlr_info **list);
void bdev_nvme_list_free(struct bdev_nvme_ctrlr_info *list);
