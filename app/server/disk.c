/* --disk: a bdev and a controller of one name, and the QEMU arguments that use them. */
#include <ctype.h>
#include <string.h>

#include "app/server/server.h"

static int explain(const struct server_disk *disk, int rc)
{
	return rc < 0 ? core_fail(rc, "--disk %.64s: %s", disk->name, core_error()) : 0;
}

int server_disk_open(struct server_disk *disk)
{
	return explain(disk, control_source_create(disk->name, disk->source, &disk->export));
}

int server_disk_serve(const struct server_disk *disk)
{
	CONTROL_AUTO_PUT json_object *params = json_object_new_object();

	control_set_string(params, "ctrlr", disk->name);
	control_set_string(params, "dev_name", disk->name);
	control_set_bool(params, "readonly", disk->export.read_only);
	if (disk->export.serial[0])
		control_set_string(params, "serial", disk->export.serial);
	return explain(disk, control_method_call("vhost_create_blk_controller", params));
}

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

void server_disks_print_qemu_args(const struct server_disk *disks, size_t count, FILE *out)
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
		fputs(",reconnect=1 -device vhost-user-blk-pci,chardev=", out);
		print_id(disks[i].name, out);
	}
	fputc('\n', out);
	fflush(out);
}
