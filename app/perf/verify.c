/*
 * The verify pattern. Every sector written names its offset, this run and a generation, so a stale,
 * misplaced or damaged one shows. No two requests in flight overlap, since either could win, and no
 * write is overwritten before it has been read back.
 */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "app/perf/perf.h"

#define SECTOR 512
#define SECTOR_WORDS (SECTOR / sizeof(uint64_t))
/* Bounds the table. The places are spread over the whole range all the same. */
#define PLACES_MAX (1U << 22)
/* A prime, so that multiples of it visit each unit of the range once. */
#define STRIDE 2654435761ULL

struct place {
	uint32_t generation : 30;
	uint32_t busy : 1;
	uint32_t unread : 1;
};

struct perf_verifier {
	const struct perf_options *options;
	uint64_t base, units, random;
	uint32_t run; /* tells this run's data from an earlier one's, whatever the seed */
	struct place *places;
	uint32_t capacity, used, swept;
	uint32_t in_flight;
	uint32_t slot_place[];
};

struct perf_verifier *perf_verifier_create(const struct perf_options *options, uint64_t base,
					   uint64_t units, uint64_t seed)
{
	uint32_t capacity = CORE_MIN(units, PLACES_MAX);
	struct place *places = calloc(capacity, sizeof(*places));
	struct perf_verifier *verifier =
		core_alloc_lines(sizeof(*verifier) + options->shape.depth * sizeof(uint32_t));

	if (!places || !verifier) {
		free(places);
		free(verifier);
		return NULL;
	}
	*verifier = (struct perf_verifier){
		.options = options,
		.base = base,
		.units = units - (units % STRIDE == 0),
		.random = seed,
		.run = (uint32_t)core_clock(),
		.places = places,
		.capacity = capacity,
	};
	return verifier;
}

void perf_verifier_destroy(struct perf_verifier *verifier)
{
	if (verifier)
		free(verifier->places);
	free(verifier);
}

static void stamp_sector(const struct perf_verifier *verifier, uint64_t offset, uint32_t generation,
			 uint64_t *words)
{
	words[0] = offset;
	words[1] = (uint64_t)verifier->run << 32 | generation;
	uint64_t step = (offset * STRIDE + words[1]) * 0x9e3779b97f4a7c15ULL | 1;

	for (unsigned i = 2; i < SECTOR_WORDS; i++)
		words[i] = step * i;
}

static void begin(struct perf_verifier *verifier, unsigned slot, uint32_t index, bool write,
		  struct perf_request *request, char *buffer)
{
	struct place *place = &verifier->places[index];
	uint32_t size = verifier->options->shape.io_size;

	verifier->slot_place[slot] = index;
	verifier->in_flight++;
	place->busy = true;
	place->unread = write;
	place->generation += write;
	request->write = write;
	request->offset = verifier->base + index * STRIDE % verifier->units * size;
	if (!write) {
		/* Or a read that moved no data could pass on what the slot held before. */
		memset(buffer, 0xee, size);
		return;
	}
	for (uint32_t at = 0; at < size; at += SECTOR)
		stamp_sector(verifier, request->offset + at, place->generation,
			     (uint64_t *)(buffer + at));
}

void perf_verifier_choose(struct perf_verifier *verifier, unsigned slot,
			  struct perf_request *request, void *buffer)
{
	bool write = perf_random_below(&verifier->random, 100) >= verifier->options->read_percent;
	bool grow = write && verifier->used < verifier->capacity &&
		    perf_random_below(&verifier->random, 2);

	if (grow || verifier->in_flight == verifier->used) {
		begin(verifier, slot, verifier->used++, true, request, buffer);
		return;
	}
	uint32_t index = perf_random_below(&verifier->random, verifier->used);

	while (verifier->places[index].busy)
		index = (index + 1) % verifier->used;
	begin(verifier, slot, index, write && !verifier->places[index].unread, request, buffer);
}

bool perf_verifier_sweep(struct perf_verifier *verifier, unsigned slot,
			 struct perf_request *request, void *buffer)
{
	if (verifier->swept == verifier->used)
		return false;
	begin(verifier, slot, verifier->swept++, false, request, buffer);
	return true;
}

static int explain(uint64_t offset, const uint64_t *found, const uint64_t *expected)
{
	const uint8_t *is = (const uint8_t *)found, *was = (const uint8_t *)expected;
	bool ours = found[1] >> 32 == expected[1] >> 32 && found[2] != expected[2];
	unsigned byte = 0;

	if (ours && found[0] != offset)
		return core_fail(-EILSEQ,
				 "verification failed at byte %" PRIu64
				 ": it holds the data written to byte %" PRIu64,
				 offset, found[0]);
	if (ours && found[1] != expected[1])
		return core_fail(-EILSEQ,
				 "verification failed at byte %" PRIu64
				 ": it holds the data of write %u to it, not of write %u",
				 offset, (uint32_t)found[1], (uint32_t)expected[1]);
	while (byte < SECTOR - 1 && is[byte] == was[byte])
		byte++;
	return core_fail(-EILSEQ,
			 "verification failed at byte %" PRIu64 ": wrote 0x%02x, read 0x%02x",
			 offset + byte, was[byte], is[byte]);
}

int perf_verifier_complete(struct perf_verifier *verifier, unsigned slot,
			   const struct perf_request *request, const void *buffer)
{
	struct place *place = &verifier->places[verifier->slot_place[slot]];

	place->busy = false;
	verifier->in_flight--;
	if (request->write)
		return 0;
	for (uint32_t at = 0; at < verifier->options->shape.io_size; at += SECTOR) {
		const uint64_t *found = (const uint64_t *)((const char *)buffer + at);
		uint64_t expected[SECTOR_WORDS];

		stamp_sector(verifier, request->offset + at, place->generation, expected);
		if (memcmp(found, expected, SECTOR) != 0)
			return explain(request->offset + at, found, expected);
	}
	return 0;
}
