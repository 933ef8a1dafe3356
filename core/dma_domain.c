/* The regions that a device can reach, in a table that reactors read while others change it. */
#include <assert.h>
#include <errno.h>
#include <stdlib.h>

#include "core/core.h"

struct entry {
	uintptr_t start;
	size_t size;
	uint64_t key;
	unsigned maps; /* under `change_lock`; readers leave it alone */
};

struct table {
	size_t count;
	struct entry entries[]; /* by address */
};

struct core_dma_domain {
	/* Atomic, and read for each request. */
	struct table *table;
	uint64_t generation; /* counts removals, which make cursors stale */

	_Alignas(CORE_CACHE_LINE) const struct core_dma_domain_ops *ops;
	void *arg;
	/* Held while the device maps, which for a large guest takes seconds. */
	pthread_mutex_t change_lock;
	/* Held for an instant, by control threads that search and by whoever swaps the table. */
	pthread_mutex_t table_lock;
	/* The table before this one, which has room for the next removal: that cannot fail. */
	struct table *spare;
};

static struct table *table_alloc(size_t capacity)
{
	return calloc(1, sizeof(struct table) + capacity * sizeof(struct entry));
}

struct core_dma_domain *core_dma_domain_create(const struct core_dma_domain_ops *ops, void *arg)
{
	struct core_dma_domain *domain = core_alloc_lines(sizeof *domain);

	if (!domain || !(domain->table = table_alloc(0))) {
		free(domain);
		return NULL;
	}
	domain->ops = ops;
	domain->arg = arg;
	pthread_mutex_init(&domain->change_lock, NULL);
	pthread_mutex_init(&domain->table_lock, NULL);
	return domain;
}

void core_dma_domain_destroy(struct core_dma_domain *domain)
{
	if (!domain)
		return;
	assert(domain->table->count == 0);
	free(domain->table);
	free(domain->spare);
	free(domain);
}

/* How many entries start at or below `address`. */
static size_t rank(const struct table *table, uintptr_t address)
{
	size_t low = 0, high = table->count;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (table->entries[middle].start <= address)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static void do_nothing(void *arg)
{
}

/* Returns the old table, once nobody can be reading it. */
static struct table *publish(struct core_dma_domain *domain, struct table *table)
{
	struct table *old = domain->table;

	pthread_mutex_lock(&domain->table_lock);
	/* Release, twice: who sees the table sees its entries, and who sees the count, the table.
	 */
	__atomic_store_n(&domain->table, table, __ATOMIC_RELEASE);
	if (table->count < old->count)
		__atomic_store_n(&domain->generation, domain->generation + 1, __ATOMIC_RELEASE);
	pthread_mutex_unlock(&domain->table_lock);
	for (unsigned i = 0; i < core_reactor_count(); i++)
		core_reactor_call(core_reactor_at(i), do_nothing, NULL);
	return old;
}

int core_dma_domain_map(struct core_dma_domain *domain, struct core_dma_region *region)
{
	CORE_LOCK_SCOPE(&domain->change_lock);
	struct core_dma_region *origin = core_dma_origin(region);
	struct entry entry = { .start = (uintptr_t)region->addr, .size = region->size, .maps = 1 };
	struct table *old = domain->table;
	size_t at = rank(old, entry.start);

	if (at > 0 && old->entries[at - 1].start == entry.start) {
		old->entries[at - 1].maps++;
		return 0;
	}

	struct table *table = table_alloc(old->count + 1);
	int rc = table ? domain->ops->map(domain->arg, origin, &entry.key)
		       : core_fail(-ENOMEM, "out of memory for a table of DMA regions");

	if (rc < 0) {
		free(table);
		return rc;
	}
	core_dma_get(origin);
	table->count = old->count + 1;
	for (size_t i = 0; i < table->count; i++)
		table->entries[i] = i == at ? entry : old->entries[i - (i > at)];
	free(domain->spare);
	domain->spare = publish(domain, table);
	return 0;
}

void core_dma_domain_unmap(struct core_dma_domain *domain, struct core_dma_region *region)
{
	CORE_LOCK_SCOPE(&domain->change_lock);
	struct table *old = domain->table, *table = domain->spare;
	size_t at = rank(old, (uintptr_t)region->addr) - 1;

	assert(at < old->count && old->entries[at].start == (uintptr_t)region->addr);
	if (--old->entries[at].maps > 0)
		return;
	table->count = old->count - 1;
	for (size_t i = 0; i < table->count; i++)
		table->entries[i] = old->entries[i + (i >= at)];
	domain->spare = publish(domain, table);
	domain->ops->unmap(domain->arg, core_dma_origin(region), old->entries[at].key);
	core_dma_put(core_dma_origin(region));
}

void core_dma_cursor_init(struct core_dma_cursor *cursor, struct core_dma_domain *domain)
{
	*cursor = (struct core_dma_cursor){ .domain_generation = &domain->generation,
					    .domain = domain };
}

static bool search(struct core_dma_cursor *cursor, uintptr_t address, size_t size)
{
	/* The count first: a table newer than it only makes the cursor stale too soon. */
	uint64_t generation = __atomic_load_n(cursor->domain_generation, __ATOMIC_ACQUIRE);
	const struct table *table = __atomic_load_n(&cursor->domain->table, __ATOMIC_ACQUIRE);
	size_t at = rank(table, address);

	if (at == 0)
		return false;

	const struct entry *entry = &table->entries[at - 1];
	size_t offset = address - entry->start;

	cursor->start = entry->start;
	cursor->size = entry->size;
	cursor->key = entry->key;
	cursor->generation = generation;
	return offset < entry->size && size <= entry->size - offset;
}

bool core_dma_cursor_search(struct core_dma_cursor *cursor, const void *addr, size_t size)
{
	if (core_reactor_self())
		return search(cursor, (uintptr_t)addr, size);

	CORE_LOCK_SCOPE(&cursor->domain->table_lock);
	return search(cursor, (uintptr_t)addr, size);
}
