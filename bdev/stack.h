/* What every layer needs: a bdev on top of another, and the forwarding of requests to it. */
#pragma once

#include "bdev/handle.h"
#include "bdev/module.h"

#define STACK_DEPTH 256

struct stack_channel;

struct stack_layer {
	struct bdev_module module;
	size_t channel_size;
	/* On the reactor: the base has done a forwarded request, which the layer now completes. */
	void (*forwarded)(struct stack_channel *channel, struct bdev_io *io, int status);
	/* Optional. On the reactor: let go of the requests that are held on purpose. */
	void (*release)(void *channel);
	/* Optional. Amends the definition, which starts as that of the base. */
	void (*define)(const void *device, struct bdev_definition *definition);
};

/* The start of a layer's device. */
struct stack_device {
	const struct stack_layer *layer;
	struct bdev_handle *base;
	uint64_t offset; /* where the layer's first byte lies on the base */
	uint64_t size;	 /* 0: up to the end of the base, which it then follows */
	uint32_t block_size;
	bool deleting; /* atomic: hold nothing more */
	LIST_HEAD(, stack_channel) channels;
};

struct stack_child {
	struct bdev_io io;
	struct bdev_io *parent;
	struct stack_channel *channel;
};

/* The start of a layer's channel. It is followed by one block of memory, at `block`. */
struct stack_channel {
	struct stack_device *device;
	struct core_reactor *reactor;
	struct bdev_handle_channel base;
	LIST_ENTRY(stack_channel) link;

	/* Owned by the reactor. */
	struct bdev_io *idle;		  /* children, linked through `next` */
	struct bdev_io_queue waiting;	  /* for a child, or for the handle to resume */
	bool direct;			  /* the handle is not quiesced, and needs no copying */
	struct bdev_witnesses *witnesses; /* of the layer's own channel */
	uint8_t *block;
	struct stack_child children[STACK_DEPTH];
	struct stack_child spare; /* for users that are stopping; idle while it has no parent */
};

#define STACK_MODULE(module_name, product_name, submit_function, ...) \
	{ .name = (module_name),                                      \
	  .product = (product_name),                                  \
	  .submit = (submit_function),                                \
	  .open_channel = stack_channel_open,                         \
	  .close_channel = stack_channel_close,                       \
	  .map = stack_map,                                           \
	  .unmap = stack_unmap,                                       \
	  .begin_delete = stack_begin_delete,                         \
	  .destroy = stack_destroy,                                   \
	  .relay_danger = stack_relay_danger,                         \
	  .hurry = stack_hurry,                                       \
	  .get_extent = stack_get_extent,                             \
	  __VA_ARGS__ }

/* Publishes a layer. Takes over `device`, from calloc(), which may be NULL. */
int stack_create(const struct stack_layer *layer, struct stack_device *device, const char *name,
		 const char *base, const uuid_t uuid);
/*
 * Points a layer's handle at `base`, as bdev_handle_set_bdev() does. The layer is then deleted and
 * resized with that bdev, which must hold it as it is, and not be built on it.
 */
int stack_set_base(struct bdev *layer, struct bdev *base, uint64_t timeout_ns);
/* Runs the layer's `release` on every channel. For control calls. */
void stack_release(struct stack_device *device);
int stack_map(void *device, struct core_dma_region *region);
void stack_unmap(void *device, struct core_dma_region *region);
int stack_get_extent(void *device, const char *since, uint64_t offset, struct bdev_extent *extent);
void stack_begin_delete(void *device);
void stack_destroy(void *device);

int stack_channel_open(void *device, struct core_reactor *reactor, void **opened);
void stack_channel_close(void *device, void *opened);
void stack_relay_danger(void *opened, struct bdev_witnesses *witnesses);
void stack_hurry(void *opened);
/* Passes the request to the base. It uses `next`, and leaves `scratch` to the layer. */
void stack_forward(struct stack_channel *channel, struct bdev_io *io);
/* The `submit` of a layer that forwards everything. */
void stack_submit(void *channel, struct bdev_io *io);

static inline bool stack_is_deleting(const struct stack_channel *channel)
{
	return __atomic_load_n(&channel->device->deleting, __ATOMIC_RELAXED);
}
