/* The null disk: it keeps nothing, and so shows what the server itself costs. */
#include <errno.h>

#include "bdev/modules/memory/internal.h"

static void null_submit(void *channel, struct bdev_io *io)
{
	bdev_io_complete(io, 0);
}

static void null_destroy(void *device)
{
}

static const struct bdev_module null_module = {
	.name = "null",
	.product = "Null disk",
	.keeps_nothing = true,
	.submit = null_submit,
	.destroy = null_destroy,
};

int bdev_memory_describe(const struct bdev_memory_options *options, struct bdev_info *info)
{
	*info = (struct bdev_info){
		.name = options->name,
		.block_size = options->block_size,
		.physical_block_size = options->physical_block_size,
		.optimal_io_size = options->optimal_io_size,
		.numa_node = options->numa_node,
	};
	uuid_copy(info->uuid, options->uuid);
	if (__builtin_mul_overflow(options->num_blocks, options->block_size, &info->size) ||
	    info->size == 0)
		return core_fail(
			-EINVAL,
			"bdev %s: %lu blocks of %u bytes make no disk; give a size above 0 and "
			"below 8 EiB",
			options->name, options->num_blocks, options->block_size);
	return 0;
}

int bdev_null_create(const struct bdev_memory_options *options)
{
	struct bdev_definition definition = { .module = &null_module, .limits.native_fua = true };
	int rc = bdev_memory_describe(options, &definition.info);

	return rc < 0 ? rc : bdev_register(&definition);
}

static int grow(struct bdev *bdev, void *device, void *arg)
{
	uint64_t size = *(uint64_t *)arg;
	struct bdev_info info;

	bdev_get_info(bdev, &info);
	if (size < info.size || size > INT64_MAX || size % info.block_size)
		return core_fail(
			-EINVAL,
			"bdev %s: cannot resize to %lu bytes; give whole blocks, from its %lu "
			"bytes up to 8 EiB",
			info.name, size, info.size);
	bdev_resize(bdev, size);
	return 0;
}

int bdev_null_resize(const char *name, uint64_t size)
{
	return bdev_control(name, &null_module, grow, &size);
}
