/* Methods for subsystems and their hosts, and what all parts of a subsystem share. */
#include <openssl/crypto.h>
#include <stdio.h>
#include <string.h>

#include "nvmf_common/address.h"
#include "nvmf_common/psk.h"
#include "nvmf_target/rpc.h"

#define AWAIT_POLL_US 5000

/* ---- Parts ---- */

const char *nvmf_rpc_nqn(const struct control_object *object)
{
	return control_get_string(object->spec.params, "nqn") ?: "";
}

struct control_object *nvmf_rpc_next_part(const struct control_object *part,
					  const struct control_kind *kind, const char *nqn)
{
	struct control_object *next = control_object_next(part);

	while (next && (next->kind != kind || strcmp(nvmf_rpc_nqn(next), nqn) != 0))
		next = control_object_next(next);
	return next;
}

int nvmf_rpc_find_subsystem(struct control_call *call, struct control_object **found)
{
	const char *nqn = control_get_string(call->params, "nqn");

	*found = control_object_find(call, nvmf_subsystem_kind.noun, nqn);
	if (strcmp(nqn, NVME_DISC_SUBSYS_NAME) == 0)
		return 0;
	/* It may be a flag's, which is left out this time. The part then waits for it. */
	if (!*found && call->origin == CONTROL_FROM_STATE)
		return 0;
	/* Held, so that it is not deleted while the part is added. */
	return *found ? control_object_hold(call, *found)
		      : core_fail(-ENODEV,
				  "there is no subsystem %s; `ferrulectl rpc nvmf_get_subsystems` "
				  "shows them",
				  nqn);
}

int nvmf_rpc_add(struct control_call *call, const struct control_kind *kind, const char *name)
{
	struct control_object *other = control_object_find(call, kind->noun, name);
	bool gives_way =
		other && other->origin == CONTROL_FROM_FLAG && call->origin == CONTROL_FROM_STATE;

	return (gives_way ? control_object_remove(call, other) : 0)
		       ?: control_object_add(call, kind, name, NULL);
}

static bool is_starting(const struct control_kind *kind, const char *nqn)
{
	CONTROL_LOCK_SCOPE();

	NVMF_FOREACH_PART(part, kind, nqn)
		/* A host whose key is missing keeps no other out. */
		if (part->state != CONTROL_UP &&
		    (part->state != CONTROL_FAILED || kind != &nvmf_host_kind))
			return true;
	return false;
}

/* The supervisor starts objects in order, but does not wait for slow ones. */
void nvmf_rpc_await(const struct control_step *step, const struct control_kind *kind)
{
	while (step->from_startup && is_starting(kind, control_get_string(step->params, "nqn")) &&
	       !control_step_is_cancelled())
		usleep(AWAIT_POLL_US);
}

/* ---- Subsystems ---- */

struct nvmf_subsystem_options nvmf_rpc_subsystem_options(json_object *params)
{
	const char *nqn = control_get_string(params, "nqn") ?: "";
	struct nvmf_subsystem_options options = {
		.max_namespaces = CORE_MIN(control_get_int(params, "max_namespaces", 0)
						   ?: NVMF_DEFAULT_NAMESPACES,
					   NVMF_NAMESPACES_MAX),
		.min_cntlid = control_get_int(params, "min_cntlid", 1),
		.max_cntlid = control_get_int(params, "max_cntlid", NVMF_CNTLID_MAX),
		.allow_any_host = control_get_bool(params, "allow_any_host"),
		.ana_reporting = control_get_bool(params, "ana_reporting"),
	};
	char serial[NVMF_SERIAL_MAX + 1];
	uuid_t digest;

	/* From the NQN, so that every server of a subsystem has the same. */
	uuid_generate_sha1(digest, *uuid_get_template("url"), nqn, strlen(nqn));
	for (size_t i = 0; i < NVMF_SERIAL_MAX / 2; i++)
		sprintf(serial + 2 * i, "%02x", digest[i]);
	snprintf(options.nqn, sizeof options.nqn, "%s", nqn);
	snprintf(options.serial, sizeof options.serial, "%s",
		 control_get_string(params, "serial_number") ?: serial);
	snprintf(options.model, sizeof options.model, "%s",
		 control_get_string(params, "model_number") ?: "Ferrule");
	return options;
}

static int start_subsystem(const struct control_step *step)
{
	struct nvmf_subsystem_options options = nvmf_rpc_subsystem_options(step->params);

	return nvmf_subsystem_create(&options);
}

static int update_subsystem(const struct control_step *step)
{
	return nvmf_subsystem_allow_any_host(step->name,
					     control_get_bool(step->params, "allow_any_host"));
}

static int stop_subsystem(const struct control_step *step)
{
	nvmf_subsystem_delete(step->name);
	return 0;
}

const struct control_kind nvmf_subsystem_kind = {
	.noun = "subsystem",
	.subsystem = NVMF_CONFIG_SUBSYSTEM,
	.start = start_subsystem,
	.update = update_subsystem,
	.stop = stop_subsystem,
};

static int check_text(json_object *params, const char *key, size_t limit)
{
	const char *text = control_get_string(params, key) ?: "";
	size_t length = 0;

	while (text[length] >= ' ' && text[length] <= '~')
		length++;
	if (text[length] || length > limit)
		return core_fail(-EINVAL, "%s must be up to %zu printable ASCII characters", key,
				 limit);
	return 0;
}

static int create_subsystem(struct control_call *call)
{
	const char *nqn = control_get_string(call->params, "nqn");
	int64_t lowest = control_get_int(call->params, "min_cntlid", 1);
	int64_t highest = control_get_int(call->params, "max_cntlid", NVMF_CNTLID_MAX);

	if (strcmp(nqn, NVME_DISC_SUBSYS_NAME) == 0)
		return core_fail(-EEXIST, "%s is the discovery subsystem; choose another NQN", nqn);
	if (lowest < 1 || lowest > highest || highest > NVMF_CNTLID_MAX)
		return core_fail(-EINVAL,
				 "min_cntlid and max_cntlid must be in order, from 1 to %d",
				 NVMF_CNTLID_MAX);
	return nvmf_nqn_check("nqn", nqn)
		       ?: check_text(call->params, "serial_number", NVMF_SERIAL_MAX)
		       ?: check_text(call->params, "model_number", NVMF_MODEL_MAX)
		       ?: nvmf_rpc_add(call, &nvmf_subsystem_kind, nqn);
}

static int find_own_subsystem(struct control_call *call, struct control_object **subsystem)
{
	int rc = nvmf_rpc_find_subsystem(call, subsystem);

	return rc < 0 || *subsystem ? rc
				    : core_fail(-EINVAL, "the discovery subsystem is always there, "
							 "and admits any host");
}

static int delete_subsystem(struct control_call *call)
{
	const struct control_kind *const kinds[] = { &nvmf_listener_kind, &nvmf_namespace_kind,
						     &nvmf_host_kind };
	struct control_object *subsystem;
	int rc = find_own_subsystem(call, &subsystem);

	for (size_t i = 0; i < CORE_ARRAY_SIZE(kinds) && rc == 0; i++)
		NVMF_FOREACH_PART(part, kinds[i], subsystem->name)
			rc = rc ?: control_object_remove(call, part);
	return rc ?: control_object_remove(call, subsystem);
}

static int allow_any_host(struct control_call *call)
{
	struct control_object *subsystem;

	return find_own_subsystem(call, &subsystem)
		       ?: control_object_edit(call, subsystem, call->params);
}

/* ---- Hosts ---- */

static int read_key(const struct control_step *step, const char *parameter, struct nvme_key *key)
{
	const char *name = control_get_string(step->params, parameter) ?: "";

	snprintf(key->name, sizeof key->name, "%s", name);
	return name[0] ? control_key_find(name, step->from_startup, key->path) : 0;
}

/* A file that holds no key is better found now than by the host. */
static int check_keys(const struct nvmf_host_keys *keys, const char *nqn, const char *host)
{
	struct nvmf_secret secret;
	struct nvmf_psk psk;
	int rc = 0;

	if (keys->dhchap_ctrlr.path[0] && !keys->dhchap.path[0])
		return core_fail(-EINVAL, "a host checks the target's key only while it proves its "
					  "own; give dhchap_key too");
	if (keys->dhchap.path[0])
		rc = nvmf_secret_read(&keys->dhchap, host, &secret);
	if (rc == 0 && keys->dhchap_ctrlr.path[0])
		rc = nvmf_secret_read(&keys->dhchap_ctrlr, nqn, &secret);
	if (rc == 0 && keys->psk.path[0])
		rc = nvmf_psk_derive(&keys->psk, host, nqn, NVMF_PSK_V1, &psk);
	OPENSSL_cleanse(&secret, sizeof secret);
	nvmf_psk_wipe(&psk);
	return rc;
}

static int start_host(const struct control_step *step)
{
	const char *nqn = control_get_string(step->params, "nqn");
	const char *host = control_get_string(step->params, "host");
	struct nvmf_host_keys keys = { 0 };

	nvmf_rpc_await(step, &nvmf_subsystem_kind);
	return read_key(step, "psk", &keys.psk)
		       ?: read_key(step, "dhchap_key", &keys.dhchap)
		       ?: read_key(step, "dhchap_ctrlr_key", &keys.dhchap_ctrlr)
		       ?: check_keys(&keys, nqn, host) ?: nvmf_host_set(nqn, host, &keys);
}

static int stop_host(const struct control_step *step)
{
	nvmf_host_remove(control_get_string(step->params, "nqn"),
			 control_get_string(step->params, "host"));
	return 0;
}

const struct control_kind nvmf_host_kind = {
	.noun = "host",
	.subsystem = NVMF_CONFIG_SUBSYSTEM,
	.start = start_host,
	.update = start_host,
	.stop = stop_host,
};

static const char *name_host(json_object *params, char name[NVMF_PART_NAME_MAX])
{
	snprintf(name, NVMF_PART_NAME_MAX, "%s of %s", control_get_string(params, "host"),
		 control_get_string(params, "nqn"));
	return name;
}

static int add_host(struct control_call *call)
{
	struct control_object *subsystem;
	char name[NVMF_PART_NAME_MAX];

	return nvmf_rpc_find_subsystem(call, &subsystem)
		       ?: nvmf_nqn_check("host", control_get_string(call->params, "host"))
		       ?: nvmf_rpc_add(call, &nvmf_host_kind, name_host(call->params, name));
}

static int find_host(struct control_call *call, struct control_object **host)
{
	char name[NVMF_PART_NAME_MAX];

	*host = control_object_find(call, nvmf_host_kind.noun, name_host(call->params, name));
	return *host ? 0
		     : core_fail(-ENODEV,
				 "there is no host %s; `ferrulectl rpc nvmf_get_subsystems` shows "
				 "them",
				 name);
}

static int remove_host(struct control_call *call)
{
	struct control_object *host;

	return find_host(call, &host) ?: control_object_remove(call, host);
}

static int set_keys(struct control_call *call)
{
	struct control_object *host;
	int rc = find_host(call, &host) ?: control_object_hold(call, host);

	if (rc < 0)
		return rc;
	control_unset(host->spec.params, "dhchap_key");
	control_unset(host->spec.params, "dhchap_ctrlr_key");
	return control_object_edit(call, host, call->params);
}

#define HOST_PARAM CONTROL_PARAM("host", STRING, REQUIRED, "the host's NQN")
#define DHCHAP_PARAMS                                                             \
	CONTROL_PARAM("dhchap_key", KEY, OPTIONAL, "the name of the host's key"), \
		CONTROL_PARAM("dhchap_ctrlr_key", KEY, OPTIONAL, "the name of the target's")

/* clang-format off */
const struct control_method nvmf_subsystem_methods[] = {
	{
		.name = "nvmf_create_subsystem",
		.help = "Creates an NVMe-oF subsystem, with no host, namespace or listener.",
		.plan = create_subsystem,
		.phase = CONTROL_PHASE_ADJUST,
		NVMF_CODES,
		.params = CONTROL_PARAMS(
			NVMF_NQN_PARAM,
			CONTROL_PARAM("allow_any_host", BOOL, OPTIONAL, "admit hosts that are not named"),
			CONTROL_PARAM("serial_number", STRING, OPTIONAL, "up to 20 characters; a digest of the NQN by default"),
			CONTROL_PARAM("model_number", STRING, OPTIONAL, "up to 40 characters"),
			CONTROL_PARAM("max_namespaces", U32, OPTIONAL, "up to 1024, and 256 by default"),
			CONTROL_PARAM("ana_reporting", BOOL, OPTIONAL, "tell hosts which listeners to prefer"),
			CONTROL_PARAM("min_cntlid", U32, OPTIONAL, "the lowest controller id"),
			CONTROL_PARAM("max_cntlid", U32, OPTIONAL, "the highest"),
			NVMF_TARGET_PARAM,
			CONTROL_PARAM("passthrough", BOOL, REFUSED, "passing commands on to a drive"),
			CONTROL_PARAM("enable_nssr", BOOL, REFUSED, "subsystem reset"),
			CONTROL_PARAM("admin_label", STRING, IGNORED, "discovery has no extended records"),
			CONTROL_PARAM("dmrsl", U32, IGNORED, "deallocation has no limit"),
			CONTROL_PARAM("wzsl", U32, IGNORED, "zeroing has no limit"),
			CONTROL_PARAM("max_discard_size_kib", U63, IGNORED, "deallocation has no limit"),
			CONTROL_PARAM("max_write_zeroes_size_kib", U63, IGNORED, "zeroing has no limit")),
	}, {
		.name = "nvmf_delete_subsystem",
		.help = "Deletes a subsystem with its hosts, namespaces and listeners, and ends its connections.",
		.plan = delete_subsystem,
		.phase = CONTROL_PHASE_LAST,
		NVMF_CODES,
		.params = CONTROL_PARAMS(NVMF_NQN_PARAM, NVMF_TARGET_PARAM),
	}, {
		.name = "nvmf_subsystem_allow_any_host",
		.help = "Admits any host, or only the named ones. The others' connections are ended.",
		.plan = allow_any_host,
		.phase = CONTROL_PHASE_CONTROLLERS,
		NVMF_CODES,
		.params = CONTROL_PARAMS(
			NVMF_NQN_PARAM,
			CONTROL_PARAM("allow_any_host", BOOL, REQUIRED, "whether to"),
			NVMF_TARGET_PARAM),
	}, {
		.name = "nvmf_subsystem_add_host",
		.help = "Admits a host to a subsystem.",
		.plan = add_host,
		.phase = CONTROL_PHASE_CONTROLLERS,
		NVMF_CODES,
		.params = CONTROL_PARAMS(
			NVMF_NQN_PARAM, HOST_PARAM,
			CONTROL_PARAM("psk", KEY, OPTIONAL, "the name of its TLS key"),
			DHCHAP_PARAMS, NVMF_TARGET_PARAM),
	}, {
		.name = "nvmf_subsystem_remove_host",
		.help = "Stops admitting a host, and ends its connections.",
		.plan = remove_host,
		.phase = CONTROL_PHASE_LAST,
		NVMF_CODES,
		.params = CONTROL_PARAMS(
			NVMF_NQN_PARAM, HOST_PARAM, NVMF_TARGET_PARAM,
			CONTROL_PARAM("timeout_ms", U63, IGNORED, "connections end at once")),
	}, {
		.name = "nvmf_subsystem_set_keys",
		.help = "Replaces a host's DH-HMAC-CHAP keys, for its next connections.",
		.plan = set_keys,
		.phase = CONTROL_PHASE_LAST,
		NVMF_CODES,
		.params = CONTROL_PARAMS(NVMF_NQN_PARAM, HOST_PARAM, DHCHAP_PARAMS, NVMF_TARGET_PARAM),
	},
	{ 0 },
};
/* clang-format on */
