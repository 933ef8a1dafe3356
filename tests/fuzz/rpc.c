/*
 * RPC conversations and config files. An input is their text or, if its first byte is not ASCII, a
 * recipe for calls that is read against the table of methods. Every call is parsed and checked, but
 * only those that stay within this process's memory are run.
 */
#include <assert.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "app/modules.h"
#include "bdev/modules/memory/memory.h"
#include "control/internal.h"
#include "control/json_strict.h"
#include "tests/fuzz/fuzz.h"
#include "vhost/rpc.h"

#define PIECES_MAX 16

/* clang-format off */
static const char *const harmless[] = {
	"bdev_null_create", "bdev_null_delete", "bdev_null_resize",
	"bdev_split_create", "bdev_split_delete",
	"bdev_error_create", "bdev_error_delete", "bdev_error_inject_error",
	"bdev_delay_create", "bdev_delay_delete", "bdev_delay_update_latency",
	"bdev_passthru_create", "bdev_passthru_delete",
	"bdev_set_qos_limit", "ferrule_qos_group_set", "ferrule_qos_group_delete",
	"bdev_get_bdevs", "bdev_get_iostat", "bdev_reset_iostat", "bdev_enable_histogram",
	"framework_get_config", "framework_get_subsystems", "rpc_get_methods", "spdk_get_version",
	NULL,
};
static const char *const strings[] = {
	"\"a\"", "\"b\"", "\"ap0\"", "\"ap1\"", "\"EE_a\"", "\"bp0\"", "\"\"", "\"bdev\"",
	"\"6969c650-cee4-4f24-b0a0-1f78b2fb6357\"", "\"a\\u0000b\"", "\"\xff\xc3\"", "\"%s\\n\"",
};
static const char *const numbers[] = {
	"512", "4096", "0", "1", "2", "3", "1500", "1048576", "4294967295", "4294967296",
	"9223372036854775806", "18446744073709551616", "-1", "1e400", "0.5",
};
static const char *const others[] = {
	"false", "true", "null", "[]", "{}", "[\"a\",\"ap0\"]", "[null,1]", "{\"policy\":1}",
};
/* clang-format on */

static struct control_module vhost_methods;
static unsigned calls_seen;
static int config_fd = -1;
static char config_path[32];

/* The linker sends every checked call here. NOLINTBEGIN(*-reserved-identifier,cert-dcl*) */
int __real_control_call_run(struct control_call *call);
int __wrap_control_call_run(struct control_call *call);
int __real_control_call(const char *name, json_object *params);
int __wrap_control_call(const char *name, json_object *params);
int __wrap_control_seek(const char *name, const char *place);

int __wrap_control_call_run(struct control_call *call)
{
	calls_seen++;
	control_unset(call->params, "timeout"); /* or bdev_get_bdevs would wait */
	if (control_choice_index(harmless, call->method->name) < 0)
		return 0;
	return __real_control_call_run(call);
}

/* A config's late calls come this way, within one file, where the linker cannot divert them. */
int __wrap_control_call(const char *name, json_object *params)
{
	return control_choice_index(harmless, name) < 0 ? 0 : __real_control_call(name, params);
}

/* An unknown name would have bdevs read for pools, and no reactor runs here. */
int __wrap_control_seek(const char *name, const char *place)
{
	return 0;
}
/* NOLINTEND(*-reserved-identifier,cert-dcl*) */

/* Whatever was sent, each whole line that comes back is strict JSON in UTF-8. */
static void check_replies(int fd)
{
	static char text[CORE_MIB];
	size_t length = 0;
	ssize_t received;

	while ((received = recv(fd, text + length, sizeof text - length, 0)) > 0)
		length += received;
	for (char *line = text, *end; (end = memchr(line, '\n', text + length - line));
	     line = end + 1) {
		json_tokener *tokener = json_tokener_new();
		json_object *reply = NULL;

		for (char *at = line; at < end; at += json_tokener_get_parse_end(tokener)) {
			assert(at == line ||
			       json_tokener_get_error(tokener) == json_tokener_continue);
			reply = json_strict_parse_some(tokener, JSON_TOKENER_VALIDATE_UTF8, at,
						       end - at);
		}
		assert(json_object_is_type(reply, json_type_array) ||
		       json_object_object_get_ex(reply, "result", NULL) !=
			       json_object_object_get_ex(reply, "error", NULL));
		json_object_put(reply);
		json_tokener_free(tokener);
	}
}

static void begin(void)
{
	assert(control_start() == 0);
}

/* Packets keep the text in pieces, so that it is cut in mid-token. */
static void converse(const char *text, size_t size)
{
	size_t piece = size / (1 + size % PIECES_MAX) + 1;
	int fds[2];

	assert(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, fds) == 0);
	for (size_t at = 0; at < size; at += piece)
		send(fds[0], text + at, CORE_MIN(piece, size - at), 0);
	shutdown(fds[0], SHUT_WR);
	begin();
	control_rpc_converse(fds[1], -1);
	check_replies(fds[0]);
	close(fds[0]);
	close(fds[1]);
	control_stop();
}

static void configure(const char *text, size_t size)
{
	assert(ftruncate(config_fd, 0) == 0 && pwrite(config_fd, text, size, 0) == (ssize_t)size);
	begin();
	if (control_config_load(config_path, NULL) == 0)
		control_load_start();
	control_stop();
}

struct recipe {
	const uint8_t *next;
	const uint8_t *end;
};

static unsigned take(struct recipe *recipe)
{
	return recipe->next < recipe->end ? *recipe->next++ : 0;
}

#define PICK(array, choice) ((array)[(choice) % CORE_ARRAY_SIZE(array)])

/* Mostly a value of the right type, or no call would come far. */
static void write_value(FILE *out, const struct control_param *param, unsigned choice)
{
	enum control_type type = choice >= 232 ? choice % (CONTROL_OBJECT + 1) : param->type;
	size_t count = 0;

	if (type == CONTROL_CHOICE && param->choices) {
		while (param->choices[count])
			count++;
		fprintf(out, "\"%s\"", param->choices[choice % CORE_MAX(count, 1)]);
	} else if (type <= CONTROL_KEY || type == CONTROL_UUID) {
		fputs(PICK(strings, choice), out);
	} else if (type >= CONTROL_U8 && type <= CONTROL_LIMIT) {
		fputs(PICK(numbers, choice), out);
	} else {
		fputs(PICK(others, choice), out);
	}
}

static void write_call(FILE *out, struct recipe *recipe, const char *id)
{
	unsigned choice = take(recipe);
	const struct control_method *method = control_method_at(choice);
	const char *comma = "";

	if (!method)
		assert(control_method_find(PICK(harmless, choice) ?: harmless[0], &method) == 0);
	fprintf(out, "{%s\"method\":\"%s\",\"params\":{", id, method->name);
	for (const struct control_param *param = method->params; param && param->name; param++) {
		choice = take(recipe);
		if (param->use == CONTROL_REQUIRED ? choice == 255 : choice < 160)
			continue;
		fprintf(out, "%s\"%s\":", comma, param->name);
		write_value(out, param, choice);
		comma = ",";
	}
	fputs("}}", out);
}

static void follow_recipe(struct recipe *recipe)
{
	static const struct form {
		void (*run)(const char *text, size_t size);
		const char *start, *id, *between, *end;
	} forms[] = {
		{ converse, "", "\"id\":1,", "\n", "" },
		{ converse, "[", "\"id\":\"\",", ",", "]" },
		{ converse, "[", "", ",", "]" },
		{ configure, "{\"subsystems\":[{\"subsystem\":\"bdev\",\"config\":[", "", ",",
		  "]}]}" },
	};
	const struct form *form = &PICK(forms, take(recipe));
	CORE_AUTO_FREE char *text = NULL;
	size_t size;
	FILE *out = open_memstream(&text, &size);

	/* Most methods need a bdev. */
	fprintf(out,
		"%s{\"method\":\"bdev_null_create\",\"params\":"
		"{\"name\":\"a\",\"num_blocks\":8192,\"block_size\":512}}",
		form->start);
	while (recipe->next < recipe->end) {
		fputs(form->between, out);
		write_call(out, recipe, form->id);
	}
	fputs(form->end, out);
	fclose(out);
	form->run(text, size);
}

static void set_up(void)
{
	static const char call[] = "{\"method\":\"spdk_get_version\"}";
	static const char config[] =
		"{\"subsystem\":\"bdev\",\"config\":[{\"method\":\"spdk_get_version\"}]}";

	setlocale(LC_CTYPE, "C.UTF-8");
	core_log_set_level(CORE_LOG_ERROR);
	app_modules_add();
	vhost_methods.methods = vhost_control_module.methods;
	control_module_add(&vhost_methods);
	config_fd = memfd_create("config", 0);
	snprintf(config_path, sizeof config_path, "/proc/self/fd/%d", config_fd);
	/* No input is tried unless both ways in are seen to lead through the filter. */
	converse(call, strlen(call));
	configure(config, strlen(config));
	if (calls_seen != 2)
		abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	if (config_fd < 0)
		set_up();
	if (size > 0 && data[0] >= 0x80 && data[0] != 0xef /* which starts a BOM */) {
		follow_recipe(&(struct recipe){ data, data + size });
	} else {
		converse((const char *)data, size);
		configure((const char *)data, size);
	}
	return 0;
}
