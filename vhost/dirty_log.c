#include "vhost/dirty_log.h"

#define LOG_PAGE_SIZE 0x1000

bool vhost_dirty_log_mark(const struct core_dma_region *log, uint64_t address, uint64_t size)
{
	if (size == 0)
		return true;

	uint64_t first = address / LOG_PAGE_SIZE, last = (address + size - 1) / LOG_PAGE_SIZE;

	if (last < first || last / 8 >= log->size)
		return false;
	for (uint64_t byte = first / 8; byte <= last / 8; byte++) {
		uint8_t bits = 0xff;

		if (byte == first / 8)
			bits &= 0xff << first % 8;
		if (byte == last / 8)
			bits &= 0xff >> (7 - last % 8);
		/*
		 * Atomic, since the front end clears bits as we set them. Release, since it copies
		 * the page once it sees the bit, and must not copy what was there before.
		 */
		__atomic_fetch_or((uint8_t *)log->addr + byte, bits, __ATOMIC_RELEASE);
	}
	return true;
}
