/* Methods for listeners, their ANA states, and referrals. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nvmf_common/address.h"
#include "nvmf_target/rpc.h"

#define ADDRESS "listen_address"

/* From NVME_ANA_STATE_OPTIMIZED on. */
static const char *const ana_names[] = { "optimized", "non_optimized", "inaccessible", NULL };

/* ---- Addresses ---- */

static int read_endpoint(json_object *address, struct nvmf_endpoint *endpoint)
{
	return nvmf_endpoint_normalize(endpoint, control_get_string(address, "trtype"),
				       control_get_string(address, "adrfam"),
				       control_get_string(address, "traddr") ?: "",
				       control_get_string(address, "trsvcid"));
}

struct nvmf_endpoint nvmf_rpc_endpoint(json_object *params, const char *key)
{
	struct nvmf_endpoint endpoint = { 0 };

	read_endpoint(json_object_object_get(params, key), &endpoint);
	return endpoint;
}

void nvmf_rpc_put_endpoint(json_object *address, const struct nvmf_endpoint *endpoint)
{
	control_set_string(address, "trtype", endpoint->trtype);
	control_set_string(address, "adrfam", endpoint->adrfam);
	control_set_string(address, "traddr", endpoint->traddr);
	control_set_string(address, "trsvcid", endpoint->trsvcid);
}

static int check_endpoint(json_object *params, const char *key, struct nvmf_endpoint *endpoint)
{
	/* clang-format off */
	const struct control_param *fields = CONTROL_PARAMS(
		CONTROL_PARAM("trtype", STRING, REQUIRED, "TCP or RDMA"),
		CONTROL_PARAM("traddr", STRING, REQUIRED, "an IP address"),
		CONTROL_PARAM("trsvcid", STRING, OPTIONAL, "a port"),
		CONTROL_PARAM("adrfam", STRING, OPTIONAL, "IPv4 or IPv6"));
	/* clang-format on */
	json_object *address = json_object_object_get(params, key);
	int rc = control_params_check(fields, address) ?: read_endpoint(address, endpoint);

	if (rc == 0)
		nvmf_rpc_put_endpoint(address, endpoint);
	return rc;
}

static const char *name_place(const char *nqn, const struct nvmf_endpoint *endpoint,
			      char name[NVMF_PART_NAME_MAX])
{
	snprintf(name, NVMF_PART_NAME_MAX, "%s %s port %s of %s", endpoint->trtype,
		 endpoint->traddr, endpoint->trsvcid, nqn);
	return name;
}

/* ---- Listeners ---- */

static uint8_t ana_state_of(const char *name)
{
	int index = control_choice_index(ana_names, name ?: ana_names[0]);

	return index < 0 ? NVME_ANA_STATE_INACCESSIBLE : NVME_ANA_STATE_OPTIMIZED + index;
}

void nvmf_rpc_ana_states(json_object *params, uint8_t states[NVMF_NAMESPACES_MAX + 1])
{
	memset(states, ana_state_of(control_get_string(params, "ana_state")),
	       NVMF_NAMESPACES_MAX + 1);
	CONTROL_FOREACH_KEY(entry, json_object_object_get(params, "ana_groups")) {
		unsigned long group = strtoul(lh_entry_k(entry), NULL, 10);

		if (group <= NVMF_NAMESPACES_MAX)
			states[group] = ana_state_of(json_object_get_string(lh_entry_v(entry)));
	}
}

static struct nvmf_limits limits_of(const char *trtype)
{
	CONTROL_LOCK_SCOPE();
	const struct control_object *transport =
		control_object_find(NULL, nvmf_transport_kind.noun, trtype);

	return nvmf_rpc_limits(transport ? transport->spec.params : NULL);
}

static int start_listener(const struct control_step *step)
{
	struct nvmf_listener_options options = {
		.endpoint = nvmf_rpc_endpoint(step->params, ADDRESS),
		.secure_channel = control_get_bool(step->params, "secure_channel"),
		.awaits_namespaces = step->from_startup,
	};

	options.limits = limits_of(options.endpoint.trtype);
	nvmf_rpc_ana_states(step->params, options.ana_states);
	nvmf_rpc_await(step, &nvmf_subsystem_kind);
	nvmf_rpc_await(step, &nvmf_host_kind);
	nvmf_rpc_await(step, &nvmf_namespace_kind);
	return nvmf_listener_add(control_get_string(step->params, "nqn"), &options);
}

static int update_listener(const struct control_step *step)
{
	struct nvmf_endpoint endpoint = nvmf_rpc_endpoint(step->params, ADDRESS);
	uint8_t states[NVMF_NAMESPACES_MAX + 1];

	nvmf_rpc_ana_states(step->params, states);
	return nvmf_listener_set_ana(control_get_string(step->params, "nqn"), &endpoint, states);
}

static int stop_listener(const struct control_step *step)
{
	struct nvmf_endpoint endpoint = nvmf_rpc_endpoint(step->params, ADDRESS);

	nvmf_listener_remove(control_get_string(step->params, "nqn"), &endpoint);
	return 0;
}

const struct control_kind nvmf_listener_kind = {
	.noun = "listener",
	.subsystem = NVMF_CONFIG_SUBSYSTEM,
	.start = start_listener,
	.update = update_listener,
	.stop = stop_listener,
};

struct control_object *nvmf_rpc_find_listener(struct control_call *call, const char *nqn,
					      const struct nvmf_endpoint *endpoint)
{
	char name[NVMF_PART_NAME_MAX];

	return control_object_find(call, nvmf_listener_kind.noun, name_place(nqn, endpoint, name));
}

static int check_ana(const struct control_object *subsystem)
{
	if (subsystem && control_get_bool(subsystem->spec.params, "ana_reporting"))
		return 0;
	return core_fail(-EINVAL, "the subsystem does not report ANA states; create it with "
				  "ana_reporting");
}

static int check_ana_groups(json_object *params)
{
	CONTROL_FOREACH_KEY(entry, json_object_object_get(params, "ana_groups")) {
		const char *state = json_object_get_string(lh_entry_v(entry));
		char *end;
		unsigned long group = strtoul(lh_entry_k(entry), &end, 10);

		if (*end || group < 1 || group > NVMF_NAMESPACES_MAX ||
		    control_choice_index(ana_names, state ?: "") < 0)
			return core_fail(
				-EINVAL,
				"ana_groups must give the numbers of groups the states optimized, "
				"non_optimized or inaccessible");
	}
	return 0;
}

static int add_listener(struct control_call *call)
{
	const char *nqn = control_get_string(call->params, "nqn");
	bool sets_ana = ana_state_of(control_get_string(call->params, "ana_state")) !=
				NVME_ANA_STATE_OPTIMIZED ||
			json_object_object_get(call->params, "ana_groups");
	struct control_object *subsystem;
	struct nvmf_endpoint endpoint;
	char name[NVMF_PART_NAME_MAX];

	return nvmf_rpc_find_subsystem(call, &subsystem)
		       ?: check_endpoint(call->params, ADDRESS, &endpoint)
		       ?: (sets_ana && subsystem ? check_ana(subsystem) : 0)
		       ?: check_ana_groups(call->params)
		       ?: nvmf_rpc_add(call, &nvmf_listener_kind, name_place(nqn, &endpoint, name));
}

static int find_called(struct control_call *call, struct control_object **listener)
{
	const char *nqn = control_get_string(call->params, "nqn");
	struct nvmf_endpoint endpoint;
	char name[NVMF_PART_NAME_MAX];
	int rc = check_endpoint(call->params, ADDRESS, &endpoint);

	if (rc || (*listener = nvmf_rpc_find_listener(call, nqn, &endpoint)))
		return rc;
	return core_fail(-ENODEV,
			 "there is no listener %s; `ferrulectl rpc nvmf_get_subsystems` shows them",
			 name_place(nqn, &endpoint, name));
}

static int remove_listener(struct control_call *call)
{
	struct control_object *listener;

	return find_called(call, &listener) ?: control_object_remove(call, listener);
}

/* The states are the listener's own parameters, so that it never opens with others. */
static int set_ana_state(struct control_call *call)
{
	const char *state = control_get_string(call->params, "ana_state");
	uint32_t group = control_get_int(call->params, "anagrpid", 0);
	CONTROL_AUTO_PUT json_object *edits = control_new_object();
	struct control_object *subsystem, *listener;
	char key[16];
	int rc = nvmf_rpc_find_subsystem(call, &subsystem)
			 ?: check_ana(subsystem)
			 ?: find_called(call, &listener) ?: control_object_hold(call, listener);

	if (rc != 0)
		return rc;
	if (group > nvmf_rpc_subsystem_options(subsystem->spec.params).max_namespaces)
		return core_fail(-EINVAL, "anagrpid %u is above the subsystem's max_namespaces",
				 group);

	json_object *params = listener->spec.params;

	snprintf(key, sizeof key, "%u", group);
	if (group == 0) {
		control_unset(params, "ana_groups");
		control_set_string(edits, "ana_state", state);
	} else {
		control_set_string(json_object_object_get(params, "ana_groups")
					   ?: control_set_object(params, "ana_groups"),
				   key, state);
	}
	return control_object_edit(call, listener, edits);
}

/* ---- Referrals ---- */

static struct nvmf_referral read_referral(json_object *params)
{
	struct nvmf_referral referral = {
		.endpoint = nvmf_rpc_endpoint(params, "address"),
		.secure_channel = control_get_bool(params, "secure_channel"),
	};

	snprintf(referral.nqn, sizeof referral.nqn, "%s", control_get_string(params, "subnqn"));
	return referral;
}

static int start_referral(const struct control_step *step)
{
	struct nvmf_referral referral = read_referral(step->params);

	return nvmf_referral_add(&referral);
}

static int stop_referral(const struct control_step *step)
{
	struct nvmf_referral referral = read_referral(step->params);

	nvmf_referral_remove(&referral);
	return 0;
}

const struct control_kind nvmf_referral_kind = {
	.noun = "referral",
	.subsystem = NVMF_CONFIG_SUBSYSTEM,
	.start = start_referral,
	.stop = stop_referral,
};

static int name_referral(json_object *params, char name[NVMF_PART_NAME_MAX])
{
	struct nvmf_endpoint endpoint;

	if (!control_get_string(params, "subnqn"))
		control_set_string(params, "subnqn", NVME_DISC_SUBSYS_NAME);

	const char *nqn = control_get_string(params, "subnqn") ?: "";
	int rc = nvmf_nqn_check("subnqn", nqn) ?: check_endpoint(params, "address", &endpoint);

	if (rc == 0)
		name_place(nqn, &endpoint, name);
	return rc;
}

static int add_referral(struct control_call *call)
{
	char name[NVMF_PART_NAME_MAX];

	return name_referral(call->params, name) ?: nvmf_rpc_add(call, &nvmf_referral_kind, name);
}

static int remove_referral(struct control_call *call)
{
	struct control_object *referral;
	char name[NVMF_PART_NAME_MAX];
	int rc = name_referral(call->params, name);

	if (rc < 0)
		return rc;
	if (!(referral = control_object_find(call, nvmf_referral_kind.noun, name)))
		return core_fail(-ENODEV,
				 "there is no referral to %s; `ferrulectl rpc "
				 "nvmf_discovery_get_referrals` shows them",
				 name);
	return control_object_remove(call, referral);
}

#define ADDRESS_PARAM(name_)                   \
	CONTROL_PARAM(name_, OBJECT, REQUIRED, \
		      "`trtype`, `traddr`, and optionally `trsvcid` (4420) and `adrfam`")
#define SUBNQN_PARAM \
	CONTROL_PARAM("subnqn", STRING, OPTIONAL, "what is there; discovery by default")

/* clang-format off */
const struct control_method nvmf_listener_methods[] = {
	{
		.name = "nvmf_subsystem_add_listener",
		.help = "Lets hosts reach a subsystem at an address.",
		.plan = add_listener,
		.phase = CONTROL_PHASE_LAST,
		NVMF_CODES,
		.params = CONTROL_PARAMS(
			NVMF_NQN_PARAM, ADDRESS_PARAM(ADDRESS),
			CONTROL_PARAM("secure_channel", BOOL, OPTIONAL, "require TLS"),
			CONTROL_PARAM("ana_state", CHOICE, OPTIONAL, "of every group", ana_names),
			CONTROL_PARAM("ana_groups", OBJECT, OPTIONAL, "other states, by the group's number"),
			NVMF_TARGET_PARAM,
			CONTROL_PARAM("sock_impl", STRING, IGNORED, "there is one"),
			CONTROL_PARAM("numa_id", LIMIT, IGNORED, "it is for vfio-user")),
	}, {
		.name = "nvmf_subsystem_remove_listener",
		.help = "Removes a listener, and ends the connections that came through it.",
		.plan = remove_listener,
		.phase = CONTROL_PHASE_LAST,
		NVMF_CODES,
		.params = CONTROL_PARAMS(NVMF_NQN_PARAM, ADDRESS_PARAM(ADDRESS), NVMF_TARGET_PARAM),
	}, {
		.name = "nvmf_subsystem_listener_set_ana_state",
		.help = "Sets how good a path a listener is, and tells its hosts.",
		.plan = set_ana_state,
		.phase = CONTROL_PHASE_LAST,
		NVMF_CODES,
		.params = CONTROL_PARAMS(
			NVMF_NQN_PARAM, ADDRESS_PARAM(ADDRESS),
			CONTROL_PARAM("ana_state", CHOICE, REQUIRED, "the state", ana_names),
			CONTROL_PARAM("anagrpid", U32, OPTIONAL, "one group; all by default"),
			NVMF_TARGET_PARAM),
	}, {
		.name = "nvmf_discovery_add_referral",
		.help = "Lists another server's subsystem or discovery service in the discovery log.",
		.plan = add_referral,
		.phase = CONTROL_PHASE_CONTROLLERS,
		NVMF_CODES,
		.params = CONTROL_PARAMS(
			ADDRESS_PARAM("address"), SUBNQN_PARAM,
			CONTROL_PARAM("secure_channel", BOOL, OPTIONAL, "it requires TLS"),
			NVMF_TARGET_PARAM),
	}, {
		.name = "nvmf_discovery_remove_referral",
		.help = "Takes a referral out of the discovery log.",
		.plan = remove_referral,
		.phase = CONTROL_PHASE_LAST,
		NVMF_CODES,
		.params = CONTROL_PARAMS(ADDRESS_PARAM("address"), SUBNQN_PARAM, NVMF_TARGET_PARAM),
	},
	{ 0 },
};
/* clang-format on */
