/* JSON-RPC 2.0 on one connection, framed as SPDK does it: values back to back, a reply a line. */
#include <ctype.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <wchar.h>

#include "control/internal.h"
#include "control/json_strict.h"

#define REQUEST_MAX_KIB 256
#define REQUEST_MAX (REQUEST_MAX_KIB * CORE_KIB)

struct client {
	int fd;
	int stop_fd;
	bool is_at_work; /* see control_rpc_begin_work() */
	bool deaf;	 /* a reply could not be sent, so no more are tried */
	json_tokener *tokener;
	char *buffer;
	size_t start;  /* of the request being read */
	size_t parsed; /* how far the tokener has come */
	size_t end;    /* of what has been received */
};

/* Returns false once the server is stopping. */
static bool client_wait(const struct client *client, short events, int timeout_ms)
{
	struct pollfd watched[] = { { client->stop_fd, POLLIN, 0 }, { client->fd, events, 0 } };

	poll(watched, 2, timeout_ms);
	return !watched[0].revents;
}

static void client_write(struct client *client, const char *text)
{
	for (size_t left = strlen(text); left > 0 && !client->deaf;) {
		ssize_t sent = send(client->fd, text, left, MSG_NOSIGNAL);

		if (sent >= 0) {
			text += sent;
			left -= sent;
		} else if (errno != EAGAIN || client->stop_fd < 0 ||
			   !client_wait(client, POLLOUT, -1)) {
			client->deaf = true;
		}
	}
}

/* A path may hold any bytes, and a message may be cut in mid-character; JSON must be UTF-8. */
static void mend_utf8(char *text)
{
	for (size_t left = strlen(text), length; left > 0; text += length, left -= length) {
		wchar_t wide = (unsigned char)*text;

		length = wide < 0x80 ? 1 : mbrtowc(&wide, text, left, &(mbstate_t){ 0 });
		if (length > left || wide > 0x10ffff) {
			*text = '?';
			length = 1;
		}
	}
}

/* Takes the reply. If that is not whole, one that needs no memory goes in its place. */
static void client_reply(struct client *client, const char *before, json_object *reply,
			 const char *after)
{
	const char *made = control_json_check_memory() < 0 ? NULL : control_json_format(reply, 0);
	char *text, spare[256];

	if (made && asprintf(&text, "%s%s%s", before, made, after) >= 0) {
		mend_utf8(text);
		client_write(client, text);
		free(text);
	} else {
		json_object *id = json_object_object_get(reply, "id");
		char number[24] = "null";

		if (json_object_is_type(id, json_type_int))
			snprintf(number, sizeof(number), "%ld", json_object_get_int64(id));
		snprintf(spare, sizeof(spare),
			 "%s{\"jsonrpc\":\"2.0\",\"id\":%s,\"error\":{\"code\":%d,\"message\":"
			 "\"the server has no memory for the reply; check whether the call took "
			 "effect\"}}%s",
			 before, number, -ENOMEM, after);
		client_write(client, spare);
	}
	json_object_put(reply);
}

static json_object *reply_new(json_object *id)
{
	json_object *reply = control_new_object();

	control_set_string(reply, "jsonrpc", "2.0");
	if (id)
		control_set(reply, "id", json_object_get(id));
	else
		control_set_string(reply, "id", NULL);
	return reply;
}

/* core_error() is the message, or goes in `data` where scripts expect a `fixed_message`. */
static json_object *error_new(json_object *id, int code, const char *fixed_message)
{
	json_object *reply = reply_new(id);
	json_object *error = control_set_object(reply, "error");

	control_set_int(error, "code", code);
	control_set_string(error, "message", fixed_message ? fixed_message : core_error());
	if (fixed_message)
		control_set_string(error, "data", core_error());
	return reply;
}

static bool is_id(json_object *id)
{
	return json_object_is_type(id, json_type_string) ||
	       json_object_is_type(id, json_type_int) || json_object_is_type(id, json_type_double);
}

/* Takes "id" and "params" out of the request, since their types vary, and checks the rest. */
static int open_envelope(json_object *request, json_object **id, json_object **params)
{
	const struct control_param *envelope = CONTROL_PARAMS(
		CONTROL_PARAM("jsonrpc", CHOICE, OPTIONAL, "the version", CONTROL_CHOICES("2.0")),
		CONTROL_PARAM("method", STRING, REQUIRED, "the name of the method to call"),
		CONTROL_PARAM("params", OBJECT, OPTIONAL, "its parameters"),
		CONTROL_PARAM("id", STRING, OPTIONAL, "what the reply repeats"));

	if (json_object_is_type(request, json_type_object)) {
		json_object *given = json_object_object_get(request, "id");

		if (given && !is_id(given))
			return core_fail(-EINVAL, "\"id\" must be a string or a number");
		*id = json_object_get(given);
		*params = json_object_get(json_object_object_get(request, "params"));
		json_object_object_del(request, "id");
		json_object_object_del(request, "params");
	}
	if (!*params)
		*params = control_new_object();
	return control_params_check(envelope, request);
}

static json_object *call_method(const struct control_method *method, json_object *params,
				json_object *id, bool *silent)
{
	if (!control_method_is_exposed(method)) {
		core_error_set("%s is not among the server's --rpcs-allowed", method->name);
		return error_new(id, CONTROL_METHOD_NOT_FOUND, "Method not found");
	}
	if (!control_method_is_early(method) && control_init_is_held()) {
		core_error_set("%s has to wait, as the server has --wait-for-rpc; first run "
			       "`ferrulectl rpc framework_start_init`",
			       method->name);
		return error_new(id, CONTROL_INVALID_STATE, NULL);
	}
	if (control_method_check(method, params) < 0)
		return error_new(id, method->params_code ?: CONTROL_INTERNAL_ERROR, NULL);

	struct control_call call = { .method = method, .params = params };
	int rc = control_call_run(&call);
	CONTROL_AUTO_PUT json_object *result = call.result ?: json_object_new_boolean(true);

	if (call.save_failed)
		return error_new(id, rc, NULL);
	if (rc < 0)
		return error_new(id, method->failure_code ?: rc, strerror(-rc));
	if ((*silent = !id))
		return NULL;

	json_object *reply = reply_new(id);

	control_set(reply, "result", json_object_get(result));
	return reply;
}

/* Returns the reply, which is NULL if memory ran out. A notification that succeeds is `silent`. */
static json_object *answer(json_object *request, bool *silent)
{
	CONTROL_AUTO_PUT json_object *id = NULL;
	CONTROL_AUTO_PUT json_object *params = NULL;
	const struct control_method *method;

	if (open_envelope(request, &id, &params) < 0)
		return error_new(id, CONTROL_INVALID_REQUEST, NULL);
	if (control_method_find(control_get_string(request, "method"), &method) < 0)
		return error_new(id, CONTROL_METHOD_NOT_FOUND, "Method not found");

	json_object *reply = call_method(method, params, id, silent);

	control_params_wipe(method->params, params);
	return reply;
}

/* Each reply is sent as it is made, so that a long batch needs no more memory than one call. */
static void answer_batch(struct client *client, json_object *batch)
{
	bool opened = false;

	for (size_t i = 0; i < json_object_array_length(batch) && client_wait(client, 0, 0); i++) {
		bool silent = false;
		json_object *reply = answer(json_object_array_get_idx(batch, i), &silent);

		if (!silent) {
			client_reply(client, opened ? "," : "[", reply, "");
			opened = true;
		}
	}
	if (opened)
		client_write(client, "]\n");
}

static void answer_request(struct client *client, json_object *request)
{
	json_object *id = json_object_object_get(request, "id");
	json_object *reply;
	bool silent = false;
	size_t offset;

	if (control_json_check_keys(client->buffer + client->start, client->parsed - client->start,
				    &offset) < 0) {
		reply = error_new(is_id(id) ? id : NULL, CONTROL_INVALID_REQUEST, NULL);
	} else if (json_object_is_type(request, json_type_array) && control_count(request)) {
		answer_batch(client, request);
		return;
	} else {
		reply = answer(request, &silent);
	}
	if (!silent)
		client_reply(client, "", reply, "\n");
}

static void set_at_work(struct client *client, bool is_at_work)
{
	if (is_at_work != client->is_at_work)
		(is_at_work ? control_rpc_begin_work : control_rpc_end_work)();
	client->is_at_work = is_at_work;
}

/* Returns 1 when there is more to parse, and 0 when the conversation is over. */
static int client_receive(struct client *client)
{
	if (client->start > 0) {
		client->parsed = client->end -= client->start;
		memmove(client->buffer, client->buffer + client->start, client->end);
		explicit_bzero(client->buffer + client->end, client->start); /* it may have keys */
		client->start = 0;
	}
	if (client->end == REQUEST_MAX)
		return core_fail(-E2BIG, "the request is over %d KiB; send smaller batches",
				 REQUEST_MAX_KIB);
	for (;;) {
		set_at_work(client, client->end > 0);
		if (!client_wait(client, POLLIN, -1))
			return 0;
		set_at_work(client, true);

		ssize_t received = recv(client->fd, client->buffer + client->end,
					REQUEST_MAX - client->end, 0);

		if (received > 0) {
			client->end += received;
			return 1;
		}
		if (received == 0 || errno != EAGAIN)
			return client->end > 0 ? control_json_fail(json_tokener_continue) : 0;
	}
}

/* Returns 1 with a request, and 0 when the conversation is over. */
static int client_read(struct client *client, json_object **request)
{
	enum json_tokener_error error = json_tokener_continue;
	int rc;

	client->start = client->parsed;
	control_json_wipe_parser(client->tokener);
	json_tokener_reset(client->tokener);
	while (error == json_tokener_continue) {
		while (client->start == client->parsed && client->start < client->end &&
		       isspace((unsigned char)client->buffer[client->start]))
			client->parsed = ++client->start;
		if (client->parsed == client->end) {
			if ((rc = client_receive(client)) <= 0)
				return rc;
			continue;
		}
		if ((rc = control_json_check_room(client->end - client->start)) < 0)
			return rc;
		*request = json_strict_parse_some(
			client->tokener, JSON_TOKENER_ALLOW_TRAILING_CHARS,
			client->buffer + client->parsed, client->end - client->parsed);
		error = json_tokener_get_error(client->tokener);
		client->parsed += json_tokener_get_parse_end(client->tokener);
	}
	return error == json_tokener_success ? 1 : control_json_fail(error);
}

void control_rpc_converse(int fd, int stop_fd)
{
	CORE_AUTO_FREE char *buffer = malloc(REQUEST_MAX);
	struct client client = {
		.fd = fd,
		.stop_fd = stop_fd,
		.tokener = buffer ? json_tokener_new_ex(CONTROL_JSON_MAX_DEPTH) : NULL,
		.buffer = buffer,
	};
	int rc = 1;

	if (!client.tokener) {
		control_fail_memory();
		control_rpc_refuse(fd);
		control_rpc_begin_work();
		return;
	}
	while (rc > 0 && client_wait(&client, 0, 0)) {
		CONTROL_AUTO_PUT json_object *request = NULL;

		if ((rc = client_read(&client, &request)) > 0)
			answer_request(&client, request);
	}
	/* After bad JSON there is no telling where the next request starts. */
	if (rc < 0)
		client_reply(&client, "",
			     error_new(NULL, rc == -ENOMEM ? rc : CONTROL_PARSE_ERROR, NULL), "\n");
	explicit_bzero(buffer, client.end);
	set_at_work(&client, true); /* until its connection is closed */
	control_json_wipe_parser(client.tokener);
	json_tokener_free(client.tokener);
}

void control_rpc_refuse(int fd)
{
	struct client client = { .fd = fd, .stop_fd = -1 };

	client_reply(&client, "", error_new(NULL, CONTROL_INTERNAL_ERROR, NULL), "\n");
}
