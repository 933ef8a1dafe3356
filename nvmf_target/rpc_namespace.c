/*
 * Methods for namespaces. The call nests its parameters in "namespace". The object has them flat,
 * since that is where the control plane looks for a need, and prints them nested again.
 */
#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "nvmf_target/rpc.h"

/* The UUID of its first bdev, which it keeps when its disk is moved to another. */
#define FACT_UUID CONTROL_FACT_FIRST_UUID

/* clang-format off */
static const struct control_param *const namespace_params = CONTROL_PARAMS(
	CONTROL_PARAM("bdev_name", STRING, REQUIRED, "the bdev to serve"),
	CONTROL_PARAM("nsid", U32, OPTIONAL, "its id"),
	CONTROL_PARAM("uuid", UUID, OPTIONAL, "its UUID"),
	CONTROL_PARAM("nguid", STRING, OPTIONAL, "32 hex digits"),
	CONTROL_PARAM("eui64", STRING, OPTIONAL, "16 hex digits"),
	CONTROL_PARAM("anagrpid", U32, OPTIONAL, "its ANA group"),
	CONTROL_PARAM("readonly", BOOL, OPTIONAL, "refuse writes"),
	CONTROL_PARAM("ptpl_file", STRING, REFUSED, "reservations"),
	CONTROL_PARAM("no_auto_visible", BOOL, REFUSED, "namespaces that only some hosts see"),
	CONTROL_PARAM("hide_metadata", BOOL, IGNORED, "no bdev has any"));
/* clang-format on */

/* Dashes may stand anywhere. */
static int read_hex(json_object *params, const char *key, uint8_t *bytes, size_t size)
{
	const char *text = control_get_string(params, key);
	size_t digits = 0;

	for (const char *c = text; c && *c; c++) {
		if (*c == '-')
			continue;
		if (!isxdigit((unsigned char)*c) || digits == 2 * size) {
			digits = 0;
			break;
		}
		bytes[digits / 2] = bytes[digits / 2] << 4 | (*c <= '9' ? *c - '0' : (*c & 7) + 9);
		digits++;
	}
	if (text && digits != 2 * size)
		return core_fail(-EINVAL, "%s '%.40s' is not %zu hex digits", key, text, 2 * size);
	return 0;
}

static int read_options(json_object *params, json_object *facts, struct nvmf_ns_options *options)
{
	const char *uuid =
		control_get_string(params, "uuid") ?: control_get_string(facts, FACT_UUID);

	*options = (struct nvmf_ns_options){
		.nsid = control_get_int(params, "nsid", 0),
		.read_only = control_get_bool(params, "readonly"),
	};
	options->ana_group = control_get_int(params, "anagrpid", 0) ?: options->nsid;
	if (uuid)
		uuid_parse(uuid, options->ids.uuid);
	return read_hex(params, "nguid", options->ids.nguid, sizeof options->ids.nguid)
		       ?: read_hex(params, "eui64", options->ids.eui64, sizeof options->ids.eui64);
}

/* ---- The object ---- */

static int update_namespace(const struct control_step *step)
{
	const char *nqn = control_get_string(step->params, "nqn");
	CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_rpc_find_need(step);
	struct nvmf_ns_options options;
	char uuid[UUID_STR_LEN];
	int rc = read_options(step->params, step->facts, &options)
			 ?: nvmf_ns_set_ana_group(nqn, options.nsid, options.ana_group);

	if (rc < 0 || !bdev || (rc = nvmf_ns_set_bdev(nqn, options.nsid, bdev)) < 0)
		return rc;
	/* A flag may stand on other storage at the next start, and its disk is never moved. */
	if (uuid_is_null(options.ids.uuid) && !control_get_string(step->facts, "flag") &&
	    nvmf_ns_get_ids(nqn, options.nsid, &options.ids)) {
		uuid_unparse_lower(options.ids.uuid, uuid);
		control_fact_save(nvmf_namespace_kind.noun, step->name, FACT_UUID,
				  control_new_text("%s", uuid));
	}
	return 0;
}

static int stop_namespace(const struct control_step *step)
{
	nvmf_ns_remove(control_get_string(step->params, "nqn"),
		       control_get_int(step->params, "nsid", 0));
	return 0;
}

static int start_namespace(const struct control_step *step)
{
	struct nvmf_ns_options options;
	int rc;

	nvmf_rpc_await(step, &nvmf_subsystem_kind);
	if ((rc = read_options(step->params, step->facts, &options)) < 0 ||
	    (rc = nvmf_ns_add(control_get_string(step->params, "nqn"), &options)) < 0)
		return rc;
	if ((rc = update_namespace(step)) < 0)
		stop_namespace(step);
	return rc;
}

static void print_namespace(const struct control_object *ns, json_object *calls)
{
	json_object *call = control_item(calls, 0);
	json_object *flat = json_object_get(json_object_object_get(call, "params"));
	json_object *params = control_set_object(call, "params");
	const char *uuid = control_get_string(ns->spec.facts, FACT_UUID);

	control_set_string(params, "nqn", control_get_string(flat, "nqn"));
	control_unset(flat, "nqn");
	if (uuid)
		control_set_string(flat, "uuid", uuid);
	control_set(params, "namespace", flat);
}

const struct control_kind nvmf_namespace_kind = {
	.noun = "namespace",
	.subsystem = NVMF_CONFIG_SUBSYSTEM,
	.need = "bdev_name",
	.role = CONTROL_EXPORTS,
	.start = start_namespace,
	.update = update_namespace,
	.stop = stop_namespace,
	.print = print_namespace,
	.report_export = nvmf_rpc_report_export,
	.remove = nvmf_rpc_remove_export,
};

/* ---- Methods ---- */

static const char *name_namespace(const char *nqn, int64_t nsid, char name[NVMF_PART_NAME_MAX])
{
	snprintf(name, NVMF_PART_NAME_MAX, "%" PRId64 " of %s", nsid, nqn);
	return name;
}

static struct control_object *find_namespace(struct control_call *call, const char *nqn,
					     int64_t nsid)
{
	char name[NVMF_PART_NAME_MAX];

	return control_object_find(call, nvmf_namespace_kind.noun, name_namespace(nqn, nsid, name));
}

static uint32_t namespace_limit(const struct control_object *subsystem)
{
	return subsystem ? nvmf_rpc_subsystem_options(subsystem->spec.params).max_namespaces
			 : NVMF_NAMESPACES_MAX;
}

static int check_id(const char *key, int64_t id, const struct control_object *subsystem)
{
	if (id < 1 || id > namespace_limit(subsystem))
		return core_fail(-EINVAL,
				 "%s %" PRId64 " is not from 1 to the subsystem's max_namespaces, "
				 "which is %u",
				 key, id, namespace_limit(subsystem));
	return 0;
}

static bool share(json_object *one, json_object *other, const char *key)
{
	const char *text = control_get_string(one, key);

	return text && strcasecmp(text, control_get_string(other, key) ?: "") == 0;
}

/* A host would take two namespaces with one identifier for one. */
static int check_unique(const char *nqn, json_object *params)
{
	NVMF_FOREACH_PART(other, &nvmf_namespace_kind, nqn) {
		json_object *theirs = other->spec.params;

		if (!control_get_bool(other->spec.facts, "lost") &&
		    (share(params, theirs, "bdev_name") || share(params, theirs, "uuid") ||
		     share(params, theirs, "nguid") || share(params, theirs, "eui64")))
			return core_fail(-EEXIST,
					 "namespace %s has that bdev or identifier already",
					 other->name);
	}
	return 0;
}

/* A config's file would have another UUID at each start, and its hosts would drop the namespace. */
static void settle_uuid(struct control_call *call, const struct control_object *provider)
{
	const char *path = control_get_string(provider->spec.params, "filename");
	const char *nqn = control_get_string(call->params, "nqn");
	char text[UUID_STR_LEN];
	uuid_t of_subsystem, uuid;

	if (call->origin != CONTROL_FROM_CONFIG || !provider->uuid_is_random || !path ||
	    control_get_string(call->params, "uuid"))
		return;
	uuid_generate_sha1(of_subsystem, *uuid_get_template("url"), nqn, strlen(nqn));
	uuid_generate_sha1(uuid, of_subsystem, path, strlen(path));
	uuid_unparse_lower(uuid, text);
	control_set_string(call->params, "uuid", text);
}

static int add_flat(struct control_call *call, const struct control_object *subsystem)
{
	const char *nqn = control_get_string(call->params, "nqn");
	int64_t nsid = control_get_int(call->params, "nsid", 0);
	char bdev[CONTROL_NAME_MAX + 1], name[NVMF_PART_NAME_MAX];
	const struct control_object *provider;
	struct nvmf_ns_options options;
	int rc;

	if (nsid == 0)
		while (find_namespace(call, nqn, ++nsid))
			continue;
	control_set_int(call->params, "nsid", nsid);
	provider = control_provider_find(call, control_get_string(call->params, "bdev_name"), bdev);
	if (provider) {
		control_set_string(call->params, "bdev_name", bdev);
		settle_uuid(call, provider);
	}
	if ((rc = read_options(call->params, NULL, &options)) < 0 ||
	    (rc = check_id("nsid", nsid, subsystem)) < 0 ||
	    (rc = check_id("anagrpid", options.ana_group, subsystem)) < 0 ||
	    (call->origin != CONTROL_FROM_STATE && (rc = check_unique(nqn, call->params)) < 0))
		return rc;

	/* One whose bdev has been deleted holds its id only until that is asked for. */
	struct control_object *former = find_namespace(call, nqn, nsid);

	if (former && control_get_bool(former->spec.facts, "lost")) {
		call->starts_late = true;
		rc = control_object_remove(call, former);
	}
	call->result = json_object_new_int64(nsid);
	return rc ?: nvmf_rpc_add(call, &nvmf_namespace_kind, name_namespace(nqn, nsid, name));
}

static int add_namespace(struct control_call *call)
{
	json_object *nested = call->params, *given = json_object_object_get(nested, "namespace");
	const char *nqn = control_get_string(nested, "nqn");
	struct control_object *subsystem;
	int rc = control_params_check(namespace_params, given)
			 ?: nvmf_rpc_find_subsystem(call, &subsystem);

	if (rc != 0)
		return rc;
	if (strcmp(nqn, NVME_DISC_SUBSYS_NAME) == 0)
		return core_fail(-EINVAL, "the discovery subsystem has no namespaces");

	CONTROL_AUTO_PUT json_object *flat = control_new_object();

	control_set_string(flat, "nqn", nqn);
	control_merge(flat, given);
	if ((rc = control_json_check_memory()) < 0)
		return rc;
	call->params = flat;
	rc = add_flat(call, subsystem);
	call->params = nested;
	return rc;
}

static int find_called(struct control_call *call, struct control_object **ns)
{
	const char *nqn = control_get_string(call->params, "nqn");
	int64_t nsid = control_get_int(call->params, "nsid", 0);

	*ns = find_namespace(call, nqn, nsid);
	return *ns ? 0
		   : core_fail(-ENODEV,
			       "%s has no namespace %" PRId64
			       "; `ferrulectl rpc nvmf_get_subsystems` shows them",
			       nqn, nsid);
}

static int remove_namespace(struct control_call *call)
{
	struct control_object *ns;

	return find_called(call, &ns) ?: control_object_remove(call, ns);
}

static int set_ana_group(struct control_call *call)
{
	struct control_object *subsystem, *ns;

	control_unset(call->params, "tgt_name");
	return nvmf_rpc_find_subsystem(call, &subsystem)
		       ?: check_id("anagrpid", control_get_int(call->params, "anagrpid", 0), subsystem)
		       ?: find_called(call, &ns) ?: control_object_edit(call, ns, call->params);
}

#define NSID_PARAM CONTROL_PARAM("nsid", U32, REQUIRED, "the namespace's id")

/* clang-format off */
const struct control_method nvmf_namespace_methods[] = {
	{
		.name = "nvmf_subsystem_add_ns",
		.help = "Serves a bdev as a namespace, and returns its id.",
		.plan = add_namespace,
		.phase = CONTROL_PHASE_CONTROLLERS,
		NVMF_CODES,
		.params = CONTROL_PARAMS(
			NVMF_NQN_PARAM,
			CONTROL_PARAM("namespace", OBJECT, REQUIRED, "`bdev_name`, and optionally `nsid` (the lowest free), `uuid` (the bdev's), `nguid` (the UUID), `eui64`, `anagrpid` (the nsid) and `readonly`"),
			NVMF_TARGET_PARAM),
	}, {
		.name = "nvmf_subsystem_remove_ns",
		.help = "Removes a namespace once its commands have ended.",
		.plan = remove_namespace,
		.phase = CONTROL_PHASE_LAST,
		NVMF_CODES,
		.params = CONTROL_PARAMS(NVMF_NQN_PARAM, NSID_PARAM, NVMF_TARGET_PARAM),
	}, {
		.name = "nvmf_subsystem_set_ns_ana_group",
		.help = "Moves a namespace to another ANA group.",
		.plan = set_ana_group,
		.phase = CONTROL_PHASE_LAST,
		NVMF_CODES,
		.params = CONTROL_PARAMS(
			NVMF_NQN_PARAM, NSID_PARAM,
			CONTROL_PARAM("anagrpid", U32, REQUIRED, "the group"),
			NVMF_TARGET_PARAM),
	},
	{ 0 },
};
/* clang-format on */
