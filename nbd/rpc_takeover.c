/* NBD's clients in a takeover: each connection passes over between two requests. */
#include "nbd/nbd.h"
#include "nbd/rpc.h"

#define PAUSE_NS CORE_SEC

static int describe_client(const struct nbd_client *client, void *clients)
{
	int socket = control_takeover_give(NULL, client->fd);

	if (socket < 0)
		return socket;

	json_object *item = control_append_object(clients);
	json_object *contexts = control_set_array(item, "contexts");
	json_object *input = control_set_array(item, "input");

	control_set_string(item, "url", client->url);
	control_set_int(item, "socket", socket);
	control_set_int(item, "size", (int64_t)client->size);
	control_set_bool(item, "structured", client->structured);
	for (unsigned i = 0; i < client->context_count; i++)
		control_append_string(contexts, client->contexts[i]);
	for (size_t i = 0; i < client->input_size; i++)
		control_append(input, json_object_new_int(client->input[i]));
	return 0;
}

static int describe(json_object *own)
{
	nbd_pause(PAUSE_NS);
	return nbd_visit_paused(describe_client, control_set_array(own, "clients"));
}

static json_object *inherited;

static int inherit(json_object *described)
{
	inherited = json_object_object_get(described, "clients");
	return 0;
}

static int adopt_client(json_object *item)
{
	json_object *contexts = json_object_object_get(item, "contexts");
	json_object *input = json_object_object_get(item, "input");
	uint8_t bytes[NBD_READ_AHEAD];
	struct nbd_client client = {
		.url = control_get_string(item, "url") ?: "",
		.size = control_get_int(item, "size", 0),
		.structured = control_get_bool(item, "structured"),
		.context_count = control_count(contexts),
		.input = bytes,
		.input_size = control_count(input),
	};

	if (client.context_count > NBD_CONTEXTS_MAX || client.input_size > sizeof(bytes))
		return core_fail(-EPROTO, "it is past this release's limits");
	for (unsigned i = 0; i < client.context_count; i++)
		client.contexts[i] = json_object_get_string(control_item(contexts, i)) ?: "";
	for (size_t i = 0; i < client.input_size; i++)
		bytes[i] = (uint8_t)json_object_get_int(control_item(input, i));
	client.fd = core_inherited("%ld", control_get_int(item, "socket", 0));
	return nbd_adopt(&client);
}

static void adopt_clients(json_object *concluded)
{
	CONTROL_FOREACH_ITEM(item, inherited)
		if (adopt_client(item) < 0)
			core_log(CORE_LOG_WARNING, "NBD: dropped a client at the takeover: %s",
				 core_error());
}

const struct control_takeover nbd_takeover = {
	.key = "nbd",
	.describe = describe,
	.resume = nbd_resume,
	.inherit = inherit,
	.settle = adopt_clients,
};
