/* The descriptor, and what both kinds of encrypted bdev do alike. */
#include "bdev/modules/crypt/rpc.h"

int crypt_rpc_start(const struct control_step *step,
		    int (*fill)(const struct control_step *step, struct bdev *base,
				struct crypt_layer_options *layer))
{
	CRYPT_AUTO_WIPE struct crypt_layer_options layer = { .name = step->name,
							     .base = step->need };
	CORE_CLEANUP(bdev_put_at) struct bdev *base = NULL;
	int rc = bdev_rpc_find(step->need, &base) ?: fill(step, base, &layer);

	bdev_rpc_get_uuid(step->params, layer.uuid);
	return rc < 0 ? core_fail(rc, "bdev %s: %s", step->name, core_error())
		      : crypt_layer_create(&layer);
}

/* It is the base that grows, and the layer follows. */
int crypt_rpc_resize(const struct bdev_info *info, uint64_t size)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *layer = NULL;
	int rc = bdev_rpc_find(info->name, &layer);

	if (rc < 0)
		return rc;

	CORE_CLEANUP(bdev_put_at) struct bdev *base = bdev_get_base(layer);
	struct bdev_info under;

	bdev_get_info(base, &under);
	size += size ? info->base_offset : 0;

	const struct bdev_kind *kind = bdev_rpc_get_kind(under.name, NULL);

	if (!kind || !kind->resize)
		return core_fail(-ENOTSUP,
				 "disk %s: its %s bdev cannot be resized from here; the disk "
				 "follows when that grows",
				 info->name, under.module);
	if (size > INT64_MAX || size % (kind->size_unit ?: under.block_size))
		return core_fail(-EINVAL,
				 "disk %s: with its header of %lu bytes, its size must be a "
				 "multiple of %lu, under 8E",
				 info->name, info->base_offset,
				 kind->size_unit ?: under.block_size);
	return kind->resize(&under, size);
}

const struct control_module bdev_crypt_module = {
	.methods = CONTROL_TABLES(crypt_luks_methods, crypt_spdk_methods),
	.layer = &crypt_luks_option,
	.takeover = &crypt_takeover,
	.stop = crypt_rpc_wipe_keys,
};
