/* The NVMe driver's options: those of one path, and the policy that paths start from. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "bdev/modules/nvme/rpc.h"
#include "nvmf_initiator/nvmf_initiator.h"

#define TIMEOUT_MAX_NS (CORE_SEC * 365 * 24 * 3600)
#define IO_QUEUES_MAX 65536

static const char *const timeout_actions[] = {
	[NVME_TIMEOUT_NONE] = "none",
	[NVME_TIMEOUT_RESET] = "reset",
	[NVME_TIMEOUT_ABORT] = "abort",
	NULL,
};
/* In the order of the specification's identifiers, which start from 1 and from 0. */
static const char *const digests[] = { "sha256", "sha384", "sha512", NULL };
static const char *const dhgroups[] = { "null",	     "ffdhe2048", "ffdhe3072", "ffdhe4096",
					"ffdhe6144", "ffdhe8192", NULL };

/* Returns whether the key is there. -1 stands for no limit. */
static bool read_time(json_object *params, const char *key, uint64_t unit_ns, uint64_t *ns)
{
	int64_t count = control_get_int(params, key, -2);

	if (count == -1)
		*ns = NVME_FOREVER;
	else if (count >= 0)
		*ns = CORE_MIN((uint64_t)count, TIMEOUT_MAX_NS / unit_ns) * unit_ns;
	return count >= -1;
}

static int read_reconnection(json_object *params, struct nvme_policy *policy)
{
	/* What is inherited gives way, so that a loss time-out can be given alone. */
	if (read_time(params, "ctrlr_loss_timeout_sec", CORE_SEC, &policy->ctrlr_loss_ns)) {
		if (policy->ctrlr_loss_ns == 0)
			policy->reconnect_delay_ns = policy->fast_io_fail_ns = 0;
		else if (policy->reconnect_delay_ns == 0)
			policy->reconnect_delay_ns = nvme_default_policy.reconnect_delay_ns;
	}
	read_time(params, "command_quiesce_time_ms", CORE_MSEC, &policy->quiesce_ns);
	read_time(params, "reconnect_delay_sec", CORE_SEC, &policy->reconnect_delay_ns);
	read_time(params, "fast_io_fail_timeout_sec", CORE_SEC, &policy->fast_io_fail_ns);
	if (policy->ctrlr_loss_ns == 0 && policy->reconnect_delay_ns)
		return core_fail(-EINVAL, "nvme: reconnect_delay_sec has no effect while "
					  "ctrlr_loss_timeout_sec is 0; set that to -1");
	return nvme_policy_check(policy);
}

/* SPDK saves its own defaults in every config, so most who turn these off never meant to. */
static void warn_once(bool no_timeouts, bool no_reconnection)
{
	static bool warned;

	if ((!no_timeouts && !no_reconnection) ||
	    __atomic_exchange_n(&warned, true, __ATOMIC_RELAXED))
		return;
	core_log(CORE_LOG_WARNING, "nvme: %s%s%s; leave those keys out to get Ferrule's defaults",
		 no_timeouts ? "timeout_us or action_on_timeout turns time-outs off, so a stuck "
			       "drive hangs its guests"
			     : "",
		 no_timeouts && no_reconnection ? ", and " : "",
		 no_reconnection ? "ctrlr_loss_timeout_sec and reconnect_delay_sec turn "
				   "reconnection off, so a lost target gives I/O errors"
				 : "");
}

int nvme_rpc_read_trid(json_object *params, struct nvme_transport_id *trid)
{
#define FIELD(name) { #name, trid->name, sizeof(trid->name) }
	const struct {
		const char *key;
		char *text;
		size_t size;
	} fields[] = { FIELD(trtype), FIELD(adrfam),  FIELD(traddr),   FIELD(trsvcid),
		       FIELD(subnqn), FIELD(hostnqn), FIELD(hostaddr), FIELD(hostsvcid) };
#undef FIELD

	nvmf_initiator_register();
	*trid = (struct nvme_transport_id){ 0 };
	for (size_t i = 0; i < CORE_ARRAY_SIZE(fields); i++) {
		const char *value = control_get_string(params, fields[i].key) ?: "";

		if ((size_t)snprintf(fields[i].text, fields[i].size, "%s", value) >= fields[i].size)
			return core_fail(-EINVAL,
					 "nvme: %s \"%.40s...\" is over %zu bytes; check it",
					 fields[i].key, value, fields[i].size - 1);
	}
	return 0;
}

static struct {
	bool allowed;
	size_t count;
	char addresses[256][16];
} drives;

static int respell_drive(const char *address, char respelt[16])
{
	struct nvme_options path = { .trid.trtype = "PCIe", .policy = nvme_default_policy };

	snprintf(path.trid.traddr, sizeof(path.trid.traddr), "%s", address);

	int rc = nvme_options_normalize(&path);

	snprintf(respelt, 16, "%.15s", path.trid.traddr);
	return rc;
}

int nvme_rpc_list_drive(const char *address, bool allowed)
{
	if (drives.count > 0 && drives.allowed != allowed)
		return core_fail(-EINVAL, "-A and -B exclude each other; remove one");
	if (drives.count == CORE_ARRAY_SIZE(drives.addresses))
		return core_fail(-E2BIG, "-A and -B take at most %zu drives", drives.count);
	drives.allowed = allowed;
	return respell_drive(address, drives.addresses[drives.count++]);
}

static int check_drive(const struct nvme_transport_id *trid)
{
	bool listed = false;
	char address[16];

	if (!drives.count || strcasecmp(trid->trtype, "PCIe") != 0 ||
	    respell_drive(trid->traddr, address) < 0)
		return 0;
	for (size_t i = 0; i < drives.count; i++)
		listed |= strcmp(drives.addresses[i], address) == 0;
	return listed == drives.allowed
		       ? 0
		       : core_fail(
				 -EPERM,
				 "nvme %s: the server's -%c flags rule this drive out; change them",
				 address, drives.allowed ? 'A' : 'B');
}

static int read_key(json_object *params, const char *key, bool from_startup, struct nvme_key *found)
{
	const char *name = control_get_string(params, key) ?: "";

	if (name[0] && control_key_find(name, from_startup, found->path) < 0)
		return core_fail(-ENOKEY, "nvme: %s: %s", key, core_error());
	snprintf(found->name, sizeof(found->name), "%s", name);
	return 0;
}

int nvme_rpc_read_options(json_object *params, bool from_startup, struct nvme_options *options)
{
	const char *quirks = control_get_string(params, "quirks");
	int64_t queues = control_get_int(params, "num_io_queues", -1);
	int rc;

	if (queues == 0 || queues > IO_QUEUES_MAX)
		return core_fail(-EINVAL, "nvme: num_io_queues must be from 1 to %d",
				 IO_QUEUES_MAX);
	*options = (struct nvme_options){
		.max_io_queues = CORE_MAX(queues, 0),
		.header_digest = control_get_bool(params, "hdgst"),
		.data_digest = control_get_bool(params, "ddgst"),
	};
	options->has_quirks = quirks != NULL;
	if (quirks && (rc = nvme_quirks_parse(quirks, &options->quirks)) < 0)
		return rc;
	bdev_nvme_get_policy(&options->policy);
	/* SPDK saves half a second here, but applies it to the Connect command alone. */
	uint64_t connect_ns = 0;

	read_time(params, "fabrics_connect_timeout_us", CORE_USEC, &connect_ns);
	options->policy.connect_timeout_ns =
		CORE_MAX(options->policy.connect_timeout_ns, connect_ns);
	if ((rc = nvme_rpc_read_trid(params, &options->trid)) < 0 ||
	    (rc = check_drive(&options->trid)) < 0 ||
	    (rc = read_reconnection(params, &options->policy)) < 0 ||
	    (rc = read_key(params, "psk", from_startup, &options->psk)) < 0 ||
	    (rc = read_key(params, "dhchap_key", from_startup, &options->dhchap_key)) < 0 ||
	    (rc = read_key(params, "dhchap_ctrlr_key", from_startup, &options->dhchap_ctrlr_key)) <
		    0)
		return rc;
	if (options->dhchap_ctrlr_key.path[0] && !options->dhchap_key.path[0])
		return core_fail(-EINVAL, "nvme: a target proves itself only to a host that has a "
					  "key of its own; give dhchap_key too");
	warn_once(false, options->policy.ctrlr_loss_ns == 0 &&
				 strcasecmp(options->trid.trtype, "PCIe") != 0);
	return 0;
}

static int read_mask(json_object *params, const char *key, const char *const *names,
		     unsigned first_bit, uint8_t *mask)
{
	json_object *list = json_object_object_get(params, key);

	if (!list)
		return 0;
	*mask = 0;
	for (size_t i = 0; i < control_count(list); i++) {
		const char *name = json_object_get_string(control_item(list, i));
		int index = control_choice_index(names, name);

		if (index < 0)
			return core_fail(-EINVAL,
					 "nvme: %s cannot hold \"%.64s\"; give names such as %s",
					 key, name, names[1]);
		*mask |= 1U << (first_bit + index);
	}
	return *mask ? 0 : core_fail(-EINVAL, "nvme: %s is empty; leave it out to allow all", key);
}

static void read_timeouts(json_object *params, struct nvme_policy *policy)
{
	const char *action = control_get_string(params, "action_on_timeout");

	if (action)
		policy->timeout_action = control_choice_index(timeout_actions, action);
	read_time(params, "timeout_us", CORE_USEC, &policy->io_timeout_ns);
	read_time(params, "timeout_admin_us", CORE_USEC, &policy->admin_timeout_ns);
	read_time(params, "keep_alive_timeout_ms", CORE_MSEC, &policy->keep_alive_ns);
	read_time(params, "tcp_connect_timeout_ms", CORE_MSEC, &policy->connect_timeout_ns);
	if (!policy->admin_timeout_ns)
		policy->admin_timeout_ns = policy->io_timeout_ns;
	if (!policy->connect_timeout_ns)
		policy->connect_timeout_ns = nvme_default_policy.connect_timeout_ns;
	if (!policy->keep_alive_ns)
		policy->keep_alive_ns = nvme_default_policy.keep_alive_ns;
}

/* Reads bdev_nvme_set_options's parameters over what `policy` and `multipath` have. */
static int read_defaults(json_object *params, struct nvme_policy *policy,
			 struct nvme_multipath_defaults *multipath)
{
	read_timeouts(params, policy);
	policy->retry_count = (int)control_get_int(params, "bdev_retry_count", policy->retry_count);
	policy->tos = control_get_int(params, "transport_tos", policy->tos);
	return read_reconnection(params, policy)
		       ?: read_mask(params, "dhchap_digests", digests, 1, &policy->dhchap_digests)
		       ?: read_mask(params, "dhchap_dhgroups", dhgroups, 0, &policy->dhchap_dhgroups)
		       ?: nvme_multipath_read_defaults(params, multipath);
}

static int put_in_force(json_object *params)
{
	struct nvme_multipath_defaults multipath = { 0 };
	struct nvme_policy policy = nvme_default_policy;
	int rc = read_defaults(params, &policy, &multipath) ?: bdev_nvme_set_policy(&policy);

	if (rc < 0)
		return rc;
	nvme_multipath_set_defaults(&multipath);
	if (control_get_int(params, "keep_alive_timeout_ms", 1) == 0)
		core_log(CORE_LOG_NOTICE,
			 "nvme: keep-alive stays on, at %d ms, as it fences lost writes",
			 (int)(policy.keep_alive_ns / CORE_MSEC));
	warn_once(!policy.io_timeout_ns || policy.timeout_action == NVME_TIMEOUT_NONE,
		  !policy.ctrlr_loss_ns);
	return 0;
}

static int start_options(const struct control_step *step)
{
	return put_in_force(step->params);
}

static int stop_options(const struct control_step *step)
{
	return put_in_force(NULL);
}

static const struct control_kind options_kind = {
	.noun = "options",
	.subsystem = "bdev",
	.can_stand_by = control_always,
	.start = start_options,
	.update = start_options,
	.stop = stop_options,
};

/* The keys that depend on each other are written out, so that one call stands for them all. */
static int set_options(struct control_call *call)
{
	struct control_object *options = control_object_find(call, "options", "nvme");
	struct nvme_multipath_defaults multipath = { 0 };
	struct nvme_policy policy = nvme_default_policy;
	json_object *params = call->params;
	int rc = (options ? read_defaults(options->spec.params, &policy, &multipath) : 0)
			 ?: read_defaults(params, &policy, &multipath);

	if (rc < 0 || !options)
		return rc ?: control_object_add(call, &options_kind, "nvme", NULL);
	control_set_int(params, "reconnect_delay_sec",
			(int64_t)(policy.reconnect_delay_ns / CORE_SEC));
	control_set_int(params, "fast_io_fail_timeout_sec",
			(int64_t)(policy.fast_io_fail_ns / CORE_SEC));
	nvme_multipath_describe(control_set_object(params, "multipath_opts"), &multipath.multipath,
				"policy", "min_io");
	return control_object_edit(call, options, params);
}

static int start_hotplug(const struct control_step *step)
{
	nvme_set_hotplug(true);
	return 0;
}

static int stop_hotplug(const struct control_step *step)
{
	nvme_set_hotplug(false);
	return 0;
}

/* It exists while hot-plug is on. */
static const struct control_kind hotplug_kind = {
	.noun = "hot-plug",
	.subsystem = "bdev",
	.can_stand_by = control_always,
	.start = start_hotplug,
	.stop = stop_hotplug,
};

static int set_hotplug(struct control_call *call)
{
	struct control_object *hotplug = control_object_find(call, hotplug_kind.noun, "nvme");

	if (control_get_bool(call->params, "enable"))
		return hotplug ? 0 : control_object_add(call, &hotplug_kind, "nvme", NULL);
	return hotplug ? control_object_remove(call, hotplug) : 0;
}

#define TUNING(name, type) CONTROL_PARAM(name, type, IGNORED, "it tunes SPDK")

/* clang-format off */
const struct control_method nvme_rpc_option_methods[] = {
	{
		.name = "bdev_nvme_set_options",
		.help = "Sets time-outs and reconnection, before any controller is attached.",
		.plan = set_options,
		.phase = CONTROL_PHASE_OPTIONS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("action_on_timeout", CHOICE, OPTIONAL, "abort by default", timeout_actions),
			CONTROL_PARAM("timeout_us", U63, OPTIONAL, "of a request; 30 s by default; 0: none"),
			CONTROL_PARAM("timeout_admin_us", U63, OPTIONAL, "of an admin command; 60 s by default"),
			CONTROL_PARAM("bdev_retry_count", LIMIT, OPTIONAL, "of a request; 3 by default; -1: endless"),
			CONTROL_PARAM("keep_alive_timeout_ms", U32, OPTIONAL, "5 s by default, and never off"),
			CONTROL_PARAM("tcp_connect_timeout_ms", U32, OPTIONAL, "of an attempt; 10 s by default"),
			NVME_RPC_RECONNECT_PARAMS,
			CONTROL_PARAM("transport_tos", U8, OPTIONAL, "the IP type of service, over TCP and RDMA"),
			CONTROL_PARAM("dhchap_digests", STRINGS, OPTIONAL, "some of sha256, sha384 and sha512"),
			CONTROL_PARAM("dhchap_dhgroups", STRINGS, OPTIONAL, "some of null and ffdhe2048 to ffdhe8192"),
			CONTROL_PARAM("enable_flush", BOOL, IGNORED, "a flush reaches any drive that has a cache"),
			CONTROL_PARAM("generate_uuids", BOOL, IGNORED, "every bdev has one"),
			CONTROL_PARAM("disable_auto_failback", BOOL, OPTIONAL, "stay on a path when an older one is back"),
			NVME_RPC_MULTIPATH_PARAM,
			TUNING("allow_accel_sequence", BOOL),
			TUNING("arbitration_burst", U32),
			TUNING("delay_cmd_submit", BOOL),
			TUNING("high_priority_weight", U32),
			TUNING("io_path_stat", BOOL),
			TUNING("io_queue_requests", U32),
			TUNING("low_priority_weight", U32),
			TUNING("medium_priority_weight", U32),
			TUNING("nvme_adminq_poll_period_us", U63),
			TUNING("nvme_error_stat", BOOL),
			TUNING("nvme_ioq_poll_period_us", U63),
			TUNING("rdma_cm_event_timeout_ms", U32),
			TUNING("rdma_max_cq_size", U32),
			TUNING("rdma_srq_size", U32),
			TUNING("rdma_umr_per_io", BOOL),
			TUNING("retry_count", U32),
			TUNING("transport_ack_timeout", U8),
			TUNING("transport_retry_count", U32)),
	}, {
		.name = "bdev_nvme_set_hotplug",
		.help = "Sets whether an attached drive that is removed is waited for, and served once it is back.",
		.plan = set_hotplug,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("enable", BOOL, OPTIONAL, "off by default; other drives are never attached by themselves"),
			TUNING("period_us", U63)),
	},
	{ 0 },
};
/* clang-format on */
