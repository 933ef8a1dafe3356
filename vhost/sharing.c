#include "vhost/sharing.h"

#include <stdio.h>
#include <stdlib.h>

/*
 * With share=off QEMU passes the memory's file all the same, and the guest writes to a private
 * copy. Only the front end's own mappings show that, and only its user or root may read them.
 */
static bool is_mapped_privately(pid_t front_end, uint64_t address)
{
	CORE_AUTO_FREE char *line = NULL;
	bool private = false;
	size_t room = 0;
	char path[32];

	snprintf(path, sizeof path, "/proc/%d/maps", front_end);

	FILE *maps = fopen(path, "re");

	if (!maps)
		return false;
	/* Each line starts as "7f3c00000000-7f3c08000000 rw-p". */
	while (!private && getline(&line, &room, maps) > 0) {
		char *rest;
		uint64_t start = strtoull(line, &rest, 16), end = strtoull(rest + 1, &rest, 16);

		private = start <= address && address < end && rest[4] == 'p';
	}
	fclose(maps);
	return private;
}

void vhost_sharing_check(const struct vhost_device *device, const struct vhost_vring *ring)
{
	uint64_t address = ring->addresses.avail;

	if (!ring->has_addresses || (vhost_memory_from_user(device->memory, address, 1) &&
				     !is_mapped_privately(device->front_end, address)))
		return;
	if (core_ratelimit_pass(device->log_limit))
		core_log(CORE_LOG_ERROR,
			 "disk %s: the guest's memory is not shared, so it cannot use the disk; "
			 "give "
			 "QEMU -object memory-backend-memfd,id=mem,size=SIZE,share=on -machine "
			 "memory-backend=mem, or libvirt a <memoryBacking> with <source "
			 "type='memfd'/> and <access mode='shared'/>",
			 device->disk->name);
}
