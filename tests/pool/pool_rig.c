#include "tests/pool/pool_rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/memory/memory.h"

void rig_must(int rc, const char *call, int line)
{
	if (rc < 0) {
		fprintf(stderr, "line %d: %s: %s: %s\n", line, call, strerrordesc_np(-rc),
			core_error());
		abort(); /* the pool's threads are running, so no later test could be trusted */
	}
}

bool rig_is_refusal(int rc, int error, const char *words)
{
	if (rc == error && strstr(core_error(), words))
		return true;
	fprintf(stderr, "expected %d with '%s', but got %d: %s\n", error, words, rc, core_error());
	return false;
}

void stamp_fill(void *bytes, uint64_t offset, uint64_t length, uint32_t stamp)
{
	uint64_t *words = bytes;

	for (uint64_t at = 0; at < length; at += sizeof *words)
		*words++ = stamp ? (offset + at) / SECTOR << 32 | stamp : 0;
}

uint32_t stamp_of(const void *sector, uint64_t offset)
{
	uint64_t word = *(const uint64_t *)sector;

	if (memcmp(sector, (const char *)sector + sizeof word, SECTOR - sizeof word) != 0 ||
	    (word && word >> 32 != offset / SECTOR))
		return STAMP_RUBBISH;
	return (uint32_t)word;
}

struct bdev *rig_make_base(const char *name, uint64_t size, uint32_t stamp)
{
	struct unit_disk disk;

	MUST(bdev_malloc_create(&(struct bdev_memory_options){
		name, .num_blocks = size / SECTOR, .block_size = SECTOR, .numa_node = -1 }));
	unit_disk_open(&disk, name, 0);
	MUST(rig_write(&disk, 0, size, stamp));
	unit_disk_close(&disk);
	return bdev_find(name);
}

void rig_delete_base(struct bdev *base)
{
	struct bdev_info info;

	bdev_get_info(base, &info);
	MUST(bdev_delete(info.name, NULL));
	bdev_put(base);
}

int rig_open_pool(struct bdev *device, uint8_t boot, struct pool **pool)
{
	const uuid_t id = { boot };

	return pool_open(device, &(struct pool_options){ .boot = boot ? id : NULL }, pool);
}

void rig_kill(struct sim_device *sim, struct pool *pool)
{
	sim_fail_all(sim, -ENODEV);
	pool_close(pool);
	sim_fail_all(sim, 0);
}

void rig_stand_by(struct sim_device *sim, struct pool **pool, const struct pool_options *options)
{
	MUST(pool_halt(*pool, 60 * CORE_SEC));
	sim_fail_all(sim, -ENODEV);
	pool_withdraw(*pool);
	rig_kill(sim, *pool);
	MUST(pool_open(sim->bdev, options, pool));
}

struct rig rig_start(uint64_t size)
{
	struct rig rig = { .sim = sim_create("device", size, 0) };

	MUST(pool_format(rig.sim->bdev, "test", NULL));
	MUST(rig_open_pool(rig.sim->bdev, 0, &rig.pool));
	return rig;
}

void rig_stop(struct rig *rig)
{
	struct pool_report report;

	MUST(pool_settle(rig->pool));

	struct pool_info info = rig_info(rig);

	pool_close(rig->pool);
	MUST(pool_check(rig->sim->bdev, &report));
	CU_ASSERT(report.is_clean);
	CU_ASSERT_EQUAL(report.used, info.used);
	CU_ASSERT_EQUAL(report.volumes, info.volumes);
	CU_ASSERT_EQUAL(report.snapshots, info.snapshots);
	sim_destroy(rig->sim);
}

void rig_reopen(struct rig *rig)
{
	pool_close(rig->pool);
	MUST(rig_open_pool(rig->sim->bdev, 0, &rig->pool));
}

struct pool_info rig_info(const struct rig *rig)
{
	struct pool_info info;

	pool_get_info(rig->pool, &info);
	return info;
}

struct unit_disk rig_attach(struct pool *pool, const char *name, struct bdev *base,
			    unsigned reactor)
{
	struct unit_disk disk;

	MUST(pool_attach(pool, name, name, base));
	unit_disk_open(&disk, name, reactor);
	return disk;
}

struct unit_disk rig_add(const struct rig *rig, struct pool_volume_options options)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *base = options.base ? bdev_find(options.base) : NULL;

	MUST(pool_volume_create(rig->pool, &options));
	return rig_attach(rig->pool, options.name, base, unit_random(2));
}

void rig_detach(struct unit_disk *disk)
{
	MUST(bdev_delete(disk->info.name, NULL));
	unit_disk_close(disk);
}

int rig_write(struct unit_disk *disk, uint64_t offset, uint64_t length, uint32_t stamp)
{
	CORE_AUTO_FREE void *bytes = malloc(length);

	stamp_fill(bytes, offset, length, stamp);
	return unit_disk_do(disk, BDEV_OP_WRITE, offset, length, bytes, 0);
}

bool rig_holds(struct unit_disk *disk, uint64_t offset, uint64_t length, uint32_t stamp)
{
	CORE_AUTO_FREE char *bytes = malloc(length);

	MUST(unit_disk_do(disk, BDEV_OP_READ, offset, length, bytes, 0));
	for (uint64_t at = 0; at < length; at += SECTOR) {
		uint32_t found = stamp_of(bytes + at, offset + at);

		if (found != stamp) {
			fprintf(stderr, "%s has stamp %u at %lu, not %u\n", disk->info.name, found,
				offset + at, stamp);
			return false;
		}
	}
	return true;
}

static void start(struct unit_disk *disk, struct rig_request *request, enum bdev_op op,
		  uint64_t offset)
{
	request->user = (struct bdev_user){ 0 };
	request->iov = (struct iovec){ request->bytes, BLOCK };
	request->unit = (struct unit_request){
		.io = { NULL, &request->iov, offset, BLOCK, 1, op, .user = &request->user },
	};
	unit_disk_start(disk, &request->unit);
}

void rig_start_write(struct unit_disk *disk, struct rig_request *request, uint64_t offset,
		     uint32_t stamp)
{
	stamp_fill(request->bytes, offset, BLOCK, stamp);
	start(disk, request, BDEV_OP_WRITE, offset);
}

void rig_start_read(struct unit_disk *disk, struct rig_request *request, uint64_t offset)
{
	start(disk, request, BDEV_OP_READ, offset);
}
