/* Allocating I/O addresses. An IOMMU may have too few bits for them to equal our own. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "nvme/iommu.h"

static int insert(struct nvme_iova_space *space, size_t at, uint64_t start, uint64_t end)
{
	struct nvme_iova_range *ranges =
		reallocarray(space->ranges, space->count + 1, sizeof(*ranges));

	if (!ranges)
		return -ENOMEM;
	memmove(ranges + at + 1, ranges + at, (space->count++ - at) * sizeof(*ranges));
	ranges[at] = (struct nvme_iova_range){ start, end };
	space->ranges = ranges;
	return 0;
}

/* Drops empty ranges, and joins those that touch. */
static void tidy(struct nvme_iova_space *space)
{
	size_t kept = 0;

	for (size_t i = 0; i < space->count; i++) {
		struct nvme_iova_range range = space->ranges[i];

		if (kept > 0 && space->ranges[kept - 1].end == range.start)
			space->ranges[kept - 1].end = range.end;
		else if (range.start < range.end)
			space->ranges[kept++] = range;
	}
	space->count = kept;
}

int nvme_iova_give(struct nvme_iova_space *space, uint64_t start, uint64_t size)
{
	size_t at = 0;
	int rc;

	while (at < space->count && space->ranges[at].start < start)
		at++;
	if ((rc = insert(space, at, start, start + size)) == 0)
		tidy(space);
	return rc;
}

int nvme_iova_take(struct nvme_iova_space *space, uint64_t size, uint64_t like, uint64_t *start)
{
	const uint64_t pages[] = { CORE_GIB, 2 * CORE_MIB, core_page_size() };

	for (const uint64_t *page = pages; page < pages + CORE_ARRAY_SIZE(pages); page++) {
		for (size_t i = 0; i < space->count && *page <= size; i++) {
			struct nvme_iova_range range = space->ranges[i];
			uint64_t skip = (like - range.start) & (*page - 1);

			if (skip + size > range.end - range.start)
				continue;
			*start = range.start + skip;
			if (insert(space, i + 1, *start + size, range.end) < 0)
				return -ENOMEM;
			space->ranges[i].end = *start;
			tidy(space);
			return 0;
		}
	}
	return -ENOSPC;
}
