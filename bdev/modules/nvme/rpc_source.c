/* The sources pcie://ADDRESS, nvme+tcp://HOST[:PORT]/NQN and nvme+rdma://HOST[:PORT]/NQN. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/nvme/rpc.h"

static int read_remote_address(const struct control_source *source)
{
	CORE_AUTO_FREE char *host = strdup(source->address);
	char *nqn = host ? strchr(host, '/') : NULL;

	if (!nqn || nqn == host || !nqn[1])
		return core_fail(-EINVAL, "%s%s lacks a host or an NQN; write %sHOST[:PORT]/NQN",
				 source->scheme->prefix, source->address, source->scheme->prefix);
	*nqn++ = '\0';

	char *port = strchr(strchr(host, ']') ?: host, ':');

	if (port && strchr(port + 1, ':'))
		return core_fail(-EINVAL,
				 "%s is not HOST[:PORT]; put an IPv6 address in brackets, as in "
				 "[fd00::1]:4420",
				 host);
	if (port) {
		*port++ = '\0';
		control_set_string(source->params, "trsvcid", port);
	}
	control_set_string(source->params, "traddr", host);
	control_set_string(source->params, "subnqn", nqn);
	return 0;
}

static int read_number(const struct control_source *source, const char *option, const char *key)
{
	const char *text = control_get_string(source->options, option);
	char *end;
	long long value = strtoll(text, &end, 10);

	if (*end)
		return core_fail(-EINVAL, "the option %s is a whole number, not \"%s\"", option,
				 text);
	control_set_int(source->params, key, value);
	return 0;
}

static int copy_value(const struct control_source *source, const char *option, const char *key)
{
	control_set(source->params, key,
		    json_object_get(json_object_object_get(source->options, option)));
	return 0;
}

static int read_params(const struct control_source *source)
{
	static const struct {
		const char *option, *key;
		int (*read)(const struct control_source *source, const char *option,
			    const char *key);
	} options[] = {
		{ "nsid", "nsid", read_number },
		{ "quirks", "quirks", copy_value },
		{ "hostnqn", "hostnqn", copy_value },
		{ "hostaddr", "hostaddr", copy_value },
		{ "hdgst", "hdgst", copy_value },
		{ "ddgst", "ddgst", copy_value },
		{ "ctrlr-loss-timeout-sec", "ctrlr_loss_timeout_sec", read_number },
		{ "command-quiesce-time-ms", "command_quiesce_time_ms", read_number },
		{ "reconnect-delay-sec", "reconnect_delay_sec", read_number },
		{ "fast-io-fail-timeout-sec", "fast_io_fail_timeout_sec", read_number },
	};
	int rc = 0;

	control_set_string(source->params, "trtype", source->scheme->variant);
	control_set_string(source->params, "multipath", "disable");
	control_set_int(source->params, "nsid", 0);
	if (strcmp(source->scheme->variant, "PCIe") == 0)
		control_set_string(source->params, "traddr", source->address);
	else
		rc = read_remote_address(source);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(options) && rc == 0; i++)
		if (json_object_object_get(source->options, options[i].option))
			rc = options[i].read(source, options[i].option, options[i].key);
	return rc;
}

/* ---- Keys: each takes its name from the disk, as in vm0.dhchap_key ---- */

static const char *const keys[][2] = { { "dhchap-key", "dhchap_key" },
				       { "dhchap-ctrlr-key", "dhchap_ctrlr_key" },
				       { "psk", "psk" } };

int nvme_rpc_remove_source_keys(struct control_call *call, const char *disk)
{
	char name[2 * NVME_TEXT_MAX];
	int rc = 0;

	for (size_t i = 0; i < CORE_ARRAY_SIZE(keys) && rc == 0; i++) {
		CONTROL_AUTO_PUT json_object *params = control_new_object();

		snprintf(name, sizeof(name), "%s.%s", disk, keys[i][1]);
		control_set_string(params, "name", name);
		rc = control_plan(call, "keyring_file_remove_key", params);
		rc = rc == -ENOKEY ? 0 : rc;
	}
	return rc;
}

/* With no call, each key is added by one of its own. */
static int add_key(struct control_call *call, const struct control_source *source,
		   const char *option, const char *key)
{
	const char *given = control_get_string(source->options, option);
	CONTROL_AUTO_PUT json_object *params = control_new_object();
	CORE_AUTO_FREE char *directory = realpath(".", NULL);

	if (strncasecmp(given, "DHHC-", strlen("DHHC-")) == 0 ||
	    strncasecmp(given, "NVMeTLSkey-", strlen("NVMeTLSkey-")) == 0)
		return core_fail(-EINVAL,
				 "the option %s takes a file, since every user can read a command "
				 "line; put a new key in one",
				 option);
	control_set(params, "name",
		    control_new_text("%s.%s", control_get_string(source->params, "name"), key));
	/* Links are not followed, so that a key can be rotated by moving one. */
	control_set(params, "path",
		    given[0] == '/' || !directory ? control_new_text("%s", given)
						  : control_new_text("%s/%s", directory, given));
	control_set_string(source->params, key, control_get_string(params, "name"));
	return call ? control_plan(call, "keyring_file_add_key", params)
		    : control_call("keyring_file_add_key", params);
}

static int add_keys(struct control_call *call, const struct control_source *source)
{
	int rc = 0;

	for (size_t i = 0; i < CORE_ARRAY_SIZE(keys) && rc == 0; i++)
		if (control_get_string(source->options, keys[i][0]))
			rc = add_key(call, source, keys[i][0], keys[i][1]);
	return rc;
}

/* ---- The schemes ---- */

/* An earlier disk of this name may have left its keys. */
static int plan_source(struct control_call *call, const struct control_source *source)
{
	return read_params(source)
		       ?: nvme_rpc_remove_source_keys(call, control_get_string(source->params, "name"))
		       ?: add_keys(call, source) ?: control_plan(call, "bdev_nvme_attach_controller", source->params);
}

int nvme_rpc_read_source(const char *name, const char *text, struct nvme_options *options,
			 uint32_t *nsid)
{
	CONTROL_AUTO_SOURCE struct control_source source = { 0 };
	int rc = control_source_parse(&source, name, text);

	if (rc == 0 && source.scheme->plan != plan_source)
		return core_fail(-EINVAL,
				 "\"%s\" is not an NVMe URI; give pcie://ADDRESS, "
				 "nvme+tcp://HOST/NQN or nvme+rdma://HOST/NQN",
				 source.text);
	rc = rc ?: read_params(&source) ?: add_keys(NULL, &source) ?: control_check("bdev_nvme_attach_controller", source.params);
	*nsid = control_get_int(source.params, "nsid", 0);
	return rc ?: nvme_rpc_read_options(source.params, false, options);
}

/* clang-format off */
#define NVME_OPTIONS                                                                               \
	CONTROL_PARAM("nsid", STRING, OPTIONAL, "the namespace (default: the only one)"),          \
	CONTROL_PARAM("quirks", STRING, OPTIONAL, "workarounds: none, or names joined by +"),      \
	CONTROL_PARAM("shared", BOOL, OPTIONAL, "write a namespace that another disk writes")
#define FABRICS_OPTIONS                                                                            \
	NVME_OPTIONS,                                                                              \
	CONTROL_PARAM("hostnqn", STRING, OPTIONAL, "our NQN"),                                     \
	CONTROL_PARAM("hostaddr", STRING, OPTIONAL, "the address to connect from"),                \
	CONTROL_PARAM("dhchap-key", STRING, OPTIONAL, "the file of our key"),                      \
	CONTROL_PARAM("dhchap-ctrlr-key", STRING, OPTIONAL, "the file of the target's"),           \
	CONTROL_PARAM("ctrlr-loss-timeout-sec", STRING, OPTIONAL, "how long to reconnect (for ever)"), \
	CONTROL_PARAM("command-quiesce-time-ms", STRING, OPTIONAL, "how long a write can be stuck there"), \
	CONTROL_PARAM("reconnect-delay-sec", STRING, OPTIONAL, "how often (each second)"),         \
	CONTROL_PARAM("fast-io-fail-timeout-sec", STRING, OPTIONAL, "how long requests wait")

const struct control_scheme nvme_rpc_schemes[] = {
	{ "pcie://", "pcie://ADDRESS", CONTROL_PARAMS(NVME_OPTIONS), plan_source, "PCIe" },
	{ "nvme+tcp://", "nvme+tcp://HOST/NQN", CONTROL_PARAMS(
		FABRICS_OPTIONS,
		CONTROL_PARAM("psk", STRING, OPTIONAL, "the file of a key for TLS"),
		CONTROL_PARAM("hdgst", BOOL, OPTIONAL, "header digests"),
		CONTROL_PARAM("ddgst", BOOL, OPTIONAL, "data digests")), plan_source, "TCP" },
	{ "nvme+rdma://", "nvme+rdma://HOST/NQN", CONTROL_PARAMS(FABRICS_OPTIONS), plan_source, "RDMA" },
	{ 0 },
};
/* clang-format on */
