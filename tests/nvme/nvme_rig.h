/* A simulated controller with the driver and the nvme bdev on top, and a load to put on them. */
#pragma once

#include "bdev/modules/nvme/nvme.h"
#include "tests/bdev/bdev_support.h"
#include "tests/nvme/nvme_sim.h"

#define RIG_SIZE (4 * CORE_MIB)

/* Set `state` and `options` as the test needs; rig_create() fills in the rest. */
struct rig {
	struct sim_state state;
	struct bdev_nvme_options options;
	struct sim *sim;
	uint8_t *media; /* of namespace 1 */
	struct unit_disk disk;
};

/* The controller "c", on a path that the test calls "sim" or "simfabric". It is not attached. */
void rig_create(struct rig *rig, const char *trtype);
/* Attaches it, and opens c's namespace 1 on the last reactor. */
void rig_attach(struct rig *rig);
void rig_destroy(struct rig *rig);
/* Of the first path. */
struct nvme_ctrlr_info rig_info(void);
bool rig_has_bdev(const char *name);

/* One block of 4 KiB, which goes through a bounce buffer. */
struct rig_request {
	struct unit_request request;
	struct iovec iov;
	uint8_t data[4096];
};

void rig_start(struct rig *rig, struct rig_request *request, enum bdev_op op, unsigned flags);
int rig_do(struct rig *rig, enum bdev_op op);

/* On each reactor, keeps `depth` requests in flight that write blocks and read them back. */
struct rig_load;

struct rig_load *rig_load_start(unsigned depth);
/* Waits until each reactor has completed some more. */
void rig_load_await_progress(struct rig_load *load);
/* Asserts that no read was wrong, and returns how many requests failed. */
unsigned rig_load_stop(struct rig_load *load);
