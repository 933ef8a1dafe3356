/* Methods that attach, reset and detach NVMe controllers, and their end at shutdown. */
#include <arpa/inet.h>
#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "app/control/await.h"
#include "app/control/discovery.h"

/* At shutdown, how long requests get to end: on a controller that is down, and on any. */
#define DOWN_GRACE_NS (2 * CORE_SEC)
#define LIVE_GRACE_NS (60 * CORE_SEC)
#define WATCH_STEP_US 10000

static int attach(struct control_call *call)
{
	CONTROL_AUTO_NVME_LIST struct bdev_nvme_ctrlr_info *after = NULL;
	struct bdev_nvme_options options = {
		.name = control_get_string(call->params, "name"),
		.single = json_object_object_get(call->params, "nsid") != NULL,
		.nsid = control_get_int(call->params, "nsid", 0),
		.stopping = control_waits_ended,
	};
	int rc;

	if ((rc = control_nvme_read_options(call->params, &options.path)) < 0 ||
	    (rc = control_nvme_read_multipath(call->params, &options)) < 0 ||
	    (rc = control_await_start()) < 0)
		return rc;
	options.path.keep_trying = control_is_starting();
	if ((rc = bdev_nvme_attach(&options)) < 0 ||
	    (rc = bdev_nvme_list(options.name, &after)) < 0)
		return rc;
	control_await_catch_up();
	call->result = json_object_new_array();
	for (unsigned i = 0; i < after->disk_count; i++)
		control_append_string(call->result, after->disks[i].name);
	return 0;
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

static int detach(struct control_call *call)
{
	struct nvme_transport_id match;
	int rc = control_nvme_read_trid(call->params, &match);

	if (rc < 0)
		return rc;
	respell_address(&match);
	return bdev_nvme_detach(control_get_string(call->params, "name"), &match);
}

static int reset(struct control_call *call)
{
	const char *name = control_get_string(call->params, "name");
	int64_t cntlid = control_get_int(call->params, "cntlid", 0);

	if (cntlid > UINT16_MAX)
		return core_fail(-ENODEV, "nvme controller %s: a cntlid is at most 65535", name);
	return bdev_nvme_reset(name, cntlid);
}

/* ---- Bdevs that are yet to come ---- */

bool control_nvme_is_namespace_suffix(const char *text)
{
	char *end;

	return text[0] == 'n' && text[1] != '0' && isdigit((unsigned char)text[1]) &&
	       strtoull(text + 1, &end, 10) < NVME_NSID_ALL && !*end;
}

static bool could_name(const struct bdev_nvme_ctrlr_info *controller, const char *name)
{
	size_t length = strlen(controller->name);
	uuid_t uuid;

	if (uuid_parse(name, uuid) == 0)
		return true;
	if (controller->single)
		return strcmp(name, controller->name) == 0;
	return strncmp(name, controller->name, length) == 0 &&
	       control_nvme_is_namespace_suffix(name + length);
}

bool control_nvme_expects(const char *name)
{
	CONTROL_AUTO_NVME_LIST struct bdev_nvme_ctrlr_info *list = NULL;

	bdev_nvme_list(NULL, &list);
	/* During the start, the answer must not depend on how quick the target is. */
	for (const struct bdev_nvme_ctrlr_info *item = list; item; item = item->next)
		for (unsigned i = 0; i < item->path_count; i++)
			if (item->paths[i].options.keep_trying &&
			    (control_is_starting() || !item->disk_count) && could_name(item, name))
				return true;
	return control_discovery_expects(name);
}

/* ---- Shutdown ---- */

/* Owned by the main thread. */
static struct {
	pthread_t thread;
	bool running;
	bool done; /* the thread reads it */
} watch;

static void detach_stuck(bool live_too)
{
	CONTROL_AUTO_NVME_LIST struct bdev_nvme_ctrlr_info *list = NULL;

	bdev_nvme_list(NULL, &list);
	for (const struct bdev_nvme_ctrlr_info *item = list; item; item = item->next) {
		bool live = false;

		for (unsigned i = 0; i < item->path_count; i++)
			live |= item->paths[i].state == NVME_CTRLR_LIVE;
		if ((!live || live_too) && bdev_nvme_detach(item->name, NULL) == 0)
			core_log(CORE_LOG_WARNING,
				 "nvme controller %s does not answer; stopping without it",
				 item->name);
	}
}

static void *watch_shutdown(void *unused)
{
	uint64_t start = core_clock();

	while (!__atomic_load_n(&watch.done, __ATOMIC_RELAXED)) {
		if (core_clock() - start >= DOWN_GRACE_NS)
			detach_stuck(core_clock() - start >= LIVE_GRACE_NS);
		usleep(WATCH_STEP_US);
	}
	return NULL;
}

void control_nvme_end_waits(void)
{
	if (!watch.running)
		watch.running =
			core_thread_start(&watch.thread, "nvme-stop", watch_shutdown, NULL) == 0;
}

void control_nvme_stop(void)
{
	__atomic_store_n(&watch.done, true, __ATOMIC_RELAXED);
	if (watch.running)
		pthread_join(watch.thread, NULL);
	control_discovery_stop_all();
	bdev_nvme_detach_all();
	control_keys_forget();
}

/* clang-format off */
const struct control_method control_nvme_methods[] = {
	{
		.name = "bdev_nvme_attach_controller",
		.help = "Attaches a drive or a remote subsystem, whose namespace N is the bdev <name>nN.",
		.run = attach,
		.module = "nvme",
		.params = CONTROL_PARAMS(
			CONTROL_NVME_NAME_PARAM,
			CONTROL_NVME_ADDRESS_PARAMS(REQUIRED),
			CONTROL_PARAM("nsid", U32, OPTIONAL, "serve only this namespace, as the bdev <name>; 0: the only one"),
			CONTROL_PARAM("hostnqn", STRING, OPTIONAL, "our NQN; from /etc/nvme/hostnqn by default"),
			CONTROL_PARAM("hdgst", BOOL, OPTIONAL, "TCP header digests"),
			CONTROL_PARAM("ddgst", BOOL, OPTIONAL, "TCP data digests"),
			CONTROL_PARAM("dhchap_key", STRING, OPTIONAL, "the name of our key"),
			CONTROL_PARAM("dhchap_ctrlr_key", STRING, OPTIONAL, "the name of the target's key"),
			CONTROL_PARAM("multipath", CHOICE, OPTIONAL, "what a name in use means", control_nvme_modes),
			CONTROL_NVME_MULTIPATH_PARAM,
			CONTROL_PARAM("num_io_queues", U32, OPTIONAL, "at most this many; one for each reactor by default"),
			CONTROL_PARAM("fabrics_connect_timeout_us", U63, OPTIONAL, "lengthens the time-out of an attempt"),
			CONTROL_NVME_RECONNECT_PARAMS,
			CONTROL_PARAM("psk", STRING, REFUSED, "TLS"),
			CONTROL_PARAM("prchk_reftag", BOOL, REFUSED, "protection information (DIF)"),
			CONTROL_PARAM("prchk_guard", BOOL, REFUSED, "protection information (DIF)"),
			CONTROL_PARAM("allow_unrecognized_csi", BOOL, IGNORED, "only block namespaces are served"),
			CONTROL_PARAM("disable_sq_flow_control", BOOL, IGNORED, "it tunes SPDK"),
			CONTROL_PARAM("max_bdevs", U32, IGNORED, "every namespace is listed"),
			CONTROL_PARAM("priority", STRING, IGNORED, "it tunes SPDK")),
	}, {
		.name = "bdev_nvme_detach_controller",
		.help = "Removes the paths that match, and with the last one the controller and its bdevs.",
		.run = detach,
		.module = "nvme",
		.params = CONTROL_PARAMS(CONTROL_NVME_NAME_PARAM, CONTROL_NVME_ADDRESS_PARAMS(OPTIONAL)),
	}, {
		.name = "bdev_nvme_reset_controller",
		.help = "Resets or reconnects a controller now. Its requests are retried.",
		.run = reset,
		.phase = CONTROL_PHASE_ADJUST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_NVME_NAME_PARAM,
			CONTROL_PARAM("cntlid", U32, OPTIONAL, "only the path with this controller id")),
	},
	{ 0 },
};
/* clang-format on */
