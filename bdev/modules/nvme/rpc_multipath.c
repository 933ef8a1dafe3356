/* Methods for the paths of NVMe bdevs, and for the discovery services that find them. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "bdev/modules/nvme/rpc.h"

/* ---- Multipath ---- */

const char *const nvme_rpc_modes[] = {
	[BDEV_NVME_MULTIPATH] = "multipath",
	[BDEV_NVME_FAILOVER] = "failover",
	[BDEV_NVME_DISABLE] = "disable",
	NULL,
};

/* clang-format off */
#define POLICY_PARAMS(use, min_io)                                                                 \
	CONTROL_PARAM("policy", CHOICE, use, "active_passive or active_active", CONTROL_CHOICES("active_passive", "active_active")), \
	CONTROL_PARAM("selector", CHOICE, OPTIONAL, "for active_active; round_robin by default", CONTROL_CHOICES("round_robin", "queue_depth")), \
	CONTROL_PARAM(min_io, U32, OPTIONAL, "for round_robin: the requests of one turn; 1 by default")
/* clang-format on */

static const struct control_param *const opts_params =
	CONTROL_PARAMS(POLICY_PARAMS(OPTIONAL, "min_io"));

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct nvme_multipath_defaults defaults;

/* Keys that are left out keep their value. What has no effect is zeroed, so that equals compare. */
static int read_policy(json_object *params, const char *min_io_key,
		       struct bdev_nvme_multipath *multipath)
{
	const char *policy = control_get_string(params, "policy");
	const char *selector = control_get_string(params, "selector");
	bool active = policy ? strcmp(policy, "active_active") == 0
			     : multipath->selector != BDEV_NVME_ACTIVE_PASSIVE;
	bool by_depth = selector ? strcmp(selector, "queue_depth") == 0
				 : multipath->selector == BDEV_NVME_QUEUE_DEPTH;
	int64_t min_io = control_get_int(params, min_io_key, multipath->min_io ?: 1);

	if (!active && selector && by_depth)
		return core_fail(-EINVAL, "nvme: a selector works only with the policy "
					  "active_active; give that too");
	*multipath = (struct bdev_nvme_multipath){ 0 };
	if (active)
		multipath->selector = by_depth ? BDEV_NVME_QUEUE_DEPTH : BDEV_NVME_ROUND_ROBIN;
	if (multipath->selector != BDEV_NVME_ROUND_ROBIN)
		return 0;
	/* SPDK writes UINT32_MAX for its default. */
	multipath->min_io = min_io == UINT32_MAX ? 1 : min_io;
	return min_io ? 0 : core_fail(-EINVAL, "nvme: %s must be at least 1", min_io_key);
}

static int read_opts(json_object *params, struct bdev_nvme_multipath *multipath)
{
	json_object *opts = json_object_object_get(params, "multipath_opts");

	if (opts && control_params_check(opts_params, opts) < 0)
		return core_fail(-EINVAL, "nvme: multipath_opts: %s", core_error());
	return opts ? read_policy(opts, "min_io", multipath) : 0;
}

int nvme_multipath_read_defaults(json_object *params, struct nvme_multipath_defaults *next)
{
	if (json_object_object_get(params, "disable_auto_failback"))
		next->no_failback = control_get_bool(params, "disable_auto_failback");
	return read_opts(params, &next->multipath);
}

void nvme_multipath_set_defaults(const struct nvme_multipath_defaults *next)
{
	CORE_LOCK_SCOPE(&lock);

	defaults = *next;
}

int nvme_rpc_read_multipath(json_object *params, struct bdev_nvme_options *options)
{
	const char *mode = control_get_string(params, "multipath");
	CORE_LOCK_SCOPE(&lock);
	struct nvme_multipath_defaults given = defaults;
	int rc = nvme_multipath_read_defaults(params, &given);

	options->mode = mode ? control_choice_index(nvme_rpc_modes, mode) : BDEV_NVME_MULTIPATH;
	options->multipath = given.multipath;
	options->no_failback = given.no_failback;
	return rc;
}

void nvme_multipath_describe(json_object *object, const struct bdev_nvme_multipath *multipath,
			     const char *policy_key, const char *min_io_key)
{
	bool active = multipath->selector != BDEV_NVME_ACTIVE_PASSIVE;
	bool in_turn = multipath->selector == BDEV_NVME_ROUND_ROBIN;

	control_set_string(object, policy_key, active ? "active_active" : "active_passive");
	if (active)
		control_set_string(object, "selector", in_turn ? "round_robin" : "queue_depth");
	if (in_turn)
		control_set_int(object, min_io_key, multipath->min_io);
}

static int plan_policy(struct control_call *call)
{
	return read_policy(call->params, "rr_min_io", &(struct bdev_nvme_multipath){ 0 })
		       ?: bdev_rpc_set(call);
}

static int apply_policy(struct control_call *call)
{
	struct bdev_nvme_multipath multipath = { 0 };

	return read_policy(call->params, "rr_min_io", &multipath)
		       ?: bdev_nvme_set_multipath(control_get_string(call->params, "name"),
						  &multipath);
}

static void describe_io_path(void *groups, const struct bdev_nvme_io_path *io_path)
{
	json_object *group = control_item(groups, io_path->reactor);
	json_object *item = control_append_object(json_object_object_get(group, "io_paths"));
	json_object *transport = control_set_object(item, "transport");

	control_set_string(item, "bdev_name", io_path->bdev);
	control_set_int(item, "cntlid", io_path->path->id.cntlid);
	control_set_bool(item, "current", io_path->current);
	control_set_bool(item, "connected", io_path->path->state == NVME_CTRLR_LIVE);
	control_set_bool(item, "accessible", io_path->ana_state <= NVME_ANA_STATE_NONOPTIMIZED);
	control_set_string(item, "ana_state", nvme_ana_state_name(io_path->ana_state));
	nvme_rpc_describe_trid(transport, &io_path->path->options.trid);
	control_unset(transport, "subnqn");
}

static int get_io_paths(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	NVME_RPC_AUTO_LIST struct bdev_nvme_ctrlr_info *list = NULL;
	int rc = bdev_nvme_list(NULL, &list);

	call->result = control_new_object();

	json_object *groups = control_set_array(call->result, "poll_groups");

	for (unsigned i = 0; i < core_reactor_count(); i++) {
		json_object *group = control_append_object(groups);
		struct core_reactor_info reactor;
		char thread[32];

		core_reactor_get_info(core_reactor_at(i), &reactor);
		snprintf(thread, sizeof(thread), "reactor_%d", reactor.cpu);
		control_set_string(group, "thread", thread);
		control_set_array(group, "io_paths");
	}
	if (name)
		return bdev_nvme_visit_io_paths(name, describe_io_path, groups);
	/* One that has gone since the list was made is left out. */
	for (const struct bdev_nvme_ctrlr_info *item = list; item; item = item->next)
		for (unsigned i = 0; i < item->disk_count; i++)
			bdev_nvme_visit_io_paths(item->disks[i].name, describe_io_path, groups);
	return rc;
}

/* ---- Discovery ---- */

static int start_discovery(struct control_call *call)
{
	return control_object_add(call, call->method->kind,
				  control_get_string(call->params, "name"), NULL);
}

static int stop_discovery(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	struct control_object *service = control_object_find(call, "discovery", name);

	return service ? control_object_remove(call, service)
		       : core_fail(-ENOENT,
				   "discovery %s does not exist; `ferrulectl rpc "
				   "bdev_nvme_get_discovery_info` shows those that do",
				   name);
}

static int get_discovery_info(struct control_call *call)
{
	call->result = nvme_discovery_describe();
	return 0;
}

/* clang-format off */
const struct control_method nvme_multipath_methods[] = {
	{
		.name = "bdev_nvme_set_multipath_policy",
		.help = "Sets how one NVMe bdev chooses among its paths.",
		.plan = plan_policy,
		.apply = apply_policy,
		.target = "name",
		.kind = &nvme_discovery_kind.kind, /* or any other of its type */
		.phase = CONTROL_PHASE_ADJUST,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, REQUIRED, "the bdev's name"),
			POLICY_PARAMS(REQUIRED, "rr_min_io")),
	}, {
		.name = "bdev_nvme_get_io_paths",
		.help = "Lists the paths of NVMe bdevs, and which of them each reactor uses.",
		.run = get_io_paths,
		.phase = CONTROL_PHASE_ADJUST,
		.params = CONTROL_PARAMS(CONTROL_PARAM("name", STRING, OPTIONAL, "only this bdev")),
	}, {
		.name = "bdev_nvme_start_discovery",
		.help = "Attaches what a discovery service lists, as <name>0, <name>1..., and follows changes.",
		.plan = start_discovery,
		.kind = &nvme_discovery_kind.kind,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, REQUIRED, "the start of its controllers' names"),
			CONTROL_PARAM("trtype", CHOICE, REQUIRED, "TCP or RDMA", CONTROL_CHOICES("TCP", "RDMA")),
			CONTROL_PARAM("traddr", STRING, REQUIRED, "an IP address or a host name"),
			CONTROL_PARAM("adrfam", STRING, OPTIONAL, "IPv4 or IPv6"),
			CONTROL_PARAM("trsvcid", STRING, OPTIONAL, "its port; 8009 for TCP and 4420 for RDMA by default"),
			CONTROL_PARAM("hostnqn", STRING, OPTIONAL, "our NQN; from /etc/nvme/hostnqn by default"),
			CONTROL_PARAM("hostaddr", STRING, OPTIONAL, "the address to connect from"),
			CONTROL_PARAM("wait_for_attach", BOOL, OPTIONAL, "return once each listed path has been tried"),
			CONTROL_PARAM("attach_timeout_ms", U32, OPTIONAL, "wait at most this long, then stop it and fail"),
			CONTROL_PARAM("persistent", BOOL, OPTIONAL, "false: read the log once, and disconnect"),
			CONTROL_PARAM("follow_referrals", BOOL, OPTIONAL, "also read the services that it refers to"),
			CONTROL_PARAM("subnqns", STRINGS, OPTIONAL, "the subsystems that get the numbers 0, 1..."),
			NVME_RPC_MULTIPATH_PARAM,
			CONTROL_PARAM("hdgst", BOOL, OPTIONAL, "TCP header digests"),
			CONTROL_PARAM("ddgst", BOOL, OPTIONAL, "TCP data digests"),
			CONTROL_PARAM("psk", KEY, OPTIONAL, "the name of a key for TLS, to the service and all that it lists"),
			CONTROL_PARAM("dhchap_key", KEY, OPTIONAL, "the name of our key"),
			CONTROL_PARAM("dhchap_ctrlr_key", KEY, OPTIONAL, "the name of the target's key"),
			NVME_RPC_RECONNECT_PARAMS),
	}, {
		.name = "bdev_nvme_stop_discovery",
		.help = "Stops following a discovery service, and detaches the paths that it found.",
		.plan = stop_discovery,
		.params = CONTROL_PARAMS(CONTROL_PARAM("name", STRING, REQUIRED, "the service's name")),
	}, {
		.name = "bdev_nvme_get_discovery_info",
		.help = "Lists discovery services, with their referrals and the paths that they found.",
		.run = get_discovery_info,
		.phase = CONTROL_PHASE_ADJUST,
		.params = CONTROL_NO_PARAMS,
	},
	{ 0 },
};
/* clang-format on */
