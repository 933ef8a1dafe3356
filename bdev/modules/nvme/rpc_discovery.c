/* A discovery service as an object: its parameters, start, stop and description. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/nvme/discovery.h"
#include "bdev/modules/nvme/rpc.h"

static int service_init(struct discovery_service *service, const struct control_step *step)
{
	struct nvme_options *options = &service->options;
	json_object *params = step->params;
	json_object *subnqns = json_object_object_get(params, "subnqns");
	json_object *persistent = json_object_object_get(params, "persistent");
	const char *name = control_get_string(params, "name");
	int rc;

	if (!*name || strlen(name) > DISCOVERY_NAME_ROOM)
		return core_fail(-EINVAL, "discovery '%.40s': give a name of 1 to %d bytes", name,
				 DISCOVERY_NAME_ROOM);
	if (subnqns && control_count(subnqns) > DISCOVERY_SUBSYSTEMS_MAX)
		return core_fail(-E2BIG, "discovery %s: subnqns has more than %d entries", name,
				 DISCOVERY_SUBSYSTEMS_MAX);
	snprintf(service->name, sizeof(service->name), "%s", name);
	pthread_cond_init(&service->wake, NULL);
	service->persistent = !persistent || json_object_get_boolean(persistent);
	service->follows_referrals = control_get_bool(params, "follow_referrals");
	/* A later entry of the config may yet say what a subsystem is called. */
	service->must_wait = control_is_starting;
	for (size_t i = 0; subnqns && i < control_count(subnqns); i++) {
		const char *subnqn = json_object_get_string(control_item(subnqns, i));

		if ((rc = discovery_number_subsystem(service, subnqn)) < 0)
			return rc;
	}
	if ((rc = nvme_rpc_read_options(params, step->from_startup, &service->template.path)) < 0 ||
	    (rc = nvme_rpc_read_multipath(params, &service->template)) < 0)
		return rc;
	service->template.path.keep_trying = true;
	/* The time-outs are for the paths: the service itself is never given up on. */
	*options = service->template.path;
	options->admin_only = true;
	options->policy.ctrlr_loss_ns = NVME_FOREVER;
	options->policy.fast_io_fail_ns = 0;
	options->policy.reconnect_delay_ns = CORE_MAX(options->policy.reconnect_delay_ns, CORE_SEC);
	rc = nvme_options_normalize(options);
	service->trid = options->trid;
	return rc;
}

/* Until the log is read and each of its paths has had one attempt. 0 ns: no limit. */
static int wait_until_settled(const char *name, uint64_t timeout_ns)
{
	uint64_t start_ns = core_clock();
	int rc;

	while ((rc = discovery_check_settled(name)) == -ETIMEDOUT && !control_step_is_cancelled() &&
	       (!timeout_ns || core_clock() - start_ns < timeout_ns))
		usleep(DISCOVERY_WAIT_STEP_US);
	return rc;
}

/* Only a server's start does not wait for the network. */
static int start_service(const struct control_step *step)
{
	int64_t timeout_ms = control_get_int(step->params, "attach_timeout_ms", 0);
	struct discovery_service *service = calloc(1, sizeof(*service));
	char why[CONTROL_CAUSE_MAX];
	int rc;

	if (!service)
		return control_fail_memory();
	if ((rc = service_init(service, step)) < 0 || (rc = discovery_open(service)) < 0) {
		discovery_free(service);
		return rc;
	}
	if (step->from_startup ||
	    !(timeout_ms || control_get_bool(step->params, "wait_for_attach")) ||
	    (rc = wait_until_settled(step->name, timeout_ms * CORE_MSEC)) == 0)
		return 0;
	snprintf(why, sizeof(why), "%s", core_error());
	discovery_stop(service);
	return core_fail(rc, "%s", why);
}

static int stop_service(const struct control_step *step)
{
	pthread_mutex_lock(&discovery_lock);
	struct discovery_service *service = discovery_find(step->name);

	pthread_mutex_unlock(&discovery_lock);
	discovery_stop(service);
	return 0;
}

void nvme_discovery_stop_all(void)
{
	while (!TAILQ_EMPTY(&discovery_services))
		discovery_stop(TAILQ_FIRST(&discovery_services));
}

static void describe(json_object *item, const struct discovery_service *service)
{
	const struct discovery_source *own = service->sources;
	const struct nvmf_discovery *log = own->log;
	struct nvme_ctrlr_info info;
	const struct discovery_path *path;

	nvme_ctrlr_get_info(own->ctrlr, &info);
	control_set_string(item, "name", service->name);
	nvme_rpc_describe_trid(control_set_object(item, "trid"), &service->trid);
	control_set_string(item, "state",
			   log && !service->persistent ? "done"
						       : nvme_ctrlr_state_name(info.state));
	if (*own->error || *info.error)
		control_set_string(item, "last_error", *own->error ? own->error : info.error);

	json_object *referrals = control_set_array(item, "referrals");
	json_object *paths = control_set_array(item, "paths");

	for (size_t i = 0; log && i < log->count; i++)
		if (!log->entries[i].refusal && log->entries[i].subtype != NVME_NQN_NVME)
			nvme_rpc_describe_trid(
				control_set_object(control_append_object(referrals), "trid"),
				&log->entries[i].trid);
	LIST_FOREACH(path, &service->paths, link) {
		json_object *member = control_append_object(paths);

		control_set_string(member, "name", path->controller);
		nvme_rpc_describe_trid(control_set_object(member, "trid"), &path->trid);
		control_set_bool(member, "listed", path->listed);
	}
}

json_object *nvme_discovery_describe(void)
{
	CORE_LOCK_SCOPE(&discovery_lock);
	json_object *list = control_new_array();
	const struct discovery_service *service;

	TAILQ_FOREACH(service, &discovery_services, link)
		describe(control_append_object(list), service);
	return list;
}

/* So that a restart gives each subsystem the same number. */
static void pin_names(const struct control_object *object, json_object *calls)
{
	CORE_LOCK_SCOPE(&discovery_lock);
	const struct discovery_service *service = discovery_find(object->name);

	if (!service)
		return;

	json_object *subnqns = control_set_array(
		json_object_object_get(control_item(calls, 0), "params"), "subnqns");

	for (size_t i = 0; i < service->subnqn_count; i++)
		control_append_string(subnqns, service->subnqns[i]);
}

static bool offers_namespace(const struct control_object *object, const char *name)
{
	size_t length = strlen(object->name);

	if (strncmp(name, object->name, length) != 0)
		return false;

	size_t digits = strspn(name + length, "0123456789");

	return digits && (digits == 1 || name[length] != '0') &&
	       strtoul(name + length, NULL, 10) < DISCOVERY_SUBSYSTEMS_MAX &&
	       nvme_rpc_is_namespace_suffix(name + length + digits);
}

static bool expects_namespace(const struct control_object *object, const char *name)
{
	CORE_LOCK_SCOPE(&discovery_lock);
	const struct discovery_service *service = discovery_find(object->name);

	for (size_t i = 0; service && i < DISCOVERY_SOURCES_MAX; i++)
		if (service->sources[i].ctrlr && !service->sources[i].log)
			return true;
	return !service || service->persistent || service->is_changing;
}

const struct bdev_kind nvme_discovery_kind = {
	.kind = {
		.noun = "discovery",
		.type = "nvme",
		.subsystem = "bdev",
		.can_stand_by = control_always,
		.start = start_service,
		.stop = stop_service,
		.offers = offers_namespace,
		.expects = expects_namespace,
		.print = pin_names,
	},
	.describe = nvme_rpc_describe_bdev,
};
