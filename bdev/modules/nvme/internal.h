/*
 * The nvme module. ctrlr.c keeps the named controllers and their paths; follow.c has a
 * thread for each, that tracks their namespaces; disk.c makes a bdev of a namespace and the
 * *routes* to it, one for each path that has it; io.c sends each request by the route that
 * choice.c picks; report.c tells of all this.
 */
#pragma once

#include "bdev/module.h"
#include "bdev/modules/nvme/nvme.h"

#define BDEV_NVME_MAX_PATHS 16

/* A route as one channel sees it. It keeps its index, which is its path's, while it exists. */
struct bdev_nvme_route {
	struct nvme_qpair *qpair; /* NULL: no route here */
	const struct nvme_ns *ns;
	struct bdev_nvme_channel *channel;
	unsigned in_flight;
	int tracked;	       /* not 0 once the disk has had two routes: writes then mark `dirt` */
	uintptr_t *dirt;       /* the disk's word for this path */
	enum nvme_reach reach; /* as of the last choice */
};

/* Owned by `reactor`, but for `link`. */
struct bdev_nvme_channel {
	struct bdev_nvme_route *only;	 /* NULL unless there is just one */
	struct bdev_nvme_route *current; /* the last one chosen */
	unsigned route_count;
	bool deleting;
	bool can_discard;
	bool can_zero;
	bool no_failback;
	struct bdev_nvme_multipath multipath;
	uint32_t turn; /* requests that `current` has had in a row */
	struct bdev_nvme_route *order[BDEV_NVME_MAX_PATHS]; /* the routes, oldest path first */
	struct bdev_nvme_route routes[BDEV_NVME_MAX_PATHS];
	struct bdev_io_queue parked; /* waiting for any route to work */
	struct core_timer retry;
	struct core_reactor *reactor;
	LIST_ENTRY(bdev_nvme_channel) link;
};

/* What a path may have left in its controller's cache. Any other value is a flush in flight. */
enum { BDEV_NVME_CLEAN, BDEV_NVME_DIRTY };

struct bdev_nvme_disk {
	char name[BDEV_NAME_MAX + 1];
	struct bdev_monitor monitor;

	/* The controller's, under its locks. */
	struct nvme_ns_info info;
	struct bdev_nvme_multipath reported; /* `multipath`, under bdev_nvme_lock alone */
	unsigned routes;		     /* a mask */
	TAILQ_ENTRY(bdev_nvme_disk) link;

	/* Under `lock`; only the controller changes `paths`, and it reads them without. */
	pthread_mutex_t lock;
	struct bdev_nvme_disk_path {
		struct nvme_ctrlr *ctrlr; /* NULL: no route here */
		const struct nvme_ns *ns;
		uint64_t size; /* as this path last reported it, and likewise: */
		bool read_only;
		uint64_t rank;
	} paths[BDEV_NVME_MAX_PATHS];
	LIST_HEAD(, bdev_nvme_channel) channels;
	LIST_HEAD(, bdev_nvme_mapping) mappings;
	struct bdev_nvme_multipath multipath;
	bool no_failback;
	bool tracked;
	bool destroyed;

	/* Atomic. */
	bool in_use; /* it has a channel */
	_Alignas(CORE_CACHE_LINE) uintptr_t dirt[BDEV_NVME_MAX_PATHS];
};

/* A controller of the driver. Controllers that each serve one namespace of a drive share it. */
struct bdev_nvme_path {
	struct nvme_ctrlr *ctrlr;
	struct nvme_transport_id trid;
	unsigned users;	     /* controllers; the last one stops it */
	unsigned references; /* users, and calls in progress; the last one frees it */
};

struct bdev_nvme_ctrlr {
	char name[BDEV_NAME_MAX + 1];
	bool single;
	enum bdev_nvme_mode mode;
	struct bdev_nvme_multipath multipath; /* that its disks start with */
	bool no_failback;
	pthread_t thread;
	pthread_cond_t wake;
	unsigned references;
	unsigned claimed; /* a mask of the paths that some call is adding or removing */
	bool stale;	  /* a path has news */
	bool gone;
	char refusal[NVME_MESSAGE_MAX]; /* why a namespace last got no bdev */
	TAILQ_ENTRY(bdev_nvme_ctrlr) link;

	/* Held across changes, which may wait for requests. What follows changes under both locks.
	 */
	pthread_mutex_t change_lock;
	uint32_t nsid;		    /* if `single`; 0 until the only one is found */
	struct nvme_ns_info served; /* if `single`: no other may take this namespace's place */
	struct bdev_nvme_path *paths[BDEV_NVME_MAX_PATHS];
	uint64_t ranks[BDEV_NVME_MAX_PATHS]; /* they rise in the order of attaching */
	uint64_t last_rank;
	unsigned
		settled; /* a mask of the paths that have been followed since their first attempt */
	TAILQ_HEAD(, bdev_nvme_disk) disks;
};

#define BDEV_NVME_FOREACH_PATH(i, controller)              \
	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++) \
		if ((controller)->paths[i])

/* Guards the list of controllers, the policy and every count. It is never held across a wait. */
extern pthread_mutex_t bdev_nvme_lock;
extern TAILQ_HEAD(bdev_nvme_ctrlr_list, bdev_nvme_ctrlr) bdev_nvme_controllers;

/* ctrlr.c, for holders of that lock. */

/* Returns NULL, with a message, if there is none. */
struct bdev_nvme_ctrlr *bdev_nvme_find(const char *name);

/* follow.c: the controller's thread, and two calls for holders of the change lock. */

void *bdev_nvme_follow(void *controller);
/* Brings one path's routes up to date. It does all that it can, and returns the last failure. */
int bdev_nvme_follow_path(struct bdev_nvme_ctrlr *controller, unsigned index);
/* Drops one path's routes: all of them, or those whose namespaces are removed. */
void bdev_nvme_drop_routes(struct bdev_nvme_ctrlr *controller, unsigned index, bool all);

/* disk.c, for control threads. */

int bdev_nvme_disk_create(const char *name, const struct bdev_nvme_ctrlr *controller,
			  unsigned index, const struct nvme_ns *ns, struct bdev_nvme_disk **disk);
/* Deletes the bdev, if nobody else has, and frees the disk. */
void bdev_nvme_disk_destroy(struct bdev_nvme_disk *disk);
int bdev_nvme_disk_add_route(struct bdev_nvme_disk *disk, const struct bdev_nvme_ctrlr *controller,
			     unsigned index, const struct nvme_ns *ns);
/* Waits for the route's requests. */
void bdev_nvme_disk_remove_route(struct bdev_nvme_disk *disk, unsigned index);
/* Tells the layer that a path has news, and whether every path lacks the namespace. */
void bdev_nvme_disk_report(struct bdev_nvme_disk *disk);
void bdev_nvme_disk_protect(struct bdev_nvme_disk *disk, bool read_only);
void bdev_nvme_disk_resize(struct bdev_nvme_disk *disk, uint64_t size);

/* io.c, on the channel's reactor. */

void bdev_nvme_submit(void *channel, struct bdev_io *io);
void bdev_nvme_retry(struct core_timer *timer);
unsigned bdev_nvme_count_pathless(void *channel);
/* Brings each route's `reach` up to date, and returns the best. */
enum nvme_reach bdev_nvme_survey(struct bdev_nvme_channel *channel);

/* choice.c: picks the route for one request, among those whose `reach` is `best`. */
struct bdev_nvme_route *bdev_nvme_choose(struct bdev_nvme_channel *channel, enum nvme_reach best);
