/* Exports at nvme+tcp:// and nvme+rdma:// URLs: a subsystem and its parts, in one step. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nvmf_target/rpc.h"

/* The fact of a subsystem that a URL made, and that ends with its last export. */
#define FACT_BY_URL "by_url"
#define FORM "ADDRESS[:PORT]/NQN"

/* An option, and the host's parameter. The key's name is the NQN, a dot and that parameter. */
static const char *const keys[][2] = { { "psk", "psk" },
				       { "dhchap-key", "dhchap_key" },
				       { "dhchap-ctrlr-key", "dhchap_ctrlr_key" } };

struct export
{
	struct control_call *call;
	json_object *options;
	const char *bdev;
	const char *nqn;
	struct nvmf_endpoint endpoint;
	struct control_object *ns; /* the bdev's, if the subsystem has it already */
	bool has_others;	   /* the subsystem has other bdevs */
};

static json_object *new_params(const char *nqn)
{
	json_object *params = control_new_object();

	control_set_string(params, "nqn", nqn);
	return params;
}

/* ---- Adding ---- */

static int parse_address(struct export *export, const struct control_source *url)
{
	const char *slash = strchr(url->address, '/');
	char host[NVME_TEXT_MAX];

	if (!slash || !slash[1] || slash == url->address)
		return core_fail(-EINVAL, "%s%s names no address or no NQN; give %s" FORM,
				 url->scheme->prefix, url->address, url->scheme->prefix);
	snprintf(host, sizeof host, "%.*s", (int)(slash - url->address), url->address);
	export->nqn = slash + 1;

	/* An IPv6 address has a port only if it is in brackets. */
	char *colon = strrchr(host, ':');
	bool has_port = colon && (colon == strchr(host, ':') || colon[-1] == ']');

	if (has_port)
		*colon = '\0';
	return nvmf_endpoint_normalize(&export->endpoint, url->scheme->variant, NULL, host,
				       has_port ? colon + 1 : NULL);
}

static int refuse_access(const struct export *export)
{
	return core_fail(-EBUSY,
			 "subsystem %s has other disks, and all of its hosts see all of them; give "
			 "the hosts that it has, or none, or choose another NQN",
			 export->nqn);
}

static int plan_subsystem(struct export *export)
{
	struct control_call *call = export->call;
	struct control_object *subsystem =
		control_object_find(call, nvmf_subsystem_kind.noun, export->nqn);
	bool any_host = control_get_bool(export->options, "any-host");
	bool names_hosts = json_object_object_get(export->options, "host");
	CONTROL_AUTO_PUT json_object *params = new_params(export->nqn);
	int rc;

	control_set_bool(params, "allow_any_host", any_host);
	if (!subsystem) {
		if ((rc = control_plan(call, "nvmf_create_subsystem", params)) == 0)
			control_set_bool(
				control_object_find(call, nvmf_subsystem_kind.noun, export->nqn)
					->spec.facts,
				FACT_BY_URL, true);
		return rc;
	}
	NVMF_FOREACH_PART(ns, &nvmf_namespace_kind, export->nqn) {
		if (control_get_bool(ns->spec.facts, "lost"))
			continue;
		if (strcmp(control_get_string(ns->spec.params, "bdev_name"), export->bdev) == 0)
			export->ns = ns;
		else
			export->has_others = true;
	}
	if (!(any_host || names_hosts) ||
	    any_host == control_get_bool(subsystem->spec.params, "allow_any_host"))
		return 0;
	return export->has_others ? refuse_access(export)
				  : control_plan(call, "nvmf_subsystem_allow_any_host", params);
}

/* Adds the key of an option, and names it among a host's parameters. */
static int plan_key(const struct export *export, const char *const key[2], json_object *host)
{
	const char *file = control_get_string(export->options, key[0]);
	CONTROL_AUTO_PUT json_object *params = control_new_object();

	if (!file)
		return 0;
	if (strncasecmp(file, "DHHC-", strlen("DHHC-")) == 0 ||
	    strncasecmp(file, "NVMeTLSkey-", strlen("NVMeTLSkey-")) == 0)
		return core_fail(-EINVAL,
				 "the option %s takes a file, since every user can read a command "
				 "line; put a new key in one",
				 key[0]);
	if (!json_object_object_get(export->options, "host"))
		return core_fail(-EINVAL, "the option %s is a host's key; give host=NQN too",
				 key[0]);

	CORE_AUTO_FREE char *directory = file[0] == '/' ? NULL : realpath(".", NULL);

	control_set(params, "name", control_new_text("%s.%s", export->nqn, key[1]));
	control_set(params, "path",
		    control_new_text("%s%s%s", directory ?: "", directory ? "/" : "", file));

	const char *name = control_get_string(params, "name") ?: "";
	const struct control_object *known = control_object_find(export->call, "key", name);

	control_set_string(host, key[1], name);
	return known && json_object_equal(known->spec.params, params)
		       ? 0
		       : control_plan(export->call, "keyring_file_add_key", params);
}

static int plan_host(const struct export *export, json_object *params)
{
	NVMF_FOREACH_PART(host, &nvmf_host_kind, export->nqn) {
		if (strcmp(control_get_string(host->spec.params, "host"),
			   control_get_string(params, "host") ?: "") != 0)
			continue;
		CONTROL_FOREACH_KEY(entry, params)
			if (!json_object_object_get(host->spec.params, lh_entry_k(entry)))
				return core_fail(
					-EEXIST,
					"host %s is admitted without that key; remove it first, "
					"with `ferrulectl rpc nvmf_subsystem_remove_host`",
					host->name);
		return 0;
	}
	return export->has_others ? refuse_access(export)
				  : control_plan(export->call, "nvmf_subsystem_add_host", params);
}

/* Whether the subsystem has a host that the export's list, if it has one, leaves out. */
static bool has_unnamed_host(const struct export *export)
{
	json_object *named = json_object_object_get(export->options, "host");

	NVMF_FOREACH_PART(host, &nvmf_host_kind, export->nqn) {
		bool is_named = !named;

		CONTROL_FOREACH_ITEM(item, named)
			is_named |= strcmp(json_object_get_string(item),
					   control_get_string(host->spec.params, "host")) == 0;
		if (!is_named)
			return true;
	}
	return false;
}

static int plan_hosts(const struct export *export)
{
	CONTROL_AUTO_PUT json_object *params = new_params(export->nqn);
	int rc = export->has_others && !export->ns && has_unnamed_host(export)
			 ? refuse_access(export)
			 : 0;

	for (size_t i = 0; i < CORE_ARRAY_SIZE(keys); i++)
		rc = rc ?: plan_key(export, keys[i], params);
	CONTROL_FOREACH_ITEM(host, json_object_object_get(export->options, "host")) {
		control_set_string(params, "host", json_object_get_string(host));
		rc = rc ?: plan_host(export, params);
	}
	return rc;
}

static int plan_namespace(const struct export *export)
{
	const char *nsid = control_get_string(export->options, "nsid");
	const char *uuid = control_get_string(export->options, "uuid");
	bool read_only = control_get_bool(export->options, "ro");
	CONTROL_AUTO_PUT json_object *params = new_params(export->nqn);
	json_object *ns = control_set_object(params, "namespace");

	if (export->ns && read_only != control_get_bool(export->ns->spec.params, "readonly"))
		return core_fail(-EEXIST, "namespace %s is %s on all its URLs; choose another NQN",
				 export->ns->name, read_only ? "writable" : "read-only");
	if (export->ns && (nsid || uuid))
		return core_fail(
			-EEXIST,
			"namespace %s has its ids on all its URLs; leave out nsid and uuid",
			export->ns->name);
	if (export->ns)
		return control_object_hold(export->call, export->ns);
	if (nsid && (!nsid[0] || nsid[strspn(nsid, "0123456789")]))
		return core_fail(-EINVAL, "nsid '%.32s' is not a number", nsid);
	control_set_string(ns, "bdev_name", export->bdev);
	if (nsid)
		control_set_int(ns, "nsid", strtoll(nsid, NULL, 10));
	if (uuid)
		control_set_string(ns, "uuid", uuid);
	if (read_only)
		control_set_bool(ns, "readonly", true);
	return control_plan(export->call, "nvmf_subsystem_add_ns", params);
}

static int plan_listener(const struct export *export)
{
	const struct control_object *known =
		nvmf_rpc_find_listener(export->call, export->nqn, &export->endpoint);
	bool secure = control_get_string(export->options, "psk");
	CONTROL_AUTO_PUT json_object *params = new_params(export->nqn);

	if (known && export->ns)
		return core_fail(-EEXIST, "bdev %s is exported there already", export->bdev);
	if (known && secure && !control_get_bool(known->spec.params, "secure_channel"))
		return core_fail(-EEXIST, "listener %s has no TLS; choose another port",
				 known->name);
	if (known)
		return 0;
	nvmf_rpc_put_endpoint(control_set_object(params, "listen_address"), &export->endpoint);
	if (secure)
		control_set_bool(params, "secure_channel", true);
	return control_plan(export->call, "nvmf_subsystem_add_listener", params);
}

static int plan_url(struct control_call *call, const struct control_source *url)
{
	struct export export = { call, url->options,
				 .bdev = control_get_string(url->params, "name") };

	return parse_address(&export, url)
		       ?: plan_subsystem(&export)
		       ?: plan_hosts(&export) ?: plan_namespace(&export) ?: plan_listener(&export);
}

/* ---- Listing and removing ---- */

static json_object *new_url(const struct control_object *listener)
{
	struct nvmf_endpoint at = nvmf_rpc_endpoint(listener->spec.params, "listen_address");
	bool is_v6 = strchr(at.traddr, ':');

	for (char *c = at.trtype; *c; c++)
		*c = (char)tolower(*c);
	return control_new_text("nvme+%s://%s%s%s:%s/%s", at.trtype, is_v6 ? "[" : "", at.traddr,
				is_v6 ? "]" : "", at.trsvcid, nvmf_rpc_nqn(listener));
}

void nvmf_rpc_report_export(const struct control_object *ns, json_object *report)
{
	const char *nqn = nvmf_rpc_nqn(ns), *cause = NULL;
	const struct control_object *subsystem =
		control_object_find(NULL, nvmf_subsystem_kind.noun, nqn);

	if (subsystem && !control_get_bool(subsystem->spec.params, "allow_any_host") &&
	    !nvmf_rpc_next_part(NULL, &nvmf_host_kind, nqn))
		cause = "it admits no host; export it with \",host=NQN\" or \",any-host\"";
	NVMF_FOREACH_PART(listener, &nvmf_listener_kind, nqn) {
		control_append(json_object_object_get(report, "urls"), new_url(listener));
		cause = listener->error ? listener->cause : cause;
	}
	if (cause && !control_get_string(report, "cause"))
		control_set_string(report, "cause", cause);
	control_set_int(report, "nsid", control_get_int(ns->spec.params, "nsid", 0));
	control_set_int(report, "clients", nvmf_subsystem_count_ctrlrs(nqn));
}

static int remove_subsystem(struct control_call *call, const char *nqn)
{
	CONTROL_AUTO_PUT json_object *params = new_params(nqn);
	int rc = control_plan(call, "nvmf_delete_subsystem", params);

	control_unset(params, "nqn");
	for (size_t i = 0; i < CORE_ARRAY_SIZE(keys) && rc == 0; i++) {
		control_set(params, "name", control_new_text("%s.%s", nqn, keys[i][1]));
		rc = control_plan(call, "keyring_file_remove_key", params);
		rc = rc == -ENOKEY ? 0 : rc;
	}
	return rc;
}

/* One URL of several goes alone, unless other disks are served there too. */
int nvmf_rpc_remove_export(struct control_call *call, struct control_object *ns)
{
	const char *nqn = nvmf_rpc_nqn(ns), *url = control_get_string(call->params, "url");
	struct control_object *subsystem = control_object_find(call, nvmf_subsystem_kind.noun, nqn);
	struct control_object *named = NULL;
	unsigned listeners = 0;

	NVMF_FOREACH_PART(other, &nvmf_namespace_kind, nqn)
		if (other != ns && !control_get_bool(other->spec.facts, "lost"))
			return control_object_remove(call, ns);
	NVMF_FOREACH_PART(listener, &nvmf_listener_kind, nqn) {
		CONTROL_AUTO_PUT json_object *own = new_url(listener);

		listeners++;
		if (url && strcmp(url, json_object_get_string(own) ?: "") == 0)
			named = listener;
	}
	if (named && listeners > 1)
		return control_object_remove(call, named);
	return subsystem && control_get_bool(subsystem->spec.facts, FACT_BY_URL)
		       ? remove_subsystem(call, subsystem->name)
		       : control_object_remove(call, ns);
}

/* clang-format off */
#define COMMON_OPTIONS \
	CONTROL_PARAM("host", STRINGS, OPTIONAL, "the NQN of a host to admit; repeatable"), \
	CONTROL_PARAM("any-host", BOOL, OPTIONAL, "admit every host"), \
	CONTROL_PARAM("ro", BOOL, OPTIONAL, "refuse writes"), \
	CONTROL_PARAM("nsid", STRING, OPTIONAL, "the namespace's id (default: the lowest free)"), \
	CONTROL_PARAM("uuid", STRING, OPTIONAL, "its UUID (default: the disk's)"), \
	CONTROL_PARAM("dhchap-key", STRING, OPTIONAL, "the file of the hosts' key"), \
	CONTROL_PARAM("dhchap-ctrlr-key", STRING, OPTIONAL, "the file of the target's")

const struct control_scheme nvmf_export_schemes[] = {
	{ "nvme+tcp://", "nvme+tcp://" FORM,
	  CONTROL_PARAMS(COMMON_OPTIONS, CONTROL_PARAM("psk", STRING, OPTIONAL, "the file of a key for TLS")),
	  plan_url, "TCP" },
	{ "nvme+rdma://", "nvme+rdma://" FORM, CONTROL_PARAMS(COMMON_OPTIONS), plan_url, "RDMA" },
	{ 0 },
};
/* clang-format on */
