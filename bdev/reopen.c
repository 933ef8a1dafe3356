#include "bdev/reopen.h"

#include "bdev/layer.h"

#define LOOK_NS CORE_SEC
#define REOPENING (-1) /* in place of a count of pins */

struct bdev *bdev_image_find(struct bdev *bdev)
{
	CORE_CLEANUP(bdev_put_at) struct bdev *bottom = bdev_get_bottom(bdev);

	return bottom->reopen ? bdev_get(bottom) : NULL;
}

struct bdev_image_id bdev_image_get_id(const struct bdev *image)
{
	return image->image_id;
}

enum bdev_image_state bdev_image_look(struct bdev *image, uint64_t since_ns)
{
	struct bdev_health health;

	if (!bdev_check_one(image, since_ns, since_ns + LOOK_NS))
		return BDEV_IMAGE_SILENT;
	bdev_get_health(image, &health);
	/* While this server was shut out, another may have changed anything. */
	if (health.troubles & (1U << BDEV_TROUBLE_REPLACED | 1U << BDEV_TROUBLE_FENCED))
		return BDEV_IMAGE_REPLACED;
	if (health.troubles & 1U << BDEV_TROUBLE_DELETED)
		return BDEV_IMAGE_GONE;
	return health.troubles & 1U << BDEV_TROUBLE_TRUNCATED ? BDEV_IMAGE_TRUNCATED
							      : BDEV_IMAGE_INTACT;
}

bool bdev_image_is_cut(struct bdev *image)
{
	struct bdev_health health;

	bdev_get_health(image, &health);
	return health.troubles & (1U << BDEV_TROUBLE_TRUNCATED | 1U << BDEV_TROUBLE_FENCED);
}

bool bdev_image_was_fenced(const struct bdev *image)
{
	return image->was_fenced;
}

bool bdev_image_has_moved(const struct bdev *image)
{
	return image->moved;
}

bool bdev_image_pin(struct bdev *image)
{
	int pins = image->pins;

	while (pins != REOPENING && !atomic_compare_exchange_weak(&image->pins, &pins, pins + 1))
		continue;
	image->was_fenced = false;
	return pins != REOPENING;
}

void bdev_image_unpin(struct bdev *image)
{
	image->pins--;
}

bool bdev_image_reopen(struct bdev *image)
{
	int pins = 0;

	if (atomic_compare_exchange_strong(&image->pins, &pins, REOPENING))
		image->reopen(image->name, image->info.serial);
	return pins <= 0;
}

bool bdev_image_is_reopening(const struct bdev *image)
{
	return image->pins == REOPENING;
}
