/* Null and RAM disks. A zero UUID asks for a random one. */
#pragma once

#include "bdev/bdev.h"

/* null discards writes, and completes reads without touching the buffer. malloc is a RAM disk. */
struct bdev_memory_options {
	const char *name;
	uuid_t uuid;
	uint64_t num_blocks;
	uint32_t block_size;
	uint32_t physical_block_size; /* 0: the block size */
	uint32_t optimal_io_size;
	int numa_node;			/* -1: any */
	struct core_dma_region *memory; /* optional: a RAM disk's, with its contents */
};

int bdev_null_create(const struct bdev_memory_options *options);
/* It can only grow. */
int bdev_null_resize(const char *name, uint64_t size);
int bdev_malloc_create(const struct bdev_memory_options *options);
/* Returns a file in memory with a copy of a RAM disk that nothing is writing. */
int bdev_malloc_save(const char *name);
/* Moves what is in such a file to memory of the disk's size. After a failure it can go on. */
int bdev_malloc_load(const struct core_dma_region *memory, int fd);
