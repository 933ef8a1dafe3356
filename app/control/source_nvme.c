/* The sources pcie://ADDRESS, nvme+tcp://HOST[:PORT]/NQN and nvme+rdma://HOST[:PORT]/NQN. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "app/control/nvme.h"
#include "app/control/source.h"

static int read_remote_address(const struct source *source)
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

static int read_number(const struct source *source, const char *option, const char *key)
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

/* The key takes its name from the disk: vm0.dhchap_key. */
static int add_key(const struct source *source, const char *option, const char *key)
{
	const char *given = control_get_string(source->options, option);
	CONTROL_AUTO_PUT json_object *params = json_object_new_object();
	CORE_AUTO_FREE char *directory = realpath(".", NULL);
	char name[2 * NVME_TEXT_MAX], path[2 * NVME_TEXT_MAX];

	if (strncasecmp(given, "DHHC-", strlen("DHHC-")) == 0)
		return core_fail(-EINVAL,
				 "the option %s takes a file, since every user can read a command "
				 "line; put a new key in one",
				 option);
	/* Links are not followed, so that a key can be rotated by moving one. */
	if (given[0] == '/' || !directory)
		snprintf(path, sizeof(path), "%s", given);
	else
		snprintf(path, sizeof(path), "%s/%s", directory, given);
	snprintf(name, sizeof(name), "%s.%s", control_get_string(source->params, "name"), key);
	control_set_string(params, "name", name);
	/* An earlier disk of this name may have left its key. */
	control_method_call("keyring_file_remove_key", params);
	control_set_string(params, "path", path);
	control_set_string(source->params, key, name);
	return control_method_call("keyring_file_add_key", params);
}

static int copy_value(const struct source *source, const char *option, const char *key)
{
	return json_object_object_add(
		source->params, key,
		json_object_get(json_object_object_get(source->options, option)));
}

int control_source_nvme_params(const struct source *source)
{
	static const struct {
		const char *option, *key;
		int (*read)(const struct source *source, const char *option, const char *key);
	} options[] = {
		{ "nsid", "nsid", read_number },
		{ "hostnqn", "hostnqn", copy_value },
		{ "hostaddr", "hostaddr", copy_value },
		{ "hdgst", "hdgst", copy_value },
		{ "ddgst", "ddgst", copy_value },
		{ "dhchap-key", "dhchap_key", add_key },
		{ "dhchap-ctrlr-key", "dhchap_ctrlr_key", add_key },
		{ "ctrlr-loss-timeout-sec", "ctrlr_loss_timeout_sec", read_number },
		{ "reconnect-delay-sec", "reconnect_delay_sec", read_number },
		{ "fast-io-fail-timeout-sec", "fast_io_fail_timeout_sec", read_number },
	};
	int rc = 0;

	control_set_string(source->params, "trtype", source->scheme->trtype);
	control_set_string(source->params, "multipath", "disable");
	control_set_int(source->params, "nsid", 0);
	if (strcmp(source->scheme->trtype, "PCIe") == 0)
		control_set_string(source->params, "traddr", source->address);
	else
		rc = read_remote_address(source);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(options) && rc == 0; i++)
		if (json_object_object_get(source->options, options[i].option))
			rc = options[i].read(source, options[i].option, options[i].key);
	return rc;
}
