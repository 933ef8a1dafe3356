/* The target's queries, statistics and metrics. */
#include <stdio.h>
#include <string.h>

#include "nvmf_target/rpc.h"

#define QPAIR_LIST(list, count)                             \
	CORE_AUTO_FREE struct nvmf_qpair_info *list = NULL; \
	int count = nvmf_qpair_list(&(list))

/* ---- The configuration ---- */

static int get_targets(struct control_call *call)
{
	call->result = control_new_array();
	control_append_string(call->result, "nvmf_tgt");
	return 0;
}

static int get_transports(struct control_call *call)
{
	CONTROL_LOCK_SCOPE();
	const char *trtype = control_get_string(call->params, "trtype");

	call->result = control_new_array();
	CONTROL_FOREACH_OBJECT(transport) {
		if (transport->kind != &nvmf_transport_kind ||
		    (trtype && strcasecmp(trtype, transport->name) != 0))
			continue;

		struct nvmf_limits limits = nvmf_rpc_limits(transport->spec.params);
		json_object *item = control_append_object(call->result);

		control_set_string(item, "trtype", transport->name);
		control_set_int(item, "max_queue_depth", limits.queue_depth);
		control_set_int(item, "max_io_qpairs_per_ctrlr", limits.io_queues);
		control_set_int(item, "in_capsule_data_size", limits.capsule_data);
		control_set_int(item, "max_io_size", limits.max_transfer);
		control_set_int(item, "max_aq_depth", limits.queue_depth);
		control_set_int(item, "queue_buffer_size", limits.buffer_bytes);
		control_set_int(item, "host_timeout_ms",
				(int64_t)(limits.host_timeout_ns / CORE_MSEC));
	}
	if (trtype && control_count(call->result) == 0)
		return core_fail(-ENODEV, "transport %.32s has not been created", trtype);
	return 0;
}

static void copy_member(json_object *to, const char *to_key, json_object *from, const char *key)
{
	if (json_object_object_get(from, key))
		control_set(to, to_key, control_copy(json_object_object_get(from, key)));
}

/* As for hosts, one that has no bdev now is not there. */
static void describe_namespace(json_object *list, const struct control_object *ns, bool has_ana)
{
	json_object *params = ns->spec.params;
	int64_t nsid = control_get_int(params, "nsid", 0);
	char uuid[UUID_STR_LEN], nguid[33];
	struct nvme_ns_ids ids;

	if (!nvmf_ns_get_ids(nvmf_rpc_nqn(ns), nsid, &ids))
		return;

	json_object *item = control_append_object(list);

	uuid_unparse_lower(ids.uuid, uuid);
	for (size_t i = 0; i < sizeof ids.nguid; i++)
		sprintf(nguid + 2 * i, "%02X", ids.nguid[i]);
	control_set_int(item, "nsid", nsid);
	copy_member(item, "bdev_name", params, "bdev_name");
	copy_member(item, "name", params, "bdev_name");
	control_set_string(item, "nguid", nguid);
	copy_member(item, "eui64", params, "eui64");
	control_set_string(item, "uuid", uuid);
	copy_member(item, "readonly", params, "readonly");
	if (has_ana)
		control_set_int(item, "anagrpid", control_get_int(params, "anagrpid", 0) ?: nsid);
}

/* `subsystem` is NULL for discovery's. */
static void describe_subsystem(json_object *item, const struct control_object *subsystem)
{
	const char *nqn = subsystem ? subsystem->name : NVME_DISC_SUBSYS_NAME;
	struct nvmf_subsystem_options options =
		nvmf_rpc_subsystem_options(subsystem ? subsystem->spec.params : NULL);

	control_set_string(item, "nqn", nqn);
	control_set_string(item, "subtype", subsystem ? "NVMe" : "Discovery");

	json_object *addresses = control_set_array(item, "listen_addresses");

	NVMF_FOREACH_PART(listener, &nvmf_listener_kind, nqn)
		control_append(addresses, control_copy(json_object_object_get(listener->spec.params,
									      "listen_address")));
	control_set_bool(item, "allow_any_host", !subsystem || options.allow_any_host);

	json_object *hosts = control_set_array(item, "hosts");

	NVMF_FOREACH_PART(host, &nvmf_host_kind, nqn) {
		json_object *entry = control_append_object(hosts);

		copy_member(entry, "nqn", host->spec.params, "host");
		copy_member(entry, "psk", host->spec.params, "psk");
		copy_member(entry, "dhchap_key", host->spec.params, "dhchap_key");
		copy_member(entry, "dhchap_ctrlr_key", host->spec.params, "dhchap_ctrlr_key");
	}
	if (!subsystem)
		return;
	control_set_string(item, "serial_number", options.serial);
	control_set_string(item, "model_number", options.model);
	control_set_int(item, "max_namespaces", options.max_namespaces);
	control_set_int(item, "min_cntlid", options.min_cntlid);
	control_set_int(item, "max_cntlid", options.max_cntlid);

	json_object *namespaces = control_set_array(item, "namespaces");

	NVMF_FOREACH_PART(ns, &nvmf_namespace_kind, nqn)
		describe_namespace(namespaces, ns, options.ana_reporting);
}

static int check_subsystem(const char *nqn)
{
	CONTROL_LOCK_SCOPE();

	if (strcmp(nqn, NVME_DISC_SUBSYS_NAME) == 0 ||
	    control_object_find(NULL, nvmf_subsystem_kind.noun, nqn))
		return 0;
	return core_fail(
		-ENODEV,
		"there is no subsystem %s; `ferrulectl rpc nvmf_get_subsystems` shows them", nqn);
}

static int get_subsystems(struct control_call *call)
{
	const char *nqn = control_get_string(call->params, "nqn");

	if (nqn && check_subsystem(nqn) < 0)
		return -ENODEV;

	CONTROL_LOCK_SCOPE();
	call->result = control_new_array();
	if (!nqn || strcmp(nqn, NVME_DISC_SUBSYS_NAME) == 0)
		describe_subsystem(control_append_object(call->result), NULL);
	CONTROL_FOREACH_OBJECT(subsystem)
		if (subsystem->kind == &nvmf_subsystem_kind &&
		    (!nqn || strcmp(nqn, subsystem->name) == 0))
			describe_subsystem(control_append_object(call->result), subsystem);
	return 0;
}

static void describe_ana(json_object *list, json_object *listener, uint32_t groups)
{
	uint8_t states[NVMF_NAMESPACES_MAX + 1];

	nvmf_rpc_ana_states(listener, states);
	for (uint32_t group = 1; group <= groups; group++) {
		json_object *item = control_append_object(list);

		control_set_int(item, "ana_group", group);
		control_set_string(item, "ana_state", nvme_ana_state_name(states[group]));
	}
}

static int get_listeners(struct control_call *call)
{
	const char *nqn = control_get_string(call->params, "nqn");

	if (check_subsystem(nqn) < 0)
		return -ENODEV;

	CONTROL_LOCK_SCOPE();
	const struct control_object *subsystem =
		control_object_find(NULL, nvmf_subsystem_kind.noun, nqn);
	struct nvmf_subsystem_options options =
		nvmf_rpc_subsystem_options(subsystem ? subsystem->spec.params : NULL);

	call->result = control_new_array();
	NVMF_FOREACH_PART(listener, &nvmf_listener_kind, nqn) {
		json_object *params = listener->spec.params;
		json_object *item = control_append_object(call->result);
		struct nvmf_endpoint endpoint = nvmf_rpc_endpoint(params, "listen_address");

		copy_member(item, "address", params, "listen_address");
		control_set_bool(item, "secure_channel",
				 control_get_bool(params, "secure_channel"));
		control_set_bool(item, "open", nvmf_listener_is_open(nqn, &endpoint));
		if (options.ana_reporting)
			describe_ana(control_set_array(item, "ana_states"), params,
				     options.max_namespaces);
	}
	return 0;
}

static int get_referrals(struct control_call *call)
{
	CONTROL_LOCK_SCOPE();

	call->result = control_new_array();
	CONTROL_FOREACH_OBJECT(referral) {
		if (referral->kind != &nvmf_referral_kind)
			continue;

		json_object *params = referral->spec.params;
		json_object *item = control_append_object(call->result);

		copy_member(item, "address", params, "address");
		control_set_bool(item, "secure_channel",
				 control_get_bool(params, "secure_channel"));
		copy_member(item, "subnqn", params, "subnqn");
	}
	return 0;
}

/* ---- Connections ---- */

static bool is_live(const struct nvmf_qpair_info *qpair, const char *nqn)
{
	return !qpair->closed && strcmp(qpair->nqn, nqn) == 0;
}

static int get_controllers(struct control_call *call)
{
	const char *nqn = control_get_string(call->params, "nqn");
	char hostid[UUID_STR_LEN];
	QPAIR_LIST(list, count);

	if (count < 0 || check_subsystem(nqn) < 0)
		return count < 0 ? count : -ENODEV;
	call->result = control_new_array();
	for (const struct nvmf_qpair_info *admin = list; admin < list + count; admin++) {
		if (admin->qid || !is_live(admin, nqn))
			continue;

		json_object *item = control_append_object(call->result);
		int queues = 0;

		for (const struct nvmf_qpair_info *io = list; io < list + count; io++)
			queues += io->qid && io->cntlid == admin->cntlid && is_live(io, nqn);
		uuid_unparse_lower(admin->hostid, hostid);
		control_set_int(item, "cntlid", admin->cntlid);
		control_set_string(item, "hostnqn", admin->hostnqn);
		control_set_string(item, "hostid", hostid);
		control_set_int(item, "num_io_qpairs", queues);
	}
	return 0;
}

static int get_qpairs(struct control_call *call)
{
	const char *nqn = control_get_string(call->params, "nqn");
	QPAIR_LIST(list, count);

	if (count < 0 || check_subsystem(nqn) < 0)
		return count < 0 ? count : -ENODEV;
	call->result = control_new_array();
	for (const struct nvmf_qpair_info *qpair = list; qpair < list + count; qpair++) {
		if (strcmp(qpair->nqn, nqn) != 0)
			continue;

		json_object *item = control_append_object(call->result);

		control_set_int(item, "cntlid", qpair->cntlid);
		control_set_int(item, "qid", qpair->qid);
		control_set_string(item, "state", qpair->state);
		control_set(item, "thread", control_new_text("reactor_%u", qpair->reactor));
		control_set_string(item, "hostnqn", qpair->hostnqn);
		nvmf_rpc_put_endpoint(control_set_object(item, "listen_address"), &qpair->local);
		nvmf_rpc_put_endpoint(control_set_object(item, "peer_address"), &qpair->peer);
		control_set_bool(item, "secure_channel", qpair->secure_channel);
		control_set_int(item, "in_flight", qpair->in_flight);
		control_set_int(item, "commands", (int64_t)qpair->commands);
		if (qpair->authenticated)
			control_set_string(control_set_object(item, "auth"), "state", "completed");
	}
	return 0;
}

static int get_stats(struct control_call *call)
{
	QPAIR_LIST(list, count);

	if (count < 0)
		return count;
	call->result = control_new_object();
	control_set_int(call->result, "tick_rate", CORE_SEC);

	json_object *groups = control_set_array(call->result, "poll_groups");

	for (unsigned reactor = 0; reactor < core_reactor_count(); reactor++) {
		json_object *item = control_append_object(groups);
		int64_t current[2] = { 0 }, in_flight = 0;
		struct nvmf_stats stats;

		for (const struct nvmf_qpair_info *qpair = list; qpair < list + count; qpair++) {
			current[qpair->qid > 0] += qpair->reactor == reactor && !qpair->closed;
			in_flight += qpair->reactor == reactor && qpair->qid ? qpair->in_flight : 0;
		}
		nvmf_get_stats(reactor, &stats);
		control_set(item, "name", control_new_text("reactor_%u", reactor));
		control_set_int(item, "admin_qpairs", (int64_t)stats.admin_qpairs);
		control_set_int(item, "io_qpairs", (int64_t)stats.io_qpairs);
		control_set_int(item, "current_admin_qpairs", current[0]);
		control_set_int(item, "current_io_qpairs", current[1]);
		control_set_int(item, "pending_bdev_io", in_flight);
		control_set_int(item, "completed_nvme_io", (int64_t)stats.completed_io);
		control_set_int(item, "buffer_waits", (int64_t)stats.buffer_waits);
		control_set_int(item, "dropped_qpairs", (int64_t)stats.dropped);
	}
	return 0;
}

/* ---- Metrics ---- */

enum metric { CONTROLLERS, QPAIRS, ORPHANS, LISTENER_OPEN, COMMANDS, BUFFER_WAITS, DROPPED };

static void put_subsystem(struct control_page *page, const char *nqn,
			  const struct nvmf_qpair_info *list, int count)
{
	size_t labels = control_page_label(page, 0, "subsystem", nqn);
	uint64_t ctrlrs = 0, qpairs = 0, orphans = 0;

	for (int i = 0; i < count; i++) {
		qpairs += is_live(&list[i], nqn);
		ctrlrs += is_live(&list[i], nqn) && list[i].qid == 0;
		orphans += list[i].closed && strcmp(list[i].nqn, nqn) == 0 ? list[i].in_flight : 0;
	}
	control_page_put(page, CONTROLLERS, ctrlrs);
	control_page_put(page, QPAIRS, qpairs);
	control_page_put(page, ORPHANS, orphans);
	NVMF_FOREACH_PART(listener, &nvmf_listener_kind, nqn) {
		struct nvmf_endpoint at =
			nvmf_rpc_endpoint(listener->spec.params, "listen_address");
		size_t end = control_page_label(page, labels, "transport", at.trtype);

		end = control_page_label(page, end, "address", at.traddr);
		control_page_label(page, end, "port", at.trsvcid);
		control_page_put(page, LISTENER_OPEN, nvmf_listener_is_open(nqn, &at));
	}
}

static bool put_subsystems(struct control_page *page)
{
	QPAIR_LIST(list, count);
	CONTROL_LOCK_SCOPE();
	bool any = false;

	CONTROL_FOREACH_OBJECT(subsystem) {
		if (subsystem->kind == &nvmf_subsystem_kind)
			put_subsystem(page, subsystem->name, list, count);
		any |= subsystem->kind == &nvmf_subsystem_kind;
	}
	return any;
}

void nvmf_put_metrics(struct control_page *page)
{
	bool in_use = put_subsystems(page);

	for (unsigned reactor = 0; in_use && reactor < core_reactor_count(); reactor++) {
		struct core_reactor_info info;
		struct nvmf_stats stats;
		char core[16];

		nvmf_get_stats(reactor, &stats);
		core_reactor_get_info(core_reactor_at(reactor), &info);
		snprintf(core, sizeof core, "%d", info.cpu);
		control_page_label(page, 0, "core", core);
		control_page_put(page, COMMANDS, stats.completed_io);
		control_page_put(page, BUFFER_WAITS, stats.buffer_waits);
		control_page_put(page, DROPPED, stats.dropped);
	}
}

#define QUERY(name_, run_, help_, ...) \
	{ .name = (name_),             \
	  .help = (help_),             \
	  .run = (run_),               \
	  .phase = CONTROL_PHASE_LAST, \
	  NVMF_CODES,                  \
	  .params = CONTROL_PARAMS(__VA_ARGS__) }

/* clang-format off */
const struct control_metric nvmf_metrics[] = {
	[CONTROLLERS] = { "ferrule_nvmf_controllers", "gauge", "Controllers that hosts have on a subsystem." },
	[QPAIRS] = { "ferrule_nvmf_queue_pairs", "gauge", "Their connections, admin queues included." },
	[ORPHANS] = { "ferrule_nvmf_orphaned_commands", "gauge", "Commands of closed connections that storage still has." },
	[LISTENER_OPEN] = { "ferrule_nvmf_listener_open", "gauge", "1 while hosts can connect through a listener." },
	[COMMANDS] = { "ferrule_nvmf_commands_total", "counter", "I/O commands that the target has completed." },
	[BUFFER_WAITS] = { "ferrule_nvmf_buffer_waits_total", "counter", "Commands that had to wait for a buffer." },
	[DROPPED] = { "ferrule_nvmf_dropped_connections_total", "counter", "Connections closed for a fault or a time-out." },
	{ 0 },
};

const struct control_method nvmf_report_methods[] = {
	{ .name = "nvmf_get_targets", .help = "Lists the one target.", .run = get_targets, .params = CONTROL_NO_PARAMS },
	QUERY("nvmf_get_transports", get_transports, "Lists the transports that were created, with their limits.",
	      CONTROL_PARAM("trtype", STRING, OPTIONAL, "only this one"), NVMF_TARGET_PARAM),
	QUERY("nvmf_get_subsystems", get_subsystems, "Lists subsystems, with their listeners, hosts and namespaces.",
	      CONTROL_PARAM("nqn", STRING, OPTIONAL, "only this one"), NVMF_TARGET_PARAM),
	QUERY("nvmf_subsystem_get_listeners", get_listeners, "Lists a subsystem's listeners, whether each is `open`, and its ANA states.",
	      NVMF_NQN_PARAM, NVMF_TARGET_PARAM),
	QUERY("nvmf_subsystem_get_controllers", get_controllers, "Lists the controllers that hosts have on a subsystem.",
	      NVMF_NQN_PARAM, NVMF_TARGET_PARAM),
	QUERY("nvmf_subsystem_get_qpairs", get_qpairs, "Lists a subsystem's connections.",
	      NVMF_NQN_PARAM, NVMF_TARGET_PARAM),
	QUERY("nvmf_discovery_get_referrals", get_referrals, "Lists the referrals.", NVMF_TARGET_PARAM),
	QUERY("nvmf_get_stats", get_stats, "Counts the target's connections and commands on each reactor.", NVMF_TARGET_PARAM),
	{ 0 },
};
/* clang-format on */
