#include "vhost/blk.h"

#include <linux/virtio_config.h>
#include <string.h>

#include "vhost/protocol.h"
#include "vhost/vhost.h"

/* Sectors are 512 bytes, whatever the block size. */
#define SECTOR_SHIFT 9
/* With the header and status, this fits QEMU's default ring even without indirect descriptors. */
#define ADVISED_SEGMENTS 126
#define MAX_RANGE_SECTORS (CORE_GIB >> SECTOR_SHIFT)

/* No CONFIG_WCE: a restarted server would not know that the guest had stopped flushing. */
uint64_t vhost_blk_features(bool read_only)
{
	uint64_t changes = VHOST_BIT(VIRTIO_BLK_F_DISCARD) | VHOST_BIT(VIRTIO_BLK_F_WRITE_ZEROES);

	return VHOST_BIT(VIRTIO_F_VERSION_1) | VHOST_BIT(VIRTIO_F_ANY_LAYOUT) |
	       VHOST_BIT(VIRTIO_RING_F_INDIRECT_DESC) | VHOST_BIT(VIRTIO_RING_F_EVENT_IDX) |
	       VHOST_BIT(VIRTIO_BLK_F_SEG_MAX) | VHOST_BIT(VIRTIO_BLK_F_BLK_SIZE) |
	       VHOST_BIT(VIRTIO_BLK_F_TOPOLOGY) | VHOST_BIT(VIRTIO_BLK_F_FLUSH) |
	       VHOST_BIT(VIRTIO_BLK_F_MQ) | (read_only ? VHOST_BIT(VIRTIO_BLK_F_RO) : changes);
}

void vhost_blk_describe(const struct bdev_info *info, struct virtio_blk_config *config)
{
	uint32_t blocks_in_physical = info->physical_block_size / info->block_size;

	*config = (struct virtio_blk_config){
		.capacity = info->size >> SECTOR_SHIFT,
		.seg_max = ADVISED_SEGMENTS,
		.blk_size = info->block_size,
		.physical_block_exp = __builtin_ctz(blocks_in_physical),
		.min_io_size = CORE_MIN(blocks_in_physical, 1U << 15),
		.opt_io_size = info->optimal_io_size / info->block_size,
		.wce = 1,
		.num_queues = VHOST_MAX_QUEUES,
		.max_discard_sectors = MAX_RANGE_SECTORS,
		.max_discard_seg = 1,
		.discard_sector_alignment =
			CORE_MAX(info->discard_granularity, info->block_size) >> SECTOR_SHIFT,
		.max_write_zeroes_sectors = MAX_RANGE_SECTORS,
		.max_write_zeroes_seg = 1,
		.write_zeroes_may_unmap = 1,
	};
}

__attribute__((noinline)) static void gather(struct vhost_chain *chain, char *to, size_t size)
{
	while (size > 0) {
		struct iovec *iov = chain->iov;
		size_t step = CORE_MIN(size, iov->iov_len);

		memcpy(to, iov->iov_base, step);
		to += step;
		size -= step;
		*iov = (struct iovec){ (char *)iov->iov_base + step, iov->iov_len - step };
		if (iov->iov_len == 0) {
			chain->iov++;
			chain->count--;
		}
	}
}

/* Copies the chain's next readable bytes, however they are cut, and drops them from it. */
static inline bool consume(struct vhost_chain *chain, void *to, size_t size)
{
	if (chain->readable_bytes < size)
		return false;
	chain->readable_bytes -= size;
	if (CORE_LIKELY(chain->iov->iov_len == size)) {
		memcpy(to, chain->iov++->iov_base, size);
		chain->count--;
	} else {
		gather(chain, to, size);
	}
	/* The compiler may not go back to guest memory for what it has just copied. */
	__asm__ volatile("" : : "r"(to) : "memory");
	return true;
}

static bool set_range(struct bdev_io *io, uint64_t sector, uint64_t length)
{
	io->offset = sector << SECTOR_SHIFT;
	io->length = length;
	return io->offset >> SECTOR_SHIFT == sector;
}

static int parse_transfer(struct vhost_blk_request *request, const struct vhost_blk_policy *policy,
			  bool write, uint64_t sector)
{
	const struct vhost_chain *chain = &request->chain;
	uint64_t length = write ? chain->readable_bytes : chain->writable_bytes;
	struct bdev_io *io = &request->io;

	if (!set_range(io, sector, length) || length >= UINT32_MAX ||
	    (write ? chain->writable_bytes || policy->read_only : chain->readable_bytes))
		return VIRTIO_BLK_S_IOERR;
	io->op = write ? BDEV_OP_WRITE : BDEV_OP_READ;
	io->flags = policy->buffer_flags | (write ? policy->change_flags : 0);
	io->iov = chain->iov;
	io->iov_count = chain->count;
	request->written = write ? 0 : length;
	return VHOST_BLK_SUBMIT;
}

static int parse_range(struct vhost_blk_request *request, const struct vhost_blk_policy *policy,
		       enum bdev_op op)
{
	uint32_t known = op == BDEV_OP_WRITE_ZEROES ? VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP : 0;
	struct virtio_blk_discard_write_zeroes range;
	struct bdev_io *io = &request->io;

	if (policy->read_only || !consume(&request->chain, &range, sizeof range))
		return VIRTIO_BLK_S_IOERR;
	if (range.flags & ~known || request->chain.readable_bytes > 0)
		return VIRTIO_BLK_S_UNSUPP;
	if (range.num_sectors > MAX_RANGE_SECTORS ||
	    !set_range(io, range.sector, (uint64_t)range.num_sectors << SECTOR_SHIFT))
		return VIRTIO_BLK_S_IOERR;
	io->op = op;
	io->flags = policy->change_flags | (range.flags ? BDEV_IO_UNMAP : 0);
	io->iov_count = 0;
	return VHOST_BLK_SUBMIT;
}

static int parse_flush(struct bdev_io *io)
{
	io->op = BDEV_OP_FLUSH;
	io->flags = io->iov_count = 0;
	io->offset = io->length = 0;
	return VHOST_BLK_SUBMIT;
}

static int give_serial(struct vhost_blk_request *request, const struct vhost_blk_policy *policy)
{
	struct vhost_chain *chain = &request->chain;

	if (chain->readable_bytes > 0)
		return VIRTIO_BLK_S_IOERR;
	for (unsigned i = 0; i < chain->count; i++) {
		size_t step =
			CORE_MIN(chain->iov[i].iov_len, sizeof policy->serial - request->written);

		memcpy(chain->iov[i].iov_base, policy->serial + request->written, step);
		request->written += step;
	}
	return VIRTIO_BLK_S_OK;
}

int vhost_blk_parse(struct vhost_blk_request *request, const struct vhost_blk_policy *policy)
{
	struct vhost_chain *chain = &request->chain;
	struct iovec *last = &chain->iov[chain->count - 1];
	struct virtio_blk_outhdr header;

	/* Once the status and header are cut off, the chain is the data. */
	request->status = (uint8_t *)last->iov_base + --last->iov_len;
	request->written = 0;
	chain->writable_bytes--;
	chain->count -= last->iov_len == 0;
	if (chain->stray || !consume(chain, &header, sizeof header))
		return VIRTIO_BLK_S_IOERR;
	if (CORE_LIKELY(header.type <= VIRTIO_BLK_T_OUT))
		return parse_transfer(request, policy, header.type == VIRTIO_BLK_T_OUT,
				      header.sector);

	switch (header.type) {
	case VIRTIO_BLK_T_FLUSH:
		return parse_flush(&request->io);
	case VIRTIO_BLK_T_DISCARD:
		return parse_range(request, policy, BDEV_OP_DISCARD);
	case VIRTIO_BLK_T_WRITE_ZEROES:
		return parse_range(request, policy, BDEV_OP_WRITE_ZEROES);
	case VIRTIO_BLK_T_GET_ID:
		return give_serial(request, policy);
	default:
		return VIRTIO_BLK_S_UNSUPP;
	}
}

void vhost_blk_complete(struct vhost_blk_request *request, struct vhost_ring *ring, uint8_t status)
{
	*request->status = status;
	if (CORE_UNLIKELY(ring->setup.log)) {
		/* Also after a failure, which may have written part of the data. */
		if (request->written > 0)
			vhost_ring_mark_written(ring, request->chain.iov, request->chain.count);
		vhost_ring_mark_written(ring, &(struct iovec){ request->status, 1 }, 1);
	}
	vhost_ring_complete(ring, &request->chain,
			    status == VIRTIO_BLK_S_OK ? request->written + 1 : 1);
}
