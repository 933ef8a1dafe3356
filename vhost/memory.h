/* Guest memory: a table of regions, and translation of the guest's addresses into ours. */
#pragma once

#include "core/core.h"

struct vhost_region {
	uint64_t guest_address;
	uint64_t size;
	char *host;
	uint64_t user_address;
	struct core_dma_region *dma; /* a reference; NULL on plain memory */
};

/* Sorted by guest address, with no overlap. A table never changes once a reactor has it. */
struct vhost_memory {
	unsigned count;
	struct vhost_region regions[];
};

/* One thread's way into a table. It remembers the last region, where the next address mostly is. */
struct vhost_memory_view {
	uint64_t guest_address;
	uint64_t size;
	char *host;
	const struct vhost_memory *memory;
};

/* Returns a table with the regions of `from` (NULL: none) and room for `extra` more, or NULL. */
struct vhost_memory *vhost_memory_clone(const struct vhost_memory *from, unsigned extra);
/* Takes a reference to the region's memory, unless it overlaps another or wraps around. */
int vhost_memory_add(struct vhost_memory *memory, const struct vhost_region *region);
int vhost_memory_remove(struct vhost_memory *memory, uint64_t guest_address, uint64_t size);
bool vhost_memory_holds(const struct vhost_memory *memory, const struct core_dma_region *dma);
/* Accepts NULL. */
void vhost_memory_free(struct vhost_memory *memory);

/* Translates a range of the front end's own addresses. NULL unless one region holds it all. */
void *vhost_memory_from_user(const struct vhost_memory *memory, uint64_t address, uint64_t size);
/* The guest's address of a byte that was translated through this table. */
uint64_t vhost_memory_to_guest(const struct vhost_memory *memory, const void *host);

/* Translates `address`, and cuts *size to what its region holds. NULL if no region has it. */
void *vhost_memory_seek(struct vhost_memory_view *view, uint64_t address, uint64_t *size);
/* Copies out of guest memory, across regions. False if a byte is in none. */
bool vhost_memory_read(struct vhost_memory_view *view, uint64_t address, void *to, uint64_t size);

/* vhost_memory_translate() when the last region will not do. */
void *vhost_memory_translate_anew(struct vhost_memory_view *view, uint64_t address, uint32_t size);

/* Translates a range. NULL unless one region holds it all. */
static inline void *vhost_memory_translate(struct vhost_memory_view *view, uint64_t address,
					   uint32_t size)
{
	uint64_t offset = address - view->guest_address;

	if (CORE_UNLIKELY(offset >= view->size || offset + size > view->size))
		return vhost_memory_translate_anew(view, address, size);

	char *host = view->host + offset;

	if (!host)
		__builtin_unreachable(); /* spares callers their test for NULL on this path */
	return host;
}
