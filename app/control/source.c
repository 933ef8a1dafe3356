/* Turns "SOURCE[,option...]" into a call that creates a bdev. */
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "app/control/control.h"
#include "app/control/nvme.h"
#include "app/control/source.h"

#define DIGITS "0123456789"
#define SECTOR_SIZE 512
#define NVME_URIS "pcie://ADDRESS, nvme+tcp://HOST/NQN or nvme+rdma://HOST/NQN"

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

static int create_memory(const struct source *source)
{
	int64_t block_size = control_get_int(source->params, "block_size", SECTOR_SIZE);
	uint64_t size;
	int rc = control_parse_size(source->address, &size);

	if (rc < 0)
		return rc;
	if (size == 0 || size % block_size)
		return core_fail(-EINVAL,
				 "the size %s is not a positive multiple of the %d-byte "
				 "block; write one such as 64M or 1G",
				 source->address, (int)block_size);
	control_set_int(source->params, "block_size", block_size);
	control_set_int(source->params, "num_blocks", (int64_t)size / block_size);
	return control_method_call(source->scheme->method, source->params);
}

/* A guest would see such an image's own tables as its disk, and destroy them with a write. */
static int check_raw(const char *path)
{
	static const struct {
		const char *format;
		size_t offset;
		const char *magic;
	} images[] = {
		{ "qcow2", 0, "QFI\xfb" },
		{ "vmdk", 0, "KDMV" },
		{ "vhdx", 0, "vhdxfile" },
		{ "vdi", 64, "\x7f\x10\xda\xbe" },
	};
	CORE_AUTO_CLOSE int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
	char head[SECTOR_SIZE] = "";

	/* The backend explains why a file cannot be read. */
	if (fd < 0 || pread(fd, head, sizeof(head), 0) < 0)
		return 0;
	for (size_t i = 0; i < CORE_ARRAY_SIZE(images); i++)
		if (memcmp(head + images[i].offset, images[i].magic, strlen(images[i].magic)) == 0)
			return core_fail(
				-EINVAL,
				"%s is a %s image, and Ferrule serves raw ones; "
				"convert it with qemu-img convert -O raw, or add \",raw\" to "
				"serve its bytes as they are",
				path, images[i].format);
	return 0;
}

static int create_file(const struct source *source)
{
	const char *path = source->address;
	const char *engine = control_get_string(source->options, "engine");
	char method[32];
	int rc;

	if (!path[0] || strstr(path, "://"))
		return core_fail(
			-EINVAL,
			"\"%s\" is not a source; give a path, ram:SIZE, null:SIZE, " NVME_URIS,
			path);
	if (!control_get_bool(source->options, "raw") && (rc = check_raw(path)) < 0)
		return rc;
	control_set_string(source->params, "filename", path);
	control_set_bool(source->params, "readonly", control_get_bool(source->options, "ro"));
	control_set_bool(source->params, "allow_mounted",
			 control_get_bool(source->options, "mounted"));
	control_set_bool(source->params, "allow_shared",
			 control_get_bool(source->options, "shared"));
	snprintf(method, sizeof(method), "bdev_%s_create", engine ? engine : "aio");
	return control_method_call(method, source->params);
}

static int create_nvme(const struct source *source)
{
	return control_source_nvme_params(source)
		       ?: control_method_call(source->scheme->method, source->params);
}

/* clang-format off */
#define EXPORT_OPTIONS                                                       \
	CONTROL_PARAM("ro", BOOL, OPTIONAL, "read-only"),                    \
	CONTROL_PARAM("serial", STRING, OPTIONAL, "the serial number"),      \
	CONTROL_PARAM("socket-owner", STRING, OPTIONAL, "the socket's user"), \
	CONTROL_PARAM("socket-group", STRING, OPTIONAL, "its group"),        \
	CONTROL_PARAM("socket-mode", STRING, OPTIONAL, "its mode"),          \
	CONTROL_PARAM("512e", BOOL, OPTIONAL, "present 512-byte blocks"),    \
	CONTROL_PARAM("copy", BOOL, OPTIONAL, "never pin the guest's pages")
#define COMMON_OPTIONS                                                       \
	EXPORT_OPTIONS,                                                      \
	CONTROL_PARAM("block-size", STRING, OPTIONAL, "the bytes in a block")
#define NVME_OPTIONS                                                         \
	EXPORT_OPTIONS,                                                      \
	CONTROL_PARAM("nsid", STRING, OPTIONAL, "the namespace")
#define FABRICS_OPTIONS                                                                    \
	NVME_OPTIONS,                                                                      \
	CONTROL_PARAM("hostnqn", STRING, OPTIONAL, "our NQN"),                             \
	CONTROL_PARAM("hostaddr", STRING, OPTIONAL, "the address to connect from"),        \
	CONTROL_PARAM("dhchap-key", STRING, OPTIONAL, "the file of our key"),              \
	CONTROL_PARAM("dhchap-ctrlr-key", STRING, OPTIONAL, "the file of the target's"),   \
	CONTROL_PARAM("ctrlr-loss-timeout-sec", STRING, OPTIONAL, "how long to reconnect"), \
	CONTROL_PARAM("reconnect-delay-sec", STRING, OPTIONAL, "how often"),               \
	CONTROL_PARAM("fast-io-fail-timeout-sec", STRING, OPTIONAL, "how long requests wait")
#define NVME_SCHEME(prefix, trtype, ...) \
	{ prefix, "bdev_nvme_attach_controller", create_nvme, CONTROL_PARAMS(__VA_ARGS__), trtype }

/* The first prefix that matches wins. */
static const struct scheme schemes[] = {
	{ "ram:", "bdev_malloc_create", create_memory, CONTROL_PARAMS(COMMON_OPTIONS), NULL },
	{ "null:", "bdev_null_create", create_memory, CONTROL_PARAMS(COMMON_OPTIONS), NULL },
	NVME_SCHEME("pcie://", "PCIe", NVME_OPTIONS),
	NVME_SCHEME("nvme+rdma://", "RDMA", FABRICS_OPTIONS),
	NVME_SCHEME("nvme+tcp://", "TCP", FABRICS_OPTIONS,
		CONTROL_PARAM("hdgst", BOOL, OPTIONAL, "header digests"),
		CONTROL_PARAM("ddgst", BOOL, OPTIONAL, "data digests")),
	{ "", NULL, create_file, CONTROL_PARAMS(
		COMMON_OPTIONS,
		CONTROL_PARAM("engine", CHOICE, OPTIONAL, "the backend", CONTROL_CHOICES("aio", "uring")),
		CONTROL_PARAM("raw", BOOL, OPTIONAL, "serve what looks like a qcow2 image"),
		CONTROL_PARAM("mounted", BOOL, OPTIONAL, "serve a device that the host holds"),
		CONTROL_PARAM("shared", BOOL, OPTIONAL, "write an image that another server writes")), NULL },
};
/* clang-format on */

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

static int parse_option(const struct source *source, char *value)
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
	if ((rc = control_param_find(source->scheme->options, "option", key, &option)) < 0)
		return core_fail(rc, "%s (a comma in a path is written twice)", core_error());
	if (json_object_object_get(source->options, key))
		return core_fail(-EINVAL, "the option %s is given twice; remove one", key);
	if (option->type == CONTROL_BOOL) {
		int index = control_choice_index(switches, value ? value : "on");

		if (index < 0)
			return core_fail(-EINVAL, "the option %s is on or off, not \"%s\"", key,
					 value);
		control_set_bool(source->options, key, index % 2);
	} else if (value && value[0]) {
		control_set_string(source->options, key, value);
	} else {
		return core_fail(-EINVAL, "the option %s needs a value; write %s=VALUE", key, key);
	}
	return 0;
}

static int apply_common_options(const struct source *source, struct control_export *export)
{
	static const char *const access[] = { "socket-owner", "socket-group", "socket-mode" };
	const char *block_size = control_get_string(source->options, "block-size");
	const char *serial = control_get_string(source->options, "serial");
	uint64_t bytes = 0;

	if (block_size) {
		if (control_parse_size(block_size, &bytes) < 0 || !core_is_power_of_two(bytes) ||
		    bytes < SECTOR_SIZE || bytes > INT32_MAX)
			return core_fail(-EINVAL,
					 "block-size=%s is not a block size; give a power of "
					 "two such as 512 or 4096",
					 block_size);
		control_set_int(source->params, "block_size", (int64_t)bytes);
	}
	if (export) {
		export->read_only = control_get_bool(source->options, "ro");
		export->copy = control_get_bool(source->options, "copy");
		export->emulate_512 = control_get_bool(source->options, "512e");
		snprintf(export->serial, sizeof(export->serial), "%s", serial ? serial : "");
		for (size_t i = 0; i < CORE_ARRAY_SIZE(access); i++)
			snprintf(export->socket_access[i], sizeof(export->socket_access[i]), "%s",
				 control_get_string(source->options, access[i]) ?: "");
	}
	return 0;
}

static void source_release(struct source *source)
{
	json_object_put(source->options);
	json_object_put(source->params);
	free(source->text);
}

static int source_parse(struct source *source, const char *name, const char *text)
{
	*source = (struct source){ .scheme = schemes,
				   .options = json_object_new_object(),
				   .params = json_object_new_object(),
				   .text = strdup(text) };

	char *rest = source->text;
	int rc;

	if (!source->options || !source->params || !rest)
		return core_fail(-ENOMEM, "out of memory while reading the source of %s", name);
	while (strncasecmp(text, source->scheme->prefix, strlen(source->scheme->prefix)) != 0)
		source->scheme++;
	source->address = next_field(&rest) + strlen(source->scheme->prefix);
	while (rest && rest[0])
		if ((rc = parse_option(source, next_field(&rest))) < 0)
			return rc;
	control_set_string(source->params, "name", name);
	return control_params_check(source->scheme->options, source->options);
}

int control_source_create(const char *name, const char *text, struct control_export *export)
{
	CORE_CLEANUP(source_release) struct source source = { 0 };
	int rc;

	if ((rc = source_parse(&source, name, text)) < 0 ||
	    (rc = apply_common_options(&source, export)) < 0)
		return rc;
	return source.scheme->create(&source);
}

int control_source_read_nvme(const char *name, const char *text, struct nvme_options *options,
			     uint32_t *nsid)
{
	CORE_CLEANUP(source_release) struct source source = { 0 };
	const struct control_method *method;
	int rc = source_parse(&source, name, text);

	if (rc < 0)
		return rc;
	if (!source.scheme->trtype)
		return core_fail(-EINVAL, "\"%s\" is not an NVMe URI; give " NVME_URIS,
				 source.address);
	if ((rc = control_source_nvme_params(&source)) < 0 ||
	    (rc = control_method_find(source.scheme->method, &method)) < 0 ||
	    (rc = control_method_check(method, source.params)) < 0)
		return rc;
	*nsid = control_get_int(source.params, "nsid", 0);
	return control_nvme_read_options(source.params, options);
}
