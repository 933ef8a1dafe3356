#include "vhost/blk.h"

#include <linux/virtio_config.h>
#include <string.h>

#include "vhost/protocol.h"
#include "vhost/vhost.h"

/* Sectors are 512 bytes, whatever the block size. */
#define SECTOR_SHIFT 9
/* With the header and status, this fits QEMU's default ring even without indirect descriptors. */
#define ADVISED_SEGMENTS 126
/* Longer ones are served too: Windows takes this for a count of blocks. */
#define ADVISED_RANGE_SECTORS (CORE_GIB >> SECTOR_SHIFT)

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
		.max_discard_sectors = ADVISED_RANGE_SECTORS,
		.max_discard_seg = 1,
		.discard_sector_alignment =
			CORE_MAX(info->discard_granularity, info->block_size) >> SECTOR_SHIFT,
		.max_write_zeroes_sectors = ADVISED_RANGE_SECTORS,
		.max_write_zeroes_seg = 1,
		.write_zeroes_may_unmap = 1,
	};
}

static bool set_range(struct bdev_io *io, uint64_t sector, uint64_t length)
{
	io->offset = sector << SECTOR_SHIFT;
	io->length = length;
	return io->offset >> SECTOR_SHIFT == sector;
}

static int parse_transfer(struct vhost_blk_request *request, const struct vhost_blk_policy *policy,
			  enum bdev_op op, uint64_t sector)
{
	struct vhost_chain *chain = &request->chain;
	struct bdev_io *io = &request->io;

	if (op == BDEV_OP_WRITE ? chain->directions & VHOST_CHAIN_WRITABLE || policy->read_only
				: chain->directions & VHOST_CHAIN_READABLE)
		return VIRTIO_BLK_S_IOERR;
	chain->written = op == BDEV_OP_READ ? chain->length : 0;
	io->op = op;
	io->flags = policy->flags[op];
	io->iov = chain->iov;
	io->iov_count = chain->count;
	return set_range(io, sector, chain->length) ? VHOST_BLK_SUBMIT : VIRTIO_BLK_S_IOERR;
}

static int parse_range(struct vhost_blk_request *request, const struct vhost_blk_policy *policy,
		       enum bdev_op op)
{
	uint32_t known = op == BDEV_OP_WRITE_ZEROES ? VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP : 0;
	struct vhost_chain *chain = &request->chain;
	struct virtio_blk_discard_write_zeroes range;
	struct bdev_io *io = &request->io;

	if (policy->read_only || chain->directions != VHOST_CHAIN_READABLE ||
	    chain->length < sizeof range)
		return VIRTIO_BLK_S_IOERR;
	vhost_chain_consume(chain, &range, sizeof range);
	if (range.flags & ~known || chain->length > sizeof range)
		return VIRTIO_BLK_S_UNSUPP;
	if (!set_range(io, range.sector, (uint64_t)range.num_sectors << SECTOR_SHIFT))
		return VIRTIO_BLK_S_IOERR;
	io->op = op;
	io->flags = policy->flags[op] | (range.flags ? BDEV_IO_UNMAP : 0);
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

static int give_serial(struct vhost_chain *chain, const struct vhost_blk_policy *policy)
{
	if (chain->directions & VHOST_CHAIN_READABLE)
		return VIRTIO_BLK_S_IOERR;
	for (unsigned i = 0; i < chain->count; i++) {
		size_t step =
			CORE_MIN(chain->iov[i].iov_len, sizeof policy->serial - chain->written);

		memcpy(chain->iov[i].iov_base, policy->serial + chain->written, step);
		chain->written += step;
	}
	return VIRTIO_BLK_S_OK;
}

__attribute__((noinline)) static int
parse_other(struct vhost_blk_request *request, const struct vhost_blk_policy *policy, uint32_t type)
{
	switch (type) {
	case VIRTIO_BLK_T_FLUSH:
		return parse_flush(&request->io);
	case VIRTIO_BLK_T_DISCARD:
		return parse_range(request, policy, BDEV_OP_DISCARD);
	case VIRTIO_BLK_T_WRITE_ZEROES:
		return parse_range(request, policy, BDEV_OP_WRITE_ZEROES);
	case VIRTIO_BLK_T_GET_ID:
		return give_serial(&request->chain, policy);
	default:
		return VIRTIO_BLK_S_UNSUPP;
	}
}

int vhost_blk_parse(struct vhost_blk_request *request, const struct vhost_blk_policy *policy)
{
	/* Volatile, so that each field is read once; packed, since it may lie at any address. */
	const volatile struct __attribute__((packed, may_alias)) {
		struct virtio_blk_outhdr fields;
	} *header = request->chain.header;

	request->chain.written = 0;
	if (CORE_UNLIKELY(!header))
		return VIRTIO_BLK_S_IOERR;

	uint32_t type = header->fields.type;

	if (type == VIRTIO_BLK_T_IN)
		return parse_transfer(request, policy, BDEV_OP_READ, header->fields.sector);
	if (type == VIRTIO_BLK_T_OUT)
		return parse_transfer(request, policy, BDEV_OP_WRITE, header->fields.sector);
	return parse_other(request, policy, type);
}

/* Also after a failure, which may have written part of the data. */
__attribute__((noinline, cold)) static void mark_written(const struct vhost_chain *chain,
							 struct vhost_ring *ring)
{
	if (chain->written > 0)
		vhost_ring_mark_written(ring, chain->iov, chain->count);
	vhost_ring_mark_written(ring, &(struct iovec){ chain->status, 1 }, 1);
}

void vhost_blk_complete(struct vhost_blk_request *request, struct vhost_ring *ring, uint8_t status)
{
	const struct vhost_chain *chain = &request->chain;

	vhost_ring_complete(ring, chain, status == VIRTIO_BLK_S_OK ? chain->written + 1 : 1);
	*chain->status = status;
	if (CORE_UNLIKELY(ring->setup.log))
		mark_written(chain, ring);
}
