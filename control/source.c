/* Takes "SOURCE[,OPTION...]" or an export's "URL[,OPTION...]" apart, for the module whose scheme it
 * has. */
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "control/internal.h"

#define DIGITS "0123456789"
#define SECTOR_SIZE 512
#define OPTIONS_MAX 48

enum sort { SOURCES, EXPORTS };

/* clang-format off */
/* These concern whoever serves the bdev, so every source has them. */
static const struct control_param *const common_options = CONTROL_PARAMS(
	CONTROL_PARAM("ro", BOOL, OPTIONAL, "read-only"),
	CONTROL_PARAM("serial", STRING, OPTIONAL, "the serial number that the guest sees (default: NAME)"),
	CONTROL_PARAM("no-socket", BOOL, OPTIONAL, "have no vhost socket: the disk is only to be exported"),
	CONTROL_PARAM("socket-owner", STRING, OPTIONAL, "as the flag, for this disk"),
	CONTROL_PARAM("socket-group", STRING, OPTIONAL, "likewise"),
	CONTROL_PARAM("socket-mode", STRING, OPTIONAL, "likewise"),
	CONTROL_PARAM("512e", BOOL, OPTIONAL, "show larger blocks as 512 bytes, so that firmware boots"),
	CONTROL_PARAM("poll", CHOICE, OPTIONAL, "always, adaptive or never, in place of --poll", core_poll_mode_names),
	CONTROL_PARAM("copy", BOOL, OPTIONAL, "never pin the guest's pages, as a balloon needs"));
/* clang-format on */

int control_parse_size(const char *text, uint64_t *bytes)
{
	static const char units[] = "kmgtpe";
	const char *rest = text + strspn(text, DIGITS);

	if (rest > text && *rest == '.')
		rest += 1 + strspn(rest + 1, DIGITS);

	/* The 64-bit mantissa holds every size exactly. */
	long double size = rest > text ? strtold(text, NULL) : -1;

	rest += *rest == ' ';

	const char *unit = *rest ? strchr(units, tolower((unsigned char)*rest)) : NULL;

	if (unit) {
		size *= 1ULL << (10 * (unit - units + 1));
		rest += 1 + (tolower((unsigned char)rest[1]) == 'i');
	}
	rest += tolower((unsigned char)*rest) == 'b';
	if (size < 0 || *rest)
		return core_fail(-EINVAL, "\"%s\" is not a size; write one such as 4096, 64M or 1G",
				 text);
	if (size > INT64_MAX)
		return core_fail(-ERANGE, "the size %s is too large; stay under 8E", text);
	*bytes = (uint64_t)size;
	if (*bytes != size)
		return core_fail(-EINVAL,
				 "the size %s is not a whole number of bytes; use a smaller unit",
				 text);
	return 0;
}

int control_check_unit(const char *text)
{
	const char *number = text + (text[0] == '+');

	if (number[strspn(number, DIGITS ".")] || strtod(number, NULL) < 1 ||
	    strtod(number, NULL) >= CORE_MIB)
		return 0;
	return core_fail(-EINVAL, "the size %s has no unit; write one such as %sG or %sM", text,
			 text, text);
}

/* Counts through the schemes of all modules, and returns NULL past the end. */
static const struct control_scheme *scheme_at(enum sort sort, size_t index)
{
	const struct control_module *module;

	for (size_t i = 0; (module = control_module_at(i)); i++)
		for (const struct control_scheme *scheme = sort == EXPORTS ? module->export_schemes
									   : module->schemes;
		     scheme && scheme->prefix; scheme++)
			if (index-- == 0)
				return scheme;
	return NULL;
}

/* The longest prefix wins. What looks like a URI is never taken for a path. */
static int find_scheme(enum sort sort, const char *text, const struct control_scheme **found)
{
	const struct control_scheme *scheme;
	char forms[CONTROL_CAUSE_MAX / 2] = "";
	const char *slashes = strstr(text, "://");

	*found = NULL;
	for (size_t i = 0; (scheme = scheme_at(sort, i)); i++) {
		snprintf(forms + strlen(forms), sizeof(forms) - strlen(forms), "%s%s",
			 !i			  ? ""
			 : scheme_at(sort, i + 1) ? ", "
						  : " or ",
			 scheme->form);
		if (strncasecmp(text, scheme->prefix, strlen(scheme->prefix)) == 0 &&
		    (!*found || strlen(scheme->prefix) > strlen((*found)->prefix)))
			*found = scheme;
	}
	if (*found && ((*found)->prefix[0] || (text[0] && !slashes)))
		return 0;
	return core_fail(-EINVAL, "\"%s\" is not %s; give %s", text,
			 sort == EXPORTS ? "an export's URL" : "a source", forms);
}

/* Like strsep() on commas, but two in a row stand for one, as in QEMU. */
static char *next_field(char **rest)
{
	char *field = *rest, *from = field, *to = field;

	while (*from && (from[0] != ',' || from[1] == ',')) {
		from += *from == ',';
		*to++ = *from++;
	}
	*rest = *from ? from + 1 : NULL;
	*to = '\0';
	return field;
}

static int parse_option(const struct control_source *source, const struct control_param *options,
			char *value)
{
	static const char *const switches[] = { "off", "on", "false", "true", "no", "yes", NULL };
	char *key = strsep(&value, "=");
	const struct control_param *option;
	int rc;

	key += strspn(key, " ");
	for (char *c = key; *c; c++)
		*c = (char)(*c == '_' ? '-' : tolower((unsigned char)*c));
	/* The backends' messages name the overrides as the RPC methods do: allow_shared. */
	if (strncmp(key, "allow-", strlen("allow-")) == 0)
		key += strlen("allow-");
	if ((rc = control_param_find(options, "option", key, &option)) < 0)
		return core_fail(rc, "%s (a comma in a path is written twice)", core_error());

	json_object *earlier = json_object_object_get(source->options, key);

	if (earlier && option->type != CONTROL_STRINGS)
		return core_fail(-EINVAL, "the option %s is given twice; remove one", key);
	if (option->type == CONTROL_BOOL) {
		int index = control_choice_index(switches, value ? value : "on");

		if (index < 0)
			return core_fail(-EINVAL, "the option %s is on or off, not \"%s\"", key,
					 value);
		control_set_bool(source->options, key, index % 2);
	} else if (!value || !value[0]) {
		return core_fail(-EINVAL, "the option %s needs a value; write %s=VALUE", key, key);
	} else if (option->type == CONTROL_STRINGS) {
		control_append_string(earlier ?: control_set_array(source->options, key), value);
	} else {
		control_set_string(source->options, key, value);
	}
	return 0;
}

static int read_block_size(const struct control_source *source)
{
	const char *text = control_get_string(source->options, "block-size");
	uint64_t bytes = 0;

	if (!text)
		return 0;
	if (control_parse_size(text, &bytes) < 0 || !core_is_power_of_two(bytes) ||
	    bytes < SECTOR_SIZE || bytes > INT32_MAX)
		return core_fail(
			-EINVAL,
			"block-size=%s is not a block size; give a power of two such as 512 "
			"or 4096",
			text);
	control_set_int(source->params, "block_size", (int64_t)bytes);
	return 0;
}

void control_source_release(struct control_source *source)
{
	json_object_put(source->options);
	json_object_put(source->params);
	free(source->text);
	free(source->storage);
}

static struct control_param *append_options(struct control_param *next,
					    const struct control_param *options)
{
	while (options->name)
		*next++ = *options++;
	return next;
}

/* Counts through the layers of all modules, and returns NULL past the end. */
static const struct control_layer *layer_at(size_t index)
{
	const struct control_module *module;

	for (size_t i = 0; (module = control_module_at(i)); i++)
		if (module->layer && index-- == 0)
			return module->layer;
	return NULL;
}

static int find_layer(struct control_source *source)
{
	const struct control_layer *layer;

	for (size_t i = 0; (layer = layer_at(i)); i++) {
		const char *first = layer->options->name;

		if (json_object_object_get(source->options, first)) {
			source->layer = layer;
			continue;
		}
		for (const struct control_param *option = layer->options; option->name; option++)
			if (json_object_object_get(source->options, option->name))
				return core_fail(-EINVAL, "the option %s goes with %s; give both",
						 option->name, first);
	}
	return 0;
}

static int parse(enum sort sort, struct control_source *source, const char *name, const char *text)
{
	*source = (struct control_source){ .options = control_new_object(),
					   .params = control_new_object(),
					   .text = strdup(text) };

	struct control_param options[OPTIONS_MAX] = { 0 }, *next = options;
	char *rest = source->text;
	int rc = rest ? find_scheme(sort, next_field(&rest), &source->scheme)
		      : control_fail_memory();

	if (rc < 0)
		return rc;
	source->address = source->text + strlen(source->scheme->prefix);
	if (sort == SOURCES)
		next = append_options(next, common_options);
	for (size_t i = 0; sort == SOURCES && layer_at(i); i++)
		next = append_options(next, layer_at(i)->options);
	append_options(next, source->scheme->options);
	while (rest && rest[0])
		if ((rc = parse_option(source, options, next_field(&rest))) < 0)
			return rc;
	if ((rc = find_layer(source)) < 0)
		return rc;
	source->name = name;
	if (asprintf(&source->storage, "%s%s", name, source->layer ? "~base" : "") < 0) {
		source->storage = NULL;
		return control_fail_memory();
	}
	control_set_string(source->params, "name", source->storage);
	rc = control_json_check_memory() ?: control_params_check(options, source->options);
	return rc ?: read_block_size(source);
}

int control_source_parse(struct control_source *source, const char *name, const char *text)
{
	const struct control_module *module;
	CORE_AUTO_FREE char *respelt = NULL;
	int rc = 0;

	*source = (struct control_source){ 0 };
	for (size_t i = 0; (module = control_module_at(i)) && rc == 0 && !respelt; i++)
		rc = module->respell ? module->respell(text, &respelt) : 0;
	return rc ?: parse(SOURCES, source, name, respelt ?: text);
}

int control_url_parse(struct control_source *url, const char *bdev, const char *text)
{
	return parse(EXPORTS, url, bdev, text);
}

static void print_options(FILE *out, const struct control_param *options)
{
	for (const struct control_param *option = options; option->name; option++) {
		int width = fprintf(out, "    %s%s", option->name,
				    option->type == CONTROL_BOOL ? "" : "=VALUE");

		fprintf(out, "%*s%s\n", CORE_MAX(26 - width, 2), "", option->help);
	}
}

static void print_schemes(FILE *out, enum sort sort)
{
	const struct control_scheme *scheme;

	for (size_t i = 0; (scheme = scheme_at(sort, i)); i++) {
		const struct control_scheme *next = scheme_at(sort, i + 1);

		fprintf(out, "  %s\n", scheme->form);
		if (!next || next->options != scheme->options)
			print_options(out, scheme->options);
	}
}

void control_source_print_help(FILE *out)
{
	fputs("The kinds of SOURCE, and their options. Write a comma in a value twice.\n"
	      "A HOST may have a :PORT. A bare PCI address will do, and so will a target as\n"
	      "nvme-cli or SPDK prints it, in quotes.\n  any\n",
	      out);
	print_options(out, common_options);
	for (size_t i = 0; layer_at(i); i++)
		print_options(out, layer_at(i)->options);
	print_schemes(out, SOURCES);
	if (scheme_at(EXPORTS, 0))
		fputs("\nThe kinds of URL, and their options.\n", out);
	print_schemes(out, EXPORTS);
}
