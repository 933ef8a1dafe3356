/* The split layer: bdevs that are fixed ranges of another, so that one drive serves many guests. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/split/split.h"
#include "bdev/stack.h"

/* SPDK derives the UUIDs of parts in this name space, and a part must keep its UUID on moving. */
UUID_DEFINE(part_name_space, 0x97, 0x6b, 0x89, 0x9e, 0x3e, 0x1e, 0x4d, 0x71, 0xab, 0x69, 0xc2, 0xb0,
	    0x8e, 0x9d, 0xf8, 0xb8);

static void split_forwarded(struct stack_channel *channel, struct bdev_io *io, int status)
{
	bdev_io_complete(io, status);
}

/* The block layer has checked each request against the part's own size. */
static const struct stack_layer split_layer = {
	.module = STACK_MODULE("split", "Split Disk", stack_submit),
	.channel_size = sizeof(struct stack_channel),
	.forwarded = split_forwarded,
};

int bdev_split_name(const char *base, unsigned index, char name[BDEV_NAME_MAX + 1])
{
	if (snprintf(name, BDEV_NAME_MAX + 1, "%sp%u", base, index) > BDEV_NAME_MAX)
		return core_fail(-ENAMETOOLONG,
				 "bdev %.32s...: the names of its parts would be over %d bytes; "
				 "give it a shorter one",
				 base, BDEV_NAME_MAX);
	return 0;
}

static int create_part(const char *base, const struct bdev_info *info, unsigned index,
		       uint64_t size)
{
	struct {
		uuid_t base;
		uint64_t first_block;
		uint64_t block_count;
	} range = { .first_block = index * size / info->block_size,
		    .block_count = size / info->block_size };
	char name[BDEV_NAME_MAX + 1];
	uuid_t uuid;
	int rc = bdev_split_name(base, index, name);

	if (rc < 0)
		return rc;
	uuid_copy(range.base, info->uuid);
	uuid_generate_sha1(uuid, part_name_space, (const char *)&range, sizeof range);

	struct stack_device *device = calloc(1, sizeof *device);

	if (device)
		*device = (struct stack_device){ .offset = index * size, .size = size };
	return stack_create(&split_layer, device, name, base, uuid);
}

int bdev_split_create(const char *base, unsigned count, uint64_t *part_size)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(base);
	struct bdev_info info;

	if (!bdev)
		return core_fail(-ENODEV, "bdev %s does not exist; create it first", base);
	bdev_get_info(bdev, &info);

	uint64_t size = *part_size ?: info.size / info.block_size / count * info.block_size;

	if (size == 0 || size > info.size || size % info.block_size)
		return core_fail(-EINVAL,
				 "bdev %s: its %lu blocks of %u bytes make no parts of %lu bytes; "
				 "give another count or size",
				 base, info.size / info.block_size, info.block_size, size);
	if (count > info.size / size) {
		count = info.size / size;
		core_log(CORE_LOG_WARNING, "bdev %s has room for only %u parts of %lu bytes", base,
			 count, size);
	}
	for (unsigned index = 0; index < count; index++) {
		int rc = create_part(base, &info, index, size);

		if (rc < 0) {
			CORE_AUTO_FREE char *cause = strdup(core_error());

			bdev_split_delete(base, index);
			return core_fail(rc, "%s", cause ?: strerror(-rc));
		}
	}
	*part_size = size;
	return 0;
}

void bdev_split_delete(const char *base, unsigned count)
{
	char name[BDEV_NAME_MAX + 1];

	while (count-- > 0)
		if (bdev_split_name(base, count, name) == 0)
			bdev_delete(name, split_layer.module.name);
}
