/* --disk: a bdev and a controller of one name, and the QEMU arguments that use them. */
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "app/control/record.h"
#include "app/control/saved.h"
#include "app/server/server.h"
#include "bdev/bdev.h"

int server_disk_parse(const char *text, struct server_disk *disk)
{
	const char *equals = strchr(text, '=');

	if (!equals || equals == text)
		return core_fail(-EINVAL,
				 "disk %s: it has no name; write NAME=SOURCE, such as vm0=disk.img",
				 text);
	*disk = (struct server_disk){ .text = text,
				      .name = strndup(text, equals - text),
				      .source = equals + 1 };
	return disk->name ? 0 : core_fail(-ENOMEM, "disk %s: out of memory", text);
}

static int explain(const struct server_disk *disk, int rc)
{
	return rc < 0 ? core_fail(rc, "--disk %.64s: %s", disk->name, core_error()) : 0;
}

/* The name of a disk that is not restored is taken too. */
static int create_source(struct server_disk *disk)
{
	if (control_saved_deleter(disk->name))
		return core_fail(
			-EEXIST, "disk %s: the name is taken%s; choose another", disk->name,
			control_saved_makes(disk->name, CONTROL_SAVED_OWED) ? " in the state file"
									    : "");
	return control_source_create(disk->name, disk->source, &disk->export);
}

int server_disk_open(struct server_disk *disk)
{
	return explain(disk, create_source(disk));
}

static int create_controller(const struct server_disk *disk)
{
	static const char *const access[] = { "socket_owner", "socket_group", "socket_mode" };
	CONTROL_AUTO_PUT json_object *params = json_object_new_object();

	control_set_string(params, "ctrlr", disk->name);
	control_set_string(params, "dev_name", disk->name);
	control_set_bool(params, "readonly", disk->export.read_only);
	control_set_bool(params, "copy", disk->export.copy);
	if (disk->export.emulate_512)
		control_set_bool(params, "emulate_512", true);
	if (disk->export.serial[0])
		control_set_string(params, "serial", disk->export.serial);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(access); i++)
		if (disk->export.socket_access[i][0])
			control_set_string(params, access[i], disk->export.socket_access[i]);
	return control_method_call("vhost_create_blk_controller", params);
}

int server_disk_serve(const struct server_disk *disk)
{
	return explain(disk, create_controller(disk));
}

static int call_with(const char *method, const char *key, const char *value)
{
	CONTROL_AUTO_PUT json_object *params = json_object_new_object();

	control_set_string(params, key, value);
	return control_method_call(method, params);
}

/* Returns -ENODEV if there is no such bdev. The keys that its URI named go with it. */
static int delete_source(const char *name)
{
	static const char *const keys[] = { "dhchap_key", "dhchap_ctrlr_key" };
	const char *method = control_saved_deleter(name);
	int rc = method ? call_with(method, "name", name) : -ENODEV;
	char key[2 * BDEV_NAME_MAX];

	for (size_t i = 0; i < CORE_ARRAY_SIZE(keys) && (rc == 0 || !method); i++) {
		snprintf(key, sizeof(key), "%s.%s", name, keys[i]);
		call_with("keyring_file_remove_key", "name", key);
	}
	return rc;
}

static int disk_add(struct control_call *call)
{
	struct server_disk disk = { 0 };
	int rc = server_disk_parse(control_get_string(call->params, "disk"), &disk);
	CORE_AUTO_FREE char *name = disk.name;

	if (rc < 0 || (rc = create_source(&disk)) < 0)
		return rc;
	if ((rc = create_controller(&disk)) < 0) {
		CORE_AUTO_FREE char *cause = strdup(core_error());

		delete_source(name);
		return core_fail(rc, "%s", cause ?: strerror(-rc));
	}

	CORE_AUTO_FREE char *path = server_socket_path(name, "");

	call->result = json_object_new_object();
	control_set_string(call->result, "name", name);
	control_set_string(call->result, "bdev", name);
	control_set_string(call->result, "socket", path);
	return 0;
}

/* Deleting the bdev would take it from under whatever else uses it. */
static int check_unshared(const char *name)
{
	CORE_AUTO_FREE struct vhost_controller_info *list = NULL;
	int count = vhost_controller_list(&list);

	if (control_record_is_base(name))
		return core_fail(-EBUSY,
				 "disk %s: another bdev is stacked on it; delete that first", name);
	for (int i = 0; i < count; i++)
		if (list[i].bdev_present && strcmp(list[i].bdev_name, name) == 0 &&
		    strcmp(list[i].name, name) != 0)
			return core_fail(
				-EBUSY,
				"disk %s: the controller %s serves it too; delete that first", name,
				list[i].name);
	return CORE_MIN(count, 0);
}

static int disk_remove(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	int rc = check_unshared(name);

	if (rc < 0)
		return rc;

	int served = call_with("vhost_delete_controller", "ctrlr", name);

	if (served < 0 && served != -ENODEV)
		return served;
	if ((rc = delete_source(name)) != -ENODEV)
		return rc;
	return served == 0
		       ? 0
		       : core_fail(rc,
				   "there is no disk named %s; vhost_get_controllers lists them",
				   name);
}

static int grow_null(const char *name, uint64_t size)
{
	CONTROL_AUTO_PUT json_object *params = json_object_new_object();

	control_set_string(params, "name", name);
	control_set_int(params, "new_size", (int64_t)(size / CORE_MIB));
	return control_method_call("bdev_null_resize", params);
}

static int resize_source(const struct bdev_info *info, const char *text)
{
	bool is_null = strcmp(info->module, "null") == 0;
	uint64_t size, unit = is_null ? CORE_MIB : info->block_size;
	int rc;

	if (!is_null && strcmp(info->module, "aio") != 0 && strcmp(info->module, "uring") != 0)
		return core_fail(-ENOTSUP,
				 "disk %s: a %s bdev cannot be resized; a namespace or a layer "
				 "follows what is under it, and any other must be made anew",
				 info->name, info->module);
	if (!text)
		return is_null ? 0 : bdev_file_rescan(info->name, info->module);
	if ((rc = control_parse_size(text + (text[0] == '+'), &size)) < 0)
		return rc;
	size += text[0] == '+' ? info->size : 0;
	if (size % unit || size > INT64_MAX)
		return core_fail(
			-EINVAL,
			"disk %s: %.64s does not fit; give a multiple of %lu bytes, under 8E",
			info->name, text, unit);
	return is_null ? grow_null(info->name, size)
		       : bdev_file_grow(info->name, info->module, size);
}

static int disk_resize(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(name);
	struct bdev_info info;

	if (!bdev)
		return core_fail(-ENODEV, "there is no bdev named %s; bdev_get_bdevs lists them",
				 name);
	bdev_get_info(bdev, &info);
	return resize_source(&info, control_get_string(call->params, "size"));
}

/* clang-format off */
const struct control_method server_disk_methods[] = {
	{
		.name = "ferrule_disk_add",
		.help = "Creates a bdev and its controller as --disk does, or neither. Returns name, bdev and socket.",
		.run = disk_add,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("disk", STRING, REQUIRED, "NAME=SOURCE[,OPTION...]")),
	}, {
		.name = "ferrule_disk_remove",
		.help = "Deletes the controller and the bdev of one name, unless either is in use.",
		.run = disk_remove,
		.phase = CONTROL_PHASE_CONTROLLERS,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, REQUIRED, "the disk's name")),
	}, {
		.name = "ferrule_disk_resize",
		.help = "Grows an image or a null disk. With no size, takes up that of the file or device.",
		.run = disk_resize,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, REQUIRED, "the bdev's name"),
			CONTROL_PARAM("size", STRING, OPTIONAL, "such as 20G, or +1G for that much more")),
	},
	{ 0 },
};
/* clang-format on */

/* QEMU's ids hold letters, digits and "-._". Different names give different ids. */
static void print_id(const char *name, FILE *out)
{
	fputs("ferrule-", out);
	for (const unsigned char *c = (const unsigned char *)name; *c; c++)
		fprintf(out, isalnum(*c) || *c == '-' || *c == '.' ? "%c" : "_%02x", *c);
}

/* Escapes twice: commas for QEMU, then the rest for the shell. */
static void print_path(const char *path, FILE *out)
{
	const char *quote = "";

	for (const char *c = path; *c; c++)
		if (!isalnum((unsigned char)*c) && !strchr("/-._,+@", *c))
			quote = "'";
	fputs(quote, out);
	for (const char *c = path; *c; c++) {
		if (*c == '\'')
			fputs("'\\'", out);
		if (*c == ',')
			fputc(',', out);
		fputc(*c, out);
	}
	fputs(quote, out);
}

void server_disks_print_qemu_args(const struct server_disk *disks, size_t count,
				  const char *reconnect, FILE *out)
{
	fputs("-m 1G -object memory-backend-memfd,id=mem,size=1G,share=on "
	      "-machine memory-backend=mem",
	      out);
	for (size_t i = 0; i < count; i++) {
		CORE_AUTO_FREE char *path = server_socket_path(disks[i].name, "");

		fputs(" -chardev socket,id=", out);
		print_id(disks[i].name, out);
		fputs(",path=", out);
		print_path(path ? path : disks[i].name, out);
		fprintf(out, ",%s -device vhost-user-blk-pci,chardev=", reconnect);
		print_id(disks[i].name, out);
	}
	fputc('\n', out);
	fflush(out);
}
