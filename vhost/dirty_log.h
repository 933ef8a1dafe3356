/* The dirty log: a bit for each page of guest memory that we have changed during a migration. */
#pragma once

#include "core/core.h"

/*
 * Marks a range of guest addresses, once its bytes have landed. Returns false if the log is too
 * small to hold the mark.
 */
bool vhost_dirty_log_mark(const struct core_dma_region *log, uint64_t address, uint64_t size);
