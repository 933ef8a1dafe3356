/* The page of metrics, in Prometheus's text format. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "control/internal.h"

/* Latency buckets double from 2^12 ns (4 us) to 2^34 ns (17 s). */
#define FIRST_BOUND (1ULL << 12)
#define LAST_BOUND (1ULL << 34)
#define METRICS_MAX 32			      /* of one module */
#define LABELS_MAX (5 * 8 * CONTROL_NAME_MAX) /* eight labels, with each byte escaped */
#define SECONDS_FORMAT "%llu.%09llu"
#define SECONDS(ns) (ns) / CORE_SEC, (ns) % CORE_SEC

/* One module's part. The lines of a metric must stand together, so each has a buffer. */
struct control_page {
	const struct control_metric *metrics;
	struct {
		FILE *file;
		char *text;
		size_t size;
	} lines[METRICS_MAX];
	char labels[LABELS_MAX];
};

size_t control_page_label(struct control_page *page, size_t at, const char *name, const char *value)
{
	char *end = page->labels + at;

	end += sprintf(end, "%s%s=\"", at ? "," : "", name);
	for (size_t left = strlen(value), length; left > 0; value += length, left -= length) {
		wchar_t wide = 0;

		length = mbrtowc(&wide, value, left, &(mbstate_t){ 0 });
		/* One byte that is not UTF-8 would have the whole page refused. */
		if (length > left || wide > 0x10ffff) {
			end += sprintf(end, "\\\\x%02x", (unsigned char)*value);
			length = 1;
		} else if (wide == '\n' || wide == '"' || wide == '\\') {
			end += sprintf(end, "\\%c", wide == '\n' ? 'n' : *value);
		} else {
			end = mempcpy(end, value, length);
		}
	}
	return stpcpy(end, "\"") - page->labels;
}

void control_page_put(struct control_page *page, unsigned metric, uint64_t value)
{
	fprintf(page->lines[metric].file, page->labels[0] ? "%s{%s} %lu\n" : "%s%s %lu\n",
		page->metrics[metric].name, page->labels, value);
}

void control_page_put_duration(struct control_page *page, unsigned metric, uint64_t ns)
{
	fprintf(page->lines[metric].file, "%s{%s} " SECONDS_FORMAT "\n", page->metrics[metric].name,
		page->labels, SECONDS(ns));
}

void control_page_put_seconds(struct control_page *page, unsigned metric,
			      const struct core_histogram *histogram, uint64_t sum)
{
	const char *name = page->metrics[metric].name, *labels = page->labels;
	FILE *lines = page->lines[metric].file;
	uint64_t count = 0;

	for (unsigned i = 0; i < histogram->bucket_count; i++) {
		uint64_t end = core_histogram_bucket_end(histogram, i);

		count += histogram->buckets[i];
		if (end >= FIRST_BOUND && end <= LAST_BOUND && core_is_power_of_two(end))
			fprintf(lines, "%s_bucket{%s,le=\"" SECONDS_FORMAT "\"} %lu\n", name,
				labels, SECONDS(end), count);
	}
	fprintf(lines, "%s_bucket{%s,le=\"+Inf\"} %lu\n", name, labels, count);
	fprintf(lines, "%s_sum{%s} " SECONDS_FORMAT "\n", name, labels, SECONDS(sum));
	fprintf(lines, "%s_count{%s} %lu\n", name, labels, count);
}

static int write_module(const struct control_module *module, FILE *out)
{
	struct control_page page = { .metrics = module->metrics };
	size_t count = 0;

	while (page.metrics[count].name &&
	       (page.lines[count].file =
			open_memstream(&page.lines[count].text, &page.lines[count].size)))
		count++;

	bool whole = !page.metrics[count].name;

	if (whole)
		module->put_metrics(&page);
	for (size_t i = 0; i < count; i++) {
		const struct control_metric *metric = &page.metrics[i];

		whole &= (ferror(page.lines[i].file) | fclose(page.lines[i].file)) == 0 &&
			 page.lines[i].text;
		whole = whole &&
			fprintf(out, "# HELP %s %s\n# TYPE %s %s\n%s", metric->name, metric->help,
				metric->name, metric->type, page.lines[i].text) >= 0;
		free(page.lines[i].text);
	}
	return control_json_check_memory() ?: whole ? 0 : -ENOMEM;
}

int control_page_write(FILE *out)
{
	const struct control_module *module;
	int rc = 0;

	for (size_t i = 0; rc == 0 && (module = control_module_at(i)); i++)
		rc = module->metrics ? write_module(module, out) : 0;
	return rc;
}
