/*
 * A request's chain of descriptors, read into its three parts: a header, data and a status byte.
 * The guest may cut those into buffers anywhere. Each descriptor is read once, and checked as a
 * copy.
 */
#pragma once

#include <linux/virtio_ring.h>
#include <sys/uio.h>

#include "vhost/memory.h"

#define VHOST_CHAIN_HEADER_SIZE 16

enum vhost_chain_direction {
	VHOST_CHAIN_READABLE = 1 << 0,
	VHOST_CHAIN_WRITABLE = 1 << 1,
};

struct vhost_chain {
	/*
	 * It may be in guest memory. NULL for a request that can only be failed: it is too short or
	 * too long, or a buffer is outside guest memory.
	 */
	const void *header;
	uint8_t *status;
	struct iovec *iov; /* the data, with no empty entry */
	struct iovec single;
	uint32_t length; /* of the data */
	uint16_t count;
	uint16_t head;
	uint8_t directions; /* a mask; 0 if there is no data */
	uint32_t written;   /* for its user: how much of the data a success fills */
};

/* A descriptor as it lies in memory. As two words, its fields can be tested together. */
struct vhost_desc {
	uint64_t address;
	uint64_t rest;
};

#define VHOST_DESC_REST(length, flags, next) \
	((uint64_t)(length) | (uint64_t)(flags) << 32 | (uint64_t)(next) << 48)

static inline struct vhost_desc vhost_desc_load(const void *at)
{
	/* An indirect table may lie at any address. */
	typedef uint64_t __attribute__((may_alias, aligned(1))) word;
	const volatile word *words = at;

	return (struct vhost_desc){ words[0], words[1] };
}

/* What one ring's chains are read from, and into. */
struct vhost_chain_reader {
	struct vhost_memory_view view;
	const struct vring_desc *table;
	unsigned table_size;
	struct core_dma_region *lists; /* for each head, room for the longest chain */
};

int vhost_chain_reader_init(struct vhost_chain_reader *reader, unsigned table_size);
void vhost_chain_reader_release(struct vhost_chain_reader *reader);

/* Reads a chain of any shape. Returns NULL, or why it cannot even be failed. */
const char *vhost_chain_read(struct vhost_chain_reader *reader, struct vhost_chain *chain,
			     struct vhost_desc first);

/*
 * Most requests are an indirect table of three: the header, one buffer and the status. The next two
 * functions take that shape with no loop, and leave every other to vhost_chain_read().
 */
static inline const void *vhost_chain_find_table(struct vhost_chain_reader *reader,
						 struct vhost_desc first)
{
	const uint32_t size = 3 * sizeof first;

	if ((first.rest ^ VHOST_DESC_REST(size, VRING_DESC_F_INDIRECT, 0)) << 16)
		return NULL;
	return vhost_memory_translate(&reader->view, first.address, size);
}

static inline bool vhost_chain_read_table(struct vhost_chain_reader *reader,
					  struct vhost_chain *chain, const char *table)
{
	struct vhost_desc header = vhost_desc_load(table);

	if (CORE_UNLIKELY(header.rest !=
				  VHOST_DESC_REST(VHOST_CHAIN_HEADER_SIZE, VRING_DESC_F_NEXT, 1) ||
			  !(chain->header = vhost_memory_translate(&reader->view, header.address,
								   VHOST_CHAIN_HEADER_SIZE))))
		return false;

	struct vhost_desc status = vhost_desc_load(table + 2 * sizeof header);

	if (CORE_UNLIKELY(
		    (status.rest ^ VHOST_DESC_REST(1, VRING_DESC_F_WRITE, 0)) << 16 ||
		    !(chain->status = vhost_memory_translate(&reader->view, status.address, 1))))
		return false;

	struct vhost_desc data = vhost_desc_load(table + sizeof header);
	uint32_t length = data.rest, flags_and_next = data.rest >> 32;

	if (CORE_UNLIKELY((flags_and_next & ~VRING_DESC_F_WRITE) != (VRING_DESC_F_NEXT | 2 << 16) ||
			  length - 1 >= INT32_MAX ||
			  !(chain->single.iov_base =
				    vhost_memory_translate(&reader->view, data.address, length))))
		return false;
	chain->single.iov_len = chain->length = length;
	chain->iov = &chain->single;
	chain->count = 1;
	chain->directions =
		flags_and_next & VRING_DESC_F_WRITE ? VHOST_CHAIN_WRITABLE : VHOST_CHAIN_READABLE;
	return true;
}

/* Copies the first bytes of the data, which is at least so long, and drops them from the chain. */
void vhost_chain_consume(struct vhost_chain *chain, void *to, size_t size);
