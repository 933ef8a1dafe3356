/* The layers of a pool, and the records that change them. */
#include "bdev/modules/pool/table.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* Where the layer of this id is, or would go. */
static unsigned place_of(const struct pool_table *table, uint32_t id)
{
	unsigned low = 0, high = table->count;

	while (low < high) {
		unsigned middle = (low + high) / 2;

		if (table->layers[middle]->spec.id < id)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

struct pool_layer *pool_table_get(const struct pool_table *table, uint32_t id)
{
	unsigned at = place_of(table, id);

	return at < table->count && table->layers[at]->spec.id == id ? table->layers[at] : NULL;
}

struct pool_layer *pool_table_find_uuid(const struct pool_table *table, const uuid_t uuid)
{
	POOL_EACH_LAYER(layer, table)
		if (layer->spec.is.kind != POOL_DELETED &&
		    memcmp(layer->spec.is.uuid, uuid, sizeof(uuid_t)) == 0)
			return layer;
	return NULL;
}

struct pool_layer *pool_table_find(const struct pool_table *table, const char *name)
{
	uuid_t uuid;

	POOL_EACH_LAYER(layer, table)
		if (layer->spec.is.kind != POOL_DELETED && strcmp(layer->spec.name, name) == 0)
			return layer;
	return uuid_parse(name, uuid) == 0 ? pool_table_find_uuid(table, uuid) : NULL;
}

const struct pool_layer *pool_layer_bottom(const struct pool_layer *layer)
{
	while (layer->parent)
		layer = layer->parent;
	return layer;
}

struct pool_layer *pool_layer_snapshot_under(const struct pool_layer *layer)
{
	struct pool_layer *under = layer->parent;

	while (under && under->spec.is.kind == POOL_DELETED)
		under = under->parent;
	return under;
}

uint64_t pool_layer_owed(const struct pool_layer *layer)
{
	const struct pool_layer_fields *is = &layer->spec.is;

	return is->flags & POOL_RESERVED ? pool_clusters_in(is->size) - layer->clusters : 0;
}

void pool_layer_free(struct pool_layer *layer)
{
	pool_map_free(layer);
	free(layer->spec.base);
	free(layer);
}

void pool_table_free(struct pool_table *table)
{
	POOL_EACH_LAYER(layer, table)
		pool_layer_free(layer);
	free(table->layers);
}

/* ---- Making records ---- */

size_t pool_spec_record_size(const struct pool_spec *spec)
{
	size_t texts = strlen(spec->name) + 1 + strlen(spec->base ?: "") + 1;

	return core_align_up(sizeof(struct pool_layer_record) + texts, 8);
}

void pool_spec_encode(const struct pool_spec *spec, struct pool_layer_record *record)
{
	size_t size = pool_spec_record_size(spec);

	memset(record, 0, size);
	record->header = (struct pool_record){ POOL_RECORD_LAYER, size, spec->id };
	record->fields = spec->is;
	stpcpy(stpcpy(record->texts, spec->name) + 1, spec->base ?: "");
}

struct pool_entry_record pool_entry_encode(const struct pool_layer *layer, uint32_t index,
					   struct pool_entry entry)
{
	return (struct pool_entry_record){
		.header = { POOL_RECORD_ENTRY, sizeof(struct pool_entry_record), layer->spec.id },
		.index = index,
		.cluster = entry.cluster,
		.held = entry.held,
		.zero = entry.zero,
	};
}

static int encode_layer(const struct pool_layer *layer,
			int (*put)(void *arg, const void *record, size_t size), void *arg)
{
	size_t size = pool_spec_record_size(&layer->spec);
	CORE_AUTO_FREE struct pool_layer_record *first = malloc(size);
	struct pool_entry entry;

	if (!first)
		return -ENOMEM;
	pool_spec_encode(&layer->spec, first);

	int rc = put(arg, first, size);

	for (uint32_t index = 0; rc == 0 && pool_map_next(layer, &index, &entry); index++) {
		struct pool_entry_record record = pool_entry_encode(layer, index, entry);

		rc = put(arg, &record, sizeof record);
	}
	return rc;
}

int pool_table_encode(const struct pool_table *table,
		      int (*put)(void *arg, const void *record, size_t size), void *arg)
{
	int rc = 0;

	POOL_EACH_LAYER(layer, table)
		rc = rc ?: encode_layer(layer, put, arg);
	return rc;
}

/* ---- Applying them ---- */

static int apply_entry(struct pool_table *table, struct pool_layer *layer,
		       const struct pool_entry_record *record)
{
	if (record->header.size != sizeof *record || !layer ||
	    record->index >= pool_clusters_in(layer->spec.is.size))
		return -EUCLEAN;
	if (pool_map_prepare(layer, record->index) < 0)
		return -ENOMEM;
	pool_map_set(table, layer, record->index,
		     (struct pool_entry){ record->held, record->zero, record->cluster });
	return 0;
}

/* Adds a layer to the table's sums and its parent's, or with -1 takes it out. */
static void count_layer(struct pool_table *table, const struct pool_layer *layer, int sign)
{
	table->layer_bytes += sign * pool_spec_record_size(&layer->spec);
	table->entries += sign * layer->entries;
	table->owed += sign * pool_layer_owed(layer);
	if (layer->parent)
		layer->parent->children += sign;
}

static struct pool_layer *add_layer(struct pool_table *table, uint32_t id, uint64_t size)
{
	struct pool_layer **layers =
		reallocarray(table->layers, table->count + 1, sizeof(struct pool_layer *));
	struct pool_layer *layer;

	if (!layers)
		return NULL;
	table->layers = layers;
	if (!(layer = calloc(1, sizeof *layer)))
		return NULL;
	if (pool_map_grow(layer, size) < 0) {
		free(layer);
		return NULL;
	}
	layer->spec.id = table->last_id = id;
	count_layer(table, layer, 1);
	return layers[table->count++] = layer;
}

/* Finds the base, if both texts end in time. */
static const char *base_in(const struct pool_layer_record *record)
{
	if (record->header.size <= sizeof *record)
		return NULL;

	size_t room = record->header.size - sizeof *record, name = strnlen(record->texts, room);

	if (name > POOL_VOLUME_NAME_MAX || name + 1 >= room)
		return NULL;
	room = CORE_MIN(room - name - 1, POOL_BASE_MAX + 1);
	return memchr(record->texts + name + 1, '\0', room) ? record->texts + name + 1 : NULL;
}

static bool fields_make_sense(const struct pool_layer_fields *is, const struct pool_layer *parent,
			      const char *base)
{
	return is->kind >= POOL_VOLUME && is->kind <= POOL_DELETED &&
	       is->flags <= (is->kind == POOL_VOLUME ? POOL_RESERVED | POOL_READ_ONLY : 0) &&
	       core_is_power_of_two(is->block_size) && is->block_size >= BDEV_SECTOR_SIZE &&
	       is->block_size <= POOL_BLOCK_SIZE && is->size > 0 &&
	       is->size <= POOL_VOLUME_SIZE_MAX && is->size % is->block_size == 0 &&
	       is->base_size <= is->size && is->base_size % BDEV_SECTOR_SIZE == 0 &&
	       !is->base_size == !*base &&
	       (!is->parent || (parent && !*base && parent->spec.is.kind != POOL_VOLUME &&
				parent->spec.is.size <= is->size));
}

static int apply_layer(struct pool_table *table, struct pool_layer *layer,
		       const struct pool_layer_record *record)
{
	const struct pool_layer_fields *is = &record->fields;
	const char *base = base_in(record);

	if (!base || is->parent >= record->header.layer)
		return -EUCLEAN;

	struct pool_layer *parent = pool_table_get(table, is->parent);
	bool is_last =
		!table->count || record->header.layer > table->layers[table->count - 1]->spec.id;

	if (!fields_make_sense(is, parent, base) || (!layer && !is_last) ||
	    (layer && is->size < layer->spec.is.size) ||
	    (layer && layer->children &&
	     (is->kind == POOL_VOLUME || is->size != layer->spec.is.size)))
		return -EUCLEAN;

	char *copy = *base ? strdup(base) : NULL;

	if ((*base && !copy) ||
	    (layer ? pool_map_grow(layer, is->size) < 0
		   : !(layer = add_layer(table, record->header.layer, is->size)))) {
		free(copy);
		return -ENOMEM;
	}
	count_layer(table, layer, -1);
	free(layer->spec.base);
	layer->spec.base = copy;
	layer->spec.is = *is;
	strncpy(layer->spec.name, record->texts, POOL_VOLUME_NAME_MAX);
	layer->parent = parent;
	layer->base_size = is->base_size;
	count_layer(table, layer, 1);
	return 0;
}

static int apply_drop(struct pool_table *table, struct pool_layer *layer,
		      struct pool_layer **dropped)
{
	if (!layer || layer->children || layer->spec.is.kind != POOL_DELETED)
		return -EUCLEAN;

	unsigned at = place_of(table, layer->spec.id);

	count_layer(table, layer, -1);
	memmove(&table->layers[at], &table->layers[at + 1],
		(--table->count - at) * sizeof(struct pool_layer *));
	if (dropped)
		*dropped = layer;
	else
		pool_layer_free(layer);
	return 0;
}

int pool_table_apply(struct pool_table *table, const void *records, size_t size,
		     struct pool_layer **dropped)
{
	int rc = 0;

	for (const char *at = records, *end = at + size; at < end && rc == 0;) {
		const struct pool_record *record = (const struct pool_record *)at;

		if ((size_t)(end - at) < sizeof *record || record->size == 0 || record->size % 8 ||
		    record->size > end - at)
			return -EUCLEAN;

		struct pool_layer *layer = pool_table_get(table, record->layer);

		if (record->type == POOL_RECORD_ENTRY)
			rc = apply_entry(table, layer, (const struct pool_entry_record *)at);
		else if (record->type == POOL_RECORD_LAYER)
			rc = apply_layer(table, layer, (const struct pool_layer_record *)at);
		else if (record->type == POOL_RECORD_DROP)
			rc = apply_drop(table, layer, dropped);
		else
			rc = -EUCLEAN;
		at += record->size;
	}
	return rc;
}
