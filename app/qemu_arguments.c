/* The QEMU arguments that use the disks of --disk. */
#include <ctype.h>
#include <string.h>

#include "app/qemu.h"
#include "vhost/rpc.h"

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

void qemu_print_arguments(char *const *disks, size_t count, const char *reconnect, FILE *out)
{
	fputs("-m 1G -object memory-backend-memfd,id=mem,size=1G,share=on "
	      "-machine memory-backend=mem",
	      out);
	for (size_t i = 0; i < count; i++) {
		CORE_AUTO_FREE char *path = vhost_socket_path(disks[i], "");

		fputs(" -chardev socket,id=", out);
		print_id(disks[i], out);
		fputs(",path=", out);
		print_path(path ? path : disks[i], out);
		fprintf(out, ",%s -device vhost-user-blk-pci,chardev=", reconnect);
		print_id(disks[i], out);
	}
	fputc('\n', out);
	fflush(out);
}
