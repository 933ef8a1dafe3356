/* Log-linear histograms. */
#include <string.h>

#include "core/core.h"

#define VALUE_BITS 40

struct core_histogram *core_histogram_create(unsigned precision)
{
	unsigned count = (VALUE_BITS - precision + 1) << precision;
	struct core_histogram *histogram =
		core_alloc_lines(sizeof *histogram + count * sizeof histogram->buckets[0]);

	if (histogram) {
		histogram->precision = precision;
		histogram->bucket_count = count;
	}
	return histogram;
}

void core_histogram_add(struct core_histogram *histogram, uint64_t value, uint64_t count)
{
	unsigned precision = histogram->precision;
	unsigned shift = (63 ^ __builtin_clzll(value | 1ULL << precision)) - precision;
	uint64_t bucket = ((uint64_t)shift << precision) + (value >> shift);

	histogram->buckets[CORE_MIN(bucket, histogram->bucket_count - 1)] += count;
}

void core_histogram_merge(struct core_histogram *into, const struct core_histogram *from)
{
	for (unsigned i = 0; i < into->bucket_count; i++)
		into->buckets[i] += from->buckets[i];
}

void core_histogram_reset(struct core_histogram *histogram)
{
	memset(histogram->buckets, 0, histogram->bucket_count * sizeof histogram->buckets[0]);
}

uint64_t core_histogram_bucket_end(const struct core_histogram *histogram, unsigned bucket)
{
	unsigned range = bucket >> histogram->precision, shift = range ? range - 1 : 0;

	return (uint64_t)(bucket - (shift << histogram->precision) + 1) << shift;
}

uint64_t core_histogram_percentile(const struct core_histogram *histogram, double percent)
{
	uint64_t total = 0, seen = 0;

	for (unsigned i = 0; i < histogram->bucket_count; i++)
		total += histogram->buckets[i];
	for (unsigned i = 0; i < histogram->bucket_count; i++) {
		seen += histogram->buckets[i];
		if (seen > 0 && (double)seen * 100 >= (double)total * percent)
			return core_histogram_bucket_end(histogram, i) - 1;
	}
	return 0;
}
