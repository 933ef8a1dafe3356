/*
 * An *image* is a bdev that was opened by a path, which may come to name other storage. A guest
 * that runs on it *pins* it, and only one that nobody pins is opened again. For control threads.
 */
#pragma once

#include "bdev/bdev.h"

/* Digests, which are 0 only for no image. */
struct bdev_image_id {
	uint32_t path;
	uint64_t identity; /* of what was there; it is odd */
};

/* Returns a reference to the bdev under all the layers, if that is an image; or NULL. */
struct bdev *bdev_image_find(struct bdev *bdev);
struct bdev_image_id bdev_image_get_id(const struct bdev *image);

enum bdev_image_state {
	BDEV_IMAGE_INTACT,
	BDEV_IMAGE_TRUNCATED,
	BDEV_IMAGE_REPLACED,
	BDEV_IMAGE_GONE,
	BDEV_IMAGE_SILENT, /* its storage has yet to answer */
};

/* As it has been seen after `since_ns`. It waits until a second after that at most. */
enum bdev_image_state bdev_image_look(struct bdev *image, uint64_t since_ns);
/* Whether it was truncated or fenced when last seen, whatever is at its path. */
bool bdev_image_is_cut(struct bdev *image);
/* Whether its storage had shut out an earlier server of this host. The first pin ends that. */
bool bdev_image_was_fenced(const struct bdev *image);

/* Whether its users have gone on to a copy. */
bool bdev_image_has_moved(const struct bdev *image);

/* Returns false if the image is being opened again. */
bool bdev_image_pin(struct bdev *image);
void bdev_image_unpin(struct bdev *image);
/*
 * Has the image and its layers deleted and made again from the path, soon. Returns false, and does
 * nothing, while it is pinned.
 */
bool bdev_image_reopen(struct bdev *image);
bool bdev_image_is_reopening(const struct bdev *image);
