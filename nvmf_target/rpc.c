/* The target's descriptor, and the methods about all of it: its options and transports. */
#include "nvmf_target/rpc.h"

#include <string.h>

/* ---- Options ---- */

/* In the order of the specification's identifiers, of which the digests' start at 1. */
static const char *const digests[] = { "", "sha256", "sha384", "sha512", NULL };
static const char *const dhgroups[] = { "null",	     "ffdhe2048", "ffdhe3072", "ffdhe4096",
					"ffdhe6144", "ffdhe8192", NULL };

/* Returns a mask of bits. An absent or empty list stands for all. */
static int read_names(json_object *params, const char *key, const char *const *names)
{
	int all = 0, mask = 0;

	for (int i = 0; names[i]; i++)
		all |= (names[i][0] != '\0') << i;
	CONTROL_FOREACH_ITEM(item, json_object_object_get(params, key)) {
		int index = control_choice_index(names, json_object_get_string(item));

		if (index < 0 || !(all & 1 << index))
			return core_fail(-EINVAL, "%s cannot hold \"%.64s\"; give names such as %s",
					 key, json_object_get_string(item), names[1]);
		mask |= 1 << index;
	}
	return mask ?: all;
}

static int put_in_force(json_object *params)
{
	int digest_mask = read_names(params, "dhchap_digests", digests);
	int dhgroup_mask = read_names(params, "dhchap_dhgroups", dhgroups);

	if (digest_mask < 0 || dhgroup_mask < 0)
		return -EINVAL;
	nvmf_target_set_dhchap(digest_mask, dhgroup_mask);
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
	.subsystem = NVMF_CONFIG_SUBSYSTEM,
	.start = start_options,
	.update = start_options,
	.stop = stop_options,
};

static int lacks(const char *feature)
{
	return core_fail(-ENOTSUP, "Ferrule's target does not have %s; leave that out", feature);
}

static int set_config(struct control_call *call)
{
	struct control_object *options = control_object_find(call, options_kind.noun, "nvmf");

	CONTROL_FOREACH_KEY(entry, json_object_object_get(call->params, "admin_cmd_passthru"))
		if (json_object_get_boolean(lh_entry_v(entry)))
			return lacks("passing admin commands on to a drive (admin_cmd_passthru)");
	if (control_count(json_object_object_get(call->params, "discovery_filters")) ||
	    strcmp(control_get_string(call->params, "discovery_filter") ?: "match_any",
		   "match_any"))
		return lacks("discovery filters");
	if (strcmp(control_get_string(call->params, "dup_host_policy") ?: "allow", "allow") != 0)
		return lacks("a policy against duplicate hosts (dup_host_policy)");
	return options ? control_object_edit(call, options, call->params)
		       : control_object_add(call, &options_kind, "nvmf", NULL);
}

/* ---- Transports: each only holds the limits for the listeners that start after it ---- */

const struct control_kind nvmf_transport_kind = {
	.noun = "transport",
	.subsystem = NVMF_CONFIG_SUBSYSTEM,
};

struct nvmf_limits nvmf_rpc_limits(json_object *params)
{
	struct nvmf_limits limits = nvmf_default_limits;

	limits.queue_depth = control_get_int(params, "max_queue_depth", 0) ?: limits.queue_depth;
	limits.io_queues =
		control_get_int(params, "max_io_qpairs_per_ctrlr", 0) ?: limits.io_queues;
	limits.capsule_data = control_get_int(params, "in_capsule_data_size", limits.capsule_data);
	limits.max_transfer = control_get_int(params, "max_io_size", 0) ?: limits.max_transfer;
	limits.buffer_bytes =
		control_get_int(params, "queue_buffer_size", 0) ?: limits.buffer_bytes;
	limits.host_timeout_ns =
		control_get_int(params, "host_timeout_ms", 0) * CORE_MSEC ?: limits.host_timeout_ns;
	nvmf_limits_clamp(&limits);
	return limits;
}

static int create_transport(struct control_call *call)
{
	const char *trtype = control_get_string(call->params, "trtype");

	if (control_count(json_object_object_get(call->params, "masked_oncs")))
		return lacks("masking of commands (masked_oncs)");
	if (control_object_find(call, nvmf_transport_kind.noun, trtype))
		return core_fail(-EEXIST, "transport %s exists, and cannot be changed", trtype);
	return control_object_add(call, &nvmf_transport_kind, trtype, NULL);
}

static int refuse_targets(struct control_call *call)
{
	return lacks("more targets than one");
}

static int refuse_masking(struct control_call *call)
{
	return lacks("namespaces that only some of a subsystem's hosts see");
}

static int refuse_mdns(struct control_call *call)
{
	return lacks("mDNS");
}

#define TUNING(name_, type_) CONTROL_PARAM(name_, type_, IGNORED, "SPDK's tuning")
#define REFUSED(name_, plan_, feature_)                 \
	{ .name = (name_),                              \
	  .help = "Refused: there is no " feature_ ".", \
	  .plan = (plan_),                              \
	  .phase = CONTROL_PHASE_LAST,                  \
	  NVMF_CODES }

/* clang-format off */
static const struct control_method methods[] = {
	{
		.name = "nvmf_set_config",
		.help = "Sets the NVMe-oF target's options, for later connections.",
		.plan = set_config,
		.phase = CONTROL_PHASE_OPTIONS,
		NVMF_CODES,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("dhchap_digests", STRINGS, OPTIONAL, "some of sha256, sha384 and sha512"),
			CONTROL_PARAM("dhchap_dhgroups", STRINGS, OPTIONAL, "some of null and ffdhe2048 to ffdhe8192"),
			CONTROL_PARAM("admin_cmd_passthru", OBJECT, OPTIONAL, "each must be false"),
			CONTROL_PARAM("discovery_filter", STRING, OPTIONAL, "only match_any"),
			CONTROL_PARAM("discovery_filters", STRINGS, OPTIONAL, "only an empty list"),
			CONTROL_PARAM("dup_host_policy", STRING, OPTIONAL, "only allow"),
			CONTROL_PARAM("poll_groups_mask", STRING, IGNORED, "queues use every reactor")),
	}, {
		.name = "nvmf_create_transport",
		.help = "Sets a transport's limits, for the ports that open later. It is optional.",
		.plan = create_transport,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.failure_code = CONTROL_INTERNAL_ERROR,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("trtype", CHOICE, REQUIRED, "the transport", CONTROL_CHOICES("TCP", "RDMA")),
			CONTROL_PARAM("max_queue_depth", U32, OPTIONAL, "commands on one queue: 32 to 1024, and 128 by default"),
			CONTROL_PARAM("max_io_qpairs_per_ctrlr", U32, OPTIONAL, "up to 512, and 127 by default"),
			CONTROL_PARAM("in_capsule_data_size", U32, OPTIONAL, "8 to 64 KiB, in bytes"),
			CONTROL_PARAM("max_io_size", U32, OPTIONAL, "64, 128 (the default) or 256 KiB, in bytes"),
			CONTROL_PARAM("queue_buffer_size", U32, OPTIONAL, "a queue's bytes for larger commands: 256 KiB to 64 MiB, and 4 MiB by default"),
			CONTROL_PARAM("host_timeout_ms", U32, OPTIONAL, "for a host to connect, to send data and to read; 30000 by default"),
			CONTROL_PARAM("dif_insert_or_strip", BOOL, REFUSED, "protection information"),
			CONTROL_PARAM("masked_oncs", STRINGS, OPTIONAL, "only an empty list"),
			NVMF_TARGET_PARAM,
			TUNING("masked_fuses", STRINGS), TUNING("max_qpairs_per_ctrlr", U32),
			TUNING("io_unit_size", U32), TUNING("max_aq_depth", U32),
			TUNING("num_shared_buffers", U32), TUNING("buf_cache_size", U32),
			TUNING("iobuf_small_cache_size", U32), TUNING("iobuf_large_cache_size", U32),
			TUNING("zcopy", BOOL), TUNING("num_cqe", LIMIT), TUNING("max_srq_depth", U32),
			TUNING("no_srq", BOOL), TUNING("c2h_success", BOOL), TUNING("sock_priority", U32),
			TUNING("acceptor_backlog", LIMIT), TUNING("abort_timeout_sec", U32),
			TUNING("no_wr_batching", BOOL), TUNING("control_msg_num", U32),
			TUNING("disable_mappable_bar0", BOOL), TUNING("disable_adaptive_irq", BOOL),
			TUNING("disable_shadow_doorbells", BOOL), TUNING("acceptor_poll_rate", U32),
			TUNING("ack_timeout", U32), TUNING("data_wr_pool_size", U32),
			TUNING("disable_command_passthru", BOOL), TUNING("kas", U32), TUNING("min_kato", U32)),
	},
	{ .name = "nvmf_set_max_subsystems", .help = "Ignored: there is no limit." },
	{ .name = "nvmf_set_crdt", .help = "Ignored: hosts are never told to delay a retry." },
	REFUSED("nvmf_create_target", refuse_targets, "second target"),
	REFUSED("nvmf_delete_target", refuse_targets, "second target"),
	REFUSED("nvmf_ns_add_host", refuse_masking, "masking of namespaces"),
	REFUSED("nvmf_ns_remove_host", refuse_masking, "masking of namespaces"),
	REFUSED("nvmf_publish_mdns_prr", refuse_mdns, "mDNS"),
	REFUSED("nvmf_stop_mdns_prr", refuse_mdns, "mDNS"),
	{ 0 },
};

const struct control_module nvmf_target_module = {
	.subsystem = NVMF_CONFIG_SUBSYSTEM,
	.methods = CONTROL_TABLES(methods, nvmf_subsystem_methods, nvmf_namespace_methods,
				  nvmf_listener_methods, nvmf_report_methods),
	.export_schemes = nvmf_export_schemes,
	.metrics = nvmf_metrics,
	.put_metrics = nvmf_put_metrics,
	.start = nvmf_target_start,
	.end_waits = nvmf_target_hang_up,
	.stop = nvmf_target_stop,
};
/* clang-format on */
