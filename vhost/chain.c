#include "vhost/chain.h"

#include <string.h>

#include "vhost/vhost.h"

/* A head's buffers. The odd size keeps the lists from all starting in one set of the cache. */
struct list {
	_Alignas(
		CORE_CACHE_LINE) uint8_t header[VHOST_CHAIN_HEADER_SIZE]; /* if it came in pieces */
	struct iovec iov[VHOST_MAX_SEGMENTS];
};

struct walk {
	struct iovec *iov;
	unsigned count;
	uint64_t readable_bytes;
	uint64_t writable_bytes;
	bool stray;	 /* a buffer is outside guest memory */
	bool ends_stray; /* the last one is */
};

int vhost_chain_reader_init(struct vhost_chain_reader *reader, unsigned table_size)
{
	reader->table_size = table_size;
	return core_dma_reserve(table_size * sizeof(struct list), &reader->lists);
}

void vhost_chain_reader_release(struct vhost_chain_reader *reader)
{
	core_dma_put(reader->lists);
}

/* Adds a buffer, in one piece for each region that it spans. */
static const char *add_buffer(struct vhost_memory_view *view, struct walk *walk, uint64_t address,
			      uint32_t length, bool writable)
{
	if (writable)
		walk->writable_bytes += length;
	else if (walk->writable_bytes == 0)
		walk->readable_bytes += length;
	else
		return "a request has a readable buffer after a writable one";

	for (uint64_t done = 0, step; done < length; done += step) {
		step = length - done;

		void *base = vhost_memory_seek(view, address + done, &step);

		walk->ends_stray = !base;
		if (!base) {
			walk->stray = true;
			break;
		}
		if (walk->count == VHOST_MAX_SEGMENTS)
			return "a request has too many buffers";
		walk->iov[walk->count++] = (struct iovec){ base, step };
	}
	return NULL;
}

static bool load_indirect(struct vhost_memory_view *view, uint64_t address, struct vhost_desc *desc)
{
	const void *at = vhost_memory_translate(view, address, sizeof *desc);

	if (at)
		*desc = vhost_desc_load(at);
	return at || vhost_memory_read(view, address, desc, sizeof *desc);
}

static const char *follow(struct vhost_chain_reader *reader, struct walk *walk,
			  struct vhost_desc desc)
{
	uint32_t table_size = reader->table_size;
	bool indirect = false;
	uint64_t table = 0;

	/* Room for a table and a few empty buffers, beyond those that add_buffer() allows. */
	for (unsigned steps = 0; steps < VHOST_MAX_SEGMENTS + 8; steps++) {
		uint32_t length = desc.rest, next = desc.rest >> 48;
		uint16_t flags = desc.rest >> 32;

		if (flags & VRING_DESC_F_INDIRECT) {
			if (indirect || flags & VRING_DESC_F_NEXT || length % sizeof desc ||
			    desc.address + length < desc.address)
				return "an indirect table is malformed";
			indirect = true;
			table = desc.address;
			table_size = length / sizeof desc;
			next = 0;
		} else {
			const char *fault = add_buffer(&reader->view, walk, desc.address, length,
						       flags & VRING_DESC_F_WRITE);

			if (fault || !(flags & VRING_DESC_F_NEXT))
				return fault;
		}
		if (next >= table_size)
			return "a descriptor's index is outside its table";
		if (!indirect)
			desc = vhost_desc_load(&reader->table[next]);
		else if (!load_indirect(&reader->view, table + next * sizeof desc, &desc))
			return "an indirect table is outside guest memory";
	}
	return "a request's descriptors loop, or are too many";
}

void vhost_chain_consume(struct vhost_chain *chain, void *to, size_t size)
{
	for (size_t done = 0, step; done < size; done += step) {
		struct iovec *iov = chain->iov;

		step = CORE_MIN(size - done, iov->iov_len);
		memcpy((char *)to + done, iov->iov_base, step);
		*iov = (struct iovec){ (char *)iov->iov_base + step, iov->iov_len - step };
		if (iov->iov_len == 0) {
			chain->iov++;
			chain->count--;
		}
	}
}

const char *vhost_chain_read(struct vhost_chain_reader *reader, struct vhost_chain *chain,
			     struct vhost_desc first)
{
	struct list *list = (struct list *)reader->lists->addr + chain->head;
	struct walk walk = { .iov = list->iov };
	const char *fault = follow(reader, &walk, first);

	if (fault)
		return fault;
	if (walk.writable_bytes == 0 || walk.ends_stray)
		return "a request has no status byte in guest memory";

	struct iovec *last = &walk.iov[walk.count - 1];
	uint64_t readable = walk.readable_bytes - VHOST_CHAIN_HEADER_SIZE,
		 writable = walk.writable_bytes - 1;

	chain->status = (uint8_t *)last->iov_base + --last->iov_len;
	chain->iov = walk.iov;
	chain->count = walk.count - (last->iov_len == 0);
	if (walk.stray || walk.readable_bytes < VHOST_CHAIN_HEADER_SIZE ||
	    readable + writable >= UINT32_MAX) {
		chain->header = NULL;
		chain->length = 0;
		return NULL;
	}
	chain->length = readable + writable;
	chain->directions =
		(readable ? VHOST_CHAIN_READABLE : 0) | (writable ? VHOST_CHAIN_WRITABLE : 0);
	if (chain->iov->iov_len == VHOST_CHAIN_HEADER_SIZE) {
		chain->header = chain->iov++->iov_base;
		chain->count--;
	} else {
		vhost_chain_consume(chain, list->header, sizeof list->header);
		chain->header = list->header;
	}
	return NULL;
}
