#include "vhost/memory.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "vhost/vhost.h"

struct vhost_memory *vhost_memory_clone(const struct vhost_memory *from, unsigned extra)
{
	unsigned count = from ? from->count : 0;
	struct vhost_memory *memory =
		core_alloc_lines(sizeof *memory + (count + extra) * sizeof memory->regions[0]);

	for (unsigned i = 0; memory && i < count; i++) {
		memory->regions[memory->count++] = from->regions[i];
		if (from->regions[i].dma)
			core_dma_get(from->regions[i].dma);
	}
	return memory;
}

/* The number of regions that start at or below `address`. */
static unsigned rank(const struct vhost_memory *memory, uint64_t address)
{
	unsigned low = 0, high = memory->count;

	while (low < high) {
		unsigned middle = (low + high) / 2;

		if (memory->regions[middle].guest_address <= address)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

int vhost_memory_add(struct vhost_memory *memory, const struct vhost_region *region)
{
	uint64_t start = region->guest_address, end = start + region->size;
	unsigned at = rank(memory, start);
	struct vhost_region *regions = memory->regions;

	if (memory->count == VHOST_MAX_REGIONS)
		return core_fail(-ENOSPC,
				 "guest memory has more than %d regions; use fewer, larger ones",
				 VHOST_MAX_REGIONS);
	if (end <= start || region->user_address + region->size < region->user_address ||
	    (at > 0 && start - regions[at - 1].guest_address < regions[at - 1].size) ||
	    (at < memory->count && regions[at].guest_address < end))
		return core_fail(-EINVAL,
				 "guest memory at %#lx of %#lx bytes wraps, or overlaps a region",
				 start, region->size);
	memmove(&regions[at + 1], &regions[at], (memory->count++ - at) * sizeof *regions);
	regions[at] = *region;
	if (region->dma)
		core_dma_get(region->dma);
	return 0;
}

int vhost_memory_remove(struct vhost_memory *memory, uint64_t guest_address, uint64_t size)
{
	unsigned after = rank(memory, guest_address);
	struct vhost_region *region = after ? &memory->regions[after - 1] : NULL;

	if (!region || region->guest_address != guest_address || region->size != size)
		return core_fail(-ENOENT, "guest memory has no region at %#lx of %#lx bytes",
				 guest_address, size);
	core_dma_put(region->dma);
	memmove(region, region + 1, (memory->count-- - after) * sizeof *region);
	return 0;
}

bool vhost_memory_holds(const struct vhost_memory *memory, const struct core_dma_region *dma)
{
	for (unsigned i = 0; memory && i < memory->count; i++)
		if (memory->regions[i].dma == dma)
			return true;
	return false;
}

void vhost_memory_free(struct vhost_memory *memory)
{
	for (unsigned i = 0; memory && i < memory->count; i++)
		core_dma_put(memory->regions[i].dma);
	free(memory);
}

void *vhost_memory_from_user(const struct vhost_memory *memory, uint64_t address, uint64_t size)
{
	for (unsigned i = 0; memory && i < memory->count; i++) {
		const struct vhost_region *region = &memory->regions[i];
		uint64_t offset = address - region->user_address;

		if (offset < region->size && size <= region->size - offset)
			return region->host + offset;
	}
	return NULL;
}

uint64_t vhost_memory_to_guest(const struct vhost_memory *memory, const void *host)
{
	const struct vhost_region *region = memory->regions;

	while ((uintptr_t)host - (uintptr_t)region->host >= region->size)
		region++;
	return region->guest_address + ((const char *)host - region->host);
}

void *vhost_memory_seek(struct vhost_memory_view *view, uint64_t address, uint64_t *size)
{
	if (address - view->guest_address >= view->size) {
		unsigned after = rank(view->memory, address);
		const struct vhost_region *region =
			after ? &view->memory->regions[after - 1] : NULL;

		if (!region || address - region->guest_address >= region->size)
			return NULL;
		view->guest_address = region->guest_address;
		view->size = region->size;
		view->host = region->host;
	}

	uint64_t offset = address - view->guest_address;

	*size = CORE_MIN(*size, view->size - offset);
	return view->host + offset;
}

__attribute__((noinline, cold)) void *vhost_memory_translate_anew(struct vhost_memory_view *view,
								  uint64_t address, uint32_t size)
{
	uint64_t held = size;
	void *host = vhost_memory_seek(view, address, &held);

	return held == size ? host : NULL;
}

bool vhost_memory_read(struct vhost_memory_view *view, uint64_t address, void *to, uint64_t size)
{
	for (uint64_t done = 0, step; done < size; done += step) {
		step = size - done;

		const void *from = vhost_memory_seek(view, address + done, &step);

		if (!from)
			return false;
		memcpy((char *)to + done, from, step);
	}
	return true;
}
