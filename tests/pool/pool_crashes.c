/*
 * Runs seeded histories against a model, and then opens what a kill, and a power cut, could have
 * left after each event at the device. Each history after the first starts from a cut of the last.
 * FERRULE_POOL_HISTORIES asks for more than CI has time for.
 *
 * A history is made of *rounds*: requests that run side by side, or one call. Merges, checkpoints,
 * commits and the freeing of clusters go on beside them.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "tests/pool/pool_rig.h"

#define DEVICE_SIZE (16 * CORE_MIB)
#define ROUNDS 40
#define OBJECTS 5 /* volumes and snapshots */
#define REQUESTS 6
#define SIZE_FIRST (CLUSTER + 9 * BLOCK + SECTOR)
#define SIZE_GROWN (2 * CLUSTER + 4 * BLOCK)
#define BASE_SIZE (CLUSTER + 2 * BLOCK + 3 * SECTOR)
#define SECTORS (SIZE_GROWN / SECTOR)
#define BASE_STAMP 1

struct object {
	unsigned id; /* 0: none */
	unsigned snapshot_of;
	uint64_t size;
	uint32_t stamps[SECTORS];
};

/* The pool when a round has ended. */
struct state {
	struct object objects[OBJECTS];
	size_t end;	  /* events until then */
	bool is_call;	  /* it happens whole, or not at all */
	unsigned durable; /* the last round that a power cut can no longer undo */
};

static struct {
	struct sim_device *sim;
	struct bdev *base;
	struct pool *pool;
	uint8_t boot;
	unsigned last_id;
	uint32_t last_stamp;
	struct unit_disk disks[OBJECTS][2]; /* of volumes, on each reactor */
	struct state states[ROUNDS + 1];
	unsigned cuts;
} world;

#define NAME(id) name_of(id, (char[16]){ 0 })

static const char *name_of(unsigned id, char name[16])
{
	snprintf(name, 16, "n%u", id);
	return name;
}

static bool is_volume(const struct object *object)
{
	return object->id && !object->snapshot_of;
}

static void read_stamps(struct unit_disk *disk, uint32_t *stamps)
{
	static char bytes[SIZE_GROWN];

	MUST(unit_disk_do(disk, BDEV_OP_READ, 0, disk->info.size, bytes, 0));
	memset(stamps, 0, SECTORS * sizeof *stamps);
	for (uint64_t at = 0; at < disk->info.size; at += SECTOR)
		stamps[at / SECTOR] = stamp_of(bytes + at, at);
}

/* ---- Making a history ---- */

static void attach(const struct object *object, int slot)
{
	world.disks[slot][0] = rig_attach(world.pool, NAME(object->id), world.base, 0);
	unit_disk_open(&world.disks[slot][1], NAME(object->id), 1);
}

static void detach(int slot)
{
	unit_disk_close(&world.disks[slot][1]);
	rig_detach(&world.disks[slot][0]);
}

static void attach_all(const struct state *state)
{
	for (int slot = 0; slot < OBJECTS; slot++)
		if (is_volume(&state->objects[slot]))
			attach(&state->objects[slot], slot);
}

static void open_all(const struct state *state)
{
	MUST(rig_open_pool(world.sim->bdev, world.boot, &world.pool));
	attach_all(state);
}

static void detach_all(const struct state *state)
{
	for (int slot = 0; slot < OBJECTS; slot++)
		if (is_volume(&state->objects[slot]))
			detach(slot);
}

enum sort { FREE, VOLUME, SNAPSHOT };

/* A slot of this sort, or -1. */
static int choose(const struct state *state, enum sort sort)
{
	for (unsigned i = 0, start = unit_random(OBJECTS); i < OBJECTS; i++) {
		const struct object *object = &state->objects[(start + i) % OBJECTS];

		if (sort == (!object->id ? FREE : object->snapshot_of ? SNAPSHOT : VOLUME))
			return (int)((start + i) % OBJECTS);
	}
	return -1;
}

/* Most ranges are short and crowd at the ends of clusters, so that they meet. */
static void choose_range(uint64_t size, enum bdev_op op, struct bdev_io *io)
{
	uint64_t unit = unit_random(3) ? BLOCK : SECTOR;

	if (unit_random(op == BDEV_OP_WRITE ? 16 : 3) == 0) {
		io->offset = unit_random(2) * CLUSTER;
		io->length = CLUSTER + unit_random(2) * 3 * SECTOR;
	} else {
		io->offset = unit_random(3) * CLUSTER + unit_random(8 * BLOCK / unit) * unit;
		io->offset = (io->offset - CORE_MIN(io->offset, 4 * BLOCK)) % size;
		io->length = (1 + unit_random(unit == BLOCK ? 3 : 12)) * unit;
	}
	io->length = CORE_MIN(io->length, size - io->offset);
}

static void note_request(struct object *object, const struct bdev_io *io, uint32_t stamp)
{
	uint64_t start = io->offset, end = start + io->length;

	if (io->op == BDEV_OP_DISCARD) {
		start = core_align_up(start, BLOCK);
		end -= end % BLOCK;
	}
	for (; start < end; start += SECTOR)
		object->stamps[start / SECTOR] = stamp;
}

static bool overlaps(const struct bdev_io *a, const struct bdev_io *b)
{
	return a->offset < b->offset + b->length && b->offset < a->offset + a->length;
}

/* They share blocks and clusters, but no sector. Returns whether a flush ran beside them. */
static bool run_requests(struct state *state, int slot)
{
	static char buffers[REQUESTS][2 * CLUSTER];
	struct unit_request requests[REQUESTS] = { 0 }, flush = { .io.op = BDEV_OP_FLUSH };
	struct object *object = &state->objects[slot];
	struct iovec iov[REQUESTS];
	bool flushes = unit_random(4) == 0;
	size_t count = 0;

	for (uint64_t tries = 1 + unit_random(REQUESTS); tries > 0; tries--) {
		struct bdev_io *io = &requests[count].io;
		uint64_t kind = unit_random(8);
		bool is_free = true;

		io->op = kind == 0   ? BDEV_OP_DISCARD
			 : kind == 1 ? BDEV_OP_WRITE_ZEROES
				     : BDEV_OP_WRITE;
		choose_range(object->size, io->op, io);
		for (size_t i = 0; i < count; i++)
			is_free &= !overlaps(io, &requests[i].io);
		if (!is_free)
			continue;

		uint32_t stamp = io->op == BDEV_OP_WRITE ? ++world.last_stamp : 0;

		stamp_fill(buffers[count], io->offset, io->length, stamp);
		iov[count] = (struct iovec){ buffers[count], io->length };
		io->iov = &iov[count++];
		io->iov_count = 1;
		note_request(object, io, stamp);
	}
	world.sim->stalled_ops = 1U << BDEV_OP_WRITE; /* so that they meet at the device */
	for (size_t i = 0, flush_at = unit_random(count); i < count; i++) {
		unit_disk_start(&world.disks[slot][unit_random(2)], &requests[i]);
		if (flushes && i == flush_at)
			unit_disk_start(&world.disks[slot][unit_random(2)], &flush);
	}
	world.sim->stalled_ops = 0;
	for (size_t i = 0; i < count; i++)
		MUST(unit_disk_finish(&requests[i]));
	if (flushes)
		MUST(unit_disk_finish(&flush));
	return flushes;
}

static void create(struct state *state, int slot, int parent)
{
	struct object *object = &state->objects[slot];
	struct pool_volume_options options = { .name = NAME(++world.last_id), .size = SIZE_FIRST };
	char parent_name[16];

	*object = (struct object){ 0 };
	if (parent >= 0) {
		*object = state->objects[parent];
		options.parent = name_of(object->id, parent_name);
		options.size = object->size;
	} else if (unit_random(3)) {
		options.base = "base";
		options.base_size = BASE_SIZE;
		note_request(object, &(struct bdev_io){ .length = BASE_SIZE }, BASE_STAMP);
	}
	options.reserve = unit_random(4) == 0;
	object->id = world.last_id;
	object->snapshot_of = 0;
	object->size = options.size;
	MUST(pool_volume_create(world.pool, &options));
	attach(object, slot);
}

static void snapshot(struct state *state, int slot, int volume)
{
	struct object *object = &state->objects[slot];

	*object = state->objects[volume];
	object->snapshot_of = object->id;
	object->id = ++world.last_id;
	MUST(pool_snapshot(world.pool, NAME(object->snapshot_of), NAME(object->id), NULL));
}

static bool roll_back(struct state *state, const struct object *to)
{
	for (int slot = 0; slot < OBJECTS; slot++) {
		struct object *object = &state->objects[slot];

		if (object->id != to->snapshot_of)
			continue;
		detach(slot);
		MUST(pool_rollback(world.pool, NAME(object->id), NAME(to->id)));
		memcpy(object->stamps, to->stamps, sizeof to->stamps);
		object->size = to->size;
		attach(object, slot);
		return true;
	}
	return false;
}

static void delete(struct state *state, int slot)
{
	if (is_volume(&state->objects[slot]))
		detach(slot);
	MUST(pool_volume_delete(world.pool, NAME(state->objects[slot].id)));
	state->objects[slot] = (struct object){ 0 };
}

static bool grow(struct state *state, int slot)
{
	if (state->objects[slot].size == SIZE_GROWN)
		return false;
	MUST(pool_volume_resize(world.pool, NAME(state->objects[slot].id), SIZE_GROWN));
	state->objects[slot].size = world.disks[slot][0].info.size = SIZE_GROWN;
	return true;
}

/* Returns false if the call that it chose cannot be made. Each commits all before it. */
static bool run_call(struct state *state)
{
	int free_slot = choose(state, FREE), volume = choose(state, VOLUME);
	int frozen = choose(state, SNAPSHOT);
	uint64_t kind = volume < 0 ? 0 : unit_random(16);

	if (kind < 3 && free_slot >= 0) {
		create(state, free_slot, unit_random(4) ? frozen : -1);
	} else if (kind < 9 && free_slot >= 0) {
		snapshot(state, free_slot, volume);
	} else if (kind < 12 && frozen >= 0) {
		delete (state, frozen);
	} else if (kind < 13) {
		delete (state, volume);
	} else if (kind < 14) {
		return frozen >= 0 && roll_back(state, &state->objects[frozen]);
	} else if (kind < 15) {
		return grow(state, volume);
	} else {
		/* The server is killed with writes unflushed, and the next one goes on. */
		detach_all(state);
		rig_kill(world.sim, world.pool);
		open_all(state);
	}
	return true;
}

/* Requests run while the pool is on offer. */
static void take_over(struct state *state, int volume)
{
	CORE_AUTO_CLOSE int offer = memfd_create("offer", MFD_CLOEXEC);
	struct pool_options options = { .offer = &offer, .boot = (uuid_t){ world.boot } };

	MUST(pool_offer(world.pool, offer));
	run_requests(state, volume);
	detach_all(state);
	rig_stand_by(world.sim, &world.pool, &options);
	attach_all(state);
	MUST(pool_accept(world.pool));
	pool_proceed(world.pool);
}

static void run_round(unsigned round)
{
	struct state *state = &world.states[round];
	int volume = choose(state - 1, VOLUME);
	uint64_t kind = unit_random(20);

	*state = state[-1];
	state->is_call = (volume < 0 || kind < 7) && run_call(state);
	if (state->is_call) {
		state->durable = round;
	} else if (kind == 7) {
		MUST(pool_flatten(world.pool, NAME(state->objects[volume].id), unit_random(3), NULL,
				  NULL));
	} else if (kind == 8) {
		MUST(unit_disk_do(&world.disks[volume][0], BDEV_OP_FLUSH, 0, 0, NULL, 0));
		state->durable = round;
	} else if (kind == 9 || kind == 10) {
		take_over(state, volume);
	} else if (run_requests(state, volume)) {
		state->durable = round - 1;
	}
	state->end = world.sim->event_count;
	if (unit_random(8) == 0)
		MUST(pool_settle(world.pool));
	if ((volume = choose(state, VOLUME)) >= 0) {
		uint32_t stamps[SECTORS];

		read_stamps(&world.disks[volume][0], stamps);
		CU_ASSERT(memcmp(stamps, state->objects[volume].stamps, sizeof stamps) == 0);
	}
}

/* ---- Judging what a cut left ---- */

/* Each object goes into the slot that it has in either state. */
static void observe(struct bdev *device, uint8_t boot, const struct state *before,
		    const struct state *after, struct state *seen)
{
	CORE_AUTO_FREE struct pool_volume_info *list = NULL;
	struct pool *pool;
	int count;

	*seen = (struct state){ 0 };
	MUST(rig_open_pool(device, boot, &pool));
	MUST(count = pool_list(pool, &list));
	if (unit_random(4) == 0)
		MUST(pool_settle(pool));
	for (int slot = 0; slot < OBJECTS; slot++) {
		const struct object *known =
			&(after->objects[slot].id ? after : before)->objects[slot];
		struct pool_volume_info info;

		if (!known->id || pool_find(pool, NAME(known->id), &info) < 0)
			continue;

		struct unit_disk disk =
			rig_attach(pool, info.name, info.has_base ? world.base : NULL, 0);

		seen->objects[slot].id = known->id;
		seen->objects[slot].snapshot_of = info.is_snapshot ? known->snapshot_of : 0;
		seen->objects[slot].size = info.size;
		read_stamps(&disk, seen->objects[slot].stamps);
		rig_detach(&disk);
		count--;
	}
	CU_ASSERT_EQUAL(count, 0);
	pool_close(pool);
}

/* Whether it has the objects of `last`, and each sector as one of these states had it. */
static bool is_between(const struct state *seen, const struct state *first,
		       const struct state *last)
{
	for (int slot = 0; slot < OBJECTS; slot++) {
		const struct object *found = &seen->objects[slot], *wanted = &last->objects[slot];

		if (found->id != wanted->id || found->size != wanted->size ||
		    found->snapshot_of != wanted->snapshot_of)
			return false;
		for (size_t sector = 0; sector < SECTORS; sector++) {
			const struct state *state = last;

			while (state->objects[slot].stamps[sector] != found->stamps[sector])
				if (state-- == first)
					return false;
		}
	}
	return true;
}

static void judge_cut(struct sim_replay *replay, size_t count, bool loses_power, struct state *seen)
{
	unsigned done = 0;

	while (done < ROUNDS && world.states[done + 1].end <= count)
		done++;

	const struct state *before = &world.states[done], *after = before + (done < ROUNDS);
	const struct state *safe = loses_power ? &world.states[before->durable] : before;

	sim_replay_cut(replay, count, loses_power);
	observe(replay->copy->bdev, world.boot + loses_power, before, after, seen);
	world.cuts++;
	if (after->is_call ? is_between(seen, safe, before) || is_between(seen, after, after)
			   : is_between(seen, safe, after))
		return;
	fprintf(stderr, "a %s after event %zu, in round %u, left what no state allows\n",
		loses_power ? "power cut" : "kill", count, done + 1);
	abort();
}

/* A cut is made only where the next event changes what it could leave. */
static bool matters(const struct sim_event *event, bool loses_power)
{
	if (event->request->op == BDEV_OP_FLUSH)
		return loses_power && event->kind == SIM_ENDED;
	return !loses_power || event->kind == SIM_SENT;
}

static void run_history(struct sim_device *copy)
{
	static struct state seen, next_start;
	CORE_AUTO_FREE uint8_t *next_bytes = malloc(DEVICE_SIZE);
	struct sim_replay replay = { .source = world.sim, .copy = copy };

	sim_start_log(copy);
	memcpy(copy->bytes, world.sim->bytes, DEVICE_SIZE);
	sim_start_log(world.sim);
	open_all(&world.states[0]);
	for (unsigned round = 1; round <= ROUNDS; round++)
		run_round(round);
	detach_all(&world.states[ROUNDS]);
	pool_close(world.pool);

	size_t total = world.sim->event_count, chosen = total - unit_random(total / 4);

	for (size_t count = 0; count <= total; count++) {
		for (int loses_power = 0; loses_power <= 1; loses_power++)
			if (count == total || matters(&world.sim->events[count], loses_power))
				judge_cut(&replay, count, loses_power, &seen);
		if (count == chosen) {
			judge_cut(&replay, count, true, &next_start);
			sim_replay_undo_use(&replay);
			memcpy(next_bytes, copy->bytes, DEVICE_SIZE);
		}
	}
	memcpy(world.sim->bytes, next_bytes, DEVICE_SIZE);
	world.states[0] = next_start;
	world.boot = world.boot % 200 + 2;
}

UNIT_TEST(test_no_kill_or_power_cut_loses_or_leaks_data)
{
	unsigned long histories = strtoul(getenv("FERRULE_POOL_HISTORIES") ?: "2", NULL, 10);
	struct sim_device *copy = sim_create("copy", DEVICE_SIZE, 0);

	world.sim = sim_create("device", DEVICE_SIZE, 0);
	world.base = rig_make_base("base", BASE_SIZE, world.last_stamp = BASE_STAMP);
	world.boot = 1;
	MUST(pool_format(world.sim->bdev, "test", NULL));
	while (histories-- > 0)
		run_history(copy);
	printf("%u cuts ", world.cuts);
	rig_delete_base(world.base);
	sim_destroy(world.sim);
	sim_destroy(copy);
}
