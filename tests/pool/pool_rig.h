/* For tests of pools: a pool on a simulated device, and sectors that say who wrote them. */
#pragma once

#include "bdev/modules/pool/pool.h"
#include "tests/bdev/bdev_support.h"
#include "tests/pool/pool_device.h"

#define CLUSTER POOL_CLUSTER_SIZE
#define BLOCK ((uint64_t)POOL_BLOCK_SIZE)
#define SECTOR ((uint64_t)BDEV_SECTOR_SIZE)
/* A stamp that is no write's. */
#define STAMP_RUBBISH UINT32_MAX

/* The call must succeed, or the test ends with its message. */
#define MUST(call) rig_must(call, #call, __LINE__)
void rig_must(int rc, const char *call, int line);
/* The call must fail so, with a message that contains `words`. */
#define REFUSED(call, error, words) CU_ASSERT(rig_is_refusal(call, error, words))
bool rig_is_refusal(int rc, int error, const char *words);

/* Fills whole sectors that are to lie at `offset`. A stamp of 0 is zeroes. */
void stamp_fill(void *bytes, uint64_t offset, uint64_t length, uint32_t stamp);
uint32_t stamp_of(const void *sector, uint64_t offset);

/* Makes a RAM disk with this stamp all over it, and returns a reference. */
struct bdev *rig_make_base(const char *name, uint64_t size, uint32_t stamp);
void rig_delete_base(struct bdev *base);
/* Opens a pool as this host would in its boot of this number. */
int rig_open_pool(struct bdev *device, uint8_t boot, struct pool **pool);
/* Closes it with nothing reaching the device, as if the server were killed. */
void rig_kill(struct sim_device *sim, struct pool *pool);
/* Halts a pool that is on offer, and opens its successor in its place: a process cannot have both.
 */
void rig_stand_by(struct sim_device *sim, struct pool **pool, const struct pool_options *options);

struct rig {
	struct sim_device *sim;
	struct pool *pool;
};

struct rig rig_start(uint64_t size);
/* It also checks the pool, and that it has leaked no cluster. */
void rig_stop(struct rig *rig);
void rig_reopen(struct rig *rig);
struct pool_info rig_info(const struct rig *rig);

/* Attaches a volume or snapshot under its own name, and opens a channel on this reactor. */
struct unit_disk rig_attach(struct pool *pool, const char *name, struct bdev *base,
			    unsigned reactor);
/* Creates a volume first. */
struct unit_disk rig_add(const struct rig *rig, struct pool_volume_options options);
void rig_detach(struct unit_disk *disk);
int rig_write(struct unit_disk *disk, uint64_t offset, uint64_t length, uint32_t stamp);
bool rig_holds(struct unit_disk *disk, uint64_t offset, uint64_t length, uint32_t stamp);

/* A request of one block that is left running, for a user that can wait for room. */
struct rig_request {
	struct unit_request unit;
	struct bdev_user user;
	struct iovec iov;
	uint64_t bytes[BLOCK / sizeof(uint64_t)];
};

void rig_start_write(struct unit_disk *disk, struct rig_request *request, uint64_t offset,
		     uint32_t stamp);
void rig_start_read(struct unit_disk *disk, struct rig_request *request, uint64_t offset);
