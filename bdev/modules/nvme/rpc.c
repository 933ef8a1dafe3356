/*
 * NVMe controllers as objects. One object offers a controller's bdevs, and keeps their settings and
 * identities. Each of its paths is another, which starts and fails by itself.
 */
#include <arpa/inet.h>
#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/nvme/rpc.h"

#define PATH_NAME_MAX (6 * NVME_TEXT_MAX)

/* ---- Paths ---- */

static int read_address(json_object *params, struct nvme_transport_id *trid)
{
	struct nvme_options path = { .policy = nvme_default_policy };
	int rc = nvme_rpc_read_trid(params, &path.trid) ?: nvme_options_normalize(&path);

	*trid = path.trid;
	return rc;
}

static int start_path(const struct control_step *step)
{
	struct bdev_nvme_options options = {
		.name = control_get_string(step->params, "name"),
		.single = json_object_object_get(step->params, "nsid") != NULL,
		.nsid = control_get_int(step->params, "nsid", 0),
		.stopping = control_step_is_cancelled,
	};
	int rc = nvme_rpc_read_options(step->params, step->from_startup, &options.path)
			 ?: nvme_rpc_read_multipath(step->params, &options);

	options.path.keep_trying = step->from_startup;
	return rc ?: bdev_nvme_attach(&options);
}

static int stop_path(const struct control_step *step)
{
	struct nvme_transport_id trid;

	if (read_address(step->params, &trid) == 0)
		bdev_nvme_detach_path(control_get_string(step->params, "name"), &trid);
	return 0;
}

/* VFIO gives a drive to one process at a time. */
static bool is_remote(const struct control_object *path)
{
	return strcasecmp(control_get_string(path->spec.params, "trtype") ?: "", "PCIe") != 0;
}

static const struct control_kind path_kind = {
	.noun = "nvme path",
	.subsystem = "bdev",
	.can_stand_by = is_remote,
	.start = start_path,
	.stop = stop_path,
};

#define FOREACH_PATH(path, controller)                                                           \
	CONTROL_FOREACH_OBJECT(path)                                                             \
		if ((path)->kind == &path_kind &&                                                \
		    strcmp(control_get_string((path)->spec.params, "name") ?: "", controller) == \
			    0)

/* ---- Controllers ---- */

bool nvme_rpc_is_namespace_suffix(const char *text)
{
	char *end;

	return text[0] == 'n' && text[1] != '0' && isdigit((unsigned char)text[1]) &&
	       strtoull(text + 1, &end, 10) < NVME_NSID_ALL && !*end;
}

static bool offers_namespace(const struct control_object *controller, const char *name)
{
	size_t length = strlen(controller->name);

	return strncmp(name, controller->name, length) == 0 &&
	       (json_object_object_get(controller->spec.params, "nsid")
			? !name[length]
			: nvme_rpc_is_namespace_suffix(name + length));
}

static bool expects_namespace(const struct control_object *controller, const char *name)
{
	NVME_RPC_AUTO_LIST struct bdev_nvme_ctrlr_info *info = NULL;

	FOREACH_PATH(path, controller->name)
		if (path->state != CONTROL_UP)
			return true;
	bdev_nvme_list(controller->name, &info);
	/* During the start, the answer must not depend on how quick the target is. */
	for (unsigned i = 0; info && i < info->path_count; i++)
		if (info->paths[i].options.keep_trying &&
		    (control_is_starting() || !info->disk_count))
			return true;
	return false;
}

/* Its paths' calls make it. */
static void print_nothing(const struct control_object *controller, json_object *calls)
{
	json_object_array_del_idx(calls, 0, 1);
}

static void report_controller(const struct control_object *controller, json_object *report)
{
	NVME_RPC_AUTO_LIST struct bdev_nvme_ctrlr_info *info = NULL;
	bool is_missing = control_get_string(report, "cause");
	char source[CONTROL_CAUSE_MAX] = "";

	FOREACH_PATH(path, controller->name) {
		snprintf(source + strlen(source), sizeof(source) - strlen(source), "%s%s",
			 source[0] ? " " : "", path->name + strlen(controller->name) + 1);
		if (is_missing && path->state != CONTROL_UP && path->error) {
			control_set_string(report, "state", "failed");
			control_set_string(report, "cause", path->cause);
		}
	}
	control_set_string(report, "source", source);
	bdev_nvme_list(controller->name, &info);
	for (unsigned i = 0; is_missing && info && i < info->path_count; i++)
		if (info->paths[i].error[0] && info->paths[i].state != NVME_CTRLR_LIVE)
			control_set_string(report, "cause", info->paths[i].error);
	if (is_missing && info && info->refusal[0])
		control_set_string(report, "cause", info->refusal);
}

/* With NULL, all paths and so the controller. */
static int remove_paths(struct control_call *call, struct control_object *controller,
			const struct nvme_transport_id *match)
{
	bool any_removed = false, any_left = false;
	struct nvme_transport_id trid;
	int rc = control_object_hold(call, controller);

	FOREACH_PATH(path, controller->name) {
		bool matches = !match || (read_address(path->spec.params, &trid) == 0 &&
					  bdev_nvme_trid_matches(&trid, match));

		any_removed |= matches;
		any_left |= !matches;
		rc = rc ?: matches ? control_object_remove(call, path) : 0;
	}
	if (rc == 0 && !any_removed && any_left)
		return core_fail(-ENXIO, "nvme controller %s has no such path", controller->name);
	return rc ?: any_left ? 0 : control_object_remove(call, controller);
}

static int remove_source(struct control_call *call, struct control_object *controller)
{
	return remove_paths(call, controller, NULL)
		       ?: nvme_rpc_remove_source_keys(call, controller->name);
}

static bool has_only_remote_paths(const struct control_object *controller)
{
	FOREACH_PATH(path, controller->name)
		if (!is_remote(path))
			return false;
	return true;
}

static const struct bdev_kind controller_kind = {
	.kind = {
		.noun = "nvme controller",
		.type = "nvme",
		.subsystem = "bdev",
		.can_stand_by = has_only_remote_paths,
		.offers = offers_namespace,
		.expects = expects_namespace,
		.print = print_nothing,
		.report = report_controller,
		.remove = remove_source,
	},
	.describe = nvme_rpc_describe_bdev,
};

/* ---- Identities ---- */

static char *append_id(char *end, const char *label, const uint8_t *id, size_t size)
{
	static const uint8_t none[16];

	if (memcmp(id, none, size) == 0)
		return end;
	end += sprintf(end, "%s=", label);
	for (size_t i = 0; i < size; i++)
		end += sprintf(end, "%02x", id[i]);
	return stpcpy(end, " ");
}

static int admit(const char *name, const struct nvme_ns_info *ns,
		 const struct nvme_ctrlr_info *path)
{
	char text[256];
	char *end = append_id(text, "uuid", ns->ids.uuid, sizeof(ns->ids.uuid));

	end = append_id(end, "nguid", ns->ids.nguid, sizeof(ns->ids.nguid));
	end = append_id(end, "eui64", ns->ids.eui64, sizeof(ns->ids.eui64));
	/* Some drives all have the same identifiers, but a target may make up its serial at boot.
	 */
	if (end == text || strcmp(path->options.trid.trtype, "PCIe") == 0)
		end += sprintf(end, "serial=%s nsid=%u ", path->serial, ns->nsid);
	sprintf(end, "block_size=%u", ns->block_size);
	return control_identity_admit(name, text, path->options.trid.traddr);
}

static int start(void)
{
	bdev_nvme_set_guard(admit);
	return 0;
}

/* ---- Methods ---- */

/* The controller's name, and the path as a URI. */
static void name_path(const char *controller, const struct nvme_transport_id *trid,
		      char name[PATH_NAME_MAX])
{
	bool is_ipv6 = strchr(trid->traddr, ':');

	if (strcmp(trid->trtype, "PCIe") == 0)
		snprintf(name, PATH_NAME_MAX, "%.255s pcie://%s", controller, trid->traddr);
	else
		snprintf(name, PATH_NAME_MAX, "%.255s nvme+%s://%s%s%s:%s/%s%s%s%s%s", controller,
			 strcmp(trid->trtype, "TCP") == 0 ? "tcp" : "rdma", is_ipv6 ? "[" : "",
			 trid->traddr, is_ipv6 ? "]" : "", trid->trsvcid, trid->subnqn,
			 trid->hostaddr[0] ? ",hostaddr=" : "", trid->hostaddr,
			 trid->hostsvcid[0] ? ",hostsvcid=" : "", trid->hostsvcid);
}

/* With "nsid", its bdev takes its name, which a disk whose storage is away may still have. */
static int add_controller(struct control_call *call, const char *name)
{
	bool names_bdev = json_object_object_get(call->params, "nsid") && !call->place;

	return (names_bdev ? control_name_check(call, "bdev", name) : 0)
		       ?: control_object_add(call, &controller_kind.kind, name, NULL);
}

static int plan_attach(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	struct control_object *controller =
		control_object_find(call, controller_kind.kind.noun, name);
	char path_name[PATH_NAME_MAX];
	struct nvme_transport_id trid;
	int rc = read_address(call->params, &trid)
			 ?: controller ? control_object_hold(call, controller)
				       : add_controller(call, name);

	name_path(name, &trid, path_name);
	FOREACH_PATH(path, name) {
		bool is_same = strcmp(path->name, path_name) == 0;

		/* A drive that is attached at a new address has moved from the one where it fails.
		 */
		if (rc == 0 && path->error && (is_same || strstr(path->name, " pcie://")))
			rc = control_object_remove(call, path);
		else if (rc == 0 && is_same)
			rc = core_fail(-EALREADY, "nvme controller %s already has this path", name);
	}
	return rc ?: control_object_add(call, &path_kind, path_name, NULL);
}

static int list_bdevs(struct control_call *call)
{
	NVME_RPC_AUTO_LIST struct bdev_nvme_ctrlr_info *info = NULL;
	int rc = bdev_nvme_list(control_get_string(call->params, "name"), &info);

	call->result = control_new_array();
	for (unsigned i = 0; rc == 0 && i < info->disk_count; i++)
		control_append_string(call->result, info->disks[i].name);
	return rc;
}

/* Spells an address as paths do, whichever kind it is. The fields left out stay empty. */
static void respell_address(struct nvme_transport_id *trid)
{
	static const char *const kinds[] = { "PCIe", "TCP" };
	/* A PCI address may be written with dots alone, and 10.0.0.1 would pass for one. */
	bool remote = trid->trtype[0]
			      ? strcasecmp(trid->trtype, "PCIe") != 0
			      : inet_pton(AF_INET, trid->traddr, &(struct in_addr){ 0 }) == 1;

	for (size_t i = remote; i < CORE_ARRAY_SIZE(kinds); i++) {
		struct nvme_options probe = { .policy = nvme_default_policy, .admin_only = true };

		snprintf(probe.trid.trtype, sizeof(probe.trid.trtype), "%s", kinds[i]);
		memcpy(probe.trid.traddr, trid->traddr, sizeof(trid->traddr));
		if (nvme_options_normalize(&probe) == 0) {
			memcpy(trid->traddr, probe.trid.traddr, sizeof(trid->traddr));
			return;
		}
	}
}

static int read_match(json_object *params, struct nvme_transport_id *match)
{
	int rc = nvme_rpc_read_trid(params, match);

	respell_address(match);
	return rc;
}

static int plan_detach(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	struct control_object *controller =
		control_object_find(call, controller_kind.kind.noun, name);
	struct nvme_transport_id match;

	if (!controller)
		return core_fail(-ENODEV, "nvme controller %s does not exist", name);
	return read_match(call->params, &match) ?: remove_paths(call, controller, &match);
}

/* The paths that discovery has found are no objects. */
static int detach(struct control_call *call)
{
	struct nvme_transport_id match;
	int rc = control_transact(call, plan_detach, NULL);

	if (rc != -ENODEV && rc != -ENXIO)
		return rc;
	return read_match(call->params, &match)
		       ?: bdev_nvme_detach(control_get_string(call->params, "name"), &match);
}

static int reset(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	int64_t cntlid = control_get_int(call->params, "cntlid", 0);

	if (cntlid > UINT16_MAX)
		return core_fail(-ENODEV, "nvme controller %s: a cntlid is at most 65535", name);
	return bdev_nvme_reset(name, cntlid);
}

/* clang-format off */
static const struct control_method methods[] = {
	{
		.name = "bdev_nvme_attach_controller",
		.help = "Attaches a drive or a remote subsystem, whose namespace N is the bdev <name>nN.",
		.plan = plan_attach,
		.finish = list_bdevs,
		.params = CONTROL_PARAMS(
			NVME_RPC_NAME_PARAM,
			NVME_RPC_ADDRESS_PARAMS(REQUIRED),
			CONTROL_PARAM("nsid", U32, OPTIONAL, "serve only this namespace, as the bdev <name>; 0: the only one"),
			CONTROL_PARAM("hostnqn", STRING, OPTIONAL, "our NQN; from /etc/nvme/hostnqn by default"),
			CONTROL_PARAM("hdgst", BOOL, OPTIONAL, "TCP header digests"),
			CONTROL_PARAM("ddgst", BOOL, OPTIONAL, "TCP data digests"),
			CONTROL_PARAM("psk", KEY, OPTIONAL, "the name of a key for TLS"),
			CONTROL_PARAM("dhchap_key", KEY, OPTIONAL, "the name of our key"),
			CONTROL_PARAM("dhchap_ctrlr_key", KEY, OPTIONAL, "the name of the target's key"),
			CONTROL_PARAM("multipath", CHOICE, OPTIONAL, "what a name in use means", nvme_rpc_modes),
			NVME_RPC_MULTIPATH_PARAM,
			CONTROL_PARAM("quirks", STRING, OPTIONAL, "workarounds, in place of those known: none, or names joined by +"),
			CONTROL_PARAM("num_io_queues", U32, OPTIONAL, "at most this many; one for each reactor by default"),
			CONTROL_PARAM("fabrics_connect_timeout_us", U63, OPTIONAL, "lengthens the time-out of an attempt"),
			NVME_RPC_RECONNECT_PARAMS,
			CONTROL_PARAM("prchk_reftag", BOOL, REFUSED, "protection information (DIF)"),
			CONTROL_PARAM("prchk_guard", BOOL, REFUSED, "protection information (DIF)"),
			CONTROL_PARAM("allow_unrecognized_csi", BOOL, IGNORED, "only block namespaces are served"),
			CONTROL_PARAM("disable_sq_flow_control", BOOL, IGNORED, "it tunes SPDK"),
			CONTROL_PARAM("max_bdevs", U32, IGNORED, "every namespace is listed"),
			CONTROL_PARAM("priority", STRING, IGNORED, "it tunes SPDK")),
	}, {
		.name = "bdev_nvme_detach_controller",
		.help = "Removes the paths that match, and with the last one the controller and its bdevs.",
		.plan = plan_detach,
		.run = detach,
		.params = CONTROL_PARAMS(NVME_RPC_NAME_PARAM, NVME_RPC_ADDRESS_PARAMS(OPTIONAL)),
	}, {
		.name = "bdev_nvme_reset_controller",
		.help = "Resets or reconnects a controller now. Its requests are retried.",
		.run = reset,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			NVME_RPC_NAME_PARAM,
			CONTROL_PARAM("cntlid", U32, OPTIONAL, "only the path with this controller id")),
	},
	{ 0 },
};

const struct control_module bdev_nvme_module = {
	.methods = CONTROL_TABLES(methods, nvme_rpc_option_methods, nvme_rpc_report_methods, nvme_multipath_methods),
	.schemes = nvme_rpc_schemes,
	.respell = nvme_rpc_respell_source,
	.metrics = nvme_rpc_metrics,
	.put_metrics = nvme_rpc_put_metrics,
	.start = start,
	.end_waits = nvme_rpc_end_waits,
	.stop = nvme_rpc_stop,
};
/* clang-format on */
